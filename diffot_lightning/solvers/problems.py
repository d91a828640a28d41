"""The four transport problems. Entropy always means Σ P (log P − 1), as in JUMBOT."""

import math
from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor

from diffot_lightning._tensors import check_count, check_positive, reads_wait
from diffot_lightning.solvers.base import Plan, Solver
from diffot_lightning.solvers.exact import simplex
from diffot_lightning.solvers.marginals import Capped, Marginal, Penalized
from diffot_lightning.solvers.scaling import Forecast, Scaled, scale

_MAX_PIVOTS = 100_000_000
# What summing weights in float32 may put between two totals, or between a total and a mass.
_SAME_TOTAL, _SPARE_MASS = 1e-4, 1e-5
#: The log of the most entries that a plan's mass is shared among before they underflow: 8,000².
_LOG_ENTRIES = 18


@dataclass
class Exact(Solver):
    """Move all the mass at the least cost. Runs on the CPU, through POT.

    Parameters
    ----------
    max_iter
        The most pivots that the network simplex may take.

    Examples
    --------
    >>> Exact()(torch.tensor([[3.0, 1.0], [1.0, 3.0]])).matrix.tolist()
    [[0.0, 0.5], [0.5, 0.0]]
    """

    max_iter: int = _MAX_PIVOTS

    def __post_init__(self) -> None:
        check_count("max_iter", self.max_iter)

    def _solve(self, cost: Tensor, a: Tensor, b: Tensor, totals: tuple[float, float]) -> Plan:
        return simplex(cost, a, b, _common_mass(*totals), self.max_iter)


@dataclass(kw_only=True)
class _Entropic(Solver):
    tol: float = 1e-4
    max_iter: int = 5000
    # No field: it decides how long the host waits, and never the plan.
    _forecast = cast(Forecast | None, None)

    def __post_init__(self) -> None:
        check_positive("tol", self.tol)
        check_count("max_iter", self.max_iter)

    def _scale(self, cost: Tensor, reg: float, rows: Marginal, columns: Marginal) -> Scaled:
        if reads_wait(cost) and self._forecast is None:
            self._forecast = Forecast()
        return scale(cost, reg, rows, columns, self.tol, self.max_iter, self._forecast)

    def _plan(self, scaled: Scaled, mass: float) -> Plan:
        matrix = scaled.matrix if mass == 1 else scaled.matrix.mul_(mass)
        return Plan(matrix, mass, scaled.residual <= self.tol, scaled.iterations, scaled.residual)


@dataclass
class Sinkhorn(_Entropic):
    """Move all the mass, smoothed by entropy (Equation 1).

    Parameters
    ----------
    reg
        The weight of the entropy, λ, in the cost's units.
    tol, max_iter
        Stop once the marginals are within ``tol`` in L1, or after ``max_iter`` iterations.
    """

    reg: float

    def __post_init__(self) -> None:
        super().__post_init__()
        check_positive("reg", self.reg)

    def _solve(self, cost: Tensor, a: Tensor, b: Tensor, totals: tuple[float, float]) -> Plan:
        mass = _common_mass(*totals)
        rows, columns = Marginal(a.log().log_softmax(0)), Marginal(b.log().log_softmax(0))
        return self._plan(self._scale(cost, self.reg, rows, columns), mass)


@dataclass
class Unbalanced(_Entropic):
    """Move as much mass as pays, with a KL penalty on each marginal.

    This is POT's ``sinkhorn_unbalanced`` with ``reg_type="entropy"``. Adding c to the cost
    multiplies the plan by exp(−c / (2τ + λ)) and leaves its shape alone. A mass too small or too
    large for the cost's precision is held at the nearest one that fits, with a warning.

    Parameters
    ----------
    reg
        The weight of the entropy, λ, in the cost's units.
    tau
        The weight of the two penalties, τ. The larger it is, the nearer to balanced.
    tol, max_iter
        As in :class:`Sinkhorn`.

    Examples
    --------
    The second row has no cheap partner, so it keeps most of its mass:

    >>> plan = Unbalanced(reg=0.1, tau=1)(torch.tensor([[0.0, 0.0], [9.0, 9.0]]))
    >>> plan.converged, bool(plan.matrix[1].sum() < 0.01 * plan.mass)
    (True, True)
    """

    reg: float
    tau: float

    def __post_init__(self) -> None:
        super().__post_init__()
        check_positive("reg", self.reg)
        check_positive("tau", self.tau)

    def _solve(self, cost: Tensor, a: Tensor, b: Tensor, totals: tuple[float, float]) -> Plan:
        rows, columns = Penalized(a.log(), self.tau), Penalized(b.log(), self.tau)
        scaled = self._scale(cost, self.reg, rows, columns)
        log_mass = scaled.log_mass
        limit = -math.log(torch.finfo(cost.dtype).tiny) - _LOG_ENTRIES
        if abs(log_mass) > limit:
            self._warn_once(
                "mass",
                f"found a plan of mass exp({log_mass:.4g}), which {cost.dtype} cannot hold, and "
                "rescaled it to fit. Bring the cost nearer to zero, or raise tau.",
            )
        return self._plan(scaled, math.exp(max(-limit, min(log_mass, limit))))


@dataclass
class Partial(_Entropic):
    """Move only the cheapest ``mass``.

    Parameters
    ----------
    mass
        How much to move. Uniform weights hold 1 in all.
    reg
        The weight of the entropy, λ. At 0 the problem is solved exactly, on the CPU.
    tol, max_iter
        As in :class:`Sinkhorn`, when ``reg`` is positive.
    """

    mass: float
    reg: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        check_positive("mass", self.mass)
        check_positive("reg", self.reg, or_zero=True)

    def _solve(self, cost: Tensor, a: Tensor, b: Tensor, totals: tuple[float, float]) -> Plan:
        most = min(totals)
        if self.mass > most * (1 + _SPARE_MASS):
            raise ValueError(f"mass is {self.mass}, but the weights hold only {most:.6g}.")
        mass = min(self.mass, most)
        if self.reg == 0:
            return simplex(cost, a, b, mass, _MAX_PIVOTS)
        rows, columns = Capped((a / mass).log()), Capped((b / mass).log())
        return self._plan(self._scale(cost, self.reg, rows, columns), mass)


def _common_mass(supply: float, demand: float) -> float:
    if not math.isclose(supply, demand, rel_tol=_SAME_TOTAL):
        raise ValueError(
            f"The weights a sum to {supply:.6g} and b to {demand:.6g}. Normalise them, or use "
            "Unbalanced or Partial."
        )
    return min(supply, demand)
