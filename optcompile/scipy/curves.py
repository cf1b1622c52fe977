"""`curve_fit`."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from scipy import linalg, optimize
from scipy.optimize import OptimizeResult, OptimizeWarning

from optcompile.base.checks import warn
from optcompile.base.units import check_units, units_in
from optcompile.core import ReturnCode
from optcompile.core.printing import on_plateau, undetermined
from optcompile.differentiating import derivatives
from optcompile.fitting.host_errors import covariance, differenced_jacobian
from optcompile.problem import LeastSquaresProblem
from optcompile.problem.conversion import is_masked
from optcompile.problem.labels import axes_in, check_labels
from optcompile.scipy.counterparts import EPS
from optcompile.scipy.curve_problems import curve_problem, whitened
from optcompile.scipy.lifting import (
    BY_SCIPY,
    BY_SCIPY_COMPILED,
    NOT_COMPILED,
    NOT_DIFFERENTIABLE,
    Untraced,
    by_scipy,
    check_context,
    read_start_and_bounds,
    trace,
    vetted,
    why,
)
from optcompile.scipy.residuals import UNBOUNDED, Fit, compiled_residuals

_MINPACK_STATUSES = {1: 4, 3: 2}  # for those of `least_squares`: the gradient's test, and the step's
_SAME = 0.01  # variances that agree so well confirm each other

Output = tuple[Any, ...]  # `popt` and `pcov`, and perhaps `infodict`, `mesg` and `ier`
OnHost = Callable[[np.ndarray], np.ndarray]  # the residuals or their Jacobian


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
    check_context("curve_fit", kwargs.pop("workers", None))
    # A series may be fitted to its own past, so labels that only overlap go by position, as in SciPy.
    check_labels(axes_in((xdata, ydata, sigma)), "xdata, ydata and sigma", overlaps=False)
    if getattr(sigma, "ndim", 1) < 2:  # a covariance matrix has the square of the unit
        check_units(units_in((ydata, sigma)), "ydata and sigma", alike=True)
    xdata, ydata, sigma = _without_missing(xdata, ydata, sigma, nan_policy == "omit" and not check_finite)
    if p0 is not None:
        p0, bounds = read_start_and_bounds(p0, bounds, "p0")
    common = {"absolute_sigma": absolute_sigma, "method": method, "full_output": True}
    if isinstance(bounds, optimize.Bounds) and p0 is None:  # SciPy would take its length for the model's
        bounds = (bounds.lb.squeeze(), bounds.ub.squeeze())
    call = functools.partial(
        optimize.curve_fit, xdata=xdata, ydata=ydata, p0=p0, sigma=sigma, check_finite=check_finite,
        bounds=bounds, jac=jac, nan_policy=nan_policy, **common, **kwargs,
    )  # fmt: skip
    x, *start = vetted(lambda stand_in: call(_signed_like(f, stand_in) if p0 is None else stand_in))
    y, weights = _observations(ydata, sigma)
    keywords = {"bounds": bounds, **common, **kwargs}

    fit = Fit(np.array(start if p0 is None else p0, float).ravel(), callable(jac), keywords)
    functions = [f]
    if callable(jac):
        functions.append(lambda *args: jnp.asarray(jac(*args)).T if kwargs.get("col_deriv") else jac(*args))

    def residuals(u: np.ndarray) -> np.ndarray:
        return whitened(weights, _real(f(x, *u), "f(x, *params)") - y).ravel()

    def jacobian(u: np.ndarray) -> np.ndarray:
        if callable(jac):
            return whitened(weights, np.reshape(functions[1](x, *u), (-1, u.size)), matrix=True)
        return differenced_jacobian(residuals, fit.low, fit.high, u)

    try:
        problem = trace(functools.partial(curve_problem, fit, functions, y, weights), x)
        output = _fitted(fit, problem, jac, full_output)
    except NOT_COMPILED as error:
        reason, output = why(error), None
    output = output or by_scipy(reason, lambda: _confirmed(fit, call(f), residuals, jacobian, BY_SCIPY))
    return output if full_output else output[:2]


def _fitted(fit: Fit, problem: LeastSquaresProblem, jac: Any, detailed: bool) -> Output:
    if fit.needs_scipy:
        return _on_host(fit, problem, jac)
    solution = fit.solve(problem)
    if on_plateau(solution):  # SciPy takes other steps, which may miss it
        solution = fit.solve(problem.remake(u0=_on_host(fit, problem, jac)[0]))
    code = solution.retcode
    if code == ReturnCode.InitialFailure and np.isfinite(solution.residual).all():
        raise Untraced(NOT_DIFFERENTIABLE)
    unstarted = code == ReturnCode.InitialFailure and fit.minpack  # SciPy would give `p0`
    if code == ReturnCode.Terminated or unstarted or on_plateau(solution):
        raise RuntimeError(f"Optimal parameters not found: {solution.message}")
    if code in (ReturnCode.Success, ReturnCode.Stalled):
        pcov = covariance(solution.aux, solution.objective, fit.keywords["absolute_sigma"], fit.minpack)
        output: Output = solution.u, _warn_if_infinite(pcov)
        output += _details(fit.result(solution), fit.minpack, callable(jac)) if detailed else ()
    else:  # SciPy's tests are looser, so it may yet give an answer; if not, it raises its own error
        output = _on_host(fit, problem, jac)
    if code != ReturnCode.Success or undetermined(solution):
        warn(f"The fit may not be optimal. {solution.message}", OptimizeWarning)
    return output


def _signed_like(f: Callable[..., Any], stand_in: Any) -> Any:
    stand_in.__signature__ = inspect.signature(f)  # from which SciPy counts the parameters
    return stand_in


def _real(values: Any, name: str) -> np.ndarray:
    if np.iscomplexobj(values):
        raise TypeError(f"{name} is complex, and SciPy would drop its imaginary part; use CurveFitProblem.")
    return np.asarray(values, float)


def _without_missing(xdata: Any, ydata: Any, sigma: Any, omit_nan: bool) -> tuple[Any, Any, Any]:
    """Leave out masked points, whose masks SciPy would ignore; with `omit_nan`, those with NaN too."""
    gaps = [np.isnan(np.asarray(data, float)) if omit_nan else np.False_ for data in (xdata, ydata)]
    if not (any(map(np.any, gaps)) or any(map(is_masked, (xdata, ydata, sigma)))):
        return xdata, ydata, sigma
    arrays: list[Any] = [np.ma.array(data) for data in (xdata, ydata, 1 if sigma is None else sigma)]
    x, y, errors = arrays
    if y.ndim != 1 or x.shape[-1:] != y.shape or errors.shape != y.shape * errors.ndim:
        raise ValueError(
            f"Missing points cannot be left out of xdata of shape {x.shape}, ydata of shape {y.shape} and "
            f"sigma of shape {errors.shape}; give each one entry for each point, along its last axis."
        )
    hidden = [np.ma.getmaskarray(data) for data in (x, y, errors.diagonal() if errors.ndim == 2 else errors)]
    kept = ~((hidden[0] | gaps[0]).reshape(-1, y.size).any(axis=0) | hidden[1] | gaps[1] | hidden[2])
    return (
        x.data[..., kept],
        y.data[kept],
        errors.data[np.ix_(*[kept] * errors.ndim)] if errors.ndim else sigma,
    )


def _observations(ydata: Any, sigma: Any) -> tuple[np.ndarray, np.ndarray]:
    """The values to fit, and the vector or matrix that makes their errors independent and of size one."""
    y, sigma = _real(ydata, "ydata"), np.asarray(1 if sigma is None else sigma, float)
    sigma = np.full(y.size, sigma.item()) if sigma.size == 1 else sigma  # so that all share one program
    if sigma.ndim == 1:
        return y, 1 / sigma
    return y, linalg.solve_triangular(linalg.cholesky(sigma, lower=True), np.eye(y.size), lower=True)


def _on_host(fit: Fit, problem: LeastSquaresProblem, jac: Any) -> Output:
    residuals, jacobian = compiled_residuals(problem), derivatives(problem).jacobian
    output = _scipys_loop(fit, fit.x0, residuals, jac if fit.differenced else jacobian)
    return _confirmed(fit, output, residuals, jacobian, BY_SCIPY_COMPILED)


def _scipys_loop(fit: Fit, x0: np.ndarray, residuals: OnHost, jac: Any, **defaults: Any) -> Output:
    keywords = defaults | {name: value for name, value in fit.keywords.items() if name != "col_deriv"}
    slopes = (lambda _, *x: jac(np.array(x))) if callable(jac) else jac
    zeros = np.zeros_like(residuals(x0))
    return optimize.curve_fit(
        lambda _, *x: residuals(np.array(x)), None, zeros, x0.copy(), jac=slopes, **keywords
    )


def _confirmed(fit: Fit, output: Output, residuals: OnHost, jacobian: OnHost, solver: str) -> Output:
    """SciPy's answer. If its differences or its pseudo-inverse misled it, it goes on with `jacobian`."""

    def covariance_at(x: np.ndarray) -> np.ndarray:
        loss = {name: fit.keywords[name] for name in ("loss", "f_scale") if name in fit.keywords}
        there = optimize.least_squares(residuals, x, jacobian, max_nfev=1, **loss)  # which applies the loss
        return covariance(there.jac, there.cost, fit.keywords["absolute_sigma"], fit.minpack)

    popt, pcov, *details = output
    # Steps of the user's own choosing may be the only ones that suit the model.
    if not (fit.differenced or np.allclose(covariance_at(popt).diagonal(), pcov.diagonal(), _SAME, 0)):
        # The usual `xtol` is relative to the largest parameter, which may be a large offset.
        popt, _, *details = _scipys_loop(fit, popt, residuals, jacobian, xtol=4 * EPS)
        pcov = _warn_if_infinite(covariance_at(popt))
    details[0]["solver"] = solver
    return popt, pcov, *details


def _warn_if_infinite(pcov: np.ndarray) -> np.ndarray:
    if np.isinf(pcov).any():
        warn("Covariance of the parameters could not be estimated", OptimizeWarning)
    return pcov


def _details(result: OptimizeResult, minpack: bool, with_jac: bool) -> tuple[dict[str, Any], str, int]:
    """`infodict`, `mesg` and `ier`. MINPACK's method also gives its factorisation of the Jacobian."""
    details = {"fvec": result.fun, "nfev": result.nfev, "solver": result.solver}
    if not minpack:
        return details, result.message, result.status
    orthogonal, triangle, order = linalg.qr(result.jac, mode="economic", pivoting=True)
    factor = np.zeros(result.jac.shape)
    factor[: len(triangle)] = triangle
    details.update(fjac=factor.T, ipvt=order, qtf=orthogonal.T @ result.fun)
    return (
        details | ({"njev": result.njev} if with_jac else {}),
        result.message,
        _MINPACK_STATUSES.get(result.status, 0),
    )
