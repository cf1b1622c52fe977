"""Directions that are conjugate with respect to the Hessian, from differences of the gradient along each.

Few unknowns are taken one at a time, and each axis is made conjugate to those before it, by the Gram-Schmidt
process in the Hessian's inner product. That factorises the Hessian, whatever the units.

For more, the Hessian is equilibrated by random probes (Bradley and Murray, 2011), and preconditioned
conjugate gradients give the directions. They then run again from a random vector, since the gradient may have
no part along negative curvature (Royer, O'Neill and Wright, 2020).

Each call takes in one difference, and returns the line along which to take the next.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from optcompile.base.arrays import PyTree, int32
from optcompile.base.hashing import jitter
from optcompile.base.trees import anywhere, dot, each, inf_norm, select
from optcompile.core.method import Line
from optcompile.core.objective import Objective, Point
from optcompile.core.termination.secants import Secant

_FEW = 32  # unknowns
_NEVER = int32(2 * _FEW)  # the turn of a direction that has been used, or whose unknown is not free
SWEEPS = 9  # of equilibration
_ROUGH_SWEEPS = 6  # each halves the logarithm of the error in the scaling; the others average out the noise
_MOST_GRADIENTS = 100  # conjugate ones, in each run
_RESIDUAL = 1e-4  # at which the first run ends, relative to the gradient
_OVERLOOKED_PART = 1e-2  # the second ends at this share of what a random vector has along one direction


class Basis(NamedTuple):
    rows: Array  # the directions
    turns: Array  # the order in which they are due
    diagonal: Array  # of the Hessian, so far


class Gradients(NamedTuple):
    residual: PyTree  # minus the model's gradient; zero for an unknown that is not free
    norm: Array  # its square, under the preconditioner
    first_norm: Array  # that at the start of this run
    second_run: Array  # the number at which that began, or zero


class Measurement(NamedTuple):
    """What a pass has found along the current direction."""

    secant: Secant  # zero unless it is to be used
    pivot: Array  # the curvature's magnitude, but at least the value's rounding where the slope is constant
    first: Array  # whether there is no direction yet
    settled: Array  # whether this one is done with
    number: Array  # of the next


def blank(objective: Objective, u: PyTree) -> Basis | Gradients:
    size = objective.size
    zero = objective.dtype.type(0)
    zeros = each(jnp.zeros_like, u)
    if size <= _FEW and objective.coordinates.flat:
        return Basis(
            rows=jnp.zeros((size, size), objective.dtype), turns=jnp.zeros(size, np.int32), diagonal=zeros
        )
    return Gradients(residual=zeros, norm=zero, first_norm=zero, second_run=int32(0))


def by_basis(
    old: Basis, point: Point, new: Measurement, singular: Array, free: Array, at_zero: Array, largest: Array
) -> tuple[Basis, Line, Array, Array]:
    """Make the remaining directions conjugate to the new one.

    A `singular` one would be a poor pivot, so it waits for the others. Meanwhile it is added to them, which
    gives a pivot even where the whole diagonal is zero, as for `x * y`. An unknown that is `at_zero` is moved
    by a share of its `largest` magnitude. Also returns whether the direction was used, and whether none
    remains.
    """
    u = point.u
    secant = new.secant
    count = len(u)
    size = jnp.where(largest > 0, largest, 1)
    current = old.turns == old.turns.min()
    waiting = (old.turns < count) & ~current
    postponed = new.settled & singular & anywhere(waiting) & (secant.extent > 0)
    used = new.settled & ~postponed

    shares = (old.rows * secant.change).sum(1) / lax.select(secant.curvature < 0, -new.pivot, new.pivot)
    conjugated = old.rows - shares[:, None] * secant.move
    extents = lax.abs(old.rows / jnp.maximum(largest, 1)).max(1)
    mixed = old.rows + jnp.where(waiting, extents / secant.extent, 0)[:, None] * secant.move
    updated = Basis(
        rows=select(used, conjugated, select(postponed, mixed, old.rows)),
        turns=jnp.where(current & new.settled, jnp.where(postponed, old.turns + count, _NEVER), old.turns),
        diagonal=old.diagonal + jnp.where(used, secant.change * (secant.change / new.pivot), 0),
    )
    axes = Basis(
        rows=jnp.where(np.eye(count, dtype=bool) & free, jnp.where(at_zero, size, u), 0),
        turns=jnp.where(free, np.arange(count, dtype=np.int32), _NEVER),
        diagonal=jnp.zeros_like(u),
    )
    basis = select(new.first, axes, updated)

    # Without curvature, moving by its size changes the value by the slope's worth, or by all of it.
    by_slope = size * lax.rsqrt(lax.abs(point.grad) * size + (lax.abs(point.value) + np.finfo(u.dtype).tiny))
    direction = jnp.where((basis.turns == basis.turns.min())[:, None], basis.rows, 0).sum(0)
    line = Line(
        direction=direction,
        length=1 / lax.max(inf_norm(direction / size), u.dtype.type(1)),
        scaling=jnp.where(basis.diagonal > 0, lax.rsqrt(basis.diagonal), by_slope),
    )
    return basis, line, used, basis.turns.min() == _NEVER


def by_gradients(
    objective: Objective,
    old: Gradients,
    line: Line,
    point: Point,
    new: Measurement,
    free: PyTree,
    size: PyTree,
) -> tuple[Gradients, Line, Array, Array]:
    """A sweep of equilibration, or a step of conjugate gradients (Nocedal and Wright, algorithm 5.3).

    Also returns the multiple of the move that joins the Newton step, and whether both runs are over.
    """
    real = objective.dtype.type
    number = new.number
    next_is_sweep = number < SWEEPS
    was_conjugate = number > SWEEPS  # the direction that has just been measured
    in_second_run = old.second_run > 0

    def swept(scaling: Array, y: Array, g: Array, x: Array) -> Array:
        row_lengths = scaling * (lax.abs(y) + objective.eps * lax.abs(g)) / lax.abs(line.length)
        scaling = jnp.where(new.settled & ~was_conjugate, equilibrated(scaling, row_lengths, number), scaling)
        return jnp.where(new.first, jnp.where(x > 0, x, 1), scaling)

    scaling = each(swept, line.scaling, new.secant.change, point.grad, size)

    def preconditioned(residual: PyTree) -> PyTree:
        return each(lambda r, factor: r * factor * factor, residual, scaling)

    # The step along the move, and the residual after it.
    indefinite = new.secant.curvature <= 0
    alpha = lax.select(was_conjugate, dot(old.residual, new.secant.move) / new.pivot, real(0))
    alpha = lax.select(in_second_run & indefinite, -alpha, alpha)

    def stepped(is_free: Array, g: Array, r: Array, y: Array) -> Array:
        return jnp.where(is_free, lax.select(was_conjugate, r - alpha * y, -g), 0)

    residual = each(stepped, free, point.grad, old.residual, new.secant.change)
    norm = dot(residual, preconditioned(residual))
    first_norm = lax.select(was_conjugate, old.first_norm, norm)

    # The end of a run. The second begins from a random residual.
    least = lax.select(in_second_run, real(_OVERLOOKED_PART**2 / objective.size), real(_RESIDUAL**2))
    spent = number >= lax.max(old.second_run, int32(SWEEPS)) + min(2 * objective.size, _MOST_GRADIENTS)
    ended = spent | ~(norm > least * first_norm) | (was_conjugate & ~in_second_run & indefinite)
    ended &= new.settled & ~next_is_sweep
    restart = ended & ~in_second_run
    random = each(
        lambda is_free, factor: jnp.where(is_free, jitter(factor, number) / factor, 0), free, scaling
    )
    state = Gradients(
        residual=select(restart, random, residual),
        norm=lax.select(restart, real(objective.size), norm),
        first_norm=lax.select(restart, real(objective.size), first_norm),
        second_run=lax.select(restart, number, lax.select(new.first, int32(0), old.second_run)),
    )

    # The next direction, and a length that is in proportion to the unknowns.
    beta = norm / old.norm
    continuing = was_conjugate & ~restart

    def next_direction(is_free: Array, factor: Array, steepest: Array, last: Array) -> Array:
        probe = jnp.where(is_free, factor * jitter(factor, number), 0)
        conjugate = steepest + jnp.where(continuing, beta * last, 0)
        return lax.select(new.first | new.settled, lax.select(next_is_sweep, probe, conjugate), last)

    direction = each(next_direction, free, scaling, preconditioned(state.residual), line.direction)
    top = inf_norm(each(lambda is_free, x, factor: jnp.where(is_free, x / factor, 0), free, size, scaling))
    width = inf_norm(each(lax.div, direction, scaling))
    length = lax.select(top > 0, top, real(1)) * jnp.where(width > 0, 1 / width, 0)
    multiple = lax.select(in_second_run, real(0), alpha)
    return state, Line(direction=direction, length=length, scaling=scaling), multiple, ended & in_second_run


def equilibrated(scaling: Array, row_lengths: Array, sweep: Array) -> Array:
    """Units in which the Hessian's rows are nearer to length one, given an estimate of their lengths."""
    real = scaling.dtype.type
    extreme = float(np.finfo(real).max) ** 0.45
    kept = lax.select(sweep <= _ROUGH_SWEEPS, real(0), real(0.5))
    square = kept + (1 - kept) * jnp.clip(row_lengths, 1 / extreme, extreme) ** 2
    updated = jnp.clip(scaling * lax.rsqrt(lax.sqrt(square)), 1 / extreme, extreme)
    return jnp.where(row_lengths > 0, updated, scaling)
