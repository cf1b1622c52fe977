"""`HostMethod`: a method whose own loop runs on the host, and what passes to and from it."""

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple, Protocol

import numpy as np

from optcompile.core.codes import ReturnCode
from optcompile.core.method import Method

if TYPE_CHECKING:
    from optcompile.core.solver import Solver

Vector = np.ndarray  # of float64, with the real unknowns in the order of their leaves


class HostObjective(Protocol):
    """A problem as compiled functions of one NumPy vector, in terms of minimising.

    Each function compiles when it is first called, and moves its argument into the bounds.
    """

    start: Vector
    lower: Vector  # infinite without bounds, and equal to `upper` for a fixed unknown
    upper: Vector
    bounded: bool
    constraint_bounds: tuple[Vector, Vector]  # empty without constraints
    eps: float

    def project(self, x: Vector) -> Vector: ...
    def value(self, x: Vector) -> float: ...
    def value_and_grad(self, x: Vector) -> tuple[float, Vector]: ...
    def hvp(self, x: Vector, direction: Vector) -> Vector: ...
    def hessian(self, x: Vector) -> np.ndarray: ...
    def constraints(self, x: Vector) -> Vector: ...
    def constraint_jacobian(self, x: Vector) -> np.ndarray: ...

    def refine(self, solver: "Solver", x: Vector, multipliers: Vector | None) -> tuple[Vector, int]:
        """Go on from a point with a compiled solver, for a while. Returns its last point and its code."""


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
    """It has these methods in place of `start` and `advance`, and `host/host_loop.py` calls them.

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
