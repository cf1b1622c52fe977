"""Finite differences for the entries of a derivative that are not finite.

A value can be finite where automatic differentiation gives NaN, as for `(t / a) ** b` at `t = 0` or a norm at
zero.
"""

from collections.abc import Callable

from jax import lax

from optcompile.base.arrays import AnyArray
from optcompile.problem.finite_differences import Region, Samples, jacobian_rows

MOST_UNKNOWNS = 4096  # each costs two evaluations or more


def mended(
    derivative: AnyArray,
    function: Callable[[AnyArray], AnyArray],
    x: AnyArray,
    here: AnyArray,
    box: tuple[AnyArray, AnyArray] | None,
    eps: float,
) -> AnyArray:
    """`derivative`, which has a row for each unknown, with differences in place of what is not finite.

    `here` is `function(x)`. Unless that is finite, nothing is done.
    """
    finite = lax.is_finite(derivative)
    possible = lax.is_finite(here).all() & lax.is_finite(x).all()
    wanted = possible & ~finite.reshape(x.size, -1).all(1)
    rows = jacobian_rows(Samples(function, x, here, Region(*box or ()), eps), wanted)
    return lax.select(finite | ~possible, derivative, rows)
