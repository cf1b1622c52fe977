"""Inputs on which small steps are no sign of a minimum, or on which a derivative fails."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
import scipy.special
from numpy.testing import assert_allclose

import optcompile as oc
from optcompile import ReturnCode
from optcompile.core.plan import Plan
from optcompile.scipy import curve_fit

DIFFERENCED = "finite differences"


class Descent(oc.Solver):
    rate: float = 0.01

    def step(self, objective, point, state):
        return objective.evaluate(point.u - self.rate * point.grad), state


def name_of(solver):
    return type(solver).__name__


@pytest.mark.compiled
def test_a_steep_start_ends_at_the_minimum_or_without_success():
    t = np.linspace(0, 10, 40)
    y = 0.5 * np.exp(0.4 * t) + 3
    problem = oc.OptimizationProblem(
        lambda u: jnp.sum((u[0] * jnp.exp(u[1] * t) + u[2] - y) ** 2), [0.1, 6.7, 1.9]
    )
    starts = np.random.default_rng(0).uniform([0.05, 1, 0], [1, 8, 5], (200, 3))
    sol = oc.solve_batch(problem, oc.LBFGS(), u0=np.vstack([problem.u0, starts]))
    assert sol.success.mean() > 0.8
    assert np.abs(sol.grad[sol.success]).max() < 1e-3


@pytest.mark.parametrize("solver", [oc.LBFGS(), pytest.param(oc.BFGS(), marks=pytest.mark.slow)], ids=name_of)
def test_raw_columns_in_float32(solver):
    rng, mean, spread = np.random.default_rng(0), np.array([40, 170, 5e4, 2000]), np.array([12, 10, 2e4, 10])
    standard = np.insert(rng.normal(size=(40, 500, 4)), 0, 1, axis=2)
    labels = rng.random((40, 500)) < scipy.special.expit(standard @ [0.3, 1, -0.7, 0.5, 0.8])
    signs, raw = 2.0 * labels - 1, standard * [1, *spread] + [0, *mean]

    def loss(w, p, xp=jnp):
        return xp.mean(xp.logaddexp(0, -p[1] * (p[0] @ w)))

    data = raw.astype("f4"), signs.astype("f4")
    problem = oc.OptimizationProblem(loss, np.zeros(5, "f4"), (data[0][0], data[1][0]))
    sol = oc.solve_batch(problem, solver, p=data)
    minima = [
        scipy.optimize.minimize(loss, np.zeros(5), (p, np)).fun for p in zip(standard, signs, strict=True)
    ]
    assert sol.success.all()
    assert_allclose(sol.objective, minima, rtol=1e-4)


def test_a_condition_number_beyond_float32_gives_the_minimum_or_no_success():
    rng = np.random.default_rng(0)
    roots = np.geomspace(1, 1e4, 6)[:, None] * np.linalg.qr(rng.normal(size=(100, 6, 6)))[0]
    data = roots.astype("f4"), rng.uniform(0.5, 2, (100, 6)).astype("f4")
    problem = oc.OptimizationProblem(
        lambda u, p: jnp.sum((p[0] @ (u - p[1])) ** 2), np.zeros(6, "f4"), (data[0][0], data[1][0])
    )
    sol = oc.solve_batch(problem, oc.LBFGS(), p=data)
    assert sol.success.mean() > 0.5
    assert_allclose(sol.u[sol.success], data[1][sol.success], atol=0.02)


def test_a_narrow_line_far_from_zero():
    offsets = np.linspace(-10, 10, 81)
    y = 3 / (1 + ((offsets - 0.4) / 2) ** 2) + np.random.default_rng(0).normal(0, 0.05, 81)

    def misfit(u, t):
        return u[0] / (1 + ((t - u[1]) / u[2]) ** 2) - y

    exact = scipy.optimize.least_squares(misfit, [2, -1, 3], args=(offsets,), xtol=1e-14, ftol=1e-14).x
    sol = oc.solve(oc.OptimizationProblem(lambda u: jnp.sum(misfit(u, 6e8 + offsets) ** 2), [2, 6e8 - 1, 3]))
    assert sol.success
    assert_allclose(sol.u - [0, 6e8, 0], exact, atol=1e-5)


@pytest.mark.parametrize("size", [3, 40])
def test_the_test_finds_the_way_down_for_a_users_solver_in_any_units(size):
    """The rate suits the stiffest unknown, so the others would never arrive."""
    units = np.geomspace(1, 1e9, size)
    target = units * np.random.default_rng(0).uniform(1, 2, size)
    problem = oc.OptimizationProblem(lambda u: jnp.sum(((u - target) / units) ** 2), units / 2)
    sol = oc.solve(problem, Descent(1e-30))
    assert sol.success
    assert_allclose(sol.u, target, rtol=1e-7)


@pytest.mark.compiled
def test_bfloat16_gives_no_false_success():
    def valley(u):
        return 1 + (1 - u[0]) ** 2 + 10 * (u[1] - u[0] ** 2) ** 2

    starts = jnp.asarray(np.random.default_rng(0).uniform(-2, 2, (50, 2)), jnp.bfloat16)
    sol = oc.solve_batch(oc.OptimizationProblem(valley, starts[0]), oc.LBFGS(), u0=starts)
    assert sol.success.any()
    assert_allclose(np.asarray(sol.u, float)[np.asarray(sol.success)], 1, atol=0.1)


# A finite value with no finite derivative

TIMES = np.linspace(0, 9, 40)


def stretched(u, y):
    return jnp.exp(-((TIMES / u[0]) ** u[1])) - y


def decay(a, b):
    return np.exp(-((TIMES / a) ** b))


@pytest.mark.parametrize("solver", [oc.LevenbergMarquardt(), oc.LBFGS()], ids=name_of)
@pytest.mark.slow
def test_a_stretched_exponential_from_time_zero(solver):
    for start in ([1.0, 1.0], [2.0, 2.0]):
        sol = oc.solve(oc.LeastSquaresProblem(stretched, start, decay(2, 0.6)), solver)
        assert sol.success and DIFFERENCED in sol.message
        assert_allclose(sol.u, [2, 0.6], rtol=1e-7)


@pytest.mark.parametrize("schedule", ["auto", "vectorized"])
@pytest.mark.slow
def test_only_the_fits_that_need_them_get_differences(schedule):
    truths = np.array([(2, 0.6), (2, 2.1), (3, 0.8), (2.2, 1.9)])
    problem = oc.LeastSquaresProblem(stretched, [2.0, 2.0], decay(2, 2))
    data = np.array([decay(*x) for x in truths])
    sol = oc.solve_batch(problem, p=data, schedule=schedule)
    assert sol.success.all() and f"2 with {DIFFERENCED}" in sol.message
    assert [DIFFERENCED in sol[i].message for i in range(4)] == [True, False, True, False]
    assert_allclose(sol.u, truths, rtol=1e-7)


def handed_over(monkeypatch, problem, solver=None, **options):
    """A solve that hands over to a fallback, checked against one by the fallback alone."""
    handed = oc.solve(problem, solver, history=True, **options)
    with monkeypatch.context() as patch:
        patch.setattr(Plan, "before_fallback", lambda plan: plan)
        whole = oc.solve(problem, solver, history=True, compile="auto", **options)
    assert DIFFERENCED in handed.message and handed.stats[:3] == whole.stats[:3]
    assert_allclose(handed.history.objective, whole.history.objective, rtol=1e-9)
    assert_allclose(handed.u, whole.u, rtol=1e-9)
    return handed


@pytest.mark.parametrize("start", [[2.0, 2.0], [2.0, 0.7]], ids=["on the way", "at the start"])
def test_the_fallback_goes_on_where_the_first_method_paused(monkeypatch, start):
    problem = oc.LeastSquaresProblem(stretched, start, decay(2, 0.6) + 0.01 * np.sin(7 * TIMES))
    handed, seen = handed_over(monkeypatch, problem), []
    watched = oc.solve(problem, callback=seen.append)
    assert watched.stats[:3] == handed.stats[:3] == oc.solve(problem).stats[:3]
    assert_allclose([x.objective for x in seen], handed.history.objective[1:], rtol=1e-9)
    expected = scipy.optimize.curve_fit(lambda _, *u: decay(*u), None, problem.p, handed.u)[1]
    assert_allclose(oc.uncertainty(problem, handed).stderr, np.sqrt(expected.diagonal()), rtol=1e-4)


@pytest.mark.parametrize("solver", [oc.LevenbergMarquardt(), oc.LBFGS(), Descent(0.1)], ids=name_of)
@pytest.mark.slow
def test_ranges_from_a_start_on_a_beacon_and_a_bound(solver):
    beacons, place = np.array([[0.0, 0], [10, 0], [0, 10], [8, 9]]), np.array([3.0, 4])

    def misfit(u):
        inside = jnp.where((u < 0).any(), np.inf, 0)
        return jnp.linalg.norm(beacons - u, axis=1) - np.linalg.norm(beacons - place, axis=1) + inside

    sol = oc.solve(oc.LeastSquaresProblem(misfit, beacons[0], lb=0), solver)
    assert sol.success and DIFFERENCED in sol.message
    assert_allclose(sol.u, place, rtol=1e-7)


def test_a_first_order_solver_meets_the_need_for_differences_on_its_way(monkeypatch):
    problem = oc.LeastSquaresProblem(stretched, [2.0, 1.5], decay(2, 0.6))
    assert handed_over(monkeypatch, problem, oc.Adam(0.05), maxiters=40).u[1] < 1


# Nothing to determine


def cooling(t, a, k, c):
    return c + (a - c) * jnp.exp(-t / k)


@pytest.mark.slow
def test_a_plateau_names_the_unknowns_that_it_leaves_open():
    t = np.linspace(45, 2400, 80)
    y = 22 + 63 * np.exp(-t / 520)
    problem = oc.LeastSquaresProblem(lambda u: cooling(t, **u) - y, dict.fromkeys("akc", 1.0))
    assert "do not determine a, k here" in oc.solve(problem, oc.LevenbergMarquardt()).message
    with pytest.raises(RuntimeError, match=r"do not determine u\[0\], u\[1\] here"):
        curve_fit(cooling, t, y, np.ones(3))


@pytest.mark.slow
def test_equal_terms_are_named_only_while_they_stay_equal():
    y = 2 * np.exp(-0.3 * TIMES) + np.exp(-2 * TIMES) + 0.5

    def misfit(u):
        return u["size"] @ jnp.exp(-u["rate"][:, None] * TIMES) + u["level"] - y

    problem = oc.LeastSquaresProblem(misfit, {"size": np.ones(2), "rate": np.ones(2), "level": 0.0})
    sol = oc.solve(problem)
    equal = np.allclose(*sol.u["rate"], rtol=1e-4)  # rounding may part them
    assert ("size[0], size[1]" in sol.message) == equal and "level" not in sol.message
    sol = oc.solve(problem.remake(u0=problem.u0 | {"rate": np.array([0.5, 1])}))
    assert sol.message == "Converged to a stationary point."


def test_with_every_residual_masked_there_is_no_success():
    problem = oc.LeastSquaresProblem(lambda u, y: u - y, 100.0, np.zeros(3), mask=np.ones(3, bool))
    data, mask = (
        np.array([[1.0, 2, 3], [4, 5, 6], [7, 8, 9]]),
        np.array([[True] * 3, [False] * 3, [False] * 3]),
    )
    sol = oc.solve_batch(problem, p=data, mask=mask)
    assert sol.retcode.tolist() == [ReturnCode.Success, *[ReturnCode.InitialFailure] * 2]
    assert "mask" in sol[1].message
    assert "of which 1 converged" in repr(oc.uncertainty(problem, sol, p=data, mask=mask))


# TrustRegionNewton


def test_newton_does_not_drift_along_a_flat_direction():
    counts = np.array([30.0, 5, 80, 12])
    problem = oc.OptimizationProblem(lambda u: -counts @ jax.nn.log_softmax(u), np.zeros(4))
    sol = oc.solve(problem, oc.TrustRegionNewton())
    assert sol.success and np.abs(sol.u).max() < 10
    assert_allclose(scipy.special.softmax(sol.u), counts / counts.sum(), rtol=1e-7)


def test_differences_of_a_gradient_stay_in_the_box(x64):
    calls = []

    def on_host(u):
        calls.append(np.array(u))
        return scipy.optimize.rosen_der(np.asarray(u))

    problem = oc.OptimizationProblem(
        lambda u: (1 - u[0]) ** 2 + 100 * (u[1] - u[0] ** 2) ** 2,
        [-1.0, 2.0],
        grad=lambda u: jax.pure_callback(on_host, jax.ShapeDtypeStruct(u.shape, u.dtype), u),
        lb=[-1, 0],
        ub=[0.5, 2],
    )
    sol = oc.solve(problem, oc.TrustRegionNewton())
    assert sol.success
    assert_allclose(sol.u, [0.5, 0.25], rtol=1e-6)
    assert (np.array(calls) >= [-1, 0]).all() and (np.array(calls) <= [0.5, 2]).all()


@pytest.mark.parametrize("size", [6, pytest.param(50, marks=pytest.mark.slow)])
@pytest.mark.parametrize("solver", [oc.LBFGS(), pytest.param(oc.TrustRegionNewton(), marks=pytest.mark.slow)])
def test_unknowns_that_never_leave_a_bound_of_zero_are_held_by_it(solver, size):
    rng = np.random.default_rng(0)
    matrices, targets = rng.normal(size=(20, 2 * size, size)), rng.normal(size=(20, 2 * size))
    problem = oc.OptimizationProblem(
        lambda u, p: jnp.sum((p[0] @ u - p[1]) ** 2), np.zeros(size), (matrices[0], targets[0]), lb=0
    )
    for p in zip(matrices, targets, strict=True):
        sol = oc.solve(problem.remake(p=p), solver)
        assert sol.success
        np.testing.assert_allclose(sol.u, scipy.optimize.nnls(*p)[0], atol=1e-6)
