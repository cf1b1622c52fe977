"""The method of multipliers, after Birgin and Martínez, "Practical Augmented Lagrangian Methods" (2014).

    until the constraints hold and the multipliers have settled:
        minimise the augmented Lagrangian within the bounds, more exactly as the residual falls
        multipliers += penalty * residual, within safeguards
        unless the residual has halved: penalty *= 10
    minimise what is left of the violation

Each trip of the loop is one of the inner solver's, on a `parts.penalty.Subproblem`. What happens between
subproblems is in `parts.outer_iteration`.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from optcompile.base.arrays import AnyArray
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
from optcompile.solvers.lbfgs import LBFGS
from optcompile.solvers.parts import outer_iteration
from optcompile.solvers.parts.outer_iteration import Outer, inner_tolerances
from optcompile.solvers.parts.penalty import SERVED
from optcompile.solvers.parts.scaling import Sample, violations

_MESSAGES = {
    ReturnCode.Success: "Converged to a feasible, stationary point.",
    ReturnCode.Stalled: (
        "No step helps, yet this is not a feasible, stationary point. A gradient may be wrong, a "
        "function noisy or kinked, or the active constraints degenerate or ill-conditioned."
    ),
    ReturnCode.Unstable: "The objective keeps falling, so it seems to have no minimum; add bounds.",
    ReturnCode.InitialFailure: (
        "The objective, a constraint or one of their gradients is not finite at the start, u0. Look for "
        "NaN or infinity in the data, or start elsewhere."
    ),
    ReturnCode.Infeasible: (
        "The violation is at a local minimum; see `violation`. The constraints may contradict each "
        "other or the bounds. If they do not, start nearer to a feasible point."
    ),
}


class _State(NamedTuple):
    inner: SolverState
    outer: Outer
    sample: Sample  # of the point that is reported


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

    def _method(self, problem: ProblemInfo) -> Method:
        problem.require_support(self, constraints=True)
        inner = inner_method(self.inner, problem.unconstrained(), "inner")
        if not inner.traits.needs <= SERVED:
            raise ValueError(
                f"inner cannot be {type(self.inner).__name__}: it must be a solver for a plain "
                "objective. Use LBFGS(), BFGS(), TrustRegionNewton(), NelderMead() or CMAES()."
            )
        return MethodOfMultipliers(inner) if problem.model.constrained else inner


class MethodOfMultipliers(Method):
    """It takes no finite differences for derivatives that are not finite."""

    inner: Method

    @property
    def traits(self) -> Traits:
        inner = self.inner.traits
        of_constraints = {"constraints", "pullback"} if "gradient" in inner.needs else {"constraints"}
        return Traits(
            needs=inner.needs | of_constraints, form="vector", messages=_MESSAGES, maxiters=inner.maxiters
        )

    def start(self, objective: Objective, tolerances: Tolerances, u: AnyArray) -> SolverState:
        objective = without_differences(objective)
        point, given = objective.evaluate(u), jnp.asarray(objective.multipliers, objective.dtype)
        multipliers = jnp.where(lax.is_finite(given), -given, 0)
        sample = Sample.of(objective, point, objective.constraints(point.u), multipliers)
        outer, optimality = Outer.at(sample), sample.optimality(objective)
        # The first trip opens the first subproblem, so that opening one is compiled only once.
        shapes = jax.eval_shape(lambda: self._begin_inner(objective, tolerances, outer, point.u))
        inner = each(lambda x: jnp.zeros(x.shape, x.dtype), shapes)
        finite = is_finite(point, optimality) & lax.is_finite(inf_norm(sample.constraints))
        code = first_code((~finite, ReturnCode.InitialFailure))
        return SolverState(point, optimality, code, _State(inner, outer, sample), phase=IDLE)

    def advance(self, objective: Objective, tolerances: Tolerances, current: SolverState) -> SolverState:
        objective = without_differences(objective)

        def open_subproblem(old: tuple[SolverState, Outer]) -> tuple[SolverState, Outer]:
            outer, u = outer_iteration.opened(objective, old[1])
            return self._begin_inner(objective, tolerances, outer, u), outer

        def step(old: SolverState) -> SolverState:
            return self.inner.advance(
                self._subproblem(objective, outer), inner_tolerances(objective, tolerances), old
            )

        def update(old: tuple[Outer, AnyArray]) -> tuple[Outer, AnyArray]:
            return outer_iteration.updated(objective, tolerances, old[0], inner, ending)

        inner, outer, _ = current.state
        inner, outer = when(outer.due, open_subproblem, (inner, outer))
        inner = when(inner.code == ReturnCode.Default, step, inner)
        outer, ending = outer_iteration.observed(objective, outer, inner)
        outer, code = when(outer.due, update, (outer, first_code()))
        sample = select(outer.due, outer.start, inner.point.aux)
        phase = IDLE if inner.phase is None else lax.select(outer.due, IDLE, inner.phase)
        state = _State(inner, outer, sample)
        return SolverState(sample.point, sample.optimality(objective), code, state, phase=phase)

    def result(self, objective: Objective, tolerances: Tolerances, current: SolverState) -> Outcome:
        sample = current.state.sample
        multipliers = jnp.where(sample.multipliers == 0, 0, -sample.multipliers)
        inner = self.inner.result(
            self._subproblem(objective, current.state.outer),
            inner_tolerances(objective, tolerances),
            current.state.inner,
        )
        return Outcome(
            point=current.point,
            optimality=current.optimality,
            violation=inf_norm(violations(objective, sample)),
            multipliers=multipliers,
            flat=inner.flat,
        )

    def _subproblem(self, objective: Objective, outer: Outer) -> Objective:
        return outer.subproblem.objective(objective).viewed(self.inner.traits.form, self.inner.traits.needs)

    def _begin_inner(
        self, objective: Objective, tolerances: Tolerances, outer: Outer, u: AnyArray
    ) -> SolverState:
        view = self._subproblem(objective, outer)
        return self.inner.start(
            view,
            inner_tolerances(objective, tolerances),
            objective.convert(u / outer.subproblem.unit(objective), view.coordinates),
        )
