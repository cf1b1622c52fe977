"""The sequential schedule: in one call, a thread solves a chunk of fits, one after another.

A call ends early where it has to pause a fit. The thread gives the rest of the chunk back, and goes on with
that fit alone. Only under a time limit does the order of the fits matter. There a fit that exceeds its share
of the time is set aside, and a later round solves it from its start to its end.
"""

import contextlib
import functools
import time
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from optcompile.base.arrays import UNLIMITED, Leaves, PyTree, int32
from optcompile.batch.arguments import Batch
from optcompile.batch.devices import HostResults, Rows, as_index, raw_leaves, stacked
from optcompile.batch.workers import CALL_SECONDS, RESUME, START, FitState, OneFit, Round, Worker
from optcompile.core.codes import NEEDS_FALLBACK, ReturnCode
from optcompile.core.plan import Operands, Plan
from optcompile.core.report import Report
from optcompile.xla.builder import Computation, Loose
from optcompile.xla.executable import Arguments, Buffers, Executable, Packing
from optcompile.xla.placement import Placement, aligned
from optcompile.xla.slices import work_at

_LONGEST_SEQUENCE = 1024  # fits; a call then costs about a hundredth of even the smallest fits' time
_CHUNK_ELEMENTS = 1 << 16  # in one array of a sequence, which is the most that fits in one kernel

_SHORTEST_BUDGET = 0.002  # seconds; to set a fit aside any sooner would cost more than it saves
_FEWEST_ITERATIONS = 100  # in a budget, since the pace of the first calls is mostly their overhead
_MOST_TIME_LOST = 0.25  # of the limit, on fits that are set aside; if all fits are slow, some must still end


def sequence_length(arrays: PyTree) -> int:
    """The fits in a chunk, given the data and the results of one."""
    largest = max(x.size for x in raw_leaves(arrays))
    return min(max(_CHUNK_ELEMENTS // largest, 1), _LONGEST_SEQUENCE)


def read_row(chunk: Leaves, index: Array) -> Leaves:
    return [lax.dynamic_index_in_dim(x, index, keepdims=False) for x in chunk]


def write_row(chunk: PyTree, index: Array, row: PyTree) -> PyTree:
    return jax.tree.map(lambda x, y: lax.dynamic_update_index_in_dim(x, y, index, 0), chunk, row)


class _Controls(NamedTuple):
    """What the host decides for each call."""

    limit: Array = int32(0)  # the iteration at which a fit is over
    iterations: Array = int32(0)  # to spend in all
    fits: Array = int32(0)  # in the chunk
    status: Array = int32(0)  # of the first: START or RESUME
    pause: Array = int32(0)  # the iteration at which a fit is paused
    work: Array = int32(0)  # to do in all, as a `work_level`


class _Outputs(NamedTuple):
    reports: Loose  # a `Report` with a row for each fit
    fits: Array  # that were reached
    work: Array


class _Carry(NamedTuple):
    row: Array
    iterations_left: Array
    work_done: Array
    last_code: Array
    status: Array  # of the next fit
    state: FitState
    reports: Report


class Sequence:
    """The program that solves a chunk of fits in turn. Its capacity does not depend on the batch's length.

    From call to call it keeps the buffers for the reports, and the state of the last fit as one vector.
    """

    def __init__(self, plan: Plan, batch: Batch) -> None:
        self.fit = OneFit(plan, batch, recorded=plan.history)

    def computation(self, placement: Placement) -> Computation:
        def state() -> Loose:
            words = jax.ShapeDtypeStruct((self._packing.size,), self._packing.word)
            return Loose((self._chunk_of(self._report_specs), words))

        return Computation(
            key=("sequence", self.fit.key),
            fn=self._run,
            args=(_Controls(), self.fit.operands),
            placement=placement,
            state=state,
            sparse=self.fit.plan.sparse,
            later=lambda: (self._chunk_of(raw_leaves(self.fit.row_specs)),),
        )

    @functools.cached_property
    def _packing(self) -> Packing:
        leaves = raw_leaves(self.fit.state_specs)
        return Packing(leaves, [True] * len(leaves))

    @functools.cached_property
    def _report_specs(self) -> Report:
        return self.fit.trace_advance(np.float32(0)).out_info[1]

    def _chunk_of(self, tree: PyTree) -> PyTree:
        return stacked(tree, sequence_length((self.fit.row_specs, self._report_specs)))

    def _run(
        self, kept: tuple[Report, Array], controls: _Controls, shared: Operands, data: Leaves
    ) -> tuple[Loose, _Outputs]:
        """Solve the fits in turn, or fewer if the iterations or the work are spent or a fit is paused."""
        work_allowed = work_at(controls.work)

        def going(now: _Carry) -> Array:
            more = (now.row < controls.fits.astype(np.uint32)) & (now.last_code != ReturnCode.Default)
            return more & (now.iterations_left > 0) & (now.work_done < work_allowed)

        def solve_next(now: _Carry) -> _Carry:
            operands, before = self.fit.enter(shared, read_row(data, now.row), now.status, now.state)
            work_left = work_allowed - now.work_done
            state, report = self.fit.advance(operands, before, controls.pause, controls.limit, work_left)
            return _Carry(
                reports=write_row(now.reports, now.row, report),
                work_done=now.work_done + state.loop.counts.work_since(before.loop.counts),
                iterations_left=now.iterations_left - report.iterations - int32(1),
                row=now.row + np.uint32(1),
                last_code=report.retcode,
                status=int32(START),
                state=state,
            )

        reports, words = kept
        empty_arrays = [jnp.zeros_like(self._packing.specs[index]) for index in self._packing.loose]
        first = _Carry(
            row=jnp.uint32(0),
            iterations_left=controls.iterations,
            work_done=jnp.float32(0),
            last_code=int32(ReturnCode.Success),
            status=controls.status,
            state=self.fit.state_from(self._packing.unpack(words, empty_arrays)),
            reports=reports,
        )
        end = lax.while_loop(going, solve_next, first)
        packed, _ = self._packing.pack(raw_leaves(end.state))
        outputs = _Outputs(reports=Loose(end.reports), fits=end.row, work=end.work_done)
        return Loose((end.reports, packed)), outputs


class SequenceWorker(Worker):
    """Solves one fit after another, with a `Sequence`."""

    def __init__(self, executable: Executable, shared: Arguments, round: Round) -> None:
        super().__init__(executable, shared, round)
        assert isinstance(round.results, HostResults)
        self._results = round.results
        self._reports: Report = round.results.arrays
        self._time_to_lose = _MOST_TIME_LOST * (round.time_left or 0)

    def run(self) -> None:
        # Every call reuses these. Fresh memory would cost as much in page faults as a small fit does.
        self._buffers = self.executable.blank_state()
        self._data = [aligned(like) for like in self.chunk_specs]
        self._arguments = self.executable.prepare(self._data, self.shared, lasting=False)
        while len(rows := self.queue.borrow(self.capacity)):
            try:
                count = self._call(rows, START)
            except Exception:
                self.queue.halt()
                self._recover(rows)
                raise
            self.queue.give_back(rows[count:])
            self._finish(int(rows[count - 1]))
        _keep_for_next_batch(self.executable, self._buffers)

    def _finish(self, row: int) -> None:
        """If the last call has paused this fit, go on with it until it ends or is set aside."""
        while self._reports.retcode[row] == ReturnCode.Default and not self.queue.halted:
            iterations = int(self._reports.iterations[row])
            if iterations >= self._budget() and self._should_make_way():
                self._time_to_lose -= iterations / self.iterations_in(1.0)
                self.queue.slow.append(row)
                return
            self._call(range(row, row + 1), RESUME)

    def _budget(self) -> int:
        """The iterations of a fit, if every fit of the round is to have the same share of the time left."""
        if self.round.time_left is None:
            return UNLIMITED
        seconds = max(self.round.time_left / self.queue.fits_per_thread, _SHORTEST_BUDGET)
        return max(self.iterations_in(seconds), _FEWEST_ITERATIONS)

    def _should_make_way(self) -> bool:
        """Whether other fits wait, in this round or for a later one, which cannot begin until this ends."""
        if self.queue.waiting:
            return self._time_to_lose > 0
        return bool(self.queue.slow or self.queue.deferred) or not self.round.is_last

    def _call(self, rows: Rows, status: int) -> int:
        """Make one call, and store its results. Returns how many of the fits it reached."""
        before = int(self._reports.iterations[rows[0]]) if status == RESUME else 0
        iterations = self.iterations_in(CALL_SECONDS)
        budget = self._budget()
        pause = min(before + iterations, budget if before < budget else UNLIMITED, self.limit)
        work = self.pace.work_in(CALL_SECONDS) if self.pace else 0
        controls = self.limit, iterations, len(rows), status, pause, work  # in the order of `_Controls`
        for chunk, stack in zip(self._data, self.round.stacks, strict=True):
            chunk[: len(rows)] = stack[as_index(rows)]

        began = time.perf_counter()
        arguments = self.executable.controlled(self._arguments, controls)
        self._buffers, packed = self.executable.run(self._buffers, arguments)
        outputs = packed.with_borrowed(self._buffers, copy=False).all()
        reached = rows[: int(outputs.fits)]
        self._results.store(reached, raw_leaves(outputs.reports))
        self.note_pace(began, self._cost(reached) - before, float(outputs.work))

        codes = self._reports.retcode[as_index(reached)]
        self.queue.count(
            finished=int((codes != ReturnCode.Default).sum()), deferred=int((codes == NEEDS_FALLBACK).sum())
        )
        return len(reached)

    def _cost(self, rows: Rows) -> int:
        """The iterations of these fits so far, with one for each start."""
        return int(self._reports.iterations[as_index(rows)].sum()) + len(rows)

    def _recover(self, rows: Rows) -> None:
        """A callback that raises takes all results of its call with it. So repeat the fits before, singly."""
        iterations_left = self.iterations_in(CALL_SECONDS)  # which that call had
        with contextlib.suppress(Exception):
            self._buffers = self.executable.blank_state()
            for index in range(len(rows) - 1):
                self._call(rows[index : index + 1], START)
                iterations_left -= self._cost(rows[index : index + 1])
                if iterations_left <= 0:
                    break


_keepers: list[Executable] = []  # the one program that has spare buffers


def _keep_for_next_batch(executable: Executable, buffers: Buffers) -> None:
    """New buffers cost as much as a thousand small fits. Only the latest program keeps any."""
    for other in _keepers:
        if other is not executable:
            other.spare.clear()
    _keepers[:] = [executable]
    executable.spare.append(buffers)
