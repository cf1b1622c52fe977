"""Compile the real programs for an H100 on a machine without one, and count what the card would have to do.

Nothing runs, so this shows no time. It fails if a program misses a target.
"""

import argparse
import dataclasses
import functools
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import optcompile as oc
from benchmarks import peak
from benchmarks.harness import h100, render
from benchmarks.harness.report import Report, Table, Target
from optcompile.base.context import compiling_for, precision, tracing
from optcompile.batch.arguments import read_batch
from optcompile.batch.lanes import LaneBudget, Lanes
from optcompile.core.plan import Plan
from optcompile.problem import instance_of
from optcompile.problems import control, rosenbrock
from optcompile.solving import read_request
from optcompile.xla.builder import Computation, trace
from optcompile.xla.internals import ONE_GRAPH
from optcompile.xla.placement import Placement
from optcompile.xla.slices import Slices

CARD = Placement(h100.DEVICE)
FITS = 20_000
MOST_KERNELS = 30  # in a pass of the lanes

Lowered = jax.stages.Lowered


def lowered(computation: Computation) -> Lowered:
    with tracing():
        return trace(dataclasses.replace(computation, placement=CARD)).lower()


def alone(problem: oc.OptimizationProblem, solver: oc.Solver, **options: Any) -> Lowered:
    instance = instance_of(problem)
    return lowered(Slices(instance, read_request(instance, solver, options)).slice(None))


def many_unknowns(dtype: type) -> Lowered:
    """Too many for the algebra to be written out, and with bounds."""
    sines = np.sin(np.outer(peak.X, np.arange(1, 13)))
    problem = oc.LeastSquaresProblem(
        lambda u, y: jnp.tanh(sines @ u) - y, np.zeros(12), peak.X, lb=-1, dtype=dtype
    )
    return alone(problem, oc.LevenbergMarquardt())


def fit(dtype: type) -> oc.LeastSquaresProblem:
    return oc.LeastSquaresProblem(peak.residual, peak.START, (peak.X, peak.X), dtype=dtype)


def lanes(dtype: type, solver: oc.Solver) -> Lowered:
    batch = read_batch(fit(dtype), p=(peak.X, np.zeros((FITS, len(peak.X)))))
    plan = Plan.uninterrupted(
        batch.instance.model, read_request(batch.instance, solver, {}), "in a batch"
    ).before_fallback()
    return lowered(Lanes(plan, batch, LaneBudget.of_accelerator(h100.MEMORY, FITS)).computation(CARD))


def under_vmap(dtype: type) -> Lowered:
    problem = fit(dtype)
    solve = jax.jit(jax.vmap(lambda y: oc.solve(problem.remake(p=(peak.X, y))).u))
    return solve.lower(jax.ShapeDtypeStruct((FITS, len(peak.X)), dtype, sharding=CARD.everywhere))


def training(dtype: type) -> Lowered:
    def loss(layers: list[jax.Array], batch: tuple[jax.Array, jax.Array]) -> jax.Array:
        hidden = functools.reduce(lambda x, weights: jax.nn.gelu(x @ weights), layers[:-1], batch[0])
        return jnp.mean((hidden @ layers[-1] - batch[1]) ** 2)

    layers, x = [np.ones(shape) for shape in ((2, 32), (32, 32), (32, 2))], np.ones((1024, 2))
    problem = oc.OptimizationProblem(loss, layers, oc.Minibatches((x, x), 32), dtype=dtype)
    return alone(problem, oc.Adam(), epochs=1)


def lbfgs(size: int, dtype: type) -> Lowered:
    return alone(rosenbrock(size).problem().remake(dtype=dtype), oc.LBFGS())


class Case(NamedTuple):
    lower: Callable[[type], Lowered]
    host_driven: int = 0  # the most loops that the host may drive
    most_kernels: int | None = None
    is_grouped: bool = False  # whether several passes should run between two tests by the host


CASES = {
    "LBFGS, 10 unknowns": Case(functools.partial(lbfgs, 10)),
    "LBFGS, 10^6 unknowns": Case(functools.partial(lbfgs, 10**6)),
    "LBFGS in lanes": Case(lambda dtype: lanes(dtype, oc.LBFGS()), is_grouped=True),
    "LevenbergMarquardt": Case(lambda dtype: alone(fit(dtype), oc.LevenbergMarquardt())),
    "LevenbergMarquardt, 12 bounded unknowns": Case(many_unknowns),
    "LevenbergMarquardt under vmap": Case(under_vmap),
    "LevenbergMarquardt in lanes": Case(
        lambda dtype: lanes(dtype, oc.LevenbergMarquardt()), most_kernels=MOST_KERNELS, is_grouped=True
    ),
    "Adam on minibatches": Case(training, is_grouped=True),
    "Adam, 100 unknowns": Case(
        lambda dtype: alone(rosenbrock(100).problem().remake(dtype=dtype), oc.Adam()), is_grouped=True
    ),
    "InteriorPoint, 200 unknowns": Case(
        lambda dtype: alone(control.cart_pole(40).remake(dtype=dtype), oc.InteriorPoint()), host_driven=2
    ),
}


def measure(only: str) -> Report:
    header = ["Program", "Type", "Kernels", "In a pass", "Copies", "Loops", "Driven by the host", "Group"]
    report = Report(
        f"What XLA makes of each program for an {h100.DEVICE.device_kind}, on JAX {jax.__version__}, with "
        "CUDA graphs on. A pass is through the main loop, with any loop inside it counted once. A group is "
        "the passes that would run between two tests of that loop without graphs.",
        [Table("Programs", header, [])],
    )
    for name, case in CASES.items():
        for dtype in (np.float32, np.float64) if only.lower() in name.lower() else ():
            with precision(dtype is np.float64), compiling_for(CARD.platform):
                program, hlo = h100.compile_for_card(case.lower(dtype), ONE_GRAPH)
            group = h100.passes_in_a_group(hlo)
            main = max(program.loops, key=lambda loop: loop.kernels)
            in_a_pass = (max(main.loops, key=lambda loop: loop.kernels) if group > 1 else main).kernels
            what = f"{name}, {dtype.__name__}"
            counts = program.kernels, in_a_pass, program.copies, len(program.loops), program.host_driven
            report.tables[0].rows.append([name, dtype.__name__, *map(str, [*counts, group])])
            report.targets.append(
                Target(f"Loops the host drives: {what}", program.host_driven, "at most", case.host_driven)
            )
            if case.is_grouped:
                report.targets.append(Target(f"Passes in a group: {what}", group, "at least", 2))
            if case.most_kernels:
                report.targets.append(
                    Target(f"Kernels in a pass: {what}", in_a_pass, "at most", case.most_kernels)
                )
    return report


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_compile", description=__doc__)
    parser.add_argument(
        "only", nargs="?", default="", help="compile only the programs whose name contains this"
    )
    report = measure(parser.parse_args().only)
    print(render.as_text("gpu-compile", report))
    if any(target.verdict != "met" for target in report.targets):
        sys.exit("A target was missed.")


if __name__ == "__main__":
    main()
