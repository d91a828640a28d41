"""The chapter on the default loss: its runs on the benchmark, and their tables."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from matplotlib import pyplot as plt
from matplotlib.figure import Figure

from diffot_lightning.replication import results
from diffot_lightning.replication.datasets.digits import digit_files
from diffot_lightning.replication.parameters import by_profile, chosen, data_folder
from diffot_lightning.replication.protocols import digits
from diffot_lightning.replication.protocols.benchmark import ours, study
from diffot_lightning.replication.protocols.benchmark.ours import (
    ABLATIONS,
    CONSTANTS,
    DEFAULT,
    IN_THE_LOOP,
)
from diffot_lightning.replication.protocols.benchmark.peers import PEERS, SOURCE_ONLY
from diffot_lightning.replication.protocols.benchmark.tasks import (
    DESIGN,
    HALVES,
    STAND_IN,
    TASKS,
    Task,
)

PARTS = ("default", "peers", "ablations", "constants")
#: A task counts as harmed if its score is this many points below source only.
HARM = 3
_DRAWS = 5  # of the constants, for each task
_DIGITS = "usps-mnist"


def _through_the_callback(folder: Path, task: Task, method: str, seed: int) -> dict[str, Any]:
    """The design half's first seed also notes the label-free scores, for their own chapter."""
    curve = seed == 0 and task in HALVES[DESIGN] and task.has_classes
    return ours.train(folder, task, seed, curve)


def run(
    profile: str,
    data: str | Path = "",
    parts: str | Sequence[str] = "",
    tasks: str | Sequence[str] = "",
    methods: str | Sequence[str] = "",
    seed: int = 0,
    seeds: int = 0,
    record: bool = False,
) -> pd.DataFrame:
    """Run ``seeds`` seeds from ``seed`` on; 0 means one, or three under the ``paper`` profile.

    ``tasks`` are separated by semicolons, and may name a half. Ablations and constants run on the
    tasks that have classes, and by default only on the design half's.
    """
    quick = by_profile(profile, quick=True, cpu=False, paper=False)
    if record and quick:
        raise ValueError("The quick profile uses stand-in data, which is never recorded.")
    known = {STAND_IN.name: [STAND_IN]} if quick else HALVES | {n: [t] for n, t in TASKS.items()}
    numbers = range(seed, seed + (seeds or by_profile(profile, quick=1, cpu=1, paper=3)))
    plans: dict[str, tuple[study.Train, Sequence[str], Sequence[str]]] = {
        "default": (_through_the_callback, [DEFAULT], list(HALVES)),
        "peers": (study.train_peer, [SOURCE_ONLY] if quick else list(PEERS), list(HALVES)),
        "ablations": (ours.train_ablated, list(ABLATIONS), [DESIGN]),
        "constants": (ours.train_varied, [f"draw {k}" for k in range(_DRAWS)], [DESIGN]),
    }
    every = [name for _, offered, _ in plans.values() for name in offered]
    wanted, tables = chosen("method", _split(methods), every), []
    for part in chosen("part", parts, PARTS, PARTS[:2] if quick else None):
        train, offered, usual = plans[part]
        names = chosen("task", _split(tasks), known, None if quick else usual)
        picked = [task for name in names for task in known[name]]
        picked = [task for task in picked if part in PARTS[:2] or task.has_classes]
        name, folder = f"defaults/{'stand-in' if quick else part}", data_folder(data)
        for method in (method for method in offered if method in wanted):
            reached = [task for task in picked if _reaches(method, task)]
            tables.append(study.run(name, train, folder, reached, [method], numbers, record))
    return pd.concat(tables, ignore_index=True)


def _reaches(method: str, task: Task) -> bool:
    return "batch norm" in task.network or not method.startswith("batch norm")


def run_digits(data: str | Path = "", seeds: int = 1, record: bool = False) -> pd.DataFrame:
    """The paper's USPS→MNIST recipe with the default loss, on the small network, half as long."""
    folder, schedule = data_folder(data), digits.Schedule("small", source_epochs=10, epochs=50)
    files = [path for split in digits.splits_of(_DIGITS) for path in digit_files(folder, *split)]
    return results.run_study(
        "defaults/digits",
        lambda seed: digits.train(folder, _DIGITS, schedule, DEFAULT, seed),
        results.grid(seed=range(seeds)),
        settings=asdict(schedule),
        data=files,
        record=record,
    )


def _split(names: str | Sequence[str]) -> Sequence[str]:
    """The names hold commas, so a list of them is written with semicolons."""
    if not isinstance(names, str):
        return names
    return [name.strip() for name in names.split(";") if name.strip()]


recorded = study.recorded


def _means(runs: pd.DataFrame, names: Sequence[str], values: str = "score") -> pd.DataFrame:
    """Each task's mean for each method, over the seeds on which every method has run it."""
    table = runs[runs.task.isin(names)].pivot_table(values, ["task", "seed"], "method").dropna()
    methods = [name for name in (*PEERS, DEFAULT) if name in table]
    means = table.groupby("task").mean().reindex(index=names, columns=methods)
    return means.assign(Seeds=table.groupby("task").size())


def task_table(runs: pd.DataFrame, half: str) -> pd.DataFrame:
    """Source only's score on each task of a half, and each other method's gain over it."""
    table = _means(runs, [task.name for task in HALVES[half]]).drop(columns="Seeds")
    gains = table.sub(table[SOURCE_ONLY], axis=0).assign(**{SOURCE_ONLY: table[SOURCE_ONLY]})
    gains.insert(1, DEFAULT, gains.pop(DEFAULT))  # where a narrow page still shows it
    return gains


def summary(runs: pd.DataFrame, half: str) -> pd.DataFrame:
    """Each method over a half. The standard error is that of its gap from ours, over tasks."""
    names = [task.name for task in HALVES[half]]
    scores, source = _means(runs, names), _means(runs, names, "source").drop(columns="Seeds")
    seeds = scores.pop("Seeds").min()
    gains, gaps = (scores.sub(scores[method], axis=0) for method in (SOURCE_ONLY, DEFAULT))
    columns = {
        "Mean score": scores.mean(skipna=False),
        "Behind ours": 0 - gaps.mean(),
        "Standard error": gaps.sem(),
        "Tasks harmed": (gains < -HARM).sum(),
        "Worst task": gains.min(),
        "Change on the source": source.sub(source[SOURCE_ONLY], axis=0).mean(),
    }
    return pd.DataFrame(columns).assign(Seeds=int(seeds))


def _kind(task: Task) -> str:
    if not task.has_classes:
        return "Tags" if task.tags else "Regression"
    if task.shares != "as found":
        return "Classes missing" if "classes" in task.shares else "Shares skewed"
    if task.family in ("gas", "heart", "adult"):
        return "Shares differ as found"
    two = len(task.classes) == 2 or task.family in ("words", "sentences", "speech")
    return "Two classes, like shares" if two else "More classes, like shares"


def kind_table(runs: pd.DataFrame) -> pd.DataFrame:
    """The mean gain over source only by the kind of task, in both halves."""
    gains = pd.concat([task_table(runs, half) for half in HALVES]).drop(columns=SOURCE_ONLY)
    groups = gains.groupby(lambda name: _kind(TASKS[name]))
    return groups.mean().assign(Tasks=groups.size())


def ablation_table(runs: pd.DataFrame) -> pd.DataFrame:
    """What each ablation changes, paired with the default by task and seed."""
    scores, source = (runs.pivot_table(v, ["task", "seed"], "method") for v in ("score", "source"))
    rows = {}
    for method in (name for name in ABLATIONS if name in scores and name != IN_THE_LOOP):
        changes = (scores[method] - scores[IN_THE_LOOP]).dropna().groupby("task").mean()
        rows[method] = {
            "Tasks": len(changes),
            "Mean change": changes.mean(),
            "Standard error": changes.sem(),
            "Largest fall": changes.min(),
            "Largest rise": changes.max(),
            "On the source": (source[method] - source[IN_THE_LOOP]).mean(),
        }
    return pd.DataFrame.from_dict(rows, orient="index")


def constant_table(runs: pd.DataFrame) -> pd.DataFrame:
    """The effect of halving and of doubling each constant, by least squares within tasks."""
    if runs.empty:
        return runs
    changes, names = {"Halved": 0.5, "Doubled": 2}, list(CONSTANTS)
    effects = [runs[name] == factor for name in names for factor in changes.values()]
    design = np.column_stack([*effects, pd.get_dummies(runs.task)]).astype(float)
    fitted = np.linalg.lstsq(design, runs.score)[0]
    noise = np.square(runs.score - design @ fitted).sum() / (len(runs) - design.shape[1])
    errors = np.sqrt(noise * np.linalg.pinv(design.T @ design).diagonal()[: len(effects)])
    table = pd.DataFrame(fitted[: len(effects)].reshape(-1, 2), names, list(changes))
    table.loc["firmness", "Doubled"] = np.nan  # it never is
    return table.assign(**{"Standard error": errors.reshape(-1, 2).max(1)})


def gain_figure(runs: pd.DataFrame, half: str, others: Sequence[str]) -> Figure:
    """The default's gain over source only on each task of a half, beside some peers'."""
    gains = task_table(runs, half)
    places = np.arange(len(gains))
    figure, ax = plt.subplots(figsize=(8.5, 8.5), layout="constrained")
    ax.barh(places, gains[DEFAULT], 0.7, color="#9ecae1", label=DEFAULT)
    for method, marker, colour in zip(others, "sDo", ("C1", "C2", "0.3"), strict=False):
        ax.plot(gains[method], places, marker, color=colour, markersize=4.5, label=method)
    ax.axvline(0, color="black", linewidth=0.8)
    ax.set_yticks(places, gains.index, size=8)
    ax.set(xlabel="Points above source only", ylim=(len(gains), -1))
    figure.legend(loc="outside upper center", ncols=4, frameon=False)
    return figure
