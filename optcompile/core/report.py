"""What the loop has to tell after a slice, in the user's terms. Everything here is traced."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from optcompile.base.arrays import AnyArray, Leaves, PyTree, cast, flatten_real, unflatten_real
from optcompile.base.trees import each, select
from optcompile.core.audit import Audit, audit_plateau, audit_root
from optcompile.core.codes import ReturnCode, first_code
from optcompile.core.loop import Loop, LoopState
from optcompile.core.measures import relative
from optcompile.core.plan import Operands, Plan
from optcompile.core.point import Outcome
from optcompile.core.solution import History, Notes, Solution, Statics, Stats
from optcompile.problem import Model

_ROUNDING = 16  # units in the last place within which two values of the objective are the same


class Report(NamedTuple):
    """The arrays of a `Solution`. It holds none of the user's types: what has their structure is a list."""

    retcode: AnyArray
    iterations: AnyArray
    fevals: AnyArray
    gevals: AnyArray
    u: Leaves
    objective: AnyArray
    grad: Leaves | None
    optimality: AnyArray
    history: History | None
    aux: Leaves
    state: Leaves
    residual: Leaves
    violation: AnyArray | None
    multipliers: Leaves | None
    notes: Notes | None = None

    def solution(
        self, model: Model, statics: Statics, time: AnyArray, compile_time: AnyArray, compiled: AnyArray
    ) -> Solution:
        fields = {name: structured(model.trees, name, field) for name, field in self._asdict().items()}
        stats = Stats(self.iterations, self.fevals, self.gevals, time, compile_time, compiled)
        return Solution.assemble(statics, stats=stats, _notes=self.notes, **fields)


def structured(trees: Mapping[str, Any], name: str, field: PyTree) -> PyTree:
    """A field of a report in the user's structure, given `Model.trees`."""
    return trees[name].unflatten(field) if name in trees and field is not None else field


def multiplier_leaves(model: Model, multipliers: AnyArray | None) -> Leaves | None:
    """One for each leaf of the constraints, in the user's sign."""
    like = [jax.ShapeDtypeStruct(x.shape, model.real) for x in jax.tree.leaves(model.constraints)]
    return None if multipliers is None else unflatten_real(model.signed(multipliers), like)


def summarize(loop: Loop, state: LoopState, limit: AnyArray, history: History | None = None) -> Report:
    model, coordinates = loop.plan.model, loop.objective.coordinates
    last = jnp.maximum(state.iteration, 1) - np.int32(1)
    outcome, code = loop.solver._finish(loop.at(last), state.solver), state.solver.code
    if state.best is not None:
        outcome, code = _best_of(loop, outcome, state.best, code)
    code = first_code(
        ((code == ReturnCode.Default) & (state.iteration >= limit), ReturnCode.MaxIters), otherwise=code
    )
    point, audit = outcome.point, _audited(loop, state, outcome, code)
    notes = Notes(
        differences=state.counts.differences,
        undetermined=_undetermined(loop, outcome, audit),
        missed=outcome.missed,
        rootless=_as_note(audit.rootless),
        plateau=_as_note(audit.plateau),
    )
    return Report(
        retcode=audit.code,
        iterations=state.iteration,
        fevals=state.counts.fevals,
        gevals=state.counts.gevals,
        u=coordinates.decode(point.u),
        objective=model.signed(point.value),
        grad=None if point.grad is None else list(map(model.signed, coordinates.decode(point.grad))),
        optimality=outcome.optimality,
        history=history,
        aux=jax.tree.leaves(point.aux),
        state=list(point.state),
        residual=jax.tree.leaves(point.residual),
        violation=outcome.violation,
        multipliers=multiplier_leaves(model, outcome.multipliers),
        notes=notes,
    )


def _audited(loop: Loop, state: LoopState, outcome: Outcome, code: AnyArray) -> Audit:
    model, point = loop.plan.model, outcome.point
    if model.changing and not loop.solver._sees_whole_data:
        return Audit(code)
    objective = loop.objective.replace(state=point.state)
    objective = objective.frozen() if model.changing else objective
    u = objective.coordinates.decode(point.u)
    if model.seeks_root:
        return audit_root(objective, u, state.largest, code)
    data = [] if loop.plan.sharded else [*objective.data.p, *loop.consts]  # sampling would gather them
    return audit_plateau(objective, u, outcome, code, data)


def _undetermined(loop: Loop, outcome: Outcome, audit: Audit) -> AnyArray | None:
    """For each real unknown, 1 if the message should name it. Sharded unknowns are not gathered for that."""
    if audit.plateau is None or loop.plan.sharded:
        return outcome.undetermined
    real = loop.objective.as_real()
    flat = real.coordinates.decode(each(lambda x: x.astype(real.dtype), outcome.flat))
    otherwise = 0 if outcome.undetermined is None else outcome.undetermined
    return jnp.where(audit.plateau, flatten_real(flat, real.dtype) != 0, otherwise).astype(np.int8)


def _as_note(flag: AnyArray | None) -> AnyArray | None:
    return None if flag is None else jnp.asarray(flag, np.int8)


def whole_solve(plan: Plan, operands: Operands, limit: AnyArray) -> Report:
    """The loop as a plain JAX function, run to its end."""
    loop = Loop(plan, operands)
    state, history = loop.run(loop.begin(loop.origin(operands.inputs.u0)), limit)
    return summarize(loop, state, limit, history)


def _best_of(loop: Loop, last: Outcome, best: Outcome, code: AnyArray) -> tuple[Outcome, AnyArray]:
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
