"""The derivative of a root of a square system, from `J du = -(change in the equations)`. All of it is traced.

The Hessian of the squares gives the same, but its condition number is the square of that of `J`.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from optcompile.base.arrays import int32
from optcompile.base.hashing import jitter
from optcompile.base.trees import inf_norm
from optcompile.core import Objective
from optcompile.linalg.dense import Dense
from optcompile.linalg.structure import Linear, Structure
from optcompile.linalg.triangular import inverse_or_zero
from optcompile.problem import Model
from optcompile.problem.model import RESIDUAL_MATRIX

_MOST_DENSE = 2_000  # unknowns; a factorisation of more takes longer than most iterative solves
_EQUILIBRATION_PASSES = 8
_SOLVES = 4  # the first, and its iterative refinement
_CONVERGED_EXPONENT = 1 / 4  # the last correction must be below the precision to this power


class SquareSystem(NamedTuple):
    solve: Linear  # with `J`, as a linear function that JAX can transpose and differentiate
    is_regular: Array  # whether that can be trusted


def structure_of(model: Model, objective: Objective) -> Structure | None:
    """That of the Jacobian, if the problem is a square system for which that can be factorised."""
    if not model.is_square_system or model.constrained:
        return None
    sparse = objective.sparse_residuals if RESIDUAL_MATRIX in objective.functions else None
    return sparse or (Dense(model.size, model.size) if model.size <= _MOST_DENSE else None)


def square_system(structure: Structure, product: Linear, like: Array) -> SquareSystem:
    """`product` is that with `J`. Refinement uses it too, so a wrong pattern cannot change the answer."""

    def transposed(linear: Linear) -> Linear:
        return lambda vector: jax.vjp(linear, jnp.zeros_like(like))[1](vector)[0]

    matrix = lax.stop_gradient(structure.jacobian(product, transposed(product), like)[0])

    def equilibrated(_: int, scales: tuple[Array, Array]) -> tuple[Array, Array]:
        """Sinkhorn's iteration, which brings the sums of the magnitudes in each row and column to one."""
        magnitudes = matrix.map(jnp.abs)
        rows = inverse_or_zero(magnitudes.dot(scales[1]))
        return rows, inverse_or_zero(magnitudes.tdot(rows))

    ones = jnp.ones_like(like)
    rows, columns = lax.fori_loop(0, _EQUILIBRATION_PASSES, equilibrated, (ones, ones))
    scaled_inverse = structure.inverse(matrix.scaled(rows=rows, columns=columns))

    def inverse(vector: Array) -> Array:
        return columns * scaled_inverse(rows * vector)

    forwards = functools.partial(_refined_solve, inverse, columns)
    in_reverse = functools.partial(_refined_solve, transposed(inverse), rows)
    random_rhs = jitter(like, int32(0)) / rows
    probe = forwards(lambda x: lax.stop_gradient(product(x)), random_rhs)
    return SquareSystem(
        solve=lambda rhs: lax.custom_linear_solve(product, rhs, forwards, in_reverse),
        is_regular=lax.is_finite(probe).all(),
    )


def _refined_solve(inverse: Linear, units: Array, product: Linear, rhs: Array) -> Array:
    """By iterative refinement. It is NaN unless the last correction is small, measured in these `units`."""

    def corrected(_: int, last: tuple[Array, Array]) -> tuple[Array, Array]:
        x = last[0]
        correction = inverse(rhs - product(x))
        return x + correction, correction

    zeros = jnp.zeros_like(rhs)
    x, correction = lax.fori_loop(0, _SOLVES, corrected, (zeros, zeros))
    tolerance = np.finfo(x.dtype).eps ** _CONVERGED_EXPONENT * inf_norm(x / units)
    found = jnp.where(inf_norm(correction / units) <= tolerance, x, np.nan)
    return jnp.where(inf_norm(rhs) == 0, 0, found)
