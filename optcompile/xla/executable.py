"""An executable as its callers see it: packed arguments in, a state and packed results out.

A call costs more with every array that crosses it. So small arrays are *packed* into one vector of integer
*words*, and only the others are passed as they are, or *loose*. Integers keep every bit, whatever the device
does to subnormal numbers and NaNs.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct, lax
from jax.stages import Compiled, Traced

from optcompile.base.arrays import (
    AnyArray,
    Leaves,
    PyTree,
    cast,
    is_key,
    real_dtype,
    real_size,
    spec,
    zeros_like,
)
from optcompile.base.context import precision
from optcompile.base.hints import stack_scalars
from optcompile.base.memory import has_room
from optcompile.interpreter import NoRuleError, Program, WorkLimitError
from optcompile.xla.placement import Placement, aligned, copied

if TYPE_CHECKING:
    from optcompile.xla.slices import Pace

Buffers = tuple[Any, ...]  # words and loose arrays; after a call that has scratch, that too

# Packing

_INTEGERS = {size: np.dtype(f"int{8 * size}") for size in (1, 2, 4, 8)}


def word_type() -> np.dtype:
    return np.dtype(jax.dtypes.canonicalize_dtype(np.int64))


class Packing:
    """How a list of arrays becomes a vector of words, and a list of those that stay loose.

    Each real number takes one word. Random keys and empty arrays always stay loose.
    """

    def __init__(self, specs: Sequence[AnyArray], packed: Sequence[bool]) -> None:
        self.word = word_type()
        self.specs = list(map(spec, specs))
        self.loose: list[int] = []
        # Scalars come first, in their order, and then the arrays of each type: each group is one operation.
        self._scalars: list[int] = []
        self._by_type: dict[np.dtype, list[int]] = {}
        for index, like in enumerate(self.specs):
            if not (packed[index] and like.size) or is_key(like):
                self.loose.append(index)
            elif like.shape or like.dtype.kind == "c":
                self._by_type.setdefault(like.dtype, []).append(index)
            else:
                self._scalars.append(index)
        places: dict[int, slice | int] = {index: place for place, index in enumerate(self.loose)}
        self.size = 0
        for index in itertools.chain(self._scalars, *self._by_type.values()):
            places[index] = slice(self.size, self.size + real_size(self.specs[index]))
            self.size += real_size(self.specs[index])
        self.places = [places[index] for index in range(len(self.specs))]  # in the words, or among the loose

    def pack(self, leaves: Sequence[Array]) -> tuple[Array | None, list[Array]]:
        """In a trace. Where there would be no words, they are None."""
        scalars = [jnp.asarray(leaves[index]) for index in self._scalars]
        groups = [[jnp.asarray(leaves[index]) for index in group] for group in self._by_type.values()]
        words = [stack_scalars([self._words(x) for x in scalars])] if scalars else []
        words += [self._words(lax.concatenate([x.ravel() for x in group], 0)) for group in groups]
        return lax.concatenate(words, 0) if self.size else None, [leaves[index] for index in self.loose]

    def _words(self, numbers: Array) -> Array:
        if numbers.dtype.kind == "c":
            numbers = jnp.stack([numbers.real, numbers.imag], axis=-1).ravel()
        if numbers.dtype.kind not in "bi":
            numbers = lax.bitcast_convert_type(numbers, _bits(numbers.dtype))
        return cast(numbers, self.word)

    def unpack(self, words: Array, loose: Sequence[Array]) -> list[Array]:
        """In a trace."""

        def array(like: ShapeDtypeStruct, place: slice) -> Array:
            piece = lax.slice(words, (place.start,), (place.stop,))
            if like.dtype.kind in "bi":
                return cast(piece, like.dtype).reshape(like.shape)
            real = real_dtype(like.dtype) if like.dtype.kind == "c" else like.dtype
            piece = lax.bitcast_convert_type(cast(piece, _bits(real)), real)
            piece = lax.complex(piece[::2], piece[1::2]) if like.dtype.kind == "c" else piece
            return piece.reshape(like.shape)

        pairs = zip(self.specs, self.places, strict=True)
        return [array(like, place) if isinstance(place, slice) else loose[place] for like, place in pairs]

    def write(self, words: bytearray, leaves: Sequence[AnyArray], first: int = 0) -> list[AnyArray]:
        """On the host, pack some leaves from this index on. Returns those that stay loose."""
        loose = []
        width = self.word.itemsize
        for leaf, place in zip(leaves, self.places[first:], strict=False):
            if type(place) is not slice:
                loose.append(leaf)
                continue
            array = np.asarray(leaf)
            if array.itemsize != width or array.dtype.kind == "c":
                flat = array.ravel()
                array = (flat if flat.dtype.kind in "bi" else flat.view(_bits(flat.dtype))).astype(self.word)
            words[place.start * width : place.stop * width] = array.tobytes()
        return loose

    def pack_on_host(self, leaves: Sequence[AnyArray]) -> tuple[np.ndarray | None, list[AnyArray]]:
        words = bytearray(self.size * self.word.itemsize)
        loose = self.write(words, leaves)
        return self.as_array(words), loose

    def as_array(self, words: bytearray) -> np.ndarray | None:
        return np.frombuffer(words, self.word) if self.size else None

    def read(self, index: int, words: np.ndarray) -> np.ndarray:
        """A writable copy of one packed array."""
        like = self.specs[index]
        piece = words[self.places[index]]
        if like.dtype.kind in "bi":
            return piece.astype(like.dtype).reshape(like.shape)
        return piece.astype(_bits(like.dtype)).view(like.dtype).reshape(like.shape)


def _bits(dtype: np.dtype) -> np.dtype:
    """The integer type as wide as one real number of `dtype`."""
    return _INTEGERS[dtype.itemsize // 2 if dtype.kind == "c" else dtype.itemsize]


# Calling

_POLLS = 300  # under 0.1 ms; to sleep and be woken would add a tenth to a small solve


class Layout(NamedTuple):
    """How arrays lie in an executable's buffers."""

    arguments: Packing
    state: Packing  # the new one
    small: bool  # whether all of that is packed, random keys aside
    results: Packing
    places: PyTree  # the results, with each array's number in its place
    borrowed: dict[int, int]  # loose results that are the new state's own arrays
    scratch: tuple[ShapeDtypeStruct, ...] = ()  # what the temporaries are kept in


class Arguments(NamedTuple):
    """The first `filled` arrays of a call, packed and placed."""

    words: Any  # a `bytearray`, until they are `placed`
    loose: Leaves
    filled: int


class Outputs:
    """The results of a call. Reading one waits for the device."""

    __slots__ = ("layout", "loose", "words")

    def __init__(self, layout: Layout, loose: Leaves, words: AnyArray) -> None:
        self.layout = layout
        self.loose = loose
        self.words = words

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
    """Problems that compute the same thing share one, so it holds none of their inputs.

    Attributes:
        pace: As last measured, for whoever slices a run.
        state_structure: That of the state's leaves, once someone has had to find it.
        spare: A finished state, to be overwritten.
        successor: Where `run` may give way, it returns the compiled executable and the seconds that it took.
    """

    compiled: "Compiled | Interpreted"
    layout: Layout
    placement: Placement
    one_kernel: bool = False
    compile_seconds: float = 0.0
    pace: "Pace | None" = None
    state_structure: Any = None
    spare: list[Buffers] = dataclasses.field(default_factory=list)
    successor: Callable[[], tuple["Executable", float]] | None = None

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
        packing = self.layout.arguments
        place = self.placement.resident if lasting else self.placement.passed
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
        shardings: PyTree = self.compiled.output_shardings
        return (shardings[1] if self.layout.scratch else shardings)[0]

    def state_specs(self) -> list[ShapeDtypeStruct]:
        """The shapes, types and shardings of the new state's leaves."""
        packing = self.layout.state
        shardings = self._state_shardings[1]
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
        packing = self.layout.state
        words = np.array(buffers[0])
        places = enumerate(packing.places)
        return [buffers[1][at] if isinstance(at, int) else packing.read(index, words) for index, at in places]

    def blank_state(self) -> Buffers:
        """Buffers for a call that only overwrites them."""
        try:
            return self.spare.pop()
        except IndexError:
            return self.state_from([zeros_like(like) for like in self.layout.state.specs])


# Interpreting until compiling pays

# The time of a compilation, in interpreted operations. It lies between those of JAX 0.10 and 0.12.
_COMPILING_ANYTHING = 50_000
_COMPILING_AN_EQUATION = 800
_SHARE = 0.25  # the share of that time which is spent interpreting first
_ARRAYS_AT_ONCE = 4  # an operation's operands, its result and a temporary
_CALL = 500  # operations, which stand for the host's work on each call


class Interpreted:
    """The interpreter in the place of a compiled function. It takes the same buffers, but consumes none.

    Args:
        gives_way: Whether to give way to XLA once that pays. A call then raises `WorkLimitError`, and the
            caller repeats it compiled.

    Attributes:
        budget: The work of all calls together, after which it gives way.
    """

    def __init__(self, traced: Traced, placement: Placement, gives_way: bool) -> None:
        if placement.sharded:
            raise NoRuleError("arrays on several devices")
        if placement.platform != "cpu":
            raise NoRuleError(f"arrays on {placement.where}")
        self.program = Program(traced.jaxpr)
        if not has_room(_ARRAYS_AT_ONCE * self.program.largest):  # XLA may never have to store them
            raise NoRuleError(f"arrays of {self.program.largest / 1e9:,.1f} GB in this memory")
        self._results = traced.out_tree
        self._placement = placement
        self.output_shardings = self._results.unflatten([placement.everywhere] * self._results.num_leaves)
        compiling = _COMPILING_ANYTHING + _COMPILING_AN_EQUATION * self.program.equations
        self.budget = _SHARE * compiling if gives_way else math.inf

    def __call__(self, *arguments: PyTree) -> PyTree:
        self.budget -= _CALL
        left = self.budget - self.program.work
        if left <= 0:
            raise WorkLimitError
        # Repeating a call would repeat its callbacks, which may be slow, so such a call may run over.
        limit = left + self.budget / _SHARE if self.program.calls_back else left
        state, loose, words = self._results.unflatten(self.program(jax.tree.leaves(arguments), limit))
        state, loose = jax.device_put((state, loose), self._placement.everywhere, may_alias=False)
        return state, loose, words
