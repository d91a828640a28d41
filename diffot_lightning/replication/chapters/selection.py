"""How well the label-free scores choose a checkpoint, from the runs of the defaults chapter."""

import numpy as np
import pandas as pd
from matplotlib import pyplot as plt
from matplotlib.figure import Figure
from scipy.stats import spearmanr

from diffot_lightning.replication.protocols.benchmark.ours import SCORES

BEST = "best by target labels (not usable)"


def choices(runs: pd.DataFrame) -> pd.DataFrame:
    """For each run and score: its rank correlation with accuracy, and its gain over the end."""
    rows = []
    for run in runs.dropna(subset="curve").itertuples():
        accuracy, *scores = np.array(run.curve).T
        for name, values in [*zip(SCORES, scores, strict=True), (BEST, accuracy)]:
            varies = np.ptp(values) > 0 and np.ptp(accuracy) > 0
            rank = spearmanr(values, accuracy).statistic if varies else np.nan
            gain = accuracy[values.argmax()] - accuracy[-1]
            rows.append(
                {"method": run.method, "task": run.task, "score": name}
                | {"rank": rank, "gain": gain}
            )
    return pd.DataFrame(rows)


def summary(runs: pd.DataFrame) -> pd.DataFrame:
    """Means over tasks. A score is recommended only if its gain exceeds two standard errors."""
    by_task = choices(runs).groupby(["method", "score", "task"], sort=False).mean()
    groups = by_task.groupby(["method", "score"], sort=False)
    table = pd.DataFrame(
        {
            "Rank correlation": groups["rank"].mean(),
            "Gain over the last step": groups.gain.mean(),
            "Standard error": groups.gain.sem(),
            "Worst task": groups.gain.min(),
        }
    )
    beats = table["Gain over the last step"] > 2 * table["Standard error"]
    usable = table.index.get_level_values("score") != BEST
    return table.assign(Recommended=np.where(beats & usable, "yes", "no"))


def curve_figure(runs: pd.DataFrame, tasks: list[str], method: str) -> Figure:
    """The first seed's accuracy beside its scores, each stretched to the same height."""
    figure, axes = plt.subplots(
        1, len(tasks), figsize=(9, 3.2), layout="constrained", squeeze=False
    )
    for ax, task in zip(axes[0], tasks, strict=True):
        run = runs[(runs.task == task) & (runs.method == method)].sort_values("seed").iloc[0]
        accuracy, *scores = np.array(run.curve).T
        share = np.linspace(0, 100, len(accuracy) + 1)[1:]
        ax.plot(share, accuracy, "ko-", markersize=4, label="accuracy")
        for name, values in zip(SCORES, scores, strict=True):
            stretched = np.interp(
                values, (values.min(), values.max()), (accuracy.min(), accuracy.max())
            )
            ax.plot(share, stretched, linewidth=1, label=f"{name} (rescaled)")
        ax.set(title=task, xlabel="Percent of the run")
    axes[0, 0].set_ylabel("Target accuracy, %")
    figure.legend(*axes[0, 0].get_legend_handles_labels(), loc="outside lower center", ncols=4)
    return figure
