"""The callback under each of the Trainer's features, in one process."""

import logging
import warnings
from contextlib import ExitStack

import lightning.pytorch as pl
import pandas as pd
import pytest
import pytorch_lightning
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import LambdaCallback, StochasticWeightAveraging, WeightAveraging
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.tuner import Tuner
from torch.optim.swa_utils import get_ema_avg_fn
from torch.utils.data import TensorDataset
from torchmetrics import MeanMetric

from diffot_lightning import AlignmentLoss, DiffusionOT, solvers
from tests.reads import as_on_a_device
from tests.training.kit import (
    Plain,
    aligning,
    assert_same,
    by_hand,
    check,
    classify,
    descend,
    domains,
    exact_loss,
    loader,
    mlp,
    normed_by_hand,
    trainer,
)

XS, YS, XT = domains()
SOURCE, TARGET = loader(XS, YS), loader(XT)


def total(net):
    return by_hand(net, XS, YS, XT)


def own(net):
    return F.cross_entropy(net(XS), YS)


def single_precision():
    return exact_loss(solver=solvers.Unbalanced(0.1, 1))


class Observed(Plain):
    def __init__(self, net):
        super().__init__(net)
        self.rows, self.calls, self.losses = MeanMetric(), 0, []

    def training_step(self, batch):
        self.rows(batch[0][:, 0])
        self.log("rows", float(len(batch[0])))
        self.calls += 1
        loss = classify(self, batch)
        self.losses.append(loss.item())
        return {"loss": loss, "extra": 7}

    def on_train_batch_end(self, outputs, *_):
        self.outputs = outputs


@pytest.mark.parametrize(("norm", "reference"), [(False, by_hand), (True, normed_by_hand)])
def test_the_module_sees_only_its_own_steps(norm, reference):
    module, callback = Observed(mlp(norm=norm)), aligning(TARGET)
    keys, expected = (
        list(module.state_dict()),
        descend(module.net, lambda n: reference(n, XS, YS, XT)),
    )
    fit = trainer(callback, max_steps=-1, max_epochs=2)
    fit.fit(module, SOURCE)
    assert_same(module.net, expected)
    assert (fit.global_step, module.calls, len(module.losses)) == (2, 2, 2)
    assert module.rows.weight == 24
    assert fit.callback_metrics["rows"] == 12
    assert module.outputs["extra"] == 7
    assert list(module.state_dict()) == keys


def test_the_modules_own_loss_is_as_it_was():
    module = Observed(mlp())
    trainer(aligning(TARGET), max_steps=1).fit(module, SOURCE)
    assert module.losses == [own(mlp()).item()]


def test_it_logs_its_terms_and_says_once_what_it_found(caplog):
    callback = aligning(TARGET)
    fit = trainer(callback, max_steps=3)
    with caplog.at_level(logging.INFO):
        logger = logging.getLogger("lightning.pytorch")
        logger.addHandler(caplog.handler)
        fit.fit(Plain(mlp()), SOURCE)
        logger.removeHandler(caplog.handler)
    said = {
        record.created for record in caplog.records if "the head is 'net.head'" in record.message
    }
    assert len(said) == 1

    before = descend(mlp(), total)
    logged = {name: float(value) for name, value in fit.callback_metrics.items()}
    assert logged["diffot/loss"] == pytest.approx((total(before) - own(before)).item())
    terms = logged["diffot/feature_term"] + logged["diffot/label_term"]
    assert terms == pytest.approx(logged["diffot/loss"])
    assert logged["diffot/mass"] == pytest.approx(float(callback.plan.matrix.sum()))
    assert (logged["diffot/converged"], logged["diffot/group_size"]) == (1, 1)


def test_loggers_get_the_terms_at_their_usual_steps(tmp_path):
    logger = CSVLogger(tmp_path)
    trainer(aligning(TARGET), max_steps=4, logger=logger, log_every_n_steps=2).fit(
        Plain(mlp()), SOURCE
    )
    table = pd.read_csv(f"{logger.log_dir}/metrics.csv").dropna(subset="diffot/loss")
    expected = [
        (total(net) - own(net)).item() for net in (descend(mlp(), total, k) for k in (1, 3))
    ]
    assert table["step"].tolist() == [1, 3]
    assert table["diffot/loss"].tolist() == pytest.approx(expected)


def test_weight_scales_the_term():
    check(mlp(), classify, SOURCE, TARGET, lambda n: own(n) + 3 * (total(n) - own(n)), weight=3)


def test_weight_zero_logs_and_changes_nothing():
    def fit(*callbacks):
        net = torch.nn.Sequential(torch.nn.Dropout(0.2), mlp(norm=True))
        source = torch.utils.data.DataLoader(SOURCE.dataset, 5, shuffle=True)
        run = trainer(*callbacks, max_steps=6)
        run.fit(Plain(net), source)
        return net, run

    net, run = fit(DiffusionOT(TARGET, weight=0))
    assert_same(net, fit()[0], atol=0)
    assert run.callback_metrics["diffot/loss"] > 0


def test_warmup_counts_optimiser_steps():
    net = mlp(norm=True)
    expected = descend(descend(net, own, 3), lambda n: normed_by_hand(n, XS, YS, XT))
    trainer(aligning(TARGET, warmup=3), max_steps=5).fit(Plain(net), SOURCE)
    assert_same(net, expected)


def test_accumulation_and_clipping():
    net, expected = mlp(), mlp()
    for _ in range(2):
        parts = [by_hand(expected, XS[k : k + 6], YS[k : k + 6], XT) for k in (0, 6)]
        expected.zero_grad()
        (sum(parts) / 2).backward()
        assert torch.nn.utils.clip_grad_norm_(expected.parameters(), 0.1) > 0.1
        torch.optim.SGD(expected.parameters(), 0.1).step()
    fit = trainer(aligning(TARGET), accumulate_grad_batches=2, gradient_clip_val=0.1)
    fit.fit(Plain(net), loader(XS, YS, batch_size=6))
    assert_same(net, expected)


class QuasiNewton(Plain):
    def configure_optimizers(self):
        return torch.optim.LBFGS(self.parameters(), 0.1, max_iter=3)


def test_lbfgs_reuses_one_target_batch_for_all_its_closures():
    net, expected, callback = mlp(), mlp(), aligning(TARGET)
    optimizer = QuasiNewton(expected).configure_optimizers()

    def closure():
        optimizer.zero_grad()
        (loss := total(expected)).backward()
        return loss

    for _ in range(2):
        optimizer.step(closure)
    trainer(callback).fit(QuasiNewton(net), SOURCE)
    assert_same(net, expected, 1e-6)
    assert callback.state_dict()["targets"][""]["passes"] == 1


@pytest.mark.parametrize(("norm", "reference"), [(False, by_hand), (True, normed_by_hand)])
@pytest.mark.parametrize(
    ("precision", "atol"),
    [
        *[("64-true", 1e-4), ("32-true", 1e-4), ("16-true", 2e-3), ("16-mixed", 2e-3)],
        *[("bf16-mixed", 6e-3), ("bf16-true", 8e-3)],
    ],
)
def test_every_precision(precision, atol, norm, reference):
    expected = descend(mlp(norm=norm), lambda net: reference(net, XS, YS, XT))
    net, options = mlp(norm=norm).float(), {"precision": precision}
    if precision == "16-mixed":
        options = {"plugins": MixedPrecision(precision, "cpu", torch.amp.GradScaler("cpu", 256.0))}
    callback = aligning(loader(XT.float()), loss=single_precision())
    trainer(callback, **options).fit(Plain(net), loader(XS.float(), YS))
    assert callback.plan.matrix.dtype in (torch.float32, torch.float64)
    assert_same(net.double(), expected, atol)
    with pytest.raises(AssertionError):  # the tolerance is tight enough to miss the term
        assert_same(net, descend(mlp(norm=norm), own), atol)


@pytest.mark.parametrize(("norm", "reference"), [(False, by_hand), (True, normed_by_hand)])
@pytest.mark.parametrize("part", ["module", "network"])
def test_torch_compile(part, norm, reference):
    torch._dynamo.reset()
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    net = mlp(norm=norm)
    expected = descend(net, lambda net: reference(net, XS, YS, XT), 6)
    if part == "module":
        module = torch.compile(Plain(net), backend=backend)
    else:
        module = Plain(torch.compile(net, backend=backend, fullgraph=True))
    trainer(aligning(TARGET), max_steps=6).fit(module, SOURCE)
    assert_same(net, expected)
    assert 1 <= len(graphs) <= 2


def test_ema_averages_the_aligned_weights_and_carries_no_patch():
    net, averaging = mlp(), WeightAveraging(avg_fn=get_ema_avg_fn(0.5))
    first, second = (descend(net, total, steps).state_dict() for steps in (1, 2))
    trainer(aligning(TARGET), averaging).fit(Plain(net), SOURCE)
    torch.testing.assert_close(
        dict(net.state_dict()), {k: (first[k] + second[k]) / 2 for k in first}
    )
    assert "training_step" not in vars(averaging._average_model.module)


def test_swa_equals_swa_on_the_hand_written_step():
    def averaged(step, *callbacks):
        swa = StochasticWeightAveraging(0.1, swa_epoch_start=2, annealing_epochs=1, device=None)
        module = Plain(mlp(norm=True), step)
        trainer(*callbacks, swa, max_steps=-1, max_epochs=3).fit(module, SOURCE)
        return module

    expected = averaged(lambda module, batch: normed_by_hand(module.net, XS, YS, XT))
    assert_same(averaged(classify, aligning(TARGET)), expected)


class Tunable(Plain):
    lr = 0.1


def test_lr_find_includes_the_term_and_leaves_no_trace():
    module, callback = Tunable(mlp()), aligning(TARGET)
    fit = trainer(callback)
    search = {"num_training": 4, "min_lr": 1e-9, "max_lr": 1e-8}
    found = Tuner(fit).lr_find(module, SOURCE, **search)
    plain = Tuner(trainer()).lr_find(Tunable(mlp()), SOURCE, **search)
    ratio = found.results["loss"][-1] / plain.results["loss"][-1]  # which cancels the smoothing
    assert ratio == pytest.approx((total(mlp()) / own(mlp())).item(), rel=1e-4)
    assert callback.state_dict()["steps"] == 0
    fit.fit(module, SOURCE)
    assert_same(module.net, descend(mlp(), total))


def test_fast_dev_run_and_barebones():
    for options in ({"fast_dev_run": True}, {"barebones": True, "max_steps": 1}):
        net = mlp()
        pl.Trainer(callbacks=aligning(TARGET), accelerator="cpu", **options).fit(Plain(net), SOURCE)
        assert_same(net, descend(mlp(), total, 1))


def test_a_second_fit_starts_afresh_on_a_new_trainer_and_carries_on_with_the_old():
    callback = aligning(TARGET, warmup=1)
    for _ in range(2):
        module, fit = Plain(mlp()), trainer(callback)
        fit.fit(module, SOURCE)
        assert_same(module.net, descend(descend(mlp(), own, 1), total, 1))
    fit.fit_loop.epoch_loop.max_steps = 3
    fit.fit(module, SOURCE)
    assert_same(module.net, descend(descend(mlp(), own, 1), total, 2))


class Data(pl.LightningDataModule):
    def setup(self, stage):
        self.unlabelled = TensorDataset(XT)

    def train_dataloader(self):
        return SOURCE

    def target_dataloader(self):
        return torch.utils.data.DataLoader(self.unlabelled, 10)


class Configured(Plain):
    def __init__(self):
        super().__init__(mlp())


def test_a_datamodule_method_from_lightning_cli_yaml(tmp_path, monkeypatch):
    (tmp_path / "config.yaml").write_text("""
trainer:
  accelerator: cpu
  max_steps: 2
  logger: false
  enable_checkpointing: false
  callbacks:
    - class_path: diffot_lightning.DiffusionOT
      init_args: {target: target_dataloader, loss: jumbot/digits, labels: 1}
""")
    monkeypatch.setattr("sys.argv", ["train.py", "fit", "--config", "config.yaml"])
    cli = LightningCLI(Configured, Data, save_config_callback=None, seed_everything_default=False)
    loss = AlignmentLoss.from_preset("jumbot/digits")
    expected = descend(mlp(), lambda n: own(n) + loss(n.body(XS), YS, n.body(XT), n(XT)))
    assert_same(cli.model.net, expected)


class Legacy(pytorch_lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = mlp()

    def training_step(self, batch, batch_idx):
        return classify(self, batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def test_the_pytorch_lightning_package():
    module, options = Legacy(), {"logger": False, "enable_checkpointing": False}
    fit = pytorch_lightning.Trainer(callbacks=aligning(TARGET), max_steps=2, **options)
    fit.fit(module, SOURCE)
    assert_same(module.net, descend(mlp(), total))


def test_a_step_that_returns_none_is_skipped():
    skips = iter([True, False, False, False, False])

    class Skipping(Plain):
        def on_train_batch_start(self, *_):
            self.skip = next(skips)

    module = Skipping(mlp(), lambda module, batch: None if module.skip else classify(module, batch))
    with warnings.catch_warnings(action="ignore"):
        trainer(aligning(TARGET), max_steps=3).fit(module, SOURCE)
    assert_same(module.net, descend(mlp(), total))


def test_target_forward_replaces_a_replay_with_side_effects():
    calls = []

    def step(module, batch):
        calls.append(len(batch[0]))
        module.seen += 1
        return classify(module, batch)

    def module():
        made = Plain(mlp(), step)
        made.register_buffer("seen", torch.tensor(0))
        return made

    callback = aligning(TARGET, target_forward=lambda module, batch: module.net(batch[0]))
    trainer(callback).fit(trained := module(), SOURCE)
    assert calls == [12, 12]
    assert_same(trained.net, descend(mlp(), total))


class Manual(Plain):
    def __init__(self):
        super().__init__(mlp())
        self.automatic_optimization, self.alignment = False, exact_loss()

    def training_step(self, batch, batch_idx):
        source, target = self.net.body(batch[0]), self.net.body(XT)
        loss = F.cross_entropy(self.net.head(source), batch[1])
        loss = loss + self.alignment(source, batch[1], target, self.net.head(target))
        self.optimizers().zero_grad()
        self.manual_backward(loss)
        self.optimizers().step()


def test_manual_optimisation_uses_the_loss_and_refuses_the_callback():
    trainer().fit(module := Manual(), SOURCE)
    assert_same(module.net, descend(mlp(), total))
    with pytest.raises(ValueError, match="AlignmentLoss"):
        trainer(aligning(TARGET)).fit(Manual(), SOURCE)


@pytest.mark.parametrize(("loss", "most"), [(None, 0), ("diffusion-uot/digits", 2)])
def test_a_whole_step_waits_for_the_device_no_more_than_its_solver_must(loss, most):
    def waits_in_the_last_step(*callbacks):
        counts, watching = [], ExitStack()

        def start(fit, *_):
            counts.append(watching.enter_context(as_on_a_device()) if fit.global_step == 5 else [])

        watch = LambdaCallback(
            on_train_batch_start=start, on_train_batch_end=lambda *_: watching.close()
        )
        source, module = loader(XS.float(), YS), Plain(mlp(norm=True).float())
        trainer(*callbacks, watch, max_steps=6).fit(module, source)
        return sum(name != "tensor" for name in counts[-1])  # the logs make some on the host

    added = (
        waits_in_the_last_step(DiffusionOT(domains(m=120)[2].float(), loss=loss))
        - waits_in_the_last_step()
    )
    assert (added > 0) == (most > 0)
    assert added <= most
