"""Keep a program on disk though it has Equinox's checks, as Diffrax does, which are Python callbacks.

An executable calls those by their numbers. So it is stored without them, and gets those of a new lowering
with the same text. JAX does not promise the attributes that this uses.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from optcompile.problem.fingerprint import equations
from optcompile.xla.versions import is_tested


def can_be_kept(jaxpr: Any) -> bool:
    """Whether the program's callbacks are all Equinox's."""
    callbacks = [x.params.get("callback") for x in equations(jaxpr) if "callback" in x.primitive.name]
    modules = [getattr(getattr(x, "callback_func", None), "__module__", None) for x in callbacks]
    return is_tested() and bool(modules) and all(str(module).startswith("equinox.") for module in modules)


def callbacks_of(lowered: Any) -> Sequence[Any]:
    return lowered._lowering.compile_args["host_callbacks"]


@contextlib.contextmanager
def left_out(compiled: Any) -> Iterator[None]:
    """While it is serialized, since they do not pickle."""
    unloaded = compiled._executable._unloaded_executable
    callbacks = unloaded.host_callbacks
    unloaded.host_callbacks = [None] * len(callbacks)
    try:
        yield
    finally:
        unloaded.host_callbacks = callbacks


class Attaching:
    """Stands for a client, and gives these callbacks to the executable that it loads."""

    def __init__(self, client: Any, callbacks: Sequence[Any]) -> None:
        self._client, self._callbacks = client, callbacks

    def __eq__(self, other: object) -> bool:
        return other is self._client

    def __getattr__(self, name: str) -> Any:
        return getattr(self._client, name)

    def deserialize_executable(self, serialized: bytes, executable_devices: Any) -> Any:
        return self._client.deserialize_executable(serialized, executable_devices, None, self._callbacks)
