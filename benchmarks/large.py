"""L-BFGS and Adam on millions of unknowns, where memory and its traffic set the cost."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import optcompile as oc
from benchmarks import small
from benchmarks.harness import peers
from benchmarks.harness.report import Report, Speedup, Table, Target, timing_table
from benchmarks.harness.timing import OURS, Call, Contender, fastest, race, ratio, selected, speedup
from optcompile.problems import rosenbrock

SIZES = {"10^6": 10**6, "10^7": 10**7}
PEER_SIZE = 10**6
ITERATIONS = 30
PLATEAU = 0.991  # f / n falls from 254 to 0.9899, and from there only by about one unknown's share per step
BOUND_EVERY, BOUND = 10, 0.5  # on the plateau the unknowns are near 0.01, so this lower bound is active

BOUNDED = "With bounds, optcompile"
PASSES = "Two bare passes over the history"

# XLA's best form for each pass differs between devices and versions.
PROJECTIONS = {"matmul": lambda h, v: h @ v, "sum": lambda h, v: jnp.sum(h * v, axis=1)}
COMBINATIONS = {"matmul": lambda h, c: c @ h, "rows": lambda h, c: sum(c[i] * h[i] for i in range(len(c)))}


def check(answer: Any) -> tuple[bool, str]:
    """Judge a peer's `u`, our solution, or the bare passes, which return nothing."""
    if answer is None:
        return True, "-"
    if isinstance(answer, np.ndarray):
        level = small.numpy_rosenbrock(answer)[0] / answer.size
        return bool(level < PLATEAU), f"f / n = {level:.5f}"
    if answer.stats.iterations != ITERATIONS:
        return False, f"stopped after {answer.stats.iterations} iterations"
    active = np.mean(answer.u == BOUND)
    if active:
        return True, f"f / n = {answer.objective / answer.u.size:.5f}, {active:.0%} on a bound"
    return check(answer.u)


def lbfgs_problem(n: int, bounded: bool) -> oc.OptimizationProblem:
    case = rosenbrock(n)
    if bounded:
        lb = np.full(n, -2.0)
        lb[1::BOUND_EVERY] = BOUND
        case = dataclasses.replace(case, lb=lb, ub=np.full(n, 2.0))
    return case.problem()


def ours(n: int, bounded: bool) -> Call:
    problem, solver = lbfgs_problem(n, bounded), oc.LBFGS(peers.MEMORY)
    options = {"maxiters": ITERATIONS, "reltol": 0, "progress": False}
    oc.compile(problem, solver, **options)  # so that the first call counts as a repeat
    return lambda: oc.solve(problem, solver, **options)


def bare_passes(n: int) -> Call:
    rows = 2 * peers.MEMORY
    history = jax.jit(lambda: jnp.sin(jnp.arange(rows)[:, None] + jnp.linspace(0, 1, n)))()

    def in_place(form: Callable[..., jax.Array], operand: jax.Array) -> Call:
        # Writing over the last result spares the pass an allocation that a solver's loop does not make.
        program = jax.jit(lambda _, h, x: form(h, x), donate_argnums=0, keep_unused=True)
        result = jnp.zeros_like(jax.eval_shape(form, history, operand))

        def call() -> None:
            nonlocal result
            result = program(result, history, operand).block_until_ready()

        return call

    def best_of(forms: dict[str, Any], operand: jax.Array) -> Call:
        calls = {name: in_place(form, operand) for name, form in forms.items()}
        entries = [Contender(name, lambda call=call: call, x64=True) for name, call in calls.items()]
        timings = race(entries, check, "", rounds=2)
        return calls[min(timings, key=lambda name: timings[name].seconds)]

    project, combine = best_of(PROJECTIONS, jnp.ones(n)), best_of(COMBINATIONS, jnp.ones(rows))

    def both() -> None:
        project()
        combine()

    return both


def peer_contenders(n: int) -> list[Contender]:
    def jax_peer(solve: peers.Solve) -> Call:
        return small.jax_peer(functools.partial(solve, steps=ITERATIONS), n)(0.0)

    return [
        Contender(
            small.SCIPY, lambda: small.scipy_lbfgsb(n, maxiter=ITERATIONS)(0.0), units=ITERATIONS, rounds=1
        ),
        *(
            Contender(name, functools.partial(jax_peer, solve), x64=True, units=ITERATIONS, rounds=2)
            for name, solve in peers.LBFGS.items()
            if name != "JAXopt, backtracking"  # slower here than its zoom search
        ),
    ]


def measure_time(label: str, n: int, only: str, report: Report) -> None:
    rounds = 3 if n == PEER_SIZE else 1
    contenders = [
        Contender(OURS, functools.partial(ours, n, False), units=ITERATIONS, rounds=rounds),
        Contender(BOUNDED, functools.partial(ours, n, True), units=ITERATIONS, rounds=rounds),
        Contender(PASSES, functools.partial(bare_passes, n), x64=True),
        *(peer_contenders(n) if n == PEER_SIZE else []),
    ]
    timings = race(contenders, check, only, rounds=5)
    report.tables.append(timing_table(f"n = {label}", timings, "Time per iteration"))
    if n == PEER_SIZE:
        over_jax = speedup(timings, *peers.JAX_PEERS)
        report.targets.append(
            Target(f"Speed over the fastest JAX peer, n = {label}", over_jax, "at least", 1.5)
        )
        report.speedups.append(
            Speedup(f"large: L-BFGS, n = {label}", speedup(timings, small.SCIPY), over_jax)
        )
    free, bounded, passes = (fastest(timings, name) for name in (OURS, BOUNDED, PASSES))
    report.targets += [
        Target(f"Time over two bare passes, n = {label}", ratio(free, passes), "at most", 2.5),
        Target(f"Time with bounds over time without, n = {label}", ratio(bounded, free), "at most", 2.5),
    ]


def our_bytes(problem: oc.OptimizationProblem, solver: oc.Solver) -> tuple[int, int]:
    found = oc.compile(problem, solver, maxiters=ITERATIONS, reltol=0, progress=False).report()
    return found.state_bytes, found.temp_bytes


def optax_adam_bytes(n: int) -> tuple[int, int]:
    adam, case = optax.adam(1e-3), rosenbrock(n)

    def step(_: jax.Array, carry: tuple[jax.Array, Any]) -> tuple[jax.Array, Any]:
        u, state = carry
        update, state = adam.update(jax.grad(case.objective)(u, case.p), state)
        return u + update, state

    with jax.enable_x64(True):
        loop = jax.jit(lambda carry: jax.lax.fori_loop(0, ITERATIONS, step, carry), donate_argnums=0)
        found = loop.lower(jax.eval_shape(lambda u: (u, adam.init(u)), case.u0)).compile().memory_analysis()
    state = found.argument_size_in_bytes + found.output_size_in_bytes - found.alias_size_in_bytes
    return state, found.temp_size_in_bytes


def measure_memory(label: str, n: int, report: Report) -> None:
    problem, lbfgs = lbfgs_problem(n, bounded=False), oc.LBFGS(peers.MEMORY)
    table = Table(f"Memory in vectors of length n = {label}", ["Loop", "State", "Temporaries", "Total"], [])

    def add_row(name: str, sizes: tuple[int, int]) -> float:
        state, temporaries = (size / (8 * n) for size in sizes)
        table.rows.append([name, *(f"{count:.1f}" for count in (state, temporaries, state + temporaries))])
        return round(state + temporaries, 1)  # scalars and small matrices are not vectors

    lbfgs_vectors = add_row("optcompile, L-BFGS", our_bytes(problem, lbfgs))
    add_row("optcompile, L-BFGS with bounds", our_bytes(lbfgs_problem(n, bounded=True), lbfgs))
    adam_vectors = add_row("optcompile, Adam", our_bytes(problem, oc.Adam()))
    optax_vectors = add_row("Hand-written, donated Optax Adam loop", optax_adam_bytes(n))
    report.tables.append(table)
    report.targets += [
        Target(f"Vectors held by L-BFGS, n = {label}", lbfgs_vectors, "at most", 2 * peers.MEMORY + 10),
        Target(
            f"Adam's vectors beyond the Optax loop's, n = {label}", adam_vectors - optax_vectors, "at most", 2
        ),
    ]


def blank_report() -> Report:
    return Report(
        f"{ITERATIONS} L-BFGS iterations with memory {peers.MEMORY} on the chained Rosenbrock function, "
        f"which must bring f / n below {PLATEAU}. The time is that of the whole call, divided by "
        f"{ITERATIONS}. The bare passes are `H @ v` and `c @ H` for H of shape ({2 * peers.MEMORY}, n): the "
        f"least that an iteration must do. The bounded problem lies in [-2, 2], with every {BOUND_EVERY}th "
        f"unknown at least {BOUND}.",
        notes=["Optimistix counts each trial of its line search as a step, so it makes fewer updates."],
    )


def run(only: str) -> Report:
    report = blank_report()
    for label, n in SIZES.items():
        measure_time(label, n, only, report)
        if selected(OURS, only):
            measure_memory(label, n, report)
    return report
