"""A solve as a plain JAX function, for `jit`, `vmap` and derivatives."""

import functools

import numpy as np

from optcompile.base.arrays import cast
from optcompile.base.context import is_tracer
from optcompile.core.options import HOST_OPTIONS
from optcompile.core.plan import Plan, Request
from optcompile.core.report import whole_solve
from optcompile.core.solution import Solution, Statics
from optcompile.implicit.derivative_rule import differentiable
from optcompile.problem import Instance
from optcompile.xla.inlining import reusable


def solve_inline(instance: Instance, request: Request) -> Solution:
    where, model = "under jit, vmap or another JAX transformation", instance.model
    request.options.refuse(HOST_OPTIONS, f"{where}, since it needs the host; leave it out, or solve outside.")
    plan, limit = Plan.uninterrupted(model, request, where), request.limit(model)
    args = plan.operands(instance.inputs), cast(limit, np.int32) if is_tracer(limit) else np.int32(limit)
    solve = functools.partial(whole_solve, plan)
    run, consts = reusable(("inline", plan.outline), solve, args, by_trace=request.is_foreign)
    unknown = np.full((), np.nan, model.real)
    return differentiable(plan, run)(consts, *args).solution(
        model, Statics.of(model, request), unknown, unknown, np.array(True)
    )
