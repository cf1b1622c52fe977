"""`CurveFitProblem`: a model, and the observations that it should match."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from optcompile.base import checks
from optcompile.base.arrays import AnyArray, PyTree, is_inexact, namespace
from optcompile.base.ordering import map_in_order
from optcompile.base.units import check_units, units_in
from optcompile.problem.construction import Statement
from optcompile.problem.conversion import (
    Axis,
    as_array,
    axes_in,
    axes_of,
    check_labels,
    column_names,
    is_labelled,
    is_masked,
    numeric_shape,
    read_aligned,
    read_data,
)
from optcompile.problem.losses import CountTraces, LeastSquaresTraces
from optcompile.problem.model import Model
from optcompile.problem.operands import is_operand
from optcompile.problem.problem import LeastSquaresProblem
from optcompile.problem.tracing import call_user

_NOT_FOR_CURVES = ("p", "residual", "jac", "grad", "state", "has_aux")
_BY_POINT = ("x", "y", "sigma", "mask")


class Observations(NamedTuple):
    """The `p` of a `CurveFitProblem`. What is missing is NaN."""

    x: PyTree
    y: AnyArray
    sigma: AnyArray | None


@dataclasses.dataclass(frozen=True)
class _Residual:
    """The residual function. For counts it gives the means, which `CountTraces` takes further."""

    model: Callable[..., Any]
    noise: str

    def __call__(self, u: PyTree, p: Observations) -> AnyArray:
        curve = call_user("model", self.model, u, p.x)
        if not (is_operand(curve) or numeric_shape(curve)):
            raise TypeError(f"model must return one array, shaped like y, not {curve!r:.60}.")
        curve = as_array(curve)
        if curve.shape not in ((), p.y.shape):
            raise ValueError(
                f"model(u, x) has shape {curve.shape}, but y has shape {p.y.shape}. They must be equal: "
                "flatten a column with `.ravel()`, or give many curves to solve_batch as y."
            )
        if curve.dtype.kind == "c" and p.y.dtype.kind != "c":
            raise TypeError(
                "model(u, x) is complex, but y is real. Return the `.real` or the `jnp.abs` of the model, "
                "whichever was measured; if the imaginary parts are known to be zero, pass `y + 0j`."
            )
        if self.noise == "poisson":
            return jnp.broadcast_to(curve, p.y.shape)
        return curve - p.y if p.sigma is None else (curve - p.y) / p.sigma


class CurveFitProblem(LeastSquaresProblem):
    """Fit `model(u, x)` to the observations `y`, by maximum likelihood.

    Points at which `x`, `y` or `sigma` is NaN or masked are left out. `remake`, `solve_batch`, `uncertainty`
    and `profile` take `x`, `y` and `sigma` in the place of `p`.

    Args:
        model: Returns an array shaped like `y`.
        u0: The start, as for `OptimizationProblem`.
        x: What the model depends on: an array, or a tuple or dict of them, such as the grids of an image.
        y: The observations, in any shape.
        sigma: Their standard deviations: one number, or one for each.
        noise: `"gaussian"`, or `"poisson"` for counts, whose means the model then gives. The objective is
            half the chi-squared, or half the deviance.
        **options: Those of `LeastSquaresProblem`, but for `jac`, `grad`, `state` and `has_aux`.

    Example:
        >>> import optcompile as oc
        >>> problem = oc.CurveFitProblem(lambda u, x: u * x, 1.0, [1, 2, 3], [0, 5, 7], noise="poisson")
        >>> float(oc.solve(problem).u.round(6))
        2.0
    """

    _present: AnyArray | None = None  # which points have all their data; None if all do
    _labels: Mapping[str, list[Axis]] = {}  # that came with the data, by argument
    _units: Mapping[str, list[Any]] = {}  # likewise

    def __init__(
        self,
        model: Callable[[PyTree, PyTree], AnyArray],
        u0: PyTree,
        x: PyTree,
        y: Any,
        *,
        sigma: Any = None,
        noise: str = "gaussian",
        **options: Any,
    ) -> None:
        _refuse_others(options)
        data = {"x": x, "y": y, "sigma": sigma}
        self._remember(data | options)
        residual = _residual(model, noise)
        p = _checked(Observations(**_read(data)), noise)
        self._present = _present(p, p)
        super().__init__(residual, u0, _with_labels(p, x), **options)

    @property
    def model(self) -> Callable[[PyTree, PyTree], AnyArray]:
        return self.residual.model

    @property
    def noise(self) -> str:
        return self.residual.noise

    @property
    def x(self) -> PyTree:
        return self.p.x

    @property
    def y(self) -> AnyArray:
        return self.p.y

    @property
    def sigma(self) -> AnyArray | None:
        return self.p.sigma

    def remake(self, **changes: Any) -> Self:
        """A copy with other constructor arguments. New values of the same shapes compile nothing."""
        new = self.__copy__()
        if isinstance(changes.get("p"), Observations):  # as `run.step` gives it
            changes |= changes.pop("p")._asdict()
        _refuse_others(changes)
        checks.check_names(changes, (*self._given, "model", "noise", *Observations._fields), "argument")
        new._remember(changes)
        if changes.keys() & {"model", "noise"}:
            model = changes.pop("model", self.model)
            changes["residual"] = _residual(model, changes.pop("noise", self.noise))
        data = _read({name: changes.pop(name) for name in Observations._fields if name in changes})
        if "y" in data and "sigma" not in data and data["y"].shape != self.y.shape:
            data["sigma"] = _as_one_number(self.sigma)
        if data or "residual" in changes:
            p = changes["p"] = _checked(self.p._replace(**data), changes.get("residual", self).noise)
            new._present = _present(p, p)
            if new._present is not None or self._present is not None or self.mask is not None:
                changes.setdefault("mask", self.mask)
        return LeastSquaresProblem.remake(new, **changes)

    def __repr__(self) -> str:
        return super().__repr__().replace("(function", f"({getattr(self.model, '__name__', 'model')}", 1)

    def _remember(self, given: Mapping[str, Any]) -> None:
        """Keep the labels and units of new data, which must agree with those of the data that stay."""
        self._labels = {**self._labels, **{x: axes_in(given[x]) for x in _BY_POINT if x in given}}
        self._units = {**self._units, **{x: units_in(given[x]) for x in ("y", "sigma") if x in given}}
        check_labels(itertools.chain(*self._labels.values()), "x, y, sigma and mask")
        check_units(itertools.chain(*self._units.values()), "y and sigma", alike=True)

    def _check_options(self) -> None:
        super()._check_options()
        if self.noise == "poisson" and self.loss != "linear":
            raise ValueError(f"loss={self.loss!r} is for Gaussian noise; leave it out with noise='poisson'.")

    def _statement(self, x64: bool) -> Statement:
        statement = super()._statement(x64)
        return statement._replace(
            traces_type=CountTraces if self.noise == "poisson" else LeastSquaresTraces,
            masked=True,  # so that data with gaps compile nothing new
            present=self._present,
        )


class _InBatch(CurveFitProblem):
    """Its data may be placeholders, so they are not checked. The batch says which points are present."""

    remake = LeastSquaresProblem.remake  # type: ignore[assignment]


def stacked_curves(
    problem: CurveFitProblem, given: Mapping[str, Any]
) -> tuple[CurveFitProblem, Observations, AnyArray | None]:
    """For the arguments `given` to a batch: one fit's problem, the `p` of all, and their points with data."""
    if "sigma" in given and problem.sigma is None:
        problem = problem.remake(sigma=1.0)
    one = problem.p
    shape = problem.y.shape
    p = one._replace(**_read({name: given[name] for name in Observations._fields if name in given}))
    if p.y.shape[p.y.ndim - len(shape) :] != shape:
        raise ValueError(
            f"y has shape {p.y.shape}, but one fit's has shape {shape}. Put the axes that run over the fits "
            "first, as with `np.moveaxis(cube, 0, -1)`."
        )
    fits = p.y.shape[: p.y.ndim - len(shape)]
    sigma = p.sigma
    if sigma is not None and sigma.shape not in (shape, p.y.shape):
        sigma = sigma.reshape(fits + (1,) * len(shape)) if fits and sigma.shape == fits else sigma
        wanted = shape if not sigma.ndim else sigma.shape[: sigma.ndim - len(shape)] + shape
        p = p._replace(sigma=_broadcast(sigma, wanted, p.y.shape))
    _check_values(p, problem.noise)
    placeholder = object.__new__(_InBatch)
    placeholder.__dict__.update(problem.__dict__, _present=None)
    placeholder._remember(given)
    return placeholder, p, _present(p, one)


def places_of_x(model: Model) -> tuple[int, ...]:
    """Those of a curve's variables among the arrays of `p`. Any other problem has none."""
    places = model.p.only(range(len(model.types)))
    return tuple(jax.tree.leaves(places.x)) if isinstance(places, Observations) else ()


def _refuse_others(options: Mapping[str, Any]) -> None:
    for name in _NOT_FOR_CURVES:
        if name in options:
            raise TypeError(
                f"A CurveFitProblem takes no {name}; give x, y and sigma, or use LeastSquaresProblem."
            )


def _residual(model: Any, noise: Any) -> _Residual:
    checks.check_callable("model", model)
    checks.check_choice("noise", noise, ("gaussian", "poisson"))
    return _Residual(model, noise)


def _filled(value: Any) -> Any:
    if type(value) is np.ndarray or not is_masked(value):
        return value
    array = np.ma.array(value)
    return np.ma.filled(array if is_inexact(array) else array.astype(float), np.nan)


def _read(given: Mapping[str, Any]) -> dict[str, Any]:
    """As arrays, with NaN for what a mask hides. The problem copies them, unless it is for a batch."""
    dimensions = [getattr(x, "dims", ()) for x in jax.tree.leaves([given.get("x"), given.get("y")])]
    if len(set(map(frozenset, dimensions))) < len(set(dimensions)):
        raise ValueError("x and y have their dimensions in different orders; pass `x.transpose(*y.dims)`.")
    data = {}
    for name, value in given.items():
        if name == "x" and not _is_one_array(value):
            data[name] = read_data(map_in_order(_filled, value), name)
        elif name == "sigma" and value is None:
            data[name] = None
        else:
            axes = axes_of(given.get("y")) if name == "sigma" else ()  # an image may have them transposed
            data[name] = read_aligned(_filled(value), name, axes, target="y")
    return data


def _is_one_array(x: PyTree) -> bool:
    return numeric_shape(x) is not None or (hasattr(x, "shape") and not column_names(x))


def _with_labels(p: Observations, x: PyTree) -> Observations:
    """With `x` as the user has it, so that the model's trace is checked against that."""
    return p._replace(x=map_in_order(_filled, x)) if any(map(is_labelled, jax.tree.leaves(x))) else p


def _as_one_number(sigma: AnyArray | None) -> AnyArray | None:
    """If it is the same for all points, so that it also serves other ones."""
    if isinstance(sigma, np.ndarray) and np.all(sigma == sigma.flat[0]):
        return np.asarray(sigma.flat[0])
    return sigma


def _broadcast(sigma: AnyArray, shape: tuple[int, ...], y: tuple[int, ...]) -> AnyArray:
    if sigma.ndim and (
        sigma.ndim != len(shape) or any(n not in (1, m) for n, m in zip(sigma.shape, shape, strict=True))
    ):
        raise ValueError(
            f"sigma has shape {sigma.shape}, but y has shape {y}; give one number, or one for each point."
        )
    return namespace(sigma).broadcast_to(sigma if is_inexact(sigma) else sigma.astype(float), shape)


def _checked(p: Observations, noise: str) -> Observations:
    if not p.y.size:
        raise ValueError("y is empty; give at least one observation.")
    if p.sigma is not None and p.sigma.shape != p.y.shape:
        p = p._replace(sigma=_broadcast(p.sigma, p.y.shape, p.y.shape))
    _check_values(p, noise)
    return p


def _check_values(p: Observations, noise: str) -> None:
    def refuse(name: str, test: Callable[[np.ndarray], np.ndarray], remedy: str) -> None:
        array = getattr(p, name)
        if namespace(array, p.y) is not np:
            return
        wrong = test(np.asarray(array))
        if name == "sigma" and wrong.any():  # it does not count where y is missing
            wrong = wrong & ~np.isnan(np.asarray(p.y))
        if wrong.any():
            index = np.unravel_index(np.argmax(wrong), wrong.shape)
            value = np.broadcast_to(array, wrong.shape)[index]
            raise ValueError(f"{name}{list(map(int, index))} is {value}, but {remedy}.")

    if noise == "poisson":
        if p.sigma is not None:
            raise ValueError("sigma is for Gaussian noise; leave it out with noise='poisson'.")
        refuse("y", lambda y: y < 0, "counts cannot be negative; put any background in the model")
    elif p.sigma is not None:
        if p.sigma.dtype.kind == "c":
            raise TypeError("sigma is complex; give real numbers, each for both parts of its point.")
        refuse(
            "sigma",
            lambda sigma: sigma <= 0,
            "it must be positive. Make it NaN to leave that point out; for counts, use noise='poisson'",
        )


def _present(p: Observations, one: Observations) -> AnyArray | None:
    """The points that have all their data, or None if all do. `one` has the shapes of a single fit."""
    gaps = []
    for array, like in zip(jax.tree.leaves(p), jax.tree.leaves(one), strict=False):
        if not is_inexact(array):
            continue
        xp = namespace(array)
        missing = ~xp.isfinite(array) if array is p.sigma else xp.isnan(array)
        if xp is np and not missing.any():
            continue
        found = _by_point(missing, np.shape(like), one.y.shape)
        if found is not None:
            gaps.append(found)
    return ~functools.reduce(lambda a, b: a | b, gaps) if gaps else None


def _by_point(flags: AnyArray, own: tuple[int, ...], shape: tuple[int, ...]) -> AnyArray | None:
    """Flags of an array that has the shape `own` in one fit, for each point; None if it is not by point."""
    fits = flags.shape[: flags.ndim - len(own)]
    extra = len(own) - len(shape)
    if extra > 0 and own[extra:] == shape:  # a row for each variable
        return flags.any(tuple(range(len(fits), len(fits) + extra)))
    if extra > 0:  # a column for each
        return flags.any(tuple(range(-extra, 0))) if own[: len(shape)] == shape else None
    if any(n not in (1, m) for n, m in zip(own[::-1], shape[::-1], strict=False)):
        return None
    return namespace(flags).broadcast_to(flags.reshape(fits + (1,) * -extra + own), fits + shape)
