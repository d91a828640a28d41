"""TransportClassifier with no settings, on nine tasks, and with each ingredient taken away."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from diffot_lightning.estimators import DiffusionTransport, TransportClassifier
from diffot_lightning.replication import results
from diffot_lightning.replication.datasets import wbt as wbt_data
from diffot_lightning.replication.datasets.moons import ANGLES, moons
from diffot_lightning.replication.datasets.tables import OFFICE_31, read_table
from diffot_lightning.replication.parameters import by_profile, chosen, data_folder
from diffot_lightning.replication.protocols import wbt
from diffot_lightning.replication.protocols.eeg import Experiment
from diffot_lightning.replication.protocols.eeg_methods import Domain, adapted

#: Some sources and a target. For vectors, a domain's ``covs`` holds its rows.
Problem = tuple[list[Domain], Domain]
Task = tuple[list[Problem], tuple[Path, ...]]

#: Each variant's settings, given the default once it is fitted to the same problem.
VARIANTS: dict[str, Callable[[Callable[[], Any]], dict[str, Any]]] = {
    "default": lambda fitted: {},
    "euclidean cost": lambda fitted: _euclidean(fitted().transports_),
    "no refits": lambda fitted: {"refits": 0},
    "no transport": lambda fitted: {"transport": "passthrough"},
    "no adaptation": lambda fitted: {},
}


def _euclidean(transports: list[DiffusionTransport]) -> dict[str, Any]:
    return {"transport": transports[0].set_params(cost="euclidean")} if transports else {}


def _eeg(task: str, protocol: str, folder: Path) -> Task:
    experiment = Experiment(task, protocol, folder)
    domain = experiment.domains.__getitem__
    problems = [(list(map(domain, keys)), domain(key)) for keys, key in experiment.splits]
    return problems, experiment.files


def _audio(task: str, folder: Path) -> Task:
    benchmark = wbt_data.load(task, folder)
    splits = map(benchmark.split, wbt.TABLE_1[task])
    return [
        (list(map(Domain, Xs, ys)), Domain(Xt, yt)) for Xs, ys, Xt, yt in splits
    ], benchmark.files


def _moons(seeds: range, folder: Path) -> Task:
    drawn = (moons(angle, seed) for seed in seeds for angle in ANGLES)
    return [([Domain(source, y)], Domain(target, y)) for source, y, target in drawn], ()


def _office(classes: int, folder: Path) -> Task:
    X, y, domain = read_table(file := folder / OFFICE_31, "features")
    source, target = domain == "amazon", (domain == "webcam") & (y < classes)
    return [([Domain(X[source], y[source])], Domain(X[target], y[target]))], (file,)


TASKS: dict[str, Callable[[Path], Task]] = {
    "mi2-one-source": partial(_eeg, "mi2-reconstructed", "cross-subject"),
    "mi2-all-sources": partial(_eeg, "mi2-reconstructed", "leave-one-out"),
    "physionet-hands": partial(_eeg, "physionet-hands", "cross-subject"),
    "physionet-feet": partial(_eeg, "physionet-feet", "cross-subject"),
    "music-speech": partial(_audio, "music-speech"),
    "music-genre": partial(_audio, "music-genre"),
    "two-moons": partial(_moons, range(100, 105)),
    "office-31": partial(_office, 31),
    "office-31-ten-classes": partial(_office, 10),
}
#: The paper's figures for its tuned methods.
_QUOTED = {"mi2-one-source": 70.41, "mi2-all-sources": 77.24}
_QUICK = {
    "simulated": partial(_eeg, "simulated", "leave-one-out"),
    "two-moons-one-seed": partial(_moons, range(100, 101)),
}


def _accuracy(variant: str, sources: list[Domain], target: Domain) -> float:
    def fitted() -> TransportClassifier:
        model = TransportClassifier()
        adapted(model, "covs", sources, target)
        return model

    if variant == "no adaptation":
        X, y = (np.concatenate([getattr(s, part) for s in sources]) for part in ("covs", "y"))
        return 100 * TransportClassifier().fit(X, y).score(target.covs, target.y)
    model = TransportClassifier(**VARIANTS[variant](fitted))
    return 100 * float((adapted(model, "covs", sources, target) == target.y).mean())


def _measure(problems: list[Problem], task: str, variant: str) -> list[dict[str, float]]:
    scores = [_accuracy(variant, *problem) for problem in problems]
    return [{"accuracy": round(float(np.mean(scores)), 2)}]


def run(
    profile: str = "quick",
    *,
    data: str | Path = "",
    task: str = "",
    methods: str = "",
    record: bool = False,
) -> pd.DataFrame:
    """The accuracy of each variant on each task."""
    known, runs = TASKS | _QUICK, []
    default = by_profile(profile, quick=list(_QUICK), cpu=list(TASKS), paper=list(TASKS))
    for name in chosen("task", task, known, default):
        problems, files = known[name](data_folder(data))
        measure = partial(_measure, problems)
        jobs = results.grid(task=[name], variant=chosen("method", methods, VARIANTS))
        study = f"estimator_defaults/{name}"
        runs.append(results.run_study(study, measure, jobs, data=files, record=record))
    return table(pd.concat(runs))


def recorded() -> pd.DataFrame:
    """The recorded accuracies."""
    return table(pd.concat(results.recorded(f"estimator_defaults/{name}") for name in TASKS))


def table(runs: pd.DataFrame) -> pd.DataFrame:
    """A row for each task, and a column for each variant."""
    if runs.empty:
        return runs
    wide = runs.pivot_table("accuracy", "task", "variant", sort=False)
    return wide[[variant for variant in VARIANTS if variant in wide]]


def findings(scores: pd.DataFrame) -> str:
    """The default against the paper on MI2, and what the diffusion cost adds to it."""
    sentences = [
        f"On {task} the default scores {ours:.2f}, and the paper is quoted at {paper}."
        for task, paper in _QUOTED.items()
        if (ours := scores["default"].get(task))
    ]
    gain = scores["default"] - scores["euclidean cost"]
    sentences.append(
        f"The diffusion cost adds {gain.mean():+.1f} points to the Euclidean one on average: from "
        f"{gain.min():+.1f} on {gain.idxmin()} to {gain.max():+.1f} on {gain.idxmax()}."
    )
    return " ".join(sentences)
