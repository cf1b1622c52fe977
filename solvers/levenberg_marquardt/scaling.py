"""Scale the equations of a square system by their rows, so that their units do not steer the steps.

At each iterate, equation `i` has the weight `1 / max(|r[i]|, max_j |J[i, j]| * size[j])`, and a step must
lower the weighted squares. Their roots are those of the problem, but their other minima are not. So the
weights become one for good as soon as the termination test runs. Weights that change can also lead in a
circle, so they last for a limited number of steps.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from optcompile.base.arrays import FALSE, flatten_real, int32
from optcompile.base.trees import dot, select
from optcompile.core import Point
from optcompile.core.descent import Trial
from optcompile.linalg.structure import Matrix

_MOST_STEPS = 200


class ScaledEquations(NamedTuple):
    """At one point."""

    weights: Array
    gradient: Array  # of half the weighted squares
    is_scaled: Array  # if not, all weights are one

    @classmethod
    def blank(cls, u: Array) -> "ScaledEquations":
        return cls(weights=jnp.ones_like(u), gradient=jnp.zeros_like(u), is_scaled=FALSE)

    def merit(self, point: Point) -> Point:
        """The point with half its weighted squares for a value, and this gradient."""
        residuals = self.weights * flatten_real(jax.tree.leaves(point.residual), self.weights.dtype)
        weighted = point._replace(value=dot(residuals, residuals) / 2, grad=self.gradient)
        return select(self.is_scaled, weighted, point)


class RowScaling(NamedTuple):
    least_sizes: Array  # of the unknowns: their start, or one for zero
    steps_left: Array

    @classmethod
    def at(cls, u: Array) -> "RowScaling":
        return cls(least_sizes=jnp.where(u == 0, 1, lax.abs(u)), steps_left=int32(_MOST_STEPS))

    def after(self, trial: Trial) -> "RowScaling":
        is_testing = ~trial.proposed & ~trial.starting
        return self._replace(steps_left=jnp.where(is_testing, 0, lax.max(self.steps_left - 1, int32(0))))

    def applied(self, jacobian: Matrix, residuals: Array, u: Array) -> tuple[Matrix, Array, ScaledEquations]:
        """The weighted Jacobian and residuals, and what is kept of them."""
        effects = jacobian.scaled(columns=lax.max(lax.abs(u), self.least_sizes)).row_maxima()
        inverses = 1 / lax.max(effects, lax.abs(residuals))
        is_scaled = self.steps_left > 0
        weights = jnp.where(is_scaled & lax.is_finite(inverses) & (inverses > 0), inverses, 1)
        jacobian = jacobian.scaled(rows=weights)
        residuals = weights * residuals
        scaled = ScaledEquations(weights=weights, gradient=jacobian.tdot(residuals), is_scaled=is_scaled)
        return jacobian, residuals, scaled
