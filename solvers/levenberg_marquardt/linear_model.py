"""What the trust region asks of its model `|J p + r|^2 / 2`, and what all such models share."""

from typing import ClassVar, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from optcompile.base.arrays import FALSE, PyTree, int32
from optcompile.base.hashing import jitter
from optcompile.base.trees import anywhere
from optcompile.core import Objective, Point
from optcompile.core.descent import Trial
from optcompile.core.fields import Fields
from optcompile.linalg.triangular import inverse_or_zero
from optcompile.solvers.levenberg_marquardt.scaling import RowScaling, ScaledEquations

# A power of the precision, for the first step. At the default `reltol`, a saddle's effect on it shows.
_PERTURBATION_EXPONENT = 0.2


class Region(NamedTuple):
    """The trust region, `|scales * p| <= radius`."""

    scales: Array  # D: the largest norm that each column has had
    radius: Array

    def relative_scales(self, norms: Array) -> Array:
        """D for a step in column units."""
        most = np.finfo(self.scales.dtype).max ** (1 / 3)  # so that squares stay finite
        return jnp.clip(self.scales * inverse_or_zero(norms), 1, most)


class GaussNewton(NamedTuple):
    """The undamped step of a linear model, for the unknowns that are not on an active bound."""

    step: Array  # in column units
    reduction: Array  # that it predicts
    full_rank: Array  # whether it is the only such step, leaving aside columns of zeros


class Weighting(NamedTuple):
    """What decides the weight of each row."""

    floor: Array  # of a robust loss's curvature
    scaling: RowScaling | None  # for a square system


class Linearized(NamedTuple):
    point: Point  # of the problem as it was written
    model: PyTree  # of the weighted rows
    scaled: ScaledEquations | None
    needs_fallback: Array = FALSE  # whether only the fallback could build that model


class LinearModel(Fields):
    """How `J p + r` is formed, kept and minimised. Whatever it keeps has the `norms` of the columns."""

    unlimited_from_zero: ClassVar[bool] = False  # whether a start at zero gets an infinite radius

    @property
    def fallback(self) -> "LinearModel":
        return self

    def blank(self, u: Array) -> PyTree:
        raise NotImplementedError

    def linearize(self, objective: Objective, u: Array, weighting: Weighting) -> Linearized:
        """The residuals and the Jacobian at `u`."""
        raise NotImplementedError

    def is_usable(self, objective: Objective, trial: Trial, old: PyTree) -> Array:
        """Whether the iteration could go on from the linearisation at the trial point."""
        raise NotImplementedError

    def kept(
        self, objective: Objective, trial: Trial, old: PyTree, at_iterate: Array, region: Region
    ) -> PyTree:
        """What to keep after a trial point, which may now be the iterate."""
        raise NotImplementedError

    def next_point(self, objective: Objective, u: Array, model: PyTree, region: Region) -> Array:
        """The minimum of the model within the region and the bounds."""
        raise NotImplementedError

    def has_given_up(self, model: PyTree) -> Array:
        """Whether only the fallback can find that point, so that `next_point` is the iterate again."""
        return FALSE

    def is_stale(self, model: PyTree) -> Array:
        """Whether too little was kept to find that point, so that `next_point` is the iterate again."""
        return FALSE

    def missed_entry(self, model: PyTree) -> Array | None:
        """Whether the Jacobian had an entry outside its pattern, if it has one."""
        return None

    def predicted_reduction(self, model: PyTree, step: Array) -> Array:
        """By the step to that point, in column units."""
        raise NotImplementedError

    def gauss_newton(self, model: PyTree) -> GaussNewton:
        raise NotImplementedError

    def dependent(self, model: PyTree) -> Array | None:
        """The columns that are combinations of others, or None where there can be none."""
        raise NotImplementedError


def keeps_columns(objective: Objective, trial: Trial, norms: Array) -> Array:
    """Whether no negligible column has underflowed. The gradient would be zero there, with no way back."""
    negligible = norms * trial.size < objective.eps**0.5 * lax.sqrt(2 * trial.current.value)
    underflowed = (trial.model.norms == 0) & (norms > 0) & negligible
    if objective.bounded:  # on an active bound a column is left out
        underflowed &= ~objective.blocked(trial.point.u, trial.point.u - trial.current.u)
    return ~anywhere(underflowed)


# From a step in column units to the next point

Box = tuple[Array, Array]  # the least and the greatest step


def step_limits(objective: Objective, u: Array, norms: Array) -> Box | None:
    if not objective.bounded:
        return None
    has_column = inverse_or_zero(norms) > 0
    low = jnp.where(has_column, (objective.lower - u) * norms, 0)
    high = jnp.where(has_column, (objective.upper - u) * norms, 0)
    return low, high


def symmetry_breaking(
    objective: Objective, u: Array, norms: Array, step_norm: Array, full_rank: Array
) -> Array:
    """A small, irregular addition to the first step.

    Gauss-Newton steps keep any symmetry of the start, and so can lead to a saddle, whose negative curvature
    they cannot see. Off that symmetry the saddle repels them (Lee, Simchowitz, Jordan and Recht, 2016).
    Without `full_rank` the termination test looks at the curvature, and the step stays the shortest.
    """
    lengths = lax.min(step_norm / u.size**0.5, norms * jnp.where(u == 0, 1, lax.abs(u)))
    addition = objective.eps**_PERTURBATION_EXPONENT * lengths * jitter(u, int32(0))
    return jnp.where((objective.iteration == 0) & full_rank, addition, 0)


def point_after(
    objective: Objective, u: Array, norms: Array, step: Array, perturbation: Array, box: Box | None
) -> Array:
    """The point after a step. Where the box has stopped that, it is exactly on the bound."""
    new = u + (step + perturbation) * inverse_or_zero(norms)
    if box is not None:
        new = jnp.where((step < 0) & (step <= box[0]), objective.lower, new)
        new = jnp.where((step > 0) & (step >= box[1]), objective.upper, new)
    return jnp.where(lax.is_finite(new), new, u)
