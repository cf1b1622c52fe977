"""Derivatives of solutions whose systems are too large to form, against closed forms and SciPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
import scipy.sparse.linalg
from numpy.testing import assert_allclose

import optcompile as oc
from optcompile.problems.control import double_integrator
from optcompile.problems.sparse import bratu

pytestmark = [pytest.mark.usefixtures("x64"), pytest.mark.slow]


def test_a_long_chain_of_constraints_from_a_python_number():
    n = 2000
    problem = double_integrator(n)
    # The best acceleration falls linearly, and is proportional to the distance that is left.
    first = 6 * n / (n + 1)
    found = jax.grad(lambda x0: oc.solve(problem.remake(p=x0)).u[2, 0])(0.0)
    assert_allclose(found, -first, rtol=1e-7)


def test_a_root_on_a_grid():
    nodes, lam = 30, 6.0
    problem = bratu(nodes)
    u, found = jax.jit(lambda p: jax.jvp(lambda p: oc.solve(problem.remake(p=p)).u, (p,), (1.0,)))(lam)
    line = scipy.sparse.diags([-1.0, 2.0, -1.0], [-1, 0, 1], (nodes, nodes)) * (nodes + 1) ** 2
    growth = np.exp(np.ravel(u))
    jacobian = scipy.sparse.kronsum(line, line) - scipy.sparse.diags(lam * growth)
    assert_allclose(found.ravel(), scipy.sparse.linalg.spsolve(jacobian.tocsc(), growth), rtol=1e-6)


def test_a_fit_with_bounds_and_large_residuals():
    """Gauss-Newton's matrix only preconditions: the derivative has the residuals' own curvature too."""
    rng, count = np.random.default_rng(0), 300
    measured, direction = rng.uniform(0.5, 3, (2, count)), rng.normal(size=(2, count))

    def fitted(p):
        problem = oc.LeastSquaresProblem(
            lambda u, p: jnp.stack([u, u**2]) - p, np.ones(count), p, ub=1.5, sparsity="auto"
        )
        return oc.solve(problem).u

    u, found = jax.jit(lambda p: jax.jvp(fitted, (p,), (direction,)))(measured)
    free = u < 1.5
    assert 0 < free.sum() < count
    expected = (direction[0] + 2 * u * direction[1]) / (1 + 6 * u**2 - 2 * measured[1])
    assert_allclose(found, np.where(free, expected, 0), atol=1e-7)
