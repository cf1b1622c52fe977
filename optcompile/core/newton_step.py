"""Estimate the Newton step and the curvature from differences of the gradient, at one evaluation each.

The directions are conjugate, so the step is the sum of the steps along each, with curvatures by magnitude.
The estimate ends early if negative curvature leads to a lower value, and fails if it meets a kink.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from optcompile.base.arrays import AnyArray, PyTree
from optcompile.base.hints import coarsened, computed_once, restored
from optcompile.base.trees import anywhere, dot, each, inf_norm, select
from optcompile.core import conjugate_directions, secants
from optcompile.core.conjugate_directions import Basis, Gradients, Measurement
from optcompile.core.measures import (
    ROUNDING,
    has_vanished,
    narrowest,
    relative,
    rounding,
    rounding_at_minimum,
    tolerance,
)
from optcompile.core.monitor import Monitor
from optcompile.core.objective import Objective
from optcompile.core.point import Course, Point
from optcompile.core.secants import Secant, Spacing


class Estimate(NamedTuple):
    step: PyTree  # the sum so far
    directions: Basis | Gradients
    index: AnyArray  # of the direction
    search: Spacing  # for the length of its difference
    level: AnyArray  # the scale of values: the objective's, or the largest curvature
    softest: AnyArray  # the least curvature so far, in a scaling that makes the Hessian's diagonal one
    response: PyTree  # of each slope to a move as large as the unknowns, coarsened; infinite if it is held
    negative: AnyArray  # whether negative curvature has led to a lower value
    failed: AnyArray  # whether a difference was kinked, or not finite


def blank(objective: Objective, u: PyTree) -> Estimate:
    zero, zeros = objective.dtype.type(0), each(jnp.zeros_like, u)
    return Estimate(
        step=zeros,
        directions=conjugate_directions.blank(objective, u),
        index=np.int32(0),
        search=Spacing.first(zero),
        level=zero,
        softest=zero,
        response=each(coarsened, zeros),
        negative=np.False_,
        failed=np.False_,
    )


def advance(
    objective: Objective,
    old: Estimate,
    course: Course,
    point: Point,
    trial: Point,
    opening: AnyArray,
    monitor: Monitor,
) -> tuple[Estimate, Course, AnyArray]:
    """Take in the difference from `point` to `trial`, or begin if `opening`, and aim the next.

    Also returns whether the estimate is complete. The course is then the Newton step, or a way off a saddle.
    """
    real, eps, tiny = objective.dtype.type, objective.eps, np.finfo(objective.dtype).tiny
    largest, size = monitor.magnitudes, monitor.size(objective, point.u)
    free, to_bounds = _free(objective, point, size)

    # Is this difference good, or must it be tried at another length?
    level = old.level + tiny / eps**2  # so that no curvature underflows
    secant = Secant.between(objective, point, trial, largest, level)
    search, again = secants.adapted(objective, old.search, secant, point.value, level, monitor)
    negative = _leads_down(objective, secant, point, trial, course) & ~opening
    again &= ~opening & ~negative
    settled = ~again & ~opening
    usable = computed_once(settled & lax.is_finite(secant.curvature + trial.value))
    secant = each(lambda x: jnp.where(usable, x, jnp.zeros((), x.dtype)), secant)
    failed = ~opening & (old.failed | (settled & (search.kinked | ~usable)))

    # What it says of the curvature.
    curvature = lax.abs(secant.curvature)
    scaled = each(lambda s, factor: s / restored(factor), secant.move, course.scaling)
    softness = lax.select(secant.is_inflected, real(0), curvature / dot(scaled, scaled))
    straight = curvature <= eps**0.5 * lax.abs(secant.slope)
    pivot = lax.max(curvature, lax.select(straight, eps * old.level, real(0)) + tiny)
    index = lax.select(opening, np.int32(0), old.index + settled.astype(np.int32))
    measured = Measurement(secant, computed_once(pivot), opening, settled, computed_once(index))

    # Its part of the step, and the next direction.
    length = real(eps**secants.SPACING)
    directions: Basis | Gradients
    if isinstance(old.directions, Basis):
        singular = ~secant.resolved | (softness < narrowest(objective))
        at_zero = _at_zero(objective, point, course, old.step, largest)
        directions, course, used, done = conjugate_directions.by_basis(
            old.directions, point, measured, singular, free, at_zero, largest
        )
        multiple = lax.select(used, -(secant.slope + dot(old.step, secant.change)) / pivot, real(0))
    else:
        directions, course, multiple, done = conjugate_directions.by_gradients(
            objective, old.directions, course, point, measured, free, size
        )
        length = lax.select(opening, length, lax.abs(old.search.length))  # these directions are alike
        done |= failed & (directions.second_run > 0)  # which could no longer prove anything
    step = select(opening, to_bounds, each(lambda x, s: x + multiple * s, old.step, secant.move))
    step = select(negative, secant.move, step)
    search = select(again, search, Spacing.first(length))

    estimate = Estimate(
        step=step,
        directions=directions,
        index=index,
        search=search,
        level=lax.select(opening, lax.abs(point.value), lax.max(old.level, curvature)),
        softest=lax.select(opening, real(1), jnp.fmin(old.softest, softness)),
        response=_response(old.response, secant, opening, free),
        negative=negative,
        failed=failed,
    )
    length = _inward(objective, point.u, course.direction, search.length * course.length)
    done |= negative
    course = Course(select(done, step, course.direction), lax.select(done, real(1), length), course.scaling)
    return estimate, select(negative, _escape(course, point, secant, largest), course), done


def stiffness(point: Point, course: Course) -> AnyArray:
    """The largest `H[i, i] * u[i]**2`, as far as it is known."""
    return inf_norm(each(lambda x, factor: x / restored(factor), point.u, course.scaling)) ** 2


def flat_unknowns(objective: Objective, estimate: Estimate, point: Point, largest: PyTree) -> PyTree:
    """The free unknowns that show neither slope nor curvature, as a mask.

    A curvature shows if it changes the value measurably, or else puts the minimum within the tolerance.
    """

    def is_flat(response: AnyArray, slope: AnyArray, top: AnyArray) -> AnyArray:
        unseen = objective.eps**secants.FAINT * lax.abs(point.value) / jnp.where(top > 0, top, 1)
        least = lax.min(unseen, lax.abs(slope) / tolerance(objective))
        return ((lax.abs(slope) <= unseen) & (restored(response) <= least)).astype(slope.dtype)

    return objective.mask(each(is_flat, estimate.response, point.grad, largest))


def _at_zero(
    objective: Objective, point: Point, course: Course, last_step: AnyArray, largest: AnyArray
) -> AnyArray:
    """The unknowns whose own size gives no length for a difference.

    Once the value is zero, a small one may be closing in on an inflection, which only a longer move shows.
    """
    is_zero = lax.abs(point.value) <= rounding_at_minimum(objective, point.value, stiffness(point, course))
    is_zero &= relative(last_step, lax.abs(point.u)) <= 2  # or else the stiffness is that of another place
    small = lax.abs(point.u) <= jnp.where(is_zero, objective.eps**secants.SPACING, 0) * largest
    return small | has_vanished(objective, point.u, largest)


def _response(old: PyTree, secant: Secant, opening: AnyArray, free: PyTree) -> PyTree:
    """Only a quadratic counts. A long move can reach the edge of a plateau, and that is no curvature here."""
    quadratic = secant.resolved & secant.has_shape(*secants.QUADRATIC)

    def updated(stored: AnyArray, change: AnyArray, movable: AnyArray) -> AnyArray:
        response = jnp.fmax(restored(stored), jnp.where(quadratic, lax.abs(change) / secant.extent, 0))
        return coarsened(jnp.where(opening, jnp.where(movable, 0 * change, np.inf), response))

    return each(updated, old, secant.change, free)


def _leads_down(objective: Objective, secant: Secant, point: Point, trial: Point, course: Course) -> AnyArray:
    """Whether negative curvature outweighs the slope, and the value confirms it."""
    # Along a null space the unknowns' effects cancel, and leave their rounding in the value.
    effects = inf_norm(each(lambda s, factor: s / restored(factor), secant.move, course.scaling))
    cancelled = rounding(objective, ROUNDING * effects * lax.sqrt(lax.abs(point.value)))
    least = rounding_at_minimum(objective, point.value, stiffness(point, course)) + cancelled
    lower = point.value - trial.value > least
    return lower & (secant.curvature < -lax.abs(secant.slope)) & secant.has_shape(*secants.ANY_POWER)


def _escape(course: Course, point: Point, secant: Secant, largest: PyTree) -> Course:
    """Along negative curvature, where the slope gives no length: as far as a difference may go."""
    size = each(lambda top: jnp.where(top > 0, top, 1), largest)
    level = lax.abs(point.value) + lax.abs(secant.curvature) / relative(secant.move, size) ** 2
    return course._replace(
        length=jnp.maximum(secants.LONGEST / secant.extent, 1),
        scaling=each(lambda x: coarsened(x * lax.rsqrt(level)), size),
    )


def _inward(objective: Objective, u: PyTree, direction: PyTree, length: AnyArray) -> AnyArray:
    """This length along a direction, or the opposite if a bound is in the way."""
    if not objective.bounded:
        return length
    ahead = each(lambda x, d: x + length * d, u, direction)
    return lax.select(anywhere(each(lax.ne, ahead, objective.project(ahead))), -length, length)


def _free(objective: Objective, point: Point, size: PyTree) -> tuple[PyTree, PyTree]:
    """The unknowns that no bound holds within the tolerance downhill, and the others' way to their bounds."""
    u = point.u
    if not objective.bounded:
        return each(lambda _: np.True_, u), each(jnp.zeros_like, u)
    signs = each(lambda g: -lax.sign(g), point.grad)
    nudged = each(lambda x, d, own: x + d * objective.reltol * own, u, signs, size)
    blocked = objective.blocked(nudged, signs)  # an unknown that has always been zero has no size
    free = each(lambda stop, low, high: ~stop & (low < high), blocked, objective.lower, objective.upper)
    return free, each(lambda go, end, x: jnp.where(go, 0, end - x), free, objective.project(nudged), u)
