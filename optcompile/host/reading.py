"""Read a slice's report, one field at a time."""

from typing import Any

import jax

from optcompile.base.arrays import AnyArray, on_host
from optcompile.base.context import precision
from optcompile.core import ReturnCode
from optcompile.core.solution import History, Stats
from optcompile.xla.binding import Binding
from optcompile.xla.executable import Outputs

_SCALARS = ("objective", "optimality", "violation")


class Reading:
    """The source of a deferred `Solution`: NumPy in gives NumPy out, and JAX in gives JAX out."""

    __slots__ = ("code", "history", "last_stats", "outputs", "placement", "shardings", "trees")

    def __init__(
        self,
        binding: Binding,
        trees: dict[str, Any],
        outputs: Outputs,
        code: int,
        last_stats: tuple[float, float, bool],
    ) -> None:
        self.trees, self.placement, self.shardings = trees, binding.placement, binding.shardings
        self.outputs, self.code, self.last_stats = outputs, code, last_stats
        self.history: History | None = None

    def read(self, name: str) -> Any:
        outputs, report = self.outputs, self.outputs.layout.places.report
        if name == "retcode":
            return ReturnCode(self.code)
        if name == "stats":
            iterations, fevals, gevals = map(
                outputs.integer, (report.iterations, report.fevals, report.gevals)
            )
            return Stats(iterations, fevals, gevals, *self.last_stats)
        if name == "history":
            return jax.tree.map(self._as_wanted, self.history)
        if name == "_notes":
            return jax.tree.map(lambda place: self._as_wanted(outputs.array(place)), report.notes)
        if (places := getattr(report, name)) is None:
            return None
        if name in _SCALARS:
            value = self._as_wanted(outputs.array(places))
            return value[()] if self.shardings is None else value
        shardings = self.shardings if self.shardings and name in ("u", "grad") else [None] * len(places)
        return self.trees[name].unflatten(map(self._as_wanted, map(outputs.array, places), shardings))

    def _as_wanted(self, leaf: AnyArray, sharding: Any = None) -> AnyArray:
        if self.shardings is None:
            return on_host(leaf)
        if isinstance(leaf, jax.Array) and sharding in (None, leaf.sharding):
            return leaf
        with jax.core.eval_context(), precision(True):  # it may be first read within a trace
            return self.placement.put(leaf, sharding)
