"""Refuse a trace that does not compute what the user wrote.

| Check | Finds |
| --- | --- |
| `check_broadcasting` | A column that meets a vector |
| `check_truncation` | `jnp.piecewise` of integers, which rounds its results to integers |
| `check_closures` | Closed-over data that `float32` cannot hold |
| `check_agreement` | A result other than that of plain Python, on the user's own objects |
| `check_unchanged`, `check_loaded` | Globals that have changed since the problem was built |
"""

import contextlib
import copy
import dataclasses
import functools
import itertools
from collections.abc import Callable, Mapping, Set
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optcompile.base.arrays import AnyArray, Leaves, PyTree, is_inexact, leaf_names, namespace
from optcompile.base.context import is_tracer, precision, x64_enabled
from optcompile.base.ordering import map_in_order, order_like
from optcompile.base.trees import nodes_of
from optcompile.interpreter import NoRuleError, Program, WorkLimitError
from optcompile.interpreter.program import Flattened
from optcompile.problem.blackbox import calls_in
from optcompile.problem.calls import Caller, first_batch
from optcompile.problem.conversion import Axes, is_labelled, is_list_of_numbers
from optcompile.problem.fingerprint import equations, freeze, partial_digest
from optcompile.problem.jaxprs import parts_of, rewritten
from optcompile.problem.minibatches import with_first_batches
from optcompile.problem.model import Instance, Model
from optcompile.problem.operands import narrowing_loss
from optcompile.problem.stand_ins import departures, stand_in, standing_for, unwrapped
from optcompile.problem.tracing import (
    CLAMPING,
    Box,
    Evaluation,
    Function,
    OutOfRangeError,
    Roots,
    afresh,
    eagerly,
)
from optcompile.problem.unknowns import Ties


def check_broadcasting(root: Function, name: str) -> None:
    """Refuse a column that meets a vector, which broadcasting turns into a matrix of all pairs."""
    n = _crossed_column(root)
    if n:
        raise ValueError(
            f"In {name}, a column of shape ({n}, 1) meets a vector of shape ({n},), which pairs "
            f"each element with each: {n * n:,} terms. Flatten the column with `.ravel()`; or, if that "
            f"is meant, make it with `[:, None]` within {name}."
        )


def _crossed_column(function: Function) -> int | None:
    """`n`, if a column of that length meets a vector, and all of the n by n pairs count in the result.

    A column that the function made itself, as by `x[:, None]`, is taken to be meant.
    """
    flat = Flattened(function.closed, ())
    meant: set[int] = set()  # such columns
    rows: set[int] = set()  # vectors that broadcasting has made into rows
    pairs: dict[int, int] = {}
    for equation, _, operands, results in flat.nodes:
        if not (results and hasattr(equation.outvars[0].aval, "shape")):
            continue
        result = results[0]
        like = equation.outvars[0].aval
        shapes: list[Any] = [x.aval.shape for x in equation.invars if getattr(x.aval, "shape", ())]
        n = max(like.shape) if like.ndim == 2 else 0
        from_row = not rows.isdisjoint(operands)
        from_meant = not meant.isdisjoint(operands) and equation.primitive.name != "dot_general"
        if n > 1 and like.shape == (n, 1) and (from_meant or shapes in ([(n,)], [(1, n)])):
            meant.add(result)
        elif n > 1 and like.shape == (1, n) and (from_row or shapes == [(n,)]):
            rows.add(result)
        elif like.shape == (n, n) and sorted(shapes) == [(1, n), (n, 1)] and from_row and not from_meant:
            pairs[result] = n
        for n in {pairs[x] for x in operands if x in pairs}:
            if like.size == 1:
                return n
            if like.size == n * n and equation.primitive.name != "dot_general":
                pairs[result] = n
    residuals = len(jax.tree.leaves(function.output.residual))  # they are its last results
    return next((pairs[x] for x in flat.outputs[::-1][:residuals] if x in pairs), None)


def check_truncation(roots: Roots) -> None:
    """Data are traced as floats, but a global or an array that is also an index may still be an integer."""

    def truncates(equation: Any) -> bool:
        is_cast = equation.primitive.name == "convert_element_type"
        return (
            is_cast
            and equation.invars[0].aval.dtype.kind == "f"
            and equation.outvars[0].aval.dtype.kind in "iu"
        )

    for root in roots.values():
        calls = (x for x in equations(root.closed) if x.primitive.name == "jit")
        pieces = (x for x in calls if x.params["name"] == "_piecewise" and not is_inexact(x.outvars[0].aval))
        if any(truncates(step) for x in pieces for step in equations(x.params["jaxpr"])):
            raise ValueError(
                "jnp.piecewise is given integers, so it would cut its results down to integers too. Write "
                "`jnp.piecewise(x.astype(float), ...)`."
            )


def check_closures(caller: Caller, roots: Roots) -> None:
    """JAX narrows closed-over arrays in silence. A trace in 64 bits shows them as they were."""

    def call(name: str, *args: Leaves) -> None:
        caller.call(name, *args)

    for name, root in ((caller.name, roots["f"]), ("cons", roots.get("cons"))):
        if root is None or x64_enabled() or not _constants(root):
            continue
        wide = []
        with precision(True), contextlib.suppress(Exception):  # it may need 32 bits
            wide = _constants(Function(functools.partial(call, name), root.args))
        for array in wide:
            if array.itemsize == 8:
                _check_float32(array, f"An array of shape {array.shape} that {name} closes over")


def _constants(function: Function) -> list[np.ndarray]:
    return [x for x in parts_of(function.closed) if isinstance(x, np.ndarray) and x.size > 1]


def _check_float32(array: np.ndarray, name: str) -> None:
    """For what JAX narrows within a function. `Model.check_data` applies the same rule to its arguments."""
    loss = narrowing_loss(array, np.dtype(np.float32))
    if loss:
        raise ValueError(f"{name} {loss}")


# Agreement with plain Python


# A problem beyond one of these is checked only if its data have labels, or integers that floats cannot hold.
_MOST_NUMBERS = 1 << 20
_MOST_EQUATIONS = 2000
_MOST_OPERATIONS = 10_000  # of the interpreter, at about a microsecond each

_SHIFT = 0.01  # of the start, where zeros and ones would hide terms
_ROUNDINGS = 64  # by which the inputs are moved, to see what rounding can do to a result
_MARGIN = 8  # times the effect of that


class DisagreementError(ValueError):
    """A trace differs from its function."""


class Arguments(NamedTuple):
    """In `p`, the arguments of a call to a SciPy drop-in. SciPy would pass even a list as it is."""

    values: tuple[Any, ...]


@dataclasses.dataclass(frozen=True)
class _PlainCaller(Caller):
    """Calls with NumPy's values, `known`, in place of their tracers, and `p` in the form of `own`."""

    known: tuple[Leaves, ...] = ()
    own: PyTree = None
    verbatim: bool = False  # whether with the very objects, which takes eager JAX; or else with stand-ins

    def _arguments(self, u: Leaves, p: Leaves) -> tuple[PyTree, PyTree]:
        unknowns, seen = super()._arguments(*jax.tree.map(_if_numpy, self.known, (u, p)))
        structure: Any = jax.tree.structure(self.own, is_list_of_numbers)
        parts = iter(structure.flatten_up_to(seen))

        def plain(given: Any) -> Any:
            standing = standing_for(given, next(parts))
            return (given if type(given) is list else unwrapped(standing)) if self.verbatim else standing

        data = map_in_order(plain, self.own, is_list_of_numbers)
        order_like(data, seen)
        return unknowns if self.verbatim else map_in_order(stand_in, unknowns), data

    def call(self, *args: Any) -> Any:
        with eagerly() if self.verbatim else contextlib.nullcontext(), np.errstate(all="ignore"):
            return map_in_order(lambda x: np.asarray(x) if is_labelled(x) else x, super().call(*args))


def _if_numpy(value: AnyArray, tracer: AnyArray) -> AnyArray:
    return tracer if isinstance(value, jax.Array) else value


def check_agreement(caller: Caller, roots: Roots, own: PyTree, box: Box | None) -> None:
    """Refuse traces that differ from their functions near the start. `own` is `p` as the user has it.

    The plain call runs within a second trace, so that only what reaches `jax.numpy` is recorded. The
    interpreter then runs both, and nothing is compiled.
    """
    assert caller.start is not None
    likes = roots["f"].args
    consts = [root.consts for root in roots.values()]
    start = caller.start()
    at_hand = jax.tree.map(_is_at_hand, (start, box, consts), (likes, box, consts))
    if not jax.tree.all(at_hand) or any(map(calls_in, roots.values())):
        return
    u, p, state = jax.tree.map(first_batch, start, likes)
    size = sum(x.size for x in jax.tree.leaves((u, p, state, consts)))
    own = with_first_batches(own)
    given = jax.tree.leaves(own, is_list_of_numbers)
    named = zip(leaf_names({"p": caller.p.only(p)}), p, strict=True)
    large = [name for name, x in named if not is_inexact(x) and narrowing_loss(x, caller.real)]
    for_scipy = bool(nodes_of(own, Arguments))
    # A trace that ignores the unknowns may have caught an error that eager JAX would not raise.
    thorough = bool(large) or any(map(is_labelled, given)) or (for_scipy and not any(roots["f"].reads[0]))
    if not thorough and (size > _MOST_NUMBERS or any(map(_is_long, roots.values()))):
        return

    args = shifted(u, box), p, state
    known = [x if isinstance(x, jax.Array) else moved for x, moved in zip(u, args[0], strict=True)], p
    plain = _PlainCaller(**vars(caller), known=known, own=own)
    references = _plain_traces(plain, likes)
    if for_scipy and (thorough or list in map(type, given)):
        references |= _plain_traces(dataclasses.replace(plain, verbatim=True), likes)
    for name, root in roots.items():
        if name not in ("tied", "hessp") and not _has_effects(root):
            label = caller.name if name in ("f", "misfit") else name
            with contextlib.suppress(NoRuleError, WorkLimitError):
                _compare(label, root, references.get(name), args, thorough, large)


def _is_at_hand(array: AnyArray, like: AnyArray) -> bool:
    """Whether its values can be read without a program, as to gather it or to take a batch from it."""
    if not isinstance(array, jax.Array):
        return True
    if is_tracer(array) or array.is_deleted():
        return False
    return array.shape == like.shape and array.sharding.num_devices == 1 and array.is_fully_addressable


def _has_effects(function: Function) -> bool:
    return bool(function.closed.effects) or any("callback" in name for name in function.primitives)


def _is_long(function: Function) -> bool:
    return any(itertools.islice(equations(function.closed), _MOST_EQUATIONS, None))


def shifted(u: Leaves, box: Box | None) -> list[np.ndarray]:
    """A point near the start and within the bounds, with no zeros or ones."""
    generator = np.random.default_rng(0)
    moved = []
    for place, leaf in enumerate(u):
        x = np.asarray(leaf)
        size = np.where(x == 0, 1, np.minimum(abs(x), 1))
        x = np.asarray(x + _SHIFT * size * generator.uniform(0.5, 1, x.shape), x.dtype)
        if box is not None and x.dtype.kind != "c":
            x = np.asarray(np.clip(x, *(np.asarray(side[place]) for side in box)), x.dtype)
        moved.append(x)
    return moved


def _plain_traces(caller: _PlainCaller, likes: tuple[Leaves, ...]) -> Roots:
    """Empty for functions that take only JAX's arrays: they have no plain result to differ from."""
    found: list[str] = []
    token = departures.set(found)
    try:
        roots = caller.traced(*likes)
    except OutOfRangeError:
        raise
    except Exception:
        roots = {}
    finally:
        departures.reset(token)
    if found:
        raise DisagreementError(
            f"A function of this problem takes {found[0]}, which gives something else in plain Python on "
            "your data than on the bare array that a trace sees. Work it out beforehand; or, if the bare "
            "array is meant, pass `.to_numpy()`."
        )
    return roots


def _compare(
    name: str,
    root: Function,
    reference: Function | None,
    args: tuple[Leaves, ...],
    thorough: bool,
    large: list[str],
) -> None:
    """`large` names the arrays of integers that would lose their differences as floats."""
    found = _results(root, args, thorough)
    eps = _coarsest(root)
    has_integers = not all(map(is_inexact, jax.tree.leaves(args)))
    if has_integers or root.primitives & {"gather", "dynamic_slice"}:
        hazards = _Hazards(root, large)
        if _difference(found, _results(hazards.function, args, thorough, hazards), found, eps):
            raise DisagreementError(f"{name} {hazards.cause}")
    if reference is None:
        return
    expected = _results(reference, args, thorough)
    if not _difference(found, expected, found, eps):
        return
    nudged = jax.tree.map(lambda x: _nudged(x, eps) if is_inexact(x) else x, args)
    pair = _difference(found, expected, _results(root, nudged, thorough), eps)
    if pair:
        raise DisagreementError(
            f"{name} gives {pair[1]} in plain Python on your data, but {pair[0]} when JAX traces it. A trace "
            "cannot follow the `len` of a table (take that of a column), `isinstance(x, jax.Array)` for "
            "NumPy's arrays, the `dtype` of integers (scale them beforehand), a `try` that catches JAX's "
            "errors, or `np.random`. In float32, a Python number also keeps only seven digits."
        )


def _results(function: Function, args: tuple[Leaves, ...], thorough: bool, watch: Any = None) -> Leaves:
    """Those that decide the solution."""
    try:
        leaves = Program(function.closed, watch)(function.operands(*args), _MOST_OPERATIONS)
        out = jax.tree.unflatten(jax.tree.structure(function.output), leaves)
    except (NoRuleError, WorkLimitError):
        if not thorough:
            raise
        with eagerly():
            out = function.evaluate(*args)
    out = (out.value, out.residual) if isinstance(out, Evaluation) else out
    return [np.asarray(x, complex if x.dtype.kind == "c" else float) for x in jax.tree.leaves(out)]


def _difference(found: Leaves, expected: Leaves, nudged: Leaves, eps: float) -> tuple[str, str] | None:
    """The first two entries that differ by more than rounding explains, if there are any."""
    shapes = [x.shape for x in found]
    others = [x.shape for x in expected]
    if shapes != others:
        return f"the shapes {shapes}", f"the shapes {others}"
    for ours, theirs, near in zip(found, expected, nudged, strict=True):
        with np.errstate(all="ignore"):
            noise = _MARGIN * abs(near - ours) + eps**0.75 * abs(ours)
            allowed = np.max(noise, initial=0, where=np.isfinite(noise)) + np.finfo(np.float32).tiny * eps
            apart = ~np.isclose(ours, theirs, rtol=eps**0.5, atol=allowed, equal_nan=True)
        if apart.any():
            return f"{ours[apart][0]:.9g}", f"{theirs[apart][0]:.9g}"
    return None


def _coarsest(function: Function) -> float:
    """The largest `eps` of any type in a trace."""
    results = [x.aval for step in equations(function.closed) for x in step.outvars]
    likes = [*function.closed.in_avals, *results]
    types = {getattr(x, "dtype", bool) for x in likes if not getattr(x, "weak_type", False)}
    return max(float(jnp.finfo(x).eps) for x in types if jnp.issubdtype(x, jnp.inexact))


def _nudged(array: AnyArray, eps: float) -> np.ndarray:
    factors = 1 + _ROUNDINGS * eps * np.random.default_rng(1).uniform(-1, 1, array.shape)
    return np.asarray(np.asarray(array) * factors, array.dtype)


# Indices that clamp, and integers that wrap


_SPOILT = 0.7317  # what an index out of range reads
_SPOILT_INTEGER = 3  # what an overflow gives; being odd, it survives further products that wrap
_MODES = lax.GatherScatterMode

_OVERFLOW = (
    "computes with integers that overflow, or raises one to a negative power. Data stay integers where the "
    "function needs that, as for an index: pass a second copy of them as floats."
)


class _Hazards:
    """Finds where JAX quietly computes something else than Python would: indices clamp, and integers wrap.

    Much code does so on purpose, and discards the result. So the interpreter runs `function` under this
    `watch`, which spoils each such result, and only a change in the outputs counts.

    Args:
        root: The trace.
        large: The names of integers that would lose their differences as `float32`.

    Attributes:
        cause: What the function does, if its outputs have changed.
    """

    def __init__(self, root: Function, large: list[str]) -> None:
        self.function = copy.copy(root)
        self._large = large
        self.function.rewrite(lambda closed: rewritten(closed, _without_clamping))
        self.cause = f"uses an index that is out of range. {CLAMPING}"

    def __call__(self, operation: Callable[..., AnyArray], node: Any) -> Callable[..., AnyArray]:
        name = node.equation.primitive.name
        params = node.equation.params
        dtype: Any = getattr(node.equation.outvars[0].aval, "dtype", None) if node.equation.outvars else None

        def sliced(x: AnyArray, *starts: AnyArray) -> AnyArray:
            pairs = zip(starts, params["slice_sizes"], x.shape, strict=True)
            inside = all(0 <= start < length for start, size, length in pairs if size == 1)
            return operation(x, *starts) if inside else np.full(params["slice_sizes"], _SPOILT, dtype)

        def multiplied(x: AnyArray, y: AnyArray = None) -> AnyArray:
            result = operation(x) if y is None else operation(x, y)
            if name == "shift_right_logical":  # by which JAX walks through the bits of an exponent
                wrong = x < 0
            else:
                real = np.asarray(x, float)
                real = real ** params.get("y", 2) if y is None else real * y
                wrong = abs(real) > np.iinfo(result.dtype).max
            self.cause = _OVERFLOW if wrong.any() else self.cause
            return np.where(wrong, _SPOILT_INTEGER, result)[()]

        def converted(x: AnyArray) -> AnyArray:
            if x.dtype.kind in "iu":
                _check_float32(x, " or ".join(self._large))
            return operation(x)

        if name == "dynamic_slice" and jnp.issubdtype(dtype, jnp.inexact):
            return sliced
        if name in ("mul", "square", "integer_pow", "shift_right_logical") and dtype in (np.int32, np.int64):
            return multiplied
        if name == "convert_element_type" and dtype == np.float32 and self._large:
            return converted
        return operation


def _without_clamping(node: Any) -> Any:
    """A `change` for `rewritten`."""
    params = getattr(node, "params", {})
    if "fill_value" not in params or not jnp.issubdtype(node.outvars[0].aval.dtype, jnp.inexact):
        return node
    # Under `vmap`, a plain index becomes a clipped slice of length one.
    sizes = zip(params["slice_sizes"], node.invars[0].aval.shape, strict=True)
    mapped = all(size in (1, length) for size, length in sizes)
    mapped &= params["mode"] == _MODES.CLIP and not params["dimension_numbers"].collapsed_slice_dims
    if mapped or params["mode"] == _MODES.PROMISE_IN_BOUNDS:
        return node.replace(params=params | {"mode": _MODES.FILL_OR_DROP, "fill_value": _SPOILT})
    return node


# A problem keeps what it saw when it was built, so a new trace must find its globals as they were.


Digests = dict[str, str]  # by the names of the functions


def check_unchanged(
    old: Instance, new: Model, before: Mapping[str, Any], name: str, axes: list[Axes], changed: Set[str]
) -> None:
    """Trace the functions that a remake has not `changed` for the `old` shapes, and compare.

    Args:
        old: The instance that is being remade.
        new: What it has become.
        before: The old problem's arguments.
        name: Of its objective or residual among them.
        axes: The labels of its unknowns.
        changed: The arguments of the remake.
    """
    model = old.model
    kept = {x: root for x, root in model.traces.roots.items() if (name if x == "f" else x) not in changed}
    kept.pop("misfit", None)  # a part of "f"
    # An object that is passed in `p` again is meant to be read again, whatever has become of it.
    mutated = "p" in changed and any(x is y for x in model.p.mutables for y in new.p.mutables)
    if not kept or mutated:
        return
    with precision(model.x64), afresh():
        ties = model.ties
        if "tied" in kept:
            ties = Ties(before["tied"], model.unknowns, axes, old.inputs.u0, old.inputs.box)
        caller = Caller(
            given=before,
            name=name,
            unknowns=model.unknowns,
            p=model.p,
            state=model.state,
            real=model.real,
            ties=ties,
            types=model.types,
        )
        try:
            now = caller.traced(*model.traces.roots["f"].args)
        except Exception:  # as when a closed-over array has another length
            now = {}
    _refuse_changes(_digests(kept), _digests(now), name)


def stored_digests(model: Model) -> dict[str, Digests]:
    """For a pickle, under all else that a trace depends on, so that only like is compared with like."""
    return {f"{jax.__version__} {model.types}": _digests(model.traces.roots)}


def check_loaded(model: Model, stored: Mapping[str, Digests], name: str) -> None:
    for setting, digests in stored_digests(model).items():
        _refuse_changes(stored.get(setting, {}), digests, name)


def _refuse_changes(then: Digests, now: Digests, name: str) -> None:
    for root, digest in then.items():
        if digest != now.get(root):
            raise ValueError(
                f"{name if root == 'f' else root} must be traced again here, but no longer computes what it "
                "did when this problem was built: a global or a closed-over value has changed. Build a new "
                "problem, or pass such data in p."
            )


def _digests(roots: Roots) -> Digests:
    """Of the operations and their numbers. A key would also differ by the identities of callbacks."""

    def digest(root: Function) -> str:
        consts = freeze([x for x in root.consts if namespace(x) is np])
        return partial_digest((root.key, consts), with_settings=False)

    return {name: digest(root) for name, root in roots.items()}
