"""The smooth problem that stands for one with kinks (Boyd and Vandenberghe, 2004, section 4.1.3).

Where a problem rises with a term `max(a, b, ...)`, it has the same minima with a new unknown `t` in the place
of that term, and the constraints `t >= a`, `t >= b`, and so on. The magnitude of an unknown needs bounds
alone: with `u = positive - negative`, and neither part below zero, it becomes their sum.

So the smooth problem's unknowns are `[positive, negative, t]`, and its constraints are the user's followed by
those of `t`. The data decide which terms the problem rises with. So each term has a flag, `rewritten`, which
is data of the smooth problem. Where it is zero, the term is left as written and its unknown is held at zero.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from optcompile.base.arrays import (
    AnyArray,
    Leaves,
    PyTree,
    cast,
    flatten_real,
    namespace,
    real_size,
    unflatten_real,
)
from optcompile.problem.kinks import Kinks, Substitute
from optcompile.problem.tracing import Data, Evaluation, Function, Roots

_ROUNDINGS = 8  # units in the last place of the largest weight


class Terms(NamedTuple):
    """At one point. The first three have an entry for each term."""

    values: Array
    sizes: Array  # the mean magnitude of the terms of its kink; NaN if that is curved
    weights: Array  # positive if the problem rises with the term, and negative if it falls
    leaders: Leaves  # for each kink, which pieces are maxima


class Layout(NamedTuple):
    """Of the smooth problem's arrays."""

    size: int  # the user's real unknowns
    split: int  # how many of them have a negative part: all or none
    terms: int  # new unknowns, those parts included
    pieces: int  # new constraints
    real: str  # their type

    def data(self, data: Data, rewritten: AnyArray) -> Data:
        return Data(p=[*jax.tree.leaves(data), rewritten.astype(self.real)], scale=None, masks=[])

    def unknowns(self, z: Array) -> Array:
        """The user's, from the smooth problem's."""
        return z[: self.size] - z[self.size : 2 * self.size] if self.split else z[: self.size]

    def extended(self, x: AnyArray, t: AnyArray, rewritten: AnyArray) -> AnyArray:
        """The smooth problem's unknowns, given the user's and a value for each term."""
        xp = namespace(x, t, rewritten)
        t = xp.where(rewritten, t, 0)
        if not self.split:
            return xp.concatenate([x, t])
        negative = xp.where(rewritten[: self.size], xp.maximum(-x, 0), 0)
        positive = xp.where(rewritten[: self.size], xp.maximum(x, 0), x)
        return xp.concatenate([positive, negative, t[self.size :]])

    def box(self, given: Sequence[AnyArray], rewritten: AnyArray) -> tuple[AnyArray, AnyArray]:
        """The smooth problem's bounds. Within them, `positive - negative` is within any that are `given`."""
        lower, upper = given or (np.full(self.size, end, self.real) for end in (-np.inf, np.inf))
        infinity = np.full(self.terms, np.inf, self.real)
        ends = self.extended(lower, -infinity, rewritten), self.extended(upper, infinity, rewritten)
        xp = namespace(*ends)
        return xp.minimum(*ends), xp.maximum(*ends)


class Rewriting:
    """The kinks of the problem with these functions, and the functions that follow from them."""

    def __init__(self, value: Function, constraints: Function | None, real: np.dtype) -> None:
        like, data, state = value.args
        self.real = real
        size = sum(map(real_size, like))
        self._constrained = constraints is not None

        def both(*args: Any) -> tuple[Array, Array, Evaluation]:
            value, *cons, x, data, state = args
            at = unflatten_real(x, like), data, state
            out = value(*at)
            return out.value, cons[0](*at) if cons else jnp.zeros(0, real), out

        args = jax.ShapeDtypeStruct((size,), real), data, state
        self.function = Function(both, args, [value] if constraints is None else [value, constraints])
        place = len(self.function.operands())
        varying = [index == place for index in range(len(self.function.closed.in_avals))]
        self.kinks = Kinks(self.function.closed, varying, counted=2, unknowns=place)
        self.layout = Layout(
            size=size,
            split=size * self.kinks.of_unknowns,
            terms=sum(self.kinks.sizes),
            pieces=self.kinks.pieces,
            real=real.name,
        )

    def _evaluate(self, bound: Any, x: Array, data: Data, state: Leaves, substitute: Substitute) -> PyTree:
        """`bound` is `self.function` with its constants, as a `Function` gives its bases."""
        (consts,) = bound.args
        shared = consts[len(consts) - len(self.function.operands()) :]
        results = self.kinks.evaluate([*shared, *jax.tree.leaves((x, data, state))], substitute)
        return jax.tree.unflatten(jax.tree.structure(self.function.output), results)

    def _by_kink(self, vector: Array) -> Any:
        return iter(jnp.split(vector, list(itertools.accumulate(self.kinks.sizes[:-1]))))

    def roots(self) -> Roots:
        """The smooth problem's. Its `p` is the leaves of the user's `Data`, and then `rewritten`."""
        layout = self.layout
        _, data, state = self.function.args
        data_leaves, data_tree = jax.tree.flatten(data)

        def evaluated(bound: Any, u: Leaves, p: Leaves, state: Leaves) -> tuple[Evaluation, Leaves]:
            (z,) = u
            positive, new = jnp.split(z, [layout.size])
            unknowns = self._by_kink(new)
            flags = self._by_kink(p[-1])
            rows: list[Array] = []
            is_split = itertools.chain([layout.split], itertools.repeat(0))

            def substitute(pieces: Array, maxima: Array) -> Array:
                t = next(unknowns)
                flag = next(flags)
                if next(is_split):
                    t = positive + t
                else:
                    is_needed = (flag != 0) & (pieces != -np.inf)
                    rows.append(jnp.where(is_needed, t - pieces, 1).ravel())
                return flag * t + (1 - flag) * maxima

            data = jax.tree.unflatten(data_tree, p[:-1])
            _, constraints, out = self._evaluate(bound, layout.unknowns(z), data, state, substitute)
            return out, [constraints, *rows]

        vectors = [
            jax.ShapeDtypeStruct((size,), self.real) for size in (layout.size + layout.terms, layout.terms)
        ]
        args = vectors[:1], [*data_leaves, vectors[1]], state
        roots = {"f": Function(lambda *x: evaluated(*x)[0], args, [self.function])}
        if self._constrained or layout.pieces:
            roots["cons"] = Function(lambda *x: jnp.concatenate(evaluated(*x)[1]), args, [self.function])
        return roots

    def terms_at(
        self,
        gradient_of: Callable[..., Any],
        bound: Any,
        u: Leaves,
        data: Data,
        state: Leaves,
        signs: Array,
        share: Array,
    ) -> Terms:
        """The weights are slopes of the objective plus `signs` times the constraints.

        A piece that is not the maximum here may be so at the solution. So this `share` of each term's slope
        is spread over all its pieces.
        """

        def total(offsets: Leaves) -> tuple[Array, Any]:
            by_kink = self._by_kink(offsets[0])
            curved = iter(self.kinks.curved)
            seen = []

            def substitute(pieces: Array, maxima: Array) -> Array:
                size = np.nan if next(curved) else _finite(lax.abs(maxima)).mean()
                seen.append((maxima, jnp.full_like(maxima, size), pieces == maxima))
                blend = cast((1 - share) * maxima + share * _finite(pieces).mean(0), maxima.dtype)
                change = blend - lax.stop_gradient(blend) + cast(next(by_kink), maxima.dtype)
                return lax.stop_gradient(maxima) + change

            value, constraints, _ = self._evaluate(bound, flatten_real(u, self.real), data, state, substitute)
            return value + signs @ constraints, list(zip(*seen, strict=True))

        (weights,), (values, sizes, leaders) = gradient_of(total, [jnp.zeros(self.layout.terms, self.real)])
        joined = functools.partial(flatten_real, dtype=self.real)
        # A term that cancels, as the maximum that is taken off before a softmax, is left with rounding.
        rounding = _ROUNDINGS * np.finfo(self.real).eps * _finite(lax.abs(weights)).max()
        weights = jnp.where(lax.abs(weights) <= rounding, 0, weights)
        return Terms(values=joined(values), sizes=joined(sizes), weights=weights, leaders=list(leaders))


def _finite(x: Array) -> Array:
    return jnp.where(lax.is_finite(x), x, 0)
