"""Run a function of one fit on that fit, or on every fit of a batch."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from optcompile.base.arrays import Leaves, PyTree, spec
from optcompile.base.context import precision, tracing, transforming
from optcompile.batch.arguments import Batch
from optcompile.batch.devices import DeviceGroup
from optcompile.batch.mapping import RowFunction, map_rows
from optcompile.batch.results import one_row
from optcompile.core import Objective
from optcompile.problem import Inputs
from optcompile.problem.blackbox import deferring_errors
from optcompile.problem.model import WHOLE, Model
from optcompile.xla.functions import Compiled
from optcompile.xla.placement import Placement

_MOST_ON_HOST = 1 << 16  # entries in a Jacobian; NumPy then adds under 0.5 ms to a call, but 5 ms at 1 << 18


def each_fit(
    fn: Callable[..., PyTree], names: Sequence[str], batch: Batch, u: Leaves, *args: PyTree
) -> PyTree:
    """`fn(objective, u, *args)` for each fit: NumPy arrays, unless traced or kept on a device by lanes.

    The objective has the functions `names`. `u` and `args` have a row for each fit, or no such axis for a
    single fit. `fn` is as `Compiled` takes it.
    """
    instance = batch.instance
    program = Compiled(instance, fn, [WHOLE + name for name in names], batch.mode)
    if not _stacked(instance.model, u):
        return program(u, *args) if transforming() else jax.tree.map(np.array, program(u, *args))
    data = {at: stack for at, stack in batch.stacks.items() if at not in instance.inputs.places().u0}
    stacks, tree = jax.tree.flatten((list(data.values()), u, args))

    def one_fit(shared: tuple[Leaves, Inputs], rows: Leaves) -> PyTree:
        own, u, args = jax.tree.unflatten(tree, rows)
        return program.apply(shared[0], shared[1]._replace(u0=u).with_leaves(data, own), u, args)

    if transforming():
        with tracing():
            return jax.vmap(one_fit, (None, 0))(program.operands, stacks)
    # The data decide where it runs. The solution can follow them.
    given = [x for x in jax.tree.leaves((data, program.operands)) if isinstance(x, jax.Array)]
    batch = dataclasses.replace(
        batch,
        instance=instance.replace(on_device=any(isinstance(x, jax.Array) for x in u)),
        devices=batch.devices or Placement.of(given or u).devices,
    )
    rows = [spec(instance.arrays[at]) for at in data] + one_row(stacks[len(data) :])
    function = RowFunction((program.key, tuple(data), tree), one_fit, program.operands, rows, program.sparse)
    with precision(instance.model.x64), deferring_errors(instance.model.blackboxes):
        return map_rows(function, DeviceGroup(batch, stacks, []), "uncertainty")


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
        program = Compiled(batch.instance, first, [WHOLE + name for name in names], batch.mode)
        if not program.placement.sharded:  # other processes may hold a part of its results
            derivatives = jax.tree.map(np.asarray, program(u))
            with np.errstate(all="ignore"):
                return jax.tree.map(np.array, second(np, _eps(model), derivatives, *args))
    return each_fit(
        functools.partial(_both_stages, first.func, first.args, second, _eps(model)), names, batch, u, *args
    )


def _both_stages(
    first: Callable[..., PyTree],
    settings: tuple[Hashable, ...],
    second: Callable[..., PyTree],
    eps: float,
    objective: Objective,
    u: Leaves,
    *args: PyTree,
) -> PyTree:
    return second(jnp, eps, first(*settings, objective, u), *args)


def _eps(model: Model) -> float:
    """The rounding of a derivative. A difference errs by about its step, which this makes a few of them."""
    return model.eps**0.5 / 8 if model.blackboxes else model.eps


def _stacked(model: Model, u: Leaves) -> bool:
    """Whether the unknowns have a leading axis of fits."""
    return u[0].ndim > model.u[0].ndim


def _entries(model: Model) -> int:
    """In one fit's Jacobian and covariance."""
    return model.size * (model.residual_count + model.size)
