"""Refuse, before compiling, matrices that could not fit in memory."""

import contextlib
import math
import os
from pathlib import Path

import jax

from optcompile.base.context import is_tracer
from optcompile.problem import Instance

_ALWAYS_FITS = 1 << 27  # bytes; up to this the system is not asked, which keeps a small solve quick
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def fits(instance: Instance, numbers: int) -> bool:
    """Whether the problem's device could hold this many numbers."""
    needed = numbers * instance.model.real.itemsize
    return needed <= _ALWAYS_FITS or needed <= _capacity(instance)


def check_fits(instance: Instance, solver: object, what: str, numbers: int, remedy: str = "LBFGS()") -> None:
    """Raise unless the problem's device could hold this many `numbers`, which `what` describes."""
    require_room(instance, type(solver).__name__, what, numbers, f"Use {remedy}, which keeps no matrix.")


def require_room(instance: Instance, who: str, what: str, numbers: int, advice: str) -> None:
    if not fits(instance, numbers):
        needed, capacity = numbers * instance.model.real.itemsize, _capacity(instance)
        raise ValueError(
            f"{who} needs {needed / 1e9:,.1f} GB for {what} with the {instance.model.size:,} unknowns in u0, "
            f"but the memory holds {capacity / 1e9:,.1f} GB. {advice}"
        )


def _capacity(instance: Instance) -> float:
    """The bytes of the devices that hold the problem, in use or not."""
    arrays = [x for x in instance.arrays if isinstance(x, jax.Array)]
    devices = {d for x in arrays if not is_tracer(x) for d in x.sharding.addressable_devices}
    stats = [device.memory_stats() or {} for device in devices or jax.local_devices()[:1]]
    return (sum(x.get("bytes_limit", 0) for x in stats) or _host_capacity()) * jax.process_count()


def _host_capacity() -> float:
    limits = [math.inf]
    with contextlib.suppress(AttributeError, ValueError, OSError):  # Windows has no sysconf
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    for path in _CONTAINER_LIMITS:
        with contextlib.suppress(ValueError, OSError):  # no container, or one without a limit
            limits.append(int(Path(path).read_text()))
    return min(limits)
