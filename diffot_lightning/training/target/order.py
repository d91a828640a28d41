"""Which rows of an indexed data set each rank loads at each step."""

from collections.abc import Iterator, Sequence, Sized
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import chain, count, cycle, islice, pairwise
from typing import Any

import numpy as np
import torch
from torch.utils import data
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler

from diffot_lightning.training.base.patching import seeded, shadowed
from diffot_lightning.training.target.ranks import Ranks

#: Samplers that say which rows to draw and how often, and nothing about which go together.
_PLAIN = (
    data.SequentialSampler,
    data.RandomSampler,
    data.SubsetRandomSampler,
    data.WeightedRandomSampler,
)
#: A pass of up to this many draws is shuffled whole, however few rows the data set has.
_WHOLE = 2**16
#: How many batches are drawn at a time from a batch sampler that may never end.
_BATCHES_AHEAD = 32


@dataclass(frozen=True)
class Order:
    """The user's sampler, read a window at a time so that it need not end."""

    loader: DataLoader[Any]
    ranks: Ranks

    @property
    def by_rows(self) -> bool:
        """Whether the sampler gives rows. If not, it gives whole batches, or their keys."""
        return type(self.loader.batch_sampler) is BatchSampler

    @property
    def sampler(self) -> Any:
        batches: Any = self.loader.batch_sampler
        sampler = batches.sampler if self.by_rows else batches
        sampler = self.loader.sampler if sampler is None else sampler
        if type(sampler) is DistributedSampler and (
            Ranks(sampler.rank, sampler.num_replicas) == self.ranks
        ):
            # The same sharing out, in a form that can resume on another number of ranks.
            return data.SequentialSampler(sampler.dataset)  # type: ignore[arg-type]
        return sampler

    @property
    def plain(self) -> bool:
        """Whether the sampler's order has no meaning, and it keeps nothing between passes."""
        listed = isinstance(self.sampler, Sequence | np.ndarray | torch.Tensor)
        return listed or type(self.sampler) in _PLAIN

    def steps(self, entropy: tuple[int, ...], ranks: Ranks, skip: int = 0) -> Iterator[Any]:
        """One pass, dealt out to ``ranks``: this one's keys, and how many draws all have used."""
        batches: Any = self.loader.batch_sampler
        size = batches.batch_size if self.by_rows else 1
        # A short last step can go if its rows will come up in another pass.
        droppable = self.plain or (self.by_rows and batches.drop_last)
        drawn, used = islice(self.drawn(entropy), skip, None), skip
        while group := list(islice(drawn, size * ranks.world)):
            if len(group) < size * ranks.world and droppable and used:
                return
            share = max(1, (len(group) + (0 if droppable else ranks.world - 1)) // ranks.world)
            mine = list(islice(cycle(group), ranks.rank * share, (ranks.rank + 1) * share))
            used += share * ranks.world
            yield (mine if self.by_rows else mine[0]), used

    def drawn(self, entropy: tuple[int, ...]) -> Iterator[Any]:
        """One pass of what the sampler draws, in an order that depends on ``entropy`` alone."""
        sampler, source, size = self.sampler, None, self.window
        for window in count():
            with seeded(*entropy, window), self._seeded_generator():
                # islice would call iter again, which restarts a sampler that is its own iterator.
                source = source or (key for key in sampler)
                keys = list(islice(source, size))
                # A target stored by class would be matched to every class, one at a time.
                shuffled = self.plain or self._ascends(keys)
                order = torch.randperm(len(keys)).tolist() if shuffled else range(len(keys))
            yield from map(keys.__getitem__, order)
            if len(keys) < size:
                return

    @property
    def window(self) -> int:
        """How many draws are read at a time: the whole pass, unless it may be endless."""
        rows = len(self.loader.dataset) if isinstance(self.loader.dataset, Sized) else _WHOLE
        try:
            length = len(self.sampler)
        except (TypeError, OverflowError, NotImplementedError):
            length = 0
        if 0 < length <= max(rows, _WHOLE):
            return length
        return max(rows, 1) if self.by_rows else _BATCHES_AHEAD

    def _seeded_generator(self) -> Any:
        """Stand in for the sampler's generator, which the source's may share."""
        if not isinstance(getattr(self.sampler, "generator", None), torch.Generator):
            return nullcontext()
        return shadowed(self.sampler, "generator", None if self.plain else torch.default_generator)

    def _ascends(self, keys: list[Any]) -> bool:
        """Whether the sampler gave the rows as they are stored, which is no order of its own."""
        batches = not self.by_rows and self.loader.batch_sampler is not None
        try:
            return all(a < b for a, b in pairwise(chain.from_iterable(keys) if batches else keys))
        except (TypeError, ValueError, RuntimeError):  # its keys are not numbers
            return False
