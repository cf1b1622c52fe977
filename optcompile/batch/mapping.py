"""Run a function of one fit on every fit of a batch, by the batch's schedule and in bounded memory."""

import concurrent.futures
import functools
import itertools
import math
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optcompile.base.arrays import AnyArray, Leaves, PyTree, raw, spec, typed
from optcompile.base.context import in_lanes, precision, x64_enabled
from optcompile.batch.backlog import Backlog
from optcompile.batch.blocks import Blocks, rows_of
from optcompile.batch.devices import DeviceGroup
from optcompile.batch.lanes import LaneBudget
from optcompile.batch.programs import plain, sequence_length
from optcompile.batch.results import one_row, stacked
from optcompile.xla.builder import Computation, Loose, build
from optcompile.xla.executable import Arguments, Executable
from optcompile.xla.placement import Placement, aligned
from optcompile.xla.routines import Routines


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
        self.shared, self.rows, self.sparse = shared, rows, sparse
        # Jitted so that it is traced once, both to learn its shapes and to run.
        self._fn = jax.jit(lambda shared, data: fn(shared, list(map(typed, data, rows))))

    def computation(self, placement: Placement, budget: LaneBudget | None) -> Computation:
        """Its arguments are the number of fits, the shared arrays and the rows."""

        @functools.cache
        def chunk() -> tuple[Leaves, PyTree]:
            with in_lanes(budget is not None):
                traced = self._fn.trace(jax.tree.map(spec, self.shared), plain(self.rows))
            arrays = plain(self.rows), traced.out_info
            return stacked(
                arrays, budget.width(traced.jaxpr, arrays) if budget else sequence_length(plain(arrays))
            )

        fn, state = (
            (self._in_lanes, lambda: None) if budget else (self._in_sequence, lambda: Loose(chunk()[1]))
        )
        return Computation(
            ("rows", self.key, budget), fn, (np.int32(0), self.shared), placement, state,
            fusable=not budget, sparse=self.sparse, later=lambda: chunk()[:1],
        )  # fmt: skip

    def _in_lanes(self, _: None, count: AnyArray, shared: PyTree, data: Leaves) -> tuple[None, Loose]:
        with in_lanes():
            return None, Loose(jax.vmap(self._fn, (None, 0))(shared, data))

    def _in_sequence(self, old: PyTree, count: AnyArray, shared: PyTree, data: Leaves) -> tuple[Loose, Loose]:
        def one(index: AnyArray, results: PyTree) -> PyTree:
            new = self._fn(shared, [lax.dynamic_index_in_dim(x, index, keepdims=False) for x in data])
            return jax.tree.map(lambda x, y: lax.dynamic_update_index_in_dim(x, y, index, 0), results, new)

        results = Loose(lax.fori_loop(jnp.uint32(0), count.astype(np.uint32), one, old))
        return results, results


def map_rows(function: RowFunction, group: DeviceGroup, who: str) -> PyTree:
    """The results for all rows of the group's stacks. Call it under the problem's precision."""
    size, routines, x64 = len(group.rows), Routines(group.batch.mode), x64_enabled()
    budget = LaneBudget.on(group.places[0], math.ceil(size / len(group.places))) if group.vectorized else None
    executables = [build(function.computation(place, budget), routines.mode)[0] for place in group.places]
    layout, threads = executables[0].layout, group.threads_for(size)
    results = group.results(
        one_row(jax.tree.map(layout.results.specs.__getitem__, layout.places)), who, routines
    )
    shared = [np.int32(0), *map(group.whole, jax.tree.leaves(function.shared))]
    backlog, stacks = Backlog(size, threads), group.stacks

    def work(executable: Executable) -> None:
        with precision(x64):  # each thread has its own setting
            arguments = executable.prepare(shared)
            likes = layout.arguments.specs[arguments.filled :]
            most = min(likes[0].shape[0], math.ceil(size / threads))
            chunks = (rows_of(turns, None) for turns in iter(lambda: backlog.take_fresh(most), range(0)))
            if budget:
                blocks = Blocks(stacks, likes, executable.placement, routines)
                _run_blocks(executable, arguments, blocks, chunks, results)
            else:
                _run_sequences(executable, arguments, stacks, chunks, results)

    with concurrent.futures.ThreadPoolExecutor(threads, "optcompile") as pool:
        try:
            list(pool.map(work, itertools.islice(itertools.cycle(executables), threads)))
        finally:
            backlog.halt()
    return group.pooled(results).delivered(lambda leaf: leaf)


def _run_blocks(executable: Executable, shared: Arguments, blocks: Blocks, chunks: Any, results: Any) -> None:
    """A block is uploaded and started before the results of the last are waited for."""
    store: Callable[[], None] | None = None
    for rows in chunks:
        block = blocks.of(rows)
        outputs = executable.run((None, []), executable.prepare(block.data, shared, lasting=False))[1]
        earlier, store = store, results.receive(rows, int(block.count), outputs.loose)
        if earlier:
            earlier()
    if store:
        store()


def _run_sequences(
    executable: Executable, shared: Arguments, stacks: Leaves, chunks: Any, results: Any
) -> None:
    state = executable.blank_state()
    data = [aligned(like) for like in executable.layout.arguments.specs[shared.filled :]]
    arguments = executable.prepare(data, shared, lasting=False)
    for rows in chunks:
        count = rows.stop - rows.start
        for chunk, stack in zip(data, stacks, strict=True):
            chunk[:count] = stack[rows]
        state = executable.run(state, executable.controlled(arguments, [count]))[0]
        results.store(rows, count, [raw(x) for x in state[1]])
