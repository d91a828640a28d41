"""Sinkhorn's matrix scaling, made safe in float32 and over-relaxed.

The kernel always has the potentials found so far folded into it, so its entries that matter are
near 1 whatever the cost. An iteration is then two matrix-vector products. When the scalings have
grown enough to expose what the kernel rounded away, it is folded afresh.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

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

    def update(self, sums: Tensor, relaxation: float) -> Tensor:
        """Rescale, given the sums before this side's scaling, and return the new scaling."""
        log_sums = sums.log_()
        exact = self.rule.want(log_sums, self.potential, self.reg) - log_sums
        if relaxation > 1:
            # An overshoot no longer than this still raises the dual, so cannot diverge.
            limit = 2.5 * (2 - relaxation) / (relaxation - 1)
            step = (exact - self.log_scaling).clamp_(-limit, limit)
            exact.add_(step, alpha=relaxation - 1)
        self.log_scaling = exact.clamp_(-_REACH, _REACH)
        return self.log_scaling.exp()

    def drift(self, sums: Tensor) -> Tensor:
        """How far, in logs, the scaling has taken the lines that carry mass from the kernel."""
        return self.log_scaling.max().maximum(sums.max().log()).clamp_min_(0)

    def error(self, sums: Tensor) -> Tensor:
        """The L1 distance between this side's marginal and the one that it wants."""
        log_sums = sums.log()
        wanted = self.rule.want(log_sums, self.potential, self.reg).exp()
        return torch.dist(log_sums.add_(self.log_scaling).softmax(0), wanted, 1)


def scale(
    cost: Tensor, reg: float, rows: Marginal, columns: Marginal, tol: float, max_iter: int
) -> Scaled:
    """Find the entropic plan of mass 1 whose marginals obey the two rules."""
    # Taking out each row's and each column's minimum leaves a 1 in every line of the kernel.
    row_min = cost.amin(1)
    reduced = cost - row_min[:, None]
    column_min = reduced.amin(0)
    check_minima(torch.cat([row_min, column_min]))
    reduced.sub_(column_min)
    offset = row_min.min()
    row_min = row_min - offset

    regs = [reg]
    if rows.contraction(reg) > 0.995:
        # Stiff marginals can push potentials across the whole cost, one small step at a time.
        # Larger regularisers cover that ground quickly.
        spread = float(reduced.nan_to_num(posinf=0).amax() + row_min.max() + column_min.max())
        while spread / regs[0] > _EASY_SPREAD:
            regs.insert(0, 4 * regs[0])
        if spread / reg > _FLOAT32_SPREAD:
            row_min, column_min = row_min.double(), column_min.double()
            reduced = (cost.double() - offset).sub_(row_min[:, None]).sub_(column_min)

    f, g, done, kernel = row_min, column_min, 0, torch.empty_like(reduced)
    for stage in regs:
        left, right = _Side(rows, f, stage), _Side(columns, g, stage)
        problem = _Problem(reduced, row_min / stage, column_min / stage, stage, kernel)
        if stage == reg:
            steps, residual = _iterate(problem, left, right, tol, max_iter - done)
        else:
            steps, _ = _iterate(problem, left, right, 10 * tol, max_iter // (4 * len(regs)))
        done += steps
        f, g = ((side.potential + side.log_scaling) * stage for side in (left, right))

    # Entries at the floor stand for ones that are smaller still, or forbidden.
    torch.threshold_(kernel, 2 * math.exp(_FLOOR), 0.0)
    u, v = left.log_scaling.exp(), right.log_scaling.exp()
    total = (u @ (kernel @ v)).clamp_min(torch.finfo(u.dtype).tiny)
    matrix = kernel.mul_((u / total)[:, None]).mul_(v).to(cost.dtype)
    return Scaled(
        matrix, (f.double() + offset) / reg - total.log(), g.double() / reg, done, residual
    )


@dataclass(frozen=True)
class _Problem:
    """A cost less its row and column minima, which are in units of ``reg``, and its kernel."""

    reduced: Tensor
    row_min: Tensor
    column_min: Tensor
    reg: float
    kernel: Tensor

    def fold(self, left: _Side, right: _Side) -> Tensor:
        """Rebuild the kernel with both scalings in it."""
        left.fold()
        right.fold()
        rows, columns = left.potential - self.row_min, right.potential - self.column_min
        torch.add(rows[:, None], self.reduced, alpha=-1 / self.reg, out=self.kernel)
        return self.kernel.add_(columns).clamp_(_FLOOR, _REACH).exp_()


def _iterate(
    problem: _Problem, left: _Side, right: _Side, tol: float, max_iter: int
) -> tuple[int, float]:
    """Update the two sides in turn, and return the number of iterations and the residual."""
    fastest = min(1.95, _best_relaxation(left.rule.contraction(problem.reg) ** 2))
    fastest = fastest if left.rule.smooth else 1.0
    relaxation = min(fastest, 1.6)
    kernel = problem.fold(left, right)
    row_sums, done, residual = kernel.sum(1), 0, math.inf
    while done < max_iter:
        steps = min(_CHECK_EVERY, max_iter - done)
        for step in range(steps):
            # The first scalings only set the kernel's level, so are not worth overshooting.
            weight = relaxation if done + step else 1.0
            column_sums = left.update(row_sums, weight) @ kernel
            row_sums = kernel @ right.update(column_sums.clone(), weight)
        done += steps

        error = left.error(row_sums) + right.error(column_sums)
        drift = left.drift(row_sums) + right.drift(column_sums)
        before, (residual, drifted) = residual, torch.stack([error, drift]).tolist()
        if residual <= tol and drifted <= _REACH:
            break
        if drifted > _REFOLD:
            kernel = problem.fold(left, right)
            row_sums = kernel.sum(1)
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
