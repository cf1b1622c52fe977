"""`FlatSolver`: the base of solvers that evaluate the objective once in each trip of the loop.

The start, each trial of a line search and each difference of the termination test is a trip. So the objective
is compiled once, and the fits of a batch never wait for each other's inner loops.
"""

from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optcompile.base.arrays import Array, PyTree
from optcompile.base.hints import computed_once, decided, repeat, when
from optcompile.base.trees import each, select, settle
from optcompile.core import termination
from optcompile.core.codes import NEEDS_FULL, NO_MINIMUM, ReturnCode, first_code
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
from optcompile.core.solver import Solver, is_finite, within_tolerances
from optcompile.core.termination import QUIET, Finding, Promise, Test, Watch

_VOID = np.int32(-1)  # the phase of a trip that must change nothing, since the full program will repeat it


class Trip(NamedTuple):
    """An evaluation, and what it was for. Unless it is the solver's `own` or a `restart`, it is not for it."""

    point: Point
    trial: Point
    model: PyTree  # what `_evaluate` gave beside the trial
    usable: Array  # whether the trial is finite
    reach: Array  # from the point to the trial, relative to the unknowns' sizes
    size: PyTree  # those
    own: Array
    first: Array  # whether it is the first trial of an iteration
    restart: Array  # at the start, or after a test
    starting: Array
    imposed: Array  # whether the restart is from the trial, and not from the point


class Ruling(NamedTuple):
    """What a solver makes of its own trial."""

    taken: Array
    over: Array = np.True_  # whether the iteration is
    stuck: Array = np.False_  # whether the test should run at once


class _Termination(NamedTuple):
    watch: Watch
    test: Test


class FlatSolver(Solver):
    """A subclass writes `_blank` and `_learn`. It never evaluates, and leaves all verdicts to the test."""

    _supports: ClassVar[frozenset[str]] = frozenset({"bounds"})
    _messages: ClassVar = NO_MINIMUM
    _keeps_finite: ClassVar[bool] = True
    _small_steps: ClassVar[int] = 1  # in a row, after which the test runs

    def _blank(self, objective: Objective, u: PyTree) -> PyTree:
        """The state before the start is evaluated."""
        raise NotImplementedError

    def _aim(self, objective: Objective, point: Point, state: Any, own: Array) -> tuple[PyTree, Any] | None:
        """Where to evaluate if the trip is the solver's `own`, and the state; or None to follow the course."""
        return None

    def _evaluate(self, objective: Objective, u: PyTree, state: Any) -> tuple[Point, PyTree, Array]:
        """The trial, a model of the objective there, and whether that needs the full program."""
        return objective.evaluate(u), None, np.False_

    def _learn(
        self, objective: Objective, trip: Trip, state: Any, course: Course
    ) -> tuple[Any, Course, Ruling]:
        raise NotImplementedError

    def _promise(self, objective: Objective, point: Point, state: Any, size: PyTree) -> Promise | None:
        """That of the solver's own Newton step, if it has one. The test's own is then seldom needed."""
        return None

    def _reviewed(self, objective: Objective, point: Point, state: Any, code: Array) -> tuple[Any, Array]:
        """The state and the code, for a solver that looks further than the test does."""
        return state, code

    # The trips

    @property
    def _stepwise(self) -> bool:
        """Whether a user's subclass has an `init` or a `step` of its own, which must then be called."""
        return type(self).init is not FlatSolver.init or type(self).step is not FlatSolver.step

    def _begin(self, objective: Objective, u: PyTree) -> SolverState:
        return super()._begin(objective, u) if self._stepwise else self._unevaluated(objective, u)

    def _advance(self, objective: Objective, current: SolverState) -> SolverState:
        return super()._advance(objective, current) if self._stepwise else self._trip(objective, current)

    def _unevaluated(self, objective: Objective, u: PyTree) -> SolverState:
        u, endless = objective.project(objective.coordinates.conform(u)), objective.dtype.type(np.inf)
        lean = objective.replace(lean=True)
        like = jax.eval_shape(lambda: self._evaluate(lean, u, self._blank(objective, u))[0])
        point = each(lambda x: jnp.zeros(x.shape, x.dtype), like._replace(state=()))
        point = point._replace(u=u, value=endless, state=objective.state)
        test = _Termination(Watch.at(point), Test.blank(objective, u))
        state = settle(self._blank(objective, u), objective.dtype)
        course = termination.blank_course(objective, u)
        return SolverState(point, endless, first_code(), state, test, None, STARTING, course)

    def _trip(self, objective: Objective, current: SolverState) -> SolverState:
        point, state, course, (watch, test) = (
            current.point,
            current.state,
            current.course,
            current.termination,
        )
        course = course._replace(
            length=lax.select(current.phase == IDLE, objective.dtype.type(1), course.length)
        )
        u = each(lambda x, d: x + course.length * d, point.u, course.direction)
        if aimed := self._aim(objective, point, state, _is_own(current.phase)):
            u, state = select(_is_own(current.phase), aimed[0], u), aimed[1]
        trial, model, deferred = self._evaluate(objective, u, state)
        optimality, size = objective.optimality(trial), watch.size(objective, point.u)
        usable, phase = is_finite(trial, optimality), current.phase
        tests = not (objective.lean and self._promise(objective, point, state, size))
        if objective.lean:
            deferred |= objective.wants_differences(trial, optimality) | (False if tests else phase >= HALTED)
            phase = lax.select(deferred, _VOID, phase)

        found = Finding(test.search, course.length, watch.rounds, np.False_, current.phase, first_code())
        if tests:
            args = objective, watch, test, course, point, trial, usable
            found = when(phase == CHECKING, lambda _: termination.checked(*args), found)
        own, starting, tested = _is_own(phase), phase == STARTING, (phase == CHECKING) & (found.phase == IDLE)
        reach = termination.relative(each(lax.sub, trial.u, point.u), size)
        imposed = starting | found.taken
        trip = Trip(
            point, trial, model, usable, reach, size, own, phase == IDLE, imposed | tested, starting, imposed
        )
        state, course, ruling = self._learn(objective, trip, state, course._replace(length=found.length))

        moved, stepped = imposed | (own & ruling.taken), own & ruling.over
        moved, stepped = decided(moved, stepped)
        new, optimality = select(moved, (trial, optimality), (point, current.optimality))
        watch = watch.reaching(new.u)._replace(rounds=found.rounds, origin=watch.origin.following(new))
        promise = self._promise(objective, new, state, watch.size(objective, new.u))
        small = termination.is_small(objective, reach, lax.abs(trial.value - point.value), point.value)
        quiet = small if promise is None else small | (promise.gain < promise.rounding)
        counted = watch.counting(
            objective, new.value, optimality, quiet, QUIET // self._small_steps, np.True_
        )
        halted = stepped & (ruling.stuck | (counted.small_steps >= QUIET))
        watch = select(
            stepped, counted._replace(small_steps=jnp.where(halted, 0, counted.small_steps)), watch
        )

        before = lax.select(small, objective.dtype.type(np.inf), current.optimality)
        code = termination.at_zero_gradient(optimality, before)
        if promise is not None:
            converged = (optimality != 0) & termination.by_promise(objective, watch, promise, new, halted)
            code = first_code((converged, ReturnCode.Success), otherwise=code)
        code = first_code(
            (starting & ~usable, ReturnCode.InitialFailure),
            (found.code != ReturnCode.Default, found.code),
            (stepped | imposed, code),
        )
        code = computed_once(code)
        state, reviewed = self._reviewed(objective, new, state, code)
        halted &= code == ReturnCode.Default
        code = within_tolerances(objective, reviewed, optimality)
        phase = first_code(
            (starting | (code != ReturnCode.Default), IDLE),
            (halted, HALTED),
            (own, lax.select(ruling.over, IDLE, TRYING)),
            otherwise=found.phase,
        )

        estimate = test.estimate
        if tests:

            def aim(old: tuple[Any, Course, Array]) -> tuple[Any, Course, Array]:
                return termination.differenced(objective, watch, old[0], old[1], new, trial, old[2])

            due = ((phase == HALTED) | (phase == DIFFERENCING)) & ~deferred
            estimate, course, phase = when(due, aim, (estimate, course, phase))
        if objective.lean:
            code = first_code((deferred, NEEDS_FULL), otherwise=code)
        test = _Termination(watch, Test(estimate, found.search))
        return SolverState(new, optimality, code, state, test, None, phase, course)

    # The public protocol, for a user's solver that builds on this one

    def init(self, objective: Objective, point: Point) -> SolverState:
        objective = objective.replace(lean=False)
        return self._trip(objective, self._unevaluated(objective, point.u))

    def step(self, objective: Objective, point: Point, state: SolverState) -> tuple[Point, SolverState]:
        objective = objective.replace(lean=False)
        first = state._replace(point=point, code=first_code(), optimality=objective.optimality(point))
        state = repeat(lambda now: self._trip(objective, now), lambda now: now.busy, first)
        return state.point, state

    def _status(self, objective: Objective, point: Point, state: Any) -> Array | None:
        codes = [x.code for x in jax.tree.leaves(state, _is_solver_state) if _is_solver_state(x)]
        return codes[0] if codes else None


def _is_own(phase: Array) -> Array:
    return (phase == IDLE) | (phase == TRYING)


def _is_solver_state(node: Any) -> bool:
    return isinstance(node, SolverState)
