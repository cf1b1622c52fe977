"""`BFGS`, `TrustRegionNewton`, `NelderMead` and `CMAES`. Cases share programs, by a switch on `p`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.optimize
from hypothesis import given
from hypothesis import strategies as st

import optcompile as oc
from optcompile.problems import ackley, unconstrained

BFGS, NEWTON, SIMPLEX, CMAES = oc.BFGS(), oc.TrustRegionNewton(), oc.NelderMead(), oc.CMAES()
INF = np.inf


def each_of(*solvers):
    return pytest.mark.parametrize("solver", solvers, ids=lambda solver: type(solver).__name__)


every_solver, direct_solvers = each_of(BFGS, NEWTON, SIMPLEX, CMAES), each_of(SIMPLEX, CMAES)


def rosenbrock(x, y):
    return (1 - x) ** 2 + 100 * (y - x**2) ** 2


@jax.custom_jvp
def misderived(x):
    return x


misderived.defjvp(lambda primals, tangents: (primals[0], -tangents[0]))

PLANE = {
    "rosenbrock": rosenbrock,
    "offset": lambda x, y: 1e6 + rosenbrock(x, y),
    "wrong gradient": lambda x, y: misderived(rosenbrock(x, y)),
    "logarithms": lambda x, y: 50 * x + 2 * y - jnp.log(x) - jnp.log(y),
    "bowl": lambda x, y: (x - 1) ** 2 + (y - 2) ** 2,
    "quartic": lambda x, y: (x - 1) ** 4 + (x + y) ** 4,
    "trough": lambda x, y: (x + y - 1) ** 2,
    "slope": lambda x, y: x + y**2,
    "endless valley": lambda x, y: 1e-3 * (x + y) + (x - y) ** 2,
    "asymptote": lambda x, y: 1 + jnp.exp(-x) + (y - 1) ** 2,
    "pit": lambda x, y: jnp.log(x) + y**2,
    "crease": lambda x, y: 100 * abs(x - y) + abs(x + y - 2),
    "mckinnon": lambda x, y: jnp.where(x < 0, 360, 6) * x**2 + y + y**2,
    "wall": lambda x, y: jnp.where(x + y < 2, jnp.nan, x**2 + y**2),
    "constant": lambda x, y: 0 * x + 3,
    "saddle": lambda x, y: x**2 + (y**2 - 1) ** 2,
    "tilted saddle": lambda x, y: (x * y - 1) ** 2 + (x - y) ** 2 / 8,
    "root": lambda x, y: jnp.sqrt(x) + (y - 1) ** 2,
}


@functools.cache
def plane():
    def f(u, p):
        return p["gain"] * jax.lax.switch(p["case"], list(PLANE.values()), *(u * p["units"]))

    return oc.OptimizationProblem(
        f, np.ones(2), {"case": np.int32(0), "units": np.ones(2), "gain": 1.0}, lb=-INF
    )


def solve(solver, case, u0, lb=-INF, ub=INF, units=(1.0, 1.0), gain=1.0, **options):
    """The solution for `gain * f(units * u)`, and its unknowns in the original units."""
    units = np.array(units)
    p = {"case": np.int32(list(PLANE).index(case)), "units": units, "gain": gain}
    sol = oc.solve(plane().remake(u0=u0 / units, p=p, lb=lb / units, ub=ub / units), solver, **options)
    return sol, sol.u * units


@every_solver
@pytest.mark.parametrize(
    ("case", "u0", "options", "answer"),
    [
        ("rosenbrock", (-1.2, 1), {}, (1, 1)),
        ("rosenbrock", (0, 0), {}, (1, 1)),
        ("rosenbrock", (1, 1), {}, (1, 1)),
        ("rosenbrock", (-1.2, 1), {"gain": 1e-9}, (1, 1)),
        ("rosenbrock", (1.5, 4), {"lb": (-INF, 4), "ub": (INF, 4)}, (1.9993751, 4)),
        ("logarithms", (1, 3), {}, (0.02, 0.5)),
        ("logarithms", (1, 3), {"lb": 0, "ub": 10}, (0.02, 0.5)),
        ("bowl", (0, 0), {"lb": 0}, (1, 2)),
        ("bowl", (5, 5), {"lb": 0, "ub": 5}, (1, 2)),
        ("bowl", (1e-20, 1), {}, (1, 2)),
        ("bowl", (3, 3), {"lb": -1e20, "ub": 1e20}, (1, 2)),
        ("bowl", (3, 3), {"lb": 3, "ub": 3}, (3, 3)),
        ("quartic", (3, 2), {}, (1, -1)),
    ],
)
def test_finds_the_minimum(solver, case, u0, options, answer):
    sol, u = solve(solver, case, u0, **options)
    assert sol.success
    np.testing.assert_allclose(u, answer, rtol=1e-5)


@every_solver
def test_a_large_offset_only_limits_the_accuracy(solver):
    sol, u = solve(solver, "offset", (-1.2, 1))
    assert sol.success
    np.testing.assert_allclose(u, 1, rtol=1e-3)


@every_solver
def test_reaches_a_bound_exactly(solver):
    sol, u = solve(solver, "rosenbrock", (-1.2, 1), ub=(0.5, INF))
    assert sol.success and u[0] == 0.5 and u[1] == pytest.approx(0.25)
    sol, u = solve(solver, "bowl", (3, 3), lb=(2, 2.5), ub=4)
    assert sol.success and u.tolist() == [2, 2.5]


@every_solver
def test_a_line_of_minima_is_a_success(solver):
    sol, u = solve(solver, "trough", (3, 2))
    assert sol.success and u.sum() == pytest.approx(1)


@every_solver
@given(st.integers(-8, 8), st.integers(-8, 8), st.integers(-30, 30))
@pytest.mark.compiled
def test_units_do_not_matter(solver, first, second, gain):
    sol, u = solve(solver, "rosenbrock", (-1.2, 1), units=(10.0**first, 10.0**second), gain=10.0**gain)
    assert sol.success
    np.testing.assert_allclose(u, 1, rtol=1e-5)


@every_solver
@given(*[st.floats(-4, 4).map(lambda x: round(x, 2))] * 4, st.sampled_from([0, 1e-3, 1, 10]))
def test_a_bowl_in_any_box_gives_its_centre_clipped(solver, x, y, low_x, low_y, width):
    low = np.array([low_x, low_y])
    sol, u = solve(solver, "bowl", (x, y), lb=low, ub=low + width)
    assert sol.success
    np.testing.assert_allclose(u, np.clip([1, 2], low, low + width), atol=1e-6)


@every_solver
def test_a_start_that_is_not_finite_comes_back(solver):
    sol, u = solve(solver, "logarithms", (-1, 3))
    assert (sol.retcode, sol.stats.iterations, u.tolist()) == (oc.ReturnCode.InitialFailure, 0, [-1, 3])


@every_solver
@pytest.mark.parametrize(("case", "u0"), [("slope", (0, 1)), ("asymptote", (1, 2))])
def test_no_minimum_is_no_success(solver, case, u0):
    sol, u = solve(solver, case, u0)
    assert not sol.success and np.isfinite([*u, sol.objective]).all()


@each_of(NEWTON, SIMPLEX, CMAES)
@pytest.mark.compiled
def test_rounding_does_not_make_a_minimum(solver):
    assert not solve(solver, "endless valley", (1, 2), units=(3.0, 0.07))[0].success
    assert solve(solver, "pit", (1, 1), lb=0)[0].retcode == oc.ReturnCode.Unstable


@each_of(BFGS, NEWTON)
def test_a_wrong_gradient_or_a_crease_stalls(solver):
    for case, u0 in (("wrong gradient", (-1.2, 1)), ("crease", (3, 4))):
        sol, _ = solve(solver, case, u0)
        assert sol.retcode == oc.ReturnCode.Stalled and "gradient" in sol.message


@direct_solvers
@pytest.mark.parametrize(
    ("case", "u0", "answer"),
    [
        ("wrong gradient", (-1.2, 1), (1, 1)),
        ("crease", (3, 4), (1, 1)),
        ("mckinnon", (1, 1), (0, -0.5)),
        ("wall", (3, 4), (1, 1)),
    ],
)
def test_direct_searches_need_no_smoothness(solver, case, u0, answer):
    sol, u = solve(solver, case, u0)
    assert sol.success and sol.grad is None and sol.stats.gevals == 0
    np.testing.assert_allclose(u, answer, atol=1e-5)


@direct_solvers
def test_a_plateau_is_no_success(solver):
    sol, _ = solve(solver, "constant", (1, 2))
    assert sol.retcode == oc.ReturnCode.Stalled and "flat" in sol.message


@pytest.mark.parametrize("units", [(1.0, 1.0), (1e5, 1e-4)])
@pytest.mark.parametrize(
    ("case", "u0", "ub"),
    [("saddle", (0, 0), INF), ("saddle", (1, 0), INF), ("saddle", (0, 0), 0), ("tilted saddle", (0, 0), INF)],
)
def test_newton_leaves_saddle_points(case, u0, ub, units):
    sol, _ = solve(NEWTON, case, u0, ub=ub, units=units)
    assert sol.success and sol.objective < 1e-15


def test_newton_is_not_held_up_by_an_infinite_slope_on_a_bound():
    sol, u = solve(NEWTON, "root", (1, 3), lb=0)
    assert sol.success
    np.testing.assert_allclose(u, (0, 1), atol=1e-9)


@every_solver
def test_tolerances_and_limits_act(solver):
    tight, loose = (solve(solver, "quartic", (3, 2), reltol=reltol)[0] for reltol in (1e-8, 1e-3))
    assert loose.success and loose.stats.fevals < tight.stats.fevals
    sol, u = solve(solver, "rosenbrock", (-1.2, 1), reltol=0, maxiters=700)
    assert not sol.success and np.allclose(u, 1)


@pytest.mark.slow
@pytest.mark.parametrize("solver", [oc.TrustRegionNewton(), oc.NelderMead()], ids=["derivatives", "values"])
def test_pytrees_with_complex_and_fixed_unknowns_in_float32_under_jit_and_vmap(solver):
    def f(u, target):
        misfit = u["z"] - target
        return 1 + misfit.real**2 + misfit.imag**2 + rosenbrock(*u["xy"]) + u["held"] ** 2, {
            "twice": 2 * u["xy"]
        }

    def fit(target):
        u0 = {"z": np.complex64(0), "xy": np.float32([-1.2, 1]), "held": np.float32(0.5)}
        return oc.solve(oc.OptimizationProblem(f, u0, target, fixed="held", has_aux=True), solver)

    targets = np.complex64([1 + 2j, -3j])
    sol = jax.jit(jax.vmap(fit))(targets)
    assert sol.success.all() and sol.u["xy"].dtype == np.float32 and (sol.u["held"] == 0.5).all()
    np.testing.assert_allclose(sol.u["z"], targets, atol=1e-2)
    np.testing.assert_allclose(sol.u["xy"], 1, atol=1e-2)
    np.testing.assert_array_equal(sol.aux["twice"], 2 * sol.u["xy"])


@each_of(BFGS, NEWTON, SIMPLEX)
def test_ten_unknowns_in_one_kernel(solver):
    case = next(case for case in unconstrained() if case.name == "penalty_1")
    program = oc.compile(case.problem(), solver)
    sol = program()
    assert program.report().one_kernel == (jax.default_backend() == "cpu") and sol.success
    np.testing.assert_allclose(sol.u, case.solution, rtol=1e-5)


def test_newton_solves_a_large_bounded_problem_as_scipy_does():
    rng = np.random.default_rng(0)
    matrix, data = rng.normal(size=(400, 300)) * 10 ** rng.uniform(-3, 3, 300), rng.normal(size=400)
    problem = oc.OptimizationProblem(lambda u: jnp.sum((matrix @ u - data) ** 2), np.ones(300), lb=0)
    sol, (expected, _) = oc.solve(problem, NEWTON), scipy.optimize.nnls(matrix, data)
    assert sol.success and sol.stats.iterations < 100
    np.testing.assert_allclose(sol.u, expected, rtol=1e-6)  # the zeros exactly


def test_cmaes_finds_the_global_minimum_of_ackley_from_most_seeds(compiles):
    problem = ackley(10).problem()
    first = oc.solve(problem, CMAES)
    with compiles(0):
        solutions = [oc.solve(problem, oc.CMAES(seed=seed)) for seed in range(20)]
    assert sum(sol.success and sol.objective < 1e-8 for sol in solutions) >= 16
    assert solutions[0].u.tolist() == first.u.tolist() != solutions[1].u.tolist()


def test_cmaes_honours_sigma_and_population(compiles):
    problem = oc.OptimizationProblem(lambda u: u.sum(), np.zeros(2))
    wide = oc.solve(problem, oc.CMAES(sigma=1, population=300), maxiters=3)
    with compiles(0):
        narrow = oc.solve(problem, oc.CMAES(sigma=1e-3, population=300), maxiters=3)
    assert wide.stats.fevals == 4 * 300  # the start is evaluated as a population, like the three generations
    assert wide.objective < -3
    np.testing.assert_allclose(narrow.u, 1e-3 * wide.u)


def test_nelder_mead_takes_a_black_box_and_keeps_it_in_the_bounds():
    seen = []

    def black_box(u):
        seen.append(np.array(u))
        return np.sum(np.abs(seen[-1] - np.float32([-1, 0.3, 2])))

    def f(u):
        return jax.pure_callback(black_box, jax.ShapeDtypeStruct((), u.dtype), u)

    sol = oc.solve(oc.OptimizationProblem(f, np.ones(3, np.float32), lb=0, ub=1), SIMPLEX)
    assert sol.success and sol.stats.fevals == len(seen) and (np.min(seen), np.max(seen)) == (0, 1)
    np.testing.assert_allclose(sol.u, [0, 0.3, 1], atol=1e-3)


@each_of(BFGS, SIMPLEX, CMAES)
def test_matrices_that_could_not_fit_are_refused(solver, compiles):
    problem = oc.OptimizationProblem(lambda u: jnp.sum(u**2), np.ones(2_000_000))
    with compiles(0), pytest.raises(ValueError, match=r"GB .* 2,000,000 unknowns .* LBFGS"):
        oc.solve(problem, solver)


@pytest.mark.parametrize(
    "field",
    [{"sigma": 0}, {"sigma": [1, 2]}, {"population": 3}, {"population": 4.5}, {"seed": -1}, {"seed": "a"}],
)
def test_cmaes_refuses_bad_fields(field):
    with pytest.raises((TypeError, ValueError), match=next(iter(field))):
        oc.CMAES(**field)


@pytest.mark.parametrize(
    "search",
    [optax.scale_by_backtracking_linesearch(20), optax.scale_by_zoom_linesearch(20)],
    ids=["back", "zoom"],
)
def test_a_line_search_of_optax_on_complex_unknowns(search):
    target = np.array([2j, 1 - 3j])
    problem = oc.OptimizationProblem(lambda z: 3 * jnp.sum(jnp.abs(z - target) ** 2), np.zeros(2, complex))
    sol = oc.solve(problem, oc.Optax(optax.chain(optax.sgd(1.0), search)), maxiters=300)
    assert sol.success and np.abs(sol.u - target).max() < 1e-6
