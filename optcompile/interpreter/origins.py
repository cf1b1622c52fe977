"""Find where the NaN or the infinity in a program's results came from.

Not every one matters: a mask or a `where` may discard it. So each NaN gets the number of its origin as its
payload (IEEE 754, section 6.2.3), which goes with it through indexing and loops, and is read in the results.
An infinity has no payload, so to follow one we run the program again with a NaN in its place.
"""

import enum
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from optcompile.base.arrays import Array, is_inexact
from optcompile.interpreter.flattening import Node
from optcompile.interpreter.program import Program
from optcompile.interpreter.values import Operation, Value, complex_from

_PAYLOAD = (1 << 22) - 1  # the bits that `float32` has for one. They are the highest of those of `float64`.


class Origin(NamedTuple):
    """Either an argument that held it, or the equation that made it."""

    argument: int | None
    node: Node | None
    infinite: bool


class _Following(enum.IntEnum):
    """Which infinities are followed. Most are harmless, so each kind is tried only if those before fail."""

    NONE = 0
    COMPUTED = 1  # those in the arguments, and those made from finite numbers
    WRITTEN = 2  # constants too


def find_origin(closed: Any, arguments: Sequence[Array], limit: float) -> Origin | None:
    """None if the results are finite. It raises what `Program` does."""
    origin = None
    for following in _Following:
        tracker = _Tracker(following)
        program = Program(closed, tracker.watched)
        marked = [tracker.marked_argument(index, x) for index, x in enumerate(arguments)]
        results = list(filter(is_inexact, program(marked, limit)))
        if all(np.isfinite(x).all() for x in results):
            break
        if numbers := [n for x in results for n in np.unique(tracker.numbers(x)) if n]:
            origin = tracker.origins[min(numbers) - 1]
            if min(numbers) not in tracker.from_infinities:
                break
    return origin


class _Tracker:
    """Origins are numbered from one, in the order in which they first give something that is not finite."""

    def __init__(self, following: _Following) -> None:
        self.following = following
        self.origins: list[Origin] = []
        self.from_infinities: set[int] = set()  # the numbers of NaNs such as that of `inf - inf`
        self._known: dict[Any, int] = {}

    def marked_argument(self, index: int, x: Array) -> Array:
        return self._marked(np.asarray(x), (), index, None) if is_inexact(x) else x

    def watched(self, operation: Operation, node: Node) -> Operation:
        def marking(*operands: Value) -> Any:
            results = operation(*operands)
            if node.equation.primitive.multiple_results:
                return [self._marked(x, operands, None, node) for x in results]
            return self._marked(results, operands, None, node)

        return marking

    def numbers(self, x: Value) -> Value:
        """For each element, that of its origin; or zero."""
        if x.dtype.kind == "c":
            return np.maximum(self.numbers(x.real), self.numbers(x.imag))
        payload = (x.view(f"i{x.itemsize}") >> _shift(x)) & _PAYLOAD
        return np.where(np.isnan(x) & (payload <= len(self.origins)), payload, 0)

    def _marked(self, x: Value, operands: Sequence[Any], argument: int | None, node: Node | None) -> Value:
        if x.dtype.kind not in "fc" or np.isfinite(x).all():
            return x
        if x.dtype.kind == "c":
            return complex_from(*(self._marked(part, operands, argument, node) for part in (x.real, x.imag)))
        numbers, met_infinity = self.numbers(x), np.False_
        for operand in filter(is_inexact, operands):  # not every function keeps a payload
            inherited, infinite = self.numbers(operand), np.isinf(operand)
            if operand.shape != x.shape:
                inherited, infinite = inherited.max(initial=0), infinite.any()
            numbers = np.where(np.isnan(x) & (numbers == 0), inherited, numbers)
            met_infinity = met_infinity | infinite
        if (new := np.isnan(x) & (numbers == 0)).any():
            number = self._number(Origin(argument, node, infinite=False))
            numbers = np.where(new, number, numbers)
            if (new & met_infinity).any():
                self.from_infinities.add(number)
        followed = np.isinf(x) & (
            self.following >= np.where(met_infinity, _Following.WRITTEN, _Following.COMPUTED)
        )
        if followed.any():
            numbers = np.where(followed, self._number(Origin(argument, node, infinite=True)), numbers)
        integer = np.dtype(f"i{x.itemsize}")
        nans = x.dtype.type(np.nan).view(integer) | numbers.astype(integer) << _shift(x)
        return np.where(numbers > 0, nans.view(x.dtype), x)[()]

    def _number(self, origin: Origin) -> int:
        key = origin.argument, id(origin.node), origin.infinite
        if key not in self._known:
            self.origins.append(origin)
            self._known[key] = len(self.origins)
        return self._known[key]


def _shift(x: Value) -> int:
    return np.finfo(x.dtype).nmant - np.finfo(np.float32).nmant
