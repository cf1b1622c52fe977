"""Sparse assembly, products and factorisation, against NumPy and SciPy on the same matrices."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
import scipy.sparse
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from optcompile.linalg.sparse import analysed
from tests.linalg.patterns import FAMILIES, hessian, jacobian, pattern, seeds

families = st.sampled_from(sorted(FAMILIES))


@pytest.fixture(autouse=True, scope="module")
def _double_precision():
    with jax.enable_x64(True):
        yield


def assemble(structure, matrix, like=None):
    like = jnp.ones(matrix.shape[1], matrix.dtype) if like is None else like
    return structure.jacobian(lambda v: matrix @ v, lambda v: v @ matrix, like)


def factorizer(structure):
    """From dense matrices to the margin, the solution and the inverse's diagonal."""

    @jax.jit
    def run(matrix, weights, diagonal, square, rhs):
        curvature, missed = structure.hessian(lambda v: square @ v, rhs)
        slopes, also_missed = assemble(structure, matrix)
        factor = structure.factorize(slopes, weights, diagonal, curvature)
        return factor.margin, factor.solve(rhs), factor.inverse_diagonal(), missed | also_missed

    return run


def check_factorisation(seed, family, size, dense_rows, dense_columns):
    rng = np.random.default_rng(seed)
    matrix, square = jacobian(rng, family, size, dense_rows), hessian(rng, size, dense_columns)
    weights, rhs = rng.uniform(0, 2, len(matrix)) * (rng.random(len(matrix)) < 0.9), rng.normal(size=size)
    run, total = factorizer(analysed(pattern(matrix), pattern(square))), square + matrix.T * weights @ matrix
    least = scipy.linalg.eigvalsh(total)[0]
    for gap in (1, 1e-3):
        margin, x, variances, missed = run(matrix, weights, np.full(size, gap - least), square, rhs)
        inverse = scipy.linalg.inv(total + (gap - least) * np.eye(size))
        assert 0 < margin <= 1 and not missed
        assert_allclose(x, inverse @ rhs, atol=1e-7 / gap)
        assert_allclose(variances, np.diag(inverse), rtol=1e-6)
    assert np.isnan(run(matrix, weights, np.full(size, -1e-3 - least), square, rhs)[0])


@pytest.mark.parametrize(
    "case",
    [("scattered", 1, 0, 0), ("banded", 9, 0, 0), ("grid", 150, 0, 1), ("blocks", 120, 2, 0)],
    ids=lambda case: case[0],
)
def test_the_factor_solves_and_inverts_and_only_if_definite(case):
    check_factorisation(0, *case)


@pytest.mark.slow
@settings(max_examples=6)
@given(
    seeds, families, st.sampled_from([2, 9, 60, 200, 500]), st.sampled_from([0, 0, 1, 4]), st.integers(0, 2)
)
def test_the_factor_on_random_patterns(seed, family, size, dense_rows, dense_columns):
    check_factorisation(seed, family, size, dense_rows, dense_columns)


@settings(max_examples=5)
@given(seeds, families, st.integers(1, 120), st.integers(0, 2))
def test_products_and_scaling(seed, family, size, dense):
    rng = np.random.default_rng(seed)
    matrix, square = jacobian(rng, family, size, dense), hessian(rng, size, dense)
    structure = analysed(pattern(matrix), pattern(square))
    x, y = rng.normal(size=size), rng.normal(size=len(matrix))

    @jax.jit
    def run(matrix, square):
        found, curvature = assemble(structure, matrix)[0], structure.hessian(lambda v: square @ v, x)[0]
        scaled = found.scaled(y, x).map(jnp.abs)
        return found.dot(x), found.tdot(y), scaled.row_maxima(), curvature.dot(x), curvature.diagonal()

    expected = matrix @ x, y @ matrix, np.abs(y[:, None] * matrix * x).max(1), square @ x, np.diag(square)
    for found, right in zip(run(matrix, square), expected, strict=True):
        assert_allclose(found, right, atol=1e-12)


def chain(size):
    return np.diff(np.eye(size), axis=0)


@pytest.fixture(scope="module")
def summed_chain():
    """Differences of 199 unknowns, and a sum of them and of one more."""
    matrix = np.vstack([np.pad(chain(199), ((0, 0), (0, 1))), np.linspace(1, 2, 200)])
    return matrix, factorizer(analysed(pattern(matrix), pattern(np.zeros((200, 200)))))


@pytest.mark.parametrize("heavy", [slice(-1, None), slice(None, None, 2), slice(None)])
def test_weights_of_1e12_leave_a_small_residual(summed_chain, heavy):
    (matrix, run), rng = summed_chain, np.random.default_rng(0)
    weights = np.ones(len(matrix))
    weights[heavy] = 1e12 / (matrix[heavy] ** 2).sum(1)
    total, expected = np.eye(200) + matrix.T * weights @ matrix, rng.normal(size=200)
    x = run(matrix, weights, np.ones(200), np.zeros((200, 200)), total @ expected)[1]
    assert_allclose(x, expected, atol=1e-2)
    assert (np.abs(total @ (x - expected)) <= 1e-12 * np.abs(total) @ np.abs(expected)).all()


@pytest.mark.parametrize("empty", [slice(-1, None), slice(-1)], ids=["alone in the row", "free to shift"])
def test_a_dense_row_may_be_all_that_makes_the_matrix_definite(summed_chain, empty):
    (matrix, run), diagonal, rhs = summed_chain, np.ones(200), np.cos(np.arange(200))
    diagonal[empty] = 0
    margin, x, variances, _ = run(matrix, np.ones(199), diagonal, np.zeros((200, 200)), rhs)
    inverse = scipy.linalg.inv(np.diag(diagonal) + matrix.T @ matrix)
    assert margin > 1e-6
    assert_allclose(x, inverse @ rhs, atol=1e-8)
    assert_allclose(variances, np.diag(inverse), rtol=1e-8)
    assert not run(matrix, np.ones(199), 0 * diagonal, np.zeros((200, 200)), rhs)[0] > 1e-12


def test_dense_rows_and_columns_do_not_fill_the_factor():
    def numbers(size):
        band = scipy.sparse.eye_array(size) + scipy.sparse.eye_array(size, k=1)
        arrow = scipy.sparse.hstack([np.ones((size, 2)), band])
        return analysed(pattern(scipy.sparse.vstack([arrow, np.ones((2, size + 2))]))).numbers

    assert numbers(20_000) < min(15 * numbers(2_000), 300 * 20_000)


def test_a_factor_that_fills_is_sized_without_being_built():
    size = 50_000
    columns = np.random.default_rng(0).integers(size, size=4 * size)
    marks = scipy.sparse.csr_array((np.ones(4 * size), (np.arange(4 * size) // 4, columns)))
    assert analysed(pattern(marks)).numbers > 10**8


def test_only_a_sparse_pattern_is_quicker_than_dense():
    assert analysed(pattern(np.ones((300, 200))), unless_dense=True) is None
    assert analysed(pattern(chain(200)), unless_dense=True).sparse


@pytest.fixture(scope="module")
def missed_in_chain():
    structure = analysed(pattern(chain(60)))
    return jax.jit(lambda matrix, like: assemble(structure, matrix, like)[1])


@given(seeds, st.integers(0, 58), st.integers(2, 59))
def test_a_missed_entry_shows_whatever_the_units(missed_in_chain, seed, row, offset):
    rng = np.random.default_rng(seed)
    rows, units = 10 ** rng.uniform(-20, 20, (59, 1)), 10 ** rng.uniform(-20, 20, 60)
    matrix = chain(60) * rng.uniform(1, 2, (59, 60))
    assert not missed_in_chain(rows * matrix / units, units)
    matrix[row, (row + offset) % 60] = 1e-4
    assert missed_in_chain(rows * matrix / units, units) and missed_in_chain(rows * matrix, 0 * units)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_an_entry_that_is_not_finite_is_no_miss(missed_in_chain, bad):
    matrix = chain(60)
    matrix[3, 3] = bad
    assert not missed_in_chain(matrix, np.ones(60))


def test_cancellation_and_differences_are_no_miss_and_hide_none():
    structure, x = (
        analysed(pattern(np.zeros((0, 60))), pattern(chain(60).T @ chain(60))),
        np.linspace(1, 2, 60),
    )

    def value(x, link):
        return (
            jnp.sum(1e6 * x + jnp.sin(x) ** 2 + jnp.cos(x) ** 2) + link * x[0] * x[30] + jnp.diff(x)[0] ** 4
        )

    @jax.jit
    def missed(link):
        def product(v):
            return (jax.grad(value)(x + 1e-6 * v, link) - jax.grad(value)(x, link)) / 1e-6

        return structure.hessian(product, x)[1]

    assert not missed(0.0) and missed(1.0)


@pytest.mark.slow
def test_single_precision_in_a_batched_loop_and_for_other_devices():
    matrix = np.vstack([chain(80), np.ones(80)]).astype(np.float32)
    structure, ones = analysed(pattern(matrix)), np.ones(80, np.float32)

    def solve(shift):
        def again(_, carry):
            return carry[0], structure.factorize(carry[0], ones, shift * ones)

        found = assemble(structure, matrix)[0]
        blank = jax.tree.map(jnp.zeros_like, structure.factorize(found, ones, ones))
        return jax.lax.fori_loop(0, 2, again, (found, blank))[1].solve(matrix[0])

    shifts, run = np.array([1, 3], np.float32), jax.jit(jax.vmap(solve))
    for shift, x in zip(shifts, run(shifts), strict=True):
        assert x.dtype == np.float32
        assert_allclose(x, np.linalg.solve(matrix.T @ matrix + shift * np.eye(80), matrix[0]), atol=1e-5)
    for platform in ("cuda", "tpu"):
        assert "callback" not in run.trace(shifts).lower(lowering_platforms=(platform,)).as_text()


def test_the_key_follows_the_pattern_alone():
    marks = pattern(chain(30))
    structure, wide = analysed(marks), marks.copy()
    wide.indices, wide.indptr = wide.indices.astype(np.int64), wide.indptr.astype(np.int64)
    assert structure.key == analysed(wide).key == pickle.loads(pickle.dumps(structure)).key
    assert len({structure.key, analysed(marks[::-1]).key, analysed(marks, marks.T @ marks).key}) == 3
