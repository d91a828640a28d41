"""One subject's trials as covariances, in one unit and on the channels that work."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from pyriemann.estimation import Covariances

from diffot_lightning.eeg.channels import find, key
from diffot_lightning.eeg.recordings import MOST_SPOILT, Windows, cut
from diffot_lightning.eeg.runs import level

# A channel's power, against the median channel's. No electrode on a scalp is outside this range.
_FLAT, _WILD = 1e-4, 1e5


@dataclass(frozen=True)
class Trials:
    """The trials of one subject or session.

    Attributes
    ----------
    covs : ndarray, shape (trials, channels, channels)
        Each trial's covariance, in the recording's units squared.
    y : ndarray, shape (trials,)
        Each trial's class.
    channels : tuple of str
        The name of each row and column.
    """

    covs: np.ndarray
    y: np.ndarray
    channels: tuple[str, ...]

    def pick(self, channels: Sequence[str]) -> "Trials":
        """Keep the named channels, in that order."""
        index = find(channels, self.channels)
        return Trials(self.covs[:, index][:, :, index], self.y, tuple(channels))


def covariances(
    recordings: Any,
    events: Mapping[Any, Any] | Sequence[Any] | None = None,
    *,
    channels: Sequence[str] | None = None,
    band: tuple[float, float] | None = (8.0, 30.0),
    window: tuple[float, float] | None = (0.5, 3.5),
    estimator: str = "scm",
) -> Trials:
    """Filter one subject's recordings, cut them into trials and estimate each covariance.

    Parameters
    ----------
    recordings : Raw, Epochs, a path that ``mne.io.read_raw`` opens, or a list of these
        They are left unchanged. Trials that overlap a "bad" annotation, a gap or the end are
        dropped, and a cue that was logged twice counts once. A run with another gain or
        reference is brought into line with the others.
    events : dict or list, optional
        The annotations, trigger codes or epochs' event names that mark trials. A dict also gives
        each its class: ``{"T1": "left", "T2": "right"}``. Only epochs may go without.
    channels : list of str, optional
        The channels to keep. By default, the EEG channels that work in every recording, sorted
        by name, so that subjects who wore the same electrodes line up. Those named as EOG, ECG,
        EMG or triggers are left out. Names match whatever their case, dots or "EEG" prefix.
    band : (float, float) or None
        The pass band in Hz. None is for data that is already filtered.
    window : (float, float) or None
        The seconds after each cue. None keeps the whole of each epoch.
    estimator : str
        A pyRiemann estimator. The paper's is the sample covariance; ``"oas"`` shrinks it.
    """
    listed = recordings if isinstance(recordings, list | tuple) else [recordings]
    if not listed:
        raise ValueError("recordings is empty. Check the path or the pattern that found them.")
    channels = None if channels is None else list(channels)
    classes = None
    if events is not None:
        names = [events] if isinstance(events, str) else events
        classes = {str(e): events[e] if isinstance(events, Mapping) else e for e in names}
    runs = [cut(recording, classes, channels, band, window) for recording in listed]
    if absent := [name for name in classes or () if not any(name in run.seen for run in runs)]:
        raise ValueError(f"No recording has the events {absent}. Check their spelling.")

    runs = [run for run in runs if run.signals.size]
    for run in runs:
        find(channels or (), run.channels)
    parts = [
        Trials(
            Covariances(estimator).fit_transform(run.signals),
            np.array([name if classes is None else classes[name] for name in run.events]),
            tuple(run.channels),
        )
        for run in (_working(runs, channels) if runs else ())
        if run.signals.size
    ]
    if not parts:
        raise ValueError(
            f"No trial is left: each window {window} is marked bad, holds a gap, is flat or runs "
            "off the end."
        )
    parts = match_channels(*parts) if channels is None else [part.pick(channels) for part in parts]
    same_task = len({frozenset(part.y.tolist()) for part in parts}) == 1
    covs = np.concatenate(level([part.covs for part in parts], same_task))
    return Trials(covs, np.concatenate([part.y for part in parts]), parts[0].channels)


def match_channels(*subjects: Trials) -> list[Trials]:
    """Keep the channels that all ``subjects`` have, sorted by name."""
    shared = set.intersection(*({key(name) for name in trials.channels} for trials in subjects))
    if not shared:
        starts = [trials.channels[:3] for trials in subjects]
        raise ValueError(
            f"The recordings share no channel name; theirs begin {starts}. Rename them to one "
            "montage with mne's rename_channels."
        )
    names = sorted((name for name in subjects[0].channels if key(name) in shared), key=key)
    return [trials.pick(names) for trials in subjects]


def _faults(windows: Windows) -> np.ndarray:
    """Mark, for each trial, the channels that are flat or wild."""
    power = windows.signals.var(2)
    alive = power[power > 1e-16 * power.max()]  # a filter leaves a flat channel some rounding
    typical = np.median(alive) if alive.size else np.inf
    return (power < _FLAT * typical) | (power > _WILD * typical)


def _working(runs: list[Windows], channels: Sequence[str] | None) -> list[Windows]:
    """Leave out the channels that fail in many trials of a run, then the trials that any spoils."""
    faults = [_faults(run) for run in runs]
    spoilt = [
        {
            key(name)
            for name, fails in zip(run.channels, mask[~mask.all(1)].T, strict=True)
            if fails.sum() > MOST_SPOILT * len(fails)
        }
        for run, mask in zip(runs, faults, strict=True)
    ]
    failed, asked = set.union(*spoilt), set(map(key, channels or ()))
    # A channel that is flat throughout, such as the reference, does no harm if it is asked for.
    if uneven := sorted(failed & asked - set.intersection(*spoilt)):
        raise ValueError(
            f"The channels {uneven} are flat or wild in some recordings. Interpolate them, or "
            "leave them out of channels."
        )
    if failed and channels is None:
        warnings.warn(
            f"The channels {sorted(failed)} are flat or wild, so are left out.", stacklevel=3
        )
    kept = []
    for run, mask in zip(runs, faults, strict=True):
        keys = [key(name) for name in run.channels]
        good = np.array([name not in failed for name in keys])
        used = np.isin(keys, list(asked)) if asked else good
        rows = np.flatnonzero(~mask[:, good & used].any(1))
        names = [name for name, keep in zip(run.channels, used, strict=True) if keep]
        signals = run.signals[np.ix_(rows, np.flatnonzero(used))]
        kept.append(Windows(signals, [run.events[row] for row in rows], names, run.seen))
    return kept
