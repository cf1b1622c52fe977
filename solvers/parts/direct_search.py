"""What `NelderMead` and `CMAES` share: bounds, restarts and the proof of convergence.

A search that has shrunk to a point proves nothing, since it can do so on a slope or in a crease. So a solve
is a series of descents. Each starts afresh beside the best point, and knows nothing of it:

    survey the axes --> descend --> did it end where the one before did? --yes--> survey the axes --> Success
           ^                                    | no
           +------------------------------------+---> Stalled, if several in a row ended higher
"""

from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from optcompile.base.arrays import Array, PyTree
from optcompile.base.hints import when
from optcompile.base.trees import anywhere, select
from optcompile.core import Objective, Point, ReturnCode, Solver, first_code
from optcompile.core.coordinates import Form
from optcompile.core.jitter import jitter
from optcompile.solvers.parts.box_transform import fold, margins, unfold
from optcompile.solvers.parts.drift import Origin, adrift, origin
from optcompile.solvers.parts.stopping import NO_MINIMUM, rounding, runaway, sizes, tally, tolerance
from optcompile.solvers.parts.survey import ranked, survey

_RESTART_STEP = 0.05  # of each unknown's size
_RETREAT = 0.3  # of that step, after each descent that ends higher: it may have left a narrow basin
_MISSES = 5  # such descents in a row, before giving up
_AGREEMENT = 8  # two descents agree within this many times what each could resolve
_DOUBTS = 6  # the most that count: each agreement removes one, since among many descents two agree by chance
_CREEP = 5  # patiences for each unknown, after which a descent is taken to have degenerated


class Move(NamedTuple):
    """What one iteration of a search has to tell."""

    trial: Point  # the lowest that it evaluated
    centre: Array  # of the simplex or population
    spread: Array  # of each coordinate about the centre
    variation: Array  # of its values


class _Sighting(NamedTuple):
    u: Array
    value: Array
    variation: Array  # of the values around it, when its descent ended


class _Descent(NamedTuple):
    search: PyTree
    margin: Array  # for folding
    rise: Array  # the most that one of its first steps changed the value
    record: _Sighting  # the best point before it began
    lowest: _Sighting  # its own
    age: Array
    idle: Array  # iterations since `lowest` fell
    over: Array


class DirectState(NamedTuple):
    descent: _Descent
    start: Origin
    largest: Array  # magnitude that each unknown has had
    descents: Array
    misses: Array
    doubts: Array  # descents that did not agree, less those that did
    code: Array


class DirectSearch(Solver):
    """A search that only compares values. A subclass moves a simplex or a population in all of space."""

    _form: ClassVar[Form] = "vector"
    _needs: ClassVar[frozenset[str]] = frozenset({"value"})
    _supports: ClassVar[frozenset[str]] = frozenset({"bounds"})
    _keeps_finite: ClassVar[bool] = True
    _messages: ClassVar = {
        ReturnCode.Success: "Converged: a second search, begun beside this point, found the same minimum.",
        ReturnCode.Stalled: (
            "Could not lower the objective, nor confirm a minimum: it is flat here, or restarts ended "
            "elsewhere, as noise or a sharp crease makes them. Try another start."
        ),
        **NO_MINIMUM,
        ReturnCode.InitialFailure: (
            "The objective is not finite at the start, u0. Look for NaN or infinity in the data, or start "
            "elsewhere."
        ),
    }

    def _first_steps(self, objective: Objective, u: Array) -> Array:
        """How far the first descent looks along each axis."""
        raise NotImplementedError

    def _spawn(self, objective: Objective, centre: Array, steps: Array, descents: Array) -> PyTree:
        """A search that has yet to evaluate anything."""
        raise NotImplementedError

    def _move(
        self, objective: Objective, evaluate: Callable[[Array], Point], search: Any, best: Point
    ) -> tuple[PyTree, Move]:
        """One iteration. `evaluate` gives infinity for NaN; `best` serves for its shapes."""
        raise NotImplementedError

    def _patience(self, objective: Objective) -> int:
        """The iterations without progress that end a descent."""
        raise NotImplementedError

    def init(self, objective: Objective, point: Point) -> DirectState:
        """A descent that is over, so that the first step surveys the start."""
        real, zero = objective.dtype.type, np.int32(0)
        search, nowhere = (
            self._spawn(objective, point.u, point.u, zero),
            _Sighting(point.u, real(np.inf), real(0)),
        )
        none = _Descent(search, jnp.ones_like(point.u), real(0), nowhere, nowhere, zero, zero, np.True_)
        return DirectState(none, origin(point), lax.abs(point.u), zero, zero, zero, first_code())

    def step(self, objective: Objective, point: Point, state: DirectState) -> tuple[Point, DirectState]:
        point, state = when(state.descent.over, lambda x: self._restart(objective, *x), (point, state))
        descent = state.descent

        def evaluate(x: Array) -> Point:
            return ranked(objective.evaluate(fold(objective, descent.margin, x)))

        search, move = self._move(objective, evaluate, descent.search, point)
        trial = move.trial
        better = (trial.value < point.value) & (state.code == ReturnCode.Default)  # a verdict holds its point
        code = first_code((better & runaway(trial.value, trial.u), ReturnCode.Unstable), otherwise=state.code)
        point = select(better & lax.is_finite(trial.value), trial, point)
        state = state._replace(largest=lax.max(state.largest, lax.abs(point.u)), code=code)
        return point, state._replace(descent=self._follow(objective, state, move)._replace(search=search))

    def _follow(self, objective: Objective, state: DirectState, move: Move) -> _Descent:
        """Note the descent's progress, and whether it is over."""
        descent, trial, spread, near = state.descent, move.trial, move.spread, tolerance(objective)
        before = descent.lowest
        u, value = select(trial.value < before.value, (trial.u, trial.value), (before.u, before.value))
        idle = tally(descent.idle, ~(value + rounding(objective, value) < before.value))
        if objective.bounded:
            offsets = np.array([[-1], [0], [1]], objective.dtype) * spread
            left, middle, right = fold(objective, descent.margin, move.centre + offsets)
            spread = lax.max(lax.abs(left - middle), lax.abs(right - middle))
        # Later descents look closer, above all at an unknown near zero, whose optimum may be tiny.
        closer = lax.max(near / _AGREEMENT**2, objective.dtype.type(2 * objective.eps))
        reach, floor = select(state.descents > 1, (closer, near), (near, lax.sqrt(near)))
        small = ~anywhere(spread > reach * lax.max(lax.abs(u), floor * state.largest))
        level = move.variation < rounding(objective, value) + objective.eps**2 * _depth(state)
        patience = self._patience(objective)
        creeping = descent.age >= min(_CREEP * patience * objective.size, np.iinfo(np.int32).max)
        return descent._replace(
            lowest=_Sighting(u, value, jnp.where(creeping, 0, move.variation)),
            age=descent.age + np.int32(1),
            idle=idle,
            over=small | level | (move.variation == 0) | creeping | (idle > patience),
        )

    def _restart(self, objective: Objective, point: Point, state: DirectState) -> tuple[Point, DirectState]:
        """Judge the descent that is over, and begin the next."""
        real, zero, opening = objective.dtype.type, np.int32(0), state.descents == 0
        ending, record = state.descent.lowest, state.descent.record
        size = sizes(point.u, state.largest, lax.sqrt(tolerance(objective)))
        agreed, lower = _agreed(objective, state, size), ending.value < record.value
        misses = tally(state.misses, ~(opening | lower | agreed))

        steps = _RESTART_STEP * _RETREAT ** misses.astype(real) * size
        best, steps, rise, plateau = survey(
            objective, point, lax.select(opening, self._first_steps(objective, point.u), steps)
        )
        moved = best.value < point.value
        doubts = jnp.clip(jnp.where(agreed | opening, state.doubts - 1, state.doubts + 1), 0, _DOUBTS)
        settled = agreed & ~moved & (doubts <= 1)
        stiffness = jnp.where(rise > 0, rise / _RESTART_STEP**2, np.inf)  # no finite rise: all overflowed
        lost = settled & ~plateau & adrift(objective, state.start, point, stiffness)
        code = first_code(
            (lost | (moved & runaway(best.value, best.u)), ReturnCode.Unstable),
            (settled & ~plateau, ReturnCode.Success),
            (settled | (~moved & (misses >= _MISSES)), ReturnCode.Stalled),
        )

        margin = margins(objective, steps)
        aside = jnp.where(opening, 0, steps * lax.abs(jitter(steps, state.descents)))
        search = self._spawn(objective, unfold(objective, margin, best.u) + aside, steps, state.descents)
        variation = jnp.where(moved, 0, lax.select(lower, ending.variation, record.variation))
        record, nowhere = _Sighting(best.u, best.value, variation), _Sighting(best.u, real(np.inf), real(0))
        descent = _Descent(search, margin, rise, record, nowhere, zero, zero, np.False_)
        return best, state._replace(
            descent=descent, descents=state.descents + np.int32(1), misses=misses, doubts=doubts, code=code
        )

    def _status(self, objective: Objective, point: Point, state: DirectState) -> Array:
        return state.code


def _agreed(objective: Objective, state: DirectState, size: Array) -> Array:
    """Whether a descent that was a restart has ended at the record's place, or at its value."""
    ending, record, near = state.descent.lowest, state.descent.record, tolerance(objective)
    # Noise sets the variation at the end of a descent, but so does a jump, which excuses nothing.
    noise = jnp.fmin(lax.max(ending.variation, record.variation), lax.sqrt(near) * state.descent.rise)
    resolved = noise + rounding(objective, _AGREEMENT * lax.abs(record.value) + _depth(state))
    same_value = lax.abs(ending.value - record.value) <= _AGREEMENT * resolved
    same_place = ~anywhere(lax.abs(ending.u - record.u) > _AGREEMENT * near * size)
    return (state.descents > 1) & lax.is_finite(ending.value) & (same_place | same_value)


def _depth(state: DirectState) -> Array:
    """The scale of the values in this descent. Its rise alone may come of an absurdly long step from zero."""
    return lax.min(state.descent.rise, lax.abs(state.start.value))
