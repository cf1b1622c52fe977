"""Which devices and which process solve the fits of a batch, and where their results are gathered."""

import functools
import threading
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec, Sharding

from optcompile.base.arrays import AnyArray, Leaves, PyTree, int32, is_key, nbytes, raw, typed
from optcompile.base.context import usable_cores
from optcompile.base.memory import require_bytes
from optcompile.batch.arguments import Batch
from optcompile.xla.executable import Executable
from optcompile.xla.functions import Routines
from optcompile.xla.placement import Placement

_MESSAGE_BYTES = 1 << 20  # that each process sends at a time. One size, so that it compiles once.

Rows = range | np.ndarray  # the numbers of some fits, which are their rows in the stacks and in the results


def as_index(rows: Rows) -> slice | np.ndarray:
    """NumPy copies nothing for a slice."""
    return slice(rows.start, rows.stop) if isinstance(rows, range) else rows


def raw_leaves(tree: PyTree) -> Leaves:
    """The leaves, with random keys as integers."""
    return [raw(x) for x in jax.tree.leaves(tree)]


def one_row(chunk: PyTree) -> PyTree:
    """The shapes and types of a row of each leaf."""
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), chunk)


def stacked(tree: PyTree, count: int) -> PyTree:
    """The shapes and types of so many rows of each leaf."""
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct((count, *x.shape), x.dtype), tree)


def output_specs(executable: Executable) -> PyTree:
    return jax.tree.map(lambda place: executable.layout.results.specs[place], executable.layout.places)


def require_results(who: str, size: int, each: int, devices: Sequence[jax.Device] = ()) -> None:
    require_bytes(size * each, who, f"the results of {size:,} fits", "Pass them in several calls.", devices)


class HostResults:
    """A row for each fit in each leaf. Threads store different rows, so they need no lock.

    Args:
        likes: A tree with the shapes and types of one fit's results.
        size: The number of fits.
        who: The function that a refusal names.
    """

    def __init__(self, likes: PyTree, size: int, who: str) -> None:
        self.likes = likes
        self.who = who
        leaves = raw_leaves(likes)
        require_results(who, size, sum(map(nbytes, leaves)))
        self.leaves = [np.empty((size, *x.shape), x.dtype) for x in leaves]
        self.stored = np.zeros(size, bool)

    @property
    def arrays(self) -> PyTree:
        """Random keys among them are plain integers."""
        return jax.tree.unflatten(jax.tree.structure(self.likes), self.leaves)

    def store(self, rows: Rows, chunk: Leaves) -> None:
        """Copy the first rows of a chunk to these."""
        index = as_index(rows)
        for whole, part in zip(self.leaves, chunk, strict=True):
            whole[index] = np.asarray(part)[: len(rows)]
        self.stored[index] = True

    def receive(self, rows: range | Array, count: int, chunk: Leaves) -> Callable[[], None]:
        """Start to download `count` rows of a chunk. Returns a function that waits, and then stores them."""
        for array in chunk if isinstance(rows, range) else (rows, *chunk):
            array.copy_to_host_async()
        return lambda: self.store(rows if isinstance(rows, range) else np.asarray(rows)[:count], chunk)

    def on_host(self) -> "HostResults":
        return self

    def delivered(self, put: Callable[[np.ndarray], AnyArray]) -> PyTree:
        return jax.tree.map(lambda x, like: typed(put(x), like), self.arrays, self.likes)


class DeviceResults:
    """The same on devices of this process. The `sharding` is that of the axis of fits."""

    def __init__(self, likes: PyTree, size: int, who: str, sharding: Sharding, routines: Routines) -> None:
        self.likes = likes
        self.size = size
        self.who = who
        self.sharding = sharding
        self.routines = routines
        self._lock = threading.Lock()
        self._row = raw_leaves((likes, np.True_))  # the last leaf tells which rows are stored
        require_results(who, size, sum(map(nbytes, self._row)), list(sharding.device_set))
        shard = stacked(self._row, *sharding.shard_shape((size,)))
        indices = sharding.devices_indices_map((size,))
        self._starts = {Placement(device): index[0].start or 0 for device, index in indices.items()}
        self._shards = {place: routines.zeros(shard, place) for place in self._starts}

    def _joined(self) -> Leaves:
        return [
            jax.make_array_from_single_device_arrays((self.size, *x.shape), self.sharding, shards)
            for x, *shards in zip(self._row, *self._shards.values(), strict=True)
        ]

    @property
    def arrays(self) -> PyTree:
        """They are valid until more are received."""
        return jax.tree.unflatten(jax.tree.structure(self.likes), self._joined()[:-1])

    def receive(self, rows: range | Array, count: int, chunk: Leaves) -> Callable[[], None]:
        first = rows.start if isinstance(rows, range) else 0
        offsets = None if isinstance(rows, range) else rows
        with self._lock:
            for place, start in self._starts.items():
                args = int32(first - start), offsets, int32(count), chunk
                self._shards[place] = self.routines.update(_scatter, place, self._shards[place], *args)
        return lambda: None

    def on_host(self) -> HostResults:
        copy = HostResults(self.likes, self.size, self.who)
        for target, source in zip([*copy.leaves, copy.stored], self._joined(), strict=True):
            target[...] = source
        return copy

    def delivered(self, _: Callable[[np.ndarray], AnyArray]) -> PyTree:
        return jax.tree.map(typed, self.arrays, self.likes)


def _scatter(shards: Leaves, first: Array, offsets: Array | None, count: Array, chunk: Leaves) -> Leaves:
    """Write those of a chunk's first `count` rows that belong to one device's shards."""
    places = jnp.arange(len(chunk[0]), dtype=np.int32)
    index = first + (places if offsets is None else offsets)
    index = jnp.where((places < count) & (index >= 0), index, len(shards[0]))
    return [x.at[index].set(y, mode="drop") for x, y in zip(shards, [*chunk, True], strict=True)]


class DeviceGroup:
    """The devices of a batch, and the share of its fits that this process solves.

    Fits are independent, so each process works alone. They only agree on when to stop, and pool results.

    Args:
        stacks: The arrays that have a row for each fit.
        shared: The others.
    """

    def __init__(self, batch: Batch, stacks: Leaves, shared: Leaves) -> None:
        self.batch = batch
        self._given = stacks
        self.home = Placement.over(batch.devices) if batch.devices else Placement.of([*stacks, *shared])
        self.places = [Placement(x) for x in self.home.devices if x.process_index == jax.process_index()]
        if not self.places:
            raise ValueError("devices holds no device of this process; give jax.devices() on every process.")
        self.shares = self._rows_by_process()
        self.rows = self.shares[jax.process_index()]
        self.vectorized = batch.is_vectorized(self.home.platform)
        self._resident = self.vectorized and len(self.shares) == 1  # whether arrays can stay on the devices

    def threads_for(self, fits: int) -> int:
        cores = usable_cores() if self.home.platform == "cpu" else 1
        return min(max(len(self.places), cores), max(fits, 1))

    def _rows_by_process(self) -> dict[int, Rows]:
        """Those that its devices hold already, or else an equal part for each device."""
        processes = np.sort([x.process_index for x in self.home.devices])
        scattered = [x for x in self._given if not _is_local(x)]
        if not scattered:
            edges = np.arange(len(processes) + 1) * self.batch.size // len(processes)
            return {int(p): range(*edges[np.searchsorted(processes, [p, p + 1])]) for p in set(processes)}
        owners = np.full(self.batch.size, -1)
        for device, index in scattered[0].sharding.devices_indices_map(scattered[0].shape).items():
            owners[index[0]] = device.process_index
        if set(np.unique(owners)) - set(processes):
            raise ValueError("devices leaves out a process that holds some of the fits; give jax.devices().")
        return {int(p): np.flatnonzero(owners == p) for p in set(processes)}

    @functools.cached_property
    def stacks(self) -> Leaves:
        """This process's rows of each stack: where they lie, or on the host. On a CPU that copies nothing."""
        given = map(raw, self._given)
        return [x if self._resident and _has_whole_rows(x) else self._own_rows(x) for x in given]

    def _own_rows(self, stack: AnyArray) -> np.ndarray:
        if _is_local(stack):
            return np.asarray(stack)[as_index(self.rows)]
        rows = np.asarray(self.rows)
        own = np.empty((len(rows), *stack.shape[1:]), stack.dtype)
        filled = np.zeros(len(rows), int)
        for shard in {str(x.index): x for x in stack.addressable_shards}.values():  # one of any replicas
            start, stop, _ = shard.index[0].indices(len(stack))
            inside = slice(*np.searchsorted(rows, [start, stop]))
            own[inside, *shard.index[1:]] = np.asarray(shard.data)[rows[inside] - start]
            filled[inside] += np.prod(shard.data.shape[1:], dtype=int)
        if np.any(filled < np.prod(stack.shape[1:])):
            raise ValueError(
                "One fit's data lie on several processes. Shard every array that varies alike, along its "
                "leading axis."
            )
        return own

    def unsharded(self, array: AnyArray) -> AnyArray:
        """A shared array, in a form that can go to any one device."""
        if not _is_local(array):
            raise ValueError("An array that all fits share is sharded across processes; replicate it.")
        if isinstance(array, Array) and array.sharding.num_devices > 1:
            return typed(np.asarray(raw(array)), array)
        return array

    def allocate_results(self, likes: PyTree, who: str, routines: Routines) -> HostResults | DeviceResults:
        """Room for those of this process, given the shapes and types of one fit's."""
        size = len(self.rows)
        if not (self._resident and self.batch.instance.on_device and size):
            return HostResults(likes, size, who)
        return DeviceResults(likes, size, who, self._sharding or Placement.of([]).everywhere, routines)

    def pooled(self, own: HostResults | DeviceResults) -> HostResults | DeviceResults:
        """The results of every process, on each of them."""
        if len(self.shares) == 1 or isinstance(own, DeviceResults):
            return own
        whole = HostResults(own.likes, self.batch.size, own.who)
        shares = [self.shares[process] for process in sorted(self.shares)]
        for own_leaf, leaf in zip(own.leaves, whole.leaves, strict=True):
            lengths = [len(rows) * leaf[:1].nbytes for rows in shares]
            received = self._all_gather(own_leaf.reshape(-1).view(np.uint8), lengths)
            for rows, data in zip(shares, received, strict=True):
                leaf[as_index(rows)] = data.view(leaf.dtype).reshape(len(rows), *leaf.shape[1:])
        return whole

    def _all_gather(self, sent: np.ndarray, lengths: list[int]) -> list[np.ndarray]:
        """The bytes of every process, which have these lengths."""
        received = [np.empty(length, np.uint8) for length in lengths]
        for first in range(0, max(lengths), _MESSAGE_BYTES):
            part = slice(first, first + _MESSAGE_BYTES)
            message = np.pad(sent[part], (0, _MESSAGE_BYTES - len(sent[part])))
            for target, source in zip(received, self.home.gather(message), strict=True):
                target[part] = source[: len(target[part])]
        return received

    def deliver(self, leaf: np.ndarray) -> AnyArray:
        """A result as the inputs came: NumPy, or on their devices and sharded as their batch axis is."""
        is_code_or_count = (
            leaf.ndim == 1 and leaf.dtype == np.int32
        )  # which every process must be able to read
        if not self.batch.instance.on_device or (len(self.shares) > 1 and is_code_or_count):
            return leaf
        return self.home.put(leaf, self._sharding) if self._sharding else jax.device_put(leaf)

    @functools.cached_property
    def _sharding(self) -> Sharding | None:
        """For results: that of the inputs' batch axis, or their device. None if no input is bound to one."""
        for stack in self._given:
            sharding = getattr(stack, "sharding", None)
            if isinstance(sharding, NamedSharding) and sharding.num_devices > 1 and not is_key(stack):
                return NamedSharding(sharding.mesh, PartitionSpec(*sharding.spec[:1]))
        for array in [*self._given, *self.batch.instance.inputs.u0]:
            if isinstance(array, Array) and array.committed and _is_local(array):
                return Placement(next(iter(array.sharding.addressable_devices))).everywhere
        return None


def _is_local(array: AnyArray) -> bool:
    """Whether this process can read all of it."""
    return not isinstance(array, Array) or array.is_fully_addressable or array.is_fully_replicated


def _has_whole_rows(stack: AnyArray) -> bool:
    """Whether lanes can gather their blocks from a stack where it lies."""
    return (
        isinstance(stack, Array)
        and stack.is_fully_addressable
        and stack.sharding.shard_shape(stack.shape)[1:] == stack.shape[1:]
    )
