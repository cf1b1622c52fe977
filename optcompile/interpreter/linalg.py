"""Rules for products and factorisations, by the LAPACK routines that XLA calls. A failure gives NaN."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import scipy.linalg
from jax.lax import DotDimensionNumbers
from numpy.typing import ArrayLike

from optcompile.interpreter.values import NoRuleError, Operation, Rule, Types, Value, ValueType


def _dot(
    types: Types, dimension_numbers: DotDimensionNumbers, precision: object, preferred_element_type: object
) -> Operation:
    if not isinstance(precision, tuple | None):
        raise NoRuleError(f"a product with precision={precision}")
    (left_summed, right_summed), (left_batch, right_batch) = dimension_numbers
    left, right = types.operands
    shape = types.result.shape
    dtype = types.result.dtype

    def as_matrices(like: ValueType, *groups: Sequence[int]) -> Operation:
        """With each group of axes joined into one."""
        order = [axis for group in groups for axis in group]
        sizes = [math.prod(like.shape[axis] for axis in group) for group in groups]
        return lambda x: x.astype(dtype, copy=False).transpose(order).reshape(sizes)

    left_free = [axis for axis in range(left.ndim) if axis not in (*left_summed, *left_batch)]
    right_free = [axis for axis in range(right.ndim) if axis not in (*right_summed, *right_batch)]
    rows = as_matrices(left, left_batch, left_free, left_summed)
    columns = as_matrices(right, right_batch, right_summed, right_free)
    return lambda x, y: (rows(x) @ columns(y)).reshape(shape)[()]


def _for_each_matrix(function: Callable[..., Any], types: Types, core_rank: int = 2) -> Operation:
    """A function of matrices that returns several arrays, mapped over any leading axes."""
    batch = types.operands[0].shape[:-core_rank]

    def mapped(*operands: Value) -> list[Value]:
        results = [np.empty(like.shape, like.dtype) for like in types.results]
        for index in np.ndindex(batch):
            try:
                parts = function(*(x[index] for x in operands))
            except scipy.linalg.LinAlgError:
                parts = [np.nan] * len(results)
            for result, part in zip(results, parts, strict=True):
                result[index] = part
        return results

    return mapped


def _single(operation: Operation) -> Operation:
    return lambda *operands: operation(*operands)[0]


def _finite(matrix: Value) -> Value:
    """The iterations for eigenvalues and singular values may never end otherwise."""
    if not np.isfinite(matrix).all():
        raise scipy.linalg.LinAlgError
    return matrix


def _cholesky(types: Types) -> Operation:
    def factorise(matrix: Value) -> list[Value]:
        return [scipy.linalg.cholesky(matrix, lower=True, check_finite=False)]

    return _single(_for_each_matrix(factorise, types))


def _lu(types: Types) -> Operation:
    getrf = scipy.linalg.get_lapack_funcs("getrf", dtype=types.result.dtype)

    def factorise(matrix: Value) -> list[ArrayLike]:
        factors, pivots, _ = getrf(matrix)
        return [factors, pivots, _permutation(pivots, len(matrix))]

    return _for_each_matrix(factorise, types)


def _permutation(pivots: Value, size: int) -> list[int]:
    """What exchanging each row in turn with its pivot's comes to."""
    permutation = list(range(size))
    for row, pivot in enumerate(pivots):
        if 0 <= pivot < size:
            permutation[row], permutation[pivot] = permutation[pivot], permutation[row]
    return permutation


def _pivots_to_permutation(types: Types, permutation_size: int) -> Operation:
    return _single(_for_each_matrix(lambda x: [_permutation(x, permutation_size)], types, core_rank=1))


def _triangular_solve(
    types: Types, left_side: bool, lower: bool, transpose_a: bool, conjugate_a: bool, unit_diagonal: bool
) -> Operation:
    trsm = scipy.linalg.get_blas_funcs("trsm", dtype=types.result.dtype)
    options = {"side": not left_side, "lower": lower, "trans_a": transpose_a, "diag": unit_diagonal}

    def solve(matrix: Value, right: Value) -> list[Value]:
        return [trsm(1, matrix.conj() if conjugate_a else matrix, right, **options)]

    return _single(_for_each_matrix(solve, types))


def _tridiagonal_solve(types: Types, perturb_singular: bool = False) -> Operation:
    if perturb_singular:
        raise NoRuleError("tridiagonal_solve with perturb_singular")

    def solve(below: Value, diagonal: Value, above: Value, right: Value) -> list[Value]:
        bands = np.array([np.roll(above, 1), diagonal, np.roll(below, -1)])
        return [scipy.linalg.solve_banded((1, 1), bands, right, check_finite=False)]

    return _single(_for_each_matrix(solve, types, core_rank=1))


def _qr(types: Types, pivoting: bool, full_matrices: bool, use_magma: object) -> Operation:
    mode = "full" if full_matrices else "economic"
    factorise = functools.partial(scipy.linalg.qr, mode=mode, pivoting=pivoting, check_finite=False)
    return _for_each_matrix(factorise, types)


def _householder_product(types: Types) -> Operation:
    orgqr = scipy.linalg.get_lapack_funcs("orgqr", dtype=types.result.dtype)
    return _single(_for_each_matrix(lambda reflectors, scales: orgqr(reflectors, scales)[:1], types))


def _eigh(
    types: Types, lower: bool, sort_eigenvalues: bool, subset_by_index: object, algorithm: object
) -> Operation:
    if subset_by_index is not None:
        raise NoRuleError("eigh with subset_by_index")

    def decompose(matrix: Value) -> list[Value]:
        triangle = np.tril(matrix) if lower else np.triu(matrix)
        values, vectors = scipy.linalg.eigh(_finite(triangle), lower=lower, driver="evd")
        return [vectors, values]

    return _for_each_matrix(decompose, types)


def _eig(
    types: Types,
    compute_left_eigenvectors: bool,
    compute_right_eigenvectors: bool,
    implementation: object,
    enable_eigvec_derivs: bool = False,
) -> Operation:
    def decompose(matrix: Value) -> Sequence[Value]:
        found = scipy.linalg.eig(
            _finite(matrix), left=compute_left_eigenvectors, right=compute_right_eigenvectors
        )
        return found if isinstance(found, tuple) else [found]

    return _for_each_matrix(decompose, types)


def _svd(
    types: Types, full_matrices: bool, compute_uv: bool, subset_by_index: object, algorithm: object
) -> Operation:
    if subset_by_index is not None:
        raise NoRuleError("svd with subset_by_index")

    def decompose(matrix: Value) -> list[Value]:
        if not compute_uv:
            return [scipy.linalg.svdvals(_finite(matrix))]
        left, values, right = scipy.linalg.svd(_finite(matrix), full_matrices)
        return [values, left, right]

    return _for_each_matrix(decompose, types)


RULES: dict[str, Rule] = {
    "dot_general": _dot,
    "cholesky": _cholesky,
    "lu": _lu,
    "lu_pivots_to_permutation": _pivots_to_permutation,
    "triangular_solve": _triangular_solve,
    "tridiagonal_solve": _tridiagonal_solve,
    "qr": _qr,
    "householder_product": _householder_product,
    "eigh": _eigh,
    "eig": _eig,
    "svd": _svd,
}
