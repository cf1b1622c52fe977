"""The one loop, for every solver. Everything here is traced."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from optcompile.base.arrays import AnyArray, Leaves, PyTree, cast, flatten_real
from optcompile.base.hints import stacking_loop
from optcompile.base.trees import select
from optcompile.core.codes import NEEDS_FULL, NEEDS_PATTERN, ReturnCode, first_code
from optcompile.core.counting import Counts, counting
from optcompile.core.objective import Objective
from optcompile.core.plan import Operands, Plan
from optcompile.core.point import Outcome, SolverState
from optcompile.core.roots import within_abstol
from optcompile.core.solution import History


class LoopState(NamedTuple):
    """All that changes. It is donated from slice to slice, and it is what a checkpoint stores."""

    solver: SolverState
    iteration: AnyArray
    counts: Counts
    best: Outcome | None  # with `save_best`
    largest: AnyArray | None = (
        None  # for the test of a root: the magnitude that each real unknown has reached
    )

    def with_work(self, work: AnyArray | None) -> "LoopState":
        """With the meter of operations set to this, or off. It is on only within a slice."""
        return self._replace(counts=self.counts._replace(work=work))


class Position(NamedTuple):
    """Where a solver begins."""

    u: PyTree
    model_state: Leaves
    iteration: AnyArray
    counts: Counts


class Loop:
    """A plan's loop on traced operands."""

    def __init__(self, plan: Plan, operands: Operands) -> None:
        self.plan, self.consts = plan, operands.consts
        self.solver, objective = plan.assemble(operands)
        self.objective = self.solver._view(objective)
        # A small gradient shows no root, so there the loop holds the equations to `abstol` in its place.
        self.meets_equations = plan.model.seeks_root and not (plan.model.constrained or plan.model.changing)

    def origin(self, u0: Leaves) -> Position:
        return Position(self.objective.coordinates.encode(u0), self.objective.state, np.int32(0), Counts())

    def position(self, state: LoopState) -> Position:
        """For going on from `state` with other data."""
        u = self.solver._position(state.solver)
        return Position(u, state.solver.point.state, state.iteration, state.counts)

    def begin(self, at: Position) -> LoopState:
        objective = self.at(at.iteration, at.counts).replace(state=at.model_state)
        new, counts = counting(lambda: self.solver._begin(objective, at.u), at.counts)
        best = Outcome(new.point, new.optimality) if self.plan.options.save_best else None
        return LoopState(new, at.iteration, counts, best, self._largest(new, 0))

    def carry_over(self, new: LoopState, old: LoopState) -> LoopState:
        solver = self.solver._carry_over(new.solver, old.solver)
        return new._replace(solver=solver, largest=self._largest(solver, old.largest))

    def trip(self, state: LoopState) -> LoopState:
        objective, old, best = self.at(state.iteration, state.counts), state.solver, state.best
        new, counts = counting(lambda: self.solver._advance(objective, old), state.counts)
        ended = ~new.busy & ~old.starting
        if self.meets_equations:
            met = ~new.busy & within_abstol(new.point.value, self.objective.abstol)
            new = new._replace(code=first_code((met, ReturnCode.Success), otherwise=new.code))
        if objective.lean or objective.redetects:
            done = new.code >= 0
            ended, counts = ended & done, select(done, counts, state.counts)
        if best is not None:
            best = select(new.point.value <= best.point.value, Outcome(new.point, new.optimality), best)
        iteration = state.iteration + ended.astype(np.int32)
        return LoopState(new, iteration, counts, best, self._largest(new, state.largest))

    def _largest(self, new: SolverState, before: AnyArray) -> AnyArray | None:
        if not self.plan.model.seeks_root:
            return None
        u = flatten_real(self.objective.coordinates.decode(new.point.u), self.objective.dtype)
        return jnp.fmax(lax.abs(u), before)

    def run(
        self, state: LoopState, pause: AnyArray, work: AnyArray | None = None, staged: bool = False
    ) -> tuple[LoopState, History | None]:
        """Iterate until the solver is done or the iteration is `pause`. The history starts with `state`.

        Args:
            state: Where to go on from.
            pause: The iteration at which to stop.
            work: How much of it may be done, as `Counts.work_since` measures it.
            staged: Whether to stop with the solver's stage, as a slice sized for that stage's speed must.
        """
        first, stage = state.iteration, self.solver._stage(state.solver) if staged else None
        served = [NEEDS_FULL] * (not self.objective.lean) + [NEEDS_PATTERN] * self.objective.redetects
        for need in served:
            code = first_code((state.solver.code == need, ReturnCode.Default), otherwise=state.solver.code)
            state = state._replace(solver=state.solver._replace(code=code))

        def going(carry: tuple[LoopState, History | None]) -> AnyArray:
            now = carry[0]
            wanted = now.iteration < pause
            if work is not None:
                wanted &= (now.counts.work_since(state.counts) < work) | (now.iteration == first)
            if stage is not None:
                wanted &= self.solver._stage(now.solver) == stage
            return (now.solver.code == ReturnCode.Default) & (wanted | now.solver.busy)

        def recorded(state: LoopState, history: History | None) -> tuple[LoopState, History | None]:
            if history is None:
                return state, None
            entry = (self.plan.model.signed(state.solver.point.value), state.solver.optimality)
            index = (state.iteration - first + (state.solver.busy & ~state.solver.starting)).astype(np.uint32)
            rows = zip(history, entry, strict=True)
            return state, History(
                *(lax.dynamic_update_index_in_dim(x, cast(y, x.dtype), index, 0) for x, y in rows)
            )

        blank = self.blank_history(self.plan.history)
        return stacking_loop(going, lambda c: recorded(self.trip(c[0]), c[1]), recorded(state, blank))

    def blank_history(self, length: int) -> History | None:
        return History(*[jnp.full(length, np.nan, self.objective.dtype)] * 2) if length else None

    def at(self, iteration: AnyArray, counts: Counts | None = None) -> Objective:
        metered = counts is not None and counts.work is not None
        objective = self.objective.replace(iteration=iteration, metered=metered)
        return objective.replace(abstol=0 * objective.abstol) if self.meets_equations else objective
