"""A cache key as a name that means the same in every process, for the keys that have one."""

import contextlib
import functools
import hashlib
import importlib.metadata
import importlib.resources
import os
import platform
import re
from collections.abc import Hashable, Iterator, Sequence
from importlib.resources.abc import Traversable
from pathlib import Path
from typing import Any

import jax
import jaxlib
from jax.extend import backend, core
from jax.sharding import AbstractMesh, Mesh, PartitionSpec, Sharding

from optcompile.base.primitives import is_jax_primitive
from optcompile.problem.fingerprint import PACKAGES, is_known, spell

# The printed forms of these say all that there is to them, but may differ between two processes that run the
# same. JAX does not export the last few.
_PRINTED = (jax.tree_util.PyTreeDef, Sharding, PartitionSpec, AbstractMesh, jax.Device)
_PRINTED_BY_NAME = {"UnspecifiedValue", "FTTuple", "FTPyTree", "KeyTy", "PRNGImpl"}


def _modules(folder: Traversable) -> Iterator[bytes]:
    """The names and code of a package's modules, whether it is installed as files or as a zip archive."""
    for item in sorted(folder.iterdir(), key=lambda item: item.name):
        if item.name.endswith((".py", ".pyc")):
            yield item.name.encode() + item.read_bytes()
        elif item.is_dir() and item.name != "__pycache__":
            yield from _modules(item)


def _source_digest() -> bytes | None:
    """None where the code cannot be read, as in a frozen application."""
    with contextlib.suppress(OSError):
        if code := b"".join(_modules(importlib.resources.files("optcompile"))):
            return hashlib.sha256(code).digest()
    return None


_SOURCE = _source_digest()  # now, since the files may change while this process goes on with the old code


class _Transient(Exception):
    """Part of a key has a meaning only in this process."""


def digest(key: Hashable, devices: Sequence[Any]) -> str | None:
    """The name of a key's program, as compiled here for these devices; None if it can have none."""
    if _SOURCE is None:
        return None
    hardware = [(x.id, x.device_kind, x.client.platform_version) for x in devices]
    setting = _SOURCE, _installation(), hardware, _compiler_flags(), sorted(jax.config.values.items())
    try:
        return hashlib.sha256(f"{setting}{spell(key, _exact_name)}".encode()).hexdigest()
    except _Transient:
        return None


@functools.cache
def software_digest() -> str:
    """Of all else that may change the trace of a function: any package, or the devices."""
    packages = sorted({f"{x.name} {x.version}" for x in importlib.metadata.distributions()})
    setting = _SOURCE, platform.python_version(), packages, jax.default_backend(), jax.device_count()
    return hashlib.sha256(str(setting).encode()).hexdigest()


def _exact_name(part: Any) -> str:
    if isinstance(part, Mesh):
        return f"{part!r}{[] if part.empty else part.device_ids.tolist()}"
    if isinstance(part, core.Primitive) and is_jax_primitive(part):
        return part.name
    if is_known(type(part)) and (isinstance(part, _PRINTED) or type(part).__name__ in _PRINTED_BY_NAME):
        return repr(part)
    raise _Transient(part)


def _compiler_flags() -> Hashable:
    """XLA reads its flags once, so the options that it has may not be those in the environment."""
    options = backend.get_compile_options(num_replicas=1, num_partitions=1).SerializeAsString()
    return options, os.environ.get("XLA_FLAGS"), os.environ.get("LIBTPU_INIT_ARGS")


@functools.cache
def _installation() -> str:
    versions = [[x.version for x in importlib.metadata.distributions(name=name)] for name in PACKAGES]
    return f"{platform.python_version()}{jax.__version__}{jaxlib.__version__}{versions}{_processor()}"


def _processor() -> str:
    """Its model and instruction sets. Where the system does not list them, the machine's name stands in."""
    listing = Path("/proc/cpuinfo")
    first = listing.read_text().partition("\n\n")[0] if listing.exists() else ""
    return str(re.findall(r"^(?:model name|flags|Features|CPU part)\s*:.*", first, re.M) or platform.uname())
