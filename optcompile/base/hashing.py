"""A hash of integers, and from it irregular numbers for steps that share no symmetry with a problem."""

import numpy as np
from jax import Array, lax

GOLDEN = 0x9E3779B9  # 2^32 over the golden ratio: spreads consecutive keys
_MIXERS = (np.uint32(0x85EBCA6B), np.uint32(0xC2B2AE35))  # the multipliers of MurmurHash3's finaliser


def mix(x: Array, shift: int = 15) -> Array:
    x = x * _MIXERS[0]
    return (x ^ (x >> shift)) * _MIXERS[1]


def hashed(x: Array) -> Array:
    """MurmurHash3's whole finaliser: each bit of the result depends on every bit of `x`."""
    x = mix(x ^ (x >> np.uint32(16)), shift=13)
    return x ^ (x >> np.uint32(16))


def jitter(like: Array, draw: Array) -> Array:
    """Numbers of either sign and of magnitude 0.5 to 1.5, fixed by the integer `draw`.

    A hash compiles in a fraction of the time that `jax.random` takes.
    """
    offset = (draw + 1).astype(np.uint32) * np.uint32(GOLDEN)
    bits = lax.iota(np.uint32, like.size).reshape(like.shape) + offset
    bits = mix(bits ^ (bits >> np.uint32(16)), shift=13)
    centred = bits.astype(like.dtype) * 2.0**-31 - 1
    return lax.select(centred < 0, centred - 0.5, centred + 0.5)
