"""One run of one method on one task, through the public callback."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor
from torch.utils.data import BatchSampler, DataLoader, RandomSampler, TensorDataset

from diffot_lightning import AlignmentLoss, DiffusionOT, EuclideanCost
from diffot_lightning.replication.defaults_tasks import Task
from diffot_lightning.replication.peers import skada_deepjdot
from diffot_lightning.replication.plain_trainer import fit_quietly

SOURCE_ONLY, DEFAULT, SKADA = "source-only", "default", "skada DeepJDOT"
BASELINES = ("jumbot/digits", "jumbot/office-home", "diffusion-uot/office-home", SKADA)
SCORES = ("nuclear_norm", "class_ami", "information")
_CHECKPOINTS = 10


#: The callback's arguments for the default, less one ingredient.
ABLATIONS: dict[str, Callable[[], dict[str, Any]]] = {
    "Euclidean cost": lambda: {"loss": AlignmentLoss(cost=EuclideanCost())},
    "label term alone": lambda: {"loss": AlignmentLoss(feature_weight=0)},
    "feature term alone": lambda: {"labels": False},
}


class _Module(LightningModule):
    def __init__(self, task: Task, source: TensorDataset) -> None:
        super().__init__()
        self.task = task
        self.network = task.network(*source.tensors)

    def training_step(self, batch: Sequence[Tensor]) -> Tensor:
        return self.task.loss(self.network(batch[0]), batch[1])

    def validation_step(self, batch: Any) -> None:
        """The callback scores the target at validation, so there has to be one."""

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return self.task.optimise(self.network)


class _SkadaModule(_Module):
    """skada's loss at its default weights, on one joint forward, as skada's own module runs it."""

    def training_step(self, batch: Any) -> Tensor:
        deepjdot_loss = skada_deepjdot()
        (inputs, labels), (target,) = batch
        features = self.network[0](torch.cat([inputs, target]))
        outputs, rows = self.network[1](features), len(inputs)
        criterion = (lambda z, y: (z[:, 0] - y).square()) if self.task.regression else None
        flat = labels.flatten(), outputs[rows:], features[:rows], features[rows:]
        own = self.task.loss(outputs[:rows], labels)
        return (
            own + deepjdot_loss(*flat, 1, 1, criterion=criterion)
            if features.isfinite().all()
            else own
        )


class _Curve(Callback):
    """Notes the true score beside the label-free ones. Nothing in the run reads it."""

    def __init__(self, score: Callable[[], float]) -> None:
        self.score = score
        self.points: list[list[float]] = []

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        free = [float(trainer.callback_metrics[f"diffot/target_{name}"]) for name in SCORES]
        self.points.append([round(self.score(), 2), *(round(value, 4) for value in free)])


def _loader(data: TensorDataset, batch_size: int, seed: int) -> DataLoader[Any]:
    order = RandomSampler(data, generator=torch.Generator().manual_seed(seed))
    return DataLoader(data, batch_size=None, sampler=BatchSampler(order, batch_size, True))


def train(folder: Path, task: Task, method: str, seed: int, curve: bool = False) -> dict[str, Any]:
    """Train, and score the last step on the target rows that were adapted to.

    With ``curve``, also note the true and the label-free scores after each tenth of the run.
    """
    (xs, ys), (xt, yt) = task.load(folder)
    source, target = TensorDataset(xs, ys), TensorDataset(xt)
    torch.manual_seed(seed)
    module = (_SkadaModule if method == SKADA else _Module)(task, source)

    @torch.no_grad()
    def score() -> float:
        training = module.training
        value = task.score(module.eval().network(xt), yt, ys)
        module.train(training)
        return value

    loaders: list[Any] = [_loader(source, task.batch_size, seed)]
    unlabelled = _loader(target, task.batch_size, seed + 1000)
    callbacks: list[Callback] = []
    if method == SKADA:
        loaders = [[loaders[0], unlabelled]]
    elif method != SOURCE_ONLY:
        callbacks.append(_callback(unlabelled, method))
    options: dict[str, Any] = {"limit_val_batches": 0}
    if curve := curve and not task.regression:
        loaders.append([0])
        callbacks.append(points := _Curve(score))
        options = {
            "val_check_interval": task.steps // _CHECKPOINTS,
            "check_val_every_n_epoch": None,
        }
    fit_quietly(module, loaders, callbacks, max_steps=task.steps, **options)
    return {"score": round(score(), 2)} | ({"curve": points.points} if curve else {})


def _callback(target: DataLoader[Any], method: str) -> DiffusionOT:
    if method in BASELINES:
        return DiffusionOT(target, loss=method)
    return DiffusionOT(target, **({} if method == DEFAULT else ABLATIONS[method]()))
