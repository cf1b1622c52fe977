"""A key that is equal for two jaxprs only if they compute the same thing, and its digest."""

import enum
import functools
import hashlib
import types
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any

import jax
import numpy as np
from jax.extend import core

from optcompile.base.arrays import is_array, is_key
from optcompile.base.primitives import CUSTOM_RULES

_IDLE_PARAMETERS = {"jit": "name", "reduce": "computation"}  # their jaxprs say all that is computed
_PRODUCTS = ("dot_general", "conv_general_dilated", "ragged_dot_general")  # their precision is a setting
_JAXPRS = (core.Jaxpr, core.ClosedJaxpr)


class Identity:
    """Compares by identity, and keeps the object alive so that its address is not reused."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Identity) and other.value is self.value


class Key:
    """A large key that is hashed once, and compared once with each equal one."""

    def __init__(self, parts: Hashable) -> None:
        self.parts = parts
        self._hash = hash(parts)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Key) or (other.parts is not self.parts and other.parts != self.parts):
            return False
        other.parts = self.parts  # so that comparing these two again is quick
        return True


def equations(jaxpr: Any) -> Iterator[Any]:
    """Every equation of a jaxpr and of the jaxprs within it."""
    for equation in jaxpr.eqns:
        yield equation
        for inner in core.jaxprs_in_params(equation.params):
            yield from equations(inner)


def fingerprint(closed: Any) -> Hashable:
    """The key of a closed jaxpr. Its own constants count by type alone, since they become arguments."""
    jaxpr = closed.jaxpr
    numbers: dict[Any, int] = {}

    def define(variables: Any) -> Hashable:
        for variable in variables:
            numbers[variable] = len(numbers)
        return tuple(variable.aval for variable in variables)

    def use(atoms: Any) -> Hashable:
        return tuple((x.aval, freeze(x.val)) if isinstance(x, core.Literal) else numbers[x] for x in atoms)

    def describe(equation: Any) -> Hashable:
        params = equation.params
        if equation.primitive.name in CUSTOM_RULES:
            params = {"call_jaxpr": params["call_jaxpr"]}
        elif equation.primitive.name in _IDLE_PARAMETERS:
            params = {**params, _IDLE_PARAMETERS[equation.primitive.name]: None}
        precision = None
        if equation.primitive.name in _PRODUCTS:
            precision = params["precision"]
            params = {**params, "precision": None}
        settings = _settings(equation.ctx, precision)
        return equation.primitive, use(equation.invars), freeze(params), settings, define(equation.outvars)

    return define(jaxpr.constvars), define(jaxpr.invars), tuple(map(describe, jaxpr.eqns)), use(jaxpr.outvars)


class _Settings(str):
    """Those of JAX under which an equation was traced and will be lowered, such as its random numbers'."""


@functools.lru_cache(64)
def _settings(context: Hashable, precision: Hashable) -> _Settings:
    return _Settings(f"{context!r} {precision!r}")


def freeze(value: Any) -> Any:
    """A hashable stand-in: arrays and jaxprs by content, and whatever cannot be compared by identity."""
    if isinstance(value, _JAXPRS):
        closed = value if hasattr(value, "consts") else core.ClosedJaxpr(value, [None] * len(value.constvars))
        return fingerprint(closed), freeze(closed.consts)
    if isinstance(value, int | float | complex):
        return type(value), repr(value)  # 1 == 1.0 == True and 0.0 == -0.0, but they compute differently
    if isinstance(value, tuple | list):
        return type(value).__name__, tuple(map(freeze, value))
    if isinstance(value, Mapping):
        return tuple((name, freeze(item)) for name, item in value.items())
    if isinstance(value, jax.core.Tracer):
        return Identity(value)
    if is_array(value) or type(value) is np.bool_:
        content = np.asarray(jax.random.key_data(jax.numpy.asarray(value)) if is_key(value) else value)
        return str(value.dtype), value.shape, hashlib.blake2b(content.tobytes()).digest()
    try:
        hash(value)
    except TypeError:
        return Identity(value)
    return type(value), value


# Digests, which outlast the process


# The packages whose code can end up in a program without being traced for its key.
PACKAGES = ("jax", "jaxlib", "numpy", "scipy", "optax", "jaxopt")
_KNOWN_MODULES = {"builtins", "abc", "ml_dtypes", "optcompile", *PACKAGES}

# The printed forms of these say all that there is to them.
_PLAIN = (str, bytes, int, float, enum.Enum, np.dtype, type(None), jax.core.ShapedArray, jax.lax.DotAlgorithm)


def partial_digest(key: Hashable, with_settings: bool = True) -> str:
    """Equal for the same computation in any process with the same software.

    What has no lasting name, such as a callback, counts only by its kind. JAX's settings, such as the
    precision of products, count only `with_settings`.
    """

    def kind(part: Any) -> str:
        return part.name if isinstance(part, core.Primitive) else type(part).__name__

    return hashlib.sha256(spell(key, kind, with_settings).encode()).hexdigest()


def spell(key: Hashable, name_of: Callable[[Any], str], with_settings: bool = True) -> str:
    """A key as text. `name_of` spells whatever is not plain."""

    def text(part: Any) -> str:
        if isinstance(part, Key):
            return text(part.parts)
        if isinstance(part, tuple):
            return f"({','.join(map(text, part))})"
        if isinstance(part, frozenset):
            return str(sorted(map(text, part)))
        if isinstance(part, _Settings):
            return part if with_settings else ""
        if isinstance(part, type | types.FunctionType) and is_known(part) and "<" not in part.__qualname__:
            return f"{part.__module__}.{part.__qualname__}"
        if is_known(type(part)) and isinstance(part, _PLAIN):
            return repr(part)
        if is_known(type(part)) and hasattr(part, "in_avals_flat"):  # the operation of a `call_hi_primitive`
            return text(freeze((part.params, part.in_avals_flat)))
        return name_of(part)

    return text(key)


def is_known(code: type | types.FunctionType) -> bool:
    return str(code.__module__).split(".")[0] in _KNOWN_MODULES
