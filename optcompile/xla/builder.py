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

from optcompile.base.arrays import AnyArray, Leaves, PyTree, nbytes, spec
from optcompile.base.context import compiling_for, precision, tracing, without_collecting
from optcompile.base.memory import require_bytes
from optcompile.base.modes import ALWAYS, AUTO, NEVER
from optcompile.interpreter import NoRuleError
from optcompile.problem.fingerprint import Key
from optcompile.xla import cache, disk
from optcompile.xla.executable import Buffers, Executable, Layout
from optcompile.xla.interpreted import Interpreted
from optcompile.xla.kernel import Kernel
from optcompile.xla.packing import Packing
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


class Trace(NamedTuple):
    """A computation as a function of buffers: `(state, words, loose) -> (state, loose, words)`."""

    kernel: Kernel
    layout: Layout
    tune: Callable[[Kernel], None]  # chooses what the kernel asks of XLA


def build(computation: Computation, mode: str = ALWAYS) -> tuple[Executable, float]:
    """An executable for this value of the option `compile`, and the seconds spent compiling it now."""
    placement = computation.placement
    leaves, tree = jax.tree.flatten(computation.args)
    kinds = tuple((x.shape, x.dtype, _travels_packed(x) or placement.sharding(x)) for x in leaves)
    key = Key((computation.key, tree, kinds, placement.where, computation.donate, cache.settings()))
    builder = _Builder(key, placement, functools.partial(trace, computation))
    if mode == NEVER:
        return cache.programs.fetch((key, NEVER), builder.interpreted_only), 0.0
    if mode == AUTO and not any(isinstance(x, jax.Array) for x in leaves):
        cached = cache.programs.get(key) or cache.programs.get((key, AUTO))
        if executable := cached or builder.loaded() or builder.interpreted_at_first():
            return executable, 0.0
    return builder.compiled()


class _Builder:
    """The ways to come by the executable for a key. It traces at most once."""

    def __init__(self, key: Key, placement: Placement, trace: Callable[[], Trace]) -> None:
        self.key, self.placement, self._trace = key, placement, trace
        self._began = time.perf_counter()

    @contextlib.contextmanager
    def _tracing(self) -> Iterator[None]:
        with tracing(), compiling_for(self.placement.platform, self.placement.sharded):
            yield

    @functools.cached_property
    def _traced(self) -> Trace:
        with self._tracing(), without_collecting():
            return self._trace()

    @functools.cached_property
    def _entry(self) -> Path | None:
        return disk.entry(self.key, self.placement.devices)

    def _interpreted(self, gives_way: bool) -> Executable:
        kernel, layout, _ = self._traced
        with self._tracing(), without_collecting():
            function = Interpreted(kernel.traced, self.placement, gives_way)
        return Executable(function, layout, one_kernel=False, compile_seconds=0.0, placement=self.placement)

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
        kernel, layout, tune = self._traced
        key, placement, x64, remake = self.key, self.placement, executable.x64, kernel.detached()

        def successor() -> tuple[Executable, float]:
            with precision(x64):
                return _Builder(key, placement, lambda: Trace(remake(), layout, tune)).compiled()

        executable.successor = successor
        return cache.programs.put((key, AUTO), executable)

    def loaded(self) -> Executable | None:
        found = disk.load(self._entry, self.placement.devices)
        return found and self._kept(found[0], *found[1])

    def compiled(self) -> tuple[Executable, float]:
        """From memory, from disk or compiled now; and the seconds spent on the last."""
        if executable := cache.programs.get(self.key) or self.loaded():
            return executable, 0.0
        kernel, layout, tune = self._traced
        tune(kernel)

        def compile_now() -> tuple[Any, tuple[Layout, bool, float]]:
            function = kernel.compile(layout.state.specs if layout.results.size else [])
            scratch = tuple(map(spec, kernel.scratch))
            return function, (
                layout._replace(scratch=scratch),
                kernel.fused,
                time.perf_counter() - self._began,
            )

        devices, entry, found = self.placement.devices, self._entry, None
        callbacks: Sequence[Any] = ()
        with self._tracing():
            # A key that has no name on disk, as with another library's primitives, gives way to the text.
            if entry is None and disk.is_on(devices) and (lowered := kernel.text_key()):
                text, callbacks = lowered
                entry = disk.entry(text, devices)
                found = disk.load(entry, devices, callbacks)
            function, (stored, fused, seconds) = found or disk.stored(entry, compile_now, bool(callbacks))
        executable = self._kept(function, layout._replace(scratch=stored.scratch), fused, seconds)
        return executable, 0.0 if found else seconds

    def _kept(self, function: Any, layout: Layout, one_kernel: bool, seconds: float) -> Executable:
        """In memory, where any interpreter for it gives way at its next call."""
        _check_room(function, self.placement)
        if interpreted := cache.programs.get((self.key, AUTO)):
            interpreted.compiled.budget = 0
        return cache.programs.put(self.key, Executable(function, layout, one_kernel, seconds, self.placement))


def _check_room(compiled: Any, placement: Placement) -> None:
    """Where an array cannot be allocated, XLA may abort the process."""
    if (memory := compiled.memory_analysis()) is not None:
        needed = memory.temp_size_in_bytes + memory.output_size_in_bytes
        advice = "Use fewer unknowns or data, and look in its functions for arrays that broadcast by mistake."
        device = [x for x in placement.devices if x.process_index == jax.process_index()][:1]
        require_bytes(needed, "The problem", "its intermediate arrays and results", advice, device)


def is_small(state: PyTree, placement: Placement) -> bool:
    """Whether a state is packed whole, so that a branch may copy it."""
    return not placement.sharded and sum(map(nbytes, jax.tree.leaves(state))) <= SMALL_STATE


def trace(computation: Computation) -> Trace:
    placement, layouts = computation.placement, []
    leaves, tree = jax.tree.flatten(computation.args + computation.later())
    if refusal := lacking_precision([placement.platform], leaves):
        raise ValueError(refusal)
    arguments = Packing(leaves, [_travels_packed(x) for x in leaves])
    state = computation.state()
    old_leaves, old_tree, old = _packing(state, _largest_packed(state, placement))

    def program(buffers: Buffers, words: AnyArray, loose: Leaves) -> tuple[Buffers, Leaves, AnyArray]:
        args = jax.tree.unflatten(tree, arguments.unpack(words, loose))
        new, results = computation.fn(old_tree.unflatten(old.unpack(*buffers)), *args)
        largest = _largest_packed(new, placement)
        new_leaves, _, packing = _packing(new, largest)
        leaves, structure, report = _packing(results, largest)
        buffers, (words, loose) = packing.pack(new_leaves), report.pack(leaves)
        borrowed = {i: j for i, x in enumerate(loose) for j, y in enumerate(buffers[1]) if x is y}
        places = structure.unflatten(range(len(leaves)))
        layouts.append(Layout(arguments, packing, is_small(new, placement), report, places, borrowed))
        return buffers, [None if i in borrowed else x for i, x in enumerate(loose)], words

    def specs(packing: Packing, leaves: Leaves, sharding: Callable[[AnyArray], Any]) -> Buffers:
        words = jax.ShapeDtypeStruct((packing.size,), packing.word, sharding=placement.everywhere)
        loose = [spec(leaves[index]).update(sharding=sharding(leaves[index])) for index in packing.loose]
        return words if packing.size else None, loose

    buffers = specs(old, old_leaves, lambda x: x.sharding if placement.sharded else placement.everywhere)
    args = buffers, *specs(arguments, leaves, placement.sharding)
    loose = isinstance(state, Loose)
    kernel = Kernel(program, args, placement, computation.donate, loose)
    if computation.sparse:
        return Trace(kernel, layouts[0], Kernel.run_serially)
    if not (loose or layouts[0].small):
        return Trace(kernel, layouts[0], Kernel.save_memory)
    return Trace(kernel, layouts[0], Kernel.try_to_fuse if computation.fusable else lambda _: None)


def _travels_packed(leaf: AnyArray) -> bool:
    return isinstance(leaf, np.ndarray | np.generic) and leaf.nbytes <= _SMALL_LEAF


def _largest_packed(state: PyTree, placement: Placement) -> int:
    """In bytes, among a state's leaves and the results beside it. Scalars are always packed."""
    return SMALL_STATE if is_small(state, placement) else 0 if placement.sharded else _SMALL_LEAF


def _packing(tree: PyTree, largest: int) -> tuple[Leaves, Any, Packing]:
    """The leaves, the structure without any `Loose`, and the packing."""

    def is_loose(node: Any) -> bool:
        return isinstance(node, Loose)

    def packs(node: Any) -> list[bool]:
        if is_loose(node):
            return [False] * len(jax.tree.leaves(node))
        return [nbytes(node) <= largest or not node.shape]

    packed = [flag for node in jax.tree.leaves(tree, is_loose) for flag in packs(node)]
    leaves, structure = jax.tree.flatten(
        jax.tree.map(lambda x: x.tree if is_loose(x) else x, tree, is_leaf=is_loose)
    )
    return leaves, structure, Packing(leaves, packed)
