"""Fits with no starting values: how often each way reaches the minimum from ones, and how long it takes."""

import functools
import time
import warnings
from collections.abc import Callable

import jax.numpy as jnp
import lmfit
import numpy as np
import scipy.optimize

import optcompile as oc
from benchmarks.harness.report import Report, Table, Target, duration, timing_table
from benchmarks.harness.timing import OURS, Contender, race, ratio, selected
from benchmarks.start_families import FAMILIES, Curve, Family

FITS = 20
SEARCH = f"{OURS} MultiStart()"
DEFAULT = f"{OURS}, no solver named"
GOOD_START = "SciPy curve_fit, from 5% off the truth"
EASY = ("A late decay", "Two decays", "A peak")
HARD = "Three peaks"

Fit = Callable[[Curve], np.ndarray]


def ours(solver: oc.Solver | None, family: Family) -> Fit:
    ones = np.ones(len(family.ranges))
    problem = oc.CurveFitProblem(lambda u, x: family.model(u, x, jnp), ones, family.x, family.draw(0).y)
    return lambda curve: oc.solve(problem.remake(y=curve.y), solver).u


def by_curve_fit(family: Family, start: np.ndarray | None = None) -> Fit:
    p0 = np.ones(len(family.ranges)) if start is None else start

    def fit(curve: Curve) -> np.ndarray:
        try:
            return scipy.optimize.curve_fit(lambda x, *u: family.model(u, x, np), family.x, curve.y, p0)[0]
        except RuntimeError:  # it has run out of evaluations
            return p0

    return fit


def by_basinhopping(family: Family) -> Fit:
    names = [f"u{index}" for index in range(len(family.ranges))]

    def fit(curve: Curve) -> np.ndarray:
        def residual(parameters: lmfit.Parameters) -> np.ndarray:
            u = np.array([parameters[name].value for name in names])
            return np.nan_to_num(family.model(u, family.x, np) - curve.y, nan=1e100).clip(-1e100, 1e100)

        start = lmfit.create_params(**dict.fromkeys(names, 1.0))
        found = lmfit.minimize(residual, start, "basinhopping", seed=0, max_nfev=20_000, calc_covar=False)
        return np.array([found.params[name].value for name in names])

    return fit


CONTENDERS = {
    SEARCH: functools.partial(ours, oc.MultiStart()),
    DEFAULT: functools.partial(ours, None),
    "SciPy curve_fit": by_curve_fit,
    "lmfit basinhopping": by_basinhopping,
}


def tally(fit: Fit, curves: list[Curve], compiles: bool) -> tuple[int, float]:
    """The fits that reach the minimum, and their median time."""
    for curve in curves if compiles else ():  # any of them may be the first to need the search
        fit(curve)
    reached = 0
    seconds = []
    for curve in curves:
        began = time.perf_counter()
        u = fit(curve)
        seconds.append(time.perf_counter() - began)
        reached += curve.is_minimum(u)
    return reached, float(np.median(seconds))


def measure_shares(only: str, report: Report) -> None:
    names = [name for name in CONTENDERS if selected(name, only)]
    table = Table(f"Fits of {FITS} that reach the minimum, and the median time", ["Family", *names], [])
    reached: dict[str, dict[str, int]] = {name: {} for name in CONTENDERS}
    for title, family in FAMILIES.items():
        curves = [family.draw(seed) for seed in range(FITS)]
        row = [f"{title} ({len(family.ranges)} unknowns)"]
        for name in names:
            reached[name][title], seconds = tally(CONTENDERS[name](family), curves, name.startswith(OURS))
            row.append(f"{reached[name][title]}, {duration(seconds)}")
        table.rows.append(row)
    table.rows.append([f"All {FITS * len(FAMILIES)}", *(str(sum(reached[name].values())) for name in names)])
    report.tables.append(table)

    def share(name: str, titles: tuple[str, ...], over: Callable[[list[int]], float]) -> float | None:
        return over([reached[name][title] for title in titles]) / FITS if name in names else None

    report.targets += [
        Target(
            "Share of all fits, by `MultiStart()`", share(SEARCH, tuple(FAMILIES), np.mean), "at least", 0.95
        ),
        Target("Share of three peaks, by `MultiStart()`", share(SEARCH, (HARD,), min), "at least", 0.85),
        Target(
            "Least share of the decays and the peak, by default", share(DEFAULT, EASY, min), "at least", 0.95
        ),
    ]


def measure_search(only: str, report: Report) -> None:
    family = FAMILIES[HARD]
    curves = [family.draw(seed) for seed in range(5)]

    def searches() -> Callable[[], list[np.ndarray]]:
        fit = CONTENDERS[SEARCH](family)
        return lambda: list(map(fit, curves))

    def single_fits() -> list[np.ndarray]:
        return [by_curve_fit(family, 1.05 * curve.truth)(curve) for curve in curves]

    def check(answers: list[np.ndarray]) -> tuple[bool, str]:
        reached = sum(map(Curve.is_minimum, curves, answers))
        return reached == len(curves), f"{reached} of {len(curves)} at the minimum"

    contenders = [
        Contender(SEARCH, searches, units=len(curves)),
        Contender(GOOD_START, lambda: single_fits, units=len(curves)),
    ]
    timings = race(contenders, check, only, rounds=7)
    report.tables.append(timing_table("One fit of three peaks", timings))
    seconds = [timings[name].seconds if name in timings else None for name in (SEARCH, GOOD_START)]
    report.targets.append(
        Target("The search, in SciPy's fits from a good start", ratio(*seconds), "at most", 100)
    )


def run(only: str) -> Report:
    report = Report(
        "Every unknown starts at one, with no bounds. Each curve has a constant term, true values drawn from "
        "its family's ranges, and noise of 1% of its range. A fit has reached the minimum if its squares are "
        "within 0.1% of those of a fit started at the truth. Our programs are compiled already. The peers "
        "take finite differences of a NumPy model, and `basinhopping` stops after 20,000 evaluations."
    )
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        measure_shares(only, report)
        measure_search(only, report)
    return report
