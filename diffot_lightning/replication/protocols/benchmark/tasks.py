"""The benchmark's tasks, and their split by data set.

The default was designed on one half. The other shares no data set with it.
"""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from diffot_lightning import BinaryCrossEntropy, CrossEntropy, SquaredError
from diffot_lightning.replication.datasets import benchmark as data
from diffot_lightning.replication.datasets.benchmark import Domain
from diffot_lightning.training.loss.label_losses import LabelLoss

DESIGN, SET_ASIDE = "design", "set aside"
#: The source, its held-out rows, and the target.
Domains = tuple[Domain, Domain, Domain]
WIDTH = 64
_TAGS = 12

#: The chance that a target row is kept, from its label and the number of classes.
SHARES: dict[str, Callable[[Tensor, int], Tensor]] = {
    "as found": lambda y, k: torch.ones(len(y)),
    "skewed": lambda y, k: 0.1 ** (y / (k - 1)),
    "one dominant": lambda y, k: torch.where(y == 1, 1.0, 0.15),
    "a third of the classes": lambda y, k: (y % 3 == 1).float(),
    "half of the classes": lambda y, k: (y % 2 == 0).float(),
    "high values": lambda y, k: (y[:, 0] > y.median()).float(),
}


@dataclass(frozen=True)
class Task:
    """Two domains of a family, a network and a way to train it."""

    family: str
    source: str
    #: The source's own name gives its other rows, and so no shift but for ``shares``.
    target: str
    shares: str = "as found"
    #: Words from "conv", "deep", "batch norm", "layer norm", "tanh" and "sigmoid".
    network: str = ""
    optimizer: str = "adam"
    batch_size: int = 32
    steps: int = 300
    #: If given, only these classes are kept.
    classes: tuple[int, ...] = ()
    #: Whether each class stands for three of twelve tags, which makes the task multi-label.
    tags: bool = False

    @property
    def name(self) -> str:
        notes = [f"{len(self.classes)} classes"] * bool(self.classes) + ["tags"] * self.tags
        notes += [self.shares] * (self.shares != "as found")
        return ", ".join([f"{self.family}: {self.source}→{self.target}", *notes])

    @property
    def label_loss(self) -> LabelLoss:
        if self.family in ("tilt", "bikes"):
            return SquaredError()
        return BinaryCrossEntropy() if self.tags else CrossEntropy()

    @property
    def has_classes(self) -> bool:
        return isinstance(self.label_loss, CrossEntropy)

    def load(self, folder: Path) -> Domains:
        """The source, a fifth of it that is held out, and the target, whose labels only score."""
        (xs, ys), (xt, yt) = (self._domain(folder, name) for name in (self.source, self.target))
        if self.source == self.target:
            xs, ys, xt, yt = xs[::2], ys[::2], xt[1::2], yt[1::2]
        chances = SHARES[self.shares](yt, int(ys.max()) + 1)
        kept = torch.rand(len(yt), generator=torch.Generator().manual_seed(0)) < chances
        if self.tags:
            draws = torch.rand(int(ys.max()) + 1, _TAGS, generator=torch.Generator().manual_seed(0))
            ys, yt = ((draws.argsort(1) < 3).float()[y] for y in (ys, yt))
        held = len(xs) // 5
        return (xs[held:], ys[held:]), (xs[:held], ys[:held]), (xt[kept], yt[kept])

    def _domain(self, folder: Path, name: str) -> Domain:
        x, y = data.domain(folder, self.family, name)
        if not self.classes:
            return x, y
        rows, labels = (y[:, None] == torch.tensor(self.classes)).nonzero().T
        return x[rows], labels

    def build(self, x: Tensor, y: Tensor) -> nn.Sequential:
        """A fresh network for a source of ``x`` and ``y``: a body and a linear head."""

        def block(layer: nn.Module, norm: nn.Module, end: nn.Module) -> list[nn.Module]:
            return [layer, *[norm] * ("batch norm" in self.network), end]

        layers: list[nn.Module] = [nn.Flatten()]
        width = x[0].numel()
        if "conv" in self.network:
            conv, norm = (nn.Conv2d, nn.BatchNorm2d) if x.ndim == 4 else (nn.Conv1d, nn.BatchNorm1d)
            first = block(conv(x.shape[1], 8, 5, 2, 2), norm(8), nn.ReLU())
            layers = [*first, *block(conv(8, 16, 3, 2, 1), norm(16), nn.ReLU()), *layers]
            width = 16 * x[0, 0].numel() // 4 ** (x.ndim - 2)
        if "deep" in self.network:
            layers += block(nn.Linear(width, 2 * WIDTH), nn.BatchNorm1d(2 * WIDTH), nn.ReLU())
            width = 2 * WIDTH
        ends = {"tanh": nn.Tanh(), "sigmoid": nn.Sigmoid(), "layer norm": nn.LayerNorm(WIDTH)}
        end = next((ends[word] for word in ends if word in self.network), nn.ReLU())
        layers += block(nn.Linear(width, WIDTH), nn.BatchNorm1d(WIDTH), end)
        outputs = y.shape[1] if y.ndim == 2 else int(y.max()) + 1
        return nn.Sequential(nn.Sequential(*layers), nn.Linear(WIDTH, outputs))

    def optimise(self, parameters: list[nn.Parameter]) -> torch.optim.Optimizer:
        if self.optimizer == "adam":
            return torch.optim.Adam(parameters, 2e-3, fused=True)
        return torch.optim.SGD(parameters, 0.02, momentum=0.9, weight_decay=5e-4, fused=True)

    def loss(self, outputs: Tensor, labels: Tensor) -> Tensor:
        if self.tags:
            return F.binary_cross_entropy_with_logits(outputs, labels)
        return (F.mse_loss if labels.ndim == 2 else F.cross_entropy)(outputs, labels)

    def score(self, outputs: Tensor, labels: Tensor, source_labels: Tensor) -> float:
        """Out of 100: accuracy, F1 over tags, or 1 − RMSE / the source labels' deviation."""
        if self.tags:
            found = outputs > 0
            return float(200 * (found * labels).sum() / (found.sum() + labels.sum()))
        if labels.ndim == 2:
            return float(100 * (1 - F.mse_loss(outputs, labels).sqrt() / source_labels.std()))
        return float(100 * (outputs.argmax(1) == labels).float().mean())


_SKEWED, _DOMINANT = "skewed", "one dominant"
_THIRD, _HALF = "a third of the classes", "half of the classes"

_DESIGN = [
    Task("digits", "usps", "mnist", network="conv, batch norm", batch_size=64),
    Task("digits", "mnist", "usps", network="deep, sigmoid", batch_size=64),
    Task("digits", "usps", "mnist", _SKEWED, "deep"),
    Task("digits", "mnist", "usps", _THIRD, "deep, batch norm", "sgd"),
    Task("digits", "usps", "other mnist", _HALF, "deep", batch_size=128),
    Task("digits", "mnist", "other mnist", _DOMINANT, "deep", steps=900),
    Task("digits", "svhn", "mnist", network="conv", batch_size=64, steps=500),
    Task("digits", "usps", "mnist", network="deep", classes=(3, 5)),
    Task("digits", "mnist", "usps", _DOMINANT, "deep", classes=(4, 9)),
    Task("digits", "usps", "mnist", network="deep", tags=True, batch_size=64),
    Task("tilt", "usps", "mnist", network="deep", batch_size=64),
    Task("tilt", "mnist", "usps", "high values", "deep"),
    Task("office", "amazon", "webcam", network="batch norm", optimizer="sgd"),
    Task("office", "dslr", "amazon", network="layer norm", batch_size=16, steps=500),
    Task("office", "webcam", "amazon", network="batch norm", optimizer="sgd", steps=600),
    Task("office", "amazon", "webcam", _THIRD, "batch norm", "sgd"),
    Task("office", "webcam", "amazon", _SKEWED, batch_size=64),
    Task("office", "amazon", "amazon", network="tanh"),
    Task("genre", "clean", "f16", network="deep, batch norm", batch_size=128),
    Task("genre", "clean", "buccaneer", network="deep", steps=900),
    Task("genre", "clean", "factory", _HALF, "deep"),
    Task("genre", "f16", "destroyer", _SKEWED, "deep, layer norm", "sgd"),
    Task("genre", "clean", "destroyer", network="deep", classes=(1, 6)),
    Task("gas", "batch1", "batch2", network="deep"),
    Task("gas", "batch1", "batch6", network="deep, batch norm"),
    Task("gas", "batch6", "batch9", network="tanh", optimizer="sgd"),
    Task("gas", "batch2", "batch8", network="deep", batch_size=8, steps=500),
    Task("words", "books", "kitchen", batch_size=64),
    Task("words", "electronics", "dvd", network="batch norm", optimizer="sgd"),
    Task("words", "dvd", "electronics", _DOMINANT),
    Task("sentences", "kitchen", "books"),
    Task("heart", "cleveland", "hungarian", network="deep"),
    Task("heart", "cleveland", "switzerland", network="batch norm"),
    Task("heart", "hungarian", "va", optimizer="sgd"),
]

_SET_ASIDE = [
    Task("faces", "PIE05", "PIE07", batch_size=64),
    Task("faces", "PIE27", "PIE29", network="deep, batch norm", batch_size=64),
    Task("faces", "PIE09", "PIE05", network="layer norm", optimizer="sgd", steps=600),
    Task("faces", "PIE29", "PIE09", network="tanh", batch_size=128),
    Task("faces", "PIE07", "PIE27", _SKEWED, batch_size=64),
    Task("faces", "PIE27", "PIE05", _THIRD, "batch norm", batch_size=64),
    Task("faces", "PIE05", "PIE29", network="deep", classes=(10, 20)),
    Task("pacs", "photo", "art_painting", network="batch norm", optimizer="sgd"),
    Task("pacs", "photo", "sketch", batch_size=64),
    Task("pacs", "art_painting", "cartoon", network="layer norm", batch_size=16, steps=500),
    Task("pacs", "sketch", "photo", network="batch norm"),
    Task("pacs", "cartoon", "photo", _HALF, optimizer="sgd"),
    Task("pacs", "art_painting", "photo", _DOMINANT, steps=900),
    Task("pacs", "photo", "cartoon", classes=(1, 2)),
    Task("pacs", "cartoon", "art_painting", tags=True, batch_size=64),
    Task("activity", "group 1", "group 2", network="conv, batch norm"),
    Task("activity", "group 3", "group 4", network="conv", batch_size=64),
    Task("activity", "group 5", "group 6", _SKEWED, "conv"),
    Task("activity", "group 2", "group 5", _HALF, "deep", "sgd"),
    Task("activity", "group 4", "group 4", network="deep"),
    Task("surf", "amazon", "caltech", network="tanh", batch_size=256, steps=150),
    Task("surf", "caltech", "webcam", network="batch norm", optimizer="sgd"),
    Task("surf", "webcam", "amazon", batch_size=8, steps=500),
    Task("surf", "dslr", "webcam", network="sigmoid"),
    Task("surf", "caltech", "amazon", _SKEWED),
    Task("speech", "clean", "destroyer", network="deep, layer norm", optimizer="sgd"),
    Task("speech", "clean", "f16", network="deep"),
    Task("speech", "factory", "buccaneer", network="deep, batch norm"),
    Task("speech", "clean", "factory", _DOMINANT, "deep"),
    Task("adult", "Male", "Female", network="deep", batch_size=64),
    Task("adult", "Female", "Male", network="batch norm", batch_size=64),
    Task("bikes", "summer", "winter", network="deep", batch_size=64, steps=600),
    Task("bikes", "spring", "autumn", network="deep", batch_size=64, steps=600),
]

HALVES = {DESIGN: _DESIGN, SET_ASIDE: _SET_ASIDE}
TASKS = {task.name: task for tasks in HALVES.values() for task in tasks}
#: For builds with no data: scikit-learn's digits, tilted and faded.
STAND_IN = Task("stand-in", "upright", "tilted", network="deep", batch_size=64, steps=200)
