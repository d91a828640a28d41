"""Pairs of real domains for the estimators.

The target labels of ``DESIGN`` guided the default of ``TransportClassifier``. ``FRESH`` was listed
before its last revision, and was run only once that was fixed.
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

from diffot_lightning.replication.datasets import benchmark, digits
from diffot_lightning.replication.datasets import eeg as eeg_data
from diffot_lightning.replication.datasets import wbt as wbt_data
from diffot_lightning.replication.datasets.tables import (
    OFFICE_31,
    SURF,
    read_arrays,
    read_surf,
    read_table,
)
from diffot_lightning.replication.parameters import require

DESIGN = (
    *("eeg", "office-31", "audio", "gas", "activity", "other subjects"),
    *("faces", "other poses", "heart", "reviews", "surf", "digits", "census"),
    *("four-class eeg", "new subjects", "new batches", "new noises"),
)
#: Data sets that ``DESIGN`` lacks. The rest of ``FRESH`` is other pairs from one that it has.
NEW_SETS = ("pacs", "svhn")
FRESH = (*NEW_SETS, "last subjects")

# Domains are cut down, in rows and in width, so that the peers finish in minutes.
MOST_ROWS = 800
_WORDS = 600
_CHANNELS = 22
_DIGIT_SIDE = 16  # USPS's own

_BATCHES = (
    *((1, later) for later in (2, 3, 4, 5, 6, 8, 9)),
    *pairwise((2, 3, 4, 5, 6, 8, 9)),
)
_NEW_BATCHES = ((2, 1), (3, 2), (6, 3), (9, 6), (2, 6), (3, 9), (8, 5), (6, 9))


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
    X, y, domain = read_table(file := folder / OFFICE_31, "features")
    return _pairs(X[:, ::4], y, domain, permutations(np.unique(domain), 2)), (file,)


def _four_class_eeg(folder: Path) -> Pairs:
    cohort = eeg_data.load("mi2-four-class-partial", folder)
    return _pairs(cohort.covs, cohort.y, cohort.subject, permutations((6, 8), 2)), cohort.files


def _surf(folder: Path) -> Pairs:
    files = tuple(require(folder / name, "its SURF features") for name in SURF.values())
    X, y, domain = read_surf(files)
    return _pairs(X, y, np.array(list(SURF))[domain], permutations(SURF, 2)), files


def _digits(folder: Path) -> Pairs:
    """The pixels of MNIST's and USPS's test splits."""
    names = ("mnist", "usps")
    sets = [digits.load_digits(folder, name, "test", size=_DIGIT_SIDE).tensors for name in names]
    X, y = (np.concatenate([part.numpy() for part in parts]) for parts in zip(*sets, strict=True))
    domain = np.repeat(names, [len(labels) for _, labels in sets])
    files = tuple(file for name in names for file in digits.digit_files(folder, name, "test"))
    return _pairs(X.reshape(len(y), -1), y, domain, permutations(names, 2)), files


def _census(folder: Path) -> Pairs:
    """UCI Adult, between the sexes and between its two largest races."""
    X, y, sex, race = read_arrays(file := folder / "shifts/adult.npz", "X", "y", "domain", "race")
    by_sex = _pairs(X, y, sex, permutations(("Male", "Female"), 2))
    return by_sex | _pairs(X, y, race, permutations(("White", "Black"), 2)), (file,)


def _audio(places: Iterable[tuple[int, int]], folder: Path) -> Pairs:
    pairs: dict[str, Pair] = {}
    files: tuple[Path, ...] = ()
    for task in ("music-speech", "music-genre"):
        data = wbt_data.load(task, folder)
        noises = wbt_data.TASKS[task][1]
        found = _pairs(data.X, data.y, data.domain, [(noises[a], noises[b]) for a, b in places])
        pairs |= {f"{task} {name}": pair for name, pair in found.items()}
        files += data.files
    return pairs, files


def _gas(batches: Iterable[tuple[int, int]], folder: Path) -> Pairs:
    X, y, domain = read_table(file := folder / "shifts/gas_drift.npz")
    return _pairs(X, y, domain, [(f"batch{a}", f"batch{b}") for a, b in batches]), (file,)


def _activity(subjects: Iterable[tuple[int, int]], folder: Path) -> Pairs:
    """Each axis of a window gives its mean, its extremes and its log power in four bands."""
    windows, y, domain = read_table(file := folder / "shifts/har.npz")
    windows = windows.astype(float)
    power = np.abs(np.fft.rfft(windows)) ** 2
    bands = np.log(np.add.reduceat(power, [1, 4, 10, 25], axis=2) + 1e-6).reshape(len(y), -1)
    X = np.hstack([windows.mean(2), windows.min(2), windows.max(2), bands])
    names = [(f"subject{a:02}", f"subject{b:02}") for a, b in subjects]
    return _pairs(X, y, domain, names), (file,)


def _faces(frontal: bool, folder: Path) -> Pairs:
    """Images at 16×16 pixels and unit length, in the pairs with or without the frontal pose."""
    images, y, domain = read_table(file := folder / "shifts/pie32.npz")
    X = images.reshape(-1, 16, 2, 16, 2).mean((2, 4)).reshape(len(y), -1)
    X /= np.linalg.norm(X, axis=1, keepdims=True)
    names = [pair for pair in permutations(np.unique(domain), 2) if ("PIE27" in pair) == frontal]
    return _pairs(X, y, domain, names), (file,)


def _pacs(folder: Path) -> Pairs:
    """The default's benchmark has these features, which are a frozen ResNet-18's."""
    styles = ("art_painting", "cartoon", "photo", "sketch")
    parts = [benchmark.domain(folder, "pacs", style) for style in styles]
    X, y = (np.concatenate(column) for column in zip(*parts, strict=True))
    domain = np.repeat(styles, [len(labels) for _, labels in parts])
    return _pairs(X, y, domain, permutations(styles, 2)), (folder / "shifts/pacs64.npz",)


def _svhn(folder: Path) -> Pairs:
    """The same benchmark's grey pixels, between recropped SVHN and each kind of handwriting."""
    names = ("svhn", "mnist", "usps")
    parts = [benchmark.domain(folder, "digits", name) for name in names]
    X, y = (np.concatenate(column) for column in zip(*parts, strict=True))
    domain = np.repeat(names, [len(labels) for _, labels in parts])
    pairs = (pair for pair in permutations(names, 2) if "svhn" in pair)
    file = folder / "shifts/svhn_recropped.npz"
    return _pairs(X.reshape(len(y), -1), y, domain, pairs), (file,)


def _heart(folder: Path) -> Pairs:
    """Missing values take the source's median. A column that the source lacks is dropped."""
    X, y, domain = read_table(file := folder / "shifts/heart_disease.npz")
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
    "audio": partial(_audio, list(pairwise(range(5)))),
    "gas": partial(_gas, _BATCHES),
    "activity": partial(_activity, [(k, k + 1) for k in range(1, 20, 2)]),
    "faces": partial(_faces, True),
    "heart": _heart,
    "reviews": _reviews,
    "other subjects": partial(_activity, [(k, k + 1) for k in range(21, 30, 2)]),
    "other poses": partial(_faces, False),
    "surf": _surf,
    "digits": _digits,
    "census": _census,
    "four-class eeg": _four_class_eeg,
    "new subjects": partial(_activity, [(k, k + 15) for k in range(1, 16, 2)]),
    "new batches": partial(_gas, _NEW_BATCHES),
    "new noises": partial(_audio, [(2, 0), (4, 1), (1, 3)]),
    "pacs": _pacs,
    "svhn": _svhn,
    "last subjects": partial(_activity, [(k + 7, k) for k in range(2, 22, 2)]),
}
