"""The one loop, for every method. Everything here is traced."""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from optcompile.base.arrays import AnyArray, Leaves, PyTree, cast, flatten_real, int32
from optcompile.base.trees import select
from optcompile.core.codes import NEEDS_FALLBACK, NEEDS_PATTERN, ReturnCode, first_code
from optcompile.core.counting import Counts, counting, metered
from optcompile.core.method import Outcome, SolverState
from optcompile.core.objective import Objective
from optcompile.core.pass_groups import grouped_loop
from optcompile.core.plan import Operands, Plan
from optcompile.core.solution import History
from optcompile.core.termination.roots import within_abstol


class LoopState(NamedTuple):
    """All that changes. It is donated from slice to slice, and it is what a checkpoint stores."""

    solver: SolverState
    iteration: Array
    counts: Counts
    best: Outcome | None  # with `save_best`
    largest: Array | None  # for the test of a root: the magnitude that each real unknown has reached

    def with_work(self, work: AnyArray | None) -> "LoopState":
        """With the meter of operations set to this, or off. It is on only within a slice."""
        return self._replace(counts=self.counts._replace(work=work))


class Position(NamedTuple):
    """Where a method starts."""

    u: PyTree
    model_state: Leaves
    iteration: Array
    counts: Counts


class Loop:
    """A plan's loop on traced operands."""

    def __init__(self, plan: Plan, operands: Operands) -> None:
        self.plan = plan
        self.method, objective, self.tolerances = plan.assemble(operands)
        self.objective = objective.viewed(self.method.traits.form, self.method.traits.needs)
        # A small gradient shows no root, so there the loop holds the equations to `abstol` in its place.
        self.tests_equations = plan.model.seeks_root and not (plan.model.constrained or plan.model.changing)
        self.method_tolerances = self.tolerances
        if self.tests_equations:
            self.method_tolerances = dataclasses.replace(self.tolerances, abstol=0 * self.tolerances.abstol)

    def objective_at(self, iteration: Array, counts: Counts | None = None) -> Objective:
        objective = self.objective.replace(iteration=iteration)
        if counts is None or counts.work is None:
            return objective
        return objective.replace(functions=metered(objective.functions))

    # Starting

    def origin(self, u0: Leaves) -> Position:
        u = self.objective.coordinates.encode(u0)
        return Position(u=u, model_state=self.objective.state, iteration=int32(0), counts=Counts())

    def position(self, state: LoopState) -> Position:
        """For going on from `state` with other data."""
        return Position(
            u=state.solver.position,
            model_state=state.solver.point.state,
            iteration=state.iteration,
            counts=state.counts,
        )

    def start(self, at: Position) -> LoopState:
        objective = self.objective_at(at.iteration, at.counts).replace(state=at.model_state)
        new, counts = counting(lambda: self.method.start(objective, self.method_tolerances, at.u), at.counts)
        return LoopState(
            solver=new,
            iteration=at.iteration,
            counts=counts,
            best=Outcome(new.point, new.optimality) if self.plan.options.save_best else None,
            largest=self._largest(new, None),
        )

    def restart(self, fresh: LoopState, old: LoopState) -> LoopState:
        """`fresh` was started at the `position` of `old`, on other data."""
        solver = self.method.restart(fresh.solver, old.solver)
        return fresh._replace(solver=solver, largest=self._largest(solver, old.largest))

    # Iterating

    def run(
        self, state: LoopState, pause: Array, work: Array | None = None, staged: bool = False
    ) -> tuple[LoopState, History | None]:
        """Iterate until the method is done or the iteration is `pause`. The history starts with `state`.

        Args:
            state: Where to go on from.
            pause: The iteration at which to stop.
            work: How much of it may be done, as `Counts.work_since` measures it.
            staged: Whether to stop with the method's stage, as a slice sized for that stage's speed must.
        """
        first = self._resumed(state)
        stage = self.method.stage(first.solver) if staged else None

        def going(carry: tuple[LoopState, History | None]) -> Array:
            now = carry[0]
            wanted = now.iteration < pause
            if work is not None:
                wanted &= (now.counts.work_since(first.counts) < work) | (now.iteration == first.iteration)
            if stage is not None:
                wanted &= stage == self.method.stage(now.solver)
            return (now.solver.code == ReturnCode.Default) & (wanted | now.solver.busy)

        def body(carry: tuple[LoopState, History | None]) -> tuple[LoopState, History | None]:
            now = self.advance(carry[0])
            return now, self._recorded(carry[1], now, first.iteration)

        history = self._recorded(self.blank_history(self.plan.history), first, first.iteration)
        if self.plan.variable_cost:
            return lax.while_loop(going, body, (first, history))
        is_long = self.method.traits.usual_iterations is None  # as for a first-order method
        return grouped_loop(going, body, (first, history), is_long)

    def advance(self, state: LoopState) -> LoopState:
        """One pass."""
        objective = self.objective_at(state.iteration, state.counts)
        new, counts = counting(
            lambda: self.method.advance(objective, self.method_tolerances, state.solver), state.counts
        )
        new = new._replace(code=self._revised_code(new))
        iterated = ~new.busy & ~state.solver.starting
        if self.method.fallback is not None or self.plan.redetects:
            paused = new.code < 0  # so that this pass will be repeated
            iterated &= ~paused
            counts = select(paused, state.counts, counts)
        best = state.best
        if best is not None:
            best = select(new.point.value <= best.point.value, Outcome(new.point, new.optimality), best)
        return LoopState(
            solver=new,
            iteration=state.iteration + iterated.astype(np.int32),
            counts=counts,
            best=best,
            largest=self._largest(new, state.largest),
        )

    def _revised_code(self, new: SolverState) -> Array:
        code = new.code
        if self.plan.sparse and not self.plan.redetects:
            code = first_code((code == NEEDS_PATTERN, ReturnCode.Stalled), otherwise=code)
        if self.tests_equations:
            met = ~new.busy & within_abstol(new.point.value, self.tolerances.abstol)
            code = first_code((met, ReturnCode.Success), otherwise=code)
        return code

    def _resumed(self, state: LoopState) -> LoopState:
        """Without the code with which another program has paused for this one."""
        code = state.solver.code
        if self.method.fallback is None:
            code = first_code((code == NEEDS_FALLBACK, ReturnCode.Default), otherwise=code)
        if self.plan.redetects:
            code = first_code((code == NEEDS_PATTERN, ReturnCode.Default), otherwise=code)
        return state._replace(solver=state.solver._replace(code=code))

    def _largest(self, new: SolverState, before: Array | None) -> Array | None:
        if not self.plan.model.seeks_root:
            return None
        u = flatten_real(self.objective.coordinates.decode(new.point.u), self.objective.dtype)
        return jnp.fmax(lax.abs(u), 0 if before is None else before)

    # The history

    def blank_history(self, length: int) -> History | None:
        if not length:
            return None
        blank = jnp.full(length, np.nan, self.objective.dtype)
        return History(objective=blank, optimality=blank)

    def _recorded(self, history: History | None, state: LoopState, first: Array) -> History | None:
        """An iteration that is under way writes to its own entry, which its last pass overwrites."""
        if history is None:
            return None
        solver = state.solver
        index = (state.iteration - first + (solver.busy & ~solver.starting)).astype(np.uint32)

        def with_entry(entries: Array, entry: Array) -> Array:
            return lax.dynamic_update_index_in_dim(entries, cast(entry, entries.dtype), index, 0)

        return History(
            objective=with_entry(history.objective, self.plan.model.signed(solver.point.value)),
            optimality=with_entry(history.optimality, solver.optimality),
        )
