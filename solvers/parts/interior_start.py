"""Where an interior-point method begins, and its scaling.

Newton steps do not depend on units, but the filter, the barrier parameter and the inertia correction do.
Magnitudes near one are left as they are, as in Wächter and Biegler (2006), section 3.8. That paper scales
only large gradients down; here small ones are scaled up too, and so are the unknowns.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax

from optcompile.base.arrays import AnyArray
from optcompile.base.trees import inf_norm
from optcompile.linalg.structure import Matrix
from optcompile.solvers.parts.barrier import Box
from optcompile.solvers.parts.filter_search import Trial

_SMALL, _LARGE = 0.1, 100.0  # the magnitudes between which nothing is scaled
_LARGE_UNKNOWN = 10.0  # an inertia correction treats all unknowns alike, so they must be nearer to one
_COLD_PUSH, _COLD_MU = 1e-2, 0.1  # the paper's
_WARM_PUSH, _WARM_MU = 1e-6, 1e-9


class Scaling(NamedTuple):
    scales: AnyArray  # of unknowns and slacks
    cost: AnyArray  # the scale of the objective


class Start(NamedTuple):
    scaling: Scaling
    slacks: AnyArray
    bound_multipliers: AnyArray
    mu: AnyArray


def interior(box: Box, u: AnyArray, warm: AnyArray) -> AnyArray:
    """The unknowns, moved off their bounds. One that is inside and small may be meant so."""
    box = box.part(slice(len(u)))
    u = jnp.clip(u, *box)
    inside = (box.lower < u) & (u < box.upper) & (u != 0)
    scales = _unknown_scale(_magnitudes(box, u))
    return box.pushed(u, jnp.where(inside, jnp.minimum(lax.abs(u), scales), scales), _push(warm, u))


def start(
    box: Box, here: Trial, multipliers: AnyArray, jacobian: Matrix, hessian: Matrix, warm: AnyArray
) -> Start:
    size, scaling = len(here.point.u), _scaling(box, here, jacobian, hessian)
    slacks = box.part(slice(size, None)).pushed(
        here.constraints, scaling.scales[size:], _push(warm, scaling.cost)
    )
    mu = jnp.where(warm, _WARM_MU, _COLD_MU).astype(scaling.cost.dtype)

    # A warm start has no multipliers for the bounds. Those that are met take up the Lagrangian's gradient.
    primal = here._replace(slacks=slacks).primal
    gradient = jnp.concatenate([here.point.grad + jacobian.tdot(multipliers), -multipliers])
    met = box.distances(primal) <= 2 * _WARM_PUSH * lax.max(lax.abs(primal), scaling.scales)
    pressing = jnp.maximum(jnp.where(met, box.signs * gradient, 0), box.central(primal, mu * scaling.cost))
    bound_multipliers = jnp.where(warm, pressing, scaling.cost / scaling.scales)
    return Start(scaling, slacks, jnp.where(box.present, bound_multipliers, 0), mu)


def _push(warm: AnyArray, like: AnyArray) -> AnyArray:
    return jnp.where(warm, _WARM_PUSH, _COLD_PUSH).astype(like.dtype)


def _scaling(box: Box, here: Trial, jacobian: Matrix, hessian: Matrix) -> Scaling:
    u, gradient, size = here.point.u, lax.abs(here.point.grad), len(here.point.u)
    # A small unknown is in small units, and not just near zero, if the functions are steep in it.
    slopes = gradient + jacobian.map(jnp.abs).tdot(jnp.ones_like(here.constraints))
    steep = jnp.where(u == 0, jnp.inf, lax.max(lax.abs(u), 1 / slopes))
    scales = _unknown_scale(lax.min(_magnitudes(box.part(slice(size)), u), steep))

    limits = jnp.stack(box.part(slice(size, None)))
    values = lax.max(lax.abs(here.constraints), jnp.where(lax.is_finite(limits), lax.abs(limits), 0).max(0))
    rows = _scale(jacobian.scaled(columns=scales).row_maxima(), values)
    cost = _scale(inf_norm(gradient * scales), inf_norm(hessian.diagonal() * scales**2))
    return Scaling(jnp.concatenate([scales, rows]), cost)


def _magnitudes(box: Box, u: AnyArray) -> AnyArray:
    """Of each unknown. One near zero is like the others, unless its bounds are narrower."""
    top = inf_norm(u)
    return lax.max(lax.abs(u), jnp.minimum(jnp.where(top > 0, jnp.minimum(top, 1), 1), box.upper - box.lower))


def _scale(magnitude: AnyArray, otherwise: AnyArray | float = 0.0) -> AnyArray:
    """One, unless the magnitude is large, or both it and its substitute are small."""
    magnitude = jnp.maximum(magnitude, jnp.minimum(otherwise, 1))
    return jnp.where((magnitude > 0) & (magnitude < _SMALL), magnitude, jnp.maximum(magnitude / _LARGE, 1))


def _unknown_scale(magnitude: AnyArray) -> AnyArray:
    return jnp.where((magnitude > _LARGE_UNKNOWN) | (magnitude < _SMALL) & (magnitude > 0), magnitude, 1)
