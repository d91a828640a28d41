"""Table 1 of the WBT supplement, with Diffusion-WBT beside it, and the term of its Theorem 1."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import ot
import pandas as pd
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import KNeighborsClassifier

from diffot_lightning.estimators import BarycenterTransport
from diffot_lightning.replication import results
from diffot_lightning.replication.datasets import wbt as wbt_data
from diffot_lightning.replication.parameters import data_folder
from diffot_lightning.replication.protocols.eeg import paper_settings

METHODS = {
    "source-only": "Source only",
    "wbt": "WBT",
    "wbt-from-sources": "WBT, started at the sources",
    "diffusion-wbt": "Diffusion-WBT, MI2's scales",
    "diffusion-wbt-default": "Diffusion-WBT, default scales",
}
PAPER_TREES = 1000


class Row(NamedTuple):
    """A row of Table 1: ε_b, ε, η and N_max, then the quoted mean and standard deviation."""

    barycenter_reg: float
    reg: float
    class_penalty: float
    max_iter: int
    mean: float = np.nan
    sd: float = np.nan


TABLE_1 = {
    "music-speech": {
        "buccaneer2": Row(1e-3, 1e-3, 1e-3, 100, 96.27, 1.60),
        "destroyerengine": Row(1e-3, 1e-3, 1e-2, 100, 92.98, 1.38),
        "f16": Row(1e-3, 1e-3, 1e-3, 100, 94.93, 0.68),
        "factory2": Row(1e-3, 1e-3, 0, 100, 96.87, 0.94),
    },
    "music-genre": {
        "buccaneer2": Row(1e-3, 1e-3, 1e-2, 100, 70.60, 1.27),
        "destroyerengine": Row(1e-3, 1e-3, 1e-2, 100, 83.05, 0.97),
        "f16": Row(1e-3, 1e-3, 1e-3, 100, 84.40, 1.71),
        "factory2": Row(1e-3, 1e-3, 1e-3, 100, 90.17, 0.46),
    },
    "objects": {
        "amazon": Row(1e-2, 1e-2, 1e-3, 1, 92.74, 0.45),
        "dslr": Row(1e-2, 1e-2, 1e-2, 100, 95.87, 1.43),
        "webcam": Row(1e-2, 1e-2, 1e-2, 1, 96.57, 1.71),
        "caltech": Row(1e-2, 1e-2, 1e-3, 1, 85.01, 0.84),
    },
    "faces": {
        "PIE05": Row(1e-3, 1e-3, 1e-2, 1, 51.10, 2.02),
        "PIE07": Row(1e-3, 1e-3, 1e-3, 5, 80.66, 2.65),
        "PIE09": Row(1e-3, 1e-3, 1e-3, 5, 79.58, 3.47),
        "PIE29": Row(1e-3, 1e-3, 0, 5, 66.74, 4.78),
    },
}
ROWS = TABLE_1 | {
    wbt_data.FACES_COPY: TABLE_1["faces"],
    wbt_data.STAND_IN: {"third": Row(1e-2, 1e-2, 0, 5)},
}


def make_transport(method: str, row: Row, seed: int = 0) -> BarycenterTransport:
    """WBT as published; from our default start; or from there with the diffusion cost."""
    settings: dict[str, Any] = dict(zip(Row._fields[:4], row, strict=False))
    if method == "wbt":
        return BarycenterTransport(cost="euclidean", init="noise", random_state=seed, **settings)
    if method == "wbt-from-sources":
        return BarycenterTransport(cost="euclidean", **settings)
    if method == "diffusion-wbt-default":
        return BarycenterTransport(**settings)
    scales = paper_settings("mi2", "leave-one-out")
    return BarycenterTransport(eps=scales.eps, barycenter_eps=scales.barycenter_eps, **settings)


def _classifier(task: str, rows: int, trees: int, seed: int) -> Any:
    if task in ("faces", wbt_data.FACES_COPY):
        return KNeighborsClassifier(1)
    if task == "objects":  # a mean cross-entropy plus 1e-3 times the squared weights
        return LogisticRegression(C=1 / (2e-3 * rows), max_iter=1000)
    return RandomForestClassifier(trees, max_depth=13, random_state=seed)


def wasserstein_term(sources: Sequence[np.ndarray], target: np.ndarray) -> float:
    """Σ α_j W1(source j, target) of Theorem 1, with the sources weighted equally."""
    costs = (ot.dist(X.astype(float), target.astype(float), "euclidean") for X in sources)
    return float(np.mean([ot.emd2([], [], cost, numItermax=10**8) for cost in costs]))


def score_fold(
    benchmark: wbt_data.Benchmark,
    task: str,
    method: str,
    target: str,
    fold: int,
    trees: int = PAPER_TREES,
    seed: int = 0,
) -> dict[str, float]:
    """Leave one fold out of every domain, adapt, and score on what remains of the target."""
    Xs, ys, Xt, yt = benchmark.split(target, fold)
    X, y = np.concatenate(Xs), np.concatenate(ys)
    if method != "source-only":
        X = make_transport(method, ROWS[task][target], seed).fit_transform(Xs, ys, Xt)
    accuracy = _classifier(task, len(y), trees, seed).fit(X, y).score(Xt, yt)
    sources = np.split(X, np.cumsum([len(labels) for labels in ys[:-1]]))
    return {"accuracy": round(100 * accuracy, 2), "w1": round(wasserstein_term(sources, Xt), 4)}


def run(
    task: str,
    methods: Sequence[str] = tuple(METHODS),
    *,
    data: str | Path = "",
    trees: int = PAPER_TREES,
    seed: int = 0,
    download: bool = False,
    record: bool = False,
) -> pd.DataFrame:
    """Every method on every target and fold of a task."""
    benchmark = wbt_data.load(task, data_folder(data), download=download)
    settings: dict[str, Any] = {"trees": trees, "seed": seed}
    return results.run_study(
        study_name(task),
        partial(score_fold, benchmark, task, **settings),
        results.grid(method=methods, target=ROWS[task], fold=wbt_data.FOLDS),
        settings=settings,
        data=benchmark.files,
        record=record,
    )


def study_name(task: str) -> str:
    """Where the runs of a task are recorded."""
    return f"multi_source/{task}"
