"""The vectorized schedule: what crosses between host and device, and what stays there."""

import collections

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import optcompile as oc
from optcompile import ReturnCode
from optcompile.batch import devices, lanes
from optcompile.xla.executable import Executable
from tests.batch.test_batch import BOWL, CURVES, DESCENT, ENDLESS, PEAKS, X, bowls

pytestmark = pytest.mark.compiled

WIDTH = 128
LANES = {"schedule": "vectorized"}
WORDS = 32 * 8  # bytes in a call, which also carry the small arrays that all fits share


@pytest.fixture(autouse=True)
def narrow(monkeypatch):
    """So that on any device a batch takes many blocks, through one set of lanes."""
    monkeypatch.setattr(lanes, "_ACCELERATOR_WIDTHS", (WIDTH,))
    monkeypatch.setattr(devices, "usable_cores", lambda: 1)


@pytest.fixture
def traffic(monkeypatch):
    """The bytes that go "up" to JAX from NumPy and "down" from it, and the "calls" of programs."""
    count = collections.Counter()

    def metered(owner, name, direction, kind):
        original = getattr(owner, name)

        def call(*args, **options):
            count[direction] += sum(x.nbytes for x in jax.tree.leaves(args) if isinstance(x, kind))
            count["calls"] += name == "__call__"
            return original(*args, **options)

        monkeypatch.setattr(owner, name, call)

    metered(jax, "device_put", "up", np.ndarray)
    metered(jax.stages.Compiled, "__call__", "up", np.ndarray)
    metered(np, "asarray", "down", jax.Array)
    metered(np, "array", "down", jax.Array)
    return count


def on_device(array):
    with jax.enable_x64(True):
        return jnp.asarray(array)


def test_inputs_and_results_cross_once(traffic):
    curves = CURVES[: 20 * WIDTH]
    oc.solve_batch(PEAKS, p=(X, curves[:1]), **LANES)
    traffic.clear()
    sol = oc.solve_batch(PEAKS, p=(X, curves), **LANES)
    up, down, calls = traffic["up"], traffic["down"], traffic["calls"]
    assert sol.success.all() and calls < 12 * 20
    results = sum(x.nbytes for x in jax.tree.leaves(sol)) - 2 * sol.stats.time.nbytes
    numbers = 4 * len(curves)  # of the rows, since fits end in any order
    assert curves.nbytes <= up <= curves.nbytes + calls * (WORDS + X.nbytes)
    assert results <= down <= results + numbers + calls * 3 * 8


@pytest.mark.slow
def test_arrays_on_the_device_stay_there_with_their_results_and_errors(traffic):
    curves, problem = CURVES[:1000].copy(), PEAKS.remake(u0=on_device([2, 0, 1, 0.5]))
    curves[7] = np.nan
    expected = oc.solve_batch(PEAKS, p=(X, curves), schedule="sequential")
    data = X, on_device(curves)
    oc.solve_batch(problem, p=data, **LANES)
    traffic.clear()
    sol = oc.solve_batch(problem, p=data, **LANES)
    assert (
        traffic["up"] <= traffic["calls"] * (WORDS + X.nbytes) and traffic["down"] <= traffic["calls"] * 3 * 8
    )
    assert isinstance(sol.residual, jax.Array) and sol.u.dtype == np.float64
    np.testing.assert_array_equal(sol.retcode, expected.retcode)
    np.testing.assert_allclose(sol.u, expected.u, atol=1e-6)

    traffic.clear()
    errors = oc.uncertainty(problem, sol, p=data, **LANES)
    assert traffic["up"] + traffic["down"] < curves.nbytes / 2  # a few numbers for each fit check the data
    reference = oc.uncertainty(PEAKS, expected, p=(X, curves), schedule="sequential")
    for name in ("stderr", "covariance", "chi2", "redchi"):
        found = getattr(errors, name)
        assert isinstance(found, jax.Array) and found.dtype == np.float64
        np.testing.assert_allclose(found, getattr(reference, name), rtol=1e-4, atol=1e-10)
    assert np.isnan(np.asarray(errors[7].stderr)).all() and "999" in repr(errors)


@pytest.mark.parametrize("fits", [0, 1, WIDTH - 1, WIDTH, WIDTH + 1, 2 * WIDTH, 777])
def test_fits_of_mixed_lengths_end_in_their_own_rows(fits):
    curvature = np.random.default_rng(fits).choice([1.0, 0.5, 0.05, ENDLESS, np.nan], fits)
    (_, expected), (_, sol) = (bowls(curvature, way, maxiters=500) for way in ("sequential", "vectorized"))
    np.testing.assert_array_equal(sol.retcode, expected.retcode)
    np.testing.assert_array_equal(sol.stats.iterations, expected.stats.iterations)
    np.testing.assert_allclose(sol.u, expected.u, rtol=1e-12)


@pytest.mark.parametrize("schedule", ["sequential", "vectorized"])
@pytest.mark.slow
def test_a_second_process_compiles_nothing(schedule, python, tmp_path):
    script = """
    import sys, jax, numpy as np, optcompile as oc
    events = []
    jax.monitoring.register_event_duration_secs_listener(lambda event, _, **__: events.append(event))
    mean, rows = oc.LeastSquaresProblem(lambda u, y: u - y, 0.0, np.zeros(3)), np.eye(3)
    oc.uncertainty(mean, oc.solve_batch(mean, p=rows, schedule=sys.argv[1]), p=rows, schedule=sys.argv[1])
    print(sum(event.endswith("backend_compile_duration") for event in events))
    """
    first, second = (
        int(python(script, schedule, OPTCOMPILE_CACHE_DIR=str(tmp_path / "cache"))) for _ in "12"
    )
    assert first > 0 and second == 0


def test_a_new_length_compiles_nothing(compiles):
    bowls(np.ones(3), "vectorized")
    with compiles(0):
        assert bowls(np.ones(300), "vectorized")[1].success.all()


@pytest.mark.parametrize("put", [np.asarray, on_device])
@pytest.mark.slow
def test_rare_fits_get_a_second_round(put):
    """Where all times are equal, the slope and the offset cannot be told apart."""
    rng = np.random.default_rng(0)
    times, degenerate = rng.uniform(1, 2, (900, 5)), rng.random(900) < 0.3
    times[degenerate] = 1.5
    y = np.arange(900.0)[:, None] * times + 1
    line = oc.LeastSquaresProblem(lambda u, p: u[0] * p[0] + u[1] - p[1], put(np.ones(2)), (times[0], y[0]))
    sol = oc.solve_batch(line, p=(put(times), put(y)), **LANES)
    u = np.asarray(sol.u)
    assert sol.message.startswith(f"900 Success; {degenerate.sum()} with unknowns")
    np.testing.assert_allclose(u[:, :1] * times + u[:, 1:], y, rtol=1e-9)


@pytest.mark.slow
def test_a_halt_keeps_finished_running_and_waiting_fits_on_the_device():
    curvature = np.where(np.arange(1000) % 4, 0.5, ENDLESS)  # more of those than there are lanes
    at = 1.0 + np.arange(1000)
    arguments = {"u0": on_device(np.full(1000, 0.25)), "p": {"at": at, "curvature": on_device(curvature)}}
    oc.solve_batch(BOWL, DESCENT, **arguments, maxiters=1, **LANES)
    sol = oc.solve_batch(BOWL, DESCENT, **arguments, maxtime=1.5, **LANES)
    assert isinstance(sol.u, jax.Array)
    u, codes, iterations = map(np.asarray, (sol.u, sol.retcode, sol.stats.iterations))
    finished, waiting = codes == ReturnCode.Success, np.isnan(np.asarray(sol.objective))
    running = ~finished & ~waiting
    assert finished.any() and waiting.any() and 0 < running.sum() <= WIDTH
    assert (codes[~finished] == ReturnCode.MaxTime).all() and (u[waiting] == 0.25).all()
    np.testing.assert_allclose(u[finished], at[finished], rtol=1e-7)
    swinging = running & (curvature == ENDLESS)
    np.testing.assert_array_equal(u[swinging], np.where(iterations % 2, 2 * at - 0.25, 0.25)[swinging])


@pytest.mark.slow
def test_large_fits_get_fewer_lanes(monkeypatch):
    needs, run = [], Executable.run

    def noting(self, *args):
        memory = self.compiled.memory_analysis()
        needs.append(memory.temp_size_in_bytes + memory.argument_size_in_bytes + memory.output_size_in_bytes)
        return run(self, *args)

    monkeypatch.setattr(Executable, "run", noting)
    monkeypatch.setattr(lanes.LaneBudget, "on", lambda *_: lanes.LaneBudget(WIDTH, 1 << 24))
    grid = np.linspace(-1, 1, 50_000)  # a temporary that is far larger than a fit's state and data
    problem = oc.OptimizationProblem(
        lambda u, p: jnp.mean(jnp.cumsum((u - p) * grid**2) ** 2) / 1e8, 0.0, 1.0
    )
    sol = oc.solve_batch(problem, oc.GradientDescent(0.5), p=np.arange(1.0, 21), **LANES)
    np.testing.assert_allclose(sol.u, np.arange(1, 21), rtol=1e-6)
    assert max(needs) <= 1 << 24
