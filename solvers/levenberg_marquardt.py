"""Levenberg-Marquardt as a trust region scaled to the Jacobian's columns (Moré, 1978).

Each iteration evaluates the residuals and their Jacobian once, and keeps only the Jacobian's R factor. The
undamped Gauss-Newton step serves the termination test as its Newton step.
"""

from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from optcompile.base.arrays import Array
from optcompile.base.hints import computed_once
from optcompile.base.trees import anywhere, dot, inf_norm, select
from optcompile.core import Objective, Outcome, Point, ReturnCode, SolverState, first_code
from optcompile.core.codes import NO_MINIMUM
from optcompile.core.coordinates import Form
from optcompile.core.descent import Descent, Ruling, Trip
from optcompile.core.measures import relative, rounding
from optcompile.core.point import Course
from optcompile.core.termination import Promise, Watch
from optcompile.linalg.triangular import (
    RFactor,
    by_normal_equations,
    dependent,
    inverse_or_zero,
    triangularize,
)
from optcompile.problem import Instance
from optcompile.solvers.parts.damping import length, reduction, within_box, within_region
from optcompile.solvers.parts.size_check import check_fits

# The actual reduction over the predicted one at which a step is taken, and is poor or good: Moré's values.
_ACCEPTED, _POOR, _GOOD = 1e-4, 0.25, 0.75
_SHRINK = (0.1, 0.5)  # the limits on the factor by which a poor step shrinks the region
_LEAST_RADIUS = 1e-3  # at the start, over the residuals' norm, for a u0 at or near zero
_LEAST_FLOOR, _FLOOR_STEP = 1e-4, 4  # of a robust loss's curvature over its slope; good steps lower it
_COPIES = 4  # of the Jacobian, and of its R factor, that may be alive at once
_UNRESOLVED = 0.6  # a relative change in the value below the precision to this power is measured by gradients


class FitState(NamedTuple):
    model: RFactor  # of the residuals, for the unknowns that no bound holds
    scales: Array  # the largest norm that each column has had
    radius: Array
    floor: Array  # of a robust loss's curvature


class LevenbergMarquardt(Descent):
    """The solver for a `LeastSquaresProblem`. It takes bounds and robust losses, and needs no tuning.

    The units of the unknowns and of the residuals do not matter. The Jacobian is dense, and may be
    ill-conditioned, rank-deficient or wider than tall.

    `Success` means that the Gauss-Newton step is below `reltol` for every unknown, or leads to nothing lower
    beyond rounding or noise. The message names any unknowns that the data do not determine there.

    Example:
        >>> import jax.numpy as jnp, numpy as np, optcompile as oc
        >>> t = np.linspace(0, 4, 9)
        >>> decay = lambda u, y: u["size"] * jnp.exp(-u["rate"] * t) - y
        >>> problem = oc.LeastSquaresProblem(decay, {"size": 1.0, "rate": 1.0}, 3 * np.exp(-0.5 * t))
        >>> round(float(oc.solve(problem, oc.LevenbergMarquardt()).u["rate"]), 6)
        0.5
    """

    _form: ClassVar[Form] = "vector"
    _needs: ClassVar[frozenset[str]] = frozenset({"jacobian"})
    _small_steps: ClassVar[int] = 5
    _promises: ClassVar[bool] = True
    _messages: ClassVar = {
        **NO_MINIMUM,
        ReturnCode.Stalled: (
            "Could not lower the residuals, yet this is not a stationary point. If you gave `jac`, the "
            "gradient may be wrong. Or the model is noisy, has a kink here, or has ceased to depend on an "
            "unknown; try another u0."
        ),
        ReturnCode.InitialFailure: (
            "The residuals or their Jacobian are not finite at the start, u0. Look for NaN or infinity in "
            "the data, which `mask` can leave out, or for a mask that leaves nothing; or start elsewhere."
        ),
    }

    def _check(self, instance: Instance) -> None:
        model = instance.model
        if model.loss is None:
            raise TypeError(
                "LevenbergMarquardt needs residuals, but problem is a plain OptimizationProblem; "
                "build a LeastSquaresProblem(residual, u0, p), or use LBFGS()."
            )
        super()._check(instance)
        if model.given("grad") and not model.given("jac"):
            raise ValueError("LevenbergMarquardt cannot use grad; give the Jacobian as jac, or use LBFGS().")
        rows, size = model.residual_count, model.size
        check_fits(instance, self, f"the Jacobian of {rows:,} residuals", _COPIES * size * (rows + 2 * size))

    def _blank(self, objective: Objective, u: Array) -> FitState:
        zeros, one = jnp.zeros_like(u), objective.dtype.type(1)
        return FitState(
            RFactor(jnp.zeros((u.size, u.size), u.dtype), zeros, zeros, zeros, np.True_), zeros, one, one
        )

    def _aim(self, objective: Objective, point: Point, state: FitState, own: Array) -> tuple[Array, FitState]:
        model, weights, units = state.model, _weights(state), inverse_or_zero(state.model.norms)
        if objective.bounded:
            low, high = (
                jnp.where(units > 0, (x - point.u) * model.norms, 0)
                for x in (objective.lower, objective.upper)
            )
            step = within_box(model, weights, state.radius, low, high, objective.lean)
            u = jnp.where((step < 0) & (step <= low), objective.lower, point.u + step * units)
            u = jnp.where((step > 0) & (step >= high), objective.upper, u)
        else:
            u = point.u + within_region(model, weights, state.radius, objective.lean) * units
        return jnp.where(lax.is_finite(u), u, point.u), state

    def _evaluate(self, objective: Objective, u: Array, state: FitState) -> tuple[Point, RFactor, Array]:
        u = objective.project(u)
        out, jacobian = objective.jacobian(u)
        columns, residuals = computed_once(objective.weighted(out, jacobian, state.floor))
        gradient = columns @ residuals
        free = objective.free(u, gradient) if objective.bounded else None
        point = objective.point(u, self._kept(objective, out, jacobian), gradient)
        if not objective.lean:
            return point, triangularize(columns, residuals, gradient, free), np.False_
        model, doubtful = by_normal_equations(columns, gradient, free)
        return point, model, doubtful & lax.is_finite(point.value)

    def _kept(self, objective: Objective, out: Any, jacobian: Array) -> Any:
        """What a point keeps of an evaluation."""
        return out

    def _learn(
        self, objective: Objective, trip: Trip, state: FitState, course: Course
    ) -> tuple[FitState, Course, Ruling]:
        step = state.model.norms * (trip.trial.u - trip.point.u)
        (ratio, shrink), stride = _rate(objective, trip, state.model, step), length(_weights(state) * step)
        ratio = computed_once(ratio)
        taken, good = ratio > _ACCEPTED, ratio > _GOOD
        radius = lax.select(good, lax.max(state.radius, 2 * stride), state.radius)
        radius = lax.select(ratio > _POOR, radius, shrink * jnp.fmin(stride, state.radius))
        floor = state.floor
        if objective.loss != "linear":
            floor = jnp.clip(floor * jnp.where(good, 1 / _FLOOR_STEP, _FLOOR_STEP), _LEAST_FLOOR, 1)
        radius, floor = select(trip.own, (radius, floor), (state.radius, state.floor))
        model = select(trip.imposed | (trip.own & taken), trip.model, state.model)
        scales = lax.select(trip.imposed, model.norms, lax.max(state.scales, model.norms))
        radius = lax.select(trip.imposed, _first_radius(trip.trial, model), radius)
        return FitState(model, scales, radius, floor), course, Ruling(taken)

    def _promise(self, objective: Objective, point: Point, state: FitState, size: Array) -> Promise:
        model = state.model
        reach = relative(model.newton, model.norms * size)
        extent, remainder = inf_norm(model.norms * point.u), relative(point.u, size)
        return Promise(reach, _gain(model), _rounding(objective, point, model), extent * extent, remainder)

    def _reviewed(
        self, objective: Objective, point: Point, state: FitState, watch: Watch, code: Array
    ) -> tuple[FitState, Array]:
        """An unknown that has run off until the model no longer depends on it is at no minimum."""
        if objective.lean:  # whose only `Success` is by a short Gauss-Newton step
            return state, code
        fled = _faded(objective, point, state.model, lax.abs(point.u)) & (
            lax.abs(point.u) > watch.origin.size
        )
        return state, first_code(
            ((code == ReturnCode.Success) & anywhere(fled), ReturnCode.Stalled), otherwise=code
        )

    def _finish(self, objective: Objective, current: SolverState) -> Outcome:
        outcome = super()._finish(objective, current)
        if not self._begins_unevaluated:
            return outcome
        point, model = current.point, current.state.model
        open_ended = jnp.zeros(point.u.shape, bool)
        if not objective.lean:  # which would have paused at such a Jacobian
            size = current.termination.watch.size(objective, point.u)
            absent = (model.norms == 0) & objective.free(point.u, point.grad)
            open_ended = absent | _faded(objective, point, model, size) | dependent(model)
        return outcome._replace(undetermined=open_ended.astype(np.int8))


def _faded(objective: Objective, point: Point, model: RFactor, size: Array) -> Array:
    """The unknowns that the fit would move, but whose whole size hardly changes the residuals."""
    least = objective.eps**0.5 * lax.sqrt(2 * point.value)
    return (model.norms * size < least) & (lax.abs(model.newton) > least)


def _weights(state: FitState) -> Array:
    """Of the region's norm, for steps in units of the columns' present lengths."""
    most = np.finfo(state.scales.dtype).max ** (1 / 3)  # so that squares stay finite
    return jnp.clip(state.scales * inverse_or_zero(state.model.norms), 1, most)


def _first_radius(point: Point, model: RFactor) -> Array:
    size, misfit = length(model.norms * point.u), lax.sqrt(2 * point.value)
    return lax.select(size > _LEAST_RADIUS * misfit, size, misfit)


def _gain(model: RFactor) -> Array:
    """The reduction that the Gauss-Newton step promises."""
    return dot(model.qtr, model.qtr) / 2


def _rounding(objective: Objective, point: Point, model: RFactor) -> Array:
    """Of the value. Residuals are differences, so their rounding follows the size of the model too."""
    misfit = lax.sqrt(2 * point.value)
    return rounding(objective, misfit * (misfit + inf_norm(model.norms * point.u)))


def _rate(objective: Objective, trip: Trip, old: RFactor, step: Array) -> tuple[Array, Array]:
    """The actual reduction over the predicted one, and the factor for the region should that be poor."""
    point, trial, move = trip.point, trip.trial, trip.trial.u - trip.point.u
    predicted, actual = reduction(old, step), point.value - trial.value
    resolution = _rounding(objective, point, old) + objective.eps**_UNRESOLVED * point.value
    slope = dot(point.grad, move)
    by_gradients = -(slope + dot(trial.grad, move)) / 2
    actual = lax.select((predicted <= resolution) & (lax.abs(actual) <= resolution), by_gradients, actual)
    usable = trip.usable
    if not objective.lean:  # which would pause at a column of zeros, or one that is not finite
        # Where a fading column underflows, the gradient is zero without a minimum, and there is no way back.
        faint = old.norms * trip.size < objective.eps**0.5 * lax.sqrt(2 * point.value)
        lost = (trip.model.norms == 0) & (old.norms > 0) & faint
        if objective.bounded:
            lost &= ~objective.blocked(trial.u, move)
        usable &= (actual < 0) | (lax.is_finite(_gain(trip.model)) & ~anywhere(lost))
    least = slope * inverse_or_zero(2 * (slope + actual))  # of the parabola with these values and this slope
    shrink = jnp.where(usable, jnp.clip(least, *_SHRINK), _SHRINK[0])
    return jnp.where(usable & (predicted > 0), actual / predicted, -1), shrink
