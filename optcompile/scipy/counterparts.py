"""The compiled solver for each method of `minimize`, and SciPy's options in its terms."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy.optimize import OptimizeResult

from optcompile.base.modes import default_mode
from optcompile.core import ReturnCode, Solver
from optcompile.core.options import Options
from optcompile.problem import OptimizationProblem, instance_of
from optcompile.request import default_solver
from optcompile.scipy import fields
from optcompile.scipy.lifting import NOT_DIFFERENTIABLE, Untraced, wants_result
from optcompile.solvers import BFGS, LBFGS, NelderMead, TrustRegionNewton
from optcompile.solvers.host_scipy import METHODS
from optcompile.solving import solve

EPS = float(np.finfo(float).eps)

_COUNTERPARTS: dict[str, Callable[[], Solver]] = {
    "BFGS": BFGS,
    "Nelder-Mead": NelderMead,
    **dict.fromkeys(("L-BFGS-B", "SLSQP", "trust-constr"), LBFGS),  # without constraints
    **dict.fromkeys(("Newton-CG", "trust-ncg", "trust-krylov", "trust-exact", "dogleg"), TrustRegionNewton),
}
_ON_UNKNOWNS, _ON_VALUE = ("xtol", "xrtol", "xatol"), ("ftol", "fatol")
_ON_EVALUATIONS = ("maxfev", "maxfun")
_SERVED = {  # any other option needs SciPy's own algorithm
    *_ON_UNKNOWNS, *_ON_VALUE, *_ON_EVALUATIONS,
    "gtol", "maxiter", "maxcor", "adaptive", "return_all", "disp", "iprint", "verbose",
}  # fmt: skip
_TRUST_CONSTR_GTOL = 1e-8  # SciPy's default
_LOOSEST = 0.1  # of relative tolerances
_USUAL_ACCURACY = 1e-4  # of SciPy's defaults, for which a script's limit on the work will have been chosen


def is_served(method: str, options: dict[str, Any], curved: bool) -> bool:
    """Whether a compiled solver can honour all of this. `curved` says that the user gave a Hessian."""
    if method not in _COUNTERPARTS or options.keys() - _SERVED or not options.get("adaptive", True):
        return False
    return not (method == "trust-constr" and curved)


def _counterpart(method: str, problem: OptimizationProblem, options: dict[str, Any]) -> Solver:
    if problem.cons is not None:
        return default_solver(instance_of(problem), Options(compile=default_mode()))
    return LBFGS(options["maxcor"]) if "maxcor" in options else _COUNTERPARTS[method]()


def usable_reltol(tolerance: float) -> float:
    return min(max(tolerance, 8 * EPS), _LOOSEST)


def _tolerances(method: str, tol: float | None, options: dict[str, Any], x0: np.ndarray) -> dict[str, Any]:
    """Our `reltol` and `abstol`, so that the answer is no less accurate than SciPy's."""
    given = dict.fromkeys(set(METHODS[method].options.split()) - {"xrtol"}, tol) | options
    stated = {name: value for name, value in given.items() if value is not None}
    if method == "Nelder-Mead" and options.keys() & {"maxiter", "maxfev"}:
        stated.setdefault("xatol", _USUAL_ACCURACY)
    default, size = math.sqrt(EPS), max(1, np.abs(x0).max())
    wanted = [stated[x] / (size if x == "xatol" else 1) for x in _ON_UNKNOWNS if stated.get(x, 0) > 0]
    wanted += [max(stated[x], default) for x in _ON_VALUE if x in stated]
    wanted += [stated["gtol"]] if stated.get("gtol", default) < default else []
    abstol = None if method == "Nelder-Mead" else stated.get("gtol")
    return {"reltol": usable_reltol(min(wanted, default=default)), "abstol": abstol}


def run(
    method: str,
    problem: OptimizationProblem,
    tol: float | None,
    callback: Any,
    options: dict[str, Any],
    with_hessian: bool,
) -> OptimizeResult | None:
    """The compiled solve, or None where it outruns a limit that has a meaning only for SciPy's algorithm."""
    solver = _counterpart(method, problem, options)
    budget = min(options.get(name, np.inf) for name in _ON_EVALUATIONS)
    limit = min(options.get("maxiter", np.inf), budget)
    settings = _tolerances(method, tol, options, problem.u0) | {
        "maxiters": int(limit) if limit < np.inf else None
    }
    visited = [problem.u0.copy()] if options.get("return_all") else None
    observe = (
        functools.partial(_observe, method, callback, visited) if callback is not None or visited else None
    )

    # These solvers' iterations are not like SciPy's, and no loop can count evaluations.
    unlike = method == "Nelder-Mead" or problem.cons is not None
    solution = None
    if budget < np.inf or (unlike and limit < np.inf):
        solution = solve(problem, solver, **settings)  # without the callback, which must see only one run
        if solution.stats.fevals > budget or (unlike and solution.retcode == ReturnCode.MaxIters):
            return None
    if solution is None or observe is not None:
        solution = solve(problem, solver, callback=observe, **settings)
    if solution.retcode == ReturnCode.InitialFailure and np.isfinite(solution.objective):
        raise Untraced(NOT_DIFFERENTIABLE)

    result = fields.as_result(method, problem, solution, solver, with_hessian)
    if method == "trust-constr" and problem.cons is not None and result.status == 1:
        # That status promises a gradient below `gtol`. Where rounding forbids it, the step is below `xtol`.
        result.status = 1 if result.optimality < (settings["abstol"] or _TRUST_CONSTR_GTOL) else 2
    result.solver = f"optcompile.{type(solver).__name__}"
    if visited:
        result.allvecs = visited
    if options.get("disp", 0) > 0 or options.get("verbose", 0) > 0:
        fields.display(method, solution)
    return result


def stops(callback: Callable[..., Any], state: OptimizeResult, method: str = "") -> bool:
    """Call a callback of either kind. As in SciPy, only trust-constr heeds what it returns."""
    try:
        if wants_result(callback):
            answer = callback(intermediate_result=state)
        else:
            answer = callback(state.x, *[state] * (method == "trust-constr"))
    except StopIteration:
        return True
    return method == "trust-constr" and bool(answer)


def _observe(method: str, callback: Any, visited: list[np.ndarray] | None, info: Any) -> bool:
    if visited is not None:
        visited.append(info.u.copy())
    state = OptimizeResult(x=info.u, fun=info.objective, nit=info.iteration)
    return callback is not None and stops(callback, state, method)
