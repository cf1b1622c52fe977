"""A problem as compiled functions of one NumPy vector, for a loop that runs on the host."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optcompile.base.arrays import AnyArray, Leaves, PyTree, flatten_real, real_mask, unflatten_real
from optcompile.base.modes import AUTO, NEVER, default_mode
from optcompile.core import Objective, Solver
from optcompile.core.host_method import HostObjective, Vector
from optcompile.core.objective import hessian
from optcompile.core.options import Options
from optcompile.core.tolerances import COARSEST_RELTOL
from optcompile.host.driver import Driver
from optcompile.host.session import Session
from optcompile.problem import Instance
from optcompile.problem.model import WHOLE
from optcompile.xla.binding import bind
from optcompile.xla.detection import request_for
from optcompile.xla.functions import Compiled

_REFINING = 2000  # iterations at most, from a point that another solver calls a minimum


def _evaluate(objective: Objective, x: AnyArray) -> tuple[AnyArray, Leaves, Leaves]:
    """The value and any gradient in one vector, then the leaves of `aux` and of the residual."""
    point = objective.as_vector().uncounted(x)
    numbers = point.value[None] if point.grad is None else jnp.append(point.value, point.grad)
    return numbers, jax.tree.leaves(point.aux), jax.tree.leaves(point.residual)


def _hvp(objective: Objective, x: AnyArray, direction: AnyArray) -> AnyArray:
    return objective.as_vector().hvp(x, direction)


def _constraints(objective: Objective, x: AnyArray) -> AnyArray:
    return objective.as_vector().call("constraints", x)


def _constraint_jacobian(objective: Objective, x: AnyArray) -> AnyArray:
    objective = objective.as_vector()
    assert objective.constraint_bounds is not None
    rows = jnp.eye(objective.constraint_bounds[0].size, dtype=x.dtype)
    return jax.vmap(lambda row: objective.encode_gradient(objective.call("pullback", x, row)))(rows)


_PROGRAMS: dict[str, tuple[Callable[..., PyTree], str]] = {
    "value": (_evaluate, "value"),
    "gradient": (_evaluate, "gradient"),
    "hvp": (_hvp, "hvp"),
    "hessian": (hessian, "hvp"),
    "constraints": (_constraints, "constraints"),
    "constraint_jacobian": (_constraint_jacobian, "pullback"),
}


class Evaluator:
    """Calls a problem's compiled functions on NumPy vectors."""

    def __init__(self, instance: Instance, mode: str | None = None) -> None:
        self.model, inputs, free = instance.model, instance.inputs, instance.unbounded()
        self.programs = {x: Compiled(free, fn, [WHOLE + name], mode) for x, (fn, name) in _PROGRAMS.items()}
        self.instance, self.mode = instance, mode or default_mode()
        self._last: dict[str, tuple[bytes, Any]] = {}
        self._kept = self._last.copy()
        start = _vector(inputs.u0)
        self.lower, self.upper = np.full(start.size, -np.inf), np.full(start.size, np.inf)
        if inputs.box:
            self.lower, self.upper = map(_vector, inputs.box)
        self.start = np.clip(start, self.lower, self.upper)
        if inputs.fixed:
            held = real_mask([np.asarray(x) for x in inputs.fixed], inputs.u0, np)
            self.lower, self.upper = (np.where(held, self.start, x) for x in (self.lower, self.upper))
        self.bounded = instance.bounded
        low, high = inputs.constraint_bounds or ([], [])
        self.constraint_bounds = np.array(low, float), np.array(high, float)

    def call(self, name: str, x: Vector, *extra: np.ndarray) -> Any:
        """The result at `x`. Hosts ask again and again about their last point, so that is remembered."""
        real = self.model.real
        x = np.array(np.minimum(np.maximum(x, self.lower), self.upper) if self.bounded else x, real)
        key = b"".join(array.tobytes() for array in (x, *extra))
        if name in self._kept and self._kept[name][0] == key:
            return self._kept[name][1]
        if name not in self._last or self._last[name][0] != key:
            self._last[name] = key, self.programs[name](x, *(np.array(y, real) for y in extra))
        return self._last[name][1]

    def keep(self) -> None:
        """Remember the last results for longer, since a black box that has raised may not give them again."""
        self._kept = self._last.copy()

    def refine(self, solver: Solver, x: Vector, multipliers: Vector | None) -> tuple[Vector, int]:
        """As `HostObjective.refine`. It runs once, so it is compiled only if that pays."""
        inputs = self.instance.inputs._replace(u0=unflatten_real(x, self.model.u))
        if self.model.constrained:
            inputs = inputs._replace(multipliers=np.array(multipliers, self.model.real))
        instance = dataclasses.replace(self.instance, inputs=inputs, on_device=False)
        options = Options(
            maxiters=_REFINING,
            reltol=min(self.model.eps ** (1 / 3), COARSEST_RELTOL),  # finer than any that it is to confirm
            progress=False,
            compile=NEVER if self.mode == NEVER else AUTO,
        )
        request = request_for(instance, solver, options)
        session = Session(instance, request, bind(instance, request))
        code = session.run(Driver(session, options))
        return _vector(session.unknowns), code

    def objective(self) -> HostObjective:
        def value_and_grad(x: Vector) -> tuple[float, Vector]:
            numbers = np.array(self.call("gradient", x)[0], float)
            return numbers[0], numbers[1:]

        def array(name: str) -> Callable[..., np.ndarray]:
            return lambda *args: np.array(self.call(name, *args), float)

        return HostObjective(
            start=self.start.copy(),
            lower=self.lower,
            upper=self.upper,
            constraint_bounds=self.constraint_bounds,
            eps=self.model.eps,
            value=lambda x: float(np.asarray(self.call("value", x)[0])[0]),
            value_and_grad=value_and_grad,
            hvp=array("hvp"),
            hessian=array("hessian"),
            constraints=array("constraints"),
            constraint_jacobian=array("constraint_jacobian"),
            refine=self.refine,
        )


def _vector(leaves: Leaves) -> Vector:
    return np.array(flatten_real([np.asarray(leaf) for leaf in leaves], float, np))
