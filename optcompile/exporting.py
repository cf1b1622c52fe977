"""A whole solve as a `jax.export.Exported`, which runs wherever JAX does."""

from collections.abc import Iterable, Sequence
from typing import Any

import jax
import numpy as np

from optcompile.base.arrays import AnyArray, PyTree, int32, is_key, spec
from optcompile.base.checks import warn
from optcompile.base.context import precision, tracing
from optcompile.core.options import HOST_OPTIONS
from optcompile.core.plan import Plan, Request
from optcompile.core.report import whole_solve
from optcompile.problem import OptimizationProblem, instance_of
from optcompile.problem.spreading import children_of
from optcompile.xla.placement import lacking_precision

_PLATFORMS = ("cpu", "cuda", "rocm", "tpu")


def export(
    problem: OptimizationProblem, request: Request, platforms: Sequence[str] | None
) -> jax.export.Exported:
    platforms = None if platforms is None else _read_platforms(platforms)
    request.options.refuse(
        (*HOST_OPTIONS, "history"), "in an export, which gives only the result; compile without it."
    )
    instance = instance_of(problem)
    model = instance.model
    inputs = instance.inputs
    if model.blackboxes:
        raise ValueError("A problem with a blackbox cannot be exported, since that calls back into Python.")
    plan = Plan.uninterrupted(model, request, "in an export")
    # Each leaf's number in its place, since a dict orders its entries differently from what it stands for.
    unknowns = model.unknowns
    u_places = _plain(unknowns.template.only(range(len(unknowns.likes))))
    p_places = _plain(model.p.only(range(len(inputs.data.p))))

    def in_order(places: PyTree, tree: PyTree) -> list[AnyArray]:
        numbered = dict(zip(jax.tree.leaves(places), jax.tree.leaves(tree), strict=True))
        return [numbered[index] for index in range(len(numbered))]

    def placed(places: PyTree, leaves: list[Any]) -> PyTree:
        return jax.tree.map(leaves.__getitem__, places)

    def optcompile_solve(u0: PyTree, p: PyTree) -> dict[str, PyTree]:
        built_in = inputs._replace(u0=[], data=inputs.data._replace(p=[]))
        operands = jax.tree.map(_constant, plan.operands(built_in))
        data = operands.inputs.data._replace(p=in_order(p_places, p))
        if data.masks and not model.feeds:  # the gaps in a curve's data decide them
            remade = problem.remake(p=model.p.fill(data.p))
            data = data._replace(masks=instance_of(remade).inputs.data.masks)
        start = unknowns.join(in_order(u_places, u0))
        operands = operands._replace(inputs=operands.inputs._replace(u0=start, data=data))
        report = whole_solve(plan, operands, int32(request.limit(model)))
        u = placed(u_places, unknowns.split(model.ties(report.u) if model.ties else report.u))
        return {"u": u, "objective": report.objective, "retcode": report.retcode}

    args = placed(u_places, list(unknowns.likes)), placed(p_places, inputs.data.p)
    if warning := lacking_precision(platforms or [jax.default_backend()], model.u):
        warn(warning)
    with precision(model.x64), tracing():
        return jax.export.export(jax.jit(optcompile_solve), platforms=platforms)(*jax.tree.map(spec, args))


def _read_platforms(platforms: Any) -> list[str]:
    is_list = isinstance(platforms, Iterable) and not isinstance(platforms, str)
    found = list(platforms) if is_list else [platforms]
    if not found or any(name not in _PLATFORMS for name in found):
        raise ValueError(
            f"platforms must list some of {', '.join(map(repr, _PLATFORMS))}, not {platforms!r:.60}."
        )
    return list(dict.fromkeys(found))


def _constant(leaf: AnyArray) -> jax.Array:
    """A value that belongs to no device."""
    return leaf if is_key(leaf) else jax.numpy.asarray(np.asarray(leaf))


def _plain(tree: PyTree) -> PyTree:
    """The pytree with every container of a custom type as a dict. A reader would not know that type."""
    if tree is None or type(tree) is int:
        return tree
    if type(tree) in (list, tuple):
        return type(tree)(map(_plain, tree))
    children = tree if type(tree) is dict else children_of(tree)
    return {str(name): _plain(child) for name, child in children.items()}
