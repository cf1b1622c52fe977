"""The entries of `J' diag(weights) J` for a sparse `J`, from dense blocks of rows with the same columns."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from optcompile.base.arrays import AnyArray
from optcompile.linalg.colouring import equal_rows
from optcompile.linalg.dense import batched_product
from optcompile.linalg.indexing import as_index, ranks, take

_SCATTER = 4  # the cost of adding a number to the factor's store, in multiplications
_PADDING = 2  # times the products that the rows need, which padding to one width may cost
_FEW_PRODUCTS = 4_000  # cost less than a second kind of block


class Blocks:
    """Some rows of a pattern, in padded blocks of one shape.

    Attributes:
        numbers: About how many are alive at once, indices too.
    """

    def __init__(self, marks: Any, rows: np.ndarray) -> None:
        self._marks, self._rows, self._kind = marks, rows, equal_rows(marks[rows])[1]
        counts, repeats = np.unique(np.bincount(self._kind), return_counts=True)
        heights = np.union1d(counts, 2 ** np.arange(int(counts[-1]).bit_length()))
        blocks = -(-counts // heights[:, None]) @ repeats
        best = np.argmin(blocks * (heights + _SCATTER))
        self._count, self._height = int(blocks[best]), int(heights[best])
        self._width = int(np.diff(marks.indptr)[rows].max())
        self.numbers = 2 * self._count * self._width * (self._height + self._width)

    @functools.cached_property
    def _tables(self) -> tuple[np.ndarray, np.ndarray]:
        """The rows and entries of each block. Padding refers to one place past the last."""
        rank, blocks = ranks(self._kind), -(-np.bincount(self._kind) // self._height)
        rows = np.full((self._count, self._height), self._marks.shape[0])
        rows[(np.cumsum(blocks) - blocks)[self._kind] + rank // self._height, rank % self._height] = (
            self._rows
        )
        ends = np.concatenate([self._marks.indptr, [self._marks.nnz]])
        entries = ends[rows][..., None] + np.arange(self._width)
        return as_index(rows), as_index(
            np.where(entries < ends[rows + 1][..., None], entries, self._marks.nnz)
        )

    @property
    def _upper(self) -> tuple[np.ndarray, ...]:
        """The block, row and column of each product in an upper triangle, without those of the padding."""
        real = self._tables[1][:, :1, :, 0] < self._marks.nnz
        return np.nonzero(real & np.tri(self._width, dtype=bool).T)

    def targets(self, addresses: Callable[[np.ndarray, np.ndarray], np.ndarray]) -> np.ndarray:
        """Where `products` belong, by a function of two columns."""
        (block, row, column), entries = self._upper, self._tables[1][:, 0, :, 0]
        return as_index(addresses(*(self._marks.indices[entries[block, x]] for x in (row, column))))

    def products(self, entries: AnyArray, weights: AnyArray) -> AnyArray:
        """The upper triangle for each block. Both vectors have a zero appended."""
        blocks = take(entries, self._tables[1])
        squares = batched_product(blocks * take(weights, self._tables[0])[..., None], blocks)
        return take(squares.ravel(), as_index(np.ravel_multi_index(self._upper, squares.shape)))


def in_blocks(marks: Any, chosen: np.ndarray) -> list[Blocks]:
    """The chosen rows. Each kind of block takes the widest that are left, while the padding is modest."""
    widths, found = np.diff(marks.indptr).astype(float), []
    rows = np.flatnonzero(chosen & (widths > 0))
    rows = rows[np.argsort(-widths[rows], kind="stable")]
    while rows.size:
        needed = widths[rows] ** 2
        padded = needed[0] * np.arange(1, rows.size + 1)
        count = np.count_nonzero(padded <= _PADDING * np.cumsum(needed) + _FEW_PRODUCTS)
        found.append(Blocks(marks, rows[:count]))
        rows = rows[count:]
    return found
