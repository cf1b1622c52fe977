"""The linear model of a square sparse system of equations: Newton's step, from a factorisation of `J` itself.

A step that is longer than the trust region is shortened along its own direction, which needs no further
factorisation. Where that would leave little of it, where it would cross a bound, or where the solve is
inexact, `SparseCholesky` takes over. It finds this model's state stale, and plans from the iterate.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from optcompile.base.arrays import FALSE, TRUE, int32
from optcompile.base.hints import repeat, when
from optcompile.base.trees import anywhere, norm, select
from optcompile.core import Objective
from optcompile.core.descent import Trial
from optcompile.core.tolerances import ROUNDING
from optcompile.linalg.sparse_least_squares import RADIUS_SLACK, LinearProblem
from optcompile.linalg.structure import Structure
from optcompile.linalg.triangular import inverse_or_zero
from optcompile.solvers.levenberg_marquardt import Region
from optcompile.solvers.sparse_jacobian import Planned, SparseCholesky

_LEAST_SHARE = 0.01  # of Newton's step; with less, the Jacobian is probably near a singularity
_MOST_SOLVES = 3  # the first, and its iterative refinement
_EXACT_EXPONENT = 1 / 3  # a solve may leave the precision to this power of the equations


class SparseNewton(SparseCholesky):
    @property
    def fallback(self) -> SparseCholesky:
        return SparseCholesky()

    def kept(
        self, objective: Objective, trial: Trial, old: Planned, at_iterate: Array, region: Region
    ) -> Planned:
        model = when(at_iterate & trial.finite, lambda _: self._solved(objective, trial), old)
        u = select(at_iterate, trial.point.u, trial.current.u)
        length = norm(region.relative_scales(model.norms) * model.newton)
        share = jnp.where(length > RADIUS_SLACK * region.radius, region.radius / length, 1)
        point = u + share * model.newton * inverse_or_zero(model.norms)
        is_cut_short = (share < _LEAST_SHARE) | anywhere(objective.project(point) != point)
        gives_up = is_cut_short | ~lax.is_finite(model.newton_reduction)
        return model._replace(
            trial=lax.select(gives_up, u, point),
            reduction=jnp.where(gives_up, np.nan, share * (2 - share) * model.newton_reduction),
            stale=TRUE,
        )

    def next_point(self, objective: Objective, u: Array, model: Planned, region: Region) -> Array:
        return model.trial

    def has_given_up(self, model: Planned) -> Array:
        return jnp.isnan(model.reduction)

    def is_stale(self, model: Planned) -> Array:
        return FALSE

    def _solved(self, objective: Objective, trial: Trial) -> Planned:
        """Newton's step from the trial point. Its reduction is infinite if it was not found."""
        structure = objective.sparse_residuals
        assert structure is not None
        problem, norms, missed = trial.model
        u = trial.point.u
        # No step can improve equations that are all within the effect of rounding the unknowns.
        rounding = ROUNDING * objective.machine_eps * problem.jacobian.map(jnp.abs).dot(lax.abs(norms * u))
        is_open = anywhere(~(lax.abs(problem.residuals) <= rounding))
        step, is_exact = when(is_open, lambda _: _newton_step(structure, problem), (jnp.zeros_like(u), TRUE))
        reduction = jnp.where(is_open, trial.point.value, 0)
        return self.blank(u)._replace(
            norms=norms, newton=step, newton_reduction=jnp.where(is_exact & ~missed, reduction, np.inf)
        )


class _Refinement(NamedTuple):
    step: Array
    error: Array  # `J step + r`
    solves: Array


def _newton_step(structure: Structure, problem: LinearProblem) -> tuple[Array, Array]:
    """In column units, and whether it is exact. Each equation is scaled by the largest entry in its row."""
    scaling = inverse_or_zero(problem.jacobian.row_maxima())
    jacobian = problem.jacobian.scaled(rows=scaling)
    residuals = scaling * problem.residuals
    solve = structure.inverse(jacobian)
    tolerance = np.finfo(residuals.dtype).eps ** _EXACT_EXPONENT * norm(residuals)

    def refined(old: _Refinement) -> _Refinement:
        step = old.step - solve(old.error)
        return _Refinement(step=step, error=jacobian.dot(step) + residuals, solves=old.solves + int32(1))

    def going(now: _Refinement) -> Array:
        return (norm(now.error) > tolerance) & (now.solves < _MOST_SOLVES)

    end = repeat(
        refined, going, _Refinement(step=jnp.zeros_like(residuals), error=residuals, solves=int32(0))
    )
    return end.step, norm(end.error) <= tolerance
