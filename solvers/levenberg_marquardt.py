"""Moré, "The Levenberg-Marquardt algorithm: implementation and theory" (1978); Nocedal and Wright, 10.3.

For residuals `r` with the Jacobian `J`, and the value `f = |r|^2 / 2`:

    repeat:
        p minimises |J p + r| subject to |D p| <= radius        `_within_region`; Moré's sections 3 and 5
        ratio = actual reduction / predicted reduction          `_ratio`; section 4
        take the step if the ratio is positive enough, and resize the region by it         section 7
        D = max(D, the norms of the columns of J)               section 6

A step is held in *column units*, as `norms * p`, in which each column of `J` has length one. It departs from
the paper in these ways.

1. A good step grows the radius to twice its length, but never shrinks it; a middling one leaves it alone.
2. `D` and the radius begin afresh after a steep start, and whenever the termination test has moved the point.
3. The first step is perturbed a little, to break any symmetry of the start.
4. Bounds are met by an active set within the step: `_within_box`.
5. A robust loss weights each row by `sqrt(max(curvature, floor * slope))`, from the loss's curvature and its
   slope over the residual. The floor starts at one, which is reweighted least squares, and falls after good
   steps, towards the correction of Triggs and others (2000).
6. The undamped Gauss-Newton step decides convergence, as the Newton step of `termination/verdict.py`.

`TrustRegion` is the iteration, and a `LinearModel` solves its subproblem: here by the normal equations or by
QR, in `sparse_jacobian.py` for a sparse `J`, and in `sparse_newton.py` for a square one of a root. The loop
that calls them at each evaluation is `core/descent.py`.
"""

from collections.abc import Callable
from typing import ClassVar, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from optcompile.base.arrays import FALSE, TRUE, PyTree, int32
from optcompile.base.hashing import jitter
from optcompile.base.hints import repeat, traced_once, update_if
from optcompile.base.trees import anywhere, dot, each, inf_norm, norm, select
from optcompile.core import (
    Method,
    Objective,
    Outcome,
    Point,
    ProblemInfo,
    ReturnCode,
    Solver,
    Tolerances,
    Traits,
)
from optcompile.core.codes import NO_MINIMUM
from optcompile.core.descent import Acceptance, Descent, Evaluated, NewtonStep, Search, Trial
from optcompile.core.fields import Fields
from optcompile.core.method import Line
from optcompile.core.objective import counted
from optcompile.core.termination.gradient_test import describe_step
from optcompile.core.termination.monitor import Monitor
from optcompile.core.tolerances import relative, rounding_at_minimum, rounding_error
from optcompile.linalg import triangular
from optcompile.linalg.dense import Dense
from optcompile.linalg.products import gram_of, normal_equations, times
from optcompile.linalg.sparse_least_squares import MOST_DAMPINGS, RADIUS_SLACK
from optcompile.linalg.triangular import RFactor, inverse_or_zero
from optcompile.problem.model import RESIDUAL_MATRIX

# Moré's thresholds on the ratio, and his limits on the factor by which a poor step shrinks the region
_ACCEPTED = 1e-4
_POOR = 0.25
_GOOD = 0.75
_SHRINK = (0.1, 0.5)

_NEAR_ZERO = 1e-3  # of the residuals' norm: a start this small, in column units, gives no radius
_LEAST_FLOOR = 1e-4  # of a robust loss's curvature, over its slope
_FLOOR_FACTOR = 4  # by which a good step lowers that floor, and any other raises it
_LONG_STEP = 0.1  # of an unknown's size: such a step may be on its way to infinity, however little it gains

# Each of these is the precision to this power
_UNRESOLVED_EXPONENT = 0.6  # a smaller relative change in the value is measured by gradients
_PERTURBATION_EXPONENT = 0.2  # of the first step; at the default `reltol`, a saddle's effect on it shows
_RIDGE_EXPONENT = 0.75  # the least of `sqrt(damping) * D`, which picks the shortest of equally good steps

_MESSAGES = {
    **NO_MINIMUM,
    ReturnCode.Stalled: (
        "Could not lower the residuals, yet this is not a stationary point. If you gave `jac`, the "
        "gradient may be wrong. Or the model is noisy, has a kink here, or has ceased to depend on an "
        "unknown; try another u0."
    ),
    ReturnCode.InitialFailure: (
        "The residuals or their Jacobian are not finite at the start, u0. Look for NaN or infinity in "
        "the data, which `mask` can leave out, or for a mask that leaves nothing; or start elsewhere."
    ),
}


class LevenbergMarquardt(Solver):
    """The solver for a `LeastSquaresProblem`. It takes bounds and robust losses, and needs no tuning.

    The units of the unknowns and of the residuals do not matter. The Jacobian may be ill-conditioned,
    rank-deficient or wider than tall. It is dense or sparse, as the problem's `sparsity` decides.

    `Success` means that the Gauss-Newton step is below `reltol` for every unknown, or leads to nothing lower
    beyond rounding or noise. The message names any unknowns that the data do not determine there.

    Example:
        >>> import jax.numpy as jnp, numpy as np, optcompile as oc
        >>> t = np.linspace(0, 4, 9)
        >>> decay = lambda u, y: u["size"] * jnp.exp(-u["rate"] * t) - y
        >>> problem = oc.LeastSquaresProblem(decay, {"size": 1.0, "rate": 1.0}, 3 * np.exp(-0.5 * t))
        >>> round(float(oc.solve(problem, oc.LevenbergMarquardt()).u["rate"]), 6)
        0.5
    """

    def _method(self, problem: ProblemInfo) -> Method:
        model = problem.model
        if model.loss is None:
            raise TypeError(
                "LevenbergMarquardt needs residuals, but problem is a plain OptimizationProblem; "
                "build a LeastSquaresProblem(residual, u0, p), or use LBFGS()."
            )
        problem.require_support(self)
        if model.given("grad") and not model.given("jac"):
            raise ValueError("LevenbergMarquardt cannot use grad; give the Jacobian as jac, or use LBFGS().")
        pattern = problem.structure(RESIDUAL_MATRIX)
        numbers = (pattern or Dense(model.residual_count, model.size)).numbers
        problem.require_room(self, f"the Jacobian of {model.residual_count:,} residuals", numbers)
        if pattern is None:
            return Descent.of(TrustRegion(NormalEquations()), problem)
        from optcompile.solvers.sparse_jacobian import SparseCholesky  # these build on this module
        from optcompile.solvers.sparse_newton import SparseNewton

        is_square = model.seeks_root and model.loss == "linear" and model.residual_count == model.size
        return Descent.of(TrustRegion(SparseNewton() if is_square else SparseCholesky()), problem)


# The iteration


class Region(NamedTuple):
    """The trust region, `|scales * p| <= radius`."""

    scales: Array  # D: the largest norm that each column has had
    radius: Array

    def relative_scales(self, norms: Array) -> Array:
        """D for a step in column units."""
        most = np.finfo(self.scales.dtype).max ** (1 / 3)  # so that squares stay finite
        return jnp.clip(self.scales * inverse_or_zero(norms), 1, most)


class GaussNewton(NamedTuple):
    """The undamped step of a linear model, for the unknowns that are not on an active bound."""

    step: Array  # in column units
    reduction: Array  # that it predicts
    full_rank: Array  # whether it is the only such step, leaving aside columns of zeros


class LinearModel(Fields):
    """How `J p + r` is formed, kept and minimised. Whatever it keeps has the `norms` of the columns."""

    unlimited_from_zero: ClassVar[bool] = False  # whether a start at zero gets an infinite radius

    @property
    def fallback(self) -> "LinearModel":
        return self

    def blank(self, u: Array) -> PyTree:
        raise NotImplementedError

    def linearize(self, objective: Objective, u: Array, floor: Array) -> Evaluated:
        """The residuals and the Jacobian at `u`, weighted for the loss, whose curvature has this `floor`."""
        raise NotImplementedError

    def is_usable(self, objective: Objective, trial: Trial, old: PyTree) -> Array:
        """Whether the iteration could go on from the linearisation at the trial point."""
        raise NotImplementedError

    def kept(
        self, objective: Objective, trial: Trial, old: PyTree, at_iterate: Array, region: Region
    ) -> PyTree:
        """What to keep after a trial point, which may now be the iterate."""
        raise NotImplementedError

    def next_point(self, objective: Objective, u: Array, model: PyTree, region: Region) -> Array:
        """The minimum of the model within the region and the bounds."""
        raise NotImplementedError

    def has_given_up(self, model: PyTree) -> Array:
        """Whether only the fallback can find that point, so that `next_point` is the iterate again."""
        return FALSE

    def is_stale(self, model: PyTree) -> Array:
        """Whether too little was kept to find that point, so that `next_point` is the iterate again."""
        return FALSE

    def missed_entry(self, model: PyTree) -> Array | None:
        """Whether the Jacobian had an entry outside its pattern, if it has one."""
        return None

    def predicted_reduction(self, model: PyTree, step: Array) -> Array:
        """By the step to that point, in column units."""
        raise NotImplementedError

    def gauss_newton(self, model: PyTree) -> GaussNewton:
        raise NotImplementedError

    def dependent(self, model: PyTree) -> Array | None:
        """The columns that are combinations of others, or None where there can be none."""
        raise NotImplementedError


class _State(NamedTuple):
    model: PyTree  # what the `LinearModel` keeps of the iterate
    scales: Array
    radius: Array
    floor: Array  # of a robust loss's curvature. At one, the steps are those of reweighted least squares.

    @property
    def region(self) -> Region:
        return Region(scales=self.scales, radius=self.radius)


class TrustRegion(Search):
    linear: LinearModel

    small_steps: ClassVar[int] = 5
    has_newton_step: ClassVar[bool] = True

    @property
    def traits(self) -> Traits:
        return Traits(
            needs=frozenset({RESIDUAL_MATRIX}), form="vector", messages=_MESSAGES, usual_iterations=4
        )

    @property
    def fallback(self) -> "TrustRegion":
        return TrustRegion(self.linear.fallback)

    def blank(self, objective: Objective, u: Array) -> _State:
        one = objective.dtype.type(1)
        return _State(model=self.linear.blank(u), scales=jnp.zeros_like(u), radius=one, floor=one)

    def propose(
        self, objective: Objective, point: Point, state: _State, wanted: Array
    ) -> tuple[Array, _State]:
        return self.linear.next_point(objective, point.u, state.model, state.region), state

    def evaluate(self, objective: Objective, u: Array, state: _State) -> Evaluated:
        evaluated = self.linear.linearize(objective, objective.project(u), state.floor)
        return evaluated._replace(
            needs_fallback=evaluated.needs_fallback | self.linear.has_given_up(state.model)
        )

    def update(
        self, objective: Objective, trial: Trial, state: _State, line: Line
    ) -> tuple[_State, Line, Acceptance]:
        linear = self.linear
        stale = linear.is_stale(state.model)
        stepped = trial.proposed & ~stale

        # Accept or refuse the step, and resize the region.
        step = state.model.norms * (trial.point.u - trial.current.u)
        predicted = linear.predicted_reduction(state.model, step)
        usable = linear.is_usable(objective, trial, state.model)
        ratio, shrink = _ratio(objective, trial, state.model.norms, predicted, usable)
        accepted = stepped & (ratio > _ACCEPTED)
        step_norm = norm(state.region.relative_scales(state.model.norms) * step)
        radius = lax.select(stepped, _resized(state.radius, step_norm, ratio, shrink), state.radius)
        floor = state.floor
        if objective.loss != "linear":
            factor = jnp.where(ratio > _GOOD, 1 / _FLOOR_FACTOR, _FLOOR_FACTOR)
            floor = lax.select(stepped, jnp.clip(floor * factor, _LEAST_FLOOR, 1), floor)

        # Scale the region to the columns at the iterate. It begins afresh at a restart; and after a steep
        # start, when it remembers columns that have since shrunk beyond comparison.
        at_iterate = trial.restarts_here | accepted | (trial.proposed & stale)
        first_radius = _first_radius(trial.point, trial.model.norms, linear.unlimited_from_zero)
        afresh = trial.restarts_here | (accepted & (objective.eps**0.5 * radius > first_radius))
        radius = lax.select(afresh, first_radius, radius)
        scales = jnp.where(afresh, 0, state.scales)
        scales = lax.select(at_iterate, lax.max(scales, trial.model.norms), scales)

        model = linear.kept(objective, trial, state.model, at_iterate, Region(scales, radius))
        acceptance = Acceptance(
            accepted=accepted, ends_iteration=stepped | ~trial.finite, missed=linear.missed_entry(model)
        )
        return _State(model=model, scales=scales, radius=radius, floor=floor), line, acceptance

    def newton_step(
        self, objective: Objective, tolerances: Tolerances, point: Point, state: _State, monitor: Monitor
    ) -> NewtonStep:
        """The Gauss-Newton step, and whether `J'J` can stand for the Hessian.

        `J'J` omits the sum of each residual times its Hessian. Unless the residuals are zero, that term
        decides whether this is a minimum along the null space of `J`, or at a start that is stationary.
        """
        norms = state.model.norms
        gauss_newton = self.linear.gauss_newton(state.model)
        step = gauss_newton.step * inverse_or_zero(norms)
        curvature = _largest_curvature(point, norms)
        measures = describe_step(
            objective, tolerances, monitor, point, step, gauss_newton.reduction, curvature
        )

        full_rank = gauss_newton.full_rank & ~anywhere((norms == 0) & objective.free(point.u, point.grad))
        stationary_start = (objective.iteration == 0) & (gauss_newton.reduction == 0) & anywhere(norms > 0)
        exact_fit = (point.value == 0) & ~monitor.gradient_underflows
        long = relative(step, monitor.size(tolerances, point.u)) > _LONG_STEP
        origin = monitor.origin
        return NewtonStep(
            step=measures._replace(noise=_value_rounding(objective, point, norms)),
            reliable=~long & ((full_rank & ~stationary_start) | exact_fit),
            far=origin.seems_unbounded(objective, point, curvature) | origin.is_lost(objective, point),
        )

    def annotated(
        self, objective: Objective, tolerances: Tolerances, outcome: Outcome, state: _State, monitor: Monitor
    ) -> Outcome:
        """Name the free unknowns that the data leave open, and those that may be on a plateau."""
        point = outcome.point
        norms = state.model.norms
        dependent = self.linear.dependent(state.model)
        if dependent is None:
            return outcome._replace(undetermined=jnp.zeros(point.u.shape, np.int8))
        gauss_newton = self.linear.gauss_newton(state.model)
        # However nearly dependent the columns are, a step that has converged shows that they are not.
        converged = self.newton_step(objective, tolerances, point, state, monitor).step.short
        dependent &= ~(gauss_newton.full_rank & converged)
        zero = (norms == 0) & objective.free(point.u, point.grad)
        least = objective.eps**0.5 * lax.sqrt(2 * point.value)
        effect = norms * monitor.size(tolerances, point.u)  # on the residuals, of changing it by all its size
        negligible = (effect < least) & (lax.abs(gauss_newton.step) > least)
        undetermined = dependent | zero | negligible

        # The test for a plateau probes the unknowns in `flat`: those of these that have no effect here. If
        # there are none, it probes the dependent ones, as of a peak that has shrunk onto one point. An exact
        # fit is a minimum anyway.
        flat = each(lax.bitwise_and, outcome.flat, objective.mask(undetermined.astype(objective.dtype)))
        inexact = point.value > _exact_fit_value(objective, point, norms)
        suspect = objective.mask((dependent & inexact).astype(objective.dtype))
        missed = self.linear.missed_entry(state.model)
        return outcome._replace(
            undetermined=(undetermined & lax.is_finite(gauss_newton.reduction)).astype(np.int8),
            flat=select(anywhere(flat), flat, suspect),
            missed=None if missed is None else missed.astype(np.int8),
        )


def _ratio(
    objective: Objective, trial: Trial, norms: Array, predicted: Array, usable: Array
) -> tuple[Array, Array]:
    """The actual reduction over the predicted one, and the factor for the radius should that be poor."""
    current = trial.current
    move = trial.point.u - current.u
    slope = dot(current.grad, move)

    # Where rounding hides the reduction, the trapezoid rule gives it from the gradients.
    actual = current.value - trial.point.value
    resolution = (
        _value_rounding(objective, current, norms) + objective.eps**_UNRESOLVED_EXPONENT * current.value
    )
    hidden = (predicted <= resolution) & (lax.abs(actual) <= resolution)
    actual = lax.select(hidden, -(slope + dot(trial.point.grad, move)) / 2, actual)
    ratio = jnp.where(predicted > 0, actual / predicted, -1)
    # Once the residuals are lost in the rounding of the largest, only the step itself can see the smaller
    # ones.
    exact_fit = lax.max(current.value, trial.point.value) <= _exact_fit_value(objective, current, norms)
    ratio = jnp.where(exact_fit, 1, ratio)

    # The minimum of the parabola with this slope and both values: Moré's equation 4.5.
    shrink = jnp.clip(slope * inverse_or_zero(2 * (slope + actual)), *_SHRINK)
    # A step uphill is refused anyway, and its parabola holds whatever the Jacobian is there.
    usable = trial.finite & ((actual < 0) | usable)
    return jnp.where(usable, ratio, -1), jnp.where(usable, shrink, _SHRINK[0])


def _resized(radius: Array, step_norm: Array, ratio: Array, shrink: Array) -> Array:
    kept_or_grown = lax.select(ratio > _GOOD, lax.max(radius, 2 * step_norm), radius)
    return lax.select(ratio > _POOR, kept_or_grown, shrink * jnp.fmin(step_norm, radius))


def _first_radius(point: Point, norms: Array, unlimited: bool) -> Array:
    """`|D u|`. If that is about zero, the residuals' norm, or no limit."""
    size = norm(norms * point.u)
    residual_norm = lax.sqrt(2 * point.value)
    from_zero = size.dtype.type(np.inf) if unlimited else residual_norm
    return lax.select(size > _NEAR_ZERO * residual_norm, size, from_zero)


def keeps_columns(objective: Objective, trial: Trial, norms: Array) -> Array:
    """Whether no negligible column has underflowed. The gradient would be zero there, with no way back."""
    negligible = norms * trial.size < objective.eps**0.5 * lax.sqrt(2 * trial.current.value)
    underflowed = (trial.model.norms == 0) & (norms > 0) & negligible
    if objective.bounded:  # on an active bound a column is left out
        underflowed &= ~objective.blocked(trial.point.u, trial.point.u - trial.current.u)
    return ~anywhere(underflowed)


def _largest_curvature(point: Point, norms: Array) -> Array:
    """The largest `(J'J)[i, i] * u[i]**2`."""
    return inf_norm(norms * point.u) ** 2


def _exact_fit_value(objective: Objective, point: Point, norms: Array) -> Array:
    """The value that rounding the unknowns can leave of an exact fit."""
    return rounding_at_minimum(objective, 0 * point.value, _largest_curvature(point, norms))


def _value_rounding(objective: Objective, point: Point, norms: Array) -> Array:
    """Residuals are differences of a model and data, so their rounding follows the size of the model too."""
    residual_norm = lax.sqrt(2 * point.value)
    model_size = inf_norm(norms * point.u)
    terms = residual_norm * (residual_norm + model_size) + rounding_error(objective, model_size) * model_size
    return rounding_error(objective, terms)


# From a step in column units to the next point

Box = tuple[Array, Array]  # the least and the greatest step


def step_limits(objective: Objective, u: Array, norms: Array) -> Box | None:
    if not objective.bounded:
        return None
    has_column = inverse_or_zero(norms) > 0
    low = jnp.where(has_column, (objective.lower - u) * norms, 0)
    high = jnp.where(has_column, (objective.upper - u) * norms, 0)
    return low, high


def symmetry_breaking(
    objective: Objective, u: Array, norms: Array, step_norm: Array, full_rank: Array
) -> Array:
    """A small, irregular addition to the first step.

    Gauss-Newton steps keep any symmetry of the start, and so can lead to a saddle, whose negative curvature
    they cannot see. Off that symmetry the saddle repels them (Lee, Simchowitz, Jordan and Recht, 2016).
    Without `full_rank` the termination test looks at the curvature, and the step stays the shortest.
    """
    lengths = lax.min(step_norm / u.size**0.5, norms * jnp.where(u == 0, 1, lax.abs(u)))
    addition = objective.eps**_PERTURBATION_EXPONENT * lengths * jitter(u, int32(0))
    return jnp.where((objective.iteration == 0) & full_rank, addition, 0)


def point_after(
    objective: Objective, u: Array, norms: Array, step: Array, perturbation: Array, box: Box | None
) -> Array:
    """The point after a step. Where the box has stopped that, it is exactly on the bound."""
    new = u + (step + perturbation) * inverse_or_zero(norms)
    if box is not None:
        new = jnp.where((step < 0) & (step <= box[0]), objective.lower, new)
        new = jnp.where((step > 0) & (step >= box[1]), objective.upper, new)
    return jnp.where(lax.is_finite(new), new, u)


# A dense Jacobian. In column units its model is `|R step + Q'r|^2 / 2`, with R and Q'r in an `RFactor`.

Damped = Callable[[RFactor, Array, Array], RFactor]


class _DenseModel(LinearModel):
    @staticmethod
    def damped(model: RFactor, penalties: Array, gradient: Array) -> RFactor:
        """The model with the diagonal matrix `penalties` as further rows, given its gradient `R'Q'r`."""
        raise NotImplementedError

    def blank(self, u: Array) -> RFactor:
        zeros = jnp.zeros_like(u)
        square = jnp.zeros((u.size, u.size), u.dtype)
        return RFactor(factor=square, qtr=zeros, norms=zeros, newton=zeros, full_rank=TRUE)

    def kept(
        self, objective: Objective, trial: Trial, old: RFactor, at_iterate: Array, region: Region
    ) -> RFactor:
        return select(at_iterate, trial.model, old)

    def next_point(self, objective: Objective, u: Array, model: RFactor, region: Region) -> Array:
        scales = region.relative_scales(model.norms)
        box = step_limits(objective, u, model.norms)
        if box is None:
            step = _within_region(model, scales, region.radius, damped=self.damped)
        else:
            step = _within_box(model, scales, region.radius, box, damped=self.damped)
        perturbation = symmetry_breaking(
            objective, u, model.norms, lax.min(norm(model.qtr), region.radius), model.full_rank
        )
        return point_after(objective, u, model.norms, step, perturbation, box)

    def predicted_reduction(self, model: RFactor, step: Array) -> Array:
        return _reduction(model, step)

    def gauss_newton(self, model: RFactor) -> GaussNewton:
        return GaussNewton(
            step=model.newton, reduction=dot(model.qtr, model.qtr) / 2, full_rank=model.full_rank
        )


class NormalEquations(_DenseModel):
    """R is the Cholesky factor of `J'J`. That is quick, but squares the condition number.

    So wherever the pivots show that to be large, or a column is zero or not finite, `QR` takes over.
    """

    @property
    def fallback(self) -> "QR":
        return QR()

    def linearize(self, objective: Objective, u: Array, floor: Array) -> Evaluated:
        out, columns = objective.jacobian(u)
        gram, gradient = normal_equations(*objective.weighted(out, columns, floor))
        point = counted(objective.point(u, out, gradient))
        free = objective.free(u, gradient) if objective.bounded else None
        model, ill_conditioned = triangular.by_normal_equations(gram, gradient, free)
        return Evaluated(
            point=point, model=model, needs_fallback=ill_conditioned & lax.is_finite(point.value)
        )

    @staticmethod
    def damped(model: RFactor, penalties: Array, gradient: Array) -> RFactor:
        """Damping only improves the conditioning."""
        return triangular.by_normal_equations(gram_of(model.factor.T) + penalties * penalties, gradient)[0]

    def is_usable(self, objective: Objective, trial: Trial, old: RFactor) -> Array:
        return TRUE

    def dependent(self, model: RFactor) -> None:
        return None


class QR(_DenseModel):
    """R comes from orthogonalising the columns, wherever the normal equations would lose digits."""

    def linearize(self, objective: Objective, u: Array, floor: Array) -> Evaluated:
        out, columns = objective.jacobian(u)
        columns, residuals = objective.weighted(out, columns, floor)
        gradient = columns @ residuals
        point = counted(objective.point(u, out, gradient))
        free = objective.free(u, gradient) if objective.bounded else None
        return Evaluated(point=point, model=triangular.triangularize(columns, residuals, gradient, free))

    @staticmethod
    def damped(model: RFactor, penalties: Array, gradient: Array) -> RFactor:
        columns = jnp.concatenate([model.factor.T, penalties], axis=1)
        return triangular.triangularize(columns, jnp.pad(model.qtr, (0, len(gradient))), gradient)

    def is_usable(self, objective: Objective, trial: Trial, old: RFactor) -> Array:
        finite = lax.is_finite(self.gauss_newton(trial.model).reduction)
        return finite & keeps_columns(objective, trial, old.norms)

    def dependent(self, model: RFactor) -> Array:
        return triangular.dependent(model)


def _reduction(model: RFactor, step: Array) -> Array:
    change = times(model.factor, step)
    return -dot(change, model.qtr + change / 2)


class _Damping(NamedTuple):
    damping: Array  # Moré's lambda
    step: Array  # for that damping
    factor: Array  # the R of `R'R + damping * scales**2`
    tries: Array


@traced_once  # as `jax.jit` does
def _within_region(model: RFactor, scales: Array, radius: Array, *, damped: Damped) -> Array:
    """The Gauss-Newton step if it is unique and short enough, or else a damped one.

    The damping comes from Newton's method on `1 / |scales * step| = 1 / radius` (Nocedal and Wright,
    algorithm 4.3). The left side is concave in the damping, so from zero the iterates rise to its root. If
    the Gauss-Newton step is not unique, the first try only adds the ridge.
    """
    real = scales.dtype.type
    ridge = real(np.finfo(real).eps ** _RIDGE_EXPONENT)

    def unfinished(now: _Damping) -> Array:
        # A fit of a batch that has failed has no radius, and must not keep the others waiting.
        fits = (norm(scales * now.step) <= RADIUS_SLACK * radius) | jnp.isnan(radius)
        return (now.tries == 0) | (~fits & (now.tries < MOST_DAMPINGS))

    def improved(now: _Damping) -> _Damping:
        step_norm = norm(scales * now.step)
        q = triangular.solve(now.factor, scales * (scales * now.step / step_norm), transposed=True)
        damping = now.damping + (step_norm / radius - 1) / dot(q, q)
        scaled_residuals = model.qtr / (2 * radius)
        upper_bound = dot(scaled_residuals, scaled_residuals)  # with which no step can leave the region
        damping = jnp.where((damping > now.damping) & (damping < upper_bound), damping, upper_bound)
        damping = jnp.where(now.tries == 0, 0, damping)

        penalties = jnp.eye(len(scales), dtype=real) * jnp.maximum(lax.sqrt(damping) * scales, ridge)
        new = damped(model, penalties, times(model.factor, model.qtr, transposed=True))
        return _Damping(
            damping=damping,
            step=new.newton * inverse_or_zero(new.norms),
            factor=new.factor * new.norms,
            tries=now.tries + int32(1),
        )

    # A unique Gauss-Newton step counts as the first try.
    start = _Damping(
        damping=real(0), step=model.newton, factor=model.factor, tries=model.full_rank.astype(np.int32)
    )
    return lax.while_loop(unfinished, improved, start).step


class _ActiveSet(NamedTuple):
    step: Array
    active: Array
    grew: Array


@traced_once
def _within_box(model: RFactor, scales: Array, radius: Array, box: Box, *, damped: Damped) -> Array:
    """A step that also lies in the box, by an active set that only grows.

    Each round goes towards the best step for the free unknowns, and makes active those that meet a bound.
    """
    low, high = box

    def one_round(old: _ActiveSet) -> _ActiveSet:
        step = old.step
        active = old.active
        reduced = model._replace(
            factor=jnp.where(active, 0, model.factor),
            qtr=model.qtr + times(model.factor, jnp.where(active, step, 0)),
            full_rank=model.full_rank & ~anywhere(active),
        )
        goal = _within_region(reduced, scales, radius, damped=damped)
        goal = jnp.where(active | (model.norms == 0), step, goal)
        outside = (goal < low) | (goal > high)

        def stopped(_: tuple[Array, Array]) -> tuple[Array, Array]:
            """At the first bound on the way, or at the goal's projection if that is lower."""
            projected = jnp.clip(goal, low, high)
            shares = jnp.where(outside, (projected - step) / (goal - step), 1)
            first = outside & (shares <= shares.min())
            at_first = jnp.where(first, projected, jnp.clip(step + shares.min() * (goal - step), low, high))
            projection_is_lower = _reduction(model, projected) >= _reduction(model, at_first)
            return select(projection_is_lower, (projected, outside), (at_first, first))

        reached, newly_active = update_if(anywhere(outside), stopped, (goal, outside))
        return _ActiveSet(step=reached, active=active | newly_active, grew=anywhere(newly_active))

    start = _ActiveSet(step=jnp.zeros_like(scales), active=jnp.zeros(len(scales), bool), grew=FALSE)
    return repeat(one_round, lambda now: now.grew, start).step
