"""Lower a quadratic model within a box, by Hessian products alone.

This is the truncated conjugate gradient method of Steihaug (1983) and Toint (1981), with the box and the
active set of Conn, Gould and Toint (1988): an unknown that meets a wall stays, and the others start again.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from optcompile.base.arrays import AnyArray
from optcompile.base.hashing import jitter
from optcompile.base.trees import anywhere, dot, inf_norm
from optcompile.core.conjugate_directions import SWEEPS, equilibrated

Product = Callable[[AnyArray], AnyArray]

_WALLS = 3  # of the trust region that a step may meet; the model says little about a far corner
_BEND = 4  # a path bends along the walls for at most this many times its way to the first of them
_PASSES = 12  # products for each unknown; one would do without rounding
_WORK = 1 << 25  # products times unknowns in one step, so that a step stays short enough to interrupt
_FEWEST_PRODUCTS = 100  # that are allowed, whatever the work


class Region(NamedTuple):
    """The steps that are allowed."""

    width: AnyArray  # of the trust region, to either side
    low: AnyArray  # the nearer of that and the bounds
    high: AnyArray


class _Iterate(NamedTuple):
    step: AnyArray
    fall: AnyArray  # of the model
    residual: AnyArray  # minus the model's gradient
    norm: AnyArray  # its square, in the preconditioner's metric
    direction: AnyArray
    free: AnyArray
    bent: AnyArray  # whether `direction` is the rest of a path along the walls
    walls: AnyArray
    products: AnyArray
    over: AnyArray


def equilibrate(
    product: Product, scaling: AnyArray, afresh: AnyArray, draw: AnyArray
) -> tuple[AnyArray, AnyArray]:
    """Refine units in which each row of the Hessian has about length one. Also returns which rows are zero.

    One product with an irregular vector estimates all the lengths, as in Bradley and Murray (2011). Unless
    starting `afresh`, one sweep goes part of the way, which averages out the noise of that estimate.
    """

    def sweep(carry: tuple[AnyArray, AnyArray, AnyArray]) -> tuple[AnyArray, AnyArray, AnyArray]:
        index, scaling, _ = carry
        lengths = lax.abs(scaling * product(scaling * jitter(scaling, (draw + 1) * SWEEPS + 1 - index)))
        return index + np.int32(1), equilibrated(scaling, lengths, index), lengths == 0

    first = lax.select(afresh, np.int32(1), np.int32(SWEEPS))
    return lax.while_loop(lambda c: c[0] <= SWEEPS, sweep, (first, scaling, scaling < 0))[1:]


def lower_model(
    product: Product, downhill: AnyArray, inverse: AnyArray, region: Region, accuracy: AnyArray
) -> tuple[AnyArray, AnyArray]:
    """A step `s` that lowers `s'H s / 2 - downhill's`, and how far it does.

    `inverse` is a diagonal guess at the inverse of `H`, and zero for unknowns that must stay. The search
    ends once the residual has fallen to the fraction `accuracy`.
    """
    real, size = downhill.dtype.type, downhill.size
    most = min(_PASSES * size, max(_WORK // size, _FEWEST_PRODUCTS))
    together = 1 + 64 * float(np.finfo(real).eps)
    norm = dot(downhill, inverse * downhill)

    def advance(c: _Iterate) -> _Iterate:
        d, turn = c.direction, product(c.direction)
        slope, curvature = dot(c.residual, d), dot(d, turn)
        ideal = lax.select(curvature > 0, slope / curvature, real(np.inf))
        wall = jnp.where(d > 0, region.high, region.low)
        room = jnp.where(d != 0, lax.max((wall - c.step) / d, real(0)), np.inf)
        nearest = room.min()
        # A bent path ends on many walls at once, so follow it to its end unless that raises the model.
        hit = nearest <= lax.select(c.bent, 2 * ideal, ideal)
        length = lax.select(hit, nearest, ideal)
        stopped = hit & (room <= together * nearest)
        step, free = jnp.where(stopped, wall, c.step + length * d), c.free & ~stopped
        residual = c.residual - length * turn
        steepest = jnp.where(free, inverse * residual, 0)
        new_norm = dot(residual, steepest)

        far = lax.min(ideal, _BEND / inf_norm(d / region.width))
        rest = jnp.where(free, lax.clamp(region.low, c.step + far * d, region.high) - step, 0)
        bent = hit & ~c.bent & anywhere(free & (room < far)) & (dot(residual, rest) > 0)
        conjugate = steepest + lax.select(hit | c.bent, real(0), new_norm / c.norm) * d
        walls = c.walls + anywhere(stopped & (lax.abs(wall) >= region.width)).astype(np.int32)
        going = (new_norm > accuracy**2 * norm) & (walls < _WALLS) & (c.products < most)
        fall = c.fall + length * (slope - 0.5 * length * curvature)
        return _Iterate(
            step, fall, residual, new_norm, jnp.where(bent, rest, conjugate), free, bent, walls,
            c.products + np.int32(1), ~going,
        )  # fmt: skip

    start = _Iterate(
        jnp.zeros_like(downhill), real(0), downhill, norm, inverse * downhill, inverse > 0, np.False_,
        np.int32(0), np.int32(1), ~(norm > 0),
    )  # fmt: skip
    end = lax.while_loop(lambda c: ~c.over, advance, start)
    return end.step, end.fall
