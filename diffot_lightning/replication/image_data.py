"""What the ResNet-50 protocols train on: augmented images, cached features, or a simulation."""

import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset
from torchvision.transforms import v2
from tqdm import tqdm

from diffot_lightning.replication import provenance, results
from diffot_lightning.replication.datasets.tables import read_arrays
from diffot_lightning.replication.image_folders import Domains, plain, spelt_once, visible

_TO_TENSOR = v2.Compose(
    [
        v2.ToDtype(torch.float32, scale=True),
        v2.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]),
    ]
)


def read_image(path: str | Path) -> Tensor:
    """The (3, height, width) pixels as a viewer shows them: upright, and over white if clear.

    They are bytes or, for deeper images, floats from 0 to 1.
    """
    with Image.open(path) as file:
        image = ImageOps.exif_transpose(file)
    if image.mode.startswith(("I", "F")):  # converting these to RGB would clip them at 255
        grey = torch.from_numpy(np.array(image, np.float32))
        white = 65535 if image.mode != "F" else 1 if grey.max() <= 1 else 255
        return (grey / white).clamp(0, 1).expand(3, -1, -1)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return v2.functional.pil_to_tensor(image.convert("RGB"))


class Images(Dataset):
    """Image files as normalised RGB tensors, with their labels if there are any.

    Parameters
    ----------
    view : {"train", "ten-crops", "centre"}
        A random crop and flip; the ten test crops, stacked; or the centre, as for ImageNet.
    crop : int
        The side of a crop. Images are first resized to 8/7 of it, so 256 for 224.
    """

    def __init__(self, paths: np.ndarray, labels: np.ndarray | None, view: str, crop: int) -> None:
        self.paths, self.labels = paths, labels
        side = crop * 8 // 7
        views: dict[str, list[Callable[..., Any]]] = {
            "train": [
                v2.Resize((side, side)),
                v2.RandomResizedCrop(crop),
                v2.RandomHorizontalFlip(),
            ],
            "ten-crops": [v2.Resize((side, side)), v2.TenCrop(crop), torch.stack],
            "centre": [v2.Resize(side), v2.CenterCrop(crop)],
        }
        self.transform = v2.Compose([*views[view], _TO_TENSOR])

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> Any:
        pixels = self.transform(read_image(self.paths[index]))
        return pixels if self.labels is None else (pixels, int(self.labels[index]))


def frozen_features(
    domains: Domains, network: Callable[[], nn.Module], name: str, crop: int, workers: int = 0
) -> Domains:
    """Replace each image by the network's features of its centre crop.

    They are cached under ``runs/features``, by the network's ``name`` and the images' contents.
    """
    features = {}
    for domain, paths in domains.inputs.items():
        key = results.key([name, crop, [provenance.digest(Path(path)) for path in paths]])
        cached = results.output_folder() / "runs" / "features" / f"{domain}-{key}.npy"
        if not cached.exists():
            model = network().eval()
            loader = DataLoader(Images(paths, None, "centre", crop), 32, num_workers=workers)
            with torch.no_grad():
                rows: list[Tensor] = [model(batch) for batch in tqdm(loader, domain, delay=2)]
            with results.written(cached) as partial, partial.open("wb") as file:
                np.save(file, torch.cat(rows).numpy())
        features[domain] = np.load(cached)
    return Domains(domains.classes, features, domains.labels)


def unpacked(archive: Path) -> Path:
    """The folder of domains in a zip file, which is unpacked once, under ``runs/images``."""
    folder = results.output_folder() / "runs" / "images" / provenance.digest(archive)[:12]
    if not folder.exists():
        with results.written(folder) as partial:
            shutil.unpack_archive(archive, partial, "zip")
    inner = [entry for entry in visible(folder) if entry.is_dir()]
    return inner[0] if len(inner) == 1 else folder


def read_features(path: Path) -> Domains:
    """Read an ``.npz`` of ``features`` (n, d), ``y`` (n,), ``domain`` (n,) and ``classes``."""
    features, labels, domain, names = read_arrays(path, "features", "y", "domain", "classes")
    features, domain = features.astype(np.float32), domain.astype(str)
    classes = [plain(name) for name in names.astype(str)]
    rows = {
        key: domain == name for key, name in spelt_once(np.unique(domain).tolist(), path).items()
    }
    for name, own in rows.items():
        if (found := np.unique(labels[own]).tolist()) != list(range(len(classes))):
            raise ValueError(
                f"In {path}, domain {name!r} has the labels {found}. Every domain needs each of "
                f"0 to {len(classes) - 1}, the positions in `classes`."
            )
    return Domains(
        classes,
        {name: features[own] for name, own in rows.items()},
        {name: labels[own].astype(np.int64) for name, own in rows.items()},
    )


def simulated_features(classes: int = 12, rows: int = 40, width: int = 64) -> Domains:
    """A stand-in: Gaussian classes, which the second domain moves together and one by one."""
    rng = np.random.default_rng(0)
    centres = 0.6 * rng.normal(size=(classes, width))
    shift = 0.8 * rng.normal(size=width) + 0.4 * rng.normal(size=(classes, width))
    labels = np.repeat(np.arange(classes), rows)
    inputs = {
        name: (means[labels] + rng.normal(size=(len(labels), width))).astype(np.float32)
        for name, means in (("source", centres), ("target", centres + shift))
    }
    return Domains([f"class {k}" for k in range(classes)], inputs, dict.fromkeys(inputs, labels))
