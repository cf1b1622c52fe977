"""The derivative of a function that holds a black box, by finite differences within the bounds.

The steps are those of Nocedal and Wright, section 8.1. Residuals take forward differences, since Gauss-Newton
steps hardly feel their bias. An objective or a constraint takes three points, which are central where there
is room. One Jacobian serves both modes of differentiation and any number of directions.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.custom_derivatives import SymbolicZero

from optcompile.base.arrays import Array, Leaves, PyTree, flatten_real, is_inexact, unflatten_real
from optcompile.problem.tracing import Domain, Evaluation, Function

_LEAST_SIZE = 1e-3  # of an unknown, relative to its start: one that passes zero still needs a step


def least_sizes(u0: Leaves, real: np.dtype) -> Array:
    """The least size of each real unknown, for a `Domain`."""
    start = np.abs(flatten_real(list(map(np.asarray, u0)), real, np))
    return _LEAST_SIZE * np.where(start == 0, 1, start)


def differenced(
    root: Function, eps: float, real: np.dtype, consts: Leaves, u: Leaves, domain: Domain, *rest: PyTree
) -> PyTree:
    """`root(consts, u, *rest)`, whose results have the relative error `eps`."""
    central = not isinstance(root.output, Evaluation) or root.output.residual is None
    likes = root.args[0]

    def evaluate(x: Array, consts: Leaves, rest: PyTree) -> PyTree:
        return root(consts, unflatten_real(x, likes), *rest)

    @jax.custom_jvp
    def function(x: Array, consts: Leaves, rest: PyTree, domain: Domain) -> PyTree:
        return evaluate(x, consts, rest)

    def rule(primals: Any, tangents: Any) -> tuple[PyTree, PyTree]:
        (x, consts, rest, domain), (direction, *others, _) = primals, tangents
        if not all(isinstance(t, SymbolicZero) for t in jax.tree.leaves(others)):
            raise TypeError("A blackbox is differenced only by the unknowns, so it has no derivative by p.")
        out = evaluate(x, consts, rest)
        here = flatten_real(_varying(out), real)

        def change(x: Array) -> Array:
            vector = flatten_real(_varying(evaluate(x, consts, rest)), real)
            if isinstance(out, Evaluation):
                checkpoint_name(vector[0], "optcompile.value")  # counted among `fevals`
            return vector - here

        slopes = _slopes(change, x, here, domain, eps, central)
        direction = jnp.zeros_like(x) if isinstance(direction, SymbolicZero) else direction
        return out, _tangent(out, unflatten_real(direction @ slopes, _varying(out)))

    function.defjvp(rule, symbolic_zeros=True)
    x, (low, high) = flatten_real(u, real), _limits(domain, real)
    inside = jnp.where(
        x >= low, jnp.where(x <= high, x, high), jnp.where(x < low, low, jnp.clip(0, low, high))
    )
    return function(inside, consts, rest, domain._replace(low=[low], high=[high]))


def _limits(domain: Domain, real: np.dtype) -> tuple[Array, Array]:
    return flatten_real(domain.low, real), flatten_real(domain.high, real)


def _varying(out: PyTree) -> Leaves:
    return jax.tree.leaves((out.value, out.residual) if isinstance(out, Evaluation) else out)


def _tangent(out: PyTree, leaves: Leaves) -> PyTree:
    """Zero for the state and `aux`."""
    if not isinstance(out, Evaluation):
        return jax.tree.unflatten(jax.tree.structure(out), leaves)
    value, residual = jax.tree.unflatten(jax.tree.structure((out.value, out.residual)), leaves)
    zeros = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype if is_inexact(x) else jax.dtypes.float0), out)
    return zeros._replace(value=value, residual=residual)


def _slopes(
    change: Callable[[Array], Array], x: Array, here: Array, domain: Domain, eps: float, central: bool
) -> Array:
    """A row for each unknown. That of one which is held is zero, and takes no call."""
    (low,), (high,), order = domain.low, domain.high, 2 if central else 1
    size = jnp.maximum(jnp.abs(x), domain.sizes) * eps ** (1 / (order + 1))
    above, below = high - x, x - low
    upwards = (above >= order * size) | (above >= below)
    step = jnp.where(upwards, jnp.minimum(size, above / order), -jnp.minimum(size, below / order))
    both = jnp.minimum(above, below) >= size
    moves = [jnp.where(both, size, step), jnp.where(both, -size, 2 * step)] if central else [step]
    places = jnp.clip(x + jnp.stack(moves), low, high)
    offsets, axes = places - x, jnp.arange(x.size)
    weights = 1 / offsets
    if central:  # of the parabola through the three points
        weights *= offsets[::-1] / (offsets[::-1] - offsets)

    def add(state: tuple[Array, Array]) -> tuple[Array, Array]:
        slopes, wanted = state
        side, index = jnp.divmod(jnp.argmax(wanted), x.size)
        term = weights[side, index] * change(jnp.where(axes == index, places[side], x))
        return slopes.at[index].add(term), wanted.at[side * x.size + index].set(False)

    # Where the function is NaN, a solver turns back without a derivative.
    wanted = jnp.broadcast_to(jnp.isfinite(weights).all(0) & jnp.isfinite(here).any(), offsets.shape).ravel()
    return lax.while_loop(
        lambda state: state[1].any(), add, (jnp.zeros((x.size, here.size), x.dtype), wanted)
    )[0]
