"""`MultiStart` finds what one start misses, lists each minimum once, and reports truthfully."""

import pickle
import threading

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import fsolve

import optcompile as oc
import optcompile.plot
from optcompile import ReturnCode
from optcompile.host import session, threads

SEARCH = oc.MultiStart(starts=16)


def ripples(u, centre):
    """Local minima about two apart, and the global one, -6, at the centre. Not a number beyond 4.5."""
    offset = u["x"] - centre
    return jnp.sum(offset**2 - 3 * jnp.cos(3 * offset)) + 0 * jnp.sqrt(4.5 - u["x"][0]) + u["held"]


START = {"x": [4.0, 4.0], "held": 0.0}
RIPPLES = oc.OptimizationProblem(ripples, START, [1.0, -2.0], lb={"x": -5}, ub={"x": 5}, fixed="held")


def equations(u, xp=jnp):
    return xp.array([u[0] ** 2 + u[1] - 11, u[0] + u[1] ** 2 - 7])


def himmelblau(u):
    return jnp.sum(equations(u) ** 2)


CORNERS = np.array([fsolve(equations, x, np, xtol=1e-12) for x in ([-4, -3], [-3, 3], [3, 2], [4, -2])])


def by_first(points):
    return points[np.argsort(points[:, 0])]


def test_a_failed_start_counts_for_nothing_unless_all_fail():
    sol = oc.solve(RIPPLES.remake(u0=START | {"x": [5.0, 0.0]}), SEARCH)
    assert sol.success and sol.objective == pytest.approx(-6) and sol.u["held"] == 0
    assert list(sol.minima.u) == ["x", "held"] and np.all(np.diff(sol.minima.objective) >= 0)
    assert_array_equal(sol.minima.u["x"][0], sol.u["x"])
    sol = oc.solve(RIPPLES.remake(p=[np.nan, 0.0]), SEARCH)
    assert sol.retcode is ReturnCode.InitialFailure and sol.u["x"].tolist() == START["x"]
    assert len(sol.minima) == 0 and sol.minima.u["x"].shape == (0, 2)


def test_a_search_cut_short_gives_its_best_so_far():
    sols = [oc.solve(RIPPLES, SEARCH, maxiters=limit) for limit in (0, 4, 20, 60)]
    assert {sol.retcode for sol in sols} == {ReturnCode.MaxIters}
    values = [sol.objective for sol in sols]
    assert values == sorted(values, reverse=True) and values[-1] < values[0]
    assert len(sols[0].minima) == 0 and len(sols[-1].minima) > 1


def test_u0_is_a_start():
    needle = oc.OptimizationProblem(lambda u: u**2 / 100 - 9 * jnp.exp(-(((u - 7) / 1e-4) ** 2)), 7.00005)
    assert oc.solve(needle, oc.MultiStart(starts=4)).u == pytest.approx(7)


# The minima


@pytest.mark.parametrize(
    ("problem", "unit", "origin"),
    [
        (lambda: oc.OptimizationProblem(himmelblau, np.zeros(2)), 1, 0),
        (lambda: oc.NonlinearProblem(lambda u: equations(u * 1e9), np.full(2, 1e-9)), 1e-9, 0),
        (
            lambda: oc.OptimizationProblem(
                lambda u: 1e6 - himmelblau(u - 1e5), np.full(2, 1e5), lb=1e5 - 5, ub=1e5 + 5, sense="max"
            ),
            1,
            1e5,
        ),
    ],
    ids=["plain", "tiny roots", "maxima far from zero"],
)
def test_himmelblaus_four_minima_are_listed_once_each(problem, unit, origin):
    sol = oc.solve(problem(), oc.MultiStart())
    assert_allclose(by_first((sol.minima.u - origin) / unit), CORNERS, atol=1e-4)
    assert_allclose(sol.minima.objective, sol.objective, atol=1e-6)
    assert 48 <= sol.minima.count.sum() <= 64 and "minima      4," in repr(sol)


def test_close_minima_are_told_apart_and_a_flat_one_is_not_split():
    close = oc.solve(oc.NonlinearProblem(lambda u: u**2 - 1e-10, 1.0), SEARCH).minima
    assert_allclose(np.sort(close.u), [-1e-5, 1e-5])
    flat = oc.solve(oc.OptimizationProblem(lambda u: 1 + u**4, 1.0), oc.MultiStart(starts=6)).minima
    assert len(flat) == 1 and flat.count[0] > 1


def test_a_multiple_root_is_listed_once():
    roots = oc.solve(oc.NonlinearProblem(lambda u: u**3 - 3 * u + 2, 3.0), SEARCH).minima
    assert_allclose(np.sort(roots.u), [-2, 1], rtol=1e-6)


def test_neither_a_plateau_nor_a_minimum_of_the_squares_is_listed():
    well = oc.OptimizationProblem(lambda u: -jnp.exp(-((u - 3) ** 2)), 90.0, lb=-100, ub=100)
    assert_allclose(oc.solve(well, oc.MultiStart(starts=8)).minima.u, [3])
    cubic = oc.NonlinearProblem(lambda u: u * ((u - 2) ** 2 + 0.1) + 1, 3.0)
    assert_allclose(oc.solve(cubic, SEARCH).minima.u, [np.roots([1, -4, 4.1, 1]).real.min()])


def test_minima_survive_a_pickle_and_are_plotted():
    sol = pickle.loads(pickle.dumps(oc.solve(RIPPLES, SEARCH)))
    drawn = optcompile.plot.minima(sol).axes[0].lines[0].get_ydata()
    plt.close("all")
    assert_allclose(drawn, np.repeat(sol.minima.objective, sol.minima.count))
    single = oc.solve(RIPPLES)
    assert single.minima is None
    with pytest.raises(ValueError, match="solve with MultiStart"):
        optcompile.plot.minima(single)


# Candidates and budgets


def test_bounds_that_span_decades_are_sampled_in_the_logarithm_and_never_left():
    seen = []

    def dip(u):
        seen.append(float(u))
        return -np.exp(-(np.log(u / 3e-5) ** 2))

    problem = oc.OptimizationProblem(oc.blackbox(dip), 100.0, lb=1e-8, ub=1e4)
    assert oc.solve(problem, oc.MultiStart(oc.NelderMead(), starts=2)).u == pytest.approx(3e-5, rel=1e-3)
    assert min(seen) >= 1e-8 and max(seen) <= 1e4


def test_a_start_has_a_budget_but_the_best_is_finished():
    """From here the narrow valley takes far more iterations than one start may."""
    valley = oc.LeastSquaresProblem(lambda u: jnp.array([3e3 * (u[1] - u[0] ** 2), 1 - u[0]]), [-1.2, 1.44])
    alone = oc.solve(valley, oc.LevenbergMarquardt())
    sol = oc.solve(valley, oc.MultiStart(starts=1))
    assert alone.stats.iterations > 100 and sol.success and sol.minima.count.tolist() == [1]
    assert_allclose(sol.u, 1)

    slow = oc.LeastSquaresProblem(lambda u: 1 / jnp.log(u), 10.0, lb=2)
    run = oc.init(slow, oc.MultiStart(starts=4))
    run.step(4 * 70)
    assert np.all(run.solution()._ends.code != ReturnCode.Default)


# Threads


@pytest.mark.compiled
def test_the_result_is_the_same_on_any_number_of_cores_and_a_seed_compiles_nothing(compiles, monkeypatch):
    monkeypatch.setattr(session, "FIRST_SLICE", 1e-5)  # so that threads get nearly all of the starts
    monkeypatch.setattr("optcompile.solving.FIRST_SLICE", 1e-5)
    workers = set()
    run_part = threads.SharedSession._run_part

    def watched(*args):
        workers.add(threading.get_ident())
        return run_part(*args)

    def numbers(cores, seed=0, **options):
        monkeypatch.setattr(threads, "usable_cores", lambda: cores)
        sol = oc.solve(RIPPLES, oc.MultiStart(seed=seed), **options)
        assert sol.success and sol.objective == pytest.approx(-6)
        return [x.tobytes() for x in jax.tree.leaves((sol.u, sol.grad, sol._ends))], sol.stats[:3]

    monkeypatch.setattr(threads.SharedSession, "_run_part", watched)
    alone = numbers(1)
    assert not workers
    with compiles(0):
        assert numbers(2) == numbers(7) == numbers(7, callback=lambda info: None, callback_every=99) == alone
        assert numbers(2, seed=1) != alone
    assert len(workers) > 1 or jax.default_backend() != "cpu"


@pytest.mark.slow
@pytest.mark.compiled
def test_a_time_limit_leaves_finished_starts():
    sol = oc.solve(RIPPLES, oc.MultiStart(starts=400_000), maxtime=0.5)
    assert sol.retcode is ReturnCode.MaxTime and 10 < sol.minima.count.sum() < 400_000
    assert sol.objective == pytest.approx(-6) == sol.minima.objective[0]


# Within other things


@pytest.mark.slow
def test_each_fit_of_a_batch_has_its_own_minima():
    problem = oc.NonlinearProblem(lambda u, p: u**2 - p, 1.0, 1.0)
    fits = oc.solve_batch(problem, SEARCH, p=np.array([4.0, -1.0, 9.0]))
    assert [sorted(fits[index].minima.u.round(9)) for index in range(3)] == [[-2, 2], [], [-3, 3]]
    with pytest.raises(TypeError, match=r"sol\[i\].minima"):
        _ = fits.minima


def test_a_chain_has_the_minima_of_its_last_stage():
    problem = oc.OptimizationProblem(lambda u: (u**2 - 1) ** 2, 2.0)
    sol = oc.solve(problem, oc.Chain([(oc.Adam(), 2), oc.MultiStart(starts=8)]))
    assert_allclose(np.sort(sol.minima.u), [-1, 1])


@pytest.mark.parametrize("solver", [None, pytest.param(oc.AugmentedLagrangian(), marks=pytest.mark.slow)])
def test_feasible_results_beat_lower_infeasible_ones(solver):
    """From u0 the constraint has a local peak that is too low, where the objective is least."""
    problem = oc.OptimizationProblem(
        lambda u: u, -1.5, lb=-2, ub=2, cons=lambda u: u / 2 - (u**2 - 1) ** 2, lcons=0.0
    )
    sol = oc.solve(problem, oc.MultiStart(solver, starts=4))
    roots = np.roots([-1, 0, 2, 0.5, -1])
    assert sol.success and sol.u == pytest.approx(roots[np.isreal(roots)].real.min(), abs=1e-6)
    assert_allclose(sol.minima.u, [sol.u])


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (
            lambda: oc.solve(RIPPLES.remake(cons=lambda u, p: u["x"], lcons=0), oc.MultiStart(oc.LBFGS())),
            "InteriorPoint",
        ),
        (lambda: oc.MultiStart(oc.LBFGS), "instance"),
        (lambda: oc.solve(RIPPLES, oc.MultiStart(oc.SciPy())), "must be compiled"),
        (lambda: oc.MultiStart(starts=0), "starts must be at least 1"),
    ],
)
def test_refusals(build, message):
    with pytest.raises((TypeError, ValueError), match=message):
        build()
