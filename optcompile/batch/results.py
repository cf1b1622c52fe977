"""The results of a batch, gathered as they come: on the host, or on the devices where they are wanted."""

import threading
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Sharding

from optcompile.base.arrays import AnyArray, Leaves, PyTree, nbytes, raw, typed
from optcompile.base.memory import require_bytes
from optcompile.batch.blocks import Rows
from optcompile.xla.placement import Placement
from optcompile.xla.routines import Routines


def require_results(who: str, size: int, each: int, devices: Sequence[Any] = ()) -> None:
    require_bytes(size * each, who, f"the results of {size:,} fits", "Pass them in several calls.", devices)


class Results:
    """A row for each fit in each leaf, on the host. Threads store different rows, so they need no lock.

    Args:
        likes: A tree with the shapes and types of one fit's results.
        size: The number of fits.
        who: The function that a refusal names.
    """

    def __init__(self, likes: PyTree, size: int, who: str) -> None:
        self.likes, self.who = likes, who
        leaves = [raw(x) for x in jax.tree.leaves(likes)]
        require_results(who, size, sum(map(nbytes, leaves)))
        self.leaves = [np.empty((size, *x.shape), x.dtype) for x in leaves]
        self.stored = np.zeros(size, bool)

    @property
    def arrays(self) -> PyTree:
        """Random keys among them are plain integers."""
        return jax.tree.unflatten(jax.tree.structure(self.likes), self.leaves)

    def store(self, rows: Rows, count: int, chunk: Leaves) -> None:
        """Copy the first `count` rows of a chunk."""
        for whole, part in zip(self.leaves, chunk, strict=True):
            whole[rows] = np.asarray(part)[:count]
        self.stored[rows] = True

    def receive(self, rows: slice | AnyArray, count: int, chunk: Leaves) -> Callable[[], None]:
        """Start to download a chunk, and any numbers of its rows. Returns what waits, and then stores it."""
        for array in chunk if isinstance(rows, slice) else (rows, *chunk):
            array.copy_to_host_async()
        return lambda: self.store(rows if isinstance(rows, slice) else np.asarray(rows)[:count], count, chunk)

    def on_host(self) -> "Results":
        return self

    def delivered(self, put: Callable[[AnyArray], AnyArray]) -> PyTree:
        return jax.tree.map(lambda x, like: typed(put(x), like), self.arrays, self.likes)


class DeviceResults:
    """The same on devices of this process. The `sharding` is that of the axis of fits."""

    def __init__(self, likes: PyTree, size: int, who: str, sharding: Sharding, routines: Routines) -> None:
        self.likes, self.size, self.who, self.sharding, self.routines = likes, size, who, sharding, routines
        self._rows = [raw(x) for x in (*jax.tree.leaves(likes), np.True_)]  # the last tells which are stored
        (length,), self._lock = sharding.shard_shape((size,)), threading.Lock()
        require_results(who, size, sum(map(nbytes, self._rows)), list(sharding.device_set))
        shard = [jax.ShapeDtypeStruct((length, *x.shape), x.dtype) for x in self._rows]
        self._starts = {
            Placement(x): at[0].start or 0 for x, at in sharding.devices_indices_map((size,)).items()
        }
        self._shards = {place: routines.zeros(shard, place) for place in self._starts}

    def _wholes(self) -> Leaves:
        return [
            jax.make_array_from_single_device_arrays((self.size, *x.shape), self.sharding, shards)
            for x, *shards in zip(self._rows, *self._shards.values(), strict=True)
        ]

    @property
    def arrays(self) -> PyTree:
        """They are valid until more are received."""
        return jax.tree.unflatten(jax.tree.structure(self.likes), self._wholes()[:-1])

    def receive(self, rows: slice | AnyArray, count: int, chunk: Leaves) -> Callable[[], None]:
        first, offsets = (rows.start, None) if isinstance(rows, slice) else (0, rows)
        with self._lock:
            for place, start in self._starts.items():
                args = np.int32(first - start), offsets, np.int32(count), chunk
                self._shards[place] = self.routines.update(_scatter, place, self._shards[place], *args)
        return lambda: None

    def on_host(self) -> Results:
        copy = Results(self.likes, self.size, self.who)
        for target, source in zip([*copy.leaves, copy.stored], self._wholes(), strict=True):
            target[...] = source
        return copy

    def delivered(self, _: Callable[[AnyArray], AnyArray]) -> PyTree:
        return jax.tree.map(typed, self.arrays, self.likes)


def _scatter(
    shards: Leaves, first: AnyArray, offsets: AnyArray | None, count: AnyArray, chunk: Leaves
) -> Leaves:
    places = jnp.arange(len(chunk[0]), dtype=np.int32)
    index = first + (places if offsets is None else offsets)
    index = jnp.where((places < count) & (index >= 0), index, len(shards[0]))
    return [x.at[index].set(y, mode="drop") for x, y in zip(shards, [*chunk, True], strict=True)]


def one_row(chunk: PyTree) -> PyTree:
    """The shapes and types of a row of each leaf."""
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), chunk)


def stacked(tree: PyTree, count: int) -> PyTree:
    """The shapes and types of so many rows of each leaf."""
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct((count, *x.shape), x.dtype), tree)
