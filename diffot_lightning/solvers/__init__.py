"""Solvers turn a cost matrix into a plan. Nothing here knows of diffusion."""

from diffot_lightning.solvers.base import Plan, Solver, TransportWarning
from diffot_lightning.solvers.problems import Exact, Partial, Sinkhorn, Unbalanced

__all__ = ["Exact", "Partial", "Plan", "Sinkhorn", "Solver", "TransportWarning", "Unbalanced"]
