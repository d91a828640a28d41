"""A closer trace, for the first step: where every tensor's values came from."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import count
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from diffot_lightning import _torch
from diffot_lightning.training.base import batches
from diffot_lightning.training.replay.trace import LOSSES, LayerCall, Trace

# These take only a shape, a type or a device from their other arguments, or from all of them.
_VALUES_FROM_FIRST = {"to", "type_as", "view_as", "reshape_as", "expand_as"}
_VALUES_FROM_NONE = {"new_zeros", "new_ones", "new_full", "new_empty", "new_tensor"}
# These leave a head's output meaning what it did. Cross-entropy is blind to a log_softmax.
_HARMLESS = _VALUES_FROM_FIRST | {
    *("view", "reshape", "squeeze", "unsqueeze", "flatten", "contiguous", "clone"),
    *("float", "double", "log_softmax"),
}


@dataclass
class Visit:
    """One call of one module, without its tensors."""

    module: nn.Module
    number: int  # how many calls of the same module came before
    start: int
    in_checkpoint: bool
    in_reentrant_checkpoint: bool
    #: The first dimension of each tensor that went in or came out, or None for a scalar.
    rows: list[int | None]
    end: int | None = None
    output_shape: tuple[int, ...] = ()
    trains: bool = False
    #: The paths in the batch that its output depends on.
    reads: frozenset[batches.Path] = frozenset()
    #: Whether it stored a tensor on itself, where later code may read it.
    stashes: bool = False


@dataclass(frozen=True)
class Origin:
    """Where a tensor's values came from."""

    paths: frozenset[batches.Path] = frozenset()
    learned: bool = False  # some parameter had a part
    weights: bool = False  # only parameters had a part
    #: The latest layer on the way here, unless a bare weight matrix came after it.
    layer: tuple[Visit, LayerCall] | None = field(default=None, repr=False)
    #: Whether the values are still that layer's output.
    direct: bool = False


class Lineage(Trace):
    """A trace of every module, which follows values through every torch function.

    It works on values rather than on autograd, so it also sees through frozen layers. It keeps a
    layer's tensors only while something that came straight from them is alive.
    """

    def __init__(
        self,
        root: nn.Module,
        batch: Any,
        named: list[nn.Module],
        enough: Callable[[Any], bool] | None = None,
    ) -> None:
        super().__init__(enough)
        self.root = root
        self.named = named
        self.visits: list[Visit] = []
        #: For each of ``losses``, the origins of its two operands.
        self.loss_origins: list[tuple[Origin, Origin]] = []
        self._clock = count()
        self._counts: dict[nn.Module, int] = {}
        self._origins = WeakIdKeyDictionary()
        for path, tensor in batches.tensors(batch):
            self._origins[tensor] = Origin(frozenset([path]))

    @contextmanager
    def following(self) -> Iterator[None]:
        """Record what runs inside, uncompiled."""
        with torch.compiler.set_stance("force_eager"), self.watching(self.root.modules()):
            yield

    def origin(self, tensor: Tensor) -> Origin:
        """What is known of a tensor."""
        if isinstance(tensor, nn.Parameter):
            return Origin(learned=True, weights=True)
        return self._origins.get(tensor, Origin())

    def _layer(self, layer: nn.Module, forward: Any, args: Any, kwargs: Any) -> Any:
        number = self._counts[layer] = self._counts.get(layer, -1) + 1
        checkpoints = _torch.in_checkpoint(), _torch.in_reentrant_checkpoint()
        visit = Visit(layer, number, next(self._clock), *checkpoints, _rows((args, kwargs)))
        self.visits.append(visit)
        dropout, stored = self.dropout, _stored(layer)
        result = forward(*args, **kwargs)
        visit.end, visit.stashes = next(self._clock), not _stored(layer) <= stored
        visit.rows += _rows(result)

        given, output = batches.first_tensor((args, kwargs)), batches.first_tensor(result)
        call = LayerCall(given, output, dropout)
        if layer in self.named:
            self.calls[layer].append(call)
        if output is not None:
            origin = self.origin(output)
            visit.output_shape, visit.trains = tuple(output.shape), output.requires_grad
            visit.reads = origin.paths
            if origin.layer is None and layer is not self.root and _holds_a_matrix(layer):
                self._origins[output] = replace(
                    origin, layer=(visit, self._untracked(call)), direct=True
                )
        return result

    def _untracked(self, call: LayerCall) -> LayerCall:
        """Aliases with no origin, so that holding a layer does not hold all those before it."""
        kept = [call.clean_input, call.output]
        given, output = (t if t is None else t.view(t.shape) for t in kept)
        for alias in (given, output):
            if alias is not None:
                self._origins.pop(alias, None)
        return LayerCall(given, output, None)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        operands = [tensor for _, tensor in batches.tensors((args, kwargs))]
        if name in _VALUES_FROM_NONE or name.endswith("_like"):
            operands = []
        elif name in _VALUES_FROM_FIRST:
            operands = operands[:1]
        if func in LOSSES:
            self.loss_origins.append((self.origin(args[0]), self.origin(args[1])))
        result = super().__torch_function__(func, types, args, kwargs)
        written = [args[0]] if name == "__setitem__" else [t for _, t in batches.tensors(result)]
        if written and operands:
            origin = self._merged(operands, harmless=name in _HARMLESS)
            for tensor in written:
                self._origins[tensor] = origin
        return result

    def _merged(self, operands: list[Tensor], harmless: bool) -> Origin:
        origins = [self.origin(tensor) for tensor in operands]
        layers = [origin.layer for origin in origins if origin.layer]
        if any(o.weights and t.ndim > 1 for o, t in zip(origins, operands, strict=True)):
            layers = []
        return Origin(
            paths=frozenset().union(*(origin.paths for origin in origins)),
            learned=any(origin.learned for origin in origins),
            weights=all(origin.weights for origin in origins),
            layer=max(layers, key=lambda layer: layer[0].start, default=None),
            direct=harmless and origins[0].direct,
        )


def _rows(values: Any) -> list[int | None]:
    return [len(tensor) if tensor.ndim else None for _, tensor in batches.tensors(values)]


def _stored(module: nn.Module) -> set[int]:
    own = {name: value for name, value in vars(module).items() if name not in _REGISTRIES}
    return {id(tensor) for _, tensor in batches.tensors(own)}


_REGISTRIES = frozenset(vars(nn.Module()))


def _holds_a_matrix(module: nn.Module) -> bool:
    own = module.parameters(recurse=nn.utils.parametrize.is_parametrized(module))
    return any(parameter.ndim > 1 for parameter in own)
