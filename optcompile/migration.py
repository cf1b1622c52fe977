"""All that opens what earlier releases stored. `tests/released` holds what they wrote.

A pickle names each class by its module. Importing `optcompile` puts a stand-in for each module that has moved
into `sys.modules`, which is where `pickle` looks.

A checkpoint stores the leaves of a state by name, and a name keeps its meaning for good. So a method may
change its state freely: a leaf that means something new gets a new name, and a leaf that is only renamed gets
a line here. A solve whose saved state lacks some of today's leaves begins afresh at the saved unknowns, and
then takes over every leaf that it does find.
"""

import contextlib
import importlib
import math
import re
import shutil
import sys
import tempfile
import types
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

# Pickles

# The old module's path, and the modules in which to look for what it held.
_MOVED = {
    # Of the first release
    "engine.solution": ["core.solution"],
    "frontends.comparing": ["comparing"],
    "frontends.differentiating": ["differentiating"],
    "frontends.program": ["program"],
    "frontends.stepping": ["stepping"],
    "model": ["problem"],
    "model.data": ["problem.minibatches"],
    "model.fingerprint": ["problem.fingerprint"],
    "model.inputs": ["problem.operands"],
    "protocol": ["core"],
    "protocol.codes": ["core.codes"],
    "protocol.fields": ["core.fields", "migration"],
    "protocol.solver": ["core.solver"],
    "runtime.duties": ["host.hooks"],
    **{package: [] for package in ("engine", "frontends", "runtime")},
    # Of the second
    "fitting.curvature": ["fitting.covariance"],
    "fitting.goodness": ["fitting.report"],
    "fitting.holding": ["fitting.crossings"],
    "fitting.sparse_curvature": ["fitting.sparse_covariance"],
    "fitting.tied_errors": ["fitting.errors"],
    "linalg.compressed": ["linalg.sparse_matrix"],
    "problem.data": ["problem.minibatches"],
    "problem.least_squares": ["problem.problem"],
    "problem.template": ["problem.operands", "problem.unknowns"],
    "scipy.fields": ["scipy.minimize_result"],
    "scipy.inverse_hessian": ["scipy.minimize_result"],
}


class Split(NamedTuple):
    """What a solver that had been used kept beside its fields. Loading the solver drops it."""

    structure: Any
    leaves: Any
    opaque: bool


class _StandIn(types.ModuleType):
    def __getattr__(self, name: str) -> Any:
        for path in () if name.startswith("__") else _MOVED[self.__name__.removeprefix("optcompile.")]:
            if hasattr(module := importlib.import_module(f"optcompile.{path}"), name):
                return getattr(module, name)
        raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")


sys.modules.update({f"optcompile.{path}": _StandIn(f"optcompile.{path}") for path in _MOVED})


def former_names(namespace: Mapping[str, Any], **today: str) -> Callable[[str], Any]:
    """The `__getattr__` of a module that pickles still look in, for classes that it has under new names."""

    def look_up(name: str) -> Any:
        if name not in today:
            raise AttributeError(f"module {namespace['__name__']!r} has no attribute {name!r}")
        return namespace[today[name]]

    return look_up


def with_new_arguments(given: dict[str, Any]) -> dict[str, Any]:
    """The arguments of a pickled problem, with those that least squares has gained since."""
    return {"priors": None} | given if "loss" in given else given


# Checkpoints

# From the names of format 1 to those of format 2: patterns and their replacements, to be applied in order.
_FROM_FORMAT_1 = (
    (r"^state\.attempt\.", "state.solver."),
    (r"^state\.counts\.0$", "state.counts.fevals"),
    (r"^state\.counts\.1$", "state.counts.gevals"),
    (r"\.state\.attempts\.(?=\d)", ".state.stages."),
    (r"\.state\.round\.inner\.", ".state.inner."),
    (r"\.state\.(?:round|record)\.(start|first_optimality|largest)\b", r".state.outer.\1"),
    (r"\.state\.round\.over$", ".state.outer.due"),
    (r"\.state\.record\.gaps$", ".state.outer.residual"),
    (r"\.state\.round\.penalty\.", ".state.outer.subproblem."),
    (r"\.subproblem\.stiffness$", ".subproblem.penalty"),
    (r"\.subproblem\.scales\.units$", ".subproblem.scaling.unknowns"),
    (r"\.subproblem\.scales\.objective$", ".subproblem.scaling.objective"),
    (r"\.subproblem\.scales\.spans$", ".subproblem.scaling.constraints"),
    (r"\.(sample|inner\.point\.aux|outer\.start|subproblem)\.weights$", r".\1.multipliers"),
    (r"\.(sample|inner\.point\.aux|outer\.start)\.slope$", r".\1.gradient"),
    (r"\.watch\.calm\b", ".termination.small_steps"),
    (r"\.watch\.largest\b", ".termination.largest"),
    (r"\.state\.model\.target\b", ".state.model.qtr"),
    (r"\.state\.(memory|age)\b", r".state.model.\1"),
    (r"\.state\.course\.(gain|scale)$", r".state.model.\1"),
    (r"\.state\.course\.direction\b", ".course.direction"),
    (r"\.state\.course\.units\b", ".course.scaling"),
    (r"\.state\.units$", ".state.scaling"),
    (r"\.state\.stride$", ".state.relative_step"),
    (r"\.state\.course\.(scales|radius)$", r".state.\1"),
    (r"\.state\.largest\b", ".termination.monitor.largest"),
    (r"\.state\.(lowest|calm|idle|code)\b", r".retired.\1"),
    (r"\.state\.descent\.(search|margin)\b", r".state.\1"),
    (r"\.state\.search\.descent$", ".state.search.restarts"),
)

# From those to today's. One name may have meant several things, so a line counts only if it gives one of
# them.
_FROM_FORMAT_2 = (
    (r"\.course\.", ".line."),
    (r"\.(termination(?:\.monitor)?)\.lowest$", r".\1.lowest_value"),
    (r"\.(termination(?:\.monitor)?)\.least$", r".\1.least_optimality"),
    (r"\.(termination(?:\.monitor)?)\.rounds$", r".\1.failed_tests"),
    (r"\.model\.gain$", ".model.objective_scale"),
    (r"\.model\.regular$", ".model.full_rank"),
    (r"\.model\.scale$", ".model.gamma"),
    (r"\.memory\.products\.0$", ".memory.steps_dot_gradient"),
    (r"\.memory\.products\.1$", ".memory.changes_dot_gradient"),
    (r"\.model\.gain$", ".model.newton_reduction"),
    (r"\.state\.(stale|missed)$", r".state.model.\1"),
    (r"\.outer\.trapped$", ".outer.seems_infeasible"),
)


def renamed(saved: Collection[str], today: Collection[str]) -> dict[str, str]:
    """For each leaf that a checkpoint holds, by its name today, the name that it has there."""
    return {_name_today(name, today): name for name in saved}


def _name_today(name: str, today: Collection[str]) -> str:
    for pattern, replacement in _FROM_FORMAT_1:
        if _from_format_2(name, today) in today:
            break
        name = re.sub(pattern, replacement, name)
    return _from_format_2(name, today)


def _from_format_2(name: str, today: Collection[str]) -> str:
    candidates = [name, *(re.sub(pattern, replacement, name) for pattern, replacement in _FROM_FORMAT_2)]
    return next((x for x in candidates if x in today), name)


def stored_type(name: str, like: jax.ShapeDtypeStruct, outline: str) -> jax.ShapeDtypeStruct:
    """The type in which a leaf was stored, given its `outline` in the manifest, if that can become `like`.

    Both releases stored large arrays of magnitudes as integers: the upper half of each number's bits.
    """
    if not re.search(r"\.(largest|line\.scaling)\b", name) or not outline.startswith("int"):
        return like
    return like.update(dtype=np.dtype(f"int{4 * like.dtype.itemsize}"))


def in_todays_type(stored: Any, like: jax.ShapeDtypeStruct) -> Any:
    """A leaf that was read in its `stored_type`."""
    if stored.dtype == like.dtype:
        return stored
    bits = 8 * like.dtype.itemsize
    return (stored.astype(f"int{bits}") << bits // 2).view(like.dtype)


def implied_leaves(found: Collection[str], today: Collection[str]) -> dict[str, np.ndarray]:
    """Leaves that a checkpoint lacks, and for which the value at a fresh start would be wrong.

    Format 1 has no test of a direct search. Its run is under way, and must not be opened again by a poll.
    Neither release scaled the equations of a root, so its model and its region are those of unscaled ones.
    """
    types = {".termination.restarts": "int32", ".scaling.steps_left": "int32", ".scaled.is_scaled": "bool"}
    lacking = [x for x in today if x not in found]
    return {x: np.zeros((), dtype) for x in lacking for end, dtype in types.items() if x.endswith(end)}


def migrated_identity(saved: dict[str, Any], domain: Any) -> dict[str, Any]:
    """Before a manifest had a trace, its data ended with the `domain` of a black box's differences."""
    if "trace" in saved or domain is None:
        return saved
    data = saved["exact"]["data in p"][: -len(jax.tree.leaves(domain))]
    return saved | {"exact": saved["exact"] | {"data in p": data}}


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
