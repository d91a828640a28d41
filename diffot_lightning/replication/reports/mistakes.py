"""Why a digits run ends low: its commonest mistake, and when that set in."""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from diffot_lightning.replication.protocols.recipes import METHODS
from diffot_lightning.replication.reports.deep import methods_in


def _mistake(run: pd.Series) -> str:
    return f"{run['digit']}→{run['taken_for']}"


def table(runs: pd.DataFrame) -> pd.DataFrame:
    """For each seed and method: the accuracy, the commonest mistake and the points it costs."""
    cells = {
        METHODS[method]: {
            f"Seed {run['seed']}": f"{run['accuracy']:.2f} ({_mistake(run)}: {run['lost']:.2f})"
            for _, run in runs[runs["method"] == method].iterrows()
        }
        for method in methods_in(runs)
    }
    return pd.DataFrame(cells)


def plot(runs: pd.DataFrame) -> Figure:
    """The diffusion preset's seeds by their commonest mistake, and its course in the control."""
    figure, (seeds, course) = plt.subplots(ncols=2, figsize=(9, 3.6), layout="constrained")
    preset = runs[runs["method"] == "diffusion"]
    seeds.plot(preset["lost"], preset["accuracy"], "o")
    seeds.set(
        title="Diffusion, a dot for each seed",
        xlabel="Points lost to the commonest mistake",
        ylabel="Target accuracy (%)",
    )
    for _, run in runs[runs["method"] == "exact-control"].iterrows():
        progress = np.linspace(0, 100, len(run["lost_curve"]))
        course.plot(progress, run["lost_curve"], ".-", label=f"seed {run['seed']}, {_mistake(run)}")
    course.set(
        title=METHODS["exact-control"],
        xlabel="Adaptation (% of its steps)",
        ylabel="Points lost to that mistake",
        ylim=(0, None),
    )
    course.legend(frameon=False)
    return figure
