"""One recording, filtered and cut into the windows of its usable trials."""

from collections.abc import Callable, Mapping, Sequence
from itertools import compress
from os import PathLike
from typing import Any, NamedTuple

import mne
import numpy as np

from diffot_lightning.eeg.channels import is_named_as_other, key
from diffot_lightning.eeg.cues import first_cues, match_events, raw_events

#: A channel that spoils a larger share of a recording is given up. Otherwise its trials are.
MOST_SPOILT = 0.2
_DROPOUT = 0.1  # seconds in which no channel changes: a recorder's filling for lost samples
_JOINS = ("edge", "boundary", "new segment")  # as MNE, EEGLAB and BrainVision mark them


class Windows(NamedTuple):
    """The signals of shape (trials, channels, times), and the event that each trial matched."""

    signals: np.ndarray
    events: list[str]
    channels: list[str]
    #: The wanted events that the recording has, even if none of their trials is usable.
    seen: set[str]


@mne.verbose
def cut(
    recording: Any,
    classes: Mapping[str, Any] | None,
    channels: Sequence[str] | None,
    band: Any,
    window: Any,
    verbose: str = "warning",
) -> Windows:
    """Filter the good EEG channels, and take the window after each wanted event."""
    if isinstance(recording, str | PathLike):
        recording = mne.io.read_raw(recording)
    if not isinstance(recording, mne.io.BaseRaw | mne.BaseEpochs):
        raise TypeError(
            f"Expected MNE Raw, Epochs or a path, not {type(recording).__name__}. For an array of "
            "epochs, use mne.EpochsArray or pyRiemann's Covariances."
        )
    asked = set(map(key, channels or ()))
    typed = (recording.ch_names[k] for k in mne.pick_types(recording.info, eeg=True))
    names = [name for name in typed if key(name) in asked or not is_named_as_other(name)]
    if not names:
        raise ValueError(f"None of the channels {recording.ch_names[:10]} is good and of type EEG.")
    if isinstance(recording, mne.BaseEpochs):
        return _crop(recording.copy().load_data().pick(names), classes, band, window)
    return _cut_raw(recording, names, classes, band, window)


def _wanted(present: set[str], classes: Mapping[str, Any] | None, needed: bool) -> dict[str, str]:
    matches = match_events(present, classes)
    if not matches or (needed and classes is None):
        raise ValueError(
            f"events is {classes!r}, and the recording has the events {sorted(present)}. Name "
            "those that mark trials."
        )
    return matches


def _filter(rate: float, band: Any) -> Callable[[np.ndarray], np.ndarray]:
    """The band-pass filter, designed once. It may overwrite its input."""
    if band is None:
        return np.asarray
    # An IIR filter is short enough for epochs too, so both kinds of input are treated alike.
    design = mne.filter.create_filter(None, rate, *band, method="iir")
    return lambda signals: mne.filter.filter_data(
        signals, rate, *band, method="iir", iir_params=design, copy=False
    )


def _lively(broken: np.ndarray) -> np.ndarray:
    """Mark the rows of a (channels, moments) mask that are seldom broken while others work."""
    working = ~broken.all(0)
    return (broken & working).sum(1) <= MOST_SPOILT * working.sum()


def _cut_raw(
    recording: mne.io.BaseRaw, names: list[str], classes: Any, band: Any, window: Any
) -> Windows:
    events = raw_events(recording, classes)
    matches = _wanted({name for _, name in events}, classes, needed=True)
    if window is None:
        raise ValueError("A continuous recording needs a window, such as (0.5, 3.5).")
    (signals, names), rate = _read(recording, names), recording.info["sfreq"]
    stretch = _stretches(recording, signals, set(matches))

    start, stop = round(window[0] * rate), round(window[1] * rate - 1) + 1
    if stop - start < 2:
        raise ValueError(f"The window {window} holds no time. Give its start, then its end.")
    cues = [
        (sample + start, matches[name])
        for sample, name in events
        if name in matches
        and 0 <= sample + start <= len(stretch) - (stop - start)
        and 0 <= stretch[sample + start] == stretch[sample + stop - 1]
    ]
    starts = np.array([sample for sample, _ in cues], int)
    first = first_cues(starts - start, [classes[name] for _, name in cues], stop - start, rate)
    # Filtering each stretch apart keeps a gap or an artefact from spreading into the trials.
    edges = np.flatnonzero(np.diff(stretch, prepend=-2, append=-2))
    starts, windows = starts[first], np.empty((first.sum(), len(names), stop - start))
    homes, smooth = edges.searchsorted(starts, "right") - 1, _filter(rate, band)
    for home in np.unique(homes):
        low, high = edges[home : home + 2]
        filtered = smooth(signals[:, low:high])
        for trial in np.flatnonzero(homes == home):
            windows[trial] = filtered[:, starts[trial] - low :][:, : stop - start]
    kept = [name for (_, name), is_first in zip(cues, first, strict=True) if is_first]
    return Windows(windows, kept, names, set(matches.values()))


def _read(raw: mne.io.BaseRaw, names: list[str]) -> tuple[np.ndarray, list[str]]:
    """A copy of the signals of those channels that are seldom NaN, and their names."""
    signals = raw.get_data(names)
    if not (lively := _lively(~np.isfinite(signals))).all() and lively.any():
        signals, names = signals[lively], list(compress(names, lively))
    if raw.info["projs"]:
        info = mne.pick_info(raw.info, [raw.ch_names.index(name) for name in names])
        signals = mne.io.RawArray(signals, info).apply_proj().get_data()
    return signals, names


def _stretches(raw: mne.io.BaseRaw, signals: np.ndarray, cues: set[str]) -> np.ndarray:
    """Number each unbroken stretch of usable samples. Samples in none get −1."""
    rate, count = raw.info["sfreq"], signals.shape[1]
    unusable, breaks = ~np.isfinite(signals).all(0), np.zeros(count + 1, bool)
    still = (signals[:, 1:] == signals[:, :-1]).all(0)
    for low, high in np.flatnonzero(np.diff(still, prepend=False, append=False)).reshape(-1, 2):
        unusable[low : high + 1] |= high - low >= _DROPOUT * rate
    notes = raw.annotations
    for onset, duration, name in zip(notes.onset, notes.duration, notes.description, strict=True):
        bad = name.lower().startswith("bad")
        if name not in cues and (bad or name.lower().startswith(_JOINS)):
            times = np.array([onset, onset + duration * bad]) - raw.first_time
            low, high = np.clip(np.round(times * rate).astype(int), 0, count)
            unusable[low:high], breaks[low] = True, True
    return np.where(unusable, -1, np.cumsum(unusable | breaks[:-1]))


def _crop(epochs: mne.BaseEpochs, classes: Any, band: Any, window: Any) -> Windows:
    matches = _wanted(set(epochs.event_id), classes, needed=False)
    step = 1 / epochs.info["sfreq"]
    inside = slice(None)
    if window is not None:
        if window[0] < epochs.tmin - step / 2 or window[1] > epochs.tmax + 1.5 * step:
            raise ValueError(
                f"The epochs span {epochs.tmin:g} to {epochs.tmax:g} s, which does not hold the "
                f"window {window}. Pass another window, or window=None."
            )
        inside = slice(*(round((time - epochs.tmin) / step) for time in window))
    by_code = {epochs.event_id[name]: wanted for name, wanted in matches.items()}
    signals = epochs.get_data(copy=False)
    broken = ~np.isfinite(signals).all(2)
    lively = _lively(broken.T)
    rows = np.isin(epochs.events[:, 2], list(by_code)) & ~broken[:, lively].any(1)
    signals = signals[rows][:, lively]
    if signals.size:
        signals = _filter(1 / step, band)(np.ascontiguousarray(signals))
    names = [name for name, kept in zip(epochs.ch_names, lively, strict=True) if kept]
    events = [by_code[code] for code in epochs.events[rows, 2]]
    return Windows(signals[..., inside], events, names, set(matches.values()))
