"""What users hand to the numerical core, turned into tensors that it can trust."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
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


@contextmanager
def full_precision(device: torch.device) -> Iterator[None]:
    """Switch off autocast and TF32, whose rounding a small regulariser would magnify."""
    backend: Any = torch.backends.cuda if device.type == "cuda" else torch.backends.mkldnn
    matmul = backend.matmul
    before = matmul.fp32_precision
    reduced = before in ("tf32", "bf16")
    if reduced:
        matmul.fp32_precision = "ieee"
    try:
        with torch.autocast(device.type, enabled=False):
            yield
    finally:
        if reduced:
            matmul.fp32_precision = before
