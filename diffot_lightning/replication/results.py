"""Resumable runs, and the small files under ``results/`` that keep them.

A *study* is a name, the settings that all its runs share, and a list of *jobs*. Every finished
job is saved under ``runs/``, which git ignores, so that an interrupted study carries on where it
stopped. With ``record=True`` it is also written to ``results/<name>.json``, which the book shows.
"""

import hashlib
import itertools
import json
import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pandas as pd
from filelock import FileLock
from tqdm import tqdm

from diffot_lightning.replication import provenance

FORMAT = 1

Row = Mapping[str, Any]


def output_folder() -> Path:
    """Holds ``results/`` and ``runs/``: ``$DIFFOT_OUTPUT``, the checkout or the working folder."""
    return Path(os.environ.get("DIFFOT_OUTPUT") or provenance.checkout() or Path.cwd())


def grid(**axes: Iterable[Any]) -> list[dict[str, Any]]:
    """One job for every combination of values; the last axis varies fastest."""
    return [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]


def run_study(
    name: str,
    measure: Callable[..., Row | Sequence[Row]],
    jobs: Sequence[Row],
    *,
    settings: Row | None = None,
    data: Iterable[Path] = (),
    record: bool = False,
) -> pd.DataFrame:
    """Call ``measure(**job)`` for every job that has not finished yet.

    Parameters
    ----------
    name : str
        Such as ``"digits/usps-mnist"``.
    measure : callable
        Returns one row of measurements, or a list of rows, that JSON can hold.
    jobs : sequence of dict
        What varies between runs, such as the method and the seed.
    settings : dict, optional
        Everything else that the measurements depend on. It is stored, not passed to ``measure``.
    data : iterable of Path
        The files or folders that are read. Their hashes are stored.
    record : bool
        Write each run to ``results/``, in place of any recorded run of the same job.

    Returns
    -------
    DataFrame
        The rows of all jobs, each with its job's columns.
    """
    settings = _plain(settings or {})
    origin: dict[str, Any] = {
        "data": provenance.data_digests(data),
        "versions": provenance.versions(),
        "hardware": provenance.hardware(),
    }
    if record:
        _recorded_with(name, settings)  # Refuse before the hours of work, not after them.
    commit = {"commit": provenance.commit()} if record else {}

    runs = []
    for job in (progress := tqdm(_plain(jobs), desc=name, unit="run", delay=2, mininterval=2)):
        progress.set_postfix(job, refresh=False)
        identity = key([job, settings, origin, provenance.source_digest()])
        saved = output_folder() / "runs" / name / f"{identity}.json"
        if not saved.exists():
            start = time.perf_counter()
            rows = measure(**job)
            seconds = round(time.perf_counter() - start, 1)
            rows = [rows] if isinstance(rows, Mapping) else rows
            _write(saved, json.dumps(_plain({"job": job, "seconds": seconds, "rows": rows})))
        runs.append(json.loads(saved.read_text(encoding="utf-8")))
        if record:
            # Another process may be recording other seeds of the same study.
            with FileLock(saved.with_name("record.lock")):
                _record(name, settings, runs[-1], commit | origin)
    return _table(runs)


def recorded(name: str) -> pd.DataFrame:
    """The recorded rows of a study, as `run_study` returned them. Empty if there are none."""
    return _table(_read(name)["runs"])


def recorded_settings(name: str) -> dict[str, Any]:
    """The settings of a recorded study. Empty if there is none."""
    return _read(name)["settings"]


def machines(name: str) -> list[str]:
    """The hardware that a recorded study ran on."""
    return sorted({origin["hardware"] for origin in _read(name)["origins"].values()})


def describe(name: str) -> str:
    """One Markdown sentence on where a recorded study came from."""
    study = _read(name)
    if not study["runs"]:
        return f"`results/{name}.json` has not been recorded."
    origins = study["origins"].values()
    commits = ", ".join(sorted({f"`{origin['commit'][:7]}`" for origin in origins}))
    seconds = sum(run["seconds"] for run in study["runs"])
    took = f"{seconds / 60:.0f} minutes" if seconds > 120 else f"{seconds:.1f} seconds"
    return (
        f"From `results/{name}.json`: {len(study['runs'])} run{'s' * (len(study['runs']) > 1)}, "
        f"{took} of wall time, at commit {commits}, on {'; '.join(machines(name))}."
    )


def _path(name: str) -> Path:
    return output_folder() / "results" / f"{name}.json"


def _read(name: str) -> dict[str, Any]:
    if not _path(name).exists():
        return {"format": FORMAT, "settings": {}, "origins": {}, "runs": []}
    study = json.loads(_path(name).read_text(encoding="utf-8"))
    if study["format"] != FORMAT:
        raise ValueError(
            f"{_path(name)} has format {study['format']}, but this version reads format {FORMAT}. "
            "Delete it and record the study again."
        )
    return study


def _recorded_with(name: str, settings: Row) -> dict[str, Any]:
    study = _read(name)
    if study["runs"] and study["settings"] != settings:
        raise ValueError(
            f"{_path(name)} was recorded with the settings {study['settings']}, and runs with "
            f"{settings} cannot join it. Delete the file to replace it, or run with record=False."
        )
    return study


def _record(name: str, settings: Row, run: Row, origin: Row) -> None:
    study = _recorded_with(name, settings)
    by_job = {key(old["job"]): old for old in study["runs"]}
    by_job[key(run["job"])] = {**run, "origin": key(origin)}
    origins = study["origins"] | {key(origin): origin}
    in_use = {kept["origin"]: origins[kept["origin"]] for kept in by_job.values()}
    head = json.dumps({"format": FORMAT, "settings": settings, "origins": in_use}, indent=1)
    # One run a line keeps the file short and its diffs readable.
    lines = ",\n  ".join(json.dumps(kept) for kept in by_job.values())
    _write(_path(name), head.removesuffix("\n}") + f',\n "runs": [\n  {lines}\n ]\n}}\n')


@contextmanager
def written(path: Path) -> Iterator[Path]:
    """A path to write to, which then becomes ``path``. An interruption never leaves half of it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(f".{os.getpid()}.partial")
    yield partial
    partial.replace(path)


def _write(path: Path, text: str) -> None:
    with written(path) as partial:
        partial.write_text(text, encoding="utf-8")


def _table(runs: Iterable[Row]) -> pd.DataFrame:
    return pd.DataFrame([run["job"] | row for run in runs for row in run["rows"]])


def _plain(value: Any) -> Any:
    """``value`` as it reads back from JSON. Arrays and tensors become lists."""
    return json.loads(json.dumps(value, default=lambda array: array.tolist()))


def key(value: Any) -> str:
    """A short digest of anything that JSON can hold."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:12]
