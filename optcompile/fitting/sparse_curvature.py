"""The errors of a fit with a sparse Jacobian, from the factor of `J'J` and with no dense matrix.

The columns are scaled to length one. That matrix may be singular, so it is factorised twice, with a small
ridge and with a larger one. A variance that the data determine hardly feels the difference, and is
extrapolated to no ridge. Any other is inversely proportional to the ridge.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optcompile.base.arrays import AnyArray, Leaves, flatten_real
from optcompile.core import Objective
from optcompile.core.differences import with_differences
from optcompile.fitting.curvature import (
    Measured,
    held_and_on_bound,
    noise_level,
    position_of,
    residual_terms,
    scatter,
    slack_of_squares,
)
from optcompile.linalg.sparse import analysed
from optcompile.linalg.sparse_least_squares import normalized
from optcompile.linalg.structure import Factor
from optcompile.linalg.triangular import inverse_or_zero

_RIDGE = 0.75  # the smaller is the precision to this power, which is clear of the factor's rounding
_RATIO = 4  # of the larger to that
_FELT = 0.1  # a share of a variance that the larger takes away; below it the extrapolation is good to 1%
_AT_ONCE = 64  # solves


class SparseSpread(NamedTuple):
    """`covariance = sigma^2 * scaling[:, None] * inv(J'J) * scaling`.

    It keeps `J` and not the factors, so that a pickle does not depend on the order of elimination.
    """

    jacobian: Any  # a `SparseMatrix`, with columns of length one or zero
    scaling: AnyArray  # zero for an unknown that is held
    sigma: AnyArray
    undetermined: AnyArray  # the unknowns that the data do not determine
    missed: AnyArray  # whether the pattern lacks an entry, so that `sigma` is NaN
    rank: AnyArray

    def _solver(self) -> Callable[[AnyArray], AnyArray]:
        """For both ridges."""
        factors = lax.map(functools.partial(_factor, self.jacobian, self.scaling == 0), _ridges(self.scaling))
        return lambda vector: lax.map(lambda factor: factor.solve(vector), factors)

    def stderr(self, xp: Any, gradients: AnyArray) -> AnyArray:
        """The standard errors of quantities whose gradients are the columns of `gradients`."""
        solve = self._solver()

        def error(gradient: AnyArray) -> AnyArray:
            scaled = jnp.where(self.scaling == 0, 0, gradient * self.scaling)
            largest = jnp.abs(scaled).max()
            scaled *= inverse_or_zero(largest)  # so that no square overflows or underflows
            return _errors((solve(scaled) * scaled).sum(1), largest, self.sigma)

        return lax.map(error, gradients.T, batch_size=_AT_ONCE)


@jax.jit
def dense_correlation(spread: SparseSpread, stderr: AnyArray) -> AnyArray:
    """A column at a time, for one fit or for a batch."""
    if stderr.ndim > 1:
        return lax.map(lambda fit: dense_correlation(*fit), (spread, stderr))
    indices, solve = jnp.arange(len(stderr)), spread._solver()
    inverse = lax.map(
        lambda i: _extrapolated(solve((indices == i).astype(stderr.dtype))), indices, batch_size=_AT_ONCE
    )
    scaling = jnp.where(spread.scaling == 0, 0, lax.rsqrt(jnp.diagonal(inverse)))
    known, same = jnp.isfinite(stderr), indices == indices[:, None]
    correlation = jnp.clip((inverse + inverse.T) / 2 * scaling * scaling[:, None], -1, 1)
    return jnp.where(same & ~jnp.isnan(stderr), 1, jnp.where(known & known[:, None], correlation, np.nan))


def by_sparse_jacobian(
    mends: bool, objective: Objective, unknowns: Leaves, absolute_sigma: AnyArray
) -> Measured:
    """As `by_jacobian`. The covariance and the correlation are left until they are asked for."""
    objective = (with_differences(objective) if mends else objective).as_vector()
    u = flatten_real(unknowns, objective.dtype)
    out = objective.call("value", u)
    jacobian, missed = objective.sparse_jacobian(u, out)
    ones, ridges = jnp.ones_like(objective.residuals(out)), _ridges(u)
    counted, robust = residual_terms(objective, out)
    points, squares, factors = scatter(jnp, out.value, ones.size, counted, robust)
    held, on_bound = held_and_on_bound(jnp, position_of(objective, u))
    jacobian = jacobian.scaled(rows=factors)
    jacobian, norms = normalized(jacobian, ~held & lax.is_finite(jacobian.tdot(ones)), ones)

    def inverted(ridge: AnyArray) -> tuple[AnyArray, AnyArray]:
        factor = _factor(jacobian, held, ridge)
        return factor.margin, factor.inverse_diagonal()

    margins, variances = lax.map(inverted, ridges)
    # A direction that the data leave open adds the inverse of the ridge to the trace, and any other little.
    nullity = jnp.round((variances[0] - variances[1]).sum() / (1 / ridges[0] - 1 / ridges[1]))
    rank = (~held).sum() - nullity.astype(np.int32)
    dof = (points - rank).astype(np.int32)
    sound = lax.is_finite(out.value) & jnp.all(margins > 0) & ~missed
    sigma = jnp.where(sound, noise_level(jnp, squares, dof, absolute_sigma), np.nan).astype(u.dtype)
    scaling = jnp.where(held, 0, 1 / jnp.where(norms > 0, norms, 1))
    spread = SparseSpread(jacobian, scaling, sigma, _feels_ridge(variances), missed, rank)
    slack = slack_of_squares(jnp, objective.eps, out.value, norms * u)
    return Measured(
        spread=spread,
        stderr=_errors(variances, scaling, sigma),
        covariance=None,
        correlation=None,
        on_bound=on_bound,
        value=out.value,
        slack=slack,
        dof=dof,
        chi2=None if robust is None else robust.chi2,
    )


def _ridges(like: AnyArray) -> np.ndarray:
    return np.finfo(like.dtype).eps ** _RIDGE * np.array([1, _RATIO], like.dtype)


def _factor(jacobian: Any, held: AnyArray, ridge: AnyArray) -> Factor:
    structure = analysed(jacobian.pattern.marks)
    return structure.factorize(jacobian, jnp.ones(structure.shape[0], ridge.dtype), jnp.where(held, 1, ridge))


def _feels_ridge(variances: AnyArray) -> AnyArray:
    return variances[0] - variances[1] > _FELT * variances[0]


def _extrapolated(pair: AnyArray) -> AnyArray:
    return pair[0] + (pair[0] - pair[1]) / (_RATIO - 1)


def _errors(variances: AnyArray, scale: AnyArray, sigma: AnyArray) -> AnyArray:
    errors = jnp.where(_feels_ridge(variances), np.inf, sigma * scale * lax.sqrt(_extrapolated(variances)))
    return jnp.where(jnp.isnan(sigma), np.nan, jnp.where(scale == 0, 0, errors))
