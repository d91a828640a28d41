"""Gaussian kernel features, which the default classifier and the default regressor share."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from scipy.linalg import cholesky
from scipy.linalg.lapack import dtrtri
from sklearn.utils import gen_batches

BATCH = 8192  # rows whose features are held at once
_CACHED_ROWS = 128
_LEAST_EXPONENT = -300  # smaller kernels lead to denormal numbers, which are slow
_JITTER = 1e-8  # keeps the landmarks' kernel positive definite when some nearly coincide


def weighted_variances(X: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The variance of each column."""
    return np.average(np.square(X - np.average(X, 0, weights)), 0, weights)


@dataclass(frozen=True)
class KernelFeatures:
    """exp(−‖x − z‖² / v) at some rows z, whitened; v is the mean squared distance between rows.

    This is Nyström's method. scikit-learn's takes an SVD, which is ten times as slow as a Cholesky
    factor, and cannot fold a linear model into its whitening when it predicts.
    """

    landmarks: np.ndarray
    gamma: float
    whitener: np.ndarray

    @classmethod
    def fit(cls, X: np.ndarray, weights: np.ndarray, count: int) -> Self:
        """Take up to ``count`` distinct rows of ``X`` as landmarks."""
        gamma = 1 / (2 * float(weighted_variances(X, weights).sum()) or 1)
        drawn = X[np.random.default_rng(0).permutation(len(X))[:count]].astype(np.float64)
        landmarks = np.array(list({row.tobytes(): row for row in drawn}.values()))
        gram = np.concatenate(list(_kernels(landmarks, landmarks, gamma)))
        gram += _JITTER * np.eye(len(landmarks))
        return cls(landmarks, gamma, dtrtri(cholesky(gram))[0])

    def transform(self, X: np.ndarray, then: np.ndarray | None = None) -> np.ndarray:
        """The features of (n, d) rows, multiplied by the matrix ``then`` if that is given."""
        kernels = _kernels(X, self.landmarks, self.gamma)
        if then is None:
            return np.concatenate(list(kernels)) @ self.whitener
        product = self.whitener @ then
        return np.concatenate([kernel @ product for kernel in kernels])


def _kernels(X: np.ndarray, landmarks: np.ndarray, gamma: float) -> Iterator[np.ndarray]:
    """The kernel of a few rows at a time, from one product and one pass that stays in the cache."""
    lengths = np.square(landmarks).sum(1)
    right = gamma * np.vstack([2 * landmarks.T, -np.ones(len(lengths)), -lengths])
    for batch in gen_batches(len(X), _CACHED_ROWS):
        rows = X[batch].astype(np.float64, copy=False)
        left = np.column_stack([rows, np.square(rows).sum(1), np.ones(len(rows))])
        yield torch.from_numpy(left @ right).clamp_(_LEAST_EXPONENT, 0).exp_().numpy()
