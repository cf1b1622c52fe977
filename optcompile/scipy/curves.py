"""`curve_fit`."""

import functools
import inspect
import warnings
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from scipy import linalg, optimize
from scipy.optimize import OptimizeResult, OptimizeWarning

from optcompile.core import ReturnCode
from optcompile.core.printing import undetermined
from optcompile.core.solution import Solution
from optcompile.problem import LeastSquaresProblem
from optcompile.problem.conversion import is_masked
from optcompile.problem.labels import check_labels, check_units, tags_in
from optcompile.scipy.counterparts import EPS
from optcompile.scipy.curve_problems import curve_problem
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
    varying,
    vetted,
    why,
)
from optcompile.scipy.residuals import UNBOUNDED, Fit

_MINPACK_STATUSES = {1: 4, 3: 2}  # for those of `least_squares`: the gradient's test, and the step's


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

    Example:
        >>> from optcompile.scipy import curve_fit
        >>> popt, pcov = curve_fit(lambda x, a, b: a * x + b, [0, 1, 2, 3], [1.1, 2.9, 4.9, 7.1])
        >>> popt.round(6)
        array([2., 1.])
    """
    check_context("curve_fit", kwargs.pop("workers", None))
    # A series may be fitted to its own past, so labels that only overlap go by position, as in SciPy.
    check_labels(tags_in((xdata, ydata, sigma)), "xdata, ydata and sigma", overlaps=False)
    if getattr(sigma, "ndim", 1) < 2:  # a covariance matrix has the square of the unit
        check_units(tags_in((ydata, sigma)), "ydata and sigma", alike=True)
    xdata, ydata, sigma = _without_masked(xdata, ydata, sigma)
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
    omitting = nan_policy == "omit" and not check_finite
    y, weights = _observations(xdata, ydata, sigma, omitting)
    keywords = {"bounds": bounds, **kwargs}

    fit = Fit(np.array(start if p0 is None else p0, float).ravel(), callable(jac), keywords)
    functions = [lambda *args: varying(f(*args))]
    if callable(jac):
        functions.append(lambda *args: jnp.asarray(jac(*args)).T if kwargs.get("col_deriv") else jac(*args))
    try:
        problem = trace(functools.partial(curve_problem, fit, functions, y, weights), x)
        output = _fitted(fit, problem, jac, common | keywords, full_output)
    except NOT_COMPILED as error:
        reason, output = why(error), None
    output = output or _labelled(by_scipy(reason, lambda: call(f)), BY_SCIPY)
    return output if full_output else output[:2]


def _fitted(
    fit: Fit, problem: LeastSquaresProblem, jac: Any, keywords: dict[str, Any], detailed: bool
) -> tuple[Any, ...]:
    if fit.needs_scipy:
        return _on_host(fit, problem, jac, **keywords)
    minpack = keywords["method"] == "lm" or (keywords["method"] is None and not fit.box)
    solution = fit.solve(problem)
    code = solution.retcode
    if code == ReturnCode.InitialFailure and np.isfinite(solution.residual).all():
        raise Untraced(NOT_DIFFERENTIABLE)
    if code == ReturnCode.Terminated or (code == ReturnCode.InitialFailure and minpack):  # it would give `p0`
        raise RuntimeError(f"Optimal parameters not found: {solution.message}")
    if code in (ReturnCode.Success, ReturnCode.Stalled):
        output = solution.u, _covariance(solution, keywords["absolute_sigma"], minpack)
        output += _details(fit.result(solution), minpack, callable(jac)) if detailed else ()  # type: ignore[assignment]
    else:  # SciPy's tests are looser, so it may yet give an answer; if not, it raises its own error
        output = _on_host(fit, problem, jac, **keywords)
    if code != ReturnCode.Success or undetermined(solution):
        warnings.warn(f"The fit may not be optimal. {solution.message}", OptimizeWarning, stacklevel=3)
    return output


def _signed_like(f: Callable[..., Any], stand_in: Any) -> Any:
    stand_in.__signature__ = inspect.signature(f)  # from which SciPy counts the parameters
    return stand_in


def _labelled(output: tuple[Any, ...], solver: str) -> tuple[Any, ...]:
    output[2]["solver"] = solver
    return output


def _without_masked(xdata: Any, ydata: Any, sigma: Any) -> tuple[Any, Any, Any]:
    """The points that no mask hides. SciPy would ignore the masks."""
    if not any(map(is_masked, (xdata, ydata, sigma))):
        return xdata, ydata, sigma
    arrays: list[Any] = [np.ma.array(data) for data in (xdata, ydata, 1 if sigma is None else sigma)]
    x, y, errors = arrays
    if y.ndim != 1 or x.shape[-1:] != y.shape or errors.shape != y.shape * errors.ndim:
        raise ValueError(
            f"Masked points cannot be left out of xdata of shape {x.shape}, ydata of shape {y.shape} and "
            f"sigma of shape {errors.shape}; give each one entry for each point, along its last axis."
        )
    hidden = [np.ma.getmaskarray(data) for data in (y, x, errors.diagonal() if errors.ndim == 2 else errors)]
    kept = ~(hidden[0] | hidden[1].reshape(-1, y.size).any(axis=0) | hidden[2])
    return (
        x.data[..., kept],
        y.data[kept],
        errors.data[np.ix_(*[kept] * errors.ndim)] if errors.ndim else sigma,
    )


def _observations(xdata: Any, ydata: Any, sigma: Any, omitting: bool) -> tuple[np.ndarray, np.ndarray]:
    """The values to fit, and the vector or matrix that makes their errors independent and of size one."""
    y, sigma = np.asarray(ydata, float), np.asarray(1 if sigma is None else sigma, float)
    sigma = np.full(y.size, sigma.item()) if sigma.size == 1 else sigma  # so that all share one program
    if omitting and (np.isnan(xs := np.asarray(xdata, float)).any() or np.isnan(y).any()):
        kept = ~(np.isnan(y) | np.isnan(xs).reshape(-1, y.size).any(axis=0))
        y, sigma = y[kept], sigma[np.ix_(*[kept] * sigma.ndim)]
    if sigma.ndim == 1:
        return y, 1 / sigma
    return y, linalg.solve_triangular(linalg.cholesky(sigma, lower=True), np.eye(y.size), lower=True)


def _on_host(fit: Fit, problem: LeastSquaresProblem, jac: Any, **keywords: Any) -> tuple[Any, ...]:
    residuals, jacobian = fit.functions(problem)
    keywords.pop("col_deriv", None)
    x0 = fit.x0.copy()
    slopes = jac if jacobian is None else lambda _, *x: jacobian(np.array(x))
    zeros = np.zeros_like(residuals(x0))
    output = optimize.curve_fit(lambda _, *x: residuals(x), None, zeros, x0, jac=slopes, **keywords)
    return _labelled(output, BY_SCIPY_COMPILED)


def _covariance(solution: Solution, absolute_sigma: bool, minpack: bool) -> np.ndarray:
    """The inverse of `J'J`, in any units. Where there is none: infinity for "lm", else the pseudo-inverse."""
    rows, size = (jacobian := solution.aux).shape
    norms = np.sqrt((jacobian * jacobian).sum(0))
    norms[norms == 0] = 1
    _, singular, basis = np.linalg.svd(jacobian / norms, full_matrices=False)
    cutoff = EPS * max(rows, size)
    regular = rows >= size and singular[-1] > cutoff * singular[0]
    known = (regular or not minpack) and (absolute_sigma or rows > size)
    if not (regular and known):
        warnings.warn("Covariance of the parameters could not be estimated", OptimizeWarning, stacklevel=4)
    if not known:
        return np.full((size, size), np.inf)
    root = basis.T / singular / norms[:, None] if regular else np.linalg.pinv(jacobian, cutoff)
    return root @ root.T * (1 if absolute_sigma else 2 * solution.objective / (rows - size))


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
