"""Many independent fits of one small model."""

import functools
import math
import re
import resource
import sys
import time
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.optimize

import optcompile as oc
from benchmarks.harness import c_code, peers
from benchmarks.harness.report import Report, Speedup, Table, Target, duration, figure, timing_table
from benchmarks.harness.timing import (
    OURS,
    Call,
    Check,
    Contender,
    fastest,
    in_new_process,
    loosest_tolerance,
    race,
    ratio,
    selected,
    speedup,
)
from benchmarks.peak import NOISE, START, X, peak, peak_jacobian, residual, simulate, three_peaks

FITS = 20_000
MILLION = 1_000_000
SCIPY_FITS = 1_000  # a loop's time is proportional to its length, so these two run a part and are scaled
MAP_FITS = 2_000
SPOILED_EVERY = 100

WIDE_FITS = 4_000
WIDE_CHECKED = 320
WIDE_X = np.linspace(0, 10, 256)
WIDE_START = np.array([2, 2.5, 0.5, 3, 5, 0.6, 1.5, 7.5, 0.4, 0.3])

ERROR_ALLOWED = 1e-4
SHARE_REQUIRED = 0.999

# A JAX peer's forms: the fits vectorised together, the fits timed, and any limit on repeats.
FORMS = {
    "lax.map": (None, MAP_FITS, None),
    "lax.map over vmaps of 16": (16, MAP_FITS, None),
    "vmap": (FITS, FITS, 1),
}
SCIPY, C_CODE, ON_DEVICE = (
    "SciPy leastsq",
    "C for this model, on each core",
    "Inputs and results on the device, optcompile",
)
# A peak fitted to an exponential runs off to infinity, in hundreds of iterations.
SPOILED = {"NaN": np.full_like(X, np.nan), "very slow": np.exp(X / 2)}


def agreement_with_exact_fits(truth: np.ndarray, y: np.ndarray, allowed: float = ERROR_ALLOWED) -> Check:
    """A check against Gauss-Newton steps from the true parameters, which favours no contender."""
    exact = truth.copy()
    for _ in range(12):
        columns = exact.T[..., None]
        jacobian = peak_jacobian(columns).swapaxes(0, 1)
        gradient = jacobian @ (peak(columns, X) - y)[..., None]
        exact -= np.linalg.solve(jacobian @ jacobian.mT, gradient)[..., 0]

    def check(u: np.ndarray) -> tuple[bool, str]:
        u = np.array(u[: len(exact)])
        u[:, 2] = np.abs(u[:, 2])  # the width's sign is arbitrary
        share = np.mean(np.max(np.abs(u - exact[: len(u)]), axis=1) < allowed)
        return bool(share >= SHARE_REQUIRED), f"{share:.2%} right"

    return check


def ours(y: np.ndarray) -> Call:
    problem = oc.LeastSquaresProblem(residual, START, (X, y[-1]))
    return lambda: oc.solve_batch(problem, oc.LevenbergMarquardt(), p=(X, y))


def ours_on_device(y: np.ndarray) -> Call:
    """As the JAX peers are timed: from data on the device, with only `u` brought to the host."""
    problem, curves = oc.LeastSquaresProblem(residual, jnp.asarray(START), (X, y[-1])), jnp.asarray(y)
    return lambda: np.asarray(oc.solve_batch(problem, p=(X, curves)).u)


def scipy_loop(y: np.ndarray, **options: Any) -> Call:
    """By `leastsq`, which is several times faster on such fits than `least_squares`."""

    def misfit(u: np.ndarray, curve: np.ndarray) -> np.ndarray:
        return peak(u, X) - curve

    fit = functools.partial(scipy.optimize.leastsq, misfit, START, **options)
    return lambda: np.array([fit(args=(curve,))[0] for curve in y[:SCIPY_FITS]])


def jax_peer(
    solve: peers.Solve, block: int | None, misfit: peers.Function, start: np.ndarray, data: Any, check: Check
) -> Call:
    """Fits under `vmap` in blocks of this size, or one at a time."""

    def solve_all(f: peers.Function, u0: jax.Array, data: Any, tolerance: jax.Array) -> jax.Array:
        x, curves = data
        return jax.lax.map(lambda curve: solve(f, u0, (x, curve), tolerance), curves, batch_size=block)

    at_tolerance = peers.jitted(solve_all, misfit, start, data)
    return at_tolerance(loosest_tolerance(at_tolerance, check))


def contenders(y: np.ndarray, check: Check) -> list[Contender]:
    def prepare_ours() -> Call:
        call = ours(y)
        return lambda: call().u

    analytic = functools.partial(scipy_loop, y, Dfun=lambda u, _: peak_jacobian(u), col_deriv=True)
    entries = [
        Contender(OURS, prepare_ours, units=FITS),
        Contender(f"{SCIPY}, differences", functools.partial(scipy_loop, y), units=SCIPY_FITS, rounds=2),
        Contender(f"{SCIPY}, analytic Jacobian", analytic, units=SCIPY_FITS, rounds=2),
    ]
    if jax.default_backend() != "cpu":
        entries.append(Contender(ON_DEVICE, functools.partial(ours_on_device, y), x64=True, units=FITS))
    if c_code.is_at_hand():
        entries.append(Contender(C_CODE, functools.partial(c_code.on_each_core, X, y, START), units=FITS))
    for name in sorted(peers.LEVENBERG_MARQUARDT.keys() - {"Optimistix, QR"}):  # that one is slower here
        for form, (block, fits, rounds) in FORMS.items():
            prepare = functools.partial(
                jax_peer, peers.LEVENBERG_MARQUARDT[name], block, residual, START, (X, y[:fits]), check
            )
            entries.append(Contender(f"{name}, {form}", prepare, x64=True, units=fits, rounds=rounds))
    return entries


def measure_errors(y: np.ndarray, report: Report) -> None:
    problem, sol = oc.LeastSquaresProblem(residual, START, (X, y[-1])), ours(y)()
    columns = peak_jacobian(sol.u.T[..., None]).swapaxes(0, 1)
    variances = np.linalg.inv(columns @ columns.mT).diagonal(0, 1, 2) * 2 * sol.objective[:, None]
    exact = np.sqrt(variances / (len(X) - len(START)))

    def check(answer: Any) -> tuple[bool, str]:
        if isinstance(answer, oc.Solution):
            return True, answer.message
        error = np.abs(answer / exact - 1).max()
        return bool(error < 1e-8), f"within {error:.1g} of NumPy's"

    errors = Contender("Their `uncertainty`", lambda: lambda: oc.uncertainty(problem, sol, p=(X, y)).stderr)
    timings = race([Contender(OURS, functools.partial(ours, y)), errors], check, "", rounds=7)
    report.tables.append(timing_table("The fits and their error bars", timings))
    share = ratio(fastest(timings, errors.name), fastest(timings, OURS))
    report.targets.append(Target("Time of the error bars over that of the fits", share, "at most", 1))


def measure_spoiled(y: np.ndarray, report: Report) -> None:
    """The work that spoiled fits add is the time that they take in a batch of their own."""
    others = np.arange(FITS) % SPOILED_EVERY != 0
    calls = {OURS: ours(y)}
    for name, curve in SPOILED.items():
        spoiled = np.where(others[:, None], y, curve)
        calls |= {f"1% {name}": ours(spoiled), f"The {name} fits alone": ours(spoiled[~others])}
    entries = [Contender(name, lambda call=call: call) for name, call in calls.items()]
    timings = race(entries, lambda sol: (True, sol.message), "", 5)
    report.tables.append(timing_table("With one fit in a hundred spoiled", timings))
    clean = calls[OURS]().u[others]
    for name in SPOILED:
        changed = int(np.any(calls[f"1% {name}"]().u[others] != clean, axis=1).sum())
        apart = timings[OURS].seconds + timings[f"The {name} fits alone"].seconds
        slowdown = timings[f"1% {name}"].seconds / apart
        report.targets += [
            Target(f"Other fits changed by the {name} ones", changed, "at most", 0),
            Target(
                f"Time with {name} fits over that of both apart (10% for noise)", slowdown, "at most", 1.1
            ),
        ]


def measure_wider(only: str, report: Report) -> None:
    generator = np.random.default_rng(0)
    truth = WIDE_START * generator.uniform(0.95, 1.05, (WIDE_FITS, len(WIDE_START)))
    y = three_peaks(truth.T[..., None], WIDE_X) + generator.normal(0, NOISE, (WIDE_FITS, len(WIDE_X)))

    def misfit(u: Any, data: Any, xp: Any = jnp) -> Any:
        return three_peaks(u, data[0], xp) - data[1]

    def by_scipy(**options: Any) -> np.ndarray:
        fit = functools.partial(scipy.optimize.leastsq, misfit, WIDE_START, **options)
        return np.array([fit(args=((WIDE_X, curve), np))[0] for curve in y[:WIDE_CHECKED]])

    exact = by_scipy(xtol=1e-14, ftol=1e-14)

    def check(u: np.ndarray) -> tuple[bool, str]:
        share = np.mean(np.abs(np.asarray(u)[:WIDE_CHECKED] - exact).max(1) < ERROR_ALLOWED)
        return bool(share >= SHARE_REQUIRED), f"{share:.1%} right"

    problem = oc.LeastSquaresProblem(misfit, WIDE_START, (WIDE_X, y[0]))
    entries = [
        Contender(OURS, lambda: lambda: oc.solve_batch(problem, p=(WIDE_X, y)).u, units=WIDE_FITS),
        Contender(f"{SCIPY}, differences", lambda: by_scipy, units=WIDE_CHECKED, rounds=2),
    ]
    some = WIDE_X, y[:WIDE_CHECKED]
    for name in sorted(peers.LEVENBERG_MARQUARDT.keys() - {"Optimistix, QR"}):
        for form, (block, _, _) in list(FORMS.items())[:2]:
            prepare = functools.partial(
                jax_peer, peers.LEVENBERG_MARQUARDT[name], block, misfit, WIDE_START, some, check
            )
            entries.append(Contender(f"{name}, {form}", prepare, x64=True, units=WIDE_CHECKED))
    timings = race(entries, check, only, rounds=5)
    title = f"{WIDE_FITS:,} fits of three peaks and a constant to {len(WIDE_X)} points"
    report.tables.append(timing_table(title, timings, "Time per fit"))
    report.notes.append(
        f"Of the fits of three peaks, the first {WIDE_CHECKED} are checked, and timed for the peers."
    )
    over_peers = speedup(timings, SCIPY), speedup(timings, *peers.JAX_PEERS)
    report.speedups.append(Speedup(f"batch: {WIDE_FITS:,} fits of three peaks", *over_peers))


def peak_host_bytes() -> int:
    # Linux carries `ru_maxrss` over from the parent process, so its own counter is read where there is one.
    status = Path("/proc/self/status")
    found = re.search(r"VmHWM:\s*(\d+) kB", status.read_text()) if status.exists() else None
    if found:
        return int(found[1]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def million_fits() -> dict[str, float]:
    """Runs in a process of its own, whose peak memory is then this solve's, compiling included."""
    _, y = simulate(MILLION)
    device = jax.devices()[0]
    before, best = peak_host_bytes(), math.inf
    call = ours(y)
    sol = call()
    host = peak_host_bytes() - before - sum(np.asarray(leaf).nbytes for leaf in jax.tree.leaves(sol))
    on_device = (device.memory_stats() or {}).get("peak_bytes_in_use", 0)
    success = float(sol.success.mean())
    del sol
    for _ in range(2):
        start = time.perf_counter()
        call()
        best = min(best, time.perf_counter() - start)
    return {"seconds": best, "extra_bytes": max(host, on_device), "success": success}


def measure_million(seconds_per_fit: float | None, report: Report) -> None:
    found = in_new_process(__name__, "million_fits")
    per_fit, gigabytes = found["seconds"] / MILLION, found["extra_bytes"] / 1e9
    header = ["Contender", "Time", "Time per fit", "Memory beyond inputs and results", "Success"]
    row = [OURS, duration(found["seconds"]), duration(per_fit), f"{figure(gigabytes)} GB"]
    report.tables.append(Table("A million fits", header, [[*row, f"{found['success']:.2%}"]]))
    growth = ratio(per_fit, seconds_per_fit) if found["success"] >= SHARE_REQUIRED else None
    report.targets += [
        Target(f"Time per fit for a million over that for {FITS:,}", growth, "at most", 1.5),
        Target("GB beyond inputs and results for a million fits", gigabytes, "at most", 1),
    ]


def run(only: str) -> Report:
    truth, y = simulate(FITS)
    check = agreement_with_exact_fits(truth, y)
    timings = race(contenders(y, check), check, only, rounds=5)
    over_scipy, over_jax = speedup(timings, SCIPY), speedup(timings, *peers.JAX_PEERS)
    report = Report(
        f"{FITS:,} Levenberg-Marquardt fits of a Gaussian peak on a baseline to {len(X)} noisy points, from "
        f"one start. At least {SHARE_REQUIRED:.1%} must be right: every parameter within {ERROR_ALLOWED:g} "
        "of the exact fit. optcompile and SciPy run at default options, the JAX peers at the loosest "
        "tolerance that is enough.",
        [timing_table(f"{FITS:,} fits", timings, "Time per fit")],
        [
            Target(
                "Time over the C code's",
                ratio(fastest(timings, OURS), fastest(timings, C_CODE)),
                "at most",
                1.7,
            ),
            Target("Speed over the fastest JAX peer", over_jax, "at least", 3),
        ],
        [Speedup(f"batch: {FITS:,} peak fits", over_scipy, over_jax)],
        [
            f"The SciPy loops are timed on the first {SCIPY_FITS:,} fits and `lax.map` on the first "
            f"{MAP_FITS:,}, since both run one fit after another. On a CPU, `solve_batch` uses every core; "
            "the peers use what their own call uses. The C code gives only the parameters, with no verdict, "
            "and runs if `cc` and `../shared/tools/peak_fit.c` are there."
        ],
    )
    measure_wider(only, report)
    if selected(OURS, only):
        measure_errors(y, report)
        measure_spoiled(y, report)
        measure_million(fastest(timings, OURS), report)
    return report
