"""Algorithm 4.1 of Birgin and Martínez, "Practical Augmented Lagrangian Methods" (2014).

    until the constraints hold and the multipliers have settled:
        minimise the augmented Lagrangian within the bounds, more exactly as the residual falls
        multipliers += penalty * residual, within safeguards
        unless the residual has halved: penalty *= 10
    minimise what is left of the violation

Each pass through the loop is one of the inner solver's, on a `Subproblem`. What happens between subproblems
is in `outer_iteration.py`.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from optcompile.base.arrays import PyTree
from optcompile.base.hints import when
from optcompile.base.trees import each, inf_norm, select
from optcompile.core import (
    Method,
    Objective,
    Outcome,
    ProblemInfo,
    ReturnCode,
    Solver,
    SolverState,
    Tolerances,
    Traits,
    first_code,
)
from optcompile.core.differences import without_differences
from optcompile.core.method import IDLE
from optcompile.core.objective import is_finite
from optcompile.core.solver import check_solver, inner_method
from optcompile.solvers.augmented_lagrangian import outer_iteration
from optcompile.solvers.augmented_lagrangian.outer_iteration import Outer, inner_tolerances
from optcompile.solvers.augmented_lagrangian.subproblem import FUNCTIONS, Sample
from optcompile.solvers.constraints import MESSAGES, violations
from optcompile.solvers.interior_point import InteriorPoint
from optcompile.solvers.lbfgs import LBFGS
from optcompile.solvers.levenberg_marquardt import LevenbergMarquardt

_MESSAGES = {
    **MESSAGES,
    ReturnCode.Stalled: (
        "No step helps, yet this is not a feasible, stationary point. A gradient may be wrong, a "
        "function noisy or kinked, or the active constraints degenerate or ill-conditioned."
    ),
    ReturnCode.Unstable: "The objective keeps falling, so it seems to have no minimum; add bounds.",
    ReturnCode.InitialFailure: (
        "The objective, a constraint or one of their gradients is not finite at the start, u0. Look for "
        "NaN or infinity in the data, or start elsewhere."
    ),
}


class AugmentedLagrangian(Solver):
    """Nonlinear equalities and inequalities, together with bounds, by the method of multipliers.

    It forms no Jacobian and no Hessian, so it suits problems too dense for `InteriorPoint` to factorise, and
    functions without derivatives. The objective, the unknowns and each constraint are scaled automatically.
    Bounds hold throughout; the constraints hold only at the end. `multipliers` on the problem makes a warm
    start. An iteration is one step of the inner solver.

    `Success` means that the last subproblem was minimised, at a feasible point whose multipliers balance the
    gradient. `Infeasible` means a local minimum of the scaled, squared violation.

    Attributes:
        inner: Minimises each subproblem within the bounds: `LBFGS`, `BFGS`, `TrustRegionNewton`, or, to
            take no derivative at all, `NelderMead` or `CMAES`.

    Example:
        >>> import optcompile as oc
        >>> problem = oc.OptimizationProblem(lambda u: u @ u, [0, 0], cons=lambda u: u[0] + u[1], lcons=1)
        >>> sol = oc.solve(problem, oc.AugmentedLagrangian())
        >>> sol.u.round(6), float(sol.multipliers.round(6))
        (array([0.5, 0.5]), 1.0)
    """

    inner: Solver = dataclasses.field(default_factory=LBFGS)

    def __post_init__(self) -> None:
        check_solver(self.inner, "inner")
        if isinstance(self.inner, InteriorPoint | LevenbergMarquardt):
            self._refuse_inner()

    def _method(self, problem: ProblemInfo) -> Method:
        problem.require_support(self, constraints=True)
        inner = inner_method(self.inner, problem.unconstrained().without_detection(), "inner")
        if not inner.traits.needs <= FUNCTIONS:  # as where it runs one of those two
            self._refuse_inner()
        return MethodOfMultipliers(inner) if problem.model.constrained else _Unconstrained(inner)

    def _refuse_inner(self) -> None:
        raise ValueError(
            f"inner cannot be {type(self.inner).__name__}: it must be a solver for a plain "
            "objective. Use LBFGS(), BFGS(), TrustRegionNewton(), NelderMead() or CMAES()."
        )


class _Unconstrained(Method):
    """The inner method alone. Even if that could take minibatches, it is given a deterministic objective."""

    inner: Method

    @property
    def traits(self) -> Traits:
        return self.inner.traits._replace(stochastic=False)

    def start(self, objective: Objective, tolerances: Tolerances, u: PyTree) -> SolverState:
        return self.inner.start(objective, tolerances, u)

    def advance(self, objective: Objective, tolerances: Tolerances, current: SolverState) -> SolverState:
        return self.inner.advance(objective, tolerances, current)

    def result(self, objective: Objective, tolerances: Tolerances, current: SolverState) -> Outcome:
        return self.inner.result(objective, tolerances, current)


class _State(NamedTuple):
    inner: SolverState
    outer: Outer
    sample: Sample  # of the point that is reported


class MethodOfMultipliers(Method):
    """It takes no finite differences for derivatives that are not finite."""

    inner: Method

    @property
    def traits(self) -> Traits:
        inner = self.inner.traits
        of_constraints = {"constraints", "pullback"} if "gradient" in inner.needs else {"constraints"}
        return Traits(
            needs=inner.needs | of_constraints,
            form="vector",
            messages=_MESSAGES,
            maxiters=inner.maxiters,
            usual_iterations=inner.usual_iterations and 5 * inner.usual_iterations,
        )

    def start(self, objective: Objective, tolerances: Tolerances, u: Array) -> SolverState:
        objective = without_differences(objective)
        point = objective.evaluate(u)
        given = jnp.asarray(objective.multipliers, objective.dtype)
        multipliers = jnp.where(lax.is_finite(given), -given, 0)
        sample = Sample.of(objective, point, objective.constraints(point.u), multipliers)
        optimality = sample.optimality(objective)
        finite = is_finite(point, optimality) & lax.is_finite(inf_norm(sample.constraints))

        # The first pass opens the first subproblem, so that opening one is compiled only once.
        outer = Outer.at(sample)
        shapes = jax.eval_shape(lambda: self._start_inner(objective, tolerances, outer, point.u))
        inner = each(lambda x: jnp.zeros(x.shape, x.dtype), shapes)
        return SolverState(
            point=point,
            optimality=optimality,
            code=first_code((~finite, ReturnCode.InitialFailure)),
            state=_State(inner=inner, outer=outer, sample=sample),
            phase=IDLE,
        )

    def advance(self, objective: Objective, tolerances: Tolerances, current: SolverState) -> SolverState:
        objective = without_differences(objective)

        def open_subproblem(old: tuple[SolverState, Outer]) -> tuple[SolverState, Outer]:
            outer, u = outer_iteration.open_subproblem(objective, old[1])
            return self._start_inner(objective, tolerances, outer, u), outer

        def advance_inner(old: SolverState) -> SolverState:
            subproblem = self._subproblem(objective, outer)
            return self.inner.advance(subproblem, inner_tolerances(objective, tolerances), old)

        def close_subproblem(old: tuple[Outer, Array]) -> tuple[Outer, Array]:
            return outer_iteration.close_subproblem(objective, tolerances, old[0], inner, ending)

        inner, outer, _ = current.state
        inner, outer = when(outer.due, open_subproblem, (inner, outer))
        inner = when(inner.code == ReturnCode.Default, advance_inner, inner)
        outer, ending = outer_iteration.watch_subproblem(objective, outer, inner)
        outer, code = when(outer.due, close_subproblem, (outer, first_code()))

        sample = select(outer.due, outer.start, inner.point.aux)
        return SolverState(
            point=sample.point,
            optimality=sample.optimality(objective),
            code=code,
            state=_State(inner=inner, outer=outer, sample=sample),
            phase=IDLE if inner.phase is None else lax.select(outer.due, IDLE, inner.phase),
        )

    def result(self, objective: Objective, tolerances: Tolerances, current: SolverState) -> Outcome:
        inner, outer, sample = current.state
        subproblem = self._subproblem(objective, outer)
        return Outcome(
            point=current.point,
            optimality=current.optimality,
            violation=inf_norm(violations(objective, sample.constraints)),
            multipliers=jnp.where(sample.multipliers == 0, 0, -sample.multipliers),
            flat=self.inner.result(subproblem, inner_tolerances(objective, tolerances), inner).flat,
        )

    def _subproblem(self, objective: Objective, outer: Outer) -> Objective:
        return outer.subproblem.objective(objective).viewed(self.inner.traits.form, self.inner.traits.needs)

    def _start_inner(
        self, objective: Objective, tolerances: Tolerances, outer: Outer, u: Array
    ) -> SolverState:
        subproblem = self._subproblem(objective, outer)
        scaled = objective.convert(u / outer.subproblem.units(objective), subproblem.coordinates)
        return self.inner.start(subproblem, inner_tolerances(objective, tolerances), scaled)
