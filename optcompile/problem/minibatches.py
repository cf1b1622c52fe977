"""Data that change from step to step: minibatches on the device, and streams from the host."""

import collections
import copy
import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from optcompile.base.arrays import Leaves, PyTree, is_array, leaf_names
from optcompile.base.checks import check_count, check_flag
from optcompile.base.context import is_tracer
from optcompile.base.hashing import GOLDEN, mix
from optcompile.base.hints import computed_once
from optcompile.base.ordering import map_in_order
from optcompile.problem.conversion import Pickled, is_labelled, is_list_of_numbers, read_array, read_data
from optcompile.problem.operands import is_operand

# A block of a stream is long enough to spread the cost of a call, and short enough to stay in the cache.
_BLOCK_BYTES = 2 << 20
_BLOCK_BATCHES = 128

CANNOT_RESTART = (
    "a generator or an iterator cannot restart. Give Stream a list, or an object whose `__iter__` starts "
    "again, such as a data loader."
)


class Minibatches:
    """Stands as `p`, or anywhere inside `p`; the objective finds the current batch in its place.

    An epoch is `ceil(length / batch_size)` batches and holds every sample. Where the length is not a
    multiple of the batch size, the last batch is filled up with the first samples of that epoch's order.

    Args:
        data: A pytree of arrays with one leading length. It is kept on the device.
        batch_size: Samples in each batch. One larger than the length means all of them.
        shuffle: Whether each epoch has a new random order.
        seed: Decides the order of every epoch.
    """

    def __init__(self, data: PyTree, batch_size: int, *, shuffle: bool = True, seed: int = 0) -> None:
        self.data = read_data(data, "data")
        leaves = jax.tree.leaves(self.data)
        if not leaves or not all(is_array(leaf) and leaf.ndim for leaf in leaves):
            raise TypeError(
                "Minibatches data must be arrays with one row for each sample; put the rest in p."
            )
        lengths = {name or "data": len(x) for name, x in zip(leaf_names(self.data), leaves, strict=True)}
        if len(set(lengths.values())) > 1 or not len(leaves[0]):
            raise ValueError(
                f"Minibatches data must share one leading length above zero, but the lengths are {lengths}; "
                "give every array one row for each sample."
            )
        self.length = len(leaves[0])
        self.batch_size = min(check_count("batch_size", batch_size, 1), self.length)
        self._sample = _sample(data, self.batch_size)
        self.shuffle = check_flag("shuffle", shuffle)
        self.seed = (
            jnp.asarray(seed, np.uint32) if is_tracer(seed) else np.uint32(check_count("seed", seed) % 2**32)
        )

    @functools.cached_property
    def _sample(self) -> PyTree:  # for a pickle that has none
        return self.data

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"data": map_in_order(Pickled.wrap, self.data)}

    def __repr__(self) -> str:
        return f"Minibatches({self.length} samples, batch_size={self.batch_size}, shuffle={self.shuffle})"


class Stream:
    """Like `Minibatches`, for a host iterable of batches that need not fit on the device.

    Batches are copied to the device in blocks, one block ahead of use. An epoch is one pass over the
    iterable. A batch of another shape, such as a short last one, compiles once more.

    Args:
        batches: A list, a data loader or a generator. Each batch is a pytree of arrays. The first is
            read now, to trace the objective; it is not lost. A generator serves one epoch, and a second
            solve goes on where the first stopped.
    """

    def __init__(self, batches: Iterable[PyTree]) -> None:
        if isinstance(batches, str | Mapping) or not (
            isinstance(batches, Iterable) or hasattr(batches, "__getitem__")
        ):
            remedy = "call it first" if callable(batches) else "for arrays in memory, use Minibatches"
            raise TypeError(f"batches must be an iterable of batches, not {batches!r:.60}; {remedy}.")
        self._reader = StreamReader(batches)

    def __repr__(self) -> str:
        return f"Stream({type(self._reader.batches).__name__})"


class StreamReader:
    """Where a `Stream` stands in its iterable."""

    def __init__(self, batches: Iterable[PyTree]) -> None:
        self.batches = batches
        self._iterator: Iterator[PyTree] | None = iter(batches)
        self.restarts = self._iterator is not batches
        try:
            first = next(self._iterator)
        except StopIteration:
            raise ValueError("Stream batches is empty; give at least one batch.") from None
        self.first = read_batch(first)
        self.sample = _sample(first, None)
        self._unused = collections.deque([self.first])  # taken from the iterator, but not trained on

    @functools.cached_property
    def sample(self) -> PyTree:  # for a pickle that has none
        return self.first

    @staticmethod
    def of(stream: Stream) -> "StreamReader":
        return stream._reader

    def epoch(self) -> Iterator[PyTree]:
        """One pass over the batches. The first goes on with the iterator that the constructor opened."""
        iterator = self._iterator
        unused = self._unused
        if self.restarts:
            self._iterator = None
            self._unused = collections.deque()
        while unused:
            yield unused.popleft()
        # Not `yield from`, which would close the user's generator along with this one.
        for batch in self.batches if iterator is None else iterator:  # noqa: UP028
            yield batch

    def give_back(self, batches: Sequence[PyTree]) -> None:
        """Keep batches that were read ahead, if they could not be read again."""
        if not self.restarts:
            self._unused.extendleft(reversed(batches))

    def check_epochs(self, epochs: int | None) -> None:
        if epochs is not None and epochs > 1 and not self.restarts:
            raise ValueError(f"epochs={epochs} needs {epochs} passes over the Stream, but {CANNOT_RESTART}")


def _sample(data: PyTree, rows: int | None) -> PyTree:
    """What a trace's check needs of the first rows as the user has them: their labels, or else their type."""

    def kept(leaf: Any) -> Any:
        if is_labelled(leaf) and leaf.shape:
            return copy.deepcopy(leaf[:rows])
        return np.empty(0, leaf.dtype if isinstance(leaf, np.ndarray) else float)

    return map_in_order(kept, data, is_list_of_numbers)


def with_first_batches(p: PyTree) -> PyTree:
    """`p` with the first batch of each source in its place, in the form that the user gave."""

    def first(node: Any) -> Any:
        if isinstance(node, Minibatches):
            return node._sample
        return node._reader.sample if isinstance(node, Stream) else node

    return map_in_order(first, p, is_list_of_numbers)


def read_batch(batch: PyTree) -> PyTree:
    """A copy that holds only arrays. Loaders reuse their buffers."""
    batch = map_in_order(
        lambda x: x if is_array(x) else read_array(x, "batches"), read_data(batch, "batches")
    )
    if not jax.tree.leaves(batch):
        raise TypeError(f"Each of a Stream's batches must hold arrays, but one is {batch!r:.60}.")
    return batch


def block_length(batch: PyTree) -> int:
    """How many batches like this one go to the device together."""
    size = sum(leaf.nbytes for leaf in jax.tree.leaves(batch))
    return min(max(_BLOCK_BYTES // max(size, 1), 1), _BLOCK_BATCHES)


def _block_of(batch: PyTree) -> PyTree:
    length = block_length(batch)
    return map_in_order(lambda x: np.broadcast_to(np.asarray(x), (length, *x.shape)), batch)


class Feed(NamedTuple):
    """Where a source's arrays lie among the problem's data, and how a step draws from them."""

    start: int
    stop: int
    length: int | None  # None for a stream
    batch_size: int
    shuffle: bool

    @property
    def steps_per_epoch(self) -> int:
        return -(-(self.length or 0) // self.batch_size)

    def draw(self, arrays: list[Array], seed: Array, iteration: Array, sharded: bool) -> list[Array]:
        """The batch for an iteration. For a stream, `seed` is the iteration at which the block starts."""
        iteration = iteration.astype(np.uint32)
        if self.length is None:
            return [jax.lax.dynamic_index_in_dim(x, iteration - seed, keepdims=False) for x in arrays]
        steps = np.uint32(self.steps_per_epoch)
        first = jax.lax.rem(iteration, steps) * np.uint32(self.batch_size)
        whole = self.length % self.batch_size == 0
        if whole and not self.shuffle and not sharded:  # a slice of sharded data would gather all of it
            return [jax.lax.dynamic_slice_in_dim(x, first, self.batch_size) for x in arrays]
        rows = first + jnp.arange(self.batch_size, dtype=np.uint32)
        if not whole:
            rows = jnp.where(rows >= self.length, rows - np.uint32(self.length), rows)
        if self.shuffle:
            rows = computed_once(_shuffled(rows, self.length, seed, jax.lax.div(iteration, steps)))
        return [x.at[rows].get(mode="promise_in_bounds") for x in arrays]


def batch_specs(p: Leaves, feeds: Sequence[Feed]) -> Leaves:
    """The shapes and types of the arrays of `p` as one step sees them."""
    p = list(p)
    for feed in feeds:
        rows = () if feed.length is None else (feed.batch_size,)
        place = slice(feed.start, feed.stop)
        p[place] = [jax.ShapeDtypeStruct(rows + x.shape[1:], x.dtype) for x in p[place]]
    return p


def expand_sources(p: PyTree) -> tuple[PyTree, tuple[Feed, ...], tuple[Minibatches | Stream, ...]]:
    """`p` with each source's data in its place, the feeds, and the sources that they stand for."""
    feeds = []
    sources = []
    position = 0  # among the arrays

    def expanded(node: Any) -> PyTree:
        nonlocal position
        if not isinstance(node, Minibatches | Stream):
            position += is_operand(node)
            return node
        data = node.data if isinstance(node, Minibatches) else _block_of(node._reader.first)
        stop = position + len(jax.tree.leaves(data))
        if isinstance(node, Minibatches):
            feeds.append(Feed(position, stop, node.length, node.batch_size, node.shuffle))
        else:
            feeds.append(Feed(position, stop, length=None, batch_size=1, shuffle=False))
        sources.append(node)
        position = stop
        return data

    if any(isinstance(node, Minibatches | Stream) for node in jax.tree.leaves(p)):
        p = map_in_order(expanded, p)
    if sum(isinstance(source, Stream) for source in sources) > 1:
        raise ValueError("p holds more than one Stream; zip the iterables into a single Stream.")
    return p, tuple(feeds), tuple(sources)


_ROUNDS = 3  # of the shuffle; each changes the row, then the column


def _shuffled(indices: Array, length: int, seed: Array, epoch: Array) -> Array:
    """The images of `uint32` indices under the permutation of `range(length)` for this seed and epoch.

    It is computed one index at a time, so that an epoch needs no sort and no state: by a Feistel network on a
    grid that just covers the indices, with cycle walking for those that land outside (Black and Rogaway,
    "Ciphers with arbitrary finite domains", 2002).
    """
    bits = (length - 1).bit_length() // 2
    last_column = np.uint32((1 << bits) - 1)
    rows = np.uint32(-(-length >> bits))
    key = mix(mix(seed + np.uint32(GOLDEN)) ^ epoch)
    key ^= key >> 16

    def permute(x: Array) -> Array:
        row = x >> bits
        column = x & last_column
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
