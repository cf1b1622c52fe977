"""The user's own arrays, Series and tables, in a form that `jax.numpy` takes too.

A problem's functions are written for JAX, which refuses a Series, and has `.at` where NumPy has not. A
stand-in does what the user's object would, and where that fails, what a JAX array would.
"""

import contextlib
import contextvars
import functools
import sys
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optcompile.problem.conversion import column_names, is_labelled

_OPERATORS = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul")
_SPECIAL = ("getitem", "neg", "abs", "lt", "le", "gt", "ge", "eq", "ne")
_REDUCTIONS = ("argmax", "argmin", "max", "mean", "min", "prod", "std", "sum", "var")
_METHODS = (*(f"__{name}__" for name in _SPECIAL), *_REDUCTIONS, "clip", "cumprod", "cumsum", "dot", "round")
_ALIKE = 1e-4  # relative; two libraries' sums of `float32` differ by less

# What a labelled array has done otherwise than a bare one would. An exception might be caught by the user.
departures: contextvars.ContextVar[list[str]] = contextvars.ContextVar("departures")


class StandIn(np.ndarray):
    own: Any = None  # the user's object, unless NumPy has made this from another stand-in
    given_type: Any = None  # if these were integers

    @property
    def dtype(self) -> Any:  # type: ignore[override]
        """Code that goes by the type of its data, as of an image, is told the user's own."""
        asker = sys._getframe(1).f_globals.get("__name__", "").partition(".")[0]
        converting = self.given_type is None or asker in ("jax", "numpy", "optcompile")
        return np.asarray(self).dtype if converting else self.given_type

    @property
    def at(self) -> Any:
        return jnp.asarray(np.asarray(self)).at

    def __iter__(self) -> Iterator[Any]:
        return map(stand_in, np.asarray(self))

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        return stand_in(getattr(ufunc, method)(*map(unwrapped, inputs), **options))

    def _call(self, name: str, *args: Any, **options: Any) -> Any:
        try:
            result = getattr(unwrapped(self), name)(*map(unwrapped, args), **options)
        except Exception:
            return getattr(jnp.asarray(np.asarray(self)), name)(*args, **options)
        if result is not NotImplemented and any(is_labelled(unwrapped(x)) for x in (self, *args)):
            with contextlib.suppress(Exception):  # then the trace has failed too
                bare = getattr(np.asarray(self), name)(*map(_bare, args), **options)
                if not _alike(bare, _bare(result)):
                    departures.get().append(f"`{name.strip('_')}` of a {type(unwrapped(self)).__name__}")
        return stand_in(result)


def _alike(a: Any, b: Any) -> bool:
    return np.shape(a) == np.shape(b) and np.allclose(a, b, rtol=_ALIKE, atol=0, equal_nan=True)


def _bare(value: Any) -> Any:
    return np.asarray(value) if is_labelled(value) else value


for _name in [*_METHODS, *(f"__{side}{name}__" for name in _OPERATORS for side in ("", "r"))]:
    setattr(StandIn, _name, functools.partialmethod(StandIn._call, _name))
for _name in _OPERATORS:  # as for a JAX array, these make a new one
    setattr(StandIn, f"__i{_name}__", getattr(StandIn, f"__{_name}__"))


@jax.tree_util.register_pytree_node_class
class _Table(dict[Any, Any]):
    """A dict of columns whose length is that of a column."""

    def __len__(self) -> int:
        return len(next(iter(self.values())))

    def tree_flatten(self) -> tuple[Any, Any]:
        return tuple(self.values()), tuple(self.keys())

    @classmethod
    def tree_unflatten(cls, names: Any, columns: Any) -> "_Table":
        return cls(zip(names, columns, strict=True))


def unwrapped(value: Any) -> Any:
    if not isinstance(value, StandIn):
        return value
    return np.asarray(value) if value.own is None else value.own


def stand_in(own: Any) -> Any:
    """For an array of any library but JAX. Anything else, and a single number, is itself."""
    if isinstance(own, jax.Array) or not getattr(own, "ndim", 0):
        return own[()] if type(own) is np.ndarray else own
    array = np.asarray(own).view(StandIn)
    array.flags.writeable = False
    array.own = own
    return array


def standing_for(given: Any, read: Any) -> Any:
    """`read` is what a problem's functions see of a leaf that the user has `given`: NumPy's, or traced."""
    if column_names(given) is not None:
        return _Table({name: standing_for(given[name], column) for name, column in read.items()})
    if type(given) in (int, float, complex):
        return given
    if isinstance(read, jax.Array) or not hasattr(read, "dtype"):
        return read
    standing = stand_in(given.astype(read.dtype) if is_labelled(given) else read)
    if isinstance(standing, StandIn) and getattr(getattr(given, "dtype", None), "kind", "f") in "iu":
        standing.given_type = np.asarray(given).dtype
    return standing
