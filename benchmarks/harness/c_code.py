"""The fit of `batch` written by hand in C for that one model: the limit for a CPU."""

import concurrent.futures
import ctypes
import functools
import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.harness.timing import ROOT, Call
from optcompile.base.context import usable_cores

SOURCE = ROOT.parent / "shared" / "tools" / "peak_fit.c"


def is_at_hand() -> bool:
    return SOURCE.exists() and shutil.which("cc") is not None


@functools.cache
def _library() -> ctypes.CDLL:
    with tempfile.TemporaryDirectory() as folder:
        built, fast = Path(folder, "peak_fit.so"), ["-O3", "-march=native", "-ffast-math", "-fPIC"]
        # Linking with -ffast-math would switch this whole process to flushing denormal numbers.
        subprocess.run(["cc", *fast, "-c", SOURCE, "-o", built.with_suffix(".o")], check=True)
        subprocess.run(["cc", "-shared", built.with_suffix(".o"), "-o", built, "-lm"], check=True)
        library = ctypes.CDLL(str(built))
    library.fit.argtypes = [ctypes.c_long, *[np.ctypeslib.ndpointer(np.float64, flags="C")] * 4]
    return library


def on_each_core(x: np.ndarray, y: np.ndarray, start: np.ndarray) -> Call:
    fit, cores = _library().fit, usable_cores()

    def call() -> np.ndarray:
        u = np.empty((len(y), len(start)))
        parts = np.array_split(y, cores), np.array_split(u, cores)
        with concurrent.futures.ThreadPoolExecutor(cores) as pool:
            list(pool.map(lambda curves, found: fit(len(curves), x, curves, start, found), *parts))
        return u

    return call
