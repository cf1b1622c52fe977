"""A solve's loop as executables. A *slice* is one call of the loop, after which the host may act.

The slice of a small state also starts it, or refreshes it after new data, so that a short solve is one call.
For a large state that branch would copy it, so there those two are executables of their own.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Hashable, Mapping
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import Sharding

from optcompile.base.arrays import UNLIMITED, AnyArray, Leaves, PyTree, spec
from optcompile.base.context import precision, tracing
from optcompile.base.trees import select
from optcompile.core.fields import is_constant
from optcompile.core.loop import Loop, LoopState, Position
from optcompile.core.method import complete
from optcompile.core.plan import Operands, Plan, Request
from optcompile.core.report import Report, summarize
from optcompile.problem import Instance
from optcompile.xla import cache
from optcompile.xla.builder import Computation, Loose, build, is_small
from optcompile.xla.executable import Arguments, Executable
from optcompile.xla.placement import Placement

HISTORY_BUFFER = 1024  # iterations that a slice can record
RESUME, START, REFRESH = range(3)  # how a slice enters the loop; the last is for data that have changed

_MOSTLY_OVERHEAD = 1e-3  # seconds: a call this short says little about the speed within it
_SLACK = 1.2  # in the work of a slice, so that at a steady cost the iterations end it


class Controls(NamedTuple):
    """What the host decides for each slice. They are integers there, and arrays in the trace."""

    entry: Any = np.int32(0)
    pause: Any = np.int32(0)  # the iteration at which to stop
    limit: Any = np.int32(0)  # that at which the solve is over
    work: Any = np.int32(0)  # after which to stop too, as a `work_level`


def work_level(work: float) -> int:
    """At least this much work, as an integer: in eighths of an octave."""
    return math.ceil(8 * math.log2(max(work, 1)))


def work_at(level: Array) -> Array:
    return jnp.exp2(np.float32(1 / 8) * level)


class Pace(NamedTuple):
    """What a call did in a second: iterations, and work as `Counts.work_since` measures it.

    A call that keeps within both takes no longer than planned, however the data shift the cost between them.
    """

    iterations: float
    work: float

    @classmethod
    def after(cls, before: "Pace | None", seconds: float, iterations: int, work: float) -> "Pace":
        now = cls(iterations / seconds, work / seconds)
        return cls(*map(max, before, now)) if before and seconds < _MOSTLY_OVERHEAD else now

    def iterations_in(self, seconds: float) -> int:
        return 1 + int(min(self.iterations * seconds, UNLIMITED // 2))

    def work_in(self, seconds: float) -> int:
        """As a `work_level`."""
        return work_level(_SLACK * self.work * seconds)


# The executables

Part = Literal["start", "slice", "refresh", "fallback"]  # the last is the slice of the method's fallback


def compiled_loop(instance: Instance, request: Request) -> "CompiledLoop":
    """It is made anew for each solve only if the solver may have changed."""
    solver, method, options = request
    chosen = options.reltol, options.abstol, options.history, options.save_best, options.donate
    key = instance.signature(method.traits.needs), solver, chosen, options.compile, cache.ambient()
    try:
        loop = cache.loops.get(key)
    except TypeError:  # an array as a field or an option
        return CompiledLoop(instance, request)
    if loop is None:
        loop = CompiledLoop(instance, request)
        if is_constant(solver):
            cache.loops.put(key, loop)
    return loop


class CompiledLoop:
    """A solve's executables, for any instance with the same functions and layout. It holds no data.

    Attributes:
        parts: There is always a slice, and for a large state a start. The rest are added when needed.
        slice: That part.
        settings: The first arguments of each part, from the solver and the options.
        shardings: Of the leaves of `u0`, for results to follow; None where they came from NumPy.
        compile_time: The seconds that making it spent compiling, until a solve has taken them.
    """

    slice: Executable

    def __init__(self, instance: Instance, request: Request) -> None:
        self._needs = request.method.traits.needs
        self._signature = instance.signature(self._needs)
        self._mode = request.options.compile
        self.parts: dict[Part, Executable] = {}
        self.compile_time = 0.0
        with precision(instance.model.x64):
            slices = Slices(instance, request)
            if slices.large:
                self._build("start", slices.start())
            self._build("slice", slices.slice(self.parts.get("start")))
            if not (slices.large or self.slice.layout.small):
                self._build("start", slices.start())
        self.starts_in_slice = "start" not in self.parts
        self.placement = slices.placement
        self.variable_cost = slices.plan.variable_cost
        self.settings = self.slice.prepare(jax.tree.leaves((Controls(), slices.operands.settings)))
        self.shardings = _shardings_of_u0(instance, self.placement)
        self._first_input = 0 if slices.passes_u0 else len(instance.inputs.u0)

    def add(self, part: Part, instance: Instance, request: Request) -> None:
        """Build the refresh or the fallback."""
        start = self.parts.get("start")
        with precision(instance.model.x64):
            if part == "fallback":
                self._build(part, Slices(instance, request, fallback=True).slice(start))
            else:
                self._build(part, Slices(instance, request).refresh(start))

    def _build(self, part: Part, computation: Computation) -> None:
        self._keep(part, *build(computation, self._mode))

    def compile(self, part: Part, interpreted: Executable) -> None:
        """Put the compiled executable in the place of an interpreted one that has given way."""
        assert interpreted.successor is not None
        self._keep(part, *interpreted.successor())

    def _keep(self, part: Part, executable: Executable, seconds: float) -> None:
        self.parts[part] = executable
        self.compile_time += seconds
        if part == "slice":
            self.slice = executable

    def state_structure(self, instance: Instance, request: Request) -> Any:
        """That of the `LoopState`, which takes a trace to learn."""
        executable = self.slice
        if executable.state_structure is None:
            with precision(instance.model.x64):
                executable.state_structure = jax.tree.structure(Slices(instance, request).state(None))
        return executable.state_structure

    def take_compile_time(self) -> float:
        seconds = self.compile_time
        self.compile_time = 0.0
        return seconds

    def fits(self, instance: Instance) -> bool:
        return instance.signature(self._needs) == self._signature

    def arrays(self, instance: Instance) -> Leaves:
        """Those that the executables read."""
        return instance.model.functions(self._needs).consts + instance.arrays[self._first_input :]

    def arguments(self, instance: Instance, copies: Mapping[int, Array]) -> Arguments:
        """For any of the parts. `copies` stand for some of the arrays, by their identities."""
        arrays = self.arrays(instance)
        return self.slice.prepare([copies.get(id(x), x) for x in arrays] if copies else arrays, self.settings)


def _shardings_of_u0(instance: Instance, placement: Placement) -> list[Sharding | None] | None:
    if not instance.on_device:
        return None
    shardings = [getattr(x, "sharding", None) for x in instance.inputs.u0]
    if placement.sharded:
        return shardings
    return [x if x and x.device_set == {placement.where} else None for x in shardings]


# What they compute


class SliceResults(NamedTuple):
    report: Report
    work: AnyArray


class Slices:
    """The computations of a problem with a solver and options. Use it under the problem's precision.

    Those of a method and of its `fallback` have the same arguments and state.

    Attributes:
        large: Whether `u0` alone makes the state large.
        operands: Their `u0` is then empty, unless unknowns are fixed there.
    """

    def __init__(self, instance: Instance, request: Request, fallback: bool = False) -> None:
        self._u0 = instance.inputs.u0
        self._on_device = instance.on_device
        self._donates = request.options.donate and instance.on_device
        history = HISTORY_BUFFER + 1 if request.options.history else 0
        plan = Plan(model=instance.model, request=request, method=complete(request.method), history=history)
        operands = plan.operands(instance.inputs)
        arrays = jax.tree.leaves(operands)
        placement = Placement.of(arrays)
        if not (fallback or placement.sharded):
            plan = plan.before_fallback()
        redetects = plan.sparse and plan.method.can_pause
        self.plan = dataclasses.replace(plan, sharded=placement.sharded, redetects=redetects)

        self.large = not is_small(self._u0, placement)
        all_numpy = not (instance.on_device or instance.sources or any(isinstance(x, Array) for x in arrays))
        self.placement = placement.in_calling_thread() if all_numpy and not self.large else placement
        self.passes_u0 = not self.large or bool(instance.inputs.fixed)
        if not self.passes_u0:
            operands = operands._replace(inputs=operands.inputs._replace(u0=[]))
        self.operands = operands

    def start(self) -> Computation:
        """From `u0`, in the place of a state, to the state."""
        u0 = [spec(x).update(sharding=self.placement.sharding(x)) for x in self._u0]

        def start(leaves: Leaves, _: Controls, operands: Operands) -> tuple[LoopState, None]:
            return self.placement.sharded_like(self._start(leaves, operands), u0), None

        return self._computation("start", start, lambda: Loose(u0), self._donates)

    def slice(self, start: Executable | None) -> Computation:
        """From a state to a later one and its report. A sharded one lies as `start` leaves it."""
        return self._computation("slice", self._slice, functools.partial(self.state, start))

    def refresh(self, start: Executable | None) -> Computation:
        """Evaluate the state again, after the data have changed."""

        def refresh(old: LoopState, _: Controls, operands: Operands) -> tuple[LoopState, None]:
            loop = Loop(self.plan, operands)
            return loop.restart(self._start_at(operands, loop.position(old)), old), None

        return self._computation("refresh", refresh, functools.partial(self.state, start))

    def state(self, like: Executable | None) -> LoopState:
        """The shapes and types of the state, with the shardings in which an executable leaves it."""
        with tracing():
            state = jax.eval_shape(self._start, *jax.tree.map(spec, (self._u0, self.operands)))
        return jax.tree.unflatten(jax.tree.structure(state), like.state_specs()) if like else state

    def _computation(
        self, part: Part, fn: Callable[..., PyTree], state: Callable[[], PyTree], donate: bool = True
    ) -> Computation:
        return Computation(
            key=(part, self._key),
            fn=fn,
            args=(Controls(), self.operands),
            placement=self.placement,
            state=state,
            donate=donate,
            fusable=part == "slice",
            sparse=part == "slice" and self.plan.sparse,
        )

    @functools.cached_property
    def _key(self) -> Hashable:
        shardings = tuple(map(self.placement.sharding, self._u0)) if self.placement.sharded else None
        return self.plan.key(self.operands), shardings, self._on_device

    @functools.cached_property
    def _start_at(self) -> Callable[[Operands, Position], LoopState]:
        """Jitted so that it is traced once, both to learn the state's shapes and to run."""
        plan = self.plan
        return jax.jit(lambda operands, position: Loop(plan, operands).start(position))

    def _start(self, u0: Leaves, operands: Operands) -> LoopState:
        return self._start_at(operands, Loop(self.plan, operands).origin(u0))

    def _slice(
        self, old: LoopState, controls: Controls, operands: Operands
    ) -> tuple[LoopState, SliceResults]:
        loop = Loop(self.plan, operands)

        def started() -> LoopState:
            """Start, or go on with changed data: both from one call of the objective."""
            fresh = controls.entry == START
            new = self._start_at(operands, select(fresh, loop.origin(operands.inputs.u0), loop.position(old)))
            return select(fresh, new, loop.restart(new, old))

        if not is_small(old, self.placement):
            state = old
        elif self.plan.method.traits.start_evaluates:
            state = lax.cond(controls.entry == RESUME, lambda: old, started)
        else:  # starting costs less than a branch
            state = select(controls.entry == RESUME, old, started())
        before = state.with_work(np.float32(0) if self.plan.variable_cost else None)
        state, history = loop.run(before, controls.pause, work_at(controls.work), staged=True)
        report = summarize(loop, state, controls.limit, history)
        if self._on_device:
            report = report._replace(u=Loose(report.u))  # type: ignore[arg-type]
        return state.with_work(None), SliceResults(report, state.counts.work_since(before.counts))
