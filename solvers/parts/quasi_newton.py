"""What `LBFGS` and `BFGS` share: the line search, the active set, and the scaling of the curvature."""

from typing import ClassVar, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from optcompile.base.arrays import UNLIMITED, AnyArray, PyTree
from optcompile.base.hints import restored, true_after, when
from optcompile.base.trees import dot, each, inf_norm, select, two_dots
from optcompile.core import Objective
from optcompile.core.coordinates import Form
from optcompile.core.descent import Acceptance, Descent, Trip
from optcompile.core.point import Course
from optcompile.solvers.parts.line_search import Bracket, judge

# Steps, and steps for each unknown, after which the test runs anyway: poor scaling may be why it is so slow.
_PATIENCE, _PATIENCE_EACH = 50, 5


class Pair(NamedTuple):
    """A step and the change in the gradient over it. Unless it is `valid`, it must not be learnt from."""

    step: PyTree
    change: PyTree
    curvature: AnyArray  # their inner product
    valid: AnyArray


class _Model(NamedTuple):
    """The curvature of `gain * f` by `u / scaling`."""

    memory: PyTree
    gain: AnyArray
    scale: AnyArray  # of the first guess at the inverse Hessian
    age: AnyArray  # steps since the last restart


class DescentState(NamedTuple):
    model: _Model
    bracket: Bracket


class QuasiNewton(Descent):
    """A line search along the direction from a model of the inverse Hessian, which a subclass keeps.

    Bounds are met by two-metric projection (Bertsekas, 1982): unknowns that a plain gradient step would
    take to a bound take that step, and the model moves the others. After a termination test that fails, the
    model begins afresh from the diagonal of the Hessian that the test measured.
    """

    _form: ClassVar[Form] = "real"

    def _empty(self, objective: Objective, u: PyTree) -> PyTree:
        """A memory of no curvature."""
        raise NotImplementedError

    def _propose(
        self,
        objective: Objective,
        memory: PyTree,
        forget: AnyArray,
        pair: Pair,
        scale: AnyArray,
        grad: PyTree,
    ) -> tuple[PyTree, PyTree]:
        """Clear the memory if `forget`, and add the pair. Returns it, and its inverse Hessian on `grad`."""
        raise NotImplementedError

    def _blank(self, objective: Objective, u: PyTree) -> DescentState:
        one = objective.dtype.type(1)
        return DescentState(
            _Model(self._empty(objective, u), one, one, np.int32(0)), Bracket.opened(one, one)
        )

    def _learn(
        self, objective: Objective, trip: Trip, state: DescentState, course: Course
    ) -> tuple[DescentState, Course, Acceptance]:
        bracket, length, acceptance = judge(objective, trip, course, state.bracket)
        bracket, length = select(trip.own, (bracket, length), (state.bracket, course.length))
        turning = trip.restart | (trip.own & acceptance.taken)
        model, direction = when(
            turning,
            lambda old: self._turn(objective, trip, old[0], course.scaling),
            (state.model, course.direction),
            cheap=True,
        )
        overdue = model.age >= min(_PATIENCE + _PATIENCE_EACH * objective.size, UNLIMITED)
        course = Course(direction, length, course.scaling)
        acceptance = Acceptance(
            acceptance.taken & true_after(model.age), acceptance.over, acceptance.stuck | overdue
        )
        return DescentState(model, bracket), course, acceptance

    def _turn(
        self, objective: Objective, trip: Trip, model: _Model, scaling: PyTree
    ) -> tuple[_Model, PyTree]:
        """Learn from the step just taken, and choose the next direction."""
        one, scaling, old = objective.dtype.type(1), each(restored, scaling), trip.point
        u, new_grad = select(trip.own | trip.imposed, (trip.trial.u, trip.trial.grad), (old.u, old.grad))
        guess = select(trip.restart, (one, one), (model.gain, model.scale))
        gain, scale = when(trip.starting, lambda _: _first_guess(objective, trip), guess, cheap=True)
        step = each(lambda a, b, factor: (a - b) / factor, u, old.u, scaling)
        change = each(lambda a, b, factor: (a - b) * factor * gain, new_grad, old.grad, scaling)
        if objective.bounded:  # an unknown that rests on a bound is no part of the problem
            resting = objective.blocked(u, each(lax.neg, new_grad))
            change = each(lambda y, s, rests: jnp.where(rests & (s == 0), 0, y), change, step, resting)
        curvature, square = two_dots(step, change, change, change)
        ratio = curvature / square
        valid = (ratio > 0) & lax.is_finite(ratio) & lax.is_finite(1 / curvature)
        scale = lax.select(valid & ~trip.restart, ratio, scale)
        grad = free = each(lambda g, factor: g * factor * gain, new_grad, scaling)
        if objective.bounded:
            plain = each(lambda g, factor: -scale * g * factor, grad, scaling)
            held = objective.blocked(each(lax.add, u, plain), plain)
            free = each(lambda g, stop: jnp.where(stop, 0, g), grad, held)
        pair = Pair(step, change, curvature, valid & ~trip.restart)
        memory, product = self._propose(objective, model.memory, trip.restart, pair, scale, free)
        direction = each(lambda x, factor: -x * factor, product, scaling)
        if objective.bounded:
            direction = objective.feasible_part(u, each(jnp.where, held, plain, direction))
        age = lax.select(trip.restart, np.int32(0), model.age + np.int32(1))
        return _Model(memory, gain, scale, age), direction


def _first_guess(objective: Objective, trip: Trip) -> tuple[AnyArray, AnyArray]:
    """The gain and scale for a step of length one, as in L-BFGS-B, unless that is out of proportion to u."""
    one, u, downhill = objective.dtype.type(1), trip.trial.u, objective.downhill(trip.trial)

    def measured(vector: PyTree) -> tuple[AnyArray, AnyArray]:
        """The largest component, and the length in units of that, so that no square overflows."""
        top = inf_norm(vector)
        top = lax.select(top > 0, top, one)
        shrunk = each(lambda x: x / top, vector)
        return top, lax.sqrt(dot(shrunk, shrunk))

    (steepest, slope), norm = measured(downhill), lax.mul(*measured(u))
    length = lax.select(norm > 0, lax.clamp(0.01 * norm, one, 2 * norm), one)
    return 1 / steepest, length / lax.max(slope, one)
