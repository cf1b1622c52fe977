"""A line search for the strong Wolfe conditions, along a path that is projected onto the bounds.

With `phi(alpha) = f(x + alpha p)`, a length is accepted if (Nocedal and Wright, equations 3.7):

    phi(alpha) <= phi(0) + c1 alpha phi'(0)        sufficient decrease
    |phi'(alpha)| <= c2 |phi'(0)|                  curvature

It brackets and zooms as in their algorithms 3.5 and 3.6, at one trial point for each call, and interpolates
as Moré and Thuente (1994) do. Where rounding hides the change in the value, slopes alone decide, as in Hager
and Zhang (2005). A trial point that is not finite counts as too long.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from optcompile.base.arrays import FALSE, int32
from optcompile.base.trees import anywhere, dot, dots, each, select
from optcompile.core import Objective
from optcompile.core.descent import Acceptance, Trial
from optcompile.core.method import Line
from optcompile.core.tolerances import rounding_error

_C1 = 1e-4
_C2 = 0.9
_STRICT_TRIALS = 6  # after these, a slope of any size is accepted once it has turned, as at a kink
_MOST_TRIALS = 40
_ROUNDING_WEIGHT = 13  # a trial counts as this many, in a bracket so short that rounding hides its decrease


class _Sample(NamedTuple):
    length: Array  # alpha
    value: Array  # phi(alpha)
    slope: Array  # phi'(alpha)


class Bracket(NamedTuple):
    """An interval that holds an acceptable length."""

    short: _Sample  # with sufficient decrease, and still falling
    long: _Sample  # too high, rising or not finite; infinitely long until one is found
    factor: Array  # by which to extrapolate, or to back away from NaN; it doubles each time
    trials: Array

    @classmethod
    def opened(cls, value: Array, slope: Array) -> "Bracket":
        real = value.dtype.type
        return cls(
            short=_Sample(length=real(0), value=value, slope=slope),
            long=_Sample(length=real(np.inf), value=real(np.inf), slope=real(0)),
            factor=real(4),
            trials=int32(0),
        )


def advance(
    objective: Objective, trial: Trial, line: Line, old: Bracket
) -> tuple[Bracket, Array, Acceptance]:
    """Take in a trial point on the line. Returns the new bracket, the next length, and the acceptance."""
    real = objective.dtype.type
    origin = trial.current
    direction = line.direction  # of the path at the trial point
    met_bound = FALSE
    if objective.bounded:
        stopped = objective.blocked(trial.point.u, line.direction)
        direction = each(lambda d, stop: jnp.where(stop, 0, d), line.direction, stopped)
        met_bound = anywhere(stopped)
    first_slope, slope = dots((origin.grad, line.direction), (trial.point.grad, direction))
    here = _Sample(length=line.length, value=trial.point.value, slope=slope)
    old = select(trial.first, Bracket.opened(origin.value, first_slope), old)

    # The Wolfe conditions. Over a very short step the gradient is a better witness than values, which a
    # solver or a long sum inside the objective makes noisy.
    linear_change = line.length * first_slope
    if objective.bounded:
        linear_change = lax.min(dot(origin.grad, each(lax.sub, trial.point.u, origin.u)), real(0))
    rounding = rounding_error(objective, origin.value)
    very_short = trial.relative_step <= objective.eps**0.25
    noise = lax.select(very_short, objective.eps**0.5 * lax.abs(origin.value), rounding)
    usable = trial.finite & lax.is_finite(slope) & (first_slope < 0)
    highest = lax.min(origin.value + _C1 * linear_change, old.short.value) + noise
    sufficient_decrease = usable & (here.value <= highest)
    curvature_condition = lax.abs(slope) <= -_C2 * first_slope

    # A kink, a bound or a line without end may leave no length that meets the curvature condition. Then a
    # lower point will do. So will the best one, when the search has run out of trials and come back to it.
    rising = slope > 0
    at_kink = rising & (met_bound | (old.trials >= _STRICT_TRIALS))
    too_far = line.length >= float(np.finfo(real).max) ** 0.25
    back_at_best = line.length == old.short.length
    lower = usable & (here.value < origin.value)
    accepted = sufficient_decrease & curvature_condition
    accepted |= lower & ((sufficient_decrease & (at_kink | too_far)) | back_at_best)

    # Narrow the bracket.
    too_short = sufficient_decrease & ~rising
    short = select(too_short, here, old.short)
    long = select(too_short, old.long, here)
    next_length, factor = _next_length(short, long, old.factor, noise)
    within_rounding = -first_slope * long.length <= rounding
    trials = old.trials + lax.select(within_rounding, int32(_ROUNDING_WEIGHT), int32(1))
    collapsed = (long.length - short.length) * trial.relative_step <= objective.eps * line.length
    spent = (trials > _MOST_TRIALS) | collapsed
    can_go_back = (short.value < origin.value) & ~back_at_best
    failed = ~accepted & ((spent & ~can_go_back) | ~(first_slope < 0))
    return (
        Bracket(short=short, long=long, factor=factor, trials=trials),
        lax.select(spent, short.length, next_length),
        Acceptance(accepted=accepted, ends_iteration=accepted | failed, stuck=failed),
    )


def _next_length(short: _Sample, long: _Sample, factor: Array, noise: Array) -> tuple[Array, Array]:
    """Interpolate within the bracket, or extrapolate while it has no end. Also returns the next factor."""
    real = short.length.dtype.type
    width = long.length - short.length

    # The cubic a t + b t^2 + c t^3 through both ends, for t from 0 to 1, scaled so that nothing overflows.
    value_change = long.value - short.value
    scale = 1 / lax.max(lax.max(-(short.slope * width), lax.abs(long.slope * width)), lax.abs(value_change))
    a = short.slope * width * scale
    end_slope = long.slope * width * scale
    rise = value_change * scale
    b = 3 * rise - 2 * a - end_slope
    c = a + end_slope - 2 * rise

    # Its minimum; that of the parabola through both values; and the zero of the slopes' secant.
    cubic = -a / (b + lax.sqrt(b * b - 3 * c * a))
    quadratic = -0.5 * a / (rise - a)
    secant = a / (a - end_slope)
    t = lax.select((rise > 0) & (cubic > quadratic), 0.5 * (cubic + quadratic), cubic)
    t = lax.select((lax.abs(value_change) <= noise) & (end_slope > 0), secant, t)

    # Keep away from both ends. Where the value shoots up, a cubic would shorten the step too little.
    interpolated = t > 0  # which is false for NaN
    from_origin = short.length == 0
    least = lax.select(from_origin, real(1e-3), real(0.1))
    most = lax.select((rise > 0) & (quadratic < 0.01), real(0.1), real(0.9))
    t = lax.select(interpolated, lax.clamp(least, t, most), lax.select(from_origin, 1 / factor, real(0.3)))
    length = lax.select(lax.is_finite(width), short.length + t * width, short.length * factor)
    return length, lax.select(interpolated, factor, 2 * factor)
