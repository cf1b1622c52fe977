"""`DirectSearch`: the method of `NelderMead` and `CMAES`, which only compare values.

It joins a `Strategy`, which asks for points and is told their values, to the test in `restart_test.py`. Each
pass through the loop evaluates one set of points: the strategy's, or some of a poll's.

A strategy knows nothing of bounds, since all of space is folded smoothly onto the box. The map is the
identity, except within a margin of each bound, where it turns back along a parabola. A minimum on a bound
thus becomes a smooth minimum, and nothing presses a simplex or a population flat against it. The idea is that
of the boundary transformation in Hansen's CMA-ES. Here the parabola dips just past the bound and is cut off,
so that the bound itself is reached exactly.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from optcompile.base.arrays import FALSE, TRUE, PyTree, int32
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
from optcompile.solvers import restart_test
from optcompile.solvers.restart_test import RestartTest, Spread

_WIDEST_MARGIN = 0.05  # of the box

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


class Strategy(Fields):
    """Moves a simplex or a population, which is its `search`."""

    def first_steps(self, objective: Objective, u: Array) -> Array:
        """How far the first run looks along each axis."""
        raise NotImplementedError

    def guessed(self, objective: Objective) -> Array:
        """Which of those steps follow only the size of the unknowns, and so may leave a narrow basin."""
        return TRUE

    def spawn(self, centre: Array, steps: Array, restarts: Array) -> PyTree:
        """A search that has yet to evaluate anything."""
        raise NotImplementedError

    def respawn(self, old: PyTree, new: PyTree) -> PyTree:
        """The search `new`, in place of one that has yet to evaluate anything."""
        return new

    def ask(self, objective: Objective, search: PyTree) -> tuple[Array, PyTree]:
        """The points of the next pass, in rows, and what `tell` needs to know of them."""
        raise NotImplementedError

    def tell(
        self, objective: Objective, search: PyTree, asked: PyTree, values: Array
    ) -> tuple[PyTree, Array]:
        """The new search, and whether its iteration is over. No value is NaN."""
        raise NotImplementedError

    def spread(self, objective: Objective, search: PyTree, values: Array) -> Spread:
        """After an iteration, whose last pass gave these values."""
        raise NotImplementedError

    def patience(self, objective: Objective) -> int:
        """The iterations without progress that end a run."""
        raise NotImplementedError


class _Run(NamedTuple):
    search: PyTree
    margin: Array  # of the fold


class DirectSearch(Method):
    strategy: Strategy
    has_fallback: bool = True  # for the probes of a plateau

    @property
    def traits(self) -> Traits:
        return Traits(
            needs=frozenset({"value"}),
            form="vector",
            messages=_MESSAGES,
            usual_iterations=150,
            start_evaluates=False,
        )

    @property
    def fallback(self) -> "DirectSearch | None":
        return DirectSearch(self.strategy, has_fallback=False) if self.has_fallback else None

    def start(self, objective: Objective, tolerances: Tolerances, u: Array) -> SolverState:
        point = unevaluated(objective, u)
        steps = self.strategy.first_steps(objective, point.u)
        test = RestartTest.at(point.u, jnp.where(self.strategy.guessed(objective), steps, 0))
        return SolverState(
            point=point,
            optimality=objective.dtype.type(np.nan),
            code=first_code(),
            state=settle(self._run_from(objective, point.u, steps, int32(0)), objective.dtype),
            termination=settle(test, objective.dtype),
            phase=STARTING,
        )

    def advance(self, objective: Objective, tolerances: Tolerances, current: SolverState) -> SolverState:
        strategy = self.strategy
        point = current.point
        run: _Run = current.state
        test: RestartTest = current.termination
        starting = current.starting
        opening = ~starting & test.opening  # the poll before the first run
        polling = opening | (current.phase == CHECKING)
        searching = ~starting & ~polling

        # Evaluate the start, some of a poll, or what the strategy asks for; and keep the lowest point.
        rows, asked = strategy.ask(objective, run.search)
        polled = restart_test.poll_points(test, point.u, len(rows))
        targets = jnp.where(
            starting, point.u, lax.select(polling, polled, _fold(objective, run.margin, rows))
        )
        values, trial = _evaluated(objective, targets)
        value = values.min()
        lower = value < point.value - jnp.where(polling, restart_test.significant(objective, point.value), 0)
        lower &= ~opening  # the first run starts where the user said
        best = select(starting | (lower & lax.is_finite(value)), trial, point)

        # The strategy's turn, after which its run may be over.
        def tell(old: tuple[PyTree, Array]) -> tuple[PyTree, Array]:
            return strategy.tell(objective, old[0], asked, values)

        def observe(old: tuple[RestartTest, Array]) -> tuple[RestartTest, Array]:
            spread = _folded(objective, run.margin, strategy.spread(objective, search, values))
            patience = strategy.patience(objective)
            return restart_test.after_iteration(objective, tolerances, old[0], spread, patience, best)

        search, iterated = when(searching, tell, (run.search, FALSE))
        test = test._replace(start_value=lax.select(starting, value, test.start_value))
        test = restart_test.after_trial(test, trial.u, jnp.where(searching, value, np.inf))
        test, run_is_over = when(iterated, observe, (test, FALSE))

        # The poll's turn. At its end the first run begins, or there is a verdict or another run.
        def poll(test: RestartTest) -> RestartTest:
            clipped = FALSE
            if objective.bounded:
                clipped = ((targets < objective.lower) | (targets > objective.upper)).any(1)
            return restart_test.after_poll_pass(objective, test, point, values, clipped)

        def open_run(old: tuple[_Run, RestartTest]) -> tuple[_Run, RestartTest]:
            return self._first_run(objective, point.u, *old), old[1]._replace(restarts=int32(0))

        def restart(old: tuple[_Run, RestartTest, Array]) -> tuple[_Run, RestartTest, Array]:
            test, steps, code = restart_test.verdict(objective, tolerances, old[1], best)
            return self._run_from(objective, best.u, steps, test.restarts), test, code

        test = when(polling, poll, test)
        opened = opening & test.poll.over
        judged = polling & ~opening & test.poll.over
        new_run, test = when(opened, open_run, (run._replace(search=search), test))
        new_run, test, code = when(judged, restart, (new_run, test, first_code()))

        code = first_code(
            (starting & ~lax.is_finite(value), ReturnCode.InitialFailure),
            (~starting & lower & is_near_overflow(value, trial.u), ReturnCode.Unstable),
            otherwise=tolerances.overruled(code, current.optimality),
        )
        phase = first_code(
            (starting | (iterated & ~run_is_over) | judged | (code != ReturnCode.Default), IDLE),
            ((polling & ~opened) | run_is_over, CHECKING),
            otherwise=TRYING,
        )
        return current._replace(point=best, code=code, state=new_run, termination=test, phase=phase)

    def result(self, objective: Objective, tolerances: Tolerances, current: SolverState) -> Outcome:
        flat = restart_test.flat_axes(objective, current.termination, current.point)
        flat &= current.code == ReturnCode.Success
        return Outcome(
            point=current.point,
            optimality=current.optimality,
            flat=objective.mask(flat.astype(objective.dtype)),
        )

    def _first_run(self, objective: Objective, u: Array, old: _Run, test: RestartTest) -> _Run:
        """With the first steps shortened wherever the opening poll has found a narrow basin."""
        guesses = self.strategy.first_steps(objective, u)
        factors = restart_test.shortening(test, guesses)
        steps = lax.min(factors * guesses, self.strategy.first_steps(objective, factors * u))
        run = self._run_from(objective, u, steps, int32(0))
        return run._replace(search=self.strategy.respawn(old.search, run.search))

    def _run_from(self, objective: Objective, u: Array, steps: Array, restarts: Array) -> _Run:
        """A restart begins beside `u`, so that where it ends is independent evidence."""
        margin = steps
        if objective.bounded:
            width = objective.upper - objective.lower
            steps = lax.min(steps, width / 2)
            margin = jnp.where(width > 0, jnp.minimum(jnp.abs(steps), _WIDEST_MARGIN * width), 1)
        aside = jnp.where(restarts > 0, steps * jitter(steps, restarts), 0)
        centre = _unfold(objective, margin, u) + aside
        search = self.strategy.spawn(centre, jnp.where(aside < 0, -steps, steps), restarts)
        return _Run(search=search, margin=margin)


def _evaluated(objective: Objective, rows: Array) -> tuple[Array, Point]:
    """The values, with infinity for NaN or for unknowns that are not finite, and the lowest point."""

    def ranked(u: Array) -> tuple[Array, Point]:
        point = objective.evaluate(u)
        return jnp.where(~jnp.isnan(point.value) & lax.is_finite(inf_norm(u)), point.value, np.inf), point

    if len(rows) == 1:  # without `vmap`, which a callback may refuse
        value, point = ranked(rows[0])
        return value[None], point
    values, points = jax.vmap(ranked)(rows)
    return values, each(lambda x: x[jnp.argmin(values)], points)


# The fold


def _fold(objective: Objective, margin: Array, x: Array) -> Array:
    """The unknowns for the strategy's coordinates `x`."""
    if not objective.bounded:
        return x
    lower = objective.lower
    upper = objective.upper
    dip = objective.eps**0.5

    # Reflect at the parabolas' turning points, as often as it takes.
    first = lower - margin
    last = upper + margin
    period = 2 * (last - first)
    beyond = jnp.maximum(first - x, x - last) % period
    beyond = jnp.minimum(beyond, period - beyond)
    x = jnp.where(x < first, first + beyond, jnp.where(x > last, last - beyond, x))

    def inset(distance: Array) -> Array:
        return margin * ((1 + dip) * (distance / (2 * margin)) ** 2 - dip)

    u = jnp.where(x > upper - margin, upper - inset(last - x), x)
    return jnp.clip(jnp.where(x < lower + margin, lower + inset(x - first), u), lower, upper)


def _unfold(objective: Objective, margin: Array, u: Array) -> Array:
    """Coordinates that `_fold` takes to `u`."""
    if not objective.bounded:
        return u
    lower = objective.lower
    upper = objective.upper
    dip = objective.eps**0.5

    def distance(inset: Array) -> Array:
        return 2 * margin * jnp.sqrt((inset / margin + dip) / (1 + dip))

    x = jnp.where(u > upper - margin, upper + margin - distance(upper - u), u)
    return jnp.where(u < lower + margin, lower - margin + distance(u - lower), x)


def _folded(objective: Objective, margin: Array, spread: Spread) -> Spread:
    """A spread in terms of the unknowns."""
    if not objective.bounded:
        return spread
    offsets = np.array([[-1], [0], [1]], objective.dtype) * spread.radius
    left, middle, right = _fold(objective, margin, spread.centre + offsets)
    return spread._replace(centre=middle, radius=lax.max(lax.abs(left - middle), lax.abs(right - middle)))
