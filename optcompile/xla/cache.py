"""The bounded caches in memory. What they keep must hold none of the user's data."""

import collections
import threading
from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar

import jax

from optcompile.base.context import x64_enabled
from optcompile.xla import internals

T = TypeVar("T")


class Cache(Generic[T]):
    """When it is full, the least recently used entry goes."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._lock = threading.Lock()
        self._entries: collections.OrderedDict[Hashable, T] = collections.OrderedDict()

    def get(self, key: Hashable) -> T | None:
        with self._lock:
            value = self._entries.get(key)
            if value is not None:
                self._entries.move_to_end(key)
        return value

    def put(self, key: Hashable, value: T) -> T:
        with self._lock:
            self._entries[key] = value
            while len(self._entries) > self.capacity:
                self._entries.popitem(last=False)
        return value

    def fetch(self, key: Hashable, make: Callable[[], T]) -> T:
        return self.get(key) or self.put(key, make())


programs: Cache[Any] = Cache(128)  # executables and jitted functions, by the keys of their computations
# Each `CompiledLoop`, by a key that is quick to make. Describing its computations, to find them among the
# programs, would take several times as long as a small solve.
loops: Cache[Any] = Cache(128)


def ambient() -> tuple[Any, ...]:
    """The settings of JAX that change what our own code computes, or where."""
    config: Any = jax.config
    return config.jax_default_device, config.jax_threefry_partitionable, config.jax_default_prng_impl


def settings() -> Hashable:
    """Those that a program is compiled for."""
    return x64_enabled(), internals.GRAPHS_WANTED, *ambient()[1:]
