"""The cache on disk: what it spares a later process, and what its failures cost."""

import concurrent.futures
import errno
import json
import os
import pathlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend import core
from jax.interpreters import mlir

import optcompile as oc
from optcompile.xla import cache, disk
from optcompile.xla.internals import is_tested

pytestmark = pytest.mark.compiled
posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX permissions")

EVERYTHING = """
import json, sys
import jax, jax.numpy as jnp, numpy as np, optcompile as oc

events, calls = [], []
jax.monitoring.register_event_duration_secs_listener(lambda name, _, **__: events.append(name))
x, slope = np.arange(4.0), float(sys.argv[1])

def residual(u, y):
    calls.append(u)
    return u["slope"] * x - y

problem = oc.LeastSquaresProblem(residual, {"slope": 0.0}, slope * x + [0, 1, 1, -1])
traced = len(events)
sol = oc.solve(problem, oc.GradientDescent(0.05))
results = [
    sol.u["slope"],
    oc.solve_batch(problem, oc.GradientDescent(0.05), p=slope * x[None]).u["slope"][0],
    oc.derivatives(problem).grad({"slope": 0.0})["slope"],
    oc.uncertainty(problem, sol).stderr["slope"],
]
compiled = sum("backend_compile" in name for name in events)
counts = [compiled, len(events) - traced, len(calls), sol.stats.compile_time]
print(json.dumps([list(map(float, results)), *counts]))
"""


@pytest.mark.slow
def test_a_later_process_traces_only_the_users_function(python, tmp_path):
    folder = str(tmp_path / "cache")
    first, second = (json.loads(python(EVERYTHING, slope, OPTCOMPILE_CACHE_DIR=folder)) for slope in (2, 3))
    for (results, *_), slope in ((first, 2), (second, 3)):
        np.testing.assert_allclose(results, [slope, slope, -14 * slope, 14**-0.5], rtol=1e-6)
    assert first[1] == 4 and first[4] > 0
    _, compiled, tracings, calls, seconds = second
    assert (compiled, calls, seconds) == (0, 2, 0) and tracings == 0 < first[2]


@pytest.mark.slow
def test_a_program_that_calls_lapack_runs_in_a_process_that_has_not_used_it(python, tmp_path):
    script = """
        import jax.numpy as jnp, optcompile as oc
        problem = oc.OptimizationProblem(lambda u: jnp.linalg.cholesky(u * jnp.eye(5)).sum(), 4.0)
        print(oc.derivatives(problem).value(4.0))
    """
    assert [float(python(script, OPTCOMPILE_CACHE_DIR=str(tmp_path / "cache"))) for _ in range(2)] == [10, 10]
    assert len(entries(tmp_path / "cache")) == 1


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("OPTCOMPILE_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def afresh(monkeypatch):
    """`afresh(power)` evaluates a small program as a new process would, with nothing in memory."""
    monkeypatch.setattr(cache, "programs", cache.Cache(0))
    monkeypatch.setattr(cache, "loops", cache.Cache(0))

    def evaluate(power=2):
        problem = oc.OptimizationProblem(lambda u: u**power, 0.0)
        assert oc.derivatives(problem).value(2.0) == 2**power

    return evaluate


def entries(folder):
    return sorted(path for path in folder.rglob("*") if path.is_file())


def test_a_damaged_entry_costs_one_compilation(folder, afresh, compiles):
    afresh(3)
    (other,) = entries(folder)
    afresh()
    (path,) = set(entries(folder)) - {other}
    whole = path.read_bytes()
    flipped = whole[:-99] + bytes([whole[-99] ^ 1]) + whole[-98:]
    for content in (b"", whole[: len(whole) // 2], flipped, other.read_bytes()):
        path.write_bytes(content)
        with compiles(1):
            afresh()
            afresh()


def test_a_full_disk_costs_a_compilation_and_leaves_nothing(folder, afresh, compiles, monkeypatch):
    def full(path, content):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(pathlib.Path, "write_bytes", full)
    with compiles(2):
        afresh()
        afresh()
    assert list(folder.glob("*/*")) == []


def test_a_folder_that_cannot_be_made_costs_a_compilation(folder, afresh, compiles, recwarn):
    folder.write_text("a file")
    with compiles(2):
        afresh()
        afresh()
    assert folder.read_text() == "a file" and not recwarn.list


def test_it_is_on_by_default_and_an_empty_name_turns_it_off(tmp_path, afresh, compiles, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OPTCOMPILE_CACHE_DIR", "")
    afresh()
    assert list(tmp_path.iterdir()) == []
    monkeypatch.delenv("OPTCOMPILE_CACHE_DIR")
    with compiles(1):
        afresh()
        afresh()
    assert len(entries(tmp_path / "optcompile")) == 1


@posix
def test_it_is_private_and_loads_nothing_that_another_could_have_written(
    folder, afresh, compiles, monkeypatch
):
    afresh()
    assert [path.stat().st_mode & 0o077 for path in (folder, *folder.rglob("*"))] == [0, 0, 0]
    for path in folder.rglob("*"):
        path.chmod(0o777)
    with compiles(1):
        afresh()
    assert [path.stat().st_mode & 0o077 for path in folder.rglob("*")] == [0, 0]
    monkeypatch.setattr(os, "getuid", lambda: os.geteuid() + 1)
    with compiles(1):
        afresh()


def test_the_least_recently_used_go_when_it_is_full(folder, afresh, compiles, monkeypatch):
    for power in (2, 3):
        afresh(power)
    for path in entries(folder):
        os.utime(path, (0, 0))
    monkeypatch.setattr(disk, "CAPACITY", 2.5 * max(path.stat().st_size for path in entries(folder)))
    notes = folder / "optcompile-programs" / ("0" * 64)
    notes.write_text("not ours")
    os.utime(notes, (0, 0))
    afresh(2)
    afresh(4)
    assert len(entries(folder)) == 3 and notes.exists()
    with compiles(0):
        afresh(2)
        afresh(4)


@posix
def test_what_else_is_in_the_users_folder_stays_as_it_is(folder, afresh, monkeypatch):
    (folder / "programs").mkdir(parents=True)
    for path in (folder, folder / "programs"):
        (path / ("0" * 64)).write_text("named by a hash")
        path.chmod(0o755)
    before = {path: path.stat().st_mode for path in (folder, *folder.rglob("*"))}
    monkeypatch.setattr(disk, "CAPACITY", 1)
    afresh()
    assert {path: path.stat().st_mode for path in before} == before
    assert len(entries(folder)) == 2


def test_writers_of_one_entry_do_not_harm_each_other(folder, afresh, compiles):
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        list(pool.map(afresh, [2] * 12))
    assert len(list(folder.glob("*/*"))) == 1
    with compiles(0):
        afresh()


def test_a_program_with_a_callback_is_not_stored(folder):
    problem = oc.OptimizationProblem(lambda u: jax.pure_callback(np.exp, u, u), np.float32(0))
    assert oc.derivatives(problem).value(0.0) == 1 and entries(folder) == []


def test_a_large_state_and_random_keys_come_back_from_the_disk(folder, afresh, compiles):
    def solve():
        def loss(u, p, key):
            key, used = jax.random.split(key)
            return jnp.sum((u - jax.random.normal(used)) ** 2), key

        problem = oc.OptimizationProblem(loss, np.zeros(40_000), state=key)
        sol = oc.solve(problem, oc.GradientDescent(0.25), maxiters=3)
        return sol.u[0], jax.random.key_data(sol.state).tolist()

    key = jax.random.key(0)
    first = solve()
    with compiles(0):
        assert solve() == first


@pytest.mark.slow
def test_beside_the_cache_of_jax(python, tmp_path):
    """XLA cannot save again what it has loaded, so a program from that cache must not enter ours.

    JAX's cache is bounded and private too.
    """
    script = """
        import shutil, sys, jax, optcompile as oc
        from optcompile.xla import cache, disk

        oc.enable_persistent_cache(sys.argv[1])
        jax.monitoring.register_event_listener(lambda name, **_: "cache_hits" in name and print("hit"))
        cache.programs.capacity = 0
        for turn in range(4):
            print(oc.derivatives(oc.OptimizationProblem(lambda u: u**2, 0.0)).value(3.0))
            if turn == 1:
                shutil.rmtree(sys.argv[1] + "/optcompile-programs")

        disk.CAPACITY = 1
        for power in range(3, 9):
            jax.jit(lambda x: x**power)(1.0)
    """
    folder = tmp_path / "cache"
    folder.mkdir(0o755)
    (folder / "notes-cache").touch()
    assert python(script, folder).split() == ["9.0", "9.0", "hit", "9.0", "hit", "9.0"]
    assert [path.parent.name for path in entries(folder)] == ["cache", "optcompile-jax"]
    assert os.name != "posix" or (folder / "optcompile-jax").stat().st_mode & 0o077 == 0


def test_another_librarys_primitive_is_kept_by_what_it_lowers_to(folder, afresh, compiles):
    def value(factor):
        own = core.Primitive("own")
        own.def_abstract_eval(lambda x: x)
        mlir.register_lowering(own, mlir.lower_fun(lambda x: factor * x, multiple_results=False))
        return oc.derivatives(oc.OptimizationProblem(lambda u: own.bind(u), 0.0)).value(5.0)

    with compiles(2):
        assert [value(2), value(3), value(2), value(3)] == [10, 15, 10, 15]


@pytest.mark.slow
def test_a_later_process_loads_a_fit_through_diffrax(python, tmp_path):
    pytest.importorskip("diffrax")
    script = """
        import sys, diffrax, jax, numpy as np, optcompile as oc

        def decayed(rate, end):
            term, solver = diffrax.ODETerm(lambda t, y, _: -rate * y), diffrax.Euler()
            return diffrax.diffeqsolve(term, solver, 0.0, end, 0.125, 1.0, throw=False).ys

        problem = oc.CurveFitProblem(decayed, 1.0, 1.0, [float(sys.argv[1])])
        sol = oc.solve(problem)
        try:
            oc.solve(problem.remake(x=-1.0))
        except Exception as error:  # from a check of Diffrax's, which is a callback
            print(sol.u, sol.stats.compile_time, "(t1 - t0) * dt0" in str(error))
    """
    for y, compiling in ((0.5, True), (0.25, False)):
        rate, seconds, checked = python(script, y, OPTCOMPILE_CACHE_DIR=str(tmp_path / "cache")).split()
        assert float(rate) == pytest.approx(8 * (1 - y**0.125)) and checked == "True"
        assert (float(seconds) > 0) == (compiling or not is_tested())
