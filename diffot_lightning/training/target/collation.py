"""Reading a loader's items, and putting the target's together."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

import numpy as np
from torch.utils.data import (
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    default_collate,
)

from diffot_lightning.training.base.batches import count_rows
from diffot_lightning.training.base.patching import seeded
from diffot_lightning.training.target.parts import altered, is_live, twin

#: Takes raw items, and whether the collate function is the source's. Returns them without labels.
Blind = Callable[[list[Any], bool], list[Any]]

#: How many rows may be tried in the search for a few that can be read.
_SEARCHED = 256


@dataclass(frozen=True)
class Collation:
    """A collate function that never sees the target's labels. It gives None for no rows."""

    collate: Callable[[list[Any]], Any]
    blind: Blind | None = None
    borrowed: bool = False
    #: Whether the user asked for one row a batch, so that the rows need not fit together.
    optional: bool = False

    def __call__(self, items: Any) -> Any:
        if not isinstance(items, list):  # the data set's __getitems__ has made the batch
            return self.collate(items)
        readable = [item for item in items if item is not None]
        if not readable:
            return None
        if self.collate is default_collate:
            items = readable
            # It reads no label into an input, but fails on labels that are None or ragged.
            with suppress(Exception):
                return self.collate(items)
        if self.blind is not None:
            items = self.blind(items, self.borrowed)
        if not self.optional:
            return self.collate(items)
        items = [item for item in items if item is not None]
        try:
            return self.collate(items)
        except Exception:  # which the lone row raises again, unless the joining was the cause
            return self.collate(items[:1])


def collate_of(loader: DataLoader[Any]) -> Callable[[Any], Any]:
    """The function that a loader's items are given to."""
    outer: Any = loader.collate_fn
    return outer.collate_fn if _is_litdata_wrapper(outer) else outer


def with_collate(loader: DataLoader[Any], collate: Callable[[Any], Any]) -> DataLoader[Any]:
    """A copy of a loader that gives its items to ``collate``."""
    if _is_litdata_wrapper(loader.collate_fn):
        collate = altered(loader.collate_fn, collate_fn=collate)
    return altered(loader, collate_fn=collate)


def _is_litdata_wrapper(collate: Any) -> bool:
    """litdata sends its own counters along with the items, and this takes them off again."""
    return type(collate).__module__.startswith("litdata") and hasattr(collate, "collate_fn")


def fetch(dataset: Any, keys: Any) -> Any:
    """The items of one batch, read as torch's loader reads them."""
    if several := getattr(dataset, "__getitems__", None):
        return several(keys)
    return [dataset[key] for key in keys]


def some_items(loader: Any, count: int) -> list[Any]:
    """Up to ``count`` readable items from all over a loader's data set, or none if out of reach.

    The loader and the random state stay as they were.
    """
    if (
        not isinstance(loader, DataLoader)
        or is_live(loader.dataset)
        or is_live(loader.batch_sampler)
    ):
        return []
    with seeded(0):
        try:
            items = _items(twin(loader), count, max(count, _SEARCHED))
            return list(islice((item for item in items if item is not None), count))
        except Exception:  # some can be read only in a worker, and any other shows its error there
            return []


def _items(loader: DataLoader[Any], count: int, most: int) -> Iterator[Any]:
    """At most ``most`` items, of which the first ``count`` are spread over the data set."""
    data: Any = loader.dataset
    if isinstance(data, IterableDataset):
        return islice(data, most)
    batches: Any = loader.batch_sampler
    keys = loader.sampler if batches is None else chain.from_iterable(batches)
    plain = type(loader.sampler) in (SequentialSampler, RandomSampler, DistributedSampler)
    if plain and (loader.batch_size or batches is None):
        spread = [np.linspace(0, len(data) - 1, min(n, len(data))) for n in (count, most)]
        keys = dict.fromkeys(np.concatenate(spread).astype(int).tolist())
    read = ([data[key]] if batches is None else fetch(data, [key]) for key in islice(keys, most))
    return (item for one in read if isinstance(one, list) for item in one)


def alike(ours: Any, theirs: Any) -> bool:
    """Whether a collate function for one kind of item should take the other."""
    if isinstance(ours, list | tuple) and isinstance(theirs, list | tuple):
        tokens = all(isinstance(part, int | float) for part in (*ours, *theirs))
        return tokens or len(ours) == len(theirs)  # one written for (x, y) cannot take (x,)
    return type(ours) is type(theirs) or all(isinstance(i, Mapping) for i in (ours, theirs))


def can_join(collate: Callable[[Any], Any], items: list[Any]) -> bool:
    """Whether ``collate`` makes a batch with a row for each item, as ``items[0]`` would not."""
    try:
        with seeded(0):
            trials = (items[:1], items[:2], items)
            return len(items) > 1 and all(count_rows(collate(t)) == len(t) for t in trials)
    except Exception:
        return False
