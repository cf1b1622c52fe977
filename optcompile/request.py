"""Check a problem, a solver and options together, before anything is compiled."""

import functools
from collections.abc import Mapping
from typing import Any

from optcompile.base.modes import at_once
from optcompile.core import ProblemInfo, Solver
from optcompile.core.options import Options, read_options, warn_of_idle_tolerances
from optcompile.core.plan import Request
from optcompile.core.solver import check_solver
from optcompile.host.archive import saved_solver
from optcompile.problem import Instance, Stream
from optcompile.problem.data import StreamReader
from optcompile.problem.model import WHOLE
from optcompile.solvers import LBFGS, Adam, AugmentedLagrangian, InteriorPoint, LevenbergMarquardt
from optcompile.solvers.chain import within_epochs
from optcompile.solvers.interior_point import is_affordable
from optcompile.xla.detection import examine, request_for


def default_solver(instance: Instance, options: Options) -> Solver:
    model = instance.model
    if model.constrained:
        # A saved solve goes on by its own method, which may have been the default of an earlier release.
        if options.checkpoint and saved_solver(options.checkpoint) == AugmentedLagrangian.__name__:
            return AugmentedLagrangian()
        problem = ProblemInfo(instance, functools.partial(examine, options.compile))
        return InteriorPoint() if is_affordable(problem) else AugmentedLagrangian()
    if model.changing:
        return Adam()
    return LBFGS() if model.loss is None else LevenbergMarquardt()


def read_request(instance: Instance, solver: Any, given: Mapping[str, Any]) -> Request:
    """From the `solver` and the options that a user has given."""
    model = instance.model
    if solver is not None:
        check_solver(solver)
    options = read_options(given, model)
    if instance.on_device or options.donate or options.checkpoint is not None:
        options = options._replace(compile=at_once(options.compile))
    solver = default_solver(instance, options) if solver is None else solver
    request = request_for(instance, solver, options)
    if not given:
        return request

    traits = request.method.traits
    if {name.removeprefix(WHOLE) for name in traits.needs} <= {"value", "constraints"}:
        options.refuse(("abstol",), f"by {type(solver).__name__}, which takes no gradient; use reltol.")
    warn_of_idle_tolerances(options, model, traits)
    for source in instance.sources:
        if isinstance(source, Stream):
            StreamReader.of(source).check_epochs(options.epochs)
    if options.epochs is not None and model.steps_per_epoch:
        limited = within_epochs(solver, request.method, options.epochs * model.steps_per_epoch)
        if limited is not None:
            return request_for(instance, limited, options._replace(epochs=None))
    return request
