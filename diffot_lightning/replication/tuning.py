"""Give every method the same search, scored as the paper scored its own: by the target's labels."""

from collections.abc import Mapping

import pandas as pd


def _settings(runs: pd.DataFrame) -> list[str]:
    return [name for name in runs.columns if name not in ("method", "seed", "accuracy")]


def best_runs(runs: pd.DataFrame) -> pd.DataFrame:
    """The rows of each method's best setting. Any column but the seed and score is a setting."""
    if runs.empty:
        return runs
    means = runs.groupby(["method", *_settings(runs)], as_index=False)["accuracy"].mean()
    best = means.loc[means.groupby("method")["accuracy"].idxmax()]
    return runs.merge(best.drop(columns="accuracy"))


def summary(runs: pd.DataFrame, titles: Mapping[str, str]) -> pd.DataFrame:
    """Each method's best accuracy, the setting that gave it, and its median over the grid."""
    if runs.empty:
        return runs
    names = _settings(runs)
    means = runs.groupby(["method", *names])["accuracy"].mean()
    rows = {
        titles[method]: {
            "Best": means[method].max(),
            "At": ", ".join(map("{} = {:g}".format, names, means[method].idxmax())),
            "Median over the grid": means[method].median(),
        }
        for method in runs["method"].unique()
    }
    return pd.DataFrame.from_dict(rows, orient="index")
