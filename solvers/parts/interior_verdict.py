"""The end of an iteration of `InteriorPoint`: take the step, gather the evidence, and decide."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from optcompile.base.arrays import AnyArray
from optcompile.base.hints import when
from optcompile.base.trees import dot, inf_norm, select
from optcompile.core import ReturnCode, SolverState
from optcompile.core.method import IDLE
from optcompile.core.termination.verdict import Evidence, decide
from optcompile.solvers.parts import divergence
from optcompile.solvers.parts.curvature_ray import RAYS
from optcompile.solvers.parts.divergence import Milestone
from optcompile.solvers.parts.filter_search import Search, Trial
from optcompile.solvers.parts.interior_state import InteriorState, Tests, active_bounds
from optcompile.solvers.parts.interior_step import Iteration
from optcompile.solvers.parts.kkt_test import Candidate, Examination, Rounding, excess_over, violations
from optcompile.solvers.parts.restoration import Restored, restore

_NOISE_FLOOR = 3  # tests without progress, after which noise is allowed for
_STALLED = 15  # and after which the solve ends; Ipopt's `acceptable_iter`
_MOST_CRAWLS = 8  # in a row, which call for restoration
_LINEAR = (0.1, 0.45)  # of the slope: what one or two Newton steps leave of it, on any power above two
_LARGE_MU = 1e-3  # the first two reductions of the paper's 0.1 leave more
_LEAST_BARRIER = 1e-2  # of the objective's curvature: the barrier of an active bound has more
_FIRM_BARRIER = 1e3  # the same, beyond any logarithm of a float


class _Move(NamedTuple):
    """Where an iteration has led."""

    state: InteriorState
    trial: Trial  # which is the old point unless it has `moved`
    moved: AnyArray
    too_far: AnyArray  # whether the step was refused, since it led far out from an infeasible point
    rounding: Rounding
    violation: AnyArray  # as in `Evidence`


class _Finding(NamedTuple):
    """What the test of the first-order conditions has found."""

    tests: Tests
    candidate: Candidate
    violation: AnyArray  # of the candidate


def conclude(iteration: Iteration, search: Search) -> SolverState:
    old = iteration.state
    move = _take(iteration, search)
    state, trial, feasible = move.state, move.trial, move.violation <= 1

    # Test the first-order conditions, once the steps are short.
    newton = iteration.regular & ~iteration.ray.useful
    short = iteration.is_short(search.newton.primal)
    stuck = newton & ~search.accepted & ~short
    still = iteration.is_negligible(trial.primal - iteration.here.primal) | ~move.moved
    due = iteration.regular & ~move.too_far & (still | (short & newton)) & (iteration.tolerances.reltol > 0)
    untested = _Finding(
        tests=state.tests._replace(stationary=np.False_),
        candidate=Candidate.unpolished(trial, state.multipliers),
        violation=move.violation,
    )
    finding = when(due, lambda x: _test(iteration, move, x.candidate, still, stuck), untested)

    # Far along an endless valley, rounding alone would meet them.
    stretch = divergence.stretch(
        old=state.milestone,
        new=Milestone(trial.primal, trial.point.value),
        box=iteration.limits,
        scales=state.scaling.scales,
        gradient=trial.point.grad + iteration.jacobian.tdot(state.multipliers),
        rounding=move.rounding.gradient,
    )
    stationary = finding.tests.stationary & ~stretch.hidden
    in_vain = old.tests.stationary & ~(iteration.ray.useful & move.moved)
    tests = finding.tests._replace(stationary=stationary, rays=finding.tests.rays + in_vain)
    state = state._replace(tests=tests, milestone=select(feasible, stretch.end, old.milestone))

    # Without a way forward, restore feasibility, unless the test has put the violation down to noise.
    ray_is_left = state.throttled & feasible
    exhausted = iteration.regular & ~stationary & ((stuck & ~ray_is_left) | (tests.failed >= _STALLED))
    fully = move.too_far | (state.crawls >= _MOST_CRAWLS)
    entering = iteration.regular & ~stationary & ~feasible & (finding.violation > 1) & (fully | exhausted)
    restored = when(
        entering | iteration.restoring,
        lambda x: restore(iteration, x.state, trial, search, feasible, fully),
        Restored(state),
    )
    state = restored.state

    # Decide. A doubtful curvature counts as negative until the rays have found no way down.
    optimality = _optimality(iteration, state, trial)
    within_abstol = iteration.regular & (optimality < iteration.tolerances.abstol)
    doubtful = (iteration.shift > 0) | tests.singular
    evidence = Evidence(
        converged=stationary | within_abstol,
        exhausted=restored.exhausted | (exhausted & ~entering & (iteration.tolerances.reltol > 0)),
        violation=jnp.where(stationary, finding.violation, move.violation),
        least_violation=restored.least_violation,
        diverged=stretch.diverged(exhausted),
        negative_curvature=doubtful & (tests.rays < RAYS) & ~within_abstol,
    )
    code, found = decide(evidence), finding.candidate
    polished = state._replace(
        constraints=found.trial.constraints, slacks=found.trial.slacks, multipliers=found.multipliers
    )
    return select(
        stationary & (code == ReturnCode.Success),
        SolverState(found.trial.point, inf_norm(found.gradient), code, polished, phase=IDLE),
        SolverState(trial.point, optimality, code, state, phase=IDLE),
    )


def _take(iteration: Iteration, search: Search) -> _Move:
    """Far out, rounding would hide a contradiction between the constraints. So that is settled first."""
    objective, old, here = iteration.objective, iteration.state, iteration.here

    def violation_at(trial: Trial, rounding: Rounding) -> AnyArray:
        return excess_over(violations(iteration.limits, trial.constraints), rounding.constraints)

    was_feasible = violation_at(here, iteration.rounding) <= 1
    beyond = iteration.extent(search.trial) > old.radius
    too_far = iteration.regular & search.accepted & ~was_feasible & beyond
    moved = search.accepted & ~iteration.starting & ~too_far
    trial = select(moved, search.trial, here)
    state = iteration.stepped(search, trial, moved)
    rounding = Rounding.at(objective, iteration.system, trial, state.multipliers)
    violation = violation_at(trial, rounding)
    state = iteration.with_progress(state, search, trial, violation)
    radius = jnp.maximum(divergence.vast(objective.dtype), divergence.NEIGHBOURHOOD * iteration.extent(here))
    return _Move(
        state=state._replace(radius=jnp.where(too_far | was_feasible, radius, old.radius)),
        trial=trial,
        moved=moved,
        too_far=too_far,
        rounding=rounding,
        violation=violation,
    )


def _test(iteration: Iteration, move: _Move, start: Candidate, still: AnyArray, stuck: AnyArray) -> _Finding:
    """`still` says that the iteration has made no measurable change, and `stuck` that its search failed."""
    state, old, here, size = move.state, move.state.tests, iteration.here, iteration.size

    # Where the objective curves far more than the barrier, as a logarithm does, no bound holds it.
    curvature = jnp.pad(iteration.hessian.diagonal(), (0, len(state.slacks)))
    change = curvature * iteration.box.distances(here.primal)  # of the slope, on the way to each bound
    held = state.bound_multipliers >= _LEAST_BARRIER * lax.abs(change)
    active = active_bounds(iteration.box, move.trial, state) & held
    examination = Examination(
        objective=iteration.objective,
        tolerances=iteration.tolerances,
        system=iteration.system,
        factorised=iteration.factorised,
        origin=here,
        origin_multipliers=iteration.state.multipliers,
        iterate=move.trial,
        active=active,
        firmly_held=~(active & (state.bound_multipliers < _FIRM_BARRIER * change)).any(),
        rounding=move.rounding,
    )
    found = examination.polished(start)
    no_better = still & ~(found.error < old.last_error)
    failed = jnp.where(found.error < old.least_error, 0, old.failed + no_better)
    evidence = examination.evidence(found, stuck | (failed >= _NOISE_FLOOR))
    stationary = decide(evidence) == ReturnCode.Success

    # The Hessian may be singular if the slope fell only linearly, or if a large barrier still hides that.
    step = move.trial.point.u - here.point.u
    remaining = dot(found.gradient, step) / dot(iteration.barrier_gradient[:size], step)
    linear = (_LINEAR[0] < remaining) & (remaining < _LINEAR[1])
    too_early = stationary & iteration.box.present.any() & (state.mu > _LARGE_MU)
    tests = Tests(
        least_error=jnp.fmin(found.error, old.least_error),
        last_error=found.error,
        failed=failed,
        stationary=stationary & ~too_early,
        singular=old.singular | linear | too_early,
        rays=old.rays,
    )
    return _Finding(tests, found, evidence.violation)


def _optimality(iteration: Iteration, state: InteriorState, trial: Trial) -> AnyArray:
    """Inside the bounds: the Lagrangian's gradient less their multipliers, or the complementarity."""
    box, multipliers = iteration.box, jnp.where(state.restoration.active, 0, state.multipliers)
    gradient = trial.point.grad + iteration.objective.pullback(trial.point.u, multipliers)
    dual = jnp.concatenate([gradient, -multipliers]) - box.net(state.bound_multipliers)
    products = state.bound_multipliers * box.distances(trial.primal)
    return inf_norm((jnp.where(box.free & lax.is_finite(dual), dual, 0), products))
