"""The termination test for constraints: a short Newton step, to a point that meets the KKT conditions.

Each condition is measured against the terms that it sums, so the units of the objective, of each unknown
and of each constraint do not matter. The Lagrangian's gradient is differentiated afresh, so an entry that a
sparse matrix lacks cannot lead to a false verdict.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from optcompile.base.arrays import Array
from optcompile.base.trees import anywhere, inf_norm
from optcompile.core import Objective, Point
from optcompile.core.measures import relative, tolerance
from optcompile.linalg.structure import Matrix
from optcompile.solvers.parts.barrier import Box
from optcompile.solvers.parts.filter_search import Trial
from optcompile.solvers.parts.newton_system import largest_entry

_FEASIBLE = 1.3  # the power of `reltol` for a constraint, which users hold to absolute standards
_ROUNDINGS = 16  # that a residual may always have
_SETTLED = 1e-2  # a relative change of the multipliers; those that diverge grow by more in each iteration


class Magnitudes(NamedTuple):
    """What the conditions are measured against."""

    unknowns: Array  # each one's size, kept off zero
    constraints: Array  # the sum of each one's terms, as its linearisation and its smaller limit show them
    jacobian: Matrix  # of magnitudes
    curvature: Array  # the change in each entry of the Lagrangian's gradient for changes of those sizes

    @classmethod
    def of(cls, box: Box, here: Trial, sizes: Array, jacobian: Matrix, hessian: Matrix) -> "Magnitudes":
        jacobian = jacobian.map(jnp.abs)
        limit = lax.abs(jnp.stack(box.part(slice(len(sizes), None)))).min(0)
        terms = jacobian.dot(sizes) + lax.max(lax.abs(here.constraints), jnp.where(limit < np.inf, limit, 0))
        return cls(sizes, terms, jacobian, hessian.map(jnp.abs).dot(sizes))


class Candidate(NamedTuple):
    """A point with its active bounds met exactly, and no multiplier for an inactive constraint."""

    trial: Trial
    multipliers: Array
    optimality: Array
    converged: Array  # to the tolerances
    acceptable: Array  # to those of the noise floor
    error: Array  # the largest residual over its tolerance


def sizes(
    objective: Objective, point: Point, curvatures: Array, largest: Array, scales: Array, floor: float
) -> Array:
    """For an unknown near zero, a share of the largest that it has been, or this `floor` of the others.

    That share is less where it would still govern the value, and more where rounding of the value hides it.
    """
    share, u = tolerance(objective), point.u
    doubling = lax.sqrt(lax.abs(point.value / curvatures))  # the move that changes the value by itself
    least = jnp.fmax(jnp.fmin(doubling, share * largest), share * share * largest)
    hidden = jnp.where(lax.is_finite(doubling), lax.min(objective.eps**0.5 * doubling, share * scales), 0)
    return lax.max(lax.max(lax.abs(u), least), lax.max(hidden, floor * inf_norm(u / scales) * scales))


def violations(box: Box, constraints: Array) -> Array:
    limits = box.part(slice(len(box.lower) - len(constraints), None))
    return lax.abs(constraints - jnp.clip(constraints, *limits))


def relative_residual(residual: Array, magnitudes: Magnitudes) -> Array:
    return largest_entry(residual / (magnitudes.constraints + np.finfo(residual.dtype).tiny))


def active_multipliers(box: Box, active: Array, multipliers: Array) -> Array:
    """Without those of inequalities that are not `active` on the side that their sign says."""
    rows = slice(len(box.lower) - len(multipliers), None)
    kept = ~box.free[rows] | jnp.where(multipliers < 0, active[0, rows], active[1, rows])
    return jnp.where(kept, multipliers, 0)


def examine(
    objective: Objective,
    box: Box,
    trial: Trial,
    active: Array,
    multipliers: Array,
    change: Array,
    of: Magnitudes,
) -> Candidate:
    """Move onto the `active` bounds and test there. `change` is the last Newton step of the multipliers."""
    size, tiny = objective.size, np.finfo(objective.dtype).tiny
    primal = jnp.where(active[0], box.lower, jnp.where(active[1], box.upper, trial.primal))
    point = objective.evaluate(primal[:size])
    constraints = objective.constraints(point.u)
    # With no gradient to balance, whatever is left of the multipliers is rounding.
    balanced = anywhere(point.grad != 0)
    multipliers = jnp.where(balanced, active_multipliers(box, active, multipliers), 0)
    gradient = point.grad + objective.pullback(point.u, multipliers)
    projected = objective.feasible_part(point.u, jnp.where(box.free[:size], -gradient, 0))

    terms = lax.abs(point.grad) + of.curvature + of.jacobian.tdot(lax.abs(multipliers))
    terms += objective.eps ** (1 / 3) * inf_norm(terms * of.unknowns) / (of.unknowns + tiny)
    stationarity = relative(projected, terms)
    residual = jnp.where(multipliers != 0, constraints - primal[size:], violations(box, constraints))
    feasibility = relative_residual(residual, of)
    settled = ~balanced | (relative(of.jacobian.tdot(lax.abs(change)), terms) <= _SETTLED)

    reltol, least = tolerance(objective), _ROUNDINGS * objective.eps
    error = lax.max(
        stationarity / jnp.maximum(reltol, least), feasibility / jnp.maximum(reltol**_FEASIBLE, least)
    )
    usable = settled & lax.is_finite(point.value)
    acceptable = stationarity <= jnp.maximum(reltol, objective.eps ** (1 / 3))
    acceptable &= feasibility <= jnp.maximum(reltol, objective.eps**0.5)
    found = Trial(point, constraints, primal[size:])
    return Candidate(
        found, multipliers, inf_norm(projected), usable & (error <= 1), usable & acceptable, error
    )
