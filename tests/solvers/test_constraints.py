"""`AugmentedLagrangian`, against known answers and in many units."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import optcompile as oc
from optcompile.problems import control
from tests.solvers.constrained_cases import (
    CASES,
    HARD,
    HS71,
    HS71_MULTIPLIERS,
    SCALABLE,
    powers,
    quadratics,
    rescaled_hs71,
)

AL = oc.AugmentedLagrangian()
NEWTON = oc.AugmentedLagrangian(oc.TrustRegionNewton())


@pytest.mark.slow
@given(powers(1), powers(4), powers(2))
@pytest.mark.compiled
def test_the_answer_is_the_same_in_any_units(f, u, cons):
    sol = oc.solve(SCALABLE.remake(**rescaled_hs71(f[0], u, cons)), AL)
    assert sol.success
    assert_allclose(sol.u / u, HS71.solution, rtol=1e-6)
    assert_allclose(sol.multipliers * cons / f, HS71_MULTIPLIERS, rtol=1e-5)
    assert sol.u[0] == u[0] and sol.violation <= 1e-8 * cons.max()


@pytest.mark.slow
@pytest.mark.compiled
def test_constraints_that_differ_a_millionfold():
    sol = oc.solve(CASES["hs106"].problem(), AL)
    assert sol.success and sol.violation < 1e-6
    assert_allclose(sol.objective, CASES["hs106"].minimum, rtol=1e-8)


@pytest.mark.parametrize(
    ("problem", "answer"),
    [pytest.param(*x, id=name, marks=[pytest.mark.compiled] * (name == "flat")) for name, x in HARD.items()],
)
def test_hard_cases(problem, answer):
    sol = oc.solve(problem, AL)
    assert sol.success
    assert_allclose(np.abs(sol.u), answer, atol=1e-6)


def test_contradictory_constraints_are_infeasible():
    sol = oc.solve(
        quadratics([1, 1, 0, 0], ([0, 0, 1, 0], 1, np.inf), ([0, 0, 1, 0], -np.inf, 0), u0=(3, 1)), AL
    )
    assert sol.retcode == oc.ReturnCode.Infeasible and "contradict" in sol.message
    assert sol.violation == max(1 - sol.u[0], sol.u[0]) >= 0.5
    assert oc.solve(quadratics([0, 0, 1, 1], ([1, 1, 0, 0], -1, -1)), AL).retcode == oc.ReturnCode.Infeasible
    # The objective pulls the unknowns towards zero, so that each subproblem has other scales.
    drifting = quadratics([0, -2, 0, 0], ([0, 0, 0, -4], -3, -3), ([-4, -3, 1, 0], 2, np.inf), u0=(6, 0))
    assert oc.solve(drifting, AL).retcode == oc.ReturnCode.Infeasible


@pytest.mark.compiled
def test_no_minimum_and_no_start():
    parabola = quadratics([0, 0, 1, 0], ([-3, 0, 3, 2], -4, -4), u0=(3, 1))
    assert oc.solve(parabola, AL).retcode == oc.ReturnCode.Unstable
    sol = oc.solve(quadratics([0, 0, -1, 0], ([0, 0, 1, -1], 0, 0), u0=(1, 2)), AL)
    assert sol.retcode == oc.ReturnCode.Unstable and np.isfinite(sol.u).all()
    sol = oc.solve(quadratics([1, 1, 0, 0], ([np.nan, 0, 1, 1], 1, 1), u0=(1, 2)), AL)
    assert (sol.retcode, sol.stats.iterations, *sol.u) == (oc.ReturnCode.InitialFailure, 0, 1, 2)


@pytest.mark.slow
@pytest.mark.compiled
def test_every_iterate_reports_the_true_objective_and_slicing_changes_nothing(compiles):
    whole, seen = oc.solve(SCALABLE, AL), []
    with compiles(0):
        sliced = oc.solve(
            SCALABLE, AL, callback=lambda info: seen.append((info.u, info.objective, info.grad[2]))
        )
        unfinished = oc.solve(SCALABLE, AL, maxiters=5)
        endless = oc.solve(SCALABLE, AL, maxiters=400, reltol=0)
        rough = oc.solve(SCALABLE, AL, reltol=0, abstol=1e-3)
    assert np.array_equal(sliced.u, whole.u) and len(seen) >= whole.stats.iterations
    for (a, b, c, d), objective, slope in seen:
        assert_allclose([objective, slope], [a * d * (a + b + c) + c, a * d + 1], rtol=1e-14)
    assert unfinished.retcode == endless.retcode == oc.ReturnCode.MaxIters
    assert rough.success and rough.optimality < 1e-3 and rough.violation < 1e-5
    assert whole.optimality < 1e-7


@pytest.mark.slow
@pytest.mark.parametrize(("solver", "name"), [(AL, "AugmentedLagrangian"), (None, "InteriorPoint")])
def test_float32_pytrees_fixed_values_and_maximising(solver, name):
    problem = oc.OptimizationProblem(
        lambda u: (u["side"].prod() * u["height"], u["side"].sum()),
        {"side": np.float32([1, 2]), "height": np.float32(3)},
        lb=0,
        fixed="height",
        sense="max",
        has_aux=True,
        cons=lambda u: {"fence": 2 * u["side"].sum(), "each": u["side"]},
        ucons={"fence": 16, "each": 10},
    )
    sol = oc.solve(problem, solver)
    assert name in str(sol)
    assert sol.success and sol.u["side"].dtype == np.float32 and sol.u["height"] == 3
    assert_allclose(
        [*sol.u["side"], sol.objective, sol.aux, sol.multipliers["fence"]], [4, 4, 48, 8, 6], rtol=2e-3
    )
    assert not sol.multipliers["each"].any()


@pytest.mark.slow
def test_least_squares_in_complex_unknowns_by_newton():
    target = np.array([3 + 4j, 12j])
    problem = oc.LeastSquaresProblem(lambda u: u - target, np.ones(2, complex), cons=jnp.linalg.norm, ucons=1)
    sol = oc.solve(problem, NEWTON)
    assert sol.success
    assert_allclose([sol.u, sol.residual], [target / 13, -12 * target / 13], atol=1e-8)


@pytest.mark.slow
@pytest.mark.compiled
def test_a_hanging_chain_of_many_links():
    links = 60

    def lengths(u):
        return jnp.sum(jnp.diff(u, axis=0) ** 2, axis=1)

    start = np.stack([np.linspace(-1, 1, links + 1), np.zeros(links + 1)], axis=1)
    ends, square = np.isin(start[:, :1], [-1, 1]).repeat(2, axis=1), (2 * np.sinh(1) / links) ** 2
    problem = oc.OptimizationProblem(
        lambda u: u[:, 1].mean(), start, fixed=ends, cons=lengths, lcons=square, ucons=square
    )
    sol = oc.solve(problem, AL, maxiters=50_000)
    assert sol.success
    assert_allclose(sol.u[:, 1], np.cosh(sol.u[:, 0]) - np.cosh(1), atol=2e-4)


@pytest.mark.slow
@pytest.mark.compiled
def test_multipliers_are_right_from_any_start_and_make_a_warm_one():
    problem, expected = control.double_integrator(20), -2 * control.double_integrator_minimum(20)
    cold = oc.solve(problem, AL, maxiters=200_000)
    noise = np.random.default_rng(0).normal(size=problem.u0.shape)
    for u0 in (problem.u0, cold.u, 1e-3 * noise, noise, 100 * noise):
        sol = oc.solve(problem.remake(u0=u0), AL, maxiters=200_000)
        assert sol.success
        assert_allclose(sol.multipliers[-4], expected, rtol=1e-5)
    warm = oc.solve(problem.remake(u0=cold.u, multipliers=cold.multipliers), AL, maxiters=200_000)
    assert warm.success and warm.stats.iterations < cold.stats.iterations / 2


PROJECTION = oc.OptimizationProblem(
    lambda u, p: jnp.sum((u - p[1]) ** 2) / 2,
    np.zeros(6),
    (np.eye(3, 6), np.zeros(6)),
    cons=lambda u, p: p[0] @ u,
    lcons=0.0,
    ucons=0.0,
)


@pytest.mark.slow
@given(st.integers(0, 2**32), st.integers(-20, -3))
@pytest.mark.compiled
def test_unknowns_that_are_only_noise_hide_no_wrong_multiplier(seed, power):
    random = np.random.default_rng(seed)
    rows = np.eye(3, 6) + np.triu(random.normal(size=(3, 6)) * (random.random((3, 6)) < 0.3), 1)
    target = random.normal(size=6)
    multipliers = np.linalg.solve(rows @ rows.T, -rows @ target)
    u0 = target + multipliers @ rows + 10.0**power * random.normal(size=6)
    sol = oc.solve(PROJECTION.remake(u0=u0, p=(rows, target)), AL)
    assert sol.success
    assert_allclose(sol.multipliers, multipliers, atol=1e-4)


@pytest.mark.slow
def test_the_derivative_of_the_minimum_of_a_long_chain():
    problem = control.double_integrator(20)
    with jax.enable_x64():
        slope = jax.grad(lambda x0: oc.solve(problem.remake(p=x0), AL, maxiters=200_000).objective)(0.0)
    assert_allclose(slope, -2 * control.double_integrator_minimum(20), rtol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("problem", "solver", "minima"),
    [
        (control.controller(), AL, [control.CONTROLLER_MINIMUM]),
        (control.cart_pole(40), NEWTON, [control.CART_POLE_MINIMA[40], control.CART_POLE_LOWER_MINIMUM]),
    ],
    ids=["controller", "cart-pole"],
)
@pytest.mark.compiled
def test_trajectories(problem, solver, minima):
    sol = oc.solve(problem, solver, maxiters=500_000)
    # These are so ill-conditioned that rounding decides whether the last test is met.
    assert sol.retcode in (oc.ReturnCode.Success, oc.ReturnCode.Stalled) and sol.violation < 1e-6
    assert np.isclose(sol.objective, minima, rtol=1e-5).any()


@pytest.mark.slow
@pytest.mark.compiled
def test_an_inner_solver_without_derivatives():
    sol = oc.solve(HS71.problem(), oc.AugmentedLagrangian(oc.NelderMead()))
    assert sol.success and sol.violation < 1e-6
    assert_allclose(sol.u, HS71.solution, rtol=1e-5)
    assert_allclose(sol.multipliers, HS71_MULTIPLIERS, rtol=1e-3)


@pytest.mark.slow
def test_without_constraints_it_is_the_inner_solver():
    problem = oc.OptimizationProblem(lambda u: jnp.sum((u - 2) ** 2), np.zeros(2), ub=[1, 3])
    sol = oc.solve(problem, oc.AugmentedLagrangian(oc.GradientDescent(0.5)))
    assert sol.success and list(sol.u) == [1, 2] and sol.multipliers is None


def test_refusals():
    problem = oc.LeastSquaresProblem(lambda u: u - 1, [0.0, 0.0], cons=lambda u: u @ u, ucons=1)
    for inner in (oc.LevenbergMarquardt(), oc.InteriorPoint(), oc.SciPy("BFGS")):
        with pytest.raises(ValueError, match=f"inner cannot be {type(inner).__name__}.*LBFGS"):
            oc.solve(problem, oc.AugmentedLagrangian(inner))
    with pytest.raises(TypeError, match="inner must be an instance"):
        oc.AugmentedLagrangian(oc.LBFGS)
    with pytest.raises(ValueError, match=r"LBFGS cannot honour the constraints"):
        oc.solve(SCALABLE, oc.LBFGS())
    huge = oc.OptimizationProblem(jnp.sum, np.zeros(10**6), cons=jnp.mean, lcons=0)
    with pytest.raises(ValueError, match=r"BFGS.*LBFGS"):
        oc.solve(huge, oc.AugmentedLagrangian(oc.BFGS()))


def test_a_refused_inner_solver_leaves_no_pattern_behind():
    problem = oc.OptimizationProblem(lambda u: u @ u, np.ones(120), cons=jnp.diff, lcons=1, ucons=1)
    with pytest.raises(ValueError, match="inner cannot be MultiStart"):
        oc.solve(problem, oc.AugmentedLagrangian(oc.MultiStart(oc.InteriorPoint())))
    assert_allclose(oc.solve(problem, oc.InteriorPoint()).u, np.arange(120) - 59.5, atol=1e-8)
