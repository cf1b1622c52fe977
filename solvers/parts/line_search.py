"""A strong Wolfe line search along a path projected onto the bounds, a trial at a time.

It brackets and interpolates as in Nocedal and Wright, "Numerical Optimization", section 3.5, with the choice
of step of Moré and Thuente (1994). Where rounding hides the change in the objective, slopes alone decide,
as in Hager and Zhang (2005). A trial that is not finite counts as too long.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from optcompile.base.arrays import AnyArray
from optcompile.base.hints import computed_once, decided, stack_scalars
from optcompile.base.trees import anywhere, dot, each, select, two_dots
from optcompile.core import Objective
from optcompile.core.descent import Acceptance, Trip
from optcompile.core.measures import rounding
from optcompile.core.point import Course

_DECREASE = 1e-4  # Wolfe's c1
_CURVATURE = 0.9  # Wolfe's c2
_STRICT_TRIALS = 6  # after these, a slope of any size is accepted once it has turned, as at a kink
_MOST_TRIALS = 40
_BLIND_TRIALS = 3  # within a bracket so short that rounding hides the whole decrease


class _Sample(NamedTuple):
    length: AnyArray
    value: AnyArray
    slope: AnyArray


class Bracket(NamedTuple):
    short: _Sample  # low enough, and still falling
    long: _Sample  # too high, rising or not finite; infinitely long until one is found
    factor: AnyArray  # by which to grow, or to back away from NaN; it doubles each time
    trials: AnyArray

    @classmethod
    def opened(cls, value: AnyArray, slope: AnyArray) -> "Bracket":
        real = value.dtype.type
        unknown = _Sample(real(np.inf), real(np.inf), real(0))
        return cls(_Sample(real(0), value, slope), unknown, real(4), np.int32(0))


def judge(
    objective: Objective, trip: Trip, course: Course, old: Bracket
) -> tuple[Bracket, AnyArray, Acceptance]:
    """Judge a trial along the course. Returns the new bracket, the next length, and its acceptance."""
    real, point, trial, (direction, length, _) = objective.dtype.type, trip.point, trip.trial, course
    value, heading, bent = point.value, direction, np.False_
    if objective.bounded:
        stopped = objective.blocked(trial.u, direction)
        heading, bent = each(lambda d, stop: jnp.where(stop, 0, d), direction, stopped), anywhere(stopped)
    slope, there = two_dots(point.grad, direction, trial.grad, heading)
    promised, here = length * slope, _Sample(length, trial.value, there)
    if objective.bounded:
        promised = lax.min(dot(point.grad, each(lax.sub, trial.u, point.u)), real(0))
    old = select(trip.first, Bracket.opened(value, slope), old)
    # Over a very short step the gradient is a better witness than values, which a solver or a long sum
    # inside the objective makes noisy.
    tiny = trip.relative_step <= objective.eps**0.25
    noise = lax.select(tiny, objective.eps**0.5 * lax.abs(value), rounding(objective, value))
    finite = trip.usable & lax.is_finite(here.slope) & (slope < 0)
    low = finite & (here.value <= lax.min(value + _DECREASE * promised, old.short.value) + noise)
    rising, fell, revisited = here.slope > 0, here.value < value, length == old.short.length
    flat = lax.abs(here.slope) <= -_CURVATURE * slope
    longest = float(np.finfo(real).max) ** 0.25
    enough = (rising & (bent | (old.trials >= _STRICT_TRIALS))) | (length >= longest)
    accepted = (low & flat) | (finite & fell & ((low & enough) | revisited))

    accepted, falling = decided(accepted, low & ~rising)
    short, long = select(falling, here, old.short), select(falling, old.long, here)
    short, long = (_Sample(*jnp.unstack(computed_once(stack_scalars(x)))) for x in (short, long))
    following, factor = _next_length(short, long, old.factor, noise)
    blind = -slope * long.length <= rounding(objective, value)
    trials = old.trials + lax.select(blind, np.int32(_MOST_TRIALS // _BLIND_TRIALS), np.int32(1))
    spent = (trials > _MOST_TRIALS) | (
        (long.length - short.length) * trip.relative_step <= objective.eps * length
    )
    retreat = (short.value < value) & ~revisited  # to the best trial, once more
    failed = ~accepted & ((spent & ~retreat) | ~(slope < 0))
    failed, spent = decided(failed, spent)
    acceptance = Acceptance(accepted, accepted | failed, failed)
    return Bracket(short, long, factor, trials), lax.select(spent, short.length, following), acceptance


def _next_length(
    short: _Sample, long: _Sample, factor: AnyArray, noise: AnyArray
) -> tuple[AnyArray, AnyArray]:
    width, rise = long.length - short.length, long.value - short.value
    # The cubic a x + b x^2 + c x^3 through both ends, for x from 0 to 1, scaled so that nothing overflows.
    first, last = short.slope * width, long.slope * width
    scale = 1 / lax.max(lax.max(-first, lax.abs(last)), lax.abs(rise))
    a, end, up = first * scale, last * scale, rise * scale
    b, c = 3 * up - 2 * a - end, a + end - 2 * up
    cubic, quadratic = -a / (b + lax.sqrt(b * b - 3 * c * a)), -0.5 * a / (up - a)
    x = lax.select((up > 0) & (cubic > quadratic), 0.5 * (cubic + quadratic), cubic)
    x = lax.select((lax.abs(rise) <= noise) & (end > 0), a / (a - end), x)  # slopes alone

    fresh, usable, real = short.length == 0, x > 0, width.dtype.type
    most = lax.select((up > 0) & (quadratic < 0.01), real(0.1), real(0.9))  # a cubic is too timid at a wall
    x = lax.clamp(lax.select(fresh, real(1e-3), real(0.1)), x, most)
    x = lax.select(usable, x, lax.select(fresh, 1 / factor, real(0.3)))
    bracketed = lax.is_finite(width)
    length = lax.select(bracketed, short.length + x * width, short.length * factor)
    return length, lax.select(usable, factor, 2 * factor)
