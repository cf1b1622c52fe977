"""`least_squares`, and the fit that it shares with `curve_fit`."""

import functools
from collections.abc import Callable
from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np
from scipy import optimize
from scipy.optimize import OptimizeResult
from scipy.sparse import csr_array, csr_matrix, isspmatrix

from optcompile import solvers
from optcompile.base.arrays import AnyArray
from optcompile.core import Objective, ReturnCode
from optcompile.core.differences import with_differences
from optcompile.core.solution import Solution
from optcompile.differentiating import derivatives
from optcompile.host.hooks import solution_in
from optcompile.problem import LeastSquaresProblem, instance_of
from optcompile.problem.inputs import as_array
from optcompile.problem.sparsity import RESIDUAL_MATRIX
from optcompile.scipy.counterparts import EPS, stops, usable_reltol
from optcompile.scipy.lifting import (
    BY_SCIPY,
    BY_SCIPY_COMPILED,
    NOT_COMPILED,
    NOT_DIFFERENTIABLE,
    Restore,
    by_scipy,
    check_context,
    read_start_and_bounds,
    trace,
    unmasked,
    vetted,
    why,
)
from optcompile.solving import solve
from optcompile.xla.functions import Compiled

_TOLERANCE = 1e-8  # SciPy's default for each of its three, which stands for our own
_STATUSES = {ReturnCode.Success: 3, ReturnCode.MaxIters: 0, ReturnCode.Terminated: -2}
_FAILED = -1
UNBOUNDED: tuple[Any, Any] = (-np.inf, np.inf)

Residuals = Callable[[AnyArray, Any], Any]  # or their Jacobian, of the unknowns and `p`


class LevenbergMarquardt(solvers.LevenbergMarquardt):
    """It keeps the Jacobian as `aux`, which spares a second program and its call.

    As in SciPy, a robust loss modifies that, so that `J'J` is the cost's curvature.
    """

    _needs: ClassVar[frozenset[str]] = frozenset({"jacobian"})  # always dense

    def _kept(self, objective: Objective, out: Any, jacobian: AnyArray) -> Any:
        return out._replace(aux=objective.weighted(out, jacobian, objective.dtype.type(EPS))[0].T)


_SOLVER = LevenbergMarquardt()


class Fit:
    """The keywords of `least_squares`, for a start `x0` and residuals with or without a `jac`.

    Attributes:
        box: The bounds, as arguments of a problem.
        minpack: Whether SciPy would run MINPACK.
        pattern: `jac_sparsity`, if our solver is to follow it. Only for a caller that can be `sparse`.
    """

    def __init__(self, x0: np.ndarray, has_jac: bool, keywords: dict[str, Any], sparse: bool = False) -> None:
        self.x0, self.keywords = x0, (keywords := _given(keywords))
        self.differenced = not has_jac and bool(keywords.keys() & {"diff_step", "jac_sparsity", "epsfcn"})
        loss, scale = keywords.get("loss", "linear"), abs(float(keywords.get("f_scale", 1)))
        self.needs_scipy = bool(
            self.differenced or callable(loss) or keywords.get("tr_solver") == "lsmr"
            or keywords.get("tr_options") or "factor" in keywords
        )  # fmt: skip
        self.pattern = None
        if sparse and not has_jac and _asks_only_for_sparsity(keywords):
            given, self.differenced, self.needs_scipy = keywords["jac_sparsity"], False, False
            self.pattern = given[0] if isinstance(given, tuple) else given  # without SciPy's column groups
        self._min_rows = x0.size if keywords.get("method") == "lm" else 0
        self._loss: str = "linear" if callable(loss) else loss  # SciPy's loop applies a function itself
        self._scale = 1.0 if callable(loss) else scale
        (self.low, self.high), self.box = UNBOUNDED, {}
        if (bounds := keywords.get("bounds", UNBOUNDED)) is not UNBOUNDED:
            sides = (bounds.lb, bounds.ub) if isinstance(bounds, optimize.Bounds) else bounds
            self.low, self.high = (np.broadcast_to(np.asarray(side, float), x0.shape) for side in sides)
            self.box = {"lb": self.low, "ub": self.high} if np.isfinite([self.low, self.high]).any() else {}
        self.minpack = keywords.get("method", "trf" if self.box else "lm") == "lm"

    def pose(
        self, residual: Residuals, jac: Residuals | None, u0: AnyArray, p: Any, **box: AnyArray
    ) -> LeastSquaresProblem:
        def residuals(x: AnyArray, p: Any) -> tuple[AnyArray, AnyArray]:
            values = as_array(residual(x, p))
            # SciPy has its own errors for these.
            if values.ndim > 1 or values.dtype.kind == "c" or values.size < self._min_rows:
                raise ValueError(
                    f"The residuals are {values.dtype}{list(values.shape)}, not a long real vector."
                )
            return values if values.ndim else values[None], values  # any array keeps the Jacobian's place

        jacobian_of = jac and (lambda x, p: jnp.atleast_2d(jnp.asarray(jac(x, p))))
        return LeastSquaresProblem(
            residuals,
            u0,
            p,
            jac=jacobian_of,
            loss=self._loss,
            loss_scale=self._scale,
            has_aux=True,
            sparsity=self.pattern,
            **box,
        )

    def solve(self, problem: LeastSquaresProblem) -> Solution:
        """The compiled fit. Its `aux` is the Jacobian, unless that is sparse."""
        keywords, options = self.keywords, self._tolerances()
        # SciPy counts the evaluation at the start, and then one for each iteration, as we do.
        if (limit := keywords.get("max_nfev") or keywords.get("maxfev") or np.inf) < np.inf:
            options["maxiters"] = max(int(limit) - 1, 0)
        if "callback" in keywords:
            options["callback"] = functools.partial(_observe, keywords["callback"])
        solution = solve(
            problem, _SOLVER if self.pattern is None else solvers.LevenbergMarquardt(), **options
        )
        if keywords.get("verbose"):
            print(solution)
        return solution

    def result(self, solution: Solution) -> OptimizeResult:
        """The fields of `least_squares`."""
        x, code, count = solution.u, solution.retcode, solution.stats.fevals
        result = OptimizeResult(
            message=solution.message, success=bool(solution.success), status=_STATUSES.get(code, _FAILED),
            fun=solution.residual, x=x, cost=solution.objective, jac=solution.aux, grad=solution.grad,
            optimality=solution.optimality, active_mask=(x >= self.high).astype(int) - (x <= self.low),
            nfev=count, njev=count, solver="optcompile.LevenbergMarquardt",
        )  # fmt: skip
        if result.success and result.optimality < (self.keywords.get("gtol", _TOLERANCE) or 0):
            result.status = 1
        return result

    def _tolerances(self) -> dict[str, Any]:
        changed = {x: y or 0.0 for x, y in self.keywords.items() if x.endswith("tol") and y != _TOLERANCE}
        settings = {"abstol": changed.pop("gtol")} if "gtol" in changed else {}
        if changed:
            settings["reltol"] = usable_reltol(max(changed.values()))
        return settings


def _asks_only_for_sparsity(keywords: dict[str, Any]) -> bool:
    """With `jac_sparsity`, SciPy's default is `lsmr`, and it has its own errors for "lm" and "exact"."""
    usual = keywords["method"] != "lm" and keywords.get("tr_solver", "lsmr") == "lsmr"
    special = "diff_step" in keywords or keywords.get("tr_options") or callable(keywords["loss"])
    return "jac_sparsity" in keywords and usual and not special


def _sparse_jacobian(problem: LeastSquaresProblem, x: np.ndarray, like: Any) -> Any:
    """Of the kind that SciPy returns for a pattern `like` this."""
    instance = instance_of(problem)
    structure = instance.model.sparsity.sparse(RESIDUAL_MATRIX)
    entries = np.array(Compiled(instance, _weighted_entries, [RESIDUAL_MATRIX])([x]))
    kind = csr_matrix if isspmatrix(like) else csr_array
    if structure is None:
        return kind(entries)
    marks = structure.patterns[0]
    return kind((entries, marks.indices, marks.indptr), marks.shape, copy=True)


def _weighted_entries(objective: Objective, u: list[AnyArray]) -> AnyArray:
    objective = with_differences(objective.as_vector())
    out = objective.call("value", u[0])
    weights = objective.weighted(out, jnp.ones_like(out.residual), objective.dtype.type(EPS))[0]
    return objective.sparse_jacobian(u[0], out)[0].scaled(rows=weights).entries  # type: ignore[attr-defined]


def compiled_residuals(problem: LeastSquaresProblem) -> Callable[[Any], np.ndarray]:
    """Those of a problem whose unknowns are one array, as a function of that."""
    program, dtype = Compiled(instance_of(problem), _residuals, ["value"]), problem.u0.dtype

    def residuals(x: Any) -> np.ndarray:
        values = np.asarray(program(np.asarray(x, dtype)))
        return values.astype(np.result_type(values, float))

    return residuals


def _residuals(objective: Objective, x: AnyArray) -> AnyArray:
    return objective.call("value", [x]).residual


def _given(keywords: dict[str, Any]) -> dict[str, Any]:
    """None leaves a keyword out, but turns a tolerance off."""
    return {name: value for name, value in keywords.items() if value is not None or name.endswith("tol")}


def _observe(callback: Callable[..., Any], info: Any) -> bool:
    solution = solution_in(info)
    state = OptimizeResult(
        x=info.u, fun=solution.residual, cost=info.objective, nit=info.iteration, nfev=solution.stats.fevals
    )
    return stops(callback, state)


def least_squares(
    fun: Callable[..., Any],
    x0: Any,
    jac: Any = "2-point",
    bounds: Any = UNBOUNDED,
    method: str = "trf",
    ftol: float | None = _TOLERANCE,
    xtol: float | None = _TOLERANCE,
    gtol: float | None = _TOLERANCE,
    x_scale: Any = None,
    loss: Any = "linear",
    f_scale: float = 1.0,
    diff_step: Any = None,
    tr_solver: str | None = None,
    tr_options: dict[str, Any] | None = None,
    jac_sparsity: Any = None,
    max_nfev: int | None = None,
    verbose: int = 0,
    args: Any = (),
    kwargs: dict[str, Any] | None = None,
    callback: Callable[..., Any] | None = None,
    workers: Any = None,
) -> OptimizeResult:
    """`scipy.optimize.least_squares` for residuals written in `jax.numpy`, in `float64`.

    Every method runs as `LevenbergMarquardt` with an exact Jacobian. That solver takes the same steps in any
    units, so `x_scale` holds whatever it is. With `jac_sparsity` that Jacobian is sparse. With `diff_step`,
    `tr_options`, a callable `loss`, or `tr_solver="lsmr"` for a dense Jacobian, SciPy's loop runs on the
    compiled residuals. Where JAX cannot trace them, SciPy runs alone, with a warning that shows the line.
    `result.solver` says which it was.

    Example:
        >>> from optcompile.scipy import least_squares
        >>> least_squares(lambda x: [10 * (x[1] - x[0] ** 2), 1 - x[0]], [2, 2]).x.round(6)
        array([1., 1.])
    """
    x0, bounds = read_start_and_bounds(x0, bounds, "x0")
    given = locals().copy()
    check_context("least_squares", given.pop("workers"))
    keywords = _given({x: y for x, y in given.items() if x not in ("fun", "x0", "jac", "args", "kwargs")})
    call = functools.partial(
        optimize.least_squares, x0=x0, jac=jac, args=args, kwargs=kwargs or {}, **keywords
    )
    vetted(call)

    fit = Fit(np.atleast_1d(x0).astype(float), callable(jac), keywords, sparse=True)

    def build(p: Any, restore: Restore) -> LeastSquaresProblem:
        def called(fn: Callable[..., Any], x: AnyArray, p: Any) -> Any:
            positional, named = restore(p)
            return fn(x, *positional, **named)

        jacobian_of = functools.partial(called, jac) if callable(jac) else None
        return fit.pose(functools.partial(called, fun), jacobian_of, fit.x0, p, **fit.box)

    try:
        problem = trace(build, (tuple(args), dict(kwargs or {})))
        if fit.needs_scipy:
            jacobian = jac if fit.differenced else derivatives(problem).jacobian
            result = call(compiled_residuals(problem), jac=jacobian, args=(), kwargs={})
            return OptimizeResult(result, solver=BY_SCIPY_COMPILED)
        solution = fit.solve(problem)
        if solution.retcode != ReturnCode.InitialFailure:
            result = fit.result(solution)
            if fit.pattern is not None:
                result.jac = _sparse_jacobian(problem, result.x, fit.pattern)
            return result
        reason: Any = NOT_DIFFERENTIABLE if np.isfinite(solution.residual).all() else None
    except NOT_COMPILED as error:
        reason = why(error)
    return OptimizeResult(by_scipy(reason, lambda: call(unmasked(fun))), solver=BY_SCIPY)
