"""Profile intervals and contours."""

import json
import pickle

import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
import scipy.stats
from numpy.testing import assert_allclose

import optcompile as oc
import optcompile.plot

X = np.linspace(0.25, 9.75, 20)
START = {"signal": 4.0, "width": 0.8, "background": 1.0}
RISE = scipy.stats.chi2.ppf(0.6827, 1)
BOUNDS = {"signal": 0, "width": 0.2, "background": 0}


def peak(u, x, xp=jnp):
    return u["signal"] * xp.exp(-0.5 * ((x - 5) / u["width"]) ** 2) + u["background"]


COUNTS = np.random.default_rng(1).poisson(peak(START, X, np) * 2)
PROBLEM = oc.CurveFitProblem(peak, START, X, COUNTS, noise="poisson", lb=BOUNDS)


def ends(intervals, name):
    return np.array([intervals.lower[name], intervals.upper[name]])


@pytest.mark.compiled
def test_counts_have_iminuits_errors_intervals_and_contours():
    iminuit = pytest.importorskip("iminuit")
    cost = pytest.importorskip("iminuit.cost")
    minuit = iminuit.Minuit(
        lambda *u: cost.poisson_chi2(COUNTS, peak(dict(zip(START, u, strict=True)), X, np)),
        *START.values(),
        name=list(START),
    )
    minuit.tol, minuit.strategy = 1e-5, 2
    minuit.migrad().hesse().minos()
    sol = oc.solve(PROBLEM)
    intervals = oc.profile(PROBLEM, sol)
    assert intervals.names == list(START) and not intervals.found_lower
    assert_allclose([intervals.errors.chi2, *sol.u.values()], [minuit.fval, *minuit.values], rtol=1e-4)
    assert_allclose(list(intervals.errors.stderr.values()), minuit.errors, rtol=2e-3)
    for name, theirs in minuit.merrors.items():
        assert_allclose(ends(intervals, name) - sol.u[name], [theirs.lower, theirs.upper], rtol=2e-3)
        assert intervals.converged[name] and intervals.at_bound[name] == (False, False)

    ours, theirs = (
        intervals.contour("signal", "width", points=400),
        minuit.mncontour("signal", "width", cl=0.6827, size=30),
    )
    distances = np.linalg.norm((ours[:, None] - theirs) / np.ptp(ours, axis=0), axis=-1)
    assert distances.min(0).max() < 0.01 and distances.min(1).max() < 0.15
    values, rise = intervals.curve("width", 9)
    assert_allclose(
        rise, minuit.mnprofile("width", grid=values, subtract_min=False)[1] - minuit.fval, atol=1e-3
    )
    again = pickle.loads(pickle.dumps(intervals))
    assert json.dumps(again.to_dict()) == json.dumps(intervals.to_dict()) and repr(again) == repr(intervals)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The profile met a lower minimum")
@pytest.mark.compiled
def test_the_interval_covers_the_truth_in_low_count_experiments():
    truth = START | {"background": 0.5}
    counts = np.random.default_rng(0).poisson(peak(truth, X, np), (40, 50, X.size))
    fits = oc.solve_batch(PROBLEM, y=counts)
    intervals = oc.profile(PROBLEM, fits, ["signal", "background"], y=counts)
    for name in intervals.names:
        lower, upper = ends(intervals, name)
        assert lower.shape == (40, 50) and intervals.converged[name].mean() > 0.99
        assert np.mean((lower < truth[name]) & (truth[name] < upper)) == pytest.approx(0.68, abs=0.04)


@pytest.mark.slow
def test_least_squares_has_lmfits_intervals():
    lmfit = pytest.importorskip("lmfit")
    y = peak(START, X, np) + np.random.default_rng(0).normal(0, 0.5, X.size)
    minimizer = lmfit.Minimizer(lambda u: peak(u.valuesdict(), X, np) - y, lmfit.create_params(**START))
    theirs = lmfit.conf_interval(minimizer, minimizer.minimize(), sigmas=[0.95])
    problem = oc.CurveFitProblem(peak, START, X, y)
    intervals = oc.profile(problem, oc.solve(problem), level=0.95)
    for name, (lower, _, upper) in theirs.items():
        assert_allclose(ends(intervals, name), [lower[1], upper[1]], rtol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("count", [0, 1, 7])
def test_one_count_has_its_closed_form_which_is_one_sided_at_the_bound(count):
    problem = oc.CurveFitProblem(lambda u, x: u[0] + 1.5, [1.0], None, [count], noise="poisson", lb=0)
    intervals, best = oc.profile(problem, oc.solve(problem), "u[0]"), max(count, 1.5)

    def excess(signal):
        return 2 * (signal + 1.5 - best - count * np.log((signal + 1.5) / best)) - RISE

    lower = 0 if count < 2 else scipy.optimize.brentq(excess, 0, best - 1.5)
    assert_allclose(
        ends(intervals, "u[0]"), [lower, scipy.optimize.brentq(excess, best - 1.5, 99)], rtol=1e-4
    )
    assert intervals.at_bound["u[0]"] == (count < 2, False)
    assert ("lower end at a bound" in str(intervals)) == (count < 2)


@pytest.mark.slow
def test_a_curved_valley_that_is_maximised_with_an_open_side_and_an_edge():
    def log_likelihood(u):
        valley = u["a"] ** 2 + ((u["b"] - 4 * u["a"] ** 2) / 0.1) ** 2
        return (
            -valley
            - jnp.where(u["c"] < 0, 1, 0.5) * u["c"] ** 2 / (1 + jnp.maximum(u["c"], 0) ** 2)
            - 0 * jnp.sqrt(u["d"] + 0.5)
            - u["d"] ** 2
        )

    problem = oc.OptimizationProblem(log_likelihood, dict.fromkeys("abcd", 0.1), sense="max")
    intervals = oc.profile(problem, oc.solve(problem), errordef=1)
    assert_allclose([ends(intervals, x) for x in "acd"], [[-1, 1], [-1, np.inf], [-0.5, 1]], atol=1e-3)
    assert intervals.at_bound["d"] == (True, False) and "open" in str(intervals)
    a, b = intervals.contour("a", "b").T
    assert_allclose(a**2 + ((b - 4 * a**2) / 0.1) ** 2, scipy.stats.chi2.ppf(0.6827, 2), rtol=1e-3)
    with pytest.raises(ValueError, match="no limit to c"):
        intervals.contour("c", "a")


def test_a_contour_whose_fits_fail_is_refused():
    problem = oc.OptimizationProblem(lambda u: jnp.sum(u**2) + jnp.cosh(u[2] - u[0] * u[1]), np.zeros(3))
    intervals = oc.profile(problem, oc.solve(problem), "u[0]", solver=oc.GradientDescent(0.01), maxiters=1)
    with pytest.raises(ValueError, match="did not converge"):
        intervals.contour("u[0]", "u[1]", points=6)


@pytest.mark.slow
def test_a_lower_minimum_is_reported():
    problem = oc.OptimizationProblem(lambda u: 0.2 * (u**2 - 1) ** 2 + 0.1 * u, 1.0)
    sol = oc.solve(problem)
    with pytest.warns(UserWarning, match="lower minimum"):
        intervals = oc.profile(problem, sol)
    assert sol.u > 0 and intervals.found_lower and "lower minimum" in str(intervals)
    assert np.isnan(ends(intervals, "u")).all()
    assert optcompile.plot.profile(intervals).axes
    assert oc.solve(problem.remake(u0=intervals.best)).objective < sol.objective - 0.1


@pytest.mark.slow
def test_what_is_tied_or_derived_has_the_interval_of_its_own_parametrisation():
    tied = PROBLEM.remake(u0=START | {"twice": 0.0}, tied={"twice": lambda u: 2 * u["width"]})
    derived = {"area": lambda u: u["signal"] * u["width"]}
    intervals = oc.profile(tied, oc.solve(tied), ["twice", "width", "area"], derived=derived)
    assert_allclose(ends(intervals, "twice"), 2 * ends(intervals, "width"), rtol=1e-4)
    by_area = PROBLEM.remake(model=lambda u, x: peak(u | {"signal": u["signal"] / u["width"]}, x))
    assert_allclose(
        ends(intervals, "area"), ends(oc.profile(by_area, oc.solve(by_area), "signal"), "signal"), rtol=1e-4
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"names": "widht"}, "names has 'widht', which is not in u0"),
        ({"names": [0]}, "names must list names"),
        ({"names": []}, "nothing to profile"),
        ({"level": 68}, "level must be above 0 and below 1"),
        ({"levels": 0.9}, "Did you mean 'level'"),
        ({"y": COUNTS}, "y is for a batch"),
        ({"errordef": 1}, "for a general objective"),
    ],
)
def test_refusals(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        oc.profile(PROBLEM, oc.solve(PROBLEM), **arguments)


def test_every_end_is_at_the_level_however_many_rounds_it_takes():
    t = np.linspace(0.5, 5, 8)
    y = np.exp(-1.5 * t) + np.random.default_rng(0).normal(0, 0.15, (100, 8))
    problem = oc.CurveFitProblem(lambda u, t: jnp.exp(-u["rate"] * t), {"rate": 1.0}, t, y[0], sigma=0.15)
    fits = oc.solve_batch(problem, y=y)
    intervals = oc.profile(problem, fits, y=y, absolute_sigma=True, level=0.95)
    for end in ends(intervals, "rate"):
        closed = np.isfinite(end) & fits.success
        rise = (((np.exp(-end[:, None] * t) - y) / 0.15) ** 2).sum(1) - 2 * fits.objective
        assert closed.sum() > 80
        assert_allclose(rise[closed], scipy.stats.chi2.ppf(0.95, 1), rtol=1e-3)


@pytest.mark.compiled
def test_a_background_that_empty_bins_press_onto_zero_inflates_no_error():
    counts = np.random.default_rng(2).poisson(
        peak(START | {"signal": 20, "background": 0}, X, np), (300, len(X))
    )
    fits = oc.solve_batch(PROBLEM, y=counts)
    errors, intervals = oc.uncertainty(PROBLEM, fits, y=counts), oc.profile(PROBLEM, fits, y=counts)
    pressed = errors.at_bound["background"]
    assert pressed.sum() > 200
    for name in ("signal", "width"):
        assert_allclose(np.median(errors.stderr[name][pressed]), fits.u[name][pressed].std(), rtol=0.15)
    ratios = errors.stderr["background"][pressed] / intervals.upper["background"][pressed]
    assert_allclose(np.median(ratios), 1, atol=0.05)


def test_a_fit_to_other_data_is_not_passed_off():
    sol = oc.solve(PROBLEM.remake(y=COUNTS + 3))
    with pytest.raises(ValueError, match="give the problem that fit's data"):
        oc.profile(PROBLEM, sol)


@pytest.mark.compiled
@pytest.mark.slow
def test_a_first_step_that_overshoots_is_taken_back():
    """The ends are from SciPy's `leastsq`, continued in steps of 4% of the amplitude."""

    def two_decays(u, t, xp=jnp):
        return u[0] * xp.exp(-t / u[1]) + u[2] * xp.exp(-t / u[3])

    t, truth = np.linspace(0.2, 12, 80), np.array([4, 2.5, -6, 9])
    noise = [np.random.default_rng(seed).normal(0, sigma, t.size) for seed, sigma in [(5, 0.2), (41, 0.34)]]
    y = two_decays(truth, t, np) + np.array(noise)
    problem = oc.CurveFitProblem(two_decays, truth, t, y[0], ub=[100, np.inf, np.inf, np.inf])
    intervals = oc.profile(problem, oc.solve_batch(problem, y=y), "u[0]", y=y, level=0.95)
    assert_allclose(intervals.lower["u[0]"], [3.270, 2.1252], rtol=1e-3)


@pytest.mark.parametrize(("flattening", "shift"), [(0.9, 0), (0, 10)], ids=["lower", "elsewhere"])
def test_a_valley_beyond_a_ridge_is_not_taken_for_the_solutions(flattening, shift):
    def beyond(x):
        return (1 + jnp.tanh(30 * (x - 0.6))) / 2

    def floor(x):
        return x**2 / 2 * (1 - flattening * beyond(x)) + 3 * jnp.exp(-(((x - 0.6) / 0.12) ** 2))

    problem = oc.OptimizationProblem(lambda u: floor(u[0]) + (u[1] - shift * beyond(u[0])) ** 2, np.zeros(2))
    intervals = oc.profile(problem, oc.solve(problem), "u[0]")
    upper = scipy.optimize.brentq(lambda x: floor(x) - RISE / 2, 0, 0.6, xtol=1e-6)
    assert_allclose(ends(intervals, "u[0]"), [-1, upper], rtol=1e-3)
    assert intervals.converged["u[0]"]


def test_a_winding_valley_is_followed_to_its_end():
    problem = oc.OptimizationProblem(
        lambda u: u[0] ** 2 / 2 + (u[1] - 300 * u[0] ** 2 * jnp.sin(9e3 * u[0])) ** 2,
        np.zeros(2),
        lb=[0, -np.inf],
    )
    assert_allclose(ends(oc.profile(problem, oc.solve(problem), "u[0]"), "u[0]"), [0, 1], rtol=1e-3)


def test_an_open_end_in_single_precision_is_not_closed_by_rounding():
    def residual(u):
        return jnp.stack([jnp.tanh(u[0]) / 2, 300 * ((u[0] * 1.1 + 0.3) + u[1]) - 1])

    problem = oc.LeastSquaresProblem(residual, np.zeros(2, np.float32), lb=[0, -np.inf])
    assert oc.profile(problem, oc.solve(problem), "u[0]", absolute_sigma=True).upper["u[0]"] == np.inf


def test_a_profile_that_jumps_below_the_level_goes_on():
    problem = oc.OptimizationProblem(lambda u: u**2 / 2 + jnp.where(u > 0.2, 0.3, 0), 0.0)
    intervals = oc.profile(problem, oc.solve(problem))
    assert_allclose(list(intervals.upper.values()), np.sqrt(RISE - 0.6), rtol=1e-3)
