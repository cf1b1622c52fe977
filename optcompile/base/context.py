"""The JAX context that a call runs in: its precision, its device, and whether it is being transformed."""

import contextlib
import contextvars
import gc
import os
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
from jax.extend.core import get_opaque_trace_state

with jax.core.eval_context():
    _UNTRANSFORMED = get_opaque_trace_state()


def transforming() -> bool:
    """Whether the caller is inside `jit`, `vmap`, `grad` or another JAX transformation."""
    return get_opaque_trace_state() != _UNTRANSFORMED


def is_tracer(value: Any) -> bool:
    return isinstance(value, jax.core.Tracer)


def x64_enabled() -> bool:
    return bool(jax.enable_x64.value)


def precision(x64: bool) -> contextlib.AbstractContextManager[Any]:
    """Set JAX's 64-bit mode for this thread and block alone, and leave any mesh that the caller has set."""
    if jax.sharding.get_abstract_mesh().empty or transforming():
        return jax.enable_x64(x64)
    return _outside_mesh(x64)


def own_precision() -> contextlib.AbstractContextManager[Any]:
    """For work on results, which may be in 64 bits while the caller's mode is off. A trace keeps its own."""
    return precision(x64_enabled() or not transforming())


@contextlib.contextmanager
def _outside_mesh(x64: bool) -> Iterator[None]:
    with jax.set_mesh(None), jax.enable_x64(x64):  # a program names its own devices, which may be others
        yield


def exact_products(wanted: bool) -> contextlib.AbstractContextManager[Any]:
    """For tracing the user's code: whether `float32` operands keep all digits, unless the user has chosen.

    Either choice is written into the trace, so that derivatives follow it and not our own setting.
    """
    chosen = jax.default_matmul_precision.value
    return jax.default_matmul_precision(chosen or ("highest" if wanted else "default"))


@contextlib.contextmanager
def tracing() -> Iterator[None]:
    """JAX's settings for tracing our own code, whatever the caller's. The user's is traced already."""
    with (
        jax.default_matmul_precision("highest"),
        jax.disable_jit(False),
        jax.numpy_rank_promotion("allow"),
        jax.numpy_dtype_promotion("standard"),
    ):
        yield


@contextlib.contextmanager
def without_collecting() -> Iterator[None]:
    """For a long trace, whose many objects would have Python search the whole heap for cycles, in vain."""
    collecting = gc.isenabled()
    if collecting:  # or another thread is tracing, and will turn it on again
        gc.disable()
    try:
        yield
    finally:
        if collecting:
            gc.enable()


class Target(NamedTuple):
    """What the code that is being traced will run on. It chooses among forms that compute the same."""

    platform: str | None = None  # None where the caller compiles, for any device
    sharded: bool = False
    lanes: bool = False  # whether it is for one of many fits under `vmap`


_target = contextvars.ContextVar("target", default=Target())  # noqa: B039
target = _target.get


def compiling_for(platform: str, sharded: bool = False) -> contextlib.AbstractContextManager[None]:
    return _targeting(Target(platform, sharded))


def in_lanes(lanes: bool = True) -> contextlib.AbstractContextManager[None]:
    return _targeting(target()._replace(lanes=lanes))


@contextlib.contextmanager
def _targeting(new: Target) -> Iterator[None]:
    token = _target.set(new)
    try:
        yield
    finally:
        _target.reset(token)


def on_accelerator() -> bool:
    """Where the caller compiles, this is a guess."""
    return (target().platform or jax.default_backend()) != "cpu"


def launches_kernels() -> bool:
    """Whether each operation is likely to be a kernel of its own, and each turn of a loop to cost several."""
    return target().lanes or on_accelerator()


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
