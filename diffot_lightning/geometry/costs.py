"""Transport costs: the diffusion cost of Algorithm 1, and the plain one that it replaces."""

import math
from dataclasses import dataclass
from numbers import Real
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from diffot_lightning._kernels import exp_
from diffot_lightning._labels import find_classes, missing
from diffot_lightning._tensors import (
    as_float,
    check_choice,
    check_count,
    check_positive,
    full_precision,
    reads_wait,
    widest_float,
)
from diffot_lightning.geometry.distances import (
    METRICS,
    centred_distances,
    embed,
    median,
    squared_euclidean,
    typical_rows,
)
from diffot_lightning.geometry.walks import ClassWalk, NeighborWalk, tolerance

Walk = ClassWalk | NeighborWalk

#: Up to this many rows, a device multiplies by one masked block sooner than it answers a read.
_HASTY_ROWS = 4096
#: The plan is more sensitive to the median across the domains, so it is taken from more rows.
_CROSS_MEDIAN_FACTOR = 16
#: The log of what a normalisation and two walks may take off an entry: each divides by about the
#: number of rows, and e³⁵ allows for over 100,000.
_LOST_DEPTH = 35


class Cost(Protocol):
    """Anything that prices moving each source row to each target row."""

    def __call__(self, xs: Tensor, ys: Tensor | None, xt: Tensor, /) -> Tensor:
        """Map (n, d) rows, their (n,) classes or None, and (m, d) rows to a new (n, m) matrix."""


@dataclass(frozen=True)
class EuclideanCost:
    """The squared Euclidean distance, as DeepJDOT, JUMBOT and m-POT use it."""

    def __call__(
        self, xs: Tensor, ys: Tensor | None, xt: Tensor, yt: Tensor | None = None
    ) -> Tensor:
        """Return the (n, m) cost. Labels play no part."""
        with full_precision(xs.device):
            return squared_euclidean(xs, xt)


@dataclass(frozen=True)
class DiffusionCost:
    """The cost −log(P_s Q P_t) on tensors, with no checks on the data.

    Parameters
    ----------
    eps, neighbors, within, across, stochastic
        As in :func:`diffusion_cost`.
    median_rows
        The median of a domain with more rows than this is taken from this many of its rows,
        against all the others. The median across domains uses 16 times as many.
    symmetric
        Divide the cross kernel by the square roots of its row and column sums, where the paper
        divides by the row sums. A source class with no target near it then stays expensive.
    """

    eps: tuple[float, float, float] = (1.0, 1.0, 1.0)
    neighbors: int = 3
    within: str = "sqeuclidean"
    across: str = "sqeuclidean"
    stochastic: str = "doubly"
    median_rows: int = 2048
    symmetric: bool = False

    def __post_init__(self) -> None:
        eps: Any = self.eps
        eps = (eps,) * 3 if isinstance(eps, Real) else tuple(eps)
        if len(eps) != 3:
            raise ValueError(f"eps must be one scale or (source, cross, target), not {eps!r}.")
        for name, scale in zip(("source", "cross", "target"), eps, strict=True):
            check_positive(f"The {name} scale in eps", scale)
        object.__setattr__(self, "eps", tuple(map(float, eps)))
        check_count("neighbors", self.neighbors, least=0)
        check_count("median_rows", self.median_rows)
        check_choice("within", self.within, METRICS)
        check_choice("across", self.across, METRICS)
        check_choice("stochastic", self.stochastic, ("doubly", "row"))

    def __call__(
        self, xs: Tensor, ys: Tensor | None, xt: Tensor, yt: Tensor | None = None
    ) -> Tensor:
        """Return the (n, m) cost. A domain without labels walks to its neighbours."""
        with torch.inference_mode(), full_precision(xs.device):
            log_kernel = self._cross(xs, xt)
            # In haste, the one read below is the only wait, unless it shows that more care is due.
            haste = (
                reads_wait(xs)
                and xs.dtype == torch.float32
                and max(log_kernel.shape) <= _HASTY_ROWS
            )
            source, target = self._walks(xs, ys, xt, yt, haste)
            lowest, *errors = torch.stack([log_kernel.amin(), source.error, target.error]).tolist()
            in_logs = -lowest > _depth_held_by(widest_float(xs))
            if haste and (in_logs or max(errors) > tolerance(xs.dtype)):
                source, target = self._walks(xs, ys, xt, yt, haste=False)
            if in_logs:
                log_walk = _product_in_logs(source, log_kernel, target, self.symmetric)
            else:
                deep = -lowest > _depth_held_by(log_kernel.dtype)
                kernel = exp_(log_kernel.double() if deep else log_kernel)
                log_walk = _product(source, kernel, target, self.symmetric).log_()
        return log_walk.neg().to(xs.dtype)  # outside inference mode, to be an ordinary tensor

    def _cross(self, xs: Tensor, xt: Tensor) -> Tensor:
        """The log of the cross kernel, transposed: walks act on rows, and the target's is first."""
        source, target = embed(torch.cat([xs, xt]), self.across).split([len(xs), len(xt)])
        distances = centred_distances(target, source)
        sample = distances[typical_rows(target, _CROSS_MEDIAN_FACTOR * self.median_rows)]
        return distances.mul_(-1 / (self.eps[1] * median(sample)))

    def _walks(
        self, xs: Tensor, ys: Tensor | None, xt: Tensor, yt: Tensor | None, haste: bool
    ) -> tuple[Walk, Walk]:
        return self._walk(xs, ys, self.eps[0], haste), self._walk(xt, yt, self.eps[2], haste)

    def _walk(self, points: Tensor, labels: Tensor | None, eps: float, haste: bool = False) -> Walk:
        points, settings = embed(points, self.within), (self.stochastic, self.median_rows, haste)
        if labels is None:
            return NeighborWalk.build(points, self.neighbors, eps, *settings)
        return ClassWalk.build(points, labels, eps, *settings)


def _product(source: Walk, kernel: Tensor, target: Walk, symmetric: bool) -> Tensor:
    """P_s Q P_t, using up the transposed kernel of Q.

    Every point walks to itself, so the product is no smaller than about Q. It is therefore exact
    in any precision that holds Q's smallest entry.
    """
    sums = kernel.sum(0)
    if symmetric:
        kernel.mul_(kernel.sum(1, keepdim=True).rsqrt_())
    kernel.mul_(sums.rsqrt_() if symmetric else sums.reciprocal_())
    # Fresh memory costs more than a pass over it, so the transpose reuses the kernel's.
    across = kernel.view(kernel.T.shape).copy_(target.T.apply(kernel).T)
    return source.apply(across)


def _product_in_logs(source: Walk, log_kernel: Tensor, target: Walk, symmetric: bool) -> Tensor:
    """log(P_s Q P_t) from the transposed log kernel of Q, slowly and with no underflow."""
    log_q = log_kernel.log_softmax(0)
    log_q = log_q.lerp_(log_kernel.log_softmax(1), 0.5) if symmetric else log_q
    return source.apply_log(target.T.apply_log(log_q).T)


def _depth_held_by(dtype: torch.dtype) -> float:
    """The largest x for which exp(−x) survives two walks and a normalisation in ``dtype``."""
    return -math.log(torch.finfo(dtype).tiny) - _LOST_DEPTH


def diffusion_cost(
    Xs: Any,
    ys: Any,
    Xt: Any,
    *,
    yt: Any = None,
    eps: Any = (1.0, 1.0, 1.0),
    neighbors: int = 3,
    within: str = "sqeuclidean",
    across: str = "sqeuclidean",
    stochastic: str = "doubly",
) -> Any:
    """Price each move by how unlikely a three-step random walk is to make it (Algorithm 1).

    The walk takes one step within the source, one across and one within the target. Each matrix
    of distances is divided by its median, so the data's units do not matter, and nor does their
    offset under the default distances. Medians are exact up to 2,048 rows a side.

    Parameters
    ----------
    Xs, Xt : array or tensor, shapes (n, d) and (m, d)
        The source and the target.
    ys, yt : array or tensor, shapes (n,) and (m,), or None
        Classes, of any type. A walk stays within a class, or without labels among neighbours.
    eps : float or (float, float, float)
        The scales of the source, cross and target kernels (ε_s, ε_c, ε_t).
    neighbors : int
        How many nearest points a row without a label is joined to.
    within, across : {"sqeuclidean", "cosine"}
        The distances within each domain and across the two. Cosine means 1 − cos.
    stochastic : {"doubly", "row"}
        How the two square kernels are normalised.

    Returns
    -------
    array or tensor, shape (n, m)
        The cost: a tensor on the device of ``Xs`` if that is a tensor, and NumPy otherwise.
        It carries no gradient.

    Examples
    --------
    Two classes on a line, and a target that has moved along it:

    >>> Xs, Xt = [[0.0], [1.0], [8.0], [9.0]], [[2.0], [3.0], [10.0], [11.0]]
    >>> cost = diffusion_cost(Xs, ["a", "a", "b", "b"], Xt, neighbors=1)
    >>> bool(cost[:2, :2].max() < cost[:2, 2:].min())
    True
    """
    cost = DiffusionCost(eps, neighbors, within, across, stochastic)
    xs, xt = _points(Xs, "Xs"), _points(Xt, "Xt")
    if xs.shape[1] != xt.shape[1]:
        raise ValueError(
            f"Xs has {xs.shape[1]} features and Xt has {xt.shape[1]}. Both domains must lie in "
            "one space: give them the same columns."
        )
    xs = xs.to(torch.promote_types(xs.dtype, xt.dtype))
    xt = xt.to(xs)
    matrix = cost(xs, _classes(ys, xs, "ys"), xt, _classes(yt, xt, "yt"))
    return matrix if isinstance(Xs, Tensor) else matrix.numpy()


def _points(values: Any, name: str) -> Tensor:
    points = as_float(values, name)
    if points.numel() == 0:
        raise ValueError(f"{name} is empty. Each domain needs at least one row and one feature.")
    if points.ndim != 2:
        raise ValueError(
            f"{name} has shape {tuple(points.shape)}. Reshape it to (samples, features)."
        )
    broken = (~points.isfinite()).any(1).nonzero()
    if len(broken):
        raise ValueError(
            f"{name} has NaN or infinity in {len(broken)} row(s), first in row {int(broken[0])}. "
            "Drop or impute them."
        )
    return points


def _classes(labels: Any, points: Tensor, name: str) -> Tensor | None:
    if labels is None:
        return None
    labels = np.asarray(labels.tolist() if isinstance(labels, Tensor) else labels)
    if labels.shape not in ((len(points),), (len(points), 1)):
        raise ValueError(
            f"{name} has shape {labels.shape}, but its domain has {len(points)} rows. Give one "
            f"class per row, or {name}=None."
        )
    if missing(labels).any():
        raise ValueError(f"{name} has NaN or None. Give every row a class, or pass {name}=None.")
    classes, codes = find_classes(labels.ravel(), points)
    if classes is None:
        raise ValueError(
            f"{name} looks continuous: {len(np.unique(labels))} distinct values in {len(labels)} "
            f"rows. Pass {name}=None to use neighbours in place of classes."
        )
    return torch.as_tensor(codes, device=points.device)
