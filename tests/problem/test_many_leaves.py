"""Many small leaves are one vector to a program, and leaves to the user wherever they appear."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import optcompile as oc
from optcompile.problem import instance_of

COUNT = 20
NAMES = [f"k{place}" for place in range(COUNT)]  # which JAX sorts in another order
START = {**dict.fromkeys(NAMES, 0.0), "block": np.zeros((2, 3))}
TARGET = np.arange(1.0, COUNT + 7)
EXACT = oc.GradientDescent(1.0)  # one step reaches the minimum


def vector(u, xp=np):
    block = u["block"]
    return xp.concatenate([xp.stack([u[x] for x in NAMES], -1), block.reshape(*block.shape[:-2], 6)], -1)


def residual(u, p):
    return vector(u, jnp) - p


PROBLEM = oc.LeastSquaresProblem(residual, START, TARGET)


@pytest.mark.slow
def test_what_bounds_add_to_a_program_does_not_grow_with_the_leaves():
    def lines(count, **box):
        u0 = {f"k{place}": 0.0 for place in range(count)}
        problem = oc.OptimizationProblem(lambda u: (u["k1"] - 1) ** 2, u0, **box)
        return len(oc.compile(problem, EXACT).as_text().splitlines())

    few, many = (lines(count, lb=-1.0, fixed="k2") - lines(count) for count in (20, 200))
    assert 0 < many < 1.5 * few


@pytest.mark.compiled
def test_bounds_errors_and_derivatives():
    problem = PROBLEM.remake(ub={"k10": 2, "block[1, 0]": 3}, fixed="k2", u0=START | {"k2": 0.5})
    expected = TARGET.copy()
    expected[[2, 10, COUNT + 3]] = 0.5, 2, 3
    sol = oc.solve(problem)
    assert sol.success and list(sol.u) == list(START) and sol.u["k0"].shape == ()
    assert_allclose(
        [vector(sol.u), vector(sol.grad)], [expected, (expected - TARGET) * (expected != 0.5)], atol=1e-9
    )
    errors = oc.uncertainty(problem, sol, absolute_sigma=True)
    assert_allclose(vector(errors.stderr), expected != 0.5)
    assert_allclose(errors.propagate(lambda u: u["k0"] + u["k11"]), [13, np.sqrt(2)])
    assert_allclose(vector(oc.derivatives(problem).grad(START)), -TARGET)


@pytest.mark.slow
def test_the_users_own_derivatives_and_transformation_see_the_leaves():
    def grad(u, p):
        return jax.grad(lambda u: jnp.sum(residual(u, p) ** 2) / 2)(u)

    for own in ({"grad": grad}, {"jac": jax.jacobian(residual)}):
        assert_allclose(vector(oc.derivatives(PROBLEM.remake(**own)).grad(START)), -TARGET)
    frozen = optax.chain(optax.sgd(1.0), optax.masked(optax.set_to_zero(), {x: x == "k3" for x in START}))
    assert_allclose(vector(oc.solve(PROBLEM, oc.Optax(frozen), maxiters=1).u), TARGET * (TARGET != 4))


@pytest.mark.slow
def test_a_batch_in_which_some_leaves_vary():
    column = np.array([1.0, 2.0, 3.0])
    call = {"u0": START | {"k5": -column}, "ub": {"k12": column}, "p": np.outer(column, TARGET)}
    sol = oc.solve_batch(PROBLEM.remake(fixed="k5"), EXACT, maxiters=1, **call)
    expected = call["p"].copy()
    expected[:, 5], expected[:, 12] = -column, column
    assert_allclose([*vector(sol.u), vector(sol[1].u)], [*expected, expected[1]])


@pytest.mark.slow
def test_jax_arrays_and_transformations(x64):
    problem = PROBLEM.remake(u0=jax.tree.map(jnp.asarray, START))
    u = oc.solve(problem, EXACT, maxiters=1).u
    assert all(isinstance(x, jax.Array) for x in u.values())
    assert_allclose(vector(u), TARGET)
    slopes = jax.jit(jax.grad(lambda p, u0: oc.solve(PROBLEM.remake(p=p, u0=u0), EXACT).u["k10"]))(TARGET, u)
    assert_allclose(slopes, TARGET == 11, atol=1e-9)


@pytest.mark.slow
def test_an_export_and_a_checkpoint(x64, tmp_path):
    pytest.importorskip("orbax.checkpoint")
    assert_allclose(vector(oc.compile(PROBLEM, EXACT).export().call(START, TARGET)["u"]), TARGET)
    for steps in (1, 2):
        sol = oc.solve(PROBLEM, oc.GradientDescent(0.5), maxiters=steps, checkpoint=tmp_path)
    assert_allclose(vector(sol.u), 0.75 * TARGET)
    assert sol.stats.iterations == 2


@pytest.mark.slow
@settings(max_examples=6)
@given(
    order=st.just(range(150)) | st.permutations(range(150)) | st.just([7, 3] * 70),
    shape=st.sampled_from([(), (2,)]),
    stack=st.sampled_from(["array", "hstack", "last axis"]),
)
def test_a_large_stack_of_leaves_is_read_at_once(order, shape, stack):
    values = np.random.default_rng(0).normal(size=(150, *shape))
    u0 = {f"k{place:03}": x for place, x in enumerate(values)}

    def stacked(u, xp=jnp):
        leaves = [u[f"k{place:03}"] for place in order]
        return xp.stack(leaves, -1) if stack == "last axis" else getattr(xp, stack)(leaves)

    expected = stacked(u0, np)
    weights = np.arange(expected.size).reshape(expected.shape)
    problem = oc.OptimizationProblem(lambda u: jnp.sum((weights * stacked(u) + u["k000"].sum()) ** 2) / 2, u0)
    value, grad = oc.derivatives(problem).value_and_grad(u0)
    assert value == pytest.approx(np.sum((weights * expected + values[0].sum()) ** 2) / 2)
    assert sum(np.sum(grad[name] * x) for name, x in u0.items()) == pytest.approx(2 * value)  # by Euler
    assert instance_of(problem).model.traces.roots["f"].primitives & {"closed_call", "eval_jaxpr"}


@pytest.mark.slow
def test_a_solver_on_the_host():
    assert_allclose(vector(oc.solve(PROBLEM, oc.SciPy("CG")).u), TARGET, rtol=1e-6)
