"""The benchmark's domains, by the name ``"<family>/<domain>"``, as tensors of a size for a CPU."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from sklearn.feature_extraction.text import TfidfVectorizer
from torch import Tensor

from diffot_lightning.replication import provenance, results
from diffot_lightning.replication.datasets import tables
from diffot_lightning.replication.datasets.digits import FILES, load_digits, stand_in_digits
from diffot_lightning.replication.datasets.tables import Table
from diffot_lightning.replication.parameters import require

Domain = tuple[Tensor, Tensor]

_ROWS = 2500  # at most, from each domain
_COMPONENTS = 256  # wide inputs are projected on this many principal axes, which use no label
_NOISES = np.array(["clean", "buccaneer", "destroyer", "f16", "factory"])
_PHOTOS = np.array(["amazon", "caltech", "dslr", "webcam"])


def _stored(path: Path, inputs: str = "X") -> Table:
    x, y, domain = tables.read_table(path, inputs)
    return x.astype(np.float32), y, domain


def _standardised(x: np.ndarray) -> np.ndarray:
    x = x[:, np.nanstd(x, 0) > 0]
    return np.nan_to_num((x - np.nanmean(x, 0)) / np.nanstd(x, 0))


def _projected(x: np.ndarray) -> np.ndarray:
    centred = torch.as_tensor(x - x.mean(0), dtype=torch.float32)
    axes = torch.linalg.eigh(centred.T @ centred).eigenvectors[:, -_COMPONENTS:]
    projected = centred @ axes
    return (projected / projected.std()).numpy()


def _stacked(domains: dict[str, tuple[np.ndarray, np.ndarray]]) -> Table:
    inputs, labels = map(np.concatenate, zip(*domains.values(), strict=True))
    return inputs, labels, np.repeat(list(domains), [len(y) for _, y in domains.values()])


def _digits(mnist: Path, _: Path, usps: Path, svhn: Path) -> Table:
    domains = {}
    for name in ("mnist", "usps"):
        x, y = load_digits(usps.parents[1], name, size=16)[: 2 * _ROWS]
        domains[name] = x[:_ROWS].numpy(), y[:_ROWS].numpy()
        domains[f"other {name}"] = x[_ROWS:].numpy(), y[_ROWS:].numpy()
    colour, y = _stored(svhn)[:2]
    grey = F.avg_pool2d(torch.tensor(colour).mean(3)[:, None], 2)
    grey = (grey - grey.mean((2, 3), keepdim=True)) / grey.std((2, 3), keepdim=True)
    return _stacked(domains | {"svhn": (grey.numpy(), y)})


def _tilted(*paths: Path) -> Table:
    """Digits turned by up to 45° either way. The label is the angle, in units of 45°."""
    x, _, domain = _digits(*paths)
    tilts = 2 * torch.rand(len(x), 1, generator=torch.Generator().manual_seed(0)) - 1
    cos, sin = (tilts * torch.pi / 4).cos(), (tilts * torch.pi / 4).sin()
    turns = torch.cat([cos, -sin, 0 * cos, sin, cos, 0 * cos], 1).view(-1, 2, 3)
    grid = F.affine_grid(turns, list(x.shape), align_corners=False)
    turned = F.grid_sample(torch.tensor(x) + 1, grid, align_corners=False) - 1
    return turned.numpy(), tilts.numpy(), domain


def _office(path: Path) -> Table:
    x, y, domain = _stored(path, "features")
    return _projected(x), y, domain


def _surf(*paths: Path) -> Table:
    x, y, domain = tables.read_surf(paths)
    return _projected(x), y - 1, _PHOTOS[domain]


def _audio(path: Path) -> Table:
    x, y, domain = tables.read_audio(path)
    return _standardised(x), y, _NOISES[domain]


def _table(path: Path) -> Table:
    x, y, domain = _stored(path)
    return _standardised(x), y, domain


def _gas(path: Path) -> Table:
    x, y, domain = _stored(path)
    return _standardised(np.arcsinh(x)), y, domain


def _bikes(path: Path) -> Table:
    x, y, domain = _table(path)
    return x, y[:, None] / 200, domain


def _activity(path: Path) -> Table:
    """Five people to a domain."""
    x, y, people = _stored(path)
    groups = np.array([f"group {(int(name[-2:]) + 4) // 5}" for name in people])
    return x.reshape(len(x), 6, 32, 4).mean(3) / x.std((0, 2))[:, None], y, groups


def _faces(path: Path) -> Table:
    x, y, domain = _stored(path)
    small = F.avg_pool2d(torch.tensor(x)[:, None], 2).flatten(1)
    return F.layer_norm(small, small.shape[1:]).numpy(), y, domain


def _words(path: Path) -> Table:
    reviews = pd.read_csv(path, sep="\t")
    counts = TfidfVectorizer(max_features=2000, sublinear_tf=True).fit_transform(reviews.text)
    return _projected(counts.toarray()), reviews.y.to_numpy(), reviews.domain.to_numpy(str)


@torch.no_grad()
def _sentences(path: Path) -> Table:
    """A quarter of the reviews: their first 64 tokens, through a frozen MiniLM."""
    from transformers import AutoModel, AutoTokenizer

    name, reviews = "sentence-transformers/all-MiniLM-L6-v2", pd.read_csv(path, sep="\t")[::4]
    tokenizer, model = AutoTokenizer.from_pretrained(name), AutoModel.from_pretrained(name)
    tokens = tokenizer(
        list(reviews.text), truncation=True, max_length=64, padding=True, return_tensors="pt"
    )
    batches = zip(tokens.input_ids.split(50), tokens.attention_mask.split(50), strict=True)
    x = [
        (model(ids, mask)[0] * mask[..., None]).sum(1) / mask.sum(1, True) for ids, mask in batches
    ]
    return _projected(torch.cat(x).numpy()), reviews.y.to_numpy(), reviews.domain.to_numpy(str)


@torch.no_grad()
def _pacs(path: Path) -> Table:
    """The pictures through a frozen ResNet-18."""
    import timm

    x, y, domain = _stored(path)
    model = timm.create_model("resnet18.tv_in1k", pretrained=True, num_classes=0).eval()
    pixels = (torch.tensor(x) / 255 - torch.tensor([0.485, 0.456, 0.406])) / 0.226
    features = [model(batch.permute(0, 3, 1, 2)) for batch in pixels.split(100)]
    return _projected(torch.cat(features).numpy()), y, domain


def _stand_in() -> Table:
    parts = [[tensor.numpy() for tensor in part.tensors] for part in stand_in_digits(size=8)]
    return _stacked({"upright": (parts[0][0], parts[0][1]), "tilted": (parts[1][0], parts[1][1])})


@dataclass(frozen=True)
class Family:
    """Files in the data folder, and how to turn them into a table."""

    read: Callable[..., Table]
    files: tuple[str, ...] = ()


_DIGITS = (*FILES["mnist"]["train"], *FILES["usps"]["train"], "shifts/svhn_recropped.npz")

FAMILIES = {
    "digits": Family(_digits, _DIGITS),
    "tilt": Family(_tilted, _DIGITS),
    "office": Family(_office, (tables.OFFICE_31,)),
    "genre": Family(_audio, ("wbt/MGR.npy",)),
    "gas": Family(_gas, ("shifts/gas_drift.npz",)),
    "words": Family(_words, ("shifts/amazon_reviews.tsv.gz",)),
    "sentences": Family(_sentences, ("shifts/amazon_reviews.tsv.gz",)),
    "heart": Family(_table, ("shifts/heart_disease.npz",)),
    "faces": Family(_faces, ("shifts/pie32.npz",)),
    "pacs": Family(_pacs, ("shifts/pacs64.npz",)),
    "activity": Family(_activity, ("shifts/har.npz",)),
    "surf": Family(_surf, tuple(tables.SURF.values())),
    "speech": Family(_audio, ("wbt/MSD.npy",)),
    "adult": Family(_table, ("shifts/adult.npz",)),
    "bikes": Family(_bikes, ("shifts/bike_sharing.npz",)),
    "stand-in": Family(_stand_in),
}


def files(folder: Path, family: str) -> list[Path]:
    """What a family reads."""
    return [require(folder / name, f"the {family} data") for name in FAMILIES[family].files]


@cache
def _family(folder: Path, family: str) -> list[np.ndarray]:
    """A family's table, kept under ``runs/features`` because some take a minute to make."""
    paths = files(folder, family)
    key = results.key(provenance.data_digests(paths))
    kept = results.output_folder() / "runs" / "features" / f"{family}-{key}.npz"
    if not kept.exists():
        with results.written(kept) as partial, partial.open("wb") as file:
            np.savez(file, *FAMILIES[family].read(*paths))
    return tables.read_arrays(kept, "arr_0", "arr_1", "arr_2")


def domain(folder: Path, family: str, name: str) -> Domain:
    """A domain's inputs and labels, in a fixed shuffled order."""
    x, y, domains = _family(folder, family)
    rows = np.random.default_rng(0).permutation(np.flatnonzero(domains == name))[:_ROWS]
    labels = torch.tensor(y[rows])
    return torch.tensor(x[rows]).float(), labels.long() if y.ndim == 1 else labels.float()
