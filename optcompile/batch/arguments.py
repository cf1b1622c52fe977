"""Read the arguments of a batch into the problem's inputs that vary, and those that are shared."""

import dataclasses
import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from optcompile.base import checks
from optcompile.base.arrays import AnyArray, Leaves, PyTree, is_inexact, leaf_names, namespace, zeros_like
from optcompile.base.context import transforming
from optcompile.base.fits import with_leading
from optcompile.base.modes import default_mode
from optcompile.base.units import check_units, units_in
from optcompile.problem import (
    CurveFitProblem,
    Instance,
    Minibatches,
    Model,
    OptimizationProblem,
    bounds,
    instance_of,
)
from optcompile.problem.conversion import column_names, is_list_of_numbers, read_columns
from optcompile.problem.curves import stacked_curves
from optcompile.problem.labels import Axes, axes_in, axes_of, check_labels, read_aligned
from optcompile.problem.operands import holds, is_integer, is_operand
from optcompile.problem.problem import axes_of_unknowns
from optcompile.problem.template import Raveling

_SCHEDULES = ("auto", "sequential", "vectorized")
_SOLUTION = "the solution"  # among the names of what varies

Stacks = dict[int, AnyArray]  # arrays with a row for each fit, by their place in a list of leaves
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
    named: Named = {} if fits is None else {_SOLUTION: fits}
    check_units(units_in((u0, p, lb, ub)), "u0, p and the bounds")
    given = {name: x for name, x in {"lb": lb, "ub": ub, "mask": mask, **curves}.items() if x is not None}
    stacker = _Stacker(named, given.keys())
    with_fixed = None if problem.fixed is None else instance_of(problem)
    present = None
    if isinstance(problem, CurveFitProblem):
        if p is not None:
            raise TypeError("A CurveFitProblem takes no p; give the fits' data as x, y and sigma.")
        problem, p, present = stacked_curves(problem, given)
        if "sigma" in given and np.shape(given["sigma"]) == problem.y.shape:
            stacker(p.sigma, problem.y.shape, "sigma")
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
    if with_fixed:  # a problem would refuse to hold a placeholder outside its bounds
        changes["fixed"] = None
    problem = problem.remake(**changes) if changes else problem
    model, changes = instance_of(problem).model, {}
    model.check_data(data, stacked=True)
    if isinstance(problem, CurveFitProblem):
        own = problem.mask if mask is None else mask
        (mask,) = _read_flags(True if own is None else own, model.traces.output.residual, stacker)
        mask = mask if present is None else present & mask
    if mask is not None:
        changes["mask"], masks = _read_mask(mask, model.traces.output.residual, stacker)
    if lb is not None or ub is not None:
        lb, ub = problem.lb if lb is None else lb, problem.ub if ub is None else ub
        changes["lb"], changes["ub"], box = _read_box(
            lb, ub, model.unknowns, axes_of_unknowns(problem), stacker
        )
        _check_tied_bounds(model, box)
    instance = instance_of(problem.remake(**changes) if changes else problem)
    if with_fixed:
        flags = with_fixed.model.unknowns.split(with_fixed.inputs.fixed or ())
        instance = instance.with_inputs(fixed=model.unknowns.join(flags))

    leaves, places = instance.arrays, instance.inputs.places()
    fits, unknowns = _fits(named), model.unknowns
    stacker.check_shared(fits)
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
    if with_fixed and _SOLUTION not in named:  # for error bars, the starts need not be given
        bounds.check_fixed(model, jax.tree.map(lambda at: stacks.get(at, leaves[at]), places))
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


def _leading(array: AnyArray, shape: tuple[int, ...], name: str) -> tuple[int, ...]:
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
                varying += axes_in(node) if axes_of(node) else []  # a list of rows was checked as it was read
                untyped = name == "u0" and not (is_inexact(array) and hasattr(node, "__array__"))
                nodes[index] = zeros_like(
                    like if untyped else jax.ShapeDtypeStruct(np.shape(like), array.dtype)
                )
                if name == "p" and is_integer(array.dtype) and not holds(np.dtype(np.float32), array):
                    # The fit with the largest integer decides whether the function may see floats.
                    largest: Any = np.unravel_index(np.argmax(abs(np.asarray(array))), array.shape)
                    nodes[index] = np.asarray(array)[(*largest[: len(fits)], ...)]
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
    check_labels(varying, name)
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


class _Stacker:
    """Reads the arguments that may have a row, or just one number, for each fit: bounds, masks and `sigma`.

    Args:
        named: It adds those that vary.
        given: The names of the caller's. The others come from the problem, and so are for one fit.
    """

    def __init__(self, named: Named, given: Collection[str]) -> None:
        self._named = named
        self._given = given
        self._shared: dict[str, AnyArray] = {}

    def __call__(self, array: AnyArray, shape: tuple[int, ...], name: str) -> AnyArray:
        if array.shape == shape:
            if name.partition("[")[0] in self._given:
                self._shared.setdefault(name, array)
            return array
        if array.ndim == 1 or array.shape in self._named.values():
            ones = array.reshape(array.shape + (1,) * len(shape))
            array = namespace(array).broadcast_to(ones, array.shape + shape)
        self._named[name] = _leading(array, shape, name)
        _fits(self._named)
        return array

    def check_shared(self, fits: tuple[int, ...]) -> None:
        """Refuse an array with the shape for one fit, if it could also be one number for each fit."""
        for name, array in self._shared.items():
            if array.shape == fits and not _is_uniform(array):
                raise ValueError(
                    f"{name} has shape {fits}, so it could be shared by all fits, or be one number for each. "
                    f"To share it, pass `np.broadcast_to({name}, {fits * 2})`; for one number for each fit, "
                    f"pass `np.broadcast_to({name}[...{', None' * len(fits)}], {fits * 2})`."
                )


def _is_uniform(array: AnyArray) -> bool:
    """Whether all of its entries are known to be equal."""
    return array.size < 2 or (namespace(array) is np and len(np.unique(array)) == 1)


def _check_tied_bounds(model: Model, box: list[Leaves]) -> None:
    """A tie is traced with its bounds, so those must be the same in all fits."""
    if model.ties is None:
        return
    for limits, tied in zip(box[0] + box[1], model.ties.flags * 2, strict=True):
        if namespace(limits) is np and not all(map(_is_uniform, np.asarray(limits)[..., tied].T)):
            raise ValueError(
                "The bounds of a tied unknown cannot vary from fit to fit. Give it one number in lb and ub, "
                "by its name, or bound the unknowns that it is computed from."
            )


def _read_box(
    lb: PyTree, ub: PyTree, unknowns: Raveling, axes: Sequence[Axes], stacker: _Stacker
) -> tuple[PyTree, PyTree, list[Leaves]]:
    """The widest `lb` and `ub` of any fit, for a solver to check, and the box of each."""
    lows, highs = bounds.spread_box(lb, ub, unknowns.tree, axes, stacker)
    pairs = [namespace(*pair).broadcast_arrays(*pair) for pair in zip(lows, highs, strict=True)]
    lower, upper = map(list, zip(*pairs, strict=True))
    box = bounds.checked_limits(lower, upper, unknowns.tree, ("lb", "ub"))

    def widest(limits: Leaves, reduction: str, endless: float) -> PyTree:
        def of(x: AnyArray, like: AnyArray) -> AnyArray:
            if x.ndim == like.ndim:
                return x
            fits = tuple(range(x.ndim - like.ndim))
            return getattr(x, reduction)(fits) if x.size else np.full(like.shape, endless)

        return unknowns.template.only(map(of, (namespace(x).asarray(x) for x in limits), unknowns.likes))

    return widest(lows, "min", -np.inf), widest(highs, "max", np.inf), list(map(unknowns.join, box))


def _read_flags(mask: PyTree, residual: PyTree, stacker: _Stacker) -> Leaves:
    return bounds.read_flags(mask, residual, True, "mask", "the residual", (), stacker)


def _read_mask(mask: PyTree, residual: PyTree, stacker: _Stacker) -> tuple[PyTree, Stacks]:
    """The mask of one fit, and the stacks by their place among its leaves."""
    likes, tree = jax.tree.flatten(residual)
    flags = _read_flags(mask, residual, stacker)
    stacks = {index: x for index, x in enumerate(flags) if x.ndim > likes[index].ndim}
    return jax.tree.unflatten(tree, (True if i in stacks else x for i, x in enumerate(flags))), stacks
