"""Gathers and scatters along a vector, for indices that are known to be in range.

`jax.numpy` first wraps negative indices, which for a large constant XLA folds slowly or repeats in each call.
"""

import numpy as np
from jax import lax

from optcompile.base.arrays import AnyArray

_IN_RANGE = lax.GatherScatterMode.PROMISE_IN_BOUNDS
_GATHER = lax.GatherDimensionNumbers((), (0,), (0,))
_SCATTER = lax.ScatterDimensionNumbers((), (0,), (0,))


def as_index(index: np.ndarray) -> np.ndarray:
    """In the form that the functions below take: 32 bits, with a last axis of length one."""
    return index.astype(np.int32)[..., None]


def take(vector: AnyArray, index: AnyArray) -> AnyArray:
    if not index.size:
        return lax.full(index.shape[:-1], 0, vector.dtype)
    return lax.gather(vector, index, _GATHER, (1,), mode=_IN_RANGE)


def add_at(vector: AnyArray, index: AnyArray, terms: AnyArray) -> AnyArray:
    return lax.scatter_add(vector, index, terms, _SCATTER, mode=_IN_RANGE) if index.size else vector


def max_at(vector: AnyArray, index: AnyArray, terms: AnyArray) -> AnyArray:
    return lax.scatter_max(vector, index, terms, _SCATTER, mode=_IN_RANGE) if index.size else vector


def row_numbers(indptr: np.ndarray) -> np.ndarray:
    """The row of each entry of a compressed matrix."""
    return np.repeat(np.arange(indptr.size - 1), np.diff(indptr))


def ranks(groups: np.ndarray) -> np.ndarray:
    """For each element, how many before it are in the same group."""
    order, counts = np.argsort(groups, kind="stable"), np.bincount(groups)
    found = np.empty(groups.size, np.int64)
    found[order] = np.arange(groups.size) - np.repeat(np.cumsum(counts) - counts, counts)
    return found
