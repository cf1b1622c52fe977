"""`LeastSquaresProblem` and `LevenbergMarquardt`. Cases share programs, since compiling is the cost."""

import functools
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
from hypothesis import given
from hypothesis import strategies as st

import optcompile as oc
from optcompile.problems import digits, nist_datasets

NIST = Path(__file__).resolve().parents[3] / "shared" / "data" / "nist"
seeds = st.integers(0, 2**32 - 1)


def padded(array, shape, fill=0.0):
    return np.pad(
        array,
        [(0, size - now) for size, now in zip(shape, np.shape(array), strict=True)],
        constant_values=fill,
    )


@functools.cache
def nist():
    """One program for all 27 problems: the data are padded with NaN, and spare unknowns are fixed."""
    if not NIST.is_dir():
        pytest.skip(f"NIST's files are not part of the project, and {NIST} is absent")
    datasets = nist_datasets(NIST)
    models = [lambda b, x, d=d: d.model(b, x if d.x.ndim == 2 else x[:, 0]) for d in datasets]

    def residual(u, p):
        index, x, y, units, gain = p
        return gain * (jax.lax.switch(index, models, u * units, x) - y)

    def changes(index, start, units, gain):
        dataset = datasets[index]
        x = padded(dataset.x.reshape(dataset.y.size, -1), (250, 2), np.nan)
        y = padded(dataset.y, (250,), np.nan)
        u0, fixed = padded(dataset.starts[start], (9,)) / units, np.arange(9) >= dataset.certified.size
        return {"u0": u0, "p": (index, x, y, units, gain), "mask": np.isfinite(y), "fixed": fixed}

    problem = oc.LeastSquaresProblem(residual, **changes(0, 0, np.ones(9), 1.0))
    return datasets, lambda *args: problem.remake(**changes(*args))


@pytest.mark.parametrize("rescaled", [False, True])
@pytest.mark.parametrize("index", range(27))
@pytest.mark.slow
def test_nist_certified_values_and_errors_in_any_units(index, rescaled):
    datasets, build = nist()
    dataset, rng = datasets[index], np.random.default_rng(index)
    size = dataset.certified.size
    for start in (0, 1):
        factors = 10.0 ** (rescaled * rng.uniform(-30, 30, 10))
        problem = build(index, start, factors[:9], factors[9])
        sol = oc.solve(problem)
        assert sol.success
        assert digits((sol.u * factors[:9])[:size], dataset.certified) >= 6
        errors = oc.uncertainty(problem, sol)
        assert errors.dof == dataset.dof
        if dataset.name != "Lanczos1":  # its residuals are rounding errors
            assert digits((errors.stderr * factors[:9])[:size], dataset.certified_stderr) >= 4


def linear(matrix, y, size, **options):
    """`matrix @ u - y`, with rows and columns of zeros up to a shape that many cases share."""
    data = padded(matrix, (60, size)), padded(y, (60,))
    return oc.LeastSquaresProblem(lambda u, p: p[0] @ u - p[1], np.zeros(size, y.dtype), data, **options)


# Twenty unknowns go to LAPACK, and seven do not. Each error is under ten times the least that NumPy's `lstsq`
# made with the rows in eight random orders: 7.5e-8 and 8.5e-5.
@pytest.mark.parametrize(
    ("dtype", "terms", "size", "condition", "error"),
    [(np.float64, 14, 20, 1e9, 7e-7), (np.float32, 7, 7, 1e4, 8e-4)],
)
@pytest.mark.slow
def test_an_ill_conditioned_fit_is_as_accurate_as_lstsq(dtype, terms, size, condition, error):
    matrix = np.vander(np.linspace(0, 1, 60), terms).astype(dtype)
    assert np.linalg.cond(matrix / np.linalg.norm(matrix, axis=0)) > condition
    for truth in np.random.default_rng(0).normal(size=(5, terms)):
        y = (matrix @ truth).astype(dtype)
        sol = oc.solve(linear(matrix, y, size))
        assert sol.success and sol.u.dtype == dtype
        assert np.abs(sol.u[:terms] - truth).max() < error


@pytest.mark.parametrize(("dtype", "size"), [(np.float64, 20), (np.float32, 7)])
@pytest.mark.slow
def test_one_residual_for_two_unknowns_gets_the_shortest_step(dtype, size):
    sol = oc.solve(linear(np.ones((1, 2), dtype), np.ones(1, dtype), size))
    assert sol.success
    assert np.abs(sol.residual).max() <= np.finfo(dtype).eps
    np.testing.assert_allclose(sol.u[:2], 0.5, rtol=1e-2)


@given(seeds, st.integers(1, 60), st.integers(1, 20))
def test_any_shape_and_rank_reaches_the_least_squares_residual(seed, rows, rank):
    rng = np.random.default_rng(seed)
    matrix, y = rng.normal(size=(rows, rank)) @ rng.normal(size=(rank, 20)), rng.normal(size=rows)
    sol = oc.solve(linear(matrix * 10.0 ** rng.uniform(-9, 9, 20), y, 20))
    assert sol.success
    np.testing.assert_allclose(
        sol.residual[:rows], matrix @ np.linalg.lstsq(matrix, y, rcond=1e-11)[0] - y, atol=1e-6
    )


HARD = {  # residuals, start, minimum
    "zero residual": (lambda a, b: (10 * (b - a**2), 1 - a), (-1.2, 1), (1, 1)),
    "already there": (lambda a, b: (10 * (b - a**2), 1 - a), (1, 1), (1, 1)),
    "singular at a zero": (lambda a, b: (a**2, b**2), (1, -2), (0, 0)),
    "singular at a minimum": (lambda a, b: (a**2 + 1, b - 2), (0.7, 0), (0, 2)),
    "a step into NaN": (lambda a, b: (jnp.log(a) + 5, jnp.sqrt(b) - 0.01), (1, 1), (np.exp(-5), 1e-4)),
    "far below the start": (lambda a, b: ((1e9 * a) ** 2 - 1, 1e20 * b - 1), (1, 1), (1e-9, 1e-20)),
    "far above the start": (lambda a, b: (a - 1e10, b**2 - 2), (1e-12, 1e-3), (1e10, 2**0.5)),
    "a constant residual": (lambda a, b: (1e6 + 0 * a, a**2 - 2), (1, 3), (2**0.5, 3)),
    "no minimum": (lambda a, b: (jnp.exp(-a), b), (1, 1), None),
    "a plateau": (lambda a, b: (1 + jnp.exp(-a), b), (1, 1), None),
    "a kink": (lambda a, b: (jnp.abs(a - b) + 1, 0.1 * (a + b - 9)), (0.5, -2), None),
}


@functools.cache
def hard():
    branches = [lambda u, f=f: jnp.stack(f(*u)) for f, _, _ in HARD.values()]
    return oc.LeastSquaresProblem(lambda u, k: jax.lax.switch(k, branches, u), np.ones(2), 0, lb=-np.inf)


@pytest.mark.parametrize("name", HARD)
def test_success_is_true(name):
    _, u0, minimum = HARD[name]
    sol = oc.solve(
        hard().remake(u0=np.array(u0, float), p=list(HARD).index(name)),
        oc.LevenbergMarquardt(),
        maxiters=2000,
    )
    assert np.isfinite(sol.u).all()
    assert sol.success == (minimum is not None)
    if sol.success:
        np.testing.assert_allclose(sol.u, minimum, rtol=1e-6, atol=0 if all(minimum) else 1e-6)


def test_limits_tolerances_and_a_bad_start(compiles):
    problem = hard().remake(u0=np.array([-1.2, 1]))
    full = oc.solve(problem)
    with compiles(0):
        assert oc.solve(problem, maxiters=3).retcode == oc.ReturnCode.MaxIters
        endless = oc.solve(problem, reltol=0, maxiters=80)
        failed = oc.solve(problem.remake(p=list(HARD).index("a step into NaN")))
    assert full.stats.fevals == full.stats.gevals == full.stats.iterations + 1
    assert endless.retcode == oc.ReturnCode.MaxIters and endless.objective <= full.objective
    assert failed.retcode == oc.ReturnCode.InitialFailure and "mask" in failed.message
    assert oc.compile(problem).report().one_kernel == (jax.default_backend() == "cpu")


def test_a_minimum_on_a_bound_is_exactly_on_it():
    sol = oc.solve(hard().remake(u0=np.array([-1.2, 1]), ub=[0.5, np.inf]))
    assert sol.success and sol.u[0] == 0.5
    np.testing.assert_allclose(sol.u[1], 0.25)


# A problem with everything at once: pytrees, a complex unknown and residual, a mask, bounds and a `jac`.

X = np.linspace(-1, 1, 12)


def mixed_residual(u, p):
    return {"real": p["matrix"] @ u["w"] - p["y"], "wave": u["z"] ** 2 * X - (3 + 4j) * X}


def mixed_jacobian(u, p):
    wave = {"w": jnp.zeros((12, 5)), "z": 2 * u["z"] * X}
    return {"real": {"w": p["error"] * p["matrix"], "z": jnp.zeros(12)}, "wave": wave}


@functools.cache
def mixed():
    rng = np.random.default_rng(0)
    p = {"matrix": rng.normal(size=(12, 5)), "y": rng.normal(size=12), "error": 1.0}
    u0 = {"w": np.ones(5), "z": 1 + 1j}
    return oc.LeastSquaresProblem(mixed_residual, u0, p, jac=mixed_jacobian, mask=True, lb={"w": -9})


@given(seeds)
def test_bounds_agree_with_scipy(seed):
    rng = np.random.default_rng(seed)
    matrix, y = rng.normal(size=(12, 5)) + rng.normal(size=(12, 1)) * 5, rng.normal(size=12) * 5
    low, high = -rng.exponential(size=5), rng.exponential(size=5)
    exact = scipy.optimize.lsq_linear(matrix[:9], y[:9], (low, high), method="bvls")
    matrix[9:] = np.nan
    changes = {"lb": {"w": low}, "ub": {"w": high}, "mask": {"real": np.arange(12) < 9}}
    sol = oc.solve(mixed().remake(p={"matrix": matrix, "y": y, "error": 1.0}, **changes))
    assert sol.success
    np.testing.assert_allclose(sol.u["w"], exact.x, atol=1e-7)
    np.testing.assert_array_equal((sol.u["w"] == high) * 1 - (sol.u["w"] == low), exact.active_mask)
    np.testing.assert_allclose(sol.u["z"], 2 + 1j)


def test_a_wrong_jac_is_no_success():
    sol = oc.solve(mixed().remake(p=mixed().p | {"error": -1.0}))
    assert sol.retcode == oc.ReturnCode.Stalled and "jac" in sol.message


def test_jac_gives_the_gradient_that_other_solvers_use():
    problem = mixed().remake(loss="huber", loss_scale=0.7)
    exact = oc.derivatives(problem.remake(jac=None)).grad(problem.u0)
    doubled = oc.derivatives(problem.remake(p=problem.p | {"error": 2.0})).grad(problem.u0)
    np.testing.assert_allclose(doubled["w"], 2 * exact["w"])
    np.testing.assert_allclose(doubled["z"], exact["z"])


def test_outliers_and_their_error_bars():
    x = np.linspace(0, 10, 100)
    clean = 2 * x + 1 + np.random.default_rng(0).normal(0, 0.1, x.size)
    y = clean + 30 * (np.arange(x.size) % 10 == 0)
    problem = oc.LeastSquaresProblem(lambda u, y: u[0] * x + u[1] - y, np.ones(2), y, loss="cauchy")
    for scale in (1.0, 0.2):
        sol = oc.solve(problem.remake(loss_scale=scale))
        exact = np.array([2.0, 1.0])
        for _ in range(100):  # iteratively reweighted least squares
            squares = ((np.polyval(exact, x) - y) / scale) ** 2
            exact = np.polyfit(x, y, 1, w=(1 + squares) ** -0.5)
        assert sol.success
        cost = scale**2 * np.log1p(squares).sum() / 2
        np.testing.assert_allclose([*sol.u, sol.objective], [*exact, cost], rtol=1e-6)
    without_outliers = np.sqrt(np.diag(np.polyfit(x, clean, 1, cov=True)[1]))
    np.testing.assert_allclose(
        oc.uncertainty(problem.remake(loss_scale=scale), sol).stderr, without_outliers, rtol=0.3
    )


@pytest.mark.parametrize("mode", ["forward", "reverse"])
def test_nan_under_a_mask_reaches_no_derivative(mode):
    x, u, v = np.array([1.0, 2.0, np.nan]), np.array([2.0, 0.5]), np.array([1.0, 0.0])
    problem = oc.LeastSquaresProblem(
        lambda u: u[0] * jnp.exp(u[1] * x) / x, u, mask=np.isfinite(x), autodiff=mode
    )
    found, x = oc.derivatives(problem), x[:2]
    shape = np.exp(u[1] * x) / x
    np.testing.assert_allclose(found.jacobian(u), [*np.column_stack([shape, u[0] * x * shape]), [0, 0]])
    np.testing.assert_allclose(found.hvp(u, v), [shape @ shape, 2 * u[0] * (x * shape) @ shape])


def test_the_mode_follows_what_the_model_supports():
    @jax.custom_vjp
    def reverse_only(x):
        return x**3

    reverse_only.defvjp(lambda x: (x**3, x), lambda x, g: (3 * x**2 * g,))

    def forward_only(x):
        return jax.lax.while_loop(lambda c: c[0] < 2, lambda c: (c[0] + 1, c[1] * x), (0, x))[1]

    u = np.arange(1.0, 5.0)
    for residual in (lambda u: reverse_only(u), lambda u: forward_only(u)[:1]):  # tall, then wide
        found = oc.derivatives(oc.LeastSquaresProblem(residual, u)).jacobian(u)
        np.testing.assert_allclose(found, np.diag(3 * u**2)[: len(found)])
    with pytest.raises(TypeError, match=r"forward mode.*\n.*jac"):
        oc.solve(oc.LeastSquaresProblem(lambda u: reverse_only(u), u, autodiff="forward"))


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda: oc.OptimizationProblem(lambda u: u**2, 1.0), TypeError, "LeastSquaresProblem"),
        (lambda: oc.LeastSquaresProblem(lambda u: u, [1, 2], grad=lambda u: u), ValueError, "grad.*jac"),
        (lambda: oc.LeastSquaresProblem(lambda u: u, [1, 2], jac=lambda u: u), ValueError, r"jac.*\(2, 2\)"),
        (lambda: oc.LeastSquaresProblem(lambda u: u, [1, 2], jac="2-point"), TypeError, "jac"),
        (lambda: oc.LeastSquaresProblem(lambda u: u, [1, 2], loss="l1"), ValueError, "loss.*soft_l1"),
        (lambda: oc.LeastSquaresProblem(lambda u: u, [1, 2], mask=[True] * 3), ValueError, "mask"),
        (
            lambda: oc.LeastSquaresProblem(lambda u: u, np.ones(10**6), jac=lambda u: jnp.diag(u)),
            ValueError,
            "Jacobian.*LBFGS",
        ),
    ],
)
def test_refusals(build, error, message, compiles):
    with compiles(0), pytest.raises(error, match=message):
        oc.solve(build(), oc.LevenbergMarquardt())


def test_a_huge_jacobian_that_proves_dense_is_refused():
    with pytest.raises(ValueError, match=r"Jacobian.*LBFGS"):
        oc.solve(oc.LeastSquaresProblem(lambda u: u + u.sum() ** 2, np.ones(300_000)))


@pytest.mark.compiled
def test_an_inexact_jacobian_ends_in_a_verdict_and_never_climbs_until_maxiters():
    t, rng = np.linspace(0, 4, 30), np.random.default_rng(0)

    def curve(u):
        return u[0] * jnp.exp(-t / u[1]) + u[2]

    p = 3 * np.exp(-t / 1.3) + 0.5 + 0.1 * rng.normal(size=(40, 30)), 1 + 0.01 * rng.normal(size=(40, 30, 3))
    problem = oc.LeastSquaresProblem(
        lambda u, p: curve(u) - p[0],
        np.ones(3),
        (p[0][0], p[1][0]),
        jac=lambda u, p: p[1] * jax.jacfwd(curve)(u),
    )
    sol = oc.solve_batch(problem, p=p)
    assert set(sol.retcode) <= {oc.ReturnCode.Success, oc.ReturnCode.Stalled}
    for y, found in zip(p[0], sol.objective, strict=True):
        least = scipy.optimize.least_squares(
            lambda u, y=y: u[0] * np.exp(-t / u[1]) + u[2] - y, [3, 1.3, 0.5]
        )
        assert found <= 1.01 * least.cost
