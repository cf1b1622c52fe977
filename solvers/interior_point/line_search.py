"""The filter line search (section 2.3) with second-order corrections (2.4), and the step that it leads to.

A trial point is accepted if it lowers either the constraints' residual `theta` or the barrier objective
`phi`, and no earlier iterate in the filter is better in both.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from optcompile.base.arrays import FALSE, int32
from optcompile.base.hashing import jitter
from optcompile.base.hints import computed_once, repeat, when
from optcompile.base.trees import dot, inf_norm, select
from optcompile.core.differences import without_differences
from optcompile.solvers.constraints import ROUNDINGS, Box, excess_over, huge_size, violations
from optcompile.solvers.interior_point import newton_system
from optcompile.solvers.interior_point.barrier import (
    BarrierProblem,
    NewtonModel,
    Rounding,
    is_damped,
    is_negligible,
)
from optcompile.solvers.interior_point.newton_system import Direction
from optcompile.solvers.interior_point.state import (
    GAMMA_PHI,
    GAMMA_THETA,
    NEIGHBOURHOOD,
    InteriorState,
    Iterate,
    Merit,
    TestHistory,
)

# The paper's constants, under its names
_GAMMA_ALPHA = 0.05
_ETA_PHI = 1e-8
_S_THETA = 1.1
_S_PHI = 2.3
_KAPPA_SOC = 0.99
_P_MAX = 4  # second-order corrections
_TAU_MIN = 0.99
_KAPPA_SIGMA = 1e10
_LAMBDA_MAX = 1e3

_PHI_ROUNDINGS = 10  # units in the last place by which the barrier objective may rise
_SHORTEST_FORGIVEN = 1e-3  # length of a step that may rise by all of that
_PERTURBATION = 1e-2  # relative, to leave a saddle or a peak of the violation
_NEGLIGIBLE_SHIFT = 1e-4  # a larger inertia correction can make a step short far from any solution
_SLOW = 0.05  # of the constraints' residual: a step that removes less is slow


class Search(NamedTuple):
    """The last trial of a line search."""

    newton: Direction  # or the ray, or the perturbation, that stands in for it
    direction: Direction  # that, or its second-order correction
    length: Array
    trial: Iterate
    accepted: Array
    reduction: Array  # of `phi`
    armijo: Array  # whether it passed by that reduction alone, so that the filter stays as it is


class _Backtracking(NamedTuple):
    search: Search
    newton_length: Array  # at which the Newton direction was last tried
    residual: Array  # for the next direction to remove
    theta: Array  # of the last trial
    corrections: Array  # the directions computed before the next one, or -1 once the search backtracks
    over: Array


def search(problem: BarrierProblem, model: NewtonModel) -> Search:
    """Each round evaluates one trial point. The first, and each correction, also solves for a direction."""
    state = problem.state
    ray = model.ray
    real = problem.objective.dtype.type
    filter = state.filter.emptied_if(problem.restoring | ray.used)
    theta_min = filter.theta_min
    current = _merit(problem, model, problem.here)
    margins = current.with_margins()
    phi_rounding = _PHI_ROUNDINGS * np.finfo(real).eps * lax.abs(current.phi)

    def attempt(now: _Backtracking) -> _Backtracking:
        first = now.corrections == 0
        solving = now.corrections >= 0
        direction = when(solving, lambda _: _direction(problem, model, now.residual), now.search.newton)
        newton = select(first, direction, now.search.newton)
        length = jnp.where(solving, _longest_step(problem, direction.primal), now.newton_length / 2)
        newton_length = jnp.where(now.corrections > 0, now.newton_length, length)
        trial = _trial(problem, length * direction.primal)
        merit = _merit(problem, model, trial)

        # Accept it or not. Less rounding is forgiven as the step shortens. Otherwise one
        # that reduces nothing would be halved until it passed, and the solve would go on in tiny steps.
        rounding = phi_rounding * jnp.where(solving, 1, jnp.minimum(length / _SHORTEST_FORGIVEN, 1))
        descent = jnp.maximum(-dot(model.merit_gradient, newton.primal), 0)
        switching = newton_length * descent**_S_PHI > current.theta**_S_THETA  # (19)
        armijo = merit.phi - current.phi + _ETA_PHI * newton_length * descent <= rounding  # (20)
        progress = (merit.theta < margins.theta) | (merit.phi - margins.phi <= rounding)  # (18)
        sufficient = jnp.where(switching & (current.theta <= theta_min), armijo, progress)
        accepted = (sufficient & filter.accepts(merit)) | (first & _needs_no_search(problem, model, newton))
        accepted &= lax.is_finite(merit.theta + merit.phi)

        # If not, correct the direction or halve the step.
        promising = jnp.where(first, merit.theta >= current.theta, merit.theta <= _KAPPA_SOC * now.theta)
        correct = solving & promising & (merit.theta > 0) & (now.corrections < _P_MAX)
        halve = newton_length / 2 > _shortest_step(current.theta, theta_min, descent)
        return _Backtracking(
            search=Search(
                newton=newton,
                direction=direction,
                length=length,
                trial=trial,
                accepted=accepted,
                reduction=current.phi - merit.phi,
                armijo=switching & armijo,
            ),
            newton_length=newton_length,
            residual=length * now.residual + trial.constraints - trial.slacks,  # (27)
            theta=merit.theta,
            corrections=jnp.where(correct, now.corrections + 1, -1),
            over=accepted | ~(correct | halve),
        )

    zero = Direction(primal=jnp.zeros_like(model.gradient), dual=jnp.zeros_like(model.residual))
    start = _Backtracking(
        search=Search(zero, zero, real(0), problem.here, accepted=FALSE, reduction=real(0), armijo=FALSE),
        newton_length=real(0),
        residual=model.residual,
        theta=current.theta,
        corrections=int32(0),
        over=FALSE,
    )
    end = repeat(attempt, lambda now: ~now.over, start).search
    # The search forgives a rise within rounding, but a ray must prove itself.
    proved = ~ray.used | (end.reduction * problem.cost > ray.least_reduction)
    return end._replace(accepted=end.accepted & proved)


def _direction(problem: BarrierProblem, model: NewtonModel, residual: Array) -> Direction:
    """The Newton direction that removes this residual, unless the iteration is of another kind."""
    system = problem.system
    primal, dual = newton_system.solve(system, model.factorization, model.gradient, residual)
    random = _PERTURBATION * system.sizes * jitter(problem.here.primal, problem.objective.iteration)
    primal = jnp.where(problem.state.restoration.perturb, jnp.where(system.free, random, 0), primal)
    primal = jnp.where(model.ray.used, model.ray.step, primal)
    return Direction(primal=jnp.where(problem.starting, 0, primal), dual=jnp.where(model.ray.used, 0, dual))


def _trial(problem: BarrierProblem, step: Array) -> Iterate:
    objective = problem.objective
    # The point is stored, or XLA would compile its computation again into each use by the user's functions.
    primal = computed_once(problem.box.inside(problem.here.primal + step))
    point = without_differences(objective).evaluate(primal[: problem.size])
    constraints = objective.constraints(point.u)

    # The slack reset of Byrd, Hribar and Nocedal (1999) lowers both the residual and the barrier.
    limits = Box.of_constraints(objective)
    slacks = primal[problem.size :]
    reset = limits.free & (limits.distances(constraints) >= limits.distances(slacks)).all(0)
    slacks = jnp.where(reset, constraints, slacks)
    slacks = jnp.where(problem.restoring, jnp.clip(constraints, *limits), slacks)
    return Iterate(point=point, constraints=constraints, slacks=slacks)


def _merit(problem: BarrierProblem, model: NewtonModel, trial: Iterate) -> Merit:
    """On a ray it is the Lagrangian, which shows the curvature along constraints that are nearly linear."""
    usual = problem.merit(trial, problem.state.mu, problem.restoring)
    nonlinearity = trial.residual - problem.here.residual
    length = inf_norm((trial.point.u - problem.here.point.u) / problem.unknown_scales)
    too_curved = (lax.abs(nonlinearity) > length * model.ray.nonlinearity).any()
    lagrangian = usual.phi + (problem.state.multipliers * nonlinearity).sum() / problem.cost
    on_ray = Merit(theta=jnp.zeros_like(usual.theta), phi=jnp.where(too_curved, np.nan, lagrangian))
    return select(model.ray.used, on_ray, usual)


def _needs_no_search(problem: BarrierProblem, model: NewtonModel, newton: Direction) -> Array:
    tiny = is_negligible(problem, model, newton.primal) & ~model.ray.used  # section 3.9
    return tiny | problem.state.restoration.perturb | problem.starting


def _longest_step(problem: BarrierProblem, step: Array) -> Array:
    box = problem.box
    changes = jnp.where(box.present, box.signs * step, 0)
    return _fraction_to_boundary(problem, box.distances(problem.here.primal), changes)


def _fraction_to_boundary(problem: BarrierProblem, values: Array, changes: Array) -> Array:
    """The longest step, up to one, that takes no more than the fraction `tau` (8) of any value (15)."""
    # A step right up to a bound would leave a logarithm there a hundred iterations to recover from.
    tau = jnp.clip(1 - problem.state.mu, _TAU_MIN, 1 - problem.objective.eps**0.5)
    return jnp.where(changes < 0, -tau * values / changes, 1).min(initial=1)


def _shortest_step(theta: Array, theta_min: Array, descent: Array) -> Array:
    """The length below which the linear model shows that no trial will be accepted (23)."""
    length = jnp.fmin(GAMMA_THETA, GAMMA_PHI * theta / descent)
    length = jnp.where(theta <= theta_min, jnp.fmin(length, theta**_S_THETA / descent**_S_PHI), length)
    return jnp.maximum(_GAMMA_ALPHA * length, np.finfo(theta.dtype).eps)


# The step


class Step(NamedTuple):
    """Where an iteration has led."""

    search: Search
    moved: Array
    too_far: Array  # whether the step was refused, since it led far out from an infeasible point
    iterate: Iterate  # the old one, unless it has `moved`
    state: InteriorState  # there, as are the next two
    rounding: Rounding
    violation: Array  # over what rounding allows

    @property
    def feasible(self) -> Array:
        return self.violation <= 1


def take_step(problem: BarrierProblem, model: NewtonModel, search: Search) -> Step:
    """Move to an accepted trial point, and update the multipliers and the filter."""
    objective = problem.objective
    old = problem.state

    # Far out, rounding would hide a contradiction between the constraints. So that is settled first.
    was_feasible = _violation(problem, problem.here, problem.rounding) <= 1
    too_far = problem.regular & search.accepted & ~was_feasible & (problem.extent(search.trial) > old.radius)
    radius = jnp.maximum(huge_size(objective.dtype), NEIGHBOURHOOD * problem.extent(problem.here))
    moved = search.accepted & ~problem.starting & ~too_far
    iterate = select(moved, search.trial, problem.here)

    stepped = old.multipliers + jnp.where(moved, search.length * search.direction.dual, 0)
    plausible = inf_norm(search.newton.dual * problem.slack_scales) <= _LAMBDA_MAX * problem.cost
    multipliers = jnp.where(problem.starting & plausible, search.newton.dual, stepped)
    bound_multipliers = _stepped_bound_multipliers(problem, search.direction.primal, iterate)

    augment = problem.regular & ~(moved & search.armijo)
    filter = old.filter.augmented_if(augment, problem.merit(problem.here, old.mu, problem.restoring))
    # The residual that a step leaves grows with the unknowns.
    filter = filter._replace(reference=lax.max(filter.reference, problem.extent(iterate) / NEIGHBOURHOOD))
    followed_ray = model.ray.used & moved

    state = old._replace(
        constraints=iterate.constraints,
        slacks=iterate.slacks,
        multipliers=multipliers,
        bound_multipliers=jnp.where(moved, bound_multipliers, old.bound_multipliers),
        filter=filter.emptied_if(followed_ray),
        shift=jnp.where(model.shift > 0, model.shift, old.shift),
        radius=jnp.where(too_far | was_feasible, radius, old.radius),
        tests=select(followed_ray, TestHistory.blank(objective)._replace(failed=old.tests.failed), old.tests),
    )
    rounding = Rounding.at(objective, problem.system, iterate, multipliers)
    step = Step(
        search=search,
        moved=moved,
        too_far=too_far,
        iterate=iterate,
        state=state,
        rounding=rounding,
        violation=_violation(problem, iterate, rounding),
    )
    return step._replace(state=_with_progress(problem, model, step))


def _violation(problem: BarrierProblem, iterate: Iterate, rounding: Rounding) -> Array:
    return excess_over(violations(problem.objective, iterate.constraints), rounding.constraints)


def _stepped_bound_multipliers(problem: BarrierProblem, step: Array, new: Iterate) -> Array:
    """After the Newton `step` (12), of which the part that leads to `new` was taken."""
    box = problem.box
    primal = problem.here.primal
    old = problem.state.bound_multipliers
    mu = problem.state.mu * problem.cost
    change = box.central_multipliers(primal, mu) - old - old / box.distances(primal) * box.signs * step
    multipliers = old + _fraction_to_boundary(problem, old, change) * change

    # They keep near the central path (16). But where rounding keeps a variable from coming nearer to its
    # bound, the distance says nothing of the multiplier.
    central = box.central_multipliers(new.primal, mu)
    nearest = box.present & (box.distances(new.primal) <= 2 * box.margins)
    return jnp.clip(multipliers, central / _KAPPA_SIGMA, jnp.where(nearest, np.inf, central * _KAPPA_SIGMA))


def _with_progress(problem: BarrierProblem, model: NewtonModel, step: Step) -> InteriorState:
    """Record what a Newton step has achieved, and what has held it back."""
    old = problem.state
    eps = problem.objective.eps
    search = step.search
    is_newton = problem.regular & ~model.ray.used
    short = problem.is_short(search.newton.primal)
    negligible = is_negligible(problem, model, search.newton.primal)
    whole = search.length > _TAU_MIN

    centred = (lax.abs(dot(model.merit_gradient, search.newton.primal)) <= old.mu) | negligible
    small_step = is_newton & short & ((whole & centred) | ~search.accepted)

    damped = whole & is_damped(problem, model, search.newton) & ((model.shift > 0) | ~negligible)
    first_failure = ~short & ~old.damped  # a long step that the search refuses also earns one ray
    nearly_feasible = step.violation * ROUNDINGS * eps <= eps**0.25

    move = step.iterate.primal - problem.here.primal
    residual = problem.here.residual
    predicted = residual + problem.system.jacobian.dot(move[: problem.size]) - move[problem.size :]
    before = lax.abs(residual / problem.slack_scales).sum()
    after = lax.abs(predicted / problem.slack_scales).sum()
    slow = is_newton & (step.violation > 1) & (after > (1 - _SLOW) * before)
    return step.state._replace(
        solved=small_step & (model.shift <= _NEGLIGIBLE_SHIFT),
        small_step=small_step,
        damped=is_newton & nearly_feasible & jnp.where(search.accepted, damped, first_failure),
        slow_steps=jnp.where(slow, old.slow_steps + 1, 0),
    )
