"""What the transports ask of the core: a cost in chosen units, and a plan that favours classes."""

from typing import Any

import torch
from scipy.optimize import minimize_scalar
from torch import Tensor

from diffot_lightning._tensors import check_choice
from diffot_lightning.geometry import DiffusionCost, EuclideanCost
from diffot_lightning.geometry.distances import median
from diffot_lightning.solvers import Sinkhorn

_LASSO_STEPS = 10  # as in POT's SinkhornL1l2Transport, with which WBT was published


def make_cost(name: str, eps: Any, neighbors: int = 3) -> DiffusionCost | EuclideanCost:
    """The cost that ``name`` stands for."""
    check_choice("cost", name, ("diffusion", "euclidean"))
    return EuclideanCost() if name == "euclidean" else DiffusionCost(eps, neighbors)


def rescale(cost: Tensor, normalize: str | None) -> Tensor:
    """Divide ``cost`` in place by its maximum, its median or its spread."""
    check_choice("normalize", normalize, (None, "max", "median", "spread"))
    if normalize is None:
        return cost
    if normalize == "spread":
        # Adding a constant to a row or a column leaves a balanced plan as it is. What remains
        # without those constants is all that the regulariser competes with.
        remainder = cost - cost.mean(0)
        unit = remainder.sub_(remainder.mean(1, keepdim=True)).square_().mean().sqrt()
        unit = unit.maximum(100 * torch.finfo(cost.dtype).eps * cost.mean())
    else:
        unit = cost.max() if normalize == "max" else torch.as_tensor(median(cost))
    return cost.div_(unit) if unit > 0 else cost


def group_lasso_plan(
    cost: Tensor, codes: Tensor, solver: Sinkhorn, penalty: float, mass: Any = None
) -> Tensor:
    """The entropic plan that also pays ``penalty`` × Σ ‖plan[class, column]‖ (Courty et al., 2016).

    Each step of this conditional gradient method solves the problem with the penalty linearised.
    """
    members = torch.nn.functional.one_hot(codes).T.to(cost)

    def norms(plan: Tensor) -> Tensor:
        return (members @ plan.square()).sqrt_()

    def objective(step: float, start: Tensor, end: Tensor) -> float:
        plan = start.lerp(end, step)
        logs = plan.clamp_min(torch.finfo(plan.dtype).tiny).log_()
        linear = logs.mul_(solver.reg).add_(cost).mul_(plan).sum(1).double().sum()
        return float(linear + penalty * norms(plan).sum())

    plan = solver(cost, mass).matrix
    for _ in range(_LASSO_STEPS):
        slope = plan / norms(plan).clamp_min_(torch.finfo(plan.dtype).tiny ** 0.5)[codes]
        best = solver(slope.mul_(penalty).add_(cost), mass).matrix
        step = minimize_scalar(objective, bounds=(0, 1), args=(plan, best), options={"xatol": 0.02})
        moved = step.x * float(torch.dist(plan, best, 1))
        plan.lerp_(best, float(step.x))
        if moved < 10 * solver.tol:
            break
    return plan
