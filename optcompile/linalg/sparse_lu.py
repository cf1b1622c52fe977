"""Solve with a square sparse matrix itself, by a block LU factorisation on the `Schedule` of `A + A'`.

That of `A'A` has separators twice as wide, and so about eight times the arithmetic. A front is

    [A11 A12]
    [A21    ]       and it updates its ancestors by  A22 -= A21 inv(A11) A12.

The store has two halves with the layout of `supernodal.py`, for the upper triangles of `A` and of `A'`. Rows
are exchanged only within large fronts, so a solve may be inexact or fail: its caller must check the residual.
"""

import functools
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from scipy.sparse import csr_array
from scipy.sparse.csgraph import maximum_bipartite_matching

from optcompile.linalg import symbolic
from optcompile.linalg.products import batched_product
from optcompile.linalg.sparse_matrix import Index, add_at, as_index, boolean_matrix, row_numbers, take
from optcompile.linalg.structure import Linear
from optcompile.linalg.supernodal import read_step, scan_stage, write_step
from optcompile.linalg.symbolic import LAPACK_FROM, Stage

_STAGE_SHARE = 0.05  # as in `symbolic.py`, but padding costs twice as much here


class _Fronts(NamedTuple):
    inverse: Array  # of `A11`
    solved: Array  # `inv(A11) A12`


class SparseLU:
    """The analysis of one square pattern.

    Attributes:
        is_regular: Whether each row can be paired with a column of its own. If not, nothing else is set.
    """

    def __init__(self, marks: csr_array) -> None:
        # The pairs become the diagonal. The user's own is likelier than another to hold large entries.
        size = marks.shape[0]
        paired = np.arange(size) if marks.diagonal().all() else maximum_bipartite_matching(marks, "column")
        self.is_regular = bool((paired >= 0).all())
        if not self.is_regular:
            return
        rows = paired[row_numbers(marks.indptr)]
        graph = boolean_matrix(rows, marks.indices, marks.shape)
        tree = symbolic.nested_dissection(graph + graph.T)
        self.schedule = schedule = symbolic.quickest_schedule(tree, _STAGE_SHARE)
        self._row_at = as_index(np.append(np.argsort(paired), size)[schedule.nodes])
        self._positions = as_index(schedule.positions)
        self._padding = (schedule.nodes[:-1] == size).astype(np.float32)

        self._entries = self._addresses(schedule.positions[rows], schedule.positions[marks.indices])
        self._updates = [self._addresses(x[..., None, 0], x[..., None, :, 0]) for x in schedule.boundaries]

    def _addresses(self, row: np.ndarray, column: np.ndarray) -> np.ndarray:
        row, column = np.broadcast_arrays(row, column)
        return as_index(self.schedule.addresses(row, column) + (row > column) * (self.schedule.entries + 1))

    def inverse(self, entries: Array) -> Linear:
        """The function that solves with the matrix of these entries."""
        schedule = self.schedule
        store = jnp.zeros(2 * (schedule.entries + 1), entries.dtype)
        store = add_at(store, schedule.diagonal, jnp.asarray(self._padding, entries.dtype))
        store = add_at(store, self._entries, entries)
        eliminated = []
        for stage, targets in zip(schedule.stages, self._updates, strict=True):
            store, fronts = scan_stage(_eliminate, stage, store, targets)
            eliminated.append(fronts)
        return functools.partial(self._solve, store, eliminated)

    def _solve(self, store: Array, eliminated: list[_Fronts], vector: Array) -> Array:
        """Forwards `y1 = inv(A11) b1` and `b2 -= A21 y1`; then backwards `x1 = y1 - inv(A11) A12 x2`."""

        def forward(
            stage: Stage, b: Array, step: Array, inverse: Array, boundary: Index
        ) -> tuple[Array, Array]:
            a21 = _panels(store, stage, step, transposed=True)[:, :, stage.pivots :]
            y = (inverse * read_step(b, stage.start, step, inverse.shape[:2])[:, None]).sum(2)
            return add_at(b, boundary, -(a21 * y[:, :, None]).sum(1)), y

        def backward(
            stage: Stage, x: Array, step: Array, y: Array, solved: Array, boundary: Index
        ) -> tuple[Array, None]:
            return write_step(x, stage.start, step, y - (solved * take(x, boundary)[:, None]).sum(2)), None

        b = take(jnp.pad(vector, (0, 1)), self._row_at)
        halfway = []
        for stage, fronts, boundary in zip(
            self.schedule.stages, eliminated, self.schedule.boundaries, strict=True
        ):
            b, y = scan_stage(forward, stage, b, fronts.inverse, boundary)
            halfway.append((stage, y, fronts.solved, boundary))
        x = jnp.zeros_like(b)
        for stage, *tables in reversed(halfway):
            x, _ = scan_stage(backward, stage, x, *tables, reverse=True)
        return take(x, self._positions)


def _panels(store: Array, stage: Stage, step: Array, transposed: bool) -> Array:
    """`[A11 A12]` of each front in a step, or that of the transpose."""
    start = stage.offset + transposed * (len(store) // 2)
    return read_step(store, start, step, (stage.batch, stage.pivots, stage.width))


def _eliminate(stage: Stage, store: Array, step: Array, targets: Index) -> tuple[Array, _Fronts]:
    size = stage.pivots
    upper = _panels(store, stage, step, transposed=False)
    lower = _panels(store, stage, step, transposed=True)
    a11 = jnp.where(np.tri(size, k=-1, dtype=bool), lower[:, :, :size].mT, upper[:, :, :size])
    inverse = jnp.linalg.inv(a11) if size >= LAPACK_FROM else _gauss_jordan(a11)
    solved = batched_product(inverse.mT, upper[:, :, size:])
    update = batched_product(-lower[:, :, size:], solved)
    return add_at(store, targets, update), _Fronts(inverse=inverse, solved=solved)


def _gauss_jordan(matrices: Array) -> Array:
    """Their inverses, without pivoting. They lie along the last axis meanwhile, which XLA vectorises."""
    size = matrices.shape[1]
    rows = jnp.arange(size)[:, None, None]
    columns = jnp.arange(size)[:, None]

    def eliminate(j: Array, a: Array) -> Array:
        row = lax.dynamic_index_in_dim(a, j, 0, allow_negative_indices=False)
        column = lax.dynamic_index_in_dim(a, j, 1, allow_negative_indices=False)
        row = jnp.where(columns == j, 1, row) / lax.dynamic_index_in_dim(
            row, j, 1, allow_negative_indices=False
        )
        return jnp.where(rows == j, row, jnp.where(columns == j, 0, a) - column * row)

    return jnp.moveaxis(lax.fori_loop(0, size, eliminate, jnp.moveaxis(matrices, 0, 2)), 2, 0)
