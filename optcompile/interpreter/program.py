"""`Program`: a jaxpr with a NumPy function in the place of each equation."""

import contextlib
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from optcompile.base.arrays import AnyArray, is_key, nbytes
from optcompile.base.primitives import is_jax_primitive
from optcompile.interpreter import control, elementwise, indexing, linalg, randomness, reductions
from optcompile.interpreter.blocks import RUN, Block, Run, Step, as_value, like_of, picker
from optcompile.interpreter.flattening import Flattened, Node
from optcompile.interpreter.values import NoRuleError, Operation, Rule, Types, Value

RULES: dict[str, Rule] = {
    **elementwise.RULES,
    **indexing.RULES,
    **reductions.RULES,
    **linalg.RULES,
    **randomness.RULES,
    "platform_index": lambda types, platforms: lambda: np.int32(control.cpu_branch(platforms)),
}

# Parameters that change no value on one CPU. A rule must take any other, so that a new one means compiling.
_IDLE = frozenset(
    {"accuracy", "indices_are_sorted", "out_sharding", "sharding", "unique_indices", "weak_type"}
)

_ELEMENTS_PER_OPERATION = 1000  # NumPy gets through these in the time that it takes to start an operation
_FREED_FROM = 1 << 12  # elements; a smaller array keeps its slot until its block ends


class Program:
    """It keeps nothing of the jaxpr but its constants and callbacks. Threads may share it.

    Args:
        closed: The jaxpr.
        watch: Returns what to run in the place of a node's operation.

    Attributes:
        equations: How many it has, at every depth.
        calls_back: Whether any is a callback.
        largest: The bytes of the largest array that it makes.
        work: Of all its calls so far, in operations on small arrays. One takes about a microsecond.

    Raises:
        NoRuleError: If it cannot be interpreted.
    """

    def __init__(self, closed: Any, watch: Callable[[Operation, Node], Operation] | None = None) -> None:
        self.equations, self.largest, self.work = 0, 0, 0.0
        self.calls_back = False
        self._watch = watch
        self._inputs, self._outputs = list(closed.in_avals), list(closed.out_avals)
        for aval in self._inputs + self._outputs:
            like_of(aval)
        self._block = self._prepare((), closed)

    def __call__(self, arguments: Sequence[AnyArray], limit: float = math.inf) -> list[AnyArray]:
        """The results, as new NumPy arrays, or JAX's if they are random keys.

        Raises:
            WorkLimitError: Where the work of this call would pass the limit.
        """
        run = Run(limit)
        try:
            with run.silently():
                results = self._block(run, list(map(as_value, arguments, self._inputs)))
        finally:
            self.work += run.work
        return list(map(_as_array, results, self._outputs))

    def _prepare(self, callers: tuple[Any, ...], closed: Any) -> Block:
        flat = Flattened(closed, callers)
        slots: list[Value] = [None] * flat.size
        for slot in flat.constants.keys() & flat.last_reader.keys():
            slots[slot] = as_value(*flat.constants[slot])
        steps, work, large = [], 1.0, set()
        for node in flat.nodes:
            equation = node.equation
            types = Types(
                [like_of(x.aval) for x in equation.invars], [like_of(x.aval) for x in equation.outvars]
            )
            steps.append(self._step(node, types))
            work += 1 + _elements(equation, types) / _ELEMENTS_PER_OPERATION
            for slot, like in zip(node.results, types.results, strict=True):
                if like.size >= _FREED_FROM:
                    large.add(slot)
                    self.largest = max(self.largest, nbytes(like))
            for slot in large.intersection(node.operands):
                if flat.last_reader[slot] is node:
                    steps.append(Step(lambda: None, picker([]), slot))
        self.equations += len(flat.nodes)
        return Block(slots[RUN + 1 + len(closed.in_avals) :], steps, picker(flat.outputs), work)

    def _step(self, node: Node, types: Types) -> Step:
        equation, operands = node.equation, node.operands
        name = equation.primitive.name
        if not is_jax_primitive(equation.primitive):
            raise NoRuleError(name)
        if name in control.RULES:
            prepare = functools.partial(self._prepare, (*node.callers, equation))
            operation, operands = control.RULES[name](equation, prepare), [RUN, *operands]
            self.calls_back |= name == "pure_callback"
        else:
            operation = _operation(equation, types)
        if self._watch is not None:
            operation = self._watch(operation, node)
        several = equation.primitive.multiple_results
        results = slice(node.results.start, node.results.stop) if several else node.results.start
        return Step(operation, picker(operands), results)


def _operation(equation: Any, types: Types) -> Operation:
    name, params = equation.primitive.name, equation.params
    if name not in RULES:
        raise NoRuleError(name)
    if not any(like.size for like in types.results):  # which spares each rule that case
        arrays = [np.empty(like.shape, like.dtype) for like in types.results]
        empty = arrays if equation.primitive.multiple_results else arrays[0]
        return lambda *_: empty
    try:
        with equation.ctx.manager if name.startswith("random_") else contextlib.nullcontext():
            return RULES[name](types, **{key: value for key, value in params.items() if key not in _IDLE})
    except TypeError as error:
        raise NoRuleError(f"{name} with the parameters {', '.join(params)}") from error


def _elements(equation: Any, types: Types) -> int:
    """How many NumPy works through. A product counts only by its result, since XLA would be no faster."""
    name = equation.primitive.name
    if name == "conv_general_dilated":
        kernel = types.operands[1]
        outputs = kernel.shape[equation.params["dimension_numbers"].rhs_spec[0]]
        return types.result.size * kernel.size // max(outputs, 1)
    likes = types.operands if name in reductions.RULES or name.startswith("scatter") else types.results
    return sum(like.size for like in likes)


def _as_array(value: Value, aval: Any) -> AnyArray:
    if not is_key(aval):
        return np.array(value)
    return jax.random.wrap_key_data(randomness.words_of_key(value), dtype=aval.dtype)
