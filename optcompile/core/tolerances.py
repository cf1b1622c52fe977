"""The tolerances of a solve, and the measures that termination tests hold to them.

Nothing here depends on the units of the objective or of the unknowns.
"""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from optcompile.base.arrays import PyTree, cast
from optcompile.base.trees import each, inf_norm
from optcompile.core.codes import ReturnCode, first_code
from optcompile.core.objective import Objective, Point

ROUNDING = 4  # units in the last place by which a value may be off
COARSEST = 1e-4  # the largest share of a value that is put down to rounding, however short its type
COARSEST_RELTOL = 1e-3  # the default, however short the type, is no more
_NEAR = 4  # times the start's size


@dataclasses.dataclass(frozen=True, eq=False)
class Tolerances:
    """The options `reltol` and `abstol`, as traced numbers, with the objective's precision `eps`."""

    reltol: Array
    abstol: Array
    eps: float

    @property
    def step(self) -> Array:
        """For a step, as a share of each unknown: `reltol`, but no finer than the precision."""
        return lax.max(self.reltol, self.reltol.dtype.type(self.eps))

    @property
    def strict(self) -> Array:
        """For a relative change in the value, and for a step where the value gives no measure."""
        return self.step * lax.sqrt(self.step)

    def is_short(self, relative_step: Array) -> Array:
        """Whether a step is within the looser tolerance that applies where noise forbids a better one."""
        least = self.reltol.dtype.type(min(self.eps**0.5, COARSEST_RELTOL))
        return relative_step <= lax.sqrt(lax.max(self.reltol, least))

    def overruled(self, code: Array, optimality: Array) -> Array:
        """A test's verdict, given that `abstol` also stops a solve and that `reltol=0` turns the test off."""
        return first_code(
            ((optimality < self.abstol) & (code != ReturnCode.InitialFailure), ReturnCode.Success),
            ((code == ReturnCode.Success) & (self.reltol == 0), ReturnCode.Default),
            otherwise=code,
        )


# Rounding


def rounding_error(objective: Objective, value: Array) -> Array:
    """The change in a value that shows nothing."""
    return (ROUNDING * objective.eps) * lax.abs(value)


def rounding_at_minimum(objective: Objective, value: Array, curvature: Array) -> Array:
    """The same, with what rounding the unknowns adds. `curvature` is the largest `H[i, i] * u[i]**2`."""
    of_value = min(ROUNDING * objective.eps, COARSEST / 4)
    of_unknowns = min(ROUNDING * objective.machine_eps, COARSEST / 4)
    return of_value * lax.abs(value) + of_unknowns**2 * curvature


def least_measurable_curvature(objective: Objective) -> float:
    """Along a valley, as a share of that across it, where curvatures come from differences."""
    return max(16 * objective.eps, 1e-9)


# The unknowns' sizes


def sizes(u: PyTree, largest: PyTree, floor: Array) -> PyTree:
    """The size of each unknown: its magnitude, but at least `floor` times the largest that it has had."""
    return each(lambda x, top: lax.max(lax.abs(x), cast(floor, top.dtype) * top), u, largest)


def grown(largest: PyTree, u: PyTree) -> PyTree:
    """The largest magnitude that each unknown has had, once it has been at `u`."""
    return each(lambda top, x: lax.max(top, lax.abs(x)), largest, u)


def relative(step: PyTree, size: PyTree) -> Array:
    """The largest component of a step, each in units of its unknown's size."""
    return inf_norm(each(lambda s, x: lax.abs(s) / (x + jnp.finfo(x.dtype).tiny), step, size))


def is_lost_in_rounding(objective: Objective, x: PyTree, largest: PyTree) -> Array:
    """Whether all of `x` is below the rounding error of the largest magnitudes that the unknowns have had."""
    return relative(x, largest) <= ROUNDING * objective.eps


# Divergence


def is_near_overflow(value: Array, u: PyTree) -> Array:
    huge = float(np.finfo(value.dtype).max) ** 0.75
    return (value < -huge) | (inf_norm(u) > huge)


class Origin(NamedTuple):
    """The neighbourhood of the start, against which a run towards infinity is measured."""

    size: Array  # of the largest unknown at the start, or one if all were zero
    value: Array  # the last while no unknown was far larger

    @classmethod
    def at(cls, point: Point) -> "Origin":
        top = cast(inf_norm(point.u), point.value.dtype)
        return cls(size=lax.select(top > 0, top, top.dtype.type(1)), value=point.value)

    def is_near(self, magnitude: Array) -> Array:
        return magnitude <= _NEAR * self.size

    def following(self, point: Point) -> "Origin":
        near = self.is_near(inf_norm(point.u))
        return self._replace(value=lax.select(near, point.value, self.value))

    def is_lost(self, objective: Objective, point: Point) -> Array:
        """Whether the unknowns have grown until the start is less than their rounding error."""
        return objective.eps * inf_norm(point.u) > self.size

    def seems_unbounded(self, objective: Objective, point: Point, curvature: Array) -> Array:
        """Whether `point` may be far out along a valley whose floor falls for ever, too slowly to measure.

        The sign of that is that the least misstep across the valley costs more than the whole way out has
        gained. `curvature` is the largest `H[i, i] * u[i]**2`.
        """
        far = inf_norm(point.u) > objective.eps**-0.25 * self.size
        misstep = least_measurable_curvature(objective) * curvature
        return far & (misstep > self.value - point.value)
