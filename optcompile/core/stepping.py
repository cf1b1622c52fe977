"""The methods that run a solver's `init` and `step`: on a deterministic objective, and on changing data."""

import dataclasses
from typing import TYPE_CHECKING, Self

from jax import Array

from optcompile.base.arrays import FALSE, PyTree, int32
from optcompile.base.hints import true_after, when
from optcompile.base.trees import conform, nodes_of, select, settle
from optcompile.core.codes import NEEDS_FALLBACK, ReturnCode, first_code
from optcompile.core.counting import unmetered
from optcompile.core.differences import MOST_UNKNOWNS, needs_differences, with_differences
from optcompile.core.fields import holds_code, is_ours
from optcompile.core.method import Method, Outcome, SolverState, Traits
from optcompile.core.objective import Form, Objective, Point, is_finite
from optcompile.core.problem_info import ProblemInfo
from optcompile.core.termination import gradient_test
from optcompile.core.termination.monitor import MOST_SMALL_STEPS, Monitor, after_first_order_step
from optcompile.core.tolerances import Tolerances, rounding_error

if TYPE_CHECKING:
    from optcompile.core.solver import Solver


class Stepping(Method):
    """Each pass is one `step`, with a guard against values that are not finite, and the termination test.

    With a fallback it leaves out finite differences or, for more unknowns than those serve, the termination
    test, which would double the memory that it needs.
    """

    solver: "Solver"
    form: Form = "tree"
    has_fallback: bool = True

    def suited_to(self, problem: ProblemInfo) -> Method:
        return OnChangingData(stepping=self) if problem.model.changing else self

    @property
    def traits(self) -> Traits:
        return Traits(form=self.form, stochastic=True)

    @property
    def fallback(self) -> Self | None:
        return dataclasses.replace(self, has_fallback=False) if self.has_fallback else None  # type: ignore[type-var]

    @property
    def is_foreign(self) -> bool:
        """Whether the steps run code that is not ours, so that only a trace can tell what they compute."""
        solver = self.solver
        return not is_ours(type(solver)) or any(holds_code(getattr(solver, name)) for name in solver._names)

    def claims_convergence(self, state: PyTree) -> Array:
        """Whether the solver has a criterion of its own, which now says that the test should run."""
        return FALSE

    def init(self, objective: Objective, u: PyTree) -> tuple[Point, PyTree]:
        """The start, evaluated, and the solver's state there."""
        point = objective.evaluate(u)._replace(state=objective.state)
        return point, settle(self.solver.init(objective, point), objective.dtype)

    def step(self, objective: Objective, point: Point, state: PyTree) -> tuple[Point, PyTree]:
        name = type(self.solver).__name__
        result = self.solver.step(objective, point, state)
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[0], Point)):
            raise TypeError(f"{name}.step must return (objective.evaluate(u), state).")
        return result[0], conform(result[1], state, f"The state of {name}")

    def start(self, objective: Objective, tolerances: Tolerances, u: PyTree) -> SolverState:
        # The fallback resumes a state, so it could not mend the start.
        point, state = self.init(with_differences(objective) if self.has_fallback else objective, u)
        optimality = objective.optimality(point)
        code = first_code((~is_finite(point, optimality), ReturnCode.InitialFailure))
        return SolverState(
            point=point,
            optimality=optimality,
            code=tolerances.overruled(code, optimality),
            state=state,
            termination=Monitor.at(objective, point),
        )

    def advance(self, objective: Objective, tolerances: Tolerances, current: SolverState) -> SolverState:
        point, state = self.step(objective, current.point, current.state)
        optimality = objective.optimality(point)
        finite = is_finite(point, optimality)
        has_test = not self.has_fallback or objective.size <= MOST_UNKNOWNS

        deferred = FALSE
        if not has_test:
            # This is decided by the old state alone, so that it need not be kept beside the new.
            deferred = current.termination.small_steps >= MOST_SMALL_STEPS - 1
            deferred |= self.claims_convergence(current.state)
            deferred &= tolerances.reltol > 0
            finite &= ~deferred
        elif self.has_fallback:
            deferred = needs_differences(objective, point, optimality)

        monitor = after_first_order_step(
            objective, tolerances, current.termination, current.point, point, optimality
        )
        finite &= true_after(monitor.small_steps)
        point, optimality = select(finite, (point, optimality), (current.point, current.optimality))

        # A method that has converged may divide by zero, so a step that is not finite is tested too.
        at_lowest = point.value <= current.termination.lowest_value + rounding_error(objective, point.value)
        halted = monitor.halted | self.claims_convergence(state) | (~finite & at_lowest)
        test_due = (halted | (optimality == 0)) & ~deferred & (tolerances.reltol > 0)
        new = SolverState(
            point=point,
            optimality=optimality,
            code=first_code(),
            state=None,
            termination=monitor.reaching(point),
        )
        if has_test:
            new = when(test_due, lambda new: _tested(objective, tolerances, new, finite), new)

        code = tolerances.overruled(new.code, new.optimality)
        code = first_code((~finite & (code != ReturnCode.Success), ReturnCode.Unstable), otherwise=code)
        if not has_test:
            code = first_code((test_due & ~finite, NEEDS_FALLBACK), otherwise=code)
        monitor = new.termination
        if self.has_fallback:
            unchanged = (int32(NEEDS_FALLBACK), current.state, current.termination)
            code, state, monitor = select(deferred, unchanged, (code, state, monitor))
        return new._replace(code=code, state=state, termination=monitor)

    def restart(self, fresh: SolverState, old: SolverState) -> SolverState:
        if not self.traits.stochastic:
            return fresh
        # A batch with a zero gradient still makes its update, and one that is not finite ends the run.
        failed = fresh.code == ReturnCode.InitialFailure
        never_began = old.code == ReturnCode.InitialFailure
        unstable = (failed & ~never_began) | (old.code == ReturnCode.Unstable)
        return fresh._replace(
            point=select(unstable, old.point, fresh.point),
            optimality=select(unstable, old.optimality, fresh.optimality),
            code=first_code((unstable, ReturnCode.Unstable), (failed, ReturnCode.InitialFailure)),
            state=select(never_began, fresh.state, old.state),
        )

    def result(self, objective: Objective, tolerances: Tolerances, current: SolverState) -> Outcome:
        return Outcome(point=current.point, optimality=current.optimality, flat=current.termination.flat)


def _tested(objective: Objective, tolerances: Tolerances, current: SolverState, finite: Array) -> SolverState:
    """After a whole termination test. Unless the step was `finite`, only a success may move the point."""
    monitor, point, code = gradient_test.run(objective, tolerances, current.termination, current.point)
    point = select(finite | (code == ReturnCode.Success), point, current.point)
    return current._replace(
        point=point, optimality=objective.optimality(point), code=code, termination=monitor
    )


class OnChangingData(Method):
    """Each pass evaluates its own batch, and then steps. No batch shows convergence, so nothing is tested."""

    stepping: Stepping

    @property
    def traits(self) -> Traits:
        return self.stepping.traits

    def start(self, objective: Objective, tolerances: Tolerances, u: PyTree) -> SolverState:
        point, state = self.stepping.init(objective, u)
        optimality = objective.optimality(point)
        code = first_code((~is_finite(point, optimality), ReturnCode.InitialFailure))
        return SolverState(point=point, optimality=optimality, code=code, state=state, ahead=point.u)

    def advance(self, objective: Objective, tolerances: Tolerances, current: SolverState) -> SolverState:
        objective = objective.replace(state=current.point.state)
        # Only the `u` of the step's result is used, so its evaluation is counted but never runs. This one
        # runs in its place. A meter on the other would make it run too.
        point = objective.uncounted(current.ahead)
        optimality = objective.optimality(point)
        without_meter = objective.replace(functions=unmetered(objective.functions))
        stepped, state = self.stepping.step(without_meter, point, current.state)
        finite = is_finite(point, optimality)
        return SolverState(
            point=select(finite, point, current.point),
            optimality=select(finite, optimality, current.optimality),
            code=first_code((~finite, ReturnCode.Unstable)),
            state=state,
            ahead=stepped.u,
        )

    def restart(self, fresh: SolverState, old: SolverState) -> SolverState:
        return self.stepping.restart(fresh, old)

    def result(self, objective: Objective, tolerances: Tolerances, current: SolverState) -> Outcome:
        """The last step is yet to be evaluated. That is done on its own batch, with `aux` and residuals."""
        objective = objective.replace(state=current.point.state).on_this_batch()
        point = objective.uncounted(current.position)
        optimality = objective.optimality(point)
        finite = is_finite(point, optimality)
        before = current.point._replace(aux=point.aux, residual=point.residual)
        return Outcome(
            point=select(finite, point, before), optimality=select(finite, optimality, current.optimality)
        )


def steppers(method: Method) -> list[Stepping]:
    """Those within a method, however deep."""
    return nodes_of(method, Stepping)
