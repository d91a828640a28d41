"""How TransportClassifier chooses what it was not told, without target labels."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from sklearn.neighbors import NearestNeighbors

from diffot_lightning.estimators.discriminant import ShrunkDiscriminant
from diffot_lightning.estimators.transport import DiffusionTransport
from diffot_lightning.solvers import Sinkhorn

_WIDE = 100  # from this many features on, a hyperplane usually separates the classes
_PROBE_ROWS = 1500
_KERNEL_MUST_GAIN = 0.05  # a linear rule survives a shift better, so it wins close contests
_LEAST_ROWS_PER_FEATURE = 0.25
_MOST_DISTANCE_RATIO = 1.25
_MOST_UNEXPLAINED = 0.3  # of the squared gap between two means
_MOST_SHARE_GAP = 0.25  # in total variation, between the sources' classes and the target's


@dataclass(frozen=True)
class Standardising:
    """Centre a domain of vectors and bring it to unit size: recentring, for vectors."""

    mean: np.ndarray
    factor: np.ndarray

    @classmethod
    def fit(cls, X: np.ndarray, each_feature: bool) -> Self:
        """Scale each feature apart, or all by one factor, which keeps their relative sizes."""
        mean, variance = X.mean(0, dtype=np.float64), X.var(0, dtype=np.float64)
        variance[np.ptp(X, axis=0) == 0] = 0  # rounding in the mean would leave a trace
        deviation = np.sqrt(variance if each_feature else variance.mean(keepdims=True))
        return cls(mean, 1 / np.where(deviation > 0, deviation, np.inf))

    def __call__(self, X: np.ndarray) -> np.ndarray:
        """Map (n, d) rows, each independently of the others."""
        centred = X - self.mean
        centred *= self.factor
        return centred


def default_transport(width: int, sharp: bool) -> DiffusionTransport:
    """A smooth plan or, for a kernel rule on a trusted plan, a sharp one.

    Smoothing draws the moved rows together, the more so the more features there are. A linear
    rule shrugs that off. For a kernel rule, 1 / √width holds it about constant.
    """
    reg = max(0.1, width**-0.5) if sharp else 1.0
    return DiffusionTransport(solver=Sinkhorn(reg, tol=1e-3), normalize="spread")


def default_classifier(linear: bool) -> ShrunkDiscriminant:
    """A heavily shrunk linear discriminant, or a lightly shrunk one on a Gaussian kernel."""
    return ShrunkDiscriminant(0.9) if linear else ShrunkDiscriminant(0.1, landmarks=1000)


def _probe(count: int) -> np.ndarray:
    return np.random.default_rng(0).permutation(count)[:_PROBE_ROWS]


def only_shares_differ(source: np.ndarray, y: np.ndarray, target: np.ndarray) -> bool:
    """Whether the target is the source with its classes in other shares.

    Its rows then lie as close to the source's as those lie to each other, and the classes of
    their nearest source rows account for the gap between the two means. Recentring such a target
    would create the very shift that it is meant to remove.
    """
    if len(source) < 2:
        return False
    rows = _probe(len(source))
    source, target = source[rows], target[_probe(len(target))]
    classes, codes = np.unique(y[rows], return_inverse=True)
    index = NearestNeighbors(n_neighbors=1).fit(source)
    distances, nearest = index.kneighbors(target)
    if np.median(distances) > _MOST_DISTANCE_RATIO * np.median(index.kneighbors()[0]):
        return False
    means = np.array([source[codes == k].mean(0) for k in range(len(classes))])
    expected, found = means[codes[nearest[:, 0]]].mean(0), target.mean(0)
    gap = np.square(found - source.mean(0)).sum()
    return bool(np.square(found - expected).sum() < _MOST_UNEXPLAINED * gap)


def looks_linear(X: np.ndarray, y: np.ndarray) -> bool:
    """Whether a linear classifier suits a source of vectors or matrices."""
    if X.ndim == 3:
        return True
    if X.shape[1] < _WIDE:
        return False
    rows = _probe(len(X))
    held_out, train = np.split(np.arange(len(rows)), [len(rows) // 3])
    if len(held_out) < 1 / _KERNEL_MUST_GAIN:
        return True

    def score(linear: bool) -> float:
        features, labels = Standardising.fit(X[rows], not linear)(X[rows]), y[rows]
        model = default_classifier(linear).fit(features[train], labels[train])
        return model.score(features[held_out], labels[held_out])

    return score(linear=True) + _KERNEL_MUST_GAIN >= score(linear=False)


def plan_is_trusted(sources: np.ndarray, y: np.ndarray, target: np.ndarray, linear: bool) -> bool:
    """Whether the classifier may lean on the plan.

    Moved rows lie in the span of the target's, so a short target loses most of the directions
    that the sources know. And a balanced plan forces the sources' class shares on any target.
    """
    if len(target) < _LEAST_ROWS_PER_FEATURE * target.shape[1]:
        return False
    guesses = default_classifier(linear).fit(sources, y).predict(target)
    gap = sum(abs(np.mean(guesses == k) - np.mean(y == k)) for k in np.unique(y)) / 2
    return bool(gap <= _MOST_SHARE_GAP)
