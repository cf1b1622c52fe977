"""`minimize`: choose between a compiled solver, SciPy's loop on compiled functions, and SciPy alone.

`minimize_problem.py` reads the functions, bounds and constraints, and `minimize_result.py` makes the result.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy import optimize
from scipy.optimize import OptimizeResult, OptimizeWarning

from optcompile.base.checks import warn
from optcompile.base.context import precision
from optcompile.base.modes import default_mode
from optcompile.core import ReturnCode, Solver
from optcompile.core.options import Options
from optcompile.core.solution import Solution
from optcompile.host.hooks import CallbackInfo
from optcompile.host.host_loop import CompiledObjective
from optcompile.problem import OptimizationProblem, instance_of
from optcompile.scipy import calls, minimize_result
from optcompile.scipy.minimize_problem import Statement, read_bounds, read_constraints, read_start
from optcompile.solvers import BFGS, LBFGS, NelderMead, TrustRegionNewton
from optcompile.solvers.host_scipy import METHODS, SciPyLoop, canonical_name, methods_with
from optcompile.solving import solve_as_default, solver_for

# Our solver for each of SciPy's methods, where there are no constraints.
_COUNTERPARTS: dict[str, Callable[[], Solver]] = {
    "BFGS": BFGS,
    "Nelder-Mead": NelderMead,
    **dict.fromkeys(("L-BFGS-B", "SLSQP", "trust-constr"), LBFGS),
    **dict.fromkeys(("Newton-CG", "trust-ncg", "trust-krylov", "trust-exact", "dogleg"), TrustRegionNewton),
}

# SciPy's options, by kind. Any that is not among `_HONOURED` needs SciPy's own algorithm.
_STEP_TOLERANCES = ("xtol", "xrtol", "xatol")
_VALUE_TOLERANCES = ("ftol", "fatol")
_EVALUATION_LIMITS = ("maxfev", "maxfun")
_DIFFERENCE_STEPS = {"eps", "finite_diff_rel_step"}
_HONOURED = {*_STEP_TOLERANCES, *_VALUE_TOLERANCES, *_EVALUATION_LIMITS, "gtol", "maxiter"}
_HONOURED |= {"maxcor", "adaptive", "return_all", "disp", "iprint", "verbose"}

_TRUST_CONSTR_GTOL = 1e-8  # SciPy's default
_NELDER_MEAD_XATOL = 1e-4  # likewise
_GROSS_ERROR = 0.05  # SciPy's loop is contradicted where no minimum is within this fraction


class _Settings(NamedTuple):
    """The arguments that say how to minimise. No option is None."""

    method: str
    tol: float | None
    callback: Callable[..., Any] | None
    options: dict[str, Any]


def minimize(
    fun: Callable[..., Any],
    x0: Any,
    args: Any = (),
    method: Any = None,
    jac: Any = None,
    hess: Any = None,
    hessp: Any = None,
    bounds: Any = None,
    constraints: Any = (),
    tol: float | None = None,
    callback: Callable[..., Any] | None = None,
    options: dict[str, Any] | None = None,
) -> OptimizeResult:
    """`scipy.optimize.minimize` for functions written in `jax.numpy`, in `float64`.

    A method runs as its compiled counterpart. Without one, or with an option that only SciPy's algorithm has,
    SciPy's loop runs on compiled derivatives. Where JAX cannot trace a function, SciPy runs alone, with a
    warning that shows the line. `result.solver` says which it was.

    Example:
        >>> from optcompile.scipy import minimize
        >>> result = minimize(lambda x, a: (x[0] - a) ** 2, [0], args=(3,), bounds=[(None, 2)])
        >>> result.x, result.solver
        (array([2.]), 'optcompile.LBFGS')
    """
    given = locals().copy()
    options = {name: value for name, value in (options or {}).items() if value is not None}
    calls.check_context("minimize", options.pop("workers", None))
    if callable(method):  # a method of the user's own
        with precision(True):
            return OptimizeResult(optimize.minimize(**given), solver=calls.BY_SCIPY)

    start = read_start(x0)
    constraints = read_constraints(constraints)
    low, high = read_bounds(bounds, start.size)
    method = _read_method(method, bounded=bounds is not None, constrained=bool(constraints))
    settings = _Settings(method=method, tol=tol, callback=callback, options=_known_options(method, options))
    hess, hessp = _used_derivatives(method, jac, hess, hessp)
    statement = Statement(
        fun=fun,
        x0=start,
        args=args if isinstance(args, tuple) else (args,),
        jac=jac,
        hess=hess,
        hessp=hessp,
        low=low,
        high=high,
        constraints=constraints,
    )
    if low is not None and "bounds" not in METHODS[method].supports:  # SciPy alone would drop them
        given.update(method="L-BFGS-B", hess=None, hessp=None)
    return calls.compiled_or_scipy(
        lambda: _compiled(statement, settings),
        lambda: OptimizeResult(optimize.minimize(**given), solver=calls.BY_SCIPY),
    )


def _read_method(method: str | None, bounded: bool, constrained: bool) -> str:
    if method is None:
        return "SLSQP" if constrained else "L-BFGS-B" if bounded else "BFGS"
    method = canonical_name(method)
    if method not in METHODS:
        raise ValueError(
            f"Unknown solver {method}; method must be one of {', '.join(METHODS)}. "
            "For our own solvers, use optcompile.solve."
        )
    if constrained:
        _require(method, "constraints")
    return method


def _require(method: str, feature: str) -> None:
    """Refuse what SciPy would drop with a warning."""
    if feature not in METHODS[method].supports:
        raise ValueError(
            f"method {method!r} cannot honour {feature} here; use one of {methods_with(feature)}."
        )


def _known_options(method: str, options: dict[str, Any]) -> dict[str, Any]:
    known = set(METHODS[method].known_options)
    if METHODS[method].derivative == "jac" or method == "trust-constr":
        known |= _DIFFERENCE_STEPS
    if unknown := [name for name in options if name not in known]:
        warn(f"Unknown solver options: {', '.join(unknown)}", OptimizeWarning)
    return {name: value for name, value in options.items() if name in known}


def _used_derivatives(method: str, jac: Any, hess: Any, hessp: Any) -> tuple[Any, Any]:
    """`hess` and `hessp`, if the method uses them. Like SciPy, it warns of each derivative that is idle."""
    order = {None: 0, "jac": 1}.get(METHODS[method].derivative, 2)
    for name, given, needed in (("jac", jac or None, 1), ("hess", hess, 2), ("hessp", hessp, 2)):
        if given is not None and order < needed:
            warn(f"Method {method} does not use {name}.", RuntimeWarning)
    return (hess, hessp) if order == 2 else (None, None)


def _compiled(statement: Statement, settings: _Settings) -> OptimizeResult:
    """By our solver if that can honour the whole call, and otherwise by SciPy's loop."""
    method = settings.method
    options = settings.options
    has_counterpart = (
        method in _COUNTERPARTS
        and options.keys() <= _HONOURED
        and options.get("adaptive", True)
        and not (method == "trust-constr" and statement.has_hessian)
    )
    if not has_counterpart and statement.low is not None:  # every counterpart takes bounds
        _require(method, "bounds")
    differenced = bool(options.keys() & _DIFFERENCE_STEPS) and not statement.has_gradient
    problem = statement.problem(differentiated=METHODS[method].derivative is not None and not differenced)
    result = _by_counterpart(statement, problem, settings) if has_counterpart else None
    return result or _by_scipys_loop(problem, settings, differenced)


# Our solver


def _by_counterpart(
    statement: Statement, problem: OptimizationProblem, settings: _Settings
) -> OptimizeResult | None:
    """The result, or None where our solver outruns a limit that has a meaning only for SciPy's algorithm."""
    method = settings.method
    options = settings.options
    if statement.constraints:
        solver = solver_for(instance_of(problem), Options(compile=default_mode()))
    else:
        solver = LBFGS(options["maxcor"]) if "maxcor" in options else _COUNTERPARTS[method]()
    tolerances = _tolerances(settings, problem.u0)
    iterates = [problem.u0.copy()] if options.get("return_all") else []
    solution = _solve_within_limits(problem, solver, settings, tolerances, iterates)
    if solution is None:
        return None
    calls.require_finite_derivatives(solution)

    result = minimize_result.as_result(method, problem, solution, solver, has_hess=callable(statement.hess))
    if method == "trust-constr" and statement.constraints and result.status == 1:
        # That status promises a gradient below `gtol`. Where rounding forbids it, the step is below `xtol`.
        result.status = 1 if result.optimality < (tolerances["abstol"] or _TRUST_CONSTR_GTOL) else 2
    if iterates:
        result.allvecs = iterates
    if options.get("disp", 0) > 0 or options.get("verbose", 0) > 0:
        minimize_result.display(method, solution)
    return result


def _tolerances(settings: _Settings, x0: np.ndarray) -> dict[str, Any]:
    """Our `reltol` and `abstol`, so that the answer is no less accurate than SciPy's."""
    stated = dict(settings.options)
    if settings.tol is not None:  # it is the default of each of the method's tolerances, but for `xrtol`
        stated = (
            dict.fromkeys(set(METHODS[settings.method].options.split()) - {"xrtol"}, settings.tol) | stated
        )
    if settings.method == "Nelder-Mead" and settings.options.keys() & {"maxiter", "maxfev"}:
        stated.setdefault("xatol", _NELDER_MEAD_XATOL)  # a script's limit will have been chosen for that
    if "xatol" in stated:  # the one absolute tolerance on the step
        stated["xatol"] = stated["xatol"] / max(1, np.abs(x0).max())

    default = math.sqrt(calls.EPS)
    wanted = [stated[name] for name in _STEP_TOLERANCES if stated.get(name, 0) > 0]
    wanted += [max(stated[name], default) for name in _VALUE_TOLERANCES if name in stated]
    if stated.get("gtol", default) < default:
        wanted.append(stated["gtol"])
    return {"reltol": calls.usable_reltol(min(wanted, default=default)), "abstol": stated.get("gtol")}


def _solve_within_limits(
    problem: OptimizationProblem,
    solver: Solver,
    settings: _Settings,
    tolerances: dict[str, Any],
    iterates: list[np.ndarray],
) -> Solution | None:
    """The solution, or None if it outruns such a limit. `iterates` is extended, unless it is empty."""
    callback = settings.callback
    most_evaluations = min(settings.options.get(name, np.inf) for name in _EVALUATION_LIMITS)
    limit = min(settings.options.get("maxiter", np.inf), most_evaluations)
    maxiters = int(limit) if limit < np.inf else None
    observed = callback is not None or bool(iterates)

    def observe(info: CallbackInfo) -> bool:
        if iterates:
            iterates.append(info.u.copy())
        state = OptimizeResult(x=info.u, fun=info.objective, nit=info.iteration)
        return callback is not None and calls.callback_stops(callback, state, settings.method)

    # No compiled loop can stop at a count of evaluations, and these solvers' iterations are not like SciPy's.
    unlike_scipy = settings.method == "Nelder-Mead" or problem.cons is not None
    if most_evaluations < np.inf or (unlike_scipy and maxiters is not None):
        # SciPy's loop may follow this run, and the callback must see only one.
        solution = solve_as_default(problem, solver, maxiters=maxiters, **tolerances)
        out_of_iterations = unlike_scipy and solution.retcode == ReturnCode.MaxIters
        if out_of_iterations or solution.stats.fevals > most_evaluations:
            return None
        if not observed:
            return solution
    return solve_as_default(
        problem, solver, callback=observe if observed else None, maxiters=maxiters, **tolerances
    )


# SciPy's loop on compiled functions


def _by_scipys_loop(problem: OptimizationProblem, settings: _Settings, differenced: bool) -> OptimizeResult:
    loop = SciPyLoop(settings.method)
    loop.check_room(problem.u0.size)
    objective = CompiledObjective(instance_of(problem))
    groups = minimize_result.constraint_rows(problem)
    result = loop.minimize(
        objective, groups, differenced, tol=settings.tol, callback=settings.callback, options=settings.options
    )
    result.update(x=objective.project(result.x), solver=calls.BY_SCIPY_COMPILED)
    if result.get("status") == minimize_result.status(settings.method, ReturnCode.Terminated):
        result.success = False  # COBYQA calls a stop by the callback a success

    if result.success and not differenced:
        stated = [settings.tol, *(value for name, value in settings.options.items() if name.endswith("tol"))]
        reltol = max([_GROSS_ERROR, *(math.sqrt(value) for value in stated if value and value > 0)])
        verdict = loop.checked(objective, loop.claim(result), np.abs(objective.start), reltol)
        if verdict.code != ReturnCode.Success:
            result.update(success=False, status=minimize_result.CONTRADICTED, message=verdict.message)
    return result
