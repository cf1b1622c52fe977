"""Optimal control by `InteriorPoint`, beside Ipopt: a trajectory at three sizes, and a warm controller."""

import functools
import itertools
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

import optcompile as oc
from benchmarks.harness import ipopt
from benchmarks.harness.ipopt import Answer, Ipopt
from benchmarks.harness.report import Report, Table, Target, duration, figure, timing_table
from benchmarks.harness.timing import (
    OURS,
    Call,
    Contender,
    Timing,
    fastest,
    in_new_process,
    race,
    ratio,
    selected,
    speedup,
)
from optcompile.problems import control

IPOPT = "Ipopt"
NODES = (40, 400, 4000)  # of five unknowns each
STEPS, KICK = 1000, 0.02  # of the closed loop, and the spread of the noise added to its state in each
OBJECTIVE_ERROR, DEFECT = 1e-7, 1e-8  # allowed; the first is relative, and the minima have eight digits
FORCE_ERROR = 1e-3  # allowed; a barrier keeps a force off a weakly active bound by the root of its parameter
REFERENCE_TOLERANCE = 1e-12
GROWTH_ALLOWED = 15  # for ten times the unknowns

# A timed call returns a function that reads its answers, so that only the solves are timed.
Reader = Callable[[], Any]


class Result(NamedTuple):
    timings: dict[str, Timing]
    iterations: dict[str, list[int]]  # by contender, of each solve

    def mean_iterations(self, side: str) -> float | None:
        """Those of the side's fastest accurate contender."""
        names = [name for name, t in self.timings.items() if name.startswith(side) and t.accurate]
        best = min(names, key=lambda name: self.timings[name].seconds, default=None)
        return None if best is None else statistics.mean(self.iterations[best])


def answer_of(sol: oc.Solution) -> Answer:
    return Answer(sol.u, int(sol.stats.iterations), bool(sol.success))


def contest(
    contenders: list[Contender], check: Callable[[list[Answer]], tuple[bool, str]], only: str, rounds: int
) -> Result:
    names, iterations = (x.name for x in contenders if selected(x.name, only)), {}

    def checked(read: Reader) -> tuple[bool, str]:
        answers = read()
        iterations[next(names)] = [answer.iterations for answer in answers]
        return check(answers)

    return Result(race(contenders, checked, only, rounds), iterations)


# The cart-pole


def our_swing(nodes: int) -> Call:
    problem, solver = control.cart_pole(nodes), oc.InteriorPoint()

    def call() -> Reader:
        sol = oc.solve(problem, solver, progress=False)
        return lambda: [answer_of(sol)]

    return call


def ipopt_swing(form: str, problem: oc.OptimizationProblem) -> Call:
    solver = Ipopt(ipopt.cart_pole(len(problem.u0), form), problem)

    def call() -> Reader:
        solver.solve()
        return lambda: [solver.answer()]

    return call


def swings(nodes: int) -> list[Contender]:
    problem = control.cart_pole(nodes)  # Ipopt takes only its arrays, and is not charged for tracing it
    peers = [Contender(f"{IPOPT}, {x}", functools.partial(ipopt_swing, x, problem)) for x in ipopt.FORMS]
    return [Contender(OURS, functools.partial(our_swing, nodes)), *peers]


def check_swing(nodes: int, answers: list[Answer]) -> tuple[bool, str]:
    ((u, iterations, success),) = answers
    value, defect = ipopt.evaluator(ipopt.cart_pole(nodes, "MX"))(u, [])
    minima = [control.CART_POLE_MINIMA[nodes], *[control.CART_POLE_LOWER_MINIMUM] * (nodes == NODES[0])]
    accurate = success and defect <= DEFECT and any(abs(value / x - 1) <= OBJECTIVE_ERROR for x in minima)
    return accurate, f"{value:.6f}, defects to {defect:.0e}, {iterations} iterations"


def first_call(nodes: int, name: str) -> list[Any]:
    """Runs in a process of its own."""
    jax.devices()  # starting the backend counts with the imports
    # Building Ipopt's copy of the problem first would leave JAX's own traces in its caches for ours.
    prepare = functools.partial(our_swing, nodes)
    if name != OURS:
        prepare = next(x.prepare for x in swings(nodes) if x.name == name)
    start = time.perf_counter()
    read = prepare()()
    return [time.perf_counter() - start, *check_swing(nodes, read())]


def our_bytes(nodes: int) -> int:
    found = oc.compile(control.cart_pole(nodes), oc.InteriorPoint(), progress=False).report()
    return found.state_bytes + found.temp_bytes


def add_scaling(results: dict[int, Result], report: Report) -> None:
    memory = {nodes: our_bytes(nodes) for nodes in NODES}
    times = {n: ratio(fastest(x.timings, OURS), x.mean_iterations(OURS)) for n, x in results.items()}
    rows = [[f"{5 * n:,}", figure(memory[n] / 1e6), duration(t) if (t := times[n]) else "-"] for n in NODES]
    report.tables.append(Table("How ours grows", ["Unknowns", "Memory in MB", "Time of an iteration"], rows))
    for small, large in itertools.pairwise(NODES):
        for what, values in {"Memory": memory, "Time of an iteration": times}.items():
            title = f"{what}, {5 * large:,} unknowns over {5 * small:,}"
            report.targets.append(
                Target(title, ratio(values[large], values[small]), "at most", GROWTH_ALLOWED)
            )


# The controller

PROBLEM = control.controller()
KICKS = np.random.default_rng(0).normal(0, KICK, (STEPS, 2))


def closed_loop(force: Callable[[np.ndarray], float]) -> None:
    state = PROBLEM.p
    for kick in KICKS:
        state = kick + control.van_der_pol(*state.tolist(), force(state))


def our_loop() -> Call:
    solver = oc.InteriorPoint()
    first = oc.solve(PROBLEM, solver)

    def call() -> Reader:
        sols = [first]

        def force(state: np.ndarray) -> float:
            warm = PROBLEM.remake(p=state, u0=sols[-1].u, multipliers=sols[-1].multipliers)
            sols.append(oc.solve(warm, solver))
            return float(sols[-1].u[0, 2])

        closed_loop(force)
        return lambda: list(map(answer_of, sols[1:]))

    return call


def ipopt_loop(form: str, **options: Any) -> Call:
    statement = ipopt.controller(len(PROBLEM.u0), form)
    first, solver = Ipopt(statement, PROBLEM, **options), Ipopt(statement, PROBLEM, **ipopt.WARM, **options)
    first.solve(PROBLEM.p)

    def run(after: Callable[[], None]) -> None:
        def force(state: np.ndarray) -> float:
            u = solver.solve(state)
            solver.start_from(solver)
            after()
            return float(u[2])

        solver.start_from(first)
        closed_loop(force)

    def read() -> list[Answer]:
        answers: list[Answer] = []
        run(lambda: answers.append(solver.answer()))
        return answers

    def call() -> Reader:
        run(lambda: None)
        return read

    return call


def forces(answers: list[Answer]) -> Iterator[float]:
    return (np.ravel(answer.u)[2] for answer in answers)


def race_controllers(only: str, report: Report) -> Result:
    reference, successes = ipopt_loop("SX", tol=REFERENCE_TOLERANCE)()(), []
    assert all(answer.success for answer in reference)

    def check(answers: list[Answer]) -> tuple[bool, str]:
        error = max(abs(a - b) for a, b in zip(forces(answers), forces(reference), strict=True))
        successes.append(sum(answer.success for answer in answers))
        median = statistics.median(answer.iterations for answer in answers)
        evidence = f"{successes[-1]:,} successes, forces to {error:.0e}, a median of {median:g} iterations"
        return bool(error <= FORCE_ERROR), evidence

    contenders = [
        Contender(OURS, our_loop, units=STEPS),
        Contender(f"{IPOPT}, SX", functools.partial(ipopt_loop, "SX"), units=STEPS),
    ]
    result = contest(contenders, check, only, rounds=3)
    report.tables.append(timing_table("The controller, warm", result.timings, "Time per solve"))
    report.targets += [
        Target("Speed over Ipopt, the controller", speedup(result.timings, IPOPT), "at least", 2),
        Target(
            "Successes of the controller", successes[0] if OURS in result.timings else None, "at least", STEPS
        ),
    ]
    return result


def run(only: str) -> Report:
    report = Report(
        "`InteriorPoint` beside Ipopt with MUMPS through CasADi, both at their default tolerances and with "
        "exact sparse derivatives. The cart-pole swings up by trapezoidal collocation; an answer must be "
        f"within {OBJECTIVE_ERROR:g} of a known minimum, with no defect above {DEFECT:g}. The controller "
        f"steers Van der Pol's oscillator for {STEPS:,} steps in closed loop, with 60 unknowns, each solve "
        f"starting from the last one's solution and multipliers; every force must be within {FORCE_ERROR:g} "
        f"of Ipopt's at a tolerance of {REFERENCE_TOLERANCE:g}. A first call is in a new process, from "
        "stating the problem to the result. Memory is the loop's state and temporaries.",
        notes=[
            "SX and MX are CasADi's scalar and matrix expressions. Ipopt is called through buffers, with "
            "minimum-degree ordering, no scaling in MUMPS and no refinement, which beats its defaults here."
        ],
    )
    results = {}
    for nodes, rounds in zip(NODES, (10, 5, 2), strict=True):
        results[nodes] = contest(swings(nodes), functools.partial(check_swing, nodes), only, rounds)
        timings, size = results[nodes].timings, f"{5 * nodes:,} unknowns"
        report.tables.append(timing_table(f"The cart-pole, {size}", timings))
        report.targets.append(Target(f"Speed over Ipopt, {size}", speedup(timings, IPOPT), "at least", 1.5))
    cases = [*results.values(), race_controllers(only, report)]

    ours, theirs = ([case.mean_iterations(side) for case in cases] for side in (OURS, IPOPT))
    overall = None if None in ours + theirs else sum(ours) / sum(theirs)
    report.targets.append(Target("Iterations over Ipopt's, one solve of each case", overall, "at most", 1.2))

    first = {x: Timing(*in_new_process(__name__, "first_call", NODES[-1], x)) for x in timings}
    report.tables.append(timing_table(f"A first call, {size}", first))
    slower = ratio(1, speedup(first, IPOPT))
    report.targets.append(Target("First call over CasADi's set-up and solve", slower, "at most", 3))
    if selected(OURS, only):
        add_scaling(results, report)
    return report
