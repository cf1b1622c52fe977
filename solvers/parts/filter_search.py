"""The filter line search of Wächter and Biegler (2006), section 2.3, with second-order corrections (2.4).

A trial is accepted if it lowers either the constraints' residual or the barrier objective, and no earlier
iterate in the filter is better in both. The constants are the paper's, under its names.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from optcompile.base.arrays import AnyArray
from optcompile.base.hints import repeat, when
from optcompile.base.trees import dot, select
from optcompile.core import Point
from optcompile.solvers.parts.newton_system import Direction

_GAMMA_THETA, _GAMMA_PHI, _GAMMA_ALPHA, _ETA_PHI = 1e-5, 1e-8, 0.05, 1e-8
_S_THETA, _S_PHI, _KAPPA_SOC, _MOST_CORRECTIONS = 1.1, 2.3, 0.99, 4
_RANGE = 1e4  # from the first residual up to `theta_max`, and down to `theta_min`
_ENTRIES = 32  # the filter is emptied whenever `mu` falls, so it seldom holds more
_ROUNDING = 10  # units in the last place of the barrier objective
_SHORTEST_FORGIVEN = 1e-3  # step that may rise by all of that


class Merit(NamedTuple):
    """Both are scaled."""

    theta: AnyArray  # the 1-norm of the constraints' residual
    phi: AnyArray  # the barrier objective


class Filter(NamedTuple):
    entries: Merit  # with their margins; the newest come first
    reference: AnyArray  # the first residual, or one if that is larger

    @classmethod
    def empty(cls, theta: AnyArray) -> "Filter":
        return cls(Merit(*[jnp.full(_ENTRIES, np.inf, theta.dtype)] * 2), jnp.maximum(theta, 1))

    def emptied(self, condition: AnyArray) -> "Filter":
        return select(condition, Filter.empty(self.reference), self)

    def augmented(self, merit: Merit, condition: AnyArray) -> "Filter":
        pairs = zip(_with_margins(merit), self.entries, strict=True)
        entries = Merit(*(jnp.concatenate([new[None], old[:-1]]) for new, old in pairs))
        return self._replace(entries=select(condition, entries, self.entries))

    def accepts(self, merit: Merit) -> AnyArray:
        dominated = (merit.theta > self.entries.theta) & (merit.phi > self.entries.phi)
        return ~dominated.any() & (merit.theta < _RANGE * self.reference)


def _with_margins(merit: Merit) -> Merit:
    return Merit((1 - _GAMMA_THETA) * merit.theta, merit.phi - _GAMMA_PHI * merit.theta)


class Trial(NamedTuple):
    point: Point
    constraints: AnyArray
    slacks: AnyArray

    @property
    def primal(self) -> AnyArray:
        return jnp.concatenate([self.point.u, self.slacks])


class Line(NamedTuple):
    """What the search needs of the method."""

    direction: Callable[[AnyArray], Direction]  # that removes this residual
    longest: Callable[[AnyArray], AnyArray]  # the length at which a step nears a bound
    evaluate: Callable[[AnyArray], Trial]  # after this step
    merit: Callable[[Trial], Merit]  # NaN for a trial that is not finite
    trusted: Callable[[AnyArray], AnyArray]  # whether this step needs no search
    gradient: AnyArray  # of the scaled barrier objective
    residual: AnyArray


class Search(NamedTuple):
    newton: Direction
    used: Direction  # that, or its correction
    length: AnyArray
    trial: Trial
    accepted: AnyArray
    reduction: AnyArray  # of `phi`
    armijo: AnyArray  # whether by the objective alone, so that the filter stays as it is


class _Progress(NamedTuple):
    search: Search
    newton_length: AnyArray  # at which the Newton direction was last tried
    residual: AnyArray  # for the next direction to remove
    theta: AnyArray  # of the last trial
    corrections: AnyArray  # the directions computed before the next one, or -1 once the search backtracks
    over: AnyArray


def search(line: Line, here: Trial, filter: Filter) -> Search:
    """Each pass evaluates one trial, after solving for a new direction if it is the first or a correction."""
    current, real = line.merit(here), here.slacks.dtype.type
    phi_rounding = _ROUNDING * np.finfo(real).eps * lax.abs(current.phi)
    least_theta = filter.reference / _RANGE

    def attempt(now: _Progress) -> _Progress:
        first, solving = now.corrections == 0, now.corrections >= 0
        used = when(solving, lambda _: line.direction(now.residual), now.search.newton)
        newton = select(first, used, now.search.newton)
        length = jnp.where(solving, line.longest(used.primal), now.newton_length / 2)
        newton_length = jnp.where(now.corrections > 0, now.newton_length, length)
        trial = line.evaluate(length * used.primal)
        merit, descent = line.merit(trial), jnp.maximum(-dot(line.gradient, newton.primal), 0)

        # Otherwise a step that shows no gain would be halved until it passed, and the solve would crawl.
        rounding = phi_rounding * jnp.where(solving, 1, jnp.minimum(length / _SHORTEST_FORGIVEN, 1))
        switching = newton_length * descent**_S_PHI > current.theta**_S_THETA  # (19)
        armijo = merit.phi - current.phi + _ETA_PHI * newton_length * descent <= rounding  # (20)
        margins = _with_margins(current)
        progress = (merit.theta < margins.theta) | (merit.phi - margins.phi <= rounding)  # (18)
        accepted = jnp.where(switching & (current.theta <= least_theta), armijo, progress)
        accepted = (accepted & filter.accepts(merit)) | (first & line.trusted(newton.primal))
        accepted &= lax.is_finite(merit.theta + merit.phi)

        helping = jnp.where(first, merit.theta >= current.theta, merit.theta <= _KAPPA_SOC * now.theta)
        correct = solving & helping & (merit.theta > 0) & (now.corrections < _MOST_CORRECTIONS)
        exhausted = ~correct & ~(newton_length / 2 > _shortest(current.theta, least_theta, descent))
        return _Progress(
            Search(newton, used, length, trial, accepted, current.phi - merit.phi, switching & armijo),
            newton_length,
            length * now.residual + trial.constraints - trial.slacks,  # (27)
            merit.theta,
            jnp.where(correct, now.corrections + 1, -1),
            accepted | exhausted,
        )

    zero = Direction(jnp.zeros_like(line.gradient), jnp.zeros_like(line.residual))
    blank = Search(zero, zero, real(0), here, np.False_, real(0), np.False_)
    start = _Progress(blank, real(0), line.residual, current.theta, np.int32(0), np.False_)
    return repeat(attempt, lambda now: ~now.over, start).search


def _shortest(theta: AnyArray, least_theta: AnyArray, descent: AnyArray) -> AnyArray:
    """The length below which the linear model shows that no trial will be accepted (23)."""
    length = jnp.fmin(_GAMMA_THETA, _GAMMA_PHI * theta / descent)
    length = jnp.where(theta <= least_theta, jnp.fmin(length, theta**_S_THETA / descent**_S_PHI), length)
    return jnp.maximum(_GAMMA_ALPHA * length, np.finfo(theta.dtype).eps)
