"""`Chain`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import optcompile as oc
from optcompile import ReturnCode
from tests.plain_descent import PlainDescent

RNG = np.random.default_rng(0)
X = RNG.normal(size=(20, 2))
Y = X @ [1.0, -2.0] + 0.1 * RNG.normal(size=20)
FIT = np.linalg.lstsq(X, Y)[0]


def valley(u, p):
    return (p - u[0]) ** 2 + 100 * (u[1] - u[0] ** 2) ** 2


def counted_squares(u, batch, count):
    return jnp.mean((batch[0] @ u - batch[1]) ** 2), count + 1


VALLEY = oc.OptimizationProblem(valley, np.array([-1.2, 1.0]), 1.0)
BATCHED = oc.OptimizationProblem(counted_squares, np.zeros(2), oc.Minibatches((X, Y), 5), state=0)


def adam_then_lbfgs(cap, rate=0.01):
    return oc.Chain([(oc.Adam(rate), cap), oc.LBFGS()])


@pytest.mark.slow
def test_a_chain_is_its_stages_one_after_another():
    first = oc.solve(VALLEY, oc.Adam(0.01), maxiters=300, history=True)
    second = oc.solve(VALLEY.remake(u0=first.u), oc.LBFGS(), history=True)
    sol = oc.solve(VALLEY, adam_then_lbfgs(300), history=True)
    assert sol.success and len(sol.history.objective) == sol.stats.iterations + 1
    np.testing.assert_allclose(sol.u, [1, 1], rtol=1e-7)
    joined = [*first.history.objective, *second.history.objective[1:10]]
    np.testing.assert_allclose(sol.history.objective[:310], joined, rtol=1e-6)
    part = oc.solve(VALLEY, adam_then_lbfgs(300), maxiters=305, history=True)
    five = oc.solve(VALLEY.remake(u0=first.u), oc.LBFGS(), maxiters=5, history=True)
    assert part.stats[:3] == tuple(np.add(first.stats[:3], five.stats[:3]))


@pytest.mark.slow
def test_caps_compile_nothing_and_the_default_limit_makes_room(compiles):
    oc.compile(VALLEY, adam_then_lbfgs(1), history=True)
    with compiles(0):
        for cap in (0, 12_000):
            sol = oc.solve(VALLEY, adam_then_lbfgs(cap, 1e-6), history=True)
            assert sol.success and cap < sol.stats.iterations < cap + 100
        assert oc.solve(VALLEY, adam_then_lbfgs(9, 1e200), history=True).retcode == ReturnCode.Unstable
        failed = oc.solve(VALLEY.remake(p=np.nan), adam_then_lbfgs(9), history=True)
        assert (failed.retcode, failed.stats.iterations) == (ReturnCode.InitialFailure, 0)


@pytest.mark.slow
def test_new_data_leave_a_run_in_its_stage():
    run = oc.init(VALLEY, adam_then_lbfgs(300), history=True)
    assert run.step(1000) == run.step(100, p=2.0) == ReturnCode.Success
    np.testing.assert_allclose(run.solution().u, [2, 4], rtol=1e-7)


@pytest.mark.slow
def test_the_second_stage_sees_all_the_data_and_a_fixed_state():
    sol = oc.solve(BATCHED, adam_then_lbfgs(30))
    assert sol.success and sol.state == 30
    np.testing.assert_allclose(sol.u, FIT, rtol=1e-7)
    assert sol.objective == pytest.approx(np.mean((X @ FIT - Y) ** 2))


@pytest.mark.parametrize(("cap", "batches"), [(None, 12), (100, 12), (7, 7)])
def test_epochs_limit_only_the_stages_that_draw_minibatches(cap, batches):
    sol = oc.solve(BATCHED, adam_then_lbfgs(cap), epochs=3)
    assert sol.success and sol.state == batches


@pytest.mark.slow
def test_nested_chains_run_under_jit_and_end_at_the_last_cap():
    halving = PlainDescent(0.5)
    chain = oc.Chain([oc.Chain([(halving, 2), (PlainDescent(0.75), 1)]), (halving, 1)])

    def solve(target):
        return oc.solve(
            oc.OptimizationProblem(lambda u, p: (u["x"] - p) ** 2 / 2, {"x": 0 * target}, target), chain
        )

    sol = jax.jit(jax.vmap(solve))(np.array([32, 64], "f4"))
    assert np.asarray(sol.u["x"]).tolist() == [31, 62]
    assert np.asarray(sol.retcode).tolist() == [ReturnCode.MaxIters] * 2


@pytest.mark.slow
@pytest.mark.compiled
def test_a_slow_stage_does_not_inherit_the_long_slices_of_a_fast_one():
    class Slow(oc.Solver):
        def step(self, objective, point, state):
            wander = jax.lax.fori_loop(0, 100_000, lambda _, x: jnp.cos(x), point.u)
            return objective.evaluate(point.u + wander), state

    chain = oc.Chain([(oc.GradientDescent(1e-9), 5000), Slow()])
    sol = oc.solve(oc.OptimizationProblem(lambda u, _: (u, 0), 0.0, state=0), chain, maxtime=0.3)
    assert sol.retcode == ReturnCode.MaxTime and 5000 < sol.stats.iterations < 7000


@pytest.mark.parametrize(
    ("stages", "words"),
    [
        ([], "stages must be"),
        (oc.Adam(), "stages must be"),
        ([oc.Adam], r"stages\[0\].*instance"),
        ([(oc.Adam(), -1)], r"stages\[0\]"),
        ([oc.Adam(), (300, oc.LBFGS())], r"stages\[1\]"),
    ],
)
def test_bad_stages_are_refused(stages, words):
    with pytest.raises((TypeError, ValueError), match=words):
        oc.Chain(stages)


def test_only_the_last_stage_can_honour_constraints():
    problem = VALLEY.remake(cons=lambda u, p: u[0], ucons=0.5)
    with pytest.raises(ValueError, match="LBFGS cannot honour the constraints"):
        oc.solve(problem, oc.Chain([oc.AugmentedLagrangian(), oc.LBFGS()]))


def mean_of_batches():
    return oc.OptimizationProblem(lambda u, y: jnp.mean((u - y) ** 2), 0.0, oc.Minibatches(np.arange(8.0), 2))


def test_a_nested_chain_hands_on_its_last_step():
    descent = oc.GradientDescent(0.1)
    nested = oc.solve(mean_of_batches(), oc.Chain([oc.Chain([(descent, 3)]), (descent, 2)]))
    assert_allclose(nested.u, oc.solve(mean_of_batches(), descent, maxiters=5).u)


def test_a_stage_that_needs_a_deterministic_objective_gets_all_data_whatever_its_inner_solver():
    descent = oc.GradientDescent(0.25)
    sol = oc.solve(mean_of_batches(), oc.Chain([(descent, 3), oc.AugmentedLagrangian(descent)]), maxiters=150)
    assert sol.success
    assert_allclose(sol.u, 3.5)


def test_the_refusal_of_minibatches_suggests_a_chain_that_can_be_written():
    with pytest.raises(ValueError, match=r"Chain\(\[\(Adam\(\), 1000\), LBFGS\(\)\]\)"):
        oc.solve(mean_of_batches(), oc.MultiStart(oc.LBFGS()))


@pytest.mark.parametrize("last", [oc.LevenbergMarquardt(), oc.InteriorPoint()])
def test_the_last_stage_widens_a_pattern(last):
    def residual(u, coupling):
        return u + coupling * jnp.roll(u, 1) ** 2 - 2

    problem = oc.LeastSquaresProblem(residual, np.full(40, 0.5), 0.0, sparsity="auto")
    chain = oc.Chain([(oc.Adam(0.01), 2), last])
    assert oc.solve(problem, chain).success
    sol = oc.solve(problem.remake(p=0.25), chain)
    assert sol.success and np.allclose(sol.u, 2 * np.sqrt(3) - 2)
