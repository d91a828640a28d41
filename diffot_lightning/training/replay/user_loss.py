"""The kind and the scale of the user's own loss.

A loss from ``torch.nn.functional`` says both in its arguments. Any other is known by its gradient:
which way it pulls the predictions, and how hard.
"""

import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from diffot_lightning.training.loss.label_losses import (
    AbsoluteError,
    BinaryCrossEntropy,
    CrossEntropy,
    LabelLoss,
    SquaredError,
)

#: The losses that give a task away, and the label term that each one's options call for.
LOSSES: dict[Callable[..., Tensor], Callable[[dict[str, Any]], LabelLoss]] = {
    F.cross_entropy: lambda o: CrossEntropy(o["label_smoothing"], o["ignore_index"]),
    F.nll_loss: lambda o: CrossEntropy(ignore_index=o["ignore_index"]),
    F.kl_div: lambda o: CrossEntropy(),
    F.binary_cross_entropy: lambda o: BinaryCrossEntropy(),
    F.binary_cross_entropy_with_logits: lambda o: BinaryCrossEntropy(),
    F.mse_loss: lambda o: SquaredError(),
    F.l1_loss: lambda o: AbsoluteError(),
    F.smooth_l1_loss: lambda o: AbsoluteError(o["beta"]),
    F.huber_loss: lambda o: AbsoluteError(o["delta"], o["delta"]),
}
_SIGNATURES = {function: inspect.signature(function) for function in LOSSES}
#: How far from 1 a row of labels may sum and still be a distribution, as in half precision.
_ROUNDING = 0.02
#: A finite logit for a class that the step has masked out, which half precision holds.
_RULED_OUT = -1e4


@dataclass(eq=False)
class LossCall:
    """One call of a loss in :data:`LOSSES`. ``value`` is None if the run stopped short of it."""

    function: Callable[..., Tensor]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    value: Tensor | None = None

    @cached_property
    def options(self) -> dict[str, Any]:
        """Every argument by name. Compiled code passes on only those that the user wrote."""
        bound = _SIGNATURES[self.function].bind(*self.args, **self.kwargs)
        bound.apply_defaults()
        return bound.arguments

    @property
    def operands(self) -> tuple[Tensor, Tensor]:
        if len(self.args) > 1:
            return self.args[0], self.args[1]
        options = self.options
        return options["input"], options["target"]

    @cached_property
    def task(self) -> LabelLoss:
        return LOSSES[self.function](self.options)

    def logits(self, operand: int) -> Tensor:
        """The predictions, without the sigmoid that the plain binary cross-entropy expects."""
        given = self.operands[operand]
        if self.function is F.binary_cross_entropy:
            return torch.logit(given, eps=1e-7)
        return given.clamp_min(_RULED_OUT) if isinstance(self.task, CrossEntropy) else given

    def labels(self, operand: int) -> Tensor:
        """The labels, outside autograd."""
        given = self.operands[operand].detach()
        return given.exp() if self.function is F.kl_div and self.options["log_target"] else given

    @property
    def is_plain(self) -> bool:
        """Whether :meth:`multiple` knows its scale."""
        options = self.options
        normalised = options["reduction"] == "mean" and self._takes_indices
        unusual = ["pos_weight", "size_average", "reduce", *["weight"] * (not normalised)]
        return options["reduction"] != "none" and all(options.get(n) is None for n in unusual)

    @property
    def _takes_indices(self) -> bool:
        return "ignore_index" in self.options and not self.operands[1].is_floating_point()

    def multiple(self) -> Tensor | float:
        """How many times the task's mean loss this is."""
        options, predictions = self.options, self.operands[0]
        reduction, classes = options["reduction"], isinstance(self.task, CrossEntropy)
        if reduction == "mean":
            return 1 / predictions.shape[-1] if self.function is F.kl_div else 1.0
        if reduction == "batchmean":
            return 1.0
        if self._takes_indices:
            return (options["target"] != options["ignore_index"]).sum()
        return predictions.numel() / (predictions.shape[1] if classes else 1)


def slopes(total: Tensor, calls: list[LossCall]) -> list[Any]:
    """The factor by which each call enters ``total``, or None where autograd cannot say."""
    values: list[Any] = [call.value for call in calls]
    if len(values) == 1 and values[0] is total:
        return [1.0]
    if not (total.requires_grad and all(value.requires_grad for value in values)):
        return [None] * len(values)
    found = torch.autograd.grad(total.sum(), values, retain_graph=True, allow_unused=True)
    return [slope if slope is None or not slope.ndim else slope.mean() for slope in found]


def one_class_a_row(labels: Tensor) -> bool:
    """Whether (n, k) labels spell out classes, as one-versus-rest losses take them."""
    if labels.ndim < 2 or labels.shape[1] < 2:
        return False
    return bool(((labels.sum(1) - 1).abs() < _ROUNDING).all() and labels.min() >= 0)


def tasks_that_fit(labels: Tensor, width: int) -> Iterator[LabelLoss]:
    """The tasks under which (n, ...) labels could go with (n, ``width``) predictions."""
    if width > 1 and labels.numel() == len(labels):
        if bool((labels == labels.long()).all()):
            yield CrossEntropy()
    elif labels.numel() == len(labels) * width:
        labels = labels.nan_to_num(0)
        if one_class_a_row(labels.reshape(-1, width)):
            yield CrossEntropy()
        elif labels.min() >= 0 and labels.max() <= 1:
            yield BinaryCrossEntropy()
        yield from (SquaredError(), AbsoluteError())


def as_labels(labels: Tensor, task: LabelLoss | None, width: int) -> Tensor:
    """Labels in the form that the task takes, where only a hand-written loss has seen them."""
    if not isinstance(task, CrossEntropy):
        return labels
    if labels.numel() != len(labels):
        return labels if labels.is_floating_point() else labels.float()
    labels = labels.reshape(-1).long()
    # A value that is no class can only be one that the user's loss leaves out.
    return labels.where((labels >= 0) & (labels < width), task.ignore_index)
