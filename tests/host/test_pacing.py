"""A time limit holds where the data set the cost of an iteration.

No test reads a clock. Each has a limit on iterations that a slice sized for the cheap case would reach.
"""

import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import optcompile as oc
from optcompile import ReturnCode
from tests.plain_descent import PlainDescent

pytestmark = pytest.mark.compiled

SLOW = 2_000_000  # trips of the inner loop: a few milliseconds on any machine
ENDLESS = {"solver": PlainDescent(1.0), "reltol": 0}


def spin(trips):
    """Zero, after a while."""
    return jnp.floor(jax.lax.fori_loop(0, trips, lambda _, x: jnp.cos(x), jnp.ones(())))


def sloping(u, p):
    """`u` counts the iterations, and the cost changes when it reaches `p[0]`."""
    return spin(jnp.where(u < p[0], 1, p[1])) - u


PROBLEM = oc.OptimizationProblem(sloping, 0.0, (0, 1))


@pytest.mark.parametrize("cheap", [0, 5000], ids=["from the start", "on the way"])
def test_a_solve_that_is_dearer_than_the_last(cheap):
    oc.solve(PROBLEM, maxiters=100_000, **ENDLESS)
    sol = oc.solve(PROBLEM.remake(p=(cheap, SLOW)), maxiters=cheap + 500, maxtime=0.2, **ENDLESS)
    assert sol.retcode == ReturnCode.MaxTime and sol.u == sol.stats.iterations


def test_a_callback_that_is_slower_than_in_the_last_solve():
    def wait(seconds):
        time.sleep(float(seconds))
        return np.float32(0)

    def objective(u, p):
        return jax.pure_callback(wait, p, p + 0 * jax.lax.stop_gradient(u)) - u

    problem = oc.OptimizationProblem(objective, np.float32(0), 0.0)
    oc.solve(problem, maxiters=300, **ENDLESS)
    assert oc.solve(problem.remake(p=0.05), maxiters=20, maxtime=0.2, **ENDLESS).retcode == ReturnCode.MaxTime


@pytest.mark.parametrize("schedule", ["sequential", "vectorized"])
@pytest.mark.slow
def test_a_batch_whose_later_fits_are_slower(schedule):
    trips = np.where(np.arange(5000) < 2000, 1, SLOW // (10 if schedule == "vectorized" else 1))
    oc.solve_batch(PROBLEM, p=(0, trips[:2000]), maxiters=200, schedule=schedule, **ENDLESS)
    sol = oc.solve_batch(PROBLEM, p=(0, trips), maxiters=200, maxtime=0.3, schedule=schedule, **ENDLESS)
    assert (sol.retcode[2000:] == ReturnCode.MaxTime).all()
    np.testing.assert_array_equal(sol.u, sol.stats.iterations)


class Repeating(oc.Solver):
    """It evaluates as often as the objective's `aux` says, as an inner Krylov method would."""

    def step(self, objective, point, state):
        def again(_, last):
            return objective.evaluate(point.u + 1 + jnp.floor(jnp.cos(last.value) ** 2 / 2))

        return jax.lax.fori_loop(0, point.aux.astype(int), again, point), state


@pytest.mark.parametrize("way", ["solve", "program", "batch"])
def test_data_that_lengthen_the_inner_loop_of_a_solver(way):
    problem, options = oc.OptimizationProblem(lambda u, p: (-u, p), 0.0, 1, has_aux=True), {"reltol": 0}
    ways = {
        "solve": lambda p: oc.solve(problem.remake(p=p), Repeating(), **options),
        "program": lambda p: oc.compile(problem, Repeating(), **options)(p=p),
        "batch": lambda p: oc.solve_batch(problem, Repeating(), p=[p], schedule="sequential", **options)[0],
    }
    assert ways[way](1).u == 10_000
    options.update(maxiters=300, maxtime=0.2)
    sol = ways[way](SLOW)
    assert sol.retcode == ReturnCode.MaxTime and sol.u == sol.stats.iterations
