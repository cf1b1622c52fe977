"""Have JAX trace all of the user's code again.

It would reuse its first trace of an inner `jit`, a `scan` body or an `odeint` right-hand side, with the
globals that it saw then. Its caches go by a context, so problems are traced in one that holds none of the
user's code. In a new context JAX must trace its own functions again too, which takes up to 0.1 s for a small
model. So a context serves until JAX has called the user's code in it.
"""

import contextlib
import itertools
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

import jax
from jax._src import config  # JAX does not promise to keep these two
from jax._src.interpreters import partial_eval

_CONTEXT = jax.make_user_context(None)
_CONTEXTS_KEPT = 64  # each leaves 50 kB or more in a cache of JAX's that has no limit
_MOST_EVENTS = 200_000  # calls and returns, beyond which watching them costs more than a new context
_NEUTRAL = frozenset({"numpy", "jaxlib", "ml_dtypes", "opt_einsum", *sys.stdlib_module_names})
_LIKE_NUMPY = ("namedtuple_", "optcompile.problem.stand_ins")  # also neutral

_serials = itertools.count(1)
_serial = next(_serials)


@contextlib.contextmanager
def afresh() -> Iterator[None]:
    """A fixed index that is out of range is an error here, as in NumPy. JAX would clamp it."""
    with _CONTEXT(_serial), config.check_static_indices(True):
        yield


@contextlib.contextmanager
def eagerly() -> Iterator[None]:
    """Compute within a trace. That is in the usual context, so that each operation compiles only once."""
    with _CONTEXT(None), jax.ensure_compile_time_eval():
        yield


@contextlib.contextmanager
def watching() -> Iterator[None]:
    """Around a call of the user's code: retire the context if JAX calls any more of that code."""
    events = itertools.count()

    def watch(frame: FrameType, event: str, _: Any) -> None:
        if next(events) > _MOST_EVENTS or (event == "call" and _is_called_back(frame)):
            sys.setprofile(None)
            _retire()

    profiler = sys.getprofile()
    if profiler is None and _CONTEXT.value == _serial:
        sys.setprofile(watch)
    elif getattr(profiler, "__code__", None) is not watch.__code__:  # nothing can be seen under another
        _retire()
    try:
        yield
    finally:
        if sys.getprofile() is watch:
            sys.setprofile(None)


def _retire() -> None:
    global _serial
    if _CONTEXT.value == _serial:
        _serial = next(_serials)
        if _serial % _CONTEXTS_KEPT == 0:
            with contextlib.suppress(AttributeError):
                partial_eval.trace_to_jaxpr.cache_clear()  # type: ignore[attr-defined]


def _is_called_back(frame: FrameType) -> bool:
    """Whether JAX has called this frame, and it belongs to neither JAX nor a library that JAX uses."""
    if _package(frame) == "jax" or _package(frame) in _NEUTRAL:
        return False
    caller = frame.f_back
    while caller is not None and _package(caller) in _NEUTRAL:
        caller = caller.f_back
    return caller is not None and _package(caller) == "jax"


def _package(frame: FrameType) -> str:
    name = frame.f_globals.get("__name__") or ""
    return "numpy" if name.startswith(_LIKE_NUMPY) else name.partition(".")[0]
