"""The target's batches: endless, shuffled, sharded over ranks and resumable.

What comes next depends only on a seed and a position. Nothing draws from the global generators,
so attaching the callback leaves the source's order as it was.
"""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from itertools import count, islice
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from diffot_lightning.training.base.patching import seeded
from diffot_lightning.training.target.collation import fetch, some_items
from diffot_lightning.training.target.loaders import EMPTY
from diffot_lightning.training.target.order import Order
from diffot_lightning.training.target.parts import altered, parts, twin
from diffot_lightning.training.target.ranks import Ranks, fingerprint

#: A target with this many unreadable batches in a row is taken to have no others.
_MOST_UNREADABLE = 1000
#: How many of its sampler's draws each rank shows, to tell whether they are the same on all.
_COMPARED = 1024


@dataclass(frozen=True)
class Position:
    """How far a stream has come: whole passes, and then rows (or batches) over all ranks.

    Where each rank has a shard of its own, their passes end at different steps. The offset then
    counts batches, on through later passes, so that one position serves every rank.
    """

    passes: int = 0
    offset: int = 0


class Stream(ABC):
    """The batches of one loader, for one rank."""

    def __init__(self, loader: Any, ranks: Ranks, shared: Collection[int] = ()) -> None:
        self.loader = loader
        self.ranks = ranks
        #: Whether to pin what workers load.
        self.pinned = False
        #: How many passes the user's objects have begun. Some count them, and shuffle by that.
        self.begun = 0
        self._shared = shared

    @staticmethod
    def of(loader: Any, ranks: Ranks, shared: Collection[int] = ()) -> "Stream":
        """``shared`` holds the ids of parts that others read, whose epoch is not ours to set."""
        indexed = isinstance(loader, DataLoader) and not isinstance(loader.dataset, IterableDataset)
        kind = _Indexed if indexed and _reads_as_torch_does(loader) else _Iterated
        return kind(loader, ranks, shared)

    @abstractmethod
    def open(
        self, seed: int, start: Position, once: bool = False
    ) -> Iterator[tuple[Any, Position]]:
        """This rank's batches from ``start``, each with the position that follows it.

        They never end, unless ``once`` ends them with the first pass.
        """

    def _dated(self, root: Any) -> list[Any]:
        """The parts to tell of each new pass."""
        return [p for p in parts(root) if hasattr(p, "set_epoch") and id(p) not in self._shared]


def _reads_as_torch_does(loader: DataLoader[Any]) -> bool:
    """Whether a loader's class changes only how it is built, so that its parts say all."""
    lineage = type(loader).__mro__
    return not any(
        hasattr(DataLoader, name) and (callable(member) or isinstance(member, property))
        for kind in lineage[: lineage.index(DataLoader)]
        for name, member in vars(kind).items()
        if name not in ("__init__", "__len__", "__repr__")
    )


def _set_epoch(dated: list[Any], epoch: int, seed: int) -> None:
    for part in dated:
        with seeded(seed, epoch):
            part.set_epoch(epoch)


def _readable(steps: Iterable[Any], batch_of: Any = lambda step: step) -> Iterator[Any]:
    """Leave out the batches whose rows could none of them be read."""
    missed = 0
    for step in steps:
        batch = batch_of(step)
        empty = isinstance(batch, list | tuple | dict) and not batch
        if batch is None or empty or (isinstance(batch, Tensor) and not batch.numel()):
            missed += 1
            if missed == _MOST_UNREADABLE:
                raise ValueError(f"{missed} target batches in a row had no readable row. {EMPTY}")
        else:
            missed = 0
            yield step


class _Indexed(Stream):
    """Loads the rows that :class:`Order` names. It starts anywhere, and its workers never stop."""

    def open(
        self, seed: int, start: Position, once: bool = False
    ) -> Iterator[tuple[Any, Position]]:
        loader = self.loader
        sharded = self.ranks.world > 1 and self.ranks.differ(lambda: self._glimpse(seed))[1]
        dated = self._dated(loader.dataset) if loader.num_workers else []
        batches = DataLoader(
            _Loading(loader, dated, seed, self.ranks.rank),
            batch_size=None,
            sampler=self._schedule(seed, start, sharded, once),
            collate_fn=_unchanged,
            num_workers=loader.num_workers,
            pin_memory=loader.pin_memory or (self.pinned and loader.num_workers > 0),
            timeout=loader.timeout,
            worker_init_fn=loader.worker_init_fn and _Starting(loader.worker_init_fn),
            multiprocessing_context=loader.multiprocessing_context,
            prefetch_factor=loader.prefetch_factor,
            generator=torch.Generator().manual_seed(seed),
        )
        return _readable(batches, lambda step: step[0])

    def _glimpse(self, seed: int) -> Any:
        """What differs between ranks if the sampler or the data set is this rank's shard."""
        order = Order(twin(self.loader), self.ranks)
        keys = list(islice(order.drawn((seed, 0)), _COMPARED))
        # A row whose transform has a generator of its own differs on every reading.
        rows = {fingerprint(some_items(self.loader, 2)) for _ in range(2)}
        return keys, rows.pop() if len(rows) == 1 else None

    def _schedule(self, seed: int, start: Position, sharded: bool, once: bool) -> Iterator[Any]:
        """The keys of each batch, where in which pass it lies, and the position after it."""
        order = Order(self.loader, self.ranks)
        # Shards that only seemed to differ must not be read in step with each other.
        own = (self.ranks.rank,) if sharded and order.plain else ()
        ranks, skip = (Ranks(), 0) if sharded else (self.ranks, start.offset)
        steps, dated = 0, self._dated(self.loader)
        for passes in count(start.passes if order.plain else min(self.begun, start.passes)):
            _set_epoch(dated, passes, seed)
            self.begun, used = passes + 1, skip
            if passes < start.passes:  # its sampler may count the passes itself
                for _ in islice(order.drawn((seed, passes)), max(_COMPARED, order.window) + 1):
                    pass
                continue
            for keys, used in order.steps((seed, passes, *own), ranks, skip):
                steps += 1
                if not sharded:
                    yield keys, (passes, used), Position(passes, used)
                elif steps > start.offset:
                    yield keys, (passes, used), Position(start.passes, steps)
            if not used:
                raise ValueError(EMPTY)
            if once:
                return
            skip = 0


class _Loading(torch.utils.data.Dataset[Any]):
    """Loads one scheduled batch, with random transforms that depend on its place alone."""

    def __init__(self, loader: DataLoader[Any], dated: list[Any], seed: int, rank: int) -> None:
        self.dataset, self.collate = loader.dataset, loader.collate_fn
        self.batched = loader.batch_sampler is not None
        self.dated, self.seed, self.rank = dated, seed, rank
        self.epoch = -1

    def __getitem__(self, key: Any) -> tuple[Any, Position]:
        keys, (passes, offset), position = key
        if passes != self.epoch:  # a worker has its own copy of the data set
            _set_epoch(self.dated, passes, self.seed)
            self.epoch = passes
        with seeded(self.seed, self.rank, passes, offset):
            items = fetch(self.dataset, keys) if self.batched else self.dataset[keys]
            return None if items is None else self.collate(items), position


@dataclass(frozen=True)
class _Starting:
    """Runs the user's ``worker_init_fn``, which expects to find their data set in the worker."""

    start: Any

    def __call__(self, worker: int) -> None:
        info: Any = torch.utils.data.get_worker_info()
        object.__setattr__(info, "dataset", info.dataset.dataset)
        self.start(worker)


def _unchanged(item: Any) -> Any:
    return item


class _Iterated(Stream):
    """Goes round a loader by its own ``__iter__``. To start within a pass, it reads up to there."""

    def open(
        self, seed: int, start: Position, once: bool = False
    ) -> Iterator[tuple[Any, Position]]:
        loader = self._own_copy(seed)
        dated = self._dated(loader)
        passes, skip, steps, sharded = start.passes, start.offset, start.offset, None
        while True:
            batches = self._pass(loader, dated, seed, passes)
            if sharded is None:
                first, sharded = self.ranks.differ(lambda: _first(batches))  # noqa: B023
            else:
                first = _first(batches)
            stride, drawn = 1 if sharded else self.ranks.world, 0
            dealt = [first, *islice(batches, stride - 1)]
            del first
            while dealt:
                drawn += 1
                if drawn > skip:
                    steps += 1
                    after = Position(start.passes, steps) if sharded else Position(passes, drawn)
                    yield dealt[self.ranks.rank % len(dealt)], after
                dealt = list(islice(batches, stride))
            if once:
                return
            ahead, skip = divmod(skip, drawn) if sharded and skip > drawn else (1, 0)
            passes += ahead

    def _pass(self, loader: Any, dated: list[Any], seed: int, passes: int) -> Iterator[Any]:
        if not dated and not getattr(loader, "num_workers", 0):
            for earlier in range(self.begun, passes):  # it may count the passes itself
                next(_seeded_pass(loader, seed, earlier), None)
        self.begun = passes + 1
        _set_epoch(dated, passes, seed)
        if isinstance(loader, DataLoader) and "current_epoch" in vars(loader):
            vars(loader)["current_epoch"] = passes  # litdata's, which overrules set_epoch
        yield from _readable(_seeded_pass(loader, seed, passes))

    def _own_copy(self, seed: int) -> Any:
        """The loader without the user's generators, and with a sampler that is ours to order."""
        loader = self.loader
        if not isinstance(loader, DataLoader):
            inner = [part for part in parts(loader) if isinstance(part, DataLoader)]
            own = {id(part): altered(part, generator=None) for part in inner}
            return twin(loader, own) if own else loader
        sampler: Any = loader.sampler
        if _draws_each_row_once(sampler, loader.dataset):  # as Lightning does to the source
            sampler = DistributedSampler(
                loader.dataset, self.ranks.world, self.ranks.rank, seed=seed
            )
        elif isinstance(getattr(sampler, "generator", None), torch.Generator):
            sampler = altered(sampler, generator=torch.default_generator)
        batches = loader.batch_sampler
        if getattr(batches, "sampler", None) is loader.sampler is not sampler:
            batches = altered(batches, sampler=sampler)
        pinned = loader.pin_memory or (self.pinned and loader.num_workers > 0)
        return altered(
            loader, sampler=sampler, batch_sampler=batches, generator=None, pin_memory=pinned
        )


def _draws_each_row_once(sampler: Any, dataset: Any) -> bool:
    """Whether this is the sampler that ``shuffle=`` gives, in torch or in torchdata."""
    stock = type(sampler).__module__.startswith(("torch.", "torchdata."))
    if not stock or type(sampler).__name__ not in ("SequentialSampler", "RandomSampler"):
        return False
    return not getattr(sampler, "replacement", False) and len(sampler) == len(dataset)


def _seeded_pass(loader: Any, seed: int, passes: int) -> Iterator[Any]:
    with seeded(seed, passes):
        # islice would call iter again, which restarts a loader that is its own iterator.
        batches = (batch for batch in loader)
    for drawn in count(1):
        with seeded(seed, passes, drawn):
            batch = list(islice(batches, 1))
        if not batch:
            return
        yield batch.pop()


def _first(batches: Iterator[Any]) -> Any:
    if (batch := next(batches, None)) is None:
        raise ValueError(f"{EMPTY} An iterable must start afresh each time that it is read.")
    return batch
