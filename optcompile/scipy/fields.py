"""A `Solution` as the `OptimizeResult` that SciPy's `minimize` gives for each method."""

import functools
import typing
import warnings
from typing import Any

import numpy as np
from scipy import sparse
from scipy.optimize import OptimizeResult, OptimizeWarning

from optcompile.core import ReturnCode, Solver
from optcompile.core.host_method import HostObjective
from optcompile.core.solution import Solution
from optcompile.host.evaluator import Evaluator
from optcompile.problem import OptimizationProblem, instance_of
from optcompile.scipy.inverse_hessian import InverseHessian, inverse  # pickles look for the class here
from optcompile.solvers import LBFGS

STOPPED = 99  # SciPy's status for a callback that raised `StopIteration`
CONTRADICTED = 98  # ours, for a claim of success by SciPy's loop that fails our check

_USUAL = {
    ReturnCode.Success: 0,
    ReturnCode.MaxIters: 1,
    ReturnCode.InitialFailure: 3,
    ReturnCode.Terminated: STOPPED,
}
_NO_PROGRESS = 2
_STATUSES = {
    "L-BFGS-B": {ReturnCode.InitialFailure: _NO_PROGRESS},
    "Nelder-Mead": {ReturnCode.MaxIters: 2, ReturnCode.Stalled: 3, ReturnCode.Unstable: 3},
    "SLSQP": {
        ReturnCode.MaxIters: 9,
        ReturnCode.Infeasible: 4,
        ReturnCode.Stalled: 8,
        ReturnCode.Unstable: 8,
    },
    "COBYQA": {ReturnCode.Terminated: 3},
    "trust-constr": {ReturnCode.Success: 1, ReturnCode.MaxIters: 0, ReturnCode.Terminated: 3}
    | dict.fromkeys(
        (ReturnCode.Infeasible, ReturnCode.Stalled, ReturnCode.Unstable, ReturnCode.InitialFailure), 4
    ),
}
_SIMPLEX_EDGE = 1e-8  # relative; about the size at which `NelderMead` stops
_DENSE_IDENTITY = 2_000  # unknowns, up to which the Jacobian of the bounds is a dense matrix
_STOP_MESSAGE = "`callback` raised `StopIteration`."  # as in SciPy, for scripts that look for it
_WARNINGS = {  # that SciPy's methods give under `disp` when they fail
    **dict.fromkeys(("BFGS", "Newton-CG"), OptimizeWarning),
    **dict.fromkeys(("Nelder-Mead", "trust-ncg", "trust-krylov", "trust-exact", "dogleg"), RuntimeWarning),
}


def status(method: str, code: ReturnCode) -> int:
    return (_USUAL | _STATUSES.get(method, {})).get(code, _NO_PROGRESS)


def display(method: str, solution: Solution) -> None:
    """What `disp` asks for."""
    print(solution)
    if method in _WARNINGS and solution.retcode not in (ReturnCode.Success, ReturnCode.Terminated):
        start = "Maximum number of iterations has been exceeded. " * (solution.retcode == ReturnCode.MaxIters)
        warnings.warn(start + solution.message, _WARNINGS[method], stacklevel=5)


def as_result(
    method: str, problem: OptimizationProblem, solution: Solution, solver: Solver, with_hessian: bool
) -> OptimizeResult:
    x, stats = solution.u, solution.stats
    result = OptimizeResult(
        x=x, fun=solution.objective, success=bool(solution.success), status=status(method, solution.retcode),
        message=solution.message, nit=stats.iterations, nfev=stats.fevals,
    )  # fmt: skip
    if solution.retcode == ReturnCode.Terminated:
        result.message = _STOP_MESSAGE
    if solution.grad is not None:
        result.update(jac=solution.grad, njev=stats.fevals)
    evaluator = functools.cache(lambda: Evaluator(instance_of(problem)).objective())
    if method == "BFGS":
        result.hess_inv = inverse(evaluator().hessian(x))
    elif method == "L-BFGS-B":
        result.hess_inv = InverseHessian.at(evaluator, x.copy(), typing.cast(LBFGS, solver).memory)
    elif method == "Nelder-Mead":
        vertices = evaluator().project(x + np.eye(x.size + 1, x.size, -1) * _SIMPLEX_EDGE * np.where(x, x, 1))
        values = np.array([solution.objective, *map(evaluator().value, vertices[1:])])
        order = np.append(0, 1 + np.argsort(values[1:]))
        result.final_simplex = vertices[order], values[order]
    elif method == "SLSQP":
        result.multipliers = _stacked_multipliers(problem, solution)
    elif method == "trust-constr":
        result.update(_constrained_fields(solution, evaluator()))
    else:
        result.nhev = stats.gevals - stats.fevals
        if method in ("dogleg", "trust-exact") or (with_hessian and method != "Newton-CG"):
            result.hess = evaluator().hessian(x)
    return result


def _stacked_multipliers(problem: OptimizationProblem, solution: Solution) -> np.ndarray:
    """As SLSQP lists them: equalities, then for each constraint its lower and its upper limits."""
    equalities, inequalities, start = [np.zeros(0)], [], 0
    for multipliers in solution.multipliers or ():
        low, high = (
            limit[start : start + multipliers.size]
            for limit in instance_of(problem).inputs.constraint_bounds or ()
        )
        start += multipliers.size
        equalities.append(multipliers[low == high])
        for sign, limit in ((1, low), (-1, high)):
            inequalities.append(np.maximum(sign * multipliers, 0)[(low != high) & np.isfinite(limit)])
    return np.concatenate(equalities + inequalities)


def _constrained_fields(solution: Solution, objective: HostObjective) -> dict[str, Any]:
    """Those of trust-constr, in which `jac` is the constraints' and bounds come as one more constraint."""
    x, grad, stats = solution.u, solution.grad, solution.stats
    multipliers, values, jacobians = [-part for part in solution.multipliers or ()], [], []
    counts, (low, high) = [stats.fevals] * len(multipliers), objective.constraint_bounds
    if multipliers:
        ends, jacobian = np.cumsum([part.size for part in multipliers])[:-1], objective.constraint_jacobian(x)
        values, jacobians = np.split(objective.constraints(x), ends), np.split(jacobian, ends)
        grad = grad + np.concatenate(multipliers) @ jacobian
    if objective.bounded:
        held = np.where(np.where(grad > 0, x <= objective.lower, x >= objective.upper), -grad, 0)
        identity = np.eye(x.size) if x.size <= _DENSE_IDENTITY else sparse.eye_array(x.size, format="csr")
        multipliers, values, jacobians = [*multipliers, held], [*values, x.copy()], [*jacobians, identity]
        grad, counts = grad + held, [*counts, 0]
        low, high = np.append(low, objective.lower), np.append(high, objective.upper)
    all_multipliers, all_values = (np.concatenate([np.zeros(0), *parts]) for parts in (multipliers, values))
    fields = {
        "grad": solution.grad, "lagrangian_grad": grad, "jac": jacobians, "constr": values, "v": multipliers,
        "optimality": solution.optimality, "constr_violation": solution.violation or 0.0,
        "niter": stats.iterations, "nhev": 0, "execution_time": stats.time,
        "constr_nfev": counts, "constr_njev": list(counts), "constr_nhev": [0] * len(counts),
        "tr_radius": np.inf, "cg_niter": 0, "cg_stop_cond": 0,  # our solvers search along a line
        "constr_penalty": float(np.linalg.norm(all_multipliers)),  # the least exact penalty
        "method": "equality_constrained_sqp",
    }  # fmt: skip
    if (unequal := (low < high) & (np.isfinite(low) | np.isfinite(high))).any():
        slacks = np.minimum(all_values - low, high - all_values)[unequal]
        barrier = float(np.mean(np.abs(all_multipliers[unequal] * slacks)))
        fields.update(method="tr_interior_point", barrier_parameter=barrier, barrier_tolerance=barrier)
    return fields
