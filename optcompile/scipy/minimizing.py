"""`minimize`: choose between a compiled solver, SciPy's loop on compiled functions, and SciPy alone."""

import math
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import optimize
from scipy.optimize import OptimizeResult, OptimizeWarning

from optcompile.core import ReturnCode
from optcompile.host.evaluator import Evaluator
from optcompile.problem import OptimizationProblem, instance_of
from optcompile.scipy import counterparts, fields
from optcompile.scipy.lifting import BY_SCIPY, BY_SCIPY_COMPILED, NOT_COMPILED, by_scipy, check_context, why
from optcompile.scipy.statement import Statement, read_bounds, read_constraints, read_start
from optcompile.solvers.host_scipy import METHODS, SciPyLoop, methods_with, spelt

_DIFFERENCES = {"eps", "finite_diff_rel_step"}
_GROSS_ERROR = 0.05  # SciPy's loop is contradicted where no minimum is within this fraction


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
    check_context("minimize", options.pop("workers", None))
    if callable(method):  # a method of the user's own
        return OptimizeResult(by_scipy(None, lambda: optimize.minimize(**given)), solver=BY_SCIPY)
    start, listed = read_start(x0), read_constraints(constraints)
    box, method = read_bounds(bounds, start.size), _read_method(method, bounds is not None, bool(listed))
    options = _known_options(method, options)
    hess, hessp = _used_derivatives(method, jac, hess, hessp)
    args = args if isinstance(args, tuple) else (args,)
    statement = Statement(fun, start, args, jac, hess, hessp, box, listed)
    try:
        return _minimize(statement, method, tol, callback, options)
    except NOT_COMPILED as error:
        reason = why(error)
    if box[0] is not None and "bounds" not in METHODS[method].supports:  # SciPy would drop them
        given.update(method="L-BFGS-B", hess=None, hessp=None)
    return OptimizeResult(by_scipy(reason, lambda: optimize.minimize(**given)), solver=BY_SCIPY)


def _read_method(method: Any, bounded: bool, constrained: bool) -> str:
    if method is None:
        return "SLSQP" if constrained else "L-BFGS-B" if bounded else "BFGS"
    if spelt(method) not in METHODS:
        raise ValueError(
            f"Unknown solver {method}; method must be one of {', '.join(METHODS)}. "
            "For our own solvers, use optcompile.solve."
        )
    if constrained:
        _require(spelt(method), "constraints")
    return spelt(method)


def _require(method: str, feature: str) -> None:
    """Refuse what SciPy would drop with a warning."""
    if feature not in METHODS[method].supports:
        raise ValueError(
            f"method {method!r} cannot honour {feature} here; use one of {methods_with(feature)}."
        )


def _known_options(method: str, options: dict[str, Any]) -> dict[str, Any]:
    known = {*METHODS[method].limits, *METHODS[method].options.split(), "disp"}
    known |= _DIFFERENCES if METHODS[method].derivative == "jac" or method == "trust-constr" else set()
    if unknown := [name for name in options if name not in known]:
        warnings.warn(f"Unknown solver options: {', '.join(unknown)}", OptimizeWarning, stacklevel=3)
    return {name: value for name, value in options.items() if name in known}


def _used_derivatives(method: str, jac: Any, hess: Any, hessp: Any) -> tuple[Any, Any]:
    """`hess` and `hessp`, if the method uses them. Like SciPy, it warns of each derivative that is idle."""
    order = {None: 0, "jac": 1}.get(METHODS[method].derivative, 2)
    for name, given, needed in (("jac", jac or None, 1), ("hess", hess, 2), ("hessp", hessp, 2)):
        if given is not None and order < needed:
            warnings.warn(f"Method {method} does not use {name}.", RuntimeWarning, stacklevel=3)
    return (hess, hessp) if order == 2 else (None, None)


def _minimize(
    statement: Statement, method: str, tol: float | None, callback: Any, options: dict[str, Any]
) -> OptimizeResult:
    """By the counterpart, or else by SciPy's loop on compiled functions. Raises `Untraced`."""
    served, derivative = counterparts.is_served(method, options, statement.curved), METHODS[method].derivative
    if not served and statement.box[0] is not None:  # every counterpart takes them
        _require(method, "bounds")
    differenced = bool(options.keys() & _DIFFERENCES) and not statement.sloped
    problem = statement.problem(differentiated=derivative is not None and not differenced)
    result = (
        counterparts.run(method, problem, tol, callback, options, callable(statement.hess))
        if served
        else None
    )
    return result or _run_on_host(method, problem, differenced, tol=tol, callback=callback, options=options)


def _run_on_host(
    method: str, problem: OptimizationProblem, differenced: bool, **arguments: Any
) -> OptimizeResult:
    solver, objective = SciPyLoop(method), Evaluator(instance_of(problem)).objective()
    solver.check_room(problem.u0.size)
    groups, start = [], 0
    for part in instance_of(problem).model.constraints or ():
        groups.append(slice(start, start := start + part.size))
    result = solver.minimize(objective, groups, differenced, **arguments)
    result.update(x=objective.project(result.x), solver=BY_SCIPY_COMPILED)
    if result.get("status") == fields.status(method, ReturnCode.Terminated):  # COBYQA calls that a success
        result.success = False
    if result.success and not differenced:
        stated = [arguments["tol"], *(y for x, y in arguments["options"].items() if x.endswith("tol"))]
        reltol = max([_GROSS_ERROR, *(math.sqrt(value) for value in stated if value and value > 0)])
        verdict = solver.checked(objective, solver.claim(result), np.abs(objective.start), reltol)
        if verdict.code != ReturnCode.Success:
            result.update(success=False, status=fields.CONTRADICTED, message=verdict.message)
    return result
