"""`CurveFitProblem`: a model, and the observations that it should match."""

import contextlib
from collections.abc import Callable, Mapping, Set
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from optcompile import migration
from optcompile.base import checks
from optcompile.base.arrays import AnyArray, Leaves, PyTree, cast, is_array, is_inexact
from optcompile.base.context import is_tracer, precision
from optcompile.base.ordering import map_in_order
from optcompile.problem import bounds, observations
from optcompile.problem.blackbox import BlackBox
from optcompile.problem.construction import Statement
from optcompile.problem.conversion import (
    axes_in,
    check_labels,
    is_labelled,
    is_list_of_numbers,
    numeric_shape,
    read_data,
    read_unknowns,
)
from optcompile.problem.data_sets import DataSets
from optcompile.problem.losses import CountTraces, LeastSquaresTraces
from optcompile.problem.model import Model
from optcompile.problem.noise import Observations, Residual
from optcompile.problem.observations import ARGUMENTS
from optcompile.problem.problem import LeastSquaresProblem
from optcompile.problem.trace_checks import shifted
from optcompile.problem.tracing import afresh, evaluated

_NOT_FOR_CURVES = ("p", "residual", "jac", "grad", "state", "has_aux")

__getattr__ = migration.former_names(globals(), _Residual="Residual")


class CurveFitProblem(LeastSquaresProblem):
    """Fit `model(u, x)` to the observations `y`, by maximum likelihood.

    Points at which `x`, `y` or an error is NaN or masked are left out. `remake`, `solve_batch`, `uncertainty`
    and `profile` take `x`, `y`, `sigma`, `cov` and `sigma_x` in the place of `p`.

    Args:
        model: Returns an array shaped like `y`; in a joint fit, a dict or a list of them.
        u0: The start, as for `OptimizationProblem`.
        x: What the model depends on: an array, or a tuple or dict of them, such as the grids of an image.
        y: The observations, in any shape; or, for a joint fit, a dict or a list of data sets. `x` and the
            errors may then have an entry for each.
        sigma: Their standard deviations: one number, or one for each. If it is complex, its two parts are
            those of the two parts of `y`.
        cov: Their covariance matrix, in the place of `sigma`.
        sigma_x: The standard deviations of `x`: one number, or shaped like `x`, with `None` for any part that
            is exact. It needs `sigma`, and a model that acts point by point.
        noise: `"gaussian"`, or `"poisson"` for counts, whose means the model then gives. The objective is
            half the chi-squared, or half the deviance.
        **options: Those of `LeastSquaresProblem`, but for `jac`, `grad`, `state` and `has_aux`.

    Example:
        >>> import optcompile as oc
        >>> problem = oc.CurveFitProblem(lambda u, x: u * x, 1.0, [1, 2, 3], [0, 5, 7], noise="poisson")
        >>> float(oc.solve(problem).u.round(6))
        2.0
    """

    _present: PyTree = None  # by set, which points have all their data; None if all do
    _cov: PyTree = None
    _labels_and_units: observations.LabelsAndUnits = {}  # noqa: RUF012  it is replaced, never changed

    def __init__(
        self,
        model: Callable[[PyTree, PyTree], PyTree],
        u0: PyTree,
        x: PyTree,
        y: Any,
        *,
        sigma: Any = None,
        cov: Any = None,
        sigma_x: PyTree = None,
        noise: str = "gaussian",
        **options: Any,
    ) -> None:
        _refuse_others(options)
        residual = _residual(model, noise)
        sets = _sets_in(y, lambda: _returns_list(model, x, options | {"u0": u0}))
        data = {"x": x, "y": y, "sigma": sigma, "cov": cov, "sigma_x": sigma_x, "mask": options.get("mask")}
        p = self._observe(data, Observations(None, None, None), sets, noise)
        super().__init__(residual, u0, _with_labels(p, x), **options)

    @property
    def model(self) -> Callable[[PyTree, PyTree], PyTree]:
        return self.residual.model

    @property
    def noise(self) -> str:
        return self.residual.noise

    @property
    def x(self) -> PyTree:
        return self.p.x

    @property
    def y(self) -> PyTree:
        return self.p.y

    @property
    def sigma(self) -> PyTree:
        return self.p.sigma

    @property
    def sigma_x(self) -> PyTree:
        return self.p.sigma_x

    @property
    def cov(self) -> PyTree:
        return self._cov

    def remake(self, **changes: Any) -> Self:
        """A copy with other constructor arguments. New values of the same shapes compile nothing."""
        new = self.__copy__()
        if isinstance(changes.get("p"), Observations):  # as `run.step` gives it
            changes |= as_arguments(changes.pop("p"))
        _refuse_others(changes)
        checks.check_names(changes, (*self._given, "model", "noise", *ARGUMENTS), "argument")
        if changes.keys() & {"model", "noise"}:
            model = changes.pop("model", self.model)
            changes["residual"] = _residual(model, changes.pop("noise", self.noise))
        data = {name: changes.pop(name) for name in ARGUMENTS if name in changes}
        if data or "residual" in changes or "mask" in changes:
            residual = changes.get("residual", self.residual)
            sets = DataSets.of(self.y)
            if "y" in data and not (sets.kind is dict and sets.matches(data["y"])):
                x = data.get("x", self.x)
                sets = _sets_in(data["y"], lambda: _returns_list(residual.model, x, self._given | changes))
            if "mask" in changes:
                data["mask"] = changes["mask"]
            changes["p"] = new._observe(data, self.p, sets, residual.noise)
            if new._present is not None or self._present is not None or self.mask is not None:
                changes.setdefault("mask", self.mask)
        return LeastSquaresProblem.remake(new, **changes)

    def __repr__(self) -> str:
        return super().__repr__().replace("(function", f"({getattr(self.model, '__name__', 'model')}", 1)

    def _observe(
        self, given: Mapping[str, Any], old: Observations, sets: DataSets, noise: str
    ) -> Observations:
        """The `old` data, with those that are `given` in their places."""
        self._labels_and_units = observations.agreeing(self._labels_and_units, given, sets)
        data = observations.read({x: given[x] for x in ("x", "y", "sigma", "cov") if x in given}, sets)
        if "cov" in data:
            self._cov = read_data(data.pop("cov"), "cov")
        p = old._replace(**data)
        resized = _outline(p.y) != _outline(old.y)
        if resized and "sigma" not in given:  # errors that are the same for all points serve new ones too
            p = p._replace(sigma=observations.as_numbers(old.sigma))
        if resized and sets.joint:
            sets.check("sigma", p.sigma)
            sets.check("cov", self._cov)
        if "sigma_x" in given or (old.sigma_x is not None and (resized or "x" in given)):
            sigma_x = given["sigma_x"] if "sigma_x" in given else observations.as_numbers(old.sigma_x)
            p = p._replace(sigma_x=observations.read_sigma_x(sigma_x, p.x, p.y))
        p = observations.checked(p, self._cov, noise)
        self._present = observations.present(p, p, self._cov)
        if self._cov is None:
            return p._replace(whitener=None)
        mask = given["mask"] if "mask" in given else self.mask  # noqa: SIM401  a new problem has none yet
        used = bounds.used_points(mask, self._present, p.y)
        if "cov" not in given and not resized and _same_flags(used, self._instance.inputs.data.masks):
            return p
        return p._replace(whitener=observations.whiteners(self._cov, used, p.y))

    def _build(self, changed: Set[str], old: Self | None = None) -> None:
        self._check_noise()
        super()._build(changed, old)
        if self.sigma_x is not None and not (old and old._roots is self._roots):
            self._check_pointwise()

    @property
    def _roots(self) -> Any:
        return self._instance.model.traces.roots

    def _check_noise(self) -> None:
        if self.loss != "linear" and self.noise == "poisson":
            raise ValueError(f"loss={self.loss!r} is for Gaussian noise; leave it out with noise='poisson'.")
        if self.loss != "linear" and self.cov is not None:
            raise ValueError(
                f"loss={self.loss!r} discounts single points, but cov spreads each over many residuals. "
                "Leave out the loss, and make the outliers NaN."
            )
        if self.priors and self.noise == "gaussian" and self.sigma is None and self.cov is None:
            raise ValueError("priors need a known noise level to be weighed against; give sigma or cov.")
        if self.sigma_x is not None and isinstance(self.model, BlackBox):
            raise ValueError(
                "sigma_x needs the model's derivatives by x, which a blackbox lacks. Write the model in "
                "jax.numpy; or, for small errors, add `(slope * sigma_x) ** 2` to the square of sigma."
            )

    def _check_pointwise(self) -> None:
        model = self._instance.model
        inputs = self._instance.inputs

        def is_coupled(u: Leaves, p: Leaves) -> AnyArray:
            unknowns = model.unknowns.fill(model.ties(u) if model.ties else u)
            return self.residual.is_coupled(unknowns, model.p.fill(map(cast, p, model.types)))

        def at_hand(array: AnyArray) -> np.ndarray:
            return np.ones(array.shape, array.dtype) if is_tracer(array) else np.asarray(array)

        u, box, p = jax.tree.map(at_hand, (inputs.u0, inputs.box, inputs.data.p))
        with precision(model.x64), afresh():
            coupled = evaluated(is_coupled, shifted(u, box), p)
        if not is_tracer(coupled) and coupled:
            raise ValueError(
                "sigma_x needs a model that acts point by point, but this one's value at a point depends on "
                "the x of others, as in a convolution or `x - x.mean()`. Work out any such offset "
                "beforehand, or leave out sigma_x."
            )

    def _statement(self, x64: bool) -> Statement:
        statement = super()._statement(x64)
        return statement._replace(
            given=self._given if self.sigma_x is None else self._given | {"misfit": self.residual.vertical},
            traces_type=CountTraces if self.noise == "poisson" else LeastSquaresTraces,
            masked=True,  # so that data with gaps compile nothing new
            present=self._present,
        )


def as_arguments(p: Observations) -> dict[str, PyTree]:
    """The arguments from which these follow, but for `cov`."""
    return {"x": p.x, "y": p.y, "sigma": p.sigma} | ({} if p.sigma_x is None else {"sigma_x": p.sigma_x})


def places_of_x(model: Model) -> tuple[int, ...]:
    """Those of a curve's variables among the arrays of `p`. Any other problem has none."""
    places = model.places_in_p
    return tuple(jax.tree.leaves(places.x)) if isinstance(places, Observations) else ()


def _refuse_others(options: Mapping[str, Any]) -> None:
    for name in _NOT_FOR_CURVES:
        if name in options:
            raise TypeError(
                f"A CurveFitProblem takes no {name}; give x, y and sigma, or use LeastSquaresProblem."
            )


def _residual(model: Any, noise: Any) -> Residual:
    checks.check_callable("model", model)
    checks.check_choice("noise", noise, ("gaussian", "poisson"))
    return Residual(model, noise)


def _sets_in(y: Any, returns_list: Callable[[], bool]) -> DataSets:
    """A list of equally long rows may be one array, or data sets. What the model returns decides."""
    if isinstance(y, Mapping) and not y:
        raise ValueError("y is empty; give at least one observation.")
    if isinstance(y, Mapping) and len({isinstance(key, str) for key in y}) > 1:
        raise ValueError(f"y has the keys {list(y)!r:.60}, which JAX cannot sort; make them all strings.")
    if not isinstance(y, list | tuple):
        return DataSets.of(y)
    if not y or len(numeric_shape(y) or (0, 0)) == 1:
        return DataSets()
    shapes = {getattr(item, "shape", None) or numeric_shape(item) or () for item in y}
    return DataSets.of(y) if shapes != {()} and (len(shapes) > 1 or returns_list()) else DataSets()


def _returns_list(model: Callable[..., Any], x: PyTree, given: Mapping[str, Any]) -> bool:
    """Only a call shows that of a black box. One with bounds is not called, since `u0` may lie outside."""
    is_black_box = isinstance(model, BlackBox)
    if is_black_box and not (given.get("lb") is None and given.get("ub") is None):
        return False

    def call() -> Any:
        arrays = map_in_order(lambda leaf: read_data(observations.filled(leaf), "x"), x, is_list_of_numbers)
        data = read_unknowns(given["u0"], None)[0], arrays
        return model(*map_in_order(lambda leaf: jnp.asarray(leaf) if is_inexact(leaf) else leaf, data))

    with contextlib.suppress(Exception), precision(True):  # building the problem will say what is wrong
        result = call() if is_black_box else jax.eval_shape(call)
        return isinstance(result, list | tuple) and any(item.shape for item in result)
    return False


def _with_labels(p: Observations, x: PyTree) -> Observations:
    """With `x` as the user has it, so that the model's trace is checked against that."""
    if not any(map(is_labelled, jax.tree.leaves(x))):
        return p
    with contextlib.suppress(ValueError):  # the labels of two data sets need not agree
        check_labels(axes_in(x), "x")
        return p._replace(x=map_in_order(observations.filled, x))
    return p


def _outline(y: PyTree) -> Any:
    return y.shape if is_array(y) else jax.tree.map(np.shape, y)


def _same_flags(flags: PyTree, others: Leaves) -> bool:
    pairs = zip(jax.tree.leaves(flags), others, strict=True)
    return all(not (is_tracer(a) or is_tracer(b)) and np.array_equal(a, b) for a, b in pairs)
