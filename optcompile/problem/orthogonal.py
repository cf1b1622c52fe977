"""Orthogonal distance regression: residuals for points that have errors in `x` too.

Each point is moved to its *foot*, the nearest point of the curve. With the shift `d` in units of `sigma_x`,

    minimise |e(d)|^2 + |d|^2,     where e(d) = (model(u, x + sigma_x d) - y) / sigma,

and the residual is the signed root of that minimum. Boggs, Byrd and Schnabel (1987) make each shift an
unknown of the fit. Here it is eliminated at every evaluation, by Newton's method on all points side by side,
so a solver sees only the user's unknowns. The minimum is the same. For real data `J'J` is the Schur
complement of theirs, so the errors are the same too; for complex data they agree to first order in the
noise.

The search is in `feet.py`. This module lays out its arrays: the points of all data sets are one vector, and
`d` has a row for each variable.
"""

import functools
import itertools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from optcompile.base.arrays import AnyArray, Leaves, PyTree
from optcompile.base.ordering import order_like
from optcompile.problem.feet import Curve


def axis_of_variables(own: tuple[int, ...], points: tuple[int, ...]) -> int | None:
    """For an array with a row or a column for each variable, the axis that runs over those."""
    if own[1:] == points and own != points:
        return 0
    return -1 if own[:-1] == points and own != points else None


class Variables(NamedTuple):
    """The `x` of one data set, with its standard deviations."""

    x: PyTree
    sigma_x: PyTree
    y: AnyArray

    @property
    def variable_count(self) -> int:
        return sum(x.size for x in jax.tree.leaves(self.sigma_x)) // self.y.size

    def moved(self, shifts: Array) -> PyTree:
        """`x` after the shifts."""
        rows = iter(jnp.unstack(shifts))

        def move(sigma: AnyArray | None, x: PyTree) -> PyTree:
            if sigma is None:
                return x
            own = [row.reshape(self.y.shape) for row in itertools.islice(rows, sigma.size // self.y.size)]
            return jnp.asarray(x) + sigma * jnp.stack(own, self._axis(sigma)).reshape(sigma.shape)

        x = jax.tree.map(move, self.sigma_x, self.x, is_leaf=_is_none)
        order_like(x, self.x)
        return x

    def as_shifts(self, fn: Callable[..., Array], other: PyTree, number: int) -> Array:
        """`fn(x, other)` in units of `sigma_x`, with a row for each variable, and zeros up to this number."""

        def rows(sigma: AnyArray | None, x: PyTree, other: PyTree) -> Array | None:
            if sigma is None:
                return None
            shifts = fn(jnp.asarray(x), other) / jnp.where(sigma > 0, sigma, np.inf)
            return jnp.moveaxis(shifts, self._axis(sigma), 0).reshape(-1, self.y.size)

        found = jax.tree.leaves(jax.tree.map(rows, self.sigma_x, self.x, other, is_leaf=_is_none))
        return jnp.concatenate([*found, jnp.zeros((number - self.variable_count, self.y.size), np.float32)])

    def _axis(self, sigma: AnyArray) -> int:
        return axis_of_variables(sigma.shape, self.y.shape) or 0


def _is_none(node: PyTree) -> bool:
    return node is None


Misfits = Callable[[list[PyTree]], Leaves]  # the vertical residuals of each set, for an `x` of each


def distances(misfits: Misfits, sets: list[Variables]) -> Leaves:
    """The residuals of each set."""
    origin = _no_shifts(sets)

    def as_shifts(fn: Callable[..., Array], others: list[PyTree]) -> Array:
        rows = [own.as_shifts(fn, x, len(origin)) for own, x in zip(sets, others, strict=True)]
        return lax.stop_gradient(jnp.concatenate(rows, axis=1).astype(origin.dtype))

    def reached(shifts: Array) -> Array:
        return jnp.where(resolution > 0, as_shifts(lambda x, moved: moved - x, _moved(sets, shifts)), shifts)

    resolution = as_shifts(lambda x, _: np.finfo(origin.dtype).eps * x * jnp.sign(x), [x.x for x in sets])
    misfit = jax.jit(functools.partial(_shifted_misfit, misfits, sets))  # so that the model is traced once
    found = Curve(misfit=misfit, reached=reached, resolution=resolution).distances()
    pairs = zip(_by_set(found, sets), sets, strict=True)
    return [(r if x.y.dtype.kind == "c" else r.real).reshape(x.y.shape) for r, x in pairs]


def is_coupled(misfits: Misfits, sets: list[Variables]) -> Array:
    """Whether the model at some point depends on the `x` of another.

    Half of the points are moved by NaN, which shows in whatever reads them, even where its slope is zero.
    """
    origin = _no_shifts(sets)
    places = np.arange(origin.shape[1])
    halves = np.array([places % 2 == 0, places < len(places) // 2])
    moved = np.concatenate([[places < 0], halves, ~halves])

    def has_nan_slope(flags: Array) -> Array:
        direction = jnp.where(flags, np.nan, origin)
        return jnp.isnan(jax.jvp(lambda x: _shifted_misfit(misfits, sets, x), (origin,), (direction,))[1])

    found = jax.vmap(has_nan_slope)(jnp.asarray(moved))
    return (found & ~moved & ~found[0]).any()


def _no_shifts(sets: list[Variables]) -> Array:
    real = jnp.result_type(*jax.tree.leaves([x.sigma_x for x in sets]))
    return jnp.zeros((max(x.variable_count for x in sets), sum(x.y.size for x in sets)), real)


def _by_set(array: Array, sets: list[Variables]) -> Leaves:
    return jnp.split(array, list(itertools.accumulate(x.y.size for x in sets[:-1])), axis=-1)


def _moved(sets: list[Variables], shifts: Array) -> list[PyTree]:
    return list(map(Variables.moved, sets, _by_set(shifts, sets)))


def _shifted_misfit(misfits: Misfits, sets: list[Variables], shifts: Array) -> Array:
    return jnp.concatenate([e.reshape(-1) for e in misfits(_moved(sets, shifts))])
