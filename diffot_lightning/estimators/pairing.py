"""Pair a target's rows with the sources', in a metric that the pairs themselves sharpen.

Plain distances are ruled by whatever varies most, such as a portrait's lighting, and a plan then
pairs rows that share that and not their class. Dividing by the spread within classes undoes it.
Once a plan has labelled the target, a class spans both domains, so its spread also holds the
directions in which the domain has shifted, and the next plan discounts those too.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from scipy.linalg import cholesky
from scipy.linalg.lapack import dtrtri
from scipy.special import logsumexp
from sklearn.utils.extmath import randomized_svd

from diffot_lightning.estimators.coupling import rescale
from diffot_lightning.estimators.discriminant import class_sums
from diffot_lightning.estimators.shift import Mixture, Moments
from diffot_lightning.geometry.distances import squared_euclidean
from diffot_lightning.solvers import Sinkhorn

SHRINKAGE = 0.5  # of the spread within classes, towards the same in every direction
_AXES = 128  # principal axes that stand for wider rows: a sample of 1,000 resolves no more
_ROUNDS = 4
# Only each row's heaviest class is read from these plans, so their marginals may be rough.
_SOLVER = Sinkhorn(0.2, tol=1e-2)
_ROWS_PER_AXIS = 5  # with fewer, any classes at all look tight
_RIDGE = 0.01  # of the mean variance. It bounds the likelihood of classes that are flat


@dataclass(frozen=True)
class Pairing:
    """One account of a target."""

    shares: np.ndarray
    #: The class that it gives each row.
    codes: np.ndarray
    #: (d, r): rows times this are in its metric.
    metric: np.ndarray


class Pairer:
    """Pairs a sample of the sources with the ``probe`` of a target that has these ``moments``."""

    def __init__(self, mixture: Mixture, probe: np.ndarray, moments: Moments) -> None:
        self._mixture, self._probe, self._moments = mixture, probe, moments
        source = mixture.rows[mixture.probe_rows]
        laid = mixture.matching(moments, mixture.shares)(probe)
        self._axes = _principal_axes(np.concatenate([source, laid]))
        self._source, self._laid = source @ self._axes, (laid - laid.mean(0)) @ self._axes

    def pair(self, shares: np.ndarray, *, recount: bool) -> Pairing:
        """Alternate plan and metric. With ``recount``, each round's classes set the next shares."""
        mixture, classes = self._mixture, len(shares)
        labels = mixture.codes[mixture.probe_rows]
        present = shares[labels] > 0
        source, labels = self._source[present], labels[present]
        even = np.full(len(self._probe), 1 / len(self._probe))
        metric = None
        for _ in range(_ROUNDS):
            weights = mixture.weights_for(shares, mixture.probe_rows)[present]
            target = mixture.matching(self._moments, shares)(self._probe) @ self._axes
            if metric is None:
                metric = _whitener(_spread(source, labels, weights, classes)[1])
            cost = rescale(_squares(source @ metric, target @ metric), "spread")
            plan = _SOLVER(cost, weights).matrix.numpy()
            carried = class_sums(plan, labels, np.ones(len(labels), plan.dtype), classes).argmax(0)
            both = np.r_[source, target], np.r_[labels, carried], np.r_[weights, even] / 2
            means, spread = _spread(*both, classes)
            metric = _whitener(spread)
            gaps = _squares(target @ metric, means @ metric).numpy()
            codes = np.where(shares > 0, gaps, np.inf).argmin(1)
            shares = mixture.count(codes) if recount else shares
        return Pairing(shares, codes, self._axes @ metric)

    def tightness(self, codes: np.ndarray) -> float:
        """How well these classes describe the target alone: its log likelihood, in nats a row.

        The model is a Gaussian for each class, all of one shape. Cutting a single cloud in two
        gains nothing under it, and cutting across real clusters loses much. Each class pays for
        its mean as Akaike's criterion has it.
        """
        (rows, distinct), codes = self._scene, np.unique(codes, return_inverse=True)[1]
        shares = np.bincount(codes) / len(codes)
        means, spread = _spread(rows, codes, np.full(len(rows), 1 / len(rows)), len(shares))
        ridge = _RIDGE * float(np.square(rows).mean()) or 1.0
        whitener = _inverse_root(spread, ridge)
        logs = np.log(shares) - _squares(rows @ whitener, means @ whitener).numpy() / 2
        # The ridge counts as noise on every row, or the directions that it fills would be free.
        volume = np.log(whitener.diagonal()).sum() - ridge * np.square(whitener).sum() / 2
        return float(logsumexp(logs, 1).mean() + volume - means.size / distinct)

    @property
    def axes(self) -> int:
        """On how many axes :meth:`tightness` judges."""
        return self._scene[0].shape[1]

    @cached_property
    def _scene(self) -> tuple[np.ndarray, int]:
        """The target on as many of its main axes as its rows can fill, and how many rows differ."""
        distinct = len({row.tobytes() for row in self._probe})
        axes = np.linalg.eigh(self._laid.T @ self._laid)[1]
        return self._laid @ axes[:, -max(distinct // _ROWS_PER_AXIS, 1) :], distinct


def _principal_axes(rows: np.ndarray) -> np.ndarray:
    if rows.shape[1] <= _AXES:
        return np.eye(rows.shape[1])
    centred = (rows - rows.mean(0)).astype(np.float32)
    return randomized_svd(centred, _AXES, n_oversamples=0, n_iter=1, random_state=0)[2].T


def _spread(
    rows: np.ndarray, codes: np.ndarray, weights: np.ndarray, classes: int
) -> tuple[np.ndarray, np.ndarray]:
    """Each class's mean, and the covariance within classes. ``weights`` sum to 1."""
    mass = np.bincount(codes, weights, classes)
    means = class_sums(rows, codes, weights, classes) / np.where(mass > 0, mass, 1)[:, None]
    residuals = (rows - means[codes]) * np.sqrt(weights)[:, None]
    return means, residuals.T @ residuals


def _whitener(spread: np.ndarray) -> np.ndarray:
    """A matrix that makes the shrunk ``spread`` a unit one."""
    typical = float(spread.diagonal().mean()) or 1.0
    return _inverse_root((1 - SHRINKAGE) * spread, SHRINKAGE * typical)


def _inverse_root(spread: np.ndarray, ridge: float) -> np.ndarray:
    return dtrtri(cholesky(spread + ridge * np.eye(len(spread))))[0]


def _squares(a: np.ndarray, b: np.ndarray) -> torch.Tensor:
    return squared_euclidean(*(torch.from_numpy(rows.astype(np.float32)) for rows in (a, b)))
