"""The files that several chapters read. Each caller casts and scales the rows in its own way."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from scipy.io import loadmat

from diffot_lightning.replication.parameters import require

#: The inputs, the labels and the domain of every row of a data set.
Table = tuple[np.ndarray, np.ndarray, np.ndarray]

OFFICE_31 = "office31_resnet50.npz"
#: Office-Caltech-10's domains, and the file of each one's SURF features.
SURF = {
    name: f"wbt/office_caltech_surf/{name}_SURF_L10.mat"
    for name in ("amazon", "Caltech10", "dslr", "webcam")
}
_CONSTANT_AUDIO_COLUMN = 17


def read_arrays(path: Path, *names: str) -> list[np.ndarray]:
    """The named arrays of an ``.npz`` file."""
    with np.load(require(path, f"an archive with the arrays {', '.join(names)}")) as archive:
        if missing := set(names) - set(archive):
            raise ValueError(f"{path} lacks the arrays {sorted(missing)}; it has {list(archive)}.")
        return [archive[name] for name in names]


def read_table(path: Path, inputs: str = "X") -> Table:
    """An ``.npz`` file of ``inputs``, ``y`` and ``domain``."""
    x, y, domain = read_arrays(path, inputs, "y", "domain")
    return x, y, domain


def read_audio(path: Path) -> Table:
    """One of the WBT authors' audio files, in which a domain is the number of a noise."""
    table = np.load(path)
    x = np.delete(table[:, :-2], _CONSTANT_AUDIO_COLUMN, 1)
    return x, table[:, -2].astype(int), table[:, -1].astype(int)


def read_matlab(paths: Sequence[Path], inputs: str, labels: str) -> Table:
    """MATLAB files of one domain each, which is numbered by its file's place."""
    files = [loadmat(path) for path in paths]
    x, y = (np.concatenate([file[name] for file in files]) for name in (inputs, labels))
    return x, y.ravel(), np.repeat(range(len(files)), [len(file[inputs]) for file in files])


def read_surf(paths: Sequence[Path]) -> Table:
    """Histograms of 800 visual words, as the roots of their shares. Classes count from 1."""
    counts, y, domain = read_matlab(paths, "fts", "labels")
    return np.sqrt(counts / counts.sum(1, keepdims=True)), y, domain
