"""What the default loss asks of a plan, whether its anchors are classes or rows."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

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
    #: The anchors' features, squared norms, weights with sum 1, and other columns.
    anchors: Tensor
    anchor_norms: Tensor
    anchor_weights: Tensor
    notes: Tensor
    #: The remembered target rows, their weights with sum 1, and their mean.
    targets: Voters
    weights: Tensor
    mean: Tensor
    #: How many target rows there are, or 1 if none.
    count: Tensor

    @classmethod
    def of(cls, memory: Memory) -> "View":
        rows, votes = memory.targets[1:], memory.votes[1:]  # the ring's first place stays empty
        width, present = rows.shape[1], votes[:, 0]
        features, mass, notes = memory.anchors.tensor_split([width, width + 1], 1)
        shares = mass[:, 0] / mass.sum().add_(TINY)
        centre, count = features.T @ shares, present.sum().clamp_min_(1)
        anchors, weights = (features - centre).mul_(mass.sign()), present / count
        norms = torch.linalg.vector_norm(anchors, dim=1).square_()
        targets = Voters.of(rows, votes), weights, rows.T @ weights
        return cls(centre, anchors, norms, shares, notes, *targets, count)

    def nearness(self, rows: Tensor) -> Tensor:
        """A centred row's squared norm, less its squared distance to each anchor."""
        return torch.addmm(self.anchor_norms, rows, self.anchors.T, beta=-1, alpha=2)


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
    #: Sinkhorn's, in a step. One will do where the potential carries over.
    iterations: ClassVar[int] = 1

    @abstractmethod
    def shapes(self) -> tuple[int, int, int, int]:
        """The memory's target rows, the width of a guess, the anchors and their notes' width."""

    def neighbors(self) -> int:
        """How many remembered rows a new one asks."""
        return self.recipe.neighbors

    @abstractmethod
    def weights(self) -> tuple[float, float]:
        """What the feature term, and its source half, are multiplied by."""

    @abstractmethod
    def first_guesses(self) -> Tensor:
        """What each target row says of its label while there is no memory."""

    @abstractmethod
    def guesses(self, view: View, target: Tensor, spread: Tensor) -> Tensor:
        """What each centred target row says before the walk, given the source's variance."""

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
    def label_sums(self, view: View, plan: Tensor) -> list[Tensor]:
        """What the label term needs from this rank's target rows. It adds up over ranks."""

    @abstractmethod
    def label_term(self, view: View, sums: list[Tensor], rows: Tensor, weight: float) -> Tensor:
        """``weight`` times how badly the predictions of this many target rows fit."""

    @abstractmethod
    def errors(self, view: View, predictions: Tensor | None) -> Tensor | None:
        """The sum of the source rows' errors, or None if there is no telling."""

    @abstractmethod
    def scales(self, view: View) -> tuple[Tensor, Tensor]:
        """The error of a model that has learnt nothing, and a typical size of the task's loss."""

    @abstractmethod
    def contribution(self) -> tuple[Tensor, int | None]:
        """What the anchors need from this rank: rows and the most that are wanted, or a sum."""

    @abstractmethod
    def anchors_after(self, anchors: Tensor, cursor: Tensor, new: Tensor) -> tuple[Tensor, Tensor]:
        """The anchors and their cursor, given the pooled contribution. Zeros change nothing."""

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
