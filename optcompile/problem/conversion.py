"""Read `u0` and data, in whatever form a user holds them, as arrays that are the problem's own."""

import numbers
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from optcompile.base.arrays import (
    AnyArray,
    PyTree,
    is_array,
    is_inexact,
    is_key,
    leaf_names,
    namespace,
    real_dtype,
)
from optcompile.base.context import is_tracer, precision
from optcompile.base.ordering import map_in_order, order_like
from optcompile.base.units import check_units, units_in

_WIDEST = {"f": np.dtype(float), "c": np.dtype(complex)}  # that XLA has


class Axis(NamedTuple):
    """The labels that pandas or xarray give to an axis."""

    dimension: Any  # xarray's name for it, or None
    labels: Any  # a pandas `Index`, or None


Axes = tuple[Axis, ...]  # empty for an array without labels


# Pytrees


def read_unknowns(u0: PyTree, dtype: Any, like: PyTree = None) -> tuple[PyTree, list[np.dtype], list[Axes]]:
    """A copy of `u0`, whose floating-point arrays are the unknowns; the type to solve each in; their labels.

    Its dicts take the order of those in an earlier `u0` that it is `like`.
    """
    if type(u0) is np.ndarray and u0.dtype == float and dtype is None and u0.size and np.isfinite(u0).all():
        return read_array(u0, "u0"), [u0.dtype], [()]  # the usual case, in a tenth of the time
    untyped: set[int] = set()  # Python numbers and integers have no precision of their own
    axes: dict[int, Axes] = {}

    def is_leaf(node: Any) -> bool:
        return not isinstance(node, Mapping | list | tuple) or numeric_shape(node) is not None

    def convert(node: Any, name: str) -> Any:
        if node is None or not (numeric_shape(node) is not None or jax.tree_util.all_leaves([node])):
            return _map_named(lambda x, name: read_array(x, name) if is_inexact(x) else x, node, name)
        array = read_array(node, name)
        if not is_inexact(array) or not any(hasattr(x, "__array__") for x in jax.tree.leaves(node)):
            array = array if is_inexact(array) else read_array(array.astype(float), name)
            untyped.add(id(array))
        axes[id(array)] = axes_of(node)
        return array

    _refuse_nnx_variables(u0)
    start = _map_named(convert, u0, "u0", is_leaf)
    order_like(start, like)
    leaves = list(filter(is_inexact, jax.tree.leaves(start)))
    if sum(leaf.size for leaf in leaves) == 0:
        raise ValueError(
            f"u0 is empty: {u0!r:.60} holds no unknowns. Give at least one number; "
            "within a module or dataclass, only floating-point arrays count."
        )
    if any(any_visible(lambda x: ~np.isfinite(x), leaf) for leaf in leaves):
        raise ValueError("u0 contains NaN or infinity; give a finite starting value for every unknown.")
    if dtype is not None and not jnp.issubdtype(dtype, jnp.inexact):
        raise TypeError(f"dtype must be a floating-point type such as 'float32', not {dtype!r}.")
    typed = [real_dtype(leaf.dtype) for leaf in leaves if id(leaf) not in untyped]
    default = max(typed, key=lambda t: t.itemsize, default=np.dtype(float))

    def solved_in(leaf: AnyArray) -> np.dtype:
        own = default if id(leaf) in untyped else leaf.dtype
        wanted = np.dtype(own if dtype is None else dtype)
        wanted = wanted if wanted.isnative else wanted.newbyteorder("=")
        return np.promote_types(wanted, np.complex64) if leaf.dtype.kind == "c" else wanted

    return start, [solved_in(leaf) for leaf in leaves], [axes.get(id(leaf), ()) for leaf in leaves]


def _refuse_nnx_variables(u0: PyTree) -> None:
    def kinds(node: Any) -> set[str]:
        return {kind.__name__ for kind in type(node).__mro__ if kind.__module__.startswith("flax.nnx")}

    for path, node in jax.tree.leaves_with_path(u0, is_leaf=lambda node: "Variable" in kinds(node)):
        if "Variable" in kinds(node) and "Param" not in kinds(node):
            raise TypeError(
                f"u0{jax.tree_util.keystr(path)} is a Flax NNX {type(node).__name__}, not a parameter: it "
                "would be optimised or lost. Use `graph, params, rest = nnx.split(model, nnx.Param, ...)`, "
                "then pass `params` as u0 and `state=rest`."
            )


def read_data(tree: PyTree, name: str, like: PyTree = None) -> PyTree:
    """Copy `p` or `state`: lists of numbers and columns become arrays, and tables become dicts.

    A table keeps the order of its columns. A dict keeps its order too, unless it is `like` an earlier one
    and takes that one's: it may have been through JAX, which sorts it.
    """
    tables = set()
    foreign = []

    def convert(node: Any, name: str) -> Any:
        if type(node) is not np.ndarray or node.dtype.names:
            foreign.append(node)
            if column_names(node) is not None:
                columns = read_columns(node, name)
                table = {key: read_array(x, f"{name}[{key!r}]") for key, x in columns.items()}
                tables.add(id(table))
                return table
            is_static = isinstance(node, np.bool_ | str) or not hasattr(node, "__array__")
            if is_static and type(node) is not list:
                return node
        return read_array(node, name)

    data = _map_named(convert, tree, name, is_list_of_numbers)
    if foreign:
        check_labels(axes_in(foreign), name)
        check_units(units_in(foreign), name)
    if like is not None:
        order_like(data, like, tables)
    return data


def _map_named(
    fn: Callable[[Any, str], Any], tree: PyTree, name: str, is_leaf: Callable[[Any], bool] | None = None
) -> PyTree:
    """`fn(leaf, name)` for each leaf. Paths take time, so they join the name only if it raises an error."""
    try:
        return map_in_order(lambda leaf: fn(leaf, name), tree, is_leaf)
    except (TypeError, ValueError) as error:
        failure = error
    for path, leaf in zip(leaf_names(tree, is_leaf), jax.tree.leaves(tree, is_leaf), strict=True):
        fn(leaf, f"{name}.{path}" if path else name)
    raise failure


def as_array(value: Any) -> AnyArray:
    return value if is_tracer(value) else jnp.asarray(value)


def as_arrays(tree: PyTree) -> PyTree:
    """What a user's function returned, with each list of numbers as one array."""
    return map_in_order(as_array, tree, is_leaf=lambda x: numeric_shape(x) is not None)


class Pickled:
    """Stands for a JAX array in a pickle. By itself one would lose half its bits where 64-bit mode is off."""

    def __init__(self, array: jax.Array) -> None:
        self.array = array

    @classmethod
    def wrap(cls, leaf: Any) -> Any:
        return cls(leaf) if isinstance(leaf, jax.Array) and not is_key(leaf) else leaf

    def __reduce__(self) -> tuple[Any, ...]:
        return _on_device, (np.asarray(self.array),)


def _on_device(array: np.ndarray) -> jax.Array:
    with precision(True):
        return jax.device_put(array)


# Single arrays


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
    kind = array.dtype.kind
    if kind in "OSUTMm" or array.dtype.names:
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


def any_visible(test: Callable[[np.ndarray], Any], array: AnyArray) -> bool:
    """Whether `test` holds for an element that this host can see. Shards are not gathered."""
    if is_tracer(array):
        return False
    parts = [shard.data for shard in array.addressable_shards] if isinstance(array, jax.Array) else [array]
    return any(np.any(test(np.asarray(part))) for part in parts)


# The labels that pandas and xarray give to axes. A program goes by position alone.


def axes_of(value: Any) -> Axes:
    if hasattr(value, "iloc") and hasattr(value, "axes"):
        return tuple(Axis(None, labels) for labels in value.axes)
    if hasattr(value, "indexes") and hasattr(value, "dims"):
        return tuple(Axis(dimension, value.indexes.get(dimension)) for dimension in value.dims)
    return ()


def is_labelled(given: Any) -> bool:
    """Whether this is a table, or an array with arithmetic of its own."""
    plain = type(given) in (np.ndarray, np.memmap) and not given.dtype.names
    return hasattr(given, "shape") and not (plain or isinstance(given, jax.Array | np.generic))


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
    array = read_array(value, name, copy)
    own = axes_of(value) if wanted else ()
    if not wanted or len(own) < len(wanted):
        return array
    dimensions = [x.dimension for x in own]
    last = [x.dimension for x in wanted]
    if None not in last and set(last) <= set(dimensions):
        order = [dimensions.index(x) for x in [*(x for x in dimensions if x not in last), *last]]
        array = array.transpose(order)
        own = tuple(own[axis] for axis in order)
    for axis in range(-len(wanted), 0):
        given = own[axis].labels
        labels = wanted[axis].labels
        if given is None or labels is None or given.equals(labels) or all(map(_is_default, (given, labels))):
            continue
        known = given.isin(labels)
        if not known.any():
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
