"""Small inputs of kinds that trip optimizers, each with its right answer."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import optcompile as oc
from optcompile import ReturnCode

INF = np.inf


def rosenbrock(u):
    return (1 - u[0]) ** 2 + 100 * (u[1] - u[0] ** 2) ** 2


def barrier(u):
    return 50 * u[0] + 2 * u[1] - jnp.sum(jnp.log(u))


# One program serves them all: `p` picks the function, and the units of `f` and of `u`.
FUNCTIONS = {
    "rosenbrock": rosenbrock,
    "barrier": barrier,
    "tiny": lambda u: 1e-9 * ((u[0] - 2) ** 2 + 30 * (u[1] - u[0] ** 2) ** 2),
    "offset": lambda u: 1e6 + rosenbrock(u),
    "bowl": lambda u: (u[0] - 1) ** 2 + (u[1] - 2) ** 2,
    "tiny optimum": lambda u: 1e12 * u[0] - jnp.log(u[0]) + (u[1] - 2) ** 2,
    "slope": lambda u: u[0] + u[1] ** 2,
    "endless valley": lambda u: 1e-3 * (u[0] + u[1]) + (u[0] - u[1]) ** 2,
    "logarithm": lambda u: jnp.log(u[0]) + u[1] ** 2,
    "crease": lambda u: 100 * jnp.abs(u[1] - u[0] ** 2) + (1 - u[0]) ** 2,
}


def chosen(u, p):
    return p["gain"] * jax.lax.switch(p["which"], list(FUNCTIONS.values()), u * p["units"])


def solve(name, u0, lb=None, ub=None, units=(1.0, 1.0), gain=1.0):
    units = np.array(units)
    p = {"which": list(FUNCTIONS).index(name), "units": units, "gain": gain}
    box = {key: np.array(x) / units for key, x in (("lb", lb), ("ub", ub)) if x is not None}
    sol = oc.solve(oc.OptimizationProblem(chosen, np.array(u0) / units, p, **box), oc.LBFGS())
    return sol, sol.u * units


SOLVED = {
    "a trial lands on NaN": ("barrier", (1, 3), {}, (0.02, 0.5)),
    "infinite on a bound": ("barrier", (1, 3), {"lb": 0, "ub": 10}, (0.02, 0.5)),
    "tiny objective": ("tiny", (-1, 2), {}, (2, 4)),
    "large offset": ("offset", (-1.2, 1), {}, (1, 1)),
    "start on a bound": ("bowl", (0, 0), {"lb": 0}, (1, 2)),
    "start outside the box": ("bowl", (-5, 9), {"lb": 0, "ub": 3}, (1, 2)),
    "minimum on a bound": ("rosenbrock", (-1.2, 1), {"ub": (0.5, INF)}, (0.5, 0.25)),
    "fixed by its bounds": ("rosenbrock", (1.5, 4), {"lb": (-INF, 4), "ub": (INF, 4)}, (1.9993751, 4)),
    "at the minimum": ("rosenbrock", (1, 1), {}, (1, 1)),
    "optimum far below the start": ("tiny optimum", (1, 1), {}, (1e-12, 2)),
}
powers = st.floats(-8, 8).map(lambda x: 10.0**x)


@pytest.mark.parametrize("case", SOLVED)
@given(units=st.tuples(powers, powers), gain=powers)
@settings(max_examples=10)
def test_solved_in_any_units(case, units, gain):
    name, u0, box, answer = SOLVED[case]
    sol, u = solve(name, u0, units=units, gain=gain, **box)
    assert sol.success
    assert_allclose(u, answer, rtol=1e-3 if name == "offset" else 1e-5)


@pytest.mark.parametrize(
    ("name", "u0", "box"),
    [("slope", (0, 1), {}), ("endless valley", (1, 2), {}), ("logarithm", (1, 1), {"lb": 0})],
)
@given(units=st.tuples(powers, powers), gain=powers)
@pytest.mark.compiled
@settings(max_examples=10)
def test_no_minimum_is_no_success(name, u0, box, units, gain):
    sol, _ = solve(name, u0, units=units, gain=gain, **box)
    assert not sol.success
    assert np.isfinite([*sol.u, sol.objective, *sol.grad]).all()


def test_a_crease_is_no_success():
    sol, u = solve("crease", (-1.2, 1))
    assert sol.retcode == ReturnCode.Stalled
    assert u[1] == pytest.approx(u[0] ** 2, abs=1e-3)  # it did get down to the crease


def test_an_active_bound_is_met_exactly():
    assert solve("rosenbrock", (-1.2, 1), ub=(0.5, INF))[1][0] == 0.5
    assert solve("rosenbrock", (1.5, 4), lb=(-INF, 4), ub=(INF, 4))[1][1] == 4


def squares(u, p):
    return jnp.sum((u - p) ** 2)


def test_not_finite_at_the_start():
    sol = oc.solve(oc.OptimizationProblem(squares, [3, 4], [1.0, np.nan]))
    assert sol.retcode == ReturnCode.InitialFailure and sol.stats.iterations == 0
    assert list(sol.u) == [3, 4] and "not finite at the start" in sol.message


def test_rounding_floor_in_float32():
    sol = oc.solve(oc.OptimizationProblem(lambda u: rosenbrock(u) + 1, np.float32([-1.2, 1])))
    assert sol.success and sol.u.dtype == sol.objective.dtype == np.float32
    assert_allclose(sol.u, 1, atol=1e-2)


def test_precision_follows_u0():
    sol = oc.solve(oc.OptimizationProblem(squares, np.zeros(2, np.float32), np.array([1.0, 2.0])))
    assert sol.success and sol.u.dtype == np.float32
    assert_allclose(sol.u, [1, 2], rtol=1e-5)
    sol = oc.solve(oc.OptimizationProblem(squares, [0, 0], [1.0, 2.0]))
    assert sol.u.dtype == np.float64 and not jax.config.jax_enable_x64


@pytest.mark.parametrize("solver", [oc.LBFGS(), oc.Adam(0.01)], ids=["LBFGS", "Adam"])
def test_complex_unknowns(solver):
    target = np.array([1 + 2j, -3j])
    problem = oc.OptimizationProblem(lambda u: jnp.sum(abs(u - target) ** 2), np.zeros(2, complex))
    assert_allclose(oc.solve(problem, solver).u, target, atol=1e-5)
    assert_allclose(oc.solve(problem, solver, maxiters=0).grad, -2 * target)  # uphill


def test_wrong_gradient():
    problem = oc.OptimizationProblem(rosenbrock, [-1.2, 1], grad=lambda u: -jax.grad(rosenbrock)(u))
    sol = oc.solve(problem)
    assert sol.retcode == ReturnCode.Stalled and "gradient" in sol.message


def test_divergence_returns_the_last_finite_iterate(x64):
    sol = oc.solve(oc.OptimizationProblem(rosenbrock, [-1.2, 1]), oc.GradientDescent(1.0))
    assert sol.retcode == ReturnCode.Unstable and "smaller learning rate" in sol.message
    value, grad = jax.value_and_grad(rosenbrock)(sol.u)
    assert_allclose([sol.objective, *sol.grad], [value, *grad])
    assert np.isfinite(value) and not np.isfinite(rosenbrock(sol.u - grad))


def test_one_array_as_start_and_data():
    array = jnp.array([1.0, 2.0])
    problem = oc.OptimizationProblem(lambda u, p: squares(u, 2 * p), array, array)
    assert_allclose(oc.solve(problem).u, [2, 4], rtol=1e-5)
    assert_allclose(oc.solve(problem).u, [2, 4], rtol=1e-5)
    assert list(array) == [1, 2]


def test_a_reused_buffer():
    buffer = np.array([1.0, 2.0])
    problem = oc.OptimizationProblem(squares, [0, 0], buffer)
    buffer[:] = 7
    assert_allclose(oc.solve(problem).u, [1, 2])


def test_numpy_start_inside_jit():
    with pytest.warns(UserWarning, match="jax_enable_x64"):
        u = jax.jit(lambda p: oc.solve(oc.OptimizationProblem(squares, np.zeros(2), p)).u)(np.float32([1, 2]))
    assert u.dtype == np.float32
    assert_allclose(u, [1, 2], rtol=1e-5)
