"""Each step's batches of every target, dressed as the source's."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch.utils.data import DataLoader, Dataset, default_collate

from diffot_lightning.training.base import batches
from diffot_lightning.training.base.batches import Path
from diffot_lightning.training.base.fields import Roles
from diffot_lightning.training.base.patching import seeded
from diffot_lightning.training.target.collation import collate_of
from diffot_lightning.training.target.dressing import Dress
from diffot_lightning.training.target.feed import Feed
from diffot_lightning.training.target.items import DONORS, Blindfold
from diffot_lightning.training.target.stream import Position


def by_name(target: Any) -> dict[str, Any]:
    """Each target by the name in its logs. A single one has none."""
    if isinstance(target, Mapping) and not _holds_rows(target):
        if not target or not all(isinstance(name, str) and name for name in target):
            raise ValueError(f"target= must name each of its targets, but has {list(target)}.")
        return dict(target)
    if isinstance(target, list | tuple) and target and all(map(_holds_rows, target)):
        return {"": target[0]} if len(target) == 1 else {str(k): t for k, t in enumerate(target)}
    return {"": target}


def _holds_rows(value: Any) -> bool:
    """Whether this is a data set or a loader, and not one item of a list of rows."""
    names = (kind.__name__ for kind in type(value).__mro__)
    return isinstance(value, Dataset) or any(n.endswith(("Dataset", "Loader")) for n in names)


class Supply:
    """The targets and the labelled target of one run. Call :meth:`pattern` before any draw."""

    def __init__(self, trainer: Trainer, targets: dict[str, Any], labelled: Any = None) -> None:
        self.trainer = trainer
        self.feeds = {name: Feed(trainer, target) for name, target in targets.items()}
        self.labelled = None if labelled is None else Feed(trainer, labelled)
        self._model: Any = None
        #: For each source loader that the network reads, where its batch is and how to dress one.
        self._slots: dict[Path, Dress] = {}

    @property
    def _every_feed(self) -> list[Feed]:
        return [*self.feeds.values(), *filter(None, [self.labelled])]

    def source_sample(self, rows: int, count: int) -> list[Any]:
        """Up to ``count`` loaded batches from all over the source, or none if out of reach."""
        several = list(_slots(self.trainer.train_dataloader)) != [()]
        found = None if several else self._every_feed[0].source_items(rows * count)
        if found is None:
            return []
        items, collate = found
        count = max(len(items) // rows, 1)
        with seeded(0):
            return [collate(items[first::count][:rows]) for first in range(count)]

    def pattern(self, loaded: Any, roles: Roles) -> None:
        """Take a loaded batch of the source as the pattern of all that are drawn."""
        self._model = loaded
        for slot in _slots(self.trainer.train_dataloader):
            part = batches.at(loaded, slot)
            if roles.inside(slot).inputs:
                self._slots[slot] = Dress(part, roles.inside(slot), batches.count_rows(part))
        first = next(iter(self._slots.values()))
        rows, blindfold = batches.count_rows(first.model), self._blindfold(first)
        for feed in self.feeds.values():
            feed.rows, feed.blind = rows, blindfold
        if self.labelled is not None:
            self.labelled.rows = rows

    def _blindfold(self, dress: Dress) -> Blindfold | None:
        feed = self._every_feed[0]
        source = feed.source_loader
        if isinstance(source, DataLoader) and collate_of(source) is default_collate:
            return Blindfold.from_batch(dress.model, batches.count_rows(dress.model), dress.roles)
        found = feed.source_items(DONORS)
        return None if found is None else Blindfold.from_items(*found, dress.roles)

    def draw(self, name: str | None, seed: int, position: Position) -> tuple[Any, Position]:
        """The next batch of a target, or of the labelled target for None, and where that ends."""
        feed = self.labelled if name is None else self.feeds[name]
        assert feed is not None
        parts = {}
        with self._outside_the_step():
            for slot, dress in self._slots.items():
                batch, position = feed.draw(seed, position)
                parts[slot] = _with_labels(batch, dress) if name is None else dress(batch)
        return batches.replaced(self._model, parts), position

    def sample(self, name: str, seed: int, rows: int) -> Iterator[Any]:
        """This rank's batches of a fixed sample of a target. The stream does not move."""
        drawn = self.feeds[name].sample(seed, rows)
        while True:
            with self._outside_the_step():
                batch = next(drawn, None)
            if batch is None:
                return
            yield batches.replaced(
                self._model, {s: dress(batch) for s, dress in self._slots.items()}
            )

    def _outside_the_step(self) -> torch.autocast:
        """Transforms expect no autocast, and workers would inherit it."""
        return torch.autocast(self.trainer.strategy.root_device.type, enabled=False)

    def begin_epoch(self) -> None:
        for feed in self._every_feed:
            feed.begin_epoch()

    def rewind(self) -> None:
        for feed in self._every_feed:
            feed.rewind()


def _with_labels(batch: Any, dress: Dress) -> Any:
    """A batch of the labelled target, which the step takes as it is."""
    if any(batches.at(batch, path) is None for path in (*dress.roles.inputs, *dress.roles.labels)):
        raise ValueError(
            f"labelled_target= gives batches like {batches.outline(batch)}, and the source gives "
            f"{batches.outline(dress.model)}. Give its rows the same inputs and labels."
        )
    return batch


def _slots(loaders: Any, path: Path = ()) -> Iterator[Path]:
    """Where each loader's batch is, in the batch that Lightning makes of several."""
    if isinstance(loaders, Mapping | list | tuple) and loaders and not batches.is_column(loaders):
        for key, loader in (batches.children(loaders) or {}).items():
            yield from _slots(loader, (*path, key))
    else:
        yield path
