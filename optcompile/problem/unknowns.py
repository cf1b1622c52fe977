"""The unknowns: how the leaves of `u0` become a program's arrays, and ties between them."""

import contextlib
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from optcompile.base.arrays import (
    AnyArray,
    Leaves,
    PyTree,
    flatten_real,
    real_mask,
    spec,
    unflatten_real,
)
from optcompile.base.context import is_tracer, precision, x64_enabled
from optcompile.problem.conversion import Axes, as_arrays
from optcompile.problem.names import Names, Selection
from optcompile.problem.operands import Template
from optcompile.problem.tracing import Box, Function, call_user, evaluated

# Up to this many unknowns, one operation on a vector beats one for each leaf, despite the copying.
FLATTEN_UP_TO = 1 << 16
_FEW_LEAVES = 16  # up to which their number adds under a tenth to the time of compiling


@dataclasses.dataclass(frozen=True, eq=False)
class Raveling:
    """How the leaves of `u0` become a program's arrays: as they are, or as one vector if they are many.

    Every operation that is repeated for each leaf is compiled for each. So only the user's function sees the
    leaves of a vector, and bounds, gradients and results go as that vector too.

    Attributes:
        likes: The shapes and types of the leaves.
        joined: Whether they become one vector.
    """

    template: Template
    likes: tuple[jax.ShapeDtypeStruct, ...]
    joined: bool

    @classmethod
    def of(cls, template: Template, leaves: Leaves) -> "Raveling":
        joined = (
            len(leaves) > _FEW_LEAVES
            and {str(x.dtype) for x in leaves} in ({"float32"}, {"float64"})
            and sum(x.size for x in leaves) <= FLATTEN_UP_TO
            and not any(map(_is_sharded, leaves))
        )
        return cls(template, tuple(map(spec, leaves)), joined)

    @classmethod
    def of_vector(cls, like: AnyArray) -> "Raveling":
        return cls.of(*Template.split(spec(like), lambda _: True))

    @functools.cached_property
    def dtypes(self) -> list[np.dtype]:
        return [x.dtype for x in self.likes]

    @functools.cached_property
    def _runs(self) -> list[tuple[tuple[int, ...], int]]:
        """The shapes of the leaves, with how many in a row have each. JAX unstacks those in one operation."""
        return [(shape, len(list(run))) for shape, run in itertools.groupby(x.shape for x in self.likes)]

    @property
    def tree(self) -> PyTree:
        """`u0`, with the shape and type of each array in its place."""
        return self.template.only(self.likes)

    def same_as(self, other: "Raveling") -> bool:
        alike = self.likes == other.likes and self.joined == other.joined
        return alike and self.template.same_as(other.template)

    def join(self, leaves: Iterable[AnyArray]) -> Leaves:
        """The arrays for these leaves. If some have leading axes, so does the vector."""
        if not self.joined:
            return list(leaves)

        def join(xp: Any, leaves: Leaves) -> Leaves:
            pairs = zip(leaves, self.likes, strict=True)
            rows = [x.reshape(*x.shape[: x.ndim - like.ndim], like.size) for x, like in pairs]
            if leading := max((x.shape[:-1] for x in rows), key=len):
                rows = [xp.broadcast_to(x, leading + x.shape[-1:]) for x in rows]
            return [xp.concatenate(rows, axis=-1)]

        return _without_compiling(join, list(leaves))

    def split(self, arrays: Iterable[AnyArray]) -> Leaves:
        """The inverse of `join`."""
        if not self.joined:
            return list(arrays)

        def split(xp: Any, arrays: Leaves) -> Leaves:
            (vector,) = arrays
            leaves: Leaves = []
            leading = vector.shape[:-1]
            sizes = [count * math.prod(shape) for shape, count in self._runs]
            pieces = xp.split(vector, list(itertools.accumulate(sizes[:-1])), axis=-1)
            for piece, (shape, count) in zip(pieces, self._runs, strict=True):
                rows = xp.moveaxis(piece.reshape(*leading, count, *shape), len(leading), 0)
                leaves += [rows[row, ...] for row in range(count)] if xp is np else jnp.unstack(rows)
            return leaves

        return _without_compiling(split, list(arrays))

    def fill(self, arrays: Iterable[AnyArray]) -> PyTree:
        """The unknowns as the user's functions take them."""
        return self.template.fill(self.split(arrays))

    def unflatten(self, arrays: Iterable[AnyArray]) -> PyTree:
        """The same, with `None` for every leaf that is no array."""
        return self.template.only(self.split(arrays))


def _is_sharded(array: AnyArray) -> bool:
    if is_tracer(array):
        return any(jax.typeof(array).sharding.spec)
    return isinstance(array, jax.Array) and array.sharding.num_devices > 1


def _without_compiling(fn: Callable[[Any, Leaves], Leaves], arrays: Leaves) -> Leaves:
    """`fn(np, arrays)`, with the results where the arrays were; or `fn(jnp, arrays)` if they cannot move."""
    on_device = [x for x in arrays if isinstance(x, jax.Array)]
    if not on_device:
        return fn(np, arrays)
    if any(is_tracer(x) or _is_sharded(x) for x in on_device):
        return fn(jnp, arrays)
    where = next((x.sharding for x in on_device if x.committed), None)
    with jax.core.eval_context(), precision(True):
        return jax.device_put(fn(np, list(map(np.asarray, arrays))), where)


# Ties


class _Tie(NamedTuple):
    name: str
    place: Selection
    fn: Callable[[PyTree], PyTree]


class Ties:
    """The argument `tied`, traced. Make it under the problem's precision.

    A solver holds tied unknowns like fixed ones. Their values are put in on the way to the user's functions,
    and again on the way to a solution.

    Attributes:
        flags: Which entries are tied, in each array of a program.
        places: The same, as indices of real unknowns.
        box: The bounds, within which the tied values are kept.
    """

    def __init__(
        self, tied: Mapping[str, Any], unknowns: Raveling, axes: Sequence[Axes], u0: Leaves, box: Box | None
    ) -> None:
        self.unknowns = unknowns
        self.box = box
        self._x64 = x64_enabled()
        names = Names(unknowns.tree, axes)
        flags = [np.zeros(x.shape, bool) for x in unknowns.likes]
        ties = []
        for name, fn in tied.items():
            places = names.select(name)
            if not places:
                raise ValueError(f"tied names {name!r}, which is not in u0; {names.hint(name)}.")
            if len(singles := names.select(name, singly=True)) > 1:
                places = self._without_source(fn, name, singles) or places
            ties += [_Tie(name, place, fn) for place in places]
        for name, place, _ in ties:
            for leaf in place.leaves:
                if flags[leaf][place.index].any():
                    raise ValueError(f"tied names {name!r} twice, in whole or in part; give it one tie.")
                flags[leaf][place.index] = True
        self.flags = unknowns.join(flags)
        self.places = np.flatnonzero(real_mask(self.flags, u0, np))
        ties = self._ordered(ties, unknowns.split(u0))

        def complete(u: Leaves) -> Leaves:
            return unknowns.join(functools.reduce(self._applied, ties, unknowns.split(u)))

        self._function = Function(complete, (list(map(spec, u0)),))

    def __call__(self, u: Leaves) -> Leaves:
        """The arrays of one fit, with the tied values put in."""
        return self._function(self._function.consts, u)

    def values(self, u: Leaves, real: np.dtype) -> jax.Array:
        return flatten_real(self(u), real)[self.places]

    def pulled_back(self, u: Leaves, rows: jax.Array) -> jax.Array:
        """From derivatives by all real unknowns, one in each row, to those by the ones that are not tied."""

        def complete(x: jax.Array) -> jax.Array:
            return flatten_real(self(unflatten_real(x, u)), rows.dtype)

        pull = jax.vjp(complete, flatten_real(u, rows.dtype))[1]
        return jax.vmap(pull, 1, 1)(rows)[0]

    def completed(self, u: Leaves) -> Leaves:
        """As a call, for results: they may have leading axes, and NumPy's stay NumPy's."""
        fn: Callable[[Leaves], Leaves] = self
        axes = u[0].ndim - self.flags[0].ndim
        for _ in range(axes):
            fn = jax.vmap(fn)
        if any(map(is_tracer, (*u, *self._function.consts))):
            return fn(u)
        if not (axes or any(isinstance(x, jax.Array) for x in u)):
            fn = self._function.evaluate
        with jax.core.eval_context(), precision(self._x64):
            pairs = zip(fn(u), u, strict=True)
            return [jnp.asarray(new) if isinstance(old, jax.Array) else np.array(new) for new, old in pairs]

    def unflatten(self, u: Leaves) -> PyTree:
        return self.unknowns.unflatten(self.completed(list(u)))

    def _evaluated(self, tie: _Tie, leaves: Leaves) -> Leaves:
        label = f"tied[{tie.name!r}]"
        likes = [self.unknowns.likes[leaf] for leaf in tie.place.leaves]
        try:
            values = jax.tree.leaves(as_arrays(call_user(label, tie.fn, self.unknowns.template.fill(leaves))))
        except KeyError as error:
            raise ValueError(f"{label} reads {error}, but its argument is shaped like u0.") from error
        shapes = [x.shape[len(tie.place.index) :] for x in likes]
        fitting = all(x.shape in ((), shape) for x, shape in zip(values, shapes, strict=False))
        if len(values) != len(shapes) or not fitting:
            raise ValueError(f"{label} must return the shapes {shapes}, not {[x.shape for x in values]}.")
        values = list(map(jnp.broadcast_to, values, shapes))
        return [x.astype(like.dtype) for x, like in zip(values, likes, strict=True)]

    def copies(self, places: np.ndarray) -> np.ndarray:
        """Some among these real unknowns that the ties make equal, if there are any."""
        if any(map(is_tracer, jax.tree.leaves((self._function.consts, self.box)))):
            return places[:0]

        def values(seed: int) -> np.ndarray:
            point = self.unknowns.join(self._generic_point(seed))
            point = point if self.box is None else list(map(_within, point, *self.box))
            with jax.ensure_compile_time_eval():
                return flatten_real(list(map(np.asarray, self._function.evaluate(point))), float, np)[places]

        first, second = map(values, range(2))
        varies = first != second  # or else bounds hold it
        _, groups, counts = np.unique(
            (first + 1j * second)[varies], return_inverse=True, return_counts=True, equal_nan=False
        )
        repeated = groups[(counts[groups] > 1) & np.isin(places[varies], self.places)]
        return places[varies][groups == repeated[0]] if repeated.size else places[:0]

    def _generic_point(self, seed: int = 0) -> Leaves:
        generator = np.random.default_rng(seed)
        return [generator.uniform(0.5, 1, x.shape).astype(x.dtype) for x in self.unknowns.likes]

    def _without_source(
        self, fn: Callable[[PyTree], PyTree], name: str, places: list[Selection]
    ) -> list[Selection]:
        """If a tie copies one of the unknowns that its name matches, the others; or else none."""
        point = self._generic_point()
        values: Leaves = []
        with jax.ensure_compile_time_eval(), contextlib.suppress(ValueError):  # it may be for a whole array
            values = evaluated(functools.partial(self._evaluated, _Tie(name, places[0], fn)), point)

        def is_source(place: Selection) -> bool:
            own = [point[leaf][place.index] for leaf in place.leaves]
            return (
                len(own) == len(values)
                and not any(map(is_tracer, values))
                and all(map(np.array_equal, own, values))
            )

        others = [place for place in places if not is_source(place)]
        return others if len(others) < len(places) else []

    def _applied(self, leaves: Leaves, tie: _Tie) -> Leaves:
        values = self._evaluated(tie, leaves)
        if self.box is not None:
            lows, highs = (self.unknowns.split(side) for side in self.box)
            values = [
                _clipped(x, lows[at][tie.place.index], highs[at][tie.place.index])
                for at, x in zip(tie.place.leaves, values, strict=True)
            ]
        return _with_values(leaves, tie.place, values)

    def _ordered(self, ties: list[_Tie], start: Leaves) -> list[_Tie]:
        """So that each comes after those that it reads, which shows when they are made NaN.

        A tie may be NaN at the start in any case, as a ratio of zeros is, so another point is tried too.
        """
        other = self._generic_point()
        points = [other] if any(map(is_tracer, start)) else [start, other]

        def gaps(tie: _Tie, leaves: Leaves) -> int:
            with contextlib.suppress(jax.errors.TracerArrayConversionError):  # it closes over a traced value
                values = evaluated(functools.partial(self._evaluated, tie), leaves)
                return sum(int(np.isnan(np.asarray(x)).sum()) for x in values)
            return 0

        def ready_among(pending: list[_Tie]) -> list[_Tie]:
            ready = pending
            for point in points:
                blank = list(map(np.array, point))
                for tie in pending:
                    for leaf in tie.place.leaves:
                        blank[leaf][tie.place.index] = np.nan
                ready = [tie for tie in ready if gaps(tie, blank) <= gaps(tie, point)]
            return ready

        done: list[_Tie] = []
        with jax.ensure_compile_time_eval():
            while ties:
                ready = ready_among(ties)
                if not ready:
                    raise ValueError(
                        f"In tied, {' and '.join({repr(x.name): 0 for x in ties})} cannot be computed, since "
                        "a tie reads its own result. Write each in terms of unknowns that are free."
                    )
                done += ready
                ties = [tie for tie in ties if tie not in ready]
        return done


def _clipped(x: jax.Array, low: AnyArray, high: AnyArray) -> jax.Array:
    unbounded = isinstance(low, np.ndarray | np.generic) and np.isinf(np.array([low, high])).all()
    if unbounded or x.dtype.kind == "c":
        return x
    return jnp.where(x < low, low, jnp.where(x > high, high, x))


def _within(x: np.ndarray, low: AnyArray, high: AnyArray) -> np.ndarray:
    """A number between a half and one, moved into the bounds."""
    if x.dtype.kind == "c":
        return x
    low, high = map(np.asarray, (low, high))
    inside = np.where(np.isfinite(high), high - x * np.minimum(high - low, 1), np.maximum(low, 0) + x)
    return inside.astype(x.dtype)


def _with_values(leaves: Leaves, place: Selection, values: Leaves) -> Leaves:
    leaves = list(leaves)
    for leaf, value in zip(place.leaves, values, strict=True):
        whole = leaves[leaf]
        leaves[leaf] = whole.at[place.index].set(value) if place.index else jnp.full_like(whole, value)
    return leaves
