"""The results of a batch, gathered on the host as they come."""

import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from optcompile.base.arrays import Array, Leaves, is_inexact, raw, typed
from optcompile.base.memory import require_bytes
from optcompile.core.report import Report
from optcompile.problem import Model
from optcompile.xla.builder import Layout

_SCALARS = 4  # the objective, the optimality, and the code and counts at half the width


def check_room(model: Model, size: int) -> None:
    """Before compiling, by the least that a report holds. What else it holds is known only then."""
    _require(size, (model.size + model.residual_count + _SCALARS) * model.real.itemsize)


def _require(size: int, each: int) -> None:
    require_bytes(size * each, "solve_batch", f"the results of {size:,} fits", "Solve them in several calls.")


class Results:
    """A row for each fit in each leaf of a `Report`. Threads store different rows, so they need no lock."""

    def __init__(self, layout: Layout, size: int) -> None:
        self.layout = layout
        places, self.tree = jax.tree.flatten(layout.places.reports)
        self.likes = [layout.results.specs[place] for place in places]
        _require(size, sum(math.prod(x.shape[1:]) * x.dtype.itemsize for x in map(raw, self.likes)))
        self.leaves = [np.empty((size, *x.shape[1:]), x.dtype) for x in map(raw, self.likes)]
        self.report: Report = jax.tree.unflatten(self.tree, self.leaves)
        self.started = np.zeros(size, bool)

    def store(self, rows: Any, chunk: Report, chosen: Any) -> tuple[np.ndarray, np.ndarray]:
        """Copy the `chosen` rows of a chunk's results to `rows`. Returns their codes and iterations."""
        for whole, part in zip(self.leaves, jax.tree.leaves(chunk), strict=True):
            whole[rows] = np.asarray(raw(part))[chosen]
        self.started[rows] = True
        return self.report.retcode[rows], self.report.iterations[rows]

    def take_over(self, rows: np.ndarray, other: "Results") -> None:
        """Put the results of a later pass over these rows in their places, as far as it got."""
        for whole, part in zip(self.leaves, other.leaves, strict=True):
            whole[rows[other.started]] = part[other.started]

    def close(self, code: int, inputs: Callable[[np.ndarray], tuple[Leaves, Any]]) -> None:
        """Give unfinished fits this code. One that never started has its `u0`, and NaN for the rest."""
        report, rows = self.report, np.flatnonzero(~self.started)
        if len(rows):
            for leaf in self.leaves:
                leaf[rows] = np.nan if is_inexact(leaf) else 0
            u0, box = inputs(rows)
            for index, (leaf, start) in enumerate(zip(report.u, u0, strict=True)):
                bounded = box and leaf.dtype.kind != "c"
                leaf[rows] = np.clip(start, box[0][index], box[1][index]) if bounded else start
        report.retcode[report.retcode <= 0] = code

    def delivered(self, put: Callable[[Array], Array]) -> Report:
        return jax.tree.unflatten(self.tree, map(typed, map(put, self.leaves), self.likes))
