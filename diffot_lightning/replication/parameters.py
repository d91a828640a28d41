"""What every notebook takes: a profile, a data folder, and names that are checked."""

import ast
import difflib
import os
import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

PROFILES = ("quick", "cpu", "paper")

_EXPONENT = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+")

T = TypeVar("T")


def one_of(what: str, name: str, known: Collection[str]) -> str:
    """Return ``name`` if it is known; otherwise raise an error that lists the choices."""
    if name not in known:
        close = difflib.get_close_matches(str(name), list(known), n=1)
        hint = f" Did you mean {close[0]!r}?" if close else ""
        raise ValueError(f"Unknown {what} {name!r}.{hint} Choose from: {', '.join(known)}.")
    return name


def by_profile(profile: str, *, quick: T, cpu: T, paper: T) -> T:
    """Pick the value that belongs to ``profile``."""
    return {"quick": quick, "cpu": cpu, "paper": paper}[one_of("profile", profile, PROFILES)]


def chosen(
    what: str,
    names: str | Sequence[str],
    known: Collection[str],
    default: Sequence[str] | None = None,
) -> list[str]:
    """Read a parameter such as ``"jumbot,m-pot"``. An empty one means ``default``, or all."""
    if isinstance(names, str):
        names = [name.strip() for name in names.split(",") if name.strip()]
    return [one_of(what, name, known) for name in names] or list(default or known)


def data_folder(folder: str | Path = "") -> Path:
    """The folder of real data: ``folder``, else ``$DIFFOT_DATA``, else ``data``."""
    return Path(folder or os.environ.get("DIFFOT_DATA") or "data").expanduser().resolve()


def require(path: Path, contents: str) -> Path:
    """Return ``path`` if it exists; otherwise say that ``contents`` belongs there."""
    if not path.exists():
        raise FileNotFoundError(
            f"{path} does not exist. Put {contents} there, or name another data folder with "
            "the `data` parameter or DIFFOT_DATA."
        )
    return path


def check_parameters() -> None:
    """Fail a papermill run that was given an unknown parameter, or text for a number or a flag.

    Papermill only warns about a misspelt name, and passes ``-p record false`` as a string, which
    is true. Its YAML reads ``1e-3`` as text, and this turns that back into a number. Call it in the
    first cell after the notebook's parameters.
    """
    from IPython import get_ipython

    variables = get_ipython().user_ns
    cells = variables["In"]
    if len(cells) > 2 and cells[-2].startswith("# Parameters\n"):
        declared, given = _assignments(cells[-3]), _assignments(cells[-2])
        numeric = [name for name in given if not isinstance(declared.get(name, ""), str)]
        given |= {name: _with_numbers(given[name]) for name in numeric}
        _compare(declared, given)
        variables.update(given)


def _with_numbers(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _with_numbers(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_with_numbers(item) for item in value]
    return float(value) if isinstance(value, str) and _EXPONENT.fullmatch(value) else value


def _assignments(cell: str) -> dict[str, Any]:
    return {
        ast.unparse(statement.targets[0]): ast.literal_eval(statement.value)
        for statement in ast.parse(cell).body
        if isinstance(statement, ast.Assign)
    }


def _compare(declared: Mapping[str, Any], given: Mapping[str, Any]) -> None:
    for name, value in given.items():
        default = declared[one_of("parameter", name, declared)]
        if isinstance(value, str) and isinstance(default, bool | int | float | list | dict):
            raise TypeError(
                f"Parameter {name!r} arrived as the text {value!r}, but its default is "
                f"{default!r}. Write flags as True or False, and lists and mappings as YAML: "
                f"-y '{name}: ...'."
            )
