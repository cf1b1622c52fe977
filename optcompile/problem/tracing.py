"""Trace a function into a jaxpr whose closed-over arrays are arguments, or explain why it cannot be."""

import contextlib
import copy
import functools
import itertools
import linecache
import os
import sys
import sysconfig
import traceback
from collections.abc import Callable, Hashable, Iterator, Sequence
from types import FrameType
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np
from jax import Array
from jax._src import config  # JAX does not promise to keep these two
from jax._src.interpreters import partial_eval
from jax.extend.core import JaxprEqn

from optcompile.base.arrays import AnyArray, Leaves, PyTree, spec
from optcompile.base.context import is_tracer
from optcompile.base.ordering import Orders, flatten_with_orders, in_order
from optcompile.interpreter import NoRuleError, Program, WorkLimitError
from optcompile.problem.fingerprint import Key, equations, fingerprint
from optcompile.problem.jaxprs import (
    arguments_read,
    closed_jaxpr,
    detached,
    exact_except_on_cpu,
    on_floats,
    rewritten,
)

T = TypeVar("T")
Box = tuple[Leaves, Leaves]  # lower and upper bounds

_MOST_WORK = 200_000  # operations in one evaluation, beyond which compiling them is quicker


class UntraceableError(TypeError):
    """The user's function needs the value of an array that JAX is tracing."""


class OutOfRangeError(ValueError):
    """The user's function reads beyond the end of an array."""


class Domain(NamedTuple):
    """Where a black box may be called, and what its differences step by."""

    sizes: AnyArray  # the least that each real unknown is taken to have
    low: Leaves
    high: Leaves


class Priors(NamedTuple):
    """Gaussian terms, one for each real unknown that has one."""

    places: AnyArray  # among the real unknowns, which are followed by the computed values of the tied ones
    mean: AnyArray
    sd: AnyArray


class WithPriors(NamedTuple):
    """The residuals of a problem that has priors. No mask or loss applies to the pulls."""

    data: PyTree
    pulls: AnyArray


class Data(NamedTuple):
    """What a problem's functions read, beside the unknowns and the state."""

    p: Leaves
    scale: AnyArray | None  # of a least-squares loss
    masks: Leaves  # one for each leaf of the residual, or none
    domain: Domain | None = None
    priors: Priors | None = None


class Evaluation(NamedTuple):
    value: AnyArray
    state: Leaves
    aux: PyTree = None
    residual: PyTree = None


class Function:
    """A traced function. Call it with its constants, or others of the same types, and then its arguments."""

    def __init__(self, fn: Callable[..., PyTree], args: PyTree, bases: Sequence["Function"] = ()) -> None:
        """Trace `fn(*bases, *args)` for `args` of these types. The bases' constants join its own."""
        self.args = args
        shared = [base.consts for base in bases]
        leaves, tree = jax.tree.flatten((shared, args))
        orders: Orders = ()

        def flat(*leaves: Array) -> Leaves:
            nonlocal orders
            consts, args = jax.tree.unflatten(tree, leaves)
            bound = (functools.partial(base, own) for base, own in zip(bases, consts, strict=True))
            results, self._output_tree, orders = flatten_with_orders(fn(*bound, *args))
            return results

        self.closed = rewritten(closed_jaxpr(flat, leaves), lambda node: on_floats(detached(node)))
        self.output = in_order(self._output_tree.unflatten(map(spec, self.closed.out_avals)), orders)
        pairs = zip(self.closed.consts, self.closed.jaxpr.constvars, strict=True)
        own = [x if isinstance(x, jax.Array) else np.asarray(x, variable.aval.dtype) for x, variable in pairs]
        self._own = len(own)
        self.consts: Leaves = own + jax.tree.leaves(shared)

    def __call__(self, consts: list[AnyArray], *args: PyTree) -> PyTree:
        operands = [*consts[self._own :], *jax.tree.leaves(args)]
        results = jax.core.eval_jaxpr(self.closed.jaxpr, consts[: self._own], *operands)
        # JAX gives a constant scalar as a Python number.
        return self._output_tree.unflatten(
            np.asarray(x, like.dtype) if isinstance(x, int | float | complex) else x
            for x, like in zip(results, self.closed.out_avals, strict=True)
        )

    def operands(self, *args: PyTree) -> Leaves:
        """The arguments of `closed`."""
        return [*self.consts[self._own :], *jax.tree.leaves(args)]

    def evaluate(self, *args: PyTree) -> PyTree:
        """On arrays that are not traced. Unless it is interpreted, JAX compiles each operation by itself."""
        operands = self.operands(*args)
        if not any(map(is_tracer, [*self.consts, *operands])):
            with contextlib.suppress(NoRuleError, WorkLimitError):
                return self._output_tree.unflatten(self._program(operands, _MOST_WORK))
        return self(self.consts, *args)

    @functools.cached_property
    def _program(self) -> Program:
        return Program(self.closed)

    def rewrite(self, change: Callable[[Any], Any]) -> None:
        """Put in a closed jaxpr that computes the same from the same constants."""
        self.closed = change(self.closed)
        for name in ("key", "primitives", "portable", "jitted", "_program"):
            self.__dict__.pop(name, None)

    @functools.cached_property
    def jitted(self) -> Callable[..., PyTree]:
        """The same as a call, but in a trace it is one equation, so that only its first use takes time."""
        return jax.jit(lambda *args: self(*args))

    @functools.cached_property
    def portable(self) -> "Function":
        """For a program whose device is not known yet."""
        other = copy.copy(self)
        other.rewrite(lambda closed: rewritten(closed, exact_except_on_cpu, again=False))
        return other

    @functools.cached_property
    def key(self) -> Hashable:
        return Key(fingerprint(self.closed))

    @functools.cached_property
    def reads(self) -> tuple[PyTree, ...]:
        """For each array of the arguments, whether any result depends on it."""
        flags = arguments_read(self.closed)[len(self.consts) - self._own :]
        return jax.tree.unflatten(jax.tree.structure(self.args), flags)

    @functools.cached_property
    def primitives(self) -> frozenset[str]:
        return frozenset(equation.primitive.name for equation in equations(self.closed))


Roots = dict[str, Function]  # the traces of the user's own functions, from which all others are derived


def evaluated(fn: Callable[..., PyTree], *args: PyTree) -> PyTree:
    """`fn(*args)`, by `Function.evaluate` if it can be traced."""
    try:
        function = Function(fn, args)
    except Exception:  # NumPy's code, perhaps; if it is a mistake, the call shows it
        return fn(*args)
    return function.evaluate(*args)


# Calls of the user's code


_NOT_STATIC = "Numbers in `p` are traced, so a loop count or a size belongs in a closure."
_CURES: tuple[tuple[type[Exception], str], ...] = (
    (jax.errors.TracerBoolConversionError, "Use `jnp.where` or `jax.lax.cond` in place of a Python `if`."),
    (jax.errors.TracerArrayConversionError, "Use `jax.numpy` (`jnp`) in place of `numpy` (`np`) or `scipy`."),
    (jax.errors.TracerIntegerConversionError, _NOT_STATIC),
    (jax.errors.NonConcreteBooleanIndexError, "Use `jnp.where(mask, x, 0)` in place of `x[mask]`."),
    (
        jax.errors.ConcretizationTypeError,
        f"Use `jax.numpy` (`jnp`) in place of `math`, `float` and `int`. {_NOT_STATIC}",
    ),
)
_CURES_BY_TEXT = {  # JAX raises these as plain TypeError, ValueError or IndexError
    "JAX arrays are immutable": "Use `x = x.at[i].set(y)` in place of `x[i] = y`.",
    "does not support string indexing": "A Series becomes an array; to use its labels, pass `.to_dict()`.",
    "problematic value is of type <class 'numpy.ndarray'>": (
        "JAX takes only numbers in this machine's byte order; put the array itself in `p`, which converts it."
    ),
    "Shapes must be 1D sequences of concrete values": _NOT_STATIC,
    "Array slice indices must have static": _NOT_STATIC,
    "Slice entries must be static": _NOT_STATIC,
}
_OR_BLACKBOX = (
    "Or, for code that must stay as it is, pass `optcompile.blackbox(f)` in place of the function `f`."
)
CLAMPING = (
    "Indices count from zero, and go by position even in a Series. If JAX is meant to clamp this one, write "
    "`x.at[index].get(mode='clip')`."
)
_OURS_AND_JAX = os.path.dirname(os.path.dirname(__file__)) + os.sep, os.path.dirname(jax.__file__) + os.sep
_LIBRARIES = tuple(sysconfig.get_path(name) + os.sep for name in ("purelib", "platlib", "stdlib"))


def _cure(error: BaseException | None) -> str | None:
    if error is None:
        return None
    cures = [cure for kind, cure in _CURES if isinstance(error, kind)]
    cures += [cure for text, cure in _CURES_BY_TEXT.items() if text in str(error)]
    return cures[0] if cures else _cure(error.__cause__)


def call_user(name: str, fn: Callable[..., Any], *args: Any) -> Any:
    """Call one of the user's functions on tracers. If it cannot take them, show the line to change."""
    try:
        with watching():
            return fn(*args)
    except (TypeError, ValueError, IndexError) as error:
        if isinstance(error, IndexError) and "out of bounds" in str(error):
            raise OutOfRangeError(f"In `{name}`, {error}{user_line(error)}\n{CLAMPING}") from error
        cure = _cure(error)
        if cure is None or isinstance(error, UntraceableError):
            raise
        raise UntraceableError(
            f"JAX cannot trace `{name}`{user_line(error)}\n{cure}\n{_OR_BLACKBOX}"
        ) from error


def users_own(frames: Sequence[T], file_of: Callable[[T], str]) -> T | None:
    """Of a stack that starts at our call, the last frame outside any library, or else the one we called."""
    foreign = [frame for frame in frames if not file_of(frame).startswith(_OURS_AND_JAX)]
    own = [frame for frame in foreign if not is_in_library(file_of(frame))] or foreign[:1]
    return own[-1] if own else None


def is_in_library(file: str) -> bool:
    return file.startswith(_LIBRARIES)


def users_frame(equation: JaxprEqn) -> Any:
    """That of `users_own`, within our call of the user's code, in which an equation was traced; or None."""
    stack = equation.source_info.traceback  # JAX does not promise to keep this
    frames: list[Any] = stack.frames if stack else []
    within = itertools.takewhile(lambda frame: frame.file_name != __file__, frames)
    return users_own(list(within)[::-1], lambda frame: frame.file_name)


def shown(frame: Any) -> str:
    """The place and the text of the line in such a frame."""
    place = f"{frame.file_name}, line {frame.line_num}"
    code = linecache.getline(frame.file_name, frame.line_num).strip()
    return f"{place}: `{code}`" if code else place


def user_line(error: BaseException) -> str:
    """The end of a sentence that shows the last line of the user's own code in a traceback."""
    frame = users_own(traceback.extract_tb(error.__traceback__)[1:], lambda frame: frame.filename)
    return f" at {frame.filename}, line {frame.lineno}:\n\n    {frame.line}\n" if frame else "."


# Fresh traces


_CONTEXT = jax.make_user_context(None)
_CONTEXTS_KEPT = 64  # each leaves 50 kB or more in a cache of JAX's that has no limit
_MOST_EVENTS = 200_000  # calls and returns, beyond which watching them costs more than a new context
_NEUTRAL = frozenset({"numpy", "jaxlib", "ml_dtypes", "opt_einsum", *sys.stdlib_module_names})
_LIKE_NUMPY = ("namedtuple_", "optcompile.problem.stand_ins")  # also neutral

_serials = itertools.count(1)
_serial = next(_serials)


@contextlib.contextmanager
def afresh() -> Iterator[None]:
    """Have JAX trace all of the user's code again.

    It would reuse its first trace of an inner `jit`, a `scan` body or an `odeint` right-hand side, with the
    globals that it saw then. Its caches go by a context, so problems are traced in one that holds none of the
    user's code. In a new context JAX must trace its own functions again too, which takes up to 0.1 s for a
    small model. So a context serves until JAX has called the user's code in it.

    A fixed index that is out of range is an error here, as in NumPy. JAX would clamp it.
    """
    with _CONTEXT(_serial), config.check_static_indices(True):
        yield


@contextlib.contextmanager
def eagerly() -> Iterator[None]:
    """Compute within a trace. That is in the usual context, so that each operation compiles only once."""
    with _CONTEXT(None), jax.ensure_compile_time_eval():
        yield


@contextlib.contextmanager
def watching() -> Iterator[None]:
    """Around a call of the user's code: retire the context if JAX calls any more of that code."""
    events = itertools.count()

    def watch(frame: FrameType, event: str, _: Any) -> None:
        if next(events) > _MOST_EVENTS or (event == "call" and _is_called_back(frame)):
            sys.setprofile(None)
            _retire()

    profiler = sys.getprofile()
    if profiler is None and _CONTEXT.value == _serial:
        sys.setprofile(watch)
    elif getattr(profiler, "__code__", None) is not watch.__code__:  # nothing can be seen under another
        _retire()
    try:
        yield
    finally:
        if sys.getprofile() is watch:
            sys.setprofile(None)


def _retire() -> None:
    global _serial
    if _CONTEXT.value == _serial:
        _serial = next(_serials)
        if _serial % _CONTEXTS_KEPT == 0:
            with contextlib.suppress(AttributeError):
                partial_eval.trace_to_jaxpr.cache_clear()  # type: ignore[attr-defined]


def _is_called_back(frame: FrameType) -> bool:
    """Whether JAX has called this frame, and it belongs to neither JAX nor a library that JAX uses."""
    if _package(frame) == "jax" or _package(frame) in _NEUTRAL:
        return False
    caller = frame.f_back
    while caller is not None and _package(caller) in _NEUTRAL:
        caller = caller.f_back
    return caller is not None and _package(caller) == "jax"


def _package(frame: FrameType) -> str:
    name = frame.f_globals.get("__name__") or ""
    return "numpy" if name.startswith(_LIKE_NUMPY) else name.partition(".")[0]
