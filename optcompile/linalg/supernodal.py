"""The numerical sparse factorisation `A = L D L'`, its solves and its selected inverse, on a `Schedule`.

It is supernodal and right-looking. The panel of a front is `[A11 A12]`: the rows of its pivots, in their own
columns and in those of its boundary. A step takes a batch of panels, and updates those of their ancestors:

    A11 = L11 D1 L11',  D1 L21' = inv(L11) A12,  A22 -= L21 D1 L21'.

For each front it keeps the block `inv(L11)' [I, -L21']`, so that a step of a solve is one product.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.linalg import solve_triangular

from optcompile.linalg.products import batched_product
from optcompile.linalg.sparse_matrix import Index, add_at, as_index, take
from optcompile.linalg.symbolic import LAPACK_FROM, Schedule, Stage

_TINY = 16  # pivots, and nodes of the boundary


def factorize(schedule: Schedule, store: Array, definite: bool) -> tuple[list[Array], Array]:
    """The blocks of each stage, and the diagonal `D`, from the matrix's entries at their addresses.

    Unless it is to be `definite`, a pivot may have any sign.
    """

    def eliminate(
        stage: Stage, store: Array, step: Array, targets: Index
    ) -> tuple[Array, tuple[Array, Array]]:
        panels = read_step(store, stage.offset, step, (stage.batch, stage.pivots, stage.width))
        inverse, pivots, upper = _factorize_panels(panels, definite)
        multipliers = -upper / pivots[:, :, None]
        store = add_at(store, targets, _upper_triangles(multipliers, upper))
        block = jnp.concatenate([inverse.mT, batched_product(inverse, multipliers)], axis=2)
        return store, (block, pivots)

    blocks = []
    diagonal = []
    for stage, targets in zip(schedule.stages, schedule.updates, strict=True):
        store, (block, pivots) = scan_stage(eliminate, stage, store, targets)
        blocks.append(block)
        diagonal.append(pivots.ravel())
    return blocks, jnp.concatenate([*diagonal, jnp.ones(1, store.dtype)])


def _upper_triangles(left: Array, right: Array) -> Array:
    """Of `left' right` for each front, row after row. Those of a tiny front are computed without a gather."""
    batch, pivots, size = left.shape
    if 0 < size <= _TINY and pivots <= _TINY:
        return jnp.concatenate([(left[:, :, i, None] * right[:, :, i:]).sum(1) for i in range(size)], axis=1)
    row, column = np.triu_indices(size)
    return _take_from_each(batched_product(left, right).reshape(batch, -1), row * size + column)


def _factorize_panels(panels: Array, definite: bool) -> tuple[Array, Array, Array]:
    """`inv(L11)`, the pivots `D1` and `D1 L21'`, from the upper triangle of `[A11 A12]`."""
    size = panels.shape[1]
    identity = jnp.eye(size, dtype=panels.dtype)
    if size < LAPACK_FROM or not definite:
        square, upper = jnp.split(_gaussian_elimination(panels), [size], axis=2)
        return jnp.tril(square, -1) + identity, _nonzero(jnp.diagonal(square, axis1=1, axis2=2)), upper
    square, rest = jnp.split(panels, [size], axis=2)
    lower = lax.linalg.cholesky(square.mT, symmetrize_input=False)
    roots = jnp.diagonal(lower, axis1=1, axis2=2)
    sides = jnp.concatenate([jnp.broadcast_to(identity, square.shape), rest], axis=2)
    solved = lax.linalg.triangular_solve(lower, sides.mT, lower=True, transpose_a=True).mT * roots[:, :, None]
    return solved[:, :, :size], roots**2, solved[:, :, size:]


def _gaussian_elimination(panels: Array) -> Array:
    """The panels in upper triangular form. The columns that are cleared take those of `inv(L11)`."""
    _, size, width = panels.shape
    rows = jnp.arange(size)[:, None]
    columns = jnp.arange(width)

    def eliminate(j: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        # It applies the pivot row that the step before read, so that XLA can overwrite the panels.
        panels, multipliers, row = carry
        panels = jnp.where((rows >= j) & (columns == j - 1), 0, panels) - multipliers * row
        row = lax.dynamic_index_in_dim(panels, j, 1, allow_negative_indices=False)
        pivot = _nonzero(lax.dynamic_index_in_dim(row, j, 2, allow_negative_indices=False))
        multipliers = jnp.where(rows > j, row[:, :, :size].mT / pivot, 0)
        return panels, multipliers, jnp.where(columns == j, 1, row)

    start = panels, jnp.zeros_like(panels[:, :, :1]), jnp.zeros_like(panels[:, :1])
    return lax.fori_loop(0, size, eliminate, start)[0] if size > 1 else panels


def _nonzero(pivots: Array) -> Array:
    """Zero becomes a tiny negative number, so that an empty row changes no other and still fails."""
    return jnp.where(pivots == 0, -(float(np.finfo(pivots.dtype).tiny) ** 0.5), pivots)


def forward(schedule: Schedule, blocks: list[Array], vector: Array) -> Array:
    """`inv(L)` times a padded vector."""

    def substitute(
        stage: Stage, rest: Array, step: Array, block: Array, boundary: Index
    ) -> tuple[Array, Array]:
        product = (block * read_step(rest, stage.start, step, block.shape[:2])[:, :, None]).sum(1)
        solved, update = jnp.split(product, [stage.pivots], axis=1)
        return add_at(rest, boundary, update), solved

    parts = []
    for stage, block, boundary in zip(schedule.stages, blocks, schedule.boundaries, strict=True):
        vector, part = scan_stage(substitute, stage, vector, block, boundary)
        parts.append(part.ravel())
    return jnp.concatenate([*parts, jnp.zeros(1, vector.dtype)])


def backward(schedule: Schedule, blocks: list[Array], vector: Array) -> Array:
    """`inv(L')` times a padded vector."""

    def substitute(stage: Stage, x: Array, step: Array, block: Array, boundary: Index) -> tuple[Array, None]:
        known = jnp.concatenate(
            [read_step(vector, stage.start, step, block.shape[:2]), take(x, boundary)], axis=1
        )
        return write_step(x, stage.start, step, (block * known[:, None]).sum(2)), None

    x = jnp.zeros_like(vector)
    for stage, block, boundary in list(zip(schedule.stages, blocks, schedule.boundaries, strict=True))[::-1]:
        x, _ = scan_stage(substitute, stage, x, block, boundary, reverse=True)
    return x


def inverse_diagonal(schedule: Schedule, blocks: list[Array], middle: Array) -> Array:
    """The diagonal of `Z = inv(L') diag(middle) inv(L)`, by Takahashi, Fagan and Chin's recurrence (1973).

    From the root down, it finds the entries of `Z` where the factor has one. For a front's block `[B1 B2]`,

        Z12 = B2 Z22,  Z11 = B1 diag(middle) B1' + Z12 B2'.
    """

    def invert(stage: Stage, store: Array, step: Array, block: Array, sources: Index) -> tuple[Array, None]:
        in_triangle = np.zeros((stage.boundary, stage.boundary), np.int64)
        in_triangle[np.triu_indices(stage.boundary)] = np.arange(sources.shape[1])
        z22 = _take_from_each(take(store, sources), np.maximum(in_triangle, in_triangle.T))
        b1, b2 = jnp.split(block, [stage.pivots], axis=2)
        z12 = b2 @ z22
        z11 = (b1 * read_step(middle, stage.start, step, block.shape[:2])[:, None]) @ b1.mT + z12 @ b2.mT
        return write_step(store, stage.offset, step, jnp.concatenate([z11, z12], axis=2)), None

    store = jnp.zeros(schedule.entries + 1, middle.dtype)
    for stage, block, sources in list(zip(schedule.stages, blocks, schedule.updates, strict=True))[::-1]:
        store, _ = scan_stage(invert, stage, store, block, sources, reverse=True)
    return take(store, schedule.diagonal)


def scan_stage(
    body: Callable[..., tuple[Array, Any]], stage: Stage, carry: Array, *tables: Index, reverse: bool = False
) -> tuple[Array, Any]:
    """`lax.scan` of `body(stage, carry, step, *rows)`, with no loop for a single step."""
    body = functools.partial(body, stage)
    if stage.steps == 1:
        carry, results = body(carry, 0, *(x[0] for x in tables))
        return carry, jax.tree.map(lambda x: x[None], results)
    steps = jnp.arange(stage.steps, dtype=np.int32)
    return lax.scan(lambda carry, rows: body(carry, *rows), carry, (steps, *tables), reverse=reverse)


def read_step(vector: Array, start: int, step: Array, shape: tuple[int, ...]) -> Array:
    """A step's array, among those of that shape which lie end to end from `start`."""
    size = math.prod(shape)
    flat = lax.dynamic_slice(vector, (start + step * size,), (size,), allow_negative_indices=False)
    return flat.reshape(shape)


def write_step(vector: Array, start: int, step: Array, part: Array) -> Array:
    """`part` must not depend on what it replaces: jaxlib 0.10 overwrites that while a fused sum reads it."""
    place = start + step * part.size
    return lax.dynamic_update_slice(vector, part.ravel(), (place,), allow_negative_indices=False)


def _take_from_each(rows: Array, places: np.ndarray) -> Array:
    return jax.vmap(take, (0, None))(rows, as_index(places))


# Dense rows


class LowRank(NamedTuple):
    """The inverse of `D + Q Q'`. Dense rows `W` would fill `L`, so they enter here, as `Q = inv(L) W'`.

    The formula of Sherman, Morrison and Woodbury, with `R = inv(D)` and `C C' = I + Q' R Q`, is

        inv(D + Q Q') = R - R Q inv(C C') Q' R.

    It divides by every pivot, but where only the dense rows make the matrix definite, some pivots are tiny or
    negative. No more of them than `Q` has columns can be. So that many are delayed, the rest are eliminated
    by the formula, and the Schur complement of the delayed ones is factorised.
    """

    reciprocals: Array  # the diagonal of `R`, with zeros for the delayed pivots
    rows: Array  # `inv(C) Q'`
    delayed: Array  # their positions
    inverse_root: Array  # `inv(C)`
    schur_inverse_root: Array  # the inverse Cholesky factor of the Schur complement

    def solve(self, vector: Array) -> Array:
        coupling = self.rows[:, self.delayed]
        reduced = self.rows @ (self.reciprocals * vector)
        half_solved = self.schur_inverse_root @ (vector[self.delayed] - reduced @ coupling)
        x_delayed = half_solved @ self.schur_inverse_root
        reduced += coupling @ x_delayed
        x = (self.reciprocals * (vector - reduced @ self.rows)).at[self.delayed].set(x_delayed)
        # That difference cancels for large weights, which magnify its error along `Q`. This takes it out.
        error = self.rows @ x - self.inverse_root @ (reduced @ self.inverse_root)
        return x - self.reciprocals * (error @ self.rows)

    def terms(self) -> tuple[Array, Array]:
        """`U` and `V`, for which the inverse is `R - U'U + V'V`."""
        u = self.rows * self.reciprocals
        v = (-self.rows[:, self.delayed].T @ u).at[np.arange(self.delayed.size), self.delayed].set(1)
        return u, self.schur_inverse_root @ v


def low_rank(pivots: Array, rows: Array, diagonal: Array) -> tuple[LowRank, Array]:
    """The inverse for `rows = Q'`, and each pivot of the sum over its size before any cancellation.

    `diagonal` is that of the sparse matrix, which gave the `pivots`.
    """

    def delay_greatest(leverage: Array, _: None) -> tuple[Array, Array]:
        greatest = lax.argmax(leverage, 0, np.int32)
        return leverage.at[greatest].set(-1), greatest

    leverage = jnp.where(pivots > 0, (rows**2).sum(0) / pivots, np.inf)
    leverage, delayed = lax.scan(delay_greatest, leverage, length=len(rows))
    reciprocals = jnp.where(leverage < 0, 0, 1 / pivots)
    identity = jnp.eye(len(rows), dtype=rows.dtype)

    def inverse_cholesky(matrix: Array) -> Array:
        return solve_triangular(lax.linalg.cholesky(matrix, symmetrize_input=False), identity, lower=True)

    inverse_root = inverse_cholesky(identity + (rows * reciprocals) @ rows.T)
    rows = inverse_root @ rows
    added = rows[:, delayed].T @ rows[:, delayed]
    schur_inverse_root = inverse_cholesky(added + identity * pivots[delayed])
    sizes = jnp.maximum(jnp.abs(diagonal), jnp.abs(pivots)).at[delayed].add(jnp.diagonal(added))
    ratios = pivots.at[delayed].set(jnp.diagonal(schur_inverse_root) ** -2) / sizes
    return LowRank(reciprocals, rows, delayed, inverse_root, schur_inverse_root), ratios
