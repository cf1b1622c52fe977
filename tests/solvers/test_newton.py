"""Square systems: the factorisation of `J` itself, Newton's method on it, the way back, and derivatives."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import sparse

import optcompile as oc
from optcompile.linalg.dense import Dense, DenseMatrix
from optcompile.linalg.sparse_lu import SparseLU
from optcompile.problem.tracing import evaluated
from optcompile.solvers.levenberg_marquardt import sparse as sparse_model


@settings(max_examples=8)
@given(st.integers(0, 99), st.sampled_from([2, 30, 150]), st.booleans())
def test_a_solve_with_an_unsymmetric_pattern(seed, size, has_hub):
    generator = np.random.default_rng(seed)
    dense = generator.normal(size=(size, size)) * (generator.random((size, size)) < 3 / size)
    dense[0] += has_hub
    dense += np.diag(1 + abs(dense).sum(1))
    matrix = sparse.csr_array(dense)
    vector = generator.normal(size=size)
    with jax.enable_x64(True):
        found = evaluated(lambda a, b: SparseLU(matrix != 0).inverse(a)(b), matrix.data, vector)
    assert_allclose(dense @ found, vector, atol=1e-12)


@given(st.integers(0, 99), st.sampled_from([1, 3, 16]))
def test_a_small_dense_solve_exchanges_rows(seed, size):
    generator = np.random.default_rng(seed)
    matrix = np.roll(np.triu(generator.normal(size=(size, size)), 1) / size + np.eye(size), 1, axis=0)
    vector = generator.normal(size=size)
    with jax.enable_x64(True):
        found = evaluated(lambda a, b: Dense(size, size).inverse(DenseMatrix(a))(b), matrix, vector)
    assert_allclose(matrix @ found, vector, atol=1e-12)


def test_a_pattern_with_two_rows_for_one_column_is_singular():
    assert not SparseLU(sparse.csr_array(np.array([[1, 0, 0], [1, 0, 0], [1, 1, 1]], bool))).is_regular


SIZE = 40
SOURCE = np.linspace(1, 2, SIZE)


def transport(u, source, xp=jnp):
    """Each cell has the one upstream of it."""
    return u + 0.3 * u**3 - 0.9 * xp.pad(u, (1, 0))[:-1] - source


ROOT = scipy.optimize.fsolve(transport, np.ones(SIZE), (SOURCE, np), xtol=1e-12)


def system(f=transport, start=1.0, sparsity="auto", **options):
    return oc.NonlinearProblem(f, np.full(SIZE, start), SOURCE, sparsity=sparsity, **options)


@pytest.mark.parametrize(
    "rearranged",
    [lambda r: r, lambda r: r[::-1], lambda r: r * 1e8 ** np.cos(np.arange(SIZE))],
    ids=["as they are", "with no diagonal", "in other units"],
)
def test_newtons_method_needs_no_normal_equations(rearranged, monkeypatch):
    monkeypatch.delattr(sparse_model, "_planned")
    sol = oc.solve(system(lambda u, p: rearranged(transport(u, p))), oc.LevenbergMarquardt())
    assert sol.success and sol.stats.iterations < 12
    assert_allclose(sol.u, ROOT, rtol=1e-10)


@pytest.mark.parametrize("sparsity", ["auto", None])
def test_a_step_that_overshoots_is_shortened(sparsity):
    """Whole steps of Newton's diverge on `arctan(x)` from beyond 1.39."""
    problem = system(lambda u, p: jnp.arctan(2 * transport(u, p)), start=0.0, sparsity=sparsity)
    sol = oc.solve(problem, oc.LevenbergMarquardt())
    assert sol.success and sol.stats.iterations < 20
    assert_allclose(sol.u, ROOT, rtol=1e-10)


def test_weights_that_lead_in_a_circle_are_given_up():
    """Wood's system from far away (Moré, Garbow and Hillstrom, 1981). For `scaling._MOST_STEPS`."""

    def wood(u):
        x, y = u[::2], u[1::2]
        valleys = np.array([200, 180]) * (y - x**2)
        return jnp.stack([x - 1 - x * valleys, valleys + 20.2 * (y - 1) + 19.8 * (y[::-1] - 1)], 1).ravel()

    problem = oc.NonlinearProblem(wood, [-300.0, -100, -300, -100])
    sol = oc.solve(problem, oc.LevenbergMarquardt(), maxiters=500)
    assert sol.retcode in (oc.ReturnCode.Success, oc.ReturnCode.Stalled) and sol.optimality < 1e-4


def test_the_trust_region_takes_over_at_a_singular_start_and_at_a_bound():
    def squares(u, p):
        return jnp.concatenate([u[:1] ** 2 + u[1:2] - 6, u[1:] - 2])

    singular = oc.solve(system(squares, start=0.0), oc.LevenbergMarquardt())
    assert singular.success
    assert_allclose(abs(singular.u), 2)
    held = oc.solve(system(ub=1.5), oc.LevenbergMarquardt())
    least = scipy.optimize.least_squares(
        transport, np.ones(SIZE), bounds=(-9, 1.5), args=(SOURCE, np), gtol=1e-13
    )
    assert held.retcode == oc.ReturnCode.Stalled and "no root" in held.message
    assert_allclose(held.objective, least.cost, rtol=1e-6)


@pytest.mark.slow
@pytest.mark.compiled
def test_a_batch_and_a_checkpoint(tmp_path):
    problem = system()
    fits = oc.solve_batch(problem, p=np.array([SOURCE, np.nan * SOURCE]))
    assert fits.message == "1 Success, 1 InitialFailure"
    oc.solve(problem, oc.LevenbergMarquardt(), maxiters=2, checkpoint=tmp_path)
    resumed = oc.solve(problem, oc.LevenbergMarquardt(), checkpoint=tmp_path)
    assert_allclose([fits.u[0], resumed.u], [ROOT] * 2, rtol=1e-10)


def mixing(size, condition):
    left, right = np.linalg.qr(np.random.default_rng(size).normal(size=(2, size, size)))[0]
    return left * np.geomspace(1, 1 / condition, size) @ right


def mixed(u, p):
    return p["matrix"] @ (u + u**3 - p["source"])


@pytest.mark.parametrize("size", [5, 20])
def test_an_ill_conditioned_system_in_any_units(size):
    units = 1e12 ** np.cos(np.arange(size))
    p = {"matrix": units[:, None] * mixing(size, 1e9), "source": np.full(size, 2.0)}
    sol = oc.solve(oc.NonlinearProblem(mixed, np.linspace(0.1, 3, size), p), oc.LevenbergMarquardt())
    assert sol.success and sol.stats.iterations < 20
    assert_allclose(sol.u, 1, rtol=1e-6)


def test_an_acid_whose_equations_differ_in_size():
    def equilibrium(u):
        hydrogen, hydroxide, acid, base = u
        products = [hydrogen * hydroxide - 1e-14, hydrogen * base - 1e-9 * acid]
        return jnp.stack([*products, acid + base - 0.1, hydrogen + 0.03 - hydroxide - base])

    def charge(hydrogen):
        return hydrogen + 0.03 - 1e-14 / hydrogen - 0.1e-9 / (1e-9 + hydrogen)

    sol = oc.solve(oc.NonlinearProblem(equilibrium, np.ones(4), lb=0), oc.LevenbergMarquardt())
    assert sol.success
    assert_allclose(sol.u[0], scipy.optimize.brentq(charge, 1e-14, 1, xtol=1e-24), rtol=1e-9)


def test_without_a_root_it_ends_at_the_least_of_the_unscaled_squares():
    def apart(u):
        return jnp.stack([u[0] ** 2 + u[1] ** 2 - 1, 30 * (u[0] + u[1] - 4)])

    sol = oc.solve(oc.NonlinearProblem(apart, np.array([3.0, 0.5])), oc.LevenbergMarquardt())
    on_diagonal = scipy.optimize.brentq(lambda x: 4 * x * (2 * x * x - 1) + 1800 * (2 * x - 4), 1, 2)
    assert sol.retcode == oc.ReturnCode.Stalled and "no root" in sol.message
    assert_allclose(sol.u, on_diagonal, rtol=1e-6)


def test_save_best_keeps_a_root_whose_rounding_outweighs_the_start():
    def equations(u):
        return jnp.stack([1e9 * (u @ u - 1), 1e-9 * (u[0] - 2 * u[1])])

    sol = oc.solve(oc.NonlinearProblem(equations, np.array([1.0, 0])), save_best=True)
    assert sol.success
    assert_allclose(sol.u, np.array([2, 1]) / 5**0.5)


def test_a_start_on_a_line_of_roots_is_named_as_undetermined():
    sol = oc.solve(oc.NonlinearProblem(lambda u: (u.sum() - 3) * np.array([1, 2]), np.array([1.0, 2])))
    assert sol.success and "do not determine" in sol.message


def derivatives(root, p):
    return jax.jit(lambda p: (jax.jacfwd(root)(p), jax.jacrev(root)(p)))(p)


@pytest.mark.slow
@pytest.mark.parametrize("size", [5, 20])
def test_a_derivative_does_not_square_the_condition_number(size, x64):
    matrix = 1e6 ** np.cos(np.arange(size))[:, None] * mixing(size, 1e10)

    def root(source):
        return oc.solve(
            oc.NonlinearProblem(mixed, np.full(size, 0.5), {"matrix": matrix, "source": source})
        ).u

    for jacobian in derivatives(root, np.full(size, 2.0)):
        assert_allclose(jacobian, np.eye(size) / 4, atol=1e-5)


@pytest.mark.slow
def test_the_derivative_of_a_sparse_root(x64):
    exact = np.linalg.inv(np.diag(1 + 0.9 * ROOT**2) - 0.9 * np.eye(SIZE, k=-1))
    problem = system()
    for jacobian in derivatives(lambda source: oc.solve(problem.remake(p=source)).u, SOURCE):
        assert_allclose(jacobian, exact, atol=1e-12)
