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
    names, rows = _settings(runs), {}
    for method, own in runs.groupby("method", sort=False):
        means = own.groupby(names, as_index=False)["accuracy"].mean()
        best = means.loc[means["accuracy"].idxmax()]
        rows[titles[method]] = {
            "Best": best["accuracy"],
            "At": ", ".join(f"{name} = {best[name]:g}" for name in names),
            "Median over the grid": means["accuracy"].median(),
        }
    return pd.DataFrame.from_dict(rows, orient="index")
