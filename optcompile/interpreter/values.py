"""How the interpreter holds arrays, and what its rules share.

A rule is called once for an equation, as `rule(types, **parameters)`, and returns the function that computes
it. That function takes and returns NumPy arrays of exactly the traced shapes and types, and changes none of
them. A single number should be a NumPy scalar, with which arithmetic is ten times faster.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.core import AbstractValue, ShapedArray

from optcompile.base.arrays import AnyArray, is_key

Value = np.ndarray  # or a NumPy scalar, which has the same attributes
Operation = Callable[..., Any]
Rule = Callable[..., Operation]

# A random key is one integer, with its first word in the upper half, so that indexing serves for keys too.
KEY_TYPE = np.dtype(np.uint64)

# XLA computes narrower floats with more digits than they hold, as it sees fit.
_DTYPES = frozenset(map(np.dtype, "? i1 i2 i4 i8 u1 u2 u4 u8 f4 f8 c8 c16".split()))  # noqa: SIM905
_SMALLEST_NORMAL = {np.dtype(x): np.finfo(x).smallest_normal for x in (np.float32, np.float64)}


class NoRuleError(ValueError):
    """The program has something that the interpreter cannot run. The message is its name."""


class WorkLimitError(Exception):
    """A call was given up at its limit of work. Its arguments are as they were."""


class ValueType(NamedTuple):
    """The shape and type in which the interpreter holds an array."""

    shape: tuple[int, ...]
    dtype: np.dtype
    size: int
    ndim: int


class Types(NamedTuple):
    """The shapes and types of an equation's arrays."""

    operands: Sequence[ValueType]
    results: Sequence[ValueType]

    @property
    def result(self) -> ValueType:
        return self.results[0]


def type_of(aval: AbstractValue) -> ValueType:
    if not isinstance(aval, ShapedArray):
        raise NoRuleError(f"values of type {aval}")
    return _value_type(aval.shape, aval.dtype)


@functools.lru_cache(maxsize=1024)
def _value_type(shape: tuple[int, ...], dtype: np.dtype) -> ValueType:
    if dtype not in _DTYPES and str(dtype) != "key<fry>":
        raise NoRuleError(f"arrays of type {dtype}")
    return ValueType(shape, dtype if dtype in _DTYPES else KEY_TYPE, size=math.prod(shape), ndim=len(shape))


def to_value(array: AnyArray, aval: ShapedArray) -> Value:
    """An argument or a constant, as the interpreter holds it."""
    dtype = type_of(aval).dtype
    if is_key(aval):
        return key_from_words(np.asarray(jax.random.key_data(array)))
    return flushed(np.asarray(array, dtype)[()])


def from_value(value: Value, aval: ShapedArray) -> AnyArray:
    """A result as a new NumPy array, or as JAX's if it is a random key."""
    if not is_key(aval):
        return np.array(value)
    return jax.random.wrap_key_data(words_of_key(value), dtype=aval.dtype)


def split_words(x: Value) -> tuple[Value, Value]:
    return (x >> 32).astype(np.uint32), x.astype(np.uint32)


def join_words(upper: Value, lower: Value) -> Value:
    return upper.astype(KEY_TYPE) << 32 | lower


def key_from_words(words: Value) -> Value:
    return join_words(words[..., 0], words[..., 1])


def words_of_key(key: Value) -> AnyArray:
    return np.stack(split_words(key), axis=-1)


def plain(operation: Operation) -> Rule:
    """The rule for a primitive without parameters."""
    return lambda types: operation


def flushed(x: Value) -> Value:
    """With subnormal numbers as zeros, which is what XLA takes them for on a CPU."""
    if x.dtype.kind == "c":
        return complex_from(flushed(x.real), flushed(x.imag))
    smallest = _SMALLEST_NORMAL.get(x.dtype)
    if smallest is None:
        return x
    small = abs(x) < smallest
    if not x.shape:
        return np.copysign(x.dtype.type(0), x) if small else x
    return np.copysign(x.dtype.type(0), x, out=x.copy(), where=small) if small.any() else x


def complex_from(real: Value, imag: Value) -> Value:
    """`real + 1j * imag`, but right for infinities."""
    z = np.empty(np.broadcast(real, imag).shape, np.promote_types(real.dtype, np.complex64))
    z.real = real
    z.imag = imag
    return z[()]


def limits(dtype: np.dtype) -> tuple[Any, Any]:
    """The least and the greatest value of a type."""
    if dtype.kind in "iu":
        return np.iinfo(dtype).min, np.iinfo(dtype).max
    return (False, True) if dtype.kind == "b" else (-np.inf, np.inf)


def in_total_order(x: Value) -> Value:
    """Integers that compare as floats do in IEEE 754's total order: -NaN < -inf < -0 < 0 < inf < NaN."""
    if x.dtype.kind != "f":
        return x
    bits = x.view(f"i{x.itemsize}")
    return np.where(bits < 0, bits ^ np.iinfo(bits.dtype).max, bits)[()]
