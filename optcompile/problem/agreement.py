"""Check that a trace computes what its function does in plain Python, on the user's own objects.

The plain call runs within a second trace, so that only what reaches `jax.numpy` is recorded. The interpreter
then runs both, and nothing is compiled.
"""

import contextlib
import dataclasses
import itertools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from optcompile.base.arrays import AnyArray, Leaves, PyTree, is_inexact, leaf_names
from optcompile.base.context import is_tracer
from optcompile.base.ordering import map_in_order, order_like
from optcompile.base.trees import nodes_of
from optcompile.interpreter import NoRuleError, Program, WorkLimitError
from optcompile.problem.afresh import eagerly
from optcompile.problem.blackbox import calls_in
from optcompile.problem.calls import Caller, first_batch
from optcompile.problem.conversion import is_list_of_numbers
from optcompile.problem.data import with_first_batches
from optcompile.problem.fingerprint import equations
from optcompile.problem.hazards import Hazards
from optcompile.problem.operands import Roots, narrowing_loss
from optcompile.problem.stand_ins import departures, is_labelled, stand_in, standing_for, unwrapped
from optcompile.problem.tracing import Evaluation, Function, OutOfRangeError

# A problem beyond one of these is checked only if its data have labels, or integers that floats cannot hold.
_MOST_NUMBERS = 1 << 20
_MOST_EQUATIONS = 2000
_MOST_WORK = 10_000  # operations of the interpreter, at about a microsecond each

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

    def _call(self, *args: Any) -> Any:
        with eagerly() if self.verbatim else contextlib.nullcontext(), np.errstate(all="ignore"):
            return map_in_order(lambda x: np.asarray(x) if is_labelled(x) else x, super()._call(*args))


def _if_numpy(value: AnyArray, tracer: AnyArray) -> AnyArray:
    return tracer if isinstance(value, jax.Array) else value


def check_agreement(caller: Caller, roots: Roots, own: PyTree, box: tuple[Leaves, Leaves] | None) -> None:
    """Refuse traces that differ from their functions near the start. `own` is `p` as the user has it."""
    assert caller.start is not None
    likes, consts = roots["f"].args, [root.consts for root in roots.values()]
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

    args = _shifted(u, box), p, state
    known = [x if isinstance(x, jax.Array) else moved for x, moved in zip(u, args[0], strict=True)], p
    plain = _PlainCaller(**vars(caller), known=known, own=own)
    references = _plain_traces(plain, likes)
    if for_scipy and (thorough or list in map(type, given)):
        references |= _plain_traces(dataclasses.replace(plain, verbatim=True), likes)
    for name, root in roots.items():
        if name not in ("tied", "hessp") and not _has_effects(root):
            label = caller.name if name == "f" else name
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
    found, eps = _results(root, args, thorough), _coarsest(root)
    has_integers = not all(map(is_inexact, jax.tree.leaves(args)))
    if has_integers or root.primitives & {"gather", "dynamic_slice"}:
        hazards = Hazards(root, large)
        if _difference(found, _results(hazards.function, args, thorough, hazards), found, eps):
            raise DisagreementError(f"{name} {hazards.cause}")
    if reference is None:
        return
    expected = _results(reference, args, thorough)
    if not _difference(found, expected, found, eps):
        return
    nudged = jax.tree.map(lambda x: _nudged(x, eps) if is_inexact(x) else x, args)
    if pair := _difference(found, expected, _results(root, nudged, thorough), eps):
        raise DisagreementError(
            f"{name} gives {pair[1]} in plain Python on your data, but {pair[0]} when JAX traces it. A trace "
            "cannot follow the `len` of a table (take that of a column), `isinstance(x, jax.Array)` for "
            "NumPy's arrays, the `dtype` of integers (scale them beforehand), a `try` that catches JAX's "
            "errors, or `np.random`. In float32, a Python number also keeps only seven digits."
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


def _nudged(array: AnyArray, eps: float) -> AnyArray:
    factors = 1 + _ROUNDINGS * eps * np.random.default_rng(1).uniform(-1, 1, array.shape)
    return np.asarray(np.asarray(array) * factors, array.dtype)
