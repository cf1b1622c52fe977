"""A solver whose loop runs on the host, as a job: compiled functions in, a `Solution` out."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from optcompile.base.arrays import AnyArray, Leaves, is_key, unflatten_real
from optcompile.base.context import precision
from optcompile.core import Objective, ReturnCode, Tolerances
from optcompile.core.codes import NO_ROOT, ROOT
from optcompile.core.host_method import HostMethod, HostObjective, KKTResiduals, Vector
from optcompile.core.plan import Request
from optcompile.core.report import Report, multiplier_leaves
from optcompile.core.solution import History, Solution, Statics
from optcompile.core.termination import roots
from optcompile.core.termination.roots import within_abstol
from optcompile.host.diagnosis import cause_of_failure
from optcompile.host.driver import Driver
from optcompile.host.evaluator import Evaluator
from optcompile.host.job import Job
from optcompile.problem import Instance
from optcompile.xla.functions import Compiled


class _Halt(Exception):
    """Leaves the solver's loop from within its callback."""

    def __init__(self, code: int) -> None:
        self.code = code


class _Best(NamedTuple):
    value: float
    x: Vector


def _root_verdict(
    objective: Objective, u: Leaves, largest: AnyArray, code: AnyArray, reltol: AnyArray, abstol: AnyArray
) -> tuple[AnyArray, AnyArray]:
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
    """`roots.checked`, for a point that a loop on the host has found."""
    model = instance.model
    test, real = Compiled(instance, _root_verdict, ["value"], mode), model.real.type
    args = largest.astype(real), np.int32(code), real(reltol), real(abstol)
    code, rootless = test(unflatten_real(x, model.u), *args)
    return int(code), bool(rootless)


class HostLoop(Job):
    """The solver calls `iterated` after each iteration, and there the options take effect."""

    def __init__(self, instance: Instance, request: Request) -> None:
        solver, method, options = request
        assert isinstance(method, HostMethod)
        name = type(solver).__name__
        options.refuse(
            ("donate", "checkpoint", "checkpoint_every"),
            f"by {name}, whose state is on the host; leave it out, or use a compiled solver such as LBFGS().",
        )
        self.instance, self.model, self.method, self.options = instance, instance.model, method, options
        self.request = request
        self.evaluator = Evaluator(instance, options.compile)
        self.functions = self.evaluator.objective()
        self.program = "gradient" if "gradient" in method.traits.needs else "value"
        self.limit, self.total = request.limit(self.model), options.maxiters
        self.x, self.largest = self.functions.start, np.abs(self.functions.start)
        self.fevals = self.gevals = 0
        self.history: list[tuple[float, float]] = []
        self.first: float | None = None  # the value at the start
        self.best = _Best(np.inf, self.x)
        self.message: str | None = None
        super().__init__(name, self.evaluator.programs[self.program].placement)

    @property
    def seconds(self) -> float:
        return super().seconds - sum(x.build_time for x in self.evaluator.programs.values())

    def numbers(self, x: Vector) -> np.ndarray:
        return np.array(self.evaluator.call(self.program, x)[0])

    def residuals(self, x: Vector) -> KKTResiduals:
        return self.method.kkt_residuals(self.functions, x, self.largest, self.options.reltol)

    def run(self, driver: Driver) -> int:
        code = self.iterate(driver)
        if not self.model.seeks_root:
            return code
        # SciPy's own tolerances, at which it stops unless it is given ours, are about the root of those.
        reltol = self.options.reltol or self.options.tolerance(self.model) ** 0.5
        largest = np.maximum(self.largest, np.abs(self.x))
        code, rootless = tested_root(
            self.instance, self.x, largest, code, reltol, self.options.abstol, self.options.compile
        )
        self.message = NO_ROOT if rootless else ROOT if code == ReturnCode.Success else self.message
        return code

    def iterate(self, driver: Driver) -> int:
        def iterated(x: Vector) -> None:
            self.iterated(x)
            self.attend(driver)

        try:
            self.first = self.numbers(self.x)[0]
            self.evaluator.keep()
            if not self.finite(self.x):
                self.record()
                return ReturnCode.InitialFailure
            self.attend(driver)
            with np.errstate(all="ignore"):  # a divergence is reported by its code
                ending = self.method.run(self.counted(), self.options.reltol, iterated)
            if not (np.isfinite(ending.x).all() and self.finite(ending.x)):
                return ReturnCode.Unstable
        except _Halt as halt:
            return halt.code
        x = self.functions.project(ending.x)
        if self.best.value < self.numbers(x)[0]:
            x = self.best.x
        claim = ending._replace(x=x)
        self.x, code, self.message = self.method.checked(
            self.functions, claim, self.largest, self.options.reltol
        )
        return code

    def counted(self) -> HostObjective:
        """The solver's own objective. What the options and the check evaluate is no part of its work."""

        def counting(name: str, fevals: int, gevals: int) -> Callable[..., Any]:
            def call(*args: Vector) -> Any:
                self.fevals, self.gevals = self.fevals + fevals, self.gevals + gevals
                return getattr(self.functions, name)(*args)

            return call

        costs = {"value": (1, 0), "value_and_grad": (1, 1), "hvp": (0, 1), "hessian": (0, self.x.size)}
        counters: dict[str, Any] = {name: counting(name, *cost) for name, cost in costs.items()}
        return dataclasses.replace(self.functions, **counters)

    def finite(self, x: Vector) -> bool:
        constraints = self.functions.constraints(x) if self.model.constrained else 0.0
        return bool(np.isfinite(self.numbers(x)).all() and np.isfinite(constraints).all())

    def iterated(self, x: Vector) -> None:
        if not np.isfinite(x).all():
            raise _Halt(ReturnCode.Unstable)
        # Some methods report a trial point, which may be wild. Those without derivatives report their best.
        numbers = self.numbers(x) if self.program == "gradient" else np.array([self.first])
        if np.isfinite(numbers).all():
            self.x = self.functions.project(x)
            self.evaluator.keep()
            if numbers[0] <= self.first:
                self.largest = np.maximum(self.largest, np.abs(self.x))
        self.iteration += 1

    def record(self) -> None:
        if self.options.history:
            self.history.append(
                (self.model.signed(self.numbers(self.x)[0]), self.residuals(self.x).optimality)
            )
        if self.options.save_best and (value := self.numbers(self.x)[0]) < self.best.value:
            self.best = _Best(value, self.x)

    def meets(self, abstol: float) -> bool:
        now = self.residuals(self.x)
        if self.model.seeks_root:
            return now.feasible and within_abstol(self.numbers(self.x)[0], abstol)
        return now.feasible and now.optimality < abstol

    def attend(self, driver: Driver) -> None:
        self.record()
        if self.options.abstol and self.meets(self.options.abstol):
            self.code = ReturnCode.Success
        elif self.iteration >= self.limit:
            self.code = ReturnCode.MaxIters
        if halt := driver.attend() or self.code:
            raise _Halt(self.code or halt)

    def solution(self, code: int = 0, final: bool = False) -> Solution:
        model, inputs, x, real = self.model, self.instance.inputs, self.x, self.model.real.type
        if self.first is None:
            raise RuntimeError("The solve has not begun.")
        if code not in (ReturnCode.Default, ReturnCode.Success) and self.best.value < self.numbers(x)[0]:
            x = self.best.x
        residuals, numbers = self.residuals(x), model.signed(self.numbers(x))
        _, aux, residual = self.evaluator.call(self.program, x)
        history = History(*np.array(self.history, real).T.copy()) if self.history else None
        violation = real(residuals.violation) if model.constrained else None
        multipliers = multiplier_leaves(model, residuals.multipliers if model.constrained else None)
        fixed = (self.functions.lower == self.functions.upper) & bool(inputs.fixed)

        def leaves(vector: Vector) -> Leaves:
            return list(map(self.as_wanted, unflatten_real(vector, inputs.u0), inputs.u0))

        report = Report(
            None, None, None, None, [], numbers[0], None, real(residuals.optimality), history, aux, [],
            residual, violation, multipliers,
        )  # fmt: skip
        report = jax.tree.map(self.as_wanted, report)._replace(
            retcode=ReturnCode(code), iterations=self.iteration, fevals=self.fevals, gevals=self.gevals,
            u=leaves(x), grad=leaves(np.where(fixed, 0, numbers[1:])) if self.program == "gradient" else None,
        )  # fmt: skip
        statics = Statics.of(model, self.request)
        if self.message is not None:
            statics = statics._replace(messages=((report.retcode, self.message),))
        programs = self.evaluator.programs.values()
        compile_time, compiled = sum(x.compile_time for x in programs), any(x.compiled for x in programs)
        solution = report.solution(model, statics, self.seconds, compile_time, compiled)
        if code == ReturnCode.InitialFailure:
            return solution._explained_by(functools.partial(cause_of_failure, self.instance))
        return solution

    def as_wanted(self, leaf: AnyArray, like: AnyArray = None) -> AnyArray:
        """NumPy in gives NumPy out, and JAX arrays in give JAX arrays out."""
        if not self.instance.on_device:
            return leaf if isinstance(leaf, np.generic) or is_key(leaf) else np.array(leaf)
        with precision(self.model.x64):
            return self.placement.put(leaf, None if like is None else self.placement.sharding(like))
