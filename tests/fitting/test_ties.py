"""Tied unknowns and derived quantities."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import optcompile as oc

X = np.linspace(0, 10, 80)
TRUTH = {
    "b": {"height": 5.0, "centre": 3.0, "sigma": 0.5},
    "a": {"height": 2.0, "centre": 4.5, "sigma": 0.75},
}
TIED = {
    "a.centre": lambda u: u["b"]["centre"] + 2 * u["a"]["sigma"],  # it reads a tie that comes later
    "a.sigma": lambda u: 1.5 * u["b"]["sigma"],
}


def peaks(u, x, xp=jnp):
    return sum(p["height"] * xp.exp(-0.5 * ((x - p["centre"]) / p["sigma"]) ** 2) for p in u.values())


def area(u):
    return u["a"]["height"] * u["a"]["sigma"]


def bowl(u):
    return jnp.sum((u - np.array([1.0, 4.0, 3.0])) ** 2)


BOWL = oc.OptimizationProblem(bowl, np.zeros(3), tied={"u[1]": lambda u: 2 * u[0]})
LOWEST = [1.8, 3.6, 3]


@pytest.mark.compiled
def test_values_errors_and_criteria_are_lmfits():
    lmfit = pytest.importorskip("lmfit")
    y = peaks(TRUTH, X, np) + np.random.default_rng(0).normal(0, 0.2, X.size)
    parameters = lmfit.create_params(**{f"{k}_{name}": x for k, p in TRUTH.items() for name, x in p.items()})
    parameters["a_sigma"].expr, parameters["a_centre"].expr = "1.5 * b_sigma", "b_centre + 2 * a_sigma"
    parameters.add("area", expr="a_height * a_sigma")

    def residual(values):
        return (
            peaks({k: {name: values[f"{k}_{name}"].value for name in p} for k, p in TRUTH.items()}, X, np) - y
        )

    theirs = lmfit.minimize(residual, parameters, xtol=1e-12, ftol=1e-12)
    problem = oc.CurveFitProblem(peaks, TRUTH, X, y, tied=TIED)
    errors = oc.uncertainty(problem, oc.solve(problem), derived={"area": area})
    errors = pickle.loads(pickle.dumps(errors))
    table = errors.to_dict()
    assert [name.replace(".", "_") for name in table["value"]] == list(theirs.params)
    for key in ("value", "stderr"):
        assert_allclose(
            list(table[key].values()), [getattr(x, key) for x in theirs.params.values()], rtol=1e-4
        )
    assert_allclose([errors.aic, errors.bic, errors.dof], [theirs.aic, theirs.bic, theirs.nfree])
    assert_allclose(errors.propagate(area), errors.derived["area"])
    assert errors.stderr["area"] == errors.derived["area"].stderr and errors.pvalue is None
    assert sum(table["tied"].values()) == str(errors).count("tied") == 2 and "fixed" not in str(errors)

    free = [errors.names.index(name.replace("_", ".")) for name in theirs.var_names]
    rows = np.eye(6)[:, free]
    rows[errors.names.index("a.sigma"), 2], rows[errors.names.index("a.centre"), 1:3] = 1.5, [1, 3]
    covariance = rows @ theirs.covar @ rows.T
    assert_allclose(errors.covariance, covariance, rtol=1e-3)
    assert_allclose(
        errors.correlation, covariance / np.sqrt(np.outer(*[covariance.diagonal()] * 2)), atol=1e-4
    )


@pytest.mark.parametrize(
    "solver",
    [
        oc.SciPy("L-BFGS-B"),
        *(pytest.param(x, marks=pytest.mark.slow) for x in (oc.NelderMead(), oc.Adam(0.1))),
    ],
)
def test_any_solver(solver):
    assert_allclose(oc.solve(BOWL, solver).u, LOWEST, rtol=1e-5)


@pytest.mark.slow
def test_given_derivatives_pass_through_the_ties():
    target = np.array([1.0, 4.0, 3.0])
    by_grad = BOWL.remake(grad=lambda u: 2 * (u - target))
    by_jac = oc.LeastSquaresProblem(
        lambda u: u - target, np.zeros(3), jac=lambda u: np.eye(3), tied=BOWL.tied
    )
    for problem in (by_grad, by_jac):
        assert_allclose(oc.solve(problem).u, LOWEST)


@pytest.mark.slow
def test_batches_derivatives_and_exports_have_the_tied_values(x64):
    problem = oc.OptimizationProblem(lambda u, p: bowl(u - p), np.zeros(3), 0.0, tied=BOWL.tied)
    shifts, slopes = np.arange(6.0).reshape(2, 3), np.array([0.6, 1.2, 1])
    sol = oc.solve_batch(problem, p=shifts)
    assert_allclose(sol.u, LOWEST + shifts[..., None] * slopes)
    stderr = oc.uncertainty(problem, sol, p=shifts, errordef=1).stderr
    assert_allclose(stderr, np.broadcast_to(np.sqrt([0.2, 0.8, 1]), (2, 3, 3)))
    assert_allclose(jax.jacobian(lambda p: oc.solve(problem.remake(p=p)).u)(1.0), slopes)
    assert_allclose(oc.compile(problem).export().call(np.zeros(3), np.float64(0))["u"], LOWEST)


@pytest.mark.slow
def test_a_tied_unknown_keeps_within_its_bounds_and_says_so():
    problem = BOWL.remake(ub=[None, 1.0, None])
    errors = oc.uncertainty(problem, oc.solve(problem))
    assert_allclose(errors.values, [1, 1, 3])
    assert errors.at_bound.tolist() == [False, True, False] and "tied, on a bound" in str(errors)


def test_ties_are_ordered_even_where_one_is_nan_at_the_start():
    problem = BOWL.remake(tied={"u[2]": lambda u: u[1] / u[0], "u[1]": lambda u: 2 * u[0]})
    assert oc.derivatives(problem).value(np.array([1.0, 0, 0])) == 0 + 2**2 + 1


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"tied": {"u[3]": jnp.sum}}, r"tied names 'u\[3\]', which is not in u0"),
        ({"tied": {"u[0]": "2 * u[1]"}}, "must be a function"),
        ({"tied": ["u[0]"]}, "tied must be a dict"),
        ({"tied": {"u[0]": lambda u: u[1], "u[1]": lambda u: u[0]}}, "reads its own result"),
        ({"tied": {"u[0]": lambda u: u[1:]}}, "must return the shapes"),
        ({"tied": {"u[2]": lambda u: 1.0, "u[-1]": lambda u: 2.0}}, "twice"),
        ({"fixed": "u[1]"}, "both in fixed and in tied"),
    ],
)
def test_refusals(changes, message):
    with pytest.raises((TypeError, ValueError), match=message):
        BOWL.remake(**changes)


def test_a_tie_may_close_over_a_traced_value(x64):
    def tied_value(ratio):
        problem = oc.OptimizationProblem(
            lambda u: (u["a"] - 1) ** 2 + (u["b"] - 1) ** 2,
            {"a": 0.0, "b": 0.0},
            tied={"b": lambda u: ratio * u["a"]},
        )
        return oc.solve(problem, oc.GradientDescent(0.1)).u["b"]

    assert jax.jit(tied_value)(2.0) == pytest.approx(1.2)
