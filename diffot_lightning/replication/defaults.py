"""The defaults chapter: the default loss against the presets, on tasks that none was tuned for."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from matplotlib import pyplot as plt
from matplotlib.figure import Figure

from diffot_lightning.replication import results
from diffot_lightning.replication.defaults_protocol import (
    ABLATIONS,
    BASELINES,
    DEFAULT,
    SOURCE_ONLY,
    train,
)
from diffot_lightning.replication.defaults_tasks import ROLES, STAND_INS, TASKS
from diffot_lightning.replication.parameters import by_profile, chosen, data_folder

#: Three result files, so that a change to the default leaves the baselines' runs standing.
STUDIES = {
    "defaults/baselines": (SOURCE_ONLY, *BASELINES),
    "defaults/default": (DEFAULT,),
    "defaults/ablations": tuple(ABLATIONS),
}
#: The methods whose runs also note the label-free scores, for the chapter on choosing a checkpoint.
WITH_CURVES = (DEFAULT, "diffusion-uot/office-home")


def run(
    profile: str,
    data: str | Path = "",
    tasks: str | Sequence[str] = "",
    methods: str | Sequence[str] = "",
    seed: int = 0,
    seeds: int = 0,
    record: bool = False,
) -> pd.DataFrame:
    """Run ``seeds`` seeds from ``seed`` on; 0 means one, or five under the ``paper`` profile."""
    known = by_profile(profile, quick=STAND_INS, cpu=TASKS, paper=TASKS)
    if record and known is STAND_INS:
        raise ValueError("The quick profile uses stand-in data, which is never recorded.")
    if isinstance(tasks, str):  # the names hold commas
        tasks = [name.strip() for name in tasks.split(";") if name.strip()]
    folder, names = data_folder(data), chosen("task", tasks, known)
    every = [method for group in STUDIES.values() for method in group]
    wanted = chosen(
        "method", methods, every, [SOURCE_ONLY, DEFAULT] if known is STAND_INS else None
    )
    numbers = range(seed, seed + (seeds or by_profile(profile, quick=1, cpu=1, paper=5)))

    def measure(seed: int, method: str, task: str) -> dict[str, Any]:
        return train(folder, known[task], method, seed, curve=method in WITH_CURVES)

    tables = []
    for study, group in STUDIES.items():
        jobs = results.grid(seed=numbers, method=[m for m in wanted if m in group], task=names)
        files = {path for name in names for path in known[name].files(folder)}
        name = "defaults/stand-in" if known is STAND_INS else study
        tables.append(results.run_study(name, measure, jobs, data=sorted(files), record=record))
    return pd.concat(tables, ignore_index=True)


def recorded() -> pd.DataFrame:
    """Every recorded run."""
    return pd.concat([results.recorded(study) for study in STUDIES], ignore_index=True)


def task_table() -> pd.DataFrame:
    """What each task varies."""
    rows = {
        name: {
            "Role": task.role,
            "Features": task.features,
            "Batch norm": "yes" if task.batch_norm else "no",
            "Optimiser": {"adam": "Adam", "sgd": "SGD"}[task.optimizer],
            "Batch": task.batch_size,
            "Steps": task.steps,
        }
        for name, task in TASKS.items()
    }
    return pd.DataFrame(rows).T


def classification(role: str) -> list[str]:
    """The tasks of one role that are scored by accuracy."""
    return [n for n, task in TASKS.items() if task.role == role and not task.regression]


def score_table(runs: pd.DataFrame) -> pd.DataFrame:
    """Each task's mean over seeds, then the mean accuracy of each set of tasks."""
    methods = [m for m in (SOURCE_ONLY, DEFAULT, *BASELINES) if m in set(runs.method)]
    table = runs.pivot_table("score", "task", "method").reindex(index=TASKS, columns=methods)
    for role in ROLES:
        table.loc[f"Mean accuracy, {role}"] = table.loc[classification(role)].mean(skipna=False)
    table.loc["Seeds"] = runs.groupby(["method", "task"]).size().groupby("method").min()
    return table


def harm_table(runs: pd.DataFrame) -> pd.DataFrame:
    """The default against source-only on each task, paired by seed, and whether it did harm."""
    rows = {}
    for name, task in TASKS.items():
        scores = runs[runs.task == name].pivot_table("score", "seed", "method")
        pairs = scores[[SOURCE_ONLY, DEFAULT]].dropna()
        gains = pairs[DEFAULT] - pairs[SOURCE_ONLY]
        if task.regression:  # the error's fall, in percent of it
            gains = -100 * gains / pairs[SOURCE_ONLY].mean()
        allowed = max(2 if task.regression else 1, 2 * gains.sem())
        rows[name] = {
            "Gain": gains.mean(),
            "Standard error": gains.sem(),
            "Allowed loss": allowed,
            "Verdict": "no harm" if gains.mean() >= -allowed else "harm",
        }
    return pd.DataFrame.from_dict(rows, orient="index")


def margin_table(runs: pd.DataFrame) -> pd.DataFrame:
    """The default's lead in mean accuracy over each baseline, on the seeds that both have."""
    scores = runs.pivot_table("score", ["task", "seed"], "method")
    sets = {role.capitalize(): classification(role) for role in ("working", "set aside")}
    ordinary = [n for names in sets.values() for n in names if "100" not in TASKS[n].features]
    sets["Both, but for the × 100 tasks"] = ordinary
    rows = {}
    for method in BASELINES:
        leads = (scores[DEFAULT] - scores[method]).groupby("task").mean()
        rows[method] = {title: leads[names].mean(skipna=False) for title, names in sets.items()}
    return pd.DataFrame.from_dict(rows, orient="index")


def ablation_table(runs: pd.DataFrame) -> pd.DataFrame:
    """What each ablation changes in accuracy, paired with the default by task and seed."""
    accuracies = runs[[not TASKS[task].regression for task in runs.task]]
    scores = accuracies.pivot_table("score", ["task", "seed"], "method")
    rows = {}
    for method in (name for name in ABLATIONS if name in scores):
        changes = (scores[method] - scores[DEFAULT]).dropna()
        by_task = changes.groupby("task").mean()
        rows[method] = {
            "Mean change": by_task.mean(),
            "Standard error": by_task.sem(),
            "Runs": len(changes),
            "Largest fall": f"{by_task.min():+.1f} on {by_task.idxmin()}",
            "Largest rise": f"{by_task.max():+.1f} on {by_task.idxmax()}",
        }
    return pd.DataFrame.from_dict(rows, orient="index")


def gain_figure(runs: pd.DataFrame) -> Figure:
    """Each method's gain in accuracy over source-only, task by task."""
    names = [name for role in ROLES for name in classification(role)]
    table = score_table(runs).loc[names]
    gains, places = table.sub(table.pop(SOURCE_ONLY), axis=0), np.arange(len(names))
    figure, ax = plt.subplots(figsize=(8.5, 7.2), layout="constrained")
    ax.barh(places, gains.pop(DEFAULT), 0.7, color="#9ecae1", label=DEFAULT)
    for method, marker, colour in zip(gains, "sDox", ("C1", "C2", "C3", "0.3"), strict=False):
        ax.plot(gains[method], places, marker, color=colour, markersize=4.5, label=method)
    ax.axvline(0, color="black", linewidth=0.8)
    ax.set_yticks(
        places, [f"{name} ({TASKS[name].role})".removesuffix(" (working)") for name in names]
    )
    ax.invert_yaxis()
    ax.set_xlabel("Target accuracy, in points above source-only")
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    return figure
