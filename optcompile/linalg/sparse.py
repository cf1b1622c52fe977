"""The `Structure` that keeps only a pattern's entries.

`analysed` plans the factorisation on the host, by `symbolic`. Within a trace, `Sparse.factorize` adds the
entries of `H + diag(diagonal) + J' diag(weights) J` into the factor's store, and `supernodal` eliminates.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.sparse import csr_array

from optcompile.base.hints import computed_once
from optcompile.linalg import supernodal, symbolic
from optcompile.linalg.products import batched_product
from optcompile.linalg.sparse_lu import SparseLU
from optcompile.linalg.sparse_matrix import (
    Pattern,
    SparseMatrix,
    add_at,
    as_index,
    assemble,
    column_graph,
    equal_rows,
    take,
)
from optcompile.linalg.structure import Linear, Matrix, Structure
from optcompile.linalg.supernodal import LowRank
from optcompile.linalg.symbolic import MULTIPLICATION_TIME, ceil_divide, ranks, starts_of

_CACHED_STRUCTURES = 4
_DENSE_ROW = 48  # entries; a front of this size costs about what the correction for a dense row does
_MOVE_TIME = 3  # nanoseconds for each number that a sparse assembly moves
_SCATTER_COST = 4  # of adding a number to the factor's store, in multiplications
_MOST_PADDING = 2  # times the products that the rows need, which padding to one width may cost
_FEW_PRODUCTS = 4_000  # cost less than a second shape of block
_MOST_ADDRESSES = np.iinfo(np.int32).max


def analysed(jacobian: csr_array, hessian: csr_array | None = None, unless_dense: bool = False) -> Any:
    """The `Sparse` for these patterns; or None if `unless_dense`, and a dense factorisation is as quick."""
    hessian_pattern = None if hessian is None else Pattern(_canonical(hessian + hessian.T), symmetric=True)
    structure = _cached_structure(Pattern(_canonical(jacobian), symmetric=False), hessian_pattern)
    return None if unless_dense and not structure.quicker_than_dense else structure


def _canonical(matrix: csr_array) -> csr_array:
    marks = csr_array(matrix, dtype=bool, copy=True)
    marks.sum_duplicates()
    marks.eliminate_zeros()
    return marks


class Sparse(Structure):
    """Its index arrays are built when a trace first needs them, so `numbers` can be read before that.

    Attributes:
        patterns: The boolean matrices that were analysed.
    """

    sparse = True

    def __init__(self, jacobian: Pattern, hessian: Pattern | None) -> None:
        self._jacobian = jacobian
        self._hessian = hessian
        given = [jacobian] if hessian is None else [jacobian, hessian]
        self.patterns = tuple(x.marks for x in given)
        self.key = tuple(x.key for x in given)
        rows, columns = map(int, jacobian.shape)
        self.shape = rows, columns

        self._is_dense_row = _dense_rows(jacobian.marks)
        self._row_blocks = _in_row_blocks(jacobian.marks, ~self._is_dense_row)
        sparse_rows = jacobian.marks[~self._is_dense_row]
        graph = column_graph(sparse_rows) if hessian is None else column_graph(sparse_rows) + hessian.marks
        self.schedule = symbolic.quickest_schedule(symbolic.nested_dissection(graph))

        moved = sum(x.numbers for x in self._row_blocks)
        moved += 4 * int(self._is_dense_row.sum()) * self.schedule.length
        in_assembly = sum((x.products + int(x.wide.sum())) * sum(x.shape) + 4 * x.marks.nnz for x in given)
        self.numbers = int(self.schedule.numbers + moved + in_assembly)
        gram_time = MULTIPLICATION_TIME * (np.diff(sparse_rows.indptr).astype(float) ** 2).sum()
        dense_time = symbolic.front_time(columns, 0) + MULTIPLICATION_TIME * rows * columns**2
        self.quicker_than_dense = self.schedule.time + _MOVE_TIME * moved + gram_time < dense_time

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sparse) and self.key == other.key

    def __hash__(self) -> int:
        return hash(self.key)

    def __reduce__(self) -> tuple[Any, ...]:
        return analysed, self.patterns

    def jacobian(self, forward: Linear, backward: Linear, like: Array) -> tuple[SparseMatrix, Array]:
        return assemble(self._jacobian, forward, backward, like)

    def hessian(self, product: Linear, like: Array) -> tuple[SparseMatrix, Array]:
        assert self._hessian is not None, "This structure was analysed without a Hessian."
        return assemble(self._hessian, product, product, like)

    def factorize(
        self, jacobian: Matrix, weights: Array, diagonal: Array, hessian: Matrix | None = None
    ) -> "SparseFactor":
        schedule = self.schedule
        if schedule.entries > _MOST_ADDRESSES:
            raise ValueError(
                f"The sparse factor would have {schedule.entries:,} entries, which is too many to index. Use "
                "a solver that factorises nothing, such as LBFGS or AugmentedLagrangian."
            )
        dtype = jacobian.entries.dtype
        entries = jnp.pad(jacobian.entries, (0, 1))  # the padding of the tables refers to these zeros
        weights = jnp.pad(weights.astype(dtype), (0, 1))
        store = jnp.zeros(schedule.entries + 1, dtype)
        store = add_at(store, schedule.diagonal, self.to_positions(diagonal.astype(dtype), filling=1)[:-1])
        for row_blocks, targets in zip(self._row_blocks, self._gram_targets, strict=True):
            store = add_at(store, targets, row_blocks.gram_entries(entries, weights))
        if hessian is not None:
            store = add_at(store, self._hessian_targets, hessian.entries)

        diagonal = jnp.pad(take(store, schedule.diagonal), (0, 1), constant_values=1)
        store, diagonal = computed_once((store, diagonal))  # read before the store changes, so not copied
        blocks, pivots = supernodal.factorize(schedule, store, definite=not self._is_dense_row.any())
        middle: Array | LowRank
        if self._is_dense_row.any():
            rows = take(entries, self._dense_row_entries)
            rows *= jnp.sqrt(take(weights, as_index(np.flatnonzero(self._is_dense_row))))[:, None]
            rows = jax.vmap(functools.partial(supernodal.forward, schedule, blocks))(rows)
            middle, ratios = supernodal.low_rank(pivots, rows, diagonal)
        else:
            middle = 1 / pivots
            ratios = pivots / jnp.abs(diagonal)
        margin = jnp.min(jnp.where(ratios > 0, ratios, -1), initial=1)
        return SparseFactor(blocks, middle, margin=jnp.where(margin > 0, margin, np.nan), structure=self)

    def inverse(self, square: Matrix) -> Linear:
        if not self._lu.is_regular or 2 * self._lu.schedule.entries >= _MOST_ADDRESSES:
            return lambda vector: vector * np.nan
        return self._lu.inverse(square.entries)

    @functools.cached_property
    def _lu(self) -> SparseLU:
        return SparseLU(self._jacobian.marks)

    def to_positions(self, vector: Array, filling: float = 0) -> Array:
        """The vector padded, and in the order of elimination."""
        return take(jnp.pad(vector, (0, 1), constant_values=filling), self._nodes)

    def from_positions(self, vector: Array) -> Array:
        return take(vector, self._positions)

    @functools.cached_property
    def _nodes(self) -> np.ndarray:
        return as_index(self.schedule.nodes)

    @functools.cached_property
    def _positions(self) -> np.ndarray:
        return as_index(self.schedule.positions)

    def _addresses(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """Where these entries lie in the store. A column past the last gives the spare place."""
        positions = np.append(self.schedule.positions, self.schedule.length)
        return as_index(self.schedule.addresses(positions[rows], positions[columns]))

    @functools.cached_property
    def _gram_targets(self) -> list[np.ndarray]:
        return [self._addresses(*x.gram_indices()) for x in self._row_blocks]

    @functools.cached_property
    def _hessian_targets(self) -> np.ndarray:
        """One triangle goes to the spare place."""
        assert self._hessian is not None
        rows = self._hessian.rows[:, 0]
        columns = self._hessian.columns[:, 0]
        return self._addresses(rows, np.where(columns > rows, self.shape[1], columns))

    @functools.cached_property
    def _dense_row_entries(self) -> np.ndarray:
        """For each dense row and position its entry, or one past the last."""
        rows = self._jacobian.rows[:, 0]
        entries = np.flatnonzero(self._is_dense_row[rows])
        positions = self.schedule.positions[self._jacobian.columns[entries, 0]]
        table = np.full((self._is_dense_row.sum(), self.schedule.length + 1), rows.size)
        table[(np.cumsum(self._is_dense_row) - 1)[rows[entries]], positions] = entries
        return as_index(table)


_cached_structure = functools.lru_cache(_CACHED_STRUCTURES)(Sparse)


def _dense_rows(marks: csr_array) -> np.ndarray:
    """Which rows stay out of the factor, where each would join all of its columns.

    They are the most rows whose blocks there would hold more than they do as full vectors, if they are few
    beside their widths and the columns.
    """
    columns = marks.shape[1]
    widths = np.diff(marks.indptr)
    ordered = np.sort(widths)[::-1].astype(float)
    wide = (ordered > _DENSE_ROW) & (ordered**2 >= columns)
    few = np.arange(1, widths.size + 1) <= np.minimum(2 * ordered, columns / 4)
    last_of_its_width = ordered > np.append(ordered[1:], 0)
    return widths >= ordered[wide & few & last_of_its_width].min(initial=np.inf)


@functools.partial(
    jax.tree_util.register_dataclass, data_fields=["blocks", "middle", "margin"], meta_fields=["structure"]
)
@dataclasses.dataclass(frozen=True)
class SparseFactor:
    blocks: list[Array]  # of `L`
    middle: Array | LowRank  # the inverse of what lies between `L` and `L'`
    margin: Array
    structure: Sparse

    def _backward(self, vector: Array) -> Array:
        return self.structure.from_positions(
            supernodal.backward(self.structure.schedule, self.blocks, vector)
        )

    def solve(self, vector: Array) -> Array:
        x = supernodal.forward(self.structure.schedule, self.blocks, self.structure.to_positions(vector))
        return self._backward(self.middle.solve(x) if isinstance(self.middle, LowRank) else self.middle * x)

    def inverse_diagonal(self) -> Array:
        middle = self.middle.reciprocals if isinstance(self.middle, LowRank) else self.middle
        padded = supernodal.inverse_diagonal(self.structure.schedule, self.blocks, middle)
        diagonal = self.structure.from_positions(padded)
        if isinstance(self.middle, LowRank):
            subtracted, added = jax.vmap(jax.vmap(self._backward))(jnp.stack(self.middle.terms())) ** 2
            diagonal += (added - subtracted).sum(0)
        return diagonal


# The entries of `J' diag(weights) J`


class _RowBlocks:
    """Some rows of `J`, in padded dense blocks `B` of one shape. Those in a block have the same columns.

    Each block adds `B' diag(weights) B` to the Gram matrix.

    Attributes:
        numbers: About how many are in memory at once, indices too.
    """

    def __init__(self, marks: csr_array, rows: np.ndarray) -> None:
        self._marks = marks
        self._rows = rows
        self._class_of = equal_rows(marks[rows])[1]
        class_sizes, repeats = np.unique(np.bincount(self._class_of), return_counts=True)
        heights = np.union1d(class_sizes, 2 ** np.arange(int(class_sizes[-1]).bit_length()))
        counts = ceil_divide(class_sizes, heights[:, None]) @ repeats
        best = np.argmin(counts * (heights + _SCATTER_COST))
        self._height = int(heights[best])
        self._width = int(np.diff(marks.indptr)[rows].max())
        self.numbers = 2 * int(counts[best]) * self._width * (self._height + self._width)

    @functools.cached_property
    def _row_table(self) -> np.ndarray:
        """The rows of each block. Padding refers to one place past the last."""
        counts = ceil_divide(np.bincount(self._class_of), self._height)
        block, place = np.divmod(ranks(self._class_of), self._height)
        rows = np.full((counts.sum(), self._height), self._marks.shape[0])
        rows[starts_of(counts)[self._class_of] + block, place] = self._rows
        return as_index(rows)

    @functools.cached_property
    def _entry_table(self) -> np.ndarray:
        """The entries of each block, likewise."""
        indptr = np.concatenate([self._marks.indptr, [self._marks.nnz]])
        entries = indptr[self._row_table] + np.arange(self._width)
        return as_index(np.where(entries < indptr[self._row_table + 1], entries, self._marks.nnz))

    def _upper_triangles(self) -> tuple[np.ndarray, ...]:
        """The block, row and column of each product in an upper triangle, without those of the padding."""
        exists = self._entry_table[:, :1, :, 0] < self._marks.nnz
        return np.nonzero(exists & np.tri(self._width, dtype=bool).T)

    def gram_indices(self) -> tuple[np.ndarray, np.ndarray]:
        """The row and the column of the Gram matrix to which each of `gram_entries` belongs."""
        block, row, column = self._upper_triangles()
        first_rows = self._entry_table[:, 0, :, 0]
        return self._marks.indices[first_rows[block, row]], self._marks.indices[first_rows[block, column]]

    def gram_entries(self, entries: Array, weights: Array) -> Array:
        """The upper triangle for each block. Both vectors have a zero appended."""
        blocks = take(entries, self._entry_table)
        grams = batched_product(blocks * take(weights, self._row_table)[..., None], blocks)
        return take(grams.ravel(), as_index(np.ravel_multi_index(self._upper_triangles(), grams.shape)))


def _in_row_blocks(marks: csr_array, chosen: np.ndarray) -> list[_RowBlocks]:
    """The chosen rows. Each shape of block takes the widest that are left, while the padding is modest."""
    widths = np.diff(marks.indptr).astype(float)
    rows = np.flatnonzero(chosen & (widths > 0))
    rows = rows[np.argsort(-widths[rows], kind="stable")]
    found = []
    while rows.size:
        needed = widths[rows] ** 2
        padded = needed[0] * np.arange(1, rows.size + 1)
        count = np.count_nonzero(padded <= _MOST_PADDING * np.cumsum(needed) + _FEW_PRODUCTS)
        found.append(_RowBlocks(marks, rows[:count]))
        rows = rows[count:]
    return found
