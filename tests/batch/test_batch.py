"""`solve_batch` on one device: its answers, its arguments, and how it shares out the time."""

import os
import pkgutil
import signal
import threading
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import optcompile as oc
from optcompile import ReturnCode
from optcompile.base.arrays import UNLIMITED
from optcompile.batch.workers import FitQueue
from tests.plain_descent import PlainDescent

X = np.linspace(-5, 5, 32)
SCHEDULES = pytest.mark.parametrize("schedule", ["sequential", "vectorized"])


def peak(u, x, xp=np):
    return u[0] * xp.exp(-((x - u[1]) ** 2) / (2 * u[2] ** 2)) + u[3]


RNG = np.random.default_rng(0)
TRUTH = RNG.uniform([1, -1, 0.7, 0], [5, 1, 1.5, 1], (3000, 4))
CURVES = peak(TRUTH.T[..., None], X) + RNG.normal(0, 0.05, (len(TRUTH), len(X)))
PEAKS = oc.LeastSquaresProblem(lambda u, p: peak(u, p[0], jnp) - p[1], [2, 0, 1, 0.5], (X, CURVES[0]))

# At a rate of one, descent takes about 20 / curvature steps, and with a curvature of two it swings for ever.
BOWL = oc.OptimizationProblem(
    lambda u, p: p["curvature"] * (u - p["at"]) ** 2 / 2, 0.0, {"at": 1.0, "curvature": 1.0}
)
DESCENT = PlainDescent(1.0)
ENDLESS = 2.0


def bowls(curvature, schedule="sequential", **options):
    at = 1.0 + np.arange(len(curvature))
    return at, oc.solve_batch(
        BOWL, DESCENT, p={"at": at, "curvature": curvature}, schedule=schedule, **options
    )


def gauss_newton(curve, u):
    """The fit nearest to `u`, with derivatives by complex steps."""
    for _ in range(50):
        jacobian = np.column_stack([peak(u + 1e-30j * axis, X).imag / 1e-30 for axis in np.eye(4)])
        u = u - np.linalg.lstsq(jacobian, peak(u, X) - curve)[0]
    return u


@SCHEDULES
def test_fits_match_gauss_newton(schedule):
    sol = oc.solve_batch(PEAKS, p=(X, CURVES[:700]), schedule=schedule)
    assert sol.success.all()
    assert all(len(leaf) == 700 and leaf.flags.writeable for leaf in jax.tree.leaves(sol))
    np.testing.assert_allclose(sol.residual, peak(sol.u.T[..., None], X) - CURVES[:700], atol=1e-12)
    for i in range(0, 700, 50):
        exact = gauss_newton(CURVES[i], TRUTH[i])
        np.testing.assert_allclose(sol[i].u, exact, atol=1e-6)


@SCHEDULES
@pytest.mark.compiled
def test_nan_fits_change_no_other(schedule):
    spoiled = CURVES[:500].copy()
    spoiled[::100, 3] = np.nan
    clean, sol = (oc.solve_batch(PEAKS, p=(X, y), schedule=schedule) for y in (CURVES[:500], spoiled))
    others = np.arange(500) % 100 != 0
    np.testing.assert_array_equal(sol.u[others], clean.u[others])
    np.testing.assert_array_equal(sol.stats.fevals[others], clean.stats.fevals[others])
    assert sol[100].retcode is ReturnCode.InitialFailure
    np.testing.assert_array_equal(sol[100].u, PEAKS.u0)
    assert "495 Success, 5 InitialFailure" in repr(sol)


def test_new_lengths_and_values_compile_nothing(compiles):
    whole = oc.solve_batch(PEAKS, p=(X, CURVES), schedule="sequential")
    with compiles(0):
        for count in (0, 1, 32, 1025):
            part = oc.solve_batch(PEAKS, p=(X, CURVES[:count]), schedule="sequential", maxiters=500)
            np.testing.assert_array_equal(part.u, whole.u[:count])
            assert f"{count:,} solutions" in repr(part)


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="60,000 fits in sequence are for a CPU")
@pytest.mark.compiled
def test_memory_beyond_inputs_and_results_is_bounded():
    curves = np.tile(CURVES, (20, 1))
    oc.solve_batch(PEAKS, p=(X, CURVES[:2]), schedule="sequential")
    tracemalloc.start()
    sol = oc.solve_batch(PEAKS, p=(X, curves), maxiters=0, schedule="sequential")
    kept, most = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert (sol.retcode == ReturnCode.MaxIters).all()
    assert kept < 2 * curves.nbytes
    assert most - kept < 1e6 * (1 + os.cpu_count())  # a chunk for each thread


@SCHEDULES
@given(st.lists(st.sampled_from([1.0, 0.5, 0.01, 0.002, ENDLESS, 3.0, np.nan]), min_size=1, max_size=150))
@pytest.mark.compiled
def test_each_fit_gives_what_it_would_alone(schedule, curvatures):
    at, sol = bowls(np.array(curvatures), schedule, maxiters=3000)
    for i in {0, len(at) // 2, len(at) - 1}:
        alone = oc.solve(BOWL.remake(p={"at": at[i], "curvature": curvatures[i]}), DESCENT, maxiters=3000)
        assert (sol[i].retcode, *sol[i].stats[:3]) == (alone.retcode, *alone.stats[:3])
        np.testing.assert_allclose(sol[i].u, alone.u, rtol=1e-12)


@SCHEDULES
@pytest.mark.compiled
def test_endless_fits_hold_up_neither_the_others_nor_maxtime(schedule):
    curvature = np.full(400, 0.5)
    curvature[:8] = curvature[::100] = ENDLESS
    bowls(curvature[:9], schedule, maxiters=1)
    at, sol = bowls(curvature, schedule, maxtime=1.5)
    endless = curvature == ENDLESS
    assert sol.success[~endless].all() and (sol.retcode[endless] == ReturnCode.MaxTime).all()
    np.testing.assert_allclose(sol.u[~endless], at[~endless], rtol=1e-7)
    np.testing.assert_array_equal(sol.u[endless], 2 * at[endless] * (sol.stats.iterations[endless] % 2))


@pytest.fixture
def set_aside(monkeypatch):
    """On one core, a time limit sets fits aside at iteration 100. This lists the rows of each round."""
    rounds = []

    def queue(rows, threads):
        rounds.append(list(rows))
        return FitQueue(rows, threads)

    def budget(worker):
        return UNLIMITED if worker.round.time_left is None else 100

    monkeypatch.setattr("optcompile.batching.FitQueue", queue)
    monkeypatch.setattr("optcompile.batch.devices.usable_cores", lambda: 1)
    monkeypatch.setattr("optcompile.batch.sequential.SequenceWorker._budget", budget)
    return rounds


@pytest.mark.compiled
def test_slow_fits_end_in_a_later_round_as_they_would_have_at_once(set_aside, compiles):
    curvature = np.where(np.arange(200) % 50, 0.5, 0.01)
    _, expected = bowls(curvature, maxiters=3000)
    with compiles(0):
        _, sol = bowls(curvature, maxiters=3000, maxtime=60)
    assert len(set_aside) == 3 and 0 in set_aside[2] and set(set_aside[2]) <= {0, 50, 100, 150}
    assert sol.success.all()
    np.testing.assert_array_equal(sol.u, expected.u)
    np.testing.assert_array_equal(sol.stats[:3], expected.stats[:3])


@pytest.mark.compiled
def test_an_endless_fit_does_not_hold_up_the_slow_ones(set_aside):
    curvature = np.array([ENDLESS, 0.01, 0.01, 0.01, *[0.5] * 100])
    bowls(curvature, maxiters=1)
    assert bowls(curvature, maxtime=0.5)[1].message == "103 Success, 1 MaxTime"


@SCHEDULES
def test_fits_that_never_started_say_so(schedule):
    _, sol = bowls(np.ones(5), schedule, maxtime=0)
    assert (sol.retcode == ReturnCode.MaxTime).all() and np.isnan(sol.objective).all()
    assert not sol.u.any() and not sol.stats.fevals.any()


def test_ctrl_c_keeps_the_finished_fits():
    curvature = np.array([0.5, ENDLESS, 0.5, 0.5])
    bowls(curvature, maxiters=1)
    timer = threading.Timer(1.0, signal.raise_signal, [signal.SIGINT])
    timer.start()
    with pytest.raises(KeyboardInterrupt) as caught:
        bowls(curvature, maxtime=60)
    timer.join()
    assert caught.value.solution.message == "3 Success, 1 Terminated"
    assert not [x for x in threading.enumerate() if x.name.startswith("optcompile")]


@pytest.mark.parametrize(
    ("moment", "message"),
    [
        ("optcompile.batching.read_batch", "3 Terminated"),
        ("optcompile.batching.build", "3 Terminated"),
        ("optcompile.batch.devices.HostResults.delivered", "3 Success"),
    ],
)
def test_ctrl_c_before_the_first_fit_or_after_the_last_still_gives_a_solution(moment, message, monkeypatch):
    original = pkgutil.resolve_name(moment)

    def interrupted(*args, **kwargs):
        signal.raise_signal(signal.SIGINT)
        return original(*args, **kwargs)

    monkeypatch.setattr(moment, interrupted)
    with pytest.raises(KeyboardInterrupt) as caught:
        bowls(np.full(3, 0.5))
    assert caught.value.solution.message == message


def test_a_second_ctrl_c_does_not_wait_for_a_batch_to_be_built(monkeypatch):
    def endless(*_):
        signal.raise_signal(signal.SIGINT)
        signal.raise_signal(signal.SIGINT)
        raise AssertionError

    monkeypatch.setattr("optcompile.batching.build", endless)
    with pytest.raises(KeyboardInterrupt):
        bowls(np.full(3, 0.5))


@SCHEDULES
def test_a_callback_that_raises_loses_no_finished_fit(schedule, monkeypatch):
    def checked(target):
        if np.any(target == 300):
            raise OverflowError("a bad fit")
        return target

    def f(u, target):
        return (u - jax.pure_callback(checked, target, target, vmap_method="expand_dims")) ** 2

    monkeypatch.setattr("optcompile.batch.devices.DeviceGroup.threads_for", lambda *_: 1)
    problem, targets = oc.OptimizationProblem(f, np.float32(-1), 0.0), np.arange(400, dtype=np.float32)
    with pytest.raises(Exception, match="a bad fit") as caught:
        oc.solve_batch(problem, PlainDescent(0.5), p=targets, schedule=schedule, maxiters=1, reltol=0)
    sol, finished = caught.value.solution, 300 if schedule == "sequential" else 256  # in 128 lanes
    assert sol.message == f"{finished} MaxIters, {400 - finished} Terminated"
    np.testing.assert_array_equal(sol.u[:finished], targets[:finished])


def test_progress_counts_fits(capsys):
    bowls(np.ones(37), progress=True)
    assert "37/37" in capsys.readouterr().err


@SCHEDULES
@pytest.mark.slow
def test_history_survives_pauses_and_is_padded(schedule):
    curvature = np.array([1e-2, 1.0, 1e-3])
    at, sol = bowls(curvature, schedule, maxiters=300, history=True)
    exact = (curvature * at**2 / 2)[:, None] * (1 - curvature[:, None]) ** (2 * np.arange(301))
    exact[1, 2:] = np.nan
    np.testing.assert_allclose(sol.history.objective, exact, rtol=1e-8)


@pytest.mark.slow
def test_starts_bounds_and_masks_vary_within_pytrees():
    x = np.arange(6.0)
    line = oc.LeastSquaresProblem(
        lambda u, p: {"r": u["slope"] * x + u["rest"][0] - p}, {"slope": 0, "rest": [0, 7]}, x
    )
    y, mask = np.tile(2 * x + 1, (4, 1)), np.ones((4, 6), bool)
    y[0, 4:], mask[0, 4:] = np.nan, False
    starts = {"slope": [0, 9, 0, np.nan], "rest": [0, 5]}
    sol = oc.solve_batch(
        line, u0=starts, p=y, mask=mask, ub={"slope": [3, 1, 3, 3]}, lb={"rest": np.array([0, 0, 6, 0])}
    )
    assert sol.message == "3 Success, 1 InitialFailure; 3 with unknowns that the data do not determine"
    np.testing.assert_allclose(sol.u["slope"][:3], [2, 1, 2 - 5 * x.sum() / (x @ x)], atol=1e-7)
    np.testing.assert_allclose(sol.u["rest"][:3], [[1, 5], [3.5, 5], [6, 6]], atol=1e-7)


def test_jax_arrays_keys_and_aux_in_float32():
    def distance(u, key):
        target = jax.random.normal(key, (2,), np.float32)
        return jnp.sum((u - target) ** 2), target

    keys = jax.random.split(jax.random.key(0), 5)
    problem = oc.OptimizationProblem(distance, jnp.zeros(2, np.float32), keys[0], has_aux=True)
    sol = oc.solve_batch(problem, PlainDescent(0.5), p=keys)
    assert isinstance(sol.u, jax.Array) and sol.u.dtype == np.float32
    assert len(np.unique(sol.aux)) == 10
    np.testing.assert_allclose(sol.u, sol.aux, rtol=1e-6)


def test_minibatches_are_shared_beside_what_varies():
    def loss(u, p):
        return jnp.mean((u - p[1] * p[0]) ** 2)

    batches = oc.Minibatches(np.array([1.0, 1.0, 3.0, 3.0]), 2, shuffle=False)
    problem = oc.OptimizationProblem(loss, 0.0, (batches, 1.0))
    sol = oc.solve_batch(problem, PlainDescent(0.25), p=(batches, [1, 2]), epochs=1)
    np.testing.assert_allclose(sol.u, [1.75, 3.5])


def test_under_jit(x64):
    solve = jax.jit(lambda at: oc.solve_batch(BOWL, DESCENT, p={"at": at, "curvature": 0.5}).u)
    np.testing.assert_allclose(solve(np.arange(1.0, 4)), [1, 2, 3], rtol=1e-7)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"p": None}, "Nothing varies"),
        ({"u0": np.ones((2, 4))}, r"different lengths.*'u0': 2, 'p.1': 3"),
        ({"lb": np.zeros((2, 4))}, "different lengths"),
        ({"p": (X, CURVES[:3].T)}, r"p.1 has shape \(32, 3\).*\(fits, 32\)"),
        ({"p": CURVES}, "structure of the problem's own p"),
        ({"p": (X, [[1.0, 2.0], [1.0]])}, "pad them"),
        ({"lb": np.eye(3, 4), "ub": 0.5}, r"lb > ub at index \[0, 0\]"),
        ({"ub": np.full((3, 4), np.nan)}, "ub contains NaN"),
        ({"mask": np.ones((3, 32))}, "mask must hold booleans"),
        ({"schedule": "parallel"}, "schedule must be one of"),
        ({"devices": 2}, "devices must be a list"),
        ({"device": None}, "Did you mean 'devices'"),
        ({"callback": print}, "callback.*in a batch"),
        ({"checkpoint": "folder"}, "checkpoint.*in a batch"),
        ({"history": True}, "give maxiters"),
    ],
)
def test_mistakes_are_refused_before_compiling(arguments, message, compiles):
    with compiles(0), pytest.raises((TypeError, ValueError), match=message):
        oc.solve_batch(PEAKS, **{"p": (X, CURVES[:3])} | arguments)
