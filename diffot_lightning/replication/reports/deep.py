"""Tables, figures and claims that the three deep chapters draw from their runs."""

from collections.abc import Mapping, Sequence
from statistics import fmean

import matplotlib.pyplot as plt
import pandas as pd
from matplotlib.figure import Figure

from diffot_lightning.replication import results
from diffot_lightning.replication.claims import mean_and_sd, per_seed
from diffot_lightning.replication.protocols.recipes import METHODS, PAPER_SEEDS

_PALETTE = ["0.5", "C5", "C1", "C6", "C0", "C3", "C4", "C9", "C8", "C2"]
COLOURS = dict(zip(METHODS, _PALETTE, strict=True))


def methods_in(runs: pd.DataFrame) -> list[str]:
    """The methods that have runs, in the tables' order."""
    return [] if runs.empty else [method for method in METHODS if method in set(runs["method"])]


def complete(runs: pd.DataFrame, tasks: int = 0) -> pd.DataFrame:
    """The runs of each method and seed that cover all the tasks, so that their means compare."""
    if runs.empty:
        return runs
    covered = runs.groupby(["method", "seed"])["task"].transform("nunique")
    return runs[covered == (tasks or runs["task"].nunique())]


def accuracy_table(runs: pd.DataFrame) -> pd.DataFrame:
    """A row for each method: its mean on each task, and over the tasks with the seeds' spread."""
    rows, runs = {}, complete(runs)
    for method in methods_in(runs):
        own = runs[runs["method"] == method]
        tasks = own.groupby("task")["accuracy"].mean().to_dict()
        means = per_seed(own)
        rows[METHODS[method]] = {
            **(tasks if runs["task"].nunique() > 1 else {}),
            "Mean": mean_and_sd(means),
            "Seeds": len(means),
        }
    return pd.DataFrame.from_dict(rows, orient="index")


def margins(runs: pd.DataFrame, method: str, other: str) -> list[float]:
    """``method`` minus ``other`` for each seed, over the tasks and seeds that both have."""
    if not {method, other} <= set(methods_in(runs)):
        return []
    wide = runs.pivot_table("accuracy", index=["seed", "task"], columns="method")
    return (wide[method] - wide[other]).dropna().groupby("seed").mean().tolist()


def attribution(runs: pd.DataFrame, baseline: str) -> pd.DataFrame:
    """Split the diffusion preset's lead into the part due to the cost and the other parts."""
    questions = {
        "Adapting at all": ("diffusion", "source-only"),
        "The paper's comparison": ("diffusion", baseline),
        "… of which the other settings": ("euclidean-control", baseline),
        "… of which the diffusion cost": ("diffusion", "euclidean-control"),
        "Having a feature term": ("diffusion", "label-control"),
        "Having two stages": ("diffusion", "one-stage-control"),
    }
    rows = {
        question: {
            "Difference": f"{METHODS[first]} − {METHODS[second]}",
            "Points": ("+" if fmean(points) >= 0 else "") + mean_and_sd(points),
            "Seeds": len(points),
        }
        for question, (first, second) in questions.items()
        if (points := margins(runs, first, second))
    }
    return pd.DataFrame.from_dict(rows, orient="index")


def plot_gains(runs: pd.DataFrame, title: str) -> Figure:
    """Each method's gain over source only: a dot for each task and seed, and a bar at the mean."""
    wide = runs.pivot_table("accuracy", index=["seed", "task"], columns="method")
    against = "source-only" if "source-only" in wide else None
    methods = [method for method in methods_in(runs) if method != against]
    figure, axis = plt.subplots(figsize=(7.5, 1.2 + 0.4 * len(methods)), layout="constrained")
    for row, method in enumerate(methods):
        gains = (wide[method] - (wide[against] if against else 0)).dropna()
        axis.barh(row, gains.mean(), height=0.6, color=COLOURS[method], alpha=0.35)
        axis.plot(gains, [row] * len(gains), ".", color=COLOURS[method])
    axis.set_yticks(range(len(methods)), [METHODS[method] for method in methods])
    axis.axvline(0, color="0.3", linewidth=0.8)
    axis.invert_yaxis()
    label = "Gain over source only (points)" if against else "Target accuracy (%)"
    axis.set(title=title, xlabel=f"{label}: each run, and the mean")
    return figure


def departures(
    recorded: Mapping[str, object], paper: Mapping[str, object], seeds: Sequence[float]
) -> list[str]:
    """How a recorded study differs from the paper's protocol, in words."""
    if not seeds:
        return []
    found = [
        f"{name.replace('_', ' ')} {recorded[name]} (paper: {value or 'as published'})"
        for name, value in paper.items()
        if recorded[name] != value
    ]
    if len(seeds) < PAPER_SEEDS:
        found.append(f"{len(seeds)} of {PAPER_SEEDS} seeds")
    return found


def deviations(name: str, ours: Sequence[float]) -> list[str]:
    """How a recorded, fine-tuned study differs from the paper's protocol."""
    settings = results.recorded_settings(name)
    paper = {"steps": 0, "pretrained": True, "crop": 224, "settings": {}, "precision": "32-true"}
    found = departures(settings | settings.get("machine", {}), paper, ours)
    return [*found, "a 512-unit bottleneck, as in the code of JUMBOT and m-POT"] if ours else []
