"""The R factor against NumPy's factorisations, by each of its methods."""

import functools

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from optcompile.linalg.triangular import solve, triangularize

SIZES = pytest.mark.parametrize("size", [3, 8, 20], ids=["unrolled", "scanned", "library"])
SEEDS = st.integers(0, 2**32 - 1)
ROWS = 30


@functools.cache
def factorise():
    return jax.jit(lambda jacobian, r, wanted: triangularize(jacobian.T, r, r @ jacobian, wanted))


def factor(jacobian, residuals, wanted=None):
    with jax.enable_x64(True):
        wanted = np.ones(jacobian.shape[1], bool) if wanted is None else wanted
        return jax.tree.map(np.asarray, factorise()(jacobian, residuals, wanted))


def system(seed, size, condition):
    """A Jacobian with this condition number before its columns are scaled, and the step that solves it."""
    rng = np.random.default_rng(seed)
    left, right = (np.linalg.qr(rng.normal(size=(rows, size)))[0] for rows in (ROWS, size))
    scales = 10.0 ** rng.uniform(-8, 8, size)
    return left * np.geomspace(1, 1 / condition, size) @ right * scales, rng.uniform(1, 2, size) / scales


@SIZES
@given(SEEDS, st.sampled_from([1.0, 1e2, 1e5, 1e9]))
def test_the_step_is_as_accurate_as_the_condition_number_allows(size, seed, condition):
    """The normal equations alone would lose every digit of the worst of these."""
    jacobian, step = system(seed, size, condition)
    found = factor(jacobian, -jacobian @ step)
    assert found.full_rank and np.all(np.tril(found.factor, -1) == 0)
    assert_allclose(found.newton / found.norms, step, rtol=max(1e-9, 1e-13 * condition))
    unit = jacobian / np.linalg.norm(jacobian, axis=0)
    assert_allclose(found.factor.T @ found.factor, unit.T @ unit, atol=1e-12)


@SIZES
@given(SEEDS)
def test_dependent_zero_and_unwanted_columns_still_give_the_least_residual(size, seed):
    jacobian, residuals = system(seed, size, 10.0)[0], np.random.default_rng(seed).normal(size=ROWS)
    repeated, zero, wanted = jacobian.copy(), jacobian.copy(), np.arange(size) != 1
    repeated[:, 1], zero[:, 1] = 2 * jacobian[:, 0], 0
    basis = np.linalg.qr(jacobian[:, wanted])[0]
    for matrix, chosen, regular in ((repeated, None, False), (zero, None, True), (jacobian, wanted, True)):
        found = factor(matrix, residuals, chosen)
        step = found.newton / np.where(found.norms > 0, found.norms, np.inf)
        assert found.full_rank == regular and step[1] == 0
        assert_allclose(matrix @ step, -basis @ (basis.T @ residuals), atol=1e-9)
        assert_allclose(found.qtr @ found.qtr, np.sum((basis.T @ residuals) ** 2), rtol=1e-9)


@pytest.mark.parametrize("size", [3, 20])
@pytest.mark.parametrize("transposed", [False, True])
def test_substitution(size, transposed, x64):
    rng = np.random.default_rng(0)
    upper, vector = np.triu(rng.normal(size=(size, size))) + 5 * np.eye(size), rng.normal(size=size)
    found = jax.jit(solve, static_argnums=2)(upper, vector, transposed)
    assert_allclose(found, np.linalg.solve(upper.T if transposed else upper, vector), rtol=1e-10)
