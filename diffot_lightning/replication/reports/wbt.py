"""The recorded WBT runs as the supplement's Table 1, and as rows of the scorecard."""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from diffot_lightning.replication import results
from diffot_lightning.replication.claims import Claim, per_seed
from diffot_lightning.replication.datasets import wbt as wbt_data
from diffot_lightning.replication.protocols.wbt import (
    METHODS,
    PAPER_TREES,
    ROWS,
    TABLE_1,
    study_name,
)

_NEEDS = {
    "music-speech": "`wbt/MSD.npy`, which the command downloads",
    "music-genre": "`wbt/MGR.npy`, which the command downloads",
    "objects": "`wbt/office_caltech_decaf6/amazon_decaf.mat` and `caltech_decaf.mat`",
    "faces": "`wbt/pie/PIE05.mat`, and the same for PIE07, PIE09 and PIE29",
}
_COPY = "The faces are JPEG copies, whose poses were inferred from the order of their files."


def recorded_study(task: str) -> str:
    """The study that the book shows: the original faces if they were run, or else their copy."""
    lacking = task == "faces" and results.recorded(study_name(task)).empty
    return study_name(wbt_data.FACES_COPY if lacking else task)


def recorded(task: str) -> pd.DataFrame:
    """The recorded runs of a task."""
    return results.recorded(recorded_study(task))


def accuracies(task: str, runs: pd.DataFrame) -> pd.DataFrame:
    """For each target, the mean and the population standard deviation over the folds."""
    rows = {}
    for target, row in ROWS[task].items():
        rows[target] = {
            METHODS[method]: f"{np.mean(scores):.2f} ± {np.std(scores):.2f}"
            for method in METHODS
            if len(scores := per_seed(runs, by="fold", method=method, target=target))
            == len(wbt_data.FOLDS)
        }
        if not np.isnan(row.mean):
            rows[target]["WBT (quoted)"] = f"{row.mean:.2f} ± {row.sd:.2f}"
    return pd.DataFrame.from_dict(rows, orient="index")


def table_1() -> pd.DataFrame:
    """The recorded runs of all four tasks, beside the supplement's figures."""
    return pd.concat({task: accuracies(task, recorded(task)) for task in TABLE_1})


def plot_table_1() -> Figure:
    """Source only and WBT on each recorded target, beside the supplement's WBT."""
    recorded_runs = {task: runs for task in TABLE_1 if not (runs := recorded(task)).empty}
    figure, axes = plt.subplots(
        ncols=len(recorded_runs), figsize=(9, 3.6), sharey=True, squeeze=False, layout="constrained"
    )
    for ax, (task, runs) in zip(axes[0], recorded_runs.items(), strict=True):
        means = runs.pivot_table("accuracy", "target", "method")
        means = means.reindex(index=list(TABLE_1[task]), columns=["source-only", "wbt"])
        quoted = [row.mean for row in TABLE_1[task].values()]
        ax.plot(means["source-only"], "x", color="0.5", label="Source only")
        ax.plot(means["wbt"], "o", label="WBT")
        ax.plot(means.index, quoted, "k_", markersize=16, label="WBT (quoted)")
        ax.set_title(recorded_study(task).split("/")[-1])
        ax.tick_params(axis="x", labelrotation=20, labelsize=8)
        ax.margins(x=0.15)
        ax.grid(axis="y", alpha=0.3)
    axes[0, 0].set_ylabel("Target accuracy (%)")
    figure.legend(*axes[0, 0].get_legend_handles_labels(), loc="outside lower center", ncols=3)
    return figure


def first_fold(task: str) -> pd.DataFrame:
    """The recorded accuracies with the first fold left out, for methods that ran only there."""
    runs = recorded(task)
    if runs.empty:
        return runs
    first = runs[runs["fold"] == wbt_data.FOLDS[0]]
    return first.pivot_table("accuracy", "target", "method", sort=False).rename(columns=METHODS)


def wasserstein_table() -> pd.DataFrame:
    """Theorem 1's term in each recorded task, before transport and after it."""
    columns = METHODS | {"source-only": "Before transport"}
    tables = {
        task: runs.groupby(["target", "method"])
        .filter(lambda folds: len(folds) == len(wbt_data.FOLDS))
        .pivot_table("w1", "target", "method", sort=False)
        .rename(columns=columns)
        for task in TABLE_1
        if not (runs := recorded(task)).empty
    }
    return pd.concat(tables) if tables else pd.DataFrame()


def claim(task: str) -> Claim:
    """WBT's accuracy on a task, averaged over its four targets."""
    runs = recorded(task)
    if not runs.empty and (runs["method"] == "wbt").sum() < len(TABLE_1[task]) * len(
        wbt_data.FOLDS
    ):
        runs = pd.DataFrame()  # an interrupted study
    trees = results.recorded_settings(study_name(task)).get("trees", PAPER_TREES)
    fewer = task.startswith("music") and trees != PAPER_TREES
    deviations = [f"The forest has {trees} trees, not {PAPER_TREES}."] if fewer else []
    if recorded_study(task) != study_name(task):
        deviations.append(_COPY)
    return Claim(
        source="WBT supplement, Table 1",
        statement=f"WBT on {task}, mean over four targets",
        command="papermill notebooks/multi_source.ipynb out.ipynb -p profile paper "
        f"-p task {task} -p download True -p record True",
        deviations=deviations,
        needs=_NEEDS[task],
        published=float(np.mean([row.mean for row in TABLE_1[task].values()])),
        ours=per_seed(runs, by="fold", method="wbt"),
        unit="fold",
    )
