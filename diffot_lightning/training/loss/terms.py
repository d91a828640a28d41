"""The default loss's two terms, from sums that add up over ranks."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.linalg import vecdot

from diffot_lightning.training.loss.coupling import TINY, View

#: Features that differ by less than this share of their squared size differ only by rounding.
_ROUNDING = 1e-10


class Sums(NamedTuple):
    """Sums over pairs of a row and an anchor, under the plan. These carry the gradient."""

    #: For the rows that have labels and then for the target's, (2,): the squared norms of both
    #: ends of each pair, and the squared distance between them.
    norms: Tensor
    distances: Tensor
    #: The target's rows, (d,), and their label loss.
    target: Tensor
    labels: Tensor


class Counts(NamedTuple):
    """The sums that carry no gradient."""

    #: The plan's mass on the rows that have labels and on the target's, (2,).
    masses: Tensor
    #: The target rows' anchors, (d,).
    partners: Tensor
    #: The source's rows, their squared norms and their errors.
    source_rows: Tensor
    source_norms: Tensor
    errors: Tensor
    target_rows: Tensor


def summed(
    rows: Tensor,
    plans: list[Tensor],
    view: View,
    labels: Tensor,
    errors: Tensor | None,
) -> tuple[Sums, Counts]:
    """Add up centred ``rows`` under their plans: the source's, any others', and the target's."""
    plan, n, m = torch.cat(plans), len(plans[0]), len(plans[-1])
    mass, partners, first = plan.sum(1), plan @ view.anchors, len(rows) - m
    sides = rows.new_zeros(2, len(rows))
    sides[0, :first].fill_(1)
    sides[1, first:].fill_(1)
    squares, weights = rows.square().sum(1), sides * mass
    norms = torch.addmv(weights @ squares, sides, plan @ view.anchor_norms)
    distances = torch.addmv(norms, sides, vecdot(rows, partners), alpha=-2)
    source = mass[:n].sum(), mass[:n] @ squares.detach()[:n]
    errors = rows.new_zeros(()) if errors is None else errors
    counts = Counts(weights.sum(1), partners[first:].sum(0), *source, errors, rows.new_full((), m))
    return Sums(norms, distances, rows.T @ weights[1], labels), counts


def distance_ratio(sums: Sums, counts: Counts, centre: Tensor, source_weight: float) -> Tensor:
    """The mean squared distance of the plan's pairs, over that of its rows paired at random.

    Shrinking the features cannot lower it, and nor can sending every target row to one anchor.
    """
    each = counts.masses.clamp_min(1e-6).reciprocal_()
    floor = (centre @ centre).mul_(_ROUNDING).add_(TINY)
    across = sums.target @ counts.partners
    random = torch.addcmul(sums.norms @ each, across, each[1].square(), value=-2)
    weights = each.clone()
    weights[0].mul_(source_weight)
    return (sums.distances @ weights + floor) / (random + floor)
