"""Many sources: Tables 3b, 11 and 12, and the experiments of the WBT supplement."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from diffot_lightning.replication import results
from diffot_lightning.replication.claims import BaseClaim
from diffot_lightning.replication.datasets import eeg as eeg_data
from diffot_lightning.replication.datasets import wbt as wbt_data
from diffot_lightning.replication.parameters import by_profile, chosen, one_of
from diffot_lightning.replication.protocols import wbt
from diffot_lightning.replication.protocols.eeg import Experiment
from diffot_lightning.replication.protocols.eeg_methods import make_method
from diffot_lightning.replication.reports import eeg as eeg_report
from diffot_lightning.replication.reports import wbt as wbt_report

PROTOCOL = "leave-one-out"
METHODS = ("source-only", "csp-lda", "ra-mdrm", "ea-csp-lda", "wbt", "diffusion-wbt")


def default_tasks(profile: str) -> str:
    """The tasks that a profile runs when none is named."""
    return by_profile(
        profile,
        quick=f"{eeg_data.STAND_IN},{wbt_data.STAND_IN}",
        cpu=f"mi2-reconstructed,music-speech,music-genre,{wbt_data.FACES_COPY}",
        paper="mi1,mi2,music-speech,music-genre,objects,faces",
    )


def run(
    profile: str = "quick",
    *,
    data: str | Path = "",
    task: str = "",
    methods: str = "",
    settings: Mapping[str, Any] | None = None,
    seed: int = 0,
    download: bool = False,
    record: bool = False,
) -> dict[str, pd.DataFrame]:
    """Run comma-separated tasks, and return a table of accuracies for each."""
    tasks = [name.strip() for name in (task or default_tasks(profile)).split(",")]
    for name in tasks:
        if not name.lower().endswith(".npz"):
            one_of("task", name, [*eeg_data.TASKS, *wbt_data.TASKS])
    tables = {}
    for name in tasks:
        if name in wbt_data.TASKS:
            if settings:
                raise ValueError(f"settings is for EEG tasks; {name} takes the supplement's.")
            genre = 200 if name == "music-genre" else wbt.PAPER_TREES
            trees = by_profile(profile, quick=30, cpu=genre, paper=wbt.PAPER_TREES)
            names = chosen("method", methods, wbt.METHODS)
            runs = wbt.run(
                name, names, data=data, trees=trees, seed=seed, download=download, record=record
            )
            tables[name] = wbt_report.accuracies(name, runs)
            continue
        names = chosen("method", methods, METHODS)
        experiment = Experiment(name, PROTOCOL, data, download)
        experiment.override(settings or {})
        tables[name] = eeg_report.by_subject(experiment.compare(names, record))
        if name in ("mi2", "mi2-reconstructed") and profile != "quick":
            experiment.tune(names, record)
            if "diffusion-wbt" in names:
                _run_readings(experiment, seed, record)
    return tables


def _run_readings(experiment: Experiment, seed: int, record: bool) -> None:
    """Diffusion-WBT under each reading of what D.3.1 leaves open."""

    def measure(**reading: Any) -> dict[str, float]:
        return experiment.mean_score(make_method("diffusion-wbt", experiment.settings, **reading))

    choices = {"barycenter_normalize": (None, "max"), "class_constraint": (False, True)}
    jobs = results.grid(init=("noise", "sources"), max_iter=[1], **choices, random_state=[seed])
    jobs += [job | {"max_iter": 3} for job in jobs if job["barycenter_normalize"]]
    experiment.study("-readings", measure, jobs, record)


def readings() -> pd.DataFrame:
    """The recorded accuracy of Diffusion-WBT on MI2 under each reading."""
    runs = eeg_report.recorded("mi2", PROTOCOL, "-readings")
    if runs.empty:
        return runs
    return pd.DataFrame(
        {
            "Start": runs["init"].map({"noise": "class means + noise", "sources": "the sources"}),
            "Cost to the barycenter": runs["barycenter_normalize"]
            .fillna("raw")
            .replace("max", "÷ max"),
            "Other classes": runs["class_constraint"].map({True: "forbidden", False: "allowed"}),
            "Iterations": runs["max_iter"],
            "Accuracy": runs["accuracy"],
        }
    )


def claims() -> list[BaseClaim]:
    """Diffusion-WBT against WBT on EEG, and WBT against its own supplement."""
    return [
        eeg_report.claim("Tables 3b and 11", "mi1", PROTOCOL),
        eeg_report.claim("Tables 3b and 12", "mi2", PROTOCOL),
        eeg_report.claim("Table 3b", "mi2", PROTOCOL, tuned=True),
        *map(wbt_report.claim, wbt.TABLE_1),
    ]
