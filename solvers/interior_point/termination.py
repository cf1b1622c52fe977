"""The termination test of `InteriorPoint`. It gathers evidence for `core/termination/verdict.py`.

The KKT conditions are tested at the very point that would be returned. That point is *polished*: it is moved
onto the active bounds, and then takes simplified Newton steps, which reuse the last factor, for as long as
they lower the KKT residuals. Those residuals are evaluated afresh, so an entry that a sparse matrix lacks
cannot lead to a false verdict. Each is compared with the rounding of the terms that it sums, which holds in
any units and for any origin.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from optcompile.base.arrays import FALSE, TRUE, int32
from optcompile.base.hints import computed_once, repeat, when
from optcompile.base.trees import anywhere, dot, inf_norm, select
from optcompile.core import ReturnCode, SolverState
from optcompile.core.differences import without_differences
from optcompile.core.method import IDLE
from optcompile.core.termination import verdict
from optcompile.core.tolerances import relative
from optcompile.solvers.constraints import ROUNDINGS, Box, Reference, Trend, excess_over, trend, violations
from optcompile.solvers.interior_point import barrier
from optcompile.solvers.interior_point.barrier import BarrierProblem, NewtonModel
from optcompile.solvers.interior_point.line_search import Step
from optcompile.solvers.interior_point.newton_system import Direction, solve_regularized
from optcompile.solvers.interior_point.state import InteriorState, Iterate, TestHistory

_FAILURES_FOR_NOISE = 3  # tests without progress, after which noise is allowed for
_MOST_FAILURES = 15  # and after which the solve ends; Ipopt's `acceptable_iter`
_LINEAR_RATE = (0.1, 0.45)  # of the slope: what one or two Newton steps leave of it, on any power above two
_LARGE_MU = 1e-3  # the first two reductions of the paper's 0.1 leave more
_LEAST_BARRIER = 1e-2  # of the objective's curvature: the barrier of an active bound has more
_FIRM_BARRIER = 1e3  # the same, beyond any logarithm of a float
_CONTRACTION = 0.25  # of the residuals in one simplified step; if they fall less, a new factor does better
_MOST_POLISHING_STEPS = 6
_SETTLED = 0.1  # a relative change of the multipliers; those that diverge grow by more in each iteration


class Candidate(NamedTuple):
    """A point with its active bounds met exactly, and no multiplier for an inactive constraint."""

    iterate: Iterate
    multipliers: Array
    gradient: Array  # the Lagrangian's, projected
    residual: Array  # of each active or violated constraint
    newton: Direction  # the simplified Newton step from here
    error: Array  # the largest scaled residual of the KKT conditions, beyond its rounding

    @classmethod
    def unpolished(cls, iterate: Iterate, multipliers: Array) -> "Candidate":
        return cls(
            iterate=iterate,
            multipliers=multipliers,
            gradient=jnp.zeros_like(iterate.point.u),
            residual=jnp.zeros_like(multipliers),
            newton=Direction(primal=jnp.zeros_like(iterate.primal), dual=jnp.zeros_like(multipliers)),
            error=jnp.full_like(iterate.point.value, np.inf),
        )


class _FirstOrder(NamedTuple):
    """The result of testing the first-order conditions."""

    history: TestHistory
    candidate: Candidate
    violation: Array  # of the candidate, over what rounding or noise allows


class Findings(NamedTuple):
    state: InteriorState  # after the step, with the tests' history
    candidate: Candidate
    violation: Array  # of the candidate
    trend: Trend
    exhausted: Array  # whether regular iterations have no way forward


class Restored(NamedTuple):
    """What the restoration phase adds to the findings."""

    state: InteriorState
    least_violation: Array = FALSE  # whether this is a local minimum of the violation
    exhausted: Array = FALSE  # whether it has no way forward either


def examine(problem: BarrierProblem, model: NewtonModel, step: Step) -> Findings:
    """Test the first-order conditions once the steps are short, and watch for unboundedness."""
    state = step.state
    iterate = step.iterate
    is_newton = problem.regular & ~model.ray.used
    short = problem.is_short(step.search.newton.primal)
    search_failed = is_newton & ~step.search.accepted & ~short
    unchanged = barrier.is_negligible(problem, model, iterate.primal - problem.here.primal) | ~step.moved
    due = (
        problem.regular & ~step.too_far & (unchanged | (short & is_newton)) & (problem.tolerances.reltol > 0)
    )
    untested = _FirstOrder(
        history=state.tests._replace(stationary=FALSE),
        candidate=Candidate.unpolished(iterate, state.multipliers),
        violation=step.violation,
    )
    test = when(due, lambda x: _test(problem, model, step, x.candidate, unchanged, search_failed), untested)

    # Far along an unbounded valley, rounding alone would meet those conditions.
    so_far = trend(
        old=state.reference,
        new=Reference(primal=iterate.primal, value=iterate.point.value),
        box=problem.limits,
        scales=problem.scales,
        gradient=iterate.point.grad + problem.system.jacobian.tdot(state.multipliers),
        rounding=step.rounding.gradient,
    )
    ray_failed = problem.state.tests.stationary & ~(model.ray.used & step.moved)
    history = test.history._replace(
        stationary=test.history.stationary & ~so_far.slope_is_lost, rays=test.history.rays + ray_failed
    )
    ray_is_next = state.damped & step.feasible
    no_way_forward = (search_failed & ~ray_is_next) | (history.failed >= _MOST_FAILURES)
    return Findings(
        state=state._replace(
            tests=history, reference=select(step.feasible, so_far.reference, state.reference)
        ),
        candidate=test.candidate,
        violation=test.violation,
        trend=so_far,
        exhausted=problem.regular & ~history.stationary & no_way_forward,
    )


def conclude(
    problem: BarrierProblem, model: NewtonModel, step: Step, findings: Findings, restored: Restored
) -> SolverState:
    """The verdict, with the polished point if that is `Success`, or else with the iterate."""
    state = restored.state
    history = findings.state.tests
    optimality = _optimality(problem, state, step.iterate)
    within_abstol = problem.regular & (optimality < problem.tolerances.abstol)
    stalled = findings.exhausted & ~state.restoration.active & (problem.tolerances.reltol > 0)
    # A doubtful curvature counts as negative until the rays have found no way down.
    doubtful = (model.shift > 0) | history.singular
    evidence = verdict.Evidence(
        converged=history.stationary | within_abstol,
        exhausted=restored.exhausted | stalled,
        violation=jnp.where(history.stationary, findings.violation, step.violation),
        least_violation=restored.least_violation,
        diverged=findings.trend.has_diverged(findings.exhausted),
        negative_curvature=doubtful & (history.rays < barrier.RAYS) & ~within_abstol,
    )
    code = verdict.decide(evidence)

    found = findings.candidate
    usual = SolverState(point=step.iterate.point, optimality=optimality, code=code, state=state, phase=IDLE)
    polished = usual._replace(
        point=found.iterate.point,
        optimality=inf_norm(found.gradient),
        state=state._replace(
            constraints=found.iterate.constraints, slacks=found.iterate.slacks, multipliers=found.multipliers
        ),
    )
    return select(history.stationary & (code == ReturnCode.Success), polished, usual)


def _optimality(problem: BarrierProblem, state: InteriorState, iterate: Iterate) -> Array:
    """Inside the bounds: the Lagrangian's gradient less their multipliers, or the complementarity."""
    multipliers = jnp.where(state.restoration.active, 0, state.multipliers)
    gradient = iterate.point.grad + computed_once(problem.objective.pullback(iterate.point.u, multipliers))
    dual = jnp.concatenate([gradient, -multipliers]) - barrier.net(state.bound_multipliers)
    complementarity = state.bound_multipliers * problem.box.distances(iterate.primal)
    return inf_norm((jnp.where(problem.system.free & lax.is_finite(dual), dual, 0), complementarity))


# The first-order conditions


def _test(
    problem: BarrierProblem,
    model: NewtonModel,
    step: Step,
    start: Candidate,
    unchanged: Array,
    search_failed: Array,
) -> _FirstOrder:
    """`unchanged` says that the iteration has made no measurable change."""
    old = step.state.tests
    found = _polished(problem, model, step, start)
    no_better = unchanged & ~(found.error < old.last_error)
    failed = jnp.where(found.error < old.least_error, 0, old.failed + no_better)
    evidence = _evidence(problem, step, found, exhausted=search_failed | (failed >= _FAILURES_FOR_NOISE))
    stationary = verdict.decide(evidence) == ReturnCode.Success

    # The Hessian may be singular if the slope fell only linearly, or if a large barrier still hides that.
    move = step.iterate.point.u - problem.here.point.u
    rate = dot(found.gradient, move) / dot(model.gradient[: problem.size], move)
    linear = (_LINEAR_RATE[0] < rate) & (rate < _LINEAR_RATE[1])
    too_early = stationary & problem.box.present.any() & (step.state.mu > _LARGE_MU)
    history = TestHistory(
        least_error=jnp.fmin(found.error, old.least_error),
        last_error=found.error,
        failed=failed,
        stationary=stationary & ~too_early,
        singular=old.singular | linear | too_early,
        rays=old.rays,
    )
    return _FirstOrder(history=history, candidate=found, violation=jnp.asarray(evidence.violation))


def active_bounds(box: Box, iterate: Iterate, state: InteriorState) -> Array:
    """The bounds that are nearer than their multipliers are large."""
    scales, cost = state.scaling
    return box.present & (state.bound_multipliers * scales / cost >= box.distances(iterate.primal) / scales)


def active_multipliers(box: Box, active: Array, multipliers: Array) -> Array:
    """Without those of inequalities that are not `active` on the side that their sign says."""
    slacks = slice(len(box.lower) - len(multipliers), None)
    kept = ~box.free[slacks] | jnp.where(multipliers < 0, active[0, slacks], active[1, slacks])
    return jnp.where(kept, multipliers, 0)


def _active_set(problem: BarrierProblem, step: Step) -> tuple[Array, Array]:
    """The active bounds, and whether all their multipliers will keep their signs on the way onto them."""
    multipliers = step.state.bound_multipliers
    curvature = jnp.pad(problem.system.hessian.diagonal(), (0, len(step.state.slacks)))
    slope_change = curvature * problem.box.distances(problem.here.primal)
    # Where the objective curves far more than the barrier, as a logarithm does, no bound holds it.
    held = multipliers >= _LEAST_BARRIER * lax.abs(slope_change)
    active = active_bounds(problem.box, step.iterate, step.state) & held
    return active, ~(active & (multipliers < _FIRM_BARRIER * slope_change)).any()


class _Polishing(NamedTuple):
    candidate: Candidate
    contracting: Array
    steps: Array


def _polished(problem: BarrierProblem, model: NewtonModel, step: Step, start: Candidate) -> Candidate:
    objective = problem.objective
    size = problem.size
    box = problem.limits
    active, firmly_held = _active_set(problem, step)

    def polish(now: _Polishing) -> _Polishing:
        old = now.candidate
        primal = old.iterate.primal + old.newton.primal
        primal = jnp.where(active[0], box.lower, jnp.where(active[1], box.upper, primal))
        point = without_differences(objective).evaluate(primal[:size])
        # On a bound a gradient may not exist, as that of a square root. The iterate's then stands in.
        undefined = firmly_held & ~lax.is_finite(point.grad)
        point = point._replace(grad=jnp.where(undefined, step.iterate.point.grad, point.grad))
        iterate = Iterate(point=point, constraints=objective.constraints(point.u), slacks=primal[size:])
        multipliers = active_multipliers(box, active, old.multipliers + old.newton.dual)
        # With no gradient to balance, whatever is left of the multipliers is rounding.
        multipliers = jnp.where(anywhere(point.grad != 0), multipliers, 0)

        gradient = point.grad + objective.pullback(point.u, multipliers)
        gradient = -objective.feasible_part(point.u, jnp.where(box.free[:size], -gradient, 0))
        residual = jnp.where(multipliers != 0, iterate.residual, violations(objective, iterate.constraints))
        dual_error = (lax.abs(gradient) - step.rounding.gradient) * problem.unknown_scales / problem.cost
        primal_error = (lax.abs(residual) - step.rounding.constraints) / problem.slack_scales
        error = inf_norm(jnp.maximum(jnp.concatenate([dual_error, primal_error]), 0))

        def solved(_: Direction) -> Direction:
            padded = jnp.pad(gradient, (0, len(residual)))
            return solve_regularized(problem.system, model.factorization, padded, residual)

        new = Candidate(
            iterate=iterate,
            multipliers=multipliers,
            gradient=gradient,
            residual=residual,
            # A step that has left nothing but rounding is a bound on the next, and stands in for it.
            newton=when((error != 0) | ~lax.is_finite(old.error), solved, old.newton),
            error=error,
        )
        contracting = (error > 0) & (error < _CONTRACTION * old.error)
        return _Polishing(candidate=new, contracting=contracting, steps=now.steps + 1)

    first = _Polishing(candidate=start, contracting=TRUE, steps=int32(0))
    return repeat(polish, lambda now: now.contracting & (now.steps < _MOST_POLISHING_STEPS), first).candidate


def _evidence(problem: BarrierProblem, step: Step, found: Candidate, exhausted: Array) -> verdict.Evidence:
    """`exhausted` says that iterations have ceased to lower the candidates' error."""
    eps = problem.objective.eps
    reltol = problem.tolerances.step
    point = found.iterate.point
    move = lax.abs(found.newton.primal[: problem.size])
    sizes = lax.max(lax.abs(point.u), problem.unknown_scales)
    complementarity = lax.abs(found.multipliers * found.residual).sum()
    newton = verdict.Step(
        length=relative(move, lax.abs(point.u)),
        predicted=dot(lax.abs(found.gradient), move) + complementarity,
        value=point.value,
        first=problem.cost,
        rounding=step.rounding.value + dot(step.rounding.gradient, move),
        short=relative(move, sizes) <= lax.sqrt(reltol),
        vanishing=relative(move, sizes) <= ROUNDINGS * eps,
    )
    # A short step alone would not do: near a singularity, as of a logarithm, it grows from step to step.
    error_is_least = (found.error <= eps**1.5) | exhausted
    allowed = when(exhausted, lambda _: _constraint_noise(problem, found.iterate), step.rounding.constraints)
    undamped = _is_undamped(problem, step, found)
    settled = _multipliers_have_settled(problem, found, sizes)
    return verdict.Evidence(
        converged=error_is_least & newton.short & verdict.has_converged(newton, error_is_least, reltol),
        exhausted=exhausted,
        violation=excess_over(found.residual, allowed),
        reliable=undamped & settled & lax.is_finite(point.value + found.error),
    )


def _is_undamped(problem: BarrierProblem, step: Step, found: Candidate) -> Array:
    """Whether the Newton step removes the gradient without the barrier and the shift, which shorten it."""
    system = problem.system
    eps = problem.objective.eps
    forces = system.jacobian.tdot(jnp.where(found.multipliers != 0, found.newton.dual, 0))
    left = found.gradient + system.hessian.dot(found.newton.primal[: problem.size]) + forces
    allowed = lax.abs(found.gradient) / 2 + 2 * step.rounding.gradient
    removed = relative(jnp.where(found.gradient != 0, left, 0), allowed) <= 1
    # Where the objective and the multipliers vanish, the constraints' rounding is all that is left in it.
    vanished = (found.error <= eps) & (lax.abs(found.iterate.point.value) <= eps**2 * problem.cost)
    return removed | (found.error == 0) | vanished


def _multipliers_have_settled(problem: BarrierProblem, found: Candidate, sizes: Array) -> Array:
    """Whether they are near those with which the Lagrangian's Hessian was assembled."""
    change = problem.system.jacobian.map(jnp.abs).tdot(lax.abs(found.multipliers - problem.state.multipliers))
    slopes = inf_norm(barrier.gradient_terms(problem.system, found.iterate, found.multipliers) * sizes)
    return inf_norm(change * sizes) <= _SETTLED * slopes + problem.objective.eps**0.5 * problem.cost


def _constraint_noise(problem: BarrierProblem, iterate: Iterate) -> Array:
    """In each constraint: the change that its slopes fail to explain, and the rounding of the start."""
    eps = problem.objective.eps
    move = iterate.point.u - problem.here.point.u
    by_old_slopes = problem.system.jacobian.dot(move)
    by_new_slopes = problem.objective.pushforward(iterate.point.u, move)
    # Curvature or a kink explains as much as the slopes at the two ends differ.
    explained = 2 * lax.abs(by_new_slopes - by_old_slopes)
    unexplained = lax.abs(iterate.constraints - problem.here.constraints - by_new_slopes) - explained
    terms = barrier.constraint_terms(problem.system, iterate, floor=1)
    return ROUNDINGS * eps * terms + lax.min(4 * jnp.fmax(unexplained, 0), eps**0.5 * terms)
