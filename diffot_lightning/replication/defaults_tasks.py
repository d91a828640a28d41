"""Small adaptation tasks, which between them vary all that a default must survive."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from scipy.io import loadmat
from torch import Tensor, nn

from diffot_lightning.replication.digits_data import digit_files, load_digits, stand_in_digits
from diffot_lightning.replication.parameters import require

Domain = tuple[Tensor, Tensor]

ROLES = ("working", "set aside", "fresh")

_DIGIT_ROWS = 7000
_NOISES = ("noiseless", "buccaneer2", "destroyerengine", "f16", "factory2")
_FILES = {
    "office": "office31_resnet50.npz",
    "genre": "wbt/MGR.npy",
    "speech": "wbt/MSD.npy",
    "surf/amazon": "wbt/office_caltech_surf/amazon_SURF_L10.mat",
    "surf/caltech": "wbt/office_caltech_surf/Caltech10_SURF_L10.mat",
}


def _everything(labels: Tensor) -> Tensor:
    return torch.ones(len(labels), dtype=torch.bool)


def _every_third(labels: Tensor) -> Tensor:
    return labels % 3 == 1


def _two_thirds(labels: Tensor) -> Tensor:
    return labels % 3 != 1


def _first_five(labels: Tensor) -> Tensor:
    return labels < 5


def _thinned(kept: Tensor) -> Tensor:
    """Keep each row with its own probability, and the same rows every time."""
    return torch.rand(len(kept), generator=torch.Generator().manual_seed(0)) < kept


def _mostly_one(labels: Tensor) -> Tensor:
    """All of the first class, and 15% of the others."""
    return _thinned(torch.where(labels == 0, 1.0, 0.15))


def _skewed(labels: Tensor) -> Tensor:
    """Each class is about three quarters as common as the one before: 13 to 1 over ten."""
    return _thinned(0.75**labels)


@dataclass(frozen=True)
class Task:
    """Two domains, a network and a way to train it."""

    source: str
    target: str
    #: "relu", "sigmoid", "tanh", "layer norm" or "relu × 100".
    features: str
    optimizer: str
    batch_size: int
    batch_norm: bool = False
    convolutional: bool = False
    steps: int = 500
    #: "working" tasks guided the default. "set aside" ones were not screened on, but their results
    #: prompted redesigns. "fresh" ones were fixed after the design, and before their first run.
    role: str = "working"
    #: If given, the labels are merged into this many classes, by their remainder.
    classes: int = 0
    source_rows: Callable[[Tensor], Tensor] = _everything
    target_rows: Callable[[Tensor], Tensor] = _everything

    @property
    def regression(self) -> bool:
        return self.source.startswith("tilted")

    def files(self, folder: Path) -> list[Path]:
        """What the task reads."""
        return [path for name in (self.source, self.target) for path in _files(folder, name)]

    def load(self, folder: Path) -> tuple[Domain, Domain]:
        """The source and the target. The target's labels are for scoring alone."""
        (xs, ys), (xt, yt) = _domain(folder, self.source), _domain(folder, self.target)
        if self.classes:
            ys, yt = ys % self.classes, yt % self.classes
        kept_s, kept_t = self.source_rows(ys), self.target_rows(yt)
        return (xs[kept_s], ys[kept_s]), (xt[kept_t], yt[kept_t])

    def network(self, x: Tensor, y: Tensor) -> nn.Sequential:
        """A fresh network for a source of ``x`` and ``y``: a body and a linear head."""

        def norm(kind: type[nn.Module], width: int) -> list[nn.Module]:
            return [kind(width)] if self.batch_norm else []

        inputs = x[0].numel()
        if self.convolutional:
            trunk = [nn.Conv2d(1, 16, 5, 2, 2), *norm(nn.BatchNorm2d, 16), nn.ReLU()]
            trunk += [nn.Conv2d(16, 32, 3, 2, 1), *norm(nn.BatchNorm2d, 32), nn.ReLU()]
            trunk, inputs = [*trunk, nn.Flatten()], 2 * inputs
        elif inputs > 512:  # features that a network or a codebook has already made
            trunk = []
        else:
            trunk = [nn.Flatten(), nn.Linear(inputs, 128), *norm(nn.BatchNorm1d, 128), nn.ReLU()]
            inputs = 128
        gain = 100 if self.features == "relu × 100" else 1
        ending = {"sigmoid": nn.Sigmoid(), "tanh": nn.Tanh(), "layer norm": nn.LayerNorm(128)}
        last = [nn.Linear(inputs, 128), *norm(nn.BatchNorm1d, 128)]
        body = nn.Sequential(*trunk, *last, ending.get(self.features, nn.ReLU()), _Gain(gain))
        return nn.Sequential(body, _Head(1 if self.regression else int(y.max()) + 1, gain))

    def optimise(self, network: nn.Module) -> torch.optim.Optimizer:
        """The optimiser, at a rate that suits the source."""
        if self.optimizer == "adam":
            return torch.optim.Adam(network.parameters(), 1e-3, fused=True)
        rate = 0.05 if self.features == "sigmoid" else 0.01
        return torch.optim.SGD(network.parameters(), rate, momentum=0.9, fused=True)

    def loss(self, outputs: Tensor, labels: Tensor) -> Tensor:
        return (F.mse_loss if self.regression else F.cross_entropy)(outputs, labels)

    def score(self, outputs: Tensor, labels: Tensor, source_labels: Tensor) -> float:
        """Accuracy in percent on the classes that the source has, or the RMSE in degrees."""
        if self.regression:
            return float(_TILT * F.mse_loss(outputs, labels).sqrt())
        known = torch.isin(labels, source_labels)
        return float(100 * (outputs.argmax(1) == labels)[known].float().mean())


class _Gain(nn.Module):
    def __init__(self, gain: float) -> None:
        super().__init__()
        self.gain = gain

    def forward(self, x: Tensor) -> Tensor:
        return x if self.gain == 1 else x * self.gain


class _Head(nn.Linear):
    """Undoes the gain, so that only the alignment can tell that the features are scaled."""

    def __init__(self, outputs: int, gain: float) -> None:
        super().__init__(128, outputs)
        self.gain = gain

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input if self.gain == 1 else input / self.gain)


TASKS = {
    "USPS→MNIST": Task("usps", "mnist", "relu", "adam", 128, True, convolutional=True),
    "MNIST→USPS": Task("mnist", "usps", "sigmoid", "sgd", 64),
    "USPS→skewed MNIST": Task("usps", "mnist", "relu", "adam", 128, target_rows=_skewed),
    "MNIST→MNIST": Task("mnist", "mnist/rest", "relu × 100", "adam", 32),
    "Tilt, USPS→MNIST": Task("tilted usps", "tilted mnist", "relu", "adam", 64),
    "Amazon→Webcam": Task("office/amazon", "office/webcam", "relu", "adam", 64),
    "Amazon→a third of Webcam": Task(
        "office/amazon", "office/webcam", "relu", "adam", 96, target_rows=_every_third
    ),
    "DSLR→Amazon": Task("office/dslr", "office/amazon", "layer norm", "sgd", 16),
    "Genre→F16": Task("genre/noiseless", "genre/f16", "relu", "adam", 128, True),
    "Genre→Buccaneer, long": Task(
        "genre/noiseless", "genre/buccaneer2", "relu", "adam", 32, steps=5000
    ),
    "MNIST→MNIST, two uneven classes": Task(
        "mnist", "mnist/rest", "relu", "adam", 64, classes=2, target_rows=_mostly_one
    ),
    "MNIST→MNIST, three uneven classes": Task(
        "mnist", "mnist/rest", "relu", "adam", 64, classes=3, target_rows=_mostly_one
    ),
    "Amazon→Webcam, two uneven classes": Task(
        "office/amazon", "office/webcam", "relu", "adam", 64, classes=2, target_rows=_mostly_one
    ),
    "Two thirds of Webcam→Amazon": Task(
        *("office/webcam", "office/amazon", "relu", "adam", 64, True),
        source_rows=_two_thirds,
        role="set aside",
    ),
    "MNIST→a third of USPS": Task(
        *("mnist", "usps", "relu", "adam", 64),
        convolutional=True,
        target_rows=_every_third,
        role="set aside",
    ),
    "Speech→Destroyer": Task(
        "speech/noiseless", "speech/destroyerengine", "layer norm", "sgd", 32, role="set aside"
    ),
    "Amazon→DSLR": Task("office/amazon", "office/dslr", "relu × 100", "sgd", 32, role="set aside"),
    "SURF Amazon→Caltech": Task(
        "surf/amazon", "surf/caltech", "tanh", "adam", 512, steps=200, role="set aside"
    ),
    "MNIST→skewed MNIST": Task(
        "mnist", "mnist/rest", "relu", "adam", 64, role="fresh", target_rows=_skewed
    ),
    "USPS→half of MNIST": Task(
        "usps", "mnist", "relu", "adam", 64, role="fresh", target_rows=_first_five
    ),
    "Webcam→a third of Amazon": Task(
        *("office/webcam", "office/amazon", "layer norm", "sgd", 64),
        role="fresh",
        target_rows=_every_third,
    ),
    "Genre→half of Factory": Task(
        *("genre/noiseless", "genre/factory2", "relu", "adam", 64),
        role="fresh",
        target_rows=_first_five,
    ),
    "DSLR→Amazon, two uneven classes": Task(
        *("office/dslr", "office/amazon", "relu", "adam", 32),
        role="fresh",
        classes=2,
        target_rows=_mostly_one,
    ),
    "Webcam→Amazon, three uneven classes": Task(
        *("office/webcam", "office/amazon", "relu", "adam", 64),
        role="fresh",
        classes=3,
        target_rows=_mostly_one,
    ),
}

#: For builds with no data: scikit-learn's digits, tilted and faded.
STAND_INS = {"Stand-in digits": Task("stand-in/0", "stand-in/1", "relu", "adam", 64, steps=200)}

_TILT = 45  # degrees either way, and the unit of the regression's labels


def _files(folder: Path, name: str) -> list[Path]:
    family = name.removeprefix("tilted ").split("/")[0]
    if family in ("usps", "mnist"):
        return digit_files(folder, family, "train")
    if family == "stand-in":
        return []
    return [require(folder / _FILES.get(name, _FILES.get(family, "")), f"the {family} features")]


@cache
def _domain(folder: Path, name: str) -> Domain:
    family, _, part = name.partition("/")
    if family == "stand-in":
        x, y = stand_in_digits(size=8)[int(part)].tensors
        return x, y
    if name.startswith("tilted "):
        return _tilted(*_domain(folder, name.removeprefix("tilted ")))
    if family in ("usps", "mnist"):
        x, y = load_digits(folder, family, size=16).tensors
        rows = slice(_DIGIT_ROWS, 2 * _DIGIT_ROWS) if part else slice(_DIGIT_ROWS)
        return x[rows].clone(), y[rows]

    path = _files(folder, name)[0]
    if family == "office":
        with np.load(path) as stored:
            chosen = stored["domain"] == part
            features, labels = stored["features"][chosen], stored["y"][chosen]
    elif family == "surf":
        stored = loadmat(path)
        counts, labels = stored["fts"].astype(float), stored["labels"].ravel() - 1
        features = np.sqrt(counts.shape[1] * counts / counts.sum(1, keepdims=True))
    else:
        table = np.load(path)
        features = np.delete(table[:, :58], 17, axis=1)  # that column is constant
        features = (features - features.mean(0)) / features.std(0)
        chosen = table[:, 59] == _NOISES.index(part)
        features, labels = features[chosen], table[chosen, 58]
    return torch.tensor(features).float(), torch.tensor(labels).long()


def _tilted(images: Tensor, digits: Tensor) -> Domain:
    """Turn each image by a random angle, which becomes its label."""
    generator = torch.Generator().manual_seed(int(digits.sum()))
    tilts = 2 * torch.rand(len(images), 1, generator=generator) - 1
    cos, sin = torch.deg2rad(_TILT * tilts).cos(), torch.deg2rad(_TILT * tilts).sin()
    turns = torch.cat([cos, -sin, 0 * cos, sin, cos, 0 * cos], 1).view(-1, 2, 3)
    grid = F.affine_grid(turns, list(images.shape), align_corners=False)
    return F.grid_sample(images + 1, grid, align_corners=False) - 1, tilts
