"""Limited-memory BFGS: Nocedal and Wright, "Numerical Optimization" (2006), algorithm 7.5.

    repeat:
        p = -H g                       H approximates the inverse Hessian, from the last few pairs (s, y)
        x = x + alpha p                alpha meets the strong Wolfe conditions: see `line_search.py`
        add the pair s = alpha p, y = the change in g; drop the oldest

It departs from the book in three ways.

1. `H g` comes from the compact form of Byrd, Nocedal and Schnabel (1994), not from the two-loop recursion.
2. Bounds are met by two-metric projection (Bertsekas, 1982). An unknown that a plain gradient step would take
   to a bound takes that step, and `H` moves the others.
3. The model is of a scaled problem, `objective_scale * f` as a function of `x / scaling`. The scaling starts
   at one. Where the termination test finds that a point is no minimum, the model restarts with the scaling
   that the test has measured, which makes the Hessian's diagonal one.

The loop that calls `QuasiNewton.update` after each evaluation, and decides when to stop, is
`core/descent.py`.
"""

from typing import ClassVar, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from optcompile.base.arrays import PyTree, int32
from optcompile.base.checks import check_count
from optcompile.base.hints import computed_once, update_if
from optcompile.base.trees import dots, each, inf_norm, norm, rows_dot, rows_sum, select, with_row
from optcompile.core import Method, Objective, Point, ProblemInfo, Solver, Traits
from optcompile.core.codes import NO_MINIMUM
from optcompile.core.descent import Acceptance, Descent, Search, Trial
from optcompile.core.fields import Fields
from optcompile.core.method import Line
from optcompile.core.objective import Form
from optcompile.solvers import line_search
from optcompile.solvers.line_search import Bracket


class LBFGS(Solver):
    """Limited-memory BFGS with a strong Wolfe line search, for smooth problems of any size. It takes bounds.

    `Success` means that the Newton step is below `reltol` for every unknown, or leads to nothing lower
    beyond the objective's rounding or noise.

    Attributes:
        memory: How many past steps model the curvature. Each takes two vectors of the size of `u`.

    Example:
        >>> import optcompile as oc
        >>> def f(u):
        ...     return (1 - u[0]) ** 2 + (u[1] - u[0]) ** 2
        >>> problem = oc.OptimizationProblem(f, [0, 0], ub=[0.5, None])
        >>> oc.solve(problem, oc.LBFGS()).u.round(6)
        array([0.5, 0.5])
    """

    memory: int = 10

    def __post_init__(self) -> None:
        self.__dict__["memory"] = check_count("memory", self.memory, 1)

    def _method(self, problem: ProblemInfo) -> Method:
        problem.require_support(self)
        numbers = 2 * self.memory * (problem.model.size + self.memory)
        problem.require_room(self, f"memory={self.memory:,} steps", numbers, "Use a smaller memory.")
        return Descent.of(QuasiNewton(LimitedMemory(self.memory)), problem)


# The approximation of the inverse Hessian


class Pair(NamedTuple):
    """A curvature pair of the scaled problem."""

    step: PyTree  # s
    change: PyTree  # y
    curvature: Array  # s'y
    valid: Array  # whether that is positive, so that the update keeps H positive definite


class InverseHessian(Fields):
    """How a quasi-Newton method stores H. Before any pair, H is `gamma` times the identity."""

    form: ClassVar[Form]

    def empty(self, objective: Objective, u: PyTree) -> PyTree:
        raise NotImplementedError

    def updated(
        self, objective: Objective, memory: PyTree, forget: Array, pair: Pair, gamma: Array, gradient: PyTree
    ) -> PyTree:
        """The memory, emptied if `forget`, with the pair added if it is valid.

        It may keep products with the new gradient, for `times`.
        """
        raise NotImplementedError

    def times(self, memory: PyTree, gamma: Array, gradient: PyTree) -> PyTree:
        """`H g`, for the gradient that was given to `updated`."""
        raise NotImplementedError


class _Memory(NamedTuple):
    """The pairs lie in a ring of slots. A slot whose row and column of `inverse` are zero is empty."""

    steps: PyTree  # S, with a row for each slot
    changes: PyTree  # Y, likewise
    inverse: Array  # inv(R), where R[i, j] = s_i'y_j for each pair i that is no newer than j
    gram: Array  # Y'Y
    curvatures: Array  # D, the diagonal of R
    steps_dot_gradient: Array  # S'g
    changes_dot_gradient: Array  # Y'g
    slot: Array  # for the next pair


class LimitedMemory(InverseHessian):
    """The compact form of the inverse (Byrd, Nocedal and Schnabel, theorem 2.2), applied to a gradient:

        H g = gamma (g - Y a) + S b,    a = inv(R) S'g,    b = inv(R)' (D a + gamma (Y'Y a - Y'g))

    It costs as much as the two-loop recursion, but as four products of a matrix and a vector, and not as a
    sequence of steps for each pair.
    """

    size: int
    form: ClassVar[Form] = "real"

    def empty(self, objective: Objective, u: PyTree) -> _Memory:
        rows = each(lambda x: jnp.zeros((self.size, *x.shape), x.dtype), u)
        square = jnp.zeros((self.size, self.size), objective.dtype)
        vector = jnp.zeros(self.size, objective.dtype)
        return _Memory(
            steps=rows,
            changes=rows,
            inverse=square,
            gram=square,
            curvatures=vector,
            steps_dot_gradient=vector,
            changes_dot_gradient=vector,
            slot=jnp.zeros((), np.uint32),
        )

    def updated(
        self, objective: Objective, memory: _Memory, forget: Array, pair: Pair, gamma: Array, gradient: PyTree
    ) -> _Memory:
        # The pair overwrites the oldest. If it is not valid, its slot stays empty, and takes the next one.
        steps = with_row(memory.steps, memory.slot, pair.step)
        changes = with_row(memory.changes, memory.slot, pair.change)
        steps_dot_gradient = rows_dot(steps, gradient)
        changes_dot_gradient = rows_dot(changes, gradient)
        if objective.bounded:
            steps_dot_change = rows_dot(steps, pair.change)
            changes_dot_change = rows_dot(changes, pair.change)
        else:  # y is this gradient less the last, which saves reading the pairs again
            steps_dot_change = steps_dot_gradient - memory.steps_dot_gradient
            changes_dot_change = changes_dot_gradient - memory.changes_dot_gradient

        # The slot held the oldest pair. Without that row and column, inv(R) is the inverse of what is left.
        in_slot = jnp.arange(self.size, dtype=memory.slot.dtype) == memory.slot
        row_or_column = in_slot[:, None] | in_slot
        inverse = jnp.where(row_or_column | forget, 0, memory.inverse)
        # The new pair adds the column (S'y, s'y) to R, and so (-inv(R) S'y, 1) / s'y to its inverse.
        column = jnp.where(in_slot, 1, -rows_dot(inverse, steps_dot_change)) / pair.curvature
        inverse = jnp.where(in_slot & pair.valid, column[:, None], inverse)

        gram_row = jnp.where(in_slot, pair.curvature / gamma, changes_dot_change)  # as gamma is s'y / y'y
        return _Memory(
            steps=steps,
            changes=changes,
            inverse=inverse,
            gram=jnp.where(row_or_column, jnp.where(in_slot, gram_row[:, None], gram_row), memory.gram),
            curvatures=jnp.where(in_slot, pair.curvature, memory.curvatures),
            steps_dot_gradient=steps_dot_gradient,
            changes_dot_gradient=changes_dot_gradient,
            slot=(memory.slot + pair.valid) % self.size,
        )

    def times(self, memory: _Memory, gamma: Array, gradient: PyTree) -> PyTree:
        a = rows_dot(memory.inverse, memory.steps_dot_gradient)
        b = memory.curvatures * a + gamma * (rows_dot(memory.gram, a) - memory.changes_dot_gradient)
        b = b @ memory.inverse
        y_a = rows_sum(a, memory.changes)
        s_b = rows_sum(b, memory.steps)
        return each(lambda g, ya, sb: gamma * (g - ya) + sb, gradient, y_a, s_b)


# The iteration, which dense BFGS shares


class _Model(NamedTuple):
    memory: PyTree
    objective_scale: Array
    gamma: Array  # s'y / y'y of the latest valid pair: Nocedal and Wright, equation 7.20
    age: Array  # iterations since the last restart


class _State(NamedTuple):
    model: _Model
    bracket: Bracket


class QuasiNewton(Search):
    """A line search along `-H g`."""

    hessian: InverseHessian

    @property
    def traits(self) -> Traits:
        return Traits(form=self.hessian.form, messages=NO_MINIMUM, usual_iterations=20)

    def blank(self, objective: Objective, u: PyTree) -> _State:
        one = objective.dtype.type(1)
        model = _Model(memory=self.hessian.empty(objective, u), objective_scale=one, gamma=one, age=int32(0))
        return _State(model=model, bracket=Bracket.opened(one, one))

    def update(
        self, objective: Objective, trial: Trial, state: _State, line: Line
    ) -> tuple[_State, Line, Acceptance]:
        """Go on with the line search. Once that accepts a point, or at a restart, choose a new direction."""
        bracket, length, acceptance = line_search.advance(objective, trial, line, state.bracket)
        model, direction = update_if(
            trial.restart | (trial.proposed & acceptance.accepted),
            lambda old: self._new_direction(objective, trial, old[0], line.scaling),
            (state.model, line.direction),
        )
        return (
            _State(model=model, bracket=select(trial.proposed, bracket, state.bracket)),
            line._replace(direction=direction, length=select(trial.proposed, length, line.length)),
            acceptance._replace(age=model.age),
        )

    def _new_direction(
        self, objective: Objective, trial: Trial, model: _Model, scaling: PyTree
    ) -> tuple[_Model, PyTree]:
        """The model after the latest step, and the search direction from the new iterate."""
        one = objective.dtype.type(1)
        new = select(trial.proposed | trial.restarts_here, trial.point, trial.current)
        scales = select(trial.restart, (one, one), (model.objective_scale, model.gamma))
        objective_scale, gamma = update_if(
            trial.starting, lambda _: _first_scales(objective, trial.point), scales
        )

        pair, pair_gamma = _pair(objective, trial.current, new, scaling, objective_scale)
        pair = pair._replace(valid=pair.valid & ~trial.restart)
        gamma = lax.select(pair.valid, pair_gamma, gamma)
        gradient = each(lambda g, scale: g * scale * objective_scale, new.grad, scaling)
        if objective.bounded:
            plain_step = each(lambda g, scale: -gamma * g * scale, gradient, scaling)
            active = objective.blocked(each(lax.add, new.u, plain_step), plain_step)
            gradient = each(lambda g, is_active: jnp.where(is_active, 0, g), gradient, active)

        gradient = computed_once(gradient)
        memory = self.hessian.updated(objective, model.memory, trial.restart, pair, gamma, gradient)
        direction = each(lambda x, scale: -x * scale, self.hessian.times(memory, gamma, gradient), scaling)
        if objective.bounded:
            direction = objective.feasible_part(new.u, each(jnp.where, active, plain_step, direction))
        age = lax.select(trial.restart, int32(0), model.age + int32(1))
        return _Model(memory=memory, objective_scale=objective_scale, gamma=gamma, age=age), direction


def _pair(
    objective: Objective, old: Point, new: Point, scaling: PyTree, objective_scale: Array
) -> tuple[Pair, Array]:
    """The curvature pair between two points, and its `s'y / y'y`."""
    step = each(lambda a, b, scale: (a - b) / scale, new.u, old.u, scaling)
    change = each(lambda a, b, scale: (a - b) * scale * objective_scale, new.grad, old.grad, scaling)
    if objective.bounded:  # an unknown that has stayed on an active bound is no part of the problem
        active = objective.blocked(new.u, each(lax.neg, new.grad))
        change = each(lambda y, s, is_active: jnp.where(is_active & (s == 0), 0, y), change, step, active)
    curvature, change_squared = dots((step, change), (change, change))
    gamma = curvature / change_squared
    valid = (gamma > 0) & lax.is_finite(gamma) & lax.is_finite(1 / curvature)
    return Pair(step=step, change=change, curvature=curvature, valid=valid), gamma


def _first_scales(objective: Objective, start: Point) -> tuple[Array, Array]:
    """The objective's scale, which makes the largest slope one, and the first gamma.

    As in L-BFGS-B the first step has length one, but here it is kept between 0.01 and 2 times that of `u0`.
    """
    one = objective.dtype.type(1)

    def factored_norm(vector: PyTree) -> tuple[Array, Array]:
        """The largest component, and the norm in units of that, so that no square overflows."""
        largest = inf_norm(vector)
        largest = lax.select(largest > 0, largest, one)
        return largest, norm(each(lambda x: x / largest, vector))

    largest_slope, scaled_gradient_norm = factored_norm(objective.downhill(start))
    start_norm = lax.mul(*factored_norm(start.u))
    length = lax.select(start_norm > 0, lax.clamp(0.01 * start_norm, one, 2 * start_norm), one)
    return 1 / largest_slope, length / lax.max(scaled_gradient_norm, one)
