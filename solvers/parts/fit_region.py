"""What the dense and the sparse Levenberg-Marquardt share: Moré's scaled trust region, and its verdicts.

A state has the region's `scales` and `radius`, a robust loss's `floor`, and a `model` of the residuals with
the `norms` of the Jacobian's columns and the Gauss-Newton step `newton`, in units that make those one.
"""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from optcompile.base.arrays import AnyArray
from optcompile.base.hashing import jitter
from optcompile.base.hints import computed_once
from optcompile.base.trees import anywhere, dot, each, inf_norm, select
from optcompile.core import Objective, Outcome, Point
from optcompile.core.descent import Prediction, Trip
from optcompile.core.measures import relative, rounding, rounding_at_minimum, seems_unbounded
from optcompile.core.monitor import Monitor
from optcompile.core.termination import describe_step
from optcompile.linalg.triangular import inverse_or_zero
from optcompile.solvers.parts.damping import length

SMALL_STEPS = 5  # in a row, after which the termination test runs

# The actual reduction over the predicted one at which a step is taken, and is poor or good: Moré's values.
_ACCEPTED, _POOR, _GOOD = 1e-4, 0.25, 0.75
_SHRINK = (0.1, 0.5)  # the limits on the factor by which a poor step shrinks the region
_LEAST_RADIUS = 1e-3  # at the start, over the residuals' norm, for a u0 at or near zero
_LEAST_FLOOR, _FLOOR_STEP = 1e-4, 4  # of a robust loss's curvature over its slope; good steps lower it
_UNRESOLVED = 0.6  # a relative change in the value below the precision to this power is measured by gradients
_ASYMMETRY = 0.2  # the precision to this power, of the first step: its square must exceed `reltol**1.5`
_LONG_STEP = 0.1  # of an unknown's size: such a step may be on its way to infinity, however little it gains


def region_weights(scales: AnyArray, norms: AnyArray) -> AnyArray:
    """Of the region's norm, for steps in units of the columns' present lengths."""
    most = np.finfo(scales.dtype).max ** (1 / 3)  # so that squares stay finite
    return jnp.clip(scales * inverse_or_zero(norms), 1, most)


def first_radius(point: Point, norms: AnyArray, from_zero: AnyArray | None = None) -> AnyArray:
    """The size of the start. If that is about zero, the radius is `from_zero`, or the residuals' norm."""
    size, misfit = length(norms * point.u), lax.sqrt(2 * point.value)
    return lax.select(size > _LEAST_RADIUS * misfit, size, misfit if from_zero is None else from_zero)


def asymmetry(
    objective: Objective, u: AnyArray, norms: AnyArray, change: AnyArray, full_rank: AnyArray
) -> AnyArray:
    """An irregular addition to the first step, which makes this `change` in the residuals.

    Gauss-Newton steps keep any symmetry of the start, and so can lead to a saddle, whose negative curvature
    they cannot see. Off that symmetry the saddle repels them (Lee, Simchowitz, Jordan and Recht, 2016).
    Without `full_rank` the termination test looks at the curvature, and the step stays the shortest.
    """
    lengths = lax.min(change / u.size**0.5, norms * jnp.where(u == 0, 1, lax.abs(u)))
    return jnp.where(
        (objective.iteration == 0) & full_rank,
        objective.eps**_ASYMMETRY * lengths * jitter(u, np.int32(0)),
        0,
    )


def rate(
    objective: Objective, trip: Trip, norms: AnyArray, predicted: AnyArray, finite: Callable[[], AnyArray]
) -> tuple[AnyArray, AnyArray]:
    """The actual reduction over the predicted one, and the factor for the region should that be poor.

    `norms` are those at the point, and `finite` tells whether the model at the trial is.
    """
    point, trial, move = trip.point, trip.trial, trip.trial.u - trip.point.u
    actual = point.value - trial.value
    resolution = _rounding(objective, point, norms) + objective.eps**_UNRESOLVED * point.value
    slope = dot(point.grad, move)
    by_gradients = -(slope + dot(trial.grad, move)) / 2
    actual = lax.select((predicted <= resolution) & (lax.abs(actual) <= resolution), by_gradients, actual)
    # Once the residuals are lost in the rounding of the largest, only Newton's step can see the smaller ones.
    exact = lax.max(point.value, trial.value) <= _exact_fit(objective, point, norms)
    usable = trip.usable
    if not objective.lean:  # which would pause at a column of zeros, or one that is not finite
        # Where a fading column underflows, the gradient is zero without a minimum, and there is no way back.
        faint = norms * trip.size < objective.eps**0.5 * lax.sqrt(2 * point.value)
        lost = (trip.model.norms == 0) & (norms > 0) & faint
        if objective.bounded:
            lost &= ~objective.blocked(trial.u, move)
        usable &= (actual < 0) | (finite() & ~anywhere(lost))
    least = slope * inverse_or_zero(2 * (slope + actual))  # of the parabola with these values and this slope
    shrink = jnp.where(usable, jnp.clip(least, *_SHRINK), _SHRINK[0])
    ratio = jnp.where(exact, 1, jnp.where(predicted > 0, actual / predicted, -1))
    return jnp.where(usable, ratio, -1), shrink


def resized(
    objective: Objective, state: Any, step: AnyArray, rating: tuple[AnyArray, AnyArray], counts: AnyArray
) -> tuple[AnyArray, AnyArray, AnyArray]:
    """Whether a step with this `rate` is taken; and, if it `counts`, a new radius and floor."""
    step_norm = length(region_weights(state.scales, state.model.norms) * step)
    ratio, shrink = computed_once(rating[0]), rating[1]
    taken, good = ratio > _ACCEPTED, ratio > _GOOD
    radius = lax.select(good, lax.max(state.radius, 2 * step_norm), state.radius)
    radius = lax.select(ratio > _POOR, radius, shrink * jnp.fmin(step_norm, state.radius))
    floor = state.floor
    if objective.loss != "linear":
        floor = jnp.clip(floor * jnp.where(good, 1 / _FLOOR_STEP, _FLOOR_STEP), _LEAST_FLOOR, 1)
    return taken, *select(counts, (radius, floor), (state.radius, state.floor))


def prediction(
    objective: Objective, point: Point, model: Any, monitor: Monitor, reduction: AnyArray, full_rank: AnyArray
) -> Prediction:
    """That of the Gauss-Newton step, which would lower the value by `reduction`.

    `J'J` lacks the residuals' own curvature. Unless they are zero, that decides along its null space, and at
    a start that is stationary already.
    """
    newton = model.newton * inverse_or_zero(model.norms)
    stiffness = _stiffness(point, model.norms)
    step = describe_step(objective, monitor, point, newton, reduction, stiffness)
    step = step._replace(noise=_rounding(objective, point, model.norms))
    full_rank &= ~anywhere((model.norms == 0) & objective.free(point.u, point.grad))
    stationary_start = (objective.iteration == 0) & (reduction == 0) & anywhere(model.norms > 0)
    long = relative(newton, monitor.size(objective, point.u)) > _LONG_STEP
    exact = (point.value == 0) & ~monitor.has_faded
    far = seems_unbounded(objective, monitor.origin, point, stiffness)
    far |= monitor.origin.is_lost(objective, point)
    return Prediction(step, reliable=~long & ((full_rank & ~stationary_start) | exact), far=far)


def with_undetermined(
    objective: Objective, outcome: Outcome, model: Any, monitor: Monitor, dependent: AnyArray
) -> Outcome:
    """Name the free unknowns that are `dependent` on others, or on which the residuals hardly depend."""
    point = outcome.point
    least = objective.eps**0.5 * lax.sqrt(2 * point.value)
    absent = (model.norms == 0) & objective.free(point.u, point.grad)
    negligible = (model.norms * monitor.size(objective, point.u) < least) & (lax.abs(model.newton) > least)
    inexact = point.value > _exact_fit(objective, point, model.norms)
    suspect = objective.mask((dependent & inexact).astype(objective.dtype))
    undetermined = dependent | absent | negligible
    flat = each(lax.bitwise_and, outcome.flat, objective.mask(undetermined.astype(objective.dtype)))
    return outcome._replace(
        undetermined=undetermined.astype(np.int8), flat=select(anywhere(flat), flat, suspect)
    )


def _stiffness(point: Point, norms: AnyArray) -> AnyArray:
    return inf_norm(norms * point.u) ** 2


def _exact_fit(objective: Objective, point: Point, norms: AnyArray) -> AnyArray:
    """The value that rounding the unknowns can leave."""
    return rounding_at_minimum(objective, 0 * point.value, _stiffness(point, norms))


def _rounding(objective: Objective, point: Point, norms: AnyArray) -> AnyArray:
    """Of the value. Residuals are differences, so their rounding follows the size of the model too."""
    misfit = lax.sqrt(2 * point.value)
    model = inf_norm(norms * point.u)
    return rounding(objective, misfit * (misfit + model) + rounding(objective, model) * model)
