"""`compile`: a solve that is compiled now, and can be inspected."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax

from optcompile import exporting
from optcompile.base.arrays import nbytes
from optcompile.base.context import compiling_for, precision, tracing, transforming
from optcompile.base.modes import ALWAYS, NEVER, read_mode
from optcompile.core import Solver
from optcompile.core.printing import seconds, size_in_bytes
from optcompile.core.solution import Solution
from optcompile.problem import OptimizationProblem, instance_of
from optcompile.request import read_request
from optcompile.solving import PreparedSolve, solve
from optcompile.xla.builder import trace
from optcompile.xla.slices import Slices


@dataclasses.dataclass(frozen=True, repr=False)
class ProgramReport:
    """What a compiled loop costs. With a sharded problem, bytes are those on each device.

    Attributes:
        solver: The solver's name.
        device: Where it runs.
        compile_seconds: How long it took to trace and compile, whenever that was.
        state_bytes: The size of the loop's state.
        donated_bytes: How much of it is updated in place.
        temp_bytes: Scratch memory beyond the state, the data and the results.
        one_kernel: Whether the whole loop is one CPU kernel, which is fastest for small problems.
    """

    solver: str
    device: str
    compile_seconds: float
    state_bytes: int
    donated_bytes: int
    temp_bytes: int
    one_kernel: bool

    def __repr__(self) -> str:
        return (
            f"{self.solver} on {self.device}{', as one kernel' if self.one_kernel else ''}\n"
            f"  compiled in  {seconds(self.compile_seconds)}\n"
            f"  state        {size_in_bytes(self.state_bytes)}\n"
            f"  donated      {size_in_bytes(self.donated_bytes)}\n"
            f"  temporaries  {size_in_bytes(self.temp_bytes)}"
        )


class Program:
    """A compiled solve. `compile` makes one."""

    def __init__(self, problem: OptimizationProblem, solver: Solver | None, options: dict[str, Any]) -> None:
        self._problem = problem
        self._instance = instance_of(problem)
        self._given = options
        self._request = read_request(self._instance, solver, options)
        self._request.require_compiled("for compile")
        if transforming():
            raise ValueError("compile cannot run under a JAX transformation; call solve there.")
        self._prepared = PreparedSolve(self._instance, self._request)
        self._loop = self._prepared.loop
        self._loop.take_compile_time()  # no solve is to report it

    def __call__(self, u0: Any = None, p: Any = None, **changes: Any) -> Solution:
        """Solve, with another `u0`, `p` or any other argument of `problem.remake`."""
        changes.update({name: value for name, value in (("u0", u0), ("p", p)) if value is not None})
        problem = self._problem.remake(**changes) if changes else self._problem
        if transforming():
            return solve(problem, self._request.solver, **self._given)
        instance = instance_of(problem, False)
        if instance.model is self._instance.model and instance.layout == self._instance.layout:
            return self._prepared.solve(problem, instance)
        request = read_request(instance, self._request.solver, self._given)
        return PreparedSolve(instance, request, self._loop).solve(problem, instance)

    def report(self) -> ProgramReport:
        """Compile time and memory."""
        executable = self._loop.slice
        start = self._loop.parts.get("start")
        place = self._loop.placement
        assert isinstance(executable.compiled, jax.stages.Compiled)
        memory: Any = executable.compiled.memory_analysis()
        state = executable.layout.state
        specs = executable.state_specs()
        shards = [
            specs[at].update(shape=specs[at].sharding.shard_shape(specs[at].shape)) for at in state.loose
        ]
        scratch = sum(map(nbytes, executable.layout.scratch))
        return ProgramReport(
            solver=type(self._request.solver).__name__,
            device=f"{place.where.size} {place.platform} devices" if place.sharded else str(place.where),
            compile_seconds=executable.compile_seconds + (start.compile_seconds if start else 0),
            state_bytes=state.size * state.word.itemsize + sum(map(nbytes, shards)),
            donated_bytes=memory.alias_size_in_bytes - scratch,
            temp_bytes=memory.temp_size_in_bytes + scratch,
            one_kernel=executable.one_kernel,
        )

    def as_text(self) -> str:
        """The loop's StableHLO."""
        place = self._loop.placement
        with precision(self._instance.model.x64), tracing(), compiling_for(place.platform, place.sharded):
            computation = Slices(self._instance, self._request).slice(self._loop.parts.get("start"))
            return trace(computation).lower().as_text()

    def export(self, platforms: Sequence[str] | None = None) -> jax.export.Exported:
        """The whole solve, to be saved with `serialize()` and run where only JAX is installed.

        Its `call(u0, p)` returns a dict with `u`, `objective` and `retcode`. A named tuple or a module
        among them is a dict of its arrays. Bounds, options and closed-over arrays are built in. A curve fit
        leaves out the NaN points of each call's data. A `float64` solve must be called with
        `jax_enable_x64` on.

        Args:
            platforms: Any of `"cpu"`, `"cuda"`, `"rocm"` and `"tpu"`, present here or not. By default that of
                JAX's default backend.
        """
        return exporting.export(self._problem, self._request, platforms)

    def __repr__(self) -> str:
        return repr(self.report())


def compile(problem: OptimizationProblem, solver: Solver | None = None, **options: Any) -> Program:
    """Compile a solve now. The arguments are those of `solve`, which shares the program.

    Example:
        >>> import numpy as np, optcompile as oc
        >>> problem = oc.OptimizationProblem(lambda u, p: ((u - p) ** 2).sum(), np.zeros(2), np.ones(2))
        >>> program = oc.compile(problem, oc.LBFGS())
        >>> program(p=np.array([3.0, 4.0])).u.round(6)
        array([3., 4.])
    """
    if read_mode(options.get("compile", ALWAYS)) == NEVER:
        raise ValueError("compile='never' cannot be honoured by optcompile.compile; use solve.")
    return Program(problem, solver, options | {"compile": ALWAYS})
