"""Fits from ones: by `MultiStart`, and by the search that follows the default solver."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize

import optcompile as oc
from optcompile import ReturnCode
from optcompile.core import Objective
from optcompile.problem import instance_of
from optcompile.scipy import curve_fit
from optcompile.solvers.multistart.candidates import Stream
from optcompile.solvers.multistart.screening import Screening
from optcompile.xla.functions import Compiled

X = np.linspace(400, 700, 60)
TRUTH = {"height": 800.0, "centre": 520.0, "width": 14.0, "floor": 30.0}
ONES = dict.fromkeys(TRUTH, 1.0)
FEW = oc.MultiStart(starts=8)


def peak(u, x, xp=jnp):
    return u["height"] * xp.exp(-0.5 * ((x - u["centre"]) / u["width"]) ** 2) + u["floor"]


def positional(x, *u, xp=np):
    return peak(dict(zip(TRUTH, u, strict=True)), x, xp)


Y = peak(TRUTH, X, np) + np.random.default_rng(0).normal(0, 8, X.size)
BEST, COVARIANCE = optimize.curve_fit(positional, X, Y, list(TRUTH.values()))
PROBLEM = oc.CurveFitProblem(peak, ONES, X, Y)


@pytest.fixture
def short(monkeypatch):
    """The default's search has fewer starts, which an interpreted test feels."""
    monkeypatch.setattr("optcompile.recovery.search._USUAL", FEW)


def values(sol):
    return list(sol.u.values())


# Variable projection


@pytest.mark.parametrize(
    ("model", "options", "linear"),
    [
        (lambda u, x: u[0] * jnp.exp(-(((x - u[1]) / u[2]) ** 2)) + u[3], {}, [0, 3]),
        (
            lambda u, x: u[0] * jnp.exp(-(((x - u[1]) / u[2]) ** 2)) + u[3],
            {"noise": "poisson", "lb": 0},
            [0, 3],
        ),
        (lambda u, x: u[0] * u[1] * x + u[2] + 0 * u[3], {"loss": "cauchy"}, [0, 2]),
        (lambda u, x: (u[0] + u[1] * x) / (1 + u[2] * x) + u[3] * x**2, {"fixed": "[3]"}, [0, 1]),
        (lambda u, x: u[0] * jnp.log(x - u[1]) + u[2] * jnp.sqrt(u[3] + x), {}, [0, 2]),
    ],
)
def test_the_jointly_linear_unknowns_are_found(model, options, linear):
    instance = instance_of(oc.CurveFitProblem(model, np.ones(4), X, Y.round(), **options))
    picker = Screening(is_fit=True, x=(0,), projects=True, candidates=1)

    def survey(objective: Objective, u):
        return picker.survey(objective.as_vector(), u[0], Stream.of(0))

    found = Compiled(instance, survey, picker.needs, "never")(instance.inputs.u0)
    assert np.flatnonzero(found).tolist() == linear


@pytest.mark.parametrize(
    "problem",
    [
        lambda: PROBLEM.remake(lb=0, y=np.where(X[7] == X, np.nan, Y), x=np.where(X[9] == X, np.nan, X)),
        lambda: PROBLEM.remake(y=Y.round(), noise="poisson", lb=0),
        lambda: PROBLEM.remake(u0=ONES | {"area": 1.0}, tied={"area": lambda u: u["height"] * u["width"]}),
        lambda: PROBLEM.remake(dtype=np.float32),
        lambda: oc.LeastSquaresProblem(lambda u: peak(u, X) - Y, ONES),
    ],
    ids=["gaps", "counts", "tied", "float32", "by hand"],
)
def test_a_peak_from_ones(problem):
    problem = problem()
    sol = oc.solve(problem, FEW)
    near = oc.solve(problem.remake(u0=problem.u0 | TRUTH), oc.LevenbergMarquardt())
    assert sol.success
    assert_allclose(np.abs(values(sol)), values(near), rtol=1e-3)
    assert_allclose([x[0] for x in sol.minima.u.values()], values(sol))


def two_peaks(u, x, xp=jnp):
    return sum(u[i] * xp.exp(-0.5 * ((x - u[i + 1]) / u[i + 2]) ** 2) for i in (0, 3)) + u[6]


@pytest.mark.slow
@pytest.mark.compiled
@given(st.floats(-6, 6), st.floats(-9, 9), st.floats(0, 30), st.integers(0, 2**16))
@settings(max_examples=20)
def test_two_peaks_in_any_units_and_their_twins_count_once(x_decades, y_decades, offset, seed):
    rng = np.random.default_rng(seed)
    across, up = 10**x_decades, 10**y_decades
    x = (offset + np.linspace(0, 1, 80)) * across
    truth = rng.uniform([1, 0.15, 0.03, 1, 0.6, 0.03, 0], [3, 0.4, 0.06, 3, 0.85, 0.06, 1])
    truth = (truth + offset * np.array([0, 1, 0, 0, 1, 0, 0])) * [up, across, across, up, across, across, up]
    y = two_peaks(truth, x, np) + rng.normal(0, 0.02 * up, x.size)
    sol = oc.solve(oc.CurveFitProblem(two_peaks, np.ones(7), x, y), oc.MultiStart(seed=seed))
    least = optimize.least_squares(
        lambda u: (two_peaks(u * truth, x, np) - y) / up, np.ones(7), x_scale="jac"
    ).cost
    assert sol.success and sol.objective / up**2 == pytest.approx(least, rel=1e-5)
    assert np.all(sol.minima.objective[1:] > 1.01 * sol.objective)


# With no solver named


@pytest.mark.slow
def test_a_plateau_leads_to_a_search():
    assert "plateau" in oc.solve(PROBLEM, oc.LevenbergMarquardt()).message
    seen = []
    sol = oc.solve(PROBLEM, history=True, callback=lambda info: seen.append(info.iteration))
    assert sol.success and "on a plateau, so this is the best result of a search from 64" in sol.message
    assert_allclose(values(sol), BEST, rtol=1e-5)  # with the sign of the width that the start has
    assert_allclose(oc.uncertainty(PROBLEM, sol).covariance, COVARIANCE, rtol=1e-3, atol=1e-4)
    assert seen == list(range(1, sol.stats.iterations + 1)) and len(sol.history.objective) == len(seen) + 1
    assert sol.history.objective[-1] == sol.objective

    plain = oc.solve(PROBLEM.remake(u0=TRUTH), history=True)
    assert "search" not in plain.message and plain.minima is None and plain.stats.fevals < 10
    assert jax.tree.structure(plain) == jax.tree.structure(sol)
    loaded = pickle.loads(pickle.dumps(sol))
    assert loaded.message == sol.message and loaded.minima.objective[0] == sol.objective


NEAR = np.linspace(0, 100, 60)  # so that a peak at one does touch the data
NEAR_BEST = [BEST[0], (BEST[1] - 400) / 3, BEST[2] / 3, BEST[3]]


@pytest.mark.parametrize("order", [np.arange(60), np.random.default_rng(0).permutation(60)])
def test_a_poor_minimum_from_ones_leads_to_a_search(short, order):
    problem = PROBLEM.remake(x=NEAR[order], y=Y[order])
    poor = oc.solve(problem, oc.LevenbergMarquardt())
    sol = oc.solve(problem)
    assert poor.success and poor.objective > 100 * sol.objective and "with a pattern" in sol.message
    assert_allclose(np.abs(values(sol)), NEAR_BEST, rtol=1e-5)
    assert "search" not in oc.solve(problem.remake(u0=poor.u)).message


@pytest.mark.parametrize(("noise", "wiggle"), [(0, 0), (0.5, 0), (0, 0.01)])
def test_a_good_fit_from_ones_needs_no_search(noise, wiggle):
    x = NEAR / 20
    y = 3 * np.exp(-x / 2) + wiggle * np.sin(3 * x) + np.random.default_rng(0).normal(0, noise, x.size)
    sol = oc.solve(oc.CurveFitProblem(lambda u, x: u[0] * jnp.exp(-x / u[1]), [1, 1], x, y))
    assert sol.success and "search" not in sol.message


def test_an_overflow_at_ones_leads_to_a_search_and_a_faulty_model_is_still_named(short):
    x = 10 * NEAR
    problem = oc.CurveFitProblem(lambda u, x: u[0] * jnp.exp(u[1] * x), [1, 1], x, 5 * np.exp(-x / 100))
    assert_allclose(oc.solve(problem).u, [5, -0.01])
    sol = oc.solve(problem.remake(model=lambda u, x: u[0] * jnp.sin(u[1] * x) / x))
    assert sol.retcode is ReturnCode.InitialFailure and "NaN came from a division" in sol.message


@pytest.mark.parametrize("noise", [0, 0.1])
def test_a_redundant_fit_keeps_its_result(short, noise):
    problem = oc.CurveFitProblem(lambda u, x: u[0] * u[1] * x, [1, 1], X, 6 * X + noise * np.sin(X))
    sol = oc.solve(problem)
    assert sol.success and "do not determine" in sol.message and "found nothing better" in sol.message
    assert_array_equal(sol.u, oc.solve(problem, oc.LevenbergMarquardt()).u)


def test_a_linear_fit_needs_no_search():
    sol = oc.solve(oc.CurveFitProblem(lambda u, x: (u[0] + u[1]) * x, [1, 1], X, Y))
    assert sol.success and "do not determine" in sol.message and "search" not in sol.message


def test_a_root_is_searched_for(short):
    problem = oc.NonlinearProblem(lambda u, p: u * ((u - 2) ** 2 + 0.1) + p, 3.0, 1.0)
    assert not oc.solve(problem, oc.LevenbergMarquardt()).success
    sol = oc.solve(problem)
    assert sol.success and sol.u == pytest.approx(np.roots([1, -4, 4.1, 1]).real.min())
    assert sol.message.startswith("Converged to a root. From u0 the solve ended at no root")
    none = oc.solve(oc.NonlinearProblem(lambda u: jnp.exp(-(u**2)) * (u**2 + u + 0.5), -0.4))
    assert not none.success and none.residual > 0
    assert "search" not in oc.solve(oc.NonlinearProblem(lambda u: u.sum() - 1, [3, 4])).message


def test_the_limits_cover_the_search_too(short):
    first = oc.solve(PROBLEM, oc.LevenbergMarquardt()).stats.iterations
    assert "search" not in oc.solve(PROBLEM, maxiters=first).message
    sol = oc.solve(PROBLEM, maxiters=first + 60)
    assert sol.stats.iterations == first + 60 and "cut short by maxiters" in sol.message
    assert sol.success and sol.u["centre"] == pytest.approx(BEST[1])
    sol = oc.solve(PROBLEM, callback=lambda info: info.iteration > first + 3)
    assert "cut short by the callback" in sol.message


@pytest.mark.parametrize("kind", [KeyboardInterrupt, ValueError])
def test_what_a_callback_raises_in_the_search_has_the_best_so_far(short, kind):
    def callback(info):
        if abs(info.u["centre"] - BEST[1]) < 0.1:
            raise kind

    with pytest.raises(kind) as caught:
        oc.solve(PROBLEM, callback=callback)
    assert abs(caught.value.solution.u["centre"] - BEST[1]) < 0.1


def test_a_black_box_gets_a_short_search_in_which_it_may_raise():
    calls = []

    def simulator(u, x):
        if len(calls) > limit:
            raise OverflowError("too wild")
        calls.append(u)
        return peak(u, x, np)

    limit = np.inf
    problem = PROBLEM.remake(model=oc.blackbox(simulator))
    oc.solve(problem, oc.LevenbergMarquardt())
    first = len(calls)
    sol = oc.solve(problem)
    assert sol.success and "a search from 8 starts" in sol.message and len(calls) < 2 * first + 3000
    assert_allclose(np.abs(values(sol)), BEST, rtol=1e-4)

    limit = len(calls) + first + 20
    sol = oc.solve(problem)
    assert sol.retcode is ReturnCode.Stalled and "cut short by OverflowError: too wild" in sol.message


@pytest.mark.filterwarnings("ignore:Covariance")
def test_curve_fit_searches_only_without_p0(short):
    def model(x, height, centre, width, floor):
        return positional(x, height, centre, width, floor, xp=jnp)

    popt, pcov, _, message, _ = curve_fit(model, X, Y, full_output=True)
    assert_allclose(np.abs(popt), BEST, rtol=1e-5)
    assert_allclose(np.abs(pcov), np.abs(COVARIANCE), rtol=1e-3, atol=1e-4)
    assert "a search from" in message
    assert_allclose(np.abs(curve_fit(model, NEAR, Y)[0]), NEAR_BEST, rtol=1e-5)
    with pytest.raises(RuntimeError, match="plateau"):
        curve_fit(model, X, Y, np.ones(4))
