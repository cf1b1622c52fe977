"""The linear models for a dense Jacobian. In column units each is `|R step + Q'r|^2 / 2`, in an `RFactor`."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from optcompile.base.arrays import FALSE, TRUE, int32
from optcompile.base.hints import repeat, traced_once, update_if
from optcompile.base.trees import anywhere, dot, norm, select
from optcompile.core import Objective
from optcompile.core.descent import Trial
from optcompile.core.objective import counted
from optcompile.linalg import triangular
from optcompile.linalg.dense import DenseMatrix
from optcompile.linalg.products import gram_of, normal_equations, times
from optcompile.linalg.sparse_least_squares import MOST_DAMPINGS, RADIUS_SLACK
from optcompile.linalg.triangular import RFactor, inverse_or_zero
from optcompile.solvers.levenberg_marquardt.linear_model import (
    Box,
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

# A power of the precision: the least of `sqrt(damping) * D`, which picks the shortest of equally good steps
_RIDGE_EXPONENT = 0.75

Damped = Callable[[RFactor, Array, Array], RFactor]


class _DenseModel(LinearModel):
    @staticmethod
    def damped(model: RFactor, penalties: Array, gradient: Array) -> RFactor:
        """The model with the diagonal matrix `penalties` as further rows, given its gradient `R'Q'r`."""
        raise NotImplementedError

    def blank(self, u: Array) -> RFactor:
        zeros = jnp.zeros_like(u)
        square = jnp.zeros((u.size, u.size), u.dtype)
        return RFactor(factor=square, qtr=zeros, norms=zeros, newton=zeros, full_rank=TRUE)

    def kept(
        self, objective: Objective, trial: Trial, old: RFactor, at_iterate: Array, region: Region
    ) -> RFactor:
        return select(at_iterate, trial.model, old)

    def next_point(self, objective: Objective, u: Array, model: RFactor, region: Region) -> Array:
        scales = region.relative_scales(model.norms)
        box = step_limits(objective, u, model.norms)
        if box is None:
            step = _within_region(model, scales, region.radius, damped=self.damped)
        else:
            step = _within_box(model, scales, region.radius, box, damped=self.damped)
        perturbation = symmetry_breaking(
            objective, u, model.norms, lax.min(norm(model.qtr), region.radius), model.full_rank
        )
        return point_after(objective, u, model.norms, step, perturbation, box)

    def predicted_reduction(self, model: RFactor, step: Array) -> Array:
        return _reduction(model, step)

    def gauss_newton(self, model: RFactor) -> GaussNewton:
        return GaussNewton(
            step=model.newton, reduction=dot(model.qtr, model.qtr) / 2, full_rank=model.full_rank
        )


class NormalEquations(_DenseModel):
    """R is the Cholesky factor of `J'J`. That is quick, but squares the condition number.

    So wherever the pivots show that to be large, or a column is zero or not finite, `QR` takes over.
    """

    @property
    def fallback(self) -> "QR":
        return QR()

    def linearize(self, objective: Objective, u: Array, weighting: Weighting) -> Linearized:
        assert weighting.scaling is None
        out, columns = objective.jacobian(u)
        gram, gradient = normal_equations(*objective.weighted(out, columns, weighting.floor))
        point = counted(objective.point(u, out, gradient))
        free = objective.free(u, gradient) if objective.bounded else None
        model, ill_conditioned = triangular.by_normal_equations(gram, gradient, free)
        needs_fallback = ill_conditioned & lax.is_finite(point.value)
        return Linearized(point=point, model=model, scaled=None, needs_fallback=needs_fallback)

    @staticmethod
    def damped(model: RFactor, penalties: Array, gradient: Array) -> RFactor:
        """Damping only improves the conditioning."""
        return triangular.by_normal_equations(gram_of(model.factor.T) + penalties * penalties, gradient)[0]

    def is_usable(self, objective: Objective, trial: Trial, old: RFactor) -> Array:
        return TRUE

    def dependent(self, model: RFactor) -> None:
        return None


class QR(_DenseModel):
    """R comes from orthogonalising the columns, wherever the normal equations would lose digits."""

    def linearize(self, objective: Objective, u: Array, weighting: Weighting) -> Linearized:
        out, columns = objective.jacobian(u)
        columns, residuals = objective.weighted(out, columns, weighting.floor)
        gradient = columns @ residuals
        point = counted(objective.point(u, out, gradient))
        scaled = None
        if weighting.scaling is not None:
            jacobian, residuals, scaled = weighting.scaling.applied(DenseMatrix(columns.T), residuals, u)
            columns = jacobian.entries.T
            gradient = scaled.gradient
        model, failed = self.factorized(objective, u, columns, residuals, gradient)
        needs_fallback = failed & lax.is_finite(point.value)
        return Linearized(point=point, model=model, scaled=scaled, needs_fallback=needs_fallback)

    def factorized(
        self, objective: Objective, u: Array, columns: Array, residuals: Array, gradient: Array
    ) -> tuple[RFactor, Array]:
        """The model, and whether it is of no use."""
        free = objective.free(u, gradient) if objective.bounded else None
        return triangular.triangularize(columns, residuals, gradient, free), FALSE

    @staticmethod
    def damped(model: RFactor, penalties: Array, gradient: Array) -> RFactor:
        columns = jnp.concatenate([model.factor.T, penalties], axis=1)
        return triangular.triangularize(columns, jnp.pad(model.qtr, (0, len(gradient))), gradient)

    def is_usable(self, objective: Objective, trial: Trial, old: RFactor) -> Array:
        finite = lax.is_finite(self.gauss_newton(trial.model).reduction)
        return finite & keeps_columns(objective, trial, old.norms)

    def dependent(self, model: RFactor) -> Array | None:
        return triangular.dependent(model)


def _reduction(model: RFactor, step: Array) -> Array:
    change = times(model.factor, step)
    return -dot(change, model.qtr + change / 2)


class _Damping(NamedTuple):
    damping: Array  # Moré's lambda; NaN before the first try
    step: Array  # for that damping
    factor: Array  # the R of `R'R + damping * scales**2`
    tries: Array


@traced_once  # as `jax.jit` does
def _within_region(model: RFactor, scales: Array, radius: Array, *, damped: Damped) -> Array:
    """The Gauss-Newton step if it is unique and short enough, or else a damped one.

    The damping comes from Newton's method on `1 / |scales * step| = 1 / radius` (Nocedal and Wright,
    algorithm 4.3). The left side is concave in the damping, so from zero the iterates rise to its root. If
    the Gauss-Newton step is not unique, the first try only adds the ridge.
    """
    real = scales.dtype.type
    ridge = real(np.finfo(real).eps ** _RIDGE_EXPONENT)

    def unfinished(now: _Damping) -> Array:
        # A fit of a batch that has failed has no radius, and must not keep the others waiting.
        fits = (norm(scales * now.step) <= RADIUS_SLACK * radius) | jnp.isnan(radius)
        return (now.tries == 0) | (~fits & (now.tries < MOST_DAMPINGS))

    def improved(now: _Damping) -> _Damping:
        step_norm = norm(scales * now.step)
        q = triangular.solve(now.factor, scales * (scales * now.step / step_norm), transposed=True)
        damping = now.damping + (step_norm / radius - 1) / dot(q, q)
        scaled_residuals = model.qtr / (2 * radius)
        upper_bound = dot(scaled_residuals, scaled_residuals)  # with which no step can leave the region
        damping = jnp.where((damping > now.damping) & (damping < upper_bound), damping, upper_bound)
        damping = jnp.where(now.tries == 0, 0, damping)

        penalties = jnp.eye(len(scales), dtype=real) * jnp.maximum(lax.sqrt(damping) * scales, ridge)
        new = damped(model, penalties, times(model.factor, model.qtr, transposed=True))
        return _Damping(
            damping=damping,
            step=new.newton * inverse_or_zero(new.norms),
            factor=new.factor * new.norms,
            tries=now.tries + int32(1),
        )

    # A unique Gauss-Newton step counts as the first try. On a GPU, `damping` and `tries` share a kernel.
    start = _Damping(
        damping=jnp.where(model.full_rank, real(0), real(np.nan)),
        step=model.newton,
        factor=model.factor,
        tries=model.full_rank.astype(np.int32),
    )
    return lax.while_loop(unfinished, improved, start).step


class _ActiveSet(NamedTuple):
    step: Array
    active: Array
    grew: Array


@traced_once
def _within_box(model: RFactor, scales: Array, radius: Array, box: Box, *, damped: Damped) -> Array:
    """A step that also lies in the box, by an active set that only grows.

    Each round goes towards the best step for the free unknowns, and makes active those that meet a bound.
    """
    low, high = box

    def one_round(old: _ActiveSet) -> _ActiveSet:
        step = old.step
        active = old.active
        reduced = model._replace(
            factor=jnp.where(active, 0, model.factor),
            qtr=model.qtr + times(model.factor, jnp.where(active, step, 0)),
            full_rank=model.full_rank & ~anywhere(active),
        )
        goal = _within_region(reduced, scales, radius, damped=damped)
        goal = jnp.where(active | (model.norms == 0), step, goal)
        outside = (goal < low) | (goal > high)

        def stopped(_: tuple[Array, Array]) -> tuple[Array, Array]:
            """At the first bound on the way, or at the goal's projection if that is lower."""
            projected = jnp.clip(goal, low, high)
            shares = jnp.where(outside, (projected - step) / (goal - step), 1)
            first = outside & (shares <= shares.min())
            at_first = jnp.where(first, projected, jnp.clip(step + shares.min() * (goal - step), low, high))
            projection_is_lower = _reduction(model, projected) >= _reduction(model, at_first)
            return select(projection_is_lower, (projected, outside), (at_first, first))

        reached, newly_active = update_if(anywhere(outside), stopped, (goal, outside))
        return _ActiveSet(step=reached, active=active | newly_active, grew=anywhere(newly_active))

    start = _ActiveSet(step=jnp.zeros_like(scales), active=jnp.zeros(len(scales), bool), grew=FALSE)
    return repeat(one_round, lambda now: now.grew, start).step
