"""Kinks as written, against linear programming, scikit-learn and the same problems rewritten by hand."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.optimize
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax
from sklearn.datasets import load_breast_cancer, load_diabetes
from sklearn.linear_model import ElasticNet, Lasso

import optcompile as oc
from optcompile.scipy import minimize

EPIGRAPH = oc.Epigraph()
ROWS, COLUMNS = 30, 4
ZEROS = np.zeros(COLUMNS)


def data(seed=0, rows=ROWS):
    rng = np.random.default_rng(seed)
    design = rng.standard_normal((rows, COLUMNS))
    design[:, 0] = 1
    return design, design @ [1.0, 0.0, -2.0, 0.0] + 0.3 * rng.standard_t(3, rows)


A, B = data()


def residuals(u, p=(A, B)):
    return p[0] @ u - p[1]


def deviations(u, p):
    return abs(residuals(u, p)).sum()


def lasso(u, penalty):
    return (residuals(u) ** 2).mean() / 2 + penalty * abs(u).sum()


def by_linprog(design, y, above=1.0, below=1.0):
    """The least weighted sum of deviations, from the dual."""
    return -scipy.optimize.linprog(y, A_eq=design.T, b_eq=ZEROS, bounds=(-below, above)).fun


def by_slsqp(f, start, inequalities):
    constraints = {"type": "ineq", "fun": inequalities}
    found = scipy.optimize.minimize(f, start, constraints=constraints, tol=1e-13, options={"maxiter": 500})
    return found.fun


def solved(f, u0=ZEROS, p=None, **arguments):
    sol = oc.solve(oc.OptimizationProblem(f, u0, p, **arguments), EPIGRAPH)
    assert sol.success, sol
    return sol


# The classics


@pytest.fixture(scope="module")
def lad():
    return oc.OptimizationProblem(deviations, ZEROS, (A, B))


@settings(max_examples=12)
@given(st.integers(0, 1000), st.sampled_from([1e-9, 1, 1e8]), st.sampled_from([0, 1e3, 1e6]), st.booleans())
def test_absolute_deviations_in_any_units_and_from_any_origin(lad, seed, unit, offset, near):
    design, y = data(seed)
    measured = unit * (y + offset)
    start = np.linalg.lstsq(design, measured)[0] if near else ZEROS
    sol = oc.solve(lad.remake(u0=start, p=(design, measured)), EPIGRAPH)
    assert sol.success and sol.objective / unit == pytest.approx(by_linprog(design, y), rel=1e-7)


def test_a_quantile_within_jit_and_with_missing_data():
    y = np.where(np.arange(ROWS) < 3, np.nan, B)
    loss = jax.jit(lambda r: jnp.nansum(jnp.maximum(0.8 * r, -0.2 * r)))
    sol = solved(lambda u: loss(A @ u - y))
    assert sol.objective == pytest.approx(by_linprog(A[3:], B[3:], above=0.8, below=0.2), rel=1e-9)


@pytest.mark.parametrize(
    ("f", "sense"),
    [
        (lambda u: jnp.linalg.norm(residuals(u), np.inf), "min"),
        (lambda u: jnp.stack([residuals(u), -residuals(u)], 1).min(1).min(), "max"),
    ],
)
def test_minimax(f, sense):
    sides = np.column_stack([np.vstack([A, -A]), -np.ones(2 * ROWS)])
    least = scipy.optimize.linprog(np.eye(COLUMNS + 1)[-1], sides, np.append(B, -B), bounds=(None, None)).fun
    assert abs(solved(f, sense=sense).objective) == pytest.approx(least, rel=1e-9)


def test_total_variation_with_a_sparse_system():
    y = np.repeat([0.0, 2.0, 1.0], 30) + np.random.default_rng(0).normal(0, 0.3, 90)
    transposed = np.diff(np.eye(y.size), axis=0).T
    dual = scipy.optimize.lsq_linear(transposed, y, bounds=(-1, 1), method="bvls").x
    sol = solved(lambda u: ((u - y) ** 2).sum() / 2 + abs(jnp.diff(u)).sum(), y)
    np.testing.assert_allclose(sol.u, y - transposed @ dual, atol=1e-8)


@pytest.mark.parametrize("hinge", [jax.nn.relu, lambda x: lax.clamp(0.0, x, np.inf)])
def test_a_hinge_loss(hinge):
    signed = np.sign(B)[:, None] * A
    least = by_slsqp(
        lambda z: z[COLUMNS:].mean() + 0.01 * z[:COLUMNS] @ z[:COLUMNS],
        np.pad(np.ones(ROWS), (COLUMNS, 0)),
        lambda z: np.append(z[COLUMNS:], z[COLUMNS:] - 1 + signed @ z[:COLUMNS]),
    )
    assert solved(lambda u: hinge(1 - signed @ u).mean() + 0.01 * u @ u).objective == pytest.approx(
        least, 1e-7
    )


def test_an_exponential_by_absolute_deviations_from_a_poor_start():
    t = np.linspace(0, 10, ROWS)
    y = 100 * np.exp(-0.3 * t) + 15 + np.random.default_rng(0).standard_t(2, ROWS)

    def misfit(u, xp):
        return u[0] * xp.exp(-u[1] * t) + u[2] - y

    least = by_slsqp(
        lambda z: z[3:].sum(),
        np.append([100, 0.3, 15], np.full(ROWS, 10)),
        lambda z: np.append(z[3:] - misfit(z, np), z[3:] + misfit(z, np)),
    )
    assert solved(lambda u: abs(misfit(u, jnp)).sum(), np.ones(3)).objective == pytest.approx(least, 1e-7)


def test_a_limit_on_turnover_has_its_own_multiplier():
    held = np.full(5, 0.2)
    returns = np.array([0.02, 0.04, 0.05, 0.07, 0.12])
    problem = oc.OptimizationProblem(
        lambda w: returns @ w,
        held,
        sense="max",
        lb=0,
        cons=lambda w: jnp.array([w.sum(), abs(w - held).sum()]),
        lcons=[1, 0],
        ucons=[1, 0.3],
    )
    sol = oc.solve(problem, EPIGRAPH)
    assert sol.success and sol.violation < 1e-14
    np.testing.assert_allclose(sol.u, [0.05, 0.2, 0.2, 0.2, 0.35], atol=1e-12)
    np.testing.assert_allclose(sol.multipliers, [0.07, 0.05], atol=1e-12)
    slack = oc.solve(problem.remake(ucons=[1, 5]), EPIGRAPH)
    assert slack.success and slack.u.tolist() == pytest.approx([0, 0, 0, 0, 1]) and slack.multipliers[1] == 0


# Kinks on the unknowns


def test_a_path_of_penalties_has_the_nonzeros_of_scikit_learn():
    penalties = np.geomspace(3, 0.003, 12)
    path = oc.solve_batch(oc.OptimizationProblem(lasso, ZEROS, 1.0), EPIGRAPH, p=penalties)
    expected = np.array([Lasso(x, fit_intercept=False, tol=1e-14).fit(A, B).coef_ for x in penalties])
    assert path.success.all() and ((path.u == 0) == (expected == 0)).all()
    np.testing.assert_allclose(path.u, expected, atol=1e-7)


@pytest.mark.parametrize(
    "penalty",
    [
        lambda w: 0.2 * jnp.linalg.norm(w, 1),
        lambda w: abs(-0.4 * w[np.array([2, 0, 1])] / 2).sum(),
        lambda w: 0.2 * (jnp.clip(w, 0) - jnp.minimum(w, 0)).sum(),
    ],
)
def test_an_elastic_net_with_a_free_intercept_has_exact_zeros(penalty):
    def net(u):
        return ((A[:, 1:] @ u["w"] + u["c"] - B) ** 2).mean() / 2 + penalty(u["w"]) + 0.1 * u["w"] @ u["w"]

    expected = ElasticNet(0.4, l1_ratio=0.5, tol=1e-14).fit(A[:, 1:], B)
    sol = solved(net, {"w": np.ones(3), "c": 0.0})
    assert (sol.u["w"] == 0).tolist() == (expected.coef_ == 0).tolist() == [True, False, True]
    np.testing.assert_allclose([*sol.u["w"], sol.u["c"]], [*expected.coef_, expected.intercept_], atol=1e-7)


def test_a_lasso_whose_columns_differ_in_scale():
    design, y = load_diabetes(return_X_y=True, scaled=False)
    expected = Lasso(2.0, tol=1e-14, max_iter=10**6).fit(design, y)
    sol = solved(lambda u: ((design @ u[1:] + u[0] - y) ** 2).mean() / 2 + 2 * abs(u[1:]).sum(), np.zeros(11))
    assert (sol.u[1:] == 0).tolist() == (expected.coef_ == 0).tolist() and not sol.u.all()
    np.testing.assert_allclose(sol.u, [expected.intercept_, *expected.coef_], rtol=1e-6)


def test_a_maximum_with_zero_may_broadcast():
    sol = solved(lambda u: jnp.maximum(u[:, None], jnp.zeros((2, 3))).sum() + ((u - 5) ** 2).sum(), [0, 0])
    np.testing.assert_allclose(sol.u, 3.5)


@pytest.mark.parametrize("solver", [EPIGRAPH, None])
def test_a_clip_that_guards_a_logarithm(solver):
    problem = oc.OptimizationProblem(
        lambda u: u[0] - jnp.log(jnp.clip(u[0], 1e-12, 10)) + abs(u[1]), [0.5, 0.7]
    )
    sol = oc.solve(problem, solver)
    assert sol.success and sol.u.tolist() == [pytest.approx(1), 0]


def test_bounds_are_hard_and_fixed_unknowns_stay():
    target = np.array([3.0, -3.0, 0.5, 0.5, -3.0], np.float32)
    low, high = np.array([[-1, -1, 0.25, -9, -9], [1, 9, 9, -0.5, 9]], np.float32)

    def f(u):
        outside = (u < low).any() | (u > high).any()
        return jnp.where(outside, np.nan, ((u - target) ** 2).sum() / 2 + abs(u).sum()), u.sum()

    sol = solved(f, np.float32([0, 0, 1, -1, -7]), lb=low, ub=high, fixed=np.arange(5) == 4, has_aux=True)
    assert sol.u.dtype == np.float32 and sol.u.tolist() == [1, -1, 0.25, -0.5, -7] and sol.aux == -7.25


@pytest.mark.parametrize(("radius", "expected"), [(1.0, [1, 0, 0]), (7.5, [4, -2, 1.5])])
def test_the_nearest_point_with_a_given_norm(radius, expected):
    """On the larger sphere the problem falls with the magnitudes, so the first round must be undone."""
    target = np.array([3.0, -1.0, 0.5])
    problem = oc.LeastSquaresProblem(
        lambda u: u - target, np.sign(target), cons=lambda u: abs(u).sum(), lcons=radius, ucons=radius
    )
    sol = oc.solve(problem, EPIGRAPH)
    assert (
        sol.success and np.allclose(sol.u, expected) and np.count_nonzero(sol.u) == np.count_nonzero(expected)
    )


# Verdicts


def test_the_sign_of_a_term_may_differ_from_fit_to_fit():
    problem = oc.OptimizationProblem(lambda u, p: (u - 0.25) ** 2 + p * abs(u), 0.5, 1.0)
    sol = oc.solve_batch(problem, EPIGRAPH, p=np.array([1.0, 0.0, -1.0]))
    assert sol.success.all() and sol.u.tolist() == pytest.approx([0, 0.25, 0.75])


def test_hubers_loss_is_smooth_though_written_with_abs():
    def huber(u):
        r = residuals(u)
        return jnp.where(abs(r) < 0.5, r**2 / 2, 0.5 * (abs(r) - 0.25)).sum()

    least = scipy.optimize.least_squares(residuals, ZEROS, loss="huber", f_scale=0.5, ftol=1e-14).cost
    assert solved(huber).objective == pytest.approx(least, 1e-9)


@pytest.mark.parametrize(
    ("f", "u0", "bounds", "least"),
    [
        (lambda u: (u**2 - abs(u) + u).sum() + abs(u[0] - u[1]), [0.0, 0.0], {}, -2),
        (
            lambda u: u[0] * (abs(u[1] - 1) - 1) + (u[1] - 1) ** 2,
            [0.1, 5.0],
            {"lb": [0, -9], "ub": [1, 9]},
            -1,
        ),
        (lambda u: (abs(u[0] - u[1]) - 2) ** 2 + 9 * u @ u, [5.0, -5.0], {}, 36 / 11),
    ],
)
def test_a_minimum_of_the_smooth_problem_alone_is_no_success(f, u0, bounds, least):
    sol = oc.solve(oc.OptimizationProblem(f, u0, **bounds), EPIGRAPH)
    assert sol.retcode == oc.ReturnCode.Stalled or sol.objective == pytest.approx(least)


def test_failures_keep_their_names(lad):
    unbounded = oc.OptimizationProblem(lambda u: abs(u[0] - u[1]) - u[0], [0.0, 0.0])
    assert oc.solve(unbounded, EPIGRAPH).retcode == oc.ReturnCode.Unstable
    infeasible = oc.OptimizationProblem(lambda u: u @ u, [1.0], lb=1, cons=lambda u: abs(u + 1), ucons=1)
    assert oc.solve(infeasible, EPIGRAPH).retcode == oc.ReturnCode.Infeasible
    assert oc.solve(lad.remake(p=(A, B * np.nan)), EPIGRAPH).retcode == oc.ReturnCode.InitialFailure


def test_new_data_widen_the_pattern_of_the_smooth_problem():
    design, y = data(rows=120)
    problem = oc.OptimizationProblem(
        lambda u, p: deviations(jnp.sinh(u), p), ZEROS, (design * (abs(design) > 0.9), y)
    )
    assert oc.solve(problem, EPIGRAPH).success
    sol = oc.solve(problem.remake(p=(design, y)), EPIGRAPH)
    assert sol.success and sol.objective == pytest.approx(by_linprog(design, y), 1e-9)


# Refusals


def in_scan(u):
    def add(total, row):
        return total + abs(row[0] @ u - row[1]), None

    return lax.scan(add, 0.0, (A, B))[0]


def test_a_kink_in_a_loop_is_named_with_its_line():
    problem = oc.OptimizationProblem(in_scan, ZEROS)
    with pytest.raises(ValueError, match=r"test_epigraph.py, line \d+: `return total \+ abs.*outside it"):
        oc.solve(problem, EPIGRAPH)
    sol = oc.solve(problem)
    assert not sol.success and "return total + abs" in sol.message


def test_a_loop_may_hold_abs_of_data_and_the_maxima_of_a_softmax():
    def f(u):
        def add(total, row):
            return total + jax.nn.logsumexp(abs(row) * u) + jax.nn.softplus(u[0]), None

        return lax.scan(add, 0.0, A[:3])[0] + 9 * abs(u).sum()

    assert not solved(f, ZEROS + 1).u.any()


def test_a_problem_that_is_too_large_is_named_with_its_line():
    y = np.ones(300_000)
    problem = oc.OptimizationProblem(lambda u: abs(jnp.cumsum(u) - y).sum(), y)
    with pytest.raises(ValueError, match=r"300,000 more unknowns.*cumsum.*memory.*round off"):
        oc.solve(problem, EPIGRAPH)


def test_derivatives_and_error_bars_are_refused(x64):
    problem = oc.OptimizationProblem(lasso, ZEROS, 0.2)
    with pytest.raises(TypeError, match="Epigraph cannot be differentiated"):
        jax.eval_shape(jax.grad(lambda x: oc.solve(problem.remake(p=x), EPIGRAPH, compile="auto").u[0]), 0.2)
    for solver in (EPIGRAPH, None):
        stored = pickle.loads(pickle.dumps(oc.solve(problem, solver)))
        with pytest.raises(ValueError, match="bootstrap"):
            oc.uncertainty(problem, stored)


# With no solver named


def test_the_default_goes_on_from_a_stall(lad):
    seen = []
    sol = oc.solve(lad, history=True, callback=lambda info: seen.append(info.iteration))
    assert (
        sol.success and "Epigraph" in sol.message and sol.objective == pytest.approx(by_linprog(A, B), 1e-9)
    )
    assert seen == sorted(set(seen)) and len(sol.history.objective) == sol.stats.iterations + 1
    assert sol.history.objective[-1] == pytest.approx(sol.objective)
    named = oc.solve(lad, oc.LBFGS(), history=True)
    assert not named.success and jax.tree.structure(named) == jax.tree.structure(sol)
    assert oc.solve(lad, maxiters=5).stats.iterations == 5


def test_the_default_goes_on_from_a_crawl():
    y = np.repeat([0.0, 2.0, 1.0], 30) + np.random.default_rng(0).normal(0, 0.3, 90)
    problem = oc.OptimizationProblem(lambda u: ((u - y) ** 2).sum() / 2 + abs(jnp.diff(u)).sum(), y)
    sol = oc.solve(problem, maxiters=10**6)
    assert sol.success and "Epigraph" in sol.message and sol.stats.iterations < 1200


def test_a_slow_smooth_problem_with_abs_goes_on_unchanged():
    def chained(u):
        return (100 * abs(u[1:] - u[:-1] ** 2) ** 2 + (1 - u[:-1]) ** 2).sum() + abs(u + 9).sum() / 1e3

    problem = oc.OptimizationProblem(chained, np.full(130, -1.0))
    sol = oc.solve(problem, maxiters=530)
    named = oc.solve(problem, oc.LBFGS(), maxiters=530)
    assert sol.stats[:3] == named.stats[:3] and sol.stats.iterations == 530 and "Epigraph" not in sol.message


def test_kinks_that_cancel_do_not_interrupt_a_slow_solve():
    design, labels = load_breast_cancer(return_X_y=True)
    problem = oc.OptimizationProblem(
        lambda u: optax.huber_loss(design @ u, 2.0 * labels - 1, delta=0.3).sum(), np.zeros(30)
    )
    seen = []
    sol = oc.solve(problem, reltol=0, maxiters=530, callback=lambda info: seen.append(info.iteration))
    assert seen == list(range(1, 531)) and sol.stats.iterations == 530


def test_the_drop_in_goes_on_too():
    result = minimize(deviations, ZEROS, args=((A, B),))
    assert result.success and result.solver == "optcompile.Epigraph"
    assert result.fun == pytest.approx(by_linprog(A, B), 1e-9)


@pytest.mark.slow
def test_a_smooth_problem_compiles_one_program_and_new_penalties_none(compiles):
    problem = oc.OptimizationProblem(lasso, ZEROS, 0.0)
    with compiles(1):
        assert oc.solve(problem).success
    assert oc.solve(problem.remake(p=0.1), EPIGRAPH).success
    with compiles(0):
        assert oc.solve(problem.remake(p=0.2), EPIGRAPH).u[1] == 0
