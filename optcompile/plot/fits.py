"""Data beside the model that was fitted to them."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import scipy.special
from jax import Array

from optcompile.base import checks
from optcompile.base.arrays import AnyArray, Leaves, PyTree, cast
from optcompile.base.context import precision
from optcompile.base.modes import AUTO
from optcompile.batch.arguments import Batch
from optcompile.core import Objective
from optcompile.core.solution import Solution
from optcompile.fitting.each_fit import each_fit
from optcompile.fitting.errors import Uncertainty
from optcompile.fitting.uncertainty import check_own_data
from optcompile.plot.diagnostics import panels, refuse_batch
from optcompile.problem import CurveFitProblem, instance_of
from optcompile.problem.tracing import evaluated

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

CurveFunction = Callable[[PyTree, AnyArray], AnyArray]

_EVEN_POINTS = 400  # of a curve, beside those that divide the gaps between the data
_MOST_DIVISIONS = 8  # of each gap
_MOST_POINTS = 4000  # that those divisions may make
_SAME = 1e-4  # of the curve's range: within it, the model gives the same at a point whatever its neighbours
_ONE_SIGMA = 0.6827
_DOTS: dict[str, Any] = {"fmt": "o", "markersize": 3, "color": "0.25", "elinewidth": 0.7, "ecolor": "0.55"}


class _Data(NamedTuple):
    x: Any
    y: np.ndarray
    sigma: np.ndarray | None
    fitted: np.ndarray  # which points were
    counts: bool = False

    def residuals(self, curve: np.ndarray) -> tuple[np.ndarray, str]:
        """With their name."""
        with np.errstate(all="ignore"):
            if self.counts:
                deviance = 2 * scipy.special.kl_div(self.y, curve)
                return np.sign(self.y - curve) * np.sqrt(deviance), "deviance residual"
            if self.sigma is None:
                return self.y - curve, "residual"
            return (self.y - curve) / self.sigma, "residual / sigma"

    def error_bars(self) -> np.ndarray | None:
        """Of the fitted points. Counts get Garwood's intervals (1936), as lengths below and above."""
        if not self.counts:
            return None if self.sigma is None else self.sigma[self.fitted]
        counts = self.y[self.fitted]
        tail = (1 - _ONE_SIGMA) / 2
        lower = np.nan_to_num(scipy.special.gammaincinv(counts, tail))
        upper = scipy.special.gammaincinv(counts + 1.0, 1 - tail)
        return np.maximum([counts - lower, upper - counts], 0)


class _Curves(NamedTuple):
    x: Any
    values: np.ndarray  # a row for the model, then one for each component
    stderr: np.ndarray  # of the model


def fit(
    model: CurveFitProblem | CurveFunction,
    x: Any = None,
    y: Any = None,
    result: Uncertainty | Solution | None = None,
    *,
    sigma: Any = None,
    mask: Any = None,
    components: Mapping[str, CurveFunction] | None = None,
    prediction: bool = False,
    level: float = 0.95,
    axes: Sequence["Axes"] | None = None,
) -> "Figure":
    """Plot data, the fitted curve and its confidence band, with the residuals below.

    Call it as `fit(problem, result)` for a `CurveFitProblem`, and otherwise as `fit(model, x, y, result)`. A
    problem whose `y` is an image gets three panels: the data, the fit and the residuals. The first form
    refuses a result that was fitted to other data; the second draws it beside any.

    Args:
        model: The problem; or `model(u, x)`, the curve at the points `x`.
        x: Where the data were taken, as a vector.
        y: The data. Those that are NaN or masked were not fitted.
        result: What `uncertainty` returned; or the solution itself, for no band.
        sigma: The data's standard deviations, drawn as error bars. The residuals are divided by them.
        mask: Which points were fitted.
        components: Parts of the model, such as single peaks, by name. Each takes `(u, x)`.
        prediction: Whether to add the band that holds a new observation, with the chance `level`.
        level: The chance that the band covers the true curve at a given `x`.
        axes: Two Matplotlib axes to draw on, or three for an image, in place of a new figure.
    """
    checks.check_number("level", level, strict=True, below=1)
    if isinstance(model, CurveFitProblem):
        if result is None:  # it came second
            result = x
            x = None
        if not all(given is None for given in (x, y, sigma, mask)):
            raise TypeError("A problem has its own x, y, sigma and mask; call fit(problem, result).")
        data = _data_of_problem(model)
    else:
        checks.check_callable("model", model)
        data = _read_data(x, y, sigma, mask)
    if not isinstance(result, Uncertainty | Solution):
        raise TypeError(f"result must come from uncertainty(problem, sol) or from solve, not {result!r:.60}.")
    refuse_batch("result", _success(result))
    if checks.check_flag("prediction", prediction) and not isinstance(result, Uncertainty):
        raise TypeError("prediction needs the errors; give uncertainty(problem, sol) as result.")
    components = components or {}
    if not isinstance(components, Mapping) or not all(map(callable, components.values())):
        raise TypeError(f"components must be a dict of functions of (u, x), not {components!r:.60}.")
    if isinstance(model, CurveFitProblem):
        _check_own_data(model, data, result)
        model = model.model
        if data.y.ndim == 2 and not (components or prediction):
            return _draw_images(model, data, result, axes)
    if data.y.ndim != 1 or getattr(data.x, "shape", None) != data.y.shape or np.iscomplexobj(data.y):
        raise ValueError(
            f"x and y must be real vectors of one length, but have shapes {getattr(data.x, 'shape', 'none')} "
            f"and {data.y.shape}; plot one real curve at a time."
        )
    if not data.fitted.any():
        raise ValueError("x and y hold no finite point to plot.")
    return _draw_curves(
        model, components, data._replace(x=np.asarray(data.x)), result, prediction, level, axes
    )


def _data_of_problem(problem: CurveFitProblem) -> _Data:
    fitted = np.asarray(instance_of(problem).inputs.data.masks[0])
    sigma = None if problem.sigma is None else np.asarray(problem.sigma)
    return _Data(problem.x, np.asarray(problem.y), sigma, fitted, counts=problem.noise == "poisson")


def _read_data(x: Any, y: Any, sigma: Any, mask: Any) -> _Data:
    if x is None or y is None:
        raise TypeError("Call fit(problem, result) with a CurveFitProblem, or fit(model, x, y, result).")
    x, y, errors, flags = map(_masked, (x, y, sigma, mask))
    for name, array in (("sigma", errors), ("mask", flags)):
        if array.shape not in ((), y.shape):
            raise ValueError(
                f"{name} has shape {array.shape}; give one number, or one for each of y's {y.size}."
            )
    missing = np.ma.getmaskarray(y) | np.ma.getmaskarray(errors) | np.ma.getmaskarray(flags)
    if x.shape == y.shape:  # any other is refused later
        missing |= np.ma.getmaskarray(x)
    sigma = None if sigma is None else np.broadcast_to(errors.data, y.shape)
    return _Data(np.asarray(x.data), np.asarray(y.data), sigma, fitted=(flags.data != 0) & ~missing)


def _masked(array: Any) -> np.ma.MaskedArray:
    """With what is not finite masked too. An argument that was left out is one."""
    return np.ma.masked_invalid(np.ma.array(1 if array is None else array))


def _check_own_data(problem: CurveFitProblem, data: _Data, result: Uncertainty | Solution) -> None:
    instance = instance_of(problem)
    unknowns = instance.model.unknowns
    leaves = unknowns.template.arrays(result.u) if isinstance(result, Solution) else result._u
    claimed = result.objective if isinstance(result, Solution) else result._measured.value
    u = unknowns.join(map(cast, leaves, unknowns.dtypes))
    found = each_fit(_objective, ["value"], Batch(instance, {}, (), mode=AUTO), u)
    # There is no Jacobian to show how much the model's terms cancel, so half of its digits may be rounding.
    sizes = data.residuals(2.0 * data.y)[0][data.fitted]
    coarsest = max(instance.model.eps, float(jnp.finfo(claimed.dtype).eps))
    rounding = coarsest**0.5 * (np.linalg.norm(sizes) + np.sqrt(2 * np.abs(found)))
    check_own_data(np.asarray(claimed), found, rounding * (rounding + np.sqrt(2 * np.abs(found))))


def _objective(objective: Objective, u: Leaves) -> Array:
    return objective.call("value", u).value


def _success(result: Uncertainty | Solution) -> AnyArray:
    return result.success if isinstance(result, Solution) else result._success


# The model and its bands


def _evaluate(
    functions: Sequence[CurveFunction], x: Any, shape: tuple[int, ...], result: Uncertainty | Solution
) -> _Curves:
    def values(u: PyTree) -> dict[int, Array]:
        return {index: function(u, x) for index, function in enumerate(functions)}

    if isinstance(result, Uncertainty):
        found, stderr = result.propagate(values)
    else:
        with precision(result.objective.dtype == np.float64):
            found = evaluated(values, result.u)
        stderr = [np.nan]
    rows = [np.broadcast_to(found[index], shape) for index in range(len(functions))]
    return _Curves(x=x, values=np.array(rows), stderr=np.broadcast_to(stderr[0], shape))


def _refined(functions: Sequence[CurveFunction], coarse: _Curves, result: Uncertainty | Solution) -> _Curves:
    """The curves in order of `x`, and at more points between those of the data if the model allows.

    A model that is convolved, or that holds a template, has values only at the data's own points.
    """
    x = coarse.x
    finite = np.flatnonzero(np.isfinite(x))
    order = finite[np.argsort(x[finite])]
    places = np.unique(x[finite]).astype(float)
    steps = np.linspace(0, 1, np.clip(_MOST_POINTS // len(places), 1, _MOST_DIVISIONS), endpoint=False)
    between = places[:-1, None] + np.diff(places)[:, None] * steps
    grid = np.union1d(between, np.linspace(places[0], places[-1], _EVEN_POINTS))
    with contextlib.suppress(Exception):
        fine = _evaluate(functions, grid, grid.shape, result)
        at_data = fine.values[:, np.searchsorted(grid, x[order])]
        allowed = _SAME * (np.nanmax(coarse.values) - np.nanmin(coarse.values))
        if np.allclose(at_data, coarse.values[:, order], atol=allowed, equal_nan=True):
            return fine
    return _Curves(x=x[order], values=coarse.values[:, order], stderr=coarse.stderr[order])


def _quantile(errors: Uncertainty, level: float) -> float:
    """Student's where the noise was estimated from the residuals, and otherwise the normal one."""
    if not errors._goodness.scaled:
        return float(scipy.special.ndtri((1 + level) / 2))
    return float(scipy.special.stdtrit(np.asarray(errors.dof), (1 + level) / 2))


def _prediction_band(
    data: _Data, residuals: np.ndarray, errors: Uncertainty, level: float, curves: _Curves
) -> tuple[np.ndarray, np.ndarray]:
    """`curve +- t sqrt(stderr^2 + noise^2)`. Counts with an uncertain mean are taken as negative binomial."""
    curve = curves.values[0]
    if data.counts:
        from scipy.stats import nbinom  # slow to import

        mean = np.maximum(curve, np.finfo(np.float32).tiny)
        shape = np.clip((mean / np.maximum(curves.stderr, 1e-6 * mean)) ** 2, 1e-6, None)
        return nbinom.interval(level, shape, shape / (shape + mean))
    noise = float(errors._measured.spread.sigma)
    if errors._goodness.robust and errors._goodness.scaled:
        # Huber's scale is that of the clipped residuals. The median absolute one gives that of the noise.
        noise = np.median(np.abs(residuals[data.fitted])) / scipy.special.ndtri(0.75)
        noise *= np.sqrt(data.fitted.sum() / np.maximum(np.asarray(errors.dof), 1))
    if data.sigma is not None:
        x = data.x[data.fitted]
        order = np.argsort(x)
        noise = noise * np.interp(curves.x, x[order], data.sigma[data.fitted][order])
    half = _quantile(errors, level) * np.hypot(curves.stderr, noise)
    return curve - half, curve + half


# Drawing


def _draw_curves(
    model: CurveFunction,
    components: Mapping[str, CurveFunction],
    data: _Data,
    result: Uncertainty | Solution,
    prediction: bool,
    level: float,
    axes: Any,
) -> "Figure":
    functions = [model, *components.values()]
    at_data = _evaluate(functions, data.x, data.x.shape, result)
    residuals, residual_label = data.residuals(at_data.values[0])
    curves = _refined(functions, at_data, result)
    curve, *parts = curves.values

    figure, (top, bottom) = panels(axes, 2, nrows=2, sharex=True, height_ratios=(3, 1), figsize=(6.4, 5))
    top.errorbar(data.x[data.fitted], data.y[data.fitted], data.error_bars(), label="data", **_DOTS)
    if _success(result):
        (line,) = top.plot(curves.x, curve, zorder=3, label="fit")
    else:
        (line,) = top.plot(curves.x, curve, zorder=3, label="fit, not converged", color="C3", ls="--")
    for name, part in zip(components, parts, strict=True):
        top.plot(curves.x, part, "--", linewidth=1, label=name, zorder=3)

    def shade(low: np.ndarray, high: np.ndarray, kind: str, alpha: float) -> None:
        label = f"{100 * level:g}% {kind}"
        top.fill_between(curves.x, low, high, alpha=alpha, label=label, color=line.get_color(), linewidth=0)

    if isinstance(result, Uncertainty) and _success(result):
        half = _quantile(result, level) * curves.stderr
        shade(np.maximum(curve - half, 0 if data.counts else -np.inf), curve + half, "confidence", alpha=0.3)
        if prediction:
            shade(*_prediction_band(data, residuals, result, level, curves), "prediction", alpha=0.12)
    if not data.fitted.all():
        _draw_left_out(top, data)
    top.legend()
    bottom.axhline(0, color=line.get_color())
    bottom.errorbar(data.x[data.fitted], residuals[data.fitted], **_DOTS)
    bottom.set_ylabel(residual_label)
    return figure


def _draw_left_out(panel: "Axes", data: _Data) -> None:
    """They may be wild, so they do not set the scale."""
    view = panel.get_ylim()
    seen = ~data.fitted & np.isfinite(data.y)
    y = np.clip(data.y[seen], *view)
    label = f"{np.sum(~data.fitted):,} left out"
    panel.plot(data.x[seen], y, "x", color="C3", label=label, clip_on=False, in_layout=False)
    panel.set_ylim(view)


def _draw_images(model: CurveFunction, data: _Data, result: Uncertainty | Solution, axes: Any) -> "Figure":
    (image,) = _evaluate([model], data.x, data.y.shape, result).values
    residuals, residual_label = data.residuals(image)
    residuals = np.where(data.fitted, residuals, np.nan)
    y = np.where(data.fitted, data.y, np.nan)
    scale = {"vmin": np.nanmin([y, image]), "vmax": np.nanmax([y, image])}
    most = np.nanmax(np.abs(residuals))
    figure, (left, middle, right) = panels(axes, 3, ncols=3, figsize=(11, 3.4))
    left.imshow(y, origin="lower", **scale)
    figure.colorbar(middle.imshow(image, origin="lower", **scale), ax=[left, middle])
    figure.colorbar(right.imshow(residuals, origin="lower", cmap="RdBu_r", vmin=-most, vmax=most), ax=right)
    left.set(title="data", facecolor="0.6")
    middle.set(title="fit" if _success(result) else "fit, not converged", facecolor="0.6")
    right.set(title=residual_label, facecolor="0.6")
    return figure
