"""The same calls through SciPy's `least_squares` and `curve_fit` and through ours.

SciPy is the reference for the interface, and Gauss-Newton iterations in NumPy for the numbers.
"""

import gc
import inspect
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import optimize

import optcompile.scipy
from optcompile.scipy import Bounds, OptimizeWarning, curve_fit, least_squares

COMPILED, ON_COMPILED = "optcompile.LevenbergMarquardt", "SciPy, on compiled functions"
X = np.linspace(0, 4, 20)
SIGMA = np.linspace(0.05, 0.1, 20)


def noisy(seed):
    return 2.5 * np.exp(-1.3 * X) + 0.5 + 0.05 * np.random.default_rng(seed).normal(size=X.size)


Y = noisy(0)


def decay(x, a, b, c):
    return a * np.e ** (-b * x) + c  # the same function for NumPy and for JAX


def residual(u, x, y):
    return decay(x, *u) - y


def jacobian(function, u):
    """By complex steps, which are exact to rounding."""
    return np.column_stack([function(u + 1e-30j * axis).imag / 1e-30 for axis in np.eye(len(u))])


def gauss_newton(function, start, held=(), weights=np.ones_like):
    """The minimum near `start`, with the unknowns in `held` on their bounds."""
    u, free = np.array(start, float), ~np.isin(np.arange(len(start)), held)
    for _ in range(100):
        root = np.sqrt(weights(function(u)))
        step = np.linalg.lstsq(root[:, None] * jacobian(function, u)[:, free], root * function(u))[0]
        u[free] -= step
    assert np.abs(step).max() < 1e-12
    return u


def exact_fit(y=Y, covariance=1.0, absolute=False, model=decay, x=X, start=(2.5, 1.3, 0.5), held=()):
    """The parameters, their covariance and the whitened residuals. `covariance` is that of `y`."""
    factor = np.linalg.cholesky(covariance if np.ndim(covariance) == 2 else covariance * np.eye(y.size))

    def whitened(u):
        return np.linalg.solve(factor, model(x, *u) - y)

    u = gauss_newton(whitened, start, held)
    slopes, residuals = jacobian(whitened, u), whitened(u)
    variance = 1 if absolute else residuals @ residuals / (y.size - u.size)
    return u, variance * np.linalg.inv(slopes.T @ slopes), residuals


def both_fits(*args, exact, solver=COMPILED, **kwargs):
    ours = curve_fit(*args, full_output=True, **kwargs)
    with jax.enable_x64(True):
        theirs = optimize.curve_fit(*args, full_output=True, **kwargs)
    assert ours[2].pop("solver") == solver
    assert {x: np.shape(y) for x, y in ours[2].items()} == {x: np.shape(y) for x, y in theirs[2].items()}
    assert_allclose(ours[0], exact[0], rtol=1e-4)
    assert_allclose(ours[1], exact[1], rtol=1e-3)
    assert_allclose(ours[2]["fvec"], exact[2], atol=1e-3)
    assert ours[4] in (1, 2, 3, 4)
    return ours, theirs


def both(**kwargs):
    call = {"fun": residual, "x0": [1, 1, 1], "args": (X, Y)} | kwargs
    ours, theirs = least_squares(**call), optimize.least_squares(**call)
    assert ours.keys() - {"solver"} == theirs.keys()
    assert {name: np.shape(ours[name]) for name in theirs} == {x: np.shape(y) for x, y in theirs.items()}
    return ours, theirs


def assert_solved(result, f_scale=np.inf, held=()):
    """`f_scale` is that of the loss `soft_l1`, which is linear in the limit. `held` are on a bound of 1."""

    def misfit(u):
        return residual(u, X, Y)

    def weights(residuals):
        return 1 / np.sqrt(1 + (residuals / f_scale) ** 2)

    u = gauss_newton(misfit, [2.5, 1, 0.5], held, weights)
    fun, jac, weight = misfit(u), jacobian(misfit, u), weights(misfit(u))
    expected = {
        "x": u,
        "cost": np.sum(fun**2 * weight / (1 + weight)),
        "fun": fun,
        "jac": weight[:, None] ** 1.5 * jac,  # so that its square is the Gauss-Newton Hessian of the loss
        "grad": (weight * fun) @ jac,
        "active_mask": np.isin(range(3), held).astype(int),
    }
    assert result.success and result.status > 0
    for name, value in expected.items():
        assert_allclose(result[name], value, rtol=1e-3, atol=1e-3, err_msg=name)


@pytest.mark.parametrize("name", ["minimize", "least_squares", "curve_fit"])
def test_signatures(name):
    ours, theirs = (
        inspect.signature(getattr(x, name)).parameters.values() for x in (optcompile.scipy, optimize)
    )
    assert [(x.name, x.kind, x.default) for x in ours] == [(x.name, x.kind, x.default) for x in theirs]


@given(st.integers(0, 1000), st.sampled_from([None, SIGMA, 0.1]), st.booleans())
def test_curve_fit_on_any_noise(seed, sigma, absolute):
    exact = exact_fit(noisy(seed), 1.0 if sigma is None else sigma**2, absolute)
    both_fits(decay, X, noisy(seed), sigma=sigma, absolute_sigma=absolute, exact=exact)


def test_a_covariance_matrix_and_a_jacobian():
    def jac(x, a, b, c):
        return jnp.stack([np.e ** (-b * x), -a * x * np.e ** (-b * x), x**0], axis=1)

    matrix = np.outer(SIGMA, SIGMA) * 0.5 ** np.abs(np.subtract.outer(X, X) * 5)
    both_fits(decay, X, Y, [2, 1, 0], matrix, True, jac=jac, exact=exact_fit(Y, matrix, True))


@pytest.mark.parametrize("bounds", [(0, [3, 1, 1]), ([0, 0, 0.6], np.inf), Bounds([0, 0, 0], [3, 1, 1])])
def test_curve_fit_with_bounds(bounds):
    held = 2 if bounds == ([0, 0, 0.6], np.inf) else 1
    both_fits(decay, X, Y, bounds=bounds, exact=exact_fit(start=[2.5, 1, 0.6], held=[held]))


def test_lists_pandas_and_missing_values():
    both_fits(decay, X.tolist(), Y.tolist(), p0=(1, 1, 1), maxfev=5000, exact=exact_fit())
    table = pd.DataFrame({"x": X, "y": Y, "sigma": SIGMA}, index=np.arange(20)[::-1])
    both_fits(decay, table.x, table.y, sigma=table.sigma, exact=exact_fit(Y, SIGMA**2))
    x, y = np.append(X, [np.nan, 1]), np.append(Y, [1, np.nan])
    both_fits(decay, x, y, sigma=np.append(SIGMA, [1, 1]), nan_policy="omit", exact=exact_fit(Y, SIGMA**2))


def test_two_predictors_star_parameters_and_numpy_on_the_data():
    def plane(data, *params):
        x, z = data
        return params[0] * np.sqrt(x) + params[1] * z

    x = (X, np.cos(X))
    both_fits(plane, x, Y, p0=[1, 1], exact=exact_fit(model=plane, x=x, start=[1, 1]))


def test_minpacks_factorisation():
    def product(details):
        triangle = np.triu(details["fjac"].T[:3]) @ np.eye(3)[details["ipvt"]]
        return triangle.T @ triangle

    ours, theirs = both_fits(decay, X, Y, exact=exact_fit())
    slopes = jacobian(lambda u: decay(X, *u), exact_fit()[0])
    assert_allclose(product(ours[2]), slopes.T @ slopes, rtol=1e-3)
    assert sorted(ours[2]["ipvt"]) == sorted(theirs[2]["ipvt"])


def test_a_loop_with_new_data_and_fresh_lambdas_compiles_once(compiles):
    curve_fit(decay, X, Y)
    with compiles(0):
        for seed in (1, 2):
            popt, _ = curve_fit(
                lambda x, a, b, c: decay(x, a, b, c), X, y := noisy(seed), xtol=1e-14, ftol=1e-14
            )
            assert_allclose(popt, exact_fit(y)[0], rtol=1e-4)


@pytest.mark.parametrize("ruled", [False, True])
def test_each_call_traces_and_checks_the_model_and_sees_what_it_reads_today(ruled):
    world, calls, x = {"gain": 1.0, "shape": np.arange(1.0, 5.0)}, [], np.arange(4.0)

    def model(x, a):
        calls.append(a)
        return (jax.nn.relu(a) if ruled else a) * world["gain"] * world["shape"] + x

    y = 6 * world["shape"] + x
    for change, expected in [({}, 6), ({"gain": 2.0}, 3), ({"shape": 3 * world["shape"]}, 1)]:
        world.update(change)
        assert_allclose(curve_fit(model, x, y, [0.5], absolute_sigma=True)[0], [expected])
    world["shape"] /= 2
    popt, pcov = curve_fit(model, x, y, [0.5], absolute_sigma=True)
    assert_allclose([popt[0], pcov[0, 0]], [2, 1 / 270])
    assert len(calls) == 8


def test_curve_fit_keeps_none_of_its_data():
    def fit():
        with jax.enable_x64(True):
            shape = jnp.asarray(np.arange(1.0, 8.0))
        x = np.arange(7.0)
        assert_allclose(curve_fit(lambda x, a: a * shape + x, x, 3 * x + 2, absolute_sigma=True)[0], [2])
        return weakref.ref(shape), weakref.ref(x)

    alive = fit()
    gc.collect()
    assert [reference() for reference in alive] == [None, None]


def test_a_transposed_jacobian_is_refused_unless_it_is_declared():
    def columns(x, a, b):
        return jnp.stack([x, jnp.ones_like(x)])

    line = lambda x, a, b: a * x + b  # noqa: E731
    assert_allclose(curve_fit(line, X, Y, jac=columns, col_deriv=True)[0], np.polyfit(X, Y, 1))
    with pytest.raises(TypeError, match="mismatch"):
        curve_fit(line, X, Y, jac=columns)


@pytest.mark.filterwarnings("ignore:The fit may not be optimal")
def test_a_covariance_that_cannot_be_estimated():
    for fit in (curve_fit, optimize.curve_fit):
        with pytest.warns(OptimizeWarning, match="Covariance"):
            assert np.isinf(fit(decay, 0 * X, Y, [1, 1, 1])[1]).all()
    with pytest.warns(OptimizeWarning, match="Covariance"):
        assert np.isinf(curve_fit(decay, 0 * X, Y, [1, 1, 1], method="trf")[1]).all()


@pytest.mark.filterwarnings("ignore:The fit may not be optimal", "ignore:JAX cannot trace")
@pytest.mark.parametrize("cast", [lambda a: a, float], ids=["traced", "untraced"])
def test_with_bounds_an_unused_parameter_has_an_infinite_variance(cast):
    with pytest.warns(OptimizeWarning, match="Covariance"):
        pcov = curve_fit(lambda x, a, b, unused: cast(a) * x + b, X, Y, [1, 1, 1], bounds=(-9, 9))[1]
    assert_allclose(pcov[:2, :2], np.polyfit(X, Y, 1, cov=True)[1] * 18 / 17, rtol=1e-6)
    assert np.isinf(pcov[2]).all()


@pytest.mark.filterwarnings("ignore:The fit may not be optimal", "ignore:JAX cannot trace")
@pytest.mark.parametrize("exp", [jnp.exp, np.exp], ids=["traced", "untraced"])
def test_redundant_parameters_leave_the_others_their_variances(exp):
    with pytest.warns(OptimizeWarning, match="Covariance"):
        popt, pcov = curve_fit(lambda x, a, b, k: (a + b) * exp(-k * x), X, Y)
    expected, covariance, _ = exact_fit(model=lambda x, a, k: a * np.exp(-k * x), start=[2.5, 1])
    assert_allclose([popt[0] + popt[1], popt[2]], expected, rtol=1e-4)
    assert pcov[2, 2] == pytest.approx(covariance[1, 1] * 18 / 17, rel=1e-3)  # one degree of freedom less
    assert np.isinf(pcov[:2]).all() and np.isinf(pcov[:, :2]).all()


@pytest.mark.filterwarnings("ignore:Covariance", "ignore:JAX cannot trace")
@pytest.mark.parametrize(
    ("origin", "unit", "start", "options"),
    [
        (0, 1, 1e-7, {}),  # SciPy's step is in the rounding
        (0, 1, 1e-12, {}),  # it changes nothing at all
        (2.4e9, 1, 0.3, {}),  # it leaps over the peak
        (0, 1e-9, 0.3, {"bounds": (-9, 9)}),
    ],
)
def test_a_numpy_model_has_the_right_errors_wherever_a_parameter_lies(origin, unit, start, options):
    def peak(x, height, centre, width):
        return height * np.exp(-(((x - centre) / width) ** 2))

    x = np.linspace(-4, 4, 33)
    y = peak(x, 3, 0, 1) + np.cos(9 * x) / 20  # it is even, so the centre is zero
    popt, pcov, _ = exact_fit(y, model=peak, x=x, start=[3, 0, 1])
    origins, units = np.array([0, origin, 0]), np.array([1, unit, unit])
    ours = curve_fit(peak, origin + unit * x, y, origins + units * [2, start, 1.2], **options)
    assert_allclose((ours[0] - origins) / units, popt, atol=1e-4)
    assert_allclose(ours[1].diagonal() / units**2, pcov.diagonal(), rtol=0.01)


@pytest.mark.filterwarnings("ignore:JAX cannot trace")
@pytest.mark.parametrize("unit", [1e-27, 1, 1e20])
def test_an_answer_that_scipy_has_right_is_kept(unit):
    call = lambda x, a, b: np.sqrt(a**2 + (b * x) ** 2) / unit, X, 1 + X + Y, [unit, unit]
    for ours, theirs in zip(curve_fit(*call), optimize.curve_fit(*call), strict=True):
        assert ours.tolist() == theirs.tolist()


@pytest.mark.filterwarnings("ignore:Casting complex", "ignore:JAX cannot trace")
def test_no_imaginary_part_is_dropped():
    with pytest.raises(TypeError, match="ydata is complex"):
        curve_fit(decay, X, Y + 1j)
    with pytest.raises(TypeError, match=r"f\(x, \*params\) is complex"):
        curve_fit(lambda x, a: a * (1j + x), X, Y, bounds=(0, 9))


def test_options_that_need_scipys_loop():
    both_fits(decay, X, Y, epsfcn=1e-10, solver=ON_COMPILED, exact=exact_fit())
    both_fits(decay, X, Y, method="trf", tr_solver="lsmr", solver=ON_COMPILED, exact=exact_fit())
    for option in ({"diff_step": 1e-6}, {"loss": lambda z: np.stack([z, z**0, 0 * z])}):
        ours, _ = both(**option)
        assert ours.solver == ON_COMPILED
        assert_solved(ours)


def test_an_untraceable_model_runs_in_scipy_with_its_line_shown():
    def with_numpy(x, a, b, c):
        return a * np.exp(-b * x) + c

    with pytest.warns(UserWarning, match=r"(?s)line \d+.*a \* np.exp\(-b \* x\).*jnp") as caught:
        ours, theirs = both_fits(with_numpy, X, Y, solver="SciPy", exact=exact_fit())
    assert (ours[0].tolist(), ours[1].tolist()) == (theirs[0].tolist(), theirs[1].tolist())  # the same code
    assert caught[0].filename == __file__
    with pytest.warns(UserWarning, match="np.exp"):
        ours, _ = both(fun=lambda u, x, y: with_numpy(x, *u) - y)
    assert ours.solver == "SciPy"
    assert_solved(ours)


def test_a_model_that_computes_with_a_pandas_column_is_told_to_pass_numpy_columns():
    table = pd.DataFrame({"t": X})
    with pytest.warns(UserWarning, match=r"(?s)a \* frame.*to_numpy") as caught:
        popt, _ = curve_fit(lambda frame, a: a * frame["t"], table, Y)
    assert "jax.numpy" not in str(caught[0].message)
    assert_allclose(popt, X @ Y / (X @ X), rtol=1e-6)


@pytest.mark.parametrize(
    "mistake",
    [
        {"maxfev": 2},
        {"bounds": (0, 9), "max_nfev": 2},
        {"ydata": Y * np.nan},
        {"ydata": []},
        {"sigma": [1, 2]},
        {"sigma": -np.eye(20)},
        {"ydata": Y * np.nan, "nan_policy": "raise"},
        {"nan_policy": "propagate"},
        {"bounds": (0, 9), "method": "lm"},
        {"bounds": (2, 9), "p0": [1, 1, 1]},
        {"f": lambda x, *p: x},
        {"p0": [1, 1]},
        {"xdata": X[:2], "ydata": Y[:2]},
        {"ydata": Y[:7]},
        {"args": ()},
        {"maxiter": 5},
        {"loss": "huber"},
    ],
)
def test_curve_fit_raises_what_scipy_raises(mistake):
    call = {"f": decay, "xdata": X, "ydata": Y} | mistake
    with pytest.raises(Exception) as theirs:
        optimize.curve_fit(**call)
    with pytest.raises(
        theirs.type, match="Optimal parameters not found" if theirs.type is RuntimeError else None
    ):
        curve_fit(**call)


def test_nan_data_never_pass_for_a_fit():
    with pytest.raises(RuntimeError, match="not finite"):
        curve_fit(decay, X, Y * np.nan, check_finite=False)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"method": "lm"},
        {"x_scale": [1, 2, 3]},
        {"args": (X,), "kwargs": {"y": Y}},
        {"bounds": (0, [3, 1, 1]), "method": "dogbox", "loss": "soft_l1", "f_scale": 0.2},
        {"xtol": 1e-15, "ftol": None, "gtol": None},
    ],
)
def test_least_squares(options):
    ours, _ = both(**options)
    assert ours.solver == COMPILED
    assert_solved(ours, options.get("f_scale", np.inf), held=[1] if "bounds" in options else [])


def test_least_squares_limits_and_callbacks(capsys):
    ours, theirs = both(max_nfev=3)
    assert (ours.status, ours.nfev) == (theirs.status, theirs.nfev) == (0, 3)
    assert not ours.success

    def stop(intermediate_result):
        assert intermediate_result.cost == pytest.approx(np.sum(intermediate_result.fun**2) / 2)
        raise StopIteration

    ours, theirs = both(callback=stop)
    assert ours.status == theirs.status == -2 and not ours.success
    ours, theirs = both(callback=lambda x: True)
    assert ours.success and theirs.success
    seen = []
    assert_allclose(
        least_squares(residual, [1, 1, 1], args=(X, Y), callback=seen.append, verbose=1).x, seen[-1]
    )
    assert "Success" in capsys.readouterr().out


@pytest.mark.parametrize(
    "mistake",
    [
        {"x0": [[1, 1, 1]]},
        {"bounds": (2, 3)},
        {"bounds": (1, 1)},
        {"loss": "l1"},
        {"method": "lm", "loss": "huber"},
        {"x_scale": -1},
        {"args": (X, Y * np.nan)},
        {"args": (X[:2], Y[:2]), "method": "lm"},
        {"args": (X, Y[:, None])},
        {"jac": lambda u, x, y: np.ones((2, 2))},
    ],
)
def test_least_squares_raises_what_scipy_raises(mistake):
    messages = []
    for fit in (optimize.least_squares, least_squares):
        with pytest.raises(ValueError) as caught:
            fit(**{"fun": residual, "x0": [1, 1, 1], "args": (X, Y)} | mistake)
        messages.append(str(caught.value))
    assert messages[0] == messages[1]
