"""From maps and sequences to rows: by pooling the positions, or by sampling them.

Every tensor here is laid out as (rows, *positions, width).
"""

import math
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from diffot_lightning.training.loss.label_losses import BinaryCrossEntropy, CrossEntropy, LabelLoss
from diffot_lightning.training.replay.trace import pull
from diffot_lightning.training.replay.user_loss import as_labels

#: How many positions of a batch are aligned. The plan's time grows with it, and its noise falls.
SAMPLE = 512
#: How many positions the sample is chosen from. A class on one in ten thousand is likely there.
POOL = 2**15
#: The share of the sample that is dealt out evenly over the classes. The rest is uniform, so that
#: the sample keeps the batch's class shares nearly as they are.
EVEN_SHARE = 1 / 8
#: Half precision holds whole numbers up to this exactly, also after a product and a quotient.
_DIGITS = 32


@dataclass(frozen=True)
class Rows:
    """One batch as the alignment loss takes it."""

    features: Tensor
    predictions: Tensor | None
    labels: Tensor | None = None

    @classmethod
    def joined(cls, parts: list[Self]) -> Self:
        """The rows of all ``parts``."""
        if len(parts) == 1:
            return parts[0]
        columns = zip(*(vars(part).values() for part in parts), strict=True)
        return cls(*(None if column[0] is None else torch.cat(column) for column in columns))  # type: ignore[arg-type]

    def emptied(self) -> Self:
        """No rows, of the same widths."""
        held = {name: tensor for name, tensor in vars(self).items() if tensor is not None}
        return replace(self, **{name: tensor.detach()[:0].clone() for name, tensor in held.items()})


def pooled(features: Tensor, real: Tensor | None) -> Tensor:
    """The mean over each row's positions, or over those that are ``real``."""
    features = features.reshape(len(features), -1, features.shape[-1])
    if real is None:
        return features.mean(1)
    real = real.reshape(len(real), -1, 1)
    real = real | ~real.any(1, keepdim=True)  # as a dead unit may leave a row with none
    return features.where(real, 0).sum(1) / real.sum(1)


def reach(predictions: Tensor, whole: Tensor, weights: Tensor | None = None) -> Tensor:
    """How strongly each entry of ``whole`` reaches the (n, k) predictions; 0 if it does not."""
    # Uneven over the classes, because a softmax hides an even change.
    towards = torch.linspace(1, 2, predictions.shape[1], device=predictions.device)
    return pull(
        predictions, towards if weights is None else towards * weights[:, None], whole
    ).abs()


def places(predictions: Tensor, output: Tensor) -> Tensor:
    """The row of ``predictions`` that each row of a head's ``output`` went into, or −1."""
    rows = torch.arange(len(predictions), device=output.device)
    unit = reach(predictions, output).flatten(1).amax(1)
    # Each row's number travels back to where the row came from, one digit at a time.
    numbers, place = torch.zeros_like(unit, dtype=torch.long), 1
    while place < len(rows):
        digits = reach(predictions, output, rows // place % _DIGITS).flatten(1).amax(1)
        numbers += place * (digits / unit).nan_to_num(0).round().long()
        place *= _DIGITS
    return numbers.clamp_max(len(rows) - 1).where(unit > 0, -1)


def on_grid(labels: Tensor, logits: Tensor, width_axis: int) -> Tensor | None:
    """Labels by position, as (rows, *positions, 1 or k) on a grid of their own, if they are so."""
    rows, *grid, width = logits.shape
    if labels.ndim == logits.ndim and len(labels) == rows:
        axis = next((a for a in (width_axis, -1, 1) if labels.shape[a] in (1, width)), None)
        found = None if axis is None else labels.movedim(axis, -1)
    elif labels.ndim == logits.ndim - 1 and len(labels) == rows:
        found = labels[..., None]
    else:
        fits = labels.numel() in (logits.numel(), logits.numel() // width)
        found = labels.reshape(rows, *grid, -1) if fits else None
    return found if found is not None and math.prod(found.shape[1:-1]) > 1 else None


@dataclass(frozen=True)
class Sampler:
    """Draws a bounded sample of a batch's positions, in which every class has a place."""

    task: LabelLoss | None
    #: A label that the user's loss leaves out, beside any that is out of range.
    ignored: float | None = None

    def __call__(
        self,
        features: Tensor,
        logits: Tensor,
        labels: Tensor | None,
        real: Tensor | None,
        generator: torch.Generator,
    ) -> Rows:
        """Sample the positions of ``logits``. The other two may lie on finer or coarser grids."""
        grid = logits.shape[:-1]
        pool = _pool(grid, real, generator, logits.device)
        if labels is None:
            chosen = pool[self._chosen(_at(logits.detach(), pool, grid), 0.0, logits.shape[-1])]
            found = None
        else:
            found = self.encoded(_at(labels, pool, grid), logits.shape[-1])
            kept = self.kept(found).nonzero()[:, 0]
            kept = kept[self._chosen(found[kept], 0.5, logits.shape[-1])]
            chosen, found = pool[kept], found[kept]
        return Rows(_at(features, chosen, grid), _at(logits, chosen, grid), found)

    def encoded(self, labels: Tensor, width: int) -> Tensor:
        """The (n, 1 or k) labels of some positions, in the form that the task takes."""
        return as_labels(labels, self.task, width)

    def kept(self, labels: Tensor) -> Tensor:
        """Which of the encoded labels count."""
        values = labels.reshape(len(labels), math.prod(labels.shape[1:]))
        kept = values.isfinite()
        if isinstance(self.task, CrossEntropy) and labels.ndim == 1:
            kept &= values != self.task.ignore_index
        if isinstance(self.task, BinaryCrossEntropy):
            kept &= (values >= 0) & (values <= 1)
        if self.ignored is not None:
            kept &= (values != self.ignored).any(1, keepdim=True)
        return kept.all(1)

    def _chosen(self, values: Tensor, threshold: float, width: int) -> Tensor | slice:
        """Index the sample in a shuffled pool of labels or logits."""
        if len(values) <= SAMPLE or not isinstance(self.task, CrossEntropy | BinaryCrossEntropy):
            return slice(SAMPLE)
        if isinstance(self.task, BinaryCrossEntropy):
            values = torch.nn.functional.pad(values.float(), (1, 0), value=threshold)
        classes, order = (values.argmax(1) if values.ndim > 1 else values).sort(stable=True)
        places = torch.arange(len(order), device=order.device)
        turns = places - torch.searchsorted(classes, classes)
        first = turns < math.ceil(EVEN_SHARE * SAMPLE / max(width, 2))
        return order[(order - first * len(order)).topk(SAMPLE, largest=False).indices]


def _pool(
    grid: torch.Size, real: Tensor | None, generator: torch.Generator, device: torch.device
) -> Tensor:
    """Flat indices of real positions, in an order that further padding does not change."""
    places = None if real is None else real.flatten().nonzero()[:, 0]
    count = math.prod(grid) if places is None else len(places)
    if count <= SAMPLE:
        drawn = torch.arange(count)
    elif count <= POOL:
        drawn = torch.randperm(count, generator=generator)
    else:
        drawn = torch.randint(count, (POOL,), generator=generator)
    drawn = drawn.to(device, non_blocking=True)
    return drawn if places is None else places[drawn]


def _at(values: Tensor, flat: Tensor, grid: torch.Size) -> Tensor:
    """The values nearest to the centres of some of a grid's cells."""
    index = []
    for size, own in zip(reversed(grid), reversed(values.shape[:-1]), strict=True):
        flat, cell = flat // size, flat % size
        index.append(cell if size == own else (2 * cell + 1) * own // (2 * size))
    return values[tuple(reversed(index))]
