"""Symmetric indefinite systems, factorised and by MINRES, against NumPy."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

from optcompile.linalg.symmetric import solve_symmetric

solve = jax.jit(lambda matrix, rhs, dual: solve_symmetric(lambda x: matrix @ x, rhs, dual))


@pytest.mark.parametrize("size", [12, 300], ids=["factorised", "MINRES"])
def test_a_badly_scaled_kkt_system_is_solved_and_one_without_a_solution_is_nan(size, x64):
    rng, dual = np.random.default_rng(0), np.arange(size) >= size - 4
    matrix = rng.normal(size=(size, size)) / size**0.5
    matrix = np.where(dual & dual[:, None], 0, matrix + matrix.T + 4 * np.eye(size))
    scales, rhs = 10.0 ** rng.uniform(-3, 3, size), rng.normal(size=size)
    found = solve(matrix * scales * scales[:, None], rhs * scales, dual)
    assert_allclose(found * scales, np.linalg.solve(matrix, rhs), rtol=1e-6, atol=1e-9)
    matrix[0] = matrix[:, 0] = 0
    assert np.isnan(solve(matrix, rhs, dual)).all()


def test_constraints_that_are_differences_are_balanced(x64):
    """Each row's two entries nearly cancel on a vector of equal magnitudes."""
    n = 400
    differences = np.eye(n)[1:] - (1 + 1e-6) * np.eye(n)[:-1]
    matrix = np.block([[np.eye(n), differences.T], [differences, np.zeros((n - 1, n - 1))]])
    rhs = np.random.default_rng(0).normal(size=2 * n - 1)
    expected = np.linalg.solve(matrix, rhs)
    assert_allclose(solve(matrix, rhs, np.arange(2 * n - 1) >= n), expected, atol=1e-7 * abs(expected).max())
