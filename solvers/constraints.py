"""What both constrained solvers use: the bounds, the size of a violation, and the test for unboundedness."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from optcompile.base.trees import dot, inf_norm, select
from optcompile.core import Objective, ReturnCode

ROUNDINGS = 16  # units in the last place of its terms that a residual may have
_CLOSEST = 2  # units in the last place between an interior point and a bound

# The test for unboundedness
_GROWTH = 4.0  # of the unknowns, from one reference point to the next
_MARGIN = 16.0  # times its rounding error: a slope below this is about to be lost
_APPROACH = 1e-3  # of the unknowns' move: a variable that moves so much towards a bound will reach it
_DIVERGING = 1e20  # in scales, as in Ipopt

MESSAGES = {
    ReturnCode.Success: "Converged to a feasible, stationary point.",
    ReturnCode.Infeasible: (
        "The violation is at a local minimum; see `violation`. The constraints may contradict each "
        "other or the bounds. If they do not, start nearer to a feasible point."
    ),
}


class Box(NamedTuple):
    """Bounds on a vector. An array with an entry for each bound has two rows: the lower, then the upper."""

    lower: Array
    upper: Array

    @classmethod
    def of_unknowns(cls, objective: Objective) -> "Box":
        if objective.bounded:
            return cls(objective.lower, objective.upper)
        infinity = jnp.full(objective.size, np.inf, objective.dtype)
        return cls(-infinity, infinity)

    @classmethod
    def of_constraints(cls, objective: Objective) -> "Box":
        if objective.constrained and objective.constraint_bounds:
            return cls(*objective.constraint_bounds)
        empty = jnp.zeros(0, objective.dtype)
        return cls(empty, empty)

    @classmethod
    def of(cls, objective: Objective) -> "Box":
        """For the primal variables: the unknowns, and then a slack for each constraint."""
        pairs = zip(cls.of_unknowns(objective), cls.of_constraints(objective), strict=True)
        return cls(*map(jnp.concatenate, pairs))

    @property
    def margins(self) -> Array:
        """The least distance from each bound that rounding does not remove."""
        info = np.finfo(self.lower.dtype)
        bounds = jnp.stack(self)
        return jnp.where(lax.is_finite(bounds), _CLOSEST * info.eps * lax.abs(bounds), 0) + info.tiny**0.75

    @property
    def free(self) -> Array:
        """The variables with room between their bounds: not fixed unknowns, nor the slacks of equalities."""
        return self.upper - self.lower > 4 * self.margins.max(0)

    @property
    def present(self) -> Array:
        """The finite bounds of the free variables."""
        return lax.is_finite(jnp.stack(self)) & self.free

    @property
    def signs(self) -> np.ndarray:
        """The direction from each bound into the box."""
        return np.array([[1], [-1]], self.lower.dtype)

    def distances(self, x: Array) -> Array:
        """From each bound; one where there is none."""
        return jnp.where(self.present, self.signs * (x - jnp.stack(self)), 1)

    def central_multipliers(self, x: Array, mu: Array | float) -> Array:
        """Those of the bounds on the central path, where each times its distance is `mu`."""
        return jnp.where(self.present, mu / self.distances(x), 0)

    def inside(self, x: Array, distances: Array | float = 0.0) -> Array:
        """The nearest point that keeps these distances, and that rounding does not put on a bound."""
        low, high = jnp.stack(self) + self.signs * jnp.where(self.present, distances + self.margins, 0)
        return jnp.clip(x, low, high)


def violations(objective: Objective, constraints: Array) -> Array:
    """How far each constraint is above its upper bound or, if negative, below its lower one."""
    return constraints - jnp.clip(constraints, *Box.of_constraints(objective))


def excess_over(residual: Array, allowed: Array) -> Array:
    """The largest residual, in units of what it is allowed."""
    return inf_norm(residual / (allowed + np.finfo(residual.dtype).tiny))


# Unboundedness. Far along a valley whose floor falls for ever, rounding hides that slope, and any point would
# pass for a minimum. So the value is compared between feasible points that differ severalfold in size.


class Reference(NamedTuple):
    """A feasible point with which later ones are compared."""

    primal: Array
    value: Array  # infinite until a point has been feasible

    @classmethod
    def none(cls, primal: Array) -> "Reference":
        return cls(primal=jnp.zeros_like(primal), value=jnp.full((), np.inf, primal.dtype))


class Trend(NamedTuple):
    """How the value has changed on the way from a reference to a later point."""

    reference: Reference  # the next one, should that point be feasible
    slope_is_lost: Array  # whether the value has changed, by a slope that rounding now hides
    unbounded: Array  # whether it has fallen so, or still falls as steeply a huge way out
    nears_bound: Array  # whether some bound may yet stop the fall
    overflowing: Array

    def has_diverged(self, exhausted: Array) -> Array:
        """`exhausted` says that the method has no way forward, and so will reach no bound."""
        return self.overflowing | (self.unbounded & (exhausted | ~self.nears_bound))


def huge_size(dtype: np.dtype) -> float:
    """In scales: the size of an unknown at which little is left of the digits of its start."""
    return _GROWTH * float(np.finfo(dtype).eps) ** -0.75


def trend(old: Reference, new: Reference, box: Box, scales: Array, gradient: Array, rounding: Array) -> Trend:
    """The Lagrangian's `gradient` and its `rounding` error are those at `new`."""
    size = len(gradient)
    move = new.primal - old.primal
    old_size = inf_norm((old.primal / scales)[:size])
    new_size = inf_norm((new.primal / scales)[:size])
    grown = new_size >= _GROWTH * jnp.maximum(old_size, 1)

    fall = old.value - new.value
    # A sum of squares has a minimum, however ill-conditioned it is, so only negative values count.
    changed = grown & (lax.min(old.value, new.value) < 0) & (lax.abs(fall) > lax.abs(old.value) / 2)
    slope_is_lost = changed & (lax.abs(fall) <= _MARGIN * dot(rounding, lax.abs(move[:size])))
    still_steep = (-dot(gradient, move[:size]) >= fall / 4) & (new_size > huge_size(scales.dtype))
    decreased = grown & (fall > 0)

    scaled_move = move / scales
    approached = box.present & (box.signs * scaled_move < -_APPROACH * inf_norm(scaled_move[:size]))
    return Trend(
        reference=select((decreased & ~slope_is_lost) | ~lax.is_finite(old.value), new, old),
        slope_is_lost=slope_is_lost,
        unbounded=decreased & changed & (slope_is_lost | still_steep),
        nears_bound=approached.any(),
        overflowing=new_size > min(_DIVERGING, float(np.finfo(scales.dtype).max) ** (1 / 3)),
    )
