"""Random sparse matrices of several families."""

import numpy as np
import scipy.sparse
from hypothesis import strategies as st

seeds = st.integers(0, 2**32 - 1)


def _scattered(rng, size):
    return rng.random((rng.integers(0, 2 * size), size)) < rng.uniform(0, 3) / size


def _banded(rng, size):
    return np.abs(np.subtract.outer(np.arange(size), np.arange(size))) <= rng.integers(0, 4)


def _grid(rng, size):
    distance = np.abs(np.subtract.outer(np.arange(size), np.arange(size)))
    return np.isin(distance, [0, 1, int(size**0.5)])


def _blocks(rng, size):
    """Curves of unequal lengths, with a few unknowns in common."""
    curves = np.repeat(np.arange(size // 3 + 1), rng.integers(0, 6, size // 3 + 1))
    return (curves[:, None] == np.arange(size) // 3) | (np.arange(size) < rng.integers(0, 4))


FAMILIES = {"scattered": _scattered, "banded": _banded, "grid": _grid, "blocks": _blocks}


def jacobian(rng, family, size, dense_rows=0):
    marks = np.vstack([FAMILIES[family](rng, size), rng.random((dense_rows, size)) < 0.9])
    marks = rng.permutation(marks)[:, rng.permutation(size) if rng.random() < 0.5 else slice(None)]
    return marks * rng.normal(size=marks.shape)


def hessian(rng, size, dense_rows=0):
    marks = rng.random((size, size)) < rng.choice([0, 0.5, 1]) / size
    marks[rng.choice(size, min(dense_rows, size), replace=False)] = True
    half = marks * rng.normal(size=marks.shape)
    return half + half.T


def pattern(matrix):
    return scipy.sparse.csr_array(matrix != 0)
