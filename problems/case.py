"""A problem together with its known answer."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from optcompile.problem.problem import LeastSquaresProblem, OptimizationProblem

Function = Callable[[jax.Array, Any], jax.Array]
Floats = NDArray[np.float64]


def vector(*values: float) -> Floats:
    """The arguments as a `float64` array."""
    return np.array(values, dtype=np.float64)


@dataclass(frozen=True, eq=False, kw_only=True)
class Case:
    """A test problem and what a solver should find.

    Attributes:
        name: An identifier, unique in the catalogue.
        u0: The standard start. Some published starts lie outside their bounds, and are kept so.
        minimum: The optimal value of `problem()`. That of `least_squares()` is half of it.
        solution: A point that attains `minimum`, or `None`. There may be others.
        other_minima: Values of other local minima, at which a local method may rightly stop.
        f: The objective `f(u, p)`, or `None` where it is the sum of the squares of `residual`.
        residual: The residuals `residual(u, p)` of a sum of squares, as one 1-D array.
        p: The data that the functions receive.
        lb: Lower bounds, shaped like `u0`, or `None`.
        ub: Upper bounds, likewise.
        cons: The constraints `cons(u, p)`, as one 1-D array, or `None`.
        lcons: Lower limits of `cons`, one for each constraint.
        ucons: Upper limits, likewise.
    """

    name: str
    u0: Floats
    minimum: float
    solution: Floats | None = None
    other_minima: tuple[float, ...] = ()
    f: Function | None = None
    residual: Function | None = None
    p: Any = None
    lb: Floats | None = None
    ub: Floats | None = None
    cons: Function | None = None
    lcons: Floats | None = None
    ucons: Floats | None = None

    def __post_init__(self) -> None:
        if self.f is None and self.residual is None:
            raise TypeError(f"Case {self.name!r} has no objective: pass f or residual.")

    def __repr__(self) -> str:
        return f"Case({self.name!r}, n={self.u0.size}, minimum={self.minimum:.10g})"

    def objective(self, u: jax.Array, p: Any) -> jax.Array:
        """The scalar to minimise: `f`, or else the plain sum of squares, with no factor of a half."""
        if self.f is not None:
            return self.f(u, p)
        assert self.residual is not None
        return jnp.sum(self.residual(u, p) ** 2)

    def problem(self) -> OptimizationProblem:
        """The problem of minimising `objective`, whose optimal value is `minimum`."""
        return OptimizationProblem(self.objective, self.u0, self.p, **self._limits())

    def least_squares(self) -> LeastSquaresProblem:
        """The same problem by its residuals, whose optimal value is `minimum / 2`."""
        if self.residual is None:
            raise ValueError(f"Case {self.name!r} is not a sum of squares: use problem() instead.")
        return LeastSquaresProblem(self.residual, self.u0, self.p, **self._limits())

    def _limits(self) -> dict[str, Any]:
        limits = {name: getattr(self, name) for name in ("lb", "ub", "cons", "lcons", "ucons")}
        return {name: limit for name, limit in limits.items() if limit is not None}
