"""Sinkhorn's matrix scaling, made safe in float32 and over-relaxed.

The kernel always has the potentials found so far folded into it, so its entries that matter are
near 1 whatever the cost. An iteration is then two matrix-vector products. When the scalings have
grown enough to expose what the kernel rounded away, it is folded afresh.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from diffot_lightning._kernels import LOG2_E
from diffot_lightning.solvers.base import check_minima
from diffot_lightning.solvers.marginals import Marginal

_FLOOR = -60.0  # the log of the kernel's smallest entry, which keeps sums positive and normal
_REACH = 30.0  # the log of the largest scaling, which keeps an update from overflowing
_REFOLD = 24.0  # fold once the two scalings together lift an entry by this much
_CHECK_EVERY = 5
_EASY_SPREAD = 100.0  # a cost that spans more regularisers than this is annealed
_FLOAT32_SPREAD = 3e4  # beyond this many, float32 cannot resolve the kernel's exponent


@dataclass(frozen=True)
class Scaled:
    """A plan of mass 1, equal to exp(f_i + g_j − cost_ij / reg)."""

    matrix: Tensor
    f: Tensor
    g: Tensor
    iterations: int
    residual: float


class _Side:
    """The rows or the columns: a rule, the potential in the kernel and the scaling on top."""

    def __init__(self, rule: Marginal, potential: Tensor, reg: float) -> None:
        self.rule = rule
        self.reg = reg
        self.potential = potential / reg
        self.log_scaling = torch.zeros_like(potential)

    def fold(self) -> None:
        self.potential = self.potential + self.log_scaling
        self.log_scaling = torch.zeros_like(self.potential)

    def update(self, log_sums: Tensor, relaxation: float) -> Tensor:
        """Rescale, given the sums before this side's scaling, and return the new scaling."""
        exact = self.rule.want(log_sums, self.potential, self.reg) - log_sums
        if relaxation > 1:
            # An overshoot no longer than this still raises the dual, so cannot diverge.
            limit = 2.5 * (2 - relaxation) / (relaxation - 1)
            step = (exact - self.log_scaling).clamp_(-limit, limit)
            exact.add_(step, alpha=relaxation - 1)
        self.log_scaling = exact.clamp_(-_REACH, _REACH)
        return self.log_scaling.exp()

    def drift(self, log_sums: Tensor) -> Tensor:
        """How far, in logs, the scaling has taken the lines that carry mass from the kernel."""
        return self.log_scaling.maximum(log_sums).max().clamp_min_(0)

    def error(self, log_sums: Tensor) -> Tensor:
        """The L1 distance between this side's marginal and the one that it wants."""
        wanted = self.rule.want(log_sums, self.potential, self.reg).exp()
        return torch.dist((log_sums + self.log_scaling).softmax(0), wanted, 1)


def scale(
    cost: Tensor, reg: float, rows: Marginal, columns: Marginal, tol: float, max_iter: int
) -> Scaled:
    """Find the entropic plan of mass 1 whose marginals obey the two rules."""
    problem = _Problem(cost)
    regs = [reg]
    if rows.contraction(reg) > 0.995:
        # Stiff marginals can push potentials across the whole cost, one small step at a time.
        # Larger regularisers cover that ground quickly.
        spread = problem.spread()
        while spread / regs[0] > _EASY_SPREAD:
            regs.insert(0, 4 * regs[0])
        if spread / reg > _FLOAT32_SPREAD:
            problem = _Problem(cost.double())

    f, g, done = problem.row_min, problem.column_min, 0
    with torch.inference_mode():  # which takes a third off the cost of each small operation
        for stage in regs:
            left, right = _Side(rows, f, stage), _Side(columns, g, stage)
            if stage == reg:
                steps, residual = _iterate(problem, left, right, tol, max_iter - done)
            else:
                steps, _ = _iterate(problem, left, right, 10 * tol, max_iter // (4 * len(regs)))
            done += steps
            f, g = ((side.potential + side.log_scaling) * stage for side in (left, right))

    # Entries at the floor stand for ones that are smaller still, or forbidden.
    kernel = torch.threshold_(problem.kernel, 2 * math.exp(_FLOOR), 0.0)
    u, v = left.log_scaling.exp(), right.log_scaling.exp()
    total = (u @ kernel.mul_(v).sum(1)).clamp_min(torch.finfo(u.dtype).tiny)
    matrix = kernel.mul_((u / total)[:, None]).to(cost.dtype)
    f = (f.double() + problem.offset) / reg - total.log()
    return Scaled(matrix, f, g.double() / reg, done, residual)


class _Problem:
    """A cost, and the one buffer that holds its kernel."""

    def __init__(self, cost: Tensor) -> None:
        # Taking out each row's and each column's minimum leaves a 1 in every line of the kernel.
        self.cost = cost
        self._lowest = cost.amin(1, keepdim=True)
        self.kernel = cost - self._lowest
        self.column_min = self.kernel.amin(0)
        check_minima(torch.cat([self._lowest[:, 0], self.column_min]))
        self.offset = self._lowest.min()
        self.row_min = self._lowest[:, 0] - self.offset
        self._untouched = True

    def spread(self) -> float:
        """The range of the cost's finite entries."""
        return float(self.cost.nan_to_num(posinf=-math.inf).amax() - self.offset)

    def fold(self, left: _Side, right: _Side) -> Tensor:
        """Rebuild the kernel with both scalings in it."""
        left.fold()
        right.fold()
        if not self._untouched:
            torch.sub(self.cost, self._lowest, out=self.kernel)
        exponent = self.kernel.sub_(self.column_min).mul_(-LOG2_E / left.reg)
        if not self._untouched:
            exponent.add_((left.potential - self.row_min / left.reg)[:, None], alpha=LOG2_E)
            exponent.add_(right.potential - self.column_min / left.reg, alpha=LOG2_E)
        self._untouched = False
        return exponent.clamp_(_FLOOR * LOG2_E, _REACH * LOG2_E).exp2_()


def _iterate(
    problem: _Problem, left: _Side, right: _Side, tol: float, max_iter: int
) -> tuple[int, float]:
    """Update the two sides in turn, and return the number of iterations and the residual."""
    fastest = min(1.95, _best_relaxation(left.rule.contraction(left.reg) ** 2))
    fastest = fastest if left.rule.smooth else 1.0
    relaxation = min(fastest, 1.6)
    kernel = problem.fold(left, right)
    # Both sums are held as logs, and leave out their own side's scaling.
    transposed, row_sums, done, residual = kernel.T, kernel.sum(1).log_(), 0, math.inf
    while done < max_iter:
        steps = min(_CHECK_EVERY, max_iter - done)
        for step in range(steps):
            # The first scalings only set the kernel's level, so are not worth overshooting.
            weight = relaxation if done + step else 1.0
            column_sums = transposed.mv(left.update(row_sums, weight)).log_()
            row_sums = kernel.mv(right.update(column_sums, weight)).log_()
        done += steps

        error = left.error(row_sums) + right.error(column_sums)
        drift = left.drift(row_sums) + right.drift(column_sums)
        before, (residual, drifted) = residual, torch.stack([error, drift]).tolist()
        if residual <= tol and drifted <= _REACH:
            break
        if drifted > _REFOLD:
            row_sums = problem.fold(left, right).sum(1).log_()
        elif residual < min(before, 0.1) and before < math.inf:
            # Young's relation gives the plain iteration's rate from the rate that we observe.
            rate = (residual / before) ** (1 / steps)
            if rate > relaxation - 1:
                plain = (rate + relaxation - 1) ** 2 / (relaxation**2 * rate)
                relaxation = min(fastest, relaxation + 0.05, _best_relaxation(plain))
    return done, residual


def _best_relaxation(rate: float) -> float:
    """The optimal over-relaxation of an iteration whose error shrinks by ``rate``."""
    return 2 / (1 + math.sqrt(max(0.0, 1 - rate)))
