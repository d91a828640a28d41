"""Everything that a few objects hold, however deep, as it is now, and the way back to it."""

import io
import logging
import random
import socket
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from enum import Enum
from functools import cache, partial
from itertools import tee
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

    It is taken at every replay, so each type's handling is looked up once.
    """

    def __init__(self, roots: Iterable[Any]) -> None:
        self.tensors: list[Tensor] = []
        self.loggers: list[nn.Module] = []
        self._dicts: list[tuple[dict[Any, Any], dict[Any, Any]]] = []
        self._others: list[tuple[Callable[[], bool], Callable[[], Any]]] = []
        self._iterators: dict[int, Iterator[Any]] = {}
        self._classes: set[type] = set()
        self._sharded = False

        seen, self._next = set(), list(roots)
        while self._next:
            level, self._next = self._next, []
            for node in level:
                kind: Any = type(node)
                if (take := _taker(kind)) is not None and id(node) not in seen:
                    seen.add(id(node))
                    take(self, node)

    def assignments(self) -> list[tuple[dict[Any, Any], Any, Any]]:
        """Each attribute or key that has been set since: its dictionary, its name and its value."""
        return [
            (live, key, value)
            for live, saved in self._dicts
            if not _same(live.values(), saved.values())
            for key, value in live.items()
            if saved.get(key, saved) is not value and not isinstance(value, _Borrowed)
        ]

    def lend_iterators(self) -> None:
        """Let iterators be read without being used up."""
        for live, saved in self._dicts if self._iterators else ():
            for key, value in saved.items():
                if id(value) in self._iterators:
                    live[key] = _Borrowed(saved, key)

    def restore(self) -> bool:
        """Put everything back, and return whether anything had changed."""
        changed = False
        for live, saved in self._dicts:
            if not _same(live.values(), saved.values()):
                values = [v.unread if type(v) is _Borrowed else v for v in live.values()]
                changed |= not _same(values, saved.values())
                live.clear()
                live.update(saved)
        for is_unchanged, put_back in self._others:
            if not is_unchanged():
                changed = True
                put_back()
        return changed

    def _enter(self, items: Any) -> None:
        if len(items) <= LONGEST:
            self._next += items

    def _dict(self, node: dict[Any, Any]) -> None:
        self._dicts.append((node, dict(node)))
        self._enter(node.values())

    def _collection(self, node: Any) -> None:
        saved = list(node)
        refill = node.update if isinstance(node, set) else node.extend
        self._others.append((lambda: _same(node, saved), lambda: (node.clear(), refill(saved))))
        self._enter(saved)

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

    def _module(self, node: nn.Module) -> None:
        kind: Any = type(node)
        attributes = vars(node)
        self._dicts.append((attributes, attributes.copy()))
        names = attributes.keys() - _torch.IDLE_REGISTRIES
        if isinstance(node, _torch.BatchNorm):  # whose statistics are ``norms``' to govern
            names.discard("_buffers")
        self._sharded = self._sharded or _torch.is_sharded(node)
        if self._sharded:  # FSDP swaps and frees its parameters, and keeps its own account of that
            names.discard("_parameters")
        self._next += map(attributes.__getitem__, names)
        for owner in _users_classes(kind):
            if owner not in self._classes:
                self._classes.add(owner)
                self._named(owner, _class_data(owner))
        if hasattr(kind, "log_dict"):
            self.loggers.append(node)

    def _object(self, node: Any) -> None:
        attributes = getattr(node, "__dict__", None)
        if attributes is not None and not any(isinstance(v, _LIVE) for v in attributes.values()):
            self._dict(attributes)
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


@cache
def _taker(kind: type) -> Callable[[Snapshot, Any], Any] | None:
    """How to record an object of this type, or None to pass it by."""
    if issubclass(kind, nn.Module):
        return None if kind.__name__ == "FullyShardedDataParallel" else Snapshot._module
    if kind.__module__.startswith("torch.distributed"):  # which the ranks keep in step
        return None
    if issubclass(kind, _INERT) or _LIGHTNINGS & {base.__name__ for base in kind.__mro__}:
        return None
    generators = torch.Generator, np.random.Generator, np.random.RandomState, random.Random
    takers: dict[Any, Callable[[Snapshot, Any], Any]] = {
        Tensor: lambda snapshot, node: snapshot.tensors.append(node),
        dict: Snapshot._dict,
        (list, deque, set, bytearray): Snapshot._collection,
        (tuple, frozenset): Snapshot._enter,
        np.ndarray: Snapshot._array,
        generators: Snapshot._generator,
        torch.optim.Optimizer: lambda snapshot, node: snapshot._enter(node.param_groups),
        Iterator: lambda snapshot, node: snapshot._iterators.setdefault(id(node), node),
    }
    return next(
        (take for kinds, take in takers.items() if issubclass(kind, kinds)), Snapshot._object
    )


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
