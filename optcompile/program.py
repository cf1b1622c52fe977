"""`compile`: a solve that is compiled now, and can be inspected."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import numpy as np

from optcompile.base.arrays import AnyArray, PyTree, int32, is_key, nbytes, spec
from optcompile.base.checks import warn
from optcompile.base.context import compiling_for, precision, tracing, transforming
from optcompile.base.modes import ALWAYS, NEVER, read_mode
from optcompile.core import Solver
from optcompile.core.options import HOST_OPTIONS
from optcompile.core.plan import Plan, Request
from optcompile.core.printing import seconds, size_in_bytes
from optcompile.core.report import whole_solve
from optcompile.core.solution import Solution
from optcompile.problem import OptimizationProblem, instance_of
from optcompile.problem.bounds import children_of
from optcompile.problem.curves import as_arguments
from optcompile.problem.noise import Observations
from optcompile.solving import PreparedSolve, read_request, solve
from optcompile.xla.builder import trace
from optcompile.xla.placement import lacking_precision
from optcompile.xla.slices import Slices

_PLATFORMS = ("cpu", "cuda", "rocm", "tpu")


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
        self._is_default = solver is None
        self._request = read_request(self._instance, solver, options)
        self._request.require_compiled("for compile")
        if transforming():
            raise ValueError("compile cannot run under a JAX transformation; call solve there.")
        self._prepared = PreparedSolve(self._instance, self._request, self._is_default)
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
        return PreparedSolve(instance, request, self._is_default, self._loop).solve(problem, instance)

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
        among them is a dict of its arrays. Bounds, options, `priors`, `cov` and closed-over arrays are built
        in. A curve fit leaves out the NaN points of each call's data. A `float64` solve must be called with
        `jax_enable_x64` on.

        Args:
            platforms: Any of `"cpu"`, `"cuda"`, `"rocm"` and `"tpu"`, present here or not. By default that of
                JAX's default backend.
        """
        return _export(self._problem, self._request, platforms)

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


# A whole solve as a `jax.export.Exported`, which runs wherever JAX does


def _export(
    problem: OptimizationProblem, request: Request, platforms: Sequence[str] | None
) -> jax.export.Exported:
    platforms = None if platforms is None else _read_platforms(platforms)
    request.options.refuse(
        (*HOST_OPTIONS, "history"), "in an export, which gives only the result; compile without it."
    )
    instance = instance_of(problem)
    model = instance.model
    inputs = instance.inputs
    if model.blackboxes:
        raise ValueError("A problem with a blackbox cannot be exported, since that calls back into Python.")
    plan = Plan.uninterrupted(model, request, "in an export")
    # Each leaf's number in its place, since a dict orders its entries differently from what it stands for.
    unknowns = model.unknowns
    u_places = _plain(unknowns.template.only(range(len(unknowns.likes))))
    places = model.places_in_p
    is_curve = isinstance(places, Observations)
    p_places = _plain(as_arguments(places) if is_curve else places)

    def in_order(places: PyTree, tree: PyTree) -> list[AnyArray]:
        numbered = dict(zip(jax.tree.leaves(places), jax.tree.leaves(tree), strict=True))
        return [numbered[index] for index in range(len(numbered))]

    def placed(places: PyTree, leaves: list[Any]) -> PyTree:
        return jax.tree.map(leaves.__getitem__, places)

    def optcompile_solve(u0: PyTree, p: PyTree) -> dict[str, PyTree]:
        built_in = inputs._replace(u0=[], data=inputs.data._replace(p=[]))
        operands = jax.tree.map(_constant, plan.operands(built_in))
        data = operands.inputs.data._replace(p=in_order(p_places, p))
        if is_curve:  # the gaps in its data decide the masks and any whitener, which is last
            whole = model.p.fill(data.p + inputs.data.p[len(data.p) :])
            remade = instance_of(problem.remake(p=whole)).inputs.data
            data = data._replace(p=remade.p, masks=remade.masks)
        start = unknowns.join(in_order(u_places, u0))
        operands = operands._replace(inputs=operands.inputs._replace(u0=start, data=data))
        report = whole_solve(plan, operands, int32(request.limit(model)))
        u = placed(u_places, unknowns.split(model.ties(report.u) if model.ties else report.u))
        return {"u": u, "objective": report.objective, "retcode": report.retcode}

    args = placed(u_places, list(unknowns.likes)), placed(p_places, inputs.data.p)
    if warning := lacking_precision(platforms or [jax.default_backend()], model.u):
        warn(warning)
    with precision(model.x64), tracing():
        return jax.export.export(jax.jit(optcompile_solve), platforms=platforms)(*jax.tree.map(spec, args))


def _read_platforms(platforms: Any) -> list[str]:
    is_list = isinstance(platforms, Iterable) and not isinstance(platforms, str)
    found = list(platforms) if is_list else [platforms]
    if not found or any(name not in _PLATFORMS for name in found):
        raise ValueError(
            f"platforms must list some of {', '.join(map(repr, _PLATFORMS))}, not {platforms!r:.60}."
        )
    return list(dict.fromkeys(found))


def _constant(leaf: AnyArray) -> jax.Array:
    """A value that belongs to no device."""
    return leaf if is_key(leaf) else jax.numpy.asarray(np.asarray(leaf))


def _plain(tree: PyTree) -> PyTree:
    """The pytree with every container of a custom type as a dict. A reader would not know that type."""
    if tree is None or type(tree) is int:
        return tree
    if type(tree) in (list, tuple):
        return type(tree)(map(_plain, tree))
    children = tree if type(tree) is dict else children_of(tree)
    return {str(name): _plain(child) for name, child in children.items()}
