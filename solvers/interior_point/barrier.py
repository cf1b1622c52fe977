"""The barrier problem at one iterate: its derivatives, its parameter `mu`, and its Newton model."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from optcompile.base.arrays import FALSE
from optcompile.base.hashing import jitter
from optcompile.base.hints import when
from optcompile.base.trees import dot, inf_norm, select
from optcompile.core import Objective, SolverState, Tolerances
from optcompile.core.objective import is_finite
from optcompile.core.termination.secants import FAINT_EXPONENT
from optcompile.core.tolerances import relative, rounding_error
from optcompile.linalg.structure import Matrix
from optcompile.solvers.constraints import ROUNDINGS, Box
from optcompile.solvers.interior_point import newton_system
from optcompile.solvers.interior_point.newton_system import Direction, Factorization, System
from optcompile.solvers.interior_point.state import NEIGHBOURHOOD, InteriorState, Iterate, Merit, initialized

# The paper's constants, under its names
_KAPPA_EPSILON = 10.0
_KAPPA_MU = 0.2
_THETA_MU = 1.5
_S_MAX = 100.0
_KAPPA_D = 1e-5

_STEEPEST_FALL = 1e-4  # of `mu`, in one step; rounding would swamp what is left of the distances
_COARSE = 1e-2  # of the largest unknown: the least size against which a step is called short

# Rays of negative curvature
RAYS = 2  # from a stationary point: one each way
_RAY_GROWTH = 100.0  # of the unknowns, in one step along a slope
_CURVATURE_ROUNDINGS = 64  # of its terms, below which a curvature is not known
_ASYMMETRY = 1e-4  # of a seed: a gradient has no part in a direction of symmetry
_NONLINEARITY = 0.1  # how far a constraint may depart from its tangent, over the ray's length


class Rounding(NamedTuple):
    """What rounding, that of the unknowns too, can do to each quantity at a point."""

    constraints: Array
    gradient: Array  # the Lagrangian's
    value: Array

    @classmethod
    def at(cls, objective: Objective, system: System, iterate: Iterate, multipliers: Array) -> "Rounding":
        eps = objective.eps
        magnitudes = lax.abs(iterate.point.u)
        slopes = gradient_terms(system, iterate, multipliers)
        curvature = system.hessian.map(jnp.abs).dot(magnitudes)
        terms = slopes + curvature
        # An entry whose terms all vanish at the solution shares the rounding of the others.
        shared = inf_norm(terms * magnitudes) / lax.max(magnitudes, system.scales[: system.size])
        value_terms = lax.abs(iterate.point.value) + dot(slopes + eps * curvature, magnitudes)
        return cls(
            constraints=ROUNDINGS * eps * constraint_terms(system, iterate, floor=eps**0.5),
            gradient=eps * (ROUNDINGS * terms + shared),
            value=rounding_error(objective, value_terms),
        )


def constraint_terms(system: System, iterate: Iterate, floor: float) -> Array:
    """The magnitude of what each constraint sums. No unknown counts for less than `floor` of its scale."""
    sizes = lax.max(lax.abs(iterate.point.u), floor * system.scales[: system.size])
    return system.jacobian.map(jnp.abs).dot(sizes) + lax.abs(iterate.constraints)


def gradient_terms(system: System, iterate: Iterate, multipliers: Array) -> Array:
    """The magnitude of what each entry of the Lagrangian's gradient sums."""
    return lax.abs(iterate.point.grad) + system.jacobian.map(jnp.abs).tdot(lax.abs(multipliers))


class BarrierProblem(NamedTuple):
    """At the iterate `here`. In restoration, its objective is the squared violation."""

    objective: Objective
    tolerances: Tolerances
    state: InteriorState
    here: Iterate
    starting: Array
    regular: Array
    limits: Box  # of the primal variables
    box: Box  # the same, except that restoration changes the slacks'
    gradient: Array  # of the objective, by the primal variables
    lagrangian_gradient: Array  # without the bounds' multipliers
    system: System
    rounding: Rounding
    missed: Array  # whether a sparse matrix has an entry that its pattern lacks

    @property
    def restoring(self) -> Array:
        return self.state.restoration.active

    @property
    def size(self) -> int:
        return self.objective.size

    @property
    def scales(self) -> Array:
        return self.state.scaling.scales

    @property
    def unknown_scales(self) -> Array:
        return self.scales[: self.size]

    @property
    def slack_scales(self) -> Array:
        return self.scales[self.size :]

    @property
    def cost(self) -> Array:
        return self.state.scaling.cost

    def extent(self, iterate: Iterate) -> Array:
        """The largest unknown, in scales."""
        return inf_norm(iterate.point.u / self.unknown_scales)

    def infeasibility(self, iterate: Iterate) -> Array:
        """Each constraint's scaled residual beyond its rounding."""
        excess = lax.abs(iterate.residual) - self.rounding.constraints / ROUNDINGS
        return jnp.maximum(excess, 0) / self.slack_scales

    def merit(self, iterate: Iterate, mu: Array, restoring: Array = FALSE) -> Merit:
        """Its `phi` is NaN if the objective or its gradient is not finite."""
        squares = self.state.restoration.weight * ((iterate.residual / self.slack_scales) ** 2).sum() / 2
        value = jnp.where(restoring, squares, iterate.point.value / self.cost)
        barrier = _barrier(select(restoring, self.box, self.limits), iterate.primal, self.scales)
        finite = is_finite(iterate.point, inf_norm(iterate.point.grad))
        phi = jnp.where(finite, value + mu * barrier, np.nan)
        return Merit(theta=jnp.where(restoring, 0, self.infeasibility(iterate).sum()), phi=phi)

    def is_short(self, step: Array) -> Array:
        """Whether the Newton step after this one should be within the tolerance."""
        floor = _COARSE * jnp.maximum(self.extent(self.here), self.objective.eps**0.5)
        sizes = lax.max(lax.abs(self.here.point.u), floor * self.unknown_scales)
        return relative(step[: self.size], sizes) <= lax.sqrt(self.tolerances.step)


# The barrier term, which is multiplied by `mu`


def _barrier(box: Box, primal: Array, scales: Array) -> Array:
    distances = box.distances(primal)
    terms = _linear_damping(box, scales) * distances - lax.log(distances / scales)
    return jnp.where(box.present, terms, 0).sum()


def _barrier_gradient(box: Box, primal: Array, scales: Array) -> Array:
    return net(_linear_damping(box, scales) - box.central_multipliers(primal, 1))


def _linear_damping(box: Box, scales: Array) -> Array:
    """It keeps a variable with only one bound from running off (section 3.7)."""
    return jnp.where(box.present & ~box.present[::-1], _KAPPA_D / scales, 0)


def net(bound_multipliers: Array) -> Array:
    """What they take from the Lagrangian's gradient."""
    return bound_multipliers[0] - bound_multipliers[1]


# Derivatives


def linearize(objective: Objective, tolerances: Tolerances, current: SolverState) -> BarrierProblem:
    """Assemble the Jacobian and the Hessian, and at the start choose the scaling by them."""
    point = current.point
    state = current.state
    starting = current.starting
    restoring = state.restoration.active
    limits = Box.of(objective)
    box = _relaxed_box(objective, limits, Iterate.of(point, state), restoring)

    free = box.free[: objective.size].astype(objective.dtype)
    weight = jnp.where(restoring, 0, 1).astype(objective.dtype)  # of the user's objective
    jacobian, jacobian_missed = objective.constraint_jacobian(point.u)
    hessian, hessian_missed = objective.lagrangian_hessian(point.u, weight, state.multipliers)
    jacobian = _finite(jacobian.scaled(columns=free))
    hessian = _finite(hessian.scaled(free, free))

    blank = state.scaling.cost == 0
    state = when(blank, lambda x: initialized(objective, x, point, jacobian, hessian, warm=~starting), state)
    here = Iterate.of(point, state)
    gradient = jnp.pad(weight * point.grad, (0, len(state.slacks)))
    forces = jnp.concatenate([jacobian.tdot(state.multipliers), -state.multipliers])
    system = _system(objective, state, here, box, jacobian, hessian, starting)
    flat = _flat_unknowns(objective, system, hessian, here, state.multipliers) & ~restoring
    return BarrierProblem(
        objective=objective,
        tolerances=tolerances,
        state=state._replace(flat=flat, missed=FALSE),
        here=here,
        starting=starting,
        regular=~restoring & ~starting,
        limits=limits,
        box=box,
        gradient=gradient,
        lagrangian_gradient=gradient + forces,
        system=system,
        rounding=Rounding.at(objective, system, here, state.multipliers),
        missed=jacobian_missed | hessian_missed,
    )


def is_slack(objective: Objective, primal: Array) -> Array:
    return jnp.arange(len(primal)) >= objective.size


def _relaxed_box(objective: Objective, limits: Box, here: Iterate, restoring: Array) -> Box:
    """In restoration a slack has no barrier. It is held at a limit that is violated, or else is free."""
    primal = here.primal
    relaxed = restoring & is_slack(objective, primal)
    held = (primal == limits.lower) | (primal == limits.upper)
    return Box(
        lower=jnp.where(relaxed, jnp.where(held, primal, -np.inf), limits.lower),
        upper=jnp.where(relaxed, jnp.where(held, primal, np.inf), limits.upper),
    )


def _finite(matrix: Matrix) -> Matrix:
    """A derivative that does not exist counts as zero, so that a step leaves that point."""
    return matrix.map(lambda x: jnp.where(lax.is_finite(x), x, 0))


def _system(
    objective: Objective,
    state: InteriorState,
    here: Iterate,
    box: Box,
    jacobian: Matrix,
    hessian: Matrix,
    starting: Array,
) -> System:
    """All of the Newton system that does not depend on `mu`."""
    scales, cost = state.scaling
    restoring = state.restoration.active
    curvature = (state.bound_multipliers / box.distances(here.primal)).sum(0)
    # The paper shifts in the first scaling, which holds back a variable that has since grown. Outside
    # restoration an unknown keeps that scaling within its `NEIGHBOURHOOD`: it took fewer iterations on
    # collocation problems.
    growth_ignored = jnp.where(restoring | is_slack(objective, scales), 1, NEIGHBOURHOOD)
    return System(
        # The first multipliers fit the gradient by least squares (36), with the identity as Hessian.
        hessian=hessian.map(lambda x: jnp.where(starting, 0, x)),
        jacobian=jacobian,
        curvature=jnp.where(starting, cost / scales**2, curvature),
        relaxed=jnp.where(restoring, scales[objective.size :] ** 2 / (state.restoration.weight * cost), 0),
        free=box.free,
        scales=scales,
        sizes=lax.max(scales, lax.abs(here.primal) / growth_ignored),
        cost=cost,
    )


def _flat_unknowns(
    objective: Objective, system: System, hessian: Matrix, here: Iterate, multipliers: Array
) -> Array:
    """The free ones that could change by their whole size with no visible effect on the Lagrangian."""
    sizes = lax.max(lax.abs(here.point.u), system.scales[: system.size])
    effects = (gradient_terms(system, here, multipliers) + lax.abs(hessian.diagonal()) * sizes) * sizes
    return (effects <= objective.eps**FAINT_EXPONENT * lax.abs(here.point.value)) & system.free[: system.size]


# The barrier parameter


def lower_mu(problem: BarrierProblem) -> BarrierProblem:
    """By (7), for as long as the optimality error (5) is below `kappa_epsilon * mu`."""
    state = problem.state
    box = problem.box
    s_d, s_c = _error_scales(problem)
    dual = jnp.where(box.free, problem.lagrangian_gradient - net(state.bound_multipliers), 0)
    dual_error = inf_norm(dual * problem.scales / problem.cost) / s_d
    primal_error = jnp.where(problem.restoring, 0, inf_norm(problem.infeasibility(problem.here)))
    error = lax.max(dual_error, primal_error)
    complementarity = state.bound_multipliers * box.distances(problem.here.primal) / problem.cost
    least = np.finfo(problem.objective.dtype).tiny ** 0.5

    def is_solved(mu: Array) -> Array:
        centrality_error = inf_norm(jnp.where(box.present, complementarity - mu, 0)) / s_c
        within_tolerance = lax.max(error, centrality_error) <= _KAPPA_EPSILON * mu
        by_tiny_step = state.solved & (mu == state.mu)  # as in section 3.9
        return (within_tolerance | by_tiny_step) & (mu > least) & ~problem.starting

    def lowered(mu: Array) -> Array:
        return jnp.clip(mu**_THETA_MU, _STEEPEST_FALL * mu, _KAPPA_MU * mu)

    mu = lax.while_loop(is_solved, lowered, state.mu)
    # Restoration keeps near its iterate by a proximal term, which vanishes with `mu` (section 3.3).
    system = problem.system
    proximal = jnp.where(problem.restoring, lax.sqrt(mu), 0) * problem.cost / system.sizes**2
    return problem._replace(
        state=state._replace(mu=mu, filter=state.filter.emptied_if((mu < state.mu) & ~problem.restoring)),
        system=system._replace(curvature=system.curvature + proximal),
    )


def _error_scales(problem: BarrierProblem) -> tuple[Array, Array]:
    """The paper's `s_d` and `s_c`, by which large multipliers excuse a larger error."""
    state = problem.state
    bounds = problem.box.present.sum().astype(problem.objective.dtype)
    of_bounds = (state.bound_multipliers * problem.scales / problem.cost).sum()
    of_constraints = lax.abs(state.multipliers * problem.slack_scales / problem.cost).sum()
    mean = (of_bounds + of_constraints) / (bounds + len(state.slacks))
    return jnp.fmax(mean / _S_MAX, 1), jnp.fmax(of_bounds / bounds / _S_MAX, 1)


# The Newton model


class Ray(NamedTuple):
    """A step along the constraints, in a direction that has no positive curvature to speak of."""

    step: Array
    used: Array  # whether it is searched, in place of the Newton direction
    least_reduction: Array  # that proves it to be a way down
    nonlinearity: Array  # that each constraint may show, for a scaled step of one


class NewtonModel(NamedTuple):
    factorization: Factorization
    gradient: Array  # this and the next: the right-hand side of the Newton system
    residual: Array
    merit_gradient: Array  # of the `phi` that the line search lowers
    ray: Ray

    @property
    def shift(self) -> Array:
        return self.factorization.shift


def newton_model(problem: BarrierProblem) -> NewtonModel:
    """Factorise the Newton system, and look for a ray if its inertia is in doubt."""
    state = problem.state
    system = problem.system
    slope = inf_norm(jnp.where(system.free, problem.gradient, 0) * problem.scales) / problem.cost
    least_curvature = lax.max(slope, state.mu) / jnp.maximum(problem.extent(problem.here), 1)
    factorization = newton_system.factorize(problem.objective.kkt, system, state.shift, least_curvature)

    held_back = (state.small_step & (factorization.shift > 0)) | state.damped
    wanted = jnp.where(state.tests.stationary, state.tests.rays < RAYS, held_back)
    no_ray = Ray(
        step=jnp.zeros_like(system.scales),
        used=FALSE,
        least_reduction=jnp.zeros_like(system.cost),
        nonlinearity=jnp.zeros_like(system.relaxed),
    )
    ray = when(wanted, lambda _: _ray(problem, factorization), no_ray)

    barrier = state.mu * problem.cost * _barrier_gradient(problem.box, problem.here.primal, problem.scales)
    of_bounds = jnp.where(problem.starting, -net(state.bound_multipliers), barrier)
    # In restoration the multipliers are such that the Lagrangian has the gradient of the squared violation.
    of_merit = jnp.where(problem.restoring | ray.used, problem.lagrangian_gradient, problem.gradient)
    return NewtonModel(
        factorization=factorization,
        gradient=jnp.where(system.free, problem.lagrangian_gradient + of_bounds, 0),
        residual=jnp.where(problem.regular, problem.here.residual, 0),
        merit_gradient=jnp.where(system.free, (of_merit + barrier) / problem.cost, 0),
        ray=ray,
    )


def _ray(problem: BarrierProblem, factorization: Factorization) -> Ray:
    """The inertia correction keeps Newton's method from following a direction without positive curvature.

    At a saddle it would not move at all, and along an unbounded valley only slowly. Compare Moré and
    Sorensen, "On the use of directions of negative curvature in a modified Newton method", Mathematical
    Programming 16 (1979). No curvature tells an inflection from a minimum. So from a stationary point the ray
    is searched whatever its slope and curvature, first downhill and then the other way.
    """
    system = problem.system
    eps = problem.objective.eps
    u = problem.here.point.u
    stationary = problem.state.tests.stationary
    by_gradient = problem.state.damped & ~stationary  # otherwise the gradient does not show the way

    sizes = system.sizes[: system.size]
    steepest = sizes * problem.lagrangian_gradient[: system.size]
    random = jitter(u, jnp.where(stationary, 0, problem.objective.iteration))  # both ways are along one line
    seed = jnp.where(by_gradient, steepest + _ASYMMETRY * inf_norm(steepest) * random, random)
    direction = newton_system.least_curvature_direction(system, factorization, seed * sizes)
    slope = dot(problem.lagrangian_gradient, direction)
    uphill = stationary & (problem.state.tests.rays == 1)
    direction = jnp.where((slope > 0) != uphill, -direction, direction)

    move = direction[: system.size]
    curvature = dot(move, system.hessian.dot(move))
    terms = dot(lax.abs(move), system.hessian.map(jnp.abs).dot(lax.abs(move)))
    negative = curvature < -(eps**0.5) * terms
    rounding = _CURVATURE_ROUNDINGS * eps * terms

    relative_move = relative(move, lax.max(problem.unknown_scales, lax.abs(u)))
    length = jnp.where(by_gradient, _RAY_GROWTH, 1) / relative_move
    # Beyond this, the curvature or its rounding outweighs the slope.
    newton_length = lax.abs(slope) / jnp.maximum(curvature, rounding)
    length = jnp.where(negative | stationary, length, jnp.fmin(length, newton_length))
    sloping = by_gradient & (length * lax.abs(slope) > problem.rounding.value)
    # Without a shift, only a constraint or a bound can have made up for a curvature that is negative.
    blocked = negative & (factorization.shift == 0)
    # Newton's method is still closing in on a flat minimum, and would lower the value by this much.
    remaining = jnp.where(stationary & (curvature > rounding), lax.abs(slope) * newton_length, 0)
    slopes = system.jacobian.scaled(columns=problem.unknown_scales).row_maxima()
    return Ray(
        step=length * direction,
        used=(negative | sloping | stationary) & ~blocked & lax.is_finite(length),
        least_reduction=problem.rounding.value + 2 * remaining,
        nonlinearity=jnp.where(slopes > 0, _NONLINEARITY * slopes, np.inf),
    )


def is_negligible(problem: BarrierProblem, model: NewtonModel, step: Array) -> Array:
    """Whether rounding or noise would decide the merit. Far from zero, even a bold step is short."""
    multipliers = lax.abs(problem.state.multipliers)
    change = lax.abs(dot(model.merit_gradient, step)) * problem.cost
    gap = (multipliers * lax.abs(problem.here.residual)).sum()
    noise = ROUNDINGS * problem.rounding.value + problem.tolerances.step * lax.abs(problem.here.point.value)
    restoration_noise = (multipliers * problem.rounding.constraints).sum() / ROUNDINGS
    hidden = jnp.where(problem.restoring, change <= restoration_noise, change + gap <= noise)
    return problem.is_short(step) & hidden


def is_damped(problem: BarrierProblem, model: NewtonModel, newton: Direction) -> Array:
    """Whether the shift or the factor's rounding accounts for most of the curvature along a Newton step."""
    system = problem.system
    move = newton.primal[: system.size]
    assumed = (newton.dual * model.residual).sum() - dot(model.gradient, newton.primal)
    actual = dot(move, system.hessian.dot(move)) + dot(newton.primal, system.curvature * newton.primal)
    actual += (system.relaxed * newton.dual**2).sum()
    return (assumed > 0) & (actual < assumed / 2)
