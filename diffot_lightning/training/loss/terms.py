"""The default loss's feature term, from sums that add up over ranks."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.linalg import vector_norm

from diffot_lightning.training.loss.coupling import TINY, View

#: Features that differ by less than this share of their squared size differ only by rounding.
_ROUNDING = 1e-10
#: How many source rows a labelled target row counts as. It alone ties the domains for certain.
KNOWN_MASS = 3.0


class Sums(NamedTuple):
    """Sums over pairs of a row and an anchor, under the plan. They carry no gradient."""

    #: For the rows that have labels and then for the target's, (2,): the plan's mass, the squared
    #: norms of both ends of each pair, and the squared distance between them.
    masses: Tensor
    norms: Tensor
    distances: Tensor
    #: The target's rows and their anchors, (d,).
    target: Tensor
    partners: Tensor
    #: The source's rows, their squared norms and their errors.
    source_rows: Tensor
    source_norms: Tensor
    errors: Tensor
    target_rows: Tensor
    #: The mass of the target rows that have labels.
    known: Tensor


@dataclass(frozen=True)
class Pairs:
    """One rank's centred rows, and the anchors that the plan gives them."""

    rows: Tensor
    #: The sum of each row's anchors under the plan, (rows, d).
    partners: Tensor
    #: Whether a row has a label or is the target's, (2, rows), and that times its mass.
    sides: Tensor
    masses: Tensor
    sums: Sums

    @classmethod
    @torch.no_grad()
    def of(cls, rows: Tensor, plans: list[Tensor], view: View, errors: Tensor | None) -> Self:
        """``plans`` are those of the source's rows, of any others, and of the target's."""
        plan, n, m = torch.cat(plans), len(plans[0]), len(plans[-1])
        mass, partners, first = plan.sum(1), plan @ view.anchors, len(rows) - m
        sides = rows.new_ones(2, len(rows))
        sides.view(-1)[first : first + len(rows)].zero_()  # the first's end, and the second's start
        squares, masses = vector_norm(rows, dim=1).square_(), sides * mass
        norms = sides @ (plan @ view.anchor_norms).addcmul_(mass, squares)
        distances = torch.addmv(norms, sides, torch.einsum("nd,nd->n", rows, partners), alpha=-2)
        target = rows.T @ masses[1], partners[first:].sum(0)
        source = mass[:n].sum(), mass[:n] @ squares[:n]
        errors = rows.new_zeros(()) if errors is None else errors
        counts = rows.new_full((), m), mass[n:first].sum()
        sums = Sums(masses.sum(1), norms, distances, *target, *source, errors, *counts)
        return cls(rows, partners, sides, masses, sums)

    def feature_term(
        self, pooled: Sums, centre: Tensor, scale: Tensor, source_weight: float, ranks: int
    ) -> Tensor:
        """The mean squared distance of the plan's pairs, over that of its rows paired at random.

        Shrinking the features cannot lower it, and nor can sending every target row to one anchor.
        """
        each = pooled.masses.clamp_min(1e-6).reciprocal_()
        partners = pooled.partners * each[1].square()
        random = (pooled.norms @ each).sub_(pooled.target @ partners, alpha=2)
        random.add_(centre @ centre, alpha=_ROUNDING).add_(TINY)
        weights = each * (scale / random)
        weights[0].mul_(source_weight)
        value = pooled.distances @ weights

        # Half of its gradient. Written out, that takes half of autograd's passes over the rows.
        spreading = value / random
        own = self.masses.T @ torch.addcmul(weights, spreading, each, value=-1)
        slope = self.rows.detach() * own[:, None]
        slope.addcmul_(self.partners, (self.sides.T @ weights)[:, None], value=-1)
        # Each rank differentiates its own rows only, and DDP then averages where it should sum.
        slope.addr_(self.masses[1], partners.mul_(spreading), beta=2 * ranks, alpha=2 * ranks)
        return _WithSlope.apply(self.rows, value, slope)


class _WithSlope(torch.autograd.Function):
    """A value whose gradient with respect to some rows is already known."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, value: Tensor, slope: Tensor) -> Tensor:
        ctx.save_for_backward(slope)
        return value

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return gradient * ctx.saved_tensors[0], None, None
