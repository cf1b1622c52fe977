"""Singular values and vectors, against NumPy's."""

import functools

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from optcompile.linalg.triangular import singular_pairs

PAIRS = {"JAX": jax.jit(singular_pairs), "NumPy": functools.partial(singular_pairs, xp=np)}


def unit_columns(seed, size, rows, spread, dtype=np.float64):
    rng = np.random.default_rng(seed)
    columns = rng.normal(size=(size, size)) * np.logspace(0, -spread, size) @ rng.normal(size=(size, rows))
    return (columns / np.linalg.norm(columns, axis=1, keepdims=True)).astype(dtype)


@pytest.mark.parametrize(
    ("size", "rows", "dtype"), [(1, 3, "f8"), (2, 9, "f4"), (5, 3, "f8"), (6, 40, "f8"), (7, 5, "f8")]
)
@pytest.mark.parametrize("library", PAIRS)
@given(st.integers(0, 10**6), st.sampled_from([0, 4, 12, 30]), st.booleans())
def test_they_decompose_the_matrix_whatever_its_rank(library, size, rows, dtype, seed, spread, held):
    columns, rounding = unit_columns(seed, size, rows, spread, dtype), 200 * np.finfo(dtype).eps
    columns[seed % size] *= not held
    with jax.enable_x64(True):
        values, vectors = map(np.asarray, PAIRS[library](columns))
    expected = np.pad(np.linalg.svd(columns.astype(float), compute_uv=False), (0, max(size - rows, 0)))
    np.testing.assert_allclose(np.sort(values)[::-1], expected, atol=rounding)
    np.testing.assert_allclose(vectors @ vectors.T, np.eye(size), atol=rounding)
    np.testing.assert_allclose(np.linalg.norm(vectors @ columns, axis=1), values, atol=rounding)


def test_they_have_derivatives(x64):
    columns = unit_columns(0, 3, 5, 1)
    gradient = jax.grad(lambda x: (singular_pairs(x)[0] ** 2).sum())(columns)
    np.testing.assert_allclose(gradient, 2 * columns, atol=1e-12)
