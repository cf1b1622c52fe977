"""The first solve of a problem whose unknowns are many named scalars."""

import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import optcompile as oc
from benchmarks.harness.report import Report, Table, Target, duration
from benchmarks.harness.timing import in_new_process, selected

FEW, MANY = 60, 600
SOLVERS: dict[str, Callable[[], oc.Solver]] = {"LBFGS": oc.LBFGS, "LevenbergMarquardt": oc.LevenbergMarquardt}
CASES = {f"{FEW} leaves": (FEW, True), f"{MANY} leaves": (MANY, True), f"One vector of {MANY}": (MANY, False)}


def residual(u: Any, y: jax.Array) -> jax.Array:
    x = jnp.stack(list(u.values())) if isinstance(u, dict) else u
    return jnp.exp(x) + 0.1 * jnp.roll(x, 1) - y


def first_solve(solver: str, count: int, named: bool) -> float:
    """Runs in a process of its own."""
    u0 = {f"k{place}": 0.0 for place in range(count)} if named else np.zeros(count)
    jax.devices()
    start = time.perf_counter()
    held = "k1" if named else "u[1]"
    problem = oc.LeastSquaresProblem(residual, u0, np.linspace(1, 2, count), lb=-5, ub=5, fixed=held)
    assert oc.solve(problem, SOLVERS[solver]()).success
    return time.perf_counter() - start


def run(only: str) -> Report:
    table, targets = Table("First solve", ["Solver", *CASES], []), []
    for solver in (name for name in SOLVERS if selected(name, only)):
        few, many, vector = (in_new_process(__name__, "first_solve", solver, *x) for x in CASES.values())
        table.rows.append([solver, *map(duration, (few, many, vector))])
        targets.append(Target(f"Time for ten times the leaves, {solver}", many / few, "at most", 5))
    return Report(
        "A fit with bounds and one fixed unknown, whose unknowns are a dict of scalars that the residuals "
        "stack. In the last column they are one vector. Each time is from building the problem to the "
        "result, once, in a new process with no cache.",
        [table],
        targets,
    )
