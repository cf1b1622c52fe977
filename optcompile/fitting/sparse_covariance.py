"""`C = sigma^2 inv(J'J)` for a sparse Jacobian, from a Cholesky factor and with no dense matrix.

The columns are scaled to length one. `J'J` may be singular, so it is factorised twice: with a small ridge
`d` on its diagonal, and with `4 d`. A variance `v` that the data determine hardly feels the difference, and
is extrapolated to no ridge, as by Richardson: `v(0) = v(d) + (v(d) - v(4 d)) / 3`. Any other variance is
inversely proportional to the ridge. This test of rank is a heuristic of ours.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from optcompile.base.arrays import Leaves, flatten_real
from optcompile.core import Objective
from optcompile.core.differences import with_differences
from optcompile.fitting.covariance import (
    Measured,
    Position,
    Scatter,
    correlation_matrix,
    or_one,
    standard_errors,
)
from optcompile.linalg.sparse import analysed
from optcompile.linalg.sparse_least_squares import normalized
from optcompile.linalg.sparse_matrix import SparseMatrix
from optcompile.linalg.structure import Factor, Matrix
from optcompile.linalg.triangular import inverse_or_zero

_RIDGE = 0.75  # the smaller is the precision to this power, which is clear of the factor's rounding
_RATIO = 4  # of the larger to that
_FELT = 0.1  # a share of a variance that the larger takes away; below it the extrapolation is good to 1%
_AT_ONCE = 64  # solves


class SparseSpread(NamedTuple):
    """`C = sigma^2 * scaling[:, None] * inv(J'J) * scaling`.

    It keeps `J` and not the factors, so that a pickle does not depend on the order of elimination.
    """

    jacobian: Matrix  # with columns of length one or zero
    scaling: Array  # zero for an unknown that is held
    sigma: Array
    undetermined: Array  # the unknowns that the data do not determine
    missed: Array  # whether the pattern lacks an entry, so that `sigma` is NaN
    rank: Array

    def solver(self) -> Callable[[Array], Array]:
        """`inv(J'J)` times a vector, with a row for each ridge."""
        factors = lax.map(functools.partial(_factor, self.jacobian, self.scaling == 0), _ridges(self.scaling))
        return lambda vector: lax.map(lambda factor: factor.solve(vector), factors)

    def stderr(self, gradients: Array) -> Array:
        """As for a `Spread`."""
        solve = self.solver()

        def error(gradient: Array) -> Array:
            scaled = jnp.where(self.scaling == 0, 0, gradient * self.scaling)
            largest = jnp.abs(scaled).max()
            scaled *= inverse_or_zero(largest)  # so that no square overflows or underflows
            pair = (solve(scaled) * scaled).sum(1)
            return standard_errors(jnp, self.sigma, largest, _extrapolated(pair), _feels_ridge(pair))

        return lax.map(error, gradients.T, batch_size=_AT_ONCE)


def from_sparse_jacobian(
    took_differences: bool, objective: Objective, unknowns: Leaves, absolute_sigma: Array
) -> Measured:
    """As `from_jacobian`. The covariance and the correlation are left until they are asked for."""
    objective = (with_differences(objective) if took_differences else objective).as_vector()
    u = flatten_real(unknowns, objective.dtype)
    out = objective.call("value", u)
    scatter = Scatter.of(objective, out)
    held, on_bound = Position.of(objective, u).held_and_on_bound(jnp)
    ones = jnp.ones_like(objective.residuals(out))
    jacobian, missed = objective.sparse_jacobian(u, out)
    jacobian = jacobian.scaled(rows=scatter.row_factors(jnp))
    jacobian, norms = normalized(jacobian, ~held & lax.is_finite(jacobian.tdot(ones)), ones)

    def inverted(ridge: Array) -> tuple[Array, Array]:
        factor = _factor(jacobian, held, ridge)
        return factor.margin, factor.inverse_diagonal()

    ridges = _ridges(u)
    margins, variances = lax.map(inverted, ridges)
    # A direction that the data leave open adds the inverse of the ridge to the trace, and any other little.
    nullity = jnp.round((variances[0] - variances[1]).sum() / (1 / ridges[0] - 1 / ridges[1]))
    rank = (~held).sum() - nullity.astype(np.int32)
    points = scatter.points(ones.size)
    dof = (points - rank).astype(np.int32)
    sigma = scatter.sigma(jnp, points, dof, absolute_sigma)
    spread = SparseSpread(
        jacobian=jacobian,
        scaling=jnp.where(held, 0, 1 / or_one(jnp, norms)),
        sigma=jnp.where(jnp.all(margins > 0) & ~missed, sigma, np.nan).astype(u.dtype),
        undetermined=_feels_ridge(variances),
        missed=missed,
        rank=rank,
    )
    return Measured(
        spread=spread,
        stderr=standard_errors(
            jnp, spread.sigma, spread.scaling, _extrapolated(variances), spread.undetermined
        ),
        covariance=None,
        correlation=None,
        on_bound=on_bound,
        value=out.value,
        slack=scatter.slack(jnp, objective.eps, norms * u),
        dof=dof,
        chi2=scatter.chi2,
    )


@jax.jit
def dense_correlation(spread: SparseSpread, stderr: Array) -> Array:
    """A column at a time, for one fit or for a batch."""
    if stderr.ndim > 1:
        return lax.map(lambda fit: dense_correlation(*fit), (spread, stderr))
    indices = jnp.arange(len(stderr))
    solve = spread.solver()
    inverse = lax.map(
        lambda i: _extrapolated(solve((indices == i).astype(stderr.dtype))), indices, batch_size=_AT_ONCE
    )
    scaling = jnp.where(spread.scaling == 0, 0, lax.rsqrt(jnp.diagonal(inverse)))
    return correlation_matrix(jnp, (inverse + inverse.T) / 2 * scaling * scaling[:, None], stderr)


def _ridges(like: Array) -> np.ndarray:
    return np.finfo(like.dtype).eps ** _RIDGE * np.array([1, _RATIO], like.dtype)


def _factor(jacobian: Matrix, held: Array, ridge: Array) -> Factor:
    assert isinstance(jacobian, SparseMatrix)
    structure = analysed(jacobian.pattern.marks)
    return structure.factorize(jacobian, jnp.ones(structure.shape[0], ridge.dtype), jnp.where(held, 1, ridge))


def _feels_ridge(pair: Array) -> Array:
    return pair[0] - pair[1] > _FELT * pair[0]


def _extrapolated(pair: Array) -> Array:
    return pair[0] + (pair[0] - pair[1]) / (_RATIO - 1)
