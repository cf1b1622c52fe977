"""Arithmetic on pytrees of arrays, in the forms that XLA runs fastest."""

import functools
import operator
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from optcompile.base.arrays import PyTree, cast, real_dtype
from optcompile.base.hints import by_bits, computed_once
from optcompile.base.reductions import joint_dots, largest_integer, sums_well

T = TypeVar("T")

each = jax.tree.map


# Each reduction in a program adds to the fixed cost of calling it, so the shortest are written out.
_WRITTEN_OUT = 4
_STREAMED = 1 << 17  # elements from which memory traffic decides the time
_CACHED = 1 << 16  # elements of a matrix up to which it does not
_FEW_ROWS = 32  # up to which a weighted sum of them is written out, so that XLA makes it in one pass


def _reduced(tree: PyTree, pair: Callable[[Array, Array], Array], whole: Callable[[Array], Array]) -> Array:
    def parts(leaf: Array) -> list[Array]:
        return list(jnp.unstack(leaf)) if leaf.ndim == 1 and leaf.size <= _WRITTEN_OUT else [whole(leaf)]

    return functools.reduce(pair, [x for leaf in jax.tree.leaves(tree) if leaf.size for x in parts(leaf)])


def total(tree: PyTree) -> Array:
    return _reduced(tree, operator.add, jnp.sum)


def dot(a: PyTree, b: PyTree) -> Array:
    """The real inner product."""
    return total(each(lambda x, y: (x.conj() * y).real if x.dtype.kind == "c" else x * y, a, b))


def norm(tree: PyTree) -> Array:
    """The Euclidean norm."""
    return lax.sqrt(dot(tree, tree))


def dots(*pairs: tuple[PyTree, PyTree]) -> list[Array]:
    """`dot` of each of several pairs of real pytrees, all of one shape. Large arrays are read only once."""

    def of_leaves(leaves: list[tuple[Array, Array]]) -> list[Array]:
        like = leaves[0][0]
        if like.size < _STREAMED or not sums_well(like.size, like.dtype):
            return [total(x * y) for x, y in leaves]
        return joint_dots(leaves)

    by_leaf = zip(*(zip(jax.tree.leaves(a), jax.tree.leaves(b), strict=True) for a, b in pairs), strict=True)
    parts = [of_leaves(list(leaves)) for leaves in by_leaf if leaves[0][0].size]
    return [functools.reduce(operator.add, sums) for sums in zip(*parts, strict=True)]


def inf_norm(tree: PyTree) -> Array:
    """The largest magnitude, or NaN if there is one. It is zero for an empty array."""
    if getattr(tree, "size", None) == 0:
        return jnp.zeros((), real_dtype(tree.dtype))

    def of(magnitudes: Array) -> Array:
        # Magnitudes are ordered as their bits are, and a maximum of integers vectorises.
        bits = lax.bitcast_convert_type(magnitudes, np.dtype(f"int{8 * magnitudes.dtype.itemsize}"))
        top = (
            lax.reduce_max(bits, tuple(range(bits.ndim))) if bits.size < _STREAMED else largest_integer(bits)
        )
        return lax.bitcast_convert_type(top, magnitudes.dtype)

    def largest(magnitudes: Array) -> Array:
        return by_bits(of, magnitudes, lambda x: lax.stop_gradient(x).max(), magnitudes.dtype.itemsize == 8)

    return _reduced(each(lax.abs, tree), jnp.maximum, largest)


def anywhere(flags: PyTree) -> Array:
    return _reduced(flags, operator.or_, jnp.any)


def select(condition: Array, yes: T, no: T) -> T:
    """One of two pytrees of the same types, by a scalar condition."""
    return each(lambda a, b: a if a is b else lax.select(condition, a, b), yes, no)


# A matrix whose rows are pytrees, as a pytree of arrays with one more leading axis


def with_row(rows: PyTree, index: Array, row: PyTree) -> PyTree:
    """The matrix with one row replaced, in place."""
    return computed_once(each(lambda x, new: lax.dynamic_update_index_in_dim(x, new, index, 0), rows, row))


def rows_dot(rows: PyTree, vector: PyTree) -> Array:
    """The inner product of each row with a vector."""

    def product(rows: Array, x: Array) -> Array:
        if rows.size > _CACHED:
            return jnp.tensordot(rows, x, x.ndim)
        return (rows * x).sum(tuple(range(1, rows.ndim)))  # JAX 0.12 vectorises a small sum, but not a dot

    return functools.reduce(operator.add, jax.tree.leaves(each(product, rows, vector)))


def rows_sum(weights: Array, rows: PyTree) -> PyTree:
    """The sum of the rows, each times its weight."""

    def combined(rows: Array) -> Array:
        if rows.size <= _CACHED:
            return (jnp.expand_dims(weights, range(1, rows.ndim)) * rows).sum(0)
        if len(rows) > _FEW_ROWS:
            return jnp.tensordot(weights, rows, 1)
        return functools.reduce(operator.add, [weights[i] * rows[i] for i in range(len(rows))])

    return each(combined, rows)


# Structure and types


def nodes_of(tree: PyTree, kind: type[T]) -> list[T]:
    """The outermost nodes of this kind."""
    return [x for x in jax.tree.leaves(tree, lambda node: isinstance(node, kind)) if isinstance(x, kind)]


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
