"""Points at which the gradient vanishes or the steps do, and that are no minimum or no root."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import optcompile as oc
from optcompile import ReturnCode

FIT, LBFGS = oc.LevenbergMarquardt(), oc.LBFGS()


def name_of(value):
    return type(value).__name__ if isinstance(value, oc.Solver) else None


# Saddles


def two_wells(u):
    return u[0] ** 2 + (u[1] ** 2 - 1) ** 2


@pytest.mark.parametrize("solver", [LBFGS, oc.BFGS(), oc.TrustRegionNewton(), oc.Adam(0.05)], ids=name_of)
def test_every_solver_leaves_a_saddle(solver):
    problem = oc.OptimizationProblem(two_wells, [1.0, 0.0])
    for start in ([1.0, 0.0], [0.0, 0.0]):
        sol = oc.solve(problem.remake(u0=start), solver)
        assert sol.success
        assert_allclose(np.abs(sol.u), [0, 1], atol=1e-7)


@pytest.mark.compiled
def test_a_batch_under_jit_leaves_its_saddles():
    problem, starts = (
        oc.OptimizationProblem(two_wells, np.zeros(2, "f4")),
        np.float32([[1, 0], [0, 0], [1, 2]]),
    )
    sol = jax.jit(jax.vmap(lambda u0: oc.solve(problem.remake(u0=u0))))(starts)
    assert sol.success.all()
    assert_allclose(np.abs(sol.u), [[0, 1]] * 3, atol=1e-3)


@pytest.mark.parametrize(
    ("f", "start", "bounds", "minimum"),
    [
        pytest.param(lambda u: (u[0] * u[1] - 1) ** 2, [0.0, 0.0], {}, 0, id="no diagonal"),
        pytest.param(lambda u: u**3 + u**4, 1.0, {}, -27 / 256, id="an inflection"),
        pytest.param(lambda u: -jnp.sum(u**2), np.zeros(3), {"lb": 0, "ub": 2}, -12, id="a corner"),
        pytest.param(
            lambda u: (u[0] ** 2 - 1) ** 2 + jnp.sum(np.arange(1, 100) * (u[1:] - 1) ** 2),
            np.zeros(100),
            {},
            0,
            id="one of many",
        ),
    ],
)
def test_other_saddles(f, start, bounds, minimum):
    sol = oc.solve(oc.OptimizationProblem(f, start, **bounds))
    assert sol.success and sol.objective == pytest.approx(minimum, abs=1e-12)


INFLECTIONS = {  # the objective, a start, and the least value between -2 and 2
    "at zero": (lambda u: u[0] ** 3 + (u[1] - 1) ** 2, [1, 0], -8),
    "from below": (lambda u: -(u[0] ** 3) + (u[1] - 1) ** 2, [-1, 0], -8),
    "of the fifth order": (lambda u: u[0] ** 5 + u[0] ** 6 + (u[1] - 1) ** 2, [1, 0], -(5**5) / 6**6),
    "oblique": (lambda u: (u[0] + u[1]) ** 3 + (u[0] - u[1]) ** 2, [1, 0.3], -64),
    "at the start": (lambda u: (u[0] + u[1]) ** 3 + (u[0] - u[1]) ** 2, [0, 0], -64),
    "a maximum, shallow beside a barrier": (lambda u: u[1] ** 2 - u[0] ** 2 / 400, [0, 0], -0.01),
    "a flat minimum": (lambda u: u[0] ** 4 + (u[1] - 1) ** 2, [1, 0], 0),
}


@pytest.mark.parametrize("solver", [LBFGS, oc.InteriorPoint()], ids=name_of)
@pytest.mark.parametrize("name", INFLECTIONS)
def test_an_inflection_is_passed(solver, name):
    f, start, minimum = INFLECTIONS[name]
    sol = oc.solve(oc.OptimizationProblem(f, start, lb=-2, ub=2), solver)
    assert sol.success and sol.objective == pytest.approx(minimum, abs=1e-12)


def test_a_step_that_the_value_cannot_show_is_not_taken_for_ever():
    problem = oc.OptimizationProblem(
        lambda u: u[0] ** 3 + (u[1] - 0.3) ** 2 + jnp.cosh(u[2] - u[1] ** 2) - 1, [0.7, 0, 2], lb=-2
    )
    sol = oc.solve(problem, oc.InteriorPoint(), maxiters=200)
    assert sol.retcode == ReturnCode.Stalled or (sol.success and sol.objective == pytest.approx(-8))


@pytest.mark.parametrize("solver", [FIT, LBFGS], ids=name_of)
def test_equal_terms_part(solver):
    t = np.linspace(0, 5, 50)
    y = 3 * np.exp(-0.3 * t) + 2 * np.exp(-4 * t)
    sol = oc.solve(
        oc.LeastSquaresProblem(lambda u: u[0] @ jnp.exp(-u[1][:, None] * t) - y, np.ones((2, 2))), solver
    )
    assert sol.message == "Converged to a stationary point."
    assert_allclose(sol.u[:, np.argsort(sol.u[1])], [[3, 2], [0.3, 4]], rtol=1e-7)


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_a_fit_leaves_a_saddle_at_which_its_jacobian_has_full_rank(dtype):
    problem = oc.LeastSquaresProblem(lambda u: jnp.stack([u[0] - 1, u[1], u[1] ** 2 - 1]), np.ones(2, dtype))
    for start in ([3, 0], [1, 0]):
        sol = oc.solve(problem.remake(u0=np.array(start, dtype)))
        assert sol.success
        assert_allclose(np.abs(sol.u), [1, 0.5**0.5], rtol=100 * np.finfo(dtype).eps ** 0.5)


# Plateaus

X = np.linspace(480, 520, 81)


def peak(x, height, centre, width, floor):
    return height * jnp.exp(-0.5 * ((x - centre) / width) ** 2) + floor


@pytest.mark.parametrize("solver", [FIT, LBFGS, oc.Adam(0.05)], ids=name_of)
@pytest.mark.parametrize("fixed", [(), "width"])
def test_a_peak_that_misses_the_data_is_stalled_and_named(solver, fixed):
    y = 5 * np.exp(-0.5 * ((X - 500) / 3) ** 2) + 1
    start = {"height": 1.0, "centre": 1.0, "width": 3.0, "floor": 1.0}
    sol = oc.solve(oc.LeastSquaresProblem(lambda u: peak(X, **u) - y, start, fixed=fixed), solver)
    assert sol.retcode == ReturnCode.Stalled and "plateau" in sol.message
    assert {name for name in start if name in sol.message} == {"height", "centre", "width"} - {fixed}


@pytest.mark.parametrize("closed_over", [False, True])
def test_a_line_too_narrow_for_any_move_to_meet_is_a_plateau(closed_over):
    x = np.linspace(6562.0, 6563.6, 81)
    y = 5 * np.exp(-0.5 * ((x - 6562.8) / 0.1) ** 2) + 1
    start = {"height": 1.0, "centre": 1.0, "width": 0.1, "floor": 0.0}
    problem = oc.CurveFitProblem(lambda u, x: peak(x, **u), start, x, y, fixed="width")
    if closed_over:
        problem = oc.LeastSquaresProblem(lambda u: peak(x, **u) - y, start, fixed="width")
    sol = oc.solve(problem, oc.LevenbergMarquardt())
    assert sol.retcode == ReturnCode.Stalled and "centre" in sol.message


@pytest.mark.parametrize(
    "solver", [oc.InteriorPoint(), oc.AugmentedLagrangian(), oc.SciPy("SLSQP")], ids=name_of
)
def test_a_plateau_is_stalled_with_constraints_too(solver):
    y = 5 * np.exp(-0.5 * ((X - 500) / 3) ** 2) + 1
    problem = oc.OptimizationProblem(
        lambda u: jnp.sum((peak(X, *u) - y) ** 2), np.ones(4), cons=lambda u: u[3] ** 3, ucons=1.5**3
    )
    assert oc.solve(problem, solver).retcode == ReturnCode.Stalled
    sol = oc.solve(problem.remake(u0=[4, 499, 2.5, 1]), solver)
    assert sol.success and sol.u == pytest.approx([5, 500, 3, 1], rel=1e-3)


def test_scipy_is_not_believed_at_a_saddle():
    sol = oc.solve(oc.OptimizationProblem(two_wells, [1.0, 0.0]), oc.SciPy("BFGS"))
    assert sol.retcode == ReturnCode.Stalled and "terminated successfully" in sol.message


@pytest.mark.compiled
@pytest.mark.slow
def test_a_batch_counts_its_plateaus():
    y = 5 * np.exp(-0.5 * ((X - 500) / 3) ** 2) + 1
    problem = oc.LeastSquaresProblem(lambda u: peak(X, *u) - y, np.ones(4))
    sol = oc.solve_batch(problem, u0=np.array([[1.0, 1, 1, 1], [4, 498, 2, 1]]))
    assert sol.retcode.tolist() == [ReturnCode.Stalled, ReturnCode.Success]
    assert "1 on a plateau" in sol.message and "plateau" in sol[0].message


@pytest.mark.parametrize(
    ("f", "start"),
    [
        pytest.param(lambda u: (u[0] - 1) ** 2 - jnp.exp(-((u[1] - 50) ** 2)), [0.0, 1.0], id="a far well"),
        pytest.param(lambda u: 1 - jnp.exp(-((u - 2.4e9 - 80) ** 2) / 81), 2.4e9 - 400, id="far from zero"),
        pytest.param(lambda u: 1 + jnp.tanh(30 * u) ** 2, 1.0, id="saturated"),
    ],
)
def test_a_plateau_of_any_objective_is_stalled(f, start):
    sol = oc.solve(oc.OptimizationProblem(f, start))
    assert sol.retcode == ReturnCode.Stalled and "plateau" in sol.message


def test_a_decay_that_fits_one_point_is_a_plateau():
    t = np.linspace(45, 2400, 80)
    y = 22 + 63 * np.exp(-t / 520)
    sol = oc.solve(
        oc.LeastSquaresProblem(lambda u: u[0] * jnp.exp(-t / u[1]) + u[2] - y, [1e22, 0.95, 34.0]),
        oc.LevenbergMarquardt(),
    )
    assert sol.retcode == ReturnCode.Stalled and "do not determine u[0], u[1] here" in sol.message


T = np.linspace(0, 5, 30)


@pytest.mark.parametrize("solver", [FIT, LBFGS], ids=name_of)
@pytest.mark.parametrize(
    ("model", "options"),
    [
        pytest.param(lambda u: u[0] * T + 0 * u[1], {}, id="unused"),
        pytest.param(lambda u: u[0] * u[1] * T, {}, id="a product"),
        pytest.param(lambda u: u[0] * (u[1] * T) / u[1], {}, id="cancels"),
        pytest.param(
            lambda u: u[0] * T - u[1] * jnp.exp(-u[2] * T), {"lb": [-9, 0, -9]}, id="no amplitude at a bound"
        ),
    ],
)
def test_what_is_redundant_everywhere_keeps_its_success(solver, model, options):
    y = 2 * T + np.exp(-T)
    sol = oc.solve(oc.LeastSquaresProblem(lambda u: model(u) - y, np.ones(3), **options), solver)
    assert sol.success and ("do not determine" in sol.message) == (solver is FIT)
    assert sol.objective == pytest.approx((y @ y - (y @ T) ** 2 / (T @ T)) / 2)


@pytest.mark.parametrize(
    ("f", "start", "minimum"),
    [
        pytest.param(
            lambda u: jnp.sum(jnp.maximum(1 - u, 0) ** 2), [0.0, -1, 3], 0, id="a penalty that is met"
        ),
        pytest.param(lambda u: 1 + 1e-14 * (u - 1) ** 2, 1.0, 1, id="very wide"),
        pytest.param(lambda u: 1 + u**4, 0.0, 1, id="quartic"),
    ],
)
def test_a_flat_bottom_is_no_plateau(f, start, minimum):
    sol = oc.solve(oc.OptimizationProblem(f, start))
    assert sol.success and sol.objective == minimum


# Kinks


@pytest.mark.parametrize(("size", "origin"), [(2, 0), (9, 1e6), (33, 0), (33, 1e6)])
def test_lasso_ends_at_its_minimum_or_without_success(size, origin):
    y = np.linspace(-2, 2, size) + 0.3

    def lasso(u):
        return jnp.sum((u - origin - y) ** 2) / 2 + jnp.sum(jnp.abs(u - origin))

    sol = oc.solve(oc.OptimizationProblem(lasso, origin + y))
    minimum = np.sign(y) * np.maximum(np.abs(y) - 1, 0)
    assert sol.retcode == ReturnCode.Stalled or (
        sol.success and np.allclose(sol.u - origin, minimum, atol=1e-7)
    )


# Small unknowns, and roots


def test_an_unknown_does_not_rest_just_because_it_is_tiny():
    sol = oc.solve(oc.OptimizationProblem(lambda u: 1 + u * jnp.log(u) + 20 * u, 1.0, lb=1e-300))
    assert sol.success and sol.u == pytest.approx(np.exp(-21), rel=1e-2, abs=0)


@functools.cache
def water():
    return oc.NonlinearProblem(
        lambda u, p: jnp.stack([u[0] * u[1] - p[0], u[0] - u[1] - p[1]]), [1.0, 1.0], np.ones(2), lb=0
    )


@given(st.floats(-20, 0), st.floats(-3, 0))
def test_a_small_root_is_found_to_its_own_digits_and_its_absence_too(product, excess):
    product, excess = 10**product, 10**excess
    larger = (excess + np.sqrt(excess**2 + 4 * product)) / 2
    sol = oc.solve(water().remake(p=np.array([product, excess])))
    assert sol.message == "Converged to a root."
    assert_allclose(sol.u, [larger, product / larger], rtol=1e-7)
    assert (
        oc.solve(water().remake(p=np.array([-product, excess])), oc.LevenbergMarquardt()).retcode
        == ReturnCode.Stalled
    )


@pytest.mark.parametrize(
    ("f", "start", "bounds"),
    [
        (lambda u: jnp.stack([u[0] - 1e9, u[1] * ((u[1] - 2) ** 2 + 0.1)]), [1.0, 3.0], {}),
        (lambda u: u - (1.7e9 - 100), 1.7e9 + 5, {"lb": 1.7e9}),
        (lambda u: u - 1.7e9 - np.array([1, -1]), 1.7e9 + 5, {}),
        (lambda u: 2 + jnp.sin(u), 1e9, {}),
        (lambda u: (u - 1e9) * ((u - 1e9 - 2) ** 2 + 0.1), 1e9 + 2.1, {}),
    ],
)
def test_a_large_number_excuses_no_residual(f, start, bounds):
    sol = oc.solve(oc.NonlinearProblem(f, start, **bounds), oc.LevenbergMarquardt())
    assert sol.retcode == ReturnCode.Stalled and "no root" in sol.message


@pytest.mark.parametrize(
    ("f", "root"),
    [
        (lambda u: u**2, 0),
        (lambda u: (u - 2) ** 2, 2),
        (lambda u: u - 1e-20, 1e-20),
        (lambda u: jnp.exp(u) - 1.00001, np.log(1.00001)),
    ],
)
def test_roots_that_are_double_or_tiny_or_rounded(f, root):
    sol = oc.solve(oc.NonlinearProblem(f, 1.0))
    assert sol.success
    assert_allclose(sol.u, root, rtol=1e-7, atol=0 if root else 1e-14)


def test_a_buffer_of_six_species_has_one_root():
    def equilibria(u):
        h, oh, acid, anion, cation, base = u
        return jnp.stack(
            [
                h * oh - 1e-14,
                h * anion - 1.8e-5 * acid,
                h * base - 5.6e-10 * cation,
                acid + anion - 0.1,
                base + cation - 0.15,
                h + cation - oh - anion,
            ]
        )

    def charge(ph):
        h = 10**-ph
        return h + 0.15 * h / (h + 5.6e-10) - 1e-14 / h - 0.1 * 1.8e-5 / (h + 1.8e-5)

    sol = oc.solve(oc.NonlinearProblem(equilibria, np.full(6, 0.01), lb=0))
    assert sol.message == "Converged to a root."
    assert -np.log10(sol.u[0]) == pytest.approx(scipy.optimize.brentq(charge, 0, 14), abs=1e-7)


@pytest.mark.parametrize("degree", [3, 4])
def test_a_polynomial_in_calendar_years_is_a_plain_success(degree):
    years = np.arange(2000.0, 2021)
    y = np.sin(years / 3)
    sol = oc.solve(oc.LeastSquaresProblem(lambda u: jnp.polyval(u, years) - y, np.zeros(degree + 1)))
    assert sol.success and (degree > 3 or sol.message == "Converged to a stationary point.")
    assert_allclose(sol.residual, np.polynomial.Polynomial.fit(years, y, degree)(years) - y, atol=1e-4)


# A verdict belongs to the problem, not to its units

SHAPES = {  # residuals of three unknowns, a start, and the least value if the verdict is to be Success
    "valley": (lambda z: (3 * (z[1] - z[0] ** 2), 1 - z[0], z[2] - 2, 0.5 + 0 * z[0]), (-1, 1, 1), 0.125),
    "saddle": (lambda z: (z[0] - 1, z[1] ** 2 - 1, z[2] + z[0], 0.5 + 0 * z[0]), (3, 0, 1), 0.125),
    "plateau": (
        lambda z: (z[0] - 1, z[2] * jnp.exp(-((z[1] - 40) ** 2)) - 1, z[0] - 2, z[0]),
        (3, 1, 1),
        None,
    ),
}


@functools.cache
def transformed(shape):
    def residuals(u, p):
        return p["gain"] * jnp.stack(SHAPES[shape][0](p["order"] @ ((u - p["origin"]) / p["unit"])))

    p = {"gain": 1.0, "order": np.eye(3), "origin": np.zeros(3), "unit": np.ones(3)}
    return oc.LeastSquaresProblem(residuals, np.zeros(3), p)


@pytest.mark.parametrize("solver", [FIT, LBFGS], ids=name_of)
@pytest.mark.parametrize("shape", SHAPES)
@given(seed=st.integers(0, 2**32 - 1), shifted=st.booleans())
def test_a_verdict_survives_new_units_origins_and_orders(solver, shape, seed, shifted):
    rng, (_, start, minimum) = np.random.default_rng(seed), SHAPES[shape]
    unit, order = 2.0 ** rng.integers(-20, 20, 3), np.eye(3)[rng.permutation(3)]
    origin = shifted * unit * np.round(10 ** rng.uniform(0, 7, 3))
    p = {"gain": 10 ** rng.uniform(-6, 6), "order": order, "origin": origin, "unit": unit}
    problem = transformed(shape).remake(u0=origin + unit * (order.T @ start), p=p)
    sol = oc.solve(problem, solver)
    assert sol.retcode == (ReturnCode.Stalled if minimum is None else ReturnCode.Success)
    if sol.success:
        assert sol.objective / p["gain"] ** 2 == pytest.approx(minimum, rel=1e-9)
        assert oc.solve(problem.remake(u0=sol.u), solver).objective >= sol.objective * (1 - 1e-9)
