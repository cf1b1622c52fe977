"""Arithmetic on pytrees of arrays, in the forms that XLA runs fastest."""

import functools
import operator
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optcompile.base.arrays import Array, PyTree, cast
from optcompile.base.hints import by_bits

T = TypeVar("T")

each = jax.tree.map


# Each reduction in a program adds to the fixed cost of calling it, so the shortest are written out.
_WRITTEN_OUT = 4
_STREAMED = 1 << 17  # elements from which memory traffic decides the time


def _reduced(tree: PyTree, pair: Callable[[Array, Array], Array], whole: Callable[[Array], Array]) -> Array:
    def parts(leaf: Array) -> list[Array]:
        return list(jnp.unstack(leaf)) if leaf.ndim == 1 and leaf.size <= _WRITTEN_OUT else [whole(leaf)]

    return functools.reduce(pair, [x for leaf in jax.tree.leaves(tree) if leaf.size for x in parts(leaf)])


def total(tree: PyTree) -> Array:
    return _reduced(tree, operator.add, jnp.sum)


def dot(a: PyTree, b: PyTree) -> Array:
    """The real inner product."""
    return total(each(lambda x, y: (x.conj() * y).real if x.dtype.kind == "c" else x * y, a, b))


def dot_and_square(a: PyTree, b: PyTree) -> tuple[Array, Array]:
    """`dot(a, b)` and `dot(b, b)` for real arrays, in one pass over large ones."""

    def of(x: Array, y: Array) -> tuple[Array, Array]:
        if x.size < _STREAMED or x.dtype != np.float64:  # a joint sum runs in sequence, too rough for float32
            return total(x * y), total(y * y)
        zeros = (x.dtype.type(0),) * 2
        return lax.reduce((x * y, y * y), zeros, lambda p, q: tuple(map(lax.add, p, q)), tuple(range(x.ndim)))

    parts = [of(x, y) for x, y in zip(jax.tree.leaves(a), jax.tree.leaves(b), strict=True) if x.size]
    return functools.reduce(lambda p, q: (p[0] + q[0], p[1] + q[1]), parts)


def inf_norm(tree: PyTree) -> Array:
    """The largest magnitude, or NaN if there is one."""

    def of(magnitudes: Array) -> Array:
        # Magnitudes are ordered as their bits are, and a maximum of integers vectorises.
        bits = lax.bitcast_convert_type(magnitudes, np.dtype(f"int{8 * magnitudes.dtype.itemsize}"))
        axes, zero = tuple(range(bits.ndim)), bits.dtype.type(0)
        if bits.size < _STREAMED:
            return lax.bitcast_convert_type(lax.reduce_max(bits, axes), magnitudes.dtype)
        # XLA's CPU backend stores the operand of a plain reduction first, but not those of a joint one.
        tops = lax.reduce((bits, bits), (zero, zero), lambda a, b: tuple(map(lax.max, a, b)), axes)
        return lax.bitcast_convert_type(lax.max(*tops), magnitudes.dtype)

    def largest(magnitudes: Array) -> Array:
        return by_bits(of, magnitudes, lambda x: lax.stop_gradient(x).max(), magnitudes.dtype.itemsize == 8)

    return _reduced(each(lax.abs, tree), jnp.maximum, largest)


def anywhere(flags: PyTree) -> Array:
    return _reduced(flags, operator.or_, jnp.any)


def select(condition: Array, yes: T, no: T) -> T:
    """One of two pytrees of the same types, by a scalar condition."""
    return each(lambda a, b: a if a is b else lax.select(condition, a, b), yes, no)


def settle(tree: PyTree, real: Any) -> PyTree:
    """Arrays of definite types, for a loop to carry. Python floats take the solve's precision."""

    def definite(leaf: Any) -> Array:
        leaf = jnp.asarray(leaf)
        if not jax.typeof(leaf).weak_type:
            return leaf
        return lax.convert_element_type(leaf, {"f": real, "i": np.int32}.get(leaf.dtype.kind, leaf.dtype))

    return each(definite, tree)


def conform(new: PyTree, old: PyTree, name: str) -> PyTree:
    """`new` in the types of `old`, which it must match in structure, shapes and kinds of number."""

    def outline(tree: PyTree) -> PyTree:
        leaves, treedef = jax.tree.flatten(tree)
        return treedef, [
            (x.shape, "float" if jnp.issubdtype(x.dtype, jnp.inexact) else "int") for x in leaves
        ]

    new = each(jnp.asarray, new)
    if outline(new) != outline(old):
        raise TypeError(
            f"{name} must keep its structure, shapes and types from step to step, "
            f"but {outline(old)} became {outline(new)}."
        )
    return each(lambda x, like: cast(x, like.dtype), new, old)
