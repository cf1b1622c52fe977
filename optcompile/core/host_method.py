"""`HostMethod`: a method whose own loop runs on the host, and what passes to and from it."""

import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from optcompile.core.codes import ReturnCode
from optcompile.core.method import Method

if TYPE_CHECKING:
    from optcompile.core.solver import Solver

Vector = np.ndarray  # of float64, with the real unknowns in the order of their leaves


@dataclasses.dataclass(frozen=True, eq=False)
class HostObjective:
    """A problem as compiled functions of one NumPy vector, in terms of minimising.

    Each function compiles when it is first called, and moves its argument into the bounds.
    """

    start: Vector
    lower: Vector  # infinite without bounds, and equal to `upper` for a fixed unknown
    upper: Vector
    constraint_bounds: tuple[Vector, Vector]  # empty without constraints
    eps: float
    value: Callable[[Vector], float]
    value_and_grad: Callable[[Vector], tuple[float, Vector]]
    hvp: Callable[[Vector, Vector], Vector]
    hessian: Callable[[Vector], np.ndarray]
    constraints: Callable[[Vector], Vector]
    constraint_jacobian: Callable[[Vector], np.ndarray]
    # Go on from a point and its multipliers with one of our solvers, for a while. Gives its point and code.
    refine: Callable[["Solver", Vector, Vector | None], tuple[Vector, int]]

    @property
    def bounded(self) -> bool:
        return bool(np.isfinite(self.lower).any() or np.isfinite(self.upper).any())

    def project(self, x: Vector) -> Vector:
        return np.minimum(np.maximum(x, self.lower), self.upper)


class KKTResiduals(NamedTuple):
    """How near a point is to meeting the conditions for a minimum."""

    optimality: float  # NaN from a solver that takes no derivative
    violation: float
    multipliers: Vector | None
    feasible: bool


class Verdict(NamedTuple):
    """How a solver's loop on the host ended."""

    x: Vector
    code: ReturnCode
    message: str | None = None  # in place of the usual one


class HostMethod(Method):
    """It has these methods in place of `start` and `advance`.

    In each, `largest` is the largest magnitude that each unknown has had.
    """

    def run(
        self, objective: HostObjective, reltol: float | None, iterated: Callable[[Vector], None]
    ) -> Verdict:
        """Run to the method's own end. `iterated` is told of each iterate, and raises to stop sooner."""
        raise NotImplementedError

    def kkt_residuals(
        self, objective: HostObjective, x: Vector, largest: Vector, reltol: float | None
    ) -> KKTResiduals:
        raise NotImplementedError

    def checked(
        self, objective: HostObjective, claim: Verdict, largest: Vector, reltol: float | None
    ) -> Verdict:
        """Our own verdict on the point at which the method stopped."""
        raise NotImplementedError


def require_compiled(solver: "Solver", method: Method, where: str, name: str = "solver") -> None:
    """Refuse a method with a loop of its own, `where` only the compiled loop will do."""
    if isinstance(method, HostMethod):
        kind = type(solver).__name__
        raise ValueError(
            f"{name} cannot be {kind}: {where} it must be compiled, and {kind} runs on the host. Use LBFGS()."
        )
