"""Pairs of real domains for the estimators, split in two by data set.

The default of ``TransportClassifier`` was designed on ``DESIGN``, and revised once after its first
run on ``SET_ASIDE``. ``UNSEEN`` holds other pairs of two of those data sets, which guided nothing.
"""

from collections.abc import Callable, Iterable
from functools import partial
from itertools import pairwise, permutations
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.impute import SimpleImputer

from diffot_lightning.replication.datasets import eeg as eeg_data
from diffot_lightning.replication.datasets import wbt as wbt_data
from diffot_lightning.replication.parameters import require

DESIGN = ("eeg", "office-31", "audio", "gas")
SET_ASIDE = ("activity", "faces", "heart", "reviews")
UNSEEN = ("other subjects", "other poses")

# Domains are cut down, in rows and in width, so that the peers finish in minutes.
MOST_ROWS = 800
_WORDS = 600
_CHANNELS = 22


class Pair(NamedTuple):
    """A labelled source, and a target whose labels only score."""

    Xs: np.ndarray
    ys: np.ndarray
    Xt: np.ndarray
    yt: np.ndarray


Pairs = tuple[dict[str, Pair], tuple[Path, ...]]


def _pairs(
    X: np.ndarray, y: np.ndarray, domain: np.ndarray, names: Iterable[tuple[object, object]]
) -> dict[str, Pair]:
    def draw(name: object) -> tuple[np.ndarray, np.ndarray]:
        rows = np.random.default_rng(0).permutation(np.flatnonzero(domain == name))[:MOST_ROWS]
        return X[rows].astype(float), y[rows]

    return {f"{source}→{target}": Pair(*draw(source), *draw(target)) for source, target in names}


def _read(file: Path, features: str = "X") -> list[np.ndarray]:
    contents = f"an archive with the arrays {features}, y and domain"
    with np.load(require(file, contents), allow_pickle=False) as archive:
        return [archive[key] for key in (features, "y", "domain")]


def _eeg(folder: Path) -> Pairs:
    pairs: dict[str, Pair] = {}
    files: tuple[Path, ...] = ()
    for task, subjects in (
        ("mi2-reconstructed", (1, 3, 5, 7, 9, 1)),
        ("physionet-feet", (1, 15, 42)),
    ):
        cohort = eeg_data.load(task, folder)
        step = -(-cohort.covs.shape[1] // _CHANNELS)
        found = _pairs(cohort.covs[:, ::step, ::step], cohort.y, cohort.subject, pairwise(subjects))
        pairs |= {f"{task} {name}": pair for name, pair in found.items()}
        files += cohort.files
    return pairs, files


def _office(folder: Path) -> Pairs:
    X, y, domain = _read(file := folder / "office31_resnet50.npz", "features")
    return _pairs(X[:, ::4], y, domain, permutations(np.unique(domain), 2)), (file,)


def _audio(folder: Path) -> Pairs:
    pairs: dict[str, Pair] = {}
    files: tuple[Path, ...] = ()
    for task in ("music-speech", "music-genre"):
        data = wbt_data.load(task, folder)
        found = _pairs(data.X, data.y, data.domain, pairwise(wbt_data.TASKS[task][1]))
        pairs |= {f"{task} {name}": pair for name, pair in found.items()}
        files += data.files
    return pairs, files


def _gas(folder: Path) -> Pairs:
    X, y, domain = _read(file := folder / "shifts/gas_drift.npz")
    batches = np.unique(domain)
    names = dict.fromkeys([*((batches[0], later) for later in batches[1:]), *pairwise(batches)])
    return _pairs(X, y, domain, names), (file,)


def _activity(subjects: slice, folder: Path) -> Pairs:
    """Each axis of a window gives its mean, its extremes and its log power in four bands."""
    windows, y, domain = _read(file := folder / "shifts/har.npz")
    windows = windows.astype(float)
    power = np.abs(np.fft.rfft(windows)) ** 2
    bands = np.log(np.add.reduceat(power, [1, 4, 10, 25], axis=2) + 1e-6).reshape(len(y), -1)
    X = np.hstack([windows.mean(2), windows.min(2), windows.max(2), bands])
    return _pairs(X, y, domain, np.unique(domain)[subjects].reshape(-1, 2).tolist()), (file,)


def _faces(frontal: bool, folder: Path) -> Pairs:
    """Images at 16×16 pixels and unit length, in the pairs with or without the frontal pose."""
    images, y, domain = _read(file := folder / "shifts/pie32.npz")
    X = images.reshape(-1, 16, 2, 16, 2).mean((2, 4)).reshape(len(y), -1)
    X /= np.linalg.norm(X, axis=1, keepdims=True)
    names = [pair for pair in permutations(np.unique(domain), 2) if ("PIE27" in pair) == frontal]
    return _pairs(X, y, domain, names), (file,)


def _heart(folder: Path) -> Pairs:
    """Missing values take the source's median. A column that the source lacks is dropped."""
    X, y, domain = _read(file := folder / "shifts/heart_disease.npz")
    pairs = _pairs(X, y, domain, permutations(np.unique(domain), 2))
    for name, (Xs, ys, Xt, yt) in pairs.items():
        known = ~np.isnan(Xs).all(0)
        fill = SimpleImputer(strategy="median").fit(Xs[:, known]).transform
        pairs[name] = Pair(fill(Xs[:, known]), ys, fill(Xt[:, known]), yt)
    return pairs, (file,)


def _reviews(folder: Path) -> Pairs:
    """TF-IDF of the commonest words of all four domains."""
    file = require(folder / "shifts/amazon_reviews.tsv.gz", "a table of text, y and domain")
    table = pd.read_csv(file, sep="\t", keep_default_na=False)
    X = TfidfVectorizer(max_features=_WORDS, sublinear_tf=True).fit_transform(table["text"])
    domain = table["domain"].to_numpy(str)
    names = permutations(np.unique(domain), 2)
    return _pairs(X.toarray(), table["y"].to_numpy(), domain, names), (file,)


READERS: dict[str, Callable[[Path], Pairs]] = {
    "eeg": _eeg,
    "office-31": _office,
    "audio": _audio,
    "gas": _gas,
    "activity": partial(_activity, slice(20)),
    "faces": partial(_faces, True),
    "heart": _heart,
    "reviews": _reviews,
    "other subjects": partial(_activity, slice(20, 30)),
    "other poses": partial(_faces, False),
}
