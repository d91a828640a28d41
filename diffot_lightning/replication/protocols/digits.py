"""The digits recipe (D.2.1): train on the source, then adapt with a fresh Adam."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer, seed_everything
from torch import Tensor, nn
from torch.utils.data import TensorDataset

from diffot_lightning import DiffusionOT
from diffot_lightning.replication.datasets.digits import load_digits, stand_in_digits
from diffot_lightning.replication.protocols import networks
from diffot_lightning.replication.protocols.machine import Machine
from diffot_lightning.replication.protocols.networks import PlainClassifier
from diffot_lightning.replication.protocols.recipes import recipe

STAND_IN = "stand-in"
DIGITS = 10
#: Each network, with the side and the channels of the images that it takes.
NETWORKS: dict[str, tuple[Callable[[], nn.Module], int, int]] = {
    "tiny": (networks.tiny_digit_backbone, 8, 1),
    "small": (networks.small_digit_backbone, 28, 1),
    "half": (partial(networks.large_digit_backbone, "batch", shrink=2), 16, 3),
    "large": (networks.large_digit_backbone, 32, 3),
    "large-batch-norm": (partial(networks.large_digit_backbone, "batch"), 32, 3),
}
CURVE_POINTS, CURVE_IMAGES = 10, 2000


@dataclass(frozen=True)
class Schedule:
    """Everything about a digits run but its task, method and seed. Epochs count the source."""

    network: str
    source_epochs: int
    epochs: int
    machine: Machine = field(default_factory=Machine)
    settings: Mapping[str, Any] = field(default_factory=dict)


def train(folder: Path, task: str, schedule: Schedule, method: str, seed: int) -> dict[str, Any]:
    """Train one model, and score it on the target's test split after its last step.

    Returns
    -------
    dict
        ``accuracy``; ``before``, the accuracy after the source-only epochs; and ``curve``, the
        accuracy on the first 2,000 test images at the start and after each tenth of the steps.
        The commonest mistake is ``digit`` ``taken_for`` another; it costs ``lost`` points of
        accuracy at the end, and ``lost_curve`` at the times of ``curve``, on all the test images.
    """
    backbone, size, channels = NETWORKS[schedule.network]
    source, target, test = _splits(folder, task, size=size, channels=channels)
    plan, machine = recipe(method, "digits", schedule.settings), schedule.machine
    if plan.stages != 1:
        raise ValueError(f"The digits recipe has one stage, not {plan.stages}. Drop `stages`.")

    seed_everything(seed, verbose=False)
    head = nn.Linear(networks.DIGIT_FEATURES, DIGITS)
    model = PlainClassifier(
        backbone(), head, lambda model: torch.optim.Adam(model.parameters(), plan.learning_rate)
    )
    unlabelled = TensorDataset(target.tensors[0])
    source_loader, target_loader = machine.loaders(
        source, source.tensors[1], unlabelled, plan.batch_size, seed
    )
    steps_per_epoch = max(len(source) // plan.batch_size, 1)

    machine.fit(model, source_loader, schedule.source_epochs * steps_per_epoch, [])
    before = _confusions(test.tensors[1], predict(model, test.tensors[0]))

    curve = _Curve(test.tensors[0])
    callbacks: list[Callback] = [curve]
    if method != "source-only":
        callbacks.append(DiffusionOT(target_loader, **plan.options))
    machine.fit(model, source_loader, schedule.epochs * steps_per_epoch, callbacks)
    labels = test.tensors[1]
    after = _confusions(labels, predict(model, test.tensors[0]))
    digit, taken_for = divmod(int(after.clone().fill_diagonal_(0).argmax()), len(after))
    return {
        "accuracy": _accuracy(after),
        "before": _accuracy(before),
        "curve": [
            _accuracy(_confusions(labels[:CURVE_IMAGES], guesses[:CURVE_IMAGES]))
            for guesses in curve.guesses
        ],
        "digit": digit,
        "taken_for": taken_for,
        "lost": round(after[digit, taken_for].item(), 2),
        "lost_curve": [
            round(_confusions(labels, guesses)[digit, taken_for].item(), 2)
            for guesses in curve.guesses
        ],
    }


@torch.no_grad()
def predict(model: LightningModule, images: Tensor) -> Tensor:
    """The digit that the model, in evaluation mode, takes each image for."""
    was_training = model.training
    model.eval()
    guesses = torch.cat([model(part.to(model.device)).argmax(1) for part in images.split(250)])
    model.train(was_training)
    return guesses.cpu()


def splits_of(task: str) -> list[tuple[str, str]]:
    """The domain and split to learn from, to adapt to and to score on."""
    source, target = task.split("-")[:2]
    return [(source, "train"), (target, "train"), (target, "test")]


def _confusions(labels: Tensor, guesses: Tensor) -> Tensor:
    """The percentage of the images, by true digit and predicted digit."""
    counts = torch.bincount(DIGITS * labels + guesses, minlength=DIGITS**2)
    return 100 * counts.view(DIGITS, DIGITS).double() / len(labels)


def _accuracy(confused: Tensor) -> float:
    return round(confused.trace().item(), 2)


def _splits(folder: Path, task: str, **shape: int) -> list[TensorDataset]:
    if task == STAND_IN:
        return stand_in_digits(**shape)
    return [load_digits(folder, domain, split, **shape) for domain, split in splits_of(task)]


class _Curve(Callback):
    """Notes the predictions as the model trains. They are scored once the run has ended."""

    def __init__(self, images: Tensor) -> None:
        self.images = images
        self.guesses: list[Tensor] = []

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._note(trainer, pl_module)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, *_: Any, **__: Any
    ) -> None:
        if trainer.global_step * CURVE_POINTS >= len(self.guesses) * trainer.max_steps:
            self._note(trainer, pl_module)

    def _note(self, trainer: Trainer, pl_module: LightningModule) -> None:
        with trainer.precision_plugin.forward_context():
            self.guesses.append(predict(pl_module, self.images))
