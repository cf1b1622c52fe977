"""Levenberg-Marquardt as a trust region scaled to the Jacobian's columns (Moré, 1978).

Each iteration evaluates the residuals and their Jacobian once, and keeps only the Jacobian's R factor. The
undamped Gauss-Newton step serves the termination test as its Newton step. For a sparse Jacobian the trips are
those of `parts/sparse_fit.py`.
"""

from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from optcompile.base.arrays import AnyArray
from optcompile.base.hints import computed_once
from optcompile.base.trees import dot, select
from optcompile.core import Objective, Outcome, Point, ReturnCode, SolverState
from optcompile.core.codes import NO_MINIMUM
from optcompile.core.coordinates import Form
from optcompile.core.descent import Acceptance, Descent, Prediction, Trip
from optcompile.core.monitor import Monitor
from optcompile.core.point import Course
from optcompile.core.size_check import check_fits
from optcompile.linalg.dense import Dense
from optcompile.linalg.products import normal_equations
from optcompile.linalg.triangular import (
    RFactor,
    by_normal_equations,
    dependent,
    inverse_or_zero,
    triangularize,
)
from optcompile.problem import Instance
from optcompile.problem.sparsity import RESIDUAL_MATRIX
from optcompile.solvers.parts import fit_region
from optcompile.solvers.parts.damping import length, reduction, within_box, within_region
from optcompile.solvers.parts.sparse_fit import SparseFit

_SPARSE = SparseFit()


class FitState(NamedTuple):
    model: RFactor  # of the residuals, for the unknowns that no bound holds
    scales: AnyArray  # the largest norm that each column has had
    radius: AnyArray
    floor: AnyArray  # of a robust loss's curvature


class LevenbergMarquardt(Descent):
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

    _form: ClassVar[Form] = "vector"
    _needs: ClassVar[frozenset[str]] = frozenset({RESIDUAL_MATRIX})
    _small_steps: ClassVar[int] = fit_region.SMALL_STEPS
    _predicts: ClassVar[bool] = True
    _messages: ClassVar = {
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

    def _check(self, instance: Instance) -> None:
        model = instance.model
        if model.loss is None:
            raise TypeError(
                "LevenbergMarquardt needs residuals, but problem is a plain OptimizationProblem; "
                "build a LeastSquaresProblem(residual, u0, p), or use LBFGS()."
            )
        super()._check(instance)
        if model.given("grad") and not model.given("jac"):
            raise ValueError("LevenbergMarquardt cannot use grad; give the Jacobian as jac, or use LBFGS().")
        rows, structure = model.residual_count, model.sparsity.structures.get(RESIDUAL_MATRIX)
        if structure is None or RESIDUAL_MATRIX not in self._needs:
            structure = Dense(rows, model.size)
        check_fits(instance, self, f"the Jacobian of {rows:,} residuals", structure.numbers)

    def _method(self, objective: Objective) -> Descent:
        sparse = RESIDUAL_MATRIX in self._needs and objective.sparse_residuals is not None
        return _SPARSE if sparse else self

    def _unevaluated(self, objective: Objective, u: AnyArray) -> SolverState:
        return Descent._unevaluated(self._method(objective), objective, u)

    def _trip(self, objective: Objective, current: SolverState) -> SolverState:
        return Descent._trip(self._method(objective), objective, current)

    def _blank(self, objective: Objective, u: AnyArray) -> FitState:
        zeros, one = jnp.zeros_like(u), objective.dtype.type(1)
        return FitState(
            RFactor(jnp.zeros((u.size, u.size), u.dtype), zeros, zeros, zeros, np.True_), zeros, one, one
        )

    def _aim(
        self, objective: Objective, point: Point, state: FitState, own: AnyArray
    ) -> tuple[AnyArray, FitState]:
        model, weights = state.model, fit_region.region_weights(state.scales, state.model.norms)
        inverse_norms = inverse_or_zero(model.norms)
        asymmetry = fit_region.asymmetry(
            objective, point.u, model.norms, lax.min(length(model.qtr), state.radius), model.regular
        )
        if objective.bounded:
            low, high = (
                jnp.where(inverse_norms > 0, (x - point.u) * model.norms, 0)
                for x in (objective.lower, objective.upper)
            )
            step = within_box(model, weights, state.radius, low, high, lean=objective.lean)
            u = jnp.where(
                (step < 0) & (step <= low), objective.lower, point.u + (step + asymmetry) * inverse_norms
            )
            u = jnp.where((step > 0) & (step >= high), objective.upper, u)
        else:
            step = within_region(model, weights, state.radius, lean=objective.lean)
            u = point.u + (step + asymmetry) * inverse_norms
        return jnp.where(lax.is_finite(u), u, point.u), state

    def _evaluate(
        self, objective: Objective, u: AnyArray, state: FitState
    ) -> tuple[Point, RFactor, AnyArray]:
        u = objective.project(u)
        out, jacobian = objective.jacobian(u)
        columns, residuals = objective.weighted(out, jacobian, state.floor)
        if objective.lean:
            gram, gradient = normal_equations(columns, residuals)
        else:
            columns, residuals = computed_once((columns, residuals))
            gradient = columns @ residuals
        free = objective.free(u, gradient) if objective.bounded else None
        point = objective.point(u, self._kept(objective, out, jacobian), gradient)
        if not objective.lean:
            return point, triangularize(columns, residuals, gradient, free), np.False_
        model, doubtful = by_normal_equations(gram, gradient, free)
        return point, model, doubtful & lax.is_finite(point.value)

    def _kept(self, objective: Objective, out: Any, jacobian: AnyArray) -> Any:
        """What a point keeps of an evaluation."""
        return out

    def _learn(
        self, objective: Objective, trip: Trip, state: FitState, course: Course
    ) -> tuple[FitState, Course, Acceptance]:
        step = state.model.norms * (trip.trial.u - trip.point.u)
        old, predicted = state.model, reduction(state.model, step)
        rating = fit_region.rate(
            objective, trip, old.norms, predicted, lambda: lax.is_finite(_gain(trip.model))
        )
        taken, radius, floor = fit_region.resized(objective, state, step, rating, trip.own)
        model = select(trip.imposed | (trip.own & taken), trip.model, state.model)
        first_radius = fit_region.first_radius(trip.trial, model.norms)
        # After a steep start, the region remembers columns that have since shrunk beyond comparison.
        afresh = trip.imposed | (trip.own & taken & (objective.eps**0.5 * radius > first_radius))
        scales = lax.select(afresh, model.norms, lax.max(state.scales, model.norms))
        radius = lax.select(afresh, first_radius, radius)
        return FitState(model, scales, radius, floor), course, Acceptance(taken)

    def _prediction(
        self, objective: Objective, point: Point, state: FitState, monitor: Monitor
    ) -> Prediction:
        model = state.model
        return fit_region.prediction(objective, point, model, monitor, _gain(model), model.regular)

    def _finish(self, objective: Objective, current: SolverState) -> Outcome:
        outcome = super()._finish(objective, current)
        if not self._in_trips:
            return outcome
        if self._method(objective) is _SPARSE:
            return _SPARSE._finish(objective, current)
        point, model, monitor = current.point, current.state.model, current.termination.monitor
        if objective.lean:  # which would have paused at a Jacobian of doubtful rank
            return outcome._replace(undetermined=jnp.zeros(point.u.shape, np.int8))
        # However nearly dependent the columns are, a step that has converged shows that they are not.
        converged = model.regular & self._prediction(objective, point, current.state, monitor).step.short
        return fit_region.with_undetermined(objective, outcome, model, monitor, dependent(model) & ~converged)


def _gain(model: RFactor) -> AnyArray:
    """The reduction that the Gauss-Newton step predicts."""
    return dot(model.qtr, model.qtr) / 2
