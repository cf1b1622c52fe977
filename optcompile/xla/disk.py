"""The cache of executables on disk. Whatever goes wrong here costs a compilation, and nothing else.

An entry is one file: a checksum, then a pickle. Loading one runs its code, so only the owner's own files are
read. A file gets its name only once it is whole, so processes need no lock.

The user's folder may hold anything. So all goes into two folders of our own within it, and there only files
with names like ours are deleted.
"""

import contextlib
import hashlib
import os
import pickle
import re
import tempfile
from collections.abc import Callable, Hashable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

import jax
from jax.experimental.compilation_cache import compilation_cache
from jax.stages import Compiled

from optcompile.base import checks
from optcompile.xla import internals
from optcompile.xla.digest import digest

T = TypeVar("T")

CAPACITY = 1 << 29  # bytes in each folder; the least recently used entries go first
_MOST_ENTRIES = 1 << 12  # since each write lists them all
_PROGRAMS = "optcompile-programs"
_OF_JAX = "optcompile-jax"
_ENTRY = re.compile(r"[0-9a-f]{64}\.program(\.\w+)?|.+-[0-9a-f]{64}-cache")  # ours, a draft of it, or JAX's
_VARIABLE = "OPTCOMPILE_CACHE_DIR"

_chosen: Path | None = None  # by `enable_persistent_cache`


def is_on(devices: Sequence[jax.Device]) -> bool:
    """Processes that compile together would wait for one that found the program on its disk."""
    return os.environ.get(_VARIABLE) != "" and all(x.process_index == jax.process_index() for x in devices)


def entry(key: Hashable, devices: Sequence[jax.Device]) -> Path | None:
    """Where a key's program is kept; None if the key has no name beyond this process, or the cache is off."""
    with contextlib.suppress(Exception):
        if is_on(devices) and (name := digest(key, devices)):
            return (_chosen or _default_folder()) / _PROGRAMS / f"{name}.program"
    return None


def load(
    path: Path | None, devices: Sequence[jax.Device], callbacks: Sequence[Any] = ()
) -> tuple[Compiled, Any] | None:
    """A compiled function and some notes on it, if the entry is there and whole."""
    if path is None:
        return None
    try:
        serialized, notes = pickle.loads(_read(path))
        compiled = internals.deserialize(serialized, devices, callbacks)
    except Exception:
        return None
    with contextlib.suppress(OSError):  # a read-only cache still serves
        os.utime(path)
    return compiled, notes


def stored(
    path: Path | None, build: Callable[[], tuple[Compiled, T]], calls_back: bool
) -> tuple[Compiled, T]:
    """What `build` returns, which is then kept for `load`."""
    with _hits_in_the_cache_of_jax() as hits:
        compiled, notes = build()
    if path is not None and not hits:  # what XLA has loaded, it saves without its machine code
        with contextlib.suppress(Exception):
            if serialized := internals.serialize(compiled, calls_back):
                _write(path, pickle.dumps((serialized, notes)))
    return compiled, notes


def _default_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "optcompile")
    return Path(os.environ.get(_VARIABLE) or default).expanduser()


def _checksum(path: Path, content: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + content).digest()


def _require_own(path: Path, status: os.stat_result) -> None:
    if os.name == "posix" and (status.st_uid != os.getuid() or status.st_mode & 0o022):
        raise PermissionError(f"Someone else can write to {path}; keep the cache in a folder of your own.")


def _read(path: Path) -> bytes:
    with path.open("rb") as file:
        _require_own(path, os.fstat(file.fileno()))
        checksum = file.read(hashlib.sha256().digest_size)
        content = file.read()
    if checksum != _checksum(path, content):
        raise ValueError("The entry is damaged.")
    return content


def _write(path: Path, content: bytes) -> None:
    _make_private(path.parent)
    descriptor, name = tempfile.mkstemp(prefix=f"{path.name}.", dir=path.parent)
    os.close(descriptor)
    draft = Path(name)
    try:
        draft.write_bytes(_checksum(path, content) + content)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
    _trim(path.parent)


def _make_private(folder: Path) -> None:
    """For one of our two folders. The user's, around it, keeps its mode."""
    folder.parent.mkdir(0o700, parents=True, exist_ok=True)
    folder.mkdir(0o700, exist_ok=True)
    if folder.stat().st_mode & 0o077:
        folder.chmod(0o700)
    _require_own(folder, folder.stat())


def _trim(folder: Path) -> None:
    entries = []
    for entry in os.scandir(folder):
        with contextlib.suppress(FileNotFoundError):  # another process got there first
            if _ENTRY.fullmatch(entry.name):
                status = entry.stat()
                entries.append((max(status.st_atime, status.st_mtime), status.st_size, entry.path))
    total = 0
    for count, (_, size, path) in enumerate(sorted(entries, reverse=True), 1):
        total += size
        if total > CAPACITY or count > _MOST_ENTRIES:
            Path(path).unlink(missing_ok=True)


def _trim_for_jax(event: str, **_: Any) -> None:
    """JAX reports a miss just before it writes. Its own limit on the size would need another package."""
    if event.endswith(internals.CACHE_MISS) and _chosen is not None:
        with contextlib.suppress(OSError):
            _make_private(_chosen / _OF_JAX)
            _trim(_chosen / _OF_JAX)


jax.monitoring.register_event_listener(_trim_for_jax)


@contextlib.contextmanager
def _hits_in_the_cache_of_jax() -> Iterator[list[str]]:
    hits: list[str] = []

    def listen(event: str, **_: Any) -> None:
        if event.endswith(internals.CACHE_HIT):
            hits.append(event)

    jax.monitoring.register_event_listener(listen)
    try:
        yield hits
    finally:
        jax.monitoring.unregister_event_listener(listen)


def enable_persistent_cache(folder: str | os.PathLike[str] | None = None) -> None:
    """Turn on JAX's own persistent cache too, and keep both caches in this folder.

    Our programs are kept on disk without this call. JAX's cache also serves whatever else the process
    compiles, such as a solve under your own `jit`. Each cache is a subfolder that only you can open, of about
    512 MiB at most. This is the one function here that changes a global JAX setting.

    Args:
        folder: By default `OPTCOMPILE_CACHE_DIR`, or `optcompile` in the user's cache folder. JAX runs what
            it finds there, so use a folder that only you can write to.
    """
    global _chosen
    if folder is not None:
        checks.check_folder("folder", folder)
    root = (_default_folder() if folder is None else Path(folder).expanduser()).absolute()
    _make_private(root / _OF_JAX)
    _chosen = root
    jax.config.update("jax_compilation_cache_dir", str(root / _OF_JAX))
    jax.config.update("jax_persistent_cache_enable_xla_caches", "none")  # those have no limit
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    jax.config.update("jax_persistent_cache_min_entry_size_bytes", -1)
    compilation_cache.reset_cache()  # JAX decides at its first compilation whether there is a cache
