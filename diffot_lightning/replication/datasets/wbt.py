"""The four tasks of the WBT supplement, with its authors' folds."""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pooch
from sklearn.preprocessing import minmax_scale

from diffot_lightning.replication.datasets.tables import read_audio, read_matlab, read_table
from diffot_lightning.replication.parameters import one_of, require

STAND_IN = "simulated-vectors"
#: JPEG copies of CMU-PIE in one file, for want of the four original ones.
FACES_COPY = "faces-copy"
FOLDS = range(1, 6)
_NOISES = ("noiseless", "buccaneer2", "destroyerengine", "f16", "factory2")
_POSES = ("PIE07", "PIE29", "PIE05", "PIE09")
#: The stem of each task's files, and its domains in the order in which the folds stack them.
TASKS = {
    "music-speech": ("MSD", _NOISES),
    "music-genre": ("MGR", _NOISES),
    "objects": ("Objects", ("webcam", "amazon", "dslr", "caltech")),
    "faces": ("Faces", _POSES),
    FACES_COPY: ("Faces", _POSES),
    STAND_IN: ("", ("first", "second", "third")),
}
URL = (
    "https://raw.githubusercontent.com/eddardd/WBTransport/"
    "eaee19420d53c784e268cd081aa14f9d29b8af6e/data/"
)
SHA256 = {
    "MSD.npy": "d4b2b5bee72bba86863feb1f0a5708f67fa03b235878fd2bc86555393b1f931c",
    "MGR.npy": "76e5295a22b4efe0a336d4858fa772aeee6f4a0034dc20726abcf69f687a8be9",
    "MSD_crossval_index.json": "dc649f6985350de5f7db98accfc224a3cf573ec4d4ae5c2b87bd8ffa2f8c81d1",
    "MGR_crossval_index.json": "6ac91dc823191155146c603e5ad5fd03b4db4ec48d08e0728160481576847a97",
    "Objects_crossval_index.json": (
        "83d7d3a8b14b9bbd9066aa2bfb3d05dfab13ceeb6210d5b2a3c9937c6abccbe0"
    ),
    "Faces_crossval_index.json": "c125be7e4f6b5ceebc2e80efb05bafd1a1f0470209a89cb45b4008edd792d87e",
}
#: For the image tasks: each domain's file, the names of its two arrays, and what it is.
_IMAGE_FILES = {
    "objects": ("office_caltech_decaf6/{}_decaf.mat", "feas", "labels", "its DeCAF6 features"),
    "faces": ("pie/{}.mat", "fea", "gnd", "that pose of CMU-PIE, at 32×32 pixels"),
}


@dataclass(frozen=True)
class Benchmark:
    """For each row its features, scaled to [0, 1], class, domain and fold."""

    X: np.ndarray
    y: np.ndarray
    domain: np.ndarray
    fold: np.ndarray
    files: tuple[Path, ...] = ()

    def split(
        self, target: str, without_fold: int = 0
    ) -> tuple[list[np.ndarray], list[np.ndarray], np.ndarray, np.ndarray]:
        """The other domains, their classes, the target and its classes, less one fold of each."""
        kept = self.fold != without_fold
        sources = [kept & (self.domain == name) for name in dict.fromkeys(self.domain)]
        rows = sources.pop(list(dict.fromkeys(self.domain)).index(target))
        return (
            [self.X[s] for s in sources],
            [self.y[s] for s in sources],
            self.X[rows],
            self.y[rows],
        )


def load(task: str, folder: Path, *, download: bool = False) -> Benchmark:
    """Read a task from ``folder / "wbt"``. The audio and all the folds can be downloaded."""
    stem, names = TASKS[one_of("task", task, TASKS)]
    if task == STAND_IN:
        return _simulate(names)
    root = folder / "wbt"

    def authors_file(name: str) -> Path:
        if download:
            pooch.retrieve(URL + name, SHA256[name], name, root)
        return require(root / name, "WBT's file (the notebook's `download` parameter fetches it)")

    files = [authors_file(f"{stem}_crossval_index.json")]
    if task == FACES_COPY:
        files.append(require(folder / "shifts/pie32.npz", "CMU-PIE's 32×32 `X`, `y` and `domain`"))
        images, y, poses = read_table(files[1])
        domain, rows = np.nonzero(np.array(names)[:, None] == poses)
        X, y = images[rows].reshape(len(rows), -1), y[rows]
    elif task in _IMAGE_FILES:
        pattern, features, labels, contents = _IMAGE_FILES[task]
        files += [require(root / pattern.format(name), contents) for name in names]
        X, y, domain = read_matlab(files[1:], features, labels)
    else:
        files.append(authors_file(f"{stem}.npy"))
        X, y, domain = read_audio(files[1])
    fold = _read_folds(files[0], domain)
    X = minmax_scale(X.astype(float)).astype(np.float32)
    return Benchmark(X, y.astype(int), np.array(names)[domain], fold, tuple(files))


def _read_folds(path: Path, domain: np.ndarray) -> np.ndarray:
    fold, domains = np.zeros(len(domain), int), np.unique(domain)
    try:
        listed = json.loads(path.read_bytes())
        parts = [
            [np.array(listed[f"Domain {k + 1}"][f"Fold {f}"], int) for f in FOLDS] for k in domains
        ]
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(
            f'{path} must be JSON that maps "Domain k", then "Fold f", to row numbers: {error!r}.'
        ) from error
    for k, folds in zip(domains, parts, strict=True):
        if not np.array_equal(np.sort(np.concatenate(folds)), np.flatnonzero(domain == k)):
            raise ValueError(
                f"The folds in {path} do not cover the {(domain == k).sum()} rows of domain "
                f"{k + 1}. The features are not the ones that these folds were made for."
            )
        for f, rows in zip(FOLDS, folds, strict=True):
            fold[rows] = f
    return fold


def _simulate(names: tuple[str, ...], rows: int = 60) -> Benchmark:
    """A stand-in: three classes, which each domain stretches and shifts in its own way."""
    rng, y = np.random.default_rng(0), np.arange(rows) % 3
    centres = rng.normal(size=(3, 10))
    X = [
        (centres[y] + 0.7 * rng.normal(size=(rows, 10))) * rng.uniform(0.7, 1.4, 10)
        + 2 * rng.normal(size=10)
        for _ in names
    ]
    index = np.arange(rows * len(names))
    return Benchmark(
        minmax_scale(np.concatenate(X)), index % 3, np.repeat(names, rows), index % 5 + 1
    )
