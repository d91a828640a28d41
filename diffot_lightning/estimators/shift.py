"""The sources as a mixture of classes, and the map that lays another domain over them.

A target with other class shares has another mean too, and recentring it would create the very
shift that it is meant to remove. So a domain is always compared with the sources *mixed in its own
shares*.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from diffot_lightning.estimators.discriminant import class_sums

_PROBE_ROWS = 1000  # of the sources. Plans and distances cost the square of this
_PROBE_ROWS_PER_CLASS = 2  # the fewest that have a spread


@dataclass(frozen=True)
class Affine:
    """The map ``x * factor + offset``."""

    factor: np.ndarray | float = 1.0
    offset: np.ndarray | float = 0.0

    def __call__(self, rows: np.ndarray) -> np.ndarray:
        return rows * self.factor + self.offset


class Moments(NamedTuple):
    """What a map needs to know of a domain's features."""

    size: int
    mean: np.ndarray
    variance: np.ndarray
    #: Kurtosis less 1. Divided by the size, it is the variance of the log of ``variance``.
    unsteadiness: np.ndarray

    @classmethod
    def of(cls, rows: np.ndarray) -> Self:
        """Measure (n, d) rows."""
        mean = rows.mean(0)
        squares = np.square(rows - mean)
        variance = np.where(np.ptp(rows, axis=0) > 0, squares.mean(0), 0)
        fourth = np.square(squares / np.where(variance > 0, variance, 1)).mean(0)
        return cls(len(rows), mean, variance, np.maximum(fourth - 1, 0))


class Mixture:
    """The sources as a mixture of classes, whose shares can be changed.

    Parameters
    ----------
    rows, codes, weights : ndarray, shapes (n, d), (n,) and (n,)
        The sources' rows, their classes from 0 up with none skipped, and their positive weights.
    scaling : {"each", "all", "none"}
        Whether a domain may have scaled each feature, all by one factor, or none.
    """

    def __init__(
        self, rows: np.ndarray, codes: np.ndarray, weights: np.ndarray, scaling: str
    ) -> None:
        self.rows, self.codes, self.scaling = rows, codes, scaling
        self.weights = weights / weights.sum()
        self.shares = np.bincount(codes, self.weights)
        self.means = self._class_means(rows)
        self.probe_size = max(_PROBE_ROWS, _PROBE_ROWS_PER_CLASS * len(self.shares))

    def matching(self, moments: Moments, shares: np.ndarray, fully: bool = False) -> Affine:
        """The map that gives a domain the mean and spread of the sources in these ``shares``.

        Unless ``fully``, they move only as far as they differ beyond noise.
        """
        centre, wanted = self._mixed(shares)
        factor: np.ndarray | float = 1.0
        if self.scaling == "all" and wanted.any() and moments.variance.any():
            factor = float(np.sqrt(wanted.sum() / moments.variance.sum()))
        elif self.scaling == "each":
            factor = self._factors(moments, shares, centre, wanted, fully)
        gap = moments.mean - centre
        noise = wanted.sum() * (1 / moments.size + np.square(self.weights_for(shares)).sum())
        kept = 0 if fully or self.scaling == "none" else noise / max(gap @ gap, noise, 1e-300)
        return Affine(factor, centre + kept * gap - moments.mean * factor)

    def stretches(self, moments: Moments, shares: np.ndarray) -> np.ndarray:
        """How unlike a domain's variances are the sources' in these ``shares``.

        The first number takes them as they are, and the second in the unit that suits them best.
        """
        logs = _log_ratios(self._mixed(shares)[1], moments.variance)[1]
        return np.linalg.norm([logs, logs - logs.sum() / max(len(logs), 1)], axis=1)

    def _mixed(self, shares: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each feature's mean and variance."""
        centre = shares @ self.means
        return centre, np.maximum(shares @ self._squares - centre**2, 0)

    def _factors(
        self,
        moments: Moments,
        shares: np.ndarray,
        centre: np.ndarray,
        wanted: np.ndarray,
        fully: bool,
    ) -> np.ndarray:
        """Each feature's factor, drawn towards 1 where heavy tails or few rows make it unsure."""
        factors = np.ones(len(wanted))
        varied, logs = _log_ratios(wanted, moments.variance)
        if not varied.any():
            return factors
        if not fully:
            rows = self.probe_rows
            squares = np.square(self.rows[rows][:, varied] - centre[varied]) / wanted[varied]
            weights = self.weights_for(shares)
            theirs = np.average(np.square(squares - 1), 0, weights[rows]) * (weights @ weights)
            noise = moments.unsteadiness[varied] / moments.size + theirs + 1e-12
            signal = max(0, np.average(logs**2 - noise, weights=1 / (noise + 0.01)))
            logs *= signal / (signal + noise)
        factors[varied] = np.exp(logs / 2)
        return factors

    def count(self, codes: np.ndarray) -> np.ndarray:
        """The shares of these classes. One more row, in the sources' shares, avoids 0."""
        return (np.bincount(codes, minlength=len(self.shares)) + self.shares) / (len(codes) + 1)

    def weights_for(self, shares: np.ndarray, rows: np.ndarray | slice = slice(None)) -> np.ndarray:
        """Weights that give these ``rows``, among which is every class, these ``shares``."""
        codes, weights = self.codes[rows], self.weights[rows]
        return weights * (shares / np.bincount(codes, weights))[codes]

    def _class_means(self, values: np.ndarray) -> np.ndarray:
        return class_sums(values, self.codes, self.weights, len(self.shares)) / self.shares[:, None]

    @cached_property
    def _squares(self) -> np.ndarray:
        return self._class_means(np.square(self.rows))

    @cached_property
    def probe_rows(self) -> np.ndarray:
        """A sample of the sources that takes a row from each class in turn."""
        order = np.random.default_rng(0).permutation(len(self.codes))
        order = order[np.argsort(self.codes[order], kind="stable")]
        turns = np.arange(len(order)) - np.searchsorted(self.codes[order], self.codes[order])
        return order[np.argsort(turns, kind="stable")[: self.probe_size]]


def _log_ratios(wanted: np.ndarray, variance: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Which features vary on both sides, and the logs of the ratios of their variances."""
    varied = (wanted > 1e-12 * wanted.max()) & (variance > 0)
    return varied, np.log(wanted[varied] / variance[varied])
