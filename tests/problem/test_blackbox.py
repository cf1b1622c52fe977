"""Functions that JAX cannot trace."""

import concurrent.futures
import math
import pickle
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.integrate
import scipy.optimize
from numpy.testing import assert_allclose

import optcompile as oc
from optcompile.problem.blackbox import deferring_errors
from optcompile.problems import HARE, LYNX

T = np.linspace(0, 4, 15)
Y = 3 * np.exp(-0.7 * T) + 0.05 * np.cos(9 * T)
START = {"size": 1.0, "rate": 1.0}


def decay(u, t, xp=np):
    return u["size"] * xp.exp(-u["rate"] * t)


def recording(function):
    calls = []
    return oc.blackbox(lambda u, *rest: calls.append(u) or function(u, *rest)), calls


def slow(*values):
    return [pytest.param(x, marks=pytest.mark.slow, id=type(x).__name__) for x in values]


def test_an_integrator_takes_about_as_many_runs_as_under_scipy():
    def residual(u, pelts):
        def rates(z, _):
            return (u[0] - u[1] * z[1]) * z[0], (u[3] * z[0] - u[2]) * z[1]

        return np.log(scipy.integrate.odeint(rates, u[4:], np.arange(21.0)) / pelts).ravel()

    start, pelts = np.array([0.5, 0.025, 0.8, 0.025, 30, 4]), np.column_stack([HARE, LYNX])
    box, calls = recording(residual)
    theirs = scipy.optimize.least_squares(box, start, args=(pelts,))
    budget = 2 * len(calls)
    calls.clear()
    problem = oc.LeastSquaresProblem(box, start, pelts)
    assert len(calls) == 1
    sol = oc.solve(problem)
    assert sol.success and sol.stats.fevals == len(calls) - 1 <= budget
    assert {(type(u), u.dtype.name) for u in calls} == {
        (np.ndarray, "float64")
    } and not jax.config.jax_enable_x64
    assert_allclose(sol.u, theirs.x, rtol=1e-5)


@pytest.mark.parametrize(
    "solver",
    [
        oc.SciPy("L-BFGS-B"),
        *slow(oc.LBFGS(), oc.BFGS(), oc.TrustRegionNewton(), oc.InteriorPoint(), oc.NelderMead(), oc.CMAES()),
        *slow(oc.Adam(0.05), oc.MultiStart(oc.LBFGS(), starts=3), oc.AugmentedLagrangian()),
    ],
)
def test_every_solver_keeps_within_the_bounds(solver):
    box, calls = recording(
        lambda u: math.cosh(u[0] - 3) + (u[1] - u[0]) ** 2 + math.sqrt(1 + (u[2] + 1) ** 2)
    )
    low, high = [0, 0, 0], [2, 5, 1e-7]
    sol = oc.solve(oc.OptimizationProblem(box, [-1, 5, 1], lb=low, ub=high), solver)
    assert sol.success and np.all((np.array(calls) >= low) & (np.array(calls) <= high))
    assert_allclose(sol.u, [2, 2, 0], atol=2e-4)


@pytest.mark.slow
@pytest.mark.parametrize("noise", ["gaussian", "poisson"])
def test_errors_and_profiles_are_those_of_the_traced_model(noise):
    box, calls = recording(decay)
    found = []
    for model in (box, lambda u, t: decay(u, t, jnp)):
        problem = oc.CurveFitProblem(model, START, T, np.round(10 * Y), noise=noise, ub={"rate": 0.71})
        intervals = oc.profile(problem, oc.solve(problem))
        band = intervals.errors.propagate(lambda u, model=model: model(u, T[:3]))
        found.append(
            np.hstack(jax.tree.leaves((intervals.errors.stderr, intervals.lower, intervals.upper, band)))
        )
    assert_allclose(*found, rtol=2e-4)
    assert max(u["rate"] for u in calls) == 0.71


@pytest.mark.slow
@pytest.mark.compiled
def test_unknowns_that_act_only_together_are_not_identifiable():
    model = oc.blackbox(lambda u, t: u[0] * np.exp(-(u[1] + u[2]) * t))
    problem = oc.CurveFitProblem(model, [1.0, 0.1, 0.9], T, Y)
    assert oc.uncertainty(problem, oc.solve(problem)).identifiable.tolist() == [True, False, False]


@pytest.mark.slow
@pytest.mark.compiled
def test_a_constraint_and_a_part_of_an_objective():
    norm = oc.blackbox(lambda u, power: np.linalg.norm(u, power))
    problem = oc.OptimizationProblem(
        lambda u: jnp.sum(u) + 0 * norm(u, 1), [0.5, 0.1], cons=lambda u: norm(u, 2), ucons=1
    )
    sol = oc.solve(problem)
    assert sol.success
    assert_allclose([*sol.u, sol.multipliers], [-(0.5**0.5), -(0.5**0.5), -(2**0.5)], rtol=1e-5)


@pytest.mark.slow
def test_complex_results_in_a_batch_with_bounds_for_each_fit(compiles):
    box, calls = recording(lambda u, t: np.exp(1j * u * t))
    problem = oc.CurveFitProblem(box, 0.4, T, np.exp(0.5j * T))
    curves = np.exp(1j * np.array([[0.3], [0.5], [0.6]]) * T)
    assert_allclose(
        oc.solve_batch(problem, y=curves, ub=np.array([1, 1, 0.55])).u, [0.3, 0.5, 0.55], rtol=1e-6
    )
    assert np.isfinite(calls).all()
    with compiles(0):
        again = oc.CurveFitProblem(box, 0.2, T, curves[0])
        assert oc.solve_batch(again, y=curves, ub=np.ones(3)).success.all()


class CrashError(Exception):
    pass


def test_an_exception_arrives_with_the_solution_so_far_and_leaves_nothing_behind():
    def model(u, t):
        if len(calls) > allowed:
            raise CrashError("mesh tangled")
        return decay(u, t)

    (box, calls), allowed = recording(model), 14
    problem = oc.CurveFitProblem(box, START, T, Y)
    with pytest.raises(CrashError, match="mesh tangled") as caught:
        oc.solve(problem)
    sol = caught.value.solution
    assert len(calls) == 15 and sol.retcode == oc.ReturnCode.Terminated
    assert sol.objective == pytest.approx(np.sum((decay(sol.u, T) - Y) ** 2) / 2) and sol.u != START
    allowed = np.inf
    assert oc.solve(problem).success


@pytest.mark.slow
def test_an_exception_in_a_batch_in_errors_or_under_scipy():
    def model(u, t):
        if len(calls) > allowed:
            raise CrashError
        return decay(u, t)

    (box, calls), allowed = recording(model), np.inf
    problem = oc.CurveFitProblem(box, START, T, Y)
    sol, allowed = oc.solve(problem), len(calls) + 200
    with pytest.raises(CrashError) as caught:
        oc.solve_batch(problem, y=np.tile(Y, (50, 1)))
    assert set(caught.value.solution.retcode) == {oc.ReturnCode.Success, oc.ReturnCode.Terminated}
    with pytest.raises(CrashError):
        oc.uncertainty(problem, sol)
    allowed = len(calls) + 12
    with pytest.raises(CrashError) as caught:
        oc.solve(problem, oc.SciPy("L-BFGS-B"))
    assert caught.value.solution.retcode == oc.ReturnCode.Terminated and np.isfinite(
        caught.value.solution.objective
    )


@pytest.mark.slow
def test_results_with_few_digits_take_their_accuracy():
    box = oc.blackbox(lambda u, t: np.array([float(f"{x:.6g}") for x in decay(u, t)]), accuracy=1e-6)
    sol = oc.solve(oc.CurveFitProblem(box, START, T, Y))
    expected = scipy.optimize.curve_fit(lambda t, a, b: a * np.exp(-b * t), T, Y)[0]
    assert sol.success
    assert_allclose(list(sol.u.values()), expected, rtol=1e-3)


def test_it_pickles_and_no_derivative_is_silently_zero():
    box = pickle.loads(pickle.dumps(oc.blackbox(decay)))
    assert_allclose(jax.jit(lambda: box(START, T))(), np.exp(-T), rtol=1e-6)
    with pytest.raises(TypeError, match="no derivative of its own"):
        jax.grad(lambda u: box(u, T).sum())(START)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: oc.blackbox(3), "f must be a function"),
        (lambda: oc.blackbox(decay, accuracy=0), "accuracy must be above 0"),
        (lambda: oc.OptimizationProblem(oc.blackbox(lambda u: None), 1.0), "returned None"),
        (lambda: oc.LeastSquaresProblem(oc.blackbox(np.sin), [1.0], sparsity="auto"), "sparsity cannot"),
        (lambda: jax.jit(oc.blackbox(np.sin))(1.0), "Call it once yourself"),
        (lambda: oc.OptimizationProblem(math.sin, 1.0), r"optcompile.blackbox\(f\)"),
    ],
)
def test_refusals(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def test_a_narrow_line_at_a_large_offset_gets_its_exact_fit_and_errors():
    def line(u, x, xp=np):
        return u[0] * xp.exp(-0.5 * ((x - u[1]) / u[2]) ** 2)

    box, x = oc.blackbox(line), np.linspace(-0.25, 0.25, 41)
    y = line([10, 0.015, 0.05], x) + np.random.default_rng(0).normal(0, 0.5, x.size)
    exact, covariance = scipy.optimize.curve_fit(lambda x, *u: line(u, x), x, y, [8, 0, 0.065])
    problem, stderr = oc.CurveFitProblem(box, np.array([8, 1, 0.065]), x, y), np.sqrt(covariance.diagonal())
    for offset in (500.7, 6562.8, 59000.0):
        moved = problem.remake(u0=np.array([8, offset, 0.065]), x=x + offset)
        sol = oc.solve(moved)
        assert sol.success and sol.stats.fevals < 150
        assert_allclose((sol.u - [0, offset, 0] - exact) / stderr, 0, atol=0.02)
        assert_allclose(oc.uncertainty(moved, sol).stderr, stderr, rtol=0.01)


def test_noise_never_shortens_the_steps_of_a_fit_without_residuals():
    def rounded(u, t):
        return decay(u, t).round(7)

    problem = oc.CurveFitProblem(oc.blackbox(rounded), START, T, 3 * np.exp(-0.7 * T))
    sol = oc.solve(problem)
    assert_allclose([sol.u["size"], sol.u["rate"]], [3, 0.7], rtol=1e-6)
    exact = problem.remake(model=lambda u, t: decay(u, t, jnp), y=rounded(sol.u, T), u0=sol.u)
    found, expected = (
        oc.uncertainty(x, oc.solve(x), absolute_sigma=True).covariance for x in (problem, exact)
    )
    assert_allclose(found, expected, rtol=0.05)


def test_an_exception_reaches_only_its_own_solve_of_those_that_share_a_black_box():
    @oc.blackbox
    def f(u, broken):
        if broken and u > 0.5:
            raise OverflowError
        time.sleep(1e-4)  # so that the threads interleave
        return (u - 1) ** 2

    problem = oc.OptimizationProblem(f, 0.0, 0.0)

    def outcome(turn):
        solver, options = oc.GradientDescent(0.25), {"maxiters": 4, "reltol": 0}
        try:
            if turn % 3:
                return float(oc.solve(problem.remake(p=turn % 2), solver, **options).u)
            return float(oc.solve_batch(problem, solver, p=np.full(2, turn % 2.0), **options).u[1])
        except OverflowError:
            return np.inf

    expected = [0.9375, np.inf] * 12
    assert_allclose(list(map(outcome, range(6))), expected[:6], rtol=1e-6)
    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        assert_allclose(list(pool.map(outcome, range(24))), expected, rtol=1e-6)


def test_a_black_box_may_solve_with_another_that_its_own_solve_uses():
    options = {"solver": oc.GradientDescent(0.5), "maxiters": 1, "reltol": 0}
    misfit = oc.blackbox(lambda u, p: (u - p) ** 2)
    inner = oc.OptimizationProblem(misfit, 0.0, 0.0)

    @oc.blackbox
    def nearest(target):
        return oc.solve(inner.remake(p=target), **options).u

    nearest(np.float32(0))
    # XLA may call back in another thread than the one that has the turn.
    with concurrent.futures.ThreadPoolExecutor(1) as pool, deferring_errors(frozenset({misfit, nearest})):
        found = pool.submit(lambda: float(jax.jit(nearest)(np.float32(3)))).result(timeout=60)
    assert found == pytest.approx(3, rel=1e-3)
