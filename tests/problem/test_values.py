"""A problem is a plain value: it copies and pickles, and a remake with new data traces nothing."""

import copy
import gc
import pickle
import weakref

import jax
import jax.numpy as jnp
import joblib
import numpy as np
import pytest
from numpy.testing import assert_allclose

import optcompile as oc

X = np.arange(4.0)
DESCENT = oc.GradientDescent(0.05)


def line(u, y):
    return u["slope"] * X + u["offset"] - y


def power(u, p):
    return (u - 2**-p) ** 2


def value(problem):
    return oc.derivatives(problem).value(problem.u0)


@pytest.mark.parametrize("clone", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_of_a_problem_that_has_been_solved_gives_the_same_bits(clone, compiles):
    start = {"slope": np.float32(0), "offset": 1}
    problem = oc.LeastSquaresProblem(line, start, 2 * X + 1, mask=X < 3, fixed="offset", ub=1.5, loss="huber")
    problem.label = "first"
    sol = oc.solve(problem, DESCENT)
    with compiles(0):
        again = oc.solve(other := clone(problem), DESCENT)
    assert (again.u, again.objective, again.stats[:3]) == (sol.u, sol.objective, sol.stats[:3])
    assert sol.u == {"slope": 1.5, "offset": 1} and again.u["offset"].dtype == np.float32
    assert other.label == "first" and other.remake(ub=3).loss == "huber"


def test_a_pickle_keeps_every_bit_and_type():
    with jax.enable_x64(True):
        wide = oc.OptimizationProblem(power, jnp.array(0.1), jnp.array(1 / 3))
        batches = oc.OptimizationProblem(power, 0.1, oc.Minibatches(jnp.array([1 / 3]), 1))
    for problem in (wide, batches, oc.OptimizationProblem(power, 0.1, 1.0).remake(p=3)):
        assert float(value(pickle.loads(pickle.dumps(problem)))) == float(value(problem))


def test_a_deep_copy_keeps_the_closures_as_they_were():
    shift = np.array([1.0])
    problem = oc.OptimizationProblem(lambda u: jnp.sum(u - shift), 0.0)
    shift[0] = 5
    assert value(copy.deepcopy(problem)) == -1


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit, jax.checkpoint], ids=["plain", "jit", "checkpoint"])
def test_later_writes_to_what_a_function_closes_over_reach_no_program(wrap):
    def bowl():
        scalar, vector = np.array(1.0), np.array([1.0, 2.0])
        return (
            oc.OptimizationProblem(wrap(lambda u: jnp.sum((u - scalar * vector) ** 2)), X[:2]),
            scalar,
            vector,
        )

    problem, scalar, vector = bowl()
    value(problem)
    scalar += 4
    vector += 6
    for one in (problem, bowl()[0]):
        assert oc.solve(one, oc.GradientDescent(0.5), maxiters=1).u.tolist() == [1, 2]


def test_a_closed_over_array_serves_one_precision_after_another():
    def f(u):
        return jnp.sum(u * X)

    gc.disable()  # so that nothing rests on when a cycle is collected
    try:
        wide, narrow = (value(oc.OptimizationProblem(f, real(1))) for real in (np.float64, np.float32))
    finally:
        gc.enable()
    assert (wide, narrow, narrow.dtype) == (6, 6, np.float32)


@pytest.mark.slow
def test_problems_go_to_other_processes():
    problems = [oc.OptimizationProblem(lambda u, p: (u - p) ** 2, 0.0, p) for p in (1.0, 2.0)]
    solve = joblib.delayed(oc.solve)
    solutions = joblib.Parallel(2)(solve(problem, oc.GradientDescent(0.5)) for problem in problems)
    assert [sol.u for sol in solutions] == [1, 2]


def test_new_values_and_a_first_mask_do_not_trace_the_function_again():
    calls = []
    problem = oc.LeastSquaresProblem(lambda u, y: calls.append(u) or line(u, y), {"slope": 0, "offset": 0}, X)
    changed = problem.remake(p=[1, 3, 5, 99], u0={"slope": 1, "offset": 1}).remake(mask=X < 3, lb=-9)
    assert value(problem) == 7 and value(changed) == 2.5 and len(calls) == 2
    assert value(changed.remake(mask=None)) == 2.5 + 95**2 / 2 and len(calls) == 2
    problem.remake(p=1.0)
    assert len(calls) > 2


def test_a_remake_copies_its_data_and_a_solve_writes_nothing_on_it():
    y, problem = 2 * X, oc.LeastSquaresProblem(line, {"slope": 0, "offset": 0}, X)
    remade = problem.remake(p=y)
    y[:], before = np.nan, pickle.dumps(remade)
    assert_allclose(oc.solve(remade, DESCENT).u["slope"], 2, rtol=1e-6)
    assert pickle.dumps(remade) == before


def test_a_start_like_the_old_one_is_copied_and_checked_as_any_other():
    problem = oc.OptimizationProblem(lambda u, p: jnp.sum(u["a"] * p) + u["b"], {"a": X, "b": 0.0}, X)
    start = {"a": 2 * X, "b": 1.0}
    remade = problem.remake(u0=start, p=X + 1)
    start["a"][0] = np.nan
    assert (value(problem), value(remade), oc.solve(remade, DESCENT, maxiters=0).objective) == (14, 41, 41)
    with pytest.raises(ValueError, match="u0 contains NaN"):
        problem.remake(u0=start)
    narrow = problem.remake(u0={"a": X.astype("f4"), "b": 1.0})
    assert value(narrow).dtype == np.float32 and value(narrow.remake(u0=remade.u0)).dtype == np.float64


@pytest.mark.parametrize("size", [4, 100_000])
def test_the_data_of_a_remake_go_with_it(size):
    problem = oc.OptimizationProblem(lambda u, p: jnp.mean((u - p) ** 2), 0.0, np.zeros(size))
    oc.solve(problem, oc.GradientDescent(0.5))
    arrays = len(jax.live_arrays())
    remade = problem.remake(p=np.ones(size))
    assert oc.solve(remade, oc.GradientDescent(0.5)).u == pytest.approx(1)
    alive = weakref.ref(remade.p)
    del remade
    gc.collect()
    assert alive() is None and len(jax.live_arrays()) <= arrays


def test_a_new_setting_of_jax_is_no_change_in_a_function():
    problem = oc.OptimizationProblem(lambda u, p: u @ u + p.sum(), np.ones(2), np.ones(3))
    with jax.default_matmul_precision("bfloat16"), jax.threefry_partitionable(False):
        assert problem.remake(p=np.ones(4)).p.shape == (4,)
