"""Find where the NaN or the infinity in a program's results came from.

Not every one matters: a mask may discard it, and `1 / inf` is zero. So each gets the number of its origin,
which goes with it through indexing and loops, and is read in the results. A NaN carries that number as its
payload (IEEE 754, section 6.2.3). An infinity has no payload, so between operations a NaN stands in for it.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jax.extend.core import ClosedJaxpr

from optcompile.base.arrays import AnyArray, is_inexact
from optcompile.interpreter.program import Node, Program
from optcompile.interpreter.values import Operation, Value, complex_from

# A payload is the origin's number, and above it two bits that say whether the NaN stands for an infinity.
# That fills the 22 bits that `float32` has, which are the highest of those of `float64`.
_NUMBER = (1 << 20) - 1
_PLUS_INFINITY = 1 << 20
_MINUS_INFINITY = 1 << 21

_CONTROL_FLOW = ("cond", "scan", "while")


class Origin(NamedTuple):
    """Either the argument that held a NaN or an infinity, or the equation that made it."""

    argument: int | None
    node: Node | None
    infinite: bool


def find_origin(closed: ClosedJaxpr, arguments: Sequence[AnyArray], limit: float) -> Origin | None:
    """The earliest origin that reaches the results, or None if they are finite. Raises as `Program` does."""
    tracker = _Tracker()
    program = Program(closed, tracker.watched)
    marked = [
        tracker.marked(np.asarray(x), 0, argument=index) if is_inexact(x) else x
        for index, x in enumerate(arguments)
    ]
    results = filter(is_inexact, program(marked, limit))
    numbers = [number for x in results for number in np.unique(tracker.numbers(x)) if number]
    return tracker.origins[min(numbers) - 1] if numbers else None


class _Tracker:
    """Origins are numbered from one, in the order in which they first give something that is not finite."""

    def __init__(self) -> None:
        self.origins: list[Origin] = []
        self._numbers: dict[tuple[int | None, int, bool], int] = {}

    def watched(self, operation: Operation, node: Node) -> Operation:
        """The operation, with the origins marked in its results.

        It runs on the true operands. If those hold infinities, it runs again on the NaNs that stand for them,
        which shows where each one goes.
        """
        primitive = node.equation.primitive
        if primitive.name in _CONTROL_FLOW:  # their own steps are watched
            return operation

        def results_of(operands: Sequence[Any]) -> list[Value]:
            results = operation(*operands)
            return list(results) if primitive.multiple_results else [results]

        def marking(*operands: Any) -> Any:
            true_operands = [self._restored(x) if is_inexact(x) else x for x in operands]
            results = of_stand_ins = results_of(true_operands)
            if not all(np.isfinite(x).all() for x in filter(is_inexact, results)):
                has_stand_ins = any(x is not y for x, y in zip(operands, true_operands, strict=True))
                if has_stand_ins and primitive.name != "pure_callback":
                    of_stand_ins = results_of(operands)
                results = [
                    self.marked(x, self._inherited(x, y, operands), node=node) if is_inexact(x) else x
                    for x, y in zip(results, of_stand_ins, strict=True)
                ]
            return results if primitive.multiple_results else results[0]

        return marking

    def numbers(self, x: Value) -> Value:
        """For each element, the number of its origin, or zero."""
        if x.dtype.kind == "c":
            return np.maximum(self.numbers(x.real), self.numbers(x.imag))
        return self._payloads(x) & _NUMBER

    def marked(
        self, x: Value, numbers: Value | int, argument: int | None = None, node: Node | None = None
    ) -> Value:
        """With these numbers on what is not finite. Where they are zero, the origin is here."""
        if x.dtype.kind == "c":
            return complex_from(*(self.marked(part, numbers, argument, node) for part in (x.real, x.imag)))
        for infinite, found in ((False, np.isnan(x)), (True, np.isinf(x))):
            new = found & (numbers == 0)
            if new.any():
                numbers = np.where(new, self._number(Origin(argument, node, infinite)), numbers)
        payloads = numbers | (x == np.inf) * _PLUS_INFINITY | (x == -np.inf) * _MINUS_INFINITY
        integer = np.dtype(f"i{x.itemsize}")
        nans = x.dtype.type(np.nan).view(integer) | payloads.astype(integer) << _shift(x)
        return np.where(np.isfinite(x), x, nans.view(x.dtype))[()]

    def _inherited(self, result: Value, of_stand_ins: Value, operands: Sequence[Any]) -> Value:
        """A NaN's own number, or else a stand-in's, or else an operand's: some functions drop a payload."""
        numbers = self.numbers(result)
        for source in filter(is_inexact, (of_stand_ins, *operands)):
            missing = (numbers == 0) & ~np.isfinite(result)
            if not missing.any():
                break
            theirs = self.numbers(source)
            numbers = np.where(
                missing, theirs if source.shape == result.shape else theirs.max(initial=0), numbers
            )
        return numbers

    def _restored(self, x: Value) -> Value:
        """With infinities for their stand-ins. It is `x` itself if there are none."""
        if not np.isnan(x).any():
            return x
        if x.dtype.kind == "c":
            return complex_from(self._restored(x.real), self._restored(x.imag))
        payloads = self._payloads(x)
        if not (payloads > _NUMBER).any():
            return x
        x = np.where(payloads & _PLUS_INFINITY, np.inf, x)
        return np.where(payloads & _MINUS_INFINITY, -np.inf, x)[()]

    def _payloads(self, x: Value) -> Value:
        """Zero for a number, and for a NaN whose payload is not one of ours."""
        payloads = (x.view(f"i{x.itemsize}") >> _shift(x)) & (_NUMBER | _PLUS_INFINITY | _MINUS_INFINITY)
        numbers = payloads & _NUMBER
        return np.where(np.isnan(x) & (numbers > 0) & (numbers <= len(self.origins)), payloads, 0)

    def _number(self, origin: Origin) -> int:
        key = origin.argument, id(origin.node), origin.infinite
        if key not in self._numbers:
            self.origins.append(origin)
            self._numbers[key] = len(self.origins)
        return self._numbers[key]


def _shift(x: Value) -> int:
    """The lowest bit of the payload."""
    return np.finfo(x.dtype).nmant - np.finfo(np.float32).nmant
