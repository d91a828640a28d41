"""The paper read literally, in dense float64: the yardstick for both accuracy and speed."""

import numpy as np
import ot
from numpy.typing import NDArray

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
