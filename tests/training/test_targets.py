"""Several targets, labelled target rows and known class shares."""

import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.loggers import CSVLogger
from torch.utils.data import TensorDataset
from torchmetrics import SumMetric

from diffot_lightning import AlignmentLoss, DiffusionOT
from tests.training.kit import (
    Plain,
    aligning,
    assert_same,
    by_hand,
    check,
    class_term,
    classify,
    descend,
    domains,
    loader,
    mlp,
    trainer,
)

XS, YS, XT = domains()
OTHER = domains(m=7, seed=1)[2]
KNOWN, KNOWN_LABELS, _ = domains(n=4, seed=2)
SOURCE, TARGET = loader(XS, YS), loader(XT)


@pytest.mark.parametrize("named", [False, True])
def test_each_target_has_its_own_plan_and_logs(named):
    def total(net):
        return sum(by_hand(net, XS, YS, xt) for xt in (XT, OTHER)) / 2

    names, targets = ["night", "rain"] if named else ["0", "1"], [TARGET, loader(OTHER)]
    callback = aligning(dict(zip(names, targets, strict=True)) if named else targets)
    (fit := trainer(callback)).fit(module := Plain(mlp()), SOURCE, SOURCE)
    assert_same(module.net, descend(mlp(), total))
    assert [callback.alignments[name].plan.matrix.shape for name in names] == [(12, 10), (12, 7)]
    for log in ("mass", "target_information"):
        assert len({float(fit.callback_metrics[f"diffot/{name}/{log}"]) for name in names}) == 2


@pytest.mark.parametrize("rows", [1, 4])
@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_labelled_rows_train_through_the_step_by_half_their_share(reduction, rows):
    known, labels, size = KNOWN[:rows], KNOWN_LABELS[:rows], 12 if reduction == "sum" else 1

    def total(net):
        share = rows / (12 + rows) / 2
        own = F.cross_entropy(net(XS), YS) + share * F.cross_entropy(net(known), labels)
        return size * own + class_term(net.body(XS), YS, net.body(XT), net(XT))

    def step(module, batch):
        return F.cross_entropy(module.net(batch[0]), batch[1], reduction=reduction)

    check(mlp(), step, SOURCE, TARGET, total, labelled_target=TensorDataset(known, labels))


def test_labelled_rows_are_in_no_metric_no_log_and_no_running_statistic():
    def step(module, batch):
        loss = classify(module, batch)
        module.rows(len(batch[0]))
        module.log("rows", float(len(batch[0])))
        return loss

    module = Plain(mlp(norm=True), step)
    module.rows = SumMetric()
    fit = trainer(DiffusionOT(TARGET, labelled_target=TensorDataset(KNOWN, KNOWN_LABELS)))
    fit.fit(module, SOURCE)
    assert (module.rows.compute(), fit.callback_metrics["rows"]) == (24, 12)
    assert module.net.body[1].num_batches_tracked == 2


def test_a_run_with_all_of_them_resumes_to_the_weights_of_an_unbroken_one():
    def fit(epochs, **arguments):
        few, targets = loader(KNOWN, KNOWN_LABELS, batch_size=3), {"a": XT, "b": OTHER}
        shares = {"a": [1, 2, 0], "b": "source"}
        run = trainer(
            DiffusionOT(targets, labelled_target=few, class_shares=shares, weight=50),
            max_steps=-1,
            max_epochs=epochs,
        )
        run.fit(module := Plain(mlp(norm=True)), loader(XS, YS, batch_size=4), **arguments)
        run.save_checkpoint("run.ckpt")
        return module

    fit(1)
    assert_same(fit(2, ckpt_path="run.ckpt"), fit(2), atol=0)


def test_shares_reach_the_loss_and_leave_the_users_own_loss_as_it_was():
    def weights(**arguments):
        trainer(DiffusionOT(TARGET, weight=50, **arguments), max_steps=4).fit(
            module := Plain(mlp()), SOURCE
        )
        return module.net.head.weight

    loss, by_loss = AlignmentLoss(), weights(loss=AlignmentLoss(class_shares=[9, 1, 0]))
    assert torch.equal(weights(loss=loss, class_shares=[9, 1, 0]), by_loss)
    assert not torch.equal(weights(loss=loss), by_loss)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"class_shares": [1, -1, 1]}, "negative"),
        ({"class_shares": [1, 1]}, "3"),
        ({"class_shares": {"night": [1, 1, 1]}}, "names"),
        ({"class_shares": pd.Series({"cat": 1, "dog": 1, "emu": 1})}, "every class's index"),
        ({"class_shares": {0: 1, 2: 1}}, "every class's index"),
        ({"target": {"": TARGET}}, "must name"),
        ({"labelled_target": TensorDataset(KNOWN[:0])}, "labelled_target is empty"),
        ({"labelled_target": TensorDataset(KNOWN)}, "labelled_target="),
        ({"labelled_target": SOURCE, "target_forward": print}, "must not run twice"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        trainer(DiffusionOT(**{"target": TARGET} | arguments)).fit(Plain(mlp()), SOURCE)


@pytest.mark.parametrize(
    "shares", [pd.Series([2, 2, 2, 0, 1, 1]).value_counts(), {2: 3, 0: 1, 1: 2}]
)
def test_shares_with_an_index_are_read_by_it(shares):
    assert AlignmentLoss(class_shares=shares).class_shares == pytest.approx([1 / 6, 2 / 6, 3 / 6])
    nets = mlp(), mlp()
    for net, given in zip(nets, (shares, [1, 2, 3]), strict=True):
        trainer(DiffusionOT(TARGET, class_shares=given)).fit(Plain(net), SOURCE)
    assert_same(*nets)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"target": pd.DataFrame(XT.numpy())}, "DataFrame"),
        ({"labelled_target": {"night": SOURCE}}, "labelled_target= must be .* not dict"),
    ],
)
def test_a_table_or_a_dict_is_not_indexed_as_if_it_held_rows(arguments, message):
    with pytest.raises(TypeError, match=message):
        DiffusionOT(**{"target": TARGET} | arguments)


def test_a_target_in_another_floating_type_takes_the_sources():
    nets = mlp(), mlp()
    for net, target in zip(nets, (XT.float().numpy(), XT.float().double()), strict=True):
        trainer(DiffusionOT(target)).fit(Plain(net), SOURCE)
    assert_same(*nets)


@pytest.mark.parametrize("target", [[XT, XT], [XT, XT[1:]], [XT.numpy()], (XS, YS)])
def test_a_list_of_whole_tensors_is_not_taken_for_rows(target):
    with pytest.raises(ValueError, match="Name several targets in a dict"):
        trainer(DiffusionOT(target)).fit(Plain(mlp()), SOURCE)


def test_logs_carry_the_epoch_and_the_bar_shows_the_mass(tmp_path):
    fit = trainer(aligning(TARGET), logger=CSVLogger(tmp_path), log_every_n_steps=1, max_steps=4)
    fit.fit(Plain(mlp()), loader(XS, YS, batch_size=6))
    table = pd.read_csv(f"{fit.logger.log_dir}/metrics.csv")
    assert table.epoch.tolist() == [0, 0, 1, 1]
    assert fit.progress_bar_metrics["diffot/mass"] == pytest.approx(table["diffot/mass"].iloc[-1])
