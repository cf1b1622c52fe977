"""Newton's method in a trust region, on Hessian-vector products: Nocedal and Wright, algorithms 4.1 and 7.2.

The region is a box with a width for each unknown, so that no unknown's units can hold back the others, and a
bound is just a nearer face of the box. The subproblem is solved by the truncated conjugate gradients of
Steihaug (1983) and Toint (1981), with the active set of Conn, Gould and Toint (1988): an unknown that meets a
face stays there, and the others start again.
"""

from collections.abc import Callable
from typing import ClassVar, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from optcompile.base.arrays import FALSE, int32
from optcompile.base.hashing import jitter
from optcompile.base.hints import when
from optcompile.base.trees import anywhere, dot, inf_norm, select
from optcompile.core import Method, Objective, Point, ProblemInfo, Solver, Traits
from optcompile.core.codes import NO_MINIMUM
from optcompile.core.descent import Acceptance, Descent, Search, Trial
from optcompile.core.method import Line
from optcompile.core.termination.conjugate_directions import SWEEPS, equilibrated
from optcompile.core.tolerances import rounding_error

Product = Callable[[Array], Array]  # with the Hessian

# The actual reduction over the predicted one: to accept a step, to keep the region, and to widen it
_ACCEPTED = 1e-4
_FAIR = 0.25
_GOOD = 0.75
_EXACT = 0.01  # a ratio this near to one widens the region faster
_FIRST_WIDTH = 0.1  # of each unknown's magnitude, or of one where it is zero
_ROUGHEST = 0.3  # accuracy of a Newton step; it tightens as the steps shrink

_MOST_FACES = 3  # of the trust region that a step may meet; the model says little about a far corner
_PROJECTED_PATH = 4  # a path is projected onto the faces for at most this many times its way to the first
_PRODUCTS_PER_UNKNOWN = 12  # one would do without rounding
_WORK = 1 << 25  # products times unknowns in one step, so that a step stays short enough to interrupt
_FEWEST_PRODUCTS = 100  # that are allowed, whatever the work


class TrustRegionNewton(Solver):
    """Newton-CG in a trust region, for smooth problems of any size. It takes bounds.

    It uses Hessian-vector products and never forms the Hessian. It needs few iterations, and copes with poor
    conditioning. Products count in `sol.stats.gevals`. `Success` means the same as for `LBFGS`.

    Example:
        >>> import optcompile as oc
        >>> saddle = oc.OptimizationProblem(lambda u: u[0] ** 2 + (u[1] ** 2 - 1) ** 2, [0, 0])
        >>> abs(oc.solve(saddle, oc.TrustRegionNewton()).u).round(6)
        array([0., 1.])
    """

    def _method(self, problem: ProblemInfo) -> Method:
        problem.require_support(self)
        return Descent.of(NewtonRegion(), problem)


class _State(NamedTuple):
    width: Array  # of the region, to either side of each unknown
    scaling: Array  # in which the Hessian's rows have about length one
    stale: Array  # whether that is to be found afresh, as it is at the first step
    relative_step: Array  # of the last step, relative to the unknowns
    steps: Array
    predicted: Array  # reduction, at the point that has been proposed
    on_face: Array  # the unknowns that went there as far as the region allows


class NewtonRegion(Search):
    small_steps: ClassVar[int] = 2

    @property
    def traits(self) -> Traits:
        return Traits(
            needs=frozenset({"gradient", "hvp"}), form="vector", messages=NO_MINIMUM, usual_iterations=10
        )

    def blank(self, objective: Objective, u: Array) -> _State:
        one = objective.dtype.type(1)
        return _State(
            width=_FIRST_WIDTH * jnp.where(u == 0, 1, lax.abs(u)),
            scaling=jnp.ones_like(u),
            stale=FALSE,
            relative_step=one,
            steps=int32(0),
            predicted=one,
            on_face=jnp.zeros(u.shape, bool),
        )

    def propose(
        self, objective: Objective, point: Point, state: _State, wanted: Array
    ) -> tuple[Array, _State]:
        return when(wanted, lambda old: _solve_subproblem(objective, point, old[1]), (point.u, state))

    def update(
        self, objective: Objective, trial: Trial, state: _State, line: Line
    ) -> tuple[_State, Line, Acceptance]:
        resized, acceptance = _judged(objective, trial, state)
        # The termination test has shown that a step as long as its own can be trusted.
        width = lax.max(state.width, lax.abs(trial.point.u - trial.current.u))
        restarted = state._replace(width=width, stale=~trial.starting)
        return (
            select(trial.proposed, resized, select(trial.restarts_here, restarted, state)),
            line,
            acceptance,
        )


def _judged(objective: Objective, trial: Trial, state: _State) -> tuple[_State, Acceptance]:
    real = objective.dtype.type
    current = trial.current
    step = trial.point.u - current.u
    rounding = rounding_error(objective, current.value)

    # Where noise hides the reduction, the trapezoid rule gives it from the gradients.
    very_short = trial.relative_step <= objective.eps**0.25
    noise = lax.select(very_short, objective.eps**0.5 * lax.abs(current.value), rounding)
    hidden = (state.predicted <= noise) & (trial.point.value <= current.value + noise)
    by_gradients = -0.5 * dot(current.grad + trial.point.grad, step)
    actual = lax.select(hidden, by_gradients, current.value - trial.point.value)
    # A step to the boundary that predicts nothing runs along a flat direction, or the region is too small.
    stuck = anywhere(state.on_face) & (state.predicted <= rounding)
    ratio = lax.select(trial.finite & (state.predicted > 0) & ~stuck, actual / state.predicted, real(-1))

    growth = lax.select(lax.abs(ratio - 1) < _EXACT, real(8), real(2))
    width = jnp.where(state.on_face & (ratio > _GOOD), growth * state.width, state.width)
    width = lax.select(ratio >= _FAIR, width, 0.25 * jnp.fmin(inf_norm(step / width), 1) * width)
    width = lax.max(width, 4 * objective.eps * trial.size)
    state = state._replace(width=width, relative_step=jnp.fmax(trial.relative_step, 0))
    return state, Acceptance(accepted=ratio > _ACCEPTED, stuck=stuck)


# The subproblem


class _Box(NamedTuple):
    """The steps that are allowed."""

    width: Array  # of the trust region, to either side
    low: Array  # the nearer of that and the bounds
    high: Array


def _solve_subproblem(objective: Objective, point: Point, state: _State) -> tuple[Array, _State]:
    """The next trial point, and the state with what the model says of it."""
    real = objective.dtype.type
    u = point.u
    free = objective.free(u, point.grad)

    def product(direction: Array) -> Array:
        result = objective.hvp(u, jnp.where(free, direction, 0))
        return jnp.where(free & lax.is_finite(result), result, 0)  # at a cusp, the model is linear

    scaling, zero_rows = _equilibrate(product, state.scaling, state.stale | (state.steps == 0), state.steps)
    box = _Box(width=state.width, low=-state.width, high=state.width)
    if objective.bounded:
        box = box._replace(
            low=lax.max(box.low, objective.lower - u), high=lax.min(box.high, objective.upper - u)
        )

    downhill = objective.downhill(point)
    # Where the curvature is slight, the width of the region sets the scale instead.
    preconditioner = lax.min(jnp.where(zero_rows, np.inf, scaling * scaling), state.width / lax.abs(downhill))
    preconditioner = jnp.where(free & lax.is_finite(preconditioner), preconditioner, 0)
    accuracy = lax.clamp(real(objective.eps**0.5), state.relative_step, real(_ROUGHEST))
    step, predicted = _truncated_cg(product, downhill, preconditioner, box, accuracy)

    new = u + step
    if objective.bounded:  # the sum may round to just inside
        new = jnp.where(step >= objective.upper - u, objective.upper, new)
        new = jnp.where(step <= objective.lower - u, objective.lower, new)
    return new, state._replace(
        scaling=scaling,
        stale=FALSE,
        steps=state.steps + int32(1),
        predicted=predicted,
        on_face=lax.abs(step) >= state.width,
    )


def _equilibrate(product: Product, scaling: Array, afresh: Array, draw: Array) -> tuple[Array, Array]:
    """Refine units in which each row of the Hessian has about length one. Also returns which rows are zero.

    One product with an irregular vector estimates all the lengths, as in Bradley and Murray (2011). Unless
    starting `afresh`, one sweep goes part of the way, which averages out the noise of that estimate.
    """

    def sweep(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        index, scaling, _ = carry
        probe = jitter(scaling, (draw + 1) * SWEEPS + 1 - index)
        row_lengths = lax.abs(scaling * product(scaling * probe))
        return index + int32(1), equilibrated(scaling, row_lengths, index), row_lengths == 0

    first = lax.select(afresh, int32(1), int32(SWEEPS))
    return lax.while_loop(lambda carry: carry[0] <= SWEEPS, sweep, (first, scaling, scaling < 0))[1:]


class _Iterate(NamedTuple):
    step: Array
    reduction: Array  # of the model
    residual: Array  # minus the model's gradient
    squared_norm: Array  # of that, under the preconditioner
    direction: Array
    free: Array
    projected: Array  # whether `direction` is the rest of a path that was projected onto the box
    faces: Array  # of the trust region, that have been met
    products: Array
    over: Array


def _truncated_cg(
    product: Product, downhill: Array, preconditioner: Array, box: _Box, accuracy: Array
) -> tuple[Array, Array]:
    """A step `s` that lowers `s'H s / 2 - downhill's`, and its reduction.

    The `preconditioner` is a diagonal guess at the inverse of `H`, and zero for unknowns that must stay. The
    search ends once the residual has fallen to the fraction `accuracy`.
    """
    real = downhill.dtype.type
    most_products = min(_PRODUCTS_PER_UNKNOWN * downhill.size, max(_WORK // downhill.size, _FEWEST_PRODUCTS))
    together = 1 + 64 * float(np.finfo(real).eps)  # faces at lengths within this ratio are met at once
    first_norm = dot(downhill, preconditioner * downhill)

    def iterate(old: _Iterate) -> _Iterate:
        d = old.direction
        h_d = product(d)
        slope = dot(old.residual, d)
        curvature = dot(d, h_d)

        # Go to the minimum along the direction, or to the first face. A projected path ends on many faces at
        # once, so follow it to its end unless that raises the model.
        to_minimum = lax.select(curvature > 0, slope / curvature, real(np.inf))
        face = jnp.where(d > 0, box.high, box.low)
        to_faces = jnp.where(d != 0, lax.max((face - old.step) / d, real(0)), np.inf)
        to_first_face = to_faces.min()
        hit = to_first_face <= lax.select(old.projected, 2 * to_minimum, to_minimum)
        alpha = lax.select(hit, to_first_face, to_minimum)
        stopped = hit & (to_faces <= together * to_first_face)
        step = jnp.where(stopped, face, old.step + alpha * d)
        free = old.free & ~stopped
        residual = old.residual - alpha * h_d
        steepest = jnp.where(free, preconditioner * residual, 0)
        squared_norm = dot(residual, steepest)

        # Next, the rest of the projected path if that meets more faces and leads down; or else a conjugate
        # direction, which starts again after a face.
        far = lax.min(to_minimum, _PROJECTED_PATH / inf_norm(d / box.width))
        rest = jnp.where(free, lax.clamp(box.low, old.step + far * d, box.high) - step, 0)
        projected = hit & ~old.projected & anywhere(free & (to_faces < far)) & (dot(residual, rest) > 0)
        beta = lax.select(hit | old.projected, real(0), squared_norm / old.squared_norm)
        faces = old.faces + anywhere(stopped & (lax.abs(face) >= box.width)).astype(np.int32)
        going = (
            (squared_norm > accuracy**2 * first_norm) & (faces < _MOST_FACES) & (old.products < most_products)
        )
        return _Iterate(
            step=step,
            reduction=old.reduction + alpha * (slope - 0.5 * alpha * curvature),
            residual=residual,
            squared_norm=squared_norm,
            direction=jnp.where(projected, rest, steepest + beta * d),
            free=free,
            projected=projected,
            faces=faces,
            products=old.products + int32(1),
            over=~going,
        )

    start = _Iterate(
        step=jnp.zeros_like(downhill),
        reduction=real(0),
        residual=downhill,
        squared_norm=first_norm,
        direction=preconditioner * downhill,
        free=preconditioner > 0,
        projected=FALSE,
        faces=int32(0),
        products=int32(1),
        over=~(first_norm > 0),
    )
    end = lax.while_loop(lambda now: ~now.over, iterate, start)
    return end.step, end.reduction
