"""Detection and colouring, on matrices whose patterns are known."""

import numpy as np
import pytest
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st

from optcompile.linalg.sparse_matrix import PROBES, colour_columns, detect
from tests.linalg.patterns import FAMILIES, hessian, jacobian, pattern, seeds

families = st.sampled_from(sorted(FAMILIES))


def detected(matrix, symmetric=False):
    """The pattern, and the number of products."""
    calls = []

    def products(directions):
        calls.append(len(directions))
        return np.abs(matrix @ directions.T).T

    return detect(products, matrix.shape, symmetric), sum(calls)


def tridiagonal(size):
    return scipy.sparse.diags_array([-1.0, 2.0, -1.0], offsets=[-1, 0, 1], shape=(size, size)).tolil()


@given(seeds, families, st.sampled_from([1, 2, 16, 40, 256, 257, 700]))
def test_the_pattern_is_found_exactly(seed, family, size):
    matrix = jacobian(np.random.default_rng(seed), family, size)
    found, _ = detected(matrix)
    assert found.dtype == bool and np.array_equal(found.toarray(), matrix != 0)


@given(seeds, families, st.integers(100, 700), st.integers(1, 3))
def test_dense_rows_are_covered_and_the_others_exact(seed, family, size, dense):
    rng = np.random.default_rng(seed)
    matrix, square = jacobian(rng, family, size, dense), hessian(rng, size, dense)
    for given_matrix, symmetric in ((matrix, False), (square, True)):
        found, marks = detected(given_matrix, symmetric)[0].toarray(), given_matrix != 0
        assert (found >= marks).all() and (found != marks).any(1).sum() <= dense


@pytest.mark.parametrize("symmetric", [False, True])
def test_a_dense_row_and_column_cost_few_products(symmetric):
    matrix = tridiagonal(20_000)
    matrix[7, :] = matrix[:, 7] = 1
    found, products = detected(matrix.tocsr(), symmetric)
    assert (found != pattern(matrix)).nnz == 0 and products < 600


def test_a_large_dense_matrix_is_found_out_in_one_call():
    calls = []

    def products(directions):
        calls.append(1)
        return np.broadcast_to(directions.sum(1, keepdims=True), (PROBES, 10**6))

    assert detect(products, (10**6, 10**6), symmetric=True) is None and len(calls) == 1


def test_a_row_that_is_not_finite_is_full():
    matrix = tridiagonal(300).toarray()
    matrix[5, 5] = np.nan
    expected = matrix != 0
    expected[5] = True
    assert np.array_equal(detected(matrix)[0].toarray(), expected)


@given(seeds, families, st.integers(1, 200))
def test_columns_of_one_colour_share_no_row(seed, family, size):
    marks = jacobian(np.random.default_rng(seed), family, size) != 0
    colours = colour_columns(pattern(marks))
    assert np.array_equal(colours >= 0, marks.any(0))
    assert all(marks[:, colours == colour].sum(1).max() == 1 for colour in range(colours.max() + 1))


def test_a_band_takes_as_many_colours_as_it_is_wide():
    assert colour_columns(pattern(tridiagonal(1000))).max() == 2
