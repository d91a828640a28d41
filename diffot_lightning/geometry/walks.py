"""One step of a random walk within a domain: P_s and P_t, kept block diagonal or sparse.

Both come from a symmetric kernel K as P = diag(left) K diag(right).

A walk built in ``haste`` reads nothing back from its device. Its shapes depend only on the number
of rows, it is scaled for a fixed number of rounds, and its ``error`` says whether they sufficed.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Self

import torch
from torch import Tensor

from diffot_lightning._kernels import exp_, inner_products
from diffot_lightning.geometry.distances import centred_distances, median, nearest, typical_rows

_CACHED = 2**18  # entries that fit in a core's cache
_LOG_CHUNK = 2**24  # entries held at once by a product in the log domain

_UPDATES_A_ROUND = 4  # a check costs about as much as an update
_MOST_ROUNDS = 400
# A class's kernel is positive definite, so each update cuts its error to a third. A graph's is not,
# and on learnt features takes up to three rounds.
_HASTY_CLASS_ROUNDS, _HASTY_NEIGHBOR_ROUNDS = 3, 6
# A symmetric update converges where alternating rows and columns crawls. The usual power is 1/2;
# 2/3 damps both ends of a positive kernel's spectrum equally, and is faster.
_POWER = 2 / 3
# A class may be padded to this multiple of its size plus these rows, to share a stack's products.
_PADDING_FACTOR, _PADDING_ROWS = 1.5, 16


def tolerance(dtype: torch.dtype) -> float:
    """How far from 1 a line of a walk may sum. In float32 that moves a plan by far under 1%."""
    return 1e-11 if dtype == torch.float64 else 1e-3


def _log_scalings(
    apply: Callable[[Tensor], Tensor], ones: Tensor, stochastic: str, rounds: int | None
) -> tuple[Tensor, Tensor, Tensor]:
    """The logs of ``left`` and ``right`` that make a kernel stochastic, and the error left.

    ``apply`` is u ↦ Ku. Without a number of ``rounds``, it goes on until the error is tolerable.
    """
    if stochastic == "row":
        return -apply(ones).log(), torch.zeros_like(ones), ones.new_zeros(())
    scaling = apply(ones).rsqrt_()
    for _ in range(1 if rounds else _MOST_ROUNDS):
        for _ in range(_UPDATES_A_ROUND * (rounds or 1)):
            sums = apply(scaling).mul_(scaling)
            scaling.mul_(sums.pow(-_POWER))
        error = torch.dist(sums, ones, torch.inf)
        if rounds or not error > tolerance(ones.dtype):
            break
    scaling = scaling.log_()
    return scaling, scaling, error


@dataclass(frozen=True)
class ClassWalk:
    """A walk that stays within each class. Classes of similar size share a padded stack."""

    #: Per stack, the rows of each class, (classes, size), and log P, (classes, size, size).
    #: Padding is numbered one past the last row.
    stacks: list[tuple[Tensor, Tensor]]
    error: Tensor

    @classmethod
    def build(
        cls,
        points: Tensor,
        labels: Tensor,
        eps: float,
        stochastic: str,
        median_rows: int,
        haste: bool = False,
    ) -> Self:
        """Build the walk on embedded ``points``."""
        scale = eps * median(centred_distances(points[typical_rows(points, median_rows)], points))
        rounds, stacks, errors = _HASTY_CLASS_ROUNDS if haste else None, [], []
        for rows, barriers in _one_block(labels) if haste else _blocks_by_class(labels):
            blocks = points.index_select(0, rows.flatten() % len(points)).unflatten(0, rows.shape)
            log_kernel = centred_distances(blocks, blocks).clamp_min_(0).div_(-scale)
            for barrier in barriers:
                log_kernel.add_(barrier)
            log_kernel.diagonal(dim1=1, dim2=2).zero_()  # so padding walks to itself alone
            apply = partial(torch.bmm, mat2=exp_(log_kernel.clone()))
            ones = torch.ones_like(log_kernel[:, :1])
            left, right, error = _log_scalings(apply, ones, stochastic, rounds)
            stacks.append((rows, log_kernel.add_(left.mT).add_(right)))
            errors.append(error)
        return cls(stacks, reduce(torch.maximum, errors))

    @property
    def T(self) -> Self:
        """The transposed operator."""
        return replace(self, stacks=[(rows, log_p.mT) for rows, log_p in self.stacks])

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


def _one_block(labels: Tensor) -> Iterator[tuple[Tensor, list[Tensor]]]:
    """All the rows as one stack, with what to add to its log kernel to part the classes."""
    barrier = torch.where(labels[:, None] == labels, 0.0, -torch.inf)
    yield torch.arange(len(labels), device=labels.device)[None], [barrier]


def _blocks_by_class(labels: Tensor) -> Iterator[tuple[Tensor, list[Tensor]]]:
    """Each stack's rows, with what to add to its log kernel to cut the padding off."""
    labels, order = labels.sort(stable=True)
    counts = labels.unique_consecutive(return_counts=True)[1]
    starts, sizes = counts.cumsum(0) - counts, counts.tolist()
    for members in _similar_sizes(sizes):
        place = torch.arange(sizes[members[0]], device=labels.device)
        chosen = torch.tensor(members, device=labels.device)[:, None]
        real = place < counts[chosen]
        padding = torch.where(real, 0.0, -torch.inf)
        rows = order[starts[chosen] + place * real].where(real, len(labels))
        yield rows, [padding[:, None], padding[..., None]]


def _similar_sizes(sizes: list[int]) -> list[list[int]]:
    """Group the classes, largest first, so that padding a group wastes little."""
    groups: list[list[int]] = []
    for index in sorted(range(len(sizes)), key=lambda index: -sizes[index]):
        if not groups or sizes[groups[-1][0]] > _PADDING_FACTOR * sizes[index] + _PADDING_ROWS:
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
    error: Tensor

    @classmethod
    def build(
        cls,
        points: Tensor,
        neighbors: int,
        eps: float,
        stochastic: str,
        median_rows: int,
        haste: bool = False,
    ) -> Self:
        """Build the walk on embedded ``points``."""
        n = len(points)
        distances = centred_distances(points, points)
        scale = eps * median(distances[typical_rows(points, median_rows)])
        own = torch.arange(n, device=points.device)
        near = nearest(distances, min(neighbors, n - 1))
        # Without self-loops and symmetry, a doubly stochastic scaling need not exist.
        forward, backward = own[:, None] * n + near, near * n + own[:, None]
        edges = torch.cat([own * (n + 1), forward.flatten(), backward.flatten()])
        edges = edges.sort().values if haste else edges.unique()
        rows = edges // n
        columns = edges - rows * n
        steps = points.index_select(0, rows).sub_(points.index_select(0, columns))
        log_kernel = steps.square_().sum(1).div_(-scale)
        if haste:  # two points that are each near the other have their edges twice
            log_kernel[1:].masked_fill_(edges[1:] == edges[:-1], -torch.inf)

        kernel, starts = log_kernel.exp(), torch.searchsorted(rows, own)
        left, right, error = _log_scalings(
            partial(_sparse_product, columns, starts, kernel),
            torch.ones_like(points[:, :1]),
            stochastic,
            _HASTY_NEIGHBOR_ROUNDS if haste else None,
        )
        return cls(rows, columns, starts, log_kernel, left[:, 0], right[:, 0], error)

    @property
    def T(self) -> Self:
        """The transposed operator."""
        return replace(self, left=self.right, right=self.left)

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
