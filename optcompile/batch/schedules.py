"""The two ways in which a thread works through a backlog on its device."""

import contextlib
import math
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from optcompile.base.arrays import Leaves, raw
from optcompile.batch.backlog import Backlog, Parked
from optcompile.batch.blocks import Block, Blocks, rows_of
from optcompile.batch.lanes import Limits, Moves, Occupancy, exchange
from optcompile.batch.programs import RESUME, START, Controls, plain
from optcompile.core import ReturnCode
from optcompile.core.codes import NEEDS_FALLBACK
from optcompile.core.plan import Plan
from optcompile.host.job import Pace
from optcompile.xla.executable import Arguments, Buffers, Executable
from optcompile.xla.placement import aligned, copied
from optcompile.xla.routines import Routines

_CALL_SECONDS = 0.05  # short enough for Ctrl-C even if the next fits are ten times slower
_SHORTEST_TURN = 0.002  # seconds; parking a fit any sooner would cost more than it saves
_PATIENCE = 4  # times the typical iterations, after which a fit makes way for the others
_SHORTEST_SLICE = 4  # iterations between changes of lanes, each of which costs about one
_TURNOVER = (0.25, 0.75)  # the shares of the lanes that should finish in a slice, while fits wait for one


class Work(NamedTuple):
    """What the workers of one pass share."""

    plan: Plan
    stacks: Leaves
    order: np.ndarray | None  # the rows of the pass, unless it takes them all
    backlog: Backlog
    results: Any  # `Results`; for lanes, also `DeviceResults`
    routines: Routines


class Worker:
    """The work of a thread on one device. When it is halted, it stores what it has."""

    def __init__(self, executable: Executable, shared: Arguments, work: Work) -> None:
        self.executable, self.shared, self.work = executable, shared, work
        plan = work.plan
        self.limit = int(plan.request.limit(plan.model))
        self.pace: Pace | None = None if plan.variable_cost else executable.pace
        self.later = executable.layout.arguments.specs[shared.filled :]
        self.capacity = self.later[0].shape[0]

    def run(self) -> None:
        raise NotImplementedError

    def _iterations_in(self, seconds: float) -> int:
        pace = self.pace
        return 1 if pace is None else pace.iterations_in(seconds)

    def _note_pace(self, began: float, iterations: int, work: float) -> None:
        self.pace = self.executable.pace = Pace.after(
            self.pace, time.perf_counter() - began, iterations, work
        )


class SequenceWorker(Worker):
    """Solves one fit after another. One that takes unusually long is parked, and goes on in turns."""

    def run(self) -> None:
        executable, backlog = self.executable, self.work.backlog
        # Every call reuses these. Fresh memory would cost as much in page faults as a small fit does.
        self._state = executable.blank_state()
        self._data = [aligned(like) for like in self.later]
        self._arguments = executable.prepare(self._data, self.shared, lasting=False)
        while (job := backlog.take(self.capacity)) is not None:
            try:
                self._solve(job)
            except Exception:
                backlog.halt()
                if isinstance(job, range):
                    self._recover(job)
                raise
        _keep(executable, self._state)

    def _recover(self, turns: range) -> None:
        """A callback that raises takes all results of its call with it. So repeat the fits before, singly."""
        budget = self._iterations_in(_CALL_SECONDS)  # which that call had
        with contextlib.suppress(Exception):
            self._state = self.executable.blank_state()
            for turn in turns[:-1]:
                budget -= self._solve(range(turn, turn + 1))
                if budget <= 0:
                    break

    def _solve(self, job: range | Parked) -> int:
        """Make one call, and store its results. Returns the iterations that it made."""
        executable, (plan, stacks, order, backlog, results, _) = self.executable, self.work
        timed, report = plan.options.maxtime is not None, results.arrays  # a limit makes the order matter
        parked = job if isinstance(job, Parked) else None
        turns = range(job.turn, job.turn + 1) if isinstance(job, Parked) else job
        if parked:  # it takes the place of the last fit's state
            self._state[1][-1] = copied(executable.placement.put(parked.state))
        before, pace = parked.iteration if parked else 0, self.pace
        budget = self._iterations_in(_CALL_SECONDS)
        turn = self._iterations_in(_SHORTEST_TURN) if timed else budget
        turn = min(max(turn, before, int(_PATIENCE * backlog.typical)), budget)
        controls = Controls(
            self.limit, budget, len(turns), RESUME if parked else START, min(before + turn, self.limit),
            pace.work_in(_CALL_SECONDS) if pace else 0,
        )  # fmt: skip
        for chunk, stack in zip(self._data, stacks, strict=True):
            chunk[: len(turns)] = stack[rows_of(turns, order)]

        began = time.perf_counter()
        self._state, outputs = executable.run(self._state, executable.controlled(self._arguments, controls))
        reports, count, work, last = outputs.with_borrowed(self._state, copy=False).all()
        count = int(count)
        results.store(rows := rows_of(turns[:count], order), count, plain(reports))
        codes, iterations = report.retcode[rows], report.iterations[rows]
        made = int(iterations.sum()) + count - before
        self._note_pace(began, made, float(work))
        if codes[-1] == ReturnCode.Default:
            backlog.park(turns[count - 1], int(iterations[-1]), np.array(last), parked)
        backlog.count(int((codes != ReturnCode.Default).sum()), int((codes == NEEDS_FALLBACK).sum()))
        backlog.settle(iterations[codes != ReturnCode.Default], turns[count:], made, parked is not None)
        return made


_keepers: list[Executable] = []  # the one that has spare states


def _keep(executable: Executable, state: Buffers) -> None:
    """For the next batch, since new buffers cost as much as a thousand small fits. One program keeps any."""
    for other in _keepers:
        if other is not executable:
            other.spare.clear()
    _keepers[:] = [executable]
    executable.spare.append(state)


def _adapted(length: int, share: float) -> int:
    """The iterations in the next slice, given the share of the lanes that finished in one of this length."""
    if share < _TURNOVER[0]:
        return max(2 * length, _SHORTEST_SLICE)
    return max(length // 2 if share > _TURNOVER[1] else length, _SHORTEST_SLICE)


class LaneWorker(Worker):
    """Advances many fits together. Between slices, waiting fits take the lanes of finished ones.

    It fills its lanes when it is made, so that each worker has its first block before any asks for a second.
    """

    def __init__(self, executable: Executable, shared: Arguments, work: Work) -> None:
        super().__init__(executable, shared, work)
        layout, placement = executable.layout, executable.placement
        numbers, *data = self.later
        reports = [raw(layout.results.specs[place]) for place in jax.tree.leaves(layout.places.reports)]
        likes = layout.state.specs, reports, Occupancy(numbers, numbers, data, numbers, reports)
        self._states, self._reports, self._lanes = work.routines.zeros(likes, placement)
        self._blocks = Blocks(work.stacks, data, placement, work.routines)
        self._block, self._taken = self._next_block(), 0
        self._ahead: Block | None = None
        self._occupied = self._logged = 0
        self._downloads: list[Callable[[], None]] = []
        self._exchange(0)

    def run(self) -> None:
        try:
            self._run_slices()
        finally:  # a slice that raises leaves the log whole
            self._send_log()
            self._finish_downloads()

    def _run_slices(self) -> None:
        executable, backlog, turnover = self.executable, self.work.backlog, _SHORTEST_SLICE
        while self._occupied:
            length = self._iterations_in(_CALL_SECONDS)
            if self._waiting or self._ahead or backlog.waiting:
                length = turnover = min(length, turnover)
            lanes, began = self._lanes, time.perf_counter()
            arguments = executable.prepare([lanes.entries, *lanes.data], self.shared, lasting=False)
            state, outputs = executable.run(
                (None, self._states), executable.controlled(arguments, Limits(self.limit, length))
            )
            # While the device works, the next inputs go up and the last results come down.
            self._ahead = self._ahead or self._next_block()
            self._finish_downloads()
            reports, entries, counters = outputs.with_borrowed(state, copy=False).all()
            self._states, self._reports = state[1], plain(reports)
            self._lanes = lanes._replace(entries=entries)
            self._note_pace(began, int(counters.iterations) + 1, 0.0)
            backlog.count(done := int(counters.done), int(counters.deferred))

            turnover = _adapted(turnover, done / self._occupied)
            self._exchange(self._occupied if (halted := backlog.halted) else done, halted)

    @property
    def _waiting(self) -> int:
        """The fits in the present block that have no lane yet."""
        return int(self._block.count) - self._taken if self._block else 0

    def _next_block(self) -> Block | None:
        backlog = self.work.backlog
        turns = backlog.take_fresh(min(self.capacity, math.ceil(backlog.size / backlog.workers)))
        return self._blocks.of(rows_of(turns, self.work.order)) if turns else None

    def _exchange(self, leaving: int, halting: bool = False) -> None:
        """Empty so many lanes and fill the idle ones: in two steps at the end of a block or of the log."""
        while self._block:
            if self._ahead and not self._waiting:
                self._block, self._taken, self._ahead = self._ahead, 0, None
            retired = min(leaving, self.capacity - self._logged)
            started = 0 if halting else min(self._waiting, self.capacity - self._occupied + retired)
            if not (retired or started):
                return
            moves = Moves(*map(np.int32, (retired, self._logged, started, self._taken, halting)))
            self._lanes = self.work.routines.update(
                exchange, self.executable.placement, self._lanes, moves, self._reports, self._block
            )
            leaving, self._occupied = leaving - retired, self._occupied - retired + started
            self._logged, self._taken = self._logged + retired, self._taken + started
            if self._logged == self.capacity:
                self._send_log()
            if started and self.work.plan.variable_cost:  # all lanes wait for the slowest, which may be new
                self.pace = None

    def _send_log(self) -> None:
        if self._logged:
            numbers, reports = log = self._lanes.logged_numbers, self._lanes.logged
            self._downloads.append(self.work.results.receive(numbers, self._logged, reports))
            numbers, reports = self.work.routines.zeros(log, self.executable.placement)
            self._lanes, self._logged = self._lanes._replace(logged_numbers=numbers, logged=reports), 0

    def _finish_downloads(self) -> None:
        while self._downloads:
            self._downloads.pop()()
