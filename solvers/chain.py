"""`Chain`: one solver after another, in one loop."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from optcompile.base.arrays import UNLIMITED, AnyArray, PyTree, cast
from optcompile.base.checks import check_count
from optcompile.base.hints import when
from optcompile.base.trees import each, select
from optcompile.core import (
    Objective,
    Outcome,
    Point,
    ReturnCode,
    Solver,
    SolverState,
    Wrapper,
    first_code,
    traced,
)
from optcompile.core.coordinates import Form
from optcompile.core.point import IDLE, STARTING, TRYING
from optcompile.core.wrapper import check_inner
from optcompile.problem import Instance
from optcompile.problem.model import WHOLE


class ChainState(NamedTuple):
    stages: tuple[SolverState, ...]  # of each stage; blank until it begins
    stage: AnyArray  # the one that is running
    count: AnyArray  # iterations of that stage
    reopen: AnyArray  # after `p` has changed, the stage to go back to; otherwise 0


class Chain(Wrapper):
    """One solver after another, each from where the last stopped, with one history and summed statistics.

    A stage ends when it converges, stalls or reaches its cap. The return code is that of the last stage,
    unless an earlier one diverges. A stage that needs a deterministic objective sees all of the `Minibatches`
    data, and `state` stays as it is. `epochs` then limits only the stages that draw minibatches. An earlier
    stage that cannot honour constraints ignores them.

    Args:
        stages: Solvers, or pairs of a solver and its most iterations. A stage other than the last that has no
            number gets 10,000.

    Example:
        >>> import optcompile as oc
        >>> problem = oc.OptimizationProblem(lambda u: (1 - u[0]) ** 2 + 9 * (u[1] - u[0] ** 2) ** 2, [0, 0])
        >>> oc.solve(problem, oc.Chain([(oc.Adam(0.01), 300), oc.LBFGS()])).u.round(5)
        array([1., 1.])
    """

    _solvers: tuple[Solver, ...] = ()
    _caps: tuple[Any, ...] = traced(())  # None where there is none

    _form: ClassVar[Form] = "arrays"

    def __init__(self, stages: Sequence[Solver | tuple[Solver, int]]) -> None:
        if not isinstance(stages, list | tuple) or not stages:
            raise (ValueError if isinstance(stages, list | tuple) else TypeError)(
                f"stages must be a list of solvers such as [(Adam(0.01), 300), LBFGS()], not {stages!r:.60}."
            )
        solvers, caps = zip(*(_read_stage(f"stages[{i}]", x) for i, x in enumerate(stages)), strict=True)
        self.__dict__.update(_solvers=solvers, _caps=caps)

    @property
    def stages(self) -> list[Solver | tuple[Solver, int]]:
        """As given."""
        return [x if cap is None else (x, cap) for x, cap in zip(self._solvers, self._caps, strict=True)]

    def __repr__(self) -> str:
        return f"Chain({self.stages})"

    # What the stages need and can do

    @property
    def _inner(self) -> tuple[Solver, ...]:
        return self._solvers

    @property
    def _needs(self) -> frozenset[str]:  # type: ignore[override]
        whole = (name.removeprefix(WHOLE) for x in self._solvers if not _learns(x) for name in x._needs)
        return super()._needs | {WHOLE + name for name in whole}

    @property
    def _supports(self) -> frozenset[str]:  # type: ignore[override]
        return (
            (super()._supports & {"bounds"})
            | {"minibatches"}
            | (self._solvers[-1]._supports & {"constraints"})
        )

    @property
    def _messages(self) -> Mapping[ReturnCode, str]:  # type: ignore[override]
        last = super()._messages
        return {code: text for code, text in last.items() if code != ReturnCode.Unstable}  # any stage may be

    @property
    def _limits(self) -> list[Any]:
        return [x._maxiters if cap is None else cap for x, cap in zip(self._solvers, self._caps, strict=True)]

    @property
    def _maxiters(self) -> Any:  # type: ignore[override]
        return sum(self._limits)

    def _subproblem_for(self, index: int, instance: Instance) -> Instance:
        solver = self._solvers[index]
        if index < len(self._solvers) - 1 and "constraints" not in solver._supports:
            instance = instance.unconstrained()
        return instance if _learns(solver) else instance.replace(model=instance.model.on_whole_data())

    def _within(self, batches: int) -> Self | None:
        return self._sharing(batches)[0] if self._sees_whole_data else None

    def _sharing(self, batches: int) -> tuple[Self, int]:
        """A chain whose stages draw at most so many minibatches, the earlier first, and what is left."""
        stages = []
        for solver, cap in zip(self._solvers, self._caps, strict=True):
            if isinstance(solver, Chain):
                solver, batches = solver._sharing(batches)
            elif _learns(solver):
                cap = batches if cap is None else min(cap, batches)
                batches -= cap
            stages.append(solver if cap is None else (solver, cap))
        return type(self)(stages), batches

    # The iteration. Each stage's work is inside `when`, which costs nothing while the stage is idle.

    def _begin(self, objective: Objective, u: PyTree) -> SolverState:
        first, *later = (_Stage(x, objective, objective.state) for x in self._solvers)
        stages = (first.begin(u), *(_blank(jax.eval_shape(x.begin, u)) for x in later))
        state = ChainState(stages, np.int32(0), np.int32(0), np.int32(0))
        shown = first.shown(stages[0])
        like = jax.eval_shape([first, *later][-1].shown, stages[-1])
        shown = shown._replace(point=_fitted(shown.point, like.point))
        return shown._replace(code=self._verdict(state), state=state)

    def _advance(self, objective: Objective, current: SolverState) -> SolverState:
        starting = current.starting
        for index in range(1, len(self._solvers)):
            state = current.state
            next_up = (state.reopen == 0) & (state.stage == index - 1) & self._over(state, index - 1)
            opening = functools.partial(self._open, objective, index)
            due = (next_up & ~_failed(state.stages[index - 1])) | (state.reopen == index)
            current = when(due & ~starting, opening, current)
        for index in range(len(self._solvers)):
            going = (current.state.stage == index) & ~self._over(current.state, index)
            current = when(going, functools.partial(self._iterate, objective, index), current)
        code = self._verdict(current.state)
        # The start of a later stage belongs to that stage's first iteration.
        going = current.busy & ~starting & (code == ReturnCode.Default)
        return current._replace(code=code, phase=jnp.where(going, TRYING, IDLE))

    def _open(self, objective: Objective, index: int, current: SolverState) -> SolverState:
        """Begin a stage where the one before it stopped, or again after `p` has changed."""
        state, again = current.state, current.state.reopen == index
        before, stage = (
            _Stage(x, objective, current.point.state) for x in self._solvers[index - 1 : index + 1]
        )
        new = stage.begin(select(again, self._position(current), before.result(state.stages[index - 1])))
        new = select(again, stage.solver._carry_over(new, state.stages[index]), new)
        state = state._replace(
            stage=np.int32(index), count=jnp.where(again, state.count, 0), reopen=np.int32(0)
        )
        return _with_stage(current, state, index, stage, new)

    def _iterate(self, objective: Objective, index: int, current: SolverState) -> SolverState:
        state, stage = current.state, _Stage(self._solvers[index], objective, current.point.state)
        old = state.stages[index]
        new = stage.solver._advance(stage.objective, old)
        ended = ~new.busy & ~old.starting
        current = _with_stage(
            current, state._replace(count=state.count + ended.astype(np.int32)), index, stage, new
        )
        return current._replace(phase=jnp.where(ended, IDLE, TRYING))

    def _over(self, state: ChainState, index: int) -> AnyArray:
        cap = self._caps[index] if index == len(self._solvers) - 1 else self._limits[index]
        ended = state.stages[index].code != ReturnCode.Default
        return ended if cap is None else ended | ((state.count >= cap) & ~state.stages[index].busy)

    def _verdict(self, state: ChainState) -> AnyArray:
        last = len(self._solvers) - 1
        code = state.stages[last].code
        return first_code(
            *(((state.stage == index) & _failed(x), x.code) for index, x in enumerate(state.stages)),
            ((state.stage == last) & (code != ReturnCode.Default), code),
            ((state.stage == last) & self._over(state, last), ReturnCode.MaxIters),
        )

    def _finish(self, objective: Objective, current: SolverState) -> Outcome:
        state = current.state
        stages = [_Stage(x, objective, current.point.state) for x in self._solvers]
        like = jax.eval_shape(stages[-1].outcome, state.stages[-1])

        def finish(index: int, _: Outcome) -> Outcome:
            outcome = stages[index].outcome(state.stages[index])
            if outcome.violation is None and like.violation is not None:
                outcome = outcome._replace(violation=stages[-1].violation(outcome.point.u))
            return Outcome(_fitted(outcome.point, like.point), *map(_like, outcome[1:], like[1:]))

        outcome = _blank(like)
        for index in range(len(stages)):
            outcome = when(state.stage == index, functools.partial(finish, index), outcome)
        return outcome

    def _stage(self, current: SolverState) -> AnyArray:
        state = current.state
        inner = (x._stage(y) for x, y in zip(self._solvers, state.stages, strict=True))
        return sum((x for x in inner if x is not None), jnp.maximum(state.stage, state.reopen))

    def _position(self, current: SolverState) -> PyTree:
        return current.point.u if current.ahead is None else current.ahead

    def _carry_over(self, new: SolverState, old: SolverState) -> SolverState:
        """`new` has begun the first stage. A later one is begun again by the next iteration."""
        stage, fresh = jnp.maximum(old.state.stage, old.state.reopen), new.state.stages[0]
        first = select(stage == 0, self._solvers[0]._carry_over(fresh, old.state.stages[0]), fresh)
        state = ChainState((first, *old.state.stages[1:]), new.state.stage, old.state.count, stage)
        spent = old.code == ReturnCode.MaxIters
        return new._replace(state=state, code=first_code((spent, old.code), otherwise=self._verdict(state)))


class _Stage:
    """A solver with the objective as it sees it. Unknowns and points come and go in the chain's form."""

    def __init__(self, solver: Solver, objective: Objective, state: PyTree) -> None:
        self.solver, self.outer = solver, objective
        objective = objective.replace(state=state)
        self.objective = solver._view(
            objective.frozen() if objective.changing and not _learns(solver) else objective
        )

    def inward(self, u: PyTree) -> PyTree:
        return self.outer.convert(u, self.objective.coordinates)

    def outward(self, u: PyTree) -> PyTree:
        return self.objective.convert(u, self.outer.coordinates)

    def point(self, point: Point) -> Point:
        return point._replace(u=self.outward(point.u), grad=self.outward(point.grad))

    def begin(self, u: PyTree) -> SolverState:
        return self.solver._begin(self.objective, self.inward(u))

    def shown(self, current: SolverState) -> SolverState:
        """What the loop reads of a solver's state."""
        point, ahead = self.point(current.point), None
        if self.outer.changing:
            point, ahead = (
                point._replace(aux=None, residual=None),
                self.outward(self.solver._position(current)),
            )
        phase = jnp.where(current.starting, STARTING, IDLE)
        return SolverState(point, current.optimality, current.code, None, ahead=ahead, phase=phase)

    def outcome(self, current: SolverState) -> Outcome:
        outcome = self.solver._finish(self.objective, current)
        return outcome._replace(point=self.point(outcome.point))

    def result(self, current: SolverState) -> PyTree:
        """The unknowns to hand on."""
        if self.objective.changing:  # an outcome would cost an evaluation
            return self.outward(self.solver._position(current))
        return self.outcome(current).point.u

    def violation(self, u: PyTree) -> AnyArray:
        assert self.objective.constraint_bounds is not None
        values, (low, high) = (
            self.objective.call("constraints", self.inward(u)),
            self.objective.constraint_bounds,
        )
        return jnp.max(jnp.maximum(low - values, values - high), initial=0)


def _read_stage(name: str, stage: Any) -> tuple[Solver, int | None]:
    solver, cap = stage if type(stage) in (tuple, list) and len(stage) == 2 else (stage, None)
    check_inner(solver, name)
    return solver, None if cap is None else min(check_count(f"The cap in {name}", cap), UNLIMITED)


def _learns(solver: Solver) -> bool:
    return "minibatches" in solver._supports


def _failed(current: SolverState) -> AnyArray:
    return (current.code == ReturnCode.Unstable) | (current.code == ReturnCode.InitialFailure)


def _with_stage(
    current: SolverState, state: ChainState, index: int, stage: _Stage, new: SolverState
) -> SolverState:
    """The chain's own state, once that of its current stage is `new`."""
    shown, stages = stage.shown(new), (*state.stages[:index], new, *state.stages[index + 1 :])
    return shown._replace(point=_fitted(shown.point, current.point), state=state._replace(stages=stages))


def _blank(like: PyTree, fill: float = 0) -> PyTree:
    def blank(x: Any) -> AnyArray:
        inexact = jnp.issubdtype(x.dtype, jnp.inexact)
        return jnp.full(x.shape, fill, x.dtype) if inexact else jnp.zeros(x.shape, x.dtype)

    return each(blank, like)


def _like(tree: PyTree, like: PyTree) -> PyTree:
    """`tree` in the shapes of `like`, with NaN for what a stage does not have in those shapes."""
    if jax.tree.structure(tree) != jax.tree.structure(like):  # type: ignore[operator]
        return _blank(like, np.nan)
    return each(lambda x, y: cast(x, y.dtype) if x.shape == y.shape else _blank(y, np.nan), tree, like)


def _fitted(point: Point, like: Point) -> Point:
    return Point(*map(_like, point, like))
