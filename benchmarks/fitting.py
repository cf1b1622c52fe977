"""The everyday fit: profile intervals, a black box, and restarts for a rugged objective."""

from typing import Any

import jax.numpy as jnp
import lmfit
import numpy as np
import scipy.integrate
import scipy.optimize

import optcompile as oc
from benchmarks.harness.report import Report, Table, Target, duration, timing_table
from benchmarks.harness.timing import OURS, Call, Contender, race, selected, speedup
from optcompile.problems import lynx_hare

X = np.linspace(0, 10, 100)
TRUTH = {"size": 5.0, "lifetime": 2.0, "height": 2.0, "centre": 5.0, "width": 0.7, "background": 0.5}
LMFIT = "lmfit conf_interval"
SEEDS = 10
RUGGED = {
    "Rastrigin": (lambda u: jnp.sum(10 + u**2 - 10 * jnp.cos(2 * np.pi * u)), 5.12),
    "Schwefel": (lambda u: jnp.sum(418.9828872724338 - u * jnp.sin(jnp.sqrt(jnp.abs(u)))), 500),
}


def model(u: Any, x: Any, xp: Any = jnp) -> Any:
    peak = u["height"] * xp.exp(-0.5 * ((x - u["centre"]) / u["width"]) ** 2)
    return u["size"] * xp.exp(-x / u["lifetime"]) + peak + u["background"]


Y = model(TRUTH, X, np) + np.random.default_rng(0).normal(0, 0.3, X.size)


def our_intervals() -> Call:
    problem = oc.CurveFitProblem(model, TRUTH, X, Y)
    sol = oc.solve(problem)

    def call() -> np.ndarray:
        found = oc.profile(problem, sol)
        return np.array([[found.lower[name], found.upper[name]] for name in TRUTH])

    return call


def lmfit_intervals() -> Call:
    minimizer = lmfit.Minimizer(lambda u: model(u.valuesdict(), X, np) - Y, lmfit.create_params(**TRUTH))
    result = minimizer.minimize()
    return lambda: np.array(
        [[x[0][1], x[2][1]] for x in lmfit.conf_interval(minimizer, result, sigmas=[1]).values()]
    )


def measure_profiles(only: str, report: Report) -> None:
    theirs = lmfit_intervals()()

    def check(ends: np.ndarray) -> tuple[bool, str]:
        error = np.max(np.abs(ends - theirs) / np.diff(theirs))
        return bool(error < 1e-3), f"within {error:.1g} of the width of lmfit's"

    timings = race([Contender(OURS, our_intervals), Contender(LMFIT, lmfit_intervals)], check, only, rounds=9)
    report.tables.append(timing_table("The 68% profile intervals of six unknowns", timings))
    report.targets.append(
        Target("Speed of the profiles over lmfit's", speedup(timings, LMFIT), "at least", 10)
    )


def measure_simulations(report: Report) -> None:
    case, runs = lynx_hare(), []

    def residual(u: np.ndarray) -> np.ndarray:
        def rates(z: np.ndarray, _: float) -> tuple[float, float]:
            return (u[0] - u[1] * z[1]) * z[0], (u[3] * z[0] - u[2]) * z[1]

        runs.append(u)
        return np.log(scipy.integrate.odeint(rates, u[4:], np.arange(21.0)) / case.p).ravel()

    theirs, count = 2 * scipy.optimize.least_squares(residual, case.u0).cost, len(runs)
    ours = 2 * oc.solve(oc.LeastSquaresProblem(oc.blackbox(residual), case.u0)).objective
    rows = [
        [OURS, str(len(runs) - count), f"{ours:.9f}"],
        ["SciPy least_squares", str(count), f"{theirs:.9f}"],
    ]
    report.tables.append(
        Table(
            "The pelts through `odeint`, as a black box", ["Contender", "Simulations", "Sum of squares"], rows
        )
    )
    report.targets.append(Target("Simulations over SciPy's", (len(runs) - count) / count, "at most", 2))


def measure_restarts(report: Report) -> None:
    header = ["Function", "Restarts", f"Global minima in {SEEDS} seeds", "Median evaluations", "Median time"]
    report.tables.append(
        table := Table("`CMAES` in ten dimensions, from random starts in the box", header, [])
    )
    for name, (function, side) in RUGGED.items():
        starts = np.random.default_rng(0).uniform(-side, side, (SEEDS, 10))
        problem = oc.OptimizationProblem(function, starts[0], lb=-side, ub=side)
        for restarts in (0, 8):
            solutions = [
                oc.solve(problem.remake(u0=x), oc.CMAES(seed=seed, restarts=restarts))
                for seed, x in enumerate(starts)
            ]
            found = sum(bool(sol.objective < 1e-6) for sol in solutions)
            work, seconds = np.median([(sol.stats.fevals, sol.stats.time) for sol in solutions], axis=0)
            table.rows.append([name, str(restarts), str(found), f"{work:,.0f}", duration(seconds)])
        report.targets.append(
            Target(f"Seeds that find {name}'s global minimum", found, "at least", SEEDS // 2 + 1)
        )


def run(only: str) -> Report:
    report = Report(
        "The profiles are those of a decay and a peak on a background, fitted to 100 points, already "
        "compiled. Both sides have done the fit, and take the F test at one standard deviation."
    )
    measure_profiles(only, report)
    if selected(OURS, only):
        measure_simulations(report)
        measure_restarts(report)
    return report
