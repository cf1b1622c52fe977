"""`root`."""

import functools
import math
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy import linalg, optimize, sparse
from scipy.optimize import OptimizeResult

from optcompile.core import ReturnCode
from optcompile.core.codes import NO_ROOT
from optcompile.differentiating import derivatives
from optcompile.host.host_loop import tested_root
from optcompile.problem import NonlinearProblem, instance_of
from optcompile.problem.conversion import as_array, read_array
from optcompile.problem.model import RESIDUAL_MATRIX
from optcompile.problem.trace_checks import Arguments
from optcompile.scipy import calls
from optcompile.scipy.fits import compiled_residuals, minpack_factors
from optcompile.solvers import LevenbergMarquardt
from optcompile.solving import solve


class _Minpack(NamedTuple):
    """The options and the statuses of one of MINPACK's methods."""

    tolerances: tuple[str, ...]
    limit: str  # on the evaluations
    exhausted: int
    no_progress: int


_MINPACK = {
    "hybr": _Minpack(tolerances=("xtol",), limit="maxfev", exhausted=2, no_progress=5),
    "lm": _Minpack(tolerances=("xtol", "ftol"), limit="maxiter", exhausted=5, no_progress=7),
}
_CONVERGED = 1
_SCIPY_ONLY = ("eps", "factor", "gtol")  # options
_RELTOL = math.sqrt(calls.EPS)  # MINPACK's default


def root(
    fun: Callable[..., Any],
    x0: Any,
    args: Any = (),
    method: str = "hybr",
    jac: Any = None,
    tol: float | None = None,
    callback: Callable[..., Any] | None = None,
    options: dict[str, Any] | None = None,
) -> OptimizeResult:
    """`scipy.optimize.root` for equations written in `jax.numpy`, in `float64`.

    `hybr` and `lm` run as `LevenbergMarquardt` on a `NonlinearProblem`, with an exact Jacobian that is sparse
    for a large problem. With either, `success` means a root, and never just a minimum of the squares. Other
    methods, and the options `eps`, `factor` and `gtol`, run SciPy's loop on the compiled equations. Where JAX
    cannot trace them, SciPy runs alone, with a warning that shows the line. `result.solver` says which ran.

    Example:
        >>> from optcompile.scipy import root
        >>> root(lambda x: [x[0] + x[1] - 3, x[0] * x[1] - 2], [0, 5]).x.round(6)
        array([1., 2.])
    """
    calls.check_context("root")
    x0 = np.array(read_array(x0, "x0"))
    args = args if isinstance(args, tuple) else (args,)
    options = dict(options or {})
    in_scipy = functools.partial(
        optimize.root, x0=x0, args=args, method=method, jac=jac, tol=tol, callback=callback, options=options
    )
    calls.dry_run(in_scipy)

    def compiled() -> OptimizeResult:
        name = method.lower()
        problem = calls.trace(functools.partial(_problem, fun, jac, x0, name, options), args)
        if name in _MINPACK and not any(map(options.get, _SCIPY_ONLY)):
            return _by_levenberg_marquardt(problem, name, tol, options)
        return _by_scipys_loop(problem, name, tol, options, in_scipy)

    with warnings.catch_warnings():  # SciPy has given those for its arguments already
        warnings.filterwarnings("ignore", "Unknown solver options|Method .* does not (accept|use)")
        return calls.compiled_or_scipy(
            compiled, lambda: OptimizeResult(in_scipy(calls.refusing_masks(fun)), solver=calls.BY_SCIPY)
        )


def _problem(
    fun: Callable[..., Any],
    jac: Any,
    x0: np.ndarray,
    method: str,
    options: dict[str, Any],
    p: Arguments,
    restore: calls.Restore,
) -> NonlinearProblem:
    """MINPACK's methods take a real vector and use `jac`. The others keep the shape and kind of `x0`."""
    minpack = method in _MINPACK
    fun_returns_jac = bool(jac) and not callable(jac)
    x0 = x0.ravel().astype(float) if minpack else x0.astype(complex if x0.dtype.kind == "c" else float)

    def equations(x: Array, p: Arguments) -> Array:
        result = fun(x, *restore(p))
        values = as_array(result[0] if fun_returns_jac else result)
        right_size = values.size >= x0.size if method == "lm" else values.size == x0.size
        if not right_size or (minpack and values.dtype.kind == "c"):  # SciPy has its own errors
            raise ValueError(f"The equations are {values.dtype}{list(values.shape)}, for {x0.size} unknowns.")
        return values.ravel() if minpack else values

    def jacobian(x: Array, p: Arguments) -> Array:
        given = fun(x, *restore(p))[1] if fun_returns_jac else jac(x, *restore(p))
        matrix = jnp.atleast_2d(jnp.asarray(given))
        return matrix.T if options.get("col_deriv") else matrix

    if minpack and jac:
        return NonlinearProblem(equations, x0, p, jac=jacobian)
    band = options.get("band") if method == "hybr" else None
    return NonlinearProblem(equations, x0, p, sparsity=None if band is None else _banded(x0.size, *band[:2]))


def _banded(size: int, below: int, above: int) -> sparse.dia_array:
    offsets = range(-min(below, size - 1), min(above, size - 1) + 1)
    return sparse.diags_array([1.0] * len(offsets), offsets=list(offsets), shape=(size, size))


def _stated_tolerances(method: str, tol: float | None, options: dict[str, Any]) -> list[float]:
    given: dict[str, Any] = {"xtol": tol, **options}
    return [given[name] for name in _MINPACK[method].tolerances if given.get(name) is not None]


def _by_levenberg_marquardt(
    problem: NonlinearProblem, method: str, tol: float | None, options: dict[str, Any]
) -> OptimizeResult:
    minpack = _MINPACK[method]
    reltol = calls.usable_reltol(min(_stated_tolerances(method, tol, options), default=_RELTOL))
    limit = options.get(minpack.limit)  # it counts the evaluation at the start
    solution = solve(problem, LevenbergMarquardt(), reltol=reltol, maxiters=int(limit) - 1 if limit else None)
    calls.require_finite_derivatives(solution)

    statuses = {ReturnCode.Success: _CONVERGED, ReturnCode.MaxIters: minpack.exhausted}
    result = OptimizeResult(
        message=solution.message,
        success=bool(solution.success),
        fun=solution.residual,
        x=solution.u,
        status=statuses.get(solution.retcode, minpack.no_progress),
        method=method,
        nfev=solution.stats.fevals,
        solver="optcompile.LevenbergMarquardt",
    )
    model = instance_of(problem).model
    if model.given("jac"):
        result.njev = result.nfev
    if not model.sparsity.sparse(RESIDUAL_MATRIX):
        result.update(_factors(derivatives(problem).jacobian(result.x), result.fun, method))
    return result


def _factors(jacobian: np.ndarray, values: np.ndarray, method: str) -> dict[str, Any]:
    """The fields in which MINPACK leaves its QR factorisation of the Jacobian."""
    size = jacobian.shape[1]
    if method == "hybr":
        orthogonal, triangle = linalg.qr(jacobian, check_finite=False)
        return {"fjac": orthogonal.T, "r": triangle[np.triu_indices(size)], "qtf": orthogonal.T @ values}
    fields = minpack_factors(jacobian, values)
    fields["cov_x"] = None
    triangle = fields["fjac"].T[:size]
    if np.isfinite(triangle).all() and triangle.diagonal().all():
        inverse = linalg.solve_triangular(triangle, np.eye(size))[np.argsort(fields["ipvt"])]
        fields["cov_x"] = inverse @ inverse.T
    return fields


def _by_scipys_loop(
    problem: NonlinearProblem,
    method: str,
    tol: float | None,
    options: dict[str, Any],
    in_scipy: Callable[..., OptimizeResult],
) -> OptimizeResult:
    instance = instance_of(problem)
    jac = derivatives(problem).jacobian if instance.model.given("jac") else None
    options = {name: value for name, value in options.items() if name != "col_deriv"}
    result = in_scipy(compiled_residuals(problem), args=(), jac=jac, options=options)
    if method in _MINPACK and result.success:  # which it also claims at a minimum of the squares
        reltol = calls.usable_reltol(max([_RELTOL, *_stated_tolerances(method, tol, options)]) ** 0.5)
        largest = np.maximum(np.abs(result.x), np.abs(problem.u0))
        _, rootless = tested_root(instance, result.x, largest, ReturnCode.Success, reltol, abstol=0)
        if rootless:
            result.update(success=False, status=_MINPACK[method].no_progress, message=NO_ROOT)
    return OptimizeResult(result, solver=calls.BY_SCIPY_COMPILED)
