"""Trace functions that were written for SciPy, or hand the call to SciPy where that fails.

SciPy passes `args` as they are, so a script may count, index or branch with them. As much of them as the
function allows becomes `p`, so that new values compile nothing.
"""

import contextlib
import functools
import inspect
import numbers
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from optcompile.base.context import precision, transforming
from optcompile.problem.agreement import Arguments, DisagreementError
from optcompile.problem.conversion import is_masked, is_number, numeric_shape, read_array
from optcompile.problem.derivatives import NotDifferentiableError
from optcompile.problem.labels import axes_of, read_aligned
from optcompile.problem.tracing import UntraceableError, user_line

T = TypeVar("T")
Restore = Callable[[Any], Any]  # from `p` back to the arguments

BY_SCIPY = "SciPy"
BY_SCIPY_COMPILED = "SciPy, on compiled functions"
NOT_DIFFERENTIABLE = (
    "The problem is finite at the start, but its exact derivatives are not; try another start."
)


class Untraced(Exception):
    """A call cannot be compiled."""

    def __init__(self, reason: Exception | str) -> None:
        self.reason = reason


NOT_COMPILED = (Untraced, NotDifferentiableError)  # derivatives are traced only when a program is compiled


def why(error: Exception) -> Exception | str:
    return error.reason if isinstance(error, Untraced) else error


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


def _leaves(tree: Any, wanted: Callable[[Any], bool]) -> list[Any]:
    leaves: list[Any] = []
    _mapped(leaves.append, tree)
    return list(filter(wanted, leaves))


def _restored(tree: Any, lifted: Callable[[Any], bool], p: Any) -> Any:
    supply = iter(p.values)
    return _mapped(lambda leaf: next(supply) if lifted(leaf) else leaf, tree)


def trace(build: Callable[[Any, Restore], T], arguments: Any) -> T:
    """`build(p, restore)`, with the most of `arguments` in `p` that works: all, all but integers, or none."""
    choices = _is_data, _is_data_but_no_integer, lambda _: False
    errors = []
    for lifted in {len(_leaves(arguments, lifted)): lifted for lifted in choices}.values():
        try:
            p = Arguments(tuple(_leaves(arguments, lifted)))
            return build(p, functools.partial(_restored, arguments, lifted))
        except Exception as error:  # if the function is simply wrong, SciPy will raise this again
            errors.append(error)
    raise Untraced(str(errors[0]) if isinstance(errors[0], DisagreementError) else errors[-1])


def by_scipy(reason: BaseException | str | None, call: Callable[[], T]) -> T:
    """SciPy's own answer, with a warning that says why. Any `jax.numpy` in the model computes in float64."""

    def warn(why: Any) -> None:
        warnings.warn(f"{why}\nThis call ran in SciPy, and nothing was compiled.", stacklevel=4)

    if isinstance(reason, UntraceableError):
        cure = str(reason).splitlines()[-2].partition("Numbers in `p`")[0]  # here they need not be traced
        reason = f"JAX cannot trace the model{user_line(reason.__cause__ or reason)}\n{cure}".rstrip()
    if isinstance(reason, str):
        warn(reason)
    with precision(True):
        result = call()
    if isinstance(reason, BaseException):  # only now is it known not to be a plain mistake
        warn(f"JAX cannot trace the model{user_line(reason)}\n{type(reason).__name__}: {reason!s:.400}")
    return result


def read_start_and_bounds(start: Any, bounds: Any, name: str) -> tuple[np.ndarray, Any]:
    """The start as an array, and a pair of bounds in the order of its labels. SciPy would go by position."""
    if (axes := axes_of(start)) and isinstance(bounds, tuple | list) and len(bounds) == 2:
        sides = zip(bounds, (-np.inf, np.inf), strict=True)
        bounds = [read_aligned(x, "bounds", axes, end, name) for x, end in sides]
    return np.array(read_array(start, name)), bounds


def unmasked(fun: Callable[..., T]) -> Callable[..., T]:
    """Residuals for SciPy, which would ignore a mask on them."""

    def checked(*args: Any, **kwargs: Any) -> T:
        if is_masked(result := fun(*args, **kwargs)):
            raise TypeError(
                "fun returned a masked array, whose mask SciPy would ignore. Return `residuals.filled(0)`, "
                "or leave the masked points out of the data in args, as with `x[~y.mask]`."
            )
        return result

    return checked


class _Reached(Exception):
    """SciPy has accepted its arguments, and come as far as its first evaluation."""


def vetted(call: Callable[[Callable[..., Any]], Any]) -> tuple[Any, ...]:
    """Have SciPy raise its own errors for the arguments. Returns those of the function's first call."""

    def stand_in(*args: Any, **_: Any) -> None:
        raise _Reached(*args)

    try:
        call(stand_in)
    except _Reached as reached:
        return reached.args
    raise AssertionError("SciPy returned without calling the function.")


def check_context(name: str, workers: Any) -> None:
    if transforming():
        raise TypeError(
            f"optcompile.scipy.{name} cannot run under jit, vmap or grad; use optcompile.solve there."
        )
    if workers not in (None, 1):
        raise ValueError(
            f"workers={workers!r:.60} cannot be honoured: it spreads finite differences over processes, and "
            "derivatives here are compiled. Leave it out."
        )


def wants_result(callback: Callable[..., Any]) -> bool:
    """Whether a callback is of the kind that SciPy gives an `OptimizeResult`, and not just `x`."""
    try:
        return list(inspect.signature(callback).parameters) == ["intermediate_result"]
    except ValueError:  # a built-in without a signature
        return False
