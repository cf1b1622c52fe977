"""Estimate the Newton step and the curvature from differences of the gradient, at one evaluation each.

The directions `s` are conjugate, so the Newton step is the sum of the steps along each (Nocedal and Wright,
theorem 5.1):

    p = -sum(s * g's / |s'H s|)

Curvatures count by their magnitudes, so that `p` leads downhill. The estimate ends early if negative
curvature leads to a lower value, and fails if it meets a kink. Unknowns on an active bound take no part.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from optcompile.base.arrays import FALSE, TRUE, PyTree, int32
from optcompile.base.trees import anywhere, dot, each, inf_norm, select
from optcompile.core.method import Line
from optcompile.core.objective import Objective, Point
from optcompile.core.termination import conjugate_directions, secants
from optcompile.core.termination.conjugate_directions import Basis, Gradients, Measurement
from optcompile.core.termination.monitor import Monitor
from optcompile.core.termination.secants import Secant, Spacing
from optcompile.core.tolerances import (
    ROUNDING,
    Tolerances,
    is_lost_in_rounding,
    least_measurable_curvature,
    relative,
    rounding_at_minimum,
    rounding_error,
)


class Estimate(NamedTuple):
    step: PyTree  # the sum so far
    directions: Basis | Gradients
    number: Array  # of the direction
    spacing: Spacing  # of its difference
    value_scale: Array  # the magnitude of the value, or the largest curvature if that is more
    least_curvature: Array  # so far, in a scaling that makes the Hessian's diagonal one
    sensitivity: PyTree  # of each slope to a move as large as the unknowns; infinite on an active bound
    negative: Array  # whether negative curvature has led to a lower value
    failed: Array  # whether a difference was kinked, or not finite

    @classmethod
    def blank(cls, objective: Objective, u: PyTree) -> "Estimate":
        zero = objective.dtype.type(0)
        zeros = each(jnp.zeros_like, u)
        return cls(
            step=zeros,
            directions=conjugate_directions.blank(objective, u),
            number=int32(0),
            spacing=Spacing.first(zero),
            value_scale=zero,
            least_curvature=zero,
            sensitivity=zeros,
            negative=FALSE,
            failed=FALSE,
        )


def advance(
    objective: Objective,
    tolerances: Tolerances,
    monitor: Monitor,
    old: Estimate,
    line: Line,
    point: Point,
    trial: Point,
    first: Array,
) -> tuple[Estimate, Line, Array]:
    """Take in the difference from `point` to `trial`, and choose the next. The `first` call only chooses.

    Also returns whether the estimate is complete. The line is then the Newton step, or leads off a saddle.
    """
    real = objective.dtype.type
    tiny = np.finfo(objective.dtype).tiny
    size = monitor.size(tolerances, point.u)
    free, to_bounds = _free(objective, tolerances, point, size)

    # Is this difference good, or must it be tried at another length?
    value_scale = old.value_scale + tiny / objective.eps**2  # so that no curvature underflows
    secant = Secant.between(objective, point, trial, monitor.largest, value_scale)
    spacing, retry = secants.adapted(objective, monitor, old.spacing, secant, point.value, value_scale)
    negative = _is_negative_curvature(objective, secant, point, trial, line) & ~first
    retry &= ~first & ~negative
    settled = ~retry & ~first
    usable = settled & lax.is_finite(secant.curvature + trial.value)
    secant = each(lambda x: jnp.where(usable, x, jnp.zeros((), x.dtype)), secant)
    failed = ~first & (old.failed | (settled & (spacing.kinked | ~usable)))

    # What it says of the curvature.
    curvature = lax.abs(secant.curvature)
    scaled_move = each(lax.div, secant.move, line.scaling)
    scaled_curvature = lax.select(secant.is_inflected, real(0), curvature / dot(scaled_move, scaled_move))
    # Along a straight line the step would be infinite. The value's rounding then stands in for the curvature.
    linear = curvature <= objective.eps**0.5 * lax.abs(secant.slope)
    measured = Measurement(
        secant=secant,
        pivot=lax.max(curvature, lax.select(linear, objective.eps * old.value_scale, real(0)) + tiny),
        first=first,
        settled=settled,
        number=lax.select(first, int32(0), old.number + settled.astype(np.int32)),
    )

    # Its part of the step, and the next direction.
    first_length = real(objective.eps**secants.FIRST_LENGTH_EXPONENT)
    directions: Basis | Gradients
    if isinstance(old.directions, Basis):
        singular = ~secant.resolved | (scaled_curvature < least_measurable_curvature(objective))
        at_zero = _at_zero(objective, point, line, old.step, monitor.largest)
        directions, line, used, done = conjugate_directions.by_basis(
            old.directions, point, measured, singular, free, at_zero, monitor.largest
        )
        # Differences leave the directions not quite conjugate, so take the slope where the step so far ends.
        slope_after_step = secant.slope + dot(old.step, secant.change)
        multiple = lax.select(used, -slope_after_step / measured.pivot, real(0))
    else:
        directions, line, multiple, done = conjugate_directions.by_gradients(
            objective, old.directions, line, point, measured, free, size
        )
        first_length = lax.select(
            first, first_length, lax.abs(old.spacing.length)
        )  # its directions are alike
        done |= failed & (directions.second_run > 0)  # which could no longer prove anything
    step = select(first, to_bounds, each(lambda x, s: x + multiple * s, old.step, secant.move))

    estimate = Estimate(
        step=select(negative, secant.move, step),
        directions=directions,
        number=measured.number,
        spacing=select(retry, spacing, Spacing.first(first_length)),
        value_scale=lax.select(first, lax.abs(point.value), lax.max(old.value_scale, curvature)),
        least_curvature=lax.select(first, real(1), jnp.fmin(old.least_curvature, scaled_curvature)),
        sensitivity=_sensitivity(old.sensitivity, secant, first, free),
        negative=negative,
        failed=failed,
    )
    length = _within_bounds(objective, point.u, line.direction, estimate.spacing.length * line.length)
    done |= negative
    line = line._replace(
        direction=select(done, estimate.step, line.direction), length=lax.select(done, real(1), length)
    )
    return estimate, select(negative, _off_saddle(line, point, secant, monitor.largest), line), done


def largest_curvature(point: Point, line: Line) -> Array:
    """The largest `H[i, i] * u[i]**2`, as far as it is known."""
    return inf_norm(each(lax.div, point.u, line.scaling)) ** 2


def flat_unknowns(
    objective: Objective, tolerances: Tolerances, estimate: Estimate, point: Point, largest: PyTree
) -> PyTree:
    """The free unknowns that show neither slope nor curvature, as a mask.

    A curvature shows if it changes the value measurably, or else puts the minimum within the tolerance.
    """

    def is_flat(sensitivity: Array, slope: Array, top: Array) -> Array:
        unseen = objective.eps**secants.FAINT_EXPONENT * lax.abs(point.value) / jnp.where(top > 0, top, 1)
        least = lax.min(unseen, lax.abs(slope) / tolerances.step)
        return ((lax.abs(slope) <= unseen) & (sensitivity <= least)).astype(slope.dtype)

    return objective.mask(each(is_flat, estimate.sensitivity, point.grad, largest))


def _at_zero(objective: Objective, point: Point, line: Line, last_step: Array, largest: Array) -> Array:
    """The unknowns whose own size gives no length for a difference.

    Once the value is zero, a small one may be closing in on an inflection, which only a longer move shows.
    """
    rounding = rounding_at_minimum(objective, point.value, largest_curvature(point, line))
    same_place = relative(last_step, lax.abs(point.u)) <= 2  # as where that curvature was measured
    value_is_zero = (lax.abs(point.value) <= rounding) & same_place
    small = (
        lax.abs(point.u)
        <= jnp.where(value_is_zero, objective.eps**secants.FIRST_LENGTH_EXPONENT, 0) * largest
    )
    return small | is_lost_in_rounding(objective, point.u, largest)


def _sensitivity(old: PyTree, secant: Secant, first: Array, free: PyTree) -> PyTree:
    """Only a quadratic counts. A long move can reach the edge of a plateau, and that is no curvature here."""
    quadratic = secant.resolved & secant.has_shape(secants.QUADRATIC)

    def updated(old: Array, change: Array, is_free: Array) -> Array:
        new = jnp.fmax(old, jnp.where(quadratic, lax.abs(change) / secant.extent, 0))
        return jnp.where(first, jnp.where(is_free, 0 * change, np.inf), new)

    return each(updated, old, secant.change, free)


def _is_negative_curvature(
    objective: Objective, secant: Secant, point: Point, trial: Point, line: Line
) -> Array:
    """Whether negative curvature outweighs the slope, and the value confirms it."""
    # Along a null space the unknowns' effects cancel, and leave their rounding in the value.
    effects = inf_norm(each(lax.div, secant.move, line.scaling))
    cancellation = rounding_error(objective, ROUNDING * effects * lax.sqrt(lax.abs(point.value)))
    rounding = rounding_at_minimum(objective, point.value, largest_curvature(point, line))
    lower = point.value - trial.value > rounding + cancellation
    return lower & (secant.curvature < -lax.abs(secant.slope)) & secant.has_shape(secants.ANY_POWER)


def _off_saddle(line: Line, point: Point, secant: Secant, largest: PyTree) -> Line:
    """Along negative curvature the slope gives no length, so go as far as a difference may."""
    size = each(lambda top: jnp.where(top > 0, top, 1), largest)
    value_scale = lax.abs(point.value) + lax.abs(secant.curvature) / relative(secant.move, size) ** 2
    return line._replace(
        length=jnp.maximum(secants.LONGEST / secant.extent, 1),
        scaling=each(lambda x: x * lax.rsqrt(value_scale), size),
    )


def _within_bounds(objective: Objective, u: PyTree, direction: PyTree, length: Array) -> Array:
    """This length along a direction, or the opposite if a bound is in the way."""
    if not objective.bounded:
        return length
    ahead = each(lambda x, d: x + length * d, u, direction)
    return lax.select(anywhere(each(lax.ne, ahead, objective.project(ahead))), -length, length)


def _free(objective: Objective, tolerances: Tolerances, point: Point, size: PyTree) -> tuple[PyTree, PyTree]:
    """The unknowns with no bound within the tolerance downhill, and the others' way to their bounds."""
    u = point.u
    if not objective.bounded:
        return each(lambda _: TRUE, u), each(jnp.zeros_like, u)
    signs = each(lambda g: -lax.sign(g), point.grad)
    nudged = each(lambda x, d, own: x + d * tolerances.reltol * own, u, signs, size)
    blocked = objective.blocked(nudged, signs)  # an unknown that has always been zero has no size
    free = each(lambda stop, low, high: ~stop & (low < high), blocked, objective.lower, objective.upper)
    to_bounds = each(
        lambda is_free, end, x: jnp.where(is_free, 0, end - x), free, objective.project(nudged), u
    )
    return free, to_bounds
