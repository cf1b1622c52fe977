"""Trace functions that were written for SciPy, or hand the call to SciPy where that fails.

SciPy passes `args` as they are, so a script may count, index or branch with them. As much of them as the
function allows becomes `p`, so that new values compile nothing.
"""

import functools
import inspect
import numbers
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import numpy as np

from optcompile.base.context import is_tracer, precision, transforming
from optcompile.problem.conversion import is_masked, is_number, numeric_shape, read_array
from optcompile.problem.derivatives import NotDifferentiableError
from optcompile.problem.labels import axes_of, crossed, read_aligned
from optcompile.problem.tracing import UntraceableError, user_line

T = TypeVar("T")
Restore = Callable[[Any], Any]  # from `p` back to the arguments

BY_SCIPY = "SciPy"
BY_SCIPY_COMPILED = "SciPy, on compiled functions"
NOT_DIFFERENTIABLE = (
    "The problem is finite at the start, but its exact derivatives are not; try another start."
)

_EXACT = 2**53  # integers up to this size are floats too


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


def _is_foreign(leaf: Any) -> bool:
    """Whether a leaf is an array in a form that JAX does not take.

    Not one with arithmetic of its own, as a table, a `numpy.matrix` or a masked array has.
    """
    if isinstance(leaf, np.ndarray) and type(leaf) in (np.ndarray, np.memmap, np.ma.MaskedArray):
        plain = type(leaf) is np.ndarray and leaf.dtype.isnative and leaf.dtype.char not in "gGO"
        numeric = leaf.dtype.kind in "iufc" or (leaf.dtype == object and all(map(is_number, leaf.flat)))
        return numeric and not (plain or is_masked(leaf))
    return type(leaf) is list or len(axes_of(leaf)) == 1


def _converted(leaf: Any) -> Any:
    try:
        return read_array(leaf, "args", copy=False) if _is_foreign(leaf) else leaf
    except TypeError:  # strings or dates, which SciPy passes on as they are
        return leaf


def _is_integer(leaf: Any) -> bool:
    return isinstance(leaf, numbers.Integral) and not isinstance(leaf, bool) and abs(int(leaf)) <= _EXACT


def _is_data(leaf: Any) -> bool:
    is_array = type(leaf) is np.ndarray and leaf.dtype.kind in "iufc"
    return is_array or isinstance(leaf, float | complex | np.inexact | jax.Array)


def _leaves(tree: Any, wanted: Callable[[Any], bool]) -> list[Any]:
    leaves: list[Any] = []
    _mapped(leaves.append, tree)
    return list(filter(wanted, leaves))


def _restored(tree: Any, lifted: Callable[[Any], bool], p: Any) -> Any:
    supply = iter(p)
    return _mapped(lambda leaf: next(supply) if lifted(leaf) else leaf, tree)


def trace(build: Callable[[Any, Restore], T], arguments: Any) -> T:
    """`build(p, restore)`, with the most of `arguments` in `p` that works: all, all but integers, or none."""
    foreign = _leaves(arguments, _is_foreign)
    arrays = arguments if crossed(foreign) else _mapped(_converted, arguments)  # pandas would align those
    choices = [lambda leaf: _is_data(leaf) or _is_integer(leaf), _is_data, lambda _: False]
    distinct = {len(_leaves(arrays, lifted)): lifted for lifted in choices}.values()
    attempts = [(arrays, lifted) for lifted in distinct]
    attempts += [(arguments, choices[-1])] * bool(foreign)
    errors = []
    for tree, lifted in attempts:
        # A traced integer would silently make `10 ** -n` zero. As a float it is right, or else it is refused.
        p = tuple(float(leaf) if _is_integer(leaf) else leaf for leaf in _leaves(tree, lifted))
        try:
            return build(p, functools.partial(_restored, tree, lifted))
        except Exception as error:  # if the function is simply wrong, SciPy will raise this again
            errors.append(error)
    raise Untraced(errors[len(distinct) - 1])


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


def varying(result: T) -> T:
    """A model's result. One that caught JAX's error and returned a penalty would pass for a constant."""
    if not any(map(is_tracer, jax.tree.leaves(result))):
        raise TypeError("its result does not depend on the unknowns. Does it catch every exception?")
    return result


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
