"""A solve is one program, updated in place, and compiled once for each computation."""

import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import optcompile as oc
from optcompile.problems import rosenbrock
from optcompile.xla import kernel

pytestmark = pytest.mark.compiled


def squares(u, p):
    return jnp.sum((u - p) ** 2)


@pytest.fixture(scope="module", params=[10, 20_000], ids=["small", "large"])
def valley(request):
    return rosenbrock(request.param).problem()


def test_one_loop_in_place(valley):
    program = oc.compile(valley, oc.LBFGS())
    text, report = program.as_text(), program.report()
    assert "stablehlo.while" in text and "callback" not in text
    assert report.donated_bytes >= report.state_bytes > 20 * 8 * valley.u0.size
    assert "donated" in repr(report)


def test_large_state_and_temporaries_are_bounded():
    report = oc.compile(rosenbrock(10**6).problem(), oc.LBFGS(memory=3)).report()
    assert report.state_bytes + report.temp_bytes <= (2 * 3 + 17) * 8e6


def test_slicing_changes_no_bit(valley):
    seen = []
    whole = oc.solve(valley, maxiters=40)
    sliced = oc.solve(valley, maxiters=40, callback=seen.append)
    assert [info.iteration for info in seen] == list(range(1, 41))
    assert_array_equal(sliced.u, whole.u)
    assert sliced.objective == whole.objective and sliced.stats[:3] == whole.stats[:3]
    assert_array_equal(seen[9].u, oc.solve(valley, maxiters=10).u)  # still valid, 30 slices later


def test_new_values_compile_nothing(compiles):
    def problem(centre, weights, ub):
        return oc.OptimizationProblem(
            lambda u, p: jnp.sum(weights * (u - p) ** 2), np.zeros(3), centre, ub=ub
        )

    with compiles(1):  # and no stray eager operation
        oc.solve(problem(1.0, np.ones(3), 5.0), oc.GradientDescent(0.1))
    with compiles(0):
        fresh = problem(3.0, np.arange(1.0, 4.0), [2, 9, 9])
        sol = oc.solve(
            fresh, oc.GradientDescent(0.05, 0.5), maxiters=500, reltol=1e-9, abstol=1e-12, maxtime=99
        )
        again = oc.compile(fresh, oc.GradientDescent(0.1))(u0=[1, 1, 1], p=4)
    assert_allclose(sol.u, [2, 3, 3], rtol=1e-7)
    assert_allclose(again.u, [2, 4, 4], rtol=1e-6)


def test_equal_transformations_share_a_program(compiles):
    problem = oc.OptimizationProblem(squares, np.zeros(2), 1.0)

    def first_step(rate):
        return oc.solve(problem, oc.Optax(optax.sgd(optax.constant_schedule(rate))), maxiters=1).u[0]

    assert first_step(0.1) == pytest.approx(0.2)
    with compiles(0):
        assert first_step(0.1) == pytest.approx(0.2)
    assert first_step(0.2) == pytest.approx(0.4)


def in_closure(data):
    return lambda u: squares(u, data)


def in_jit(data):
    return jax.jit(lambda u: squares(u, data))


def in_rule(data):
    @jax.custom_vjp
    def f(u):
        return jnp.sum(u)

    f.defvjp(lambda u: (jnp.sum(u), u), lambda u, g: (2 * g * (u - data),))
    return f


@pytest.mark.parametrize("holding", [in_closure, in_jit, in_rule])
def test_a_new_problem_sees_new_data(holding):
    data = np.array([1.0, 2.0])
    first = oc.OptimizationProblem(holding(data), np.zeros(2))
    second = oc.OptimizationProblem(holding(data + 2), np.zeros(2))
    if holding is not in_jit:  # JAX itself keeps a reference there
        data[:] = 0
    assert_allclose(oc.solve(first, oc.GradientDescent(0.5), maxiters=1).u, [1, 2])
    assert_allclose(oc.solve(second, oc.GradientDescent(0.5), maxiters=1).u, [3, 4])


def test_closed_over_data_are_arguments_and_are_not_kept():
    data = jnp.ones(10**6)
    program = oc.compile(oc.OptimizationProblem(in_closure(data), np.float32(0)), oc.GradientDescent(1e-7))
    assert len(program.as_text()) < 200_000
    alive = weakref.ref(data)
    del data, program
    gc.collect()
    assert alive() is None


@pytest.mark.parametrize("size", [2, 100_000])
def test_donation(size):
    u0 = jnp.zeros(size)
    problem, solver = oc.OptimizationProblem(squares, u0, 1.0), oc.GradientDescent(0.5)
    assert isinstance(oc.solve(problem, solver).u, jax.Array) and not u0.is_deleted()
    assert_allclose(oc.solve(problem, solver, donate=True).u, 1)
    assert u0.is_deleted()
    with pytest.raises(ValueError, match="u0 was donated"):
        oc.solve(problem, solver)


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="a GPU's compiler decides that for itself")
def test_a_tall_fit_does_not_store_its_jacobian():
    x = np.linspace(0, 1, 100_000)
    y = np.cos(3 * x)
    problem = oc.LeastSquaresProblem(
        lambda u, p: u[0] + p[0] * (u[1] + p[0] * u[2]) - p[1], np.ones(3), (x, y)
    )
    program = oc.compile(problem)
    np.testing.assert_allclose(program().u, np.polyfit(x, y, 2)[::-1], rtol=1e-8)
    assert program.report().temp_bytes < 2.5 * x.nbytes


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="scratch is for CPUs")
@pytest.mark.slow
def test_temporaries_last_from_slice_to_slice(monkeypatch, tmp_path):
    monkeypatch.setattr(kernel, "_SHORTEST_SCRATCH", 1 << 19)
    target = np.linspace(1, 2, 70_001)
    problem = oc.OptimizationProblem(lambda u, p: jnp.sum(p * jnp.cosh(u - p)), np.zeros_like(target), target)
    program = oc.compile(problem, oc.LBFGS(3))
    loop, report = program._loop.slice, program.report()
    assert loop.compiled.memory_analysis().temp_size_in_bytes < report.temp_bytes / 2
    assert report.donated_bytes <= report.state_bytes
    whole = program()
    np.testing.assert_allclose(whole.u, target, rtol=1e-7)
    oc.solve(problem, oc.LBFGS(3), maxiters=4, checkpoint=tmp_path)
    resumed = oc.solve(problem, oc.LBFGS(3), checkpoint=tmp_path, callback=lambda _: None)
    np.testing.assert_array_equal(resumed.u, whole.u)
