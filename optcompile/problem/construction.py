"""From a problem's arguments to its `Instance`: read the arrays, trace the functions, check the traces."""

import dataclasses
import functools
from collections.abc import Collection, Mapping, Sequence, Set
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from optcompile.base.arrays import (
    Leaves,
    PyTree,
    cast,
    flatten_real,
    is_inexact,
    namespace,
    real_dtype,
    spec,
)
from optcompile.base.context import exact_products, is_tracer, precision, x64_enabled
from optcompile.base.ordering import check_order
from optcompile.problem import bounds, operands
from optcompile.problem.calls import Caller
from optcompile.problem.conversion import Axes
from optcompile.problem.derivatives import Traces
from optcompile.problem.finite_differences import LEAST_SIZE
from optcompile.problem.minibatches import Feed, Minibatches, Stream, batch_specs, expand_sources
from optcompile.problem.model import Inputs, Instance, Model, Sparsity
from optcompile.problem.operands import Template, read_operands
from optcompile.problem.priors import check_counted_once, read_priors, through_ties
from optcompile.problem.trace_checks import (
    check_agreement,
    check_broadcasting,
    check_closures,
    check_truncation,
)
from optcompile.problem.tracing import Box, Data, Domain, Priors, Roots, afresh
from optcompile.problem.unknowns import Raveling, Ties

# The arguments whose remakes share a model, and all that can change without a new trace.
DATA = frozenset({"u0", "p", "multipliers"})
VALUES = DATA | {"lb", "ub", "fixed", "lcons", "ucons", "state", "loss_scale", "mask", "priors"}


class Statement(NamedTuple):
    """A problem whose arguments have been checked and copied."""

    given: Mapping[str, Any]  # the constructor's arguments
    name: str  # of the objective or the residual among them
    dtypes: list[np.dtype]  # in which each leaf of `u0` is to be solved
    axes: list[Axes]  # the labels of each
    x64: bool
    traces_type: type[Traces]
    masked: bool  # whether the functions take a mask for the residuals
    present: PyTree = None  # the points of a curve that have all their data, unless all do
    priors: Priors | None = None  # once they have been read

    @property
    def prior_count(self) -> int:
        return len(self.priors.places) if self.priors else 0

    def traces(self, roots: Roots, real: np.dtype) -> Traces:
        return self.traces_type(
            roots,
            real,
            sense=self.given["sense"],
            autodiff=self.given["autodiff"],
            loss=self.given.get("loss"),
            masked=self.masked,
            priors=self.prior_count,
        )


def instantiate(
    statement: Statement,
    original_p: PyTree,
    changed: Set[str],
    old: Instance | None,
    p_types: Sequence[np.dtype] = (),
) -> Instance:
    """The given values as arrays, with their model.

    Args:
        statement: The problem.
        original_p: `p` as the user has it, against which a trace is checked.
        changed: The arguments that differ from those of `old`, which supplies all that depends on no others.
        old: The instance that is being remade, if any.
        p_types: Those that the arrays of `p` had in a pickled problem. A number keeps its type.
    """
    with precision(statement.x64):
        old = old if old and old.model.x64 == statement.x64 else None
        if old and changed.isdisjoint(("u0", "dtype")):
            start = _Start(old.model.unknowns, old.inputs.u0, old.on_device)
        else:
            start = _read_start(statement)
            old = old if old and start.unknowns.same_as(old.model.unknowns) else None
        data = _read_data(statement, start.real, changed, old, p_types)
        box = old.inputs.box if old and changed.isdisjoint(("lb", "ub")) else _read_box(statement, start)
        start = start._replace(box=box)
        priors = read_priors(statement.given.get("priors"), start.unknowns, start.real, statement.axes)
        statement = statement._replace(priors=priors)
        if priors and data.feeds:
            raise ValueError(
                "priors would count in full beside each minibatch. Give all of the data as p, or add a "
                "weighted penalty to the residuals yourself."
            )

        if old and _traces_hold(statement, data, changed, old):
            model = old.model if changed <= DATA else _restated(statement, old.model)
        else:
            model = _new_model(statement, start, data, original_p, changed)
            model = _with_least_sizes(model, start.u0, old) if model.blackboxes else model
        model.check_data(data.unchecked)

        inputs = _read_inputs(statement, model, start, data, changed, old)
        bounds.check_fixed(model, inputs)
        check_counted_once(priors, model)
        return Instance(model=model, inputs=inputs, sources=data.sources, on_device=start.on_device)


def refilled(
    old: Instance, given: dict[str, Any], changed: Collection[str], dtypes: list[np.dtype]
) -> Instance | None:
    """What `instantiate` would give for a new `u0`, `p` or `multipliers`, in a fraction of the time.

    It is None unless they need no conversion. Their copies take their places in `given`.
    """
    model = old.model
    unknowns = model.unknowns
    u0 = old.inputs.u0
    p = old.inputs.data.p
    multipliers = old.inputs.multipliers
    if model.feeds or dtypes != unknowns.dtypes:
        return None
    if model.real.itemsize < 8 and model.x64 != x64_enabled():  # a new precision
        return None
    if "p" in changed:
        copied = _copy_if_alike(given["p"], model.p, p)
        if copied is None or not model.holds(copied[1]):
            return None
        given["p"], p = copied
    if "u0" in changed:
        copied = _copy_if_alike(given["u0"], unknowns.template, unknowns.split(u0))
        if copied is None or not all(np.isfinite(x).all() for x in copied[1]):
            return None
        given["u0"] = unknowns.template.fill(copied[1])
        u0 = unknowns.join(copied[1])
    if "multipliers" in changed:
        given["multipliers"] = bounds.snapshot(given["multipliers"])
        multipliers = bounds.read_multipliers(given["multipliers"], model)
        if not type(multipliers) is type(old.inputs.multipliers) is np.ndarray:
            return None
    new = old.with_values(u0, p, multipliers)
    if "u0" in changed:
        bounds.check_fixed(model, new.inputs)
    return new


def _copy_if_alike(tree: PyTree, template: Template, likes: Leaves) -> tuple[PyTree, Leaves] | None:
    """A copy and its arrays, if it holds NumPy arrays and floats just like those in their places."""
    leaves, treedef = jax.tree_util.tree_flatten(tree)
    if treedef != template.treedef or len(leaves) != len(likes):
        return None
    arrays = []
    for index, (leaf, like) in enumerate(zip(leaves, likes, strict=True)):
        if type(leaf) not in (np.ndarray, float) or not isinstance(like, np.ndarray):
            return None
        array = np.array(leaf)
        if array.shape != like.shape or array.dtype != like.dtype:
            return None
        array.setflags(write=False)
        arrays.append(array)
        leaves[index] = leaf if type(leaf) is float else array
    return template.unflatten(leaves), arrays


# 1. The arrays that a trace depends on


class _Start(NamedTuple):
    unknowns: Raveling
    u0: Leaves
    on_device: bool
    box: Box | None = None

    @property
    def widest(self) -> np.dtype:
        """Of the real types of the unknowns."""
        return max((real_dtype(x.dtype) for x in self.u0), key=lambda dtype: dtype.itemsize)

    @property
    def real(self) -> np.dtype:
        """The type in which solvers compute."""
        return max(np.dtype("float32"), self.widest, key=lambda dtype: dtype.itemsize)

    def within_bounds(self) -> Leaves:
        if self.box is None:
            return self.u0
        limited = zip(self.u0, *self.box, strict=True)
        return [x if x.dtype.kind == "c" else namespace(x, *ends).clip(x, *ends) for x, *ends in limited]


class _Operands(NamedTuple):
    """`p` and `state`, as a program takes them."""

    p_template: Template
    p: Leaves
    feeds: tuple[Feed, ...]
    sources: tuple[Minibatches | Stream, ...]
    state_template: Template | None
    state: Leaves
    unchecked: dict[int, Any]  # the new arrays before their conversion, for `Model.check_data`


def _read_start(statement: Statement) -> _Start:
    template, leaves = Template.split(statement.given["u0"], is_inexact)
    dtypes = map(jax.dtypes.canonicalize_dtype, statement.dtypes)
    leaves = [cast(x, dtype) for x, dtype in zip(leaves, dtypes, strict=True)]
    unknowns = Raveling.of(template, leaves)
    return _Start(unknowns, unknowns.join(leaves), on_device=any(isinstance(x, jax.Array) for x in leaves))


def _read_data(
    statement: Statement, real: np.dtype, changed: Set[str], old: Instance | None, p_types: Sequence[np.dtype]
) -> _Operands:
    unchecked: dict[int, Any] = {}
    if old and "p" not in changed:
        p_template = old.model.p
        p = old.inputs.data.p
        feeds = old.model.feeds
        sources = old.sources
    else:
        tree, feeds, sources = expand_sources(statement.given["p"])
        p_template, p = read_operands(tree, real, [x.dtype for x in old.inputs.data.p] if old else p_types)
        unchecked.update(enumerate(p_template.arrays(tree)))

    state_template = None
    state = []
    if old and "state" not in changed:
        state_template = old.model.state
        state = old.inputs.state
    elif statement.given["state"] is not None:
        tree = statement.given["state"]
        state_template, state = read_operands(tree, real, [x.dtype for x in old.inputs.state] if old else ())
        unchecked.update(enumerate(state_template.arrays(tree), len(p)))
    return _Operands(p_template, p, feeds, sources, state_template, state, unchecked)


def _read_box(statement: Statement, start: _Start) -> Box | None:
    given = statement.given
    if given["lb"] is None and given["ub"] is None:
        return None
    tree = start.unknowns.tree
    lows, highs = bounds.spread_box(given["lb"], given["ub"], tree, statement.axes)
    lows, highs = bounds.checked_limits(lows, highs, tree, ("lb", "ub"))
    return start.unknowns.join(lows), start.unknowns.join(highs)


# 2. The model: the old one, or new traces


def _traces_hold(statement: Statement, data: _Operands, changed: Set[str], old: Instance) -> bool:
    """Whether the traces of `old` serve the remade problem too."""
    if not changed <= VALUES:
        return False
    if statement.given["tied"] and not changed.isdisjoint(("lb", "ub")):  # a tie's trace holds its bounds
        return False
    model = old.model
    state = data.state_template
    before = old.inputs.data.p + old.inputs.state
    return (
        (state is model.state or bool(state and model.state and state.same_as(model.state)))
        and data.feeds == model.feeds
        and data.p_template.same_as(model.p)
        and model.holds(data.p)
        and [(x.shape, x.dtype) for x in data.p + data.state] == [(x.shape, x.dtype) for x in before]
    )


def _restated(statement: Statement, model: Model) -> Model:
    """A copy for the problem's mask and priors. The user's functions are not traced again."""
    if model.traces.priors != statement.prior_count:  # the Jacobian has other rows
        model = dataclasses.replace(model, sparsity=Sparsity(model.sparsity.given))
    elif model.traces.masked == statement.masked:
        return dataclasses.replace(model)
    traces = statement.traces(model.traces.roots, model.real)
    whole = model.whole if model.feeds else traces
    if model.feeds and isinstance(whole, Traces):
        whole = statement.traces(whole.roots, model.real)
    return dataclasses.replace(model, traces=traces, whole=whole)


def _new_model(
    statement: Statement, start: _Start, data: _Operands, original_p: PyTree, changed: Set[str]
) -> Model:
    """Trace the user's functions, and check the traces."""
    given = statement.given
    with afresh(), operands.allowing_real_labels(data.p):
        caller = Caller(
            given=given,
            name=statement.name,
            unknowns=start.unknowns,
            p=data.p_template,
            state=data.state_template,
            real=start.real,
            ties=Ties(given["tied"], start.unknowns, statement.axes, start.u0, start.box)
            if given["tied"]
            else None,
            start=lambda: (start.within_bounds(), data.p, data.state),
            # A black box may need an integer, which only a call can show.
            anew=statement.name in changed or not all(map(is_inexact, data.p)),
        )

        def trace(p: Leaves, exact: bool, types: Sequence[np.dtype]) -> Roots:
            with exact_products(exact):
                args = jax.tree.map(spec, (start.u0, p, data.state))
                return dataclasses.replace(caller, types=types).traced(*args)

        exact = not data.feeds  # a minibatch's own noise is far above the rounding of a quick product
        one_step = functools.partial(trace, batch_specs(data.p, data.feeds), exact)
        roots, types = operands.traced_on_reals(one_step, data.p, start.widest, caller.real)
        caller = dataclasses.replace(caller, types=types)
        check_broadcasting(roots["f"], caller.name)
        check_truncation(roots)
        check_closures(caller, roots)
        with exact_products(exact):
            traces = statement.traces(roots, caller.real)

        whole: Traces | Exception = traces
        if any(feed.length is None for feed in data.feeds):
            whole = ValueError("p holds a Stream, whose data cannot be seen all at once; use Minibatches.")
        elif data.feeds:
            try:  # now, to read the same closures; a solver that needs it reports the failure
                with exact_products(True):
                    whole = statement.traces(trace(data.p, True, types), caller.real)
            except Exception as error:
                whole = error

        model = Model(
            unknowns=start.unknowns,
            p=data.p_template,
            state=data.state_template,
            feeds=data.feeds,
            traces=traces,
            whole=whole,
            x64=statement.x64,
            sense=given["sense"],
            types=tuple(types),
            constrained=given["cons"] is not None,
            sparsity=Sparsity(given["sparsity"]),
            ties=caller.ties,
        )
        _check_sparsity(model)
        check_agreement(caller, roots, original_p, start.box)
    return model


def _check_sparsity(model: Model) -> None:
    """Refuse a pattern unless it is for the Jacobian of the residuals or of the constraints."""
    pattern = model.sparsity.given
    if isinstance(pattern, str | None):
        return
    rows = {"residuals": model.residual_count - model.traces.priors, "constraints": model.constraint_count}
    shapes = {(count, model.size): what for what, count in rows.items() if count}
    if not model.feeds and pattern.shape not in shapes:
        wanted = " or ".join(f"{shape} for the {what}" for shape, what in shapes.items())
        raise ValueError(
            f"sparsity has the shape {pattern.shape}, but needs "
            f"{wanted or 'a problem with residuals or constraints'}: a row for each, and a column for "
            "each real unknown. sparsity='auto' finds the pattern."
        )
    entries = model.unknowns.tree, model.traces.output.residual, model.constraints
    check_order("sparsity", pattern, entries, "pass sparsity='auto'")


def _with_least_sizes(model: Model, u0: Leaves, old: Instance | None) -> Model:
    """For a model with a black box. A remake keeps the sizes, since its start may be a mere placeholder."""
    if model.sparsity.given is not None:
        raise ValueError(
            "sparsity cannot be honoured with a blackbox, whose differences are dense; leave it out."
        )
    if old and old.model.least_sizes is not None:
        return dataclasses.replace(model, least_sizes=old.model.least_sizes)
    start = [np.zeros(x.shape, x.dtype) if is_tracer(x) else np.asarray(x) for x in u0]
    sizes = np.abs(flatten_real(start, model.real, np))
    return dataclasses.replace(model, least_sizes=LEAST_SIZE * np.where(sizes == 0, 1, sizes))


# 3. The inputs, some of which take their shapes from the model


def _read_inputs(
    statement: Statement,
    model: Model,
    start: _Start,
    data: _Operands,
    changed: Set[str],
    old: Instance | None,
) -> Inputs:
    given = statement.given
    if old and changed.isdisjoint(("fixed", "tied")):
        fixed = old.inputs.fixed
    else:
        fixed = bounds.read_fixed(given["fixed"], model, statement.axes)
    if old and model is old.model:
        constraint_bounds = old.inputs.constraint_bounds
        _, scale, masks, domain, _ = old.inputs.data
    else:
        constraint_bounds = bounds.read_constraint_bounds(given["lcons"], given["ucons"], model)
        scale = cast(operands.as_operand(given["loss_scale"], model.real), model.real) if model.loss else None
        masks = _read_masks(statement, model.traces.output.residual)
        domain = (
            Domain(model.least_sizes, *(start.box or bounds.open_box(model.u))) if model.blackboxes else None
        )
    return Inputs(
        u0=_nan_if_rounded(start.u0, data.p, model),
        box=start.box,
        fixed=fixed,
        data=Data(
            p=data.p, scale=scale, masks=masks, domain=domain, priors=through_ties(statement.priors, model)
        ),
        seeds=[np.uint32(0) if isinstance(source, Stream) else source.seed for source in data.sources],
        state=data.state,
        constraint_bounds=constraint_bounds,
        multipliers=bounds.read_multipliers(given["multipliers"], model),
    )


def _read_masks(statement: Statement, residual: PyTree) -> Leaves:
    if not statement.masked:
        return []
    mask = statement.given["mask"]
    if mask is None and statement.present is None:
        return [np.ones(x.shape, bool) for x in jax.tree.leaves(residual)]
    return jax.tree.leaves(bounds.used_points(mask, statement.present, residual))


def _nan_if_rounded(u0: Leaves, p: Leaves, model: Model) -> Leaves:
    """Traced integers cannot be refused. If they lose their differences as floats, the start becomes NaN."""
    for x, dtype in zip(p, model.types, strict=True):
        lost = is_tracer(x) and operands.loses_differences(x, dtype)
        if lost is not False:
            u0 = [jnp.where(lost, np.nan, leaf) for leaf in u0]
    return u0
