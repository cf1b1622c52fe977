"""The one builder: from a pure function of arrays to a packed, tuned and cached executable."""

import contextlib
import dataclasses
import functools
import time
from collections.abc import Callable, Hashable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array
from jax.sharding import Sharding
from jax.stages import Compiled, Lowered
from jax.tree_util import PyTreeDef

from optcompile.base.arrays import AnyArray, Leaves, PyTree, nbytes, spec
from optcompile.base.context import compiling_for, precision, tracing, without_collecting
from optcompile.base.memory import require_bytes
from optcompile.base.modes import ALWAYS, AUTO, NEVER
from optcompile.interpreter import NoRuleError
from optcompile.problem.fingerprint import Key
from optcompile.xla import cache, disk
from optcompile.xla.executable import Buffers, Executable, Interpreted, Layout, Packing
from optcompile.xla.kernel import Goal, Kernel, Tuning
from optcompile.xla.placement import Placement, lacking_precision

SMALL_STATE = 256_000  # bytes, up to which a state is one vector of words
_SMALL_LEAF = 4_096  # bytes; packing more than this costs as much as passing it


class Loose(NamedTuple):
    """Marks arrays that are never packed: results that stay on the device, or a state of large arrays.

    Each array of such a state must reach the new one.
    """

    tree: PyTree


@dataclasses.dataclass(frozen=True, eq=False)
class Computation:
    """`fn(state, *args) -> (new_state, results)`. Either state may be None.

    Attributes:
        key: Equal only where `fn` and `state` trace to the same, given `args` of the same types.
        fn: It takes all of the user's arrays as arguments, and neither takes nor returns the user's types,
            other than within a state.
        args: Arrays like those of any call.
        state: Gives the state's shapes, types and any shardings. It is called only to compile.
        donate: Whether a call consumes its state.
        fusable: Whether to try for one kernel on a CPU.
        sparse: Whether it factorises a sparse matrix, which takes many short operations.
        later: Like `state`, for further arguments whose shapes only a trace can tell. They are not packed.
    """

    key: Hashable
    fn: Callable[..., tuple[PyTree, PyTree]]
    args: tuple[PyTree, ...]
    placement: Placement
    state: Callable[[], PyTree] = lambda: None
    donate: bool = True
    fusable: bool = True
    sparse: bool = False
    later: Callable[[], tuple[PyTree, ...]] = tuple


def code_of(fn: Callable[..., Any]) -> Hashable:
    """For a key: a function of ours without data, or a `functools.partial` of one with plain arguments."""
    return (fn.func, *fn.args) if isinstance(fn, functools.partial) else fn


def build(computation: Computation, mode: str = ALWAYS) -> tuple[Executable, float]:
    """An executable for this value of the option `compile`, and the seconds spent compiling it now."""
    placement = computation.placement
    leaves, tree = jax.tree.flatten(computation.args)
    kinds = tuple((x.shape, x.dtype, _travels_packed(x) or placement.sharding(x)) for x in leaves)
    key = Key((computation.key, tree, kinds, placement.where, computation.donate, cache.settings()))
    builder = _Builder(key, placement, functools.partial(trace, computation))
    if mode == NEVER:
        return cache.programs.fetch((key, NEVER), builder.interpreted_only), 0.0
    if mode == AUTO and not any(isinstance(x, Array) for x in leaves):
        cached = cache.programs.get(key) or cache.programs.get((key, AUTO))
        executable = cached or builder.loaded() or builder.interpreted_at_first()
        if executable is not None:
            return executable, 0.0
    return builder.compiled()


class Trace(NamedTuple):
    """A computation as a function of buffers: `(state, words, loose) -> (state, loose, words)`."""

    kernel: Kernel
    layout: Layout
    goal: Goal

    def lower(self) -> Lowered:
        return self.kernel.lower(self.kernel.tuning(self.goal))


class _Notes(NamedTuple):
    """What is kept on disk beside a compiled function."""

    layout: Layout
    one_kernel: bool
    seconds: float


class _Builder:
    """The ways to come by the executable for a key. It traces at most once."""

    def __init__(self, key: Key, placement: Placement, trace: Callable[[], Trace]) -> None:
        self._key = key
        self._placement = placement
        self._make_trace = trace
        self._began = time.perf_counter()

    @contextlib.contextmanager
    def _tracing(self) -> Iterator[None]:
        with tracing(), compiling_for(self._placement.platform, self._placement.sharded):
            yield

    @functools.cached_property
    def _trace(self) -> Trace:
        with self._tracing(), without_collecting():
            return self._make_trace()

    @functools.cached_property
    def _path(self) -> Path | None:
        return disk.entry(self._key, self._placement.devices)

    def interpreted_only(self) -> Executable:
        try:
            return self._interpreted(gives_way=False)
        except NoRuleError as error:
            raise ValueError(
                f"compile='never' cannot be honoured, since the interpreter cannot run {error}. "
                "Use compile='auto', which compiles what it cannot interpret."
            ) from None

    def interpreted_at_first(self) -> Executable | None:
        """None unless the interpreter has a rule for everything."""
        try:
            executable = self._interpreted(gives_way=True)
        except NoRuleError:
            return None
        # The cache keeps the successor, so that must not hold this builder, which holds the user's data.
        kernel, layout, goal = self._trace
        remake = kernel.detached()
        builder = functools.partial(
            _Builder, self._key, self._placement, lambda: Trace(remake(), layout, goal)
        )
        x64 = executable.x64

        def successor() -> tuple[Executable, float]:
            with precision(x64):
                return builder().compiled()

        executable.successor = successor
        return cache.programs.put((self._key, AUTO), executable)

    def _interpreted(self, gives_way: bool) -> Executable:
        kernel, layout, _ = self._trace
        with self._tracing(), without_collecting():
            return Executable(Interpreted(kernel.traced, self._placement, gives_way), layout, self._placement)

    def loaded(self) -> Executable | None:
        found = disk.load(self._path, self._placement.devices)
        return None if found is None else self._kept(*found)

    def compiled(self) -> tuple[Executable, float]:
        """From memory, from disk or compiled now; and the seconds spent on the last."""
        executable = cache.programs.get(self._key) or self.loaded()
        if executable is not None:
            return executable, 0.0
        kernel, layout, goal = self._trace
        tuning = kernel.tuning(goal)
        devices = self._placement.devices
        path = self._path
        callbacks: Sequence[Any] = ()
        with self._tracing():
            # A key that has no name on disk, as with another library's primitives, gives way to the text.
            if path is None and disk.is_on(devices) and (lowered := kernel.text_key(tuning)):
                text, callbacks = lowered
                path = disk.entry(text, devices)
                if found := disk.load(path, devices, callbacks):
                    function, notes = found
                    own_layout = layout._replace(scratch=notes.layout.scratch)  # the text does not decide it
                    return self._kept(function, notes._replace(layout=own_layout)), 0.0
            function, notes = disk.stored(path, lambda: self._compile(tuning), calls_back=bool(callbacks))
        return self._kept(function, notes), notes.seconds

    def _compile(self, tuning: Tuning) -> tuple[Compiled, _Notes]:
        kernel, layout, goal = self._trace
        if goal == "little memory" and layout.results.size:
            function, accepted = kernel.compile_with_scratch(tuning, layout.state.specs)
        else:
            function, accepted = kernel.compile(tuning)
        seconds = time.perf_counter() - self._began
        return function, _Notes(layout._replace(scratch=accepted.scratch), accepted.fused, seconds)

    def _kept(self, function: Compiled, notes: _Notes) -> Executable:
        """In memory, where any interpreter for it gives way at its next call."""
        _check_room(function, self._placement)
        if interpreted := cache.programs.get((self._key, AUTO)):
            interpreted.compiled.budget = 0
        executable = Executable(function, notes.layout, self._placement, notes.one_kernel, notes.seconds)
        return cache.programs.put(self._key, executable)


def _check_room(compiled: Compiled, placement: Placement) -> None:
    """Where an array cannot be allocated, XLA may abort the process."""
    memory = compiled.memory_analysis()
    if memory is not None:
        needed = memory.temp_size_in_bytes + memory.output_size_in_bytes
        advice = "Use fewer unknowns or data, and look in its functions for arrays that broadcast by mistake."
        device = [x for x in placement.devices if x.process_index == jax.process_index()][:1]
        require_bytes(needed, "The problem", "its intermediate arrays and results", advice, device)


# Tracing a computation between its packed arguments and its packed results


def trace(computation: Computation) -> Trace:
    placement = computation.placement
    leaves, tree = jax.tree.flatten(computation.args + computation.later())
    if refusal := lacking_precision([placement.platform], leaves):
        raise ValueError(refusal)
    arguments = _Flat(leaves, tree, Packing(leaves, [_travels_packed(x) for x in leaves]))
    state = computation.state()
    old = _flatten(state, _largest_packed(state, placement))
    layouts = []  # only the trace can tell the layout

    def program(buffers: Buffers, words: Array, loose: Leaves) -> tuple[Buffers, Leaves, Array | None]:
        args = arguments.unpack(words, loose)
        new_state, results = computation.fn(old.unpack(*buffers), *args)
        largest = _largest_packed(new_state, placement)
        new = _flatten(new_state, largest)
        report = _flatten(results, largest)
        new_words, new_loose = new.packing.pack(new.leaves)
        report_words, report_loose = report.packing.pack(report.leaves)
        borrowed = {i: j for i, x in enumerate(report_loose) for j, y in enumerate(new_loose) if x is y}
        layout = Layout(
            arguments=arguments.packing,
            state=new.packing,
            small=is_small(new_state, placement),
            results=report.packing,
            places=report.tree.unflatten(range(len(report.leaves))),
            borrowed=borrowed,
        )
        layouts.append(layout)
        own = [None if i in borrowed else x for i, x in enumerate(report_loose)]
        return (new_words, new_loose), own, report_words

    buffers = old.specs(placement, lambda x: x.sharding if placement.sharded else placement.everywhere)
    args = buffers, *arguments.specs(placement, placement.sharding)
    is_loose = isinstance(state, Loose)
    kernel = Kernel(program, args, placement, computation.donate, is_loose)
    layout = layouts[0]
    if computation.sparse:
        return Trace(kernel, layout, "one thread")
    if not (is_loose or layout.small):
        return Trace(kernel, layout, "little memory")
    return Trace(kernel, layout, "one kernel" if computation.fusable else None)


class _Flat(NamedTuple):
    """A pytree, and how its leaves are packed."""

    leaves: Leaves
    tree: PyTreeDef
    packing: Packing

    def unpack(self, words: Array, loose: Leaves) -> PyTree:
        return self.tree.unflatten(self.packing.unpack(words, loose))

    def specs(self, placement: Placement, sharding: Callable[[AnyArray], Sharding]) -> Buffers:
        """The shapes, types and shardings of its words and its loose arrays."""
        words = jax.ShapeDtypeStruct((self.packing.size,), self.packing.word, sharding=placement.everywhere)
        loose = [self.leaves[index] for index in self.packing.loose]
        return words if self.packing.size else None, [spec(x).update(sharding=sharding(x)) for x in loose]


def _flatten(marked: PyTree, largest: int) -> _Flat:
    """Without the marks `Loose`. Of the other arrays, scalars and those up to `largest` bytes are packed."""

    def is_loose(node: object) -> bool:
        return isinstance(node, Loose)

    packed = []
    for node in jax.tree.leaves(marked, is_loose):
        if is_loose(node):
            packed += [False] * len(jax.tree.leaves(node))
        else:
            packed.append(nbytes(node) <= largest or not node.shape)
    unmarked = jax.tree.map(lambda x: x.tree if is_loose(x) else x, marked, is_leaf=is_loose)
    leaves, tree = jax.tree.flatten(unmarked)
    return _Flat(leaves, tree, Packing(leaves, packed))


def is_small(state: PyTree, placement: Placement) -> bool:
    """Whether a state is packed whole, so that a branch may copy it."""
    return not placement.sharded and sum(map(nbytes, jax.tree.leaves(state))) <= SMALL_STATE


def _largest_packed(state: PyTree, placement: Placement) -> int:
    """In bytes, among a state's leaves and the results beside it."""
    if placement.sharded:
        return 0
    return SMALL_STATE if is_small(state, placement) else _SMALL_LEAF


def _travels_packed(argument: AnyArray) -> bool:
    return isinstance(argument, np.ndarray | np.generic) and argument.nbytes <= _SMALL_LEAF
