"""Covariance matrices, priors, joint fits and complex errors, against closed forms and lmfit."""

import pickle

import jax
import jax.numpy as jnp
import lmfit
import numpy as np
import pandas as pd
import pytest
import scipy.linalg
import scipy.special
from hypothesis import given, settings
from hypothesis import strategies as st
from matplotlib import pyplot
from numpy.testing import assert_allclose

import optcompile as oc
import optcompile.plot
from optcompile.scipy import curve_fit

X = np.linspace(0, 3, 12)
COV = 0.04 * 0.7 ** abs(np.subtract.outer(range(12), range(12))) * np.outer(1 + X, 1 + X)
Y = 2 * X + 1 + np.linalg.cholesky(COV) @ np.random.default_rng(0).normal(size=12)
DESIGN = np.column_stack([X, np.ones(12)])
START = {"slope": 1.5, "offset": 0.5}


def line(u, x):
    return u["slope"] * x + u["offset"]


def least_squares(design, y, cov):
    """The values, their covariance and the chi-squared."""
    weights = np.linalg.inv(cov)
    covariance = np.linalg.inv(design.T @ weights @ design)
    values = covariance @ design.T @ weights @ y
    return values, covariance, (design @ values - y) @ weights @ (design @ values - y)


def fitted(problem, **options):
    sol = oc.solve(problem)
    assert sol.success
    return oc.uncertainty(problem, sol, **options)


def assert_is(errors, values, covariance, chi2):
    assert_allclose(list(errors.values.values()), values, rtol=1e-7)
    assert_allclose(errors.covariance, covariance, rtol=1e-7)
    assert_allclose(errors.chi2, chi2, rtol=1e-7)


CORRELATED = oc.CurveFitProblem(line, START, X, Y, cov=COV)
WEIGHTED = oc.CurveFitProblem(line, START, X, Y, sigma=0.3)

# Covariance matrices


@settings(max_examples=12)
@given(st.sets(st.integers(0, 11), max_size=6), st.sampled_from(["x", "y", "mask", "cov"]))
def test_a_point_that_is_left_out_drops_its_row_and_column(gaps, by):
    kept = ~np.isin(range(12), list(gaps))
    blanked = {"x": X, "y": Y, "cov": COV}
    value = (
        kept if by == "mask" else np.where(np.outer(kept, kept) if by == "cov" else kept, blanked[by], np.nan)
    )
    errors = fitted(CORRELATED.remake(**{by: value}), absolute_sigma=True)
    assert_is(errors, *least_squares(DESIGN[kept], Y[kept], COV[np.ix_(kept, kept)]))
    assert errors.dof == kept.sum() - 2


def test_the_drop_in_gives_the_same_and_gaps_can_be_filled_again():
    again = CORRELATED.remake(y=np.where(X < 1, np.nan, Y)).remake(y=Y)
    errors = fitted(pickle.loads(pickle.dumps(again)))
    popt, pcov = curve_fit(lambda x, a, b: a * x + b, X, Y, [1.5, 0.5], COV, jac=lambda *_: DESIGN)
    assert_is(errors, popt, pcov, least_squares(DESIGN, Y, COV)[2])
    assert errors.pvalue is not None


def test_a_float32_matrix_with_a_large_common_error():
    cov = np.float32(1) + np.eye(600, dtype=np.float32) / 4096
    errors = fitted(oc.CurveFitProblem(lambda u, x: u, 2.0, None, np.ones(600), cov=cov), absolute_sigma=True)
    assert_allclose(errors.stderr**2, 1 + 1 / 4096 / 600)


def test_each_fit_of_a_batch_has_its_own_gaps_matrix_and_prior():
    kept = np.arange(12) != np.arange(3)[:, None]
    means = np.array([1.8, 2.0, 2.3])
    scales = np.array([1.0, 2.0, 3.0])
    data = {
        "y": np.where(kept, Y, np.nan),
        "cov": scales[:, None, None] * COV,
        "priors": {"slope": (means, 0.1)},
    }
    errors = oc.uncertainty(CORRELATED, oc.solve_batch(CORRELATED, **data), **data)
    for fit, own in enumerate(kept):
        cov = scipy.linalg.block_diag(scales[fit] * COV[np.ix_(own, own)], 0.01)
        assert_is(errors[fit], *least_squares(np.vstack([DESIGN[own], [1, 0]]), [*Y[own], means[fit]], cov))
    assert "2.3  0.1" in str(errors[2])


@pytest.mark.slow
def test_new_values_compile_nothing_and_an_export_finds_its_own_gaps(compiles, x64):
    problem = CORRELATED.remake(priors={"slope": (2, 1)})
    fitted(problem)
    gappy = np.where(X > 2, np.nan, Y)
    with compiles(0):
        fitted(problem.remake(cov=2 * COV, y=gappy, priors={"offset": (1.5, 0.1)}))
    result = oc.compile(problem).export().call(START, {"x": X, "y": gappy, "sigma": None})
    assert_allclose(result["objective"], oc.solve(problem.remake(y=gappy)).objective)


# Priors


def test_a_prior_is_one_more_point_and_the_errors_are_not_scaled():
    problem = WEIGHTED.remake(priors={"offset": (0.2, 0.1)})
    errors = fitted(problem)
    expected = least_squares(np.vstack([DESIGN, [0, 1]]), [*Y, 0.2], np.diag([0.09] * 12 + [0.01]))
    assert_is(errors, *expected)
    assert errors.dof == 11 and errors.stderr["offset"] < 0.1
    assert f"{(expected[0][1] - 0.2) / 0.1:+.2f}" in str(errors).partition("pull")[2]
    sol = oc.solve(problem)
    assert_allclose(sol.residual, (line(sol.u, X) - Y) / 0.3)
    interval = oc.profile(problem, sol, "offset")
    assert_allclose(interval.upper["offset"] - sol.u["offset"], errors.stderr["offset"], rtol=1e-3)


def test_a_prior_on_a_tied_unknown_and_on_one_that_the_data_ignore():
    priors = {"sum": (2.5, 0.05), "spare": (7, 3)}
    start = START | {"sum": 0.0, "spare": 1.0}
    errors = fitted(
        WEIGHTED.remake(u0=start, tied={"sum": lambda u: u["slope"] + u["offset"]}, priors=priors)
    )
    values, covariance, _ = least_squares(
        np.vstack([DESIGN, [1, 1]]), [*Y, 2.5], np.diag([0.09] * 12 + [0.0025])
    )
    assert_allclose(list(errors.values.values()), [*values, values.sum(), 7])
    assert_allclose([errors.stderr["sum"], errors.stderr["spare"]], [covariance.sum() ** 0.5, 3])


@pytest.mark.parametrize("options", [{}, {"jac": lambda u, y: np.eye(3)}, {"sparsity": np.eye(3)}])
def test_a_robust_loss_spares_the_priors(options):
    """Far out, Huber's loss pulls with a force of one, which moves the unknown by the prior's variance."""
    y = np.array([100.0, -100, 0.5])
    priors = {"u": (0, 2), "u[2]": None}
    problem = oc.LeastSquaresProblem(
        lambda u, y: u - y, np.ones(3), y, loss="huber", priors=priors, **options
    )
    errors = fitted(problem)
    assert_allclose([errors.values, errors.stderr], [[4, -4, 0.5], [2, 2, 1]], rtol=1e-6)


def test_a_prior_on_a_complex_unknown():
    problem = oc.LeastSquaresProblem(lambda u: u["z"] - (2 + 2j), {"z": 1j}, priors={"z": (0, 1 + 2j)})
    errors = fitted(problem)
    assert_allclose([errors.values["z"], errors.stderr["z"]], [1 + 1.6j, 0.5**0.5 + 0.8**0.5 * 1j])


@pytest.mark.slow
def test_a_solution_has_derivatives_by_its_prior_and_its_covariance(x64):
    def slope(mean, scale):
        return oc.solve(CORRELATED.remake(cov=scale * COV, priors={"slope": (mean, 0.1)})).u["slope"]

    values, covariance, _ = least_squares(DESIGN, Y, COV)
    share = covariance[0, 0] / (covariance[0, 0] + 0.01)
    assert_allclose(jax.grad(slope, (0, 1))(1.0, 1.0), [share, (1 - values[0]) * share * (1 - share)])


# Joint fits and complex data


def relaxation(u, x, xp=jnp):
    return {
        "time": u["size"] * xp.exp(-u["rate"] * x["time"]),
        "spectrum": u["size"] / (u["rate"] + 1j * x["spectrum"]),
    }


AXES = {"time": np.linspace(0, 3, 9), "spectrum": np.linspace(0.5, 5, 14)}
SIGMAS = {"time": 0.05, "spectrum": 0.02 + 0.06j}
TRUTH = {"size": 2.0, "rate": 0.7}


def measured(generator, *fits):
    exact = relaxation(TRUTH, AXES, np)
    noise = generator.normal(size=(3, *fits, 14))
    return {
        "time": exact["time"] + 0.05 * noise[0, ..., :9],
        "spectrum": exact["spectrum"] + 0.02 * noise[1] + 0.06j * noise[2],
    }


SETS = measured(np.random.default_rng(1))
JOINT = oc.CurveFitProblem(relaxation, {"size": 1.5, "rate": 1.0}, AXES, SETS, sigma=SIGMAS)


def test_a_joint_fit_with_complex_errors_agrees_with_lmfit():
    def parts(u):
        time, spectrum = (curve - SETS[name] for name, curve in relaxation(u.valuesdict(), AXES, np).items())
        return time[1:] / 0.05, np.append(spectrum.real / 0.02, spectrum.imag / 0.06)

    theirs = lmfit.minimize(lambda u: np.concatenate(parts(u)), lmfit.create_params(**TRUTH))
    errors = fitted(JOINT.remake(y=SETS | {"time": np.where(AXES["time"] == 0, np.nan, SETS["time"])}))
    assert_allclose(list(errors.values.values()), list(theirs.params.valuesdict().values()), rtol=1e-6)
    assert_allclose(errors.covariance, theirs.covar, rtol=1e-4)
    table = [row.split() for row in str(errors).partition("per point\n")[2].splitlines()[:2]]
    assert [row[:2] for row in table] == [["time", "8"], ["spectrum", "28"]]
    assert_allclose([float(row[2]) for row in table], [x @ x for x in parts(theirs.params)], rtol=1e-4)


def test_each_set_and_each_part_has_its_panels():
    errors = fitted(JOINT)
    figure = oc.plot.fit(
        JOINT, errors, components={"level": lambda u, x: {"time": u["size"]}}, prediction=True
    )
    titles = ["time", "spectrum, real part", "spectrum, imaginary part"]
    assert [panel.get_title() for panel in figure.axes] == titles + [""] * 3
    assert ["level" in panel.get_legend_handles_labels()[1] for panel in figure.axes[:3]] == [
        True,
        False,
        False,
    ]
    misfit = SETS["spectrum"] - relaxation(errors.values, AXES, np)["spectrum"]
    assert_allclose(figure.axes[5].containers[0][0].get_ydata(), misfit.imag / 0.06)
    pyplot.close(figure)


@pytest.mark.parametrize("cut", [5, 6])
def test_a_list_is_data_sets_if_the_model_returns_one(cut):
    """Series of one length share labels in other places here, which is no matter between sets."""
    labels = [range(cut), range(2, 14 - cut)]
    x, y = ([pd.Series(*pair) for pair in zip(np.split(v, [cut]), labels, strict=True)] for v in (X, Y))
    blocks = [COV[:cut, :cut], COV[cut:, cut:]]
    problem = oc.CurveFitProblem(lambda u, x: [line(u, own) for own in x], START, x, y, cov=blocks)
    assert_is(
        fitted(problem, absolute_sigma=True), *least_squares(DESIGN, Y, scipy.linalg.block_diag(*blocks))
    )


def test_a_black_box_may_return_a_list():
    model = oc.blackbox(lambda u, x: [line(u, own) for own in x])
    problem = oc.CurveFitProblem(model, START, np.split(X, 2), np.split(Y, 2))
    assert_allclose(list(oc.solve(problem).u.values()), np.polyfit(X, Y, 1), rtol=1e-6)


def test_a_list_of_rows_is_one_array_otherwise():
    problem = oc.CurveFitProblem(line, START, X.reshape(2, 6), [Y[:6], Y[6:]])
    assert_allclose(list(oc.solve(problem).u.values()), np.polyfit(X, Y, 1))


def test_joint_counts_with_a_prior():
    counts = {"on": np.array([4, 0, 7]), "off": np.array([1, 0, 2, 0])}
    model = lambda u, x: {"on": u["signal"] + u["floor"], "off": u["floor"]}  # noqa: E731
    problem = oc.CurveFitProblem(model, {"signal": 2.0, "floor": 2.0}, None, counts, noise="poisson", lb=0)
    errors = fitted(problem.remake(priors={"floor": (0.75, 0.25)}))
    assert_allclose(list(errors.values.values()), [11 / 3 - 0.75, 0.75], rtol=1e-6)
    assert_allclose([errors.stderr["floor"], errors.dof], [(3 / 0.75**2 + 16) ** -0.5, 6], rtol=1e-6)
    assert f"{2 * scipy.special.kl_div(counts['off'], 0.75).sum():.6g}" in str(errors)


# Refusals


def changed(matrix, index, value):
    matrix = matrix.copy()
    matrix[index] = value
    return matrix


@pytest.mark.parametrize(
    ("problem", "changes", "message"),
    [
        (CORRELATED, {"sigma": 1}, "cov takes the place of sigma"),
        (CORRELATED, {"cov": changed(COV, (0, 5), 0.1)}, r"cov\[0, 5\] is 0.1, but .* symmetric"),
        (CORRELATED, {"cov": changed(COV, (3, 3), -1)}, "not positive definite"),
        (
            CORRELATED,
            {"cov": np.cov(np.random.default_rng(0).normal(size=(12, 12)))},
            "not positive definite",
        ),
        (CORRELATED, {"cov": COV.diagonal()}, r"needs \(12, 12\).*as sigma"),
        (CORRELATED, {"x": X[1:], "y": Y[1:]}, r"needs \(11, 11\)"),
        (CORRELATED, {"cov": COV + 0j}, "cov is complex"),
        (CORRELATED, {"y": pd.Series(Y), "cov": pd.DataFrame(COV)[::-1]}, "different orders"),
        (CORRELATED, {"noise": "poisson"}, "cov is for Gaussian noise"),
        (CORRELATED, {"loss": "huber"}, "cov spreads each"),
        (CORRELATED, {"sigma_x": 0.1}, "sigma_x needs points that are independent"),
        (WEIGHTED, {"sigma": None, "priors": {"slope": (2, 1)}}, "known noise level"),
        (WEIGHTED, {"priors": {"slope": 2}}, r"priors\['slope'\] must be a tuple"),
        (WEIGHTED, {"priors": {"slope": [(2, 1), (1, 1)]}}, "name each entry"),
        (
            WEIGHTED,
            {"tied": {"offset": lambda u: u["slope"]}, "priors": {"*": (2, 1)}, "lb": 1.5},
            "count twice",
        ),
        (JOINT, {"x": {"t": np.full(9, np.nan), "f": X}}, r"x.t\[0\] is nan, but it is not known"),
        (WEIGHTED, {"priors": [(2, 1)]}, "priors must be a dict"),
        (WEIGHTED, {"priors": {"slope": (2, 0)}}, "positive sd"),
        (WEIGHTED, {"priors": {"slop": (2, 1)}}, "its names are offset, slope"),
        (WEIGHTED, {"model": lambda u, x: {"a": line(u, x)}}, "For a joint fit"),
        (JOINT, {"sigma": {"time": 1}}, "sigma must be a dict with the keys"),
        (JOINT, {"sigma": SIGMAS | {"time": None}}, "for every data set"),
        (JOINT, {"sigma": SIGMAS | {"spectrum": 0.1 + 0j}}, "both of its parts must be positive"),
        (JOINT, {"model": lambda u, x: u["size"]}, "model must return a dict with the keys"),
        (JOINT, {"y": SETS | {"time": Y}}, r"model\(u, x\)\['time'\] has shape \(9,\)"),
        (oc.NonlinearProblem(jnp.sin, 1.0), {"priors": {"u": (0, 1)}}, "would move a root"),
        (
            oc.LeastSquaresProblem(jnp.subtract, 1.0, oc.Minibatches(Y, 4)),
            {"priors": {"u": (0, 1)}},
            "minibatch",
        ),
    ],
)
def test_refusals(problem, changes, message):
    with pytest.raises((TypeError, ValueError), match=message):
        problem.remake(**changes)


# Coverage

REPEATS = 2000


def decay(u, x, xp=jnp):
    return u["size"] * xp.exp(-u["rate"] * x)


def simulated(kind):
    """A problem, and the data of many repeats of its experiment."""
    generator = np.random.default_rng(0)
    noise = generator.normal(size=(2, REPEATS, 12))
    exact = decay(TRUTH, X, np)
    if kind == "joint and complex":
        return JOINT, {"y": measured(generator, REPEATS)}
    problem = oc.CurveFitProblem(decay, {"size": 1.5, "rate": 1.0}, X, exact)
    if kind == "cov":
        return problem, {"y": exact + noise[0] @ np.linalg.cholesky(COV / 50).T, "cov": COV / 50}
    data = {"y": exact + 0.04 * noise[0], "sigma": 0.04}
    if kind == "sigma_x":
        return problem, data | {"x": X + 0.05 * noise[1], "sigma_x": 0.05}
    return problem, data | {"priors": {"rate": (generator.normal(0.7, 0.015, REPEATS), 0.015)}}


@pytest.mark.slow
@pytest.mark.compiled
@pytest.mark.parametrize("kind", ["cov", "sigma_x", "priors", "joint and complex"])
def test_one_standard_error_covers_the_truth_as_often_as_it_should(kind):
    problem, data = simulated(kind)
    fits = oc.solve_batch(problem, **data)
    errors = oc.uncertainty(problem, fits, absolute_sigma=True, **data)
    assert fits.success.all()
    for name, value in TRUTH.items():
        covered = np.mean(abs(fits.u[name] - value) < errors.stderr[name])
        assert abs(covered - 0.6827) < 3 * (0.6827 * 0.3173 / REPEATS) ** 0.5
