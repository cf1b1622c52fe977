"""Feed a `Stream` to the loop in blocks, reading the next while the device works on this one."""

import collections
import dataclasses
import time
import zlib
from collections.abc import Hashable, Iterator
from typing import Any

import jax
import numpy as np

from optcompile.base.arrays import Leaves, PyTree
from optcompile.base.ordering import order_like
from optcompile.core import ReturnCode
from optcompile.host.hooks import Hook
from optcompile.host.interrupts import allowing_interrupts
from optcompile.host.job import Job
from optcompile.host.session import Session
from optcompile.problem import Instance, OptimizationProblem, Stream, instance_of
from optcompile.problem.data import CANNOT_RESTART, StreamReader, block_length, read_batch
from optcompile.xla.binding import Binding
from optcompile.xla.cache import Cache
from optcompile.xla.executable import Arguments

_PATIENCE = 0.2  # seconds of reading, after which a block goes as it is, so that callbacks and maxtime act
_END = object()


@dataclasses.dataclass
class Block:
    """Consecutive batches of one form."""

    start: int  # the iteration that takes the first
    digests: list[int]  # of the stream's first pass: before this block, then after each batch
    form: Hashable = None  # the structure, shapes and types of each
    batches: list[Leaves] = dataclasses.field(default_factory=list)
    fed: tuple[Instance, Binding, Arguments] | None = None

    @property
    def stop(self) -> int:
        return self.start + len(self.batches)


class Reader:
    """The batches of all of a solve's epochs, in order."""

    def __init__(self, stream: StreamReader, epochs: int | None, digesting: bool) -> None:
        self.stream, self.epochs, self.digesting = stream, epochs, digesting
        self.count = self.passes = self.digest = 0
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

    def read(self) -> tuple[Hashable, Leaves] | None:
        """The form and the arrays of the next batch, if there is one."""
        if (batch := next(self.source, _END)) is _END:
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
            if (next(self.source, _END) is _END) if self.passes else self.read() is None:
                return


class Streaming(Hook):
    """Holds two blocks at most: the one in use, and the next."""

    def __init__(self, session: Session, problem: OptimizationProblem, source: Stream) -> None:
        self.session, self.problem, self.source = session, problem, source
        self.stream = StreamReader.of(source)
        self.reader = Reader(self.stream, session.options.epochs, session.options.checkpoint is not None)
        self.index = session.instance.sources.index(source)
        self.usual = session.instance, session.binding
        self.forms: Cache[tuple[Instance, Binding]] = Cache(16)  # the loop for batches of each form
        self.block = Block(0, [0])
        self.next: Block | None = None
        self.odd: tuple[Hashable, Leaves] | None = None  # a batch that was read but fits no block yet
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
            block, self.next = self.next or self._read(self.session.limit), None
            if block.batches:
                self.session.rebind(*block.fed or self._feed(block))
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
                    block.fed = self._feed(block)
        except BaseException as error:
            self.interrupt = error

    def attend(self, job: Job) -> ReturnCode | None:
        ends = self.reader.ends
        while ends and ends[0] <= job.iteration:
            ends.popleft()
            self.session.passes += 1
        if self.interrupt is not None:
            interrupt, self.interrupt = self.interrupt, None
            raise interrupt
        return ReturnCode.MaxIters if self.ended and job.iteration >= self.reader.count else None

    def close(self, job: Job) -> None:
        unused = [(self.block.form, x) for x in self.block.batches[job.iteration - self.block.start :]]
        unused += [(self.next.form, x) for x in self.next.batches] if self.next else []
        unused += [self.odd] if self.odd else []
        self.stream.give_back([_tree(form, leaves) for form, leaves in unused])

    def _read(self, limit: int) -> Block:
        """The block after the one in use. It is empty at the end."""
        self.next = block = Block(self.block.stop, self.block.digests[-1:])
        deadline, room = time.perf_counter() + _PATIENCE, 1
        # Only one more read shows that an epoch has ended, and a loader can spare it.
        while not (self.ended or self.failure) and block.stop < limit + self.stream.restarts:
            if block.batches and (len(block.batches) == room or time.perf_counter() > deadline):
                break
            try:
                self.odd = self.odd or self.reader.read()
            except Exception as error:
                self.failure = error
                break
            except BaseException:
                self.failure = RuntimeError("The Stream was interrupted while it was read, and cannot go on.")
                raise
            if self.odd is None:
                self.ended = True
            elif block.batches and self.odd[0] != block.form:
                break
            else:
                if not block.batches:
                    block.form, room = self.odd[0], block_length(self.odd[1])
                block.batches.append(self.odd[1])
                block.digests.append(self.reader.digest)
                self.odd = None
        return block

    def _feed(self, block: Block) -> tuple[Instance, Binding, Arguments]:
        instance, binding = self.forms.fetch(block.form, lambda: self._open(block))
        feed, data = instance.model.feeds[self.index], instance.inputs.data
        seeds = list(instance.inputs.seeds)
        p, seeds[self.index] = list(data.p), np.uint32(block.start)
        for place, column in enumerate(zip(*block.batches, strict=True), feed.start):
            if instance.model.narrows(place, column[0]):
                column = np.array(column)  # type: ignore[assignment]
                instance.model.check_data({place: column}, stacked=True)
            p[place] = np.zeros(p[place].shape, p[place].dtype)
            p[place][: len(column)] = column
        return self.session.prepare(instance.with_inputs(data=data._replace(p=p), seeds=seeds), binding)

    def _open(self, block: Block) -> tuple[Instance, Binding]:
        """The loop for batches of this form."""
        batch, first = _tree(block.form, block.batches[0]), self.stream.first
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
        return self.session.prepare(instance_of(self.problem.remake(p=p)))[:2]


def _tree(form: Any, leaves: Leaves) -> PyTree:
    return form[0].unflatten(leaves)
