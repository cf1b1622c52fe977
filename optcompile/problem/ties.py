"""Unknowns that are computed from the others.

A solver holds them like fixed ones. Their values are put in on the way to the user's functions, and again on
the way to a solution.
"""

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from optcompile.base.arrays import AnyArray, Leaves, PyTree, flatten_real, real_mask, spec, unflatten_real
from optcompile.base.context import is_tracer, precision, x64_enabled
from optcompile.problem.inputs import as_arrays
from optcompile.problem.labels import Axes
from optcompile.problem.names import Names, Selection
from optcompile.problem.template import Raveling
from optcompile.problem.tracing import Function, call_user, evaluated


class _Tie(NamedTuple):
    name: str
    place: Selection
    fn: Callable[[PyTree], PyTree]


class Ties:
    """The argument `tied`, traced. Make it under the problem's precision.

    Attributes:
        flags: Which entries are tied, in each array of a program.
        places: The same, as indices of real unknowns.
        box: The bounds, within which the tied values are kept.
    """

    def __init__(
        self, tied: Mapping[str, Any], unknowns: Raveling, axes: Sequence[Axes], u0: Leaves, box: Any
    ) -> None:
        self.unknowns, self.box, self._x64 = unknowns, box, x64_enabled()
        names, flags, ties = Names(unknowns.tree, axes), [np.zeros(x.shape, bool) for x in unknowns.likes], []
        for name, fn in tied.items():
            if (place := names.find(name)) is None:
                raise ValueError(f"tied names {name!r}, which is not in u0; {names.hint(name)}.")
            for leaf in place.leaves:
                if flags[leaf][place.index].any():
                    raise ValueError(f"tied names {name!r} twice, in whole or in part; give it one tie.")
                flags[leaf][place.index] = True
            ties.append(_Tie(name, place, fn))
        self.flags = unknowns.join(flags)
        self.places = np.flatnonzero(real_mask(self.flags, u0, np))
        ties = self._ordered(ties, unknowns.split(u0))

        def complete(u: Leaves) -> Leaves:
            return unknowns.join(functools.reduce(self._applied, ties, unknowns.split(u)))

        self._function = Function(complete, (list(map(spec, u0)),))

    def __call__(self, u: Leaves) -> Leaves:
        """The arrays of one fit, with the tied values put in."""
        return self._function(self._function.consts, u)

    def values(self, u: Leaves, real: np.dtype) -> AnyArray:
        return flatten_real(self(u), real)[self.places]

    def pulled_back(self, u: Leaves, rows: AnyArray) -> AnyArray:
        """From derivatives by all real unknowns, one in each row, to those by the ones that are not tied."""

        def complete(x: AnyArray) -> AnyArray:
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
        label, likes = f"tied[{tie.name!r}]", [self.unknowns.likes[leaf] for leaf in tie.place.leaves]
        try:
            values = jax.tree.leaves(as_arrays(call_user(label, tie.fn, self.unknowns.template.fill(leaves))))
        except KeyError as error:
            raise ValueError(f"{label} reads {error}, but its argument is shaped like u0.") from error
        shapes = [x.shape[len(tie.place.index) :] for x in likes]
        if len(values) != len(shapes) or any(
            x.shape not in ((), y) for x, y in zip(values, shapes, strict=True)
        ):
            raise ValueError(f"{label} must return the shapes {shapes}, not {[x.shape for x in values]}.")
        return [
            jnp.broadcast_to(x, y).astype(like.dtype)
            for x, y, like in zip(values, shapes, likes, strict=True)
        ]

    def _applied(self, leaves: Leaves, tie: _Tie) -> Leaves:
        values, index = self._evaluated(tie, leaves), tie.place.index
        if self.box is not None:
            lows, highs = (self.unknowns.split(side) for side in self.box)
            values = [
                _clipped(x, lows[at][index], highs[at][index])
                for at, x in zip(tie.place.leaves, values, strict=True)
            ]
        return _with(leaves, tie.place, values)

    def _ordered(self, ties: list[_Tie], start: Leaves) -> list[_Tie]:
        """So that each comes after those that it reads, which shows when they are made NaN.

        A tie may be NaN at the start in any case, as a ratio of zeros is, so another point is tried too.
        """
        generator = np.random.default_rng(0)
        other = [generator.uniform(0.5, 1, x.shape).astype(x.dtype) for x in start]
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
                if not (ready := ready_among(ties)):
                    raise ValueError(
                        f"In tied, {' and '.join(repr(tie.name) for tie in ties)} cannot be computed, since "
                        "a tie reads its own result. Write each in terms of unknowns that are free."
                    )
                done, ties = done + ready, [tie for tie in ties if tie not in ready]
        return done


def _clipped(x: AnyArray, low: AnyArray, high: AnyArray) -> AnyArray:
    if x.dtype.kind == "c" or (
        isinstance(low, np.ndarray | np.generic) and np.isinf(np.array([low, high])).all()
    ):
        return x
    return jnp.where(x < low, low, jnp.where(x > high, high, x))


def _with(leaves: Leaves, place: Selection, values: Leaves) -> Leaves:
    leaves = list(leaves)
    for leaf, value in zip(place.leaves, values, strict=True):
        whole = leaves[leaf]
        leaves[leaf] = whole.at[place.index].set(value) if place.index else jnp.full_like(whole, value)
    return leaves
