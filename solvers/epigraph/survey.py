"""The kinks near a point: which terms the problem rises with, and which of them lie at their kinks."""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from optcompile.base.arrays import int32
from optcompile.base.hashing import jitter
from optcompile.core import (
    Objective,
)
from optcompile.problem.epigraph import Terms
from optcompile.solvers.constraints import Box, violations

SURVEY = ("terms_of_kinks", "constraints")  # the functions that it needs

_SHARE = 0.5  # of a term's slope, which its pieces share to show what the problem may come to rise with


class Survey(NamedTuple):
    weights: Array  # as in `Terms`
    jumps: Array  # the slopes by the terms that have a kink within reach, and zero for the others


def survey(objective: Objective, x: Array, reach: Array, multipliers: Array | None = None) -> Survey:
    """From the terms at `x`, and this far to either side of it."""
    step = reach * jitter(x, int32(0))
    points = [x, objective.project(x - step), objective.project(x + step), x]
    terms = terms_at(objective, points, multipliers, shares=[0, 0, 0, _SHARE])
    slopes = terms.weights[:3]
    crossed = jnp.concatenate([~(leaders[1] & leaders[2]).any(0) for leaders in terms.leaders])
    # A weight that vanishes at the kink, as that of `abs(r) ** 2` does, leaves the slope continuous.
    persists = lax.abs(slopes).min(0) > lax.abs(slopes).max(0) / 2
    return Survey(weights=terms.weights[3], jumps=jnp.where(crossed & persists, slopes[0], 0))


def terms_at(
    objective: Objective,
    points: Sequence[Array],
    multipliers: Array | None = None,
    shares: Sequence[float] = (_SHARE,),
) -> Terms:
    """With a leading axis for the points. The first decides which limit of each constraint matters."""
    signs = _signs(objective, points[0], multipliers)
    arguments = jnp.stack(points), np.resize(shares, len(points)).astype(objective.dtype)
    return lax.map(lambda pair: objective.call("terms_of_kinks", pair[0], signs, pair[1]), arguments)


def _signs(objective: Objective, x: Array, multipliers: Array | None) -> Array:
    """For each constraint, 1 if its upper limit matters and -1 if its lower one does."""
    limits = Box.of_constraints(objective)
    upper = lax.is_finite(limits.upper)
    if multipliers is not None:
        constraints = objective.constraints(x)
        violation = violations(objective, constraints)
        is_violated = lax.abs(violation) > objective.eps**0.5 * lax.abs(constraints)
        pressure = jnp.where(is_violated, violation, -multipliers)
        upper = jnp.where(pressure == 0, upper, pressure > 0)
    return jnp.where(upper, 1, -1).astype(x.dtype)
