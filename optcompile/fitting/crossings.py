"""Where a profile of the objective rises to a level: along many rays at once, with one batch for each round.

The square root of the rise is nearly linear along a ray (Bates and Watts, 1988, section 6.1), so a secant
method needs few rounds. Bisection guards it. Each fit starts from the farthest one below the level, so that a
ray follows one valley.
"""

from typing import NamedTuple

import numpy as np

from optcompile.fitting.holding import Holder

_TOLERANCE = 1e-4  # of the root of the rise, and of a distance
_JUMP = 0.02  # in that root; where the bracket closes on a larger one, the profile is not continuous
_GROWTH = 4  # the most by which a round lengthens a ray
_OPEN = 1e6  # times the first guess: a ray that is still below the level there never reaches it
_TRUSTED = 5  # rounds of the secant, after which every other one bisects
_ROUNDS = 80


class Rays(NamedTuple):
    """Each moves one quantity from an origin, while the objective is minimised over those that are free."""

    rows: np.ndarray  # the fit that each belongs to
    origin: np.ndarray  # the unknowns there
    held: np.ndarray  # the quantities there, as `Holder.fit` takes them
    floor: np.ndarray  # the objective there
    level: np.ndarray
    quantity: np.ndarray  # which of them moves
    step: np.ndarray  # a guess of how far, with its sign
    tangent: np.ndarray  # and of how the unknowns change with it


class Ends(NamedTuple):
    value: np.ndarray  # of the quantity; infinite if the level is never reached
    u: np.ndarray  # near there
    at_bound: np.ndarray  # whether a bound, or the edge of the objective's domain, came first
    converged: np.ndarray


def crossings(holder: Holder, rays: Rays) -> Ends:
    search = _Search(holder, rays)
    with np.errstate(all="ignore"):
        for count in range(_ROUNDS):
            if not search.going.any():
                break
            search.advance(np.flatnonzero(search.going), bisect=count >= _TRUSTED and count % 2 == 1)
    return search.ends()


class _Search:
    """Distances are from each ray's origin. A height is the root of the rise, and is one at the level."""

    def __init__(self, holder: Holder, rays: Rays) -> None:
        self.holder, self.rays, (count, size) = holder, rays, rays.origin.shape
        self.start, self.sign = rays.held[np.arange(count), rays.quantity], np.sign(rays.step)
        at = rays.rows, np.minimum(rays.quantity, size - 1)
        bound = np.where(self.sign > 0, holder.high[at], holder.low[at])
        self.bound = np.where(rays.quantity < size, bound, self.sign * np.inf)
        self.limit = np.abs(self.bound - self.start)
        self.inside, self.outside = np.zeros(count), np.full(count, np.inf)  # the bracket
        self.longest = np.full(count, np.inf)  # that the next step from `inside` may be
        self.u, self.tangent = rays.origin.copy(), rays.tangent * self.sign[:, None]
        self.last, self.height = np.zeros(count), np.zeros(count)  # of the latest fit that had a value
        self.converged = np.isfinite(rays.floor + rays.level)
        self.at_bound = self.converged & (self.limit == 0)
        self.going = self.converged & ~self.at_bound & (rays.floor < rays.level)
        self.distance = np.where(self.going, np.minimum(np.abs(rays.step), self.limit), 0)
        self.distance[~self.converged] = np.nan

    def _places(self, some: np.ndarray | slice) -> np.ndarray:
        distance = self.distance[some]
        return np.where(
            distance >= self.limit[some], self.bound[some], self.start[some] + self.sign[some] * distance
        )

    def advance(self, some: np.ndarray, bisect: bool) -> None:
        rays, distance = self.rays, self.distance[some]
        held, moved = rays.held[some], distance - self.inside[some]
        held[np.arange(len(some)), rays.quantity[some]] = self._places(some)
        fits = self.holder.fit(rays.rows[some], self.u[some] + self.tangent[some] * moved[:, None], held)
        height = np.sqrt(np.maximum(fits.value - rays.floor[some], 0) / (rays.level - rays.floor)[some])
        failed, below = np.isnan(height), height < 1

        # A fit without a value may only have started badly, so that place is tried again from nearer by.
        self.longest[some] = longest = np.where(failed, moved / 2, 2 * self.longest[some])
        self.tangent[some] = np.where(failed[:, None], 0, (fits.u - self.u[some]) / moved[:, None])
        self.u[some[below]] = fits.u[below]
        self.inside[some] = inside = np.where(below, distance, self.inside[some])
        self.outside[some] = outside = np.where(height >= 1, distance, self.outside[some])
        secant = distance + (1 - height) * (distance - self.last[some]) / (height - self.height[some])
        self.last[some[~failed]], self.height[some[~failed]] = distance[~failed], height[~failed]

        bracketed, between = np.isfinite(outside), (inside < secant) & (secant < outside)
        farthest = _GROWTH * np.maximum(inside, distance)
        onward = np.where(between, np.minimum(secant, farthest), farthest)
        new = np.where(bracketed, np.where(between & (not bisect), secant, (inside + outside) / 2), onward)
        far = ~bracketed & (inside > _OPEN * np.abs(rays.step[some]))
        new = np.minimum(np.minimum(np.where(far, np.inf, new), inside + longest), self.limit[some])

        found, closed = np.abs(height - 1) < _TOLERANCE, outside - inside < _TOLERANCE**2 * outside
        edge = failed & (longest < _TOLERANCE * np.maximum(inside, _TOLERANCE * np.abs(rays.step[some])))
        self.at_bound[some] = stopped = ~found & (edge | (inside >= self.limit[some]))
        self.distance[some] = np.where(found, distance / height, np.where(stopped, inside, new))
        self.going[some] = ~(found | closed | stopped | np.isinf(new))
        # Below the level even an unfinished fit shows that the point is inside.
        met = fits.success & (np.abs(height - 1) < _JUMP)
        self.converged[some] = np.where(found | closed, met, True)

    def ends(self) -> Ends:
        with np.errstate(invalid="ignore"):
            return Ends(self._places(slice(None)), self.u, self.at_bound, self.converged & ~self.going)
