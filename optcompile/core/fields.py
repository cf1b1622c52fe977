"""The fields of a solver or a method: which are arguments of the program, and which are part of it."""

import dataclasses
import functools
import types
from collections.abc import Hashable
from typing import Any, ClassVar, Self, dataclass_transform

import jax
import numpy as np

from optcompile.base.arrays import AnyArray, cast, is_array, is_inexact, is_key
from optcompile.problem.fingerprint import freeze


def traced(default: Any) -> Any:
    """A field that is traced even where it holds integers, such as a seed."""
    return dataclasses.field(default=default, metadata={"traced": True})


class Static:
    """The values of the static fields, comparable whatever they are."""

    def __init__(self, values: dict[str, Any]) -> None:
        self.values = values
        self.key = freeze(values)

    def __hash__(self) -> int:
        return hash(self.key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Static) and other.key == self.key


@dataclass_transform(frozen_default=True, field_specifiers=(dataclasses.field,))
class Fields:
    """Makes each subclass a frozen dataclass and a pytree."""

    _names: ClassVar[tuple[str, ...]]

    def __init_subclass__(cls) -> None:
        dataclasses.dataclass(cls, frozen=True, init="__init__" not in cls.__dict__)
        cls._names = tuple(field.name for field in dataclasses.fields(cls))  # type: ignore[arg-type]
        jax.tree_util.register_pytree_with_keys(cls, cls._flatten, cls._unflatten)

    @functools.cached_property
    def _layout(self) -> tuple[tuple[str, ...], Static]:
        """The names of the fields that are leaves of the pytree, and the values of the others."""
        dynamic = []
        static = {}
        for field in dataclasses.fields(self):  # type: ignore[arg-type]
            value = getattr(self, field.name)
            if type(value) is int and "float" in str(field.type):
                value = self.__dict__[field.name] = float(value)
            if field.metadata.get("traced") or _is_dynamic(value):
                dynamic.append(field.name)
            else:
                static[field.name] = value
        return tuple(dynamic), Static(static)

    def _flatten(self) -> tuple[list[tuple[Any, Any]], Any]:
        return [(jax.tree_util.GetAttrKey(x), getattr(self, x)) for x in self._layout[0]], self._layout

    @classmethod
    def _unflatten(cls, layout: tuple[tuple[str, ...], Static], children: Any) -> Self:
        new = object.__new__(cls)  # no checks: the children may be tracers or placeholders
        new.__dict__.update(layout[1].values, _layout=layout, **dict(zip(layout[0], children, strict=True)))
        return new

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A pickle may hold what was derived from the fields, which is derived anew."""
        self.__dict__.update({x: value for x, value in state.items() if x not in ("_layout", "_split")})

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in self.__dict__.items() if name != "_layout"}


_PLAIN = (int, float, complex, str, np.number, np.bool_, type(None))
# Their code reads no global that a user would change.
_LIBRARIES = ("optcompile", "numpy", "ml_dtypes", "jax", "optax", "jaxopt")


def _from_library(module: Any) -> bool:
    return str(module).split(".")[0] in _LIBRARIES


def _is_plain(value: Any) -> bool:
    return isinstance(value, _PLAIN) or (isinstance(value, type) and _from_library(value.__module__))


def _is_dynamic(value: Any) -> bool:
    if type(value) in (tuple, list, dict):
        return bool(value) and all(map(_is_dynamic, value.values() if type(value) is dict else value))
    if isinstance(value, float | complex | Fields):
        return True
    return is_array(value) and not isinstance(value, np.integer)


def is_ours(kind: type) -> bool:
    return kind.__module__.startswith("optcompile.")


def structure(value: Any, dynamic: bool = False) -> Hashable:
    """What a program fixes of a method: the values of its static fields, and the places of its traced ones.

    Code counts for nothing here, nor does a user's class, since only a trace can tell what they compute.
    """
    if isinstance(value, Fields):
        base = next(filter(is_ours, type(value).__mro__))
        return base, *(structure(getattr(value, name), name in value._layout[0]) for name in value._names)
    if isinstance(value, tuple | list | dict):
        return tuple(structure(x, dynamic) for x in (value.items() if isinstance(value, dict) else value))
    if dynamic and not isinstance(value, str | None):
        return "traced"
    return "code" if holds_code(value) else freeze(value)


def holds_code(value: Any) -> bool:
    """Whether a field holds anything but plain values and arrays."""
    if isinstance(value, tuple | list | dict):
        return any(map(holds_code, value.values() if isinstance(value, dict) else value))
    return not (_is_plain(value) or is_array(value))


def is_constant(value: Any, depth: int = 16) -> bool:
    """Whether a solver is sure to compute tomorrow what it does today: it holds nothing that can change."""
    if isinstance(value, Fields) and is_ours(type(value)):
        parts = [getattr(value, name) for name in value._names]
    elif isinstance(value, tuple):
        parts = list(value)
    elif isinstance(value, functools.partial):
        parts = [value.func, *value.args, *value.keywords.values()]
    elif isinstance(value, types.FunctionType) and _from_library(value.__globals__.get("__name__")):
        parts = [*(value.__defaults__ or ()), *map(cell_contents, value.__closure__ or ())]
    else:
        return _is_plain(value)
    return depth > 0 and all(is_constant(part, depth - 1) for part in parts)


def as_argument(leaf: Any, real: np.dtype) -> AnyArray:
    """A traced field as the program takes it: in the solve's precision, or as a 32-bit integer."""
    array = leaf if isinstance(leaf, jax.Array) else np.array(leaf)
    if is_key(array) or array.dtype == bool:
        return array
    if is_inexact(array):
        return cast(array, np.promote_types(real, np.complex64) if array.dtype.kind == "c" else real)
    return cast(array, np.int32)


def cell_contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # not assigned yet
        return None
