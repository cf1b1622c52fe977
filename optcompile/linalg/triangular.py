"""The R factor of a Jacobian, and what it gives: a least-squares step, and the singular values.

With `J = Q R D`, where `Q` is orthonormal, `R` upper triangular and `D` holds the norms of the columns,

    |J s + r|^2 = |R D s + Q'r|^2 + constant.

The Cholesky factor of `J'J` is `R D`. It takes one pass over `J` but squares the condition number, so it
serves only while its pivots show that to be small. Otherwise the columns are orthogonalised with the
residuals beside them, which is backward stable (Björck, 1967). For few unknowns it is all plain array
operations, since a call to LAPACK would keep the solver's loop out of one kernel.
"""

import functools
import operator
from collections.abc import Sequence
from types import ModuleType
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.linalg import solve_triangular

from optcompile.base.arrays import FALSE, TRUE, AnyArray, int32
from optcompile.base.hints import traced_once, when
from optcompile.base.trees import anywhere
from optcompile.linalg.products import (
    FEW,
    SMALL,
    ScalarMatrix,
    from_scalars,
    gram_of,
    prefers_scalars,
    scalar_dot,
    to_scalars,
)

_MOST_IN_SCALARS = 6  # unknowns, up to which the algebra is written out on a CPU too
_WELL_CONDITIONED = 1 / 3  # a squared pivot of unit columns must exceed the precision to this power
_INDISTINCT = 2 / 3  # a unit column within this power of the precision of the others' span is `dependent`
_RANK_TOLERANCE = 32  # roundings; a unit column this near to the span of those before gets a row of zeros
_MOST_FOR_JACOBI = 6  # columns; beyond this LAPACK's singular values are the faster on a batch
_MOST_SWEEPS = 30  # as in LAPACK's `dgesvj`; about five are needed


class RFactor(NamedTuple):
    """`|J s + r|^2 = |factor @ (norms * s) + qtr|^2 + constant`."""

    factor: Array  # upper triangular, with unit columns; a dependent column has a row of zeros
    qtr: Array  # Q'r
    norms: Array  # of the columns of J
    newton: Array  # `norms * s` at a minimum
    full_rank: AnyArray  # whether that is the only one, leaving aside columns of zeros


def triangularize(columns: Array, residuals: Array, gradient: Array, wanted: Array | None = None) -> RFactor:
    """The R factor for the `wanted` rows of `columns`, given `gradient = columns @ residuals`."""

    def by_qr(_: RFactor) -> RFactor:
        chosen = columns if wanted is None else jnp.where(wanted[:, None], columns, 0)
        return _orthogonalize(chosen, residuals)

    model, ill_conditioned = by_normal_equations(gram_of(columns), gradient, wanted)
    return when(ill_conditioned, by_qr, model)


def dependent(model: RFactor) -> Array:
    """Which columns lie in the span of the others: those with large entries in a huge column of `inv(R)`."""
    eps = np.finfo(model.factor.dtype).eps
    identity = np.eye(len(model.qtr), dtype=bool)
    invertible = jnp.where(identity & (model.factor == 0), jnp.where(model.norms > 0, eps, 1), model.factor)
    inverse = jax.vmap(lambda row: solve(invertible, row))(identity.astype(invertible.dtype))
    # Rounding in a dependent column's coefficients must not implicate the others.
    peak = jnp.abs(inverse).max(1, keepdims=True)
    return ((peak > eps**-_INDISTINCT) & (jnp.abs(inverse) > eps ** (1 / 3) * peak)).any(0)


def inverse_or_zero(x: Array) -> Array:
    """`1 / x`, or zero for zero."""
    return jnp.where(x == 0, 0, 1 / x)


def diagonal_of(matrix: Array) -> Array:
    """The diagonal as a strided slice, where `jnp.diagonal` would gather."""
    size = matrix.shape[1]
    return lax.slice(matrix.reshape(-1), (0,), (size * size,), (size + 1,))


def unsigned_range(size: int) -> Array:
    """Indices for a loop. JAX would add operations to wrap signed ones."""
    return cast(Array, np.arange(size, dtype=np.uint32))


def _suits_scalars(size: int) -> bool:
    return size <= _MOST_IN_SCALARS or prefers_scalars(size)


# Triangular systems


def solve(factor: Array, vector: Array, transposed: bool = False) -> Array:
    """Solve with an upper triangular matrix or its transpose. The unknown of an empty row is zero."""
    if len(vector) <= FEW:
        return substitute(factor, vector, transposed)
    empty = diagonal_of(factor) == 0
    return solve_triangular(factor + jnp.diag(empty), jnp.where(empty, 0, vector), trans=int(transposed))


def substitute(factor: Array, vector: Array, transposed: bool = False) -> Array:
    """`solve` without a library."""
    if _suits_scalars(len(vector)):
        lower = to_scalars(factor, transposed=True)
        reciprocals = [inverse_or_zero(row[i]) for i, row in enumerate(lower)]
        substitution = _forward_substitution if transposed else _back_substitution
        return jnp.stack(substitution(lower, reciprocals, jnp.unstack(vector)))
    pivots = diagonal_of(factor)
    index = unsigned_range(len(vector))

    def next_unknown(rest: Array, j: Array) -> tuple[Array, None]:
        known = rest[j] * inverse_or_zero(pivots[j])
        return jnp.where(index == j, known, rest - known * (factor[j] if transposed else factor[:, j])), None

    return lax.scan(next_unknown, vector, index, reverse=not transposed)[0]


def _forward_substitution(lower: ScalarMatrix, reciprocals: list[Array], b: Sequence[Array]) -> list[Array]:
    """Solve `L x = b`, given the entries of `L` left of its diagonal and the reciprocals of those on it."""
    x: list[Array] = []
    for row, reciprocal, entry in zip(lower, reciprocals, b, strict=True):
        x.append((entry - scalar_dot(row, x)) * reciprocal)
    return x


def _back_substitution(lower: ScalarMatrix, reciprocals: list[Array], b: Sequence[Array]) -> list[Array]:
    """Solve `L' x = b` likewise."""
    x: list[Array] = []
    for i in reversed(range(len(b))):
        column = [row[i] for row in lower[i + 1 :]]
        x.insert(0, (b[i] - scalar_dot(column, x)) * reciprocals[i])
    return x


# The normal equations


def by_normal_equations(gram: Array, gradient: Array, wanted: Array | None = None) -> tuple[RFactor, Array]:
    """The R factor from `J'J` and `J'r` alone, and whether `J` is too ill-conditioned for that."""
    if wanted is not None:
        gram = jnp.where(wanted & wanted[:, None], gram, np.eye(len(gram), dtype=gram.dtype))
        gradient = jnp.where(wanted, gradient, 0)
    cholesky = _cholesky_in_scalars if _suits_scalars(len(gram)) else _cholesky_in_arrays
    model, ill_conditioned = cholesky(gram, gradient)
    if wanted is not None:
        factor = jnp.where(wanted, model.factor, 0)
        model = model._replace(factor=factor, norms=jnp.where(wanted, model.norms, 0))
    return model, ill_conditioned


def _is_too_small(pivot: Array, squared_norm: Array) -> Array:
    """Whether a squared pivot has lost too many digits, to cancellation or to underflow."""
    info = np.finfo(squared_norm.dtype)
    return ~((pivot > info.eps**_WELL_CONDITIONED * squared_norm) & (squared_norm > info.tiny / info.eps))


@traced_once
def _cholesky_in_arrays(gram: Array, gradient: Array) -> tuple[RFactor, Array]:
    squared_norms = diagonal_of(gram)
    norms = lax.sqrt(squared_norms)
    factorize = _gauss_jordan if len(gram) <= FEW else _library_cholesky
    upper, qtr, step, pivots = factorize(gram, gradient)
    model = RFactor(factor=upper / norms, qtr=qtr, norms=norms, newton=step * norms, full_rank=TRUE)
    return model, anywhere(_is_too_small(pivots, squared_norms))


def _library_cholesky(gram: Array, gradient: Array) -> tuple[Array, Array, Array, Array]:
    """The upper Cholesky factor, `Q'r`, the step and the squared pivots."""
    lower = lax.linalg.cholesky(gram, symmetrize_input=False)
    qtr = solve_triangular(lower, gradient, lower=True)
    return lower.T, qtr, -solve_triangular(lower, qtr, lower=True, trans=1), diagonal_of(lower) ** 2


def _gauss_jordan(gram: Array, gradient: Array) -> tuple[Array, Array, Array, Array]:
    """The same from one elimination, with no substitutions after it.

    `M` is `J'J` with two copies of `J'r` as further rows. Pivot `j` updates the rows `i > j` by

        M[i, k] -= M[i, j] M[j, k] / M[j, j],  for k != j.

    The last row then gives the step. The one before it is updated only for `k > j`, and gives `Q'r`.
    """
    size = len(gram)
    j, i, k = np.ogrid[:size, : size + 2, :size]
    updated = (i > j) & np.where(i == size, k > j, k != j)

    def eliminate(matrix: Array, pivot: tuple[Array, AnyArray]) -> tuple[Array, None]:
        j, updated = pivot
        row = matrix[j]
        return jnp.where(updated, matrix - matrix[:, j, None] * (row * (1 / row[j])), matrix), None

    matrix = jnp.concatenate([gram, gradient[None], gradient[None]])
    matrix = lax.scan(eliminate, matrix, (unsigned_range(size), updated))[0]
    pivots = diagonal_of(matrix)
    scaling = 1 / lax.sqrt(pivots)
    upper = jnp.where(np.tri(size, dtype=bool).T, matrix[:size] * scaling[:, None], 0)
    return upper, matrix[size] * scaling, -matrix[size + 1] / pivots, pivots


@traced_once
def _cholesky_in_scalars(gram: Array, gradient: Array) -> tuple[RFactor, Array]:
    """By bordering: each row of `L` solves a triangular system with the rows above it."""
    rows = to_scalars(gram)
    lower: ScalarMatrix = []  # without its diagonal
    pivots: list[Array] = []  # the squares of that diagonal
    reciprocals: list[Array] = []
    for i, row in enumerate(rows):
        lower.append(_forward_substitution(lower, reciprocals, row[:i]))
        pivots.append(row[i] - scalar_dot(lower[i], lower[i]))
        reciprocals.append(lax.rsqrt(pivots[i]))
    qtr = _forward_substitution(lower, reciprocals, jnp.unstack(gradient))

    squared_norms = [row[i] for i, row in enumerate(rows)]
    norms = list(map(lax.sqrt, squared_norms))
    columns = []
    for i, norm in enumerate(norms):
        unit = [x * (1 / norm) for x in (*lower[i], pivots[i] * reciprocals[i])]
        columns.append(unit + [gram.dtype.type(0)] * (len(rows) - len(unit)))
    newton = [-x * norm for x, norm in zip(_back_substitution(lower, reciprocals, qtr), norms, strict=True)]
    model = RFactor(
        factor=from_scalars(list(zip(*columns, strict=True))),
        qtr=jnp.stack(qtr),
        norms=jnp.stack(norms),
        newton=jnp.stack(newton),
        full_rank=TRUE,
    )
    return model, functools.reduce(operator.or_, map(_is_too_small, pivots, squared_norms))


# Orthogonalisation


def _orthogonalize(columns: Array, residuals: Array) -> RFactor:
    maxima = jnp.abs(columns).max(1)
    columns = columns * inverse_or_zero(maxima)[:, None]  # so that no square overflows or underflows
    lengths = lax.sqrt((columns * columns).sum(1))
    qr = _gram_schmidt if len(columns) <= FEW else _householder
    factor, qtr = qr(columns * inverse_or_zero(lengths)[:, None], residuals)
    regular = ~anywhere((diagonal_of(factor) == 0) & (maxima != 0))
    return RFactor(factor, qtr, norms=maxima * lengths, newton=-solve(factor, qtr), full_rank=regular)


def _gram_schmidt(columns: Array, residuals: Array) -> tuple[Array, Array]:
    """`R` and `Q'r` for unit columns, by the modified Gram-Schmidt process (Golub and Van Loan, 5.2).

    Step `j` sets `q = a_j / |a_j|`, and for each later column, and `r`, `R[j, k] = q'a_k; a_k -= R[j, k] q`.
    """
    index = unsigned_range(len(columns))
    tolerance = _RANK_TOLERANCE * np.finfo(columns.dtype).eps

    def project(rest: tuple[Array, Array], j: Array) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
        columns, residuals = rest
        length = lax.sqrt((columns[j] * columns[j]).sum())
        q = columns[j] * jnp.where(length > tolerance, 1 / length, 0)
        row = jnp.where(index >= j, (columns * q).sum(1), 0)
        qtr = (residuals * q).sum()
        return (columns - row[:, None] * q, residuals - qtr * q), (row, qtr)

    return lax.scan(project, (columns, residuals), index)[1]


def _householder(columns: Array, residuals: Array) -> tuple[Array, Array]:
    """The same by LAPACK. That leaves a dependent column's row filled, so then Gram-Schmidt follows it."""
    size = len(columns)
    upper = jnp.linalg.qr(jnp.vstack([columns, residuals]).T, mode="r")
    augmented = jnp.pad(upper[:size], ((0, max(0, size - len(upper))), (0, 0)))
    factor = augmented[:, :-1]
    qtr = augmented[:, -1]
    deficient = jnp.any(jnp.abs(diagonal_of(factor)) <= _RANK_TOLERANCE * np.finfo(columns.dtype).eps)
    return when(deficient, lambda _: _gram_schmidt(upper[:, :-1].T, upper[:, -1]), (factor, qtr))


# Singular values


def singular_pairs(columns: AnyArray, xp: ModuleType = jnp) -> tuple[AnyArray, AnyArray]:
    """The singular values, in any order, and a row for the right singular vector of each.

    The `columns` have length one or zero. In JAX a small matrix does without LAPACK, since finding that would
    take a new process longer than loading its programs does. NumPy has its own LAPACK loaded already.
    """
    if xp is jnp and len(columns) <= _MOST_FOR_JACOBI and columns.size <= SMALL:
        return _jacobi_svd(columns)
    return _library_svd(columns, xp)


def _library_svd(columns: AnyArray, xp: ModuleType = jnp) -> tuple[AnyArray, AnyArray]:
    upper = xp.linalg.qr(columns.T, mode="r")
    if len(upper) < len(columns):
        upper = xp.pad(upper, ((0, len(columns) - len(upper)), (0, 0)))
    _, values, vectors = xp.linalg.svd(upper)
    return values, vectors


class _Sweep(NamedTuple):
    rows: Array  # each is a column of `R V`, followed by that column of `V`
    rotated: Array  # whether the last sweep changed any
    sweeps: Array


@jax.custom_jvp
def _jacobi_svd(columns: Array) -> tuple[Array, Array]:
    """One-sided Jacobi rotations of `R` (Hestenes, 1958; Demmel and Veselić, 1992).

    Two columns `a` and `b` are made orthogonal by a rotation with `cot(2 theta) = (b'b - a'a) / (2 a'b)`.
    Once all are, their norms are the singular values, and the product of the rotations is `V`.
    """
    size = len(columns)
    eps = np.finfo(columns.dtype).eps
    rows = jnp.hstack([_gram_schmidt(columns, columns[0])[0].T, np.eye(size, dtype=columns.dtype)])
    # The round-robin ordering: the upper half of the rows meets the lower, and all but the first move on.
    half = (size + 1) // 2
    cycle = np.r_[1:half, 2 * half - 1 : half - 1 : -1]
    permutation = np.arange(2 * half)
    permutation[cycle] = np.roll(cycle, 1)

    def rotate(_: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        rows, rotated = carry
        a, b = jnp.split(rows, 2)
        aa, bb, ab = ((x * y)[:, :size].sum(1, keepdims=True) for x, y in ((a, a), (b, b), (a, b)))
        coupled = (jnp.abs(ab) > size**0.5 * eps * jnp.sqrt(aa * bb)) & (jnp.minimum(aa, bb) > eps**2)
        cot = (bb - aa) / (2 * ab)
        tan = jnp.where(coupled, jnp.copysign(1, cot) / (jnp.abs(cot) + jnp.sqrt(1 + cot**2)), 0)
        cos = 1 / jnp.sqrt(1 + tan**2)
        return jnp.vstack([cos * (a - tan * b), cos * (b + tan * a)])[permutation], rotated | coupled.any()

    def sweep(state: _Sweep) -> _Sweep:
        rows, rotated = lax.fori_loop(0, len(cycle), rotate, (state.rows, FALSE))
        return _Sweep(rows=rows, rotated=rotated, sweeps=state.sweeps + int32(1))

    start = _Sweep(rows=jnp.pad(rows, ((0, size % 2), (0, 0))), rotated=TRUE, sweeps=int32(0))
    rows = lax.while_loop(lambda x: x.rotated & (x.sweeps < _MOST_SWEEPS), sweep, start).rows[:size]
    return jnp.sqrt((rows[:, :size] ** 2).sum(1)), rows[:, size:]


_jacobi_svd.defjvp(lambda primals, tangents: jax.jvp(_library_svd, primals, tangents))
