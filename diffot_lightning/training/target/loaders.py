"""From what the user passed as the target to a loader. The user's own is never changed."""

from collections.abc import Iterable, Mapping, Set, Sized
from dataclasses import replace
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    Dataset,
    IterableDataset,
    TensorDataset,
    default_collate,
)

from diffot_lightning.training.base.batches import children
from diffot_lightning.training.target.collation import (
    Blind,
    Collation,
    alike,
    can_join,
    collate_of,
    some_items,
    with_collate,
)
from diffot_lightning.training.target.parts import altered, parts, runs_out, twin

EMPTY = "The target is empty. Give target= at least one unlabelled sample, on every rank."

#: How many items must fit together before a loader of single rows is asked for whole batches.
_TRIED = 8
#: These can be iterated over, but what they yield is no row.
_NO_ROWS = str | bytes | Set | dict


def check_target(target: Any, argument: str = "target") -> None:
    """Raise if ``target``, which was passed as ``argument``, is plainly unusable."""
    data: Any = target.dataset if isinstance(target, DataLoader) else target
    if runs_out(data):
        raise TypeError(
            f"{argument}= is an iterator, which runs out. Pass a DataLoader or a Dataset."
        )
    if hasattr(data, "iloc") and data.ndim == 2:
        raise TypeError(
            f"{argument}= is a DataFrame, whose items are its columns. Make it a tensor or a "
            "Dataset, as you did the source."
        )
    if _is_indexed(data):
        if len(data) == 0:
            raise ValueError(
                f"The {argument} is empty. Give {argument}= at least one row, on every rank."
            )
    elif data is target and (not isinstance(data, Iterable) or isinstance(data, _NO_ROWS)):
        raise TypeError(
            f"{argument}= must be a DataLoader, a Dataset with a length or the name of a "
            f"datamodule method, not {type(data).__name__}."
        )


def _is_indexed(data: Any) -> bool:
    indexed = hasattr(data, "__getitem__") and isinstance(data, Sized)
    return indexed and not isinstance(data, IterableDataset | _NO_ROWS)


def first_loader(loaders: Any) -> Any:
    """The first of the loaders in what a Trainer was given, or None."""
    loaders = getattr(loaders, "flattened", loaders)  # of a CombinedLoader
    if not isinstance(loaders, list | tuple | Mapping):
        return loaders
    members = loaders.values() if isinstance(loaders, Mapping) else loaders
    return first_loader(next(iter(members), None))


def batch_size_of(loader: Any) -> int | None:
    """The rows that a loader says are in each of its batches."""
    sizes = (getattr(o, "batch_size", None) for o in (loader, getattr(loader, "batch_sampler", 0)))
    return next((size for size in sizes if isinstance(size, int)), None)


def as_loader(target: Any, source: Any, rows: int, blind: Blind | None = None) -> Any:
    """Something that yields the target's batches. ``rows`` is the size of the source's."""
    if isinstance(target, DataLoader):
        return _enlarged(_blinded(target, blind), rows)
    inner = [part for part in parts(target) if isinstance(part, DataLoader)]
    if _is_indexed(target) or (isinstance(target, Dataset) and not inner):
        return _like_the_source(target, source, rows, blind)
    if not inner:
        return target
    own = {id(loader): _blinded(loader, blind) for loader in inner}
    if getattr(target, "pipeline", None) == inner:  # a WebLoader that does nothing to its batches
        own = {key: _enlarged(loader, rows) for key, loader in own.items()}
    target = twin(target, own)
    if isinstance(target, IterableDataset) and _yields_rows(target, source):
        return DataLoader(target, rows, collate_fn=Collation(default_collate))
    return target


def _yields_rows(loading: IterableDataset[Any], source: Any) -> bool:
    """Whether something that holds a loader takes its batches apart again, or made none."""
    if getattr(source, "collate_fn", None) is not default_collate:  # others may add or drop an axis
        return False
    ours, theirs = some_items(DataLoader(loading), 1), some_items(source, 1)
    return bool(ours and theirs) and _axes(ours[0]) == _axes(theirs[0]) > 0


def _blinded(loader: DataLoader[Any], blind: Blind | None) -> DataLoader[Any]:
    if loader.batch_sampler is None:
        return loader
    return with_collate(loader, Collation(collate_of(loader), blind))


def _enlarged(loader: DataLoader[Any], rows: int) -> DataLoader[Any]:
    """Give a loader with torch's default batch size the source's, if its items fit together."""
    if loader.batch_size != 1 or rows == 1 or type(loader.batch_sampler) is not BatchSampler:
        return loader
    collation: Any = collate_of(loader)
    if not can_join(collation, some_items(loader, _TRIED)):
        return loader
    batches = BatchSampler(loader.sampler, rows, drop_last=False)
    loader = altered(loader, batch_size=rows, batch_sampler=batches, drop_last=False)
    return with_collate(loader, replace(collation, optional=True))


def _like_the_source(data: Any, source: Any, rows: int, blind: Blind | None) -> DataLoader[Any]:
    """Give a bare data set the source loader's batch size, workers and collation."""
    if isinstance(source, IterableDataset):  # which loads its own batches, as a WebLoader does
        source = DataLoader(source, batch_size=None)
    elif not isinstance(source, DataLoader):
        source = DataLoader(TensorDataset(Tensor()), rows)
    iterable, batched = isinstance(data, IterableDataset), source.batch_sampler is not None
    collate = collate_of(source) if batched else default_collate
    if batched and collate is default_collate:
        _check_rows(data, source)
    ready_made = False
    if iterable or not batched or (blind is None and collate is not default_collate):
        ours, theirs = some_items(DataLoader(data), 1), some_items(source, 1)
        if ours and theirs:
            axes_of_a_batch = _axes(theirs[0]) + batched
            ready_made = (iterable or not batched) and _axes(ours[0]) == axes_of_a_batch > batched
            if blind is None and not alike(ours[0], theirs[0]):
                collate = default_collate

    workers = source.num_workers
    if iterable and type(data) is not type(source.dataset):
        workers = min(workers, 1)  # each would read every row, unless it was written for several
    return DataLoader(
        data,
        batch_size=None if ready_made else rows,
        collate_fn=None if ready_made else Collation(collate, blind, borrowed=True),
        num_workers=workers,
        pin_memory=source.pin_memory,
        worker_init_fn=source.worker_init_fn,
        multiprocessing_context=source.multiprocessing_context,
        persistent_workers=source.persistent_workers,
    )


def _check_rows(data: Any, source: DataLoader[Any]) -> None:
    """Raise if ``data`` lists whole arrays of rows, which could be targets or batches."""
    first = data[0] if isinstance(data, list | tuple) else None
    if not isinstance(first, Tensor | np.ndarray) or first.ndim < 2 or len(first) == 1:
        return
    if any(_axes(item) == first.ndim - 1 for item in some_items(source, 1)):
        raise ValueError(
            f"A list is read as the target's rows, but its first item, of shape "
            f"{tuple(first.shape)}, has one axis more than a source row. Name several targets in a "
            "dict, put inputs and labels in a TensorDataset, or join batches with torch.cat."
        )


def _axes(item: Any) -> int:
    """The most axes that any array in an item has."""
    if isinstance(item, Tensor | np.ndarray):
        return item.ndim
    return max(map(_axes, (children(item) or {}).values()), default=0)
