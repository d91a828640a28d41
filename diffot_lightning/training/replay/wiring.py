"""Where a training step keeps its features, predictions and labels, and how to read them."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from diffot_lightning.training.base import batches
from diffot_lightning.training.base.batches import Path
from diffot_lightning.training.loss.label_losses import BinaryCrossEntropy, CrossEntropy, LabelLoss
from diffot_lightning.training.replay import positions
from diffot_lightning.training.replay.hints import path_of
from diffot_lightning.training.replay.padding import Padding
from diffot_lightning.training.replay.positions import Rows, Sampler
from diffot_lightning.training.replay.trace import LayerCall, Trace, plain, pull, undropped
from diffot_lightning.training.replay.user_loss import LossCall, as_labels, slopes


@dataclass(frozen=True)
class Tap:
    """One tensor of one call of a layer, and how it is laid out."""

    layer: nn.Module
    #: Which of its calls with gradients or, counting down from −1, without them.
    number: int
    #: The path in what the layer returns. None stands for its input, before any dropout.
    member: Path | None = ()
    width_axis: int = -1
    rows_axis: int = 0
    #: If the step flattens rows and positions together, a field that shows how many rows there are.
    folded_like: Path | None = None

    def call(self, trace: Trace) -> LayerCall | None:
        graded, number = self.number >= 0, max(self.number, ~self.number)
        calls = [call for call in trace.calls.get(self.layer, ()) if call.graded == graded]
        return calls[number] if len(calls) > number else None

    def ready(self, trace: Trace) -> bool:
        return self.call(trace) is not None

    def whole(self, trace: Trace) -> Tensor:
        """The tensor itself, which after a joined call holds other batches' rows too."""
        call: Any = self.call(trace)
        if self.member is None:
            return undropped(call.given, call.dropout)
        return batches.at(call.result, self.member)

    def read(self, trace: Trace, batch: Any, whole: Tensor | None = None) -> Tensor:
        """This run's rows as (rows, *positions, width), or those of a tensor like ``whole``."""
        call: Any = self.call(trace)
        tensor = call.own(self.laid_out(self.whole(trace) if whole is None else whole))
        if self.folded_like is not None:
            return tensor.unflatten(0, (len(batches.at(batch, self.folded_like)), -1))
        return tensor

    def laid_out(self, tensor: Tensor) -> Tensor:
        """A tensor with this one's axes, as (rows, *positions, width)."""
        if (tensor := plain(tensor)).ndim < 2:
            return tensor.reshape(-1, 1)
        if (self.rows_axis, self.width_axis % tensor.ndim) == (0, tensor.ndim - 1):
            return tensor
        return tensor.movedim((self.rows_axis, self.width_axis), (0, -1))


@dataclass(frozen=True)
class LossSite:
    """The user's own loss on the labels: which calls of which function, and which way round."""

    function: Callable[..., Tensor]
    numbers: tuple[int, ...]
    predicted: int  # which operand holds the predictions
    #: The factor by which they entered the first step's loss, for code that autograd cannot enter.
    slope: float

    def calls(self, trace: Trace) -> list[LossCall]:
        """The calls in one run. Mixup makes several, and not always the same number."""
        calls = [call for call in trace.losses if call.function is self.function]
        if len(calls) <= self.numbers[0]:
            return []
        predictions = calls[self.numbers[0]].operands[self.predicted]
        return [
            call
            for number, call in enumerate(calls)
            if number in self.numbers or call.operands[self.predicted] is predictions
        ]

    def ready(self, trace: Trace) -> bool:
        return bool(self.calls(trace))

    def read(self, trace: Trace, batch: Any) -> Tensor:
        """The predictions, as the loss was given them."""
        return self.calls(trace)[0].logits(self.predicted)

    def shares(self, trace: Trace, total: Tensor) -> list[Any]:
        """The factor by which each call enters ``total``."""
        found = slopes(total, self.calls(trace))
        if all(slope is None for slope in found):
            return [self.slope / len(found)] * len(found)
        return [0.0 if slope is None else slope for slope in found]


@dataclass(frozen=True)
class Operand:
    """Labels that a step makes for a hand-written loss, where they first meet the predictions."""

    head: Tap
    function: Any
    path: Path
    #: The operand's number of axes, and whether it holds floats.
    kind: tuple[int, bool]
    #: How many calls of the function with such an operand come between the head and this one.
    number: int

    def earlier(self, trace: Trace, end: int | None = None) -> list[Tensor]:
        """The operands of its kind since the head."""
        call = self.head.call(trace)
        calls = trace.operations[call.mark : end] if call else []
        own = (given for func, given in calls if func == self.function)
        found = (batches.at(a, self.path) for a in own if len([*batches.tensors(a)]) > 1)
        tensors = (value for value in found if isinstance(value, Tensor))
        return [t for t in tensors if (t.ndim, t.is_floating_point()) == self.kind]

    def ready(self, trace: Trace) -> bool:
        return len(self.earlier(trace)) > self.number

    def read(self, trace: Trace, task: LabelLoss | None) -> Tensor:
        """The labels. Those of classes may come negated or weighted."""
        labels = self.earlier(trace)[self.number].detach()
        if isinstance(task, CrossEntropy) and labels.numel() > len(labels):
            return (labels / labels.sum(1, keepdim=True)).nan_to_num(0, 0, 0)
        return labels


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
        given = None if self.predictions is None else plain(self.predictions.read(trace, batch))
        total = total if self.field or self.loss or self.operand else None
        if self.sampler is not None and given is not None and self.head is not None:
            if self.predictions is not self.head:  # the loss's own, which lack no axis but of 1
                shape = list(self.head.whole(trace).shape)
                shape[self.head.rows_axis] = -1
                given = self.head.laid_out(given.reshape(shape))
            labels = None if total is None else self.label_map(trace, batch, total)
            real, generator = self._real(trace, batch, given), torch.Generator().manual_seed(seed)
            return self.sampler(features, given, labels, real, generator)

        predictions = None if given is None else given.reshape(len(features), -1)
        features = self._pooled(features, predictions, trace, batch)
        if total is None or predictions is None:
            named = total is not None and self.field is not None
            return Rows(features, predictions, self.field(batch) if named else None)  # type: ignore[misc]
        if self.selects and self.loss and self.head:
            given = self.loss.read(trace, batch).reshape(-1, predictions.shape[1])
            places = self.head.call(trace).own(positions.places(given, self.head.whole(trace)))  # type: ignore[union-attr]
            taken, labels = (
                (places >= 0).nonzero()[:, 0],
                self._labels(trace, batch, total, len(given)),
            )
            return Rows(features[taken], predictions[taken], labels[places[taken]])
        labels = self._labels(trace, batch, total, len(features))
        if self.field_first or self.operand:
            labels = _completed(
                as_labels(labels, self.task, predictions.shape[1]), predictions, self.task
            )
        if self.masks and self.head:
            gradient = self.head.read(trace, batch, pull(total, 1, self.head.whole(trace)))
            taken = gradient.flatten(1).any(1).nonzero()[:, 0]
            return Rows(features[taken], predictions[taken], labels[taken])
        return Rows(features, predictions, labels)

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


@dataclass(frozen=True)
class Wiring:
    """How to read a run of the step. There is a site for each source that it predicts for."""

    sites: tuple[Site, ...]
    #: The scale of a loss whose arguments do not give it, as measured on the first step.
    measured: float | None = None
    #: Whether the labels are only there to give the scale.
    unlabelled: bool = False

    @property
    def task(self) -> LabelLoss | None:
        return self.sites[0].task

    @cached_property
    def watched(self) -> list[Any]:
        return [item for site in self.sites for item in site.watched]

    @cached_property
    def differentiates(self) -> bool:
        """Whether reading a run looks into its operations, which compiling would hide."""
        return any(
            any((site.as_read_at, site.selects, site.masks, site.operand, site.from_gradient))
            or (site.loss and len(site.loss.numbers) > 1)
            for site in self.sites
        )

    def complete(self, trace: Trace) -> bool:
        """Whether a run has come as far as every site."""
        return all(site.complete(trace) for site in self.sites)

    def read(self, trace: Trace, batch: Any, total: Tensor | None, seed: int) -> Rows | None:
        """The rows of the sites that ran, if any, with labels if given the step's loss."""
        total = None if self.unlabelled else total
        parts = [
            site.read(trace, batch, total, seed)
            for site in self.sites
            if site.complete(trace)
            and (total is None or site.scored(trace) or (site.field and not site.selects))
        ]
        return Rows.joined(parts) if parts else None

    def read_returned(self, trace: Trace, batch: Any, returned: Any, seed: int) -> Rows:
        """The rows of a run of ``target_forward``, which may return the predictions."""
        if (rows := self.read(trace, batch, None, seed)) is not None:
            return rows
        site = replace(self.sites[0], head=None, predictions=None, as_read_at=None)
        if not (site.complete(trace) and isinstance(returned, Tensor)):
            raise RuntimeError(
                "The target's pass never produced the predictions that the loss is given. Pass "
                "target_forward= a function of (module, batch) that returns them."
            )
        features = site.read(trace, batch, None, seed).features
        return Rows(features, returned.reshape(len(features), -1))

    def scores(self, trace: Trace) -> bool:
        """Whether a run of the step went as the first did, at any site."""
        return any(site.scored(trace) for site in self.sites)

    def describe(self, root: nn.Module) -> str:
        """What was found, in the words of the callback's arguments."""
        site = self.sites[0]
        features = f"the output of {path_of(root, site.features.layer)!r}"
        parts = ["the input of the head" if site.features.member is None else features]
        if site.sampler is not None:
            parts[0] += " at a sample of its positions"
        if site.head is not None:
            head = site.features if site.features.member is None else site.head
            parts.append(f"the head is {path_of(root, head.layer)!r}")
        if site.task is None or self.unlabelled:
            parts.append("there is no label term")
        elif self.measured is None and site.loss is not None:
            parts.append(f"the label term follows {site.loss.function.__name__}")
        else:
            parts.append(f"the loss acts as {self.measured:.3g} times {type(site.task).__name__}")
        return "; ".join(parts)

    def scale(self, trace: Trace, total: Tensor) -> Any:
        """The size of the user's loss, in units of the task's mean loss."""
        if self.measured is not None:
            return self.measured
        if self.sites[0].loss is None:  # with no task to compare it with, its value must do
            return total.detach().abs().sum()
        by_loss = {site.loss: site for site in self.sites if site.complete(trace)}
        return sum(site.scale(trace, total) for site in by_loss.values())
