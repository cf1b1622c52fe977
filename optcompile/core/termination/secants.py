"""One difference of the gradient, and the search for its length.

A move `s` changes the gradient by `y`, which is about `H s`, so the curvature along it is `s'y`. The length
adapts until `y` is neither lost in rounding nor far from that of a quadratic, as in Gill, Murray, Saunders
and Wright (1983). Across a kink there is no such length.

The value tells the shape. Its rise above the tangent, over `s'y`, is `1/k` for a power `k`. So that ratio is
1 at a kink, 1/2 for a quadratic and 1/3 at an inflection.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from optcompile.base.arrays import FALSE, PyTree, int32
from optcompile.base.trees import dot, each, inf_norm
from optcompile.core.objective import Objective, Point
from optcompile.core.termination.monitor import Monitor

LONGEST = 0.1  # move, of an unknown's largest magnitude or of one
_RETRIES = 6  # of one difference, each way
_SHORTENING = 1 / 32
_LEAST_GROWTH = 1.9  # that is worth an evaluation; in float32 a faint curvature may ask for only 1.94
_FEWEST_ROUNDINGS = 3000  # of the unknowns, in a move: fewer spoil conjugacy in a narrow valley

# Each of these is the precision to this power
FIRST_LENGTH_EXPONENT = 1 / 3  # relative to the unknowns
FAINT_EXPONENT = 3 / 4  # the least curvature that is trusted, as a share of the value
_AIMED_EXPONENT = 2 / 3  # the curvature at which a longer move aims, likewise
_FINEST_EXPONENT = 0.6  # the shortest move, for the same reason as `_FEWEST_ROUNDINGS`
_NOISE_EXPONENT = 1 / 4  # the departure from a quadratic that could be noise

# Ranges of the ratio that tells the shape
QUADRATIC = (0.4, 0.6)
ANY_POWER = (0.1, 1.1)
_HIGHER_POWER = (ANY_POWER[0], QUADRATIC[0])
_SMOOTH = (ANY_POWER[0], QUADRATIC[1])
_KINKED = (QUADRATIC[1], ANY_POWER[1])
_DEPARTURE = 0.02  # from 1/2, beyond which a shorter move is worth its evaluation


class Secant(NamedTuple):
    """From the point that is being tested to a trial point."""

    move: PyTree  # s
    change: PyTree  # y
    slope: Array  # g's
    curvature: Array  # s'y
    rise: Array  # of the value above its tangent
    extent: Array  # of the move, in the units of `LONGEST`
    resolved: Array  # whether the value is fine enough to confirm the curvature

    @classmethod
    def between(
        cls, objective: Objective, point: Point, trial: Point, largest: PyTree, value_scale: Array
    ) -> "Secant":
        """`largest` is the greatest magnitude that each unknown has had."""
        move = each(lax.sub, trial.u, point.u)
        change = each(lax.sub, trial.grad, point.grad)
        slope = dot(move, point.grad)
        curvature = dot(move, change)
        return cls(
            move=move,
            change=change,
            slope=slope,
            curvature=curvature,
            rise=trial.value - point.value - slope,
            extent=inf_norm(each(lambda s, top: s / jnp.maximum(top, 1), move, largest)),
            resolved=lax.abs(curvature) >= objective.eps**FAINT_EXPONENT * value_scale,
        )

    def has_shape(self, ratios: tuple[float, float]) -> Array:
        ratio = self.rise / self.curvature
        return (ratios[0] < ratio) & (ratio < ratios[1])

    @property
    def is_inflected(self) -> Array:
        """Whether the curvature grows from nothing at the point, as that of a cube or a fourth power does."""
        return self.resolved & (self.curvature > 0) & self.has_shape(_HIGHER_POWER)


class Spacing(NamedTuple):
    """The search for the length of one difference."""

    length: Array  # relative to the unknowns; negative once the other side is being tried
    retries: Array  # negative once it has been shortened
    kinked: Array  # whether it looked like a kink, at the last length that could tell

    @classmethod
    def first(cls, length: Array) -> "Spacing":
        return cls(length=length, retries=int32(0), kinked=FALSE)


def adapted(
    objective: Objective, monitor: Monitor, old: Spacing, secant: Secant, value: Array, value_scale: Array
) -> tuple[Spacing, Array]:
    """The spacing after this secant, and whether to try again with it."""
    real = objective.dtype.type
    too_long = _is_too_long(objective, monitor, old, secant, value, value_scale)
    # Any other shape may be noise, which fades over a longer move, or else a feature that a shorter resolves.
    doubtful = secant.resolved & ~secant.has_shape(_SMOOTH)

    to_resolve = lax.sqrt(objective.eps**_AIMED_EXPONENT * value_scale / lax.abs(secant.curvature))
    growth = lax.min(lax.select(doubtful, real(1 / _SHORTENING), to_resolve), LONGEST / secant.extent)
    longer = (~secant.resolved | doubtful) & ~too_long & (growth > _LEAST_GROWTH) & (secant.extent > 0)
    longer &= (old.retries >= 0) & (old.retries < _RETRIES)

    shorter = (too_long | doubtful) & ~longer & (secant.rise != 0) & (old.retries > -_RETRIES)
    shorter &= lax.abs(old.length) * _SHORTENING > objective.machine_eps
    other_side = secant.is_inflected & (old.length > 0) & ~longer  # which may curve downwards
    factor = jnp.select([longer, shorter], [growth, real(_SHORTENING)], real(1))
    factor = lax.select(other_side, -factor, factor)

    is_kink = (secant.curvature > 0) & secant.has_shape(_KINKED)
    spacing = Spacing(
        length=old.length * factor,
        retries=lax.select(shorter | (old.retries < 0), jnp.minimum(old.retries, 0) - 1, old.retries + 1),
        kinked=lax.select(secant.resolved, is_kink, old.kinked),
    )
    return spacing, factor != 1


def _is_too_long(
    objective: Objective, monitor: Monitor, old: Spacing, secant: Secant, value: Array, value_scale: Array
) -> Array:
    """Whether the function is not quadratic over the move, or changes so much that the move is not local."""
    eps = objective.eps
    curvature = lax.abs(secant.curvature)
    noise = eps**_NOISE_EXPONENT * lax.abs(value)
    departure = lax.abs(secant.rise - secant.curvature / 2)
    quadratic = departure < _DEPARTURE * curvature + noise + eps**FAINT_EXPONENT * value_scale

    share = inf_norm(secant.move) / inf_norm(monitor.largest)  # of the unknowns, that has been moved
    fewest = _FEWEST_ROUNDINGS * objective.machine_eps
    finest = max(fewest, objective.machine_eps**_FINEST_EXPONENT)

    # Where the unknowns have a large offset, even a small share of them can reach another feature of the
    # function. The sign of that is a change in the value well above noise. It is no sign at an exact fit,
    # where a far smaller share would also change the value by more than all of it.
    has_fallen = lax.abs(value) <= eps**0.5 * lax.abs(monitor.first_value)
    smaller_share = jnp.where(
        has_fallen, objective.dtype.type(eps**_AIMED_EXPONENT), min(fewest, eps**_AIMED_EXPONENT)
    )
    inexact = curvature * (smaller_share / share) ** 2 < lax.abs(value)
    not_lengthened = old.retries <= 0
    not_local = not_lengthened & inexact & (curvature > noise) & (share * _SHORTENING > finest)

    # A length that is already a retry, and still changes the value by more than its whole scale, is no
    # better.
    still_far = (old.retries != 0) & (curvature > value_scale) & (share > finest)
    return ~quadratic | not_local | still_far
