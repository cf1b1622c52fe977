"""Data beside the model that was fitted to them."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import scipy.special

from optcompile.base import checks
from optcompile.base.arrays import AnyArray, Leaves, PyTree, cast
from optcompile.base.context import precision
from optcompile.base.modes import AUTO
from optcompile.batch.arguments import Batch
from optcompile.core import Objective
from optcompile.core.solution import Solution
from optcompile.fitting.chunks import each_fit
from optcompile.fitting.errors import Uncertainty
from optcompile.fitting.own_data import check_own_data
from optcompile.plot.panels import panels, refuse_batch
from optcompile.problem import CurveFitProblem, instance_of
from optcompile.problem.tracing import evaluated

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

CurveFunction = Callable[[PyTree, AnyArray], AnyArray]

_EVEN_POINTS = 400  # of a curve, beside those that divide the gaps between the data
_MOST_DIVISIONS, _MOST_POINTS = 8, 4000
_SAME = 1e-4  # of the curve's range: within it, the model gives the same at a point whatever its neighbours
_ONE_SIGMA = 0.6827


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
                return np.sign(self.y - curve) * np.sqrt(
                    2 * scipy.special.kl_div(self.y, curve)
                ), "deviance residual"
            if self.sigma is None:
                return self.y - curve, "residual"
            return (self.y - curve) / self.sigma, "residual / sigma"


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
        result, x = (x, None) if result is None else (result, x)
        if not all(given is None for given in (x, y, sigma, mask)):
            raise TypeError("A problem has its own x, y, sigma and mask; call fit(problem, result).")
        function, data = model.model, _of_problem(model)
    else:
        checks.check_callable("model", model)
        function, data = model, _read(x, y, sigma, mask)
    if not isinstance(result, Uncertainty | Solution):
        raise TypeError(f"result must come from uncertainty(problem, sol) or from solve, not {result!r:.60}.")
    refuse_batch("result", result.retcode if isinstance(result, Solution) else result._success)
    if checks.check_flag("prediction", prediction) and not isinstance(result, Uncertainty):
        raise TypeError("prediction needs the errors; give uncertainty(problem, sol) as result.")
    if not isinstance(components or {}, Mapping) or not all(map(callable, (components or {}).values())):
        raise TypeError(f"components must be a dict of functions of (u, x), not {components!r:.60}.")
    if isinstance(model, CurveFitProblem):
        _check_own_data(model, data, result)
    if data.y.ndim == 2 and isinstance(model, CurveFitProblem) and not (components or prediction):
        return _images(function, data, result, axes)
    if data.y.ndim != 1 or getattr(data.x, "shape", None) != data.y.shape or np.iscomplexobj(data.y):
        raise ValueError(
            f"x and y must be real vectors of one length, but have shapes {getattr(data.x, 'shape', 'none')} "
            f"and {data.y.shape}; plot one real curve at a time."
        )
    if not data.fitted.any():
        raise ValueError("x and y hold no finite point to plot.")
    return _curves(
        [function, *(components or {}).values()],
        list(components or {}),
        data,
        result,
        prediction,
        level,
        axes,
    )


def _of_problem(problem: CurveFitProblem) -> _Data:
    fitted = np.asarray(instance_of(problem).inputs.data.masks[0])
    sigma = None if problem.sigma is None else np.asarray(problem.sigma)
    return _Data(problem.x, np.asarray(problem.y), sigma, fitted, problem.noise == "poisson")


def _read(x: Any, y: Any, sigma: Any, mask: Any) -> _Data:
    if x is None or y is None:
        raise TypeError("Call fit(problem, result) with a CurveFitProblem, or fit(model, x, y, result).")
    arrays: list[Any] = [
        np.ma.masked_invalid(np.ma.array(1 if a is None else a)) for a in (x, y, sigma, mask)
    ]
    for name, array in zip(("sigma", "mask"), arrays[2:], strict=True):
        if array.shape not in ((), arrays[1].shape):
            raise ValueError(
                f"{name} has shape {array.shape}; give one number, or one for each of y's {arrays[1].size}."
            )
    x, y, errors, flags = (np.asarray(a.data) for a in arrays)
    fitted = np.broadcast_to(flags != 0, y.shape)
    for array in arrays[x.shape != y.shape :]:
        fitted = fitted & ~np.ma.getmaskarray(array)
    return _Data(x, y, None if sigma is None else np.broadcast_to(errors, y.shape), fitted)


def _evaluate(
    functions: Sequence[CurveFunction], x: Any, shape: tuple[int, ...], result: Uncertainty | Solution
) -> tuple[np.ndarray, np.ndarray]:
    """A row for each function, and the standard errors of the first."""

    def values(u: PyTree) -> dict[int, AnyArray]:
        return {index: function(u, x) for index, function in enumerate(functions)}

    if isinstance(result, Uncertainty):
        found, stderr = result.propagate(values)
    else:
        with precision(result.objective.dtype == np.float64):
            found, stderr = evaluated(values, result.u), [np.nan]
    return np.array([np.broadcast_to(found[i], shape) for i in range(len(found))]), np.broadcast_to(
        stderr[0], shape
    )


def _drawn(
    functions: Sequence[CurveFunction], x: np.ndarray, result: Uncertainty | Solution
) -> tuple[np.ndarray, ...]:
    """The model at the data; and points in order, with `_evaluate` there. Those of the data are among them.

    A model that is convolved, or that holds a template, has values only at the data's own points.
    """
    curves, stderr = _evaluate(functions, x, x.shape, result)
    finite = np.flatnonzero(np.isfinite(x))
    order, places = finite[np.argsort(x[finite])], np.unique(x[finite]).astype(float)
    steps = np.linspace(0, 1, np.clip(_MOST_POINTS // len(places), 1, _MOST_DIVISIONS), endpoint=False)
    between = places[:-1, None] + np.diff(places)[:, None] * steps
    grid = np.union1d(between, np.linspace(places[0], places[-1], _EVEN_POINTS))
    with contextlib.suppress(Exception):
        fine, errors = _evaluate(functions, grid, grid.shape, result)
        allowed = _SAME * (np.nanmax(curves) - np.nanmin(curves))
        if np.allclose(
            fine[:, np.searchsorted(grid, x[order])], curves[:, order], atol=allowed, equal_nan=True
        ):
            return curves[0], grid, fine, errors
    return curves[0], x[order], curves[:, order], stderr[order]


def _curves(
    functions: Sequence[CurveFunction],
    names: list[str],
    data: _Data,
    result: Uncertainty | Solution,
    prediction: bool,
    level: float,
    axes: Any,
) -> "Figure":
    x, y, kept, success = np.asarray(data.x), data.y, data.fitted, _succeeded(result)
    at_data, grid, (curve, *parts), stderr = _drawn(functions, x, result)
    figure, (top, bottom) = panels(axes, 2, nrows=2, sharex=True, height_ratios=(3, 1), figsize=(6.4, 5))
    dots: dict[str, Any] = {"fmt": "o", "markersize": 3, "color": "0.25", "elinewidth": 0.7, "ecolor": "0.55"}
    bars = _count_errors(y[kept]) if data.counts else None if data.sigma is None else data.sigma[kept]
    top.errorbar(x[kept], y[kept], bars, label="data", **dots)
    style: dict[str, Any] = (
        {"label": "fit"} if success else {"label": "fit, not converged", "color": "C3", "ls": "--"}
    )
    (line,) = top.plot(grid, curve, zorder=3, **style)
    for name, part in zip(names, parts, strict=True):
        top.plot(grid, part, "--", linewidth=1, label=name, zorder=3)
    if isinstance(result, Uncertainty) and success:
        half = _quantile(result, level) * stderr
        shade: dict[str, Any] = {"color": line.get_color(), "linewidth": 0}
        top.fill_between(
            grid,
            np.maximum(curve - half, 0 if data.counts else -np.inf),
            curve + half,
            alpha=0.3,
            label=f"{100 * level:g}% confidence",
            **shade,
        )
        if prediction:
            low, high = _predicted(data, at_data, result, level, grid, curve, stderr)
            top.fill_between(grid, low, high, alpha=0.12, label=f"{100 * level:g}% prediction", **shade)
    if not kept.all():  # they may be wild, so they do not set the scale
        view, seen = top.get_ylim(), ~kept & np.isfinite(y)
        top.plot(
            x[seen],
            np.clip(y[seen], *view),
            "x",
            color="C3",
            label=f"{np.sum(~kept):,} left out",
            clip_on=False,
            in_layout=False,
        )
        top.set_ylim(view)
    top.legend()
    residuals, label = data.residuals(at_data)
    bottom.axhline(0, color=line.get_color())
    bottom.errorbar(x[kept], residuals[kept], **dots)
    bottom.set_ylabel(label)
    return figure


def _images(model: CurveFunction, data: _Data, result: Uncertainty | Solution, axes: Any) -> "Figure":
    (image,), _ = _evaluate([model], data.x, data.y.shape, result)
    residuals, label = data.residuals(image)
    y, residuals = (np.where(data.fitted, a, np.nan) for a in (data.y, residuals))
    figure, (left, middle, right) = panels(axes, 3, ncols=3, figsize=(11, 3.4))
    scale, most = {"vmin": np.nanmin([y, image]), "vmax": np.nanmax([y, image])}, np.nanmax(np.abs(residuals))
    left.imshow(y, origin="lower", **scale)
    figure.colorbar(middle.imshow(image, origin="lower", **scale), ax=[left, middle])
    figure.colorbar(right.imshow(residuals, origin="lower", cmap="RdBu_r", vmin=-most, vmax=most), ax=right)
    for panel, title in (
        (left, "data"),
        (middle, "fit" if _succeeded(result) else "fit, not converged"),
        (right, label),
    ):
        panel.set(title=title, facecolor="0.6")
    return figure


def _check_own_data(problem: CurveFitProblem, data: _Data, result: Uncertainty | Solution) -> None:
    instance = instance_of(problem)
    if isinstance(result, Solution):
        leaves, claimed = instance.model.unknowns.template.arrays(result.u), result.objective
    else:
        leaves, claimed = result._u, result._measured.value
    u = instance.model.unknowns.join(map(cast, leaves, instance.model.unknowns.dtypes))
    found = each_fit(_objective, ["value"], Batch(instance, {}, (), mode=AUTO), u)
    # There is no Jacobian to show how much the model's terms cancel, so half of its digits may be rounding.
    sizes = data.residuals(2.0 * data.y)[0][data.fitted]
    coarsest = max(instance.model.eps, float(jnp.finfo(claimed.dtype).eps))
    rounding = coarsest**0.5 * (np.linalg.norm(sizes) + np.sqrt(2 * np.abs(found)))
    check_own_data(np.asarray(claimed), found, rounding * (rounding + np.sqrt(2 * np.abs(found))))


def _objective(objective: Objective, u: Leaves) -> AnyArray:
    return objective.call("value", u).value


def _succeeded(result: Uncertainty | Solution) -> bool:
    return bool(result.success if isinstance(result, Solution) else result._success)


def _count_errors(counts: np.ndarray) -> np.ndarray:
    """Garwood's intervals (1936), as lengths below and above."""
    tail = (1 - _ONE_SIGMA) / 2
    lower = np.nan_to_num(scipy.special.gammaincinv(counts, tail))
    return np.maximum([counts - lower, scipy.special.gammaincinv(counts + 1.0, 1 - tail) - counts], 0)


def _quantile(errors: Uncertainty, level: float) -> float:
    """Student's where the noise was estimated from the residuals, and otherwise the normal one."""
    if not errors._goodness.scaled:
        return float(scipy.special.ndtri((1 + level) / 2))
    return float(scipy.special.stdtrit(np.asarray(errors.dof), (1 + level) / 2))


def _predicted(
    data: _Data,
    at_data: np.ndarray,
    errors: Uncertainty,
    level: float,
    grid: np.ndarray,
    curve: np.ndarray,
    stderr: np.ndarray,
) -> Sequence[np.ndarray]:
    """Counts whose mean is uncertain are taken to be negative binomial."""
    if data.counts:
        from scipy.stats import nbinom  # slow to import

        mean = np.maximum(curve, np.finfo(np.float32).tiny)
        shape = np.clip((mean / np.maximum(stderr, 1e-6 * mean)) ** 2, 1e-6, None)
        return nbinom.interval(level, shape, shape / (shape + mean))
    noise = float(errors._measured.spread.sigma)
    if errors._goodness.robust and errors._goodness.scaled:
        # Huber's scale is that of the clipped residuals. The median absolute one gives that of the noise.
        residuals = data.residuals(at_data)[0][data.fitted]
        noise = np.median(np.abs(residuals)) / scipy.special.ndtri(0.75)
        noise *= np.sqrt(residuals.size / np.maximum(np.asarray(errors.dof), 1))
    if data.sigma is not None:
        order = np.argsort(x := np.asarray(data.x)[data.fitted])
        noise = noise * np.interp(grid, x[order], data.sigma[data.fitted][order])
    half = _quantile(errors, level) * np.hypot(stderr, noise)
    return curve - half, curve + half
