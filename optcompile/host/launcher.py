"""From a checked request to its solution. A short solve is one call, and never meets the driver."""

import time
import weakref
from typing import Any, NamedTuple

from optcompile.core import ReturnCode
from optcompile.core.host_method import HostMethod
from optcompile.core.options import HOST_OPTIONS
from optcompile.core.plan import Request
from optcompile.core.solution import Solution, Statics
from optcompile.host.checkpoints import Checkpointing
from optcompile.host.driver import Driver
from optcompile.host.hosted import HostLoop
from optcompile.host.job import Pace
from optcompile.host.reading import Reading
from optcompile.host.session import FIRST_SLICE, Session, check_start
from optcompile.host.streaming import Streaming
from optcompile.problem import Instance, OptimizationProblem, Stream
from optcompile.xla.binding import Binding, bind
from optcompile.xla.executable import Arguments
from optcompile.xla.slices import START, Controls

_INITIAL_FAILURE = ReturnCode.InitialFailure.value  # which the session diagnoses


class _FirstCall(NamedTuple):
    """What is ready for the first call of a short solve, while the loop's pace stays the same."""

    pace: Pace
    controls: Controls
    settings: Arguments  # with those controls


class Launcher:
    """Solves with one solver and options, for instances that differ only in their values.

    It does once what each of those solves would repeat, and holds neither a problem nor its model.
    """

    def __init__(self, instance: Instance, request: Request, binding: Binding | None = None) -> None:
        self.request = request
        self.options = options = request.options
        check_start(instance)
        if not (isinstance(request.method, HostMethod) or (binding and binding.fits(instance))):
            binding = bind(instance, request)
        self.binding = binding
        self.statics, self.limit = Statics.of(instance.model, request), request.limit(instance.model)
        attended = options.history or options.asked(HOST_OPTIONS) or instance.model.streamed
        self.short = binding if binding and not (attended or binding.start or binding.variable_cost) else None
        self._first: _FirstCall | None = None
        self._last: tuple[Any, Arguments | None] = lambda: None, None  # an instance, weakly; its arguments

    def driver(self, problem: OptimizationProblem, instance: Instance) -> Driver:
        if isinstance(self.request.method, HostMethod):
            return Driver(HostLoop(instance, self.request), self.options)
        assert self.binding is not None
        if not self.binding.fits(instance):  # its sparsity pattern has grown
            self.binding, self._first = bind(instance, self.request), None
            self.short = self.binding if self.short and not self.binding.start else None
        session = Session(instance, self.request, self.binding)
        streams = [Streaming(session, problem, x) for x in instance.sources if isinstance(x, Stream)]
        saving = [] if self.options.checkpoint is None else [Checkpointing(session, *streams)]
        return Driver(session, self.options, streams, saving)

    def solve(self, problem: OptimizationProblem, instance: Instance) -> Solution:
        """The driver's own Python would take longer than a small solve, so it joins after the first slice."""
        binding = self.short
        if binding is None or binding.compile_time or (loop := binding.loop).pace is None or loop.interpreted:
            return self.driver(problem, instance).solve()
        check_start(instance)
        began, first, (last, kept) = time.perf_counter(), self._first, self._last
        if first is None or first.pace is not loop.pace:
            pace, kept = loop.pace, None
            pause = min(pace.iterations_in(FIRST_SLICE), self.limit)
            controls = Controls(START, pause, self.limit, pace.work_in(FIRST_SLICE))
            first = self._first = _FirstCall(pace, controls, loop.controlled(binding.settings, controls))
        if last() is not instance or (arguments := kept) is None:
            arguments = loop.prepare(binding.arrays(instance), first.settings)
            # Small arguments that have come twice stay on the device, where a call takes them faster.
            again = last() is instance and not arguments.loose
            self._last = weakref.ref(instance), loop.placed(arguments) if again else None
        try:
            state, outputs = loop.run(loop.blank_state(), arguments)
            code = outputs.integer(loop.layout.places.report.retcode)
        except KeyboardInterrupt as interrupt:  # only a moment's work is lost
            driver = self.driver(problem, instance)
            driver.run_slices(0)
            driver.hand_over(interrupt)
            raise
        if code > 0 and code != _INITIAL_FAILURE and not outputs.layout.borrowed:
            loop.spare[:] = [state]
            last_stats, trees = (time.perf_counter() - began, 0.0, True), instance.model.trees
            return Solution.deferred(self.statics, Reading(binding, trees, outputs, code, last_stats))
        driver = self.driver(problem, instance)
        if self.binding is not binding:
            return driver.solve()
        driver.job.adopt(state, outputs, began, first.controls)  # type: ignore[attr-defined]
        return driver.solve()
