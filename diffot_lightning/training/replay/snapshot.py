"""Everything that a few objects hold, however deep, as it is now, and the way back to it."""

import io
import logging
import random
import socket
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from enum import Enum
from functools import cache, partial
from itertools import chain, tee
from operator import is_
from pathlib import PurePath
from types import BuiltinFunctionType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from diffot_lightning import _torch
from diffot_lightning.training.base.batches import PLAIN

#: A longer container is data, such as a vocabulary. It is restored, but its items are not entered.
LONGEST = 4096
#: Likewise for a NumPy array, whose writes only a copy can show. Tensors have no such limit.
LARGEST_ARRAY = 2**20

_CODE = (type, ModuleType, FunctionType, BuiltinFunctionType, MethodType, partial)
# These reach outside the process or are shared with other threads, so cannot be wound back.
_LIVE = (io.IOBase, socket.socket, threading.Thread, type(threading.Lock()), logging.Logger)
_INERT = (*PLAIN, *_CODE, *_LIVE, Enum, PurePath, Dataset, DataLoader)
# By name, because each of Lightning's two packages has classes of its own.
_LIGHTNINGS = {"Trainer", "Logger", "Strategy"}
_FRAMEWORKS = ("torch", "torchmetrics", "lightning", "pytorch_lightning", "builtins", "typing")


class Snapshot:
    """The attributes, containers and generators that ``roots`` lead to, and a list of tensors.

    It is taken at every replay, of networks with thousands of dictionaries. So it handles a whole
    level of them at a time, in loops that run in C.
    """

    def __init__(self, roots: Iterable[Any]) -> None:
        self.tensors: list[Tensor] = []
        self.loggers: list[nn.Module] = []
        self._live: list[dict[Any, Any]] = []
        self._others: list[tuple[Callable[[], bool], Callable[[], Any]]] = []
        self._iterators: dict[int, Iterator[Any]] = {}
        self._classes: set[type] = set()
        self._sharded = False

        seen: set[int] = set()
        self._next = list(roots)
        while self._next:
            level, self._next = self._next, []
            by_taker = defaultdict(list)
            for node, take in zip(level, map(_TAKERS.__getitem__, map(type, level)), strict=True):
                if take is not None and id(node) not in seen:
                    seen.add(id(node))
                    by_taker[take].append(node)
            for take, nodes in by_taker.items():
                take(self, nodes)
        self._saved = list(map(dict, self._live))

    def _changed(self) -> list[tuple[dict[Any, Any], dict[Any, Any]]]:
        live, saved = (chain.from_iterable(map(dict.values, d)) for d in (self._live, self._saved))
        if [*map(len, self._live)] == [*map(len, self._saved)] and all(map(is_, live, saved)):
            return []
        pairs = zip(self._live, self._saved, strict=True)
        return [(live, saved) for live, saved in pairs if not _same(live.values(), saved.values())]

    def assignments(self) -> list[tuple[dict[Any, Any], Any, Any]]:
        """Each attribute or key that has been set since: its dictionary, its name and its value."""
        return [
            (live, key, value)
            for live, saved in self._changed()
            for key, value in live.items()
            if saved.get(key, saved) is not value and not isinstance(value, _Borrowed)
        ]

    def lend_iterators(self) -> None:
        """Let iterators be read without being used up."""
        for live, saved in zip(self._live, self._saved, strict=True) if self._iterators else ():
            for key, value in saved.items():
                if id(value) in self._iterators:
                    live[key] = _Borrowed(saved, key)

    def restore(self) -> bool:
        """Put everything back, and return whether anything had changed."""
        changed = False
        for live, saved in self._changed():
            values = [v.unread if type(v) is _Borrowed else v for v in live.values()]
            changed |= not _same(values, saved.values())
            live.clear()
            live.update(saved)
        for is_unchanged, put_back in self._others:
            if not is_unchanged():
                changed = True
                put_back()
        return changed

    def _enter(self, containers: Iterable[Any]) -> None:
        self._next += chain.from_iterable(items for items in containers if len(items) <= LONGEST)

    def _tensors(self, nodes: list[Tensor]) -> None:
        self.tensors += nodes

    def _dicts(self, nodes: list[dict[Any, Any]]) -> None:
        self._live += nodes
        self._enter(map(dict.values, filter(None, nodes)))

    def _modules(self, nodes: list[nn.Module]) -> None:
        attributes = list(map(vars, nodes))
        self._sharded = self._sharded or any(map(_torch.is_sharded, nodes))
        self._live += attributes
        self._dicts(_torch.registries(nodes, parameters=not self._sharded))
        self._next += [held[name] for held in attributes for name in held.keys() - _torch.STOCK]
        kinds: set[Any] = set(map(type, nodes))
        for owner in {base for kind in kinds for base in _users_classes(kind)} - self._classes:
            self._classes.add(owner)
            self._named(owner, _class_data(owner))
        logging_kinds = {kind for kind in kinds if hasattr(kind, "log_dict")}
        self.loggers += [node for node in nodes if type(node) in logging_kinds]

    def _collection(self, node: Any) -> None:
        saved = list(node)
        refill = node.update if isinstance(node, set) else node.extend
        self._others.append((lambda: _same(node, saved), lambda: (node.clear(), refill(saved))))
        self._enter([saved])

    def _array(self, node: np.ndarray) -> None:
        if node.size <= LARGEST_ARRAY and node.flags.writeable:
            saved = node.copy()
            same = lambda: node.tobytes() == saved.tobytes()  # noqa: E731
            self._others.append((same, partial(np.copyto, node, saved)))

    def _generator(self, node: Any) -> None:
        read: Any
        write: Any
        if isinstance(node, np.random.Generator):
            bits = node.bit_generator
            read, write = partial(getattr, bits, "state"), partial(setattr, bits, "state")
        elif isinstance(node, random.Random):
            read, write = node.getstate, node.setstate
        else:
            read, write = node.get_state, node.set_state
        saved = read()
        self._others.append((lambda: _same_state(read(), saved), lambda: write(saved)))

    def _object(self, node: Any) -> None:
        attributes = getattr(node, "__dict__", None)
        if isinstance(attributes, dict) and not any(
            isinstance(v, _LIVE) for v in attributes.values()
        ):
            self._dicts([attributes])
        self._named(node, [name for name in _slots(node.__class__) if hasattr(node, name)])

    def _named(self, owner: Any, names: Iterable[str]) -> None:
        for name in names:
            saved = getattr(owner, name)
            same = lambda name=name, saved=saved: getattr(owner, name, None) is saved  # noqa: E731
            self._others.append((same, partial(setattr, owner, name, saved)))
            self._next.append(saved)


class _Borrowed:
    """Reads ahead in an iterator, and leaves its owner one that starts where it was."""

    def __init__(self, saved: dict[Any, Any], key: Any) -> None:
        self.saved, self.key, self.unread = saved, key, saved[key]
        self.ahead: Iterator[Any] | None = None

    def __iter__(self) -> "_Borrowed":
        return self

    def __next__(self) -> Any:
        if self.ahead is None:
            self.saved[self.key], self.ahead = tee(self.unread)
        return next(self.ahead)


Taker = Callable[[Snapshot, list[Any]], Any]


def _each(take: Callable[[Snapshot, Any], Any]) -> Taker:
    return lambda snapshot, nodes: [take(snapshot, node) for node in nodes]


_GENERATORS = torch.Generator, np.random.Generator, np.random.RandomState, random.Random
_BY_BASE: dict[Any, Taker] = {
    Tensor: Snapshot._tensors,
    dict: Snapshot._dicts,
    (list, deque, set, bytearray): _each(Snapshot._collection),
    (tuple, frozenset): Snapshot._enter,
    np.ndarray: _each(Snapshot._array),
    _GENERATORS: _each(Snapshot._generator),
    torch.optim.Optimizer: _each(lambda snapshot, node: snapshot._dicts(node.param_groups)),
    Iterator: _each(lambda snapshot, node: snapshot._iterators.setdefault(id(node), node)),
    object: _each(Snapshot._object),
}


class _Takers(dict[type, Taker | None]):
    """How to record objects of each type, or None to pass them by."""

    def __missing__(self, kind: type) -> Taker | None:
        lightnings = _LIGHTNINGS & {base.__name__ for base in kind.__mro__}
        # The ranks keep torch's distributed objects in step, and the first FSDP its modules too.
        distributed = kind.__module__.startswith("torch.distributed")
        if issubclass(kind, nn.Module):
            self[kind] = None if kind.__name__ == "FullyShardedDataParallel" else Snapshot._modules
        elif issubclass(kind, _INERT) or lightnings or distributed:
            self[kind] = None
        else:
            self[kind] = next(take for base, take in _BY_BASE.items() if issubclass(kind, base))
        return self[kind]


_TAKERS = _Takers()


@cache
def _users_classes(kind: type) -> list[type]:
    return [base for base in kind.__mro__ if base.__module__.split(".")[0] not in _FRAMEWORKS]


@cache
def _class_data(kind: type) -> list[str]:
    """The names of a class's own counters and containers."""
    data = (int, float, list, dict, set, deque, Tensor, np.ndarray)
    return [n for n, value in vars(kind).items() if isinstance(value, data) and n[:2] != "__"]


@cache
def _slots(kind: type) -> list[str]:
    declared = [vars(base) for base in kind.__mro__ if "__slots__" in vars(base)]
    return [n for names in declared for n, v in names.items() if type(v) is MemberDescriptorType]


def _same(live: Any, saved: Any) -> bool:
    return len(live) == len(saved) and all(map(is_, live, saved))


def _same_state(live: Any, saved: Any) -> bool:
    return torch.equal(live, saved) if isinstance(live, Tensor) else repr(live) == repr(saved)
