"""`Solver`: what a user passes to `solve`, or subclasses."""

from typing import Any

from optcompile.base.arrays import PyTree
from optcompile.core.fields import Fields, is_ours
from optcompile.core.host_method import require_compiled
from optcompile.core.method import Method, complete
from optcompile.core.objective import Objective, Point
from optcompile.core.problem_info import ProblemInfo
from optcompile.core.stepping import Stepping, steppers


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

    def step(self, objective: Objective, point: Point, state: PyTree) -> tuple[Point, PyTree]:
        """One iteration. Returns a point from `objective.evaluate`, and a state of the same shapes."""
        name = type(self).__name__
        if is_ours(type(self)):
            raise TypeError(f"{name} has no step to call. To run it after another solver, use Chain.")
        raise TypeError(f"{name} must define step(self, objective, point, state).")

    def _method(self, problem: ProblemInfo) -> Method:
        """Refuse the problem, or choose the method for it. It runs at every solve, so it must be quick.

        This is the one hook of the library's own solvers, and may change between releases.
        """
        problem.require_support(self, minibatches=True)
        return Stepping(solver=self).suited_to(problem)


def method_of(solver: Solver, problem: ProblemInfo) -> Method:
    method = solver._method(problem)
    kind = type(solver)
    has_own_steps = kind.init is not Solver.init or kind.step is not Solver.step
    if has_own_steps and not any(part.solver is solver for part in steppers(method)):
        base = next(filter(is_ours, kind.__mro__)).__name__
        raise TypeError(
            f"solver {kind.__name__} overrides init or step, which {base} does not call. Subclass Solver "
            "instead, or watch the iterations with a callback."
        )
    return method


def inner_method(solver: Solver, problem: ProblemInfo, name: str) -> Method:
    """That of a solver which another runs, and which the user gave as the argument `name`."""
    method = method_of(solver, problem)
    require_compiled(solver, method, "inside another solver", name)
    return complete(method)


def check_solver(solver: Any, name: str = "solver") -> None:
    if isinstance(solver, type) and issubclass(solver, Solver):
        raise TypeError(
            f"{name} must be an instance, not the class {solver.__name__}; write {solver.__name__}()."
        )
    if not isinstance(solver, Solver):
        is_transformation = hasattr(solver, "init") and hasattr(solver, "update")
        remedy = (
            "wrap it as Optax(transformation)"
            if is_transformation
            else "use LBFGS(), say, or subclass Solver"
        )
        raise TypeError(f"{name} must be a Solver, not {solver!r:.60}; {remedy}.")
