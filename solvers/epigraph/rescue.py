"""L-BFGS, and Newton's method if that stalls or crawls, as on a lasso whose columns differ in scale."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from optcompile.base.arrays import FALSE, TRUE, int32
from optcompile.base.hints import when
from optcompile.base.trees import each, select
from optcompile.core import (
    Method,
    Objective,
    Outcome,
    ReturnCode,
    SolverState,
    Tolerances,
    Traits,
    first_code,
)
from optcompile.core.codes import NEEDS_FALLBACK
from optcompile.core.method import TRYING
from optcompile.solvers.epigraph.rounds import Rounds

_PATIENCE = 2000  # iterations


class _State(NamedTuple):
    quick: SolverState
    sure: SolverState  # blank until it begins
    iterations: Array
    failed: Array  # whether the quick method has
    begun: Array  # whether the sure one has


class Rescued(Method):
    """The `sure` method is compiled only if the `quick` one fails, and then goes on from its point."""

    quick: Rounds
    sure: Rounds
    has_fallback: bool

    @property
    def traits(self) -> Traits:
        return self.quick.traits._replace(needs=self.quick.traits.needs | self.sure.traits.needs)

    @property
    def fallback(self) -> "Rescued | None":
        return Rescued(self.quick, self.sure, has_fallback=False) if self.has_fallback else None

    def start(self, objective: Objective, tolerances: Tolerances, u: Array) -> SolverState:
        quick = self.quick.start(objective, tolerances, u)
        like = jax.eval_shape(lambda: self.sure.start(objective, tolerances, u))
        sure = each(lambda x: jnp.zeros(x.shape, x.dtype), like)
        return quick._replace(state=_State(quick, sure, iterations=int32(0), failed=FALSE, begun=FALSE))

    def advance(self, objective: Objective, tolerances: Tolerances, current: SolverState) -> SolverState:
        def by_quick(old: _State) -> _State:
            quick = self.quick.advance(objective, tolerances, old.quick)
            iterations = old.iterations + ~quick.busy
            crawls = (quick.code == ReturnCode.Default) & (iterations > _PATIENCE)
            return old._replace(
                quick=quick, iterations=iterations, failed=crawls | (quick.code == ReturnCode.Stalled)
            )

        def begin(old: _State) -> _State:
            return old._replace(sure=self.sure.start(objective, tolerances, old.quick.point.u), begun=TRUE)

        def by_sure(old: _State) -> _State:
            return old._replace(sure=self.sure.advance(objective, tolerances, old.sure))

        state = current.state
        if self.has_fallback:
            state = by_quick(state)
            code = first_code((state.failed, NEEDS_FALLBACK), otherwise=state.quick.code)
            phase = select(state.failed, TRYING, state.quick.phase)
            return state.quick._replace(code=code, phase=phase, state=state)
        state = when(state.begun, by_sure, state)
        state = when(~state.failed, by_quick, state)
        state = when(state.failed & ~state.begun, begin, state)
        shown = select(state.begun, state.sure._replace(state=None), state.quick._replace(state=None))
        # The start of the second method is a part of an iteration.
        phase = select(shown.starting & state.begun, TRYING, shown.phase)
        return shown._replace(phase=phase, state=state)

    def result(self, objective: Objective, tolerances: Tolerances, current: SolverState) -> Outcome:
        state = current.state
        outcome = self.quick.result(objective, tolerances, state.quick)
        if self.has_fallback:
            return outcome
        return when(state.begun, lambda _: self.sure.result(objective, tolerances, state.sure), outcome)

    def stage(self, current: SolverState) -> Array:
        return current.state.begun.astype(jnp.int32)
