"""Compile a traced program, tuned for its device. What XLA refuses is compiled plainly.

On a CPU there are three goals:

- One kernel. XLA's runtime dispatches each operation of a loop separately, which is most of a small problem's
  time. A call that is tagged as small is emitted whole instead. The tag can abort the process, so it is used
  only on versions that were tested, and where every primitive is known to be safe.
- One thread, for many short operations, which would spend their time waiting for others.
- Little memory, for a large state. XLA takes its temporaries afresh at each call, and the system clears every
  page of a large block, which can be a third of a slice's time. But XLA also keeps temporaries in a donated
  array that is idle until the end. So such a program gets *scratch* arrays, which last from call to call.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct
from jax.extend.core import JaxprEqn
from jax.stages import Compiled, Lowered

from optcompile.base.arrays import PyTree, nbytes, raw
from optcompile.base.primitives import CUSTOM_RULES
from optcompile.problem.fingerprint import equations
from optcompile.problem.jaxprs import rewritten, without_rule
from optcompile.xla import internals
from optcompile.xla.executable import word_type
from optcompile.xla.placement import Placement

Goal = Literal["one kernel", "one thread", "little memory"] | None

_LARGEST_ARRAY = 1 << 16  # elements; beyond it dispatch is cheap beside the work, which threads can share
_LARGEST_PRODUCT = 1 << 12  # multiplications in a matrix product; beyond it the library's kernels win
_LONGEST_PLAIN_SUM = 1 << 12  # elements; a longer sum is made in blocks, to limit rounding
_ANY_SIZE = frozenset(  # these only hold other operations, or move data
    {"while", "scan", "cond", "jit", "closed_call", "eval_jaxpr", "dynamic_update_slice", "concatenate"}
)

_SHORTEST_SCRATCH = 1 << 25  # bytes in an array; the C library reuses shorter blocks by itself
_MOST_SCRATCH = 12  # arrays; more temporaries are not vectors, and would not repay a second compilation


class Tuning(NamedTuple):
    """What is asked of XLA."""

    options: dict[str, Any]
    fused: bool = False  # whether the program is tagged as one kernel
    scratch: tuple[ShapeDtypeStruct, ...] = ()  # if any, they are its first argument and its first result


class Kernel:
    """`fn(state, *args) -> (state, results, words)`, traced for arguments of given types and devices.

    Args:
        donate: Whether a call consumes the state.
        loose: Whether the state is a list of arrays as they came. Each then reaches the results, and the new
            state may lie otherwise on a mesh.
    """

    def __init__(
        self,
        fn: Callable[..., PyTree],
        args: tuple[PyTree, ...],
        placement: Placement,
        donate: bool,
        loose: bool,
    ) -> None:
        self._args = args
        self._placement = placement
        self._donate = donate
        self._loose = loose
        self._on_cpu = placement.platform == "cpu" and not placement.sharded
        self._inner = jax.jit(fn)
        self._lowered: Lowered | None = None  # by `text_key`, for the first compilation
        self.traced = self._inner.trace(*args)

    def detached(self) -> Callable[[], "Kernel"]:
        """Makes this kernel again, from its jaxpr. Unlike `fn`, that holds no data and reads no global."""
        closed = self.traced.jaxpr
        results = self.traced.out_tree
        if any(x.primitive.name in CUSTOM_RULES for x in equations(closed)):
            closed = rewritten(closed, without_rule)

        def program(*args: PyTree) -> PyTree:
            return results.unflatten(jax.core.eval_jaxpr(closed.jaxpr, closed.consts, *jax.tree.leaves(args)))

        return functools.partial(Kernel, program, self._args, self._placement, self._donate, self._loose)

    def tuning(self, goal: Goal) -> Tuning:
        usual = Tuning(internals.ONE_GRAPH if self._placement.makes_graphs else {})
        if not self._on_cpu or goal is None:
            return usual
        found = list(equations(self.traced.jaxpr))
        if goal == "little memory":  # the library stores its scalar operands as arrays
            library = {} if any(map(_needs_library, found)) else internals.NO_LIBRARY
            return Tuning(internals.LEAST_MEMORY | library)
        serial = internals.serial_options(sums_in_blocks=any(map(_is_long_sum, found)))
        if goal == "one thread":
            return Tuning(serial | internals.LEAST_MEMORY)
        has_loop = any(x.primitive.name in ("while", "scan") for x in found)
        if has_loop and internals.can_fuse() and all(map(_fits_in_one_kernel, found)):
            return Tuning(serial, fused=True)
        return usual

    def lower(self, tuning: Tuning) -> Lowered:
        def optcompile_program(*args: PyTree) -> PyTree:
            return self._as_one_kernel(*args) if tuning.fused else self._inner(*args)

        def optcompile_program_with_scratch(scratch: list[Array], *args: PyTree) -> PyTree:
            results = self._inner(*args)
            words = results[-1]  # the last results, so that each array is idle until then
            return [jnp.full_like(x, words[0] + index) for index, x in enumerate(scratch)], results

        everywhere = self._placement.everywhere
        if tuning.scratch:
            program = jax.jit(optcompile_program_with_scratch, donate_argnums=(0, 1), keep_unused=True)
            return program.trace([x.update(sharding=everywhere) for x in tuning.scratch], *self._args).lower()
        settings: dict[str, Any] = {"donate_argnums": (0,) if self._donate else (), "keep_unused": True}
        if self._placement.sharded:
            arrays = None if self._loose else [x.sharding for x in self._args[0][1]]
            settings["out_shardings"] = (everywhere, arrays), None, everywhere
        return jax.jit(optcompile_program, **settings).trace(*self._args).lower()

    def _as_one_kernel(self, *args: PyTree) -> PyTree:
        """An operand that XLA finds dead in a tagged call aborts it. So a further word depends on each."""

        def restored(like: ShapeDtypeStruct, array: Array | None) -> Array:
            return jnp.zeros(like.shape, like.dtype) if array is None else array

        def kernel(state: PyTree, *args: PyTree) -> PyTree:
            *results, words = self._inner(*jax.tree.map(restored, self._args, (state, *args)))
            operands = args if self._loose else (state, args)  # XLA would copy a loose state that is read
            nonzero = sum((jnp.ravel(raw(x))[0] != 0).astype(np.int32) for x in jax.tree.leaves(operands))
            word = jnp.asarray(nonzero, word_type())[None]
            return *results, word if words is None else jnp.concatenate([words, word])

        nonempty = jax.tree.map(lambda x: x if x.size else None, args)  # an empty operand is always dead
        *results, words = jax.jit(kernel)(*nonempty)
        return *results, internals.as_one_kernel(words)

    def text_key(self, tuning: Tuning) -> tuple[Hashable, Sequence[Any]] | None:
        """All that XLA would be given, and the Python callbacks, which the text only numbers.

        None if those may not be left out of a stored program.
        """
        self._lowered = lowered = self.lower(tuning)
        text = lowered.as_text()
        key = text, lowered.in_tree, lowered.out_tree, tuple(tuning.options.items())
        callbacks = internals.reattachable_callbacks(self.traced.jaxpr, lowered) if "callback" in text else ()
        return None if callbacks is None else (key, callbacks)

    def compile(self, tuning: Tuning) -> tuple[Compiled, Tuning]:
        """Also returns what XLA has accepted."""
        if tuning.options:
            with contextlib.suppress(jax.errors.JaxRuntimeError):
                compiled = self._compile(tuning)
                if tuning.options is not internals.ONE_GRAPH or internals.graphs_are_sound(compiled):
                    return compiled, tuning
        plain = Tuning({}, scratch=tuning.scratch)
        return self._compile(plain), plain

    def compile_with_scratch(
        self, tuning: Tuning, state: Sequence[ShapeDtypeStruct]
    ) -> tuple[Compiled, Tuning]:
        """As `compile`, and again with scratch if the arrays of this new state are long enough."""
        first = self.compile(tuning)
        scratch = _scratch_for(first[0], state) if self._on_cpu and self._donate else ()
        if not scratch:
            return first
        second = self.compile(tuning._replace(scratch=scratch))
        moved = _temporary_bytes(first[0]) - _temporary_bytes(second[0])
        is_used = moved > 0 and moved >= sum(map(nbytes, scratch[1:]))  # all but perhaps one array
        return second if is_used else first

    def _compile(self, tuning: Tuning) -> Compiled:
        lowered = self._lowered or self.lower(tuning)
        self._lowered = None
        if self._placement.platform == "cpu":
            internals.drop_precisions(lowered)
        return lowered.compile(compiler_options=tuning.options)


def _temporary_bytes(compiled: Any) -> int:
    return compiled.memory_analysis().temp_size_in_bytes


def _scratch_for(compiled: Compiled, state: Sequence[ShapeDtypeStruct]) -> tuple[ShapeDtypeStruct, ...]:
    """Arrays for the temporaries, which tend to be as long as the state's vectors."""
    sizes = [nbytes(x) for x in state if jnp.issubdtype(x.dtype, jnp.inexact)]
    size = min((x for x in sizes if x >= _SHORTEST_SCRATCH), default=0)
    if not size:
        return ()
    count = _temporary_bytes(compiled) // size
    array = ShapeDtypeStruct((math.ceil(size / word_type().itemsize),), word_type())
    return (array,) * count if count <= _MOST_SCRATCH else ()


def _fits_in_one_kernel(equation: JaxprEqn) -> bool:
    name = equation.primitive.name
    if name == "dot_general":
        limit = _LARGEST_ARRAY if _has_vector_operand(equation) else _LARGEST_PRODUCT
        return _size(equation.outvars[0]) * _contracted(equation) <= limit
    if name not in internals.FUSABLE:
        return False
    return name in _ANY_SIZE or all(_size(x) <= _LARGEST_ARRAY for x in equation.outvars)


def _needs_library(equation: JaxprEqn) -> bool:
    name = equation.primitive.name
    return name == "conv_general_dilated" or (name == "dot_general" and not _has_vector_operand(equation))


def _is_long_sum(equation: JaxprEqn) -> bool:
    if equation.primitive.name != "reduce_sum":
        return False
    return _size(equation.invars[0]) > _LONGEST_PLAIN_SUM * _size(equation.outvars[0])


def _contracted(product: Any) -> int:
    """The terms in each sum of a `dot_general`."""
    (axes, _), _ = product.params["dimension_numbers"]
    return math.prod(product.invars[0].aval.shape[axis] for axis in axes)


def _has_vector_operand(product: JaxprEqn) -> bool:
    return any(_size(x) == _contracted(product) for x in product.invars)


def _size(variable: Any) -> int:
    return variable.aval.size
