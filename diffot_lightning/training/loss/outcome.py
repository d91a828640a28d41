"""What one call of the loss returns."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

from torch import Tensor

from diffot_lightning.solvers import Plan
from diffot_lightning.training.loss.domains import Domains
from diffot_lightning.training.loss.memory import Memory

METRICS = ("mass", "converged", "iterations", "residual")


@dataclass(frozen=True)
class Alignment:
    """One step's alignment.

    Attributes
    ----------
    loss
        The sum of the two terms, to backpropagate.
    feature_term, label_term
        The weighted terms, detached.
    ranks
        How many ranks took part.
    finite
        Whether every rank's features and predictions were finite. If not, the loss is 0.
    recent
        The default loss's memory, to pass to the next step. A published loss has none.
    metrics
        ``mass``, ``converged``, ``iterations`` and ``residual``, as numbers or 0-d tensors.
        Reading them does not build the plan. The default's ``mass``, from 0 to 1, is how
        strongly it is acting.
    """

    loss: Tensor
    feature_term: Tensor
    label_term: Tensor
    ranks: int
    finite: Tensor | bool
    recent: Memory | None
    metrics: Mapping[str, Tensor | float]
    _rows: Domains = field(repr=False)
    _build_plan: Callable[[], Plan | None] = field(repr=False)

    @cached_property
    def domains(self) -> Domains:
        """This step's rows, detached: this rank's, or the whole group's under a published loss."""
        return self._rows.without_unlabelled()

    @cached_property
    def plan(self) -> Plan | None:
        """The plan between the rows of :attr:`domains`, which is built when it is first read.

        None if no source row had a label, there was no target row, or some rank's features were
        not finite.
        """
        return self._build_plan()

    def detach(self) -> Self:
        """The same alignment, holding on to no part of the autograd graph."""
        return replace(self, loss=self.loss.detach())
