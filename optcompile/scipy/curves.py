"""`curve_fit`, and its covariance."""

import functools
import inspect
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy import optimize
from scipy.optimize import OptimizeWarning

from optcompile.base.checks import warn
from optcompile.base.units import check_units, units_in
from optcompile.core import ReturnCode
from optcompile.core.printing import on_plateau, undetermined
from optcompile.core.solution import Solution
from optcompile.differentiating import derivatives
from optcompile.problem import LeastSquaresProblem
from optcompile.problem.conversion import as_array, axes_in, check_labels, is_masked
from optcompile.problem.noise import Observations, whitened, whitener_of
from optcompile.problem.trace_checks import Arguments
from optcompile.scipy import calls
from optcompile.scipy.calls import EPS
from optcompile.scipy.fits import (
    UNBOUNDED,
    Fit,
    OnHost,
    compiled_residuals,
    minpack_factors,
    read_start_and_bounds,
)

_MINPACK_STATUSES = {1: 4, 3: 2}  # for those of `least_squares`: the gradient's test, and the step's
_SAME_VARIANCE = 0.01  # relative; two estimates that agree so well confirm each other
_NULL_SHARE = 1024 * EPS  # the squared share of an unknown in the null space that rounding can explain

# Steps of a difference
_SHORTEST = 16 * EPS  # as a share of the unknown's size
_LEAST_SIZE = 1e-40  # that an unknown is taken to have for this
_LONGEST = 0.1  # as a share of the unknown's size, or of one
_RATIO = 100  # of each to the one before

# Relative differences between two estimates of a derivative
_PLAUSIBLE = 0.1  # beyond it they say nothing, and the derivative counts as zero
_SETTLED = 1e-3  # below it, a rise shows curvature and not noise

Output = tuple[Any, ...]  # `popt` and `pcov`, and perhaps `infodict`, `mesg` and `ier`


def curve_fit(
    f: Callable[..., Any],
    xdata: Any,
    ydata: Any,
    p0: Any = None,
    sigma: Any = None,
    absolute_sigma: bool = False,
    check_finite: bool | None = None,
    bounds: Any = UNBOUNDED,
    method: str | None = None,
    jac: Any = None,
    *,
    full_output: bool = False,
    nan_policy: str | None = None,
    **kwargs: Any,
) -> tuple[Any, ...]:
    """`scipy.optimize.curve_fit` for a model written in `jax.numpy`, in `float64`.

    It runs as `optcompile.scipy.least_squares` does, and with `full_output`, `infodict["solver"]` says how.
    New data of the same length compile nothing. Masked points are left out. A fit that is not shown to be
    stationary, as at a kink, or that leaves a parameter undetermined, comes with an `OptimizeWarning`.
    Such a parameter has an infinite variance. A fit that ends on a plateau raises `RuntimeError`.

    Example:
        >>> from optcompile.scipy import curve_fit
        >>> popt, pcov = curve_fit(lambda x, a, b: a * x + b, [0, 1, 2, 3], [1.1, 2.9, 4.9, 7.1])
        >>> popt.round(6)
        array([2., 1.])
    """
    calls.check_context("curve_fit", kwargs.pop("workers", None))
    # A series may be fitted to its own past, so labels that only overlap go by position, as in SciPy.
    check_labels(axes_in((xdata, ydata, sigma)), "xdata, ydata and sigma", overlaps=False)
    if getattr(sigma, "ndim", 1) < 2:  # a covariance matrix has the square of the unit
        check_units(units_in((ydata, sigma)), "ydata and sigma", alike=True)
    xdata, ydata, sigma = _without_missing(xdata, ydata, sigma, nan_policy == "omit" and not check_finite)
    if p0 is not None:
        p0, bounds = read_start_and_bounds(p0, bounds, "p0")
    elif isinstance(bounds, optimize.Bounds):  # SciPy would take its length for the model's
        bounds = (bounds.lb.squeeze(), bounds.ub.squeeze())
    keywords = {
        "bounds": bounds,
        "absolute_sigma": absolute_sigma,
        "method": method,
        "full_output": True,
        **kwargs,
    }

    def in_scipy(model: Callable[..., Any]) -> Output:
        return optimize.curve_fit(
            model,
            xdata,
            ydata,
            p0,
            sigma,
            check_finite=check_finite,
            jac=jac,
            nan_policy=nan_policy,
            **keywords,
        )

    x, *start = calls.dry_run(
        lambda stand_in: in_scipy(_signed_like(f, stand_in) if p0 is None else stand_in)
    )
    curve = _Curve(f, jac, x, ydata, sigma, by_columns=bool(kwargs.get("col_deriv")))
    fit = Fit(np.array(start if p0 is None else p0, float).ravel(), callable(jac), keywords)

    def compiled() -> Output:
        problem = calls.trace(functools.partial(curve.problem, fit), x)
        if fit.needs_scipy:
            return _by_scipys_loop(fit, problem, jac)
        solution = fit.search(problem, curve.observations) if p0 is None else fit.solve(problem)
        return _concluded(fit, problem, solution, jac, full_output)

    def uncompiled() -> Output:
        jacobian = functools.partial(curve.jacobian, fit)
        return _confirmed(fit, in_scipy(f), curve.residuals, jacobian, calls.BY_SCIPY)

    output = calls.compiled_or_scipy(compiled, uncompiled)
    return output if full_output else output[:2]


def _signed_like(f: Callable[..., Any], stand_in: Any) -> Any:
    stand_in.__signature__ = inspect.signature(f)  # from which SciPy counts the parameters
    return stand_in


# The data and the model


def _without_missing(xdata: Any, ydata: Any, sigma: Any, omit_nan: bool) -> tuple[Any, Any, Any]:
    """Leave out masked points, whose masks SciPy would ignore; with `omit_nan`, those with NaN too."""
    nan_x = np.isnan(np.asarray(xdata, float)) if omit_nan else np.False_
    nan_y = np.isnan(np.asarray(ydata, float)) if omit_nan else np.False_
    if not (nan_x.any() or nan_y.any() or any(map(is_masked, (xdata, ydata, sigma)))):
        return xdata, ydata, sigma
    x = np.ma.array(xdata)
    y = np.ma.array(ydata)
    errors: Any = np.ma.array(1 if sigma is None else sigma)
    if y.ndim != 1 or x.shape[-1:] != y.shape or errors.shape != y.shape * errors.ndim:
        raise ValueError(
            f"Missing points cannot be left out of xdata of shape {x.shape}, ydata of shape {y.shape} and "
            f"sigma of shape {errors.shape}; give each one entry for each point, along its last axis."
        )
    missing = (np.ma.getmaskarray(x) | nan_x).reshape(-1, y.size).any(axis=0)
    missing |= np.ma.getmaskarray(y) | nan_y
    missing |= np.ma.getmaskarray(errors.diagonal() if errors.ndim == 2 else errors)
    kept = ~missing
    if errors.ndim:
        sigma = errors.data[kept] if errors.ndim == 1 else errors.data[np.ix_(kept, kept)]
    return x.data[..., kept], y.data[kept], sigma


class _Curve:
    """The residuals of `problem/noise.py` for SciPy's form of a model, and their Jacobian."""

    def __init__(
        self, f: Callable[..., Any], jac: Any, x: Any, ydata: Any, sigma: Any, by_columns: bool
    ) -> None:
        self.f = f
        self.jac = (lambda *args: jnp.asarray(jac(*args)).T) if by_columns else jac
        y = _real(ydata, "ydata")
        sigma = np.asarray(1 if sigma is None else sigma, float)
        if sigma.size == 1:  # so that all fits share one program
            sigma = np.full(y.size, sigma.item())
        if sigma.ndim == 1:
            self.observations = Observations(x, y, sigma)
        else:
            self.observations = Observations(x, y, None, whitener=whitener_of(sigma, np.ones(y.size, bool)))

    def problem(self, fit: Fit, traced_x: Arguments, restore: calls.Restore) -> LeastSquaresProblem:
        def residuals(u: Array, p: Observations) -> Array:
            return whitened(as_array(self.f(restore(p.x), *u)) - p.y, p.sigma, p.whitener)

        def jacobian(u: Array, p: Observations) -> Array:
            rows = as_array(self.jac(restore(p.x), *u))
            columns = (rows if rows.ndim == 2 else rows.reshape(-1, u.size)).T
            return jax.vmap(lambda column: whitened(column, p.sigma, p.whitener), out_axes=1)(columns)

        return fit.problem(residuals, jacobian, self.observations._replace(x=traced_x))

    # The same in NumPy, for a model that cannot be traced

    def residuals(self, u: np.ndarray) -> np.ndarray:
        p = self.observations
        return whitened(_real(self.f(p.x, *u), "f(x, *params)") - p.y, p.sigma, p.whitener).ravel()

    def jacobian(self, fit: Fit, u: np.ndarray) -> np.ndarray:
        if not fit.has_jac:
            return _differenced_jacobian(self.residuals, fit.low, fit.high, u)
        p = self.observations
        columns = np.reshape(self.jac(p.x, *u), (-1, u.size)).T
        return np.column_stack([whitened(column, p.sigma, p.whitener) for column in columns])


def _real(values: Any, name: str) -> np.ndarray:
    if np.iscomplexobj(values):
        raise TypeError(f"{name} is complex, and SciPy would drop its imaginary part; use CurveFitProblem.")
    return np.asarray(values, float)


# The fit


def _concluded(
    fit: Fit, problem: LeastSquaresProblem, solution: Solution, jac: Any, full_output: bool
) -> Output:
    """SciPy's output for our solution, or else from its own loop."""
    if on_plateau(solution):  # SciPy takes other steps, which may miss it
        solution = fit.solve(problem.remake(u0=_by_scipys_loop(fit, problem, jac)[0]))
    calls.require_finite_derivatives(solution)
    code = solution.retcode
    unstarted = code == ReturnCode.InitialFailure and fit.minpack  # SciPy would give `p0`
    if code == ReturnCode.Terminated or unstarted or on_plateau(solution):
        raise RuntimeError(f"Optimal parameters not found: {solution.message}")

    if code in (ReturnCode.Success, ReturnCode.Stalled):
        pcov = _covariance(solution.aux, solution.objective, fit.keywords["absolute_sigma"])
        _warn_if_infinite(pcov)
        output = (solution.u, pcov, *(_details(fit, solution) if full_output else ()))
    else:  # SciPy's tests are looser, so it may yet give an answer; if not, it raises its own error
        output = _by_scipys_loop(fit, problem, jac)
    if code != ReturnCode.Success or undetermined(solution):
        warn(f"The fit may not be optimal. {solution.message}", OptimizeWarning)
    return output


def _details(fit: Fit, solution: Solution) -> tuple[dict[str, Any], str, int]:
    """`infodict`, `mesg` and `ier`. MINPACK's method also gives its factorisation of the Jacobian."""
    result = fit.result(solution)
    infodict = {"fvec": result.fun, "nfev": result.nfev, "solver": result.solver}
    if not fit.minpack:
        return infodict, result.message, result.status
    infodict |= minpack_factors(result.jac, result.fun)
    if fit.has_jac:
        infodict["njev"] = result.njev
    return infodict, result.message, _MINPACK_STATUSES.get(result.status, 0)


def _by_scipys_loop(fit: Fit, problem: LeastSquaresProblem, jac: Any) -> Output:
    residuals = compiled_residuals(problem)
    jacobian = derivatives(problem).jacobian
    output = _scipys_fit(fit, fit.x0, residuals, jac if fit.differenced else jacobian)
    return _confirmed(fit, output, residuals, jacobian, calls.BY_SCIPY_COMPILED)


def _scipys_fit(fit: Fit, x0: np.ndarray, residuals: OnHost, jac: Any, **defaults: Any) -> Output:
    """SciPy's `curve_fit` of the residuals to zero."""
    keywords = defaults | {name: value for name, value in fit.keywords.items() if name != "col_deriv"}
    keywords["jac"] = (lambda _, *u: jac(np.array(u))) if callable(jac) else jac
    zeros = np.zeros_like(residuals(x0))
    return optimize.curve_fit(lambda _, *u: residuals(np.array(u)), None, zeros, x0.copy(), **keywords)


def _confirmed(fit: Fit, output: Output, residuals: OnHost, jacobian: OnHost, solver: str) -> Output:
    """SciPy's answer. If its differences or its pseudo-inverse misled it, it goes on with `jacobian`."""

    def covariance_at(u: np.ndarray) -> np.ndarray:
        loss = {name: fit.keywords[name] for name in ("loss", "f_scale") if name in fit.keywords}
        there = optimize.least_squares(residuals, u, jacobian, max_nfev=1, **loss)  # which applies the loss
        return _covariance(there.jac, there.cost, fit.keywords["absolute_sigma"])

    popt, pcov, infodict, mesg, ier = output
    # Steps of the user's own choosing may be the only ones that suit the model.
    trusted = fit.differenced or np.allclose(
        covariance_at(popt).diagonal(), pcov.diagonal(), rtol=_SAME_VARIANCE, atol=0
    )
    if not trusted:
        # The usual `xtol` is relative to the largest parameter, which may be a large offset.
        popt, _, infodict, mesg, ier = _scipys_fit(fit, popt, residuals, jacobian, xtol=4 * EPS)
        pcov = covariance_at(popt)
        _warn_if_infinite(pcov)
    return popt, pcov, infodict | {"solver": solver}, mesg, ier


# The covariance


def _covariance(jacobian: np.ndarray, cost: float, absolute_sigma: bool) -> np.ndarray:
    """`s^2 pinv(J'J)`, where `s^2 = 2 cost / (rows - size)`, or one with `absolute_sigma`.

    That is right for an unknown that has no share in the null space of `J`. The data do not determine any
    other, so its row and column are infinite. `uncertainty` has a fuller form of this, which would add a
    third to the time of a small fit.
    """
    rows, size = jacobian.shape
    if not (absolute_sigma or rows > size) or not np.isfinite(jacobian).all():
        return np.full((size, size), np.inf)
    norms = np.sqrt((jacobian * jacobian).sum(0))  # so that the rank does not depend on units
    norms[norms == 0] = 1
    _, singular, axes = np.linalg.svd(jacobian / norms, full_matrices=False)
    regular = singular > EPS * max(rows, size) * singular[0]
    root = axes[regular].T / singular[regular] / norms[:, None]
    matrix = root @ root.T * (1 if absolute_sigma else 2 * cost / (rows - size))
    is_undetermined = (axes[regular] ** 2).sum(0) < 1 - _NULL_SHARE
    matrix[is_undetermined] = np.inf
    matrix[:, is_undetermined] = np.inf
    return matrix


def _warn_if_infinite(pcov: np.ndarray) -> None:
    if np.isinf(pcov).any():
        warn("Covariance of the parameters could not be estimated", OptimizeWarning)


def _differenced_jacobian(residuals: OnHost, low: np.ndarray, high: np.ndarray, x: np.ndarray) -> np.ndarray:
    """By one-sided differences within the bounds, with about seven calls for each unknown.

    The step of `scipy.optimize` is in proportion to the unknown, so it is lost in rounding near zero, and
    leaps over a narrow feature far from it. `scipy.differentiate` must be told each unknown's scale. The rule
    in `problem/finite_differences.py` has neither fault, but it would have to be traced for each fit.
    """
    here = residuals(x)
    longest = _LONGEST * np.maximum(np.abs(x), 1)
    ahead = np.minimum(high - x, longest)
    behind = np.minimum(x - low, longest)
    backwards = (behind > ahead) | ((behind == ahead) & (x < 0))  # away from zero, as a logarithm may need
    ends = np.clip(np.where(backwards, x - behind, x + ahead), low, high)

    def quotients(axis: int) -> Iterator[tuple[float, np.ndarray]]:
        """Ever longer steps, each with its difference quotient."""
        moved = x.copy()
        step = _SHORTEST * max(abs(x[axis]), _LEAST_SIZE)
        while moved[axis] != ends[axis]:
            moved[axis] = np.clip(ends[axis], x[axis] - step, x[axis] + step)
            offset = moved[axis] - x[axis]
            try:
                yield offset, (residuals(moved) - here) / offset
            except (ArithmeticError, ValueError):  # it has left the domain of a function in `math`
                return
            step *= _RATIO

    def column(axis: int) -> np.ndarray:
        """Successive quotients are extrapolated to a step of zero (Richardson). The steadiest counts."""
        slopes = (a + (a - b) * s / (t - s) for (s, a), (t, b) in itertools.pairwise(quotients(axis)))
        best = np.zeros_like(here)
        least = _PLAUSIBLE
        for last, slope in itertools.pairwise(slopes):
            disagreement = float(np.linalg.norm(slope - last) / np.linalg.norm(slope))
            if disagreement < least:
                best = slope
                least = disagreement
            elif least < _SETTLED:
                break
        return best

    with np.errstate(all="ignore"):
        return np.column_stack([column(axis) for axis in range(x.size)])
