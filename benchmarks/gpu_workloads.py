"""The timings of `make gpu-check`. Each runs in a process of its own, and prints its report as it grows."""

import dataclasses
import functools
import json
import sys
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

import optcompile as oc
from benchmarks import batch, large, train
from benchmarks.harness import peers
from benchmarks.harness.report import Report, timing_table
from benchmarks.harness.timing import OURS, Call, Check, Contender, race
from benchmarks.peak import START, X, residual, simulate

ERRORS_ALLOWED = {"float32": 2e-3, "float64": batch.ERROR_ALLOWED}  # a tenth of a standard error, at most
REHEARSED = 2_000, 8_000  # fits, in the place of 20,000 and a million
BLOCK = 100_000  # of the peers' fits under one `vmap`


def ours(data: tuple[Any, Any], start: Any) -> Call:
    problem = oc.LeastSquaresProblem(residual, start, (data[0], data[1][0]))
    return lambda: np.asarray(oc.solve_batch(problem, p=data, schedule="vectorized").u)


def on_device(data: tuple[Any, Any], start: Any) -> Call:
    return ours(*jax.device_put((data, start)))


def contenders(y: np.ndarray, check: Check) -> list[Contender]:
    data = X.astype(y.dtype), y
    start = START.astype(y.dtype)
    common = {"x64": y.dtype == np.float64, "units": len(y)}
    entries = [
        Contender(OURS, functools.partial(on_device, data, start), **common),
        Contender(f"From and to NumPy, {OURS}", functools.partial(ours, data, start), **common),
    ]
    for name in sorted(peers.LEVENBERG_MARQUARDT.keys() - {"Optimistix, QR"}):
        solve = peers.LEVENBERG_MARQUARDT[name]
        prepare = functools.partial(batch.jax_peer, solve, min(len(y), BLOCK), residual, start, data, check)
        entries.append(Contender(f"{name}, vmap", prepare, **common))
    return entries


def batches(dtype: str) -> Iterator[Report]:
    sizes = REHEARSED if jax.default_backend() == "cpu" else (batch.FITS, batch.MILLION)
    truth, y = simulate(sizes[0])
    check = batch.agreement_with_exact_fits(truth, y, ERRORS_ALLOWED[dtype])
    report = Report(
        f"The fits of the workload `batch`, in `{dtype}`, to within {ERRORS_ALLOWED[dtype]:g}. The larger "
        "batch repeats the curves of the smaller. Data start on the device, and only the unknowns come to "
        "the host. The peers stop at the loosest tolerance that is enough, and take up to "
        f"{BLOCK:,} fits at a time."
    )
    for fits in sizes:
        curves = np.tile(y.astype(dtype), (fits // len(y), 1))
        timings = race(contenders(curves, check), check, "", rounds=3)
        report.tables.append(timing_table(f"{fits:,} fits", timings, "Time per fit"))
        yield report


def large_lbfgs() -> Iterator[Report]:
    report = large.blank_report()
    large.measure_time("10^6", large.PEER_SIZE, "", report)
    yield report


WORKLOADS = {
    "batch, float32": functools.partial(batches, "float32"),
    "batch, float64": functools.partial(batches, "float64"),
    "large": large_lbfgs,
    "train": train.by_width,
}

if __name__ == "__main__":
    for so_far in WORKLOADS[sys.argv[1]]():
        print(json.dumps(dataclasses.asdict(so_far), default=float), flush=True)
