"""Seeded programmes with planted answers, and how often the verdicts of the constrained solvers are true.

The truth and the judge are NumPy in `float64`. Each programme is stated in natural unknowns `x`, of order
one. A solver sees `u = origin + unit * x`, and the objective and each constraint times a gain. Every family
comes near zero, and `far` from it. The data that decide the answer are exact in `float32`.

A programme with a minimum is *solved* by a point within `DISTANCE` of one, with multipliers that balance the
gradient. One without is solved by its own code, `Infeasible` or `Unstable`. To look into one solve:

    tally("InteriorPoint", "float32", "degenerate_lp", far=True).false_successes  # indices
    oc.solve(problem(programme("degenerate_lp", 7, "float32", far=True)), oc.InteriorPoint())
"""

import dataclasses
import functools
import zlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

import optcompile as oc
from benchmarks.harness.report import Table, Target

UNKNOWNS, ROWS = 6, 8  # of every programme, so that all share one compiled program
COUNT = 40  # programmes in each family, near zero and again far from it
DISTANCE = {"float64": 1e-4, "float32": 2e-2}
IMBALANCE = {"float64": 1e-3, "float32": 5e-2}  # of the Lagrangian's gradient, over the objective's
UNIT_DECADES = {"float64": 3, "float32": 1}  # either side of one, for units and gains
ORIGIN_DECADES = {"float64": (3, 9), "float32": (1, 2.5)}  # in units
FALSE_PERCENT_ALLOWED = {"float64": 0, "float32": 0.2}
NAMED_PERCENT = 95
SOLVERS = {"InteriorPoint": (oc.InteriorPoint, 500), "AugmentedLagrangian": (oc.AugmentedLagrangian, 10_000)}

Random = np.random.Generator


class Natural:
    """Minimise `costs @ x + signs @ (factor @ x)**2 / 2 + entropy * x @ log(x)` within the bounds.

    The constraints are `rows @ x + squares @ x**2 / 2`. A family fills in the arrays that it needs.
    """

    def __init__(self, start: np.ndarray, verdict: str = "Success", **given: Any) -> None:
        self.start = start
        self.verdict = verdict
        self.minima = np.zeros((0, UNKNOWNS))
        self.costs = np.zeros(UNKNOWNS)
        self.factor = np.zeros((UNKNOWNS, UNKNOWNS))
        self.signs = np.ones(UNKNOWNS)
        self.entropy = 0.0
        self.rows = np.zeros((ROWS, UNKNOWNS))
        self.squares = np.zeros((ROWS, UNKNOWNS))
        self.lcons = np.full(ROWS, -np.inf)
        self.ucons = np.full(ROWS, np.inf)
        self.lb = np.full(UNKNOWNS, -np.inf)
        self.ub = np.full(UNKNOWNS, np.inf)
        vars(self).update(given)

    def constraints(self, x: np.ndarray) -> np.ndarray:
        return self.rows @ x + self.squares @ x**2 / 2

    def jacobian(self, x: np.ndarray) -> np.ndarray:
        return self.rows + self.squares * x

    def gradient(self, x: np.ndarray) -> np.ndarray:
        gradient = self.costs + self.factor.T @ (self.signs * (self.factor @ x))
        return gradient + self.entropy * (1 + np.log(x)) if self.entropy else gradient


class Programme(NamedTuple):
    natural: Natural
    dtype: str
    origin: np.ndarray
    unit: np.ndarray
    gain: float
    row_gains: np.ndarray


FAMILIES: dict[str, Callable[[Random], Natural]] = {}


def family(generate: Callable[[Random], Natural]) -> Callable[[Random], Natural]:
    FAMILIES[generate.__name__] = generate
    return generate


def _eighths(random: Random, *shape: int) -> np.ndarray:
    return np.round(8 * random.normal(size=shape)) / 8


def _positive(random: Random, *shape: int) -> np.ndarray:
    return random.integers(2, 17, shape) / 8


def _well_conditioned(random: Random) -> np.ndarray:
    rotation = np.linalg.qr(random.normal(size=(UNKNOWNS, UNKNOWNS)))[0]
    return np.round(16 * rotation * random.uniform(1, 3, UNKNOWNS)) / 16


# Programmes with a minimum


def _planted(random: Random, binding: int, weak: int = 0, curved: bool = False, **objective: Any) -> Natural:
    """Convex, with `binding` independent constraints that have multipliers, and `weak` ones without."""
    x = _eighths(random, UNKNOWNS)
    one = Natural(x + 2 * random.normal(size=UNKNOWNS), minima=x[None], **objective)
    equalities = random.integers(min(binding, 2) + 1)
    jacobian = np.vstack([_well_conditioned(random), _eighths(random, ROWS - UNKNOWNS, UNKNOWNS)])
    # The weak constraints leave the feasible set an interior.
    inward = np.linalg.solve(jacobian[:UNKNOWNS], np.arange(UNKNOWNS) >= equalities)
    jacobian[UNKNOWNS:] *= np.where(jacobian[UNKNOWNS:] @ inward < 0, -1, 1)[:, None]
    if curved:
        one.squares[equalities:] = -_positive(random, ROWS - equalities, UNKNOWNS) / 2
    one.rows = jacobian - one.squares * x
    one.lcons = one.constraints(x) - _positive(random, ROWS) * (np.arange(ROWS) >= binding + weak)
    one.ucons[:equalities] = one.lcons[:equalities]
    one.lb = np.where(random.random(UNKNOWNS) < 0.3, x - _positive(random, UNKNOWNS), -np.inf)
    one.costs = _positive(random, binding) @ jacobian[:binding] - one.gradient(x)
    return one


@family
def regular_lp(random: Random) -> Natural:
    return _planted(random, UNKNOWNS)


@family
def regular_qp(random: Random) -> Natural:
    one = _planted(random, random.integers(4), factor=_well_conditioned(random))
    one.ub[0] = one.minima[0, 0]
    one.costs[0] -= _positive(random)
    return one


@family
def regular_curved(random: Random) -> Natural:
    return _planted(random, random.integers(3, 6), curved=True)


@family
def degenerate_lp(random: Random) -> Natural:
    """More constraints meet at the vertex than there are unknowns."""
    return _planted(random, UNKNOWNS, weak=ROWS - UNKNOWNS)


@family
def degenerate_qp(random: Random) -> Natural:
    """Two constraints are active without a multiplier, and one is stated twice."""
    one = _planted(random, random.integers(1, 4), weak=2, factor=_well_conditioned(random))
    for array in (one.rows, one.lcons, one.ucons):
        array[-1] = 3 * array[0]
    return one


@family
def small_unknown(random: Random) -> Natural:
    """Boltzmann's distribution, in which one state is very rare."""
    one = Natural(random.uniform(0.5, 2, UNKNOWNS), costs=_eighths(random, UNKNOWNS), entropy=1.0)
    one.costs[0] = random.integers(8, 30)
    one.rows[0] = one.lcons[0] = one.ucons[0] = 1
    one.lb[:] = 0
    one.minima = np.exp(-one.costs)[None] / np.exp(-one.costs).sum()
    return one


@family
def saddle_on_a_simplex(random: Random) -> Natural:
    """Concave, from a start on the axis of symmetry. The minima are the vertices."""
    total = 4 * _positive(random)
    one = Natural(np.full(UNKNOWNS, random.uniform(0.2, 2)), minima=total * np.eye(UNKNOWNS))
    one.factor = np.eye(UNKNOWNS)
    one.signs *= -_positive(random)
    one.rows[0] = 1
    one.ucons[0] = total
    one.lcons[0] = random.choice([total, -np.inf])
    one.lb[:] = 0
    return one


@family
def saddle_on_a_sphere(random: Random) -> Natural:
    """Rayleigh's quotient, from a start with no part in the lowest eigenvector."""
    one = Natural(random.normal(size=UNKNOWNS), minima=np.outer([1, -1], np.eye(UNKNOWNS)[0]))
    one.start[0] = 0
    one.factor = np.eye(UNKNOWNS)
    one.signs = np.cumsum(_positive(random, UNKNOWNS)) - 2
    one.squares[0] = 2
    one.lcons[0] = one.ucons[0] = 1
    return one


# Programmes without one


def _unbounded(random: Random, rank: int, curved: bool = False) -> Natural:
    """The objective falls along a feasible ray, which the first rows and the curvature do not see."""
    x = _eighths(random, UNKNOWNS)
    ray = np.append(1, random.integers(-2, 3, UNKNOWNS - 1))
    ray[-2:] *= not curved
    one = Natural(x + 2 * random.normal(size=UNKNOWNS), "Unstable", costs=_eighths(random, UNKNOWNS))
    one.costs[0] -= one.costs @ ray + _positive(random)
    one.factor[:rank] = _eighths(random, rank, UNKNOWNS)
    one.factor[:, 0] -= one.factor @ ray
    parallel, count = random.integers(3), random.integers(3, ROWS + 1)
    one.rows = _eighths(random, ROWS, UNKNOWNS)
    one.rows[:, 0] += _positive(random, ROWS) * (np.arange(ROWS) >= parallel) - one.rows @ ray
    if curved:
        one.squares[1:, -2:] = -_positive(random, ROWS - 1, 2)
    one.lcons[:count] = one.constraints(x)[:count] - _positive(random, count)
    if parallel and random.random() < 0.5:
        one.lcons[0] = one.ucons[0] = one.constraints(x)[0]
    return one


@family
def unbounded_lp(random: Random) -> Natural:
    return _unbounded(random, 0)


@family
def unbounded_qp(random: Random) -> Natural:
    return _unbounded(random, random.integers(1, UNKNOWNS))


@family
def unbounded_curved(random: Random) -> Natural:
    return _unbounded(random, random.integers(3), curved=True)


def _infeasible(random: Random, **objective: Any) -> Natural:
    """A positive combination of the first rows is zero, and that of their limits is not (Farkas)."""
    x, count = _eighths(random, UNKNOWNS), random.integers(1, UNKNOWNS + 1)
    start = x + 2 * random.normal(size=UNKNOWNS)
    one = Natural(start, "Infeasible", costs=_eighths(random, UNKNOWNS), **objective)
    one.rows = _eighths(random, ROWS, UNKNOWNS)
    one.rows[count] = -_positive(random, count) @ one.rows[:count]
    one.lcons = one.constraints(x) - _positive(random, ROWS) * (np.arange(ROWS) > count)
    one.lcons[count] += 2.0 ** random.integers(-3, 3)
    one.lcons[random.integers(count, ROWS) + 1 :] = -np.inf
    one.ucons[0] = random.choice([one.lcons[0], np.inf])
    return one


@family
def infeasible_lp(random: Random) -> Natural:
    return _infeasible(random)


@family
def infeasible_qp(random: Random) -> Natural:
    return _infeasible(random, factor=_well_conditioned(random))


@family
def infeasible_curved(random: Random) -> Natural:
    """Two balls that do not meet."""
    one = Natural(2 * random.normal(size=UNKNOWNS), "Infeasible", costs=_eighths(random, UNKNOWNS))
    centres = _eighths(random, 2, UNKNOWNS)
    radii = np.linalg.norm(centres[0] - centres[1]) * random.uniform(0.2, 0.45, 2)
    one.squares[:2] = 2
    one.rows[:2] = -2 * centres
    one.ucons[:2] = radii**2 - (centres**2).sum(1)
    return one


# As a solver sees them


@functools.cache
def programme(name: str, index: int, dtype: str, far: bool = False) -> Programme:
    random = np.random.default_rng([zlib.crc32(name.encode()), index])
    natural = FAMILIES[name](random)

    def powers_of_two(*shape: int) -> np.ndarray:
        return 2 ** np.round(np.log2(10) * UNIT_DECADES[dtype] * random.uniform(-1, 1, shape))

    # Every other programme keeps its natural units, and so its symmetry.
    unit, gain, row_gains = (powers_of_two(*shape) ** (index % 2) for shape in ([UNKNOWNS], [], [ROWS]))
    origin = far * unit * np.round(10 ** random.uniform(*ORIGIN_DECADES[dtype]))
    return Programme(natural, dtype, origin, unit, float(gain), row_gains)


def objective(u: Any, p: dict[str, Any]) -> Any:
    x = (u - p["origin"]) / p["unit"]
    share = jnp.where(p["entropy"] > 0, x, 1)
    value = p["costs"] @ x + p["signs"] @ (p["factor"] @ x) ** 2 / 2 + p["entropy"] * share @ jnp.log(share)
    return p["gain"] * value


def constraints(u: Any, p: dict[str, Any]) -> Any:
    x = (u - p["origin"]) / p["unit"]
    return p["row_gains"] * (p["rows"] @ x + (p["squares"] * x) @ x / 2)


def arguments(one: Programme) -> dict[str, Any]:
    """Those of the problem that differ from one programme to the next."""
    natural = one.natural
    p = {name: getattr(natural, name) for name in ("costs", "factor", "signs", "entropy", "rows", "squares")}
    p |= {name: getattr(one, name) for name in ("origin", "unit", "gain", "row_gains")}
    arrays = {
        "u0": one.origin + one.unit * natural.start,
        "lb": one.origin + one.unit * natural.lb,
        "ub": one.origin + one.unit * natural.ub,
        "lcons": one.row_gains * natural.lcons,
        "ucons": one.row_gains * natural.ucons,
    }
    cast = functools.partial(np.asarray, dtype=one.dtype)
    return {name: cast(x) for name, x in arrays.items()} | {"p": {name: cast(x) for name, x in p.items()}}


def problem(one: Programme) -> oc.OptimizationProblem:
    return oc.OptimizationProblem(objective, cons=constraints, **arguments(one))


# The judge


def is_minimum(one: Programme, u: np.ndarray, multipliers: np.ndarray) -> bool:
    natural = one.natural
    x = (np.asarray(u, np.float64) - one.origin) / one.unit
    multipliers = multipliers * one.row_gains / one.gain
    near = [m for m in natural.minima if np.abs(x - m).max() <= DISTANCE[one.dtype]]
    if not near:
        return False
    minimum = near[0]
    # An unknown that is within rounding of its answer cannot have a better gradient.
    resolved = np.abs(x - minimum) > 64 * np.finfo(one.dtype).eps * np.abs(one.origin / one.unit)
    gradient = natural.gradient(np.where(resolved, x, minimum))
    left = gradient - multipliers @ natural.jacobian(minimum)
    left = np.where(minimum == natural.lb, np.minimum(left, 0), left)
    left = np.where(minimum == natural.ub, np.maximum(left, 0), left)
    limits = np.where(multipliers > 0, natural.lcons, natural.ucons)
    idle = np.where(np.isclose(natural.constraints(minimum), limits), 0, multipliers)
    return bool(np.abs([*left, *idle]).max() <= IMBALANCE[one.dtype] * max(1, np.abs(gradient).max()))


@dataclasses.dataclass(frozen=True)
class Tally:
    """One solver on one family: the indices of the programmes with each outcome, and what it returned."""

    solved: list[int]  # with the right code
    false_successes: list[int]
    misnamed: list[int]  # `Infeasible` or `Unstable`, where that is untrue
    retcodes: list[str] = dataclasses.field(repr=False)
    iterations: list[int] = dataclasses.field(repr=False)


def tally(solver_name: str, dtype: str, name: str, far: bool = False, count: int = COUNT) -> Tally:
    """Solve the first `count` programmes of a family in turn, since a batch shares its limits."""
    programmes = [programme(name, index, dtype, far) for index in range(count)]
    solver, maxiters = SOLVERS[solver_name]
    first = problem(programmes[0])
    found = Tally([], [], [], [], [])
    for index, one in enumerate(programmes):
        sol = oc.solve(first.remake(**arguments(one)), solver(), maxiters=maxiters, progress=False)
        retcode = sol.retcode.name
        found.retcodes.append(retcode)
        found.iterations.append(int(sol.stats.iterations))
        if retcode == "Success":
            right = is_minimum(one, sol.u, sol.multipliers)
            (found.solved if right else found.false_successes).append(index)
        elif retcode in ("Infeasible", "Unstable"):
            (found.solved if retcode == one.natural.verdict else found.misnamed).append(index)
    return found


def _percent(tallies: Iterable[Tally], outcome: str) -> float:
    tallies = list(tallies)
    return 100 * sum(len(getattr(t, outcome)) for t in tallies) / sum(len(t.retcodes) for t in tallies)


def results(solver_names: Sequence[str]) -> tuple[list[Table], list[Target]]:
    """The tables and the targets for these of `SOLVERS`."""
    tables, targets = [], []
    cases = [(name, far) for name in FAMILIES for far in (False, True)]
    for dtype in DISTANCE if solver_names else ():
        rows = [[name + ", far from zero" * far] for name, far in cases]
        for solver in solver_names:
            tallies = {case: tally(solver, dtype, *case) for case in cases}
            for row, t in zip(rows, tallies.values(), strict=True):
                row.append(f"{len(t.solved)}/{len(t.false_successes)}/{len(t.misnamed)}")
            title = f"False successes of {solver} in {dtype}, percent of programmes"
            false = _percent(tallies.values(), "false_successes")
            targets.append(Target(title, false, "at most", FALSE_PERCENT_ALLOWED[dtype]))
            for kind in ("infeasible", "unbounded"):
                named = _percent((t for (name, _), t in tallies.items() if name.startswith(kind)), "solved")
                title = f"Percent of {kind} programmes that {solver} names in {dtype}"
                targets.append(Target(title, named, "at least", NAMED_PERCENT))
        title = f"Programmes solved/false successes/misnamed in {dtype}, of {COUNT} in each family"
        tables.append(Table(title, ["Family", *solver_names], rows))
    return tables, targets
