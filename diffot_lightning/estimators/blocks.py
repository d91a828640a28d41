"""A large problem as many small ones, so that time and memory grow linearly."""

from dataclasses import dataclass
from math import ceil

import numpy as np
from scipy.sparse.linalg import LinearOperator


@dataclass(frozen=True)
class Block:
    """The plan between some source ``rows`` and some target ``columns``."""

    rows: np.ndarray
    columns: np.ndarray
    matrix: np.ndarray


def pair_up(
    strata: np.ndarray, columns: int, size: int, random: np.random.RandomState
) -> list[tuple[np.ndarray, np.ndarray]]:
    """Deal both domains into random parts of at most ``size`` rows, and pair the parts.

    Every source part gets its share of each of the ``strata``. The smaller domain is cut into
    fewer parts, each of which is used equally often, so that the marginals stay uniform.
    """
    shuffled = random.permutation(len(strata))
    orders = shuffled[np.argsort(strata[shuffled], kind="stable")], random.permutation(columns)
    needed = [ceil(len(order) / size) for order in orders]
    # Cutting the smaller domain finer, to at worst half size, may save as many blocks.
    total, fewer = min(
        (ceil(max(needed) / count) * count, count) for count in range(min(needed), 2 * min(needed))
    )
    counts = (total, fewer) if needed[0] >= needed[1] else (fewer, total)
    return [
        (orders[0][k % counts[0] :: counts[0]], orders[1][k % counts[1] :: counts[1]])
        for k in range(total)
    ]


class BlockPlan(LinearOperator):
    """An (n, m) plan that is zero outside its ``blocks``.

    It supports ``plan @ x``, ``plan.T @ x``, ``sum`` and ``toarray``.
    """

    def __init__(self, blocks: list[Block], shape: tuple[int, int]) -> None:
        super().__init__(blocks[0].matrix.dtype, shape)
        self.blocks = blocks

    def _matmat(self, values: np.ndarray) -> np.ndarray:
        result = np.zeros((self.shape[0], values.shape[1]), np.result_type(values, self.dtype))
        for block in self.blocks:
            result[block.rows] += block.matrix @ values[block.columns]
        return result

    def _adjoint(self) -> "BlockPlan":
        flipped = [Block(block.columns, block.rows, block.matrix.T) for block in self.blocks]
        return BlockPlan(flipped, self.shape[::-1])

    _transpose = _adjoint

    def sum(self, axis: int | None = None) -> np.ndarray:
        """The mass of each column (``axis=0``), of each row (``axis=1``) or of the whole."""
        if axis == 0:
            return self.T.sum(1)
        rows = self @ np.ones(self.shape[1], self.dtype)
        return rows.sum() if axis is None else rows

    def toarray(self) -> np.ndarray:
        """The plan as one dense matrix."""
        matrix = np.zeros(self.shape, self.dtype)
        for block in self.blocks:
            matrix[np.ix_(block.rows, block.columns)] += block.matrix
        return matrix
