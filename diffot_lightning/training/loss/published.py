"""Choosing a plan between two batches, and pricing it, as the paper does."""

from dataclasses import dataclass

import torch
from torch import Tensor

from diffot_lightning._kernels import inner_products
from diffot_lightning.geometry import Cost
from diffot_lightning.solvers import Plan, Solver
from diffot_lightning.training.loss.domains import Domains


@dataclass
class Objective:
    """Equation 12, with its plan solved on the same weighted sum (Appendix D.2)."""

    cost: Cost
    solver: Solver
    feature_weight: float
    label_weight: float
    #: Batches smaller than this are topped up with recent rows, when those are offered.
    min_rows = 0

    def plan(self, domains: Domains, shortfall: float) -> Plan:
        """The plan between detached rows, given the mean shortfall of the source's predictions."""
        return self.solver(self._prices(domains, self.feature_weight, self.label_weight))

    def terms(self, plan: Tensor, domains: Domains) -> tuple[Tensor, Tensor]:
        """The weighted feature term and label term under a plan."""
        features = labels = plan.new_zeros(())
        if self.feature_weight:
            features = self.feature_weight * self._feature_term(plan, domains)
        if self.label_weight and domains.task:
            moved = domains.task.transported(plan, domains.labels, domains.predictions)
            labels = self.label_weight * moved
        return features, labels

    def _feature_term(self, plan: Tensor, domains: Domains) -> Tensor:
        return transported_distance(plan, domains.source, domains.target)

    def _cost(self, domains: Domains) -> Tensor:
        return self.cost(domains.source, domains.classes, domains.target)

    def _prices(self, domains: Domains, of_cost: float, of_labels: float) -> Tensor:
        if of_cost:
            prices = self._cost(domains).mul_(of_cost)
        else:
            prices = domains.source.new_zeros(len(domains.source), len(domains.target))
        if of_labels and domains.task:
            domains.task.add_pairwise(prices, of_labels, domains.labels, domains.predictions)
        return prices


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
