"""`uncertainty` with `cons`, against closed forms."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import linalg

import optcompile as oc
from tests.plain_descent import PlainDescent

SOLVER = oc.InteriorPoint()
ROWS, SIZE = 12, 5


def data(seed):
    generator = np.random.default_rng(seed)
    return tuple(generator.normal(size=shape) for shape in ((ROWS, SIZE), ROWS, (3, SIZE)))


@functools.cache
def linear():
    options = {"cons": lambda u, p: p[2] @ u, "lcons": [1.0, 2.0, -1e6], "ucons": [1.0, 2.0, 1e6]}
    return oc.LeastSquaresProblem(lambda u, p: p[0] @ u - p[1], np.zeros(SIZE), data(0), **options)


def restricted(matrix, normals):
    basis = linalg.null_space(normals)
    return basis @ np.linalg.inv(basis.T @ matrix.T @ matrix @ basis) @ basis.T


@given(st.integers(0, 2**32 - 1), st.integers(0, 4), st.booleans())
@pytest.mark.compiled
@pytest.mark.slow
def test_restricted_least_squares(seed, decades, unseen):
    (matrix, target, normals), units = data(seed), np.logspace(-decades, decades, SIZE)
    matrix[:, 0] *= not unseen  # only the constraints then determine that unknown
    problem = linear().remake(p=(matrix / units, target, normals / units))
    errors = oc.uncertainty(problem, oc.solve(problem, SOLVER))
    assert errors.dof == ROWS - SIZE + 2
    covariance = errors.redchi * restricted(matrix, normals[:2])
    assert_allclose(errors.covariance / np.outer(units, units), covariance, rtol=1e-6, atol=1e-10)


@pytest.mark.slow
def test_active_repeated_and_pinning_constraints():
    matrix, target, _ = data(1)
    normals = np.array([[1.0, 1, 0, 0, 0], [2, 2, 0, 0, 0], [1, -1, 0, 0, 0]])
    loose = linear().remake(p=(matrix, target, normals))
    tight = loose.remake(lcons=[1.0, 2.0, 50.0])
    free, pinned = (oc.uncertainty(x, oc.solve(x, SOLVER), absolute_sigma=True) for x in (loose, tight))
    assert (free.dof, pinned.dof) == (ROWS - 4, ROWS - 3)
    assert_allclose(free.covariance, restricted(matrix, normals[:1]), atol=1e-12)
    assert_allclose(pinned.covariance, restricted(matrix, normals), atol=1e-12)
    assert free.propagate(lambda u: u[0] + u[1]).stderr < 1e-14
    assert not pinned.stderr[:2].any() and repr(pinned).count("fixed") == 2 and "2 active" in repr(pinned)


@pytest.mark.slow
def test_multinomial_shares_in_a_batch_and_under_jit(x64):
    counts = np.array([[10.0, 30, 60], [5, 5, 15]])
    options = {"cons": lambda u, p: u.sum(), "lcons": 1, "ucons": 1, "lb": 1e-9, "sense": "max"}
    problem = oc.OptimizationProblem(lambda u, p: p @ jnp.log(u), np.ones(3), counts[0], **options)
    fits = oc.solve_batch(problem, SOLVER, p=counts)
    errors = oc.uncertainty(problem, fits, p=counts)
    for row, covariance in zip(counts, errors.covariance, strict=True):
        shares = row / row.sum()
        assert_allclose(covariance, (np.diag(shares) - np.outer(shares, shares)) / row.sum(), rtol=1e-6)
    assert_allclose(jax.jit(lambda sol: oc.uncertainty(problem, sol).stderr)(fits[0]), errors.stderr[0])


@pytest.mark.slow
@pytest.mark.parametrize("sense", ["min", "max"])
def test_the_curvature_of_a_constraint_counts(sense):
    """Von Mises' log-likelihood is linear in the unit vector. Its angle has the variance `1 / |p|`."""
    p = np.array([30.0, 40.0])
    problem = oc.OptimizationProblem(
        lambda u, p: p @ u, [1.0, 0.0], p, cons=lambda u, p: u @ u, lcons=1, ucons=1, sense=sense
    )
    errors = oc.uncertainty(problem, oc.solve(problem, SOLVER))
    assert_allclose(errors.stderr, np.array([0.8, 0.6]) / 50**0.5, rtol=1e-6)


def test_matrices_that_could_not_fit_are_refused():
    problem = oc.OptimizationProblem(lambda u: u @ u, np.ones(10**6))
    with pytest.raises(ValueError, match=r"uncertainty needs [\d,.]+ GB"):
        oc.uncertainty(problem, oc.solve(problem, PlainDescent(0.5), maxiters=0))
