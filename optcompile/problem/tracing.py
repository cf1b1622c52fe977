"""Trace a function into a jaxpr whose closed-over arrays are arguments, or explain why it cannot be."""

import contextlib
import copy
import functools
import os
import sysconfig
import traceback
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np

from optcompile.base.arrays import AnyArray, Leaves, PyTree, spec
from optcompile.base.context import is_tracer
from optcompile.base.ordering import flatten_with_orders, in_order
from optcompile.interpreter import NoRuleError, Program, WorkLimitError
from optcompile.problem.afresh import watching
from optcompile.problem.fingerprint import Key, equations, fingerprint
from optcompile.problem.jaxprs import arguments_read, closed_jaxpr, detached, exact_except_on_cpu, rewritten
from optcompile.problem.special import on_floats

T = TypeVar("T")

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


class Data(NamedTuple):
    """What a problem's functions read, beside the unknowns and the state."""

    p: Leaves
    scale: AnyArray | None  # of a least-squares loss
    masks: Leaves  # one for each leaf of the residual, or none
    domain: Domain | None = None


class Evaluation(NamedTuple):
    value: AnyArray
    state: Leaves
    aux: PyTree = None
    residual: PyTree = None


class Function:
    """A traced function. Call it with its constants, or others of the same types, and then its arguments."""

    def __init__(self, fn: Callable[..., PyTree], args: PyTree, bases: Sequence["Function"] = ()) -> None:
        """Trace `fn(*bases, *args)` for `args` of these types. The bases' constants join its own."""
        shared, self.args, outputs = [base.consts for base in bases], args, list[Any]()
        leaves, tree = jax.tree.flatten((shared, args))

        def flat(*leaves: AnyArray) -> Leaves:
            consts, args = jax.tree.unflatten(tree, leaves)
            bound = (functools.partial(base, own) for base, own in zip(bases, consts, strict=True))
            results, *structure = flatten_with_orders(fn(*bound, *args))
            outputs.extend(structure)
            return results

        self.closed = rewritten(closed_jaxpr(flat, leaves), lambda node: on_floats(detached(node)))
        self._output_tree, orders = outputs
        self.output = in_order(self._output_tree.unflatten(map(spec, self.closed.out_avals)), orders)
        pairs = zip(self.closed.consts, self.closed.jaxpr.constvars, strict=True)
        own = [x if isinstance(x, jax.Array) else np.asarray(x, variable.aval.dtype) for x, variable in pairs]
        self._own = len(own)
        self.consts: Leaves = own + jax.tree.leaves(shared)

    def __call__(self, consts: list[AnyArray], *args: PyTree) -> PyTree:
        operands = [*consts[self._own :], *jax.tree.leaves(args)]
        return jax.tree.unflatten(
            self._output_tree, jax.core.eval_jaxpr(self.closed.jaxpr, consts[: self._own], *operands)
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


def evaluated(fn: Callable[..., PyTree], *args: PyTree) -> PyTree:
    """`fn(*args)`, by `Function.evaluate` if it can be traced."""
    try:
        function = Function(fn, args)
    except Exception:  # NumPy's code, perhaps; if it is a mistake, the call shows it
        return fn(*args)
    return function.evaluate(*args)


_CURES: tuple[tuple[type[Exception], str], ...] = (
    (jax.errors.TracerBoolConversionError, "Use `jnp.where` or `jax.lax.cond` in place of a Python `if`."),
    (jax.errors.TracerArrayConversionError, "Use `jax.numpy` (`jnp`) in place of `numpy` (`np`) or `scipy`."),
    (
        jax.errors.TracerIntegerConversionError,
        "Numbers in `p` are traced, so a loop count or a size belongs in a closure.",
    ),
    (jax.errors.NonConcreteBooleanIndexError, "Use `jnp.where(mask, x, 0)` in place of `x[mask]`."),
    (
        jax.errors.ConcretizationTypeError,
        "Use `jax.numpy` (`jnp`) in place of `math`, `float` and `int`. Numbers in `p` are traced, "
        "so a loop count or a size belongs in a closure.",
    ),
)
_CURES_BY_TEXT = {  # JAX raises these as plain TypeError, ValueError or IndexError
    "JAX arrays are immutable": "Use `x = x.at[i].set(y)` in place of `x[i] = y`.",
    "does not support string indexing": "A Series becomes an array; to use its labels, pass `.to_dict()`.",
    "problematic value is of type <class 'numpy.ndarray'>": (
        "JAX takes only numbers in this machine's byte order; put the array itself in `p`, which converts it."
    ),
    "Shapes must be 1D sequences of concrete values": _CURES[2][1],
    "Array slice indices must have static": _CURES[2][1],
    "Slice entries must be static": _CURES[2][1],
}
_OR = "Or, for code that must stay as it is, pass `optcompile.blackbox(f)` in place of the function `f`."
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
        raise UntraceableError(f"JAX cannot trace `{name}`{user_line(error)}\n{cure}\n{_OR}") from error


def users_own(frames: Sequence[T], file_of: Callable[[T], str]) -> T | None:
    """Of a stack that starts at our call, the last frame outside any library, or else the one we called."""
    foreign = [frame for frame in frames if not file_of(frame).startswith(_OURS_AND_JAX)]
    own = [frame for frame in foreign if not file_of(frame).startswith(_LIBRARIES)] or foreign[:1]
    return own[-1] if own else None


def user_line(error: BaseException) -> str:
    """The end of a sentence that shows the last line of the user's own code in a traceback."""
    frame = users_own(traceback.extract_tb(error.__traceback__)[1:], lambda frame: frame.filename)
    return f" at {frame.filename}, line {frame.lineno}:\n\n    {frame.line}\n" if frame else "."
