"""Run a `HostMethod`, whose own loop is on the host: compiled functions go in, and a `Solution` comes out."""

import copy
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from optcompile.base.arrays import AnyArray, Leaves, PyTree, flatten_real, is_key, real_mask, unflatten_real
from optcompile.base.context import precision
from optcompile.base.modes import AUTO, NEVER, default_mode
from optcompile.core import Objective, ReturnCode, Solver, Tolerances
from optcompile.core.codes import NO_ROOT, ROOT
from optcompile.core.host_method import HostMethod, HostObjective, KKTResiduals, Vector
from optcompile.core.objective import hessian
from optcompile.core.options import Options
from optcompile.core.plan import Request
from optcompile.core.report import Report, multiplier_leaves
from optcompile.core.solution import History, Solution, Statics
from optcompile.core.termination import roots
from optcompile.core.tolerances import COARSEST_RELTOL
from optcompile.host.diagnosis import cause_of_failure
from optcompile.host.driver import Driver, Job
from optcompile.host.session import Session
from optcompile.problem import Instance
from optcompile.problem.model import WHOLE
from optcompile.xla.detection import request_for
from optcompile.xla.functions import Compiled
from optcompile.xla.slices import compiled_loop

_REFINING_ITERATIONS = 2000  # at most, from a point that another solver calls a minimum


# The functions that the method calls


def _evaluate(objective: Objective, x: Array) -> tuple[Array, Leaves, Leaves]:
    """The value and any gradient in one vector, then the leaves of `aux` and of the residual."""
    point = objective.as_vector().uncounted(x)
    numbers = point.value[None] if point.grad is None else jnp.append(point.value, point.grad)
    return numbers, jax.tree.leaves(point.aux), jax.tree.leaves(point.residual)


def _hvp(objective: Objective, x: Array, direction: Array) -> Array:
    return objective.as_vector().hvp(x, direction)


def _constraints(objective: Objective, x: Array) -> Array:
    return objective.as_vector().call("constraints", x)


def _constraint_jacobian(objective: Objective, x: Array) -> Array:
    objective = objective.as_vector()
    assert objective.constraint_bounds is not None
    rows = jnp.eye(objective.constraint_bounds[0].size, dtype=x.dtype)
    return jax.vmap(lambda row: objective.encode_gradient(objective.call("pullback", x, row)))(rows)


# By name: the function to compile, and the one of `problem.derivatives` that it needs.
_PROGRAMS: dict[str, tuple[Callable[..., PyTree], str]] = {
    "value": (_evaluate, "value"),
    "gradient": (_evaluate, "gradient"),
    "hvp": (_hvp, "hvp"),
    "hessian": (hessian, "hvp"),
    "constraints": (_constraints, "constraints"),
    "constraint_jacobian": (_constraint_jacobian, "pullback"),
}


def _vector(leaves: Leaves) -> Vector:
    return np.array(flatten_real([np.asarray(leaf) for leaf in leaves], float, np))


class CompiledObjective(HostObjective):
    """It counts evaluations. A shallow copy shares the programs and their results, but counts for itself."""

    def __init__(self, instance: Instance, mode: str | None = None) -> None:
        self.instance = instance
        self.mode = mode or default_mode()
        self.eps = instance.model.eps
        self.fevals = self.gevals = 0
        unbounded = instance.unbounded()
        self.programs = {
            name: Compiled(unbounded, fn, [WHOLE + needed], mode) for name, (fn, needed) in _PROGRAMS.items()
        }
        # For each program, the bytes of its arguments and its result.
        self._latest: dict[str, tuple[bytes, PyTree]] = {}
        self._kept: dict[str, tuple[bytes, PyTree]] = {}

        inputs = instance.inputs
        start = _vector(inputs.u0)
        self.lower = _vector(inputs.box[0]) if inputs.box else np.full(start.size, -np.inf)
        self.upper = _vector(inputs.box[1]) if inputs.box else np.full(start.size, np.inf)
        self.start = np.clip(start, self.lower, self.upper)
        if inputs.fixed:
            fixed = real_mask([np.asarray(x) for x in inputs.fixed], inputs.u0, np)
            self.lower = np.where(fixed, self.start, self.lower)
            self.upper = np.where(fixed, self.start, self.upper)
        self.bounded = bool(np.isfinite(self.lower).any() or np.isfinite(self.upper).any())
        low, high = inputs.constraint_bounds or ([], [])
        self.constraint_bounds = np.array(low, float), np.array(high, float)

    def call(self, name: str, x: Vector, *extra: Vector) -> PyTree:
        """A program's result. Methods ask again and again about their latest point, so that is remembered."""
        real = self.instance.model.real
        x = np.array(self.project(x) if self.bounded else x, real)
        key = b"".join(array.tobytes() for array in (x, *extra))
        if name in self._kept and self._kept[name][0] == key:
            return self._kept[name][1]
        if name not in self._latest or self._latest[name][0] != key:
            self._latest[name] = key, self.programs[name](x, *(np.array(y, real) for y in extra))
        return self._latest[name][1]

    def keep_latest(self) -> None:
        """Remember those results for longer, since a black box that has raised may not give them again."""
        self._kept.update(self._latest)

    def project(self, x: Vector) -> Vector:
        return np.minimum(np.maximum(x, self.lower), self.upper)

    def value(self, x: Vector) -> float:
        self.fevals += 1
        return float(np.asarray(self.call("value", x)[0])[0])

    def value_and_grad(self, x: Vector) -> tuple[float, Vector]:
        self.fevals += 1
        self.gevals += 1
        numbers = np.array(self.call("gradient", x)[0], float)
        return numbers[0], numbers[1:]

    def hvp(self, x: Vector, direction: Vector) -> Vector:
        self.gevals += 1
        return np.array(self.call("hvp", x, direction), float)

    def hessian(self, x: Vector) -> np.ndarray:
        self.gevals += x.size
        return np.array(self.call("hessian", x), float)

    def constraints(self, x: Vector) -> Vector:
        return np.array(self.call("constraints", x), float)

    def constraint_jacobian(self, x: Vector) -> np.ndarray:
        return np.array(self.call("constraint_jacobian", x), float)

    def refine(self, solver: Solver, x: Vector, multipliers: Vector | None) -> tuple[Vector, int]:
        model = self.instance.model
        instance = self.instance.replace(on_device=False).with_inputs(u0=unflatten_real(x, model.u))
        if model.constrained:
            instance = instance.with_inputs(multipliers=np.array(multipliers, model.real))
        options = Options(
            maxiters=_REFINING_ITERATIONS,
            reltol=min(model.eps ** (1 / 3), COARSEST_RELTOL),  # finer than any that it is to confirm
            progress=False,
            compile=NEVER if self.mode == NEVER else AUTO,  # it runs once, so compiling seldom pays
        )
        request = request_for(instance, solver, options)
        session = Session(instance, request, compiled_loop(instance, request))
        code = session.run(Driver(session, options))
        return _vector(session.unknowns), code


def _root_verdict(
    objective: Objective, u: Leaves, largest: Array, code: Array, reltol: Array, abstol: Array
) -> tuple[Array, Array]:
    return roots.checked(objective, Tolerances(reltol, abstol, objective.eps), u, largest, code)


def tested_root(
    instance: Instance,
    x: Vector,
    largest: Vector,
    code: int,
    reltol: float,
    abstol: float,
    mode: str | None = None,
) -> tuple[int, bool]:
    """`roots.checked`, for a point that a loop on the host has found: the code, and whether it is no root."""
    real = instance.model.real.type
    test = Compiled(instance, _root_verdict, ["value"], mode)
    u = unflatten_real(x, instance.model.u)
    code, rootless = test(u, largest.astype(real), np.int32(code), real(reltol), real(abstol))
    return int(code), bool(rootless)


# The job


class _Halt(Exception):
    """Leaves the method's loop from within its callback."""

    def __init__(self, code: int) -> None:
        self.code = code


class HostLoop(Job):
    """The method calls back after each iteration, and there the options of `solve` take effect."""

    def __init__(self, instance: Instance, request: Request) -> None:
        assert isinstance(request.method, HostMethod)
        name = type(request.solver).__name__
        request.options.refuse(
            ("donate", "checkpoint", "checkpoint_every"),
            f"by {name}, whose state is on the host; leave it out, or use a compiled solver such as LBFGS().",
        )
        self.instance = instance
        self.model = instance.model
        self.request = request
        self.method = request.method
        self.options = request.options
        self.limit = request.limit(self.model)
        self.total = self.options.maxiters

        self.functions = CompiledObjective(instance, self.options.compile)
        # The method has a copy, since what the options and the check evaluate is no part of its work.
        self.counted = copy.copy(self.functions)
        self.program = "gradient" if "gradient" in self.method.traits.needs else "value"

        self.x = self.best_x = self.functions.start
        self.best_value = np.inf  # it stays so without `save_best`
        self.first_value: float | None = None
        self.largest = np.abs(self.x)
        self.history: list[tuple[float, float]] = []
        self.message: str | None = None
        super().__init__(name, self.functions.programs[self.program].placement)

    @property
    def seconds(self) -> float:
        return super().seconds - sum(x.build_time for x in self.functions.programs.values())

    def run(self, driver: Driver) -> int:
        try:
            code = self._minimize(driver)
        except _Halt as halt:
            code = halt.code
        if not self.model.seeks_root:
            return code
        # SciPy's own tolerances, at which it stops unless it is given ours, are about the root of those.
        reltol = self.options.reltol or self.options.tolerance(self.model) ** 0.5
        largest = np.maximum(self.largest, np.abs(self.x))
        code, rootless = tested_root(
            self.instance, self.x, largest, code, reltol, self.options.abstol, self.options.compile
        )
        if rootless or code == ReturnCode.Success:
            self.message = NO_ROOT if rootless else ROOT
        return code

    def _minimize(self, driver: Driver) -> int:
        self.first_value = self._numbers(self.x)[0]
        self.functions.keep_latest()
        if not self._is_finite(self.x):
            self._record()
            return ReturnCode.InitialFailure
        self._attend(driver)

        reltol = self.options.reltol
        with np.errstate(all="ignore"):  # a divergence is reported by its code
            claim = self.method.run(self.counted, reltol, functools.partial(self._iterated, driver))
        if not (np.isfinite(claim.x).all() and self._is_finite(claim.x)):
            return ReturnCode.Unstable
        claim = claim._replace(x=self._or_best(self.functions.project(claim.x)))
        self.x, code, self.message = self.method.checked(self.functions, claim, self.largest, reltol)
        return code

    def _iterated(self, driver: Driver, x: Vector) -> None:
        if not np.isfinite(x).all():
            raise _Halt(ReturnCode.Unstable)
        # Some methods report a trial point, which may be wild. Those without derivatives report their best.
        numbers = self._numbers(x) if self.program == "gradient" else np.array([self.first_value])
        if np.isfinite(numbers).all():
            self.x = self.functions.project(x)
            self.functions.keep_latest()
            if numbers[0] <= self.first_value:
                self.largest = np.maximum(self.largest, np.abs(self.x))
        self.iteration += 1
        self._attend(driver)

    def _attend(self, driver: Driver) -> None:
        """Act on the options at an iterate. Raises `_Halt` if the solve is over."""
        self._record()
        if self.options.abstol and self._meets(self.options.abstol):
            self.code = ReturnCode.Success
        elif self.iteration >= self.limit:
            self.code = ReturnCode.MaxIters
        halt = driver.attend()
        if self.code or halt:
            raise _Halt(self.code or halt)

    def _record(self) -> None:
        if self.options.history:
            value = self.model.signed(self._numbers(self.x)[0])
            self.history.append((value, self._kkt_residuals(self.x).optimality))
        if self.options.save_best and (value := self._numbers(self.x)[0]) < self.best_value:
            self.best_value = value
            self.best_x = self.x

    def _meets(self, abstol: float) -> bool:
        residuals = self._kkt_residuals(self.x)
        if self.model.seeks_root:
            return residuals.feasible and roots.within_abstol(self._numbers(self.x)[0], abstol)
        return residuals.feasible and residuals.optimality < abstol

    def _numbers(self, x: Vector) -> np.ndarray:
        """The value, followed by the gradient if the method takes one."""
        return np.array(self.functions.call(self.program, x)[0])

    def _kkt_residuals(self, x: Vector) -> KKTResiduals:
        return self.method.kkt_residuals(self.functions, x, self.largest, self.options.reltol)

    def _is_finite(self, x: Vector) -> bool:
        constraints = self.functions.constraints(x) if self.model.constrained else 0.0
        return bool(np.isfinite(self._numbers(x)).all() and np.isfinite(constraints).all())

    def _or_best(self, x: Vector) -> Vector:
        return self.best_x if self.best_value < self._numbers(x)[0] else x

    def solution(self, code: int = 0, final: bool = False) -> Solution:
        if self.first_value is None:
            raise RuntimeError("The solve has not begun.")
        x = self.x if code in (ReturnCode.Default, ReturnCode.Success) else self._or_best(self.x)
        report = self._report(x, ReturnCode(code))
        statics = Statics.of(self.model, self.request)
        if self.message is not None:
            statics = statics._replace(messages=((report.retcode, self.message),))
        programs = self.functions.programs.values()
        compile_time = sum(program.compile_time for program in programs)
        compiled = any(program.compiled for program in programs)
        solution = report.solution(self.model, statics, self.seconds, compile_time, compiled)
        if code == ReturnCode.InitialFailure:
            return solution._explained_by(functools.partial(cause_of_failure, self.instance))
        return solution

    def _report(self, x: Vector, code: ReturnCode) -> Report:
        model = self.model
        inputs = self.instance.inputs
        real = model.real.type
        kkt = self._kkt_residuals(x)
        numbers = model.signed(self._numbers(x))
        _, aux, residual = self.functions.call(self.program, x)
        fixed = (self.functions.lower == self.functions.upper) & bool(inputs.fixed)
        returned = functools.partial(jax.tree.map, self._as_returned)

        def like_u0(vector: Vector) -> Leaves:
            return list(map(self._as_returned, unflatten_real(vector, inputs.u0), inputs.u0))

        return Report(
            retcode=code,
            iterations=self.iteration,
            fevals=self.counted.fevals,
            gevals=self.counted.gevals,
            u=like_u0(x),
            objective=returned(numbers[0]),
            grad=like_u0(np.where(fixed, 0, numbers[1:])) if self.program == "gradient" else None,
            optimality=returned(real(kkt.optimality)),
            history=returned(History(*np.array(self.history, real).T.copy())) if self.history else None,
            aux=returned(aux),
            state=[],
            residual=returned(residual),
            violation=returned(real(kkt.violation)) if model.constrained else None,
            multipliers=returned(multiplier_leaves(model, kkt.multipliers)) if model.constrained else None,
        )

    def _as_returned(self, leaf: AnyArray, like: AnyArray = None) -> AnyArray:
        """NumPy in gives NumPy out, and JAX arrays in give JAX arrays out."""
        if not self.instance.on_device:
            return leaf if isinstance(leaf, np.generic) or is_key(leaf) else np.array(leaf)
        with precision(self.model.x64):
            return self.placement.put(leaf, None if like is None else self.placement.sharding(like))
