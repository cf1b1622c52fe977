"""Solve the symmetric, perhaps indefinite, system of a solution's derivative. A failure gives NaN."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import jax.scipy.linalg
import numpy as np
from jax import lax

from optcompile.base.arrays import UNLIMITED, AnyArray
from optcompile.base.hashing import jitter
from optcompile.base.trees import inf_norm
from optcompile.linalg.structure import Linear

# From the balanced product and the balancing factors, the inverse of a positive definite matrix
Preconditioner = Callable[[Linear, AnyArray], Linear]

_DENSE_UP_TO = 256  # rows; beyond it the matrix is never formed
_BALANCING_PASSES = 8  # each takes the square root of the rows' imbalance (Ruiz, 2001)
_PROBES = 4  # random products that estimate the rows' norms
_REFINEMENTS = 3
_SWEEPS = 10  # MINRES gives up after this many iterations for each row


class _Refined(NamedTuple):
    """The state of iterative refinement."""

    x: AnyArray
    residual: AnyArray
    relative_step: AnyArray  # of the last correction
    count: AnyArray


def solve_symmetric(
    product: Linear, rhs: AnyArray, dual: AnyArray, preconditioner: Preconditioner | None = None
) -> AnyArray:
    """The `x` with `product(x) == rhs`, as a linear function that JAX can transpose and differentiate.

    `dual` marks the rows of constraints. These may repeat each other, as long as they agree.
    """
    eps = float(np.finfo(rhs.dtype).eps)

    def fixed(x: AnyArray) -> AnyArray:
        return lax.stop_gradient(product(x))

    if rhs.size <= _DENSE_UP_TO:
        scale, balanced, inverse = _factorised(fixed, dual, rhs.dtype)
    else:
        scale, balanced, inverse = _iterative(fixed, dual, rhs.dtype, preconditioner)

    def solve(_: Linear, rhs: AnyArray) -> AnyArray:
        size = inf_norm(scale * rhs)
        b = scale * rhs / size

        def refine(old: _Refined) -> _Refined:
            correction = inverse(old.residual)
            x = old.x + correction
            return _Refined(x, b - balanced(x), inf_norm(correction) / inf_norm(x), old.count + 1)

        def large_residual(now: _Refined) -> AnyArray:
            return inf_norm(now.residual) > eps**0.75

        start = _Refined(jnp.zeros_like(b), b, b.dtype.type(np.inf), np.int32(0))
        end = lax.while_loop(lambda now: large_residual(now) & (now.count < _REFINEMENTS), refine, start)
        # In an ill-conditioned system a small residual can hide any error, so refinement must converge.
        converged = ~large_residual(end) | (end.relative_step <= eps**0.25)
        solved = converged & (inf_norm(end.residual) <= eps ** (1 / 3))
        return jnp.where(size == 0, 0, jnp.where(solved, scale * end.x * size, np.nan))

    return lax.custom_linear_solve(product, rhs, solve, symmetric=True)


def _balanced(norms: Linear, like: AnyArray) -> AnyArray:
    """Factors for the rows and columns that bring each row's norm, `norms(factors)`, near to one."""

    def improve(_: int, scale: AnyArray) -> AnyArray:
        found = norms(scale)
        return scale * jnp.where(found > 0, lax.rsqrt(found), 1)

    return lax.fori_loop(0, _BALANCING_PASSES, improve, jnp.ones_like(like))


def _factorised(product: Linear, dual: AnyArray, dtype: np.dtype) -> tuple[AnyArray, Linear, Linear]:
    """The balancing factors, the balanced product, and an approximate inverse of that."""
    eps, matrix = float(np.finfo(dtype).eps), lax.map(product, jnp.eye(dual.size, dtype=dtype))
    scale = _balanced(lambda scale: scale * jnp.max(jnp.abs(matrix) * scale, axis=1), matrix[0])
    matrix = scale[:, None] * matrix * scale
    # The shift lets constraints be redundant; refinement removes its effect.
    factors = jax.scipy.linalg.lu_factor(matrix - jnp.diag(dual.astype(dtype) * eps ** (2 / 3)))
    regular = jnp.min(jnp.abs(jnp.diag(factors[0]))) > 16 * eps

    def inverse(b: AnyArray) -> AnyArray:
        return jnp.where(regular, jax.scipy.linalg.lu_solve(factors, b), np.nan)

    return scale, lambda x: matrix @ x, inverse


def _iterative(
    product: Linear, dual: AnyArray, dtype: np.dtype, preconditioner: Preconditioner | None
) -> tuple[AnyArray, Linear, Linear]:
    """As `_factorised`, from products alone."""
    # Probes of equal magnitudes would cancel in a row of differences, and its factor would run away.
    probes = jitter(jnp.zeros((_PROBES, dual.size), dtype), np.int32(0))

    def norms(scale: AnyArray) -> AnyArray:
        return jnp.max(lax.map(lambda probe: jnp.abs(scale * product(scale * probe)), probes), axis=0)

    def balanced(x: AnyArray) -> AnyArray:
        return scale * product(scale * x)

    scale = _balanced(norms, dual.astype(dtype))
    precondition = preconditioner(balanced, scale) if preconditioner else lambda x: x
    return scale, balanced, lambda b: _minres(balanced, precondition, b)


class _Minres(NamedTuple):
    x: AnyArray
    residual: AnyArray  # its norm, with a sign
    basis: tuple[AnyArray, AnyArray]  # the last two Lanczos vectors, the older first
    preconditioned: AnyArray  # the preconditioner's inverse times the newer
    coupling: AnyArray  # between those two
    rotations: tuple[
        tuple[AnyArray, AnyArray], tuple[AnyArray, AnyArray]
    ]  # the last two, each as cosine and sine
    directions: tuple[AnyArray, AnyArray]
    count: AnyArray


def _minres(product: Linear, precondition: Linear, b: AnyArray) -> AnyArray:
    """The method of Paige and Saunders (1975): Lanczos, with a QR factorisation that grows by rotations."""
    first, zeros, real = precondition(b), jnp.zeros_like(b), b.dtype.type
    norm = lax.sqrt(lax.abs(b @ first))
    target = norm * float(np.finfo(b.dtype).eps) ** 0.875

    def step(s: _Minres) -> _Minres:
        (older, newer), ((cos0, sin0), (cos1, sin1)) = s.basis, s.rotations
        image = product(s.preconditioned) - s.coupling * older
        diagonal = s.preconditioned @ image
        image -= diagonal * newer
        preconditioned = precondition(image)
        coupling = lax.sqrt(lax.abs(image @ preconditioned))
        # The new column of the tridiagonal matrix, after the two rotations so far.
        top, middle = sin0 * s.coupling, cos1 * cos0 * s.coupling + sin1 * diagonal
        bottom = cos1 * diagonal - sin1 * cos0 * s.coupling
        pivot = jnp.hypot(bottom, coupling)
        cos, sin = bottom / pivot, coupling / pivot
        direction = (s.preconditioned - middle * s.directions[1] - top * s.directions[0]) / pivot
        return _Minres(
            s.x + cos * s.residual * direction, -sin * s.residual, (newer, image / coupling),
            preconditioned / coupling, coupling, ((cos1, sin1), (cos, sin)), (s.directions[1], direction),
            s.count + 1,
        )  # fmt: skip

    def going(s: _Minres) -> AnyArray:
        return (jnp.abs(s.residual) > target) & (s.count < min(_SWEEPS * b.size, UNLIMITED))

    unturned = (real(1), real(0))
    start = _Minres(
        zeros, norm, (zeros, b / norm), first / norm, real(0), (unturned,) * 2, (zeros, zeros), np.int32(0)
    )
    return lax.while_loop(going, step, start).x
