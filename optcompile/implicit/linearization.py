"""The derivative of a function that holds a gradient, in a form that works forwards and in reverse."""

import contextlib
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from optcompile.base.arrays import Leaves, PyTree, flatten_real, is_inexact, spec, unflatten_real
from optcompile.problem.fingerprint import equations
from optcompile.problem.finite_differences import LEAST_SIZE, Region, Samples, estimate_along, largest_entry

Smooth = Callable[[Array, Leaves], PyTree]  # of the unknowns, as a real vector, and of some data

_UNSUPPORTED = (TypeError, ValueError, RuntimeError, AssertionError)  # what JAX and Equinox raise


class Neighbourhood(NamedTuple):
    """Where differences may be taken."""

    lower: Array
    upper: Array
    typical: Array  # size of each unknown
    eps: float


def linearized(fn: Smooth, x: Array, data: Leaves, around: Neighbourhood, masked: bool) -> Smooth:
    """The linear map from changes in `x` and `data` to changes in the result of `fn`.

    It is JAX's own where that can be transposed. Otherwise it is a matrix with a column for each number in
    `x` and `data`: from forward mode, or from differences where `fn` has no derivative at all.
    """

    def exact(x: Array, data: Leaves) -> Smooth:
        linear = jax.linearize(fn, x, data)[1]
        if masked:  # a masked residual's tangent is dropped, but in reverse its zero would meet NaN data
            linear = jax.tree.map(lambda x: jnp.where(x != x, 1, x) if is_inexact(x) else x, linear)
        return linear

    def both_ways(*args: PyTree) -> PyTree:
        linear = exact(*args)
        return jax.linear_transpose(linear, *args)(linear(*args))

    forward = _is_traceable(lambda *args: jax.jvp(fn, args, args), x, data)
    if forward and _is_traceable(both_ways, x, data):
        return exact(x, data)
    return _by_columns(fn, x, data, around, forward)


def _is_traceable(fn: Callable[..., PyTree], *args: PyTree) -> bool:
    with contextlib.suppress(*_UNSUPPORTED):
        closed = jax.make_jaxpr(fn)(*jax.tree.map(spec, args))
        # Forward mode through a `custom_vjp` traces to this primitive, and fails only when lowered.
        return all(equation.primitive.name != "custom_lin" for equation in equations(closed))
    return False


def _by_columns(fn: Smooth, x: Array, data: Leaves, around: Neighbourhood, forward: bool) -> Smooth:
    inputs = [x, *data]
    outputs, tree = jax.tree.flatten(jax.eval_shape(fn, x, data))
    point = flatten_real(inputs, x.dtype)

    def flat(point: Array) -> Array:
        first, *rest = unflatten_real(point, inputs)
        return flatten_real(jax.tree.leaves(fn(first, rest)), x.dtype)

    def tangent(index: Array) -> Array:
        return jax.jvp(flat, (point,), (jnp.zeros_like(point).at[index].set(1),))[1]

    column = tangent if forward else _differences(flat, point, around, outputs[0].size)
    columns = lax.map(column, jnp.arange(point.size))

    def linear(dx: Array, changes: Leaves) -> PyTree:
        change = flatten_real([dx, *changes], x.dtype) @ columns
        return jax.tree.unflatten(tree, unflatten_real(change, outputs))

    return linear


def _differences(
    fn: Callable[[Array], Array], point: Array, around: Neighbourhood, checked: int
) -> Callable[[Array], Array]:
    """A column by differences. Its first `checked` entries choose the step."""
    count = around.typical.size

    def padded(known: Array, rest: float) -> Array:
        return jnp.pad(known, (0, point.size - count), constant_values=rest)

    movable = padded(around.lower < around.upper, False)
    region = Region(
        low=jnp.where(movable, padded(around.lower, 0), -np.inf),
        high=jnp.where(movable, padded(around.upper, 0), np.inf),
        least_sizes=padded(LEAST_SIZE * around.typical, 0),
    )
    samples = Samples(fn, point, fn(point), region, around.eps, lambda x: largest_entry(x[:checked]))
    interior = movable & (region.low < point) & (point < region.high)

    def column(index: Array) -> Array:
        found = estimate_along(samples, jnp.zeros_like(point).at[index].set(1))
        return jnp.where(interior[index] & ~lax.is_finite(found.error), np.nan, found.slope)

    return column
