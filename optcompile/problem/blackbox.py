"""`blackbox`: a function that JAX cannot trace, called on the host from within a compiled program."""

import contextlib
import contextvars
import dataclasses
import functools
import threading
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name
from jax.custom_derivatives import SymbolicZero
from jax.tree_util import PyTreeDef

from optcompile.base import checks
from optcompile.base.arrays import (
    AnyArray,
    Leaves,
    PyTree,
    flatten_real,
    is_inexact,
    real_dtype,
    spec,
    unflatten_real,
)
from optcompile.base.context import is_tracer
from optcompile.problem.conversion import numeric_shape, read_array
from optcompile.problem.fingerprint import equations, freeze
from optcompile.problem.finite_differences import Region, Samples, jacobian_rows, largest_entry
from optcompile.problem.operands import Template, is_operand
from optcompile.problem.tracing import Domain, Evaluation, Function

_TRUSTED = 2 / 3  # the share of its type's digits that a result is taken to have, unless the user says

# Within a black box: the turns of the solve that waits for it, which a solve of its own may use.
_lent = contextvars.ContextVar[frozenset["BlackBox"]]("lent", default=frozenset())


class UnknownShapeError(TypeError):
    """A black box has yet to be called with arrays of the shapes that it is being traced for."""


class BlackBox:
    """What `blackbox` returns.

    Attributes:
        error: What the function raised under `deferring_errors`. It is not called again until that has
            been passed on.
        turn: Held under `deferring_errors`. A callback cannot tell which solve it serves, so they take turns.
        taken: All the black boxes whose turns that holder has, if there is one.
    """

    def __init__(self, function: Callable[..., Any], accuracy: float | None) -> None:
        functools.update_wrapper(self, function, updated=())
        self.function = function
        self.accuracy = accuracy
        self.error: BaseException | None = None
        self.lock = threading.RLock()  # a simulator is seldom safe in two threads at once
        self.turn = threading.RLock()
        self.taken: frozenset[BlackBox] = frozenset()
        self._results: dict[
            Hashable, tuple[PyTreeDef, Leaves]
        ] = {}  # their structure and types, by the arguments'

    def __reduce__(self) -> tuple[Any, ...]:
        return BlackBox, (self.function, self.accuracy)

    def __repr__(self) -> str:
        return f"blackbox({getattr(self.function, '__name__', self.function)})"

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        template, arrays = Template.split((args, kwargs), is_operand)
        if not any(map(is_tracer, arrays)):
            tree, results = self.evaluate(template, arrays)
            self._results[_signature(template, arrays)] = tree, list(map(spec, results))
            return tree.unflatten(x[()] for x in results)
        known = self._results.get(_signature(template, arrays))
        if known is None:
            raise UnknownShapeError(
                f"{self!r} learns the shape of its result from a call, but here it gets only traced values. "
                "Call it once yourself, outside any JAX transformation, with arrays of the same shapes."
            )
        tree, results = known
        likes = tuple(x.update(dtype=jax.dtypes.canonicalize_dtype(x.dtype)) for x in results)
        given = [jnp.asarray(x) for x in arrays if is_tracer(x) or type(x) not in (int, float)]
        call = Call(self, _with_numbers(template, arrays), tuple(map(spec, given)), tree, likes)
        return tree.unflatten(_called_back(call, given))

    def evaluate(self, template: Template, arrays: Leaves) -> tuple[PyTreeDef, Leaves]:
        """The function gets copies, which it may overwrite, and a NumPy scalar for each single number."""
        args, kwargs = template.fill(x if type(x) in (int, float) else np.array(x)[()] for x in arrays)
        with self.lock:
            result = self.function(*args, **kwargs)
        leaves, tree = jax.tree.flatten(result, lambda x: x is None or numeric_shape(x) is not None)
        if any(x is None for x in leaves):
            raise TypeError(f"{self!r} returned None; return numbers, or NaN where it has no result.")
        results = [np.asarray(read_array(x, f"The result of {self!r}")) for x in leaves]
        return tree, [x if is_inexact(x) else x.astype(float) for x in results]  # `return 0` may come first


def blackbox(f: Callable[..., Any], *, accuracy: float | None = None) -> BlackBox:
    """Stands for an objective, residual, model or constraint that JAX cannot trace, or for a part of one.

    `f` is called with NumPy arrays in the problem's precision, one call at a time, and never outside the
    bounds. Derivatives are finite differences. If it raises an exception, so does `solve`, with the solution
    so far as its `solution` attribute. If it returns NaN, the solver takes a shorter step.

    Args:
        f: Returns numbers or arrays, of the same shapes every time.
        accuracy: The relative error of those, if they have fewer than about ten digits, as from an
            integrator with a loose tolerance. It sets the steps of the differences and the default `reltol`.

    Example:
        >>> import math, optcompile as oc
        >>> problem = oc.OptimizationProblem(oc.blackbox(lambda u: math.cosh(u - 2)), 1.0)
        >>> float(oc.solve(problem).u.round(5))
        2.0
    """
    checks.check_callable("f", f)
    if accuracy is not None:
        checks.check_number("accuracy", accuracy, strict=True, below=0.01)
    return BlackBox(f, accuracy)


@dataclasses.dataclass(frozen=True, eq=False)
class Call:
    """The callback in a trace. Calls that are alike compare equal, so that they compile once."""

    box: BlackBox
    template: Template
    given: tuple[jax.ShapeDtypeStruct, ...]  # the shapes and types of the arguments
    tree: PyTreeDef  # this and the next: of the result
    likes: tuple[jax.ShapeDtypeStruct, ...]

    @functools.cached_property
    def _key(self) -> Hashable:
        function = freeze(self.box.function), id(self.box)
        return function, freeze(tuple(self.template)), self.given, self.tree, self.likes

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Call) and other._key == self._key

    @property
    def eps(self) -> float:
        """The relative error of the results."""
        coarsest = max(float(jnp.finfo(x.dtype).eps) for x in self.likes)
        return coarsest**_TRUSTED if self.box.accuracy is None else max(self.box.accuracy, coarsest)

    def __call__(self, *words: AnyArray) -> Leaves:
        box = self.box
        results = [np.full(x.shape, np.nan, x.dtype) for x in self.likes]
        with box.lock:
            token = _lent.set(box.taken)
            try:
                results = results if box.error else self._results(words)
            except BaseException as error:
                if not box.taken:  # the caller compiled this, and gets JAX's own error
                    raise
                box.error = error
            finally:
                _lent.reset(token)
        return [_as_words(x) for x in results]

    def _results(self, words: tuple[AnyArray, ...]) -> Leaves:
        arrays = [_from_words(np.asarray(x), like) for x, like in zip(words, self.given, strict=True)]
        tree, results = self.box.evaluate(self.template, arrays)
        pairs = list(zip(results, self.likes, strict=False))
        fitting = all(x.shape == like.shape or (x.ndim == 0 and np.isnan(x)) for x, like in pairs)
        if tree != self.tree or not fitting:
            raise ValueError(
                f"{self.box!r} returned the shapes {[x.shape for x in results]}, but at first "
                f"{[x.shape for x in self.likes]}. Pad its result with NaN where it ends early."
            )
        return [np.broadcast_to(x, like.shape).astype(like.dtype, casting="same_kind") for x, like in pairs]


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _called_back(call: Call, arrays: Leaves) -> Leaves:
    shapes = [jax.eval_shape(_as_words, x) for x in call.likes]
    words = jax.pure_callback(call, shapes, *map(_as_words, arrays), vmap_method="sequential")
    return list(map(_from_words, words, call.likes))


@_called_back.defjvp
def _refuse_derivative(call: Call, *_: Any) -> Any:
    """JAX would take words to have a derivative of zero."""
    raise TypeError(f"{call.box!r} has no derivative of its own; a problem differences it by the unknowns.")


def calls_in(function: Function) -> list[Call]:
    if "pure_callback" not in function.primitives:
        return []
    steps = (x for x in equations(function.closed) if x.primitive.name == "pure_callback")
    callbacks = (getattr(x.params["callback"], "callback_func", None) for x in steps)
    return [x for x in callbacks if isinstance(x, Call)]


@contextlib.contextmanager
def deferring_errors(boxes: frozenset[BlackBox]) -> Iterator[None]:
    """Within it, a program runs on with NaN after one of these has raised. At its end, that is raised.

    It waits until no other thread is within it for any of them.
    """
    with contextlib.ExitStack() as stack:
        for box in sorted(boxes - _lent.get(), key=id):  # in one order, lest two threads wait for each other
            stack.enter_context(box.turn)
        for box in boxes:
            stack.callback(setattr, box, "taken", box.taken)
            stack.callback(setattr, box, "error", None)
            box.taken = boxes | _lent.get()
        try:
            yield
        finally:
            if errors := [box.error for box in boxes if box.error]:
                raise errors[0]  # whatever else was raised came of the NaN


def _signature(template: Template, arrays: Leaves) -> Hashable:
    return template.treedef, tuple(map(np.shape, arrays))


def _with_numbers(template: Template, arrays: Leaves) -> Template:
    """Python's own numbers are passed as they are, since one may be a count."""
    supply = iter(x if type(x) in (int, float) else ... for x in arrays)
    return template._replace(statics=tuple(next(supply) if x is ... else x for x in template.statics))


def _as_words(x: AnyArray) -> AnyArray:
    """A callback may run in a thread where 64-bit mode is off, so wide numbers travel in 32-bit words."""
    if x.dtype.itemsize < 8 or x.dtype == np.complex64:
        return x
    if isinstance(x, np.ndarray):
        return np.array(x, order="C")[..., None].view(np.uint32)
    parts = (x.real, x.imag) if x.dtype.kind == "c" else (x,)
    return jnp.concatenate([lax.bitcast_convert_type(part, np.uint32) for part in parts], axis=-1)


def _from_words(words: AnyArray, like: jax.ShapeDtypeStruct) -> AnyArray:
    if like.dtype.itemsize < 8 or like.dtype == np.complex64:
        return words
    if isinstance(words, np.ndarray):
        return np.ascontiguousarray(words).view(like.dtype)[..., 0]
    if like.dtype.kind != "c":
        return lax.bitcast_convert_type(words, like.dtype)
    return lax.complex(
        *(lax.bitcast_convert_type(x, real_dtype(like.dtype)) for x in jnp.split(words, 2, -1))
    )


# The derivative of a function that holds a black box


def differenced(
    root: Function, eps: float, real: np.dtype, consts: Leaves, u: Leaves, domain: Domain, *rest: PyTree
) -> PyTree:
    """`root(consts, u, *rest)`, with a derivative by finite differences within the bounds.

    Its results have the relative error `eps`. Residuals take forward differences where they can, since
    Gauss-Newton steps hardly feel their bias. One Jacobian serves both modes of differentiation and any
    number of directions.
    """
    residuals = isinstance(root.output, Evaluation) and root.output.residual is not None
    likes = root.args[0]

    def evaluate(x: Array, consts: Leaves, rest: PyTree) -> PyTree:
        return root(consts, unflatten_real(x, likes), *rest)

    @jax.custom_jvp
    def function(x: Array, consts: Leaves, rest: PyTree, domain: Domain) -> PyTree:
        return evaluate(x, consts, rest)

    def rule(primals: Any, tangents: Any) -> tuple[PyTree, PyTree]:
        x, consts, rest, domain = primals
        direction, *others, _ = tangents
        if not all(isinstance(t, SymbolicZero) for t in jax.tree.leaves(others)):
            raise TypeError("A blackbox is differenced only by the unknowns, so it has no derivative by p.")
        out = evaluate(x, consts, rest)
        here = flatten_real(_varying(out), real)

        def results(x: Array) -> Array:
            vector = flatten_real(_varying(evaluate(x, consts, rest)), real)
            if isinstance(out, Evaluation):
                checkpoint_name(vector[0], "optcompile.value")  # counted among `fevals`
            return vector

        region = Region(domain.low[0], domain.high[0], domain.sizes)
        norm = _largest_residual if residuals else jnp.abs  # each constraint has units of its own
        samples = Samples(results, x, here, region, eps, norm, purpose="forward" if residuals else "slope")
        # Where the function is NaN, a solver turns back without a derivative.
        slopes = jacobian_rows(samples, jnp.isfinite(here).any())
        direction = jnp.zeros_like(x) if isinstance(direction, SymbolicZero) else direction
        return out, _tangent(out, unflatten_real(direction @ slopes, _varying(out)))

    function.defjvp(rule, symbolic_zeros=True)
    x, low, high = (flatten_real(leaves, real) for leaves in (u, domain.low, domain.high))
    # Even NaN becomes a point within the bounds.
    inside = jnp.where(
        x >= low, jnp.where(x <= high, x, high), jnp.where(x < low, low, jnp.clip(0, low, high))
    )
    return function(inside, consts, rest, domain._replace(low=[low], high=[high]))


def _varying(out: PyTree) -> Leaves:
    return jax.tree.leaves((out.value, out.residual) if isinstance(out, Evaluation) else out)


def _tangent(out: PyTree, leaves: Leaves) -> PyTree:
    """Zero for the state and `aux`."""
    if not isinstance(out, Evaluation):
        return jax.tree.unflatten(jax.tree.structure(out), leaves)
    value, residual = jax.tree.unflatten(jax.tree.structure((out.value, out.residual)), leaves)
    zeros = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype if is_inexact(x) else jax.dtypes.float0), out)
    return zeros._replace(value=value, residual=residual)


def _largest_residual(results: Array) -> Array:
    """The residuals follow the value."""
    return largest_entry(results[1:])
