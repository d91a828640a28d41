"""Dense shifts: retinal vessels between two cameras, and scenes composed of real digits."""

from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import interpolate

from diffot_lightning.replication.datasets.digits import digit_files, load_digits, stand_in_digits
from diffot_lightning.replication.datasets.tables import read_table
from diffot_lightning.replication.parameters import require

STAND_IN = "Stand-in digit scenes"
TASKS = {
    "DRIVE→CHASE": ("drive", "chase"),
    "CHASE→DRIVE": ("chase", "drive"),
    "USPS→MNIST scenes": ("usps", "mnist"),
    "MNIST→USPS scenes": ("mnist", "usps"),
    "MNIST→MNIST on photographs": ("mnist", "photographs"),
}
#: The label of a pixel outside the camera's field of view.
IGNORED = 255

_RETINA, _PACS = "shifts/retina_vessels.npz", "shifts/pacs64.npz"
_DIGIT, _CELLS, _SCENES = 16, 2, 1000  # a digit's side, the digits along a scene's, and the scenes


@dataclass(frozen=True)
class Images:
    """(n, channels, h, w) pixels from 0 to 1, and each pixel's class."""

    pixels: Tensor
    classes: Tensor


@dataclass(frozen=True)
class Domain:
    """The images to train on or adapt to, and others to score on."""

    train: Images
    test: Images


def files(folder: Path, task: str) -> list[Path]:
    """What a task reads."""
    if task == STAND_IN:
        return []
    if "drive" in TASKS[task]:
        return [require(folder / _RETINA, "DRIVE and CHASE_DB1 at 384 pixels, as the guide says")]
    if "photographs" in TASKS[task]:
        return [
            require(folder / _PACS, "PACS at 64 pixels"),
            *digit_files(folder, "mnist", "train"),
        ]
    return [path for name in TASKS[task] for path in digit_files(folder, name, "train")]


@cache
def load(folder: Path, task: str) -> tuple[Domain, Domain]:
    """The source and the target. The target's classes are for scoring alone."""
    if task == STAND_IN:
        source, target = (_scenes(*data.tensors) for data in stand_in_digits(size=_DIGIT)[:2])
    elif "drive" in TASKS[task]:
        source, target = (_retinas(files(folder, task)[0], name) for name in TASKS[task])
    elif "photographs" in TASKS[task]:
        source, target = _on_photographs(folder)
    else:
        source, target = (_scenes(*load_digits(folder, name).tensors) for name in TASKS[task])
    return source, target


def _retinas(path: Path, camera: str) -> Domain:
    """DRIVE by its official split, and CHASE by person: the first seven train."""
    with np.load(path, allow_pickle=False) as stored:
        own = stored["domain"] == camera
        pixels, vessels, view, names = (stored[key][own] for key in ("X", "y", "fov", "image"))
    numbers = np.array([int("".join(filter(str.isdigit, name))[:2]) for name in names])
    trains = torch.from_numpy(numbers > 20 if camera == "drive" else numbers <= 7)
    images = torch.from_numpy(pixels).permute(0, 3, 1, 2) / 255
    classes = torch.from_numpy(np.where(view, vessels, IGNORED)).long()
    return Domain(*(Images(images[rows], classes[rows]) for rows in (trains, ~trains)))


def _on_photographs(folder: Path) -> tuple[Domain, Domain]:
    """Digits on black, and other digits that invert a photograph, as in MNIST-M (Ganin et al.)."""
    digits, labels = load_digits(folder, "mnist").tensors
    images, _, style = read_table(folder / _PACS)
    photos = torch.from_numpy(np.random.default_rng(0).permutation(images[style == "photo"]))
    grounds = interpolate(photos[:_SCENES].permute(0, 3, 1, 2) / 255, _CELLS * _DIGIT, mode="area")
    black = torch.zeros_like(grounds)
    return _scenes(digits[::2], labels[::2], black), _scenes(digits[1::2], labels[1::2], grounds)


def _scenes(digits: Tensor, labels: Tensor, grounds: Tensor | float = 0) -> Domain:
    """Four digits to a scene. A pixel of ink has its digit plus 1 for a class, and any other 0."""
    count = min(_SCENES, len(digits) // _CELLS**2)
    digits, labels = digits[: count * _CELLS**2], labels[: count * _CELLS**2]
    ink = (interpolate(digits, _DIGIT, mode="bilinear", antialias=True) + 1) / 2
    classes = (ink > 0.5 * ink.amax((2, 3), keepdim=True)) * (labels.view(-1, 1, 1, 1) + 1)

    def tiled(cells: Tensor) -> Tensor:
        grid = cells.view(count, _CELLS, _CELLS, _DIGIT, _DIGIT).transpose(2, 3)
        return grid.reshape(count, 1, _CELLS * _DIGIT, _CELLS * _DIGIT)

    pixels, classes, split = (tiled(ink) - grounds).abs(), tiled(classes)[:, 0], count * 3 // 4
    return Domain(Images(pixels[:split], classes[:split]), Images(pixels[split:], classes[split:]))
