"""Arrays of NumPy and of JAX, and lists of them as one real vector."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding

from optcompile.base.context import is_tracer

PyTree = Any
Array = Any  # a NumPy array, a JAX array or a tracer
Leaves = list[Array]

UNLIMITED = 2**31 - 1  # iterations are counted in 32 bits


def is_array(value: Any) -> bool:
    return isinstance(value, np.ndarray | np.number | jax.Array)


def is_inexact(value: Any) -> bool:
    return is_array(value) and jnp.issubdtype(value.dtype, jnp.inexact)


def is_key(value: Any) -> bool:
    return not isinstance(value.dtype, np.dtype) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)


def real_dtype(dtype: Any) -> np.dtype:
    return np.dtype(jnp.finfo(dtype).dtype)


def spec(array: Array) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(array.shape, array.dtype)


def namespace(*arrays: Any) -> Any:
    """NumPy, which compiles nothing, unless one of the arrays is not at hand on this host."""
    remote = any(is_tracer(x) or (isinstance(x, jax.Array) and not x.is_fully_addressable) for x in arrays)
    return jnp if remote else np


def cast(array: Array, dtype: Any) -> Array:
    return array if array.dtype == dtype else array.astype(dtype)


def leaf_names(tree: PyTree, is_leaf: Callable[[Any], bool] | None = None) -> list[str]:
    """A dotted path for each leaf, such as `layer.weight`; empty for a bare array."""
    paths = [path for path, _ in jax.tree.leaves_with_path(tree, is_leaf)]
    return [jax.tree_util.keystr(path, simple=True, separator=".") for path in paths]


def flatten_real(leaves: Sequence[Array], dtype: Any, xp: Any = jnp, axes: int = 0) -> Array:
    """One real vector after so many leading `axes`. A complex leaf gives its real, then imaginary parts."""
    parts = [part for x in leaves for part in ((x.real, x.imag) if x.dtype.kind == "c" else (x,))]
    parts = [
        x if x.ndim == axes + 1 else x.reshape(*x.shape[:axes], math.prod(x.shape[axes:])) for x in parts
    ]
    return cast(parts[0], dtype) if len(parts) == 1 else xp.concatenate([cast(x, dtype) for x in parts], axes)


def permuted(array: Array, order: np.ndarray, axes: Sequence[int]) -> Array:
    """With each of these axes in that order. If that is the order it has, it is not copied."""
    if np.any(np.diff(order) < 0):
        for axis in axes:
            array = array.take(order, axis)
    return array


def real_vectors(leaves: Sequence[Array], axes: int = 0) -> Array:
    """`flatten_real` for results, which keep their precision, and stay NumPy's where they can."""
    xp = namespace(*leaves)
    leaves = list(map(xp.asarray, leaves))
    return flatten_real(leaves, xp.result_type(*(x.real.dtype for x in leaves)), xp, axes)


def real_size(leaf: Any) -> int:
    return leaf.size * (2 if leaf.dtype.kind == "c" else 1)


def unflatten_real(vector: Array, like: Sequence[Any]) -> list[Array]:
    """The inverse of `flatten_real`, for NumPy or JAX vectors with any leading axes."""
    leaves, start = [], 0
    for leaf in like:
        piece = vector if len(like) == 1 else vector[..., start : start + real_size(leaf)]
        start += real_size(leaf)
        if leaf.dtype.kind == "c":
            piece = make_complex(piece[..., : leaf.size], piece[..., leaf.size :])
        shape = vector.shape[:-1] + leaf.shape
        leaves.append(cast(piece if piece.shape == shape else piece.reshape(shape), leaf.dtype))
    return leaves


def make_complex(real: Array, imag: Array) -> Array:
    """`real + 1j * imag`, but right for infinities."""
    if isinstance(real, jax.Array):
        return jax.lax.complex(real, imag)
    return np.stack([real, imag], axis=-1).view(np.promote_types(real.dtype, np.complex64))[..., 0]


def nbytes(leaf: Any) -> int:
    return leaf.size * leaf.dtype.itemsize


def raw(leaf: Array) -> Array:
    """A random key as plain integers, which NumPy can hold. Any other array is left as it is."""
    if not is_key(leaf):
        return leaf
    return jax.random.key_data(leaf) if isinstance(leaf, jax.Array) else jax.eval_shape(raw, leaf)


def typed(leaf: Array, like: Any) -> Array:
    """The inverse of `raw`."""
    return jax.random.wrap_key_data(leaf, dtype=like.dtype) if is_key(like) else leaf


def zeros_like(like: Any) -> Array:
    """Zeros that take no compiling, for a random key too."""
    return typed(np.zeros(raw(like).shape, raw(like).dtype), like)


def indexable(array: Array) -> Array:
    """The array on automatic axes, since JAX refuses to index along an explicit one."""
    given = None if is_tracer(array) else getattr(array, "sharding", None)
    if not isinstance(given, NamedSharding) or AxisType.Explicit not in given.mesh.axis_types:
        return array
    sharding = NamedSharding(with_automatic_axes(given.mesh), given.spec)
    shards = [shard.data for shard in array.addressable_shards]
    return jax.make_array_from_single_device_arrays(array.shape, sharding, shards)


def with_automatic_axes(mesh: Any) -> Mesh:
    return Mesh(mesh.devices, mesh.axis_names, axis_types=(AxisType.Auto,) * len(mesh.axis_names))


def on_host(leaf: Array) -> Array:
    """A result as a NumPy array. A random key, or what other processes hold, stays as it is."""
    if (
        type(leaf) is np.ndarray
        or is_key(leaf)
        or not (leaf.is_fully_addressable or leaf.is_fully_replicated)
    ):
        return leaf
    return np.array(leaf)


def real_mask(masks: Leaves, likes: Sequence[Any], xp: Any = jnp) -> Array:
    """As `flatten_real`, for flags of arrays `like` these: both parts of a complex number get its flag."""
    pairs = zip(masks, likes, strict=True)
    return flatten_real([mask for mask, x in pairs for _ in range(1 + (x.dtype.kind == "c"))], bool, xp)
