"""Rows too far out to be believed: sentinels such as 99999, wrong units and artefacts.

Means, spreads and plans are fitted without them. They are still predicted.
"""

import numpy as np

from diffot_lightning.estimators.weights import at_most

_PROBE_ROWS = 2000  # for medians and ranges
_SOURCE_REACH = 10  # typical distances. A source's tails are labelled, so they are given more room
_TARGET_REACH = 5
_LEAST_TYPICAL = 0.3  # of a central range, which is about one standard deviation


def _distances(residuals: np.ndarray, units: np.ndarray | float) -> np.ndarray:
    scaled = residuals / units
    return np.sqrt(np.einsum("ij,ij->i", scaled, scaled) / residuals.shape[1])


def source_inliers(X: np.ndarray, codes: np.ndarray) -> np.ndarray:
    """Mark the rows that lie near their own class, in units of each feature's central range."""
    probe = np.sort(X[at_most(_PROBE_ROWS, len(X))], axis=0)
    tenth = min(-(-len(probe) // 10), (len(probe) - 1) // 2)
    ranges = probe[-1 - tenth].astype(np.float64) - probe[tenth]
    units = np.where(ranges > 0, ranges, np.inf)
    if not ranges.any():
        return np.ones(len(X), bool)
    units *= np.sqrt(np.mean(ranges > 0))
    kept = np.empty(len(X), bool)
    order = np.argsort(codes, kind="stable")
    for rows in np.split(order, np.flatnonzero(np.diff(codes[order])) + 1):
        own = X[rows]
        distances = _distances(own - np.median(own[at_most(_PROBE_ROWS, len(own))], 0), units)
        kept[rows] = distances <= _SOURCE_REACH * max(np.median(distances), _LEAST_TYPICAL)
    return kept


def blanks(X: np.ndarray) -> np.ndarray:
    """Mark the rows with one value throughout, as a recorder or a join fills a lost sample."""
    return np.ptp(X, axis=1) == 0


def target_inliers(rows: np.ndarray, sources: np.ndarray) -> np.ndarray:
    """Mark the rows that lie near the others. Both arrays are in the sources' standard units.

    A rare class may lie far from the rest, so any distance that the sources span is near enough.
    """
    probe = np.sort(rows[at_most(_PROBE_ROWS, len(rows))], axis=0)
    low, middle, high = probe[[len(probe) // 4, len(probe) // 2, 3 * len(probe) // 4]]
    probe = sources[at_most(_PROBE_ROWS, len(sources))]
    unit = float(probe.std()) or 1.0
    distances = _distances(rows - middle, np.maximum(high - low, unit))
    span = 2 * np.quantile(_distances(probe - probe.mean(0), unit), 0.99)
    return distances <= max(_TARGET_REACH * np.median(distances), span)
