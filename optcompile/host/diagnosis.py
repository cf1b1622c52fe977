"""The cause of an `InitialFailure`: the data that held a NaN or an infinity, or the line that made it."""

import contextlib
from collections.abc import Callable

import jax
import numpy as np

from optcompile.base.arrays import AnyArray, Leaves, PyTree, is_inexact, leaf_names
from optcompile.base.context import precision, tracing
from optcompile.interpreter.origins import find_origin
from optcompile.interpreter.program import Node
from optcompile.problem import Instance, Model
from optcompile.problem.tracing import Function, shown, users_frame

_MOST_WORK = 200_000  # operations in one evaluation; following them takes a few seconds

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


def cause_of_failure(instance: Instance, u: PyTree) -> str:
    """A sentence on why the problem is not finite at `u`; or none, where that cannot be found."""
    cause = ""
    # It fails on a stream, on arrays that other processes hold, and on what the interpreter cannot run.
    with contextlib.suppress(Exception), jax.core.eval_context(), precision(instance.model.x64), tracing():
        masks = [np.asarray(mask) for mask in instance.inputs.data.masks]
        if masks and not any(mask.any() for mask in masks):
            return "No point is left to fit: each has NaN in its data, or is hidden by the mask."
        if all(mask.all() for mask in masks):
            cause = _any_nan_in_data(instance)
        unknowns = instance.model.unknowns
        cause = _by_interpreting(instance, unknowns.join(unknowns.template.arrays(u)))
    return cause


def _any_nan_in_data(instance: Instance) -> str:
    for array in instance.inputs.data.p:
        if is_inexact(array) and np.isnan(np.asarray(array)).any():
            return _in_data(instance, array, infinite=False)
    return ""


def _by_interpreting(instance: Instance, u: Leaves) -> str:
    model = instance.model.on_whole_data()
    args = u, instance.inputs.data, instance.inputs.state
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
            return _in_data(instance, arguments[origin.argument], origin.infinite)
        assert origin.node is not None
        if source := _source(origin.node, model):
            where = "In the gradient, the" if name == "gradient" else "The"
            return f"{where} first {'infinity' if origin.infinite else 'NaN'} came from {source}."
        return _in_our_loss(model, origin.infinite) if name == "value" else ""
    return ""


def _in_data(instance: Instance, array: AnyArray, infinite: bool) -> str:
    p = instance.inputs.data.p
    names = dict(zip(map(id, p), leaf_names({"p": instance.model.p.only(p)}), strict=True))
    name = names.get(id(array), f"an array of shape {array.shape} that your function reads")
    count = np.count_nonzero((np.isinf if infinite else np.isnan)(np.asarray(array)))
    how_many = f", in {count:,} of its {array.size:,} entries" if array.shape else ""
    return f"There is {'an infinity' if infinite else 'NaN'} in {name}{how_many}."


def _in_our_loss(model: Model, infinite: bool) -> str:
    """The user's function was finite."""
    if model.traces.likelihood:
        return "The model is zero or negative at some point, where the mean of a count must be positive."
    if infinite and model.loss is not None:
        return "The residuals are so large that their squares overflow."
    return ""


def _source(node: Node, model: Model) -> str:
    """The operation, or the function of JAX's that it is a part of, and the user's line; or nothing."""
    name = node.equation.primitive.name
    black_box = bool(model.blackboxes) and name in ("pure_callback", "bitcast_convert_type")  # its unpacking
    operation = "a black box" if black_box else _OPERATIONS.get(name, f"`{name}`")
    for equation in reversed((*node.callers, node.equation)):
        frame = users_frame(equation)
        if frame is not None:
            if equation.primitive.name == "jit":
                operation = f"`{equation.params['name'].lstrip('_')}`"
            return f"{operation} at {shown(frame)}"
    return operation if black_box else ""
