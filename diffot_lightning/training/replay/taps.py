"""The places in a trace where a layer's tensor, a loss's arguments or made labels are found."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from diffot_lightning.training.base import batches
from diffot_lightning.training.base.batches import Path
from diffot_lightning.training.loss.label_losses import CrossEntropy, LabelLoss
from diffot_lightning.training.replay.trace import LayerCall, Trace, plain, undropped
from diffot_lightning.training.replay.user_loss import LossCall, slopes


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
