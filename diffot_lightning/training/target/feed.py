"""One target's batches in one run of a Trainer."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from diffot_lightning.training.target.loaders import as_loader, check_target
from diffot_lightning.training.target.stream import Position, stream


class Feed:
    """The target of one fit. The loader is built late, when the source's exists."""

    def __init__(self, trainer: Any, target: Any) -> None:
        self.trainer = trainer
        self._target = target
        self._stream: Iterator[tuple[Any, Position]] | None = None
        #: The rows of the source's batch, for a target with no batch size of its own.
        self.rows = 1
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

    @property
    def loader(self) -> DataLoader[Any]:
        if isinstance(self._target, str):
            self._target = self._method()()
            check_target(self._target)
        self._target = as_loader(self._target, self.trainer.train_dataloader, self.rows)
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
        size = loader.batch_size or self.trainer.strategy.broadcast(self.rows)
        count = rows // size
        if not isinstance(loader.dataset, IterableDataset):
            count = min(count, len(loader.sampler) // size if loader.batch_size else len(loader))
        steps = max(1, count // self.trainer.world_size)
        return (batch for batch, _ in islice(self._open(seed, Position()), steps))
