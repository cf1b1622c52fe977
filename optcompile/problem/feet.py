"""The distance of each of many points from a curve, all side by side.

A point is at the origin, and the curve is the graph of its misfit `e(d)`. The *foot* is the shift `d` that
minimises `|e(d)|^2 + |d|^2`. Near a peak or a step there are several local ones.

1. `_starts`: a polygon through a few nodes shows where the foot is, and any rival.
2. `_searched`: Newton's method in a trust region goes on from each.
3. `Curve.distances`: the search has no derivative, so one more Newton step gives the foot its own. That
   makes the first two derivatives of the distance exact.

Arrays have the points as their last axis. Shifts have a row for each variable.
"""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from optcompile.base.arrays import TRUE, PyTree, int32

T = TypeVar("T")

_NODES = (-3.5, -2, -0.9, 0, 0.9, 2, 3.5)  # of the polygon. A true `x` is seldom farther away.
_APART = 0.5  # in those units: feet that are closer come of the polygon's own corners
_INSIDE = 1e-6  # of a side: a start keeps off the nodes, since the curve may end at one
_MOST_ITERATIONS = 100  # a smooth curve takes about four, and closing in on a corner about fifty
_SHRINK = 4  # of a refused step
_CLOSE = 1e-2  # of the distance: within it, a much shorter Newton step shows progress that rounding may hide

# Each of these is the precision to this power
_CONVERGED_EXPONENT = 1 / 3  # Newton's step over the distance. One more step follows, which squares that.
_CORNER_EXPONENT = 2 / 3  # likewise, for the search to have closed in on a corner or on the end of a domain


class _Tangent(NamedTuple):
    """The curve near the shifted points."""

    shifts: Array
    misfit: Array
    slopes: Array  # of the misfit, by each row of the shifts

    @property
    def square(self) -> Array:
        """Of the distance."""
        return _product(self.misfit, self.misfit) + (self.shifts**2).sum(0)

    @property
    def gradient(self) -> Array:
        """Of half that square."""
        return _product(self.misfit, self.slopes) + self.shifts

    def squared_length(self, step: Array) -> Array:
        """Along the curve."""
        rise = (self.slopes * step).sum(0)
        return _product(rise, rise) + (step**2).sum(0)

    def distance(self) -> Array:
        """From the point to this tangent. Unlike the root of `square`, it is smooth through zero.

        It is `M^(-1/2) a` for the intercept `a` and `M = I + sum(b b')`, over the slopes `b`. Complex numbers
        are pairs here, on which `M z = alpha z + beta conj(z)`.
        """
        intercept = self.misfit - (self.slopes * self.shifts).sum(0)
        steepness = _product(self.slopes, self.slopes).sum(0)
        if intercept.dtype.kind != "c":
            return intercept / jnp.sqrt(1 + steepness)
        alpha = 1 + steepness / 2
        beta = (self.slopes**2).sum(0) / 2
        root = jnp.sqrt(1 + steepness + ((steepness / 2) ** 2 - _product(beta, beta)))  # of the determinant
        return ((alpha + root) * intercept - beta * intercept.conj()) / (root * jnp.sqrt(2 * (alpha + root)))


def _by_rows(fn: Callable[[Array], PyTree], shifts: Array) -> tuple[PyTree, PyTree]:
    """Its value, and its derivatives by each variable. All points move at once, as they are independent."""
    units = jnp.broadcast_to(
        jnp.eye(len(shifts), dtype=shifts.dtype)[..., None], (len(shifts), *shifts.shape)
    )
    return jax.vmap(lambda unit: jax.jvp(fn, (shifts,), (unit,)), out_axes=(None, 0))(units)


def _where(flags: Array, new: T, old: T) -> T:
    return jax.tree.map(functools.partial(jnp.where, flags), new, old)


def _product(a: Array, b: Array) -> Array:
    return (a.conj() * b).real if a.dtype.kind == "c" else a * b


class Curve(NamedTuple):
    misfit: Callable[[Array], Array]
    reached: Callable[[Array], Array]  # what becomes of shifts when a large `x` is rounded
    resolution: Array  # that rounding, as a shift

    def tangent(self, shifts: Array) -> _Tangent:
        misfit, slopes = _by_rows(self.misfit, shifts)
        shifts += lax.stop_gradient(self.reached(shifts) - shifts)
        return _Tangent(shifts=shifts, misfit=misfit, slopes=slopes)

    def distances(self) -> Array:
        end = lax.stop_gradient(_nearest(self))
        best = end.best
        # A search that is stuck has met a corner, or the curve's end. Look at both sides, or twice before it.
        has_slope = lax.is_finite(best.length)
        is_stuck = has_slope & ~best.has_converged & (best.length > 0)
        reach = _step_within(best, _SHRINK * end.radius) + _SHRINK * self.resolution * jnp.sign(best.step)
        reach = jnp.where(is_stuck, reach, 0)
        aside = jnp.where(end.is_blocked, -reach, 2 * reach)

        here = self.tangent(best.shifts - reach)
        newton, _ = _solved(jnp.where(best.has_converged, best.hessian, 1), -here.gradient)
        there = self.tangent(best.shifts - reach + jnp.where(best.has_converged, newton, aside))
        smooth = there.distance()

        def with_exceptions() -> Array:
            found = jnp.where(is_stuck, _where_stuck(here, there, aside, best.is_convex), smooth)
            return jnp.where(has_slope, found, here.misfit)  # as of `sqrt(x)` at an exact zero

        return lax.cond((~best.has_converged).any(), with_exceptions, lambda: smooth)


# Where to start


class _Foot(NamedTuple):
    shifts: Array
    square: Array  # infinite where there is none


def _starts(curve: Curve) -> tuple[Array, Array, Array]:
    """The two best local feet on polygons along each variable; and whether the second is a rival."""
    origin = jnp.zeros_like(curve.resolution)
    centre = lax.stop_gradient(curve.misfit(origin))
    vertical = jnp.sqrt(_product(centre, centre))  # no foot is farther than this
    scale = jnp.where(vertical < _NODES[-1], vertical / _NODES[-1], 1)
    nodes = [at * scale for at in _NODES]
    first = second = _Foot(shifts=origin, square=jnp.full_like(scale, np.inf))
    for unit in np.eye(len(origin), dtype=origin.dtype)[..., None]:
        misfits = [
            lax.stop_gradient(curve.misfit(unit * d)) if at else centre
            for at, d in zip(_NODES, nodes, strict=True)
        ]
        for square, place in _local_feet(nodes, misfits):
            new = _Foot(shifts=unit * place, square=square)
            second = _where(square < first.square, first, _where(square < second.square, new, second))
            first = _where(square < first.square, new, first)
    apart = ((first.shifts - second.shifts) ** 2).sum(0) > (_APART * scale) ** 2
    return first.shifts, second.shifts, lax.is_finite(second.square) & apart


def _local_feet(nodes: list[Array], misfits: list[Array]) -> Iterator[tuple[Array, Array]]:
    """For each side of a polygon: the squared distance of a local foot, or else infinity; and its shift."""
    falling = TRUE  # whether the distance falls up to the side's first node
    for side, ((d, e), (next_d, next_e)) in enumerate(itertools.pairwise(zip(nodes, misfits, strict=True))):
        run = next_d - d
        rise = next_e - e
        share = -(d * run + _product(e, rise)) / (run**2 + _product(rise, rise))
        is_minimum = ((share > 0) | falling) & ((share < 1) | (side == len(nodes) - 2))
        falling = ~(share < 1)
        share = jnp.where(share > _INSIDE, jnp.where(share < 1 - _INSIDE, share, 1 - _INSIDE), _INSIDE)
        place = d + share * run
        misfit = e + share * rise
        yield jnp.where(is_minimum, place**2 + _product(misfit, misfit), np.inf), place


# Newton's method


class _Probe(NamedTuple):
    """A shift, and the step from there."""

    shifts: Array
    square: Array
    hessian: Array
    step: Array
    length: Array  # of that step
    is_convex: Array  # so that the step is Newton's
    has_converged: Array


class _Search(NamedTuple):
    best: _Probe
    radius: Array  # the longest step to try
    is_blocked: Array  # whether the curve was not finite at the last trial that was refused


def _probe(curve: Curve, shifts: Array) -> _Probe:
    def with_gradient(shifts: Array) -> tuple[_Tangent, Array]:
        tangent = curve.tangent(shifts)
        return tangent, tangent.gradient

    (tangent, gradient), (_, hessian) = _by_rows(with_gradient, shifts)
    tangent, gradient, hessian = lax.stop_gradient((tangent, gradient, hessian))
    newton, is_convex = _solved(hessian, -gradient)
    # Elsewhere go downhill as far as the foot can be. A point that is level with a peak must take a side.
    downhill = jnp.where(gradient == 0, np.finfo(shifts.dtype).eps, -gradient)
    downhill *= jnp.sqrt(tangent.square / tangent.squared_length(downhill))
    step = jnp.where(is_convex, newton, downhill)
    length = jnp.sqrt(tangent.squared_length(step))
    tolerance = np.finfo(shifts.dtype).eps ** _CONVERGED_EXPONENT * jnp.sqrt(tangent.square)
    return _Probe(
        shifts=shifts,
        square=tangent.square,
        hessian=hessian,
        step=step,
        length=length,
        is_convex=is_convex,
        has_converged=is_convex & ((length <= tolerance) | (step**2 <= curve.resolution**2).all(0)),
    )


def _solved(matrix: Array, rhs: Array) -> tuple[Array, Array]:
    """By Gaussian elimination for each point; and whether its symmetric matrix is positive definite."""
    pivot = matrix[0, 0]
    if len(rhs) == 1:
        return rhs / pivot, pivot > 0
    factors = matrix[1:, 0] / pivot
    rest, is_definite = _solved(matrix[1:, 1:] - factors[:, None] * matrix[0, 1:], rhs[1:] - factors * rhs[0])
    first = rhs[0] / pivot - (factors * rest).sum(0)
    return jnp.concatenate([first[None], rest]), is_definite & (pivot > 0)


def _step_within(probe: _Probe, radius: Array) -> Array:
    return probe.step * jnp.where(probe.length > radius, radius / probe.length, 1)


def _nearest(curve: Curve) -> _Search:
    """The better result of the two searches."""
    first, second, has_rival = _starts(curve)

    def with_search(number: Array, old: _Search) -> _Search:
        wanted = (number == 0) | has_rival
        new = _searched(curve, jnp.where(number == 0, first, second), wanted)
        return _where((number == 0) | (wanted & (new.best.square < old.best.square)), new, old)

    return lax.fori_loop(int32(0), 1 + has_rival.any().astype(np.int32), with_search, _blank(first))


def _blank(shifts: Array) -> _Search:
    """It takes no step, so that the first probe is in the loop too, and the model is compiled once."""
    zeros = jnp.zeros_like(shifts[0])
    probe = _Probe(
        shifts=shifts,
        square=zeros,
        hessian=jnp.zeros((len(shifts), *shifts.shape), shifts.dtype),
        step=jnp.zeros_like(shifts),
        length=zeros,
        is_convex=zeros > 0,
        has_converged=zeros > 0,
    )
    return _Search(best=probe, radius=zeros, is_blocked=zeros > 0)


def _searched(curve: Curve, origin: Array, wanted: Array) -> _Search:
    """It finds the local foot that lies downhill of the start."""

    def going(now: _Search) -> Array:
        least = np.finfo(origin.dtype).eps ** _CORNER_EXPONENT * jnp.sqrt(now.best.square)
        return wanted & (now.radius > least) & (now.best.length > 0) & ~now.best.has_converged

    def improved(carried: tuple[Array, _Search]) -> tuple[Array, _Search]:
        iteration, now = carried
        old = now.best
        new = _probe(curve, old.shifts + _step_within(old, now.radius))
        distance = jnp.sqrt(new.square)
        is_blocked = ~lax.is_finite(new.length)
        closing_in = new.is_convex & (_SHRINK * new.length < old.length) & (old.length < _CLOSE * distance)
        accepted = (iteration == 0) | ((new.square < old.square) & ~is_blocked) | closing_in
        tried = jnp.where(old.length > now.radius, now.radius, old.length)
        moved = _Search(
            best=new, radius=jnp.where(iteration == 0, distance, 2 * tried), is_blocked=now.is_blocked
        )
        held = _Search(
            best=old,
            radius=tried / _SHRINK,
            is_blocked=is_blocked | (now.is_blocked & (new.square == old.square)),
        )
        return iteration + 1, _where((iteration == 0) | going(now), _where(accepted, moved, held), now)

    def unfinished(carried: tuple[Array, _Search]) -> Array:
        iteration, now = carried
        return (iteration == 0) | (going(now).any() & (iteration < _MOST_ITERATIONS))

    return lax.while_loop(unfinished, improved, (int32(0), _blank(origin)))[1]


def _where_stuck(here: _Tangent, there: _Tangent, step: Array, is_convex: Array) -> Array:
    """The distance to a corner, a jump or the curve's end, if one shows within a tiny `step`.

    Otherwise only rounding has held up the search. A corner moves with the unknowns, to where the tangents
    on its two sides meet.
    """
    near, far = lax.stop_gradient((here, there))
    tolerance = np.finfo(step.dtype).eps ** _CONVERGED_EXPONENT
    rise = (near.slopes * step).sum(0)
    turn = (far.slopes * step).sum(0) - rise
    is_corner = _product(turn, turn) > tolerance**2 * near.squared_length(step)
    jump = far.misfit - near.misfit
    is_jump = (_product(jump, jump) > tolerance * near.square) & (
        near.squared_length(step) < tolerance**3 * near.square
    )
    is_smooth = is_convex & lax.is_finite(far.square) & ~is_corner & ~is_jump
    is_vertex = ~is_smooth & (_product(near.misfit, near.misfit) > 0)
    is_corner &= lax.is_finite(_product(turn, turn))

    gap = (there.misfit - far.misfit) - (here.misfit - near.misfit)  # zero, but for its derivative
    turn = jnp.where(is_corner, turn, 1)
    motion = jnp.where(is_corner & ~is_jump, -_product(turn, gap) / _product(turn, turn), 0)
    misfit = jnp.where(is_vertex, here.misfit + rise * motion, 1)
    shifts = here.shifts + step * motion
    to_vertex = misfit * jnp.sqrt(1 + (shifts**2).sum(0) / _product(misfit, misfit))
    return jnp.where(is_vertex, to_vertex, here.distance())
