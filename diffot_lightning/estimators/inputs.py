"""What users hand to the estimators, checked and turned into arrays."""

from typing import Any

import numpy as np
import psutil
from sklearn.utils import check_array
from torch import Tensor

from diffot_lightning._labels import missing
from diffot_lightning._tensors import at_least_float32


def from_torch(values: Any) -> Any:
    """Turn a tensor, or a list of them, into NumPy, and leave anything else alone."""
    if isinstance(values, Tensor):
        values = values.detach().cpu()
        return (at_least_float32(values) if values.is_floating_point() else values).numpy()
    if isinstance(values, list | tuple) and values and isinstance(values[0], Tensor):
        return [from_torch(item) for item in values]
    return values


def check_samples(X: Any, name: str) -> np.ndarray:
    """Return finite floats of shape (n, features) or (n, channels, channels)."""
    if X is None:
        raise ValueError(f"{name} is missing. Pass an array with one sample in each row.")
    X = from_torch(X)
    if tuple(getattr(X, "shape", ()))[:1] == (0,) or (isinstance(X, list | tuple) and not X):
        raise ValueError(f"{name} is empty. Each domain needs at least one sample.")
    samples = check_array(
        X, dtype=(np.float64, np.float32), allow_nd=True, ensure_all_finite=False, input_name=name
    )
    if samples.ndim > 2 and samples.shape[1:] != (samples.shape[1],) * 2:
        raise ValueError(
            f"{name} has shape {samples.shape}, which is neither vectors nor square matrices. "
            "Flatten images, and turn epochs into covariances with diffot_lightning.eeg or "
            "pyRiemann's Covariances."
        )
    broken = np.flatnonzero(~np.isfinite(samples.reshape(len(samples), -1)).all(1))
    if len(broken):
        raise ValueError(
            f"{name} has NaN or infinity in {len(broken)} sample(s), first at index {broken[0]}. "
            "Drop or impute them."
        )
    return samples


def check_shape(samples: np.ndarray, name: str, shape: tuple[int, ...]) -> None:
    """Raise unless each of ``samples`` has the source's ``shape``."""
    if samples.shape[1:] != shape:
        found, wanted = (
            f"{size[0]} {'features' if len(size) == 1 else 'channels'}"
            for size in (samples.shape[1:], shape)
        )
        raise ValueError(
            f"{name} has {found}, but the source has {wanted}. Keep those that all domains "
            "share, in one order."
        )


def column_names(X: Any) -> list[Any] | None:
    """The columns of a DataFrame, or None for anything else."""
    return list(X.columns) if hasattr(X, "columns") else None


def check_columns(X: Any, name: str, wanted: list[Any] | None) -> None:
    """Raise if two DataFrames name their columns differently."""
    found = column_names(X)
    for here, there in zip(found or (), wanted or (), strict=False):
        if here != there:
            raise ValueError(
                f"{name} has the column {here!r} where the source has {there!r}. Select the "
                "source's columns, in the source's order."
            )


def check_length(values: Any, name: str, count: int) -> np.ndarray:
    """Return ``values`` as an array with one entry for each of ``count`` samples."""
    array = np.asarray(from_torch(values))
    if array.shape[:1] != (count,):
        raise ValueError(
            f"{name} has shape {array.shape}, but there are {count} samples. Their lengths must "
            "match: give one entry for each sample."
        )
    return array


def check_labels(y: Any, name: str, count: int) -> np.ndarray:
    """Return the labels of ``count`` samples, none of them missing."""
    labels = check_length(y, name, count)
    if missing(labels).any():
        raise ValueError(f"{name} has NaN, infinity or None. Label every source sample.")
    labels = np.array(labels.tolist()) if labels.dtype == object else labels
    return labels[:, 0] if labels.shape == (count, 1) else labels


def check_shares(shares: Any, classes: np.ndarray) -> np.ndarray:
    """Return one share for each of ``classes``, from a sequence or from a mapping by label."""
    labels = classes.tolist()
    if hasattr(shares, "items"):
        given = dict(shares.items())
        if unknown := [label for label in given if label not in labels]:
            raise ValueError(f"class_shares names {unknown}, but the classes are {labels[:20]}.")
        shares = [given.get(label, 0) for label in labels]
    values = np.asarray(from_torch(shares))
    usable = values.dtype.kind in "biuf" and values.shape == classes.shape
    if not (usable and np.isfinite(values).all() and values.min() >= 0 and values.any()):
        raise ValueError(
            f"class_shares is {shares!r}. Pass 'source', a dict by label, or a number for each of "
            f"the {len(labels)} classes, with none negative and not all 0."
        )
    return values / values.sum(dtype=np.float64)


def check_memory(rows: int, columns: int, itemsize: int, fix: str, blocks: int = 1) -> None:
    """Refuse a dense problem that would not fit, before any of it is allocated."""
    # The cost, the solver's two copies and the plan; or a domain's own distances and their copy.
    needed = itemsize * max((3 + blocks) * rows * columns, 2 * max(rows, columns) ** 2)
    free = psutil.virtual_memory().available
    if needed > free:
        raise MemoryError(
            f"A dense plan between {rows:,} and {columns:,} samples needs about "
            f"{needed / 2**30:,.1f} GiB of memory, and {free / 2**30:,.1f} GiB is free. {fix}"
        )
