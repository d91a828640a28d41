"""The estimators on large data: time, memory, what blocks cost in accuracy, and WBT against POT."""

import time
import warnings
from functools import partial
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import ot
import pandas as pd
from matplotlib.figure import Figure
from sklearn.ensemble import RandomForestClassifier
from threadpoolctl import threadpool_limits

from diffot_lightning.estimators import DiffusionTransport, TransportClassifier
from diffot_lightning.replication import results
from diffot_lightning.replication.datasets import wbt as wbt_data
from diffot_lightning.replication.datasets.digits import digit_files, load_digits
from diffot_lightning.replication.parameters import by_profile, data_folder
from diffot_lightning.replication.protocols import wbt
from diffot_lightning.replication.protocols.memory import in_fresh_process, with_peak_bytes

ESTIMATORS = ("DiffusionTransport", "TransportClassifier")
WIDTH = 256
_SPLITS = (("usps", "train"), ("mnist", "test"))


def _predict(estimator: str, Xs: Any, ys: Any, Xt: Any, **changes: Any) -> np.ndarray:
    """Label the target with an estimator at its defaults. A transport takes ``changes``."""
    if estimator == "DiffusionTransport":
        transport = DiffusionTransport(**changes).fit(Xs, ys, Xt)
        transport.transform()
        return transport.classes_[transport.transform_labels().argmax(1)]
    return TransportClassifier().fit(Xs, ys).adapt(Xt).predict(Xt)


def measure_size(estimator: str, rows: int) -> dict[str, float]:
    """CPU seconds on one thread, and the peak memory added, on simulated float64 classes."""
    rng, y = np.random.default_rng(0), np.arange(rows) % 10
    centres = 0.3 * rng.normal(size=(10, WIDTH))
    Xs, Xt = (centres[y] + rng.normal(size=(rows, WIDTH)) + shift for shift in (0, 0.5))
    start = time.process_time()
    with threadpool_limits(1):
        labels, added = with_peak_bytes(partial(_predict, estimator, Xs, y, Xt), interval=0.01)
    return {
        "cpu_seconds": round(time.process_time() - start, 1),
        "added_gib": round(added / 2**30, 3),
        "accuracy": round(100 * (labels == y).mean(), 2),
    }


def run_sizes(profile: str = "quick", *, record: bool = False) -> pd.DataFrame:
    """Both estimators at growing sizes."""

    def measure(estimator: str, rows: int) -> dict[str, float]:
        return in_fresh_process(measure_size, estimator, rows)

    full = results.grid(estimator=ESTIMATORS, rows=(5_000, 10_000, 20_000, 50_000))
    jobs = by_profile(profile, quick=full[:1], cpu=full, paper=full)
    return results.run_study("scale/sizes", measure, jobs, record=record)


def run_digits(data: str | Path = "", *, record: bool = False) -> pd.DataFrame:
    """USPS→MNIST on 16×16 pixels: the dense plan, and three dealings into blocks."""
    folder = data_folder(data)
    (Xs, ys), (Xt, yt) = (load_digits(folder, *split, size=16).tensors for split in _SPLITS)
    problem = Xs.flatten(1).numpy(), ys.numpy(), Xt.flatten(1).numpy()

    def measure(estimator: str, plan: str, seed: int) -> dict[str, float]:
        changes = {"block_size": None} if plan == "dense" else {"random_state": seed}
        labels = _predict(estimator, *problem, **changes)
        return {"accuracy": round(100 * (labels == yt.numpy()).mean(), 2)}

    jobs = results.grid(estimator=ESTIMATORS[:1], plan=["dense"], seed=[0])
    jobs += results.grid(estimator=ESTIMATORS[:1], plan=["blocks"], seed=range(3))
    files = [file for split in _SPLITS for file in digit_files(folder, *split)]
    return results.run_study("scale/digits", measure, jobs, data=files, record=record)


def wbt_through_pot(
    Xs: list[np.ndarray], ys: list[np.ndarray], Xt: np.ndarray, row: wbt.Row, by_class: bool
) -> np.ndarray:
    """WBT on POT in float64: as published, or with our split into classes and our tolerance."""
    Xs, Xt = [X.astype(float) for X in Xs], Xt.astype(float)
    stacked, y = np.concatenate(Xs), np.concatenate(ys)
    classes, codes = np.unique(y, return_inverse=True)
    points = np.array([stacked[y == k].mean(0) for k in classes])[codes]
    points += np.random.RandomState(0).standard_normal(points.shape)

    def project(X: np.ndarray, labels: np.ndarray) -> np.ndarray:
        cost = ot.dist(points, X)
        # Taking out each row's minimum leaves the plan alone, and POT underflows without it.
        cost = (cost - cost.min(1, keepdims=True)) / cost.max()
        if by_class:
            plan = np.zeros_like(cost)
            for k in classes:
                block = np.ix_(y == k, labels == k)
                tolerance = 1e-3 / np.sqrt(block[1].size)  # POT's is in L2, and ours in L1
                plan[block] = ot.sinkhorn(
                    [], [], cost[block], row.barycenter_reg, stopThr=tolerance
                )
        else:
            plan = ot.sinkhorn([], [], cost + 10 * (y[:, None] != labels), row.barycenter_reg)
        return plan @ X / plan.sum(1, keepdims=True)

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module=r"ot\.")  # POT warns at every inner solve
        for _ in range(row.max_iter):
            before, points = points, np.mean(list(map(project, Xs, ys)), 0)
            if np.square(points - before).sum() <= 1:
                break
        transport = ot.da.SinkhornL1l2Transport(row.reg, row.class_penalty, norm="max")
        return transport.fit(Xs=points, ys=y, Xt=Xt).transform(Xs=points)


def run_wbt(data: str | Path = "", *, record: bool = False) -> pd.DataFrame:
    """The first music-genre fold of the first target, timed without its classifier."""
    benchmark = wbt_data.load("music-genre", data_folder(data))
    target, row = next(iter(wbt.TABLE_1["music-genre"].items()))
    Xs, ys, Xt, yt = benchmark.split(target, 1)
    ways: dict[str, Any] = {
        "BarycenterTransport": wbt.make_transport("wbt", row).fit_transform,
        "POT, as published": partial(wbt_through_pot, row=row, by_class=False),
        "POT, split by class": partial(wbt_through_pot, row=row, by_class=True),
    }

    def measure(way: str) -> dict[str, float]:
        with threadpool_limits(1):
            start = time.process_time()
            moved = ways[way](Xs, ys, Xt)
            seconds = time.process_time() - start
        forest = RandomForestClassifier(200, max_depth=13, random_state=0)
        accuracy = forest.fit(moved, np.concatenate(ys)).score(Xt, yt)
        return {"cpu_seconds": round(seconds, 1), "accuracy": round(100 * accuracy, 2)}

    jobs = results.grid(way=ways)
    return results.run_study("scale/wbt", measure, jobs, data=benchmark.files, record=record)


def summary() -> pd.DataFrame:
    """The main recorded figures."""
    sizes, digits, timed = (
        results.recorded(f"scale/{name}") for name in ("sizes", "digits", "wbt")
    )
    if timed.empty:  # the last of the three to be run
        return timed
    rows = {}
    for name in ESTIMATORS:
        runs = sizes[sizes["estimator"] == name].set_index("rows").sort_index()
        power = np.polyfit(np.log(runs.index), np.log(runs["cpu_seconds"]), 1)[0]
        rows[f"{name}: CPU seconds at 50,000 rows a side"] = runs["cpu_seconds"][50_000]
        rows[f"{name}: GiB added at 50,000 rows a side"] = runs["added_gib"][50_000]
        rows[f"{name}: time grows as rows to the power"] = power
    scores = digits.groupby("plan")["accuracy"].mean()
    rows["DiffusionTransport: points lost to blocks"] = scores["dense"] - scores["blocks"]
    ours, *others = timed.itertuples()
    for other in others:
        rows[f"WBT: times as fast as {other.way}"] = other.cpu_seconds / ours.cpu_seconds
    return pd.Series(rows).to_frame("Measured")


def plot_sizes(runs: pd.DataFrame) -> Figure:
    """Time and memory against the number of rows."""
    figure, axes = plt.subplots(1, 2, figsize=(9, 3.3), layout="constrained")
    labels = {"cpu_seconds": "CPU seconds, one thread", "added_gib": "peak memory added (GiB)"}
    for ax, (column, label) in zip(axes, labels.items(), strict=True):
        for name, rows in runs.groupby("estimator"):
            ax.plot(rows["rows"], rows[column], "o-", label=name)
        ax.set(xlabel="rows in each domain", ylabel=label, xlim=(0, None), ylim=(0, None))
    axes[0].legend()
    return figure
