"""One step of a random walk within a domain: P_s and P_t, kept block diagonal or sparse.

Both come from a symmetric kernel K as P = diag(left) K diag(right).
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from diffot_lightning._kernels import exp_, inner_products
from diffot_lightning.geometry.distances import centred_distances, median, nearest, typical_rows

_MAX_SCALING_CHECKS = 400
_CACHED = 2**18  # entries that fit in a core's cache
_LOG_CHUNK = 2**24  # entries held at once by a product in the log domain


def _log_scalings(
    apply: Callable[[Tensor], Tensor], ones: Tensor, stochastic: str
) -> tuple[Tensor, Tensor]:
    """The logs of ``left`` and ``right`` that make a kernel stochastic, given u ↦ Ku."""
    if stochastic == "row":
        return -apply(ones).log(), torch.zeros_like(ones)
    # A symmetric update converges where alternating rows and columns crawls. The usual power
    # is 1/2; 2/3 damps both ends of a positive kernel's spectrum equally, and is faster.
    tolerance = 1e-11 if ones.dtype == torch.float64 else 1e-3
    scaling = apply(ones).rsqrt_()
    for _ in range(_MAX_SCALING_CHECKS):
        for _ in range(4):
            sums = apply(scaling).mul_(scaling)
            scaling.mul_(sums.pow(-2 / 3))
        if not torch.dist(sums, ones, torch.inf) > tolerance:
            break
    scaling = scaling.log_()
    return scaling, scaling


@dataclass(frozen=True)
class ClassWalk:
    """A walk that stays within each class. Classes of similar size share a padded stack."""

    #: Per stack, the rows of each class, (classes, size), and log P, (classes, size, size).
    #: Padding is numbered one past the last row.
    stacks: list[tuple[Tensor, Tensor]]

    @classmethod
    def build(
        cls, points: Tensor, labels: Tensor, eps: float, stochastic: str, median_rows: int
    ) -> Self:
        """Build the walk on embedded ``points``, measuring distances only within classes."""
        scale = eps * median(centred_distances(points[typical_rows(points, median_rows)], points))
        labels, order = labels.sort(stable=True)
        counts = labels.unique_consecutive(return_counts=True)[1]
        starts = counts.cumsum(0) - counts
        sizes = counts.tolist()

        stacks = []
        for members in _similar_sizes(sizes):
            place = torch.arange(sizes[members[0]], device=points.device)
            chosen = torch.tensor(members, device=points.device)[:, None]
            real = place < counts[chosen]
            rows = order[starts[chosen] + place * real]
            blocks = points.index_select(0, rows.flatten()).unflatten(0, rows.shape)
            log_p = cls._log_transitions(blocks, real, scale, stochastic)
            stacks.append((rows.where(real, len(points)), log_p))
        return cls(stacks)

    @staticmethod
    def _log_transitions(
        points: Tensor, real: Tensor, scale: Tensor | float, stochastic: str
    ) -> Tensor:
        log_kernel = centred_distances(points, points).clamp_min_(0).div_(-scale)
        padding = torch.where(real, 0.0, -torch.inf)
        log_kernel.add_(padding[:, None]).add_(padding[..., None])
        log_kernel.diagonal(dim1=1, dim2=2).zero_()  # so padding walks to itself alone
        kernel = exp_(log_kernel.clone())
        left, right = _log_scalings(
            lambda u: torch.bmm(u, kernel), torch.ones_like(kernel[:, :1]), stochastic
        )
        return log_kernel.add_(left.mT).add_(right)

    @property
    def T(self) -> Self:
        """The transposed operator."""
        return type(self)([(rows, log_p.mT) for rows, log_p in self.stacks])

    def apply(self, values: Tensor) -> Tensor:
        """P @ values."""
        result = values.new_empty(len(values) + 1, values.shape[1])
        for rows, log_p in self.stacks:
            # A few classes at a time, so that their rows are still in the cache for the product.
            classes = max(1, _CACHED // (rows.shape[1] * values.shape[1]))
            for some, p in zip(
                rows.split(classes), exp_(log_p.to(values, copy=True)).split(classes), strict=True
            ):
                blocks = values.index_select(0, some.flatten() % len(values)).unflatten(
                    0, some.shape
                )
                result.index_copy_(0, some.flatten(), inner_products(p, blocks.mT).flatten(0, 1))
        return result[:-1]

    def apply_log(self, log_values: Tensor) -> Tensor:
        """log(P @ exp(log_values)), with no underflow."""
        result = log_values.new_empty(len(log_values) + 1, log_values.shape[1])
        for stack in self.stacks:
            for rows, log_p in zip(*stack, strict=True):
                block = log_values[rows % len(log_values)]
                step = max(1, _LOG_CHUNK // block.numel())
                for some, chunk in zip(rows.split(step), log_p.split(step), strict=True):
                    result[some] = (chunk[..., None] + block).logsumexp(1)
        return result[:-1]


def _similar_sizes(sizes: list[int]) -> list[list[int]]:
    """Group the classes, largest first, so that padding a group wastes little."""
    groups: list[list[int]] = []
    for index in sorted(range(len(sizes)), key=lambda index: -sizes[index]):
        if not groups or sizes[groups[-1][0]] > 1.5 * sizes[index] + 16:
            groups.append([])
        groups[-1].append(index)
    return groups


@dataclass(frozen=True)
class NeighborWalk:
    """A walk from each point to itself, its nearest points and those that it is nearest to."""

    #: The edges, sorted by row, and where each row's edges start.
    rows: Tensor
    columns: Tensor
    starts: Tensor
    #: Per edge, log K. Per point, the logs of the two scalings.
    log_kernel: Tensor
    left: Tensor
    right: Tensor

    @classmethod
    def build(
        cls, points: Tensor, neighbors: int, eps: float, stochastic: str, median_rows: int
    ) -> Self:
        """Build the walk on embedded ``points``."""
        n = len(points)
        distances = centred_distances(points, points)
        scale = eps * median(distances[typical_rows(points, median_rows)])
        own = torch.arange(n, device=points.device)
        near = nearest(distances, min(neighbors, n - 1))
        # Without self-loops and symmetry, a doubly stochastic scaling need not exist.
        forward, backward = own[:, None] * n + near, near * n + own[:, None]
        edges = torch.cat([own * (n + 1), forward.flatten(), backward.flatten()]).unique()
        rows = edges // n
        columns = edges - rows * n
        steps = points.index_select(0, rows).sub_(points.index_select(0, columns))
        log_kernel = steps.square_().sum(1).div_(-scale)

        kernel, starts = log_kernel.exp(), torch.searchsorted(rows, own)
        ones = torch.ones_like(points[:, :1])
        left, right = _log_scalings(
            lambda u: _sparse_product(columns, starts, kernel, u), ones, stochastic
        )
        return cls(rows, columns, starts, log_kernel, left[:, 0], right[:, 0])

    @property
    def T(self) -> Self:
        """The transposed operator."""
        return type(self)(
            self.rows, self.columns, self.starts, self.log_kernel, self.right, self.left
        )

    @property
    def _log_p(self) -> Tensor:
        return self.log_kernel + self.left[self.rows] + self.right[self.columns]

    def apply(self, values: Tensor) -> Tensor:
        """P @ values."""
        weights = self._log_p.to(values.dtype).exp()
        return _sparse_product(self.columns, self.starts, weights, values)

    def apply_log(self, log_values: Tensor) -> Tensor:
        """log(P @ exp(log_values)), with no underflow."""
        log_p, parts = self._log_p[:, None], []
        for chunk in log_values.split(max(1, _LOG_CHUNK // len(log_p)), dim=1):
            terms = log_p + chunk[self.columns]
            rows = self.rows[:, None].expand_as(terms)
            top = torch.full_like(chunk, -torch.inf).scatter_reduce_(0, rows, terms, "amax")
            total = torch.zeros_like(chunk).index_add_(0, self.rows, (terms - top[self.rows]).exp())
            parts.append(top + total.log())
        return torch.cat(parts, dim=1)


def _sparse_product(columns: Tensor, starts: Tensor, weights: Tensor, dense: Tensor) -> Tensor:
    # An embedding bag is a CSR product, and is fast and deterministic on every device.
    return torch.nn.functional.embedding_bag(
        columns, dense.contiguous(), starts, mode="sum", per_sample_weights=weights
    )
