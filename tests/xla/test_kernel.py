"""The tag that makes a small loop one CPU kernel."""

import jax
import jax.numpy as jnp
import jaxlib
import numpy as np
import pytest

import optcompile as oc
from optcompile.xla import cache
from optcompile.xla.internals import is_tested

pytestmark = pytest.mark.compiled


@pytest.mark.slow
def test_odd_objectives_neither_abort_nor_warn(python):
    """The one-kernel tag can abort the process, so these run in their own."""
    printed = python(
        """
        import os
        os.dup2(1, 2)
        import jax, jax.numpy as jnp, numpy as np, optcompile as oc

        def dead_operands(u, p):
            return jnp.sum((u - 1) ** 2) + jnp.sum(p[0][:0]) + jnp.where(False, p[1][0], 0)

        def special(u, p):
            noise = jax.random.normal(jax.random.key(0), (3,)) + jnp.cumsum(p[0])[jnp.argmax(u)]
            return jnp.sum((u - 1) ** 2 * (1 + jax.scipy.special.erf(jax.lax.stop_gradient(noise)) ** 2))

        def unfusable(u, p):
            return jnp.sum((jnp.sort(u.at[0].add(0.0)) - jnp.linalg.det(jnp.eye(2) * p[1][0])) ** 2)

        for f in (dead_operands, special, unfusable):
            problem = oc.OptimizationProblem(f, np.zeros(3), (np.ones(5000), jnp.ones(2), np.ones(0)))
            print(np.allclose(oc.solve(problem, oc.GradientDescent(0.2)).u, 1))

        problem = oc.OptimizationProblem(dead_operands, np.ones(3), problem.p, lb=2.0)
        print(np.allclose(oc.solve(problem, oc.InteriorPoint()).u, 2))  # its multipliers are empty arrays
    """,
        JAX_PLATFORMS="cpu",
    )
    assert printed.split() == ["True"] * 4


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="the kernel is for CPUs")
@pytest.mark.parametrize("tested", [True, False])
def test_it_is_used_only_on_versions_that_were_tested(tested, monkeypatch):
    if tested and not is_tested():
        pytest.skip("this version is not listed")
    if not tested:
        monkeypatch.setattr(jaxlib, "__version__", "0.99.0")
    monkeypatch.setenv("OPTCOMPILE_CACHE_DIR", "")
    monkeypatch.setattr(cache, "programs", cache.Cache(0))
    monkeypatch.setattr(cache, "loops", cache.Cache(0))
    program = oc.compile(oc.OptimizationProblem(lambda u: (u - 3) ** 2, 0.0), oc.GradientDescent(0.5))
    assert program.report().one_kernel == ("xla_cpu_small_call" in program.as_text()) == tested
    assert program().u == 3


@pytest.mark.slow
def test_a_small_solve_leaves_no_array_of_its_own_client_with_the_user(x64):
    def f(u, p):
        return jnp.sum((u - p) ** 2), jnp.tile(u, 40_000)

    problem = oc.OptimizationProblem(f, np.zeros(2), np.ones(2), has_aux=True)
    sol = oc.solve(problem, oc.GradientDescent(0.5))
    assert type(sol.u) is type(sol.aux) is np.ndarray
    sol = oc.solve(problem.remake(u0=jnp.zeros(2)), oc.GradientDescent(0.5))
    assert sol.u.devices() == sol.aux.devices() == {jax.devices()[0]}


@pytest.mark.parametrize("kinds", [(np, jnp), (jnp, np)], ids=["to JAX", "to NumPy"])
def test_data_may_change_their_kind_of_array_in_a_run(kinds, x64):
    first, second = (xp.full(3, value) for xp, value in zip(kinds, (1.0, 2.0), strict=True))
    problem = oc.OptimizationProblem(lambda u, p: jnp.sum((u - p) ** 2), np.zeros(3), first)
    run = oc.init(problem, oc.GradientDescent(0.25))
    run.step(1)
    run.step(1, p=second)
    run.step(1, p=first)
    np.testing.assert_allclose(run.solution().u, 1.125)
    np.testing.assert_allclose(oc.compile(problem, oc.GradientDescent(0.25))(p=second).u, 2)
