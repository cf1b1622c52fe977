"""`Descent`: the trips of a solver that has gradients and only goes downhill, with the termination test's."""

from typing import Any, ClassVar, NamedTuple

import numpy as np
from jax import lax

from optcompile.base.arrays import Array, PyTree
from optcompile.base.hints import computed_once, decided, when
from optcompile.base.trees import each, select, settle
from optcompile.core import termination
from optcompile.core.codes import NEEDS_FULL, NO_MINIMUM, ReturnCode, first_code
from optcompile.core.differences import MOST_UNKNOWNS
from optcompile.core.flat import FlatSolver, blank_point
from optcompile.core.measures import relative
from optcompile.core.objective import Objective
from optcompile.core.point import (
    CHECKING,
    DIFFERENCING,
    HALTED,
    IDLE,
    STARTING,
    TRYING,
    Course,
    Point,
    SolverState,
)
from optcompile.core.solver import is_finite, within_tolerances
from optcompile.core.termination import MOST_SMALL_STEPS, Finding, Monitor, Prediction, Step, Test

_VOID = np.int32(-1)  # the phase of a trip that must change nothing, since the full program will repeat it
_WORSE = 1.01  # times the value: such a trial is sure to be refused, so its model does not matter


class Trip(NamedTuple):
    """An evaluation. The solver ignores it, unless it is its `own` or a `restart`."""

    point: Point
    trial: Point
    model: PyTree  # what `_evaluate` gave beside the trial
    usable: Array  # whether the trial is finite
    relative_step: Array  # from the point to the trial, relative to the unknowns' sizes
    size: PyTree  # those
    own: Array
    first: Array  # whether it is the first trial of an iteration
    restart: Array  # at the start, or after a test
    starting: Array
    imposed: Array  # whether the restart is from the trial, and not from the point


class Acceptance(NamedTuple):
    """What a solver makes of its own trial."""

    taken: Array
    over: Array = np.True_  # whether the iteration is
    stuck: Array = np.False_  # whether the test should run at once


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

    def _aim(self, objective: Objective, point: Point, state: Any, own: Array) -> tuple[PyTree, Any] | None:
        """Where to evaluate in a trip of its `own`, and the state; or None to follow the course."""
        return None

    def _evaluate(self, objective: Objective, u: PyTree, state: Any) -> tuple[Point, PyTree, Array]:
        """The trial, a least-squares model there, and whether that model needs the full program."""
        return objective.evaluate(u), None, np.False_

    def _learn(
        self, objective: Objective, trip: Trip, state: Any, course: Course
    ) -> tuple[Any, Course, Acceptance]:
        """The new state and course, and whether the trial is accepted."""
        raise NotImplementedError

    def _prediction(self, objective: Objective, point: Point, state: Any, size: PyTree) -> Prediction | None:
        """That of the solver's own Newton step, if it has one."""
        return None

    def _reviewed(
        self, objective: Objective, point: Point, state: Any, monitor: Monitor, code: Array
    ) -> tuple[Any, Array]:
        """The state and the code, for a solver that looks further than the test does."""
        return state, code

    def _has_rare_work(self, size: int) -> bool:
        return self._predicts or size <= MOST_UNKNOWNS

    def _unevaluated(self, objective: Objective, u: PyTree) -> SolverState:
        lean = objective.replace(lean=True)
        point = blank_point(objective, u, lambda u: self._evaluate(lean, u, self._blank(objective, u))[0])
        state = settle(self._blank(objective, point.u), objective.dtype)
        test = _Termination(Monitor.at(point), Test.blank(objective, point.u))
        course = termination.blank_course(objective, point.u)
        return SolverState(point, point.value, first_code(), state, test, None, STARTING, course)

    def _trip(self, objective: Objective, current: SolverState) -> SolverState:
        point, phase, (monitor, test) = current.point, current.phase, current.termination
        tests = not (objective.lean and self._predicts)

        # Evaluate.
        length = lax.select(phase == IDLE, objective.dtype.type(1), current.course.length)
        state, course = current.state, current.course._replace(length=length)
        u = each(lambda x, d: x + length * d, point.u, course.direction)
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
        found = Finding(test.search, length, monitor.rounds, np.False_, current.phase, first_code())
        if tests:
            args = objective, monitor, test, course, point, trial, usable
            found = when(phase == CHECKING, lambda _: termination.checked(*args), found, cheap=True)
        own, starting, size = _is_own(phase), phase == STARTING, monitor.size(objective, point.u)
        relative_step, imposed = relative(each(lax.sub, trial.u, point.u), size), starting | found.taken
        restart = imposed | ((phase == CHECKING) & (found.phase == IDLE))
        trip = Trip(
            point, trial, model, usable, relative_step, size, own, phase == IDLE, restart, starting, imposed
        )
        state, course, acceptance = self._learn(objective, trip, state, course._replace(length=found.length))
        moved, stepped = decided(imposed | (own & acceptance.taken), own & acceptance.over)
        new, optimality = select(moved, (trial, optimality), (point, current.optimality))

        # Judge the point that this leads to.
        monitor = monitor.reaching(new)._replace(rounds=found.rounds)
        step = Step(
            point,
            trial,
            relative_step,
            current.optimality,
            MOST_SMALL_STEPS // self._small_steps,
            acceptance.stuck,
        )
        prediction = self._prediction(objective, new, state, monitor.size(objective, new.u))
        counted, halted, code = termination.judge(objective, monitor, step, new, optimality, prediction)
        monitor = select(stepped, counted, monitor)
        code = first_code(
            (starting & ~usable, ReturnCode.InitialFailure),
            (found.code != ReturnCode.Default, found.code),
            (stepped | imposed, code),
        )
        code = computed_once(code)
        halted &= stepped & (code == ReturnCode.Default)
        state, code = self._reviewed(objective, new, state, monitor, code)
        code = within_tolerances(objective, code, optimality)
        phase = first_code(
            (starting | (code != ReturnCode.Default), IDLE),
            (halted, HALTED),
            (own, lax.select(acceptance.over, IDLE, TRYING)),
            otherwise=found.phase,
        )

        # Aim the test's next difference.
        estimate = test.estimate
        if tests:

            def aim(old: tuple[Any, Course, Array]) -> tuple[Any, Course, Array]:
                return termination.differenced(objective, monitor, old[0], old[1], new, trial, old[2])

            due = ((phase == HALTED) | (phase == DIFFERENCING)) & ~deferred
            estimate, course, phase = when(due, aim, (estimate, course, phase))
        if objective.lean:
            code = first_code((deferred, NEEDS_FULL), otherwise=code)
        test = _Termination(monitor, Test(estimate, found.search))
        return SolverState(new, optimality, code, state, test, None, phase, course)


def _is_own(phase: Array) -> Array:
    return (phase == IDLE) | (phase == TRYING)
