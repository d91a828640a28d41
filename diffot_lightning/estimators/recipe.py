"""The parts that TransportClassifier uses where it was given none."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from diffot_lightning.estimators.discriminant import ShrunkDiscriminant
from diffot_lightning.estimators.domains import Labelled
from diffot_lightning.estimators.kernel import weighted_variances
from diffot_lightning.estimators.transport import DiffusionTransport
from diffot_lightning.estimators.weights import at_most
from diffot_lightning.solvers import Sinkhorn

_WIDE = 100  # from this many features on, a hyperplane usually separates the classes
_PROBE_ROWS = 1500
_KERNEL_MUST_GAIN = 0.05  # a linear rule survives a shift better, so it wins close contests
LANDMARKS = 1000


@dataclass(frozen=True)
class Standardising:
    """Centre vectors and bring them to unit size."""

    mean: np.ndarray
    factor: np.ndarray

    @classmethod
    def fit(cls, X: np.ndarray, each_feature: bool, weights: np.ndarray) -> Self:
        """Scale each feature apart, or all by one factor, which keeps their relative sizes."""
        variance = weighted_variances(X, weights)
        variance[np.ptp(X, axis=0) == 0] = 0  # rounding in the mean would leave a trace
        deviation = np.sqrt(variance if each_feature else variance.mean(keepdims=True))
        return cls(weights @ X / weights.sum(), 1 / np.where(deviation > 0, deviation, np.inf))

    def __call__(self, X: np.ndarray) -> np.ndarray:
        """Map (n, d) rows, each independently of the others."""
        centred = X - self.mean
        centred *= self.factor
        return centred


def default_transport(width: int, linear: bool, matrices: bool) -> DiffusionTransport:
    """A smooth plan or, for a kernel rule, a sharp one.

    Smoothing draws the moved rows together, the more so the more features there are. A linear
    rule shrugs that off, and on noisy tangent vectors it gains by it. For a kernel rule,
    1 / √width holds it about constant.
    """
    reg = (2.0 if matrices else 1.0) if linear else max(0.1, width**-0.5)
    return DiffusionTransport(solver=Sinkhorn(reg, tol=1e-3), normalize="spread")


def default_classifier(linear: bool) -> ShrunkDiscriminant:
    """A heavily shrunk linear discriminant, or a less shrunk one on a Gaussian kernel."""
    return ShrunkDiscriminant(0.9) if linear else ShrunkDiscriminant(0.3, LANDMARKS)


def looks_linear(source: Labelled) -> bool:
    """Whether a linear classifier suits a source of vectors or matrices."""
    if source.X.ndim == 3:
        return True
    if source.X.shape[1] < _WIDE:
        return False
    rows = np.random.default_rng(0).permutation(at_most(_PROBE_ROWS, len(source)))
    held_out, train = (source[part] for part in np.split(rows, [len(rows) // 3]))
    if len(held_out) < 1 / _KERNEL_MUST_GAIN:
        return True

    def score(linear: bool) -> float:
        standard = Standardising.fit(train.X, not linear, train.weights)
        model = default_classifier(linear).fit(standard(train.X), train.y, train.weights)
        return float(np.mean(model.predict(standard(held_out.X)) == held_out.y))

    return score(linear=True) + _KERNEL_MUST_GAIN >= score(linear=False)
