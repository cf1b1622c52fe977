"""Large sparse problems: a global fit of many curves, and Bratu's equation on a grid."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.optimize
from scipy import sparse
from scipy.sparse.linalg import spsolve

import optcompile as oc
from benchmarks.harness.report import Report, Speedup, Table, Target, duration, figure, timing_table
from benchmarks.harness.timing import OURS, Call, Check, Contender, race, ratio, selected, speedup, tuned
from optcompile.problems.sparse import BRATU_MAXIMA, TIMES, bratu, decays, global_fit

CURVES, NODES, LAM = 2000, 100, 6.0
SHARED, OWN = ("k1", "k2", "b"), ("A", "B", "C")
SPEED = 30.0  # of the convection
DIGITS_REQUIRED = 5
LEAST_SQUARES, NEWTON = "SciPy least_squares", "Newton on spsolve"


def ours(problem: oc.OptimizationProblem) -> Call:
    return lambda: oc.solve(problem).u


# The global fit


def named(x: np.ndarray) -> dict[str, Any]:
    return dict(zip((*SHARED, *OWN), (*x[:3], *x[3:].reshape(-1, 3).T), strict=True))


def scipy_fit(problem: oc.LeastSquaresProblem, **options: Any) -> Callable[[float], Call]:
    u0, curves = problem.u0, len(problem.p)
    start = np.concatenate([[u0[x] for x in SHARED], np.column_stack([u0[x] for x in OWN]).ravel()])
    own = sparse.kron(sparse.eye_array(curves), np.ones((TIMES.size, 3)))
    pattern = sparse.hstack([np.ones((problem.p.size, 3)), own], format="csr")
    fit = functools.partial(
        scipy.optimize.least_squares,
        lambda x: (decays(named(x), TIMES, np) - problem.p).ravel(),
        start,
        jac_sparsity=pattern,
        **options,
    )
    return lambda tolerance: lambda: named(fit(ftol=tolerance, xtol=tolerance, gtol=tolerance).x)


def agreement_with_projection(measured: np.ndarray) -> Check:
    """The reference is variable projection: for given shared unknowns, the others are a linear fit."""

    def projected(shared: np.ndarray) -> np.ndarray:
        basis = decays(named(np.concatenate([shared, np.eye(3).ravel()])), TIMES, np).T
        orthonormal = np.linalg.qr(basis)[0]
        return (measured - measured @ orthonormal @ orthonormal.T).ravel()

    best = scipy.optimize.least_squares(projected, [3, 0.5, 0.9], "3-point", xtol=1e-12, ftol=None, gtol=None)

    def check(u: dict[str, Any]) -> tuple[bool, str]:
        error = np.abs(np.array([u[x] for x in SHARED]) / best.x - 1).max()
        excess = ((decays(u, TIMES, np) - measured) ** 2).sum() / (2 * best.cost) - 1
        return max(error, excess) <= 10.0**-DIGITS_REQUIRED, f"{-np.log10(max(error, 1e-10)):.1f} digits"

    return check


def race_the_fit(only: str, report: Report) -> None:
    problem = global_fit(CURVES)
    check = agreement_with_projection(problem.p)
    peer = tuned(LEAST_SQUARES, functools.partial(scipy_fit, problem, x_scale="jac"), check)
    timings = race([Contender(OURS, functools.partial(ours, problem)), peer], check, only, rounds=5)
    over_scipy = speedup(timings, LEAST_SQUARES)
    report.tables.append(timing_table(f"A global fit of {CURVES:,} curves", timings))
    report.targets.append(Target("Global fit: speed over SciPy", over_scipy, "at least", 3))
    report.speedups.append(Speedup("sparse: global fit", over_scipy))


def measure_growth(report: Report) -> None:
    """The cost of an iteration and the memory, for `CURVES` and for ten times as many."""
    contenders, sizes = [], {}
    for curves in (CURVES, 10 * CURVES):
        program, name = oc.compile(global_fit(curves)), f"{3 * curves + 3:,}"
        memory, iterations = program.report(), int(program().stats.iterations)
        sizes[name] = iterations, memory.state_bytes + memory.temp_bytes
        contenders.append(Contender(name, lambda program=program: program, units=iterations))
    timings = race(contenders, lambda sol: (bool(sol.success), sol.retcode.name), "", rounds=3)
    rows = [
        [name, str(iterations), duration(timings[name].seconds), f"{figure(size / 1e6)} MB"]
        for name, (iterations, size) in sizes.items()
    ]
    header = ["Unknowns", "Iterations", "Time per iteration", "State and temporaries"]
    report.tables.append(Table("The global fit, as it grows", header, rows))
    small, large = (timing.seconds if timing.accurate else None for timing in timings.values())
    (_, few), (_, many) = sizes.values()
    report.targets += [
        Target("Ten times the unknowns: time of an iteration", ratio(large, small), "at most", 15),
        Target("Ten times the unknowns: memory", many / few, "at most", 15),
    ]


# Bratu's equation


def convected(speed: float) -> oc.NonlinearProblem:
    """Bratu's equation plus `speed * u * du/dx`, which makes the Jacobian unsymmetric."""
    plain = bratu(NODES, LAM)

    def equations(u: jax.Array, p: jax.Array) -> jax.Array:
        along = jnp.pad(u, ((1, 1), (0, 0)))
        return plain.f(u, p) + speed * u * (along[2:] - along[:-2]) * (NODES + 1) / 2

    return plain.remake(f=equations) if speed else plain


def newton(speed: float, ordering: str) -> Callable[[float], Call]:
    line = sparse.diags_array([-1.0, 2.0, -1.0], offsets=[-1, 0, 1], shape=(NODES, NODES))
    laplacian = sparse.csc_array(sparse.kronsum(line, line) * (NODES + 1) ** 2)
    central = sparse.diags_array([-1.0, 1.0], offsets=[-NODES, NODES], shape=laplacian.shape, format="csc")
    central *= speed * (NODES + 1) / 2

    def run(tolerance: float) -> np.ndarray:
        u, step = np.zeros(NODES**2), np.inf
        while np.abs(step).max() > tolerance:
            source, slope = LAM * np.exp(u), central @ u
            jacobian = laplacian + sparse.diags_array(slope - source, format="csc")
            if speed:
                jacobian += sparse.diags_array(u, format="csc") @ central
            step = spsolve(jacobian, source - laplacian @ u - u * slope, ordering)
            u += step
        return u

    return lambda tolerance: functools.partial(run, tolerance)


def race_bratu(name: str, speed: float, only: str, report: Report) -> None:
    maximum = newton(speed, "COLAMD")(1e-12)().max() if speed else BRATU_MAXIMA[NODES]

    def check(u: np.ndarray) -> tuple[bool, str]:
        return abs(u.max() - maximum) < 1e-7, f"max(u) = {u.max():.7f}"

    contenders = [Contender(OURS, lambda: ours(convected(speed)))] + [
        tuned(f"{NEWTON}, {ordering}", functools.partial(newton, speed, ordering), check)
        for ordering in ("COLAMD", "MMD_AT_PLUS_A")
    ]
    timings = race(contenders, check, only, rounds=5)
    over_newton = speedup(timings, NEWTON)
    report.tables.append(timing_table(f"{name}, on {NODES} by {NODES} nodes", timings))
    report.targets.append(Target(f"{name}: speed over Newton on spsolve", over_newton, "at least", 1))
    report.speedups.append(Speedup(f"sparse: {name}", over_newton))


def run(only: str) -> Report:
    report = Report(
        "Already compiled. optcompile runs at default options and detects the pattern. Each peer is given "
        "it, and stops at the loosest tolerance that is enough. The global fit needs "
        f"{DIGITS_REQUIRED} digits in its shared unknowns; SciPy has `jac_sparsity` and `x_scale='jac'`. "
        "Newton's method takes whole steps, on a Jacobian written by hand."
    )
    race_the_fit(only, report)
    race_bratu("Bratu's equation", 0, only, report)
    race_bratu("Bratu's with convection", SPEED, only, report)
    if selected(OURS, only):
        measure_growth(report)
    return report
