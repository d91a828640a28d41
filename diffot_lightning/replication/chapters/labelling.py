"""What knowing a little of the target buys: a few labels, its shares, and an honest comparison."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from matplotlib import pyplot as plt
from matplotlib.figure import Figure

from diffot_lightning.replication.parameters import by_profile, chosen, data_folder
from diffot_lightning.replication.protocols.benchmark import choosing, few_labels, study
from diffot_lightning.replication.protocols.benchmark.few_labels import (
    ADDED,
    ADDED_AND_ADAPTED,
    METHODS,
    OURS,
    ROUGH_SHARES,
    TRUE_SHARES,
)
from diffot_lightning.replication.protocols.benchmark.ours import DEFAULT
from diffot_lightning.replication.protocols.benchmark.peers import SOURCE_ONLY
from diffot_lightning.replication.protocols.benchmark.tasks import (
    HALVES,
    SET_ASIDE,
    STAND_IN,
    TASKS,
    Task,
)

PARTS = ("labels", "shares", "choosing")
#: The first task of each data set that was set aside.
FIRSTS = list({task.family: task for task in HALVES[SET_ASIDE][::-1]}.values())
#: Labels a class: the usual number, and the others on the curve.
USUAL, CURVE = 3, (1, 10)
_UNEVEN = [task for task in TASKS.values() if task.has_classes and task.shares != "as found"]


def run(
    profile: str,
    data: str | Path = "",
    parts: str | Sequence[str] = "",
    seed: int = 0,
    seeds: int = 0,
    record: bool = False,
) -> dict[str, pd.DataFrame]:
    """Run ``seeds`` seeds from ``seed`` on; 0 means one, or three under the ``paper`` profile."""
    quick = by_profile(profile, quick=True, cpu=False, paper=False)
    if record and quick:
        raise ValueError("The quick profile uses stand-in data, which is never recorded.")
    numbers = range(seed, seed + (seeds or by_profile(profile, quick=1, cpu=1, paper=3)))
    with_classes = [task for task in TASKS.values() if task.has_classes]
    plans: dict[str, list[tuple[study.Train, list[Task], Sequence[str], dict[str, Any]]]] = {
        "labels": [
            (few_labels.train, HALVES[SET_ASIDE], METHODS, {"labels": [USUAL]}),
            (few_labels.train, FIRSTS, METHODS, {"labels": CURVE}),
        ],
        "shares": [
            (few_labels.train_with_shares, with_classes, [TRUE_SHARES], {}),
            (few_labels.train_with_shares, _UNEVEN, [ROUGH_SHARES], {}),
        ],
        "choosing": [(choosing.measure, FIRSTS, [DEFAULT], {})],
    }
    tables = {}
    for part in chosen("part", parts, PARTS):
        name, folder, found = f"labelling/{'stand-in-' * quick}{part}", data_folder(data), []
        for train, tasks, methods, axes in plans[part][: 1 if quick else None]:
            jobs = [STAND_IN] if quick else tasks, methods, numbers
            found.append(study.run(name, train, folder, *jobs, record, **axes))
        tables[part] = pd.concat(found, ignore_index=True)
    return tables


def _without_labels() -> pd.DataFrame:
    runs = study.recorded()
    return runs[runs.method.isin([SOURCE_ONLY, DEFAULT])]


def label_table(runs: pd.DataFrame) -> pd.DataFrame:
    """Each way to use the usual number of labels, paired with ours by task and seed."""
    scores = runs[runs.labels == USUAL].pivot_table("score", ["task", "seed"], "method").dropna()
    leads = scores.rsub(scores[OURS], axis=0).groupby("task")
    columns = {
        "Mean score": scores.groupby("task").mean().mean(),
        "Behind ours": leads.mean().mean(),
        "Standard error": leads.mean().sem(),
        "Tasks where it leads beyond noise": (leads.mean() < -2 * leads.sem().clip(lower=1)).sum(),
        "Its largest lead": 0 - leads.mean().min(),
    }
    return pd.DataFrame(columns).reindex(METHODS).assign(Seeds=int(leads.size().min()))


def curve_table(runs: pd.DataFrame) -> pd.DataFrame:
    """The mean score by the number of labels a class, on the tasks that have the whole curve."""
    same = {ADDED: SOURCE_ONLY, ADDED_AND_ADAPTED: DEFAULT, OURS: DEFAULT}
    none = _without_labels().assign(labels=0)
    starts = [none[none.method == known].assign(method=name) for name, known in same.items()]
    every = pd.concat([*starts, runs]).merge(
        runs[runs.labels == CURVE[-1]][["task", "seed"]].drop_duplicates()
    )
    return every.pivot_table("score", "method", "labels").reindex(METHODS)


def curve_figure(runs: pd.DataFrame) -> Figure:
    """:func:`curve_table`, drawn."""
    figure, ax = plt.subplots(figsize=(6.5, 3.8), layout="constrained")
    table = curve_table(runs)
    table.rename(columns=str).T.plot(ax=ax, marker="o", xticks=range(table.shape[1]))
    ax.set(xlabel="Labels a class", ylabel="Mean target score")
    ax.legend(frameon=False)
    return figure


def share_table(runs: pd.DataFrame) -> pd.DataFrame:
    """Gains over source only, with and without shares, over the seeds that have true shares."""
    scores = pd.concat([_without_labels(), runs]).pivot_table("score", ["task", "seed"], "method")
    scores = scores.dropna(subset=[SOURCE_ONLY, DEFAULT, TRUE_SHARES]).groupby("task").mean()
    gains = scores.sub(scores[SOURCE_ONLY], axis=0)[[DEFAULT, ROUGH_SHARES, TRUE_SHARES]]
    uneven = gains.index.isin([task.name for task in _UNEVEN])
    rows = {
        f"Gain on the {uneven.sum()} tasks with skewed or missing classes": gains[uneven].mean(),
        f"Gain on the other {(~uneven).sum()}": gains[~uneven].mean(),
        "Tasks harmed by over 2 points": (gains < -2).sum(),
        "Worst task": gains.min(),
    }
    return pd.DataFrame(rows).T.rename(columns={DEFAULT: "no shares"})


def choice_table(runs: pd.DataFrame) -> pd.DataFrame:
    """Each task's mean score with no labels, with random rows and with chosen ones."""
    if runs.empty:
        return runs
    runs = runs.dropna(subset="chosen").assign(lead=lambda run: run.chosen - run.random)
    names = {"unlabelled": "No labels", "random": "Random rows", "chosen": "Chosen rows"}
    names |= {"lead": "Chosen less random"}
    groups = runs.groupby("task", sort=False)
    table = groups[list(names)].mean().rename(columns=names)
    table["Standard error"] = groups.lead.sem()
    table.loc["Mean"] = [*table.iloc[:, :-1].mean(), groups.lead.mean().sem()]
    return table


def interval_table(runs: pd.DataFrame) -> pd.DataFrame:
    """Coverage and width, for the pairs of models of each kind."""
    if runs.empty:
        return runs
    pairs = runs.dropna(subset="pair").assign(ratio=lambda run: run.ours_width / run.random_width)
    kinds = np.where(pairs.disagreement < 0.2, "Disagree on under a fifth", "Disagree on more")
    groups = pairs.groupby(np.where(pairs.task.str.startswith("bikes"), "Regression", kinds))
    return pd.DataFrame(
        {
            "Pairs": groups.size(),
            "Coverage, %": 100 * groups.ours_coverage.mean(),
            "Lowest": 100 * groups.ours_coverage.min(),
            "Random rows' coverage, %": 100 * groups.random_coverage.mean(),
            "Width over random rows'": groups.ratio.mean(),
            "Highest": groups.ratio.max(),
        }
    )
