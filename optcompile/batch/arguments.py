"""Read the arguments of a batch into the problem's inputs that vary, and those that are shared."""

import dataclasses
import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from optcompile.base import checks
from optcompile.base.arrays import Array, Leaves, PyTree, is_inexact, leaf_names, namespace, zeros_like
from optcompile.base.context import transforming
from optcompile.base.fits import with_leading
from optcompile.base.modes import default_mode
from optcompile.problem import (
    CurveFitProblem,
    Instance,
    Minibatches,
    OptimizationProblem,
    bounds,
    instance_of,
)
from optcompile.problem.conversion import column_names, is_list_of_numbers, read_columns
from optcompile.problem.curves import stacked_curves
from optcompile.problem.labels import Axes, read_aligned, warn_if_crossed
from optcompile.problem.operands import is_operand
from optcompile.problem.problem import axes_of_unknowns
from optcompile.problem.template import Raveling

_SCHEDULES = ("auto", "sequential", "vectorized")

Stacks = dict[int, Array]  # arrays with a row for each fit, by their place in a list of leaves
Named = dict[str, tuple[int, ...]]  # the leading axes of what varies, by the names that errors give it


@dataclasses.dataclass(frozen=True, eq=False)
class Batch:
    """Many fits of one problem.

    Attributes:
        instance: Has the shared values, and the shapes and types of one fit. What varies is a placeholder.
        stacks: The caller's own arrays with a row for each fit, by their place among the inputs' leaves.
        shape: The axes along which the caller has the fits. The stacks have them as one.
        devices: Those that the caller chose, if any.
        schedule: As the caller gave it.
        mode: The option `compile`, for the error bars of the fits.
    """

    instance: Instance
    stacks: Stacks
    shape: tuple[int, ...]
    devices: list[Any] | None = None
    schedule: str = "auto"
    mode: str = dataclasses.field(default_factory=default_mode)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def placed(self, devices: Any, schedule: str) -> "Batch":
        """With the caller's choice of these."""
        checks.check_choice("schedule", schedule, _SCHEDULES)
        return dataclasses.replace(
            self, devices=None if devices is None else _read_devices(devices), schedule=schedule
        )

    def is_vectorized(self, platform: str) -> bool:
        return platform != "cpu" if self.schedule == "auto" else self.schedule == "vectorized"


def read_batch(
    problem: OptimizationProblem,
    u0: PyTree = None,
    p: PyTree = None,
    lb: PyTree = None,
    ub: PyTree = None,
    mask: PyTree = None,
    devices: Any = None,
    schedule: str = "auto",
    fits: tuple[int, ...] | None = None,
    **curves: Any,
) -> Batch:
    """The batch for the arguments of `solve_batch`. Without the solution's `fits`, something has to vary."""
    named: Named = {} if fits is None else {"the solution": fits}
    present = None
    if isinstance(problem, CurveFitProblem):
        if p is not None:
            raise TypeError("A CurveFitProblem takes no p; give the fits' data as x, y and sigma.")
        problem, p, present = stacked_curves(problem, curves)
    elif name := next((name for name, x in curves.items() if x is not None), None):
        raise TypeError(f"{name} is for a CurveFitProblem; give this problem's data as p.")
    changes: dict[str, Any] = {}
    starts: Stacks = {}
    data: Stacks = {}
    masks: Stacks = {}
    box = None
    if mask is not None and instance_of(problem).model.loss is None:
        raise ValueError("mask needs a LeastSquaresProblem; for another objective, put the weights in p.")
    if u0 is not None:
        changes["u0"], starts = _split(u0, problem.u0, "u0", named, axes_of_unknowns(problem))
    if p is not None:
        changes["p"], data = _split(p, problem.p, "p", named)
    problem = problem.remake(**changes) if changes else problem
    model, changes = instance_of(problem).model, {}
    model.check_data(data, stacked=True)
    if isinstance(problem, CurveFitProblem):
        own = problem.mask if mask is None else mask
        (mask,) = _read_flags(True if own is None else own, model.traces.output.residual, named)
        mask = mask if present is None else present & mask
    if mask is not None:
        changes["mask"], masks = _read_mask(mask, model.traces.output.residual, named)
    if lb is not None or ub is not None:
        lb, ub = problem.lb if lb is None else lb, problem.ub if ub is None else ub
        changes["lb"], changes["ub"], box = _read_box(
            lb, ub, model.unknowns, axes_of_unknowns(problem), named
        )
    instance = instance_of(problem.remake(**changes) if changes else problem)

    leaves, places = instance.arrays, instance.inputs.places()
    fits, unknowns = _fits(named), model.unknowns
    if starts and unknowns.joined:
        shared = unknowns.split(instance.inputs.u0)
        starts = dict(enumerate(unknowns.join(starts.get(place, x) for place, x in enumerate(shared))))
    stacks = {places.u0[index]: x for index, x in starts.items()}
    stacks |= {places.data.p[index]: x for index, x in data.items()}
    stacks |= {places.data.masks[index]: x for index, x in masks.items()}
    for place, x in zip(jax.tree.leaves(places.box), jax.tree.leaves(box), strict=False):
        if x.ndim > leaves[place].ndim:
            stacks[place] = x
    on_device = instance.on_device or any(isinstance(x, jax.Array) for x in starts.values())
    stacks = dict(
        zip(stacks, with_leading(list(stacks.values()), len(fits), (math.prod(fits),)), strict=True)
    )
    return Batch(instance.replace(on_device=on_device), stacks, fits).placed(devices, schedule)


def _read_devices(devices: Any) -> list[Any]:
    given = devices.devices.flat if isinstance(devices, Mesh) else devices
    found = list(given) if isinstance(given, Iterable) else [given]
    if not found or not all(isinstance(x, jax.Device) for x in found):
        raise TypeError(f"devices must be a list of JAX devices, such as jax.devices(), not {devices!r:.60}.")
    if len({x.platform for x in found}) > 1:
        raise ValueError(f"devices mixes platforms, {devices!r:.80}; give devices of one kind.")
    if transforming():
        raise ValueError(
            "devices cannot be honoured under a JAX transformation; shard the arguments instead."
        )
    return list(dict.fromkeys(found))


def _fits(named: Named) -> tuple[int, ...]:
    if not named:
        raise ValueError(
            "Nothing varies from fit to fit. Build the problem for one fit, then give u0, p, lb, ub or mask "
            "with more leading axes on some leaf; for a single fit use solve."
        )
    if len(set(named.values())) > 1:
        lengths = {name: shape if len(shape) > 1 else shape[0] for name, shape in named.items()}
        raise ValueError(
            f"The batch axes have different lengths, {lengths}; give each array that varies one row per fit."
        )
    return next(iter(named.values()))


def _leading(array: Array, shape: tuple[int, ...], name: str) -> tuple[int, ...]:
    """The axes that an array has before those of one fit."""
    extra = max(array.ndim - len(shape), 0)
    if array.shape[extra:] != shape:
        stacked = f"({', '.join(['fits', *map(str, shape)])}{'' if shape else ','})"
        raise ValueError(
            f"{name} has shape {array.shape}, but one fit's has shape {shape}. Give that shape to share it "
            f"among all fits, or {stacked} to vary it, where the fits may have several axes."
        )
    return array.shape[:extra]


def _split(
    given: PyTree, own: PyTree, name: str, named: Named, axes: Sequence[Axes] = ()
) -> tuple[PyTree, Stacks]:
    """`u0` or `p` for one fit, and the stacks by their place among its arrays.

    A NumPy array is not copied: it may fill most of the memory, and it is read before the call returns.
    """
    tree: Any
    owns, tree = jax.tree.flatten(own)
    if column_names(given) and isinstance(own, Mapping):
        given = read_columns(given, name)
    try:
        nodes = tree.flatten_up_to(given)
    except (ValueError, TypeError) as error:
        raise ValueError(
            f"{name} must have the structure of the problem's own {name}, {tree}, but is {given!r:.60}. "
            f"Build the problem with one fit's {name}, and give every entry of it here."
        ) from error
    stacks, place, varying = {}, 0, []
    counts = is_inexact if name == "u0" else is_operand
    for index, (node, like, path) in enumerate(zip(nodes, owns, leaf_names(own), strict=True)):
        label = f"{name}.{path}" if path else name
        if counts(like) or (name == "p" and isinstance(like, bool) and not isinstance(node, bool)):
            array = read_aligned(node, label, axes[place] if axes else ())
            if fits := _leading(array, np.shape(like), label):
                named[label], stacks[place] = fits, array
                varying.append(node)
                untyped = name == "u0" and not (is_inexact(array) and hasattr(node, "__array__"))
                nodes[index] = zeros_like(
                    like if untyped else jax.ShapeDtypeStruct(np.shape(like), array.dtype)
                )
            elif array.ndim:
                nodes[index] = array
            place += 1
        elif isinstance(node, Minibatches):
            place += len(jax.tree.leaves(node.data))
        elif np.shape(node) != np.shape(like) or (name == "p" and is_operand(node)):
            raise ValueError(
                f"{label} is {like!r:.60} in the problem, which is compiled in and so cannot vary or become "
                f"{node!r:.60}; solve one batch for each value."
            )
        elif node is not like and _hides_stack(node, like):
            raise ValueError(
                f"{label} is a {type(node).__name__}, which is no pytree, so the arrays in it cannot vary "
                "from fit to fit. Use a dict or a named tuple, or `jax.tree_util.register_dataclass`."
            )
    warn_if_crossed(varying, name)
    return jax.tree.unflatten(tree, nodes), stacks


def _hides_stack(node: Any, like: Any, depth: int = 4) -> bool:
    """Whether an object holds an array with one more axis than its counterpart in an object `like` it."""
    if hasattr(node, "shape") or is_list_of_numbers(node):
        return np.ndim(node) > np.ndim(like)
    parts, others = _parts(node), _parts(like)
    return depth > 0 and any(
        _hides_stack(parts[x], others[x], depth - 1) for x in parts.keys() & others.keys()
    )


def _parts(node: Any) -> Mapping[Any, Any]:
    if isinstance(node, Mapping | list | tuple):
        return node if isinstance(node, Mapping) else dict(enumerate(node))
    if dataclasses.is_dataclass(node):
        return {field.name: getattr(node, field.name, None) for field in dataclasses.fields(node)}
    return getattr(node, "__dict__", {})


def _stacking(named: Named, array: Array, shape: tuple[int, ...], name: str) -> Array:
    """A bound or a mask that has a row, or just one number, for each fit."""
    if array.ndim == 1 or array.shape in named.values():
        ones = array.reshape(array.shape + (1,) * len(shape))
        array = namespace(array).broadcast_to(ones, array.shape + shape)
    named[name] = _leading(array, shape, name)
    _fits(named)
    return array


def _read_box(
    lb: PyTree, ub: PyTree, unknowns: Raveling, axes: Sequence[Axes], named: Named
) -> tuple[PyTree, PyTree, list[Leaves]]:
    """The widest `lb` and `ub` of any fit, for a solver to check, and the box of each."""
    lows, highs = bounds.spread_box(lb, ub, unknowns.tree, axes, functools.partial(_stacking, named))
    pairs = [namespace(*pair).broadcast_arrays(*pair) for pair in zip(lows, highs, strict=True)]
    lower, upper = map(list, zip(*pairs, strict=True))
    box = bounds.checked_limits(lower, upper, unknowns.tree, ("lb", "ub"))

    def widest(limits: Leaves, reduction: str, endless: float) -> PyTree:
        def of(x: Array, like: Array) -> Array:
            if x.ndim == like.ndim:
                return x
            fits = tuple(range(x.ndim - like.ndim))
            return getattr(x, reduction)(fits) if x.size else np.full(like.shape, endless)

        return unknowns.template.only(map(of, (namespace(x).asarray(x) for x in limits), unknowns.likes))

    return widest(lows, "min", -np.inf), widest(highs, "max", np.inf), list(map(unknowns.join, box))


def _read_flags(mask: PyTree, residual: PyTree, named: Named) -> Leaves:
    return bounds.read_flags(
        mask, residual, True, "mask", "the residual", (), functools.partial(_stacking, named)
    )


def _read_mask(mask: PyTree, residual: PyTree, named: Named) -> tuple[PyTree, Stacks]:
    """The mask of one fit, and the stacks by their place among its leaves."""
    likes, tree = jax.tree.flatten(residual)
    flags = _read_flags(mask, residual, named)
    stacks = {index: x for index, x in enumerate(flags) if x.ndim > likes[index].ndim}
    return jax.tree.unflatten(tree, (True if i in stacks else x for i, x in enumerate(flags))), stacks
