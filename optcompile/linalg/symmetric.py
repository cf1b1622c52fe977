"""Solve the symmetric, perhaps indefinite, system of a solution's derivative. A failure gives NaN.

The matrix is equilibrated to `S A S`, with a diagonal `S`. A small one is then factorised, and a large one
solved by MINRES. Either way, iterative refinement polishes the solution and shows whether it can be trusted.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.linalg import lu_factor, lu_solve

from optcompile.base.arrays import UNLIMITED, int32
from optcompile.base.hashing import jitter
from optcompile.base.trees import inf_norm
from optcompile.linalg.structure import Linear

# From the product with `S A S` and the diagonal of `S`, the inverse of a positive definite matrix
Preconditioner = Callable[[Linear, Array], Linear]

_DENSE_UP_TO = 256  # rows; beyond it the matrix is never formed
_EQUILIBRATION_PASSES = 8  # each takes the square root of the rows' imbalance
_PROBES = 4  # random products that estimate the rows' norms
_REFINEMENTS = 3
_ITERATIONS_PER_ROW = 10  # after which MINRES gives up


class _Equilibrated(NamedTuple):
    scale: Array  # the diagonal of `S`
    product: Linear  # with `S A S`
    inverse: Linear  # an approximate inverse of that


class _Refinement(NamedTuple):
    x: Array
    residual: Array
    relative_step: Array  # of the last correction
    iteration: Array


def solve_symmetric(
    product: Linear, rhs: Array, dual: Array, preconditioner: Preconditioner | None = None
) -> Array:
    """The `x` with `product(x) == rhs`, as a linear function that JAX can transpose and differentiate.

    `dual` marks the rows of constraints. These may repeat each other, as long as they agree.
    """

    def constant_product(x: Array) -> Array:
        return lax.stop_gradient(product(x))

    if rhs.size <= _DENSE_UP_TO:
        system = _by_lu(constant_product, dual, rhs.dtype)
    else:
        system = _by_minres(constant_product, dual, rhs.dtype, preconditioner)
    return lax.custom_linear_solve(product, rhs, lambda _, b: _refined_solve(system, b), symmetric=True)


def _refined_solve(system: _Equilibrated, rhs: Array) -> Array:
    """Iterative refinement, `x += inverse(b - A x)`, for a right side that is scaled to norm one."""
    eps = float(np.finfo(rhs.dtype).eps)
    norm = inf_norm(system.scale * rhs)
    b = system.scale * rhs / norm

    def refine(old: _Refinement) -> _Refinement:
        correction = system.inverse(old.residual)
        x = old.x + correction
        residual = b - system.product(x)
        return _Refinement(x, residual, inf_norm(correction) / inf_norm(x), iteration=old.iteration + 1)

    def large_residual(state: _Refinement) -> Array:
        return inf_norm(state.residual) > eps**0.75

    start = _Refinement(jnp.zeros_like(b), residual=b, relative_step=b.dtype.type(np.inf), iteration=int32(0))
    end = lax.while_loop(lambda x: large_residual(x) & (x.iteration < _REFINEMENTS), refine, start)
    # In an ill-conditioned system a small residual can hide any error, so refinement must converge.
    converged = ~large_residual(end) | (end.relative_step <= eps**0.25)
    solved = converged & (inf_norm(end.residual) <= eps ** (1 / 3))
    return jnp.where(norm == 0, 0, jnp.where(solved, system.scale * end.x * norm, np.nan))


def _equilibrate(row_norms: Callable[[Array], Array], like: Array) -> Array:
    """Ruiz's iteration (2001), `S /= sqrt(row_norms(S))`, which brings the rows of `S A S` to norm one."""

    def improve(_: int, scale: Array) -> Array:
        norms = row_norms(scale)
        return scale * jnp.where(norms > 0, lax.rsqrt(norms), 1)

    return lax.fori_loop(0, _EQUILIBRATION_PASSES, improve, jnp.ones_like(like))


def _by_lu(product: Linear, dual: Array, dtype: np.dtype) -> _Equilibrated:
    eps = float(np.finfo(dtype).eps)
    matrix = lax.map(product, jnp.eye(dual.size, dtype=dtype))
    scale = _equilibrate(lambda scale: scale * jnp.max(jnp.abs(matrix) * scale, axis=1), matrix[0])
    scaled = scale[:, None] * matrix * scale
    # The shift lets constraints be redundant; refinement removes its effect.
    factors = lu_factor(scaled - jnp.diag(dual.astype(dtype) * eps ** (2 / 3)))
    regular = jnp.min(jnp.abs(jnp.diag(factors[0]))) > 16 * eps
    return _Equilibrated(
        scale,
        product=lambda x: scaled @ x,
        inverse=lambda b: jnp.where(regular, lu_solve(factors, b), np.nan),
    )


def _by_minres(
    product: Linear, dual: Array, dtype: np.dtype, preconditioner: Preconditioner | None
) -> _Equilibrated:
    # Probes of equal magnitudes would cancel in a row of differences, and its factor would run away.
    probes = jitter(jnp.zeros((_PROBES, dual.size), dtype), int32(0))

    def row_norms(scale: Array) -> Array:
        return jnp.max(lax.map(lambda probe: jnp.abs(scale * product(scale * probe)), probes), axis=0)

    scale = _equilibrate(row_norms, dual.astype(dtype))

    def scaled(x: Array) -> Array:
        return scale * product(scale * x)

    precondition = preconditioner(scaled, scale) if preconditioner else lambda x: x
    return _Equilibrated(scale, product=scaled, inverse=lambda b: _minres(scaled, precondition, b))


class _Minres(NamedTuple):
    """Each pair holds the last two of its kind, the older first."""

    x: Array
    residual: Array  # its norm, with a sign
    v: tuple[Array, Array]  # Lanczos vectors
    z: Array  # the newer of those, preconditioned
    beta: Array
    rotations: tuple[tuple[Array, Array], tuple[Array, Array]]  # each as cosine and sine
    d: tuple[Array, Array]  # search directions
    iteration: Array


def _minres(product: Linear, precondition: Linear, b: Array) -> Array:
    """The method of Paige and Saunders (1975), which minimises the residual over a Krylov space.

    With `z = precondition(v)` and `alpha = z'A z`, the Lanczos process gives a tridiagonal matrix:

        beta[k+1] v[k+1] = A z[k] - alpha[k] v[k] - beta[k] v[k-1].

    Givens rotations turn its new column into `(epsilon, delta, gamma)`, that of its R factor. Then

        d[k] = (z[k] - delta d[k-1] - epsilon d[k-2]) / gamma,  x += cos * residual * d[k].
    """
    z = precondition(b)
    zeros = jnp.zeros_like(b)
    norm = lax.sqrt(lax.abs(b @ z))
    tolerance = norm * float(np.finfo(b.dtype).eps) ** 0.875
    most_iterations = min(_ITERATIONS_PER_ROW * b.size, UNLIMITED)

    def step(old: _Minres) -> _Minres:
        v = product(old.z) - old.beta * old.v[0]
        alpha = old.z @ v
        v -= alpha * old.v[1]
        z = precondition(v)
        beta = lax.sqrt(lax.abs(v @ z))

        (cos0, sin0), (cos1, sin1) = old.rotations
        epsilon = sin0 * old.beta
        delta = cos1 * cos0 * old.beta + sin1 * alpha
        gamma_bar = cos1 * alpha - sin1 * cos0 * old.beta
        gamma = jnp.hypot(gamma_bar, beta)
        cos = gamma_bar / gamma
        sin = beta / gamma

        d = (old.z - delta * old.d[1] - epsilon * old.d[0]) / gamma
        return _Minres(
            x=old.x + cos * old.residual * d,
            residual=-sin * old.residual,
            v=(old.v[1], v / beta),
            z=z / beta,
            beta=beta,
            rotations=((cos1, sin1), (cos, sin)),
            d=(old.d[1], d),
            iteration=old.iteration + 1,
        )

    def unconverged(state: _Minres) -> Array:
        return (jnp.abs(state.residual) > tolerance) & (state.iteration < most_iterations)

    no_rotation = b.dtype.type(1), b.dtype.type(0)
    start = _Minres(
        x=zeros,
        residual=norm,
        v=(zeros, b / norm),
        z=z / norm,
        beta=b.dtype.type(0),
        rotations=(no_rotation, no_rotation),
        d=(zeros, zeros),
        iteration=int32(0),
    )
    return lax.while_loop(unconverged, step, start).x
