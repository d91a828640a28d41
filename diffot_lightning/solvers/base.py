"""What every solver shares: its checks, its result and how it reports trouble."""

import math
import warnings
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from diffot_lightning._tensors import as_float, full_precision

_NUMBERS = ("mass", "converged", "iterations", "residual")


class TransportWarning(UserWarning):
    """A plan is less exact than was asked for."""


@dataclass(frozen=True, init=False, repr=False)
class Plan:
    """How much mass moves from each source row to each target row.

    Each of the four numbers may be given as a 0-d tensor. It then stays on its device until it is
    read, through ``dataclasses.replace`` too, so a step that never looks never waits.

    Attributes
    ----------
    matrix : array or tensor, shape (n, m)
        Of the same kind, and on the same device, as the cost.
    mass : float
        The sum of ``matrix``.
    converged : bool
        Whether the solver met its tolerance.
    iterations : int
        How many it took. Exact solvers report 1.
    residual : float
        The L1 error of the marginals, as a share of the mass.
    unread : dict
        Those four by name, as they were given, for code that must not wait for the device.
    """

    matrix: Any
    unread: dict[str, Any]

    def __init__(
        self,
        matrix: Any,
        mass: Tensor | float | None = None,
        converged: Tensor | bool | None = None,
        iterations: Tensor | int | None = None,
        residual: Tensor | float | None = None,
        *,
        unread: dict[str, Any] | None = None,
    ) -> None:
        given = zip(_NUMBERS, (mass, converged, iterations, residual), strict=True)
        numbers = (unread or {}) | {name: value for name, value in given if value is not None}
        if missing := [name for name in _NUMBERS if name not in numbers]:
            raise TypeError(f"A Plan needs its {', '.join(missing)}.")
        vars(self).update(matrix=matrix, unread=numbers)

    @cached_property
    def mass(self) -> float:
        return float(self.unread["mass"])

    @cached_property
    def converged(self) -> bool:
        return bool(self.unread["converged"])

    @cached_property
    def iterations(self) -> int:
        return int(self.unread["iterations"])

    @cached_property
    def residual(self) -> float:
        return float(self.unread["residual"])

    def __repr__(self) -> str:
        fields = (f"{name}={getattr(self, name)!r}" for name in ("matrix", *_NUMBERS))
        return f"Plan({', '.join(fields)})"


class Solver(ABC):
    """Call a solver on a cost to get a :class:`Plan`."""

    _warned: frozenset[str] = frozenset()

    @torch.no_grad()
    def __call__(self, cost: Any, a: Any = None, b: Any = None) -> Plan:
        """Solve one problem.

        Parameters
        ----------
        cost : array or tensor, shape (n, m)
            An entry of ``+inf`` forbids that pair.
        a, b : array or tensor, shapes (n,) and (m,), optional
            The weights of the rows and the columns. Uniform, with sum 1, unless given.
        """
        matrix = as_float(cost, "cost")
        if matrix.ndim != 2 or matrix.numel() == 0:
            raise ValueError(f"cost must be a non-empty matrix, but has shape {(*matrix.shape,)}.")
        (row_weights, supply), (column_weights, demand) = (
            _weights(a, matrix, 0),
            _weights(b, matrix, 1),
        )

        with full_precision(matrix.device):
            if (a is None or row_weights.all()) and (b is None or column_weights.all()):
                plan = self._solve(matrix, row_weights, column_weights, (supply, demand))
            else:
                rows, columns = row_weights.nonzero(), column_weights.nonzero()[:, 0]
                plan = self._solve(
                    matrix[rows, columns],
                    row_weights[rows[:, 0]],
                    column_weights[columns],
                    (supply, demand),
                )
                whole = torch.zeros_like(matrix).index_put_((rows, columns), plan.matrix)
                plan = replace(plan, matrix=whole)

        if not plan.converged:
            self._warn_once(
                "convergence",
                f"did not converge: it stopped after {plan.iterations} iteration(s) with a "
                f"residual of {plan.residual:.2g}. Raise max_iter or reg.",
            )
        return plan if isinstance(cost, Tensor) else replace(plan, matrix=plan.matrix.numpy())

    @abstractmethod
    def _solve(self, cost: Tensor, a: Tensor, b: Tensor, totals: tuple[float, float]) -> Plan:
        """Solve for positive weights with these two totals, leaving ``cost`` as it was."""

    def _warn_once(self, topic: str, message: str) -> None:
        if topic not in self._warned:
            self._warned = self._warned | {topic}
            warnings.warn(f"{self!r} {message} It will not say so again.", TransportWarning, 4)


def _weights(values: Any, cost: Tensor, axis: int) -> tuple[Tensor, float]:
    """The weights of one side, and their total."""
    size, name = cost.shape[axis], "ab"[axis]
    if values is None:
        return cost.new_full((size,), 1 / size), 1.0
    weights = as_float(values, name).to(cost)
    if weights.shape != (size,):
        raise ValueError(f"{name} has shape {(*weights.shape,)}, but the cost needs ({size},).")
    least, total = torch.stack([weights.min(), weights.sum()]).tolist()
    if not (least >= 0 and 0 < total < math.inf):
        raise ValueError(f"The weights {name} must be finite, not negative and not all zero.")
    return weights, total


def check_minima(largest: float) -> None:
    """Raise unless the largest in size of the minima of the cost's rows and columns is finite."""
    if not math.isfinite(largest):
        raise ValueError(
            "The cost has NaN, −inf, or a row or column that is +inf throughout. Check the data "
            "that it came from, and leave every row and column at least one finite entry."
        )
