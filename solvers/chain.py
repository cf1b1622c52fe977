"""`Chain`: one solver after another, in one loop."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from optcompile.base.arrays import UNLIMITED, PyTree, cast, int32
from optcompile.base.checks import check_count
from optcompile.base.hints import when
from optcompile.base.trees import each, select
from optcompile.core import (
    Method,
    Objective,
    Outcome,
    Point,
    ProblemInfo,
    ReturnCode,
    Solver,
    SolverState,
    Tolerances,
    Traits,
    first_code,
    traced,
)
from optcompile.core.method import IDLE, STARTING, TRYING
from optcompile.core.problem_info import UnsupportedError
from optcompile.core.solver import check_solver, inner_method
from optcompile.problem.model import WHOLE


class Chain(Solver):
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

    def _method(self, problem: ProblemInfo) -> "Stages":
        last = len(self._solvers) - 1
        methods = [_stage_method(x, problem, f"stages[{i}]", i == last) for i, x in enumerate(self._solvers)]
        return Stages(methods=tuple(methods), caps=self._caps)

    def _limited_to(self, batches: int, method: "Stages") -> tuple[Self, int]:
        """A chain whose stages draw at most so many minibatches, the earlier first; and what is left."""
        stages = []
        for solver, cap, stage in zip(self._solvers, self._caps, method.methods, strict=True):
            if isinstance(solver, Chain) and isinstance(stage, Stages):
                solver, batches = solver._limited_to(batches, stage)
            elif stage.traits.stochastic:
                cap = batches if cap is None else min(cap, batches)
                batches -= cap
            stages.append(solver if cap is None else (solver, cap))
        return type(self)(stages), batches


def within_epochs(solver: Solver, method: Method, batches: int) -> Solver | None:
    """A chain that itself stops drawing minibatches after so many, so that its later stages can go on.

    It is None for any solver that may as well be stopped by the loop.
    """
    if isinstance(solver, Chain) and isinstance(method, Stages) and method.traits.sees_whole_data:
        return solver._limited_to(batches, method)[0]
    return None


def _read_stage(name: str, stage: Any) -> tuple[Solver, int | None]:
    solver, cap = stage if type(stage) in (tuple, list) and len(stage) == 2 else (stage, None)
    check_solver(solver, name)
    return solver, None if cap is None else min(check_count(f"The cap in {name}", cap), UNLIMITED)


def _stage_method(solver: Solver, problem: ProblemInfo, name: str, last: bool) -> Method:
    """For the problem, or for as much of it as the stage can honour."""
    try:
        return inner_method(solver, problem, name)
    except UnsupportedError as error:
        if error.feature == "constraints" and last:
            raise
        simpler = problem.unconstrained() if error.feature == "constraints" else problem.on_whole_data()
    return _stage_method(solver, simpler, name, last)


class _State(NamedTuple):
    stages: tuple[SolverState, ...]  # of each stage; blank until it begins
    stage: Array  # the one that is running
    count: Array  # type: ignore[assignment]  # iterations of that stage
    reopen: Array  # after `p` has changed, the stage to go back to; otherwise 0


class Stages(Method):
    """Each pass is one of the current stage's. The others, inside `when`, cost nothing."""

    methods: tuple[Method, ...]
    caps: tuple[Any, ...] = traced(())  # None where there is none

    @property
    def traits(self) -> Traits:
        inner = [method.traits for method in self.methods]
        needs = frozenset[str]().union(*(x.needs for x in inner))
        on_whole_data = {
            WHOLE + name.removeprefix(WHOLE) for x in inner if not x.stochastic for name in x.needs
        }
        # Any stage may diverge, so the last one's explanation of that would not do.
        messages = dict(inner[-1].messages)
        messages.pop(ReturnCode.Unstable, None)
        return Traits(
            needs=needs | on_whole_data,
            form="arrays",
            messages=messages,
            maxiters=sum(map(self._limit, range(len(inner)))),
            stochastic=True,
        )

    @property
    def can_pause(self) -> bool:
        """In the last stage. An earlier one ends where it would pause."""
        return self.methods[-1].can_pause

    def _limit(self, index: int) -> Any:
        cap = self.caps[index]
        return self.methods[index].traits.maxiters if cap is None else cap

    def _views(self, objective: Objective, tolerances: Tolerances, model_state: PyTree) -> list["_View"]:
        return [_View(method, objective, tolerances, model_state) for method in self.methods]

    def start(self, objective: Objective, tolerances: Tolerances, u: PyTree) -> SolverState:
        views = self._views(objective, tolerances, objective.state)
        stages = (views[0].start(u), *(_blank(jax.eval_shape(view.start, u)) for view in views[1:]))
        state = _State(stages=stages, stage=int32(0), count=int32(0), reopen=int32(0))
        shown = views[0].shown(stages[0])
        like = jax.eval_shape(views[-1].shown, stages[-1])
        return shown._replace(
            point=_shaped_like(shown.point, like.point), code=self._code(state), state=state
        )

    def advance(self, objective: Objective, tolerances: Tolerances, current: SolverState) -> SolverState:
        starting = current.starting
        for index in range(1, len(self.methods)):
            state = current.state
            before_is_over = (
                (state.reopen == 0) & (state.stage == index - 1) & self._is_over(state, index - 1)
            )
            due = (before_is_over & ~_has_failed(state.stages[index - 1])) | (state.reopen == index)
            current = when(
                due & ~starting, functools.partial(self._open, objective, tolerances, index), current
            )
        for index in range(len(self.methods)):
            running = (current.state.stage == index) & ~self._is_over(current.state, index)
            current = when(running, functools.partial(self._iterate, objective, tolerances, index), current)
        code = self._code(current.state)
        *earlier, last = current.state.stages
        resumable = last._replace(code=jnp.maximum(last.code, 0))  # a pause is the loop's to lift
        current = current._replace(state=current.state._replace(stages=(*earlier, resumable)))
        # The start of a later stage belongs to that stage's first iteration.
        busy = current.busy & ~starting & (code == ReturnCode.Default)
        return current._replace(code=code, phase=jnp.where(busy, TRYING, IDLE))

    def _open(
        self, objective: Objective, tolerances: Tolerances, index: int, current: SolverState
    ) -> SolverState:
        """Begin a stage where the one before it stopped, or again after `p` has changed."""
        state = current.state
        views = self._views(objective, tolerances, current.point.state)
        again = state.reopen == index
        new = views[index].start(
            select(again, current.position, views[index - 1].end(state.stages[index - 1]))
        )
        new = select(again, self.methods[index].restart(new, state.stages[index]), new)
        state = state._replace(stage=int32(index), count=jnp.where(again, state.count, 0), reopen=int32(0))
        return _with_stage(current, state, index, views[index], new)

    def _iterate(
        self, objective: Objective, tolerances: Tolerances, index: int, current: SolverState
    ) -> SolverState:
        view = _View(self.methods[index], objective, tolerances, current.point.state)
        old = current.state.stages[index]
        new = view.method.advance(view.objective, tolerances, old)
        iterated = ~new.busy & ~old.starting & (new.code >= 0)
        state = current.state._replace(count=current.state.count + iterated.astype(np.int32))
        return _with_stage(current, state, index, view, new)._replace(phase=jnp.where(iterated, IDLE, TRYING))

    def _is_over(self, state: _State, index: int) -> Array:
        """The last stage, unless it has a cap, leaves its limit to the loop."""
        cap = self.caps[index] if index == len(self.methods) - 1 else self._limit(index)
        ended = state.stages[index].code != ReturnCode.Default
        return ended if cap is None else ended | ((state.count >= cap) & ~state.stages[index].busy)

    def _code(self, state: _State) -> Array:
        last = len(self.methods) - 1
        code = state.stages[last].code
        return first_code(
            *(((state.stage == index) & _has_failed(x), x.code) for index, x in enumerate(state.stages)),
            ((state.stage == last) & (code != ReturnCode.Default), code),
            ((state.stage == last) & self._is_over(state, last), ReturnCode.MaxIters),
        )

    def restart(self, fresh: SolverState, old: SolverState) -> SolverState:
        """`fresh` has begun the first stage. A later one is begun again by the next pass."""
        stage = jnp.maximum(old.state.stage, old.state.reopen)
        first = fresh.state.stages[0]
        first = select(stage == 0, self.methods[0].restart(first, old.state.stages[0]), first)
        state = _State(
            stages=(first, *old.state.stages[1:]),
            stage=fresh.state.stage,
            count=old.state.count,
            reopen=stage,
        )
        spent = old.code == ReturnCode.MaxIters
        return fresh._replace(state=state, code=first_code((spent, old.code), otherwise=self._code(state)))

    def result(self, objective: Objective, tolerances: Tolerances, current: SolverState) -> Outcome:
        """That of the current stage, in the shapes of the last one's."""
        state = current.state
        views = self._views(objective, tolerances, current.point.state)
        like = jax.eval_shape(views[-1].result, state.stages[-1])

        def of_stage(index: int, _: Outcome) -> Outcome:
            outcome = views[index].result(state.stages[index])
            if outcome.violation is None and like.violation is not None:
                outcome = outcome._replace(violation=views[-1].violation(outcome.point.u))
            return Outcome(_shaped_like(outcome.point, like.point), *map(_field_like, outcome[1:], like[1:]))

        outcome = _blank(like)
        for index in range(len(views)):
            outcome = when(state.stage == index, functools.partial(of_stage, index), outcome)
        return outcome

    def stage(self, current: SolverState) -> Array:
        state = current.state
        inner = (method.stage(x) for method, x in zip(self.methods, state.stages, strict=True))
        return sum((x for x in inner if x is not None), jnp.maximum(state.stage, state.reopen))


class _View:
    """A stage's method with the objective as it sees it. Points come and go in the chain's form."""

    def __init__(
        self, method: Method, objective: Objective, tolerances: Tolerances, model_state: PyTree
    ) -> None:
        self.method = method
        self.tolerances = tolerances
        self.outer = objective
        objective = objective.replace(state=model_state)
        if objective.changing and not method.traits.stochastic:
            objective = objective.frozen()
        self.objective = objective.viewed(method.traits.form, method.traits.needs)

    def _inward(self, u: PyTree) -> PyTree:
        return self.outer.convert(u, self.objective.coordinates)

    def _outward(self, u: PyTree) -> PyTree:
        return self.objective.convert(u, self.outer.coordinates)

    def _outer_point(self, point: Point) -> Point:
        return point._replace(u=self._outward(point.u), grad=self._outward(point.grad))

    def start(self, u: PyTree) -> SolverState:
        return self.method.start(self.objective, self.tolerances, self._inward(u))

    def shown(self, current: SolverState) -> SolverState:
        """What the loop reads of the stage's state."""
        point = self._outer_point(current.point)
        changing = self.outer.changing
        return SolverState(
            point=point._replace(aux=None, residual=None) if changing else point,
            optimality=current.optimality,
            code=current.code,
            state=None,
            ahead=self._outward(current.position) if changing else None,
            phase=jnp.where(current.starting, STARTING, IDLE),
        )

    def result(self, current: SolverState) -> Outcome:
        outcome = self.method.result(self.objective, self.tolerances, current)
        return outcome._replace(point=self._outer_point(outcome.point))

    def end(self, current: SolverState) -> PyTree:
        """The unknowns to hand on."""
        if self.objective.changing:  # a result would cost an evaluation
            return self._outward(current.position)
        return self.result(current).point.u

    def violation(self, u: PyTree) -> Array:
        return self.objective.violation(self._inward(u))


def _has_failed(current: SolverState) -> Array:
    return (current.code == ReturnCode.Unstable) | (current.code == ReturnCode.InitialFailure)


def _with_stage(
    current: SolverState, state: _State, index: int, view: _View, new: SolverState
) -> SolverState:
    """The chain's own state, once that of its current stage is `new`."""
    shown = view.shown(new)
    stages = (*state.stages[:index], new, *state.stages[index + 1 :])
    return shown._replace(point=_shaped_like(shown.point, current.point), state=state._replace(stages=stages))


def _blank(like: PyTree, fill: float = 0) -> PyTree:
    def blank(x: jax.ShapeDtypeStruct) -> Array:
        inexact = jnp.issubdtype(x.dtype, jnp.inexact)
        return jnp.full(x.shape, fill, x.dtype) if inexact else jnp.zeros(x.shape, x.dtype)

    return each(blank, like)


def _field_like(tree: PyTree, like: PyTree) -> PyTree:
    """`tree` in the shapes of `like`, with NaN for what a stage does not have in those shapes."""
    if jax.tree.structure(tree) != jax.tree.structure(like):  # type: ignore[operator]
        return _blank(like, np.nan)
    return each(lambda x, y: cast(x, y.dtype) if x.shape == y.shape else _blank(y, np.nan), tree, like)


def _shaped_like(point: Point, like: Point) -> Point:
    return Point(*map(_field_like, point, like))
