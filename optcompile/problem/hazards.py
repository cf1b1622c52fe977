"""Find where JAX quietly computes something else than Python would: it clamps indices, and integers wrap.

Much code does so on purpose, and discards the result. So the trace runs once more with each such result
spoilt, and only a change in its outputs counts.
"""

import copy
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from optcompile.base.arrays import AnyArray
from optcompile.problem.jaxprs import rewritten
from optcompile.problem.operands import narrowing_loss
from optcompile.problem.tracing import CLAMPING, Function

_SPOILT = 0.7317  # what an index out of range reads
_SPOILT_INTEGER = 3  # what an overflow gives; being odd, it survives further products that wrap
_MODES = lax.GatherScatterMode

_OVERFLOW = (
    "computes with integers that overflow, or raises one to a negative power. Data stay integers where the "
    "function needs that, as for an index: pass a second copy of them as floats."
)


class Hazards:
    """A `watch` for the interpreter, and the `function` to run under it.

    Args:
        root: The trace.
        large: The names of integers that would lose their differences as `float32`.

    Attributes:
        cause: What the function does, if its outputs have changed.
    """

    def __init__(self, root: Function, large: list[str]) -> None:
        self.function, self._large = copy.copy(root), large
        self.function.rewrite(lambda closed: rewritten(closed, _without_clamping))
        self.cause = f"uses an index that is out of range. {CLAMPING}"

    def __call__(self, operation: Callable[..., AnyArray], node: Any) -> Callable[..., AnyArray]:
        name, params = node.equation.primitive.name, node.equation.params
        dtype: Any = getattr(node.equation.outvars[0].aval, "dtype", None) if node.equation.outvars else None

        def sliced(x: AnyArray, *starts: AnyArray) -> AnyArray:
            pairs = zip(starts, params["slice_sizes"], x.shape, strict=True)
            inside = all(0 <= start < length for start, size, length in pairs if size == 1)
            return operation(x, *starts) if inside else np.full(params["slice_sizes"], _SPOILT, dtype)

        def multiplied(x: AnyArray, y: AnyArray = None) -> AnyArray:
            result = operation(x) if y is None else operation(x, y)
            if name == "shift_right_logical":  # by which JAX walks through the bits of an exponent
                wrong = x < 0
            else:
                real = np.asarray(x, float)
                real = real ** params.get("y", 2) if y is None else real * y
                wrong = abs(real) > np.iinfo(result.dtype).max
            self.cause = _OVERFLOW if wrong.any() else self.cause
            return np.where(wrong, _SPOILT_INTEGER, result)[()]

        def converted(x: AnyArray) -> AnyArray:
            if x.dtype.kind in "iu" and (loss := narrowing_loss(x, np.dtype(np.float32))):
                raise ValueError(f"{' or '.join(self._large)} {loss}")
            return operation(x)

        if name == "dynamic_slice" and jnp.issubdtype(dtype, jnp.inexact):
            return sliced
        if name in ("mul", "square", "integer_pow", "shift_right_logical") and dtype in (np.int32, np.int64):
            return multiplied
        if name == "convert_element_type" and dtype == np.float32 and self._large:
            return converted
        return operation


def _without_clamping(node: Any) -> Any:
    """A `change` for `rewritten`."""
    params = getattr(node, "params", {})
    if "fill_value" not in params or not jnp.issubdtype(node.outvars[0].aval.dtype, jnp.inexact):
        return node
    # Under `vmap`, a plain index becomes a clipped slice of length one.
    sizes = zip(params["slice_sizes"], node.invars[0].aval.shape, strict=True)
    mapped = all(size in (1, length) for size, length in sizes)
    mapped &= params["mode"] == _MODES.CLIP and not params["dimension_numbers"].collapsed_slice_dims
    if mapped or params["mode"] == _MODES.PROMISE_IN_BOUNDS:
        return node.replace(params=params | {"mode": _MODES.FILL_OR_DROP, "fill_value": _SPOILT})
    return node
