"""What goes into a solve, and what comes out."""

import collections
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import optcompile as oc

Line = collections.namedtuple("Line", "slope offset")
DESCENT = oc.GradientDescent(0.2)


def rosenbrock(u):
    return (1 - u[0]) ** 2 + 100 * (u[1] - u[0] ** 2) ** 2


@pytest.fixture(scope="module")
def hill():
    def height(u, p):
        value = 5 - jnp.sum((u["line"].slope - p["table"]["x"]) ** 2) - (u["line"].offset - p["shift"]) ** 2
        return value - (u["held"] - 1) ** 2, {"twice": 2 * u["line"].offset}

    p = {"table": pd.DataFrame({"x": [1.0, 2.0]}), "shift": 3, "label": "static"}
    u0 = {"line": Line([0, 0], 0), "held": 4.0}
    return oc.OptimizationProblem(
        height, u0, p, sense="max", has_aux=True, fixed=["held"], ub={"line": {"slope": [None, 1.5]}}
    )


def test_structure_sign_and_aux(hill):
    sol = oc.solve(hill, DESCENT, history=True)
    assert sol.success and isinstance(sol.u["line"], Line) and sol.u["held"] == 4
    assert_allclose([*sol.u["line"].slope, sol.u["line"].offset, sol.aux["twice"]], [1, 1.5, 3, 6])
    assert_allclose(sol.objective, 5 - 0.25 - 9)
    assert_allclose(sol.grad["line"].slope, [0, 1], atol=1e-7)
    assert sol.optimality < 1e-7
    assert sol.history.objective[0] == 5 - 5 - 9 - 9 and sol.history.objective[-1] == sol.objective
    assert len(sol.history.optimality) == sol.stats.iterations + 1


def test_solution_is_a_numeric_pytree_that_prints_and_pickles(hill):
    sol = oc.solve(hill, DESCENT, history=True)
    assert all(np.asarray(leaf).dtype.kind in "fi" for leaf in jax.tree.leaves(sol))
    assert jax.tree.map(lambda x: x, sol).message == sol.message
    assert pickle.loads(pickle.dumps(sol)).aux == sol.aux
    assert str(sol).startswith("Success (GradientDescent)") and "u.line.slope   [1, 1.5]" in str(sol)
    sol.u["line"].slope[0] = 7  # writable, and its own
    assert oc.solve(hill, DESCENT, history=True).u["line"].slope[0] != 7


def test_limits_and_tolerances(hill):
    def run(**options):
        return oc.solve(hill, DESCENT, history=True, **options)

    assert run(maxiters=3).retcode == oc.ReturnCode.MaxIters and run(maxiters=3).stats.iterations == 3
    assert run(reltol=0, maxiters=3000).stats.iterations == 3000
    assert run(reltol=1e-3).stats.iterations < run().stats.iterations
    early = run(abstol=0.1)
    assert early.success and early.optimality < 0.1 <= early.history.optimality[-2]


def test_save_best():
    problem = oc.OptimizationProblem(rosenbrock, [-1.2, 1])
    sol = oc.solve(problem, oc.Adam(1.0), maxiters=30, history=True, save_best=True)
    assert sol.objective == sol.history.objective.min() < sol.history.objective[-1]
    assert_allclose(rosenbrock(sol.u), sol.objective)


@pytest.mark.parametrize(
    ("solver", "transformation"),
    [
        (oc.Adam(0.05, weight_decay=0.01), optax.adamw(0.05, weight_decay=0.01)),
        (oc.GradientDescent(1e-4, 0.9, nesterov=True), optax.sgd(1e-4, 0.9, nesterov=True)),
    ],
    ids=["Adam", "GradientDescent"],
)
def test_matches_a_plain_optax_loop(solver, transformation, x64):
    @jax.jit
    def step(u, state):
        updates, state = transformation.update(jax.grad(rosenbrock)(u), state, u)
        return u + updates, state

    u = np.array([-1.2, 1])
    sol, state = oc.solve(oc.OptimizationProblem(rosenbrock, u), solver, maxiters=200), transformation.init(u)
    for _ in range(200):
        u, state = step(u, state)
    assert_allclose(sol.u, u, rtol=1e-11)


@pytest.mark.compiled
def test_evaluations_are_counted_and_stay_in_the_box():
    seen = []

    def watched(u):
        bits = jax.lax.bitcast_convert_type(u, np.uint32)  # a callback's thread may round float64
        jax.debug.callback(lambda bits: seen.append(np.array(bits).view(float).ravel()), bits)
        return rosenbrock(u)

    lb, ub = np.array([-1.3, 0.3]), np.array([0.7, 1.1])
    sol = oc.solve(oc.OptimizationProblem(watched, [-2, 1], lb=lb, ub=ub))
    assert sol.success and sol.stats.fevals == sol.stats.gevals == len(seen) > sol.stats.iterations
    assert np.all((lb <= seen) & (seen <= ub))


def test_evaluations_in_a_users_own_loops_are_counted():
    class Thorough(oc.Solver):
        def step(self, objective, point, state):
            point = jax.lax.fori_loop(0, 3, lambda _, x: objective.evaluate(x.u - 0.1 * x.grad), point)
            values = jax.vmap(lambda shift: objective.evaluate(point.u + shift).value)(jnp.arange(4.0))
            return jax.lax.cond(values[0] >= 0, lambda: objective.evaluate(point.u), lambda: point), state

    sol = oc.solve(oc.OptimizationProblem(lambda u: (u - 1) ** 2, 0.0), Thorough(), maxiters=2)
    assert sol.stats.fevals == 1 + 2 * (3 + 4 + 1)
    assert_allclose(sol.u, 1 - 0.8**6)


def test_a_field_first_read_inside_a_trace_stays_an_array():
    sol = oc.solve(oc.OptimizationProblem(lambda u: 3 + (u - 1) ** 2, jnp.zeros(())), DESCENT)
    assert jax.jit(lambda x: x * sol.objective)(2.0) == pytest.approx(6)
    assert float(sol.objective) == pytest.approx(3)


def test_a_traced_seed_shuffles_as_a_plain_one_does():
    data = np.arange(11, dtype=np.float32)

    def fitted(seed):
        batches = oc.Minibatches(data, 4, seed=seed)
        problem = oc.OptimizationProblem(lambda u, x: jnp.mean((u - x) ** 2), np.float32(0), batches)
        return oc.solve(problem, DESCENT, epochs=2).u

    assert_allclose(jax.vmap(fitted)(jnp.arange(3)), [fitted(seed) for seed in range(3)], rtol=1e-6)


def test_the_whole_data_objective_sees_closures_as_they_were():
    shift = 1.0
    problem = oc.OptimizationProblem(
        lambda u, x: jnp.mean((u - x - shift) ** 2), 0.0, oc.Minibatches([1, 1], 1)
    )
    shift = 5.0
    assert oc.derivatives(problem).value(0.0) == 4
