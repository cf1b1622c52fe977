"""Trace the user's own functions, on the pytrees that they expect, and check what they return."""

import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optcompile.base.arrays import AnyArray, Leaves, PyTree, cast, flatten_real, is_inexact, unflatten_real
from optcompile.base.context import precision, x64_enabled
from optcompile.base.ordering import check_order, map_in_order
from optcompile.problem import jacobian
from optcompile.problem.afresh import eagerly
from optcompile.problem.blackbox import UnknownShapeError, calls_in
from optcompile.problem.broadcasting import crossed_column
from optcompile.problem.conversion import numeric_shape
from optcompile.problem.inputs import as_array, as_arrays
from optcompile.problem.jaxprs import parts_of
from optcompile.problem.operands import Roots, is_operand, narrowing_loss
from optcompile.problem.restacking import restacked
from optcompile.problem.template import Raveling, Template
from optcompile.problem.ties import Ties
from optcompile.problem.tracing import Evaluation, Function, call_user


@dataclasses.dataclass(frozen=True)
class Caller:
    """Calls the functions among a problem's `given` arguments with lists of arrays.

    Attributes:
        start: Gives `(u, p, state)` within the bounds. A black box learns its shape from a call there.
        anew: Whether it must learn that even if it knows it already.
        types: In which the functions see the arrays of `p`.
    """

    given: Mapping[str, Any]
    name: str  # of the objective or the residual among them
    unknowns: Raveling
    p: Template
    state: Template | None
    real: np.dtype
    ties: Ties | None = None
    start: Callable[[], tuple[Leaves, ...]] | None = None
    anew: bool = False
    types: Sequence[Any] = ()

    def traced(self, u: Leaves, p: Leaves, state: Leaves) -> Roots:
        """The traces for arguments of these shapes and types."""
        args = u, p, state
        roots = {"f": self._traced(self._residual if "loss" in self.given else self._objective, args)}
        if self.given["grad"] is not None:
            roots["grad"] = self._traced(self._grad, args)
        if self.given["cons"] is not None:
            roots["cons"] = self._traced(self._cons, args)
        if self.given.get("jac") is not None:
            roots["jac"] = self._traced(functools.partial(self._jac, roots["f"].output.residual), args)
        if ties := self.ties:
            roots["tied"] = Function(lambda u, *_: ties.values(u, self.real), args)
        if "hessp" in self.given:
            roots["hessp"] = Function(self._hessp, (*args, u))
        for root in roots.values() if self.unknowns.joined else ():
            root.rewrite(restacked)
        return roots

    def check(self, roots: Roots) -> None:
        """Refuse traces whose shapes or constants are unlikely to be what the user meant."""
        if n := crossed_column(roots["f"]):
            raise ValueError(
                f"In {self.name}, a column of shape ({n}, 1) meets a vector of shape ({n},), which pairs "
                f"each element with each: {n * n:,} terms. Flatten the column with `.ravel()`; or, if that "
                f"is meant, make it with `[:, None]` within {self.name}."
            )
        for name, root in ((self.name, roots["f"]), ("cons", roots.get("cons"))):
            if root and not x64_enabled() and _constants(root):
                self._check_closure(name, root)

    def _check_closure(self, name: str, root: Function) -> None:
        """JAX narrows closed-over arrays in silence. A trace in 64 bits shows them as they were."""

        def call(*args: Leaves) -> None:
            self._call(name, *args)

        wide = []
        with precision(True), contextlib.suppress(Exception):  # it may need 32 bits
            wide = _constants(Function(call, root.args))
        for array in wide:
            if array.itemsize == 8 and (loss := narrowing_loss(array, np.dtype(np.float32))):
                raise ValueError(f"An array of shape {array.shape} that {name} closes over {loss}")

    def _traced(self, fn: Callable[..., PyTree], args: tuple[Leaves, ...]) -> Function:
        with contextlib.suppress(UnknownShapeError):
            function = Function(fn, args)
            if not (self.anew and calls_in(function)):
                return function
        if self.start is not None:
            with eagerly():
                start = jax.tree.map(first_batch, self.start(), args)
                fn(*jax.tree.map(jnp.asarray, start))
        return Function(fn, args)

    def _arguments(self, u: Leaves, p: Leaves) -> tuple[PyTree, PyTree]:
        """As the user's functions take them."""
        return self.unknowns.fill(self.ties(u) if self.ties else u), self.p.fill(map(cast, p, self.types))

    def _call(self, name: str, u: Leaves, p: Leaves, state: Leaves) -> Any:
        fn, (first, data) = self.given[name], self._arguments(u, p)
        last = () if self.state is None else (self.state.fill(state),)
        forms = [last, ()] if last and name != self.name else [last]  # only the objective must take the state
        for rest in forms:
            needs_no_data = self.given["p"] is None or (name == "cons" and not _accepts(fn, 2))
            if needs_no_data and _accepts(fn, 1 + len(rest)):
                return call_user(name, fn, first, *rest)
            if _accepts(fn, 2 + len(rest), unknown=rest is forms[-1]):
                return call_user(name, fn, first, data, *rest)
        raise TypeError(
            f"{name} must take ({'u, p, state' if forms[-1] else 'u, p'}); put further data in p."
        )

    def _evaluate(self, u: Leaves, p: Leaves, state: Leaves) -> Evaluation:
        """What the objective or the residual returned, as `value`, with the new state and `aux` split off."""
        result, has_aux = self._call(self.name, u, p, state), self.given["has_aux"]
        items = ["value"] + ["new_state"] * (self.state is not None) + ["aux"] * has_aux
        if len(items) == 1:
            return Evaluation(result, state)
        if not isinstance(result, tuple | list) or len(result) != len(items):
            raise TypeError(
                f"With {'has_aux=True' if has_aux else 'state'}, {self.name} must return "
                f"({', '.join(items)}), but it returned {jax.tree.structure(result)}."
            )
        if self.state is not None:
            template, new = Template.split(result[1], is_operand)
            shapes = [x.shape for x in state]
            if template.treedef != self.state.treedef or list(map(jnp.shape, new)) != shapes:
                raise TypeError(
                    f"{self.name} must return a new state with the structure and shapes of state."
                )
            state = [_cast_state(x, before.dtype) for x, before in zip(new, state, strict=True)]
        return Evaluation(result[0], state, result[-1] if has_aux else None)

    def _objective(self, *args: Leaves) -> Evaluation:
        out = self._evaluate(*args)
        return out._replace(value=_scalar(out.value))

    def _residual(self, *args: Leaves) -> Evaluation:
        out = self._evaluate(*args)
        residual = map_in_order(lambda x: x if is_inexact(x) else x.astype(self.real), as_arrays(out.value))
        if not sum(leaf.size for leaf in jax.tree.leaves(residual)):
            raise ValueError("residual returned nothing; return an array with one entry for each data point.")
        return out._replace(value=None, residual=residual)

    def _grad(self, u: Leaves, *rest: Leaves) -> Leaves:
        result, likes = self._call("grad", u, *rest), self.unknowns.likes
        check_order("grad", result, self.unknowns.tree, "return a dict shaped like u0")
        leaves = jax.tree.leaves(result, is_leaf=lambda node: numeric_shape(node) is not None)
        leaves = [jnp.asarray(x) for x in leaves if is_operand(x) or isinstance(x, list | tuple)]
        if (found := [x.shape for x in leaves]) != (wanted := [x.shape for x in likes]):
            raise ValueError(f"grad must return arrays shaped like u0, {wanted}, but returned {found}.")
        grad = self.unknowns.join(cast(g, x.dtype) for g, x in zip(leaves, likes, strict=True))
        if self.ties is None:
            return grad
        return unflatten_real(self.ties.pulled_back(u, flatten_real(grad, self.real)[:, None])[:, 0], u)

    def _jac(self, residual: PyTree, u: Leaves, *rest: Leaves) -> AnyArray:
        given = self._call("jac", u, *rest)
        columns = jacobian.read_columns(given, residual, self.unknowns.tree, self.real)
        return self.ties.pulled_back(u, columns) if self.ties else columns

    def _cons(self, *args: Leaves) -> PyTree:
        result = as_arrays(self._call("cons", *args))
        leaves = jax.tree.leaves(result)
        if not sum(x.size for x in leaves) or any(x.dtype.kind in "bc" for x in leaves):
            raise TypeError(
                "cons must return real numbers, not comparisons; put the limits in lcons and ucons."
            )
        return result

    def _hessp(self, u: Leaves, p: Leaves, state: Leaves, v: Leaves) -> Leaves:
        product = call_user("hessp", self.given["hessp"], *self._arguments(u, p), v[0])
        return [jnp.asarray(product, self.real).reshape(v[0].shape)]


def first_batch(array: AnyArray, like: AnyArray) -> AnyArray:
    """Of `Minibatches`, or of a block of a `Stream`. Any other array is itself."""
    array = array[0] if array.ndim > like.ndim else array
    return array if array.shape == like.shape else array[: like.shape[0]]


def _constants(function: Function) -> list[np.ndarray]:
    return [x for x in parts_of(function.closed) if isinstance(x, np.ndarray) and x.size > 1]


def _accepts(fn: Callable[..., Any], count: int, unknown: bool = False) -> bool:
    try:
        inspect.signature(fn).bind(*[None] * count)
    except TypeError:
        return False
    except ValueError:  # a built-in without a signature
        return unknown
    return True


def _cast_state(new: Any, dtype: Any) -> AnyArray:
    new = new if isinstance(new, jax.Array) else jnp.asarray(new)
    if new.dtype != dtype and jnp.issubdtype(new.dtype, jnp.inexact) != jnp.issubdtype(dtype, jnp.inexact):
        raise TypeError(
            f"state holds {dtype} where the objective returns {new.dtype}; start it as {new.dtype}."
        )
    return cast(new, dtype)


def _scalar(result: Any) -> AnyArray:
    if not is_operand(result):
        raise TypeError(
            f"f must return a scalar, but returned {type(result).__name__}. For extra outputs pass "
            "has_aux=True; for residuals use LeastSquaresProblem."
        )
    value = as_array(result)
    if value.size != 1:
        raise TypeError(
            f"f must return a scalar, but returned shape {value.shape}. Sum it, or, if these are residuals, "
            "use LeastSquaresProblem."
        )
    if value.dtype.kind in "bc":
        raise TypeError(f"f must return a real number, not {value.dtype}; use `jnp.abs` or `jnp.real`.")
    return value.reshape(()) if value.ndim else value
