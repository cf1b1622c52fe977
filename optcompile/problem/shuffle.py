"""A random permutation that is computed one index at a time, so that an epoch needs no sort and no state.

It is a Feistel network on a grid that just covers the indices, with cycle walking for those that land
outside (Black and Rogaway, "Ciphers with arbitrary finite domains", 2002).
"""

import jax
import jax.numpy as jnp
import numpy as np

from optcompile.base.arrays import AnyArray
from optcompile.base.hashing import GOLDEN, mix

_ROUNDS = 3  # each changes the row, then the column


def shuffled(indices: AnyArray, length: int, seed: AnyArray, epoch: AnyArray) -> AnyArray:
    """The images of `uint32` indices under the permutation of `range(length)` for this seed and epoch."""
    bits = (length - 1).bit_length() // 2
    last_column, rows = np.uint32((1 << bits) - 1), np.uint32(-(-length >> bits))
    key = mix(mix(seed + np.uint32(GOLDEN)) ^ epoch)
    key ^= key >> 16

    def permute(x: AnyArray) -> AnyArray:
        row, column = x >> bits, x & last_column
        for turn in range(1, 2 * _ROUNDS, 2):
            row += ((mix(column + key + np.uint32(turn * GOLDEN % 2**32)) >> 16) * rows) >> 16
            row = jnp.where(row >= rows, row - rows, row)
            column ^= (mix(row + key + np.uint32((turn + 1) * GOLDEN % 2**32)) >> 16) & last_column
        return (row << bits) | column

    if int(rows) << bits == length:
        return permute(indices)
    return jax.lax.while_loop(
        lambda x: jnp.any(x >= length), lambda x: jnp.where(x >= length, permute(x), x), permute(indices)
    )
