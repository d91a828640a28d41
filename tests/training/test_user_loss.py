"""The alignment follows the user's loss in kind and in scale, and takes in every source row."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader
from torchvision.ops import sigmoid_focal_loss

from diffot_lightning import (
    AbsoluteError,
    AlignmentLoss,
    BinaryCrossEntropy,
    CrossEntropy,
    DiffusionOT,
    SquaredError,
)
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
    pairs,
    term,
    trainer,
    whole,
)

XS, YS, XT = domains()
SOURCE, TARGET = loader(XS, YS), loader(XT)
HOT, TAGS, VALUES = F.one_hot(YS).double(), (XS[:, :3] > 0).double(), XS[:, :3] + 3
BCE, CE = F.binary_cross_entropy_with_logits, F.cross_entropy
THREES = torch.full((3,), 3.0, dtype=torch.float64)


def class_by_class(logits, labels):
    return sum(BCE(logits[:, k], (labels == k).to(logits)) for k in range(3))


#: The user's loss, its labels, its task, and how many times that task's mean loss it is.
SCALES = {
    "scaled": (lambda z, y: 0.01 * CE(z, y), YS, CrossEntropy, 0.01),
    "summed": (lambda z, y: CE(z, y, reduction="sum"), YS, CrossEntropy, 12),
    "regularised": (lambda z, y: 2 * CE(z, y) + 5 * z.detach().norm(), YS, CrossEntropy, 2),
    "weights that cancel": (lambda z, y: CE(z, y, THREES), YS, CrossEntropy, 1),
    "weights, summed": (lambda z, y: CE(z, y, THREES, reduction="sum"), YS, CrossEntropy, 36),
    "unreduced": (lambda z, y: CE(z, y, reduction="none").sum() / 4, YS, CrossEntropy, 3),
    "by hand": (lambda z, y: -(y * z.log_softmax(1)).sum(1).mean() * 7, HOT, CrossEntropy, 7),
    "KL": (lambda z, y: F.kl_div(z.log_softmax(1), y, reduction="sum"), HOT, CrossEntropy, 12),
    "one-hot": (BCE, HOT, CrossEntropy, 1 / 3),
    "a class at a time": (class_by_class, YS, CrossEntropy, 1),
    "tags, summed": (lambda z, y: BCE(z, y, reduction="sum"), TAGS, BinaryCrossEntropy, 36),
    "tags, weighted": (lambda z, y: BCE(z, y, THREES), TAGS, BinaryCrossEntropy, 3),
    "tags by hand": (lambda z, y: F.softplus((1 - 2 * y) * z).mean(), TAGS, BinaryCrossEntropy, 1),
    "squares, summed": (lambda z, y: F.mse_loss(z, y, reduction="sum"), VALUES, SquaredError, 36),
    "squares by hand": (lambda z, y: (z - y).square().sum(1).mean(), VALUES, SquaredError, 3),
    "distances by hand": (lambda z, y: (z - y).abs().mean(), VALUES, AbsoluteError, 1),
}


class Spy(AlignmentLoss):
    """Adds the head's bias to the loss, so that its gradient shows the factor that it got."""

    def __init__(self, bias):
        super().__init__()
        self.added, self.given = [bias], {}

    def align(self, *rows, **options):
        self.given.update(options)
        found = super().align(*rows, **options)
        object.__setattr__(found, "loss", self.added[0].sum())
        return found


def factor(step, source, net=None):
    """The task that the callback found, and what it multiplied the default loss by."""
    plain, net = net or mlp(), mlp() if net is None else descend(net, None, 0)
    spy = Spy(net.head.bias)
    trainer(max_steps=1).fit(Plain(plain, step), source)
    trainer(DiffusionOT(TARGET, loss=spy), max_steps=1).fit(Plain(net, step), source)
    return spy.given["task"], (plain.head.bias - net.head.bias).mean().item() / 0.1


@pytest.mark.parametrize("name", SCALES)
def test_kind_and_scale(name):
    loss, labels, kind, scale = SCALES[name]
    task, found = factor(lambda module, b: loss(module.net(b[0]), b[1]), loader(XS, labels))
    assert type(task) is kind
    assert found == pytest.approx(scale, rel=1e-5)


def test_a_focal_losss_scale_does_not_depend_on_how_well_the_model_fits():
    def step(module, batch):
        return sigmoid_focal_loss(module.net(batch[0]), batch[1], reduction="mean")

    source = loader(XS + 9 * F.one_hot(YS, 5), HOT)
    trained = descend(mlp(), lambda net: 9 * BCE(net(source.dataset.tensors[0]), HOT), 300)
    assert factor(step, source, trained) == (CrossEntropy(), pytest.approx(factor(step, source)[1]))


def test_tags_that_seldom_come_together_are_not_taken_for_classes():
    tags = HOT.clone()
    tags[-1] = 1
    source = loader(XS, tags, batch_size=4)
    assert factor(lambda m, b: BCE(m.net(b[0]), b[1]), source)[0] == BinaryCrossEntropy()


def test_a_preset_keeps_its_absolute_weights():
    def total(net):
        return by_hand(net, XS, YS, XT) - 0.9 * CE(net(XS), YS)

    check(mlp(), lambda module, batch: 0.1 * classify(module, batch), SOURCE, TARGET, total)


@pytest.mark.parametrize(
    "loss",
    [
        lambda z, y: CE(z, (y + 1) % 3, reduction="none").mul(0).sum() + z.square().mean(),
        lambda z, y: z.log_softmax(1)[range(12), y].mean(),
    ],
    ids=["labels play no part", "the loss pushes away from them"],
)
def test_labels_that_the_gradient_does_not_bear_out_get_no_label_term(loss):
    def total(net):
        return loss(net(XS), YS) + term(net.body(XS), None, net.body(XT))

    step = lambda module, batch: loss(module.net(batch[0]), batch[1])  # noqa: E731
    with pytest.warns(UserWarning, match="no label term"):
        check(mlp(), step, SOURCE, TARGET, total)
    with pytest.raises(RuntimeError, match="labels="):
        trainer(aligning(TARGET, labels=1)).fit(Plain(mlp(), step), SOURCE)


@pytest.mark.parametrize("kind", ["mixed", "renumbered", "text"])
def test_labels_that_the_step_makes_for_a_hand_written_loss(kind):
    make = {
        "mixed": lambda y: (
            0.6 * F.one_hot(y, 3).double() + 0.4 * F.one_hot((y + 1) % 3, 3).double()
        ),
        "renumbered": lambda y: (y + 1) % 3,
        "text": lambda names: torch.tensor(["abc".index(name) for name in names]),
    }[kind]

    def loss(logits, y):
        surprise = -logits.log_softmax(1)
        return ((y * surprise).sum(1) if y.ndim > 1 else surprise.gather(1, y[:, None])).mean()

    given = ["abc"[k] for k in YS] if kind == "text" else YS
    made = make(given)

    def total(net):
        classes, misfit = made.argmax(1) if made.ndim > 1 else made, pairs(loss, made, net(XT))
        return loss(net(XS), made) + term(net.body(XS), classes, net.body(XT), misfit)

    check(mlp(), lambda m, b: loss(m.net(b[0]), make(b[1])), whole((XS, given)), TARGET, total)


def test_logits_that_need_the_labels_get_no_label_term():
    def own(net, x, y):
        return CE(8 * (net(x) - 0.3 * F.one_hot(y, 3)), y)

    def total(net):
        return own(net, XS, YS) + term(net.body(XS), None, net.body(XT))

    check(mlp(), lambda module, batch: own(module.net, *batch), SOURCE, TARGET, total)


def test_a_head_that_predicts_a_logarithm_is_not_read_as_the_prediction():
    module = Plain(mlp(), lambda m, b: (m.net(b[0]).exp() - b[1]).square().mean())
    with pytest.warns(UserWarning, match="no label term"):
        trainer(aligning(TARGET)).fit(module, loader(XS, VALUES))


@pytest.mark.parametrize("skipped", [0, 1])
@pytest.mark.parametrize(
    "zero",
    [lambda m, b: m.net(b[0]).sum() * 0, lambda m, b: m.net.head.bias.sum() * 0],
    ids=["after the network", "without it"],
)
def test_a_step_may_skip_its_batch_with_a_loss_of_zero(zero, skipped):
    def step(module, batch):
        return zero(module, batch) if module.global_step == skipped else classify(module, batch)

    trainer(aligning(TARGET), max_steps=3).fit(module := Plain(mlp(), step), SOURCE)
    assert_same(module.net, descend(mlp(), lambda net: by_hand(net, XS, YS, XT)))


@pytest.mark.parametrize("rows", [YS != 1, torch.tensor([9, 0, 4, 2, 7]), slice(5)])
def test_only_the_rows_that_the_loss_is_given_take_part(rows):
    def step(module, batch):
        return CE(module.net(batch[0])[rows], batch[1][rows])

    check(mlp(), step, SOURCE, TARGET, lambda net: by_hand(net, XS[rows], YS[rows], XT))


def test_a_mask_that_first_keeps_every_row_may_later_drop_some():
    def step(module, batch):
        known = batch[1] >= 0
        return CE(module.net(batch[0])[known], batch[1][known])

    known = torch.arange(12) % 3 != torch.arange(12) // 4
    source = loader(XS.repeat(2, 1), torch.cat([YS, YS.where(known, -1)]), batch_size=12)
    expected = descend(mlp(), lambda net: by_hand(net, XS, YS, XT), 1)
    expected = descend(expected, lambda net: by_hand(net, XS[known], YS[known], XT), 1)
    trainer(aligning(TARGET)).fit(module := Plain(mlp(), step), source)
    assert_same(module.net, expected)


@pytest.mark.parametrize("joined", [False, True])
def test_every_row_of_several_source_loaders_takes_part(joined):
    def own(net, parts):
        parts = [map(torch.cat, zip(*parts, strict=True))] if joined else parts
        return sum(CE(net(x), y) for x, y in parts)

    def total(net):
        alignment = class_term(net.body(XS), YS, net.body(XT), net(XT))
        return own(net, [(XS[:5], YS[:5]), (XS[5:], YS[5:])]) + alignment

    sources = {"a": loader(XS[:5], YS[:5]), "b": loader(XS[5:], YS[5:])}
    step = lambda module, batch: own(module.net, batch.values())  # noqa: E731
    check(mlp(), step, sources, loader(XT, batch_size=5), total)


def test_weights_that_are_views_of_one_flat_parameter():
    """As FSDP hands them to its layers."""

    class Flat(nn.Module):
        def __init__(self, net):
            super().__init__()
            self.flat = nn.Parameter(nn.utils.parameters_to_vector(net.parameters()).detach())
            self.net, self.layers = net, [net.body[0], net.head]
            for layer in self.layers:
                del layer.weight, layer.bias

        def forward(self, x):
            parts = iter(self.flat.split([40, 8, 24, 3]))
            for layer in self.layers:
                layer.weight, layer.bias = next(parts).view(layer.out_features, -1), next(parts)
            return self.net(x)

    net, expected = Flat(mlp()), descend(mlp(), lambda net: by_hand(net, XS, YS, XT))
    callback = aligning(TARGET, target_forward=lambda module, batch: module.net(batch[0]))
    trainer(callback).fit(Plain(net), SOURCE)
    torch.testing.assert_close(net.flat, nn.utils.parameters_to_vector(expected.parameters()))


def test_labels_in_a_column_of_the_inputs():
    def step(module, table):
        return CE(module.net(table[:, :5]), table[:, 5].long())

    source, target = whole(torch.cat([XS, YS[:, None]], 1)), DataLoader(F.pad(XT, (0, 1)), 10)
    check(mlp(), step, source, target, lambda net: by_hand(net, XS, YS, XT))
