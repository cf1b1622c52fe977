"""What the interpreter's rules share.

A rule is called once for an equation, as `rule(types, **parameters)`, and returns the function that computes
it. That function takes and returns NumPy arrays of exactly the traced shapes and types, and changes none of
them. A single number should be a NumPy scalar, with which arithmetic is ten times faster.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

Value = Any  # a NumPy array or scalar
Operation = Callable[..., Any]
Rule = Callable[..., Operation]

_SMALLEST_NORMAL = {np.dtype(x): np.finfo(x).smallest_normal for x in (np.float32, np.float64)}


class NoRuleError(ValueError):
    """The program has something that the interpreter cannot run. The message is its name."""


class WorkLimitError(Exception):
    """A call was given up at its limit of work. Its arguments are as they were."""


class Types(NamedTuple):
    """The shapes and types of an equation's arrays."""

    operands: Sequence[Any]
    results: Sequence[Any]

    @property
    def result(self) -> Any:
        return self.results[0]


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
