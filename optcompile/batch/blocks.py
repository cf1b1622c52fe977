"""Bring the rows of a batch to a device, a block at a time."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from optcompile.base.arrays import AnyArray, Leaves, cast
from optcompile.base.context import precision, x64_enabled
from optcompile.xla.placement import Placement
from optcompile.xla.routines import Routines

Rows = slice | np.ndarray  # of the stacks and of the results


def rows_of(turns: range, order: np.ndarray | None) -> Rows:
    """The rows that have these turns in a pass, which takes them in this order, or all as they lie."""
    span = slice(turns.start, turns.stop)
    return span if order is None else order[span]


class Block(NamedTuple):
    """Some rows of each stack, padded with copies of real ones, since made-up data could upset the model."""

    count: Any
    first: Any
    offsets: AnyArray  # which give each row's number when `first` is added
    data: Leaves


class Blocks:
    """Makes blocks on one device, and does not wait for them to arrive.

    Args:
        stacks: NumPy arrays, which are uploaded; or JAX arrays whose shards hold whole rows.
        likes: The shapes and types of a block's data.
    """

    def __init__(self, stacks: Leaves, likes: Leaves, placement: Placement, routines: Routines) -> None:
        self.stacks, self.likes, self.placement, self.routines = stacks, likes, placement, routines
        self.capacity = likes[0].shape[0]
        self._in_order = placement.put(np.arange(self.capacity, dtype=np.int32))

    def of(self, rows: Rows) -> Block:
        """The rows must be in rising order."""
        if isinstance(rows, slice):
            block, last = (
                Block(np.int32(rows.stop - rows.start), np.int32(rows.start), self._in_order, []),
                rows.stop - 1,
            )
        else:
            offsets = self._padded(rows - rows[0], np.dtype(np.int32))
            block, last = (
                Block(np.int32(len(rows)), np.int32(rows[0]), self.placement.put(offsets), []),
                rows[-1],
            )
        for stack, like in zip(self.stacks, self.likes, strict=True):
            block.data.append(
                self._gathered(stack, like.dtype, block, last)
                if isinstance(stack, jax.Array)
                else self.placement.put(self._padded(stack[rows], like.dtype))
            )
        return block

    def _padded(self, rows: np.ndarray, dtype: np.dtype) -> np.ndarray:
        if len(rows) == self.capacity:
            return np.asarray(rows, dtype)
        whole = np.empty((self.capacity, *rows.shape[1:]), dtype)
        whole[: len(rows)], whole[len(rows) :] = rows, rows[-1]
        return whole

    def _gathered(self, stack: AnyArray, dtype: np.dtype, block: Block, last: int) -> AnyArray:
        """Each shard's device picks out its own rows."""
        shards = {x.index[0].indices(len(stack))[:2]: x for x in _nearest_last(stack, self.placement)}
        found: Leaves = []
        with precision(x64_enabled() or stack.dtype.itemsize >= 8):
            for (start, stop), shard in sorted(shards.items(), key=lambda item: item[0]):
                if start <= last and block.first < stop:
                    args = shard.data, np.int32(block.first - start), block.offsets, found
                    found = self.routines.make(
                        functools.partial(_gather, dtype), Placement(shard.device), *args
                    )
        return self.placement.put(found[0])


def _nearest_last(stack: AnyArray, placement: Placement) -> list[Any]:
    return sorted(stack.addressable_shards, key=lambda shard: shard.device == placement.where)


def _gather(
    dtype: np.dtype, _: None, shard: AnyArray, first: AnyArray, offsets: AnyArray, earlier: Leaves
) -> Leaves:
    index = first + offsets
    rows = cast(jnp.take(shard, index, axis=0, mode="clip"), dtype)
    return [where_rows(index < 0, earlier[0], rows) if earlier else rows]


def where_rows(chosen: AnyArray, yes: AnyArray, no: AnyArray) -> AnyArray:
    return jnp.where(chosen.reshape(-1, *[1] * (no.ndim - 1)), yes, no)


def has_whole_rows(stack: AnyArray) -> bool:
    """Whether a stack is one that `Blocks` can gather from where it lies."""
    return (
        isinstance(stack, jax.Array)
        and stack.is_fully_addressable
        and stack.sharding.shard_shape(stack.shape)[1:] == stack.shape[1:]
    )
