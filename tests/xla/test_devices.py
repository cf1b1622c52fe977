"""Batches and sharded problems on four CPU devices, and on two processes over loopback."""

import os
import socket
import subprocess
import sys
import textwrap

import pytest

pytestmark = pytest.mark.compiled

PREAMBLE = """
import jax, jax.numpy as jnp, numpy as np, optcompile as oc
from jax.sharding import AxisType, NamedSharding, PartitionSpec
from tests.plain_descent import PlainDescent

jax.config.update("jax_enable_x64", True)
rng = np.random.default_rng(0)
targets, curvatures = rng.normal(size=512), rng.uniform(0.5, 1.5, 512)
descent = PlainDescent(0.5)

def bowl(u, p):
    return jnp.sum(p[1] * (u - p[0]) ** 2) / 2

def sharded(array, kind=AxisType.Auto):
    sharding = NamedSharding(jax.make_mesh((jax.device_count(),), ("x",), (kind,)), PartitionSpec("x"))
    return jax.make_array_from_callback(array.shape, sharding, array.__getitem__)

def same(a, b):
    np.testing.assert_allclose(a, b, rtol=1e-7, atol=1e-12)

def same_shards(array, whole):
    for shard in array.addressable_shards:
        assert shard.data.size < whole.size
        same(shard.data, whole[shard.index])

one_fit = oc.OptimizationProblem(bowl, 0.0, (1.0, 1.0))
"""


def on_cpus(count, *flags):
    flags = " ".join([f"--xla_force_host_platform_device_count={count}", *flags])
    return {"JAX_PLATFORMS": "cpu", "XLA_FLAGS": flags}


@pytest.mark.slow
def test_a_batch_on_four_devices(python):
    script = """
    one_fit = one_fit.remake(u0=jnp.zeros(()))
    alone = oc.solve_batch(one_fit, descent, p=(targets, curvatures))
    same(alone.u, targets)

    spread = oc.solve_batch(one_fit, descent, p=(targets, curvatures), devices=jax.devices())
    assert spread.stats.compile_time[0] > 0
    np.testing.assert_array_equal(spread.u, alone.u)
    np.testing.assert_array_equal(spread.stats.iterations, alone.stats.iterations)

    last = jax.devices()[-1]
    followed = oc.solve_batch(one_fit, descent, u0=jax.device_put(0.0, last), p=(targets, curvatures))
    assert followed.u.devices() == followed.objective.devices() == {last}
    same(followed.u, alone.u)

    data = sharded(targets, AxisType.Explicit)
    with jax.set_mesh(data.sharding.mesh):
        followed = oc.solve_batch(one_fit, descent, u0=jnp.zeros(()), p=(data, curvatures))
    assert followed.u.sharding == data.sharding
    same_shards(followed.u, alone.u)
    same(followed[7].u, alone.u[7])

    # In lanes, blocks are gathered from the shards, and results go back to them.
    line = oc.LeastSquaresProblem(lambda u, y: u - y, jnp.zeros(()), np.zeros(3))
    rows = np.tile(rng.normal(size=(250, 3)), (4, 1))
    for data in (sharded(rows), sharded(rows, AxisType.Explicit)):
        lanes = oc.solve_batch(line, p=data, schedule="vectorized")
        assert lanes.u.sharding == data.sharding and lanes.success.all()
        same_shards(lanes.u, rows.mean(1))
        errors = oc.uncertainty(line, lanes, p=data, schedule="vectorized")
        same_shards(errors.stderr, rows.std(1, ddof=1) / 3**0.5)
    """
    python(PREAMBLE + textwrap.dedent(script), **on_cpus(4))


@pytest.mark.slow
def test_a_sharded_problem_gathers_nothing(python, tmp_path):
    script = """
    start = sharded(np.zeros(512), AxisType.Explicit)
    with jax.set_mesh(start.sharding.mesh):
        data = sharded(targets, AxisType.Explicit), sharded(curvatures, AxisType.Explicit)
        sol = oc.solve(oc.OptimizationProblem(bowl, start, data, lb=-1), oc.LBFGS())
    assert sol.success and sol.u.sharding == sol.grad.sharding == start.sharding
    same_shards(sol.u, np.maximum(targets, -1))

    def trained(data):
        batches = oc.Minibatches(data, 8, shuffle=False)
        return oc.solve(oc.OptimizationProblem(bowl, 0.0, batches), oc.GradientDescent(0.01), epochs=2).u

    u = 0.0
    for target, curvature in 2 * list(zip(targets.reshape(-1, 8), curvatures.reshape(-1, 8))):
        u -= 0.01 * curvature @ (u - target)
    same(trained((sharded(targets), sharded(curvatures))), u)
    """
    dump = tmp_path / "programs"
    python(
        PREAMBLE + textwrap.dedent(script),
        JAX_ENABLE_COMPILATION_CACHE="0",
        **on_cpus(4, f"--xla_dump_to={dump}"),
    )
    programs = [path.read_text() for path in dump.glob("*after_optimizations.txt")]
    assert sum("all-reduce" in text for text in programs) >= 4
    assert not any("all-gather" in text or "all-to-all" in text for text in programs)


@pytest.mark.slow
def test_two_processes(tmp_path):
    script = """
    import signal, sys, threading
    rank = int(sys.argv[2])
    jax.distributed.initialize(
        sys.argv[1], 2, rank, cluster_detection_method="deactivate", coordinator_bind_address=sys.argv[1]
    )

    def raised(kind, call):
        try:
            call()
        except kind as error:
            return error.solution
        raise AssertionError("nothing was raised")

    alone = oc.solve_batch(one_fit, descent, p=(targets, curvatures))
    for sol in (
        oc.solve_batch(one_fit, descent, p=(targets, curvatures), devices=jax.devices()),
        oc.solve_batch(one_fit, descent, p=(sharded(targets), curvatures)),
    ):
        assert sol.success.all() and (sol.u == alone.u).all()
    sol = oc.solve_batch(one_fit, descent, u0=jnp.zeros(()), p=(sharded(targets), curvatures))
    same_shards(sol.u, alone.u)
    assert "512 Success" in repr(sol)

    swinging = np.where(np.arange(512) == 0, 4.0, curvatures)
    if rank == 1:
        threading.Timer(1, signal.raise_signal, [signal.SIGINT]).start()
    endless = {"p": (targets, swinging), "devices": jax.devices(), "maxtime": 60}
    sol = raised(KeyboardInterrupt, lambda: oc.solve_batch(one_fit, descent, **endless))
    assert sol.retcode[0] == oc.ReturnCode.Terminated

    large = oc.OptimizationProblem(bowl, sharded(np.zeros(512)), (sharded(targets), sharded(curvatures)))
    sol = oc.solve(large, descent)
    assert sol.success
    same_shards(sol.u, targets)

    # The processes differ in their clocks, their callbacks and their errors, yet stop together.
    timed = oc.solve(large, oc.GradientDescent(1e-9), maxtime=0.2 + 60 * rank)
    assert timed.retcode == oc.ReturnCode.MaxTime
    halted = oc.solve(large, descent, callback=lambda info: rank == 1 and info.iteration == 3)
    failing = lambda: oc.solve(large, descent, callback=lambda info: 1 / (rank or info.iteration - 5))
    failed = raised([ZeroDivisionError, RuntimeError][rank], failing)
    print("iterations", halted.stats.iterations, failed.stats.iterations, timed.stats.iterations)
    """
    (tmp_path / "job.py").write_text(PREAMBLE + textwrap.dedent(script))
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{listener.getsockname()[1]}"
    options = {"env": os.environ | on_cpus(1), "cwd": tmp_path, "text": True, "stdout": subprocess.PIPE}
    jobs = [subprocess.Popen([sys.executable, "job.py", address, rank], **options) for rank in "01"]
    try:
        first, second = (
            job.communicate(timeout=150)[0].partition("iterations")[2].split()[:3] for job in jobs
        )
    finally:
        for job in jobs:
            job.kill()
    assert [job.returncode for job in jobs] == [0, 0]
    assert first == second and first[:2] == ["3", "5"]
