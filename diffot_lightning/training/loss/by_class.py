"""The plan between the source's classes and the target's rows.

The walk within the source mixes a class's rows, so their mean stands for them all. The step across
domains is the classifier's.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from diffot_lightning.solvers import streaming
from diffot_lightning.training.loss.coupling import TINY, Coupling, Pairing, View

_ROWS_A_CLASS, _MOST_ROWS = 16, 4096  # the memory grows with the classes, within a bound
_CLASSMATES = 3  # remembered rows of its own class that a row needs for each neighbour it asks
_UNWANTED = 0.5  # rows that a class is taken to have when no row wants it
_COUNT_DECAY = 0.999  # keeps the long-run counts far from where float32 stops counting
_GIVEN_FIRMNESS = 0.9  # short of 1, because the shares that people give are rough
_STEEPNESS = 4  # of both tests: half of a threshold counts as no, and twice it as yes


@dataclass
class ByClass(Coupling):
    """``shares`` are the target's, if known: a vector with sum 1, or "source"."""

    probabilities: Tensor
    shares: Tensor | str | None

    @property
    def task(self) -> Any:
        return self.batch.task

    @property
    def classes(self) -> int:
        return self.probabilities.shape[1]

    @cached_property
    def members(self) -> Tensor:
        """The classes of the source's rows, (n, classes), with zeros where there is no label."""
        members, labelled = self.task.distributions(self.batch.labels), self.batch.labelled
        return members if labelled is None else members * labelled[:, None]

    def shapes(self) -> tuple[int, int, int, int]:
        rows = max(self.recipe.rows, min(_ROWS_A_CLASS * self.classes, _MOST_ROWS))
        return rows, self.classes, self.classes, 2

    def neighbors(self) -> int:
        return min(self.recipe.neighbors, max(1, self.shapes()[0] // (_CLASSMATES * self.classes)))

    def guesses(self, view: View | None, target: Tensor) -> Tensor:
        if self.cost is None or view is None or not len(target):
            return self.probabilities
        classes = torch.arange(self.classes, device=target.device)
        prices = self._extra_cost(view.anchors, classes, target)
        return ((self.probabilities + TINY).log() - prices).softmax(1)

    def stated(self, view: View, labels: Tensor, rows: Tensor) -> Tensor:
        return self.task.distributions(labels)

    def source_places(self, view: View) -> Tensor:
        return self.members

    def places(self, view: View, labels: Tensor, rows: Tensor) -> Tensor:
        return self.task.distributions(labels)

    def pair(self, view: View, walked: Tensor, potential: Tensor, misfit: Tensor) -> Pairing:
        recipe, floor = self.recipe, view.count.reciprocal().mul_(_UNWANTED)
        both = torch.cat([walked, view.targets.votes[:, 1:]]).add_(TINY).log_().div_(recipe.reg)
        shares = view.notes[:, 0] + TINY
        if isinstance(self.shares, Tensor):
            both.masked_fill_(self.shares == 0, math.log(TINY) * 2 / recipe.reg)
            shares = self.shares + TINY
        own, remembered = both.tensor_split([len(walked)])
        claimed = remembered.softmax(1).T @ view.weights
        if self.solver is not None:
            plan = self._solved(-recipe.reg * own, -recipe.reg * remembered, view, shares)
            return Pairing(plan, potential, claimed, torch.dist(plan.mean(0), shares, 1))

        held: Any = 1.0 if self.shares is not None else self._held(claimed, shares, misfit)
        firmest = recipe.tau / (recipe.tau + recipe.reg)
        firmness = _GIVEN_FIRMNESS if self.shares is not None else held * firmest
        potential, sums = streaming.advanced(
            remembered, view.weights, shares, potential, firmness, floor
        )
        plan = (own + potential).softmax(1)
        belief = torch.linalg.vecdot(plan, walked).pow_(recipe.doubt)
        # A class that is short of its share gets it by weighing its own rows more. That is safer
        # than to take rows from other classes, which is all that the potential can do.
        evening = (shares / sums).pow_(held)
        plan.mul_(torch.outer(belief, evening.div_(evening @ sums)))
        return Pairing(plan, potential, claimed, torch.dist(sums, shares, 1))

    def _held(self, claimed: Tensor, shares: Tensor, misfit: Tensor) -> Tensor:
        """From 0 to 1: how far the target is taken to have the source's shares.

        Predictions that are far from those shares have two explanations. If the target's features
        lie where the source's do, its shares are different. If they are displaced or squeezed,
        the shift has misled the classifier, and holding it to the shares is the cure.
        """
        skew = torch.xlogy(claimed, claimed / shares).sum().pow_(_STEEPNESS)
        skewed = skew / (skew + (self.recipe.skew * math.log(self.classes)) ** _STEEPNESS)
        return 1 - skewed / (misfit / self.recipe.misfit).pow_(_STEEPNESS).add_(1)

    def label_term(self, view: View, plan: Tensor) -> Tensor:
        return plan.neg().flatten() @ self.task.log_probabilities(self.batch.predictions).flatten()

    def errors(self, view: View, predictions: Tensor | None) -> Tensor | None:
        """Mistakes, so that it does not matter how sharp the user's loss makes the logits."""
        if predictions is None:  # the nearest class mean stands in for the classifier
            centred = self.batch.source.detach() - view.centre
            scores = centred @ view.anchors.T - view.anchors.square().sum(1) / 2
        else:
            scores = self.task.probabilities(predictions)
        right = self.members.gather(1, scores.argmax(1, keepdim=True))
        return (self.members.amax(1, keepdim=True) - right).sum()

    def scales(self, view: View) -> tuple[Tensor, Tensor]:
        shares = view.notes[:, 0]
        # Where one class is nearly everything, the task's loss is small from the start.
        unit = torch.special.entr(shares).sum().div_(math.log(2)).clamp_max_(1)
        return (1 - shares @ shares).add_(TINY), unit

    def contribution(self) -> tuple[list[Tensor], list[tuple[Tensor, int]]]:
        counted = torch.nn.functional.pad(self.batch.source.detach(), (0, 1), value=1.0)
        return [self.members.T @ counted], []

    def anchors_after(self, anchors: Tensor, pooled: list[Tensor]) -> Tensor:
        (sums, counts), width = pooled[0].tensor_split([-1], 1), anchors.shape[1] - 3
        means, recent, _, ever = anchors.split([width, 1, 1, 1], 1)
        # The means forget at the pace of the target's memory.
        kept = counts.sum().div_(-self.shapes()[0]).exp_()
        recent = torch.addcmul(counts, recent, kept)
        change = torch.addcmul(sums, counts, means, value=-1)
        means = torch.addcdiv(means, change, recent.clamp_min(TINY))
        ever = counts.add(ever, alpha=_COUNT_DECAY)
        shares = ever + 1  # so that a class that has not come up yet has some
        return torch.cat([means, recent, shares.div_(shares.sum()), ever], 1)
