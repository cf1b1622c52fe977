"""Where a solve runs: on the device or the mesh that holds its arrays."""

import dataclasses
import functools
import weakref
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec, Sharding, make_single_device_sharding

from optcompile.base.arrays import AnyArray, PyTree, is_key, nbytes, with_automatic_axes
from optcompile.base.context import precision
from optcompile.xla import internals

ALIGNMENT = 64  # bytes, at which a CPU device reads a NumPy array in place
_PASSED = 1 << 16  # bytes that a call on a CPU copies in less time than the call itself takes

_residents: dict[tuple[int, Any], jax.Array] = {}  # by the identity of a NumPy array, while that lives

# Proposals that end the solve on every process.
_FAILED = -2
_INTERRUPTED = -1
_ABANDONED = "Another process of this solve failed; see its error."
_FROM_ELSEWHERE = "This was raised on behalf of another process."


@dataclasses.dataclass(frozen=True)
class Placement:
    """One device, or a mesh over which the compiler spreads the work."""

    where: Any  # a `jax.Device` or a `Mesh`

    @classmethod
    def of(cls, arrays: Sequence[AnyArray]) -> "Placement":
        arrays = [x for x in arrays if isinstance(x, jax.Array)]
        shardings = [x.sharding for x in arrays if x.committed]
        meshes = {
            with_automatic_axes(x.mesh)
            for x in shardings
            if isinstance(x, NamedSharding) and x.num_devices > 1
        }
        places = meshes or {device for x in shardings for device in x.device_set}
        if len(places) > 1:
            raise ValueError(
                "The arrays in u0, p and the objective's closure lie on different devices, "
                f"{sorted(map(str, places))}; move them to one device or one mesh with jax.device_put."
            )
        if not places:
            return cls(next(iter(arrays[0].sharding.device_set)) if arrays else default_device())
        return cls(places.pop())

    def in_calling_thread(self) -> "Placement":
        """For short calls on NumPy arrays: a CPU device that spares them the handover to a worker thread."""
        usual = not self.sharded and self.where == jax.devices()[0] and self.platform == "cpu"
        if usual and internals.is_tested() and jax.process_count() == 1:
            return Placement(internals.synchronous_cpu())
        return self

    @classmethod
    def over(cls, devices: Sequence[jax.Device]) -> "Placement":
        return cls(devices[0] if len(devices) == 1 else _line(devices))

    @functools.cached_property
    def sharded(self) -> bool:
        return isinstance(self.where, Mesh)

    @property
    def devices(self) -> list[jax.Device]:
        return list(self.where.devices.flat) if self.sharded else [self.where]

    @functools.cached_property
    def platform(self) -> str:
        return self.devices[0].platform

    @property
    def makes_graphs(self) -> bool:
        """Whether loops are to be CUDA graphs. Those on a mesh hold collectives, which would be left out."""
        wanted = internals.GRAPHS_WANTED and self.platform == "gpu" and not self.sharded
        return wanted and "rocm" not in self.where.client.platform_version

    @functools.cached_property
    def everywhere(self) -> Sharding:
        if self.sharded:
            return NamedSharding(self.where, PartitionSpec())
        return make_single_device_sharding(self.where)

    def sharding(self, array: AnyArray) -> Sharding:
        """How the loop holds one of the caller's arrays: as it is, if it is on the mesh."""
        given = getattr(array, "sharding", None)
        if self.sharded and isinstance(given, NamedSharding) and given.num_devices > 1:
            return NamedSharding(self.where, given.spec)
        return self.everywhere

    def sharded_like(self, state: PyTree, unknowns: Sequence[jax.ShapeDtypeStruct]) -> PyTree:
        """In a trace, give each array that ends in the shape of a leaf of `u0` that leaf's sharding.

        Among leaves of one shape they take turns, since a solver's state is made of whole copies of `u`.
        """
        turns: dict[tuple[int, ...], int] = {}

        def follow(array: jax.Array) -> jax.Array:
            shape = () if is_key(array) else array.shape
            for extra in range(len(shape)):
                if matches := [x for x in unknowns if x.shape == shape[extra:]]:
                    turns[shape] = turn = turns.get(shape, -1) + 1
                    spec = PartitionSpec(*[None] * extra, *matches[turn % len(matches)].sharding.spec)
                    return jax.lax.with_sharding_constraint(array, NamedSharding(self.where, spec))
            return array

        return jax.tree.map(follow, state) if self.sharded else state

    @functools.cached_property
    def _delegates(self) -> Mesh | None:
        """One device of each process, if there are several processes."""
        firsts = {x.process_index: x for x in self.devices}
        return _line([firsts[index] for index in sorted(firsts)]) if len(firsts) > 1 else None

    def gather(self, array: np.ndarray) -> np.ndarray:
        """Every process's array, stacked in their order. Each of them must call this."""
        mesh = self._delegates
        if mesh is None:
            return array[None]
        with precision(False):
            sharding = NamedSharding(mesh, PartitionSpec(*mesh.axis_names))
            parts = jax.make_array_from_callback((mesh.size, *array.shape), sharding, lambda _: array[None])
            return np.asarray(_replicator(mesh)(parts))

    def least(self, value: int) -> int:
        """The least of the values that the processes propose, so that all take the same decision."""
        if self._delegates is None:
            return value
        least = int(self.gather(np.array(value, np.int32)).min())
        if least < 0:
            error = KeyboardInterrupt() if least == _INTERRUPTED else RuntimeError(_ABANDONED)
            error.add_note(_FROM_ELSEWHERE)
            raise error
        return least

    def abandon(self, error: BaseException) -> None:
        """Make the other processes raise from their next `least`, where they would wait for ever."""
        if self._delegates is not None and _FROM_ELSEWHERE not in getattr(error, "__notes__", ()):
            self.gather(np.array(_INTERRUPTED if isinstance(error, KeyboardInterrupt) else _FAILED, np.int32))

    def put(self, array: AnyArray, sharding: Sharding | None = None) -> jax.Array:
        sharding = sharding or self.sharding(array)
        if isinstance(array, jax.Array):
            return array if array.sharding == sharding else jax.device_put(array, sharding)
        if sharding.is_fully_addressable:
            return jax.device_put(array, sharding)
        return jax.make_array_from_callback(array.shape, sharding, np.asarray(array).__getitem__)

    def passed(self, array: AnyArray, x64: bool) -> AnyArray:
        """An array for one call, which itself moves one from NumPy faster than `put` does."""
        if not (self.sharded or isinstance(array, jax.Array)):
            return array
        with precision(x64):
            return self.put(array)

    def resident(self, array: AnyArray, x64: bool) -> AnyArray:
        """An array that never changes, for many calls. A NumPy one is moved once for as long as it lives."""
        if isinstance(array, np.ndarray):
            if self.sharded or self.platform != "cpu" or array.nbytes > _PASSED:
                array = self._moved_once(array, x64)
            elif type(array) is np.ndarray:
                return array
        # A call on arrays still in flight runs in another thread, where callbacks would lose 64-bit mode.
        return jax.block_until_ready(self.passed(array, x64))

    def _moved_once(self, array: np.ndarray, x64: bool) -> jax.Array:
        key = id(array), self.where
        if key not in _residents:
            # A CPU would share the memory of an aligned array, and so keep it alive for ever.
            shared = self.platform == "cpu" and array.ctypes.data % ALIGNMENT == 0
            with precision(x64):
                _residents[key] = self.put(array.copy() if shared else array)
            weakref.finalize(array, _residents.pop, key, None)
        return _residents[key]


def copied(arrays: PyTree) -> PyTree:
    """Copies of device arrays, made without compiling anything."""

    def copy(array: AnyArray) -> AnyArray:
        if not isinstance(array, jax.Array) or array.is_fully_addressable:
            return jax.device_put(array, may_alias=False)
        shards = [copy(shard.data) for shard in array.addressable_shards]
        return jax.make_array_from_single_device_arrays(array.shape, array.sharding, shards)

    with precision(True):
        return jax.tree.map(copy, arrays)


def lacking_precision(platforms: Sequence[str], arrays: Sequence[Any]) -> str | None:
    """What to say if some of these arrays are more precise than a device can compute."""
    if "tpu" not in platforms or not any(x.dtype in (np.float64, np.complex128) for x in arrays):
        return None
    return (
        "The problem has arrays in float64, which a TPU lacks, so no verdict could be trusted. Build it with "
        "dtype=np.float32 and close over no float64 array, or solve it on a CPU or a GPU."
    )


def aligned(like: jax.ShapeDtypeStruct) -> np.ndarray:
    """Zeros that a CPU device reads in place."""
    spare = np.zeros(nbytes(like) + ALIGNMENT, np.uint8)
    return spare[-spare.ctypes.data % ALIGNMENT :][: nbytes(like)].view(like.dtype).reshape(like.shape)


def default_device() -> jax.Device:
    chosen = jax.config.jax_default_device  # type: ignore[attr-defined]
    return jax.local_devices(backend=chosen)[0] if chosen is None or isinstance(chosen, str) else chosen


def _line(devices: Sequence[jax.Device]) -> Mesh:
    return Mesh(np.array(devices), ("devices",), axis_types=(AxisType.Auto,))


@functools.lru_cache(maxsize=8)
def _replicator(mesh: Mesh) -> jax.stages.Wrapped:
    return jax.jit(lambda parts: parts, out_shardings=NamedSharding(mesh, PartitionSpec()))
