"""The termination test of `NelderMead` and `CMAES`.

A simplex can collapse on a slope (McKinnon 1998), and so can a population. So the end of a run only proposes
a minimum. As in O'Neill (1971), a poll along each axis checks it, and the search restarts:

    run, until the spread is small and the values are equal --> poll --> restart beside the best point
                                                                 |
                        Success, if the poll found nothing lower and the run ended at the best point so far

A poll also finds the scale of each axis, which an unknown's size does not give where it has a large offset.
So one opens the first run too.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from optcompile.base.arrays import FALSE, int32
from optcompile.base.trees import anywhere, inf_norm, select
from optcompile.core import Objective, Point, ReturnCode, first_code
from optcompile.core.tolerances import (
    COARSEST,
    Origin,
    Tolerances,
    rounding_error,
    sizes,
)

# These were measured with `benchmarks/verdicts.py`. Shorter restarts are quicker, but more often stall alike.
_RESTART_STEP = 0.2  # of each unknown's size
_OTHER_BASIN = 0.003  # of the poll's largest rise: a run that ends this much higher, and far off, is in one
_SHORTENING = 0.1  # of the restart step, after such a run
_INDEPENDENT = 8  # units in the last place: a restart with a shorter step must end at the same place
_CONFIRMING = 0.01  # of a restart's step: within the tolerance but no closer, it may never have moved
_NEARBY = 0.1  # of that step: a restart that ends further off has found another place
_LEAST_RISE = 0.01  # of the poll's largest: a restart lengthens a step that rose by less
_MOST_GROWTH = 30  # of such a step, unless the poll had to double it: then the size says nothing
_FAILURES = 5  # restarts in a row that neither lower nor confirm the best point, before giving up
_FEW_RESTARTS = 2  # after more, a confirmation must be repeated, since among many runs two agree by chance
_FINE = 1e-10  # a coarser precision, as of float32, also lets two runs agree by chance
_UNDETERMINED = 0.005  # of an unknown: two runs that end further apart, at one value, are in a valley
_NOISE_MARGIN, _MOST_NOISE = 4, 0.7  # times the variation; the power of the tolerance that limits its share
_ZERO = 1e-12  # of the poll's least rise, or the first value if less: values so close are the same

_SIGNIFICANT = 256  # roundings of the value, for a poll to count it as changed
_DOUBLINGS = 64  # of a poll's step that changes nothing, before that side counts as flat
_PROBE = 0.25  # of a poll's step: if the value changes as much there, the step has left a narrow basin
_ALIKE = 0.2  # the most by which the two changes then differ; ripples seldom pass that on both sides


class Spread(NamedTuple):
    """Of a simplex or a population."""

    centre: Array
    radius: Array  # along each axis
    variation: Array  # of the values


class _Minimum(NamedTuple):
    u: Array
    value: Array
    noise: Array  # the variation when the value last fell


class _Run(NamedTuple):
    lowest: _Minimum
    progress: Array  # the value when it last fell by more than rounding
    stagnant: Array  # iterations since


class _Poll(NamedTuple):
    """Its directions are up each axis, down each axis, and on along the way from the start."""

    steps: Array
    changes: Array  # of the value; NaN where a bound came before any change
    first: Array  # of the directions that the next pass takes
    doublings: Array  # or other repetitions of this pass
    probes: Array  # for each direction, the number of its next shorter trial; 0 before those, and -1 after

    @property
    def over(self) -> Array:
        return self.first >= self.steps.size


class RestartTest(NamedTuple):
    start: Array
    start_value: Array
    largest: Array  # magnitude that each unknown has had in this run
    run: _Run
    poll: _Poll
    best: _Minimum  # before this run
    step: Array  # of polls and restarts, relative to the sizes
    restarts: Array  # -1 during the opening poll
    failures: Array
    trusted: Array  # whether one confirmation is enough

    @classmethod
    def at(cls, u: Array, guesses: Array) -> "RestartTest":
        """`guesses` are the first steps that the opening poll is to check, and zero for the others."""
        real = u.dtype.type
        run = _new_run(u)
        return cls(
            start=u,
            start_value=real(np.inf),
            largest=jnp.where(u == 0, 1, lax.abs(u)),
            run=run,
            poll=_new_poll(jnp.where(guesses == 0, 0, lax.max(guesses, _RESTART_STEP * lax.abs(u)))),
            best=run.lowest,
            step=real(_RESTART_STEP),
            restarts=-anywhere(guesses != 0).astype(np.int32),
            failures=int32(0),
            trusted=FALSE,
        )

    @property
    def opening(self) -> Array:
        return self.restarts < 0


def _new_run(u: Array) -> _Run:
    real = u.dtype.type
    lowest = _Minimum(u=u, value=real(np.inf), noise=real(0))
    return _Run(lowest=lowest, progress=real(np.inf), stagnant=int32(0))


def _new_poll(steps: Array) -> _Poll:
    steps = jnp.concatenate([steps, -steps, np.ones(1, steps.dtype)])
    return _Poll(
        steps=steps,
        changes=jnp.zeros_like(steps),
        first=int32(0),
        doublings=int32(0),
        probes=jnp.zeros(steps.size, np.int32),
    )


# Measures


def _rounding(objective: Objective, value: Array) -> Array:
    return lax.min(rounding_error(objective, value), COARSEST * lax.abs(value))


def significant(objective: Objective, value: Array) -> Array:
    """The least change of a value that a poll heeds."""
    return lax.min(_SIGNIFICANT * rounding_error(objective, value), objective.eps**0.5 * lax.abs(value))


def _size(tolerances: Tolerances, test: RestartTest, u: Array) -> Array:
    return sizes(u, test.largest, lax.sqrt(tolerances.step))


def _same_place(tolerances: Tolerances, test: RestartTest) -> Array:
    """The share of each unknown's size within which a restart has come back."""
    return lax.min(tolerances.step, _CONFIRMING * test.step)


def _is_within(objective: Objective, test: RestartTest, distance: Array, share: Array, size: Array) -> Array:
    """Whether each distance is within a share of its unknown's size, and of how far that has moved.

    The second matters for an unknown with a large offset, such as a time.
    """
    moved = lax.abs(test.run.lowest.u - test.start)
    return ~anywhere(distance > share * lax.min(size, moved) + objective.eps * size)


# The run


def after_trial(test: RestartTest, u: Array, value: Array) -> RestartTest:
    lowest = test.run.lowest
    lowest = select(value < lowest.value, lowest._replace(u=u, value=value), lowest)
    return test._replace(
        run=test.run._replace(lowest=lowest), largest=lax.max(test.largest, lax.abs(lowest.u))
    )


def after_iteration(
    objective: Objective,
    tolerances: Tolerances,
    test: RestartTest,
    spread: Spread,
    patience: int,
    best: Point,
) -> tuple[RestartTest, Array]:
    """Also returns whether the run is over. If so, the poll around the `best` point is ready."""
    lowest = test.run.lowest
    fell = lowest.value + _rounding(objective, lowest.value) < test.run.progress
    progressed = _Run(
        lowest=lowest._replace(noise=spread.variation), progress=lowest.value, stagnant=int32(0)
    )
    run = select(fell, progressed, test.run._replace(stagnant=test.run.stagnant + int32(1)))

    size = _size(tolerances, test, lowest.u)
    small = ~anywhere(spread.radius > tolerances.step * size)
    converged = small & (spread.variation < tolerances.strict * lax.abs(lowest.value))
    # Beside a minimum of zero the values never agree, and along a flat direction the spread is never small.
    collapsed = _is_within(objective, test, spread.radius, tolerances.strict, size)
    flat = lax.is_finite(lowest.value) & (spread.variation <= _rounding(objective, lowest.value))
    distance = lax.max(spread.radius, lax.abs(lowest.u - test.best.u))
    at_best = _is_within(objective, test, distance, _same_place(tolerances, test), lax.abs(lowest.u))
    over = converged | collapsed | flat | ((test.restarts > 0) & at_best) | (run.stagnant > patience)
    return test._replace(run=run, poll=_new_poll(test.step * _size(tolerances, test, best.u))), over


# The poll


def _trial_steps(poll: _Poll) -> Array:
    return jnp.where(poll.probes > 0, _PROBE * poll.steps, poll.steps)


def poll_points(test: RestartTest, u: Array, count: int) -> Array:
    """One for each of the next `count` directions, in rows."""
    taken = test.poll.first + lax.iota(np.int32, count)[:, None] == lax.iota(np.int32, 2 * u.size + 1)
    steps = jnp.where(taken, _trial_steps(test.poll), 0)
    return u + steps[:, : u.size] + steps[:, u.size : -1] + steps[:, -1:] * (u - test.start)


def after_poll_pass(
    objective: Objective, test: RestartTest, centre: Point, values: Array, clipped: Array
) -> RestartTest:
    """A step along an axis is doubled until it changes the value, since a shorter one shows nothing.

    One that ends on a plateau is shortened, until the change falls with the step.
    """
    poll = test.poll
    directions = lax.iota(np.int32, poll.steps.size)
    rows = directions - poll.first
    taken = (rows >= 0) & (rows < values.size)
    axial = directions < directions.size - 1
    clipped = _by_direction(clipped, rows)
    change = _by_direction(values, rows) - centre.value
    changed = lax.abs(change) > significant(objective, centre.value)
    may_repeat = axial & (poll.doublings < _DOUBLINGS)

    # A first trial that changes nothing is doubled, unless a bound has stopped it.
    fresh = taken & (poll.probes == 0)
    blocked = fresh & ~changed & clipped
    doubled = fresh & ~changed & ~clipped & may_repeat & ~test.opening

    # One that changes the value is probed at a shorter length. The same change there shows a plateau.
    probed = taken & (poll.probes > 0) & changed
    alike = jnp.isclose(change, poll.changes, rtol=_ALIKE, atol=0)
    on_plateau = jnp.where(poll.probes > 1, 2 * lax.abs(change) > lax.abs(poll.changes), alike) | alike
    shortened = probed & (on_plateau | clipped | (poll.probes > 1))
    probing = may_repeat & ((fresh & changed & (poll.doublings == 0)) | (probed & (on_plateau | clipped)))
    # Two steps that end on the same bound are alike on any slope.
    probes = jnp.where(probed & clipped, poll.probes, poll.probes + 1)

    again = anywhere(doubled | probing)
    poll = _Poll(
        steps=jnp.where(doubled, 2 * poll.steps, jnp.where(shortened, _trial_steps(poll), poll.steps)),
        changes=jnp.where(blocked, np.nan, jnp.where(fresh | shortened, change, poll.changes)),
        first=lax.select(again, poll.first, poll.first + int32(values.size)),
        doublings=lax.select(again, poll.doublings + int32(1), int32(0)),
        probes=jnp.where(probing, probes, jnp.where(taken & ~doubled, -1, poll.probes)),
    )
    return test._replace(poll=poll)


def _by_direction(of_pass: Array, rows: Array) -> Array:
    return of_pass if of_pass.size == 1 else jnp.take(of_pass, rows, mode="clip")


def _by_side(of_poll: Array) -> Array:
    """The magnitudes for the axes alone: a row for going up, and one for going down."""
    return lax.abs(of_poll[:-1]).reshape(2, -1)


def shortening(test: RestartTest, first_steps: Array) -> Array:
    """For each axis, the factor by which the poll shortened its first steps on both sides."""
    longer = jnp.where(jnp.isnan(_by_side(test.poll.changes)), 0, _by_side(test.poll.steps)).max(0)
    return jnp.where((longer > 0) & (longer < first_steps), longer / first_steps, 1)


def flat_axes(objective: Objective, test: RestartTest, point: Point) -> Array:
    """Those along which the last poll found no change on either side."""
    return (_by_side(test.poll.changes) <= significant(objective, point.value)).all(0)


class _Surroundings(NamedTuple):
    """What a poll shows."""

    steps: Array  # for each axis, one that changed the value and stays in the basin
    rises: Array  # for each axis, the lesser change; zero if there was no finite one
    plateau: Array


def _surroundings(
    objective: Objective, tolerances: Tolerances, test: RestartTest, point: Point
) -> _Surroundings:
    least = significant(objective, point.value)
    changes = _by_side(test.poll.changes)
    steps = lax.min(*jnp.where(changes > least, _by_side(test.poll.steps), np.inf))
    rises = lax.min(*jnp.where(changes > least, changes, np.inf))
    changed = lax.is_finite(steps)

    # An axis that is flat both ways is an unknown that does not matter. Flat one way, it is an asymptote. So
    # is the way from the start, if the value has fallen along it and does not rise further on.
    flat_on_a_side = lax.bitwise_or(*(changes <= least))
    plateau = anywhere(flat_on_a_side & (changed | ~anywhere(changed)))
    no_rise_onwards = test.poll.changes[-1] <= _rounding(objective, point.value)
    plateau |= (test.start_value - point.value > least) & no_rise_onwards

    first_steps = test.step * _size(tolerances, test, point.u)
    factors = shortening(test, first_steps)
    # What has shortened the other steps of a restart must shorten these too.
    narrow = factors * first_steps * (test.step / _RESTART_STEP)
    steps = jnp.where(factors < _PROBE, narrow, jnp.where(changed, lax.max(steps, first_steps), first_steps))
    rises = jnp.where(lax.is_finite(rises), rises, 0)
    # An unknown that has come near zero has a short step, along which a restart would learn nothing.
    most = jnp.where(steps > first_steps, np.inf, objective.dtype.type(_MOST_GROWTH))
    growth = jnp.clip(lax.sqrt(_LEAST_RISE * inf_norm(rises) / rises), 1, most)
    steps = jnp.where((rises > 0) & ~(factors < _PROBE), growth * steps, steps)
    return _Surroundings(steps=steps, rises=rises, plateau=plateau)


# The verdict


def _agrees(
    objective: Objective, tolerances: Tolerances, test: RestartTest, lower: _Minimum, around: _Surroundings
) -> Array:
    """Whether the run ended at the place of the best point before it, or at its value.

    Noise excuses a difference only nearby. Further off, it would hide the fall of a narrow valley's floor.
    """
    ours = test.run.lowest
    theirs = test.best
    distance = lax.abs(ours.u - theirs.u)
    same = _is_within(
        objective, test, distance, _same_place(tolerances, test), _size(tolerances, test, lower.u)
    )
    same &= test.step > _INDEPENDENT * objective.eps
    if objective.eps < COARSEST:  # in a shorter type, values tie by chance
        noise = jnp.fmin(_NOISE_MARGIN * lower.noise, tolerances.step**_MOST_NOISE * lax.abs(lower.value))
        noise = jnp.where(anywhere(distance > _NEARBY * around.steps), 0, noise)
        zero = _ZERO * lax.min(
            jnp.where(around.rises > 0, around.rises, np.inf).min(), lax.abs(test.start_value)
        )
        allowed = tolerances.strict * lax.abs(lower.value) + rounding_error(objective, lower.value)
        same |= lax.abs(ours.value - theirs.value) <= allowed + noise + zero
    return same & lax.is_finite(ours.value) & lax.is_finite(theirs.value)


def _is_far_along_a_valley(test: RestartTest, point: Point, origin: Origin, rises: Array) -> Array:
    """Whether two runs have ended apart, in an unknown that matters and that has grown far beyond the start.

    Values cannot tell a flat valley, as of a redundant model, from one whose fall is lost in rounding. The
    second draws a search outwards, so a valley that far out is not trusted, unless the fit there is exact.
    """
    magnitudes = lax.abs(point.u)
    apart = lax.abs(test.run.lowest.u - test.best.u) > _UNDETERMINED * magnitudes
    exact = lax.abs(point.value) <= _ZERO * inf_norm(rises)
    return anywhere(apart & (rises > 0) & ~origin.is_near(magnitudes)) & ~exact


def verdict(
    objective: Objective, tolerances: Tolerances, test: RestartTest, point: Point
) -> tuple[RestartTest, Array, Array]:
    """After the poll: the test for the next run, that run's steps, and the code."""
    around = _surroundings(objective, tolerances, test, point)
    steps, rises, plateau = around
    ending = test.run.lowest
    improved = ending.value < test.best.value
    lower = select(improved, ending, test.best)
    moved = point.value < lower.value - significant(objective, point.value)
    agrees = _agrees(objective, tolerances, test, lower, around) & ~moved
    confirmed = agrees & test.trusted
    failures = lax.select(improved | moved | agrees, int32(0), test.failures + int32(1))
    origin = Origin.at(Point(u=test.start, value=test.start_value))
    curvature = inf_norm(rises) / test.step**2
    plateau |= _is_far_along_a_valley(test, point, origin, rises)
    code = first_code(
        ((confirmed & plateau) | (failures >= _FAILURES), ReturnCode.Stalled),
        (confirmed & origin.seems_unbounded(objective, point, curvature), ReturnCode.Unstable),
        (confirmed, ReturnCode.Success),
    )

    # A restart that has left for a higher basin is repeated with a shorter step.
    far = anywhere(lax.abs(ending.u - point.u) > steps)
    escaped = ~moved & far & (ending.value - point.value > _OTHER_BASIN * inf_norm(rises))
    factor = jnp.where(escaped, objective.dtype.type(_SHORTENING), 1)
    test = test._replace(
        largest=_size(tolerances, test, point.u),
        run=_new_run(point.u),
        best=_Minimum(u=point.u, value=point.value, noise=jnp.where(moved, 0, lower.noise)),
        step=factor * test.step,
        restarts=test.restarts + int32(1),
        failures=failures,
        trusted=agrees | ((test.restarts < _FEW_RESTARTS) & (objective.eps < _FINE)),
    )
    return test, factor * steps, code
