"""`uncertainty` for a sparse fit, against dense linear algebra in NumPy."""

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
from optcompile.problems.sparse import global_fit

GROUPS, POINTS = 15, 4
PATTERN = np.hstack([np.kron(np.eye(GROUPS), np.ones((POINTS, 2))), np.ones((GROUPS * POINTS, 1))]) != 0
ROWS, SIZE = PATTERN.shape


def residual(u, p):
    return (PATTERN * p[0]) @ u - p[1]


@functools.cache
def linear():
    return oc.LeastSquaresProblem(residual, np.zeros(SIZE), data(0), sparsity=PATTERN)


def data(seed):
    generator = np.random.default_rng(seed)
    return PATTERN * generator.normal(size=PATTERN.shape), generator.normal(size=ROWS)


def fitted(matrix, target):
    problem = linear().remake(p=(matrix, target))
    return oc.uncertainty(problem, oc.solve(problem))


def exact(matrix, target):
    """The covariance, by the pseudo-inverse."""
    u, _, rank, _ = np.linalg.lstsq(matrix, target)
    inverse = np.linalg.pinv(matrix)
    return inverse @ inverse.T * ((matrix @ u - target) ** 2).sum() / (ROWS - rank)


@given(st.integers(0, 2**32 - 1), st.integers(0, 30))
def test_random_linear_fits_in_any_units(seed, decades):
    (matrix, target), units = data(seed), 10.0 ** np.random.default_rng(seed).uniform(-decades, decades, SIZE)
    errors = fitted(matrix / units, target)
    assert errors._measured.covariance is None and errors.dof == ROWS - SIZE
    assert_allclose(errors.stderr / units, np.sqrt(np.diag(exact(matrix, target))), rtol=1e-8)


@pytest.mark.compiled
def test_the_covariance_and_combinations_come_on_demand():
    errors, covariance = pickle.loads(pickle.dumps(fitted(*data(1)))), exact(*data(1))
    assert_allclose(errors.covariance, covariance, atol=1e-10)
    assert_allclose(errors.correlation, covariance / np.outer(errors.stderr, errors.stderr), atol=1e-9)
    assert_allclose(errors.propagate(jnp.sum).stderr, np.sqrt(covariance.sum()))


def test_undetermined_unknowns_leave_the_others_right():
    matrix, target = data(2)
    matrix[:, 1], matrix[:, 7] = 2 * matrix[:, 0], 0
    errors, covariance = fitted(matrix, target), exact(matrix, target)
    known = ~np.isin(np.arange(SIZE), [0, 1, 7])
    assert errors.dof == ROWS - SIZE + 2 and np.isinf(errors.stderr[~known]).all()
    assert_allclose(errors.stderr[known], np.sqrt(np.diag(covariance))[known], rtol=1e-6)
    assert repr(errors).count("not identifiable") == 3
    both = errors.propagate(lambda u: jnp.stack([u[0] + 2 * u[1], u[0] - u[1]])).stderr
    assert_allclose(both, [np.sqrt([1, 2] @ covariance[:2, :2] @ [1, 2]), np.inf], rtol=1e-6)


@pytest.mark.slow
def test_losses_masks_and_fixed_unknowns_are_as_in_a_dense_fit():
    dense = global_fit(20)
    draws = np.random.default_rng(1).uniform(size=dense.p.shape)
    measured = np.where(draws < 0.05, np.nan, dense.p + (draws > 0.95))
    dense = dense.remake(
        p=measured, mask=draws >= 0.05, loss="cauchy", loss_scale=0.1, fixed="b", lb={"C": -0.2}
    )
    sol = oc.solve(dense)
    ours, reference = (oc.uncertainty(problem, sol) for problem in (dense.remake(sparsity="auto"), dense))
    assert ours._measured.covariance is None and ours.dof == reference.dof
    assert_allclose([ours.chi2, reference.chi2], np.sum(sol.residual**2))
    for name, value in reference.stderr.items():
        assert_allclose(ours.stderr[name], value, rtol=1e-7)
    assert repr(reference).startswith(repr(ours)) and "\n  k2 " in repr(ours)


@pytest.mark.slow
def test_a_batch_and_jit(x64):
    matrix, targets = data(0)[0], np.stack([data(seed)[1] for seed in range(3)])
    fits = oc.solve_batch(linear().remake(sparsity=None), p=(matrix, targets))
    errors = oc.uncertainty(linear(), fits, p=(matrix, targets))
    assert_allclose(errors.covariance, [exact(matrix, target) for target in targets], atol=1e-10)
    jitted = jax.jit(lambda y, sol: oc.uncertainty(linear().remake(p=(matrix, y)), sol).stderr)
    assert_allclose(jitted(targets[2], fits[2]), errors[2].stderr)


@pytest.mark.slow
def test_a_missed_entry_gives_no_wrong_errors(x64):
    matrix, target = data(0)
    sol, narrow = oc.solve(linear().remake(sparsity=None)), PATTERN.copy()
    narrow[:3, -1] = False
    problem = linear().remake(sparsity=narrow)
    jitted = jax.jit(lambda sol: oc.uncertainty(problem, sol))(sol)
    assert np.isnan(jitted.stderr).all() and "outside the sparsity pattern" in repr(jitted)
    assert_allclose(oc.uncertainty(problem, sol).stderr, np.sqrt(np.diag(exact(matrix, target))))


@pytest.mark.slow
def test_a_detected_fit_that_is_too_ill_conditioned_is_orthogonalised():
    pairs = np.array([[1, 1, 1], [1, 1 + 1e-7, 1 - 1e-7]])
    problem = oc.LeastSquaresProblem(lambda u: u @ pairs - 1, np.zeros((200, 2)))
    errors = oc.uncertainty(problem, oc.solve(problem, maxiters=3), absolute_sigma=True)
    assert_allclose(
        errors.stderr, np.tile(np.linalg.norm(np.linalg.pinv(pairs), axis=0), (200, 1)), rtol=1e-6
    )
