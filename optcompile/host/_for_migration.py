"""What opens the checkpoints of earlier releases."""

import contextlib
import math
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np


@contextlib.contextmanager
def indexed(arrays: Path, finalize: Callable[[Path], None]) -> Iterator[Path]:
    """A checkpoint's folder of arrays, or a copy that Orbax has given its list of what was written.

    Earlier releases left that list out, in a folder with a name such as `run[1]`.
    """
    if (arrays / "manifest.ocdbt").exists():
        yield arrays
        return
    with tempfile.TemporaryDirectory() as scratch:
        copy = shutil.copytree(arrays, Path(scratch, arrays.name))
        finalize(copy)
        yield copy


def with_gradient_norms(manifest: dict[str, Any], state: Mapping[str, Any]) -> dict[str, Any]:
    """Where an earlier release recorded no norms, that of any gradient in the state stands in."""
    if "gradient_norms" in manifest:
        return manifest
    grad = [np.asarray(x) for name, x in state.items() if f"{name}.".startswith("state.solver.point.grad.")]
    norm = sum(float(np.abs(part).sum(dtype=float)) for x in grad for part in (x.real, x.imag))
    return manifest | {"gradient_norms": {"at u": [norm]}} if grad and math.isfinite(norm) else manifest
