"""The bounds of an interior-point method, on one vector: the unknowns, then a slack for each constraint.

An equality is a slack whose bounds are equal, like a fixed unknown. Arrays that belong to the bounds have
two rows: the lower, then the upper. Equation numbers are those of Wächter and Biegler (2006).
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from optcompile.base.arrays import AnyArray
from optcompile.core import Objective

_DAMPING = 1e-5  # kappa_d: it keeps a variable with one bound from running off (section 3.7)
_DEVIATION = 1e10  # kappa_Sigma: how far a multiplier may be from `mu / distance` (16)
_CLOSEST = 2  # roundings from a bound


class Box(NamedTuple):
    lower: AnyArray
    upper: AnyArray

    @classmethod
    def of(cls, objective: Objective) -> "Box":
        endless, none = jnp.full(objective.size, np.inf, objective.dtype), jnp.zeros(0, objective.dtype)
        unknowns = (objective.lower, objective.upper) if objective.bounded else (-endless, endless)
        limits = objective.constraint_bounds if objective.constrained else None
        return cls(*map(jnp.concatenate, zip(unknowns, limits or (none, none), strict=True)))

    def part(self, entries: slice) -> "Box":
        return Box(self.lower[entries], self.upper[entries])

    @property
    def free(self) -> AnyArray:
        """The variables that have room between their bounds."""
        return self.upper - self.lower > 4 * self._margins().max(0)

    @property
    def present(self) -> AnyArray:
        """The bounds that have a barrier."""
        return lax.is_finite(jnp.stack(self)) & self.free

    @property
    def signs(self) -> np.ndarray:
        return np.array([[1], [-1]], self.lower.dtype)

    def _margins(self) -> AnyArray:
        info, bounds = np.finfo(self.lower.dtype), jnp.stack(self)
        return jnp.where(lax.is_finite(bounds), _CLOSEST * info.eps * lax.abs(bounds), 0) + info.tiny**0.75

    def distances(self, primal: AnyArray) -> AnyArray:
        """From each bound; one where there is none."""
        return jnp.where(self.present, self.signs * (primal - jnp.stack(self)), 1)

    def inside(self, primal: AnyArray, margins: AnyArray | float = 0.0) -> AnyArray:
        """The nearest point that keeps these margins, and that rounding does not put on a bound."""
        low, high = jnp.stack(self) + self.signs * jnp.where(self.present, margins + self._margins(), 0)
        return jnp.clip(primal, low, high)

    def pushed(self, primal: AnyArray, scales: AnyArray, share: AnyArray) -> AnyArray:
        """Moved inside by a share of each bound's magnitude, its scale or the width (section 3.6)."""
        magnitudes = jnp.maximum(lax.abs(jnp.stack(self)), scales)
        return self.inside(primal, share * jnp.minimum(magnitudes, self.upper - self.lower))

    def _damping(self, scales: AnyArray) -> AnyArray:
        return jnp.where(self.present & ~self.present[::-1], _DAMPING / scales, 0)

    def barrier(self, primal: AnyArray, scales: AnyArray) -> AnyArray:
        """The barrier term, to be multiplied by `mu`."""
        distances = self.distances(primal)
        terms = self._damping(scales) * distances - lax.log(distances / scales)
        return jnp.where(self.present, terms, 0).sum()

    def barrier_gradient(self, primal: AnyArray, scales: AnyArray) -> AnyArray:
        return self.net(self._damping(scales) - self.central(primal, 1))

    def central(self, primal: AnyArray, mu: AnyArray | float) -> AnyArray:
        """The bounds' multipliers on the central path."""
        return jnp.where(self.present, mu / self.distances(primal), 0)

    def net(self, multipliers: AnyArray) -> AnyArray:
        """What the bounds' multipliers take from the Lagrangian's gradient."""
        return multipliers[0] - multipliers[1]

    def longest_step(self, primal: AnyArray, step: AnyArray, fraction: AnyArray) -> AnyArray:
        return _to_boundary(self.distances(primal), jnp.where(self.present, self.signs * step, 0), fraction)

    def stepped_multipliers(
        self,
        multipliers: AnyArray,
        primal: AnyArray,
        step: AnyArray,
        new: AnyArray,
        mu: AnyArray,
        fraction: AnyArray,
    ) -> AnyArray:
        """After the Newton `step` from `primal`, of which the part that leads to `new` was taken."""
        slopes = multipliers / self.distances(primal) * self.signs
        change = self.central(primal, mu) - multipliers - slopes * step
        multipliers += _to_boundary(multipliers, change, fraction) * change
        central = self.central(new, mu)
        # Where rounding keeps a variable from coming nearer, the distance says nothing of the multiplier.
        nearest = self.distances(new) <= 2 * self._margins()
        return jnp.clip(
            multipliers, central / _DEVIATION, jnp.where(nearest & self.present, np.inf, central * _DEVIATION)
        )


def _to_boundary(values: AnyArray, changes: AnyArray, fraction: AnyArray) -> AnyArray:
    """The fraction-to-the-boundary rule (15)."""
    return jnp.where(changes < 0, -fraction * values / changes, 1).min(initial=1)
