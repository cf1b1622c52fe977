"""The Jacobian of a least-squares problem as a `Matrix`, for an objective that has `sparse_residuals`."""

import jax
import jax.numpy as jnp
from jax import lax

from optcompile.base.arrays import AnyArray, flatten_real, is_inexact
from optcompile.base.hints import when
from optcompile.base.trees import each, inf_norm
from optcompile.core.objective import Objective, mark
from optcompile.linalg.structure import Matrix
from optcompile.linalg.triangular import inverse_or_zero
from optcompile.problem.finite_differences import Region, Samples, jacobian_product
from optcompile.problem.tracing import Evaluation


def residuals_in(objective: Objective, out: Evaluation) -> AnyArray:
    return flatten_real(jax.tree.leaves(out.residual), objective.dtype)


def pushforward(objective: Objective, u: AnyArray, direction: AnyArray) -> AnyArray:
    return objective.call("residual_pushforward", u, objective.coordinates.decode(direction))


def pullback(objective: Objective, u: AnyArray, weights: AnyArray) -> AnyArray:
    return objective.coordinates.encode(objective.call("residual_pullback", u, weights))


def residual_matrix(objective: Objective, u: AnyArray, out: Evaluation) -> tuple[Matrix, AnyArray]:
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

    def residuals(u: AnyArray) -> AnyArray:
        out = objective.call("value", u)
        if objective.counted:
            mark(out.value, "difference")
        return residuals_in(objective, out)

    def mended(exact: Matrix) -> Matrix:
        region = Region(objective.lower, objective.upper) if objective.bounded else Region()
        # A product moves many unknowns at once, and each residual follows one of them.
        samples = Samples(residuals, u, residuals_in(objective, out), region, objective.eps, jnp.abs)
        sizes = jnp.minimum(region.sizes(u), (region.high - region.low) / samples.relative_step)
        scaled, _ = structure.jacobian(
            lambda v: jacobian_product(samples, sizes * v), lambda w: pullback(objective, u, w) * sizes, u
        )
        differenced = scaled.scaled(columns=inverse_or_zero(sizes))
        return each(lambda x, y: jnp.where(jnp.isfinite(x), x, y) if is_inexact(x) else x, exact, differenced)

    return when(
        lax.is_finite(out.value) & ~lax.is_finite(inf_norm(exact.row_maxima())), mended, exact
    ), missed


def normalized(jacobian: Matrix, kept: AnyArray, ones: AnyArray) -> tuple[Matrix, AnyArray]:
    """With the `kept` columns at length one and the rest zero, and those lengths. `ones` has one a row."""
    sums = jnp.where(kept, jacobian.map(jnp.abs).tdot(ones), 0)
    jacobian = jacobian.scaled(columns=inverse_or_zero(sums))  # so that no square overflows or underflows
    lengths = lax.sqrt(jacobian.map(jnp.square).tdot(ones))
    return jacobian.scaled(columns=inverse_or_zero(lengths)), sums * lengths
