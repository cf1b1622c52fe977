"""The ends of a profile interval: where the profile of the objective crosses a threshold.

The profile of a quantity `q` is `F(t) = min f(u) subject to q(u) = t`. An interval is the range in which `F`
stays within a `threshold` of its minimum, as in MINUIT's MINOS (James and Roos, 1975). So an end solves

    tau(t) = sqrt((F(t) - F_min) / threshold) = 1.

`tau` is nearly linear in `t` (Bates and Watts, 1988, section 6.1), so a secant method needs few rounds.
Bisection guards it. Each round evaluates `F` for all the ends that are sought, as one batch of fits.

A fit is local, so it gives `F` only if it stays in the valley of the solution. The path is therefore followed
by predictor and corrector: each fit starts on the tangent at the farthest one below the threshold, and a step
is shortened if its fit is not as predicted.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
import scipy.special

from optcompile.base.arrays import real_vectors, unflatten_real
from optcompile.batch.arguments import Batch
from optcompile.core.solution import Solution
from optcompile.fitting.report import Goodness
from optcompile.problem.bounds import open_box

_TOLERANCE = 1e-4  # of `tau`, and of a distance
_JUMP = 0.02  # in `tau`; where the bracket closes on a larger one, the profile is not continuous
_GROWTH = 4  # the most by which a round lengthens a ray
_OPEN = 1e6  # times the first guess: a ray that is still below the threshold there never reaches it
_TRUSTED = 5  # rounds of the secant, after which every other one bisects
_MISPREDICTED = 0.25  # of the predicted `tau`: a fit that misses it by more may be in another valley
_SHORT = 0.25  # of the distance so far: a step that is no longer counts, however its fit turns out
_ROUNDS = 200


def threshold(goodness: Goodness, level: float, dimensions: int) -> np.ndarray:
    """The rise of the objective at the edge of a confidence region for `k` quantities.

    By Wilks's theorem it is `sigma^2 / 2` times the quantile of `chi2(k)`. Where the noise was estimated,
    `k F(k, dof)` takes the place of `chi2(k)`: the F test (Bates and Watts, 1988).
    """
    quantile = scipy.special.chdtri(dimensions, 1 - level)
    if goodness.scaled:
        quantile = dimensions * scipy.special.fdtri(dimensions, np.asarray(goodness.measured.dof), level)
    return goodness.variance * quantile / 2


# Evaluating the profile


class Fits(NamedTuple):
    """With a row for each."""

    u: np.ndarray  # the unknowns, as one real vector
    value: np.ndarray  # to minimise; NaN where there is no feasible point with a value
    success: np.ndarray

    def take(self, rows: np.ndarray) -> "Fits":
        return Fits(*(field[rows] for field in self))

    def put(self, rows: np.ndarray, fits: "Fits") -> None:
        for field, new in zip(self, fits, strict=True):
            field[rows] = new


class Refitter:
    """Fits again with some quantities held: real unknowns by equal bounds, and others by constraints.

    Args:
        batch: The fits as they were solved.
        constrained: Gives the same with the other quantities as constraints.
        solve: Solves a batch.
        best: The solution of each fit.

    Attributes:
        eps: The precision of the fits.
        low: For each fit, the lower bounds of the unknowns; `high` has the upper ones.
        lowest: For each fit, the lowest point that any call has met.
    """

    def __init__(
        self, batch: Batch, constrained: Callable[[], Batch], solve: Callable[[Batch], Solution], best: Fits
    ) -> None:
        self._plain = _with_box(batch)
        self._constrained = functools.cache(lambda: _with_box(constrained()))
        self._solve = solve
        self.eps = batch.instance.model.eps
        self.low, self.high = map(self._bounds, self._plain.instance.inputs.places().box or ())
        self.lowest = Fits(*map(np.array, best))

    def _bounds(self, places: list[int]) -> np.ndarray:
        batch = self._plain
        shared = batch.instance.arrays
        leaves = [
            np.broadcast_to(np.asarray(batch.stacks.get(at, shared[at])), (batch.size, *shared[at].shape))
            for at in places
        ]
        return real_vectors(leaves, 1).astype(float)

    def fit(self, rows: np.ndarray, starts: np.ndarray, held: np.ndarray) -> Fits:
        """For each of these fits, from a start, with a row of the quantities' values: NaN for the free."""
        count, size = starts.shape
        fits = Fits(u=np.empty_like(starts), value=np.empty(count), success=np.empty(count, bool))
        plain = np.isnan(held[:, size:]).all(1)
        if plain.any():
            fits.put(plain, self._solved(self._plain, rows[plain], starts[plain], held[plain, :size]))
        if not plain.all():
            fits.put(~plain, self._solved(self._constrained(), rows[~plain], starts[~plain], held[~plain]))
        lower = np.flatnonzero(fits.value < self.lowest.value[rows])
        lower = lower[np.argsort(-fits.value[lower])]  # the last for a fit is the one that stays
        self.lowest.put(rows[lower], fits.take(lower))
        return fits

    def _solved(self, batch: Batch, rows: np.ndarray, starts: np.ndarray, held: np.ndarray) -> Fits:
        model = batch.instance.model
        places = batch.instance.inputs.places()
        unknowns, others = np.split(held, [starts.shape[1]], axis=1)
        low = np.where(np.isnan(unknowns), self.low[rows], unknowns)
        high = np.where(np.isnan(unknowns), self.high[rows], unknowns)
        leaves = [
            leaf for x in (np.clip(starts, low, high), low, high) for leaf in unflatten_real(x, model.u)
        ]
        stacks = {at: np.asarray(stack)[rows] for at, stack in batch.stacks.items()}
        stacks.update(zip(jax.tree.leaves((places.u0, places.box)), leaves, strict=True))
        if others.size:
            limits = [np.where(np.isnan(others), x, others).astype(model.real) for x in (-np.inf, np.inf)]
            stacks.update(zip(places.constraint_bounds or (), limits, strict=True))
        sol = self._solve(dataclasses.replace(batch, stacks=stacks, shape=rows.shape))
        value = model.signed(sol.objective)
        feasible = np.isfinite(value) & (sol.success | (not model.constrained))
        u = real_vectors(model.unknowns.template.arrays(sol.u), 1)
        return Fits(u=u, value=np.where(feasible, value, np.nan), success=sol.success)


def _with_box(batch: Batch) -> Batch:
    """With bounds among its inputs, and with results on the host."""
    instance = batch.instance.replace(on_device=False)
    if instance.inputs.box is not None:
        return dataclasses.replace(batch, instance=instance)
    count = len(instance.inputs.u0)  # each side of the box has as many arrays, and they come next
    stacks = {at if at < count else at + 2 * count: stack for at, stack in batch.stacks.items()}
    instance = instance.with_inputs(box=open_box(instance.model.u))
    return dataclasses.replace(batch, instance=instance, stacks=stacks)


# Finding where it crosses


class Rays(NamedTuple):
    """Each moves one quantity from an origin, while the objective is minimised over those that are free."""

    rows: np.ndarray  # the fit that each belongs to
    origin: np.ndarray  # the unknowns there
    held: np.ndarray  # the quantities there, as `Refitter.fit` takes them
    value: np.ndarray  # the objective there
    target: np.ndarray  # the objective at the threshold
    quantity: np.ndarray  # which of them moves
    step: np.ndarray  # a guess of how far, with its sign
    tangent: np.ndarray  # and of how the unknowns change with it
    radius: np.ndarray  # how far each unknown should move at most; infinite if that is not known


class Ends(NamedTuple):
    value: np.ndarray  # of the quantity; infinite if the threshold is never reached
    u: np.ndarray  # near there
    at_bound: np.ndarray  # whether a bound, or the edge of the objective's domain, came first
    converged: np.ndarray


def crossings(refitter: Refitter, rays: Rays) -> Ends:
    """Follow each ray backwards and forwards. The ends have a leading axis for those two."""
    backwards = rays._replace(step=-rays.step)
    search = _Search(refitter, Rays(*map(np.concatenate, zip(backwards, rays, strict=True))))
    with np.errstate(all="ignore"):
        for count in range(_ROUNDS):
            if not search.going.any():
                break
            search.advance(np.flatnonzero(search.going), bisect=count >= _TRUSTED and count % 2 == 1)
        return Ends(*(field.reshape(2, -1, *field.shape[1:]) for field in search.ends()))


class _Search:
    """Distances are from each ray's origin. `some` are the indices of the rays that a method works on."""

    def __init__(self, refitter: Refitter, rays: Rays) -> None:
        count, size = rays.origin.shape
        self.refitter = refitter
        self.rays = rays
        self.start = rays.held[np.arange(count), rays.quantity]
        self.sign = np.sign(rays.step)
        at = rays.rows, np.minimum(rays.quantity, size - 1)
        bound = np.where(self.sign > 0, refitter.high[at], refitter.low[at])
        self.bound = np.where(rays.quantity < size, bound, self.sign * np.inf)  # only unknowns have one
        self.limit = np.abs(self.bound - self.start)

        # The bracket, and the path at its inner end
        self.inside = np.zeros(count)
        self.outside = np.full(count, np.inf)
        self.u = rays.origin.copy()
        self.tangent = rays.tangent * self.sign[:, None]
        self.longest_step = np.full(count, np.inf)

        # The secant, at the latest fit that was accepted
        self.last = np.zeros(count)
        self.tau = np.zeros(count)
        with np.errstate(divide="ignore"):
            self.slope = 1 / np.abs(rays.step)

        self.converged = np.isfinite(rays.value + rays.target)
        self.at_bound = self.converged & (self.limit == 0)
        self.going = self.converged & ~self.at_bound & (rays.value < rays.target)
        self.distance = np.where(self.going, np.minimum(np.abs(rays.step), self.limit), 0)  # of the next fit
        self.distance[~self.converged] = np.nan

    def advance(self, some: np.ndarray, bisect: bool) -> None:
        """One round: fit, narrow the bracket or shorten the step, and choose the next distance."""
        distance = self.distance[some]
        guess = np.abs(self.rays.step[some])
        step = distance - self.inside[some]
        short = np.maximum(_SHORT * self.inside[some], _TOLERANCE * guess)
        fits, as_predicted = self._fit(some, step)
        tau = self._tau(some, fits)
        failed = np.isnan(tau)
        accepted = ~failed & (as_predicted | (distance <= self.inside[some] + short))
        self._accept(some[accepted], fits.u[accepted], tau[accepted])
        shorter = np.where(failed, step / 2, np.maximum(step / 2, short))
        self.longest_step[some] = np.where(accepted, 2 * self.longest_step[some], shorter)

        inside = self.inside[some]
        new = self._next_distance(some, bisect)
        found = accepted & (np.abs(tau - 1) < _TOLERANCE)
        closed = self.outside[some] - inside < _TOLERANCE**2 * self.outside[some]
        at_edge = failed & (self.longest_step[some] < _TOLERANCE * np.maximum(inside, _TOLERANCE * guess))
        at_bound = ~found & (at_edge | (inside >= self.limit[some]))
        self.at_bound[some] = at_bound
        self.distance[some] = np.where(found, distance / tau, np.where(at_bound, inside, new))
        self.going[some] = ~(found | closed | at_bound | np.isinf(new))
        # Below the threshold even an unfinished fit shows that the point is inside.
        met = fits.success & (np.abs(tau - 1) < _JUMP)
        self.converged[some] = np.where(found | closed, met, True)

    def ends(self) -> Ends:
        converged = self.converged & ~self.going
        return Ends(value=self._positions(), u=self.u, at_bound=self.at_bound, converged=converged)

    def _positions(self, some: np.ndarray | slice = slice(None)) -> np.ndarray:
        """The value of the quantity at each distance. At a bound it is exact."""
        along = self.start[some] + self.sign[some] * self.distance[some]
        return np.where(self.distance[some] >= self.limit[some], self.bound[some], along)

    def _fit(self, some: np.ndarray, step: np.ndarray) -> tuple[Fits, np.ndarray]:
        """The fits at the trial distances, and which of them are as predicted."""
        rows = self.rays.rows[some]
        held = self.rays.held[some]
        held[np.arange(len(some)), self.rays.quantity[some]] = self._positions(some)
        predictor = self.tangent[some] * step[:, None]
        fits = self.refitter.fit(rows, self.u[some] + predictor, held)
        # The tangent may itself have led astray, so the others are fitted again without it.
        again = np.flatnonzero(~self._as_predicted(some, fits, predictor))
        if again.size:
            second = self.refitter.fit(rows[again], self.u[some[again]], held[again])
            lower = np.isnan(fits.value[again]) | (second.value < fits.value[again])
            fits.put(again[lower], second.take(lower))
        return fits, self._as_predicted(some, fits, predictor)

    def _tau(self, some: np.ndarray, fits: Fits) -> np.ndarray:
        least = self.rays.value[some]
        return np.sqrt(np.maximum(fits.value - least, 0) / (self.rays.target[some] - least))

    def _as_predicted(self, some: np.ndarray, fits: Fits, predictor: np.ndarray) -> np.ndarray:
        """Above the threshold that takes a fit that has converged, since any other might yet fall below."""
        tau = self._tau(some, fits)
        predicted = self.tau[some] + self.slope[some] * (self.distance[some] - self.last[some])
        corrector = fits.u - self.u[some] - predictor
        near = (np.abs(corrector) <= np.maximum(np.abs(predictor), self.rays.radius[some])).all(1)
        on_secant = np.abs(tau - predicted) < _MISPREDICTED * np.maximum(predicted, _JUMP)
        return near & on_secant & (fits.success | (tau < 1))

    def _accept(self, some: np.ndarray, u: np.ndarray, tau: np.ndarray) -> None:
        """Narrow the bracket by these fits, and draw the secants through them."""
        distance = self.distance[some]
        below = tau < 1
        self.tangent[some] = (u - self.u[some]) / (distance - self.inside[some])[:, None]
        self.slope[some] = (tau - self.tau[some]) / (distance - self.last[some])
        self.last[some] = distance
        self.tau[some] = tau
        self.u[some[below]] = u[below]
        self.inside[some[below]] = distance[below]
        self.outside[some[~below]] = distance[~below]

    def _next_distance(self, some: np.ndarray, bisect: bool) -> np.ndarray:
        """Infinite for a ray that never reaches the threshold."""
        inside = self.inside[some]
        outside = self.outside[some]
        secant = self.last[some] + (1 - self.tau[some]) / self.slope[some]
        between = (inside < secant) & (secant < outside)
        bracketed = np.isfinite(outside)
        narrowing = np.where(between & (not bisect), secant, (inside + outside) / 2)
        farthest = _GROWTH * np.maximum(inside, self.distance[some])
        onward = np.where(between, np.minimum(secant, farthest), farthest)
        # In single precision, terms that cancel would drown the rise in their rounding before `_OPEN`.
        horizon = min(_OPEN, self.refitter.eps**-0.5 / _GROWTH) * np.abs(self.rays.step[some])
        is_open = ~bracketed & (inside > horizon)
        new = np.where(is_open, np.inf, np.where(bracketed, narrowing, onward))
        # An open ray goes straight to its bound. It has none if that is infinite.
        longest = np.where(is_open & np.isinf(self.limit[some]), np.inf, self.longest_step[some])
        return np.minimum(np.minimum(new, inside + longest), self.limit[some])
