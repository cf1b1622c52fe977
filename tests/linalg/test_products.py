"""Each form of the small products and factorisations against NumPy: a CPU's, a GPU's, and a tall one's."""

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from optcompile.base.context import compiling_for, tracing
from optcompile.base.trees import dots, inf_norm
from optcompile.linalg.products import normal_equations, times
from optcompile.linalg.triangular import by_normal_equations, solve

pytestmark = pytest.mark.usefixtures("x64")


def traced_for(platform, fn, *args):
    with compiling_for(platform), tracing():
        return jax.jit(lambda *args: fn(*args)).lower(*args).compile()


@pytest.mark.parametrize("platform", ["cpu", "gpu"])
@pytest.mark.parametrize("size", [1, 4, 9])
def test_a_linear_fit(platform, size):
    def fit(columns, residuals, wanted):
        model, doubtful = by_normal_equations(*normal_equations(columns, residuals), wanted)
        both_ways = [
            (times(model.factor, model.qtr, way), solve(model.factor, model.qtr, way)) for way in (0, 1)
        ]
        return model, doubtful, both_ways

    program = traced_for(platform, fit, np.ones((size, 30)), np.ones(30), np.ones(size, bool))

    @given(st.integers(0, 2**32), st.booleans())
    def check(seed, all_wanted):
        rng = np.random.default_rng(seed)
        units, wanted = 10 ** rng.uniform(-6, 6, size), (rng.random(size) < 0.7) | all_wanted
        columns, residuals = rng.normal(size=(size, 30)), rng.normal(size=30)
        model, doubtful, both_ways = jax.device_get(program(columns * units[:, None], residuals, wanted))
        norms, inside = np.linalg.norm(columns[wanted], axis=1), np.ix_(wanted, wanted)
        unit = columns[wanted] / norms[:, None]
        assert not doubtful and not model.newton[~wanted].any()
        np.testing.assert_allclose(model.norms[wanted], norms * units[wanted], rtol=1e-12)
        np.testing.assert_allclose(model.factor[inside], np.linalg.cholesky(unit @ unit.T).T, atol=1e-12)
        np.testing.assert_allclose(model.newton[wanted], np.linalg.lstsq(unit.T, -residuals)[0], atol=1e-11)
        for matrix, (product, solution) in zip((model.factor, model.factor.T), both_ways, strict=True):
            np.testing.assert_allclose(product, matrix @ model.qtr, atol=1e-12)
            np.testing.assert_allclose(matrix @ solution, model.qtr, atol=1e-12)

    check()
    if size > 1:
        assert program(np.ones((size, 30)), np.ones(30), np.ones(size, bool))[1]


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-4), (np.float64, 1e-12)])
@pytest.mark.parametrize("rows", [300_000, 300_007], ids=["in blocks", "prime"])
def test_long_sums(dtype, tolerance, rows):
    matrix = np.random.default_rng(0).uniform(0.5, 1, (3, rows)).astype(dtype)
    matrix[0, -1] = -7

    def sums(matrix):
        return (
            normal_equations(matrix[:2], matrix[2]),
            dots((matrix[0], matrix[1]), (matrix[2], matrix[0])),
            inf_norm(matrix[0]),
        )

    (gram, gradient), products, norm = traced_for("cpu", sums, matrix)(matrix)
    exact = matrix.astype(float) @ matrix.T.astype(float)
    np.testing.assert_allclose(np.column_stack([gram, gradient]), exact[:2], rtol=tolerance)
    np.testing.assert_allclose(products, exact[0, 1:], rtol=tolerance)
    assert norm == 7
