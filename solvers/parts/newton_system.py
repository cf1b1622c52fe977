"""The primal-dual Newton system of an interior-point method, with `A = [J, -I]` for unknowns and slacks:

    [H + diag(curvature)   A'           ] [step]     [gradient]
    [A                     -diag(relaxed)] [dual] = - [residual]

The slacks and the multipliers are eliminated, which leaves `H + diag(curvature) + J' W J`. That is positive
definite exactly when the whole has the inertia of a minimum, so Cholesky's method both tests and solves it.
An equality's weight in `W` would be infinite. It is made finite, and iterative refinement undoes that.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optcompile.base.arrays import AnyArray
from optcompile.base.hints import repeat
from optcompile.base.trees import each, inf_norm
from optcompile.linalg.structure import Factor, Matrix, Structure

# The inertia correction of Wächter and Biegler (2006), algorithm IC
_FIRST_SHIFT, _SHRINK, _FIRST_GROWTH, _GROWTH = 1e-4, 1 / 3, 100.0, 8.0
# Powers of the precision: for an equality's regularisation beside its row's `J inv(H) J'`, for its limit
# where there is no curvature, and for the residual at which refinement ends
_REGULARISED, _MOST_REGULARISED, _REFINED = 0.75, 0.5, 0.5
_SHORT_CHAIN = 16  # constraints; more share that limit, at the price of more rounding in the factor
_MOST_REFINEMENTS = 10
_STEEPEST_ROW = 1e3  # in scales; it begins at 100 or less
_INVERSE_ITERATIONS = 40  # each favours a negative curvature by 8/7 or more, if the shift had to grow for it
_CANCELLED = 0.01  # a step of the multipliers is corrected only if less than this share of it is left


class Direction(NamedTuple):
    primal: AnyArray
    dual: AnyArray


class System(NamedTuple):
    """The matrices are zero in the columns of fixed unknowns."""

    hessian: Matrix
    jacobian: Matrix
    curvature: AnyArray  # for unknowns and slacks
    relaxed: AnyArray
    free: AnyArray
    scales: AnyArray  # of unknowns and slacks
    sizes: AnyArray  # by which the inertia correction measures them
    cost: AnyArray  # the scale of the objective


class Factorised(NamedTuple):
    factor: Factor
    shift: AnyArray  # that gave the right inertia, in scaled units
    regularisation: AnyArray  # of each constraint

    @property
    def failed(self) -> AnyArray:
        return ~(self.factor.margin > 4 * np.finfo(self.shift.dtype).eps)


def factorise(
    structure: Structure, system: System, last_shift: AnyArray, least_curvature: AnyArray
) -> Factorised:
    """With the least shift of the diagonal, of those tried, that gives the inertia of a minimum.

    The regularisation lets a constraint give way by its multiplier over the curvature. A linear problem has
    none, so `least_curvature` stands in: the scaled slope of the objective over the size of the unknowns.
    """
    size, info = structure.shape[1], np.finfo(last_shift.dtype)
    free, scales = system.free[:size], system.scales[:size]
    hessian, squares = lax.abs(system.hessian.diagonal()), system.jacobian.map(jnp.square)
    # A constraint that has grown far steeper than it began would get a weight that drowns the Hessian.
    rows = lax.max(system.scales[size:] ** 2, squares.dot(scales**2) / _STEEPEST_ROW**2)
    # Along a chain of constraints, as in a trajectory, what each gives way adds up.
    share = max(info.eps**_MOST_REGULARISED / max(len(rows) / _SHORT_CHAIN, 1), info.eps**_REGULARISED)

    def attempt(shift: AnyArray) -> Factorised:
        curvature = _shifted(system, shift)
        diagonal = jnp.where(free, hessian + curvature[:size], 0)
        steepest = lax.max(inf_norm(diagonal * scales**2) / system.cost, least_curvature)
        steepest = jnp.clip(steepest, info.tiny**0.5, 1)
        most = share / (steepest * system.cost) * rows
        compliance = squares.dot(1 / jnp.maximum(diagonal, info.tiny**0.5 * system.cost / scales**2))
        wanted = info.eps**_REGULARISED * compliance
        regularisation = jnp.where((wanted > 0) & (wanted < most), wanted, most)
        regularisation = jnp.where(system.relaxed > 0, 0, regularisation)
        weights = _weights(system, curvature, regularisation)[0]
        factor = structure.factorize(
            system.jacobian, weights, jnp.where(free, curvature[:size], 1), system.hessian
        )
        return Factorised(factor, shift, regularisation)

    def retry(carry: tuple[AnyArray, Factorised]) -> tuple[AnyArray, Factorised]:
        shift, fresh = carry[0], last_shift == 0
        first = jnp.where(fresh, _FIRST_SHIFT, jnp.maximum(_SHRINK * last_shift, info.tiny**0.5))
        return jnp.where(shift == 0, first, shift * jnp.where(fresh, _FIRST_GROWTH, _GROWTH)), attempt(shift)

    zero = jnp.zeros_like(last_shift)
    blank = each(lambda x: jnp.zeros(x.shape, x.dtype), jax.eval_shape(attempt, zero))
    return repeat(retry, lambda carry: carry[1].failed & (carry[0] < info.max**0.5), (zero, blank))[1]


def solve_regularised(
    system: System, factorised: Factorised, gradient: AnyArray, residual: AnyArray
) -> Direction:
    """By the factor alone."""
    size, jacobian = len(gradient) - len(residual), system.jacobian
    curvature = _shifted(system, factorised.shift)
    weights, shares = _weights(system, curvature, factorised.regularisation)
    compliance = system.relaxed + factorised.regularisation
    known = weights * residual + shares * gradient[size:]
    step = -factorised.factor.solve(gradient[:size] + jacobian.tdot(known))
    change = jacobian.dot(step)
    dual = weights * change + known
    # Each formula for a slack loses its digits where the other is used.
    slack = jnp.where(
        shares < 0.5, (dual - gradient[size:]) / curvature[size:], change + residual - compliance * dual
    )
    return Direction(jnp.where(system.free, jnp.concatenate([step, slack]), 0), dual)


def solve(system: System, factorised: Factorised, gradient: AnyArray, residual: AnyArray) -> Direction:
    """By iterative refinement against the system without its regularisation."""
    size, jacobian = len(gradient) - len(residual), system.jacobian
    curvature = _shifted(system, factorised.shift)
    weights = _weights(system, curvature, factorised.regularisation)[0]
    gradient = jnp.where(system.free, gradient, 0)

    def norm(top: AnyArray, bottom: AnyArray) -> AnyArray:
        return inf_norm((top * system.scales / system.cost, bottom / system.scales[size:]))

    def refine(state: tuple[Direction, AnyArray, AnyArray, AnyArray, AnyArray, AnyArray]) -> tuple:
        old, top, bottom, error, _, count = state
        step, dual = new = each(lax.add, old, solve_regularised(system, factorised, top, bottom))
        forces = jnp.concatenate([system.hessian.dot(step[:size]) + jacobian.tdot(dual), -dual])
        top = jnp.where(system.free, gradient + curvature * step + forces, 0)
        bottom = residual + jacobian.dot(step[:size]) - step[size:] - system.relaxed * dual
        return new, top, bottom, norm(top, bottom), error, count + 1

    first = norm(gradient, residual)
    target = np.finfo(first.dtype).eps ** _REFINED * first

    def rough(state: tuple[Direction, AnyArray, AnyArray, AnyArray, AnyArray, AnyArray]) -> AnyArray:
        error, before, count = state[3:]
        return (error > target) & ((error < before / 2) | (count < 2)) & (count < _MOST_REFINEMENTS)

    zero = Direction(jnp.zeros_like(gradient), jnp.zeros_like(residual))
    start = zero, gradient, residual, first, first, np.int32(0)
    (step, dual), _, bottom, error, before, count = lax.while_loop(rough, refine, start)
    # Refinement stagnates if the linearised constraints contradict each other. Each pass has then added the
    # same vast multipliers, whose forces cancel.
    consistent = dual - count.astype(dual.dtype) * weights * bottom
    left, whole = (inf_norm(x * system.scales[size:]) for x in (consistent, dual))
    contradictory = (count > 1) & (error > before / 2) & (left < _CANCELLED * whole)
    return Direction(step, jnp.where(contradictory, consistent, dual))


def flattest_direction(system: System, factorised: Factorised, seed: AnyArray) -> AnyArray:
    """A direction along the constraints in which the system without its shift curves least.

    This is inverse iteration from `seed`. With a shift it takes the form of a defect correction, so that the
    rounding of the factor does not bend the result. Its largest entry is one, in units of `sizes`.
    """
    size, jacobian = len(seed), system.jacobian
    shifted, sizes = factorised.shift > 0, system.sizes[:size]
    weights, shares = _weights(system, system.curvature, factorised.regularisation)

    def product(vector: AnyArray) -> AnyArray:
        barriers = system.curvature[:size] * vector + jacobian.tdot(weights * jacobian.dot(vector))
        return system.hessian.dot(vector) + barriers

    def improved(_: AnyArray, vector: AnyArray) -> AnyArray:
        solution = factorised.factor.solve(jnp.where(shifted, product(vector), vector / sizes**2))
        vector = jnp.where(shifted, vector - solution, solution)
        return vector / inf_norm(vector / sizes)

    seed = jnp.where(system.free[:size], seed, 0)
    vector = lax.fori_loop(np.int32(0), np.int32(_INVERSE_ITERATIONS), improved, seed)
    change = jacobian.dot(vector)
    rounding = 64 * np.finfo(seed.dtype).eps * jacobian.map(jnp.abs).dot(lax.abs(vector))
    # Along a constraint, rounding would carry its slack to the limit, and so end a long step.
    return jnp.concatenate([vector, jnp.where(lax.abs(change) > rounding, shares * change, 0)])


def _shifted(system: System, shift: AnyArray) -> AnyArray:
    return system.curvature + shift * system.cost / system.sizes**2


def _weights(system: System, curvature: AnyArray, regularisation: AnyArray) -> tuple[AnyArray, AnyArray]:
    """`W`, and the share of each slack's gradient that reaches its multiplier."""
    size, compliance = len(curvature) - len(regularisation), system.relaxed + regularisation
    free, slack = system.free[size:], curvature[size:]
    shares = jnp.where(free, 1 / (1 + slack * compliance), 0)
    return jnp.where(free, slack * shares, 1 / compliance), shares
