"""`solve`, and the way from a checked request to its solution."""

import functools
import time
import weakref
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import numpy as np

from optcompile.base.context import transforming
from optcompile.base.modes import at_once, default_mode
from optcompile.core import ProblemInfo, ReturnCode, Solver
from optcompile.core.fields import is_constant
from optcompile.core.host_method import HostMethod
from optcompile.core.options import HOST_OPTIONS, Options, read_options, warn_of_idle_tolerances
from optcompile.core.plan import Request
from optcompile.core.solution import Solution, Statics
from optcompile.core.solver import check_solver
from optcompile.fitting.patterns import leaves_pattern
from optcompile.host.archive import saved_solver
from optcompile.host.checkpoints import Checkpointing
from optcompile.host.driver import Driver
from optcompile.host.hooks import Hook
from optcompile.host.host_loop import HostLoop
from optcompile.host.session import FIRST_SLICE, ReportReader, Session, check_start
from optcompile.host.streaming import Streaming
from optcompile.host.threads import session_for
from optcompile.implicit.inline import solve_inline
from optcompile.problem import Instance, Model, OptimizationProblem, Stream, instance_of
from optcompile.problem.minibatches import StreamReader
from optcompile.problem.noise import Observations
from optcompile.recovery.kinks import UNWATCHED, KinkWatch, may_rewrite
from optcompile.recovery.search import data_without_start, may_search, recovered
from optcompile.solvers import AugmentedLagrangian
from optcompile.solvers.chain import within_epochs
from optcompile.solvers.defaults import default_solver
from optcompile.xla.cache import ambient
from optcompile.xla.detection import examine, request_for
from optcompile.xla.executable import Arguments
from optcompile.xla.slices import START, CompiledLoop, Controls, Pace, compiled_loop

_Solve = Callable[[OptimizationProblem, Instance], Solution]

# Checking a request takes longer than a small solve. So each model keeps those that have passed, ready to
# run, for its remakes with new data. They go when it goes.
_prepared: weakref.WeakKeyDictionary[Model, dict[Hashable, _Solve]] = weakref.WeakKeyDictionary()
_MOST_PREPARED = 16  # for each model

_SUCCESS = ReturnCode.Success.value
_INITIAL_FAILURE = ReturnCode.InitialFailure.value


def solve(problem: OptimizationProblem, solver: Solver | None = None, **options: Any) -> Solution:
    """Solve a problem in one compiled loop. It also works under `jit`, `vmap` and `grad`.

    Ctrl-C raises `KeyboardInterrupt` with the solution so far as its `solution` attribute. So does an
    exception from a callback, a stream or a black box.

    Args:
        problem: What to solve.
        solver: By default `InteriorPoint` for constraints (`AugmentedLagrangian` if they are too dense to
            factorise), `Adam` for minibatches or `state`, `LevenbergMarquardt` for least squares, and
            otherwise `LBFGS`. If a fit then ends on a plateau, with undetermined unknowns, or poorly from
            a start of ones, or if a root is not found, it goes on with `MultiStart`, keeps the better result
            and says so in its message. Any solve that stalls or crawls at a kink goes on with `Epigraph`
            likewise.
        **options: Those below.

    Other Parameters:
        maxiters (int): The limit on iterations: 10,000 unless one of the three limits is given.
        epochs (int): The limit on passes over the minibatches.
        maxtime (float): The limit on seconds, without compiling.
        reltol (float): The relative tolerance on each unknown; by default the square root of the precision.
        abstol (float): Also stop when `optimality` is below this; for equations, their norm. With
            `reltol=0` too, no test runs.
        callback (Callable): `callback(info)` is given a `CallbackInfo`; returning `True` halts.
        callback_every (int): Iterations between callbacks.
        progress (bool | str): Whether to show a bar. `"auto"` shows one on a terminal or in a notebook once
            a solve has run for two seconds.
        history (bool): Whether to fill `sol.history`.
        save_best (bool): Whether to return the best iterate, not the last. A root always counts as best.
        donate (bool): Whether to reuse the memory of the JAX arrays in `u0`, which are then gone.
        checkpoint (str | PathLike): A folder to save to and to resume from.
        checkpoint_every (int): Iterations between saves; by default about a minute's worth.
        compile (str): `"always"`, the default in a script; `"auto"`, the default at a prompt or in a
            notebook, which interprets the solve until compiling pays; or `"never"`. The environment variable
            `OPTCOMPILE_COMPILE` sets another default.

    Example:
        >>> import numpy as np, optcompile as oc
        >>> problem = oc.OptimizationProblem(lambda u, p: ((u - p) ** 2).sum(), np.zeros(2), [1.0, 2.0])
        >>> oc.solve(problem, oc.LBFGS()).u.round(6)
        array([1., 2.])
    """
    transformed = transforming()
    instance = instance_of(problem, transformed)
    if transformed:
        return solve_inline(instance, read_request(instance, solver, options))
    key = solver, instance.layout, ambient(), default_mode(), *options.items(), *map(type, options.values())
    try:
        run = _prepared[instance.model][key]
    except (KeyError, TypeError):  # or an array as an option, or a mistake that the checks will name
        run = None
    if run is None:
        run = _prepare(instance, read_request(instance, solver, options), is_default=solver is None)
        if is_constant((solver, *options.values())) and not instance.model.streamed:
            known = _prepared.setdefault(instance.model, {})
            if len(known) >= _MOST_PREPARED:
                known.clear()
            known[key] = run
    return run(problem, instance)


def _prepare(instance: Instance, request: Request, is_default: bool) -> _Solve:
    if isinstance(request.method, HostMethod):
        return functools.partial(_solve_on_host, request)
    return PreparedSolve(instance, request, is_default).solve


def _solve_on_host(request: Request, _: OptimizationProblem, instance: Instance) -> Solution:
    check_start(instance)
    return Driver(HostLoop(instance, request), request.options).solve()


def searched(
    problem: OptimizationProblem, first: Solution, options: Options, data: Observations | None
) -> Solution:
    """`first`, or the result of a search if that has led nowhere."""
    return recovered(instance_of(problem, False), options, first, data, functools.partial(_again, problem))


def _again(problem: OptimizationProblem, instance: Instance, solver: Solver, options: Options) -> Solution:
    request = request_for(instance, solver, options)
    return PreparedSolve(instance, request, is_default=False).solve(problem, instance)


def solve_as_default(problem: OptimizationProblem, solver: Solver, **options: Any) -> Solution:
    """For a drop-in, whose user has not chosen our solver: another may follow it."""
    instance = instance_of(problem, False)
    return _prepare(instance, read_request(instance, solver, options), is_default=True)(problem, instance)


def driver_for(session: Session, problem: OptimizationProblem, *last: Hook) -> Driver:
    """With the hooks that feed a stream and keep checkpoints."""
    streams = [Streaming(session, problem, x) for x in session.instance.sources if isinstance(x, Stream)]
    saving = [] if session.options.checkpoint is None else [Checkpointing(session, *streams)]
    return Driver(session, session.options, first=streams, last=[*saving, *last])


class PreparedSolve:
    """A request with its compiled loop, for instances that differ only in values. It holds none of them.

    If its solver `is_default`, a search or `Epigraph` may follow it.
    """

    def __init__(
        self, instance: Instance, request: Request, is_default: bool, loop: CompiledLoop | None = None
    ) -> None:
        check_start(instance)
        options = request.options
        self.loop = loop if loop and loop.fits(instance) else compiled_loop(instance, request)
        self._request = request
        self._statics = Statics.of(instance.model, request)
        self._limit = request.limit(instance.model)
        self._needs_driver = bool(options.history or options.asked(HOST_OPTIONS) or instance.model.streamed)
        self._first_slice: _FirstSlice | None = None
        self._may_search = is_default and may_search(instance.model, options)
        self._may_rewrite = (
            is_default and request.method.traits.takes_derivatives and may_rewrite(instance.model)
        )

    def solve(self, problem: OptimizationProblem, instance: Instance) -> Solution:
        """A session and its driver take longer than a small solve, so the first slice may run alone."""
        check_start(instance)
        loop = self.loop
        executable = loop.slice
        pace = executable.pace
        is_simple = loop.starts_in_slice and not (self._needs_driver or loop.variable_cost)
        if not is_simple or pace is None or loop.compile_time or executable.interpreted:
            return self._driven(self._session(instance), problem)

        began = time.perf_counter()
        first = self._first_slice
        if first is None or first.pace is not pace or first.loop is not loop:
            latest_pause = UNWATCHED if self._may_rewrite else self._limit
            first = self._first_slice = _FirstSlice(loop, pace, self._limit, latest_pause)
        arguments = first.arguments(instance)
        try:
            state, outputs = executable.run(executable.blank_state(), arguments)
            code = outputs.integer(executable.layout.places.report.retcode)
        except KeyboardInterrupt as interrupt:  # only a moment's work is lost
            driver = driver_for(self._session(instance), problem)
            driver.run_slices(until=0)
            driver.hand_over(interrupt)
            raise
        # A negative code is a pause, and a failure at the start gets its diagnosis from the session.
        is_over = code == _SUCCESS if self._may_rewrite else code > 0 and code != _INITIAL_FAILURE
        if self._may_search and is_over:
            doubts = executable.layout.places.report.notes.undetermined
            is_over = code == _SUCCESS and (doubts is None or not np.count_nonzero(outputs.array(doubts)))
        if is_over and not outputs.layout.borrowed:
            executable.spare[:] = [state]
            costs = time.perf_counter() - began, 0.0, True
            reader = ReportReader(loop, instance.model.trees, outputs, code, costs)
            solution = Solution.deferred(self._statics, reader)
            data = data_without_start(problem, instance) if self._may_search else None
            if data is None or not leaves_pattern(solution.residual, data):
                return solution
            return searched(problem, solution, self._request.options, data)

        session = self._session(instance)
        if session.loop is loop:
            session.adopt(state, outputs, first.controls, began)
        return self._driven(session, problem)

    def _driven(self, session: Session, problem: OptimizationProblem) -> Solution:
        if self._may_rewrite:
            watch = KinkWatch(session.instance, self._request.options, functools.partial(_again, problem))
            solution = watch.concluded(driver_for(session, problem, watch).solve())
        else:
            solution = driver_for(session, problem).solve()
        if not self._may_search:
            return solution
        data = data_without_start(problem, instance_of(problem, False))
        return searched(problem, solution, self._request.options, data)

    def _session(self, instance: Instance) -> Session:
        if not self.loop.fits(instance):  # its sparsity pattern has grown
            self.loop = compiled_loop(instance, self._request)
        return session_for(instance, self._request, self.loop)


class _FirstSlice:
    """The arguments of a first slice that runs alone, for as long as the loop's pace stays the same."""

    def __init__(self, loop: CompiledLoop, pace: Pace, limit: int, latest_pause: int) -> None:
        self.loop = loop
        self.pace = pace
        pause = min(pace.iterations_in(FIRST_SLICE), limit, latest_pause)
        self.controls = Controls(entry=START, pause=pause, limit=limit, work=pace.work_in(FIRST_SLICE))
        self._executable = loop.slice
        self._settings = loop.slice.controlled(loop.settings, self.controls)
        # The last instance, weakly, and its arguments. They are one attribute, since threads may share it.
        self._last: tuple[Callable[[], Instance | None], Arguments | None] = lambda: None, None

    def arguments(self, instance: Instance) -> Arguments:
        """Small ones that have come twice stay on the device, where a call takes them faster."""
        last, kept = self._last
        again = last() is instance
        if again and kept is not None:
            return kept
        arguments = self._executable.prepare(self.loop.arrays(instance), self._settings)
        kept = self._executable.placed(arguments) if again and not arguments.loose else None
        self._last = weakref.ref(instance), kept
        return arguments


# The request, which is checked before anything is compiled


def solver_for(instance: Instance, options: Options) -> Solver:
    # A saved solve goes on by its own method, which may have been the default of an earlier release.
    saved = options.checkpoint and instance.model.constrained and saved_solver(options.checkpoint)
    if saved == AugmentedLagrangian.__name__:
        return AugmentedLagrangian()
    return default_solver(ProblemInfo(instance, functools.partial(examine, options.compile)))


def read_request(instance: Instance, solver: Any, given: Mapping[str, Any]) -> Request:
    """From the `solver` and the options that a user has given."""
    model = instance.model
    if solver is not None:
        check_solver(solver)
    options = read_options(given, model)
    if instance.on_device or options.donate or options.checkpoint is not None:
        options = options._replace(compile=at_once(options.compile))
    solver = solver_for(instance, options) if solver is None else solver
    request = request_for(instance, solver, options)
    if not given:
        return request

    traits = request.method.traits
    if not traits.takes_derivatives:
        options.refuse(("abstol",), f"by {type(solver).__name__}, which takes no gradient; use reltol.")
    warn_of_idle_tolerances(options, model, traits)
    for source in instance.sources:
        if isinstance(source, Stream):
            StreamReader.of(source).check_epochs(options.epochs)
    if options.epochs is not None and model.steps_per_epoch:
        limited = within_epochs(solver, request.method, options.epochs * model.steps_per_epoch)
        if limited is not None:
            return request_for(instance, limited, options._replace(epochs=None))
    return request
