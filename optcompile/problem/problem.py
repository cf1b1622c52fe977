"""The problems that a user states. A constructor checks and copies its arguments for `construction.py`."""

import warnings
from collections.abc import Callable, Mapping, Set
from typing import Any, ClassVar, Self

import jax
import numpy as np

from optcompile import migration
from optcompile.base import checks
from optcompile.base.arrays import AnyArray, PyTree
from optcompile.base.context import own_precision, transforming, x64_enabled
from optcompile.base.ordering import map_in_order
from optcompile.base.units import check_units, units_in
from optcompile.problem import bounds
from optcompile.problem.construction import DATA, VALUES, Statement, instantiate, refilled
from optcompile.problem.conversion import Axes, Pickled, axes_in, check_labels, read_data, read_unknowns
from optcompile.problem.derivatives import Traces
from optcompile.problem.losses import LOSSES, LeastSquaresTraces, RootTraces
from optcompile.problem.model import Instance, read_sparsity
from optcompile.problem.trace_checks import check_loaded, check_unchanged, stored_digests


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
    _TRACES: ClassVar[type[Traces]] = Traces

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
        arguments = {name: value for name, value in locals().items() if name not in ("self", "f")}
        of_subclass = self.__dict__.get("_given", {})
        self._given = {self._FUNCTION: f} | arguments | of_subclass
        self._build(self._given.keys())

    def remake(self, **changes: Any) -> Self:
        """A copy with other constructor arguments. New values of the same shapes compile nothing."""
        new = self.__copy__()
        given = new.__dict__["_given"] = self._given | changes  # in less time than by `__setattr__`
        if changes and changes.keys() <= DATA:
            instance = refilled(self._instance, given, changes, self._dtypes)
            if instance is not None:
                new.__dict__["_instance"] = instance
                return new
        checks.check_names(changes, self._given, "argument")
        new._build(changes.keys(), self)
        return new

    def _build(self, changed: Set[str], old: Self | None = None) -> None:
        """Check and copy the arguments that have `changed` since the `old` problem, and make the instance."""
        given = self._given
        before = old._given if old else {}
        original_p = given["p"]
        if not changed <= DATA:
            self._check_options()
            check_units(units_in([given[x] for x in changed & VALUES]), "u0, p and the bounds")
            check_labels(axes_in([given[x] for x in changed & {"p", "mask"}]), "p and mask")
        if "u0" in changed or "dtype" in changed:
            with own_precision():
                given["u0"], self._dtypes, axes = read_unknowns(given["u0"], given["dtype"], before.get("u0"))
            if any(axes):  # the bounds must be aligned with the new labels
                changed = changed | {"lb", "ub", "fixed"}
            # A start without labels, such as `sol.u`, is for the same unknowns as the one that it is like.
            if any(axes) or old is None or _shapes(given["u0"]) != _shapes(before["u0"]):
                self._axes = axes
        for name in changed:
            if given[name] is not None:
                given[name] = _copied(name, given[name], before.get(name))

        statement = self._statement(self._choose_precision())
        self._instance = instantiate(statement, original_p, changed, old._instance if old else None)
        if old and self._instance.model.traces.roots is not old._instance.model.traces.roots:
            check_unchanged(old._instance, self._instance.model, before, self._FUNCTION, old._axes, changed)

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

    def _statement(self, x64: bool) -> Statement:
        return Statement(
            given=self._given,
            name=self._FUNCTION,
            dtypes=self._dtypes,
            axes=self._axes,
            x64=x64,
            traces_type=self._TRACES,
            masked=self._given.get("mask") is not None,
        )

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
        name = getattr(self._given[self._FUNCTION], "__name__", "function")
        size = sum(x.size for x in self._instance.model.u)
        extras = [
            x
            for x in ("lb", "ub", "fixed", "tied", "priors", "cons", "state")
            if self._given.get(x) is not None
        ]
        having = f", with {', '.join(extras)}" if extras else ""
        return f"{type(self).__name__}({name}, {size} unknowns in {self._instance.model.real}{having})"

    def __copy__(self) -> Self:
        new = object.__new__(type(self))
        new.__dict__.update(self.__dict__)
        return new

    def __deepcopy__(self, memo: Any) -> Self:
        """Nothing in a problem changes, and tracing it again could read other closures."""
        return self.__copy__()

    def __getstate__(self) -> dict[str, Any]:
        """A trace does not pickle, so this is what it takes to make one."""
        given = {x: map_in_order(Pickled.wrap, y) if x in VALUES else y for x, y in self._given.items()}
        model = self._instance.model
        p_types = [x.dtype for x in self._instance.inputs.data.p]
        traced = {"_instance": (model.x64, p_types), "_digests": stored_digests(model)}
        return self.__dict__ | {"_given": given} | traced

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, _given=migration.with_new_arguments(state["_given"]))
        x64, p_types = state["_instance"]
        self._instance = instantiate(self._statement(x64), self.p, self._given.keys(), None, p_types)
        check_loaded(self._instance.model, self.__dict__.pop("_digests", {}), self._FUNCTION)


class LeastSquaresProblem(OptimizationProblem):
    """Minimise half the sum of the (robustified) squares of `residual(u, p)`.

    Args:
        residual: Returns an array or a pytree of arrays, real or complex.
        u0: The start, as for `OptimizationProblem`.
        p: Data for `residual`.
        loss: `"linear"`, `"soft_l1"`, `"huber"`, `"cauchy"` or `"arctan"`, as in SciPy's `least_squares`.
        loss_scale: The size of residual at which a robust loss starts to discount it.
        mask: Booleans shaped like the residuals. Those where it is false count for nothing.
        priors: Gaussian terms by name, such as `{"rate": (mean, sd)}`. The residuals must then be divided by
            their true standard deviations, and `uncertainty` does not scale the errors.
        jac: `jac(u, p)`, the Jacobian of `residual`, in place of automatic differentiation for every solver.
            It returns a matrix with a row for each residual and a column for each unknown, or the pytree
            that `jax.jacobian` would. A dict with unsorted keys, as `u0` or the residuals, needs the latter.
        **options: The other arguments of `OptimizationProblem`.

    Example:
        >>> import numpy as np, optcompile as oc
        >>> data = np.array([0.0, 1.0, 2.0]), np.array([1.0, 3.0, 5.0])
        >>> problem = oc.LeastSquaresProblem(lambda u, p: u[0] * p[0] + u[1] - p[1], [0, 0], data)
        >>> oc.solve(problem).u.round(6)
        array([2., 1.])
    """

    _FUNCTION = "residual"
    _TRACES = LeastSquaresTraces

    def __init__(
        self,
        residual: Callable[..., Any],
        u0: PyTree,
        p: PyTree = None,
        *,
        loss: str = "linear",
        loss_scale: float = 1.0,
        mask: PyTree = None,
        priors: Mapping[str, Any] | None = None,
        jac: Callable[..., Any] | None = None,
        **options: Any,
    ) -> None:
        self._given = {"loss": loss, "loss_scale": loss_scale, "mask": mask, "priors": priors, "jac": jac}
        super().__init__(residual, u0, p, **options)

    def _check_options(self) -> None:
        super()._check_options()
        if self.jac is not None:
            checks.check_callable("jac", self.jac)
            if self.sparsity is not None and self.cons is None:
                raise ValueError(
                    "sparsity cannot be honoured with jac, which gives a dense matrix. Leave out jac, and "
                    "the sparse Jacobian comes from automatic differentiation; or leave out sparsity."
                )
        if self.priors and self.grad is not None:
            raise ValueError("grad would lack the terms of the priors; leave it out, or give jac.")
        checks.check_choice("loss", self.loss, LOSSES)
        checks.check_number("loss_scale", self.loss_scale, strict=True)
        if self.sense != "min":
            raise ValueError("sense must be 'min' for least squares; use OptimizationProblem to maximise.")


class NonlinearProblem(LeastSquaresProblem):
    """Solve `f(u, p) = 0`. Any solver that takes least squares will do, and `Success` means a root.

    That is, a relative change of about `reltol` in the unknowns accounts for what is left of each equation,
    whatever the units. A minimum of the squares that is no root is `Stalled`. With `abstol`, a solve also
    ends once the equations' norm is below that.

    Args:
        f: Returns an array or a pytree of arrays, real or complex, with any number of equations.
        u0: The start, as for `OptimizationProblem`.
        p: Data for `f`.
        **options: The other arguments of `LeastSquaresProblem`.

    Example:
        >>> import optcompile as oc
        >>> problem = oc.NonlinearProblem(lambda u, p: u**2 - p, 1.0, 2.0)
        >>> float(oc.solve(problem).u.round(6))
        1.414214
        >>> oc.solve(problem.remake(p=-1.0)).success
        False
    """

    _FUNCTION = "f"
    _TRACES = RootTraces

    def __init__(self, f: Callable[..., Any], u0: PyTree, p: PyTree = None, **options: Any) -> None:
        super().__init__(f, u0, p, **options)

    def _check_options(self) -> None:
        super()._check_options()
        if self.priors is not None:
            raise ValueError("priors are for a fit, and would move a root; use LeastSquaresProblem.")


class DerivedQuantity(LeastSquaresProblem):
    """A function `fn` of the unknowns, as residuals: that gives it their tracing and their choice of mode."""

    _FUNCTION = "fn"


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


def _shapes(u0: PyTree) -> tuple[Any, list[Any]]:
    leaves, treedef = jax.tree.flatten(u0)
    return treedef, [getattr(x, "shape", None) for x in leaves]


def _copied(name: str, value: Any, before: Any) -> Any:
    """An argument in a form that later writes cannot reach. `before` is what a remake replaces."""
    if name in ("p", "state"):
        return read_data(value, name, before)
    if name == "tied":
        return dict(value)
    if name == "sparsity":
        return read_sparsity(value)
    return bounds.snapshot(value) if name in VALUES and name != "u0" else value
