"""The cause of an `InitialFailure`: the data that held a NaN or an infinity, or the line that made it."""

import contextlib
import itertools
import linecache
from collections.abc import Callable
from typing import Any

import numpy as np

from optcompile.base.arrays import Leaves, PyTree, is_inexact, leaf_names
from optcompile.base.context import precision, tracing
from optcompile.core.solution import Solution
from optcompile.interpreter.flattening import Node
from optcompile.interpreter.origins import find_origin
from optcompile.problem import Instance, Model
from optcompile.problem import tracing as user_tracing
from optcompile.problem.tracing import Function, users_own

_MOST_WORK = 300_000  # operations in one evaluation; following them takes a few seconds

_OPERATIONS = {
    "add": "a sum",
    "reduce_sum": "a sum",
    "sub": "a difference",
    "mul": "a product",
    "div": "a division",
    "pow": "a power",
    "integer_pow": "a power",
    "pure_callback": "a callback",
}


def diagnosed(solution: Solution, instance: Instance) -> Solution:
    """With the cause in its message, where that can be found."""
    with contextlib.suppress(Exception):  # as on a stream, or on arrays that other processes hold
        model = instance.model.on_whole_data()
        u = model.unknowns.join(model.unknowns.template.arrays(solution.u))
        cause = _in_data(model, instance)
        with contextlib.suppress(Exception), precision(model.x64), tracing():  # it may not be interpretable
            cause = _by_interpreting(model, instance, u)
        solution.__dict__["_cause"] = cause
    return solution


def _data_names(model: Model, instance: Instance) -> dict[int, str]:
    """By the identities of the arrays."""
    p = instance.inputs.data.p
    return dict(zip(map(id, p), leaf_names({"p": model.p.only(p)}), strict=True))


def _in_data(model: Model, instance: Instance) -> str:
    """Any NaN in the data, unless a mask may have left it out."""
    data, names = instance.inputs.data, _data_names(model, instance)
    if not all(np.asarray(mask).all() for mask in data.masks):
        return ""
    return next(
        (_held(names[id(x)], x, False) for x in data.p if is_inexact(x) and np.isnan(np.asarray(x)).any()), ""
    )


def _by_interpreting(model: Model, instance: Instance, u: Leaves) -> str:
    args = u, instance.inputs.data, instance.inputs.state
    names = _data_names(model, instance)
    parts: dict[str, Callable[[PyTree], PyTree]] = {"value": lambda evaluation: evaluation.value}
    if model.constrained:
        parts["constraints"] = lambda values: values
    parts["gradient"] = lambda both: both[1]
    for name, part in parts.items():
        function = Function(lambda fn, *args, part=part: part(fn(*args)), args, [model.traces[name]])
        arguments = function.operands(*args)
        origin = find_origin(function.closed, arguments, _MOST_WORK)
        if origin is None:
            continue
        if origin.argument is not None:
            array = arguments[origin.argument]
            unnamed = f"an array of shape {array.shape} that your function reads"
            return _held(names.get(id(array), unnamed), array, origin.infinite)
        assert origin.node is not None
        where = "In the gradient, the" if name == "gradient" else "The"
        return f" {where} first {_kind(origin.infinite)} came from {_operation(origin.node, model)}."
    return ""


def _kind(infinite: bool) -> str:
    return "infinity" if infinite else "NaN"


def _held(name: str, array: Any, infinite: bool) -> str:
    count = np.count_nonzero((np.isinf if infinite else np.isnan)(np.asarray(array)))
    how_many = f", in {count:,} of its {array.size:,} entries" if array.shape else ""
    return f" There is {'an infinity' if infinite else 'NaN'} in {name}{how_many}."


def _operation(node: Node, model: Model) -> str:
    """Its name, or that of the function of JAX's that it is a part of; and the user's line."""
    name = node.equation.primitive.name
    if model.blackboxes and name in ("pure_callback", "bitcast_convert_type"):  # which unpacks its results
        name = "a black box"
    else:
        name = _OPERATIONS.get(name, f"`{name}`")
    for equation in reversed((*node.callers, node.equation)):
        if frame := _users_frame(equation):
            if equation is not node.equation and equation.primitive.name == "jit":
                name = f"`{equation.params['name'].lstrip('_')}`"
            code = linecache.getline(frame.file_name, frame.line_num).strip()
            return f"{name} at {frame.file_name}, line {frame.line_num}" + (f": `{code}`" if code else "")
    return f"{name} in forming the objective from what your function returned"


def _users_frame(equation: Any) -> Any:
    """The innermost one of the user's own code, within our call of it; or None."""
    stack = equation.source_info.traceback
    frames = itertools.takewhile(
        lambda x: x.file_name != user_tracing.__file__, stack.frames if stack else ()
    )
    return users_own(list(frames)[::-1], lambda frame: frame.file_name)
