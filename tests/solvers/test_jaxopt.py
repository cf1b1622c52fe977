"""`Jaxopt(cls)`: JAXopt's steps inside our loop, under our test of convergence."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import optcompile as oc
from optcompile import ReturnCode

jaxopt = pytest.importorskip("jaxopt")

START = np.array([-1.2, 1.0])


def rosenbrock(u, p):
    return p * ((1 - u[0]) ** 2 + 100 * (u[1] - u[0] ** 2) ** 2)


@pytest.fixture(scope="module")
def problem():
    return oc.OptimizationProblem(rosenbrock, START, 1.0)


def test_lbfgs_converges_and_a_loose_claim_is_checked(problem, compiles):
    sol = oc.solve(problem, oc.Jaxopt(jaxopt.LBFGS))
    assert sol.success
    assert sol.stats.fevals > 2 * sol.stats.iterations  # its line searches count
    np.testing.assert_allclose(sol.u, 1, atol=1e-6)
    with compiles(0):
        loose = oc.solve(problem, oc.Jaxopt(jaxopt.LBFGS, tol=1e-3))
        tiny = oc.solve(problem.remake(p=1e-9), oc.Jaxopt(jaxopt.LBFGS, tol=1e-3))
        short = oc.solve(problem, oc.Jaxopt(jaxopt.LBFGS, maxiter=3))
    assert loose.success
    assert loose.stats.iterations < sol.stats.iterations
    np.testing.assert_allclose(loose.u, 1, atol=0.02)
    assert tiny.success  # its gradient is below `tol` from the start, so the test's steps lead the way
    np.testing.assert_allclose(tiny.u, 1, atol=1e-4)
    assert (short.retcode, short.stats.iterations) == (ReturnCode.MaxIters, 3)


def test_steps_are_jaxopts_own(problem, compiles):
    sol = oc.solve(problem, oc.Jaxopt(jaxopt.GradientDescent, stepsize=1e-4), maxiters=20)
    with jax.enable_x64(True):
        own = jax.jit(jaxopt.GradientDescent(rosenbrock, stepsize=1e-4, maxiter=20).run)(START, 1.0).params
    np.testing.assert_allclose(sol.u, own, rtol=1e-12)
    with compiles(0):
        wild = oc.solve(problem, oc.Jaxopt(jaxopt.GradientDescent, stepsize=1.0))
    assert wild.retcode == ReturnCode.Unstable
    assert np.isfinite(wild.objective)


@pytest.mark.parametrize(("name", "options"), [("LBFGSB", {"stepsize": 0.5}), ("ProjectedGradient", {})])
@pytest.mark.slow
def test_bounds_on_a_pytree(name, options):
    def f(u):
        return (u["a"] - 1) ** 2 + jnp.sum((u["b"] - u["a"]) ** 2)

    problem = oc.OptimizationProblem(f, {"a": 0.0, "b": [2.0, 3.0]}, ub={"a": 0.5})
    sol = oc.solve(problem, oc.Jaxopt(getattr(jaxopt, name), **options))
    assert sol.success
    assert 0.5 - 1e-6 < sol.u["a"] <= 0.5
    np.testing.assert_allclose(sol.u["b"], 0.5, atol=1e-6)


def test_least_squares():
    problem = oc.LeastSquaresProblem(lambda u: jnp.array([1 - u[0], 10 * (u[1] - u[0] ** 2)]), START)
    sol = oc.solve(problem, oc.Jaxopt(jaxopt.GaussNewton))
    assert sol.success
    np.testing.assert_allclose(sol.u, 1, atol=1e-6)


def test_a_stochastic_solver_takes_minibatches():
    x = np.linspace(1, 2, 16)
    problem = oc.OptimizationProblem(lambda u, p: jnp.mean((u * p - 3 * p) ** 2), 0.0, oc.Minibatches(x, 4))
    assert oc.solve(problem, oc.Jaxopt(jaxopt.PolyakSGD), epochs=10).u == pytest.approx(3, abs=1e-4)


def test_refusals(problem):
    for error, words, mistake in [
        (TypeError, "not an instance", lambda: oc.Jaxopt(jaxopt.LBFGS(rosenbrock))),
        (TypeError, "minimiser", lambda: oc.Jaxopt(jaxopt.Bisection)),
        (TypeError, "history_size", lambda: oc.Jaxopt(jaxopt.LBFGS, history=3)),
        (TypeError, "has_aux", lambda: oc.Jaxopt(jaxopt.LBFGS, has_aux=True)),
        (TypeError, "'opt'", lambda: oc.Jaxopt(jaxopt.OptaxSolver)),
        (ValueError, "LBFGSB", lambda: oc.solve(problem.remake(lb=-5), oc.Jaxopt(jaxopt.LBFGS))),
        (ValueError, "LeastSquaresProblem", lambda: oc.solve(problem, oc.Jaxopt(jaxopt.GaussNewton))),
    ]:
        with pytest.raises(error, match=words):
            mistake()
