"""Tell an equation that is zero from one that is too small to represent, as `exp(-u**2)` is far from zero.

Either may be zero all around a point, as `maximum(u, 0)` is. They differ at the edge of that region, where
one that has underflowed emerges at the least magnitude of its type. So the unknowns are moved, further and
further, until the equation is not zero, and the edge is then found by bisection.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from optcompile.base.arrays import int32
from optcompile.base.trees import anywhere, inf_norm
from optcompile.core.objective import Objective
from optcompile.core.termination.plateaus import FACTORS, scaling_move

_BISECTIONS = 24
_TINY_EXPONENT = 0.75  # the least magnitude to this power leaves room for a large factor


class _Edge(NamedTuple):
    flat: Array  # the equations that are zero at the point and beside it
    moves: Array  # that have left them zero
    bisections: Array  # of the first move that has not
    inside: Array  # a share of that move at which they are zero
    outside: Array  # and one at which they are not
    magnitude: Array  # there; zero until that move is found


def has_underflowed(objective: Objective, u: Array, zero: Array) -> Array:
    """Whether that is why some equations are `zero` at the vector `u`."""
    factors = jnp.asarray(np.append(1 + objective.eps**0.5, FACTORS), u.dtype)
    threshold = float(np.finfo(u.dtype).tiny) ** _TINY_EXPONENT
    u = jnp.where(lax.abs(u) < threshold, 0, u)  # beside a root at zero, multiples of it would underflow too

    def probed(old: _Edge) -> _Edge:
        bisecting = old.magnitude > 0
        share = jnp.where(bisecting, (old.inside + old.outside) / 2, 1)
        point = objective.project(u + share * scaling_move(u, factors[old.moves]))
        there = lax.abs(objective.residuals(objective.call("value", point)))
        flat = old.flat & ((old.moves > 0) | (there == 0))
        magnitude = inf_norm(jnp.where(flat & lax.is_finite(there), there, 0))
        emerged = magnitude > 0
        return _Edge(
            flat=flat,
            moves=old.moves + (~bisecting & ~emerged),
            bisections=old.bisections + bisecting,
            inside=jnp.where(bisecting & ~emerged, share, old.inside),
            outside=jnp.where(emerged, share, old.outside),
            magnitude=jnp.where(emerged, magnitude, old.magnitude),
        )

    def undecided(now: _Edge) -> Array:
        return anywhere(now.flat) & (now.moves < len(factors)) & (now.bisections < _BISECTIONS)

    real = u.dtype.type
    start = _Edge(
        flat=zero, moves=int32(0), bisections=int32(0), inside=real(0), outside=real(1), magnitude=real(0)
    )
    end = lax.while_loop(undecided, probed, start)
    return (end.magnitude > 0) & (end.magnitude < threshold)
