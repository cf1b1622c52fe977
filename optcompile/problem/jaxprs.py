"""Make jaxprs, and rewrite them."""

import functools
import operator
import os
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.extend.linear_util
import jax.interpreters.partial_eval
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend import core

from optcompile.base.arrays import Leaves, spec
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


closed_jaxpr = _directly
try:
    _directly(lambda x: [x], [np.float32(0)])
except Exception:
    closed_jaxpr = _through_jit


def bare(closed: core.ClosedJaxpr) -> core.Jaxpr:
    """The jaxpr with its constants as its first arguments, and no reference to their values."""
    jaxpr = closed.jaxpr
    inputs = [*jaxpr.constvars, *jaxpr.invars]
    info = jaxpr.debug_info._replace(arg_names=None)
    return core.Jaxpr([], inputs, jaxpr.outvars, jaxpr.eqns, jaxpr.effects, info)


def arguments_read(closed: core.ClosedJaxpr) -> list[bool]:
    """For each, whether any result depends on it."""
    jaxpr = bare(closed)
    used = jax.interpreters.partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))[1]
    return used[len(closed.consts) :]


def calling(equation: core.JaxprEqn, closed: core.ClosedJaxpr) -> core.JaxprEqn:
    """An equation that calls this jaxpr in place of what it did."""
    return equation.replace(primitive=core.primitives.closed_call_p, params={"call_jaxpr": closed})


def rewritten(jaxpr: Any, change: Callable[[Any], Any], again: bool = True) -> Any:
    """With `change` applied to each equation, literal and constant, at any depth; `again` within its results.

    What it leaves alone stays the same object, and a jaxpr that is used twice stays one, for JAX's caches.
    """
    done: dict[int, tuple[Any, Any]] = {}  # with the old one, so that its identity cannot pass to another

    def with_fields(node: Any, *names: str) -> Any:
        old = {name: getattr(node, name) for name in names if hasattr(node, name)}
        new = visit(old)
        return node if new is old else node.replace(**new)

    def visit(node: Any) -> Any:
        if isinstance(node, (tuple, list, dict)):
            old = node.values() if isinstance(node, dict) else node
            new = list(map(visit, old))
            if all(map(operator.is_, new, old)):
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


def parts_of(closed: core.ClosedJaxpr) -> list[Any]:
    """Each equation, variable, literal, parameter and constant, at any depth."""
    parts: list[Any] = []
    rewritten(closed, lambda node: parts.append(node) or node)  # type: ignore[func-returns-value]
    return parts


# Changes of single equations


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
    is_exact = node.params["precision"] == (lax.Precision.HIGHEST,) * 2
    if not is_exact or max(x.size for x in likes) < _LARGE_OPERAND:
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
        if isinstance(node.val, np.ndarray) and not number:
            return core.Literal(node.val.copy(), node.aval)
    if isinstance(node, np.ndarray) and (node.flags.writeable or not node.flags.owndata):
        node = node.copy()
        node.setflags(write=False)
    return node


# Each of these special functions converts its arguments to floats, but not in its rule for derivatives.
_SPECIAL_FUNCTIONS = ("hyp1f1", "hyp2f1", "poch", "xlog1py", "xlogy")
_JAX = os.path.dirname(jax.__file__) + os.sep


def on_floats(node: Any) -> Any:
    """A `change` for `rewritten`, so that `xlogy(counts, u)` has a derivative for integer counts."""
    if not (isinstance(node, core.JaxprEqn) and node.primitive.name == "custom_jvp_call"):
        return node
    name, _, source = node.params["call_jaxpr"].jaxpr.debug_info.func_src_info.partition(" at ")
    if name not in _SPECIAL_FUNCTIONS or not source.startswith(_JAX):
        return node
    *likes, result = (spec(x.aval) for x in (*node.invars, node.outvars[0]))
    if all(jnp.issubdtype(x.dtype, jnp.inexact) for x in likes):
        return node

    def call(*args: Array) -> Leaves:
        return [getattr(jax.scipy.special, name)(*(x.astype(result.dtype) for x in args))]

    return calling(node, jax.make_jaxpr(call)(*likes))


# Stacks of many leaves


_FEWEST_STACKED = 128  # leaves in a stack; with fewer, a fit may be one kernel
_RESHAPES = ("broadcast_in_dim", "convert_element_type", "reshape", "squeeze")


def restacked(closed: Any) -> Any:
    """A closed jaxpr whose first argument is the vector, with each large stack as one operation.

    Where a function stacks many leaves of a joined vector, XLA would compile a kernel for each leaf, in each
    derivative and at each call site. The one operation is a slice if the leaves are in order, or a gather.
    """
    vector = closed.jaxpr.invars[0]
    steps = []
    places = {vector: np.arange(vector.aval.size)}  # where in the vector each element of a variable is from
    counts: dict[Any, int] = {}  # of the leaves in a variable, where that is not one
    for equation in closed.jaxpr.eqns:
        moved = _follow(equation, places)
        if len(moved) == 1:
            count = counts[equation.outvars[0]] = sum(counts.get(x, 1) for x in equation.invars)
            if len(equation.invars) > 1 and count >= _FEWEST_STACKED:
                read = jax.make_jaxpr(functools.partial(_read_places, moved[0]))(spec(vector.aval))
                equation = calling(equation, read).replace(invars=[vector])
        steps.append(equation)
    return closed.replace(jaxpr=closed.jaxpr.replace(eqns=steps))


def _follow(equation: Any, places: dict[Any, np.ndarray]) -> list[np.ndarray]:
    """The places of an equation's results, which join those that are known; or none."""
    if not (equation.invars and _known(equation.invars, places)):
        return []
    moved = _moved(equation, [places[x] for x in equation.invars])
    places.update(zip(equation.outvars, moved, strict=False))
    return moved


def _known(atoms: list[Any], places: dict[Any, np.ndarray]) -> bool:
    return all(not isinstance(x, core.Literal) and x in places for x in atoms)


def _moved(equation: Any, places: list[np.ndarray]) -> list[np.ndarray]:
    """What an equation that only moves elements makes of their places. Nothing for any other."""
    name = equation.primitive.name
    params = equation.params
    if name == "jit":
        jaxpr = params["jaxpr"].jaxpr
        inner = dict(zip(jaxpr.invars, places, strict=True))
        followed = all(_follow(x, inner) for x in jaxpr.eqns) and _known(jaxpr.outvars, inner)
        return [inner[x] for x in jaxpr.outvars] if followed else []
    if name in ("concatenate", "stack"):
        return [getattr(np, name)(places, params["dimension" if name == "concatenate" else "axis"])]
    if name == "split":
        return np.split(places[0], np.cumsum(params["sizes"])[:-1], params["axis"])
    if name == "unstack":
        return [np.asarray(x) for x in np.moveaxis(places[0], params["axis"], 0)]
    if name not in _RESHAPES or (name == "reshape" and params["dimensions"] is not None):
        return []
    given = equation.invars[0].aval
    result = equation.outvars[0].aval
    alike = (result.size, result.dtype) == (given.size, given.dtype)
    return [places[0].reshape(result.shape)] if alike else []


def _read_places(places: np.ndarray, vector: Array) -> Leaves:
    if places.size and np.all(np.diff(places.ravel()) == 1):
        return [vector[places.min() : places.max() + 1].reshape(places.shape)]
    return [vector.at[places].get(mode="promise_in_bounds", wrap_negative_indices=False)]
