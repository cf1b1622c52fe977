"""Arrays of NumPy and of JAX, and lists of them as one real vector."""

import math
import typing
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding

from optcompile.base.context import is_tracer

PyTree = Any
AnyArray = Any  # for code that takes NumPy's arrays and JAX's alike, or only their shapes and types
Leaves = list[AnyArray]

UNLIMITED = 2**31 - 1  # iterations are counted in 32 bits

# Constants for traced code. They are NumPy's scalars, since making one of JAX's would add to the trace.
TRUE = typing.cast(jax.Array, np.True_)
FALSE = typing.cast(jax.Array, np.False_)


def int32(number: int) -> jax.Array:
    return typing.cast(jax.Array, np.int32(number))


def is_array(value: Any) -> bool:
    return isinstance(value, np.ndarray | np.number | jax.Array)


def is_inexact(value: Any) -> bool:
    return is_array(value) and jnp.issubdtype(value.dtype, jnp.inexact)


def is_key(value: Any) -> bool:
    return not isinstance(value.dtype, np.dtype) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)


def real_dtype(dtype: Any) -> np.dtype:
    return np.dtype(jnp.finfo(dtype).dtype)


def spec(array: AnyArray) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(array.shape, array.dtype)


def namespace(*arrays: Any) -> Any:
    """NumPy, which compiles nothing, unless one of the arrays is not at hand on this host."""
    remote = any(is_tracer(x) or (isinstance(x, jax.Array) and not x.is_fully_addressable) for x in arrays)
    return jnp if remote else np


def cast(array: AnyArray, dtype: Any) -> AnyArray:
    return array if array.dtype == dtype else array.astype(dtype)


def leaf_names(tree: PyTree, is_leaf: Callable[[Any], bool] | None = None) -> list[str]:
    """A dotted path for each leaf, such as `layer.weight`; empty for a bare array."""
    paths = [path for path, _ in jax.tree.leaves_with_path(tree, is_leaf)]
    return [jax.tree_util.keystr(path, simple=True, separator=".") for path in paths]


def flatten_real(leaves: Sequence[AnyArray], dtype: Any, xp: Any = jnp, axes: int = 0) -> AnyArray:
    """One real vector after so many leading `axes`. A complex leaf gives its real, then imaginary parts."""
    parts = [part for x in leaves for part in ((x.real, x.imag) if x.dtype.kind == "c" else (x,))]
    parts = [
        x if x.ndim == axes + 1 else x.reshape(*x.shape[:axes], math.prod(x.shape[axes:])) for x in parts
    ]
    return cast(parts[0], dtype) if len(parts) == 1 else xp.concatenate([cast(x, dtype) for x in parts], axes)


def permuted(array: AnyArray, order: np.ndarray, axes: Sequence[int]) -> AnyArray:
    """With each of these axes in that order. If that is the order it has, it is not copied."""
    if np.any(np.diff(order) < 0):
        for axis in axes:
            array = array.take(order, axis)
    return array


def real_vectors(leaves: Sequence[AnyArray], axes: int = 0) -> AnyArray:
    """`flatten_real` for results, which keep their precision, and stay NumPy's where they can."""
    xp = namespace(*leaves)
    leaves = list(map(xp.asarray, leaves))
    return flatten_real(leaves, xp.result_type(*(x.real.dtype for x in leaves)), xp, axes)


def real_size(leaf: Any) -> int:
    return leaf.size * (2 if leaf.dtype.kind == "c" else 1)


def unflatten_real(vector: AnyArray, like: Sequence[Any]) -> list[AnyArray]:
    """The inverse of `flatten_real`, for NumPy or JAX vectors with any leading axes."""
    leaves = []
    start = 0
    for leaf in like:
        piece = vector if len(like) == 1 else vector[..., start : start + real_size(leaf)]
        start += real_size(leaf)
        if leaf.dtype.kind == "c":
            piece = make_complex(piece[..., : leaf.size], piece[..., leaf.size :])
        shape = vector.shape[:-1] + leaf.shape
        leaves.append(cast(piece if piece.shape == shape else piece.reshape(shape), leaf.dtype))
    return leaves


def make_complex(real: AnyArray, imag: AnyArray) -> AnyArray:
    """`real + 1j * imag`, but right for infinities."""
    if isinstance(real, jax.Array):
        return jax.lax.complex(real, imag)
    return np.stack([real, imag], axis=-1).view(np.promote_types(real.dtype, np.complex64))[..., 0]


def nbytes(leaf: Any) -> int:
    return leaf.size * leaf.dtype.itemsize


def raw(leaf: AnyArray) -> AnyArray:
    """A random key as plain integers, which NumPy can hold. Any other array is left as it is."""
    if not is_key(leaf):
        return leaf
    return jax.random.key_data(leaf) if isinstance(leaf, jax.Array) else jax.eval_shape(raw, leaf)


def typed(leaf: AnyArray, like: Any) -> AnyArray:
    """The inverse of `raw`."""
    return jax.random.wrap_key_data(leaf, dtype=like.dtype) if is_key(like) else leaf


def zeros_like(like: Any) -> AnyArray:
    """Zeros that take no compiling, for a random key too."""
    return typed(np.zeros(raw(like).shape, raw(like).dtype), like)


def indexable(array: AnyArray) -> AnyArray:
    """The array on automatic axes, since JAX refuses to index along an explicit one."""
    given = None if is_tracer(array) else getattr(array, "sharding", None)
    if not isinstance(given, NamedSharding) or AxisType.Explicit not in given.mesh.axis_types:
        return array
    sharding = NamedSharding(with_automatic_axes(given.mesh), given.spec)
    shards = [shard.data for shard in array.addressable_shards]
    return jax.make_array_from_single_device_arrays(array.shape, sharding, shards)


def with_automatic_axes(mesh: Any) -> Mesh:
    return Mesh(mesh.devices, mesh.axis_names, axis_types=(AxisType.Auto,) * len(mesh.axis_names))


def on_host(leaf: AnyArray) -> AnyArray:
    """A result as a NumPy array. A random key, or what other processes hold, stays as it is."""
    if (
        type(leaf) is np.ndarray
        or is_key(leaf)
        or not (leaf.is_fully_addressable or leaf.is_fully_replicated)
    ):
        return leaf
    return np.array(leaf)


def real_mask(masks: Leaves, likes: Sequence[Any], xp: Any = jnp) -> AnyArray:
    """As `flatten_real`, for flags of arrays `like` these: both parts of a complex number get its flag."""
    pairs = zip(masks, likes, strict=True)
    return flatten_real([mask for mask, x in pairs for _ in range(1 + (x.dtype.kind == "c"))], bool, xp)
