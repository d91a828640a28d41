"""Sinkhorn's matrix scaling, made safe in float32 and over-relaxed.

The kernel always has the potentials found so far folded into it, so its entries that matter are
near 1 whatever the cost. An iteration is then two matrix-vector products. When the scalings have
grown enough to expose what the kernel rounded away, it is folded afresh.

The iterations run in rounds, each ending in a check. On the CPU each check is read. On a device a
forecast number of rounds is queued, masks stand in for the decisions, and all is read once. Both
stop at the same round, so the plan does not depend on the forecast.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from diffot_lightning._kernels import LOG2_E
from diffot_lightning._tensors import reads_wait, widest_float
from diffot_lightning.solvers.base import check_minima
from diffot_lightning.solvers.marginals import Marginal

_FLOOR = -60.0  # the log of the kernel's smallest entry, which keeps sums positive and normal
_REACH = 30.0  # the log of the largest scaling, which keeps an update from overflowing
_REFOLD = 24.0  # fold once the two scalings together lift an entry by this much
_CHECK_EVERY = 5  # iterations in a round; a check costs about as much as one of them

_STIFF = 0.995  # marginals whose updates keep more of an error than this may need annealing
_EASY_SPREAD = 100.0  # a cost that spans more regularisers than this is annealed
_FLOAT32_SPREAD = 3e4  # beyond this many, float32 cannot resolve the kernel's exponent
_COOLING = 4  # each stage's regulariser is this many times the next one's
_ROUGH = 10  # the earlier stages only find a start, so stop at this many tolerances
_ROUGH_SHARE = 4  # and may together take one part in this many of the iterations

_SURE_RELAXATION = 1.7  # where theory allows no more than this, it is used from the start
# Otherwise it starts lower and climbs by steps, as the observed rate allows, to a safe most.
_FIRST_RELAXATION, _RELAXATION_STEP, _MOST_RELAXATION = 1.6, 0.05, 1.95
_LINEAR_RESIDUAL = 0.1  # below this, the residual falls at the rate that it will keep
_OVERSHOOT = 2.5  # times (2 − ω) / (ω − 1), the longest overshoot that still raises the dual

_FIRST_FORECAST = 12  # rounds; the published settings take about half as many
_FORECAST_MEMORY = 0.98  # what is left of an earlier need after each call
_FORECAST_MARGIN = 1.2  # a miss repeats all the work, so it is worth queueing this much more


@dataclass(frozen=True)
class Scaled:
    """A plan of mass 1, and the log of the mass that its marginals would choose if free to."""

    matrix: Tensor
    log_mass: float
    iterations: int
    residual: float


@dataclass
class Forecast:
    """How many rounds each stage will take, going by recent problems. The last stage is 0."""

    needs: dict[int, float] = field(default_factory=dict)

    def rounds(self, stage: int) -> int:
        if stage not in self.needs:
            return _FIRST_FORECAST
        return max(1, math.ceil(_FORECAST_MARGIN * self.needs[stage]))

    def note(self, stage: int, rounds: float) -> None:
        # One very hard problem should not slow the many after it.
        remembered = min(_FORECAST_MEMORY * self.needs.get(stage, 0), 2 * rounds)
        self.needs[stage] = max(rounds, remembered)


class _Side:
    """The rows or the columns: a rule, the potential in the kernel and the scaling on top."""

    def __init__(self, rule: Marginal, potential: Tensor, reg: float) -> None:
        self.rule = rule
        self.reg = reg
        self.potential = potential / reg
        self.log_scaling = torch.zeros_like(potential)

    def fold(self, due: Tensor | None = None) -> None:
        moved = self.log_scaling if due is None else self.log_scaling * due
        self.potential, self.log_scaling = self.potential + moved, self.log_scaling - moved

    def update(self, log_sums: Tensor, relaxation: float) -> Tensor:
        """Rescale, given the sums before this side's scaling, and return the new scaling."""
        exact = self.rule.want(log_sums, self.potential, self.reg) - log_sums
        if relaxation > 1:
            limit = _OVERSHOOT * (2 - relaxation) / (relaxation - 1)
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
    cost: Tensor,
    reg: float,
    rows: Marginal,
    columns: Marginal,
    tol: float,
    max_iter: int,
    forecast: Forecast | None = None,
) -> Scaled:
    """Find the entropic plan of mass 1 whose marginals obey the two rules."""
    problem, regs, fastest = _Problem(cost), [reg], _fastest_relaxation(rows, reg)
    if rows.contraction(reg) > _STIFF:
        # Stiff marginals can push potentials across the whole cost, one small step at a time.
        # Larger regularisers cover that ground quickly.
        spread = problem.spread()
        while spread / regs[0] > _EASY_SPREAD:
            regs.insert(0, _COOLING * regs[0])
        if spread / reg > _FLOAT32_SPREAD:
            problem = _Problem(
                (cost if widest_float(cost) == torch.float64 else cost.cpu()).double()
            )
            device = problem.cost.device
            rows, columns = (
                replace(r, log_weights=r.log_weights.to(device)) for r in (rows, columns)
            )
    if not reads_wait(problem.cost) or fastest > _SURE_RELAXATION:  # which is tuned at each check
        forecast = None
    if forecast is None:
        check_minima(float(problem.largest_minimum))

    scaled = None
    while scaled is None:
        scaled = _anneal(problem, regs, rows, columns, tol, max_iter, forecast)
    return replace(scaled, matrix=scaled.matrix.to(cost))


def _anneal(
    problem: "_Problem",
    regs: list[float],
    rows: Marginal,
    columns: Marginal,
    tol: float,
    max_iter: int,
    forecast: Forecast | None,
) -> Scaled | None:
    """Solve at each regulariser in turn. If the forecast fell short, raise it and return None."""
    f, g, reg, outcomes = problem.row_min, problem.column_min, regs[-1], []
    rough = max_iter // (_ROUGH_SHARE * len(regs))
    budgets = [max_iter - rough * (len(regs) - 1)] + [rough] * (len(regs) - 1)
    with torch.inference_mode():  # which takes a third off the cost of each small operation
        for stage, stage_reg in zip(reversed(range(len(regs))), regs, strict=True):
            left, right = _Side(rows, f, stage_reg), _Side(columns, g, stage_reg)
            goal, budget = _ROUGH * tol if stage else tol, budgets[stage]
            if forecast is None or not budget:
                outcome = f.new_tensor(_iterate(problem, left, right, goal, budget))
            else:
                queued = min(budget, _CHECK_EVERY * forecast.rounds(stage))
                outcome = _iterate_unread(problem, left, right, goal, queued)
            outcomes.append(outcome)
            f, g = ((side.potential + side.log_scaling) * stage_reg for side in (left, right))

    # Entries at the floor stand for ones that are smaller still, or forbidden.
    kernel = torch.threshold_(problem.kernel, 2 * math.exp(_FLOOR), 0.0)
    u, v = left.log_scaling.exp(), right.log_scaling.exp()
    total = (u @ kernel.mul_(v).sum(1)).clamp_min(torch.finfo(u.dtype).tiny)
    matrix = kernel.mul_((u / total)[:, None])
    log_mass = rows.log_mass(f / reg - total.log(), reg) + columns.log_mass(g / reg, reg)

    whole = torch.stack([problem.largest_minimum, problem.offset, log_mass])
    (largest, offset, unshifted), *stages = torch.stack([whole, *reversed(outcomes)]).tolist()
    check_minima(largest)
    if forecast is not None:
        missed = [
            not met and steps < most for (steps, _, met), most in zip(stages, budgets, strict=True)
        ]
        for stage, (steps, _, _) in enumerate(stages):
            forecast.note(stage, steps / _CHECK_EVERY * (2 if missed[stage] else 1))
        if any(missed):
            return None
    iterations = round(sum(steps for steps, _, _ in stages))
    return Scaled(matrix, unshifted - offset * rows.mass_lost(reg), iterations, stages[0][1])


class _Problem:
    """A cost, and the one buffer that holds its kernel."""

    def __init__(self, cost: Tensor) -> None:
        # Taking out each row's and each column's minimum leaves a 1 in every line of the kernel.
        self.cost = cost
        self._lowest = cost.amin(1, keepdim=True)
        self.kernel = cost - self._lowest
        self.column_min = self.kernel.amin(0)
        #: Finite unless the cost is unusable.
        self.largest_minimum = torch.cat([self._lowest[:, 0], self.column_min]).abs_().amax()
        self.offset = self._lowest.min()
        self.row_min = self._lowest[:, 0] - self.offset
        self._untouched = True

    def spread(self) -> float:
        """The range of the cost's finite entries."""
        spread = self.cost.nan_to_num(posinf=-math.inf).amax() - self.offset
        largest, width = torch.stack([self.largest_minimum, spread]).tolist()
        check_minima(largest)
        return width

    def fold(self, left: _Side, right: _Side, due: Tensor | None = None) -> Tensor:
        """Rebuild the kernel with both scalings in it or, unless that is ``due``, as it was."""
        left.fold(due)
        right.fold(due)
        if not self._untouched:
            torch.sub(self.cost, self._lowest, out=self.kernel)
        exponent = self.kernel.sub_(self.column_min).mul_(-LOG2_E / left.reg)
        if not self._untouched:
            exponent.add_((left.potential - self.row_min / left.reg)[:, None], alpha=LOG2_E)
            exponent.add_(right.potential - self.column_min / left.reg, alpha=LOG2_E)
        self._untouched = False
        return exponent.clamp_(_FLOOR * LOG2_E, _REACH * LOG2_E).exp2_()


def _round(
    kernel: Tensor, left: _Side, right: _Side, row_sums: Tensor, steps: range, relaxation: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Update the two sides in turn. Return the new row sums, the residual and the drift.

    Both sums are held as logs, and leave out their own side's scaling.
    """
    transposed = kernel.T
    for step in steps:
        # The first scalings only set the kernel's level, so are not worth overshooting.
        weight = relaxation if step else 1.0
        column_sums = transposed.mv(left.update(row_sums, weight)).log_()
        row_sums = kernel.mv(right.update(column_sums, weight)).log_()
    residual = left.error(row_sums) + right.error(column_sums)
    return row_sums, residual, left.drift(row_sums) + right.drift(column_sums)


def _rounds(iterations: int) -> Iterator[range]:
    starts = range(0, iterations, _CHECK_EVERY)
    return (range(start, min(start + _CHECK_EVERY, iterations)) for start in starts)


def _iterate(
    problem: _Problem, left: _Side, right: _Side, tol: float, max_iter: int
) -> tuple[int, float, bool]:
    """Read each round's check. Return the iterations, the residual, and whether it met ``tol``."""
    fastest = _fastest_relaxation(left.rule, left.reg)
    relaxation = fastest if fastest <= _SURE_RELAXATION else _FIRST_RELAXATION
    kernel = problem.fold(left, right)
    row_sums, residual = kernel.sum(1).log_(), math.inf
    for steps in _rounds(max_iter):
        row_sums, *checks = _round(kernel, left, right, row_sums, steps, relaxation)
        before, (residual, drift) = residual, torch.stack(checks).tolist()
        if residual <= tol and drift <= _REACH:
            return steps.stop, residual, True
        if drift > _REFOLD:
            row_sums = problem.fold(left, right).sum(1).log_()
        elif (
            fastest > _SURE_RELAXATION
            and before < math.inf
            and residual < min(before, _LINEAR_RESIDUAL)
        ):
            # Young's relation gives the plain iteration's rate from the rate that we observe.
            rate = (residual / before) ** (1 / len(steps))
            if rate > relaxation - 1:
                plain = (rate + relaxation - 1) ** 2 / (relaxation**2 * rate)
                relaxation = min(fastest, relaxation + _RELAXATION_STEP, _best_relaxation(plain))
    return max_iter, residual, False


def _iterate_unread(
    problem: _Problem, left: _Side, right: _Side, tol: float, max_iter: int
) -> Tensor:
    """:func:`_iterate` with no read: run every round, and go back to the first that met ``tol``."""
    relaxation, kernel = _fastest_relaxation(left.rule, left.reg), problem.fold(left, right)
    row_sums, met, history = kernel.sum(1).log_(), kernel.new_zeros((), dtype=torch.bool), []
    for steps in _rounds(max_iter):
        row_sums, residual, drift = _round(kernel, left, right, row_sums, steps, relaxation)
        met = met | ((residual <= tol) & (drift <= _REACH))
        due = (drift > _REFOLD) & ~met
        row_sums = problem.fold(left, right, due).sum(1).log_().where(due, row_sums)
        history.append((met, residual, left.log_scaling, right.log_scaling))
    mets, *states = map(torch.stack, zip(*history, strict=True))
    last = (~mets[:-1]).sum(0, keepdim=True)
    residual, left.log_scaling, right.log_scaling = (s.index_select(0, last)[0] for s in states)
    return torch.stack([((last[0] + 1) * _CHECK_EVERY).clamp_max(max_iter), residual, met])


def _fastest_relaxation(rule: Marginal, reg: float) -> float:
    """The most over-relaxation that could pay, given how much of an error an update keeps."""
    best = _best_relaxation(rule.contraction(reg) ** 2)
    return min(_MOST_RELAXATION, best) if rule.smooth else 1.0


def _best_relaxation(rate: float) -> float:
    """The optimal over-relaxation of an iteration whose error shrinks by ``rate``."""
    return 2 / (1 + math.sqrt(max(0.0, 1 - rate)))
