"""Check a problem, a solver and options together, before anything is compiled."""

from collections.abc import Mapping
from typing import Any

from optcompile.base.modes import at_once
from optcompile.core import Solver
from optcompile.core.options import Options, read_options, warn_of_idle_tolerances
from optcompile.core.solver import check_solver
from optcompile.host.archive import saved_solver
from optcompile.problem import Instance, Stream
from optcompile.problem.data import StreamReader
from optcompile.problem.model import WHOLE
from optcompile.solvers import LBFGS, Adam, AugmentedLagrangian, InteriorPoint, LevenbergMarquardt
from optcompile.xla.detection import examine


def default_solver(instance: Instance, options: Options) -> Solver:
    model = instance.model
    if model.constrained:
        # A saved solve goes on by its own method, which may have been the default of an earlier release.
        if options.checkpoint and saved_solver(options.checkpoint) == AugmentedLagrangian.__name__:
            return AugmentedLagrangian()
        examine(instance, InteriorPoint._needs, options.compile)
        return InteriorPoint() if InteriorPoint._suits(instance) else AugmentedLagrangian()
    if model.changing:
        return Adam()
    return LBFGS() if model.loss is None else LevenbergMarquardt()


def read_request(instance: Instance, solver: Any, given: Mapping[str, Any]) -> tuple[Solver, Options]:
    model = instance.model
    if solver is not None:
        check_solver(solver)
    options = read_options(given, model)
    if instance.on_device or options.donate or options.checkpoint is not None:
        options = options._replace(compile=at_once(options.compile))
    solver = default_solver(instance, options) if solver is None else solver
    examine(instance, solver._needs, options.compile)
    solver._check(instance)
    if not given:
        return solver, options
    if {name.removeprefix(WHOLE) for name in solver._needs} <= {"value", "constraints"}:
        options.refuse(("abstol",), f"by {type(solver).__name__}, which takes no gradient; use reltol.")
    warn_of_idle_tolerances(options, model, solver)
    for source in instance.sources:
        if isinstance(source, Stream):
            StreamReader.of(source).check_epochs(options.epochs)
    steps = model.steps_per_epoch
    if options.epochs is not None and steps and (limited := solver._within(options.epochs * steps)):
        return limited, options._replace(epochs=None)
    return solver, options
