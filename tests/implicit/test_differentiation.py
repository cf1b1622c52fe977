"""Derivatives of solutions, against closed forms and finite differences."""

import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import optcompile as oc
from tests.plain_descent import PlainDescent

pytestmark = pytest.mark.usefixtures("x64")

TIMES = np.linspace(0, 2, 6)
OBSERVED = np.array([2.3, 1.1, 1.2, 0.3, 0.6, 0.1])  # far from any exponential, so Gauss-Newton is inexact


def distance(u, p):
    return jnp.sum((u - p) ** 2)


def jacobians(fn, x):
    """The forward and the reverse Jacobian from one solve, which compiles in half the time of two."""
    value, linear = jax.linearize(fn, x)
    return jax.jacfwd(linear)(x), jax.jacrev(linear)(x), value


def both_modes(fn):
    return jax.jit(lambda x: jacobians(fn, x)[:2])


def descend(problem, rate=0.5, **options):
    """Derivatives do not depend on the solver, and this one compiles fastest."""
    return oc.solve(problem, PlainDescent(rate), abstol=1e-10, **options)


def differences(fn, x, step=1e-4):
    return np.stack([(fn(x + step * e) - fn(x - step * e)) / (2 * step) for e in np.eye(x.size)], axis=-1)


def assert_both(found, expected, **tolerance):
    for jacobian in found:
        assert_allclose(jacobian, expected, **({"atol": 1e-6} | tolerance))


def clipped(p):
    return descend(oc.OptimizationProblem(distance, np.ones(2), p, lb=0)).u


def clipped_in_a_closure(p):
    return descend(oc.OptimizationProblem(lambda u: distance(u, p), np.ones(2), lb=0)).u


@pytest.mark.slow
def test_an_active_bound_without_jit(compiles):
    for derivative in (jax.jacfwd, jax.jacrev):
        assert_allclose(derivative(clipped)(np.array([-1.0, 2.0])), np.diag([0, 1]), atol=1e-12)
        with compiles(0):
            assert_allclose(derivative(clipped)(np.array([3.0, -2.0])), np.diag([1, 0]), atol=1e-12)


def test_a_closed_over_value_that_was_traced_by_an_inner_jit():
    assert_both(both_modes(jax.jit(clipped_in_a_closure))(np.array([-1.0, 2.0])), np.diag([0, 1]))


@pytest.mark.slow
def test_bounds_fixed_values_and_the_start():
    def f(u):
        return (
            (u["low"] + 1) ** 2
            + (u["high"] - 5) ** 2
            + (u["free"] - u["low"] - 2 * u["high"] - 3 * u["held"]) ** 2
        )

    def solved(x):
        u0 = {"low": 1.0, "high": 1.0, "held": x[2], "free": x[3]}
        sol = descend(oc.OptimizationProblem(f, u0, lb={"low": x[0]}, ub={"high": x[1]}, fixed="held"), 0.1)
        return jnp.stack([sol.u["free"], sol.u["held"], sol.objective, sol.grad["low"]])

    expected = [[1, 2, 3, 0], [0, 0, 1, 0], [3, -6, 0, 0], [2, 0, 0, 0]]
    assert_both(both_modes(solved)(np.array([0.5, 2.0, 0.7, 0.1])), expected)


def on_a_ball(x):
    """The maximum of `x[:2] @ u` where `u @ u <= x[2]`, with a repeated and an idle constraint."""
    problem = oc.OptimizationProblem(
        lambda u: x[:2] @ u, np.array([0.1, 0.2]), sense="max",
        cons=lambda u: [u @ u, 2 * (u @ u), u[0]], ucons=[x[2], 2 * x[2], 100.0],
    )  # fmt: skip
    sol = oc.solve(problem)
    return jnp.append(sol.u, jnp.stack([sol.objective, sol.multipliers[0] + 2 * sol.multipliers[1]]))


def on_a_ball_exactly(x):
    norm, radius = jnp.linalg.norm(x[:2]), jnp.sqrt(x[2])
    return jnp.append(radius * x[:2] / norm, jnp.stack([radius * norm, norm / (2 * radius)]))


BALL, BALL_EXACTLY = both_modes(on_a_ball), jax.jit(jax.jacfwd(on_a_ball_exactly))


@pytest.mark.slow
@given(st.floats(0, 6.28), st.floats(-3, 3), st.floats(-2, 2))
def test_active_constraints_and_their_limits(angle, pull, radius):
    x = np.array([10**pull * np.cos(angle), 10**pull * np.sin(angle), 10**radius])
    with jax.enable_x64(True):
        expected = BALL_EXACTLY(x)
        assert_both(BALL(x), expected, atol=1e-7 * np.abs(expected).max())


@pytest.mark.slow
def test_least_squares_with_masked_nan_and_every_field():
    def residual(u, p):
        return u[0] * jnp.exp(-u[1] * p[0]) - p[1], {"area": u[0] / u[1], "count": 6}

    def fitted(y):
        p = (jnp.append(TIMES, np.nan), jnp.append(y, np.nan))
        problem = oc.LeastSquaresProblem(residual, np.ones(2), p, mask=np.arange(7) < 6, has_aux=True)
        sol = oc.solve(problem, reltol=1e-12)
        return jnp.concatenate([sol.u, sol.residual, jnp.stack([sol.objective, sol.aux["area"]])])

    run = jax.jit(lambda y: jacobians(fitted, y))
    assert_both(run(OBSERVED)[:2], differences(lambda y: run(y)[2], OBSERVED), atol=1e-5)


@pytest.mark.slow
def test_complex_unknowns():
    def solved(x):
        problem = oc.OptimizationProblem(lambda u: jnp.abs((2 + 1j) * u - (x[0] + 1j * x[1]) ** 2) ** 2, 1j)
        u = descend(problem, 0.1).u
        return jnp.stack([u.real, u.imag])

    slope = 2 * (1 + 3j) / (2 + 1j)
    assert_both(
        both_modes(solved)(np.array([1.0, 3.0])), [[slope.real, -slope.imag], [slope.imag, slope.real]]
    )


def test_a_given_gradient_is_the_one_differentiated():
    def solved(p):
        problem = oc.OptimizationProblem(
            lambda u, p: distance(jax.lax.stop_gradient(u), p**2),
            0.0,
            p,
            grad=lambda u, p: 2 * (u - p**2),
            ub=p,
        )
        sol = descend(problem)
        return jnp.stack([sol.u, sol.objective])

    derivative = both_modes(solved)
    assert_both(derivative(0.3), [0.6, 0])
    assert_both(derivative(2.0), [1, 12])


@pytest.mark.slow
def test_a_solver_without_derivatives():
    def total(p):
        problem = oc.OptimizationProblem(lambda u: distance(u, p**3), np.ones(2), lb=0)
        return oc.solve(problem, oc.NelderMead()).u.sum()

    assert_allclose(jax.jit(jax.grad(total))(np.array([-1.0, 2.0])), [0, 12], atol=1e-6)


@pytest.mark.slow
def test_a_failed_solve_gives_nan_and_spares_the_rest_of_a_batch():
    def solved(x, maxiters):
        sol = descend(oc.OptimizationProblem(distance, x[2:], x[:2], lb=0), maxiters=maxiters)
        return jnp.append(sol.u, sol.objective)

    x = np.array([[-1.0, 2, 9, 9], [-1, 2, 9, 9], [np.nan, 2, 9, 9]])
    derivatives = jax.vmap(lambda x, maxiters: jacobians(lambda x: solved(x, maxiters), x)[:2])
    for jacobian in jax.jit(derivatives)(x, np.array([100, 0, 100])):
        assert_allclose(jacobian[0], [[0, 0, 0, 0], [0, 1, 0, 0], [-2, 0, 0, 0]], atol=1e-9)
        assert np.isnan(jacobian[1:]).all()


def root(g, c):
    return oc.NonlinearProblem(lambda u, c: g * u**2 - c, 1.0, c)


def total_of(sol, unmasked):
    return jnp.where(sol.success | unmasked, sol.u, 0).sum()


@pytest.mark.slow
def test_a_failure_spoils_a_derivative_only_if_it_is_used():
    def total(g, unmasked):
        return total_of(jax.vmap(lambda c: oc.solve(root(g, c)))(np.array([4.0, -1, 9])), unmasked)

    run = jax.jit(lambda g, unmasked: jax.jvp(lambda g: jax.grad(total)(g, unmasked), (g,), (1.0,)))
    assert_allclose(run(4.0, False), [-0.3125, 0.1171875], rtol=1e-6)
    assert np.isnan(run(4.0, True)).all()


def test_nan_data_in_a_batch_stay_with_their_fit():
    def solved(x):
        gain = x[0]
        problem = oc.OptimizationProblem(lambda u, p: (gain * u - p) ** 2 / 2, 0.0, 1.0)
        targets = x[1:] + np.array([0, np.nan, 0])
        sol = oc.solve_batch(problem, PlainDescent(0.25), p=targets, abstol=1e-10)
        return jnp.append(sol.u, total_of(sol, False))

    expected = [[-1, 0.5, 0, 0], [np.nan, 0, np.nan, 0], [-2, 0, 0, 0.5], [-3, 0.5, 0, 0.5]]

    def derivatives(x):
        linear = jax.linearize(solved, x)[1]
        return jax.jacfwd(linear)(x), jax.jacrev(linear)(x), linear(np.array([1.0, 0, -1, 0]))

    *found, cancelling = jax.jit(derivatives)(np.array([2.0, 4, 6, 8]))
    assert_both(found, expected)
    assert_allclose(cancelling, [-1, np.nan, -2, -3])


def test_what_has_no_derivative_gives_nan_and_spares_the_rest():
    def solved(p):
        problem = oc.OptimizationProblem(lambda u: (u[0] + 3 * u[1] - p) ** 2 + p**2, np.zeros(2))
        sol = descend(problem, 0.05, history=True, maxiters=50)
        return sol.objective, sol.u[0], sol.history.objective[0]

    for objective, not_unique, history in both_modes(solved)(2.0):
        assert_allclose(objective, 4)
        assert np.isnan(not_unique) and np.isnan(history)


@pytest.mark.slow
def test_many_unknowns_need_no_matrix():
    n = 3000
    weights = np.geomspace(1, 30, n)

    def first(p):
        problem = oc.OptimizationProblem(
            lambda u: jnp.sum(weights * (u - p) ** 2), np.zeros(n), cons=jnp.sum, lcons=1, ucons=1
        )
        return oc.solve(problem).u[0]

    p = np.linspace(1, 2, n)
    program = jax.jit(jax.grad(first)).lower(p).compile()
    assert_allclose(program(p), np.eye(1, n)[0] - 1 / np.sum(1 / weights), atol=1e-9)
    assert program.memory_analysis().temp_size_in_bytes < 200 * 8 * n


@pytest.mark.slow
def test_second_derivatives_through_a_custom_rule():
    def solved(p):  # the minimum is at logit(p)
        sol = descend(oc.OptimizationProblem(lambda u: jax.nn.softplus(u) - p * u, 0.0), 4.0)
        return jnp.stack([sol.u, sol.objective])

    assert_allclose(jax.jit(jax.hessian(solved))(0.2), [1 / 0.8**2 - 1 / 0.2**2, -1 / 0.16], rtol=1e-6)


@jax.custom_vjp
def reverse_exp(x):
    return jnp.exp(x)


@jax.custom_jvp
def _product(value, weight):
    return value * weight


@_product.defjvp
def _no_derivative(primals, tangents):
    raise ValueError("It has no derivative of its own, as with Diffrax's default adjoint.")


def _backwards(value, weight):
    return (_product(value, weight),)


reverse_exp.defvjp(lambda x: (jnp.exp(x),) * 2, _backwards)


def reverse_only(u, p):
    return u[0] * reverse_exp(-u[1] * TIMES) - p


def forward_only(u, p):
    state = jax.lax.while_loop(
        lambda s: s[0] < 6, lambda s: (s[0] + 1, s[1] - u[1] * TIMES / 6), (0, 0 * TIMES)
    )
    return u[0] * jnp.exp(state[1]) - p


@pytest.mark.parametrize(("residual", "derivative"), [(reverse_only, jax.jacfwd), (forward_only, jax.jacrev)])
@pytest.mark.slow
def test_a_model_that_has_one_mode_of_differentiation(residual, derivative):
    def fitted(y):
        return descend(oc.OptimizationProblem(lambda u: jnp.sum(residual(u, y) ** 2), np.ones(2)), 0.2).u

    def gradient(u, y):
        return jax.grad(lambda u: distance(u[0] * jnp.exp(-u[1] * TIMES), y))(u)

    found, u = jax.jit(derivative(lambda y: (fitted(y),) * 2, has_aux=True))(OBSERVED)
    hessian, mixed = jax.jit(jax.jacfwd(gradient, (0, 1)))(u, OBSERVED)
    assert_allclose(found, -np.linalg.solve(hessian, mixed), atol=1e-7)


class Slope:
    def __init__(self, value):
        self.value = value


@pytest.mark.slow
def test_the_cache_neither_confuses_nor_keeps_custom_rules():
    def derivative(slope):
        @jax.custom_jvp
        def target(p):
            return 1.0 * p

        target.defjvp(lambda p, dp: (target(*p), slope.value * dp[0]))
        return jax.jvp(
            lambda p: descend(oc.OptimizationProblem(lambda u: (u - target(p)) ** 2, 0.0)).u, (2.0,), (1.0,)
        )

    slopes = [Slope(3.0), Slope(5.0)]
    assert_allclose([derivative(slope) for slope in slopes], [(2, 3), (2, 5)])
    references = list(map(weakref.ref, slopes))
    del slopes
    gc.collect()
    assert [reference() for reference in references] == [None, None]


@pytest.mark.slow
def test_a_traced_learning_rate_inside_an_optax_transformation():
    def solved(rate):
        problem = oc.OptimizationProblem(distance, 0.0, 1.0)
        return oc.solve(problem, oc.Optax(optax.sgd(rate)), maxiters=2, history=True).history.objective

    assert_allclose(jax.jit(jax.vmap(solved))(np.array([0.25, 0.5])), [[1, 0.25, 0.0625], [1, 0, np.nan]])


@pytest.mark.parametrize(
    ("option", "value"),
    {
        "maxtime": 1,
        "callback": print,
        "progress": True,
        "donate": True,
        "checkpoint": "run",
        "history": True,
    }.items(),
)
def test_what_needs_the_host_is_refused(option, value):
    with pytest.raises(ValueError, match=f"{option}.*under jit"):
        jax.jit(lambda p: oc.solve(oc.OptimizationProblem(distance, 0.0, p), **{option: value}))(1.0)


def test_scipy_is_refused():
    with pytest.raises(ValueError, match="SciPy runs on the host"):
        jax.vmap(lambda p: oc.solve(oc.OptimizationProblem(distance, 0.0, p), oc.SciPy("BFGS")))(np.ones(2))
