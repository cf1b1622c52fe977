"""The termination test of any unconstrained method that has gradients. It gathers evidence for `verdict`.

  TEST_DUE --> DIFFERENCING --------------> CHECKING ---------------------> a verdict, or
               estimate the Newton step     search along it for an          the method goes on
               and the curvature            actual reduction                from a lower point

The method's own model is not trusted, since it may be why the steps are small. The test evaluates one point
in each pass of the loop, as the method does, so that the two share one compiled objective. Under `jit` both
sides of every condition are computed, so a condition here is a boolean array, and `select` is its `if`.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from optcompile.base.arrays import FALSE, PyTree, int32, make_complex
from optcompile.base.hints import update_if, when
from optcompile.base.trees import dot, each, inf_norm, select
from optcompile.core.codes import ReturnCode, first_code
from optcompile.core.method import CHECKING, DIFFERENCING, IDLE, TEST_DUE, Line
from optcompile.core.objective import Objective, Point
from optcompile.core.termination import newton_step, verdict
from optcompile.core.termination.monitor import Monitor
from optcompile.core.termination.newton_step import Estimate
from optcompile.core.tolerances import (
    Tolerances,
    is_lost_in_rounding,
    is_near_overflow,
    least_measurable_curvature,
    relative,
    rounding_at_minimum,
    rounding_error,
)

_MOST_TRIALS = 16  # along one Newton step, within which it must shrink to rounding
_BACKTRACKING = (0.02, 0.3)  # limits on each shortening, stronger than Dennis and Schnabel's 0.1 and 0.5
_MOST_FAILED_TESTS = 200  # that end at a lower point, in place of a verdict
_SLIGHT_WEIGHT = 16  # a failed test that hardly lowers the value counts as this many


class Backtracking(NamedTuple):
    """The search along the Newton step."""

    trials: Array
    noise: Array  # the most by which the value has changed beyond what the slopes explain

    @classmethod
    def blank(cls, objective: Objective) -> "Backtracking":
        return cls(trials=int32(0), noise=objective.dtype.type(0))


class TestState(NamedTuple):
    estimate: Estimate
    search: Backtracking

    @classmethod
    def blank(cls, objective: Objective, u: PyTree) -> "TestState":
        return cls(estimate=Estimate.blank(objective, u), search=Backtracking.blank(objective))


class Progress(NamedTuple):
    """What a pass of the test reads and changes."""

    monitor: Monitor
    test: TestState
    line: Line  # along which the next pass evaluates
    phase: Array
    model_converged: Array = FALSE  # whether the method's own Newton step has converged
    accepted: Array = FALSE  # whether the trial point replaces the iterate
    code: Array = int32(ReturnCode.Default)


def along(u: PyTree, line: Line, phase: Array) -> PyTree:
    """Where a pass evaluates. The test's first pass only chooses its first difference, so it stays at `u`."""
    return each(lambda x, d: lax.select(phase == TEST_DUE, x, x + line.length * d), u, line.direction)


def advance(
    objective: Objective, tolerances: Tolerances, now: Progress, point: Point, trial: Point, finite: Array
) -> Progress:
    """Take in the evaluation at `trial`, for a test of `point`. The method's own phases change nothing."""

    def check(_: _Finding) -> _Finding:
        return _check(objective, tolerances, now, point, trial, finite)

    def difference(old: tuple[Estimate, Line, Array]) -> tuple[Estimate, Line, Array]:
        estimate, line, phase = old
        estimate, line, complete = newton_step.advance(
            objective, tolerances, now.monitor, estimate, line, point, trial, first=phase == TEST_DUE
        )
        return estimate, line, lax.select(complete, CHECKING, DIFFERENCING)

    unchanged = _Finding(
        search=now.test.search,
        length=now.line.length,
        failed_tests=now.monitor.failed_tests,
        flat=now.monitor.flat,
        phase=now.phase,
    )
    finding = update_if(now.phase == CHECKING, check, unchanged)
    differencing = (now.phase == TEST_DUE) | (now.phase == DIFFERENCING)
    line = now.line._replace(length=finding.length)
    estimate, line, phase = when(differencing, difference, (now.test.estimate, line, finding.phase))
    return Progress(
        monitor=now.monitor._replace(failed_tests=finding.failed_tests, flat=finding.flat),
        test=TestState(estimate=estimate, search=finding.search),
        line=line,
        phase=phase,
        accepted=finding.accepted,
        code=finding.code,
    )


def describe_step(
    objective: Objective,
    tolerances: Tolerances,
    monitor: Monitor,
    point: Point,
    step: PyTree,
    predicted: Array,
    curvature: Array,
) -> verdict.Step:
    """The measures of a Newton step from `point`. `curvature` is the largest `H[i, i] * u[i]**2`."""
    # One residual can dwarf the others at the start, so a sum of squares must fall further to count as zero.
    first = monitor.first_value if objective.loss is None else tolerances.step * monitor.first_value
    return verdict.Step(
        length=relative(step, each(lax.abs, point.u)),
        predicted=predicted,
        value=point.value,
        first=first,
        rounding=rounding_at_minimum(objective, point.value, curvature),
        short=tolerances.is_short(relative(step, monitor.size(tolerances, point.u))),
        vanishing=is_lost_in_rounding(objective, step, monitor.largest),
    )


# A trial point along the Newton step


class _Reduction(NamedTuple):
    """The actual reduction at a trial point."""

    measurable: Array  # whether the value is lower, beyond rounding
    substantial: Array  # whether it is lower by more than the root of the tolerance
    by_slopes: Array  # whether the slopes show a reduction that rounding hides (Hager and Zhang, 2005)
    noise: Array  # the most that the value has changed so far, beyond what the slopes explain


class _Finding(NamedTuple):
    """What a trial point shows, and what the test does next."""

    search: Backtracking
    length: Array  # of the next trial
    failed_tests: Array
    flat: PyTree
    phase: Array
    accepted: Array = FALSE
    code: Array = int32(ReturnCode.Default)


def _check(
    objective: Objective, tolerances: Tolerances, now: Progress, point: Point, trial: Point, finite: Array
) -> _Finding:
    estimate = now.test.estimate
    line = now.line
    slope = dot(point.grad, line.direction)
    curvature = newton_step.largest_curvature(point, line)
    step = describe_step(
        objective, tolerances, now.monitor, point, line.direction, lax.abs(slope) / 2, curvature
    )
    # If the method's own step has converged, only the curvature was in doubt. Our step is then mere noise.
    confirmed = now.model_converged & ~estimate.negative
    actual = _actual_reduction(objective, tolerances, now, point, trial, step, finite & ~confirmed)

    # Is there a way forward? A lower point is one, until too many tests have ended so.
    weight = jnp.select([actual.substantial, actual.measurable], [int32(1), int32(_SLIGHT_WEIGHT)], int32(0))
    failed_tests = now.monitor.failed_tests + weight
    worth_backtracking = estimate.negative | (~confirmed & (line.length * step.predicted > step.rounding))
    search_is_over = (now.test.search.trials >= _MOST_TRIALS) | ~worth_backtracking
    exhausted = lax.select(actual.measurable, failed_tests >= _MOST_FAILED_TESTS, search_is_over)

    converged = confirmed | _has_converged(tolerances, step, actual, exhausted)
    only_rounding = lax.abs(point.value) <= step.rounding  # is left of the value, and so of the differences
    too_narrow = _is_too_narrow(objective, now, point, curvature, only_rounding) & ~confirmed
    measured = (~estimate.failed | only_rounding | confirmed) & lax.is_finite(curvature + slope)
    unbounded = _seems_unbounded(objective, now.monitor, point, curvature, too_narrow) & (
        exhausted | converged
    )
    evidence = verdict.Evidence(
        converged=converged,
        exhausted=exhausted,
        diverged=unbounded | is_near_overflow(jnp.fmin(point.value, trial.value), point.u),
        reliable=measured & ~too_narrow,
        negative_curvature=estimate.negative,
    )
    code = verdict.decide(evidence)
    decided = code != ReturnCode.Default
    over = decided | actual.measurable
    accepted = over & (actual.measurable | actual.by_slopes) & (code != ReturnCode.Unstable)

    end = select(accepted, trial, point)
    flat = newton_step.flat_unknowns(objective, tolerances, estimate, end, now.monitor.largest)
    exact_fit = only_rounding & (objective.loss is not None)  # which is a minimum, whatever is flat
    backtracked = Backtracking(trials=now.test.search.trials + int32(1), noise=actual.noise)
    return _Finding(
        search=select(over, Backtracking.blank(objective), backtracked),
        length=_next_length(now, slope, trial.value - point.value),
        failed_tests=failed_tests,
        flat=each(lambda x: x & decided & ~exact_fit, flat),
        phase=_next_phase(tolerances, now, point, decided, over),
        accepted=accepted,
        code=code,
    )


def _next_phase(tolerances: Tolerances, now: Progress, point: Point, decided: Array, over: Array) -> Array:
    """Backtrack until the search is `over`. From a lower point the method goes on.

    But after a step within the tolerance it could do no better, so then the test runs again.
    """
    within_tolerance = (
        relative(now.line.direction, now.monitor.size(tolerances, point.u)) <= tolerances.reltol
    )
    test_again = ~decided & ~now.test.estimate.negative & within_tolerance
    return first_code((~over, CHECKING), (test_again, TEST_DUE), otherwise=IDLE)


def _next_length(now: Progress, slope: Array, rise: Array) -> Array:
    """The minimum of the parabola with this slope at the point and this rise at the trial, within limits."""
    length = now.line.length
    shortest, longest = map(slope.dtype.type, _BACKTRACKING)
    factor = -0.5 * (length * slope) / (rise - length * slope)
    factor = lax.select(factor > shortest, lax.min(factor, longest), shortest)
    # Along negative curvature the lengths fall to one, which is known to lead lower.
    return lax.select(now.test.estimate.negative, lax.floor(lax.sqrt(length)), length * factor)


def _actual_reduction(
    objective: Objective,
    tolerances: Tolerances,
    now: Progress,
    point: Point,
    trial: Point,
    step: verdict.Step,
    usable: Array,
) -> _Reduction:
    search = now.test.search
    slope = dot(point.grad, now.line.direction)
    trial_slope = dot(trial.grad, now.line.direction)
    reduction = point.value - trial.value
    measurable = usable & (reduction > rounding_error(objective, point.value))
    slight = lax.sqrt(tolerances.step) * lax.abs(point.value) + step.rounding

    whole_step = usable & step.short & (search.trials == 0) & ~now.test.estimate.negative
    slope_has_halved = lax.abs(trial_slope) < -slope / 2

    # A smooth function changes by no more than its steeper slope explains, and by no less than nothing.
    explained = now.line.length * lax.max(lax.abs(slope), lax.abs(trial_slope))
    unexplained = lax.select(reduction == 0, -now.line.length * slope, lax.abs(reduction) - explained)
    return _Reduction(
        measurable=measurable,
        substantial=measurable & (reduction > slight),
        by_slopes=whole_step & (reduction >= -step.rounding) & slope_has_halved,
        noise=lax.select(usable, lax.max(search.noise, unexplained), search.noise),
    )


def _has_converged(tolerances: Tolerances, step: verdict.Step, actual: _Reduction, exhausted: Array) -> Array:
    value_is_zero = verdict.is_value_zero(step, tolerances.step)
    # Down an asymptote every test finds a smooth reduction. To have run out of tests there excuses nothing.
    still_decreasing = actual.measurable & (actual.noise == 0) & ~value_is_zero
    # Towards a minimum of zero there is always a lower point, so a vanishing step is taken as the last.
    last_step = (exhausted & ~still_decreasing) | (step.vanishing & value_is_zero)
    converged = verdict.has_converged(step._replace(noise=actual.noise), last_step, tolerances.step)
    # A step that was predicted to gain next to nothing, and has gained much, was estimated wrongly.
    contradicted = actual.substantial & ~last_step & ~value_is_zero
    return converged & ~contradicted


def _is_too_narrow(
    objective: Objective, now: Progress, point: Point, curvature: Array, only_rounding: Array
) -> Array:
    """Whether this is far from the start, in a valley whose floor may fall unseen by differences."""
    origin = now.monitor.origin
    start_is_lost = origin.is_lost(objective, point) & ~only_rounding
    far = origin.seems_unbounded(objective, point, curvature) | start_is_lost
    return far & (now.test.estimate.least_curvature < least_measurable_curvature(objective))


def _seems_unbounded(
    objective: Objective, monitor: Monitor, point: Point, curvature: Array, too_narrow: Array
) -> Array:
    """In a valley too narrow to follow, only a value that has fallen far below zero suggests no minimum."""
    far_below_zero = point.value < -lax.abs(monitor.first_value)
    return (too_narrow & far_below_zero) | _has_underflowed(objective, monitor, point, curvature)


def _has_underflowed(objective: Objective, monitor: Monitor, point: Point, curvature: Array) -> Array:
    """Whether the gradient has underflowed as that of `exp(-u)` does, and not because `u` tends to zero."""
    least = np.finfo(objective.dtype).tiny / objective.eps**2
    value = lax.abs(point.value)
    # A long difference can overstate the curvature. An exponential still shows by its logarithmic derivative.
    exponential = inf_norm(each(lax.mul, point.grad, point.u)) > -np.log(least) * value
    underflowed = (value < least) & ((curvature < least) | exponential) & monitor.gradient_underflows
    return underflowed & ~is_lost_in_rounding(objective, point.u, monitor.largest)


# A whole test at once


def run(
    objective: Objective, tolerances: Tolerances, monitor: Monitor, point: Point
) -> tuple[Monitor, Point, Array]:
    """For a solver that evaluates within its `step`. Returns the point to go on from, and the code."""
    real = objective.as_real()

    def converted(point: Point, source: Objective, target: Objective) -> Point:
        return point._replace(
            u=source.convert(point.u, target.coordinates), grad=source.convert(point.grad, target.coordinates)
        )

    def for_both_parts(magnitude: Array, like: Array) -> Array:
        return make_complex(magnitude, magnitude) if like.dtype.kind == "c" else magnitude

    def one_pass(carry: tuple[Point, Progress]) -> tuple[Point, Progress]:
        point, now = carry
        trial = real.evaluate(along(point.u, now.line, now.phase))
        finite = lax.is_finite(trial.value + real.optimality(trial))
        now = advance(real, tolerances, now, point, trial, finite)
        return select(now.accepted, trial, point), now

    start = converted(point, objective, real)
    largest = objective.convert(each(for_both_parts, monitor.largest, point.u), real.coordinates)
    first = Progress(
        monitor=monitor._replace(largest=largest),
        test=TestState.blank(real, start.u),
        line=Line.blank(real, start.u),
        phase=TEST_DUE,
    )
    end, last = lax.while_loop(lambda carry: carry[1].phase != IDLE, one_pass, (start, first))
    monitor = last.monitor._replace(largest=monitor.largest, small_steps=int32(0))
    return monitor, converted(end, real, objective), last.code
