"""Directions that are conjugate with respect to the Hessian, from differences of the gradient along each.

Few unknowns are taken one at a time, each made conjugate to those before it, which factorises the Hessian
whatever the units. For more, the Hessian is equilibrated by random probes (Bradley and Murray, 2011), and
preconditioned conjugate gradients give the directions. They then run again from a random vector, since the
gradient may have no part along negative curvature (Royer, O'Neill and Wright, 2020).
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from optcompile.base.arrays import AnyArray, PyTree
from optcompile.base.hashing import jitter
from optcompile.base.hints import coarsened, restored
from optcompile.base.trees import anywhere, dot, each, inf_norm, select
from optcompile.core.objective import Objective
from optcompile.core.point import Course, Point
from optcompile.core.secants import Secant

_FEW = 32  # unknowns
_NEVER = np.int32(2 * _FEW)  # the turn of a direction that has been used, or whose unknown is held
SWEEPS = 9  # of equilibration
_ROUGH_SWEEPS = 6  # each halves the logarithm of the error in the scaling; the others average out the noise
_MOST_GRADIENTS = 100  # conjugate ones, in each run
_RESIDUAL = 1e-4  # at which the first run ends, relative to the gradient
_OVERLOOKED_PART = 1e-2  # the second ends at this share of what a random vector has along one direction


class Basis(NamedTuple):
    rows: AnyArray  # the directions
    turns: AnyArray  # the order in which they are due
    diagonal: AnyArray  # of the Hessian, so far


class Gradients(NamedTuple):
    residual: PyTree  # minus the model's gradient; zero for an unknown that is held
    norms: tuple[AnyArray, AnyArray]  # its scaled square, now and at the start of this run
    second_run: AnyArray  # the index at which that began, or zero


class Measurement(NamedTuple):
    """What a trip has found along the current direction."""

    secant: Secant  # zero unless it is to be used
    pivot: (
        AnyArray  # the curvature's magnitude, but at least the value's rounding where the slope is constant
    )
    opening: AnyArray  # whether there is no direction yet
    settled: AnyArray  # whether this one is done with
    index: AnyArray  # of the next


def blank(objective: Objective, u: PyTree) -> Basis | Gradients:
    zero, zeros, size = objective.dtype.type(0), each(jnp.zeros_like, u), objective.size
    if size <= _FEW and objective.coordinates.flat:
        return Basis(
            rows=jnp.zeros((size, size), objective.dtype), turns=np.zeros(size, np.int32), diagonal=zeros
        )
    return Gradients(residual=zeros, norms=(zero, zero), second_run=np.int32(0))


def by_basis(
    old: Basis,
    point: Point,
    new: Measurement,
    singular: AnyArray,
    free: AnyArray,
    at_zero: AnyArray,
    largest: AnyArray,
) -> tuple[Basis, Course, AnyArray, AnyArray]:
    """Make the remaining directions conjugate to the new one.

    A `singular` one would be a poor pivot, so it waits for the others. Meanwhile it is added to them, which
    gives a pivot even where the whole diagonal is zero, as for `x * y`. An unknown that is `at_zero` is moved
    by a share of its `largest` magnitude. Also returns whether the direction was used, and whether none
    remains.
    """
    u, move, change = point.u, new.secant.move, new.secant.change
    count, size = len(u), jnp.where(largest > 0, largest, 1)
    current = old.turns == old.turns.min()
    waiting = (old.turns < count) & ~current
    postponed = new.settled & singular & anywhere(waiting) & (new.secant.extent > 0)
    used = new.settled & ~postponed

    shares = (old.rows * change).sum(1) / lax.select(new.secant.curvature < 0, -new.pivot, new.pivot)
    extents = lax.abs(old.rows / jnp.maximum(largest, 1)).max(1)
    mixed = old.rows + jnp.where(waiting, extents / new.secant.extent, 0)[:, None] * move
    rows = select(used, old.rows - shares[:, None] * move, select(postponed, mixed, old.rows))
    turns = jnp.where(current & new.settled, jnp.where(postponed, old.turns + count, _NEVER), old.turns)
    diagonal = old.diagonal + jnp.where(used, change * (change / new.pivot), 0)

    lengths = jnp.where(at_zero, size, u)
    axes = Basis(
        rows=jnp.where(np.eye(count, dtype=bool) & free, lengths, 0),
        turns=jnp.where(free, np.arange(count, dtype=np.int32), _NEVER),
        diagonal=jnp.zeros_like(u),
    )
    basis = select(new.opening, axes, Basis(rows, turns, diagonal))
    # Without curvature, moving by its size changes the value by the slope's worth, or by all of it.
    plain = size * lax.rsqrt(lax.abs(point.grad) * size + (lax.abs(point.value) + np.finfo(u.dtype).tiny))
    scaling = jnp.where(basis.diagonal > 0, lax.rsqrt(basis.diagonal), plain)
    direction = jnp.where((basis.turns == basis.turns.min())[:, None], basis.rows, 0).sum(0)
    length = 1 / lax.max(inf_norm(direction / size), u.dtype.type(1))
    return basis, Course(direction, length, scaling), used, basis.turns.min() == _NEVER


def by_gradients(
    objective: Objective,
    old: Gradients,
    course: Course,
    point: Point,
    new: Measurement,
    free: PyTree,
    size: PyTree,
) -> tuple[Gradients, Course, AnyArray, AnyArray]:
    """A sweep, or a step of conjugate gradients (Nocedal and Wright, algorithm 5.3).

    Also returns the multiple of the move that joins the Newton step, and whether both runs are over.
    """
    real, index, change = objective.dtype.type, new.index, new.secant.change
    sweeping, descending, second = index < SWEEPS, index > SWEEPS, old.second_run > 0

    def swept(stored: AnyArray, y: AnyArray, g: AnyArray, x: AnyArray) -> AnyArray:
        scaling = restored(stored)
        lengths = scaling * (lax.abs(y) + objective.eps * lax.abs(g)) / lax.abs(course.length)
        scaling = jnp.where(new.settled & ~descending, equilibrated(scaling, lengths, index), scaling)
        return coarsened(jnp.where(new.opening, jnp.where(x > 0, x, 1), scaling))

    def preconditioned(residual: PyTree) -> PyTree:
        return each(lambda r, factor: r * factor * factor, residual, scaling)

    def stepped(movable: AnyArray, g: AnyArray, r: AnyArray, y: AnyArray) -> AnyArray:
        return jnp.where(movable, lax.select(descending, r - length * y, -g), 0)

    stored = each(swept, course.scaling, change, point.grad, size)
    scaling = each(restored, stored)
    length = lax.select(descending, dot(old.residual, new.secant.move) / new.pivot, real(0))
    indefinite = new.secant.curvature <= 0
    length = lax.select(second & indefinite, -length, length)
    residual = each(stepped, free, point.grad, old.residual, change)
    norm = dot(residual, preconditioned(residual))
    first_norm = lax.select(descending, old.norms[1], norm)

    least = lax.select(second, real(_OVERLOOKED_PART**2 / objective.size), real(_RESIDUAL**2))
    spent = index >= lax.max(old.second_run, np.int32(SWEEPS)) + min(2 * objective.size, _MOST_GRADIENTS)
    ended = spent | ~(norm > least * first_norm) | (descending & ~second & indefinite)
    ended &= new.settled & ~sweeping
    restart = ended & ~second
    random = each(lambda go, factor: jnp.where(go, jitter(factor, index) / factor, 0), free, scaling)
    residual = select(restart, random, residual)
    norms = select(restart, (real(objective.size),) * 2, (norm, first_norm))
    continuing = descending & ~restart
    kept = norm / old.norms[0]

    def aimed(movable: AnyArray, factor: AnyArray, down: AnyArray, last: AnyArray) -> AnyArray:
        probe = jnp.where(movable, factor * jitter(factor, index), 0)
        conjugate = down + jnp.where(continuing, kept * last, 0)
        return lax.select(new.opening | new.settled, lax.select(sweeping, probe, conjugate), last)

    direction = each(aimed, free, scaling, preconditioned(residual), course.direction)
    top = inf_norm(each(lambda movable, x, factor: jnp.where(movable, x / factor, 0), free, size, scaling))
    width = inf_norm(each(lax.div, direction, scaling))
    scale = lax.select(top > 0, top, real(1)) * jnp.where(width > 0, 1 / width, 0)
    second_run = lax.select(restart, index, lax.select(new.opening, np.int32(0), old.second_run))
    return (
        Gradients(residual, norms, second_run),
        Course(direction, scale, stored),
        lax.select(second, real(0), length),
        ended & second,
    )


def equilibrated(scaling: AnyArray, lengths: AnyArray, sweep: AnyArray) -> AnyArray:
    """Units in which the Hessian's rows are nearer to length one, given an estimate of their `lengths`."""
    real = scaling.dtype.type
    extreme = float(np.finfo(real).max) ** 0.45
    kept = lax.select(sweep <= _ROUGH_SWEEPS, real(0), real(0.5))
    square = kept + (1 - kept) * jnp.clip(lengths, 1 / extreme, extreme) ** 2
    return jnp.where(
        lengths > 0, jnp.clip(scaling * lax.rsqrt(lax.sqrt(square)), 1 / extreme, extreme), scaling
    )
