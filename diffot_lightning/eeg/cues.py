"""Which of a recording's events mark trials, and when."""

from collections.abc import Iterable, Mapping
from typing import Any

import mne
import numpy as np

_ECHO = 0.05  # of a window: cues closer than this would give the same trial twice


def match_events(present: Iterable[str], classes: Mapping[str, Any] | None) -> dict[str, str]:
    """Map each event that marks trials to its name among ``classes``.

    A name that no event has in full selects by tags, as in MNE: "left" takes "imagery/left".
    """
    present = sorted(present)
    found = {name: name for name in present if classes is None or name in classes}
    # EDF and BrainVision pad their names, and not always alike from one run to the next.
    found = {name: name.strip() for name in present if name.strip() in (classes or ())} | found
    for wanted in classes or ():
        tagged = (name for name in present if set(wanted.split("/")) <= set(name.split("/")))
        for name in () if wanted in present else tagged:
            other = found.setdefault(name, wanted)
            if classes and other not in (name, wanted) and classes[other] != classes[wanted]:
                raise ValueError(
                    f"The event {name!r} is both {other!r} and {wanted!r}. Name it in full."
                )
    return found


def raw_events(raw: mne.io.BaseRaw, classes: Mapping[str, Any] | None) -> list[tuple[int, str]]:
    """The sample and the name of each annotation or, if none is wanted, of each trigger."""
    names = sorted(set(map(str, raw.annotations.description)))
    events = []
    if names:
        codes = {name: code for code, name in enumerate(names, 1)}
        marks = mne.events_from_annotations(raw, codes, regexp=None)[0]
        events = [(int(sample), names[code - 1]) for sample, _, code in marks]
    if not match_events(names, classes) and "stim" in raw:
        marks = mne.find_events(raw, shortest_event=1, consecutive=True)
        events += [(int(sample), str(code)) for sample, _, code in marks]
    return sorted((sample - raw.first_samp, name) for sample, name in events)


def first_cues(samples: np.ndarray, labels: list[Any], length: int, rate: float) -> np.ndarray:
    """Mark the cues that do not merely repeat the one before. ``samples`` is in order."""
    echoes = np.diff(samples, prepend=-np.inf) <= _ECHO * length
    for k in np.flatnonzero(echoes):
        if labels[k] != labels[k - 1]:
            raise ValueError(
                f"The cues at {samples[k] / rate:g} s say both {labels[k - 1]!r} and "
                f"{labels[k]!r}. Delete the wrong one, or mark that trial as bad."
            )
    return ~echoes
