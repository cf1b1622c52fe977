"""What termination tests measure by. Nothing here depends on the units of the objective or the unknowns."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from optcompile.base.arrays import AnyArray, PyTree, cast
from optcompile.base.trees import each, inf_norm
from optcompile.core.objective import Objective
from optcompile.core.point import Point

ROUNDING = 4  # units in the last place by which a value may be off
COARSEST = 1e-4  # the largest share of a value that is put down to rounding, however short its type
COARSEST_RELTOL = 1e-3  # the default, however short the type, is no more
_NEAR = 4  # times the start's size


def tolerance(objective: Objective) -> AnyArray:
    return lax.max(objective.reltol, objective.dtype.type(objective.eps))


def rounding(objective: Objective, value: AnyArray) -> AnyArray:
    """The change in a value that shows nothing."""
    return (ROUNDING * objective.eps) * lax.abs(value)


def rounding_at_minimum(objective: Objective, value: AnyArray, stiffness: AnyArray) -> AnyArray:
    """The same, with what rounding the unknowns does. `stiffness` is the largest `H[i, i] * u[i]**2`."""
    of_value, of_unknowns = (min(ROUNDING * x, COARSEST / 4) for x in (objective.eps, objective.machine_eps))
    return of_value * lax.abs(value) + of_unknowns**2 * stiffness


def is_short(objective: Objective, relative_step: AnyArray) -> AnyArray:
    """Whether a step is within the looser tolerance that applies where noise forbids a better one."""
    least = objective.dtype.type(min(objective.eps**0.5, COARSEST_RELTOL))
    return relative_step <= lax.sqrt(lax.max(objective.reltol, least))


def sizes(u: PyTree, largest: PyTree, floor: AnyArray) -> PyTree:
    """The size of each unknown: its magnitude, but at least `floor` times the largest that it has had."""
    return each(lambda x, top: lax.max(lax.abs(x), cast(floor, top.dtype) * top), u, largest)


def grown(largest: PyTree, u: PyTree) -> PyTree:
    return each(lambda top, x: lax.max(top, lax.abs(x)), largest, u)


def relative(step: PyTree, size: PyTree) -> AnyArray:
    """The largest component of a step, each in units of its unknown's size."""
    return inf_norm(each(lambda s, x: lax.abs(s) / (x + jnp.finfo(x.dtype).tiny), step, size))


def has_vanished(objective: Objective, x: PyTree, largest: PyTree) -> AnyArray:
    """Whether all of `x` is lost in rounding the largest magnitudes that the unknowns have had."""
    return relative(x, largest) <= ROUNDING * objective.eps


def runaway(value: AnyArray, u: PyTree) -> AnyArray:
    """Whether the value or the unknowns are on their way to overflow."""
    huge = float(np.finfo(value.dtype).max) ** 0.75
    return (value < -huge) | (inf_norm(u) > huge)


def strict_tolerance(objective: Objective) -> AnyArray:
    """For changes of the value, and for steps where the value gives no measure."""
    return tolerance(objective) * lax.sqrt(tolerance(objective))


class Origin(NamedTuple):
    """The neighbourhood of the start."""

    size: AnyArray  # of the largest unknown at the start, or one if all were zero
    value: AnyArray  # the last while no unknown was far larger

    @classmethod
    def at(cls, point: Point) -> "Origin":
        top = cast(inf_norm(point.u), point.value.dtype)
        return cls(lax.select(top > 0, top, top.dtype.type(1)), point.value)

    def is_near(self, magnitude: AnyArray) -> AnyArray:
        return magnitude <= _NEAR * self.size

    def following(self, point: Point) -> "Origin":
        near = self.is_near(inf_norm(point.u))
        return self._replace(value=lax.select(near, point.value, self.value))

    def is_lost(self, objective: Objective, point: Point) -> AnyArray:
        """Whether the unknowns have grown until the start is less than their rounding."""
        return objective.eps * inf_norm(point.u) > self.size


def seems_unbounded(objective: Objective, origin: Origin, point: Point, curvature: AnyArray) -> AnyArray:
    """Whether `point` may be far out along an endless valley, where rounding hides the fall of its floor.

    There the least misstep costs more than the whole way out has gained.
    """
    far = inf_norm(point.u) > objective.eps**-0.25 * origin.size
    return far & (narrowest(objective) * curvature > origin.value - point.value)


def narrowest(objective: Objective) -> float:
    """The least curvature that differences can measure along a valley, over that across it."""
    return max(16 * objective.eps, 1e-9)
