"""Segmenters and taggers as people write them, whose steps move or mask the positions."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

from tests.training.kit import (
    aligning,
    domains,
    loader,
    mlp,
    trainer,
)
from tests.training.libraries.trial import pixels
from tests.training.ordinary import Still, aligned, assert_classes, assert_rows, layers, likelihood

pytestmark = pytest.mark.filterwarnings("ignore:The plan's mass")

GENERATOR = torch.Generator().manual_seed(0)
IMAGES, TARGET_IMAGES = torch.randn(2, 2, 3, 8, 8, generator=GENERATOR, dtype=torch.float64)
MASKS = torch.randint(3, (2, 8, 8), generator=GENERATOR)
VALID = torch.rand(2, 8, 8, generator=GENERATOR) < 0.3


def segmenter(outputs=3):
    """Each pixel's features are its own, so that a flip or a border does not change them."""
    torch.manual_seed(0)
    return layers(nn.Conv2d(3, 6, 1), nn.Conv2d(6, outputs, 1))


RENUMBERED = torch.tensor([2, 0, 1])
INSIDE = F.pad(torch.ones(2, 4, 4, dtype=torch.bool), (2, 2, 2, 2))
#: The loss of a network, an image, a mask and its valid pixels. And the labels that it amounts to.
DENSE = {
    "renumbered": (
        lambda net, x, y, _: F.cross_entropy(pixels(net(x)), RENUMBERED[y].flatten()),
        RENUMBERED[MASKS],
    ),
    "flipped": (
        lambda net, x, y, _: F.cross_entropy(pixels(net(x.flip(3))), y.flip(2).flatten()),
        MASKS,
    ),
    "flipped, by hand": (lambda net, x, y, _: likelihood(net(x.flip(3)), y.flip(2)), MASKS),
    "padded and cropped": (
        lambda net, x, y, _: F.cross_entropy(net(F.pad(x, (0, 8, 0, 8)))[..., :8, :8], y),
        MASKS,
    ),
    "without a border": (
        lambda net, x, y, _: F.cross_entropy(net(x)[..., 2:-2, 2:-2], y[..., 2:-2, 2:-2]),
        MASKS.where(INSIDE, -1),
    ),
    "weighted by a mask": (
        lambda net, x, y, valid: (F.cross_entropy(net(x), y, reduction="none") * valid).mean(),
        MASKS.where(VALID, -1),
    ),
    "selected by a mask": (
        lambda net, x, y, valid: F.cross_entropy(net(x).movedim(1, -1)[valid], y[valid]),
        MASKS.where(VALID, -1),
    ),
}


@pytest.mark.parametrize("name", DENSE)
def test_every_pixel_is_aligned_with_its_own_label(name):
    net, (loss, labels) = segmenter(), DENSE[name]
    source = loader(IMAGES, MASKS, VALID)
    found = aligned(net, lambda m, batch: loss(m.net, *batch), source, loader(TARGET_IMAGES))
    kept = labels.flatten() >= 0
    expected = [pixels(net.body(IMAGES))[kept], labels.flatten()[kept]]
    assert_rows([found.source, found.labels.argmax(1)], expected)


def dice(logits, mask):
    shares = logits.sigmoid()
    return 1 - (2 * (shares * mask).sum() + 1) / (shares.sum() + mask.sum() + 1)


def test_a_mask_of_bytes_that_the_step_divides_by_255():
    net, mask = segmenter(1), VALID[:, None]
    source = loader(IMAGES, 255 * mask.byte())
    found = aligned(net, lambda m, b: dice(m.net(b[0]), b[1] / 255), source, loader(TARGET_IMAGES))
    assert_rows([found.source, found.labels], [pixels(net.body(IMAGES)), pixels(mask)])


def test_cropped_logits_that_are_right_beyond_rounding():
    def step(module, batch):
        return F.cross_entropy(module.net(F.pad(batch[0], (0, 4, 0, 4)))[..., :8, :8], batch[1])

    net, images = layers(nn.Conv2d(3, 3, 1), nn.Conv2d(3, 3, 1)), F.one_hot(MASKS).movedim(-1, 1)
    for layer in net:
        layer.weight.data = 10 * torch.eye(3).double()[..., None, None]
    images = images + 0.01 * IMAGES
    images[0, :, 0, 0] = 0.5  # one pixel in doubt, as a loss of exactly 0 skips the batch
    found = aligned(net, step, loader(images, MASKS), loader(TARGET_IMAGES))
    assert_rows([found.source, found.labels.argmax(1)], [pixels(net.body(images)), MASKS.flatten()])


def test_a_sequence_with_as_many_steps_as_there_are_classes():
    net, (source, _, target) = mlp(), domains((3, 5))
    tags = source[..., :3].argmax(2)
    step = lambda m, batch: F.cross_entropy(m.net(batch[0]).mT, batch[1])  # noqa: E731
    found = aligned(net, step, loader(source, tags), loader(target))
    source, target = source.flatten(0, 1), target.flatten(0, 1)
    assert_classes(found, net.body(source), tags.flatten(), net.body(target), net(target))


def test_an_empty_first_batch_does_not_set_the_scale_of_a_dice_loss():
    def scale(first):
        masks = torch.cat([first, *[VALID] * 4])[:, None].double()
        callback = aligning(loader(TARGET_IMAGES), loss=None)
        module = Still(segmenter(1), lambda m, batch: dice(m.net(batch[0]), batch[1]))
        trainer(callback).fit(module, loader(IMAGES.repeat(5, 1, 1, 1), masks, batch_size=2))
        return callback.state_dict()["scale"]

    with pytest.warns(UserWarning, match="never engaged"):
        assert scale(torch.zeros_like(VALID)) == pytest.approx(scale(VALID), rel=0.3)


@pytest.mark.parametrize(
    "predict", [lambda net, x: 80 * net(x).sigmoid(), lambda net, x: x[:, :1] - net(x)]
)
def test_a_dense_regression_predicts_what_its_loss_is_given(predict):
    def step(module, batch):
        return F.mse_loss(predict(module.net, batch[0]), batch[1])

    net, depths = segmenter(1), 10 + 20 * MASKS[:, None].double()
    found = aligned(net, step, loader(IMAGES, depths), loader(TARGET_IMAGES))
    expected = net.body(TARGET_IMAGES), predict(net, TARGET_IMAGES)
    assert_rows([found.target, found.predictions], map(pixels, expected))


def test_a_linear_head_on_patches_that_are_folded_into_a_map():
    def step(module, batch):
        logits = module.net.head(module.net.body(batch[0]).flatten(2).mT).mT.unflatten(2, (2, 2))
        return F.cross_entropy(F.interpolate(logits, size=8), batch[1])

    net, patches = layers(nn.Conv2d(3, 6, 4, 4), nn.Linear(6, 3)), MASKS[:, :2, :2]
    masks = patches.repeat_interleave(4, 1).repeat_interleave(4, 2)
    found = aligned(net, step, loader(IMAGES, masks), loader(TARGET_IMAGES))
    source, target = pixels(net.body(IMAGES)), pixels(net.body(TARGET_IMAGES))
    assert_classes(found, source, patches.flatten(), target, net.head(target))


class Scan(torch.Tensor):
    """Carries a record for each image, as MONAI's tensors do, so its images cannot be sampled."""

    def __getitem__(self, index):
        if isinstance(index, tuple) and isinstance(index[0], torch.Tensor):
            raise ValueError("These images' records do not go together.")
        return super().__getitem__(index)


def test_images_of_a_subclass_of_tensor():
    def scans(*tensors):
        return DataLoader([tensors], None, collate_fn=lambda b: [t.as_subclass(Scan) for t in b])

    net = segmenter()
    step = lambda m, batch: F.cross_entropy(m.net(batch[0]), batch[1])  # noqa: E731
    found = aligned(net, step, scans(IMAGES, MASKS), scans(TARGET_IMAGES))
    source, target = pixels(net.body(IMAGES)), pixels(net.body(TARGET_IMAGES))
    assert_classes(found, source, MASKS.flatten(), target, pixels(net(TARGET_IMAGES)))


def texts(first):
    """Eight texts of 2 to 6 tokens, each of which occurs once, and their tags."""
    words = torch.arange(first, first + 29).split([2, 3, 4, 5, 6, 2, 3, 4])
    return [(text, text % 3) for text in words]


def padded(rows):
    tokens, tags = zip(*rows, strict=True)
    ids, lengths = pad_sequence(tokens, True), torch.tensor([len(text) for text in tokens])
    return {"ids": ids, "lengths": lengths, "mask": ids > 0, "tags": pad_sequence(tags, True, -100)}


def at(real):
    return lambda logits, batch: F.cross_entropy(logits[real(batch)], batch["tags"][real(batch)])


TAGGERS = {
    "a mask": at(lambda batch: batch["mask"]),
    "lengths": at(lambda batch: torch.arange(6) < batch["lengths"][:, None]),
    "the ids": at(lambda batch: batch["ids"] != 0),
    "ignore_index": lambda logits, batch: F.cross_entropy(logits.mT, batch["tags"]),
    "time first": lambda logits, batch: F.cross_entropy(
        logits.transpose(0, 1).flatten(0, 1), batch["tags"].T.flatten()
    ),
}


@pytest.mark.parametrize("name", TAGGERS)
def test_padding_that_only_the_loss_knows_of_stays_out(name):
    def step(module, batch):
        return TAGGERS[name](module.net(batch["ids"]), batch)

    net = layers(nn.Embedding(60, 8), nn.Linear(8, 3))
    found = aligned(net, step, DataLoader(texts(1), 8, collate_fn=padded), texts(30))
    source, target = torch.arange(1, 59).chunk(2)
    assert_classes(found, net.body(source), source % 3, net.body(target), net(target))
