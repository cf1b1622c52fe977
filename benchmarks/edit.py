"""Editing a model in a notebook: every fit is of a function that the process has not seen."""

import dataclasses
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import lmfit
import numpy as np

import optcompile as oc
from benchmarks.harness.report import Report, Table, Target, duration, timing_table
from benchmarks.harness.timing import OURS, Timing, in_new_process, selected, speedup

PROCESSES = 2
AUTO, ALWAYS, LMFIT = f'{OURS}, "auto"', f'Compiled, "always", {OURS}', "lmfit"
AGREEMENT = 0.01  # of a standard error, for the values and for the errors themselves

X = np.linspace(0, 10, 1000)
NOISE = 0.05


def gaussian(z: Any, xp: Any) -> Any:
    return xp.exp(-0.5 * z**2)


def lorentzian(z: Any, xp: Any) -> Any:
    return 1 / (1 + z**2)


@dataclasses.dataclass(frozen=True)
class Version:
    """The state of the notebook's cell."""

    start: dict[str, float]
    shape: Callable[[Any, Any], Any] = gaussian
    pivot: float = 5.0  # of a sloping background
    lower: dict[str, float] = dataclasses.field(default_factory=dict)
    fixed: tuple[str, ...] = ()
    tied: dict[str, str] = dataclasses.field(default_factory=dict)  # each equals the other unknown
    points: slice = dataclasses.field(default_factory=lambda: slice(None))
    loss: str = "linear"

    def model(self, u: Any, x: Any, xp: Any = jnp) -> Any:
        curve = u["background"]
        if "slope" in u:
            curve = curve + u["slope"] * (x - self.pivot)
        for peak in "12" if "height2" in u else "1":
            curve = curve + u[f"height{peak}"] * self.shape((x - u[f"centre{peak}"]) / u[f"width{peak}"], xp)
        return curve


TRUTH = {
    "height1": 5.0,
    "centre1": 4.0,
    "width1": 0.4,
    "height2": 1.5,
    "centre2": 6.5,
    "width2": 0.4,
    "background": 1.0,
    "slope": 0.03,
}
Y = Version(TRUTH, lorentzian).model(TRUTH, X, np) + np.random.default_rng(0).normal(0, NOISE, X.size)


def versions() -> Iterator[tuple[str, Version]]:
    """The first fit, and then each edit on top of those before it."""
    first = {"height1": 4.0, "centre1": 4.2, "width1": 0.5, "background": 0.5}
    second = first | {"height2": 1.0, "centre2": 6.3, "width2": 0.5}
    edits: dict[str, dict[str, Any]] = {
        "The first fit": {},
        "Add a peak": {"start": second},
        "Change the shape": {"shape": lorentzian},
        "Change the background": {"start": second | {"slope": 0.01}},
        "Add bounds": {"lower": {"width1": 0.0, "width2": 0.0}},
        "Fix an unknown": {"fixed": ("slope",)},
        "Tie one": {"tied": {"width2": "width1"}},
        "Crop x": {"points": slice(100, 900)},
        "Change the loss": {"loss": "soft_l1"},
        "Change a constant": {"pivot": 4.5},
    }
    version = Version(first)
    for name, changes in edits.items():
        version = dataclasses.replace(version, **changes)
        yield name, version


def ours(version: Version, mode: str) -> list[list[float]]:
    problem = oc.CurveFitProblem(
        version.model,
        version.start,
        X[version.points],
        Y[version.points],
        lb=version.lower or None,
        fixed=list(version.fixed) or None,
        tied={name: lambda u, other=other: u[other] for name, other in version.tied.items()} or None,
        loss=version.loss,
    )
    sol = oc.solve(problem, compile=mode)
    errors = oc.uncertainty(problem, sol, compile=mode)
    return [[float(sol.u[name]), float(errors.stderr[name])] for name in version.start]


def theirs(version: Version) -> list[list[float]]:
    """MINPACK, which is lmfit's quickest, has no robust loss."""
    parameters = lmfit.create_params(**version.start)
    for name, bound in version.lower.items():
        parameters[name].set(min=bound)
    for name in version.fixed:
        parameters[name].set(vary=False)
    for name, other in version.tied.items():
        parameters[name].set(expr=other)
    x, y = X[version.points], Y[version.points]
    method = {} if version.loss == "linear" else {"method": "least_squares", "loss": version.loss}
    found = lmfit.minimize(lambda u: version.model(u.valuesdict(), x, np) - y, parameters, **method).params
    return [[found[name].value, found[name].stderr or 0.0] for name in version.start]


def session(contender: str) -> list[dict[str, Any]]:
    """Runs in a process of its own."""
    jax.devices()
    fits = []
    for _, version in versions():
        start = time.perf_counter()
        answer = theirs(version) if contender == LMFIT else ours(version, contender.split('"')[1])
        fits.append({"seconds": time.perf_counter() - start, "answer": answer})
    return fits


def disagreement(fits: list[dict[str, Any]]) -> float:
    """The most by which a value or an error differs from lmfit's, in standard errors."""
    worst = 0.0
    for fit, (_, version) in zip(fits, versions(), strict=True):
        found, expected = np.array(fit["answer"]), np.array(theirs(version))
        free = expected[:, 1] > 0
        worst = max(worst, np.max(np.abs(found - expected)[free] / expected[free, 1:]))
    return worst


def run(only: str) -> Report:
    names = [name for name in (AUTO, ALWAYS, LMFIT) if selected(name, only)]
    runs: dict[str, list[Any]] = {name: [] for name in names}
    for _ in range(PROCESSES):
        for name in names:
            runs[name].append(in_new_process(__name__, "session", name))

    timings, each = {}, {}
    for name in names:
        fits = min(runs[name], key=lambda fits: sum(fit["seconds"] for fit in fits[1:]))
        each[name] = [fit["seconds"] for fit in fits]
        worst = disagreement(fits)
        timings[name] = Timing(
            sum(each[name][1:]), bool(worst < AGREEMENT), f"within {worst:.1g} errors of lmfit's"
        )
    rows = [
        [edit, *(duration(each[name][turn]) for name in names)] for turn, (edit, _) in enumerate(versions())
    ]
    return Report(
        "In one process with no cache on disk, a spectrum of 1,000 points is fitted, with error bars, and "
        "again after each of nine edits. Each time runs from building the problem to the standard errors. "
        f"The best of {PROCESSES} processes.",
        [timing_table("The nine edits together", timings), Table("Each fit", ["Edit", *names], rows)],
        [Target('Speed of "auto" over "always"', speedup(timings, ALWAYS), "at least", 7)],
    )
