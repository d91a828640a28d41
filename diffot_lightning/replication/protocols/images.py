"""The ResNet recipe of Office-Home and VisDA (D.2.2 and D.2.3), fine-tuned or frozen."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from lightning.pytorch import LightningModule, seed_everything
from sklearn.manifold import TSNE
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, TensorDataset

from diffot_lightning import DiffusionOT
from diffot_lightning.replication.image_data import Images
from diffot_lightning.replication.image_folders import Domains
from diffot_lightning.replication.protocols import networks
from diffot_lightning.replication.protocols.machine import Machine
from diffot_lightning.replication.protocols.networks import PlainClassifier
from diffot_lightning.replication.protocols.recipes import Recipe, recipe
from diffot_lightning.training.classifier import AlignedClassifier

#: How many classes each benchmark has. The published batches are multiples of it.
CLASSES = {"office-home": 65, "visda": 12}
SHOWN_CLASSES = 12


@dataclass(frozen=True)
class Schedule:
    """Everything about a run but its data, task, method and seed.

    Attributes
    ----------
    benchmark : {"office-home", "visda"}
        Whose presets to use.
    frozen : bool
        Whether the inputs are features, so that only the bottleneck and the head train.
    steps : int
        0 means the published number for each method.
    depth : {50, 18}
        Which ResNet is fine-tuned.
    test_view : {"ten-crops", "centre"}
        What of each target image is scored.
    """

    benchmark: str
    frozen: bool
    steps: int = 0
    pretrained: bool = True
    crop: int = 224
    machine: Machine = field(default_factory=Machine)
    settings: Mapping[str, Any] = field(default_factory=dict)
    depth: int = 50
    test_view: str = "ten-crops"

    def recipe(self, method: str, classes: int) -> Recipe:
        """The method's recipe, with as many rows of each class as the published batch has."""
        per_class = recipe(method, self.benchmark, {}).batch_size // CLASSES[self.benchmark]
        return recipe(method, self.benchmark, {"batch_size": per_class * classes, **self.settings})

    def steps_of(self, method: str) -> int:
        """On Office-Home, the paper gives its larger batches fewer steps."""
        larger = self.benchmark == "office-home" and method not in ("deepjdot", "jumbot", "m-pot")
        return self.steps or (4000 if larger else 10_000)


def train(
    domains: Domains, task: tuple[str, str], schedule: Schedule, method: str, seed: int, embed: bool
) -> dict[str, Any] | None:
    """Train one model, and score it after its last step on the target that it was adapted to.

    Returns
    -------
    dict
        ``accuracy`` over all rows and ``class_mean`` over the classes; ``per_class``, for up to
        12 classes; and with ``embed``, a t-SNE ``embedding``. None on all but the first rank.
    """
    source, target = task
    plan, machine = schedule.recipe(method, len(domains.classes)), schedule.machine
    seed_everything(seed, workers=True, verbose=False)
    body: nn.Module
    if schedule.frozen:
        body, width = nn.Identity(), domains.inputs[source].shape[1]
    else:
        body = networks.resnet(schedule.depth, schedule.pretrained)
        width = networks.RESNET_FEATURES[schedule.depth]
    backbone = nn.Sequential(body, nn.Linear(width, networks.BOTTLENECK))
    head = nn.Linear(networks.BOTTLENECK, len(domains.classes))

    source_loader, target_loader = machine.loaders(
        _rows(domains.inputs[source], domains.labels[source], "train", schedule),
        domains.labels[source],
        _rows(domains.inputs[target], None, "train", schedule),
        plan.stages * machine.share(plan.batch_size) * machine.devices,
        seed,
    )
    optimizer = partial(_sgd, plan.learning_rate)
    model: LightningModule
    if plan.stages > 1:
        options: dict[str, Any] = {**plan.options, "stages": plan.stages, "optimizer": optimizer}
        model, callbacks = AlignedClassifier(backbone, head, target_loader, **options), []
    else:
        model = PlainClassifier(backbone, head, optimizer)
        callbacks = [] if method == "source-only" else [DiffusionOT(target_loader, **plan.options)]
    machine.fit(model, source_loader, schedule.steps_of(method), callbacks)
    if model.global_rank:
        return None

    test = _rows(domains.inputs[target], None, schedule.test_view, schedule)
    size = 1024 if schedule.frozen else 8
    features, guesses = predict(model, DataLoader(test, size, num_workers=machine.workers))
    labels = domains.labels[target]
    per_class = 100 * np.bincount(labels, guesses == labels) / np.bincount(labels)
    row = {"accuracy": round(100 * np.mean(guesses == labels), 2)}
    row["class_mean"] = per_class.mean().round(2)
    if len(domains.classes) <= SHOWN_CLASSES:
        row["per_class"] = per_class.round(1)
    if embed:
        row["embedding"] = embedding(features, labels, domains.classes)
    return row


@torch.no_grad()
def predict(model: Any, loader: DataLoader) -> tuple[np.ndarray, np.ndarray]:
    """Each row's features, and the class with the highest mean softmax over its crops."""
    model.eval()
    features, guesses = [], []
    for batch in loader:
        rows = batch if isinstance(batch, Tensor) else batch[0]
        crops = rows if rows.ndim % 2 else rows[:, None]  # features are 1-D, and an image 3-D
        hidden = model.backbone(crops.flatten(0, 1).to(model.device)).unflatten(0, crops.shape[:2])
        features.append(hidden.mean(1).cpu())
        guesses.append(model.head(hidden).softmax(-1).mean(1).argmax(1).cpu())
    return torch.cat(features).numpy(), torch.cat(guesses).numpy()


def embedding(features: np.ndarray, labels: np.ndarray, classes: list[str]) -> dict[str, Any]:
    """t-SNE of the first 12 classes: a tenth of each, as in Figure 5, but no fewer than 30 rows.

    Returns
    -------
    dict
        For each class, the (rows, 2) coordinates of its sample.
    """
    rng = np.random.default_rng(0)
    members = [np.flatnonzero(labels == label) for label in range(len(classes[:SHOWN_CLASSES]))]
    rows = np.concatenate([rng.permutation(own)[: max(len(own) // 10, 30)] for own in members])
    tsne = TSNE(perplexity=min(30, (len(rows) - 1) / 3), random_state=0)
    points = tsne.fit_transform(features[rows]).astype(float).round(1)
    return {classes[label]: points[labels[rows] == label] for label in range(len(members))}


def _rows(inputs: np.ndarray, labels: np.ndarray | None, view: str, schedule: Schedule) -> Dataset:
    if schedule.frozen:
        return TensorDataset(*(torch.from_numpy(a) for a in (inputs, labels) if a is not None))
    return Images(inputs, labels, view, schedule.crop)


def _sgd(rate: float, model: Any) -> dict[str, Any]:
    """Nesterov SGD, with the new layers at ten times the rate and an inverse-power decay."""
    body, bottleneck = model.backbone
    groups = [
        {"params": body.parameters(), "lr": rate},
        {"params": [*bottleneck.parameters(), *model.head.parameters()], "lr": 10 * rate},
    ]
    optimizer = torch.optim.SGD(groups, momentum=0.9, weight_decay=1e-3, nesterov=True, fused=True)
    decay = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: (1 + 0.001 * step) ** -0.75)
    return {"optimizer": optimizer, "lr_scheduler": {"scheduler": decay, "interval": "step"}}
