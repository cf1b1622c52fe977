"""Run a function of one fit on that fit, or on every fit of a batch."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from optcompile.base.arrays import AnyArray, Leaves, PyTree, spec
from optcompile.base.context import precision, tracing, transforming
from optcompile.batch.arguments import Batch
from optcompile.batch.devices import DeviceGroup, one_row
from optcompile.batch.mapping import RowFunction, map_rows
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
    if not _has_rows(instance.model, u):
        return program(u, *args) if transforming() else jax.tree.map(np.array, program(u, *args))
    data = {at: stack for at, stack in batch.stacks.items() if at not in instance.inputs.places().u0}
    stacks, tree = jax.tree.flatten((list(data.values()), u, args))

    def one_fit(shared: tuple[Leaves, Inputs], rows: Leaves) -> PyTree:
        consts, inputs = shared
        own_data, u, args = jax.tree.unflatten(tree, rows)
        return program.apply(consts, inputs._replace(u0=u).with_leaves(data, own_data), u, args)

    if transforming():
        with tracing():
            return jax.vmap(one_fit, (None, 0))(program.operands, stacks)
    # The data decide where it runs. The solution can follow them.
    given = [x for x in jax.tree.leaves((data, program.operands)) if isinstance(x, Array)]
    batch = dataclasses.replace(
        batch,
        instance=instance.replace(on_device=any(isinstance(x, Array) for x in u)),
        devices=batch.devices or Placement.of(given or u).devices,
    )
    rows = [spec(instance.arrays[at]) for at in data] + one_row(stacks[len(data) :])
    function = RowFunction((program.key, tuple(data), tree), one_fit, program.operands, rows, program.sparse)
    with precision(instance.model.x64), deferring_errors(instance.model.blackboxes):
        return map_rows(function, DeviceGroup(batch, stacks, []), "uncertainty")


def each_fit_in_stages(
    derivatives: functools.partial[PyTree],
    algebra: Callable[..., PyTree],
    names: Sequence[str],
    batch: Batch,
    u: Leaves,
    multipliers: AnyArray | None,
    option: AnyArray,
) -> PyTree:
    """As `each_fit`, for `algebra(xp, eps, derivatives(objective, u, multipliers), option)`.

    For a single small fit `xp` is NumPy, since the algebra would take most of the time to compile.
    """
    model = batch.instance.model
    # A black box has only differences. One errs by about its step, which is a few roundings of this size.
    eps = model.eps**0.5 / 8 if model.blackboxes else model.eps
    entries = model.size * (model.residual_count + model.size)  # of the Jacobian and the covariance
    if entries <= _MOST_ON_HOST and not (transforming() or _has_rows(model, u)):
        program = Compiled(batch.instance, derivatives, [WHOLE + name for name in names], batch.mode)
        if not program.placement.sharded:  # other processes may hold a part of its results
            found = jax.tree.map(np.asarray, program(u, multipliers))
            with np.errstate(all="ignore"):
                return jax.tree.map(np.array, algebra(np, eps, found, option))
    # A partial is equal only to itself, so its parts go into the program's key.
    both = functools.partial(_both_stages, derivatives.func, derivatives.args, algebra, eps)
    return each_fit(both, names, batch, u, multipliers, option)


def _both_stages(
    derivatives: Callable[..., PyTree],
    settings: tuple[Hashable, ...],
    algebra: Callable[..., PyTree],
    eps: float,
    objective: Objective,
    u: Leaves,
    multipliers: Array | None,
    option: Array,
) -> PyTree:
    return algebra(jnp, eps, derivatives(*settings, objective, u, multipliers), option)


def _has_rows(model: Model, u: Leaves) -> bool:
    """Whether the unknowns have a leading axis of fits."""
    return u[0].ndim > model.u[0].ndim
