"""A primal-dual interior-point method with a filter line search.

Wächter and Biegler, "On the implementation of an interior-point filter line-search algorithm for large-scale
nonlinear programming", Mathematical Programming 106 (2006). The numbers of equations and sections in this
package are theirs. For a falling barrier parameter `mu`, the method takes Newton steps on the problem (3)

    minimise f(u) - mu * sum(log(distances to the bounds))  subject to  cons(u) = s

with `lcons` and `ucons` as the bounds of the slacks `s`. An equality is a slack whose bounds are equal.

`BarrierMethod.advance` is their algorithm A. So that it is compiled only once, the same iteration also serves
to estimate the first multipliers (`starting`), to restore feasibility (`restoring`), and to follow a ray of
negative curvature. An iteration that is neither starting nor restoring is `regular`.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from optcompile.base.arrays import TRUE, int32
from optcompile.base.trees import inf_norm, select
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
from optcompile.core.codes import NEEDS_PATTERN
from optcompile.core.method import IDLE, STARTING
from optcompile.core.objective import is_finite
from optcompile.linalg.dense import Dense
from optcompile.linalg.structure import Structure
from optcompile.problem.model import KKT
from optcompile.solvers.constraints import MESSAGES, Box, violations
from optcompile.solvers.interior_point import barrier, line_search, restoration, termination
from optcompile.solvers.interior_point.state import InteriorState, Iterate, first_unknowns

_MOST_NUMBERS_EACH = 8000  # for each unknown and constraint: a dense Hessian of 1,000 unknowns has as many

_MESSAGES = {
    **MESSAGES,
    ReturnCode.Stalled: (
        "No step helps, yet this is not a feasible, stationary point. A gradient may be wrong, a "
        "function noisy or kinked, or the active constraints degenerate, so that no multipliers exist. "
        "If the unknowns have grown very large, there may be no minimum."
    ),
    ReturnCode.Unstable: "The unknowns keep growing, so there seems to be no minimum; add bounds.",
    ReturnCode.InitialFailure: (
        "The objective, its gradient or a constraint is not finite at the start, which is u0 moved just "
        "inside the bounds. Look for NaN or infinity in the data, or start elsewhere."
    ),
}


class InteriorPoint(Solver):
    """Constraints and bounds by Newton's method, in the manner of Ipopt. The default for `cons`.

    It uses exact second derivatives, or differences of gradients where JAX has none. Small problems are
    dense. Large ones are sparse, with a pattern that is detected or given as `sparsity`. Bounds hold
    throughout; the constraints hold only at the end. `multipliers` on the problem makes a warm start.

    `Success` means that the KKT conditions hold to within rounding or noise, and that no direction along the
    active constraints has negative curvature. `Infeasible` means a local minimum of the squared violation.

    Example:
        >>> import optcompile as oc
        >>> problem = oc.OptimizationProblem(lambda u: u @ u, [0, 0], cons=lambda u: u[0] + u[1], lcons=1)
        >>> sol = oc.solve(problem, oc.InteriorPoint())
        >>> sol.u.round(6), float(sol.multipliers.round(6))
        (array([0.5, 0.5]), 1.0)
    """

    def _method(self, problem: ProblemInfo) -> Method:
        problem.require_support(self, constraints=True)
        remedy = "AugmentedLagrangian()" if problem.model.constrained else "LBFGS()"
        advice = f"Use {remedy}, which keeps no matrix."
        problem.require_room(self, "the factor of its Newton system", _structure(problem).numbers, advice)
        return BarrierMethod()


def is_affordable(problem: ProblemInfo) -> bool:
    """Whether the Newton system is small or sparse enough for `InteriorPoint` to be the default."""
    structure = _structure(problem)
    small = structure.numbers <= _MOST_NUMBERS_EACH * sum(structure.shape)
    return small and problem.has_room(structure.numbers)


def _structure(problem: ProblemInfo) -> Structure:
    return problem.structure(KKT) or Dense(problem.model.constraint_count, problem.model.size)


class BarrierMethod(Method):
    """Each pass is one iteration, with its line search."""

    @property
    def traits(self) -> Traits:
        return Traits(needs=frozenset({KKT}), form="vector", messages=_MESSAGES, usual_iterations=10)

    def start(self, objective: Objective, tolerances: Tolerances, u: Array) -> SolverState:
        """The rest of step A-1 needs the Jacobian and the Hessian, so it is left to the first pass."""
        given = objective.multipliers if objective.constrained else jnp.zeros(0)
        assert given is not None
        warm = lax.is_finite(given).any()
        multipliers = jnp.where(warm, -given, 0).astype(objective.dtype)
        point = objective.evaluate(first_unknowns(objective, objective.coordinates.conform(u), warm))
        constraints = objective.constraints(point.u)
        optimality = objective.optimality(point)
        finite = is_finite(point, optimality) & lax.is_finite(inf_norm(constraints))
        return SolverState(
            point=point,
            optimality=optimality,
            code=first_code((~finite, ReturnCode.InitialFailure)),
            state=InteriorState.blank(objective, constraints, multipliers),
            phase=lax.select(warm | ~finite, IDLE, STARTING),
        )

    def advance(self, objective: Objective, tolerances: Tolerances, current: SolverState) -> SolverState:
        problem = barrier.linearize(objective, tolerances, current)
        problem = barrier.lower_mu(problem)
        model = barrier.newton_model(problem)
        search = line_search.search(problem, model)
        step = line_search.take_step(problem, model, search)
        findings = termination.examine(problem, model, step)
        restored = restoration.restore(problem, model, step, findings)
        new = termination.conclude(problem, model, step, findings, restored)
        if not objective.kkt.sparse:
            return new
        paused = current._replace(code=int32(NEEDS_PATTERN), state=current.state._replace(missed=TRUE))
        return select(problem.missed, paused, new)

    def result(self, objective: Objective, tolerances: Tolerances, current: SolverState) -> Outcome:
        state = current.state
        outcome = Outcome(
            point=current.point,
            optimality=current.optimality,
            missed=state.missed.astype(np.int8) if objective.kkt.sparse else None,
            flat=objective.mask(state.flat.astype(objective.dtype)),
        )
        if not objective.constrained:
            return outcome
        box = Box.of(objective)
        active = termination.active_bounds(box, Iterate.of(current.point, state), state)
        multipliers = termination.active_multipliers(box, active, state.multipliers)
        return outcome._replace(
            violation=inf_norm(violations(objective, state.constraints)),
            multipliers=0 - multipliers,  # a minus sign alone would give -0.0
        )
