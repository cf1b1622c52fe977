"""The iteration of Levenberg-Marquardt: it judges a step, resizes the region, and measures convergence."""

from typing import ClassVar, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from optcompile.base.arrays import PyTree
from optcompile.base.hints import computed_once
from optcompile.base.trees import anywhere, dot, each, inf_norm, norm, select
from optcompile.core import Objective, Outcome, Point, ReturnCode, Tolerances, Traits
from optcompile.core.codes import NO_MINIMUM
from optcompile.core.descent import Acceptance, Evaluated, NewtonStep, Search, Trial
from optcompile.core.method import Line
from optcompile.core.termination.gradient_test import describe_step
from optcompile.core.termination.monitor import Monitor
from optcompile.core.tolerances import relative, rounding_at_minimum, rounding_error
from optcompile.linalg.triangular import inverse_or_zero
from optcompile.problem.model import RESIDUAL_MATRIX
from optcompile.solvers.levenberg_marquardt.linear_model import LinearModel, Region, Weighting
from optcompile.solvers.levenberg_marquardt.scaling import RowScaling, ScaledEquations

# Moré's thresholds on the ratio, and his limits on the factor by which a poor step shrinks the region
_ACCEPTED = 1e-4
_POOR = 0.25
_GOOD = 0.75
_SHRINK = (0.1, 0.5)

_NEAR_ZERO = 1e-3  # of the residuals' norm: a start this small, in column units, gives no radius
_LEAST_FLOOR = 1e-4  # of a robust loss's curvature, over its slope
_FLOOR_FACTOR = 4  # by which a good step lowers that floor, and any other raises it
_LONG_STEP = 0.1  # of an unknown's size: such a step may be on its way to infinity, however little it gains

_UNRESOLVED_EXPONENT = 0.6  # a relative change below the precision to this power is measured by gradients

_MESSAGES = {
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


class _State(NamedTuple):
    model: PyTree  # what the `LinearModel` keeps of the iterate
    scales: Array
    radius: Array
    floor: Array  # of a robust loss's curvature. At one, the steps are those of reweighted least squares.
    scaling: RowScaling | None  # for the next evaluation of a square system
    scaled: ScaledEquations | None  # at the iterate

    @property
    def region(self) -> Region:
        return Region(scales=self.scales, radius=self.radius)


class TrustRegion(Search):
    linear: LinearModel
    scales_rows: bool

    small_steps: ClassVar[int] = 5
    has_newton_step: ClassVar[bool] = True

    @property
    def traits(self) -> Traits:
        return Traits(
            needs=frozenset({RESIDUAL_MATRIX}), form="vector", messages=_MESSAGES, usual_iterations=4
        )

    @property
    def fallback(self) -> "TrustRegion":
        return TrustRegion(self.linear.fallback, self.scales_rows)

    def blank(self, objective: Objective, u: Array) -> _State:
        one = objective.dtype.type(1)
        return _State(
            model=self.linear.blank(u),
            scales=jnp.zeros_like(u),
            radius=one,
            floor=one,
            scaling=RowScaling.at(u) if self.scales_rows else None,
            scaled=ScaledEquations.blank(u) if self.scales_rows else None,
        )

    def propose(
        self, objective: Objective, point: Point, state: _State, wanted: Array
    ) -> tuple[Array, _State]:
        return self.linear.next_point(objective, point.u, state.model, state.region), state

    def evaluate(self, objective: Objective, u: Array, state: _State) -> Evaluated:
        weighting = Weighting(floor=state.floor, scaling=state.scaling)
        found = self.linear.linearize(objective, objective.project(u), weighting)
        needs_fallback = found.needs_fallback | self.linear.has_given_up(state.model)
        return Evaluated(point=found.point, model=(found.model, found.scaled), needs_fallback=needs_fallback)

    def update(
        self, objective: Objective, trial: Trial, state: _State, line: Line
    ) -> tuple[_State, Line, Acceptance]:
        linear = self.linear
        stale = linear.is_stale(state.model)
        stepped = trial.proposed & ~stale
        model, scaled = trial.model
        with_old_weights = _merit(trial.point, state.scaled)
        trial = trial._replace(
            current=_merit(trial.current, state.scaled), point=_merit(trial.point, scaled), model=model
        )

        # Accept or refuse the step, and resize the region. Both points must have the iterate's weights.
        compared = trial._replace(point=trial.point._replace(value=with_old_weights.value))
        step = state.model.norms * (trial.point.u - trial.current.u)
        predicted = linear.predicted_reduction(state.model, step)
        usable = linear.is_usable(objective, trial, state.model)
        ratio, shrink = computed_once(_ratio(objective, compared, state.model.norms, predicted, usable))
        accepted = stepped & (ratio > _ACCEPTED)
        step_norm = norm(state.region.relative_scales(state.model.norms) * step)
        radius = lax.select(stepped, _resized(state.radius, step_norm, ratio, shrink), state.radius)
        floor = state.floor
        if objective.loss != "linear":
            factor = jnp.where(ratio > _GOOD, 1 / _FLOOR_FACTOR, _FLOOR_FACTOR)
            floor = lax.select(stepped, jnp.clip(floor * factor, _LEAST_FLOOR, 1), floor)

        # Scale the region to the columns at the iterate. It begins afresh at a restart; and after a steep
        # start, when it remembers columns that have since shrunk beyond comparison.
        at_iterate = trial.restarts_here | accepted | (trial.proposed & stale)
        first_radius = _first_radius(trial.point, trial.model.norms, linear.unlimited_from_zero)
        afresh = trial.restarts_here | (accepted & (objective.eps**0.5 * radius > first_radius))
        if scaled is not None and state.scaled is not None:
            afresh |= at_iterate & (scaled.is_scaled != state.scaled.is_scaled)
        radius = lax.select(afresh, first_radius, radius)
        scales = jnp.where(afresh, 0, state.scales)
        scales = lax.select(at_iterate, lax.max(scales, trial.model.norms), scales)

        model = linear.kept(objective, trial, state.model, at_iterate, Region(scales, radius))
        acceptance = Acceptance(
            accepted=accepted,
            ends_iteration=stepped | ~trial.finite,
            missed=linear.missed_entry(model),
            may_rise=None if state.scaled is None else state.scaled.is_scaled,
        )
        new = _State(
            model=model,
            scales=scales,
            radius=radius,
            floor=floor,
            scaling=None if state.scaling is None else state.scaling.after(trial),
            scaled=select(at_iterate, scaled, state.scaled),
        )
        return new, line, acceptance

    def newton_step(
        self, objective: Objective, tolerances: Tolerances, point: Point, state: _State, monitor: Monitor
    ) -> NewtonStep:
        """The Gauss-Newton step, and whether `J'J` can stand for the Hessian.

        `J'J` omits the sum of each residual times its Hessian. Unless the residuals are zero, that term
        decides whether this is a minimum along the null space of `J`, or at a start that is stationary.
        """
        norms = state.model.norms
        point = _merit(point, state.scaled)
        gauss_newton = self.linear.gauss_newton(state.model)
        step = gauss_newton.step * inverse_or_zero(norms)
        curvature = _largest_curvature(point, norms)
        measures = describe_step(
            objective, tolerances, monitor, point, step, gauss_newton.reduction, curvature
        )

        full_rank = gauss_newton.full_rank & ~anywhere((norms == 0) & objective.free(point.u, point.grad))
        stationary_start = (objective.iteration == 0) & (gauss_newton.reduction == 0) & anywhere(norms > 0)
        exact_fit = (point.value == 0) & ~monitor.gradient_underflows
        long = relative(step, monitor.size(tolerances, point.u)) > _LONG_STEP
        origin = monitor.origin
        misleading = origin.seems_unbounded(objective, point, curvature) | origin.is_lost(objective, point)
        if state.scaled is not None:
            # The scaled squares start near one. They share only their roots with those of the problem.
            is_scaled = state.scaled.is_scaled
            measures = measures._replace(first=jnp.where(is_scaled, tolerances.step, measures.first))
            depends_on_weights = is_scaled & (~full_rank | anywhere(norms == 0))
            full_rank &= ~depends_on_weights
            misleading |= depends_on_weights
        return NewtonStep(
            step=measures._replace(noise=_value_rounding(objective, point, norms)),
            reliable=~long & ((full_rank & ~stationary_start) | exact_fit),
            misleading=misleading,
        )

    def annotated(
        self, objective: Objective, tolerances: Tolerances, outcome: Outcome, state: _State, monitor: Monitor
    ) -> Outcome:
        """Name the free unknowns that the data leave open, and those that may be on a plateau."""
        point = _merit(outcome.point, state.scaled)
        norms = state.model.norms
        dependent = self.linear.dependent(state.model)
        if dependent is None:
            return outcome._replace(undetermined=jnp.zeros(point.u.shape, np.int8))
        gauss_newton = self.linear.gauss_newton(state.model)
        # However nearly dependent the columns are, a step that has converged shows that they are not.
        converged = self.newton_step(objective, tolerances, outcome.point, state, monitor).step.short
        dependent &= ~(gauss_newton.full_rank & converged)
        zero = (norms == 0) & objective.free(point.u, point.grad)
        least = objective.eps**0.5 * lax.sqrt(2 * point.value)
        effect = norms * monitor.size(tolerances, point.u)  # on the residuals, of changing it by all its size
        negligible = (effect < least) & (lax.abs(gauss_newton.step) > least)
        undetermined = dependent | zero | negligible

        # The test for a plateau probes the unknowns in `flat`: those of these that have no effect here. If
        # there are none, it probes the dependent ones, as of a peak that has shrunk onto one point. An exact
        # fit is a minimum anyway.
        flat = each(lax.bitwise_and, outcome.flat, objective.mask(undetermined.astype(objective.dtype)))
        inexact = point.value > _exact_fit_value(objective, point, norms)
        suspect = objective.mask((dependent & inexact).astype(objective.dtype))
        missed = self.linear.missed_entry(state.model)
        return outcome._replace(
            undetermined=(undetermined & lax.is_finite(gauss_newton.reduction)).astype(np.int8),
            flat=select(anywhere(flat), flat, suspect),
            missed=None if missed is None else missed.astype(np.int8),
        )


def _merit(point: Point, scaled: ScaledEquations | None) -> Point:
    """The point with the value and the gradient of what the steps minimise."""
    return point if scaled is None else scaled.merit(point)


def _ratio(
    objective: Objective, trial: Trial, norms: Array, predicted: Array, usable: Array
) -> tuple[Array, Array]:
    """The actual reduction over the predicted one, and the factor for the radius should that be poor."""
    current = trial.current
    move = trial.point.u - current.u
    slope = dot(current.grad, move)

    # Where rounding hides the reduction, the trapezoid rule gives it from the gradients.
    actual = current.value - trial.point.value
    resolution = (
        _value_rounding(objective, current, norms) + objective.eps**_UNRESOLVED_EXPONENT * current.value
    )
    hidden = (predicted <= resolution) & (lax.abs(actual) <= resolution)
    actual = lax.select(hidden, -(slope + dot(trial.point.grad, move)) / 2, actual)
    ratio = jnp.where(predicted > 0, actual / predicted, -1)
    # Once the residuals are lost in the rounding of the largest, only the step itself can see the smaller
    # ones.
    exact_fit = lax.max(current.value, trial.point.value) <= _exact_fit_value(objective, current, norms)
    ratio = jnp.where(exact_fit, 1, ratio)

    # The minimum of the parabola with this slope and both values: Moré's equation 4.5.
    shrink = jnp.clip(slope * inverse_or_zero(2 * (slope + actual)), *_SHRINK)
    # A step uphill is refused anyway, and its parabola holds whatever the Jacobian is there.
    usable = trial.finite & ((actual < 0) | usable)
    return jnp.where(usable, ratio, -1), jnp.where(usable, shrink, _SHRINK[0])


def _resized(radius: Array, step_norm: Array, ratio: Array, shrink: Array) -> Array:
    kept_or_grown = lax.select(ratio > _GOOD, lax.max(radius, 2 * step_norm), radius)
    return lax.select(ratio > _POOR, kept_or_grown, shrink * jnp.fmin(step_norm, radius))


def _first_radius(point: Point, norms: Array, unlimited: bool) -> Array:
    """`|D u|`. If that is about zero, the residuals' norm, or no limit."""
    size = norm(norms * point.u)
    residual_norm = lax.sqrt(2 * point.value)
    from_zero = size.dtype.type(np.inf) if unlimited else residual_norm
    return lax.select(size > _NEAR_ZERO * residual_norm, size, from_zero)


def _largest_curvature(point: Point, norms: Array) -> Array:
    """The largest `(J'J)[i, i] * u[i]**2`."""
    return inf_norm(norms * point.u) ** 2


def _exact_fit_value(objective: Objective, point: Point, norms: Array) -> Array:
    """The value that rounding the unknowns can leave of an exact fit."""
    return rounding_at_minimum(objective, 0 * point.value, _largest_curvature(point, norms))


def _value_rounding(objective: Objective, point: Point, norms: Array) -> Array:
    """Residuals are differences of a model and data, so their rounding follows the size of the model too."""
    residual_norm = lax.sqrt(2 * point.value)
    model_size = inf_norm(norms * point.u)
    terms = residual_norm * (residual_norm + model_size) + rounding_error(objective, model_size) * model_size
    return rounding_error(objective, terms)
