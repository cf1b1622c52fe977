"""What the dense and the sparse Levenberg-Marquardt share: Moré's scaled trust region, and its verdicts.

A state has the region's `scales` and `radius`, a robust loss's `floor`, and a `model` of the residuals with
the `norms` of the Jacobian's columns and the Gauss-Newton step `newton`, in units that make those one.
"""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from optcompile.base.arrays import Array
from optcompile.base.hints import computed_once
from optcompile.base.trees import anywhere, dot, inf_norm, select
from optcompile.core import Objective, Point, ReturnCode, first_code
from optcompile.core.descent import Trip
from optcompile.core.measures import relative, rounding
from optcompile.core.termination import Monitor, Prediction
from optcompile.linalg.triangular import inverse_or_zero
from optcompile.solvers.parts.damping import length

SMALL_STEPS = 5  # in a row, after which the termination test runs

# The actual reduction over the predicted one at which a step is taken, and is poor or good: Moré's values.
_ACCEPTED, _POOR, _GOOD = 1e-4, 0.25, 0.75
_SHRINK = (0.1, 0.5)  # the limits on the factor by which a poor step shrinks the region
_LEAST_RADIUS = 1e-3  # at the start, over the residuals' norm, for a u0 at or near zero
_LEAST_FLOOR, _FLOOR_STEP = 1e-4, 4  # of a robust loss's curvature over its slope; good steps lower it
_UNRESOLVED = 0.6  # a relative change in the value below the precision to this power is measured by gradients


def region_weights(scales: Array, norms: Array) -> Array:
    """Of the region's norm, for steps in units of the columns' present lengths."""
    most = np.finfo(scales.dtype).max ** (1 / 3)  # so that squares stay finite
    return jnp.clip(scales * inverse_or_zero(norms), 1, most)


def first_radius(point: Point, norms: Array, from_zero: Array | None = None) -> Array:
    """The size of the start. If that is about zero, the radius is `from_zero`, or the residuals' norm."""
    size, misfit = length(norms * point.u), lax.sqrt(2 * point.value)
    return lax.select(size > _LEAST_RADIUS * misfit, size, misfit if from_zero is None else from_zero)


def rate(
    objective: Objective, trip: Trip, norms: Array, predicted: Array, finite: Callable[[], Array]
) -> tuple[Array, Array]:
    """The actual reduction over the predicted one, and the factor for the region should that be poor.

    `norms` are those at the point, and `finite` tells whether the model at the trial is.
    """
    point, trial, move = trip.point, trip.trial, trip.trial.u - trip.point.u
    actual = point.value - trial.value
    resolution = _rounding(objective, point, norms) + objective.eps**_UNRESOLVED * point.value
    slope = dot(point.grad, move)
    by_gradients = -(slope + dot(trial.grad, move)) / 2
    actual = lax.select((predicted <= resolution) & (lax.abs(actual) <= resolution), by_gradients, actual)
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
    return jnp.where(usable & (predicted > 0), actual / predicted, -1), shrink


def resized(
    objective: Objective, state: Any, step: Array, rating: tuple[Array, Array], counts: Array
) -> tuple[Array, Array, Array]:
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


def prediction(objective: Objective, point: Point, model: Any, gain: Array, size: Array) -> Prediction:
    """That of the Gauss-Newton step, which would lower the value by `gain`."""
    relative_step = relative(model.newton, model.norms * size)
    extent, remainder = inf_norm(model.norms * point.u), relative(point.u, size)
    return Prediction(
        relative_step, gain, _rounding(objective, point, model.norms), extent * extent, remainder
    )


def unless_fled(objective: Objective, point: Point, model: Any, monitor: Monitor, code: Array) -> Array:
    """The code, given that an unknown is at no minimum if it has run off until the model ignores it."""
    fled = _faded(objective, point, model, lax.abs(point.u)) & (lax.abs(point.u) > monitor.origin.size)
    return first_code(((code == ReturnCode.Success) & anywhere(fled), ReturnCode.Stalled), otherwise=code)


def without_effect(objective: Objective, point: Point, model: Any, monitor: Monitor) -> Array:
    """The free unknowns on which the residuals do not depend, or hardly."""
    size = monitor.size(objective, point.u)
    absent = (model.norms == 0) & objective.free(point.u, point.grad)
    return absent | _faded(objective, point, model, size)


def _faded(objective: Objective, point: Point, model: Any, size: Array) -> Array:
    """The unknowns that the fit would move, but whose whole size hardly changes the residuals."""
    least = objective.eps**0.5 * lax.sqrt(2 * point.value)
    return (model.norms * size < least) & (lax.abs(model.newton) > least)


def _rounding(objective: Objective, point: Point, norms: Array) -> Array:
    """Of the value. Residuals are differences, so their rounding follows the size of the model too."""
    misfit = lax.sqrt(2 * point.value)
    return rounding(objective, misfit * (misfit + inf_norm(norms * point.u)))
