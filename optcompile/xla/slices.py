"""A solve as computations: a slice of the loop, and for a large state its start and its refreshing.

The slice of a small state also starts or refreshes it, so that a short solve is one call. For a large state
that branch would copy it.
"""

import dataclasses
import functools
import math
from collections.abc import Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optcompile.base.arrays import AnyArray, Leaves, spec
from optcompile.base.context import tracing
from optcompile.base.trees import select
from optcompile.core.loop import Loop, LoopState
from optcompile.core.method import complete, is_nested
from optcompile.core.plan import Operands, Plan, Request
from optcompile.core.report import Report, summarize
from optcompile.problem import Instance
from optcompile.xla.builder import Computation, Loose, is_small
from optcompile.xla.executable import Executable
from optcompile.xla.placement import Placement

HISTORY_BUFFER = 1024  # iterations that a slice can record
RESUME, START, REFRESH = range(3)  # how a slice enters the loop; the last is for data that have changed


class Controls(NamedTuple):
    """What the host decides for each slice."""

    entry: Any = np.int32(0)
    pause: Any = np.int32(0)  # the iteration at which to stop
    limit: Any = np.int32(0)  # that at which the solve is over
    work: Any = np.int32(0)  # after which to stop too, as a `work_level`


def work_level(work: float) -> int:
    """At least this much work, as an integer: in eighths of an octave."""
    return math.ceil(8 * math.log2(max(work, 1)))


def work_at(level: AnyArray) -> AnyArray:
    return jnp.exp2(np.float32(1 / 8) * level)


class SliceResults(NamedTuple):
    report: Report
    work: AnyArray


class Slices:
    """The computations of a problem with a solver and options. Use it under the problem's precision.

    Those of a method and of its `fallback` have the same arguments and state.

    Attributes:
        operands: Their `u0` is empty if the state is sure to be large, unless unknowns are fixed there.
    """

    def __init__(self, instance: Instance, request: Request, fallback: bool = False) -> None:
        options = request.options
        plan = Plan(
            instance.model, request, complete(request.method), HISTORY_BUFFER + 1 if options.history else 0
        )
        operands, self.u0 = plan.operands(instance.inputs), instance.inputs.u0
        placement = Placement.of(arrays := jax.tree.leaves(operands))
        plan = plan if fallback or placement.sharded else plan.before_fallback()
        redetects = plan.sparse and not is_nested(plan.method)  # an outer method would not pass the pause on
        self.plan = dataclasses.replace(plan, sharded=placement.sharded, redetects=redetects)
        self.large = not is_small(self.u0, placement)
        on_host = not (
            instance.on_device or instance.sources or any(isinstance(x, jax.Array) for x in arrays)
        )
        self.placement = placement.in_calling_thread() if on_host and not self.large else placement
        self.passes_u0 = not self.large or bool(instance.inputs.fixed)
        self.operands = (
            operands if self.passes_u0 else operands._replace(inputs=operands.inputs._replace(u0=[]))
        )
        self.on_device, self.donates = instance.on_device, options.donate and instance.on_device

    @functools.cached_property
    def _key(self) -> Hashable:
        shardings = tuple(map(self.placement.sharding, self.u0)) if self.placement.sharded else None
        return self.plan.key(self.operands), shardings, self.on_device

    def _computation(self, name: str, fn: Any, state: Any, donate: bool = True) -> Computation:
        args, loops = (Controls(), self.operands), name == "slice"
        return Computation(
            (name, self._key), fn, args, self.placement, state, donate, loops, loops and self.plan.sparse
        )

    def start(self) -> Computation:
        """From `u0`, in the place of a state, to the state."""
        u0 = [spec(x).update(sharding=self.placement.sharding(x)) for x in self.u0]

        def start(leaves: Leaves, _: Controls, operands: Operands) -> tuple[LoopState, None]:
            return self.placement.sharded_like(self._start(leaves, operands), u0), None

        return self._computation("start", start, lambda: Loose(u0), self.donates)

    def slice(self, start: Executable | None) -> Computation:
        """From a state to a later one and its report. A sharded one lies as `start` leaves it."""
        return self._computation("slice", self._slice, functools.partial(self.state, start))

    def refresh(self, start: Executable | None) -> Computation:
        def refresh(old: LoopState, _: Controls, operands: Operands) -> tuple[LoopState, None]:
            loop = Loop(self.plan, operands)
            return loop.restart(self._begin(operands, loop.position(old)), old), None

        return self._computation("refresh", refresh, functools.partial(self.state, start))

    def state(self, like: Executable | None) -> LoopState:
        """The shapes and types of the state, with the shardings in which an executable leaves it."""
        with tracing():
            state = jax.eval_shape(self._start, *jax.tree.map(spec, (self.u0, self.operands)))
        return jax.tree.unflatten(jax.tree.structure(state), like.state_specs()) if like else state

    @functools.cached_property
    def _begin(self) -> Any:
        """Jitted so that it is traced once, both to learn the state's shapes and to run."""
        plan = self.plan
        return jax.jit(lambda operands, position: Loop(plan, operands).start(position))

    def _start(self, u0: Leaves, operands: Operands) -> LoopState:
        return self._begin(operands, Loop(self.plan, operands).origin(u0))

    def _slice(
        self, old: LoopState, controls: Controls, operands: Operands
    ) -> tuple[LoopState, SliceResults]:
        loop, state = Loop(self.plan, operands), old

        def opened() -> LoopState:
            """Start, or go on with changed data: both from one call of the objective."""
            fresh = controls.entry == START
            new = self._begin(operands, select(fresh, loop.origin(operands.inputs.u0), loop.position(old)))
            return select(fresh, new, loop.restart(new, old))

        if is_small(old, self.placement):
            resuming, cheap = controls.entry == RESUME, not self.plan.method.traits.start_evaluates
            state = select(resuming, old, opened()) if cheap else lax.cond(resuming, lambda: old, opened)
        before = state.with_work(np.float32(0) if self.plan.variable_cost else None)
        state, history = loop.run(before, controls.pause, work_at(controls.work), staged=True)
        report = summarize(loop, state, controls.limit, history)
        if self.on_device:
            report = report._replace(u=Loose(report.u))  # type: ignore[arg-type]
        return state.with_work(None), SliceResults(report, state.counts.work_since(before.counts))
