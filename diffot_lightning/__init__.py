"""Unsupervised domain adaptation by optimal transport with a diffusion cost."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from diffot_lightning import solvers
from diffot_lightning.geometry import DiffusionCost, EuclideanCost, diffusion_cost
from diffot_lightning.training.loss import AlignmentLoss
from diffot_lightning.training.loss.label_losses import (
    AbsoluteError,
    BinaryCrossEntropy,
    CrossEntropy,
    LabelLoss,
    SquaredError,
)
from diffot_lightning.training.sampler import BalancedSampler

if TYPE_CHECKING:
    from diffot_lightning.estimators import (
        BarycenterTransport,
        DiffusionTransport,
        TransportClassifier,
        TransportRegressor,
    )
    from diffot_lightning.training.callback import DiffusionOT
    from diffot_lightning.training.classifier import AlignedClassifier
    from diffot_lightning.training.monitors.compare import compare
    from diffot_lightning.training.monitors.picking import rows_to_label

# Lightning and scikit-learn each take seconds to import, and most programs need only one.
_ON_DEMAND = {
    "AlignedClassifier": "training.classifier",
    "BarycenterTransport": "estimators",
    "DiffusionOT": "training.callback",
    "DiffusionTransport": "estimators",
    "TransportClassifier": "estimators",
    "TransportRegressor": "estimators",
    "compare": "training.monitors.compare",
    "rows_to_label": "training.monitors.picking",
}

__all__ = [
    "AbsoluteError",
    "AlignedClassifier",
    "AlignmentLoss",
    "BalancedSampler",
    "BarycenterTransport",
    "BinaryCrossEntropy",
    "CrossEntropy",
    "DiffusionCost",
    "DiffusionOT",
    "DiffusionTransport",
    "EuclideanCost",
    "LabelLoss",
    "SquaredError",
    "TransportClassifier",
    "TransportRegressor",
    "compare",
    "diffusion_cost",
    "rows_to_label",
    "solvers",
]


def __getattr__(name: str) -> Any:
    if name not in _ON_DEMAND:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_ON_DEMAND[name]}"), name)


def __dir__() -> list[str]:
    return __all__
