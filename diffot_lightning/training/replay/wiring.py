"""Where a training step keeps its features, predictions and labels, and how to read them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from diffot_lightning.training.base import batches
from diffot_lightning.training.loss.label_losses import CrossEntropy, LabelLoss
from diffot_lightning.training.replay.trace import LOSSES, LossCall, Trace, as_logits, pooled


def plain_path(path: str) -> str:
    """A path without the levels that torch.compile and checkpoint wrappers add."""
    wrappers = ("_orig_mod", "_checkpoint_wrapped_module")
    return ".".join(part for part in path.split(".") if part not in wrappers)


def path_of(root: nn.Module, layer: nn.Module) -> str:
    """The path that would name ``layer``."""
    return next(plain_path(path) for path, module in root.named_modules() if module is layer)


@dataclass(frozen=True)
class LossSite:
    """The user's own loss on the labels: which calls of which function, and which way round."""

    function: Callable[..., Tensor]
    numbers: tuple[int, ...]
    predicted: int  # which operand holds the predictions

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


@dataclass(frozen=True)
class Wiring:
    """How to read a run of the step."""

    #: The layer whose output is the features. If None, they are the head's input.
    features: nn.Module | None
    head: nn.Module | None
    head_call: int
    loss: LossSite | None
    #: Whether the head's output is the predictions. If not, the loss is given them.
    direct: bool
    #: What reads the labels from a batch. If None, the loss is given them, if anything is.
    labels: Callable[[Any], Tensor] | None
    #: The paths in the batch that the network reads, and those that hold labels.
    inputs: frozenset[batches.Path]
    label_paths: frozenset[batches.Path]

    @property
    def layers(self) -> list[nn.Module]:
        return [layer for layer in (self.features, self.head) if layer is not None]

    def has_features(self, trace: Trace) -> bool:
        """Whether a run has come as far as the features."""
        if self.features is None:
            return self._head_ran(trace)
        return bool(trace.calls.get(self.features))

    def complete(self, trace: Trace) -> bool:
        """Whether a run has come as far as the features and the predictions."""
        if self.loss is not None and not self.direct:
            return self.has_features(trace) and bool(self.loss.calls(trace))
        return self.has_features(trace) and (self.head is None or self._head_ran(trace))

    def _head_ran(self, trace: Trace) -> bool:
        return self.head is not None and len(trace.calls.get(self.head, ())) > self.head_call

    def read_features(self, trace: Trace) -> Tensor:
        """The (rows, width) features of a run."""
        layer = self.head if self.features is None else self.features
        features = None
        if layer is not None and self.has_features(trace):
            call = trace.calls[layer][self.head_call if self.features is None else 0]
            features = call.clean_input if self.features is None else call.output
        if layer is None or features is None:
            raise RuntimeError(
                "The layer that gives the features did not run, or held no tensor. Name one that "
                "runs at every step with features=. If its code was compiled before this fit, "
                "call torch._dynamo.reset() first."
            )
        return pooled(features, layer)

    def read_predictions(self, trace: Trace, rows: int) -> Tensor | None:
        """The (rows, k) predictions of a complete run, as the user's loss would see them."""
        if self.loss is not None and not self.direct:
            given = self.loss.calls(trace)[0].operands[self.loss.predicted]
            return as_logits(given, self.loss.function).reshape(rows, -1)
        if self.head is None:
            return None
        output = trace.calls[self.head][self.head_call].output
        return None if output is None else pooled(output, self.head)

    def read_labels(
        self, trace: Trace, batch: Any, total: Tensor, rows: int
    ) -> tuple[Tensor | None, LabelLoss | None]:
        """The source's labels and their task, given the loss that the step returned."""
        calls = self.loss.calls(trace) if self.loss else []
        task = LOSSES[calls[0].function](calls[0].options) if calls else None
        if self.labels is not None:
            return self.labels(batch), task
        if self.loss is None:
            return None, None
        if task is None or not per_row(calls[0].operands[self.loss.predicted], rows):
            raise RuntimeError(
                f"This step did not call {self.loss.function.__name__} on every row, as the first "
                "did. Say where the labels are with labels=."
            )
        labels = [_labels_of(call, 1 - self.loss.predicted, rows) for call in calls]
        if all(other is labels[0] or torch.equal(other, labels[0]) for other in labels[1:]):
            return labels[0], task
        if isinstance(task, CrossEntropy):
            width = calls[0].operands[0].shape[1]
            labels = [task.distribution(part, width) for part in labels]
        shares = _shares(total, calls)
        return sum(s * part.to(s) for s, part in zip(shares, labels, strict=True)), task  # type: ignore[return-value]

    def describe(self, root: nn.Module) -> str:
        """What was found, in the words of the callback's arguments."""
        if self.features is not None:
            parts = [f"the output of {path_of(root, self.features)!r}"]
        else:
            parts = ["the input of the head"]
        if self.head is not None:
            parts.append(f"the head is {path_of(root, self.head)!r}")
        if self.loss is not None:
            parts.append(f"the label term follows {self.loss.function.__name__}")
        elif self.head is None or self.labels is None:
            parts.append("there is no label term")
        return "; ".join(parts)


def _labels_of(call: LossCall, operand: int, rows: int) -> Tensor:
    labels = call.operands[operand].detach()
    if call.function is F.kl_div and call.options["log_target"]:
        labels = labels.exp()
    return labels if labels.shape[:1] == (rows,) else labels.reshape(rows, -1)


def _shares(total: Tensor, calls: list[LossCall]) -> Tensor:
    """Each call's share in the total loss, which is how mixup weighs its two sets of labels."""
    values = [call.value for call in calls]
    slopes = torch.autograd.grad(total, values, retain_graph=True, materialize_grads=True)  # type: ignore[arg-type]
    shares = torch.stack([slope.mean() for slope in slopes])
    if shares.min() < 0 or shares.sum() == 0:
        raise RuntimeError(
            "The step scores its predictions against several sets of labels, and not as a "
            "mixture. Say which to use with labels=."
        )
    return shares / shares.sum()


def per_row(predictions: Tensor, rows: int) -> bool:
    """Whether these are one prediction a row, and not one a pixel, a token or a pair."""
    if rows == 1:
        return predictions.squeeze().ndim <= 1
    return predictions.shape[:1] == (rows,) and sum(size > 1 for size in predictions.shape) <= 2
