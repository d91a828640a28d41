"""The default on a task: through the public callback, and in the plain loop with a part changed."""

import random
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor
from torch.utils.data import DataLoader, TensorDataset

from diffot_lightning import AlignmentLoss, DiffusionOT
from diffot_lightning.replication.protocols.benchmark import loop
from diffot_lightning.replication.protocols.benchmark.peers import Aligned
from diffot_lightning.replication.protocols.benchmark.tasks import Domains, Task
from diffot_lightning.replication.protocols.machine import fit_quietly
from diffot_lightning.training.loss.recipe import Recipe

DEFAULT, IN_THE_LOOP = "default", "default, in the plain loop"
SCORES = ("nuclear_norm", "class_ami", "information")
_CHECKPOINTS = 10
_NEVER = 1e6  # a threshold that no measurement reaches


class _Module(LightningModule):
    def __init__(self, task: Task, network: torch.nn.Module) -> None:
        super().__init__()
        self.task, self.network = task, network

    def training_step(self, batch: Sequence[Tensor]) -> Tensor:
        return self.task.loss(self.network(batch[0]), batch[1])

    def validation_step(self, batch: Any) -> None:
        """The callback scores the target at validation, so there has to be one."""

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return self.task.optimise(list(self.parameters()))


class _Curve(Callback):
    """Notes the true score beside the label-free ones. Nothing in the run reads it."""

    def __init__(self, score: Callable[[Any], float]) -> None:
        self.score = score
        self.points: list[list[float]] = []

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        free = [float(trainer.callback_metrics[f"diffot/target_{name}"]) for name in SCORES]
        self.points.append([self.score(pl_module.network), *(round(value, 4) for value in free)])
        pl_module.train()


def fitted(
    task: Task, domains: Domains, seed: int, curve: _Curve | None = None, **arguments: Any
) -> torch.nn.Module:
    """Fit with ``DiffusionOT(target, **arguments)``, from the peers' weights and source batches."""
    (xs, ys), _, (xt, _) = domains
    torch.manual_seed(seed)
    network = task.build(xs, ys)
    order = list(islice(loop.batches(len(xs), task.batch_size, seed), task.steps))
    loaders: list[Any] = [DataLoader(TensorDataset(xs, ys), batch_size=None, sampler=order)]
    target = DataLoader(TensorDataset(xt), task.batch_size)
    callbacks: list[Callback] = [DiffusionOT(target, **arguments)]
    options: dict[str, Any] = {"limit_val_batches": 0}
    if curve is not None:
        loaders.append([0])
        callbacks.append(curve)
        options = {"val_check_interval": task.steps // _CHECKPOINTS}
    fit_quietly(_Module(task, network), loaders, callbacks, max_steps=task.steps, **options)
    return network.eval()


def train(folder: Path, task: Task, seed: int, curve: bool = False) -> dict[str, Any]:
    """The default's scores. With ``curve``, also the true and the label-free ones on the way."""
    domains = task.load(folder)
    noted = _Curve(lambda network: loop.scores(task, network, domains)["score"]) if curve else None
    scores = loop.scores(task, fitted(task, domains, seed, noted), domains)
    return scores | ({"curve": noted.points} if noted else {})


class _WithoutLabels(Aligned):
    def forward(self, features: list[Tensor], outputs: list[Tensor], labels: Tensor) -> Tensor:
        return self.loss(features[0], None, features[1])


#: What each ablation changes: fields of `Recipe`, arguments of the loss, or how it is called.
ABLATIONS: dict[str, dict[str, Any]] = {
    IN_THE_LOOP: {},
    "no walk": {"neighbors": 0},
    "no round trip": {"round_trip": 0},
    "no distances in the step across": {"nearness": 0},
    "not slowed by a large shift": {"far": _NEVER},
    "always held to the source's shares": {"skew": _NEVER},
    "never held to them": {"skew": 1 / _NEVER, "misfit": _NEVER},
    "feature term alone": {"label_weight": 0},
    "label term alone": {"feature_weight": 0},
    "no labels, as with features=": {"method": _WithoutLabels},
    **{f"batch norm: {way}": {"statistics": way} for way in loop.STATISTICS if way != loop.SOURCES},
}
#: The constants of the loss for classes, with their values.
CONSTANTS: dict[str, Any] = asdict(Recipe()) | {
    "feature_weight": AlignmentLoss().feature_weight,
    "label_weight": AlignmentLoss().label_weight,
}
del CONSTANTS["blind"]  # which a task with labels does not use


def train_ablated(folder: Path, task: Task, method: str, seed: int) -> dict[str, Any]:
    """One run of one of `ABLATIONS`."""
    return _changed(folder, task, seed, **ABLATIONS[method])


def train_varied(folder: Path, task: Task, method: str, seed: int) -> dict[str, Any]:
    """One run with each constant halved, kept or doubled at random. ``method`` names the draw."""
    draws = random.Random(f"{task.name} {method}")
    factors = {name: draws.choice([0.5, 1, 2]) for name in CONSTANTS}
    factors["firmness"] = min(factors["firmness"], 1)  # over 1, Sinkhorn's update diverges
    changes = {name: type(value)(value * factors[name]) for name, value in CONSTANTS.items()}
    return _changed(folder, task, seed, **changes) | factors


def _changed(
    folder: Path,
    task: Task,
    seed: int,
    method: type[Aligned] = Aligned,
    statistics: str = loop.SOURCES,
    **changes: Any,
) -> dict[str, Any]:
    constants = {name: changes.pop(name) for name in asdict(Recipe()) if name in changes}
    loss = AlignmentLoss(label_loss=task.label_loss, **changes)
    loss.recipe = replace(loss.recipe, **constants)
    return loop.train(task, task.load(folder), method(task, loss, statistics), seed)
