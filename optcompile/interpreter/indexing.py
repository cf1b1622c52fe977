"""Rules for the primitives that make arrays, or move their elements. An index out of range never raises."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax.lax import GatherDimensionNumbers, GatherScatterMode, ScatterDimensionNumbers

from optcompile.interpreter.values import NoRuleError, Operation, Rule, Types, Value, flushed

Axes = Sequence[int]


def _zeros(types: Types, **_: object) -> Operation:
    return lambda: np.zeros(types.result.shape, types.result.dtype)[()]


def _iota(types: Types, dtype: np.dtype, shape: Axes, dimension: int) -> Operation:
    along = _shape_with([shape[dimension]], [dimension], len(shape))
    return lambda: np.broadcast_to(np.arange(shape[dimension]).astype(dtype).reshape(along), shape)


def _shape_with(sizes: Axes, axes: Axes, rank: int) -> tuple[int, ...]:
    """A shape with these sizes on these axes, and one on the others."""
    given = dict(zip(axes, sizes, strict=True))
    return tuple(given.get(axis, 1) for axis in range(rank))


def _broadcast(types: Types, shape: Axes, broadcast_dimensions: Axes) -> Operation:
    """It fills a new array, which for a small one is five times faster than `np.broadcast_to`."""
    (operand,) = types.operands
    aligned = _shape_with(operand.shape, broadcast_dimensions, len(shape))
    order = sorted(range(operand.ndim), key=broadcast_dimensions.__getitem__)
    dtype = operand.dtype

    def broadcast(x: Value) -> Value:
        result = np.empty(shape, dtype)
        result[...] = x.transpose(order).reshape(aligned) if order else x
        return result

    return broadcast if shape else lambda x: x


def _reshape(types: Types, new_sizes: Axes = (), dimensions: Axes | None = None) -> Operation:
    shape = types.result.shape
    if dimensions is not None:
        return lambda x: x.transpose(dimensions).reshape(shape)[()]
    return operator.methodcaller("reshape", shape) if shape else lambda x: x.flat[0]


def _bitcast(types: Types, new_dtype: np.dtype) -> Operation:
    """Between types of different widths, the narrower has one more axis."""
    shape = types.result.shape
    if types.operands[0].dtype.itemsize == new_dtype.itemsize:
        return lambda x: flushed(x.view(new_dtype))
    return lambda x: flushed(np.ravel(x).view(new_dtype).reshape(shape)[()])


def _slice(types: Types, start_indices: Axes, limit_indices: Axes, strides: Axes | None) -> Operation:
    steps = strides or [1] * len(start_indices)
    return operator.itemgetter(tuple(map(slice, start_indices, limit_indices, steps)))


def _window(starts: Sequence[Value], sizes: Axes, shape: Axes) -> tuple[slice, ...]:
    """The slices of a window, moved as little as is needed to lie within the array."""
    window = []
    for start, size, length in zip(starts, sizes, shape, strict=True):
        first = min(max(int(start), 0), length - size)
        window.append(slice(first, first + size))
    return tuple(window)


def _dynamic_slice(types: Types, slice_sizes: Axes) -> Operation:
    return lambda x, *starts: x[_window(starts, slice_sizes, x.shape)]


def _dynamic_update_slice(x: Value, update: Value, *starts: Value) -> Value:
    result = np.array(x)
    result[_window(starts, update.shape, x.shape)] = update
    return result[()]


def padded(x: Value, fill: Value | int, padding: Sequence[tuple[int, int, int]]) -> Value:
    """With so many elements before, after and between those of each axis. A negative number cuts."""
    shape = []
    inside = []  # where `x` goes
    kept = []  # what is left after cutting
    for length, (before, after, between) in zip(x.shape, padding, strict=True):
        first = max(before, 0)
        end = first + max(length + (length - 1) * between, 0)
        shape.append(end + max(after, 0))
        inside.append(slice(first, end, between + 1))
        kept.append(slice(first - before, end + after))
    result = np.full(shape, fill, x.dtype)
    result[tuple(inside)] = x
    return result[tuple(kept)]


def _unstack(types: Types, axis: int) -> Operation:
    return list if axis == 0 else lambda x: list(np.moveaxis(x, axis, 0))


def _positions(
    shape: Axes,
    windows_shape: Axes,
    window_axes: Axes,
    dropped_axes: Axes,
    indexed_axes: Axes,
    batch_axes: Axes,
    index_batch_axes: Axes,
) -> Callable[[Value], tuple[tuple[Value, ...], Value]]:
    """For a gather or a scatter, a function from its indices to the places of the windows' elements.

    That returns an index array for each axis of the operand, with each window moved to lie within it; and
    whether the window lay there already. All broadcast to `windows_shape`.

    Args:
        shape: Of the operand.
        windows_shape: Of a gather's result, or of a scatter's updates.
        window_axes: The axes of that which run along a window. The others are those of the indices.
        dropped_axes: The operand's axes along which a window has one element, and no axis of its own.
        indexed_axes: The operand's axis for each component of an index.
        batch_axes: The operand's axes that `vmap` added.
        index_batch_axes: The same among the indices' axes.
    """
    rank = len(windows_shape)
    index_axes = [axis for axis in range(rank) if axis not in window_axes]
    index_shape = _shape_with([windows_shape[axis] for axis in index_axes], index_axes, rank)
    spanned = [axis for axis in range(len(shape)) if axis not in (*dropped_axes, *batch_axes)]

    def counting_along(axis: int) -> Value:
        return np.arange(windows_shape[axis]).reshape(_shape_with([windows_shape[axis]], [axis], rank))

    offsets = [np.zeros([1] * rank, np.intp)] * len(shape)
    last_starts = [length - 1 for length in shape]
    for axis, along in zip(spanned, window_axes, strict=True):
        offsets[axis] = counting_along(along)
        last_starts[axis] = shape[axis] - windows_shape[along]
    for axis, along in zip(batch_axes, index_batch_axes, strict=True):
        offsets[axis] = counting_along(index_axes[along])

    def positions(indices: Value) -> tuple[tuple[Value, ...], Value]:
        places = list(offsets)
        inside: Any = np.True_
        indices = np.minimum(indices, np.iinfo(np.intp).max) if indices.dtype == np.uint64 else indices
        for component, axis in enumerate(indexed_axes):
            start = indices[..., component].astype(np.intp).reshape(index_shape)
            clamped = np.minimum(np.maximum(start, 0), last_starts[axis])
            places[axis] = clamped + offsets[axis]
            inside = inside & (clamped == start)
        return tuple(places), inside

    return positions


def _gather(
    types: Types,
    dimension_numbers: GatherDimensionNumbers,
    slice_sizes: Axes,
    mode: GatherScatterMode,
    fill_value: object,
) -> Operation:
    shape = types.result.shape
    positions = _positions(
        types.operands[0].shape,
        shape,
        window_axes=dimension_numbers.offset_dims,
        dropped_axes=dimension_numbers.collapsed_slice_dims,
        indexed_axes=dimension_numbers.start_index_map,
        batch_axes=dimension_numbers.operand_batching_dims,
        index_batch_axes=dimension_numbers.start_indices_batching_dims,
    )

    def gather(x: Value, indices: Value) -> Value:
        places, inside = positions(indices)
        result = x[places]
        if mode == GatherScatterMode.FILL_OR_DROP and not inside.all():
            result = np.where(inside, result, np.asarray(fill_value, x.dtype))[()]
        return result if result.shape == shape else np.broadcast_to(result, shape)

    return gather


def _scatter(
    update_at: Callable[..., None],
    types: Types,
    dimension_numbers: ScatterDimensionNumbers,
    mode: GatherScatterMode,
    update_jaxpr: object,
    update_consts: object,
) -> Operation:
    if update_at is operator.setitem and update_jaxpr is not None:
        raise NoRuleError(".at[].apply")
    operand, _, updates = types.operands
    positions = _positions(
        operand.shape,
        updates.shape,
        window_axes=dimension_numbers.update_window_dims,
        dropped_axes=dimension_numbers.inserted_window_dims,
        indexed_axes=dimension_numbers.scatter_dims_to_operand_dims,
        batch_axes=dimension_numbers.operand_batching_dims,
        index_batch_axes=dimension_numbers.scatter_indices_batching_dims,
    )

    def scatter(x: Value, indices: Value, updates: Value) -> Value:
        places, inside = positions(indices)
        flat = np.broadcast_to(np.ravel_multi_index(places, x.shape) if x.shape else 0, updates.shape)
        if mode != GatherScatterMode.CLIP and not inside.all():
            kept = np.broadcast_to(inside, updates.shape)
            flat = flat[kept]
            updates = updates[kept]
        result = x.flatten()
        update_at(result, flat.ravel(), updates.ravel())
        return result.reshape(x.shape)[()]

    return scatter if operand.size and updates.size else lambda x, *_: x


RULES: dict[str, Rule] = {
    "empty": _zeros,
    "empty2": _zeros,
    "device_put": lambda types, devices, srcs, copy_semantics: lambda *arrays: list(arrays),
    "iota": _iota,
    "broadcast_in_dim": _broadcast,
    "reshape": _reshape,
    "squeeze": lambda types, dimensions: _reshape(types),
    "bitcast_convert_type": _bitcast,
    "transpose": lambda types, permutation: operator.methodcaller("transpose", permutation),
    "rev": lambda types, dimensions: lambda x: np.flip(x, dimensions),
    "tile": lambda types, reps: lambda x: np.tile(x, reps)[()],
    "pad": lambda types, padding_config: lambda x, fill: padded(x, fill, padding_config),
    "concatenate": lambda types, dimension: lambda *parts: np.concatenate(parts, dimension),
    "split": lambda types, sizes, axis: lambda x: np.split(x, np.cumsum(sizes[:-1], dtype=int), axis),
    "stack": lambda types, axis: lambda *parts: np.stack(parts, axis) if axis else np.array(parts),
    "unstack": _unstack,
    "slice": _slice,
    "dynamic_slice": _dynamic_slice,
    "dynamic_update_slice": lambda types: _dynamic_update_slice,
    "gather": _gather,
    "scatter": functools.partial(_scatter, operator.setitem),
    "scatter-add": functools.partial(_scatter, np.add.at),
    "scatter-sub": functools.partial(_scatter, np.subtract.at),
    "scatter-mul": functools.partial(_scatter, np.multiply.at),
    "scatter-min": functools.partial(_scatter, np.minimum.at),
    "scatter-max": functools.partial(_scatter, np.maximum.at),
}
