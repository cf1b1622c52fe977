"""A batch as a job: threads do the work, while the driver's own thread watches the clock and the keyboard."""

import concurrent.futures
import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from optcompile.base.arrays import is_inexact
from optcompile.base.context import precision
from optcompile.batch.arguments import Batch
from optcompile.batch.backlog import Backlog
from optcompile.batch.devices import DeviceGroup
from optcompile.batch.lanes import LaneBudget, Lanes
from optcompile.batch.programs import Sequence
from optcompile.batch.results import Results, one_row, require_results
from optcompile.batch.schedules import LaneWorker, SequenceWorker, Work, Worker
from optcompile.core import ReturnCode
from optcompile.core.codes import NEEDS_FALLBACK
from optcompile.core.plan import Plan
from optcompile.core.solution import Solution, Statics
from optcompile.host.driver import Driver
from optcompile.host.interrupts import stop_deferring
from optcompile.host.job import Job
from optcompile.problem.blackbox import deferring_errors
from optcompile.xla.builder import build
from optcompile.xla.routines import Routines

_TICK = 0.1  # seconds in a slice
_SCALARS = 4  # in a report: the objective, the optimality, and the code and counts at half the width


class _Pass(NamedTuple):
    """The work on some of the fits, by one program."""

    backlog: Backlog
    workers: list[Worker]
    pool: concurrent.futures.ThreadPoolExecutor
    running: list[concurrent.futures.Future[None]]


class BatchJob(Job):
    """One call of `solve_batch`. Make it, and drive it, under the problem's precision.

    The fits that need work which the lean program leaves out are solved afresh, in a second pass.
    """

    total: int
    unit = "fit"
    abandoned = False  # whether a black box raised, and then gave only NaN, so that no failure holds
    compiled = False  # whether XLA runs any pass

    def __init__(self, plan: Plan, batch: Batch, mode: str) -> None:
        self.mode = mode
        self.plan, self.batch, model = plan, batch, plan.model
        shared = jax.tree.leaves(plan.operands(batch.instance.inputs))
        self.group = group = DeviceGroup(batch, list(batch.stacks.values()), shared)
        # Before compiling, by the least that a report holds. What else it holds is known only then.
        least = (model.size + model.residual_count + _SCALARS) * model.real.itemsize
        require_results("solve_batch", batch.size, least)
        self.routines, self.total = Routines(mode), len(group.rows)
        self.results: Any = None
        self.first = self.current = self._prepare(plan.before_fallback(), None)
        super().__init__(type(plan.request.solver).__name__, group.home)

    def _prepare(self, plan: Plan, order: np.ndarray | None) -> _Pass:
        group, size = self.group, self.total if order is None else len(order)
        budget = LaneBudget.on(group.places[0], math.ceil(size / len(group.places)))
        program = Lanes(plan, self.batch, budget) if group.vectorized else Sequence(plan, self.batch)
        computations = [program.computation(place) for place in group.places]
        executables, seconds = zip(*(build(x, self.mode) for x in computations), strict=True)
        self.compiled |= not executables[0].interpreted
        self.routines.compile_time += sum(seconds)
        if self.results is None:
            layout = executables[0].layout
            likes = one_row(jax.tree.map(layout.results.specs.__getitem__, layout.places.reports))
            self.results = group.results(likes, "solve_batch", self.routines)

        threads = group.threads_for(size)
        work = Work(plan, group.stacks, order, Backlog(size, threads), self.results, self.routines)
        shared = [group.whole(x) for x in jax.tree.leaves(computations[0].args)]
        ready = itertools.cycle([(x, x.prepare(shared)) for x in executables])
        workers: list[Worker] = [
            (LaneWorker if group.vectorized else SequenceWorker)(*next(ready), work) for _ in range(threads)
        ]
        return _Pass(work.backlog, workers, concurrent.futures.ThreadPoolExecutor(threads, "optcompile"), [])

    def run(self, driver: Driver) -> int:
        """The threads work on between slices, so it keeps its turn at any black box until they stop."""
        stop_deferring()
        boxes = self.plan.model.blackboxes
        with deferring_errors(boxes):
            try:
                return driver.run_slices()
            finally:
                self._halt()
                self.abandoned = any(box.error for box in boxes)

    def advance(self, pause: int, seconds: float, meanwhile: Callable[[], None] | None) -> None:
        now = self.current
        if seconds > 0 and not now.running:
            now.running.extend(now.pool.submit(self._work, worker) for worker in now.workers)
        ended, working = concurrent.futures.wait(now.running, min(max(seconds, 0), _TICK), "FIRST_EXCEPTION")
        self.iteration = max(self.iteration, self.total - now.backlog.size + now.backlog.finished)
        for future in ended:
            future.result()
        for box in self.plan.model.blackboxes:
            if box.error:
                raise box.error
        done = bool(ended) and not working
        if done and now is self.first and now.backlog.deferred:
            before, done = self.routines.compile_time, False
            now.workers.clear()  # which frees their lanes
            self.current = self._prepare(
                self.plan, np.flatnonzero(np.array(self.results.arrays.retcode) == NEEDS_FALLBACK)
            )
            self.paused += self.routines.compile_time - before
        if self.placement.least(int(done)):
            self.code = ReturnCode.Success  # each fit has its own

    def _work(self, worker: Worker) -> None:
        with precision(self.plan.model.x64):  # each thread has its own setting
            worker.run()

    def _halt(self) -> None:
        self.current.backlog.halt()
        self.current.pool.shutdown()
        self.first.pool.shutdown()

    def solution(self, code: int = 0, final: bool = False) -> Solution:
        """It ends the work, and gives the fits that are unfinished this code."""
        self._halt()
        model, results = self.plan.model, self.results
        if not self.code:
            results = results.on_host()
            self._close(results, code)
        last_stats = (
            np.full(self.batch.size, x) for x in (self.seconds, self.routines.compile_time, self.compiled)
        )
        report = self.group.pooled(results).delivered(self.group.deliver)
        return report.solution(model, Statics.of(model, self.plan.request), *last_stats)._reshaped(
            self.batch.shape
        )

    def _close(self, results: Results, code: int) -> None:
        """Give unfinished fits this code. One that never started has its `u0`, and NaN for the rest."""
        report, rows = results.arrays, np.flatnonzero(~results.stored)
        if len(rows):
            for leaf in results.leaves:
                leaf[rows] = np.nan if is_inexact(leaf) else 0
            leaves, places = self.batch.instance.arrays, self.batch.instance.inputs.places()
            stacks = dict(zip(self.batch.stacks, self.group.stacks, strict=True))
            u0, box = jax.tree.map(
                lambda at: np.asarray(stacks[at])[rows] if at in stacks else np.asarray(leaves[at]),
                (places.u0, places.box),
            )
            for index, (leaf, start) in enumerate(zip(report.u, u0, strict=True)):
                bounded = box and leaf.dtype.kind != "c"
                leaf[rows] = np.clip(start, box[0][index], box[1][index]) if bounded else start
        report.retcode[report.retcode != ReturnCode.Success if self.abandoned else report.retcode <= 0] = code
