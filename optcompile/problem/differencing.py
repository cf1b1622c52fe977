"""The derivative of a function that holds a black box, by finite differences within the bounds.

Residuals take forward differences where they can, since Gauss-Newton steps hardly feel their bias. One
Jacobian serves both modes of differentiation and any number of directions.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name
from jax.custom_derivatives import SymbolicZero

from optcompile.base.arrays import AnyArray, Leaves, PyTree, flatten_real, is_inexact, unflatten_real
from optcompile.problem.finite_differences import LEAST_SIZE, Region, Samples, jacobian_rows, largest_entry
from optcompile.problem.tracing import Domain, Evaluation, Function


def least_sizes(u0: Leaves, real: np.dtype) -> AnyArray:
    """The least size of each real unknown, for a `Domain`."""
    start = np.abs(flatten_real(list(map(np.asarray, u0)), real, np))
    return LEAST_SIZE * np.where(start == 0, 1, start)


def differenced(
    root: Function, eps: float, real: np.dtype, consts: Leaves, u: Leaves, domain: Domain, *rest: PyTree
) -> PyTree:
    """`root(consts, u, *rest)`, whose results have the relative error `eps`."""
    residuals = isinstance(root.output, Evaluation) and root.output.residual is not None
    likes = root.args[0]

    def evaluate(x: AnyArray, consts: Leaves, rest: PyTree) -> PyTree:
        return root(consts, unflatten_real(x, likes), *rest)

    @jax.custom_jvp
    def function(x: AnyArray, consts: Leaves, rest: PyTree, domain: Domain) -> PyTree:
        return evaluate(x, consts, rest)

    def rule(primals: Any, tangents: Any) -> tuple[PyTree, PyTree]:
        (x, consts, rest, domain), (direction, *others, _) = primals, tangents
        if not all(isinstance(t, SymbolicZero) for t in jax.tree.leaves(others)):
            raise TypeError("A blackbox is differenced only by the unknowns, so it has no derivative by p.")
        out = evaluate(x, consts, rest)
        here = flatten_real(_varying(out), real)

        def results(x: AnyArray) -> AnyArray:
            vector = flatten_real(_varying(evaluate(x, consts, rest)), real)
            if isinstance(out, Evaluation):
                checkpoint_name(vector[0], "optcompile.value")  # counted among `fevals`
            return vector

        region = Region(domain.low[0], domain.high[0], domain.sizes)
        norm = _largest_residual if residuals else jnp.abs  # each constraint has units of its own
        samples = Samples(results, x, here, region, eps, norm, "forward" if residuals else "slope")
        # Where the function is NaN, a solver turns back without a derivative.
        slopes = jacobian_rows(samples, jnp.isfinite(here).any())
        direction = jnp.zeros_like(x) if isinstance(direction, SymbolicZero) else direction
        return out, _tangent(out, unflatten_real(direction @ slopes, _varying(out)))

    function.defjvp(rule, symbolic_zeros=True)
    x, (low, high) = flatten_real(u, real), _limits(domain, real)
    inside = jnp.where(
        x >= low, jnp.where(x <= high, x, high), jnp.where(x < low, low, jnp.clip(0, low, high))
    )
    return function(inside, consts, rest, domain._replace(low=[low], high=[high]))


def _limits(domain: Domain, real: np.dtype) -> tuple[AnyArray, AnyArray]:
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


def _largest_residual(results: AnyArray) -> AnyArray:
    """The residuals follow the value."""
    return largest_entry(results[1:])
