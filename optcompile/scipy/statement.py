"""The functions, bounds and constraints of a call to `minimize`, as an `OptimizationProblem`."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.lax import stop_gradient
from scipy import optimize, sparse

from optcompile.base.arrays import AnyArray
from optcompile.problem import OptimizationProblem
from optcompile.problem.conversion import read_array
from optcompile.problem.inputs import as_array
from optcompile.problem.problem import ProblemWithHessian
from optcompile.problem.tracing import call_user
from optcompile.scipy.lifting import Restore, trace


class Constraint(NamedTuple):
    """`low <= fun(x, *args) <= high`."""

    fun: Callable[..., Any]
    jac: Any
    args: tuple[Any, ...]
    low: Any
    high: Any


def read_start(x0: Any) -> np.ndarray:
    start = np.atleast_1d(read_array(x0, "x0"))
    if start.ndim != 1 or start.dtype.kind == "c":
        raise ValueError(f"x0 must be real and have one dimension, but is {start.dtype}{list(start.shape)}.")
    return start.astype(float)


def read_constraints(constraints: Any) -> list[Constraint]:
    single = isinstance(constraints, dict | optimize.LinearConstraint | optimize.NonlinearConstraint)
    listed = [constraints] if single else [] if constraints is None else constraints
    return [_read_constraint(f"constraints[{index}]", item) for index, item in enumerate(listed)]


def _read_constraint(name: str, item: Any) -> Constraint:
    if np.any(getattr(item, "keep_feasible", False)):
        raise ValueError(
            f"keep_feasible in {name} cannot be honoured: only bounds hold at every evaluation. "
            "Leave it out, or state the limit in bounds."
        )
    if isinstance(item, optimize.LinearConstraint):
        matrix = item.A.toarray() if sparse.issparse(item.A) else item.A
        return Constraint(lambda x, a: jnp.dot(a, x), None, (np.array(matrix, float),), item.lb, item.ub)
    if isinstance(item, optimize.NonlinearConstraint):
        return Constraint(item.fun, item.jac, (), item.lb, item.ub)
    if not isinstance(item, dict):
        raise TypeError(
            f"{name} must be a dict, a LinearConstraint or a NonlinearConstraint, not {item!r:.60}."
        )
    if "type" not in item:
        raise KeyError(f"{name} has no 'type'; give 'eq' or 'ineq'.")
    if (kind := str(item["type"]).lower()) not in ("eq", "ineq"):
        raise ValueError(f"{name} has the unknown type {item['type']!r}; give 'eq' or 'ineq'.")
    if "fun" not in item:
        raise ValueError(f"{name} has no 'fun'; give the constraint's function.")
    return Constraint(
        item["fun"], item.get("jac"), tuple(item.get("args", ())), 0.0, 0.0 if kind == "eq" else np.inf
    )


def read_bounds(bounds: Any, size: int) -> tuple[Any, Any]:
    """Lower and upper bounds, or two `None` where all are infinite."""
    if bounds is None:
        return None, None
    try:
        sides = (bounds.lb, bounds.ub) if isinstance(bounds, optimize.Bounds) else zip(*bounds, strict=True)
        low, high = (
            np.broadcast_to(
                np.ravel([endless if x is None else np.squeeze(x) for x in side]).astype(float), size
            )
            for side, endless in zip(sides, (-np.inf, np.inf), strict=True)
        )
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


@dataclasses.dataclass(frozen=True)
class Statement:
    """What is to be minimised. `hess` and `hessp` are set only if the method uses them."""

    fun: Callable[..., Any]
    x0: np.ndarray
    args: tuple[Any, ...]
    jac: Any
    hess: Any
    hessp: Any
    box: tuple[Any, Any]
    constraints: list[Constraint]

    @property
    def sloped(self) -> bool:
        """Whether the user gave the gradient."""
        return self.jac is True or callable(self.jac)

    @property
    def curved(self) -> bool:
        """Whether the user gave the Hessian."""
        return callable(self.hess) or callable(self.hessp)

    def problem(self, differentiated: bool) -> OptimizationProblem:
        """The problem, with the user's own derivatives if it is to be `differentiated`. Raises `Untraced`."""
        build = functools.partial(self._build, differentiated=differentiated)
        return trace(build, (self.args, *(constraint.args for constraint in self.constraints)))

    def _build(self, p: Any, restore: Restore, differentiated: bool) -> OptimizationProblem:
        def objective(x: AnyArray, p: Any) -> AnyArray:
            result = self.fun(x, *restore(p)[0])
            return as_array(result[0] if self.jac is True else result)

        def grad(x: AnyArray, p: Any) -> AnyArray:
            args = restore(p)[0]
            return jnp.asarray(self.fun(x, *args)[1] if self.jac is True else self.jac(x, *args)).reshape(
                x.shape
            )

        def product(x: AnyArray, p: Any, direction: AnyArray) -> AnyArray:
            if callable(self.hess):
                return (
                    jnp.atleast_2d(jnp.asarray(call_user("hess", self.hess, x, *restore(p)[0]))) @ direction
                )
            return call_user("hessp", self.hessp, x, direction, *restore(p)[0])

        def cons(x: AnyArray, p: Any) -> list[AnyArray]:
            pairs = zip(self.constraints, restore(p)[1:], strict=True)
            return [_constrain(item, x, args, differentiated) for item, args in pairs]

        options = {
            "lb": self.box[0],
            "ub": self.box[1],
            "grad": grad if differentiated and self.sloped else None,
        }
        if self.constraints:
            options["cons"] = cons
            options["lcons"] = tuple(_limit(item.low) for item in self.constraints)
            options["ucons"] = tuple(_limit(item.high) for item in self.constraints)
        if self.curved:
            return ProblemWithHessian(product, objective, self.x0, p, **options)
        return OptimizationProblem(objective, self.x0, p, **options)


def _limit(limit: Any) -> np.ndarray:
    limit = np.asarray(limit, float).ravel()
    return limit.reshape(()) if limit.size == 1 else limit


def _constrain(item: Constraint, x: AnyArray, args: tuple[Any, ...], differentiated: bool) -> AnyArray:
    """A constraint's values as a vector. If it has a `jac`, that is the derivative which JAX finds."""
    if not (differentiated and callable(item.jac)):
        return jnp.ravel(jnp.asarray(item.fun(x, *args), x.dtype))
    held = stop_gradient(x)
    values = _constrain(item, held, args, False)
    slopes = jnp.asarray(item.jac(held, *args)).reshape(values.size, x.size)
    return values + slopes @ (x - held)
