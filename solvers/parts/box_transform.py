"""A smooth map of all space onto the box, so that a search that compares values need not know of bounds.

It is the identity, except within a margin of each bound, where it turns back along a parabola. A minimum on a
bound thus becomes a smooth minimum, and nothing presses a simplex or a population flat against it. The idea
is that of the boundary transformation in Hansen's CMA-ES. Here the parabola dips just past the bound and is
cut off, so that the bound itself is reached exactly.
"""

import jax.numpy as jnp

from optcompile.base.arrays import AnyArray
from optcompile.core import Objective

_WIDEST_MARGIN = 0.05  # of the box


def margins(objective: Objective, steps: AnyArray) -> AnyArray:
    """The margins for a search that starts with steps of this length."""
    if not objective.bounded:
        return steps
    width = objective.upper - objective.lower
    return jnp.where(width > 0, jnp.minimum(jnp.abs(steps), _WIDEST_MARGIN * width), 1)


def fold(objective: Objective, margin: AnyArray, x: AnyArray) -> AnyArray:
    """The unknowns for the search's coordinates `x`."""
    if not objective.bounded:
        return x
    lower, upper, dip = objective.lower, objective.upper, objective.eps**0.5
    first, last = lower - margin, upper + margin  # the turning points
    beyond = jnp.maximum(first - x, x - last) % (2 * (last - first))
    beyond = jnp.minimum(beyond, 2 * (last - first) - beyond)
    x = jnp.where(x < first, first + beyond, jnp.where(x > last, last - beyond, x))

    def inset(distance: AnyArray) -> AnyArray:
        return margin * ((1 + dip) * (distance / (2 * margin)) ** 2 - dip)

    u = jnp.where(x > upper - margin, upper - inset(last - x), x)
    return jnp.clip(jnp.where(x < lower + margin, lower + inset(x - first), u), lower, upper)


def unfold(objective: Objective, margin: AnyArray, u: AnyArray) -> AnyArray:
    """Coordinates that `fold` takes to `u`."""
    if not objective.bounded:
        return u
    lower, upper, dip = objective.lower, objective.upper, objective.eps**0.5

    def distance(inset: AnyArray) -> AnyArray:
        return 2 * margin * jnp.sqrt((inset / margin + dip) / (1 + dip))

    x = jnp.where(u > upper - margin, upper + margin - distance(upper - u), u)
    return jnp.where(u < lower + margin, lower - margin + distance(u - lower), x)
