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

from optcompile.base.arrays import Array, Leaves, PyTree, nbytes, spec, zeros_like
from optcompile.base.context import compiling_for, precision, tracing, without_collecting
from optcompile.base.memory import require_bytes
from optcompile.base.modes import ALWAYS, AUTO, NEVER
from optcompile.interpreter import NoRuleError
from optcompile.problem.fingerprint import Key
from optcompile.xla import cache, disk
from optcompile.xla.interpreted import Interpreted
from optcompile.xla.kernel import Kernel
from optcompile.xla.packing import Packing
from optcompile.xla.placement import Placement, aligned, copied, lacking_precision

SMALL_STATE = 256_000  # bytes, up to which a state is one vector of words
_SMALL_LEAF = 4_096  # bytes; packing more than this costs as much as passing it
_POLLS = 300  # under 0.1 ms; to sleep and be woken would add a tenth to a small solve

Buffers = tuple[Any, ...]  # words and loose arrays; after a call that has scratch, that too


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


class Layout(NamedTuple):
    """How arrays lie in an executable's buffers."""

    arguments: Packing
    state: Packing  # the new one
    small: bool  # whether all of that is packed, random keys aside
    results: Packing
    places: PyTree  # the results, with each array's number in its place
    borrowed: dict[int, int]  # loose results that are the new state's own arrays
    scratch: tuple[Any, ...] = ()  # the shapes of what the temporaries are kept in


class Arguments(NamedTuple):
    """The first `filled` arrays of a call, packed and placed."""

    words: Any  # a `bytearray`, until they are `placed`
    loose: Leaves
    filled: int


class Outputs:
    """The results of a call. Reading one waits for the device."""

    __slots__ = ("layout", "loose", "words")

    def __init__(self, layout: Layout, loose: Leaves, words: Array) -> None:
        self.layout, self.loose, self.words = layout, loose, words

    def _host_words(self) -> np.ndarray:
        if type(self.words) is not np.ndarray:
            for _ in range(_POLLS):
                if self.words.is_ready():
                    break
            self.words = np.asarray(self.words)
        return self.words

    def integer(self, place: int) -> int:
        return self._host_words().item(self.layout.results.places[place].start)  # type: ignore[union-attr]

    def array(self, place: int) -> Array:
        """A NumPy array of its own if it was packed, else the one on the device."""
        at = self.layout.results.places[place]
        return self.loose[at] if type(at) is int else self.layout.results.read(place, self._host_words())

    def all(self) -> PyTree:
        return jax.tree.map(self.array, self.layout.places)

    def with_borrowed(self, state: Buffers, copy: bool) -> "Outputs":
        """With the results that are the state's own, or with copies of them if it is to be overwritten."""
        loose = list(self.loose)
        for index, place in self.layout.borrowed.items():
            loose[index] = copied(state[1][place]) if copy else state[1][place]
        return Outputs(self.layout, loose, self.words)


@dataclasses.dataclass(eq=False)
class Executable:
    """Problems that compute the same thing share one, so it holds none of their inputs."""

    compiled: Any  # or `Interpreted`, in its place
    layout: Layout
    one_kernel: bool
    compile_seconds: float
    placement: Placement
    pace: Any = None  # as last measured, for whoever slices a run
    spare: list[Buffers] = dataclasses.field(default_factory=list)  # a finished state, to be overwritten

    @functools.cached_property
    def x64(self) -> bool:
        return self.layout.arguments.word.itemsize == 8

    @functools.cached_property
    def interpreted(self) -> bool:
        return isinstance(self.compiled, Interpreted)

    def prepare(
        self, arrays: Sequence[Array], first: Arguments | None = None, lasting: bool = True
    ) -> Arguments:
        """Arguments: any `first` ones, then these. Arrays that are `lasting` never change."""
        packing, place = self.layout.arguments, self.placement.resident if lasting else self.placement.passed
        words, loose, filled = first or (bytearray(packing.size * packing.word.itemsize), [], 0)
        words = words[:]
        loose = loose + [place(x, self.x64) for x in packing.write(words, arrays, filled)]
        return Arguments(words, loose, filled + len(arrays))

    def controlled(self, arguments: Arguments, controls: Sequence[int]) -> Arguments:
        """With `controls` in the place of the first arguments, which must be integers."""
        leading = np.array(controls, self.layout.arguments.word).tobytes()
        return arguments._replace(words=bytearray(leading) + arguments.words[len(leading) :])

    def placed(self, arguments: Arguments) -> Arguments:
        """With the words on the device."""
        words = self.layout.arguments.as_array(arguments.words)
        with precision(self.x64):
            return arguments._replace(words=jax.tree.map(self.placement.put, words))

    def run(self, state: Buffers, arguments: Arguments) -> tuple[Buffers, Outputs]:
        """One call. Under `"auto"` the interpreter may raise `WorkLimitError`, and leave the state whole."""
        words = (self.placed(arguments) if self.placement.sharded else arguments).words
        if type(words) is bytearray:  # the call moves them faster than `placed` does
            words = self.layout.arguments.as_array(words)
        with jax.enable_x64(self.x64):
            if not self.layout.scratch:
                state, loose, results = self.compiled(state[:2], words, arguments.loose)
                return state, Outputs(self.layout, loose, results)
            scratch, (state, loose, results) = self.compiled(
                self._scratch(state), state[:2], words, arguments.loose
            )
        return (*state, scratch), Outputs(self.layout, loose, results)

    def _scratch(self, state: Buffers) -> Leaves:
        """It goes with the state, so that the executable keeps nothing of a solve."""
        if len(state) > 2 and tuple(map(spec, state[2])) == self.layout.scratch:
            return state[2]
        return [copied(self.placement.put(aligned(like))) for like in self.layout.scratch]

    @property
    def _state_shardings(self) -> Buffers:
        shardings = self.compiled.output_shardings
        return (shardings[1] if self.layout.scratch else shardings)[0]

    def state_specs(self) -> Leaves:
        """The shapes, types and shardings of the new state's leaves."""
        packing, shardings = self.layout.state, self._state_shardings[1]
        where = (shardings[at] if type(at) is int else self.placement.everywhere for at in packing.places)
        return [x.update(sharding=sharding) for x, sharding in zip(packing.specs, where, strict=True)]

    def state_from(self, leaves: Leaves) -> Buffers:
        """Buffers of its own for the leaves of a state."""
        buffers = self.layout.state.pack_on_host(leaves)
        with precision(self.x64):
            placed = jax.tree.map(self.placement.put, buffers, self._state_shardings)
            return jax.block_until_ready(copied(placed))

    def state_leaves(self, buffers: Buffers) -> Leaves:
        """The leaves of a state. Loose ones are the buffers themselves, valid until the next call."""
        packing, words = self.layout.state, np.array(buffers[0])
        places = enumerate(packing.places)
        return [buffers[1][at] if isinstance(at, int) else packing.read(index, words) for index, at in places]

    def blank_state(self) -> Buffers:
        """Buffers for a call that only overwrites them."""
        try:
            return self.spare.pop()
        except IndexError:
            return self.state_from([zeros_like(like) for like in self.layout.state.specs])


def code_of(fn: Callable[..., Any]) -> Hashable:
    """For a key: a function of ours without data, or a `functools.partial` of one with plain arguments."""
    return (fn.func, *fn.args) if isinstance(fn, functools.partial) else fn


def build(computation: Computation, mode: str = ALWAYS) -> tuple[Executable, float]:
    """An executable for this value of the option `compile`, and the seconds spent compiling it now."""
    builder = _Builder(computation)
    if mode == NEVER:
        return cache.programs.fetch((builder.key, NEVER), builder.interpreted_or_refused), 0.0
    executable = cache.programs.get(builder.key)
    if executable is None and mode == AUTO and not builder.has_jax_arrays:
        executable = cache.programs.get((builder.key, AUTO)) or builder.loaded() or builder.provisional()
    return executable or builder.loaded() or builder.compiled(), builder.compile_seconds


class _Builder:
    """The ways to come by a computation's executable. It traces at most once."""

    def __init__(self, computation: Computation) -> None:
        self.computation = computation
        self.placement = placement = computation.placement
        leaves, tree = jax.tree.flatten(computation.args)
        kinds = tuple((x.shape, x.dtype, _travels_packed(x) or placement.sharding(x)) for x in leaves)
        self.key = Key((computation.key, tree, kinds, placement.where, computation.donate, cache.settings()))
        self.has_jax_arrays = any(isinstance(x, jax.Array) for x in leaves)
        self.compile_seconds = 0.0
        self._began = time.perf_counter()

    @contextlib.contextmanager
    def _tracing(self) -> Iterator[None]:
        with tracing(), compiling_for(self.placement.platform, self.placement.sharded):
            yield

    @functools.cached_property
    def _traced(self) -> tuple[Kernel, Layout]:
        with self._tracing(), without_collecting():
            return trace(self.computation)

    @functools.cached_property
    def _entry(self) -> Path | None:
        return disk.entry(self.key, self.placement.devices)

    def _interpreted(self, impatient: bool) -> Executable:
        kernel, layout = self._traced
        with self._tracing(), without_collecting():
            function = Interpreted(kernel.traced, self.placement, impatient)
        _require_room(function.program.largest, self.placement)
        return Executable(function, layout, one_kernel=False, compile_seconds=0.0, placement=self.placement)

    def interpreted_or_refused(self) -> Executable:
        try:
            return self._interpreted(impatient=False)
        except NoRuleError as error:
            raise ValueError(
                f"compile='never' cannot be honoured, since the interpreter cannot run {error}. "
                "Use compile='auto', which compiles what it cannot interpret."
            ) from None

    def provisional(self) -> Executable | None:
        """The interpreter until compiling pays, if it has a rule for everything."""
        try:
            return cache.programs.put((self.key, AUTO), self._interpreted(impatient=True))
        except NoRuleError:
            return None

    def loaded(self) -> Executable | None:
        found = disk.load(self._entry, self.placement.devices)
        return found and self._kept(found[0], *found[1])

    def compiled(self) -> Executable:
        """If its key has no name on disk, as with another library's primitives, its text stands in."""
        kernel, layout = self._traced
        tune(kernel, layout, self.computation)
        devices, entry = self.placement.devices, self._entry

        def compile_now() -> tuple[Any, tuple[Layout, bool, float]]:
            function = kernel.compile(layout.state.specs if layout.results.size else [])
            self.compile_seconds = time.perf_counter() - self._began
            scratch = tuple(map(spec, kernel.scratch))
            return function, (layout._replace(scratch=scratch), kernel.fused, self.compile_seconds)

        found = None
        with self._tracing():
            if entry is None and disk.is_on(devices) and (text := kernel.text_key()):
                entry = disk.entry(text, devices)
                found = disk.load(entry, devices)
            function, (stored, fused, seconds) = found or disk.stored(entry, compile_now)
        return self._kept(function, layout._replace(scratch=stored.scratch), fused, seconds)

    def _kept(self, function: Any, layout: Layout, one_kernel: bool, seconds: float) -> Executable:
        """In memory, where it supersedes the interpreter."""
        if (memory := function.memory_analysis()) is not None:
            _require_room(memory.temp_size_in_bytes + memory.output_size_in_bytes, self.placement)
        if provisional := cache.programs.get((self.key, AUTO)):
            provisional.compiled.budget = 0
        return cache.programs.put(self.key, Executable(function, layout, one_kernel, seconds, self.placement))


def _require_room(needed: int, placement: Placement) -> None:
    """Where an array cannot be allocated, XLA may abort the process."""
    advice = "Use fewer unknowns or data, and look in its functions for arrays that broadcast by mistake."
    device = [x for x in placement.devices if x.process_index == jax.process_index()][:1]
    require_bytes(needed, "The problem", "its intermediate arrays and results", advice, device)


def is_small(state: PyTree, placement: Placement) -> bool:
    """Whether a state is packed whole, so that a branch may copy it."""
    return not placement.sharded and sum(map(nbytes, jax.tree.leaves(state))) <= SMALL_STATE


def trace(computation: Computation) -> tuple[Kernel, Layout]:
    """The computation as a function of buffers: `(state, words, loose) -> (state, loose, words)`."""
    placement, layouts = computation.placement, []
    leaves, tree = jax.tree.flatten(computation.args + computation.later())
    if refusal := lacking_precision([placement.platform], leaves):
        raise ValueError(refusal)
    arguments = Packing(leaves, [_travels_packed(x) for x in leaves])
    state = computation.state()
    old_leaves, old_tree, old = _packing(state, _largest_packed(state, placement))

    def program(buffers: Buffers, words: Array, loose: Leaves) -> tuple[Buffers, Leaves, Array]:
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

    def specs(packing: Packing, leaves: Leaves, sharding: Callable[[Array], Any]) -> Buffers:
        words = jax.ShapeDtypeStruct((packing.size,), packing.word, sharding=placement.everywhere)
        loose = [spec(leaves[index]).update(sharding=sharding(leaves[index])) for index in packing.loose]
        return words if packing.size else None, loose

    buffers = specs(old, old_leaves, lambda x: x.sharding if placement.sharded else placement.everywhere)
    args = buffers, *specs(arguments, leaves, placement.sharding)
    return Kernel(program, args, placement, computation.donate, isinstance(state, Loose)), layouts[0]


def tune(kernel: Kernel, layout: Layout, computation: Computation) -> None:
    """Choose what the kernel asks of XLA."""
    large = not (kernel.loose or layout.small)
    if computation.sparse:
        kernel.run_serially()
    elif large:
        kernel.save_memory()
    elif computation.fusable:
        kernel.try_to_fuse()


def _travels_packed(leaf: Array) -> bool:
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
