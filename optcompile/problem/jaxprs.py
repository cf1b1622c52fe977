"""Make jaxprs, and change them."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.extend.linear_util
import jax.interpreters.partial_eval
import numpy as np
from jax import lax
from jax.extend import core

from optcompile.base.arrays import spec
from optcompile.base.primitives import CUSTOM_RULES

_LARGE_OPERAND = 1 << 10  # elements


def _directly(fn: Callable[..., list[Any]], likes: Sequence[Any]) -> Any:
    """By the entry point beneath `jax.make_jaxpr`, in half the time. JAX does not promise to keep it."""
    wrapped = jax.extend.linear_util.wrap_init(
        fn, debug_info=core.DebugInfo("optcompile", "a problem", None, None)
    )
    avals = [jax.core.ShapedArray(x.shape, x.dtype) for x in likes]
    jaxpr, _, consts = jax.interpreters.partial_eval.trace_to_jaxpr_dynamic(wrapped, avals)
    return core.ClosedJaxpr(jaxpr, consts)


def _through_jit(fn: Callable[..., list[Any]], likes: Sequence[Any]) -> Any:
    return jax.make_jaxpr(fn)(*map(spec, likes))


def _choose() -> Callable[[Callable[..., list[Any]], Sequence[Any]], Any]:
    try:
        _directly(lambda x: [x], [np.float32(0)])
    except Exception:
        return _through_jit
    return _directly


closed_jaxpr = _choose()


def bare(closed: Any) -> Any:
    """The jaxpr with its constants as its first arguments, and no reference to their values."""
    jaxpr = closed.jaxpr
    inputs, info = [*jaxpr.constvars, *jaxpr.invars], jaxpr.debug_info._replace(arg_names=None)
    return core.Jaxpr([], inputs, jaxpr.outvars, jaxpr.eqns, jaxpr.effects, info)


def arguments_read(closed: Any) -> list[bool]:
    """For each, whether any result depends on it."""
    jaxpr = bare(closed)
    used = jax.interpreters.partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))[1]
    return used[len(closed.consts) :]


def calling(equation: Any, closed: Any) -> Any:
    """An equation that calls this jaxpr in place of what it did."""
    return equation.replace(primitive=core.primitives.closed_call_p, params={"call_jaxpr": closed})


def rewritten(jaxpr: Any, change: Callable[[Any], Any], again: bool = True) -> Any:
    """With `change` applied to each equation, literal and constant, at any depth; `again` within its results.

    What it leaves alone stays the same object, and a jaxpr that is used twice stays one, for JAX's caches.
    """
    done: dict[int, tuple[Any, Any]] = {}  # with the old one, so that its identity cannot pass to another

    def with_fields(node: Any, *names: str) -> Any:
        old = {name: getattr(node, name) for name in names if hasattr(node, name)}
        return node if (new := visit(old)) is old else node.replace(**new)

    def visit(node: Any) -> Any:
        if isinstance(node, (tuple, list, dict)):
            old = node.values() if isinstance(node, dict) else node
            if all(map(operator.is_, new := list(map(visit, old)), old)):
                return node
            if isinstance(node, dict):
                return dict(zip(node, new, strict=True))
            return getattr(node, "_make", type(node))(new)
        if isinstance(node, (core.Jaxpr, core.ClosedJaxpr)):
            if id(node) not in done:
                inner = ("eqns", "outvars") if isinstance(node, core.Jaxpr) else ("jaxpr",)
                done[id(node)] = node, with_fields(node, *inner, "consts")
            return done[id(node)][1]
        new_node: Any = change(node)
        deeper = isinstance(new_node, core.JaxprEqn) and (again or new_node is node)
        return with_fields(new_node, "invars", "params") if deeper else new_node

    try:
        return visit(jaxpr)
    finally:
        # `visit` is in a cycle. While an old constant lives, JAX 0.10 takes it for the user's array in any
        # later trace, even one of another precision.
        done.clear()


def parts_of(closed: Any) -> list[Any]:
    """Each equation, variable, literal, parameter and constant, at any depth."""
    parts: list[Any] = []
    rewritten(closed, lambda node: parts.append(node) or node)  # type: ignore[func-returns-value]
    return parts


def without_rule(node: Any) -> Any:
    """A `change` from a call with a custom rule, whose closure may hold the user's data, to a plain call."""
    if not isinstance(node, core.JaxprEqn) or node.primitive.name not in CUSTOM_RULES:
        return node
    return calling(node, node.params["call_jaxpr"])


def exact_except_on_cpu(node: Any) -> Any:
    """A `change` for code that the caller compiles, so that we cannot tune it for its device.

    A CPU never rounds a product's operands, yet jaxlib 0.12 takes up to eight times as long over a product
    of a matrix and a vector that forbids it.
    """
    name = node.primitive.name if isinstance(node, core.JaxprEqn) else None
    if name in ("shard_map", "pallas_call"):  # their insides have rules of their own; a copy is not entered
        return node.replace()
    if name != "dot_general":
        return node
    likes: list[Any] = [x.aval for x in node.invars]
    if (
        node.params["precision"] != (lax.Precision.HIGHEST,) * 2
        or max(x.size for x in likes) < _LARGE_OPERAND
    ):
        return node
    exact = functools.partial(node.primitive.bind, **node.params)
    plain = functools.partial(exact, precision=None)
    return calling(
        node, closed_jaxpr(lambda *x: [lax.platform_dependent(*x, cpu=plain, default=exact)], likes)
    )


def detached(node: Any) -> Any:
    """A `change` that copies NumPy arrays. JAX leaves them in the user's memory, to be written to later."""
    if isinstance(node, core.Literal):
        number = getattr(node.aval, "weak_type", False)  # from Python, so not in the user's memory
        return (
            node
            if number or not isinstance(node.val, np.ndarray)
            else core.Literal(node.val.copy(), node.aval)
        )
    if isinstance(node, np.ndarray) and (node.flags.writeable or not node.flags.owndata):
        node = node.copy()
        node.setflags(write=False)
    return node
