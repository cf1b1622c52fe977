"""The step of Levenberg-Marquardt for a sparse Jacobian, by the normal equations.

All is in units in which the Jacobian's columns have length one or zero, so the model is
`|jacobian @ step + residuals|^2 / 2`. The region is `|weights * step| <= radius`.

The normal equations square the condition number, and may be singular. So their matrix gets a small ridge, and
its factor only preconditions conjugate gradients on the least-squares problem itself (CGLS; Björck,
"Numerical Methods for Least Squares Problems", 1996). The loops are nested around one factorisation, which is
therefore compiled once.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from optcompile.base.arrays import AnyArray
from optcompile.base.hashing import jitter
from optcompile.base.hints import repeat, when
from optcompile.base.trees import anywhere, dot, inf_norm, select
from optcompile.linalg.structure import Factor, Matrix, Structure
from optcompile.solvers.parts.damping import MOST_DAMPINGS, SLACK, length

# The ridge is the precision to this power. A smaller one lets rounding move the unknowns that the data leave
# open; a larger one leaves more directions to the conjugate gradients.
_RIDGE = 0.75
_RIDGE_STEP = 100  # by which it grows if the factorisation fails
_NOISE = 32  # roundings of the residuals' norm, within which a gradient is zero, as for a dense Jacobian
_DOMINANT = 100  # times the ridge: with such a damping the factor alone gives the step to 1%
_MOST_GRADIENTS = 200  # conjugate ones
_SHORTEST = 0.5  # share of the radius that a damped step must reach
_BRACKET = 1e-3  # of the upper limit on the damping: Moré's guess where there is no lower one
_SUSPECT = 1 / 3  # a pivot below the precision to this power may be the ridge's alone
_INVERSE_ITERATIONS = 3
_MOST_ROUNDS = 8  # of pinning unknowns to their bounds, in one step


class LinearModel(NamedTuple):
    jacobian: Matrix
    residuals: AnyArray
    gradient: AnyArray  # `J'r`
    free: AnyArray  # the unknowns whose columns are not zero


class Steps(NamedTuple):
    newton: AnyArray  # the undamped step, without regard to the box
    gain: AnyArray  # by how much that lowers the model; infinite if it was not found
    step: AnyArray  # within the region and the box
    reduction: AnyArray  # by that
    dependent: AnyArray  # the unknowns whose columns are combinations of others


class _Solved(NamedTuple):
    step: AnyArray
    change: AnyArray  # in the residuals
    converged: AnyArray


class _Damping(NamedTuple):
    """The search for the damping, for one set of pinned unknowns."""

    damping: AnyArray  # the next to try, or the one found
    lower: AnyArray
    upper: AnyArray
    ridge: AnyArray
    tries: AnyArray
    done: AnyArray
    solved: _Solved
    newton: _Solved
    dependent: AnyArray


class _Round(NamedTuple):
    search: _Damping
    pinned: AnyArray
    last: AnyArray  # the step of the round before, which says where those are
    step: AnyArray  # the best so far
    reduction: AnyArray
    count: AnyArray
    done: AnyArray


def steps(
    structure: Structure,
    model: LinearModel,
    weights: AnyArray,
    radius: AnyArray,
    box: tuple[AnyArray, AnyArray] | None,
) -> Steps:
    """The Gauss-Newton step, and one to try, which equals a limit of the `box` exactly where it is stopped.

    Each round finds the best step for the free unknowns, and pins all that it takes outside the box. The best
    of those steps, projected into the box, is chosen.
    """
    real, zeros = weights.dtype.type, jnp.zeros_like(weights)
    blank = _Solved(zeros, jnp.zeros_like(model.residuals), np.False_)
    ridge = real(np.finfo(real).eps ** _RIDGE)
    search = _Damping(real(0), real(0), real(0), ridge, np.int32(0), np.False_, blank, blank, zeros > 0)

    def walk(old: _Round) -> _Round:
        assert box is not None
        held = jnp.where(old.pinned, old.last, 0)
        residuals, free = model.residuals + model.jacobian.dot(held), model.free & ~old.pinned
        jacobian = model.jacobian.scaled(columns=free.astype(real))
        rest = LinearModel(jacobian, residuals, jacobian.tdot(residuals), free)
        search = _within_region(structure, rest, weights, radius, old.search, old.count == 0)
        goal = held + search.solved.step
        step, outside = jnp.clip(goal, *box), (goal < box[0]) | (goal > box[1])
        reduction = _reduction(model, step, model.jacobian.dot(step))
        best = select((old.count == 0) | (reduction > old.reduction), (step, reduction), old[3:5])
        count = old.count + np.int32(1)
        done = ~anywhere(outside) | (count >= _MOST_ROUNDS)
        return _Round(search, old.pinned | outside, step, *best, count, done)

    if box is None:
        search = _within_region(structure, model, weights, radius, search, np.True_)
        step, reduction = search.solved.step, _reduction(model, *search.solved[:2])
    else:
        start = _Round(search, jnp.zeros(len(zeros), bool), zeros, zeros, real(0), np.int32(0), np.False_)
        end = repeat(walk, lambda now: ~now.done, start)
        search, step, reduction = end.search, end.step, end.reduction
    newton = search.newton
    gain = lax.select(newton.converged, lax.abs(_reduction(model, *newton[:2])), real(np.inf))
    return Steps(newton.step, gain, step, reduction, search.dependent)


def _reduction(model: LinearModel, step: AnyArray, change: AnyArray) -> AnyArray:
    return -dot(model.gradient, step) - dot(change, change) / 2


def _within_region(
    structure: Structure,
    model: LinearModel,
    weights: AnyArray,
    radius: AnyArray,
    old: _Damping,
    first: AnyArray,
) -> _Damping:
    """The Gauss-Newton step if it is short enough, or else a damped one.

    The damping comes from Newton's method on `1 / |weights * step| = 1 / radius`, kept within a bracket, as
    in Moré (1978). It begins at that of the `old` search. The `first` search also keeps the undamped step.
    """
    real, ones = weights.dtype.type, jnp.ones_like(model.residuals)

    def attempt(now: _Damping) -> _Damping:
        penalties = now.damping * weights * weights
        factor = structure.factorize(model.jacobian, ones, jnp.where(model.free, penalties + now.ridge, 1))
        solved = _refined(model, factor, penalties, now.damping, now.ridge)
        step_norm, failed = length(weights * solved.step), ~(factor.margin > 0)
        long, short = ~(step_norm <= SLACK * radius), (now.damping > 0) & (step_norm < _SHORTEST * radius)
        tries = now.tries + np.int32(1)
        done = (~failed & ~long & ~(short & first)) | (tries >= MOST_DAMPINGS)
        lower = lax.select(long & ~failed, now.damping, now.lower)
        upper = lax.select(short & ~failed, now.damping, now.upper)

        def improved(damping: AnyArray) -> AnyArray:
            slope = weights * (weights * solved.step / step_norm)
            damping += (step_norm / radius - 1) / dot(slope, factor.solve(slope))
            guess = lax.max(_BRACKET * upper, lax.sqrt(lower) * lax.sqrt(upper))
            return lax.select((damping > lower) & (damping < upper), damping, guess)

        damping = when(~done & ~failed, improved, now.damping)
        ridge = lax.select(failed, _RIDGE_STEP * now.ridge, now.ridge)
        undamped = first & (now.damping == 0)
        suspect = undamped & (factor.margin < np.finfo(real).eps ** _SUSPECT)
        dependent = when(suspect, lambda _: _dependent(model, factor, now.ridge), now.dependent)
        newton = select(undamped, solved, now.newton)
        return _Damping(damping, lower, upper, ridge, tries, done, solved, newton, dependent)

    enough = jnp.fmin(length(model.gradient / weights) / radius, np.finfo(real).max ** (1 / 3))
    start = old._replace(lower=real(0), upper=lax.max(enough, old.damping), tries=np.int32(0))
    return repeat(attempt, lambda now: ~now.done, start)


def _dependent(model: LinearModel, factor: Factor, ridge: AnyArray) -> AnyArray:
    """The unknowns that a null vector of the Jacobian moves, if inverse iteration finds one."""
    eps, start = np.finfo(ridge.dtype).eps, jnp.where(model.free, jitter(model.gradient, np.int32(0)), 0)
    vector = lax.fori_loop(0, _INVERSE_ITERATIONS, lambda _, x: ridge * factor.solve(x), start)
    null = length(model.jacobian.dot(vector)) <= eps**_RIDGE * length(vector)
    return null & (lax.abs(vector) > eps ** (1 / 3) * inf_norm(vector))


class _Gradients(NamedTuple):
    solved: _Solved
    gradient: AnyArray
    direction: AnyArray
    norm: AnyArray  # the gradient's square, under the preconditioner
    count: AnyArray


def _refined(
    model: LinearModel, factor: Factor, penalties: AnyArray, damping: AnyArray, ridge: AnyArray
) -> _Solved:
    """The least of the model plus `sum(penalties * step^2) / 2`, given the factor of that with a `ridge`.

    It ends once all that the ridge hides of the gradient is within rounding, so that the step is exact for a
    Jacobian that differs by rounding. What is left then is either noise or well-conditioned. The factor's own
    step deals with that, where a conjugate one would follow the noise.
    """
    real, jacobian = ridge.dtype.type, model.jacobian
    noise = _NOISE * np.finfo(real).eps * length(model.residuals)

    def iterate(old: _Gradients) -> _Gradients:
        step, change, _ = old.solved

        def again(_: AnyArray) -> AnyArray:
            return jacobian.tdot(model.residuals + change) + penalties * step

        gradient = when(old.count > 0, again, old.gradient)
        steepest = -factor.solve(gradient)
        norm = -dot(gradient, steepest)
        last = (lax.sqrt(lax.abs(norm)) * lax.sqrt(ridge) <= noise) | (damping >= _DOMINANT * ridge)
        direction = steepest + lax.select(last | (old.count == 0), real(0), norm / old.norm) * old.direction
        image = jacobian.dot(direction)
        curvature = dot(image, image) + dot(direction, penalties * direction)
        size = lax.select(last, real(1), -dot(gradient, direction) / curvature)
        solved = _Solved(step + size * direction, change + size * image, last)
        return _Gradients(solved, gradient, direction, norm, old.count + np.int32(1))

    def going(now: _Gradients) -> AnyArray:
        return ~now.solved.converged & lax.is_finite(now.norm) & (now.count < _MOST_GRADIENTS)

    zeros = jnp.zeros_like(penalties)
    blank = _Solved(zeros, jnp.zeros_like(model.residuals), np.False_)
    return lax.while_loop(
        going, iterate, _Gradients(blank, model.gradient, zeros, real(0), np.int32(0))
    ).solved
