"""Bad input, bad batches and failed fits."""

import gc
import pickle
import weakref
from copy import deepcopy

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.strategies import SingleDeviceStrategy
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

from diffot_lightning import AlignmentLoss, DiffusionOT
from diffot_lightning.training.monitors.health import AlignmentWarning
from tests.training.kit import (
    Plain,
    aligning,
    assert_same,
    by_hand,
    check,
    classify,
    domains,
    loader,
    mlp,
    trainer,
    whole,
)

XS, YS, XT = domains()
SOURCE, TARGET = loader(XS, YS), loader(XT)


class Nothing(IterableDataset):
    def __iter__(self):
        return iter(())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"target": TensorDataset(XT[:0])}, "target is empty"),
        ({"target": DataLoader(Nothing())}, "target is empty"),
        ({"target": iter(TARGET)}, "iterator"),
        ({"target": "unlabelled_dataloader"}, "no method"),
        ({"loss": "jumbot/digit"}, "Choose from jumbot/digits"),
        ({"features": "net.bdy"}, r"likely ones are \['net.body'"),
        ({"head": nn.Linear(1, 1)}, "not a part"),
        ({"labels": "y"}, "not in the batch"),
        ({"weight": -1}, "weight must"),
        ({"warmup": 0.5}, "warmup must"),
        ({"forward": "both"}, "'auto', 'joint', 'separate'"),
    ],
)
@pytest.mark.parametrize("warmup", [0, 100])
def test_bad_arguments_are_named_by_the_first_step(arguments, message, warmup):
    arguments = {"target": TARGET, "warmup": warmup} | arguments
    with pytest.raises((ValueError, TypeError), match=message):
        trainer(DiffusionOT(**arguments), max_steps=1).fit(Plain(mlp()), SOURCE)


def test_features_of_different_widths_are_named():
    net = nn.Sequential(nn.Flatten(), nn.AdaptiveAvgPool1d(5), mlp())
    with pytest.raises(ValueError, match="width 5 and target features 10"):
        trainer(aligning(loader(XT.repeat(1, 2)), features="net.0")).fit(Plain(net), SOURCE)


def test_features_that_nothing_trains_are_refused():
    net = mlp()
    net.body.requires_grad_(False)
    with pytest.raises(RuntimeError, match=r"Nothing trainable.*features="):
        trainer(aligning(TARGET, labels=False)).fit(Plain(net), SOURCE)


class Iterating(Plain):
    def training_step(self, dataloader_iter):
        return classify(self, next(dataloader_iter)[0])


@pytest.mark.parametrize("name", ["FSDPStrategy", "DeepSpeedStrategy"])
def test_set_ups_known_to_be_wrong_are_refused(name):
    with pytest.raises(RuntimeError, match="more than one"):
        trainer(aligning(TARGET), aligning(TARGET)).fit(Plain(mlp()), SOURCE)
    with pytest.raises(ValueError, match="dataloader_iter"):
        trainer(aligning(TARGET)).fit(Iterating(mlp()), SOURCE)
    stand_in = type(name, (SingleDeviceStrategy,), {})()  # the real ones need a GPU
    with pytest.raises(ValueError, match="target_forward="):
        trainer(aligning(TARGET), strategy=stand_in).fit(Plain(mlp()), SOURCE)


def test_a_two_stage_preset_says_that_it_runs_in_one():
    with pytest.warns(UserWarning, match="2 stages"):
        DiffusionOT(TARGET, loss="diffusion-pot/visda")


@pytest.mark.parametrize("loss", [None, "diffusion-uot/digits", "deepjdot/digits", "m-pot/digits"])
@pytest.mark.parametrize(
    ("xs", "ys", "xt"),
    [(XS[:1], YS[:1], XT[:1]), (XS, 0 * YS, XT), (0 * XS, YS, 0 * XT)],
    ids=["a batch of one", "a single class", "identical features"],
)
def test_degenerate_batches_train(xs, ys, xt, loss):
    net, callback = mlp(), DiffusionOT(loader(xt), loss=loss, warmup=0)
    trainer(callback).fit(Plain(net), loader(xs, ys))
    assert callback.plan.mass > 0
    assert all(parameter.isfinite().all() for parameter in net.parameters())


@pytest.mark.parametrize("forward", ["auto", "separate"])
@pytest.mark.parametrize("poison", [torch.nan, 1e308])
def test_a_non_finite_target_batch_is_skipped_counted_and_harmless(poison, forward):
    net, target = mlp(norm=True), XT.clone()
    net.body[0].weight.data.abs_().add_(1)  # so that the large value overflows inside the network
    target[0] = poison
    callback = aligning(loader(target, batch_size=5), forward=forward)
    fit = trainer(callback, max_steps=4)
    with pytest.warns(AlignmentWarning, match="not finite"):
        fit.fit(Plain(net), SOURCE)
    assert all(tensor.isfinite().all() for tensor in net.state_dict().values())
    assert fit.callback_metrics["diffot/nonfinite_steps"] == 2


def failing(module, batch):
    loss = classify(module, batch)
    if module.global_step:
        raise KeyError("the user's bug")
    return loss


def test_a_fit_that_raises_leaves_nothing_patched():
    module, callback = Plain(mlp(norm=True), failing), aligning(TARGET)
    fit = trainer(callback)
    with pytest.raises(KeyError):
        fit.fit(module, SOURCE)
    for owner in (fit.strategy, fit.precision_plugin, *module.modules()):
        assert not {"forward", "training_step", "convert_input", "log"} & set(vars(owner))
    assert all(part.training for part in module.modules())
    assert not torch.overrides.has_torch_function((XS,))
    assert pickle.loads(pickle.dumps(callback)).state_dict() == callback.state_dict()


def test_the_module_can_be_saved_between_steps():
    saved = []
    saving = LambdaCallback(on_train_batch_end=lambda _, m, *__: saved.append(pickle.dumps(m)))
    trainer(aligning(TARGET), saving).fit(module := Plain(mlp(norm=True)), SOURCE)
    torch.testing.assert_close(pickle.loads(saved[-1]).state_dict(), module.state_dict())


def test_memory_is_flat_over_thousands_of_steps():
    counts, activations = [], weakref.WeakSet()

    def step(module, batch):
        batch[0].token = token = nn.Identity()  # lives as long as the batch does
        activations.add(token)
        return classify(module, batch)

    def count(fit, *_):
        if fit.global_step in (200, 2000):
            gc.collect()
            tensors = sum(type(item) is torch.Tensor for item in gc.get_objects())
            counts.append((tensors, len(gc.get_objects()), len(activations)))

    loss = AlignmentLoss.from_preset("jumbot/digits")
    source = DataLoader([(XS, YS)] * 2000, batch_size=None, collate_fn=lambda b: (b[0] + 0, b[1]))
    callbacks = DiffusionOT(whole(XT), loss=loss), LambdaCallback(on_train_batch_end=count)
    trainer(*callbacks, max_steps=2000).fit(Plain(mlp(norm=True), step), source)
    tensors, objects, batches = (late - early for early, late in zip(*counts, strict=True))
    assert tensors < 60
    assert objects < 500
    assert batches <= 0


@pytest.mark.parametrize("fused", [False, True])
def test_an_overflow_reaches_the_gradient_scaler(fused):
    net, scaler = mlp().float(), torch.amp.GradScaler("cpu", 256.0)
    net.body[0].weight.data.fill_(1)
    module, before = Plain(net), deepcopy(net)
    module.configure_optimizers = lambda: torch.optim.SGD(net.parameters(), 0.1, fused=fused)
    net.body[2] = nn.Softplus()
    overflowing = loader(torch.full((10, 5), 6e4))
    fit = trainer(DiffusionOT(overflowing), plugins=MixedPrecision("16-mixed", "cpu", scaler))
    with pytest.warns(AlignmentWarning, match="not finite"):
        fit.fit(module, loader(XS.float(), YS))
    assert scaler.get_scale() == 64
    assert_same(net, before, atol=0)


def test_nan_made_inside_the_network_reaches_no_weight_and_no_statistic():
    class Root(nn.Module):
        def forward(self, x):
            return (x + 9).sqrt()

    net = mlp(norm=True)
    net.body.insert(1, Root())
    fit, before = trainer(aligning(loader(XT * 100), forward="joint")), deepcopy(net)
    with pytest.warns(AlignmentWarning, match="not finite"):
        fit.fit(Plain(net), SOURCE)
    torch.testing.assert_close([*net.parameters()], [*before.parameters()])
    assert not net.body[2].running_mean.any()


def test_a_network_that_fills_in_missing_values_still_sees_them():
    class Imputing(nn.Module):
        def forward(self, x):
            return x.nan_to_num(7)

    net, target = mlp(), XT.where(XT > 0, torch.nan)
    net.body.insert(0, Imputing())
    check(net, classify, SOURCE, loader(target), lambda net: by_hand(net, XS, YS, target))
