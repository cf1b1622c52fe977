"""A solve as a plain JAX function, for `jit`, `vmap` and derivatives, which do not go through its iterations.

JAX runs the derivative rule only when it differentiates, and perhaps after the trace that built the problem
has ended. So the rule reads every traced array from its arguments, never from the problem.
"""

import functools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from optcompile.base.arrays import FALSE, Leaves, PyTree, cast, int32, is_inexact
from optcompile.base.context import is_tracer, tracing
from optcompile.base.primitives import CUSTOM_RULES
from optcompile.core import ReturnCode
from optcompile.core.options import HOST_OPTIONS
from optcompile.core.plan import Operands, Plan, Request
from optcompile.core.report import Report, whole_solve
from optcompile.core.solution import Solution, Statics
from optcompile.implicit.sensitivity import functions_needed, inexact_leaves, solution_tangents
from optcompile.problem import Inputs, Instance, Model
from optcompile.problem.derivatives import Traces
from optcompile.xla.functions import reusable


class _Arguments(NamedTuple):
    consts: Leaves  # what the solver's own code closes over
    operands: Operands
    limit: Array
    captured: Leaves  # the traced values that the problem's functions close over


def solve_inline(instance: Instance, request: Request) -> Solution:
    model = instance.model
    where = "under jit, vmap or another JAX transformation"
    request.options.refuse(HOST_OPTIONS, f"{where}, since it needs the host; leave it out, or solve outside.")
    plan = Plan.uninterrupted(model, request, where)
    limit = request.limit(model)
    limit = cast(limit, np.int32) if is_tracer(limit) else int32(limit)
    operands = plan.operands(instance.inputs)
    loop = functools.partial(whole_solve, plan)
    run, consts = reusable(("inline", plan.outline), loop, (operands, limit), by_trace=request.is_foreign)
    captured = _captured(model)

    @jax.custom_jvp
    def solve(args: _Arguments) -> Report:
        return run(args.consts, args.operands, args.limit)

    def rule(primals: tuple[_Arguments], tangents: tuple[_Arguments]) -> tuple[Report, Report]:
        if plan.method.traits.rewrites_kinks:
            raise TypeError(
                "A solution by Epigraph cannot be differentiated. Round off the kinks, as sqrt(r**2 + small) "
                "does for abs(r), or state them by cons, and use another solver."
            )
        (args,) = primals
        report = solve(args)
        leaves = [None if _is_zero(x) else x for x in jax.tree.leaves(tangents)]
        changes = jax.tree.unflatten(jax.tree.structure(args), leaves)
        found = iter(_report_tangents(plan, list(captured), args, changes, report))
        none = functools.partial(np.zeros, dtype=jax.dtypes.float0)
        return report, jax.tree.map(lambda x: next(found) if is_inexact(x) else none(x.shape), report)

    solve.defjvp(rule, symbolic_zeros=True)
    args = _Arguments(consts=consts, operands=operands, limit=limit, captured=list(captured.values()))
    report = solve(jax.tree.map(_strong, args))
    unknown = np.full((), np.nan, model.real)
    statics = Statics.of(model, request)
    return report.solution(model, statics, time=unknown, compile_time=unknown, compiled=np.array(True))


def _captured(model: Model) -> dict[int, Array]:
    """The traced values that the problem's functions close over, by their identity."""
    traces = [x for x in (model.traces, model.whole) if isinstance(x, Traces)]
    functions = [f for x in traces for f in (*x.roots.values(), *x.derived.values())]
    return {id(x): x for function in functions for x in function.consts if is_tracer(x)}


def _strong(leaf: Array) -> Array:
    return lax.convert_element_type(leaf, leaf.dtype) if getattr(leaf, "weak_type", False) else leaf


def _is_zero(tangent: Any) -> bool:
    return isinstance(tangent, SymbolicZero) or tangent.dtype == jax.dtypes.float0


def _report_tangents(
    plan: Plan, identities: list[int], args: _Arguments, changes: _Arguments, report: Report
) -> Leaves:
    """Those of the report's floating-point leaves. In `changes`, None stands for zero."""
    model = plan.model
    real = report.objective.dtype
    all_changes = inexact_leaves(args), jax.tree.leaves(changes)
    # No batch shows convergence, and a `state` depends on the path taken, so neither has a derivative.
    if model.state is not None or (model.changing and not plan.method.traits.sees_whole_data):
        return _complete(report, {}, _undefined_tangent(real, *all_changes), FALSE)
    functions = functions_needed(model)

    def operands_in(tree: _Arguments, otherwise: Callable[[Array], Any]) -> tuple[Leaves, Inputs]:
        captured = dict(zip(identities, tree.captured, strict=True))
        inputs = tree.operands.inputs
        consts = [captured.get(id(x), otherwise(x)) for x in functions.consts]
        return consts, inputs if inputs.fixed else inputs._replace(u0=[])  # `u0` matters only if fixed

    def tangents(u0: Leaves, operands: PyTree, report: Report, moved: PyTree, all_changes: PyTree) -> Leaves:
        solved = report.retcode == ReturnCode.Success.value
        # A failed solve may have NaN in its linear system. In reverse, this keeps that from the arguments.
        moved = jax.tree.map(lambda change: jnp.where(solved, change, 0), moved)
        known = solution_tangents(model, functions, u0, operands, report, moved)
        return _complete(report, known, _undefined_tangent(real, *all_changes), solved)

    operands = operands_in(args, lambda x: x)
    structure: Any = jax.tree.structure(operands)
    moved = structure.flatten_up_to(operands_in(changes, lambda _: None))
    inputs = jax.tree.map(_strong, (args.operands.inputs.u0, operands, report, moved, all_changes))
    # A key covers what a function computes, but not the custom rules by which it is differentiated.
    has_rules = bool(functions.primitives & CUSTOM_RULES)
    if has_rules and any(map(is_tracer, jax.tree.leaves((args, report)))):
        with tracing():  # this may be differentiated in turn, so it must keep those rules
            return jax.jit(tangents)(*inputs)
    run, consts = reusable(("tangents", functions.key), tangents, inputs, has_rules)
    return run(consts, *inputs)


def _complete(report: Report, known: dict[str, Leaves], undefined: Array, solved: Array) -> Leaves:
    """Tangents for all fields. Those that are not known, or of a failed solve, are `undefined`."""
    tangents = []
    for name, field in report._asdict().items():
        for index, leaf in enumerate(inexact_leaves(field)):
            tangent = _nan_unless_zero(jnp.broadcast_to(cast(undefined, leaf.dtype), leaf.shape))
            if name in known:
                tangent = jnp.where(solved, cast(known[name][index], leaf.dtype), tangent)
            tangents.append(tangent)
    return tangents


def _undefined_tangent(dtype: np.dtype, arguments: Leaves, changes: Leaves) -> Array:
    """A scalar tangent for a derivative that does not exist: NaN if any argument changes, or else zero."""

    def total(leaves: Iterable[Array]) -> Array:
        return sum((cast(jnp.sum(leaf).real, dtype) for leaf in leaves), jnp.zeros((), dtype))

    # This is one, but depends on every argument. Without it the second derivative would be zero, not NaN.
    one = 1 + total(jnp.where(jnp.isfinite(x), x - lax.stop_gradient(x), 0) for x in arguments)
    return total(_nan_unless_zero(one * change) for change in changes)


def _nan_unless_zero(tangent: Array) -> Array:
    """A product with NaN in which zero stays zero, forwards and in reverse.

    So a result that is masked out spoils no gradient. JAX transposes it because it is stated as a solve.
    """

    def solve(_: Callable[[Array], Array], rhs: Array) -> Array:
        return jnp.where(rhs == 0, rhs, np.nan)

    return lax.custom_linear_solve(lambda x: x, tangent, solve, symmetric=True)
