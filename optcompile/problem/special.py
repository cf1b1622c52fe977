"""Give JAX's special functions floats, since their rules for derivatives fail on integers."""

import os
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core

from optcompile.base.arrays import AnyArray, Leaves, spec
from optcompile.problem.jaxprs import calling

_NAMES = ("hyp1f1", "hyp2f1", "poch", "xlog1py", "xlogy")  # each converts its arguments, but not in its rule
_JAX = os.path.dirname(jax.__file__) + os.sep


def on_floats(node: Any) -> Any:
    """A `change` for `jaxprs.rewritten`, so that `xlogy(counts, u)` has a derivative for integer counts."""
    if not (isinstance(node, core.JaxprEqn) and node.primitive.name == "custom_jvp_call"):
        return node
    name, _, source = node.params["call_jaxpr"].jaxpr.debug_info.func_src_info.partition(" at ")
    if name not in _NAMES or not source.startswith(_JAX):
        return node
    *likes, result = (spec(x.aval) for x in (*node.invars, node.outvars[0]))
    if all(jnp.issubdtype(x.dtype, jnp.inexact) for x in likes):
        return node

    def call(*args: AnyArray) -> Leaves:
        return [getattr(jax.scipy.special, name)(*(x.astype(result.dtype) for x in args))]

    return calling(node, jax.make_jaxpr(call)(*likes))
