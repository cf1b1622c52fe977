"""Finite differences within the bounds, with steps that are chosen from the function.

The first step is that of Nocedal and Wright, section 8.1: a power of the precision, times the unknown's size.
That is only a guess, since a size says nothing of a narrow feature at a large offset, and nothing at all near
zero. So, as in Ridders (1982), a sweep takes ever shorter steps `t`, on alternate sides, and extrapolates the
difference quotients `(f(x + t) - f(x)) / t` to `t = 0`. It ends at the first of these:

| Calls | If | The derivative |
| --- | --- | --- |
| 1 | A forward difference will do, and `f` changed no more than is usual | The quotient |
| 2 | The two quotients nearly agree | The slope of the parabola through the three points |
| More | The slopes of the last two parabolas agree | That of the cubic through the four points |
| | Noise or rounding has taken over | The slope that agreed best with the next one |

If the change is lost in the error of `f`, the sweep starts again from a longer step, as in Gill, Murray,
Saunders and Wright (1983). So it does, once, if no slopes agree. Failing that, as at a kink, the derivative
is the mean of the first two quotients.
"""

from collections.abc import Callable
from typing import Literal, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from optcompile.base.arrays import FALSE, TRUE, int32
from optcompile.base.hints import while_flagged
from optcompile.base.trees import select

LEAST_SIZE = 0.1  # of an unknown, relative to its start: this spares one that passes zero a second sweep

# Steps. The first two differ in length, or a function that is odd about the point would pass for a line.
_POWERS = {"forward": 1 / 2, "slope": 1 / 3, "curvature": 1 / 4}  # of the precision, for the first step
_RATIO = 0.45  # of each to the one before; from the fourth on its square, and then its cube
_MOST_CALLS = 16  # in a sweep, which then spans 13 decades
_LONGEST = 0.1  # of the unknown's size, or of one

# Tolerances, as multiples of a relative step. That much is usual where the size is the true scale.
_USUAL_CHANGE = 1000
_LINEAR = 100
_AGREEMENT = 4
_LOOSEST = 0.01  # of the last two, however few digits the function has
_PLAUSIBLE = 0.1  # slopes that differ by more say nothing of the derivative

# Powers of the precision, as shares of `f`: a change that is too small, and the one to aim at in its place.
_FAINT = 3 / 4
_AIMED = 1 / 2
_MOST_NOISE = 1 / 2  # a larger departure from a parabola is taken for a narrow feature


class Region(NamedTuple):
    """Where a function may be evaluated. Each field is a number, or has one for each unknown."""

    low: Array | float = -np.inf
    high: Array | float = np.inf
    least_sizes: Array | float = 0.0

    def sizes(self, x: Array) -> Array:
        """What a first step is relative to."""
        sizes = jnp.maximum(jnp.abs(x), self.least_sizes)
        return jnp.where(sizes > 0, sizes, 1)

    def room(self, x: Array, direction: Array) -> Array:
        """For each unknown, the step along a direction that takes it to its bound."""
        distance = jnp.where(direction > 0, self.high - x, x - self.low)
        return jnp.where(direction == 0, np.inf, distance / jnp.abs(direction))


def largest_entry(vector: Array) -> Array:
    """The norm for results that share a unit. It passes over NaN, which masked data leave."""
    return jnp.where(jnp.isnan(vector), 0, jnp.abs(vector)).max(initial=0)


class Samples(NamedTuple):
    """A function of a real vector, around the point `x`."""

    function: Callable[[Array], Array]
    x: Array
    here: Array  # `function(x)`
    region: Region
    eps: float  # the relative error of the results
    norm: Callable[[Array], Array] = largest_entry  # with `jnp.abs`, each result gets a step of its own
    purpose: Literal["forward", "slope", "curvature"] = "slope"  # the first allows a forward difference
    coarse: Array | bool = FALSE  # whether to keep to the first parabola, as shorter steps would meet jumps

    @property
    def relative_step(self) -> float:
        return self.eps ** _POWERS[self.purpose]


class Estimate(NamedTuple):
    """Of a derivative along a line. All but `slope` are shaped like the norm of the results."""

    slope: Array
    step: Array  # the longest that it rests on
    error: Array  # relative; zero once it is settled, and infinite unless it is plausible
    signal: Array  # the largest change of the function; for a curvature, that beyond a straight line


# Derivatives


def jacobian_rows(samples: Samples, wanted: Array) -> Array:
    """The derivative by each unknown. It is zero, and takes no call, for one that is held or not `wanted`."""
    rows = jnp.zeros((samples.x.size, *samples.here.shape), samples.here.dtype)
    return _by_axes(samples, wanted, lambda axis: estimate_along(samples, axis).slope, rows)


def jacobian_product(samples: Samples, direction: Array, stretch: Array | float = 1.0) -> Array:
    """The derivative along any direction. `stretch` multiplies the first step, which is then not shortened.

    Bounds may block some unknowns forwards and others backwards. The direction is then taken in two parts.
    """
    samples = samples._replace(coarse=stretch > 1)
    x = samples.x
    region = samples.region
    direction = jnp.where(region.low < region.high, direction, 0)
    step = stretch * samples.relative_step * _length(region.sizes(x), direction)
    ahead = region.room(x, direction)
    behind = region.room(x, -direction)
    apart = (ahead < jnp.minimum(step, behind)) & (behind < jnp.minimum(step, ahead)).any()

    def add_part(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        total, part, rest = state
        return total + estimate_along(samples, part, stretch).slope, rest, jnp.zeros_like(rest)

    start = jnp.zeros_like(samples.here), jnp.where(apart, 0, direction), jnp.where(apart, direction, 0)
    return lax.while_loop(lambda state: (state[1] != 0).any(), add_part, start)[0]


def hessian_product(samples: Samples, direction: Array) -> Array:
    """From the values of a scalar function, by central differences.

    The steps are chosen along the axes, so products under `vmap` share them and form a symmetric matrix.
    Beside a bound the product is extrapolated from two centres further in.
    """
    samples = samples._replace(purpose="curvature")
    x = samples.x
    low, high, _ = samples.region
    usable = lax.is_finite(samples.here)
    spans = _by_axes(samples, usable, lambda axis: estimate_along(samples, axis).step, jnp.zeros_like(x))
    spans = jnp.minimum(spans, (high - low) / 4)
    shift = jnp.clip(x, low + spans, high - spans) - x
    halves = jnp.maximum(spans / 2, float(jnp.finfo(x.dtype).eps) * jnp.abs(x))
    halves = (x + halves) - x  # as rounded
    direction = jnp.where(spans > 0, direction, 0)
    length = jnp.where((direction != 0).any(), _length(halves, direction), 0)
    shifted = (shift != 0).any()
    corners = np.array([[1, 1], [1, -1], [-1, 1], [-1, -1]], x.dtype)

    def entry(axis: Array) -> Array:
        def add_centre(count: Array, total: Array) -> Array:
            def corner(signs: Array) -> Array:
                centre = count.astype(x.dtype) * shift
                move = centre + signs[0] * halves * axis + signs[1] * length * direction
                return samples.function(jnp.clip(x + move, low, high))

            values = lax.map(corner, corners)
            mixed = (values[0] - values[1]) - (values[2] - values[3])
            return jnp.where(count == 1, mixed, 2 * total - mixed)

        end = lax.select(shifted, np.int32(3), np.int32(2))
        total = lax.fori_loop(np.int32(1), end, add_centre, jnp.zeros_like(samples.here))
        return total / (4 * length) / (halves * axis).sum()

    product = _by_axes(samples, usable & (length > 0), entry, jnp.zeros_like(x))
    return jnp.where(usable, product, np.nan)


def _by_axes(samples: Samples, wanted: Array, row: Callable[[Array], Array], rows: Array) -> Array:
    """`rows`, with a new one for the axis of each `wanted` unknown that is free to move."""
    axes = lax.iota(np.int32, samples.x.size)

    def next_row(state: tuple[Array, Array]) -> tuple[Array, Array]:
        rows, wanted = state
        index = jnp.where(wanted, axes, samples.x.size - 1).min()
        rows = lax.dynamic_update_index_in_dim(rows, row((axes == index).astype(samples.x.dtype)), index, 0)
        return rows, wanted & (axes != index)

    wanted = wanted & (samples.region.low < samples.region.high) & lax.is_finite(samples.x)
    return while_flagged(lambda state: state[1].any(), next_row, (rows, wanted))[0]


def _length(sizes: Array, direction: Array) -> Array:
    """The step along a direction that moves some unknown by its size, and none by more."""
    return jnp.where(direction == 0, np.inf, sizes / jnp.abs(direction)).min()


# Longer steps


class _Attempts(NamedTuple):
    best: Estimate
    wanted: Array  # the results that need another sweep, shaped like their norm
    step: Array  # with which that starts
    is_first: Array


def estimate_along(samples: Samples, direction: Array, stretch: Array | float = 1.0) -> Estimate:
    """The derivative along a direction in which there is room, on one side at least."""
    level = samples.norm(samples.here)
    sizes = samples.region.sizes(samples.x)
    rounding = float(jnp.finfo(samples.x.dtype).eps)
    typical = jnp.maximum(sizes, samples.region.least_sizes / LEAST_SIZE)
    longest = _LONGEST * _length(jnp.maximum(typical, 1), direction)

    def attempt(old: _Attempts) -> _Attempts:
        is_last = ~(old.step < _RATIO * longest)
        new = _sweep(samples, direction, old.step, old.wanted, is_last)
        faint = new.signal <= samples.eps**_FAINT * level
        plausible = lax.is_finite(new.error)
        measured = plausible & (new.signal > 4 * rounding * level)
        # Near a minimum the change goes as the square of the step. Elsewhere this falls short, and repeats.
        share = jnp.where(new.signal > rounding * level, new.signal / level, rounding)
        growth = jnp.where(faint, jnp.sqrt(samples.eps**_AIMED / share), np.inf)
        wanted = old.wanted & (faint | ~plausible) & ~is_last
        return _Attempts(
            best=select(old.is_first | (old.wanted & measured), new, old.best),
            wanted=wanted,
            step=jnp.minimum(old.step * jnp.where(wanted, jnp.maximum(growth, 2), np.inf).min(), longest),
            is_first=FALSE,
        )

    start = _Attempts(
        best=Estimate(slope=samples.here, step=level, error=level, signal=level),
        wanted=jnp.ones(level.shape, bool),
        step=jnp.minimum(stretch * samples.relative_step * _length(sizes, direction), longest),
        is_first=TRUE,
    )
    return while_flagged(lambda now: now.wanted.any(), attempt, start).best


# Shorter steps


class _Parabola(NamedTuple):
    """Through `x` and the last two points of a sweep. It holds NaN until there are two."""

    points: Array  # so far
    earlier: Array | float  # this and the next: their offsets from `x`
    last: Array | float
    quotient: Array  # at the last
    slope: Array  # at `x`
    curvature: Array  # the norm of the difference between the two quotients
    error: Array  # of the slope of the parabola before it, relative to that slope and its curvature


class _Sweep(NamedTuple):
    best: Estimate
    wanted: Array  # the results that are still to settle, shaped like their norm
    parabola: _Parabola
    step: Array  # the next, with its sign
    alternate: Array  # whether the one after that is on the other side
    calls: Array


def _sweep(
    samples: Samples, direction: Array, length: Array, wanted: Array, is_last: Array | float
) -> Estimate:
    x = samples.x
    region = samples.region
    real = x.dtype.type
    level = samples.norm(samples.here)
    leading = jnp.abs(direction) == jnp.abs(direction).max()
    shortest = float(jnp.finfo(real).eps) * _length(jnp.abs(x), direction)

    # Steps keep within the bounds. They keep an unknown's sign too if they can, as a logarithm may need.
    ahead, behind = (jnp.minimum(region.room(x, way).min(), length) for way in (direction, -direction))
    outwards = jnp.where(jnp.abs(x) <= length * jnp.abs(direction), jnp.sign(x) * direction, 0)
    crosses_ahead = (outwards < 0).any()
    crosses_behind = (outwards > 0).any()
    two_sided = ahead == behind
    first_step = jnp.where((behind > ahead) | (two_sided & crosses_ahead), -behind, ahead)

    def call(old: _Sweep) -> _Sweep:
        moved = jnp.clip(jnp.where(direction == 0, x, x + old.step * direction), region.low, region.high)
        offset = jnp.where(leading, (moved - x) / direction, 0).sum() / leading.sum(dtype=real)  # as rounded
        difference = samples.function(moved) - samples.here
        usable = (lax.is_finite(difference) | ~lax.is_finite(samples.here)).all() & (offset != 0)
        parabola = _extended(samples, old.parabola, offset, difference / offset)
        best, over = _judged(samples, old.best, old.parabola, parabola, shortest, is_last)
        spent = (old.calls + 1 >= _MOST_CALLS) | ~(jnp.abs(old.step) > shortest)

        ratio = real(_RATIO) ** jnp.clip(old.calls, 1, 3).astype(real)
        ratio = jnp.where(samples.coarse & old.alternate & usable, 1, ratio)  # a central difference
        step = jnp.sign(old.step) * jnp.maximum(ratio * jnp.abs(old.step), shortest)
        # Where the function is not finite, the steps go to the other side and stay there.
        turn = jnp.where(usable, old.alternate, two_sided)
        return _Sweep(
            best=select(usable & old.wanted, best, old.best),
            wanted=old.wanted & ~(usable & over) & ~spent,
            parabola=select(usable, parabola, old.parabola),
            step=jnp.where(turn, -step, step),
            alternate=old.alternate & usable,
            calls=old.calls + np.int32(1),
        )

    unknown = jnp.full_like(samples.here, np.nan)
    zero = jnp.zeros_like(level)
    start = _Sweep(
        best=Estimate(slope=unknown, step=zero + length, error=zero + np.inf, signal=zero),
        wanted=wanted,
        parabola=_Parabola(
            points=int32(0),
            earlier=real(np.nan),
            last=real(np.nan),
            quotient=unknown,
            slope=unknown,
            curvature=zero,
            error=zero,
        ),
        step=first_step,
        alternate=two_sided & (crosses_ahead == crosses_behind),
        calls=int32(0),
    )
    return while_flagged(lambda now: now.wanted.any(), call, start).best


def _extended(samples: Samples, old: _Parabola, offset: Array, quotient: Array) -> _Parabola:
    """The next parabola, by a step of Neville's scheme."""
    slope = quotient + (quotient - old.quotient) * (offset / (old.last - offset))
    error = samples.norm(slope - old.slope) / (samples.norm(old.slope) + old.curvature)
    return _Parabola(
        points=old.points + np.int32(1),
        earlier=old.last,
        last=offset,
        quotient=quotient,
        slope=slope,
        curvature=samples.norm(quotient - old.quotient),
        error=jnp.where(old.points > 1, error, 0),
    )


def _judged(
    samples: Samples, best: Estimate, old: _Parabola, new: _Parabola, shortest: Array, is_last: Array | float
) -> tuple[Estimate, Array]:
    """The table at the top of this module. Returns the best estimate, and whether the sweep is over."""
    norm = samples.norm
    step = jnp.abs(new.last)
    level = norm(samples.here)
    change = norm(new.quotient) * step
    linear, agreement = (min(factor * samples.eps ** (1 / 3), _LOOSEST) for factor in (_LINEAR, _AGREEMENT))
    # Errors of a quotient: the declared one, with the rounding of `x`; and the most that is credible.
    noise = 2 * (samples.eps * level + shortest * norm(new.quotient)) / step
    most_noise = noise + samples.eps**_MOST_NOISE * level / step

    # One call. A faint change ends the sweep too, since a longer one is to follow.
    is_first = new.points == 1
    enough = is_first & (change <= jnp.where(is_last, 0, samples.eps**_FAINT * level))
    if samples.purpose == "forward":
        enough |= is_first & (change <= min(_USUAL_CHANGE * samples.relative_step, _PLAUSIBLE) * level)

    # Two calls. From one side, the steep flank of a narrow minimum looks like a line that just misses `x`.
    is_second = new.points == 2
    trusted = (jnp.sign(new.earlier) != jnp.sign(new.last)) | (new.curvature <= most_noise)
    straight = is_second & (new.curvature <= jnp.where(trusted, linear * norm(new.slope), 0) + noise)
    straight |= is_second & samples.coarse
    signal = jnp.maximum(change, best.signal)
    if samples.purpose == "curvature":
        signal = jnp.where(is_second & (new.curvature > noise / 2), new.curvature * step, best.signal)
        enough = FALSE

    # More calls. A narrow dip in a steep bowl hardly changes a long difference, but a shorter one ever more.
    is_later = new.points > 2
    disagreement = norm(new.slope - old.slope)
    falling = new.error < old.error
    feature = is_later & ~falling & (disagreement > most_noise)
    least_error = jnp.where(feature, np.inf, best.error)
    # Noise may agree by chance, so an error that falls faster than the step has yet to be confirmed.
    error = jnp.maximum(new.error, _RATIO**3 * old.error)
    improved = is_later & (change > 0) & (error < jnp.minimum(least_error, _PLAUSIBLE))
    within_noise = (new.points == 3) & (disagreement <= noise)
    converged = improved & (error <= agreement) & ~feature & ~within_noise
    noisy = jnp.where(lax.is_finite(least_error), ~improved, ~falling & (disagreement <= noise))
    exhausted = is_later & (noisy | (change == 0))

    cubic = new.slope + (new.slope - old.slope) * (new.last / (old.earlier - new.last))
    outcomes = [
        (is_first, new.quotient, step),
        (straight, new.slope, best.step),
        (is_second, (new.quotient + old.quotient) / 2, best.step),
        (converged, cubic, jnp.abs(old.last)),
        (within_noise | improved, old.slope, jnp.abs(old.earlier)),
    ]
    for condition, slope, length in reversed(outcomes):  # the first that holds
        best = select(condition, best._replace(slope=slope, step=jnp.broadcast_to(length, level.shape)), best)
    settled = enough | straight | within_noise | converged
    error = jnp.where(settled, 0, jnp.where(improved, error, least_error))
    return best._replace(error=error, signal=signal), settled | exhausted
