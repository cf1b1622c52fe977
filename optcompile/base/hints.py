"""Conditions and loops for traced code, and the hints that steer XLA. None changes what is computed."""

import functools
import typing
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from optcompile.base.arrays import FALSE, TRUE
from optcompile.base.context import Target, launches_kernels, on_accelerator, target

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])

_LARGE = 1 << 12  # elements


def computed_once(value: T) -> T:
    """`value`, stored. On a CPU, XLA would otherwise compile and compute it again for each of its uses.

    On a GPU it weighs that cost itself, so there only a large array is stored: each store splits a kernel.
    """
    if launches_kernels() and all(x.size < _LARGE for x in jax.tree.leaves(value)):
        return value
    return lax.optimization_barrier(value)


def traced_once(fn: F) -> F:
    """A function of arrays alone, traced once for their types and the target, and not again for each model.

    Its arguments that are not arrays must be given by keyword.
    """

    def for_target(_: Target, options: tuple[Any, ...], *arrays: Any) -> Any:
        return fn(*arrays, **dict(options))

    jitted = jax.jit(functools.wraps(fn, ("__name__",))(for_target), static_argnums=(0, 1))

    @functools.wraps(fn)
    def call(*arrays: Any, **options: Any) -> Any:
        return jitted(target(), tuple(options.items()), *arrays)

    return typing.cast(F, call)


def kept_in_loop(constant: Array, varying: Array) -> Array:
    """`constant`, unless `varying` is NaN. XLA would store all that follows from it before the loop."""
    return jnp.where(jnp.isnan(varying), np.nan, constant)


def true_after(count: Array) -> Array:
    """True, but only once `count` is known.

    A branch on it waits for whatever read the old arrays, so XLA can overwrite those without a copy.
    """
    return count > np.iinfo(np.int32).min // 2


def settled(condition: Array, after: Array | None) -> Array:
    """`condition` itself, but computed once, and only `after` any such count is known: see `true_after`."""
    return computed_once(condition if after is None else condition & true_after(after))


def when(condition: Array, change: Callable[[T], T], value: T) -> T:
    """`change(value)` if the condition holds, else `value`.

    Unlike `lax.cond`, a loop that runs at most once copies nothing when it is skipped, and under `vmap` it is
    still skipped if no member needs it.
    """
    return flagged_loop(lambda value: (FALSE, change(value)), condition, value)


def update_if(condition: Array, change: Callable[[T], T], value: T) -> T:
    """As `when`, for a change that does not evaluate the objective.

    Among a batch's many lanes one nearly always needs it, so there it is made in all, and then selected.
    """
    if target().lanes:
        return jax.tree.map(lambda new, old: jnp.where(condition, new, old), change(value), value)
    return when(condition, change, value)


def flagged_loop(change: Callable[[T], tuple[Array, T]], going: Array, value: T) -> T:
    """While `going`, which `change` returns anew with each value.

    On a GPU the flag is a number, so that testing it is a kernel, as a loop in a CUDA graph needs.
    """
    if not on_accelerator():
        return lax.while_loop(lambda c: c[0], lambda c: change(c[1]), (going, value))[1]

    def numbered(going: Array, value: T) -> tuple[Array, T]:
        return jnp.asarray(going, np.int32), value

    return lax.while_loop(lambda c: c[0] > 0, lambda c: numbered(*change(c[1])), numbered(going, value))[1]


def while_flagged(going: Callable[[T], Array], change: Callable[[T], T], value: T) -> T:
    """`lax.while_loop`, for a condition that may do no more than read a flag. See `flagged_loop`."""

    def with_flag(old: T) -> tuple[Array, T]:
        new = change(old)
        return going(new), new

    return flagged_loop(with_flag, going(value), value)


def repeat(change: Callable[[T], T], going: Callable[[T], Array], value: T) -> T:
    """`change(value)`, and again while the result is `going`. The change is compiled once."""
    return lax.while_loop(lambda c: c[0] | going(c[1]), lambda c: (FALSE, change(c[1])), (TRUE, value))[1]


def stack_scalars(scalars: Sequence[Array]) -> Array:
    """`jnp.stack`, in a form that XLA computes in one fused operation together with the scalars."""
    size = len(scalars)
    vector = lax.broadcast(scalars[0], (size,))
    for mask, scalar in zip(np.eye(size, dtype=bool)[1:], scalars[1:], strict=True):
        vector = lax.select(mask, lax.broadcast(scalar, (size,)), vector)
    return vector


def by_bits(fn: Callable[[Array], Array], x: Array, on_tpu: Callable[[Array], Array], wide: bool) -> Array:
    """`fn(x)`, which casts bits between floats and integers. If those are `wide`, a TPU needs another way."""
    if not wide or target().platform not in (None, "tpu"):
        return fn(x)
    return lax.platform_dependent(x, tpu=on_tpu, default=fn)
