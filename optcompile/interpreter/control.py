"""Rules for loops, branches and callbacks.

Each is called as `rule(equation, prepare)`, where `prepare` makes a `Block` of a jaxpr within. The function
that it returns takes the `Run` before the operands.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from optcompile.base.primitives import scan_counts
from optcompile.interpreter.blocks import Block, Run, like_of
from optcompile.interpreter.values import Operation, Value, flushed

Prepare = Callable[[Any], Block]


def _cond(equation: Any, prepare: Prepare) -> Operation:
    branches = list(equation.params["branches"])
    if platforms := equation.params.get("branches_platforms"):  # the others may have no rule
        branches = [branches[cpu_branch(platforms)]]
    blocks, last = list(map(prepare, branches)), len(branches) - 1
    return lambda run, index, *operands: blocks[min(max(int(index), 0), last)](run, operands)


def cpu_branch(platforms: Sequence[Sequence[str] | None]) -> int:
    """Among those of `lax.platform_dependent`, where the default comes last."""
    return next(index for index, names in enumerate(platforms) if names is None or "cpu" in names)


def _while(equation: Any, prepare: Prepare) -> Operation:
    params = equation.params
    test, body = prepare(params["cond_jaxpr"]), prepare(params["body_jaxpr"])
    first = params["cond_nconsts"]
    second = first + params["body_nconsts"]

    def loop(run: Run, *operands: Value) -> Sequence[Value]:
        test_constants, body_constants = operands[:first], operands[first:second]
        carry: Sequence[Value] = operands[second:]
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


def _scan(equation: Any, prepare: Prepare) -> Operation:
    params = equation.params
    body = prepare(params["jaxpr"])
    constant_count, carried = scan_counts(params)
    stacked = [like_of(x.aval) for x in equation.outvars[carried:]]
    steps = range(params["length"])[:: -1 if params["reverse"] else 1]

    def scan(run: Run, *operands: Value) -> list[Value]:
        constants, inputs = operands[:constant_count], operands[constant_count + carried :]
        carry: Sequence[Value] = operands[constant_count : constant_count + carried]
        outputs = [np.empty(like.shape, like.dtype) for like in stacked]
        for step in steps:
            results = body(run, (*constants, *carry, *[x[step] for x in inputs]))
            carry = results[:carried]
            for output, row in zip(outputs, results[carried:], strict=True):
                output[step] = row
        return [*carry, *outputs]

    return scan


def _callback(equation: Any, prepare: Prepare) -> Operation:
    """As under XLA, it gets JAX arrays, and runs with the caller's own handling of NumPy's errors."""
    callback = equation.params["callback"]
    expected = [(x.aval.shape, x.aval.dtype) for x in equation.outvars]

    def call(run: Run, *operands: Value) -> list[Value]:
        arguments = jax.device_put(list(map(np.array, operands)))
        with np.errstate(**run.outer_errors):
            returned = list(map(np.asarray, callback(*arguments)))
        results = [x.astype(jax.dtypes.canonicalize_dtype(x.dtype)) for x in returned]
        if (found := [(x.shape, x.dtype) for x in results]) != expected:
            raise RuntimeError(f"A pure_callback returned {found}, but declared {expected}.")
        return [flushed(x[()]) for x in results]

    return call


RULES: dict[str, Callable[[Any, Prepare], Operation]] = {
    "cond": _cond,
    "while": _while,
    "scan": _scan,
    "pure_callback": _callback,
}
