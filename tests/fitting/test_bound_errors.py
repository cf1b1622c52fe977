"""Errors at an active bound, against the one-sided intervals of closed forms."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import optcompile as oc
from tests.plain_descent import PlainDescent

COUNTS = np.array([0, 0, 0, 0, 6, 10, 6, 0, 0, 0, 0.0])
SHAPE = np.exp(-0.5 * (np.arange(11) - 5) ** 2)
SIGNAL = COUNTS.sum() / SHAPE.sum()
# The signal is a total count, and the likelihood rises with the background by its slope.
EXPECTED = [SIGNAL / COUNTS.sum() ** 0.5, 0.5 / np.sum(1 - COUNTS / (SIGNAL * SHAPE))]


def negative_log_likelihood(u, counts):
    mean = u[0] * SHAPE.astype(u.dtype) + u[1]
    return jnp.sum(mean - counts * jnp.log(mean))


BY_HAND = oc.OptimizationProblem(negative_log_likelihood, np.ones(2), COUNTS, lb=0)


def errors_of(problem, **options):
    sol = oc.solve(problem)
    assert sol.success
    return oc.uncertainty(problem, sol, **options)


def test_a_likelihood_written_by_hand_has_the_errors_of_counts():
    counts = oc.CurveFitProblem(
        lambda u, x: u[0] * x + u[1], np.ones(2), SHAPE, COUNTS, noise="poisson", lb=0
    )
    errors = errors_of(BY_HAND)
    assert_allclose(errors.stderr, EXPECTED, rtol=2e-3)
    assert_allclose(errors.stderr, [1.87, 0.066], rtol=5e-3)
    assert_allclose(errors.covariance, errors_of(counts).covariance, rtol=1e-5)
    single = BY_HAND.remake(u0=np.ones(2, np.float32), p=COUNTS.astype(np.float32))
    assert_allclose(errors_of(single).stderr, errors.stderr, rtol=1e-3)


def test_a_maximum_at_an_upper_bound_with_another_errordef():
    mirrored = oc.OptimizationProblem(
        lambda u: -2 * negative_log_likelihood(-u, COUNTS), -np.ones(2), ub=0, sense="max"
    )
    assert_allclose(errors_of(mirrored, errordef=1).stderr, EXPECTED, rtol=2e-3)


def test_a_solution_just_short_of_the_bound_counts_but_a_distant_one_does_not():
    def stopped_at(background):
        problem = BY_HAND.remake(u0=np.array([SIGNAL, background]))
        return oc.uncertainty(problem, oc.solve(problem, PlainDescent(0.1), maxiters=0))

    assert stopped_at(2e-5).at_bound[1] and not stopped_at(0.05).at_bound[1]
    assert_allclose(stopped_at(2e-5).stderr, EXPECTED, rtol=2e-3)


def test_each_fit_of_a_batch_has_its_own_bounds():
    counts = np.stack([COUNTS, COUNTS + 3])
    errors = oc.uncertainty(BY_HAND, oc.solve_batch(BY_HAND, p=counts), p=counts)
    assert_allclose(errors.stderr[0], EXPECTED, rtol=2e-3)
    free = BY_HAND.remake(u0=errors.values[1], p=counts[1], lb=None)
    assert_allclose(errors.stderr[1], errors_of(free).stderr, rtol=1e-6)


def test_an_empty_class_of_a_multinomial():
    counts = np.array([30.0, 10.0])
    problem = oc.OptimizationProblem(
        lambda u: -counts @ jnp.log(u[:2]), np.full(3, 1 / 3), lb=0, cons=jnp.sum, lcons=1, ucons=1
    )
    binomial = np.sqrt(0.75 * 0.25 / 40)
    assert_allclose(errors_of(problem).stderr, [binomial, binomial, -np.expm1(-0.5 / 40)], rtol=0.02)


def quadratic(u, p):
    step = (u - p["origin"]) / p["units"]
    return p["slope"] * step[0] + step @ p["hessian"] @ step / 2


@given(st.integers(0, 1000), st.floats(-4, 4), st.floats(-6, 6), st.floats(-100, 100))
def test_the_error_of_a_quadratic_is_its_one_sided_interval(seed, log_slope, log_unit, offset):
    factor = np.random.default_rng(seed).normal(size=(3, 5))
    hessian, slope = factor @ factor.T, 10**log_slope
    units = 10 ** (log_unit * np.array([1, -1, 0]))
    p = {"origin": offset * units, "units": units, "slope": slope, "hessian": hessian}
    with jax.enable_x64(True):
        problem = oc.OptimizationProblem(quadratic, p["origin"], p, lb=[p["origin"][0], -np.inf, -np.inf])
        errors = oc.uncertainty(problem, oc.solve(problem, PlainDescent(0.1), maxiters=0))
    curvature = 1 / np.linalg.inv(hessian)[0, 0]
    distance = errors.stderr[0] / units[0]
    assert_allclose(slope * distance + curvature * distance**2 / 2, 0.5, rtol=1e-6)
    held, free = (np.linalg.inv(x).diagonal()[-2:] ** 0.5 for x in (hessian[1:, 1:], hessian))
    others = errors.stderr[1:] / units[1:]
    assert np.all(held * (1 - 1e-9) <= others) and np.all(others <= free * (1 + 1e-9))


@pytest.mark.parametrize("start", [0.0, 0.3])
def test_a_bound_that_does_not_press_determines_nothing(start):
    problem = oc.OptimizationProblem(lambda u: (u[0] + u[1] - 0.3) ** 2, np.array([start, -1.0]), lb=[0, -9])
    assert np.isinf(errors_of(problem).stderr).all()
