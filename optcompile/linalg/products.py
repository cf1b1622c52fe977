"""Products of small matrices, each in the form that suits its size and the device.

A Jacobian is held as `columns`, which has one of its columns in each row. On a GPU each operation on a small
array tends to be a kernel, while a whole graph of scalars becomes one. So there, the algebra of a few
unknowns is written out on lists of scalars.
"""

import operator
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from optcompile.base.context import launches_kernels
from optcompile.base.hints import computed_once
from optcompile.base.reductions import is_tall, joint_dots, sums_well

FEW = 16  # unknowns; beyond this the libraries' products and factorisations win
SMALL = 1 << 16  # entries in a matrix that is left to plain loops

_MOST_IN_SCALARS = 8  # unknowns; the Gram matrix of more would not fit in a thread's registers
_LIBRARY_FROM = 2_000  # multiplications in a product of two matrices; fewer cost less than a call
_HALVED_FROM = 7  # unknowns, from which the symmetry of a Gram matrix repays the indexing
_IN_RANGE = "promise_in_bounds"

ScalarMatrix = list[list[Array]]  # row after row


def normal_equations(columns: Array, residuals: Array) -> tuple[Array, Array]:
    """`J'J` and `J'r`. For few unknowns all sums are one reduction, so that XLA need not store a tall `J`."""
    size, rows = columns.shape
    if not ((is_tall(size, rows) or prefers_scalars(size)) and sums_well(rows, columns.dtype)):
        columns, residuals = computed_once((columns, residuals))
        return gram_of(columns), columns @ residuals
    vectors = [*jnp.unstack(columns), residuals]
    pairs = [(i, j) for i in range(size) for j in range(i, size + 1)]
    sums = dict(zip(pairs, joint_dots([(vectors[i], vectors[j]) for i, j in pairs]), strict=True))
    gram = from_scalars([[sums[min(i, j), max(i, j)] for j in range(size)] for i in range(size)])
    return gram, jnp.stack([sums[i, size] for i in range(size)])


def gram_of(columns: Array) -> Array:
    """The Gram matrix `J'J`."""
    if len(columns) > FEW or columns.size > SMALL:
        return columns @ columns.T
    if prefers_scalars(max(columns.shape)):
        rows = to_scalars(columns)
        return from_scalars([[scalar_dot(a, b) for b in rows] for a in rows])
    if launches_kernels():
        return (columns[:, None] * columns).sum(2)
    if len(columns) >= _HALVED_FROM:
        return _gram_by_diagonals(columns)
    return lax.map(lambda column: (columns * column).sum(1), columns)


def _gram_by_diagonals(columns: Array) -> Array:
    """Diagonal `k` has the products of each column with the one `k` further on, cyclically. Half give all."""
    size = len(columns)
    index = np.arange(size)
    partners = ((index + np.arange(size // 2 + 1)[:, None]) % size).astype(np.uint32)
    diagonals = lax.map(lambda rows: (columns * columns.at[rows].get(mode=_IN_RANGE)).sum(1), partners)
    k = (index - index[:, None]) % size
    places = np.where(k <= size // 2, k * size + index[:, None], (size - k) * size + index)
    return diagonals.ravel().at[places.astype(np.uint32)].get(mode=_IN_RANGE)


def times(square: Array, vector: Array, transposed: bool = False) -> Array:
    """A square matrix or its transpose, times a vector."""
    if not prefers_scalars(len(vector)):
        return vector @ square if transposed else square @ vector
    rows = to_scalars(square, transposed)
    numbers = jnp.unstack(vector)
    return jnp.stack([scalar_dot(row, numbers) for row in rows])


def batched_product(left: Array, right: Array) -> Array:
    """`left' right`, for each pair of matrices in two stacks."""
    if left[0].size * right.shape[2] >= _LIBRARY_FROM:
        return left.mT @ right
    return (left[:, :, :, None] * right[:, :, None]).sum(1)


def prefers_scalars(size: int) -> bool:
    return size <= _MOST_IN_SCALARS and launches_kernels()


def to_scalars(matrix: Array, transposed: bool = False) -> ScalarMatrix:
    rows = [list(jnp.unstack(row)) for row in jnp.unstack(matrix)]
    return [list(column) for column in zip(*rows, strict=True)] if transposed else rows


def from_scalars(rows: Sequence[Sequence[Array]]) -> Array:
    return jnp.stack([jnp.stack(row) for row in rows])


def scalar_dot(a: Sequence[Array], b: Sequence[Array]) -> Array:
    """The inner product, over the length of the shorter."""
    return sum(map(operator.mul, a, b))
