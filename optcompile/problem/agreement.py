"""Check that a trace computes what its function does in plain Python, on the user's own objects.

The plain call runs within a second trace, so that only what reaches `jax.numpy` is recorded. The interpreter
then runs both, and nothing is compiled.
"""

import contextlib
import copy
import dataclasses
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optcompile.base.arrays import Array, Leaves, PyTree, is_inexact, leaf_names, namespace
from optcompile.base.ordering import map_in_order, order_like
from optcompile.base.trees import nodes_of
from optcompile.interpreter import NoRuleError, Program, WorkLimitError
from optcompile.problem.afresh import afresh, checking_indices, eagerly
from optcompile.problem.calls import Caller
from optcompile.problem.conversion import is_list_of_numbers
from optcompile.problem.fingerprint import equations
from optcompile.problem.jaxprs import rewritten
from optcompile.problem.operands import Roots, narrowing_loss
from optcompile.problem.stand_ins import is_labelled, stand_in, standing_for, unwrapped
from optcompile.problem.tracing import CLAMPING, Evaluation, Function, OutOfRangeError

# A problem beyond one of these is checked only if its data have labels, or integers that floats cannot hold.
_MOST_NUMBERS = 1 << 20
_MOST_EQUATIONS = 2000
_MOST_WORK = 10_000  # operations of the interpreter, at about a microsecond each

_SHIFT = 0.01  # of the start, where zeros and ones would hide terms
_ROUNDINGS = 64  # by which the inputs are moved, to see what rounding can do to a result
_MARGIN = 8  # times the effect of that
_OUT_OF_RANGE = 0.7317  # what an index out of range reads, so that it shows unless the function discards it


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

    def _call(self, *args: Any) -> Any:
        with eagerly() if self.verbatim else contextlib.nullcontext(), np.errstate(all="ignore"):
            return map_in_order(lambda x: np.asarray(x) if is_labelled(x) else x, super()._call(*args))


def _if_numpy(value: Array, tracer: Array) -> Array:
    return tracer if isinstance(value, jax.Array) else value


def check_agreement(caller: Caller, roots: Roots, own: PyTree, box: tuple[Leaves, Leaves] | None) -> None:
    """Refuse traces that differ from their functions near the start. `own` is `p` as the user has it."""
    u, p, state = caller.first_arguments(roots["f"].args)
    arrays = jax.tree.leaves((u, p, state, box, [root.consts for root in roots.values()]))
    if namespace(*arrays) is not np or any(map(_has_effects, roots.values())):
        return
    if any(isinstance(x, jax.Array) and x.is_deleted() for x in arrays):  # a run has been given `u0` to keep
        return
    given = jax.tree.leaves(own, is_list_of_numbers)
    names = leaf_names({"p": caller.p.only(p)})
    large = [
        name for name, x in zip(names, p, strict=True) if not is_inexact(x) and narrowing_loss(x, caller.real)
    ]
    thorough = bool(large) or any(map(is_labelled, given))
    if not thorough and (sum(x.size for x in arrays) > _MOST_NUMBERS or any(map(_is_long, roots.values()))):
        return
    args = _shifted(u, box), p, state
    known = [x if isinstance(x, jax.Array) else moved for x, moved in zip(u, args[0], strict=True)], p
    callers = [_PlainCaller(**vars(dataclasses.replace(caller, anew=False)), known=known, own=own)]
    # A trace that ignores the unknowns may have caught an error that only eager JAX would not raise.
    if nodes_of(own, Arguments) and (thorough or list in map(type, given) or not any(roots["f"].reads[0])):
        callers.insert(0, dataclasses.replace(callers[0], verbatim=True))

    def check() -> None:
        references = _first_traced(callers, roots["f"].args)
        for name in references.keys() - {"tied", "hessp"}:
            label = caller.name if name == "f" else name
            with contextlib.suppress(NoRuleError, WorkLimitError):
                _compare(label, roots[name], references[name], args, thorough, large)

    # With JAX's earlier traces the plain call is several times quicker. But one of those may be what differs.
    with contextlib.suppress(DisagreementError), checking_indices():
        return check()
    with afresh():
        return check()


def _has_effects(function: Function) -> bool:
    return bool(function.closed.effects) or any("callback" in name for name in function.primitives)


def _is_long(function: Function) -> bool:
    return any(itertools.islice(equations(function.closed), _MOST_EQUATIONS, None))


def _shifted(u: Leaves, box: tuple[Leaves, Leaves] | None) -> Leaves:
    generator, moved = np.random.default_rng(0), []
    for place, leaf in enumerate(u):
        x = np.asarray(leaf)
        size = np.where(x == 0, 1, np.minimum(abs(x), 1))
        x = np.asarray(x + _SHIFT * size * generator.uniform(0.5, 1, x.shape), x.dtype)
        if box is not None and x.dtype.kind != "c":
            x = np.asarray(np.clip(x, *(np.asarray(side[place]) for side in box)), x.dtype)
        moved.append(x)
    return moved


def _first_traced(callers: list[_PlainCaller], likes: tuple[Leaves, ...]) -> Roots:
    """A function that takes only JAX's arrays has no plain result, and so none to differ from."""
    for caller in callers:
        try:
            return caller.traced(*likes)
        except OutOfRangeError:
            raise
        except Exception:
            continue
    return {}


def _compare(
    name: str, root: Function, reference: Function, args: tuple[Leaves, ...], thorough: bool, large: list[str]
) -> None:
    """`large` names the arrays of integers that would lose their differences as floats."""

    def difference(function: Function, watch: Any = None) -> tuple[str, str] | None:
        found = _results(function, args, thorough, watch)
        if _difference(found, expected, found, eps) is None:
            return None
        nudged = jax.tree.map(lambda x: _nudged(x, eps) if is_inexact(x) else x, args)
        return _difference(found, expected, _results(function, nudged, thorough), eps)

    eps, expected = _coarsest(root), _results(reference, args, thorough)
    strict = copy.copy(root)
    if "gather" in root.primitives:
        strict.rewrite(lambda closed: rewritten(closed, _without_clamping))
    if difference(strict, _conversions(" or ".join(large)) if large else None) is None:
        return
    if (pair := difference(root)) is None:
        raise OutOfRangeError(f"{name} uses an index that is out of range. {CLAMPING}")
    raise DisagreementError(
        f"{name} gives {pair[1]} in plain Python on your data, but {pair[0]} when JAX traces it. A trace "
        "sees bare arrays: pass a Series or a column `.to_numpy()` if that is what you mean, and work "
        "out its labelled entries, its `.std()` or the `len` of a table beforehand. Nor can a trace follow "
        "`isinstance`, a `try` that catches JAX's errors, `np.random`, or integers that overflow."
    )


def _results(function: Function, args: tuple[Leaves, ...], thorough: bool, watch: Any = None) -> Leaves:
    """Those that decide the solution."""
    try:
        leaves = Program(function.closed, watch)(function.operands(*args), _MOST_WORK)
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
    if (shapes := [x.shape for x in found]) != (others := [x.shape for x in expected]):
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
    likes = [
        *function.closed.in_avals,
        *(x.aval for step in equations(function.closed) for x in step.outvars),
    ]
    types = {getattr(x, "dtype", bool) for x in likes if not getattr(x, "weak_type", False)}
    return max(float(jnp.finfo(x).eps) for x in types if jnp.issubdtype(x, jnp.inexact))


def _nudged(array: Array, eps: float) -> Array:
    factors = 1 + _ROUNDINGS * eps * np.random.default_rng(1).uniform(-1, 1, array.shape)
    return np.asarray(np.asarray(array) * factors, array.dtype)


def _without_clamping(node: Any) -> Any:
    """A `change` for `rewritten`."""
    params = getattr(node, "params", {})
    if "fill_value" not in params or params["mode"] != lax.GatherScatterMode.PROMISE_IN_BOUNDS:
        return node
    if not jnp.issubdtype(node.outvars[0].aval.dtype, jnp.inexact):
        return node
    return node.replace(
        params=params | {"mode": lax.GatherScatterMode.FILL_OR_DROP, "fill_value": _OUT_OF_RANGE}
    )


def _conversions(name: str) -> Callable[..., Any]:
    """A `watch` for the interpreter, which refuses integers that lose their differences as floats."""

    def watch(operation: Callable[..., Any], node: Any) -> Callable[..., Any]:
        def checked(value: Array) -> Array:
            if not is_inexact(value) and (loss := narrowing_loss(value, np.dtype(np.float32))):
                raise ValueError(f"{name} {loss}")
            return operation(value)

        converts = node.equation.primitive.name == "convert_element_type"
        return checked if converts and node.equation.params["new_dtype"] == np.float32 else operation

    return watch
