"""Every compiled solver keeps the same contract."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import optcompile as oc

SOLVERS = [
    oc.Adam(0.05),
    oc.Optax(optax.sgd(0.2, momentum=0.3)),
    oc.LBFGS(),
    oc.LevenbergMarquardt(),
    oc.BFGS(),
    oc.TrustRegionNewton(),
    oc.NelderMead(),
    oc.CMAES(),
    oc.AugmentedLagrangian(),
    oc.InteriorPoint(),
    oc.MultiStart(oc.GradientDescent(0.2), starts=3),
    oc.Chain([(oc.Adam(0.05), 3), oc.GradientDescent(0.2)]),
]
OPTIONS = {"history": True, "maxiters": 2000}
pytestmark = pytest.mark.parametrize("solver", SOLVERS, ids=lambda solver: type(solver).__name__)


def residual(u, target):
    outside = jnp.any(u["pair"] > 2) | (u["one"] < -3)
    return jnp.where(outside, jnp.nan, jnp.append(u["pair"], u["one"]) - target)


def problem_for(target, solver):
    """A pytree in float32, with an active bound beyond which the objective is NaN."""
    u0 = {"pair": np.float32([0.5, -0.5]), "one": np.float32(1)}
    constrained = isinstance(solver, oc.AugmentedLagrangian | oc.InteriorPoint)
    limits = {"cons": lambda u, p: u["one"], "ucons": 1.5} if constrained else {}
    return oc.LeastSquaresProblem(residual, u0, target, lb=-3, ub=2, **limits)


def check(sol, target):
    u = np.append(sol.u["pair"], np.asarray(sol.u["one"])[..., None], axis=-1)
    assert np.all(sol.success) and u.dtype == np.float32
    assert_allclose(u, np.clip(target, -3, 2), atol=2e-2)
    assert_allclose(sol.objective, np.sum((u - target) ** 2, axis=-1) / 2, rtol=1e-5, atol=1e-9)


TARGETS = np.float32([[1, 2.5, -1], [-2, 1, 0.5], [2.2, -1, 1]])


@pytest.mark.slow
def test_bounds_history_and_new_values(solver, compiles):
    sol = oc.solve(problem_for(TARGETS[0], solver), solver, **OPTIONS)
    check(sol, TARGETS[0])
    assert len(sol.history.objective) == sol.stats.iterations + 1
    assert sol.history.objective[0] == pytest.approx(6.625)
    with compiles(0):
        check(oc.solve(problem_for(TARGETS[1], solver), solver, **OPTIONS), TARGETS[1])


def test_resumes_from_a_checkpoint(solver, tmp_path):
    problem = problem_for(TARGETS[0], solver)
    whole = oc.solve(problem, solver, **OPTIONS)
    halted = oc.solve(problem, solver, checkpoint=tmp_path, callback=lambda info: True, **OPTIONS)
    seen = []
    resumed = oc.solve(problem, solver, checkpoint=tmp_path, callback=seen.append, **OPTIONS)
    assert halted.stats.iterations == 1 and len(seen) == whole.stats.iterations - 1
    assert_array_equal(resumed.history.objective, whole.history.objective)
    assert_array_equal(resumed.u["pair"], whole.u["pair"])


@pytest.mark.slow
def test_jit_and_vmap(solver):
    check(jax.jit(jax.vmap(lambda target: oc.solve(problem_for(target, solver), solver)))(TARGETS), TARGETS)


@pytest.mark.slow
def test_batches(solver):
    check(oc.solve_batch(problem_for(TARGETS[0], solver), solver, p=TARGETS), TARGETS)
