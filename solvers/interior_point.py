"""A primal-dual interior-point method with a filter line search.

Wächter and Biegler, "On the implementation of an interior-point filter line-search algorithm for large-scale
nonlinear programming", Mathematical Programming 106 (2006). It solves

    minimise f(u) - mu * sum(log(distances to the bounds))  subject to  cons(u) = s

for falling `mu`, with `lcons` and `ucons` as the bounds of the slacks `s`.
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
from optcompile.problem.sparsity import KKT
from optcompile.solvers.parts import interior_start, kkt_test
from optcompile.solvers.parts.barrier import Box
from optcompile.solvers.parts.filter_search import Trial
from optcompile.solvers.parts.interior_state import InteriorState, active_bounds
from optcompile.solvers.parts.interior_step import Iteration
from optcompile.solvers.parts.interior_verdict import conclude

_MOST_NUMBERS_EACH = 8000  # for each unknown and constraint: a dense Hessian of 1,000 unknowns has as many

_MESSAGES = {
    ReturnCode.Success: "Converged to a feasible, stationary point.",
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
    ReturnCode.Infeasible: (
        "The violation is at a local minimum; see `violation`. The constraints may contradict each "
        "other or the bounds. If they do not, start nearer to a feasible point."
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
        return Traits(needs=frozenset({KKT}), form="vector", messages=_MESSAGES)

    def start(self, objective: Objective, tolerances: Tolerances, u: Array) -> SolverState:
        """The first pass needs the values at the start, to choose the scaling."""
        box = Box.of(objective)
        given = objective.multipliers if objective.constrained else jnp.zeros(0)
        assert given is not None
        warm = lax.is_finite(given).any()
        point = objective.evaluate(interior_start.interior(box, objective.coordinates.conform(u), warm))
        constraints, optimality = objective.constraints(point.u), objective.optimality(point)
        state = InteriorState.at(box, constraints, jnp.where(warm, -given, 0).astype(objective.dtype))
        finite = is_finite(point, optimality) & lax.is_finite(inf_norm(constraints))
        code = first_code((~finite, ReturnCode.InitialFailure))
        return SolverState(point, optimality, code, state, phase=lax.select(warm | ~finite, IDLE, STARTING))

    def advance(self, objective: Objective, tolerances: Tolerances, current: SolverState) -> SolverState:
        iteration = Iteration(objective, tolerances, current)
        iteration.linearise()
        iteration.lower_mu()
        iteration.factorise()
        new = conclude(iteration, iteration.search())
        paused = current._replace(code=int32(NEEDS_PATTERN), state=current.state._replace(missed=TRUE))
        return select(iteration.missed, paused, new) if objective.kkt.sparse else new

    def result(self, objective: Objective, tolerances: Tolerances, current: SolverState) -> Outcome:
        state, box = current.state, Box.of(objective)
        outcome = Outcome(
            current.point, current.optimality, flat=objective.mask(state.flat.astype(objective.dtype))
        )
        outcome = outcome._replace(missed=state.missed.astype(np.int8) if objective.kkt.sparse else None)
        if not objective.constrained:
            return outcome
        violation = inf_norm(kkt_test.violations(box, state.constraints))
        active = active_bounds(box, Trial(current.point, state.constraints, state.slacks), state)
        multipliers = kkt_test.active_multipliers(box, active, state.multipliers)
        return outcome._replace(violation=violation, multipliers=0 - multipliers)
