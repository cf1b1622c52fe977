"""Linear algebra on a few unknowns, written out in scalars.

On a GPU each operation on a small array tends to be a kernel, while a whole graph of scalars becomes one.
"""

import functools
import operator
from collections.abc import Sequence

import jax.numpy as jnp
from jax import lax

from optcompile.base.arrays import AnyArray
from optcompile.base.context import launches_kernels

_MOST = 8  # unknowns; the Gram matrix of more would not fit in a thread's registers

Rows = list[list[AnyArray]]


def suits(size: int) -> bool:
    return size <= _MOST and launches_kernels()


def entries(matrix: AnyArray) -> Rows:
    return [list(jnp.unstack(row)) for row in jnp.unstack(matrix)]


def assembled(rows: Sequence[Sequence[AnyArray]]) -> AnyArray:
    return jnp.stack([jnp.stack(row) for row in rows])


def inner(a: Sequence[AnyArray], b: Sequence[AnyArray]) -> AnyArray:
    """Over the length of the shorter."""
    return functools.reduce(operator.add, map(operator.mul, a, b), 0)


def transposed(rows: Rows) -> Rows:
    return [list(column) for column in zip(*rows, strict=True)]


def cholesky(gram: Rows) -> tuple[Rows, list[AnyArray], list[AnyArray]]:
    """The rows of `L` left of its diagonal, the squares of that diagonal, and its reciprocals."""
    lower: Rows = []
    pivots: list[AnyArray] = []
    reciprocals: list[AnyArray] = []
    for i, row in enumerate(gram):
        lower.append(forward(lower, reciprocals, row[:i]))
        pivots.append(row[i] - inner(lower[i], lower[i]))
        reciprocals.append(lax.rsqrt(pivots[i]))
    return lower, pivots, reciprocals


def forward(lower: Rows, reciprocals: Sequence[AnyArray], vector: Sequence[AnyArray]) -> list[AnyArray]:
    """Solve with `L`, of which only the entries left of the diagonal are read."""
    known: list[AnyArray] = []
    for row, reciprocal, entry in zip(lower, reciprocals, vector, strict=True):
        known.append((entry - inner(row, known)) * reciprocal)
    return known


def backward(lower: Rows, reciprocals: Sequence[AnyArray], vector: Sequence[AnyArray]) -> list[AnyArray]:
    """Solve with its transpose."""
    known: list[AnyArray] = []
    for i in reversed(range(len(vector))):
        known.insert(0, (vector[i] - inner([row[i] for row in lower[i + 1 :]], known)) * reciprocals[i])
    return known
