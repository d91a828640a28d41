"""The data sets, samplers and loaders that a loader is made of, and copies that leave it be."""

import random
from collections import deque
from collections.abc import Iterator
from copy import copy, deepcopy
from io import IOBase
from multiprocessing.queues import Queue as ProcessQueue
from queue import Queue
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset, Sampler

from diffot_lightning._torch import LOADER_WORKERS

_GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
#: A longer list holds rows, and is not searched unless it begins with a data set.
_LONGEST_PIPELINE = 256
#: The attributes of a loader or a batch sampler that hold a part, whatever its class.
_SLOTS = ("dataset", "sampler", "batch_sampler")


def parts(root: Any) -> list[Any]:
    """``root`` and every part within it, each once, and each after those that it holds."""
    return list(_walk(root, set()))


def _walk(part: Any, seen: set[int]) -> Iterator[Any]:
    if id(part) not in seen:
        seen.add(id(part))
        for name, value in _attributes(part).items():
            for inner in _held(name, value):
                yield from _walk(inner, seen)
        yield part


def twin(root: Any, replacing: dict[int, Any] | None = None) -> Any:
    """A copy that shares the rows, and can be read without moving the original on.

    Each part is copied, with the containers, generators and indices in which it might keep its
    place. ``replacing`` maps the ids of parts to what should stand in for them.
    """
    made = dict(replacing or {})

    def copied(value: Any) -> Any:
        if id(value) in made:
            return made[id(value)]
        if isinstance(value, _GENERATORS) or _is_index(value):
            return value if isinstance(value, random.SystemRandom) else deepcopy(value)
        if type(value) in (list, tuple) and _may_hold_parts(value):
            return type(value)(made.get(id(member), member) for member in value)
        if type(value) is dict and _may_hold_parts(value.values()):
            return {key: made.get(id(member), member) for key, member in value.items()}
        return copy(value) if type(value) in (list, dict, set, deque) else value

    for part in parts(root):
        # The copy of a part with a finaliser would close the files that the two share.
        if id(part) not in made and _is_object(part) and not hasattr(part, "__del__"):
            made[id(part)] = altered(part, **{k: copied(v) for k, v in _attributes(part).items()})
    return made.get(id(root), root)


def altered(part: Any, /, **attributes: Any) -> Any:
    """A shallow copy with some attributes changed. No constructor or setter runs."""
    try:  # copy() would run __getstate__, which may drop what only a worker can open again
        other = copy(part) if getattr(part, "__slots__", ()) else object.__new__(type(part))
    except TypeError:  # it extends a built-in type
        other = copy(part)
    vars(other).update(vars(part) | attributes)
    if isinstance(part, DataLoader):
        vars(other)[LOADER_WORKERS] = None
    return other


def runs_out(value: Any) -> bool:
    """Whether reading this uses it up, as it does a generator, an open file or a queue."""
    if isinstance(value, IOBase | Queue | ProcessQueue):
        return True
    if not isinstance(value, Iterator) or isinstance(value, IterableDataset):
        return False
    # A class of the user's may start afresh in its __iter__, and most do.
    return not hasattr(value, "__dict__") or type(value).__module__.startswith("torch.utils")


def is_live(root: Any) -> bool:
    """Whether even a twin's reading would take rows from the original."""
    readers = (part for part in parts(root) if hasattr(part, "__iter__"))
    return any(runs_out(value) for part in readers for value in _attributes(part).values())


def _is_object(value: Any) -> bool:
    return hasattr(value, "__dict__") and not isinstance(value, Tensor | np.ndarray)


def _attributes(part: Any) -> dict[str, Any]:
    attributes = vars(part) if _is_object(part) else {}
    if isinstance(part, DataLoader):
        return {name: value for name, value in attributes.items() if name != LOADER_WORKERS}
    return attributes


def _held(name: str, value: Any) -> list[Any]:
    members = value.values() if type(value) is dict else value
    if type(value) in (list, tuple, dict):
        return list(filter(_is_part, members)) if _may_hold_parts(members) else []
    return [value] if _is_part(value) or (name in _SLOTS and _is_object(value)) else []


def _is_part(value: Any) -> bool:
    return isinstance(value, Dataset | Sampler | DataLoader) or hasattr(type(value), "set_epoch")


def _may_hold_parts(members: Any) -> bool:
    return len(members) <= _LONGEST_PIPELINE or _is_part(next(iter(members)))


def _is_index(value: Any) -> bool:
    """Whether this is a counter or an order, which a part may change in place."""
    if type(value) is np.ndarray:
        return value.ndim <= 1 and value.dtype.kind in "iu"
    return type(value) is Tensor and value.ndim <= 1 and value.dtype == torch.int64
