"""The plan where there are no classes: for regression, for tags, and with no labels at all.

Recent source rows are the anchors. A target row goes to those that are near it once both domains
are centred, and whose labels are near its prediction. The walk averages both over its neighbours.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from diffot_lightning.geometry.distances import centred_distances
from diffot_lightning.geometry.recall import as_votes
from diffot_lightning.solvers import streaming
from diffot_lightning.training.loss.coupling import TINY, Coupling, Pairing, View
from diffot_lightning.training.loss.memory import seats

_ANCHORS = 128
_UNWANTED = 0.1  # the part of its share that an anchor is taken to have when no row wants it
_EMPTY = 1e9  # the cost of an anchor that no row has filled yet
#: The regulariser, as a share of the anchors' variance, and the firmness of their marginal.
_REG, _FIRMNESS = 0.15, 0.3
#: The labels' share of the cost. A row that is paired by its own prediction learns nothing new.
_OF_LABELS = 0.3
#: Beside the terms for classes. Pairs of rows are less sure, and so are their labels above all.
_FEATURE_WEIGHT, _LABEL_WEIGHT = 0.8, 0.03


@dataclass
class ByRow(Coupling):
    """A guess is a row's expected labels, and then its features from its own domain's centre."""

    iterations = 2  # since they start afresh at each step

    def shapes(self) -> tuple[int, int, int, int]:
        labels, features = self.batch.labels.shape[1], self.batch.source.shape[1]
        return self.recipe.rows, labels + features, 1 + _ANCHORS, labels

    def weights(self) -> tuple[float, float]:
        return _FEATURE_WEIGHT, 0.0

    def first_guesses(self) -> Tensor:
        target = self.batch.target.detach()
        return torch.cat([self._expected(), target - target.mean(0)], 1)

    def guesses(self, view: View, target: Tensor, spread: Tensor) -> Tensor:
        return self.stated(view, self._expected(), target)

    def _expected(self) -> Tensor:
        task, predictions = self.batch.task, self.batch.predictions.detach()
        return task.expected(predictions) if task else predictions

    def stated(self, view: View, labels: Tensor, rows: Tensor) -> Tensor:
        return torch.cat([labels, rows - view.mean], 1)

    def source_places(self, view: View) -> Tensor:
        batch = self.batch
        places = self.places(view, batch.labels, batch.source.detach() - view.centre)
        return places if batch.labelled is None else places * batch.labelled[:, None]

    def places(self, view: View, labels: Tensor, rows: Tensor) -> Tensor:
        return self._costs(view, torch.cat([labels, rows], 1)).div_(-_REG).softmax(1)

    def _costs(self, view: View, guesses: Tensor) -> Tensor:
        """The squared distances to the anchors, with labels and features each over its variance."""
        anchors, labels = torch.cat([view.notes, view.anchors], 1), view.notes.shape[1]
        mean = anchors.T @ view.anchor_weights
        scales = anchors.sub_(mean).square().T @ view.anchor_weights
        for columns, share in zip(
            scales.tensor_split([labels]), (_OF_LABELS, 1 - _OF_LABELS), strict=True
        ):
            columns.copy_(columns.sum().add_(TINY).div_(share).rsqrt_())
        costs = centred_distances((guesses - mean).mul_(scales), anchors.mul_(scales))
        return costs.clamp_max_(_EMPTY / 2).masked_fill_(view.anchor_weights == 0, _EMPTY)

    def pair(self, view: View, walked: Tensor, potential: Tensor, misfit: Tensor) -> Pairing:
        shares = view.anchor_weights + TINY
        costs = self._costs(view, torch.cat([walked, view.targets.votes[:, 1:]]))
        own, remembered = costs.tensor_split([len(walked)])
        if self.cost is not None and len(own):
            own += self._extra_cost(view.anchors, None, self.batch.target.detach() - view.centre)
        if self.solver is not None:
            plan = self._solved(own, remembered, view, view.anchor_weights)
            return Pairing(plan, potential, shares, torch.dist(plan.mean(0), shares, 1))
        costs.div_(-_REG)
        # The anchors change at every step, so the potential stays at 0 and each step starts there.
        found, kernel, floor = potential, remembered.softmax(1), shares * _UNWANTED
        for _ in range(self.iterations):
            found, sums = streaming.advanced(kernel, view.weights, shares, found, _FIRMNESS, floor)
        plan = (own + found).softmax(1)
        return Pairing(plan, potential, shares, torch.dist(sums, shares, 1))

    def label_sums(self, view: View, plan: Tensor) -> list[Tensor]:
        if (task := self.batch.task) is None:
            return [plan.new_zeros(())]
        # Against the partners' mean label, which takes no tensor of rows × anchors × outputs.
        mass = plan.sum(1)
        labels = (plan @ view.notes).div_(mass.clamp_min(TINY)[:, None])
        return [mass @ task.paired(labels, self.batch.predictions)]

    def label_term(self, view: View, sums: list[Tensor], rows: Tensor, weight: float) -> Tensor:
        return sums[0] * (weight * _LABEL_WEIGHT) / rows

    def errors(self, view: View, predictions: Tensor | None) -> Tensor | None:
        batch = self.batch
        if batch.task is None or predictions is None:
            return None
        errors = batch.task.paired(batch.labels, predictions)
        return (errors if batch.labelled is None else errors * batch.labelled).sum()

    def scales(self, view: View) -> tuple[Tensor, Tensor]:
        """Both are the loss of predicting the mean label."""
        if (task := self.batch.task) is None:
            return (one := view.centre.new_ones(())), one
        mean = task.predicting(view.anchor_weights @ view.notes).expand_as(view.notes)
        unit = (view.anchor_weights @ task.paired(view.notes, mean)).add_(TINY)
        return unit, unit

    def contribution(self) -> tuple[Tensor, int | None]:
        batch = self.batch
        rows = torch.cat([batch.source.detach(), as_votes(batch.labels)], 1)
        rows = rows if batch.labelled is None else rows * batch.labelled[:, None]
        return rows, _ANCHORS

    def anchors_after(self, anchors: Tensor, cursor: Tensor, new: Tensor) -> tuple[Tensor, Tensor]:
        places, cursor = seats(anchors, cursor, new[:, self.batch.source.shape[1]])
        return anchors.index_copy(0, places, new), cursor
