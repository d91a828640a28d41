"""Hiding the target's labels from a collate function, which sees items before any batch exists."""

from collections.abc import Callable
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass
from itertools import cycle
from typing import Any, Self

from torch import Tensor

from diffot_lightning.training.base import batches
from diffot_lightning.training.base.batches import Path
from diffot_lightning.training.base.fields import (
    Roles,
    equal,
    fields,
    main_input,
    shape_of,
    stand_in,
)
from diffot_lightning.training.base.patching import seeded
from diffot_lightning.training.target.collation import alike
from diffot_lightning.training.target.dressing import Dress

#: How many source items lend their labels. Enough that their labels are not all the same.
DONORS = 16


@dataclass(frozen=True)
class Blindfold:
    """Replaces the labels of target items with those of a few source items."""

    donors: list[Dress]

    @classmethod
    def from_batch(cls, batch: Any, rows: int, roles: Roles) -> Self:
        """For a source that torch collates, whose items are laid out as its batches are."""
        per_row = {path: v for path, v in fields(batch, rows) if shape_of(v)[:1] == (rows,)}
        items = (
            batches.replaced(batch, {path: value[row] for path, value in per_row.items()})
            for row in range(min(rows, DONORS))
        )
        return cls([Dress(_as_item(batches.cloned(item)), roles) for item in items])

    @classmethod
    def from_items(
        cls, items: list[Any], collate: Callable[[Any], Any], roles: Roles
    ) -> Self | None:
        """For a source with its own collate function, by changing each field of its items."""
        values = {path: [batches.at(item, path) for item in items] for path, _ in fields(items[0])}

        def collated(path: Path | None = None, column: Any = ()) -> Any:
            changed = deepcopy(items)
            for number, value in enumerate(column):
                own = shape_of(batches.at(items[number], path or ()))
                fitted = stand_in(deepcopy(value), shape_of(value), own)
                changed[number] = batches.replaced(changed[number], {path or (): fitted})
            with seeded(0), suppress(Exception):
                return collate(changed)
            return None

        before, read, scored = collated(), set(), set()
        for path, column in values.items() if before is not None else ():
            # Where a collate function only sorts by a field, the labels are the same set after.
            after, same = collated(path, column[:1] * len(column)), _same_set
            if after is None:
                after, same = collated(path, column[1:] + column[:1]), equal
            if after is None or _differ(before, after, roles.inputs, equal):
                read.add(path)
            if after is not None and _differ(before, after, roles.labels, same):
                scored.add(path)
        main = main_input({path: values[path] for path in read}, frozenset(scored))
        if main is None:
            return None
        labels = frozenset(scored - {main})
        inputs = (main, *(path for path in values if path in read - labels - {main}))
        return cls([Dress(item, Roles(inputs, labels, labels, roles.stacked)) for item in items])

    def __call__(self, items: list[Any], borrowed: bool) -> list[Any]:
        """The items without their labels and, if ``borrowed``, shaped as the source's."""
        first, pattern = next(item for item in items if item is not None), self.donors[0]
        pairs = zip(items, cycle(self.donors), strict=False)
        if borrowed:
            places = pattern.places(first)
            # A collate function may change its items, and the donors must last.
            return [i if i is None else batches.shallow(dress(i, places)) for i, dress in pairs]
        if not alike(first, pattern.model):
            return items
        return [item if item is None else _without_labels(item, dress) for item, dress in pairs]


def _without_labels(item: Any, donor: Dress) -> Any:
    main = donor.roles.inputs[0]
    shapes = shape_of(donor.fields.get(main)), shape_of(batches.at(item, main))
    withheld = (path for path in donor.roles.withheld if path and path in donor.fields)
    held = [p for p in withheld if batches.children(batches.at(item, p[:-1])) is not None]
    return batches.replaced(item, {path: stand_in(donor.fields[path], *shapes) for path in held})


def _as_item(item: Any) -> Any:
    return tuple(item) if type(item) is list else item  # torch collates tuples into lists


def _differ(before: Any, after: Any, paths: Any, same: Callable[[Any, Any], bool]) -> bool:
    return not all(same(batches.at(before, path), batches.at(after, path)) for path in paths)


def _same_set(first: Any, second: Any) -> bool:
    if isinstance(first, Tensor) and isinstance(second, Tensor):
        return equal(first.flatten().sort().values, second.flatten().sort().values)
    return equal(first, second)
