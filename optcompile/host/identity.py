"""What makes two solves the same, in terms that outlast the process.

Arrays count by their digests, and the user's functions by the digest of their traces. An upgrade changes
traces, and a trace cannot see into a black box: there `FunctionValues` tells functions apart.
"""

import dataclasses
import functools
import hashlib
import importlib.metadata
import math
import platform
import types
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend import core

from optcompile.base.arrays import AnyArray, Leaves, PyTree, flatten_real, is_array, is_key, leaf_names, raw
from optcompile.base.context import precision
from optcompile.base.hashing import mix
from optcompile.base.hints import by_bits
from optcompile.core import Objective, Solver
from optcompile.core.fields import cell_contents
from optcompile.core.plan import Request
from optcompile.problem import Instance, Stream
from optcompile.problem.fingerprint import equations, partial_digest
from optcompile.problem.tracing import Function
from optcompile.xla.digest import software_digest
from optcompile.xla.functions import Compiled

_DEPTH = 16  # of closures within closures that are searched for hyperparameters
_NUDGE = 4  # units in the last place of the unknowns, which change a function by its rounding error
_NOISE_MARGIN = 16  # times one sample of that error


def identify(instance: Instance, request: Request) -> dict[str, Any]:
    """The identity of a solve, as JSON holds it."""
    solver, _, options = request
    model = instance.model
    inputs = instance.inputs
    p = list(inputs.data.p)
    for feed, source in zip(model.feeds, instance.sources, strict=True):
        if isinstance(source, Stream):  # the rest of it is digested as it is read
            p[feed.start : feed.stop] = [x[0] for x in p[feed.start : feed.stop]]
    names = leaf_names(model.unknowns.tree)
    split = model.unknowns.split
    warm_start = model.constrained and np.isfinite(np.asarray(inputs.multipliers)).any()
    limits = [split(arrays) for arrays in (*(inputs.box or ()), inputs.fixed) if arrays]
    tolerances = float(options.tolerance(model)), float(options.abstol)
    roots = model.traces.roots
    constants = {name: _constants(function) for name, function in roots.items()}
    return {
        "exact": {
            "solver": _describe(solver),
            "kind of problem": ["f" if model.loss is None else "residual", model.sense, model.loss or ""],
            "structure of u0": [
                f"{name} {outline(x)}".strip() for name, x in zip(names, model.unknowns.likes, strict=True)
            ],
            "data in p": _digests(inputs.data._replace(p=p, domain=None)),
            "batching": [
                [feed.length, feed.batch_size, feed.shuffle, int(seed)]
                for feed, seed in zip(model.feeds, inputs.seeds, strict=True)
            ],
            "bounds or limits": _digests((limits, inputs.constraint_bounds)),
            "multipliers": _digests(inputs.multipliers) if warm_start else None,
            "initial state": _digests(inputs.state),
            "reltol, abstol or save_best": [*tolerances, options.save_best],
        },
        # An upgrade alone may change these: it rounds random starts anew, and rearranges Optax's closures.
        "while versions hold": {
            "u0": _digests(split(inputs.u0)),
            "schedule or transformation": sorted(set(_hyperparameters(solver, _DEPTH))),
        },
        "versions": [
            ".".join(platform.python_version_tuple()[:2]),
            *map(importlib.metadata.version, ("jax", "optax")),
        ],
        "closed over": _by_outline(x for digests in constants.values() for x in digests),
        "trace": partial_digest(tuple((name, x.key, *constants[name]) for name, x in roots.items())),
        "software": software_digest(),
    }


def difference(saved: dict[str, Any], now: dict[str, Any]) -> str | None:
    """In words, the first thing that tells two identities apart."""
    groups = ["exact", "while versions hold"] if saved["versions"] == now["versions"] else ["exact"]
    for group in groups:
        for name, value in now[group].items():
            before = saved[group].get(name)
            if before != value:
                detail = f": {before}, where this one has {value}" if name == "solver" else ""
                return f"a difference in its {name}{detail}"
    # Versions of JAX differ in the constants that they add to a trace, so either side may have more.
    for kind in saved["closed over"].keys() & now["closed over"].keys():
        before = set(saved["closed over"][kind])
        after = set(now["closed over"][kind])
        if before - after and after - before:
            return f"other data in an array, {kind}, that the problem's functions close over"
    if saved.get("software") == now["software"] and saved["trace"] != now["trace"]:
        return "another objective: its functions or their derivatives had other operations or numbers"
    return None


# Digests and descriptions


def outline(array: AnyArray) -> str:
    return f"{'key' if is_key(array) else array.dtype}{list(array.shape)}"


def _digests(tree: PyTree) -> list[str]:
    return [_digest(leaf) for leaf in jax.tree.leaves(tree)]


def _digest(array: AnyArray) -> str:
    array = raw(array)
    if isinstance(array, jax.Array) and not (array.is_fully_addressable or array.is_fully_replicated):
        with precision(True):
            return f"{outline(array)} {int(_scattered_digest(array)):08x}"
    content = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    return f"{outline(array)} {hashlib.sha256(content.data).hexdigest()[:32]}"


def _words(array: Array) -> Array:
    return jax.lax.bitcast_convert_type(array, np.uint32)


@jax.jit
def _scattered_digest(array: Array) -> Array:
    """For an array that no one process holds, without gathering it."""
    parts = jnp.stack([array.real, array.imag], axis=-1).astype(np.float64)
    words = by_bits(_words, parts, lambda x: _words(jnp.stack([x, x], -1).astype(np.float32)), wide=True)
    for axis in range(words.ndim):
        words = mix(words + jax.lax.broadcasted_iota(np.uint32, words.shape, axis))
        words ^= words >> 16
    return words.sum(dtype=np.uint32)


def _constants(function: Function) -> list[str]:
    """The digests of the arrays in a trace."""
    inner = [x for equation in equations(function.closed) for x in equation.params.values()]
    inner = [x for item in inner for x in (item if isinstance(item, tuple) else [item])]
    consts = [x for item in inner if isinstance(item, core.ClosedJaxpr) for x in item.consts]
    return [_digest(x if isinstance(x, jax.Array) else np.asarray(x)) for x in (*function.consts, *consts)]


def _by_outline(digests: Iterable[str]) -> dict[str, list[str]]:
    found: dict[str, list[str]] = {}
    for digest in sorted(set(digests)):
        found.setdefault(digest.rpartition(" ")[0], []).append(digest)
    return found


def _describe(value: Any) -> str:
    """A solver with its fields. Code within it has no lasting name."""
    if isinstance(value, Solver):
        # A field that was added since a release counts only where it is used, so that its checkpoints match.
        added = {x.name: x.default for x in dataclasses.fields(value) if x.metadata.get("added")}  # type: ignore[arg-type]
        names = (x for x in value._names if x not in added or getattr(value, x) != added[x])
        fields = (f"{name}={_describe(getattr(value, name))}" for name in names)
        return f"{type(value).__name__}({', '.join(fields)})"
    if isinstance(value, tuple | list):
        return f"[{', '.join(map(_describe, value))}]"
    if isinstance(value, dict):
        return _describe(sorted(value.items(), key=lambda item: str(item[0])))
    if is_array(value):
        return _digest(value) if value.ndim or is_key(value) else _describe(value.item())
    if isinstance(value, float) and value.is_integer():
        return repr(int(value))
    if isinstance(value, type):
        return value.__name__
    return repr(value) if isinstance(value, int | float | complex | str | None) else "..."


def _hyperparameters(value: Any, depth: int, within: str = "") -> Iterator[str]:
    """The numbers that a solver's code holds. Lists and objects in a closure may mutate, so are left out."""
    inner: list[tuple[str, Any]] = []
    if isinstance(value, int | float) or is_array(value):
        if within:
            yield f"{within}={_describe(value)}"
    elif isinstance(value, Solver):
        inner = [("", getattr(value, name)) for name in value._names]
    elif isinstance(value, tuple | list if not within else tuple):
        inner = [(within and f"{within}.{index}", item) for index, item in enumerate(value)]
    elif isinstance(value, functools.partial):
        inner = [(within, value.func), ("args", value.args), *value.keywords.items()]
    elif isinstance(value, types.FunctionType):
        code = value.__code__
        inner = list(zip(code.co_freevars, map(cell_contents, value.__closure__ or ()), strict=True))
        if (value.__module__ or "").startswith("optax"):
            yield value.__qualname__
        else:
            inner += [("constant", code.co_consts), ("default", value.__defaults__)]
            inner += [(x, y) for x in code.co_names if isinstance(y := value.__globals__.get(x), float)]
    for name, item in inner if depth else ():
        yield from _hyperparameters(item, depth - 1, name)


# Values


class FunctionValues:
    """Tells a problem's functions from others where their traces cannot: on the first batch, at two points.

    Attributes:
        shardings: Of the arrays of `u0`.
        has_own_gradient: Whether the solver uses one that the user wrote, and may since have mended.
    """

    def __init__(self, instance: Instance, differentiates: bool, mode: str) -> None:
        self._model = instance.model
        self._programs = {
            "values": Compiled(instance, _values, ("value", "constraints"), mode),
            "gradient_norms": Compiled(instance, _gradient_norms, ("gradient",), mode),
        }
        u0 = instance.inputs.u0
        self.shardings = [self._programs["values"].placement.sharding(x) for x in u0]
        self.has_own_gradient = differentiates and any(map(self._model.given, ("grad", "jac")))
        self._at_start = functools.cache(lambda name: self._at(name, u0))
        self._recorded = ["values", "gradient_norms"] if self.has_own_gradient else ["values"]
        for name in self._recorded:  # now, since the solve may donate `u0`
            self._at_start(name)

    def record(self, u: Leaves) -> dict[str, Any]:
        """Entries for the manifest of a checkpoint at `u`."""
        found = {name: {"at u0": self._at_start(name), "at u": self._at(name, u)} for name in self._recorded}
        return dict.fromkeys(self._programs) | found

    def difference(self, manifest: Mapping[str, Any], u: Leaves) -> str | None:
        """In words, what differs by more than rounding could explain."""
        if not self._agrees("values", manifest["values"], u):
            return "another problem: its objective or constraints had other values"
        gradient_norms = manifest.get("gradient_norms")
        if gradient_norms and not self._agrees("gradient_norms", gradient_norms, u):
            return "other derivatives: its grad or jac had other values"
        return None

    def _at(self, name: str, u: Leaves) -> list[float]:
        program = self._programs[name]
        with precision(self._model.x64):
            return np.asarray(program(list(map(program.placement.put, u, self.shardings)))).tolist()

    def _agrees(self, name: str, saved: Mapping[str, Sequence[float]], u: Leaves) -> bool:
        model = self._model
        now = {"at u0": self._at_start(name), "at u": self._at(name, u)}
        if "at u0" in saved and len(saved["at u0"]) != len(now["at u0"]):
            return False
        # Earlier releases computed with narrow data in their own type.
        data = [x.dtype for x in model.traces.args[1].p if jnp.issubdtype(x.dtype, jnp.inexact)]
        rounding = max(model.eps, *(float(jnp.finfo(dtype).eps) ** (2 / 3) for dtype in (model.real, *data)))
        tolerance = rounding**0.5 if model.feeds else rounding  # a GPU rounds their products to a few digits
        with precision(model.x64):
            nudged = [x * (1 - _NUDGE * float(jnp.finfo(x.dtype).eps)) for x in u]
        with np.errstate(invalid="ignore"):
            noise = np.nan_to_num(np.subtract(self._at(name, nudged), now["at u"]))
        floors = rounding * np.abs(np.nan_to_num(now["at u0"])) + _NOISE_MARGIN * np.abs(noise)
        return all(
            math.isclose(old, new, rel_tol=tolerance, abs_tol=floor) or (math.isnan(old) and math.isnan(new))
            for where in saved
            for old, new, floor in zip(saved[where], now[where], floors, strict=False)
        )


def _values(objective: Objective, u: Leaves) -> Array:
    point = objective.uncounted(u)
    if objective.constraint_bounds is None:
        return point.value[None]
    return jnp.stack([point.value, jnp.abs(objective.call("constraints", point.u)).sum()])


def _gradient_norms(objective: Objective, u: Leaves) -> Array:
    """The gradient's 1-norm, and a weighted one that changes with the signs and the order of its entries."""
    grad = flatten_real(objective.uncounted(u).grad, objective.dtype)
    weights = jnp.linspace(1, 2, grad.size, dtype=grad.dtype) * jnp.where(grad > 0, 2, 1)
    return jnp.stack([jnp.abs(grad).sum(), (weights * jnp.abs(grad)).sum()])
