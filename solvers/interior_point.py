"""A primal-dual interior-point method with a filter line search.

Wächter and Biegler, "On the implementation of an interior-point filter line-search algorithm for large-scale
nonlinear programming", Mathematical Programming 106 (2006). It solves

    minimise f(u) - mu * sum(log(distances to the bounds))  subject to  cons(u) = s

for falling `mu`, with `lcons` and `ucons` as the bounds of the slacks `s`.
"""

from typing import ClassVar

import jax.numpy as jnp
import numpy as np
from jax import lax

from optcompile.base.arrays import AnyArray, PyTree
from optcompile.base.trees import inf_norm, select
from optcompile.core import Objective, Outcome, Point, ReturnCode, SolverState, first_code
from optcompile.core.coordinates import Form
from optcompile.core.flat import FlatSolver, own_state
from optcompile.core.point import IDLE, STARTING
from optcompile.core.size_check import check_fits, fits
from optcompile.core.solver import is_finite
from optcompile.linalg.dense import Dense
from optcompile.linalg.structure import Structure
from optcompile.problem import Instance
from optcompile.problem.sparsity import KKT
from optcompile.solvers.parts import interior_start, kkt_test
from optcompile.solvers.parts.barrier import Box
from optcompile.solvers.parts.filter_search import Trial
from optcompile.solvers.parts.interior_state import InteriorState, active_bounds
from optcompile.solvers.parts.interior_step import Iteration
from optcompile.solvers.parts.interior_verdict import conclude

_MOST_NUMBERS_EACH = 8000  # for each unknown and constraint: a dense Hessian of 1,000 unknowns has as many


class InteriorPoint(FlatSolver):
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

    _form: ClassVar[Form] = "vector"
    _needs: ClassVar[frozenset[str]] = frozenset({KKT})
    _supports: ClassVar[frozenset[str]] = frozenset({"bounds", "constraints"})
    _messages: ClassVar = {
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

    def _check(self, instance: Instance) -> None:
        super()._check(instance)
        remedy = "AugmentedLagrangian()" if instance.model.constrained else "LBFGS()"
        check_fits(instance, self, "the factor of its Newton system", _structure(instance).numbers, remedy)

    @staticmethod
    def _suits(instance: Instance) -> bool:
        """Whether the Newton system is small or sparse enough for this to be the default."""
        structure = _structure(instance)
        small = structure.numbers <= _MOST_NUMBERS_EACH * sum(structure.shape)
        return small and fits(instance, structure.numbers)

    def _has_rare_work(self, size: int) -> bool:
        return False

    @property
    def _begins_unevaluated(self) -> bool:
        return False  # the first trip needs the values at the start, to choose the scaling

    def _first_point(self, objective: Objective, u: AnyArray) -> tuple[Point, PyTree]:
        state = super()._first_point(objective, u)[1]
        return own_state(state, SolverState).point, state  # which has moved off the bounds

    def _unevaluated(self, objective: Objective, u: AnyArray) -> SolverState:
        box = Box.of(objective)
        given: AnyArray = objective.multipliers if objective.constrained else jnp.zeros(0)
        warm = lax.is_finite(given).any()
        point = objective.evaluate(interior_start.interior(box, objective.coordinates.conform(u), warm))
        constraints, optimality = objective.constraints(point.u), objective.optimality(point)
        state = InteriorState.at(box, constraints, jnp.where(warm, -given, 0).astype(objective.dtype))
        finite = is_finite(point, optimality) & lax.is_finite(inf_norm(constraints))
        code = first_code((~finite, ReturnCode.InitialFailure))
        return SolverState(point, optimality, code, state, phase=lax.select(warm | ~finite, IDLE, STARTING))

    def _trip(self, objective: Objective, current: SolverState) -> SolverState:
        iteration = Iteration(objective, current)
        iteration.linearise()
        iteration.lower_mu()
        iteration.factorise()
        new = conclude(iteration, iteration.search())
        paused = current._replace(code=objective.missed_entry, state=current.state._replace(missed=np.True_))
        return select(iteration.missed, paused, new) if objective.kkt.sparse else new

    def _finish(self, objective: Objective, current: SolverState) -> Outcome:
        state, box = own_state(current, InteriorState), Box.of(objective)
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


def _structure(instance: Instance) -> Structure:
    model = instance.model
    return model.sparsity.sparse(KKT) or Dense(model.constraint_count, model.size)
