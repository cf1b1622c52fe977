"""The verdicts of both constrained solvers: on hard cases, on planted programmes, and in any units."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.scipy.special import xlogy
from numpy.testing import assert_allclose
from scipy.optimize import NonlinearConstraint

import optcompile as oc
import optcompile.scipy
from benchmarks import verdict_programmes as programmes
from tests.solvers.constrained_cases import quadratics

IP = oc.InteriorPoint()
both = pytest.mark.parametrize("solver", [IP, oc.AugmentedLagrangian()], ids=lambda x: type(x).__name__)
Problem = oc.OptimizationProblem
EPOCH = 1.7e9


def valley(dtype):
    return Problem(lambda u: (u[0] - u[1]) ** 2 - u.sum(), np.zeros(2, dtype), cons=jnp.sum, lcons=0)


@both
def test_a_minimum_at_which_the_objective_and_the_multipliers_vanish(solver):
    rng = np.random.default_rng(0)
    matrix, limits = rng.normal(size=(3, 4)), rng.normal(size=3)
    problem = Problem(lambda u: u[0] ** 2, np.zeros(4), cons=lambda u: matrix @ u, lcons=limits, ucons=limits)
    sol = oc.solve(problem, solver)
    assert sol.success
    assert_allclose(sol.u, [0, *np.linalg.solve(matrix[:, 1:], limits)], atol=1e-10)


@both
@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_an_endless_valley_is_unstable(solver, dtype):
    assert oc.solve(valley(dtype), solver).retcode == oc.ReturnCode.Unstable


@both
@pytest.mark.slow
def test_a_batch_names_each_outcome(solver):
    """The rows are `x + y >= 2` and `a x + y <= 1`, and the objective is `b x^2 + x`."""
    problem = quadratics([0, 0, 1, 0], ([0, 0, 1, 1], 2, np.inf), ([0, 0, 1, 1], -np.inf, 1))
    p = np.stack([problem.p] * 3)
    p[1:, 2, 2], p[2, 0, 0] = 2, 1
    sol = oc.solve_batch(problem, solver, p=p)
    assert [oc.ReturnCode(int(code)).name for code in sol.retcode] == ["Infeasible", "Unstable", "Success"]


@both
def test_a_minimum_far_from_the_start_is_not_taken_for_none(solver):
    sol = oc.solve(quadratics([0, 0, -1, 0], ([0, 0, 1, -1e9], -np.inf, 0), ([0, 0, 0, 1], 0, 1)), solver)
    assert sol.success
    assert_allclose(sol.u, [1e9, 1])


@both
def test_a_contradiction_far_from_zero_is_infeasible(solver):
    gap = [0, 0, -1, 1]
    times = quadratics(
        [1, 1, -2 * EPOCH, -2 * EPOCH], (gap, 2, np.inf), (gap, -np.inf, 1), (EPOCH, EPOCH + 5)
    )
    sol = oc.solve(times, solver)
    assert sol.retcode == oc.ReturnCode.Infeasible and 0.5 <= sol.violation < 1


@both
def test_infeasibility_is_decided_before_unboundedness(solver):
    total = [0, 0, 1, 1]
    sol = oc.solve(quadratics([0, 0, 1, 0], (total, 2, np.inf), (total, -np.inf, 1)), solver)
    assert sol.retcode == oc.ReturnCode.Infeasible


@both
def test_a_slight_contradiction_is_infeasible(solver):
    rows = np.array([[-3, -1], [-3, 2], [6, -1]])
    problem = Problem(
        lambda u: (u[0] - 1) ** 2 + (u[1] - 2) ** 2, np.zeros(2), cons=lambda u: rows @ u, lcons=[1, 3, -3.99]
    )
    assert oc.solve(problem, solver).retcode == oc.ReturnCode.Infeasible


@pytest.mark.parametrize("energy", [20.0, 60.0])
def test_a_small_unknown_is_not_zero(energy):
    problem = Problem(
        lambda u: energy * u[1] + xlogy(u, u).sum(), np.ones(2), lb=0, cons=jnp.sum, lcons=1, ucons=1
    )
    sol = oc.solve(problem, IP)
    assert sol.success
    assert_allclose(sol.u[1], 1 / (1 + np.exp(energy)), rtol=1e-6)


@both
@pytest.mark.parametrize("steepness", [1e5, 1e8])
def test_unknowns_in_very_different_units_get_the_right_multipliers(solver, steepness):
    problem = quadratics(
        [1, steepness**2, -2, 2 * steepness], ([0, 0, 1, 0], 0, np.inf), ([0, 0, 0, 1], 0, np.inf)
    )
    sol = oc.solve(problem, solver)
    assert sol.success
    assert_allclose(sol.u * [1, steepness], [1, 0], atol=1e-7)
    assert_allclose(sol.multipliers, [0, 2 * steepness], rtol=1e-6)


@both
@pytest.mark.parametrize("start", [1.0, 0.0])
def test_a_constrained_saddle_is_left(solver, start):
    problem = Problem(lambda u: u @ u, np.full(3, start), lb=0, cons=jnp.sum, ucons=6, sense="max")
    sol = oc.solve(problem, solver)
    assert sol.success
    assert_allclose([sol.objective, sol.multipliers], [36, 12])


@both
def test_an_inflection_along_a_constraint_is_passed(solver):
    problem = Problem(
        lambda u: u[0] ** 3 + u[0] ** 4 + u[1] - u[0], [1, 1], cons=lambda u: u[0] - u[1], lcons=0, ucons=0
    )
    sol = oc.solve(problem, solver)
    assert sol.success and sol.u == pytest.approx([-0.75, -0.75])


@both
def test_a_ring_of_minima_is_no_saddle(solver):
    sol = oc.solve(quadratics([1, 1, 0, 0], ([1, 1, 0, 0], 1, np.inf), u0=(1, 2)), solver)
    assert sol.success
    assert_allclose([sol.objective, sol.multipliers[0]], 1)


def test_a_constraint_far_from_being_met_is_not_infeasible():
    sol = oc.solve(quadratics([0, 0, -1, -1], ([1, 1, 0, 0], 2e14, 2e14), u0=(1, 1)), IP)
    assert sol.success
    assert_allclose(sol.u, 1e7)


@both
def test_noise_in_a_constraint_is_no_violation(solver):
    def circle(u):
        return u @ u + 1e-10 * jax.lax.stop_gradient(jnp.sin(1e15 * u[0]))

    sol = oc.solve(Problem(lambda u: ((u - 2) ** 2).sum(), np.ones(2), cons=circle, lcons=1, ucons=1), solver)
    assert sol.success
    assert_allclose(sol.u, 0.5**0.5, rtol=1e-6)


def test_a_gradient_that_does_not_exist_on_an_active_bound():
    problem = Problem(lambda u: jnp.sqrt(u[0]) + (u[1] - 2) ** 2, np.ones(2), lb=0, cons=jnp.sum, ucons=5)
    sol = oc.solve(problem, IP)
    assert sol.success and sol.u[0] == 0


def test_a_kink_far_from_zero_is_no_false_success():
    y = np.linspace(-2, 2, 5)
    sol = oc.solve(Problem(lambda u: ((u - EPOCH - y) ** 2 / 2 + abs(u - EPOCH)).sum(), EPOCH + y + 0.1), IP)
    assert not sol.success or np.allclose(sol.u - EPOCH, [-1, 0, 0, 0, 1], atol=1e-5)


def test_a_minimum_without_multipliers_is_reached():
    """Problem 13 of Hock and Schittkowski."""
    problem = Problem(
        lambda u: (u[0] - 2) ** 2 + u[1] ** 2, [-2, -2], lb=0, cons=lambda u: (1 - u[0]) ** 3 - u[1], lcons=0
    )
    sol = oc.solve(problem, IP)
    assert sol.retcode == oc.ReturnCode.Stalled
    assert_allclose(sol.u, [1, 0], atol=1e-6)


def test_trust_constr_keeps_its_promise_of_a_small_gradient():
    """Example 15.4 of Nocedal and Wright."""
    circle = NonlinearConstraint(lambda x: x[0] ** 2 + x[1] ** 2, 1, 1)
    start = [np.cos(np.pi / 3), np.sin(np.pi / 3)]
    found = optcompile.scipy.minimize(
        lambda x: 2 * (x[0] ** 2 + x[1] ** 2 - 1) - x[0], start, method="trust-constr", constraints=circle
    )
    assert found.status == 1 and found.optimality < 1e-8


# The planted programmes, which share one compiled program for each solver

REGULAR = [name for name in programmes.FAMILIES if name not in ("small_unknown", "unbounded_curved")]


@both
@pytest.mark.slow
@pytest.mark.compiled
def test_planted_programmes(solver):
    for name in programmes.FAMILIES:
        for far in (False, True):
            found = programmes.tally(type(solver).__name__, "float64", name, far, count=10)
            assert not found.false_successes and not found.misnamed, (name, far)
            assert len(found.solved) >= 8 or name not in REGULAR, (name, far)


def test_the_judge_rejects_a_wrong_point_and_wrong_multipliers():
    one = programmes.programme("regular_lp", 0, "float64")
    (minimum,), rows = one.natural.minima, one.natural.rows
    multipliers = np.append(np.linalg.solve(rows[:6].T, one.natural.costs), [0, 0])
    assert programmes.is_minimum(one, minimum, multipliers)
    assert not programmes.is_minimum(one, minimum + 1e-3, multipliers)
    assert not programmes.is_minimum(one, minimum, 1.01 * multipliers)


def restated(one, random):
    """In other units, about another origin, and in another order."""
    columns, rows = random.permutation(programmes.UNKNOWNS), random.permutation(programmes.ROWS)
    natural = programmes.Natural(**vars(one.natural))
    for name in ("start", "minima", "costs", "factor", "rows", "squares", "lb", "ub"):
        setattr(natural, name, getattr(natural, name)[..., columns])
    for name in ("rows", "squares", "lcons", "ucons"):
        setattr(natural, name, getattr(natural, name)[rows])
    unit, gain, row_gains = (2.0 ** random.integers(-8, 9, n) for n in (len(columns), None, len(rows)))
    origin = unit * np.round(10 ** random.uniform(0, 6))
    return one._replace(natural=natural, origin=origin, unit=unit, gain=gain, row_gains=row_gains)


@both
@pytest.mark.slow
@pytest.mark.compiled
@settings(max_examples=30, derandomize=True)
@given(st.sampled_from(REGULAR), st.integers(0, 1000))
def test_a_verdict_holds_in_any_units_and_from_its_own_point(solver, name, seed):
    one = restated(programmes.programme(name, seed, "float64"), np.random.default_rng(seed))
    problem = programmes.problem(one)
    sol = oc.solve(problem, solver, maxiters=10_000)
    assert sol.retcode.name == one.natural.verdict
    if sol.success:
        assert programmes.is_minimum(one, sol.u, sol.multipliers)
        again = oc.solve(problem.remake(u0=sol.u), solver, maxiters=10_000)
        assert not again.success or again.objective > sol.objective - 1e-6 * one.gain
