"""Products of a matrix that has few columns, in the form that suits its size and the device.

A matrix is held as `columns`, one in each row.
"""

import math

import jax.numpy as jnp
import numpy as np
from jax import lax

from optcompile.base.arrays import Array
from optcompile.base.context import launches_kernels
from optcompile.base.hints import computed_once
from optcompile.linalg import unrolled

FEW = 16  # unknowns; beyond this the libraries' products and factorisations win
_SMALL = 1 << 16  # entries in a matrix whose products are left to plain loops
_ROUGHEST = 1e-3  # bound on the rounding of a sum in sequence; its usual size is far less


def normal_equations(columns: Array, residuals: Array) -> tuple[Array, Array]:
    """`J'J` and `J'r`. For few unknowns all sums are one reduction, so that XLA need not store a tall `J`."""
    size, blocks = len(columns), _blocks(columns)
    if not blocks:
        columns, residuals = computed_once((columns, residuals))
        return gram_of(columns), columns @ residuals
    vectors = [x.reshape(blocks, -1) if blocks > 1 else x for x in (*jnp.unstack(columns), residuals)]
    pairs = [(i, j) for i in range(size) for j in range(i, size + 1)]
    terms, zeros = [vectors[i] * vectors[j] for i, j in pairs], [columns.dtype.type(0)] * len(pairs)
    totals = lax.reduce(terms, zeros, lambda a, b: list(map(lax.add, a, b)), (terms[0].ndim - 1,))
    sums = dict(zip(pairs, jnp.unstack(jnp.stack(totals).sum(1)) if blocks > 1 else totals, strict=True))
    gram = unrolled.assembled([[sums[min(i, j), max(i, j)] for j in range(size)] for i in range(size)])
    return gram, jnp.stack([sums[i, size] for i in range(size)])


def _blocks(columns: Array) -> int:
    """Of equal length, in which to make that reduction; or zero to store the matrix.

    A CPU sums each block in sequence, on a thread of its own. A remainder would make XLA store the matrix.
    """
    size, rows = columns.shape
    if unrolled.suits(size):
        return 1
    if size > unrolled.MOST or columns.size <= _SMALL:
        return 0
    blocks = next(count for count in range(math.isqrt(rows), 0, -1) if rows % count == 0)
    return blocks if rows / blocks * np.finfo(columns.dtype).eps <= _ROUGHEST else 0


def gram_of(columns: Array) -> Array:
    if len(columns) > FEW or columns.size > _SMALL:
        return columns @ columns.T
    if unrolled.suits(max(columns.shape)):
        rows = unrolled.entries(columns)
        return unrolled.assembled([[unrolled.inner(a, b) for b in rows] for a in rows])
    if launches_kernels():
        return (columns[:, None] * columns).sum(2)
    return lax.map(lambda column: (columns * column).sum(1), columns)


def times(square: Array, vector: Array, transposed: bool = False) -> Array:
    """A square matrix or its transpose, times a vector."""
    if not unrolled.suits(len(vector)):
        return vector @ square if transposed else square @ vector
    rows, numbers = unrolled.entries(square), jnp.unstack(vector)
    return jnp.stack(
        [unrolled.inner(x, numbers) for x in (unrolled.transposed(rows) if transposed else rows)]
    )
