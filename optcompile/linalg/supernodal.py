"""The sparse factorisation `L D L'`, its solves and its selected inverse, on a `Schedule`.

It is supernodal and right-looking: a step factorises the panels of a batch of fronts, and subtracts their
updates from the panels of their ancestors. For each front it keeps the transpose of `[I; -L21] inv(L11)`, so
that a step of a solve is one product.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optcompile.base.arrays import AnyArray
from optcompile.linalg.dense import batched_product
from optcompile.linalg.indexing import add_at, as_index, take
from optcompile.linalg.schedule import Schedule, Stage

_LAPACK_FROM = 17  # pivots in a front


def factorized(schedule: Schedule, store: AnyArray, definite: bool) -> tuple[list[AnyArray], AnyArray]:
    """The blocks of each stage, and the diagonal `D`, from the matrix's entries at their addresses.

    Unless it is to be `definite`, a pivot may have any sign.
    """
    blocks, pivots = [], []
    for stage, offset, updates in zip(schedule.stages, schedule.offsets, schedule.updates, strict=False):

        def step(
            store: AnyArray, index: AnyArray, to: AnyArray, stage: Stage = stage, offset: int = offset
        ) -> Any:
            panels = _read(store, offset, index, _panels(stage))
            inverse, pivots, upper = _eliminated(panels, definite)
            multipliers = -upper / pivots[:, :, None]
            row, column = np.triu_indices(stage.boundary)
            update = batched_product(multipliers, upper).reshape(stage.batch, -1)
            store = add_at(store, to, _take_each(update, as_index(row * stage.boundary + column)))
            block = jnp.concatenate([inverse.mT, batched_product(inverse, multipliers)], axis=2)
            return store, (block, pivots)

        store, (block, diagonal) = _steps(step, store, updates)
        blocks.append(block)
        pivots.append(diagonal.ravel())
    return blocks, jnp.concatenate([*pivots, jnp.ones(1, store.dtype)])


def forward(schedule: Schedule, blocks: list[AnyArray], vector: AnyArray) -> AnyArray:
    """`inv(L)` times a padded vector."""

    def step(
        start: int, rest: AnyArray, index: AnyArray, block: AnyArray, to: AnyArray
    ) -> tuple[AnyArray, AnyArray]:
        found = (block * _read(rest, start, index, block.shape[:2])[:, :, None]).sum(1)
        own, beyond = jnp.split(found, [block.shape[1]], axis=1)
        return add_at(rest, to, beyond), own

    parts = []
    for start, *tables in zip(schedule.starts, blocks, schedule.boundaries, strict=False):
        vector, part = _steps(functools.partial(step, start), vector, *tables)
        parts.append(part.ravel())
    return jnp.concatenate([*parts, jnp.zeros(1, vector.dtype)])


def backward(schedule: Schedule, blocks: list[AnyArray], vector: AnyArray) -> AnyArray:
    """`inv(L')` times a padded vector."""

    def step(
        start: int, x: AnyArray, index: AnyArray, block: AnyArray, boundary: AnyArray
    ) -> tuple[AnyArray, None]:
        known = jnp.concatenate([_read(vector, start, index, block.shape[:2]), take(x, boundary)], axis=1)
        return _write(x, start, index, (block * known[:, None]).sum(2)), None

    x = jnp.zeros_like(vector)
    for start, *tables in reversed(list(zip(schedule.starts, blocks, schedule.boundaries, strict=False))):
        x = _steps(functools.partial(step, start), x, *tables, reverse=True)[0]
    return x


def inverse_diagonal(schedule: Schedule, blocks: list[AnyArray], middle: AnyArray) -> AnyArray:
    """That of `inv(L') diag(middle) inv(L)`, by the recurrence of Takahashi, Fagan and Chin (1973).

    From the root down, it finds those entries of the product where the factor has one.
    """
    store = jnp.zeros(schedule.entries + 1, middle.dtype)
    stages = zip(schedule.stages, schedule.starts, schedule.offsets, blocks, schedule.updates, strict=False)
    for stage, start, offset, *tables in reversed(list(stages)):

        def step(
            store: AnyArray,
            index: AnyArray,
            block: AnyArray,
            known: AnyArray,
            at: Any = (stage, start, offset),
        ) -> Any:
            stage, start, offset = at
            places = np.zeros((stage.boundary,) * 2, np.int64)
            places[np.triu_indices(stage.boundary)] = np.arange(known.shape[1])
            outer = _take_each(take(store, known), as_index(np.maximum(places, places.T)))
            inner, across = jnp.split(block, [stage.pivots], axis=2)
            right = across @ outer
            left = (inner * _read(middle, start, index, block.shape[:2])[:, None]) @ inner.mT
            panels = jnp.concatenate([left + right @ across.mT, right], axis=2)
            return _write(store, offset, index, panels), None

        store = _steps(step, store, *tables, reverse=True)[0]
    return take(store, schedule.diagonal)


def _eliminated(panels: AnyArray, definite: bool) -> tuple[AnyArray, AnyArray, AnyArray]:
    """`inv(L11)`, the pivots and `D L21'`, from the upper triangle of `[A11 A12]`."""
    size = panels.shape[1]
    identity = jnp.eye(size, dtype=panels.dtype)
    if size < _LAPACK_FROM or not definite:
        square, upper = jnp.split(_gaussian(panels), [size], axis=2)
        return jnp.tril(square, -1) + identity, _nonzero(jnp.diagonal(square, axis1=1, axis2=2)), upper
    square, rest = jnp.split(panels, [size], axis=2)
    lower = lax.linalg.cholesky(square.mT, symmetrize_input=False)
    roots = jnp.diagonal(lower, axis1=1, axis2=2)
    sides = jnp.concatenate([jnp.broadcast_to(identity, square.shape), rest], axis=2)
    solved = lax.linalg.triangular_solve(lower, sides.mT, lower=True, transpose_a=True).mT * roots[:, :, None]
    return solved[:, :, :size], roots**2, solved[:, :, size:]


def _gaussian(panels: AnyArray) -> AnyArray:
    """After Gaussian elimination. The columns that it clears take those of `inv(L11)`."""
    _, size, width = panels.shape
    rows, columns = jnp.arange(size)[:, None], jnp.arange(width)

    def step(
        index: AnyArray, carry: tuple[AnyArray, AnyArray, AnyArray]
    ) -> tuple[AnyArray, AnyArray, AnyArray]:
        # It applies the pivot row that the step before read, so that XLA can overwrite the panels.
        panels, multipliers, row = carry
        panels = jnp.where((rows >= index) & (columns == index - 1), 0, panels) - multipliers * row
        row = lax.dynamic_index_in_dim(panels, index, 1, allow_negative_indices=False)
        pivot = _nonzero(lax.dynamic_index_in_dim(row, index, 2, allow_negative_indices=False))
        multipliers = jnp.where(rows > index, row[:, :, :size].mT / pivot, 0)
        return panels, multipliers, jnp.where(columns == index, 1, row)

    start = panels, jnp.zeros_like(panels[:, :, :1]), jnp.zeros_like(panels[:, :1])
    return lax.fori_loop(0, size, step, start)[0] if size > 1 else panels


def _nonzero(pivots: AnyArray) -> AnyArray:
    """Zero becomes a tiny negative number, so that an empty row changes no other and still fails."""
    return jnp.where(pivots == 0, -(float(np.finfo(pivots.dtype).tiny) ** 0.5), pivots)


def _take_each(rows: AnyArray, index: AnyArray) -> AnyArray:
    return jax.vmap(take, (0, None))(rows, index)


def _panels(stage: Stage) -> tuple[int, int, int]:
    return stage.batch, stage.pivots, stage.pivots + stage.boundary


def _read(vector: AnyArray, start: int, index: AnyArray, shape: tuple[int, ...]) -> AnyArray:
    """One of the arrays of that shape which lie in a row from `start`."""
    size = int(np.prod(shape))
    return lax.dynamic_slice(vector, (start + index * size,), (size,), allow_negative_indices=False).reshape(
        shape
    )


def _write(vector: AnyArray, start: int, index: AnyArray, part: AnyArray) -> AnyArray:
    """`part` must not depend on what it replaces: jaxlib 0.10 overwrites that while a fused sum reads it."""
    place = start + index * part.size
    return lax.dynamic_update_slice(vector, part.ravel(), (place,), allow_negative_indices=False)


def _steps(step: Callable[..., Any], carry: AnyArray, *tables: AnyArray, reverse: bool = False) -> Any:
    """`lax.scan` of `step(carry, index, *rows)`, with no loop for a single step."""
    if len(tables[0]) == 1:
        carry, results = step(carry, 0, *(x[0] for x in tables))
        return carry, jax.tree.map(lambda x: x[None], results)
    indices = jnp.arange(len(tables[0]), dtype=np.int32)
    return lax.scan(lambda carry, rows: step(carry, *rows), carry, (indices, *tables), reverse=reverse)
