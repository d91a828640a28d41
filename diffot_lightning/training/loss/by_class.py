"""The plan between the source's classes and the target's rows.

The walk within the source mixes a class's rows, so their mean stands for them all. The step across
domains is the classifier's, and prefers the nearer means.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from diffot_lightning.solvers import streaming
from diffot_lightning.training.loss.coupling import TINY, Coupling, Pairing, View

_MOST_ROWS = 4096  # the memory grows with the classes, within a bound
_CLASSMATES = 3  # remembered rows of its own class that a row needs for each neighbour it asks
_LONG_RUN = 128  # memories' worth of rows behind the source's shares, which float32 can still count
_GIVEN_FIRMNESS = 0.9  # short of 1, because the shares that people give are rough
_STEEPNESS = 4  # of both tests: half of a threshold counts as no, and twice it as yes
#: A shift skews the predictions more where there are more classes to confuse: by this power of the
#: log of their number.
_SKEW_GROWTH = 1.5
_PAIRED_WEIGHT = 0.45  # of the cross-entropy under the plan, beside the feature term
_NO_VISITS = 1e-6  # rows: a class that no row visits returns nowhere, and passes no gradient
_LEAST_BELIEF = 1e-12  # leaves each row a way to every class, in case its own is said to be absent


@dataclass
class ByClass(Coupling):
    """``shares`` are the target's, if known: a vector with sum 1, or "source"."""

    #: The logs of the target's predicted probabilities, which carry the gradient.
    predicted: Tensor
    shares: Tensor | str | None

    @property
    def task(self) -> Any:
        return self.batch.task

    @property
    def classes(self) -> int:
        return self.predicted.shape[1]

    @cached_property
    def members(self) -> Tensor:
        """The classes of the source's rows, (n, classes), with zeros where there is no label."""
        members, labelled = self.task.distributions(self.batch.labels), self.batch.labelled
        return members if labelled is None else members * labelled[:, None]

    def shapes(self) -> tuple[int, int, int, int]:
        rows = max(self.recipe.rows, min(self.recipe.rows_a_class * self.classes, _MOST_ROWS))
        return rows, self.classes, self.classes, 2

    def neighbors(self) -> int:
        return min(self.recipe.neighbors, max(1, self.shapes()[0] // (_CLASSMATES * self.classes)))

    def weights(self) -> tuple[float, float]:
        return 1 / math.log(2), self.recipe.source_weight  # so that the unit is in bits

    def first_guesses(self) -> Tensor:
        return self.predicted.detach().exp()

    def guesses(self, view: View, target: Tensor, spread: Tensor) -> Tensor:
        scores = self.predicted.detach() * self.recipe.sharpness
        scores.addcdiv_(view.nearness(target), spread, value=self.recipe.nearness)
        if self.cost is not None and len(target):
            classes = torch.arange(self.classes, device=target.device)
            scores -= self._extra_cost(view.anchors, classes, target)
        return scores.nan_to_num_().softmax(1)  # on the first step, the spread is still 0

    def stated(self, view: View, labels: Tensor, rows: Tensor) -> Tensor:
        return self.task.distributions(labels)

    def source_places(self, view: View) -> Tensor:
        return self.members

    def places(self, view: View, labels: Tensor, rows: Tensor) -> Tensor:
        return self.task.distributions(labels)

    def pair(self, view: View, walked: Tensor, potential: Tensor, misfit: Tensor) -> Pairing:
        recipe, both = self.recipe, torch.cat([walked, view.targets.votes[:, 1:]])
        both = _rows_of_one(both.pow_(1 / recipe.reg).add_(_LEAST_BELIEF))
        kernel, remembered = both.tensor_split([len(walked)])
        claimed = remembered.T @ view.weights
        shares = self._wanted(view)
        if self.solver is not None:
            own, older = both.log().mul_(-recipe.reg).tensor_split([len(walked)])
            plan = self._solved(own, older, view, shares)
            return Pairing(plan, potential, claimed, torch.dist(plan.mean(0), shares, 1))

        held: Any = 1.0 if self.shares is not None else self._held(claimed, shares, misfit)
        firmness = _GIVEN_FIRMNESS if self.shares is not None else held * recipe.firmness
        one_row = view.count.reciprocal()  # which a class is taken to have when none wants it
        potential, sums = streaming.advanced(
            remembered, view.weights, shares, potential, firmness, one_row
        )
        plan = _rows_of_one(kernel * potential.exp())
        # A class that is short of its share gets it by weighing its own rows more. That is safer
        # than to take rows from other classes, which is all that the potential can do.
        evening = (shares / sums).pow_(held)
        belief = torch.einsum("mk,mk->m", plan, walked).div_(evening @ sums)
        plan.mul_(belief[:, None]).mul_(evening)
        return Pairing(plan, potential, claimed, torch.dist(sums, shares, 1))

    def _wanted(self, view: View) -> Tensor:
        """The target's shares if they were given, and else the source's."""
        return self.shares + TINY if isinstance(self.shares, Tensor) else view.notes[:, 0]

    def _held(self, claimed: Tensor, shares: Tensor, misfit: Tensor) -> Tensor:
        """From 0 to 1: how far the target is taken to have the source's shares.

        Predictions that are far from those shares have two explanations. If the target's features
        lie where the source's do, its shares are different. If they are displaced or squeezed,
        the shift has misled the classifier, and holding it to the shares is the cure.
        """
        recipe = self.recipe
        skew = torch.xlogy(claimed, claimed / shares).sum().pow_(_STEEPNESS)
        usual = recipe.skew * math.log(self.classes) ** _SKEW_GROWTH
        skewed = skew / (skew + usual**_STEEPNESS)
        scale = recipe.misfit**_STEEPNESS
        doubted = skewed.div_(misfit.pow(_STEEPNESS).add_(scale))
        return torch.rsub(doubted, 1, alpha=scale)

    def label_sums(self, view: View, plan: Tensor) -> list[Tensor]:
        # A cross-entropy that levels off at chance's, and so lets go of a row paired wrongly.
        fit = plan.flatten() @ (self.predicted / math.log(self.classes)).expm1().flatten()
        steps = (self.predicted / self.recipe.temperature).softmax(1)
        return [fit, steps.sum(0), (steps * steps).sum(0)]

    def label_term(self, view: View, sums: list[Tensor], rows: Tensor, weight: float) -> Tensor:
        """That cross-entropy, and the chance that a walk from a class to a row and back strays.

        The chance is the same whatever a class's share of the target, so it helps where the plan's
        marginal is wrong. Alone, it is much like minimum class confusion (Jin et al., 2020).
        """
        fit, visits, returns = sums
        trip, paired = weight * self.recipe.round_trip, weight * _PAIRED_WEIGHT
        strayed = trip + (self._wanted(view) * -trip) @ (returns / (visits + _NO_VISITS))
        return strayed.add(fit / rows, alpha=-paired * math.log(self.classes))

    def errors(self, view: View, predictions: Tensor | None) -> Tensor | None:
        """Mistakes, so that it does not matter how sharp the user's loss makes the logits."""
        if predictions is None:  # the nearest class mean stands in for the classifier
            scores = view.nearness(self.batch.source.detach() - view.centre)
        else:  # one logit stands for two classes
            whole = predictions.shape[1] == self.classes
            scores = predictions if whole else self.task.probabilities(predictions)
        right = self.members.gather(1, scores.argmax(1, keepdim=True))
        return torch.dist(self.members.amax(1, keepdim=True), right, 1)

    def scales(self, view: View) -> tuple[Tensor, Tensor]:
        shares = view.notes[:, 0]
        # Where one class is nearly everything, the task's loss is small from the start.
        unit = torch.special.entr(shares).sum().clamp_max_(math.log(2))
        return 1 - shares @ shares, unit

    def contribution(self) -> tuple[Tensor, int | None]:
        counted = torch.nn.functional.pad(self.batch.source.detach(), (0, 1), value=1.0)
        return self.members.T @ counted, None

    def anchors_after(self, anchors: Tensor, cursor: Tensor, new: Tensor) -> tuple[Tensor, Tensor]:
        (sums, counts), after = new.tensor_split([-1], 1), anchors.clone()
        means, recent, shares, ever = after.split([sums.shape[1], 1, 1, 1], 1)
        # The means forget at the pace of the target's memory.
        kept = counts.sum().div_(-self.shapes()[0]).exp_()
        torch.addcmul(counts, recent, kept, out=recent)
        means.addcdiv_(torch.addcmul(sums, counts, means, value=-1), recent.clamp_min(TINY))
        torch.addcmul(counts, ever, kept.pow_(1 / _LONG_RUN), out=ever)
        smoothed = ever + 1  # so that a class that has not come up yet has some
        torch.div(smoothed, smoothed.sum(), out=shares)
        return after, cursor


def _rows_of_one(matrix: Tensor) -> Tensor:
    return matrix.div_(matrix.sum(1, keepdim=True))
