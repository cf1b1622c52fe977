"""Solvers and schedules that hold the user's own code."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import optcompile as oc

SETTINGS = {"rate": 0.25}
BOWL = oc.OptimizationProblem(lambda u, p: (u - p) ** 2 / 2, 0.0, 1.0)


class Descent(oc.Solver):
    def step(self, objective, point, state):
        return objective.evaluate(point.u - SETTINGS["rate"] * point.grad), state


class Rate:
    def __new__(cls, step):
        return SETTINGS["rate"]


SOLVERS = {
    "solver": Descent(),
    "within a wrapper": oc.Chain([Descent()]),
    "schedule": oc.Optax(optax.sgd(lambda _: SETTINGS["rate"])),
    "schedule of no module": oc.GradientDescent(eval("lambda _: SETTINGS['rate']", {"SETTINGS": SETTINGS})),
    "class": oc.GradientDescent(Rate),
}


@pytest.mark.slow
@pytest.mark.parametrize("solver", SOLVERS.values(), ids=SOLVERS)
def test_a_changed_global_is_seen_and_an_unchanged_one_compiles_nothing(solver, monkeypatch, compiles):
    assert oc.solve(BOWL, solver, maxiters=1).u == 0.25
    with compiles(0):
        assert oc.solve(BOWL, solver, maxiters=1).u == 0.25
    monkeypatch.setitem(SETTINGS, "rate", 0.5)
    assert oc.solve(BOWL, solver, maxiters=1).u == 0.5


@pytest.mark.slow
def test_it_is_seen_in_a_batch_and_under_vmap_but_not_by_a_compiled_program(monkeypatch, x64):
    program, targets = oc.compile(BOWL, Descent(), maxiters=1), np.array([1.0, 2.0])
    for rate in (0.25, 0.5):
        monkeypatch.setitem(SETTINGS, "rate", rate)
        assert_allclose(oc.solve_batch(BOWL, Descent(), p=targets, maxiters=1).u, rate * targets)
        mapped = jax.vmap(lambda p: oc.solve(BOWL.remake(p=p), Descent(), maxiters=1).u)
        assert_allclose(mapped(targets), rate * targets)
    assert oc.compile(BOWL, Descent(), maxiters=1)(p=2.0).u == 1
    monkeypatch.setitem(SETTINGS, "rate", 0.75)
    assert program(p=2.0).u == 0.5
    assert program(p=2.0, sense="min").u == 0.5


@pytest.mark.parametrize("method", [jax.scipy.sparse.linalg.cg, jax.scipy.sparse.linalg.bicgstab])
def test_newtons_method_with_evaluations_inside_a_linear_solve(method):
    class Newton(oc.Solver):
        def step(self, objective, point, state):
            def product(v):
                return jax.jvp(lambda u: objective.evaluate(u).grad, (point.u,), (v,))[1]

            return objective.evaluate(point.u - method(product, point.grad, tol=1e-12)[0]), state

    matrix, target = np.array([[3.0, 1.0], [1.0, 2.0]]), np.array([1.0, -4.0])
    problem = oc.OptimizationProblem(lambda u: u @ matrix @ u / 2 - jnp.dot(target, u), np.zeros(2))
    sol = oc.solve(problem, Newton(), maxiters=1)
    assert_allclose(sol.u, np.linalg.solve(matrix, target))
    assert sol.stats.fevals >= 2 + 3  # the start, the step, a first residual and two Krylov iterations


@pytest.mark.parametrize("base", [oc.LBFGS, oc.InteriorPoint, oc.CMAES, oc.AugmentedLagrangian])
@pytest.mark.parametrize("nested", [False, True])
def test_a_step_that_would_never_be_called_is_refused(base, nested):
    class Logged(base):
        def step(self, objective, point, state):
            return super().step(objective, point, state)

    with pytest.raises(
        TypeError, match=f"Logged overrides init or step, which {base.__name__} does not call"
    ):
        oc.solve(BOWL, oc.MultiStart(Logged()) if nested else Logged())


def test_a_subclass_of_a_first_order_solver_has_its_step_called():
    class Twice(oc.GradientDescent):
        def step(self, objective, point, state):
            return super().step(objective, *super().step(objective, point, state))

    assert oc.solve(BOWL, Twice(0.5), maxiters=1).u == 0.75
