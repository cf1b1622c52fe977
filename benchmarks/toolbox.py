"""Each general solver beside its SciPy counterpart, over the catalogue of test problems."""

import dataclasses
import functools
import statistics
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.optimize

import optcompile as oc
from benchmarks.harness import peers
from benchmarks.harness.report import Report, Speedup, Table, Target, duration, figure
from benchmarks.harness.timing import OURS, Call, Contender, Timing, fastest, race, speedup
from optcompile.problems import Case, constrained, unconstrained

ERROR_ALLOWED = 1e-6
SCIPY = "SciPy"
FALSE_SUCCESS = "false success"


@dataclasses.dataclass(frozen=True)
class Match:
    solver: str  # the class's name
    methods: tuple[str, ...]  # SciPy's counterparts; on each problem the faster one counts
    cases: Callable[[], list[Case]]
    speed_wanted: float | None


MATCHES = [
    Match("InteriorPoint", ("SLSQP",), constrained, 3),
    Match("AugmentedLagrangian", ("SLSQP",), constrained, 3),
    Match("BFGS", ("BFGS",), unconstrained, 10),
    Match("TrustRegionNewton", ("trust-ncg", "Newton-CG"), unconstrained, 10),
    Match("NelderMead", ("Nelder-Mead",), unconstrained, 10),
    Match("LBFGS", ("L-BFGS-B",), unconstrained, None),
]


def ours(case: Case, solver_name: str) -> Call:
    problem, solver = case.problem(), getattr(oc, solver_name)()

    def call() -> tuple[np.ndarray, bool]:
        sol = oc.solve(problem, solver)
        return sol.u, sol.success

    return call


def scipy_minimize(case: Case, method: str) -> Call:
    def hessian_product(u: jax.Array, v: jax.Array, p: Any) -> jax.Array:
        return jax.jvp(lambda w: jax.grad(case.objective)(w, p), (u,), (v,))[1]

    uses_gradient = method != "Nelder-Mead"
    f = (peers.value_and_grad_for_scipy if uses_gradient else peers.for_scipy)(case.objective, case.p)
    options: dict[str, Any] = {"method": method, "jac": uses_gradient}
    if method in ("trust-ncg", "Newton-CG"):
        product = peers.for_scipy(hessian_product, case.p)
        options["hessp"] = lambda u, v: product(u, np.asarray(v, float))  # SciPy probes it with integers
    if case.lb is not None or case.ub is not None:
        options["bounds"] = scipy.optimize.Bounds(*box(case))
    if case.cons is not None:
        options["constraints"] = slsqp_constraints(case)

    def call() -> tuple[np.ndarray, bool]:
        result = scipy.optimize.minimize(f, case.u0, **options)
        return result.x, result.success

    return call


def box(case: Case) -> tuple[Any, Any]:
    return -np.inf if case.lb is None else case.lb, np.inf if case.ub is None else case.ub


def slsqp_constraints(case: Case) -> list[dict[str, Any]]:
    """SLSQP's own form, one function for each type, which spares it SciPy's slow conversion."""
    lower, upper = case.lcons, case.ucons
    equal = lower == upper
    above, below = np.isfinite(lower) & ~equal, np.isfinite(upper) & ~equal

    def equalities(u: jax.Array, p: Any) -> jax.Array:
        return case.cons(u, p)[equal] - lower[equal]

    def inequalities(u: jax.Array, p: Any) -> jax.Array:
        values = case.cons(u, p)
        return jnp.concatenate([values[above] - lower[above], upper[below] - values[below]])

    return [
        {"type": kind, "fun": peers.for_scipy(f, case.p), "jac": peers.for_scipy(jax.jacfwd(f), case.p)}
        for kind, f, rows in [("eq", equalities, equal), ("ineq", inequalities, above | below)]
        if rows.any()
    ]


def check(case: Case, answer: tuple[np.ndarray, bool]) -> tuple[bool, str]:
    u, claimed = answer
    lb, ub = box(case)
    excesses = [lb - u, u - ub]
    with jax.enable_x64(True):
        value, values = jax.device_get(evaluator(case)(u, case.p))
    if values is not None:
        excesses += [case.lcons - values, values - case.ucons]
    feasible = all(np.all(excess <= ERROR_ALLOWED) for excess in excesses)
    minima = (case.minimum, *case.other_minima)
    if feasible and any(abs(value - minimum) <= ERROR_ALLOWED * max(1, abs(minimum)) for minimum in minima):
        return True, "solved"
    return False, FALSE_SUCCESS if claimed else "failed"


@functools.cache
def evaluator(case: Case) -> Callable[..., Any]:
    return jax.jit(lambda u, p: (case.objective(u, p), case.cons and case.cons(u, p)))


def play(match: Match, case: Case, only: str) -> dict[str, Timing]:
    contenders = [Contender(f"{OURS} {match.solver}", functools.partial(ours, case, match.solver))]
    for method in match.methods:
        prepare = functools.partial(scipy_minimize, case, method)
        contenders.append(Contender(f"{SCIPY} {method}", prepare, x64=True, rounds=2))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", category=RuntimeWarning, module="scipy")  # overflow at trial points
        return race(contenders, functools.partial(check, case), only, rounds=3)


def add_match(match: Match, results: dict[str, dict[str, Timing]], summary: Table, report: Report) -> None:
    title = f"{match.solver} against {' or '.join(match.methods)}"
    names = list(next(iter(results.values())))
    if not names:
        return
    ratios = {case: speedup(timings, SCIPY) for case, timings in results.items()}
    rows = [
        [
            case,
            *(duration(t.seconds) if t.accurate else t.evidence for t in timings.values()),
            figure(ratios[case]),
        ]
        for case, timings in results.items()
    ]
    report.tables.append(Table(title, ["Problem", *names, "Over ours"], rows))
    if len(names) <= len(match.methods):
        return  # `--only` left a contender out

    mine, theirs = ({case for case in results if fastest(results[case], side)} for side in (OURS, SCIPY))
    speed = statistics.geometric_mean(ratios[case] for case in mine & theirs) if mine & theirs else None
    summary.rows.append([title, str(len(results)), str(len(mine)), str(len(theirs)), figure(speed)])
    report.speedups.append(Speedup(f"toolbox: {match.solver}", speed))
    if match.speed_wanted is not None:
        report.targets.append(
            Target(f"{match.solver}: speed over SciPy", speed, "at least", match.speed_wanted)
        )
    if match.cases is constrained:
        false = sum(timings[names[0]].evidence == FALSE_SUCCESS for timings in results.values())
        report.targets += [
            Target(f"{match.solver}: problems solved, beside SciPy's", len(mine), "at least", len(theirs)),
            Target(f"{match.solver}: false successes", false, "at most", 0),
        ]
    else:
        missed = len(theirs - mine)
        report.targets.append(
            Target(f"{match.solver}: problems that only SciPy solves", missed, "at most", 0)
        )


def run(only: str) -> Report:
    report = Report(
        "Repeated solves at default options on both sides, with SciPy fed jitted values and derivatives. A "
        f"problem is solved if the objective is within {ERROR_ALLOWED:g} of a known minimum (relative, for "
        f"a minimum above 1) and no constraint is violated by more than {ERROR_ALLOWED:g}. A false success "
        "is a report of success short of that. The speed is the geometric mean over the problems that both "
        "sides solve."
    )
    summary = Table("Summary", ["Solvers", "Problems", "We solve", "SciPy solves", "Speed over SciPy"], [])
    for match in MATCHES:
        add_match(match, {case.name: play(match, case, only) for case in match.cases()}, summary, report)
    report.tables.append(summary)
    return report
