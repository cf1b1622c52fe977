"""The computations of the vectorised schedule, which keeps a fit in each of many lanes on a device.

    block of inputs --refill--> lanes --retire--> log of results
                               `advance`

`Lanes` advances them all by some iterations, and counts those that are done. `exchange` then moves the
results of those to the log, and gives their lanes the block's next rows. The host sees only the counts.
"""

import functools
import math
from collections.abc import Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optcompile.base.arrays import AnyArray, Leaves, PyTree, nbytes
from optcompile.base.context import in_lanes
from optcompile.base.memory import capacity
from optcompile.batch.arguments import Batch
from optcompile.batch.blocks import Block, where_rows
from optcompile.batch.programs import DONE, IDLE, RESUME, START, OneFit, plain
from optcompile.batch.results import stacked
from optcompile.core import ReturnCode
from optcompile.core.codes import NEEDS_FALLBACK
from optcompile.core.plan import Operands, Plan
from optcompile.core.report import Report
from optcompile.problem.fingerprint import equations
from optcompile.xla.builder import Computation, Loose
from optcompile.xla.placement import Placement

_CPU_WIDTHS = (128,)
_ACCELERATOR_WIDTHS = (16, 256, 4096, 16384, 65536)
_CPU_BYTES = 1 << 27  # for the lanes of each thread
_MEMORY_SHARE = 1 / 8  # of an accelerator's, which also holds the caller's arrays and any results
_COPIES = 4  # of a fit's data, results and largest temporary that may exist at once
_RECORDED_LENGTH = 64  # of a slice with a history, since each iteration of the lanes copies that


class LaneBudget(NamedTuple):
    """The limits on a device's lanes. They are coarse, since each new pair compiles."""

    lanes: int
    bytes: int

    @classmethod
    def on(cls, placement: Placement, fits: int) -> "LaneBudget":
        if placement.platform == "cpu":
            return cls.within(_CPU_WIDTHS, _CPU_BYTES, fits)
        return cls.of_accelerator(capacity(placement.devices), fits)

    @classmethod
    def of_accelerator(cls, memory: float, fits: int) -> "LaneBudget":
        return cls.within(_ACCELERATOR_WIDTHS, _power_of_two(_MEMORY_SHARE * memory), fits)

    @classmethod
    def within(cls, widths: tuple[int, ...], memory: int, fits: int) -> "LaneBudget":
        """Two blocks through few lanes cost less than one that is mostly padding."""
        return cls(next((width for width in widths if 2 * width >= fits), widths[-1]), memory)

    def width(self, jaxpr: Any, kept: PyTree) -> int:
        """The lanes for a function of one fit, beside which these arrays are kept for each."""
        temporaries = [x.aval for equation in equations(jaxpr) for x in equation.outvars]
        largest = max((nbytes(x) for x in temporaries if hasattr(x, "shape")), default=0)
        return min(
            self.lanes, _power_of_two(self.bytes / (_COPIES * (largest + sum(map(nbytes, plain(kept))))))
        )


def _power_of_two(x: float) -> int:
    """The greatest that does not exceed `x`, but at least one."""
    return 1 << int(math.log2(max(x, 1)))


class Limits(NamedTuple):
    limit: Any = np.int32(0)  # the iteration at which a fit is over
    iterations: Any = np.int32(0)  # to make in each lane


class Counters(NamedTuple):
    done: AnyArray  # lanes
    deferred: AnyArray  # those among them whose fits need the full program
    iterations: AnyArray  # the most that a lane made


class LaneResults(NamedTuple):
    reports: Any
    entries: Any
    counters: Counters


class Lanes:
    """The computation that advances every lane that is not idle by some iterations."""

    def __init__(self, plan: Plan, batch: Batch, budget: LaneBudget) -> None:
        self.fit, self.budget = OneFit(plan, batch, min(plan.history, _RECORDED_LENGTH + 1)), budget

    def computation(self, placement: Placement) -> Computation:
        """Its last arguments are the lanes' entries and data."""
        fit = self.fit
        key: Hashable = "lanes", fit.key, self.budget
        return Computation(
            key, self._run, (Limits(), fit.operands), placement,
            lambda: Loose(self._for_each_lane(lambda: plain(fit.progress))), fusable=False,
            sparse=fit.plan.sparse, later=lambda: self._for_each_lane(lambda: (np.int32(0), plain(fit.rows))),
        )  # fmt: skip

    @functools.cached_property
    def _width(self) -> int:
        traced = self.fit.traced(None)
        return self.budget.width(traced.jaxpr, (self.fit.rows, traced.out_info))

    def _for_each_lane(self, arrays: Any) -> PyTree:
        with in_lanes():
            return stacked(arrays(), self._width)

    def _run(
        self, states: Leaves, limits: Limits, shared: Operands, entries: AnyArray, data: Leaves
    ) -> tuple[Loose, LaneResults]:
        fit = self.fit
        length = jnp.minimum(limits.iterations, _RECORDED_LENGTH) if fit.plan.history else limits.iterations

        def lane(state: Leaves, rows: Leaves, entry: AnyArray) -> tuple[Leaves, Report, AnyArray]:
            operands, progress = fit.enter(shared, rows, entry, fit.progress_from(state))
            before = progress[0].iteration
            pause = lax.select(entry == IDLE, before, before + lax.min(length, limits.limit - before))
            progress, report = fit.advance(operands, progress, pause, limits.limit, None)
            return plain(progress), report, report.iterations - before

        with in_lanes():
            states, reports, made = jax.vmap(lane)(states, data, entries)
        unfinished = reports.retcode == ReturnCode.Default
        entries = jnp.where(entries == IDLE, IDLE, jnp.where(unfinished, RESUME, DONE)).astype(np.int32)
        counted = entries == DONE, (entries == DONE) & (reports.retcode == NEEDS_FALLBACK)
        counters = Counters(*(x.sum(dtype=np.int32) for x in counted), made.max())  # type: ignore[call-arg]
        return Loose(states), LaneResults(Loose(reports), Loose(entries), counters)


class Occupancy(NamedTuple):
    """Which fit is in each lane, and the log of those that have left. Each has a row for each lane."""

    entries: AnyArray
    numbers: AnyArray  # the fits' rows in the batch
    data: Leaves
    logged_numbers: AnyArray
    logged: Leaves  # of their reports


class Moves(NamedTuple):
    """What an exchange is to do. The host knows how many fits there are of each kind."""

    retired: Any  # fits that leave their lanes
    logged: Any  # the place in the log for the first of them
    started: Any  # fits that take idle lanes
    taken: Any  # the place in the block of the first of them
    halting: Any  # whether unfinished fits leave too


def exchange(old: Occupancy, moves: Moves, reports: Leaves, block: Block) -> Occupancy:
    lanes = jnp.arange(len(old.entries), dtype=np.int32)
    leaving, rank = _first(
        moves.retired, (old.entries == DONE) | ((old.entries == RESUME) & (moves.halting != 0))
    )
    # One scatter finds the lane for each place in the log, so that each leaf needs only a gather.
    source = (
        jnp.full_like(lanes, -1)
        .at[jnp.where(leaving, moves.logged + rank, len(lanes))]
        .set(lanes, mode="drop")
    )
    logs = _copied(source >= 0, source, [old.numbers, *reports], [old.logged_numbers, *old.logged])

    entries = jnp.where(leaving, IDLE, old.entries)
    fresh, rank = _first(moves.started, entries == IDLE)
    entries = jnp.where(fresh, START, entries)
    new = [block.first + block.offsets, *block.data]
    numbers, *data = _copied(fresh, moves.taken + rank, new, [old.numbers, *old.data])
    # An idle lane computes too, and stale data could make it the slowest.
    data = [where_rows(entries == IDLE, x[jnp.argmax(entries != IDLE)], x) for x in data]
    return Occupancy(entries, numbers, data, logs[0], logs[1:])


def _first(count: AnyArray, eligible: AnyArray) -> tuple[AnyArray, AnyArray]:
    """So many of the eligible lanes, and the rank of each."""
    rank = jnp.cumsum(eligible, dtype=np.int32) - 1
    return eligible & (rank < count), rank


def _copied(chosen: AnyArray, index: AnyArray, sources: Leaves, targets: Leaves) -> Leaves:
    pairs = zip(sources, targets, strict=True)
    return [where_rows(chosen, jnp.take(x, index, axis=0, mode="clip"), y) for x, y in pairs]
