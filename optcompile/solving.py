"""`solve`."""

import weakref
from collections.abc import Hashable
from typing import Any

from optcompile.base.context import transforming
from optcompile.base.modes import default_mode
from optcompile.core import Solver
from optcompile.core.fields import is_constant
from optcompile.core.solution import Solution
from optcompile.host.launcher import Launcher
from optcompile.implicit.inline import solve_inline
from optcompile.problem import Model, OptimizationProblem, instance_of
from optcompile.request import read_request
from optcompile.xla.cache import ambient

_REMEMBERED = 16  # requests for each model
# A model's launchers, by solver and options, which its remakes with new data share. They go when it goes.
_launchers: weakref.WeakKeyDictionary[Model, dict[Hashable, Launcher]] = weakref.WeakKeyDictionary()


def solve(problem: OptimizationProblem, solver: Solver | None = None, **options: Any) -> Solution:
    """Solve a problem in one compiled loop. It also works under `jit`, `vmap` and `grad`.

    Ctrl-C raises `KeyboardInterrupt` with the solution so far as its `solution` attribute. So does an
    exception from a callback, a stream or a black box.

    Args:
        problem: What to solve.
        solver: By default `InteriorPoint` for constraints (`AugmentedLagrangian` if they are too dense to
            factorise), `Adam` for minibatches or `state`, `LevenbergMarquardt` for least squares, and
            otherwise `LBFGS`.
        **options: Those below.

    Other Parameters:
        maxiters (int): The limit on iterations: 10,000 unless one of the three limits is given.
        epochs (int): The limit on passes over the minibatches.
        maxtime (float): The limit on seconds, without compiling.
        reltol (float): The relative tolerance on each unknown; by default the square root of the precision.
        abstol (float): Also stop when `optimality` is below this. With `reltol=0` too, no test runs.
        callback (Callable): `callback(info)` is given a `CallbackInfo`; returning `True` halts.
        callback_every (int): Iterations between callbacks.
        progress (bool | str): Whether to show a bar. `"auto"` shows one on a terminal or in a notebook once
            a solve has run for two seconds.
        history (bool): Whether to fill `sol.history`.
        save_best (bool): Whether to return the best iterate, not the last.
        donate (bool): Whether to reuse the memory of the JAX arrays in `u0`, which are then gone.
        checkpoint (str | PathLike): A folder to save to and to resume from.
        checkpoint_every (int): Iterations between saves; by default about a minute's worth.
        compile (str): `"always"`, the default in a script; `"auto"`, the default at a prompt or in a
            notebook, which interprets the solve until compiling pays; or `"never"`. The environment variable
            `OPTCOMPILE_COMPILE` sets another default.

    Example:
        >>> import numpy as np, optcompile as oc
        >>> problem = oc.OptimizationProblem(lambda u, p: ((u - p) ** 2).sum(), np.zeros(2), [1.0, 2.0])
        >>> oc.solve(problem, oc.LBFGS()).u.round(6)
        array([1., 2.])
    """
    instance = instance_of(problem, transformed := transforming())
    if transformed:
        return solve_inline(instance, read_request(instance, solver, options))
    key = solver, instance.layout, ambient(), default_mode(), *options.items(), *map(type, options.values())
    try:
        launcher = _launchers[instance.model][key]
    except (KeyError, TypeError):  # or an array as an option, or a mistake that the checks will name
        launcher = None
    if launcher is None:
        launcher = Launcher(instance, read_request(instance, solver, options))
        if is_constant((solver, *options.values())) and not instance.model.streamed:
            known = _launchers.setdefault(instance.model, {})
            if len(known) >= _REMEMBERED:
                known.clear()
            known[key] = launcher
    return launcher.solve(problem, instance)
