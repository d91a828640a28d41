"""Whether a target, as it lies, is where the sources are."""

from functools import cached_property

import numpy as np
import torch

from diffot_lightning.estimators.shift import Mixture
from diffot_lightning.geometry.distances import squared_euclidean

_WIDTH = 256  # a random projection to this width keeps mean distances to within 1%
_APART = 1.5  # times the sources' own spacing. A second sample of the sources is at about 1
_EVIDENT = 3  # standard errors
_SAME_ROW = 1e-3  # of the mean distance: what float32 leaves between two copies of a row


class Overlap:
    """The distances between a sample of the sources and some ``rows`` of a target."""

    def __init__(self, mixture: Mixture, rows: np.ndarray) -> None:
        self._mixture, self._codes = mixture, mixture.codes[mixture.probe_rows]
        both = np.concatenate([mixture.rows[mixture.probe_rows], rows], dtype=np.float32)
        if both.shape[1] > 2 * _WIDTH:
            both = both @ np.random.default_rng(0).standard_normal((both.shape[1], _WIDTH), "f4")
        source, self._target = np.split(both, [len(mixture.probe_rows)])
        self._within, self._across = _distances(source, source), _distances(source, self._target)

    @cached_property
    def confusion(self) -> float:
        """The share of the sources' rows whose nearest other row is of another class."""
        return float(np.mean(self._codes[self._to_others.argmin(1)] != self._codes))

    @cached_property
    def is_among(self) -> bool:
        """Whether the rows are about as near their nearest source rows as those are to theirs."""
        spacing = self._to_others.min(1)[self._across.argmin(0)]
        return bool(np.median(self._across.min(0)) <= _APART * np.median(spacing))

    def is_like(self, shares: np.ndarray) -> bool:
        """Whether the rows could be a sample of the sources in these class ``shares``.

        That is the energy test (Székely and Rizzo). With few features, nearest neighbours show a
        change of shape long before it does, so they are tested too.
        """
        if not self._is_as_near:
            return False
        weights = self._mixture.weights_for(shares, self._mixture.probe_rows)
        own, deviation = self._own
        inner, sizes = weights @ self._within @ weights, (weights @ weights, 1 / len(self._target))
        distance = 2 * weights @ self._across.mean(1) - inner - own
        noise = inner * sizes[0] + own * sizes[1]  # what sampling alone adds to the distance
        return bool(distance <= noise + _EVIDENT * np.sqrt(2) * deviation * sum(sizes))

    @cached_property
    def _is_as_near(self) -> bool:
        """A rank test of each row's distance to the sources, among its nearest class's spacings."""
        same = self._codes[:, None] == self._codes[self._across.argmin(0)]
        farther = self._to_others.min(1)[:, None] < self._across.min(0)
        ranks = (farther & same).sum(0) / same.sum(0)
        # A rank's variance is 1/12. Mutual neighbours share a spacing, which doubles the sources'.
        error = np.sqrt((1 / len(ranks) + 2 / len(same)) / 12)
        return bool(ranks.mean() <= 0.5 + _EVIDENT * error)

    @cached_property
    def _to_others(self) -> np.ndarray:
        """The distances among the sources, with a row and its copies infinitely far apart."""
        return np.where(self._within > _SAME_ROW * self._within.mean(), self._within, np.inf)

    @cached_property
    def _own(self) -> tuple[float, float]:
        """The mean distance among the rows, and the deviation of their doubly centred distances."""
        own = _distances(self._target, self._target)
        centred = own - own.mean(0) - own.mean(1, keepdims=True) + own.mean()
        np.fill_diagonal(centred, 0)
        return float(own.mean()), float(centred.std())


def _distances(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    squares = squared_euclidean(torch.from_numpy(a), torch.from_numpy(b))
    return squares.clamp_min_(0).sqrt_().numpy().astype(np.float64)
