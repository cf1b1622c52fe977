"""Watch a method's steps, and propose convergence when they stop making progress.

Small steps prove nothing, since a small learning rate or a poor model makes them too. They only decide when
the test in `gradient_test.py` is worth its evaluations.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from optcompile.base.arrays import PyTree, cast, int32
from optcompile.base.trees import each
from optcompile.core.objective import Objective, Point
from optcompile.core.tolerances import Origin, Tolerances, grown, rounding_error, sizes

MOST_SMALL_STEPS = 10  # in a row, after which the test runs


class Monitor(NamedTuple):
    """What is carried from step to step, and from one test to the next."""

    largest: PyTree  # magnitude that each unknown has had
    small_steps: Array  # in a row, weighted
    first_value: Array
    lowest_value: Array
    least_optimality: Array  # since the value last fell, other than zero
    failed_tests: Array  # weighted
    origin: Origin
    flat: PyTree  # as in `Outcome`, once the test has given its verdict

    @classmethod
    def at(cls, objective: Objective, point: Point) -> "Monitor":
        infinity = point.value.dtype.type(np.inf)
        return cls(
            largest=each(lax.abs, point.u),
            small_steps=int32(0),
            first_value=point.value,
            lowest_value=infinity,
            least_optimality=infinity,
            failed_tests=int32(0),
            origin=Origin.at(point),
            flat=objective.mask(each(jnp.zeros_like, point.u)),
        )

    @property
    def halted(self) -> Array:
        return self.small_steps >= MOST_SMALL_STEPS

    @property
    def gradient_underflows(self) -> Array:
        """Whether the gradient has been on its way to underflow, so that one of zero shows nothing."""
        return self.least_optimality < np.finfo(self.least_optimality.dtype).tiny ** 0.5

    def size(self, tolerances: Tolerances, u: PyTree) -> PyTree:
        """Of each unknown, where one that may be zero needs a size too. No verdict rests on it alone."""
        return sizes(u, self.largest, lax.sqrt(tolerances.step))

    def reaching(self, point: Point) -> "Monitor":
        """The monitor once the iterate is `point`."""
        return self._replace(
            largest=grown(self.largest, point.u),
            first_value=lax.select(lax.is_finite(self.first_value), self.first_value, point.value),
            origin=self.origin.following(point),
        )

    def counting(
        self,
        objective: Objective,
        value: Array,
        optimality: Array,
        small: Array,
        weight: int,
        may_stagnate: Array,
    ) -> "Monitor":
        """The monitor after a step. One that is `small` counts `weight` times.

        One that `may_stagnate` counts once, if it has lowered neither the value nor the gradient. Any other
        sets the count to zero.
        """
        fell = value + rounding_error(objective, value) < self.lowest_value
        stagnant = may_stagnate & ~fell & (optimality >= self.least_optimality)
        count = self.small_steps + lax.select(small, int32(weight), int32(1))
        return self._replace(
            small_steps=lax.select(small | stagnant, count, int32(0)),
            lowest_value=lax.select(fell, value, self.lowest_value),
            least_optimality=lax.select(stagnant | (optimality == 0), self.least_optimality, optimality),
        )


def is_small(tolerances: Tolerances, relative_step: Array, reduction: Array, value: Array) -> Array:
    """For a method that models the curvature: whether this step and its reduction suggest convergence.

    Where the minimum is zero no reduction is slight, and a far shorter step stands in for that.
    """
    strict = tolerances.strict
    slight = reduction <= strict * lax.abs(value)
    return (relative_step <= strict) | (slight & (relative_step <= tolerances.step))


def after_first_order_step(
    objective: Objective,
    tolerances: Tolerances,
    monitor: Monitor,
    before: Point,
    point: Point,
    optimality: Array,
) -> Monitor:
    """Count a step of any other method. It is small only if the minimum along its line is near too."""
    relative_step, slope, curvature = _secant(objective, before, point, monitor.size(tolerances, point.u))
    minimum_is_near = lax.abs(slope) * relative_step <= lax.abs(curvature) * tolerances.reltol
    small = (relative_step < tolerances.reltol) & minimum_is_near
    unchanged = lax.abs(point.value - before.value) <= rounding_error(objective, point.value)
    may_stagnate = unchanged & tolerances.is_short(relative_step)
    return monitor.counting(objective, point.value, optimality, small, weight=1, may_stagnate=may_stagnate)


def _secant(objective: Objective, before: Point, point: Point, size: PyTree) -> tuple[Array, ...]:
    """For the step `s` that changes the gradient by `y` to `g`: `max |s| / size`, `s'g` and `s'y`.

    They are one reduction, so that no array is made for them.
    """

    def combined(a: tuple[Array, ...], b: tuple[Array, ...]) -> tuple[Array, ...]:
        return lax.max(a[0], b[0]), a[1] + b[1], a[2] + b[2]

    def of_leaf(x: Array, old_x: Array, g: Array, old_g: Array, size: Array) -> tuple[Array, ...]:
        step = x - old_x
        relative_step = jnp.abs(step) / (size + jnp.finfo(size.dtype).tiny)
        terms = (relative_step, step.conj() * g, step.conj() * (g - old_g))
        real_terms = tuple(cast(term.real, objective.dtype) for term in terms)
        return lax.reduce(real_terms, (objective.dtype.type(0),) * 3, combined, tuple(range(x.ndim)))

    trees = (point.u, before.u, point.grad, before.grad, size)
    return functools.reduce(combined, map(of_leaf, *map(jax.tree.leaves, trees)))
