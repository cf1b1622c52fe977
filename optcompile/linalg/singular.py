"""The singular values and right singular vectors of a matrix.

In JAX, a small one takes Gram-Schmidt and then one-sided Jacobi rotations (Hestenes, 1958; Demmel and
Veselić, 1992), in plain array operations. Finding LAPACK would take a new process longer than loading its
programs does. NumPy has its own LAPACK loaded already, and uses it at any size.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optcompile.base.arrays import AnyArray
from optcompile.linalg.triangular import gram_schmidt

_FEW = 6  # columns; beyond this LAPACK is the faster on a batch
_SMALL = 1 << 16  # entries
_MOST_SWEEPS = 30  # as in LAPACK's `dgesvj`; about five are needed


def singular_pairs(columns: AnyArray, xp: Any = jnp) -> tuple[AnyArray, AnyArray]:
    """The values, in any order, and a row for the vector of each. The `columns` have length one or zero."""
    if xp is jnp and len(columns) <= _FEW and columns.size <= _SMALL:
        return _by_rotations(columns)
    return _by_library(columns, xp)


def _by_library(columns: AnyArray, xp: Any = jnp) -> tuple[AnyArray, AnyArray]:
    upper = xp.linalg.qr(columns.T, mode="r")
    if len(upper) < len(columns):
        upper = xp.pad(upper, ((0, len(columns) - len(upper)), (0, 0)))
    _, values, vectors = xp.linalg.svd(upper)
    return values, vectors


@jax.custom_jvp
def _by_rotations(columns: AnyArray) -> tuple[AnyArray, AnyArray]:
    size, eps = len(columns), np.finfo(columns.dtype).eps
    half = (size + 1) // 2
    # Each column of the R factor, beside its vector. Pairs are taken in the round-robin ordering.
    start = jnp.hstack([gram_schmidt(columns, columns[0])[0].T, np.eye(size, dtype=columns.dtype)])
    cycle, permutation = np.r_[1:half, 2 * half - 1 : half - 1 : -1], np.arange(2 * half)
    permutation[cycle] = np.roll(cycle, 1)

    def rotate(_: AnyArray, state: tuple[AnyArray, AnyArray]) -> tuple[AnyArray, AnyArray]:
        a, b = jnp.split(state[0], 2)
        aa, bb, ab = ((x * y)[:, :size].sum(1, keepdims=True) for x, y in ((a, a), (b, b), (a, b)))
        coupled = (jnp.abs(ab) > size**0.5 * eps * jnp.sqrt(aa * bb)) & (jnp.minimum(aa, bb) > eps**2)
        cot = (bb - aa) / (2 * ab)  # of twice the angle
        tan = jnp.where(coupled, jnp.copysign(1, cot) / (jnp.abs(cot) + jnp.sqrt(1 + cot**2)), 0)
        cos = 1 / jnp.sqrt(1 + tan**2)
        return jnp.vstack([cos * (a - tan * b), cos * (b + tan * a)])[permutation], state[1] | coupled.any()

    def sweep(state: tuple[AnyArray, AnyArray, AnyArray]) -> tuple[AnyArray, AnyArray, AnyArray]:
        return *lax.fori_loop(0, len(cycle), rotate, (state[0], np.False_)), state[2] + np.int32(1)

    first = jnp.pad(start, ((0, size % 2), (0, 0))), np.True_, np.int32(0)
    rows = lax.while_loop(lambda state: state[1] & (state[2] < _MOST_SWEEPS), sweep, first)[0][:size]
    return jnp.sqrt((rows[:, :size] ** 2).sum(1)), rows[:, size:]


_by_rotations.defjvp(lambda columns, changes: jax.jvp(_by_library, columns, changes))
