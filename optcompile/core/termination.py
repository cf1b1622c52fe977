"""The termination test of every solver that has gradients. It holds in any units.

Small steps only propose convergence, since a small learning rate or a poor model makes them too. The Newton
step decides:

    small steps --> estimate the Newton step --> within the tolerance? --yes--> Success
         ^                                           | no
         +---- take the step <--- lower --- search along it --- nothing lower ---> Success if it predicted no
                                                                                   more than noise, or Stalled
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optcompile.base.arrays import Array, PyTree, cast, make_complex
from optcompile.base.hints import coarsened, computed_once, decided, restored, when
from optcompile.base.trees import dot, each, inf_norm, select
from optcompile.core import newton_step
from optcompile.core.codes import ReturnCode, first_code
from optcompile.core.measures import (
    COARSEST,
    ROUNDING,
    Origin,
    narrowest,
    relative,
    rounding,
    runaway,
    seems_unbounded,
    sizes,
    strict_tolerance,
    tolerance,
)
from optcompile.core.newton_step import Estimate
from optcompile.core.objective import Objective
from optcompile.core.point import CHECKING, DIFFERENCING, HALTED, IDLE, Course, Point

COARSEST_RELTOL = 1e-3  # the default, however short the type, is no more
MOST_SMALL_STEPS = 10  # steps in a row that make no progress, after which the test runs

_MARGIN = 4  # times the rounding or the noise, below which a predicted gain cannot be found
_LEAST_NOISE = 1e-8  # the share that may be noise in any type: adaptive integrators are no finer
_TRIALS = 16  # along a Newton step
_SHORTENING = (0.02, 0.3)  # the limits on the factor from one trial to the next
_ROUNDS, _FUTILE = 200, 16  # that may fail; one that hardly lowers the value counts as this many
_FARTHEST = 0.75  # step, relative to the unknowns, that is taken on the word of the slopes alone


# When a step is too small to matter


def _is_small(objective: Objective, relative_step: Array, gain: Array, value: Array) -> Array:
    """Whether this `relative_step`, which lowers `value` by `gain`, suggests convergence.

    An unknown with a large offset, such as a time, can do much within a small share of its size. So the gain
    must be slight too, unless the step is far shorter still, as it gets where the minimum is zero.
    """
    strict = strict_tolerance(objective)
    slight = gain <= strict * lax.abs(value)
    return (relative_step <= strict) | ((relative_step <= tolerance(objective)) & slight)


def _is_short(objective: Objective, relative_step: Array) -> Array:
    """Whether a step is within the tolerance that applies where noise forbids a better one."""
    least = objective.dtype.type(min(objective.eps**0.5, COARSEST_RELTOL))
    return relative_step <= lax.sqrt(lax.max(objective.reltol, least))


class Prediction(NamedTuple):
    """What a Newton step predicts."""

    relative_step: Array  # its largest component, over that unknown's size
    gain: Array
    rounding: Array  # of the value, with what rounding the unknowns does to it
    curvature: Array  # the most that the value rises, as a quadratic, when an unknown moves by its magnitude
    remainder: Array  # the unknowns' magnitudes, relative to their sizes


def _is_within(objective: Objective, prediction: Prediction, value: Array) -> Array:
    """Whether a Newton step is within the tolerance.

    After a steep start, an unknown that counts as zero may still govern the value. So the gain must be slight
    beside the value, unless that is zero beside the stiffness, or all of the unknowns have vanished.
    """
    strict = strict_tolerance(objective)
    level = lax.abs(value)
    slight = prediction.gain <= strict * level
    slight |= prediction.gain + level <= strict * strict * prediction.curvature
    return (prediction.relative_step <= tolerance(objective)) & (slight | (prediction.remainder <= strict))


def _blur(objective: Objective, value: Array, curvature: Array) -> Array:
    """The rounding of a value near a minimum, with what rounding the unknowns does to it."""
    return rounding(objective, value) + (ROUNDING * objective.eps) ** 2 * curvature


def _is_negligible(objective: Objective, prediction: Prediction, value: Array, noise: Array = 0.0) -> Array:
    """Whether rounding hides all that a step predicts, or noise does and the step is short."""
    hidden = prediction.gain < _MARGIN * prediction.rounding
    if _MARGIN * ROUNDING * objective.eps > COARSEST:
        hidden &= prediction.gain <= COARSEST * lax.abs(value)
    noisy = prediction.gain < _MARGIN * (noise + prediction.rounding) + _LEAST_NOISE * lax.abs(value)
    return hidden | (noisy & _is_short(objective, prediction.relative_step))


# Monitoring the steps


class Monitor(NamedTuple):
    """What the test carries from step to step."""

    largest: PyTree  # magnitude that each unknown has had, coarsened
    small_steps: Array  # in a row, weighted; at `MOST_SMALL_STEPS` the test runs
    lowest: Array  # value
    least: Array  # optimality since that fell
    rounds: Array  # of the test that have failed, weighted
    origin: Origin

    @classmethod
    def at(cls, point: Point) -> "Monitor":
        endless, zero = point.value.dtype.type(np.inf), np.int32(0)
        return cls(_stored(each(lax.abs, point.u)), zero, endless, endless, zero, Origin.at(point))

    def size(self, objective: Objective, u: PyTree) -> PyTree:
        return sizes(u, _loaded(self.largest), lax.sqrt(tolerance(objective)))

    def reaching(self, point: Point) -> "Monitor":
        largest = each(lax.max, self.largest, _stored(each(lax.abs, point.u)))
        return self._replace(largest=largest, origin=self.origin.following(point))

    def counting(
        self, objective: Objective, value: Array, optimality: Array, small: Array, weight: int, level: Array
    ) -> "Monitor":
        """Count a step that is `small`, or that is `level` and lowers neither the value nor the gradient."""
        fell = value + rounding(objective, value) < self.lowest
        idle = level & ~fell & (optimality >= self.least)
        count = self.small_steps + lax.select(small, np.int32(weight), np.int32(1))
        return self._replace(
            small_steps=lax.select(small | idle, count, np.int32(0)),
            lowest=lax.select(fell, value, self.lowest),
            least=lax.select(idle, self.least, optimality),
        )


def _stored(largest: PyTree) -> PyTree:
    return each(lambda x: coarsened(x) if x.dtype.itemsize >= 4 else x, largest)


def _loaded(largest: PyTree) -> PyTree:
    return each(lambda x: restored(x) if x.dtype.kind == "i" else x, largest)


def observe(
    objective: Objective, monitor: Monitor, before: Point, point: Point, optimality: Array
) -> Monitor:
    """Take note of a first-order step. It is small only if the minimum along its line is near too."""
    reltol = objective.reltol

    def measure(x: Array, old_x: Array, g: Array, old_g: Array, size: Array) -> tuple[Array, ...]:
        """All in one pass, so that no array is made for it."""
        step = x - old_x
        relative_step = jnp.abs(step) / (size + jnp.finfo(size.dtype).tiny)
        terms = (relative_step, step.conj() * g, step.conj() * (g - old_g))
        zeros, axes = (objective.dtype.type(0),) * 3, tuple(range(x.ndim))
        return lax.reduce(tuple(cast(y.real, objective.dtype) for y in terms), zeros, combine, axes)

    def combine(a: tuple[Array, ...], b: tuple[Array, ...]) -> tuple[Array, ...]:
        return lax.max(a[0], b[0]), a[1] + b[1], a[2] + b[2]

    arrays = point.u, before.u, point.grad, before.grad, monitor.size(objective, point.u)
    relative_step, slope, bend = functools.reduce(combine, map(measure, *map(jax.tree.leaves, arrays)))
    small = (relative_step < reltol) & (lax.abs(slope) * relative_step <= lax.abs(bend) * reltol)
    level = lax.abs(point.value - before.value) <= rounding(objective, point.value)
    return monitor.counting(
        objective, point.value, optimality, small, 1, level & _is_short(objective, relative_step)
    )


def at_zero_gradient(optimality: Array, before: Array) -> Array:
    """The code if the gradient is exactly zero. It may only have underflowed, as that of `exp(-u)` does."""
    faded = before < float(np.finfo(before.dtype).tiny) ** 0.5
    code = first_code((faded, ReturnCode.Unstable), otherwise=ReturnCode.Success)
    return first_code((optimality == 0, code))


class Step(NamedTuple):
    """An iteration of a solver that only goes downhill. It may have refused its trial."""

    before: Point
    trial: Point
    relative_step: Array  # from the one to the other
    optimality: Array  # before it
    weight: int  # of a small step; `MOST_SMALL_STEPS` for a solver whose single small step is worth a test
    stuck: Array  # whether the solver asks for the test


def judge(
    objective: Objective,
    monitor: Monitor,
    step: Step,
    point: Point,
    optimality: Array,
    prediction: Prediction | None,
) -> tuple[Monitor, Array, Array]:
    """Take note of a step that ended at `point`. Also returns whether the test should run, and the code.

    A `prediction` is that of the solver's own Newton step. It can give the verdict with no test, but rounding
    and noise are an excuse only once progress has halted.
    """
    value = step.before.value
    small = slight = _is_small(objective, step.relative_step, lax.abs(step.trial.value - value), value)
    if prediction is not None:
        # Slopes judge a step that values cannot resolve. If they are inexact, such steps can climb for ever.
        climbed = point.value - monitor.lowest > objective.eps**0.5 * lax.abs(point.value)
        slight |= (prediction.gain < prediction.rounding) | climbed
    monitor = monitor.counting(objective, point.value, optimality, slight, step.weight, np.True_)
    halted = step.stuck | (monitor.small_steps >= MOST_SMALL_STEPS)
    code = at_zero_gradient(optimality, lax.select(small, objective.dtype.type(np.inf), step.optimality))
    if prediction is not None:
        unseen = prediction.gain < _MARGIN * _blur(objective, point.value, prediction.curvature)
        noisy = _is_short(objective, prediction.relative_step) & _is_negligible(
            objective, prediction, point.value
        )
        converged = _is_within(objective, prediction, point.value) | (halted & (unseen | noisy))
        converged &= (optimality != 0) & ~seems_unbounded(
            objective, monitor.origin, point, prediction.curvature
        )
        code = first_code((converged, ReturnCode.Success), otherwise=code)
    return monitor._replace(small_steps=lax.select(halted, np.int32(0), monitor.small_steps)), halted, code


# The test, a trip at a time


class Search(NamedTuple):
    """Along the Newton step."""

    trials: Array
    noise: Array  # the most by which the value has changed beyond what the slopes explain
    level: Array  # whether it has not changed at all, but for rounding

    @classmethod
    def blank(cls, objective: Objective) -> "Search":
        return cls(np.int32(0), objective.dtype.type(0), np.True_)


class Test(NamedTuple):
    estimate: Estimate
    search: Search

    @classmethod
    def blank(cls, objective: Objective, u: PyTree) -> "Test":
        return cls(newton_step.blank(objective, u), Search.blank(objective))


def differenced(
    objective: Objective,
    monitor: Monitor,
    estimate: Estimate,
    course: Course,
    point: Point,
    trial: Point,
    phase: Array,
) -> tuple[Estimate, Course, Array]:
    """A trip in the phase HALTED or DIFFERENCING. Also returns the next phase."""
    largest, size = _loaded(monitor.largest), monitor.size(objective, point.u)
    estimate, course, done = newton_step.advance(
        objective, estimate, course, point, trial, phase == HALTED, largest, size
    )
    return estimate, course, lax.select(done, CHECKING, DIFFERENCING)


class Finding(NamedTuple):
    """What a trial along the Newton step shows."""

    search: Search
    length: Array  # of the next
    rounds: Array
    taken: Array
    phase: Array
    code: Array


def checked(
    objective: Objective,
    monitor: Monitor,
    test: Test,
    course: Course,
    point: Point,
    trial: Point,
    usable: Array,
) -> Finding:
    """A trip in the phase CHECKING. The trial is `usable` if it is finite."""
    real, value, length, search = objective.dtype.type, point.value, course.length, test.search
    slope, there = dot(point.grad, course.direction), dot(trial.grad, course.direction)
    extent = inf_norm(each(lambda x, factor: x / restored(factor), point.u, course.scaling))
    size, curvature = monitor.size(objective, point.u), extent * extent
    relative_step, blur = computed_once(relative(course.direction, size)), _blur(objective, value, curvature)
    prediction = Prediction(relative_step, -0.5 * slope, blur, curvature, relative(point.u, size))
    rise, small = trial.value - value, _is_within(objective, prediction, value)

    explained = length * lax.max(lax.abs(slope), lax.abs(there))
    noise = lax.select(rise == 0, -length * slope, lax.abs(rise) - explained)
    noise = lax.select(usable, lax.max(search.noise, noise), search.noise)
    level = search.level & (lax.abs(rise) < _MARGIN * rounding(objective, value))
    # Where rounding hides the gain, the slopes can still show that the step is right. If it is long, the
    # objective may be sinking towards a limit that it never reaches.
    right = usable & (search.trials == 0) & (rise <= prediction.rounding) & (lax.abs(there) < -0.5 * slope)
    right &= relative_step < _FARTHEST
    lower = usable & (rise < -rounding(objective, value))
    sinking = right & ~lower & ~_is_short(objective, relative_step)

    fell = -rise > lax.sqrt(tolerance(objective)) * lax.abs(value)
    rounds = monitor.rounds + first_code((lower & fell, 1), (lower | sinking, _FUTILE))
    spent = (search.trials >= _TRIALS) | ~(length * prediction.gain > prediction.rounding)
    ended = small | lax.select(lower | sinking, rounds >= _ROUNDS, spent)
    negligible = _is_negligible(objective, prediction, value, noise) | (level & (search.trials > 0))
    endless = runaway(jnp.fmin(value, trial.value), point.u) | (
        ended & _is_lost(objective, monitor, test, point, prediction)
    )
    sound = lax.is_finite(test.estimate.level + curvature + prediction.gain)
    converged = sound & (small | (ended & negligible & ~sinking))
    endless, converged, ended, lower, sinking, right = decided(
        endless, converged, ended, lower, sinking, right
    )
    code = first_code(
        (endless, ReturnCode.Unstable),
        (converged, ReturnCode.Success),
        (ended, ReturnCode.Stalled),
    )
    over = lower | sinking | ended | endless
    # A solver could add nothing to such a step.
    again = (sinking | (relative_step <= objective.reltol)) & ~ended & ~endless

    shortest, longest = map(real, _SHORTENING)
    parabola = -0.5 * length * slope / (rise - length * slope)
    factor = lax.select(parabola > shortest, lax.min(parabola, longest), shortest)
    search = select(over, Search.blank(objective), Search(search.trials + np.int32(1), noise, level))
    phase = first_code((~over, CHECKING), (again, HALTED), otherwise=IDLE)
    return Finding(search, length * factor, rounds, (lower | right) & over & ~endless, phase, code)


def _is_lost(
    objective: Objective, monitor: Monitor, test: Test, point: Point, prediction: Prediction
) -> Array:
    """Whether a slope that never ends could look like this minimum: too narrow to follow, or underflowed."""
    narrow = test.estimate.softest < narrowest(objective)
    underflow = (
        prediction.curvature + lax.abs(point.value) < np.finfo(objective.dtype).tiny / objective.eps**2
    )
    vanished = prediction.remainder <= strict_tolerance(objective)
    unbounded = seems_unbounded(objective, monitor.origin, point, prediction.curvature)
    return (narrow & unbounded) | (underflow & ~vanished)


# The test as a loop of its own, for a solver that evaluates within its `step`


class _Run(NamedTuple):
    point: Point
    monitor: Monitor
    test: Test
    course: Course
    phase: Array
    code: Array


def run(objective: Objective, monitor: Monitor, point: Point) -> tuple[Monitor, Point, Array]:
    """Test a point. Returns the point to go on from, and the code."""
    real = objective.viewed("real", objective.functions)

    def converted(point: Point, source: Objective, target: Objective) -> Point:
        u, grad = (source.convert(x, target.coordinates) for x in (point.u, point.grad))
        return point._replace(u=u, grad=grad)

    def aim(now: _Run, trial: Point) -> _Run:
        estimate, course, phase = differenced(
            real, now.monitor, now.test.estimate, now.course, now.point, trial, now.phase
        )
        return now._replace(test=now.test._replace(estimate=estimate), course=course, phase=phase)

    def trip(now: _Run) -> _Run:
        course = now.course
        trial = real.evaluate(each(lambda x, d: x + course.length * d, now.point.u, course.direction))

        def check(now: _Run) -> _Run:
            usable = lax.is_finite(trial.value + real.optimality(trial))
            found = checked(real, now.monitor, now.test, now.course, now.point, trial, usable)
            return _Run(
                select(found.taken, trial, now.point),
                now.monitor._replace(rounds=found.rounds),
                now.test._replace(search=found.search),
                now.course._replace(length=found.length),
                found.phase,
                found.code,
            )

        now = when(now.phase == CHECKING, check, now)
        return when((now.phase == HALTED) | (now.phase == DIFFERENCING), lambda now: aim(now, trial), now)

    start = converted(point, objective, real)
    largest = each(
        lambda top, x: make_complex(top, top) if x.dtype.kind == "c" else top,
        _loaded(monitor.largest),
        point.u,
    )
    inner = monitor._replace(largest=_stored(objective.convert(largest, real.coordinates)))
    first = _Run(start, inner, Test.blank(real, start.u), blank_course(real, start.u), HALTED, first_code())
    end = lax.while_loop(lambda now: now.phase != IDLE, trip, first)
    monitor = monitor._replace(small_steps=np.int32(0), rounds=end.monitor.rounds)
    return monitor, converted(end.point, real, objective), end.code


def blank_course(objective: Objective, u: PyTree) -> Course:
    return Course(
        each(jnp.zeros_like, u), objective.dtype.type(0), each(lambda x: coarsened(jnp.ones_like(x)), u)
    )
