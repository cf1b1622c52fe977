"""Test and time optcompile on this machine's GPU, and write the page. It needs no network.

Each part is a process with a deadline, so one that hangs or fails costs only its own results. This process
starts no device, and so takes none of the card's memory. `JAX_PLATFORMS=cpu` rehearses all of it.
"""

import collections
import concurrent.futures
import json
import os
import re
import signal
import subprocess
import sys
import time
from typing import NamedTuple

from benchmarks.__main__ import prepare_process
from benchmarks.harness import render
from benchmarks.harness.report import Report, Table
from benchmarks.harness.timing import ROOT

# The second by which each part must end. Time that one leaves goes to the next.
TESTS_END = 130
WORKLOADS_END = {"batch, float32": 225, "batch, float64": 320, "large": 400, "train": 460}

TESTS = (
    "batch/test_lanes.py",
    "core/test_contract.py::test_batches",
    "core/test_contract.py::test_bounds_history_and_new_values",
    "core/test_roots.py",
    "core/test_solve.py",
    "fitting/test_uncertainty.py",
    "host/test_training.py",
    "implicit/test_differentiation.py",
    "solvers/test_interior_point.py",
    "solvers/test_lbfgs.py",
    "solvers/test_least_squares.py",
    "solvers/test_sparse_fits.py",
    "xla/test_accelerators.py",
)

DESCRIBE = """
import json, jax
from benchmarks.harness.publish import describe_setting
print(json.dumps([jax.default_backend(), jax.devices()[0].device_kind, describe_setting()]))
"""


class Ended(NamedTuple):
    output: str
    errors: str
    status: int | None  # None if it was cut short


def run_python(seconds: float, *arguments: str, **environment: str) -> Ended:
    with subprocess.Popen(
        [sys.executable, "-u", *arguments],
        cwd=ROOT,
        env=os.environ | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,  # so that the processes that a test starts end with it
    ) as process:
        try:
            return Ended(*process.communicate(timeout=max(seconds, 0)), process.returncode)
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            return Ended(*process.communicate(), None)
        except KeyboardInterrupt:
            os.killpg(process.pid, signal.SIGKILL)
            raise


def run_tests(deadline: float) -> tuple[Report, bool]:
    """With whether all that ran have passed. A file whose optional package is missing is left out."""

    def run(name: str) -> Ended:
        arguments = "-m", "pytest", "-v", "--tb=short", "-p", "no:cacheprovider", f"tests/{name}"
        return run_python(deadline - time.monotonic(), *arguments, OPENBLAS_NUM_THREADS="1")

    with concurrent.futures.ThreadPoolExecutor(os.cpu_count()) as pool:
        results = list(pool.map(run, TESTS))
    table = Table("Tests", ["File", "Passed", "Failed", "Skipped", "Remark"], [])
    report = Report(f"Those that matter on a device, side by side, for at most {TESTS_END} seconds.", [table])
    total: collections.Counter[str] = collections.Counter()
    for name, ended in zip(TESTS, results, strict=True):
        outcomes = re.findall(r"^(tests/.*?) (PASSED|FAILED|ERROR|SKIPPED)\b", ended.output, re.MULTILINE)
        counts = collections.Counter(outcome.replace("ERROR", "FAILED") for _, outcome in outcomes)
        missing = re.search(r"No module named '?([\w.]+)", ended.output + ended.errors)
        remark = "cut short" if ended.status is None else ""
        if missing and not outcomes:
            remark = f"needs {missing[1]}"
        elif ended.status and not counts["FAILED"]:
            remark = f"ended with status {ended.status}"
            total["FAILED"] += 1
        if ended.status or counts["FAILED"]:
            print(ended.output[-3000:], ended.errors[-1000:], sep="\n", flush=True)
        table.rows.append([name, *(str(counts[x]) for x in ("PASSED", "FAILED", "SKIPPED")), remark])
        report.notes += [f"Failed: `{test}`" for test, outcome in outcomes if outcome in ("FAILED", "ERROR")]
        total += counts
    return report, total["PASSED"] > 0 and not total["FAILED"]


def run_workload(name: str, deadline: float) -> tuple[Report, bool]:
    """With whether it gave some figures, and no error."""
    ended = run_python(deadline - time.monotonic(), "-W", "ignore", "-m", "benchmarks.gpu_workloads", name)
    printed = [line for line in ended.output.splitlines() if line.startswith("{") and line.endswith("}")]
    report = Report.from_json(json.loads(printed[-1])) if printed else Report("No figures.")
    if ended.status is None:
        report.notes.append("It was cut short, to keep within the time limit.")
    elif ended.status:
        print(ended.errors[-3000:], flush=True)
        report.notes.append(f"It ended with status {ended.status}.")
    return report, bool(printed) and not ended.status


def main() -> None:
    began = time.monotonic()
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    described = run_python(60, "-c", DESCRIBE)
    if described.status != 0:
        sys.exit(f"JAX did not start:\n{described.errors[-2000:]}")
    platform, card, setting = json.loads(described.output.splitlines()[-1])
    is_rehearsal = platform == "cpu"
    if is_rehearsal and os.environ.get("JAX_PLATFORMS") != "cpu":
        sys.exit(
            'JAX finds no GPU. Install it with pip install ".[cuda]", or rehearse with JAX_PLATFORMS=cpu.'
        )

    graphs = os.environ.get("OPTCOMPILE_CUDA_GRAPHS") == "1"
    title = f"{card}, with CUDA graphs" if graphs else card
    folder = ROOT / ("output" if is_rehearsal else "docs/benchmarks")
    page = folder / f"gpu-{re.sub(r'[^a-z0-9]+', '-', title.lower())}.md"
    folder.mkdir(parents=True, exist_ok=True)
    sections = [
        f"# {'A rehearsal' if is_rehearsal else 'Tests and times'} on {title}",
        "Written by `make gpu-check`.",
        setting,
    ]
    print(setting, flush=True)

    def add(name: str, report: Report, passed: bool) -> bool:
        print(f"\n{render.as_text(name, report)}\n({time.monotonic() - began:.0f} s so far)", flush=True)
        sections.append(render.as_markdown(name, report))
        page.write_text("\n\n".join(sections) + "\n", encoding="utf-8")
        return passed

    passed = [add("tests", *run_tests(began + TESTS_END))]
    prepare_process()
    passed += [add(name, *run_workload(name, began + end)) for name, end in WORKLOADS_END.items()]
    print(f"\nWrote {page.relative_to(ROOT)}")
    if not all(passed):
        sys.exit("Some parts failed; see above.")


if __name__ == "__main__":
    main()
