"""One solve by the compiled loop: its state on the device, and the report of its last slice."""

import contextlib
import functools
import time
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import jax
import numpy as np
from jax import Array
from jax.sharding import Sharding
from jax.tree_util import PyTreeDef

from optcompile.base.arrays import UNLIMITED, AnyArray, Leaves, PyTree, on_host, zeros_like
from optcompile.base.context import precision
from optcompile.core.codes import NEEDS_FALLBACK, NEEDS_PATTERN, ReturnCode
from optcompile.core.plan import Request
from optcompile.core.solution import History, Solution, Statics, Stats
from optcompile.host.diagnosis import cause_of_failure
from optcompile.host.driver import Job
from optcompile.interpreter import WorkLimitError
from optcompile.problem import Instance
from optcompile.xla.detection import examine_again, request_for
from optcompile.xla.executable import Arguments, Buffers, Outputs
from optcompile.xla.placement import copied
from optcompile.xla.slices import (
    HISTORY_BUFFER,
    REFRESH,
    RESUME,
    START,
    CompiledLoop,
    Controls,
    Pace,
    Part,
    compiled_loop,
    work_level,
)

# In seconds. The first slice goes by the pace of an earlier solve, and leaves room for longer searches.
FIRST_SLICE = 0.02
_LONGEST_SLICE = 0.4  # Ctrl-C is answered within a second even if the speed halves
_GROWTH = 64  # the most by which a slice's iterations may exceed those of the one before


def check_start(instance: Instance) -> None:
    if instance.on_device and any(isinstance(x, Array) and x.is_deleted() for x in instance.inputs.u0):
        raise ValueError("u0 was donated or deleted; give a new start with problem.remake(u0=...).")


class BoundLoop(NamedTuple):
    """A loop that fits an instance, with that instance's arrays packed for it."""

    instance: Instance
    loop: CompiledLoop
    arguments: Arguments


class Session(Job):
    """The job of one solve. It sizes each slice from the pace of the one before.

    Attributes:
        instance: The data for the next slice.
        next_loop: The loop for the next slice. After new data it may differ from `loop`.
        loop: That to which the state and the last report belong.
        passes: Whole ones over a stream.
    """

    passes = 0
    _state: Buffers = ()
    _outputs: Outputs | None = None  # of the last slice
    _entry = START  # of the next slice
    _part: Part = "slice"  # until the method pauses for its fallback
    _in_flight = False
    _compiled = False  # whether XLA has run any of it
    _later_stage = False  # whether the method may have moved on to a stage with another pace

    def __init__(self, instance: Instance, request: Request, loop: CompiledLoop) -> None:
        options = request.options
        self.request = request
        self.options = options
        self.instance = instance
        self.loop = self.next_loop = loop
        self.blackboxes = instance.model.blackboxes
        self.limit: int = request.limit(instance.model)
        if self.limit < UNLIMITED and (options.maxiters or options.epochs):
            self.total = self.limit
        self._u0 = instance.inputs.u0
        self._copies: dict[int, Array] = {}  # what the loop reads of a donated `u0` must outlive it
        if options.donate:
            donated = {id(x) for x in self._u0 if isinstance(x, Array)}
            self._copies = {id(x): copied(x) for x in loop.arrays(instance) if id(x) in donated}
        self._arguments = loop.arguments(instance, self._copies)
        self._statics = Statics.of(instance.model, request)
        self._compile_time = loop.take_compile_time()
        self._history: list[np.ndarray] = []  # pieces, each with a row for each field of `History`
        self._borrow_pace()
        super().__init__(self._statics.solver, loop.placement)

    # Running a slice

    def advance(self, pause: int, seconds: float, meanwhile: Callable[[], None] | None) -> None:
        controls = self._controls(pause, min(seconds, self._planned_seconds))
        self._in_flight = True
        self._enter()
        began = self.seconds
        outputs = self._run(controls)
        if meanwhile is not None:
            meanwhile()
        self._finish_slice(outputs, controls, began)

    def adopt(self, state: Buffers, outputs: Outputs, controls: Controls, began: float) -> None:
        """Go on from a first slice that ran compiled, without a session."""
        self._state = state
        self._compiled = True
        self.began = began
        self._finish_slice(outputs, controls, began=0.0)

    def _controls(self, pause: int, seconds: float) -> Controls:
        pace = self._pace
        length = min(self._longest, HISTORY_BUFFER) if self.options.history else self._longest
        if seconds <= 0:  # a solve that has not begun only evaluates its start
            length = 0 if self._outputs is None else 1
        elif pace is not None:
            length = min(length, pace.iterations_in(seconds))
        pause = self.placement.least(min(pause, self.iteration + length, self.limit))
        work = self.placement.least(pace.work_in(seconds) if pace else 0)
        return Controls(self._entry, pause, self.limit, work)

    def _enter(self) -> None:
        """Make the state ready for the next slice."""
        old = self.loop
        self.loop = loop = self.next_loop
        if self._state and loop.slice is not old.slice:
            # What has another shape now, as residuals may, is zero.
            pairs = zip(old.slice.state_leaves(self._state), loop.slice.layout.state.specs, strict=True)
            leaves = [x if x.shape == like.shape else zeros_like(like) for x, like in pairs]
            self._state = loop.slice.state_from(leaves)
        if self._entry == START:
            self._state = loop.slice.blank_state() if loop.starts_in_slice else self._start()
            for leaf in self._u0 if self.options.donate else ():
                if isinstance(leaf, Array):
                    leaf.delete()
        elif self._entry == REFRESH and not loop.starts_in_slice:
            self._state, _ = self._call("refresh", self._state, self._arguments)

    def _start(self) -> Buffers:
        """A large NumPy `u0` is moved only for this, so that no copy stays on the device."""
        with precision(self.loop.slice.x64):
            u0 = [self.placement.put(x) for x in self._u0]
        if self.options.donate:  # XLA cannot take one buffer twice
            u0 = [copied(x) if any(x is y for y in u0[:index]) else x for index, x in enumerate(u0)]
        state, _ = self._call("start", (None, jax.block_until_ready(u0)), self._arguments)
        return jax.block_until_ready(state)

    def _run(self, controls: Controls) -> Outputs:
        arguments = self.loop.slice.controlled(self._arguments, controls)
        self._state, outputs = self._call(self._part, self._state, arguments)
        return outputs

    def _call(self, part: Part, state: Buffers, arguments: Arguments) -> tuple[Buffers, Outputs]:
        """Run a part of the loop. If the interpreter gives way, XLA goes on from this state."""
        loop = self.loop
        if part not in loop.parts:
            with self._building():
                loop.add(part, self.instance, self.request)
        executable = loop.parts[part]
        try:
            results = executable.run(state, arguments)
        except WorkLimitError:
            with self._building():
                loop.compile(part, executable)
            executable = loop.parts[part]
            results = executable.run(state, arguments)
        self._compile_time += loop.take_compile_time()
        self._compiled |= not executable.interpreted
        return results

    @contextlib.contextmanager
    def _building(self) -> Iterator[None]:
        """The time within is not that of solving."""
        began = time.perf_counter()
        try:
            yield
        finally:
            self.paused += time.perf_counter() - began

    def _finish_slice(self, outputs: Outputs, controls: Controls, began: float) -> None:
        """Read a slice's report, and answer any pause. `began` is in the solve's own `seconds`."""
        report, work = outputs.layout.places
        first = self.iteration
        if outputs.integer(report.retcode) == NEEDS_FALLBACK and not self._blackbox_raised():
            self._record(outputs, first)
            self._part = "fallback"
            first = outputs.integer(report.iterations)
            began = self.seconds
            outputs = self._run(controls._replace(entry=RESUME))
        code = outputs.integer(report.retcode)  # this waits for the device, and so for any black box
        self.code = 0 if self._blackbox_raised() else code
        self.iteration = outputs.integer(report.iterations)
        self._outputs = outputs
        self._trees = self.instance.model.trees
        self._entry = RESUME
        self._in_flight = False
        if self.iteration != first:
            self._measure_pace(self.iteration - first, float(outputs.array(work)), began, controls)
        self._record(outputs, first)
        if self.code == NEEDS_PATTERN:
            self._widen_patterns()

    def _blackbox_raised(self) -> bool:
        """For the rest of the slice it then gives only NaN, so that no verdict holds."""
        return bool(self.blackboxes) and any(box.error for box in self.blackboxes)

    def _widen_patterns(self) -> None:
        """Go on with a program that has the entries which the last slice missed."""
        instance = self.instance
        solver, method, options = self.request
        u = self.unknowns
        with self._building():
            grown = not self.loop.fits(instance)  # by another solve
            found = grown or examine_again(instance, method.traits.needs, u, options.compile)
        self.code = ReturnCode.Default if found else ReturnCode.Stalled
        if found:
            request_for(instance, solver, options)  # which refuses a factor that has outgrown the memory
            self.switch_to(self.bind(instance))

    # The length of a slice

    def _borrow_pace(self) -> None:
        """Go by an earlier solve's pace, so that a short solve is one call.

        Where that cannot be trusted, as where data can set the cost of an evaluation, try one iteration.
        """
        loop = self.next_loop
        self._pace = None if loop.variable_cost or self._later_stage else loop.slice.pace
        self._longest = self._pace.iterations_in(FIRST_SLICE) if self._pace else 1
        self._planned_seconds = FIRST_SLICE

    def _measure_pace(self, iterations: int, work: float, began: float, controls: Controls) -> None:
        self._pace = Pace.after(self._pace, self.seconds - began, iterations, work)
        self._longest = max(self._longest, _GROWTH * iterations)
        self._planned_seconds = _LONGEST_SLICE
        if not self._later_stage:
            self.loop.slice.pace = self._pace
        # A slice that stops within both of its limits has come to the end of a stage.
        if not self.code and self.iteration < controls.pause and work_level(work) < controls.work:
            self._later_stage = True
            self._longest = 1

    # Other data, or a saved state

    def bind(self, instance: Instance, loop: CompiledLoop | None = None) -> BoundLoop:
        """Make other data ready for `switch_to`. It may compile, unless the given loop fits them."""
        if loop is None or not loop.fits(instance):
            with self._building():
                loop = compiled_loop(instance, self.request)
            self._compile_time += loop.take_compile_time()
        return BoundLoop(instance, loop, loop.arguments(instance, self._copies))

    def switch_to(self, bound: BoundLoop, refresh: bool = False) -> None:
        """Give the next slice other data. With `refresh`, it first evaluates the current point again."""
        old = self.next_loop
        self.instance, self.next_loop, self._arguments = bound
        self.blackboxes = self.instance.model.blackboxes
        if bound.loop.slice is not old.slice:
            self._borrow_pace()
        if refresh and self._entry != START:
            self._entry = REFRESH

    def resume(
        self, leaves: Leaves, iteration: int, history: np.ndarray | None, pace: Pace | None = None
    ) -> None:
        """Go on from the leaves of a saved state, in place of a start, at its pace if that is known."""
        self._state = self.loop.slice.state_from(leaves)
        self._entry = RESUME
        self.iteration = iteration
        self._later_stage = True
        self._borrow_pace()
        if pace is not None:
            self._pace = pace
            self._longest = pace.iterations_in(FIRST_SLICE)
        if self.options.history:
            blank = np.full((2, iteration + 1), np.nan, self.instance.model.real)
            self._history = [blank if history is None else history]

    def state_leaves(self) -> Leaves:
        """The next slice may overwrite them."""
        return self.loop.slice.state_leaves(self._state)

    # What the last slice has left

    @property
    def lost(self) -> bool:
        """Whether a slice failed and took the state with it, or none has run."""
        return self._outputs is None or self._in_flight

    @property
    def epoch(self) -> int:
        steps = self.instance.model.steps_per_epoch
        return self.iteration // steps if steps else self.passes

    @property
    def objective(self) -> float:
        assert self._outputs is not None
        return float(self._outputs.array(self._outputs.layout.places.report.objective))

    @property
    def unknowns(self) -> Leaves:
        """The next slice may overwrite them."""
        assert self._outputs is not None
        outputs = self._outputs.with_borrowed(self._state, copy=False)
        return [outputs.array(place) for place in outputs.layout.places.report.u]

    def _record(self, outputs: Outputs, first: int) -> None:
        """Add any history of a slice that began at this iteration."""
        if not self.options.history:
            return
        report = outputs.layout.places.report
        count = outputs.integer(report.iterations) - first + 1
        rows = np.stack([np.asarray(outputs.array(x)) for x in report.history])[:, :count]
        # A method may have paused for its fallback before the start, or within an iteration.
        if first == 0 and not np.isnan(rows[0, 0]):
            self._history.clear()
        self._history.append(rows[:, 1 if self._history else 0 :].copy())
        if len(self._history) > HISTORY_BUFFER:
            self.history()

    def history(self) -> np.ndarray:
        """All that was recorded, whose pieces this joins."""
        self._history = [np.concatenate(self._history, axis=1)]
        return self._history[0]

    def snapshot(self) -> Solution:
        return self.solution(self.code, with_history=False)

    def solution(self, code: int = 0, final: bool = False, with_history: bool = True) -> Solution:
        """Unless it is `final`, it gets a copy of what the next slice overwrites."""
        outputs = self._outputs
        if outputs is None:
            raise RuntimeError("The solve has not begun.")
        if outputs.layout.borrowed:
            outputs = outputs.with_borrowed(self._state, copy=not final)
        elif final and self.loop.starts_in_slice:
            self.loop.slice.spare[:] = [self._state]
            self._state = ()
        history = History(*self.history().copy()) if with_history and self.options.history else None
        costs = self.seconds, self._compile_time, self._compiled
        solution = Solution.deferred(
            self._statics, ReportReader(self.loop, self._trees, outputs, code, costs, history)
        )
        if code == ReturnCode.InitialFailure:
            return solution._explained_by(functools.partial(cause_of_failure, self.instance))
        return solution


class ReportReader:
    """Unpacks each field of a deferred `Solution`. NumPy in gives NumPy out, and JAX in gives JAX out."""

    __slots__ = ("_code", "_costs", "_history", "_outputs", "_placement", "_shardings", "_trees")

    def __init__(
        self,
        loop: CompiledLoop,
        trees: Mapping[str, PyTreeDef],
        outputs: Outputs,
        code: int,
        costs: tuple[float, float, bool],  # the last three arguments of `Stats`
        history: History | None = None,
    ) -> None:
        self._placement = loop.placement
        self._shardings = loop.shardings
        self._trees = trees
        self._outputs = outputs
        self._code = code
        self._costs = costs
        self._history = history

    def read(self, name: str) -> PyTree:
        outputs = self._outputs
        report = outputs.layout.places.report
        if name == "retcode":
            return ReturnCode(self._code)
        if name == "stats":
            iterations, fevals, gevals = map(
                outputs.integer, (report.iterations, report.fevals, report.gevals)
            )
            return Stats(iterations, fevals, gevals, *self._costs)
        if name == "history":
            return jax.tree.map(self._as_wanted, self._history)
        if name == "_notes":
            return jax.tree.map(lambda place: self._as_wanted(outputs.array(place)), report.notes)
        if name == "_ends":
            ends = jax.tree.map(lambda place: self._as_wanted(outputs.array(place)), report.ends)
            return ends and ends._replace(u=self._trees["u"].unflatten(ends.u))
        places = getattr(report, name)
        if places is None:
            return None
        if name in ("objective", "optimality", "violation"):
            value = self._as_wanted(outputs.array(places))
            return value[()] if self._shardings is None else value
        shardings = self._shardings if self._shardings and name in ("u", "grad") else [None] * len(places)
        return self._trees[name].unflatten(map(self._as_wanted, map(outputs.array, places), shardings))

    def _as_wanted(self, leaf: AnyArray, sharding: Sharding | None = None) -> AnyArray:
        if self._shardings is None:
            return on_host(leaf)
        if isinstance(leaf, Array) and sharding in (None, leaf.sharding):
            return leaf
        with jax.core.eval_context(), precision(True):  # it may be first read within a trace
            return self._placement.put(leaf, sharding)
