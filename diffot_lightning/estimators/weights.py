"""Weighted rows for any estimator, and samples of rows."""

from typing import Any

import numpy as np
from sklearn.utils.validation import has_fit_parameter

from diffot_lightning.estimators.inputs import check_length


def check_weights(sample_weight: Any, count: int) -> np.ndarray:
    """Return a new array with a finite, non-negative weight for each of ``count`` samples."""
    if sample_weight is None:
        return np.ones(count)
    weights = check_length(sample_weight, "sample_weight", count).astype(np.float64)
    if weights.ndim > 1 or not (np.isfinite(weights) & (weights >= 0)).all():
        raise ValueError("sample_weight must hold one finite, non-negative number for each sample.")
    if not weights.any():
        raise ValueError("Every sample_weight is zero. Give some sample a positive weight.")
    return weights


def is_uniform(weights: np.ndarray) -> bool:
    """Whether all rows weigh the same, up to rounding."""
    return bool(np.ptp(weights) <= 1e-9 * weights.max())


def resample(weights: np.ndarray) -> np.ndarray:
    """Indices that repeat each row in proportion to its weight, with no randomness."""
    if is_uniform(weights):
        return np.arange(len(weights))
    marks = (np.arange(len(weights)) + 0.5) / len(weights)
    return np.searchsorted(np.cumsum(weights) / weights.sum(), marks)


def at_most(size: int, count: int) -> np.ndarray:
    """Up to ``size`` of ``count`` indices, drawn at random and kept in order."""
    if count <= size:
        return np.arange(count)
    return np.sort(np.random.default_rng(0).choice(count, size, replace=False))


def fit_weighted(model: Any, X: np.ndarray, y: np.ndarray, weights: np.ndarray) -> Any:
    """Fit ``model``. One that takes no weights is given rows repeated in their proportions."""
    if np.allclose(weights, 1):
        return model.fit(X, y)
    if has_fit_parameter(model, "sample_weight"):
        return model.fit(X, y, sample_weight=weights)
    rows = resample(weights)
    return model.fit(X[rows], y[rows])
