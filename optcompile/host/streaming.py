"""Feed a `Stream` to the loop in blocks, reading the next while the device works on this one."""

import collections
import dataclasses
import time
import zlib
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from optcompile.base.arrays import Leaves, PyTree
from optcompile.base.ordering import order_like
from optcompile.core import ReturnCode
from optcompile.host.driver import Job, allowing_interrupts
from optcompile.host.hooks import Hook
from optcompile.host.session import BoundLoop, Session
from optcompile.problem import Instance, OptimizationProblem, Stream, instance_of
from optcompile.problem.minibatches import CANNOT_RESTART, StreamReader, block_length, read_batch
from optcompile.xla.cache import Cache
from optcompile.xla.slices import CompiledLoop

_PATIENCE = 0.2  # seconds of reading, after which a block goes as it is, so that callbacks and maxtime act
_END = object()

Form = tuple[Any, ...]  # a batch's structure, then the shape and type of each leaf


@dataclasses.dataclass
class Block:
    """Consecutive batches of one form."""

    start: int  # the iteration that takes the first
    digests: list[int]  # of the stream's first pass: before this block, then after each batch
    form: Form = ()
    batches: list[Leaves] = dataclasses.field(default_factory=list)
    bound: BoundLoop | None = None  # once the batches are packed

    @property
    def stop(self) -> int:
        return self.start + len(self.batches)


class Reader:
    """The batches of all of a solve's epochs, in order."""

    def __init__(self, stream: StreamReader, epochs: int | None, digesting: bool) -> None:
        self.stream = stream
        self.epochs = epochs
        self.digesting = digesting
        self.count = 0
        self.passes = 0
        self.digest = 0
        self.ends: collections.deque[int] = collections.deque()  # the counts at which passes ended
        self.source = self._all()

    def _all(self) -> Iterator[PyTree]:
        while self.epochs is None or self.passes < self.epochs:
            before = self.count
            for batch in self.stream.epoch():
                self.count += 1
                yield batch
            if self.count == before:
                if self.passes and self.epochs is None:
                    return
                raise ValueError(
                    f"The Stream has no batches left for epoch {self.passes + 1}: {CANNOT_RESTART}"
                )
            self.passes += 1
            self.ends.append(self.count)
            if not self.stream.restarts:
                return

    def read(self) -> tuple[Form, Leaves] | None:
        """The form and the arrays of the next batch, if there is one."""
        batch = next(self.source, _END)
        if batch is _END:
            return None
        leaves, tree = jax.tree.flatten(batch)
        if all(type(x) is np.ndarray and x.dtype.kind in "biufc" and x.dtype.isnative for x in leaves):
            leaves = [x.copy() for x in leaves]  # loaders reuse their buffers
        else:
            leaves, tree = jax.tree.flatten(jax.tree.map(np.asarray, read_batch(batch)))
        if self.digesting and not self.passes:
            for leaf in leaves:
                self.digest = zlib.crc32(leaf.tobytes(), self.digest)
        return (tree, *[(x.shape, x.dtype) for x in leaves]), leaves

    def skip_to(self, count: int) -> None:
        """Replay the iterable, which alone knows what order it would have had by then."""
        while self.count < count:
            # Only the first pass enters the digest, so later batches need not be read.
            ended = next(self.source, _END) is _END if self.passes else self.read() is None
            if ended:
                return


class Streaming(Hook):
    """Holds two blocks at most: the one in use, and the next."""

    def __init__(self, session: Session, problem: OptimizationProblem, source: Stream) -> None:
        self.session = session
        self.problem = problem
        self.source = source
        self.stream = StreamReader.of(source)
        self.reader = Reader(self.stream, session.options.epochs, session.options.checkpoint is not None)
        self.index = session.instance.sources.index(source)
        self.usual = session.instance, session.loop
        self.forms: Cache[tuple[Instance, CompiledLoop]] = Cache(16)  # the loop for batches of each form
        self.block = Block(0, [0])
        self.next: Block | None = None
        self.waiting: tuple[Form, Leaves] | None = None  # a batch that was read but fits no block yet
        self.ended = False
        self.failure: Exception | None = None  # raised once the batches before it are used
        self.interrupt: BaseException | None = None

    def seek(self, iteration: int) -> int | None:
        """Go to where a saved run stood. Returns the digest there, or None if the stream is too short."""
        if iteration:
            self.reader.skip_to(iteration - 1)  # a report is made on the batch of the last step
            self.block = Block(iteration - 1, [0])
            self.next = self._read(iteration)
            if self.failure is not None:
                raise self.failure
            return self.next.digests[1] if self.next.batches else None
        return 0

    def digest(self, iteration: int) -> int:
        """Of the batches of the first pass that have been used."""
        return self.block.digests[iteration - self.block.start]

    def next_pause(self, job: Job) -> int:
        if job.iteration >= self.block.stop:
            block = self.next or self._read(self.session.limit)
            self.next = None
            if block.batches:
                self.session.switch_to(block.bound or self._bind(block))
                self.block = block
            elif self.failure is not None:
                raise self.failure
        return self.block.stop

    def meanwhile(self, job: Job) -> None:
        if self.next is not None:
            return
        try:
            with allowing_interrupts():
                self.next = block = self._read(self.session.limit)
                if block.batches and self.forms.get(block.form):  # another would compile, perhaps in vain
                    block.bound = self._bind(block)
        except BaseException as error:
            self.interrupt = error

    def attend(self, job: Job) -> ReturnCode | None:
        ends = self.reader.ends
        while ends and ends[0] <= job.iteration:
            ends.popleft()
            self.session.passes += 1
        if self.interrupt is not None:
            interrupt = self.interrupt
            self.interrupt = None
            raise interrupt
        return ReturnCode.MaxIters if self.ended and job.iteration >= self.reader.count else None

    def close(self, job: Job) -> None:
        unused = [(self.block.form, x) for x in self.block.batches[job.iteration - self.block.start :]]
        unused += [(self.next.form, x) for x in self.next.batches] if self.next else []
        unused += [self.waiting] if self.waiting else []
        self.stream.give_back([_tree(form, leaves) for form, leaves in unused])

    def _read(self, limit: int) -> Block:
        """The block after the one in use. It is empty at the end."""
        self.next = block = Block(self.block.stop, self.block.digests[-1:])
        deadline = time.perf_counter() + _PATIENCE
        room = 1
        # Only one more read shows that an epoch has ended, and a loader can spare it.
        while not (self.ended or self.failure) and block.stop < limit + self.stream.restarts:
            if block.batches and (len(block.batches) == room or time.perf_counter() > deadline):
                break
            try:
                self.waiting = self.waiting or self.reader.read()
            except Exception as error:
                self.failure = error
                break
            except BaseException:
                self.failure = RuntimeError("The Stream was interrupted while it was read, and cannot go on.")
                raise
            if self.waiting is None:
                self.ended = True
                break
            form, leaves = self.waiting
            if not block.batches:
                block.form = form
                room = block_length(leaves)
            elif form != block.form:
                break
            block.batches.append(leaves)
            block.digests.append(self.reader.digest)
            self.waiting = None
        return block

    def _bind(self, block: Block) -> BoundLoop:
        instance, loop = self.forms.fetch(block.form, lambda: self._loop_for(block))
        feed = instance.model.feeds[self.index]
        data = instance.inputs.data
        seeds = list(instance.inputs.seeds)
        seeds[self.index] = np.uint32(block.start)  # for a stream, the iteration at which its block begins
        p = list(data.p)
        for place, column in enumerate(zip(*block.batches, strict=True), feed.start):
            if instance.model.narrows(place, column[0]):
                column = np.array(column)  # type: ignore[assignment]
                instance.model.check_data({place: column}, stacked=True)
            p[place] = np.zeros(p[place].shape, p[place].dtype)
            p[place][: len(column)] = column
        return self.session.bind(instance.with_inputs(data=data._replace(p=p), seeds=seeds), loop)

    def _loop_for(self, block: Block) -> tuple[Instance, CompiledLoop]:
        batch = _tree(block.form, block.batches[0])
        first = self.stream.first
        if jax.tree.structure(batch) != jax.tree.structure(first):  # type: ignore[operator]
            raise ValueError(
                f"Stream batches must share one structure, but batch {block.start + 1} is "
                f"{jax.tree.structure(batch)} and the first was {jax.tree.structure(first)}."
            )
        order_like(batch, first)
        pairs = zip(block.batches[0], jax.tree.leaves(first), strict=True)
        if all((x.shape, x.dtype) == (y.shape, y.dtype) for x, y in pairs):
            return self.usual
        p = jax.tree.map(lambda x: Stream([batch]) if x is self.source else x, self.problem.p)
        bound = self.session.bind(instance_of(self.problem.remake(p=p)))
        return bound.instance, bound.loop


def _tree(form: Form, leaves: Leaves) -> PyTree:
    return form[0].unflatten(leaves)
