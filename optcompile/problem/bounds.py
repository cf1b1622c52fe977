"""Spread bounds, masks and `fixed` over the leaves they apply to, and check them."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from optcompile.base.arrays import (
    Array,
    PyTree,
    flatten_real,
    is_array,
    leaf_names,
    make_complex,
    namespace,
    real_dtype,
)
from optcompile.problem.inputs import any_visible, is_number, numeric_shape, owned


def children_of(node: PyTree) -> dict[Any, PyTree]:
    pairs = jax.tree.leaves_with_path(node, is_leaf=lambda x: x is not node)
    return {next(getattr(k, a) for a in ("key", "name", "idx") if hasattr(k, a)): x for (k,), x in pairs}


def without_none(value: Any, default: Any) -> Any:
    if isinstance(value, np.ndarray) and value.dtype == object:
        value = value.tolist()
    if isinstance(value, list | tuple):
        return [without_none(item, default) for item in value]
    return default if value is None else value


def spread(prefix: PyTree, tree: PyTree, default: Any, name: str, target: str = "u0") -> list[Array]:
    """One array for each leaf of `tree`, of that leaf's shape, from a prefix of its structure."""
    leaves = jax.tree.leaves(tree)
    if not leaves:
        return []
    scalar = prefix is None or is_number(prefix) or isinstance(prefix, bool | np.bool_)
    if scalar or (is_array(prefix) and prefix.ndim == 0):
        value = owned(default if prefix is None else prefix, name)
        return [namespace(value).broadcast_to(value, leaf.shape) for leaf in leaves]
    if leaves[0] is tree:
        if isinstance(prefix, Mapping):
            raise ValueError(f"{name} is a dict, but {target} is an array; give a scalar or an array.")
        value = owned(without_none(prefix, default), name)
        if value.shape != tree.shape:
            raise ValueError(
                f"{name} has shape {value.shape}, but {target} has shape {tree.shape}; "
                "give a scalar or an array of that shape."
            )
        return [value]
    children = children_of(tree)
    if isinstance(prefix, Mapping):
        given = dict(prefix)
    elif isinstance(tree, list | tuple) and type(prefix) in (list, tuple) and len(prefix) == len(tree):
        given = dict(zip(children, prefix, strict=True))
    elif type(prefix) is type(tree) and type(tree) not in (list, tuple):
        given = children_of(prefix)
    else:
        raise ValueError(
            f"{name} = {prefix!r:.60} does not match the structure of {target}, which has the entries "
            f"{list(children)}; give a scalar, or a dict with some of those keys."
        )
    if unknown := [key for key in given if key not in children]:
        raise ValueError(f"{name} has the unknown key {unknown[0]!r}; {target} has {list(children)}.")
    return [
        array
        for key, child in children.items()
        for array in spread(given.get(key), child, default, f"{name}[{key!r}]", f"{target}[{key!r}]")
    ]


def read_limits(
    lower: PyTree, upper: PyTree, tree: PyTree, names: tuple[str, str], target: str
) -> tuple[list[Array], list[Array]]:
    """Lower and upper limits for each leaf of `tree`, in that leaf's type."""
    lows = spread(lower, tree, -np.inf, names[0], target)
    highs = spread(upper, tree, np.inf, names[1], target)
    pairs = []
    for low, high, leaf, path in zip(lows, highs, jax.tree.leaves(tree), leaf_names(tree), strict=True):
        where = f" for {path}" if path else ""
        for name, limit, impossible in zip(names, (low, high), (np.inf, -np.inf), strict=True):
            if any_visible(np.isnan, limit):
                raise ValueError(f"{name} contains NaN{where}; use None or infinity for no limit.")
            if any_visible(np.isposinf if impossible > 0 else np.isneginf, limit.real):
                raise ValueError(f"{name} is {impossible}{where}, which nothing satisfies; flip its sign.")
            if limit.dtype.kind == "c" or (leaf.dtype.kind == "c" and any_visible(np.isfinite, limit)):
                raise ValueError(
                    f"{name} limits a complex value{where}, which has no order; leave that limit out, "
                    "or make the real and imaginary parts separate unknowns."
                )
        if namespace(low, high) is np and np.any(crossed := np.asarray(low) > np.asarray(high)):
            index = tuple(int(i) for i in np.argwhere(crossed)[0])
            raise ValueError(
                f"{names[0]} > {names[1]}{where}{f' at index {list(index)}' if index else ''}: "
                f"{np.asarray(low)[index]} > {np.asarray(high)[index]}. Swap them, or make them equal."
            )
        pairs.append(round_inwards(low, high, leaf.dtype))
    return [low for low, _ in pairs], [high for _, high in pairs]


def round_inwards(low: Array, high: Array, dtype: np.dtype) -> tuple[Array, Array]:
    """The limits in `dtype`, never wider than as given: a bound is hard to the last bit."""
    xp, real = namespace(low, high), real_dtype(dtype)
    low, high = xp.asarray(low), xp.asarray(high)
    with np.errstate(over="ignore"):
        near_low, near_high = low.astype(real, copy=False), high.astype(real, copy=False)
    if max(low.dtype.itemsize, high.dtype.itemsize) > real.itemsize:

        def nudged(value: Array, outside: Array, towards: float) -> Array:
            fixed = value if xp is np else jax.lax.stop_gradient(value)  # nextafter has no derivative
            with np.errstate(invalid="ignore"):
                return value + xp.where(
                    outside, xp.nextafter(fixed, real.type(towards)) - fixed, real.type(0)
                )

        in_low, in_high = (
            nudged(near_low, near_low < low, np.inf),
            nudged(near_high, near_high > high, -np.inf),
        )
        fits = in_low <= in_high
        near_low, near_high = xp.where(fits, in_low, near_low), xp.where(fits, in_high, near_low)
    if dtype.kind == "c":
        return make_complex(near_low, near_low), make_complex(near_high, near_high)
    return near_low, near_high


def read_flags(flags: PyTree, tree: PyTree, default: bool, name: str, target: str) -> list[Array]:
    """A boolean array for each leaf of `tree`."""
    arrays = spread(flags, tree, default, name, target)
    if any(array.dtype != bool for array in arrays):
        raise TypeError(f"{name} must hold booleans, not {flags!r:.60}; write True or False for each entry.")
    return arrays


def read_fixed(fixed: PyTree, tree: PyTree) -> list[Array]:
    """Which unknowns are held, from names or from a boolean prefix."""
    fixed = [fixed] if isinstance(fixed, str) else fixed
    if not (isinstance(fixed, list | tuple | set | frozenset) and all(isinstance(x, str) for x in fixed)):
        return read_flags(fixed, tree, False, "fixed", "u0")
    paths = leaf_names(tree)

    def covers(name: str, path: str) -> bool:
        return path == name or path.startswith(name + ".")

    for name in fixed:
        if not any(covers(name, path) for path in paths):
            known = f"its names are {paths}" if any(paths) else "it is a plain array, so pass booleans"
            raise ValueError(f"fixed names {name!r}, which is not in u0; {known}.")
    return [
        np.broadcast_to(any(covers(name, path) for name in fixed), leaf.shape)
        for path, leaf in zip(paths, jax.tree.leaves(tree), strict=True)
    ]


def read_constraint_bounds(lower: PyTree, upper: PyTree, like: PyTree, real: np.dtype) -> tuple[Array, Array]:
    """`lcons` and `ucons` as vectors, for constraints shaped `like` this."""
    tree = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, real), like)
    if jax.tree.leaves(tree)[0] is tree and tree.shape == ():  # one constraint, with limits as [0.0]
        lower, upper = (
            x[0] if numeric_shape(x) == (1,) or getattr(x, "shape", ()) == (1,) else x for x in (lower, upper)
        )
    lows, highs = read_limits(lower, upper, tree, ("lcons", "ucons"), "cons(u, p)")
    xp = namespace(*lows, *highs)
    return flatten_real(lows, real, xp), flatten_real(highs, real, xp)


def read_multipliers(given: PyTree, like: PyTree, real: np.dtype) -> Array:
    """`multipliers` as a vector, for constraints shaped `like` this."""
    leaves = spread(given, like, 0.0, "multipliers", "cons(u, p)")
    xp = namespace(*leaves)
    vector = flatten_real(leaves, real, xp)
    if xp is np and not np.isfinite(vector).all():
        raise ValueError(f"multipliers must be finite, not {given!r:.60}; leave them out for a cold start.")
    return vector
