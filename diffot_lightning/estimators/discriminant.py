"""The default classifier: a discriminant that stays sound on transported samples.

Transport averages target samples, so its output has far less spread than the target. A margin or
a kernel width fitted to that spread misjudges the target; class means do not.
"""

from collections.abc import Callable, Iterator
from typing import Any, Self

import numpy as np
from scipy.linalg import cho_factor, cho_solve
from scipy.sparse import csr_array
from scipy.special import softmax
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils import gen_batches

from diffot_lightning.estimators.kernel import BATCH, KernelFeatures

_LARGE = 2048  # rows and columns, from which a product is worth float32's speed


def _gram(rows: np.ndarray) -> np.ndarray:
    """``rows @ rows.T``. Shrinkage dwarfs the rounding of a large one."""
    rows = rows.astype(np.float32) if min(rows.shape) >= _LARGE else rows
    return (rows @ rows.T).astype(np.float64, copy=False)


def class_sums(rows: np.ndarray, codes: np.ndarray, weights: np.ndarray, count: int) -> np.ndarray:
    """The weighted sum of each of ``count`` classes' rows, of shape (count, d)."""
    return csr_array((weights, (codes, np.arange(len(codes)))), (count, len(codes))) @ rows


class ShrunkDiscriminant(ClassifierMixin, BaseEstimator):
    """Linear discriminant analysis, on the features or on their Gaussian kernel.

    It is scikit-learn's ``LinearDiscriminantAnalysis(solver="lsqr", shrinkage=...)``, arranged to
    stay fast with more features than rows and small with many rows. It expects checked arrays.

    Parameters
    ----------
    shrinkage : float
        How far the covariance is drawn towards a multiple of the identity, above 0 and up to 1.
    landmarks : int
        If positive, the features are those of a Gaussian kernel at up to this many training rows.
    """

    def __init__(self, shrinkage: float = 0.9, landmarks: int = 0) -> None:
        self.shrinkage = shrinkage
        self.landmarks = landmarks

    def fit(self, X: np.ndarray, y: np.ndarray, sample_weight: np.ndarray | None = None) -> Self:
        """Fit on (n, d) rows, their (n,) classes and their positive weights."""
        self.fit_precision(X, y, sample_weight)
        return self

    def fit_precision(
        self, X: np.ndarray, y: np.ndarray, sample_weight: np.ndarray | None = None
    ) -> Callable[[np.ndarray], np.ndarray]:
        """Fit, and return the product with the shrunk covariance's inverse, which is not kept."""
        self.classes_, codes = np.unique(y, return_inverse=True)
        weights = np.ones(len(X)) if sample_weight is None else sample_weight
        weights = weights / weights.sum()
        shares = np.bincount(codes, weights)
        self._kernel = KernelFeatures.fit(X, weights, self.landmarks) if self.landmarks else None
        width = len(self._kernel.landmarks) if self._kernel else X.shape[1]

        means = np.zeros((len(shares), width))
        few = len(X) < min(width, BATCH)
        moments: Any = None if few else np.zeros((width, width))
        for rows, features in self._batches(X):
            means += class_sums(features, codes[rows], weights[rows], len(shares))
            if not few:
                moments += _gram((features * np.sqrt(weights[rows])[:, None]).T)
        means /= shares[:, None]

        if few:  # one batch, and Woodbury's identity gives an n × n system
            residuals = (features - means[codes]) * np.sqrt(weights)[:, None]
            system = _gram(residuals)
        else:
            system = moments - (means.T * shares) @ means
        # Classes that have collapsed to points leave no variance, and the rule is nearest mean.
        least = 1e-9 * float(np.square(means).sum()) or 1.0
        ridge, keep = self.shrinkage * max(system.trace(), least) / width, 1 - self.shrinkage
        system *= keep
        system.flat[:: len(system) + 1] += ridge
        factor = cho_factor(system.T, overwrite_a=True, check_finite=False)

        def precision(columns: np.ndarray) -> np.ndarray:
            if few:
                inner = cho_solve(factor, residuals @ columns, check_finite=False)
                return (columns - keep * residuals.T @ inner) / ridge
            return cho_solve(factor, columns, check_finite=False)

        self.coef_ = precision(means.T).T
        self.intercept_ = np.log(shares) - (means * self.coef_).sum(1) / 2
        return precision

    def _batches(self, X: np.ndarray) -> Iterator[tuple[slice, np.ndarray]]:
        for rows in gen_batches(len(X), BATCH):
            features = X[rows].astype(np.float64, copy=False)
            yield rows, self._kernel.transform(features) if self._kernel else features

    def scores(self, X: np.ndarray) -> np.ndarray:
        """Log probabilities of shape (n, classes), up to a constant in each row."""
        if self._kernel:
            return self._kernel.transform(X, then=self.coef_.T) + self.intercept_
        return X @ self.coef_.T + self.intercept_

    def decision_function(self, X: np.ndarray) -> np.ndarray:
        """Scores of shape (n, classes), or for two classes the second's log odds, (n,)."""
        scores = self.scores(X)
        return scores[:, 1] - scores[:, 0] if len(self.classes_) == 2 else scores

    def predict_proba(self, X: np.ndarray) -> np.ndarray:
        """Probabilities of shape (n, classes)."""
        return softmax(self.scores(X), axis=1)

    def predict(self, X: np.ndarray) -> np.ndarray:
        """The likeliest class of each row."""
        return self.classes_[self.scores(X).argmax(1)]
