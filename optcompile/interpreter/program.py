"""Turn a jaxpr into a list of NumPy functions on numbered slots, and run it.

`Flattened` inlines the calls and gives each variable a slot. `Program` looks up the rule for each equation,
which makes a `Step`. A `Block` runs the steps in order, and a loop or a branch runs blocks of its own.
"""

import contextlib
import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.core import ShapedArray
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal

from optcompile.base.arrays import AnyArray, nbytes
from optcompile.base.primitives import CALLS, called_jaxpr, is_jax_primitive, scan_counts, solve_of
from optcompile.interpreter import elementwise, indexing, linalg, reductions
from optcompile.interpreter.values import (
    NoRuleError,
    Operation,
    Rule,
    Types,
    Value,
    WorkLimitError,
    flushed,
    from_value,
    to_value,
    type_of,
)

RULES: dict[str, Rule] = {
    **elementwise.RULES,
    **indexing.RULES,
    **reductions.RULES,
    **linalg.RULES,
    "platform_index": lambda types, platforms: lambda: np.int32(_cpu_branch(platforms)),
}

# These primitives only steer XLA or differentiation.
_IDENTITIES = frozenset({"copy", "name", "optimization_barrier", "stage", "stop_gradient"})

# Parameters that change no value on one CPU. A rule must take any other, so that a new one means compiling.
_IGNORED_PARAMETERS = frozenset(
    {"accuracy", "indices_are_sorted", "out_sharding", "sharding", "unique_indices", "weak_type"}
)

_ELEMENTS_PER_OPERATION = 1000  # NumPy gets through these in the time that it takes to start an operation
_FREED_FROM = 1 << 12  # elements; a smaller array keeps its slot until its block ends

_RUN = 0  # the slot that holds the `Run`
_FIRST_ARGUMENT = 1

Callers = tuple[JaxprEqn, ...]  # the equations that another lies within, the outermost first


class Node(NamedTuple):
    """An equation, with the slots that it reads and writes."""

    equation: Any  # a `JaxprEqn`, whose annotations hide the shapes of its variables
    callers: Callers
    operands: list[int]
    results: range


class Flattened:
    """A jaxpr as one list of nodes, with calls inlined and dead code left out.

    Attributes:
        size: The number of slots.
        arguments: Their slots.
        constants: For some of them, a value and its abstract type.
        nodes: The equations that the outputs need, or that have an effect.
        outputs: Their slots.
        last_reader: For each slot that is read, the node that does so last. It is None for an output.
    """

    def __init__(self, closed: ClosedJaxpr, callers: Callers) -> None:
        self.size = _FIRST_ARGUMENT + len(closed.in_avals)
        self.constants: dict[int, tuple[AnyArray, ShapedArray]] = {}
        self.nodes: list[Node] = []
        self.arguments = range(_FIRST_ARGUMENT, self.size)
        self.outputs = self._inline(closed, self.arguments, callers)
        self.last_reader: dict[int, Node | None] = dict.fromkeys(self.outputs)
        self._drop_dead_code()

    def _new_slots(self, count: int) -> range:
        self.size += count
        return range(self.size - count, self.size)

    def _constant(self, value: AnyArray, aval: Any) -> int:
        (slot,) = self._new_slots(1)
        self.constants[slot] = value, aval
        return slot

    def _inline(self, closed: Any, arguments: Sequence[int], callers: Callers) -> list[int]:
        """Add the equations of a jaxpr, closed or not, and return the slots of its outputs."""
        jaxpr = getattr(closed, "jaxpr", closed)
        slots = dict(zip(jaxpr.invars, arguments, strict=True))
        for variable, value in zip(jaxpr.constvars, getattr(closed, "consts", ()), strict=True):
            slots[variable] = self._constant(value, variable.aval)

        def read(atoms: Sequence[Any]) -> list[int]:
            return [self._constant(x.val, x.aval) if type(x) is Literal else slots[x] for x in atoms]

        for equation in jaxpr.eqns:
            results = self._add(equation, read(equation.invars), callers)
            slots.update(zip(equation.outvars, results, strict=True))
        return read(jaxpr.outvars)

    def _add(self, equation: JaxprEqn, operands: list[int], callers: Callers) -> Sequence[int]:
        name = equation.primitive.name if is_jax_primitive(equation.primitive) else None
        if name in _IDENTITIES:
            return operands
        if name in CALLS:
            return self._inline(called_jaxpr(equation.params), operands, (*callers, equation))
        if name == "custom_linear_solve":
            return self._inline(*solve_of(equation.params, operands), (*callers, equation))
        if name == "call_hi_primitive":
            return self._inline(_expansion(equation), operands, (*callers, equation))
        results = self._new_slots(len(equation.outvars))
        self.nodes.append(Node(equation, callers, operands, results))
        return results

    def _drop_dead_code(self) -> None:
        live = []
        for node in reversed(self.nodes):
            if node.equation.effects or not self.last_reader.keys().isdisjoint(node.results):
                live.append(node)
                for slot in node.operands:
                    self.last_reader.setdefault(slot, node)
        self.nodes = live[::-1]


def _expansion(equation: JaxprEqn) -> ClosedJaxpr:
    """JAX writes some operations, such as `searchsorted`, in simpler ones only when it lowers them."""
    expand = functools.partial(equation.primitive.to_lojax, **equation.params)
    return jax.make_jaxpr(expand)(*(x.aval for x in equation.invars))


class Run:
    """What belongs to one call of a program.

    Attributes:
        work: Done so far, in operations.
        underflows: NumPy adds to it when an operation underflows, so that only such results need flushing.
        outer_errors: How the caller has NumPy handle errors.
    """

    def __init__(self, limit: float) -> None:
        self.work = 0.0
        self.limit = limit
        self.underflows: list[str] = []
        self.outer_errors: dict[str, Any] = {**np.geterr(), "call": np.geterrcall()}

    def silently(self) -> np.errstate:
        """A context in which NumPy warns of nothing, and only notes underflows."""
        return np.errstate(all="ignore", under="call", call=lambda kind, _: self.underflows.append(kind))


class Step(NamedTuple):
    operation: Operation
    operands: Callable[[list[Any]], Sequence[Value]]  # picks them from the slots
    results: int | slice  # a slice, for an operation that returns a list


def _getter(slots: Sequence[int]) -> Callable[[list[Any]], Sequence[Value]]:
    """An `itemgetter` that returns a sequence even for one slot or none."""
    if len(slots) > 1:
        return operator.itemgetter(*slots)
    return operator.itemgetter(slice(slots[0], slots[0] + 1) if slots else slice(0))


class Block(NamedTuple):
    """Steps that run in order. A loop or a branch is one step, with blocks of its own."""

    initial: list[Any]  # of the slots after the arguments: a constant, or None
    steps: list[Step]
    outputs: Callable[[list[Any]], Sequence[Value]]
    work: float  # of its own steps

    def __call__(self, run: Run, arguments: Sequence[Value]) -> Sequence[Value]:
        run.work += self.work
        if run.work > run.limit:
            raise WorkLimitError
        slots: list[Any] = [run, *arguments, *self.initial]
        underflows = run.underflows
        for operation, operands, results in self.steps:
            slots[results] = operation(*operands(slots))
            if underflows:
                slots[results] = jax.tree.map(flushed, slots[results])
                underflows.clear()
        return self.outputs(slots)


class Program:
    """A jaxpr that NumPy can run. It keeps only the jaxpr's constants and callbacks. Threads may share it.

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

    def __init__(
        self, closed: ClosedJaxpr, watch: Callable[[Operation, Node], Operation] | None = None
    ) -> None:
        self.equations = 0
        self.largest = 0
        self.work = 0.0
        self.calls_back = False
        self._watch = watch
        self._inputs = list(closed.in_avals)
        self._outputs = list(closed.out_avals)
        for aval in self._inputs + self._outputs:
            type_of(aval)  # refuses a type that no rule takes
        self._block = self._prepare((), closed)

    def __call__(self, arguments: Sequence[AnyArray], limit: float = math.inf) -> list[AnyArray]:
        """The results, as new NumPy arrays, or JAX's if they are random keys.

        Raises:
            WorkLimitError: Where the work of this call would pass the limit.
        """
        run = Run(limit)
        try:
            with run.silently():
                results = self._block(run, list(map(to_value, arguments, self._inputs)))
        finally:
            self.work += run.work
        return list(map(from_value, results, self._outputs))

    def _prepare(self, callers: Callers, closed: ClosedJaxpr) -> Block:
        flat = Flattened(closed, callers)
        slots: list[Any] = [None] * flat.size
        for slot in flat.constants.keys() & flat.last_reader.keys():
            slots[slot] = to_value(*flat.constants[slot])
        steps = []
        work = 1.0
        large = set()  # the slots that are emptied after their last use
        for node in flat.nodes:
            equation = node.equation
            operand_types = [type_of(x.aval) for x in equation.invars]
            types = Types(operand_types, [type_of(x.aval) for x in equation.outvars])
            steps.append(self._step(node, types))
            work += 1 + _count_elements(equation, types) / _ELEMENTS_PER_OPERATION
            for slot, like in zip(node.results, types.results, strict=True):
                if like.size >= _FREED_FROM:
                    large.add(slot)
                    self.largest = max(self.largest, nbytes(like))
            for slot in large.intersection(node.operands):
                if flat.last_reader[slot] is node:
                    steps.append(Step(lambda: None, _getter([]), slot))
        self.equations += len(flat.nodes)
        initial = slots[_FIRST_ARGUMENT + len(closed.in_avals) :]
        return Block(initial=initial, steps=steps, outputs=_getter(flat.outputs), work=work)

    def _step(self, node: Node, types: Types) -> Step:
        equation = node.equation
        operands = node.operands
        name = equation.primitive.name
        if not is_jax_primitive(equation.primitive):
            raise NoRuleError(name)
        if name in CONTROL_RULES:
            prepare = functools.partial(self._prepare, (*node.callers, equation))
            operation = CONTROL_RULES[name](equation, prepare)
            operands = [_RUN, *operands]
            self.calls_back |= name == "pure_callback"
        else:
            operation = _operation(equation, types)
        if self._watch is not None:
            operation = self._watch(operation, node)
        several = equation.primitive.multiple_results
        results = slice(node.results.start, node.results.stop) if several else node.results.start
        return Step(operation, _getter(operands), results)


def _operation(equation: JaxprEqn, types: Types) -> Operation:
    name = equation.primitive.name
    if name not in RULES:
        raise NoRuleError(name)
    if not any(like.size for like in types.results):  # so that no rule need handle empty results
        arrays = [np.empty(like.shape, like.dtype) for like in types.results]
        empty = arrays if equation.primitive.multiple_results else arrays[0]
        return lambda *_: empty
    params = {key: value for key, value in equation.params.items() if key not in _IGNORED_PARAMETERS}
    try:
        # The stream of random numbers depends on settings at the time of the trace.
        with equation.ctx.manager if name.startswith("random_") else contextlib.nullcontext():
            return RULES[name](types, **params)
    except TypeError as error:
        raise NoRuleError(f"{name} with the parameters {', '.join(equation.params)}") from error


def _count_elements(equation: JaxprEqn, types: Types) -> int:
    """How many NumPy works through. A product counts only by its result, since XLA would be no faster."""
    name = equation.primitive.name
    if name == "conv_general_dilated":
        kernel = types.operands[1]
        outputs = kernel.shape[equation.params["dimension_numbers"].rhs_spec[0]]
        return types.result.size * kernel.size // max(outputs, 1)
    likes = types.operands if name in reductions.RULES or name.startswith("scatter") else types.results
    return sum(like.size for like in likes)


# Rules for loops, branches and callbacks. Each is called as `rule(equation, prepare)`, where `prepare` makes
# a `Block` of a jaxpr within. The function that it returns takes the `Run` before the operands.

Prepare = Callable[[ClosedJaxpr], Block]


def _cond(equation: JaxprEqn, prepare: Prepare) -> Operation:
    branches = list(equation.params["branches"])
    platforms = equation.params.get("branches_platforms")
    if platforms:  # the branches for other devices may have no rule
        branches = [branches[_cpu_branch(platforms)]]
    blocks = list(map(prepare, branches))
    last = len(blocks) - 1
    return lambda run, index, *operands: blocks[min(max(int(index), 0), last)](run, operands)


def _cpu_branch(platforms: Sequence[Sequence[str] | None]) -> int:
    """The branch for a CPU among those of `lax.platform_dependent`, where the default comes last."""
    return next(index for index, names in enumerate(platforms) if names is None or "cpu" in names)


def _while(equation: JaxprEqn, prepare: Prepare) -> Operation:
    params = equation.params
    test = prepare(params["cond_jaxpr"])
    body = prepare(params["body_jaxpr"])
    body_start = params["cond_nconsts"]
    carry_start = body_start + params["body_nconsts"]

    def loop(run: Run, *operands: Value) -> Sequence[Value]:
        test_constants = operands[:body_start]
        body_constants = operands[body_start:carry_start]
        carry: Sequence[Value] = operands[carry_start:]
        while True:
            (going,) = test(run, (*test_constants, *carry))
            if not (going.any() if going.shape else going):
                return carry
            new = body(run, (*body_constants, *carry))
            if going.shape:
                new = [_where_going(going, *pair) for pair in zip(new, carry, strict=True)]
            carry = new

    return loop


def _where_going(going: Value, new: Value, old: Value) -> Value:
    """Under `vmap`, the members that have finished keep their values."""
    return np.where(going.reshape(going.shape + (1,) * (new.ndim - going.ndim)), new, old)


def _scan(equation: JaxprEqn, prepare: Prepare) -> Operation:
    params = equation.params
    body = prepare(params["jaxpr"])
    constant_count, carried = scan_counts(params)
    stacked = [type_of(x.aval) for x in equation.outvars[carried:]]
    steps = range(params["length"])[:: -1 if params["reverse"] else 1]

    def scan(run: Run, *operands: Value) -> list[Value]:
        constants = operands[:constant_count]
        carry: Sequence[Value] = operands[constant_count : constant_count + carried]
        inputs = operands[constant_count + carried :]
        outputs = [np.empty(like.shape, like.dtype) for like in stacked]
        for step in steps:
            results = body(run, (*constants, *carry, *[x[step] for x in inputs]))
            carry = results[:carried]
            for output, row in zip(outputs, results[carried:], strict=True):
                output[step] = row
        return [*carry, *outputs]

    return scan


def _callback(equation: JaxprEqn, prepare: Prepare) -> Operation:
    """As under XLA, it gets JAX arrays, and runs with the caller's own handling of NumPy's errors."""
    callback = equation.params["callback"]
    expected = [(x.aval.shape, x.aval.dtype) for x in equation.outvars]  # type: ignore[attr-defined]

    def call(run: Run, *operands: Value) -> list[Value]:
        arguments = jax.device_put(list(map(np.array, operands)))
        with np.errstate(**run.outer_errors):
            returned = list(map(np.asarray, callback(*arguments)))
        results = [x.astype(jax.dtypes.canonicalize_dtype(x.dtype)) for x in returned]
        found = [(x.shape, x.dtype) for x in results]
        if found != expected:
            raise RuntimeError(f"A pure_callback returned {found}, but declared {expected}.")
        return [flushed(x[()]) for x in results]

    return call


CONTROL_RULES: dict[str, Callable[[JaxprEqn, Prepare], Operation]] = {
    "cond": _cond,
    "while": _while,
    "scan": _scan,
    "pure_callback": _callback,
}


def constant_results(node: Node, operands: Sequence[AnyArray]) -> list[AnyArray]:
    """Those of one equation that holds no jaxpr."""
    equation = node.equation
    types = Types([type_of(x.aval) for x in equation.invars], [type_of(x.aval) for x in equation.outvars])
    result = _operation(equation, types)(*map(to_value, operands, (x.aval for x in equation.invars)))
    return result if equation.primitive.multiple_results else [result]
