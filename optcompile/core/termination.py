"""Gather the evidence for `verdict.decide`, for any solver that has gradients, at one evaluation a trip.

HALTED --> DIFFERENCING --------------> CHECKING ---------------------> a verdict, or
           estimate the Newton step     search along it for an          the solver goes on
           and the curvature            actual reduction                from a lower point
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from optcompile.base.arrays import AnyArray, PyTree, make_complex
from optcompile.base.hints import coarsened, decided, when
from optcompile.base.trees import dot, each, inf_norm, select
from optcompile.core import newton_step, verdict
from optcompile.core.codes import ReturnCode, first_code
from optcompile.core.measures import (
    has_vanished,
    is_short,
    narrowest,
    relative,
    rounding,
    rounding_at_minimum,
    runaway,
    seems_unbounded,
    tolerance,
)
from optcompile.core.monitor import Monitor, stored
from optcompile.core.newton_step import Estimate
from optcompile.core.objective import Objective
from optcompile.core.point import CHECKING, DIFFERENCING, HALTED, IDLE, Course, Point

_MOST_TRIALS = 16  # along one Newton step, which shorten it to rounding
_BACKTRACKING = (0.02, 0.3)  # limits on a parabola's factor, as in Dennis and Schnabel (1983), section 6.3
_PATIENCE = 200  # rounds of the test that may end at a lower point, in place of a verdict
_SLIGHT_ROUND = 16  # one that hardly lowers the value counts as this many


class Search(NamedTuple):
    """Along the Newton step."""

    trials: AnyArray
    noise: AnyArray  # the most by which the value has changed beyond what the slopes explain

    @classmethod
    def blank(cls, objective: Objective) -> "Search":
        return cls(trials=np.int32(0), noise=objective.dtype.type(0))


class Test(NamedTuple):
    estimate: Estimate
    search: Search

    @classmethod
    def blank(cls, objective: Objective, u: PyTree) -> "Test":
        return cls(newton_step.blank(objective, u), Search.blank(objective))


class Progress(NamedTuple):
    """What a trip of the test reads and changes."""

    monitor: Monitor
    test: Test
    course: Course  # along which the next trip evaluates
    phase: AnyArray
    vouched: AnyArray = np.False_  # whether the solver's own Newton step has converged
    taken: AnyArray = np.False_  # whether the trial replaces the point
    code: AnyArray = np.int32(ReturnCode.Default)


def describe_step(
    objective: Objective,
    monitor: Monitor,
    point: Point,
    step: PyTree,
    predicted: AnyArray,
    stiffness: AnyArray,
) -> verdict.Step:
    """The measures of a Newton step. `stiffness` is the largest `H[i, i] * u[i]**2`.

    One residual can dwarf the others at the start, so a sum of squares must fall further to count as zero.
    """
    return verdict.Step(
        length=relative(step, each(lax.abs, point.u)),
        predicted=predicted,
        value=point.value,
        first=monitor.first if objective.loss is None else tolerance(objective) * monitor.first,
        rounding=rounding_at_minimum(objective, point.value, stiffness),
        short=is_short(objective, relative(step, monitor.size(objective, point.u))),
        vanishing=has_vanished(objective, step, monitor.magnitudes),
    )


def advance(objective: Objective, now: Progress, point: Point, trial: Point, usable: AnyArray) -> Progress:
    """Take in the evaluation at `trial`, which is `usable` if it is finite. Other phases change nothing."""

    def difference(old: tuple[Estimate, Course, AnyArray]) -> tuple[Estimate, Course, AnyArray]:
        estimate, course, phase = old
        estimate, course, complete = newton_step.advance(
            objective, estimate, course, point, trial, phase == HALTED, now.monitor
        )
        return estimate, course, lax.select(complete, CHECKING, DIFFERENCING)

    finding = _Finding(now.test.search, now.course.length, now.monitor.rounds, now.monitor.flat, now.phase)
    finding = when(
        now.phase == CHECKING, lambda _: _check(objective, now, point, trial, usable), finding, cheap=True
    )
    estimate, course, phase = when(
        (now.phase == HALTED) | (now.phase == DIFFERENCING),
        difference,
        (now.test.estimate, now.course._replace(length=finding.length), finding.phase),
    )
    return Progress(
        monitor=now.monitor._replace(rounds=finding.rounds, flat=finding.flat),
        test=Test(estimate, finding.search),
        course=course,
        phase=phase,
        taken=finding.taken,
        code=finding.code,
    )


class _Finding(NamedTuple):
    """What a trial along the Newton step shows."""

    search: Search
    length: AnyArray  # of the next trial
    rounds: AnyArray
    flat: PyTree
    phase: AnyArray
    taken: AnyArray = np.False_
    code: AnyArray = np.int32(ReturnCode.Default)


class _Reduction(NamedTuple):
    """What a trial along the Newton step has actually gained."""

    lower: AnyArray  # whether the value is, beyond rounding
    by_slopes: AnyArray  # whether the slopes show that, where rounding hides it (Hager and Zhang, 2005)
    substantial: AnyArray
    noise: AnyArray  # the most that the value has changed so far, beyond what the slopes explain


def _check(objective: Objective, now: Progress, point: Point, trial: Point, usable: AnyArray) -> _Finding:
    """A trip in the phase CHECKING."""
    monitor, course = now.monitor, now.course
    estimate, search = now.test
    slope = dot(point.grad, course.direction)
    stiffness = newton_step.stiffness(point, course)
    step = describe_step(objective, monitor, point, course.direction, lax.abs(slope) / 2, stiffness)
    # If the solver vouches for the point, only the curvature was in doubt. The step is then mere noise.
    vouched = now.vouched & ~estimate.negative
    actual = _reduction(objective, now, point, trial, step, usable & ~vouched)

    # Is there a way forward?
    rounds = monitor.rounds + first_code((actual.substantial, 1), (actual.lower, _SLIGHT_ROUND))
    worth_backtracking = estimate.negative | (~vouched & (course.length * step.predicted > step.rounding))
    searched = (search.trials >= _MOST_TRIALS) | ~worth_backtracking
    exhausted = lax.select(actual.lower, rounds >= _PATIENCE, searched)

    # Decide. A minimum at zero always leaves a way forward, so a vanishing step is taken as the last.
    reltol = tolerance(objective)
    vanished = verdict.is_value_zero(step, reltol)
    creeping = actual.lower & (actual.noise == 0) & ~vanished  # down an asymptote, until patience ends
    last = (exhausted & ~creeping) | (step.vanishing & vanished)
    converged = verdict.has_converged(step._replace(noise=actual.noise), last, reltol)
    converged = vouched | (converged & (last | vanished | ~actual.substantial))
    zero = lax.abs(point.value) <= step.rounding  # so that the differences may be rounding too
    too_narrow = _is_too_narrow(objective, now, point, stiffness, zero) & ~vouched
    endless = _has_underflowed(objective, monitor, point, stiffness)
    endless |= too_narrow & (point.value < -lax.abs(monitor.first))
    evidence = verdict.Evidence(
        converged=converged,
        exhausted=exhausted,
        diverged=runaway(jnp.fmin(point.value, trial.value), point.u) | (endless & (exhausted | converged)),
        reliable=(~estimate.failed | zero | vouched) & ~too_narrow & lax.is_finite(stiffness + slope),
        negative_curvature=estimate.negative,
    )
    code = verdict.decide(evidence)

    # Go on with the search, with another round, or with the solver.
    ended, improved = decided(code != ReturnCode.Default, actual.lower)
    over = ended | improved
    taken = over & (actual.lower | actual.by_slopes) & (code != ReturnCode.Unstable)
    too_fine = relative(course.direction, monitor.size(objective, point.u)) <= objective.reltol
    again = ~ended & ~estimate.negative & too_fine  # a solver could do no better
    factor = _backtracking_factor(course.length * slope, trial.value - point.value)
    flat = newton_step.flat_unknowns(objective, estimate, select(taken, trial, point), monitor.magnitudes)
    is_exact_fit = zero & (objective.loss is not None)  # which is a minimum, whatever is flat
    return _Finding(
        search=select(over, Search.blank(objective), Search(search.trials + np.int32(1), actual.noise)),
        # Off a saddle the lengths fall to one, which is known to lead lower.
        length=lax.select(estimate.negative, lax.floor(lax.sqrt(course.length)), course.length * factor),
        rounds=rounds,
        flat=each(lambda x: x & ended & ~is_exact_fit, flat),
        phase=first_code((~over, CHECKING), (again, HALTED), otherwise=IDLE),
        taken=taken,
        code=code,
    )


def _reduction(
    objective: Objective, now: Progress, point: Point, trial: Point, step: verdict.Step, usable: AnyArray
) -> _Reduction:
    direction, length, _ = now.course
    estimate, search = now.test
    slope = dot(point.grad, direction)
    trial_slope = dot(trial.grad, direction)
    reduction = point.value - trial.value
    lower = usable & (reduction > rounding(objective, point.value))

    whole_step = usable & step.short & (search.trials == 0) & ~estimate.negative
    by_slopes = whole_step & (reduction >= -step.rounding) & (lax.abs(trial_slope) < -slope / 2)

    explained = length * lax.max(lax.abs(slope), lax.abs(trial_slope))
    unexplained = lax.select(reduction == 0, -length * slope, lax.abs(reduction) - explained)
    slight = lax.sqrt(tolerance(objective)) * lax.abs(point.value) + step.rounding
    return _Reduction(
        lower=lower,
        by_slopes=by_slopes,
        substantial=lower & (reduction > slight),
        noise=lax.select(usable, lax.max(search.noise, unexplained), search.noise),
    )


def _is_too_narrow(
    objective: Objective, now: Progress, point: Point, stiffness: AnyArray, zero: AnyArray
) -> AnyArray:
    """Whether this may be far out along an endless valley, where rounding hides the fall of its floor."""
    origin = now.monitor.origin
    start_is_lost = origin.is_lost(objective, point) & ~zero
    far = seems_unbounded(objective, origin, point, stiffness) | start_is_lost
    return far & (now.test.estimate.softest < narrowest(objective))


def _backtracking_factor(slope: AnyArray, rise: AnyArray) -> AnyArray:
    """The minimum of the parabola with this slope at zero and this rise at one, within limits."""
    shortest, longest = map(slope.dtype.type, _BACKTRACKING)
    minimum = -0.5 * slope / (rise - slope)
    return lax.select(minimum > shortest, lax.min(minimum, longest), shortest)


def _has_underflowed(objective: Objective, monitor: Monitor, point: Point, stiffness: AnyArray) -> AnyArray:
    """Whether the gradient has faded away as that of `exp(-u)` does, and not because `u` has."""
    least = np.finfo(objective.dtype).tiny / objective.eps**2
    value = lax.abs(point.value)
    # A long difference can overstate the stiffness. An exponential still shows by its logarithmic derivative.
    exponential = inf_norm(each(lax.mul, point.grad, point.u)) > -np.log(least) * value
    faded = (value < least) & ((stiffness < least) | exponential) & monitor.has_faded
    return faded & ~has_vanished(objective, point.u, monitor.magnitudes)


def run(objective: Objective, monitor: Monitor, point: Point) -> tuple[Monitor, Point, AnyArray]:
    """All the trips of one test, for a solver that evaluates within its `step`.

    Returns the point to go on from, and the code.
    """
    real = objective.as_real()

    def converted(point: Point, source: Objective, target: Objective) -> Point:
        u, grad = (source.convert(x, target.coordinates) for x in (point.u, point.grad))
        return point._replace(u=u, grad=grad)

    def for_both_parts(magnitude: AnyArray, like: AnyArray) -> AnyArray:
        return make_complex(magnitude, magnitude) if like.dtype.kind == "c" else magnitude

    def trip(carry: tuple[Point, Progress]) -> tuple[Point, Progress]:
        point, now = carry
        trial = real.evaluate(along(point.u, now.course, now.phase))
        now = advance(real, now, point, trial, lax.is_finite(trial.value + real.optimality(trial)))
        return select(now.taken, trial, point), now

    start = converted(point, objective, real)
    largest = objective.convert(each(for_both_parts, monitor.magnitudes, point.u), real.coordinates)
    first = Progress(
        monitor=monitor._replace(largest=stored(largest)),
        test=Test.blank(real, start.u),
        course=blank_course(real, start.u),
        phase=HALTED,
    )
    end, last = lax.while_loop(lambda carry: carry[1].phase != IDLE, trip, (start, first))
    monitor = last.monitor._replace(largest=monitor.largest, small_steps=np.int32(0))
    return monitor, converted(end, real, objective), last.code


def along(u: PyTree, course: Course, phase: AnyArray) -> PyTree:
    """Where a trip evaluates. The test's first trip only aims its first difference, so it stays at `u`."""
    return each(lambda x, d: lax.select(phase == HALTED, x, x + course.length * d), u, course.direction)


def blank_course(objective: Objective, u: PyTree) -> Course:
    return Course(
        direction=each(jnp.zeros_like, u),
        length=objective.dtype.type(0),
        scaling=each(lambda x: coarsened(jnp.ones_like(x)), u),
    )
