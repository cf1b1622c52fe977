"""`FlatSolver`: the base of solvers that evaluate the objective once in each trip of the loop.

The start, each trial of a search and each evaluation of the termination test is a trip. So the objective is
compiled once, and the fits of a batch never wait for each other's inner loops.
"""

from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from optcompile.base.arrays import AnyArray, PyTree
from optcompile.base.hints import repeat, when
from optcompile.base.trees import each, nodes_of
from optcompile.core.codes import first_code
from optcompile.core.objective import Objective
from optcompile.core.point import Point, SolverState
from optcompile.core.solver import Solver


class FlatSolver(Solver):
    """A subclass writes `_unevaluated` and `_trip`, from which `init` and `step` follow."""

    _supports: ClassVar[frozenset[str]] = frozenset({"bounds"})
    _keeps_finite: ClassVar[bool] = True

    def _unevaluated(self, objective: Objective, u: PyTree) -> SolverState:
        """The state in the phase STARTING, or IDLE if the start needs no trip."""
        raise NotImplementedError

    def _trip(self, objective: Objective, current: SolverState) -> SolverState:
        raise NotImplementedError

    @property
    def _in_trips(self) -> bool:
        """Unless a user's subclass has an `init` or a `step` of its own, which must then be called."""
        return type(self).init is FlatSolver.init and type(self).step is FlatSolver.step

    @property
    def _begins_unevaluated(self) -> bool:
        return self._in_trips

    def _begin(self, objective: Objective, u: PyTree) -> SolverState:
        return (self._unevaluated if self._in_trips else super()._begin)(objective, u)

    def _advance(self, objective: Objective, current: SolverState) -> SolverState:
        return (self._trip if self._in_trips else super()._advance)(objective, current)

    # The public protocol, for a user's solver that builds on this one

    def init(self, objective: Objective, point: Point) -> SolverState:
        objective = objective.replace(lean=False)
        start = self._unevaluated(objective, point.u)
        return when(start.starting, lambda now: self._trip(objective, now), start)

    def step(self, objective: Objective, point: Point, state: SolverState) -> tuple[Point, SolverState]:
        objective = objective.replace(lean=False)
        first = state._replace(point=point, code=first_code(), optimality=objective.optimality(point))
        state = repeat(lambda now: self._trip(objective, now), lambda now: now.busy, first)
        return state.point, state

    def _status(self, objective: Objective, point: Point, state: Any) -> AnyArray | None:
        own = own_state(state, SolverState)
        return None if own is None else own.code


def blank_point(objective: Objective, u: PyTree, evaluate: Callable[[PyTree], Point]) -> Point:
    """The start, within the bounds, in the shapes that `evaluate` gives. Its value is infinite."""
    u = objective.project(objective.coordinates.conform(u))
    point = each(
        lambda x: jnp.zeros(x.shape, x.dtype), jax.eval_shape(lambda: evaluate(u))._replace(state=())
    )
    return point._replace(u=u, value=jnp.full((), np.inf, objective.dtype), state=objective.state)


def own_state(state: PyTree, kind: type) -> Any:
    """The first node of this kind, or None. A user's subclass may have put it within a state of its own."""
    return next(iter(nodes_of(state, kind)), None)
