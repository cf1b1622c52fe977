"""The linear model of Levenberg-Marquardt for a sparse Jacobian.

Its subproblem is solved in `linalg/sparse_least_squares.py`. The pattern may have to grow during a solve, so
nothing whose size depends on it is kept. Instead the next point is planned while the Jacobian is at hand.
After a point has been refused, the iterate is evaluated again, to plan another.
"""

from typing import ClassVar, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from optcompile.base.arrays import FALSE, TRUE
from optcompile.base.hints import when
from optcompile.base.trees import anywhere, inf_norm
from optcompile.core import Objective
from optcompile.core.descent import Trial
from optcompile.core.objective import counted
from optcompile.linalg import sparse_least_squares
from optcompile.linalg.sparse_least_squares import LinearProblem
from optcompile.linalg.triangular import inverse_or_zero
from optcompile.solvers.levenberg_marquardt.linear_model import (
    GaussNewton,
    Linearized,
    LinearModel,
    Region,
    Weighting,
    keeps_columns,
    point_after,
    step_limits,
    symmetry_breaking,
)


class _SparseJacobian(NamedTuple):
    problem: LinearProblem  # in column units
    norms: Array
    missed: Array  # whether the pattern lacks an entry


class Planned(NamedTuple):
    norms: Array
    newton: Array  # the Gauss-Newton step
    newton_reduction: Array  # infinite unless that belongs to the iterate
    trial: Array  # the next point
    reduction: Array  # that the model predicts there
    dependent: Array
    stale: Array  # whether there is no next point, so that the iterate must be evaluated again
    missed: Array  # whether that has been done, and has found an entry that the pattern lacks


class SparseCholesky(LinearModel):
    unlimited_from_zero: ClassVar[bool] = True  # since growing the region would take many factorisations

    def blank(self, u: Array) -> Planned:
        zeros = jnp.zeros_like(u)
        return Planned(
            norms=zeros,
            newton=zeros,
            newton_reduction=u.dtype.type(np.inf),
            trial=zeros,
            reduction=u.dtype.type(0),
            dependent=zeros > 0,
            stale=TRUE,
            missed=FALSE,
        )

    def linearize(self, objective: Objective, u: Array, weighting: Weighting) -> Linearized:
        out = objective.call("value", u)
        jacobian, missed = objective.sparse_jacobian(u, out)
        ones = jnp.ones_like(objective.residuals(out))
        weights, residuals = objective.weighted(out, ones, weighting.floor)
        if objective.loss != "linear":
            jacobian = jacobian.scaled(rows=weights)
        # Reverse mode gives the gradient whatever the pattern. The matrix serves where that is not finite.
        gradient = objective.residual_pullback(u, weights * residuals)
        finite = lax.is_finite(gradient)
        gradient = when(anywhere(~finite), lambda g: jnp.where(finite, g, jacobian.tdot(residuals)), gradient)
        if objective.fixed is not None:
            gradient = jnp.where(objective.fixed != 0, 0, gradient)
        point = counted(objective.point(u, out, gradient))
        finite_gradient = lax.is_finite(inf_norm(gradient))

        scaled = None
        if weighting.scaling is not None:
            jacobian, residuals, scaled = weighting.scaling.applied(jacobian, residuals, u)
            gradient = scaled.gradient
        jacobian, norms = sparse_least_squares.normalized(jacobian, objective.free(u, gradient), ones)
        problem = LinearProblem(
            jacobian=jacobian, residuals=residuals, gradient=gradient * inverse_or_zero(norms), free=norms > 0
        )
        return Linearized(
            point=point,
            model=_SparseJacobian(problem=problem, norms=norms, missed=missed),
            scaled=scaled,
            needs_fallback=lax.is_finite(point.value) & ~(lax.is_finite(inf_norm(norms)) & finite_gradient),
        )

    def is_usable(self, objective: Objective, trial: Trial, old: Planned) -> Array:
        return lax.is_finite(inf_norm(trial.model.norms)) & keeps_columns(objective, trial, old.norms)

    def kept(
        self, objective: Objective, trial: Trial, old: Planned, at_iterate: Array, region: Region
    ) -> Planned:
        # A point is accepted by its value. If the pattern fails there, evaluating it again will report that.
        unplanned = old._replace(
            newton_reduction=jnp.where(at_iterate, np.inf, old.newton_reduction),
            stale=old.stale | trial.proposed | at_iterate,
            missed=trial.proposed & old.stale & trial.model.missed,
        )
        complete = at_iterate & trial.finite & ~trial.model.missed
        return when(complete, lambda _: _planned(objective, trial.point.u, trial.model, region), unplanned)

    def next_point(self, objective: Objective, u: Array, model: Planned, region: Region) -> Array:
        return lax.select(model.stale, u, model.trial)

    def is_stale(self, model: Planned) -> Array:
        return model.stale

    def missed_entry(self, model: Planned) -> Array:
        return model.missed

    def predicted_reduction(self, model: Planned, step: Array) -> Array:
        return model.reduction

    def gauss_newton(self, model: Planned) -> GaussNewton:
        return GaussNewton(
            step=model.newton, reduction=model.newton_reduction, full_rank=~anywhere(model.dependent)
        )

    def dependent(self, model: Planned) -> Array:
        return model.dependent


def _planned(objective: Objective, u: Array, at: _SparseJacobian, region: Region) -> Planned:
    assert objective.sparse_residuals is not None
    box = step_limits(objective, u, at.norms)
    weights = region.relative_scales(at.norms)
    steps = sparse_least_squares.steps(objective.sparse_residuals, at.problem, weights, region.radius, box)
    step_norm = lax.sqrt(2 * lax.abs(steps.reduction))
    perturbation = symmetry_breaking(objective, u, at.norms, step_norm, ~anywhere(steps.dependent))
    return Planned(
        norms=at.norms,
        newton=steps.newton,
        newton_reduction=steps.newton_reduction,
        trial=point_after(objective, u, at.norms, steps.step, perturbation, box),
        reduction=steps.reduction,
        dependent=steps.dependent,
        stale=FALSE,
        missed=FALSE,
    )
