"""The augmented Lagrangian of Powell, Hestenes and Rockafellar, as an objective for another solver."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax

from optcompile.base.arrays import AnyArray, Leaves
from optcompile.base.trees import inf_norm
from optcompile.core import Objective
from optcompile.problem.tracing import Evaluation
from optcompile.solvers.parts.scaling import Sample, Scaling, constraint_bounds

SERVED = frozenset({"value", "gradient", "hvp"})  # what a subproblem can give its solver


class Subproblem(NamedTuple):
    """Minimise `f + sum(r * (multipliers + penalty * r / 2))` within the bounds, with all of it scaled.

    `r` is the constraint residual. The sum is divided by the penalty, so that its curvature is about one.
    """

    multipliers: AnyArray  # in the problem's own units
    penalty: AnyArray
    scaling: Scaling
    offset: AnyArray  # the terms that the value sums; without them a solver would underrate its rounding
    restoring: AnyArray  # whether the objective and the multipliers are left out, to minimise the violation

    @classmethod
    def at(
        cls, start: Sample, multipliers: AnyArray, penalty: AnyArray, scaling: Scaling, restoring: AnyArray
    ) -> "Subproblem":
        terms = (
            1.0
            if start.point.grad is None
            else inf_norm(start.point.grad * scaling.unknowns) / scaling.objective
        )
        offset = jnp.minimum(terms, 1) + inf_norm(multipliers * scaling.constraints) / scaling.objective
        return cls(
            multipliers, penalty, scaling, jnp.where(start.point.value < 0, -offset, offset), restoring
        )

    def residual(self, objective: Objective, constraints: AnyArray) -> AnyArray:
        """The scaled violation or, within the bounds, the lesser of the slack and the multiplier's shift."""
        above, below = self._excesses(objective, constraints)
        return lax.min(lax.max(-self._shifts, above), below)

    @property
    def _shifts(self) -> AnyArray:
        shifts = self.multipliers / self.scaling.objective * self.scaling.constraints / self.penalty
        return jnp.where(self.restoring, 0, shifts)

    @property
    def rates(self) -> AnyArray:
        """The change in each multiplier for a residual of one."""
        return self.penalty * self.scaling.objective / self.scaling.constraints

    def _excesses(self, objective: Objective, constraints: AnyArray) -> tuple[AnyArray, AnyArray]:
        (lower, upper), scales = constraint_bounds(objective), self.scaling.constraints
        return (constraints - upper) / scales, (constraints - lower) / scales

    def _updated(self, objective: Objective, constraints: AnyArray) -> AnyArray:
        """The first-order estimate of the multipliers. That of an inactive constraint is exactly zero."""
        above, below = (self._shifts + x for x in self._excesses(objective, constraints))
        return (jnp.maximum(above, 0) + jnp.minimum(below, 0)) * self.rates

    def unit(self, objective: Objective) -> AnyArray:
        """Of the unknowns. A direct search is invariant already, and its options are in the user's units."""
        return self.scaling.unknowns if objective.differentiable else jnp.ones_like(self.scaling.unknowns)

    def objective(self, objective: Objective) -> Objective:
        """What the inner solver sees, as a function of `u / unit`. The `aux` of its points is a `Sample`."""
        coordinates, unit = objective.coordinates, self.unit(objective)
        gain = 1 / self.scaling.objective

        def scaled(gradient: AnyArray) -> Leaves:
            return coordinates.decode(gradient * gain * unit / self.penalty)

        def evaluate(x: Leaves, *_: Any) -> tuple[Evaluation, Leaves | None]:
            point = objective.uncounted(coordinates.encode(x) * unit)
            constraints = objective.constraints(point.u)
            sample = Sample.of(objective, point, constraints, self._updated(objective, constraints))
            residual = self.residual(objective, constraints)
            value = jnp.where(self.restoring, 0, (point.value * gain + self.offset) / self.penalty)
            value += (residual * (self._shifts + residual / 2)).sum()
            evaluation = Evaluation(value, point.state, sample)
            if point.grad is None:
                return evaluation, None
            return evaluation, scaled(lax.select(self.restoring, sample.forces, sample.gradient))

        def hvp(x: Leaves, data: Leaves, state: Leaves, v: Leaves, box: Any) -> Leaves:
            u, direction = coordinates.encode(x) * unit, coordinates.encode(v) * unit
            product = jnp.where(self.restoring, 0, objective.uncounted_hvp(u, direction))
            return scaled(product + self._constraint_product(objective, u, direction))

        functions = {"value": lambda *args: evaluate(*args)[0], "gradient": evaluate, "hvp": hvp}
        box = {"lower": objective.lower / unit, "upper": objective.upper / unit} if objective.bounded else {}
        return objective.replace(functions=functions, constraint_bounds=None, **box)

    def _constraint_product(self, objective: Objective, u: AnyArray, direction: AnyArray) -> AnyArray:
        """The constraints' part of a Hessian product, by a difference that keeps the active set."""
        length = inf_norm(direction / lax.max(self.scaling.unknowns, lax.abs(u)))
        step = objective.eps**0.5 / jnp.where(length > 0, length, 1)
        there, constraints = objective.project(u + step * direction), objective.constraints(u)
        multipliers = self._updated(objective, constraints)
        active = (multipliers != 0) | jnp.equal(*constraint_bounds(objective))
        change = (objective.constraints(there) - constraints) / self.scaling.constraints * self.rates
        moved = multipliers + jnp.where(active, change, 0)
        return (objective.pullback(there, moved) - objective.pullback(u, multipliers)) / step
