"""Who is the source and who is the target in each EEG experiment, and the runs themselves."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import pandas as pd

from diffot_lightning.replication import results
from diffot_lightning.replication.datasets import eeg as eeg_data
from diffot_lightning.replication.parameters import data_folder, one_of
from diffot_lightning.replication.protocols.eeg_methods import Domain, Method, Settings, make_method

PROTOCOLS = ("cross-subject", "cross-session", "leave-one-out")

#: λ for each method's search. Each range is centred on what suits that method's cost.
_GRIDS = {
    "ot": (0.02, 0.05, 0.1, 0.2, 0.5),
    "ot-reg": (0.02, 0.05, 0.1, 0.2, 0.5),
    "diffusion-ot": (0.005, 0.01, 0.02, 0.05, 0.1),
    "wbt": (0.02, 0.05, 0.1, 0.2, 0.5),
    "diffusion-wbt": (0.02, 0.05, 0.1, 0.2, 0.5),
}


def paper_settings(task: str, protocol: str) -> Settings:
    """The settings of D.3.1 and D.3.2. Data that the paper lacks takes those of binary MI2."""
    if "four-class" in task:
        return Settings((3, 0.1, 0.1), reg=0.1, baseline_reg=0.005)
    if protocol != "leave-one-out":
        return Settings((0.4, 1, 1) if task == "mi1" else (0.9, 2, 2), reg=0.02, baseline_reg=0.02)
    if task == "mi1":
        return Settings((0.05, 0.02, 0.03), 0.1, 0.1, barycenter_eps=(0.05, 0.3, 0.05))
    return Settings((0.3, 0.02, 0.02), 0.1, 0.1, barycenter_eps=(0.01, 0.3, 0.01))


def study_name(task: str, protocol: str) -> str:
    """Where the runs of a task are recorded."""
    chapter = "multi_source" if protocol == "leave-one-out" else "eeg"
    return f"{chapter}/{Path(task).stem}-{protocol}"


def splits(keys: Sequence[Any], protocol: str) -> Iterator[tuple[list[Any], Any]]:
    """Yield (sources, target) among (subject, session) ``keys``. Subjects meet within a session."""
    one_of("protocol", protocol, PROTOCOLS)
    shared = 0 if protocol == "cross-session" else 1
    for target in keys:
        others = [key for key in keys if key != target and key[shared] == target[shared]]
        if protocol != "leave-one-out":
            yield from (([source], target) for source in others)
        elif others:
            yield others, target


class Experiment:
    """One data set under one protocol."""

    def __init__(
        self, task: str, protocol: str, data: str | Path = "", download: bool = False
    ) -> None:
        cohort = eeg_data.load(task, data_folder(data), download=download)
        self.name, self.files = study_name(task, protocol), cohort.files
        self.settings = paper_settings(task, protocol)
        self.domains = {
            key: Domain(cohort.covs[rows], cohort.y[rows]) for key, rows in cohort.domains().items()
        }
        self.splits = list(splits(list(self.domains), protocol))
        if not self.splits:
            raise ValueError(
                f"{task} has no pair for the {protocol} protocol: its (subject, session) pairs are "
                f"{list(self.domains)}. Choose another protocol, or add recordings."
            )

    def scores(self, method: Method) -> list[dict[str, Any]]:
        """The accuracy of each split, in percent."""
        rows = []
        for sources, key in self.splits:
            predicted = method([self.domains[source] for source in sources], self.domains[key])
            accuracy = 100 * (predicted == self.domains[key].y).mean()
            source = sources[0][0] if len(sources) == 1 else "all"
            rows.append({"source": source, "target": key[0], "accuracy": round(accuracy, 3)})
        return rows

    def mean_score(self, method: Method) -> dict[str, float]:
        """The mean of `scores`."""
        return {"accuracy": round(pd.DataFrame(self.scores(method))["accuracy"].mean(), 3)}

    def study(
        self, suffix: str, measure: Callable[..., Any], jobs: Sequence[Any], record: bool
    ) -> pd.DataFrame:
        """Run ``jobs`` as a study of this experiment."""
        return results.run_study(
            self.name + suffix,
            measure,
            jobs,
            settings=asdict(self.settings),
            data=self.files,
            record=record,
        )

    def override(self, settings: Mapping[str, Any]) -> None:
        """Replace some of the paper's settings."""
        for name in settings:
            one_of("setting", name, asdict(self.settings))
        self.settings = replace(self.settings, **settings)

    def compare(self, methods: Sequence[str], record: bool = False) -> pd.DataFrame:
        """Every method at the paper's settings."""

        def measure(method: str) -> list[dict[str, Any]]:
            return self.scores(make_method(method, self.settings))

        return self.study("", measure, results.grid(method=methods), record)

    def tune(self, methods: Sequence[str], record: bool = False) -> pd.DataFrame:
        """Ten settings of λ and the SVM's C for each transport, and ten of C for source only."""

        def measure(method: str, reg: float, C: float) -> dict[str, float]:
            settings = replace(self.settings, reg=reg, baseline_reg=reg, C=C)
            return self.mean_score(make_method(method, settings))

        jobs = []
        for method in methods:
            if method == "source-only":
                jobs += results.grid(method=[method], reg=[0], C=[2.0**-k for k in range(10)])
            elif method in _GRIDS:
                jobs += results.grid(method=[method], reg=_GRIDS[method], C=(0.1, 1.0))
        return self.study("-tuning", measure, jobs, record)
