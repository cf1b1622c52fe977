"""A batch as a job: threads do the work, while the driver's own thread watches the clock and the keyboard."""

import concurrent.futures
import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from optcompile.base.arrays import Leaves
from optcompile.base.context import precision
from optcompile.batch.arguments import Batch
from optcompile.batch.backlog import Backlog
from optcompile.batch.devices import DeviceGroup, usable_cores
from optcompile.batch.programs import Chunks, lanes_for
from optcompile.batch.results import Results, check_room
from optcompile.batch.schedules import Worker
from optcompile.core import ReturnCode
from optcompile.core.codes import NEEDS_FULL
from optcompile.core.plan import Plan
from optcompile.core.solution import Solution, Statics
from optcompile.host.job import Job
from optcompile.xla.builder import build

_TICK = 0.1  # seconds in a slice


def is_vectorized(schedule: str, platform: str) -> bool:
    return platform != "cpu" if schedule == "auto" else schedule == "vectorized"


class _Pass(NamedTuple):
    """The work on some of the fits, by one program."""

    rows: np.ndarray
    backlog: Backlog
    results: Results
    workers: list[Worker]
    pool: concurrent.futures.ThreadPoolExecutor
    running: list[concurrent.futures.Future[None]]


class BatchJob(Job):
    """One call of `solve_batch`. Make it, and drive it, under the problem's precision.

    The fits that need work which the lean program leaves out are solved afresh, in a second pass.
    """

    total: int
    unit = "fit"

    def __init__(self, plan: Plan, batch: Batch, devices: list[Any] | None, schedule: str) -> None:
        self.plan, self.batch = plan, batch
        group = self.group = DeviceGroup(
            batch, jax.tree.leaves(plan.operands(batch.instance.inputs)), devices
        )
        check_room(plan.model, batch.size)
        self.vectorized = is_vectorized(schedule, group.home.platform)
        self.compile_time, self.total = 0.0, len(group.rows)
        self.first = self.current = self._prepare(plan.leaner(), np.arange(self.total), group.stacks)
        super().__init__(type(plan.solver).__name__, group.home)

    def _prepare(self, plan: Plan, rows: np.ndarray, stacks: list[np.ndarray]) -> _Pass:
        group, size = self.group, len(rows)
        places, platform = group.places, group.home.platform
        width = lanes_for(math.ceil(size / len(places)), platform) if self.vectorized else None
        chunks = Chunks(plan, self.batch, width)
        computations = [chunks.computation(place) for place in places]
        executables, seconds = zip(*map(build, computations), strict=True)
        self.compile_time += sum(seconds)

        threads = max(min(max(len(places), usable_cores() if platform == "cpu" else 1), size), 1)
        backlog, results = Backlog(size, threads), Results(executables[0].layout, size)
        shared = [group.whole(x) for x in jax.tree.leaves(computations[0].args)]
        ready = itertools.cycle([(x, x.prepare(shared)) for x in executables])
        workers = [Worker(*next(ready), stacks, plan, backlog, results) for _ in range(threads)]
        return _Pass(
            rows, backlog, results, workers, concurrent.futures.ThreadPoolExecutor(threads, "optcompile"), []
        )

    def advance(self, pause: int, seconds: float, meanwhile: Callable[[], None] | None) -> None:
        now = self.current
        if seconds > 0 and not now.running:
            now.running.extend(now.pool.submit(self._work, worker) for worker in now.workers)
        ended, working = concurrent.futures.wait(now.running, min(max(seconds, 0), _TICK), "FIRST_EXCEPTION")
        self.iteration = max(self.iteration, self.total - len(now.rows) + now.backlog.finished)
        for future in ended:
            future.result()
        done = bool(ended) and not working
        if (
            done
            and now is self.first
            and len(rows := np.flatnonzero(now.results.report.retcode == NEEDS_FULL))
        ):
            before, done = self.compile_time, False
            self.current = self._prepare(self.plan, rows, [stack[rows] for stack in self.group.stacks])
            self.paused += self.compile_time - before
        if self.placement.least(int(done)):
            self.code = ReturnCode.Success  # each fit has its own

    def _work(self, worker: Worker) -> None:
        with precision(self.plan.model.x64):  # each thread has its own setting
            worker.run_in_lanes() if self.vectorized else worker.run_in_sequence()

    def solution(self, code: int = 0, final: bool = False) -> Solution:
        """It ends the work, and gives the fits that are unfinished this code."""
        self.current.backlog.halt()
        self.current.pool.shutdown()
        self.first.pool.shutdown()
        if self.current is not self.first:
            self.first.results.take_over(self.current.rows, self.current.results)
        self.first.results.close(code, self._inputs)
        model, results = self.plan.model, self.group.pooled(self.first.results)
        times = (np.full(self.batch.size, x) for x in (self.seconds, self.compile_time))
        return results.delivered(self.group.deliver).solution(
            model, Statics.of(model, self.plan.solver), *times
        )

    def _inputs(self, rows: np.ndarray) -> tuple[Leaves, Any]:
        """The starts and the bounds of some fits, on the host."""
        leaves, places = self.batch.instance.arrays, self.batch.instance.inputs.places()
        stacks = dict(zip(self.batch.stacks, self.group.stacks, strict=True))
        wanted = places.u0, places.box
        return jax.tree.map(lambda at: stacks[at][rows] if at in stacks else np.asarray(leaves[at]), wanted)
