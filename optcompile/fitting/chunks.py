"""Run a function of one fit on every fit of a batch, in bounded memory and with one compilation."""

import functools
from collections.abc import Callable, Hashable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from optcompile.base.arrays import Array, Leaves, PyTree, nbytes
from optcompile.base.context import transforming
from optcompile.base.memory import require_bytes
from optcompile.batch.arguments import Batch
from optcompile.core import Objective
from optcompile.problem.model import WHOLE, Model
from optcompile.xla.functions import Compiled

_MOST_FITS = 256  # in a chunk; enough to hide the cost of a call
_MOST_ENTRIES = 1 << 21  # in a chunk's Jacobians or Hessians
_MOST_ON_HOST = 1 << 16  # such entries; NumPy then adds under 0.5 ms to a call, but 5 ms at 1 << 18


def each_fit(
    fn: Callable[..., PyTree], names: Sequence[str], batch: Batch, u: Leaves, *args: PyTree
) -> PyTree:
    """`fn(objective, u, *args)` for each fit, as NumPy arrays unless it is being traced.

    The objective has the functions `names`. `u` and `args` have a row for each fit, or no such axis for a
    single fit. `fn` is as `Compiled` takes it.
    """
    model = batch.instance.model
    stacked, starts = _stacked(model, u), batch.instance.inputs.places().u0
    stacks = {place: stack for place, stack in batch.stacks.items() if place not in starts}
    program = Compiled(
        batch.instance, fn, [WHOLE + name for name in names], list(stacks) if stacked else None
    )
    fits = u, args, list(stacks.values())

    def run(u: Leaves, args: PyTree, rows: Leaves) -> PyTree:
        return program(u, *args, rows=rows)

    if transforming():
        return run(*fits)
    if not stacked:
        return jax.tree.map(np.array, run(*fits))
    chunk = max(1, min(_MOST_FITS, _MOST_ENTRIES // _entries(model)))
    fits, results = jax.tree.map(np.asarray, fits), None
    for first in range(0, max(batch.size, 1), chunk):
        part = run(*jax.tree.map(lambda x, first=first: _padded(x[first:], chunk), fits))
        results = results or _allocated(part, batch.size)
        for whole, piece in zip(*map(jax.tree.leaves, (results, part)), strict=True):
            whole[first : first + chunk] = np.asarray(piece)[: batch.size - first]
    return results


def _allocated(chunk: PyTree, size: int) -> PyTree:
    """Room for the results of this many fits."""
    needed = size * sum(nbytes(x) // len(x) for x in jax.tree.leaves(chunk))
    require_bytes(needed, "uncertainty", f"the results of {size:,} fits", "Pass them in several calls.")
    return jax.tree.map(lambda x: np.empty((size, *x.shape[1:]), x.dtype), chunk)


def each_fit_in_stages(
    first: functools.partial[PyTree],
    second: Callable[..., PyTree],
    names: Sequence[str],
    batch: Batch,
    u: Leaves,
    *args: PyTree,
) -> PyTree:
    """As `each_fit`, for `second(xp, eps, first(objective, u), *args)`, where `xp` is an array namespace.

    For a single small fit, NumPy runs `second`, which would take most of the time to compile.
    """
    model = batch.instance.model
    if not (transforming() or _stacked(model, u) or _entries(model) > _MOST_ON_HOST):
        program = Compiled(batch.instance, first, [WHOLE + name for name in names])
        if not program.placement.sharded:  # other processes may hold a part of its results
            derivatives = jax.tree.map(np.asarray, program(u))
            with np.errstate(all="ignore"):
                return jax.tree.map(np.array, second(np, model.eps, derivatives, *args))
    return each_fit(functools.partial(_both_stages, first.func, first.args, second), names, batch, u, *args)


def _both_stages(
    first: Callable[..., PyTree],
    settings: tuple[Hashable, ...],
    second: Callable[..., PyTree],
    objective: Objective,
    u: Leaves,
    *args: PyTree,
) -> PyTree:
    return second(jnp, objective.eps, first(*settings, objective, u), *args)


def _stacked(model: Model, u: Leaves) -> bool:
    """Whether the unknowns have a leading axis of fits."""
    return u[0].ndim > model.u[0].ndim


def _entries(model: Model) -> int:
    """In one fit's Jacobian and covariance."""
    return model.size * (model.residual_count + model.size)


def _padded(rows: Array, count: int) -> Array:
    """The first `count` rows. Too few are repeated, since made-up data could upset the model."""
    return rows[:count] if len(rows) >= count else np.resize(rows, (count, *rows.shape[1:]))
