"""`solve_batch`, and its job: threads solve the fits, while the driver watches the clock and the keyboard."""

import collections
import concurrent.futures
import contextlib
import itertools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from optcompile.base import checks
from optcompile.base.arrays import Leaves, PyTree, is_inexact
from optcompile.base.context import in_lanes, precision, transforming
from optcompile.base.modes import ALWAYS, at_once
from optcompile.batch.arguments import Batch, read_batch
from optcompile.batch.devices import (
    DeviceGroup,
    DeviceResults,
    HostResults,
    Rows,
    one_row,
    output_specs,
    require_results,
)
from optcompile.batch.lanes import LaneBudget, Lanes, LaneWorker
from optcompile.batch.sequential import Sequence, SequenceWorker
from optcompile.batch.workers import FitQueue, Round, Worker
from optcompile.core import Solver
from optcompile.core.codes import NEEDS_FALLBACK, ReturnCode
from optcompile.core.options import Options
from optcompile.core.plan import Plan
from optcompile.core.solution import Solution, Statics
from optcompile.host.driver import Driver, Job, deferring_interrupts, stop_deferring
from optcompile.implicit.inline import solve_inline
from optcompile.interpreter import WorkLimitError
from optcompile.problem import OptimizationProblem
from optcompile.problem.blackbox import deferring_errors
from optcompile.problem.observations import ARGUMENTS
from optcompile.problem.problem import check_problem
from optcompile.solving import read_request
from optcompile.xla.builder import build
from optcompile.xla.functions import Routines
from optcompile.xla.placement import default_device

_FOR_ONE_SOLVE = ("callback", "callback_every", "donate", "checkpoint", "checkpoint_every")
_SLICE_SECONDS = 0.1
_REPORT_SCALARS = 4  # the objective, the optimality, and the code and counts at half the width


def solve_batch(
    problem: OptimizationProblem,
    solver: Solver | None = None,
    *,
    u0: PyTree = None,
    p: PyTree = None,
    lb: PyTree = None,
    ub: PyTree = None,
    mask: PyTree = None,
    x: PyTree = None,
    y: Any = None,
    sigma: Any = None,
    cov: Any = None,
    sigma_x: PyTree = None,
    priors: Mapping[str, Any] | None = None,
    devices: Any = None,
    schedule: str = "auto",
    **options: Any,
) -> Solution:
    """Solve many independent fits of one problem, on every core or on several devices.

    In `u0`, `p`, `lb`, `ub` and `mask`, a leaf with more leading axes than the problem's own varies from fit
    to fit, and a leaf of the same shape is shared. Every field of the solution gets those axes, so a cube of
    spectra gives maps, and `sol[i, j]` is one fit. A fit whose objective is NaN at its start ends as
    `InitialFailure`, and harms no other. A `CurveFitProblem` leaves out each fit's NaN points.

    `maxtime` and Ctrl-C keep the finished fits; the rest get `MaxTime` or `Terminated`. Ctrl-C raises
    `KeyboardInterrupt` with all of them as its `solution` attribute.

    Args:
        problem: One fit.
        solver: Any compiled solver. The default is that of `solve`.
        u0: The starts.
        p: The data, in the structure of the problem's `p`.
        lb: Lower bounds, in any form that a problem takes. An entry may also be one number for each fit.
        ub: Upper bounds, likewise.
        mask: For least squares, which residuals count.
        x: For a `CurveFitProblem`, in the place of `p`.
        y: Likewise. Each fit leaves out its own missing points.
        sigma: Likewise. It may also be one number for each fit.
        cov: Likewise. Fits whose matrices or gaps differ each store a factor of it.
        sigma_x: Likewise, and as `sigma`.
        priors: For least squares, in the place of the problem's. A mean or an `sd` may vary from fit to fit.
        devices: The JAX devices to spread the fits over; by default those that hold the arrays. If they
            belong to several processes, each must make the same call, and each gets all results.
        schedule: `"sequential"` solves one fit after another on each core. `"vectorized"` advances many
            together, and replaces those that finish. `"auto"` is the first on a CPU, else the second.
        **options: Those of `solve`, except `callback`, `checkpoint` and `donate`. `maxiters` limits each
            fit, and `maxtime` the whole batch. `history=True` needs `maxiters`, and is padded with NaN.

    Example:
        >>> import numpy as np, optcompile as oc
        >>> problem = oc.OptimizationProblem(lambda u, p: (u - p) ** 2, 0.0, 1.0)
        >>> oc.solve_batch(problem, p=np.array([1.0, 2.0, 3.0])).u.round(6)
        array([1., 2., 3.])
    """
    check_problem(problem)
    own = "u0", "p", "lb", "ub", "mask", "priors", *ARGUMENTS, "devices", "schedule"
    checks.check_names(options, (*Options._fields, *own), "option")
    with deferring_interrupts(once=True):  # until the job runs, and has a solution to hand over
        curves = {"x": x, "y": y, "sigma": sigma, "cov": cov, "sigma_x": sigma_x}
        batch = read_batch(problem, u0, p, lb, ub, mask, devices, schedule, priors=priors, **curves)
        return solve_all(batch, solver, options)


def solve_all(
    batch: Batch, solver: Solver | None, options: Mapping[str, Any], small: bool = False
) -> Solution:
    """Under `compile="auto"`, a `small` batch is interpreted, and begun again once compiling pays."""
    request = read_request(batch.instance, solver, options)
    request.options.refuse(_FOR_ONE_SOLVE, "in a batch; leave it out, or call solve for each fit.")
    plan = Plan.uninterrupted(batch.instance.model, request, "in a batch")
    if not transforming():
        with precision(plan.model.x64):
            mode = request.options.compile if small else at_once(request.options.compile)
            with contextlib.suppress(WorkLimitError):
                return Driver(BatchJob(plan, batch, mode), request.options).solve()
            return Driver(BatchJob(plan, batch, ALWAYS), request.options).solve()

    def solve_one(rows: Leaves) -> Solution:
        inputs = batch.instance.inputs.with_leaves(batch.stacks, rows)
        return solve_inline(batch.instance.replace(inputs=inputs), request)

    stacks = list(batch.stacks.values())
    if not batch.is_vectorized(default_device().platform):
        return jax.lax.map(solve_one, stacks)._reshaped(batch.shape)
    with in_lanes():
        return jax.vmap(solve_one)(stacks)._reshaped(batch.shape)


class _PlannedRound(NamedTuple):
    plan: Plan
    rows: Rows
    to_the_end: bool = False  # whether its fits have been set aside once already


class BatchJob(Job):
    """One call of `solve_batch`. Make it, and drive it, under the problem's precision.

    The first round gives every fit to the method, and is usually the only one. Later rounds solve fits again
    from their starts: first those that need the method's fallback, and then those set aside as slow.
    """

    total: int
    unit = "fit"

    def __init__(self, plan: Plan, batch: Batch, mode: str) -> None:
        self.plan = plan
        self.batch = batch
        self.mode = mode
        shared = jax.tree.leaves(plan.operands(batch.instance.inputs))
        self.group = DeviceGroup(batch, list(batch.stacks.values()), shared)
        self.total = len(self.group.rows)
        # Before compiling, by the least that a report holds. What else it holds is known only then.
        numbers = plan.model.size + plan.model.residual_count + _REPORT_SCALARS
        require_results("solve_batch", batch.size, numbers * plan.model.real.itemsize)
        self.routines = Routines(mode)
        self.compiled = False  # whether XLA runs any round
        self._blackbox_raised = False  # after which it gave only NaN, so that no failure holds
        self._results: HostResults | DeviceResults | None = None
        self._planned = collections.deque([_PlannedRound(plan.before_fallback(), range(self.total))])
        self._prepare_round(elapsed=0.0)
        self._pool = concurrent.futures.ThreadPoolExecutor(len(self._workers), "optcompile")
        super().__init__(type(plan.request.solver).__name__, self.group.home)

    def _prepare_round(self, elapsed: float) -> None:
        """Build the program of the next planned round, and make its workers."""
        plan, rows, to_the_end = self._planned.popleft()
        group = self.group
        program: Lanes | Sequence
        if group.vectorized:
            program = Lanes(plan, self.batch, LaneBudget.on(group.places, len(rows)))
        else:
            program = Sequence(plan, self.batch)
        computations = [program.computation(place) for place in group.places]
        executables, seconds = zip(*(build(x, self.mode) for x in computations), strict=True)
        self.compiled |= not executables[0].interpreted
        self.routines.compile_time += sum(seconds)
        if self._results is None:
            report = one_row(output_specs(executables[0]).reports)
            self._results = group.allocate_results(report, "solve_batch", self.routines)

        maxtime = plan.options.maxtime
        threads = group.threads_for(len(rows))
        if maxtime is not None and not group.vectorized:
            threads = max(threads, 2)  # so that even on one core, an endless fit leaves a thread for the rest
        self._round = Round(
            plan=plan,
            queue=FitQueue(rows, threads),
            stacks=group.stacks,
            results=self._results,
            routines=self.routines,
            time_left=None if maxtime is None or to_the_end else maxtime - elapsed,
            is_last=not self._planned,
        )
        shared = [group.unsharded(x) for x in jax.tree.leaves(computations[0].args)]
        devices = itertools.cycle([(x, x.prepare(shared)) for x in executables])
        make_worker = LaneWorker if group.vectorized else SequenceWorker
        self._workers = [make_worker(*next(devices), self._round) for _ in range(threads)]
        self._futures: list[concurrent.futures.Future[None]] = []

    def _plan_leftovers(self) -> None:
        """Plan rounds for the fits that this one left. Slow ones come last, since they may never end."""
        queue = self._round.queue
        if queue.deferred:
            rows = np.flatnonzero(np.array(self._round.results.arrays.retcode) == NEEDS_FALLBACK)
            self._planned.appendleft(_PlannedRound(self.plan, rows))
        if queue.slow:
            self._planned.append(_PlannedRound(self._round.plan, np.sort(queue.slow), to_the_end=True))

    def run(self, driver: Driver) -> int:
        """The threads work on between slices, so it keeps its turn at any black box until they stop."""
        stop_deferring()
        boxes = self.plan.model.blackboxes
        with deferring_errors(boxes):
            try:
                return driver.run_slices()
            finally:
                self._halt()
                self._blackbox_raised = any(box.error for box in boxes)

    def advance(self, pause: int, seconds: float, meanwhile: Callable[[], None] | None) -> None:
        if seconds > 0 and not self._futures:
            self._futures = [self._pool.submit(self._work, worker) for worker in self._workers]
        timeout = min(max(seconds, 0), _SLICE_SECONDS)
        ended, working = concurrent.futures.wait(self._futures, timeout, concurrent.futures.FIRST_EXCEPTION)
        queue = self._round.queue
        unfinished = queue.size - queue.finished + sum(len(later.rows) for later in self._planned)
        self.iteration = max(self.iteration, self.total - unfinished)
        for future in ended:
            future.result()
        for box in self.plan.model.blackboxes:
            if box.error:
                raise box.error

        done = bool(ended) and not working
        if done:
            self._plan_leftovers()
        if done and self._planned:
            done = False
            self._workers.clear()  # which frees their lanes
            compile_time = self.routines.compile_time
            self._prepare_round(self.seconds)
            self.paused += self.routines.compile_time - compile_time
        if self.placement.least(int(done)):
            self.code = ReturnCode.Success  # each fit has its own

    def _work(self, worker: Worker) -> None:
        with precision(self.plan.model.x64):  # each thread has its own setting
            worker.run()

    def _halt(self) -> None:
        self._round.queue.halt()
        self._pool.shutdown()

    def solution(self, code: int = 0, final: bool = False) -> Solution:
        """It ends the work, and gives the fits that are unfinished this code."""
        self._halt()
        results = self._round.results
        if not self.code:
            results = results.on_host()
            self._fill_unstarted(results)
            codes = results.arrays.retcode
            codes[codes != ReturnCode.Success if self._blackbox_raised else codes <= ReturnCode.Default] = (
                code
            )
        stats = [
            np.full(self.batch.size, x) for x in (self.seconds, self.routines.compile_time, self.compiled)
        ]
        report = self.group.pooled(results).delivered(self.group.deliver)
        statics = Statics.of(self.plan.model, self.plan.request)
        return report.solution(self.plan.model, statics, *stats)._reshaped(self.batch.shape)

    def _fill_unstarted(self, results: HostResults) -> None:
        """A fit that never started has its `u0`, within its bounds, and NaN for the rest."""
        rows = np.flatnonzero(~results.stored)
        if not len(rows):
            return
        for leaf in results.leaves:
            leaf[rows] = np.nan if is_inexact(leaf) else 0
        stacks = dict(zip(self.batch.stacks, self.group.stacks, strict=True))
        shared = self.batch.instance.arrays
        places = self.batch.instance.inputs.places()

        def input_at(place: int) -> np.ndarray:
            return np.asarray(stacks[place])[rows] if place in stacks else np.asarray(shared[place])

        u0, box = jax.tree.map(input_at, (places.u0, places.box))
        for index, (leaf, start) in enumerate(zip(results.arrays.u, u0, strict=True)):
            bounded = box and leaf.dtype.kind != "c"
            leaf[rows] = np.clip(start, box[0][index], box[1][index]) if bounded else start
