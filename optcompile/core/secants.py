"""One difference of the gradient, and its length.

The length adapts until the change is neither lost in rounding nor far from quadratic, as in Gill, Murray,
Saunders and Wright (1983). Across a kink there is no such length.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from optcompile.base.arrays import AnyArray, PyTree
from optcompile.base.hints import computed_once
from optcompile.base.trees import dot, each, inf_norm
from optcompile.core.monitor import Monitor
from optcompile.core.objective import Objective
from optcompile.core.point import Point

LONGEST = 0.1  # move, of an unknown's largest magnitude or of one
_RETRIES = 6  # of one difference, each way
_SHORTENING = 1 / 32
_LEAST_GROWTH = 1.9  # that is worth an evaluation; in float32 a faint curvature may ask for only 1.94
_FEWEST_ROUNDINGS = 3000  # of the unknowns, in a move: fewer spoil conjugacy in a narrow valley

# Powers of the precision
SPACING = 1 / 3  # the first length
_AIMED = 2 / 3  # the curvature at which a longer move aims, as a share of the value
FAINT = 3 / 4  # the least that is trusted
_FINEST = 0.6  # the shortest move, for the same reason as `_FEWEST_ROUNDINGS`
_NOISE = 1 / 4  # the departure from a quadratic that could be noise

# The rise above the tangent, over the curvature, is 1/k for a power k. So it is 1 at a kink, 1/2 for a
# quadratic and 1/3 at an inflection.
QUADRATIC = (0.4, 0.6)
ANY_POWER = (0.1, 1.1)
_DEPARTURE = 0.02  # from 1/2, beyond which a shorter move is worth its evaluation


class Secant(NamedTuple):
    """From the point to a trial."""

    move: PyTree
    change: PyTree  # in the gradient
    slope: AnyArray  # at the point, times the move
    curvature: AnyArray  # the move times the change
    rise: AnyArray  # of the value above its tangent
    extent: AnyArray  # of the move, in the units of `LONGEST`
    resolved: AnyArray  # whether the value is fine enough to confirm the curvature

    @classmethod
    def between(
        cls, objective: Objective, point: Point, trial: Point, largest: PyTree, level: AnyArray
    ) -> "Secant":
        """`level` is the scale of values, and `largest` the greatest magnitude that each unknown has had."""
        move = each(lax.sub, trial.u, point.u)
        change = each(lax.sub, trial.grad, point.grad)
        slope, curvature = dot(move, point.grad), dot(move, change)
        return cls(
            move=move,
            change=change,
            slope=slope,
            curvature=curvature,
            rise=trial.value - point.value - slope,
            extent=inf_norm(each(lambda s, top: s / jnp.maximum(top, 1), move, largest)),
            resolved=lax.abs(curvature) >= objective.eps**FAINT * level,
        )

    def has_shape(self, lowest: float, highest: float) -> AnyArray:
        ratio = self.rise / self.curvature
        return (lowest < ratio) & (ratio < highest)

    @property
    def is_inflected(self) -> AnyArray:
        """Whether the curvature grows from nothing at the point, as that of a cube or a fourth power does."""
        return self.resolved & (self.curvature > 0) & self.has_shape(ANY_POWER[0], QUADRATIC[0])


class Spacing(NamedTuple):
    """The search for the length of one difference."""

    length: AnyArray  # relative to the unknowns; negative once the other side is being tried
    retries: AnyArray  # negative once it has been shortened
    kinked: AnyArray  # whether it looked like a kink, at the last length that could tell

    @classmethod
    def first(cls, length: AnyArray) -> "Spacing":
        return cls(length=length, retries=np.int32(0), kinked=np.False_)


def adapted(
    objective: Objective, old: Spacing, secant: Secant, value: AnyArray, level: AnyArray, monitor: Monitor
) -> tuple[Spacing, AnyArray]:
    """The spacing after this secant, and whether to try again with it."""
    real, eps = objective.dtype.type, objective.eps
    too_long = _is_too_long(objective, old, secant, value, level, monitor)
    # Any other shape may be noise, which fades over a longer move, or else a feature that a shorter resolves.
    doubtful = secant.resolved & ~secant.has_shape(ANY_POWER[0], QUADRATIC[1])

    growth = lax.select(
        doubtful, real(1 / _SHORTENING), lax.sqrt(eps**_AIMED * level / lax.abs(secant.curvature))
    )
    growth = lax.min(growth, LONGEST / secant.extent)
    longer = (~secant.resolved | doubtful) & ~too_long & (growth > _LEAST_GROWTH) & (secant.extent > 0)
    longer &= (old.retries >= 0) & (old.retries < _RETRIES)

    shorter = (too_long | doubtful) & ~longer & (secant.rise != 0) & (old.retries > -_RETRIES)
    shorter &= lax.abs(old.length) * _SHORTENING > objective.machine_eps
    mirror = secant.is_inflected & (old.length > 0) & ~longer  # the other side may curve downwards
    factor = jnp.select([longer, shorter], [growth, real(_SHORTENING)], real(1))
    factor = computed_once(lax.select(mirror, -factor, factor))

    is_kink = (secant.curvature > 0) & secant.has_shape(QUADRATIC[1], ANY_POWER[1])
    retries = lax.select(shorter | (old.retries < 0), jnp.minimum(old.retries, 0) - 1, old.retries + 1)
    spacing = Spacing(
        length=old.length * factor,
        retries=retries,
        kinked=lax.select(secant.resolved, is_kink, old.kinked),
    )
    return spacing, factor != 1


def _is_too_long(
    objective: Objective, old: Spacing, secant: Secant, value: AnyArray, level: AnyArray, monitor: Monitor
) -> AnyArray:
    eps, curvature = objective.eps, lax.abs(secant.curvature)
    noise = eps**_NOISE * lax.abs(value)
    departure = lax.abs(secant.rise - secant.curvature / 2)
    quadratic = departure < _DEPARTURE * curvature + noise + eps**FAINT * level

    # Far from zero, a move that changes the value much is not local. But at an exact fit, every move does.
    share = inf_norm(secant.move) / inf_norm(monitor.magnitudes)
    fewest = _FEWEST_ROUNDINGS * objective.machine_eps
    has_fallen = lax.abs(value) <= eps**0.5 * lax.abs(monitor.first)
    exact_share = jnp.where(has_fallen, objective.dtype.type(eps**_AIMED), min(fewest, eps**_AIMED))
    inexact = curvature * (exact_share / share) ** 2 < lax.abs(value)
    overshot = (old.retries <= 0) & inexact & (curvature > noise)
    finest = max(fewest, objective.machine_eps**_FINEST)
    overshot &= share * _SHORTENING > finest
    overshot |= (old.retries != 0) & (curvature > level) & (share > finest)
    return ~quadratic | overshot
