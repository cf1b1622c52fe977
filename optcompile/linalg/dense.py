"""The `Structure` that keeps every entry, and the dense Cholesky factorisation `A = R'R`."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.linalg import cho_solve, lu_factor, lu_solve, solve_triangular

from optcompile.base.arrays import FALSE
from optcompile.linalg.products import FEW
from optcompile.linalg.structure import Linear, Matrix, Structure, apply_to_rows
from optcompile.linalg.triangular import diagonal_of, substitute, unsigned_range

_FEW = 64  # unknowns, up to which plain loops in one kernel beat calls to LAPACK between many
_PRODUCTS_AT_ONCE = 128
_COPIES = 4  # of a matrix that may be alive at once


class DenseMatrix(NamedTuple):
    entries: Array

    def dot(self, vector: Array) -> Array:
        return self.entries @ vector

    def tdot(self, vector: Array) -> Array:
        return vector @ self.entries

    def scaled(self, rows: Array | None = None, columns: Array | None = None) -> "DenseMatrix":
        entries = self.entries
        for factors in (None if rows is None else rows[:, None], columns):
            if factors is not None:
                entries = jnp.where(factors == 0, 0, entries * factors)
        return DenseMatrix(entries)

    def map(self, function: Callable[[Array], Array]) -> "DenseMatrix":
        return DenseMatrix(function(self.entries))

    def row_maxima(self) -> Array:
        return jnp.abs(self.entries).max(1, initial=0)

    def diagonal(self) -> Array:
        return diagonal_of(self.entries)


class DenseFactor(NamedTuple):
    upper: Array
    margin: Array

    def solve(self, vector: Array) -> Array:
        if len(vector) > _FEW:
            return cho_solve((self.upper.T, True), vector)
        return substitute(self.upper, substitute(self.upper, vector, transposed=True))

    def inverse_diagonal(self) -> Array:
        identity = jnp.eye(len(self.upper), dtype=self.upper.dtype)
        return (solve_triangular(self.upper, identity) ** 2).sum(1)


class Dense(Structure):
    sparse = False

    def __init__(self, rows: int, columns: int) -> None:
        self.shape = self.key = rows, columns
        self.numbers = _COPIES * columns * (rows + 2 * columns)

    def jacobian(self, forward: Linear, backward: Linear, like: Array) -> tuple[DenseMatrix, Array]:
        rows, columns = self.shape
        if rows < columns:
            return DenseMatrix(_apply_to_identity(backward, rows, like.dtype)), FALSE
        return DenseMatrix(_apply_to_identity(forward, columns, like.dtype).T), FALSE

    def hessian(self, product: Linear, like: Array) -> tuple[DenseMatrix, Array]:
        rows = _apply_to_identity(product, like.size, like.dtype)
        return DenseMatrix((rows + rows.T) / 2), FALSE

    def factorize(
        self, jacobian: Matrix, weights: Array, diagonal: Array, hessian: Matrix | None = None
    ) -> DenseFactor:
        weighted = jacobian.entries.T * weights
        if len(diagonal) > _FEW:
            matrix = weighted @ jacobian.entries
        else:
            matrix = lax.map(lambda column: column @ jacobian.entries, weighted)
        matrix += jnp.diag(diagonal) if hessian is None else jnp.diag(diagonal) + hessian.entries
        upper = _cholesky(matrix)
        return DenseFactor(upper=upper, margin=jnp.min(diagonal_of(upper) ** 2 / diagonal_of(matrix)))

    def inverse(self, square: Matrix) -> Linear:
        if self.shape[0] <= FEW:
            return functools.partial(_by_elimination, square.entries)
        return functools.partial(lu_solve, lu_factor(square.entries))


def _by_elimination(matrix: Array, vector: Array) -> Array:
    """Gauss-Jordan elimination with partial pivoting. LAPACK would keep a loop out of one kernel."""
    index = unsigned_range(len(vector))

    def eliminate(rows: Array, j: Array) -> tuple[Array, None]:
        pivot = lax.argmax(jnp.where(index >= j, lax.abs(rows[:, j]), -1), 0, np.uint32)
        row = rows[pivot] / rows[pivot, j]
        rows = jnp.where((index == pivot)[:, None], rows[j], rows)
        return jnp.where((index == j)[:, None], row, rows - rows[:, j, None] * row), None

    return lax.scan(eliminate, jnp.column_stack([matrix, vector]), index)[0][:, -1]


def _apply_to_identity(product: Linear, size: int, dtype: np.dtype) -> Array:
    return apply_to_rows(product, jnp.eye(size, dtype=dtype), _PRODUCTS_AT_ONCE)


def _cholesky(matrix: Array) -> Array:
    """`R`, which holds NaN unless `A` is positive definite (Golub and Van Loan, section 4.2).

    Row `j` is `v / sqrt(v[j])` from the diagonal on, where `v = A[j] - R[:j, j] @ R[:j]`.
    """
    if len(matrix) > _FEW:
        return lax.linalg.cholesky(matrix, symmetrize_input=False).T
    index = unsigned_range(len(matrix))

    def next_row(upper: Array, j: Array) -> tuple[Array, None]:
        row = matrix[j] - upper[:, j] @ upper
        row = jnp.where(index >= j, row * jnp.where(row[j] > 0, lax.rsqrt(row[j]), np.nan), 0)
        return lax.dynamic_update_index_in_dim(upper, row, j, 0), None

    return lax.scan(next_row, jnp.zeros_like(matrix), index)[0]
