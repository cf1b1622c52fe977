"""The step of Levenberg-Marquardt: the least of a linear model within a trust region and a box.

All is in units in which the Jacobian's columns have length one, so the model is
`|factor @ step + qtr|^2 / 2`. The region is `|weights * step| <= radius`.
"""

import jax.numpy as jnp
import numpy as np
from jax import lax

from optcompile.base.arrays import AnyArray
from optcompile.base.hints import flagged_loop, traced_once, when
from optcompile.base.trees import anywhere, dot, select
from optcompile.linalg.products import gram_of, times
from optcompile.linalg.triangular import RFactor, by_normal_equations, inverse_or_zero, solve, triangularize

SLACK = 1.1  # by which a step may exceed the radius, as in Moré (1978)
MOST_DAMPINGS = 16  # tried for one step; two or three are usual
_RIDGE = 0.75  # a damping of the precision to this power picks the shortest of equally good steps


def length(vector: AnyArray) -> AnyArray:
    return lax.sqrt(dot(vector, vector))


def reduction(model: RFactor, step: AnyArray) -> AnyArray:
    """By how much a step lowers the model."""
    change = times(model.factor, step)
    return -dot(change, model.qtr + change / 2)


@traced_once
def within_region(model: RFactor, weights: AnyArray, radius: AnyArray, *, lean: bool) -> AnyArray:
    """The Gauss-Newton step if it is unique and short enough, or else a damped one.

    The damping comes from Newton's method on `1 / |weights * step| = 1 / radius`. That equation is concave,
    so from zero the iterates rise to its root. Damping only improves the conditioning, so in a `lean`
    program, whose model came from the normal equations, they serve here too.
    """
    real, size = weights.dtype.type, len(weights)
    ridge = real(np.finfo(real).eps ** _RIDGE)

    def unfinished(state: tuple[AnyArray, AnyArray, AnyArray, AnyArray]) -> AnyArray:
        step, _, _, tries = state
        # A failed fit has no radius. Under `vmap` it still computes, and the others would wait for it.
        fits = (length(weights * step) <= SLACK * radius) | jnp.isnan(radius)
        return (tries == 0) | (~fits & (tries < MOST_DAMPINGS))

    def damp(
        state: tuple[AnyArray, AnyArray, AnyArray, AnyArray],
    ) -> tuple[AnyArray, AnyArray, AnyArray, AnyArray]:
        step, factor, last, tries = state
        step_norm = length(weights * step)
        slope = solve(factor, weights * (weights * step / step_norm), transposed=True)
        damping, enough = (
            last + (step_norm / radius - 1) / dot(slope, slope),
            dot(*[model.qtr / (2 * radius)] * 2),
        )
        damping = jnp.where(tries == 0, 0, jnp.where((damping > last) & (damping < enough), damping, enough))
        penalties = jnp.eye(size, dtype=real) * jnp.maximum(lax.sqrt(damping) * weights, ridge)
        gradient = times(model.factor, model.qtr, transposed=True)
        if lean:
            damped = by_normal_equations(gram_of(model.factor.T) + penalties * penalties, gradient)[0]
        else:
            columns = jnp.concatenate([model.factor.T, penalties], axis=1)
            damped = triangularize(columns, jnp.pad(model.qtr, (0, size)), gradient)
        return (
            damped.newton * inverse_or_zero(damped.norms),
            damped.factor * damped.norms,
            damping,
            tries + np.int32(1),
        )

    start = model.newton, model.factor, real(0), model.regular.astype(np.int32)
    return lax.while_loop(unfinished, damp, start)[0]


@traced_once
def within_box(
    model: RFactor, weights: AnyArray, radius: AnyArray, low: AnyArray, high: AnyArray, *, lean: bool
) -> AnyArray:
    """A step that also lies between `low` and `high`, and equals them exactly where it is stopped.

    Each round walks towards the best step for the free unknowns, and pins those that meet a bound.
    """

    def walk(state: tuple[AnyArray, AnyArray]) -> tuple[AnyArray, tuple[AnyArray, AnyArray]]:
        step, pinned = state
        rest = model._replace(
            factor=jnp.where(pinned, 0, model.factor),
            qtr=model.qtr + times(model.factor, jnp.where(pinned, step, 0)),
            regular=model.regular & ~anywhere(pinned),
        )
        goal = jnp.where(pinned | (model.norms == 0), step, within_region(rest, weights, radius, lean=lean))
        outside = (goal < low) | (goal > high)

        def stop(_: tuple[AnyArray, AnyArray]) -> tuple[AnyArray, AnyArray]:
            clipped = jnp.clip(goal, low, high)
            shares = jnp.where(outside, (clipped - step) / (goal - step), 1)
            first = outside & (shares <= shares.min())
            partway = jnp.where(first, clipped, jnp.clip(step + shares.min() * (goal - step), low, high))
            leap = reduction(model, clipped) >= reduction(model, partway)  # which pins many at once
            return select(leap, (clipped, outside), (partway, first))

        reached, stopped = when(anywhere(outside), stop, (goal, outside), cheap=True)
        return anywhere(stopped), (reached, pinned | stopped)

    start = jnp.zeros_like(weights), np.zeros(len(weights), bool)
    return flagged_loop(walk, np.True_, start)[0]
