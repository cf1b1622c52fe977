"""The loop of one fit in a batch, and the computation that runs a sequence of them."""

import dataclasses
import functools
from collections.abc import Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optcompile.base.arrays import AnyArray, Leaves, PyTree, raw, spec, typed
from optcompile.batch.arguments import Batch
from optcompile.batch.results import stacked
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

IDLE, START, RESUME, DONE = range(4)  # what a lane, or the first fit of a sequence, is to do

_LONGEST_SEQUENCE = 1024  # fits; a call then costs about a hundredth of even the smallest fits' time
_CHUNK_ELEMENTS = 1 << 16  # in one array of a sequence, which is the most that fits in one kernel

Progress = tuple[LoopState, History | None]


class OneFit:
    """What either schedule does with a fit. It is traced only to compile.

    Args:
        recorded: The most entries of the history that one call of `advance` can add.
    """

    def __init__(self, plan: Plan, batch: Batch, recorded: int) -> None:
        self.plan, self.places, self.recorded = plan, tuple(batch.stacks), recorded
        self.operands = plan.operands(batch.instance.inputs)
        self.key: Hashable = plan.key(self.operands), self.places
        self.rows = [spec(batch.instance.arrays[place]) for place in self.places]
        # Jitted so that each is traced once, both to learn its shapes and to run.
        self._start, self.advance = jax.jit(functools.partial(_start, plan)), jax.jit(self._slice)

    @functools.cached_property
    def progress(self) -> Progress:
        """Its shapes and types."""
        return jax.eval_shape(self._start, jax.tree.map(spec, self.operands))

    def traced(self, work: AnyArray | None) -> Any:
        args = self.operands, self.progress, np.int32(0), np.int32(0), work
        return self.advance.trace(*jax.tree.map(spec, args))

    def enter(
        self, shared: Operands, rows: Leaves, entry: AnyArray, old: Progress
    ) -> tuple[Operands, Progress]:
        operands = shared._replace(inputs=shared.inputs.with_leaves(self.places, map(typed, rows, self.rows)))
        old = old[0].with_work(np.float32(0) if self.plan.variable_cost else None), old[1]
        return operands, lax.cond(entry == RESUME, lambda: old, lambda: self._start(operands))

    def _slice(
        self, operands: Operands, progress: Progress, pause: AnyArray, limit: AnyArray, work: AnyArray | None
    ) -> tuple[Progress, Report]:
        loop, (old, before) = Loop(dataclasses.replace(self.plan, history=self.recorded), operands), progress
        state, history = loop.run(old, pause, work)

        def continued(
            whole: AnyArray, part: AnyArray
        ) -> AnyArray:  # the loop's record starts where this call did
            return lax.dynamic_update_slice(jnp.append(whole, part), part, (old.iteration,))[: len(whole)]

        history = jax.tree.map(continued, before, history)
        return (state, history), summarize(loop, state, limit, history)

    def progress_from(self, arrays: Leaves) -> Progress:
        """The inverse of `plain`."""
        likes, tree = jax.tree.flatten(self.progress)
        return jax.tree.unflatten(tree, map(typed, arrays, likes))


def _start(plan: Plan, operands: Operands) -> Progress:
    loop = Loop(plan, operands)
    at = loop.origin(operands.inputs.u0)
    at = at._replace(counts=Counts(work=np.float32(0))) if plan.variable_cost else at
    return loop.start(at), loop.blank_history(plan.history)


def plain(tree: PyTree) -> Leaves:
    """The leaves, with random keys as integers."""
    return [raw(x) for x in jax.tree.leaves(tree)]


def sequence_length(arrays: Leaves) -> int:
    """The fits in a chunk, given the data and the results of one."""
    return min(max(_CHUNK_ELEMENTS // max(x.size for x in arrays), 1), _LONGEST_SEQUENCE)


class Controls(NamedTuple):
    """What the host decides for each sequence."""

    limit: Any = np.int32(0)  # the iteration at which a fit is over
    iterations: Any = np.int32(0)  # to spend in all
    count: Any = np.int32(0)  # of fits in the chunk
    entry: Any = np.int32(0)  # of the first
    pause: Any = np.int32(0)  # the iteration at which a fit makes way for others
    work: Any = np.int32(0)  # to do in all, as a `work_level`


class SequenceResults(NamedTuple):
    reports: Any  # a `Report` with a row for each fit
    count: AnyArray  # of fits that were run
    work: AnyArray
    last: Any  # the state of the last one, to park it with


class _Carry(NamedTuple):
    index: AnyArray
    iterations: AnyArray  # that are left
    work: AnyArray  # that is done
    code: AnyArray  # of the last fit
    entry: AnyArray
    progress: Progress
    reports: Report


class Sequence:
    """The computation that solves a chunk of fits in turn. Its capacity is not the batch's length."""

    def __init__(self, plan: Plan, batch: Batch) -> None:
        self.fit = OneFit(plan, batch, plan.history)

    def computation(self, placement: Placement) -> Computation:
        """Its last arguments are the rows of each stack."""
        fit = self.fit

        def state() -> Loose:
            words = jax.ShapeDtypeStruct((self._packing.size,), self._packing.word)
            return Loose((self._chunk(self._report), words))

        return Computation(
            ("sequence", fit.key), self._run, (Controls(), fit.operands), placement, state,
            sparse=fit.plan.sparse, later=lambda: (self._chunk(plain(fit.rows)),),
        )  # fmt: skip

    @functools.cached_property
    def _packing(self) -> Packing:
        leaves = plain(self.fit.progress)
        return Packing(leaves, [True] * len(leaves))

    @functools.cached_property
    def _report(self) -> Report:
        return self.fit.traced(np.float32(0)).out_info[1]

    def _chunk(self, tree: PyTree) -> PyTree:
        return stacked(tree, sequence_length(plain((self.fit.rows, self._report))))

    def _run(
        self, state: tuple[Report, AnyArray], controls: Controls, shared: Operands, data: Leaves
    ) -> tuple[Loose, SequenceResults]:
        """Solve `count` fits in turn, or fewer if the iterations or the work are spent or a fit is paused."""
        fit, packing, allowed = self.fit, self._packing, work_at(controls.work)

        def going(now: _Carry) -> AnyArray:
            more = (now.index < controls.count.astype(np.uint32)) & (now.code != ReturnCode.Default)
            return more & (now.iterations > 0) & (now.work < allowed)

        def solve_next(now: _Carry) -> _Carry:
            rows = [lax.dynamic_index_in_dim(x, now.index, keepdims=False) for x in data]
            operands, before = fit.enter(shared, rows, now.entry, now.progress)
            progress, report = fit.advance(
                operands, before, controls.pause, controls.limit, allowed - now.work
            )
            reports = jax.tree.map(
                lambda x, y: lax.dynamic_update_index_in_dim(x, y, now.index, 0), now.reports, report
            )
            work = now.work + progress[0].counts.work_since(before[0].counts)
            left = now.iterations - report.iterations - np.int32(1)
            return _Carry(
                now.index + np.uint32(1), left, work, report.retcode, np.int32(START), progress, reports
            )

        empty = [jnp.zeros_like(packing.specs[index]) for index in packing.loose]
        first = _Carry(
            np.uint32(0), controls.iterations, np.float32(0), np.int32(ReturnCode.Success), controls.entry,
            fit.progress_from(packing.unpack(state[1], empty)), state[0],
        )  # fmt: skip
        end = lax.while_loop(going, solve_next, first)
        last = packing.pack(plain(end.progress))[0]
        return Loose((end.reports, last)), SequenceResults(
            Loose(end.reports), end.index, end.work, Loose(last)
        )
