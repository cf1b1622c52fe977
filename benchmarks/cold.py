"""The first solve in a new process: tracing, compiling and running."""

import math
import os
import re
import tempfile
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from benchmarks import cold_cases, small
from benchmarks.cold_cases import AUTO, CACHED, GRADIENT, ODE_TOLERANCE, UNCERTAINTY, Entry, N
from benchmarks.harness import peers
from benchmarks.harness.report import Report, Speedup, Table, Target, duration, figure, timing_table
from benchmarks.harness.timing import (
    OURS,
    Contender,
    Timing,
    fastest,
    in_new_process,
    loosest_tolerance,
    race,
    ratio,
    selected,
    speedup,
)
from optcompile.xla.placement import Placement

PROCESSES = 2
COMPILE_EVENT = "/jax/core/compile/backend_compile_duration"
FUSION = re.compile(r" fusion\(")  # an instruction in the text of an HLO module


class Results(NamedTuple):
    """Those of one case, by contender."""

    first: dict[str, Timing]
    repeated: dict[str, float]
    table: Table


def live_programs() -> list[Any]:
    usual = Placement.of([])
    clients = {x.where.client for x in (usual, usual.in_calling_thread())}
    return [program for client in clients for program in client.live_executables()]


def fusions(program: Any) -> int:
    """In the optimised HLO. On a CPU they set the time to compile, and unlike it are free of noise."""
    return sum(len(FUSION.findall(module.to_string())) for module in program.hlo_modules())


def first_call(case: str, arguments: list[Any], name: str, cache: str) -> dict[str, Any]:
    """Runs in a process of its own."""
    if name == CACHED:
        os.environ["OPTCOMPILE_CACHE_DIR"] = cache
    if name == AUTO:
        os.environ["OPTCOMPILE_COMPILE"] = "auto"
    entry: Entry = next(x for x in getattr(cold_cases, case)(*arguments) if x.contender.name == name)
    entry.before()
    earlier = live_programs()  # this also starts the backend, which counts with the imports
    events: list[str] = []
    jax.monitoring.register_event_duration_secs_listener(lambda event, _, **__: events.append(event))
    with jax.enable_x64(entry.contender.x64):
        start = time.perf_counter()
        call = entry.contender.prepare()
        answer = call()
        seconds = time.perf_counter() - start
    programs = events.count(COMPILE_EVENT)
    built = [x for x in live_programs() if x not in earlier]
    if name == CACHED and len(built) > programs:  # the solve was loaded; Diffrax compiles trifles of its own
        built.remove(max(built, key=fusions))
    assert len(built) == programs, "A program was freed before its fusions were counted."
    fused = sum(map(fusions, built))
    with jax.enable_x64(entry.contender.x64):
        verdict = entry.check(answer)
    again = Contender(name, lambda: call, x64=entry.contender.x64)
    repeated = race([again], lambda _: verdict, "", rounds=5)[name].seconds
    return {
        "first": seconds,
        "repeated": repeated,
        "programs": programs,
        "fusions": fused,
        "verdict": verdict,
    }


def measure(title: str, only: str, case: Callable[..., list[Entry]], *arguments: Any) -> Results:
    names = [entry.contender.name for entry in case(*arguments) if selected(entry.contender.name, only)]
    runs: dict[str, list[dict[str, Any]]] = {name: [] for name in names}
    with tempfile.TemporaryDirectory() as cache:
        if CACHED in names:
            in_new_process(__name__, "first_call", case.__name__, arguments, CACHED, cache)
        for _ in range(PROCESSES):
            for name in names:
                runs[name].append(
                    in_new_process(__name__, "first_call", case.__name__, arguments, name, cache)
                )

    first = {name: Timing(min(r["first"] for r in runs[name]), *runs[name][0]["verdict"]) for name in names}
    repeated = {name: min(r["repeated"] for r in runs[name]) for name in names}
    table = timing_table(title, first)
    table.header.extend(["Programs built", "Fusions", "Later calls"])
    for row, name in zip(table.rows, names, strict=True):
        row.extend([str(runs[name][0]["programs"]), str(runs[name][0]["fusions"]), duration(repeated[name])])
    return Results(first, repeated, table)


def break_even(first: float, repeated: dict[str, float], scipy_first: float) -> int | None:
    """The number of solves from which optcompile's total time is below SciPy's."""
    gain = repeated[small.SCIPY] - repeated[OURS]
    return 1 + max(0, math.ceil((first - scipy_first) / gain)) if gain > 0 else None


def break_evens(lbfgs: Results) -> Table:
    first, cached, scipy_first = (fastest(lbfgs.first, name) for name in (OURS, CACHED, small.SCIPY))
    table = Table("Solves after which optcompile is ahead of SciPy", ["Process", "Solves"], [])
    if first and cached and scipy_first:
        for process, seconds in {"With no cache": first, "With the cache on disk": cached}.items():
            table.rows.append([process, figure(break_even(seconds, lbfgs.repeated, scipy_first))])
    return table


def run(only: str) -> Report:
    scipy_tolerance = loosest_tolerance(small.scipy_lbfgsb(N), small.check)
    lbfgs = measure(f"L-BFGS, n = {N}", only, cold_cases.lbfgs, scipy_tolerance)
    fit = measure("A curve fit", only, cold_cases.curve_fit)
    ode = measure("L-BFGS through Diffrax", only, cold_cases.through_diffrax)

    lbfgs_over_jax, fit_over_jax = (speedup(case.first, *peers.JAX_PEERS) for case in (lbfgs, fit))
    lbfgs_auto, fit_auto = (
        ratio(fastest(case.first, *peers.JAX_PEERS), fastest(case.first, AUTO)) for case in (lbfgs, fit)
    )
    cached = ratio(fastest(lbfgs.first, CACHED), fastest(lbfgs.first, OURS))
    errors = ratio(fastest(fit.first, UNCERTAINTY), fastest(fit.first, OURS))
    return Report(
        "The first solve in a new process, from building the problem to the result on the host; imports and "
        f"the start of JAX's backend are left out. The problems are `small` at n = {N}; one fit of `batch` "
        "by Levenberg-Marquardt, and the first `uncertainty` after it; and the pelts of `ode` by L-BFGS, "
        f"integrated by Diffrax's `Tsit5` at tolerances of {ODE_TOLERANCE:g}. The best of {PROCESSES} "
        "processes. The cache on disk is off, but for the second process, which finds there what an earlier "
        "one left. Fusions are counted in the optimised HLO of the programs built.",
        [lbfgs.table, break_evens(lbfgs), fit.table, ode.table],
        [
            Target('With `"auto"`, speed over the fastest JAX peer, L-BFGS', lbfgs_auto, "at least", 2),
            Target('With `"auto"`, speed over the fastest JAX peer, curve fit', fit_auto, "at least", 2),
            Target("Speed over the fastest JAX peer, L-BFGS", lbfgs_over_jax, "at least", 0.7),
            Target("Speed over the fastest JAX peer, curve fit", fit_over_jax, "at least", 0.8),
            Target(
                "Speed over a value and gradient, Diffrax", speedup(ode.first, GRADIENT), "at least", 0.65
            ),
            Target("Time of the first `uncertainty` over the first fit's", errors, "at most", 0.5),
            Target("Time with the cache on disk over time without", cached, "at most", 0.6),
        ],
        [
            Speedup(
                "cold: first solve, compiling included", speedup(lbfgs.first, small.SCIPY), lbfgs_over_jax
            ),
            Speedup(
                "cold: first solve, interpreted",
                ratio(fastest(lbfgs.first, small.SCIPY), fastest(lbfgs.first, AUTO)),
                lbfgs_auto,
            ),
        ],
    )
