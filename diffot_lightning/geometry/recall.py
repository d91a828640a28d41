"""A step of the walk within the target, from new rows to rows that are remembered."""

from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.linalg import vecdot

from diffot_lightning._kernels import inner_products, take_least_

_FAR = 1e30  # beyond any squared distance between finite rows that float32 can square
#: Squared distances to landmarks count for this much. They are few, so that without it hardly a
#: row would ask one; with it, most rows of a landmark's cluster do, and those of others do not.
_LANDMARK_SCALE = 0.5


class Voters(NamedTuple):
    """Rows that a walk can step to. They lie around the origin."""

    #: The rows, (r, d), and their squared norms, which are huge in an empty place.
    rows: Tensor
    norms: Tensor
    #: The weight of each, and then its values times that, (r, 1 + k). An empty place has zeros.
    votes: Tensor

    @classmethod
    def of(cls, rows: Tensor, votes: Tensor) -> Self:
        norms = torch.linalg.vector_norm(rows, dim=1).square_()  # which copies no row
        return cls(rows, norms.masked_fill_(votes[:, 0] == 0, _FAR), votes)

    def remoteness(self, rows: Tensor) -> Tensor:
        """The squared distances from ``rows`` to the voters, less each row's squared norm."""
        products = inner_products(rows, self.rows)
        return torch.add(self.norms, products, alpha=-2, out=products)


def as_votes(values: Tensor) -> Tensor:
    """The votes of rows that have these values, and a weight of 1."""
    return torch.nn.functional.pad(values, (1, 0), value=1.0)


def walked(
    rows: Tensor,
    values: Tensor,
    voters: Voters,
    neighbors: int,
    stay: float,
    landmarks: Voters | None = None,
) -> Tensor:
    """Average each row's values with those of its nearest voters, in one step of a walk.

    If the voters' values were walked in their turn, this is one more step of a walk that goes on
    for as long as training does, at the price of one. Every shape is fixed.

    Parameters
    ----------
    rows, values : shapes (m, d) and (m, k)
        The new rows, and what each says by itself.
    neighbors, stay
        How many voters are asked, and the weight of a row's own values.
    landmarks
        More voters, whose values are known to be right.
    """
    remoteness, votes = voters.remoteness(rows), voters.votes
    if landmarks is not None:
        touching = -vecdot(rows, rows)[:, None]
        closer = touching.lerp(landmarks.remoteness(rows), _LANDMARK_SCALE)
        remoteness, votes = torch.cat([remoteness, closer], 1), torch.cat([votes, landmarks.votes])
    nearest = take_least_(remoteness, neighbors)
    weight, total = votes[nearest].sum(1).tensor_split([1], 1)
    return total.add(values, alpha=stay).div_(weight + stay)
