"""What users hand to the numerical core, turned into tensors that it can trust."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor


def as_float(values: Any, name: str) -> Tensor:
    """Return ``values`` as a detached tensor of at least float32, sharing memory if it can."""
    if not isinstance(values, Tensor):
        array = np.asarray(values)
        if np.iscomplexobj(array):
            raise ValueError(f"{name} is complex. Pass its real and imaginary parts as columns.")
        single = array.dtype in (np.float16, np.float32)
        values = torch.from_numpy(
            np.require(array, np.float32 if single else np.float64, ["C", "W"])
        )
    return at_least_float32(values.detach())


def known_true(flag: Tensor) -> bool:
    """Whether ``flag`` is true and on the CPU, where reading it is free and may spare some work."""
    return flag.is_cpu and bool(flag)


def at_least_float32(tensor: Tensor) -> Tensor:
    """Upcast half precision and integers, and leave float64 alone."""
    return tensor if tensor.dtype == torch.float64 else tensor.float()


def check_positive(name: str, value: Any, *, or_zero: bool = False) -> None:
    """Raise unless ``value`` is a finite positive number."""
    if not isinstance(value, Real) or not 0 <= float(value) < math.inf or not (value or or_zero):
        wanted = "zero or positive" if or_zero else "positive"
        raise ValueError(f"{name} must be a finite number, {wanted}, but is {value!r}.")


def check_count(name: str, value: Any, *, least: int = 1) -> None:
    """Raise unless ``value`` is a whole number of at least ``least``."""
    if not isinstance(value, int | np.integer) or value < least:
        raise ValueError(f"{name} must be a whole number of at least {least}, but is {value!r}.")


def check_choice(name: str, value: Any, allowed: tuple[Any, ...]) -> None:
    """Raise unless ``value`` is one of ``allowed``."""
    if value not in allowed:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, allowed))}, not {value!r}.")


def reads_wait(tensor: Tensor) -> bool:
    """Whether reading a number from this tensor makes the host wait for a device."""
    return not tensor.is_cpu


def widest_float(tensor: Tensor) -> torch.dtype:
    """float64, unless the tensor is on an Apple GPU, which has none."""
    return torch.float32 if tensor.is_mps else torch.float64


@contextmanager
def full_precision(device: torch.device) -> Iterator[None]:
    """Switch off autocast and TF32, whose rounding a small regulariser would magnify."""
    backends: Any = torch.backends
    matmul = backends.cuda.matmul if device.type == "cuda" else backends.mkldnn.matmul
    with ExitStack() as undo:
        if matmul.fp32_precision in ("tf32", "bf16"):
            for setting in (backends.cuda.matmul, backends.mkldnn.matmul):
                undo.callback(_put_back, setting, setting.fp32_precision)
            # Torch has two interfaces, and raises once they disagree. Use the user's.
            try:
                level = torch.get_float32_matmul_precision()
            except RuntimeError:
                matmul.fp32_precision = "ieee"
            else:
                torch.set_float32_matmul_precision("highest")
                undo.callback(torch.set_float32_matmul_precision, level)
        with torch.autocast(device.type, enabled=False):
            yield


def _put_back(setting: Any, precision: str) -> None:
    """Restore a precision. One that came from a wider setting goes on following that."""
    setting.fp32_precision = "none"
    if setting.fp32_precision != precision:
        setting.fp32_precision = precision
