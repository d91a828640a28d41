"""How a target differs from the sources: in its class shares, in its position, or in neither.

A target with other class shares has another mean too, and recentring it would create the very
shift that it is meant to remove. So the target is compared with the sources *mixed in its own
shares*, and an explanation is adopted only on evidence: first that nothing but the shares has
changed, then that the shares have changed at all.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from scipy.optimize import nnls

from diffot_lightning.estimators.discriminant import ShrunkDiscriminant, class_sums
from diffot_lightning.estimators.weights import at_most
from diffot_lightning.geometry.distances import squared_euclidean

_PROBE_ROWS = 600  # of each domain, for the energy distance
_PROBE_ROWS_PER_CLASS = 2
_PROBE_WIDTH = 256  # a random projection to this width keeps mean distances to within 1%

# Is there a shift at all?
_EVIDENT = 3  # standard errors of the energy distance
_APART = 1.5  # times the sources' own spacing

# Do other shares explain the mean? Gaps are squared, in within-class deviations, per direction.
_SHRINKAGE = 0.7  # of the covariance that whitens them
_SMALL = 1  # a larger shift moves rows across classes, so staying put is no safer than moving
_LEAST_OUTSIDE = 3  # directions, to tell how large a shift is
_LEAST_RATIO = 5  # a random direction exceeds this 1 time in 40
# With two classes and few features nothing later can recover the shares, so Akaike's bar serves.
_LEAST_RATIO_OF_TWO = 2
_MOST_LEFT = 2
_UNEVEN = 0.15  # in total variation: more than a classifier's mistakes usually add to its counts
# Energy distances: below one the target overlaps the sources, and above the other it does not.
_NEAR, _FAR = 0.075, 0.25

# Do they explain the shape?
_EXPLAINED = 0.5  # of the energy distance that recentring leaves
_RECOUNTS = 8
_STRIDES = (0.4, 0.6, 0.8, 0.95)  # of the way from the sources' shares to a class's absence


@dataclass(frozen=True)
class Affine:
    """The map ``x * factor + offset``."""

    factor: np.ndarray | float = 1.0
    offset: np.ndarray | float = 0.0

    def __call__(self, rows: np.ndarray) -> np.ndarray:
        return rows * self.factor + self.offset


@dataclass(frozen=True)
class Shift:
    """The verdict on a target."""

    #: The class shares to train for.
    shares: np.ndarray
    #: What lays it over the sources, or None if it should stay where it is.
    map: Affine | None
    #: Whether it differs from the sources in more than its shares.
    evident: bool
    #: Whether its shares differ from theirs.
    skewed: bool


class _Misfit(NamedTuple):
    """An energy distance, what sampling alone adds to it, and its standard error under no shift."""

    distance: float
    noise: float
    error: float

    @property
    def excess(self) -> float:
        return self.distance - self.noise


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
        self._probe_size = max(_PROBE_ROWS, _PROBE_ROWS_PER_CLASS * len(self.shares))

    def matching(self, rows: np.ndarray, shares: np.ndarray) -> Affine:
        """The map that gives ``rows`` the mean and spread of the sources in these ``shares``."""
        return self._matching(_Moments.of(rows), shares, fully=True)

    def shift(self, shares: np.ndarray, laying: Affine) -> Shift:
        """The verdict on a target that is to be moved."""
        return Shift(shares, laying, True, not np.allclose(shares, self.shares))

    def explain(self, rows: np.ndarray, shares: np.ndarray | None = None) -> Shift:
        """Judge an unlabelled domain, whose class ``shares`` may be known."""
        moments, probe = _Moments.of(rows), rows[at_most(self._probe_size, len(rows))]
        if shares is not None:
            shift = self.shift(shares, self._matching(moments, shares))
            unshifted = self._fits(self._misfits(probe, [shares])[0], probe)
            return replace(shift, map=None, evident=False) if unshifted else shift

        gap = _Gap(self, moments)
        guesses = [self.shares, gap.closest, self._count(gap.classifier, probe)]
        misfits = self._misfits(probe, guesses)
        for mix, misfit in zip(guesses, misfits, strict=True):
            if self._fits(misfit, probe):
                # Half way, so that a class which this batch lacks can still be predicted later.
                return Shift((mix + self.shares) / 2, None, False, mix is not self.shares)
        apart = min(misfit.excess for misfit in misfits)
        small = apart < (_FAR if gap.is_closed() else _NEAR)
        if small and gap.points_at_classes() and self._counts_agree(probe, moments, gap):
            # A small shift that looks like other shares cannot be told from them, so it stays.
            return Shift(self.shares, None, True, True)
        # With no scale to match, a subject whose classes lie closer would look like a single class.
        unscaled = self.scaling == "none"
        shares = self.shares if unscaled else self._by_shape(probe, moments, gap, guesses[1:])
        return self.shift(shares, self._matching(moments, shares))

    def trust_in(self, counted: np.ndarray, rows: int) -> float:
        """From 0 to 1, how plainly the shares predicted for so many rows are not the sources'.

        Two classes that overlap count about even once recentred, so their counts are never held
        against other shares.
        """
        if len(self.shares) == 2:
            return 1.0
        variances = self.shares * (1 - self.shares) * (1 / rows + self.weights @ self.weights)
        chance = np.sqrt(variances / (2 * np.pi)).sum()  # the expected total variation
        return float(np.clip((np.abs(counted - self.shares).sum() / 2 - chance) / _UNEVEN, 0, 1))

    def _counts_agree(self, probe: np.ndarray, moments: "_Moments", gap: "_Gap") -> bool:
        """Whether its predicted classes stay uneven when it is recentred as if they were not."""
        laid = self._matching(moments, self.shares)(probe)
        return (
            self.scaling == "none"
            or self.trust_in(self._count(gap.classifier, laid), len(laid)) == 1
        )

    def _fits(self, misfit: _Misfit, probe: np.ndarray) -> bool:
        """Whether a mix of the sources cannot be told from ``probe`` as it lies."""
        if self.scaling == "none":  # covariances gain from a plan even then
            return False
        return misfit.excess <= _EVIDENT * misfit.error and self.surrounds(probe)

    def _by_shape(
        self, probe: np.ndarray, moments: "_Moments", gap: "_Gap", guesses: list[np.ndarray]
    ) -> np.ndarray:
        """A shifted domain's shares: the sources' own, unless others suit its shape far better."""
        recounts = [self.shares]
        for _ in range(_RECOUNTS):
            laid = self._matching(moments, recounts[-1])(probe)
            recounts.append(self._count(gap.classifier, laid))
        candidates = [self.shares, *guesses, *(recounts[k] for k in (1, 2, 4, _RECOUNTS))]
        if len(self.shares) == 2:  # where classes overlap, recounting hardly leaves its start
            ways = np.eye(2) - self.shares
            candidates += [self.shares + stride * way for way in ways for stride in _STRIDES]

        candidates = list({mix.tobytes(): mix for mix in candidates}.values())
        plain, *others = (
            self._misfits(self._matching(moments, mix)(probe), [mix])[0] for mix in candidates
        )
        least_gain = _EXPLAINED * max(plain.excess, plain.error)
        # Neither the shape's misfit nor the mean's has a known scale, so they are multiplied.
        costs = {
            k: max(misfit.distance, misfit.noise) * np.sqrt(gap.typical + gap.along(candidates[k]))
            for k, misfit in enumerate(others, 1)
            if plain.distance - misfit.distance > least_gain
        }
        return candidates[min(costs, key=costs.__getitem__, default=0)]

    def _matching(self, moments: "_Moments", shares: np.ndarray, fully: bool = False) -> Affine:
        """Unless ``fully``, means and spreads move only as far as they differ beyond noise."""
        centre = shares @ self.means
        wanted = np.maximum(shares @ self._squares - centre**2, 0)
        factor: np.ndarray | float = 1.0
        if self.scaling == "all" and wanted.any() and moments.variance.any():
            factor = float(np.sqrt(wanted.sum() / moments.variance.sum()))
        elif self.scaling == "each":
            factor = self._factors(moments, shares, centre, wanted, fully)
        gap = moments.mean - centre
        noise = wanted.sum() * (1 / moments.size + np.square(self._weights_for(shares)).sum())
        kept = 0 if fully or self.scaling == "none" else noise / max(gap @ gap, noise, 1e-300)
        return Affine(factor, centre + kept * gap - moments.mean * factor)

    def _factors(
        self,
        moments: "_Moments",
        shares: np.ndarray,
        centre: np.ndarray,
        wanted: np.ndarray,
        fully: bool,
    ) -> np.ndarray:
        """Each feature's factor, drawn towards 1 where heavy tails or few rows make it unsure."""
        factors = np.ones(len(wanted))
        varied = (wanted > 1e-12 * wanted.max()) & (moments.variance > 0)
        if not varied.any():
            return factors
        logs = np.log(wanted[varied] / moments.variance[varied])
        if not fully:
            rows = self._probe_rows
            squares = np.square(self.rows[rows][:, varied] - centre[varied]) / wanted[varied]
            weights = self._weights_for(shares)
            theirs = np.average(np.square(squares - 1), 0, weights[rows]) * (weights @ weights)
            noise = moments.unsteadiness[varied] / moments.size + theirs + 1e-12
            signal = max(0, np.average(logs**2 - noise, weights=1 / (noise + 0.01)))
            logs *= signal / (signal + noise)
        factors[varied] = np.exp(logs / 2)
        return factors

    def _misfits(self, probe: np.ndarray, mixes: list[np.ndarray]) -> list[_Misfit]:
        """The energy distance from ``probe`` to the sources in each mix, over the mean distance."""
        source, within = self._probe
        target = self._project(probe)
        across, own = _distances(source, target).mean(1), _distances(target, target)
        centred = own - own.mean(0) - own.mean(1, keepdims=True) + own.mean()
        np.fill_diagonal(centred, 0)
        found = []
        for shares in mixes:
            codes, weights = self.codes[self._probe_rows], self.weights[self._probe_rows]
            weights = weights * (shares / np.bincount(codes, weights))[codes]
            unit, inner = 2 * weights @ across or 1.0, weights @ within @ weights
            distance = unit - inner - own.mean()
            noise = inner * (weights @ weights) + own.mean() / len(own)
            error = np.sqrt(2) * centred.std() * (weights @ weights + 1 / len(own))
            found.append(_Misfit(distance / unit, noise / unit + 1e-12, error / unit))
        return found

    def surrounds(self, rows: np.ndarray) -> bool:
        """Whether ``rows`` are about as near their nearest source rows as those are to theirs.

        With few features this sees a change of shape long before the energy distance does.
        """
        source, within = self._probe
        across = _distances(self._project(rows[at_most(_PROBE_ROWS, len(rows))]), source)
        spacing = np.where(within > 1e-3 * within.mean(), within, np.inf).min(1)
        return bool(np.median(across.min(1)) <= _APART * np.median(spacing[across.argmin(1)]))

    def _count(self, classifier: ShrunkDiscriminant, rows: np.ndarray) -> np.ndarray:
        """The shares of the predicted classes. One more row, in the sources' shares, avoids 0."""
        counts = np.bincount(classifier.predict(rows), minlength=len(self.shares))
        return (counts + self.shares) / (len(rows) + 1)

    def _weights_for(self, shares: np.ndarray) -> np.ndarray:
        return self.weights * (shares / self.shares)[self.codes]

    def _class_means(self, values: np.ndarray) -> np.ndarray:
        return class_sums(values, self.codes, self.weights, len(self.shares)) / self.shares[:, None]

    def _project(self, rows: np.ndarray) -> torch.Tensor:
        rows = rows.astype(np.float32)
        return torch.from_numpy(rows if self._projection is None else rows @ self._projection)

    @cached_property
    def _squares(self) -> np.ndarray:
        return self._class_means(np.square(self.rows))

    @cached_property
    def _probe_rows(self) -> np.ndarray:
        """A sample of the sources that takes a row from each class in turn."""
        order = np.random.default_rng(0).permutation(len(self.codes))
        order = order[np.argsort(self.codes[order], kind="stable")]
        turns = np.arange(len(order)) - np.searchsorted(self.codes[order], self.codes[order])
        return order[np.argsort(turns, kind="stable")[: self._probe_size]]

    @cached_property
    def _projection(self) -> np.ndarray | None:
        if self.rows.shape[1] <= 2 * _PROBE_WIDTH:
            return None
        shape = self.rows.shape[1], _PROBE_WIDTH
        return np.random.default_rng(0).standard_normal(shape, np.float32)

    @cached_property
    def _probe(self) -> tuple[torch.Tensor, np.ndarray]:
        source = self._project(self.rows[self._probe_rows])
        return source, _distances(source, source)


def _distances(a: torch.Tensor, b: torch.Tensor) -> np.ndarray:
    return squared_euclidean(a, b).clamp_min_(0).sqrt_().numpy().astype(np.float64)


class _Moments(NamedTuple):
    size: int
    mean: np.ndarray
    variance: np.ndarray
    #: Kurtosis less 1. Divided by the size, it is the variance of the log of ``variance``.
    unsteadiness: np.ndarray

    @classmethod
    def of(cls, rows: np.ndarray) -> "_Moments":
        mean = rows.mean(0)
        squares = np.square(rows - mean)
        variance = np.where(np.ptp(rows, axis=0) > 0, squares.mean(0), 0)
        fourth = np.square(squares / np.where(variance > 0, variance, 1)).mean(0)
        return cls(len(rows), mean, variance, np.maximum(fourth - 1, 0))


class _Gap:
    """The gap between two means, split into the directions that join the classes, and the rest.

    Other shares move a mean only along the former. The latter show how large a shift is.
    """

    def __init__(self, mixture: Mixture, moments: _Moments) -> None:
        self.classifier = ShrunkDiscriminant(_SHRINKAGE)
        precision = self.classifier.fit_precision(mixture.rows, mixture.codes, mixture.weights)
        self._shares, self._count = mixture.shares, moments.size
        self._narrow_pair = len(mixture.shares) == 2 and mixture.scaling == "each"
        centre = mixture.shares @ mixture.means
        gap, spokes = moments.mean - centre, mixture.means - centre
        pulls = self.classifier.coef_ - mixture.shares @ self.classifier.coef_
        values, vectors = np.linalg.eigh(pulls @ spokes.T)
        real = values > 1e-9 * max(values[-1], 1e-300)
        #: The classes and the gap, in whitened coordinates along the directions that join them.
        self._classes = vectors[:, real] * np.sqrt(values[real])
        self._gap = (pulls @ gap) @ vectors[:, real] / np.sqrt(values[real])
        self._inside = max(int(real.sum()), 1)
        self._outside = int(np.ptp(mixture.rows, axis=0).astype(bool).sum()) - self._inside
        rest = gap @ precision(gap[:, None])[:, 0] - self._gap @ self._gap
        noise = 1 / moments.size + mixture.weights @ mixture.weights
        #: The squared gap in one direction that other shares cannot have caused.
        self.typical = max(rest / max(self._outside, 1), noise)

    def along(self, shares: np.ndarray) -> float:
        """The squared gap that ``shares`` leave in one direction that joins the classes."""
        return float(np.square(self._gap - shares @ self._classes).sum() / self._inside)

    @cached_property
    def closest(self) -> np.ndarray:
        """The shares whose mean is nearest the target's."""
        firm = 1e3 * max(np.abs(self._classes).max(initial=0), 1)  # holds their sum at 1
        system = np.vstack([self._classes.T, np.full(len(self._shares), firm)])
        shares = nnls(system, np.append(self._gap, firm), maxiter=30 * len(self._shares))[0]
        return (self._count * shares / shares.sum() + self._shares) / (self._count + 1)

    def points_at_classes(self) -> bool:
        """Whether the shift is small, and other shares explain more of it than chance would."""
        if self._outside < _LEAST_OUTSIDE or self.typical > _SMALL:
            return False
        bar = _LEAST_RATIO_OF_TWO if self._narrow_pair else _LEAST_RATIO
        return self.along(self._shares) > bar * self.typical

    def is_closed(self) -> bool:
        """Whether the closest shares leave about as little of it as lies in any other direction."""
        return self._narrow_pair or self.along(self.closest) < _MOST_LEFT * self.typical
