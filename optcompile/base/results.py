"""What all results share: they pickle whole, and those of a batch can be indexed."""

import contextlib
import copy
from collections.abc import Callable
from typing import Any, Self

import jax
import numpy as np

from optcompile.base.arrays import PyTree, indexable, is_key
from optcompile.base.context import is_tracer, own_precision, precision
from optcompile.base.ordering import map_in_order

_WIDE = "wide leaves"  # in a state: for each field that has such arrays, which of its leaves they were


class Storable:
    """The base of a result whose fields are pytrees.

    Its 64-bit JAX arrays are stored as NumPy's, since JAX would load its own in 32 bits unless that mode is
    on.
    """

    def _fields_to_store(self) -> dict[str, PyTree]:
        return self.__dict__

    def __getstate__(self) -> dict[str, Any]:
        fields = self._fields_to_store()
        flags = {name: list(map(_is_wide, jax.tree.leaves(tree))) for name, tree in fields.items()}
        wide = {name: own for name, own in flags.items() if any(own)}
        return (
            fields | {name: _changed(np.asarray, fields[name], wide[name]) for name in wide} | {_WIDE: wide}
        )

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        for name, flags in self.__dict__.pop(_WIDE, {}).items():
            with precision(True):
                self.__dict__[name] = _changed(jax.device_put, state[name], flags)

    def __copy__(self) -> Self:
        """Its arrays stay where they are."""
        other = object.__new__(type(self))
        other.__dict__.update(self.__dict__)
        return other

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """Likewise."""
        other = object.__new__(type(self))
        other.__dict__.update(copy.deepcopy(self._fields_to_store(), memo))
        return other


def _is_wide(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) and not (is_tracer(leaf) or is_key(leaf)) and leaf.dtype.itemsize >= 8


def _changed(change: Callable[[Any], Any], tree: PyTree, flags: list[bool]) -> PyTree:
    chosen = iter(flags)
    return map_in_order(lambda leaf: change(leaf) if next(chosen) else leaf, tree)


# The leading axes of a batch's results, which run over its fits


def with_leading(tree: PyTree, axes: int, fits: tuple[int, ...]) -> PyTree:
    """With `fits` in the place of so many leading axes of each array."""
    if axes == len(fits) <= 1:
        return tree
    with own_precision():
        return jax.tree.map(lambda x: indexable(x).reshape(fits + x.shape[axes:]) if np.ndim(x) else x, tree)


def read_index(index: Any, fits: tuple[int, ...]) -> Any:
    """An index for the leading axes alone. JAX would clamp one that is out of range."""
    parts = index if isinstance(index, tuple) else (index,)
    if all(isinstance(x, int | np.integer | slice) or x is ... for x in parts):
        with contextlib.suppress(IndexError):
            np.broadcast_to(0, fits)[index]
            filler = [slice(None)] * (len(fits) + 1 - len(parts))
            return tuple(y for x in parts for y in (filler if x is ... else [x]))
        raise IndexError(f"There is no fit {index} in a batch of {' by '.join(map(str, fits))}.")
    return index
