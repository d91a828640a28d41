"""The digits chapter: Tables 1a and 6."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from diffot_lightning.replication import results
from diffot_lightning.replication.claims import BaseClaim, Claim, mean_and_sd, per_seed
from diffot_lightning.replication.datasets.digits import FILES, digit_files, download_digits
from diffot_lightning.replication.parameters import by_profile, chosen, data_folder, one_of
from diffot_lightning.replication.protocols.digits import (
    CURVE_IMAGES,
    NETWORKS,
    STAND_IN,
    Schedule,
    splits_of,
    train,
)
from diffot_lightning.replication.protocols.machine import Machine
from diffot_lightning.replication.protocols.recipes import METHODS, PAPER_SEEDS
from diffot_lightning.replication.reports.deep import COLOURS, departures, methods_in

TASKS = {"svhn-mnist": "SVHN→MNIST", "usps-mnist": "USPS→MNIST", "mnist-usps": "MNIST→USPS"}
#: Smaller experiments that only the cpu profile offers. Neither counts in the scorecard.
RECROPPED, TINY = "recropped-mnist", "usps-mnist-tiny"
TITLES = TASKS | {RECROPPED: "Recropped SVHN (stand-in)→MNIST", TINY: "USPS→MNIST at 8×8 pixels"}
DIGIT_METHODS = [method for method in METHODS if method != "one-stage-control"]

#: Table 1a: the mean and standard deviation on each task, in the order of ``TASKS``.
TABLE_1A = {
    "DANN": [(95.80, 0.29), (94.71, 0.12), (91.63, 0.53)],
    "ALDA": [(98.81, 0.08), (98.29, 0.07), (95.29, 0.16)],
    "ETD": [(97.9, 0.4), (96.3, 0.1), (96.4, 0.3)],
    "RWOT": [(98.8, 0.1), (97.5, 0.2), (98.5, 0.2)],
    "DeepJDOT": [(96.04, 0.66), (97.22, 0.23), (86.12, 0.60)],
    "JUMBOT": [(98.99, 0.06), (98.68, 0.08), (96.93, 0.42)],
    "m-POT": [(98.98, 0.08), (98.63, 0.13), (96.04, 0.02)],
    "Diffusion": [(99.19, 0.04), (98.87, 0.03), (97.81, 0.30)],
}
#: Table 6: the three runs on each task. Our copy garbles DeepJDOT's first run, so it is left out.
TABLE_6: dict[str, list[tuple[float, ...]]] = {
    "DeepJDOT": [(95.53, 96.78), (97.34, 97.36), (86.75, 85.55)],
    "JUMBOT": [(99.05, 98.99, 98.93), (98.64, 98.62, 98.77), (96.66, 97.41, 96.71)],
    "Diffusion": [(99.15, 99.23, 99.19), (98.90, 98.87, 98.84), (97.81, 98.11, 97.51)],
}

_QUICK = ["source-only", "jumbot", "diffusion", "euclidean-control"]
_PAPER = ("large", 10, 100)
# MNIST and SVHN have 8 and 10 times as many source images as USPS, and so as many more steps.
_LAPTOP = {
    "svhn-mnist": ("large-batch-norm", 2, 5),
    "usps-mnist": ("small", 10, 100),
    "mnist-usps": ("small", 1, 4),
    RECROPPED: ("half", 8, 8),
    TINY: ("tiny", 10, 20),
}
# On so few images, the published batch of 500 would leave too few steps to learn in.
_BATCH_SIZES = {STAND_IN: 50, RECROPPED: 100}


def run(
    profile: str = "quick",
    *,
    data: str | Path = "",
    download: bool = False,
    tasks: str | Sequence[str] = "",
    methods: str | Sequence[str] = "",
    seed: int = 0,
    seeds: int = 0,
    network: str = "",
    epochs: int = 0,
    settings: Mapping[str, Any] | None = None,
    devices: int = 1,
    precision: str = "",
    record: bool = False,
) -> pd.DataFrame:
    """Run the chapter. The parameters are the notebook's; empty ones take the profile's value."""
    offered = by_profile(profile, quick=[STAND_IN], cpu=list(TITLES), paper=list(TASKS))
    usual = ["usps-mnist", "mnist-usps"] if profile == "cpu" else None
    folder = data_folder(data)
    # Look for every file first, so that a missing one does not surface hours into the runs.
    files = {task: _files(folder, task, download) for task in chosen("task", tasks, offered, usual)}
    tables = []
    for task, paths in files.items():
        usual_network, source_epochs, usual_epochs = by_profile(
            profile, quick=("tiny", 6, 6), cpu=_LAPTOP.get(task, _PAPER), paper=_PAPER
        )
        batch = {"batch_size": _BATCH_SIZES[task]} if task in _BATCH_SIZES else {}
        schedule = Schedule(
            one_of("network", network or usual_network, NETWORKS),
            min(source_epochs, epochs or source_epochs),
            epochs or usual_epochs,
            Machine.of(profile, devices, precision),
            batch | dict(settings or {}),
        )
        jobs = results.grid(
            task=[task],
            seed=range(seed, seed + (seeds or (PAPER_SEEDS if profile == "paper" else 1))),
            method=chosen("method", methods, DIGIT_METHODS, _QUICK if profile == "quick" else None),
        )
        tables.append(
            results.run_study(
                f"digits/{profile}/{task}",
                partial(_measure, folder, schedule),
                jobs,
                settings=asdict(schedule),
                data=paths,
                record=record,
            )
        )
    return pd.concat(tables, ignore_index=True)


def study(task: str) -> str:
    """The recorded study that the book shows: the paper's protocol, once it has all its seeds."""
    paper = f"digits/paper/{task}"
    seeds = per_seed(results.recorded(paper), method="diffusion")
    return paper if len(seeds) >= PAPER_SEEDS else f"digits/cpu/{task}"


def comparison() -> pd.DataFrame:
    """Table 1a: the recorded accuracies beside the paper's."""
    columns = {}
    for index, (task, title) in enumerate(TASKS.items()):
        runs = results.recorded(study(task))
        columns[title, "paper"] = {
            name: "{:.2f} ± {:.2f}".format(*row[index]) for name, row in TABLE_1A.items()
        }
        columns[title, "ours"] = {
            METHODS[method]: mean_and_sd(per_seed(runs, method=method))
            for method in methods_in(runs)
        }
    order = [METHODS[method] for method in DIGIT_METHODS] + ["DANN", "ALDA", "ETD", "RWOT"]
    return pd.DataFrame(columns).reindex(order).dropna(how="all")


def each_run() -> pd.DataFrame:
    """Table 6: every recorded run, seed by seed, beside the paper's."""
    rows = {}
    for index, (task, title) in enumerate(TASKS.items()):
        runs = results.recorded(study(task))
        for method, name in METHODS.items():
            if name in TABLE_6 or len(per_seed(runs, method=method)) > 1:
                paper = TABLE_6[name][index] if name in TABLE_6 else ()
                rows[title, name] = {
                    side: ", ".join(f"{value:.2f}" for value in values) or np.nan
                    for side, values in (("Paper", paper), ("Ours", per_seed(runs, method=method)))
                }
    return pd.DataFrame.from_dict(rows, orient="index")


def plot_curves(runs: pd.DataFrame) -> Figure:
    """Target error during adaptation, averaged over the seeds, with a panel for each task."""
    tasks = runs["task"].unique()
    figure, axes = plt.subplots(
        ncols=len(tasks), figsize=(8.5, 4.2), layout="constrained", sharey=True, squeeze=False
    )
    lines = {}
    for axis, task in zip(axes[0], tasks, strict=True):
        own = runs[runs["task"] == task]
        for method in methods_in(own):
            errors = 100 - np.mean(own[own["method"] == method]["curve"].tolist(), axis=0)
            progress = np.linspace(0, 100, len(errors))
            [lines[METHODS[method]]] = axis.plot(progress, errors, ".-", color=COLOURS[method])
        axis.set(title=TITLES.get(task, "Stand-in data"), xlabel="Adaptation (% of its steps)")
        axis.set_yscale("log")
        axis.set_yticks([1, 2, 5, 10, 20, 50], ["1", "2", "5", "10", "20", "50"])
        axis.minorticks_off()
        axis.grid(alpha=0.3)
    axes[0, 0].set_ylabel(f"Error on up to {CURVE_IMAGES:,} test images (%)")
    figure.legend(lines.values(), lines, loc="outside lower center", ncols=4, frameon=False)
    return figure


def claims() -> list[BaseClaim]:
    """Diffusion-UOT against JUMBOT on each task, and against JUMBOT given the same settings."""
    rows: list[BaseClaim] = []
    paper = dict(zip(("network", "source_epochs", "epochs"), _PAPER, strict=True))
    for index, (task, title) in enumerate(TASKS.items()):
        runs, settings = results.recorded(study(task)), results.recorded_settings(study(task))
        ours = per_seed(runs, method="diffusion")
        flat = settings | settings.get("machine", {})
        deviations = departures(flat, paper | {"settings": {}, "precision": "32-true"}, ours)
        on_gpu = task == "svhn-mnist" or "paper" in study(task)
        precision = f"-p precision {flat['precision']} " if settings else ""
        command = (
            f"papermill notebooks/digits.ipynb out.ipynb -p profile {'paper' if on_gpu else 'cpu'} "
            f"-p tasks {task} -p methods source-only,jumbot,diffusion,euclidean-control "
            f"{precision}-p download True -p record True"
        )
        source_file = FILES[task.split("-")[0]]["train"][0]
        needs = f"`{source_file}`, which the command downloads" + ", and a GPU" * on_gpu
        for method, name in (("jumbot", "JUMBOT"), ("euclidean-control", "the Euclidean control")):
            baseline = per_seed(runs, method=method)
            if method == "jumbot" or baseline:
                rows.append(
                    Claim(
                        source="Tables 1a, 6",
                        statement=f"{title}: Diffusion-UOT beats {name}",
                        published=TABLE_1A["Diffusion"][index][0],
                        ours=ours,
                        baseline=name,
                        published_baseline=TABLE_1A["JUMBOT"][index][0],
                        ours_baseline=baseline,
                        deviations=deviations,
                        needs=needs,
                        command=command,
                    )
                )
    return rows


def _measure(folder: Path, schedule: Schedule, task: str, method: str, seed: int) -> Any:
    return schedule.machine.launch(train, folder, task, schedule, method, seed)


def _files(folder: Path, task: str, download: bool) -> list[Path]:
    if task == STAND_IN:
        return []
    if download:
        for domain in dict(splits_of(task)):
            download_digits(folder, domain)
    return [path for split in splits_of(task) for path in digit_files(folder, *split)]
