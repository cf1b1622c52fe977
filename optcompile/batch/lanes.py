"""The vectorized schedule, which keeps a fit in each of many lanes on a device.

    block of inputs --refill--> lanes --retire--> log of results

`Lanes` advances them all by some iterations, and counts those that are done. `exchange` then moves the
results of those to the log, and gives their lanes the block's next rows. The host sees only the counts.
"""

import functools
import math
import time
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from optcompile.base.arrays import Leaves, PyTree, cast, int32, nbytes, raw
from optcompile.base.context import in_lanes, precision, x64_enabled
from optcompile.base.memory import capacity
from optcompile.batch.arguments import Batch
from optcompile.batch.devices import Rows, as_index, raw_leaves, stacked
from optcompile.batch.workers import CALL_SECONDS, DONE, IDLE, RESUME, START, OneFit, Round, Worker
from optcompile.core.codes import NEEDS_FALLBACK, ReturnCode
from optcompile.core.plan import Operands, Plan
from optcompile.core.report import Report
from optcompile.problem.fingerprint import equations
from optcompile.xla.builder import Computation, Loose
from optcompile.xla.executable import Arguments, Executable
from optcompile.xla.functions import Routines
from optcompile.xla.placement import Placement

_CPU_WIDTHS = (128,)
_ACCELERATOR_WIDTHS = (16, 256, 4096, 16384, 65536)
_CPU_BYTES = 1 << 27  # for the lanes of each thread
_MEMORY_SHARE = 1 / 8  # of an accelerator's, which also holds the caller's arrays and any results
_COPIES = 4  # of a fit's data, results and largest temporary that may exist at once

_RECORDED_LENGTH = 64  # of a slice with a history, since each iteration of the lanes copies that
_SHORTEST_SLICE = 4  # iterations between exchanges, each of which costs about one
_LEAST_TURNOVER = 0.25  # the share of the lanes that should finish in a slice, while fits wait for one
_MOST_TURNOVER = 0.75


class LaneBudget(NamedTuple):
    """The limits on a device's lanes. They are coarse, since each new pair compiles."""

    lanes: int
    bytes: int

    @classmethod
    def on(cls, places: list[Placement], fits: int) -> "LaneBudget":
        """For each of the devices that share so many fits."""
        each = math.ceil(fits / len(places))
        if places[0].platform == "cpu":
            return cls._within(_CPU_WIDTHS, _CPU_BYTES, each)
        return cls.of_accelerator(capacity(places[0].devices), each)

    @classmethod
    def of_accelerator(cls, memory: float, fits: int) -> "LaneBudget":
        return cls._within(_ACCELERATOR_WIDTHS, _power_of_two(_MEMORY_SHARE * memory), fits)

    @classmethod
    def _within(cls, widths: tuple[int, ...], memory: int, fits: int) -> "LaneBudget":
        """Two blocks through few lanes cost less than one that is mostly padding."""
        return cls(lanes=next((width for width in widths if 2 * width >= fits), widths[-1]), bytes=memory)

    def width(self, traced: jax.stages.Traced, rows: Leaves) -> int:
        """The number of lanes for a function of one fit, which has these rows of the stacks."""
        temporaries = [x.aval for equation in equations(traced.jaxpr) for x in equation.outvars]
        largest = max((nbytes(x) for x in temporaries if hasattr(x, "shape")), default=0)
        kept = sum(map(nbytes, raw_leaves((rows, traced.out_info))))
        return min(self.lanes, _power_of_two(self.bytes / (_COPIES * (largest + kept))))


def _power_of_two(x: float) -> int:
    """The greatest that does not exceed `x`, but at least one."""
    return 1 << int(math.log2(max(x, 1)))


# Bringing the inputs to the device


class Block(NamedTuple):
    """Some rows of each stack, padded with copies of real ones, since made-up data could upset the model."""

    size: Array  # without the padding
    first: Array
    offsets: Array  # which give each row's number when `first` is added
    data: Leaves


class BlockLoader:
    """Makes blocks on one device, and does not wait for them to arrive.

    Args:
        stacks: NumPy arrays, which are uploaded; or JAX arrays whose shards hold whole rows.
        likes: The shapes and types of a block's data.
    """

    def __init__(self, stacks: Leaves, likes: Leaves, placement: Placement, routines: Routines) -> None:
        self.stacks = stacks
        self.likes = likes
        self.placement = placement
        self.routines = routines
        self.capacity = likes[0].shape[0]
        self._consecutive = placement.put(np.arange(self.capacity, dtype=np.int32))

    def load(self, rows: Rows) -> Block:
        """The rows must be in rising order."""
        offsets = self._consecutive if isinstance(rows, range) else self._upload(rows - rows[0], np.int32)
        data = [
            self._gather(stack, like.dtype, rows, offsets)
            if isinstance(stack, Array)
            else self._upload(stack[as_index(rows)], like.dtype)
            for stack, like in zip(self.stacks, self.likes, strict=True)
        ]
        return Block(size=int32(len(rows)), first=int32(rows[0]), offsets=offsets, data=data)

    def _upload(self, rows: np.ndarray, dtype: np.typing.DTypeLike) -> Array:
        if len(rows) == self.capacity:
            return self.placement.put(np.asarray(rows, dtype))
        padded = np.empty((self.capacity, *rows.shape[1:]), dtype)
        padded[: len(rows)] = rows
        padded[len(rows) :] = rows[-1]
        return self.placement.put(padded)

    def _gather(self, stack: Array, dtype: np.dtype, rows: Rows, offsets: Array) -> Array:
        """Each shard's device picks out its own rows. Among replicas, one on this device is preferred."""
        nearest_last = sorted(stack.addressable_shards, key=lambda x: x.device == self.placement.where)
        shards = {x.index[0].indices(len(stack))[:2]: x for x in nearest_last}
        take = functools.partial(_take_from_shard, dtype)
        found: Leaves = []
        with precision(x64_enabled() or stack.dtype.itemsize >= 8):
            for (start, stop), shard in sorted(shards.items(), key=lambda item: item[0]):
                if start <= rows[-1] and rows[0] < stop:
                    first = int32(rows[0] - start)
                    found = self.routines.make(
                        take, Placement(shard.device), shard.data, first, offsets, found
                    )
        return self.placement.put(found[0])


def _take_from_shard(
    dtype: np.dtype, _: None, shard: Array, first: Array, offsets: Array, earlier: Leaves
) -> Leaves:
    index = first + offsets
    rows = cast(jnp.take(shard, index, axis=0, mode="clip"), dtype)
    return [_where_rows(index < 0, earlier[0], rows) if earlier else rows]


def _where_rows(chosen: Array, yes: Array, no: Array) -> Array:
    return jnp.where(chosen.reshape(-1, *[1] * (no.ndim - 1)), yes, no)


# Advancing the lanes


class _Controls(NamedTuple):
    limit: Array = int32(0)  # the iteration at which a fit is over
    iterations: Array = int32(0)  # to make in each lane


class _Outputs(NamedTuple):
    reports: Loose
    statuses: Loose
    done: Array  # the number of such lanes
    deferred: Array  # the number among those whose fits need the fallback
    iterations: Array  # the most that a lane made


class Lanes:
    """The program that advances every lane that is not idle by some iterations."""

    def __init__(self, plan: Plan, batch: Batch, budget: LaneBudget) -> None:
        self.fit = OneFit(plan, batch, recorded=min(plan.history, _RECORDED_LENGTH + 1))
        self.budget = budget

    def computation(self, placement: Placement) -> Computation:
        fit = self.fit
        return Computation(
            key=("lanes", fit.key, self.budget),
            fn=self._run,
            args=(_Controls(), fit.operands),
            placement=placement,
            state=lambda: Loose(self._for_each_lane(lambda: raw_leaves(fit.state_specs))),
            fusable=False,
            sparse=fit.plan.sparse,
            later=lambda: self._for_each_lane(lambda: (int32(IDLE), raw_leaves(fit.row_specs))),
        )

    @functools.cached_property
    def _width(self) -> int:
        return self.budget.width(self.fit.trace_advance(None), self.fit.row_specs)

    def _for_each_lane(self, arrays: Callable[[], PyTree]) -> PyTree:
        with in_lanes():  # the fit may be traced here, and is traced only once
            return stacked(arrays(), self._width)

    def _run(
        self, states: Leaves, controls: _Controls, shared: Operands, statuses: Array, data: Leaves
    ) -> tuple[Loose, _Outputs]:
        fit = self.fit
        length = (
            jnp.minimum(controls.iterations, _RECORDED_LENGTH) if fit.plan.history else controls.iterations
        )

        def advance_lane(arrays: Leaves, rows: Leaves, status: Array) -> tuple[Leaves, Report, Array]:
            operands, state = fit.enter(shared, rows, status, fit.state_from(arrays))
            before = state.loop.iteration
            pause = lax.select(status == IDLE, before, before + lax.min(length, controls.limit - before))
            state, report = fit.advance(operands, state, pause, controls.limit, None)
            return raw_leaves(state), report, report.iterations - before

        with in_lanes():
            states, reports, made = jax.vmap(advance_lane)(states, data, statuses)
        unfinished = reports.retcode == ReturnCode.Default
        statuses = jnp.where(statuses == IDLE, IDLE, jnp.where(unfinished, RESUME, DONE)).astype(np.int32)
        done = statuses == DONE
        deferred = (statuses == DONE) & (reports.retcode == NEEDS_FALLBACK)
        return Loose(states), _Outputs(
            reports=Loose(reports),
            statuses=Loose(statuses),
            done=done.sum(dtype=np.int32),
            deferred=deferred.sum(dtype=np.int32),
            iterations=made.max(),
        )


# Exchanging finished fits for waiting ones


class Occupancy(NamedTuple):
    """Which fit is in each lane, and the log of those that have left. Each array has a row for each lane."""

    statuses: Array
    numbers: Array  # the fits' rows in the batch
    data: Leaves
    logged_numbers: Array
    logged_reports: Leaves


class Moves(NamedTuple):
    """What an exchange is to do. The host knows how many fits there are of each kind."""

    retired: Array  # fits that leave their lanes
    log_offset: Array  # the place in the log for the first of them
    started: Array  # fits that take idle lanes
    block_offset: Array  # the place in the block of the first of them
    halting: Array  # whether unfinished fits leave too


def exchange(old: Occupancy, moves: Moves, reports: Leaves, block: Block) -> Occupancy:
    width = len(old.statuses)
    lanes = jnp.arange(width, dtype=np.int32)
    may_leave = (old.statuses == DONE) | ((old.statuses == RESUME) & (moves.halting != 0))
    leaving, rank = _first(moves.retired, may_leave)
    # One scatter finds the lane for each place in the log, so that each leaf needs only a gather.
    source = jnp.full_like(lanes, -1)
    source = source.at[jnp.where(leaving, moves.log_offset + rank, width)].set(lanes, mode="drop")
    logged_numbers, *logged_reports = _copy_rows(
        source >= 0, source, [old.numbers, *reports], [old.logged_numbers, *old.logged_reports]
    )

    statuses = jnp.where(leaving, IDLE, old.statuses)
    starting, rank = _first(moves.started, statuses == IDLE)
    statuses = jnp.where(starting, START, statuses)
    arriving = [block.first + block.offsets, *block.data]
    numbers, *data = _copy_rows(starting, moves.block_offset + rank, arriving, [old.numbers, *old.data])
    # An idle lane computes too, and stale data could make it the slowest.
    data = [_where_rows(statuses == IDLE, x[jnp.argmax(statuses != IDLE)], x) for x in data]
    return Occupancy(statuses, numbers, data, logged_numbers, logged_reports)


def _first(count: Array, eligible: Array) -> tuple[Array, Array]:
    """So many of the eligible lanes, and the rank of each."""
    rank = jnp.cumsum(eligible, dtype=np.int32) - 1
    return eligible & (rank < count), rank


def _copy_rows(chosen: Array, index: Array, sources: Leaves, targets: Leaves) -> Leaves:
    """The targets, with `target[i] = source[index[i]]` for each chosen `i`."""
    pairs = zip(sources, targets, strict=True)
    return [_where_rows(chosen, jnp.take(x, index, axis=0, mode="clip"), y) for x, y in pairs]


class LaneWorker(Worker):
    """Advances many fits together. Between slices, waiting fits take the lanes of finished ones.

    It fills its lanes when it is made, so that each worker has its first block before any asks for a second.
    """

    def __init__(self, executable: Executable, shared: Arguments, round: Round) -> None:
        super().__init__(executable, shared, round)
        layout = executable.layout
        integers, *data = self.chunk_specs
        reports = [raw(layout.results.specs[place]) for place in jax.tree.leaves(layout.places.reports)]
        lanes = Occupancy(
            statuses=integers, numbers=integers, data=data, logged_numbers=integers, logged_reports=reports
        )
        self._states, self._reports, self._lanes = self._zeros((layout.state.specs, reports, lanes))
        self._loader = BlockLoader(round.stacks, data, executable.placement, round.routines)
        self._block = self._load_block()
        self._next_block: Block | None = None
        self._taken = 0  # fits of the block that have been given a lane
        self._occupied = 0  # lanes
        self._logged = 0  # fits in the log
        self._downloads: list[Callable[[], None]] = []
        self._exchange(leaving=0)

    def run(self) -> None:
        refill_length = _SHORTEST_SLICE
        try:
            while self._occupied:
                length = self.iterations_in(CALL_SECONDS)
                if self._waiting or self._next_block or self.queue.waiting:
                    length = refill_length = min(length, refill_length)
                done = self._run_slice(length)
                refill_length = _adapted_length(refill_length, turnover=done / self._occupied)
                halting = self.queue.halted
                self._exchange(self._occupied if halting else done, halting)
        finally:  # a slice that raises leaves the log whole
            self._send_log()
            self._finish_downloads()

    def _run_slice(self, length: int) -> int:
        """Advance the lanes by so many iterations. Returns how many of them are done."""
        began = time.perf_counter()
        executable = self.executable
        arguments = executable.prepare([self._lanes.statuses, *self._lanes.data], self.shared, lasting=False)
        arguments = executable.controlled(arguments, (self.limit, length))
        buffers, packed = executable.run((None, self._states), arguments)
        # While the device works, the next inputs go up and the last results come down.
        self._next_block = self._next_block or self._load_block()
        self._finish_downloads()

        outputs = packed.with_borrowed(buffers, copy=False).all()
        self._states = buffers[1]
        self._reports = raw_leaves(outputs.reports)
        self._lanes = self._lanes._replace(statuses=outputs.statuses)
        self.note_pace(began, int(outputs.iterations) + 1, work=0.0)
        self.queue.count(finished=int(outputs.done), deferred=int(outputs.deferred))
        return int(outputs.done)

    @property
    def _waiting(self) -> int:
        """The fits in the present block that have no lane yet."""
        return int(self._block.size) - self._taken if self._block else 0

    def _load_block(self) -> Block | None:
        rows = self.queue.take(min(self.capacity, self.queue.fits_per_thread))
        return self._loader.load(rows) if len(rows) else None

    def _exchange(self, leaving: int, halting: bool = False) -> None:
        """Empty so many lanes and fill the idle ones: in two steps at the end of a block or of the log."""
        while self._block:
            if self._next_block and not self._waiting:
                self._block = self._next_block
                self._next_block = None
                self._taken = 0
            retired = min(leaving, self.capacity - self._logged)
            started = 0 if halting else min(self._waiting, self.capacity - self._occupied + retired)
            if not (retired or started):
                return
            moves = Moves(
                retired=int32(retired),
                log_offset=int32(self._logged),
                started=int32(started),
                block_offset=int32(self._taken),
                halting=int32(halting),
            )
            self._lanes = self.round.routines.update(
                exchange, self.executable.placement, self._lanes, moves, self._reports, self._block
            )
            leaving -= retired
            self._occupied += started - retired
            self._logged += retired
            self._taken += started
            if self._logged == self.capacity:
                self._send_log()
            if started and self.round.plan.variable_cost:  # all lanes wait for the slowest, which may be new
                self.pace = None

    def _send_log(self) -> None:
        if self._logged:
            numbers = self._lanes.logged_numbers
            reports = self._lanes.logged_reports
            self._downloads.append(self.round.results.receive(numbers, self._logged, reports))
            numbers, reports = self._zeros((numbers, reports))
            self._lanes = self._lanes._replace(logged_numbers=numbers, logged_reports=reports)
            self._logged = 0

    def _finish_downloads(self) -> None:
        while self._downloads:
            self._downloads.pop()()

    def _zeros(self, likes: PyTree) -> PyTree:
        return self.round.routines.zeros(likes, self.executable.placement)


def _adapted_length(length: int, turnover: float) -> int:
    """The iterations in the next slice, given the share of the lanes that finished in one of this length."""
    if turnover < _LEAST_TURNOVER:
        length *= 2
    elif turnover > _MOST_TURNOVER:
        length //= 2
    return max(length, _SHORTEST_SLICE)
