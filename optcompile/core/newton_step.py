"""Estimate the Newton step from differences of the gradient, at one evaluation for each direction.

The directions are conjugate, so the step is the sum of the steps along each, with curvatures by magnitude.
Few unknowns are taken one at a time, each made conjugate to those before it, which factorises the Hessian
whatever the units. For more, the Hessian is equilibrated by random probes (Bradley and Murray, 2011), and
preconditioned conjugate gradients give the directions. The length of a difference adapts until the change is
neither lost in rounding nor far from quadratic, as in Gill, Murray, Saunders and Wright (1983).
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from optcompile.base.arrays import Array, PyTree
from optcompile.base.hashing import jitter
from optcompile.base.hints import coarsened, computed_once, restored
from optcompile.base.trees import anywhere, dot, each, inf_norm, select
from optcompile.core.objective import Objective
from optcompile.core.point import Course, Point

_FEW = 32  # unknowns
SWEEPS = 9  # of equilibration
_ROUGH_SWEEPS = 6  # each halves the logarithm of the error in the scaling; the others average out the noise
_MOST_GRADIENTS = 100  # conjugate ones
_RESIDUAL = 1e-4  # at which conjugate gradients end, relative to the gradient
_RETRIES = 6  # of one difference
_SHORTENING = 1 / 32
_LONGEST = 0.1  # difference, of an unknown's largest magnitude or of one

# Powers of the precision: the first length of a difference; then, as shares of the value, the rise that it
# aims at, the least that it trusts, and the departure from a quadratic that it overlooks.
_SPACING, _AIMED, _FAINT, _OVERLOOKED = 1 / 3, 2 / 3, 3 / 4, 1 / 4


class _Basis(NamedTuple):
    rows: Array  # the directions; zero for an unknown that is held
    diagonal: Array  # of the Hessian, so far


class _Gradients(NamedTuple):
    residual: PyTree  # minus the model's gradient; zero for an unknown that is held
    norms: tuple[Array, Array]  # its scaled square, now and at first


class Estimate(NamedTuple):
    step: PyTree  # the sum so far
    directions: _Basis | _Gradients
    index: Array  # of the direction
    retries: Array  # of its difference; negative once that has been shortened
    spacing: Array  # the length of the difference, relative to the unknowns
    level: Array  # the scale of values: the objective's, or the largest rise; infinite if one was not finite
    softest: Array  # the least curvature so far, in a scaling that makes the Hessian's diagonal one


def blank(objective: Objective, u: PyTree) -> Estimate:
    zero, zeros, size = objective.dtype.type(0), each(jnp.zeros_like, u), objective.size
    directions = (
        _Basis(jnp.zeros((size, size), objective.dtype), zeros)
        if size <= _FEW and objective.coordinates.flat
        else _Gradients(zeros, (zero, zero))
    )
    return Estimate(zeros, directions, np.int32(0), np.int32(0), zero, zero, zero)


def advance(
    objective: Objective,
    old: Estimate,
    course: Course,
    point: Point,
    trial: Point,
    opening: Array,
    largest: PyTree,
    size: PyTree,
) -> tuple[Estimate, Course, Array]:
    """Take in the difference from `point` to `trial`, or begin if `opening`, and aim the next.

    Also returns whether the estimate is complete. The course is then the Newton step.
    """
    real, eps = objective.dtype.type, objective.eps
    move, change = each(lax.sub, trial.u, point.u), each(lax.sub, trial.grad, point.grad)
    bend, slope = dot(move, change), dot(move, point.grad)
    rise = trial.value - point.value - slope
    factor = computed_once(_adaptation(objective, old, rise, bend, move, largest))
    again, settled = ~opening & (factor != 1), ~opening & (factor == 1)
    usable = computed_once(settled & lax.is_finite(bend + trial.value))
    move, change, bend = each(lambda x: jnp.where(usable, x, 0), (move, change, bend))
    straight = lax.abs(bend) <= eps**0.5 * lax.abs(slope)
    least = lax.select(straight, eps * old.level, real(0)) + np.finfo(real).tiny
    index = lax.select(opening, np.int32(0), old.index + settled.astype(np.int32))
    index, curvature = computed_once((index, lax.max(lax.abs(bend), least)))
    scaled = each(lambda s, factor: s / restored(factor), move, course.scaling)

    free, settling = _free(objective, point, size)
    spacing = lax.select(again, old.spacing * factor, real(eps**_SPACING))
    difference = _Difference(move, change, bend, curvature, opening, settled, index)
    directions: _Basis | _Gradients
    if isinstance(old.directions, _Basis):
        length = lax.select(usable, -slope / curvature, real(0))
        directions, course, done = _by_basis(old.directions, point, difference, free, largest)
    else:
        directions, course, length, done = _by_gradients(
            objective, old.directions, course, point, difference, free, size
        )
        spacing = lax.select(settled, old.spacing, spacing)
    step = select(opening, settling, each(lambda x, s: x + length * s, old.step, move))

    perturbation = spacing * course.length
    if objective.bounded:
        ahead = each(lambda x, d: x + perturbation * d, point.u, course.direction)
        perturbation = lax.select(
            anywhere(each(lax.ne, ahead, objective.project(ahead))), -perturbation, perturbation
        )
    course = Course(
        select(done, step, course.direction), lax.select(done, real(1), perturbation), course.scaling
    )

    retries = lax.select(factor < 1, -lax.abs(old.retries) - np.int32(1), old.retries + np.int32(1))
    retries = lax.select(again, retries, np.int32(0))
    level = lax.select(usable | again, lax.max(old.level, lax.abs(bend)), real(np.inf))
    softest = jnp.fmin(old.softest, lax.abs(bend) / dot(scaled, scaled))
    level, softest = select(opening, (lax.abs(point.value), real(1)), (level, softest))
    return Estimate(step, directions, index, retries, spacing, level, softest), course, done


def _adaptation(
    objective: Objective, old: Estimate, rise: Array, bend: Array, move: PyTree, largest: PyTree
) -> Array:
    """The factor by which to repeat a difference, or one. `rise` is that of the value above its tangent."""
    real, eps = objective.dtype.type, objective.eps
    curvature = lax.abs(bend)
    quadratic = lax.abs(rise - 0.5 * bend) < 0.1 * curvature + eps**_OVERLOOKED * old.level
    # At an exact fit the value is rounding, and any move that can be measured rises by more.
    overshot = (
        (old.retries != 0) & (curvature > old.level) & (inf_norm(move) > eps**_AIMED * inf_norm(largest))
    )
    shorter = (overshot | ~quadratic) & (rise != 0) & (old.spacing * _SHORTENING > 4 * eps)
    extent = inf_norm(each(lambda s, top: s / lax.max(top, real(1)), move, largest))
    level = old.level + np.finfo(real).tiny / eps**2  # so that no rise underflows
    growth = lax.min(lax.sqrt(eps**_AIMED * level / curvature), lax.min(_LONGEST / extent, real(eps**-0.5)))
    longer = (curvature < eps**_FAINT * level) & (growth > 2) & (extent > 0) & (old.retries >= 0)
    factor = lax.select(shorter, real(_SHORTENING), lax.select(longer, growth, real(1)))
    return lax.select(lax.abs(old.retries) < _RETRIES, factor, real(1))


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


class _Difference(NamedTuple):
    move: PyTree  # this and the next two are zero unless it is to be used
    change: PyTree  # in the gradient
    bend: Array  # their product
    curvature: Array  # its magnitude, but at least the value's rounding where the slope does not change
    opening: Array
    settled: Array  # whether its direction is done with
    index: Array  # of the next direction


def _by_basis(
    old: _Basis, point: Point, difference: _Difference, free: Array, largest: Array
) -> tuple[_Basis, Course, Array]:
    move, change, bend, curvature, opening, _, index = difference
    u, count, size = point.u, len(move), jnp.where(largest > 0, largest, 1)
    shares = (old.rows * change).sum(1) / lax.select(bend < 0, -curvature, curvature)
    axes = jnp.where(np.eye(count, dtype=bool) & free, jnp.where(u == 0, size, u), 0)
    rows = lax.select(opening, axes, old.rows - shares[:, None] * move)
    diagonal = jnp.where(opening, 0, old.diagonal + change * (change / curvature))
    # Without curvature, moving by its size changes the value by the slope's worth, or by all of it.
    plain = size * lax.rsqrt(lax.abs(point.grad) * size + (lax.abs(point.value) + np.finfo(u.dtype).tiny))
    scaling = jnp.where(diagonal > 0, lax.rsqrt(diagonal), plain)
    direction = lax.dynamic_index_in_dim(rows, index.astype(np.uint32), keepdims=False)
    length = 1 / lax.max(inf_norm(direction / size), u.dtype.type(1))
    return _Basis(rows, diagonal), Course(direction, length, scaling), index >= count


def _by_gradients(
    objective: Objective,
    gradients: _Gradients,
    course: Course,
    point: Point,
    difference: _Difference,
    free: PyTree,
    size: PyTree,
) -> tuple[_Gradients, Course, Array, Array]:
    """Also returns the multiple of the move that joins the step."""
    move, change, bend, curvature, opening, settled, index = difference
    real, (old, (norm, first)) = objective.dtype.type, gradients
    sweeping, descending = index < SWEEPS, index > SWEEPS

    def swept(stored: Array, y: Array, g: Array, x: Array) -> Array:
        scaling = restored(stored)
        lengths = scaling * (lax.abs(y) + objective.eps * lax.abs(g)) / lax.abs(course.length)
        scaling = jnp.where(settled & ~descending, equilibrated(scaling, lengths, index), scaling)
        return coarsened(jnp.where(opening, jnp.where(x > 0, x, 1), scaling))

    stored = each(swept, course.scaling, change, point.grad, size)
    scaling = each(restored, stored)
    length = lax.select(descending, dot(old, move) / curvature, real(0))
    residual = each(
        lambda go, g, r, y: jnp.where(go, lax.select(descending, r - length * y, -g), 0),
        free, point.grad, old, change,
    )  # fmt: skip
    steepest = each(lambda r, factor: r * factor * factor, residual, scaling)
    new_norm = dot(residual, steepest)
    kept, first = lax.select(descending, new_norm / norm, real(0)), lax.select(descending, first, new_norm)

    def aimed(go: Array, factor: Array, down: Array, last: Array) -> Array:
        probe = jnp.where(go, factor * jitter(factor, index), 0)
        return lax.select(
            opening | settled, lax.select(sweeping, probe, down + jnp.where(descending, kept * last, 0)), last
        )

    direction = each(aimed, free, scaling, steepest, course.direction)
    top = inf_norm(each(lambda go, x, factor: jnp.where(go, x / factor, 0), free, size, scaling))
    width = inf_norm(each(lax.div, direction, scaling))
    scale = lax.select(top > 0, top, real(1)) * jnp.where(width > 0, 1 / width, 0)
    spent = index >= SWEEPS + min(2 * objective.size, _MOST_GRADIENTS)
    done = settled & ~sweeping & (spent | ~(new_norm > _RESIDUAL**2 * first) | (descending & (bend <= 0)))
    return _Gradients(residual, (new_norm, first)), Course(direction, scale, stored), length, done


def equilibrated(scaling: Array, lengths: Array, sweep: Array) -> Array:
    """Units in which the Hessian's rows are nearer to length one, given an estimate of their `lengths`."""
    real = scaling.dtype.type
    extreme = float(np.finfo(real).max) ** 0.45
    kept = lax.select(sweep <= _ROUGH_SWEEPS, real(0), real(0.5))
    square = kept + (1 - kept) * jnp.clip(lengths, 1 / extreme, extreme) ** 2
    return jnp.where(
        lengths > 0, jnp.clip(scaling * lax.rsqrt(lax.sqrt(square)), 1 / extreme, extreme), scaling
    )
