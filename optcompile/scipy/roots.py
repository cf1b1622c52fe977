"""`root`."""

import functools
import math
import warnings
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from scipy import linalg, optimize, sparse
from scipy.optimize import OptimizeResult

from optcompile.base.arrays import AnyArray
from optcompile.core import ReturnCode
from optcompile.core.codes import NO_ROOT
from optcompile.differentiating import derivatives
from optcompile.host.hosted import tested_root
from optcompile.problem import NonlinearProblem, instance_of
from optcompile.problem.conversion import read_array
from optcompile.problem.inputs import as_array
from optcompile.problem.sparsity import RESIDUAL_MATRIX
from optcompile.scipy.counterparts import EPS, usable_reltol
from optcompile.scipy.lifting import (
    BY_SCIPY,
    BY_SCIPY_COMPILED,
    NOT_COMPILED,
    NOT_DIFFERENTIABLE,
    Restore,
    Untraced,
    by_scipy,
    check_context,
    trace,
    unmasked,
    vetted,
    why,
)
from optcompile.scipy.residuals import compiled_residuals
from optcompile.solvers import LevenbergMarquardt
from optcompile.solving import solve

_MINPACK = {"hybr": "maxfev", "lm": "maxiter"}  # with the option that limits the evaluations
_SCIPY_ONLY = ("eps", "factor", "gtol")
_CONVERGED, _NO_PROGRESS = 1, {"hybr": 5, "lm": 7}  # MINPACK's statuses
_EXHAUSTED = {"hybr": 2, "lm": 5}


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
    check_context("root", None)
    x0 = np.array(read_array(x0, "x0"))
    args, options = args if isinstance(args, tuple) else (args,), dict(options or {})
    call = functools.partial(
        optimize.root, x0=x0, args=args, method=method, jac=jac, tol=tol, callback=callback, options=options
    )
    vetted(call)
    with warnings.catch_warnings():  # SciPy has given those for its arguments already
        warnings.filterwarnings("ignore", "Unknown solver options|Method .* does not (accept|use)")
        try:
            return _root(_Equations(fun, jac, x0, method.lower(), options), args, tol, call)
        except NOT_COMPILED as error:
            reason = why(error)
        return OptimizeResult(by_scipy(reason, lambda: call(unmasked(fun))), solver=BY_SCIPY)


class _Equations:
    """The user's functions, with the shapes and the pairing that SciPy's `method` gives them."""

    def __init__(
        self, fun: Callable[..., Any], jac: Any, x0: np.ndarray, method: str, options: dict[str, Any]
    ) -> None:
        self.fun, self.jac, self.method, self.options = fun, jac, method, options
        self.minpack, self.paired = method in _MINPACK, not callable(jac) and bool(jac)
        self.has_jac = self.minpack and bool(jac)
        real = self.minpack or x0.dtype.kind != "c"
        self.x0 = (x0.ravel() if self.minpack else x0).astype(float if real else complex)

    def problem(self, p: Any, restore: Restore) -> NonlinearProblem:
        size = self.x0.size

        def equations(x: AnyArray, p: Any) -> AnyArray:
            result = self.fun(x, *restore(p))
            values = as_array(result[0] if self.paired else result)
            fitting = values.size >= size if self.method == "lm" else values.size == size
            if not fitting or (self.minpack and values.dtype.kind == "c"):  # SciPy has its own errors
                raise ValueError(
                    f"The equations are {values.dtype}{list(values.shape)}, for {size} unknowns."
                )
            return values.ravel() if self.minpack else values

        def jacobian(x: AnyArray, p: Any) -> AnyArray:
            given = self.fun(x, *restore(p))[1] if self.paired else self.jac(x, *restore(p))
            matrix = jnp.atleast_2d(jnp.asarray(given))
            return matrix.T if self.options.get("col_deriv") else matrix

        band = self.options.get("band") if self.method == "hybr" and not self.has_jac else None
        pattern = None if band is None else _banded(size, *band[:2])
        return NonlinearProblem(
            equations, self.x0, p, jac=jacobian if self.has_jac else None, sparsity=pattern
        )


def _banded(size: int, below: int, above: int) -> Any:
    offsets = range(-min(below, size - 1), min(above, size - 1) + 1)
    return sparse.diags_array([1.0] * len(offsets), offsets=list(offsets), shape=(size, size))


def _root(equations: _Equations, args: tuple[Any, ...], tol: float | None, call: Any) -> OptimizeResult:
    """By `LevenbergMarquardt`, or else by SciPy's loop on compiled functions. Raises `Untraced`."""
    problem, options = trace(equations.problem, args), equations.options
    used = ("xtol", "ftol") if equations.method == "lm" else ("xtol",)
    stated = [x for x in map(({"xtol": tol} | options).get, used) if x is not None]
    if equations.minpack and not any(options.get(name) for name in _SCIPY_ONLY):
        return _compiled(problem, equations, usable_reltol(min(stated, default=math.sqrt(EPS))))
    jac = derivatives(problem).jacobian if equations.has_jac else None
    rest = {name: value for name, value in options.items() if name != "col_deriv"}
    result = call(compiled_residuals(problem), args=(), jac=jac, options=rest)
    if equations.minpack and result.success:  # which it also claims at a minimum of the squares
        reltol = usable_reltol(max([math.sqrt(EPS), *stated]) ** 0.5)
        largest = np.maximum(np.abs(result.x), np.abs(equations.x0))
        if tested_root(instance_of(problem), result.x, largest, ReturnCode.Success, reltol, 0)[1]:
            result.update(success=False, status=_NO_PROGRESS[equations.method], message=NO_ROOT)
    return OptimizeResult(result, solver=BY_SCIPY_COMPILED)


def _compiled(problem: NonlinearProblem, equations: _Equations, reltol: float) -> OptimizeResult:
    method = equations.method
    limit = equations.options.get(_MINPACK[method])  # it counts the evaluation at the start
    solution = solve(problem, LevenbergMarquardt(), reltol=reltol, maxiters=int(limit) - 1 if limit else None)
    if solution.retcode == ReturnCode.InitialFailure and np.isfinite(solution.residual).all():
        raise Untraced(NOT_DIFFERENTIABLE)
    statuses = {ReturnCode.Success: _CONVERGED, ReturnCode.MaxIters: _EXHAUSTED[method]}
    result = OptimizeResult(
        message=solution.message, success=bool(solution.success), fun=solution.residual, x=solution.u,
        status=statuses.get(solution.retcode, _NO_PROGRESS[method]), method=method,
        nfev=solution.stats.fevals, solver="optcompile.LevenbergMarquardt",
    )  # fmt: skip
    if equations.has_jac:
        result.njev = result.nfev
    if not instance_of(problem).model.sparsity.sparse(RESIDUAL_MATRIX):
        result.update(_factors(derivatives(problem).jacobian(result.x), result.fun, method))
    return result


def _factors(jacobian: np.ndarray, values: np.ndarray, method: str) -> dict[str, Any]:
    """The fields in which MINPACK leaves its QR factorisation of the Jacobian."""
    size = jacobian.shape[1]
    if method == "hybr":
        orthogonal, triangle = linalg.qr(jacobian, check_finite=False)
        return {"fjac": orthogonal.T, "r": triangle[np.triu_indices(size)], "qtf": orthogonal.T @ values}
    orthogonal, triangle, order = linalg.qr(jacobian, mode="economic", pivoting=True, check_finite=False)
    factor, covariance = np.zeros(jacobian.shape), None
    factor[:size] = triangle
    if np.isfinite(triangle).all() and triangle.diagonal().all():
        inverse = linalg.solve_triangular(triangle, np.eye(size))[np.argsort(order)]
        covariance = inverse @ inverse.T
    return {"fjac": factor.T, "ipvt": order, "qtf": orthogonal.T @ values, "cov_x": covariance}
