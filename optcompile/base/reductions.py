"""Several reductions in one pass over memory.

XLA's CPU backend stores the operand of a plain reduction first, but computes those of a joint one as it goes.
It runs that in sequence, so a long one is split into blocks: threads share them, and sums round less.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from optcompile.base.context import Target, on_accelerator, target

_MOST_COLUMNS = 8  # the products of 13 took XLA longer than storing them
_CACHED = 1 << 16  # entries
_ROUGHEST = 1e-3  # bound on the rounding of a sum in sequence; its usual size is far less


def _blocks(size: int) -> int:
    """Of equal length, since a remainder would make XLA store the operands. A mesh's arrays stay whole."""
    if target() != Target("cpu"):
        return 1
    return next(count for count in range(math.isqrt(size), 0, -1) if size % count == 0)


def is_tall(columns: int, rows: int) -> bool:
    """Whether a matrix is better computed again within a reduction than stored."""
    return columns <= _MOST_COLUMNS and columns * rows > _CACHED


def sums_well(size: int, dtype: np.dtype) -> bool:
    """Whether `joint_dots` is accurate for so many terms. An accelerator sums in a tree."""
    in_sequence = 1 if on_accelerator() else size / _blocks(size)
    return dtype.itemsize >= 4 and in_sequence * float(jnp.finfo(dtype).eps) <= _ROUGHEST


def joint_dots(pairs: Sequence[tuple[Array, Array]]) -> list[Array]:
    """The inner product of each of two or more pairs of real arrays, all of one shape and type."""
    split = {id(x): _in_blocks(x) for pair in pairs for x in pair}  # each once, or XLA stores it
    return _joint([split[id(a)] * split[id(b)] for a, b in pairs], lax.add, lax.reduce_sum)


def largest_integer(numbers: Array) -> Array:
    """Of some that are not negative."""
    return lax.max(*_joint([_in_blocks(numbers)] * 2, lax.max, lax.reduce_max))


def _in_blocks(x: Array) -> Array:
    return x if _blocks(x.size) == 1 else x.reshape(_blocks(x.size), -1)


def _joint(operands: list[Array], pair: Any, whole: Any) -> list[Array]:
    zeros, split = [operands[0].dtype.type(0)] * len(operands), _blocks(operands[0].size) > 1
    axes = tuple(range(split, operands[0].ndim))
    parts = lax.reduce(operands, zeros, lambda a, b: list(map(pair, a, b)), axes)
    return list(jnp.unstack(whole(jnp.stack(parts), (1,)))) if split else parts
