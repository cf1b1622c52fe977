"""The computations of a batch. Each takes a chunk of fixed capacity, whatever the batch's length."""

import dataclasses
import functools
import math
from collections.abc import Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optcompile.base.arrays import Array, Leaves, PyTree, nbytes, raw, spec, typed
from optcompile.batch.arguments import Batch
from optcompile.core import ReturnCode
from optcompile.core.counting import Counts
from optcompile.core.loop import Loop, LoopState
from optcompile.core.plan import Operands, Plan
from optcompile.core.report import Report, summarize
from optcompile.core.solution import History
from optcompile.xla.builder import Computation, Loose
from optcompile.xla.packing import Packing
from optcompile.xla.placement import Placement
from optcompile.xla.slices import work_at

IDLE, START, RESUME = range(3)  # what a lane, or the first fit of a sequence, is to do

_LONGEST_SEQUENCE = 1024  # fits; a call then costs about a hundredth of even the smallest fits' time
_CHUNK_ELEMENTS = 1 << 16  # in one array of a sequence, which is the most that fits in one kernel
_CPU_WIDTHS = (128,)  # lanes of a vectorised program: the first that holds a device's fits, or the last
_ACCELERATOR_WIDTHS = (16, 256, 4096, 65536)
_LANES_BYTES = 1 << 26  # for the states, data and results of all lanes; temporaries take a few times more
_RECORDED_LENGTH = 64  # of a slice with a history, since each iteration of the lanes copies that

Progress = tuple[LoopState, History | None]


class Controls(NamedTuple):
    """What the host decides for each call. Lanes read only the first two."""

    limit: Any = np.int32(0)  # the iteration at which a fit is over
    iterations: Any = np.int32(0)  # to spend in all; for lanes, in each
    count: Any = np.int32(0)  # of fits in the chunk
    entry: Any = np.int32(0)  # of the first
    pause: Any = np.int32(0)  # the iteration at which a fit makes way for others
    work: Any = np.int32(0)  # to do in all, as a `work_level`


class ChunkResults(NamedTuple):
    reports: Any  # a `Report` with a row for each fit
    count: Array  # of fits that were run; for lanes, the most iterations that one made
    work: Array
    last: Any = None  # the state of the last fit of a sequence, to park it with


class _Sequence(NamedTuple):
    index: Array
    iterations: Array  # that are left
    work: Array  # that is done
    code: Array  # of the last fit
    entry: Array
    progress: Progress
    reports: Report


class Chunks:
    """The loop for a chunk of fits: a sequence, or at most `width` lanes. It is traced only to compile."""

    def __init__(self, plan: Plan, batch: Batch, width: int | None) -> None:
        self.plan, self.width, self.places = plan, width, tuple(batch.stacks)
        self.operands = plan.operands(batch.instance.inputs)
        self.key: Hashable = plan.key(self.operands), width, self.places
        self.rows = [spec(batch.instance.arrays[place]) for place in self.places]
        # Jitted so that each is traced once, both to learn its shapes and to run.
        self._start, self._advance = jax.jit(functools.partial(_start, plan)), jax.jit(self._slice)

    def computation(self, placement: Placement) -> Computation:
        """Its last arguments are the rows of each stack and, for lanes, the entries."""

        def state() -> Loose:
            words = jax.ShapeDtypeStruct((self._packing.size,), self._packing.word)
            return Loose(self._stacked(words) if self.width else (self._stacked(self._report), words))

        def rows() -> tuple[PyTree, ...]:
            data = self._stacked([raw(x) for x in self.rows])
            return (data, self._stacked(np.int32(0))) if self.width else (data,)

        fn = self._in_lanes if self.width else self._in_sequence
        args = Controls(), self.operands
        return Computation(
            self.key, fn, args, placement, state, fusable=not self.width, sparse=self.plan.sparse, later=rows
        )

    @functools.cached_property
    def _progress(self) -> Progress:
        return jax.eval_shape(self._start, jax.tree.map(spec, self.operands))

    @functools.cached_property
    def _packing(self) -> Packing:
        leaves = [raw(x) for x in jax.tree.leaves(self._progress)]
        return Packing(leaves, [True] * len(leaves))

    @functools.cached_property
    def _report(self) -> Report:
        args = self.operands, self._progress, np.int32(0), np.int32(0), None if self.width else np.float32(0)
        return jax.eval_shape(self._advance, *jax.tree.map(spec, args))[1]

    def _stacked(self, tree: PyTree) -> PyTree:
        arrays = [raw(x) for x in (*self.rows, *jax.tree.leaves(self._report))]
        if self.width is None:
            capacity = min(max(_CHUNK_ELEMENTS // max(x.size for x in arrays), 1), _LONGEST_SEQUENCE)
        else:
            each = self._packing.size * self._packing.word.itemsize + sum(map(nbytes, arrays))
            capacity = min(1 << int(math.log2(max(_LANES_BYTES // each, 1))), self.width)
        return jax.tree.map(lambda x: jax.ShapeDtypeStruct((capacity, *x.shape), x.dtype), tree)

    def _slice(
        self, operands: Operands, progress: Progress, pause: Array, limit: Array, work: Array
    ) -> tuple[Progress, Report]:
        recorded = min(self.plan.history, _RECORDED_LENGTH + 1) if self.width else self.plan.history
        loop, (old, before) = Loop(dataclasses.replace(self.plan, history=recorded), operands), progress
        state, history = loop.run(old, pause, work)

        def continued(whole: Array, part: Array) -> Array:  # the loop's record starts where this call did
            return lax.dynamic_update_slice(jnp.append(whole, part), part, (old.iteration,))[: len(whole)]

        history = jax.tree.map(continued, before, history)
        return (state, history), summarize(loop, state, limit, history)

    def _enter(
        self, shared: Operands, rows: Leaves, entry: Array, old: Progress
    ) -> tuple[Operands, Progress]:
        operands = shared._replace(inputs=shared.inputs.with_leaves(self.places, map(typed, rows, self.rows)))
        old = old[0].with_work(np.float32(0) if self.plan.variable_cost else None), old[1]
        return operands, lax.cond(entry == RESUME, lambda: old, lambda: self._start(operands))

    def _unpacked(self, words: Array) -> Progress:
        likes, tree = jax.tree.flatten(self._progress)
        empty = [jnp.zeros_like(self._packing.specs[index]) for index in self._packing.loose]
        return jax.tree.unflatten(tree, map(typed, self._packing.unpack(words, empty), likes))

    def _packed(self, progress: Progress) -> Array:
        return self._packing.pack([raw(x) for x in jax.tree.leaves(progress)])[0]

    def _in_sequence(
        self, state: tuple[Report, Array], controls: Controls, shared: Operands, data: Leaves
    ) -> tuple[Loose, ChunkResults]:
        """Solve `count` fits in turn, or fewer if the iterations or the work are spent or a fit is paused."""
        allowed = work_at(controls.work)

        def going(now: _Sequence) -> Array:
            more = (now.index < controls.count.astype(np.uint32)) & (now.code != ReturnCode.Default)
            return more & (now.iterations > 0) & (now.work < allowed)

        def solve_next(now: _Sequence) -> _Sequence:
            rows = [lax.dynamic_index_in_dim(x, now.index, keepdims=False) for x in data]
            operands, before = self._enter(shared, rows, now.entry, now.progress)
            progress, report = self._advance(
                operands, before, controls.pause, controls.limit, allowed - now.work
            )
            reports = jax.tree.map(
                lambda x, y: lax.dynamic_update_index_in_dim(x, y, now.index, 0), now.reports, report
            )
            work = now.work + progress[0].counts.work_since(before[0].counts)
            left = now.iterations - report.iterations - np.int32(1)
            return _Sequence(
                now.index + np.uint32(1), left, work, report.retcode, np.int32(START), progress, reports
            )

        first = _Sequence(
            np.uint32(0), controls.iterations, np.float32(0), np.int32(ReturnCode.Success), controls.entry,
            self._unpacked(state[1]), state[0],
        )  # fmt: skip
        end = lax.while_loop(going, solve_next, first)
        last = self._packed(end.progress)
        return Loose((end.reports, last)), ChunkResults(Loose(end.reports), end.index, end.work, Loose(last))

    def _in_lanes(
        self, states: Array, controls: Controls, shared: Operands, data: Leaves, entries: Array
    ) -> tuple[Loose, ChunkResults]:
        """Advance every lane that is not idle by some iterations."""
        length = (
            jnp.minimum(controls.iterations, _RECORDED_LENGTH) if self.plan.history else controls.iterations
        )

        def lane(state: Array, rows: Leaves, entry: Array) -> tuple[Array, Report, Array]:
            operands, progress = self._enter(shared, rows, entry, self._unpacked(state))
            before = progress[0].iteration
            pause = lax.select(entry == IDLE, before, before + lax.min(length, controls.limit - before))
            progress, report = self._advance(operands, progress, pause, controls.limit, None)
            return self._packed(progress), report, report.iterations - before

        states, reports, made = jax.vmap(lane)(states, data, entries)
        return Loose(states), ChunkResults(Loose(reports), made.max(), jnp.zeros((), np.float32))


def _start(plan: Plan, operands: Operands) -> Progress:
    loop = Loop(plan, operands)
    at = loop.origin(operands.inputs.u0)
    at = at._replace(counts=Counts(work=np.float32(0))) if plan.variable_cost else at
    return loop.begin(at), loop.blank_history(plan.history)


def lanes_for(fits: int, platform: str) -> int:
    widths = _CPU_WIDTHS if platform == "cpu" else _ACCELERATOR_WIDTHS
    return next((width for width in widths if width >= fits), widths[-1])
