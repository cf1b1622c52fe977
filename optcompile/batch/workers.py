"""What both schedules share: the loop of one fit, the queue of waiting fits, and the thread that takes them.

A batch is solved in *rounds*, each by one program. In a round, every thread has a `Worker`, which takes
chunks of fits from the `FitQueue`. It calls the program for a short time only, so that it can be halted.
"""

import collections
import dataclasses
import functools
import math
import threading
import time
from collections.abc import Hashable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from optcompile.base.arrays import Leaves, int32, spec, typed
from optcompile.batch.arguments import Batch
from optcompile.batch.devices import DeviceResults, HostResults, Rows
from optcompile.core.counting import Counts
from optcompile.core.loop import Loop, LoopState
from optcompile.core.plan import Operands, Plan
from optcompile.core.report import Report, summarize
from optcompile.core.solution import History
from optcompile.xla.executable import Arguments, Executable
from optcompile.xla.functions import Routines
from optcompile.xla.slices import Pace

IDLE, START, RESUME, DONE = range(4)  # the status of a lane, or of the first fit in a sequence

CALL_SECONDS = 0.05  # short enough for Ctrl-C even if the next fits are ten times slower

_SMALLEST_CHUNK_SHARE = 1 / 32  # of a thread's fits; chunks shrink to it, so that all threads end together
_SMALLEST_CHUNK = 16  # fits, since a call costs as much as many small ones


class FitState(NamedTuple):
    loop: LoopState
    history: History | None


class OneFit:
    """The loop of one fit, as either schedule runs it. It is traced only to compile.

    Args:
        recorded: The most entries that one call of `advance` can add to the history.
    """

    def __init__(self, plan: Plan, batch: Batch, recorded: int) -> None:
        self.plan = plan
        self.places = tuple(batch.stacks)
        self.operands = plan.operands(batch.instance.inputs)
        self.key: Hashable = plan.key(self.operands), self.places
        self.row_specs = [spec(batch.instance.arrays[place]) for place in self.places]
        # Jitted so that each is traced once, both to learn its shapes and to run.
        self._start = jax.jit(functools.partial(_start, plan))
        self.advance = jax.jit(functools.partial(_advance, dataclasses.replace(plan, history=recorded)))

    @functools.cached_property
    def state_specs(self) -> FitState:
        return jax.eval_shape(self._start, jax.tree.map(spec, self.operands))

    def state_from(self, arrays: Leaves) -> FitState:
        """The inverse of `raw_leaves`."""
        likes, tree = jax.tree.flatten(self.state_specs)
        return jax.tree.unflatten(tree, map(typed, arrays, likes))

    def trace_advance(self, work: np.float32 | None) -> jax.stages.Traced:
        args = self.operands, self.state_specs, int32(0), int32(0), work
        return self.advance.trace(*jax.tree.map(spec, args))

    def enter(
        self, shared: Operands, rows: Leaves, status: Array, old: FitState
    ) -> tuple[Operands, FitState]:
        """The operands with this fit's rows, and its state: `old` if it resumes, or else a new one."""
        inputs = shared.inputs.with_leaves(self.places, map(typed, rows, self.row_specs))
        operands = shared._replace(inputs=inputs)
        old = old._replace(loop=old.loop.with_work(_work_meter(self.plan)))
        return operands, lax.cond(status == RESUME, lambda: old, lambda: self._start(operands))


def _work_meter(plan: Plan) -> np.float32 | None:
    return np.float32(0) if plan.variable_cost else None


def _start(plan: Plan, operands: Operands) -> FitState:
    loop = Loop(plan, operands)
    origin = loop.origin(operands.inputs.u0)._replace(counts=Counts(work=_work_meter(plan)))
    return FitState(loop=loop.start(origin), history=loop.blank_history(plan.history))


def _advance(
    plan: Plan, operands: Operands, old: FitState, pause: Array, limit: Array, work: Array | None
) -> tuple[FitState, Report]:
    loop = Loop(plan, operands)
    state, recent = loop.run(old.loop, pause, work)

    def continued(whole: Array, part: Array) -> Array:
        """The loop's own history starts at the iteration where this call did."""
        return lax.dynamic_update_slice(jnp.append(whole, part), part, (old.loop.iteration,))[: len(whole)]

    history = jax.tree.map(continued, old.history, recent)
    return FitState(loop=state, history=history), summarize(loop, state, limit, history)


class FitQueue:
    """The fits of a round that have yet to start, and what became of the others. Threads share it.

    Attributes:
        waiting: The number that have yet to start.
        finished: The number that this round is done with.
        deferred: The number among those that need the method's fallback.
        slow: The rows of those that were set aside for a later round.
    """

    def __init__(self, rows: Rows, threads: int) -> None:
        self.size = self.waiting = len(rows)
        self.threads = threads
        self.finished = self.deferred = 0
        self.slow: list[int] = []
        self.halted = False
        self._chunks = collections.deque([rows] if self.size else [])
        self._borrowers = 0
        self._changed = threading.Condition()

    @property
    def fits_per_thread(self) -> int:
        return math.ceil(self.size / self.threads)

    def take(self, most: int) -> Rows:
        """Up to so many fits. There are none once it is empty or halted."""
        with self._changed:
            if self.halted or not self._chunks:
                return range(0)
            rows = self._chunks.popleft()
            if len(rows) > most:
                self._chunks.appendleft(rows[most:])
            self.waiting -= min(len(rows), most)
            return rows[:most]

    def borrow(self, most: int) -> Rows:
        """As `take`, if the thread will `give_back` the fits it does not reach. It waits for such fits."""
        with self._changed:
            self._changed.wait_for(lambda: self.halted or self._chunks or not self._borrowers)
            share = int(max(self.waiting, self.size * _SMALLEST_CHUNK_SHARE) / self.threads)
            rows = self.take(min(most, max(share, min(_SMALLEST_CHUNK, self.fits_per_thread))))
            self._borrowers += len(rows) > 0
            return rows

    def give_back(self, rows: Rows) -> None:
        with self._changed:
            if len(rows):
                self._chunks.appendleft(rows)
            self.waiting += len(rows)
            self._borrowers -= 1
            self._changed.notify_all()

    def count(self, finished: int, deferred: int) -> None:
        with self._changed:
            self.finished += finished
            self.deferred += deferred

    def halt(self) -> None:
        with self._changed:
            self.halted = True
            self._changed.notify_all()


class Round(NamedTuple):
    """What the workers of one round share."""

    plan: Plan
    queue: FitQueue
    stacks: Leaves
    results: HostResults | DeviceResults
    routines: Routines
    time_left: float | None  # of `maxtime` as the round begins; None if no fit is to be set aside
    is_last: bool  # whether no later round was planned when it began


class Worker:
    """The work of one thread on one device. When the queue is halted, it stores what it has and returns."""

    def __init__(self, executable: Executable, shared: Arguments, round: Round) -> None:
        self.executable = executable
        self.shared = shared
        self.round = round
        self.queue = round.queue
        self.limit = int(round.plan.request.limit(round.plan.model))
        self.pace: Pace | None = None if round.plan.variable_cost else executable.pace
        self.chunk_specs = chunk_specs(executable, shared)
        self.capacity = self.chunk_specs[0].shape[0]

    def run(self) -> None:
        raise NotImplementedError

    def iterations_in(self, seconds: float) -> int:
        return 1 if self.pace is None else self.pace.iterations_in(seconds)

    def note_pace(self, began: float, iterations: int, work: float) -> None:
        self.pace = Pace.after(self.pace, time.perf_counter() - began, iterations, work)
        self.executable.pace = self.pace


def chunk_specs(executable: Executable, shared: Arguments) -> Leaves:
    """The shapes and types of the arguments after the shared ones, with a row for each fit of a call."""
    return executable.layout.arguments.specs[shared.filled :]
