"""Sinkhorn's update for rows that keep arriving: a few iterations a step, from the last potential.

Each row sends all its mass, and the columns pay a KL penalty on their sums, as in `Unbalanced`.
The plan of any row, seen or not, is then ``softmax(log_kernel + potential)``.
"""

import torch
from torch import Tensor

#: The potential carries over and the rows change slowly, so few are needed.
ITERATIONS = 2


def advanced(
    log_kernel: Tensor,
    weights: Tensor,
    shares: Tensor,
    potential: Tensor,
    firmness: Tensor | float,
    floor: Tensor,
) -> tuple[Tensor, Tensor]:
    """The columns' next potential, and their sums before its last update.

    Parameters
    ----------
    log_kernel : shape (rows, columns)
        Minus the cost over the regulariser λ.
    weights, shares : shapes (rows,) and (columns,)
        What the rows send and what the columns ask for. Shares are positive.
    potential : shape (columns,)
        In units of λ.
    firmness
        τ / (τ + λ) for a penalty τ: 0 leaves the columns free, and 1 holds them to their shares.
    floor
        Added to each sum, which bounds the push towards a column that no row wants.
    """
    for _ in range(ITERATIONS):
        sums = torch.addmv(floor, (log_kernel + potential).softmax(1).T, weights)
        potential = torch.div(shares, sums).log_().add_(potential).mul_(firmness)
    return potential, sums
