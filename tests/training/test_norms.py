"""Batch norm sees both domains, or the source's statistics, and never a leak of target rows."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from diffot_lightning import DiffusionOT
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
    joined_by_hand,
    loader,
    mlp,
    trainer,
)

XS, YS, XT = domains()
SOURCE, TARGET = loader(XS, YS), loader(XT)


@pytest.mark.parametrize(
    ("forward", "total"),
    [("auto", joined_by_hand), ("joint", joined_by_hand), ("separate", by_hand)],
)
def test_each_mode_equals_its_loop_in_weights_and_running_statistics(forward, total):
    net = mlp(norm=True)
    check(net, classify, SOURCE, TARGET, lambda net: total(net, XS, YS, XT), forward=forward)


class Direct(Plain):
    """The layers hang directly on the LightningModule, as in most tutorials."""

    def __init__(self):
        super().__init__(None, lambda module, batch: F.cross_entropy(module(batch[0]), batch[1]))
        torch.manual_seed(0)
        self.one, self.two, self.head = nn.Linear(5, 6), nn.Linear(6, 6), nn.Linear(6, 3)
        self.first_norm, self.second_norm = nn.BatchNorm1d(6), nn.BatchNorm1d(6)

    def body(self, x):
        return self.second_norm(self.two(self.first_norm(self.one(x.view(len(x), -1))).tanh()))

    def forward(self, x):
        return self.head(self.body(x))


def test_the_batches_can_be_joined_at_the_lightning_module_itself():
    module = Direct().double()
    expected = descend(module, lambda net: joined_by_hand(net, XS, YS, XT))
    trainer(aligning(TARGET)).fit(module, SOURCE)
    assert_same(module, expected)


def test_a_side_input_and_a_reshape_after_the_norms_are_fine():
    def features(net, body, side):
        return body.view(len(side), -1) * side[:, :1]

    def step(module, batch):
        found = features(module.net, module.net.body(batch[0]), batch[0])
        return F.cross_entropy(module.net.head(found), batch[1])

    def total(net):
        source, target = net.body(torch.cat([XS, XT])).split([12, 10])
        source, target = features(net, source, XS), features(net, target, XT)
        own = F.cross_entropy(net.head(source), YS)
        return own + class_term(source, YS, target, net.head(target))

    check(mlp(norm=True), step, SOURCE, TARGET, total)


def by_source_statistics(before, norm, after, head, xs, xt, own=lambda features: 0):
    hidden = before(xs)
    axes = [0, *range(2, hidden.ndim)]
    variance, mean = torch.var_mean(hidden, axes, correction=0, keepdim=True)
    weight, bias = norm.weight.view(mean.shape), norm.bias.view(mean.shape)
    source = after(norm(hidden))
    target = after((before(xt) - mean) / (variance + norm.eps).sqrt() * weight + bias)
    alignment = class_term(source, YS, target, head(target))
    return F.cross_entropy(head(source), YS) + own(source) + alignment


def test_sequences_of_different_lengths_use_the_sources_statistics():
    torch.manual_seed(0)
    layers = nn.Conv1d(2, 4, 3), nn.BatchNorm1d(4), nn.Tanh(), nn.AdaptiveAvgPool1d(1), nn.Flatten()
    net = nn.Sequential(*layers, nn.Linear(4, 3)).double()
    xs, xt = domains((2, 9))[0], domains((2, 6))[2]

    def total(net):
        return by_source_statistics(net[0], net[1], net[2:5], net[5], xs, xt)

    check(net, classify, loader(xs, YS), loader(xt), total)


class Stashing(nn.Module):
    def __init__(self):
        super().__init__()
        self.parts = mlp(norm=True)
        self.last_norm = nn.BatchNorm1d(8, track_running_stats=False).double()

    def forward(self, x):
        self.features = self.parts.body(x)
        self.last_norm(self.features)
        return self.parts.head(self.features)


def test_features_kept_on_the_network_never_hold_target_rows():
    def step(module, batch):
        return classify(module, batch) + module.net.features.square().mean()

    def total(net):
        (linear, norm, tanh), head = net.parts.body, net.parts.head
        return by_source_statistics(linear, norm, tanh, head, XS, XT, lambda f: f.square().mean())

    check(Stashing(), step, SOURCE, TARGET, total)
    with pytest.raises(RuntimeError, match="forward='auto'"):
        trainer(aligning(TARGET, forward="joint")).fit(Plain(Stashing(), step), SOURCE)


class Adam(Plain):
    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.01)


@pytest.mark.parametrize("joinable", [True, False])
def test_batch_norm_ends_accurate_on_both_domains(joinable):
    torch.manual_seed(0)
    y = torch.arange(600) % 3
    xs, xt = (3 * F.one_hot(y, 5) + 0.5 * torch.randn(600, 5) for _ in range(2))
    xt = 1.5 * xt + torch.tensor([7.0, 0, 0, 4, -4])

    def accuracies(*callbacks):
        torch.manual_seed(0)
        net = nn.Sequential(nn.Linear(5, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, 3))
        source = DataLoader(TensorDataset(xs, y), 60, shuffle=True)
        trainer(*callbacks, max_steps=200).fit(Adam(net), source)
        return [(net.eval()(x).argmax(1) == y).float().mean() for x in (xs, xt)]

    replay = None if joinable else lambda module, batch: module.net(batch[0])
    assert accuracies()[1] < 0.8
    assert min(accuracies(DiffusionOT(TensorDataset(xt), target_forward=replay))) > 0.95
