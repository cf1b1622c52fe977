"""Which devices and which process solve the fits of a batch."""

import functools
import os
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec, Sharding

from optcompile.base.arrays import AnyArray, Leaves, PyTree, is_key, raw, typed
from optcompile.batch.arguments import Batch
from optcompile.batch.blocks import has_whole_rows
from optcompile.batch.results import DeviceResults, Results
from optcompile.xla.placement import Placement
from optcompile.xla.routines import Routines

_MESSAGE_BYTES = 1 << 20  # that each process sends at a time. One size, so that it compiles once.


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class DeviceGroup:
    """The devices of a batch, and the share of its fits that this process solves.

    Fits are independent, so each process works alone. They only agree on when to stop, and pool results.

    Args:
        stacks: The arrays that have a row for each fit.
        shared: The others.
    """

    def __init__(self, batch: Batch, stacks: Leaves, shared: Leaves) -> None:
        self.batch, self._given, devices = batch, stacks, batch.devices
        if devices is None:
            self.home = Placement.of([*stacks, *shared])
            devices = self.home.devices
        else:
            self.home = Placement.over(devices)
        self.devices = devices
        self.places = [Placement(x) for x in devices if x.process_index == jax.process_index()]
        if not self.places:
            raise ValueError("devices holds no device of this process; give jax.devices() on every process.")
        self.shares = self._shares(stacks)
        self.rows = self.shares[jax.process_index()]
        self.vectorized = batch.is_vectorized(self.home.platform)
        self._resident = self.vectorized and len(self.shares) == 1  # whether arrays can stay on the devices

    def threads_for(self, fits: int) -> int:
        return max(min(max(len(self.places), usable_cores() if self.home.platform == "cpu" else 1), fits), 1)

    def _shares(self, stacks: Leaves) -> dict[int, Any]:
        """The rows of each process: those that its devices hold already, or else a part for each device."""
        owners, size = np.sort([x.process_index for x in self.devices]), self.batch.size
        scattered = [x for x in stacks if not _at_hand(x)]
        if not scattered:
            edges = np.arange(len(owners) + 1) * size // len(owners)
            return {
                int(owner): range(*edges[np.searchsorted(owners, [owner, owner + 1])])
                for owner in set(owners)
            }
        owner = np.full(size, -1)
        for device, index in scattered[0].sharding.devices_indices_map(scattered[0].shape).items():
            owner[index[0]] = device.process_index
        if set(np.unique(owner)) - set(owners):
            raise ValueError("devices leaves out a process that holds some of the fits; give jax.devices().")
        return {int(process): np.flatnonzero(owner == process) for process in set(owners)}

    @functools.cached_property
    def stacks(self) -> Leaves:
        """This process's rows of each stack: where they lie, or on the host. On a CPU that copies nothing."""
        return [
            x if self._resident and has_whole_rows(x) else self._own_rows(x) for x in map(raw, self._given)
        ]

    def _own_rows(self, stack: AnyArray) -> np.ndarray:
        rows = self.rows
        if _at_hand(stack):
            return np.asarray(stack)[slice(rows.start, rows.stop) if isinstance(rows, range) else rows]
        own, filled = np.empty((len(rows), *stack.shape[1:]), stack.dtype), np.zeros(len(rows), int)
        for shard in {str(x.index): x for x in stack.addressable_shards}.values():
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

    def whole(self, array: AnyArray) -> AnyArray:
        """A shared array, in a form that can go to any one device."""
        if not _at_hand(array):
            raise ValueError("An array that all fits share is sharded across processes; replicate it.")
        if isinstance(array, jax.Array) and array.sharding.num_devices > 1:
            array = typed(np.asarray(raw(array)), array)
        return array

    def results(self, likes: PyTree, who: str, routines: Routines) -> Results | DeviceResults:
        """Room for those of this process, given the shapes and types of one fit's."""
        size = len(self.rows)
        if not (self._resident and self.batch.instance.on_device and size):
            return Results(likes, size, who)
        return DeviceResults(likes, size, who, self._sharding or Placement.of([]).everywhere, routines)

    def pooled(self, own: Results | DeviceResults) -> Results | DeviceResults:
        """The results of every process, on each of them."""
        if len(self.shares) == 1 or isinstance(own, DeviceResults):
            return own
        whole = Results(own.likes, self.batch.size, own.who)
        shares = [self.shares[process] for process in sorted(self.shares)]
        for mine, leaf in zip(own.leaves, whole.leaves, strict=True):
            sent, row_bytes = mine.reshape(-1).view(np.uint8), leaf[:1].nbytes
            received = [np.empty(len(rows) * row_bytes, np.uint8) for rows in shares]
            for first in range(0, max(map(len, received)), _MESSAGE_BYTES):
                part, message = slice(first, first + _MESSAGE_BYTES), np.zeros(_MESSAGE_BYTES, np.uint8)
                message[: len(sent[part])] = sent[part]
                for target, source in zip(received, self.home.gather(message), strict=True):
                    target[part] = source[: len(target[part])]
            for rows, data in zip(shares, received, strict=True):
                leaf[rows] = data.view(leaf.dtype).reshape(len(rows), *leaf.shape[1:])
        return whole

    def deliver(self, leaf: np.ndarray) -> AnyArray:
        """A result as the inputs came: NumPy, or on their devices and sharded as their batch axis is."""
        if not self.batch.instance.on_device or (
            len(self.shares) > 1 and leaf.ndim == 1 and leaf.dtype == np.int32
        ):
            return leaf  # every process can read all return codes and counts
        return self.home.put(leaf, self._sharding) if self._sharding else jax.device_put(leaf)

    @functools.cached_property
    def _sharding(self) -> Sharding | None:
        """For results: that of the inputs' batch axis, or their device. None if no input is bound to one."""
        for stack in self._given:
            sharding = getattr(stack, "sharding", None)
            if isinstance(sharding, NamedSharding) and sharding.num_devices > 1 and not is_key(stack):
                return NamedSharding(sharding.mesh, PartitionSpec(*sharding.spec[:1]))
        for array in [*self._given, *self.batch.instance.inputs.u0]:
            if isinstance(array, jax.Array) and array.committed and _at_hand(array):
                return Placement(next(iter(array.sharding.addressable_devices))).everywhere
        return None


def _at_hand(array: AnyArray) -> bool:
    return not isinstance(array, jax.Array) or array.is_fully_addressable or array.is_fully_replicated
