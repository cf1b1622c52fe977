"""The message of an `InitialFailure` names what first made the NaN or the infinity that mattered."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import optcompile as oc

X = np.linspace(-1, 1, 5)
GAP = np.where(X > 0.9, np.nan, X)


def after_a_harmless_one(u):
    discarded = jnp.where(X > 0, jnp.sqrt(X * u), 0)
    vanished = 1 / (1 + jnp.exp(1e4 * u))
    return discarded.sum() + vanished + jnp.log(u - 2)  # here


def by_zero(u):
    absorbed = 1 / (1 + jnp.exp(1e4 * u)) + jnp.minimum(u, X + np.inf).sum()
    return absorbed + jnp.sum(u / X)  # here


def infinity_less_itself(u):
    large = jnp.exp(1e4 * u)  # here
    return jnp.cos(u) + (large - 2 * large)


def in_a_scan(u):
    def step(level, rate):
        level = level - rate
        return level, jnp.sqrt(level)  # here

    return jax.lax.scan(step, u, jnp.full(8, 0.3))[1].reshape(2, 4).T.sum()


def within_jax(u):
    matrix = jnp.array([[u, 2.0], [2.0, u]])
    return jnp.linalg.cholesky(matrix).sum()  # here


def a_barrier(u):
    inside = jnp.clip(u, 0, jnp.inf)
    return jnp.where(inside > 2, u, jnp.inf)  # here


def in_complex_numbers(u):
    wave = jnp.arccos(2 * u)  # here
    return jnp.abs(jnp.fft.fft(wave * X)).sum()


def cause(problem, *solver, **options):
    sol = oc.solve(problem, *solver, **options)
    assert sol.retcode == oc.ReturnCode.InitialFailure
    return sol.message


@pytest.mark.parametrize("u0", [np.float32(1), np.float64(1)], ids=["float32", "float64"])
@pytest.mark.parametrize(
    ("f", "words"),
    [
        (after_a_harmless_one, "NaN came from `log`"),
        (by_zero, "infinity came from a division"),
        (infinity_less_itself, "infinity came from `exp`"),
        (in_a_scan, "NaN came from `sqrt`"),
        (within_jax, "NaN came from `cholesky`"),
        (a_barrier, "infinity came from `where`"),
        (in_complex_numbers, "NaN came from `acos`"),
    ],
    ids=lambda x: getattr(x, "__name__", ""),
)
def test_the_operation_and_its_line(f, words, u0):
    message = cause(oc.OptimizationProblem(f, u0), oc.GradientDescent(0.1))
    assert f"{words} at {__file__}, line " in message and "# here`. " in message


@pytest.mark.compiled
def test_compiled_and_repeated_and_after_a_pickle():
    problem = oc.OptimizationProblem(after_a_harmless_one, 3.0)
    for _ in range(3):
        assert "came from" not in (good := oc.solve(problem, oc.GradientDescent(0.1), maxiters=1)).message
        failed = oc.solve(problem.remake(u0=1.0), oc.GradientDescent(0.1), maxiters=1)
        assert "`log`" in failed.message and failed.stats.compiled
    assert pickle.loads(pickle.dumps(failed)).message == failed.message
    assert jax.tree.structure(failed) == jax.tree.structure(good)


def test_the_data_that_held_it():
    problem = oc.LeastSquaresProblem(lambda u, p: u * p["x"] - p["y"], 1.0, {"x": X, "y": GAP})
    assert "u0. There is NaN in p.y, in 1 of its 5 entries. " in cause(problem)
    assert "There is an infinity in p.x" in cause(problem.remake(p={"x": X + np.inf, "y": X}))
    assert "NaN in an array of shape (5,)" in cause(oc.LeastSquaresProblem(lambda u: u - GAP, 1.0))


def test_data_that_are_left_out_are_not_blamed():
    message = cause(oc.CurveFitProblem(lambda u, x: jnp.log(u * x), 1.0, GAP, GAP))
    assert "`log`" in message and "There is" not in message


def test_the_start_is_that_within_the_bounds():
    problem = oc.OptimizationProblem(lambda u: jnp.sqrt(u) + 1 / (u - 1), -4.0, lb=1)
    assert "a division" in cause(problem)


def test_a_constraint_a_gradient_a_black_box_and_a_solver_on_the_host():
    assert "`log`" in cause(oc.OptimizationProblem(jnp.square, -1.0, cons=lambda u: jnp.log(u), lcons=0))
    cusp = oc.OptimizationProblem(lambda u: jnp.sqrt(u), 0.0)
    assert "In the gradient, the first infinity" in cause(cusp, oc.SciPy("BFGS"))
    assert "a black box" in cause(oc.OptimizationProblem(oc.blackbox(lambda u: np.nan), 0.0))


@pytest.mark.compiled
def test_data_are_named_even_where_the_function_cannot_be_interpreted():
    def f(u, p):
        return jnp.sum(u * p.astype(jnp.float16))

    assert "There is NaN in p," in cause(oc.OptimizationProblem(f, 1.0, GAP), oc.GradientDescent(0.1))


def test_a_harmless_infinity_in_the_data_is_not_blamed():
    problem = oc.OptimizationProblem(lambda u, p: jnp.minimum(u, p) - jnp.log(u), 0.0, np.inf)
    assert "infinity came from `log`" in cause(problem, oc.GradientDescent(0.1))


def test_a_black_box_is_called_again_only_for_the_message_and_only_at_the_start():
    calls = []
    box = oc.blackbox(lambda u, p: calls.append((*u, p)) or np.inf)
    sol = oc.solve(oc.OptimizationProblem(box, [0.5, 1.0], np.inf, lb=0), oc.NelderMead())
    calls.clear()
    assert "a black box" in sol.message and calls == [(0.5, 1.0, np.inf)]


def test_where_the_users_function_is_finite():
    line = oc.CurveFitProblem(lambda u, x: u * x, 1.0, X, np.ones(5))
    assert "zero or negative" in cause(line.remake(noise="poisson"))
    assert "squares overflow" in cause(line.remake(u0=1e200))
    assert "No point is left" in cause(line.remake(mask=False))
