"""What the four functions do with a call: check it, trace it, and hand it to SciPy if that fails."""

import contextlib
import functools
import inspect
import numbers
import traceback
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
from scipy.optimize import OptimizeResult

from optcompile.base.checks import warn
from optcompile.base.context import precision, transforming
from optcompile.core import ReturnCode
from optcompile.core.solution import Solution
from optcompile.problem.conversion import is_masked, is_number, numeric_shape, read_array
from optcompile.problem.derivatives import NotDifferentiableError
from optcompile.problem.trace_checks import Arguments, DisagreementError
from optcompile.problem.tracing import UntraceableError, user_line

T = TypeVar("T")
Restore = Callable[[Arguments], Any]  # from a problem's `p` back to the arguments

# The values of `result.solver`, where none of our solvers ran.
BY_SCIPY = "SciPy"
BY_SCIPY_COMPILED = "SciPy, on compiled functions"

EPS = float(np.finfo(float).eps)
_LOOSEST_RELTOL = 0.1


# Arguments


def check_context(name: str, workers: Any = None) -> None:
    if transforming():
        raise TypeError(
            f"optcompile.scipy.{name} cannot run under jit, vmap or grad; use optcompile.solve there."
        )
    if workers not in (None, 1):
        raise ValueError(
            f"workers={workers!r:.60} cannot be honoured: it spreads finite differences over processes, and "
            "derivatives here are compiled. Leave it out."
        )


class _Reached(Exception):
    """SciPy has accepted its arguments, and come as far as its first evaluation."""


def dry_run(call: Callable[[Callable[..., Any]], Any]) -> tuple[Any, ...]:
    """Have SciPy raise its own errors for the arguments. Returns those of the function's first call."""

    def stand_in(*args: Any, **_: Any) -> None:
        raise _Reached(*args)

    try:
        call(stand_in)
    except _Reached as reached:
        return reached.args
    raise AssertionError("SciPy returned without calling the function.")


def usable_reltol(tolerance: float) -> float:
    return min(max(tolerance, 8 * EPS), _LOOSEST_RELTOL)


def callback_stops(callback: Callable[..., Any], state: OptimizeResult, method: str = "") -> bool:
    """Call a callback of any of SciPy's kinds. As in SciPy, only trust-constr heeds what it returns."""
    try:
        parameters = list(inspect.signature(callback).parameters)
    except ValueError:  # a built-in without a signature
        parameters = []
    try:
        if parameters == ["intermediate_result"]:
            answer = callback(intermediate_result=state)
        else:
            answer = callback(state.x, state) if method == "trust-constr" else callback(state.x)
    except StopIteration:
        return True
    return method == "trust-constr" and bool(answer)


# Traces


class NotCompiled(Exception):
    """A call must go to SciPy. The reason is a message, an error in the trace, or None for no warning."""

    def __init__(self, reason: Exception | str | None) -> None:
        self.reason = reason


def trace(build: Callable[[Arguments, Restore], T], arguments: Any) -> T:
    """The problem `build(p, restore)`, with as much of `arguments` in `p` as the functions allow.

    What is in `p` is traced, so that new values compile nothing. But SciPy passes `args` as they are, so a
    script may count, index or branch with them. So it tries all data, then all but integers, then none.
    """
    leaves: list[Any] = []
    _mapped(leaves.append, arguments)
    errors = []
    last_count = None
    for is_traced in (_is_data, _is_data_but_no_integer, lambda _: False):
        p = Arguments(tuple(filter(is_traced, leaves)))
        if len(p.values) == last_count:
            continue
        last_count = len(p.values)
        try:
            return build(p, functools.partial(_restored, arguments, is_traced))
        except Exception as error:  # if the function is simply wrong, SciPy will raise this again
            errors.append(error)
    raise NotCompiled(str(errors[0]) if isinstance(errors[0], DisagreementError) else errors[-1])


def _restored(arguments: Any, is_traced: Callable[[Any], bool], p: Arguments) -> Any:
    tracers = iter(p.values)
    return _mapped(lambda leaf: next(tracers) if is_traced(leaf) else leaf, arguments)


def _mapped(fn: Callable[[Any], Any], node: Any) -> Any:
    """As `jax.tree.map`, but dicts keep their order, and a list of numbers is one leaf."""
    if type(node) is dict:
        return {key: _mapped(fn, item) for key, item in node.items()}
    if type(node) is tuple or (type(node) is list and numeric_shape(node) is None):
        return type(node)(_mapped(fn, item) for item in node)
    if isinstance(node, tuple) and hasattr(node, "_make"):
        return node._make(_mapped(fn, item) for item in node)
    return fn(node)


def _is_data(leaf: Any) -> bool:
    """Whether a problem reads a leaf as numbers. A mask of booleans may be an index, so it stays as it is."""
    if type(leaf) is list or is_number(leaf):
        return True
    if not hasattr(leaf, "dtype") or is_masked(leaf):
        return False
    with contextlib.suppress(TypeError):  # strings, dates or tables, which SciPy passes on as they are
        return read_array(leaf, "args", copy=False).dtype.kind != "b"
    return False


def _is_data_but_no_integer(leaf: Any) -> bool:
    return _is_data(leaf) and not isinstance(leaf, numbers.Integral)


def require_finite_derivatives(solution: Solution) -> None:
    """Leave a start at which only the derivatives are not finite to SciPy, which takes differences."""
    if solution.retcode != ReturnCode.InitialFailure:
        return
    if np.isfinite(solution.objective if solution.residual is None else solution.residual).all():
        raise NotCompiled(
            "The problem is finite at the start, but its exact derivatives are not; try another start."
        )


# SciPy alone


def compiled_or_scipy(compiled: Callable[[], T], in_scipy: Callable[[], T]) -> T:
    """The first answer if there is one. Otherwise the second, with a warning that says why."""
    try:
        return compiled()
    except NotCompiled as error:
        reason = error.reason
    except NotDifferentiableError as error:  # derivatives are traced only when a program is compiled
        reason = error

    ending = "\nThis call ran in SciPy, and nothing was compiled."
    if isinstance(reason, UntraceableError):
        reason = _explanation(reason)
    if isinstance(reason, str):
        warn(reason + ending)
    with precision(True):  # for any `jax.numpy` in the model
        result = in_scipy()
    if isinstance(reason, Exception):  # only now is it known not to be a plain mistake
        warn(
            f"JAX cannot trace the model{user_line(reason)}\n{type(reason).__name__}: {reason!s:.400}{ending}"
        )
    return result


def _explanation(error: UntraceableError) -> str:
    """The line to change, and how. A problem's advice on `p` and on `blackbox` does not apply here."""
    cause = error.__cause__ or error
    remedy = str(error).splitlines()[-2].partition("Numbers in `p`")[0]
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(cause.__traceback__))
    if any(module.startswith("pandas.") for module in modules):
        remedy = "pandas cannot compute with JAX's arrays. Pass each column as `frame[name].to_numpy()`."
    return f"JAX cannot trace the model{user_line(cause)}\n{remedy}".rstrip()


def refusing_masks(fun: Callable[..., T]) -> Callable[..., T]:
    """Residuals for SciPy, which would ignore a mask on them."""

    def checked(*args: Any, **kwargs: Any) -> T:
        if is_masked(result := fun(*args, **kwargs)):
            raise TypeError(
                "fun returned a masked array, whose mask SciPy would ignore. Return `residuals.filled(0)`, "
                "or leave the masked points out of the data in args, as with `x[~y.mask]`."
            )
        return result

    return checked
