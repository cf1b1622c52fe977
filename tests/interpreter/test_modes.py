"""The option `compile`: which programs are interpreted, and when XLA takes over."""

import gc
import itertools
import os
import pickle
import re
import signal
import sys
import weakref
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
from jax.extend import core
from jax.interpreters import mlir
from numpy.testing import assert_allclose, assert_array_equal

import optcompile as oc
import optcompile.plot
import optcompile.scipy
from optcompile.xla import cache

T = np.linspace(0, 4, 20)
Y = 3 * np.exp(-0.5 * T) + 0.01 * np.cos(7 * T)
ENDLESS = {"solver": oc.GradientDescent(1.0), "reltol": 0}
_offsets = itertools.count(1)


def decay():
    """A fit that no other test has built."""
    offset = next(_offsets) * 1e-30
    return oc.CurveFitProblem(lambda u, t: u[0] * jnp.exp(-u[1] * t) + offset, [1.0, 1.0], T, Y)


def slope():
    """Likewise new. With `ENDLESS`, `u` counts the iterations."""
    offset = next(_offsets) * 1e-30
    return oc.OptimizationProblem(lambda u: offset - u, 0.0)


BEST, COVARIANCE = scipy.optimize.curve_fit(lambda t, a, k: a * np.exp(-k * t), T, Y, xtol=1e-14, ftol=1e-14)


@pytest.fixture
def at_a_prompt(compiles, monkeypatch):
    monkeypatch.delenv("OPTCOMPILE_COMPILE")
    monkeypatch.setattr(sys, "ps1", ">>> ", raising=False)


def test_the_default_is_by_the_prompt_unless_the_environment_says_otherwise(at_a_prompt, monkeypatch):
    problem = slope()

    def compiled(**options):
        return oc.solve(problem, maxiters=2, **ENDLESS, **options).stats.compiled

    assert compiled() is False
    monkeypatch.delattr(sys, "ps1")
    assert compiled() is True
    monkeypatch.setenv("OPTCOMPILE_COMPILE", "never")
    assert (compiled(), compiled(compile="always"), compiled(compile="auto")) == (False, True, True)


def test_the_first_example_with_a_plot_compiles_nothing_at_a_prompt(at_a_prompt, compiles, capsys):
    readme = (Path(__file__).parents[2] / "README.md").read_text()
    example, printed = re.findall(r"```\w+\n(.*?)```", readme, re.DOTALL)[:2]
    namespace = {}
    with compiles(0):
        exec(example.replace('u["background"]', 'u["background"] + 1e-30'), namespace)
        problem, sol = namespace["problem"], namespace["sol"]
        for result in (oc.uncertainty(problem, sol), sol):
            assert optcompile.plot.fit(problem, result).axes[0].lines
    assert capsys.readouterr().out == printed
    assert (sol.stats.compiled, sol.stats.compile_time) == (False, 0) and "interpreted" in str(sol)


def test_ties_profiles_drop_ins_and_sparsity_compile_nothing_at_a_prompt(at_a_prompt, compiles):
    tied = {"b": lambda u: jnp.sqrt(u["a"] / 12)}
    with compiles(0):
        problem = oc.CurveFitProblem(
            lambda u, t: u["a"] * jnp.exp(-u["b"] * t), {"a": 1.0, "b": 1.0}, T, Y, tied=tied
        )
        sol = oc.solve(problem)
        assert_allclose([sol.u["a"], sol.u["b"]], [3, 0.5], rtol=1e-2)
        assert oc.uncertainty(problem, sol, derived={"c": lambda u: 2 * u["a"]}).stderr["c"] > 0

        problem = decay()
        intervals = oc.profile(problem, oc.solve(problem), "u[0]")
        assert_allclose(intervals.upper["u[0]"] - BEST[0], COVARIANCE[0, 0] ** 0.5, rtol=0.05)

        found, _ = optcompile.scipy.curve_fit(lambda t, a, k: a / jnp.exp(k * t), T, Y)
        assert_allclose(found, BEST, rtol=1e-6)
        assert_allclose(optcompile.scipy.minimize(lambda x: jnp.cosh(x[0] - 7), [5.0]).x, 7, rtol=1e-6)

        chain = oc.LeastSquaresProblem(lambda u: jnp.diff(u, prepend=0.0) - 1, np.zeros(13), sparsity="auto")
        assert_allclose(oc.solve(chain).u, np.arange(1, 14))


def test_a_long_solve_changes_to_xla_and_loses_no_step(compiles):
    seen = []
    with compiles(1):
        sol = oc.solve(
            slope(),
            maxiters=30_000,
            history=True,
            callback=lambda info: seen.append(float(info.u)),
            callback_every=100,
            compile="auto",
            **ENDLESS,
        )
    assert sol.stats.compiled and sol.stats.compile_time > 0 and sol.stats.fevals == 30_001
    assert_allclose(sol.history.objective, -np.arange(30_001), atol=1e-20)
    assert seen == list(range(100, 30_001, 100))


def test_a_run_is_interpreted_at_first_and_compiled_later(compiles):
    run = oc.init(slope(), compile="auto", **ENDLESS)
    run.step(5)
    assert not run.solution().stats.compiled
    run.step(100_000)
    assert run.solution().stats.compiled and run.solution().u == 100_005


@pytest.mark.parametrize("size", [1, 40_000], ids=["a packed state", "a large one"])
@pytest.mark.slow
@pytest.mark.compiled
def test_a_loop_of_small_solves_soon_compiles_and_stays_so(size, compiles):
    offset = next(_offsets)
    problem = oc.OptimizationProblem(lambda u, p: jnp.sum((u - p) ** 2) / 2 + offset, np.zeros(size), 0.0)
    solutions = [
        oc.solve(problem.remake(p=float(p)), oc.GradientDescent(1.0), compile="auto") for p in range(1, 300)
    ]
    assert [sol.u[-1] for sol in solutions] == list(range(1, 300))
    compiled = [sol.stats.compiled for sol in solutions]
    assert not compiled[0] and compiled[-1] and compiled == sorted(compiled)
    stacked = jax.tree.map(lambda *leaves: np.stack(leaves), *solutions)
    assert_array_equal(stacked.stats.compiled, compiled)


def test_one_long_evaluation_is_given_up_for_xla(compiles):
    def objective(u):
        return (u - jax.lax.fori_loop(0, 20_000_000, lambda _, x: x + 1, 0.0)) ** 2 / 2

    problem = oc.OptimizationProblem(objective, 0.0)
    sol = oc.solve(problem, oc.GradientDescent(1.0), maxiters=1, compile="auto")
    assert sol.stats.compiled and sol.u == 20_000_000


def test_a_black_box_is_called_no_more_often_for_the_change(compiles):
    calls = []
    problem = oc.OptimizationProblem(oc.blackbox(lambda u: calls.append(u) or -u), 0.0, grad=lambda u: -1.0)
    calls.clear()
    sol = oc.solve(problem, maxiters=5000, compile="auto", **ENDLESS)
    assert sol.stats.compiled and calls == list(range(5001))


def test_derivatives_and_profiles_change_to_xla_too(at_a_prompt, compiles):
    functions = oc.derivatives(slope())
    with compiles(1):
        assert {float(functions.grad(float(u))) for u in range(300)} == {-1}
    problem = decay()
    intervals = oc.profile(problem, oc.solve(problem))
    with compiles(1):
        values, rise = intervals.curve("u[0]", 400)
    assert_allclose(rise, (values - BEST[0]) ** 2 / COVARIANCE[0, 0], rtol=0.02, atol=1e-3)


def test_auto_takes_a_program_from_memory_or_from_disk(compiles, monkeypatch):
    problem = slope()
    assert not oc.solve(problem, maxiters=2, compile="auto", **ENDLESS).stats.compiled
    oc.compile(problem, **ENDLESS)
    with compiles(0):
        assert oc.solve(problem, maxiters=2, compile="auto", **ENDLESS).stats.compiled
        monkeypatch.setattr(cache, "programs", cache.Cache(8))
        monkeypatch.setattr(cache, "loops", cache.Cache(8))
        assert oc.solve(problem, maxiters=3, compile="auto", **ENDLESS).stats.compiled
        assert not oc.solve(problem, maxiters=3, compile="never", **ENDLESS).stats.compiled


@pytest.mark.slow
def test_what_auto_compiles_at_once(at_a_prompt, tmp_path, capsys, x64):
    options = {"maxiters": 2, **ENDLESS}
    solutions = [
        oc.solve_batch(slope(), u0=np.zeros(2), **options),
        oc.solve(slope().remake(u0=jnp.zeros(())), **options),
        oc.solve(oc.OptimizationProblem(lambda u, p: p - u, 0.0, jnp.ones(())), **options),
        oc.solve(slope(), donate=True, **options),
        oc.solve(slope(), checkpoint=tmp_path, **options),
        oc.compile(slope(), **options)(),
        oc.compare(slope(), [ENDLESS["solver"]], maxiters=2, reltol=0)[0].solution,
    ]
    for sol in solutions:
        assert np.all(sol.stats.compiled) and np.all(sol.u == 2)


def test_a_primitive_without_a_rule_means_compiling_or_a_refusal():
    own = core.Primitive("sin")  # which computes something else
    own.def_abstract_eval(lambda x: x)
    mlir.register_lowering(own, mlir.lower_fun(lambda x: 2 * x, multiple_results=False))
    problem = oc.OptimizationProblem(lambda u, p: own.bind(p) * -u, 0.0, 3.0)
    with pytest.raises(ValueError, match=r"compile='never'.*cannot run sin.*compile='auto'"):
        oc.solve(problem, maxiters=1, compile="never", **ENDLESS)
    sol = oc.solve(problem, maxiters=1, compile="auto", **ENDLESS)
    assert sol.stats.compiled and sol.u == 6


def test_never_compiles_nothing_for_batches_and_error_bars(compiles):
    problem, y = decay(), np.stack([Y, 2 * Y])
    with compiles(0):
        sol = oc.solve_batch(problem, y=y, compile="never")
        errors = oc.uncertainty(problem, sol, y=y, compile="never")
        intervals = oc.profile(problem, sol, "u[1]", y=y, compile="never")
        on_host = oc.solve(problem, oc.SciPy("BFGS"), compile="never")
    assert not sol.stats.compiled.any() and not on_host.stats.compiled
    assert_allclose([*sol.u, on_host.u], [BEST, BEST * [2, 1], BEST], rtol=1e-4)
    assert_allclose(errors.covariance[0], COVARIANCE, rtol=1e-4)
    assert_allclose(intervals.upper["u[1]"] - BEST[1], COVARIANCE[1, 1] ** 0.5, rtol=0.05)


@pytest.mark.parametrize("value", ["sometimes", "Always", True, False, 0])
def test_any_other_value_is_refused(value):
    problem = decay()
    sol = oc.solve(problem)
    calls = [
        lambda: oc.solve(problem, compile=value),
        lambda: oc.solve_batch(problem, y=Y[None], compile=value),
        lambda: oc.uncertainty(problem, sol, compile=value),
        lambda: oc.profile(problem, sol, compile=value),
    ]
    for call in calls:
        with pytest.raises(
            ValueError, match=f"compile must be one of 'always', 'auto', 'never', not {value!r}"
        ):
            call()


def test_other_refusals(monkeypatch, x64):
    problem = slope()
    with pytest.raises(ValueError, match=r"compile='never' cannot be honoured by optcompile\.compile"):
        oc.compile(problem, compile="never")
    with pytest.raises(ValueError, match="compile='never' cannot be honoured under jit"):
        jax.jit(lambda: oc.solve(problem, compile="never").u)()
    monkeypatch.setenv("OPTCOMPILE_COMPILE", "1")
    with pytest.raises(ValueError, match="environment variable OPTCOMPILE_COMPILE must be one of"):
        oc.solve(problem)


@pytest.mark.parametrize("mode", ["always", "auto", "never"])
def test_a_time_limit_and_ctrl_c_keep_the_solution(mode):
    sol = oc.solve(slope(), maxtime=0.1, compile=mode, **ENDLESS)
    assert sol.retcode == oc.ReturnCode.MaxTime and sol.u == sol.stats.iterations > 0

    def pressing(u):
        if u == 50:
            os.kill(os.getpid(), signal.SIGINT)
        return -u

    problem = oc.OptimizationProblem(oc.blackbox(pressing), 0.0, grad=lambda u: -1.0)
    with pytest.raises(KeyboardInterrupt) as interrupt:
        oc.solve(problem, maxiters=10**9, compile=mode, **ENDLESS)
    sol = interrupt.value.solution
    assert sol.retcode == oc.ReturnCode.Terminated and sol.u == sol.stats.iterations >= 50


def test_the_interpreter_leaves_numpys_errors_to_the_caller():
    modes = []

    def objective(u):
        modes.append(np.geterr()["under"])
        return np.cosh(u - 1)

    box = oc.blackbox(objective)
    problem = oc.OptimizationProblem(
        lambda u: box(u) + jnp.where(u > 9, jnp.log(u - 9), jnp.exp(-1e3 - u)), 0.0
    )
    modes.clear()
    with np.errstate(all="raise"):
        assert_allclose(oc.solve(problem, compile="never").u, 1, rtol=1e-4)
    assert set(modes) == {"raise"}


def test_stats_unpack_as_five_and_keep_how_they_ran():
    sol = oc.solve(decay(), compile="never")
    assert len(sol.stats) == 5 and "compiled=False" in repr(sol.stats)
    for other in (pickle.loads(pickle.dumps(sol)), jax.tree.map(lambda x: x, sol)):
        assert other.stats.compiled is other.stats._replace(time=0).compiled is False


def test_arrays_too_large_for_the_interpreter_are_refused_at_once():
    problem = oc.OptimizationProblem(
        lambda u: jnp.sum(jnp.cos(u + jnp.arange(1e6)[:, None] * jnp.arange(1e6))), 0.0
    )
    with pytest.raises(ValueError, match=r"cannot run arrays of 8,000\.0 GB"):
        oc.solve(problem, compile="never")


def test_a_run_keeps_its_schedule_through_the_change(compiles):
    rate = [1.0]
    run = oc.init(slope(), oc.GradientDescent(lambda _: rate[0]), reltol=0, compile="auto")
    rate[0] = 5.0
    run.step(20_000)
    assert run.solution().stats.compiled and run.solution().u == 20_000


def test_new_data_and_a_stream_go_through_the_change(compiles):
    problem = oc.OptimizationProblem(lambda u, p: -p * u, 0.0, 1.0)
    run = oc.init(problem, compile="auto", **ENDLESS)
    for step in range(1, 400):
        run.step(p=float(step))
    assert run.solution().stats.compiled and run.solution().u == 399 * 200
    stream = oc.Stream([np.ones(1)] * 3000)
    sol = oc.solve(
        oc.OptimizationProblem(lambda u, p: -p[0] * u, 0.0, stream),
        ENDLESS["solver"],
        compile="auto",
        epochs=1,
    )
    assert sol.stats.compiled and sol.u == 3000


def test_an_interpreted_program_keeps_none_of_the_data(compiles):
    def solved():
        data = np.linspace(1, 2, 1000)
        problem = oc.OptimizationProblem(
            lambda u, p: jnp.sum((jax.nn.softplus(u) - p * data) ** 2), 0.0, data
        )
        assert not oc.solve(problem, maxiters=1, compile="auto").stats.compiled
        return [weakref.ref(x) for x in (data, problem.p)]

    references = solved()
    gc.collect()
    assert [reference() for reference in references] == [None, None]
