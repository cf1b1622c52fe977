"""How much memory there is, and the refusal of work that needs more."""

import contextlib
import math
import mmap
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

_ALWAYS_FITS = 1 << 27  # bytes; up to this the system is not asked, which keeps a small solve quick
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def has_room(needed: float, devices: Iterable[Any] = ()) -> bool:
    """Whether these devices could hold so many bytes; without any, whether the host could."""
    return needed <= _ALWAYS_FITS or needed <= capacity(devices)


def require_bytes(needed: float, who: str, what: str, advice: str, devices: Iterable[Any] = ()) -> None:
    if not has_room(needed, devices):
        raise ValueError(
            f"{who} needs {needed / 1e9:,.1f} GB for {what}, but the memory holds "
            f"{capacity(devices) / 1e9:,.1f} GB. {advice}"
        )


def capacity(devices: Iterable[Any]) -> float:
    """In bytes, in use or not."""
    return sum((device.memory_stats() or {}).get("bytes_limit", 0) for device in devices) or _host_capacity()


def _host_capacity() -> float:
    limits = [math.inf]
    with contextlib.suppress(AttributeError, ValueError, OSError):  # Windows has no sysconf
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    for path in _CONTAINER_LIMITS:
        with contextlib.suppress(ValueError, OSError):  # no container, or one without a limit
            limits.append(int(Path(path).read_text()))
    with contextlib.suppress(ImportError, OSError):  # only Linux enforces these
        import resource

        # What JAX has reserved counts against `ulimit -v` and `ulimit -d`, and can be gigabytes.
        pages = Path("/proc/self/statm").read_text().split()
        for kind, used in ((resource.RLIMIT_AS, pages[0]), (resource.RLIMIT_DATA, pages[5])):
            if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
                limits.append(limit - int(used) * mmap.PAGESIZE)
    return min(limits)
