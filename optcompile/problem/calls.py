"""Trace the user's own functions, on the pytrees that they expect, and check what they return."""

import contextlib
import dataclasses
import functools
import inspect
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from optcompile.base.arrays import AnyArray, Leaves, PyTree, cast, flatten_real, is_inexact, unflatten_real
from optcompile.base.ordering import check_order, map_in_order
from optcompile.problem.blackbox import UnknownShapeError, calls_in
from optcompile.problem.conversion import as_array, as_arrays, numeric_shape
from optcompile.problem.jaxprs import restacked
from optcompile.problem.operands import Template, is_operand
from optcompile.problem.tracing import Evaluation, Function, Roots, call_user, eagerly
from optcompile.problem.unknowns import Raveling, Ties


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
    types: Sequence[np.dtype] = ()

    def traced(self, u: Leaves, p: Leaves, state: Leaves) -> Roots:
        """The traces for arguments of these shapes and types."""
        args = u, p, state
        roots = {"f": self._traced(self._residual if "loss" in self.given else self._objective, args)}
        if "misfit" in self.given:
            roots["misfit"] = self._traced(dataclasses.replace(self, name="misfit")._residual, args)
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
        if self.unknowns.joined:
            for root in roots.values():
                root.rewrite(restacked)
        return roots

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

    def call(self, name: str, u: Leaves, p: Leaves, state: Leaves) -> Any:
        """Call the function of this name, with as many of the arguments as it takes."""
        fn = self.given[name]
        unknowns, data = self._arguments(u, p)
        last = () if self.state is None else (self.state.fill(state),)
        forms = [last, ()] if last and name != self.name else [last]  # only the objective must take the state
        needs_no_data = self.given["p"] is None or (name == "cons" and not _accepts(fn, 2))
        for rest in forms:
            if needs_no_data and _accepts(fn, 1 + len(rest)):
                return call_user(name, fn, unknowns, *rest)
            if _accepts(fn, 2 + len(rest), unknown=rest is forms[-1]):
                return call_user(name, fn, unknowns, data, *rest)
        wanted = "u, p, state" if forms[-1] else "u, p"
        raise TypeError(f"{name} must take ({wanted}); put further data in p.")

    def _evaluate(self, u: Leaves, p: Leaves, state: Leaves) -> Evaluation:
        """What the objective or the residual returned, as `value`, with the new state and `aux` split off."""
        result = self.call(self.name, u, p, state)
        has_aux = self.given["has_aux"]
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
        result = self.call("grad", u, *rest)
        check_order("grad", result, self.unknowns.tree, "return a dict shaped like u0")
        leaves = jax.tree.leaves(result, is_leaf=lambda node: numeric_shape(node) is not None)
        leaves = [jnp.asarray(x) for x in leaves if is_operand(x) or isinstance(x, list | tuple)]
        found = [x.shape for x in leaves]
        wanted = [x.shape for x in self.unknowns.likes]
        if found != wanted:
            raise ValueError(f"grad must return arrays shaped like u0, {wanted}, but returned {found}.")
        grad = self.unknowns.join(cast(g, x.dtype) for g, x in zip(leaves, self.unknowns.likes, strict=True))
        if self.ties is None:
            return grad
        return unflatten_real(self.ties.pulled_back(u, flatten_real(grad, self.real)[:, None])[:, 0], u)

    def _jac(self, residual: PyTree, u: Leaves, *rest: Leaves) -> Array:
        given = self.call("jac", u, *rest)
        columns = _jacobian_columns(given, residual, self.unknowns.tree, self.real)
        return self.ties.pulled_back(u, columns) if self.ties else columns

    def _cons(self, *args: Leaves) -> PyTree:
        result = as_arrays(self.call("cons", *args))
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


def _accepts(fn: Callable[..., Any], count: int, unknown: bool = False) -> bool:
    try:
        inspect.signature(fn).bind(*[None] * count)
    except TypeError:
        return False
    except ValueError:  # a built-in without a signature
        return unknown
    return True


def _cast_state(new: Any, dtype: Any) -> Array:
    new = new if isinstance(new, jax.Array) else jnp.asarray(new)
    if new.dtype != dtype and jnp.issubdtype(new.dtype, jnp.inexact) != jnp.issubdtype(dtype, jnp.inexact):
        raise TypeError(
            f"state holds {dtype} where the objective returns {new.dtype}; start it as {new.dtype}."
        )
    return cast(new, dtype)


def _scalar(result: Any) -> Array:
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


def _jacobian_columns(given: PyTree, residual: PyTree, unknowns: PyTree, real: np.dtype) -> Array:
    """What `jac` returned, with a row for each real unknown and an entry for each real residual."""
    keyed = map_in_order(lambda _: unknowns, residual)
    check_order("jac", given, keyed, "return dicts of blocks, as `jax.jacobian` does")
    blocks, residuals, u = map(jax.tree.leaves, (as_arrays(given), residual, unknowns))
    whole = sum(r.size for r in residuals), sum(x.size for x in u)
    found = [x.shape for x in blocks]
    wanted = [r.shape + x.shape for r in residuals for x in u]
    if found == wanted:
        supply = iter(blocks)
        matrix = jnp.block([[next(supply).reshape(r.size, x.size) for x in u] for r in residuals])
    elif len(blocks) == 1 and (found[0] == whole or (1 in whole and found[0] == (max(whole),))):
        matrix = blocks[0].reshape(whole)
    else:
        other = "" if wanted == [whole] else f", or blocks of shapes {wanted} as `jax.jacobian` gives them"
        raise ValueError(
            f"jac must return a matrix with a row for each residual and a column for each unknown, of shape "
            f"{whole}{other}, but returned {found[0] if len(found) == 1 else found}."
        )

    def split(matrix: Array, leaves: Leaves) -> Iterator[tuple[Array, bool]]:
        """For each leaf, its columns of the matrix and whether it is complex."""
        for leaf, end in zip(leaves, itertools.accumulate(x.size for x in leaves), strict=True):
            yield matrix[:, end - leaf.size : end], leaf.dtype.kind == "c"

    columns = []
    for block, is_complex in split(matrix, u):  # by a complex unknown, the function is holomorphic
        columns += [block.T, 1j * block.T] if is_complex else [block.T]
    parts = []
    for block, is_complex in split(jnp.concatenate(columns), residuals):
        parts += [block.real, block.imag] if is_complex else [block.real]
    return cast(jnp.concatenate(parts, axis=1), real)
