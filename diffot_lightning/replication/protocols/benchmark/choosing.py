"""Which rows to label: those that `rows_to_label` and `compare` pick, beside random ones."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from scipy.stats import t as student
from torch.utils.data import TensorDataset

from diffot_lightning import rows_to_label
from diffot_lightning.replication.protocols.benchmark import loop, ours
from diffot_lightning.replication.protocols.benchmark.tasks import Task
from diffot_lightning.training.monitors.compare import Pair

LABELS_A_CLASS, REGRESSION_LABELS = 3, 20
COMPARED_ROWS, DRAWS = 50, 500


def measure(folder: Path, task: Task, method: str, seed: int) -> list[dict[str, Any]]:
    """Train four models, score the two that had labels, and compare two pairs of them."""
    source, _, (xt, yt) = domains = task.load(folder)
    target = TensorDataset(xt)
    plain, adapted = (
        loop.fitted(task, domains, loop.Method(task), seed),
        ours.fitted(task, domains, seed),
    )
    count = REGRESSION_LABELS if yt.ndim == 2 else LABELS_A_CLASS * (int(source[1].max()) + 1)
    picks = {
        "chosen": rows_to_label(adapted, target, count, seed=seed),
        "random": np.random.default_rng(seed).choice(len(xt), count, replace=False).tolist(),
    }
    models = {"unlabelled": adapted}
    for name, rows in picks.items():
        known = TensorDataset(xt[rows], yt[rows])
        models[name] = ours.fitted(task, domains, seed, labelled_target=known)

    rest = np.setdiff1d(np.arange(len(xt)), [*picks.values()])
    with torch.no_grad():
        scores = {
            k: round(task.score(m(xt[rest]), yt[rest], source[1]), 2) for k, m in models.items()
        }
    pairs = {
        "source only, adapted": (plain, adapted),
        "adapted, with labels": (adapted, models["chosen"]),
    }
    return [{"labels": count} | scores] + [
        {"pair": name} | _intervals(Pair(*pair, xt[rest]), yt[rest].numpy())
        for name, pair in pairs.items()
    ]


def _intervals(pair: Pair, labels: np.ndarray) -> dict[str, float]:
    """How often the intervals cover the true gain, and their width: ours, and random rows'."""
    labels = labels.reshape(len(labels))
    if pair.task == "regression":
        gains = np.abs(pair.before - labels).astype(float) - np.abs(pair.after - labels)
    else:
        gains = (pair.after == labels).astype(float) - (pair.before == labels)
    comparisons = (pair.comparison(COMPARED_ROWS, seed) for seed in range(DRAWS))
    bounds = {
        "ours": [found.gain(labels[found.rows])[1:] for found in comparisons],
        "random": [_from_random_rows(gains, seed) for seed in range(DRAWS)],
    }
    row = {"disagreement": pair.distances.mean(), "gain": gains.mean()}
    for name, ends in bounds.items():
        low, high = np.array(ends).T
        # An exact answer and the truth may be rounded differently.
        covered = (low - 1e-9 <= gains.mean()) & (gains.mean() <= high + 1e-9)
        row |= {f"{name}_coverage": covered.mean(), f"{name}_width": (high - low).mean()}
    return {name: round(float(value), 4) for name, value in row.items()}


def _from_random_rows(gains: np.ndarray, seed: int) -> tuple[float, float]:
    """The paired t interval, for a sample without replacement."""
    n = COMPARED_ROWS
    sample = np.random.default_rng(seed).choice(gains, n, replace=False)
    half = student.ppf(0.975, n - 1) * sample.std(ddof=1) * np.sqrt(1 / n - 1 / len(gains))
    return sample.mean() - half, sample.mean() + half
