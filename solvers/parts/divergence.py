"""Whether the objective has no minimum on the feasible set, judged by the feasible points visited.

Far along an endless valley, rounding hides the slope of its floor, and any point there would pass for a
minimum. So the fall of the value is measured over each stretch in which the unknowns grow severalfold.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from optcompile.base.arrays import AnyArray
from optcompile.base.trees import dot, inf_norm, select
from optcompile.solvers.parts.barrier import Box

NEIGHBOURHOOD = 100.0  # in scales: of the start, or of a feasible point
_STRETCH = 4.0  # the growth of the unknowns from one milestone to the next
_MARGIN = 16.0  # times its rounding: a slope below this is about to be lost
_APPROACH = 1e-3  # of a stretch: a variable that moves so much towards a bound will reach it
_DIVERGING = 1e20  # in scales, as in Ipopt


class Milestone(NamedTuple):
    """A feasible point. Its value is infinite until there has been one."""

    position: AnyArray  # the unknowns, then any slacks
    value: AnyArray

    @classmethod
    def none(cls, like: AnyArray) -> "Milestone":
        return cls(jnp.zeros_like(like), jnp.full((), np.inf, like.dtype))


class Stretch(NamedTuple):
    """From a milestone to a point."""

    end: Milestone  # the next milestone, should that point be feasible
    hidden: AnyArray  # whether the value has changed, by a slope that rounding now hides
    endless: AnyArray  # whether it has fallen so, or still falls as steeply a vast way out
    overflowing: AnyArray
    blocked: AnyArray  # whether it leads towards a bound or a limit

    def diverged(self, exhausted: AnyArray) -> AnyArray:
        return self.overflowing | (self.endless & (exhausted | ~self.blocked))


def vast(dtype: np.dtype) -> float:
    """In scales: the size of an unknown at which little is left of the digits of its start."""
    return _STRETCH * float(np.finfo(dtype).eps) ** -0.75


def stretch(
    old: Milestone, new: Milestone, box: Box, scales: AnyArray, gradient: AnyArray, rounding: AnyArray
) -> Stretch:
    """The Lagrangian's `gradient` and its `rounding` are those at `new`."""
    size = len(gradient)
    move = (new.position - old.position)[:size]
    scaled_move = (new.position - old.position) / scales
    approaching = box.signs * scaled_move < -_APPROACH * inf_norm(scaled_move[:size])
    before, after = (inf_norm((x.position / scales)[:size]) for x in (old, new))
    fall = old.value - new.value
    grown = after >= _STRETCH * jnp.maximum(before, 1)
    # A sum of squares has a minimum, however ill-conditioned it is.
    changed = grown & (lax.min(old.value, new.value) < 0) & (lax.abs(fall) > lax.abs(old.value) / 2)
    hidden = changed & (lax.abs(fall) <= _MARGIN * dot(rounding, lax.abs(move)))
    falling = changed & (fall > 0)
    steep = falling & (-dot(gradient, move) >= fall / 4) & (after > vast(scales.dtype))
    return Stretch(
        end=select((grown & (fall > 0) & ~hidden) | ~lax.is_finite(old.value), new, old),
        hidden=hidden,
        blocked=(box.present & approaching).any(),
        endless=(falling & hidden) | steep,
        overflowing=after > min(_DIVERGING, float(np.finfo(scales.dtype).max) ** (1 / 3)),
    )
