"""What `InteriorPoint` carries from one iteration to the next."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from optcompile.base.arrays import AnyArray
from optcompile.solvers.parts import divergence
from optcompile.solvers.parts.barrier import Box
from optcompile.solvers.parts.divergence import Milestone
from optcompile.solvers.parts.filter_search import Filter, Trial
from optcompile.solvers.parts.interior_start import Scaling


class Restoration(NamedTuple):
    active: AnyArray
    weight: AnyArray  # of the squared violation
    theta: AnyArray  # where it began, or zero if it must go on to a feasible point
    first_violation: AnyArray  # the largest there, scaled
    mu: AnyArray  # to go on with afterwards
    perturb: AnyArray  # whether the next step is to be a random one
    least: AnyArray  # the residual at which it last came to rest


class Tests(NamedTuple):
    """The record of the candidates for a solution."""

    least_error: AnyArray
    last_error: AnyArray
    failed: AnyArray  # those that were no better than the one before, since the best
    stationary: AnyArray  # whether the last iteration's met the first-order conditions
    singular: AnyArray  # whether the Hessian may be, along the constraints
    rays: AnyArray  # from a stationary point, that have found no way down

    @classmethod
    def none(cls, like: AnyArray) -> "Tests":
        infinity = jnp.full_like(like, np.inf)
        return cls(
            least_error=infinity,
            last_error=infinity,
            failed=np.int32(0),
            stationary=np.False_,
            singular=np.False_,
            rays=np.int32(0),
        )


class InteriorState(NamedTuple):
    constraints: AnyArray
    slacks: AnyArray
    multipliers: AnyArray  # the Lagrangian is `f + multipliers @ (cons - s)`
    bound_multipliers: AnyArray
    mu: AnyArray  # in units of `scaling.cost`
    scaling: Scaling  # with a `cost` of zero until it is chosen
    filter: Filter
    restoration: Restoration
    shift: AnyArray  # of the last inertia correction
    solved: AnyArray  # whether the last step was too short to lower the barrier problem's error further
    resting: AnyArray  # whether it was so short, if only through the inertia correction
    throttled: AnyArray  # whether that correction or rounding limited it, more than curvature did
    crawls: AnyArray  # steps in a row that have removed next to none of the residual
    radius: AnyArray  # in scales: beyond it the unknowns may step only from a feasible point
    milestone: Milestone
    tests: Tests
    missed: AnyArray
    flat: AnyArray  # the free unknowns that show no slope or curvature, and that no active constraint holds

    @classmethod
    def at(cls, box: Box, constraints: AnyArray, multipliers: AnyArray) -> "InteriorState":
        zero = jnp.zeros((), box.lower.dtype)
        infinity = zero + np.inf
        return cls(
            constraints=constraints,
            slacks=constraints,
            multipliers=multipliers,
            bound_multipliers=jnp.zeros_like(jnp.stack(box)),
            mu=zero,
            scaling=Scaling(jnp.ones_like(box.lower), zero),
            filter=Filter.empty(zero),
            restoration=Restoration(
                active=np.False_,
                weight=zero,
                theta=zero,
                first_violation=zero,
                mu=zero,
                perturb=np.False_,
                least=infinity,
            ),
            shift=zero,
            solved=np.False_,
            resting=np.False_,
            throttled=np.False_,
            crawls=np.int32(0),
            radius=zero + divergence.NEIGHBOURHOOD,
            milestone=Milestone.none(box.lower),
            tests=Tests.none(zero),
            missed=np.False_,
            flat=jnp.zeros(len(box.lower) - len(constraints), bool),
        )


def active_bounds(box: Box, here: Trial, state: InteriorState) -> AnyArray:
    """The bounds that are nearer than their multipliers are large."""
    scales, cost = state.scaling
    return box.present & (state.bound_multipliers * scales / cost >= box.distances(here.primal) / scales)
