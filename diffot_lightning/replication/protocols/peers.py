"""skada's methods, for comparison."""

from collections.abc import Callable
from functools import cache
from importlib import import_module
from types import ModuleType
from typing import Any

import numpy as np
import sklearn
from torch import Tensor


@cache
def skada(module: str = "skada") -> ModuleType:
    """Import skada or a part of it. That turns metadata routing on, and this undoes it."""
    with sklearn.config_context():
        return import_module(module)


def skada_deepjdot() -> Callable[..., Tensor]:
    """skada's DeepJDOT loss."""
    return skada("skada.deep.losses").deepjdot_loss


def through(adapter: Any, Xs: np.ndarray, Xt: np.ndarray) -> list[np.ndarray]:
    """A source and a target after one of skada's adapters."""
    domain = np.repeat([1, -1], [len(Xs), len(Xt)])
    with sklearn.config_context(enable_metadata_routing=True):
        both = adapter.fit_transform(np.concatenate([Xs, Xt]), sample_domain=domain)
    return np.split(both, [len(Xs)])
