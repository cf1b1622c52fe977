"""A step along the constraints, in a direction that has no positive curvature to speak of.

The inertia correction keeps Newton's method from following such a direction. At a saddle it would not move
at all, and along an endless valley it would crawl. Compare Moré and Sorensen, "On the use of directions of
negative curvature in a modified Newton method", Mathematical Programming 16 (1979).

No curvature tells an inflection from a minimum. So from a stationary point the ray is searched for a lower
value whatever its slope and curvature, first downhill and then the other way.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from optcompile.base.arrays import AnyArray
from optcompile.base.hashing import jitter
from optcompile.base.trees import dot, inf_norm
from optcompile.core import Objective
from optcompile.core.tolerances import relative
from optcompile.solvers.parts.newton_system import Factorised, System, flattest_direction

RAYS = 2  # from a stationary point: one each way
_GROWTH = 100.0  # of the unknowns, in one step along a slope
_ROUNDINGS = 64  # of its terms, below which a curvature is not known
_ASYMMETRY = 1e-4  # of a seed: a gradient has no part in a direction of symmetry
_BENDING = 0.1  # how far a constraint may bend away from the ray, over the ray's length


class Ray(NamedTuple):
    step: AnyArray
    useful: AnyArray  # whether it is to be searched
    least_reduction: AnyArray  # that proves it to be a way down
    bending: AnyArray  # that each constraint may have, for a scaled step of one

    @classmethod
    def none(cls, system: System) -> "Ray":
        return cls(
            step=jnp.zeros_like(system.scales),
            useful=np.False_,
            least_reduction=jnp.zeros_like(system.cost),
            bending=jnp.zeros_like(system.relaxed),
        )


def flattest(
    objective: Objective,
    system: System,
    factorised: Factorised,
    u: AnyArray,
    gradient: AnyArray,
    rounding: AnyArray,
    resting: AnyArray,
    stationary: AnyArray,
    uphill: AnyArray,
) -> Ray:
    """The ray from `u`, where the Lagrangian has this `gradient` and the value this `rounding`.

    Where the iterates are `resting`, or even `stationary`, the gradient does not show the way.
    """
    size = len(u)
    scales, sizes = system.scales[:size], system.sizes[:size]
    steepest = sizes * gradient[:size]
    random = jitter(u, jnp.where(stationary, 0, objective.iteration))  # both ways must be along one line
    seed = jnp.where(resting, random, steepest + _ASYMMETRY * inf_norm(steepest) * random)
    direction = flattest_direction(system, factorised, seed * sizes)
    slope = dot(gradient, direction)
    direction = jnp.where((slope > 0) != (stationary & uphill), -direction, direction)

    move = direction[:size]
    curvature = dot(move, system.hessian.dot(move))
    terms = dot(lax.abs(move), system.hessian.map(jnp.abs).dot(lax.abs(move)))
    concave = curvature < -(objective.eps**0.5) * terms
    length = jnp.where(resting, 1, _GROWTH) / relative(move, lax.max(scales, lax.abs(u)))
    noise = _ROUNDINGS * objective.eps * terms
    # Beyond this, the curvature or its rounding outweighs the slope.
    limit = lax.abs(slope) / jnp.maximum(curvature, noise)
    length = jnp.where(concave | stationary, length, jnp.fmin(length, limit))
    sloping = ~resting & (length * lax.abs(slope) > rounding)
    # Without a shift, only a constraint or a bound can have made up for a curvature that is negative.
    held = concave & (factorised.shift == 0)
    # Newton's method is still closing in on a flat minimum, and would gain this much.
    remaining = jnp.where(stationary & (curvature > noise), lax.abs(slope) * limit, 0)
    slopes = system.jacobian.scaled(columns=scales).row_maxima()
    return Ray(
        step=length * direction,
        useful=(concave | sloping | stationary) & ~held & lax.is_finite(length),
        least_reduction=rounding + 2 * remaining,
        bending=jnp.where(slopes > 0, _BENDING * slopes, np.inf),
    )
