"""The Office-Home chapter: Tables 2 and 7."""

from functools import partial

import pandas as pd

from diffot_lightning.replication import results
from diffot_lightning.replication.claims import BaseClaim, Check, Claim, mean_and_sd, per_seed
from diffot_lightning.replication.protocols import image_study
from diffot_lightning.replication.protocols.recipes import METHODS
from diffot_lightning.replication.reports import deep as deep_report
from diffot_lightning.replication.reports.deep import complete, methods_in

#: Run the chapter; see :func:`image_study.run`.
run = partial(image_study.run, "office-home")

OFFICIAL = image_study.study("office-home", "office-home", "fine-tuned")
STAND_IN = image_study.study("office-home", "office31", "frozen")
TASKS = list(image_study.task_names(["art", "clipart", "product", "real_world"]))

#: Table 2: the accuracy on each of ``TASKS``, then the average. m-POT is the paper's TS-POT.
TABLE_2 = {
    "ResNet-50": [34.9, 50.0, 58.0, 37.4, 41.9, 46.2, 38.5, 31.2, 60.4, 53.9, 41.2, 59.9, 46.13],
    "DANN": [47.9, 67.1, 74.9, 53.8, 63.5, 66.4, 53.0, 44.4, 74.4, 65.5, 53.0, 79.4, 61.93],
    "ALDA": [54.0, 74.9, 77.1, 61.4, 70.6, 72.8, 60.3, 51.0, 76.7, 67.9, 55.9, 81.9, 67.04],
    "ETD": [51.3, 71.9, 85.7, 57.6, 69.2, 73.7, 57.8, 51.2, 79.3, 70.2, 57.5, 82.1, 67.29],
    "RWOT": [55.2, 72.5, 78.0, 63.5, 72.5, 75.1, 60.2, 48.5, 78.9, 69.8, 54.8, 82.5, 67.63],
    "DeepJDOT": [52.0, 70.9, 76.1, 60.5, 66.6, 69.2, 58.4, 48.7, 75.3, 68.9, 54.9, 79.9, 65.12],
    "JUMBOT": [55.7, 75.0, 80.7, 65.1, 74.5, 75.1, 65.3, 53.3, 79.6, 74.5, 59.3, 83.9, 70.17],
    "m-POT": [57.4, 77.1, 81.6, 68.3, 72.8, 76.5, 67.4, 55.1, 80.6, 75.4, 59.9, 84.0, 71.36],
    "Diffusion": [57.2, 78.0, 82.1, 70.2, 74.9, 78.8, 68.1, 56.5, 82.0, 75.6, 60.9, 84.8, 72.43],
}
#: Table 7: the average of each of the three runs.
TABLE_7 = {
    "DeepJDOT": [65.07, 65.22, 65.06],
    "JUMBOT": [70.16, 70.11, 70.23],
    "m-POT": [71.43, 71.29, 71.36],
    "Diffusion": [72.33, 72.40, 72.55],
}


def comparison() -> pd.DataFrame:
    """Table 2 as published, then any runs recorded on Office-Home itself."""
    rows = {
        ("Paper", name): dict(zip([*TASKS, "Mean"], values, strict=True))
        for name, values in TABLE_2.items()
    }
    runs = results.recorded(OFFICIAL)
    for method in methods_in(runs):
        tasks = runs[runs["method"] == method].groupby("task")["accuracy"].mean()
        rows["Ours", METHODS[method]] = tasks.to_dict() | {
            "Mean": tasks.reindex(TASKS).mean(skipna=False)
        }
    return pd.DataFrame.from_dict(rows, orient="index")


def each_run() -> pd.DataFrame:
    """Table 7: the average over the tasks for each seed, in the paper and here."""
    runs = complete(results.recorded(OFFICIAL), len(TASKS))
    rows = {
        name: {
            "Paper's runs": ", ".join(f"{value:.2f}" for value in TABLE_7[name]),
            "Paper": mean_and_sd(TABLE_7[name]),
            "Ours": mean_and_sd(per_seed(runs, method=method)) or "not run",
        }
        for method, name in METHODS.items()
        if name in TABLE_7
    }
    return pd.DataFrame.from_dict(rows, orient="index")


def claims() -> list[BaseClaim]:
    """Diffusion-UOT against JUMBOT on average, and against both baselines task by task."""
    runs = complete(results.recorded(OFFICIAL), len(TASKS))
    ours = per_seed(runs, method="diffusion")
    deviations = deep_report.deviations(OFFICIAL, ours)
    needs = f"the images in `{image_study.FOLDERS['office-home']}/`, and a GPU"
    command = "papermill notebooks/office_home.ipynb out.ipynb -p profile paper -p record True"
    wins = None
    if {"diffusion", "jumbot", "m-pot"} <= set(methods_in(runs)):
        means = runs.pivot_table("accuracy", index="task", columns="method")
        wins = int((means["diffusion"] > means[["jumbot", "m-pot"]].max(axis=1)).sum())
    return [
        Claim(
            source="Tables 2, 7",
            statement="Office-Home: Diffusion-UOT beats JUMBOT",
            published=TABLE_2["Diffusion"][-1],
            ours=ours,
            baseline="JUMBOT",
            published_baseline=TABLE_2["JUMBOT"][-1],
            ours_baseline=per_seed(runs, method="jumbot"),
            deviations=deviations,
            needs=needs,
            command=command,
        ),
        Check(
            source="Table 2",
            statement="Office-Home: Diffusion-UOT leads on most tasks",
            published="best on 10 of 12",
            test="ahead of JUMBOT and TS-POT on at least 10 tasks",
            ours="" if wins is None else f"ahead on {wins} of 12",
            holds=None if wins is None else wins >= 10,
            deviations=deviations,
            needs=needs,
            command=command,
        ),
    ]
