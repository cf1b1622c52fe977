"""`least_squares`, and the `Fit` that it shares with `curve_fit`."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy import linalg, optimize
from scipy.optimize import OptimizeResult
from scipy.sparse import csr_array, csr_matrix, isspmatrix

from optcompile import solvers
from optcompile.base.arrays import Leaves, PyTree
from optcompile.core import Method, Objective, ProblemInfo, ReturnCode, Tolerances
from optcompile.core.descent import Descent
from optcompile.core.differences import with_differences
from optcompile.core.method import SolverState
from optcompile.core.options import read_options
from optcompile.core.solution import Solution
from optcompile.differentiating import derivatives
from optcompile.host.hooks import CallbackInfo, solution_in
from optcompile.problem import LeastSquaresProblem, instance_of
from optcompile.problem.conversion import as_array, axes_of, read_aligned, read_array
from optcompile.problem.model import RESIDUAL_MATRIX
from optcompile.problem.noise import Observations
from optcompile.problem.trace_checks import Arguments
from optcompile.problem.tracing import Evaluation
from optcompile.recovery.search import may_search
from optcompile.scipy import calls
from optcompile.solving import searched, solve
from optcompile.xla.functions import Compiled

UNBOUNDED: tuple[Any, Any] = (-np.inf, np.inf)
_TOLERANCE = 1e-8  # SciPy's default for each of its three, which stands for our own
_STATUSES = {ReturnCode.Success: 3, ReturnCode.MaxIters: 0, ReturnCode.Terminated: -2}
_SMALL_GRADIENT = 1  # the status for a success at which the gradient is below `gtol`
_FAILED = -1

Traced = Callable[[Array, Any], Any]  # the residuals or their Jacobian, of the unknowns and `p`
OnHost = Callable[[np.ndarray], np.ndarray]  # the same, of the unknowns alone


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
    calls.check_context("least_squares", given.pop("workers"))
    keywords = {x: value for x, value in given.items() if x not in ("fun", "x0", "jac", "args", "kwargs")}
    keywords = _without_none(keywords)
    kwargs = dict(kwargs or {})
    in_scipy = functools.partial(optimize.least_squares, x0=x0, jac=jac, args=args, kwargs=kwargs, **keywords)
    calls.dry_run(in_scipy)
    pattern = None if callable(jac) else _pattern(keywords)
    fit = Fit(np.atleast_1d(x0).astype(float), callable(jac), keywords, pattern)

    def build(p: Arguments, restore: calls.Restore) -> LeastSquaresProblem:
        def called(fn: Callable[..., Any], x: Array, p: Arguments) -> Any:
            positional, named = restore(p)
            return fn(x, *positional, **named)

        return fit.problem(functools.partial(called, fun), functools.partial(called, jac), p)

    def compiled() -> OptimizeResult:
        problem = calls.trace(build, (tuple(args), kwargs))
        if fit.needs_scipy:
            jacobian = jac if fit.differenced else derivatives(problem).jacobian
            result = in_scipy(compiled_residuals(problem), jac=jacobian, args=(), kwargs={})
            return OptimizeResult(result, solver=calls.BY_SCIPY_COMPILED)
        solution = fit.solve(problem)
        calls.require_finite_derivatives(solution)
        if solution.retcode == ReturnCode.InitialFailure:
            raise calls.NotCompiled(None)  # SciPy has its own error for that
        result = fit.result(solution)
        if pattern is not None:
            result.jac = _sparse_jacobian(problem, result.x, like=pattern)
        return result

    return calls.compiled_or_scipy(
        compiled, lambda: OptimizeResult(in_scipy(calls.refusing_masks(fun)), solver=calls.BY_SCIPY)
    )


def read_start_and_bounds(start: Any, bounds: Any, name: str) -> tuple[np.ndarray, Any]:
    """The start as an array, and a pair of bounds in the order of its labels. SciPy would go by position."""
    axes = axes_of(start)
    if axes and isinstance(bounds, tuple | list) and len(bounds) == 2:
        sides = zip(bounds, UNBOUNDED, strict=True)
        bounds = [read_aligned(side, "bounds", axes, infinity, name) for side, infinity in sides]
    return np.array(read_array(start, name)), bounds


def _without_none(keywords: dict[str, Any]) -> dict[str, Any]:
    """None leaves a keyword out, but turns a tolerance off."""
    return {name: value for name, value in keywords.items() if value is not None or name.endswith("tol")}


def _pattern(keywords: dict[str, Any]) -> Any:
    """`jac_sparsity`, unless another keyword needs SciPy's algorithm.

    With a pattern SciPy's default is `lsmr`, and it has its own errors for "lm" and "exact".
    """
    usual = keywords["method"] != "lm" and keywords.get("tr_solver", "lsmr") == "lsmr"
    if not usual or "diff_step" in keywords or keywords.get("tr_options") or callable(keywords["loss"]):
        return None
    given = keywords.get("jac_sparsity")
    return given[0] if isinstance(given, tuple) else given  # without SciPy's groups of columns


class Fit:
    """What the keywords of `least_squares` ask for.

    Attributes:
        pattern: That of the Jacobian, if our solver is to keep that sparse.
        differenced: Whether they choose the steps of SciPy's finite differences.
        needs_scipy: Whether only SciPy's algorithm can honour them.
        minpack: Whether SciPy would run MINPACK.
    """

    def __init__(self, x0: np.ndarray, has_jac: bool, keywords: dict[str, Any], pattern: Any = None) -> None:
        self.x0 = x0
        self.has_jac = has_jac
        self.keywords = keywords = _without_none(keywords)
        self.pattern = pattern
        chooses_steps = bool(keywords.keys() & {"diff_step", "jac_sparsity", "epsfcn"})
        self.differenced = pattern is None and chooses_steps and not has_jac
        self.needs_scipy = pattern is None and bool(
            self.differenced
            or callable(keywords.get("loss"))
            or keywords.get("tr_solver") == "lsmr"
            or keywords.get("tr_options")
            or "factor" in keywords
        )

        self.low, self.high = UNBOUNDED
        self.bounded = False
        bounds = keywords.get("bounds", UNBOUNDED)
        if bounds is not UNBOUNDED:
            sides = (bounds.lb, bounds.ub) if isinstance(bounds, optimize.Bounds) else bounds
            self.low, self.high = (np.broadcast_to(np.asarray(side, float), x0.shape) for side in sides)
            self.bounded = bool(np.isfinite([self.low, self.high]).any())
        self.minpack = keywords.get("method", "trf" if self.bounded else "lm") == "lm"

    def problem(self, residual: Traced, jac: Traced, p: PyTree) -> LeastSquaresProblem:
        """`jac` is used only if the fit `has_jac`."""
        fewest = self.x0.size if self.keywords.get("method") == "lm" else 0

        def residuals(x: Array, p: PyTree) -> tuple[Array, Array]:
            values = as_array(residual(x, p))
            if (
                values.ndim > 1 or values.dtype.kind == "c" or values.size < fewest
            ):  # SciPy has its own errors
                raise ValueError(
                    f"The residuals are {values.dtype}{list(values.shape)}, not a long real vector."
                )
            return values if values.ndim else values[None], values  # this `aux` keeps the Jacobian's place

        def jacobian(x: Array, p: PyTree) -> Array:
            return jnp.atleast_2d(jnp.asarray(jac(x, p)))

        options: dict[str, Any] = {"lb": self.low, "ub": self.high} if self.bounded else {}
        if self.has_jac:
            options["jac"] = jacobian
        loss = self.keywords.get("loss", "linear")
        if not callable(loss):  # SciPy's loop applies a function itself
            options.update(loss=loss, loss_scale=abs(float(self.keywords.get("f_scale", 1))))
        return LeastSquaresProblem(residuals, self.x0, p, has_aux=True, sparsity=self.pattern, **options)

    def solve(self, problem: LeastSquaresProblem) -> Solution:
        """The compiled fit. Its `aux` is the Jacobian, unless that is sparse."""
        options = self._stopping()
        if "callback" in self.keywords:
            options["callback"] = self._observe
        solver = _DENSE_SOLVER if self.pattern is None else solvers.LevenbergMarquardt()
        solution = solve(problem, solver, **options)
        if self.keywords.get("verbose"):
            print(solution)
        return solution

    def search(self, problem: LeastSquaresProblem, data: Observations) -> Solution:
        """The same, with the search that `optcompile.solve` makes if the start leads nowhere."""
        first = self.solve(problem)
        model = instance_of(problem).model
        options = read_options(self._stopping(), model)
        found = searched(problem, first, options, data) if may_search(model, options) else first
        if found is first:
            return first
        final = self.solve(problem.remake(u0=found.u))  # for its Jacobian
        final = dataclasses.replace(
            final, stats=found.stats._replace(fevals=found.stats.fevals + final.stats.fevals)
        )
        return final._with_remark(found._remark)

    def _stopping(self) -> dict[str, Any]:
        changed = {
            name: value or 0.0
            for name, value in self.keywords.items()
            if name.endswith("tol") and value != _TOLERANCE
        }
        options = {"abstol": changed.pop("gtol")} if "gtol" in changed else {}
        if changed:
            options["reltol"] = calls.usable_reltol(max(changed.values()))
        evaluations = self.keywords.get("max_nfev") or self.keywords.get("maxfev") or np.inf
        if evaluations < np.inf:  # SciPy counts one at the start, and then one for each iteration, as we do
            options["maxiters"] = max(int(evaluations) - 1, 0)
        return options

    def _observe(self, info: CallbackInfo) -> bool:
        solution = solution_in(info)
        state = OptimizeResult(
            x=info.u,
            fun=solution.residual,
            cost=info.objective,
            nit=info.iteration,
            nfev=solution.stats.fevals,
        )
        return calls.callback_stops(self.keywords["callback"], state)

    def result(self, solution: Solution) -> OptimizeResult:
        """The fields of `least_squares`."""
        small_gradient = solution.success and solution.optimality < (
            self.keywords.get("gtol", _TOLERANCE) or 0
        )
        return OptimizeResult(
            message=solution.message,
            success=bool(solution.success),
            status=_SMALL_GRADIENT if small_gradient else _STATUSES.get(solution.retcode, _FAILED),
            fun=solution.residual,
            x=solution.u,
            cost=solution.objective,
            jac=solution.aux,
            grad=solution.grad,
            optimality=solution.optimality,
            active_mask=(solution.u >= self.high).astype(int) - (solution.u <= self.low),
            nfev=solution.stats.fevals,
            njev=solution.stats.fevals,
            solver="optcompile.LevenbergMarquardt",
        )


def compiled_residuals(problem: LeastSquaresProblem) -> OnHost:
    """Those of a problem whose unknowns are one array, for SciPy's loop."""
    program = Compiled(instance_of(problem), _residuals, ["value"])
    dtype = problem.u0.dtype

    def residuals(x: np.ndarray) -> np.ndarray:
        values = np.asarray(program(np.asarray(x, dtype)))
        return values.astype(np.result_type(values, float))

    return residuals


def _residuals(objective: Objective, x: Array) -> Array:
    return objective.call("value", [x]).residual


# The Jacobian of a result


def _weighted(objective: Objective, out: Evaluation, columns: Array) -> Array:
    """As in SciPy, a robust loss weights the rows, so that `J'J` is the cost's curvature."""
    return objective.weighted(out, columns, objective.dtype.type(calls.EPS))[0]


class _JacobianAsAux(Descent):
    """Each point carries its Jacobian as `aux`, which spares a second program and its call."""

    @property
    def fallback(self) -> Descent | None:
        return _JacobianAsAux(self.search.fallback, has_fallback=False) if self.has_fallback else None

    def start(self, objective: Objective, tolerances: Tolerances, u: PyTree) -> SolverState:
        state = super().start(objective, tolerances, u)
        (residuals,) = jax.tree.leaves(state.point.residual)
        blank = jnp.zeros((residuals.size, objective.size), objective.dtype)
        return state._replace(point=state.point._replace(aux=blank))

    def advance(self, objective: Objective, tolerances: Tolerances, current: SolverState) -> SolverState:
        def jacobian(*args: PyTree) -> tuple[Evaluation, Array]:
            out, columns = objective.functions["jacobian"](*args)
            return out._replace(aux=_weighted(objective, out, columns).T), columns

        functions = {**objective.functions, "jacobian": jacobian}
        return super().advance(objective.replace(functions=functions), tolerances, current)


class LevenbergMarquardt(solvers.LevenbergMarquardt):
    """It returns the Jacobian, and so looks for no sparsity in it. `verbose` prints this name."""

    def _method(self, problem: ProblemInfo) -> Method:
        method = super()._method(problem.without_detection())
        assert isinstance(method, Descent)
        return _JacobianAsAux(method.search, method.has_fallback)


_DENSE_SOLVER = LevenbergMarquardt()


def _sparse_jacobian(problem: LeastSquaresProblem, x: np.ndarray, like: Any) -> csr_array | csr_matrix:
    """Of the kind that SciPy returns for a pattern `like` this."""
    instance = instance_of(problem)
    structure = instance.model.sparsity.sparse(RESIDUAL_MATRIX)
    entries = np.array(Compiled(instance, _weighted_entries, [RESIDUAL_MATRIX])([x]))
    kind = csr_matrix if isspmatrix(like) else csr_array
    if structure is None:
        return kind(entries)
    pattern = structure.patterns[0]
    return kind((entries, pattern.indices, pattern.indptr), pattern.shape, copy=True)


def _weighted_entries(objective: Objective, u: Leaves) -> Array:
    objective = with_differences(objective.as_vector())
    out = objective.call("value", u[0])
    weights = _weighted(objective, out, jnp.ones_like(out.residual))
    jacobian, _ = objective.sparse_jacobian(u[0], out)
    return jacobian.scaled(rows=weights).entries  # type: ignore[attr-defined]


def minpack_factors(jacobian: np.ndarray, residuals: np.ndarray) -> dict[str, Any]:
    """The fields in which MINPACK's Levenberg-Marquardt leaves its pivoted QR factorisation."""
    orthogonal, triangle, order = linalg.qr(jacobian, mode="economic", pivoting=True, check_finite=False)
    factor = np.zeros(jacobian.shape)
    factor[: len(triangle)] = triangle
    return {"fjac": factor.T, "ipvt": order, "qtf": orthogonal.T @ residuals}
