"""The augmented Lagrangian of Powell, Hestenes and Rockafellar, as an objective for another solver."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax

from optcompile.base.arrays import Array, Leaves
from optcompile.base.trees import inf_norm
from optcompile.core import Objective
from optcompile.problem.tracing import Evaluation
from optcompile.solvers.parts.scaling import Sample, Scales, constraints_at, limits_of, pull_back

SERVED = frozenset({"value", "gradient", "hvp"})  # what a subproblem can give its solver


class Penalty(NamedTuple):
    """`f + sum(gap * (weights + stiffness * gap / 2))`, with `f`, `u` and each constraint over its scale."""

    weights: Array  # in the problem's own units
    stiffness: Array
    scales: Scales
    offset: Array  # keeps the value away from zero, where a solver would underrate its rounding

    def gaps(self, objective: Objective, constraints: Array) -> Array:
        """The distance, in spans, from each limit that is broken or that still has a weight."""
        above, below = self._excesses(objective, constraints)
        return lax.min(lax.max(-self._shifts(), above), below)

    def _shifts(self) -> Array:
        return self.weights / self.scales.objective * self.scales.spans / self.stiffness

    def _excesses(self, objective: Objective, constraints: Array) -> tuple[Array, Array]:
        lower, upper = limits_of(objective)
        return (constraints - upper) / self.scales.spans, (constraints - lower) / self.scales.spans

    def _rates(self) -> Array:
        """The change in each weight for a gap of one span."""
        return self.stiffness * self.scales.objective / self.scales.spans

    def _updated_weights(self, objective: Objective, constraints: Array) -> Array:
        above, below = (self._shifts() + x for x in self._excesses(objective, constraints))
        return (jnp.maximum(above, 0) + jnp.minimum(below, 0)) * self._rates()

    def subproblem(self, objective: Objective, reltol: Array) -> Objective:
        """What to minimise within the bounds, over `u / units`. The `aux` of its points is a `Sample`."""
        coordinates, units = objective.coordinates, self.scales.units
        gain, uncounted = 1 / self.scales.objective, objective.replace(counted=False)

        def scaled(slope: Array) -> Leaves:
            return coordinates.decode(slope * gain * units / self.stiffness)

        def evaluate(x: Leaves, *_: Any) -> tuple[Evaluation, Leaves | None]:
            point = uncounted.evaluate(coordinates.encode(x) * units)
            constraints = constraints_at(objective, point.u)
            gaps, weights = self.gaps(objective, constraints), self._updated_weights(objective, constraints)
            value = (point.value * gain + self.offset) / self.stiffness
            value += (gaps * (self._shifts() + gaps / 2)).sum()
            slope = None if point.grad is None else point.grad + pull_back(objective, point.u, weights)
            out = Evaluation(value, point.state, Sample(point, constraints, weights, slope))
            return out, None if slope is None else scaled(slope)

        def hvp(x: Leaves, data: Leaves, state: Leaves, v: Leaves, box: Any) -> Leaves:
            u, direction = coordinates.encode(x) * units, coordinates.encode(v) * units
            product = objective.uncounted_hvp(u, direction)
            return scaled(product + self._constraint_product(objective, u, direction))

        functions = {"value": lambda *args: evaluate(*args)[0], "gradient": evaluate, "hvp": hvp}
        box = (
            {"lower": objective.lower / units, "upper": objective.upper / units} if objective.bounded else {}
        )
        return objective.replace(
            functions=functions, constraint_bounds=None, reltol=reltol, abstol=0 * reltol, **box
        )

    def _constraint_product(self, objective: Objective, u: Array, direction: Array) -> Array:
        """The constraints' part of a Hessian product, by a difference that keeps the active set."""
        reach = inf_norm(direction / lax.max(self.scales.units, lax.abs(u)))
        step = objective.eps**0.5 / jnp.where(reach > 0, reach, 1)
        there, constraints = objective.project(u + step * direction), constraints_at(objective, u)
        weights = self._updated_weights(objective, constraints)
        active = self.gaps(objective, constraints) != -self._shifts()
        change = (constraints_at(objective, there) - constraints) / self.scales.spans * self._rates()
        moved = weights + jnp.where(active | jnp.equal(*limits_of(objective)), change, 0)
        return (pull_back(objective, there, moved) - pull_back(objective, u, weights)) / step
