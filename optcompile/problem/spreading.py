"""Spread a bound or a mask over the leaves it applies to, from a prefix of their structure or by name."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from optcompile.base.arrays import AnyArray, Leaves, PyTree, namespace
from optcompile.problem.conversion import column_names, is_number, read_columns
from optcompile.problem.labels import Axes, axes_of, read_aligned
from optcompile.problem.names import Names

# From an array, the shape for one fit and the array's name, to that array with a leading axis of fits.
Stacking = Callable[[AnyArray, tuple[int, ...], str], AnyArray]


class _Entry(NamedTuple):
    """A value for a leaf, or for the part of one at an `index`."""

    leaf: int
    index: tuple[int, ...]  # type: ignore[assignment]
    value: Any
    name: str
    target: str
    breadth: int  # the number of leaves that the user gave this value to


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
    for entry in sorted(entries, key=lambda x: (len(x.index), -x.breadth)):
        leaf, index, shape = entry.leaf, entry.index, likes[entry.leaf].shape
        if (other := seen.setdefault((leaf, index, entry.breadth), entry)) is not entry:
            raise ValueError(f"{other.name} and {entry.name} name the same part of {target}; give only one.")
        value, wanted = _without_none(entry.value, default), axes[leaf] if axes and not index else ()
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
    if not (leaves := jax.tree.leaves(node)):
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
        if not (isinstance(key, str) and (found := names().find(key))):
            raise ValueError(f"{name} has the unknown key {key!r} for {target}; {names().hint(str(key))}.")
        if isinstance(given[key], Mapping):
            raise ValueError(f"{name}[{key!r}] is a dict; after a dotted name, give a number or an array.")
        for leaf in found.leaves:
            yield _Entry(first + leaf, found.index, given[key], f"{name}[{key!r}]", key, len(found.leaves))


def _keyed(prefix: PyTree, place: _Place, names: Callable[[], Names]) -> Mapping[Any, Any] | None:
    """The values for the children of a container, by their keys or names. None if it is one value for all."""
    node = place.node
    if isinstance(node, list | tuple) and type(prefix) in (list, tuple):
        return dict(zip(children_of(node), prefix, strict=True)) if len(prefix) == len(node) else None
    if type(prefix) is type(node):
        return children_of(prefix)
    if column_names(prefix):
        return read_columns(prefix, place.name)
    if len(axes := axes_of(prefix)) == 1 and (labels := axes[0].labels) is not None and labels.is_unique:
        by_name = any(isinstance(label, str) and names().find(label) for label in labels)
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
    xp, rest = namespace(whole, part), len(shape) - len(index)
    fits = max(whole.shape[: whole.ndim - len(shape)], part.shape[: part.ndim - rest], key=len)
    whole = xp.array(xp.broadcast_to(whole, fits + shape), xp.result_type(whole, part))
    where = (..., *index, *[slice(None)] * rest)
    if xp is not np:
        return whole.at[where].set(part)
    whole[where] = part
    return whole
