"""Exact transport, by POT's network simplex in float64 on the CPU."""

import warnings

import numpy as np
import torch
from torch import Tensor

from diffot_lightning.solvers.base import Plan, check_minima

_STRAY = 1e-6  # the share of the mass that rounding may leave on forbidden pairs


def simplex(cost: Tensor, a: Tensor, b: Tensor, mass: float, max_iter: int) -> Plan:
    """Move ``mass`` at the least cost, taking at most ``a`` and giving at most ``b``."""
    import ot  # which takes seconds, and which the entropic solvers do not need

    prices, supply, demand = (x.cpu().double().numpy() for x in (cost, a, b))
    check_minima(np.abs(np.append(prices.min(0), prices.min(1))).max())
    allowed = np.isfinite(prices)
    prices = prices - prices.min()
    prices /= prices.max(where=allowed, initial=0) or 1
    # No chain of allowed moves costs as much as one forbidden move.
    prohibitive = float(sum(prices.shape))
    prices[~allowed] = prohibitive

    # One more row and one more column take the mass that stays, for free.
    padded = np.pad(prices, (0, 1))
    padded[-1, -1] = 2 * prohibitive
    spare_supply, spare_demand = max(supply.sum() - mass, 0), max(demand.sum() - mass, 0)
    supply, demand = np.append(supply, spare_demand), np.append(demand, spare_supply)
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # the Plan reports it
        whole, log = ot.emd(supply, demand, padded, max_iter, log=True, check_marginals=False)

    matrix = whole[:-1, :-1]
    converged = log["warning"] is None
    if converged and matrix[~allowed].sum() > _STRAY * mass:
        raise ValueError("No plan avoids the pairs whose cost is +inf. Forbid fewer of them.")
    matrix = matrix * allowed
    error = np.abs(whole.sum(1) - supply).sum() + np.abs(whole.sum(0) - demand).sum()
    plan = torch.from_numpy(matrix).to(cost)
    return Plan(plan, float(matrix.sum()), converged, 1, float(error / mass))
