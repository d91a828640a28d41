"""The published settings, by the name ``"<method>/<data set>"``."""

from copy import deepcopy
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Any

from diffot_lightning.geometry import Cost, DiffusionCost, EuclideanCost
from diffot_lightning.solvers import Exact, Partial, Solver, Unbalanced


@dataclass(frozen=True)
class Preset:
    """A published loss, and how it was trained.

    Attributes
    ----------
    cost, solver, feature_weight, label_weight
        The parts of the :class:`~diffot_lightning.AlignmentLoss`.
    batch_size, learning_rate, stages
        The rows per domain, the learning rate and the number of stages k that went with it.
    origin
        Where the settings come from.
    """

    cost: Cost
    solver: Solver
    feature_weight: float
    label_weight: float
    batch_size: int
    learning_rate: float
    stages: int
    origin: str

    def settings(self) -> dict[str, Any]:
        """The arguments of :class:`~diffot_lightning.AlignmentLoss`."""
        return {
            "cost": self.cost,
            "solver": deepcopy(self.solver),  # a solver remembers what it has warned of
            "feature_weight": self.feature_weight,
            "label_weight": self.label_weight,
            "relative": False,
        }


#: A plan needs no more accuracy than this for the gradient to be within 1% of the exact one.
TRAINING_TOL = 5e-3

_PLAIN = EuclideanCost()
_WALK = DiffusionCost(within="cosine", median_rows=32)
_DIGITS, _HOME, _VISDA = (f"Diffusion-OT paper, Appendix D.2.{k}" for k in (1, 2, 3))
_M_POT = "m-POT's script for SVHN to MNIST (Nguyen et al., 2022)"


def _unbalanced(reg: float, tau: float) -> Unbalanced:
    return Unbalanced(reg, tau, tol=TRAINING_TOL)


PRESETS = {
    "deepjdot/digits": Preset(_PLAIN, Exact(), 0.001, 0.0001, 500, 2e-4, 1, _DIGITS),
    "deepjdot/office-home": Preset(_PLAIN, Exact(), 0.01, 0.05, 65, 1e-3, 1, _HOME),
    "deepjdot/visda": Preset(_PLAIN, Exact(), 0.005, 0.1, 72, 5e-4, 1, _VISDA),
    "jumbot/digits": Preset(_PLAIN, _unbalanced(0.1, 1), 0.1, 0.1, 500, 2e-4, 1, _DIGITS),
    "jumbot/office-home": Preset(_PLAIN, _unbalanced(0.01, 0.5), 0.01, 0.5, 65, 1e-3, 1, _HOME),
    "jumbot/visda": Preset(_PLAIN, _unbalanced(0.01, 0.3), 0.005, 1, 72, 5e-4, 1, _VISDA),
    "m-pot/digits": Preset(
        _PLAIN, Partial(0.85, 0.1, tol=TRAINING_TOL), 0.1, 0.1, 500, 4e-4, 1, _M_POT
    ),
    "m-pot/office-home": Preset(_PLAIN, Partial(0.6), 0.01, 0.5, 65, 1e-3, 2, _HOME),
    "m-pot/visda": Preset(_PLAIN, Partial(0.75), 0.005, 1, 72, 5e-4, 1, _VISDA),
    "diffusion-uot/digits": Preset(_WALK, _unbalanced(0.02, 1), 1, 1, 500, 1e-3, 1, _DIGITS),
    "diffusion-uot/office-home": Preset(
        _WALK, _unbalanced(0.02, 0.5), 0.01, 2, 195, 1e-3, 1, _HOME
    ),
    "diffusion-pot/visda": Preset(_WALK, Partial(0.5), 0.01, 1, 72, 5e-4, 2, _VISDA),
}


def find_preset(name: str) -> Preset:
    """Look a preset up, or list the names with the likeliest first."""
    if name not in PRESETS:
        names = get_close_matches(str(name), PRESETS, n=len(PRESETS), cutoff=0)
        raise ValueError(f"There is no preset {name!r}. Choose from {', '.join(names)}.")
    return PRESETS[name]
