"""Walking nested batches, and dressing a target batch as a source batch."""

import dataclasses
from collections.abc import Callable, Collection, Iterator, Mapping, MutableMapping
from copy import copy
from typing import Any

import torch
from torch import Tensor

#: The keys, indices and field names that lead to a tensor in a batch.
Path = tuple[Any, ...]


def children(node: Any) -> dict[Any, Any] | None:
    """The items of a mapping, sequence or dataclass, or None for anything else."""
    if isinstance(node, Mapping):
        return dict(node.items())
    if isinstance(node, list | tuple):
        return dict(enumerate(node))
    if dataclasses.is_dataclass(node) and not isinstance(node, type):
        return {field.name: getattr(node, field.name) for field in dataclasses.fields(node)}
    return None


def _rebuilt(node: Any, items: dict[Any, Any]) -> Any:
    """A new container of the same type as ``node``, holding ``items``."""
    if isinstance(node, list | tuple):
        values = list(items.values())
        return type(node)(*values) if hasattr(node, "_fields") else type(node)(values)
    if not isinstance(node, Mapping):
        return dataclasses.replace(node, **items)
    if type(node) is dict or not isinstance(node, MutableMapping):
        return items
    node = copy(node)
    for key, value in items.items():
        node[key] = value
    return node


def tensors(node: Any, path: Path = ()) -> Iterator[tuple[Path, Tensor]]:
    """Every tensor in a batch, with its path."""
    if isinstance(node, Tensor):
        yield path, node
    else:
        for key, child in (children(node) or {}).items():
            yield from tensors(child, (*path, key))


def first_tensor(node: Any) -> Tensor | None:
    """The first tensor in a batch, if any."""
    for _, tensor in tensors(node):
        return tensor
    return None


def mapped(node: Any, change: Callable[[Path, Tensor], Any], path: Path = ()) -> Any:
    """The batch in new containers, with ``change`` applied to each tensor."""
    if isinstance(node, Tensor):
        return change(path, node)
    if (items := children(node)) is None:
        return node
    return _rebuilt(node, {k: mapped(child, change, (*path, k)) for k, child in items.items()})


def shallow(batch: Any) -> Any:
    """The same tensors in new containers, which a step may pop from."""
    return mapped(batch, lambda _, tensor: tensor)


def cloned(batch: Any) -> Any:
    """A copy that a step may change in place."""
    return mapped(batch, lambda _, tensor: tensor.clone())


def count_rows(batch: Any) -> int:
    """How many samples a batch holds."""
    for _, tensor in tensors(batch):
        if tensor.ndim:
            return len(tensor)
    while items := children(batch):  # there are only lists, as of texts
        size, batch = len(items), next(iter(items.values()))
        if children(batch) is None:
            return size
    return 1


def resized(node: Any, before: int, after: int) -> Any:
    """Repeat or cut a batch of ``before`` samples to ``after``."""
    if isinstance(node, Tensor):
        if node.shape[:1] != (before,):
            return node
        return node[torch.arange(after, device=node.device) % before]
    if _is_column(node) and len(node) == before:
        return type(node)(node[index % before] for index in range(after))
    if (items := children(node)) is None:
        return node
    return _rebuilt(node, {key: resized(child, before, after) for key, child in items.items()})


def describe(path: Path) -> str:
    """A path as users would write it."""
    return "batch" + "".join(f"[{key!r}]" for key in path)


def dressed(target: Any, source: Any, inputs: Collection[Path]) -> Any:
    """The target's data in the source batch's structure, with placeholders for what it lacks.

    ``inputs`` are the paths that the network reads. None of them is ever a placeholder.
    """
    sizes, taken = (count_rows(source), count_rows(target)), []

    def dress(given: Any, model: Any, path: Path) -> Any:
        slots = None if _is_column(model) else children(model)
        if slots is None:
            if isinstance(model, Tensor) and not isinstance(given, Tensor):
                given = _only_input(given, path)
            taken.append(path)
            return given
        read = [key for key in slots if any(p[: len(path) + 1] == (*path, key) for p in inputs)]
        found = _matched(given, model, slots, read)
        if missing := [key for key in read if key not in found]:
            raise ValueError(
                f"The network reads {describe((*path, missing[0]))}, which the target's batches "
                f"lack: they look like {_outline(target)}, and the source's like "
                f"{_outline(source)}. Give target= the same inputs as the source."
            )
        return _rebuilt(
            model,
            {
                key: dress(found[key], slot, (*path, key))
                if key in found
                else resized(slot, *sizes)
                for key, slot in slots.items()
            },
        )

    batch = dress(target, source, ())
    if not taken:
        raise ValueError(
            f"The target's batches, {_outline(target)}, share nothing with the source's, "
            f"{_outline(source)}. Give target= the same keys as the source."
        )
    return batch


def _matched(given: Any, model: Any, slots: dict[Any, Any], read: list[Any]) -> dict[Any, Any]:
    """Which part of ``given`` fills which of the model's ``slots``."""
    parts = None if _is_column(given) else children(given)
    ordered = isinstance(model, list | tuple)
    first = read[0] if read else next(iter(slots), None)
    if parts is None:
        return {first: given}
    if isinstance(given, list | tuple):
        nested = children(slots.get(first)) is not None and not _is_column(slots[first])
        if nested and isinstance(parts.get(0), Tensor) and len(read) <= 1:
            return {first: given}  # (x1, x2) for a source of ((x1, x2), y)
        if ordered:
            keys = read if len(parts) == len(read) else list(slots)
            return dict(zip(keys, parts.values(), strict=False))
        return {first: parts[0]} if parts and len(read) <= 1 else {}
    if ordered:
        names = getattr(model, "_fields", ())
        return {i: parts[name] for i, name in enumerate(names) if name in parts} or {first: given}
    return {key: part for key, part in parts.items() if key in slots}


def _only_input(given: Any, path: Path) -> Any:
    """The tensor that a richer target batch holds for a plain tensor of the source's."""
    found = [tensor for _, tensor in tensors(given)]
    if len(found) == 1 or (found and isinstance(given, list | tuple)):
        return found[0]
    if len(found) > 1:
        raise ValueError(
            f"The source's {describe(path)} is one tensor, but the target offers "
            f"{_outline(given)}. Make the items of target= look like the source's."
        )
    return given


def _is_column(node: Any) -> bool:
    """Whether this is a list of one plain value per sample, as collated strings are."""
    plain = isinstance(node, list | tuple) and not hasattr(node, "_fields")
    return plain and all(isinstance(item, str | bytes | int | float) for item in node)


def _outline(node: Any) -> str:
    items = None if _is_column(node) else children(node)
    if items is None:
        return f"tensor{(*node.shape,)}" if isinstance(node, Tensor) else type(node).__name__
    if isinstance(node, list | tuple):
        return f"({', '.join(map(_outline, items.values()))})"
    return "{" + ", ".join(f"{key!r}: {_outline(item)}" for key, item in items.items()) + "}"
