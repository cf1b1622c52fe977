"""Solves lower for accelerators that are not here, and run where this library is not."""

import re
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optcompile as oc

SOLVERS = [
    oc.GradientDescent(0.1),
    oc.Adam(),
    oc.Optax(optax.rmsprop(0.1)),
    oc.LBFGS(),
    oc.BFGS(),
    oc.LevenbergMarquardt(),
    oc.TrustRegionNewton(),
    oc.NelderMead(),
    oc.CMAES(),
    oc.AugmentedLagrangian(),
    oc.InteriorPoint(),
    oc.MultiStart(oc.Adam()),
    oc.Chain([(oc.Adam(), 5), oc.GradientDescent(0.1)]),
    "Jaxopt",
]


def assert_portable(exported):
    text = exported.mlir_module()
    assert "stablehlo.while" in text
    assert not re.search(r"xla_cpu|lapack|@\w*callback|stablehlo\.(send|recv|infeed|outfeed)", text)


@pytest.mark.parametrize("solver", SOLVERS, ids=lambda x: x if isinstance(x, str) else type(x).__name__)
def test_every_compiled_solver_lowers_for_cuda_and_tpu(solver):
    if solver == "Jaxopt":
        solver = oc.Jaxopt(pytest.importorskip("jaxopt").GradientDescent)
    constrained = isinstance(solver, oc.AugmentedLagrangian | oc.InteriorPoint)
    limits = {"cons": lambda u, p: u.sum(), "ucons": 1.0} if constrained else {}
    limits |= {} if isinstance(solver, oc.Jaxopt) else {"lb": -2, "ub": 2}
    start = np.zeros(3, np.float32)
    problem = oc.LeastSquaresProblem(lambda u, p: jnp.exp(u) - p, start, start, **limits)
    solve = jax.jit(lambda p: oc.solve(problem.remake(p=p), solver).u)
    assert_portable(jax.export.export(solve, platforms=["cuda", "tpu"])(start))


@pytest.mark.parametrize("solver", [oc.LBFGS(), oc.AugmentedLagrangian()], ids=lambda x: type(x).__name__)
@pytest.mark.slow
def test_no_wide_bits_are_cast_for_a_tpu(solver, x64):
    limits = (
        {"cons": lambda u, p: u.sum(), "ucons": 1.0} if isinstance(solver, oc.AugmentedLagrangian) else {}
    )
    start = np.zeros(5000)  # too many to be joined into one small state
    problem = oc.OptimizationProblem(lambda u, p: jnp.sum(jnp.cosh(u - p)), start, start, **limits)
    traced = jax.jit(lambda p: oc.solve(problem.remake(p=p), solver).u).trace(start)
    casts = {
        platform: re.findall(
            r"bitcast_convert.*[fi]64", traced.lower(lowering_platforms=(platform,)).as_text()
        )
        for platform in ("cuda", "tpu")
    }
    assert casts["cuda"] and not casts["tpu"]


def test_a_vectorized_batch_lowers_for_cuda_and_tpu():
    problem = oc.LeastSquaresProblem(lambda u, p: jnp.exp(u) - p, *np.zeros((2, 3), np.float32))
    solve = jax.jit(lambda p: oc.solve_batch(problem, p=p, schedule="vectorized").u)
    assert_portable(jax.export.export(solve, platforms=["cuda", "tpu"])(np.ones((5, 3), np.float32)))


class Line(NamedTuple):
    slope: float
    offset: float


X = np.linspace(0, 1, 5)
FIT = oc.OptimizationProblem(
    lambda u, p: -jnp.mean((u.slope * X + u.offset - p["y"]) ** 2),
    Line(0.0, 0.0),
    {"y": X, "name": "line"},
    ub={"offset": 0.5},
    sense="max",
)
DESCENT = oc.GradientDescent(0.5)


@pytest.mark.slow
def test_an_export_runs_without_this_library(python, tmp_path):
    program = oc.compile(FIT, DESCENT)
    with pytest.warns(UserWarning, match="float64, which a TPU lacks"):
        assert_portable(program.export(platforms=["cuda", "tpu"]))
        (tmp_path / "fit.bin").write_bytes(program.export(platforms=["cpu", "cuda", "tpu"]).serialize())
    printed = python(
        """
        import pathlib, sys
        import jax, numpy as np
        jax.config.update("jax_enable_x64", True)
        fit = jax.export.deserialize(bytearray(pathlib.Path("fit.bin").read_bytes()))
        out = fit.call({"slope": 1.0, "offset": 0.0}, {"y": 3 * np.linspace(0, 1, 5) + 1, "name": None})
        assert "optcompile" not in sys.modules
        print(out["u"]["slope"], out["u"]["offset"], out["objective"], out["retcode"])
        """
    )
    sol = program(u0=Line(1.0, 0.0), p={"y": 3 * X + 1, "name": "line"})
    assert sol.success and sol.u.slope == pytest.approx(3 + 0.5 * X.sum() / (X @ X))
    np.testing.assert_allclose(
        np.array(printed.split(), float), [*sol.u, sol.objective, sol.retcode], rtol=1e-10
    )


def test_refusals():
    with pytest.raises(ValueError, match=r"platforms must list.*'cuda'.*gpu"):
        oc.compile(FIT, DESCENT).export(platforms=["gpu"])
    with pytest.raises(ValueError, match=r"maxtime.*in an export"):
        oc.compile(FIT, DESCENT, maxtime=1).export()


def test_an_export_leaves_out_the_gaps_of_the_data_that_it_is_called_on(x64):
    whole = {"x": np.ones(4), "y": np.array([1.0, 2.0, 4.0, 9.0]), "sigma": np.ones(4)}

    def without(name, point):
        return whole | {name: np.where(np.arange(4) == point, np.nan, whole[name])}

    problem = oc.CurveFitProblem(lambda u, x: u * x, 0.0, **without("y", 3), mask=np.arange(4) > 0)
    call = jax.jit(oc.compile(problem, oc.GradientDescent(0.25), maxiters=60, reltol=0).export().call)
    assert call(0.0, whole)["u"] == pytest.approx(5)
    assert [call(0.0, without(name, 1))["u"] for name in whole] == pytest.approx([6.5] * 3)
