"""The arrays of a pytree as a program's operands.

Data are real numbers. This module chooses the types in which a program takes them and in which its functions
see them, and says when a narrower type would lose their meaning.
"""

import contextlib
import functools
import types
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import PyTreeDef

from optcompile.base.arrays import AnyArray, Leaves, PyTree, cast, is_array, is_inexact, is_key, namespace
from optcompile.base.ordering import Orders, flatten_with_orders, in_order
from optcompile.problem.conversion import is_number
from optcompile.problem.fingerprint import equations
from optcompile.problem.tracing import Roots

_ARRAY = ...  # stands for an array among a template's leaves
_IMMUTABLE = (str, bytes, bool, np.bool_, types.FunctionType, jax.custom_jvp, jax.custom_vjp, type(jnp.tanh))


class Template(NamedTuple):
    """A pytree with its arrays taken out."""

    treedef: PyTreeDef
    statics: tuple[Any, ...]
    orders: Orders = ()

    @classmethod
    def split(cls, tree: PyTree, wanted: Callable[[Any], bool]) -> tuple["Template", Leaves]:
        leaves, treedef, orders = flatten_with_orders(tree)
        statics = tuple(_ARRAY if wanted(leaf) else leaf for leaf in leaves)
        arrays = [x for x, slot in zip(leaves, statics, strict=True) if slot is _ARRAY]
        return cls(treedef, statics, orders), arrays

    def unflatten(self, leaves: Iterable[Any]) -> PyTree:
        """The pytree with these for all of its leaves."""
        return in_order(self.treedef.unflatten(leaves), self.orders)

    def fill(self, arrays: Iterable[AnyArray]) -> PyTree:
        """The pytree with `arrays` in their places."""
        supply = iter(arrays)
        return self.unflatten([next(supply) if slot is _ARRAY else slot for slot in self.statics])

    def only(self, arrays: Iterable[AnyArray]) -> PyTree:
        """The pytree with `arrays` in their places and `None` for every other leaf."""
        supply = iter(arrays)
        return self.unflatten([next(supply) if slot is _ARRAY else None for slot in self.statics])

    def arrays(self, tree: PyTree) -> Leaves:
        """What stands in the arrays' places in a filled pytree."""
        leaves = self.treedef.flatten_up_to(tree)
        return [x for x, slot in zip(leaves, self.statics, strict=True) if slot is _ARRAY]

    @property
    def plain(self) -> bool:
        """Whether every leaf is an array."""
        return all(slot is _ARRAY for slot in self.statics)

    @property
    def mutables(self) -> list[Any]:
        """The other leaves, if they could change after a trace."""
        return [x for x in self.statics if x is not _ARRAY and not isinstance(x, _IMMUTABLE)]

    def same_as(self, other: "Template") -> bool:
        """Whether a function traced with one is valid for the other. What can mutate counts as new."""
        return self is other or (
            self.treedef == other.treedef
            and self.orders == other.orders
            and all(
                a is b is _ARRAY or (isinstance(a, _IMMUTABLE) and type(a) is type(b) and a == b)
                for a, b in zip(self.statics, other.statics, strict=True)
            )
        )


def is_operand(value: Any) -> bool:
    """Whether a leaf of data is an argument of the program. All others are static."""
    return is_array(value) or is_number(value)


def is_integer(dtype: Any) -> bool:
    return jax.dtypes.issubdtype(dtype, np.integer)


def read_operands(tree: PyTree, real: np.dtype, types: Sequence[Any]) -> tuple[Template, Leaves]:
    """The structure of `p` or `state`, and its arrays as a program takes them. `types` are those they had."""
    template, leaves = Template.split(tree, is_operand)
    types = types if len(types) == len(leaves) else [None] * len(leaves)
    return template, [as_operand(x, real, before) for x, before in zip(leaves, types, strict=True)]


def as_operand(value: Any, real: np.dtype, before: Any = None) -> AnyArray:
    """A leaf of data as a program takes it. Whole numbers do not change the type that it had `before`."""
    if not is_array(value):
        if isinstance(value, complex) or (before is not None and jnp.issubdtype(before, jnp.complexfloating)):
            return np.asarray(value, np.promote_types(real, np.complex64))
        was_real = before is not None and jnp.issubdtype(before, jnp.inexact)
        if isinstance(value, int) and not (was_real and abs(value) <= _largest_integer(real)):
            integer = jax.dtypes.canonicalize_dtype(int)
            if abs(value) <= np.iinfo(integer).max:
                return np.asarray(value, integer)
        return np.asarray(value, real)
    if is_key(value):
        return value
    dtype = jax.dtypes.canonicalize_dtype(value.dtype)
    was_real = before is not None and before == real
    if was_real and isinstance(value, np.ndarray) and dtype.kind == "i" and holds(real, value):
        return value.astype(real)
    return cast(value, real if dtype.kind in "iu" and not holds(dtype, value) else dtype)


def holds(dtype: np.dtype, integers: AnyArray) -> bool:
    """Whether this type has each of these integers exactly, as far as can be seen."""
    limit = _largest_integer(dtype)
    if _largest_integer(integers.dtype) <= limit or not integers.size or namespace(integers) is not np:
        return True
    return -limit <= int(np.asarray(integers).min()) and int(np.asarray(integers).max()) <= limit


@functools.cache
def _largest_integer(dtype: np.dtype) -> int:
    return np.iinfo(dtype).max if dtype.kind in "iu" else 2 ** (np.finfo(dtype).nmant + 1)


# The types that the functions see


_MOST_GROUPS = 16  # of arrays of one kind, each of which costs a trace if some must keep their type
_ARITHMETIC = ("add", "sub", "neg", "mul", "square", "integer_pow", "dot_general", "cum", "reduce_sum")
_ON_BITS = ("and", "or", "xor", "not", "shift_", "bitcast_", "random_", "population_count", "clz")


def traced_on_reals(
    trace: Callable[[list[np.dtype]], Roots], p: Leaves, unknowns: np.dtype, real: np.dtype
) -> tuple[Roots, list[np.dtype]]:
    """`trace(types)`, where the types make a real number of as much of `p` as possible; and those types.

    An array stays an integer only if the functions need that, as of an index, or if floats cannot hold it. It
    is then widened for arithmetic, unless that is on bits. The program converts, so that no image is copied.
    """
    types = [x.dtype for x in p]
    wanted = {}
    for place, x in enumerate(p):
        if is_inexact(x):
            with jax.numpy_dtype_promotion("standard"):
                wanted[place] = np.dtype(jax.dtypes.canonicalize_dtype(jnp.promote_types(x.dtype, unknowns)))
        elif is_integer(x.dtype) and holds(real, x):
            wanted[place] = real
    roots, types = _widest(trace, None, types, wanted)

    integer = np.dtype(jax.dtypes.canonicalize_dtype(int))
    narrow = [place for place, x in enumerate(p) if is_integer(types[place]) and x.dtype != integer]
    wrapping = _types_in(roots, _ARITHMETIC) - _types_in(roots, _ON_BITS) if narrow else set()
    wanted = {x: integer for x in narrow if types[x] in wrapping and np.can_cast(types[x], integer)}
    return _widest(trace, roots, types, wanted)


def _widest(
    trace: Callable[[list[np.dtype]], Roots],
    roots: Roots | None,
    types: list[np.dtype],
    wanted: Mapping[int, np.dtype],
) -> tuple[Roots, list[np.dtype]]:
    """With as many of the `wanted` types as can be traced. Any `roots` are those for `types`."""

    def attempt(places: Sequence[int]) -> tuple[Roots, list[np.dtype]] | None:
        trial = list(types)
        for place in places:
            trial[place] = wanted[place]
        with contextlib.suppress(Exception):
            found = trace(trial)
            if any(any(root.reads[0]) for root in found.values()):  # or else it may have caught an error
                return found, trial
        return None

    changes = [place for place, dtype in wanted.items() if dtype != types[place]]
    if changes and (all_changed := attempt(changes)):
        return all_changed
    roots = roots or trace(types)  # which raises if the failure had another cause
    if len(changes) <= 1:
        return roots, types
    for integers in (False, True):
        places = [place for place in changes if is_integer(types[place]) == integers]
        for first in range(min(len(places), _MOST_GROUPS)):
            roots, types = attempt(places[first::_MOST_GROUPS]) or (roots, types)
    return roots, types


def _types_in(roots: Roots, primitives: tuple[str, ...]) -> set[Any]:
    found = (x for root in roots.values() for x in equations(root.closed))
    return {x.aval.dtype for step in found if step.primitive.name.startswith(primitives) for x in step.invars}


@contextlib.contextmanager
def allowing_real_labels(p: Leaves) -> Iterator[None]:
    """`one_hot` gives the same for floats, but would warn a user who has passed integers."""
    with contextlib.ExitStack() as stack:
        if not all(map(is_inexact, p)):
            stack.enter_context(warnings.catch_warnings())
            warnings.filterwarnings("ignore", "jax.nn.one_hot input")
        yield


# Narrowing to 32 bits


_ROUNDING = float(np.finfo(np.float32).eps) / 2  # relative
_TINY = float(np.finfo(np.float32).tiny)
_LOST = 1e-4  # the share of their range by which values may be rounded
_NOISE = 1e-13  # a relative range below which `float64` values differ only by their own rounding
_OFFSET = 1e4  # from this size, values that vary so little are times or frequencies
_FEWEST = 3  # values along an axis; any two may be close by chance

_REMEDY = (
    "Subtract an offset from it in NumPy first, or solve in float64: give a float64 u0, and under jit turn "
    "on jax_enable_x64."
)


def is_narrowed(given: Any, dtype: Any) -> bool:
    """Whether an array has real numbers that the 32 bits of `dtype` might not keep."""
    return (
        is_array(given)
        and not is_key(given)
        and given.dtype != dtype
        and given.dtype.kind in "iuf"
        and given.dtype.itemsize >= dtype.itemsize == 4
        and given.size > 0
        and namespace(given) is np
    )


def narrowing_loss(given: AnyArray, dtype: np.dtype, stacked: bool = False) -> str | None:
    """The end of a sentence that says what an array would lose as `dtype`, if that is its meaning.

    It is `stacked` if its first axis runs over separate fits or batches.
    """
    if not is_narrowed(given, dtype):
        return None
    array = np.asarray(given)
    if dtype.kind in "iu":
        too_large = f"has integers that do not fit the {dtype} of this solve. {_REMEDY}"
        return None if holds(dtype, array) else too_large
    if array.size >= _FEWEST and abs(array.flat[-1]) < _TINY and 0 < max(array.max(), -array.min()) < _TINY:
        return (
            f"has only values below {_TINY:.0e}, which are zero in the float32 of this solve. "
            "Scale it, or give a float64 u0."
        )
    for axis in range(stacked, array.ndim):
        if array.shape[axis] >= _FEWEST and (lost := _most_rounded(array.swapaxes(axis, -1))):
            size, error, extent = lost
            return (
                f"has {array.dtype} values near {size:.3g} that span {extent:.3g}, but this solve is in "
                f"float32, which rounds them by up to {error:.2g}. {_REMEDY} If their differences do not "
                "matter, convert it with `astype('float32')`."
            )
    return None


def _most_rounded(lines: np.ndarray) -> tuple[float, float, float] | None:
    """The size, rounding error and range of the largest line along the last axis that loses too much.

    A line is spared if another spans its values: it is then a level part of one quantity, as of an image.
    """
    with np.errstate(all="ignore"):
        # A few values clear most lines, and the rest of those is not read.
        first = 1.0 * lines[..., 0]  # as floats, whose differences cannot wrap
        suspect = np.True_
        for at in (-1, lines.shape[-1] // 2):
            suspect = suspect & ~(abs(lines[..., at] - first) >= _ROUNDING / _LOST * abs(first))
            if not suspect.any():
                return None
        values = lines[suspect].astype(float)
        low = np.fmin.reduce(values, axis=-1)
        high = np.fmax.reduce(values, axis=-1)
        size = np.fmax(-low, high)
        extent = high - low
        error = np.fmax.reduce(np.abs(values.astype(np.float32) - values), axis=-1)
        lost = (error > _LOST * extent) & (extent > _NOISE * size) & (error <= _ROUNDING * size)
        if not lost.any():
            return None
        worst = np.argmax(np.where(lost, size, 0))
        lows = np.fmin.reduce(lines, axis=-1)
        highs = np.fmax.reduce(lines, axis=-1)
        spanned = (lows <= high[worst]) & (highs >= low[worst]) & (_LOST * (highs - lows) > error[worst])
    return None if size[worst] < _OFFSET and spanned.any() else (size[worst], error[worst], extent[worst])


def loses_differences(traced: AnyArray, dtype: Any) -> AnyArray:
    """Whether these are integers that would do so as floats of this type. It is False if no values could."""
    if not (is_integer(traced.dtype) and dtype.kind == "f" and traced.size):
        return False
    if _largest_integer(traced.dtype) <= _largest_integer(dtype):
        return False
    size = abs(traced).max()
    extent = traced.max().astype(dtype) - traced.min().astype(dtype)
    return (size.astype(dtype) >= _largest_integer(dtype)) & (_LOST * extent < np.finfo(dtype).eps * size)
