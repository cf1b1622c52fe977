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
from optcompile.base.modes import default_mode
from optcompile.base.results import with_leading
from optcompile.base.units import check_units, units_in
from optcompile.batch.curves import Curves, read_curves
from optcompile.problem import (
    CurveFitProblem,
    Instance,
    Minibatches,
    Model,
    OptimizationProblem,
    bounds,
    instance_of,
    observations,
)
from optcompile.problem.conversion import (
    Axes,
    axes_in,
    axes_of,
    check_labels,
    column_names,
    is_list_of_numbers,
    read_aligned,
    read_columns,
)
from optcompile.problem.operands import holds, is_integer, is_operand
from optcompile.problem.priors import placeholders, read_priors, through_ties
from optcompile.problem.problem import axes_of_unknowns
from optcompile.problem.tracing import Priors

_SCHEDULES = ("auto", "sequential", "vectorized")

Stacks = dict[int, AnyArray]  # arrays with a row for each fit, by their place in a list of leaves
Shape = tuple[int, ...]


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
    shape: Shape
    devices: list[jax.Device] | None = None
    schedule: str = "auto"
    mode: str = dataclasses.field(default_factory=default_mode)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def placed(self, devices: Any, schedule: str) -> "Batch":
        """With the caller's choice of these."""
        checks.check_choice("schedule", schedule, _SCHEDULES)
        devices = None if devices is None else _read_devices(devices)
        return dataclasses.replace(self, devices=devices, schedule=schedule)

    def is_vectorized(self, platform: str) -> bool:
        return platform != "cpu" if self.schedule == "auto" else self.schedule == "vectorized"


class _FitAxes:
    """Collects the leading axes of all that varies from fit to fit, which must be the same.

    Args:
        given: The names of the caller's bounds, mask and curves. Others are the problem's, so for one fit.
    """

    def __init__(self, given: Collection[str]) -> None:
        self.by_name: dict[str, Shape] = {}  # by the names that errors give
        self._given = given
        self._shared: dict[str, AnyArray] = {}

    def common(self) -> Shape:
        if not self.by_name:
            raise ValueError(
                "Nothing varies from fit to fit. Build the problem for one fit, then give u0, p, lb, ub or "
                "mask with more leading axes on some leaf; for a single fit use solve."
            )
        if len(set(self.by_name.values())) > 1:
            lengths = {name: shape if len(shape) > 1 else shape[0] for name, shape in self.by_name.items()}
            raise ValueError(
                f"The batch axes have different lengths, {lengths}; give each array that varies one row per "
                "fit."
            )
        return next(iter(self.by_name.values()))

    def stack(self, array: AnyArray, shape: Shape, name: str) -> AnyArray:
        """Read what is shared, or has a row or just one number for each fit: a bound, a mask or `sigma`."""
        if array.shape == shape:
            if name.partition("[")[0] in self._given:
                self._shared.setdefault(name, array)
            return array
        if array.ndim == 1 or array.shape in self.by_name.values():
            ones = array.reshape(array.shape + (1,) * len(shape))
            array = namespace(array).broadcast_to(ones, array.shape + shape)
        self.by_name[name] = _leading_axes(array, shape, name)
        self.common()  # which refuses a mismatch before anything is broadcast against it
        return array

    def stacking_for(self, fits: Shape) -> bounds.Stacking:
        """`stack`, once the curves have shown these leading axes."""
        if fits:
            self.by_name["p.y"] = fits
        return self.stack

    def refuse_ambiguous(self) -> None:
        """Refuse an array with the shape for one fit, if it could also be one number for each fit."""
        fits = self.common()
        for name, array in self._shared.items():
            if array.shape == fits and not _is_uniform(array):
                raise ValueError(
                    f"{name} has shape {fits}, so it could be shared by all fits, or be one number for each. "
                    f"To share it, pass `np.broadcast_to({name}, {fits * 2})`; for one number for each fit, "
                    f"pass `np.broadcast_to({name}[...{', None' * len(fits)}], {fits * 2})`."
                )


def read_batch(
    problem: OptimizationProblem,
    u0: PyTree = None,
    p: PyTree = None,
    lb: PyTree = None,
    ub: PyTree = None,
    mask: PyTree = None,
    devices: Any = None,
    schedule: str = "auto",
    fits: Shape | None = None,
    priors: PyTree = None,
    **curve_data: Any,
) -> Batch:
    """The batch for the arguments of `solve_batch`. Without the solution's `fits`, something has to vary.

    The problem is remade for one fit, with a placeholder for each array that varies.
    """
    check_units(units_in((u0, p, lb, ub, priors)), "u0, p and the bounds")
    optional = {"lb": lb, "ub": ub, "mask": mask, "priors": priors, **curve_data}
    given = {name: x for name, x in optional.items() if x is not None}
    fit_axes = _FitAxes(given.keys())
    if fits is not None:
        fit_axes.by_name["the solution"] = fits
    with_fixed = None if problem.fixed is None else instance_of(problem)
    curves = _read_curves(problem, p, given, fit_axes)
    if curves:
        problem = curves.problem
        p = curves.p
    if mask is not None and instance_of(problem).model.loss is None:
        raise ValueError("mask needs a LeastSquaresProblem; for another objective, put the weights in p.")
    if priors is not None:
        if instance_of(problem).model.loss is None:
            raise ValueError("priors needs a LeastSquaresProblem; add the terms to any other objective.")
        problem = problem.remake(priors=placeholders(priors))

    problem, starts, data = _read_starts_and_data(problem, u0, p, fit_axes)
    model = instance_of(problem).model
    model.check_data(data, stacked=True)
    if curves:
        mask = problem.mask if mask is None else mask
        mask = bounds.used_points(mask, curves.present, problem.y, fit_axes.stack)
    changes, masks = _read_mask(problem, mask, fit_axes)
    if curves and curves.cov is not None:
        whitener = observations.whiteners(curves.cov, mask, problem.y)
        changes["p"], varying = _split(problem.p._replace(whitener=whitener), problem.p, "p", fit_axes)
        data |= varying
    box: list[Leaves] = []
    if lb is not None or ub is not None:
        changes["lb"], changes["ub"], box = _read_box(problem, lb, ub, fit_axes)
    instance = instance_of(problem.remake(**changes) if changes else problem)
    if with_fixed:
        flags = with_fixed.model.unknowns.split(with_fixed.inputs.fixed or ())
        instance = instance.with_inputs(fixed=model.unknowns.join(flags))

    of_priors: Stacks = {}
    if priors is not None:
        instance, of_priors = _with_priors(instance, priors, axes_of_unknowns(problem), fit_axes)

    fit_axes.refuse_ambiguous()
    shape = fit_axes.common()
    if starts and model.unknowns.joined:
        shared = model.unknowns.split(instance.inputs.u0)
        starts = dict(enumerate(model.unknowns.join(starts.get(index, x) for index, x in enumerate(shared))))
    stacks = _by_place(instance, shape, starts, data, masks, box, of_priors)
    if with_fixed and fits is None:  # for error bars, the starts need not be given
        leaves = instance.arrays
        bounds.check_fixed(
            model, jax.tree.map(lambda at: stacks.get(at, leaves[at]), instance.inputs.places())
        )
    on_device = instance.on_device or any(isinstance(x, jax.Array) for x in starts.values())
    return Batch(instance.replace(on_device=on_device), stacks, shape).placed(devices, schedule)


def _by_place(
    instance: Instance,
    shape: Shape,
    starts: Stacks,
    data: Stacks,
    masks: Stacks,
    box: list[Leaves],
    of_priors: Stacks,
) -> Stacks:
    """All stacks by their place among the leaves of the inputs, with the axes of the fits as one."""
    leaves = instance.arrays
    places = instance.inputs.places()
    stacks = {places.u0[index]: x for index, x in starts.items()}
    stacks |= {places.data.p[index]: x for index, x in data.items()}
    stacks |= {places.data.masks[index]: x for index, x in masks.items()}
    stacks |= {places.data.priors[index]: x for index, x in of_priors.items()}  # type: ignore[index]
    limits = zip(jax.tree.leaves(places.box), jax.tree.leaves(box), strict=False)
    stacks |= {place: x for place, x in limits if x.ndim > leaves[place].ndim}
    flattened = with_leading(list(stacks.values()), len(shape), (math.prod(shape),))
    return dict(zip(stacks, flattened, strict=True))


def _read_devices(devices: Any) -> list[jax.Device]:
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


def _leading_axes(array: AnyArray, shape: Shape, name: str) -> Shape:
    """The axes that an array has before those of one fit."""
    extra = max(array.ndim - len(shape), 0)
    if array.shape[extra:] != shape:
        stacked = f"({', '.join(['fits', *map(str, shape)])}{'' if shape else ','})"
        raise ValueError(
            f"{name} has shape {array.shape}, but one fit's has shape {shape}. Give that shape to share it "
            f"among all fits, or {stacked} to vary it, where the fits may have several axes."
        )
    return array.shape[:extra]


def _read_curves(
    problem: OptimizationProblem, p: PyTree, given: Mapping[str, Any], fit_axes: _FitAxes
) -> Curves | None:
    if not isinstance(problem, CurveFitProblem):
        for name in given:
            if name in observations.ARGUMENTS:
                raise TypeError(f"{name} is for a CurveFitProblem; give this problem's data as p.")
        return None
    if p is not None:
        raise TypeError("A CurveFitProblem takes no p; give the fits' data as x, y and sigma.")
    return read_curves(problem, given, fit_axes.stacking_for)


def _with_priors(
    instance: Instance, given: PyTree, labels: Sequence[Axes], fit_axes: _FitAxes
) -> tuple[Instance, Stacks]:
    """The instance with the priors that all fits share, and the stacks by their place in `Priors`."""
    model = instance.model
    priors = through_ties(read_priors(given, model.unknowns, model.real, labels, fit_axes.stack), model)
    data = instance.inputs.data
    if priors is None or data.priors is None:
        return instance, {}
    stacks = {index: x for index, x in enumerate(priors) if x.ndim > 1}
    shared = Priors(*(data.priors[index] if index in stacks else x for index, x in enumerate(priors)))
    return instance.with_inputs(data=data._replace(priors=shared)), stacks


def _read_starts_and_data(
    problem: OptimizationProblem, u0: PyTree, p: PyTree, fit_axes: _FitAxes
) -> tuple[OptimizationProblem, Stacks, Stacks]:
    changes = {}
    starts: Stacks = {}
    data: Stacks = {}
    if u0 is not None:
        changes["u0"], starts = _split(u0, problem.u0, "u0", fit_axes, axes_of_unknowns(problem))
    if p is not None:
        changes["p"], data = _split(p, problem.p, "p", fit_axes)
    if problem.fixed is not None:  # a problem would refuse to hold a placeholder outside its bounds
        changes["fixed"] = None
    return problem.remake(**changes) if changes else problem, starts, data


def _split(
    given: PyTree, own: PyTree, name: str, fit_axes: _FitAxes, labels: Sequence[Axes] = ()
) -> tuple[PyTree, Stacks]:
    """`u0` or `p` for one fit, and the stacks by their place among its arrays.

    A NumPy array is not copied: it may fill most of the memory, and it is read before the call returns.
    """
    tree: Any
    likes, tree = jax.tree.flatten(own)
    if column_names(given) and isinstance(own, Mapping):
        given = read_columns(given, name)
    try:
        nodes = tree.flatten_up_to(given)
    except (ValueError, TypeError) as error:
        raise ValueError(
            f"{name} must have the structure of the problem's own {name}, {tree}, but is {given!r:.60}. "
            f"Build the problem with one fit's {name}, and give every entry of it here."
        ) from error
    stacks = {}
    stack_labels = []
    place = 0
    may_vary = is_inexact if name == "u0" else is_operand
    for index, (node, like, path) in enumerate(zip(nodes, likes, leaf_names(own), strict=True)):
        label = f"{name}.{path}" if path else name
        if may_vary(like) or (name == "p" and isinstance(like, bool) and not isinstance(node, bool)):
            array = read_aligned(node, label, labels[place] if labels else ())
            if fits := _leading_axes(array, np.shape(like), label):
                fit_axes.by_name[label] = fits
                stacks[place] = array
                stack_labels += axes_in(node) if axes_of(node) else []  # rows in a list are already checked
                nodes[index] = _placeholder(node, array, like, name)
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
    check_labels(stack_labels, name)
    return jax.tree.unflatten(tree, nodes), stacks


def _placeholder(node: Any, stack: AnyArray, like: AnyArray, name: str) -> AnyArray:
    """What stands in the problem for a `node` of `u0` or `p` that was read as this stack."""
    if name == "p" and is_integer(stack.dtype) and not holds(np.dtype(np.float32), stack):
        # The fit with the largest integer decides whether the function may see floats.
        stack = np.asarray(stack)
        largest = np.unravel_index(np.argmax(abs(stack)), stack.shape)
        return stack[(*largest[: stack.ndim - np.ndim(like)], ...)]
    untyped = name == "u0" and not (is_inexact(stack) and hasattr(node, "__array__"))
    return zeros_like(like if untyped else jax.ShapeDtypeStruct(np.shape(like), stack.dtype))


def _hides_stack(node: Any, like: Any, depth: int = 4) -> bool:
    """Whether an object holds an array with one more axis than its counterpart in an object `like` it."""
    if hasattr(node, "shape") or is_list_of_numbers(node):
        return np.ndim(node) > np.ndim(like)
    parts = _parts(node)
    others = _parts(like)
    return depth > 0 and any(_hides_stack(parts[x], others[x], depth - 1) for x in parts if x in others)


def _parts(node: Any) -> Mapping[Any, Any]:
    if isinstance(node, Mapping | list | tuple):
        return node if isinstance(node, Mapping) else dict(enumerate(node))
    if dataclasses.is_dataclass(node):
        return {field.name: getattr(node, field.name, None) for field in dataclasses.fields(node)}
    return getattr(node, "__dict__", {})


def _read_mask(
    problem: OptimizationProblem, mask: PyTree, fit_axes: _FitAxes
) -> tuple[dict[str, PyTree], Stacks]:
    """The arguments of `remake` for one fit, and the stacks by their place among the mask's leaves."""
    if mask is None:
        return {}, {}
    residual = instance_of(problem).model.traces.output.residual
    likes, tree = jax.tree.flatten(residual)
    flags = bounds.read_flags(mask, residual, True, "mask", "the residual", (), fit_axes.stack)
    stacks = {index: x for index, x in enumerate(flags) if x.ndim > likes[index].ndim}
    shared = [True if index in stacks else x for index, x in enumerate(flags)]
    return {"mask": jax.tree.unflatten(tree, shared)}, stacks


def _read_box(
    problem: OptimizationProblem, lb: PyTree, ub: PyTree, fit_axes: _FitAxes
) -> tuple[PyTree, PyTree, list[Leaves]]:
    """The widest `lb` and `ub` of any fit, for a solver to check, and the box of each."""
    model = instance_of(problem).model
    unknowns = model.unknowns
    lb = problem.lb if lb is None else lb
    ub = problem.ub if ub is None else ub
    lows, highs = bounds.spread_box(lb, ub, unknowns.tree, axes_of_unknowns(problem), fit_axes.stack)
    pairs = [namespace(*pair).broadcast_arrays(*pair) for pair in zip(lows, highs, strict=True)]
    lower, upper = map(list, zip(*pairs, strict=True))
    box = [unknowns.join(side) for side in bounds.checked_limits(lower, upper, unknowns.tree, ("lb", "ub"))]
    _check_tied_bounds(model, box)

    def widest(limits: Leaves, reduction: str, infinity: float) -> PyTree:
        def over_fits(x: AnyArray, like: AnyArray) -> AnyArray:
            x = namespace(x).asarray(x)
            if x.ndim == like.ndim:
                return x
            fits = tuple(range(x.ndim - like.ndim))
            return getattr(x, reduction)(fits) if x.size else np.full(like.shape, infinity)

        return unknowns.template.only(map(over_fits, limits, unknowns.likes))

    return widest(lows, "min", -np.inf), widest(highs, "max", np.inf), box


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


def _is_uniform(array: AnyArray) -> bool:
    """Whether all of its entries are known to be equal."""
    return array.size < 2 or (namespace(array) is np and len(np.unique(array)) == 1)
