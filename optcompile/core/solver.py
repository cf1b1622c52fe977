"""`Solver`: the one protocol between algorithms and the loop."""

from collections.abc import Mapping
from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np

from optcompile.base.arrays import AnyArray, PyTree
from optcompile.base.hints import repeat, true_after, when
from optcompile.base.trees import conform, nodes_of, select, settle
from optcompile.core import termination
from optcompile.core.codes import NEEDS_FULL, ReturnCode, first_code
from optcompile.core.coordinates import Form
from optcompile.core.differences import MOST_UNKNOWNS
from optcompile.core.fields import Fields, holds_code, is_ours
from optcompile.core.measures import rounding
from optcompile.core.monitor import MOST_SMALL_STEPS, Monitor, after_first_order_step
from optcompile.core.objective import Objective
from optcompile.core.point import Outcome, Point, SolverState
from optcompile.problem import Instance
from optcompile.problem.model import WHOLE

DEFAULT_MAXITERS = 10_000


class Solver(Fields):
    """The base of every solver. Write `init` and `step`, and the rest comes with it.

    A subclass is a frozen dataclass and a pytree. Its float fields are traced, so new values compile
    nothing; integers, strings and functions are part of the program.

    Example:
        >>> import jax, numpy as np, optcompile as oc
        >>> class Descent(oc.Solver):
        ...     rate: float = 0.1
        ...     def init(self, objective, point):
        ...         return None
        ...     def step(self, objective, point, state):
        ...         u = jax.tree.map(lambda x, g: x - self.rate * g, point.u, point.grad)
        ...         return objective.evaluate(u), state
        >>> oc.solve(oc.OptimizationProblem(lambda u: (u - 3) ** 2, 0.0), Descent()).success
        True
    """

    def init(self, objective: Objective, point: Point) -> PyTree:
        """The solver's state at the start: any pytree of arrays."""
        return None

    def step(self, objective: Objective, point: Point, state: Any) -> tuple[Point, Any]:
        """One iteration. Returns a point from `objective.evaluate`, and a state of the same shapes."""
        raise TypeError(f"{type(self).__name__} must define step(self, objective, point, state).")

    # The rest is for the library's own solvers, and may change between releases. Its names start with an
    # underscore so that they cannot clash with a user's fields.

    _form: ClassVar[Form] = "tree"
    _needs: ClassVar[frozenset[str]] = frozenset({"gradient"})  # names in `problem.derivatives`
    # Also "constraints". "minibatches" covers `state` too.
    _supports: ClassVar[frozenset[str]] = frozenset({"bounds", "minibatches"})
    _messages: ClassVar[Mapping[ReturnCode, str]] = {}  # in place of the usual ones
    _maxiters: ClassVar[int] = DEFAULT_MAXITERS

    _keeps_finite: ClassVar[bool] = False  # whether `step` returns only finite points, which need no guard

    @property
    def _sees_whole_data(self) -> bool:
        return any(name.startswith(WHOLE) for name in self._needs)

    def _check(self, instance: Instance) -> None:
        """Refuse a problem that this solver cannot honour. It runs at every solve, so it must be quick."""
        name, model = type(self).__name__, instance.model
        if model.constrained and "constraints" not in self._supports:
            raise ValueError(f"{name} cannot honour the constraints in cons; use InteriorPoint().")
        if instance.bounded and "bounds" not in self._supports:
            raise ValueError(f"{name} cannot honour the bounds in lb, ub or fixed; use LBFGS().")
        if model.changing and "minibatches" not in self._supports:
            cause = "Minibatches or a Stream in p" if model.feeds else "state"
            raise ValueError(
                f"{name} needs a deterministic objective, which {cause} changes at every step. Use Adam(), "
                f"or Chain([(Adam(), 1000), {name}()]), whose second stage sees all the data at once."
            )

    def _has_rare_work(self, size: int) -> bool:
        """Whether a lean program, for so many unknowns, leaves out work that the full one can take over."""
        return "gradient" in self._needs  # differences for few unknowns, the termination test for many

    @property
    def _begins_unevaluated(self) -> bool:
        """Whether `_begin` only sets up the state, and leaves the start to the first trip."""
        return False

    def _require_compiled(self, where: str, name: str = "solver") -> None:
        """Refuse to be used `where` only the compiled loop will do, if this solver has a loop of its own."""

    def _foreign(self) -> list["Solver"]:
        """The solvers within this one whose steps run code that is not ours."""
        ours = is_ours(type(self)) and not any(holds_code(getattr(self, name)) for name in self._names)
        return [] if ours else [self]

    def _status(self, objective: Objective, point: Point, state: Any) -> AnyArray | None:
        """The solver's own verdict as a return code, or None to leave it to the termination test."""
        return None

    def _halted(self, state: Any) -> AnyArray:
        """Whether the solver itself proposes that it has converged, so that the test should run."""
        return np.False_

    # What the loop calls, and what a wrapper calls on its inner solver

    def _view(self, objective: Objective) -> Objective:
        """The objective in the form that the methods below take."""
        return objective.viewed(self._form, self._needs)

    def _first_point(self, objective: Objective, u: PyTree) -> tuple[Point, PyTree]:
        """The start, evaluated, and the solver's state there."""
        point = objective.evaluate(u)._replace(state=objective.state)
        return point, self.init(objective, point)

    def _begin(self, objective: Objective, u: PyTree) -> SolverState:
        """The state at the start. If it is `starting`, the first trip evaluates that."""
        point, state = self._first_point(objective.replace(lean=False), u)
        state, optimality = settle(state, objective.dtype), objective.optimality(point)
        failed = (~is_finite(point, optimality), ReturnCode.InitialFailure)
        if objective.changing:
            return SolverState(point, optimality, first_code(failed), state, ahead=point.u)
        code, monitor = self._status(objective, point, state), None
        if code is None:
            code, monitor = first_code(), Monitor.at(objective, point)
        code = within_tolerances(objective, first_code(failed, otherwise=code), optimality)
        return SolverState(point, optimality, code, state, monitor)

    def _advance(self, objective: Objective, current: SolverState) -> SolverState:
        """One trip of the loop: here an iteration, with its guard against non-finite values and its test."""
        if objective.changing:
            return self._advance_on_new_data(objective, current)
        point, state = self._checked_step(objective, current.point, current.state)
        optimality = objective.optimality(point)
        finite, monitor = is_finite(point, optimality), current.termination
        deferred = objective.wants_differences(point, optimality)
        # For many unknowns the test would double the memory. The pause for it is decided before the step,
        # so that the old state need not be kept beside the new.
        untested = monitor is not None and objective.lean and objective.size > MOST_UNKNOWNS
        if untested:
            deferred = (monitor.small_steps >= MOST_SMALL_STEPS - 1) | self._halted(current.state)
            deferred &= objective.reltol > 0
            finite &= ~deferred
        if monitor is not None:
            monitor = after_first_order_step(objective, monitor, current.point, point, optimality)
            finite &= true_after(monitor.small_steps)
        if not self._keeps_finite:
            point, optimality = select(finite, (point, optimality), (current.point, current.optimality))
        code = self._status(objective, point, state)
        if code is None:
            # A method that has converged may divide by zero, so a step that is not finite is tested too.
            halted = monitor.halted | self._halted(state)
            halted |= ~finite & (point.value <= current.termination.lowest + rounding(objective, point.value))

            def test(old: tuple[Any, ...]) -> tuple[Any, ...]:
                monitor, new, code = termination.run(objective, *old[:2])
                new = select(finite | (code == ReturnCode.Success), new, old[1])
                return monitor, new, objective.optimality(new), code

            due = (halted | (optimality == 0)) & ~deferred & (objective.reltol > 0)
            monitor, code = monitor.reaching(point), first_code()
            if not untested:
                monitor, point, optimality, code = when(due, test, (monitor, point, optimality, code))
        code = within_tolerances(objective, code, optimality)
        code = first_code((~finite & (code != ReturnCode.Success), ReturnCode.Unstable), otherwise=code)
        if untested:
            code = first_code((due & ~finite, NEEDS_FULL), otherwise=code)
        if deferred is not np.False_:
            undone = np.int32(NEEDS_FULL), current.state, current.termination
            code, state, monitor = select(deferred, undone, (code, state, monitor))
        return SolverState(point, optimality, code, state, monitor)

    def _whole(self, objective: Objective, current: SolverState) -> SolverState:
        """Trips until the start or an iteration is over."""
        if current.phase is None:
            return self._advance(objective, current)
        return repeat(lambda now: self._advance(objective, now), lambda now: now.busy, current)

    def _advance_on_new_data(self, objective: Objective, current: SolverState) -> SolverState:
        """Evaluate on this step's batch, then step. No batch can show convergence, so nothing is tested."""
        objective = objective.replace(state=current.point.state)
        # This evaluation stands in for the step's own last one, which is counted but unused, so never runs.
        point = objective.replace(counted=False).evaluate(current.ahead)
        optimality = objective.optimality(point)
        stepped, state = self._checked_step(objective.replace(metered=False), point, current.state)
        finite = is_finite(point, optimality)
        point, optimality = select(finite, (point, optimality), (current.point, current.optimality))
        return SolverState(
            point, optimality, first_code((~finite, ReturnCode.Unstable)), state, ahead=stepped.u
        )

    def _checked_step(self, objective: Objective, point: Point, state: PyTree) -> tuple[Point, PyTree]:
        result, name = self.step(objective, point, state), type(self).__name__
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[0], Point)):
            raise TypeError(f"{name}.step must return (objective.evaluate(u), state).")
        return result[0], conform(result[1], state, f"The state of {name}")

    def _finish(self, objective: Objective, current: SolverState) -> Outcome:
        """What to report. It is called after every slice, and changes nothing."""
        if not objective.changing:
            monitor = next(iter(nodes_of(current, Monitor)), None)
            return Outcome(current.point, current.optimality, flat=monitor and monitor.flat)
        # The last step is yet to be evaluated. Do so on the batch that it used, with aux and residuals.
        objective = objective.replace(state=current.point.state, changing=False)
        point = objective.evaluate(select(current.code == ReturnCode.Default, current.ahead, current.point.u))
        optimality = objective.optimality(point)
        before = current.point._replace(aux=point.aux, residual=point.residual)
        return Outcome(
            *select(is_finite(point, optimality), (point, optimality), (before, current.optimality))
        )

    def _position(self, current: SolverState) -> PyTree:
        """The unknowns from which the next iteration goes on."""
        if current.ahead is None:
            return current.point.u
        return select(current.code == ReturnCode.Default, current.ahead, current.point.u)

    def _stage(self, current: SolverState) -> AnyArray | None:
        """A number that changes when iterations may get much slower. The host then sizes slices afresh."""
        return None

    def _within(self, batches: int) -> "Solver | None":
        """A copy that itself stops drawing minibatches after so many, or None to leave that to the loop."""
        return None

    def _carry_over(self, new: SolverState, old: SolverState) -> SolverState:
        """After `p` has changed: `new`, begun where `old` stood, with whatever is still valid of `old`."""
        if "minibatches" not in self._supports:
            return new
        # A batch with a zero gradient still makes its update, and one that is not finite ends the run.
        failed, never_began = (x.code == ReturnCode.InitialFailure for x in (new, old))
        unstable = (failed & ~never_began) | (old.code == ReturnCode.Unstable)
        point, optimality = select(unstable, (old.point, old.optimality), (new.point, new.optimality))
        code = first_code((unstable, ReturnCode.Unstable), (failed, ReturnCode.InitialFailure))
        state = select(never_began, new.state, old.state)
        return new._replace(point=point, optimality=optimality, code=code, state=state)


def is_finite(point: Point, optimality: AnyArray) -> AnyArray:
    finite = jnp.isfinite(point.value)
    return finite if point.grad is None else finite & jnp.isfinite(optimality)


def within_tolerances(objective: Objective, code: AnyArray, optimality: AnyArray) -> AnyArray:
    """A solver's verdict, given that `abstol` also stops and that `reltol=0` turns its test off."""
    return first_code(
        ((optimality < objective.abstol) & (code != ReturnCode.InitialFailure), ReturnCode.Success),
        ((code == ReturnCode.Success) & (objective.reltol == 0), ReturnCode.Default),
        otherwise=code,
    )


def check_solver(solver: Any, name: str = "solver") -> None:
    if isinstance(solver, type) and issubclass(solver, Solver):
        raise TypeError(
            f"{name} must be an instance, not the class {solver.__name__}; write {solver.__name__}()."
        )
    if not isinstance(solver, Solver):
        wrapped = hasattr(solver, "init") and hasattr(solver, "update")
        remedy = "wrap it as Optax(transformation)" if wrapped else "use LBFGS(), say, or subclass Solver"
        raise TypeError(f"{name} must be a Solver, not {solver!r:.60}; {remedy}.")
