"""Bounded caches in memory."""

import collections
import threading
from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar

import jax

from optcompile.base.context import x64_enabled
from optcompile.xla import graphs

T = TypeVar("T")


class Cache(Generic[T]):
    """When it is full, the least recently used entry goes."""

    def __init__(self, capacity: int) -> None:
        self.capacity, self._lock = capacity, threading.Lock()
        self._entries: collections.OrderedDict[Hashable, T] = collections.OrderedDict()

    def get(self, key: Hashable) -> T | None:
        with self._lock:
            if (value := self._entries.get(key)) is not None:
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


programs: Cache[Any] = Cache(128)  # they must hold none of the user's data


def ambient() -> tuple[Any, ...]:
    """The settings of JAX that change what our own code computes, or where."""
    config: Any = jax.config
    return config.jax_default_device, config.jax_threefry_partitionable, config.jax_default_prng_impl


def settings() -> Hashable:
    """Those that a program is compiled for."""
    return x64_enabled(), graphs.WANTED, *ambient()[1:]
