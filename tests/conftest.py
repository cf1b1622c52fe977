"""What all tests share."""

import atexit
import contextlib
import gc
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

import jax
import pytest
from hypothesis import settings

signal.signal(signal.SIGINT, signal.default_int_handler)  # a job started in the background ignores Ctrl-C
gc.set_threshold(100_000)  # JAX's caches fill the heap, which Python would search again and again
os.environ.setdefault("MPLBACKEND", "Agg")
# The processes of a test run share one cache, which is not the user's.
if "PYTEST_XDIST_WORKER" not in os.environ:
    os.environ["OPTCOMPILE_CACHE_DIR"] = tempfile.mkdtemp(prefix="optcompile-tests-")
    atexit.register(shutil.rmtree, os.environ["OPTCOMPILE_CACHE_DIR"], ignore_errors=True)
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # those processes share any GPU
# Under "auto", what earlier tests had compiled would decide how a test runs.
os.environ.setdefault("OPTCOMPILE_COMPILE", "never" if jax.default_backend() == "cpu" else "always")
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=15, database=None)
settings.load_profile("seeded")

SHARED_CACHE = os.environ["OPTCOMPILE_CACHE_DIR"]
ROOT = Path(__file__).resolve().parent.parent
# So that a test's own processes find the package in a checkout where it is not installed.
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
_compilations = []
jax.monitoring.register_event_duration_secs_listener(
    lambda event, seconds, **_: event.endswith("backend_compile_duration") and _compilations.append(seconds)
)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """A test that is marked `compiled`, or counts compilations, runs compiled. So do its fixtures."""
    with pytest.MonkeyPatch.context() as patch:
        if item.get_closest_marker("compiled") or "compiles" in item.fixturenames:
            patch.setenv("OPTCOMPILE_COMPILE", "always")
        return (yield)


@pytest.fixture
def compiles(monkeypatch, tmp_path_factory):
    """`with compiles(n):` asserts that the block makes exactly n XLA compilations.

    The test cannot find on disk what another process has left there.
    """
    if os.environ["OPTCOMPILE_CACHE_DIR"] == SHARED_CACHE:
        monkeypatch.setenv("OPTCOMPILE_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))

    @contextlib.contextmanager
    def expect(count):
        before = len(_compilations)
        yield
        assert len(_compilations) - before == count

    return expect


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture
def x64_in_every_thread():
    """As a callback needs it."""
    before = jax.config.jax_enable_x64
    jax.config.update("jax_enable_x64", True)
    yield
    jax.config.update("jax_enable_x64", before)


@pytest.fixture
def python(tmp_path):
    """`python(source, *args, NAME=value)` runs a script in a new process, and returns what it printed."""

    def run(source, *args, **environment):
        script = tmp_path / "script.py"
        script.write_text(textwrap.dedent(source))
        command = [sys.executable, str(script), *map(str, args)]
        done = subprocess.run(
            command, env=os.environ | environment, cwd=tmp_path, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr[-3000:]
        return done.stdout

    return run
