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
from jax import Array, lax

from optcompile.base.arrays import Leaves, PyTree, int32, is_key
from optcompile.base.hashing import jitter
from optcompile.base.trees import anywhere, each, inf_norm, total
from optcompile.core.objective import Objective
from optcompile.core.tolerances import ROUNDING, rounding_error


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


FACTORS = _factors()
_SAMPLES = 8  # numbers from each of so many arrays of data, the largest
_GRADUAL = 4**4  # the most that a change grows from one probe to the next, as a fourth power
_ALIKE = 0.25  # the difference of two changes, over their sum


class _Probes(NamedTuple):
    """The outputs are a fit's residuals, or else the value alone."""

    probes: Array
    here: Array  # the outputs at the solution
    near: Array  # how many of them the least move changes
    far: Array  # how many the latest probe does
    change: Array  # the largest of an output there
    rise: Array  # of the value there

    @property
    def has_spread(self) -> Array:
        """Whether more outputs respond. It has a margin, as the least move overlooks slight responses."""
        return self.far > 2 * self.near


def scaling_move(x: Array, factor: Array) -> Array:
    """It multiplies `x` by about `factor`. Unequal powers keep the effects of unknowns from cancelling."""
    unequal = lax.sign(factor) * lax.abs(factor) ** (1 + jitter(x, int32(0)) / 64)
    return jnp.where(x == 0, 1, x) * (unequal - 1)


def is_plateau(objective: Objective, u: PyTree, value: Array, flat: PyTree) -> Array:
    """Whether the `flat` unknowns act on more outputs anywhere that is tried, within the bounds."""
    # The probes in order: the solution itself, the least move, the factors, and numbers from the data.
    least_move = 1 + objective.eps**0.6
    factors = np.minimum([1, least_move, *FACTORS], np.finfo(objective.dtype).max).astype(objective.dtype)
    numbers = jnp.concatenate([factors, _samples(objective.arrays, objective.dtype)])

    def evaluate(index: Array, side: int) -> tuple[Array, Array]:
        """The outputs and the rise of the value at a probe, or at its mirror image."""
        number = numbers[index]

        def moved(x: Array, moves: Array) -> Array:
            move = jnp.where(index < len(factors), scaling_move(x, number), number - x)
            return jnp.where(moves & lax.is_finite(number), x + side * move, x)

        out = objective.call("value", objective.project(each(moved, u, flat)))
        outputs = out.value[None] if objective.loss is None else objective.residuals(out)
        return outputs, out.value - value

    def probe(old: _Probes) -> _Probes:
        there, rise = evaluate(old.probes, 1)
        here = jnp.where(old.probes == 0, there, old.here)
        # A far move must show well above the rounding of an unknown that cancels.
        share = jnp.where(old.probes == 1, ROUNDING * objective.eps, objective.eps**0.5)
        changed = lax.is_finite(there) & (lax.abs(there - here) > share * inf_norm(here))
        far = changed.sum(dtype=np.int32)
        return _Probes(
            probes=old.probes + 1,
            here=here,
            near=jnp.where(old.probes <= 1, far, old.near),
            far=far,
            change=inf_norm(there - here),
            rise=rise,
        )

    def undecided(now: _Probes) -> Array:
        too_few = now.near < total(each(lambda x: x.astype(np.int32), flat))
        return too_few & ~now.has_spread & (now.probes < len(numbers))

    like = jax.eval_shape(lambda: evaluate(int32(0), 1)[0])
    outputs = jnp.zeros(like.shape, like.dtype)
    start = _Probes(probes=int32(0), here=outputs, near=int32(0), far=int32(0), change=value, rise=value)
    end = lax.while_loop(undecided, probe, start)

    # Probes can miss a narrow feature. If no unknown at all has an effect, that is the likelier cause.
    fixed = each(jnp.zeros_like, u) if objective.fixed is None else objective.fixed
    all_flat = ~anywhere(each(lambda x, held: ~x & (held == 0), flat, fixed)) & (end.near == 0)
    plateau = end.has_spread | (all_flat & (objective.constraint_bounds is None))
    # A penalty that has been met is zero, and rises only where it is not.
    penalty_is_met = (value == 0) & (end.rise > 0)
    return plateau & ~penalty_is_met & ~_is_wide_minimum(objective, value, end, *evaluate(end.probes - 1, -1))


def _samples(data: Leaves, dtype: np.dtype) -> Array:
    arrays = [x for x in data if not is_key(x) and x.dtype.kind in "iuf" and x.size]
    largest = sorted(arrays, key=lambda x: -x.size)[:_SAMPLES]
    samples = [jnp.ravel(x)[:: math.ceil(x.size / _SAMPLES)].astype(dtype) for x in largest]
    return jnp.concatenate([jnp.zeros(1, dtype), *samples])


def _is_wide_minimum(
    objective: Objective, value: Array, end: _Probes, mirrored: Array, mirrored_rise: Array
) -> Array:
    """A minimum so wide that the value hardly shows it still emerges gradually, and alike on both sides."""
    mirrored_change = inf_norm(mirrored - end.here)
    alike = lax.abs(mirrored_change - end.change) < _ALIKE * (mirrored_change + end.change)
    gradual = (end.near == 0) & (end.change < _GRADUAL * objective.eps**0.5 * inf_norm(end.here))
    nowhere_lower = lax.min(end.rise, mirrored_rise) >= -ROUNDING * rounding_error(objective, value)
    return alike & gradual & nowhere_lower
