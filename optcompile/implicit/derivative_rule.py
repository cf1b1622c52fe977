"""Tell JAX how to differentiate a solve, without going through its iterations.

JAX runs the rule only when it differentiates, and perhaps after the trace that built the problem has ended.
So the rule reads every traced array from its arguments, never from the problem.
"""

import functools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_derivatives import SymbolicZero

from optcompile.base.arrays import AnyArray, Leaves, PyTree, cast, is_inexact
from optcompile.base.context import is_tracer, tracing
from optcompile.base.primitives import CUSTOM_RULES
from optcompile.core import ReturnCode
from optcompile.core.plan import Operands, Plan
from optcompile.core.report import Report
from optcompile.implicit.preconditioners import sparse_matrices
from optcompile.implicit.tangents import inexact_leaves, solution_tangents
from optcompile.problem import Inputs
from optcompile.problem.derivatives import Traces
from optcompile.problem.model import WHOLE
from optcompile.xla.inlining import reusable


class _Arguments(NamedTuple):
    consts: Leaves  # what the solver's own code closes over
    operands: Operands
    limit: AnyArray
    captured: Leaves  # the traced values that the problem's functions close over


def differentiable(plan: Plan, run: Callable[..., Report]) -> Callable[..., Report]:
    """`run(consts, operands, limit)`, with the derivatives of the solution that it finds."""
    traces = [x for x in (plan.model.traces, plan.model.whole) if isinstance(x, Traces)]
    functions = [f for x in traces for f in (*x.roots.values(), *x.derived.values())]
    captured = {id(x): x for function in functions for x in function.consts if is_tracer(x)}

    @jax.custom_jvp
    def solve(args: _Arguments) -> Report:
        return run(args.consts, args.operands, args.limit)

    def rule(primals: tuple[_Arguments], tangents: tuple[_Arguments]) -> tuple[Report, Report]:
        (args,), report = primals, solve(*primals)
        leaves = [None if _is_zero(x) else x for x in jax.tree.leaves(tangents)]
        changes = jax.tree.unflatten(jax.tree.structure(args), leaves)
        found = iter(_report_tangents(plan, list(captured), args, changes, report))
        none = functools.partial(np.zeros, dtype=jax.dtypes.float0)
        return report, jax.tree.map(lambda x: next(found) if is_inexact(x) else none(x.shape), report)

    solve.defjvp(rule, symbolic_zeros=True)
    return lambda *args: solve(jax.tree.map(_strong, _Arguments._make([*args, list(captured.values())])))


def _strong(leaf: AnyArray) -> AnyArray:
    return lax.convert_element_type(leaf, leaf.dtype) if getattr(leaf, "weak_type", False) else leaf


def _is_zero(tangent: Any) -> bool:
    return isinstance(tangent, SymbolicZero) or tangent.dtype == jax.dtypes.float0


def _report_tangents(
    plan: Plan, identities: list[int], args: _Arguments, changes: _Arguments, report: Report
) -> Leaves:
    """Those of the report's floating-point leaves. In `changes`, None stands for zero."""
    model = plan.model
    every = inexact_leaves(args), jax.tree.leaves(changes)
    real = report.objective.dtype
    whole = model.changing and plan.method.traits.sees_whole_data
    # No batch shows convergence, and a `state` depends on the path taken, so neither has a derivative.
    if model.state is not None or (model.changing and not whole):
        return _complete(report, {}, _undefined_link(real, *every), np.False_)
    names = ("gradient", "constraints", "pullback", *sparse_matrices(model))
    functions = model.functions([WHOLE + name for name in names])

    def operands_in(tree: _Arguments, otherwise: Callable[[AnyArray], Any]) -> tuple[Leaves, Inputs]:
        captured, inputs = dict(zip(identities, tree.captured, strict=True)), tree.operands.inputs
        consts = [captured.get(id(x), otherwise(x)) for x in functions.consts]
        return consts, inputs if inputs.fixed else inputs._replace(u0=[])

    def tangents(u0: Leaves, operands: PyTree, report: Report, moved: PyTree, every: PyTree) -> Leaves:
        solved = report.retcode == ReturnCode.Success.value
        # A failed solve may have NaN in its linear system. In reverse, this keeps that from the arguments.
        moved = jax.tree.map(lambda change: jnp.where(solved, change, 0), moved)
        known = solution_tangents(model, functions, u0, operands, report, moved)
        return _complete(report, known, _undefined_link(real, *every), solved)

    operands = operands_in(args, lambda x: x)
    structure: Any = jax.tree.structure(operands)
    moved = structure.flatten_up_to(operands_in(changes, lambda _: None))
    inputs = jax.tree.map(_strong, (args.operands.inputs.u0, operands, report, moved, every))
    # A key covers what a function computes, but not the custom rules by which it is differentiated.
    ruled = bool(functions.primitives & CUSTOM_RULES)
    if ruled and any(map(is_tracer, jax.tree.leaves((args, report)))):  # this may be differentiated in turn
        with tracing():
            return jax.jit(tangents)(*inputs)
    run, consts = reusable(("tangents", functions.key), tangents, inputs, ruled)
    return run(consts, *inputs)


def _complete(report: Report, known: dict[str, Leaves], link: AnyArray, solved: AnyArray) -> Leaves:
    """Tangents for all fields. Those that are not known, or of a failed solve, have only the `link`."""
    tangents = []
    for name, field in report._asdict().items():
        for index, leaf in enumerate(inexact_leaves(field)):
            tangent = _nan_unless_zero(jnp.broadcast_to(cast(link, leaf.dtype), leaf.shape))
            if name in known:
                tangent = jnp.where(solved, cast(known[name][index], leaf.dtype), tangent)
            tangents.append(tangent)
    return tangents


def _undefined_link(dtype: np.dtype, arguments: Leaves, changes: Leaves) -> AnyArray:
    """A scalar tangent for a derivative that does not exist: NaN if any argument changes, or else zero."""

    def total(leaves: Iterable[AnyArray]) -> AnyArray:
        return sum((cast(jnp.sum(leaf).real, dtype) for leaf in leaves), jnp.zeros((), dtype))

    # This is one, but depends on every argument. Without it the second derivative would be zero, not NaN.
    one = 1 + total(jnp.where(jnp.isfinite(x), x - lax.stop_gradient(x), 0) for x in arguments)
    return total(_nan_unless_zero(one * change) for change in changes)


def _nan_unless_zero(tangent: AnyArray) -> AnyArray:
    """A product with NaN in which zero stays zero, forwards and in reverse.

    So a result that is masked out spoils no gradient. JAX transposes it because it is stated as a solve.
    """

    def solve(_: Callable[[AnyArray], AnyArray], rhs: AnyArray) -> AnyArray:
        return jnp.where(rhs == 0, rhs, np.nan)

    return lax.custom_linear_solve(lambda x: x, tangent, solve, symmetric=True)
