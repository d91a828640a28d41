"""Maps and sequences: pooled as the head reads them, or aligned position by position."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

from diffot_lightning import AlignmentLoss, CrossEntropy, DiffusionOT
from diffot_lightning.training.replay.moments import Moments
from diffot_lightning.training.replay.positions import SAMPLE, Sampler
from diffot_lightning.training.replay.trace import Trace
from tests.training.dense import (
    by_keywords,
    rows,
    segmenter,
    tagged,
    tagger_by_hand,
    texts,
    transformer,
)
from tests.training.kit import (
    Plain,
    aligning,
    assert_same,
    check,
    class_term,
    descend,
    domains,
    loader,
    pairs,
    term,
    trainer,
    whole,
)

XS, YS, XT = domains((2, 4, 4), n=3, m=2)
MASKS = (XS[:, 0] > 0).long() + (XS[:, 1] > 0.5)
BCE = F.binary_cross_entropy_with_logits


def dice(logits, masks):
    p, y = logits.softmax(1), F.one_hot(masks, 3).movedim(-1, 1)
    return 1 - (2 * (p * y).sum((0, 2, 3)) / (p + y).sum((0, 2, 3))).mean()


SEGMENTATION = {
    "cross-entropy": F.cross_entropy,
    "flattened": lambda z, y: F.cross_entropy(rows(z), y.flatten()),
    "Dice": dice,
    "both": lambda z, y: dice(z, y) + F.cross_entropy(z, y),
    "focal": lambda z, y: F.cross_entropy(z, y, reduction="none").square().mean(),
}


@pytest.mark.parametrize("name", SEGMENTATION)
def test_a_segmenter_equals_the_hand_written_loop(name):
    loss, xt = SEGMENTATION[name], domains((2, 3, 5), m=2)[2]  # of another size

    def total(net):
        alignment = class_term(rows(net[:2](XS)), MASKS.flatten(), rows(net[:2](xt)), rows(net(xt)))
        return loss(net(XS), MASKS) + alignment

    check(segmenter(), lambda m, b: loss(m.net(b[0]), b[1]), loader(XS, MASKS), loader(xt), total)


@pytest.mark.parametrize("xt", [XT, XT[..., :3]], ids=["one call", "two"])
def test_a_segmenters_batch_norm_takes_each_domain_by_itself(xt):
    net = segmenter()
    net[1] = nn.BatchNorm2d(4).double()

    def total(net):
        source, target = net[:2](XS), net[:2](xt)
        alignment = class_term(rows(source), MASKS.flatten(), rows(target), rows(net[2](target)))
        return F.cross_entropy(net[2](source), MASKS) + alignment

    expected = descend(net, total)
    module = Plain(net, lambda m, b: F.cross_entropy(m.net(b[0]), b[1]))
    trainer(aligning(loader(xt))).fit(module, loader(XS, MASKS))
    assert_same(net, expected)


@pytest.mark.parametrize("xt", [XT, XT[..., :3]], ids=["one call", "two"])
def test_the_default_draws_a_segmenters_first_statistics_together(xt):
    net, alignment, steps = segmenter(), cross_entropy_alone(), iter([0, 1, 1])
    net[1] = nn.BatchNorm2d(4).double()

    def total(net):
        given = net[0](XS), net[0](xt)
        source, target = (net[1](maps) for maps in given)
        features = rows(source), MASKS.flatten(), rows(target), rows(net[2](target))
        own = F.cross_entropy(logits := net[2](source), MASKS)
        a, b = ((rows(maps).var(0, correction=0) + 1e-5).sqrt() for maps in given)
        means = rows(given[0]).mean(0) - rows(given[1]).mean(0)
        gap = ((means**2 + (a - b) ** 2) / (a**2 + b**2)).mean()
        paired = alignment(*features, source_logits=rows(logits))
        return own + paired + next(steps) * own.item() * gap  # the first step is being watched

    expected = descend(net, total, steps=3)
    module = Plain(net, lambda m, b: F.cross_entropy(m.net(b[0]), b[1]))
    trainer(DiffusionOT(loader(xt)), max_steps=3).fit(module, loader(XS, MASKS))
    torch.testing.assert_close(list(net.parameters()), list(expected.parameters()))


def test_a_batch_norm_that_only_comes_after_deeper_layers_is_left_alone():
    def fitted(loss):
        net = segmenter()
        net[1] = nn.Sequential(nn.Tanh(), nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4)).double()
        module = Plain(net, lambda m, b: F.cross_entropy(m.net(b[0]), b[1]))
        trainer(DiffusionOT(loader(XT), loss=loss), max_steps=3).fit(module, loader(XS, MASKS))
        return torch.nn.utils.parameters_to_vector(net.parameters())

    assert torch.equal(fitted(None), fitted(cross_entropy_alone()))


def test_a_large_maps_statistics_come_from_a_grid_of_its_positions():
    torch.manual_seed(0)
    norm, source, target = nn.BatchNorm3d(1), Trace(), Trace()
    moments, volume = Moments(norm), torch.randn(1, 1, 40, 50, 60, requires_grad=True)
    for trace, given in (source, volume), (target, 3 * torch.randn(1, 1, 30, 30, 30) + 2):
        with moments.noting(trace):
            norm(given)
    (gap := moments.gap(source, target)).backward()
    assert gap.item() == pytest.approx((2**2 + (3 - 1) ** 2) / (1 + 3**2), rel=0.1)
    assert 1000 < volume.grad.count_nonzero() < 5000


def cross_entropy_alone():
    loss = AlignmentLoss(feature_weight=0)
    loss.recipe = replace(loss.recipe, round_trip=0)
    return loss


def test_by_position_the_default_has_one_term_and_a_loss_that_is_given_keeps_its_own():
    def fitted(loss):
        net = segmenter()
        module = Plain(net, lambda m, b: F.cross_entropy(m.net(b[0]), b[1]))
        trainer(DiffusionOT(loader(XT), loss=loss)).fit(module, loader(XS, MASKS))
        return torch.nn.utils.parameters_to_vector(net.parameters())

    default = fitted(None)
    assert torch.equal(default, fitted(cross_entropy_alone()))
    assert not torch.equal(default, fitted(AlignmentLoss()))
    assert not torch.equal(default, fitted(AlignmentLoss(feature_weight=0, label_weight=0)))


def test_volumes_with_ignored_voxels():
    xs, _, xt = domains((2, 2, 3, 2), n=2, m=1)
    masks = (xs[:, 0] > 0).long().where(xs[:, 1] < 0.5, 255)
    kept = masks.flatten() != 255

    def own(net, x, y):
        return F.cross_entropy(net(x), y, ignore_index=255)

    def total(net):
        source, target = rows(net[:2](xs))[kept], rows(net[:2](xt))
        return own(net, xs, masks) + class_term(
            source, masks.flatten()[kept], target, rows(net(xt))
        )

    net = segmenter(convolution=nn.Conv3d)
    check(net, lambda m, b: own(m.net, *b), loader(xs, masks), loader(xt), total)


@pytest.mark.parametrize(
    ("loss", "labels", "classes"),
    [(BCE, (XS[:, :1] > 0).double(), True), (F.l1_loss, XS[:, :1].relu(), False)],
    ids=["binary masks", "depth, where it is known"],
)
def test_one_output_a_pixel(loss, labels, classes):
    def own(net, x, y):
        return loss(net(x), y) if classes else loss(net(x)[y > 0], y[y > 0])

    def total(net):
        kept = slice(None) if classes else labels.flatten() > 0
        y, source = rows(labels)[kept], rows(net[:2](XS))[kept]
        misfit = pairs(loss, y, rows(net(XT)))
        return own(net, XS, labels) + term(
            source, y[:, 0] if classes else None, rows(net[:2](XT)), misfit
        )

    check(segmenter(1), lambda m, b: own(m.net, *b), loader(XS, labels), loader(XT), total)


def test_upsampled_logits_and_an_auxiliary_head():
    net = nn.ModuleList([segmenter(stride=2), nn.Conv2d(2, 3, 1).double()])

    def own(net, x, y):
        logits = F.interpolate(net[0](x), scale_factor=2, mode="bilinear")
        return F.cross_entropy(logits, y) + 0.4 * F.cross_entropy(net[1](x), y)

    def total(net):
        source, target, labels = net[0][:2](XS), net[0][:2](XT), MASKS[:, 1::2, 1::2].flatten()
        return own(net, XS, MASKS) + class_term(
            rows(source), labels, rows(target), rows(net[0](XT))
        )

    check(net, lambda m, b: own(m.net, *b), loader(XS, MASKS), loader(XT), total)


def test_a_sample_is_bounded_keeps_the_shares_and_holds_a_thin_class():
    labels = (torch.arange(256) < 64).long().expand(2, 256, 256).clone()
    labels[0, 100, :40] = 2
    maps = F.one_hot(labels).float()
    for given in (labels[..., None], None):
        sample = Sampler(CrossEntropy())(maps, maps, given, None, torch.Generator().manual_seed(0))
        counts = sample.features.sum(0)
        assert counts.sum() == SAMPLE
        assert counts[2] >= 3
        assert counts[1] / SAMPLE == pytest.approx(0.25, abs=0.06)


@pytest.mark.parametrize("padding", [0, 2, 9])
def test_a_token_classifier_equals_the_hand_written_loop_however_it_is_padded(padding):
    source, target = tagged(texts(4, 7, padding)), texts(3, 5, 2 * padding, seed=1)
    target["labels"] = torch.full_like(target["input_ids"], -100)  # which must not hide its tokens
    net = transformer(transformers.BertForTokenClassification)
    total = lambda net: tagger_by_hand(net, [texts(4, 7)], [texts(3, 5, seed=1)])  # noqa: E731
    check(net, by_keywords, whole(source), whole(target), total)


@pytest.mark.parametrize("shifted", [False, True])
def test_a_language_model_is_told_to_train_on_the_targets_text(shifted):
    batch, net = texts(4, 7), transformer(transformers.LlamaForCausalLM)

    def step(module, batch):
        if not shifted:
            return module.net(**batch).loss
        logits = module.net(batch["input_ids"][:, :-1]).logits
        return F.cross_entropy(logits.mT, batch["input_ids"][:, 1:])

    source = whole(batch | {"labels": batch["input_ids"].clone()})
    with pytest.raises(RuntimeError, match="Train it on the target's text"):
        trainer(DiffusionOT(whole(batch))).fit(Plain(net, step), source)


def aligned(net, step, source, target, **arguments):
    """Both domains' features, at the starting weights."""
    module, callback = Plain(net, step), aligning(whole(target), **arguments)
    module.configure_optimizers = lambda: torch.optim.SGD(net.parameters(), 0)
    trainer(callback).fit(module, whole(source))
    return callback.alignment.domains.source, callback.alignment.domains.target


@pytest.mark.parametrize("left", [False, True])
def test_a_decoders_features_are_those_of_the_token_that_it_predicts_from(left):
    net, target = transformer(transformers.LlamaForSequenceClassification), texts(5, 6, 3, left)
    source = texts(6, 9, left=left) | {"labels": torch.arange(6) % 3}
    features = aligned(net, by_keywords, source, target)[1]
    torch.testing.assert_close(net.score(features), net(**target).logits)


def test_named_features_are_averaged_over_the_real_tokens():
    net, target = transformer(transformers.LlamaForTokenClassification), texts(5, 8)
    features = aligned(net, by_keywords, tagged(texts(8, 8)), target, features="net.model")[1]
    mask = target["attention_mask"][..., None]
    torch.testing.assert_close(features, (net.model(**target)[0] * mask).sum(1) / mask.sum(1))


class Stages(nn.Module):
    """Returns its input and each stage's map, as many encoders do, with the channels last."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Conv2d(2, 4, 1), nn.Conv2d(4, 4, 1)

    def forward(self, x):
        y = self.first(x)
        return [m.permute(0, 2, 3, 1) for m in (x, y, self.second(y.tanh()))]


@pytest.mark.parametrize("member", [1, 2])
def test_named_features_are_the_member_and_the_axis_that_the_head_reads(member):
    net = nn.Sequential(Stages(), nn.Linear(4, 3)).double()

    def step(module, batch):
        return F.cross_entropy(
            module.net[1](module.net[0](batch[0])[member].mean((1, 2))), batch[1]
        )

    features = aligned(net, step, (XS, YS), XT, features="net.0")[1]
    torch.testing.assert_close(features, net[0](XT)[member].mean((1, 2)))


def test_a_recurrent_layers_last_state_with_time_first():
    net = nn.Sequential(nn.GRU(4, 5, num_layers=2), nn.Linear(5, 3)).double()

    def state(x):
        return net[0](x.flatten(1, 2).transpose(0, 1))[1][-1]

    step = lambda module, batch: F.cross_entropy(net[1](state(batch[0])), batch[1])  # noqa: E731
    torch.testing.assert_close(aligned(net, step, (XS, YS), XT, features="net.0")[1], state(XT))
