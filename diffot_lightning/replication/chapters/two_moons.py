"""Two moons under rotation (section 5.1 and D.1): Table 5, and the same after equal tuning."""

from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from diffot_lightning.replication import results
from diffot_lightning.replication.claims import BaseClaim, Claim, per_seed
from diffot_lightning.replication.datasets.moons import ANGLES
from diffot_lightning.replication.parameters import by_profile, chosen
from diffot_lightning.replication.protocols.moons import EPS, METHODS, REG, accuracies
from diffot_lightning.replication.reports.tuning import best_runs

COMMAND = "papermill notebooks/two_moons.ipynb out.ipynb -p profile cpu -p record True"
TABLE, TUNING = "two_moons/table5", "two_moons/tuning"
#: Table 5, quoted: the error at each angle.
PUBLISHED = {
    "ot": (0, 0, 0, 0.05, 0.15, 0.19, 0.26, 0.33, 0.38),
    "ot-reg": (0, 0, 0, 0.09, 0.14, 0.2, 0.27, 0.34, 0.38),
    "ot-laplace": (0, 0, 0.02, 0.14, 0.16, 0.21, 0.31, 0.36, 0.42),
    "diffusion-ot": (0, 0, 0, 0, 0, 0.08, 0.21, 0.3, 0.35),
}


def run(
    profile: str = "quick",
    *,
    seed: int = 0,
    methods: str = "",
    reg: float = REG,
    eps: Any = EPS,
    record: bool = False,
) -> pd.DataFrame:
    """Table 5 on two seeds or, beyond the quick profile, on ten."""
    seeds = range(seed, seed + by_profile(profile, quick=2, cpu=10, paper=10))
    jobs = results.grid(method=chosen("method", methods, METHODS), seed=seeds)
    settings = {"reg": reg, "eps": eps}
    measure = partial(accuracies, **settings)
    return results.run_study(TABLE, measure, jobs, settings=settings, record=record)


def run_tuning(*, seed: int = 0, methods: str = "", record: bool = False) -> pd.DataFrame:
    """Every method on one grid of twelve settings, for three seeds."""

    def measure(**job: Any) -> dict[str, float]:
        return {"accuracy": round(pd.DataFrame(accuracies(**job))["accuracy"].mean(), 2)}

    jobs = results.grid(
        method=chosen("method", methods, METHODS),
        reg=(0.03, 0.1, 0.3, 1.0),
        gamma=(0.5, 2.0, 8.0),
        seed=range(seed, seed + 3),
    )
    return results.run_study(TUNING, measure, jobs, record=record)


def errors(runs: pd.DataFrame) -> pd.DataFrame:
    """Table 5: the mean error at each angle, and beside it the paper's."""
    if runs.empty:
        return runs
    ours = 1 - runs.pivot_table("accuracy", "angle", "method") / 100
    columns = {}
    for method in filter(ours.__contains__, METHODS):
        columns[METHODS[method], "ours"] = ours[method]
        if method in PUBLISHED:
            columns[METHODS[method], "quoted"] = pd.Series(PUBLISHED[method], ANGLES)
    table = pd.DataFrame(columns).rename(index="{}°".format)
    table.loc["Mean"] = table.mean()
    return table


def features() -> pd.DataFrame:
    """Table 4: what each method offers, as the paper lists it."""
    rows = {
        "Uses the geometry within each domain": ("", "", "yes", "yes"),
        "Uses the source's labels": ("", "yes", "", "yes"),
        "Works off Euclidean space": ("yes", "yes", "", "yes"),
        "Fits any transport solver": ("yes", "", "", "yes"),
    }
    return pd.DataFrame(rows, index=list(METHODS.values())[1:]).T


def claims() -> list[BaseClaim]:
    """Table 5 against plain OT, at the shared setting and with both tuned."""
    studies = {"": results.recorded(TABLE), ", both tuned": best_runs(results.recorded(TUNING))}
    return [
        Claim(
            source="Table 5",
            statement=f"Two moons, mean over nine angles{suffix}",
            command=COMMAND,
            deviations=("The paper gives no settings; ours were picked by target accuracy.",),
            published=100 * (1 - float(np.mean(PUBLISHED["diffusion-ot"]))),
            ours=per_seed(runs, method="diffusion-ot"),
            baseline="tuned OT" if suffix else "OT",
            published_baseline=100 * (1 - float(np.mean(PUBLISHED["ot"]))),
            ours_baseline=per_seed(runs, method="ot"),
        )
        for suffix, runs in studies.items()
    ]
