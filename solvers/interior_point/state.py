"""What `InteriorPoint` carries from one iteration to the next, and how that begins (sections 3.6 and 3.8)."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from optcompile.base.arrays import FALSE, int32
from optcompile.base.trees import each, inf_norm, select
from optcompile.core import Objective, Point
from optcompile.linalg.structure import Matrix
from optcompile.solvers.constraints import Box, Reference

NEIGHBOURHOOD = 100.0  # in scales: of the start, or of a feasible point

# The filter's constants are the paper's, under its names.
GAMMA_THETA = 1e-5
GAMMA_PHI = 1e-8
_THETA_RANGE = 1e4  # from the first residual up to `theta_max`, and down to `theta_min`
_FILTER_SIZE = 32  # it is emptied whenever `mu` falls, so it seldom holds more

# The start. The constants of a cold one are the paper's.
_COLD_PUSH = 1e-2
_COLD_MU = 0.1
_WARM_PUSH = 1e-6
_WARM_MU = 1e-9
_SMALL = 0.1  # this and the next: the magnitudes between which nothing is scaled
_LARGE = 100.0
_LARGE_UNKNOWN = 10.0  # an inertia correction treats all unknowns alike, so they must be nearer to one


class Iterate(NamedTuple):
    point: Point
    constraints: Array
    slacks: Array

    @classmethod
    def of(cls, point: Point, state: "InteriorState") -> "Iterate":
        return cls(point=point, constraints=state.constraints, slacks=state.slacks)

    @property
    def primal(self) -> Array:
        return jnp.concatenate([self.point.u, self.slacks])

    @property
    def residual(self) -> Array:
        return self.constraints - self.slacks


class Merit(NamedTuple):
    """The two measures that a step may lower. Both are scaled."""

    theta: Array  # the 1-norm of the constraints' residual
    phi: Array  # the barrier objective

    def with_margins(self) -> "Merit":
        """What a later point must improve on (18)."""
        return Merit(theta=(1 - GAMMA_THETA) * self.theta, phi=self.phi - GAMMA_PHI * self.theta)


class Filter(NamedTuple):
    """The merits of earlier iterates. A trial point may not be worse than one of them in both measures."""

    entries: Merit  # with their margins; the newest come first
    reference: Array  # the first residual, or one if that is larger

    @classmethod
    def empty(cls, theta: Array) -> "Filter":
        infinities = jnp.full(_FILTER_SIZE, np.inf, theta.dtype)
        return cls(entries=Merit(infinities, infinities), reference=jnp.maximum(theta, 1))

    @property
    def theta_min(self) -> Array:
        return self.reference / _THETA_RANGE

    def emptied_if(self, condition: Array) -> "Filter":
        return select(condition, Filter.empty(self.reference), self)

    def augmented_if(self, condition: Array, merit: Merit) -> "Filter":
        """Equation (22). The oldest entry makes room."""
        entries = each(
            lambda x, old: jnp.concatenate([x[None], old[:-1]]), merit.with_margins(), self.entries
        )
        return self._replace(entries=select(condition, entries, self.entries))

    def accepts(self, merit: Merit) -> Array:
        dominated = (merit.theta > self.entries.theta) & (merit.phi > self.entries.phi)
        return ~dominated.any() & (merit.theta < _THETA_RANGE * self.reference)


class Scaling(NamedTuple):
    scales: Array  # of the primal variables
    cost: Array  # the scale of the objective


class Restoration(NamedTuple):
    active: Array
    weight: Array  # of the squared violation
    theta: Array  # where it began, or zero if it must go on to a feasible point
    first_violation: Array  # the largest there, scaled
    mu: Array  # to go on with afterwards
    perturb: Array  # whether the next step is to be a random one
    least: Array  # `theta` at the last stationary point of the violation


class TestHistory(NamedTuple):
    """What the termination tests have found so far."""

    least_error: Array  # in the KKT conditions
    last_error: Array
    failed: Array  # tests since the best that were no better than the one before
    stationary: Array  # whether the last iteration met the first-order conditions
    singular: Array  # whether the Hessian may be, along the constraints
    rays: Array  # from a stationary point, that have found no way down

    @classmethod
    def blank(cls, objective: Objective) -> "TestHistory":
        infinity = jnp.full((), np.inf, objective.dtype)
        return cls(
            least_error=infinity,
            last_error=infinity,
            failed=int32(0),
            stationary=FALSE,
            singular=FALSE,
            rays=int32(0),
        )


class InteriorState(NamedTuple):
    constraints: Array
    slacks: Array
    multipliers: Array  # the Lagrangian is `f + multipliers @ (cons - s)`
    bound_multipliers: Array
    mu: Array  # in units of `scaling.cost`
    scaling: Scaling  # with a `cost` of zero until it is chosen
    filter: Filter
    restoration: Restoration
    shift: Array  # of the last inertia correction, the paper's `delta_w`
    solved: Array  # whether the last step was too short to lower the barrier problem's error further
    small_step: Array  # whether it was so short, if only through the inertia correction
    damped: Array  # whether that correction or rounding limited it, more than curvature did
    slow_steps: Array  # in a row, that have removed next to none of the residual
    radius: Array  # in scales: beyond it the unknowns may step only from a feasible point
    reference: Reference  # of the test for unboundedness
    tests: TestHistory
    missed: Array  # whether a sparse matrix had an entry that its pattern lacks
    flat: Array  # the free unknowns that show no slope or curvature, and that no active constraint holds

    @classmethod
    def blank(cls, objective: Objective, constraints: Array, multipliers: Array) -> "InteriorState":
        zero = jnp.zeros((), objective.dtype)
        ones = jnp.ones(objective.size + len(constraints), objective.dtype)
        restoration = Restoration(
            active=FALSE,
            weight=zero,
            theta=zero,
            first_violation=zero,
            mu=zero,
            perturb=FALSE,
            least=zero + np.inf,
        )
        return cls(
            constraints=constraints,
            slacks=constraints,
            multipliers=multipliers,
            bound_multipliers=jnp.zeros((2, len(ones)), objective.dtype),
            mu=zero,
            scaling=Scaling(scales=ones, cost=zero),
            filter=Filter.empty(zero),
            restoration=restoration,
            shift=zero,
            solved=FALSE,
            small_step=FALSE,
            damped=FALSE,
            slow_steps=int32(0),
            radius=zero + NEIGHBOURHOOD,
            reference=Reference.none(ones),
            tests=TestHistory.blank(objective),
            missed=FALSE,
            flat=jnp.zeros(objective.size, bool),
        )


# The start (section 3.6). It is warm if the user gave multipliers.


def first_unknowns(objective: Objective, u: Array, warm: Array) -> Array:
    """`u`, moved off its bounds. An unknown that is inside and small may be meant so."""
    box = Box.of_unknowns(objective)
    u = jnp.clip(u, *box)
    inside = (box.lower < u) & (u < box.upper) & (u != 0)
    scales = _unknown_scale(_magnitudes(box, u))
    return _pushed_inside(box, u, jnp.where(inside, jnp.minimum(lax.abs(u), scales), scales), warm)


def initialized(
    objective: Objective, state: InteriorState, point: Point, jacobian: Matrix, hessian: Matrix, warm: Array
) -> InteriorState:
    """A blank state with its scaling, slacks, `mu`, multipliers of the bounds, and filter."""
    box = Box.of(objective)
    scaling = _scaling(objective, point, state.constraints, jacobian, hessian)
    slack_scales = scaling.scales[objective.size :]
    slacks = _pushed_inside(Box.of_constraints(objective), state.constraints, slack_scales, warm)
    mu = jnp.where(warm, _WARM_MU, _COLD_MU).astype(objective.dtype)

    # A warm start has no multipliers for the bounds. Those that are met take up the Lagrangian's gradient.
    primal = jnp.concatenate([point.u, slacks])
    gradient = jnp.concatenate([point.grad + jacobian.tdot(state.multipliers), -state.multipliers])
    met = box.distances(primal) <= 2 * _WARM_PUSH * lax.max(lax.abs(primal), scaling.scales)
    central = box.central_multipliers(primal, mu * scaling.cost)
    balancing = jnp.maximum(jnp.where(met, box.signs * gradient, 0), central)
    bound_multipliers = jnp.where(warm, balancing, scaling.cost / scaling.scales)
    return state._replace(
        scaling=scaling,
        slacks=slacks,
        mu=mu,
        bound_multipliers=jnp.where(box.present, bound_multipliers, 0),
        filter=Filter.empty(lax.abs((state.constraints - slacks) / slack_scales).sum()),
    )


def _pushed_inside(box: Box, x: Array, scales: Array, warm: Array) -> Array:
    """By a share of each bound's magnitude, its scale or the width."""
    share = jnp.where(warm, _WARM_PUSH, _COLD_PUSH).astype(x.dtype)
    magnitudes = jnp.maximum(lax.abs(jnp.stack(box)), scales)
    return box.inside(x, share * jnp.minimum(magnitudes, box.upper - box.lower))


def _scaling(
    objective: Objective, point: Point, constraints: Array, jacobian: Matrix, hessian: Matrix
) -> Scaling:
    """Newton steps do not depend on units, but the filter, `mu` and the inertia correction do.

    Magnitudes near one are left as they are, as in section 3.8. The paper scales only large gradients down;
    here small ones are scaled up too, and so are the unknowns.
    """
    # A small unknown is in small units, and not just near zero, if the functions are steep in it.
    slopes = lax.abs(point.grad) + jacobian.map(jnp.abs).tdot(jnp.ones_like(constraints))
    by_slopes = jnp.where(point.u == 0, jnp.inf, lax.max(lax.abs(point.u), 1 / slopes))
    scales = _unknown_scale(lax.min(_magnitudes(Box.of_unknowns(objective), point.u), by_slopes))

    limits = jnp.stack(Box.of_constraints(objective))
    values = lax.max(lax.abs(constraints), jnp.where(lax.is_finite(limits), lax.abs(limits), 0).max(0))
    slack_scales = _function_scale(jacobian.scaled(columns=scales).row_maxima(), values)
    cost = _function_scale(inf_norm(lax.abs(point.grad) * scales), inf_norm(hessian.diagonal() * scales**2))
    return Scaling(scales=jnp.concatenate([scales, slack_scales]), cost=cost)


def _magnitudes(box: Box, u: Array) -> Array:
    """Of each unknown. One near zero is like the others, unless its bounds are narrower."""
    largest = inf_norm(u)
    typical = jnp.where(largest > 0, jnp.minimum(largest, 1), 1)
    return lax.max(lax.abs(u), jnp.minimum(typical, box.upper - box.lower))


def _function_scale(slope: Array, substitute: Array) -> Array:
    """One, unless the slope is large, or both it and its substitute are small."""
    slope = jnp.maximum(slope, jnp.minimum(substitute, 1))
    return jnp.where((slope > 0) & (slope < _SMALL), slope, jnp.maximum(slope / _LARGE, 1))


def _unknown_scale(magnitude: Array) -> Array:
    small = (magnitude > 0) & (magnitude < _SMALL)
    return jnp.where(small | (magnitude > _LARGE_UNKNOWN), magnitude, 1)
