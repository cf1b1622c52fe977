"""The `Structure` that keeps every entry."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.linalg import cho_solve, solve_triangular

from optcompile.base.arrays import AnyArray
from optcompile.linalg.structure import Linear, Structure
from optcompile.linalg.triangular import diagonal_of, substituted

_FEW = 64  # unknowns, up to which plain loops in one kernel beat calls to LAPACK between many
_AT_ONCE = 128  # products; more are taken in turn, since each holds the function's temporaries
_COPIES = 4  # of a matrix that may be alive at once
_LIBRARY_FROM = 2_000  # multiplications in a product of two matrices; fewer cost less than a call


class DenseMatrix(NamedTuple):
    entries: AnyArray

    def dot(self, vector: AnyArray) -> AnyArray:
        return self.entries @ vector

    def tdot(self, vector: AnyArray) -> AnyArray:
        return vector @ self.entries

    def scaled(self, rows: AnyArray | None = None, columns: AnyArray | None = None) -> "DenseMatrix":
        entries = self.entries
        for factors in (None if rows is None else rows[:, None], columns):
            entries = entries if factors is None else jnp.where(factors == 0, 0, entries * factors)
        return DenseMatrix(entries)

    def map(self, function: Callable[[AnyArray], AnyArray]) -> "DenseMatrix":
        return DenseMatrix(function(self.entries))

    def row_maxima(self) -> AnyArray:
        return jnp.abs(self.entries).max(1, initial=0)

    def diagonal(self) -> AnyArray:
        return diagonal_of(self.entries)


class DenseFactor(NamedTuple):
    upper: AnyArray
    margin: AnyArray

    def solve(self, vector: AnyArray) -> AnyArray:
        if len(vector) > _FEW:
            return cho_solve((self.upper.T, True), vector)
        return substituted(self.upper, substituted(self.upper, vector, transposed=True))

    def inverse_diagonal(self) -> AnyArray:
        identity = jnp.eye(len(self.upper), dtype=self.upper.dtype)
        return (solve_triangular(self.upper, identity) ** 2).sum(1)


class Dense(Structure):
    sparse = False

    def __init__(self, rows: int, columns: int) -> None:
        self.shape = self.key = rows, columns
        self.numbers = _COPIES * columns * (rows + 2 * columns)

    def jacobian(self, forward: Linear, backward: Linear, like: AnyArray) -> tuple[DenseMatrix, AnyArray]:
        rows, columns = self.shape
        if rows < columns:
            return DenseMatrix(_images(backward, rows, like.dtype)), np.False_
        return DenseMatrix(_images(forward, columns, like.dtype).T), np.False_

    def hessian(self, product: Linear, like: AnyArray) -> tuple[DenseMatrix, AnyArray]:
        rows = _images(product, like.size, like.dtype)
        return DenseMatrix((rows + rows.T) / 2), np.False_

    def factorize(
        self, jacobian: Any, weights: AnyArray, diagonal: AnyArray, hessian: Any = None
    ) -> DenseFactor:
        weighted = jacobian.entries.T * weights
        if len(diagonal) > _FEW:
            matrix = weighted @ jacobian.entries
        else:
            matrix = lax.map(lambda column: column @ jacobian.entries, weighted)
        matrix += jnp.diag(diagonal) if hessian is None else jnp.diag(diagonal) + hessian.entries
        upper = _cholesky(matrix)
        return DenseFactor(upper, jnp.min(diagonal_of(upper) ** 2 / diagonal_of(matrix)))


def _cholesky(matrix: AnyArray) -> AnyArray:
    """The upper factor, which holds NaN unless the matrix is positive definite."""
    if len(matrix) > _FEW:
        return lax.linalg.cholesky(matrix, symmetrize_input=False).T
    index = np.arange(len(matrix), dtype=np.uint32)

    def next_row(upper: AnyArray, j: AnyArray) -> tuple[AnyArray, None]:
        row = matrix[j] - upper[:, j] @ upper
        row = jnp.where(index >= j, row * jnp.where(row[j] > 0, lax.rsqrt(row[j]), np.nan), 0)
        return lax.dynamic_update_index_in_dim(upper, row, j, 0), None

    return lax.scan(next_row, jnp.zeros_like(matrix), index)[0]


def _images(product: Linear, size: int, dtype: np.dtype) -> AnyArray:
    """The product with each unit vector, in rows."""
    axes = jnp.eye(size, dtype=dtype)
    return jax.vmap(product)(axes) if size <= _AT_ONCE else lax.map(product, axes, batch_size=_AT_ONCE)


def batched_product(left: AnyArray, right: AnyArray) -> AnyArray:
    """`left' right`, for each pair of matrices in two stacks."""
    if left[0].size * right.shape[2] >= _LIBRARY_FROM:
        return left.mT @ right
    return (left[:, :, :, None] * right[:, :, None]).sum(1)
