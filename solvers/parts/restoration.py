"""The restoration phase of `InteriorPoint`, after section 3.3 of Wächter and Biegler (2006).

Where no step is acceptable, the iterations minimise the squared violation alone. They return once the filter
accepts their point. If they come to rest before that, a random step tests whether the violation is least.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from optcompile.base.arrays import AnyArray
from optcompile.base.trees import dot, inf_norm, select
from optcompile.core.tolerances import relative
from optcompile.solvers.parts.filter_search import Search, Trial
from optcompile.solvers.parts.interior_state import InteriorState
from optcompile.solvers.parts.interior_step import Iteration
from optcompile.solvers.parts.kkt_test import ROUNDINGS, violations

_RHO, _KAPPA_RESTO, _KAPPA_PUSH = 1e3, 0.9, 1e-2  # the paper's
_MOST_ROUNDING = 1e-2  # of a constraint's force


class Restored(NamedTuple):
    state: InteriorState
    least_violation: AnyArray = np.False_  # whether this is a local minimum of the violation
    exhausted: AnyArray = np.False_  # whether there is no way forward


def restore(
    iteration: Iteration,
    state: InteriorState,
    trial: Trial,
    search: Search,
    feasible: AnyArray,
    fully: AnyArray,
) -> Restored:
    """Begin restoration, go on with it, or return from it. Begun `fully`, it ends only when feasible."""
    objective, size = iteration.objective, iteration.size
    old, entering = state.restoration, ~iteration.restoring
    cost, scales = state.scaling.cost, state.scaling.scales[size:]
    residual = violations(iteration.limits, trial.constraints) / scales
    largest = inf_norm(residual)
    begun = old._replace(
        weight=_RHO * lax.max(state.mu, largest) / largest**2,
        theta=jnp.where(fully, 0, iteration.merit(trial, state.mu, np.False_).theta),
        first_violation=largest,
        mu=state.mu,
    )
    restoration = select(entering, begun, old)

    # Would the filter accept this point, with its slacks inside their limits again?
    limits = iteration.limits.part(slice(size, None))
    room = lax.min(lax.max(largest, restoration.first_violation) * scales, limits.upper - limits.lower)
    inside = trial._replace(slacks=limits.inside(trial.constraints, _KAPPA_PUSH * room))
    reached = iteration.merit(inside, restoration.mu, np.False_)
    improved = (reached.theta < _KAPPA_RESTO * restoration.theta) & state.filter.accepts(reached)
    leaving = (improved | feasible) & ~entering

    # The violation is least once the Newton step predicts no gain and the barrier is negligible.
    value = restoration.weight * (residual**2).sum() / 2
    rounding = jnp.where(residual != 0, iteration.rounding.constraints / ROUNDINGS / scales, 0)
    negligible = iteration.tolerances.step * value + restoration.weight * (rounding**2).sum()
    solved = (-dot(iteration.descent, search.newton.primal) <= negligible) & ~old.perturb
    opposed = _forces_cancel(iteration)
    solved &= opposed | ~iteration.is_damped(search.newton)
    rested = solved & (state.mu <= objective.eps * value) & ~entering & ~leaving
    perturb = rested & (reached.theta < _KAPPA_RESTO * old.least)
    over = ~(entering | leaving | perturb | old.perturb)
    # A large inertia correction makes the gain small anywhere.
    undamped = (iteration.shift <= value) | opposed

    # The barrier and the multipliers for whichever problem comes next.
    afresh = entering | perturb
    mu = jnp.where(leaving, restoration.mu, jnp.where(afresh, lax.max(restoration.mu, largest), state.mu))
    central = jnp.where(leaving | ~iteration.is_slack, iteration.limits.central(inside.primal, mu * cost), 0)
    forces = restoration.weight * cost * residual / scales
    state = state._replace(
        slacks=jnp.where(leaving, inside.slacks, jnp.clip(trial.constraints, *limits)),
        multipliers=jnp.where(leaving, -iteration.box.net(central)[size:], forces),
        bound_multipliers=jnp.where(afresh | leaving, central, state.bound_multipliers),
        mu=mu,
        shift=jnp.where(entering | leaving, 0, state.shift),
        filter=state.filter.emptied(leaving & feasible),
        restoration=restoration._replace(
            active=~leaving, perturb=perturb, least=jnp.where(perturb, reached.theta, old.least)
        ),
        solved=solved & ~afresh & ~leaving,
        resting=np.False_,
        throttled=np.False_,
    )
    return Restored(
        state,
        least_violation=over & rested & undamped,
        exhausted=over & (rested | ~(search.accepted | solved)),
    )


def _forces_cancel(iteration: Iteration) -> AnyArray:
    """Whether the violated constraints pull against each other on every unknown."""
    state = iteration.state
    multipliers = lax.abs(state.multipliers)
    rounding = lax.min(
        iteration.rounding.constraints / iteration.system.relaxed, _MOST_ROUNDING * multipliers
    )
    uncertainty = lax.sqrt(iteration.tolerances.step) * multipliers + rounding
    allowed = iteration.jacobian.map(jnp.abs).tdot(uncertainty)
    return relative(iteration.descent[: iteration.size] * state.scaling.cost, allowed) <= 1
