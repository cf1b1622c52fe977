"""`solve_batch`."""

import contextlib
from collections.abc import Mapping
from typing import Any

import jax

from optcompile.base import checks
from optcompile.base.arrays import Leaves, PyTree
from optcompile.base.context import in_lanes, precision, transforming
from optcompile.base.modes import ALWAYS, at_once
from optcompile.batch.arguments import Batch, read_batch
from optcompile.batch.running import BatchJob
from optcompile.core import Solver
from optcompile.core.options import Options
from optcompile.core.plan import Plan
from optcompile.core.solution import Solution
from optcompile.host.driver import Driver
from optcompile.host.interrupts import deferring_interrupts
from optcompile.implicit.inline import solve_inline
from optcompile.interpreter import WorkLimitError
from optcompile.problem import OptimizationProblem
from optcompile.problem.problem import check_problem
from optcompile.request import read_request
from optcompile.xla.placement import default_device

_FOR_ONE_SOLVE = ("callback", "callback_every", "donate", "checkpoint", "checkpoint_every")


def solve_batch(
    problem: OptimizationProblem,
    solver: Solver | None = None,
    *,
    u0: PyTree = None,
    p: PyTree = None,
    lb: PyTree = None,
    ub: PyTree = None,
    mask: PyTree = None,
    x: PyTree = None,
    y: Any = None,
    sigma: Any = None,
    devices: Any = None,
    schedule: str = "auto",
    **options: Any,
) -> Solution:
    """Solve many independent fits of one problem, on every core or on several devices.

    In `u0`, `p`, `lb`, `ub` and `mask`, a leaf with more leading axes than the problem's own varies from fit
    to fit, and a leaf of the same shape is shared. Every field of the solution gets those axes, so a cube of
    spectra gives maps, and `sol[i, j]` is one fit. A fit whose objective is NaN at its start ends as
    `InitialFailure`, and harms no other. A `CurveFitProblem` leaves out each fit's NaN points.

    `maxtime` and Ctrl-C keep the finished fits; the rest get `MaxTime` or `Terminated`. Ctrl-C raises
    `KeyboardInterrupt` with all of them as its `solution` attribute.

    Args:
        problem: One fit.
        solver: Any compiled solver. The default is that of `solve`.
        u0: The starts.
        p: The data, in the structure of the problem's `p`.
        lb: Lower bounds, in any form that a problem takes. An entry may also be one number for each fit.
        ub: Upper bounds, likewise.
        mask: For least squares, which residuals count.
        x: For a `CurveFitProblem`, in the place of `p`.
        y: Likewise. Each fit leaves out its own missing points.
        sigma: Likewise. It may also be one number for each fit.
        devices: The JAX devices to spread the fits over; by default those that hold the arrays. If they
            belong to several processes, each must make the same call, and each gets all results.
        schedule: `"sequential"` solves one fit after another on each core. `"vectorized"` advances many
            together, and replaces those that finish. `"auto"` is the first on a CPU, else the second.
        **options: Those of `solve`, except `callback`, `checkpoint` and `donate`. `maxiters` limits each
            fit, and `maxtime` the whole batch. `history=True` needs `maxiters`, and is padded with NaN.

    Example:
        >>> import numpy as np, optcompile as oc
        >>> problem = oc.OptimizationProblem(lambda u, p: (u - p) ** 2, 0.0, 1.0)
        >>> oc.solve_batch(problem, p=np.array([1.0, 2.0, 3.0])).u.round(6)
        array([1., 2., 3.])
    """
    check_problem(problem)
    own = "u0", "p", "lb", "ub", "mask", "x", "y", "sigma", "devices", "schedule"
    checks.check_names(options, (*Options._fields, *own), "option")
    with deferring_interrupts(once=True):  # until the job runs, and has a solution to hand over
        batch = read_batch(problem, u0, p, lb, ub, mask, devices, schedule, x=x, y=y, sigma=sigma)
        return solve_all(batch, solver, options)


def solve_all(
    batch: Batch, solver: Solver | None, options: Mapping[str, Any], small: bool = False
) -> Solution:
    """Under `compile="auto"`, a `small` batch is interpreted, and begun again once compiling pays."""
    request = read_request(batch.instance, solver, options)
    checked = request.options
    checked.refuse(_FOR_ONE_SOLVE, "in a batch; leave it out, or call solve for each fit.")
    plan = Plan.uninterrupted(batch.instance.model, request, "in a batch")
    if not transforming():
        with precision(plan.model.x64):
            mode = checked.compile if small else at_once(checked.compile)
            with contextlib.suppress(WorkLimitError):
                return Driver(BatchJob(plan, batch, mode), checked).solve()
            return Driver(BatchJob(plan, batch, ALWAYS), checked).solve()

    def solve_one(rows: Leaves) -> Solution:
        inputs = batch.instance.inputs.with_leaves(batch.stacks, rows)
        return solve_inline(batch.instance.replace(inputs=inputs), request)

    stacks = list(batch.stacks.values())
    if not batch.is_vectorized(default_device().platform):
        return jax.lax.map(solve_one, stacks)._reshaped(batch.shape)
    with in_lanes():
        return jax.vmap(solve_one)(stacks)._reshaped(batch.shape)
