"""`LevenbergMarquardt` on a sparse Jacobian: the dense form's answers, and none from a wrong pattern."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import optimize, sparse

import optcompile as oc
from optcompile.problem import instance_of
from optcompile.problem.model import RESIDUAL_MATRIX
from optcompile.problems.sparse import BRATU_MAXIMA, bratu, global_fit

SIZE = 24
BAND = sparse.diags_array([1.0] * 3, offsets=[0, 1, 2], shape=(SIZE - 2, SIZE))
PATTERN = sparse.vstack([BAND, sparse.eye_array(SIZE)]).toarray() != 0


def is_sparse(problem):
    return bool(instance_of(problem).model.sparsity.sparse(RESIDUAL_MATRIX))


@functools.cache
def linear():
    def residual(u, p):
        return (PATTERN * p[0]) @ u - p[1]

    data = np.ones(PATTERN.shape), np.zeros(len(PATTERN))
    return oc.LeastSquaresProblem(residual, np.zeros(SIZE), data, sparsity=PATTERN, lb=-np.inf)


@given(st.integers(0, 2**32 - 1), st.sampled_from([np.inf, 1.0, 0.1]), st.integers(0, 30))
def test_random_linear_fits_in_a_box_and_in_any_units(seed, bound, decades):
    generator = np.random.default_rng(seed)
    matrix, target = PATTERN * generator.normal(size=PATTERN.shape), generator.normal(size=len(PATTERN))
    units = 10.0 ** generator.uniform(-decades, decades, SIZE)
    sol = oc.solve(linear().remake(p=(matrix / units, target), lb=-bound * units, ub=bound * units))
    exact = optimize.lsq_linear(matrix, target, (-bound, bound), "bvls", tol=1e-14).x
    assert sol.success and is_sparse(linear())
    assert_allclose(sol.u / units, exact, atol=1e-7)


@pytest.mark.compiled
def test_ill_conditioning_beyond_the_normal_equations():
    matrix = np.vstack(
        [sparse.diags_array([1.0, -2, 1], offsets=[0, 1, 2], shape=BAND.shape).toarray(), 1e-8 * np.eye(SIZE)]
    )
    exact = np.random.default_rng(0).normal(size=SIZE)
    sol = oc.solve(linear().remake(p=(matrix, matrix @ exact)))
    assert sol.success
    assert_allclose(sol.u, exact, atol=1e-5)


def test_unknowns_that_the_data_leave_open_are_named():
    matrix = PATTERN * np.random.default_rng(0).normal(size=PATTERN.shape)
    matrix[:, [5, 10, 11]] = 0
    matrix[9:11, 10], matrix[9:11, 11] = [1, 2], [3, 6]
    target = np.ones(len(matrix))
    sol = oc.solve(linear().remake(p=(matrix, target)))
    assert sol.success and "do not determine u[5], u[10], u[11] here" in sol.message
    assert_allclose(sol.residual, matrix @ np.linalg.lstsq(matrix, target)[0] - target, atol=1e-8)


@pytest.mark.slow
def test_a_large_problem_is_detected_and_a_small_one_is_not():
    large, small = bratu(30), bratu(4)
    sol = oc.solve(large)
    assert sol.success and is_sparse(large) and sol.stats.iterations <= 7
    assert_allclose(sol.u.max(), BRATU_MAXIMA[30], atol=1e-7)
    beyond = oc.solve(large.remake(p=7.0))
    assert beyond.retcode == oc.ReturnCode.Stalled and "no root" in beyond.message
    assert oc.solve(small).success and not is_sparse(small)


def spoilt(problem):
    """With outliers, and gaps under a mask."""
    draws = np.random.default_rng(1).uniform(size=problem.p.shape)
    return {"p": np.where(draws < 0.05, np.nan, problem.p + (draws > 0.95)), "mask": draws >= 0.05}


@pytest.mark.slow
@pytest.mark.parametrize(
    "changes",
    [
        lambda problem: {"lb": {"C": 0.0}, "ub": {"A": 3.0, "k2": 0.45}, "fixed": "b"},
        lambda problem: {"loss": "soft_l1", "loss_scale": 0.05, **spoilt(problem)},
        lambda problem: {"dtype": np.float32},
    ],
    ids=["bounds", "loss_and_mask", "float32"],
)
def test_the_dense_answer(changes):
    dense = global_fit(12)
    dense = dense.remake(**changes(dense))
    problem = dense.remake(sparsity="auto")
    ours, reference = oc.solve(problem), oc.solve(dense)
    assert ours.success and reference.success and is_sparse(problem) and not is_sparse(dense)
    assert ours.stats.iterations <= 2 * reference.stats.iterations
    for name, value in reference.u.items():
        assert_allclose(ours.u[name], value, atol=2e-3 if dense.dtype else 1e-6)


def switching(u, p):
    """Beyond one, each unknown comes to depend on a far one."""
    return u - p + 0.5 * jnp.where(u > 1, (u - 1) * jnp.roll(u, SIZE // 2), 0)


def switching_problem(**options):
    return oc.NonlinearProblem(switching, np.zeros(SIZE), np.linspace(2, 4, SIZE), **options)


@pytest.mark.parametrize("sparsity", ["auto", np.eye(SIZE)])
@pytest.mark.slow
def test_the_host_detects_a_missed_entry_again(sparsity):
    problem = switching_problem(sparsity=sparsity)
    sol = oc.solve(problem)
    assert sol.success and np.abs(sol.residual).max() < 1e-9 and is_sparse(problem)


@pytest.mark.slow
def test_a_pattern_that_proves_dense():
    def f(u, p):
        return u - p + jnp.where(u > 1, (u - 1) * u.mean(), 0)

    problem = oc.NonlinearProblem(f, np.zeros(SIZE), np.linspace(2, 4, SIZE), sparsity="auto")
    for sol in (oc.solve(problem), oc.solve(problem.remake(u0=np.full(SIZE, 0.5)))):
        assert sol.success and np.abs(sol.residual).max() < 1e-9


@pytest.mark.slow
def test_elsewhere_a_missed_entry_is_no_success(x64):
    problem, low, high = switching_problem(sparsity="auto"), np.full(SIZE, 0.5), np.linspace(2, 4, SIZE)
    jitted = jax.jit(lambda p: oc.solve(problem.remake(p=p)))
    fits = oc.solve_batch(problem, p=np.stack([low, high]))
    for right, wrong in ((jitted(low), jitted(high)), (fits[0], fits[1])):
        assert right.success and np.allclose(right.u, 0.5)
        assert wrong.retcode == oc.ReturnCode.Stalled and "sparsity pattern" in wrong.message


@pytest.mark.slow
def test_differences_stand_in_for_derivatives_that_are_not_finite():
    t, widths = np.linspace(0, 9, 20), np.linspace(1.5, 3, 8)

    def curves(u):
        return jnp.exp(-((t / u["a"][:, None]) ** u["b"]))

    data = np.exp(-((t / widths[:, None]) ** 0.6))
    sol = oc.solve(
        oc.LeastSquaresProblem(lambda u: curves(u) - data, {"a": np.ones(8), "b": 0.9}, sparsity="auto")
    )
    assert sol.success and "finite differences" in sol.message
    assert_allclose(sol.u["a"], widths, rtol=1e-6)


@pytest.mark.slow
def test_a_dense_checkpoint_resumes_as_a_sparse_solve(tmp_path):
    pytest.importorskip("orbax.checkpoint")
    dense = global_fit(12)
    oc.solve(dense, maxiters=2, checkpoint=tmp_path)
    resumed, whole = oc.solve(dense.remake(sparsity="auto"), checkpoint=tmp_path), oc.solve(dense)
    assert resumed.success and abs(resumed.stats.iterations - whole.stats.iterations) <= 1
    assert_allclose(resumed.u["A"], whole.u["A"], rtol=1e-6)


def test_sparsity_is_refused_with_a_dense_jacobian():
    with pytest.raises(ValueError, match="sparsity cannot be honoured with jac"):
        linear().remake(jac=lambda u, p: p[0])
