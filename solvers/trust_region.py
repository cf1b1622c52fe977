"""Newton's method in a trust region, on Hessian-vector products (Steihaug, 1983).

The region is a box with a width for each unknown, so no unknown's units can hold back the others, and bounds
are just nearer walls.
"""

from typing import ClassVar, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from optcompile.base.arrays import AnyArray
from optcompile.base.hints import when
from optcompile.base.trees import anywhere, dot, inf_norm, select
from optcompile.core import Objective, Point
from optcompile.core.coordinates import Form
from optcompile.core.descent import Acceptance, Descent, Trip
from optcompile.core.measures import rounding
from optcompile.core.point import Course
from optcompile.solvers.parts.truncated_cg import Region, equilibrate, lower_model

# The fall of the objective over that of the model: to accept a step, to keep the region, and to widen it.
_ACCEPTED, _FAIR, _GOOD = 1e-4, 0.25, 0.75
_EXACT = 0.01  # a model that is this close widens the region faster
_FIRST_WIDTH = 0.1  # of each unknown's magnitude, or of one where it is zero
_ROUGHEST = 0.3  # accuracy of a Newton step; it tightens as the steps shrink


class _Step(NamedTuple):
    """What the model says of a trial."""

    foreseen: AnyArray  # its fall
    walled: AnyArray  # the unknowns that went as far as the region allows


class _State(NamedTuple):
    width: AnyArray  # of the region, to either side of each unknown
    scaling: AnyArray  # in which the Hessian is balanced
    stale: AnyArray  # whether those are to be found afresh, as they are at the first step
    relative_step: AnyArray  # of the last step, relative to the unknowns
    steps: AnyArray
    step: _Step


class TrustRegionNewton(Descent):
    """Newton-CG in a trust region, for smooth problems of any size. It takes bounds.

    It uses Hessian-vector products and never forms the Hessian. It needs few iterations, and copes with poor
    conditioning. Products count in `sol.stats.gevals`. `Success` means the same as for `LBFGS`.

    Example:
        >>> import optcompile as oc
        >>> saddle = oc.OptimizationProblem(lambda u: u[0] ** 2 + (u[1] ** 2 - 1) ** 2, [0, 0])
        >>> abs(oc.solve(saddle, oc.TrustRegionNewton()).u).round(6)
        array([0., 1.])
    """

    _form: ClassVar[Form] = "vector"
    _needs: ClassVar[frozenset[str]] = frozenset({"gradient", "hvp"})
    _small_steps: ClassVar[int] = 2

    def _blank(self, objective: Objective, u: AnyArray) -> _State:
        one, nowhere = objective.dtype.type(1), jnp.zeros(u.shape, bool)
        return _State(
            width=_FIRST_WIDTH * jnp.where(u == 0, 1, lax.abs(u)),
            scaling=jnp.ones_like(u),
            stale=np.False_,
            relative_step=one,
            steps=np.int32(0),
            step=_Step(one, nowhere),
        )

    def _aim(
        self, objective: Objective, point: Point, state: _State, own: AnyArray
    ) -> tuple[AnyArray, _State]:
        return when(own, lambda old: _solve_model(objective, point, old[1]), (point.u, state))

    def _learn(
        self, objective: Objective, trip: Trip, state: _State, course: Course
    ) -> tuple[_State, Course, Acceptance]:
        new, acceptance = _judge(objective, trip, state)
        width = lax.max(state.width, lax.abs(trip.trial.u - trip.point.u))
        resumed = state._replace(width=width, stale=~trip.starting)
        return select(trip.own, new, select(trip.imposed, resumed, state)), course, acceptance


def _solve_model(objective: Objective, point: Point, state: _State) -> tuple[AnyArray, _State]:
    """The next trial, and the state with what the model says of it."""
    real, u, width = objective.dtype.type, point.u, state.width
    free = objective.free(u, point.grad)

    def product(direction: AnyArray) -> AnyArray:
        result = objective.hvp(u, jnp.where(free, direction, 0))
        return jnp.where(free & lax.is_finite(result), result, 0)  # at a cusp, the model is linear

    scaling, flat = equilibrate(product, state.scaling, state.stale | (state.steps == 0), state.steps)
    low, high = -width, width
    if objective.bounded:
        below, above = objective.lower - u, objective.upper - u
        low, high = lax.max(low, below), lax.min(high, above)

    slope = objective.downhill(point)
    # Where the curvature is slight, the width of the region sets the scale instead.
    inverse = lax.min(jnp.where(flat, np.inf, scaling * scaling), width / lax.abs(slope))
    inverse = jnp.where(free & lax.is_finite(inverse), inverse, 0)
    accuracy = lax.clamp(real(objective.eps**0.5), state.relative_step, real(_ROUGHEST))
    step, foreseen = lower_model(product, slope, inverse, Region(width, low, high), accuracy)

    target = u + step
    if objective.bounded:  # the sum may round to just inside
        target = jnp.where(step <= below, objective.lower, jnp.where(step >= above, objective.upper, target))
    said = _Step(foreseen, walled=lax.abs(step) >= width)
    return target, state._replace(
        scaling=scaling, stale=np.False_, steps=state.steps + np.int32(1), step=said
    )


def _judge(objective: Objective, trip: Trip, state: _State) -> tuple[_State, Acceptance]:
    point, new, real, (foreseen, walled) = trip.point, trip.trial, objective.dtype.type, state.step
    step, unseen = new.u - point.u, rounding(objective, point.value)
    # Where noise hides the fall, the gradients tell it.
    noise = lax.select(
        trip.relative_step <= objective.eps**0.25, objective.eps**0.5 * lax.abs(point.value), unseen
    )
    hidden = (foreseen <= noise) & (new.value <= point.value + noise)
    fall = lax.select(hidden, -0.5 * dot(point.grad + new.grad, step), point.value - new.value)
    # A step to the boundary that gains nothing runs along a flat direction, or the region is too small.
    aimless = anywhere(walled) & (foreseen <= unseen)
    ratio = lax.select(trip.usable & (foreseen > 0) & ~aimless, fall / foreseen, real(-1))

    growth = lax.select(lax.abs(ratio - 1) < _EXACT, real(8), real(2))
    width = jnp.where(walled & (ratio > _GOOD), growth * state.width, state.width)
    width = lax.select(ratio >= _FAIR, width, 0.25 * jnp.fmin(inf_norm(step / width), 1) * width)
    width = lax.max(width, 4 * objective.eps * trip.size)
    return state._replace(width=width, relative_step=jnp.fmax(trip.relative_step, 0)), Acceptance(
        ratio > _ACCEPTED, stuck=aimless
    )
