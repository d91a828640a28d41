"""Target batches, made to look like the training batch that they go with."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from diffot_lightning.training.base import batches, internals
from diffot_lightning.training.replay.wiring import Wiring
from diffot_lightning.training.target.loaders import as_loader, check_target
from diffot_lightning.training.target.stream import Position, stream


class Feed:
    """The target of one fit. The loader is built late, when the source's exists."""

    def __init__(self, trainer: Any, target: Any) -> None:
        self.trainer = trainer
        self._target = target
        self._stream: Iterator[tuple[Any, Position]] | None = None
        self._latest: Any = None
        #: The current training batch, as it was loaded and as the step was given it.
        self._loaded: Any = None
        self.source: Any = None
        if isinstance(target, str):
            self._method()

    def _method(self) -> Any:
        for owner in (self.trainer.datamodule, self.trainer.lightning_module):
            if callable(method := getattr(owner, self._target, None)):
                return method
        known = [name for name in dir(self.trainer.datamodule) if name.endswith("loader")]
        raise ValueError(
            f"target={self._target!r} is no method of the datamodule or the module. "
            f"The datamodule offers {known}."
        )

    def overhear(self, batch: Any) -> None:
        """Note a batch on its way from a loader, before any hook can change it."""
        self._latest = batches.shallow(batch)

    def pair_with(self, batch: Any) -> None:
        """Take ``batch``, which was overheard last, as the model for target batches."""
        self._loaded, self.source = self._latest, batches.shallow(batch)

    @property
    def loader(self) -> DataLoader[Any]:
        if isinstance(self._target, str):
            self._target = self._method()()
            check_target(self._target)
        self._target = as_loader(self._target, self.trainer.train_dataloader, self._loaded)
        return self._target

    def _open(self, seed: int, position: Position) -> Iterator[tuple[Any, Position]]:
        return stream(
            self.loader, seed, position, self.trainer.global_rank, self.trainer.world_size
        )

    def draw(self, seed: int, position: Position) -> tuple[Any, Position]:
        """This rank's next batch, and the position after it."""
        if self._stream is None:
            self._stream = self._open(seed, position)
        return next(self._stream)

    def rewind(self) -> None:
        """Forget the place, so that the next draw starts from the position that it is given."""
        self._stream = None

    def sample(self, seed: int, rows: int) -> Iterator[Any]:
        """This rank's part of about ``rows`` rows, which are the same at every call."""
        loader: Any = self.loader
        size = loader.batch_size or self.trainer.strategy.broadcast(
            batches.count_rows(self._loaded)
        )
        count = rows // size
        if not isinstance(loader.dataset, IterableDataset):
            count = min(count, len(loader.sampler) // size if loader.batch_size else len(loader))
        steps = max(1, count // self.trainer.world_size)
        return (batch for batch, _ in islice(self._open(seed, Position()), steps))

    def prepare(self, drawn: Any, wiring: Wiring) -> Any:
        """Make a drawn batch fit for the step: the source's structure, hooks, and labels."""
        batch = batches.dressed(drawn, self._loaded, wiring.inputs)
        with torch.autocast(self.trainer.lightning_module.device.type, enabled=False):
            batch = internals.to_device(self.trainer, batch)
        source = dict(batches.tensors(self.source))

        def blind(path: batches.Path, tensor: Tensor) -> Tensor:
            if path not in wiring.label_paths or not tensor.ndim:
                return tensor
            return batches.resized(source[path], len(source[path]), len(tensor))

        # Whatever labels the target came with, the step never sees them.
        return batches.mapped(batch, blind)
