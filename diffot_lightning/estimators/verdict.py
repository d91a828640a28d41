"""Whether a target moves, and with which class shares.

Vectors get several accounts, each a set of shares with a class for every row, and the likeliest
wins. Covariances have too few trials for that, so the gap between two means judges them.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy.special import entr, rel_entr

from diffot_lightning.estimators.discriminant import ShrunkDiscriminant
from diffot_lightning.estimators.overlap import Overlap
from diffot_lightning.estimators.pairing import SHRINKAGE, Pairer, Pairing
from diffot_lightning.estimators.shift import Affine, Mixture, Moments
from diffot_lightning.estimators.weights import at_most

_RECOUNTS = 8  # counts have settled by then
# How dear it is to contradict the counts of a fully trusted model, against departing from the
# sources' shares. Extra classes also fit the sub-clusters of a partial target, so it exceeds 1.
_CONTRADICTING = 2
_STRETCHED = 4 / 3  # short of this, a shift that rescales features can favour either by chance
_PLANE = 2  # on so few axes, even the right classes are no tighter than any straight cut
# Counts, in total variation from the sources' shares. A shift seldom skews a trusted model's more.
_LOPSIDED = 1 / 3
_DECISIVE = 1  # nats a row, by which a move must then win

_ALONG_CLASSES = 5  # a squared gap in a random direction exceeds this many means 1 time in 40
_SMALL = 1  # variances within a class. A larger gap carries rows across classes, so staying fails
_GAP_SHRINKAGE = 0.7  # of the covariance that whitens a gap


@dataclass(frozen=True)
class Shift:
    """The verdict on a target."""

    #: The class shares to train for.
    shares: np.ndarray
    #: What lays it over the sources, or None if it should stay where it is.
    map: Affine | None
    #: Whether it differs from the sources in more than its shares.
    evident: bool = True
    #: (d, r): rows times this are in the metric that suits its plan. None is the plain one.
    metric: np.ndarray | None = None


def judge_vectors(
    mixture: Mixture,
    rows: np.ndarray,
    known: np.ndarray | None,
    classify: Callable[[np.ndarray], np.ndarray],
) -> Shift:
    """Judge a domain whose shares may be ``known``. ``classify`` is the sources' own model."""
    probe = rows[at_most(mixture.probe_size, len(rows))]
    overlap = Overlap(mixture, probe)
    if known is not None:
        return Shift(known, None, False) if overlap.is_like(known) else move(mixture, rows, known)

    unmoved = classify(probe)
    counted = mixture.count(unmoved)
    for shares in mixture.shares, counted:
        if overlap.is_like(shares):
            # Half way, so that a class which this batch lacks can still be predicted later.
            return Shift((shares + mixture.shares) / 2, None, False)

    moments = Moments.of(rows)
    guesses = np.array([mixture.shares, counted, _recount(mixture, probe, moments)])
    # The farther the target has shifted, in the sources' variances, the less their model knows.
    distance = min(np.square(mixture.matching(moments, s)(probe) - probe).mean() for s in guesses)
    nearness = 1 / (1 + distance)
    trust = nearness**2
    # Where classes overlap, two accounts may differ by this many nats a row and both be wrong.
    doubt = entr([overlap.confusion, 1 - overlap.confusion]).sum()

    # Recounting finds the shares nearest its start, so it starts from each that is plausible.
    starts = guesses[0], nearness * counted + (1 - nearness) * guesses[0], guesses[2]
    pairer = Pairer(mixture, probe, moments)
    plain = pairer.pair(mixture.shares, recount=False)

    def contradiction(account: Pairing) -> float:
        return trust * _CONTRADICTING * rel_entr(account.shares, counted).sum()

    def merit(account: Pairing) -> float:
        """Its likelihood, less the price of departing from the sources' shares and their counts."""
        departure = max((1 - trust) * rel_entr(account.shares, mixture.shares).sum(), doubt)
        price = contradiction(account) + departure * (account is not plain)
        return pairer.tightness(account.codes) - price

    best = max([plain, *(pairer.pair(start, recount=True) for start in starts)], key=merit)

    # However far a target has shifted, its variances may still show that the counts are right.
    # A smaller unit looks like fewer classes too, so no unit may favour the winner.
    needed, least = (mixture.stretches(moments, shares) for shares in (best.shares, counted))
    if needed[0] > _STRETCHED * least[0] and needed[1] > least[1]:
        return Shift(mixture.shares, None)

    # Near the sources, their counts may be the truth. The winner pays for overturning them, the
    # more so as each axis is a chance to look tighter. Far away, their classes are mere guesses.
    overturning = _relabelled(best.shares, counted) * np.log(max(pairer.axes / _PLANE, 1))
    price = nearness * (doubt + overturning) - (1 - nearness) * np.log(len(counted))
    # Extra classes would fit a target that lacks some, by cutting up those that it has.
    if partial := trust * _relabelled(counted, mixture.shares) > _LOPSIDED:
        price = max(price, doubt + contradiction(best) + _DECISIVE)
    if pairer.tightness(best.codes) - pairer.tightness(unmoved) > price:
        return Shift(best.shares, mixture.matching(moments, best.shares), metric=best.metric)
    # A move in the counted shares overturns nothing. But errors in them would give rows to a
    # missing class, spoil a scale for each feature, or set the one threshold between two classes.
    if not partial and mixture.scaling == "all" and len(counted) > 2:
        return Shift(counted, mixture.matching(moments, counted))
    return Shift(mixture.shares, None)


def move(mixture: Mixture, rows: np.ndarray, shares: np.ndarray) -> Shift:
    """The verdict on vectors that are to move, and have these class ``shares``."""
    moments, probe = Moments.of(rows), rows[at_most(mixture.probe_size, len(rows))]
    metric = Pairer(mixture, probe, moments).pair(shares, recount=False).metric
    return Shift(shares, mixture.matching(moments, shares), metric=metric)


def judge_covariances(mixture: Mixture, rows: np.ndarray, known: np.ndarray | None) -> Shift:
    """Recentre tangent vectors, unless their shift is small and other shares could explain it."""
    moments = Moments.of(rows)
    if known is None and _points_at_classes(mixture, moments):
        return Shift(mixture.shares, None)
    shares = mixture.shares if known is None else known
    return Shift(shares, mixture.matching(moments, shares))


def _relabelled(shares: np.ndarray, others: np.ndarray) -> float:
    """The least share of the rows that must change class, to turn one set into the other."""
    return np.abs(shares - others).sum() / 2


def _recount(mixture: Mixture, probe: np.ndarray, moments: Moments) -> np.ndarray:
    """Shares that a linear rule still counts once the target is laid over the sources in them."""
    model = ShrunkDiscriminant(SHRINKAGE).fit(mixture.rows, mixture.codes, mixture.weights)
    shares = mixture.shares
    for _ in range(_RECOUNTS):
        shares = mixture.count(model.predict(mixture.matching(moments, shares)(probe)))
    return shares


def _points_at_classes(mixture: Mixture, moments: Moments) -> bool:
    """Whether the gap between the means is small, and lies along the lines that join classes.

    Other shares move a mean only along those. The other directions show how large a shift is.
    """
    model = ShrunkDiscriminant(_GAP_SHRINKAGE)
    precision = model.fit_precision(mixture.rows, mixture.codes, mixture.weights)
    centre = mixture.shares @ mixture.means
    gap, pulls = moments.mean - centre, model.coef_ - mixture.shares @ model.coef_
    between = np.linalg.pinv(pulls @ (mixture.means - centre).T, 1e-9, hermitian=True)
    along = (pulls @ gap) @ between @ (pulls @ gap)
    inside = len(mixture.shares) - 1
    outside = int(np.ptp(mixture.rows, axis=0).astype(bool).sum()) - inside
    if min(inside, outside) < 1:
        return False
    rest = (gap @ precision(gap[:, None])[:, 0] - along) / outside
    noise = 1 / moments.size + mixture.weights @ mixture.weights
    return bool(rest <= _SMALL and along / inside > _ALONG_CLASSES * max(rest, noise))
