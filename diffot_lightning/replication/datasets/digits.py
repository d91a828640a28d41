"""MNIST, USPS and SVHN as tensors in memory, and a bundled stand-in that needs no files."""

import gzip
from pathlib import Path

import numpy as np
import torch
from scipy.io import loadmat
from scipy.ndimage import rotate
from sklearn import datasets
from torch import Tensor
from torch.nn.functional import interpolate
from torch.utils.data import TensorDataset

from diffot_lightning.replication.parameters import one_of, require

#: A stand-in for SVHN: 9,360 digits of its test split, cropped again from the photographs.
RECROPPED = "recropped"
#: Each domain's files in the data folder, under the names that torchvision gives its downloads.
FILES: dict[str, dict[str, tuple[str, ...]]] = {
    "mnist": {
        "train": ("MNIST/raw/train-images-idx3-ubyte.gz", "MNIST/raw/train-labels-idx1-ubyte.gz"),
        "test": ("MNIST/raw/t10k-images-idx3-ubyte.gz", "MNIST/raw/t10k-labels-idx1-ubyte.gz"),
    },
    "usps": {"train": ("USPS/usps.bz2",), "test": ("USPS/usps.t.bz2",)},
    "svhn": {"train": ("SVHN/train_32x32.mat",), "test": ("SVHN/test_32x32.mat",)},
    RECROPPED: {"train": ("shifts/svhn_recropped.npz",)},
}


def digit_files(folder: Path, domain: str, split: str) -> list[Path]:
    """The files of one split. A missing one is an error that says what to put where."""
    splits = FILES[one_of("digit domain", domain, FILES)]
    names = splits[one_of("split", split, splits)]
    contents = f"{domain.upper()}'s file (the notebook's `download` parameter fetches it)"
    if domain == RECROPPED:
        contents = "house numbers as `X`, (n, 32, 32, 3) bytes, and their digits as `y`"
    return [require(folder / name, contents) for name in names]


def download_digits(folder: Path, domain: str) -> None:
    """Fetch a domain into the data folder with torchvision, which checks each file's MD5."""
    from torchvision.datasets import MNIST, SVHN, USPS

    for split in ("train", "test"):
        if domain == "mnist":
            MNIST(folder, train=split == "train", download=True)
        elif domain == "usps":
            USPS(folder / "USPS", train=split == "train", download=True)
        elif domain == "svhn":
            SVHN(folder / "SVHN", split=split, download=True)


def load_digits(
    folder: Path, domain: str, split: str = "train", *, size: int = 28, channels: int = 1
) -> TensorDataset:
    """Read one split of ``"mnist"``, ``"usps"``, ``"svhn"`` or ``"recropped"``.

    Returns
    -------
    TensorDataset
        Images of shape ``(n, channels, size, size)`` in [−1, 1], and their digits.
    """
    files = digit_files(folder, domain, split)
    if domain == "mnist":
        pixels, labels = _idx(files[0], header=16), _idx(files[1], header=8)
        images = pixels.reshape(-1, 1, 28, 28) / np.float32(127.5) - 1
    elif domain == "usps":
        rows, classes = datasets.load_svmlight_file(files[0], n_features=256, zero_based=False)
        images, labels = rows.toarray().reshape(-1, 1, 16, 16), classes - 1
    elif domain == RECROPPED:
        with np.load(files[0], allow_pickle=False) as archive:
            images = archive["X"].transpose(0, 3, 1, 2) / np.float32(127.5) - 1
            labels = archive["y"]
    else:
        matrices = loadmat(files[0])
        images = matrices["X"].transpose(3, 2, 0, 1) / np.float32(127.5) - 1
        labels = matrices["y"].ravel() % 10  # SVHN calls zero "10".
    return _dataset(images, labels, size, channels)


def stand_in_digits(*, size: int = 28, channels: int = 1) -> list[TensorDataset]:
    """Scikit-learn's 8×8 digits as a source, a target to adapt on, and a target to score.

    The three parts are disjoint. The targets are tilted and have fainter strokes.
    """
    bundled = datasets.load_digits()
    order = np.random.default_rng(0).permutation(len(bundled.target))
    parts = []
    for part, rows in enumerate(np.split(order, [700, 1400])):
        images = bundled.images[rows] / 16
        if part:
            images = 0.7 * rotate(images, 15, axes=(1, 2), reshape=False, order=1)
        parts.append(_dataset(2 * images[:, None] - 1, bundled.target[rows], size, channels))
    return parts


def _idx(path: Path, header: int) -> np.ndarray:
    return np.frombuffer(gzip.decompress(path.read_bytes()), np.uint8, offset=header)


def _dataset(images: np.ndarray, labels: np.ndarray, size: int, channels: int) -> TensorDataset:
    pixels: Tensor = torch.as_tensor(images, dtype=torch.float32)
    if pixels.shape[-1] != size:
        pixels = interpolate(pixels, size, mode="bilinear", antialias=True).clamp_(-1, 1)
    if channels == 1:
        pixels = pixels.mean(1, keepdim=True)
    return TensorDataset(pixels.expand(-1, channels, -1, -1), torch.tensor(labels).long())
