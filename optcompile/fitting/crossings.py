"""Where a profile of the objective rises to a level: along many rays at once, with one batch for each round.

The square root of the rise is nearly linear along a ray (Bates and Watts, 1988, section 6.1), so a secant
method needs few rounds. Bisection guards it.

A fit is local, so it shows the profile only if it stays in the valley of the solution. A ray is therefore
followed by predictor and corrector: each fit starts on the tangent at the farthest one below the level, and a
step is shortened if its fit is not as predicted.
"""

from typing import NamedTuple

import numpy as np

from optcompile.fitting.holding import Fits, Holder

_TOLERANCE = 1e-4  # of the root of the rise, and of a distance
_JUMP = 0.02  # in that root; where the bracket closes on a larger one, the profile is not continuous
_GROWTH = 4  # the most by which a round lengthens a ray
_OPEN = 1e6  # times the first guess: a ray that is still below the level there never reaches it
_TRUSTED = 5  # rounds of the secant, after which every other one bisects
_MISPREDICTED = 0.25  # of the predicted root: a fit that misses it by more may be in another valley
_SHORT = 0.25  # of the distance so far: a step that is no longer counts, however its fit turns out
_ROUNDS = 200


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
    reach: np.ndarray  # how far each unknown should move at most; infinite if that is not known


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
        self.last, self.height = np.zeros(count), np.zeros(count)  # of the latest fit that was accepted
        with np.errstate(divide="ignore"):
            self.slope = 1 / np.abs(rays.step)  # of the secant there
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
        """One round, for these rays."""
        distance, guess = self.distance[some], np.abs(self.rays.step[some])
        moved = distance - self.inside[some]
        short = np.maximum(_SHORT * self.inside[some], _TOLERANCE * guess)
        fits, expected = self._fit(some, moved)
        height = self._heights(some, fits)
        failed = np.isnan(height)
        accepted = ~failed & (expected | (distance <= self.inside[some] + short))
        self._accept(some[accepted], fits.u[accepted], height[accepted])
        shorter = np.where(failed, moved / 2, np.maximum(moved / 2, short))
        self.longest[some] = longest = np.where(accepted, 2 * self.longest[some], shorter)

        inside, outside = self.inside[some], self.outside[some]
        new = self._next_distance(some, bisect)
        found = accepted & (np.abs(height - 1) < _TOLERANCE)
        closed = outside - inside < _TOLERANCE**2 * outside
        edge = failed & (longest < _TOLERANCE * np.maximum(inside, _TOLERANCE * guess))
        self.at_bound[some] = stopped = ~found & (edge | (inside >= self.limit[some]))
        self.distance[some] = np.where(found, distance / height, np.where(stopped, inside, new))
        self.going[some] = ~(found | closed | stopped | np.isinf(new))
        # Below the level even an unfinished fit shows that the point is inside.
        met = fits.success & (np.abs(height - 1) < _JUMP)
        self.converged[some] = np.where(found | closed, met, True)

    def _fit(self, some: np.ndarray, moved: np.ndarray) -> tuple[Fits, np.ndarray]:
        """The fits at the trial distances, and which of them are as predicted."""
        rays = self.rays
        held = rays.held[some]
        held[np.arange(len(some)), rays.quantity[some]] = self._places(some)
        predictor = self.tangent[some] * moved[:, None]
        fits = self.holder.fit(rays.rows[some], self.u[some] + predictor, held)
        # The tangent may itself have led astray, so the others are fitted again without it.
        again = np.flatnonzero(~self._as_predicted(some, fits, predictor))
        if again.size:
            second = self.holder.fit(rays.rows[some[again]], self.u[some[again]], held[again])
            lower = np.isnan(fits.value[again]) | (second.value < fits.value[again])
            for field, new in zip(fits, second, strict=True):
                field[again[lower]] = new[lower]
        return fits, self._as_predicted(some, fits, predictor)

    def _heights(self, some: np.ndarray, fits: Fits) -> np.ndarray:
        floor = self.rays.floor[some]
        return np.sqrt(np.maximum(fits.value - floor, 0) / (self.rays.level[some] - floor))

    def _as_predicted(self, some: np.ndarray, fits: Fits, predictor: np.ndarray) -> np.ndarray:
        """Above the level that takes a fit that has converged, since any other might yet fall below it."""
        height = self._heights(some, fits)
        predicted = self.height[some] + self.slope[some] * (self.distance[some] - self.last[some])
        corrector = fits.u - self.u[some] - predictor
        near = (np.abs(corrector) <= np.maximum(np.abs(predictor), self.rays.reach[some])).all(1)
        on_secant = np.abs(height - predicted) < _MISPREDICTED * np.maximum(predicted, _JUMP)
        return near & on_secant & (fits.success | (height < 1))

    def _accept(self, some: np.ndarray, u: np.ndarray, height: np.ndarray) -> None:
        """Narrow the bracket by these fits, and draw the secants through them."""
        distance, below = self.distance[some], height < 1
        self.tangent[some] = (u - self.u[some]) / (distance - self.inside[some])[:, None]
        self.slope[some] = (height - self.height[some]) / (distance - self.last[some])
        self.last[some] = distance
        self.height[some] = height
        self.u[some[below]] = u[below]
        self.inside[some[below]] = distance[below]
        self.outside[some[~below]] = distance[~below]

    def _next_distance(self, some: np.ndarray, bisect: bool) -> np.ndarray:
        """Infinite for a ray that never reaches the level."""
        inside, outside = self.inside[some], self.outside[some]
        secant = self.last[some] + (1 - self.height[some]) / self.slope[some]
        between = (inside < secant) & (secant < outside)
        bracketed = np.isfinite(outside)
        narrowing = np.where(between & (not bisect), secant, (inside + outside) / 2)
        farthest = _GROWTH * np.maximum(inside, self.distance[some])
        onward = np.where(between, np.minimum(secant, farthest), farthest)
        # In single precision, terms that cancel would drown the rise in their rounding before `_OPEN`.
        horizon = min(_OPEN, self.holder.eps**-0.5 / _GROWTH) * np.abs(self.rays.step[some])
        is_open = ~bracketed & (inside > horizon)
        new = np.where(is_open, np.inf, np.where(bracketed, narrowing, onward))
        # An open ray goes straight to its bound. It has none if that is infinite.
        longest = np.where(is_open & np.isinf(self.limit[some]), np.inf, self.longest[some])
        return np.minimum(np.minimum(new, inside + longest), self.limit[some])

    def ends(self) -> Ends:
        with np.errstate(invalid="ignore"):
            return Ends(self._places(slice(None)), self.u, self.at_bound, self.converged & ~self.going)
