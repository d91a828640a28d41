"""The recorded WBT runs as the supplement's Table 1, and as rows of the scorecard."""

import numpy as np
import pandas as pd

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
    "objects": "the DeCAF6 features of Office-Caltech's amazon and caltech domains",
    "faces": "four poses of CMU-PIE",
}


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
        if task in TABLE_1:
            rows[target]["WBT (quoted)"] = f"{row.mean:.2f} ± {row.sd:.2f}"
    return pd.DataFrame.from_dict(rows, orient="index")


def table_1() -> pd.DataFrame:
    """The recorded runs of all four tasks, beside the supplement's figures."""
    return pd.concat(
        {task: accuracies(task, results.recorded(study_name(task))) for task in TABLE_1}
    )


def first_fold(task: str) -> pd.DataFrame:
    """The recorded accuracies with the first fold left out, for methods that ran only there."""
    runs = results.recorded(study_name(task))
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
        if not (runs := results.recorded(study_name(task))).empty
    }
    return pd.concat(tables) if tables else pd.DataFrame()


def claim(task: str) -> Claim:
    """WBT's accuracy on a task, averaged over its four targets."""
    runs = results.recorded(study_name(task))
    if not runs.empty and (runs["method"] == "wbt").sum() < len(TABLE_1[task]) * len(
        wbt_data.FOLDS
    ):
        runs = pd.DataFrame()  # an interrupted study
    trees = results.recorded_settings(study_name(task)).get("trees", PAPER_TREES)
    fewer = task.startswith("music") and trees != PAPER_TREES
    return Claim(
        source="WBT supplement, Table 1",
        statement=f"WBT on {task}, mean over four targets",
        command="papermill notebooks/multi_source.ipynb out.ipynb -p profile paper "
        f"-p task {task} -p download True -p record True",
        deviations=[f"The forest has {trees} trees, not {PAPER_TREES}."] if fewer else [],
        needs=_NEEDS.get(task, "only time, since the audio features can be downloaded"),
        published=float(np.mean([row.mean for row in TABLE_1[task].values()])),
        ours=per_seed(runs, by="fold", method="wbt"),
        unit="fold",
    )
