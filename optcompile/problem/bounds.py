"""Read and check bounds, masks, `fixed` and multipliers, from a prefix of a structure or by name."""

import copy
import functools
import operator
from collections.abc import Callable, Collection, Iterator, KeysView, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from optcompile.base.arrays import (
    AnyArray,
    Leaves,
    PyTree,
    flatten_real,
    leaf_names,
    make_complex,
    namespace,
    real_dtype,
)
from optcompile.problem.conversion import (
    Axes,
    any_visible,
    axes_in,
    axes_of,
    check_labels,
    column_names,
    is_number,
    numeric_shape,
    read_aligned,
    read_columns,
)
from optcompile.problem.model import Inputs, Model
from optcompile.problem.names import ANY, Names, element_names, element_ranges
from optcompile.problem.tracing import Box

# From an array, the shape for one fit and the array's name, to that array with a leading axis of fits.
Stacking = Callable[[AnyArray, tuple[int, ...], str], AnyArray]


def snapshot(tree: PyTree) -> PyTree:
    """A copy of a bound or a mask that later writes cannot reach."""
    tree = list(tree) if isinstance(tree, KeysView) else tree
    return jax.tree.map(lambda x: x if isinstance(x, jax.Array) else copy.deepcopy(x), tree)


def spread_box(
    lb: PyTree, ub: PyTree, tree: PyTree, axes: Sequence[Axes], stacking: Stacking | None = None
) -> Box:
    """`lb` and `ub` for each leaf of the unknowns, as `spread` gives them."""
    if not any(axes):
        check_labels(axes_in((lb, ub)), "lb and ub")
    lows = spread(lb, tree, -np.inf, "lb", "u0", axes, stacking)
    return lows, spread(ub, tree, np.inf, "ub", "u0", axes, stacking)


def open_box(likes: Leaves) -> Box:
    """Bounds that hold nothing back, for arrays like these."""
    pairs = [round_inwards(np.full(x.shape, -np.inf), np.full(x.shape, np.inf), x.dtype) for x in likes]
    return [low for low, _ in pairs], [high for _, high in pairs]


def checked_limits(lows: Leaves, highs: Leaves, tree: PyTree, names: tuple[str, str]) -> Box:
    """The lower and upper limits of each leaf of `tree`, in that leaf's type."""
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
        crossed = namespace(low, high) is np and np.asarray(low) > np.asarray(high)
        if np.any(crossed):
            index = tuple(int(i) for i in np.argwhere(crossed)[0])
            raise ValueError(
                f"{names[0]} > {names[1]}{where}{f' at index {list(index)}' if index else ''}: "
                f"{np.asarray(low)[index]} > {np.asarray(high)[index]}. Swap them, or make them equal."
            )
        pairs.append(round_inwards(low, high, leaf.dtype))
    return [low for low, _ in pairs], [high for _, high in pairs]


def round_inwards(low: AnyArray, high: AnyArray, dtype: np.dtype) -> tuple[AnyArray, AnyArray]:
    """The limits in `dtype`, never wider than as given: a bound is hard to the last bit."""
    xp = namespace(low, high)
    real = real_dtype(dtype)
    low = xp.asarray(low)
    high = xp.asarray(high)

    def nudged(value: AnyArray, outside: AnyArray, towards: float) -> AnyArray:
        fixed = value if xp is np else jax.lax.stop_gradient(value)  # nextafter has no derivative
        with np.errstate(invalid="ignore"):
            return value + xp.where(outside, xp.nextafter(fixed, real.type(towards)) - fixed, real.type(0))

    with np.errstate(over="ignore"):
        near_low = low.astype(real, copy=False)
        near_high = high.astype(real, copy=False)
    if max(low.dtype.itemsize, high.dtype.itemsize) > real.itemsize:
        inner_low = nudged(near_low, near_low < low, np.inf)
        inner_high = nudged(near_high, near_high > high, -np.inf)
        fits = inner_low <= inner_high  # or else no number lies between them, and both become the nearest
        near_high = xp.where(fits, inner_high, near_low)
        near_low = xp.where(fits, inner_low, near_low)
    if dtype.kind == "c":
        return make_complex(near_low, near_low), make_complex(near_high, near_high)
    return near_low, near_high


def read_flags(
    flags: PyTree,
    tree: PyTree,
    default: bool,
    name: str,
    target: str,
    axes: Sequence[Axes] = (),
    stacking: Stacking | None = None,
) -> Leaves:
    """A boolean array for each leaf of `tree`."""
    arrays = spread(flags, tree, default, name, target, axes, stacking)
    if any(array.dtype != bool for array in arrays):
        raise TypeError(f"{name} must hold booleans, not {flags!r:.60}; write True or False for each entry.")
    return arrays


def used_points(mask: PyTree, present: PyTree, residual: PyTree, stacking: Stacking | None = None) -> PyTree:
    """Flags shaped like the residuals: which are not masked, and are among any that are `present`."""
    flags = read_flags(mask, residual, True, "mask", "the residual", (), stacking)
    used = jax.tree.unflatten(jax.tree.structure(residual), flags)
    return used if present is None else jax.tree.map(operator.and_, present, used)


def read_fixed(fixed: PyTree, model: Model, axes: Sequence[Axes]) -> Leaves | None:
    """The unknowns that a solver holds, from names or a boolean prefix. They include those that are tied."""
    tied = model.ties.flags if model.ties else None
    if fixed is None:
        return tied
    listed = [fixed] if isinstance(fixed, str) else fixed
    is_list = isinstance(listed, Collection) and not isinstance(listed, Mapping | jax.Array)
    if is_list and getattr(listed, "ndim", 1) == 1 and all(isinstance(x, str) for x in listed):
        names = Names(model.unknowns.tree, axes)
        flags = [np.zeros(x.shape, bool) for x in model.unknowns.likes]
        for name in map(str, listed):
            places = names.select(name)
            if not places:
                raise ValueError(f"fixed names {name!r}, which is not in u0; {names.hint(name)}.")
            for place in places:
                for leaf in place.leaves:
                    flags[leaf][place.index] = True
    else:
        flags = read_flags(fixed, model.unknowns.tree, False, "fixed", "u0", axes)
    flags = model.unknowns.join(flags)
    if tied is None:
        return flags
    if any(any_visible(np.any, x & y) for x, y in zip(flags, tied, strict=True)):
        raise ValueError("An unknown is both in fixed and in tied; leave it out of one of them.")
    return [x | y for x, y in zip(flags, tied, strict=True)]


def check_fixed(model: Model, inputs: Inputs) -> None:
    """Refuse to hold an unknown outside its bounds. The start and the bounds may have an axis of fits."""
    if inputs.box is None or inputs.fixed is None:
        return
    for leaf, arrays in enumerate(zip(inputs.u0, *inputs.box, inputs.fixed, strict=True)):
        if namespace(*arrays) is not np or arrays[0].dtype.kind == "c":
            continue
        u, low, high, held = map(np.asarray, arrays)
        held = held & ~model.ties.flags[leaf] if model.ties else held
        # A start on its bound may be one number away from it, since bounds are rounded inwards.
        outside = held & ((np.nextafter(u, low) < low) | (np.nextafter(u, high) > high))
        if outside.any():
            at = outside.argmax()
            u, low, high = np.broadcast_arrays(u, low, high)
            name = element_names(model.unknowns.tree)[element_ranges(model.u)[leaf][at % model.u[leaf].size]]
            raise ValueError(
                f"fixed holds {name} at {u.flat[at]}, outside its bounds {low.flat[at]} and {high.flat[at]}. "
                f"Change its value in u0, or give it no bound with {{{name!r}: None}} in lb or ub."
            )


def read_constraint_bounds(lower: PyTree, upper: PyTree, model: Model) -> tuple[AnyArray, AnyArray] | None:
    """`lcons` and `ucons` as vectors."""
    if not model.constrained:
        return None
    tree = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, model.real), model.constraints)
    if jax.tree.leaves(tree)[0] is tree and tree.shape == ():  # one constraint, with limits as [0.0]
        lower, upper = (
            x[0] if numeric_shape(x) == (1,) or getattr(x, "shape", ()) == (1,) else x for x in (lower, upper)
        )
    lows = spread(lower, tree, -np.inf, "lcons", "cons(u, p)")
    highs = spread(upper, tree, np.inf, "ucons", "cons(u, p)")
    lows, highs = checked_limits(lows, highs, tree, ("lcons", "ucons"))
    xp = namespace(*lows, *highs)
    return flatten_real(lows, model.real, xp), flatten_real(highs, model.real, xp)


def read_multipliers(given: PyTree, model: Model) -> AnyArray | None:
    """As `Inputs` holds them."""
    if not model.constrained:
        if given is not None:
            raise ValueError("multipliers belong to constraints; give cons too, or leave them out.")
        return None
    if given is None:
        return np.full(model.constraint_count, np.nan, model.real)
    leaves = spread(given, model.constraints, 0.0, "multipliers", "cons(u, p)")
    xp = namespace(*leaves)
    vector = flatten_real(leaves, model.real, xp)
    if xp is np and not np.isfinite(vector).all():
        raise ValueError(f"multipliers must be finite, not {given!r:.60}; leave them out for a cold start.")
    return model.signed(vector)


# From what the user gave to an array for each leaf


class _Entry(NamedTuple):
    """A value for a leaf, or for the part of one at an `index`."""

    leaf: int
    index: tuple[int, ...]  # type: ignore[assignment]
    value: Any
    name: str
    target: str
    breadth: int  # the number of leaves that the user gave this value to, or to each match of its name
    stars: int = 0  # in its name


class _Place(NamedTuple):
    """A node of the pytree that is spread over, and what the user calls it and the value for it."""

    node: PyTree
    first: int  # the number of its first leaf
    name: str
    target: str


def children_of(node: PyTree) -> dict[Any, PyTree]:
    pairs = jax.tree.leaves_with_path(node, is_leaf=lambda x: x is not node)
    return {next(getattr(k, a) for a in ("key", "name", "idx") if hasattr(k, a)): x for (k,), x in pairs}


def spread(
    prefix: PyTree,
    tree: PyTree,
    default: Any,
    name: str,
    target: str,
    axes: Sequence[Axes] = (),
    stacking: Stacking | None = None,
) -> Leaves:
    """One array for each leaf of `tree`, of that leaf's shape. Of two entries for it, the narrower counts.

    Args:
        prefix: What the user gave.
        tree: The shapes and types that it applies to.
        default: For what `prefix` leaves out, or gives as None.
        name: Of `prefix`, for errors.
        target: Of `tree`.
        axes: The labels of each leaf.
        stacking: In a batch, what takes an entry that may vary from fit to fit.
    """
    likes = jax.tree.leaves(tree)
    arrays: Leaves = [None] * len(likes)
    entries = _entries(prefix, _Place(tree, 0, name, target), axes, stacking is not None)
    seen: dict[Any, _Entry] = {}
    for entry in sorted(entries, key=lambda x: (len(x.index), -x.breadth, -x.stars)):
        leaf = entry.leaf
        index = entry.index
        shape = likes[entry.leaf].shape
        other = seen.setdefault((leaf, index, entry.breadth, entry.stars), entry)
        if other is not entry:
            raise ValueError(f"{other.name} and {entry.name} name the same part of {target}; give only one.")
        value = _without_none(entry.value, default)
        wanted = axes[leaf] if axes and not index else ()
        value = read_aligned(value, entry.name, wanted, default, copy=stacking is None)
        value = _shaped(value, shape[len(index) :], entry, stacking)
        if index:
            whole = np.broadcast_to(default, shape) if arrays[leaf] is None else arrays[leaf]
            value = _with_part(whole, index, value, shape)
        arrays[leaf] = value
    pairs = zip(arrays, likes, strict=True)
    return [np.broadcast_to(default, like.shape) if x is None else x for x, like in pairs]


def _entries(prefix: PyTree, place: _Place, axes: Sequence[Axes], stacked: bool) -> Iterator[_Entry]:
    node, first, name, target = place
    leaves = jax.tree.leaves(node)
    if not leaves:
        return
    single = leaves[0] is node
    children = {} if single else children_of(node)
    names = functools.cache(lambda: Names(node, axes[first : first + len(leaves)]))
    given = prefix if isinstance(prefix, Mapping) else None if single else _keyed(prefix, place, names)
    if given is None:
        listed = hasattr(prefix, "__array__") or type(prefix) in (list, tuple)
        scalar = prefix is None or is_number(prefix) or isinstance(prefix, bool)
        if not (single or scalar or getattr(prefix, "ndim", None) == 0 or (stacked and listed)):
            raise ValueError(
                f"{name} = {prefix!r:.60} does not match the structure of {target}, which has the entries "
                f"{list(children)!r:.200}; give a scalar, or a dict with some of those keys."
            )
        yield from (_Entry(first + i, (), prefix, name, target, len(leaves)) for i in range(len(leaves)))
        return
    start = first
    for key, child in children.items():
        if key in given:
            inner = _Place(child, start, f"{name}[{key!r}]", f"{target}[{key!r}]")
            yield from _entries(given[key], inner, axes, stacked)
        start += len(jax.tree.leaves(child))
    for key in (key for key in given if key not in children):
        found = names().select(key) if isinstance(key, str) else None
        if not found:
            raise ValueError(f"{name} has the unknown key {key!r} for {target}; {names().hint(str(key))}.")
        if isinstance(given[key], Mapping):
            raise ValueError(f"{name}[{key!r}] is a dict; after a dotted name, give a number or an array.")
        for part in found:
            for leaf in part.leaves:
                yield _Entry(
                    leaf=first + leaf,
                    index=part.index,
                    value=given[key],
                    name=f"{name}[{key!r}]",
                    target=key,
                    breadth=len(part.leaves),
                    stars=key.count(ANY),
                )


def _keyed(prefix: PyTree, place: _Place, names: Callable[[], Names]) -> Mapping[Any, Any] | None:
    """The values for the children of a container, by their keys or names. None if it is one value for all."""
    node = place.node
    if isinstance(node, list | tuple) and type(prefix) in (list, tuple):
        return dict(zip(children_of(node), prefix, strict=True)) if len(prefix) == len(node) else None
    if type(prefix) is type(node):
        return children_of(prefix)
    if column_names(prefix):
        return read_columns(prefix, place.name)
    axes = axes_of(prefix)
    labels = axes[0].labels if len(axes) == 1 else None
    if labels is not None and labels.is_unique:
        by_name = any(isinstance(label, str) and names().select(label) for label in labels)
        return dict(zip(labels, np.asarray(prefix).tolist(), strict=True)) if by_name else None
    return None


def _without_none(value: Any, default: Any) -> Any:
    if isinstance(value, np.ndarray) and value.dtype == object:
        value = value.tolist()
    elif hasattr(value, "fillna") and getattr(value, "dtype", None) == np.dtype(object):
        return value.where(np.not_equal(np.asarray(value), np.array(None)), default)
    if isinstance(value, list | tuple):
        return [_without_none(item, default) for item in value]
    return default if value is None else value


def _shaped(value: AnyArray, shape: tuple[int, ...], entry: _Entry, stacking: Stacking | None) -> AnyArray:
    if stacking is not None and value.ndim:
        return stacking(value, shape, entry.name)
    if value.shape == shape:
        return value
    if not value.ndim:
        return namespace(value).broadcast_to(value, shape)
    raise ValueError(
        f"{entry.name} has shape {value.shape}, but {entry.target} has shape {shape}; "
        "give a scalar or an array of that shape."
    )


def _with_part(whole: AnyArray, index: tuple[int, ...], part: AnyArray, shape: tuple[int, ...]) -> AnyArray:
    """A copy with that part replaced. Either may have a leading axis of fits."""
    xp = namespace(whole, part)
    rest = len(shape) - len(index)
    fits = max(whole.shape[: whole.ndim - len(shape)], part.shape[: part.ndim - rest], key=len)
    whole = xp.array(xp.broadcast_to(whole, fits + shape), xp.result_type(whole, part))
    where = (..., *index, *[slice(None)] * rest)
    if xp is not np:
        return whole.at[where].set(part)
    whole[where] = part
    return whole
