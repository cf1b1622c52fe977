"""The functions, bounds and constraints of a call to `minimize`, as an `OptimizationProblem`."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike
from scipy import optimize, sparse

from optcompile.problem import OptimizationProblem
from optcompile.problem.conversion import as_array, read_array
from optcompile.problem.problem import ProblemWithHessian
from optcompile.problem.trace_checks import Arguments
from optcompile.problem.tracing import call_user
from optcompile.scipy.calls import Restore, trace


class Constraint(NamedTuple):
    """`low <= fun(x, *args) <= high`."""

    fun: Callable[..., Any]
    low: ArrayLike
    high: ArrayLike
    jac: Any = None
    args: tuple[Any, ...] = ()

    def values(self, x: Array, args: tuple[Any, ...], differentiated: bool) -> Array:
        """As a vector. If there is a `jac`, that is the derivative which JAX finds for them."""
        if not (differentiated and callable(self.jac)):
            return jnp.ravel(jnp.asarray(self.fun(x, *args), x.dtype))
        constant = lax.stop_gradient(x)
        values = self.values(constant, args, differentiated=False)
        jacobian = jnp.asarray(self.jac(constant, *args)).reshape(values.size, x.size)
        return values + jacobian @ (x - constant)


def read_start(x0: Any) -> np.ndarray:
    start = np.atleast_1d(read_array(x0, "x0"))
    if start.ndim != 1 or start.dtype.kind == "c":
        raise ValueError(f"x0 must be real and have one dimension, but is {start.dtype}{list(start.shape)}.")
    return start.astype(float)


def read_constraints(constraints: Any) -> list[Constraint]:
    if constraints is None:
        return []
    if isinstance(constraints, dict | optimize.LinearConstraint | optimize.NonlinearConstraint):
        constraints = [constraints]
    return [_read_constraint(f"constraints[{index}]", item) for index, item in enumerate(constraints)]


def _read_constraint(name: str, item: Any) -> Constraint:
    if np.any(getattr(item, "keep_feasible", False)):
        raise ValueError(
            f"keep_feasible in {name} cannot be honoured: only bounds hold at every evaluation. "
            "Leave it out, or state the limit in bounds."
        )
    if isinstance(item, optimize.LinearConstraint):
        matrix = np.array(item.A.toarray() if sparse.issparse(item.A) else item.A, float)
        return Constraint(fun=lambda x, a: jnp.dot(a, x), low=item.lb, high=item.ub, args=(matrix,))
    if isinstance(item, optimize.NonlinearConstraint):
        return Constraint(fun=item.fun, low=item.lb, high=item.ub, jac=item.jac)
    if not isinstance(item, dict):
        raise TypeError(
            f"{name} must be a dict, a LinearConstraint or a NonlinearConstraint, not {item!r:.60}."
        )
    if "type" not in item:
        raise KeyError(f"{name} has no 'type'; give 'eq' or 'ineq'.")
    kind = str(item["type"]).lower()
    if kind not in ("eq", "ineq"):
        raise ValueError(f"{name} has the unknown type {item['type']!r}; give 'eq' or 'ineq'.")
    if "fun" not in item:
        raise ValueError(f"{name} has no 'fun'; give the constraint's function.")
    high = 0.0 if kind == "eq" else np.inf
    return Constraint(
        fun=item["fun"], low=0.0, high=high, jac=item.get("jac"), args=tuple(item.get("args", ()))
    )


def read_bounds(bounds: Any, size: int) -> tuple[np.ndarray, np.ndarray] | tuple[None, None]:
    """Lower and upper bounds, or two `None` where all are infinite."""
    if bounds is None:
        return None, None

    def vector(side: Any, infinity: float) -> np.ndarray:
        entries = [infinity if x is None else np.squeeze(x) for x in side]
        return np.broadcast_to(np.ravel(entries).astype(float), size)

    try:
        lows, highs = (
            (bounds.lb, bounds.ub) if isinstance(bounds, optimize.Bounds) else zip(*bounds, strict=True)
        )
        low = vector(lows, -np.inf)
        high = vector(highs, np.inf)
    except ValueError:
        raise ValueError(
            f"bounds = {bounds!r:.60} is not compatible with the length of `x0`; give a Bounds, or one "
            f"(min, max) pair for each of its {size} elements."
        ) from None
    if (low > high).any():
        index = int(np.argmax(low > high))
        raise ValueError(
            f"In bounds[{index}], the upper bound {high[index]} is less than the lower bound {low[index]}; "
            "swap them."
        )
    return (None, None) if np.isneginf(low).all() and np.isposinf(high).all() else (low, high)


class Statement(NamedTuple):
    """What is to be minimised. `hess` and `hessp` are set only if the method uses them."""

    fun: Callable[..., Any]
    x0: np.ndarray
    args: tuple[Any, ...]
    jac: Any  # True if `fun` returns the gradient too
    hess: Any
    hessp: Any
    low: np.ndarray | None
    high: np.ndarray | None
    constraints: list[Constraint]

    @property
    def has_gradient(self) -> bool:
        return self.jac is True or callable(self.jac)

    @property
    def has_hessian(self) -> bool:
        return callable(self.hess) or callable(self.hessp)

    def problem(self, differentiated: bool) -> OptimizationProblem:
        """The problem, with the user's own derivatives if it is to be `differentiated`."""
        arguments = {"fun": self.args, "constraints": tuple(item.args for item in self.constraints)}
        return trace(functools.partial(self._build, differentiated), arguments)

    def _build(self, differentiated: bool, p: Arguments, restore: Restore) -> OptimizationProblem:
        def objective(x: Array, p: Arguments) -> Array:
            result = self.fun(x, *restore(p)["fun"])
            return as_array(result[0] if self.jac is True else result)

        def grad(x: Array, p: Arguments) -> Array:
            args = restore(p)["fun"]
            gradient = self.fun(x, *args)[1] if self.jac is True else self.jac(x, *args)
            return jnp.asarray(gradient).reshape(x.shape)

        def hvp(x: Array, p: Arguments, direction: Array) -> Array:
            args = restore(p)["fun"]
            if callable(self.hess):
                return jnp.atleast_2d(jnp.asarray(call_user("hess", self.hess, x, *args))) @ direction
            return call_user("hessp", self.hessp, x, direction, *args)

        def cons(x: Array, p: Arguments) -> list[Array]:
            pairs = zip(self.constraints, restore(p)["constraints"], strict=True)
            return [item.values(x, args, differentiated) for item, args in pairs]

        options: dict[str, Any] = {"lb": self.low, "ub": self.high}
        if differentiated and self.has_gradient:
            options["grad"] = grad
        if self.constraints:
            options["cons"] = cons
            options["lcons"] = tuple(_limit(item.low) for item in self.constraints)
            options["ucons"] = tuple(_limit(item.high) for item in self.constraints)
        if self.has_hessian:
            return ProblemWithHessian(hvp, objective, self.x0, p, **options)
        return OptimizationProblem(objective, self.x0, p, **options)


def _limit(limit: ArrayLike) -> np.ndarray:
    """A vector, or one number for all of a constraint's values."""
    return np.asarray(limit, float).ravel().squeeze()
