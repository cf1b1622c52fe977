"""The Jacobian of a least-squares problem as a `Matrix`, for an objective that has `sparse_residuals`."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optcompile.base.arrays import Array, flatten_real, is_inexact
from optcompile.base.hints import when
from optcompile.base.trees import each, inf_norm
from optcompile.core.objective import Objective, mark
from optcompile.linalg.structure import Matrix
from optcompile.linalg.triangular import inverse_or_zero
from optcompile.problem.tracing import Evaluation


def residuals_in(objective: Objective, out: Evaluation) -> Array:
    return flatten_real(jax.tree.leaves(out.residual), objective.dtype)


def pushforward(objective: Objective, u: Array, direction: Array) -> Array:
    return objective.call("residual_pushforward", u, objective.coordinates.decode(direction))


def pullback(objective: Objective, u: Array, weights: Array) -> Array:
    return objective.coordinates.encode(objective.call("residual_pullback", u, weights))


def residual_matrix(objective: Objective, u: Array, out: Evaluation) -> tuple[Matrix, Array]:
    """The Jacobian where the evaluation is `out`, and whether its pattern misses an entry.

    If the objective `mends`, and is not `lean`, differences stand in for entries that are not finite.
    """
    structure = objective.sparse_residuals
    assert structure is not None
    exact, missed = structure.jacobian(
        lambda v: pushforward(objective, u, v), lambda w: pullback(objective, u, w), u
    )
    if objective.lean or not objective.mends:
        return exact, missed

    def mended(exact: Matrix) -> Matrix:
        spacing = difference_spacing(objective, u)
        scaled, _ = structure.jacobian(
            lambda v: difference(objective, u, spacing, v), lambda w: pullback(objective, u, w) * spacing, u
        )
        differenced = scaled.scaled(columns=inverse_or_zero(spacing))
        return each(lambda x, y: jnp.where(jnp.isfinite(x), x, y) if is_inexact(x) else x, exact, differenced)

    return when(
        lax.is_finite(out.value) & ~lax.is_finite(inf_norm(exact.row_maxima())), mended, exact
    ), missed


def normalized(jacobian: Matrix, kept: Array, ones: Array) -> tuple[Matrix, Array]:
    """With the `kept` columns at length one and the rest zero, and those lengths. `ones` has one a row."""
    sums = jnp.where(kept, jacobian.map(jnp.abs).tdot(ones), 0)
    jacobian = jacobian.scaled(columns=inverse_or_zero(sums))  # so that no square overflows or underflows
    lengths = lax.sqrt(jacobian.map(jnp.square).tdot(ones))
    return jacobian.scaled(columns=inverse_or_zero(lengths)), sums * lengths


def difference_spacing(objective: Objective, u: Array) -> Array:
    """For each unknown, half the width of a central difference."""
    spacing = objective.eps ** (1 / 3) * jnp.where(u == 0, 1, lax.abs(u))
    return lax.min(spacing, (objective.upper - objective.lower) / 2) if objective.bounded else spacing


def difference(objective: Objective, u: Array, spacing: Array, direction: Array) -> Array:
    """The Jacobian times `spacing * direction`, by a central difference that is moved off the bounds."""
    scale = inf_norm(direction)
    move = spacing * direction * inverse_or_zero(scale)
    if objective.bounded:
        u = jnp.clip(u, objective.lower + lax.abs(move), objective.upper - lax.abs(move))

    def side(sign: Array) -> Array:
        out = objective.call("value", objective.project(u + sign * move))
        if objective.counted:
            mark(out.value, "difference")
        return residuals_in(objective, out)

    ahead, behind = lax.map(side, np.array([1, -1], u.dtype))
    return (ahead - behind) * (scale / 2)
