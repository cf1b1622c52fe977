"""Help with starts: `MultiStart` in an open box, and the restarts of `CMAES`."""

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import optcompile as oc


def rastrigin(u):
    return jnp.sum(10 + u**2 - 10 * jnp.cos(2 * np.pi * u))


def wells(u):
    """Each unknown has a wide well at 1, and a deeper one far away."""
    far = np.array([-40.0, 300.0, 0.01])
    return jnp.sum(
        jnp.minimum(1 + jnp.log(jnp.abs(u)) ** 2, jnp.log(jnp.abs(u / far)) ** 2 + 9 * (u * far < 0))
    )


@pytest.mark.slow
@pytest.mark.compiled
def test_starts_spread_over_signs_and_magnitudes():
    problem = oc.OptimizationProblem(wells, np.ones(3), lb=[None, 0, 0])
    assert_allclose(oc.solve(problem, oc.LBFGS()).u, 1)
    sol = oc.solve(problem, oc.MultiStart(oc.LBFGS(), starts=2048))
    assert sol.success
    assert_allclose(sol.u, [-40, 300, 0.01], rtol=1e-6)


@pytest.mark.slow
@pytest.mark.compiled
def test_restarts_find_the_global_minimum_from_most_seeds():
    problem = oc.OptimizationProblem(rastrigin, np.full(7, -0.6 * 5.12), lb=-5.12, ub=5.12)

    def finds_it(seed):
        sol = oc.solve(problem, oc.CMAES(restarts=8, seed=seed))
        return int(sol.success and sol.objective < 1e-6)

    found = finds_it(10) + finds_it(11)
    assert found == 2 or found + finds_it(12) == 2


@pytest.mark.parametrize("restarts", [-1, 11, 0.5])
def test_restarts_are_few_and_whole(restarts):
    with pytest.raises(ValueError, match="restarts must be"):
        oc.CMAES(restarts=restarts)
