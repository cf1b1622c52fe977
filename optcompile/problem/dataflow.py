"""What a traced function does with its data."""

import collections
import operator
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend import core

from optcompile.problem.tracing import Function

_PASSED = "passed"  # stands for a primitive where a value goes into or out of an inner jaxpr
# These give the values of their first operand, or some of them; and these, of any.
_SELECTS_FROM_FIRST = frozenset({
    _PASSED, "broadcast_in_dim", "copy", "dynamic_slice", "gather", "reduce_max", "reduce_min", "reshape",
    "rev", "slice", "split", "squeeze", "stop_gradient", "transpose", "unstack",
})  # fmt: skip
_SELECTS = frozenset({"concatenate", "max", "min", "pad", "select_n", "sort", "stack"})
_ARITHMETIC = frozenset({
    "abs", "add", "cumprod", "cumsum", "div", "dot_general", "integer_pow", "mul", "neg", "pow",
    "reduce_prod", "reduce_sum", "rem", "square", "sub",
})  # fmt: skip


class _Step(NamedTuple):
    primitive: str
    inputs: Sequence[Any]
    outputs: Sequence[Any]
    params: Any = None


class Use(NamedTuple):
    """What first happens to the values of an array, once they have been selected or rearranged."""

    read: bool = False
    in_own_type: bool = False  # whether they enter arithmetic in the type that they came in
    as_float32: bool = False  # whether they are converted to that
    power: int = 1  # the highest to which they are raised in their own type


def _steps(jaxpr: Any) -> Iterator[_Step]:
    """The equations at any depth, in order. A call's last operands are the arguments of its jaxprs."""
    for equation in jaxpr.eqns:
        inner = [x for x in core.jaxprs_in_params(equation.params) if len(x.invars) <= len(equation.invars)]
        if not inner or "update_jaxpr" in equation.params:  # a scatter's jaxpr takes single elements
            yield _Step(equation.primitive.name, equation.invars, equation.outvars, equation.params)
            continue
        for body in inner:
            yield from _passed(equation.invars, body.invars)
            yield from _steps(body)
            yield from _passed(body.outvars, equation.outvars)
        if equation.primitive.name == "while":  # the constants of its test come first
            test = equation.params["cond_jaxpr"].jaxpr.invars[: equation.params["cond_nconsts"]]
            yield from _passed(equation.invars[: len(test)], test)


def _passed(sources: Sequence[Any], targets: Sequence[Any]) -> Iterator[_Step]:
    for source, target in zip(reversed(sources), reversed(targets), strict=False):
        yield _Step(_PASSED, [source], [target])


def _variables(atoms: Sequence[Any]) -> list[Any]:
    return [x for x in atoms if not isinstance(x, core.Literal)]


def uses(functions: Sequence[Function]) -> list[Use]:
    """For each array of `p` and then of the state, in functions of `(u, p, state, ...)`."""
    unknowns, *data = (len(jax.tree.leaves(x)) for x in functions[0].args[:3])
    jaxprs = [function.closed.jaxpr for function in functions]
    readers, arguments = _readers(jaxprs), (x.invars[unknowns : unknowns + sum(data)] for x in jaxprs)
    return [_use(list(variables), readers) for variables in zip(*arguments, strict=True)]


def use_of_constant(function: Function, place: int) -> Use:
    jaxpr = function.closed.jaxpr
    return _use([jaxpr.constvars[place]], _readers([jaxpr]))


def _readers(jaxprs: Sequence[Any]) -> dict[Any, list[_Step]]:
    readers = collections.defaultdict(list)
    for jaxpr in jaxprs:
        for step in (*_steps(jaxpr), _Step("return", jaxpr.outvars, [])):
            for variable in _variables(step.inputs):
                readers[variable].append(step)
    return readers


def _use(holders: list[Any], readers: dict[Any, list[_Step]]) -> Use:
    dtype, seen, use = holders[0].aval.dtype, set(holders), Use()
    while holders:
        for step in readers.get(holder := holders.pop(), ()):
            name, types = step.primitive, [getattr(x.aval, "dtype", None) for x in step.outputs]
            use = use._replace(read=use.read or name != _PASSED)
            converts = name == "convert_element_type"
            if (name in _SELECTS_FROM_FIRST and step.inputs[0] is holder) or name in _SELECTS or converts:
                kept = {x for x, kind in zip(step.outputs, types, strict=True) if kind == dtype} - seen
                holders, seen = holders + list(kept), seen | kept
                use = use._replace(as_float32=use.as_float32 or (converts and types[0] == np.float32))
            elif dtype in types and (name in _ARITHMETIC or dtype.kind == "f") and not _wraps_index(step):
                use = use._replace(in_own_type=True, power=max(use.power, _power(step)))
    return use


def _power(step: _Step) -> int:
    if step.primitive == "integer_pow":
        return step.params["y"]
    return 2 if step.primitive == "square" or (step.primitive == "mul" and operator.is_(*step.inputs)) else 1


def _wraps_index(step: _Step) -> bool:
    """JAX adds a length to every index, in case it is negative."""
    by_constant = step.primitive == "add" and len(_variables(step.inputs)) == 1
    return by_constant and step.outputs[0].aval.dtype == np.int32


def crosses_column(function: Function) -> int | None:
    """`n`, if a column of that length meets a vector, and all of the n by n pairs count in the result.

    A column that the function made itself, as by `x[:, None]`, is taken to be meant.
    """
    meant, rows = set[Any](), set[Any]()  # such columns, and vectors that broadcasting has made into rows
    pairs: dict[Any, int] = {}
    for name, inputs, outputs, _ in _steps(function.closed.jaxpr):
        if not outputs or not (inputs := _variables(inputs)) or not hasattr(outputs[0].aval, "shape"):
            continue
        result, shapes = outputs[0], [getattr(x.aval, "shape", ()) for x in inputs]
        shape = result.aval.shape
        n = max(shape) if len(shape) == 2 else 0
        from_row, from_meant = not rows.isdisjoint(inputs), not meant.isdisjoint(inputs)
        if n > 1 and shape == (n, 1) and (from_meant or shapes in ([(n,)], [(1, n)])):
            meant.add(result)
        elif n > 1 and shape == (1, n) and (from_row or shapes == [(n,)]):
            rows.add(result)
        elif shape == (n, n) and sorted(shapes) == [(1, n), (n, 1)] and from_row and not from_meant:
            pairs[result] = n
        for n in {pairs[x] for x in inputs if x in pairs}:
            if result.aval.size == 1:
                return n
            if result.aval.size == n * n and name != "dot_general":
                pairs[result] = n
    residuals = len(jax.tree.leaves(function.output.residual))  # they are its last results
    results = _variables(function.closed.jaxpr.outvars[::-1][:residuals])
    return next((pairs[x] for x in results if x in pairs), None)
