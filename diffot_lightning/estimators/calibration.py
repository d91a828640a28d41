"""Probabilities that are as sure as they are right: temperature scaling (Guo et al., 2017)."""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy.optimize import brentq
from scipy.special import softmax

from diffot_lightning.estimators.domains import Labelled
from diffot_lightning.estimators.weights import at_most

_FOLDS = 3
_LEAST_ROWS = 12  # fewer say nothing, and may be too few for the classifier
_PROBE_ROWS = 1500
_PROBE_ROWS_PER_CLASS = 6
_MOST_SCORES = 500_000
_LOG_RANGE = 30  # sharpness is sought between exp(−30) and exp(30)


def sharpness_for(scores: np.ndarray, accuracy: float, weights: np.ndarray | None = None) -> float:
    """The factor on (n, classes) log probabilities that makes them as sure as ``accuracy``."""
    rows = at_most(_MOST_SCORES // scores.shape[1], len(scores))
    scores, weights = scores[rows], None if weights is None else weights[rows]

    def surplus(log_factor: float) -> float:
        return confidence(scores * np.exp(log_factor), weights) - accuracy

    if surplus(-_LOG_RANGE) >= 0 or surplus(_LOG_RANGE) <= 0:  # tied scores bound the confidence
        return 1.0
    return float(np.exp(brentq(surplus, -_LOG_RANGE, _LOG_RANGE)))


def confidence(scores: np.ndarray, weights: np.ndarray | None = None) -> float:
    """The mean probability of the likeliest class."""
    return float(np.average(softmax(scores, axis=1).max(1), weights=weights))


def hedged(accuracy: float, rows: float, classes: int) -> float:
    """An accuracy that was seen on so many rows, kept short of certainty and above chance."""
    return max((rows * accuracy + 1 / classes) / (rows + 1), 1.02 / classes)


def held_out_sharpness(
    source: Labelled,
    classes: np.ndarray,
    fit: Callable[[Labelled], Any],
    scores: Callable[[Any, np.ndarray], np.ndarray],
) -> float:
    """The sharpness that suits the sources, by cross-validation."""
    probe = source[at_most(max(_PROBE_ROWS, _PROBE_ROWS_PER_CLASS * len(classes)), len(source))]
    codes = np.searchsorted(classes, probe.y)
    # Rows are dealt by their contents, so that copies stay together and their order plays no part.
    contents = np.round(probe.X @ np.random.default_rng(0).normal(size=probe.X.shape[1]), 6)
    keys = np.unique(np.column_stack([codes, contents]), axis=0, return_inverse=True)[1].ravel()
    folds = keys % _FOLDS
    if len(classes) < 2 or keys.max() < _LEAST_ROWS:
        return 1.0
    found = np.empty((len(probe), len(classes)))
    for fold in range(_FOLDS):
        found[folds == fold] = scores(fit(probe[folds != fold]), probe.X[folds == fold])
    accuracy = np.average(found.argmax(1) == codes, weights=probe.weights)
    rows = max(len(probe), probe.weights.sum())
    return sharpness_for(found, hedged(accuracy, rows, len(classes)), probe.weights)
