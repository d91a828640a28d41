"""What the default loss asks of a plan, whether its anchors are classes or rows."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor

from diffot_lightning.geometry import Cost
from diffot_lightning.geometry.recall import Voters
from diffot_lightning.solvers import Solver
from diffot_lightning.training.loss.domains import Domains
from diffot_lightning.training.loss.memory import Memory
from diffot_lightning.training.loss.recipe import Recipe

#: Keeps a quotient of two zeros at zero. Its square is still a normal float32.
TINY = 1e-18


@dataclass(frozen=True)
class View:
    """The memory, taken apart, with features measured from the source's centre."""

    centre: Tensor
    #: The anchors' features, their weights with sum 1, and their other columns.
    anchors: Tensor
    anchor_weights: Tensor
    notes: Tensor
    #: The remembered target rows, and their weights with sum 1.
    targets: Voters
    weights: Tensor
    #: How many target rows there are, or 1 if none.
    count: Tensor

    @classmethod
    def of(cls, memory: Memory, width: int) -> "View":
        features, mass, notes = memory.anchors.tensor_split([width, width + 1], 1)
        targets, votes = memory.targets.tensor_split([width], 1)
        shares = mass[:, 0] / mass.sum().add_(TINY)
        centre, count = features.T @ shares, votes[:, 0].sum().clamp_min_(1)
        anchors = (features - centre).mul_(mass.sign())
        voters = Voters.of(targets - centre, votes)
        return cls(centre, anchors, shares, notes, voters, votes[:, 0] / count, count)


@dataclass(frozen=True)
class Pairing:
    """This step's plan."""

    #: Each target row's mass on each anchor, (m, anchors). A row that is not doubted has about 1.
    plan: Tensor
    potential: Tensor
    #: Each anchor's share of the remembered rows, going by their predictions alone.
    claimed: Tensor
    #: How far the plan's mass on the anchors is from their shares, in L1.
    residual: Tensor


@dataclass
class Coupling(ABC):
    """One step's source rows, and the way from target rows to the anchors that stand for them."""

    batch: Domains
    recipe: Recipe
    cost: Cost | None
    solver: Solver | None

    @abstractmethod
    def shapes(self) -> tuple[int, int, int, int]:
        """The memory's target rows, the width of a guess, the anchors and their notes' width."""

    def neighbors(self) -> int:
        """How many remembered rows a new one asks."""
        return self.recipe.neighbors

    def weights(self) -> tuple[float, float, float]:
        """What the feature term, its source half and the label term are multiplied by."""
        return 1.0, self.recipe.source_weight, 1.0

    @abstractmethod
    def guesses(self, view: View | None, target: Tensor) -> Tensor:
        """What each centred target row says of its label before the walk."""

    @abstractmethod
    def stated(self, view: View, labels: Tensor, rows: Tensor) -> Tensor:
        """The guesses of centred target rows whose encoded labels are known."""

    @abstractmethod
    def source_places(self, view: View) -> Tensor:
        """The :meth:`places` of the source's rows, with zeros for one that has no label."""

    @abstractmethod
    def places(self, view: View, labels: Tensor, rows: Tensor) -> Tensor:
        """How the anchors share centred rows that have these labels, (rows, anchors)."""

    @abstractmethod
    def pair(self, view: View, walked: Tensor, potential: Tensor, misfit: Tensor) -> Pairing:
        """The plan for target rows with these walked guesses."""

    @abstractmethod
    def label_term(self, view: View, plan: Tensor) -> Tensor:
        """The task's loss on the target's predictions, summed under the plan."""

    @abstractmethod
    def errors(self, view: View, predictions: Tensor | None) -> Tensor | None:
        """The sum of the source rows' errors, or None if there is no telling."""

    @abstractmethod
    def scales(self, view: View) -> tuple[Tensor, Tensor]:
        """The error of a model that has learnt nothing, and a typical size of the task's loss."""

    @abstractmethod
    def contribution(self) -> tuple[list[Tensor], list[tuple[Tensor, int]]]:
        """What the anchors need from this rank: sums, and rows with the most that are wanted."""

    @abstractmethod
    def anchors_after(self, anchors: Tensor, pooled: list[Tensor]) -> Tensor:
        """The anchors, given the pooled contributions."""

    def _extra_cost(self, anchors: Tensor, classes: Tensor | None, target: Tensor) -> Tensor:
        """The user's cost, (m, anchors), shifted and scaled to a least of 0 and a mean of 1."""
        assert self.cost is not None
        prices = self.cost(anchors, classes, target).T
        prices = prices - prices.amin(1, keepdim=True)
        return prices / prices.mean().clamp_min(TINY)

    def _solved(self, costs: Tensor, remembered: Tensor, view: View, shares: Tensor) -> Tensor:
        """This step's part of the user's solver's plan, which spans the memory too."""
        assert self.solver is not None
        weights = torch.cat([costs.new_ones(len(costs)), view.targets.votes[:, 0]])
        both = torch.cat([costs, remembered])
        matrix = self.solver(both, weights / weights.sum(), shares / shares.sum()).matrix
        return matrix[: len(costs)] * (weights.sum() / matrix.sum())
