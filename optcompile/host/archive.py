"""A folder of checkpoints: named arrays, written by Orbax, under a manifest that vouches for every byte.

    optcompile-0000001000/
        manifest.json
        arrays/

A checkpoint is written under another name and renamed when it is whole, and it is renamed again before it is
deleted. So whatever has the name above is complete, however the process ended.
"""

import contextlib
import hashlib
import json
import logging
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.sharding import Sharding

from optcompile.base.arrays import AnyArray
from optcompile.migration import indexed
from optcompile.xla.placement import Placement

FORMAT = 2  # raise it whenever an earlier release would misread what this one writes

_KEPT = 2  # checkpoints, so that one is left if the disk damages the newest
_NAME = re.compile(r"optcompile-\d{10}")
_PARTIAL = ".partial"
_MANIFEST = "manifest.json"
_ARRAYS = "arrays"
_PLAIN_PATH = re.compile(r"([\w /:-]|\.[a-zA-Z0-9])*")  # TensorStore keeps `.__lock` for itself


def _orbax() -> Any:
    try:
        import orbax.checkpoint
    except ImportError as error:
        raise ImportError("checkpoint= needs Orbax: pip install 'optcompile[checkpoint]'.") from error
    return orbax.checkpoint


@contextlib.contextmanager
def _plainly_named(folder: Path) -> Iterator[Path]:
    """The folder, or a link to it. Orbax takes a path for a pattern, and a backslash for a separator."""
    if _PLAIN_PATH.fullmatch(folder.as_posix()):
        yield folder
        return
    with tempfile.TemporaryDirectory() as scratch:
        link = Path(scratch, "link")
        with contextlib.suppress(OSError):  # Windows may allow no link
            link.symlink_to(folder, target_is_directory=True)
        yield link if link.exists() else folder


@contextlib.contextmanager
def _without_noise() -> Iterator[None]:
    """Orbax logs an error that it also raises. Then each transfer that was under way prints a traceback."""
    logger = logging.getLogger("absl")
    hook = sys.unraisablehook

    def is_news(record: logging.LogRecord) -> bool:
        return record.levelno < logging.ERROR

    def report(unraisable: Any) -> None:
        if str(unraisable.exc_value) != "Event loop is closed":
            hook(unraisable)

    logger.addFilter(is_news)
    sys.unraisablehook = report
    try:
        yield
    finally:
        logger.removeFilter(is_news)
    sys.unraisablehook = hook  # not after an error, since those transfers end later


def _checkpoints(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if _NAME.fullmatch(path.name))


def saved_solver(folder: str | os.PathLike[str]) -> str | None:
    """The name of the solver in the newest checkpoint, if there is one. Resuming it reports any damage."""
    try:
        manifest = json.loads((_checkpoints(Path(folder).expanduser())[-1] / _MANIFEST).read_bytes())
        return str(manifest["identity"]["exact"]["solver"]).partition("(")[0]
    except (OSError, ValueError, TypeError, LookupError):
        return None


class Archive:
    """With a problem that is sharded over several processes, all call it alike and share the folder."""

    def __init__(self, folder: str | os.PathLike[str], placement: Placement) -> None:
        self.folder = Path(folder).expanduser().absolute()
        self.placement = placement
        if not os.fspath(folder) or (self.folder.exists() and not self.folder.is_dir()):
            raise ValueError(f"checkpoint must be a folder, and {os.fspath(folder)!r} is not; name another.")
        orbax = _orbax()
        processes = {x.process_index for x in placement.devices}
        if 0 not in processes:
            raise ValueError(
                f"checkpoint cannot be honoured on process {jax.process_index()} alone, since Orbax writes "
                "small arrays only from process 0. Shard the problem over all processes, or leave it out."
            )
        self.leads = jax.process_index() == 0
        some = processes if len(processes) < jax.process_count() else None
        group = orbax.options.MultiprocessingOptions(
            active_processes=some, barrier_sync_key_prefix="optcompile"
        )
        handler = orbax.PyTreeCheckpointHandler(multiprocessing_options=group)
        self.checkpointer = orbax.Checkpointer(handler, multiprocessing_options=group)
        self.folder.mkdir(parents=True, exist_ok=True)
        if not os.access(self.folder, os.W_OK):
            raise PermissionError(f"The checkpoint folder {self.folder} is not writable; name another.")

    def checkpoints(self) -> list[Path]:
        """Oldest first."""
        return _checkpoints(self.folder)

    def manifest(self, path: Path) -> dict[str, Any]:
        """What `write` was given, once every file has been checked."""
        try:
            manifest = json.loads((path / _MANIFEST).read_bytes())
            version = manifest["format"]
        except (OSError, ValueError, TypeError, KeyError) as error:
            raise _damaged(path, f"{_MANIFEST} cannot be read") from error
        if version not in range(1, FORMAT + 1):
            raise ValueError(
                f"The checkpoint {path} has format {version!r:.20}, but this release reads 1 to {FORMAT}. "
                "Use the release of optcompile that wrote it, or give checkpoint another folder."
            )
        if manifest.pop("checksum", None) != _checksum(manifest):
            raise _damaged(path, f"{_MANIFEST} has changed")
        for name, digest in manifest["files"].items():
            if not (path / name).is_file() or _file_digest(path / name) != digest:
                raise _damaged(path, f"{name} is missing or has changed")
        return manifest

    def read(self, path: Path, names: list[str], shardings: Mapping[str, Sharding]) -> dict[str, AnyArray]:
        """All the arrays of a checkpoint, on the host unless they are given a sharding."""
        orbax = _orbax()
        how = {
            name: orbax.ArrayRestoreArgs(sharding=shardings[name])
            if name in shardings
            else orbax.RestoreArgs(restore_type=np.ndarray)
            for name in names
        }
        with (
            _without_noise(),
            _plainly_named(path / _ARRAYS) as folder,
            indexed(folder, self.checkpointer.handler.finalize) as arrays,
        ):
            return self.checkpointer.restore(arrays, restore_args=how)

    def write(self, iteration: int, arrays: Mapping[str, AnyArray], manifest: Mapping[str, Any]) -> None:
        path = self.folder / f"optcompile-{iteration:010d}"
        partial = path.with_suffix(_PARTIAL)
        try:
            if self.leads:
                self._sweep()
                partial.mkdir()
            with _without_noise(), _plainly_named(self.folder) as folder:
                self.checkpointer.save(folder / partial.name / _ARRAYS, dict(arrays))
            if self.leads:
                _seal(partial, {"format": FORMAT, "arrays": list(arrays), **manifest})
                partial.rename(path)
                _flush(self.folder)
                for old in self.checkpoints()[:-_KEPT]:
                    old.rename(old.with_suffix(_PARTIAL))
        except (OSError, ValueError) as error:  # TensorStore reports a full disk as a ValueError
            raise _unwritten(path, error) from None
        finally:
            if self.leads:
                self._sweep()
        self.placement.least(0)  # no process goes on before the checkpoint is there

    def _sweep(self) -> None:
        for path in self.folder.glob(f"*{_PARTIAL}"):
            if _NAME.fullmatch(path.stem):
                shutil.rmtree(path, ignore_errors=True)


def _seal(path: Path, manifest: dict[str, Any]) -> None:
    """Add the manifest, and see that everything is on the disk."""
    files = sorted(x for x in path.rglob("*") if x.is_file())
    manifest["files"] = {x.relative_to(path).as_posix(): _file_digest(x) for x in files}
    (path / _MANIFEST).write_text(json.dumps({**manifest, "checksum": _checksum(manifest)}, indent=1))
    for entry in (*path.rglob("*"), path):
        _flush(entry)


def _flush(path: Path) -> None:
    if os.name != "posix":  # elsewhere a folder cannot be opened
        return
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _checksum(manifest: Mapping[str, Any]) -> str:
    return hashlib.sha256(json.dumps(manifest, sort_keys=True).encode()).hexdigest()


def _file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _unwritten(path: Path, error: Exception) -> OSError:
    """With the system's own words for the cause, which TensorStore puts deep within its message."""
    text = f"Could not write the checkpoint {path}; earlier ones are intact. The cause:"
    found = re.search(r"os_error_code='(\d+)'", str(error))
    number = int(found[1]) if found else getattr(error, "errno", None)
    return OSError(number, f"{text} {os.strerror(number)}.") if number else OSError(f"{text} {error!s:.300}")


def _damaged(path: Path, how: str) -> ValueError:
    return ValueError(
        f"The checkpoint {path} is damaged: {how}. It was left as it is. Move it away to resume from the one "
        "before it, if there is one, or give checkpoint another folder."
    )
