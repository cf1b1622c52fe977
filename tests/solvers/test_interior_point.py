"""`InteriorPoint`, against known answers and in many units."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
from hypothesis import example, given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.optimize import linprog, nnls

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

IP = oc.InteriorPoint()


@given(powers(1), powers(4), powers(2))
@pytest.mark.slow
def test_the_answer_is_the_same_in_any_units(f, u, cons):
    sol = oc.solve(SCALABLE.remake(**rescaled_hs71(f[0], u, cons)), IP)
    assert sol.success
    assert_allclose(sol.u / u, HS71.solution, rtol=1e-6)
    assert_allclose(sol.multipliers * cons / f, HS71_MULTIPLIERS, rtol=1e-5)
    assert sol.u[0] == u[0] and sol.violation <= 1e-8 * cons.max()


@pytest.mark.parametrize(("problem", "answer"), HARD.values(), ids=HARD)
def test_hard_cases(problem, answer):
    sol = oc.solve(problem, IP)
    assert sol.success
    assert_allclose(np.abs(sol.u), answer, atol=1e-6)


def test_contradictory_constraints_are_infeasible():
    apart = quadratics([1, 1, 0, 0], ([0, 0, 1, 0], 1, np.inf), ([0, 0, 1, 0], -np.inf, 0), u0=(3, 1))
    sol = oc.solve(apart, IP)
    assert sol.retcode == oc.ReturnCode.Infeasible and "contradict" in sol.message
    assert_allclose([sol.u[0], sol.violation], 0.5, rtol=1e-6)
    assert oc.solve(quadratics([0, 0, 1, 1], ([1, 1, 0, 0], -1, -1)), IP).retcode == oc.ReturnCode.Infeasible


def indefinite_quadratics(seed):
    """An objective and two equalities that can be met, in random units."""
    random = np.random.default_rng(seed)
    p = {"squares": random.normal(size=(3, 3)), "slopes": random.normal(size=(3, 3))}
    p = {name: x * (random.random(x.shape) < 0.65) for name, x in p.items()}
    p |= {"units": 10 ** random.uniform(-3, 3, 3), "gains": 10 ** random.uniform(-3, 3, 3)}
    limits = three_quadratics(random.normal(size=3) * p["units"], p)[1:]
    return {"u0": 2 * random.normal(size=3) * p["units"], "p": p, "lcons": limits, "ucons": limits}


def three_quadratics(u, p):
    return p["gains"] * (p["squares"] @ (u / p["units"]) ** 2 + p["slopes"] @ (u / p["units"]))


@pytest.mark.slow
@pytest.mark.compiled
def test_infeasible_is_said_only_where_the_violations_oppose_each_other():
    problem = oc.OptimizationProblem(
        lambda u, p: three_quadratics(u, p)[0],
        cons=lambda u, p: three_quadratics(u, p)[1:],
        **indefinite_quadratics(0),
    )
    residuals = []
    for data in map(indefinite_quadratics, range(1500)):
        sol, p = oc.solve(problem.remake(**data), IP, maxiters=500), data["p"]
        if sol.retcode == oc.ReturnCode.Infeasible:
            signs = np.sign(three_quadratics(sol.u, p)[1:] - data["lcons"])
            gradients = signs * (2 * p["squares"] * sol.u / p["units"] + p["slopes"])[1:].T
            residuals.append(nnls(np.vstack([gradients, np.abs(signs)]), [0, 0, 0, 1])[1])
    assert residuals and max(residuals) < 1e-3


def test_a_slack_that_grows_far_beyond_its_start_does_not_slow_the_unknowns():
    sol = oc.solve(quadratics([-1, -1, 0, 0], ([-1, -1, 0, 0], -np.inf, 1), u0=(1, 1)), IP, maxiters=300)
    assert sol.retcode == oc.ReturnCode.Unstable


def test_no_minimum_no_multipliers_and_no_start():
    sol = oc.solve(quadratics([0, 0, -1, 0], ([0, 0, 1, -1], 0, 0), u0=(1, 2)), IP)
    assert sol.retcode == oc.ReturnCode.Unstable and np.isfinite(sol.u).all()
    touching = quadratics([0, 0, 0, 1], ([1, 1, -2, 0], -np.inf, 0), ([1, 1, 2, 0], -np.inf, 0), u0=(1, 2))
    sol = oc.solve(touching, IP)
    assert np.abs(sol.u).max() < 1e-7 and np.abs(sol.multipliers).min() > 1e6
    sol = oc.solve(quadratics([1, 1, 0, 0], ([np.nan, 0, 1, 1], 1, 1), u0=(1, 2)), IP)
    assert (sol.retcode, sol.stats.iterations, *sol.u) == (oc.ReturnCode.InitialFailure, 0, 1, 2)


@given(st.integers(0, 2**32), st.sampled_from([0, 1, 2]))
@example(0, 2)
def test_linear_programs_with_no_bounds_agree_with_highs(seed, equalities):
    random = np.random.default_rng(seed)
    rows, limits, equal = random.normal(size=(2, 2)), random.normal(size=2), np.arange(2) < equalities
    costs = -random.uniform(0.1, 2, 2) @ rows
    expected = linprog(costs, rows[~equal], limits[~equal], rows[equal], limits[equal], (None, None))
    constraints = zip(np.pad(rows, ((0, 0), (2, 0))), np.where(equal, limits, -np.inf), limits, strict=True)
    sol = oc.solve(quadratics([0, 0, *costs], *constraints, u0=3 * random.normal(size=2)), IP)
    assert sol.success and sol.stats.iterations < 20
    assert_allclose(sol.u, expected.x, rtol=1e-7, atol=1e-9)


@pytest.mark.parametrize("f", [[0, 2, 0, 0], [0, 0, 0, 0]])
@pytest.mark.parametrize("u0", [(2.3, 0.15), (-1, 4), (0.6, -1.1)])
def test_an_inequality_that_the_data_make_zero_changes_nothing(f, u0):
    sol = oc.solve(quadratics(f, ([0, 0, 0, 0], -np.inf, 0.3), ([0, -2, 0, 0], -np.inf, -0.5), u0=u0), IP)
    assert sol.success and sol.violation < 1e-9
    assert_allclose([sol.objective, *sol.multipliers], np.array([0.25, 0, -0.5]) * f[1], atol=1e-7)


@pytest.mark.parametrize("u0", [(1, 2), (-3, 0.5), (0.1, -4)])
@pytest.mark.parametrize("f, line", [([1, -4, 0, 0], [0, 0, 1, 2]), ([-1, 1, 0, 1], [0, 0, -1, 1])])
@pytest.mark.compiled
def test_a_slope_that_never_ends_between_steep_walls_is_no_success(f, line, u0):
    assert not oc.solve(quadratics(f, (line, 3, 3), u0=u0), IP).success


@pytest.mark.slow
def test_more_equalities_than_they_have_unknowns_give_modest_multipliers():
    def curves(u, p):
        return p[1] @ (u[:2] - p[0]) + p[2] @ (u[:2] - p[0]) ** 2 / 10

    def data(seed):
        random = np.random.default_rng(seed)
        p = random.normal(size=2), random.normal(size=(3, 2)), random.normal(size=(3, 2))
        return {"u0": np.append(p[0], 0) + random.uniform(-0.5, 0.5, 3), "p": p}

    problem = oc.OptimizationProblem(
        lambda u, p: u[:2] @ u[:2] + jnp.cosh(u[2] - u[0]), cons=curves, lcons=0, ucons=0, **data(0)
    )
    for seed in range(8):
        sol, (meeting, slopes, _) = oc.solve(problem.remake(**data(seed)), IP), data(seed)["p"]
        assert sol.success
        assert_allclose(sol.u, meeting[[0, 1, 0]], atol=1e-8)
        assert_allclose(sol.multipliers @ slopes, 2 * meeting, atol=1e-6)


@pytest.mark.slow
def test_a_subclass_may_add_fields():
    class Labelled(oc.InteriorPoint):
        label: str = "mine"

    sol = oc.solve(SCALABLE, Labelled())
    assert sol.success and sol.violation < 1e-8
    assert_allclose(sol.multipliers, HS71_MULTIPLIERS, rtol=1e-6)


@pytest.mark.compiled
@pytest.mark.slow
def test_every_iterate_reports_the_true_objective_and_slicing_changes_nothing(compiles):
    whole, seen = oc.solve(SCALABLE, IP), []
    with compiles(0):
        sliced = oc.solve(SCALABLE, IP, callback=lambda x: seen.append((x.u, x.objective, x.grad[2])))
        unfinished = oc.solve(SCALABLE, IP, maxiters=3)
        endless = oc.solve(SCALABLE, IP, maxiters=400, reltol=0)
        rough = oc.solve(SCALABLE, IP, reltol=0, abstol=1e-3)
    assert np.array_equal(sliced.u, whole.u) and len(seen) >= whole.stats.iterations
    for (a, b, c, d), objective, slope in seen:
        assert_allclose([objective, slope], [a * d * (a + b + c) + c, a * d + 1], rtol=1e-14)
    assert unfinished.retcode == endless.retcode == oc.ReturnCode.MaxIters
    assert_allclose(endless.u, HS71.solution, rtol=1e-6)
    assert rough.success and rough.optimality < 1e-3 and rough.violation < 1e-5
    assert whole.optimality < 1e-7


@pytest.mark.slow
def test_a_warm_start_needs_few_iterations_and_no_compiling(compiles):
    cold = oc.solve(SCALABLE, IP)
    with compiles(0):
        moved = SCALABLE.remake(lcons=HS71.lcons + np.array([0.01, 0]))
        warm = oc.solve(moved.remake(u0=cold.u, multipliers=cold.multipliers), IP)
        wrong = oc.solve(moved.remake(multipliers=[1e4, -1e4]), IP)
    assert warm.success and warm.stats.iterations <= 3 < cold.stats.iterations
    assert_allclose(warm.objective - cold.objective, 0.01 * HS71_MULTIPLIERS[0], rtol=1e-3)
    assert wrong.success


@pytest.mark.slow
def test_least_squares_in_complex_unknowns():
    target = np.array([3 + 4j, 12j])
    problem = oc.LeastSquaresProblem(lambda u: u - target, np.ones(2, complex), cons=jnp.linalg.norm, ucons=1)
    sol = oc.solve(problem, IP)
    assert sol.success
    assert_allclose([sol.u, sol.residual], [target / 13, -12 * target / 13], atol=1e-8)


NONNEGATIVE = oc.LeastSquaresProblem(
    lambda u, p: p[0] @ u - p[1], np.zeros(6), (np.zeros((9, 6)), np.zeros(9)), lb=0
)


@pytest.mark.slow
@given(st.integers(0, 1000))
def test_bounds_alone_agree_with_scipy(seed):
    rng = np.random.default_rng(seed)
    matrix, target = rng.normal(size=(9, 6)), rng.normal(size=9)
    sol = oc.solve(NONNEGATIVE.remake(p=(matrix, target)), IP)
    expected = nnls(matrix, target)[0]
    assert sol.success and sol.multipliers is None
    assert_allclose(sol.u, expected, atol=1e-7)
    assert np.array_equal(sol.u == 0, expected == 0)


@pytest.mark.slow
def test_without_second_derivatives_it_differences_gradients_within_the_bounds(x64_in_every_thread):
    visited = []

    @jax.custom_vjp
    def opaque(u):
        return HS71.cons(u, None)

    def backward(u, weights):
        def pull(u, weights):
            visited.append(np.array(u))
            return weights[0] * u.prod() / u + weights[1] * 2 * u

        return (jax.pure_callback(pull, u, u, weights, vmap_method="sequential"),)

    opaque.defvjp(lambda u: (opaque(u), u), backward)
    sol = oc.solve(HS71.problem().remake(cons=lambda u, p: opaque(u)))
    assert sol.success and "InteriorPoint" in str(sol)
    assert_allclose(sol.u, HS71.solution, rtol=1e-6)
    assert 1 <= np.min(visited) <= np.max(visited) <= 5


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_the_default_solves_the_catalogue(name):
    case = CASES[name]
    sol = oc.solve(case.problem())
    assert sol.success and sol.violation < 1e-6
    assert np.isclose(sol.objective, [case.minimum, *case.other_minima], rtol=1e-7, atol=1e-9).any()


@pytest.mark.parametrize(("steps", "iterations"), [(100, 3), (5000, 15)])
def test_a_long_chain_of_equalities_and_its_multipliers(steps, iterations):
    sol = oc.solve(control.double_integrator(steps))
    minimum = control.double_integrator_minimum(steps)
    assert sol.success and sol.stats.iterations <= iterations
    assert_allclose([sol.objective, sol.multipliers[-4]], [minimum, -2 * minimum], rtol=1e-8)


@pytest.mark.slow
def test_the_derivative_of_the_minimum_from_any_start(x64):
    problem = control.double_integrator(20)
    slope = jax.jit(jax.grad(lambda x0, u0: oc.solve(problem.remake(p=x0, u0=u0)).objective))
    for u0 in (problem.u0, np.random.default_rng(0).normal(size=(3, 21)), oc.solve(problem).u):
        assert_allclose(slope(0.0, u0), -2 * control.double_integrator_minimum(20), rtol=1e-7)


@pytest.mark.slow
def test_collocation():
    sol = oc.solve(control.cart_pole(400))
    assert sol.success and sol.violation < 1e-9
    assert_allclose(sol.objective, control.CART_POLE_MINIMA[400], rtol=1e-7)


@pytest.mark.slow
@pytest.mark.compiled
def test_a_controller_in_closed_loop():
    problem, rng, iterations = control.controller(), np.random.default_rng(0), []
    sol, state = oc.solve(problem), problem.p
    assert_allclose(sol.objective, control.CONTROLLER_MINIMUM, rtol=1e-7)
    for _ in range(100):
        state = np.array(control.van_der_pol(*state, sol.u[0, 2])) + rng.normal(0, 0.02, 2)
        sol = oc.solve(problem.remake(p=state, u0=sol.u, multipliers=sol.multipliers))
        assert sol.success
        iterations.append(sol.stats.iterations)
    assert np.median(iterations) <= 4
    assert_allclose(sol.u, oc.solve(problem.remake(p=state)).u, atol=1e-7)


@pytest.mark.slow
def test_a_hanging_chain_of_many_links():
    links = 60
    start = np.stack([np.linspace(-1, 1, links + 1), np.zeros(links + 1)], axis=1)
    ends, square = np.isin(start[:, :1], [-1, 1]).repeat(2, axis=1), (2 * np.sinh(1) / links) ** 2
    problem = oc.OptimizationProblem(
        lambda u: u[:, 1].mean(),
        start,
        fixed=ends,
        cons=lambda u: jnp.sum(jnp.diff(u, axis=0) ** 2, axis=1),
        lcons=square,
        ucons=square,
    )
    sol = oc.solve(problem)
    assert sol.success
    assert_allclose(sol.u[:, 1], np.cosh(sol.u[:, 0]) - np.cosh(1), atol=2e-4)


def hinged(size=120):
    """Each constraint gains an entry once its unknown passes one, which no start near zero shows."""

    def cons(u, p):
        return u[:-1] + jnp.where(u[:-1] > 1, (u[:-1] - 1) ** 3 * u[-1], 0)

    target = np.append(np.full(size - 1, 4.0), 9)
    return oc.OptimizationProblem(
        lambda u, p: ((u - p) ** 2).sum(),
        np.zeros(size),
        target,
        cons=cons,
        ucons=3,
        fixed=None,
        lb=np.append(np.full(size - 1, -np.inf), 1),
    )


@pytest.mark.slow
def test_an_entry_that_detection_missed_is_found_on_the_host_and_reported_under_jit(x64):
    traced = hinged()
    sol = jax.jit(lambda p: oc.solve(traced.remake(p=p)))(traced.p)
    assert sol.retcode == oc.ReturnCode.Stalled and "sparsity" in sol.message
    sol = oc.solve(hinged())
    assert sol.success
    assert_allclose(sol.u, np.append(np.full(119, 2.0), 1), rtol=1e-7)


@pytest.mark.slow
def test_a_dense_hessian_of_many_unknowns_is_left_to_the_augmented_lagrangian():
    problem = oc.OptimizationProblem(jnp.linalg.norm, np.ones(200_000), cons=jnp.mean, lcons=0.5)
    assert "AugmentedLagrangian" in str(oc.solve(problem, maxiters=0))
    with pytest.raises(ValueError, match=r"InteriorPoint needs .* GB.*AugmentedLagrangian"):
        oc.solve(problem, IP)


@pytest.mark.slow
def test_a_solution_far_smaller_than_the_start_or_at_zero_is_judged_by_the_value():
    rng = np.random.default_rng(0)
    matrices = rng.random((10, 20, 5))
    targets = matrices @ [0, 0.7, 0, 0.5, 0] + 0.05 * rng.normal(size=(10, 20))
    problem = oc.OptimizationProblem(
        lambda u, p: jnp.sum((p[0] @ u - p[1]) ** 2), np.ones(5), (matrices[0], targets[0]), lb=0
    )
    for matrix, y in zip(matrices, targets, strict=True):
        sol = oc.solve(problem.remake(p=(matrix, 1e-14 * y)), oc.InteriorPoint())
        assert sol.success
        np.testing.assert_allclose(1e14 * sol.u, scipy.optimize.nnls(matrix, y)[0], atol=1e-4)
        left = y - matrix @ np.linalg.lstsq(matrix, y)[0]
        sol = oc.solve(problem.remake(u0=np.zeros(5), p=(matrix, left), lb=-np.inf), oc.InteriorPoint())
        assert sol.success and np.abs(sol.u).max() < 1e-12


@pytest.mark.parametrize(("dtype", "bound"), [(np.float32, 1e20), (np.float64, 1e200)])
def test_huge_bounds_in_place_of_infinite_ones(dtype, bound):
    problem = oc.OptimizationProblem(
        lambda u: u @ u, np.ones(2, dtype), cons=lambda u: u.sum(), lcons=1, lb=-bound, ub=bound
    )
    sol = oc.solve(problem, oc.InteriorPoint())
    assert sol.success
    np.testing.assert_allclose(sol.u, 0.5, rtol=1e-3)
