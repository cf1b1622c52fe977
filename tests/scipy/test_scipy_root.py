"""The same calls through SciPy's `root` and through ours."""

import inspect
import math

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize

from optcompile.scipy import OptimizeWarning, root

COMPILED, ON_COMPILED = "optcompile.LevenbergMarquardt", "SciPy, on compiled functions"


def equations(x, a=0.5):
    return [x[0] + a * (x[0] - x[1]) ** 3 - 1, a * (x[1] - x[0]) ** 3 + 2 * x[1]]


def jacobian(x, a=0.5):
    bend = 3 * a * (x[0] - x[1]) ** 2
    return [[1 + bend, -bend], [-bend, 2 + bend]]


@pytest.mark.compiled
def test_the_signature_is_scipys():
    ours, theirs = (inspect.signature(f).parameters.values() for f in (root, optimize.root))
    assert [(x.name, x.default) for x in ours] == [(x.name, x.default) for x in theirs]


@pytest.mark.parametrize("method", ["hybr", "lm"])
@pytest.mark.parametrize("jac", [None, pytest.param(jacobian, marks=pytest.mark.slow)])
def test_the_result_is_scipys(method, jac):
    ours, theirs = (f(equations, [0, 0], 0.7, method, jac) for f in (root, optimize.root))
    assert ours.success and ours.solver == COMPILED and ours.method == method
    assert ours.keys() - {"solver"} == theirs.keys()
    assert all(np.shape(ours[name]) == np.shape(theirs[name]) for name in theirs)
    assert_allclose(ours.x, theirs.x, rtol=1e-8)
    exact = np.array(jacobian(ours.x, 0.7))
    if method == "lm":
        assert_allclose(ours.cov_x, np.linalg.inv(exact.T @ exact))
    else:
        assert_allclose(ours.fjac.T @ [ours.r[:2], [0, ours.r[2]]], exact)


@pytest.mark.parametrize("options", [{}, {"factor": 10}], ids=["ours", "scipys_loop"])
def test_a_minimum_of_the_squares_is_no_success(options):
    def call(f, a):
        return f(lambda x, a: [x[0] ** 2 - 4, x[0] - a], 1.0, a, "lm", options=options)

    assert call(optimize.root, 3.0).success and call(root, 2.0).success
    result = call(root, 3.0)
    assert not result.success and "no root" in result.message
    assert result.solver == (ON_COMPILED if options else COMPILED)


def test_limits_and_warnings():
    with pytest.warns(OptimizeWarning, match="colour") as caught:
        result = root(equations, [0, 0], 0.7, options={"maxfev": 2, "colour": 1})
    assert len(caught) == 1 and (result.success, result.status, result.nfev) == (False, 2, 2)
    with pytest.warns(RuntimeWarning, match="callback"):
        root(equations, [0, 0], 0.7, callback=print)
    with pytest.raises(ValueError, match="Unknown solver"):
        root(equations, [0, 0], method="newton")
    with pytest.raises(TypeError, match="mismatch"):
        root(equations, [0, 0, 0])


def test_other_methods_run_in_scipy_on_compiled_equations():
    ours, theirs = (
        f(lambda x: x**3 + x - 10, np.ones((2, 2)), method="krylov") for f in (root, optimize.root)
    )
    assert ours.solver == ON_COMPILED and ours.success and ours.nit == theirs.nit
    assert_allclose(ours.x, np.full((2, 2), 2), rtol=1e-5)


def test_what_jax_cannot_trace_runs_in_scipy():
    with pytest.warns(UserWarning, match="ran in SciPy"):
        result = root(lambda x: math.cos(x[0]) - x[0], 0.0)
    assert result.solver == "SciPy" and np.isclose(result.x[0], 0.7390851)


@pytest.mark.slow
def test_a_paired_jacobian_by_columns():
    def paired(x):
        return [x[0] + 5 * x[1] - 1, x[1] ** 3 - 8], [[1, 0], [5, 3 * x[1] ** 2]]

    result = root(paired, [0, 1], jac=True, options={"col_deriv": True})
    assert result.success and result.solver == COMPILED
    assert_allclose(result.x, [-9, 2])
