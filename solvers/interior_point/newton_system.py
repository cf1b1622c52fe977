"""The primal-dual Newton system (13), with `A = [J, -I]` for the unknowns and the slacks:

    [H + diag(curvature)   A'            ] [primal]     [gradient]
    [A                     -diag(relaxed)] [dual  ] = - [residual]

The slacks and the multipliers are eliminated, which leaves `H + diag(curvature) + J' W J`. That is positive
definite exactly when the whole has the inertia of a minimum, so Cholesky's method both tests and solves it.
An equality's weight in `W` would be infinite. It is made finite, and iterative refinement undoes that.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from optcompile.base.arrays import int32
from optcompile.base.hints import repeat
from optcompile.base.trees import each, inf_norm
from optcompile.linalg.structure import Factor, Matrix, Structure

# The inertia correction of the paper's algorithm IC, in section 3.1
_FIRST_SHIFT = 1e-4
_SHRINK = 1 / 3
_FIRST_GROWTH = 100.0
_GROWTH = 8.0

# Powers of the precision
_REGULARIZED = 0.75  # an equality's regularisation, beside its row's `J inv(H) J'`
_MOST_REGULARIZED = 0.5  # its limit, where there is no curvature
_REFINED = 0.5  # the relative residual at which refinement ends

_FINE_ENOUGH = 1e-6  # refinement also ends at this relative residual, usually after two solves
_SHORT_CHAIN = 16  # constraints; more share that limit, at the price of more rounding in the factor
_STEEPEST_ROW = 1e3  # in scales; it begins at 100 or less
_MOST_REFINEMENTS = 10
_CANCELLED = 0.01  # a step of the multipliers is corrected only if less than this share of it is left
_INVERSE_ITERATIONS = 40  # each favours a negative curvature by 8/7 or more, if the shift had to grow for it


class Direction(NamedTuple):
    primal: Array
    dual: Array


class System(NamedTuple):
    """The matrices are zero in the columns of fixed unknowns."""

    hessian: Matrix
    jacobian: Matrix
    curvature: Array  # of the barrier, for each primal variable: the paper's `Sigma`
    relaxed: Array  # zero, but in restoration
    free: Array  # primal variables
    scales: Array  # of the primal variables
    sizes: Array  # by which the inertia correction measures them
    cost: Array  # the scale of the objective

    @property
    def size(self) -> int:
        """The number of unknowns."""
        return len(self.scales) - len(self.relaxed)


class Factorization(NamedTuple):
    factor: Factor
    shift: Array  # that gave the right inertia, in scaled units: the paper's `delta_w`
    regularization: Array  # of each constraint: its `delta_c`


def factorize(
    structure: Structure, system: System, last_shift: Array, least_curvature: Array
) -> Factorization:
    """With the least shift of the diagonal, of those tried, that gives the inertia of a minimum.

    The regularisation lets a constraint give way by its multiplier over the curvature. A linear problem has
    none, so `least_curvature` stands in: the scaled slope of the objective over the size of the unknowns.
    """
    size = system.size
    info = np.finfo(last_shift.dtype)
    free = system.free[:size]
    scales = system.scales[:size]
    hessian_diagonal = lax.abs(system.hessian.diagonal())
    squares = system.jacobian.map(jnp.square)
    # A constraint that has grown far steeper than it began would get a weight that drowns the Hessian.
    rows = lax.max(system.scales[size:] ** 2, squares.dot(scales**2) / _STEEPEST_ROW**2)
    # Along a chain of constraints, as in a trajectory, what each gives way adds up.
    share = max(info.eps**_MOST_REGULARIZED / max(len(rows) / _SHORT_CHAIN, 1), info.eps**_REGULARIZED)

    def regularization_for(curvature: Array) -> Array:
        diagonal = jnp.where(free, hessian_diagonal + curvature[:size], 0)
        steepest = lax.max(inf_norm(diagonal * scales**2) / system.cost, least_curvature)
        most = share / (jnp.clip(steepest, info.tiny**0.5, 1) * system.cost) * rows
        schur_diagonal = squares.dot(1 / jnp.maximum(diagonal, info.tiny**0.5 * system.cost / scales**2))
        wanted = info.eps**_REGULARIZED * schur_diagonal
        return jnp.where(system.relaxed > 0, 0, jnp.where((wanted > 0) & (wanted < most), wanted, most))

    def with_shift(shift: Array) -> Factorization:
        curvature = _shifted(system, shift)
        regularization = regularization_for(curvature)
        weights, _ = _weights(system, curvature, regularization)
        diagonal = jnp.where(free, curvature[:size], 1)
        factor = structure.factorize(system.jacobian, weights, diagonal, system.hessian)
        return Factorization(factor=factor, shift=shift, regularization=regularization)

    def attempt(carry: tuple[Array, Factorization]) -> tuple[Array, Factorization]:
        shift, _ = carry
        never_shifted = last_shift == 0
        first = jnp.where(never_shifted, _FIRST_SHIFT, jnp.maximum(_SHRINK * last_shift, info.tiny**0.5))
        next_shift = jnp.where(shift == 0, first, shift * jnp.where(never_shifted, _FIRST_GROWTH, _GROWTH))
        return next_shift, with_shift(shift)

    def must_retry(carry: tuple[Array, Factorization]) -> Array:
        next_shift, factorization = carry
        positive_definite = factorization.factor.margin > 4 * info.eps
        return ~positive_definite & (next_shift < info.max**0.5)

    zero = jnp.zeros_like(last_shift)
    blank = each(lambda x: jnp.zeros(x.shape, x.dtype), jax.eval_shape(with_shift, zero))
    return repeat(attempt, must_retry, (zero, blank))[1]


def solve_regularized(
    system: System, factorization: Factorization, gradient: Array, residual: Array
) -> Direction:
    """By the factor alone."""
    return _solve_once(system, factorization, gradient, residual)[0]


def _solve_once(
    system: System, factorization: Factorization, gradient: Array, residual: Array
) -> tuple[Direction, Array]:
    """Also `J` times the step."""
    size = system.size
    curvature = _shifted(system, factorization.shift)
    weights, shares = _weights(system, curvature, factorization.regularization)
    known = weights * residual + shares * gradient[size:]
    step = -factorization.factor.solve(gradient[:size] + system.jacobian.tdot(known))
    change = system.jacobian.dot(step)
    dual = weights * change + known
    # The slacks follow from either row of the system. Each loses its digits where the other is used.
    by_first_row = (dual - gradient[size:]) / curvature[size:]
    by_second_row = change + residual - (system.relaxed + factorization.regularization) * dual
    slacks = jnp.where(shares < 0.5, by_first_row, by_second_row)
    return Direction(primal=jnp.where(system.free, jnp.concatenate([step, slacks]), 0), dual=dual), change


class _Refinement(NamedTuple):
    direction: Direction
    change: Array  # `J` times its step
    top: Array  # this and the next: what is left of the two rows of the system
    bottom: Array
    error: Array  # their scaled norm
    last_error: Array
    rounds: Array


def solve(system: System, factorization: Factorization, gradient: Array, residual: Array) -> Direction:
    """By iterative refinement against the system without its regularisation (section 3.10)."""
    size = system.size
    curvature = _shifted(system, factorization.shift)
    gradient = jnp.where(system.free, gradient, 0)

    def norm(top: Array, bottom: Array) -> Array:
        return inf_norm((top * system.scales / system.cost, bottom / system.scales[size:]))

    def refined(old: _Refinement) -> _Refinement:
        correction = _solve_once(system, factorization, old.top, old.bottom)
        new, change = each(lax.add, (old.direction, old.change), correction)
        step, dual = new
        products = jnp.concatenate([system.hessian.dot(step[:size]) + system.jacobian.tdot(dual), -dual])
        top = jnp.where(system.free, gradient + curvature * step + products, 0)
        bottom = residual + change - step[size:] - system.relaxed * dual
        error = norm(top, bottom)
        return _Refinement(new, change, top, bottom, error=error, last_error=old.error, rounds=old.rounds + 1)

    def unfinished(now: _Refinement) -> Array:
        converging = (now.error < now.last_error / 2) | (now.rounds < 2)
        return (now.error > target) & converging & (now.rounds < _MOST_REFINEMENTS)

    first = norm(gradient, residual)
    target = max(float(np.finfo(first.dtype).eps) ** _REFINED, _FINE_ENOUGH) * first
    zero = Direction(primal=jnp.zeros_like(gradient), dual=jnp.zeros_like(residual))
    start = _Refinement(zero, zero.dual, gradient, residual, error=first, last_error=first, rounds=int32(0))
    end = lax.while_loop(unfinished, refined, start)

    # Refinement stagnates if the linearised constraints contradict each other. Each round has then added the
    # same huge multipliers, whose forces cancel.
    step, dual = end.direction
    weights, _ = _weights(system, curvature, factorization.regularization)
    consistent = dual - end.rounds.astype(dual.dtype) * weights * end.bottom
    stagnated = (end.rounds > 1) & (end.error > end.last_error / 2)
    cancelled = inf_norm(consistent * system.scales[size:]) < _CANCELLED * inf_norm(
        dual * system.scales[size:]
    )
    return Direction(primal=step, dual=jnp.where(stagnated & cancelled, consistent, dual))


def least_curvature_direction(system: System, factorization: Factorization, seed: Array) -> Array:
    """A primal direction along the constraints in which the system without its shift curves least.

    This is inverse iteration from `seed`. With a shift it takes the form of a defect correction, so that the
    rounding of the factor does not bend the result. Its largest entry is one, in units of `sizes`.
    """
    size = system.size
    jacobian = system.jacobian
    sizes = system.sizes[:size]
    shifted = factorization.shift > 0
    weights, shares = _weights(system, system.curvature, factorization.regularization)

    def product(vector: Array) -> Array:
        barriers = system.curvature[:size] * vector + jacobian.tdot(weights * jacobian.dot(vector))
        return system.hessian.dot(vector) + barriers

    def improved(_: Array, vector: Array) -> Array:
        solution = factorization.factor.solve(jnp.where(shifted, product(vector), vector / sizes**2))
        vector = jnp.where(shifted, vector - solution, solution)
        return vector / inf_norm(vector / sizes)

    seed = jnp.where(system.free[:size], seed, 0)
    vector = lax.fori_loop(int32(0), int32(_INVERSE_ITERATIONS), improved, seed)
    change = jacobian.dot(vector)
    rounding = 64 * np.finfo(seed.dtype).eps * jacobian.map(jnp.abs).dot(lax.abs(vector))
    # Along a constraint, rounding would carry its slack to the limit, and so end a long step.
    return jnp.concatenate([vector, jnp.where(lax.abs(change) > rounding, shares * change, 0)])


def _shifted(system: System, shift: Array) -> Array:
    return system.curvature + shift * system.cost / system.sizes**2


def _weights(system: System, curvature: Array, regularization: Array) -> tuple[Array, Array]:
    """`W`, and the share of each slack's gradient that reaches its multiplier."""
    free = system.free[system.size :]
    slack_curvature = curvature[system.size :]
    relaxation = system.relaxed + regularization
    shares = jnp.where(free, 1 / (1 + slack_curvature * relaxation), 0)
    return jnp.where(free, slack_curvature * shares, 1 / relaxation), shares
