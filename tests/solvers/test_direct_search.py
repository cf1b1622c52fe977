"""The verdicts of `NelderMead` and `CMAES` on hard problems. The cases of a test share a program."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
from numpy.testing import assert_allclose

import optcompile as oc
from benchmarks.verdicts import tally

SIMPLEX, CMAES = oc.NelderMead(), oc.CMAES()
both = pytest.mark.parametrize("solver", [SIMPLEX, CMAES], ids=lambda solver: type(solver).__name__)


def solve_each(f, solver, u0, p):
    first = jax.tree.map(lambda x: x[0], p)
    return oc.solve_batch(oc.OptimizationProblem(f, u0[0], first), solver, u0=u0, p=p)


def rosenbrock(u):
    return jnp.sum(100 * (u[1:] - u[:-1] ** 2) ** 2 + (1 - u[:-1]) ** 2)


@both
def test_a_location_far_from_zero(solver):
    def loss(u, samples, xp=jnp):
        return xp.sum(xp.log1p((samples - u) ** 2))

    offsets = np.repeat([1.7e9, -1.7e9, 3e6, 1e11], 3)
    samples = offsets[:, None] + np.random.default_rng(0).standard_cauchy((12, 2000))
    sol = solve_each(loss, solver, offsets + np.tile([0, 5, -300], 4), samples)
    centred = samples - offsets[:, None]
    expected = [scipy.optimize.minimize_scalar(loss, (-1, 1), args=(x, np)).x for x in centred]
    assert sol.success.all()
    assert_allclose(sol.u - offsets, expected, atol=1e-4)  # the standard error is 0.03


@both
@pytest.mark.parametrize("dtype", [np.float64, pytest.param(np.float32, marks=pytest.mark.slow)])
@pytest.mark.compiled
def test_logistic_regression_succeeds_unless_it_is_separable(solver, dtype):
    def loss(u, signed_rows):
        return jnp.mean(jnp.logaddexp(0, -signed_rows @ u))

    rng, separable = np.random.default_rng(1), np.arange(24) < 16
    rows = rng.normal(size=(24, 100, 3))
    scores = (rows * rng.normal(size=(24, 1, 3))).sum(2) + ~separable[:, None] * rng.logistic(size=(24, 100))
    u0 = rng.normal(size=(24, 3)) * (np.arange(24) % 2)[:, None]
    sol = solve_each(loss, solver, u0.astype(dtype), (np.sign(scores)[..., None] * rows).astype(dtype))
    assert sol.success.tolist() == (~separable).tolist()


@pytest.mark.compiled
def test_ill_conditioned_float32_gives_the_minimum_or_no_success():
    rng = np.random.default_rng(2)
    rotations = np.linalg.qr(rng.normal(size=(40, 6, 6)))[0]
    factors = np.float32(np.geomspace(1, 1e4, 6)[:, None] * rotations)
    u0 = np.float32(rng.normal(0, 2, (40, 6)))
    sol = solve_each(lambda u, factor: jnp.sum((factor @ (u - 1)) ** 2), SIMPLEX, u0, factors)
    assert sol.success.any()
    assert_allclose(sol.u[sol.success], 1, atol=1e-2)


@both
@pytest.mark.compiled
def test_bfloat16_gives_no_false_success(solver):
    def f(u, p):
        return p[0] + jnp.where(p[1] > 0, rosenbrock(u), jnp.sum((u - 1) ** 2))

    p = np.repeat([[0, 0], [100, 0], [0, 1], [10, 1]], 20, axis=0).astype(jnp.bfloat16)
    sol = solve_each(f, solver, np.random.default_rng(3).normal(0, 2, (80, 3)).astype(jnp.bfloat16), p)
    assert sol.success[:20].sum() >= 15
    assert_allclose(sol.u[sol.success].astype(float), 1, atol=0.05)


@both
@pytest.mark.compiled
def test_minima_that_are_not_isolated_or_not_smooth(solver):
    functions = [
        lambda u: (u[0] - 1) ** 2,
        lambda u: (u[0] * u[1] + u[2] - 1.3) ** 2,
        lambda u: jnp.abs(u - 0.3).max(),
        lambda u: 3 - jnp.cos(u).sum(),  # zero by cancellation
    ]
    u0, cases = np.random.default_rng(4).normal(size=(20, 3)), np.arange(20, dtype=np.int32) % 4
    sol = solve_each(lambda u, case: jax.lax.switch(case, functions, u), solver, u0, cases)
    assert sol.success.all() and sol.objective.max() < 1e-10


@both
def test_the_objective_has_one_call_site_and_two_for_a_plateau(solver):
    problem = oc.OptimizationProblem(lambda u: jax.lax.erf(u).sum(), np.ones(2), lb=0)
    assert (
        str(jax.make_jaxpr(lambda u0: oc.solve(problem.remake(u0=u0), solver).u)(np.ones(2))).count(" erf ")
        == 3
    )


def test_nelder_mead_takes_the_steps_of_scipys():
    u0, ours, theirs = np.array([1.3, 0.7, 0.8, 1.9]), [], []
    problem = oc.OptimizationProblem(rosenbrock, u0)
    oc.solve(problem, SIMPLEX, maxiters=100, callback=lambda info: ours.append(np.array(info.u)))
    options = {"adaptive": True, "maxiter": 100}
    scipy.optimize.minimize(
        scipy.optimize.rosen, u0, method="Nelder-Mead", callback=theirs.append, options=options
    )
    assert_allclose(ours[1:], theirs, rtol=1e-9)  # our first iteration evaluates the simplex


@both
@pytest.mark.compiled
def test_a_narrow_line_at_any_offset(solver):
    def line(x, height, centre, width, xp=np):
        return height * xp.exp(-0.5 * ((x - centre) / width) ** 2)

    x, offsets = np.linspace(-40, 40, 81), np.array([0, 1e4, 1e6, 2.4e9, -1e12])
    y = line(x, 5, 0, 9) + np.random.default_rng(5).normal(0, 0.1, x.size)
    expected = scipy.optimize.curve_fit(line, x, y, [4, 3, 7])[0]
    shifts = offsets[:, None] * [0, 1, 0]
    starts = shifts + np.array([4, 3, 7])
    sol = solve_each(
        lambda u, x: jnp.sum((line(x, *u, xp=jnp) - y) ** 2), solver, starts, x + offsets[:, None]
    )
    assert sol.success.all()
    assert_allclose(np.abs(sol.u - shifts), np.tile(np.abs(expected), (5, 1)), atol=2e-3)  # errors are 0.03


@pytest.mark.slow
@pytest.mark.compiled
def test_a_restart_moves_an_unknown_that_has_stayed_near_zero():
    """In `float32`, the intercept beside a column of years. Without longer steps, 1 in 4 is not confirmed."""
    found = tally("NelderMead", "float32", ["raw_logistic"], 240)["raw_logistic"]
    assert found.retcodes.count("Success") >= 190
    assert len(found.false_successes) <= 3
