"""The label term follows the user's own loss."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from diffot_lightning import SquaredError
from tests.training.kit import (
    Plain,
    aligning,
    check,
    class_term,
    domains,
    exact_loss,
    loader,
    mlp,
    pairs,
    term,
    trainer,
)

XS, YS, XT = domains()
SOFT = (F.one_hot(YS) + XS[:, :3].abs().clamp(max=0.8)).softmax(1)
BINARY, TAGS = (YS == 0).double(), (XS[:, :3] > 0).double()
BCE = F.binary_cross_entropy_with_logits

TASKS = {  # the loss of the head's output and the labels; the labels; their classes; the width
    "function": (F.cross_entropy, YS, YS, 3),
    "module": (nn.CrossEntropyLoss(), YS, YS, 3),
    "smoothing": (partial(F.cross_entropy, label_smoothing=0.2), YS, YS, 3),
    "soft": (F.cross_entropy, SOFT, YS, 3),
    "nll": (lambda z, y: F.nll_loss(F.log_softmax(z, 1), y), YS, YS, 3),
    "temperature": (lambda z, y: F.cross_entropy(z / 0.3, y), YS, YS, 3),
    "from one": (lambda z, y: F.cross_entropy(z, y - 1), YS + 1, YS, 3),
    "binary": (lambda z, y: BCE(z.squeeze(-1), y), BINARY, BINARY, 1),
    "binary, cast": (lambda z, y: BCE(z, y[:, None].type_as(z)), BINARY.long(), BINARY, 1),
    "sigmoid": (lambda z, y: F.binary_cross_entropy(z.sigmoid()[:, 0], y), BINARY, BINARY, 1),
    "multi-label": (nn.BCEWithLogitsLoss(), TAGS, None, 3),
    "regression": (lambda z, y: F.mse_loss(z.squeeze(1), y), XS[:, 0], None, 1),
    "operands swapped": (lambda z, y: F.mse_loss(y, z), XS[:, :2], None, 2),
    "absolute": (F.l1_loss, XS[:, :2], None, 2),
    "huber": (partial(F.huber_loss, delta=0.5), XS[:, :2], None, 2),
}


@pytest.mark.parametrize("task", TASKS)
def test_the_label_term_is_the_users_loss_on_every_pair(task):
    loss, labels, classes, width = TASKS[task]

    def total(net):
        source, target = net.body(XS), net.body(XT)
        misfit = pairs(loss, labels, net.head(target))
        return loss(net.head(source), labels) + term(source, classes, target, misfit)

    def step(module, batch):
        return loss(module.net(batch[0]), batch[1])

    check(mlp(width), step, loader(XS, labels), loader(XT), total)


@pytest.mark.parametrize("ignored", [-100, 7])
def test_ignored_rows_take_no_part(ignored):
    labels, kept = YS.where(XS[:, 0] < 0.5, ignored), XS[:, 0] < 0.5

    def step(module, batch):
        return F.cross_entropy(module.net(batch[0]), batch[1], ignore_index=ignored)

    def total(net):
        alignment = class_term(net.body(XS[kept]), YS[kept], net.body(XT), net(XT))
        return F.cross_entropy(net(XS[kept]), YS[kept]) + alignment

    check(mlp(), step, loader(XS, labels), loader(XT), total)


def test_mixup_as_two_losses_gives_mixed_labels():
    def mix(x):
        return 0.3 * x + 0.7 * x.roll(1, 0)

    def own(logits, y):
        return 0.3 * F.cross_entropy(logits, y) + 0.7 * F.cross_entropy(logits, y.roll(1, 0))

    def total(net):
        source, target, soft = net.body(mix(XS)), net.body(mix(XT)), mix(F.one_hot(YS).double())
        misfit = pairs(F.cross_entropy, soft, net.head(target))
        return own(net.head(source), YS) + term(source, soft.argmax(1), target, misfit)

    target = torch.utils.data.DataLoader([XT], batch_size=None)
    step = lambda module, batch: own(module.net(mix(batch[0])), batch[1])  # noqa: E731
    check(mlp(), step, loader(XS, YS), target, total)


def hand_written(module, batch):
    return -module.net(batch[0]).log_softmax(1).gather(1, batch[1][:, None]).mean()


@pytest.mark.parametrize("head", [None, "net.head"])
@pytest.mark.parametrize("labels", [None, 1, -1, lambda batch: batch[1]])
def test_a_hand_written_loss_works_with_or_without_hints(labels, head):
    def total(net):
        return F.cross_entropy(net(XS), YS) + class_term(net.body(XS), YS, net.body(XT), net(XT))

    check(mlp(), hand_written, loader(XS, YS), loader(XT), total, head=head, labels=labels)


def test_hand_written_regression():
    def step(module, batch):
        return (module.net(batch[0]) - batch[1]).square().mean()

    def total(net):
        misfit = pairs(F.mse_loss, XS[:, :1], net(XT))
        return F.mse_loss(net(XS), XS[:, :1]) + term(net.body(XS), None, net.body(XT), misfit)

    source = loader(XS, XS[:, :1])
    check(mlp(1), step, source, loader(XT), total)
    loss = exact_loss(label_loss=SquaredError())
    check(mlp(1), step, source, loader(XT), total, head="net.head", loss=loss)


def test_labels_can_be_switched_off():
    def total(net):
        return F.cross_entropy(net(XS), YS) + term(net.body(XS), None, net.body(XT))

    check(mlp(), hand_written, loader(XS, YS), loader(XT), total, head="net.head", labels=False)


def test_named_features_of_a_segmenter_are_pooled():
    torch.manual_seed(0)
    net = nn.Sequential(nn.Conv2d(2, 4, 3, padding=1), nn.Tanh(), nn.Conv2d(4, 3, 1)).double()
    xs, _, xt = domains((2, 4, 4))
    masks = (xs[:, 0] > 0).long()

    def step(module, batch):
        return F.cross_entropy(module.net(batch[0]), batch[1])

    def total(net):
        source, target = (net[:2](x).mean((2, 3)) for x in (xs, xt))
        return F.cross_entropy(net(xs), masks) + term(source, None, target)

    check(net, step, loader(xs, masks), loader(xt), total, features="net.1")


def contrastive(net, x):
    similarities = net(x) @ net(x.flip(1)).T
    return F.cross_entropy(similarities, torch.arange(len(x)))


def reconstruction(net, x):
    return F.mse_loss(net(x), x)


def distillation(net, x):
    return F.mse_loss(net(x), net(x.flip(1)).detach())


@pytest.mark.filterwarnings("ignore:.*runs more than once")
@pytest.mark.parametrize("own", [contrastive, reconstruction, distillation])
def test_self_supervision_has_no_label_term(own):
    def step(module, batch):
        return own(module.net, batch[0])

    def total(net):
        return own(net, XS) + term(net.body(XS), None, net.body(XT))

    with pytest.raises(RuntimeError, match="features="):
        trainer(aligning(loader(XT))).fit(Plain(mlp(5), step), loader(XS))
    callback = check(mlp(5), step, loader(XS), loader(XT), total, features="net.body")
    assert callback.alignment.label_term == 0
