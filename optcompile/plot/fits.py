"""Data beside the model that was fitted to them."""

import contextlib
import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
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
from optcompile.plot.panels import CurveFunction, Data, Panel, by_part, of_problem, read_data
from optcompile.problem import CurveFitProblem, instance_of
from optcompile.problem.tracing import evaluated

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_EVEN_POINTS = 400  # of a curve, beside those that divide the gaps between the data
_MOST_DIVISIONS = 8  # of each gap
_MOST_POINTS = 4000  # that those divisions may make
_SAME = 1e-4  # of the curve's range: within it, the model gives the same at a point whatever its neighbours
_COLUMNS = 3  # of panels
_MOST_PANELS = 24
_DOTS: dict[str, Any] = {"fmt": "o", "markersize": 3, "color": "0.25", "elinewidth": 0.7, "ecolor": "0.55"}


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

    Each data set of a joint fit gets panels of its own, and so does each part of complex data.

    Args:
        model: The problem; or `model(u, x)`, the curve at the points `x`.
        x: Where the data were taken, as a vector.
        y: The data. Those that are NaN or masked were not fitted.
        result: What `uncertainty` returned; or the solution itself, for no band.
        sigma: The data's standard deviations, drawn as error bars. The residuals are divided by them.
        mask: Which points were fitted.
        components: Parts of the model, such as single peaks, by name. Each takes `(u, x)`. In a joint fit
            it returns the same structure as the model, from which it may leave out sets.
        prediction: Whether to add the band that holds a new observation, with the chance `level`.
        level: The chance that the band covers the true curve at a given `x`.
        axes: Two Matplotlib axes to draw on, or three for an image, in place of a new figure. For several
            curves, give the upper axes of all and then the lower ones.
    """
    checks.check_number("level", level, strict=True, below=1)
    if isinstance(model, CurveFitProblem):
        if result is None:  # it came second
            result = x
            x = None
        if not all(given is None for given in (x, y, sigma, mask)):
            raise TypeError("A problem has its own x, y, sigma and mask; call fit(problem, result).")
    else:
        checks.check_callable("model", model)
        data = read_data(x, y, sigma, mask)
    if not isinstance(result, Uncertainty | Solution):
        raise TypeError(f"result must come from uncertainty(problem, sol) or from solve, not {result!r:.60}.")
    refuse_batch("result", _success(result))
    if checks.check_flag("prediction", prediction) and not isinstance(result, Uncertainty):
        raise TypeError("prediction needs the errors; give uncertainty(problem, sol) as result.")
    components = components or {}
    if not isinstance(components, Mapping) or not all(map(callable, components.values())):
        raise TypeError(f"components must be a dict of functions of (u, x), not {components!r:.60}.")
    if isinstance(model, CurveFitProblem):
        residual = _checked_residual(model, result)
        shown = list(of_problem(model, [model.model, *components.values()], residual))
    else:
        shown = list(by_part(Panel("", data, [model, *components.values()])))
    if len(shown) > _MOST_PANELS:
        raise ValueError(
            f"This fit needs {len(shown)} panels, and a figure has room for {_MOST_PANELS}. Plot its data "
            "sets one at a time, as fit(model, x, y, result)."
        )
    are_images = isinstance(model, CurveFitProblem) and all(panel.data.y.ndim == 2 for panel in shown)
    if are_images and not (components or prediction):
        return _draw_images(shown, result, axes)
    for panel in shown:
        _check_curve(panel)
    if not any(panel.data.fitted.any() for panel in shown):
        raise ValueError("x and y hold no finite point to plot.")
    figure, pairs = _pairs_of_axes(axes, len(shown))
    for panel, pair in zip(shown, pairs, strict=True):
        _draw_curves(panel, list(components), result, prediction, level, *pair)
    return figure


def _check_curve(panel: Panel) -> None:
    data = panel.data
    if data.y.ndim != 1 or getattr(data.x, "shape", None) != data.y.shape or np.iscomplexobj(data.x):
        names = f"x and y of {panel.title}" if panel.title else "x and y"
        raise ValueError(
            f"{names} must be vectors of one length, and x real, but have shapes "
            f"{getattr(data.x, 'shape', 'none')} and {data.y.shape}. In a joint fit, give x an entry for "
            "each data set; or plot one curve at a time, as fit(model, x, y, result)."
        )


def _checked_residual(problem: CurveFitProblem, result: Uncertainty | Solution) -> PyTree:
    """That of the result, which must be a fit to the problem's own data."""
    instance = instance_of(problem)
    unknowns = instance.model.unknowns
    leaves = unknowns.template.arrays(result.u) if isinstance(result, Solution) else result._u
    claimed = result.objective if isinstance(result, Solution) else result._measured.value
    u = unknowns.join(map(cast, leaves, unknowns.dtypes))
    found, residuals = each_fit(_evaluation, ["value"], Batch(instance, {}, (), mode=AUTO), u)
    residual = instance.model.trees["residual"].unflatten(residuals)
    # There is no Jacobian to show how much the model's terms cancel, so half of its digits may be rounding.
    parts = (panel.data._replace(distances=None) for panel in of_problem(problem, [], residual))
    sizes = np.concatenate([data.residuals(2.0 * data.y)[0][data.fitted] for data in parts])
    coarsest = max(instance.model.eps, float(jnp.finfo(claimed.dtype).eps))
    rounding = coarsest**0.5 * (np.linalg.norm(sizes) + np.sqrt(2 * np.abs(found)))
    check_own_data(np.asarray(claimed), found, rounding * (rounding + np.sqrt(2 * np.abs(found))))
    return residual


def _evaluation(objective: Objective, u: Leaves) -> tuple[Array, Leaves]:
    out = objective.call("value", u)
    return out.value, jax.tree.leaves(out.residual)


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
    data: Data, residuals: np.ndarray, errors: Uncertainty, level: float, curves: _Curves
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
        sigma = np.interp(curves.x, x[order], data.sigma[data.fitted][order])
        if data.sigma_x is not None:
            places, first = np.unique(curves.x, return_index=True)
            slope = np.interp(curves.x, places, np.gradient(curve[first], places))
            sigma = np.hypot(sigma, slope * np.interp(curves.x, x[order], data.sigma_x[data.fitted][order]))
        noise = noise * sigma
    half = _quantile(errors, level) * np.hypot(curves.stderr, noise)
    return curve - half, curve + half


# Drawing


def _pairs_of_axes(axes: Any, count: int) -> tuple["Figure", list[tuple["Axes", "Axes"]]]:
    """For each curve, those of the data and of the residuals."""
    rows = 1 if axes is not None else math.ceil(count / _COLUMNS)
    columns = math.ceil(count / rows)
    size = (6.4, 5) if count == 1 else (4.8 * columns, 4.4 * rows)
    layout = {"nrows": 2 * rows, "ncols": columns, "height_ratios": (3, 1) * rows, "figsize": size}
    figure, every = panels(axes, 2 * rows * columns, **layout)
    grid = np.array(every).reshape(rows, 2, columns)
    pairs = [(top, bottom) for row in grid for top, bottom in row.T]
    for top, bottom in pairs[count:]:
        top.remove()
        bottom.remove()
    for top, bottom in pairs[:count] if axes is None else ():
        top.sharex(bottom)
        top.tick_params(labelbottom=False)
    return figure, pairs[:count]


def _draw_curves(
    panel: Panel,
    components: list[str],
    result: Uncertainty | Solution,
    prediction: bool,
    level: float,
    top: "Axes",
    bottom: "Axes",
) -> None:
    functions = panel.functions
    data = panel.data._replace(x=np.asarray(panel.data.x))
    if panel.title:
        top.set_title(panel.title)
    if not data.fitted.any():
        top.text(0.5, 0.5, "all points left out", ha="center", transform=top.transAxes)
        return
    at_data = _evaluate(functions, data.x, data.x.shape, result)
    residuals, residual_label = data.residuals(at_data.values[0])
    curves = _refined(functions, at_data, result)
    curve, *parts = curves.values

    x_bars = None if data.sigma_x is None else data.sigma_x[data.fitted]
    top.errorbar(data.x[data.fitted], data.y[data.fitted], data.error_bars(), x_bars, label="data", **_DOTS)
    if _success(result):
        (line,) = top.plot(curves.x, curve, zorder=3, label="fit")
    else:
        (line,) = top.plot(curves.x, curve, zorder=3, label="fit, not converged", color="C3", ls="--")
    for name, part in zip(components, parts, strict=True):
        if not np.isnan(part).all():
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


def _draw_left_out(panel: "Axes", data: Data) -> None:
    """They may be wild, so they do not set the scale."""
    view = panel.get_ylim()
    seen = ~data.fitted & np.isfinite(data.y)
    y = np.clip(data.y[seen], *view)
    label = f"{np.sum(~data.fitted):,} left out"
    panel.plot(data.x[seen], y, "x", color="C3", label=label, clip_on=False, in_layout=False)
    panel.set_ylim(view)


def _draw_images(shown: list[Panel], result: Uncertainty | Solution, axes: Any) -> "Figure":
    figure, every = panels(axes, 3 * len(shown), nrows=len(shown), ncols=3, figsize=(11, 3.4 * len(shown)))
    for panel, row in zip(shown, np.array(every).reshape(-1, 3), strict=True):
        _draw_image(panel, result, figure, *row)
    return figure


def _draw_image(
    panel: Panel,
    result: Uncertainty | Solution,
    figure: "Figure",
    left: "Axes",
    middle: "Axes",
    right: "Axes",
) -> None:
    data = panel.data
    (image,) = _evaluate(panel.functions, data.x, data.y.shape, result).values
    residuals, residual_label = data.residuals(image)
    residuals = np.where(data.fitted, residuals, np.nan)
    y = np.where(data.fitted, data.y, np.nan)
    scale = {"vmin": np.nanmin([y, image]), "vmax": np.nanmax([y, image])}
    most = np.nanmax(np.abs(residuals))
    left.imshow(y, origin="lower", **scale)
    figure.colorbar(middle.imshow(image, origin="lower", **scale), ax=[left, middle])
    figure.colorbar(right.imshow(residuals, origin="lower", cmap="RdBu_r", vmin=-most, vmax=most), ax=right)
    left.set(title=panel.title or "data", facecolor="0.6")
    middle.set(title="fit" if _success(result) else "fit, not converged", facecolor="0.6")
    right.set(title=residual_label, facecolor="0.6")
