"""What a few target labels buy: an honest comparison of two models, and a better model."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from lightning.pytorch import LightningModule
from scipy.stats import t as student
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from diffot_lightning import DiffusionOT, rows_to_label
from diffot_lightning.replication import results
from diffot_lightning.replication.datasets import benchmark as data
from diffot_lightning.replication.datasets.benchmark import Domain
from diffot_lightning.replication.protocols.benchmark.tasks import HALVES, SET_ASIDE, STAND_IN, Task
from diffot_lightning.replication.protocols.machine import fit_quietly
from diffot_lightning.training.monitors.compare import Pair

STUDY = "labelling/set-aside"
#: The first task of each data set that was set aside.
TASKS = {t.family: t for t in HALVES[SET_ASIDE][::-1]}
LABELS_A_CLASS, REGRESSION_LABELS = 3, 20
COMPARED_ROWS, DRAWS = 50, 500


class _Module(LightningModule):
    def __init__(self, task: Task, network: nn.Module) -> None:
        super().__init__()
        self.task, self.network = task, network

    def training_step(self, batch: list[Tensor]) -> Tensor:
        return self.task.loss(self.network(batch[0]), batch[1])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return self.task.optimise(list(self.parameters()))


def _train(task: Task, source: Domain, seed: int, *callbacks: DiffusionOT) -> nn.Module:
    torch.manual_seed(seed)
    network = task.build(*source)
    size = min(task.batch_size, len(source[0]))
    loader = DataLoader(TensorDataset(*source), size, shuffle=True, drop_last=True)
    fit_quietly(_Module(task, network), [loader], callbacks, max_steps=task.steps)
    return network.eval()


def measure(folder: Path, task: Task, seed: int, draws: int = DRAWS) -> list[dict[str, Any]]:
    """Train four models, score the two that had labels, and compare two pairs of them."""
    source, _, (xt, yt) = task.load(folder)
    target = TensorDataset(xt)
    plain, adapted = _train(task, source, seed), _train(task, source, seed, DiffusionOT(target))
    count = REGRESSION_LABELS if yt.ndim == 2 else LABELS_A_CLASS * (int(source[1].max()) + 1)
    picks = {
        "chosen": rows_to_label(adapted, target, count, seed=seed),
        "random": np.random.default_rng(seed).choice(len(xt), count, replace=False).tolist(),
    }
    models = {"unlabelled": adapted}
    for name, rows in picks.items():
        adapt = DiffusionOT(target, labelled_target=TensorDataset(xt[rows], yt[rows]))
        models[name] = _train(task, source, seed, adapt)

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
        {"pair": name} | _intervals(Pair(*pair, xt[rest]), yt[rest].numpy(), draws)
        for name, pair in pairs.items()
    ]


def _intervals(pair: Pair, labels: np.ndarray, draws: int) -> dict[str, float]:
    """How often the intervals cover the true gain, and their width: ours, and random rows'."""
    labels = labels.reshape(len(labels))
    if pair.task == "regression":
        gains = np.abs(pair.before - labels).astype(float) - np.abs(pair.after - labels)
    else:
        gains = (pair.after == labels).astype(float) - (pair.before == labels)
    comparisons = (pair.comparison(COMPARED_ROWS, seed) for seed in range(draws))
    bounds = {
        "ours": [found.gain(labels[found.rows])[1:] for found in comparisons],
        "random": [_from_random_rows(gains, seed) for seed in range(draws)],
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


def run(folder: Path, families: list[str], seeds: int, record: bool = False) -> pd.DataFrame:
    """Measure some of :data:`TASKS` or, with no family, the stand-in."""
    tasks = {task.name: task for task in [TASKS[family] for family in families] or [STAND_IN]}
    settings = {"labels_a_class": LABELS_A_CLASS, "rows": COMPARED_ROWS, "draws": DRAWS}
    return results.run_study(
        STUDY if families else "labelling/stand-in",
        lambda task, seed: measure(folder, tasks[task], seed),
        results.grid(task=tasks, seed=range(seeds)),
        settings=settings,
        data=[path for family in families for path in data.files(folder, family)],
        record=record,
    )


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
