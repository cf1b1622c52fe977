"""A jaxpr as a list of steps on numbered slots, and the loop that runs them."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from optcompile.base.arrays import is_key
from optcompile.interpreter import randomness
from optcompile.interpreter.values import NoRuleError, Operation, Value, WorkLimitError, flushed

RUN = 0  # the slot that holds the `Run`; the arguments follow it

# XLA computes narrower floats with more digits than they hold, as it sees fit.
_TYPES = frozenset(map(np.dtype, "? i1 i2 i4 i8 u1 u2 u4 u8 f4 f8 c8 c16".split()))  # noqa: SIM905


class Like(NamedTuple):
    """The shape and type in which the interpreter holds an array."""

    shape: tuple[int, ...]
    dtype: np.dtype
    size: int
    ndim: int


def like_of(aval: Any) -> Like:
    if not isinstance(aval, jax.core.ShapedArray):
        raise NoRuleError(f"values of type {aval}")
    return _like(aval.shape, aval.dtype)


@functools.lru_cache(maxsize=1024)
def _like(shape: tuple[int, ...], dtype: Any) -> Like:
    if dtype not in _TYPES and str(dtype) != "key<fry>":
        raise NoRuleError(f"arrays of type {dtype}")
    return Like(shape, dtype if dtype in _TYPES else randomness.KEY_TYPE, math.prod(shape), len(shape))


def as_value(array: Any, aval: Any) -> Value:
    """An argument or a constant, as the interpreter holds it."""
    dtype = like_of(aval).dtype
    if is_key(aval):
        return randomness.key_from_words(np.asarray(jax.random.key_data(array)))
    return flushed(np.asarray(array, dtype)[()])


class Run:
    """What belongs to one call of a program.

    Attributes:
        work: Done so far, in operations.
        underflows: NumPy adds to it when an operation underflows, so that only such results need flushing.
        outer_errors: How the caller has NumPy handle errors.
    """

    def __init__(self, limit: float) -> None:
        self.work, self.limit = 0.0, limit
        self.underflows: list[str] = []
        self.outer_errors: dict[str, Any] = {**np.geterr(), "call": np.geterrcall()}

    def silently(self) -> np.errstate:
        return np.errstate(all="ignore", under="call", call=lambda kind, _: self.underflows.append(kind))


class Step(NamedTuple):
    operation: Operation
    operands: Callable[[list[Value]], Sequence[Value]]  # picks them from the slots
    results: int | slice  # a slice, for an operation that returns a list


def picker(slots: Sequence[int]) -> Callable[[list[Value]], Sequence[Value]]:
    if len(slots) > 1:
        return operator.itemgetter(*slots)
    return operator.itemgetter(slice(slots[0], slots[0] + 1) if slots else slice(0))


class Block(NamedTuple):
    """Steps that run in order. A loop or a branch is one step, with blocks of its own."""

    initial: list[Value]  # of the slots after the arguments: a constant, or None
    steps: list[Step]
    outputs: Callable[[list[Value]], Sequence[Value]]
    work: float  # of its own steps

    def __call__(self, run: Run, arguments: Sequence[Value]) -> Sequence[Value]:
        run.work += self.work
        if run.work > run.limit:
            raise WorkLimitError
        slots, underflows = [run, *arguments, *self.initial], run.underflows
        for operation, operands, results in self.steps:
            slots[results] = operation(*operands(slots))
            if underflows:
                slots[results] = jax.tree.map(flushed, slots[results])
                underflows.clear()
        return self.outputs(slots)
