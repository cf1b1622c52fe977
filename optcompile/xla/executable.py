"""An executable as its callers see it: packed arguments in, a state and packed results out."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from optcompile.base.arrays import AnyArray, Leaves, PyTree, spec, zeros_like
from optcompile.base.context import precision
from optcompile.xla.interpreted import Interpreted
from optcompile.xla.packing import Packing
from optcompile.xla.placement import Placement, aligned, copied

_POLLS = 300  # under 0.1 ms; to sleep and be woken would add a tenth to a small solve

Buffers = tuple[Any, ...]  # words and loose arrays; after a call that has scratch, that too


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

    def __init__(self, layout: Layout, loose: Leaves, words: AnyArray) -> None:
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

    def array(self, place: int) -> AnyArray:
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
    successor: Any = (
        None  # where `run` may give way: returns the compiled executable, and the seconds it took
    )

    @functools.cached_property
    def x64(self) -> bool:
        return self.layout.arguments.word.itemsize == 8

    @functools.cached_property
    def interpreted(self) -> bool:
        return isinstance(self.compiled, Interpreted)

    def prepare(
        self, arrays: Sequence[AnyArray], first: Arguments | None = None, lasting: bool = True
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
