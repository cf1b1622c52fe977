"""Linear least squares with a sparse matrix, in a trust region and a box: the step of Levenberg-Marquardt.

    minimise |jacobian @ step + residuals|^2 / 2    subject to    |weights * step| <= radius

The columns have length one or zero. The normal equations square the condition number, and may be singular.
So their matrix gets a small ridge, and its factor only preconditions conjugate gradients on the least-squares
problem itself (CGLS; Björck, "Numerical Methods for Least Squares Problems", 1996). The three loops, for the
active set, the damping and the conjugate gradients, are nested, so that the factorisation is compiled once.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from optcompile.base.arrays import FALSE, TRUE, int32
from optcompile.base.hashing import jitter
from optcompile.base.hints import repeat, when
from optcompile.base.trees import anywhere, dot, inf_norm, norm, select
from optcompile.linalg.structure import Factor, Matrix, Structure
from optcompile.linalg.triangular import inverse_or_zero

RADIUS_SLACK = 1.1  # by which a step may exceed the radius, as in Moré (1978)
MOST_DAMPINGS = 16  # tried for one step; two or three are usual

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
_MOST_ROUNDS = 8  # of the active set, in one step


class LinearProblem(NamedTuple):
    jacobian: Matrix
    residuals: Array
    gradient: Array  # `J'r`
    free: Array  # the unknowns whose columns are not zero

    def reduction(self, step: Array, change: Array) -> Array:
        """By a step that makes this `change` in the residuals."""
        return -dot(self.gradient, step) - dot(change, change) / 2


class Steps(NamedTuple):
    newton: Array  # the undamped step, without regard to the box
    newton_reduction: Array  # infinite if that step was not found
    step: Array  # within the region and the box
    reduction: Array
    dependent: Array  # the unknowns whose columns are combinations of others


class _Solved(NamedTuple):
    step: Array
    change: Array  # in the residuals
    converged: Array

    @classmethod
    def blank(cls, problem: LinearProblem) -> "_Solved":
        return cls(
            step=jnp.zeros_like(problem.gradient), change=jnp.zeros_like(problem.residuals), converged=FALSE
        )


class _Damping(NamedTuple):
    """The search for the damping, for one active set."""

    damping: Array  # the next to try, or the one found
    lower: Array
    upper: Array
    ridge: Array
    tries: Array
    done: Array
    solved: _Solved
    newton: _Solved
    dependent: Array


class _Round(NamedTuple):
    search: _Damping
    active: Array
    last: Array  # the step of the round before, which says at which bound each of those is
    step: Array  # the best so far
    reduction: Array
    rounds: Array
    done: Array


def normalized(jacobian: Matrix, kept: Array, ones: Array) -> tuple[Matrix, Array]:
    """With the `kept` columns at length one and the rest zero, and those lengths. `ones` has one a row."""
    sums = jnp.where(kept, jacobian.map(jnp.abs).tdot(ones), 0)
    jacobian = jacobian.scaled(columns=inverse_or_zero(sums))  # so that no square overflows or underflows
    lengths = lax.sqrt(jacobian.map(jnp.square).tdot(ones))
    return jacobian.scaled(columns=inverse_or_zero(lengths)), sums * lengths


def steps(
    structure: Structure,
    problem: LinearProblem,
    weights: Array,
    radius: Array,
    box: tuple[Array, Array] | None,
) -> Steps:
    """The Gauss-Newton step, and one to try, which is exactly on the `box` where that stops it."""
    real = weights.dtype.type
    search = _Damping(
        damping=real(0),
        lower=real(0),
        upper=real(0),
        ridge=real(np.finfo(real).eps ** _RIDGE),
        tries=int32(0),
        done=FALSE,
        solved=_Solved.blank(problem),
        newton=_Solved.blank(problem),
        dependent=jnp.zeros(len(weights), bool),
    )
    if box is None:
        search = _within_region(structure, problem, weights, radius, search, first=TRUE)
        step = search.solved.step
        reduction = problem.reduction(step, search.solved.change)
    else:
        search, step, reduction = _within_box(structure, problem, weights, radius, search, box)
    newton = search.newton
    newton_reduction = lax.abs(problem.reduction(newton.step, newton.change))
    return Steps(
        newton=newton.step,
        newton_reduction=lax.select(newton.converged, newton_reduction, real(np.inf)),
        step=step,
        reduction=reduction,
        dependent=search.dependent,
    )


def _within_box(
    structure: Structure,
    problem: LinearProblem,
    weights: Array,
    radius: Array,
    search: _Damping,
    box: tuple[Array, Array],
) -> tuple[_Damping, Array, Array]:
    """Each round finds the best step for the free unknowns, and makes active all that leave the box.

    Returns the last search, the best of those steps once projected into the box, and its reduction.
    """
    low, high = box

    def one_round(old: _Round) -> _Round:
        held = jnp.where(old.active, old.last, 0)
        residuals = problem.residuals + problem.jacobian.dot(held)
        free = problem.free & ~old.active
        jacobian = problem.jacobian.scaled(columns=free.astype(weights.dtype))
        reduced = LinearProblem(
            jacobian=jacobian, residuals=residuals, gradient=jacobian.tdot(residuals), free=free
        )
        search = _within_region(structure, reduced, weights, radius, old.search, first=old.rounds == 0)

        goal = held + search.solved.step
        outside = (goal < low) | (goal > high)
        step = jnp.clip(goal, low, high)
        reduction = problem.reduction(step, problem.jacobian.dot(step))
        is_best = (old.rounds == 0) | (reduction > old.reduction)
        rounds = old.rounds + int32(1)
        return _Round(
            search=search,
            active=old.active | outside,
            last=step,
            step=select(is_best, step, old.step),
            reduction=select(is_best, reduction, old.reduction),
            rounds=rounds,
            done=~anywhere(outside) | (rounds >= _MOST_ROUNDS),
        )

    zeros = jnp.zeros_like(weights)
    start = _Round(
        search=search,
        active=jnp.zeros(len(weights), bool),
        last=zeros,
        step=zeros,
        reduction=weights.dtype.type(0),
        rounds=int32(0),
        done=FALSE,
    )
    end = repeat(one_round, lambda now: ~now.done, start)
    return end.search, end.step, end.reduction


def _within_region(
    structure: Structure, problem: LinearProblem, weights: Array, radius: Array, old: _Damping, first: Array
) -> _Damping:
    """The Gauss-Newton step if it is short enough, or else a damped one.

    The damping comes from Newton's method on `1 / |weights * step| = 1 / radius`, kept within a bracket, as
    in Moré (1978). It begins at that of the `old` search. The `first` search also keeps the undamped step.
    """
    real = weights.dtype.type
    ones = jnp.ones_like(problem.residuals)

    def attempt(now: _Damping) -> _Damping:
        penalties = now.damping * weights * weights
        factor = structure.factorize(
            problem.jacobian, ones, jnp.where(problem.free, penalties + now.ridge, 1)
        )
        failed = ~(factor.margin > 0)
        solved = _conjugate_gradients(problem, factor, penalties, now.damping, now.ridge)
        step_norm = norm(weights * solved.step)
        too_long = ~(step_norm <= RADIUS_SLACK * radius)
        too_short = (now.damping > 0) & (step_norm < _SHORTEST * radius)
        tries = now.tries + int32(1)
        done = (~failed & ~too_long & ~(too_short & first)) | (tries >= MOST_DAMPINGS)
        lower = lax.select(too_long & ~failed, now.damping, now.lower)
        upper = lax.select(too_short & ~failed, now.damping, now.upper)

        def improved(damping: Array) -> Array:
            slope = weights * (weights * solved.step / step_norm)
            damping += (step_norm / radius - 1) / dot(slope, factor.solve(slope))
            guess = lax.max(_BRACKET * upper, lax.sqrt(lower) * lax.sqrt(upper))
            return lax.select((damping > lower) & (damping < upper), damping, guess)

        undamped = first & (now.damping == 0)
        suspect = undamped & (factor.margin < np.finfo(real).eps ** _SUSPECT)
        return _Damping(
            damping=when(~done & ~failed, improved, now.damping),
            lower=lower,
            upper=upper,
            ridge=lax.select(failed, _RIDGE_STEP * now.ridge, now.ridge),
            tries=tries,
            done=done,
            solved=solved,
            newton=select(undamped, solved, now.newton),
            dependent=when(suspect, lambda _: _dependent(problem, factor, now.ridge), now.dependent),
        )

    upper = jnp.fmin(norm(problem.gradient / weights) / radius, np.finfo(real).max ** (1 / 3))
    start = old._replace(lower=real(0), upper=lax.max(upper, old.damping), tries=int32(0))
    return repeat(attempt, lambda now: ~now.done, start)


def _dependent(problem: LinearProblem, factor: Factor, ridge: Array) -> Array:
    """The unknowns that a null vector of the Jacobian moves, if inverse iteration finds one."""
    eps = np.finfo(ridge.dtype).eps
    start = jnp.where(problem.free, jitter(problem.gradient, int32(0)), 0)
    vector = lax.fori_loop(0, _INVERSE_ITERATIONS, lambda _, x: ridge * factor.solve(x), start)
    is_null = norm(problem.jacobian.dot(vector)) <= eps**_RIDGE * norm(vector)
    return is_null & (lax.abs(vector) > eps ** (1 / 3) * inf_norm(vector))


class _Iterate(NamedTuple):
    solved: _Solved
    gradient: Array
    direction: Array
    squared_norm: Array  # of the gradient, under the preconditioner
    iterations: Array


def _conjugate_gradients(
    problem: LinearProblem, factor: Factor, penalties: Array, damping: Array, ridge: Array
) -> _Solved:
    """Minimise the model plus `sum(penalties * step^2) / 2`, given the factor of that with a `ridge`.

    It ends once all that the ridge hides of the gradient is within rounding, so that the step is exact for a
    Jacobian that differs by rounding. What is left then is either noise or well-conditioned. The factor's own
    step deals with that, where a conjugate one would follow the noise.
    """
    real = ridge.dtype.type
    jacobian = problem.jacobian
    noise = _NOISE * np.finfo(real).eps * norm(problem.residuals)

    def iterate(old: _Iterate) -> _Iterate:
        step = old.solved.step
        change = old.solved.change

        def at_step(_: Array) -> Array:
            return jacobian.tdot(problem.residuals + change) + penalties * step

        gradient = when(old.iterations > 0, at_step, old.gradient)
        steepest = -factor.solve(gradient)
        squared_norm = -dot(gradient, steepest)
        last = (lax.sqrt(lax.abs(squared_norm)) * lax.sqrt(ridge) <= noise) | (damping >= _DOMINANT * ridge)
        beta = lax.select(last | (old.iterations == 0), real(0), squared_norm / old.squared_norm)
        direction = steepest + beta * old.direction
        image = jacobian.dot(direction)
        curvature = dot(image, image) + dot(direction, penalties * direction)
        alpha = lax.select(last, real(1), -dot(gradient, direction) / curvature)
        return _Iterate(
            solved=_Solved(step=step + alpha * direction, change=change + alpha * image, converged=last),
            gradient=gradient,
            direction=direction,
            squared_norm=squared_norm,
            iterations=old.iterations + int32(1),
        )

    def going(now: _Iterate) -> Array:
        return ~now.solved.converged & lax.is_finite(now.squared_norm) & (now.iterations < _MOST_GRADIENTS)

    start = _Iterate(
        solved=_Solved.blank(problem),
        gradient=problem.gradient,
        direction=jnp.zeros_like(penalties),
        squared_norm=real(0),
        iterations=int32(0),
    )
    return lax.while_loop(going, iterate, start).solved
