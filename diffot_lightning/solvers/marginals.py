"""The three ways in which an entropic problem holds a marginal to its weights.

Plans are handled with mass 1 and potentials in units of the regulariser. A rule is shown its
side's sums and answers with the sums that it wants. Only their ratios matter, which is what makes
the solver indifferent to the cost's offset.
"""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from diffot_lightning._tensors import widest_float


@dataclass(frozen=True)
class Marginal:
    """The sums equal the weights."""

    log_weights: Tensor
    #: Whether an update may safely overshoot.
    smooth: ClassVar[bool] = True

    def contraction(self, reg: float) -> float:
        """A bound on how much of an error survives an update."""
        return 1.0

    def want(self, log_sums: Tensor, potential: Tensor, reg: float) -> Tensor:
        """The logs of the wanted sums, given those of the sums under ``potential``."""
        return self.log_weights

    def log_mass(self, potential: Tensor, reg: float) -> Tensor:
        """This side's say in the best mass of the plan, where the mass is free."""
        return potential.new_zeros(())

    def mass_lost(self, reg: float) -> float:
        """How much the log of that mass falls when 1 is added to the cost."""
        return 0.0


@dataclass(frozen=True)
class Penalized(Marginal):
    """The sums pay ``tau`` times their KL divergence from the weights.

    Normalising makes the update translation invariant (Séjourné, Vialard and Peyré, 2022).
    """

    tau: float

    def contraction(self, reg: float) -> float:
        return self.tau / (self.tau + reg)

    def want(self, log_sums: Tensor, potential: Tensor, reg: float) -> Tensor:
        weights = self.log_weights.to(log_sums.dtype)
        return (log_sums - potential).lerp_(weights, self.contraction(reg)).log_softmax(0)

    def log_mass(self, potential: Tensor, reg: float) -> Tensor:
        # Given the plan's shape, its best mass follows from the potentials in closed form.
        kept = (self.log_weights - potential * (reg / self.tau)).logsumexp(0)
        return kept * (self.tau / (2 * self.tau + reg))

    def mass_lost(self, reg: float) -> float:
        return 1 / (2 * self.tau + reg)


@dataclass(frozen=True)
class Capped(Marginal):
    """The sums stay under the weights, whose total is at least 1."""

    smooth: ClassVar[bool] = False

    def want(self, log_sums: Tensor, potential: Tensor, reg: float) -> Tensor:
        # Water-filling: raise all sums by the least factor that brings their capped total to 1.
        # Were the k fullest rows the capped ones, it would be (1 − their weight) / the rest's sum.
        free = log_sums - potential
        order = (self.log_weights - free).argsort()
        weights = self.log_weights[order].to(widest_float(free)).exp()
        room = (1 - (weights.cumsum(0) - weights)).clamp_min(0).log().to(free.dtype)
        rest = free[order].flip(0).logcumsumexp(0).flip(0)
        return torch.minimum(self.log_weights, free + (room - rest).max())
