"""Sinkhorn's update for rows that keep arriving: one iteration at a time, from the last potential.

Each row sends all its mass, and the columns pay a KL penalty on their sums, as in `Unbalanced`.
The plan of any row, seen or not, is then its kernel times ``exp(potential)``, scaled to its mass.
"""

import torch
from torch import Tensor


def advanced(
    kernel: Tensor,
    weights: Tensor,
    shares: Tensor,
    potential: Tensor,
    firmness: Tensor | float,
    floor: Tensor,
) -> tuple[Tensor, Tensor]:
    """The columns' next potential, and their sums under this one.

    Parameters
    ----------
    kernel : shape (rows, columns)
        exp(−cost / λ) for a regulariser λ, with each row scaled to a sum of 1.
        It is only multiplied by vectors, so none of it is copied.
    weights, shares : shapes (rows,) and (columns,)
        What the rows send and what the columns ask for. Shares are positive.
    potential : shape (columns,)
        In units of λ.
    firmness
        τ / (τ + λ) for a penalty τ: 0 leaves the columns free, and 1 holds them to their shares.
    floor
        Added to each sum, which bounds the push towards a column that no row wants.
    """
    scaling = potential.exp()
    sent = weights / (kernel @ scaling)
    sums = torch.addcmul(floor, scaling, kernel.T @ sent)
    return torch.div(shares, sums).log_().add_(potential).mul_(firmness), sums
