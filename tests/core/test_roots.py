"""`NonlinearProblem`: `Success` means a root, whatever the units, the solver and the way of calling it."""

import functools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import optcompile as oc

STALLED = oc.ReturnCode.Stalled


def circle_and_line(u, p):
    """They meet at `x = y = sqrt(square / 2)`, if `square` is positive."""
    x, y = u / p["unknowns"]
    return p["equations"] * jnp.stack([x**2 + y**2 - p["square"], x - y])


def data(square=2.0, unknowns=(1.0, 1.0), equations=(1.0, 1.0)):
    return {"square": square, "unknowns": np.array(unknowns), "equations": np.array(equations)}


@functools.cache
def problem():
    return oc.NonlinearProblem(circle_and_line, np.array([3.0, 0.5]), data())


exponents = st.integers(-20, 20)


@given(exponents, exponents, exponents, exponents, st.sampled_from([8.0, 0.02, -1e-4, -3.0]))
@pytest.mark.compiled
def test_the_verdict_holds_in_any_units(first, second, size, imbalance, square):
    units = 10.0 ** np.array([first, second])
    p = data(square, units, 10.0 ** np.array([size, size + imbalance]))
    sol = oc.solve(problem().remake(u0=units * [3, 0.5], p=p), oc.LevenbergMarquardt())
    if square > 0:
        assert sol.success and sol.message == "Converged to a root."
        assert_allclose(np.abs(sol.u / units), np.sqrt(square / 2), rtol=1e-7)
    else:
        assert not sol.success


def test_a_minimum_that_is_no_root_says_so():
    lines = oc.NonlinearProblem(lambda u, p: u - p, 0.0, np.array([1.0, 1.0 + 1e-5]))
    sol = oc.solve(lines)
    assert sol.retcode == STALLED and "no root" in sol.message
    assert_allclose(sol.u, 1 + 5e-6, rtol=1e-12)
    assert oc.solve(lines.remake(p=np.array([7.0, 7.0]))).success
    assert oc.solve(lines, abstol=1e-4).success
    assert oc.solve(oc.LeastSquaresProblem(lines.f, 0.0, lines.p)).success


@pytest.mark.parametrize(
    ("f", "u0", "is_root"),
    [
        (lambda u: (u - 2) * jnp.exp(-(u**2) / 10), -431.0, False),
        (lambda u: (u - 500) * jnp.exp(-((u - 500) ** 2)), np.float32(1), False),
        (lambda u: jnp.array([u[0] - 1, 1 / (1 + jnp.exp(u[1]))]), [0.0, 800.0], False),
        (lambda u: jnp.maximum(u, 0) ** 3, np.float32(-3), True),
        (lambda u: jnp.array([u[0] * u[1] ** 20, 0 * u[0]]), [0.0, 0.0], True),
    ],
)
def test_zero_is_no_root_if_it_comes_from_underflow(f, u0, is_root):
    sol = oc.solve(oc.NonlinearProblem(f, u0), oc.LevenbergMarquardt())
    assert not np.any(sol.residual) and sol.success == is_root
    assert is_root or "underflow" in sol.message


def test_a_root_at_zero_may_be_reached_at_the_edge_of_underflow():
    problem = oc.NonlinearProblem(lambda u: u[0] + u[1], [1.0, 2.0]).remake(u0=np.array([3e-308, -3e-308]))
    assert oc.solve(problem, oc.LevenbergMarquardt()).success


def test_abstol_is_on_the_equations_and_not_on_the_gradient():
    faint = problem().remake(p=data(equations=(1e-3, 1e-3)))
    rough, fine = oc.solve(faint, abstol=1e-5), oc.solve(faint)
    assert rough.success and np.linalg.norm(rough.residual) < 1e-5
    assert rough.stats.iterations < fine.stats.iterations


@pytest.mark.slow
def test_a_batch_tells_roots_from_minima():
    fits = oc.solve_batch(problem(), p=data() | {"square": np.array([2.0, -1.0, 18.0])})
    assert fits.success.tolist() == [True, False, True]
    assert_allclose(fits.u[::2], [[1, 1], [3, 3]])
    assert "1 at rest where there is no root" in fits.message and "no root" in fits[1].message


@pytest.mark.slow
def test_under_jit_and_derivatives(x64):
    def x(square):
        sol = oc.solve(problem().remake(p=data(square)))
        return sol.u[0], sol.success

    both = jax.jit(jax.value_and_grad(x, has_aux=True))
    (value, success), slope = both(8.0)
    assert success and np.isclose(value, 2) and np.isclose(slope, 1 / 8)
    (_, success), slope = both(-1.0)
    assert not success and np.isnan(slope)


@pytest.mark.slow
@pytest.mark.parametrize(
    "solver", [oc.LBFGS(), oc.NelderMead(), oc.SciPy("BFGS"), oc.Chain([oc.LBFGS(), oc.LevenbergMarquardt()])]
)
def test_other_solvers(solver):
    found, lost = (oc.solve(problem().remake(p=data(square)), solver) for square in (2.0, -1.0))
    assert found.success and np.allclose(np.abs(found.u), 1, rtol=1e-4)
    assert lost.retcode == STALLED and "no root" in lost.message


def fading(u):
    """Its root falls from one to far below the rounding of that."""
    return jnp.concatenate([u[:1] - 1, u[1:-1] - 0.1 * (u[:-2] + jnp.sinh(u[2:])), u[-1:]])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("f", "u0", "root"),
    [
        (lambda z: z**2 + 1, 1 + 1j, 1j),
        (lambda u: (u - 2) ** 2, 0.5, 2),
        (lambda u: u**3, 1.0, 0),
        (lambda u: jnp.cos(u) - u, np.float32(0), 0.7390851),
        (lambda u: jnp.stack([u[0] + u[1] - 1, u[0] - u[1] - 1, jnp.sin(u[1])]), np.zeros(2), [1, 0]),
        (fading, np.zeros(40), None),
    ],
    ids=["complex", "double", "triple", "float32", "zero_component", "fading"],
)
def test_awkward_roots(f, u0, root):
    sol = oc.solve(oc.NonlinearProblem(f, u0))
    assert sol.success and np.abs(sol.residual).max() < 1e-7
    assert root is None or np.allclose(sol.u, root, atol=1e-6)


@pytest.mark.slow
def test_a_root_beyond_a_bound_is_none():
    sol = oc.solve(problem().remake(lb=[1.001, 0.0]))
    assert sol.retcode == STALLED and sol.u[0] == 1.001


@pytest.mark.slow
def test_a_problem_and_its_solution_pickle():
    sol = oc.solve(pickle.loads(pickle.dumps(problem())).remake(p=data(-1.0)))
    assert "no root" in pickle.loads(pickle.dumps(sol)).message
