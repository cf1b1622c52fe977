"""What the loop has to tell after a slice, in the user's terms. Everything here is traced."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from optcompile.base.arrays import Array, Leaves, PyTree, cast, unflatten_real
from optcompile.base.trees import each, select
from optcompile.core.codes import ReturnCode, first_code
from optcompile.core.loop import Loop, LoopState
from optcompile.core.measures import relative
from optcompile.core.plan import Operands, Plan
from optcompile.core.point import Outcome
from optcompile.core.roots import root_verdict
from optcompile.core.solution import History, Notes, Solution, Statics, Stats
from optcompile.problem import Model

_ROUNDING = 16  # units in the last place within which two values of the objective are the same


class Report(NamedTuple):
    """The arrays of a `Solution`. It holds none of the user's types: what has their structure is a list."""

    retcode: Array
    iterations: Array
    fevals: Array
    gevals: Array
    u: Leaves
    objective: Array
    grad: Leaves | None
    optimality: Array
    history: History | None
    aux: Leaves
    state: Leaves
    residual: Leaves
    violation: Array | None
    multipliers: Leaves | None
    notes: Notes | None = None

    def solution(
        self, model: Model, statics: Statics, time: Array, compile_time: Array, compiled: Array
    ) -> Solution:
        fields = {name: structured(model.trees, name, field) for name, field in self._asdict().items()}
        stats = Stats(self.iterations, self.fevals, self.gevals, time, compile_time, compiled)
        return Solution.assemble(statics, stats=stats, _notes=self.notes, **fields)


def structured(trees: Mapping[str, Any], name: str, field: PyTree) -> PyTree:
    """A field of a report in the user's structure, given `Model.trees`."""
    return trees[name].unflatten(field) if name in trees and field is not None else field


def multiplier_leaves(model: Model, multipliers: Array | None) -> Leaves | None:
    """One for each leaf of the constraints, in the user's sign."""
    like = [jax.ShapeDtypeStruct(x.shape, model.real) for x in jax.tree.leaves(model.constraints)]
    return None if multipliers is None else unflatten_real(model.signed(multipliers), like)


def summarize(loop: Loop, state: LoopState, limit: Array, history: History | None = None) -> Report:
    model, coordinates = loop.plan.model, loop.objective.coordinates
    last = jnp.maximum(state.iteration, 1) - np.int32(1)
    outcome, code = loop.solver._finish(loop.at(last), state.solver), state.solver.code
    if state.best is not None:
        outcome, code = _best_of(loop, outcome, state.best, code)
    code = first_code(
        ((code == ReturnCode.Default) & (state.iteration >= limit), ReturnCode.MaxIters), otherwise=code
    )
    point, rootless = outcome.point, None
    if model.seeks_root and (loop.solver._sees_whole_data or not model.changing):
        objective = loop.objective.replace(state=point.state)
        objective = objective.frozen() if model.changing else objective
        code, rootless = root_verdict(objective, coordinates.decode(point.u), state.largest, code)
    grad = None if point.grad is None else list(map(model.signed, coordinates.decode(point.grad)))
    return Report(
        code, state.iteration, state.counts.fevals, state.counts.gevals, coordinates.decode(point.u),
        model.signed(point.value), grad, outcome.optimality, history,
        jax.tree.leaves(point.aux), list(point.state), jax.tree.leaves(point.residual), outcome.violation,
        multiplier_leaves(model, outcome.multipliers),
        Notes(state.counts.differences, outcome.undetermined, outcome.missed, rootless),
    )  # fmt: skip


def whole_solve(plan: Plan, operands: Operands, limit: Array) -> Report:
    """The loop as a plain JAX function, run to its end."""
    loop = Loop(plan, operands)
    state, history = loop.run(loop.begin(loop.origin(operands.inputs.u0)), limit)
    return summarize(loop, state, limit, history)


def _best_of(loop: Loop, last: Outcome, best: Outcome, code: Array) -> tuple[Outcome, Array]:
    """The lower of two points. Convergence at the last says nothing of a better point somewhere else."""
    objective, value = loop.objective, last.point.value
    size = each(lambda a, b: jnp.maximum(jnp.abs(a), jnp.abs(b)), last.point.u, best.point.u)
    distance = cast(relative(each(jnp.subtract, last.point.u, best.point.u), size), objective.dtype)
    same = (value - best.point.value <= _ROUNDING * objective.eps * jnp.abs(value)) | (
        distance <= jnp.sqrt(objective.reltol)
    )
    code = first_code(((code == ReturnCode.Success) & ~same, ReturnCode.Stalled), otherwise=code)
    return select(
        best.point.value < value, last._replace(point=best.point, optimality=best.optimality), last
    ), code
