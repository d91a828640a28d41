"""The one rule for whether labels are classes, measurements or missing."""

from typing import Any

import numpy as np
from torch import Tensor

_FEW_VALUES = 20  # up to this many repeated values are grades or doses, which serve as classes
_LEAST_PAIRS = 30  # fewer pairs of rows say too little about how far apart such rows lie
_EVIDENT = 3  # standard errors, for one comparison
_EVIDENT_ANYWHERE = 5  # standard errors, for the strongest of thousands of features


def missing(labels: np.ndarray) -> np.ndarray:
    """Mark the entries that are None, NaN, infinite or pandas' NA."""
    if labels.dtype.kind == "f":
        return ~np.isfinite(labels)
    if labels.dtype != object:
        return np.zeros(labels.shape, bool)
    # Going by their text covers pandas' NA without importing pandas.
    blanks = ("None", "nan", "inf", "-inf", "<NA>", "NaT")
    found = [not isinstance(item, str) and str(item) in blanks for item in labels.flat]
    return np.array(found, bool).reshape(labels.shape)


def find_classes(labels: np.ndarray | None, points: np.ndarray | Tensor) -> tuple[Any, Any]:
    """Return the classes and each label's index in them, or two Nones for measurements.

    Text and flags are classes. Fractions are measurements, unless a few values repeat. Whole
    numbers are classes if they are few, or if they look like codes: no value skipped, or none
    used only once. The rest may be counts or a sample of many classes, and ``points`` decide.

    Parameters
    ----------
    labels : ndarray, shape (n,) or (n, outputs), or None
        Several outputs are never classes.
    points : ndarray or tensor, shape (n, d)
        The rows that they label.
    """
    if labels is None or labels.ndim > 1:
        return None, None
    classes, codes, counts = np.unique(labels, return_inverse=True, return_counts=True)
    if labels.dtype.kind not in "iuf":
        return classes, codes
    floats = labels.dtype.kind == "f"
    many, rare = len(classes) > _FEW_VALUES, 2 * len(classes) > len(labels)
    if floats and (classes % 1).any():
        return (None, None) if many or rare else (classes, codes)
    ragged = counts.min() == 1 and (np.diff(classes) > 1).any()
    if many and (ragged or (floats and rare)) and _are_amounts(codes, points, unless_shown=floats):
        return None, None
    return classes, codes


def _are_amounts(ranks: np.ndarray, points: np.ndarray | Tensor, *, unless_shown: bool) -> bool:
    """Whether rows with equal labels are no more alike than rows whose labels are next in order.

    That is presumed of floats. Of integers it must be shown, as must a feature that follows them.
    """
    # Rows that are stored together are often alike, so ties must not keep their order.
    order = np.lexsort((np.random.default_rng(0).random(len(ranks)), ranks))
    rows = np.asarray(points.cpu() if isinstance(points, Tensor) else points, float)[order]
    ranks = ranks[order]
    rows = (rows - rows.mean(0)) / np.where(np.ptp(rows, axis=0) > 0, rows.std(0), np.inf)
    steps, tied = np.linalg.norm(np.diff(rows, axis=0), axis=1), np.diff(ranks) == 0
    if tied.sum() < _LEAST_PAIRS:
        return unless_shown
    # Comparing each change of label with the tie beside it keeps both in one part of the range.
    edges = np.flatnonzero(tied[:-1] & ~tied[1:])
    gains = steps[edges + 1] - steps[edges]
    if len(edges) > 1 and gains.mean() > _EVIDENT * gains.std(ddof=1) / np.sqrt(len(gains)):
        return False
    trend = np.abs((ranks - ranks.mean()) @ rows).max() / (ranks.std() * np.sqrt(len(rows)))
    return unless_shown or bool(trend > _EVIDENT_ANYWHERE)
