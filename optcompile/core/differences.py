"""Finite differences within the bounds, for the entries of a derivative that are not finite.

A value can be finite where automatic differentiation gives NaN, as for `(t / a) ** b` at `t = 0` or a norm at
zero. Each difference is central, but one-sided against a bound or where the other side is not finite.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from optcompile.base.arrays import Array

MOST_UNKNOWNS = 4096  # each costs two evaluations


class _Progress(NamedTuple):
    derivative: Array
    wanted: Array  # the unknowns that are still to do
    second: Array  # whether one side of the first of them is done
    other: tuple[Array, Array]  # that side's place and values


def mended(
    derivative: Array,
    function: Callable[[Array], Array],
    x: Array,
    here: Array,
    box: tuple[Array, Array] | None,
    eps: float,
) -> Array:
    """`derivative`, which has a row for each unknown, with differences in place of what is not finite.

    `here` is `function(x)`. Unless that is finite, nothing is done.
    """
    spacing, axes = eps ** (1 / 3) * jnp.where(x == 0, 1, lax.abs(x)), lax.iota(np.int32, x.size)

    def side(old: _Progress) -> _Progress:
        index = jnp.where(old.wanted, axes, x.size).min()
        moved = jnp.where(axes == index, x + lax.select(old.second, -spacing, spacing), x)
        moved = moved if box is None else jnp.clip(moved, *box)
        values = function(moved)
        finite = lax.is_finite(values)
        place, values = jnp.where(finite, moved[index], x[index]), jnp.where(finite, values, here)
        width = place - old.other[0]
        slopes = jnp.where(width == 0, 0, (values - old.other[1]) / width)
        row = old.derivative[index]
        row = jnp.where(old.second & ~lax.is_finite(row), slopes, row)
        derivative = lax.dynamic_update_index_in_dim(old.derivative, row, index, 0)
        return _Progress(
            derivative, old.wanted & ~(old.second & (axes == index)), ~old.second, (place, values)
        )

    wanted = ~lax.is_finite(derivative).reshape(x.size, -1).all(1) & lax.is_finite(here).all()
    start = _Progress(derivative, wanted & lax.is_finite(x).all(), np.False_, (here, here))
    return lax.while_loop(lambda now: now.wanted.any(), side, start).derivative
