"""The paper read literally, in dense float64: the yardstick for both accuracy and speed."""

import warnings

import numpy as np
import ot
import torch
from numpy.typing import NDArray
from torch import Tensor

Array = NDArray[np.float64]


def dense_diffusion(
    xs: Array,
    ys: NDArray | None,
    xt: Array,
    *,
    yt: NDArray | None = None,
    eps: tuple[float, float, float] = (1, 1, 1),
    neighbors: int = 3,
    within: str = "sqeuclidean",
    across: str = "sqeuclidean",
    stochastic: str = "doubly",
    steps: int = 20,
) -> tuple[Array, Array, Array]:
    """P_s, Q and P_t of Algorithm 1, with ``steps`` rounds of doubly stochastic scaling."""

    def distances(x: Array, y: Array, metric: str) -> Array:
        if metric == "cosine":
            x, y = (z / np.linalg.norm(z, axis=1, keepdims=True) for z in (x, y))
            matrix = 1 - x @ y.T
        else:
            matrix = ot.dist(x, y)
        return matrix / np.median(matrix)

    def walk(x: Array, y: NDArray | None, scale: float) -> Array:
        matrix = distances(x, x, within)
        if y is None:
            joined = np.zeros(matrix.shape, dtype=bool)
            near = np.argpartition(matrix, neighbors, axis=1)[:, : neighbors + 1]
            np.put_along_axis(joined, near, True, axis=1)
            joined = joined | joined.T
        else:
            joined = y[:, None] == y
        kernel = np.exp(-matrix / scale) * joined
        if stochastic == "row":
            return kernel / kernel.sum(1, keepdims=True)
        u = np.ones(len(x))
        for _ in range(steps):
            u = np.sqrt(u / (kernel @ u))
        return u[:, None] * kernel * u

    cross = np.exp(-distances(xs, xt, across) / eps[1])
    return walk(xs, ys, eps[0]), cross / cross.sum(1, keepdims=True), walk(xt, yt, eps[2])


def dense_loss(
    source: Tensor,
    labels: Tensor,
    target: Tensor,
    logits: Tensor,
    *,
    diffusion: bool,
    weights: tuple[float, float],
    reg: float,
    tau: float,
    tol: float = 1e-6,
) -> Tensor:
    """Equation 12 as JUMBOT computes it, with the plan from POT's unbalanced solver in float64.

    ``diffusion`` solves the plan on the deep experiments' diffusion cost. ``tol`` is POT's
    ``stopThr``, at its default.
    """
    misfit = -logits.log_softmax(1)[:, labels].T
    prices = weights[0] * torch.cdist(source, target).square() + weights[1] * misfit
    cost = prices.detach().double()
    if diffusion:
        xs, xt = (x.detach().double().cpu().numpy() for x in (source, target))
        within_source, across, within_target = dense_diffusion(
            xs, labels.cpu().numpy(), xt, within="cosine"
        )
        walk = torch.from_numpy(within_source @ across @ within_target).to(cost)
        cost = -weights[0] * walk.log() + weights[1] * misfit.detach()
    matrix = cost.numpy() if cost.is_cpu else cost
    a, b = (ot.unif(size, type_as=matrix) for size in cost.shape)
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # of the entropy's form
        plan = ot.sinkhorn_unbalanced(a, b, matrix, reg, tau, reg_type="entropy", stopThr=tol)
    return (torch.as_tensor(plan).to(prices) * prices).sum()
