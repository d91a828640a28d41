"""From what the user passed as the target to a loader."""

from collections.abc import Iterator, Mapping
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from diffot_lightning.training.base.patching import seeded

EMPTY = "The target is empty. Give target= at least one unlabelled sample, on every rank."


def check_target(target: Any) -> None:
    """Raise if ``target`` is plainly unusable."""
    data: Any = target.dataset if isinstance(target, DataLoader) else target
    if isinstance(data, Iterator) and not isinstance(data, IterableDataset):
        raise TypeError("target= is an iterator, which runs out. Pass a DataLoader or a Dataset.")
    if isinstance(data, IterableDataset):
        return
    if not (hasattr(data, "__getitem__") and hasattr(data, "__len__")):
        raise TypeError(
            "target= must be a DataLoader, a Dataset or the name of a datamodule method, not "
            f"{type(data).__name__}."
        )
    if len(data) == 0:
        raise ValueError(EMPTY)


def as_loader(target: Any, source: Any, rows: int) -> DataLoader[Any]:
    """Give a bare data set the source loader's batch size, workers and collation."""
    if isinstance(target, DataLoader):
        return target
    if not isinstance(source, DataLoader):
        return DataLoader(target, batch_size=rows)
    size = source.batch_size or getattr(source.batch_sampler, "batch_size", None)
    with seeded(0):
        ours, theirs = _first_item(target), _first_item(source.dataset)
    # A collate function written for (x, y) cannot take a bare x.
    alike = type(ours) is type(theirs) and (not isinstance(ours, tuple) or len(ours) == len(theirs))
    alike |= isinstance(ours, Mapping) and isinstance(theirs, Mapping)
    return DataLoader(
        target,
        batch_size=size or rows,
        num_workers=source.num_workers,
        collate_fn=source.collate_fn if alike and source.batch_sampler is not None else None,
        pin_memory=source.pin_memory,
        worker_init_fn=source.worker_init_fn,
        multiprocessing_context=source.multiprocessing_context,
    )


def _first_item(data: Any) -> Any:
    return next(iter(data), None) if isinstance(data, IterableDataset) else data[0]
