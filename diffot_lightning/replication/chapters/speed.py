"""The speed chapter: Appendix C.2, and the step beside its peers."""

from collections.abc import Callable
from statistics import median
from typing import Any

import numpy as np
import pandas as pd
from matplotlib import pyplot as plt
from matplotlib.figure import Figure

from diffot_lightning import DiffusionCost, EuclideanCost
from diffot_lightning.replication import results
from diffot_lightning.replication.claims import BaseClaim, Check
from diffot_lightning.replication.parameters import by_profile, chosen
from diffot_lightning.replication.protocols.speed_default import time_default
from diffot_lightning.replication.protocols.speed_step import (
    CONTENDERS,
    DEFAULT,
    JUMBOT,
    OURS,
    SKADA,
    TEXTBOOK,
    clock,
    on_threads,
    peak_memory,
    simulated_batch,
    time_steps,
)
from diffot_lightning.replication.protocols.textbook import dense_diffusion
from diffot_lightning.training.loss.gather import MAX_PLAN_ROWS

PARTS = ("cost", "step", "memory", "training", "ranks", "default", "survey")
COMMAND = "papermill notebooks/speed.ipynb out.ipynb -p profile cpu -p record True"
_ROUNDS = {64: 30, 500: 15, 2000: 3, 8192: 1}


def study(part: str, device: str = "cpu") -> str:
    """The name of a part's result file."""
    return f"speed/{part}" if device == "cpu" else f"speed/{part}-{device}"


def run(
    profile: str, parts: str = "", device: str = "cpu", record: bool = False
) -> dict[str, pd.DataFrame]:
    """Run the chosen parts. ``quick`` times only a few small steps."""
    full = by_profile(profile, quick=False, cpu=True, paper=True)
    if record and not full:
        raise ValueError("The quick profile is too short to record. Use -p profile cpu.")
    usual = ["step"] if not full else PARTS if device == "cpu" else ["step", "training"]
    tables = {}
    for part in chosen("part", parts, PARTS, usual):
        measure, jobs = _plan(part, profile, device)
        name = study(part, device) if full else f"speed/quick-{part}"
        tables[part] = results.run_study(name, measure, jobs, record=record)
    return tables


def _plan(part: str, profile: str, device: str) -> tuple[Callable[..., Any], list[dict[str, Any]]]:
    quick = profile == "quick"
    if part == "cost":
        return time_costs, results.grid(rows=[250, 500] if quick else [250, 500, 1000, 2000, 4000])
    if part == "memory":
        jobs = results.grid(contender=[OURS, DEFAULT, TEXTBOOK, JUMBOT], rows=[2000], width=[128])
        return peak_memory, jobs[:1] if quick else [*jobs, jobs[0] | {"rows": 8192}]
    if part == "default":
        jobs = results.grid(ranks=[1, 8, 64, 512], rows=[128], width=[128], classes=[10])
        large = results.grid(ranks=[1], rows=[32, 512], width=[4096], classes=[1000])
        return time_default, jobs[:2] if quick else jobs + large
    if part == "step":

        def measure(rows: int, width: int, threads: int) -> list[dict[str, Any]]:
            names: tuple[str, ...] = (OURS, DEFAULT, TEXTBOOK, JUMBOT)
            if rows == 8192 and profile != "paper":  # the textbook takes minutes a step there
                names = (OURS, DEFAULT, JUMBOT)
            elif not quick and (width, threads) == (128, 1):
                names = tuple(name for name in CONTENDERS if name != SKADA or rows <= 2000)
            return time_steps(rows, width, threads, 3 if quick else _ROUNDS[rows], names, device)

        jobs = results.grid(rows=[500] if quick else _ROUNDS, width=[128], threads=[1])
        wider = [{"rows": 500, "width": 2048, "threads": 1}]
        threaded = results.grid(rows=[500, 2000], width=[128], threads=[2])
        return measure, jobs if quick else jobs + wider + threaded

    from diffot_lightning.replication.protocols import speed_training  # which imports Lightning

    if part == "survey":
        from diffot_lightning.replication.protocols.survey import survey

        return survey, [{}]
    if part == "training":
        precision = "32-true" if device == "cpu" else "bf16-mixed"  # which many CPUs only emulate
        job = {"rows": 20 if quick else 500, "steps": 1 if quick else 5, "precision": precision}
        return speed_training.time_training, [job | {"device": device}]
    sizes = [64] if quick else [256, 512, 1024, 2048, 4096, 8192]
    return speed_training.time_ranks, [{"sizes": sizes, "rounds": 3}]


def time_costs(rows: int) -> list[dict[str, Any]]:
    """The cost alone, on one thread: ours, the paper's dense products, and the plain one."""
    source, labels, target, _ = (t.detach() for t in simulated_batch(rows, 128, 0))
    arrays = source.double().numpy(), labels.numpy(), target.double().numpy()
    costs: dict[str, Callable[[], Any]] = {
        "Diffusion, dense float64": lambda: -np.log(np.linalg.multi_dot(dense_diffusion(*arrays))),
        "Diffusion, ours": lambda: DiffusionCost()(source, labels, target),
        "Euclidean": lambda: EuclideanCost()(source, None, target),
    }
    table = []
    for name, cost in costs.items():
        times = []
        with on_threads(1):
            for _ in range(7 if rows <= 1000 else 1 if "dense" in name else 3):
                start = clock("cpu")
                cost()
                times.append(clock("cpu") - start)
        table.append({"cost": name, "ms": round(median(times), 2)})
    return table


def step_table(runs: pd.DataFrame) -> pd.DataFrame:
    """Milliseconds a step, with a column for each setting."""
    table = runs.pivot_table("ms", "contender", ["threads", "width", "rows"])
    table.columns = [
        f"{rows:,}" + f", width {width:,}" * (width != 128) + f", {threads} threads" * (threads > 1)
        for threads, width, rows in table.columns
    ]
    return table.reindex([name for name in CONTENDERS if name in table.index])


def ratio_table(runs: pd.DataFrame) -> pd.DataFrame:
    """How many times as fast as a peer each of our two losses is, by batch size."""
    plain = runs.query("width == 128 and threads == 1").set_index(["contender", "rows"])
    pairs = {
        "Default, against JUMBOT on POT": (DEFAULT, JUMBOT),
        "Preset, against JUMBOT on POT": (OURS, JUMBOT),
        "Preset, against the textbook": (OURS, TEXTBOOK),
    }
    rows = {name: plain.ms[peer] / plain.ms[own] for name, (own, peer) in pairs.items()}
    return pd.DataFrame(rows | {"Preset's worst error, %": 100 * plain.error[OURS]}).T


def slopes(runs: pd.DataFrame) -> pd.Series:
    """The exponent of n in each cost's time, from 1,000 rows up."""
    large = runs.query("rows >= 1000").groupby("cost")[["rows", "ms"]]
    return large.apply(lambda part: np.polyfit(np.log(part.rows), np.log(part.ms), 1)[0])


def cost_figure(runs: pd.DataFrame) -> Figure:
    """Time against size, on log axes."""
    figure, ax = plt.subplots(figsize=(6.5, 3.8), layout="constrained")
    for name, part in runs.groupby("cost"):
        ax.loglog(part.rows, part.ms, "o-", label=f"{name} (slope {slopes(runs)[name]:.1f})")
    sizes = sorted(set(runs.rows))
    ax.set_xticks(sizes, [f"{size:,}" for size in sizes])
    ax.set_xticks([], minor=True)
    ax.set(xlabel="Rows in each domain", ylabel="Milliseconds")
    ax.legend()
    return figure


def rank_model(runs: pd.DataFrame, per_rank: int = 128, width: int = 128) -> pd.DataFrame:
    """What one rank pays in a larger job, read off the measured curve."""
    joined = runs[runs["group size"] == 2]
    rows = []
    for ranks in (8, 64):
        group = min(ranks, MAX_PLAN_ROWS // per_rank)
        size = group * per_rank
        time = np.exp(np.interp(np.log(size), np.log(joined.rows), np.log(joined.ms)))
        job = {"Ranks": ranks, "Global batch": ranks * per_rank, "Group size": group}
        received = 4 * size * (2 * width + 21) / 2**20  # features, labels, logits and classes
        rows.append(job | {"Plan rows": size, "MiB received": received, "CPU ms": time})
    return pd.DataFrame(rows)


def claims() -> list[BaseClaim]:
    """The scorecard's row for C.2."""
    runs = results.recorded(study("cost"))
    ours, holds = "", None
    if not runs.empty:
        dense, structured = (slopes(runs)[f"Diffusion, {k}"] for k in ("dense float64", "ours"))
        ours = f"slope {dense:.1f} as written, {structured:.1f} as we compute it"
        holds = bool(2 < dense <= 3.2)
    return [
        Check(
            source="Appendix C.2",
            statement="The cost takes cubic time",
            command=COMMAND,
            published="O(n³)",
            test="the dense reading's slope is above 2 and at most 3.2",
            ours=ours,
            holds=holds,
        )
    ]
