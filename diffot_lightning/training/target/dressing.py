"""Giving a target's batch or item the structure of the source's, without its labels.

The result is the source's own batch with the target's inputs put in. Nothing else of the target is
copied into a place that could hold a label, so no later code can see one.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from diffot_lightning.training.base import batches
from diffot_lightning.training.base.batches import Path
from diffot_lightning.training.base.fields import Roles, fields, shape_of, stand_in


class Dress:
    """The source's batch of ``rows`` samples, or one of its items, as a pattern for the target."""

    def __init__(self, model: Any, roles: Roles, rows: int | None = None) -> None:
        self.model, self.roles = model, roles
        self.fields = {
            path: _all_known(value) if path in roles.labels and rows else value
            for path, value in fields(model, rows)
        }

    def __call__(self, target: Any, places: dict[Path, Path] | None = None) -> Any:
        """Dress ``target``. Pass ``places`` to spare the search for its fields."""
        places = self.places(target) if places is None else places
        found = {path: batches.at(target, place) for path, place in places.items()}
        main = self.roles.inputs[0]
        shapes = shape_of(self.fields[main]), shape_of(found[main])
        for path, value in self.fields.items():
            if found.get(path) is None:
                found[path] = None if path in self.roles.inputs else stand_in(value, *shapes)
            elif _is_real_tensor(value) and _is_real_tensor(found[path]):
                found[path] = found[path].to(value.dtype)  # NumPy's default is not torch's
        return batches.replaced(self.model, found)

    def places(self, target: Any) -> dict[Path, Path]:
        """For each field that the target fills, where in it that field is."""
        places = {}
        for path, value in self.fields.items():
            place, sure = _same_place(target, self.model, path)
            if place is None or path in self.roles.withheld:
                continue
            part = batches.at(target, place)
            alike = _kind(part) == _kind(value)
            # In a shorter tuple, a place may hold the label instead, though not a measurement's.
            sure |= _is_real(part) and _is_real(value) and shape_of(part)[1:] == shape_of(value)[1:]
            if (alike and (sure or path in self.roles.inputs)) or (sure and _is_name(place)):
                places[path] = place
        for path in self.roles.inputs:
            if path not in places:
                places[path] = self._elsewhere(target, path, places)
        return places

    def _elsewhere(self, target: Any, path: Path, places: dict[Path, Path]) -> Path:
        """The place of an input that the target does not keep where the source does."""
        value, alone = self.fields[path], len(self.roles.inputs) == 1 or self.roles.stacked
        free = {
            place: part
            for place, part in _parts(target)
            if not any(place[: len(t)] == t or t[: len(place)] == place for t in places.values())
            and not (_is_name(place) and place in self.fields)
        }
        if _is_name(path):  # another name is another thing, unless nothing else could be meant
            size = shape_of(value)[1:]
            free = {
                place: part
                for place, part in free.items()
                if not _is_name(place) or (alone and shape_of(part)[1:] == size)
            }

        def likeness(place: Path) -> tuple[bool, ...]:
            part = free[place]
            sized = shape_of(part)[1:] == shape_of(value)[1:]
            return _is_real(part) == _is_real(value), sized, type(part) is type(value)

        alike = sorted(
            (p for p in free if _kind(free[p]) == _kind(value)), key=likeness, reverse=True
        )
        leaves = [p for p in free if batches.children(free[p]) is None and not _is_name(p)]
        # Of equals, the first is meant if they have only their order to go by.
        tied = len(alike) > 1 and _is_name(alike[0]) and likeness(alike[0]) == likeness(alike[1])
        if alike and not tied:
            return alike[0]
        filled = (places[p] for p in self.roles.inputs if p in places)
        again = [p for p in filled if _kind(batches.at(target, p)) == _kind(value)]
        if alone and (again or leaves):
            return (again or leaves)[0]
        raise ValueError(
            f"The network reads {batches.describe(path)}, which cannot be told in the target: that "
            f"looks like {batches.outline(target)}, and the source like "
            f"{batches.outline(self.model)}. Give target= the same inputs as the source."
        )


def _all_known(labels: Any) -> Any:
    """Labels with none marked as missing, so that a step drops none of the target's rows."""
    if not isinstance(labels, Tensor) or not labels.numel():
        return labels
    if labels.is_floating_point():
        return labels.nan_to_num(0)
    return labels | True if labels.dtype == torch.bool else labels.where(labels >= 0, labels.max())


def _same_place(target: Any, model: Any, path: Path) -> tuple[Path | None, bool]:
    """Follow a path of the source's in the target, and say whether it must mean the same there."""
    place, sure = [], True
    for key in path:
        ours, theirs = batches.children(target) or {}, batches.children(model) or {}
        name = _names(model).get(key, key)
        own = next((k for k in ours if _names(target).get(k, k) == name), key)
        ordered = isinstance(target, list | tuple) and isinstance(model, list | tuple)
        if own not in ours:
            return None, False
        sure &= not ordered or len(ours) == len(theirs)
        place.append(own)
        target, model = ours[own], theirs[key]
    return tuple(place), sure


def _names(node: Any) -> dict[int, str]:
    return dict(enumerate(getattr(node, "_fields", ()) if isinstance(node, tuple) else ()))


def _is_name(path: Path) -> bool:
    return bool(path) and isinstance(path[-1], str)


def _parts(node: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Everything in a batch that could be a field."""
    yield path, node
    if not batches.is_column(node) or (not path and isinstance(node, tuple)):
        for key, child in (batches.children(node) or {}).items():
            yield from _parts(child, (*path, key))


def _kind(value: Any) -> tuple[str, int]:
    """What a field holds, and along how many axes."""
    if isinstance(value, list | tuple) and value:
        holds, axes = _kind(value[0])
        return holds if batches.is_column(value) else f"list of {holds}", axes + 1
    if isinstance(value, Tensor | np.ndarray | np.number | int | float):
        return "numbers", len(shape_of(value))
    return "text" if isinstance(value, str) else "parts" if batches.children(value) else "other", 0


def _is_real(value: Any) -> bool:
    return "float" in str(getattr(value, "dtype", type(value)))


def _is_real_tensor(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()
