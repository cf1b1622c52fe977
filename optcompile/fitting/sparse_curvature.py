"""The errors of a fit with a sparse Jacobian, from the factor of `J'J` and with no dense matrix.

The columns are scaled to length one. That matrix may be singular, so it is factorised twice, with a small
ridge and with a larger one. A variance that the data determine hardly feels the difference, and is
extrapolated to no ridge. Any other is inversely proportional to the ridge.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optcompile.base.arrays import Array, Leaves, flatten_real, real_mask
from optcompile.core import Objective
from optcompile.core.residual_matrix import normalized, residual_matrix
from optcompile.fitting.curvature import (
    Measured,
    held_and_on_bound,
    noise_level,
    position_of,
    robust_terms,
    slack_of_squares,
    squares_and_weights,
)
from optcompile.linalg.structure import Factor
from optcompile.linalg.triangular import inverse_or_zero

_RIDGE = 0.75  # the smaller is the precision to this power, which is clear of the factor's rounding
_RATIO = 4  # of the larger to that
_FELT = 0.1  # a share of a variance that the larger takes away; below it the extrapolation is good to 1%
_AT_ONCE = 64  # solves


class SparseSpread(NamedTuple):
    """`covariance = sigma^2 * scaling[:, None] * inverse * scaling`, for the inverse without a ridge."""

    factors: Factor  # the two, stacked
    scaling: Array  # zero for an unknown that is held
    sigma: Array
    open_ended: Array  # the unknowns that the data do not determine
    missed: Array  # whether the pattern lacks an entry, so that `sigma` is NaN

    def _solved(self, vector: Array) -> Array:
        return lax.map(lambda factor: factor.solve(vector), self.factors)

    def stderr(self, xp: Any, gradients: Array) -> Array:
        """The standard errors of quantities whose gradients are the columns of `gradients`."""

        def error(gradient: Array) -> Array:
            scaled = jnp.where(self.scaling == 0, 0, gradient * self.scaling)
            largest = jnp.abs(scaled).max()
            scaled *= inverse_or_zero(largest)  # so that no square overflows or underflows
            return _errors((self._solved(scaled) * scaled).sum(1), largest, self.sigma)

        return lax.map(error, gradients.T, batch_size=_AT_ONCE)

    def correlation(self, stderr: Array) -> Array:
        """The dense matrix, a column at a time."""
        indices = jnp.arange(len(stderr))

        def column(index: Array) -> Array:
            return _extrapolated(self._solved((indices == index).astype(stderr.dtype)))

        inverse = lax.map(column, indices, batch_size=_AT_ONCE)
        units = jnp.where(self.scaling == 0, 0, lax.rsqrt(jnp.diagonal(inverse)))
        known, same = jnp.isfinite(stderr), indices == indices[:, None]
        correlation = jnp.clip((inverse + inverse.T) / 2 * units * units[:, None], -1, 1)
        return jnp.where(same & ~jnp.isnan(stderr), 1, jnp.where(known & known[:, None], correlation, np.nan))


def by_sparse_jacobian(mends: bool, objective: Objective, unknowns: Leaves, absolute_sigma: Array) -> Measured:
    """As `by_jacobian`. The covariance and the correlation are left until they are asked for."""
    objective, u = objective.as_vector().replace(mends=mends), flatten_real(unknowns, objective.dtype)
    structure, out, masks = objective.sparse_residuals, objective.call("value", u), objective.data.masks
    assert structure is not None
    jacobian, missed = residual_matrix(objective, u, out)
    counted = real_mask(masks, jax.tree.leaves(out.residual)) if masks else None
    points, ones = structure.shape[0] if counted is None else counted.sum(), jnp.ones(structure.shape[0], u.dtype)
    squares, weights = squares_and_weights(jnp, out.value, points, counted, robust_terms(objective, out))
    held, on_bound = held_and_on_bound(jnp, position_of(objective, u))
    jacobian = jacobian if weights is None else jacobian.scaled(rows=lax.sqrt(weights))
    jacobian, norms = normalized(jacobian, ~held & lax.is_finite(jacobian.tdot(ones)), ones)

    def factorized(ridge: Array) -> tuple[Factor, Array]:
        factor = structure.factorize(jacobian, ones, jnp.where(held, 1, ridge))
        return factor, factor.inverse_diagonal()

    ridge = objective.eps**_RIDGE
    factors, variances = lax.map(factorized, np.array([ridge, _RATIO * ridge], u.dtype))
    # A direction that the data leave open adds the inverse of the ridge to the trace, and any other little.
    nullity = jnp.round((variances[0] - variances[1]).sum() * ridge * _RATIO / (_RATIO - 1))
    dof = (points - (~held).sum() + nullity.astype(np.int32)).astype(np.int32)
    sound = lax.is_finite(out.value) & jnp.all(factors.margin > 0) & ~missed
    sigma = jnp.where(sound, noise_level(jnp, squares, dof, absolute_sigma), np.nan).astype(u.dtype)
    scaling = jnp.where(held, 0, 1 / jnp.where(norms > 0, norms, 1))
    spread = SparseSpread(factors, scaling, sigma, _feels_ridge(variances), missed)
    slack = slack_of_squares(jnp, objective.eps, out.value, norms * u)
    return Measured(spread, _errors(variances, scaling, sigma), None, None, on_bound, out.value, slack, dof)


def _feels_ridge(variances: Array) -> Array:
    return variances[0] - variances[1] > _FELT * variances[0]


def _extrapolated(pair: Array) -> Array:
    return pair[0] + (pair[0] - pair[1]) / (_RATIO - 1)


def _errors(variances: Array, scale: Array, sigma: Array) -> Array:
    errors = jnp.where(_feels_ridge(variances), np.inf, sigma * scale * lax.sqrt(_extrapolated(variances)))
    return jnp.where(jnp.isnan(sigma), np.nan, jnp.where(scale == 0, 0, errors))
