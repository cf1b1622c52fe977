"""Measure whether a solution of a `NonlinearProblem` is a root. It follows any solver, in any units.

An equation is met in any of three cases. All need only values, at irregular moves within the bounds.

1. It is no larger than the change that rounding the unknowns makes in it: the componentwise backward error of
   Oettli and Prager (1964).
2. It is on its way to a root at zero, of which no move is a small share. It falls when the unknowns that have
   become negligible are halved, and is zero when they are.
3. A move within the tolerance halves it, or changes its sign. That alone would pass a system whose equations
   could each be met, but not all at once. So the same must hold for their sum, weighted by their values. At a
   minimum of the squares that has no slope at all, and the moves stop growing once they show that.

An equation that is zero only because it has underflowed is not met: see `underflow.py`.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from optcompile.base.arrays import FALSE, AnyArray, Leaves, flatten_real, int32
from optcompile.base.hashing import jitter
from optcompile.base.hints import when
from optcompile.base.trees import dot, inf_norm
from optcompile.core.objective import Objective
from optcompile.core.termination import verdict
from optcompile.core.termination.underflow import has_underflowed
from optcompile.core.tolerances import ROUNDING, Tolerances
from optcompile.linalg.triangular import inverse_or_zero

_DIRECTIONS = 4
_MARGIN = 16  # an equation's terms may cancel along a direction, but hardly this well along all of them
_TURNED = 1e-3  # of the sum: a change like this, the same way on both sides, is not that of a slope
_SHORTER = 12  # moves, each a quarter of the next. A double root falls only over a move like its error.

# The probes in order: the point, its roundings, halving, zeroing, and then the moves within the tolerance.
_HALVED = 1 + 2 * _DIRECTIONS
_ZEROED = _HALVED + 1
_PROBES = _ZEROED + 1 + 2 * (_DIRECTIONS + _SHORTER)


def within_abstol(value: AnyArray, abstol: AnyArray) -> AnyArray:
    """Whether the equations' norm is below `abstol`, given half the sum of their squares."""
    return (2 * value) ** 0.5 < abstol


class _Findings(NamedTuple):
    probes: Array
    zero: Array  # the equations that are exactly so at the point
    remaining: Array  # the equations' values, but zero for those that are met in the first two ways
    shrinks: Array  # those that fell when the negligible unknowns were halved
    halves: Array  # those that a move has halved
    sum_halves: Array
    sum_change: Array  # at the last probe, relative to the sum
    sum_turns: Array


def checked(
    objective: Objective, tolerances: Tolerances, u: Leaves, largest: Array, code: Array
) -> tuple[Array, Array]:
    """A method's code after this test, and whether it came to rest at something other than a root.

    `largest` is the greatest magnitude that each real unknown has had.
    """
    vector = objective.as_vector()
    x = flatten_real(u, objective.dtype)
    rootless = when(verdict.is_at_rest(code), lambda _: ~_is_root(vector, tolerances, x, largest), FALSE)
    return verdict.revised(code, violation=jnp.where(rootless, np.inf, 0.0)), rootless


def _is_root(objective: Objective, tolerances: Tolerances, u: Array, largest: Array) -> Array:
    reltol = tolerances.step
    negligible = lax.abs(u) <= reltol * largest

    def equations(probe: Array) -> Array:
        pair = (probe - _ZEROED - 1) // 2
        shortened = 0.25 ** jnp.maximum(_SHORTER - pair, 0).astype(u.dtype)
        share = jnp.where(probe < _HALVED, ROUNDING * objective.machine_eps, _MARGIN * reltol * shortened)
        draw = jnp.where(probe < _HALVED, (probe - 1) // 2, jnp.maximum(pair - _SHORTER, 0))
        moved = u + jnp.where(probe % 2 == 0, share, -share) * u * jitter(u, draw)
        shrunk = jnp.where(negligible, jnp.where(probe == _HALVED, u / 2, 0), u)
        point = jnp.select([probe == 0, (probe == _HALVED) | (probe == _ZEROED)], [u, shrunk], moved)
        return objective.residuals(objective.call("value", objective.project(point)))

    def probed(old: _Findings) -> _Findings:
        probe = old.probes
        there = equations(probe)
        here = jnp.where(probe == 0, there, old.remaining)
        # A root may lie on the edge of the domain.
        change = jnp.where(lax.is_finite(there) & (here != 0), there - here, 0)
        within_rounding = (probe < _HALVED) & (lax.abs(here) <= _MARGIN * lax.abs(change))
        vanishing = (probe == _ZEROED) & old.shrinks & (there == 0)
        weights = here * inverse_or_zero(inf_norm(here))
        # Along an irregular direction n terms add up to the root of n, where the worst direction gives n.
        spread = max(here.size, u.size) ** 0.5
        moved = probe > _ZEROED
        sum_change = dot(weights, change) / dot(weights, here)
        alike = (sum_change * old.sum_change > 0) & (lax.abs(old.sum_change) > _TURNED)
        return _Findings(
            probes=probe + 1,
            zero=jnp.where(probe == 0, there == 0, old.zero),
            remaining=jnp.where(within_rounding | vanishing, 0, here),
            shrinks=(probe == _HALVED) & (lax.abs(there) < lax.abs(here)),
            halves=old.halves | (moved & (lax.sign(here) * change <= -lax.abs(here) / 2)),
            sum_halves=old.sum_halves | (moved & (spread * sum_change <= -0.5)),
            sum_change=sum_change,
            sum_turns=moved & ((probe - _ZEROED) % 2 == 0) & alike,
        )

    def is_met(now: _Findings) -> Array:
        return (inf_norm(now.remaining) <= tolerances.abstol) | (now.halves.all() & now.sum_halves)

    def undecided(now: _Findings) -> Array:
        return ~is_met(now) & ~now.sum_turns & (now.probes < _PROBES)

    like = jax.eval_shape(equations, int32(0))
    nowhere = jnp.zeros(like.shape, bool)
    start = _Findings(
        probes=int32(0),
        zero=nowhere,
        remaining=jnp.full(like.shape, np.inf, like.dtype),
        shrinks=nowhere,
        halves=nowhere,
        sum_halves=FALSE,
        sum_change=like.dtype.type(0),
        sum_turns=FALSE,
    )
    end = lax.while_loop(undecided, probed, start)
    met = is_met(end)
    doubtful = end.zero & met & (tolerances.abstol == 0)
    return met & ~has_underflowed(objective, u, doubtful)
