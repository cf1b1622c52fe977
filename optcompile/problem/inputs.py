"""Read `u0` and data as pytrees of arrays that are the problem's own."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optcompile.base.arrays import AnyArray, Leaves, PyTree, is_inexact, is_key, leaf_names, real_dtype
from optcompile.base.context import is_tracer, precision
from optcompile.base.ordering import map_in_order, order_like
from optcompile.base.units import check_units, units_in
from optcompile.problem.conversion import (
    column_names,
    is_list_of_numbers,
    numeric_shape,
    read_array,
    read_columns,
)
from optcompile.problem.labels import Axes, axes_in, axes_of, check_labels
from optcompile.problem.template import Template


def any_visible(test: Callable[[np.ndarray], Any], array: AnyArray) -> bool:
    """Whether `test` holds for an element that this host can see. Shards are not gathered."""
    if is_tracer(array):
        return False
    parts = [shard.data for shard in array.addressable_shards] if isinstance(array, jax.Array) else [array]
    return any(np.any(test(np.asarray(part))) for part in parts)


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
        wanted = np.dtype(dtype if dtype is not None else default if id(leaf) in untyped else leaf.dtype)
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
    tables, foreign = set(), []

    def convert(node: Any, name: str) -> Any:
        if type(node) is not np.ndarray or node.dtype.names:
            foreign.append(node)
            if column_names(node) is not None:
                table = {
                    key: read_array(x, f"{name}[{key!r}]") for key, x in read_columns(node, name).items()
                }
                tables.add(id(table))
                return table
            if type(node) is not list and (
                isinstance(node, np.bool_ | str) or not hasattr(node, "__array__")
            ):
                return node
        return read_array(node, name)

    data = _map_named(convert, tree, name, is_list_of_numbers)
    if foreign:
        check_labels(axes_in(foreign), name)
        check_units(units_in(foreign), name)
    if like is not None:
        order_like(data, like, tables)
    return data


def copy_if_alike(tree: PyTree, template: Template, likes: Leaves) -> tuple[PyTree, Leaves] | None:
    """A copy and its arrays, if it holds NumPy arrays and floats just like those in their places."""
    (leaves, treedef), arrays = jax.tree_util.tree_flatten(tree), []
    if treedef != template.treedef or len(leaves) != len(likes):
        return None
    for index, (leaf, like) in enumerate(zip(leaves, likes, strict=True)):
        if type(leaf) not in (np.ndarray, float) or not isinstance(like, np.ndarray):
            return None
        array = np.array(leaf)
        if array.shape != like.shape or array.dtype != like.dtype:
            return None
        array.setflags(write=False)
        arrays.append(array)
        leaves[index] = leaf if type(leaf) is float else array
    return template.unflatten(leaves), arrays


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


def as_array(value: Any) -> AnyArray:
    return value if is_tracer(value) else jnp.asarray(value)


def as_arrays(tree: PyTree) -> PyTree:
    """What a user's function returned, with each list of numbers as one array."""
    return map_in_order(as_array, tree, is_leaf=lambda x: numeric_shape(x) is not None)
