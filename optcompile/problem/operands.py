"""Data in the types that a program takes them in, and a check that a narrower type keeps what they say."""

import inspect
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optcompile.base.arrays import Array, Leaves, PyTree, cast, is_array, is_key, namespace
from optcompile.base.checks import warn
from optcompile.base.closures import cell_contents
from optcompile.base.context import x64_enabled
from optcompile.problem.conversion import is_number
from optcompile.problem.dataflow import Use, use_of_constant, uses
from optcompile.problem.template import Template
from optcompile.problem.tracing import Function

_ROUNDING = float(np.finfo(np.float32).eps) / 2  # relative
_TINY = float(np.finfo(np.float32).tiny)
_LOST = 1e-4  # the fraction of their range by which values may be rounded in silence
_NOISE = 1e-13  # a relative range below which `float64` values differ only by their own rounding
# From this size, values that vary so little are times or frequencies, whose differences are the data. Smaller
# ones are as often a constant with some scatter, so they get only a warning.
_OFFSET = 1e6
_FEWEST = 3  # values along an axis; any two may be close by chance

_BIT_MIXING = frozenset({"shift_left", "shift_right_logical", "xor"})

_REMEDY = (
    "Subtract an offset from it in NumPy first, or solve in float64: give a float64 u0, and under jit turn "
    "on jax_enable_x64."
)


def is_operand(value: Any) -> bool:
    """Whether a leaf of data is an argument of the program. All others are static."""
    return is_array(value) or is_number(value)


def read_operands(tree: PyTree, real: np.dtype, types: Sequence[Any]) -> tuple[Template, Leaves]:
    """The structure of `p` or `state`, and its arrays as a program takes them. `types` are those they had."""
    template, leaves = Template.split(tree, is_operand)
    types = types if len(types) == len(leaves) else [None] * len(leaves)
    return template, [as_operand(x, real, before) for x, before in zip(leaves, types, strict=True)]


def as_operand(value: Any, real: np.dtype, before: Any = None) -> Array:
    """A leaf of data as a program takes it. Whole numbers do not change the type that it had `before`."""
    if not is_array(value):
        if isinstance(value, complex) or (before is not None and jnp.issubdtype(before, jnp.complexfloating)):
            return np.asarray(value, np.promote_types(real, np.complex64))
        if isinstance(value, int) and not (before is not None and jnp.issubdtype(before, jnp.inexact)):
            integer = jax.dtypes.canonicalize_dtype(int)
            if abs(value) <= np.iinfo(integer).max:
                return np.asarray(value, integer)
        return np.asarray(value, real)
    if is_key(value):
        return value
    if before is not None and isinstance(value, np.ndarray) and value.dtype.kind == "i" and before == real:
        return value.astype(real)
    return cast(value, jax.dtypes.canonicalize_dtype(value.dtype))


def wider_types(functions: Sequence[Function], p: Leaves, real: np.dtype) -> dict[int, np.dtype]:
    """By place, for the arrays of `p` whose own type would wrap or round what the functions compute.

    Others stay as they are, since a function may go by the type of an image or of a set of bits.
    """

    def is_narrow(dtype: np.dtype) -> bool:
        if dtype.kind == "u" and dtype.itemsize >= 4 and any(x.primitives & _BIT_MIXING for x in functions):
            return False  # a hash, which is meant to wrap
        if dtype.kind in "iu":
            return dtype.itemsize < real.itemsize or (dtype.kind == "u" and dtype.itemsize == real.itemsize)
        return (dtype, real) == (np.float16, np.float64)

    narrow = {place: x.dtype for place, x in enumerate(p) if not is_key(x) and is_narrow(x.dtype)}
    found = uses(functions) if narrow else []
    return {
        place: real if dtype.kind == "f" else np.dtype(f"int{8 * real.itemsize}")
        for place, dtype in narrow.items()
        if found[place].in_own_type or (found[place].as_float32 and 4 <= dtype.itemsize < real.itemsize)
    }


def is_narrowed(given: Any, dtype: Any) -> bool:
    """Whether an array has real numbers that a program, which takes it as `dtype`, might not keep."""
    return (
        is_array(given)
        and not is_key(given)
        and given.dtype.kind in "iuf"
        and given.dtype.itemsize > np.dtype(dtype).itemsize
        and given.size > 0
        and namespace(given) is np
    )


def check_narrowing(given: Array, dtype: np.dtype, use: Use, name: str, stacked: bool = False) -> None:
    """Refuse data that lose their meaning as `dtype`, if the problem's functions read them.

    Args:
        given: An array that `is_narrowed`.
        dtype: What a program takes it as.
        use: What the functions do with it.
        name: For the message.
        stacked: Whether its first axis runs over separate fits or batches.
    """
    if not use.read:
        return
    array = np.asarray(given)
    if dtype.kind in "iu":
        low, high, limits = int(array.min()), int(array.max()), np.iinfo(dtype)
        worst = max(low, high, key=abs)
        if low < limits.min or high > limits.max:
            raise ValueError(f"{name} holds {worst}, which does not fit the {dtype} of this solve. {_REMEDY}")
        if use.power > 1 and abs(worst) ** use.power > limits.max:
            raise ValueError(
                f"{name} holds {worst}, whose power {use.power} does not fit the {dtype} of this solve. "
                "Convert it with `astype(float)`."
            )
        if not use.as_float32:
            return
    elif array.size >= _FEWEST and abs(array.flat[-1]) < _TINY and 0 < max(array.max(), -array.min()) < _TINY:
        raise ValueError(
            f"{name} has only values below {_TINY:.0e}, which are zero in the float32 of this solve. "
            "Scale it, or give a float64 u0."
        )
    for axis in range(stacked, array.ndim):
        if array.shape[axis] >= _FEWEST and (lost := _most_rounded(array.swapaxes(axis, -1))):
            size, error, extent = lost
            message = (
                f"{name} has {array.dtype} values near {size:.3g} that span {extent:.3g}, but this solve is "
                f"in float32, which rounds them by up to {error:.2g}. {_REMEDY}"
            )
            if size >= _OFFSET:
                raise ValueError(message)
            warn(message)
            return


def check_closure(fn: Callable[..., Any], function: Function) -> None:
    """The same for the arrays that `fn` names among its globals or closure, which JAX narrows in silence."""
    consts = enumerate(function.closed.consts)
    narrow = [(place, x) for place, x in consts if not is_key(x) and x.dtype.itemsize == 4 and x.size > 1]
    if x64_enabled() or not narrow or not inspect.isfunction(fn):
        return
    variables = {name: fn.__globals__.get(name) for name in fn.__code__.co_names}
    variables.update(zip(fn.__code__.co_freevars, map(cell_contents, fn.__closure__ or ()), strict=True))
    for (name, given), (place, const) in itertools.product(variables.items(), narrow):
        alike = type(given) is np.ndarray and given.shape == const.shape and not isinstance(const, jax.Array)
        if alike and is_narrowed(given, const.dtype) and np.array_equal(given.astype(const.dtype), const):
            name = f"`{name}`, which {fn.__name__} closes over,"
            check_narrowing(given, const.dtype, use_of_constant(function, place), name)


def _most_rounded(lines: np.ndarray) -> tuple[float, float, float] | None:
    """The size, rounding error and range of the largest line along the last axis that loses too much."""
    with np.errstate(all="ignore"):
        # A few values clear most lines, and the rest of those is not read.
        first, suspect = 1.0 * lines[..., 0], np.True_
        for at in (-1, lines.shape[-1] // 2):
            suspect = suspect & ~(abs(lines[..., at] - first) >= _ROUNDING / _LOST * abs(first))
            if not suspect.any():
                return None
        lines = lines[suspect].astype(float)
        low, high = np.fmin.reduce(lines, axis=-1), np.fmax.reduce(lines, axis=-1)
        size, extent = np.fmax(-low, high), high - low
        error = np.fmax.reduce(np.abs(lines.astype(np.float32) - lines), axis=-1)
        lost = (error > _LOST * extent) & (extent > _NOISE * size) & (error <= _ROUNDING * size)
    if not lost.any():
        return None
    worst = np.argmax(np.where(lost, size, 0))
    return size[worst], error[worst], extent[worst]
