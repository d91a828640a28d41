"""Steps as people write them, which invite a wrong guess about their wiring."""

import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.loggers import TensorBoardLogger
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from torch.utils.data import DataLoader
from torchmetrics import Recall

from tests.training.kit import (
    Plain,
    aligning,
    assert_same,
    domains,
    loader,
    mlp,
    trainer,
)
from tests.training.ordinary import aligned, assert_classes, assert_rows, layers, likelihood

pytestmark = pytest.mark.filterwarnings("ignore:The plan's mass")

XS, YS, XT = domains()


def peeking(on_step):
    def step(module, batch):
        if module.global_step == on_step:
            with torch.no_grad():
                module.net(batch[0].flip(0))
        return F.cross_entropy(module.net(batch[0]), batch[1])

    return step


def row_by_row(module, batch):
    return sum(
        F.cross_entropy(module.net(x[None]), y[None]) for x, y, _ in zip(*batch, strict=True)
    )


def in_chunks(module, batch):
    return F.cross_entropy(torch.cat([module.net(x) for x in batch[0].split(5)]), batch[1])


def class_by_class(module, batch):
    logits, labels = module.net(batch[0]), batch[1]
    return sum(F.cross_entropy(logits[labels == c], labels[labels == c]) for c in range(3))


def hardest_rows(module, batch):
    return F.cross_entropy(module.net(batch[0]), batch[1], reduction="none").topk(4).values.mean()


def sorted_in_the_step(module, batch):
    order = batch[0][:, 0].argsort()
    return likelihood(module.net(batch[0][order]), batch[1][order])


def reads_a_metric(module, batch):
    logits = module.net(batch[0])
    module.log("recall", module.net.body[1].recall(logits, batch[1])[1])
    return F.cross_entropy(logits, batch[1])


def side_task_first(module, batch):
    features = module.net.body(batch[0])
    aside = F.cross_entropy(module.net.body[1].site(features), batch[2])
    return 0.05 * aside + F.cross_entropy(module.net.head(features), batch[1])


STEPS = [row_by_row, in_chunks, class_by_class, hardest_rows, sorted_in_the_step]
STEPS += [peeking(0), peeking(1), reads_a_metric, side_task_first]


@pytest.mark.parametrize("step", STEPS)
def test_every_row_is_aligned_with_its_own_label(step):
    net = mlp()
    spare = net.body[1]  # an identity, which runs none of its members
    spare.recall, spare.site = Recall("multiclass", num_classes=3, average=None), nn.Linear(8, 2)
    found = aligned(net.double(), step, loader(XS, YS, torch.arange(12) % 2), loader(XT))
    assert_classes(found, net.body(XS), YS, net.body(XT), net(XT))


def test_labels_numbered_from_one_under_a_hand_written_loss():
    net = mlp()
    found = aligned(
        net, lambda m, b: likelihood(m.net(b[0]), b[1] - 1), loader(XS, YS + 1), loader(XT)
    )
    assert_classes(found, net.body(XS), YS, net.body(XT), net(XT))


@pytest.mark.parametrize("scaled", [lambda y: (y - 50) / 10, torch.log1p])
def test_labels_that_a_hand_written_regression_rescales(scaled):
    def step(module, batch):
        return (module.net(batch[0]) - scaled(batch[1])).square().mean()

    net, prices = mlp(1), 50 + 10 * XS[:, :1]
    found = aligned(net, step, loader(XS, prices), loader(XT))
    assert_rows([found.source, found.labels], [net.body(XS), scaled(prices)])


def test_a_forecast_of_the_end_of_its_own_window():
    def step(module, batch):
        return F.mse_loss(module.net(batch[0][:, :5]), batch[0][:, 5:])

    net, (source, _, target) = mlp(), domains((8,))
    found = aligned(net, step, loader(source), loader(target))
    assert_rows([found.source, found.labels], [net.body(source[:, :5]), source[:, 5:]])
    assert_rows([found.target], [net.body(target[:, :5])])


def test_a_first_batch_of_one_class_whose_labels_are_text():
    def step(module, batch):
        return F.cross_entropy(module.net(batch[0]), torch.tensor([*map("abc".index, batch[1])]))

    net = mlp()
    found = aligned(net, step, DataLoader([*zip(XS, "aaaaaaabcabc", strict=True)], 6), loader(XT))
    assert_classes(found, net.body(XS[6:]), YS[6:], net.body(XT), net(XT))


def test_one_layer_that_holds_two_tasks_logits():
    def step(module, batch):
        first, second = module.net(batch[0]).split(3, 1)
        return F.cross_entropy(first, batch[1]) + 0.1 * F.cross_entropy(second, batch[1] % 2)

    net = mlp(5)
    found = aligned(net, step, loader(XS, YS), loader(XT))
    assert_classes(found, net.body(XS), YS, net.body(XT), net(XT)[:, :3])


def test_classes_that_are_masked_with_minus_infinity():
    def step(module, batch):
        return F.cross_entropy(
            module.net(batch[0]).where(torch.arange(5) < 3, -torch.inf), batch[1]
        )

    net = mlp(5)
    found = aligned(net, step, loader(XS, YS), loader(XT))
    assert found.predictions.isfinite().all()
    assert_rows([found.probabilities], [F.pad(net(XT)[:, :3].softmax(1), (0, 2))])


def test_tags_that_are_missing():
    def step(module, batch):
        known = ~batch[1].isnan()
        return F.binary_cross_entropy_with_logits(module.net(batch[0])[known], batch[1][known])

    net, tags = mlp(), (XS[:, :3] > 0).double()
    tags[::2, 2] = torch.nan
    found = aligned(net, step, loader(XS, tags), loader(XT))
    assert found.labels.isfinite().all()
    assert_rows([found.source, found.labels[:, :2]], [net.body(XS), tags[:, :2]])


def test_crops_that_are_folded_into_the_batch():
    def step(module, batch):
        logits = module.net(batch[0].flatten(0, 1)).unflatten(0, (-1, 4))
        return F.cross_entropy(logits.mean(1), batch[1])

    net, (source, labels, target) = mlp(), domains((4, 5))
    found = aligned(net, step, loader(source, labels), loader(target))
    source, target = source.flatten(0, 1), target.flatten(0, 1)
    assert_classes(
        found, net.body(source), labels.repeat_interleave(4), net.body(target), net(target)
    )


def filters_first(module, batch):
    known = batch[1] >= 0
    return F.cross_entropy(module.net(batch[0][known]), batch[1][known])


def weighs_by_a_flag(module, batch):
    losses = F.cross_entropy(module.net(batch[0]), batch[1].clamp(0), reduction="none")
    return (losses * batch[2]).mean()


@pytest.mark.parametrize("step", [filters_first, weighs_by_a_flag])
def test_source_rows_with_no_label_stay_out_and_take_no_target_row_with_them(step):
    net, known = mlp(), torch.arange(12) % 4 > 0
    found = aligned(net, step, loader(XS, YS.where(known, -1), known), loader(XT))
    assert_classes(found, net.body(XS[known]), YS[known], net.body(XT), net(XT))


SECOND_INPUTS = {
    "read later": lambda m, x, a, y: F.mse_loss(m.net(x * a if m.global_step else x), y),
    "a weight": lambda m, x, a, y: (a * F.mse_loss(m.net(x * a), y, reduction="none")).mean(),
    "a baseline": lambda m, x, a, y: F.mse_loss(m.net(x * a), y - a),
}


@pytest.mark.parametrize("fields", [2, 3])
@pytest.mark.parametrize("name", SECOND_INPUTS)
def test_the_target_keeps_its_own_second_input(name, fields):
    net, ours, theirs = mlp(1), XS[:, :1].abs(), XT[:, :1].abs()
    source, target = loader(XS, ours, XS[:, 1:2]), loader(*(XT, theirs, XT[:, 1:2])[:fields])
    found = aligned(net, lambda m, batch: SECOND_INPUTS[name](m, *batch), source, target)
    assert_rows([found.target], [net.body(XT * theirs)])


def test_the_target_keeps_a_constant_that_is_read_through_python():
    def step(module, batch):
        return F.cross_entropy(module.net(batch[0] * batch[1][0].item()), batch[2])

    net, rates = mlp(), torch.ones(12)
    found = aligned(net, step, loader(XS, rates, YS), loader(XT, 2 * rates[:10]))
    assert_rows([found.target], [net.body(2 * XT)])


def test_a_scripted_backbone():
    plain = mlp()
    net = layers(torch.jit.script(plain.body), plain.head)
    found = aligned(
        net, lambda m, b: F.cross_entropy(m.net(b[0]), b[1]), loader(XS, YS), loader(XT)
    )
    assert_classes(found, plain.body(XS), YS, plain.body(XT), plain(XT))


def attacked_by_grad(net, x, y):
    x = x.clone().requires_grad_()
    return torch.autograd.grad(F.cross_entropy(net(x), y), x)[0]


def attacked_by_backward(net, x, y):
    x = x.clone().requires_grad_()
    F.cross_entropy(net(x), y).backward()
    net.zero_grad()
    return x.grad


@pytest.mark.parametrize("attack", [attacked_by_grad, attacked_by_backward])
def test_adversarial_training(attack):
    def step(module, batch):
        x, y = batch
        return F.cross_entropy(module.net(x + 1e-9 * attack(module.net, x, y).sign()), y)

    net = mlp()
    found = aligned(net, step, loader(XS, YS), loader(XT))
    assert_classes(found, net.body(XS), YS, net.body(XT), net(XT))


def test_a_scheduler_that_the_step_advances_advances_once():
    class Scheduled(Plain):
        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
            return [optimizer], [{"scheduler": scheduler, "frequency": 100}]

    def step(module, batch):
        module.lr_schedulers().step()
        return F.cross_entropy(module.net(batch[0]), batch[1])

    with_callback, without = Scheduled(mlp(), step), Scheduled(mlp(), step)
    trainer(aligning(loader(XT), weight=0)).fit(with_callback, loader(XS, YS))
    trainer().fit(without, loader(XS, YS))
    assert_same(with_callback, without, atol=0)


def test_what_the_step_sends_to_the_loggers_experiment_is_sent_once(tmp_path):
    def step(module, batch):
        module.logger.experiment.add_scalar("mean", batch[0].mean(), module.global_step)
        return F.cross_entropy(module.net(batch[0]), batch[1])

    logger = TensorBoardLogger(tmp_path)
    trainer(aligning(loader(XT)), logger=logger).fit(Plain(mlp(), step), loader(XS, YS))
    sent = EventAccumulator(logger.log_dir).Reload().Scalars("mean")
    assert [event.value for event in sent] == pytest.approx([XS.mean().item()] * 2)
