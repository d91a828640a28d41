"""The EEG data sets, as covariances: where their files belong and how they are read."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import mne
import numpy as np
import pooch
from scipy.io import loadmat

from diffot_lightning import eeg
from diffot_lightning.replication.parameters import one_of, require

STAND_IN = "simulated"
_KEYS = ("covs", "y", "subject", "session")
_GRAZ_CHANNELS = (  # noqa: SIM905
    "Fz FC3 FC1 FCz FC2 FC4 C5 C3 C1 Cz C2 C4 C6 CP3 CP1 CPz CP2 CP4 P1 Pz P2 POz"
).split()
_GRAZ_CUE = 2.0  # seconds from the start of a trial
_DOWNLOADS = "(the notebook's `download` parameter fetches them)"


@dataclass(frozen=True)
class Cohort:
    """For each trial its covariance, class, subject and session; and the files that were read."""

    covs: np.ndarray
    y: np.ndarray
    subject: np.ndarray
    session: np.ndarray
    files: tuple[Path, ...] = ()

    def domains(self) -> dict[tuple[object, object], np.ndarray]:
        """The trials of each (subject, session), as a mask."""
        keys = sorted(set(zip(self.subject.tolist(), self.session.tolist(), strict=True)))
        return {key: (self.subject == key[0]) & (self.session == key[1]) for key in keys}


def load(task: str, folder: Path, *, download: bool = False) -> Cohort:
    """Read one of ``TASKS`` from the data folder, or the ``.npz`` file that ``task`` names."""
    if task.lower().endswith(".npz"):
        return read_npz(require(Path(task).expanduser(), f"an archive of {', '.join(_KEYS)}"))
    return TASKS[one_of("task", task, TASKS)](folder / "eeg", download)


def read_npz(path: Path) -> Cohort:
    """Read ``covs``, ``y``, ``subject`` and ``session``. Without the last there is one session."""
    with np.load(path, allow_pickle=False) as archive:
        if missing := [key for key in _KEYS[:3] if key not in archive]:
            raise ValueError(f"{path} has the arrays {archive.files}. Add {missing}.")
        try:
            arrays = {key: archive[key] for key in _KEYS if key in archive}
        except ValueError as error:
            raise ValueError(
                f"{path} holds Python objects, which are not safe to load. Save text with "
                "np.asarray(values, dtype=str)."
            ) from error
    covs = arrays.pop("covs")
    arrays = {"session": np.ones(len(covs), int)} | {k: v.ravel() for k, v in arrays.items()}
    for key, values in arrays.items():
        if len(values) != len(covs):
            raise ValueError(f"{path} has {len(covs)} covariances but {len(values)} in {key!r}.")
    return Cohort(covs, arrays["y"], arrays["subject"], arrays["session"], (path,))


def simulate(subjects: int = 3, trials: int = 40, channels: int = 8) -> Cohort:
    """A stand-in: each class weakens one source, and each subject and session mixes them anew."""
    rng, y, parts = np.random.default_rng(0), np.arange(trials) % 2, {}
    for subject in range(1, subjects + 1):
        head = np.eye(channels) + 0.2 * rng.normal(size=(channels, channels))
        for session in (1, 2):
            gains = rng.lognormal(sigma=0.12, size=(trials, channels, 1))
            gains[np.arange(trials), y] *= 0.8
            mixing = rng.lognormal(sigma=0.3, size=(channels, 1)) * head
            signals = mixing @ (gains * rng.normal(size=(trials, channels, 150)))
            names = tuple(map(str, range(channels)))
            parts[subject, session] = eeg.Trials(signals @ signals.mT / 150, y, names)
    return _gather(parts, ())


def _gather(parts: dict[tuple[int, int], eeg.Trials], files: Iterable[Path]) -> Cohort:
    trials = eeg.match_channels(*parts.values())
    subject, session = np.repeat(list(parts), [len(part.y) for part in trials], axis=0).T
    covs, y = np.concatenate([t.covs for t in trials]), np.concatenate([t.y for t in trials])
    return Cohort(covs, y, subject, session, tuple(files))


def _search(folder: Path, pattern: str, contents: str) -> list[Path]:
    """The matching files at any depth, since each downloader nests them in its own way."""
    found = {path.name: path for path in sorted(require(folder, contents).rglob(pattern))}
    if not found:
        raise FileNotFoundError(f"{folder} holds no {pattern}. Put {contents} there.")
    return [found[name] for name in sorted(found)]


def _raw(
    microvolts: np.ndarray, names: list[str], rate: float, cues: np.ndarray, y: np.ndarray
) -> mne.io.RawArray:
    """A recording of shape (samples, channels), with cues given as MATLAB's sample numbers."""
    # Graz marks the gaps between runs with NaN, which a filter would spread.
    volts = 1e-6 * np.nan_to_num(microvolts.T.astype(float))
    raw = mne.io.RawArray(volts, mne.create_info(names, rate, "eeg"), verbose=False)
    return raw.set_annotations(mne.Annotations((cues - 1) / rate, 0, y.astype(int).astype(str)))


def _read_mi1(root: Path, download: bool) -> Cohort:
    """Data set 1. Its subjects chose two of three tasks; classes match by their code, −1 or +1."""
    contents = "the 100 Hz calibration files of BCI Competition IV, data set 1, from bbci.de"
    files, parts = _search(root / "bci4_1", "BCICIV_calib_ds1[a-g].mat", contents), {}
    for file in files:
        mat = loadmat(file, simplify_cells=True)
        info, marks = mat["nfo"], mat["mrk"]
        raw = _raw(0.1 * mat["cnt"], list(info["clab"]), info["fs"], marks["pos"], marks["y"])
        parts["abcdefg".index(file.stem[-1]) + 1, 1] = eeg.covariances(raw, {"-1": -1, "1": 1})
    return _gather(parts, files)


def _read_mi2(root: Path, download: bool, *, classes: int, sessions: str) -> Cohort:
    """Data set 2a, from the files that MOABB fetches. Its own reader would go online each time."""
    folder = root / "bci4_2a"
    if download:
        # MOABB's downloader makes ~/mne_data and edits MNE's settings, whatever path it is given.
        from moabb.datasets.bnci.base import BNCI_URL

        names = [f"A{subject:02}{session}.mat" for subject in range(1, 10) for session in sessions]
        for name in (name for name in names if not any(folder.rglob(name))):
            pooch.retrieve(f"{BNCI_URL}001-2014/{name}", None, name, folder)
    contents = f"A01T.mat to A09E.mat of BNCI 2014-001 {_DOWNLOADS}"
    files, parts = _search(folder, f"A0[1-9][{sessions}].mat", contents), {}
    for file in files:
        raws = [
            _raw(
                run["X"][:, : len(_GRAZ_CHANNELS)],
                _GRAZ_CHANNELS,
                run["fs"],
                run["trial"] + _GRAZ_CUE * run["fs"],
                run["y"],
            )
            for run in loadmat(file, simplify_cells=True)["data"]
            if len(run["trial"])  # the first runs only calibrate the EOG
        ]
        events = {str(code): code for code in range(1, classes + 1)}
        parts[int(file.stem[1:3]), "TE".index(file.stem[3]) + 1] = eeg.covariances(raws, events)
    return _gather(parts, files)


def _read_physionet(root: Path, download: bool, *, runs: tuple[int, ...]) -> Cohort:
    """Every subject in the folder. A download fetches the three that the book records."""
    folder = root / "eegmmidb"
    if download:
        folder.mkdir(parents=True, exist_ok=True)
        mne.datasets.eegbci.load_data([1, 15, 42], list(runs), path=folder, update_path=False)
    contents = f"PhysioNet's motor imagery recordings {_DOWNLOADS}"
    files = [file for run in runs for file in _search(folder, f"S???R{run:02}.edf", contents)]
    parts = {
        (subject, 1): eeg.covariances(
            [file for file in files if int(file.stem[1:4]) == subject], ["T1", "T2"]
        )
        for subject in sorted({int(file.stem[1:4]) for file in files})
    }
    return _gather(parts, files)


def _read_copy(root: Path, download: bool, *, name: str) -> Cohort:
    contents = "the reconstructed covariances (or choose the task 'mi2', which can be downloaded)"
    return read_npz(require(root / name, contents))


TASKS: dict[str, Callable[[Path, bool], Cohort]] = {
    STAND_IN: lambda root, download: simulate(),
    "mi1": _read_mi1,
    "mi2": partial(_read_mi2, classes=2, sessions="T"),
    "mi2-four-class": partial(_read_mi2, classes=4, sessions="TE"),
    "mi2-reconstructed": partial(_read_copy, name="bci4_2a_T_leftright_covs.npz"),
    "mi2-four-class-partial": partial(_read_copy, name="bci4_2a_T_4class_s6_s8_covs.npz"),
    "physionet-hands": partial(_read_physionet, runs=(4, 8, 12)),
    "physionet-feet": partial(_read_physionet, runs=(6, 10, 14)),
}
