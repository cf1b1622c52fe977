"""Tell a plateau from an unknown that has no effect anywhere. It follows any solver that has gradients.

At the solution both show neither slope nor curvature. So those unknowns are moved, further and further, until
the value changes. They reach wild values only for as long as they have shown no effect. Last, they are set to
numbers from the data, since a feature that is too narrow for those moves lies among the data.

A fit is also on a plateau if some unknowns act on too few residuals to be determined, as when a peak has
shrunk onto one point. They are then moved until they act on more.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optcompile.base.arrays import AnyArray, Leaves, PyTree, is_key
from optcompile.base.hashing import jitter
from optcompile.base.trees import anywhere, each, inf_norm, total
from optcompile.core.measures import ROUNDING, rounding
from optcompile.core.objective import Objective
from optcompile.core.residual_matrix import residuals_in


def _factors() -> np.ndarray:
    """By which to multiply an unknown, nearest first.

    They are densest above one, since most plateaus are met from a start of ones, with data in larger units.
    """
    larger = 2 ** np.concatenate([np.arange(1, 160) / 8, np.arange(20, 40)])
    smaller = 4.0 ** -np.arange(1, 20)
    negative = -(2.0 ** np.arange(-2, 24))
    shares = 2 ** -np.arange(1, 34, 0.25)  # for an unknown that is far from zero
    factors = np.concatenate([larger, smaller, negative, 1 + shares, 1 - shares])
    return factors[np.argsort(np.abs(np.log(factors.astype(complex))))]


_FACTORS = _factors()
_LANDMARKS = 8  # numbers from each of so many arrays of data, the largest
_GRADUAL = 4**4  # the most that a change grows from one probe to the next, as a fourth power
_ALIKE = 0.25  # the difference of two changes, over their sum


class _Probes(NamedTuple):
    count: AnyArray
    here: AnyArray  # the outputs at the solution
    near: AnyArray  # how many of them the least move changes
    far: AnyArray  # and the latest probe
    change: AnyArray  # the largest of an output there
    rise: AnyArray  # of the value

    @property
    def has_spread(self) -> AnyArray:
        """With a margin, since the least move overlooks outputs that merely respond little."""
        return self.far > 2 * self.near


def _landmarks(data: Leaves, dtype: np.dtype) -> AnyArray:
    arrays = [x for x in data if not is_key(x) and x.dtype.kind in "iuf" and x.size]
    largest = sorted(arrays, key=lambda x: -x.size)[:_LANDMARKS]
    samples = [jnp.ravel(x)[:: math.ceil(x.size / _LANDMARKS)].astype(dtype) for x in largest]
    return jnp.concatenate([jnp.zeros(1, dtype), *samples])


def is_plateau(objective: Objective, u: PyTree, value: AnyArray, flat: PyTree, data: Leaves) -> AnyArray:
    """Whether the `flat` unknowns act on more outputs anywhere that is tried, within the bounds."""
    least_move = 1 + objective.eps**0.6
    factors = np.minimum([1, least_move, *_FACTORS], np.finfo(objective.dtype).max).astype(objective.dtype)
    numbers = jnp.concatenate([factors, _landmarks(data, objective.dtype)])

    def evaluate(index: AnyArray, side: int) -> tuple[AnyArray, AnyArray]:
        number, is_factor = numbers[index], index < len(factors)

        def moved(x: AnyArray, moves: AnyArray) -> AnyArray:
            # Unequal powers keep the effects of two unknowns from cancelling.
            factor = lax.sign(number) * lax.abs(number) ** (1 + jitter(x, np.int32(0)) / 64)
            move = jnp.where(is_factor, jnp.where(x == 0, 1, x) * (factor - 1), number - x)
            return jnp.where(moves & lax.is_finite(number), x + side * move, x)

        out = objective.call("value", objective.project(each(moved, u, flat)))
        return out.value[None] if objective.loss is None else residuals_in(objective, out), out.value - value

    def probe(old: _Probes) -> _Probes:
        there, rise = evaluate(old.count, 1)
        here = jnp.where(old.count == 0, there, old.here)
        # A far move must show well above the rounding of an unknown that cancels.
        share = jnp.where(old.count == 1, ROUNDING * objective.eps, objective.eps**0.5)
        changed = (lax.is_finite(there) & (lax.abs(there - here) > share * inf_norm(here))).sum(
            dtype=np.int32
        )
        near = jnp.where(old.count <= 1, changed, old.near)
        return _Probes(
            count=old.count + 1, here=here, near=near, far=changed, change=inf_norm(there - here), rise=rise
        )

    def undecided(now: _Probes) -> AnyArray:
        too_few = now.near < total(each(lambda x: x.astype(np.int32), flat))
        return too_few & ~now.has_spread & (now.count < len(numbers))

    like, zero = jax.eval_shape(lambda: evaluate(np.int32(0), 1)[0]), np.int32(0)
    start = _Probes(
        count=zero, here=jnp.zeros(like.shape, like.dtype), near=zero, far=zero, change=value, rise=value
    )
    end = lax.while_loop(undecided, probe, start)
    # A minimum so wide that the value hardly shows it still emerges gradually, and alike on both sides.
    opposite, opposite_rise = evaluate(end.count - 1, -1)
    opposite_change = inf_norm(opposite - end.here)
    wide_minimum = lax.abs(opposite_change - end.change) < _ALIKE * (opposite_change + end.change)
    wide_minimum &= (end.near == 0) & (end.change < _GRADUAL * objective.eps**0.5 * inf_norm(end.here))
    wide_minimum &= lax.min(end.rise, opposite_rise) >= -ROUNDING * rounding(objective, value)
    # A penalty that has been met is zero, and rises only where it is not.
    met = (value == 0) & (end.rise > 0)
    # Probes can miss a narrow feature. If no unknown at all has an effect, that is the likelier cause.
    fixed = each(jnp.zeros_like, u) if objective.fixed is None else objective.fixed
    all_flat = ~anywhere(each(lambda x, held: ~x & (held == 0), flat, fixed)) & (end.near == 0)
    return (end.has_spread | (all_flat & (objective.constraint_bounds is None))) & ~wide_minimum & ~met
