"""Reading one head's features, predictions and labels from a trace, as rows."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from diffot_lightning.training.base import batches
from diffot_lightning.training.loss.label_losses import BinaryCrossEntropy, CrossEntropy, LabelLoss
from diffot_lightning.training.replay import positions
from diffot_lightning.training.replay.padding import Padding
from diffot_lightning.training.replay.positions import Rows, Sampler
from diffot_lightning.training.replay.taps import LossSite, Operand, Tap
from diffot_lightning.training.replay.trace import Trace, plain, pull
from diffot_lightning.training.replay.user_loss import as_labels


@dataclass(frozen=True)
class Site:
    """One place where the step predicts for a batch's rows, or only makes their features."""

    features: Tap
    #: The head's output, and where the predictions are, which may be there too.
    head: Tap | None = None
    predictions: Tap | LossSite | None = None
    loss: LossSite | None = None
    task: LabelLoss | None = None
    #: What reads the labels from a batch, and whether it comes before what the loss was given.
    field: Callable[[Any], Tensor] | None = None
    field_first: bool = False
    operand: Operand | None = None
    #: Whether classes by position are read off the gradient of the step's loss.
    from_gradient: bool = False
    #: Whether the loss is given only some of the head's rows, or means of several.
    selects: bool = False
    #: Whether a mask in the loss may take rows out, whose labels then mean nothing.
    masks: bool = False
    #: How positions become rows. With none of these four, they are averaged.
    sampler: Sampler | None = None
    flattened: bool = False
    as_read_at: Tap | None = None
    padding: Padding | None = None
    #: The call whose arguments mark the padding. If None, the batch does.
    padded_by: Tap | None = None

    @property
    def taps(self) -> list[Tap]:
        taps = self.features, self.head, self.predictions, self.padded_by
        return [tap for tap in taps if isinstance(tap, Tap)]

    @property
    def watched(self) -> list[Any]:
        """The layers and the functions that a trace must record."""
        return [tap.layer for tap in self.taps] + ([self.operand.function] if self.operand else [])

    def scored(self, trace: Trace) -> bool:
        """Whether a run has come as far as the labels too."""
        labels = self.operand or self.loss
        return self.complete(trace) and (labels is None or labels.ready(trace))

    def complete(self, trace: Trace) -> bool:
        """Whether a run has come as far as the features and the predictions."""
        predicted = self.predictions is None or self.predictions.ready(trace)
        return predicted and all(tap.ready(trace) for tap in self.taps)

    def read(self, trace: Trace, batch: Any, total: Tensor | None, seed: int) -> Rows:
        """The rows of a complete run, with their labels if it is given the step's loss."""
        features = self.features.read(trace, batch)
        total = total if self.field or self.loss or self.operand else None
        if self.predictions is None:
            labels = self.field(batch) if self.field and total is not None else None
            return Rows(self._pooled(features, None, trace, batch), None, labels)
        given = plain(self.predictions.read(trace, batch))
        if self.sampler is not None:
            return self._sampled(features, given, trace, batch, total, seed)
        # A mask that kept every row of the first batch may drop some of a later one.
        if (
            self.loss
            and self.head
            and (self.selects or (given.ndim and len(given) < len(features)))
        ):
            return self._selected(self._pooled(features, None, trace, batch), trace, batch, total)

        predictions = given.reshape(len(features), -1)
        features = self._pooled(features, predictions, trace, batch)
        if total is None:
            return Rows(features, predictions)
        labels = self._labels(trace, batch, total, len(features))
        if self.field_first or self.operand:
            labels = as_labels(labels, self.task, predictions.shape[1])
            labels = _completed(labels, predictions, self.task)
        if self.masks and self.head:
            gradient = self.head.read(trace, batch, pull(total, 1, self.head.whole(trace)))
            taken = gradient.flatten(1).any(1).nonzero()[:, 0]
            return Rows(features[taken], predictions[taken], labels[taken])
        return Rows(features, predictions, labels)

    def _sampled(
        self, features: Tensor, logits: Tensor, trace: Trace, batch: Any, total: Any, seed: int
    ) -> Rows:
        assert self.head is not None
        assert self.sampler is not None
        if self.predictions is not self.head:  # the loss's own, which may lack an axis of size 1
            shape = list(self.head.whole(trace).shape)
            shape[self.head.rows_axis] = -1
            logits = self.head.laid_out(logits.reshape(shape))
        labels = None if total is None else self.label_map(trace, batch, total)
        real, generator = self._real(trace, batch, logits), torch.Generator().manual_seed(seed)
        return self.sampler(features, logits, labels, real, generator)

    def _selected(self, features: Tensor, trace: Trace, batch: Any, total: Tensor | None) -> Rows:
        """The head's rows that reach the loss, each with the label of the row that it went into."""
        assert self.head is not None
        assert self.loss is not None
        predictions = self.head.read(trace, batch).flatten(1)
        if total is None:
            return Rows(features, predictions)
        given = self.loss.read(trace, batch).reshape(-1, predictions.shape[1])
        call: Any = self.head.call(trace)
        places = call.own(positions.places(given, self.head.whole(trace)))
        taken, labels = (places >= 0).nonzero()[:, 0], self._labels(trace, batch, total, len(given))
        return Rows(features[taken], predictions[taken], labels[places[taken]])

    def label_map(self, trace: Trace, batch: Any, total: Tensor) -> Tensor | None:
        """The labels by position, as (rows, *positions, 1 or k) on a grid of their own."""
        assert self.head is not None
        if not self.from_gradient:
            labels, logits = self._labels(trace, batch, total, None), self.head.read(trace, batch)
            return positions.on_grid(labels, logits, self.head.width_axis)
        gradient = self.head.read(trace, batch, pull(total, 1, self.head.whole(trace)))
        # The loss raises a position's own class, and does not pull at all where it ignores one.
        if isinstance(self.task, CrossEntropy):
            # Where it is sure and right, that pull is lost in rounding, and no other is raised.
            guess = self.head.read(trace, batch).argmax(-1, keepdim=True)
            disputed = (gradient.scatter(-1, guess, 0) < 0).any(-1, keepdim=True)
            labels = gradient.argmin(-1, keepdim=True).where(disputed, guess)
        else:
            labels = (gradient < 0).float()
        return labels.where(gradient.any(-1, keepdim=True), -1)

    def _pooled(
        self, features: Tensor, predictions: Tensor | None, trace: Trace, batch: Any
    ) -> Tensor:
        if self.flattened or math.prod(features.shape[1:-1]) == 1:
            return features.flatten(1)
        if self.as_read_at is not None and predictions is not None:
            reach = positions.reach(predictions, self.as_read_at.whole(trace))
            return positions.pooled(features, self.as_read_at.read(trace, batch, reach).any(-1))
        return positions.pooled(features, self._real(trace, batch, features))

    def _real(self, trace: Trace, batch: Any, like: Tensor) -> Tensor | None:
        if self.padding is None:
            return None
        if self.padded_by is None:
            return self.padding.real(plain(batches.at(batch, self.padding.path)), like)
        call: Any = self.padded_by.call(trace)
        return self.padding.real(call.own(batches.at(call.arguments, self.padding.path)), like)

    def _labels(self, trace: Trace, batch: Any, total: Any, rows: int | None) -> Tensor:
        if self.operand is not None:
            return self.operand.read(trace, self.task)
        calls = self.loss.calls(trace) if self.loss else []
        if self.field is not None and (self.field_first or not calls):
            return plain(self.field(batch))
        assert self.loss is not None
        labels = [plain(call.labels(1 - self.loss.predicted)) for call in calls]
        if rows is not None:
            labels = [y if y.shape[:1] == (rows,) else y.reshape(rows, -1) for y in labels]
        if rows is None or all(other is labels[0] for other in labels[1:]):
            return labels[0]
        # Mixup weighs its two sets of labels by how their losses enter the total.
        if isinstance(self.task, CrossEntropy):
            width = calls[0].operands[0].shape[1]
            labels = [self.task.distribution(part, width) for part in labels]
        shares = self.loss.shares(trace, total)
        mixed: Any = sum(share * part for share, part in zip(shares, labels, strict=True))
        return (mixed / sum(shares)).nan_to_num(0, 0, 0)

    def scale(self, trace: Trace, total: Tensor) -> Any:
        """How many times the task's mean loss ``total`` holds, for a plain loss."""
        assert self.loss is not None
        if not (calls := self.loss.calls(trace)):
            return self.loss.slope
        pairs = zip(self.loss.shares(trace, total), calls, strict=True)
        return sum(share * call.multiple() for share, call in pairs)


def _completed(labels: Tensor, predictions: Tensor, task: LabelLoss | None) -> Tensor:
    """Labels with the model's own prediction in the place of each that is missing."""
    if not labels.is_floating_point() or labels.numel() != predictions.numel():
        return labels
    own = predictions.detach().reshape(labels.shape).to(labels)
    return labels.where(
        labels == labels, own.sigmoid() if isinstance(task, BinaryCrossEntropy) else own
    )
