"""The feasibility restoration phase (section 3.3).

Where no step is acceptable, the iterations minimise the violation alone: here its square, and in the paper
its 1-norm. They return once the filter accepts their point. If they reach a stationary point of the violation
before that, a random step tests whether it is a minimum.
"""

import jax.numpy as jnp
from jax import Array, lax

from optcompile.base.arrays import FALSE
from optcompile.base.hints import when
from optcompile.base.trees import dot, inf_norm, select
from optcompile.core.tolerances import relative
from optcompile.solvers.constraints import ROUNDINGS, Box, violations
from optcompile.solvers.interior_point.barrier import BarrierProblem, NewtonModel, is_damped, is_slack, net
from optcompile.solvers.interior_point.line_search import Step
from optcompile.solvers.interior_point.state import InteriorState
from optcompile.solvers.interior_point.termination import Findings, Restored

# The paper's constants
_RHO = 1e3
_KAPPA_RESTO = 0.9
_KAPPA_PUSH = 1e-2

_MOST_SLOW_STEPS = 8  # in a row, which call for restoration
_MOST_ROUNDING = 1e-2  # of a constraint's force


def restore(problem: BarrierProblem, model: NewtonModel, step: Step, findings: Findings) -> Restored:
    """Enter restoration if that is needed, go on with it, or leave it."""
    until_feasible = step.too_far | (step.state.slow_steps >= _MOST_SLOW_STEPS)
    # The termination test may have put the violation down to noise.
    infeasible = ~step.feasible & (findings.violation > 1) & ~findings.state.tests.stationary
    needed = problem.regular & infeasible & (until_feasible | findings.exhausted)
    return when(
        needed | problem.restoring,
        lambda x: _restored(problem, model, step, x.state, until_feasible),
        Restored(findings.state),
    )


def _restored(
    problem: BarrierProblem, model: NewtonModel, step: Step, state: InteriorState, until_feasible: Array
) -> Restored:
    objective = problem.objective
    scales = problem.slack_scales
    iterate = step.iterate
    old = state.restoration
    violation = violations(objective, iterate.constraints) / scales
    largest = inf_norm(violation)

    entering = ~problem.restoring
    entered = old._replace(
        weight=_RHO * lax.max(state.mu, largest) / largest**2,
        theta=jnp.where(until_feasible, 0, problem.merit(iterate, state.mu).theta),
        first_violation=largest,
        mu=state.mu,
    )
    restoration = select(entering, entered, old)

    # Leave if the filter would accept this point, with its slacks inside their limits again.
    limits = Box.of_constraints(objective)
    room = lax.min(lax.max(largest, restoration.first_violation) * scales, limits.upper - limits.lower)
    inside = iterate._replace(slacks=limits.inside(iterate.constraints, _KAPPA_PUSH * room))
    merit = problem.merit(inside, restoration.mu)
    acceptable = (merit.theta < _KAPPA_RESTO * restoration.theta) & state.filter.accepts(merit)
    leaving = (acceptable | step.feasible) & ~entering
    continuing = ~entering & ~leaving

    # The violation is stationary once the Newton step predicts no reduction and the barrier is negligible.
    # It is least if a perturbation has led to no lower stationary point.
    value = restoration.weight * (violation**2).sum() / 2
    rounding = jnp.where(violation != 0, problem.rounding.constraints / ROUNDINGS / scales, 0)
    negligible = problem.tolerances.step * value + restoration.weight * (rounding**2).sum()
    no_reduction = -dot(model.merit_gradient, step.search.newton.primal) <= negligible
    # A large inertia correction makes that prediction small anywhere, so the gradient itself must vanish.
    balanced = _forces_cancel(problem, model)
    solved = no_reduction & ~old.perturb & (balanced | ~is_damped(problem, model, step.search.newton))
    stationary = continuing & solved & (state.mu <= objective.eps * value)
    perturb = stationary & (merit.theta < _KAPPA_RESTO * old.least)
    may_end = continuing & ~perturb & ~old.perturb

    # Set the barrier and the multipliers for whichever problem comes next.
    afresh = entering | perturb
    mu = jnp.where(leaving, restoration.mu, jnp.where(afresh, lax.max(restoration.mu, largest), state.mu))
    central = problem.limits.central_multipliers(inside.primal, mu * problem.cost)
    central = jnp.where(leaving | ~is_slack(objective, problem.scales), central, 0)
    penalty_slopes = restoration.weight * problem.cost * violation / scales
    state = state._replace(
        slacks=jnp.where(leaving, inside.slacks, _held_slacks(limits, step)),
        multipliers=jnp.where(leaving, -net(central)[problem.size :], penalty_slopes),
        bound_multipliers=jnp.where(afresh | leaving, central, state.bound_multipliers),
        mu=mu,
        shift=jnp.where(continuing, state.shift, 0),
        filter=state.filter.emptied_if(leaving & step.feasible),
        restoration=restoration._replace(
            active=~leaving, perturb=perturb, least=jnp.where(perturb, merit.theta, old.least)
        ),
        solved=solved & continuing & ~perturb,
        small_step=FALSE,
        damped=FALSE,
    )
    return Restored(
        state=state,
        least_violation=may_end & stationary & (balanced | (model.shift <= value)),
        exhausted=may_end & (stationary | ~(step.search.accepted | solved)),
    )


def _held_slacks(limits: Box, step: Step) -> Array:
    """At each limit that is violated, or met only within rounding.

    A step that ignored such a limit would cross it at once, and the search would shorten it to nothing.
    """
    constraints = step.iterate.constraints
    at_lower, at_upper = limits.present & (limits.distances(constraints) <= step.rounding.constraints)
    return jnp.select([at_lower, at_upper], [limits.lower, limits.upper], jnp.clip(constraints, *limits))


def _forces_cancel(problem: BarrierProblem, model: NewtonModel) -> Array:
    """Whether the violated constraints pull against each other on every unknown."""
    multipliers = lax.abs(problem.state.multipliers)
    rounding = lax.min(problem.rounding.constraints / problem.system.relaxed, _MOST_ROUNDING * multipliers)
    uncertainty = lax.sqrt(problem.tolerances.step) * multipliers + rounding
    allowed = problem.system.jacobian.map(jnp.abs).tdot(uncertainty)
    return relative(model.merit_gradient[: problem.size] * problem.cost, allowed) <= 1
