"""The labels that pandas and xarray give to the axes of an array. A program goes by position alone."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import numpy as np

from optcompile.base.arrays import AnyArray, PyTree
from optcompile.problem.conversion import column_names, read_array


class Axis(NamedTuple):
    dimension: Any  # xarray's name for it, or None
    labels: Any  # a pandas `Index`, or None


Axes = tuple[Axis, ...]  # empty for an array without labels


def axes_of(value: Any) -> Axes:
    if hasattr(value, "iloc") and hasattr(value, "axes"):
        return tuple(Axis(None, labels) for labels in value.axes)
    if hasattr(value, "indexes") and hasattr(value, "dims"):
        return tuple(Axis(dimension, value.indexes.get(dimension)) for dimension in value.dims)
    return ()


def read_aligned(
    value: Any, name: str, wanted: Axes, missing: Any = None, target: str = "u0", copy: bool = False
) -> AnyArray:
    """As `read_array`, with the last axes in the order of those of `target`, which are `wanted`.

    Axes that share no label go by position. Labels that the value lacks get `missing`, or are refused if that
    is None.
    """
    if isinstance(value, list | tuple) and value and axes_of(value[0]):  # a row for each fit
        if not wanted:
            check_labels(axes_in(value), name, overlaps=False)
        value = [read_aligned(row, name, wanted, missing, target) for row in value]
    array, own = read_array(value, name, copy), axes_of(value) if wanted else ()
    if not wanted or len(own) < len(wanted):
        return array
    dimensions, last = [x.dimension for x in own], [x.dimension for x in wanted]
    if None not in last and set(last) <= set(dimensions):
        order = [dimensions.index(x) for x in [*(x for x in dimensions if x not in last), *last]]
        array, own = array.transpose(order), tuple(own[axis] for axis in order)
    for axis in range(-len(wanted), 0):
        given, labels = own[axis].labels, wanted[axis].labels
        if given is None or labels is None or given.equals(labels) or all(map(_is_default, (given, labels))):
            continue
        if not (known := given.isin(labels)).any():
            continue
        if not (known.all() and given.is_unique and (missing is not None or labels.isin(given).all())):
            raise ValueError(
                f"{name} has the labels {given.tolist()!r:.60}, but {target} has {labels.tolist()!r:.60}. "
                f"Use the labels of {target}, each once, or pass a NumPy array to go by position."
            )
        places = given.get_indexer(labels)
        array = np.take(array, places, axis)
        if (places < 0).any():
            array = np.where((places < 0).reshape(-1, *[1] * (-1 - axis)), missing, array)
    return array


def _is_default(labels: Any) -> bool:
    """Whether these are what pandas gives an array that came with none."""
    return labels.dtype.kind == "i" and np.array_equal(labels, np.arange(len(labels)))


def axes_in(tree: PyTree) -> list[Axis]:
    """Those with labels, of all arrays. The columns of a table go by name, so only its rows count."""
    labelled = filter(axes_of, jax.tree.leaves(tree))
    axes = (axes_of(leaf)[: 1 if column_names(leaf) else None] for leaf in labelled)
    return [axis for own in axes for axis in own if axis.labels is not None]


def _conflict(axes: Iterable[Axis], overlaps: bool) -> bool:
    groups: dict[Any, list[Any]] = {}  # for axes of one name and length: the first labels, and any others
    for dimension, labels in axes:
        group = groups.setdefault((dimension, len(labels)), [labels])
        if not labels.equals(group[0]):
            group.append(labels)
    for distinct in (set(map(tuple, group)) for group in groups.values() if len(group) > 1):
        sets = list(map(frozenset, distinct))
        if len(set(sets)) < len(sets) or (overlaps and len(frozenset().union(*sets)) < sum(map(len, sets))):
            return True
    return False


def check_labels(axes: Iterable[Axis], name: str, overlaps: bool = True) -> None:
    """Refuse axes with the same labels in different orders; with `overlaps`, also with some in common."""
    if _conflict(axes, overlaps):
        raise ValueError(
            f"Two arrays in {name} share labels, but have them in different orders or places. To pair "
            "them by label, write `y.reindex_like(x)`; to pair them by position, `y.to_numpy()`."
        )
