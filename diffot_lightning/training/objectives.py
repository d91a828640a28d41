"""The two ways to choose a plan and price it: as published, and relative to the batch."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from diffot_lightning._kernels import inner_products
from diffot_lightning.geometry import Cost
from diffot_lightning.solvers import Plan, Solver
from diffot_lightning.training.domains import Domains
from diffot_lightning.training.label_losses import Regression


@dataclass
class Published:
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

    def _prices(self, domains: Domains, of_cost: float, of_labels: float) -> Tensor:
        if of_cost:
            prices = self.cost(domains.source, domains.classes, domains.target).mul_(of_cost)
        else:
            prices = domains.source.new_zeros(len(domains.source), len(domains.target))
        if of_labels and domains.task:
            domains.task.add_pairwise(prices, of_labels, domains.labels, domains.predictions)
        return prices


class Relative(Published):
    """The default: nothing depends on the features' scale, the labels' unit or the batch size.

    The plan is solved on centred domains, and its mass is how far the predictions bear it out.
    The feature term is the distance between matched rows over that between random ones, which
    shrinking the features cannot lower.
    """

    min_rows = 128
    #: The weight of the cost beside that of the label loss, in choosing the plan.
    cost_share = 0.5
    #: The plan's mass when the predictions say nothing, and when there are none to ask.
    least_trust, blind_trust = 0.001, 0.1

    def plan(self, domains: Domains, shortfall: float) -> Plan:
        of_cost = self.cost_share if self.feature_weight else 0
        of_labels = 1 / _unit(domains) if self.label_weight else 0
        prices = self._prices(self._standardised(domains), of_cost, of_labels)
        # −log S grows with the batch, and an unbalanced plan's mass would shrink with it.
        plan = self.solver(prices.sub_(prices.amin()))
        trust = self._trust(plan.matrix.div_(plan.mass), domains)
        # Pairs made before the source is learnt are arbitrary, and would be locked in.
        trust *= min(max(1 - shortfall / _unit(domains), 0), 1) ** 4
        trust = max(trust, self.least_trust)
        return replace(plan, matrix=plan.matrix.mul_(trust), mass=trust)

    def terms(self, plan: Tensor, domains: Domains) -> tuple[Tensor, Tensor]:
        features, labels = super().terms(plan, domains)
        # Matching stretches a regression's predictions to the spread of the source's labels,
        # where an unsure model does better to stay near their mean.
        return features, labels / 10 if isinstance(domains.task, Regression) else labels

    def _standardised(self, domains: Domains) -> Domains:
        """Centre both domains, so that a plain shift does not mislead the cost."""
        source, target = domains.source, domains.target - domains.target.mean(0)
        weights = source.new_ones(len(source))
        if domains.task and (predicted := domains.probabilities) is not None:
            # Mix the source's classes as the target's seem to be, or a missing class would look
            # like a shift.
            classes: Any = domains.task.distributions(domains.labels)
            weights = classes @ (predicted.sum(0) / classes.sum(0).clamp_min(1e-6)) + 1e-12
        source = source - weights @ source / weights.sum()
        return _at_standard_distance(replace(domains, source=source, target=target))

    def _trust(self, plan: Tensor, domains: Domains) -> float:
        """One, less how much of the disagreement between random pairs is left in matched ones."""
        if domains.task is None:
            return self.blind_trust
        disagreement = domains.task.disagreement(domains.labels, domains.predictions)
        matched, random = plan.flatten() @ disagreement.flatten(), plan.sum(1) @ disagreement
        trust = 1 - matched / (random @ plan.sum(0))
        return float(trust.nan_to_num_(0).clamp_(0, 1))

    def _feature_term(self, plan: Tensor, domains: Domains) -> Tensor:
        centre = domains.source.detach().mean(0)
        source, target = domains.source - centre, domains.target - centre
        rows, columns = plan.sum(1), plan.sum(0)
        mass = rows.sum()
        own = rows @ (source * source).sum(1) + columns @ (target * target).sum(1)
        random = own - 2 * (rows @ source) @ (columns @ target) / mass
        # Features that differ only by rounding count as unmatched, and give no gradient.
        floor = 1e-10 * mass * (centre @ centre) + torch.finfo(mass.dtype).tiny ** 0.5
        ratio = (transported_distance(plan, source, target) + floor) / (random + floor)
        return _unit(domains) * mass * ratio


def _unit(domains: Domains) -> float:
    return domains.task.unit(domains.labels) if domains.task else 1.0


def _at_standard_distance(domains: Domains) -> Domains:
    """Rescale to a mean squared distance of 5, for costs that do not normalise themselves."""
    spread = sum((rows * rows).mean(0).sum() for rows in (domains.source, domains.target))
    factor = (torch.as_tensor(spread) / 5).clamp_min(1e-30).rsqrt()
    return replace(domains, source=domains.source * factor, target=domains.target * factor)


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
