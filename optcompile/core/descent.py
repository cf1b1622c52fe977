"""`Descent`: the trips of a solver that has gradients and only goes downhill, with the termination test's."""

from typing import Any, ClassVar, NamedTuple

import numpy as np
from jax import lax

from optcompile.base.arrays import AnyArray, PyTree
from optcompile.base.hints import computed_once, decided
from optcompile.base.trees import each, select, settle
from optcompile.core import termination, verdict
from optcompile.core.codes import NEEDS_FULL, NO_MINIMUM, ReturnCode, first_code
from optcompile.core.differences import MOST_UNKNOWNS
from optcompile.core.flat import FlatSolver, blank_point
from optcompile.core.measures import relative, tolerance
from optcompile.core.monitor import MOST_SMALL_STEPS, Monitor, is_small
from optcompile.core.objective import Objective
from optcompile.core.point import (
    CHECKING,
    HALTED,
    IDLE,
    STARTING,
    TRYING,
    Course,
    Point,
    SolverState,
)
from optcompile.core.solver import is_finite, within_tolerances
from optcompile.core.termination import Progress, Test

_VOID = np.int32(-1)  # the phase of a trip that must change nothing, since the full program will repeat it
_WORSE = 1.01  # times the value: such a trial is sure to be refused, so its model does not matter


class Trip(NamedTuple):
    """An evaluation. The solver ignores it, unless it is its `own` or a `restart`."""

    point: Point
    trial: Point
    model: PyTree  # what `_evaluate` gave beside the trial
    usable: AnyArray  # whether the trial is finite
    relative_step: AnyArray  # from the point to the trial, relative to the unknowns' sizes
    size: PyTree  # those
    own: AnyArray
    first: AnyArray  # whether it is the first trial of an iteration
    restart: AnyArray  # at the start, or after a test
    starting: AnyArray
    imposed: AnyArray  # whether the restart is from the trial, and not from the point


class Acceptance(NamedTuple):
    """What a solver makes of its own trial."""

    taken: AnyArray
    over: AnyArray = np.True_  # whether the iteration is
    stuck: AnyArray = np.False_  # whether the test should run at once


class Prediction(NamedTuple):
    """A solver's own Newton step. It can give the verdict, which saves the evaluations of the test."""

    step: verdict.Step
    reliable: AnyArray  # whether the solver's model can stand for the Hessian
    far: AnyArray  # whether the point may be far out along an endless valley


class _Termination(NamedTuple):
    monitor: Monitor
    test: Test


class Descent(FlatSolver):
    """A subclass writes `_blank` and `_learn`. It leaves all verdicts to the termination test."""

    _messages: ClassVar = NO_MINIMUM
    _small_steps: ClassVar[int] = 1  # in a row, after which the test runs
    _predicts: ClassVar[bool] = False  # whether it has a `_prediction`, which makes the test rare work

    def _blank(self, objective: Objective, u: PyTree) -> PyTree:
        """The state before the start is evaluated."""
        raise NotImplementedError

    def _aim(
        self, objective: Objective, point: Point, state: Any, own: AnyArray
    ) -> tuple[PyTree, Any] | None:
        """Where to evaluate in a trip of its `own`, and the state; or None to follow the course."""
        return None

    def _evaluate(self, objective: Objective, u: PyTree, state: Any) -> tuple[Point, PyTree, AnyArray]:
        """The trial, a least-squares model there, and whether that model needs the full program."""
        return objective.evaluate(u), None, np.False_

    def _learn(
        self, objective: Objective, trip: Trip, state: Any, course: Course
    ) -> tuple[Any, Course, Acceptance]:
        """The new state and course, and whether the trial is accepted."""
        raise NotImplementedError

    def _prediction(
        self, objective: Objective, point: Point, state: Any, monitor: Monitor
    ) -> Prediction | None:
        """That of the solver's own Newton step, if it has one."""
        return None

    def _own_code(self, objective: Objective, state: Any) -> AnyArray:
        """A code that is no verdict, with which the solver interrupts the loop; or `Default`."""
        return np.int32(ReturnCode.Default)

    def _has_rare_work(self, size: int) -> bool:
        return self._predicts or size <= MOST_UNKNOWNS

    def _unevaluated(self, objective: Objective, u: PyTree) -> SolverState:
        lean = objective.replace(lean=True)
        point = blank_point(objective, u, lambda u: self._evaluate(lean, u, self._blank(objective, u))[0])
        state = settle(self._blank(objective, point.u), objective.dtype)
        test = _Termination(Monitor.at(objective, point), Test.blank(objective, point.u))
        course = termination.blank_course(objective, point.u)
        return SolverState(point, point.value, first_code(), state, test, None, STARTING, course)

    def _trip(self, objective: Objective, current: SolverState) -> SolverState:
        point, phase, state = current.point, current.phase, current.state
        tests = not (objective.lean and self._predicts)

        # Evaluate.
        length = lax.select(phase == IDLE, objective.dtype.type(1), current.course.length)
        course = current.course._replace(length=length)
        u = termination.along(point.u, course, phase)
        if aimed := self._aim(objective, point, state, _is_own(phase)):
            u, state = select(_is_own(phase), aimed[0], u), aimed[1]
        trial, model, deferred = self._evaluate(objective, u, state)
        optimality = objective.optimality(trial)
        usable = is_finite(trial, optimality)
        if objective.lean:
            deferred &= trial.value <= _WORSE * point.value
            deferred |= objective.wants_differences(trial, optimality) | (False if tests else phase >= HALTED)
            phase = lax.select(deferred, _VOID, phase)

        # Let the test, and then the solver, rule on the trial.
        progress = Progress(current.termination.monitor, current.termination.test, course, phase)
        if tests:
            if known := self._prediction(objective, point, state, progress.monitor):
                vouched = verdict.has_converged(known.step, np.True_, tolerance(objective))
                progress = progress._replace(vouched=vouched & known.step.short & ~known.far)
            progress = termination.advance(objective, progress, point, trial, usable)
        own, starting = _is_own(phase), phase == STARTING
        imposed = starting | progress.taken
        size = progress.monitor.size(objective, point.u)
        trip = Trip(
            point=point,
            trial=trial,
            model=model,
            usable=usable,
            relative_step=relative(each(lax.sub, trial.u, point.u), size),
            size=size,
            own=own,
            first=phase == IDLE,
            restart=imposed | ((phase == CHECKING) & (progress.phase == IDLE)),
            starting=starting,
            imposed=imposed,
        )
        state, course, acceptance = self._learn(objective, trip, state, progress.course)
        moved, stepped = decided(imposed | (own & acceptance.taken), own & acceptance.over)
        new, optimality = select(moved, (trial, optimality), (point, current.optimality))

        # Judge the point that this leads to.
        monitor = progress.monitor.reaching(new)
        prediction = self._prediction(objective, new, state, monitor)
        counted = self._counted(objective, monitor, trip, new, optimality, prediction)
        halted = acceptance.stuck | counted.halted
        predicted_code = np.int32(ReturnCode.Default)
        if prediction is None:
            halted |= optimality == 0
        else:
            converged = verdict.has_converged(prediction.step, stepped & halted, tolerance(objective))
            halted |= converged
            # Where the solver's own model cannot decide, the test is a way forward.
            evidence = verdict.Evidence(converged, exhausted=np.False_, reliable=prediction.reliable)
            predicted_code = verdict.decide(evidence)
        counted = counted._replace(small_steps=lax.select(halted, np.int32(0), counted.small_steps))
        monitor = select(stepped, counted, monitor)
        own_code = self._own_code(objective, state)
        code = first_code(
            (own_code != ReturnCode.Default, own_code),
            (starting & ~usable, ReturnCode.InitialFailure),
            (progress.code != ReturnCode.Default, progress.code),
            (stepped | imposed, predicted_code),
        )
        code = computed_once(code)
        halted &= stepped & (code == ReturnCode.Default)
        code = within_tolerances(objective, code, optimality)
        phase = first_code(
            (starting | (code != ReturnCode.Default), IDLE),
            (halted, HALTED),
            (own, lax.select(acceptance.over, IDLE, TRYING)),
            (phase == _VOID, current.phase),
            otherwise=progress.phase,
        )
        if objective.lean:
            code = first_code((deferred, NEEDS_FULL), otherwise=code)
        return SolverState(
            point=new,
            optimality=optimality,
            code=code,
            state=state,
            termination=_Termination(monitor, progress.test),
            phase=phase,
            course=course,
        )

    def _counted(
        self,
        objective: Objective,
        monitor: Monitor,
        trip: Trip,
        point: Point,
        optimality: AnyArray,
        prediction: Prediction | None,
    ) -> Monitor:
        """The monitor after an iteration that ended at `point`, and that may have refused its trial."""
        before = trip.point.value
        small = is_small(objective, trip.relative_step, lax.abs(trip.trial.value - before), before)
        if prediction is not None:
            step = prediction.step
            # Slopes judge a step that values cannot resolve. If they are inexact, it can climb for ever.
            climbed = point.value - monitor.lowest > objective.eps**0.5 * lax.abs(point.value)
            small |= climbed | (step.predicted < step.rounding + step.noise)
        weight = MOST_SMALL_STEPS // self._small_steps
        return monitor.counting(objective, point.value, optimality, small, weight, level=np.True_)


def _is_own(phase: AnyArray) -> AnyArray:
    return (phase == IDLE) | (phase == TRYING)
