"""One target's batches in one run of a Trainer."""

from collections import deque
from collections.abc import Callable, Iterator
from copy import deepcopy
from functools import partial
from itertools import count
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor

from diffot_lightning.training.base.batches import count_rows, mapped
from diffot_lightning.training.base.patching import seeded
from diffot_lightning.training.target.collation import Blind, collate_of, some_items
from diffot_lightning.training.target.loaders import (
    as_loader,
    batch_size_of,
    check_target,
    first_loader,
)
from diffot_lightning.training.target.parts import is_live, parts, twin
from diffot_lightning.training.target.ranks import Ranks
from diffot_lightning.training.target.stream import Position, Stream


class Feed:
    """The batches of one target. Its loader is built late, when the source's exists.

    Every rank must make the same calls. An error in opening the target is raised on all of them.
    """

    def __init__(self, trainer: Trainer, target: Any) -> None:
        self.trainer = trainer
        #: The rows of the source's batch, for when its loader does not state them.
        self.rows = 1
        #: Hides the labels of raw items from a collate function. Set it before the first draw.
        self.blind: Blind | None = None
        self._target = target
        self._stream: Stream | None = None
        #: The loader as it was before anything read it.
        self._unread: Any = None
        self._batches: Iterator[tuple[Any, Position]] | None = None
        self._ahead: deque[tuple[Any, Position]] = deque()
        self._reloaded = False
        if isinstance(target, str):
            self._method()

    @property
    def source_loader(self) -> Any:
        """The first training loader or, outside a fit, the first validation loader, or None."""
        loaders = self.trainer.train_dataloader
        return first_loader(self.trainer.val_dataloaders if loaders is None else loaders)

    def source_items(self, count: int) -> tuple[list[Any], Callable[[Any], Any]] | None:
        """Up to ``count`` raw source items and their collate function, or None if out of reach."""
        source = self.source_loader
        if getattr(source, "batch_sampler", None) is None:
            return None
        items = some_items(source, count)
        return (items, collate_of(source)) if items else None

    def begin_epoch(self) -> None:
        """Call the target's method again, if this is an epoch in which Lightning reloads."""
        epoch, every = self.trainer.current_epoch, self._reloads_every
        if every and epoch and epoch % every == 0:
            self.rewind()
            self._stream, self._reloaded = None, True

    def draw(self, seed: int, position: Position) -> tuple[Any, Position]:
        """This rank's next batch, and the position after it."""
        if self._batches is None:
            stream = self._built(seed)
            if self._reloaded and position.offset:
                position = Position(position.passes + 1)
            if self._reloads_every:  # a loader that is made afresh has no earlier passes
                stream.begun = position.passes
            self._batches, self._reloaded = stream.open(seed, position), False
            self._ahead.append(self._ranks.together(partial(next, self._batches))[0])
        batch, position = self._ahead.popleft() if self._ahead else next(self._batches)
        return mapped(batch, _pinned) if self._pins else batch, position

    def rewind(self) -> None:
        """Stop the workers, so that the next draw starts from the position that it is given."""
        self._batches = None
        self._ahead.clear()

    def sample(self, seed: int, rows: int) -> Iterator[Any]:
        """This rank's part of about ``rows`` rows of one pass, in as many batches on every rank.

        They are the same at every call, unless the target can be read only once.
        """
        self._built(seed)
        if self._batches is not None and is_live(self._unread):
            steps = self._peek(self._batches)
        else:
            apart = Stream.of(twin(self._unread), self._ranks, set(map(id, parts(self._unread))))
            steps = apart.open(seed, Position(), once=True)
        stated, taken = batch_size_of(self._unread), 0
        while True:
            step, sizes = self._ranks.together(
                partial(next, steps, None), lambda step: step and (stated or count_rows(step[0]))
            )
            if step is None or not all(sizes):
                return
            yield step[0]
            taken += sum(sizes)
            if taken + sum(sizes) > rows:
                return

    def _peek(self, batches: Iterator[tuple[Any, Position]]) -> Iterator[tuple[Any, Position]]:
        """The batches that training will draw next."""
        for index in count():
            if index == len(self._ahead):
                self._ahead.append(next(batches))
            yield deepcopy(self._ahead[index])

    @property
    def _ranks(self) -> Ranks:
        return Ranks(self.trainer.global_rank, self.trainer.world_size)

    @property
    def _pins(self) -> bool:
        """Whether to pin the batches. A copy from any other memory waits for the device."""
        return self.trainer.strategy.root_device.type == "cuda" and torch.accelerator.is_available()

    @property
    def _reloads_every(self) -> int:
        every: int = self.trainer.reload_dataloaders_every_n_epochs  # type: ignore[attr-defined]
        return every if isinstance(self._target, str) else 0

    def _built(self, seed: int) -> Stream:
        if self._stream is None:
            loader, _ = self._ranks.together(partial(self._loader, seed))
            shared = set(map(id, parts(self.source_loader)))
            self._unread, self._stream = twin(loader), Stream.of(loader, self._ranks, shared)
            self._stream.pinned = self._pins
        return self._stream

    def _loader(self, seed: int) -> Any:
        target, source, every = self._target, self.source_loader, self._reloads_every
        rows = self.trainer.strategy.broadcast(batch_size_of(source) or self.rows)
        if isinstance(target, str):
            with seeded(seed, every and self.trainer.current_epoch // every):
                target = self._method()()
            if isinstance(target, list | tuple) and len(target) == 1 and batch_size_of(target[0]):
                target = target[0]  # Lightning's own hooks may return their loader in a list
            check_target(target)
        return as_loader(target, source, rows, self.blind)

    def _method(self) -> Any:
        datamodule = getattr(self.trainer, "datamodule", None)
        for owner in (datamodule, self.trainer.lightning_module):
            if callable(method := getattr(owner, self._target, None)):
                return method
        known = [name for name in dir(datamodule) if name.endswith("loader")]
        raise ValueError(
            f"target={self._target!r} is no method of the datamodule or the module. "
            f"The datamodule offers {known}."
        )


def _pinned(_: Any, tensor: Tensor) -> Tensor:
    return tensor.pin_memory() if tensor.is_cpu and tensor.layout == torch.strided else tensor
