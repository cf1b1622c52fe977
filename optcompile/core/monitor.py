"""Watch a solver's steps, and propose convergence when they stop making progress.

Small steps prove nothing, since a small learning rate or a poor model makes them too. They only decide when
the test in `termination.py` is worth its evaluations.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optcompile.base.arrays import AnyArray, PyTree, cast
from optcompile.base.hints import coarsened, restored
from optcompile.base.trees import each
from optcompile.core.measures import Origin, is_short, rounding, sizes, strict_tolerance, tolerance
from optcompile.core.objective import Objective
from optcompile.core.point import Point

MOST_SMALL_STEPS = 10  # in a row, after which the test runs


class Monitor(NamedTuple):
    """What is carried from step to step, and from one test to the next."""

    largest: PyTree  # magnitude that each unknown has had, coarsened
    small_steps: AnyArray  # in a row, weighted
    first: AnyArray  # value
    lowest: AnyArray  # value
    least: AnyArray  # optimality since that fell, other than zero
    rounds: AnyArray  # of the test that have failed, weighted
    origin: Origin
    flat: PyTree  # as in `Outcome`, once the test has given its verdict

    @classmethod
    def at(cls, objective: Objective, point: Point) -> "Monitor":
        infinite = point.value.dtype.type(np.inf)
        return cls(
            largest=stored(each(lax.abs, point.u)),
            small_steps=np.int32(0),
            first=point.value,
            lowest=infinite,
            least=infinite,
            rounds=np.int32(0),
            origin=Origin.at(point),
            flat=objective.mask(each(jnp.zeros_like, point.u)),
        )

    @property
    def magnitudes(self) -> PyTree:
        """The largest that each unknown has had."""
        return each(lambda x: restored(x) if x.dtype.kind == "i" else x, self.largest)

    @property
    def halted(self) -> AnyArray:
        return self.small_steps >= MOST_SMALL_STEPS

    @property
    def has_faded(self) -> AnyArray:
        """Whether the gradient has been on its way to underflow, so that one of zero shows nothing."""
        return self.least < np.finfo(self.least.dtype).tiny ** 0.5

    def size(self, objective: Objective, u: PyTree) -> PyTree:
        """Of each unknown, where one that may be zero needs a size too. No verdict rests on it alone."""
        return sizes(u, self.magnitudes, lax.sqrt(tolerance(objective)))

    def reaching(self, point: Point) -> "Monitor":
        return self._replace(
            largest=each(lax.max, self.largest, stored(each(lax.abs, point.u))),
            first=lax.select(lax.is_finite(self.first), self.first, point.value),
            origin=self.origin.following(point),
        )

    def counting(
        self,
        objective: Objective,
        value: AnyArray,
        optimality: AnyArray,
        small: AnyArray,
        weight: int,
        level: AnyArray,
    ) -> "Monitor":
        """Count a step that is `small`, or that is `level` and lowers neither the value nor the gradient."""
        fell = value + rounding(objective, value) < self.lowest
        idle = level & ~fell & (optimality >= self.least)
        count = self.small_steps + lax.select(small, np.int32(weight), np.int32(1))
        return self._replace(
            small_steps=lax.select(small | idle, count, np.int32(0)),
            lowest=lax.select(fell, value, self.lowest),
            least=lax.select(idle | (optimality == 0), self.least, optimality),
        )


def stored(magnitudes: PyTree) -> PyTree:
    return each(lambda x: coarsened(x) if x.dtype.itemsize >= 4 else x, magnitudes)


def is_small(objective: Objective, relative_step: AnyArray, reduction: AnyArray, value: AnyArray) -> AnyArray:
    """For a method that models the curvature: whether this step and its reduction suggest convergence.

    Where the minimum is zero no reduction is slight, and a far shorter step stands in for that.
    """
    strict = strict_tolerance(objective)
    slight = reduction <= strict * lax.abs(value)
    return (relative_step <= strict) | (slight & (relative_step <= tolerance(objective)))


def after_first_order_step(
    objective: Objective, monitor: Monitor, before: Point, point: Point, optimality: AnyArray
) -> Monitor:
    """Count a step of any other method. It is small only if the minimum along its line is near too."""
    reltol = objective.reltol

    def measure(
        x: AnyArray, old_x: AnyArray, g: AnyArray, old_g: AnyArray, size: AnyArray
    ) -> tuple[AnyArray, ...]:
        """All in one pass, so that no array is made for it."""
        step = x - old_x
        relative_step = jnp.abs(step) / (size + jnp.finfo(size.dtype).tiny)
        terms = (relative_step, step.conj() * g, step.conj() * (g - old_g))
        zeros, axes = (objective.dtype.type(0),) * 3, tuple(range(x.ndim))
        return lax.reduce(tuple(cast(y.real, objective.dtype) for y in terms), zeros, combine, axes)

    def combine(a: tuple[AnyArray, ...], b: tuple[AnyArray, ...]) -> tuple[AnyArray, ...]:
        return lax.max(a[0], b[0]), a[1] + b[1], a[2] + b[2]

    arrays = point.u, before.u, point.grad, before.grad, monitor.size(objective, point.u)
    relative_step, slope, curvature = functools.reduce(combine, map(measure, *map(jax.tree.leaves, arrays)))
    small = (relative_step < reltol) & (lax.abs(slope) * relative_step <= lax.abs(curvature) * reltol)
    level = lax.abs(point.value - before.value) <= rounding(objective, point.value)
    return monitor.counting(
        objective, point.value, optimality, small, weight=1, level=level & is_short(objective, relative_step)
    )
