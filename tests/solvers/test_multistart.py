"""`MultiStart` finds what one start misses, and reports it truthfully."""

import jax.numpy as jnp
import numpy as np
import pytest

import optcompile as oc
from optcompile import ReturnCode

SEARCH = oc.MultiStart(oc.LBFGS())


def ripples(u, centre):
    """Local minima about two apart, and the global one, -6, at the centre. Not a number beyond 4.5."""
    offset = u["x"] - centre
    return jnp.sum(offset**2 - 3 * jnp.cos(3 * offset)) + 0 * jnp.sqrt(4.5 - u["x"][0]) + u["held"]


START = {"x": [4.0, 4.0], "held": 0.0}
RIPPLES = oc.OptimizationProblem(ripples, START, [1.0, -2.0], lb={"x": -5}, ub={"x": 5}, fixed="held")


def test_finds_the_global_minimum_from_any_seed_without_compiling(compiles):
    counts = {oc.solve(RIPPLES, SEARCH).stats.fevals}
    with compiles(0):
        for seed in (0, 1, 2):
            sol = oc.solve(RIPPLES, oc.MultiStart(oc.LBFGS(), seed=seed))
            assert sol.success and sol.objective == pytest.approx(-6) and sol.u["held"] == 0
            np.testing.assert_allclose(sol.u["x"], [1, -2], atol=1e-7)
            counts.add(sol.stats.fevals)
    assert len(counts) == 3


def test_a_failed_start_counts_for_nothing_unless_all_fail():
    assert oc.solve(RIPPLES.remake(u0=START | {"x": [5.0, 0.0]}), SEARCH).objective == pytest.approx(-6)
    sol = oc.solve(RIPPLES.remake(p=[np.nan, 0.0]), SEARCH)
    assert sol.retcode is ReturnCode.InitialFailure and sol.u["x"].tolist() == START["x"]


def test_a_search_cut_short_gives_its_best_so_far():
    sols = [oc.solve(RIPPLES, SEARCH, maxiters=limit) for limit in (0, 20, 100, 300)]
    assert {sol.retcode for sol in sols} == {ReturnCode.MaxIters}
    values = [sol.objective for sol in sols]
    assert values == sorted(values, reverse=True) and values[-1] < values[0]


@pytest.mark.compiled
def test_starts_fill_the_box_evenly_and_each_gets_its_own_limit():
    """At a rate of zero nothing moves, so each fit of this batch returns the start nearest to its target."""
    problem = oc.OptimizationProblem(lambda u, p: (u - p) ** 2, 0.0, 1.0, lb=-8, ub=8)
    targets = np.linspace(-7.9, 7.9, 12)
    sol = oc.solve_batch(problem, oc.MultiStart(oc.GradientDescent(0.0), starts=17), p=targets, reltol=0)
    assert (np.abs(sol.u - targets) < 1).all()
    assert (sol.retcode == ReturnCode.MaxIters).all()
    assert (sol.stats.iterations == 17 * 10_000 + 16).all()


@pytest.mark.slow
def test_feasible_results_beat_lower_infeasible_ones():
    """From u0 the constraint has a local peak that is too low, where the objective is least."""
    problem = oc.OptimizationProblem(
        lambda u: u, -1.5, lb=-2, ub=2, cons=lambda u: u / 2 - (u**2 - 1) ** 2, lcons=0.0
    )
    sol = oc.solve(problem, oc.MultiStart(oc.AugmentedLagrangian(), starts=8))
    roots = np.roots([-1, 0, 2, 0.5, -1])
    assert sol.success and sol.u == pytest.approx(roots[np.isreal(roots)].real.min(), abs=1e-6)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: oc.solve(RIPPLES.remake(cons=lambda u, p: u["x"], lcons=0), SEARCH), "InteriorPoint"),
        (lambda: oc.MultiStart(oc.LBFGS), "instance"),
        (lambda: oc.solve(RIPPLES, oc.MultiStart(oc.SciPy())), "must be compiled"),
        (lambda: oc.MultiStart(oc.LBFGS(), starts=0), "starts must be at least 1"),
    ],
)
def test_refusals(build, message):
    with pytest.raises((TypeError, ValueError), match=message):
        build()
