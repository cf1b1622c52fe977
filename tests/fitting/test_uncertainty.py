"""`uncertainty`, its report, and the plots."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from matplotlib import pyplot

import optcompile as oc
import optcompile.plot
from optcompile.fitting import covariance as dense_covariance
from optcompile.fitting import each_fit
from tests.plain_descent import PlainDescent

X = np.linspace(0, 3, 32)
CURVES = 2 * X + 1 + np.random.default_rng(0).normal(0, 0.1, (300, X.size))
Y = CURVES[0]


def line(u, x):
    return (u["a"] + u["b"]) * x + u["c"]


@functools.cache
def problem():
    """A line with a slope in two parts, of which `b` is fixed until a test frees it."""
    u0 = {"a": 1.0, "b": 0.0, "c": 0.0}
    return oc.LeastSquaresProblem(lambda u, p: line(u, p[0]) - p[1], u0, (X, Y), mask=True, fixed="b", lb=-9)


def fitted(absolute_sigma=False, **changes):
    changed = problem().remake(**changes)
    sol = oc.solve(changed)
    assert sol.success
    return sol, oc.uncertainty(changed, sol, absolute_sigma=absolute_sigma)


def row(errors, name):
    return next(text for text in str(errors).splitlines() if text.split()[:1] == [name])


def test_a_line_has_the_textbook_errors():
    sol, errors = fitted()
    covariance = np.polyfit(X, Y, 1, cov=True)[1]
    stderr = np.sqrt(np.diag(covariance))
    assert errors.names == ["a", "b", "c"] and errors.dof == 30
    np.testing.assert_allclose(errors.covariance[::2, ::2], covariance)
    np.testing.assert_allclose(errors.correlation[::2, ::2], covariance / np.outer(stderr, stderr))
    np.testing.assert_allclose(list(errors.stderr.values()), [stderr[0], 0, stderr[1]])
    np.testing.assert_allclose([errors.chi2, errors.redchi], np.sum(sol.residual**2) / np.array([1, 30]))
    assert "fixed" in row(errors, "b") and "a, c" in str(errors)
    unscaled = np.polyfit(X, Y, 1, cov="unscaled")[1]
    np.testing.assert_allclose(fitted(absolute_sigma=True)[1].covariance[::2, ::2], unscaled)


def test_unidentifiable_unknowns_are_named_and_spoil_nothing_else():
    (_, errors), (_, proper) = fitted(fixed=False), fitted()
    assert errors.stderr["a"] == errors.stderr["b"] == np.inf and errors.dof == 30
    np.testing.assert_allclose(errors.stderr["c"], proper.stderr["c"])
    assert ["not identifiable" in row(errors, name) for name in "abc"] == [True, True, False]
    derived = errors.propagate(lambda u: {"sum": u["a"] + u["b"], "difference": u["a"] - u["b"]})
    np.testing.assert_allclose(derived.value["sum"], np.polyfit(X, Y, 1)[0])
    np.testing.assert_allclose(derived.stderr["sum"], proper.stderr["a"])
    assert derived.stderr["difference"] == np.inf


def test_padding_counts_for_nothing():
    mask = np.arange(32) < 8
    sol, errors = fitted(p=(np.where(mask, X, np.nan), np.where(mask, Y, np.nan)), mask=mask)
    best, covariance = np.polyfit(X[:8], Y[:8], 1, cov=True)
    np.testing.assert_allclose([sol.u["a"], sol.u["c"]], best)
    np.testing.assert_allclose(errors.covariance[::2, ::2], covariance)
    assert errors.dof == 6


def test_the_report_says_what_is_doubtful():
    assert "on a bound" in row(fitted(lb={"c": 1.5})[1], "c")
    exact = fitted(mask=np.arange(32) < 2)[1]
    assert exact.stderr["a"] == np.inf and "absolute_sigma" in str(exact) and "identifiable" not in str(exact)
    assert "did not converge" in str(oc.uncertainty(problem(), oc.solve(problem(), maxiters=0)))


def stacked(solutions):
    return jax.tree.map(lambda *leaves: np.stack(leaves), *solutions)


def test_a_batch_gives_each_fit_its_own_errors(compiles):
    curves, masks = CURVES.copy(), np.random.default_rng(1).random(CURVES.shape) < 0.8
    curves[5] = np.nan
    problems = [problem().remake(p=(X, y), mask=mask) for y, mask in zip(curves, masks, strict=True)]
    sol = stacked([oc.solve(each) for each in problems])
    errors = oc.uncertainty(problem(), sol, p=(X, curves), mask=masks)
    for index in (0, 255, 256, 299):
        mask = masks[index]
        covariance = np.polyfit(X[mask], curves[index, mask], 1, cov=True)[1]
        np.testing.assert_allclose(errors[index].covariance[::2, ::2], covariance)
    assert np.isnan(errors.stderr["a"][5]) and "299 converged" in str(errors)
    np.testing.assert_array_equal(errors.dof[6:], masks[6:].sum(1) - 2)
    np.testing.assert_allclose(errors.propagate(lambda u: 3 * u["c"]).stderr, 3 * errors.stderr["c"])
    with compiles(0):
        shorter = oc.uncertainty(problem(), sol[:7], p=(X, curves[:7]), mask=masks[:7])
        with pytest.raises(ValueError, match=r"do not reproduce sol\.objective.*same data and mask"):
            oc.uncertainty(problem(), sol, p=(X, curves[::-1]), mask=masks)
    np.testing.assert_array_equal(shorter.stderr["c"], errors.stderr["c"][:7])


def test_under_jit_and_vmap(x64):
    sol = stacked([oc.solve(problem().remake(p=(X, y))) for y in CURVES[:3]])
    errors = jax.jit(jax.vmap(lambda y, sol: oc.uncertainty(problem().remake(p=(X, y)), sol)))(
        CURVES[:3], sol
    )
    np.testing.assert_allclose(errors.covariance[2, ::2, ::2], np.polyfit(X, CURVES[2], 1, cov=True)[1])


def squares(**options):
    def chi2(u, p):
        return jnp.sum((line(u, p[0]) - p[1]) ** 2)

    return oc.OptimizationProblem(chi2, {"a": 1.0, "b": 0.0, "c": 0.0}, (X, Y), **options)


def exponential(dtype):
    x, y = X.astype(dtype), Y.astype(dtype)
    return oc.LeastSquaresProblem(lambda u: u[0] * jnp.exp(u[1] * x) - y, np.ones(2, dtype))


AGREEING = {
    "robust and masked": lambda: problem().remake(loss="cauchy", loss_scale=0.1, mask=X < 2),
    "unidentifiable": lambda: problem().remake(fixed=False),
    "too few points": lambda: problem().remake(mask=X == 0),
    "NaN data": lambda: problem().remake(p=(X, Y * np.nan)),
    "complex": lambda: oc.LeastSquaresProblem(lambda z: z * X - 1j * Y, 2j),
    "float32": lambda: exponential(np.float32),
    "bfloat16": lambda: exponential(jnp.bfloat16),
    "Hessian, flat": squares,
    "Hessian, fixed and on a bound": lambda: squares(fixed="b", lb={"c": 0.0}),
    "Hessian, NaN data": lambda: squares().remake(p=(X, Y * np.nan)),
}


@pytest.mark.parametrize("case", AGREEING)
@pytest.mark.compiled
@pytest.mark.slow
def test_numpy_and_the_compiled_linear_algebra_agree(case, monkeypatch):
    posed = AGREEING[case]()
    sol = oc.solve(posed, PlainDescent(0.1), maxiters=0, compile="auto")
    on_host = oc.uncertainty(posed, sol)
    monkeypatch.setattr(each_fit, "_MOST_ON_HOST", 0)
    compiled = oc.uncertainty(posed, sol)
    assert str(on_host).count("\n") == str(compiled).count("\n") and on_host.dof == compiled.dof
    for ours, theirs in zip(*map(jax.tree.leaves, (on_host, compiled)), strict=True):
        assert (type(ours), ours.dtype, ours.shape) == (type(theirs), theirs.dtype, theirs.shape)
    rounding = 1000 * np.finfo(compiled.covariance.dtype).eps
    np.testing.assert_allclose(on_host.covariance, compiled.covariance, rtol=rounding, atol=rounding)
    np.testing.assert_allclose(on_host.correlation, compiled.correlation, atol=rounding)


def test_one_small_fit_compiles_no_linear_algebra(monkeypatch):
    namespaces, singular_pairs = [], dense_covariance.singular_pairs
    monkeypatch.setattr(
        dense_covariance, "singular_pairs", lambda x, xp: namespaces.append(xp) or singular_pairs(x, xp)
    )
    fitted()
    assert namespaces == [np]


def test_a_likelihood_is_judged_by_its_hessian():
    def log_likelihood(u, y):
        mean = u["factors"][0] * u["factors"][1]
        return -jnp.sum(jnp.log(u["sigma"]) + (y - mean) ** 2 / (2 * u["sigma"] ** 2))

    u0 = {"factors": [1.0, 2.0], "sigma": 1.0}
    likelihood = oc.OptimizationProblem(log_likelihood, u0, Y, sense="max", lb={"sigma": 0.1})
    sol = oc.solve(likelihood)
    errors = oc.uncertainty(likelihood, sol)
    assert errors.names == ["factors[0]", "factors[1]", "sigma"] and errors.dof is None
    assert np.isinf(errors.stderr["factors"]).all()
    np.testing.assert_allclose(errors.stderr["sigma"], Y.std() / np.sqrt(2 * Y.size), rtol=1e-6)
    mean = errors.propagate(lambda u: u["factors"].prod())
    np.testing.assert_allclose(mean, [Y.mean(), Y.std() / np.sqrt(Y.size)], rtol=1e-6)
    wider = oc.uncertainty(likelihood, sol, errordef=2.0)
    np.testing.assert_allclose(wider.stderr["sigma"], 2 * errors.stderr["sigma"])


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({}, {"errordef": 1.0}, "errordef.*absolute_sigma"),
        ({}, {"errordef": -1.0}, "errordef must be above 0"),
        ({}, {"p": (X, CURVES)}, "p is for a batch"),
        ({"u0": {"a": 1.0, "b": 0.0, "c": [0.0]}}, {}, "not shaped like"),
    ],
)
def test_refusals(changes, options, message):
    with pytest.raises(ValueError, match=message):
        oc.uncertainty(problem().remake(**changes), oc.solve(problem()), **options)


def test_the_fit_plot_draws_the_confidence_band():
    sol, errors = fitted()
    top, bottom = optcompile.plot.fit(line, X, Y, errors, sigma=0.1).axes
    edge = top.collections[-1].get_paths()[0].vertices
    at_zero = edge[edge[:, 0] == 0, 1]
    student = 2.042272  # the 97.5% point for 30 degrees of freedom
    np.testing.assert_allclose(
        [at_zero.min(), at_zero.max()],
        sol.u["c"] + student * errors.stderr["c"] * np.array([-1, 1]),
        rtol=1e-6,
    )
    np.testing.assert_allclose(bottom.lines[-1].get_ydata().astype(float), -sol.residual / 0.1)
    with pytest.raises(ValueError, match="x and y"):
        optcompile.plot.fit(line, X, Y[1:], sol)
    pyplot.close("all")


def test_the_convergence_plot_draws_each_history():
    bowl = oc.OptimizationProblem(lambda u: u**2, 1.0)
    slow, fast = (oc.solve(bowl, oc.GradientDescent(rate), maxiters=9, history=True) for rate in (0.1, 0.4))
    objective, optimality = optcompile.plot.convergence(slow, fast, labels=["slow", "fast"]).axes
    np.testing.assert_allclose(objective.lines[0].get_ydata(), 0.64 ** np.arange(10))
    np.testing.assert_allclose(optimality.lines[1].get_ydata(), 2 * 0.2 ** np.arange(10))
    with pytest.raises(ValueError, match="history=True"):
        optcompile.plot.convergence(oc.solve(problem()))
    pyplot.close("all")
