"""Problems with `abs` and `max`, as naturally written, beside solvers that are made for each."""

import dataclasses
import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
import scipy.optimize
import scipy.sparse
from sklearn.linear_model import Lasso, LassoLars, QuantileRegressor

import optcompile as oc
from benchmarks.harness.report import Report, Target, timing_table
from benchmarks.harness.timing import OURS, Call, Check, Contender, fastest, race, ratio, tuned

ACCURACY = 1e-7


@dataclasses.dataclass(frozen=True)
class Case:
    """`objective(xp, u, p)` takes NumPy or `jax.numpy`. `reference` gives the minimiser."""

    title: str
    objective: Callable[..., Any]
    u0: np.ndarray
    p: Any
    reference: Call
    peers: Callable[[Check], Sequence[Contender]]

    @property
    def problem(self) -> oc.OptimizationProblem:
        return oc.OptimizationProblem(functools.partial(self.objective, jnp), self.u0, self.p)


def lasso(rows: int = 200, columns: int = 500) -> Case:
    rng = np.random.default_rng(0)
    design = rng.standard_normal((rows, columns))
    truth = np.pad(rng.normal(0, 2, columns // 25), (0, columns - columns // 25))
    y = design @ truth + 0.5 * rng.standard_normal(rows)
    penalty = 0.1
    by_columns = np.asfortranarray(design)

    def objective(xp: Any, u: Any, p: Any) -> Any:
        design, y, penalty = p
        return ((design @ u - y) ** 2).mean() / 2 + penalty * xp.abs(u).sum()

    def descent(tolerance: float) -> Call:
        return lambda: Lasso(penalty, fit_intercept=False, tol=tolerance).fit(by_columns, y).coef_

    def peers(check: Check) -> list[Contender]:
        return [tuned("scikit-learn Lasso", lambda: descent, check)]

    title = f"Lasso, {rows} by {columns}"
    return Case(title, objective, np.zeros(columns), (design, y, penalty), descent(1e-14), peers)


def by_highs(primal: Callable[[str], np.ndarray], dual: Callable[[str], np.ndarray]) -> list[Contender]:
    return [
        Contender(f"SciPy linprog, {name}, {method}", functools.partial(functools.partial, form, method))
        for name, form in (("primal", primal), ("dual", dual))
        for method in ("highs-ds", "highs-ipm")
    ]


def absolute_deviations(rows: int = 1000, columns: int = 10) -> Case:
    rng = np.random.default_rng(1)
    design = rng.standard_normal((rows, columns))
    y = design @ rng.standard_normal(columns) + rng.standard_t(2, rows)
    identity = scipy.sparse.eye_array(rows)
    parts = scipy.sparse.hstack([design, identity, -identity], format="csc")

    def objective(xp: Any, u: Any, p: Any) -> Any:
        return xp.abs(p[0] @ u - p[1]).sum()

    def primal(method: str) -> np.ndarray:
        cost = np.pad(np.ones(2 * rows), (columns, 0))
        bounds = [(None, None)] * columns + [(0, None)] * (2 * rows)
        return scipy.optimize.linprog(cost, A_eq=parts, b_eq=y, bounds=bounds, method=method).x[:columns]

    def dual(method: str) -> np.ndarray:
        found = scipy.optimize.linprog(
            y, A_eq=design.T, b_eq=np.zeros(columns), bounds=(-1, 1), method=method
        )
        return found.eqlin.marginals

    def median() -> np.ndarray:
        return QuantileRegressor(alpha=0, fit_intercept=False).fit(design, y).coef_

    def peers(_: Check) -> list[Contender]:
        return [*by_highs(primal, dual), Contender("scikit-learn QuantileRegressor", lambda: median)]

    title = f"Least absolute deviations, {rows:,} by {columns}"
    return Case(title, objective, np.zeros(columns), (design, y), lambda: primal("highs"), peers)


def minimax(points: int = 500, columns: int = 10) -> Case:
    x = np.linspace(-1, 1, points)
    design = np.polynomial.chebyshev.chebvander(x, columns - 1)
    y = np.exp(x) * np.sin(5 * x) + 1 / (1 + 9 * x**2)
    sides = np.column_stack([np.vstack([design, -design]), -np.ones(2 * points)])
    limits = np.concatenate([y, -y])
    cost = np.eye(columns + 1)[-1]

    def objective(xp: Any, u: Any, p: Any) -> Any:
        return xp.abs(p[0] @ u - p[1]).max()

    def primal(method: str) -> np.ndarray:
        return scipy.optimize.linprog(cost, sides, limits, bounds=(None, None), method=method).x[:-1]

    def dual(method: str) -> np.ndarray:
        return scipy.optimize.linprog(limits, A_eq=sides.T, b_eq=-cost, method=method).eqlin.marginals[:-1]

    title = f"Minimax polynomial, {points} points and {columns} coefficients"
    start = np.zeros(columns)
    return Case(
        title, objective, start, (design, y), lambda: primal("highs"), lambda _: by_highs(primal, dual)
    )


def total_variation(points: int = 1000) -> Case:
    rng = np.random.default_rng(2)
    y = np.repeat(rng.normal(0, 2, 10), points // 10) + 0.4 * rng.standard_normal(points)
    penalty = 2.0
    steps = np.tri(points)[:, 1:]  # in the heights of these, it is a lasso
    differences = np.diff(np.eye(points), axis=0)

    def objective(xp: Any, u: Any, p: Any) -> Any:
        return ((u - p[0]) ** 2).sum() / 2 + p[1] * xp.abs(xp.diff(u)).sum()

    def by_lars() -> np.ndarray:
        return LassoLars(penalty / points).fit(steps, y).predict(steps)

    def dual(tolerance: float) -> Call:
        transposed = scipy.sparse.csr_array(differences.T)

        def value_and_gradient(z: np.ndarray) -> tuple[float, np.ndarray]:
            u = y - transposed @ z
            return u @ u / 2, -np.diff(u)

        def call() -> np.ndarray:
            limits = scipy.optimize.Bounds(-penalty, penalty)
            options = {"ftol": 0, "gtol": tolerance}
            start = np.zeros(points - 1)
            found = scipy.optimize.minimize(
                value_and_gradient, start, jac=True, bounds=limits, options=options
            )
            return y - transposed @ found.x

        return call

    def peers(check: Check) -> list[Contender]:
        return [
            Contender("scikit-learn LassoLars", lambda: by_lars),
            tuned("SciPy L-BFGS-B, dual", lambda: dual, check),
        ]

    return Case(f"Total variation, {points:,} points", objective, y, (y, penalty), by_lars, peers)


CASES = (lasso, absolute_deviations, minimax, total_variation)


def measure(case: Case, only: str, report: Report) -> None:
    least = case.objective(np, case.reference(), case.p)

    def check(u: np.ndarray) -> tuple[bool, str]:
        excess = case.objective(np, u, case.p) / least - 1
        return excess <= ACCURACY, f"{excess:.0e} above the reference"

    def ours() -> Call:
        problem = case.problem
        oc.solve(problem, oc.Epigraph())
        return lambda: oc.solve(problem, oc.Epigraph()).u

    timings = race([Contender(OURS, ours), *case.peers(check)], check, only, rounds=7)
    report.tables.append(timing_table(case.title, timings))
    measured = ratio(fastest(timings, OURS), fastest(timings, "SciPy", "scikit-learn"))
    report.targets.append(Target(f"Time over the fastest peer's: {case.title}", measured, "at most", 5))


def run(only: str) -> Report:
    report = Report(
        "`Epigraph()` takes each objective as written, with `abs` or `max`, at default options, and is "
        "compiled already. Each peer is given its own form of the problem, and must come within "
        f"{ACCURACY:.0e} of the least objective; one with a tolerance has the loosest that does."
    )
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for make in CASES:
            measure(make(), only, report)
    return report
