"""Between the user's pytrees and the lists of arrays that a program takes."""

import dataclasses
import functools
import itertools
import math
import types
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from optcompile.base.arrays import AnyArray, Leaves, PyTree, spec
from optcompile.base.context import is_tracer, precision
from optcompile.base.ordering import Orders, flatten_with_orders, in_order

_ARRAY = ...  # stands for an array among a template's leaves
_IMMUTABLE = (str, bytes, bool, np.bool_, types.FunctionType, jax.custom_jvp, jax.custom_vjp, type(jnp.tanh))

# Up to this many unknowns, one operation on a vector beats one for each leaf, despite the copying.
FLATTEN_UP_TO = 1 << 16
_FEW_LEAVES = 16  # up to which their number adds under a tenth to the time of compiling


class Template(NamedTuple):
    """A pytree with its arrays taken out."""

    treedef: Any
    statics: tuple[Any, ...]
    orders: Orders = ()

    @classmethod
    def split(cls, tree: PyTree, wanted: Callable[[Any], bool]) -> tuple["Template", list[AnyArray]]:
        leaves, treedef, orders = flatten_with_orders(tree)
        statics = tuple(_ARRAY if wanted(leaf) else leaf for leaf in leaves)
        arrays = [x for x, slot in zip(leaves, statics, strict=True) if slot is _ARRAY]
        return cls(treedef, statics, orders), arrays

    def unflatten(self, leaves: Iterable[Any]) -> PyTree:
        """The pytree with these for all of its leaves."""
        return in_order(self.treedef.unflatten(leaves), self.orders)

    def fill(self, arrays: Iterable[AnyArray]) -> PyTree:
        """The pytree with `arrays` in their places."""
        supply = iter(arrays)
        return self.unflatten([next(supply) if slot is _ARRAY else slot for slot in self.statics])

    def only(self, arrays: Iterable[AnyArray]) -> PyTree:
        """The pytree with `arrays` in their places and `None` for every other leaf."""
        supply = iter(arrays)
        return self.unflatten([next(supply) if slot is _ARRAY else None for slot in self.statics])

    def arrays(self, tree: PyTree) -> list[AnyArray]:
        """What stands in the arrays' places in a filled pytree."""
        return [
            x
            for x, slot in zip(self.treedef.flatten_up_to(tree), self.statics, strict=True)
            if slot is _ARRAY
        ]

    @property
    def plain(self) -> bool:
        """Whether every leaf is an array."""
        return all(slot is _ARRAY for slot in self.statics)

    @property
    def mutables(self) -> list[Any]:
        """The other leaves, if they could change after a trace."""
        return [x for x in self.statics if x is not _ARRAY and not isinstance(x, _IMMUTABLE)]

    def same_as(self, other: "Template") -> bool:
        """Whether a function traced with one is valid for the other. What can mutate counts as new."""
        return self is other or (
            self.treedef == other.treedef
            and self.orders == other.orders
            and all(
                a is b is _ARRAY or (isinstance(a, _IMMUTABLE) and type(a) is type(b) and a == b)
                for a, b in zip(self.statics, other.statics, strict=True)
            )
        )


@dataclasses.dataclass(frozen=True, eq=False)
class Raveling:
    """How the leaves of `u0` become a program's arrays: as they are, or as one vector if they are many.

    Every operation that is repeated for each leaf is compiled for each. So only the user's function sees the
    leaves of a vector, and bounds, gradients and results go as that vector too.

    Attributes:
        likes: The shapes and types of the leaves.
        joined: Whether they become one vector.
    """

    template: Template
    likes: tuple[Any, ...]
    joined: bool

    @classmethod
    def of(cls, template: Template, leaves: Leaves) -> "Raveling":
        joined = (
            len(leaves) > _FEW_LEAVES
            and {str(x.dtype) for x in leaves} in ({"float32"}, {"float64"})
            and sum(x.size for x in leaves) <= FLATTEN_UP_TO
            and not any(map(_is_sharded, leaves))
        )
        return cls(template, tuple(map(spec, leaves)), joined)

    @functools.cached_property
    def dtypes(self) -> list[np.dtype]:
        return [x.dtype for x in self.likes]

    @functools.cached_property
    def _runs(self) -> list[tuple[tuple[int, ...], int]]:
        """The shapes of the leaves, with how many in a row have each. JAX unstacks those in one operation."""
        return [(shape, len(list(run))) for shape, run in itertools.groupby(x.shape for x in self.likes)]

    @property
    def tree(self) -> PyTree:
        """`u0`, with the shape and type of each array in its place."""
        return self.template.only(self.likes)

    def same_as(self, other: "Raveling") -> bool:
        return (self.likes, self.joined) == (other.likes, other.joined) and self.template.same_as(
            other.template
        )

    def join(self, leaves: Iterable[AnyArray]) -> Leaves:
        """The arrays for these leaves. If some have leading axes, so does the vector."""
        if not self.joined:
            return list(leaves)

        def join(xp: Any, leaves: Leaves) -> Leaves:
            pairs = zip(leaves, self.likes, strict=True)
            rows = [x.reshape(*x.shape[: x.ndim - like.ndim], like.size) for x, like in pairs]
            if leading := max((x.shape[:-1] for x in rows), key=len):
                rows = [xp.broadcast_to(x, leading + x.shape[-1:]) for x in rows]
            return [xp.concatenate(rows, axis=-1)]

        return _without_compiling(join, list(leaves))

    def split(self, arrays: Iterable[AnyArray]) -> Leaves:
        """The inverse of `join`."""
        if not self.joined:
            return list(arrays)

        def split(xp: Any, arrays: Leaves) -> Leaves:
            (vector,), leaves = arrays, list[AnyArray]()
            leading, sizes = vector.shape[:-1], [count * math.prod(shape) for shape, count in self._runs]
            pieces = xp.split(vector, list(itertools.accumulate(sizes[:-1])), axis=-1)
            for piece, (shape, count) in zip(pieces, self._runs, strict=True):
                rows = xp.moveaxis(piece.reshape(*leading, count, *shape), len(leading), 0)
                leaves += [rows[row, ...] for row in range(count)] if xp is np else jnp.unstack(rows)
            return leaves

        return _without_compiling(split, list(arrays))

    def fill(self, arrays: Iterable[AnyArray]) -> PyTree:
        """The unknowns as the user's functions take them."""
        return self.template.fill(self.split(arrays))

    def unflatten(self, arrays: Iterable[AnyArray]) -> PyTree:
        """The same, with `None` for every leaf that is no array."""
        return self.template.only(self.split(arrays))


def _is_sharded(array: AnyArray) -> bool:
    if is_tracer(array):
        return any(jax.typeof(array).sharding.spec)
    return isinstance(array, jax.Array) and array.sharding.num_devices > 1


def _without_compiling(fn: Callable[[Any, Leaves], Leaves], arrays: Leaves) -> Leaves:
    """`fn(np, arrays)`, with the results where the arrays were; or `fn(jnp, arrays)` if they cannot move."""
    on_device = [x for x in arrays if isinstance(x, jax.Array)]
    if not on_device:
        return fn(np, arrays)
    if any(is_tracer(x) or _is_sharded(x) for x in on_device):
        return fn(jnp, arrays)
    where = next((x.sharding for x in on_device if x.committed), None)
    with jax.core.eval_context(), precision(True):
        return jax.device_put(fn(np, list(map(np.asarray, arrays))), where)
