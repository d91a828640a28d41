"""Whatever the user's code does in a replay is undone."""

import itertools
import threading
from collections import Counter
from dataclasses import dataclass

import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch import Callback
from torch import nn

from diffot_lightning.training.replay.isolation import isolated
from tests.training.kit import (
    Plain,
    aligning,
    assert_same,
    by_hand,
    check,
    classify,
    descend,
    domains,
    loader,
    mlp,
    trainer,
)

XS, YS, XT = domains()
SOURCE, TARGET = loader(XS, YS), loader(XT)


@dataclass(slots=True)
class Slotted:
    count: int = 0


class Holder(nn.Module):
    calls = 0

    def __init__(self):
        super().__init__()
        self.layer = nn.utils.parametrizations.spectral_norm(nn.Linear(3, 3))
        nn.init.normal_(self.layer.parametrizations.weight.original)
        self.norm = nn.InstanceNorm1d(2, track_running_stats=True)
        self.register_buffer("bank", torch.zeros(4, 3))
        self.loose, self.slotted, self.seen = [torch.ones(2)], Slotted(), Counter(a=1)
        self.generator = torch.Generator().manual_seed(0)

    def picture(self):
        tensors = [*self.state_dict().values(), *self.loose, self.generator.get_state()]
        flags = (
            [p.requires_grad for p in self.parameters()],
            self.layer.training,
            sorted(vars(self)),
        )
        return [t.tolist() for t in tensors], flags, self.slotted.count, {**self.seen}, self.calls


WRITES = {
    "slice": lambda m: m.bank[1:3].copy_(torch.ones(2, 3)),
    "index": lambda m: m.bank.__setitem__(torch.tensor([0, 2]), 5.0),
    "out": lambda m: torch.add(m.bank, 1, out=m.bank),
    "foreach": lambda m: torch._foreach_add_([m.bank, m.loose[0]], 1),
    "init": lambda m: nn.init.normal_(m.layer.bias),
    "data": lambda m: setattr(m.layer.bias, "data", torch.ones(3)),
    "through NumPy": lambda m: m.bank.numpy().fill(3),
    "resize": lambda m: m.bank.resize_(2, 9).fill_(1),
    "freeze": lambda m: m.layer.requires_grad_(False),
    "evaluate": lambda m: m.eval(),
    "power iteration": lambda m: m.layer(torch.ones(3)),
    "running statistics": lambda m: m.norm(torch.rand(1, 2, 5)),
    "new attribute": lambda m: setattr(m, "cache", 1),
    "deleted attribute": lambda m: delattr(m, "seen") or setattr(m, "seen", {}),
    "slot": lambda m: setattr(m.slotted, "count", 1),
    "counter": lambda m: m.seen.update("ab"),
    "class attribute": lambda m: setattr(type(m), "calls", m.calls + 1),
    "generator": lambda m: torch.rand(1, generator=m.generator),
}


@pytest.mark.parametrize("write", WRITES)
def test_a_write_is_seen_inside_and_gone_after(write):
    module = Holder()
    before = module.picture()
    with isolated([module]) as effects:
        WRITES[write](module)
        inside = module.picture()
    assert inside != before
    assert module.picture() == before
    assert effects.changed


def test_reading_changes_nothing():
    module = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2), nn.ReLU(inplace=True)).eval()
    module.numbers = itertools.count()
    with isolated([module]) as effects, torch.no_grad():
        module(torch.ones(3, 2))
    assert not effects.changed


@pytest.mark.parametrize("numbers", [itertools.count, lambda: (k for k in range(9))])
def test_an_iterator_is_not_used_up(numbers):
    module = nn.Module()
    module.numbers = numbers()
    with isolated([module]):
        assert [next(module.numbers), next(module.numbers)] == [0, 1]
    assert next(module.numbers) == 0


def test_an_object_that_threads_share_is_left_alone():
    class Writer:
        def __init__(self):
            self.lock, self.pending = threading.Lock(), []

    module = nn.Module()
    module.writer = Writer()
    with isolated([module]):
        module.writer.pending.append(1)
    assert module.writer.pending == [1]


def test_a_buffer_that_the_sources_backward_needs_may_be_changed_in_place():
    def step(module, batch):
        module.net.gain.mul_(0.9)
        return F.cross_entropy(module.net(batch[0]) * module.net.gain, batch[1])

    nets = []
    for callbacks in ([], [aligning(TARGET, weight=0)], [aligning(TARGET)]):
        nets.append(mlp())
        nets[-1].register_buffer("gain", torch.ones(3, dtype=torch.float64))
        trainer(*callbacks).fit(Plain(nets[-1], step), SOURCE)
    assert_same(nets[1], nets[0], atol=0)
    assert nets[2].gain.tolist() == pytest.approx([0.81] * 3)


def test_a_network_that_counts_its_rows_is_not_given_the_targets_too():
    class Counting(nn.Sequential):
        rows = 0

        def forward(self, x):
            self.rows += len(x)
            return super().forward(x)

    net = mlp()
    net.body = Counting(*net.body)
    check(net, classify, SOURCE, TARGET, lambda net: by_hand(net, XS, YS, XT))
    assert net.body.rows == 24


def test_a_network_that_mixes_its_rows_is_called_for_each_domain():
    class Centring(nn.Module):
        def forward(self, x):
            return x - x.mean(0) if self.training else x

    net = mlp()
    net.body.append(Centring())
    check(net, classify, SOURCE, TARGET, lambda net: by_hand(net, XS, YS, XT))


class Stashing(Plain):
    def on_after_batch_transfer(self, batch, dataloader_idx):
        self.inputs = 2 * batch[0]
        return batch

    def training_step(self, batch):
        return F.cross_entropy(self.net(self.inputs), batch[1])


class Doubling(Callback):
    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        batch[0].mul_(2)


def test_what_hooks_do_to_the_source_they_do_to_the_target():
    expected = descend(mlp(), lambda net: by_hand(net, 2 * XS, YS, 2 * XT))
    for module, callbacks in ((Stashing(mlp()), []), (Plain(mlp()), [Doubling()])):
        trainer(aligning(TARGET), *callbacks).fit(module, SOURCE)
        assert_same(module.net, expected)


class Elsewhere(Plain):
    def on_train_batch_start(self, batch, batch_idx):
        self.inputs = batch[0]

    def training_step(self, batch):
        return F.cross_entropy(self.net(self.inputs), batch[1])


def test_a_step_that_takes_its_inputs_from_elsewhere_is_refused():
    with pytest.raises(RuntimeError, match="target_forward="):
        trainer(aligning(TARGET)).fit(Elsewhere(mlp()), SOURCE)
