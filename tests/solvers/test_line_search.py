"""The line search by itself, on functions of one unknown."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from hypothesis import given
from hypothesis import strategies as st

import optcompile as oc
from optcompile.core import Objective
from optcompile.core.descent import Acceptance, Trial
from optcompile.core.method import Line
from optcompile.problem import instance_of
from optcompile.solvers.line_search import Bracket, advance

# Each falls from zero. The first two are from Moré and Thuente (1994), section 5.
FUNCTIONS = (
    lambda x: -x / (x**2 + 2),
    lambda x: (x + 0.004) ** 5 - 2 * (x + 0.004) ** 4,
    lambda x: (x - 3) ** 2,
    lambda x: -x - 0.1 * jnp.log(1 - x),  # NaN beyond one
    lambda x: jnp.exp(40 * x) - 100 * x,
)
QUADRATIC = 2
PROBLEM = oc.OptimizationProblem(lambda x, which: jax.lax.switch(which, FUNCTIONS, x), 0.0, 0, ub=np.inf)


@functools.cache
def compiled():
    model = instance_of(PROBLEM).model

    def run(inputs, direction):
        functions = model.functions(["gradient"])
        objective = Objective.of(model, functions.bound(functions.consts), inputs)
        start = objective.evaluate(inputs.u0)

        def trip(now):
            _, _, _, bracket, length, first = now
            trial = objective.evaluate([length * direction])
            evaluated = Trial(
                current=start,
                point=trial,
                model=None,
                finite=jnp.isfinite(trial.value),
                size=None,
                relative_step=1e3 * jnp.abs(trial.u[0]),
                proposed=True,
                first=first,
                restart=False,
                starting=False,
                restarts_here=False,
            )
            bracket, following, acceptance = advance(
                objective, evaluated, Line([direction], length, None), bracket
            )
            return trial, length, acceptance, bracket, following, False

        first = (
            start,
            1.0,
            Acceptance(False, False, False),
            Bracket.opened(start.value, start.value),
            1.0,
            True,
        )
        end, length, acceptance, *_ = jax.lax.while_loop(lambda now: ~now[2].ends_iteration, trip, first)
        return start, end, length, acceptance.accepted

    return jax.jit(run)


def searched(which, direction, ub=np.inf):
    with jax.enable_x64(True):
        inputs = instance_of(PROBLEM.remake(p=which, ub=ub)).inputs
        return jax.tree.map(np.asarray, compiled()(inputs, np.float64(direction)))


@given(st.sampled_from(range(len(FUNCTIONS))), st.floats(-3, 3))
def test_a_step_lowers_the_value_enough_and_flattens_or_turns_the_slope(which, exponent):
    start, end, length, accepted = searched(which, 10**exponent)
    (x,), (before,), (after,) = end.u, start.grad, end.grad
    assert accepted and x == length * 10**exponent
    assert end.value <= start.value + 1e-4 * x * before
    assert after >= 0.9 * before  # Wolfe's condition on the curvature


@given(st.floats(-3, 3))
def test_on_a_quadratic_the_strong_wolfe_conditions_hold(exponent):
    _, end, _, accepted = searched(QUADRATIC, 10**exponent)
    assert accepted and abs(end.u[0] - 3) <= 0.9 * 3


def test_a_newton_step_is_taken_whole():
    _, end, length, accepted = searched(QUADRATIC, 3.0)
    assert accepted and length == 1 and end.u[0] == 3


def test_a_bound_ends_the_path():
    _, end, _, accepted = searched(QUADRATIC, 0.01, ub=0.1)
    assert accepted and end.u[0] == 0.1


def test_a_direction_that_leads_uphill_is_refused():
    assert not searched(QUADRATIC, -1.0)[-1]
