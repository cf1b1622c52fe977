"""The one way in for an array, in whatever form a user holds it."""

import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optcompile.base.arrays import AnyArray, is_array, is_key, namespace
from optcompile.base.context import is_tracer

_WIDEST = {"f": np.dtype(float), "c": np.dtype(complex)}  # that XLA has


def is_number(value: Any) -> bool:
    return isinstance(value, numbers.Number) and not isinstance(value, bool)


def numeric_shape(value: Any) -> tuple[int, ...] | None:
    """The shape of a number or of nested, equally long lists of numbers; otherwise `None`."""
    if is_number(value) or (is_array(value) and value.ndim == 0 and not is_key(value)):
        return ()
    if type(value) not in (list, tuple) or not value:
        return None
    shapes = {numeric_shape(item) for item in value}
    shape = shapes.pop()
    return None if shapes or shape is None else (len(value), *shape)


def is_list_of_numbers(node: Any) -> bool:
    return type(node) is list and numeric_shape(node) is not None


def is_masked(value: Any) -> bool:
    """Whether NumPy's mask hides any element, in an array or in a list of them."""
    if isinstance(value, list | tuple):
        return not set(map(type, value)) <= {float, int, bool} and any(map(is_masked, value))
    return not (hasattr(value, "isna") or column_names(value)) and bool(np.ma.is_masked(value))


def column_names(value: Any) -> list[Any] | None:
    """Those of a data frame or of a structured array, such as a FITS table. None for anything else."""
    if hasattr(value, "columns") and hasattr(value, "to_numpy"):
        return list(value.columns)
    names = getattr(getattr(value, "dtype", None), "names", None)
    return names and list(names)


def read_columns(table: Any, name: str) -> dict[Any, Any]:
    """A table as a dict of its columns, in its own order."""
    names = column_names(table) or []
    if len(set(names)) < len(names) or len({isinstance(x, str) for x in names}) > 1:
        raise ValueError(
            f"{name} has the columns {names!r:.60}, which cannot be the keys of a dict; "
            "give each a string of its own for a name."
        )
    return {column: table[column] for column in names}


def read_array(value: Any, name: str, copy: bool = True) -> AnyArray:
    """An array of numbers or booleans that JAX takes. Later writes to `value` cannot reach a `copy`.

    What pandas marks as missing becomes NaN.
    """
    if isinstance(value, jax.Array):
        if not is_tracer(value) and value.is_deleted():
            raise ValueError(f"{name} holds a JAX array that was donated or deleted; pass a live array.")
        return value
    if type(value) is not np.ndarray and is_masked(value):
        raise TypeError(
            f"{name} holds a masked array, whose mask JAX would ignore. For masked data `y`, pass "
            "`y.filled(0)`, and leave its masked points out of a least-squares fit with `mask=~y.mask`."
        )
    if isinstance(value, list | tuple) and namespace(*jax.tree.leaves(value)) is jnp:
        return jnp.asarray(value)
    try:
        array = np.array(value, copy=copy or None)
        array = _from_objects(value, array) if array.dtype == object else array
    except (TypeError, ValueError) as error:
        if isinstance(value, list | tuple) and "inhomogeneous" in str(error):
            raise ValueError(
                f"{name} has rows of different lengths; pad them, and for data give a `mask`."
            ) from None
        raise TypeError(_no_numbers(value, name, "")) from error
    if (kind := array.dtype.kind) in "OSUTMm" or array.dtype.names:
        raise TypeError(_no_numbers(value, name, kind))
    if kind in _WIDEST and array.itemsize > _WIDEST[kind].itemsize:
        array = array.astype(_WIDEST[kind])
    elif not array.dtype.isnative:
        array = array.astype(array.dtype.newbyteorder("="))
    if copy:
        array.flags.writeable = False
    return array


def _from_objects(value: Any, objects: np.ndarray) -> np.ndarray:
    """Numbers that are held as Python objects, as those of a data frame with columns of several types are."""
    if hasattr(value, "isna"):
        objects = np.where(value.isna(), np.nan, objects)
    array = np.array(objects.tolist())
    return array.astype(float) if array.dtype == object else array


def _no_numbers(value: Any, name: str, kind: str) -> str:
    remedy = "convert it to a float array, or leave it out"
    if (kind or getattr(getattr(value, "dtype", None), "kind", "")) in ("M", "m"):
        remedy = "for times `t`, pass seconds since the first: `(t - t.min()) / np.timedelta64(1, 's')`"
    elif hasattr(value, "data_vars"):
        remedy = "pass a dict of the variables and coordinates that you need"
    found = value.dtype if hasattr(value, "dtype") else " ".join(repr(value).split())
    return f"{name} must hold numbers, but has {found!s:.60}; {remedy}."
