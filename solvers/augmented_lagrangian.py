"""The method of multipliers, after Birgin and Martínez, "Practical Augmented Lagrangian Methods" (2014).

A solve is a series of rounds. In each, the inner solver lowers a `Penalty` within the bounds, one step for
each iteration of the loop. What happens between rounds is in `rounds`.
"""

import dataclasses
from typing import ClassVar

import jax
import jax.numpy as jnp
from jax import lax

from optcompile.base.arrays import Array
from optcompile.base.hints import when
from optcompile.base.trees import each, inf_norm
from optcompile.core import Objective, Outcome, ReturnCode, Solver, SolverState, Wrapper, first_code
from optcompile.core.solver import is_finite
from optcompile.core.wrapper import check_inner
from optcompile.problem import Instance
from optcompile.solvers.lbfgs import LBFGS
from optcompile.solvers.parts import rounds
from optcompile.solvers.parts.penalty import SERVED, Penalty
from optcompile.solvers.parts.rounds import Progress, Tolerances
from optcompile.solvers.parts.scaling import Sample, constraints_at, violations


class AugmentedLagrangian(Wrapper):
    """Nonlinear equalities and inequalities, together with bounds, by the method of multipliers.

    The objective, the unknowns and each constraint are scaled automatically. `Success` means feasible and
    stationary: a relative change of `reltol` in the unknowns and multipliers accounts for all of the
    violation and for each component of the Lagrangian's gradient. Bounds hold throughout; the constraints
    hold only at the end. An iteration is one step of the inner solver.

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

    _supports: ClassVar[frozenset[str]] = frozenset({"bounds", "constraints"})
    _messages: ClassVar = {
        ReturnCode.Success: "Converged to a feasible, stationary point.",
        ReturnCode.Stalled: (
            "The constraints are nearly met, but this is not a stationary point and no step helps. A "
            "gradient may be wrong, a function noisy or kinked, or the active constraints degenerate."
        ),
        ReturnCode.Unstable: (
            "The objective keeps falling however stiff the penalty, so it seems to have no minimum; "
            "add bounds."
        ),
        ReturnCode.InitialFailure: (
            "The objective, a constraint or one of their gradients is not finite at the start, u0. Look for "
            "NaN or infinity in the data, or start elsewhere."
        ),
        ReturnCode.Infeasible: (
            "The violation cannot be lowered from here; see `violation`. The constraints may contradict each "
            "other or the bounds. If they do not, start nearer to a feasible point."
        ),
    }

    def __post_init__(self) -> None:
        check_inner(self.inner, "inner")
        if not self.inner._needs <= SERVED:
            raise ValueError(
                f"inner cannot be {type(self.inner).__name__}: it must be a solver for a plain "
                "objective. Use LBFGS(), BFGS(), TrustRegionNewton(), NelderMead() or CMAES()."
            )

    @property
    def _inner(self) -> tuple[Solver, ...]:
        return (self.inner,)

    @property
    def _needs(self) -> frozenset[str]:  # type: ignore[override]
        needs = super()._needs
        return needs | ({"constraints", "pullback"} if "gradient" in needs else {"constraints"})

    def _check(self, instance: Instance) -> None:
        Solver._check(self, instance)  # first, since the inner solver's advice would ignore the constraints
        super()._check(instance)

    def _subproblem_for(self, index: int, instance: Instance) -> Instance:
        return instance.unconstrained()

    def _view(self, objective: Objective) -> Objective:
        if objective.constraint_bounds is None:
            return self.inner._view(objective)
        return objective.viewed("vector", self._needs).replace(mends=False)

    def _begin(self, objective: Objective, u: Array) -> SolverState:
        if objective.constraint_bounds is None:
            return self.inner._begin(objective, u)
        point = objective.evaluate(u)
        constraints, optimality = constraints_at(objective, point.u), objective.optimality(point)
        sample = Sample(point, constraints, jnp.zeros_like(constraints), point.grad)

        def placeholder(penalty: Penalty) -> SolverState:
            shapes = jax.eval_shape(lambda: self._begin_inner(objective, penalty, point.u))
            return each(lambda x: jnp.zeros(x.shape, x.dtype), shapes)

        finite = is_finite(point, optimality) & lax.is_finite(inf_norm(constraints))
        code = first_code((~finite, ReturnCode.InitialFailure))
        return SolverState(point, optimality, code, rounds.outset(objective, sample, placeholder))

    def _advance(self, objective: Objective, current: SolverState) -> SolverState:
        if objective.constraint_bounds is None:
            return self.inner._advance(objective, current)

        def next_round(carry: tuple[Progress, Array]) -> tuple[Progress, Array]:
            return rounds.review(objective, carry[0], lambda *args: self._begin_inner(objective, *args))

        state, code = when(current.state.round.over, next_round, (current.state, current.code))
        subproblem = self._subproblem(objective, state.round.penalty, state.round.tolerances)
        going = code == ReturnCode.Default
        inner = when(
            going & (state.round.inner.code == ReturnCode.Default),
            lambda inner: self.inner._whole(subproblem, inner),
            state.round.inner,
        )
        state = rounds.after_step(objective, state, inner, going)
        return SolverState(state.sample.point, rounds.optimality(objective, state.sample), code, state)

    def _finish(self, objective: Objective, current: SolverState) -> Outcome:
        if objective.constraint_bounds is None:
            return self.inner._finish(objective, current)
        sample = current.state.sample
        multipliers = jnp.where(sample.weights == 0, 0, -sample.weights)
        violation = inf_norm(violations(objective, sample.constraints))
        return Outcome(current.point, current.optimality, violation, multipliers)

    def _subproblem(self, objective: Objective, penalty: Penalty, tolerances: Tolerances) -> Objective:
        return self.inner._view(penalty.subproblem(objective, tolerances.gap))

    def _begin_inner(self, objective: Objective, penalty: Penalty, u: Array) -> SolverState:
        subproblem = self._subproblem(objective, penalty, Tolerances.of(objective))
        inner = self.inner._begin(
            subproblem, objective.convert(u / penalty.scales.units, subproblem.coordinates)
        )
        if inner.phase is None:
            return inner
        return when(inner.starting, lambda x: self.inner._advance(subproblem, x), inner)
