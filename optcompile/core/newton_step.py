"""Estimate the Newton step and the curvature from differences of the gradient, at one evaluation each.

The directions are conjugate, so the step is the sum of the steps along each, with curvatures by magnitude.
Few unknowns are taken one at a time, each made conjugate to those before it, which factorises the Hessian
whatever the units. For more, the Hessian is equilibrated by random probes (Bradley and Murray, 2011), and
preconditioned conjugate gradients give the directions. They then run again from a random vector, since the
gradient may have no part along negative curvature (Royer, O'Neill and Wright, 2020).

The length of a difference adapts until the change is neither lost in rounding nor far from quadratic, as in
Gill, Murray, Saunders and Wright (1983). Across a kink there is no such length, and the estimate fails.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from optcompile.base.arrays import Array, PyTree
from optcompile.base.hashing import jitter
from optcompile.base.hints import coarsened, computed_once, restored
from optcompile.base.trees import anywhere, dot, each, inf_norm, select
from optcompile.core.measures import has_vanished, narrowest, relative, rounding_at_minimum, tolerance
from optcompile.core.objective import Objective
from optcompile.core.point import Course, Point

_FEW = 32  # unknowns
_NEVER = np.int32(2 * _FEW)
SWEEPS = 9  # of equilibration
_ROUGH_SWEEPS = 6  # each halves the logarithm of the error in the scaling; the others average out the noise
_MOST_GRADIENTS = 100  # conjugate ones, in each run
_RESIDUAL = 1e-4  # at which the first run ends, relative to the gradient
_OVERLOOKED_PART = 1e-2  # the second ends at this share of what a random vector has along one direction
_RETRIES = 6  # of one difference, each way
_SHORTENING = 1 / 32
_LONGEST = 0.1  # difference, of an unknown's largest magnitude or of one

# Powers of the precision: the first length of a difference; then, as shares of the value, the rise that it
# aims at, the least that it trusts, and the departure from a quadratic that could be noise.
_SPACING, _AIMED, _FAINT, _NOISE = 1 / 3, 2 / 3, 3 / 4, 1 / 4

# Along a difference, the rise above the tangent over the change in slope is 1/k for a power k. So it is 1 at
# a kink, 1/2 for a quadratic and 1/3 at an inflection.
_QUADRATIC = (0.4, 0.6)
_ANY_POWER = (0.1, 1.1)
_DEPARTURE = 0.02  # from 1/2, beyond which a shorter difference is worth its evaluation


class _Basis(NamedTuple):
    rows: Array  # the directions
    turns: Array  # the order in which they are due; `_NEVER` once one is used, or if its unknown is held
    diagonal: Array  # of the Hessian, so far


class _Gradients(NamedTuple):
    residual: PyTree  # minus the model's gradient; zero for an unknown that is held
    norms: tuple[Array, Array]  # its scaled square, now and at the start of this run
    second_run: Array  # the index at which that began, or zero


class Estimate(NamedTuple):
    step: PyTree  # the sum so far
    directions: _Basis | _Gradients
    index: Array  # of the direction
    retries: Array  # of its difference; negative once that has been shortened
    spacing: Array  # the length of the difference, relative to the unknowns; negative once mirrored
    kinked: Array  # whether it looked like a kink, at the last length that could tell
    level: Array  # the scale of values: the objective's, or the largest rise
    softest: Array  # the least curvature so far, in a scaling that makes the Hessian's diagonal one
    response: (
        PyTree  # of each slope to a move as large as the unknowns, coarsened; infinite for one that is held
    )
    negative: Array  # whether negative curvature has led to a lower value
    failed: Array  # whether a difference was kinked, or not finite


def blank(objective: Objective, u: PyTree) -> Estimate:
    zero, zeros, size = objective.dtype.type(0), each(jnp.zeros_like, u), objective.size
    directions = (
        _Basis(rows=jnp.zeros((size, size), objective.dtype), turns=np.zeros(size, np.int32), diagonal=zeros)
        if size <= _FEW and objective.coordinates.flat
        else _Gradients(residual=zeros, norms=(zero, zero), second_run=np.int32(0))
    )
    return Estimate(
        step=zeros,
        directions=directions,
        index=np.int32(0),
        retries=np.int32(0),
        spacing=zero,
        kinked=np.False_,
        level=zero,
        softest=zero,
        response=each(coarsened, zeros),
        negative=np.False_,
        failed=np.False_,
    )


class _Difference(NamedTuple):
    """From the point to a trial."""

    move: PyTree
    change: PyTree  # in the gradient
    slope: Array  # at the point, times the move
    curvature: Array  # the move times the change
    rise: Array  # of the value above its tangent
    extent: Array  # of the move, relative to the unknowns' reach

    def has_shape(self, limits: tuple[float, float]) -> Array:
        ratio = self.rise / self.curvature
        return (limits[0] < ratio) & (ratio < limits[1])

    @property
    def is_inflected(self) -> Array:
        """Whether the curvature grows from nothing at the point, as that of a cube or a fourth power does."""
        return (self.curvature > 0) & self.has_shape((_ANY_POWER[0], _QUADRATIC[0]))


class _Direction(NamedTuple):
    """What a trip adds to the factorisation."""

    difference: _Difference  # zero unless it is to be used
    pivot: Array  # the curvature's magnitude, but at least the value's rounding where the slope is constant
    opening: Array
    settled: Array  # whether this direction is done with
    index: Array  # of the next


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

    Also returns whether the estimate is complete. The course is then the Newton step, or a way off a saddle.
    """
    real, eps, tiny = objective.dtype.type, objective.eps, np.finfo(objective.dtype).tiny
    free, to_bounds = _free(objective, point, size)
    move, change = each(lax.sub, trial.u, point.u), each(lax.sub, trial.grad, point.grad)
    slope = dot(move, point.grad)
    difference = _Difference(
        move=move,
        change=change,
        slope=slope,
        curvature=dot(move, change),
        rise=trial.value - point.value - slope,
        extent=inf_norm(each(lambda s, top: s / lax.max(top, real(1)), move, largest)),
    )
    level = old.level + tiny / eps**2  # so that no rise underflows
    resolved = lax.abs(difference.curvature) >= eps**_FAINT * level
    is_kink = (difference.curvature > 0) & difference.has_shape((_QUADRATIC[1], _ANY_POWER[1]))
    kinked = lax.select(resolved, is_kink, old.kinked)
    factor = computed_once(_adaptation(objective, old, difference, point.value, level, resolved, largest))
    again, settled = ~opening & (factor != 1), ~opening & (factor == 1)
    usable = computed_once(settled & lax.is_finite(difference.curvature + trial.value))
    difference = each(lambda x: jnp.where(usable, x, 0), difference)
    move, change, slope, curvature, _, extent = difference

    scaled = each(lambda s, factor: s / restored(factor), move, course.scaling)
    softness = lax.select(
        difference.is_inflected & resolved, real(0), lax.abs(curvature) / dot(scaled, scaled)
    )
    straight = lax.abs(curvature) <= eps**0.5 * lax.abs(slope)
    pivot = lax.max(lax.abs(curvature), lax.select(straight, eps * old.level, real(0)) + tiny)
    index = lax.select(opening, np.int32(0), old.index + settled.astype(np.int32))
    direction = _Direction(difference, computed_once(pivot), opening, settled, computed_once(index))
    spacing = lax.select(again, old.spacing * factor, real(eps**_SPACING))
    directions: _Basis | _Gradients
    if isinstance(old.directions, _Basis):
        singular = ~resolved | (softness < narrowest(objective))
        directions, course, used, done = _by_basis(
            objective, old.directions, point, direction, singular, free, largest
        )
        length = lax.select(used, -(slope + dot(old.step, change)) / pivot, real(0))
    else:
        directions, course, length, done = _by_gradients(
            objective, old.directions, course, point, direction, free, size
        )
        spacing = lax.select(settled, lax.abs(old.spacing), spacing)
        done |= old.failed & ~opening & (directions.second_run > 0)  # which could prove nothing
    step = select(opening, to_bounds, each(lambda x, s: x + length * s, old.step, move))

    quadratic = resolved & difference.has_shape(_QUADRATIC)

    def responded(stored: Array, y: Array, movable: Array) -> Array:
        response = jnp.fmax(restored(stored), jnp.where(quadratic, lax.abs(y) / extent, 0))
        return coarsened(jnp.where(opening, jnp.where(movable, 0 * y, np.inf), response))

    retries = lax.select(lax.abs(factor) < 1, lax.min(old.retries, np.int32(0)), old.retries)
    retries += lax.select((lax.abs(factor) < 1) | (retries < 0), np.int32(-1), np.int32(1))
    negative = (curvature < -lax.abs(slope)) & difference.has_shape(_ANY_POWER)
    negative &= trial.value < point.value - rounding_at_minimum(
        objective, point.value, stiffness(point, course)
    )
    estimate = Estimate(
        step=step,
        directions=directions,
        index=index,
        retries=lax.select(again, retries, np.int32(0)),
        spacing=spacing,
        kinked=again & kinked,
        level=lax.select(opening, lax.abs(point.value), lax.max(old.level, lax.abs(curvature))),
        softest=lax.select(opening, real(1), jnp.fmin(old.softest, softness)),
        response=each(responded, old.response, change, free),
        negative=negative,
        failed=~opening & (old.failed | (settled & (kinked | ~usable))),
    )
    length = _inward(objective, point.u, course.direction, spacing * course.length)
    course = Course(select(done, step, course.direction), lax.select(done, real(1), length), course.scaling)
    escape = _escape(point, difference, largest)
    return estimate, select(negative, escape, course), done | negative


def _escape(point: Point, difference: _Difference, largest: PyTree) -> Course:
    """Along negative curvature, where the slope gives no length: as far as a difference may go."""
    size = each(lambda top: jnp.where(top > 0, top, 1), largest)
    level = lax.abs(point.value) + lax.abs(difference.curvature) / relative(difference.move, size) ** 2
    return Course(
        direction=difference.move,
        length=jnp.maximum(_LONGEST / difference.extent, 1),
        scaling=each(lambda x: coarsened(x * lax.rsqrt(level)), size),
    )


def stiffness(point: Point, course: Course) -> Array:
    """The largest `H[i, i] * u[i]**2`, as far as it is known."""
    return inf_norm(each(lambda x, factor: x / restored(factor), point.u, course.scaling)) ** 2


def flat_unknowns(objective: Objective, estimate: Estimate, point: Point, largest: PyTree) -> PyTree:
    """The free unknowns that show neither slope nor curvature, as a mask.

    A curvature shows if it changes the value measurably, or else puts the minimum within the tolerance.
    """

    def is_flat(stored: Array, slope: Array, top: Array) -> Array:
        unseen = objective.eps**_FAINT * lax.abs(point.value) / jnp.where(top > 0, top, 1)
        least = lax.min(unseen, lax.abs(slope) / tolerance(objective))
        return ((lax.abs(slope) <= unseen) & (restored(stored) <= least)).astype(slope.dtype)

    return objective.mask(each(is_flat, estimate.response, point.grad, largest))


def _adaptation(
    objective: Objective,
    old: Estimate,
    difference: _Difference,
    value: Array,
    level: Array,
    resolved: Array,
    largest: PyTree,
) -> Array:
    """The factor by which to repeat a difference, or one."""
    real, eps = objective.dtype.type, objective.eps
    curvature = lax.abs(difference.curvature)
    departure = lax.abs(difference.rise - difference.curvature / 2)
    too_long = ~(departure < _DEPARTURE * curvature + eps**_NOISE * lax.abs(value) + eps**_FAINT * level)
    # Far from zero, a move that changes the value much is not local. But at an exact fit, every move does.
    share = inf_norm(difference.move) / inf_norm(largest)
    inexact = curvature * (eps**_AIMED / share) ** 2 < lax.abs(value)
    overshot = (old.retries <= 0) & inexact & (curvature > eps**_NOISE * lax.abs(value))
    overshot |= (old.retries != 0) & (curvature > old.level)
    too_long |= overshot & (share > objective.machine_eps**0.5)

    # Any other shape may be noise, which fades over a longer move, or else a feature that a shorter resolves.
    doubtful = resolved & ~difference.has_shape((_ANY_POWER[0], _QUADRATIC[1])) & ~old.failed
    growth = lax.select(doubtful, real(1 / _SHORTENING), lax.sqrt(eps**_AIMED * level / curvature))
    growth = lax.select(old.retries < _RETRIES - 1, lax.min(growth, real(eps**-0.5)), growth)
    growth = lax.min(growth, _LONGEST / difference.extent)
    longer = (~resolved | doubtful) & ~too_long & (growth > 2) & (difference.extent > 0)
    longer &= (old.retries >= 0) & (old.retries < _RETRIES)
    shorter = (
        (too_long | doubtful)
        & (difference.rise != 0)
        & (lax.abs(old.spacing) * _SHORTENING > objective.machine_eps)
    )
    shorter &= old.retries > -_RETRIES
    mirror = resolved & difference.is_inflected & (old.spacing > 0)  # the other side may curve downwards
    return jnp.select([longer, shorter, mirror], [growth, real(_SHORTENING), real(-1)], real(1))


def _inward(objective: Objective, u: PyTree, direction: PyTree, length: Array) -> Array:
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


def _by_basis(
    objective: Objective,
    old: _Basis,
    point: Point,
    new: _Direction,
    singular: Array,
    free: Array,
    largest: Array,
) -> tuple[_Basis, Course, Array, Array]:
    """Make the remaining directions conjugate to the new one.

    A `singular` one would be a poor pivot, so it waits for the others. Meanwhile it is added to them, which
    gives a pivot even where the whole diagonal is zero, as for `x * y`. Also returns whether the direction
    was used, and whether none remains.
    """
    u, move, change = point.u, new.difference.move, new.difference.change
    count, size = len(u), jnp.where(largest > 0, largest, 1)
    current = old.turns == old.turns.min()
    waiting = (old.turns < count) & ~current
    postponed = new.settled & singular & anywhere(waiting)
    used = new.settled & ~postponed

    shares = (old.rows * change).sum(1) / lax.select(new.difference.curvature < 0, -new.pivot, new.pivot)
    mixed = old.rows + waiting[:, None] * _row(old.rows, current)
    rows = select(used, old.rows - shares[:, None] * move, select(postponed, mixed, old.rows))
    turns = jnp.where(current & new.settled, jnp.where(postponed, old.turns + count, _NEVER), old.turns)
    diagonal = old.diagonal + jnp.where(used, change * (change / new.pivot), 0)

    lengths = jnp.where((u == 0) | has_vanished(objective, u, largest), size, u)
    axes = _Basis(
        rows=jnp.where(np.eye(count, dtype=bool) & free, lengths, 0),
        turns=jnp.where(free, np.arange(count, dtype=np.int32), _NEVER),
        diagonal=jnp.zeros_like(u),
    )
    basis = select(new.opening, axes, _Basis(rows, turns, diagonal))
    # Without curvature, moving by its size changes the value by the slope's worth, or by all of it.
    plain = size * lax.rsqrt(lax.abs(point.grad) * size + (lax.abs(point.value) + np.finfo(u.dtype).tiny))
    scaling = jnp.where(basis.diagonal > 0, lax.rsqrt(basis.diagonal), plain)
    direction = _row(basis.rows, basis.turns == basis.turns.min())
    length = 1 / lax.max(inf_norm(direction / size), u.dtype.type(1))
    return basis, Course(direction, length, scaling), used, basis.turns.min() == _NEVER


def _row(rows: Array, chosen: Array) -> Array:
    return jnp.where(chosen[:, None], rows, 0).sum(0)


def _by_gradients(
    objective: Objective,
    old: _Gradients,
    course: Course,
    point: Point,
    new: _Direction,
    free: PyTree,
    size: PyTree,
) -> tuple[_Gradients, Course, Array, Array]:
    """A sweep, or a step of conjugate gradients (Nocedal and Wright, algorithm 5.3).

    Also returns the multiple of the move that joins the Newton step, and whether both runs are over.
    """
    real, index, change = objective.dtype.type, new.index, new.difference.change
    sweeping, descending, second = index < SWEEPS, index > SWEEPS, old.second_run > 0

    def swept(stored: Array, y: Array, g: Array, x: Array) -> Array:
        scaling = restored(stored)
        lengths = scaling * (lax.abs(y) + objective.eps * lax.abs(g)) / lax.abs(course.length)
        scaling = jnp.where(new.settled & ~descending, equilibrated(scaling, lengths, index), scaling)
        return coarsened(jnp.where(new.opening, jnp.where(x > 0, x, 1), scaling))

    def preconditioned(residual: PyTree) -> PyTree:
        return each(lambda r, factor: r * factor * factor, residual, scaling)

    def stepped(movable: Array, g: Array, r: Array, y: Array) -> Array:
        return jnp.where(movable, lax.select(descending, r - length * y, -g), 0)

    stored = each(swept, course.scaling, change, point.grad, size)
    scaling = each(restored, stored)
    length = lax.select(descending, dot(old.residual, new.difference.move) / new.pivot, real(0))
    indefinite = new.difference.curvature <= 0
    length = lax.select(second & indefinite, -length, length)
    residual = each(stepped, free, point.grad, old.residual, change)
    norm = dot(residual, preconditioned(residual))
    first_norm = lax.select(descending, old.norms[1], norm)

    least = lax.select(second, real(_OVERLOOKED_PART**2 / objective.size), real(_RESIDUAL**2))
    spent = index >= lax.max(old.second_run, np.int32(SWEEPS)) + min(2 * objective.size, _MOST_GRADIENTS)
    ended = spent | ~(norm > least * first_norm) | (descending & ~second & indefinite)
    ended &= new.settled & ~sweeping
    restart = ended & ~second
    random = each(
        lambda movable, factor: jnp.where(movable, jitter(factor, index) / factor, 0), free, scaling
    )
    residual = select(restart, random, residual)
    norms = select(restart, (dot(random, preconditioned(random)),) * 2, (norm, first_norm))
    continuing = descending & ~restart
    kept = norm / old.norms[0]

    def aimed(movable: Array, factor: Array, down: Array, last: Array) -> Array:
        probe = jnp.where(movable, factor * jitter(factor, index), 0)
        conjugate = down + jnp.where(continuing, kept * last, 0)
        return lax.select(new.opening | new.settled, lax.select(sweeping, probe, conjugate), last)

    direction = each(aimed, free, scaling, preconditioned(residual), course.direction)
    top = inf_norm(each(lambda movable, x, factor: jnp.where(movable, x / factor, 0), free, size, scaling))
    width = inf_norm(each(lax.div, direction, scaling))
    scale = lax.select(top > 0, top, real(1)) * jnp.where(width > 0, 1 / width, 0)
    second_run = lax.select(restart, index, lax.select(new.opening, np.int32(0), old.second_run))
    return (
        _Gradients(residual, norms, second_run),
        Course(direction, scale, stored),
        lax.select(second, real(0), length),
        ended & second,
    )


def equilibrated(scaling: Array, lengths: Array, sweep: Array) -> Array:
    """Units in which the Hessian's rows are nearer to length one, given an estimate of their `lengths`."""
    real = scaling.dtype.type
    extreme = float(np.finfo(real).max) ** 0.45
    kept = lax.select(sweep <= _ROUGH_SWEEPS, real(0), real(0.5))
    square = kept + (1 - kept) * jnp.clip(lengths, 1 / extreme, extreme) ** 2
    return jnp.where(
        lengths > 0, jnp.clip(scaling * lax.rsqrt(lax.sqrt(square)), 1 / extreme, extreme), scaling
    )
