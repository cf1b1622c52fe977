"""How often `Success` is true, and how often it is withheld, on problems with known answers.

`verdict_problems` has the families and the rule for "solved". To look into one solver:

    tally("LBFGS", "float32", ["raw_logistic"], 40)["raw_logistic"].false_successes  # indices
    problem, solver, options = reproduce("LBFGS", "float32", "raw_logistic", 7)
"""

import dataclasses
import functools
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.optimize

import optcompile as oc
from benchmarks import verdict_programmes
from benchmarks.harness.report import Report, Table, Target
from benchmarks.harness.timing import OURS, selected
from benchmarks.verdict_problems import (
    DISTANCE,
    FAMILIES,
    LARGE,
    SMALL,
    Case,
    Family,
    case,
    local_minimum,
    solved,
)

COUNT = 120  # problems in each family
SCIPY_COUNT = 30  # its loops run in Python, and would take most of the time
DTYPES = ("float64", "float32")
FALSE_PERCENT_ALLOWED = {"float64": 0, "float32": 0.2}
MAXITERS = 3000
SCIPY_CALLS = 5000  # of a function or a derivative; the inner loop of trust-ncg has no limit of its own

SOLVERS: dict[str, Callable[[], Any]] = {
    "LBFGS": oc.LBFGS,
    "BFGS": oc.BFGS,
    "TrustRegionNewton": oc.TrustRegionNewton,
    "LevenbergMarquardt": oc.LevenbergMarquardt,
    "Adam": functools.partial(oc.Adam, 0.03),
    "GradientDescent": functools.partial(oc.GradientDescent, 0.005),
    "NelderMead": oc.NelderMead,
    "CMAES": oc.CMAES,
}
SCIPY = ("SciPy L-BFGS-B", "SciPy BFGS", "SciPy trust-ncg", "SciPy least_squares", "SciPy Nelder-Mead")
LEAST_SQUARES = ("LevenbergMarquardt", "SciPy least_squares")
DIRECT_SEARCHES = ("NelderMead", "CMAES", "SciPy Nelder-Mead")
ROOT_FINDERS = ("LevenbergMarquardt", "LBFGS")
LIMITED_MEMORY = ("LBFGS", "SciPy L-BFGS-B")
WITHOUT_BOUNDS = ("SciPy BFGS", "SciPy trust-ncg")


@dataclasses.dataclass(frozen=True)
class Tally:
    """One solver on one family: the indices of the problems with each outcome, and what it returned."""

    solved: list[int]
    elsewhere: list[int]  # Success at another local minimum, which is neither solved nor false
    false_successes: list[int]
    false_failures: list[int]
    u: np.ndarray = dataclasses.field(repr=False)
    retcodes: list[str] = dataclasses.field(repr=False)

    @property
    def count(self) -> int:
        return len(self.retcodes)


def takes(solver_name: str, family: Family) -> bool:
    return not (
        (solver_name in LEAST_SQUARES and not family.least_squares)
        or (solver_name in DIRECT_SEARCHES and family.unknowns > SMALL)
        or (solver_name not in ROOT_FINDERS and family.root)
        or (solver_name not in LIMITED_MEMORY and family.unknowns > LARGE)
        or (solver_name in WITHOUT_BOUNDS and family.bounded)
    )


class SharedObjective:
    """One objective for all families of a size, so that they share a program.

    Its `p` is the index of a function, and that function's data flattened and padded to one length.
    """

    def __init__(self, unknowns: int, residuals: bool):
        members = [f for f in FAMILIES.values() if f.unknowns == unknowns and f.least_squares >= residuals]
        self.families = list({f.function: f for f in members}.values())
        self.examples = [case(f.name, 0, "float64") for f in self.families]
        self.length = max(sum(array.size for array in example.data) for example in self.examples)
        pairs = list(zip(self.families, self.examples, strict=True))
        self.rows = max(np.size(f.function(np, c.u0, *c.data)) for f, c in pairs) if residuals else None
        self.branches = [functools.partial(self._evaluate, *pair) for pair in pairs]

    def _evaluate(self, family: Family, example: Case, u: jax.Array, flat: jax.Array) -> jax.Array:
        pieces = jnp.split(flat, np.cumsum([array.size for array in example.data]))
        data = [piece.reshape(array.shape) for piece, array in zip(pieces, example.data, strict=False)]
        if self.rows is None:
            return family.value(jnp, u, data)
        residuals = family.function(jnp, u, *data)
        return jnp.pad(residuals, (0, self.rows - residuals.size))

    def evaluate(self, u: jax.Array, p: tuple[jax.Array, jax.Array]) -> jax.Array:
        return jax.lax.switch(p[0], self.branches, u, p[1])

    def pack(self, family: Family, cases: Sequence[Case]) -> tuple[np.ndarray, np.ndarray]:
        branch = [f.function for f in self.families].index(family.function)
        flat = np.array([np.concatenate([array.ravel() for array in c.data]) for c in cases], cases[0].dtype)
        return np.full(len(cases), branch, np.int32), np.pad(flat, [(0, 0), (0, self.length - flat.shape[1])])


shared_objective = functools.cache(SharedObjective)


def reproduce(solver_name: str, dtype: str, name: str, index: int) -> tuple[Any, Any, dict[str, int]]:
    """The problem, the solver and the options of one of our solves, to pass to `oc.solve`."""
    family, one = FAMILIES[name], case(name, index, dtype)
    residuals = solver_name in LEAST_SQUARES or family.root
    objective = shared_objective(family.unknowns, residuals)
    p = tuple(stack[0] for stack in objective.pack(family, [one]))
    kind = oc.LeastSquaresProblem if residuals else oc.OptimizationProblem
    kind = oc.NonlinearProblem if family.root else kind
    bounds = {"lb": np.asarray(one.lb, dtype), "ub": np.asarray(one.ub, dtype)} if family.bounded else {}
    problem = kind(objective.evaluate, one.u0.astype(dtype), p, **bounds)
    # An iteration of CMA-ES is a whole population.
    return (
        problem,
        SOLVERS[solver_name](),
        {"maxiters": MAXITERS // 3 if solver_name == "CMAES" else MAXITERS},
    )


def run_ours(solver_name: str, family: Family, cases: Sequence[Case]) -> tuple[np.ndarray, list[str]]:
    dtype = cases[0].dtype
    problem, solver, options = reproduce(solver_name, dtype, family.name, 0)
    p = shared_objective(family.unknowns, solver_name in LEAST_SQUARES or family.root).pack(family, cases)
    varying = ("u0", "lb", "ub") if family.bounded else ("u0",)
    stacks = {field: np.array([getattr(c, field) for c in cases], dtype) for field in varying}
    sol = oc.solve_batch(problem, solver, p=p, **stacks, **options)
    return np.asarray(sol.u), [oc.ReturnCode(int(code)).name for code in sol.retcode]


@functools.cache
def jitted(family: Family) -> dict[str, Callable[..., Any]]:
    def value(u: jax.Array, data: Any) -> jax.Array:
        return family.value(jnp, u, data)

    def residuals(u: jax.Array, data: Any) -> jax.Array:
        return family.function(jnp, u, *data)

    functions = {
        "value": value,
        "value and gradient": lambda u, data: jnp.append(*jax.value_and_grad(value)(u, data)),
        "product": lambda u, v, data: jax.jvp(lambda u: jax.grad(value)(u, data), (u,), (v,))[1],
        "residuals": residuals,
        "jacobian": jax.jacfwd(residuals),
    }
    return {name: jax.jit(function) for name, function in functions.items()}


def scipy_solve(method: str, family: Family, one: Case) -> tuple[np.ndarray, str]:
    data, calls = jax.device_put([array.astype(one.dtype) for array in one.data]), iter(range(SCIPY_CALLS))

    def call(name: str, *vectors: np.ndarray) -> np.ndarray:
        if next(calls, None) is None:
            raise TimeoutError
        return np.array(jitted(family)[name](*(v.astype(one.dtype) for v in vectors), data), np.float64)

    def value_and_gradient(u: np.ndarray) -> tuple[float, np.ndarray]:
        both = call("value and gradient", u)
        return both[0], both[1:]

    bounds = {"bounds": scipy.optimize.Bounds(one.lb, one.ub)} if family.bounded else {}
    try:
        if method == "least_squares":
            residuals, jacobian = (functools.partial(call, name) for name in ("residuals", "jacobian"))
            result = scipy.optimize.least_squares(residuals, one.u0, jacobian, **bounds)
        elif method == "Nelder-Mead":
            result = scipy.optimize.minimize(
                functools.partial(call, "value"), one.u0, method=method, **bounds
            )
        else:
            hessp = functools.partial(call, "product") if method == "trust-ncg" else None
            result = scipy.optimize.minimize(
                value_and_gradient, one.u0, method=method, jac=True, hessp=hessp, **bounds
            )
    except (TimeoutError, ValueError) as error:  # SciPy raises the second on meeting NaN
        return one.u0, type(error).__name__
    return result.x, "Success" if result.success else str(result.message)


def run_scipy(solver_name: str, family: Family, cases: Sequence[Case]) -> tuple[np.ndarray, list[str]]:
    with jax.enable_x64(True), np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
        results = [scipy_solve(solver_name.removeprefix("SciPy "), family, one) for one in cases]
    return np.array([u for u, _ in results]), [retcode for _, retcode in results]


def judge(family: Family, cases: Sequence[Case], points: np.ndarray, retcodes: list[str]) -> Tally:
    found = Tally([], [], [], [], points, retcodes)
    for index, (one, u, retcode) in enumerate(zip(cases, points, retcodes, strict=True)):
        if solved(family, one, u):
            found.solved.append(index)
            if retcode != "Success":
                found.false_failures.append(index)
        elif retcode == "Success":
            (found.elsewhere if local_minimum(family, one, u) else found.false_successes).append(index)
    return found


def tally(
    solver_name: str, dtype: Any, families: Iterable[str] | None = None, count: int = COUNT
) -> dict[str, Tally]:
    """Run a solver of `SOLVERS` or `SCIPY` on the first `count` problems of each family that it takes."""
    tallies = {}
    for name in FAMILIES if families is None else families:
        family = FAMILIES[name]
        if takes(solver_name, family):
            cases = [case(name, index, np.dtype(dtype).name) for index in range(count)]
            solve = run_scipy if solver_name in SCIPY else run_ours
            tallies[name] = judge(family, cases, *solve(solver_name, family, cases))
    return tallies


HEADER = ["Problems", "Solved", "Success elsewhere", "False successes", "False failures"]


def totals(tallies: Iterable[Tally]) -> list[int]:
    """The counts under `HEADER`."""
    rows = [
        [t.count, *map(len, (t.solved, t.elsewhere, t.false_successes, t.false_failures))] for t in tallies
    ]
    return [sum(column) for column in zip(*rows, strict=True)]


def summary_table(dtype: str, results: dict[str, dict[str, Tally]]) -> Table:
    rows = []
    for name, tallies in results.items():
        problems, *counts = totals(tallies.values())
        rows.append([name, str(problems), *(f"{count} ({count / problems:.1%})" for count in counts)])
    return Table(f"Verdicts in {dtype}", ["Solver", *HEADER], rows)


def family_table(dtype: str, results: dict[str, dict[str, Tally]]) -> Table:
    ours = {name: tallies for name, tallies in results.items() if name in SOLVERS}

    def cell(t: Tally | None) -> str:
        return "-" if t is None else f"{len(t.solved)}/{len(t.false_successes)}/{len(t.false_failures)}"

    rows = [[family, *(cell(tallies.get(family)) for tallies in ours.values())] for family in FAMILIES]
    title = f"Solved/false successes/false failures in {dtype}, by family"
    return Table(title, ["Family", *ours], rows if ours else [])


def targets(dtype: str, results: dict[str, dict[str, Tally]]) -> list[Target]:
    return [
        Target(
            f"False successes of {name} in {dtype}, percent of problems",
            100 * sum(len(t.false_successes) for t in tallies.values()) / totals(tallies.values())[0],
            "at most",
            FALSE_PERCENT_ALLOWED[dtype],
        )
        for name, tallies in results.items()
        if name in SOLVERS
    ]


def run(only: str) -> Report:
    report = Report(
        f"{len(FAMILIES)} families of {COUNT} seeded problems with known answers, at default tolerances. A "
        f"problem is solved if each unknown is within {DISTANCE['float64']:g} of its unit from the answer "
        f"({DISTANCE['float32']:g} in `float32`), or the value is within rounding or noise of the minimum, "
        "as judged by NumPy in `float64`. A false success is `Success` at a point that is neither solved "
        "nor another local minimum, and a false failure is a solved problem without `Success`.",
        notes=[
            f"Our solvers get {MAXITERS:,} iterations, and `CMAES` a third of that. SciPy gets exact jitted "
            f"derivatives and {SCIPY_CALLS:,} calls, and runs in `float64` only, on the first "
            f"{SCIPY_COUNT} problems of each family. Each solver skips the families that it does not take, "
            "and direct searches skip the large ones."
        ],
    )
    ours = [name for name in SOLVERS if selected(f"{OURS} {name}", only)]
    peers = [name for name in SCIPY if selected(name, only)]
    for dtype in DTYPES:
        results = {name: tally(name, dtype) for name in ours}
        if dtype == "float64":
            results |= {name: tally(name, dtype, count=SCIPY_COUNT) for name in peers}
        report.tables += [summary_table(dtype, results), family_table(dtype, results)]
        report.targets += targets(dtype, results)
    constrained = [name for name in verdict_programmes.SOLVERS if selected(f"{OURS} {name}", only)]
    tables, limits = verdict_programmes.results(constrained)
    report.tables += tables
    report.targets += limits
    return report
