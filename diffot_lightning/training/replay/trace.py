"""Watching one run of a training step: chosen layers, the dropout before them, and the losses."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from diffot_lightning.training.base.batches import first_tensor, mapped
from diffot_lightning.training.base.patching import Stop, around
from diffot_lightning.training.replay.user_loss import LOSSES, LossCall

_DROPOUTS = (F.dropout, F.dropout1d, F.dropout2d, F.dropout3d, F.alpha_dropout)
BACKWARDS = (Tensor.backward, torch.autograd.backward, torch.autograd.grad)

#: A dropout's input and its output.
Dropped = tuple[Tensor, Tensor]


@dataclass(frozen=True)
class Share:
    """One batch's rows among those of a joined call."""

    start: int
    stop: int
    total: int

    def of(self, tensor: Tensor) -> Tensor:
        """The batch's part of a tensor that has the same number of rows for every sample."""
        return tensor[
            len(tensor) * self.start // self.total : len(tensor) * self.stop // self.total
        ]


@dataclass
class LayerCall:
    """What a layer was given and gave back, and the latest dropout before it."""

    arguments: Any
    result: Any
    dropout: Dropped | None
    #: Which rows are this run's, if the call was a joined one.
    share: Share | None = None
    #: How many operations the trace had noted when the layer returned.
    mark: int = 0
    #: Whether gradients were on. A step may add a call without them now and then, as to log.
    graded: bool = True

    def own(self, tensor: Tensor) -> Tensor:
        """This run's rows of one of the call's tensors."""
        return tensor if self.share is None else self.share.of(tensor)

    @property
    def given(self) -> Tensor | None:
        """The layer's first tensor."""
        return first_tensor(self.arguments)


def undropped(tensor: Tensor, dropout: Dropped | None) -> Tensor:
    """A tensor as it was before the dropout whose output it is a view of, if it is one."""
    if dropout is None or tensor.untyped_storage() is not dropout[1].untyped_storage():
        return tensor
    before, after = dropout
    if tensor is after or before is after:
        return before if tensor is after else tensor
    laid_out = before.new_empty_strided(after.shape, after.stride()).copy_(before)
    offset = tensor.storage_offset() - after.storage_offset()
    return laid_out.as_strided(tensor.shape, tensor.stride(), offset)


class Trace(TorchFunctionMode):
    """The record of one run, which stops as soon as ``enough(trace)`` holds."""

    def __init__(self, enough: Callable[["Trace"], bool] | None = None) -> None:
        super().__init__()
        self.enough = enough
        self.calls: dict[nn.Module, list[LayerCall]] = {}
        self.losses: list[LossCall] = []
        self.dropout: Dropped | None = None
        #: The calls of any functions that it was asked to note, each with its arguments.
        self.functions: list[Any] = []
        self.operations: list[tuple[Any, Any]] = []
        #: What to call in place of ``F.batch_norm``, with its arguments and its keywords.
        self.batch_norm: Callable[[Any, Any], Tensor] | None = None

    @contextmanager
    def watching(self, watched: Iterable[Any]) -> Iterator[None]:
        """Record the calls of some layers and functions inside."""
        watched = dict.fromkeys(watched)
        self.functions = [item for item in watched if not isinstance(item, nn.Module)]
        with ExitStack() as stack:
            for layer in (item for item in watched if isinstance(item, nn.Module)):
                self.calls.setdefault(layer, [])
                stack.enter_context(around(layer, self._layer))
            with self:
                yield

    def _layer(self, layer: nn.Module, forward: Any, args: Any, kwargs: Any) -> Any:
        dropout = self.dropout
        result = forward(*args, **kwargs)
        self.calls[layer].append(self._call((args, kwargs), result, dropout))
        self._stop_if_done()
        return result

    def _call(self, arguments: Any, result: Any, dropout: Dropped | None) -> LayerCall:
        marks = len(self.operations), torch.is_grad_enabled()
        return LayerCall(arguments, result, dropout, None, *marks)

    def _recorded(self) -> Iterable[LayerCall]:
        return (call for calls in self.calls.values() for call in calls)

    def _stop_if_done(self) -> None:
        if self.enough is not None and self.enough(self):
            raise Stop

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in self.functions:
            self.operations.append((func, (args, kwargs)))
            self._stop_if_done()
        if func in _DROPOUTS:
            given = dict(zip(("input", "p", "training", "inplace"), args, strict=False)) | kwargs
            before = given["input"].clone() if given.get("inplace") else given["input"]
            self.dropout = before, func(*args, **kwargs)
            return self.dropout[1]
        if func is F.batch_norm and self.batch_norm is not None:
            return self.batch_norm(args, kwargs)
        if func in BACKWARDS and not (kwargs.get("retain_graph") or kwargs.get("create_graph")):
            for earlier in self._recorded():  # whose graphs this pass frees
                earlier.arguments = mapped(earlier.arguments, lambda _, tensor: tensor.detach())
        if func in LOSSES and torch.is_grad_enabled():
            call = LossCall(func, args, kwargs)
            self.losses.append(call)
            self._stop_if_done()
            call.value = func(*args, **kwargs)
            return call.value
        return func(*args, **kwargs)


def plain(tensor: Tensor) -> Tensor:
    """A tensor without the class that it came in, whose own indexing may be another."""
    return tensor if type(tensor) is Tensor else tensor.as_subclass(Tensor)


def pull(outputs: Tensor, towards: Tensor | float, on: Tensor) -> Tensor:
    """The gradient on ``on`` of ``outputs`` weighted by ``towards``; zeros if they are unlinked."""
    if not (outputs.requires_grad and on.requires_grad):
        return torch.zeros_like(on)
    if isinstance(towards, Tensor):
        towards = towards.to(outputs).expand_as(outputs)
    else:
        towards = torch.full_like(outputs, towards)
    return torch.autograd.grad(outputs, on, towards, retain_graph=True, materialize_grads=True)[0]
