"""Products of a matrix that has few columns, in the form that suits its size and the device.

A matrix is held as `columns`, one in each row.
"""

import jax.numpy as jnp
from jax import lax

from optcompile.base.arrays import AnyArray
from optcompile.base.context import launches_kernels
from optcompile.base.hints import computed_once
from optcompile.base.reductions import is_tall, joint_dots, sums_well
from optcompile.linalg import unrolled

FEW = 16  # unknowns; beyond this the libraries' products and factorisations win
_SMALL = 1 << 16  # entries in a matrix whose products are left to plain loops


def normal_equations(columns: AnyArray, residuals: AnyArray) -> tuple[AnyArray, AnyArray]:
    """`J'J` and `J'r`. For few unknowns all sums are one reduction, so that XLA need not store a tall `J`."""
    size, rows = columns.shape
    if not ((is_tall(size, rows) or unrolled.suits(size)) and sums_well(rows, columns.dtype)):
        columns, residuals = computed_once((columns, residuals))
        return gram_of(columns), columns @ residuals
    vectors, pairs = (
        [*jnp.unstack(columns), residuals],
        [(i, j) for i in range(size) for j in range(i, size + 1)],
    )
    sums = dict(zip(pairs, joint_dots([(vectors[i], vectors[j]) for i, j in pairs]), strict=True))
    gram = unrolled.assembled([[sums[min(i, j), max(i, j)] for j in range(size)] for i in range(size)])
    return gram, jnp.stack([sums[i, size] for i in range(size)])


def gram_of(columns: AnyArray) -> AnyArray:
    if len(columns) > FEW or columns.size > _SMALL:
        return columns @ columns.T
    if unrolled.suits(max(columns.shape)):
        rows = unrolled.entries(columns)
        return unrolled.assembled([[unrolled.inner(a, b) for b in rows] for a in rows])
    if launches_kernels():
        return (columns[:, None] * columns).sum(2)
    return lax.map(lambda column: (columns * column).sum(1), columns)


def times(square: AnyArray, vector: AnyArray, transposed: bool = False) -> AnyArray:
    """A square matrix or its transpose, times a vector."""
    if not unrolled.suits(len(vector)):
        return vector @ square if transposed else square @ vector
    rows, numbers = unrolled.entries(square), jnp.unstack(vector)
    return jnp.stack(
        [unrolled.inner(x, numbers) for x in (unrolled.transposed(rows) if transposed else rows)]
    )
