"""Have JAX trace all of a function again.

It would reuse its first trace of an inner `jit`, a `scan` body or an `odeint` right-hand side, with the
globals that it saw then. Its caches go by a context, so each problem is traced in a context of its own.
"""

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

import jax
from jax._src import config  # JAX does not promise to keep these two
from jax._src.interpreters import partial_eval

_CONTEXT = jax.make_user_context(None)
_TRACES_KEPT = 64  # each leaves about 50 kB in a cache of JAX's that has no limit
_serials = itertools.count(1)


def checking_indices() -> contextlib.AbstractContextManager[Any]:
    """A fixed index that is out of range is an error, as in NumPy. JAX would clamp it."""
    return config.check_static_indices(True)


@contextlib.contextmanager
def afresh() -> Iterator[None]:
    serial = next(_serials)
    if serial % _TRACES_KEPT == 0:
        with contextlib.suppress(AttributeError):
            partial_eval.trace_to_jaxpr.cache_clear()  # type: ignore[attr-defined]
    with _CONTEXT(serial), checking_indices():
        yield


@contextlib.contextmanager
def eagerly() -> Iterator[None]:
    """Compute within a trace. That is in the usual context, so that each operation compiles only once."""
    with _CONTEXT(None), jax.ensure_compile_time_eval():
        yield
