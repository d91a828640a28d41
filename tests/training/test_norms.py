"""Batch norm goes by the statistics that it was told to, in one call of the network or in two."""

from copy import deepcopy

import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import LambdaCallback
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

from diffot_lightning import DiffusionOT
from diffot_lightning.training.replay.statistics import normalised_by_first, options_of
from tests.training.kit import (
    Plain,
    aligning,
    assert_same,
    by_hand,
    by_source_statistics,
    check,
    class_term,
    classify,
    descend,
    domains,
    joined_by_hand,
    loader,
    mlp,
    normed_by_hand,
    trainer,
)

XS, YS, XT = domains()
SOURCE, TARGET = loader(XS, YS), loader(XT)


@pytest.mark.parametrize(
    ("forward", "total"),
    [("auto", normed_by_hand), ("joint", joined_by_hand), ("separate", by_hand)],
)
def test_each_mode_equals_its_loop_in_weights_and_running_statistics(forward, total):
    net = mlp(norm=True)
    check(net, classify, SOURCE, TARGET, lambda net: total(net, XS, YS, XT), forward=forward)


@pytest.mark.parametrize("norm", [False, True])
@pytest.mark.parametrize("forward", ["auto", "joint", "separate"])
def test_after_the_first_step_the_network_is_called_once(forward, norm):
    calls = []

    class Counted(nn.Tanh):
        def forward(self, x):
            calls.append(len(x))
            return super().forward(x)

    net = mlp(norm=norm)
    net.body[2] = Counted()
    clearing = LambdaCallback(on_train_batch_start=lambda *_: calls.clear())
    trainer(aligning(TARGET, forward=forward), clearing).fit(Plain(net), SOURCE)
    assert calls == [22]


@pytest.mark.parametrize("affine", [False, True])
def test_the_fused_norm_has_the_plain_formulas_gradient(affine):
    values = torch.randn(7, 3, 4, dtype=torch.float64, requires_grad=True)
    weight, bias = torch.randn(2, 3, dtype=torch.float64, requires_grad=True)
    running = torch.zeros(3, dtype=torch.float64), torch.ones(3, dtype=torch.float64)

    def fused(values, *weights):
        call = options_of((values, *running, *weights), {"training": True})
        return normalised_by_first(4, call)

    arguments = (values, weight, bias) if affine else (values,)
    own = F.batch_norm(values[:4], None, None, *arguments[1:], training=True)
    torch.testing.assert_close(fused(*arguments)[:4], own)
    assert torch.autograd.gradcheck(fused, arguments, check_undefined_grad=False)


def test_a_step_with_a_gradient_penalty():
    def own(net):
        x = XS.clone().requires_grad_()
        loss = F.cross_entropy(net(x), YS)
        return loss + torch.autograd.grad(loss, x, create_graph=True)[0].square().sum()

    def step(module, batch):
        loss = classify(module, (x := batch[0].requires_grad_(), batch[1]))
        return loss + torch.autograd.grad(loss, x, create_graph=True)[0].square().sum()

    def total(net):
        twin = deepcopy(net)  # so that the statistics move once
        for ours, theirs in zip(twin.modules(), net.modules(), strict=True):
            ours._parameters = theirs._parameters
        return own(twin) + normed_by_hand(net, XS, YS, XT) - F.cross_entropy(twin(XS), YS)

    check(mlp(norm=True), step, SOURCE, TARGET, total)


def test_checkpoints_inside_the_network_get_joint_statistics():
    class Checkpointed(nn.Sequential):
        def forward(self, x):
            return checkpoint(super().forward, x, use_reentrant=False)

    net = mlp(norm=True)
    expected = descend(net, lambda n: by_hand(n, XS, YS, XT), 1)  # the first step is not joined
    expected = descend(expected, lambda n: joined_by_hand(n, XS, YS, XT), 1)
    net.body = Checkpointed(*net.body)
    trainer(aligning(TARGET)).fit(Plain(net), SOURCE)
    torch.testing.assert_close([*net.parameters()], [*expected.parameters()])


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
    trainer(aligning(TARGET, forward="joint")).fit(module, SOURCE)
    assert_same(module, expected)


def test_a_side_input_and_a_reshape_after_the_norms_are_fine():
    def features(net, body, side):
        return body.view(len(side), -1) * side[:, :1]

    def step(module, batch):
        found = features(module.net, module.net.body(batch[0]), batch[0])
        return F.cross_entropy(module.net.head(found), batch[1])

    def total(net):
        source, target = by_source_statistics(net.body, XS, XT)
        source, target = features(net, source, XS), features(net, target, XT)
        own = F.cross_entropy(net.head(source), YS)
        return own + class_term(source, YS, target, net.head(target))

    check(mlp(norm=True), step, SOURCE, TARGET, total)


def one_norm_by_hand(before, norm, after, head, xs, xt, own=lambda features: 0):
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
        return one_norm_by_hand(net[0], net[1], net[2:5], net[5], xs, xt)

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
        return one_norm_by_hand(linear, norm, tanh, head, XS, XT, lambda f: f.square().mean())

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
