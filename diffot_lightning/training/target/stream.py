"""The target's batches: endless, shuffled, sharded over ranks and resumable.

What comes next depends only on a seed and a position. Nothing draws from the global generators,
so attaching the callback leaves the source's order as it was.
"""

from collections.abc import Callable, Iterable, Iterator
from copy import copy
from dataclasses import dataclass
from itertools import count, cycle, islice
from typing import Any

import torch
import torch.distributed as dist
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    SequentialSampler,
)

from diffot_lightning.training.base.batches import tensors
from diffot_lightning.training.base.patching import seeded
from diffot_lightning.training.target.loaders import EMPTY


@dataclass(frozen=True)
class Position:
    """How far a stream has come: whole passes, and then rows (or batches) over all ranks."""

    passes: int = 0
    offset: int = 0


def stream(
    loader: DataLoader[Any], seed: int, start: Position, rank: int, world: int
) -> Iterator[tuple[Any, Position]]:
    """Yield this rank's batches from ``start``, each with the position that follows it."""
    if isinstance(loader.dataset, IterableDataset):
        return _cycled(loader, seed, start, rank, world)
    batches = DataLoader(
        _Loading(loader.dataset, loader.collate_fn, (seed, rank)),
        batch_size=None,
        sampler=_Schedule(loader, seed, start, rank, world),
        collate_fn=_unchanged,
        num_workers=loader.num_workers,
        pin_memory=loader.pin_memory,
        timeout=loader.timeout,
        worker_init_fn=loader.worker_init_fn,
        multiprocessing_context=loader.multiprocessing_context,
        prefetch_factor=loader.prefetch_factor,
        generator=torch.Generator().manual_seed(seed),
    )
    return iter(batches)


@dataclass(frozen=True)
class _Schedule:
    """Which rows this rank loads at each step."""

    loader: DataLoader[Any]
    seed: int
    start: Position
    rank: int
    world: int

    def __iter__(self) -> Iterator[tuple[Any, Position]]:
        batches = self.loader.batch_sampler
        by_rows = type(batches) is BatchSampler
        offset = self.start.offset
        for passes in count(self.start.passes):
            if isinstance(batches, BatchSampler) and by_rows:
                order = self._shuffled(batches.sampler, passes)
                share = min(batches.batch_size, len(order) // self.world)
            else:  # the user's own batches, dealt out whole
                order = self._shuffled(self.loader.sampler if batches is None else batches, passes)
                share = 1
            share = max(share, 1)
            order += islice(cycle(order[: self.world]), max(0, self.world - len(order)))
            step = share * self.world
            for first in range(offset, len(order) - step + 1, step):
                mine = order[first + self.rank * share : first + (self.rank + 1) * share]
                rows = mine if by_rows else mine[0]
                yield (rows, batches is not None), Position(passes, first + step)
            offset = 0

    def _shuffled(self, sampler: Iterable[Any], passes: int) -> list[Any]:
        """One pass of what the user's sampler draws, in an order that every rank agrees on."""
        if type(sampler) is DistributedSampler:
            sampler = SequentialSampler(self.loader.dataset)  # type: ignore[arg-type]
        with seeded(self.seed, passes):
            if getattr(sampler, "generator", None) is not None:
                sampler = copy(sampler)
                sampler.generator = None  # type: ignore[attr-defined]
            drawn = list(sampler)
            if not drawn:
                raise ValueError(EMPTY)
            # A target stored by class would otherwise be matched to every class, one at a time.
            return [drawn[index] for index in torch.randperm(len(drawn)).tolist()]


@dataclass(frozen=True)
class _Loading(torch.utils.data.Dataset[Any]):
    """Loads one scheduled batch, with random transforms that depend on its position alone."""

    dataset: Any
    collate: Callable[[Any], Any]
    entropy: tuple[int, int]

    def __getitem__(self, key: Any) -> tuple[Any, Position]:
        (rows, batched), position = key
        with seeded(*self.entropy, position.passes, position.offset):
            if not batched:
                items = self.dataset[rows]
            elif fetch := getattr(self.dataset, "__getitems__", None):
                items = fetch(rows)
            else:
                items = [self.dataset[row] for row in rows]
            return self.collate(items), position


def _unchanged(item: Any) -> Any:
    return item


def _cycled(
    loader: DataLoader[Any], seed: int, start: Position, rank: int, world: int
) -> Iterator[tuple[Any, Position]]:
    """Cycle an iterable. Each rank goes round its own shard, however long that is."""
    stride = world if world > 1 and _same_on_every_rank(loader, seed, world) else 1
    skip = start.offset
    for passes in count(start.passes):
        with seeded(seed, passes):
            batches = iter(loader)
        drawn = 0
        for drawn in count(1):
            with seeded(seed, passes, drawn):
                dealt = list(islice(batches, stride))
            if not dealt:
                break
            if drawn > skip:
                yield dealt[rank % len(dealt)], Position(passes, drawn)
        if drawn == 1:
            raise ValueError(EMPTY)
        skip = 0


def _same_on_every_rank(loader: DataLoader[Any], seed: int, world: int) -> bool:
    """Whether an iterable does not shard itself, going by its first batch."""
    with seeded(seed):
        first = next(iter(loader), None)
    sums = [tensor.double().nansum().item() for _, tensor in tensors(first)]
    marks: list[Any] = [None] * world
    dist.all_gather_object(marks, None if first is None else sums or repr(first))
    if None in marks:
        raise ValueError(EMPTY)
    return all(mark == marks[0] for mark in marks)
