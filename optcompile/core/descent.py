"""`Descent`: the one method of L-BFGS, BFGS, Levenberg-Marquardt and trust-region Newton.

It joins a `Search`, which proposes trial points from a model and accepts or refuses them, to the termination
test. The test gives the verdict, unless the search has a reliable Newton step of its own, which then decides
directly. Each pass through the loop evaluates one point, for whichever of the two has its turn:

    STARTING --> IDLE <--> TRYING         the search: its first trial point of an iteration, and later ones
                  |  ^
      small steps |  | a lower point, from which the search restarts
                  v  |
    TEST_DUE, DIFFERENCING, CHECKING      the test of `termination/gradient_test.py`, which may end the solve
"""

from typing import ClassVar, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from optcompile.base.arrays import FALSE, TRUE, UNLIMITED, PyTree, int32
from optcompile.base.hints import settled
from optcompile.base.trees import each, select, settle
from optcompile.core.codes import NEEDS_FALLBACK, NEEDS_PATTERN, ReturnCode, first_code
from optcompile.core.differences import MOST_UNKNOWNS, needs_differences
from optcompile.core.fields import Fields
from optcompile.core.method import (
    CHECKING,
    IDLE,
    STARTING,
    TEST_DUE,
    TRYING,
    Line,
    Method,
    Outcome,
    SolverState,
    Traits,
    unevaluated,
)
from optcompile.core.objective import Objective, Point, is_finite
from optcompile.core.problem_info import ProblemInfo
from optcompile.core.termination import gradient_test, verdict
from optcompile.core.termination.gradient_test import Progress, TestState
from optcompile.core.termination.monitor import MOST_SMALL_STEPS, Monitor, is_small
from optcompile.core.tolerances import Tolerances, relative

_DEFERRED = int32(-1)  # the phase of a pass that must change nothing, since the fallback will repeat it
_CLEARLY_WORSE = 1.01  # times the value: such a trial is sure to be refused, so its model does not matter

# The iterations after which the test runs anyway, since poor scaling may be why a model is so slow.
_PATIENCE = 50
_PATIENCE_PER_UNKNOWN = 5


class Evaluated(NamedTuple):
    """What a search makes of the objective at some unknowns."""

    point: Point
    model: PyTree = None  # of the objective there, if the search builds one at each point
    needs_fallback: Array = FALSE  # whether only the search's fallback could build that model


class Trial(NamedTuple):
    """The evaluation of one pass. A search ignores it, unless it is `proposed` or a `restart`."""

    current: Point  # the iterate, x
    point: Point  # the trial point, x + step
    model: PyTree  # as in `Evaluated`
    finite: Array
    size: PyTree  # of each unknown, against which steps are measured
    relative_step: Array  # the largest component of the step, over that size
    proposed: Array  # whether the search chose the point, and must accept or refuse it
    first: Array  # whether it is the first that it has proposed in this iteration
    restart: Array  # whether the search begins now, or goes on after a termination test
    starting: Array  # whether it begins, so that the point is u0
    restarts_here: Array  # whether it restarts from the trial point, and not from the iterate


class Acceptance(NamedTuple):
    """What a search makes of the point that it proposed."""

    accepted: Array
    ends_iteration: Array = TRUE
    stuck: Array = FALSE  # whether the test should run at once
    age: Array | None = None  # iterations since a restart, for a model that the test's scaling would help
    missed: Array | None = None  # whether a sparse Jacobian had an entry that its pattern lacks
    may_rise: Array | None = None  # whether the search lowers some other merit, so that the value may rise


class NewtonStep(NamedTuple):
    """A search's own estimate of the Newton step. It can give the verdict without the test's evaluations."""

    step: verdict.Step
    reliable: Array  # whether the search's model can stand for the Hessian
    misleading: Array  # whether it could converge at no minimum, as far out along an unbounded valley


class Search(Fields):
    """A model of the objective, with a line search or a trust region."""

    small_steps: ClassVar[int] = 1  # in a row, after which the termination test runs
    has_newton_step: ClassVar[bool] = False

    @property
    def traits(self) -> Traits:
        raise NotImplementedError

    @property
    def fallback(self) -> "Search":
        """The search that resumes this one's state, should an evaluation ask for it."""
        return self

    def blank(self, objective: Objective, u: PyTree) -> PyTree:
        """The state before the start is evaluated."""
        raise NotImplementedError

    def propose(
        self, objective: Objective, point: Point, state: PyTree, wanted: Array
    ) -> tuple[PyTree, PyTree] | None:
        """The next trial point and state, if one is `wanted`; or None to evaluate along the `Line`."""
        return None

    def evaluate(self, objective: Objective, u: PyTree, state: PyTree) -> Evaluated:
        return Evaluated(objective.evaluate(u))

    def update(
        self, objective: Objective, trial: Trial, state: PyTree, line: Line
    ) -> tuple[PyTree, Line, Acceptance]:
        raise NotImplementedError

    def newton_step(
        self, objective: Objective, tolerances: Tolerances, point: Point, state: PyTree, monitor: Monitor
    ) -> NewtonStep:
        """Only for a search that `has_newton_step`."""
        raise NotImplementedError

    def annotated(
        self, objective: Objective, tolerances: Tolerances, outcome: Outcome, state: PyTree, monitor: Monitor
    ) -> Outcome:
        """The outcome, with what the model knows of the solution."""
        return outcome


class _Termination(NamedTuple):
    monitor: Monitor
    test: TestState


class Descent(Method):
    """It can be compiled in two stages, since few solves need all of it.

    The first stage, which `has_fallback`, leaves out finite differences, and uses the search's quicker model.
    If that model has a Newton step, it leaves out the termination test too. A pass that needs any of those
    changes nothing, and is repeated by the second stage.
    """

    search: Search
    has_fallback: bool

    @classmethod
    def of(cls, search: Search, problem: ProblemInfo) -> "Descent":
        """With a fallback, if there is enough to leave to one."""
        return cls(search, has_fallback=search.has_newton_step or problem.model.size <= MOST_UNKNOWNS)

    @property
    def traits(self) -> Traits:
        return self.search.traits._replace(start_evaluates=False)

    @property
    def fallback(self) -> "Descent | None":
        return Descent(self.search.fallback, has_fallback=False) if self.has_fallback else None

    @property
    def _has_test(self) -> bool:
        return not (self.has_fallback and self.search.has_newton_step)

    def start(self, objective: Objective, tolerances: Tolerances, u: PyTree) -> SolverState:
        point = unevaluated(objective, u)
        return SolverState(
            point=point,
            optimality=point.value,
            code=first_code(),
            state=settle(self.search.blank(objective, point.u), objective.dtype),
            termination=_Termination(Monitor.at(objective, point), TestState.blank(objective, point.u)),
            phase=STARTING,
            line=Line.blank(objective, point.u),
        )

    def advance(self, objective: Objective, tolerances: Tolerances, current: SolverState) -> SolverState:
        assert current.phase is not None

        # Evaluate the point that the search or the test asks for.
        u, state, line = self._next_point(objective, current, current.phase)
        evaluated = self.search.evaluate(objective, u, state)
        trial_optimality = objective.optimality(evaluated.point)
        finite = is_finite(evaluated.point, trial_optimality)
        phase = current.phase
        if self.has_fallback:
            deferred = self._needs_fallback(objective, current.point, phase, evaluated, trial_optimality)
            phase = lax.select(deferred, _DEFERRED, phase)

        # Give it to the test, and then to the search. Each ignores a point that is not its concern.
        progress = Progress(current.termination.monitor, current.termination.test, line, phase)
        if self._has_test:
            progress = self._tested(objective, tolerances, progress, current.point, state, evaluated, finite)
        trial = _trial(tolerances, current.point, evaluated, finite, phase, progress)
        state, line, acceptance = self.search.update(objective, trial, state, progress.line)

        # Move to it, if either has accepted it.
        moved = settled(trial.restarts_here | (trial.proposed & acceptance.accepted), after=acceptance.age)
        point = select(moved, trial.point, current.point)
        optimality = lax.select(moved, trial_optimality, current.optimality)

        # See whether the iterate has converged, or is worth a test.
        monitor, halted, newton_code = self._monitored(
            objective, tolerances, progress.monitor, trial, acceptance, point, optimality, state
        )
        code = first_code(
            (trial.starting & ~finite, ReturnCode.InitialFailure),
            (progress.code != ReturnCode.Default, progress.code),
            otherwise=newton_code,
        )
        if acceptance.missed is not None:
            code = first_code((acceptance.missed, NEEDS_PATTERN), otherwise=code)
        halted &= code == ReturnCode.Default
        code = tolerances.overruled(code, optimality)

        next_phase = first_code(
            (trial.starting | (code != ReturnCode.Default), IDLE),
            (halted, TEST_DUE),
            (trial.proposed, lax.select(acceptance.ends_iteration, IDLE, TRYING)),
            (phase == _DEFERRED, current.phase),
            otherwise=progress.phase,
        )
        if self.has_fallback:
            code = first_code((deferred, NEEDS_FALLBACK), otherwise=code)
        return SolverState(
            point=point,
            optimality=optimality,
            code=code,
            state=state,
            termination=_Termination(monitor, progress.test),
            phase=next_phase,
            line=line,
        )

    def result(self, objective: Objective, tolerances: Tolerances, current: SolverState) -> Outcome:
        monitor = current.termination.monitor
        outcome = Outcome(point=current.point, optimality=current.optimality, flat=monitor.flat)
        return self.search.annotated(objective, tolerances, outcome, current.state, monitor)

    def _next_point(
        self, objective: Objective, current: SolverState, phase: Array
    ) -> tuple[PyTree, PyTree, Line]:
        """Where to evaluate, with the search's state and the line. An iteration first tries a unit step."""
        line = current.line._replace(
            length=lax.select(phase == IDLE, objective.dtype.type(1), current.line.length)
        )
        u = gradient_test.along(current.point.u, line, phase)
        wanted = _is_searching(phase)
        proposal = self.search.propose(objective, current.point, current.state, wanted)
        if proposal is None:
            return u, current.state, line
        proposed, state = proposal
        return select(wanted, proposed, u), state, line

    def _needs_fallback(
        self, objective: Objective, current: Point, phase: Array, evaluated: Evaluated, optimality: Array
    ) -> Array:
        needed = evaluated.needs_fallback & (evaluated.point.value <= _CLEARLY_WORSE * current.value)
        needed |= needs_differences(objective, evaluated.point, optimality)
        return needed if self._has_test else needed | (phase >= TEST_DUE)

    def _tested(
        self,
        objective: Objective,
        tolerances: Tolerances,
        progress: Progress,
        current: Point,
        state: PyTree,
        evaluated: Evaluated,
        finite: Array,
    ) -> Progress:
        if self.search.has_newton_step:
            newton = self.search.newton_step(objective, tolerances, current, state, progress.monitor)
            converged = verdict.has_converged(newton.step, TRUE, tolerances.step)
            progress = progress._replace(model_converged=converged & newton.step.short & ~newton.misleading)
        return gradient_test.advance(objective, tolerances, progress, current, evaluated.point, finite)

    def _monitored(
        self,
        objective: Objective,
        tolerances: Tolerances,
        monitor: Monitor,
        trial: Trial,
        acceptance: Acceptance,
        point: Point,
        optimality: Array,
        state: PyTree,
    ) -> tuple[Monitor, Array, Array]:
        """At the new iterate: the monitor, whether the test is due, and the verdict of any Newton step."""
        iterated = trial.proposed & acceptance.ends_iteration
        monitor = monitor.reaching(point)
        if acceptance.may_rise is not None:
            monitor = monitor._replace(
                lowest_value=jnp.where(acceptance.may_rise, np.inf, monitor.lowest_value)
            )
        before = trial.current.value
        small = is_small(tolerances, trial.relative_step, lax.abs(trial.point.value - before), before)
        newton = None
        if self.search.has_newton_step:
            newton = self.search.newton_step(objective, tolerances, point, state, monitor)
            # Slopes judge a step that values cannot resolve. If they are inexact, the value can rise for
            # ever.
            rose = point.value - monitor.lowest_value > objective.eps**0.5 * lax.abs(point.value)
            small |= rose | (newton.step.predicted < newton.step.rounding + newton.step.noise)
        weight = MOST_SMALL_STEPS // self.search.small_steps
        counted = monitor.counting(objective, point.value, optimality, small, weight, may_stagnate=TRUE)

        halted = acceptance.stuck | counted.halted
        if acceptance.age is not None:
            halted |= acceptance.age >= min(_PATIENCE + _PATIENCE_PER_UNKNOWN * objective.size, UNLIMITED)
        code = first_code()
        if newton is None:
            halted |= optimality == 0
        else:
            converged = verdict.has_converged(newton.step, iterated & halted, tolerances.step)
            halted |= converged
            # Where the search's own model cannot decide, the test is a way forward.
            evidence = verdict.Evidence(converged=converged, exhausted=FALSE, reliable=newton.reliable)
            code = first_code((iterated | trial.restarts_here, verdict.decide(evidence)))
        counted = counted._replace(small_steps=lax.select(halted, int32(0), counted.small_steps))
        return select(iterated, counted, monitor), halted & iterated, code


def _is_searching(phase: Array) -> Array:
    return (phase == IDLE) | (phase == TRYING)


def _trial(
    tolerances: Tolerances, current: Point, evaluated: Evaluated, finite: Array, phase: Array, test: Progress
) -> Trial:
    size = test.monitor.size(tolerances, current.u)
    starting = phase == STARTING
    restarts_here = starting | test.accepted
    return Trial(
        current=current,
        point=evaluated.point,
        model=evaluated.model,
        finite=finite,
        size=size,
        relative_step=relative(each(lax.sub, evaluated.point.u, current.u), size),
        proposed=_is_searching(phase),
        first=phase == IDLE,
        restart=restarts_here | ((phase == CHECKING) & (test.phase == IDLE)),
        starting=starting,
        restarts_here=restarts_here,
    )
