"""One solve by the compiled loop: its state on the device, and the report of its last slice."""

import contextlib
import functools
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from optcompile.base.arrays import UNLIMITED, AnyArray, Leaves, zeros_like
from optcompile.base.context import precision
from optcompile.core.codes import NEEDS_FALLBACK, NEEDS_PATTERN, ReturnCode
from optcompile.core.plan import Request
from optcompile.core.solution import History, Solution, Statics
from optcompile.host.diagnosis import cause_of_failure
from optcompile.host.job import Job, Pace
from optcompile.host.reading import Reading
from optcompile.interpreter import WorkLimitError
from optcompile.problem import Instance
from optcompile.problem.blackbox import BlackBox
from optcompile.xla.binding import Binding, bind
from optcompile.xla.detection import examine_again, request_for
from optcompile.xla.executable import Arguments, Buffers, Executable, Outputs
from optcompile.xla.placement import copied
from optcompile.xla.slices import HISTORY_BUFFER, REFRESH, RESUME, START, Controls, work_level

# In seconds. The first slice goes by the pace of an earlier solve, and leaves room for longer searches.
FIRST_SLICE = 0.02
_LONGEST_SLICE = 0.4  # Ctrl-C is answered within a second even if the speed halves
_GROWTH = 64  # the most by which a slice's iterations may exceed those of the one before


class Session(Job):
    """Sizes each slice from the speed of the one before.

    Where the data can set the cost of an evaluation, the first slice is one iteration.
    """

    entry = START  # of the next slice
    state: Any = None  # `Buffers`, once a slice has run
    outputs: Any = None  # of the last slice
    trees: Any = None  # of the model that the last slice ran
    in_flight = False
    compiled = False  # whether XLA has run any of it
    passes = 0  # whole ones over a stream
    full = False  # whether the lean program has handed over to the full one
    staged = False  # whether the solver may have moved on to a stage with another pace

    def __init__(self, instance: Instance, request: Request, binding: Binding) -> None:
        self.request, self.u0 = request, instance.inputs.u0
        self.solver, self.options = request.solver, request.options
        options = request.options
        check_start(instance)
        self.binding = binding
        self.copies: dict[int, AnyArray] = {}  # what the loop reads of a donated `u0` must outlive it
        if options.donate:
            donated = {id(x) for x in self.u0 if isinstance(x, jax.Array)}
            self.copies = {id(x): copied(x) for x in binding.arrays(instance) if id(x) in donated}
        self.instance, self.arguments = instance, binding.arguments(instance, self.copies)
        self.pending = binding  # for the next slice; the last report still belongs to `binding`
        self.statics, self.compile_time = Statics.of(instance.model, request), binding.take_compile_time()
        self.limit: int = request.limit(instance.model)
        self.total = self.limit if self.limit < UNLIMITED and (options.maxiters or options.epochs) else None
        self.history: list[np.ndarray] | None = [] if options.history else None
        self._borrow_pace()
        super().__init__(self.statics.solver, binding.placement)

    @property
    def epoch(self) -> int:
        steps = self.instance.model.steps_per_epoch
        return self.iteration // steps if steps else self.passes

    @property
    def objective(self) -> float:
        return float(self.outputs.array(self.outputs.layout.places.report.objective))

    @property
    def unknowns(self) -> Leaves:
        """After the last slice. The next may overwrite them."""
        outputs = self.outputs.with_borrowed(self.state, copy=False)
        return [outputs.array(place) for place in outputs.layout.places.report.u]

    @property
    def blackboxes(self) -> frozenset[BlackBox]:  # type: ignore[override]
        return self.instance.model.blackboxes

    @property
    def _raised(self) -> bool:
        """Whether a black box has, in this slice. It then gives only NaN, so that no verdict holds."""
        return any(box.error for box in self.blackboxes)

    @property
    def lost(self) -> bool:
        """Whether a slice failed and took the state with it, or none has run."""
        return self.outputs is None or self.in_flight

    def _borrow_pace(self) -> None:
        """Go by an earlier solve's pace if that can be trusted, so that a short solve is one call."""
        binding = self.pending
        self.pace: Pace | None = None if binding.variable_cost or self.staged else binding.loop.pace
        self.longest, self.planned = self.pace.iterations_in(FIRST_SLICE) if self.pace else 1, FIRST_SLICE

    def advance(self, pause: int, seconds: float, meanwhile: Callable[[], None] | None) -> None:
        pace, seconds = self.pace, min(seconds, self.planned)
        length = self.longest if self.history is None else min(self.longest, HISTORY_BUFFER)
        if seconds <= 0:
            length = int(self.outputs is not None)
        elif pace is not None:
            length = min(length, pace.iterations_in(seconds))
        pause = self.placement.least(min(pause, self.iteration + length, self.limit))
        work = self.placement.least(pace.work_in(seconds) if pace else 0)

        self.in_flight, entry = True, self.entry
        self._enter()
        controls = Controls(entry, pause, self.limit, work)
        began = self.seconds
        outputs = self._run(controls)
        if meanwhile is not None:
            meanwhile()
        self._note(outputs, began, controls)

    def _run(self, controls: Controls) -> Outputs:
        """Call a slice."""
        arguments = self.binding.loop.controlled(self.arguments, controls)
        self.state, outputs = self._call("full" if self.full else "loop", self.state, arguments)
        return outputs

    def _call(self, name: str, state: Buffers, arguments: Arguments) -> tuple[Buffers, Outputs]:
        """Run one of the binding's executables. If the interpreter gives way, XLA goes on from this state."""
        binding = self.binding
        if getattr(binding, name) is None:
            with self._building():
                binding.make(name, self.instance, self.request)
        executable = getattr(binding, name)
        try:
            results = executable.run(state, arguments)
        except WorkLimitError:
            with self._building():
                binding.compile(name, executable)
            executable = getattr(binding, name)
            results = executable.run(state, arguments)
        self.compile_time += binding.take_compile_time()
        self.compiled |= not executable.interpreted
        return results

    @contextlib.contextmanager
    def _building(self) -> Iterator[None]:
        """The time within is not that of solving."""
        began = time.perf_counter()
        try:
            yield
        finally:
            self.paused += time.perf_counter() - began

    def adopt(self, state: Buffers, outputs: Outputs, began: float, controls: Controls) -> None:
        """Go on from a first slice that ran compiled, without a session."""
        self.state, self.began, self.compiled = state, began, True
        self._note(outputs, 0.0, controls)

    def _note(self, outputs: Outputs, began: float, controls: Controls) -> None:
        """`began` is in the solve's own `seconds`."""
        before, (report, work) = self.iteration, outputs.layout.places
        if outputs.integer(report.retcode) == NEEDS_FALLBACK and not self._raised:
            self._record(outputs, before)
            self.full, before = True, outputs.integer(report.iterations)
            began = self.seconds
            outputs = self._run(controls._replace(entry=RESUME))
        self.code = 0 if self._raised else outputs.integer(report.retcode)
        self.iteration = outputs.integer(report.iterations)
        self.outputs, self.trees = outputs, self.instance.model.trees
        self.entry, self.in_flight = RESUME, False
        missed = self.code == NEEDS_PATTERN
        if done := self.iteration - before:
            work = float(outputs.array(work))
            self.pace = Pace.after(self.pace, self.seconds - began, done, work)
            self.longest, self.planned = max(self.longest, _GROWTH * done), _LONGEST_SLICE
            if not self.staged:
                self.binding.loop.pace = self.pace
            if not self.code and self.iteration < controls.pause and work_level(work) < controls.work:
                self.staged, self.longest = True, 1
        self._record(outputs, before)
        if missed:
            self._widen_patterns()

    def _widen_patterns(self) -> None:
        """Go on with a program that has the entries which the last slice missed."""
        instance, needs = self.instance, self.request.method.traits.needs
        u = self.unknowns
        with self._building():
            found = not self.binding.fits(instance) or examine_again(instance, needs, u, self.options.compile)
        self.code = ReturnCode.Default if found else ReturnCode.Stalled
        if found:
            request_for(
                instance, self.solver, self.options
            )  # which refuses a factor that has outgrown the memory
            self.rebind(*self.prepare(instance))

    def _enter(self) -> None:
        """Make the state ready for the next slice."""
        old, self.binding = self.binding.loop, self.pending
        loop, start = self.binding.loop, self.binding.start
        if self.state is not None and loop is not old:
            # What has another shape now, as residuals may, is zero.
            pairs = zip(old.state_leaves(self.state), loop.layout.state.specs, strict=True)
            self.state = loop.state_from(
                [x if x.shape == like.shape else zeros_like(like) for x, like in pairs]
            )
        if self.entry == START:
            self.state = loop.blank_state() if start is None else self._start(start)
            for leaf in self.u0 if self.options.donate else ():
                if isinstance(leaf, jax.Array):
                    leaf.delete()
        elif self.entry == REFRESH and start is not None:
            self.state = self._call("refresh", self.state, self.arguments)[0]

    def _start(self, start: Executable) -> Buffers:
        """A large NumPy `u0` is moved only for this, so that no copy stays on the device."""
        with precision(start.x64):
            u0 = [self.placement.put(x) for x in self.u0]
        if self.options.donate:  # XLA cannot take one buffer twice
            u0 = [copied(x) if any(x is y for y in u0[:index]) else x for index, x in enumerate(u0)]
        return jax.block_until_ready(
            self._call("start", (None, jax.block_until_ready(u0)), self.arguments)[0]
        )

    def _record(self, outputs: Outputs, first: int) -> None:
        """Add any history of a slice that began at this iteration."""
        history, report = self.history, outputs.layout.places.report
        if history is None:
            return
        count = outputs.integer(report.iterations) - first + 1
        rows = np.stack([np.asarray(outputs.array(x)) for x in report.history])[:, :count]
        # The lean program may have handed over before the start, or within an iteration.
        if first == 0 and not np.isnan(rows[0, 0]):
            history.clear()
        history.append(rows[:, 1 if history else 0 :].copy())
        if len(history) > HISTORY_BUFFER:
            history[:] = [np.concatenate(history, axis=1)]

    def prepare(
        self, instance: Instance, binding: Binding | None = None
    ) -> tuple[Instance, Binding, Arguments]:
        """What `rebind` takes, for other data. It may compile, unless the given binding fits them."""
        if binding is None or not binding.fits(instance):
            with self._building():
                binding = bind(instance, self.request)
            self.compile_time += binding.take_compile_time()
        return instance, binding, binding.arguments(instance, self.copies)

    def rebind(
        self, instance: Instance, binding: Binding, arguments: Arguments, refresh: bool = False
    ) -> None:
        """Give the next slice other data. With `refresh`, it first evaluates the current point again."""
        other = binding.loop is not self.pending.loop
        self.instance, self.pending, self.arguments = instance, binding, arguments
        if other:
            self._borrow_pace()
        if refresh and self.entry != START:
            self.entry = REFRESH

    def resume(self, leaves: Leaves, iteration: int, history: np.ndarray | None) -> None:
        """Go on from the leaves of a saved state, in place of a start."""
        self.state, self.entry = self.binding.loop.state_from(leaves), RESUME
        self.iteration, self.staged = iteration, True
        self._borrow_pace()
        if self.history is not None:
            blank = np.full((2, iteration + 1), np.nan, self.instance.model.real)
            self.history = [blank if history is None else history]

    def snapshot(self) -> Solution:
        return self.solution(self.code, history=False)

    def solution(self, code: int = 0, final: bool = False, history: bool = True) -> Solution:
        """Unless it is `final`, it gets a copy of what the next slice overwrites."""
        binding, outputs = self.binding, self.outputs
        if outputs is None:
            raise RuntimeError("The solve has not begun.")
        if outputs.layout.borrowed:
            outputs = outputs.with_borrowed(self.state, copy=not final)
        reading = Reading(
            binding, self.trees, outputs, code, (self.seconds, self.compile_time, self.compiled)
        )
        if self.history is not None and history:
            self.history[:] = [np.concatenate(self.history, axis=1)]
            reading.history = History(*self.history[0].copy())
        if final and binding.start is None and not outputs.layout.borrowed:
            binding.loop.spare[:], self.state = [self.state], None
        solution = Solution.deferred(self.statics, reading)
        if code == ReturnCode.InitialFailure:
            return solution._explained_by(functools.partial(cause_of_failure, self.instance))
        return solution


def check_start(instance: Instance) -> None:
    if instance.on_device and any(isinstance(x, jax.Array) and x.is_deleted() for x in instance.inputs.u0):
        raise ValueError("u0 was donated or deleted; give a new start with problem.remake(u0=...).")
