"""`OptimizationProblem`: the user's inputs, copied and checked, with their functions traced."""

import copy
import dataclasses
import functools
import warnings
from collections.abc import Callable, Collection, KeysView, Mapping, Sequence, Set
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.dtypes import canonicalize_dtype

from optcompile.base import checks
from optcompile.base.arrays import AnyArray, Leaves, PyTree, cast, is_inexact, namespace, real_dtype, spec
from optcompile.base.context import (
    exact_products,
    is_tracer,
    own_precision,
    precision,
    transforming,
    x64_enabled,
)
from optcompile.base.ordering import check_order, map_in_order
from optcompile.base.units import check_units, units_in
from optcompile.problem import bounds
from optcompile.problem.afresh import afresh
from optcompile.problem.agreement import check_agreement
from optcompile.problem.bounds import open_box
from optcompile.problem.calls import Caller
from optcompile.problem.data import Feed, Stream, batch_specs, expand_sources
from optcompile.problem.derivatives import Traces
from optcompile.problem.differencing import least_sizes
from optcompile.problem.inputs import Pickled, any_visible, copy_if_alike, read_data, read_unknowns
from optcompile.problem.labels import Axes, axes_in, check_labels
from optcompile.problem.model import Inputs, Instance, Model
from optcompile.problem.operands import (
    Roots,
    allowing_real_labels,
    loses_differences,
    read_operands,
    traced_on_reals,
)
from optcompile.problem.retracing import check_loaded, check_unchanged, stored_digests
from optcompile.problem.sparsity import Sparsity, check_shape, read_sparsity
from optcompile.problem.template import Raveling, Template
from optcompile.problem.ties import Ties
from optcompile.problem.tracing import Data, Domain

_DATA = frozenset({"u0", "p", "multipliers"})
# The arguments that can change without a new trace.
_VALUES = _DATA | {"lb", "ub", "fixed", "lcons", "ucons", "state", "loss_scale", "mask"}


class OptimizationProblem:
    """Minimise `f(u, p)` over the pytree `u`, with `lb <= u <= ub` and `lcons <= cons(u, p) <= ucons`.

    Building a problem copies its NumPy inputs and traces its functions, so it keeps the data as they are
    now, closed-over arrays included. A problem does not change; `remake` gives a changed copy. It
    pickles wherever its functions do, and traces them again when it is loaded.

    Args:
        f: The objective, written in `jax.numpy`. Where `p` is left out, `f(u)` works too.
        u0: The start. A list or tuple of numbers is one array; dicts, named tuples and modules keep their
            structure. Its precision is the solve's, and NumPy in gives NumPy out.
        p: Data for `f`. Numbers and arrays are traced; strings, booleans and functions are static.
        lb: Lower bounds: a scalar, an array, a prefix of `u0`'s structure, or a dict of names as reports
            print them, such as `peak.width` or `centre[0]`. `None` means none.
        ub: Upper bounds, in the same form. The objective is never evaluated outside the bounds.
        fixed: Names of unknowns, or a boolean prefix of `u0`, to hold at their start.
        tied: Unknowns that are computed from the others, such as `{"b.width": lambda u: u["a"]["width"]}`.
            Each needs a place in `u0`, whose value is not used. One that has bounds is kept within them.
        cons: Constraint functions `cons(u, p)`, returning an array or a pytree of arrays.
        lcons: Lower limits of `cons`.
        ucons: Upper limits of `cons`. Equal limits make an equality.
        multipliers: Shaped like `cons`: those to start from. With `u0=sol.u`, `sol.multipliers` makes a warm
            start.
        sparsity: Where the Jacobian of the residuals or of the constraints may be nonzero, as a SciPy sparse
            or boolean matrix with a column for each unknown; or `"auto"`, to detect that. Left out, small
            problems are dense and large ones are detected.
        sense: `"min"` or `"max"`.
        grad: `grad(u, p)`, the gradient of `f`, in place of automatic differentiation.
        autodiff: `"forward"`, `"reverse"`, or `"auto"` for the best mode that `f` supports.
        has_aux: Whether `f` returns one more item, last, which becomes `sol.aux`.
        state: Batch statistics or random keys. `f(u, p, state)` then returns `(value, new_state)`.
        dtype: The precision to solve in, if not that of `u0`.

    Example:
        >>> import optcompile as oc
        >>> problem = oc.OptimizationProblem(lambda u, p: (u["x"] - p) ** 2, {"x": 0.0}, 3.0, ub=2.0)
        >>> float(oc.solve(problem).u["x"])
        2.0
    """

    _FUNCTION: ClassVar[str] = "f"  # what the constructor calls `f`

    _given: dict[str, Any]  # the constructor's arguments, copied
    _dtypes: list[np.dtype]  # in which each leaf of `u0` is to be solved
    _axes: list[Axes]  # the labels of each
    _instance: Instance

    def __init__(
        self,
        f: Callable[..., Any],
        u0: PyTree,
        p: PyTree = None,
        *,
        lb: PyTree = None,
        ub: PyTree = None,
        fixed: PyTree = None,
        tied: Mapping[str, Callable[[PyTree], Any]] | None = None,
        cons: Callable[..., Any] | None = None,
        lcons: PyTree = None,
        ucons: PyTree = None,
        multipliers: PyTree = None,
        sparsity: Any = None,
        sense: str = "min",
        grad: Callable[..., Any] | None = None,
        autodiff: str = "auto",
        has_aux: bool = False,
        state: PyTree = None,
        dtype: Any = None,
    ) -> None:
        self._given = {
            self._FUNCTION: f, "u0": u0, "p": p, "lb": lb, "ub": ub, "fixed": fixed, "cons": cons,
            "lcons": lcons, "ucons": ucons, "sense": sense, "grad": grad, "autodiff": autodiff,
            "has_aux": has_aux, "state": state, "dtype": dtype, "multipliers": multipliers,
            "sparsity": sparsity, "tied": tied, **self.__dict__.get("_given", {}),
        }  # fmt: skip
        self._read(self._given.keys(), None, {})

    def remake(self, **changes: Any) -> Self:
        """A copy with other constructor arguments. New values of the same shapes compile nothing."""
        new = self.__copy__()
        given = new.__dict__["_given"] = self._given | changes
        if not (changes and changes.keys() <= _DATA and new._take_alike(given, changes)):
            checks.check_names(changes, self._given, "argument")
            new._read(changes.keys(), self._instance, self._given)
        return new

    def _take_alike(self, given: dict[str, Any], changed: Collection[str]) -> bool:
        """Do what `_read` would, in a fraction of the time, if the new `u0` and `p` need no conversion."""
        old = self._instance
        model, u0, p = old.model, old.inputs.u0, old.inputs.data.p
        if model.feeds or self._dtypes != model.unknowns.dtypes:
            return False
        if model.real.itemsize < 8 and model.x64 != x64_enabled():  # a new precision
            return False
        if "p" in changed:
            if not (copied := copy_if_alike(given["p"], model.p, p)):
                return False
            given["p"], p = copied
            if not model.holds(p):
                return False
        if "u0" in changed:
            copied = copy_if_alike(given["u0"], model.unknowns.template, model.unknowns.split(u0))
            if not (copied and all(np.isfinite(x).all() for x in copied[1])):
                return False
            given["u0"], u0 = model.unknowns.template.fill(copied[1]), model.unknowns.join(copied[1])
        if "multipliers" in changed:
            given["multipliers"] = _snapshot(given["multipliers"])
            multipliers = self._read_multipliers(model)
            if not type(multipliers) is type(old.inputs.multipliers) is np.ndarray:
                return False
            old = copy.copy(old)
            old.inputs = old.inputs._replace(multipliers=multipliers)
        self.__dict__["_instance"] = old.with_values(u0, p)
        if "u0" in changed:
            bounds.check_fixed(model, self._instance.inputs)
        return True

    def __getattr__(self, name: str) -> Any:
        """The constructor's arguments are readable attributes."""
        try:
            return self.__dict__["_given"][name]
        except KeyError:
            raise AttributeError(f"{type(self).__name__} has no attribute {name!r}") from None

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self.__dict__.get("_given", ()) or isinstance(getattr(type(self), name, None), property):
            raise AttributeError(f"A problem does not change; use `problem.remake({name}=...)`.")
        self.__dict__[name] = value

    def __repr__(self) -> str:
        name, model = getattr(self._given[self._FUNCTION], "__name__", "function"), self._instance.model
        extras = [x for x in ("lb", "ub", "fixed", "tied", "cons", "state") if self._given[x] is not None]
        having = f", with {', '.join(extras)}" if extras else ""
        return (
            f"{type(self).__name__}({name}, {sum(x.size for x in model.u)} unknowns in {model.real}{having})"
        )

    def __copy__(self) -> Self:
        new = object.__new__(type(self))
        new.__dict__.update(self.__dict__)
        return new

    def __deepcopy__(self, memo: Any) -> Self:
        """Nothing in a problem changes, and tracing it again could read other closures."""
        return self.__copy__()

    def __getstate__(self) -> dict[str, Any]:
        """A trace does not pickle, so this is what it takes to make one."""
        given = {x: map_in_order(Pickled.wrap, y) if x in _VALUES else y for x, y in self._given.items()}
        model, types = self._instance.model, [x.dtype for x in self._instance.inputs.data.p]
        digests = stored_digests(model)
        return self.__dict__ | {"_given": given, "_instance": (model.x64, types), "_digests": digests}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        x64, types = state["_instance"]
        with precision(x64):
            self._instance = self._instantiate(self._given.keys(), None, x64, self._given["p"], types)
        check_loaded(self._instance.model, self.__dict__.pop("_digests", {}), self._FUNCTION)

    def _read(self, changed: Set[str], old: Instance | None, before: dict[str, Any]) -> None:
        """Check and copy the arguments that have `changed` since `old`, which had those `before`."""
        given = self._given
        own = given["p"]  # as the user has it
        axes = self._axes if old else []
        if not changed <= _DATA:
            self._check_options()
            check_units(units_in([given[x] for x in changed & _VALUES]), "u0, p and the bounds")
            check_labels(axes_in([given[x] for x in changed & {"p", "mask"}]), "p and mask")
        if "u0" in changed or "dtype" in changed:
            with own_precision():
                given["u0"], self._dtypes, labels = read_unknowns(
                    given["u0"], given["dtype"], before.get("u0")
                )
            # A start without labels, such as `sol.u`, is for the same unknowns as the one that it is like.
            if any(labels) or old is None or _shapes(given["u0"]) != _shapes(before["u0"]):
                self._axes, changed = labels, changed | ({"lb", "ub", "fixed"} if any(labels) else set())
        for name in changed & _VALUES - {"u0"}:
            if name in ("p", "state") and given[name] is not None:
                given[name] = read_data(given[name], name, before.get(name))
            elif given[name] is not None:
                given[name] = _snapshot(given[name])
        if "tied" in changed and given["tied"] is not None:
            given["tied"] = dict(given["tied"])
        if "sparsity" in changed:
            given["sparsity"] = read_sparsity(given["sparsity"])
        x64 = self._choose_precision()
        reusable = old if old and old.model.x64 == x64 else None
        with precision(x64):
            self._instance = self._instantiate(changed, reusable, x64, own)
        if old and self._instance.model.traces.roots is not old.model.traces.roots:
            check_unchanged(old, self._instance.model, before, self._FUNCTION, axes, changed)

    def _check_options(self) -> None:
        checks.check_callable(self._FUNCTION, self._given[self._FUNCTION])
        for name in ("cons", "grad"):
            if self._given[name] is not None:
                checks.check_callable(name, self._given[name])
        if self.tied is not None:
            checks.check_functions("tied", self.tied, '"b": lambda u: 2 * u["a"]')
        checks.check_choice("sense", self.sense, ("min", "max"))
        checks.check_choice("autodiff", self.autodiff, ("auto", "forward", "reverse"))
        checks.check_flag("has_aux", self.has_aux)
        if (self.cons is None) != (self.lcons is None and self.ucons is None):
            raise ValueError(
                "cons goes with lcons or ucons: give the functions and at least one of the limits."
            )

    def _choose_precision(self) -> bool:
        """Whether to solve in JAX's 64-bit mode."""
        if x64_enabled():
            return True
        wide = any(dtype.itemsize > (8 if dtype.kind == "c" else 4) for dtype in self._dtypes)
        if wide and transforming():
            warnings.warn(
                "u0 is float64, but inside a JAX transformation the caller's precision decides, so it is "
                "solved in float32. Turn on jax_enable_x64 around the transformation, or give a float32 u0.",
                stacklevel=4,
            )
            return False
        return wide

    def _instantiate(
        self, changed: Set[str], old: Instance | None, x64: bool, own: PyTree, types: Sequence[Any] = ()
    ) -> Instance:
        """The given values as arrays, with their model. What has not `changed` is taken from `old`.

        `own` is `p` as the user has it. A number in it keeps the type that it had before: in `old`, or else
        among `types`.
        """
        given = self._given
        if old is None or "u0" in changed or "dtype" in changed:
            template, u0 = Template.split(given["u0"], is_inexact)
            u0 = [cast(x, canonicalize_dtype(dtype)) for x, dtype in zip(u0, self._dtypes, strict=True)]
            unknowns, on_device = Raveling.of(template, u0), any(isinstance(leaf, jax.Array) for leaf in u0)
            u0, old = unknowns.join(u0), old if old and unknowns.same_as(old.model.unknowns) else None
        else:
            unknowns, u0, on_device = old.model.unknowns, old.inputs.u0, old.on_device
        real = max([np.dtype("float32"), *(real_dtype(x.dtype) for x in u0)], key=lambda t: t.itemsize)

        unchecked: dict[int, Any] = {}
        if old is None or "p" in changed:
            expanded, feeds, sources = expand_sources(given["p"])
            structure, p = read_operands(
                expanded, real, [x.dtype for x in old.inputs.data.p] if old else types
            )
            unchecked.update(enumerate(structure.arrays(expanded)))
        else:
            structure, p, feeds, sources = old.model.p, old.inputs.data.p, old.model.feeds, old.sources
        held, state = (old.model.state, old.inputs.state) if old and "state" not in changed else (None, [])
        if given["state"] is not None and held is None:
            held, state = read_operands(
                given["state"], real, [x.dtype for x in old.inputs.state] if old else ()
            )
            unchecked.update(enumerate(held.arrays(given["state"]), len(p)))

        box = old.inputs.box if old and changed.isdisjoint(("lb", "ub")) else self._read_box(unknowns)
        caller = Caller(given, self._FUNCTION, unknowns, structure, held, real)
        traced = changed - _VALUES or (given["tied"] and changed & {"lb", "ub"})
        if old and not traced and _fits(old, caller, feeds, p, state):
            model = old.model if changed <= _DATA else self._remasked(old.model)
        else:
            with afresh(), allowing_real_labels(p):
                caller = dataclasses.replace(
                    caller,
                    ties=Ties(given["tied"], unknowns, self._axes, u0, box) if given["tied"] else None,
                    start=lambda: (_within(u0, box), p, state),
                    anew=self._FUNCTION in changed or not all(map(is_inexact, p)),  # it may need an integer
                )
                model = self._trace(caller, feeds, x64, u0, p, state)
                check_agreement(dataclasses.replace(caller, types=model.types), model.traces.roots, own, box)
            model = _with_sizes(model, u0, old) if model.blackboxes else model
        model.check_data(unchecked)
        u0 = _unless_rounded(u0, p, model)
        seeds = [np.uint32(0) if isinstance(source, Stream) else source.seed for source in sources]
        if old and model is old.model:
            _, _, fixed, (_, scale, masks, domain), _, _, constraint_bounds, _ = old.inputs
        else:
            kept = old and changed.isdisjoint(("fixed", "tied"))
            fixed = old.inputs.fixed if old and kept else self._read_fixed(model)
            constraint_bounds, domain = self._read_constraint_bounds(model), _domain(model, box)
            scale, masks = self._read_loss(model)
        data, multipliers = Data(p, scale, masks, domain), self._read_multipliers(model)
        inputs = Inputs(u0, box, fixed, data, seeds, state, constraint_bounds, multipliers)
        bounds.check_fixed(model, inputs)
        return Instance(model, inputs, sources, on_device)

    def _read_box(self, unknowns: Raveling) -> tuple[Leaves, Leaves] | None:
        if self.lb is None and self.ub is None:
            return None
        sides = bounds.spread_box(self.lb, self.ub, unknowns.tree, self._axes)
        lows, highs = bounds.checked_limits(*sides, unknowns.tree, ("lb", "ub"))
        return unknowns.join(lows), unknowns.join(highs)

    def _read_fixed(self, model: Model) -> Leaves | None:
        """The unknowns that a solver holds, which include those that are tied."""
        tied = model.ties.flags if model.ties else None
        if self.fixed is None:
            return tied
        fixed = model.unknowns.join(bounds.read_fixed(self.fixed, model.unknowns.tree, self._axes))
        if tied is None:
            return fixed
        if any(any_visible(np.any, x & y) for x, y in zip(fixed, tied, strict=True)):
            raise ValueError("An unknown is both in fixed and in tied; leave it out of one of them.")
        return [x | y for x, y in zip(fixed, tied, strict=True)]

    def _read_constraint_bounds(self, model: Model) -> tuple[AnyArray, AnyArray] | None:
        if not model.constrained:
            return None
        return bounds.read_constraint_bounds(self.lcons, self.ucons, model.constraints, model.real)

    def _read_multipliers(self, model: Model) -> AnyArray | None:
        given = self._given["multipliers"]
        if not model.constrained:
            if given is not None:
                raise ValueError("multipliers belong to constraints; give cons too, or leave them out.")
            return None
        if given is None:
            return np.full(model.constraint_count, np.nan, model.real)
        return model.signed(bounds.read_multipliers(given, model.constraints, model.real))

    def _read_loss(self, model: Model) -> tuple[AnyArray | None, Leaves]:
        """For least squares, the loss's scale and a mask for each leaf of the residual."""
        return None, []

    def _trace(
        self, caller: Caller, feeds: tuple[Feed, ...], x64: bool, u: Leaves, p: Leaves, state: Leaves
    ) -> Model:
        def trace(data: Leaves, exact: bool, types: Sequence[Any]) -> Roots:
            with exact_products(exact):
                return dataclasses.replace(caller, types=types).traced(*jax.tree.map(spec, (u, data, state)))

        exact = not feeds  # a minibatch's own noise is far above the rounding of a quick product
        one_step = functools.partial(trace, batch_specs(p, feeds), exact)
        widest = max((real_dtype(x.dtype) for x in u), key=lambda dtype: dtype.itemsize)
        roots, types = traced_on_reals(one_step, p, widest, caller.real)
        dataclasses.replace(caller, types=types).check(roots)
        with exact_products(exact):
            traces = self._traces(roots, caller.real)
        whole: Traces | Exception = traces
        if any(feed.length is None for feed in feeds):
            whole = ValueError("p holds a Stream, whose data cannot be seen all at once; use Minibatches.")
        elif feeds:
            try:  # now, to read the same closures; a solver that needs it reports the failure
                with exact_products(True):
                    whole = self._traces(trace(p, True, types), caller.real)
            except Exception as error:
                whole = error
        model = Model(
            unknowns=caller.unknowns,
            p=caller.p,
            state=caller.state,
            feeds=feeds,
            traces=traces,
            whole=whole,
            x64=x64,
            sense=self.sense,
            types=tuple(types),
            constrained=self.cons is not None,
            sparsity=Sparsity(self.sparsity),
            ties=caller.ties,
        )
        if not feeds:
            rows = {"residuals": model.residual_count, "constraints": model.constraint_count}
            check_shape(self.sparsity, {what: count for what, count in rows.items() if count}, model.size)
        if not isinstance(self.sparsity, str | None):
            entries = caller.unknowns.tree, traces.output.residual, model.constraints
            check_order("sparsity", self.sparsity, entries, "pass sparsity='auto'")
        return model

    def _traces(self, roots: Roots, real: np.dtype) -> Traces:
        return Traces(roots, real, self.sense, self.autodiff)

    @property
    def _masked(self) -> bool:
        return self._given.get("mask") is not None

    def _remasked(self, model: Model) -> Model:
        """A copy with or without a mask, as this problem is. The user's functions are not traced again."""
        if model.traces.masked == self._masked:
            return dataclasses.replace(model)
        traces = self._traces(model.traces.roots, model.real)
        whole = model.whole if model.feeds else traces
        if model.feeds and isinstance(whole, Traces):
            whole = self._traces(whole.roots, model.real)
        return dataclasses.replace(model, traces=traces, whole=whole)


class ProblemWithHessian(OptimizationProblem):
    """A problem in one vector, whose Hessian products are the user's own `hessp(u, p, direction)`."""

    def __init__(self, hessp: Callable[..., AnyArray], *args: Any, **options: Any) -> None:
        self._given = {"hessp": hessp}
        super().__init__(*args, **options)


def check_problem(problem: Any) -> None:
    if not isinstance(problem, OptimizationProblem):
        raise TypeError(f"problem must be an OptimizationProblem(f, u0, p), not {problem!r:.60}.")


def instance_of(problem: OptimizationProblem, transformed: bool = True) -> Instance:
    """All that the layers above may know of a problem; under a transformation, in the caller's precision.

    A caller that knows that it is not `transformed` saves the time of asking JAX.
    """
    check_problem(problem)
    if transformed and problem._instance.model.x64 != x64_enabled() and transforming():
        return problem.remake()._instance
    return problem._instance


def axes_of_unknowns(problem: OptimizationProblem) -> list[Axes]:
    """The labels that came with each leaf of `u0`."""
    return problem._axes


def _unless_rounded(u0: Leaves, p: Leaves, model: Model) -> Leaves:
    """Traced integers cannot be refused. If they lose their differences as floats, the start becomes NaN."""
    for x, dtype in zip(p, model.types, strict=True):
        if is_tracer(x) and (lost := loses_differences(x, dtype)) is not False:
            u0 = [jnp.where(lost, np.nan, leaf) for leaf in u0]
    return u0


def _within(u0: Leaves, box: tuple[Leaves, Leaves] | None) -> Leaves:
    if box is None:
        return u0
    return [
        x if x.dtype.kind == "c" else namespace(x, *ends).clip(x, *ends)
        for x, *ends in zip(u0, *box, strict=True)
    ]


def _with_sizes(model: Model, u0: Leaves, old: Instance | None) -> Model:
    """For a model with a black box. A remake keeps the sizes, since its start may be a mere placeholder."""
    if model.sparsity.given is not None:
        raise ValueError(
            "sparsity cannot be honoured with a blackbox, whose differences are dense; leave it out."
        )
    if old and old.model.least_sizes is not None:
        return dataclasses.replace(model, least_sizes=old.model.least_sizes)
    start = [np.zeros(x.shape, x.dtype) if is_tracer(x) else x for x in u0]
    return dataclasses.replace(model, least_sizes=least_sizes(start, model.real))


def _domain(model: Model, box: tuple[Leaves, Leaves] | None) -> Domain | None:
    return Domain(model.least_sizes, *(box or open_box(model.u))) if model.blackboxes else None


def _shapes(u0: PyTree) -> tuple[Any, list[Any]]:
    leaves, treedef = jax.tree.flatten(u0)
    return treedef, [getattr(x, "shape", None) for x in leaves]


def _snapshot(tree: PyTree) -> PyTree:
    """A copy of a bound or a mask that later writes cannot reach."""
    tree = list(tree) if isinstance(tree, KeysView) else tree
    return jax.tree.map(lambda x: x if isinstance(x, jax.Array) else copy.deepcopy(x), tree)


def _alike(leaves: Leaves, others: Leaves) -> bool:
    return [(x.shape, x.dtype) for x in leaves] == [(x.shape, x.dtype) for x in others]


def _fits(old: Instance, caller: Caller, feeds: tuple[Feed, ...], p: Leaves, state: Leaves) -> bool:
    """Whether the traces of `old` hold for these data."""
    model, held = old.model, caller.state
    same_state = held is model.state or bool(held and model.state and held.same_as(model.state))
    return (
        same_state
        and feeds == model.feeds
        and caller.p.same_as(model.p)
        and model.holds(p)
        and _alike(p + state, old.inputs.data.p + old.inputs.state)
    )
