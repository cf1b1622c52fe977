"""`sigma_x`, against ODRPACK, closed forms, and a search over a fine grid."""

import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
from hypothesis import given, settings
from hypothesis import strategies as st
from matplotlib import pyplot
from numpy.testing import assert_allclose
from odrpack import odr_fit

import optcompile as oc
import optcompile.plot

GENERATOR = np.random.default_rng(0)
TRUE_X = np.linspace(0.3, 4, 30)
SIGMA_X = np.linspace(0.05, 0.1, 30)
X = TRUE_X + SIGMA_X * GENERATOR.normal(size=30)
NOISE = 0.05 * GENERATOR.normal(size=(2, 30))
TRUTH = np.array([3, 1.2, 0.5])


def decay(u, x, xp=jnp):
    return u[0] * xp.exp(-u[1] * x) + u[2]


Y = decay(TRUTH, TRUE_X, np) + NOISE[0]
DECAY = oc.CurveFitProblem(decay, 1.1 * TRUTH, X, Y, sigma=0.05, sigma_x=SIGMA_X)


def odrpack(model, x, y, sigma_x=SIGMA_X, **options):
    weights = {"weight_x": sigma_x**-2.0, "weight_y": 0.05**-2}
    return odr_fit(
        lambda x, u: model(u, x), x, y, TRUTH, sstol=1e-14, diff_scheme="central", **weights, **options
    )


def assert_agrees(problem, theirs, rtol=1e-4):
    sol = oc.solve(problem)
    errors = oc.uncertainty(problem, sol, absolute_sigma=True)
    assert sol.success
    assert_allclose(sol.u, theirs.beta, rtol=1e-5)
    assert_allclose(errors.covariance, theirs.cov_beta, rtol=rtol)
    assert_allclose(errors.chi2, theirs.sum_square, rtol=1e-8)
    return errors


def test_a_decay_with_its_scaled_errors_and_its_plot():
    theirs = odrpack(lambda u, x: decay(u, x, np), X, Y)
    assert assert_agrees(DECAY, theirs).names == ["u[0]", "u[1]", "u[2]"]
    errors = oc.uncertainty(DECAY, oc.solve(DECAY))
    assert_allclose(errors.stderr, theirs.sd_beta, rtol=1e-4)
    figure = oc.plot.fit(DECAY, errors, prediction=True)
    assert figure.axes[0].containers[0].has_xerr
    distances = -np.sign(theirs.eps) * np.hypot(theirs.eps / 0.05, theirs.delta / SIGMA_X)
    assert_allclose(figure.axes[1].containers[0][0].get_ydata(), distances, atol=1e-4)
    pyplot.close(figure)


def test_points_that_are_missing_or_exact():
    sigma_x = np.where(np.arange(30) < 5, 0, SIGMA_X)
    problem = DECAY.remake(
        x=np.append(X[:-1], np.nan), sigma_x=np.where(np.arange(30) == 28, np.nan, sigma_x)
    )
    theirs = odrpack(lambda u, x: decay(u, x, np), X[:28], Y[:28], SIGMA_X[:28], fix_x=np.arange(28) < 5)
    assert assert_agrees(problem, theirs).dof == 25


@pytest.mark.parametrize("form", ["rows", "dict"])
def test_two_variables(form):
    def surface(u, x, xp=np):
        return u[0] * xp.exp(-u[1] * x[0]) + u[2] * x[0] * x[1] ** 2

    x = np.array([X, np.cos(5 * TRUE_X) + NOISE[1]])
    y = surface(TRUTH, [TRUE_X, np.cos(5 * TRUE_X)]) + NOISE[0]
    sigma_x = np.array([SIGMA_X, np.full(30, 0.05)])
    if form == "rows":
        problem = DECAY.remake(model=lambda u, x: surface(u, x, jnp), x=x, y=y, sigma_x=sigma_x)
    else:
        problem = DECAY.remake(
            model=lambda u, x: surface(u, [x["t"], x["field"] * x["gain"]], jnp),
            x={"t": x[0], "gain": 1, "field": x[1]},
            y=y,
            sigma_x={"t": SIGMA_X, "field": 0.05},
        )
    assert_agrees(problem, odrpack(surface, x, y, sigma_x))


def test_complex_data_are_two_responses_and_sets_may_differ():
    def response(u, x):
        return u[0] / (u[1] + 1j * x) + u[2]

    def both(u, x):
        return np.array([response(u, x).real, response(u, x).imag])

    y = response(TRUTH, TRUE_X) + NOISE[0] + 1j * NOISE[1]
    problem = DECAY.remake(
        model=lambda u, x: [response(u, own) for own in x],
        x=[X[:8], X[8:]],
        y=[y[:8], y[8:]],
        sigma=0.05,
        sigma_x=[None, SIGMA_X[8:]],
    )
    assert_agrees(problem, odrpack(both, X, np.array([y.real, y.imag]), fix_x=np.arange(30) < 8), rtol=2e-3)


LINE = oc.CurveFitProblem(lambda u, x: u[0] * x + u[1], [1.0, 1.0], X, Y, sigma=1, sigma_x=1)


@settings(max_examples=10)
@given(st.floats(0.01, 100), st.sampled_from([1e-9, 1, 1e9]))
def test_a_line_is_demings_in_any_units(ratio, unit):
    (xx, xy), (_, yy) = np.cov(X, Y)
    slope = (yy - ratio * xx + np.hypot(yy - ratio * xx, 2 * ratio**0.5 * xy)) / (2 * xy)
    sol = oc.solve(LINE.remake(u0=[-0.5, 2 * unit], x=unit * X, y=unit * Y, sigma=ratio**0.5))
    assert sol.success
    assert_allclose(sol.u, [slope, unit * (Y.mean() - slope * X.mean())], rtol=1e-6)


def test_x_far_from_zero_float32_and_data_without_noise():
    expected = oc.solve(DECAY).u
    far = oc.solve(
        DECAY.remake(model=lambda u, x: decay(u, 1e3 * (x - 1.7e9)), x=1.7e9 + X / 1e3, sigma_x=SIGMA_X / 1e3)
    )
    narrow = oc.solve(DECAY.remake(dtype="float32"))
    exact = oc.solve(DECAY.remake(y=decay(TRUTH, X, np)))
    assert far.success and narrow.success and exact.success
    assert_allclose([far.u, narrow.u], [expected] * 2, rtol=2e-3)
    assert_allclose(exact.u, TRUTH, rtol=1e-9)


ROUGH = {
    "corner": lambda u, x, xp: u[0] * xp.abs(x - 2 * u[1]) + u[2],
    "hinge": lambda u, x, xp: 3 * u[0] * xp.maximum(x - 2 * u[1], 0) + u[2],
    "step": lambda u, x, xp: u[0] * xp.tanh(5 * (x - 2 * u[1]) / u[2]),
    "jump": lambda u, x, xp: xp.where(x < 2.4, u[2], u[0] * u[1]),
    "end": lambda u, x, xp: u[0] * xp.sqrt(x - u[1] / 5) + u[2],
}


@pytest.mark.parametrize("name", ROUGH)
def test_each_point_finds_the_nearest_part_of_a_rough_curve(name):
    """So the objective and its gradient are those of a search over a grid, which includes the corners."""
    model = ROUGH[name]
    x = np.linspace(0.1, 0.5, 30) if name == "end" else np.linspace(2.2, 2.6, 30)
    y = np.nan_to_num(model(TRUTH, x.mean() + (x - x.mean()) / 9, np)) + 0.3 * np.cos(np.arange(30)) - 0.2
    y = y - 0.5 if name == "end" else y

    def objective(u):
        special = np.outer([u[1] / 5, 2 * u[1], 2.4 - 1e-12, 2.4], np.ones(30))
        places = np.vstack([x + 0.1 * np.linspace(-6, 6, 40001)[:, None], special])
        with np.errstate(invalid="ignore"):
            return np.nanmin(((model(u, places, np) - y) / 0.1) ** 2 + ((places - x) / 0.1) ** 2, 0).sum() / 2

    ours = oc.derivatives(DECAY.remake(model=lambda u, x: model(u, x, jnp), x=x, y=y, sigma=0.1, sigma_x=0.1))
    assert_allclose(ours.value(TRUTH), objective(TRUTH), rtol=1e-4)
    slopes = [(objective(TRUTH + step) - objective(TRUTH - step)) / 2e-4 for step in 1e-4 * np.eye(3)]
    assert_allclose(ours.grad(TRUTH), slopes, atol=0.02 * np.abs(slopes).max())


ROOT = DECAY.remake(model=lambda u, x: u[0] * jnp.sqrt(x) + u[1], u0=[2.0, 3.0], sigma=0.1, sigma_x=0.05)


@pytest.mark.parametrize("first", [-0.04, 0.0, 0.09])
def test_a_point_below_the_start_of_a_square_root_goes_to_that_start(first):
    x = np.append(first, X[1:])
    y = np.append(0.7, 2 * np.sqrt(TRUE_X[1:]) + 1 + NOISE[0, 1:])
    sol = oc.solve(ROOT.remake(x=x, y=y))
    assert sol.success
    assert_allclose(sol.residual[0], np.hypot((sol.u[1] - 0.7) / 0.1, first / 0.05), rtol=1e-5)


def test_an_exact_x_needs_no_slope():
    x = np.append(0, X[1:])
    problem = ROOT.remake(x=x, y=2 * np.sqrt(x) + 1 + NOISE[0], sigma_x=0)
    assert_allclose(oc.solve(problem).u, np.polyfit(np.sqrt(x), problem.y, 1))


def test_second_derivatives_are_exact():
    ours = oc.derivatives(DECAY)
    assert_allclose(ours.hessian(TRUTH), scipy.optimize.approx_fprime(TRUTH, ours.grad, 1e-7), rtol=1e-5)


def test_bounds_ties_and_a_profile():
    problem = DECAY.remake(tied={"u[2]": lambda u: u[0] / 6}, ub={"u[1]": 1.0})
    sol = oc.solve(problem)
    end = oc.profile(problem, sol, "u[0]", absolute_sigma=True).upper["u[0]"]
    sums = [
        odrpack(
            lambda _, x, size=size: decay([size, 1.0, size / 6], x, np), X, Y, fix_beta=[False, True, True]
        ).sum_square
        for size in (sol.u[0], end)
    ]
    assert_allclose(sums, 2 * sol.objective + np.array([0, 1]), atol=2e-3)


@pytest.mark.slow
def test_a_search_needs_no_start():
    def peak(u, x, xp=jnp):
        return u[0] * xp.exp(-(((x - 500) / 10 - 2 * u[1]) ** 2) / u[2] ** 2)

    x = 500 + 10 * X
    problem = DECAY.remake(model=peak, u0=np.full(3, 90.0), x=x, y=peak(TRUTH, x, np), sigma_x=SIGMA_X)
    assert_allclose(abs(oc.solve(problem, oc.MultiStart(starts=8)).u), TRUTH)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model": lambda u, x: decay(u, x - x.mean())}, "acts point by point"),
        ({"model": lambda u, x: jnp.cumsum(decay(u, x)), "u0": np.zeros(3)}, "acts point by point"),
        ({"model": oc.blackbox(lambda u, x: decay(u, x, np))}, "which a blackbox lacks"),
        ({"sigma": None}, "sigma_x needs sigma too"),
        ({"sigma": None, "noise": "poisson"}, "sigma_x is for Gaussian noise"),
        ({"sigma_x": -SIGMA_X}, r"sigma_x\[0\] is -0.05"),
        ({"sigma_x": SIGMA_X[1:]}, r"sigma_x has shape \(29,\), but x has shape \(30,\)"),
        ({"x": (X, 2.0), "sigma_x": 0.1}, "sigma_x applies to x.1, .* None for the rest"),
        ({"x": None}, "applies to no part of x"),
    ],
)
def test_refusals(changes, message):
    with pytest.raises(ValueError, match=message):
        DECAY.remake(**changes)
