"""`DirectSearch`: the flat loop of `NelderMead` and `CMAES`, which only compare values."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optcompile.base.arrays import AnyArray, PyTree
from optcompile.base.hashing import jitter
from optcompile.base.hints import when
from optcompile.base.trees import each, inf_norm, select, settle
from optcompile.core import (
    Method,
    Objective,
    Outcome,
    Point,
    ReturnCode,
    SolverState,
    Tolerances,
    Traits,
    first_code,
)
from optcompile.core.codes import NO_MINIMUM
from optcompile.core.fields import Fields
from optcompile.core.method import CHECKING, IDLE, STARTING, TRYING, unevaluated
from optcompile.core.tolerances import is_near_overflow
from optcompile.solvers.parts import restart_test
from optcompile.solvers.parts.box_transform import fold, margins, unfold
from optcompile.solvers.parts.restart_test import RestartTest, Spread

_MESSAGES = {
    ReturnCode.Success: "Converged: a second search, begun beside this point, found the same minimum.",
    ReturnCode.Stalled: (
        "Could not lower the objective, nor confirm a minimum: it is flat here, or restarts ended "
        "elsewhere, as redundant unknowns, noise or a sharp crease make them. Try another start."
    ),
    **NO_MINIMUM,
    ReturnCode.InitialFailure: (
        "The objective is not finite at the start, u0. Look for NaN or infinity in the data, or start "
        "elsewhere."
    ),
}


class DirectState(NamedTuple):
    search: PyTree  # the simplex or the distribution
    margin: AnyArray  # of the box transform


class Strategy(Fields):
    """Moves a simplex or a population through all of space, which `DirectSearch` folds into the box."""

    def first_steps(self, objective: Objective, u: AnyArray) -> AnyArray:
        """How far the first run looks along each axis."""
        raise NotImplementedError

    def guessed(self, objective: Objective) -> AnyArray:
        """Which of those steps follow only the size of the unknowns, and may leave a narrow basin."""
        return np.True_

    def spawn(self, centre: AnyArray, steps: AnyArray, restarts: AnyArray) -> PyTree:
        """A search that has yet to evaluate anything."""
        raise NotImplementedError

    def is_new(self, search: Any) -> AnyArray:
        """Whether a search has yet to evaluate anything."""
        raise NotImplementedError

    def respawn(self, old: Any, new: Any) -> PyTree:
        """The search `new`, in place of one that has yet to evaluate anything."""
        return new

    def ask(self, objective: Objective, search: Any) -> tuple[AnyArray, PyTree]:
        """The points of the next trip, in rows, and what `_tell` needs to know of them."""
        raise NotImplementedError

    def tell(self, objective: Objective, search: Any, asked: Any, values: AnyArray) -> tuple[Any, AnyArray]:
        """The new search, and whether its iteration is over. No value is NaN."""
        raise NotImplementedError

    def spread(self, objective: Objective, search: Any, values: AnyArray) -> Spread:
        """After an iteration, whose last trip gave these values."""
        raise NotImplementedError

    def patience(self, objective: Objective) -> int:
        """The iterations without progress that end a run."""
        raise NotImplementedError


class DirectSearch(Method):
    strategy: Strategy
    has_fallback: bool = True  # for the probes of a plateau

    @property
    def traits(self) -> Traits:
        return Traits(needs=frozenset({"value"}), form="vector", messages=_MESSAGES, start_evaluates=False)

    @property
    def fallback(self) -> "DirectSearch | None":
        return DirectSearch(self.strategy, has_fallback=False) if self.has_fallback else None

    def _run_from(
        self, objective: Objective, u: AnyArray, steps: AnyArray, restarts: AnyArray
    ) -> DirectState:
        """A restart begins beside `u`, so that where it ends is independent evidence."""
        if objective.bounded:
            steps = lax.min(steps, (objective.upper - objective.lower) / 2)
        margin = margins(objective, steps)
        aside = jnp.where(restarts > 0, steps * jitter(steps, restarts), 0)
        steps = jnp.where(aside < 0, -steps, steps)
        return DirectState(self.strategy.spawn(unfold(objective, margin, u) + aside, steps, restarts), margin)

    def start(self, objective: Objective, tolerances: Tolerances, u: AnyArray) -> SolverState:
        point = unevaluated(objective, u)
        u, real = point.u, objective.dtype.type
        steps = self.strategy.first_steps(objective, u)
        state = self._run_from(objective, u, steps, np.int32(0))
        test = RestartTest.at(u, jnp.where(self.strategy.guessed(objective), steps, 0))
        state, test = settle((state, test), objective.dtype)
        return SolverState(point, real(np.nan), first_code(), state, test, phase=STARTING)

    def advance(self, objective: Objective, tolerances: Tolerances, current: SolverState) -> SolverState:
        point, (search, margin), test = current.point, current.state, current.termination
        starting = current.phase == STARTING
        # An old checkpoint may hold a search that is under way, but no test.
        test = test._replace(
            restarts=jnp.maximum(test.restarts, -self.strategy.is_new(search).astype(np.int32))
        )
        opening = ~starting & test.opening
        polling = opening | (current.phase == CHECKING)
        searching = ~starting & ~polling

        rows, asked = self.strategy.ask(objective, search)
        polled = restart_test.poll_points(test, point.u, len(rows))
        targets = jnp.where(starting, point.u, lax.select(polling, polled, fold(objective, margin, rows)))
        values, trial = _evaluated(objective, targets)
        value = values.min()
        lower = value < point.value - jnp.where(polling, restart_test.significant(objective, point.value), 0)
        lower &= ~opening  # the first run starts where the user said
        best = select(starting | (lower & lax.is_finite(value)), trial, point)

        def step(old: tuple[Any, AnyArray]) -> tuple[Any, AnyArray]:
            return self.strategy.tell(objective, old[0], asked, values)

        def observe(old: tuple[RestartTest, AnyArray]) -> tuple[RestartTest, AnyArray]:
            spread = _folded(objective, margin, self.strategy.spread(objective, search, values))
            return restart_test.after_iteration(
                objective, tolerances, old[0], spread, self.strategy.patience(objective), best
            )

        def poll(test: RestartTest) -> RestartTest:
            clipped = np.False_
            if objective.bounded:
                clipped = ((targets < objective.lower) | (targets > objective.upper)).any(1)
            return restart_test.after_poll_trip(objective, test, point, values, clipped)

        def restart(
            old: tuple[DirectState, RestartTest, AnyArray],
        ) -> tuple[DirectState, RestartTest, AnyArray]:
            test, steps, code = restart_test.verdict(objective, tolerances, old[1], best)
            return self._run_from(objective, best.u, steps, test.restarts), test, code

        def open_run(old: tuple[DirectState, RestartTest]) -> tuple[DirectState, RestartTest]:
            guesses = self.strategy.first_steps(objective, point.u)
            factors = restart_test.shortening(old[1], guesses)
            steps = lax.min(factors * guesses, self.strategy.first_steps(objective, factors * point.u))
            state = self._run_from(objective, point.u, steps, np.int32(0))
            state = state._replace(search=self.strategy.respawn(old[0].search, state.search))
            return state, old[1]._replace(restarts=np.int32(0))

        search, stepped = when(searching, step, (search, np.False_))
        test = test._replace(start_value=lax.select(starting, value, test.start_value))
        test = restart_test.after_trial(test, trial.u, jnp.where(searching, value, np.inf))
        test, ended = when(stepped, observe, (test, np.False_))
        test = when(polling, poll, test)
        opened, judged = opening & test.poll.over, polling & ~opening & test.poll.over
        state, test = when(opened, open_run, (DirectState(search, margin), test))
        state, test, code = when(judged, restart, (state, test, first_code()))
        code = first_code(
            (starting & ~lax.is_finite(value), ReturnCode.InitialFailure),
            (~starting & lower & is_near_overflow(value, trial.u), ReturnCode.Unstable),
            otherwise=tolerances.overruled(code, current.optimality),
        )
        over = starting | (stepped & ~ended) | judged | (code != ReturnCode.Default)
        phase = first_code((over, IDLE), ((polling & ~opened) | ended, CHECKING), otherwise=TRYING)
        return SolverState(best, current.optimality, code, state, test, phase=phase)

    def result(self, objective: Objective, tolerances: Tolerances, current: SolverState) -> Outcome:
        level = restart_test.level_axes(objective, current.termination, current.point)
        level &= current.code == ReturnCode.Success
        return Outcome(current.point, current.optimality, flat=objective.mask(level.astype(objective.dtype)))


def _evaluated(objective: Objective, rows: AnyArray) -> tuple[AnyArray, Point]:
    """The values, with infinity for NaN or for unknowns that are not finite, and the lowest point."""

    def ranked(u: AnyArray) -> tuple[AnyArray, Point]:
        point = objective.evaluate(u)
        return jnp.where(~jnp.isnan(point.value) & lax.is_finite(inf_norm(u)), point.value, np.inf), point

    if len(rows) == 1:  # without `vmap`, which a callback may refuse
        value, point = ranked(rows[0])
        return value[None], point
    values, points = jax.vmap(ranked)(rows)
    return values, each(lambda x: x[jnp.argmin(values)], points)


def _folded(objective: Objective, margin: AnyArray, spread: Spread) -> Spread:
    """A spread in terms of the unknowns."""
    if not objective.bounded:
        return spread
    offsets = np.array([[-1], [0], [1]], objective.dtype) * spread.radius
    left, middle, right = fold(objective, margin, spread.centre + offsets)
    return Spread(middle, lax.max(lax.abs(left - middle), lax.abs(right - middle)), spread.variation)
