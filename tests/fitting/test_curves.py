"""`CurveFitProblem`, alone and on cubes."""

import copy
import json
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import scipy.special
import scipy.stats
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import optcompile as oc
from optcompile.problem.losses import _signed_root

X = np.linspace(0, 3, 12)
SIGMA = 0.1 + 0.05 * X
Y = 2 * X + 1 + SIGMA * np.random.default_rng(0).normal(size=12)
START = {"slope": 1.0, "offset": 1.0}


def line(u, x):
    return u["slope"] * x + u["offset"]


def peak(u, x):
    return u["signal"] * jnp.exp(-2 * (x - 5) ** 2) + u["background"]


def polyfit(y, kept=slice(None), sigma=SIGMA):
    return np.polyfit(X[kept], y[kept], 1, w=1 / sigma[kept], cov="unscaled")


LINE = oc.CurveFitProblem(line, START, X, Y, sigma=SIGMA)


def test_a_weighted_line_with_its_goodness_and_table():
    errors = oc.uncertainty(LINE, oc.solve(LINE), absolute_sigma=True)
    values, covariance = polyfit(Y)
    chi2 = np.sum(((np.polyval(values, X) - Y) / SIGMA) ** 2)
    table = pd.DataFrame(json.loads(json.dumps(errors.to_dict(), allow_nan=False)))
    assert list(table.index) == list(errors.values) == ["slope", "offset"]
    assert_allclose(table[["value", "stderr"]].T, [values, np.sqrt(covariance.diagonal())])
    assert table.identifiable.all() and not table.at_bound.any()
    expected = [scipy.stats.chi2.sf(chi2, 10), chi2 + 4, chi2 + 2 * np.log(12)]
    assert_allclose([errors.pvalue, errors.aic, errors.bic], expected)


def test_a_constraint_needs_no_data():
    problem = LINE.remake(cons=lambda u: u["slope"] + u["offset"], lcons=2, ucons=2)
    slope = np.sum((X - 1) * (Y - 2) / SIGMA**2) / np.sum((X - 1) ** 2 / SIGMA**2)
    assert_allclose(list(oc.solve(problem).u.values()), [slope, 2 - slope])


def gaps(array, index):
    return np.where(np.arange(12) == index, np.nan, array)


@pytest.mark.parametrize(
    "changes",
    [
        {"y": gaps(Y, 3)},
        {"x": gaps(X, 3)},
        {"sigma": gaps(SIGMA, 3)},
        {"y": np.ma.masked_equal(np.nan_to_num(gaps(Y, 3), nan=-99), -99)},
        {"y": pd.Series(gaps(Y, 3), dtype="Float64"), "sigma": np.nan_to_num(gaps(SIGMA, 3))},
        {"mask": np.arange(12) != 3},
        {"p": LINE.p._replace(y=gaps(Y, 3))},
    ],
)
def test_a_missing_point_is_left_out_and_counted(changes, compiles):
    oc.uncertainty(LINE, oc.solve(LINE))
    with compiles(0):
        problem = LINE.remake(**changes)
        errors = oc.uncertainty(problem, sol := oc.solve(problem))
    assert_allclose(list(sol.u.values()), polyfit(Y, np.arange(12) != 3)[0])
    assert errors.dof == 9 and "1 of 12 points left out" in str(errors)
    whole = problem.remake(x=X, y=Y, sigma=SIGMA, mask=None)
    assert_allclose(list(oc.solve(whole).u.values()), polyfit(Y)[0])


def test_a_problem_pickles_and_keeps_its_own_data():
    y = gaps(Y, 3)
    problem = oc.CurveFitProblem(line, START, X, y, sigma=SIGMA)
    y[:] = 0
    again = pickle.loads(pickle.dumps(problem))
    assert (again.model, again.noise) == (line, "gaussian") and "line" in repr(again)
    assert_allclose(list(oc.solve(again).u.values()), polyfit(Y, np.arange(12) != 3)[0])


def test_one_sigma_for_all_points_serves_other_points_too():
    assert LINE.remake(sigma=0.5).remake(x=X[:3], y=Y[:3]).sigma.tolist() == [0.5] * 3


def test_a_cube_gives_maps():
    cube = Y + np.random.default_rng(1).normal(0, 0.1, (2, 3, 12))
    cube[1, 2, 4], cube[0, 1], noise = np.nan, np.nan, np.arange(1.0, 7).reshape(2, 3)
    data = {"y": cube, "sigma": noise}
    sol = oc.solve_batch(LINE, **data)
    errors = oc.uncertainty(LINE, sol, **data, absolute_sigma=True)
    assert_array_equal(sol.success, [[True, False, True], [True] * 3])
    assert_array_equal(errors.identifiable["slope"], sol.success)
    assert list(sol.u) == list(START) and sol.residual.shape == cube.shape
    for index in zip(*np.nonzero(sol.success), strict=True):
        values, covariance = polyfit(cube[index], np.isfinite(cube[index]), np.full(12, noise[index]))
        assert_allclose(list(sol[index].u.values()), values)
        assert_allclose(errors[index].covariance, covariance)
    assert sol[..., 1].u["slope"].shape == (2,) and sol[sol.success].u["slope"].shape == (5,)
    assert_array_equal(pd.DataFrame(errors.to_dict())["slope stderr"], errors.stderr["slope"].ravel())
    with pytest.raises(IndexError, match="2 by 3"):
        sol[0, 3]


@pytest.mark.slow
def test_maps_of_starts_and_bounds_on_the_host_and_under_jit(x64):
    problem = oc.OptimizationProblem(lambda u, p: jnp.sum((u - p) ** 2), np.zeros(2), np.ones(2))
    targets, limits = np.arange(24.0).reshape(3, 4, 2), np.arange(12.0).reshape(3, 4) * 1.5 + 2
    expected = np.minimum(targets, limits[..., None])
    assert_allclose(oc.solve_batch(problem, u0=-targets, p=targets, ub=limits).u, expected, atol=1e-9)
    sol = jax.jit(lambda p: oc.solve_batch(problem, p=p, ub=limits))(targets)
    assert_allclose(sol.u, expected, atol=1e-9)
    total = oc.uncertainty(problem, sol, p=targets, ub=limits).propagate(jnp.sum)
    beyond = targets - expected
    stderr = np.sqrt(beyond**2 + 0.5) - beyond  # where the objective has risen by a half
    assert_allclose(total, [expected.sum(-1), np.linalg.norm(stderr, axis=-1)], atol=1e-9)


@pytest.mark.slow
def test_an_image_on_grids_and_gaps_under_jit(x64):
    grids = np.meshgrid(np.arange(5.0), np.arange(4.0), sparse=True)
    image = 2 * grids[0] - 3 * grids[1]
    problem = oc.CurveFitProblem(lambda u, x: u[0] * x[0] + u[1] * x[1], [0, 0], grids, image)
    image[1, 1] = np.nan
    assert_allclose(jax.jit(lambda y: oc.solve(problem.remake(y=y)).u)(image), [2, -3])


@given(st.floats(-25, 6), st.integers(1, 10**6))
def test_the_residual_of_a_count_squares_to_its_deviance(exponent, count):
    with jax.enable_x64(True):
        means = count * np.array([10**exponent, 1 + 10**exponent, 1.049, 0.951])
        roots = np.asarray(_signed_root(jnp.asarray(means), jnp.full(4, float(count))))
    assert_allclose(roots**2, 2 * scipy.special.kl_div(count, means), rtol=1e-9, atol=1e-14 * count)
    assert_array_equal(np.sign(roots), np.sign(means - count))


@pytest.mark.compiled
def test_sparse_counts_reach_the_likelihoods_minimum_even_from_a_bound():
    x = np.linspace(0, 10, 30)
    shape = np.exp(-2 * (x - 5) ** 2)
    counts = np.random.default_rng(0).poisson(2 * shape + 0.03, (300, 30))
    problem = oc.CurveFitProblem(
        peak, {"signal": 1.0, "background": 0.0}, x, counts[0], noise="poisson", lb=0
    )
    sol = oc.solve_batch(problem, y=counts)
    mean = sol.u["signal"][:, None] * shape + sol.u["background"][:, None]
    assert sol.success.all()
    assert_allclose(sol.objective, scipy.special.kl_div(counts, mean).sum(1), atol=1e-10)
    slopes = 1 - counts / np.where(counts > 0, mean, 1)
    for name, gradient in (("signal", slopes @ shape), ("background", slopes.sum(1))):
        assert np.all(np.where(sol.u[name] > 0, np.abs(gradient), -gradient) < 1e-3)
    assert 0 < np.mean(sol.u["background"] == 0) < 1


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: LINE.remake(y=Y[:, None], sigma=None), r"shape \(12,\), but y has shape \(12, 1\)"),
        (lambda: LINE.remake(sigma=SIGMA[1:]), r"sigma has shape \(11,\)"),
        (lambda: LINE.remake(sigma=SIGMA * (X > 0)), r"sigma\[0\] is 0.0, but it must be positive"),
        (lambda: LINE.remake(noise="poisson"), "sigma is for Gaussian noise"),
        (lambda: LINE.remake(noise="poisson", sigma=None, y=-Y), "counts cannot be negative"),
        (lambda: LINE.remake(noise="poisson", sigma=None, loss="huber"), "loss='huber' is for Gaussian"),
        (lambda: LINE.remake(noise="Poisson"), "noise must be one of"),
        (lambda: LINE.remake(sigmas=1), "Did you mean 'sigma'"),
        (lambda: LINE.remake(y=[], x=[]), "y is empty"),
        (lambda: LINE.remake(p=Y), "takes no p"),
        (lambda: LINE.remake(model=lambda u, x: np.exp(x)), "(?s)cannot trace `model`.*blackbox"),
        (lambda: oc.solve_batch(LINE, p=Y), "takes no p"),
        (lambda: oc.solve_batch(LINE, y=np.ones((12, 5))), "moveaxis"),
        (lambda: oc.solve_batch(LINE, y=np.ones((2, 3, 12)), lb={"slope": np.ones(6)}), "different lengths"),
        (lambda: oc.solve_batch(oc.OptimizationProblem(jnp.sin, 0.0), y=Y), "y is for a CurveFitProblem"),
    ],
)
def test_refusals(call, message, compiles):
    with compiles(0), pytest.raises((TypeError, ValueError), match=message):
        call()


def test_results_on_the_device_keep_64_bits_through_a_pickle_with_that_mode_off():
    t = np.linspace(0, 4, 9)
    with jax.enable_x64(True):
        start = {"slope": jnp.ones(()), "offset": jnp.ones(())}
        problem = oc.CurveFitProblem(lambda u, t: u["slope"] * t + u["offset"], start, t, np.sqrt(t))
        errors = oc.uncertainty(problem, sol := oc.solve(problem))
    with jax.enable_x64(False):
        loaded = pickle.loads(pickle.dumps((sol, errors)))
    assert list(loaded[0].u) == ["slope", "offset"] and str(loaded[1]) == str(errors)
    for new, old in zip(jax.tree.leaves(loaded), jax.tree.leaves((sol, errors)), strict=True):
        assert isinstance(new, jax.Array) == isinstance(old, jax.Array)
        np.testing.assert_array_equal(new, old, strict=True)
    assert copy.copy(sol).u["slope"] is sol.u["slope"]
    with jax.enable_x64(True):
        placed = jax.device_put(sol, jax.devices()[-1])
        assert copy.deepcopy(placed).u["slope"].committed
