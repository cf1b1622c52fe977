"""Rules for the primitives that combine the elements along an axis: sums, sorting, convolution and FFTs."""

import functools
from collections.abc import Sequence

import numpy as np
from jax.extend.core import ClosedJaxpr
from jax.lax import ConvDimensionNumbers, FftType
from numpy.lib.stride_tricks import sliding_window_view

from optcompile.interpreter.indexing import Axes, padded
from optcompile.interpreter.values import NoRuleError, Operation, Rule, Types, Value, in_total_order, limits

_COMBINERS = {
    "add": np.add,
    "mul": np.multiply,
    "max": np.maximum,
    "min": np.minimum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}


def _identity(ufunc: np.ufunc, dtype: np.dtype) -> Value:
    least, greatest = limits(dtype)
    value = {np.maximum: least, np.minimum: greatest}.get(ufunc, ufunc.identity)  # type: ignore[call-overload]
    return np.asarray(value).astype(dtype)[()]


def _reduction(ufunc: np.ufunc, types: Types, axes: Axes) -> Operation:
    dtype = types.result.dtype
    return functools.partial(ufunc.reduce, axis=tuple(axes), dtype=dtype, initial=_identity(ufunc, dtype))


def _joint_reduction(types: Types, computation: object, jaxpr: ClosedJaxpr, dimensions: Axes) -> Operation:
    """`lax.reduce`, if it combines each operand with itself alone, by one of `_COMBINERS`."""
    count = len(types.operands) // 2
    arguments = jaxpr.jaxpr.invars
    equations = jaxpr.jaxpr.eqns
    expected = [([arguments[i], arguments[count + i]], [x]) for i, x in enumerate(jaxpr.jaxpr.outvars)]
    names = [x.primitive.name for x in equations]
    if [(list(x.invars), list(x.outvars)) for x in equations] != expected or set(names) - _COMBINERS.keys():
        raise NoRuleError("reduce with a function of your own")

    def reduce(*operands: Value) -> list[Value]:
        return [
            _COMBINERS[name].reduce(x, tuple(dimensions), x.dtype, initial=initial)
            for name, x, initial in zip(names, operands[:count], operands[count:], strict=True)
        ]

    return reduce


def _index_reduction(find: Operation, types: Types, axes: Axes, index_dtype: np.dtype) -> Operation:
    return lambda x: find(x, axes[0]).astype(index_dtype)


def _cumulative(ufunc: np.ufunc, types: Types, axis: int, reverse: bool) -> Operation:
    accumulate = functools.partial(ufunc.accumulate, axis=axis, dtype=types.result.dtype)
    return (lambda x: np.flip(accumulate(np.flip(x, axis)), axis)) if reverse else accumulate


def _sort(types: Types, dimension: int, is_stable: bool, num_keys: int) -> Operation:
    def sort(*operands: Value) -> list[Value]:
        parts = [part for key in operands[:num_keys] for part in (key.real, key.imag)]
        order = np.lexsort(parts[::-1], dimension)
        return [np.take_along_axis(x, order, dimension) for x in operands]

    return sort


def _top_k(types: Types, k: int, axis: int, is_stable: bool = True) -> Operation:
    def top_k(x: Value) -> list[Value]:
        order = np.argsort(~in_total_order(x), axis, stable=True).take(np.arange(k), axis)
        return [np.take_along_axis(x, order, axis), order.astype(np.int32)]

    return top_k


def _windows(
    x: Value,
    fill: Value | int,
    sizes: Axes,
    strides: Axes,
    padding: Sequence[tuple[int, int]],
    base_dilation: Axes,
    window_dilation: Axes,
) -> Value:
    """A view of the windows that slide over the last axes of `x`. Their own axes follow all of those."""
    leading = x.ndim - len(sizes)
    gaps = [(before, after, step - 1) for (before, after), step in zip(padding, base_dilation, strict=True)]
    x = padded(x, fill, [(0, 0, 0)] * leading + gaps)
    extents = [(size - 1) * step + 1 for size, step in zip(sizes, window_dilation, strict=True)]
    view = sliding_window_view(x, extents, range(leading, x.ndim))  # type: ignore[call-overload]
    return view[..., *(slice(None, None, step) for step in (*strides, *window_dilation))]


def _window_reduction(
    ufunc: np.ufunc,
    types: Types,
    window_dimensions: Axes,
    window_strides: Axes,
    padding: Sequence[tuple[int, int]],
    base_dilation: Axes,
    window_dilation: Axes,
) -> Operation:
    dtype = types.result.dtype
    window_axes = tuple(range(types.result.ndim, 2 * types.result.ndim))
    layout = window_dimensions, window_strides, padding, base_dilation, window_dilation
    return lambda x: ufunc.reduce(_windows(x, _identity(ufunc, dtype), *layout), window_axes, dtype)


def _convolution(
    types: Types,
    window_strides: Axes,
    padding: Sequence[tuple[int, int]],
    lhs_dilation: Axes,
    rhs_dilation: Axes,
    dimension_numbers: ConvDimensionNumbers,
    feature_group_count: int,
    batch_group_count: int,
    precision: object,
    preferred_element_type: object,
) -> Operation:
    """Each group of the kernel's outputs reads its own group of the signal's features, or of its batch."""
    dtype = types.result.dtype
    rank = len(window_strides)
    groups = feature_group_count * batch_group_count
    # Labels of axes, for `einsum`
    group, batch, feature, output = range(4)
    positions = range(4, 4 + rank)
    offsets = range(4 + rank, 4 + 2 * rank)

    def convolve(signal: Value, kernel: Value) -> Value:
        signal = signal.astype(dtype, copy=False).transpose(dimension_numbers.lhs_spec)
        kernel = kernel.astype(dtype, copy=False).transpose(dimension_numbers.rhs_spec)
        signal = np.array(np.split(signal, groups, axis=0 if batch_group_count > 1 else 1))
        windows = _windows(signal, 0, kernel.shape[2:], window_strides, padding, lhs_dilation, rhs_dilation)
        result = np.einsum(
            windows,
            [group, batch, feature, *positions, *offsets],
            np.array(np.split(kernel, groups)),
            [group, output, feature, *offsets],
            [group, batch, output, *positions],
        )
        return np.concatenate(result, axis=1).transpose(np.argsort(dimension_numbers.out_spec))

    return convolve


def _fft(types: Types, fft_type: FftType, fft_lengths: Axes) -> Operation:
    transforms: dict[FftType, Operation] = {
        FftType.FFT: np.fft.fftn,
        FftType.IFFT: np.fft.ifftn,
        FftType.RFFT: np.fft.rfftn,
        FftType.IRFFT: np.fft.irfftn,
    }
    transform = transforms[fft_type]
    axes = range(-len(fft_lengths), 0)
    return lambda x: transform(x, fft_lengths, axes).astype(types.result.dtype, copy=False)


RULES: dict[str, Rule] = {
    "reduce_sum": functools.partial(_reduction, np.add),
    "reduce_prod": functools.partial(_reduction, np.multiply),
    "reduce_max": functools.partial(_reduction, np.maximum),
    "reduce_min": functools.partial(_reduction, np.minimum),
    "reduce_and": functools.partial(_reduction, np.bitwise_and),
    "reduce_or": functools.partial(_reduction, np.bitwise_or),
    "reduce_xor": functools.partial(_reduction, np.bitwise_xor),
    "reduce": _joint_reduction,
    "argmax": functools.partial(_index_reduction, np.argmax),
    "argmin": functools.partial(_index_reduction, np.argmin),
    "cumsum": functools.partial(_cumulative, np.add),
    "cumprod": functools.partial(_cumulative, np.multiply),
    "cummax": functools.partial(_cumulative, np.maximum),
    "cummin": functools.partial(_cumulative, np.minimum),
    "cumlogsumexp": functools.partial(_cumulative, np.logaddexp),
    "sort": _sort,
    "top_k": _top_k,
    "reduce_window_sum": functools.partial(_window_reduction, np.add),
    "reduce_window_max": functools.partial(_window_reduction, np.maximum),
    "reduce_window_min": functools.partial(_window_reduction, np.minimum),
    "conv_general_dilated": _convolution,
    "fft": _fft,
}
