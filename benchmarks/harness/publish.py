"""Saving results, and recording them in the docs with the versions and hardware behind them."""

import dataclasses
import importlib.metadata
import importlib.util
import json
import os
import platform
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax

from benchmarks.harness import render
from benchmarks.harness.report import Report
from benchmarks.harness.timing import ROOT

PACKAGES = {
    "jax": "JAX",
    "numpy": "NumPy",
    "scipy": "SciPy",
    "optax": "Optax",
    "jaxopt": "JAXopt",
    "optimistix": "Optimistix",
}

INTRODUCTION = """\
# Benchmarks on JAX {series}

Written by `python -m benchmarks --record`.

{setting}

![Each peer's time over optcompile's, for every workload]({chart})

A time is the best of several repeats of a whole call, with the result on the host, in `float64` unless
stated. Contenders take turns, so that noise hits all alike. "Over ours" is a contender's time divided by
optcompile's: above 1, optcompile is faster. A contender that misses the accuracy is shown but not counted."""


def describe_hardware() -> str:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    cpuinfo = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    device = jax.devices()[0]
    return f"{cores} cores of {model[1] if model else platform.machine()}; JAX device: {device.device_kind}"


def describe_setting() -> str:
    installed = {name: title for name, title in PACKAGES.items() if importlib.util.find_spec(name)}
    versions = ", ".join(f"{title} {importlib.metadata.version(name)}" for name, title in installed.items())
    return f"Hardware: {describe_hardware()}.\nVersions: Python {platform.python_version()}, {versions}."


def _suffix() -> str:
    """An accelerator's figures have files of their own."""
    device = jax.devices()[0]
    return "" if device.platform == "cpu" else "-" + re.sub(r"\W+", "-", device.device_kind.lower())


def results_path() -> Path:
    return ROOT / "output" / "benchmarks" / f"jax-{jax.__version__}{_suffix()}.json"


def _load() -> dict[str, Any]:
    return json.loads(results_path().read_text()) if results_path().exists() else {}


def save(name: str, report: Report, setting: str) -> None:
    """Replace one workload's results and keep the others."""
    results = _load() | {name: {"setting": setting, **dataclasses.asdict(report)}}
    results_path().parent.mkdir(parents=True, exist_ok=True)
    results_path().write_text(json.dumps(results, indent=1, default=float))


def record(order: Sequence[str]) -> list[Path]:
    """Write the saved results of this hardware and these versions into their page.

    If that is every workload, the page and its chart are made anew. Otherwise the other sections stay, and
    each new one says where it ran.
    """
    from benchmarks.harness.chart import draw_chart  # only recording needs Matplotlib

    results, setting = _load(), describe_setting()
    current = [name for name in order if results.get(name, {}).get("setting") == setting]
    reports = {name: Report.from_json(results[name]) for name in current}

    series = ".".join(jax.__version__.split(".")[:2])
    folder = ROOT / "docs" / "benchmarks"
    folder.mkdir(parents=True, exist_ok=True)
    page, chart = (folder / f"jax-{series}{_suffix()}.{kind}" for kind in ("md", "png"))
    anew = len(current) == len(order) or not page.exists()
    if anew:
        introduction, sections = INTRODUCTION.format(series=series, setting=setting, chart=chart.name), {}
    else:
        introduction, *old = re.split(r"\n\n(?=## )", page.read_text(encoding="utf-8").rstrip())
        sections = {section.split("`")[1]: section for section in old}
    for name, report in reports.items():
        sections[name] = render.as_markdown(name, report)
        if setting not in introduction:
            sections[name] += f"\n\nThis section has a setting of its own. {setting}"
    kept = [sections[name] for name in order if name in sections]
    page.write_text("\n\n".join([introduction, *kept]) + "\n", encoding="utf-8")
    if not anew:
        return [page]
    speedups = [speedup for report in reports.values() for speedup in report.speedups]
    draw_chart(speedups, f"JAX {jax.__version__}; {describe_hardware()}", chart)
    return [page, chart]
