"""A cache key as a name that means the same in every process, for the keys that have one."""

import enum
import functools
import hashlib
import importlib.metadata
import os
import platform
import re
import types
from collections.abc import Hashable, Sequence
from pathlib import Path
from typing import Any

import jax
import jaxlib
import numpy as np
from jax.extend import core
from jax.sharding import AbstractMesh, Mesh, PartitionSpec, Sharding

from optcompile.base.primitives import is_jax_primitive
from optcompile.problem.fingerprint import Key, freeze

# The packages whose code can end up in a program without being traced for its key.
_PACKAGES = ("jax", "jaxlib", "numpy", "scipy", "optax", "jaxopt")
_KNOWN_MODULES = {"builtins", "abc", "ml_dtypes", "optcompile", *_PACKAGES}

# The printed forms of these say all that there is to them. JAX does not export those that are given by name.
_PRINTED = (
    str, bytes, int, float, enum.Enum, np.dtype, type(None), jax.core.ShapedArray, jax.tree_util.PyTreeDef,
    Sharding, PartitionSpec, AbstractMesh, jax.Device, jax.lax.DotAlgorithm,
)  # fmt: skip
_PRINTED_BY_NAME = {"UnspecifiedValue", "FTTuple", "FTPyTree", "KeyTy", "PRNGImpl"}


def _source_digest() -> bytes:
    root, digest = Path(__file__).parents[1], hashlib.sha256()
    for folder, _, names in sorted(os.walk(root, followlinks=True)):
        for path in sorted(Path(folder, name) for name in names if name.endswith(".py")):
            digest.update(path.relative_to(root).as_posix().encode() + path.read_bytes())
    return digest.digest()


_SOURCE = _source_digest()  # now, since the files may change while this process goes on with the old code


class _Transient(Exception):
    """Part of a key has a meaning only in this process."""


def digest(key: Hashable, devices: Sequence[Any]) -> str | None:
    """The name of a key's program, as compiled here for these devices; None if it can have none."""
    hardware = [(x.id, x.device_kind, x.client.platform_version) for x in devices]
    setting = (
        _SOURCE,
        _installation(),
        hardware,
        os.environ.get("XLA_FLAGS"),
        sorted(jax.config.values.items()),
    )
    try:
        return hashlib.sha256(f"{setting}{_spelt(key)}".encode()).hexdigest()
    except _Transient:
        return None


def _spelt(part: Any) -> str:
    if isinstance(part, Key):
        return _spelt(part.parts)
    if isinstance(part, tuple):
        return f"({','.join(map(_spelt, part))})"
    if isinstance(part, frozenset):
        return _spelt(tuple(sorted(map(_spelt, part))))
    if isinstance(part, Mesh):
        return f"{part!r}{[] if part.empty else part.device_ids.tolist()}"
    if isinstance(part, core.Primitive) and is_jax_primitive(part):
        return part.name
    if isinstance(part, type | types.FunctionType) and _is_known(part) and "<" not in part.__qualname__:
        return f"{part.__module__}.{part.__qualname__}"
    if _is_known(type(part)) and (isinstance(part, _PRINTED) or type(part).__name__ in _PRINTED_BY_NAME):
        return repr(part)
    if _is_known(type(part)) and hasattr(part, "in_avals_flat"):  # the operation of a `call_hi_primitive`
        return _spelt(freeze((part.params, part.in_avals_flat)))
    raise _Transient(part)


def _is_known(code: Any) -> bool:
    return str(code.__module__).split(".")[0] in _KNOWN_MODULES


@functools.cache
def _installation() -> str:
    versions = [[x.version for x in importlib.metadata.distributions(name=name)] for name in _PACKAGES]
    return f"{platform.python_version()}{jax.__version__}{jaxlib.__version__}{versions}{_processor()}"


def _processor() -> str:
    """Its model and instruction sets. Where the system does not list them, the machine's name stands in."""
    listing = Path("/proc/cpuinfo")
    first = listing.read_text().partition("\n\n")[0] if listing.exists() else ""
    return str(re.findall(r"^(?:model name|flags|Features|CPU part)\s*:.*", first, re.M) or platform.uname())
