"""Steps that are chosen from the function, against derivatives in closed form."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import optcompile as oc
from optcompile.problem.finite_differences import Region, Samples, hessian_product, jacobian_rows

SHAPES = [
    lambda z: jnp.log1p(z**2),
    lambda z: -jnp.exp(-(z**2) / 2),
    jnp.tanh,  # odd, so a central difference of any length looks straight
    lambda z: jnp.sqrt(1 + z**2),
    lambda z: jnp.exp(z) - z,
]
SAMPLES = 0.05 * np.random.default_rng(0).standard_cauchy(100)


@functools.cache
def differencer():
    def errors(shape, centre, width, x, low):
        def exact(u):
            return 1 + jax.lax.switch(shape, SHAPES, (u - centre) / width)

        def function(u):
            return jnp.where(u[0] < low, 1e30, exact(u[0]))  # a call outside the bounds would show

        samples = Samples(function, x[None], exact(x), Region(low, np.inf), eps=3.7e-11)
        slope, curvature = jacobian_rows(samples, True)[0], hessian_product(samples, jnp.ones(1))[0]
        return (slope - jax.grad(exact)(x)) * width, (curvature - jax.grad(jax.grad(exact))(x)) * width**2

    return jax.jit(errors)


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(
    shape=st.integers(0, len(SHAPES) - 1),
    width=st.floats(-9, 2).map(lambda power: 10**power),
    offset=st.sampled_from([0, 1, -1]).flatmap(lambda sign: st.floats(0, 9).map(lambda x: sign * 10**x)),
    z=st.sampled_from([0, 1e-17, 1e-3, -0.3, 1.5]),
    on_bound=st.booleans(),
)
def test_derivatives_do_not_depend_on_the_unit_or_the_origin(shape, width, offset, z, on_bound):
    x = np.float64((offset + z) * width)
    with jax.enable_x64(True):
        slope, curvature = differencer()(shape, offset * width, width, x, x if on_bound else -np.inf)
    assert abs(float(slope)) < 2e-3
    assert abs(float(curvature)) < 5e-2


def cauchy_loss(u):
    return np.log1p(((SAMPLES - u) / 0.05) ** 2).sum()


@pytest.mark.parametrize(("offset", "dtype"), [(60_000, np.float64), (-6, np.float32)])
def test_a_location_far_from_zero_has_its_exact_error(offset, dtype):
    best = scipy.optimize.minimize_scalar(cauchy_loss, (-0.01, 0.01), tol=1e-10).x
    squares = ((SAMPLES - best) / 0.05) ** 2
    stderr = (2 / 0.05**2 * (1 - squares) / (1 + squares) ** 2).sum() ** -0.5
    problem = oc.OptimizationProblem(oc.blackbox(lambda u: cauchy_loss(u - offset)), dtype(offset + 0.1))
    sol = oc.solve(problem)
    assert sol.success
    assert abs(sol.u - offset - best) < 0.2 * stderr
    assert_allclose(oc.uncertainty(problem, sol, errordef=0.5).stderr, stderr, rtol=0.01)


@pytest.mark.parametrize("bowl", [0, 1])
def test_a_narrow_dip_far_from_zero_ends_at_its_minimum(bowl):
    def dip(shift):
        return bowl * shift**2 - np.exp(-0.5 * ((shift - 0.03) / 0.05) ** 2)

    sol = oc.solve(oc.OptimizationProblem(oc.blackbox(lambda u: dip(u - 60_000)), 60_000.0))
    assert sol.success
    assert_allclose(sol.u - 60_000, scipy.optimize.minimize_scalar(dip, (0, 0.01)).x, atol=1e-4)


def test_a_start_that_is_zero_to_rounding_is_not_taken_for_a_scale():
    t = np.linspace(0, 4, 15)
    y = 3 * np.exp(-0.7 * t) + 0.5 + 0.05 * np.cos(9 * t)
    box = oc.blackbox(lambda u, t: u[0] * np.exp(-u[1] * t) + u[2])
    expected, covariance = scipy.optimize.curve_fit(lambda t, *u: box(np.array(u), t), t, y, [1, 1, 1])
    problem = oc.CurveFitProblem(box, np.array([1, 1, 1e-17]), t, y)
    sol = oc.solve(problem)
    assert_allclose(sol.u, expected, rtol=1e-4)
    assert_allclose(oc.uncertainty(problem, sol).covariance, covariance, rtol=1e-3)


@pytest.mark.parametrize(("noise", "budget"), [(0, 120), (1e-9, 400)])
def test_an_ordinary_likelihood_takes_few_calls_and_bears_undeclared_noise(noise, budget):
    data, calls = np.random.default_rng(0).normal(3, 2, 500), []

    def loss(u):
        calls.append(u)
        value = (0.5 * ((data - u[0]) / u[1]) ** 2 + np.log(u[1])).sum()
        return value * (1 + noise * np.sin(1e17 * u.sum()))

    problem = oc.OptimizationProblem(oc.blackbox(loss), np.ones(2), lb=[-9, 0.1])
    sol = oc.solve(problem)
    assert len(calls) <= budget
    assert_allclose(sol.u, [data.mean(), data.std()], rtol=1e-3)
    stderr = oc.uncertainty(problem, sol, errordef=0.5).stderr
    assert_allclose(stderr, data.std() / np.sqrt([500, 1000]), rtol=0.02)


def test_a_derivative_that_is_not_finite_is_mended_far_from_zero():
    x = np.linspace(-0.25, 0.25, 41)

    def line(x, height, centre, xp=np):
        return height * xp.exp(-0.5 * ((x - centre) / 0.05) ** 2)

    def residual(u):  # the root has no finite derivative, by either unknown
        return line(x + 60_000, *u, xp=jnp) - y + jnp.sqrt(0 * u.sum())

    y = line(x, 10, 0.015) + np.random.default_rng(0).normal(0, 0.5, x.size)
    expected, covariance = scipy.optimize.curve_fit(line, x, y, [8, 0])
    problem = oc.LeastSquaresProblem(residual, np.array([8.0, 60_000]))
    sol = oc.solve(problem)
    assert_allclose(sol.u - [0, 60_000], expected, rtol=1e-3)
    assert_allclose(oc.uncertainty(problem, sol).stderr, np.sqrt(covariance.diagonal()), rtol=1e-3)


@pytest.mark.slow
def test_a_gradient_without_a_derivative_gives_errors_and_sensitivities_far_from_zero():
    def slope(u, shift):
        z = (u - shift - SAMPLES) / 0.05
        return np.sum(2 * z / (1 + z**2) / 0.05)

    def grad(u, shift):  # a callback's thread may have 64-bit mode off, so the numbers stay within JAX
        z = jax.lax.stop_gradient((u - shift - SAMPLES) / 0.05)
        return opaque(jnp.sum(2 * z / (1 + z**2) / 0.05), u, shift)

    @jax.custom_jvp
    def opaque(value, u, shift):
        return value

    @opaque.defjvp
    def refuse(*_):
        raise TypeError("no derivative")

    best = scipy.optimize.brentq(slope, -0.03, 0.03, args=(0,))
    stderr = ((slope(best + 1e-6, 0) - slope(best - 1e-6, 0)) / 2e-6) ** -0.5
    with jax.enable_x64(True):
        problem = oc.OptimizationProblem(
            lambda u, shift: jnp.log1p(((u - shift - SAMPLES) / 0.05) ** 2).sum(),
            np.float64(60_000.02),
            np.float64(60_000),
            grad=grad,
        )
        assert_allclose(oc.uncertainty(problem, oc.solve(problem), errordef=0.5).stderr, stderr, rtol=1e-3)
        sensitivity = jax.grad(lambda shift: oc.solve(problem.remake(p=shift)).u)(60_000.0)
        assert_allclose(sensitivity, 1, rtol=1e-3)
