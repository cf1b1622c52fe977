"""`LevenbergMarquardt` for a sparse Jacobian. Its trust region and its verdicts are those of the dense form.

The state holds nothing whose size depends on the pattern, so it outlasts a new detection. A trip therefore
plans the next trial while it has the Jacobian. After a trial that is refused, it takes one more trip to
evaluate the point again.
"""

from typing import ClassVar, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from optcompile.base.arrays import AnyArray
from optcompile.base.hints import when
from optcompile.base.trees import anywhere, each, inf_norm, select
from optcompile.core import Objective, Outcome, Point, SolverState, first_code
from optcompile.core.descent import Acceptance, Descent, Prediction, Trip
from optcompile.core.monitor import Monitor
from optcompile.core.point import Course
from optcompile.core.residual_matrix import normalized, pullback, residual_matrix
from optcompile.linalg.triangular import inverse_or_zero
from optcompile.solvers.parts import fit_region
from optcompile.solvers.parts.sparse_damping import LinearModel, steps


class _Linearization(NamedTuple):
    """What a trip knows of its trial."""

    linear: LinearModel  # for the unknowns that no bound holds
    norms: AnyArray  # of the Jacobian's columns
    missed: AnyArray  # whether the pattern lacks an entry


class _Summary(NamedTuple):
    """What the state keeps of that."""

    norms: AnyArray
    newton: AnyArray
    gain: AnyArray  # of that step
    trial: AnyArray  # the unknowns to try next
    reduction: AnyArray  # that the model predicts there
    dependent: AnyArray  # the unknowns whose columns are combinations of others


class SparseFitState(NamedTuple):
    model: _Summary
    scales: AnyArray  # the largest norm that each column has had
    radius: AnyArray  # zero until there is a first one
    floor: AnyArray  # of a robust loss's curvature
    stale: AnyArray  # whether there is no trial, so that the next trip must evaluate the point again
    missed: AnyArray  # whether this trip did so, and found an entry that the pattern lacks


class SparseFit(Descent):
    _small_steps: ClassVar[int] = fit_region.SMALL_STEPS
    _predicts: ClassVar[bool] = True

    def _blank(self, objective: Objective, u: AnyArray) -> SparseFitState:
        zeros, real = jnp.zeros_like(u), objective.dtype.type
        model = _Summary(zeros, zeros, real(np.inf), zeros, real(0), zeros > 0)
        return SparseFitState(model, zeros, real(0), real(1), np.True_, np.False_)

    def _aim(
        self, objective: Objective, point: Point, state: SparseFitState, own: AnyArray
    ) -> tuple[AnyArray, SparseFitState]:
        return lax.select(state.stale, point.u, state.model.trial), state

    def _evaluate(
        self, objective: Objective, u: AnyArray, state: SparseFitState
    ) -> tuple[Point, _Linearization, AnyArray]:
        u = objective.project(u)
        out = objective.call("value", u)
        jacobian, missed = residual_matrix(objective, u, out)
        ones = jnp.ones(objective.sparse_residuals.shape[0], objective.dtype)  # type: ignore[union-attr]
        weights, residuals = objective.weighted(out, ones, state.floor)
        jacobian = jacobian if objective.loss == "linear" else jacobian.scaled(rows=weights)
        gradient = pullback(objective, u, weights * residuals)  # which is right whatever the pattern
        if not objective.lean:
            unfit = ~lax.is_finite(gradient)
            gradient = when(
                anywhere(unfit), lambda g: jnp.where(unfit, jacobian.tdot(residuals), g), gradient
            )
        if objective.fixed is not None:
            gradient = jnp.where(objective.fixed != 0, 0, gradient)

        jacobian, norms = normalized(jacobian, objective.free(u, gradient), ones)
        linear = LinearModel(jacobian, residuals, gradient * inverse_or_zero(norms), norms > 0)
        point = objective.point(u, out, gradient)
        # The full program mends what is not finite, and refuses a trial at which a column has underflowed.
        vanished = (norms == 0) & (state.model.norms > 0) & objective.free(u, gradient)
        doubtful = ~lax.is_finite(inf_norm(norms) + inf_norm(gradient)) | anywhere(vanished)
        return point, _Linearization(linear, norms, missed), doubtful & lax.is_finite(point.value)

    def _learn(
        self, objective: Objective, trip: Trip, state: SparseFitState, course: Course
    ) -> tuple[SparseFitState, Course, Acceptance]:
        old, new = state.model, trip.model
        tried, again = trip.own & ~state.stale, trip.own & state.stale
        rating = fit_region.rate(
            objective, trip, old.norms, old.reduction, lambda: lax.is_finite(inf_norm(new.norms))
        )
        step = old.norms * (trip.trial.u - trip.point.u)
        taken, radius, floor = fit_region.resized(objective, state, step, rating, tried)
        moved = trip.imposed | (tried & taken)
        # A trial stands by its value. If the pattern fails there, the next trip says so from that point.
        plans = (moved | again) & trip.usable & ~new.missed
        scales, radius = select(trip.imposed, (0 * state.scales, 0 * radius), (state.scales, radius))
        scales = lax.select(plans, lax.max(scales, new.norms), scales)

        def plan(before: tuple[_Summary, AnyArray]) -> tuple[_Summary, AnyArray]:
            # From zero nothing gives a scale, and to grow the region would take many factorisations.
            first = fit_region.first_radius(trip.trial, new.norms, objective.dtype.type(np.inf))
            radius = lax.select(state.scales.any() & ~trip.imposed, before[1], first)
            return _planned(objective, trip.trial.u, new, scales, radius), radius

        unknown = old._replace(gain=lax.select(moved, objective.dtype.type(np.inf), old.gain))
        model, radius = when(plans, plan, (unknown, radius))
        stale = ~plans & (state.stale | tried | moved)
        state = SparseFitState(model, scales, radius, floor, stale, again & new.missed)
        return state, course, Acceptance(taken & tried, over=tried | ~plans)

    def _prediction(
        self, objective: Objective, point: Point, state: SparseFitState, monitor: Monitor
    ) -> Prediction:
        model = state.model  # whose `gain` is infinite unless it belongs to this point
        return fit_region.prediction(objective, point, model, monitor, model.gain, ~anywhere(model.dependent))

    def _own_code(self, objective: Objective, state: SparseFitState) -> AnyArray:
        return first_code((state.missed, objective.missed_entry))

    def _finish(self, objective: Objective, current: SolverState) -> Outcome:
        state, outcome = current.state, super()._finish(objective, current)
        outcome = fit_region.with_undetermined(
            objective, outcome, state.model, current.termination.monitor, state.model.dependent
        )
        return outcome._replace(
            undetermined=each(lambda x: x * lax.is_finite(state.model.gain), outcome.undetermined),
            missed=state.missed.astype(np.int8),
        )


def _planned(
    objective: Objective, u: AnyArray, at: _Linearization, scales: AnyArray, radius: AnyArray
) -> _Summary:
    structure, inverse_norms, box = objective.sparse_residuals, inverse_or_zero(at.norms), None
    assert structure is not None
    if objective.bounded:
        low, high = (
            jnp.where(inverse_norms > 0, (x - u) * at.norms, 0) for x in (objective.lower, objective.upper)
        )
        box = low, high
    newton, gain, step, reduction, dependent = steps(
        structure, at.linear, fit_region.region_weights(scales, at.norms), radius, box
    )
    asymmetry = fit_region.asymmetry(
        objective, u, at.norms, lax.sqrt(2 * lax.abs(reduction)), ~anywhere(dependent)
    )
    trial = u + (step + asymmetry) * inverse_norms
    if objective.bounded:
        trial = jnp.where((step < 0) & (step <= low), objective.lower, trial)
        trial = jnp.where((step > 0) & (step >= high), objective.upper, trial)
    return _Summary(at.norms, newton, gain, jnp.where(lax.is_finite(trial), trial, u), reduction, dependent)
