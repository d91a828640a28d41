"""Training code composed at random, and the four promises that must hold for all of it."""

import random
from collections import deque, namedtuple
from dataclasses import dataclass
from types import SimpleNamespace

import lightning.pytorch as pl
import numpy as np
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.data import DataLoader, default_collate
from torchmetrics import SumMetric

from diffot_lightning import DiffusionOT
from tests.training.kit import assert_same, domains, exact_loss, mlp, trainer

XS, YS, XT = domains(n=24, m=16)
XS = XS + 2 * F.one_hot(YS, 5)
NAMES = ["ant", "bee", "cat"]
Row = namedtuple("Row", "group x y")

#: How a row is packed from (x, y, a second label), and how a batch is unpacked to the same.
STRUCTURES = {
    "tuple": (lambda x, y, g: (x, y, g), lambda b: b),
    "labels first": (lambda x, y, g: (y, g, x), lambda b: (b[2], b[0], b[1])),
    "named tuple": (lambda x, y, g: Row(g, x, y), lambda b: (b.x, b.y, b.group)),
    "dict": (lambda x, y, g: {"g": g, "y": y, "x": x}, lambda b: (b["x"], b["y"], b["g"])),
    "nested": (lambda x, y, g: ({"x": x}, {"y": y, "g": g}), lambda b: (b[0]["x"], *b[1].values())),
    "NumPy": (lambda x, y, g: (x, y, g), lambda b: (torch.tensor(b[0].numpy()), *b[1:])),
}
#: Changes to the inputs, some of which go by the labels. Each may run in any of three places.
TRANSFORMS = {
    "none": lambda x, y, g: x,
    "noise": lambda x, y, g: x + 0.01 * torch.randn_like(x) + 0.01 * np.random.rand(),  # noqa: NPY002
    "by class": lambda x, y, g: x + 0.2 * (y == 1)[:, None],
    "by second label": lambda x, y, g: x * (1 + 0.1 * g[:, None]),
    "mixed within classes": lambda x, y, g: (x + x[(y[:, None] == y).long().argmax(1)]) / 2,
}
WEIGHTS = torch.tensor([1.0, 2.0, 0.5], dtype=torch.float64)
LOSSES = {
    "cross-entropy": F.cross_entropy,
    "summed": lambda z, y: F.cross_entropy(z, y, reduction="sum") / 8,
    "class weights": lambda z, y: F.cross_entropy(z, y, WEIGHTS),
    "by hand": lambda z, y: -z.log_softmax(1)[range(len(y)), y].mean(),
    "focal": lambda z, y: (
        (1 - (-(e := F.cross_entropy(z, y, reduction="none"))).exp()) * e
    ).mean(),
    "one-hot": lambda z, y: F.binary_cross_entropy_with_logits(z, F.one_hot(y, 3).to(z)),
}
EFFECTS = {
    "buffer": lambda m, x: m.centre.lerp_(x.mean(), 0.5),
    "new buffer": lambda m, x: setattr(m, "centre", m.centre + x.std()),
    "teacher": lambda m, x: m.teacher.data.lerp_(m.net.head.weight.data, 0.5),
    "deep queue": lambda m, x: m.store.by_name["sums"].append(float(x.sum())),
    "array": lambda m, x: np.add.at(m.store.counts, 0, len(x)),
    "metric": lambda m, x: m.store.metrics[0].update(len(x)),
    "generator": lambda m, x: m.store.by_name["sums"].append(m.store.generator.random()),
    "global draws": lambda m, x: (random.random(), torch.rand(len(x))),
}


@dataclass(frozen=True)
class Code:
    structure: str
    transform: str
    place: str
    loss: str
    effects: frozenset
    norm: bool
    text_labels: bool
    own_loader: bool


CODES = st.builds(
    Code,
    st.sampled_from(list(STRUCTURES)),
    st.sampled_from(list(TRANSFORMS)),
    st.sampled_from(["collate", "hook", "step"]),
    st.sampled_from(list(LOSSES)),
    st.frozensets(st.sampled_from(list(EFFECTS)), max_size=3),
    *[st.booleans()] * 3,
)


class Composed(pl.LightningModule):
    def __init__(self, code, scale, rate):
        super().__init__()
        self.code, self.scale, self.rate = code, scale, rate
        self.net, self.second = mlp(norm=code.norm), nn.Linear(8, 2).double()
        self.register_buffer("centre", torch.zeros((), dtype=torch.float64))
        self.teacher = nn.Parameter(torch.zeros(3, 8, dtype=torch.float64), requires_grad=False)
        self.store = SimpleNamespace(
            by_name={"sums": deque()},
            counts=np.zeros(1),
            metrics=[SumMetric()],
            generator=np.random.default_rng(0),
        )

    def on_after_batch_transfer(self, batch, dataloader_idx):
        return transformed(self.code, batch) if self.code.place == "hook" else batch

    def training_step(self, batch):
        batch = transformed(self.code, batch) if self.code.place == "step" else batch
        x, y, group = STRUCTURES[self.code.structure][1](batch)
        for effect in sorted(self.code.effects):
            EFFECTS[effect](self, x)
        features = self.net.body(x)
        loss = LOSSES[self.code.loss](self.net.head(features), y)
        return self.scale * (loss + 0.1 * F.cross_entropy(self.second(features), group))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.rate / self.scale)

    def rest(self):
        store = self.store
        return [*store.by_name["sums"]], store.counts[0], float(store.metrics[0].sum_value)


def transformed(code, batch):
    pack, unpack = STRUCTURES[code.structure]
    x, y, group = unpack(batch)
    return pack(TRANSFORMS[code.transform](x, y, group), y, group)


def fit(code, labels=None, inputs=XT, scale=1.0, rate=0.3, **arguments):
    """Train, with the callback unless ``labels`` is None. With "none", the target is bare."""
    pack, unpack = STRUCTURES[code.structure]

    def collate(rows):
        batch = default_collate(rows)
        if code.text_labels:
            x, names, group = unpack(batch)
            batch = pack(x, torch.tensor([NAMES.index(name) for name in names]), group)
        return transformed(code, batch) if code.place == "collate" else batch

    def rows(x, y):
        named = [NAMES[k] for k in y] if code.text_labels else y
        return list(map(pack, x, named, y % 2))

    options = {"collate_fn": collate} if code.text_labels or code.place == "collate" else {}
    callbacks = []
    if labels is not None:
        target = list(inputs) if isinstance(labels, str) else rows(inputs, labels)
        if code.own_loader and not isinstance(labels, str):
            target = DataLoader(target, 8, **options)
        callbacks.append(DiffusionOT(target, **arguments))
    pl.seed_everything(0, verbose=False)
    module = Composed(code, scale, rate)
    trainer(*callbacks, max_steps=4).fit(module, DataLoader(rows(XS, YS), 8, True, **options))
    return module, *callbacks


@settings(max_examples=25)
@given(CODES)
def test_the_targets_features_are_those_of_its_own_inputs(code):
    code = Code(**vars(code) | {"transform": "none", "norm": False})
    module, callback = fit(code, "none", rate=0)
    distances = torch.cdist(callback.alignment.domains.target, module.net.body(XT))
    assert distances.amin(1).max() < 1e-6
    assert len(distances.argmin(1).unique()) == 8


@settings(max_examples=30)
@given(CODES)
def test_target_labels_never_matter(code):
    labels = torch.arange(16) % 3
    runs = [fit(code, y, loss=exact_loss())[0] for y in (labels, labels.roll(1) // 2, "none")]
    assert_same(runs[1], runs[0], atol=0)
    assert_same(runs[2], runs[0], atol=0)
    other = fit(code, labels, XT.flip(1), loss=exact_loss())[0]
    assert not torch.equal(other.net.head.weight, runs[0].net.head.weight)


@settings(max_examples=30)
@given(CODES, st.sampled_from(["auto", "separate"]))
def test_at_weight_zero_nothing_differs_from_a_run_without_the_callback(code, forward):
    def outcome(*labels, **arguments):
        module = fit(code, *labels, **arguments)[0]
        return module, (module.rest(), random.random(), np.random.rand(), torch.rand(()))  # noqa: NPY002

    (plain, expected), (watched, found) = outcome(), outcome("none", weight=0, forward=forward)
    assert_same(watched, plain, atol=0)
    assert found == expected


@settings(max_examples=25)
@given(CODES, st.sampled_from([1e-3, 1e3]))
def test_the_scale_of_the_loss_changes_nothing(code, scale):
    def weights(**arguments):
        return torch.cat([p.flatten() for p in fit(code, "none", **arguments)[0].parameters()])

    # A large weight, as the default is faint this early.
    plain, scaled = (weights(scale=factor, weight=100) for factor in (1, scale))
    effect = torch.dist(weights(weight=1e-9), plain)
    assert torch.dist(scaled, plain) < 1e-4 * effect
