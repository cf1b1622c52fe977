"""One fit to millions of points, where the passes over the residuals set the cost."""

import functools
from typing import Any

import numpy as np
import scipy.optimize

import optcompile as oc
from benchmarks.harness.report import Report, Speedup, Table, Target, timing_table
from benchmarks.harness.timing import OURS, Call, Check, Contender, fastest, race, ratio, selected, speedup
from benchmarks.peak import NOISE, START, peak, peak_jacobian, residual

SIZES = {"10^6": 10**6, "10^7": 10**7}
TRUTH = np.array([3.0, 0.4, 0.8, 0.3])
ERROR_ALLOWED = 1e-6
CURVE_FIT = "SciPy curve_fit"


def simulate(points: int) -> tuple[np.ndarray, np.ndarray]:
    x = np.linspace(-5.0, 5.0, points)
    return x, peak(TRUTH, x) + np.random.default_rng(0).normal(0.0, NOISE, points)


def agreement_with_exact_fit(x: np.ndarray, y: np.ndarray) -> Check:
    exact = TRUTH.copy()
    for _ in range(3):  # of Gauss-Newton, each of which gains about four digits
        columns = peak_jacobian(exact, x)
        exact -= np.linalg.solve(columns @ columns.T, columns @ (peak(exact, x) - y))

    def check(u: np.ndarray) -> tuple[bool, str]:
        error = np.abs(u - exact).max()
        return bool(error < ERROR_ALLOWED), f"within {error:.1g}"

    return check


def ours(problem: oc.LeastSquaresProblem) -> Call:
    program = oc.compile(problem, progress=False)  # so that the first call counts as a repeat
    return lambda: program().u


def curve_fit(x: np.ndarray, y: np.ndarray, **options: Any) -> Call:
    fit = functools.partial(scipy.optimize.curve_fit, lambda x, *u: peak(u, x), x, y, START, **options)
    return lambda: fit(check_finite=False)[0]


def run(only: str) -> Report:
    report = Report(
        f"One fit of the peak of `batch` to many points, at default options, to within {ERROR_ALLOWED:g} of "
        "the exact fit. The problem is built before the clock starts, which copies its data once."
    )
    memory, seconds = Table("Memory in vectors of residuals", ["Points", "State", "Temporaries"], []), []
    for label, points in SIZES.items():
        x, y = simulate(points)
        problem, rounds = oc.LeastSquaresProblem(residual, START, (x, y)), 3 if label == "10^6" else 0
        analytic = functools.partial(curve_fit, x, y, jac=lambda x, *u: peak_jacobian(u, x), col_deriv=True)
        contenders = [
            Contender(OURS, functools.partial(ours, problem)),
            Contender(f"{CURVE_FIT}, differences", functools.partial(curve_fit, x, y), rounds=rounds),
            Contender(f"{CURVE_FIT}, analytic Jacobian", analytic, rounds=rounds),
        ]
        timings = race(contenders, agreement_with_exact_fit(x, y), only, rounds=5)
        report.tables.append(timing_table(f"{label} points", timings))
        seconds.append(fastest(timings, OURS))
        if label == "10^6":
            over_scipy = speedup(timings, CURVE_FIT)
            report.targets.append(Target(f"Speed over curve_fit, {label} points", over_scipy, "at least", 3))
            report.speedups.append(Speedup(f"tall: one fit to {label} points", over_scipy))
        if selected(OURS, only):
            found = oc.compile(problem, progress=False).report()
            memory.rows.append(
                [label, *(f"{size / x.nbytes:.1f}" for size in (found.state_bytes, found.temp_bytes))]
            )
    report.tables.append(memory)
    report.targets.append(Target("Time for ten times the points", ratio(*seconds[::-1]), "at most", 12))
    return report
