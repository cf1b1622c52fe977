"""The search with which a fit or a root goes on, if no solver was named and `u0` has led nowhere."""

import contextlib
import dataclasses

import jax
import numpy as np

from optcompile.base.context import precision, tracing
from optcompile.core import ReturnCode
from optcompile.core.minima import value_margin
from optcompile.core.options import Options
from optcompile.core.printing import AT_REST, is_readable, on_plateau, undetermined
from optcompile.core.solution import Solution
from optcompile.fitting.patterns import leaves_pattern
from optcompile.problem import Instance, Model, OptimizationProblem
from optcompile.problem.curves import CurveFitProblem
from optcompile.problem.derivatives import NotDifferentiableError
from optcompile.problem.noise import Observations
from optcompile.recovery.joining import SolveAgain, Watcher, joined, what_is_left
from optcompile.solvers import MultiStart
from optcompile.solvers.multistart.screening import is_costly

_MOST_UNKNOWNS = 64  # among more, a few dozen starts would hardly find anything
_USUAL = MultiStart()
_SHORT = MultiStart(starts=8)
_HALTS = {
    ReturnCode.MaxIters: "maxiters",
    ReturnCode.MaxTime: "maxtime",
    ReturnCode.Terminated: "the callback",
}
_PLACEHOLDERS = {0, 1}  # what people give where they have no starting value


def may_search(model: Model, options: Options) -> bool:
    """A donated `u0` is gone before a search could begin."""
    return (
        model.loss is not None and not model.changing and model.size <= _MOST_UNKNOWNS and not options.donate
    )


def data_without_start(problem: OptimizationProblem, instance: Instance) -> Observations | None:
    """Those of a curve fit, if its free unknowns all start at placeholders."""
    if not isinstance(problem, CurveFitProblem):
        return None
    fixed = instance.inputs.fixed
    for place, leaf in enumerate(instance.inputs.u0):
        if not is_readable(leaf):
            return None
        free = np.asarray(leaf) if fixed is None else np.where(fixed[place], 0, leaf)
        if not _PLACEHOLDERS.issuperset(free.ravel().tolist()):
            return None
    if not all(map(is_readable, instance.arrays)):
        return None
    if problem.noise == "poisson":
        return problem.p._replace(sigma=jax.tree.map(lambda y: np.sqrt(np.maximum(y, 1)), problem.y))
    return problem.p


def recovered(
    instance: Instance, options: Options, first: Solution, data: Observations | None, solve: SolveAgain
) -> Solution:
    """`first`, or else the better of it and a search.

    `data` are those of a curve that had no starting values. A poor fit from real ones is the model's fault.
    """
    model = instance.model
    reason = _reason(model, first, data)
    left = what_is_left(options, first.stats) if reason else None
    if reason is None or left is None or _is_linear(model):
        return first
    solver = _SHORT if is_costly(model) else _USUAL
    watcher = Watcher(options.callback, first.stats.iterations)
    try:
        second = solve(instance, solver, left._replace(callback=options.callback and watcher))
    except BaseException as error:
        so_far = getattr(error, "solution", None)
        if isinstance(error, Exception) and not watcher.raised:  # at a point that the user never asked for
            failure = f" It was cut short by {type(error).__name__}: {error!s:.100}"
            return _combined(first, so_far, reason, solver, failure.splitlines()[0])
        with contextlib.suppress(AttributeError):
            error.solution = _combined(first, so_far, reason, solver)  # type: ignore[attr-defined]
        raise
    return _combined(first, second, reason, solver)


def _reason(model: Model, solution: Solution, data: Observations | None) -> str | None:
    """How the solve has ended, if that calls for a search."""
    if on_plateau(solution):
        return "on a plateau"
    if solution.retcode == ReturnCode.MaxIters:  # if the limit was the user's, nothing is left of it
        return "at the limit on iterations"
    if solution.retcode == ReturnCode.InitialFailure:
        return None if data is None else "at once, where the model is not finite"
    if model.seeks_root:  # a root is as good as any other
        notes = solution._notes
        return "at no root" if solution.retcode == ReturnCode.Stalled and notes and notes.rootless else None
    if undetermined(solution):
        return "with unknowns that the data do not determine"
    if data is None or solution.retcode not in AT_REST:
        return None
    return "with a pattern in its residuals" if leaves_pattern(solution.residual, data) else None


def _is_linear(model: Model) -> bool:
    """Whether the Jacobian is the same everywhere, so that another start could not help."""
    with precision(model.x64), tracing(), contextlib.suppress(NotDifferentiableError):
        return not (model.constrained or any(model.traces["residual_pushforward"].reads[0]))
    return False


def _combined(
    first: Solution, second: Solution | None, reason: str, solver: MultiStart, failure: str = ""
) -> Solution:
    """It has the structure of `first`, so that it can be stacked with solutions that needed no search."""
    search = f"a search from {solver.starts} starts"
    remark = f" {search.capitalize()} found nothing better."
    if second is None:
        return first._with_remark(remark + failure)
    if second.retcode in _HALTS and not failure:
        failure = f" It was cut short by {_HALTS[second.retcode]}."
    code = _code_of_best(second)
    chosen = first
    if _is_better(second, code, first):
        chosen = dataclasses.replace(second, retcode=code, _statics=first._statics, _ends=None)
        remark = f" From u0 the solve ended {reason}, so this is the best result of {search}."
    return joined(chosen, first, second)._with_remark(remark + failure, searched=second._ends)


def _code_of_best(search: Solution) -> ReturnCode:
    """A search may be halted after its best start has converged."""
    ends = search._ends
    assert ends is not None
    converged = np.asarray(ends.value)[np.asarray(ends.code) == ReturnCode.Success]
    return ReturnCode.Success if np.asarray(search.objective) in converged else search.retcode


def _is_better(search: Solution, code: ReturnCode, first: Solution) -> bool:
    """Clearly lower; or as low, and a minimum where the first is none."""
    ends = search._ends
    assert ends is not None
    converged = code == ReturnCode.Success
    if search.violation is not None and not converged:
        return False
    if converged and first._notes is not None and first._notes.rootless:
        return True
    old, new, reduction, reltol = map(
        np.asarray, (first.objective, search.objective, ends.reduction, ends.reltol)
    )
    if first.retcode == ReturnCode.InitialFailure:
        return code != ReturnCode.InitialFailure and bool(np.isfinite(new))
    if new == 0 and not converged:  # by underflow
        return False
    margin = value_margin(new, reduction, reltol)
    return bool(new < old - margin or (converged and not first.success and new <= old + margin))
