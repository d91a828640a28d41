"""Choosing a plan between two batches, and pricing it, as the paper does."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from diffot_lightning._kernels import inner_products
from diffot_lightning.geometry import Cost
from diffot_lightning.solvers import Plan, Solver
from diffot_lightning.training.loss.domains import Domains, all_finite
from diffot_lightning.training.loss.gather import gather, spans_ranks
from diffot_lightning.training.loss.outcome import METRICS, Alignment


@dataclass
class Objective:
    """Equation 12, with its plan solved on the same weighted sum (Appendix D.2)."""

    cost: Cost
    solver: Solver
    feature_weight: float
    label_weight: float

    def align(self, local: Domains, group: Any) -> Alignment:
        """Join the group's batches, solve their plan and price it."""
        if local.source.is_cpu or spans_ranks(group) or not (guess := self._on_trust(local)):
            domains, ranks, finite = _gathered(local.without_unlabelled(), group)
            solvable = finite and len(domains.source) and len(domains.target)
            plan = self._plan(domains.detach()) if solvable else None
        else:
            domains, ranks, finite, plan = replace(local, labelled=None), 1, True, guess

        if plan is None:
            zero, idle = local.source.new_zeros(()), dict.fromkeys(METRICS, 0)
            nothing = zero.clone().requires_grad_(), zero, zero
            return Alignment(*nothing, ranks, finite, None, idle, domains.detach(), lambda: None)
        features, labels = self._terms(plan.matrix, domains)
        loss = features + labels
        # Each rank differentiates its own rows only, and DDP then averages where it should sum.
        loss = loss.detach() + ranks * (loss - loss.detach()) if ranks > 1 else loss
        terms, rows = (features.detach(), labels.detach()), domains.detach()
        return Alignment(loss, *terms, ranks, True, None, plan.unread, rows, lambda: plan)

    def _on_trust(self, domains: Domains) -> Plan | None:
        """The plan, or None unless every row has a label and is finite.

        To ask first would make the host wait. The solver has to wait anyway, and refuses NaN.
        """
        if not (len(domains.source) and len(domains.target)):
            return None
        spoilt = ~all_finite(domains.matrices)
        if domains.labelled is not None:
            spoilt = spoilt | ~domains.labelled.all()
        sound = domains.holding(*(t.detach().masked_fill(spoilt, 0) for t in domains.matrices))
        try:
            return self.solver(self._prices(sound).masked_fill_(spoilt, torch.nan))
        except ValueError:
            return None

    def _plan(self, domains: Domains) -> Plan:
        return self.solver(self._prices(domains))

    def _terms(self, plan: Tensor, domains: Domains) -> tuple[Tensor, Tensor]:
        """The weighted feature term and label term under a plan."""
        features = labels = plan.new_zeros(())
        if self.feature_weight:
            features = self.feature_weight * transported_distance(plan, *domains.matrices[:2])
        if self.label_weight and domains.task:
            moved = domains.task.transported(plan, domains.labels, domains.predictions)
            labels = self.label_weight * moved
        return features, labels

    def _prices(self, domains: Domains) -> Tensor:
        source, target, labels, predictions = domains.matrices
        if self.feature_weight:
            prices = self.cost(source, domains.classes, target).mul_(self.feature_weight)
        else:
            prices = source.new_zeros(len(source), len(target))
        if self.label_weight and domains.task:
            domains.task.add_pairwise(prices, self.label_weight, labels, predictions)
        return prices


def _gathered(local: Domains, group: Any) -> tuple[Domains, int, bool]:
    column = local.source[:, :0] if local.classes is None else local.classes[:, None]
    gathered = gather([*local.matrices, column.to(local.source)], group)
    source, target, labels, predictions, column = gathered.tensors
    classes = None if local.classes is None else column[:, 0].long()
    domains = Domains(source, target, labels, predictions, classes, local.task)
    return domains, gathered.ranks, gathered.finite


def transported_distance(plan: Tensor, source: Tensor, target: Tensor) -> Tensor:
    """Σ plan_ij |source_i − target_j|², in two products and with no (n, m) matrix in autograd."""
    centre = source.detach().mean(0)  # or an offset would cancel badly below
    source, target = source - centre, target - centre
    with torch.no_grad():
        # Half the gradient: how far each row lies from its partners, times its mass.
        pull_s = source * plan.sum(1)[:, None] - inner_products(plan, target.T)
        pull_t = target * plan.sum(0)[:, None] - inner_products(source.T, plan.T).T
    value = source.flatten() @ pull_s.flatten() + target.flatten() @ pull_t.flatten()
    return 2 * value - value.detach()
