"""The default objective, which needs no tuning. The book's chapter on defaults measures it."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from diffot_lightning.solvers import Plan
from diffot_lightning.training.loss.domains import Domains, classes_in_use
from diffot_lightning.training.loss.published import Objective, transported_distance


class Relative(Objective):
    """Nothing here depends on the features' scale, the labels' unit or the batch size.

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
        prices = self._prices(_at_standard_distance(self._centred(domains)), of_cost, of_labels)
        # −log S grows with the batch, and an unbalanced plan's mass would shrink with it.
        plan = self.solver(prices.sub_(prices.amin()))
        trust = self._trust(plan.matrix.div_(plan.mass), domains)
        # Pairs made before the source is learnt are arbitrary, and would be locked in.
        trust *= min(max(1 - shortfall / _unit(domains), 0), 1) ** _patience(domains)
        trust = max(trust, self.least_trust)
        return replace(plan, matrix=plan.matrix.mul_(trust), mass=trust)

    def terms(self, plan: Tensor, domains: Domains) -> tuple[Tensor, Tensor]:
        features, labels = super().terms(plan, domains)
        return features, labels * domains.task.strength if domains.task else labels

    def _centred(self, domains: Domains) -> Domains:
        """Centre both domains, so that a plain shift does not mislead the cost."""
        source, target = domains.source, domains.target - domains.target.mean(0)
        weights = source.new_ones(len(source))
        if domains.task and (predicted := domains.probabilities) is not None:
            # Mix the source's classes as the target's seem to be, or a missing class would look
            # like a shift.
            classes: Any = domains.task.distributions(domains.labels)
            weights = classes @ (predicted.sum(0) / classes.sum(0).clamp_min(1e-6)) + 1e-12
        return replace(domains, source=source - weights @ source / weights.sum(), target=target)

    def _cost(self, domains: Domains) -> Tensor:
        """The cost, with source rows that are far from the target made cheaper or dearer.

        If the target has every class, a far row marks a shift to undo, and is evened out with the
        rest. If the target lacks classes, a far row belongs to one of them, and should stay out.
        """
        cost = super()._cost(domains)
        if (predicted := domains.probabilities) is None or domains.classes is None:
            return cost
        nearness = cost.neg().logsumexp(1, keepdim=True)
        absence = self._absence(domains, domains.classes, predicted)
        return cost.add_(nearness * (1 - 3 * absence))

    def _absence(self, domains: Domains, classes: Tensor, predicted: Tensor) -> Tensor | float:
        """From 0 to 1: how sure it is that some of the source's classes are rare in the target."""
        if predicted.shape[1] == 2:
            # Even nine rows in ten hardly lower the coverage, and two classes need no evening out.
            return 1.0
        coverage = classes_in_use(predicted.argmax(1)) / classes_in_use(classes)
        # A large shift also crowds the guesses into few classes, but it does so by squeezing the
        # target's features together.
        spread = _spread(domains.target) / _spread(domains.source).clamp_min(1e-30)
        return ((0.8 - coverage) / 0.2).clamp(0, 1) * spread.clamp_max(1) ** 4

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


def _patience(domains: Domains) -> float:
    """The power of the source's fit in the trust. Among few classes, a poor model fits well."""
    predicted = domains.probabilities
    return 4 if predicted is None else max(4, 200 / predicted.shape[1] ** 2)


def _spread(rows: Tensor) -> Tensor:
    """The mean squared distance of the rows from their mean."""
    return (rows - rows.mean(0)).square_().sum() / len(rows)


def _at_standard_distance(domains: Domains) -> Domains:
    """Rescale to a mean squared distance of 5, for costs that do not normalise themselves."""
    spread = sum((rows * rows).mean(0).sum() for rows in (domains.source, domains.target))
    factor = (torch.as_tensor(spread) / 5).clamp_min(1e-30).rsqrt()
    return replace(domains, source=domains.source * factor, target=domains.target * factor)
