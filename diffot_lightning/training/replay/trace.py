"""Watching one run of a training step: chosen layers, the dropout before them, and the losses."""

import inspect
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from diffot_lightning.training.base.batches import first_tensor
from diffot_lightning.training.base.patching import Stop, around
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
_DROPOUTS = (F.dropout, F.dropout1d, F.dropout2d, F.dropout3d, F.alpha_dropout)


@dataclass
class LayerCall:
    """What a layer was given and gave back, and the latest dropout's own two tensors."""

    given: Tensor | None
    output: Tensor | None
    dropout: tuple[Tensor, Tensor] | None

    @property
    def clean_input(self) -> Tensor | None:
        """The input as it was before any dropout that led straight to it."""
        if self.given is not None and self.dropout is not None:
            before, after = self.dropout
            if self.given.data_ptr() == after.data_ptr() and self.given.numel() == after.numel():
                return before.reshape(self.given.shape)
        return self.given

    def rows(self, part: slice) -> Self:
        """The same call for some of its rows."""
        given, output = (t if t is None else t[part] for t in (self.given, self.output))
        return replace(self, given=given, output=output, dropout=_rows(self.dropout, part))


@dataclass
class LossCall:
    """One call of a loss in :data:`LOSSES`. ``value`` is None if the run stopped short of it."""

    function: Callable[..., Tensor]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    value: Tensor | None = None

    @property
    def options(self) -> dict[str, Any]:
        """Every argument by name. Compiled code passes on only those that the user wrote."""
        bound = _SIGNATURES[self.function].bind(*self.args, **self.kwargs)
        bound.apply_defaults()
        return bound.arguments

    @property
    def operands(self) -> tuple[Tensor, Tensor]:
        options = self.options
        return options["input"], options["target"]


def _rows(pair: tuple[Tensor, Tensor] | None, part: slice) -> tuple[Tensor, Tensor] | None:
    return (pair[0][part], pair[1][part]) if pair and pair[0].ndim else None


class Trace(TorchFunctionMode):
    """The record of one run, which stops as soon as ``enough(trace)`` holds."""

    def __init__(self, enough: Callable[[Any], bool] | None = None) -> None:
        super().__init__()
        self.enough = enough
        self.calls: dict[nn.Module, list[LayerCall]] = {}
        self.losses: list[LossCall] = []
        self.dropout: tuple[Tensor, Tensor] | None = None

    @contextmanager
    def watching(self, layers: Iterable[nn.Module]) -> Iterator[None]:
        """Record what runs inside."""
        with ExitStack() as stack:
            for layer in dict.fromkeys(layers):
                self.calls.setdefault(layer, [])
                stack.enter_context(around(layer, self._layer))
            with self:
                yield

    def hand_over(self, other: "Trace", since: dict[nn.Module, int], rows: int) -> None:
        """Give ``other`` the rows past ``rows`` of all that was recorded since a mark."""
        ours, theirs = slice(rows), slice(rows, None)
        for layer, calls in self.calls.items():
            joined = calls[since[layer] :]
            other.calls.setdefault(layer, []).extend(call.rows(theirs) for call in joined)
            calls[since[layer] :] = [call.rows(ours) for call in joined]
        self.dropout, other.dropout = _rows(self.dropout, ours), _rows(self.dropout, theirs)

    def _layer(self, layer: nn.Module, forward: Any, args: Any, kwargs: Any) -> Any:
        dropout = self.dropout
        output = forward(*args, **kwargs)
        call = LayerCall(first_tensor((args, kwargs)), first_tensor(output), dropout)
        self.calls[layer].append(call)
        self._stop_if_done()
        return output

    def _stop_if_done(self) -> None:
        if self.enough is not None and self.enough(self):
            raise Stop

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _DROPOUTS:
            given = dict(zip(("input", "p", "training", "inplace"), args, strict=False)) | kwargs
            before = given["input"].clone() if given.get("inplace") else given["input"]
            self.dropout = before, func(*args, **kwargs)
            return self.dropout[1]
        if func in LOSSES:
            call = LossCall(func, args, kwargs)
            self.losses.append(call)
            self._stop_if_done()
            call.value = func(*args, **kwargs)
            return call.value
        return func(*args, **kwargs)


def pooled(features: Tensor, layer: nn.Module) -> Tensor:
    """Average whatever positions the input or output of ``layer`` has, to (rows, width)."""
    if features.ndim <= 2:
        return features.reshape(len(features), -1)
    weighted = [m for m in layer.modules() if next(m.parameters(recurse=False), None) is not None]
    last = (nn.Linear, nn.LayerNorm, nn.RMSNorm, nn.Embedding, nn.RNNBase)
    if weighted and isinstance(weighted[-1], last) and _ends_in_width(features, weighted[-1]):
        return features.flatten(1, -2).mean(1)
    if getattr(layer, "kernel_size", None) == features.shape[2:]:  # a dense layer in disguise
        return features.flatten(1)
    return features.flatten(2).mean(2)


def _ends_in_width(features: Tensor, layer: nn.Module) -> bool:
    return features.ndim == 3 or any(features.shape[-1] in p.shape for p in layer.parameters())


def as_logits(predictions: Tensor, function: Any) -> Tensor:
    """Undo the sigmoid that the plain binary cross-entropy expects."""
    if function is F.binary_cross_entropy:
        return torch.logit(predictions, eps=1e-7)
    return predictions
