"""Walking and rebuilding nested batches."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from copy import copy
from numbers import Number
from typing import Any

import numpy as np
from torch import Tensor, nn

#: The keys, indices and attribute names that lead to a part of a batch.
Path = tuple[Any, ...]

PLAIN = (str, bytes, Number, np.generic, type(None))


def children(node: Any) -> dict[Any, Any] | None:
    """The items of a mapping, a sequence or an object that holds tensors, such as a graph."""
    if isinstance(node, list | tuple):
        return dict(enumerate(node))
    if isinstance(node, (Tensor, *PLAIN, nn.Module, type)):
        return None
    if isinstance(node, Mapping):
        return dict(node.items())
    if dataclasses.is_dataclass(node):
        return {field.name: getattr(node, field.name) for field in dataclasses.fields(node)}
    held = getattr(node, "__dict__", {})
    # Lightning takes anything with a ``to`` method for a batch.
    if held and (hasattr(type(node), "to") or any(isinstance(v, Tensor) for v in held.values())):
        return dict(held)
    return None


def rebuilt(node: Any, items: dict[Any, Any]) -> Any:
    """A new container of the same type as ``node``, holding ``items``."""
    if isinstance(node, list | tuple):
        values = list(items.values())
        if hasattr(node, "_fields"):
            return type(node)._make(values)  # type: ignore[union-attr]
        return type(node)(values)
    if isinstance(node, Mapping):
        if type(node) is dict or not isinstance(node, MutableMapping):
            return items
        new = copy(node)
        for key, value in items.items():
            new[key] = value
        return new
    new = copy(node)
    for name, value in items.items():
        if not _poured(value, getattr(new, name), getattr(node, name)):
            object.__setattr__(new, name, value)
    return new


def _poured(value: Any, copied: Any, original: Any) -> bool:
    """Fill a mapping that ``copy`` made anew: a graph's store knows which graph it belongs to."""
    if copied is original or not (
        isinstance(copied, MutableMapping) and isinstance(value, Mapping)
    ):
        return False
    for key, item in value.items():
        if not _poured(item, copied.get(key), original.get(key)):
            copied[key] = item
    return True


def tensors(node: Any, path: Path = ()) -> Iterator[tuple[Path, Tensor]]:
    """Every tensor in a batch, with its path."""
    if isinstance(node, Tensor):
        yield path, node
    elif node is not None and not is_column(node):
        for key, child in (children(node) or {}).items():
            yield from tensors(child, (*path, key))


def first_tensor(node: Any) -> Tensor | None:
    """The first tensor in a batch, if any."""
    for _, tensor in tensors(node):
        return tensor
    return None


def at(node: Any, path: Path) -> Any:
    """The part of a batch at ``path``, or None if it has none."""
    for key in path:
        node = (children(node) or {}).get(key)
    return node


def mapped(
    node: Any, change: Callable[[Path, Any], Any], path: Path = (), kind: Any = Tensor
) -> Any:
    """The batch in new containers, with ``change`` applied to each tensor."""
    if isinstance(node, kind):
        return change(path, node)
    if is_column(node):
        return copy(node)
    if (items := children(node)) is None:
        return node
    return rebuilt(node, {k: mapped(item, change, (*path, k), kind) for k, item in items.items()})


def replaced(node: Any, parts: Mapping[Path, Any]) -> Any:
    """The batch with other values at some paths."""
    if () in parts:
        return parts[()]
    items = children(node) or {}
    for key in {path[0] for path in parts}:
        inside = {path[1:]: part for path, part in parts.items() if path[0] == key}
        items[key] = replaced(items.get(key), inside)
    return rebuilt(node, items) if parts else node


def shallow(batch: Any) -> Any:
    """The same tensors in new containers, which a step may pop from."""
    return mapped(batch, lambda _, tensor: tensor)


def cloned(batch: Any) -> Any:
    """A copy that a step may change in place."""
    return mapped(
        batch,
        lambda _, v: v.clone() if isinstance(v, Tensor) else v.copy(),
        (),
        Tensor | np.ndarray,
    )


def count_rows(batch: Any) -> int:
    """How many samples a batch holds, going by its outermost arrays or lists of samples."""
    if isinstance(graphs := getattr(batch, "num_graphs", None), int):
        return graphs
    level = [batch]
    while level:
        arrays = [node for node in level if isinstance(node, Tensor | np.ndarray) and node.ndim]
        if arrays:  # labels show which axis is the samples', if time comes first
            labels = (a for a in arrays if a.ndim == 1 and len(a) in arrays[0].shape[:2])
            return len(next(labels, arrays[0]))
        if columns := [node for node in level if is_column(node) and node]:
            return len(columns[0])
        if len(level) > 1 and all(map(_lists_samples, level)) and len(set(map(len, level))) == 1:
            return len(level[0])
        level = [child for node in level for child in (children(node) or {}).values()]
    return 1


def _lists_samples(node: Any) -> bool:
    """Whether this is a list of like things, as a detector's images and their boxes are."""
    plain = isinstance(node, list | tuple) and not hasattr(node, "_fields")
    return plain and len({(type(item), getattr(item, "ndim", None)) for item in node}) == 1


def is_column(node: Any) -> bool:
    """Whether this is a list of plain values, as collated strings are."""
    plain = isinstance(node, list | tuple) and not hasattr(node, "_fields")
    return plain and all(issubclass(kind, PLAIN) for kind in set(map(type, node)))


def describe(path: Path) -> str:
    """A path as users would write it."""
    return "batch" + "".join(f"[{key!r}]" for key in path)


def outline(node: Any) -> str:
    """A batch's structure, without its values."""
    items = None if is_column(node) else children(node)
    if items is None:
        return f"tensor{(*node.shape,)}" if isinstance(node, Tensor) else type(node).__name__
    if isinstance(node, list | tuple):
        return f"({', '.join(map(outline, items.values()))})"
    return "{" + ", ".join(f"{key!r}: {outline(item)}" for key, item in items.items()) + "}"
