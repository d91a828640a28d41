"""The fields of a batch or of one item, such as its images, its texts or its labels."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from diffot_lightning.training.base.batches import PLAIN, Path, children, is_column

Shape = tuple[int, ...]

#: How many times as varied as every other input a scored field must be to be the main input, as an
#: autoencoder's is. A translator reads labels that are about as varied as its inputs.
_DOMINANT = 4


@dataclass(frozen=True)
class Roles:
    """Which fields a target row must give, and which it may not. It may give any other."""

    #: What the network reads, with the main input first.
    inputs: tuple[Path, ...]
    #: What the loss scores the network against.
    labels: frozenset[Path]
    #: The labels, and whatever else is known not to be read.
    withheld: frozenset[Path]
    #: Whether the inputs are views or batches of one kind, so that one may stand for another.
    stacked: bool = False

    def inside(self, outer: Path) -> "Roles":
        """The roles within one part of the batch."""

        def cut(paths: Any) -> list[Path]:
            return [path[len(outer) :] for path in paths if path[: len(outer)] == outer]

        labels, withheld = frozenset(cut(self.labels)), frozenset(cut(self.withheld))
        return Roles(tuple(cut(self.inputs)), labels, withheld, self.stacked)


def fields(node: Any, rows: int | None = None, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Each field of a batch of ``rows`` samples, or of one item, with its path."""
    if (items := children(node)) is None or _is_field(node, rows):
        yield path, node
    else:
        for key, child in items.items():
            yield from fields(child, rows, (*path, key))


def _is_field(node: Any, rows: int | None) -> bool:
    """Whether a sequence runs over samples or tokens, and not over a sample's parts."""
    if not isinstance(node, list | tuple) or hasattr(node, "_fields"):
        return False
    if is_column(node):
        return len(node) == rows or (isinstance(node, list) and len(set(map(type, node))) < 2)
    alike = len({(type(item), len(shape_of(item))) for item in node}) == 1
    columns = all(_holds_rows(item, len(node)) for item in node)
    return len(node) == rows and alike and not columns


def _holds_rows(node: Any, rows: int) -> bool:
    items = children(node) or {}
    return shape_of(node)[:1] == (rows,) or any(_holds_rows(n, rows) for n in items.values())


def shape_of(value: Any) -> Shape:
    """The shape of an array, and the length of a list."""
    if isinstance(value, list | tuple):
        return (len(value),)
    return tuple(value.shape) if isinstance(value, Tensor | np.ndarray) else ()


def variety(value: Any) -> int:
    """About how many different values a field holds. An input has more than its labels do."""
    if isinstance(value, Tensor):
        plain = value.layout == torch.strided and not value.is_complex()
        return len(value.detach().cpu().double().unique()) if plain else value.numel()
    if isinstance(value, str | bytes):
        return len(value)
    if is_column(value):
        return sum(map(variety, set(value)))
    if (items := children(value)) is not None:
        return sum(map(variety, items.values()))
    return 1 if isinstance(value, PLAIN) else len(set(np.asarray(value).ravel().tolist()))


def main_input(values: dict[Path, Any], scored: frozenset[Path]) -> Path | None:
    """The most varied of the fields that a network reads, which is never a label."""
    sizes = {p: variety(v) / (_DOMINANT if p in scored else 1) for p, v in values.items()}
    return max(sizes, key=sizes.__getitem__, default=None)


def equal(first: Any, second: Any) -> bool:
    """Whether two fields hold the same values."""
    if first is second:
        return True
    if type(first) is not type(second) or shape_of(first) != shape_of(second):
        return False
    if isinstance(first, Tensor | np.ndarray):
        return bool(((first == second) | ((first != first) & (second != second))).all())
    if (items := children(first)) is None:
        return isinstance(first, PLAIN) and first == second
    others = children(second) or {}
    return items.keys() == others.keys() and all(equal(items[k], others[k]) for k in items)


def levelled(value: Any) -> Any:
    """The field with its first sample in place of each. It holds no value that it did not."""
    if not (shape := shape_of(value)) or getattr(value, "layout", torch.strided) != torch.strided:
        return value
    return _taken(value, 0, [0] * shape[0])


def stand_in(value: Any, model: Shape, wanted: Shape) -> Any:
    """Repeat or cut a field that goes with an input of shape ``model``, to go with another.

    Its axes follow those of the input that they match: leading ones, as a text's tags do, and
    trailing ones, as an image's mask does.
    """
    shape, sizes = shape_of(value), {}
    for axis, (own, theirs, size) in enumerate(zip(shape, model, wanted, strict=False)):
        if own != theirs:
            break
        sizes[axis] = size
    for axis in range(-1, -min(len(shape) - len(sizes), len(model), len(wanted)) - 1, -1):
        if shape[axis] != model[axis]:
            break
        sizes[len(shape) + axis] = wanted[axis]
    for axis, size in sizes.items():
        if 0 < shape[axis] != size:
            value = _taken(value, axis, [index % shape[axis] for index in range(size)])
    return value


def _taken(value: Any, axis: int, indices: list[int]) -> Any:
    if isinstance(value, list | tuple):
        return type(value)(value[index] for index in indices)
    if isinstance(value, Tensor):
        return value.index_select(axis, torch.tensor(indices, device=value.device).long())
    return value.take(indices, axis)
