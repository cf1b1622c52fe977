"""The derivative of a function that holds a black box, by finite differences within the bounds.

The steps are those of Nocedal and Wright, section 8.1. Residuals take forward differences, since Gauss-Newton
steps hardly feel their bias. An objective or a constraint takes three points, which are central where there
is room. One Jacobian serves both modes of differentiation and any number of directions.

A step that follows an unknown's size is too long for a narrow line at a large offset. Where residuals change
far more than usual they take three points too, and a second difference shows whether to shorten the step, as
in Gill, Murray, Saunders and Wright (1983).
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.custom_derivatives import SymbolicZero

from optcompile.base.arrays import Array, Leaves, PyTree, flatten_real, is_inexact, unflatten_real
from optcompile.problem.tracing import Domain, Evaluation, Function

_LEAST_SIZE = 1e-3  # of an unknown, relative to its start: one that passes zero still needs a step
_SENSITIVE = 1e3  # the change of the residuals, relative to them, over the relative step that made it
_LINEAR = 0.1  # the most by which the slopes to two points may differ, relative to the derivative
_SHORTER, _MOST_TRIES = 32, 3  # the last step is then about that for an exact function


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


class _Progress(NamedTuple):
    slopes: Array
    wanted: Array  # the unknowns that are still to do
    calls: Array  # made for the first of them: two for each length of step
    quotient: Array  # the difference quotient of the call before


def _places(x: Array, low: Array, high: Array, size: Array) -> Array:
    """Two for each unknown: on both sides of it if there is room, and else on the side with more."""
    above, below = high - x, x - low
    step = jnp.where(above >= below, jnp.minimum(size, above / 2), -jnp.minimum(size, below / 2))
    moves = jnp.where(
        jnp.minimum(above, below) >= size, jnp.stack([size, -size]), jnp.stack([step, 2 * step])
    )
    return jnp.clip(x + moves, low, high)


def _slopes(
    change: Callable[[Array], Array], x: Array, here: Array, domain: Domain, eps: float, central: bool
) -> Array:
    """A row for each unknown. That of one which is held is zero, and takes no call."""
    (low,), (high,), relative_step = domain.low, domain.high, eps ** (1 / 3 if central else 1 / 2)
    size, axes = jnp.maximum(jnp.abs(x), domain.sizes) * relative_step, jnp.arange(x.size)

    def norm(vector: Array) -> Array:
        """Of the residuals, which follow the value."""
        return jnp.abs(jnp.nan_to_num(vector[1:], nan=0)).max(initial=0)

    def call(old: _Progress) -> _Progress:
        index, (tries, side) = jnp.argmax(old.wanted), jnp.divmod(old.calls, 2)
        places = _places(x, low, high, size / _SHORTER**tries)[:, index]
        offsets, second = places - x[index], side == 1
        difference = change(jnp.where(axes == index, places[side], x))
        quotient = difference / offsets[side]
        parabola = (offsets[1] * old.quotient - offsets[0] * quotient) / (offsets[1] - offsets[0])
        row, done = parabola, second
        if not central:
            linear = second & (norm(quotient - old.quotient) < _LINEAR * norm(parabola))
            # Noise bends every step, and then the longest is best.
            better = (linear | (old.calls == 1)) & jnp.isfinite(parabola)
            row = jnp.where(old.calls == 0, quotient, jnp.where(better, parabola, old.slopes[index]))
            usual = (old.calls == 0) & (norm(difference) <= _SENSITIVE * relative_step * norm(here))
            done = usual | linear | (old.calls == 2 * _MOST_TRIES - 1)
        calls = jnp.where(done, 0, old.calls + 1)
        return _Progress(old.slopes.at[index].set(row), old.wanted.at[index].set(~done), calls, quotient)

    near, far = _places(x, low, high, size)
    # Where the function is NaN, a solver turns back without a derivative.
    wanted = (near != x) & (far != near) & jnp.isfinite(far) & jnp.isfinite(here).any()
    start = _Progress(jnp.zeros((x.size, here.size), x.dtype), wanted, np.int32(0), jnp.zeros_like(here))
    return lax.while_loop(lambda now: now.wanted.any(), call, start).slopes
