"""Reports and plots that could mislead."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from matplotlib import pyplot
from numpy.testing import assert_allclose

import optcompile as oc
import optcompile.plot
from optcompile.problems import lynx_hare, simulate

X = np.linspace(0, 100, 2001)
RESPONSE = np.exp(-np.arange(60) / 15)


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    pyplot.close("all")


def narrow(u, x):
    return u * jnp.exp(-0.5 * ((x - 50.1) / 0.08) ** 2)


def convolved(u, x):
    return jnp.convolve(u * jnp.exp(-((x - 30) ** 2)), RESPONSE)[: len(x)]


def templated(u, x):
    return u * np.sin(X) + 0 * x


def drawn(figure):
    return {line.get_label(): line.get_xydata().T for line in figure.axes[0].lines}


def legend(figure):
    return [text.get_text() for text in figure.axes[0].get_legend().get_texts()]


@pytest.fixture(scope="module")
def mean():
    problem = oc.CurveFitProblem(
        lambda u, x: u, 1.0, np.arange(6.0), [1, 2, 3, 2, 99, np.nan], mask=np.arange(6) != 4
    )
    return problem, oc.solve(problem)


@pytest.mark.parametrize("model", [narrow, convolved, templated])
def test_the_curve_passes_through_the_fitted_values(model, mean):
    y = np.asarray(model(2.0, X))
    x, curve = drawn(optcompile.plot.fit(model, X, y, mean[1]))["fit"]
    assert_allclose(np.interp(X, x, curve), y, atol=1e-3 * y.max())


def test_points_left_out_and_failed_fits_are_marked(mean):
    problem, sol = mean
    errors = oc.uncertainty(problem, sol)
    masked = np.ma.masked_greater(problem.y, 50)
    for arguments in ((problem,), (problem.model, problem.x, masked)):
        figure = optcompile.plot.fit(*arguments, errors)
        assert drawn(figure)["2 left out"][0].tolist() == [4] and "95% confidence" in legend(figure)
        assert figure.axes[0].containers[0][0].get_xdata().tolist() == [0, 1, 2, 3]
    failed = oc.uncertainty(problem, oc.solve(problem, maxiters=0))
    assert set(legend(optcompile.plot.fit(problem, failed))) == {"data", "fit, not converged", "2 left out"}


def test_components_and_the_prediction_band(mean):
    problem, sol = mean
    half = {"half": lambda u, x: u / 2}
    figure = optcompile.plot.fit(problem, oc.uncertainty(problem, sol), components=half, prediction=True)
    (band,) = (x for x in figure.axes[0].collections if "prediction" in x.get_label())
    reach = 3.182446 * np.sqrt(2 / 3 * (1 + 1 / 4))  # Student's quantile, for the mean of four
    assert_allclose(np.unique(band.get_paths()[0].vertices[:, 1].round(8)), [2 - reach, 2 + reach], rtol=1e-6)
    assert_allclose(drawn(figure)["half"][1], 1)


@pytest.mark.slow
def test_an_image_has_three_panels():
    grids = np.meshgrid(np.arange(5.0), np.arange(4.0))
    problem = oc.CurveFitProblem(lambda u, x: u * x[0] * x[1], 1.0, grids, 2 * grids[0] * grids[1])
    figure = optcompile.plot.fit(problem, oc.solve(problem))
    assert_allclose(
        [x.images[0].get_array() for x in figure.axes[:3]], [problem.y, problem.y, 0 * problem.y], atol=1e-9
    )


def test_many_names_are_printed_in_the_users_order_with_what_was_assumed_and_cut():
    names = list("zyxwvutsr")

    def chi2(u):
        vector = jnp.stack(list(u.values())) - np.arange(9)
        return jnp.sum((vector - vector.mean()) ** 2) + vector.mean() ** 2 / 100

    problem = oc.OptimizationProblem(chi2, dict.fromkeys(names, 1.0))
    sol = oc.solve(problem)
    rows = [line.split() for line in str(sol).splitlines()[1:10]]
    assert [(name, round(float(x), 4)) for name, x in rows] == [(f"u.{x}", i) for i, x in enumerate(names)]
    report = str(oc.uncertainty(problem, sol))
    assert [line.split()[0] for line in report.splitlines()[3:12]] == names
    assert "errordef=0.5" in report and "pass errordef=1" in report and "and 26 more" in report
    assert "errordef=1, as for a chi-squared" in str(oc.uncertainty(problem, sol, errordef=1))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["gaussian", "poisson", "objective"])
def test_a_signal_of_zero_does_not_shrink_the_backgrounds_error(kind):
    x = np.linspace(0, 10, 41)
    y = np.round(20 - 3 * np.exp(-((x - 5.3) ** 2)) + np.cos(7 * x))

    def model(u, x):
        return u["signal"] * jnp.exp(-0.5 * ((x - u["centre"]) / u["width"]) ** 2) + u["background"]

    start = {"signal": 0.0, "centre": 5.0, "width": 1.0, "background": y.mean()}
    if kind == "objective":
        problem = oc.OptimizationProblem(
            lambda u: jnp.sum((model(u, x) - y) ** 2) / 2, start, lb={"signal": 0}
        )
    else:
        problem = oc.CurveFitProblem(model, start, x, y, noise=kind, lb={"signal": 0})
    sol = oc.solve(problem, None if kind == "objective" else oc.LevenbergMarquardt())
    errors = oc.uncertainty(problem, sol)
    held = oc.uncertainty(problem.remake(u0=sol.u, fixed=["centre", "width"]), sol)
    assert errors.at_bound["signal"] and not errors.identifiable["centre"]
    assert np.inf > errors.stderr["background"] >= held.stderr["background"] * (1 - 1e-9)


@pytest.mark.slow
@pytest.mark.compiled
def test_a_loose_integration_still_has_errors():
    diffrax = pytest.importorskip("diffrax")
    truth, years = lynx_hare().solution, np.arange(21.0)

    def rates(_, z, u):
        return jnp.stack([(u[0] - u[1] * z[1]) * z[0], (u[3] * z[0] - u[2]) * z[1]])

    def half_chi2(u, y):
        control, save = diffrax.PIDController(rtol=1e-3, atol=1e-6), diffrax.SaveAt(ts=years)
        options = {"saveat": save, "stepsize_controller": control, "throw": False}
        z = diffrax.diffeqsolve(diffrax.ODETerm(rates), diffrax.Tsit5(), 0, 20, 0.1, u[4:], u, **options).ys
        return jnp.sum(((jnp.log(z) - y) / 0.03) ** 2) / 2

    with jax.enable_x64(True):
        exact, jacobian = np.log(simulate(truth)), jax.jacfwd(lambda u: jnp.log(simulate(u)).ravel())(truth)
    expected = 0.03 * np.sqrt(np.linalg.inv(np.asarray(jacobian).T @ np.asarray(jacobian)).diagonal())
    problem = oc.OptimizationProblem(half_chi2, truth, exact)
    for noise in np.random.default_rng(0).normal(0, 0.03, (6, 21, 2)):
        sol = oc.solve(noisy := problem.remake(p=exact + noise))
        errors = oc.uncertainty(noisy, sol)
        assert_allclose(errors.stderr, expected, rtol=0.5)
        assert sol.success or "did not converge" in str(errors)


def test_a_gap_leaves_the_layout_alone_and_other_data_are_refused(recwarn):
    y = narrow(3.0, X) + 0.01 * np.cos(X)
    problem = oc.CurveFitProblem(narrow, 1.0, X, np.where(X[7] == X, np.nan, y))
    errors = oc.uncertainty(problem, oc.solve(problem))
    figure = optcompile.plot.fit(problem, errors, prediction=True)
    figure.draw_without_rendering()
    assert figure.axes[0].get_position().height > 0.6 and not recwarn
    with pytest.raises(ValueError, match="do not reproduce"):
        optcompile.plot.fit(problem.remake(y=2 * y), errors)


def polynomial(u, x):
    return jnp.polyval(u, x)


def with_outliers(degree, loss):
    """A fit to a parabola with noise of 0.1, in which every twentieth point is wild and one is missing."""
    x = np.linspace(-1, 1, 400)
    y = 0.3 * x**2 + np.random.default_rng(0).normal(0, 0.1, x.size)
    y[::20] += 30 * (-1) ** np.arange(20)
    y[7] = np.nan
    return oc.CurveFitProblem(polynomial, np.zeros(degree + 1), x, y, sigma=0.1, loss=loss)


@pytest.mark.parametrize("loss", ["soft_l1", "cauchy"])
def test_chi2_is_the_sum_of_squares_under_a_robust_loss_and_has_no_pvalue(loss):
    problem = with_outliers(2, loss)
    sol = oc.solve(problem)
    chi2 = np.nansum(((np.polyval(sol.u, problem.x) - problem.y) / 0.1) ** 2)
    for absolute_sigma in (False, True):
        errors = oc.uncertainty(problem, sol, absolute_sigma=absolute_sigma)
        assert_allclose([errors.chi2, errors.redchi], [chi2, chi2 / 396])
        assert errors.pvalue is None and "p =" not in str(errors)
        assert f"chi2 {chi2:.6g} with 396" in str(errors) and "robust" in str(errors)
    assert_allclose([errors.aic, errors.bic], 2 * sol.objective + 3 * np.array([2, np.log(399)]))


def test_outliers_decide_neither_the_criteria_nor_the_prediction_band():
    problems = [with_outliers(degree, "cauchy") for degree in (1, 2)]
    line, parabola = (oc.uncertainty(problem, oc.solve(problem)) for problem in problems)
    assert parabola.aic < line.aic - 20 and parabola.bic < line.bic - 20
    band = optcompile.plot.fit(problems[1], parabola, prediction=True).axes[0].collections[-1]
    x, edge = band.get_paths()[0].vertices.T
    assert_allclose(np.abs(edge - np.polyval(parabola.values, x)), 1.96 * 0.1, rtol=0.15)


@pytest.mark.parametrize("options", [{}, {"loss": "soft_l1"}, {"noise": "poisson"}], ids=str)
def test_only_a_fits_own_data_give_errors_or_a_plot(options):
    x = np.arange(1.0, 9.0)
    counts = np.array([[3, 1, 4, 1, 5, 9, 2, 6], [3, 1, 4, 1, 5, 9, 2, 7]], float)
    problem = oc.CurveFitProblem(lambda u, x: u * x, 1.0, x, counts[0], **options)
    own = problem.remake(y=counts[1])
    sol = oc.solve(own)
    for call in (oc.uncertainty, oc.profile, optcompile.plot.fit):
        with pytest.raises(ValueError, match=r"do not reproduce sol.objective.*problem.remake\(y="):
            call(problem, sol)
    assert np.isfinite(oc.uncertainty(own, sol).stderr)


def test_other_data_give_nan_under_a_transformation(x64):
    problem = oc.CurveFitProblem(lambda u, x: u, 1.0, None, [1.0, 3.0])
    sol = oc.solve(problem)
    stderr = jax.jit(lambda y: oc.uncertainty(problem.remake(y=y), sol).stderr)
    assert_allclose([stderr(problem.y), stderr(2 * problem.y)], [1, np.nan])


def test_a_solve_in_less_precision_still_belongs_to_its_data():
    x = np.arange(1.0, 7)
    problem = oc.CurveFitProblem(polynomial, np.zeros(2), x, 3 * x + 1.1)
    sol = oc.solve(problem.remake(dtype="float32"))  # as under `jit`, with 64-bit mode off
    stderr = oc.uncertainty(problem, sol, absolute_sigma=True).stderr
    assert_allclose(stderr**2, np.polyfit(x, x, 1, cov="unscaled")[1].diagonal())
    with pytest.raises(ValueError, match="do not reproduce"):
        oc.uncertainty(problem.remake(y=3 * x + 1.11), sol)
