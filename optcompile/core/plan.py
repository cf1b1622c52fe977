"""A model and a solver, split into what is compiled in and what is passed at each call."""

import dataclasses
from collections.abc import Hashable
from typing import NamedTuple

import jax
import numpy as np

from optcompile.base.arrays import AnyArray, Leaves, PyTree, cast, spec
from optcompile.base.context import is_tracer, tracing
from optcompile.base.memory import require_bytes
from optcompile.base.trees import settle
from optcompile.core.counting import VARIABLE_COST
from optcompile.core.fields import as_argument, structure
from optcompile.core.measures import COARSEST_RELTOL
from optcompile.core.objective import Objective
from optcompile.core.options import Options
from optcompile.core.solver import Solver
from optcompile.core.wrapper import Wrapper
from optcompile.problem import Inputs, Model
from optcompile.problem.fingerprint import freeze
from optcompile.problem.model import Functions


class Settings(NamedTuple):
    """The arrays that a solver and options give."""

    fields: Leaves  # the solver's traced ones
    reltol: AnyArray
    abstol: AnyArray


class Operands(NamedTuple):
    """Every array that the loop reads and never writes."""

    settings: Settings
    consts: Leaves  # what the traced functions close over
    inputs: Inputs


@dataclasses.dataclass(frozen=True, eq=False)
class Plan:
    """What a loop is traced from. It holds the user's closures, so no cache may keep one."""

    model: Model
    solver: Solver
    options: Options
    history: int  # entries in the loop's buffer, or 0 for none
    sharded: bool = False
    lean: bool = False  # whether rare work is left out, so that the loop may pause with `NEEDS_FULL`
    redetects: bool = False  # whether it may pause with `NEEDS_PATTERN`

    @classmethod
    def uninterrupted(cls, model: Model, solver: Solver, options: Options, where: str) -> "Plan":
        """For a loop in which the host has no part, so that its history must fit one buffer."""
        solver._require_compiled(where)
        if model.streamed:
            raise ValueError(
                f"The Stream in p needs the host, so it cannot be read {where}; use Minibatches."
            )
        if not options.history:
            return cls(model, solver, options, 0)
        limit = options.limit(model, solver)
        if is_tracer(limit) or (options.maxiters is None and options.epochs is None):
            raise ValueError(f"history=True needs a fixed length {where}; give maxiters as a plain integer.")
        needed, advice = 2 * (limit + 1) * model.real.itemsize, "Give a smaller maxiters."
        require_bytes(needed, "history=True", f"{limit:,} iterations", advice, jax.local_devices()[:1])
        return cls(model, solver, options, limit + 1)

    def leaner(self) -> "Plan":
        """The plan for a first program on the host."""
        pauses = not (self.model.changing or self.sharded)
        return dataclasses.replace(self, lean=pauses and self.solver._has_rare_work(self.model.size))

    def redetecting(self) -> "Plan":
        """The plan for a single solve on the host, which can find what a pattern has missed."""
        return dataclasses.replace(self, redetects=self.sparse and not isinstance(self.solver, Wrapper))

    @property
    def sparse(self) -> bool:
        return self.functions.sparse

    @property
    def functions(self) -> Functions:
        return self.model.functions(self.solver._needs)

    @property
    def variable_cost(self) -> bool:
        """Whether the data can decide how long an evaluation takes."""
        return bool(self.functions.primitives & VARIABLE_COST)

    def operands(self, inputs: Inputs) -> Operands:
        real = self.model.real
        fields = [as_argument(leaf, real) for leaf in jax.tree.leaves(self.solver)]
        reltol = self.options.tolerance(self.model)
        tolerances = (
            min(reltol, COARSEST_RELTOL) if self.options.reltol is None else reltol,
            self.options.abstol,
        )
        reltol, abstol = (cast(x if isinstance(x, jax.Array) else np.array(x), real) for x in tolerances)
        return Operands(Settings(fields, reltol, abstol), self.functions.consts, inputs)

    def assemble(self, operands: Operands) -> tuple[Solver, Objective]:
        """The solver and the objective on traced operands. The objective's `u` is a list of `u0`'s leaves."""
        objective = Objective.of(
            self.model, self.functions.bound(operands.consts), operands.inputs, self.sharded
        )
        solver = jax.tree.unflatten(jax.tree.structure(self.solver), operands.settings.fields)
        _, reltol, abstol = operands.settings
        flags = {"mends": not self.sharded, "lean": self.lean, "redetects": self.redetects}
        return solver, objective.replace(reltol=reltol, abstol=abstol, **flags)

    @property
    def outline(self) -> Hashable:
        """Equal only for plans that trace to the same loop, but for a solver's code that is not ours."""
        loop = self.history, self.options.save_best, self.sharded, self.lean, self.redetects
        return self.functions.key, structure(self.solver), *loop

    def key(self, operands: Operands) -> Hashable:
        """The `outline`, and the trace of a step by that code.

        Nothing less can stand for it: equal Optax transformations compare unequal, and a user's solver or
        schedule may read a global.
        """

        def first_steps(operands: Operands) -> list[PyTree]:
            (solver, objective), results = self.assemble(operands), []
            for part in solver._foreign():
                view = part._view(objective).replace(mends=False)
                point, state = part._first_point(view, view.coordinates.encode(operands.inputs.u0))
                state = settle(state, view.dtype)
                results.append((state, part._checked_step(view, point, state)))
            return results

        if not self.solver._foreign():
            return self.outline
        operands = operands._replace(inputs=operands.inputs._replace(u0=self.model.u))
        with tracing():
            return self.outline, freeze(jax.make_jaxpr(first_steps)(jax.tree.map(spec, operands)))
