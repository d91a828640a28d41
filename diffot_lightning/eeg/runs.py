"""Make a subject's runs alike where the recorder, and not the subject, has changed between them.

A classifier recentres a subject as a whole, so a run with another gain or reference would stand
apart from the rest by far more than one class does from another.
"""

import warnings

import numpy as np
from scipy.linalg import eigh

# These are ratios of power. PhysioNet's clean runs of one task reach 1.5 overall, and 61 under a
# spatial filter. Recentring a clean run does little harm, so the last bound lies just above that.
_SAME_STATE = 4  # between runs of one subject and task
_OTHER_STATE = 25  # between runs of different tasks, such as eyes open and closed
_OTHER_MONTAGE = 64  # under the spatial filter that differs most
_ABSENT = 1e-9  # of a mean's trace: a direction with less is one that a reference has removed


def level(runs: list[np.ndarray], same_task: bool) -> list[np.ndarray]:
    """Bring each run's (trials, c, c) covariances to the typical run's unit and montage.

    Runs of different tasks may differ in just what is to be classified, so only their units change.
    """
    runs = _in_one_unit(runs, _SAME_STATE if same_task else _OTHER_STATE)
    if len(runs) == 1 or not same_task:
        return runs
    means = np.array([_mean(run) for run in runs])
    # The typical run is the one nearest to the others, entry by entry.
    typical = int(np.argmin([np.linalg.norm(means - own, axis=(1, 2)).sum() for own in means]))
    odd = [k for k, run in enumerate(runs) if _contrast(run, runs[typical]) > _OTHER_MONTAGE]
    if odd:
        warnings.warn(
            f"Of the recordings with trials, {odd} seem to have another reference or a faulty "
            f"channel, so are recentred on recording {typical}. Counting starts at 0.",
            stacklevel=3,
        )
    return [_recentred(run, means[typical]) if k in odd else run for k, run in enumerate(runs)]


def _in_one_unit(runs: list[np.ndarray], tolerated: float) -> list[np.ndarray]:
    """Rescale any run whose power is far from the median run's."""
    powers = np.array([np.median(np.diagonal(run, 0, 1, 2)) for run in runs])
    ratios = np.sort(powers)[(len(runs) - 1) // 2] / powers
    # Volts, millivolts and microvolts convert exactly. Any other gain is known only by its power.
    decimal = 1e6 ** np.round(np.log10(ratios) / 6)
    slack = np.where(decimal == 1, tolerated, _SAME_STATE)
    factors = np.where(np.abs(np.log(ratios / decimal)) < np.log(slack), decimal, ratios)
    return [run * factor for run, factor in zip(runs, factors, strict=True)]


def _mean(run: np.ndarray) -> np.ndarray:
    """A mean in which a trial with an artefact weighs no more than another."""
    powers = np.trace(run, axis1=1, axis2=2)
    return np.tensordot(np.median(powers) / powers, run, 1) / len(run)


def _contrast(run: np.ndarray, other: np.ndarray) -> float:
    """The largest ratio of two runs' median powers, over their common spatial patterns."""
    means = _mean(run), _mean(other)
    ridge = _ABSENT * means[1].trace() * np.eye(len(means[1]))
    filters = eigh(means[0] + ridge, means[1] + ridge)[1]
    a, b = (np.median(((covs + ridge) @ filters * filters).sum(1), 0) for covs in (run, other))
    return float(np.maximum(a / b, b / a).max())


def _recentred(run: np.ndarray, mean: np.ndarray) -> np.ndarray:
    """Whiten a run and give it this ``mean``, which also fills the directions that it lacks."""
    variances, axes = np.linalg.eigh(_mean(run))
    spanned = variances > _ABSENT * variances.sum()
    whitener = axes[:, spanned] / np.sqrt(variances[spanned]) @ axes[:, spanned].T
    white = whitener @ run @ whitener + axes[:, ~spanned] @ axes[:, ~spanned].T
    variances, axes = np.linalg.eigh(mean)
    root = axes * np.sqrt(variances.clip(0)) @ axes.T
    return root @ white @ root
