"""Testing a guessed site against the gradient of the step's own loss.

The gradient is that of a run whose heads say nothing. It then depends on the loss and the labels
alone, and not on how well the model fits.
"""

from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from diffot_lightning._tensors import at_least_float32
from diffot_lightning.training.loss.label_losses import BinaryCrossEntropy, CrossEntropy, LabelLoss
from diffot_lightning.training.replay.site import Site
from diffot_lightning.training.replay.trace import Trace, pull

#: A guess stands if its gradient has this cosine with the true one. Labels that have nothing to do
#: with the loss give about 0, and the right ones about 1.
LEAST_AGREEMENT = 0.5
#: On one and the same grid, more is asked: a mask that is mostly background agrees with any other.
_EXACT_AGREEMENT = 0.99
#: The rows of each block in which the plain loss is taken from a matrix of all pairs.
_BLOCK = 256
#: How many images' labels are spelt out as distributions at once.
_IMAGES = 4


@dataclass(frozen=True)
class Trial:
    """One run of the step: its trace, its batch and its loss."""

    trace: Trace
    batch: Any
    total: Tensor
    #: Whether the loss reads a field beside the labels, which could be a mask.
    maskable: bool = False

    def compare(self, site: Site) -> tuple[float, float]:
        """How well the gradient agrees with that of the site's task, and its relative size."""
        if not site.scored(self.trace) or site.task is None:
            return 0.0, 0.0
        rows = site.read(self.trace, self.batch, self.total, 0)
        if rows.predictions is None or rows.labels is None:
            return 0.0, 0.0
        if site.head is not None:
            anchor = site.head.whole(self.trace)
        else:
            assert site.loss is not None
            anchor = site.loss.calls(self.trace)[0].operands[site.loss.predicted]
        plain = _plain_gradient(site.task, rows.labels, rows.predictions)
        gradients = pull(self.total, 1, anchor), pull(rows.predictions, plain, anchor)
        laid_out = (
            site.head.read(self.trace, self.batch, g) if site.head else g for g in gradients
        )
        found, plain = (_comparable(gradient, site.task) for gradient in laid_out)
        size = found.norm(dim=1).sum() / plain.norm(dim=1).sum()
        return _agreement(found, plain, site.task), float(size.nan_to_num(0, 0))

    def masks_rows(self, site: Site) -> bool:
        """Whether the loss does not pull at all on some rows that have a label."""
        if (
            not self.maskable
            or site.head is None
            or site.sampler
            or site.selects
            or not site.scored(self.trace)
        ):
            return False
        gradient = pull(self.total, 1, site.head.whole(self.trace))
        idle = ~site.head.read(self.trace, self.batch, gradient).flatten(1).any(1)
        labels: Any = site.read(self.trace, self.batch, self.total, 0).labels
        # A regression that says 0 is not pulled by a label of 0.
        classifies = isinstance(site.task, CrossEntropy | BinaryCrossEntropy)
        counted = labels.reshape(len(labels), -1)
        return bool((idle & ((counted >= 0) if classifies else (counted != 0)).any(1)).any())

    def by_position(self, site: Site) -> Site | None:
        """A site whose rows are positions, with labels that the gradient bears out, or None.

        A step may crop, flip, pad or renumber on the way to its loss. Classes can then still be
        read off the gradient, at the price of a short backward pass at every step.
        """
        assert site.head is not None
        if not site.scored(self.trace):
            return None
        labels = site.label_map(self.trace, self.batch, self.total)
        gradient = pull(self.total, 1, site.head.whole(self.trace))
        gradient = site.head.read(self.trace, self.batch, gradient)
        resized = labels is not None and labels.shape[:-1] != gradient.shape[:-1]
        least = LEAST_AGREEMENT if resized else _EXACT_AGREEMENT
        placed = labels is not None and not (resized and _is_cropped(gradient))
        if not isinstance(site.task, CrossEntropy | BinaryCrossEntropy):
            return site if placed and self.compare(site)[0] > min(least, LEAST_AGREEMENT) else None

        found = _comparable(gradient[:_IMAGES], site.task)
        implied = found
        if isinstance(site.task, CrossEntropy):
            implied = -F.one_hot(found.argmin(1), found.shape[1]) * found.any(1, keepdim=True)
            implied = _comparable(implied, site.task)
        if placed and labels is not None:
            expected = _pull_of(site, labels[:_IMAGES], gradient.shape[1:])
            counted, pulled = expected.any(1), found.any(1)
            masked = not resized and self.maskable and (counted & ~pulled).any()
            # Such as a mask of 0 and 255 that the step divides, and whose 255 is no ignored label.
            recoded = (pulled & ~counted).any() and not (resized and (expected < 0).any())
            agrees = _agreement(found if resized else implied, expected, site.task) > least
            if agrees and not (masked or recoded):
                return site
        if _agreement(found, implied, site.task) > (1 + LEAST_AGREEMENT) / 2:
            return replace(site, from_gradient=True, predictions=site.head)
        return None


def _pull_of(site: Site, labels: Tensor, shape: torch.Size) -> Tensor:
    """Which way labels by position pull a head that says nothing, averaged onto its grid."""
    assert site.sampler is not None
    *grid, width = shape
    flat = site.sampler.encoded(labels.flatten(0, -2), width)
    kept = site.sampler.kept(flat)
    if flat.ndim == 1:
        flat = F.one_hot(flat * kept, width)
    pulls = (0.5 - flat.float()).where(kept[:, None], 0).unflatten(0, labels.shape[:-1])
    if pulls.shape[1:-1] != tuple(grid):
        pulls = F.interpolate(pulls.movedim(-1, 1), grid, mode="area").movedim(1, -1)
    return _comparable(pulls, site.task)


def _is_cropped(gradient: Tensor) -> bool:
    """Whether some edge of a (rows, *positions, k) gradient is zero throughout."""
    edges = (gradient.select(a, end) for a in range(1, gradient.ndim - 1) for end in (0, -1))
    return not all(edge.any() for edge in edges)


def _plain_gradient(task: LabelLoss, labels: Tensor, predictions: Tensor) -> Tensor:
    """The gradient of the task's mean loss on (n, k) predictions."""
    predictions, labels = predictions.detach().cpu().double().requires_grad_(), labels.cpu()
    kept = task.labelled(labels)
    encoded, rows = task.encode(labels, predictions)[kept], predictions[kept]
    blocks = zip(encoded.split(_BLOCK), rows.split(_BLOCK), strict=True)
    total: Any = sum(task.pairwise(*block).diagonal().sum() for block in blocks)
    return pull(total / max(len(rows), 1), 1, predictions)


def _comparable(gradient: Tensor, task: LabelLoss | None) -> Tensor:
    """A (..., k) gradient as rows, less the part that moves all of a row's classes alike."""
    rows = at_least_float32(gradient.detach()).reshape(-1, gradient.shape[-1]).nan_to_num(0)
    return rows - rows.mean(1, keepdim=True) if isinstance(task, CrossEntropy) else rows


def _agreement(found: Tensor, plain: Tensor, task: LabelLoss) -> float:
    """The cosine of two comparable gradients, whatever weights rows and tags were given."""
    if isinstance(task, BinaryCrossEntropy) and (plain > 0).any() and not (found > 0).any():
        return 0.0  # nothing pushes down on a no, as under a squared error
    both = found.any(1) & plain.any(1)
    found, plain = found[both].cpu().double(), plain[both].cpu().double()
    if isinstance(task, BinaryCrossEntropy):
        found, plain = found.sign() * (plain != 0), plain.sign() * (found != 0)
    elif isinstance(task, CrossEntropy):
        found, plain = (rows / rows.norm(dim=1, keepdim=True) for rows in (found, plain))
    return float(((found * plain).sum() / (found.norm() * plain.norm())).nan_to_num(0))
