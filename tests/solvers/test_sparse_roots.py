"""Square sparse systems: the factorisation of `J` itself, Newton's method on it, and the way back."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import sparse

import optcompile as oc
from optcompile.linalg.sparse_lu import SparseLU
from optcompile.problem.tracing import evaluated
from optcompile.solvers import sparse_jacobian


@settings(max_examples=8)
@given(st.integers(0, 99), st.sampled_from([2, 30, 150]), st.booleans())
def test_a_solve_with_an_unsymmetric_pattern(seed, size, has_hub):
    generator = np.random.default_rng(seed)
    dense = generator.normal(size=(size, size)) * (generator.random((size, size)) < 3 / size)
    dense[0] += has_hub
    dense += np.diag(1 + abs(dense).sum(1))
    matrix = sparse.csr_array(dense)
    vector = generator.normal(size=size)
    with jax.enable_x64(True):
        found = evaluated(lambda a, b: SparseLU(matrix != 0).inverse(a)(b), matrix.data, vector)
    assert_allclose(dense @ found, vector, atol=1e-12)


def test_a_pattern_with_two_rows_for_one_column_is_singular():
    assert not SparseLU(sparse.csr_array(np.array([[1, 0, 0], [1, 0, 0], [1, 1, 1]], bool))).is_regular


SIZE = 40
SOURCE = np.linspace(1, 2, SIZE)


def transport(u, source, xp=jnp):
    """Each cell has the one upstream of it."""
    return u + 0.3 * u**3 - 0.9 * xp.pad(u, (1, 0))[:-1] - source


ROOT = scipy.optimize.fsolve(transport, np.ones(SIZE), (SOURCE, np), xtol=1e-12)


def system(f=transport, start=1.0, **options):
    return oc.NonlinearProblem(f, np.full(SIZE, start), SOURCE, sparsity="auto", **options)


@pytest.mark.parametrize(
    "rearranged",
    [lambda r: r, lambda r: r[::-1], lambda r: r * 1e8 ** np.cos(np.arange(SIZE))],
    ids=["as they are", "with no diagonal", "in other units"],
)
def test_newtons_method_needs_no_normal_equations(rearranged, monkeypatch):
    monkeypatch.delattr(sparse_jacobian, "_planned")
    sol = oc.solve(system(lambda u, p: rearranged(transport(u, p))), oc.LevenbergMarquardt())
    assert sol.success and sol.stats.iterations < 12
    assert_allclose(sol.u, ROOT, rtol=1e-10)


def test_a_step_that_overshoots_is_shortened():
    sol = oc.solve(system(lambda u, p: jnp.arctan(5 * transport(u, p)), start=0.0), oc.LevenbergMarquardt())
    assert sol.success
    assert_allclose(sol.u, ROOT, rtol=1e-10)


def test_the_trust_region_takes_over_at_a_singular_start_and_at_a_bound():
    def squares(u, p):
        return jnp.concatenate([u[:1] ** 2 + u[1:2] - 6, u[1:] - 2])

    singular = oc.solve(system(squares, start=0.0), oc.LevenbergMarquardt())
    assert singular.success
    assert_allclose(abs(singular.u), 2)
    held = oc.solve(system(ub=1.5), oc.LevenbergMarquardt())
    least = scipy.optimize.least_squares(
        transport, np.ones(SIZE), bounds=(-9, 1.5), args=(SOURCE, np), gtol=1e-13
    )
    assert held.retcode == oc.ReturnCode.Stalled and "no root" in held.message
    assert_allclose(held.objective, least.cost, rtol=1e-6)


@pytest.mark.slow
@pytest.mark.compiled
def test_a_batch_and_a_checkpoint(tmp_path):
    problem = system()
    fits = oc.solve_batch(problem, p=np.array([SOURCE, np.nan * SOURCE]))
    assert fits.message == "1 Success, 1 InitialFailure"
    oc.solve(problem, oc.LevenbergMarquardt(), maxiters=2, checkpoint=tmp_path)
    resumed = oc.solve(problem, oc.LevenbergMarquardt(), checkpoint=tmp_path)
    assert_allclose([fits.u[0], resumed.u], [ROOT] * 2, rtol=1e-10)
