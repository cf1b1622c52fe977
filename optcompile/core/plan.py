"""A model and a method, split into what is compiled in and what is passed at each call."""

import dataclasses
from collections.abc import Hashable
from typing import Any, NamedTuple, Self

import jax
import numpy as np
from jax import Array

from optcompile.base.arrays import Leaves, PyTree, cast, spec
from optcompile.base.context import is_tracer, tracing
from optcompile.base.memory import require_bytes
from optcompile.core.counting import VARIABLE_COST
from optcompile.core.differences import with_differences, without_differences
from optcompile.core.fields import as_argument, structure
from optcompile.core.host_method import require_compiled
from optcompile.core.method import Method, complete
from optcompile.core.objective import Objective
from optcompile.core.options import Options
from optcompile.core.solver import Solver
from optcompile.core.stepping import steppers
from optcompile.core.tolerances import COARSEST_RELTOL, Tolerances
from optcompile.problem import Inputs, Model
from optcompile.problem.fingerprint import freeze
from optcompile.problem.model import Functions


class Request(NamedTuple):
    """A solver and options that have been checked against a problem, and the method chosen for it."""

    solver: Solver
    method: Method
    options: Options

    def limit(self, model: Model) -> Any:
        """The iteration at which the solve ends with `MaxIters`: an integer, which may be traced."""
        return self.options.limit(model, self.method.traits)

    def require_compiled(self, where: str) -> None:
        require_compiled(self.solver, self.method, where)

    @property
    def is_foreign(self) -> bool:
        """Whether any solver's steps run code that is not ours."""
        return any(part.is_foreign for part in steppers(self.method))


class Settings(NamedTuple):
    """The arrays that a request gives."""

    fields: Leaves  # the method's traced ones
    reltol: Array
    abstol: Array


class Operands(NamedTuple):
    """Every array that the loop reads and never writes."""

    settings: Settings
    consts: Leaves  # what the traced functions close over
    inputs: Inputs


@dataclasses.dataclass(frozen=True, eq=False)
class Plan:
    """What a loop is traced from. It holds the user's closures, so no cache may keep one."""

    model: Model
    request: Request
    method: Method  # the request's, or its fallback
    history: int  # entries in the loop's buffer, or 0 for none
    sharded: bool = False
    redetects: bool = False  # whether the host will widen a pattern, so that `NEEDS_PATTERN` is only a pause

    @classmethod
    def uninterrupted(cls, model: Model, request: Request, where: str) -> "Plan":
        """For a loop in which the host has no part, so that its history must fit one buffer."""
        request.require_compiled(where)
        if model.streamed:
            raise ValueError(
                f"The Stream in p needs the host, so it cannot be read {where}; use Minibatches."
            )
        history = _history_length(model, request, where) if request.options.history else 0
        return cls(model=model, request=request, method=complete(request.method), history=history)

    def before_fallback(self) -> Self:
        """For a first attempt, after which the host can compile this plan if it is needed."""
        return dataclasses.replace(self, method=self.request.method)

    @property
    def options(self) -> Options:
        return self.request.options

    @property
    def functions(self) -> Functions:
        return self.model.functions(self.method.traits.needs)

    @property
    def sparse(self) -> bool:
        return self.functions.sparse

    @property
    def variable_cost(self) -> bool:
        """Whether the data can decide how long an evaluation takes."""
        return bool(self.functions.primitives & VARIABLE_COST)

    def operands(self, inputs: Inputs) -> Operands:
        real = self.model.real
        reltol = self.options.tolerance(self.model)
        if self.options.reltol is None:
            reltol = min(reltol, COARSEST_RELTOL)
        settings = Settings(
            fields=[as_argument(leaf, real) for leaf in jax.tree.leaves(self.method)],
            reltol=_as_real(reltol, real),
            abstol=_as_real(self.options.abstol, real),
        )
        return Operands(settings=settings, consts=self.functions.consts, inputs=inputs)

    def assemble(self, operands: Operands) -> tuple[Method, Objective, Tolerances]:
        """On traced operands. The objective's `u` is a list of the leaves of `u0`."""
        settings = operands.settings
        method = jax.tree.unflatten(jax.tree.structure(self.method), settings.fields)
        functions = self.functions.bound(operands.consts)
        objective = Objective.of(self.model, functions, operands.inputs, self.sharded)
        objective = objective.replace(consts=operands.consts)
        if self.method.fallback is None and not self.sharded:  # differences would gather the unknowns
            objective = with_differences(objective)
        return method, objective, Tolerances(settings.reltol, settings.abstol, objective.eps)

    @property
    def outline(self) -> Hashable:
        """Equal only for plans that trace to the same loop, but for a solver's code that is not ours."""
        loop = (self.history, self.options.save_best, self.sharded, self.redetects)
        return self.functions.key, structure(self.method), loop

    def key(self, operands: Operands) -> Hashable:
        """The `outline`, and the trace of a step by that code.

        Nothing less can stand for it: equal Optax transformations compare unequal, and a user's solver or
        schedule may read a global.
        """
        if not self.request.is_foreign:
            return self.outline
        operands = operands._replace(inputs=operands.inputs._replace(u0=self.model.u))
        with tracing():
            return self.outline, freeze(jax.make_jaxpr(self._foreign_steps)(jax.tree.map(spec, operands)))

    def _foreign_steps(self, operands: Operands) -> list[PyTree]:
        method, objective, _ = self.assemble(operands)
        results = []
        for part in steppers(method):
            if part.is_foreign:
                view = without_differences(objective).viewed(part.traits.form, part.traits.needs)
                point, state = part.init(view, view.coordinates.encode(operands.inputs.u0))
                results.append((state, part.step(view, point, state)))
        return results


def _as_real(number: Array | float, real: np.dtype) -> Array:
    return cast(number if isinstance(number, jax.Array) else np.array(number), real)


def _history_length(model: Model, request: Request, where: str) -> int:
    limit = request.limit(model)
    if is_tracer(limit) or (request.options.maxiters is None and request.options.epochs is None):
        raise ValueError(f"history=True needs a fixed length {where}; give maxiters as a plain integer.")
    needed = 2 * (limit + 1) * model.real.itemsize
    advice = "Give a smaller maxiters."
    require_bytes(needed, "history=True", f"{limit:,} iterations", advice, jax.local_devices()[:1])
    return limit + 1
