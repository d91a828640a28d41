"""The default classifier: a discriminant that stays sound on transported samples.

Transport averages target samples, so its output has far less spread than the target. A margin or
a kernel width fitted to that spread misjudges the target; class means do not.
"""

from collections.abc import Iterator
from typing import Any, Self

import numpy as np
from scipy.linalg import solve
from scipy.special import softmax
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.kernel_approximation import Nystroem
from sklearn.utils import gen_batches

_BATCH = 8192


class ShrunkDiscriminant(ClassifierMixin, BaseEstimator):
    """Linear discriminant analysis, on the features or on their Gaussian kernel.

    It is scikit-learn's ``LinearDiscriminantAnalysis(solver="lsqr", shrinkage=...)``, arranged to
    stay fast with more features than rows and small with many rows. It expects checked arrays.

    Parameters
    ----------
    shrinkage : float
        How far the covariance is drawn towards a multiple of the identity, above 0 and up to 1.
    landmarks : int
        If positive, the features are exp(−‖x − z‖² / v) for up to this many training rows z,
        whitened (Nyström's method), where v is the mean squared distance between rows.
    """

    def __init__(self, shrinkage: float = 0.9, landmarks: int = 0) -> None:
        self.shrinkage = shrinkage
        self.landmarks = landmarks

    def fit(self, X: np.ndarray, y: np.ndarray) -> Self:
        """Fit on (n, d) rows and their (n,) classes."""
        self.classes_, codes, counts = np.unique(y, return_inverse=True, return_counts=True)
        count = min(self.landmarks, len(X))
        self._kernel: Nystroem | None = None
        if count:
            gamma = 1 / (2 * float(X.var(0).sum()) or 1)
            self._kernel = Nystroem(gamma=gamma, n_components=count, random_state=0).fit(X)
        width = count or X.shape[1]

        means = np.zeros((len(counts), width))
        few = len(X) < min(width, _BATCH)
        moments: Any = None if few else np.zeros((width, width))
        for rows, features in self._batches(X):
            means += (codes[rows] == np.arange(len(counts))[:, None]) @ features
            if not few:
                moments += features.T @ features
        means /= counts[:, None]

        keep = (1 - self.shrinkage) / len(X)
        if few:  # one batch, and Woodbury's identity gives an n × n system
            residuals = features - means[codes]
            gram = residuals @ residuals.T
            ridge = self._ridge(gram.trace() / len(X), means)
            inner = solve(keep * gram + ridge * np.eye(len(X)), residuals @ means.T, assume_a="pos")
            weights = (means.T - keep * residuals.T @ inner) / ridge
        else:
            scatter = moments - (means.T * counts) @ means
            ridge = self._ridge(scatter.trace() / len(X), means)
            weights = solve(keep * scatter + ridge * np.eye(width), means.T, assume_a="sym")
        self.coef_ = weights.T
        self.intercept_ = np.log(counts / len(X)) - (means * self.coef_).sum(1) / 2
        return self

    def _ridge(self, variance: float, means: np.ndarray) -> float:
        # Classes that have collapsed to points leave no variance, and the rule is nearest mean.
        least = 1e-9 * float(np.square(means).sum()) or 1.0
        return self.shrinkage * max(variance, least) / means.shape[1]

    def _batches(self, X: np.ndarray) -> Iterator[tuple[slice, np.ndarray]]:
        for rows in gen_batches(len(X), _BATCH):
            features = X[rows].astype(np.float64, copy=False)
            yield rows, self._kernel.transform(features) if self._kernel else features

    def _scores(self, X: np.ndarray) -> np.ndarray:
        parts = [features @ self.coef_.T for _, features in self._batches(X)]
        return np.concatenate(parts) + self.intercept_

    def decision_function(self, X: np.ndarray) -> np.ndarray:
        """Scores of shape (n, classes), or for two classes the second's log odds, (n,)."""
        scores = self._scores(X)
        return scores[:, 1] - scores[:, 0] if len(self.classes_) == 2 else scores

    def predict_proba(self, X: np.ndarray) -> np.ndarray:
        """Probabilities of shape (n, classes)."""
        return softmax(self._scores(X), axis=1)

    def predict(self, X: np.ndarray) -> np.ndarray:
        """The likeliest class of each row."""
        return self.classes_[self._scores(X).argmax(1)]
