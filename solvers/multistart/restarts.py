"""`Restarts`: run a method from one start after another, within the one loop.

The starts come in *rounds*. Those of the first are new, and those of each later one may vary the best result
of the rounds before. Within a round no start depends on another, and results are ranked in a total order. So
the host may share a round among threads, in any way, and gets the same bits: see `parts`.

After the last start there may be one *closing* run. It finishes a best start that was cut short, or moves to
a better twin of the best result.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from optcompile.base.arrays import (
    FALSE,
    TRUE,
    UNLIMITED,
    AnyArray,
    PyTree,
    flatten_real,
    int32,
    namespace,
    unflatten_real,
)
from optcompile.base.hints import when
from optcompile.base.trees import anywhere, select
from optcompile.core import (
    Method,
    Objective,
    Outcome,
    ReturnCode,
    SolverState,
    Tolerances,
    Traits,
    first_code,
    traced,
)
from optcompile.core.minima import Ends, value_margin
from optcompile.core.termination.audit import audited
from optcompile.solvers.multistart.candidates import Stream
from optcompile.solvers.multistart.runs import Runs, merged, remoteness
from optcompile.solvers.multistart.screening import Picker

_LATER_ROUNDS = 4  # which share the second half of the starts
_OVERHEAD = 16  # a start's budget is that for so many more unknowns
_BEHIND = 2  # by which the budget is divided while a run is above the best of the earlier rounds


class _Result(NamedTuple):
    outcome: Outcome
    code: Array  # `Default` while there is none
    number: Array  # of its start


class _Launch(NamedTuple):
    """How a run begins."""

    u: Array
    value: Array  # NaN until it is known
    row: Array  # that it is to fill. A closing run takes over that of the start which it continues.
    acceptable: Array  # the value up to which it becomes the best if it converges; NaN but for a closing run
    wanted: Array  # whether it is to run at all


class RestartState(NamedTuple):
    inner: SolverState
    start: Array  # the number of the current one. 0 is u0, and `starts` is the closing run.
    steps: Array  # taken from it
    launch: _Launch
    largest: Array  # magnitude of each unknown in this run, for the test of a root
    recorded: Array  # whether this run is over, and has been ranked
    best: _Result  # of the runs that are recorded
    runs: Runs
    stop: Array  # the number of the start before which a part ends
    round: Array
    incumbent: tuple[Array, Array]  # the best unknowns and value as that round began; NaN in the first
    origin: Array  # `u0`, as a vector
    known: PyTree  # from the picker's survey


class Restarts(Method):
    """Each pass is one of the inner method's. Picking and evaluating a later start counts as an iteration."""

    inner: Method
    picker: Picker
    starts: int
    seeks_root: bool
    seed: int = traced(0)

    @property
    def traits(self) -> Traits:
        inner = self.inner.traits
        runs = self.starts + 1
        return inner._replace(
            needs=inner.needs | self.picker.needs,
            maxiters=runs * (_least(inner.maxiters, UNLIMITED // runs - 2) + 2),
            usual_iterations=None,
            stochastic=False,
            start_evaluates=True,
            divisible=True,
        )

    def start(self, objective: Objective, tolerances: Tolerances, u: PyTree) -> SolverState:
        inner = self.inner.start(objective, tolerances, u)
        origin = _vector(objective, u)
        unknown = objective.dtype.type(np.nan)
        outcome = self._outcome(objective, tolerances, inner, lax.abs(origin))
        state = RestartState(
            inner=inner,
            start=int32(0),
            steps=int32(0),
            launch=_Launch(u=origin, value=unknown, row=int32(0), acceptable=unknown, wanted=TRUE),
            largest=lax.abs(origin),
            recorded=FALSE,
            best=_Result(outcome=outcome, code=first_code(), number=int32(self.starts)),
            runs=Runs.blank(objective, self.starts),
            stop=int32(UNLIMITED),
            round=int32(0),
            incumbent=(jnp.full_like(origin, unknown), unknown),
            origin=origin,
            known=self.picker.survey(objective.as_vector(), origin, Stream.of(self.seed).branch(0)),
        )
        return self._shown(objective, tolerances, state)

    def advance(self, objective: Objective, tolerances: Tolerances, current: SolverState) -> SolverState:
        def step(inner: SolverState) -> SolverState:
            return self.inner.advance(objective.replace(iteration=state.steps), tolerances, inner)

        between = current.state.recorded
        state = when(between, lambda old: self._next(objective, tolerances, old), current.state)

        old = state.inner
        running = ~state.recorded & (self._code(objective, state) == ReturnCode.Default)
        stepping = running & (~between | old.starting)
        inner = when(stepping, step, old)
        is_unknown = jnp.isnan(state.launch.value) & ~inner.starting
        state = state._replace(
            inner=inner,
            steps=state.steps + (stepping & ~old.starting & ~inner.busy),
            launch=state.launch._replace(value=jnp.where(is_unknown, inner.point.value, state.launch.value)),
            largest=jnp.fmax(state.largest, lax.abs(_vector(objective, inner.point.u))),
        )

        over = ~state.recorded & (self._code(objective, state) != ReturnCode.Default)
        state = when(over, lambda old: self._recorded(objective, tolerances, old), state)
        return self._shown(objective, tolerances, state)

    def result(self, objective: Objective, tolerances: Tolerances, current: SolverState) -> Outcome:
        state = current.state
        running = self._outcome(objective, tolerances, state.inner, state.largest)
        outcome = select(self._is_leading(running, state), running, state.best.outcome)
        return outcome._replace(ends=self._ends(objective, tolerances, state))

    def begin(self, objective: Objective, tolerances: Tolerances, u: PyTree, number: Array) -> SolverState:
        """The inner method at the start of this number."""
        return self.inner.start(objective, tolerances, u)

    # One run

    def _next(self, objective: Objective, tolerances: Tolerances, state: RestartState) -> RestartState:
        """Begin the next run, unless that would be a closing run and none is needed."""
        number = state.start + int32(1)
        round = sum(((number >= end).astype(np.int32) for end in self._round_ends[:-1]), int32(0))
        best = state.best.outcome.point
        incumbent = select(round != state.round, (_vector(objective, best.u), best.value), state.incumbent)

        def picked(old: _Launch) -> _Launch:
            stream = Stream.of(self.seed).branch(number)
            start = self.picker.pick(
                objective.as_vector(), state.known, state.origin, incumbent[0], number, stream
            )
            return old._replace(u=start.u, value=start.value + start.floor, row=number)

        launch = when(number < self.starts, picked, state.launch)
        launch = when(number == self.starts, lambda _: self._closing(objective, tolerances, state), launch)

        def begun(_: SolverState) -> SolverState:
            u = objective.coordinates.encode(unflatten_real(launch.u, objective.coordinates.like))
            return self.begin(objective.replace(iteration=int32(0)), tolerances, u, number)

        return state._replace(
            inner=when(launch.wanted, begun, state.inner),
            start=number,
            steps=int32(0),
            launch=launch,
            largest=lax.abs(launch.u),
            recorded=~launch.wanted,
            round=round,
            incumbent=incumbent,
        )

    def _code(self, objective: Objective, state: RestartState) -> Array:
        """The inner method's verdict on the current run, which ends when its budget is spent."""
        traits = self.inner.traits
        allowed = traits.maxiters
        if traits.usual_iterations is not None:
            budget = _least(allowed, traits.usual_iterations * (objective.size + _OVERHEAD))
            budget = jnp.where(state.inner.point.value > state.incumbent[1], budget // _BEHIND, budget)
            allowed = jnp.where(state.start < self.starts, budget, allowed)
        spent = (state.inner.code == ReturnCode.Default) & (state.steps >= allowed) & ~state.inner.busy
        return first_code((spent, ReturnCode.MaxIters), otherwise=state.inner.code)

    def _outcome(
        self, objective: Objective, tolerances: Tolerances, inner: SolverState, largest: Array
    ) -> Outcome:
        """It must not depend on the loop's iteration, which differs among threads."""
        outcome = self.inner.result(objective.replace(iteration=int32(1)), tolerances, inner)
        return outcome._replace(largest=largest if self.seeks_root else None, ends=None)

    def _recorded(self, objective: Objective, tolerances: Tolerances, state: RestartState) -> RestartState:
        """With the run that has just ended. Only what passes the audit counts as a minimum."""
        outcome = self._outcome(objective, tolerances, state.inner, state.largest)
        code = audited(objective, tolerances, outcome, self._code(objective, state)).code
        launch = state.launch
        closing = state.start == self.starts
        new = _Result(outcome=outcome, code=code, number=lax.select(closing, launch.row, state.start))
        converged = code == ReturnCode.Success
        wins = _precedes(self._rank(new), self._rank(state.best))
        wins |= converged & (outcome.point.value <= launch.acceptable)
        wins &= converged | ~(closing & (state.best.code == ReturnCode.Success))

        row = Runs(
            first=launch.u,
            first_value=launch.value,
            last=_vector(objective, outcome.point.u),
            last_value=outcome.point.value,
            code=code,
        )
        old = state.runs.rows(new.number)
        continued = select(wins, row._replace(first=old.first, first_value=old.first_value), old)
        return state._replace(
            best=select(wins, new, state.best),
            runs=state.runs.with_row(new.number, select(closing, continued, row)),
            recorded=TRUE,
        )

    def _shown(self, objective: Objective, tolerances: Tolerances, state: RestartState) -> SolverState:
        """What the loop sees: the best point so far, and its code once the search is over."""
        running = Outcome(point=state.inner.point, optimality=state.inner.optimality)
        if objective.constrained:  # only the whole outcome has the violation
            running = self._outcome(objective, tolerances, state.inner, state.largest)
        best = state.best.outcome
        point, optimality = select(
            self._is_leading(running, state),
            (running.point, running.optimality),
            (best.point, best.optimality),
        )
        recorded = state.recorded
        code = first_code(
            (recorded & (state.start == self.starts), state.best.code),
            (recorded & (state.start + int32(1) == state.stop), ReturnCode.MaxIters),
        )
        return SolverState(
            point=point, optimality=optimality, code=code, state=state, phase=state.inner.phase
        )

    # Ranking

    def _rank(self, result: _Result) -> tuple[AnyArray, ...]:
        """Less is better. A failure comes last; then feasibility decides, being a root, and the value."""
        value = result.outcome.point.value
        xp = namespace(value, result.code)
        unconverged = result.code != ReturnCode.Success.value
        violation = 0 if result.outcome.violation is None else result.outcome.violation
        missing = result.code == ReturnCode.Default.value
        failed = missing | (result.code == ReturnCode.InitialFailure.value) | ~(value + violation < np.inf)
        return (
            missing.astype(np.int32) + failed.astype(np.int32),
            xp.where(unconverged & ~failed, violation, 0),
            (unconverged & self.seeks_root).astype(np.int32),
            xp.where(failed, 0, value),
            result.number,
        )

    def _is_leading(self, running: Outcome, state: RestartState) -> Array:
        """Whether a run is under way, and would be the best if it ended now."""
        result = _Result(outcome=running, code=int32(ReturnCode.MaxIters), number=state.start)
        return ~state.recorded & _precedes(self._rank(result), self._rank(state.best))

    def _closing(self, objective: Objective, tolerances: Tolerances, state: RestartState) -> _Launch:
        """The closing run.

        A result that has converged is preferred to one that has not, if they are as good. A curve has twins,
        with its terms in another order or with other signs. Among those, the nearest to `u0` is preferred.
        """
        runs = state.runs
        best = state.best
        value = best.outcome.point.value
        here = _vector(objective, best.outcome.point.u)
        acceptable = value + value_margin(
            value, self._ends(objective, tolerances, state).reduction, tolerances.step
        )
        tied = (runs.last_value <= acceptable) & (runs.code == ReturnCode.Success)
        order = remoteness(runs.last, state.origin) if self.picker.is_curve_fit else runs.last_value
        twin = lax.argmin(jnp.where(tied, order, np.inf), 0, np.int32)
        nearer = order[twin] < remoteness(here, state.origin) - tolerances.step**0.25
        moves = anywhere(tied) & ((best.code != ReturnCode.Success) | (nearer & self.picker.is_curve_fit))
        return _Launch(
            u=lax.select(moves, runs.last[twin], here),
            value=value,
            row=lax.select(moves, twin, best.number),
            acceptable=acceptable,
            wanted=moves | (best.code == ReturnCode.MaxIters),
        )

    def _ends(self, objective: Objective, tolerances: Tolerances, state: RestartState) -> Ends:
        runs = state.runs
        new = runs.rows(slice(max(self._round_ends[0], 4)))  # later starts are near a minimum already
        reduction = new.reduction
        if objective.loss is not None:  # squares have no arbitrary offset, so they are a scale themselves
            reduction = jnp.fmax(reduction, state.best.outcome.point.value)
        fixed = objective.as_vector().fixed  # a tied unknown is fixed here, and follows the others
        ignored = self.picker.is_curve_fit or (fixed is not None and fixed != 0)
        return Ends(
            u=unflatten_real(runs.last, objective.coordinates.like),
            value=runs.last_value,
            code=runs.code,
            sign=objective.dtype.type(1),
            best=state.best.number,
            distance=jnp.where(ignored, np.inf, new.distance),
            reduction=reduction,
            reltol=tolerances.step,
        )

    # Rounds, and how the host shares one among threads

    @property
    def _round_ends(self) -> list[int]:
        """The number of the first start after each round."""
        if not self.picker.varies_best:
            return [self.starts]
        return [self.starts - self.starts // 2 * x // _LATER_ROUNDS for x in range(_LATER_ROUNDS, -1, -1)]

    def parts(self, current: SolverState, most: int) -> list[SolverState]:
        """The first goes on with any run that is under way."""
        state = current.state
        first = int(state.start + state.recorded)
        end = next((end for end in self._round_ends if end > first), first)
        edges = np.linspace(first, end, min(most, end - first) + 1).astype(np.int32)
        parts = []
        for start, stop in itertools.pairwise(edges):
            waiting = state._replace(start=start - int32(1), recorded=TRUE)
            parts.append(current._replace(state=(state if start == first else waiting)._replace(stop=stop)))
        return parts

    def joined(self, parts: Sequence[SolverState]) -> SolverState:
        """Of any runs that were halted, it keeps the lowest."""
        halted = [part for part in parts if not part.state.recorded]
        last = min(halted, key=lambda part: float(part.point.value), default=parts[-1])
        best = min((part.state.best for part in parts), key=self._rank)
        runs = merged([part.state.runs for part in parts])
        return last._replace(
            point=best.outcome.point,
            optimality=best.outcome.optimality,
            code=int32(ReturnCode.Default),
            state=last.state._replace(best=best, runs=runs, stop=int32(UNLIMITED)),
        )


def _least(limit: Array | int, most: int) -> Array | int:
    """The limit of a `Chain` may be traced."""
    return min(limit, most) if isinstance(limit, int) else jnp.minimum(limit, most)


def _precedes(first: Sequence[Array], second: Sequence[Array]) -> Array:
    """In lexicographic order."""
    precedes = FALSE
    for a, b in reversed(list(zip(first, second, strict=True))):
        precedes = (a < b) | ((a == b) & precedes)
    return precedes


def _vector(objective: Objective, u: PyTree) -> Array:
    return flatten_real(objective.coordinates.decode(u), objective.dtype)
