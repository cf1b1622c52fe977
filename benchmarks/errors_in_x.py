"""Orthogonal distance regression, against ODRPACK."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from odrpack import odr_fit

import optcompile as oc
from benchmarks.harness.report import Report, Speedup, Target, timing_table
from benchmarks.harness.timing import OURS, Call, Check, Contender, fastest, race, ratio, speedup

ODRPACK = "ODRPACK"
POINTS = 10_000
SIGMA_X = 0.05
SIGMA = 0.1
ERROR_ALLOWED = 0.01  # of a standard error


class Case(NamedTuple):
    model: Callable[..., Any]
    derivatives: Callable[..., Any]  # by each unknown, and then by x
    truth: np.ndarray


def decay_derivatives(u: np.ndarray, x: np.ndarray) -> list[np.ndarray]:
    fall = np.exp(-u[1] * x)
    return [fall, -u[0] * x * fall, np.ones_like(x), -u[0] * u[1] * fall]


def peak_derivatives(u: np.ndarray, x: np.ndarray) -> list[np.ndarray]:
    z = (x - u[1]) / u[2]
    bell = np.exp(-0.5 * z**2)
    slope = u[0] * bell * z / u[2]
    return [bell, slope, slope * z, np.ones_like(x), -slope]


CASES = {
    "line": Case(
        lambda u, x, xp: u[0] * x + u[1], lambda u, x: [x, x**0, np.full_like(x, u[0])], np.array([2.0, 1])
    ),
    "decay": Case(
        lambda u, x, xp: u[0] * xp.exp(-u[1] * x) + u[2], decay_derivatives, np.array([3, 1.2, 0.5])
    ),
    "peak": Case(
        lambda u, x, xp: u[0] * xp.exp(-0.5 * ((x - u[1]) / u[2]) ** 2) + u[3],
        peak_derivatives,
        np.array([3, 2, 0.5, 0.5]),
    ),
}


def simulate(case: Case, points: int) -> tuple[np.ndarray, np.ndarray]:
    x = np.linspace(0, 4, points)
    noise = np.random.default_rng(0).normal(size=(2, points))
    return x + SIGMA_X * noise[0], case.model(case.truth, x, np) + SIGMA * noise[1]


def ours(case: Case, x: np.ndarray, y: np.ndarray) -> Call:
    model = functools.partial(case.model, xp=jnp)
    problem = oc.CurveFitProblem(model, 1.1 * case.truth, x, y, sigma=SIGMA, sigma_x=SIGMA_X)

    def call() -> np.ndarray:
        sol = oc.solve(problem)
        return np.array([sol.u, oc.uncertainty(problem, sol).stderr])

    call()
    return call


def theirs(case: Case, x: np.ndarray, y: np.ndarray, analytic: bool = False, **options: Any) -> Call:
    if analytic:
        options["jac_beta"] = lambda x, u: np.array(case.derivatives(u, x)[:-1])
        options["jac_x"] = lambda x, u: case.derivatives(u, x)[-1]
    options |= {"weight_x": SIGMA_X**-2, "weight_y": SIGMA**-2}

    def call() -> np.ndarray:
        result = odr_fit(lambda x, u: case.model(u, x, np), x, y, 1.1 * case.truth, **options)
        return np.array([result.beta, result.sd_beta])

    return call


def agreement(case: Case, x: np.ndarray, y: np.ndarray) -> Check:
    exact = theirs(case, x, y, analytic=True, sstol=1e-15, maxit=500)()

    def check(found: np.ndarray) -> tuple[bool, str]:
        error = np.abs((found - exact) / exact[1]).max()
        return bool(error < ERROR_ALLOWED), f"within {error:.1g} of a standard error"

    return check


def run(only: str) -> Report:
    report = Report(
        "A fit with errors in `x` and `y`, and its error bars, from a start that is 10% off, at default "
        "options. The peer is ODRPACK95, through the package `odrpack`. The reference is its result at the "
        "tightest tolerance."
    )
    seconds = {}
    for name, points in [*((name, POINTS) for name in CASES), ("decay", 10 * POINTS)]:
        data = CASES[name], *simulate(CASES[name], points)
        contenders = [
            Contender(OURS, functools.partial(ours, *data)),
            Contender(f"{ODRPACK}, differences", functools.partial(theirs, *data)),
            Contender(f"{ODRPACK}, analytic derivatives", functools.partial(theirs, *data, analytic=True)),
        ]
        timings = race(contenders, agreement(*data), only, rounds=7)
        report.tables.append(timing_table(f"A {name}, {points:,} points", timings))
        seconds[name, points] = fastest(timings, OURS)
        over_odrpack = speedup(timings, ODRPACK)
        if points > POINTS:
            growth = ratio(seconds[name, points], seconds[name, POINTS])
            report.targets.append(Target("Time for ten times the points", growth, "at most", 15))
            continue
        report.targets.append(Target(f"Speed over ODRPACK, {name}", over_odrpack, "at least", 1))
        if name == "decay":
            report.speedups.append(Speedup("errors_in_x: 10,000 points", over_odrpack))
    return report
