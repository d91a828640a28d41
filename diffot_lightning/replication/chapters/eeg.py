"""EEG from one source (section 5.3 and D.3): Tables 3a, 9, 10 and 13 to 15."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from diffot_lightning.replication.claims import BaseClaim
from diffot_lightning.replication.datasets.eeg import STAND_IN
from diffot_lightning.replication.parameters import by_profile, chosen, one_of
from diffot_lightning.replication.protocols.eeg import Experiment
from diffot_lightning.replication.protocols.eeg_methods import TITLES
from diffot_lightning.replication.reports.eeg import claim

METHODS = [method for method in TITLES if not method.endswith("wbt")]


def default_task(profile: str) -> str:
    """The task that a profile runs when none is named."""
    return by_profile(profile, quick=STAND_IN, cpu="mi2-reconstructed", paper="mi2")


def run(
    profile: str = "quick",
    *,
    data: str | Path = "",
    task: str = "",
    protocol: str = "cross-subject",
    methods: str = "",
    settings: Mapping[str, Any] | None = None,
    download: bool = False,
    record: bool = False,
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return the runs at the paper's settings and, on binary MI1 and MI2, those of the search."""
    task = task or default_task(profile)
    one_of("protocol", protocol, ("cross-subject", "cross-session"))
    names = chosen("method", methods, METHODS)
    experiment = Experiment(task, protocol, data, download)
    experiment.override(settings or {})
    runs = experiment.compare(names, record)
    tune = task in ("mi1", "mi2", "mi2-reconstructed") and profile != "quick"
    return runs, experiment.tune(names, record) if tune else pd.DataFrame()


def claims() -> list[BaseClaim]:
    """Diffusion-OT against plain OT in every single-source table."""
    return [
        claim("Tables 3a and 9", "mi1", "cross-subject"),
        claim("Tables 3a and 10", "mi2", "cross-subject"),
        claim("Table 3a", "mi2", "cross-subject", tuned=True),
        claim("Table 13a", "mi2-four-class", "cross-session"),
        claim("Table 13b", "mi2-four-class", "cross-subject"),
        claim("Table 14", "mi2-four-class", "cross-session"),
        claim("Table 15", "mi2-four-class", "cross-subject"),
    ]
