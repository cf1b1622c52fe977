"""Run a function of one fit on every fit of a batch, by the batch's schedule and in bounded memory."""

import concurrent.futures
import functools
import itertools
from collections.abc import Callable, Hashable, Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from optcompile.base.arrays import Leaves, PyTree, int32, spec, typed
from optcompile.base.context import in_lanes, precision, x64_enabled
from optcompile.batch.devices import (
    DeviceGroup,
    HostResults,
    as_index,
    one_row,
    output_specs,
    raw_leaves,
    stacked,
)
from optcompile.batch.lanes import BlockLoader, LaneBudget
from optcompile.batch.sequential import read_row, sequence_length, write_row
from optcompile.batch.workers import FitQueue, chunk_specs
from optcompile.xla.builder import Computation, Loose, build
from optcompile.xla.executable import Arguments, Executable
from optcompile.xla.functions import Routines
from optcompile.xla.placement import Placement, aligned


class RowFunction:
    """`fn(shared, rows)` for a chunk of fits: in turn, or in the lanes that a `budget` allows.

    Args:
        key: What tells `fn` from other functions.
        rows: The shapes and types of one fit's row of each stack.
    """

    def __init__(
        self, key: Hashable, fn: Callable[..., PyTree], shared: PyTree, rows: Leaves, sparse: bool
    ) -> None:
        self.key = key, tuple((x.shape, x.dtype) for x in rows)
        self.shared = shared
        self.rows = rows
        self.sparse = sparse
        # Jitted so that it is traced once, both to learn its shapes and to run.
        self._fn = jax.jit(lambda shared, data: fn(shared, list(map(typed, data, rows))))

    def computation(self, placement: Placement, budget: LaneBudget | None) -> Computation:
        """Its arguments are the number of fits, the shared arrays and the rows."""

        @functools.cache
        def data_and_results() -> tuple[Leaves, PyTree]:
            rows = raw_leaves(self.rows)
            with in_lanes(budget is not None):
                traced = self._fn.trace(jax.tree.map(spec, self.shared), rows)
            count = budget.width(traced, rows) if budget else sequence_length((rows, traced.out_info))
            return stacked((rows, traced.out_info), count)

        return Computation(
            key=("rows", self.key, budget),
            fn=self._in_lanes if budget else self._in_sequence,
            args=(int32(0), self.shared),
            placement=placement,
            state=lambda: None if budget else Loose(data_and_results()[1]),
            fusable=not budget,
            sparse=self.sparse,
            later=lambda: data_and_results()[:1],
        )

    def _in_lanes(self, _: None, count: Array, shared: PyTree, data: Leaves) -> tuple[None, Loose]:
        with in_lanes():
            return None, Loose(jax.vmap(self._fn, (None, 0))(shared, data))

    def _in_sequence(self, old: PyTree, count: Array, shared: PyTree, data: Leaves) -> tuple[Loose, Loose]:
        def one(index: Array, results: PyTree) -> PyTree:
            return write_row(results, index, self._fn(shared, read_row(data, index)))

        results = Loose(lax.fori_loop(jnp.uint32(0), count.astype(np.uint32), one, old))
        return results, results


def map_rows(function: RowFunction, group: DeviceGroup, who: str) -> PyTree:
    """The results for all rows of the group's stacks. Call it under the problem's precision."""
    size = len(group.rows)
    routines = Routines(group.batch.mode)
    budget = LaneBudget.on(group.places, size) if group.vectorized else None
    executables = [build(function.computation(place, budget), routines.mode)[0] for place in group.places]
    results = group.allocate_results(one_row(output_specs(executables[0])), who, routines)
    shared = [int32(0), *map(group.unsharded, jax.tree.leaves(function.shared))]
    stacks = group.stacks
    queue = FitQueue(range(size), group.threads_for(size))
    x64 = x64_enabled()

    def chunks(capacity: int) -> Iterator[range]:
        while rows := queue.take(min(capacity, queue.fits_per_thread)):
            assert isinstance(rows, range)
            yield rows

    def run_lanes(executable: Executable, arguments: Arguments) -> None:
        """A block is uploaded and started before the results of the last are waited for."""
        loader = BlockLoader(stacks, chunk_specs(executable, arguments), executable.placement, routines)
        downloads = []
        for rows in chunks(loader.capacity):
            with_block = executable.prepare(loader.load(rows).data, arguments, lasting=False)
            _, outputs = executable.run((None, []), with_block)
            downloads.append(results.receive(rows, len(rows), outputs.loose))
            if len(downloads) > 1:
                downloads.pop(0)()
        for finish in downloads:
            finish()

    def run_sequences(executable: Executable, arguments: Arguments) -> None:
        assert isinstance(results, HostResults)
        buffers = executable.blank_state()
        data = [aligned(like) for like in chunk_specs(executable, arguments)]
        arguments = executable.prepare(data, arguments, lasting=False)
        for rows in chunks(len(data[0])):
            for chunk, stack in zip(data, stacks, strict=True):
                chunk[: len(rows)] = stack[as_index(rows)]
            buffers, _ = executable.run(buffers, executable.controlled(arguments, [len(rows)]))
            results.store(rows, raw_leaves(buffers[1]))

    def work(executable: Executable) -> None:
        run = run_lanes if budget else run_sequences
        with precision(x64):  # each thread has its own setting
            run(executable, executable.prepare(shared))

    with concurrent.futures.ThreadPoolExecutor(queue.threads, "optcompile") as pool:
        try:
            list(pool.map(work, itertools.islice(itertools.cycle(executables), queue.threads)))
        finally:
            queue.halt()
    return group.pooled(results).delivered(lambda leaf: leaf)
