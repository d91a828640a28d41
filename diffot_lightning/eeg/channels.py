"""Channels by name: which are the same electrode, and which are no electrode on the scalp."""

import re
from collections.abc import Sequence

# EDF, GDF and BrainVision files give every channel the type EEG, so only its name can tell.
_NOT_EEG = re.compile(
    r"eog|ecg|ekg|emg"
    r"|^(sti[m\d ]|sti$|trig|trg|status|mark|event|annot|sync|photic|counter|time|battery"
    r"|resp|airflow|snore|chin|gsr|eda|temp|spo2|sao2|pleth|ppg|pulse|acc|gyr|aux|misc|exg|erg"
    r"|[lr]oc\b|[xyz]_dir)"
)


def key(name: str) -> str:
    """A channel's name without the decoration that recorders add: "EEG FC5-REF" is "fc5"."""
    return re.sub(r"^eeg[ :_-]+|-ref$", "", name.strip(" .").lower())


def is_named_as_other(name: str) -> bool:
    """Whether a name says that its channel records the eyes, the body or the triggers."""
    return bool(_NOT_EEG.search(key(name)))


def find(wanted: Sequence[str], present: Sequence[str]) -> list[int]:
    """Where each of ``wanted`` is among ``present``."""
    index = {key(name): k for k, name in enumerate(present)}
    if len(index) < len(present):
        twins = [name for k, name in enumerate(present) if index[key(name)] != k]
        raise ValueError(f"The channels {twins} each match another's name. Rename or drop them.")
    if missing := [name for name in wanted if key(name) not in index]:
        raise ValueError(
            f"The channels {missing} are missing or marked bad. Interpolate them, or keep only "
            "the shared channels with match_channels."
        )
    return [index[key(name)] for name in wanted]
