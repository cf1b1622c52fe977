"""Refuse, before compiling, matrices that could not fit in memory."""

from collections.abc import Collection
from typing import Any

import jax

from optcompile.base.context import is_tracer
from optcompile.base.memory import has_room, require_bytes
from optcompile.problem import Instance

_FEW = 1 << 20  # numbers, for which it is not worth finding the devices


def fits(instance: Instance, numbers: int) -> bool:
    """Whether the problem's device could hold this many numbers."""
    return numbers <= _FEW or has_room(_bytes(instance, numbers), _devices(instance))


def check_fits(instance: Instance, solver: object, what: str, numbers: int, remedy: str = "LBFGS()") -> None:
    """Raise unless the problem's device could hold this many `numbers`, which `what` describes."""
    require_room(instance, type(solver).__name__, what, numbers, f"Use {remedy}, which keeps no matrix.")


def require_room(instance: Instance, who: str, what: str, numbers: int, advice: str) -> None:
    if not fits(instance, numbers):
        what = f"{what} with the {instance.model.size:,} unknowns in u0"
        require_bytes(_bytes(instance, numbers), who, what, advice, _devices(instance))


def _bytes(instance: Instance, numbers: int) -> float:
    """On each process."""
    return numbers * instance.model.real.itemsize / jax.process_count()


def _devices(instance: Instance) -> Collection[Any]:
    arrays = [x for x in instance.arrays if isinstance(x, jax.Array) and not is_tracer(x)]
    return {device for x in arrays for device in x.sharding.addressable_devices} or jax.local_devices()[:1]
