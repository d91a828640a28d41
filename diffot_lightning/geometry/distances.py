"""Pairwise distances, their median and the nearest neighbours."""

import numpy as np
import torch
from torch import Tensor

from diffot_lightning._kernels import inner_products, take_least_

METRICS = ("sqeuclidean", "cosine")

_ROUNDING = 100  # a distance under this many roundings of the mean one is taken to be zero


def embed(points: Tensor, metric: str) -> Tensor:
    """Return centred points of size about 1, whose squared distances follow ``metric``.

    The distances are right up to one common factor, which dividing by the median removes.
    For unit vectors, the squared distance is twice 1 − cos.
    """
    tiny = torch.finfo(points.dtype).tiny
    if metric == "cosine":
        # The first division keeps the squares in the second from overflowing.
        points = points / _largest(points).clamp_min_(tiny)
        points /= torch.linalg.vector_norm(points, dim=1, keepdim=True).clamp_min_(tiny)
    # Subtracting a row first makes identical rows exactly zero, which the mean alone may not.
    points = points - points[0]
    points -= points.mean(0)
    return points.div_(_largest(points).clamp_min_(tiny))


def _largest(points: Tensor) -> Tensor:
    low, high = points.aminmax()
    return high.maximum(-low)


def centred_distances(x: Tensor, y: Tensor) -> Tensor:
    """Squared distances of shape (..., n, m) between points that lie around the origin.

    The norms ride along as two more columns, so one product writes the result in one pass.
    Rounding may leave entries just below zero.
    """
    x_norm = _squared_norms(x)
    y_norm = x_norm if y is x else _squared_norms(y)
    left = torch.cat([-2 * x, x_norm, torch.ones_like(x_norm)], -1)
    right = torch.cat([y, torch.ones_like(y_norm), y_norm], -1)
    return inner_products(left, right)


def _squared_norms(points: Tensor) -> Tensor:
    return (points * points).sum(-1, keepdim=True)


def squared_euclidean(x: Tensor, y: Tensor) -> Tensor:
    """Squared distances of shape (n, m), accurate whatever the points' offset."""
    centre = x.mean(0)
    return centred_distances(x - centre, y - centre).clamp_min_(0)


def median(matrix: Tensor) -> Tensor | float:
    """The median of all entries, or their mean if most are zero, or 1 if all are.

    On an accelerator the result stays there, as a tensor.
    """
    values, rounding = matrix.detach().flatten(), _ROUNDING * torch.finfo(matrix.dtype).eps
    low, high = (len(values) - 1) // 2, len(values) // 2
    if not values.is_cpu:
        middle, mean = values.sort().values[low : high + 1].mean(), values.mean()
        return torch.where(middle > rounding * mean, middle, mean).where(mean > 0, 1.0)
    # NumPy's vectorised selection is over ten times as fast as torch's.
    ordered, average = np.partition(values.numpy(), high), float(values.mean())
    centre = float(ordered[high] + ordered[: low + 1].max()) / 2
    return centre if centre > rounding * average else max(average, 0) or 1.0


def typical_rows(points: Tensor, count: int) -> Tensor | slice:
    """Index at most ``count`` rows that span the central points and the outlying ones.

    The choice does not depend on the order of the rows, and so not on how ranks share them.
    """
    if len(points) <= count:
        return slice(None)
    ranks = torch.arange(1, 2 * count, 2, device=points.device) * len(points) // (2 * count)
    return _squared_norms(points)[:, 0].argsort()[ranks]


def nearest(distances: Tensor, count: int) -> Tensor:
    """Index each point's ``count`` nearest other points, using up the square ``distances``."""
    return take_least_(distances.fill_diagonal_(torch.inf), count)
