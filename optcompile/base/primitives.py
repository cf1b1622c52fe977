"""What we know of JAX's primitives: which are its own, and where those that hold a jaxpr keep it."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import jax
from jax.extend import core

T = TypeVar("T")

# A traced function is only ever evaluated: its derivatives are traces of their own. So the rules of these
# primitives, which are new closures in every trace, are no part of what it computes.
CUSTOM_RULES = frozenset({"custom_jvp_call", "custom_vjp_call"})
CALLS = CUSTOM_RULES | {"jit", "closed_call", "eval_jaxpr", "remat2", "checkpoint"}

_EXPORTED = frozenset(
    member
    for module in (core.primitives, jax.lax, jax.lax.linalg)
    for member in vars(module).values()
    if isinstance(member, core.Primitive)
)
_UNEXPORTED = {
    "call_hi_primitive",
    "empty",
    "eval_jaxpr",
    "geqrf",
    "platform_index",
    "pure_callback",
    "random_unwrap",
    "random_wrap",
    "remat_opt",
}


def is_jax_primitive(primitive: Any) -> bool:
    """If so, it computes what its name says. That of another library may not."""
    return primitive in _EXPORTED or primitive.name in _UNEXPORTED


def applied(equation: core.JaxprEqn, operands: Sequence[Any]) -> list[Any]:
    """The results of an equation on other operands."""
    primitive = equation.primitive
    with equation.ctx.manager:
        result = primitive.bind(*operands, **primitive.get_bind_params(equation.params))
    return result if primitive.multiple_results else [result]


def called_jaxpr(params: Mapping[str, Any]) -> Any:
    """Of one of `CALLS`."""
    return params["jaxpr" if "jaxpr" in params else "call_jaxpr"]


def scan_counts(params: Mapping[str, Any]) -> tuple[int, int]:
    """How many operands of a `scan` are constants, and how many after those are carried."""
    if "num_consts" in params:
        return params["num_consts"], params["num_carry"]
    constants, carried, _ = params["ft_in"].unpack()  # JAX 0.12
    return len(constants), len(carried)


def solve_of(params: Mapping[str, Any], operands: Sequence[T]) -> tuple[Any, list[T]]:
    """The jaxpr that a `custom_linear_solve` runs, and its arguments.

    The operands are the constants of four functions, and then the right side.
    """
    lengths = params["const_lengths"]
    first = lengths.matvec + lengths.vecmat
    return params["jaxprs"].solve, [*operands[first : first + lengths.solve], *operands[sum(lengths) :]]
