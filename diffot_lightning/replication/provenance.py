"""Where a result came from: the code, the libraries, the data and the machine."""

import hashlib
import os
import platform
import shutil
import subprocess
from collections.abc import Iterable
from functools import cache
from importlib.metadata import version
from pathlib import Path

import torch

import diffot_lightning

PACKAGE = Path(diffot_lightning.__file__).resolve().parent
_LIBRARIES = ("torch", "lightning", "numpy", "scipy", "scikit-learn", "pot", "pyriemann", "skada")


def digest(path: Path, pattern: str = "*") -> str:
    """SHA-256 of a file, or of the names and contents of a folder's matching, visible files."""
    if path.is_file():
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    total = hashlib.sha256()
    for name in sorted(file.relative_to(path) for file in path.rglob(pattern) if file.is_file()):
        if not any(part.startswith(".") for part in name.parts):
            total.update(f"{name.as_posix()} {digest(path / name)}\n".encode())
    return total.hexdigest()


def data_digests(paths: Iterable[Path]) -> dict[str, str]:
    """Digests by file name alone, so that no folder of this machine ends up in a result."""
    return {path.name: digest(path) for path in paths}


@cache
def source_digest() -> str:
    """Digest of the package's source. A finished run is reused only while this stays the same."""
    return digest(PACKAGE, "*.py")


def checkout() -> Path | None:
    """The source tree that the package is run from, or None if it was installed from a wheel."""
    return PACKAGE.parent if (PACKAGE.parent / "pyproject.toml").exists() else None


def commit() -> str:
    """The commit that the package's source equals, or outside a checkout its version.

    Uncommitted source is an error.
    """
    # An environment often lies inside some other repository, which does not track it.
    tracked = ["git", "ls-files", "--error-unmatch", "."]
    if (
        not shutil.which("git")
        or subprocess.run(tracked, cwd=PACKAGE, capture_output=True).returncode
    ):
        return f"v{version('diffot-lightning')}"

    def git(*arguments: str) -> str:
        return subprocess.check_output(["git", *arguments], cwd=PACKAGE, text=True).strip()

    if changes := git("status", "--porcelain", "."):
        raise RuntimeError(
            f"A recorded result must come from a commit, but the source has changed:\n{changes}\n"
            "Commit it first, or run with record=False."
        )
    return git("rev-parse", "--short=12", "HEAD")


def versions() -> dict[str, str]:
    """Versions of Python and of the libraries that the numbers depend on."""
    return {"python": platform.python_version()} | {name: version(name) for name in _LIBRARIES}


def hardware() -> str:
    """One line on the processor, the threads in use, and any GPUs."""
    processor = platform.processor() or platform.machine()
    if platform.system() == "Linux":
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        names = (line.split(":")[1].strip() for line in lines if line.startswith("model name"))
        processor = next(names, processor)
    gpus = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
    return ", ".join([processor, f"{torch.get_num_threads()} of {os.cpu_count()} cores", *gpus])
