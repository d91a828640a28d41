"""A closer trace, for the first step: where every tensor's values came from."""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import count
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary
from torchmetrics import Metric

from diffot_lightning import _torch
from diffot_lightning.training.base import batches
from diffot_lightning.training.base.batches import Path
from diffot_lightning.training.replay.trace import BACKWARDS, LayerCall, Trace
from diffot_lightning.training.replay.user_loss import LOSSES

# These take only a shape, a type or a device from their other arguments, or from all of them.
_VALUES_FROM_FIRST = {"to", "type_as", "view_as", "reshape_as", "expand_as"}
_VALUES_FROM_NONE = {"new_zeros", "new_ones", "new_full", "new_empty", "new_tensor"}
_ESCAPES = {"item", "tolist", "numpy", "__bool__", "__int__", "__float__", "__index__"}
_RESHAPES = {"view", "reshape", "view_as", "reshape_as"}
_PERMUTES = {"permute", "transpose", "movedim", "moveaxis", "swapaxes", "swapdims", "__get__"}
# These leave a head's output meaning what it did. Cross-entropy is blind to a log_softmax.
_HARMLESS = _VALUES_FROM_FIRST | {
    *("view", "reshape", "squeeze", "unsqueeze", "flatten", "contiguous", "clone"),
    *("float", "double", "log_softmax"),
}
#: How many of the latest calls keep their tensors. Keeping all would undo activation checkpointing.
_RECENT = 32


@dataclass(eq=False)
class Visit:
    """One call of one module."""

    module: nn.Module
    #: How many calls of the same module came before. Calls without gradients count down from −1.
    number: int
    start: int
    in_checkpoint: bool
    in_reentrant_checkpoint: bool
    #: The first dimension of each tensor that went in or came out, or None for a scalar.
    rows: list[int | None]
    #: The origin of its first input, and of each tensor that it returned.
    given: "Origin"
    outputs: dict[Path, "Origin"] = field(default_factory=dict, repr=False)
    end: int = 0
    #: Whether it applied a weight matrix of its own, and whether another was applied after that.
    weighs: bool = False
    passed: bool = False
    #: Whether it left a choice to chance, so that it may do otherwise next time.
    chances: bool = False
    #: Its tensors, for as long as it may turn out to be the head or to give the features.
    call: LayerCall | None = field(default=None, repr=False)

    def holds(self, other: "Visit") -> bool:
        """Whether ``other`` ran inside this call, or is this call."""
        return self.start <= other.start < self.end


#: One of the tensors that a call returned.
Member = tuple[Visit, Path]


@dataclass(frozen=True)
class Origin:
    """Where a tensor's values came from."""

    #: The tensors of the loaded batch that had a part, and those that came past every matrix.
    paths: frozenset[Path] = frozenset()
    raw: frozenset[Path] = frozenset()
    learned: bool = False  # some parameter had a part
    weights: bool = False  # only parameters had a part
    #: The layers that applied the last weight matrices, unless those were bare parameters.
    ends: frozenset[Visit] = frozenset()
    #: Whether the values are still the output of the one layer in ``ends``.
    direct: bool = False
    #: The latest module's output on the way here, and the one that the last matrix was applied to.
    made_by: Member | None = None
    feeds: Member | None = None
    #: The outputs of named layers that had a part.
    members: frozenset[Member] = frozenset()
    #: The axis that the last matrix filled, the matrices so far, and when the tensor was made.
    axis: int | None = None
    depth: int = 0
    time: int = 0


class Lineage(Trace):
    """A trace of every module, which follows values through every torch function.

    It works on values rather than on autograd, so it also sees through frozen layers and labels.
    """

    def __init__(self, root: nn.Module, loaded: Any, named: list[nn.Module]) -> None:
        super().__init__()
        self.root = root
        self.named = named
        self.visits: list[Visit] = []
        #: For each of ``losses``, the origins of its two operands.
        self.loss_origins: list[tuple[Origin, Origin]] = []
        #: Each plain operand that met the output of some layers: its operation and its path there.
        self.meetings: list[tuple[int, Path, frozenset[Visit]]] = []
        #: Whether the step ran a backward pass of its own, as for a gradient penalty.
        self.differentiates = False
        #: The loaded tensors whose values were taken out into Python, and when that first happened.
        self.escaped: dict[Path, int] = {}
        self._clock = count(1)
        self._counts: dict[tuple[nn.Module, bool], int] = {}
        self._open: list[Visit] = []
        self._recent: deque[Visit] = deque()
        self._origins = WeakIdKeyDictionary()
        for path, tensor in batches.tensors(loaded):
            self._origins[tensor] = Origin(frozenset([path]), frozenset([path]))

    @contextmanager
    def following(self) -> Iterator[None]:
        """Record what runs inside, uncompiled. Afterwards this reads like any other trace."""
        # A metric's hash changes with its state, and it is no layer.
        layers = [module for module in self.root.modules() if not isinstance(module, Metric)]
        with torch.compiler.set_stance("force_eager"), self.watching(layers):
            yield
        for visit in self.visits:
            forgotten = LayerCall((), None, None, graded=visit.number >= 0)
            self.calls[visit.module].append(visit.call or forgotten)

    def _recorded(self) -> Iterator[LayerCall]:
        return (visit.call for visit in self.visits if visit.call)

    def origin(self, tensor: Tensor | None) -> Origin:
        """What is known of a tensor."""
        if tensor is None or tensor in self._origins:
            return Origin() if tensor is None else self._origins[tensor]
        # FSDP hands layers their weights as plain views of one flat parameter.
        trained = isinstance(tensor, nn.Parameter) or (tensor.requires_grad and not tensor.is_leaf)
        return Origin(learned=trained, weights=trained)

    def _layer(self, layer: nn.Module, forward: Any, args: Any, kwargs: Any) -> Any:
        kind = layer, torch.is_grad_enabled()
        self._counts[kind] = self._counts.get(kind, -1) + 1
        number = self._counts[kind] if kind[1] else ~self._counts[kind]
        checkpoints = _torch.in_checkpoint(), _torch.in_reentrant_checkpoint()
        given = [tensor for _, tensor in batches.tensors((args, kwargs))]
        origin = self.origin(given[0] if given else None)
        visit = Visit(layer, number, next(self._clock), *checkpoints, _rows(given), origin)
        self.visits.append(visit)
        dropout = self.dropout
        self._open.append(visit)
        try:
            result = forward(*args, **kwargs)
        finally:
            self._open.pop()
        visit.end, visit.call = next(self._clock), self._call((args, kwargs), result, dropout)
        for path, tensor in batches.tensors(result):
            if tensor not in self._origins:  # it was made out of sight, as by TorchScript
                operands = [*given, *layer.parameters()]
                visit.weighs = any(map(self._is_matrix, operands))
                self._origins[tensor] = self._merged(operands, "", tensor)
            visit.outputs[path] = self._origins[tensor] = self._returned(visit, path, tensor)
            visit.rows += _rows([tensor])
        self._forget_oldest(visit)
        return result

    def _returned(self, visit: Visit, path: Path, tensor: Tensor) -> Origin:
        origin = self.origin(tensor)
        # A module that applies its matrix to its own layers' output is more than a head.
        alone = origin.feeds is None or origin.feeds[0].start < visit.start
        if visit.weighs and alone and not origin.ends and visit.module is not self.root:
            origin = replace(origin, ends=frozenset([visit]), direct=True)
        if visit.module in self.named:
            origin = replace(origin, members=origin.members | {(visit, path)})
        dropped = "Dropout" in type(visit.module).__name__
        return origin if dropped or origin.weights else replace(origin, made_by=(visit, path))

    def _forget_oldest(self, visit: Visit) -> None:
        self._recent.append(visit)
        if len(self._recent) > _RECENT:
            old = self._recent.popleft()
            last = any(old in origin.ends for origin in old.outputs.values()) and not old.passed
            if not last and old.module not in self.named:
                old.call = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        operands = [tensor for _, tensor in batches.tensors((args, kwargs))]
        if name in _VALUES_FROM_NONE or name.endswith("_like"):
            operands = []
        elif name in _VALUES_FROM_FIRST:
            operands = operands[:1]
        self.differentiates |= func in BACKWARDS
        for operand in operands:  # now, as writing to a plain tensor would make it look trained
            self._origins[operand] = self.origin(operand)
        if name in _ESCAPES or name == "randperm":
            origin = self.origin(operands[0] if operands else None)
            self.escaped = dict.fromkeys(origin.raw, next(self._clock)) | self.escaped
            for visit in () if origin.paths or origin.learned else self._open:
                visit.chances = True
        if len(operands) > 1:
            self._note(func, (args, kwargs))
        result = super().__torch_function__(func, types, args, kwargs)
        if func in LOSSES and torch.is_grad_enabled():
            first, second = self.losses[-1].operands
            self.loss_origins.append((self.origin(first), self.origin(second)))
        written = [args[0]] if name == "__setitem__" else [t for _, t in batches.tensors(result)]
        for tensor in written if operands else ():
            origin = self._merged(operands, name, tensor)
            in_place = tensor is operands[0] and len(operands) > 1
            if in_place and (base := _torch.base_of(tensor)) is not None:
                self._origins[base] = self._merged([base, *operands], name, base)
            self._origins[tensor] = origin
        return result

    def _note(self, func: Any, arguments: Any) -> None:
        """Keep the operands that no weight had a part in, where they meet a layer's output."""
        origins = {path: self.origin(tensor) for path, tensor in batches.tensors(arguments)}
        plain = {path for path, origin in origins.items() if not origin.learned}
        ends = frozenset().union(*(origin.ends for origin in origins.values()))
        # Any other tensor keeps its number of axes and its type, by which operations are counted.
        held = {p for p in plain if ends and batches.at(arguments, p).ndim <= 2}
        kept = batches.mapped(arguments, lambda p, t: t if p in held else _outline(t))
        self.meetings += [(len(self.operations), path, ends) for path in held]
        self.operations.append((func, kept))

    def _is_matrix(self, tensor: Tensor) -> bool:
        return self.origin(tensor).weights and tensor.ndim > 1

    def _merged(self, operands: list[Tensor], name: str, result: Tensor) -> Origin:
        origins = [self.origin(tensor) for tensor in operands]
        if not origins:
            return Origin()
        lead, ahead = max(zip(operands, origins, strict=True), key=lambda pair: pair[1].depth)

        def union(what: str) -> Any:
            return frozenset().union(*(getattr(origin, what) for origin in origins))

        def latest(what: str) -> Member | None:
            members = filter(None, (getattr(origin, what) for origin in origins))
            return max(members, key=lambda member: member[0].end, default=None)

        merged = Origin(
            paths=union("paths"),
            learned=any(origin.learned for origin in origins),
            weights=all(origin.weights for origin in origins),
            made_by=latest("made_by"),
            members=union("members"),
            depth=ahead.depth,
            time=next(self._clock),
        )
        elementwise = name.strip("_").removeprefix("r").removeprefix("i") in ("add", "mul", "sub")
        if merged.weights or elementwise or not any(map(self._is_matrix, operands)):
            return replace(
                merged,
                raw=union("raw"),
                ends=union("ends"),
                direct=name in _HARMLESS and origins[0].direct,
                feeds=latest("feeds"),
                axis=_moved_axis(lead, ahead.axis, result, name),
            )
        for visit in union("ends"):
            visit.passed = True
        if self._open:
            self._open[-1].weighs = True
        axis = 1 if "conv" in name else result.ndim - 1
        return replace(merged, feeds=merged.made_by, axis=axis, depth=ahead.depth + 1)


def _moved_axis(before: Tensor, axis: int | None, after: Tensor, name: str) -> int | None:
    """Where an axis of ``before`` is in ``after``."""
    if axis is None or not 0 <= axis < before.ndim or after.layout != torch.strided:
        return None
    if after.ndim == before.ndim and name not in _PERMUTES | _RESHAPES:
        return axis
    alike = [index for index, size in enumerate(after.shape) if size == before.shape[axis]]
    if name in _PERMUTES:
        alike = [index for index in alike if after.stride(index) == before.stride(axis)]
    usual = after.ndim - 1 if axis == before.ndim - 1 else min(axis, after.ndim - 1)
    return usual if usual in alike or not alike else alike[-1]


def _outline(tensor: Tensor) -> Tensor:
    return torch.empty([0] * tensor.ndim, dtype=tensor.dtype, device="meta")


def _rows(tensors: list[Tensor]) -> list[int | None]:
    return [tensor.size(0) if tensor.ndim else None for tensor in tensors]
