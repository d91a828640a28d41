"""Unsupervised domain adaptation by optimal transport with a diffusion cost."""

from diffot_lightning import solvers
from diffot_lightning.geometry import DiffusionCost, EuclideanCost, diffusion_cost
from diffot_lightning.training.callback import DiffusionOT
from diffot_lightning.training.label_losses import (
    AbsoluteError,
    BinaryCrossEntropy,
    CrossEntropy,
    LabelLoss,
    SquaredError,
)
from diffot_lightning.training.loss import AlignmentLoss
from diffot_lightning.training.sampler import BalancedSampler

__all__ = [
    "AbsoluteError",
    "AlignmentLoss",
    "BalancedSampler",
    "BinaryCrossEntropy",
    "CrossEntropy",
    "DiffusionCost",
    "DiffusionOT",
    "EuclideanCost",
    "LabelLoss",
    "SquaredError",
    "diffusion_cost",
    "solvers",
]
