"""What the loop has to tell after a slice, in the user's terms. Everything here is traced."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from optcompile.base.arrays import AnyArray, Leaves, PyTree, cast, flatten_real, int32, unflatten_real
from optcompile.base.trees import each, select
from optcompile.core.codes import ReturnCode, first_code
from optcompile.core.loop import Loop, LoopState
from optcompile.core.method import Outcome
from optcompile.core.minima import Ends, value_margin
from optcompile.core.objective import Objective
from optcompile.core.plan import Operands, Plan
from optcompile.core.solution import History, Notes, Solution, Statics, Stats
from optcompile.core.termination.audit import Audit, audited
from optcompile.core.tolerances import Tolerances, relative
from optcompile.problem import Model

_SAME_VALUE = 16  # units in the last place within which two values of the objective are the same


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
    ends: Ends | None = None

    def solution(
        self, model: Model, statics: Statics, time: AnyArray, compile_time: AnyArray, compiled: AnyArray
    ) -> Solution:
        fields = {name: structured(model.trees, name, field) for name, field in self._asdict().items()}
        ends = self.ends and self.ends._replace(u=structured(model.trees, "u", self.ends.u))
        stats = Stats(self.iterations, self.fevals, self.gevals, time, compile_time, compiled)
        return Solution.assemble(statics, stats=stats, _notes=self.notes, _ends=ends, **fields)


def structured(trees: Mapping[str, Any], name: str, field: PyTree) -> PyTree:
    """A field of a report in the user's structure, given `Model.trees`."""
    return trees[name].unflatten(field) if name in trees and field is not None else field


def multiplier_leaves(model: Model, multipliers: AnyArray | None) -> Leaves | None:
    """One for each leaf of the constraints, in the user's sign."""
    like = [jax.ShapeDtypeStruct(x.shape, model.real) for x in jax.tree.leaves(model.constraints)]
    return None if multipliers is None else unflatten_real(model.signed(multipliers), like)


def whole_solve(plan: Plan, operands: Operands, limit: Array) -> Report:
    """The loop as a plain JAX function, run to its end."""
    loop = Loop(plan, operands)
    state, history = loop.run(loop.start(loop.origin(operands.inputs.u0)), limit)
    return summarize(loop, state, limit, history)


def summarize(loop: Loop, state: LoopState, limit: Array, history: History | None = None) -> Report:
    model = loop.plan.model
    decode = loop.objective.coordinates.decode
    last_iteration = jnp.maximum(state.iteration, 1) - int32(1)
    outcome = loop.method.result(loop.objective_at(last_iteration), loop.method_tolerances, state.solver)
    code = state.solver.code
    tolerances = loop.tolerances
    if outcome.reltol is not None:
        tolerances = dataclasses.replace(tolerances, reltol=outcome.reltol)
    if state.best is not None and not model.seeks_root:
        outcome, code = _best_of(loop.objective, tolerances, outcome, state.best, code)
    spent = (code == ReturnCode.Default) & (state.iteration >= limit)
    audit = _audited(
        loop, tolerances, state, outcome, first_code((spent, ReturnCode.MaxIters), otherwise=code)
    )
    if state.best is not None and model.seeks_root:  # in other units, a root may have the higher value
        lowest, _ = _best_of(loop.objective, tolerances, outcome, state.best, code)
        outcome = select(audit.code == ReturnCode.Success, outcome, lowest)
    point = outcome.point
    return Report(
        retcode=audit.code,
        iterations=state.iteration,
        fevals=state.counts.fevals,
        gevals=state.counts.gevals,
        u=decode(point.u),
        objective=model.signed(point.value),
        grad=None if point.grad is None else list(map(model.signed, decode(point.grad))),
        optimality=outcome.optimality,
        history=history,
        aux=jax.tree.leaves(point.aux),
        state=list(point.state),
        residual=jax.tree.leaves(point.residual),
        violation=outcome.violation,
        multipliers=multiplier_leaves(model, outcome.multipliers),
        notes=Notes(
            differences=state.counts.differences,
            undetermined=_undetermined(loop, outcome, audit),
            missed=outcome.missed,
            rootless=_as_note(audit.rootless),
            plateau=_as_note(audit.plateau),
        ),
        ends=outcome.ends and outcome.ends._replace(sign=model.signed(outcome.ends.sign)),
    )


def _best_of(
    objective: Objective, tolerances: Tolerances, last: Outcome, best: Outcome, code: Array
) -> tuple[Outcome, Array]:
    """The lower of two points. Convergence at the last says nothing of a better point somewhere else."""
    value = last.point.value
    size = each(lambda a, b: jnp.maximum(jnp.abs(a), jnp.abs(b)), last.point.u, best.point.u)
    distance = cast(relative(each(jnp.subtract, last.point.u, best.point.u), size), objective.dtype)
    same_value = value - best.point.value <= _SAME_VALUE * objective.eps * jnp.abs(value)
    if last.ends is not None:  # a search may have preferred a twin of the lowest point
        same_value |= value - best.point.value <= value_margin(value, last.ends.reduction, last.ends.reltol)
    same_place = distance <= jnp.sqrt(tolerances.reltol)
    elsewhere = (code == ReturnCode.Success) & ~(same_value | same_place)
    lower = last._replace(point=best.point, optimality=best.optimality)
    outcome = select(best.point.value < value, lower, last)
    return outcome, first_code((elsewhere, ReturnCode.Stalled), otherwise=code)


def _audited(loop: Loop, tolerances: Tolerances, state: LoopState, outcome: Outcome, code: Array) -> Audit:
    model = loop.plan.model
    if model.changing and not loop.method.traits.sees_whole_data:
        return Audit(code)
    objective = loop.objective.replace(state=outcome.point.state)
    if model.changing:
        objective = objective.frozen()
    if outcome.largest is None:
        outcome = outcome._replace(largest=state.largest)
    return audited(objective, tolerances, outcome, code, deferred=loop.method.fallback is not None)


def _undetermined(loop: Loop, outcome: Outcome, audit: Audit) -> Array | None:
    """For each real unknown, 1 if the message should name it. Sharded unknowns are not gathered for that."""
    if audit.plateau is None or loop.plan.sharded:
        return outcome.undetermined
    real = loop.objective.as_real()
    flat = real.coordinates.decode(each(lambda x: x.astype(real.dtype), outcome.flat))
    otherwise = 0 if outcome.undetermined is None else outcome.undetermined
    return jnp.where(audit.plateau, flatten_real(flat, real.dtype) != 0, otherwise).astype(np.int8)


def _as_note(flag: Array | None) -> Array | None:
    return None if flag is None else jnp.asarray(flag, np.int8)
