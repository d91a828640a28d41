"""Running the user's code so that it leaves no trace on their objects.

Nothing is assumed of what the code does. Whatever the objects hold is noted before and put back
after, and each write to one of their tensors is noted as it happens.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache, cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from diffot_lightning.training.base.batches import tensors
from diffot_lightning.training.base.internals import silenced
from diffot_lightning.training.replay.snapshot import Snapshot

_OPERATORS = ("add", "sub", "mul", "truediv", "floordiv", "div", "mod", "pow", "and", "or", "xor")
_IN_PLACE = {"__setitem__", *(f"__i{name}__" for name in _OPERATORS)}
#: These may write to any buffer that they are given, and their names do not say so.
_COVERT = {"batch_norm", "instance_norm", "fused_moving_avg_obs_fake_quant", "numpy", "__array__"}
#: These change a tensor itself, and not the values that it shares with its views.
_REBINDING = {"__set__", "requires_grad_", "resize_", "resize_as_", "set_", "detach_"}


@dataclass
class Effects:
    """What an isolated run did. ``changed`` is known once it has ended."""

    snapshot: Snapshot
    changed: bool = False


@contextmanager
def isolated(roots: Iterable[Any]) -> Iterator[Effects]:
    """Undo whatever is done inside to ``roots``, and keep it out of their logs."""
    snapshot = Snapshot(roots)
    effects, journal = Effects(snapshot), _Journal(snapshot.tensors)
    try:
        with ExitStack() as stack:
            # Compiled code cannot be stopped part of the way through.
            stack.enter_context(torch.compiler.set_stance("force_eager"))
            stack.enter_context(torch.set_grad_enabled(torch.is_grad_enabled()))
            for module in snapshot.loggers:
                stack.enter_context(silenced(module))
            snapshot.lend_iterators()
            with journal:
                yield effects
    finally:
        effects.changed = journal.undo() | snapshot.restore()


class _Journal(TorchFunctionMode):
    """Notes how to undo each write to some tensors, through whichever view it is made."""

    def __init__(self, watched: list[Tensor]) -> None:
        super().__init__()
        self.watched = watched
        self._undo: list[Callable[[], Any]] = []

    @cached_property
    def _identities(self) -> set[int]:
        return set(map(id, self.watched))

    @cached_property
    def _storages(self) -> set[int]:
        return {_storage(tensor) for tensor in self.watched} - {0}

    def _watches(self, value: Any) -> bool:
        if not isinstance(value, Tensor) or nn.parameter.is_lazy(value):
            return False
        # Most writes are to activations, which need no look at storage.
        return id(value) in self._identities or (
            value.grad_fn is None and _storage(value) in self._storages
        )

    def undo(self) -> bool:
        """Undo the writes, and return whether there were any."""
        with torch.no_grad():
            for step in reversed(self._undo):
                step()
        return bool(self._undo)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if not (_may_write(name) or "out" in kwargs) or kwargs.get("training") is False:
            return func(*args, **kwargs)
        if name == "backward":  # which adds to the gradients of this and of earlier batches
            for tensor in (t for t in self.watched if t.is_leaf and t.requires_grad):
                self._undo.append(_as_it_is(tensor))
                tensor.grad = None
            return func(*args, **kwargs | {"retain_graph": True})
        if name in _REBINDING:
            if self._watches(tensor := args[0]):
                self._undo.append(_as_it_is(tensor))
                tensor.data = tensor.data.clone() if "resize" in name else tensor.data
            return func(*args, **kwargs)

        key = next((key for key in ("out", "tensor") if key in kwargs), None)
        given = (args, kwargs) if name in _COVERT else args[0] if key is None else kwargs[key]
        written = [tensor for _, tensor in tensors(given) if self._watches(tensor)]
        if name in _COVERT:
            written = [tensor for tensor in written if not isinstance(tensor, nn.Parameter)]
        self._undo += [partial(tensor.data.copy_, tensor.data.clone()) for tensor in written]
        if not written or name in _COVERT:
            return func(*args, **kwargs)
        # A write through ``data`` is hidden from autograd, which may hold the tensor for the
        # source's backward pass. By then it is as it was.
        hidden = given.data if isinstance(given, Tensor) else [tensor.data for tensor in given]
        with torch.no_grad():
            if key is None:
                func(hidden, *args[1:], **kwargs)
            else:
                func(*args, **kwargs | {key: hidden})
        return given


@cache
def _may_write(name: str) -> bool:
    in_place = name.endswith("_") and not name.endswith("__")
    return in_place or name in _IN_PLACE | _COVERT | _REBINDING | {"backward"}


def _storage(tensor: Tensor) -> int:
    plain = tensor.layout == torch.strided and not nn.parameter.is_lazy(tensor)
    return id(tensor.untyped_storage()) if plain else 0


def _as_it_is(tensor: Tensor) -> Callable[[], None]:
    """What gives a tensor its present storage, gradient and flag again."""
    data, flag, gradient = (
        tensor.data,
        tensor.requires_grad,
        tensor.grad if tensor.is_leaf else None,
    )

    def restore() -> None:
        tensor.data = data
        if tensor.is_leaf:
            tensor.requires_grad_(flag).grad = gradient

    return restore
