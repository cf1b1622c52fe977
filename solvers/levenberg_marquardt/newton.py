"""The linear models of a square system of equations: Newton's step, from a factorisation of `J` itself.

That is less arithmetic than `J'J` takes, and does not square the condition number. A step that is longer than
the trust region is shortened along its own direction. Damping it instead would lead an ill-conditioned system
to the floor of a narrow, curved valley, along which only short steps succeed.

The step is damped only where little of it would be left, where it would cross a bound, or where the solve is
inexact, as for a singular `J`.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from optcompile.base.arrays import FALSE, TRUE, int32
from optcompile.base.hints import repeat, update_if, when
from optcompile.base.trees import anywhere, norm, select
from optcompile.core import Objective
from optcompile.core.descent import Trial
from optcompile.core.tolerances import ROUNDING
from optcompile.linalg import triangular
from optcompile.linalg.dense import Dense, DenseMatrix
from optcompile.linalg.sparse_least_squares import RADIUS_SLACK, normalized
from optcompile.linalg.structure import Matrix, Structure
from optcompile.linalg.triangular import RFactor, inverse_or_zero
from optcompile.solvers.levenberg_marquardt.dense import QR
from optcompile.solvers.levenberg_marquardt.linear_model import Region
from optcompile.solvers.levenberg_marquardt.sparse import Planned, SparseCholesky

_LEAST_SHARE = 0.01  # of Newton's step; with less, the Jacobian is probably near a singularity
_MOST_SOLVES = 3  # the first, and its iterative refinement
_EXACT_EXPONENT = 1 / 3  # a solve may leave the precision to this power of the equations


class _Shortened(NamedTuple):
    point: Array
    share: Array  # of Newton's step
    fails: Array


def _shortened(objective: Objective, u: Array, model: RFactor | Planned, region: Region) -> _Shortened:
    length = norm(region.relative_scales(model.norms) * model.newton)
    share = jnp.where(length > RADIUS_SLACK * region.radius, region.radius / length, 1)
    point = u + share * model.newton * inverse_or_zero(model.norms)
    fails = (share < _LEAST_SHARE) | anywhere(objective.project(point) != point)
    return _Shortened(point=point, share=share, fails=fails)


class DampedNewton(QR):
    """Newton's step where it serves, and otherwise that of least squares."""

    def next_point(self, objective: Objective, u: Array, model: RFactor, region: Region) -> Array:
        def damped(_: Array) -> Array:
            # Without `full_rank` the model is factorised anew.
            known = model._replace(full_rank=model.full_rank & _is_triangular(model))
            return QR.next_point(self, objective, u, known, region)

        newton = _shortened(objective, u, model, region)
        return update_if(newton.fails | ~model.full_rank, damped, newton.point)

    def dependent(self, model: RFactor) -> Array | None:
        return triangular.dependent(model) & _is_triangular(model)


def _is_triangular(model: RFactor) -> Array:
    """Whether the model is not one that `DenseNewton` has left."""
    return ~anywhere(jnp.tril(model.factor, -1) != 0)


class DenseNewton(DampedNewton):
    """`J` and `r` themselves stand for R and `Q'r`."""

    @property
    def fallback(self) -> DampedNewton:
        return DampedNewton()

    def factorized(
        self, objective: Objective, u: Array, columns: Array, residuals: Array, gradient: Array
    ) -> tuple[RFactor, Array]:
        jacobian, norms = normalized(DenseMatrix(columns.T), objective.free(u, gradient), jnp.ones_like(u))
        step, is_exact = _newton_step(objective, Dense(u.size, u.size), jacobian, residuals, norms * u)
        qtr = jnp.where(is_exact, residuals, np.nan)
        return RFactor(factor=jacobian.entries, qtr=qtr, norms=norms, newton=step, full_rank=TRUE), ~is_exact

    def dependent(self, model: RFactor) -> None:
        return None


class SparseDampedNewton(SparseCholesky):
    """As `DampedNewton`."""

    def kept(
        self, objective: Objective, trial: Trial, old: Planned, at_iterate: Array, region: Region
    ) -> Planned:
        damped = super().kept(objective, trial, old, at_iterate, region)
        newton = _with_shortened_step(objective, trial, damped, at_iterate, region)
        return select(jnp.isnan(newton.reduction) | anywhere(damped.dependent), damped, newton)


def _with_shortened_step(
    objective: Objective, trial: Trial, model: Planned, at_iterate: Array, region: Region
) -> Planned:
    """With Newton's step, shortened. If that fails, it stays at the iterate, with a reduction of NaN."""
    u = select(at_iterate, trial.point.u, trial.current.u)
    point, share, fails = _shortened(objective, u, model, region)
    fails |= ~lax.is_finite(model.newton_reduction)
    return model._replace(
        trial=lax.select(fails, u, point),
        reduction=jnp.where(fails, np.nan, share * (2 - share) * model.newton_reduction),
        stale=fails,
    )


class SparseNewton(SparseCholesky):
    """Its fallback finds the state stale, and plans from the iterate."""

    @property
    def fallback(self) -> SparseDampedNewton:
        return SparseDampedNewton()

    def kept(
        self, objective: Objective, trial: Trial, old: Planned, at_iterate: Array, region: Region
    ) -> Planned:
        model = when(at_iterate & trial.finite, lambda _: self._solved(objective, trial), old)
        return _with_shortened_step(objective, trial, model, at_iterate, region)._replace(stale=TRUE)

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
        step, is_exact = _newton_step(objective, structure, problem.jacobian, problem.residuals, norms * u)
        reduction = jnp.where(anywhere(step != 0), trial.point.value, 0)
        return self.blank(u)._replace(
            norms=norms, newton=step, newton_reduction=jnp.where(is_exact & ~missed, reduction, np.inf)
        )


class _Refinement(NamedTuple):
    step: Array
    error: Array  # `J step + r`
    solves: Array


def _newton_step(
    objective: Objective, structure: Structure, jacobian: Matrix, residuals: Array, u: Array
) -> tuple[Array, Array]:
    """The step, and whether it is exact. It is in column units, as `jacobian` and `u` are."""
    tolerance = objective.machine_eps**_EXACT_EXPONENT * norm(residuals)

    def solved(start: _Refinement) -> _Refinement:
        solve = structure.inverse(jacobian)

        def refined(old: _Refinement) -> _Refinement:
            step = old.step - solve(old.error)
            return _Refinement(step=step, error=jacobian.dot(step) + residuals, solves=old.solves + int32(1))

        return repeat(refined, lambda now: (norm(now.error) > tolerance) & (now.solves < _MOST_SOLVES), start)

    # No step can improve equations that are all within the effect of rounding the unknowns. But the
    # start is factorised anyway, to see whether `J` is singular.
    rounding = ROUNDING * objective.machine_eps * jacobian.map(jnp.abs).dot(lax.abs(u))
    is_open = anywhere(~(lax.abs(residuals) <= rounding)) | (objective.iteration == 0)
    end = when(is_open, solved, _Refinement(step=jnp.zeros_like(u), error=residuals, solves=int32(0)))
    return end.step, ~is_open | (norm(end.error) <= tolerance)
