"""`profile`: it reads the arguments, and gives the search in `fitting/crossings.py` a way to solve."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from optcompile.base import checks
from optcompile.base.arrays import PyTree
from optcompile.base.context import transforming
from optcompile.batch.arguments import Batch
from optcompile.batching import solve_all
from optcompile.core import Solver
from optcompile.core.solution import Solution
from optcompile.fitting.crossings import Fits, Refitter
from optcompile.fitting.profiles import Profile, Quantities
from optcompile.fitting.uncertainty import errors_of, read_fits
from optcompile.problem import OptimizationProblem
from optcompile.problem.observations import ARGUMENTS
from optcompile.problem.problem import axes_of_unknowns

_OF_BATCH = ("u0", "p", "lb", "ub", "mask", "priors", *ARGUMENTS)
_OF_SOLVE = ("maxiters", "reltol", "abstol")
_OWN = ("level", "absolute_sigma", "errordef", "derived", "compile")  # to suggest for a misspelt option


def profile(
    problem: OptimizationProblem,
    sol: Solution,
    names: str | Iterable[str] | None = None,
    *,
    level: float = 0.6827,
    absolute_sigma: bool = False,
    errordef: float = 0.5,
    derived: Mapping[str, Callable[[PyTree], PyTree]] | None = None,
    solver: Solver | None = None,
    devices: Any = None,
    schedule: str = "auto",
    compile: str | None = None,
    **options: Any,
) -> Profile:
    """Profile-likelihood intervals, as by MINOS or lmfit's `conf_interval`. They need not be symmetric.

    An end is where the objective, minimised over all other unknowns, has risen by as much as `level` allows.
    The fits for all ends run together, as a batch.

    Args:
        problem: The problem that was solved.
        sol: Its solution, from `solve` or `solve_batch`.
        names: Of unknowns as a report prints them, or of arrays or groups of those, or from `derived`. By
            default, all that are neither fixed nor tied.
        level: The chance that an interval covers the truth. The default is that of one standard error. For an
            upper limit at 95%, give 0.9.
        absolute_sigma: As for `uncertainty`. Without it, least squares takes the F test.
        errordef: As for `uncertainty`.
        derived: Likewise. These and tied unknowns are held by constraints, which take longer to compile.
        solver: For the fits; by default that of `solve`.
        devices: As for `solve_batch`.
        schedule: Likewise.
        compile: As for `solve`.
        **options: For a batch, the data that `solve_batch` was given. For the fits, `maxiters`, `reltol` and
            `abstol`.

    Example:
        >>> import optcompile as oc
        >>> problem = oc.CurveFitProblem(lambda u, x: u["mean"], {"mean": 1.0}, None, [3], noise="poisson")
        >>> interval = oc.profile(problem, oc.solve(problem))
        >>> print(f"{interval.lower['mean']:.3f} {interval.upper['mean']:.3f}")
        1.584 5.080
    """
    if transforming():
        raise ValueError(
            "profile cannot run under a JAX transformation, since it needs the host; give it a batch."
        )
    checks.check_number("level", level, strict=True, below=1)
    checks.check_names(options, (*_OF_BATCH, *_OF_SOLVE, *_OWN), "option")
    data = {name: options.pop(name) for name in _OF_BATCH if name in options}
    fits = read_fits(problem, sol, data, compile)
    batch = fits.placed(devices, schedule)
    solved = batch if batch.shape else fits  # the errors of one fit are no batch, so they have no devices
    errors = errors_of(problem, solved, sol, absolute_sigma, errordef, derived)
    model = batch.instance.model
    if model.changing:
        raise ValueError(
            "profile needs an objective that stays the same; give all of the data as p, and no state."
        )
    if errors._goodness.scaled and not np.ndim(sol.retcode) and errors.dof == 0:
        raise ValueError(
            "No scatter is left to scale the intervals to; add data, or pass absolute_sigma=True."
        )
    quantities = Quantities(errors, derived or {}, axes_of_unknowns(problem))

    def constrained() -> Batch:
        if problem.cons is not None:
            raise ValueError(
                "What is tied or derived cannot be profiled with cons; make it an unknown of its own."
            )
        other = problem.remake(cons=quantities.constraints, lcons=-np.inf, ucons=np.inf)
        return read_fits(other, sol, data, fits.mode).placed(devices, schedule)

    def solve(batch: Batch) -> Solution:
        chosen = solver if batch.instance.model is model else None
        return solve_all(batch, chosen, options | {"compile": fits.mode}, small=not fits.shape)

    best = Fits(
        u=quantities.values[:, : model.size],
        value=np.ravel(np.asarray(errors._measured.value, float)),
        success=np.ravel(np.asarray(sol.success)),
    )
    refitter = Refitter(batch, constrained, solve, best)
    return Profile(errors, quantities, refitter, quantities.chosen(names), level)
