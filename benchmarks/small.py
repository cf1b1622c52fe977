"""A small L-BFGS solve, repeated: the cost of the loop and of the call around it."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.optimize

import optcompile as oc
from benchmarks.harness import peers
from benchmarks.harness.report import Report, Speedup, Target, timing_table
from benchmarks.harness.timing import OURS, Call, Contender, fastest, race, ratio, speedup, tuned
from optcompile.problems import rosenbrock

SPEED_OVER_JAX = {2: 0.3, 10: 0.6, 100: 1.3}  # by n
OBJECTIVE_REQUIRED = 1e-10
SCIPY = "SciPy L-BFGS-B"
EQUAL = "With `abstol`, optcompile"


def numpy_rosenbrock(u: np.ndarray) -> tuple[float, np.ndarray]:
    """The value and the gradient, sharing their work as a careful SciPy user would."""
    head = u[:-1]
    valley, offset = u[1:] - head * head, 1 - head
    grad = np.zeros_like(u)
    grad[:-1] = -400 * head * valley - 2 * offset
    grad[1:] += 200 * valley
    return 100 * (valley @ valley) + offset @ offset, grad


def check(u: np.ndarray) -> tuple[bool, str]:
    value = numpy_rosenbrock(u)[0]
    return bool(value < OBJECTIVE_REQUIRED), f"f = {value:.2g}"


def ours(n: int) -> Call:
    problem = rosenbrock(n).problem()
    return lambda: oc.solve(problem, oc.LBFGS()).u


def ours_to_tolerance(n: int) -> Callable[[float], Call]:
    problem = rosenbrock(n).problem()
    return lambda tolerance: lambda: oc.solve(problem, oc.LBFGS(), abstol=tolerance).u


def scipy_lbfgsb(n: int, **options: Any) -> Callable[[float], Call]:
    u0 = rosenbrock(n).u0
    minimize = functools.partial(
        scipy.optimize.minimize, numpy_rosenbrock, u0, jac=True, method="L-BFGS-B", options=options
    )
    return lambda tolerance: lambda: minimize(tol=tolerance).x


def jax_peer(solve: peers.Solve, n: int) -> Callable[[float], Call]:
    case = rosenbrock(n)
    return peers.jitted(solve, case.objective, case.u0, case.p)


def contenders(n: int) -> list[Contender]:
    return [
        Contender(OURS, functools.partial(ours, n)),
        dataclasses.replace(tuned(EQUAL, functools.partial(ours_to_tolerance, n), check), x64=False),
        tuned(SCIPY, functools.partial(scipy_lbfgsb, n), check),
        *(tuned(name, functools.partial(jax_peer, solve, n), check) for name, solve in peers.LBFGS.items()),
    ]


def run(only: str) -> Report:
    report = Report(
        f"The chained Rosenbrock function by L-BFGS with memory {peers.MEMORY}, to f < "
        f"{OBJECTIVE_REQUIRED:g}, already compiled. optcompile runs at default options, and each peer at "
        "the loosest power of ten that is enough as its tolerance. The row with `abstol` treats ours like a "
        "peer. SciPy gets a NumPy value and gradient; the JAX peers are jitted whole."
    )
    for n, wanted in SPEED_OVER_JAX.items():
        timings = race(contenders(n), check, only, rounds=15)
        over_scipy, over_jax = speedup(timings, SCIPY), speedup(timings, *peers.JAX_PEERS)
        report.tables.append(timing_table(f"n = {n}", timings))
        report.targets += [
            Target(f"Speed over SciPy, n = {n}", over_scipy, "at least", 15),
            Target(f"Speed over the fastest JAX peer, n = {n}", over_jax, "at least", wanted),
        ]
        report.speedups.append(Speedup(f"small: L-BFGS, n = {n}", over_scipy, over_jax))
    at_equal_accuracy = ratio(fastest(timings, *peers.JAX_PEERS), fastest(timings, EQUAL))
    report.targets.append(Target(f"The same with `abstol`, n = {n}", at_equal_accuracy, "at least", 1))
    return report
