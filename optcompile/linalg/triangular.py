"""Reduce a linear least-squares problem to the R factor of its matrix, and solve with that.

The normal equations take one pass over the matrix but square its condition number, so they serve only
while their pivots show it to be small. Otherwise the columns are orthogonalised with the residuals beside
them, which is backward stable (Björck, 1967). For few unknowns it is all plain array operations, since a
call to LAPACK would keep the loop out of one kernel.
"""

import functools
import operator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.linalg import solve_triangular

from optcompile.base.arrays import AnyArray
from optcompile.base.hints import computed_once, traced_once, when
from optcompile.base.trees import anywhere
from optcompile.linalg import unrolled
from optcompile.linalg.products import FEW, gram_of

_UNROLLED = 6  # unknowns up to which the elimination is written out
_WELL_CONDITIONED = 1 / 3  # a squared pivot of unit columns must exceed the precision to this power
_INDISTINCT = 2 / 3
_DEPENDENT = 32  # roundings; a unit column that is this near to the span of the others lies in it


class RFactor(NamedTuple):
    """`|J s + r|^2 = |factor @ (norms * s) + qtr|^2 + constant`."""

    factor: AnyArray  # upper triangular, with unit columns; a dependent column has a row of zeros
    qtr: AnyArray  # Q'r
    norms: AnyArray  # of the columns of J
    newton: AnyArray  # `norms * s` at a minimum
    regular: AnyArray  # whether that is the only one, leaving aside columns of zeros


def triangularize(
    columns: AnyArray, residuals: AnyArray, gradient: AnyArray, wanted: AnyArray | None = None
) -> RFactor:
    """The R factor for the `wanted` rows of `columns`, given `gradient = columns @ residuals`."""

    def carefully(_: RFactor) -> RFactor:
        return _orthogonalize(
            columns if wanted is None else jnp.where(wanted[:, None], columns, 0), residuals
        )

    model, doubtful = by_normal_equations(gram_of(columns), gradient, wanted)
    return when(doubtful, carefully, model)


def by_normal_equations(
    gram: AnyArray, gradient: AnyArray, wanted: AnyArray | None = None
) -> tuple[RFactor, AnyArray]:
    """The same from the Gram matrix alone, and whether the matrix is too ill-conditioned for that."""
    if wanted is not None:
        gram = jnp.where(wanted & wanted[:, None], gram, np.eye(len(gram), dtype=gram.dtype))
        gradient = jnp.where(wanted, gradient, 0)
    model, doubtful = (_in_scalars if unrolled.suits(len(gram)) else _in_arrays)(gram, gradient)
    if wanted is not None:
        model = model._replace(
            factor=jnp.where(wanted, model.factor, 0), norms=jnp.where(wanted, model.norms, 0)
        )
    return model, doubtful


@traced_once
def _in_arrays(gram: AnyArray, gradient: AnyArray) -> tuple[RFactor, AnyArray]:
    squares, norms = diagonal_of(gram), lax.sqrt(diagonal_of(gram))
    factor, qtr, step, pivots = (_eliminate if len(gram) <= FEW else _cholesky)(gram, gradient)
    return RFactor(factor / norms, qtr, norms, step * norms, np.True_), anywhere(_doubtful(pivots, squares))


def _in_scalars(gram: AnyArray, gradient: AnyArray) -> tuple[RFactor, AnyArray]:
    rows, zero = unrolled.entries(gram), gram.dtype.type(0)
    lower, pivots, reciprocals = unrolled.cholesky(rows)
    qtr = unrolled.forward(lower, reciprocals, jnp.unstack(gradient))
    squares = [row[i] for i, row in enumerate(rows)]
    norms = list(map(lax.sqrt, squares))
    columns = [
        [x * (1 / norm) for x in (*row, pivot * reciprocal)] + [zero] * (len(rows) - len(row) - 1)
        for row, pivot, reciprocal, norm in zip(lower, pivots, reciprocals, norms, strict=True)
    ]
    newton = [-x * norm for x, norm in zip(unrolled.backward(lower, reciprocals, qtr), norms, strict=True)]
    factor = unrolled.assembled(unrolled.transposed(columns))
    model = RFactor(factor, jnp.stack(qtr), jnp.stack(norms), jnp.stack(newton), np.True_)
    return model, functools.reduce(operator.or_, map(_doubtful, pivots, squares))


def _doubtful(pivots: AnyArray, squares: AnyArray) -> AnyArray:
    info = np.finfo(squares.dtype)
    return ~((pivots > info.eps**_WELL_CONDITIONED * squares) & (squares > info.tiny / info.eps))


def dependent(model: RFactor) -> AnyArray:
    """The columns that lie in the span of the others, to within the precision to the power `_INDISTINCT`."""
    eps, same = np.finfo(model.factor.dtype).eps, np.eye(len(model.qtr), dtype=bool)
    regular = jnp.where(same & (model.factor == 0), jnp.where(model.norms > 0, eps, 1), model.factor)
    inverse = jax.vmap(lambda axis: solve(regular, axis))(same.astype(regular.dtype))
    # Rounding in a dependent column's coefficients must not implicate the others.
    peak = jnp.abs(inverse).max(1, keepdims=True)
    return ((peak > eps**-_INDISTINCT) & (jnp.abs(inverse) > eps ** (1 / 3) * peak)).any(0)


def solve(factor: AnyArray, vector: AnyArray, transposed: bool = False) -> AnyArray:
    """Solve with an upper triangular matrix or its transpose. The unknown of an empty row is zero."""
    if len(vector) <= FEW:
        return substituted(factor, vector, transposed)
    empty = diagonal_of(factor) == 0
    return solve_triangular(factor + jnp.diag(empty), jnp.where(empty, 0, vector), trans=int(transposed))


def substituted(factor: AnyArray, vector: AnyArray, transposed: bool = False) -> AnyArray:
    """The same without a library."""
    if unrolled.suits(len(vector)):
        lower = unrolled.transposed(unrolled.entries(factor))
        reciprocals = [inverse_or_zero(row[i]) for i, row in enumerate(lower)]
        return jnp.stack(
            (unrolled.forward if transposed else unrolled.backward)(lower, reciprocals, jnp.unstack(vector))
        )
    pivots, index = diagonal_of(factor), np.arange(len(vector), dtype=np.uint32)

    def substitute(rest: AnyArray, j: AnyArray) -> tuple[AnyArray, None]:
        known = rest[j] * inverse_or_zero(pivots[j])
        return jnp.where(index == j, known, rest - known * (factor[j] if transposed else factor[:, j])), None

    return lax.scan(substitute, vector, index, reverse=not transposed)[0]


def inverse_or_zero(x: AnyArray) -> AnyArray:
    """`1 / x`, or zero for zero."""
    return jnp.where(x == 0, 0, 1 / x)


def diagonal_of(matrix: AnyArray) -> AnyArray:
    """As a slice, where `jnp.diagonal` gathers."""
    size = matrix.shape[1]
    return lax.slice(matrix.reshape(-1), (0,), (size * size,), (size + 1,))


def _eliminate(gram: AnyArray, gradient: AnyArray) -> tuple[AnyArray, AnyArray, AnyArray, AnyArray]:
    """Cholesky's factor `R`, `inv(R') gradient`, the step and the squared pivots, in one sweep."""
    size = len(gram)
    j, row, column = np.ogrid[:size, : size + 2, :size]
    # Gauss-Jordan on the transpose. One copy of the gradient is only eliminated forwards, to give `Q'r`.
    changed = (row > j) & np.where(row == size, column > j, column != j)

    def sweep(matrix: AnyArray, pivot: tuple[Any, AnyArray]) -> tuple[AnyArray, None]:
        j, changed = pivot
        pick = lax.index_in_dim if isinstance(j, int) else lax.dynamic_index_in_dim
        row, column = pick(matrix, j, 0), pick(matrix, j, 1)
        eliminated = matrix - column * (row * (1 / pick(row, j, 1)))
        return jnp.where(changed, eliminated, matrix), None

    matrix = jnp.concatenate([gram, gradient[None], gradient[None]])
    if size <= _UNROLLED:
        for pivot in enumerate(changed):
            matrix = computed_once(sweep(matrix, pivot)[0])
    else:
        matrix = lax.scan(sweep, matrix, (np.arange(size, dtype=np.uint32), changed))[0]
    pivots = diagonal_of(matrix)
    scaling = 1 / lax.sqrt(pivots)
    factor = jnp.where(np.tri(size, dtype=bool).T, matrix[:size] * scaling[:, None], 0)
    return factor, matrix[size] * scaling, -matrix[size + 1] / pivots, pivots


def _cholesky(gram: AnyArray, gradient: AnyArray) -> tuple[AnyArray, AnyArray, AnyArray, AnyArray]:
    lower = lax.linalg.cholesky(gram, symmetrize_input=False)
    qtr = solve_triangular(lower, gradient, lower=True)
    return lower.T, qtr, -solve_triangular(lower, qtr, lower=True, trans=1), diagonal_of(lower) ** 2


def _orthogonalize(columns: AnyArray, residuals: AnyArray) -> RFactor:
    maxima = jnp.abs(columns).max(1)
    columns = columns * inverse_or_zero(maxima)[:, None]  # so that no square overflows or underflows
    lengths = lax.sqrt((columns * columns).sum(1))
    orthogonal = gram_schmidt if len(columns) <= FEW else _householder
    factor, qtr = orthogonal(columns * inverse_or_zero(lengths)[:, None], residuals)
    regular = ~anywhere((diagonal_of(factor) == 0) & (maxima != 0))
    return RFactor(factor, qtr, maxima * lengths, -solve(factor, qtr), regular)


def _householder(columns: AnyArray, residuals: AnyArray) -> tuple[AnyArray, AnyArray]:
    """LAPACK's method is the faster, but gives a dependent column a row that is not empty."""
    size, upper = len(columns), jnp.linalg.qr(jnp.vstack([columns, residuals]).T, mode="r")
    square = jnp.pad(upper[:size], ((0, max(0, size - len(upper))), (0, 0)))
    factor, qtr = square[:, :-1], square[:, -1]
    dependent = jnp.any(jnp.abs(diagonal_of(factor)) <= _DEPENDENT * np.finfo(columns.dtype).eps)
    return when(dependent, lambda _: gram_schmidt(upper[:, :-1].T, upper[:, -1]), (factor, qtr))


def gram_schmidt(columns: AnyArray, residuals: AnyArray) -> tuple[AnyArray, AnyArray]:
    """The modified Gram-Schmidt process, on unit columns."""
    index, least = np.arange(len(columns), dtype=np.uint32), _DEPENDENT * np.finfo(columns.dtype).eps

    def project(
        rest: tuple[AnyArray, AnyArray], j: AnyArray
    ) -> tuple[tuple[AnyArray, AnyArray], tuple[AnyArray, AnyArray]]:
        columns, residuals = rest
        length = lax.sqrt((columns[j] * columns[j]).sum())
        axis = columns[j] * jnp.where(length > least, 1 / length, 0)
        row, part = jnp.where(index >= j, (columns * axis).sum(1), 0), (residuals * axis).sum()
        return (columns - row[:, None] * axis, residuals - part * axis), (row, part)

    return lax.scan(project, (columns, residuals), index)[1]
