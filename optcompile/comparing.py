"""`compare`: several solvers on one problem, side by side."""

import time
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import jax

from optcompile.base.context import transforming
from optcompile.base.modes import at_once, read_mode
from optcompile.core import Solver
from optcompile.core.printing import seconds
from optcompile.core.solution import Solution
from optcompile.core.solver import check_solver
from optcompile.problem import OptimizationProblem, instance_of
from optcompile.solving import read_request, solve

_REPEATS = 5  # at most; the best counts
_REPEAT_SECONDS = 1.0  # after which no further repeat starts
_LONGEST_NAME = 40


class ComparisonRow(NamedTuple):
    """How one solver did.

    Attributes:
        name: Its label in the table.
        solution: What it found.
        first: Seconds for the first call, with any tracing and compiling.
        repeated: Seconds for the fastest later call.
    """

    name: str
    solution: Solution
    first: float
    repeated: float


def compare(
    problem: OptimizationProblem, solvers: Iterable[Solver] | Mapping[str, Solver], **options: Any
) -> list[ComparisonRow]:
    """Solve with each solver, and print its objective, return code, iterations, first and repeated time.

    Times are those of whole calls to `solve`. Each solver runs two to six times, and so does any callback.

    Args:
        problem: What to solve.
        solvers: A list of solvers, or a dict of them by label.
        **options: Options of `solve`, for all of them.

    Returns:
        The rows of the table, each with its `Solution`.
    """
    if transforming():
        raise ValueError("compare times its solves, so it cannot run under a JAX transformation; use solve.")
    labelled = _labelled(solvers)
    options["compile"] = at_once(read_mode(options.get("compile")))
    for _, solver in labelled:
        read_request(instance_of(problem), solver, options).options.refuse(
            ("donate", "checkpoint"), "by compare, which solves many times from one start; leave it out."
        )
    rows = [_timed(name, problem, solver, options) for name, solver in labelled]
    print(_table(rows))
    return rows


def _labelled(solvers: Any) -> list[tuple[str, Solver]]:
    if not isinstance(solvers, Iterable) or isinstance(solvers, str):
        raise TypeError(f"solvers must be a list, such as [LBFGS(), Adam()], not {solvers!r:.60}.")
    pairs = list(solvers.items() if isinstance(solvers, Mapping) else enumerate(solvers))
    if not pairs:
        raise ValueError("solvers is empty; give at least one, such as [LBFGS()].")
    for key, solver in pairs:
        check_solver(solver, f"solvers[{key!r}]")
    if isinstance(solvers, Mapping):
        return [(str(key), solver) for key, solver in pairs]
    names = [_name(solver) for _, solver in pairs]
    return [
        (name if names.count(name) == 1 else f"{name} #{index + 1}", solver)
        for name, (index, solver) in zip(names, pairs, strict=True)
    ]


def _name(solver: Solver) -> str:
    """The printed form without the fields that have their defaults, or else just the class."""
    name = type(solver).__name__
    text = repr(solver)
    for field in solver._names:
        if hasattr(type(solver), field):
            usual = f"{field}={getattr(type(solver), field)!r}"
            text = text.replace(f"{usual}, ", "").replace(f", {usual})", ")").replace(f"({usual})", "()")
    text = text[text.find(name) :].removesuffix("()")
    return text if len(text) <= _LONGEST_NAME else name


def _timed(name: str, problem: OptimizationProblem, solver: Solver, options: dict[str, Any]) -> ComparisonRow:
    def once() -> tuple[Solution, float]:
        began = time.perf_counter()
        solution = solve(problem, solver, **options)
        jax.block_until_ready(solution.u)
        return solution, time.perf_counter() - began

    solution, first = once()
    times: list[float] = []
    while len(times) < _REPEATS and sum(times) < _REPEAT_SECONDS:
        times.append(once()[1])
    return ComparisonRow(name, solution, first, min(times))


def _table(rows: list[ComparisonRow]) -> str:
    lines = [("solver", "objective", "return code", "iterations", "first", "repeated")]
    for name, solution, first, repeated in rows:
        objective = f"{float(solution.objective):.9g}"
        iterations = f"{solution.stats.iterations:,}"
        lines.append((name, objective, str(solution.retcode), iterations, seconds(first), seconds(repeated)))
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join(
        "  ".join(f"{cell:{side}{width}}" for cell, side, width in zip(line, "<><>>>", widths, strict=True))
        for line in lines
    )
