"""From MNE recordings to the covariances that the estimators take.

The defaults are the paper's preprocessing: 8 to 30 Hz, from 0.5 to 3.5 s after each cue.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from os import PathLike
from typing import Any

import numpy as np

try:
    import mne
    from pyriemann.estimation import Covariances
except ImportError as error:
    raise ImportError(
        "diffot_lightning.eeg needs MNE and pyRiemann: pip install 'diffot-lightning[eeg]'."
    ) from error

__all__ = ["Trials", "covariances", "match_channels"]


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
        index = _find(channels, self.channels)
        return Trials(self.covs[:, index][:, :, index], self.y, tuple(channels))


def covariances(
    recordings: Any,
    events: Mapping[str, Any] | Sequence[str] | None = None,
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
        They are left unchanged. Trials that overlap a "bad" annotation or the end are dropped.
    events : dict or list, optional
        The annotations, or the epochs' event names, that mark trials. A dict also gives each its
        class: ``{"T1": "left", "T2": "right"}``. Only epochs may go without, and keep them all.
    channels : list of str, optional
        The channels to keep. By default, the EEG channels that are good in every recording,
        sorted by name, so that subjects who wore the same electrodes line up. Names match
        whatever their case, trailing dots or "EEG" prefix.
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
    if isinstance(events, str):
        events = [events]
    classes = events if events is None or isinstance(events, Mapping) else {e: e for e in events}

    parts: list[Trials] = []
    seen: set[str] = set()
    for recording in listed:
        epochs = _epochs(recording, classes, band, window)
        names = {code: name for name, code in epochs.event_id.items()}
        y = [
            names[code] if classes is None else classes[names[code]] for code in epochs.events[:, 2]
        ]
        seen.update(names.values())
        covs = Covariances(estimator).fit_transform(epochs.get_data())
        parts.append(Trials(covs, np.array(y), tuple(epochs.ch_names)))
    if absent := [name for name in classes or () if name not in seen]:
        raise ValueError(f"No recording has the events {absent}. Check their spelling.")

    parts = match_channels(*parts) if channels is None else [part.pick(channels) for part in parts]
    covs, labels = np.concatenate([p.covs for p in parts]), np.concatenate([p.y for p in parts])
    return Trials(covs, labels, parts[0].channels)


def match_channels(*subjects: Trials) -> list[Trials]:
    """Keep the channels that all ``subjects`` have, sorted by name."""
    shared = set.intersection(*({_key(name) for name in trials.channels} for trials in subjects))
    if not shared:
        starts = [trials.channels[:3] for trials in subjects]
        raise ValueError(
            f"The recordings share no channel name; theirs begin {starts}. Rename them to one "
            "montage with mne's rename_channels."
        )
    names = sorted((name for name in subjects[0].channels if _key(name) in shared), key=_key)
    return [trials.pick(names) for trials in subjects]


def _key(name: str) -> str:
    """A channel's name without the decoration that recorders add: "EEG Fc5." is "fc5"."""
    return re.sub(r"^eeg[ :_-]+", "", name.strip(" .").lower())


def _find(wanted: Sequence[str], present: Sequence[str]) -> list[int]:
    index = {_key(name): k for k, name in enumerate(present)}
    if len(index) < len(present):
        twins = [name for k, name in enumerate(present) if index[_key(name)] != k]
        raise ValueError(f"The channels {twins} each match another's name. Rename or drop them.")
    if missing := [name for name in wanted if _key(name) not in index]:
        raise ValueError(
            f"The channels {missing} are missing or marked bad. Interpolate them, or keep only "
            "the shared channels with match_channels."
        )
    return [index[_key(name)] for name in wanted]


@mne.verbose
def _epochs(
    recording: Any, classes: Any, band: Any, window: Any, verbose: str = "warning"
) -> mne.BaseEpochs:
    """A filtered copy of the good EEG channels, cut to the window of each wanted event."""
    if isinstance(recording, str | PathLike):
        recording = mne.io.read_raw(recording)
    if not isinstance(recording, mne.io.BaseRaw | mne.BaseEpochs):
        raise TypeError(
            f"Expected MNE Raw, Epochs or a path, not {type(recording).__name__}. For an array of "
            "epochs, use mne.EpochsArray or pyRiemann's Covariances."
        )
    data = recording.copy().load_data().pick("eeg", exclude="bads")
    if band is not None:
        # An IIR filter is short enough for epochs too, so both kinds of input are treated alike.
        data.filter(*band, method="iir")

    raw = isinstance(data, mne.io.BaseRaw)
    present = sorted(set(map(str, data.annotations.description)) if raw else data.event_id)
    wanted = [name for name in present if classes is None or name in classes]
    if not wanted or (raw and classes is None):
        raise ValueError(
            f"events is {classes!r}, and the recording has the events {present}. Name those that "
            "mark trials. Turn a stimulus channel into annotations or epochs first."
        )
    epochs = _cut(data, wanted, window) if raw else _crop(data[wanted], window)
    if not len(epochs):
        raise ValueError(
            f"No trial is left: each window {window} is marked bad or runs off the end."
        )
    return epochs


def _cut(raw: mne.io.BaseRaw, names: list[str], window: Any) -> mne.Epochs:
    if window is None:
        raise ValueError("A continuous recording needs a window, such as (0.5, 3.5).")
    cues, codes = mne.events_from_annotations(raw, {name: k for k, name in enumerate(names, 1)})
    start, stop = window[0], window[1] - 1 / raw.info["sfreq"]
    return mne.Epochs(raw, cues, codes, start, stop, baseline=None, preload=True)


def _crop(epochs: mne.BaseEpochs, window: Any) -> mne.BaseEpochs:
    if window is None:
        return epochs
    step = 1 / epochs.info["sfreq"]
    if window[0] < epochs.tmin - step / 2 or window[1] > epochs.tmax + 1.5 * step:
        raise ValueError(
            f"The epochs span {epochs.tmin:g} to {epochs.tmax:g} s, which does not hold the "
            f"window {window}. Pass another window, or window=None."
        )
    return epochs.crop(max(window[0], epochs.tmin), min(window[1] - step, epochs.tmax))
