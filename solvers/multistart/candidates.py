"""Random points for a search. Each depends only on its `Stream`, so starts can be drawn in any order.

Unknowns are one real vector here, and each entry is drawn by itself.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from optcompile.base.arrays import AnyArray
from optcompile.base.hashing import hashed
from optcompile.core import Objective

_DECADES = 3  # by which an entry may be larger or smaller than in `u0`, where the box is open
_WIDE = 100  # a box spans decades if its ends have this ratio, or its width has it to the entry in `u0`
_FLIPPED = 0.5  # the share of the entries without bounds that have the other sign than in `u0`

# The shares of the entries of a fit that are a value of x, a length in x, and the reciprocal of either
_POSITIONS = 0.3
_LENGTHS = 0.25
_RATES = 0.25
_NEGATED = 0.1  # the share of those that then change their sign
_FINEST = 1 / np.pi  # of the spacing of x: its reciprocal is the highest angular frequency that x resolves


class Stream(NamedTuple):
    """Random numbers from hashed counters, which compile in a fraction of the time of `jax.random`."""

    key: Array

    @classmethod
    def of(cls, seed: AnyArray) -> "Stream":
        return cls(hashed(jnp.asarray(seed).astype(np.uint32)))

    def branch(self, number: AnyArray) -> "Stream":
        """One that is independent of this, and of its other branches."""
        return Stream(hashed(self.key ^ hashed(jnp.asarray(number).astype(np.uint32) + np.uint32(1))))

    def fractions(self, rows: int, like: Array) -> Sequence[Array]:
        """So many vectors like another, uniform between zero and one, and never equal to either."""
        counters = lax.iota(np.uint32, rows * like.size).reshape(rows, like.size)
        bits = hashed(self.key + hashed(counters)) >> np.uint32(9)  # as many as a `float32` holds
        return jnp.unstack((bits.astype(like.dtype) + 0.5) / 2**23)


def from_box(objective: Objective, origin: Array, stream: Stream) -> Array:
    """A point from the bounds and the start `origin` alone."""
    place, choice = stream.fractions(2, origin)
    low, high = _box(objective, origin)
    around = _around(origin, low, high, place)
    if not objective.bounded:
        return around
    spans_decades = (low > 0) & (high >= _WIDE * low) | (high < 0) & (low <= _WIDE * high)
    between = jnp.where(spans_decades, _log_uniform(low, high, place), low * (1 - place) + high * place)
    # Bounds of zero and a million give no least magnitude, so `u0` gives one to half of the draws.
    reaches_zero = (low <= 0) & (high >= 0) & (origin != 0) & (high - low > _WIDE * lax.abs(origin))
    near = reaches_zero & (choice < 0.5) & (low <= around) & (around <= high)
    return objective.project(jnp.where(lax.is_finite(low) & lax.is_finite(high) & ~near, between, around))


def _box(objective: Objective, like: Array) -> tuple[Array, Array]:
    if objective.bounded:
        return objective.lower, objective.upper
    return jnp.full_like(like, -np.inf), jnp.full_like(like, np.inf)


def _log_uniform(first: Array, last: Array, place: Array) -> Array:
    return lax.sign(first) * lax.exp(lax.log(lax.abs(first)) * (1 - place) + lax.log(lax.abs(last)) * place)


def _around(origin: Array, low: Array, high: Array, place: Array) -> Array:
    """Some factor times as far from a single bound, or else from zero. Small factors are the likeliest."""
    has_low = lax.is_finite(low)
    has_high = lax.is_finite(high)
    one_sided = has_low != has_high
    anchor = jnp.where(one_sided, jnp.where(has_low, low, high), 0)
    offset = jnp.clip(origin, low, high) - anchor
    offset = jnp.where(offset != 0, offset, jnp.where(has_high, -1, 1))
    share = jnp.where(one_sided, 0, _FLIPPED).astype(place.dtype)
    flipped = place < share
    centred = 2 * jnp.where(flipped, place / share, (place - share) / (1 - share)) - 1
    return anchor + jnp.where(flipped, -offset, offset) * 10 ** (_DECADES * centred * lax.abs(centred))


class Variable(NamedTuple):
    """An array of data on whose scales the unknowns of a fit may live, such as its `x`."""

    values: Array
    span: Array

    @classmethod
    def of(cls, array: Array, dtype: np.dtype) -> "Variable":
        values = jnp.ravel(array).astype(dtype)
        finite = lax.is_finite(values)
        return cls(
            values, values.max(where=finite, initial=-np.inf) - values.min(where=finite, initial=np.inf)
        )

    def drawn(self, place: Array, kind: Array) -> Array:
        """Positions, lengths from the spacing to the span, and reciprocals. The rest are NaN."""
        size = len(self.values)
        position = self.values[jnp.minimum(place * size, size - 1).astype(np.uint32)]
        length = _log_uniform(_FINEST / size * self.span, self.span, place)
        lengths_end = _POSITIONS + _LENGTHS
        # Values that are spaced in the logarithm have their shortest lengths among themselves.
        rate = 1 / jnp.where(kind < lengths_end + _RATES / 4, position, length)
        later = jnp.where(kind < lengths_end, length, jnp.where(kind < lengths_end + _RATES, rate, np.nan))
        return jnp.where(kind < _POSITIONS, position, later)


def from_data(objective: Objective, variables: Sequence[Variable], otherwise: Array, stream: Stream) -> Array:
    """A point with most entries on the scales of the variables, as far as the bounds allow those."""
    if not variables:
        return otherwise
    place, kind, sign, which, alone = stream.fractions(5, otherwise)
    # Often only one of the variables matters, so half of the entries agree on which to take.
    which = (len(variables) * jnp.where(alone < 0.5, which, which[0])).astype(np.int32)
    scaled = lax.select_n(which, *(variable.drawn(place, kind) for variable in variables))
    low, high = _box(objective, otherwise)
    scaled = jnp.where((scaled < low) | (scaled > high) | (sign < _NEGATED), -scaled, scaled)
    return jnp.where((low < scaled) & (scaled < high), scaled, otherwise)
