"""The `Structure` that keeps only a pattern's entries."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse

from optcompile.base.arrays import AnyArray
from optcompile.base.hints import computed_once
from optcompile.linalg import supernodal
from optcompile.linalg.colouring import equal_rows
from optcompile.linalg.compressed import Pattern, SparseMatrix, assembled
from optcompile.linalg.dissection import dissected
from optcompile.linalg.gram import in_blocks
from optcompile.linalg.indexing import add_at, as_index, take
from optcompile.linalg.low_rank import LowRank, low_rank
from optcompile.linalg.schedule import front_time, scheduled
from optcompile.linalg.structure import Linear, Structure

_REMEMBERED = 4  # structures, with their index arrays
_DENSE_ROW = 48  # entries; a front of this size costs about what the correction for a dense row does
_DENSE_PRODUCT = 0.1  # nanoseconds for each multiplication in a dense `J'J`, as in the schedule's model
_SPARSE_NUMBER = 3  # nanoseconds for each number that a sparse assembly moves
_MOST_ADDRESSES = np.iinfo(np.int32).max


def analysed(jacobian: Any, hessian: Any = None, unless_dense: bool = False) -> Any:
    """The structure for these boolean `csr_array`s, which it keeps as `patterns`; or None if `unless_dense`
    and a dense factorisation would be as quick. The last few are remembered.
    """
    curvature = None if hessian is None else Pattern(_canonical(hessian + hessian.T), symmetric=True)
    structure = _remembered(Pattern(_canonical(jacobian), symmetric=False), curvature)
    return None if unless_dense and not structure.quicker_than_dense else structure


def _canonical(pattern: Any) -> Any:
    marks = scipy.sparse.csr_array(pattern, dtype=bool, copy=True)
    marks.sum_duplicates()
    marks.eliminate_zeros()
    return marks


class Sparse(Structure):
    """Its index arrays are built when a trace first needs them, so `numbers` can be read before that."""

    sparse = True

    def __init__(self, jacobian: Pattern, hessian: Pattern | None) -> None:
        self._jacobian, self._hessian = jacobian, hessian
        given = [jacobian] if hessian is None else [jacobian, hessian]
        self.patterns, self.key = tuple(x.marks for x in given), tuple(x.key for x in given)
        rows, columns = self.shape = tuple(map(int, jacobian.shape))  # type: ignore[assignment]
        self._dense = _dense_rows(jacobian.marks)
        self._blocks, narrow = in_blocks(jacobian.marks, ~self._dense), jacobian.marks[~self._dense]
        distinct = narrow[equal_rows(narrow)[0]]
        graph = distinct.T @ distinct if hessian is None else distinct.T @ distinct + hessian.marks
        self.schedule = scheduled(dissected(scipy.sparse.csr_array(graph)))
        moved = sum(x.numbers for x in self._blocks) + 4 * int(self._dense.sum()) * self.schedule.length
        directions = sum((x.products + int(x.wide.sum())) * sum(x.shape) + 4 * x.size for x in given)
        self.numbers = int(self.schedule.numbers + moved + directions)
        products = _DENSE_PRODUCT * (np.diff(narrow.indptr).astype(float) ** 2).sum()
        dense_time = front_time(columns, 0) + _DENSE_PRODUCT * rows * columns**2
        self.quicker_than_dense = self.schedule.time + _SPARSE_NUMBER * moved + products < dense_time

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sparse) and self.key == other.key

    def __hash__(self) -> int:
        return hash(self.key)

    def __reduce__(self) -> tuple[Any, ...]:
        return analysed, self.patterns

    def jacobian(self, forward: Linear, backward: Linear, like: AnyArray) -> tuple[SparseMatrix, AnyArray]:
        return assembled(self._jacobian, forward, backward, like)

    def hessian(self, product: Linear, like: AnyArray) -> tuple[SparseMatrix, AnyArray]:
        assert self._hessian is not None, "This structure was analysed without a Hessian."
        return assembled(self._hessian, product, product, like)

    def factorize(
        self, jacobian: Any, weights: AnyArray, diagonal: AnyArray, hessian: Any = None
    ) -> "SparseFactor":
        schedule, real = self.schedule, jacobian.entries.dtype
        if schedule.entries > _MOST_ADDRESSES:
            raise ValueError(
                f"The sparse factor would have {schedule.entries:,} entries, which is too many to index. Use "
                "a solver that factorises nothing, such as LBFGS or AugmentedLagrangian."
            )
        entries, weights = (jnp.pad(x.astype(real), (0, 1)) for x in (jacobian.entries, weights))
        store = jnp.zeros(schedule.entries + 1, real)
        store = add_at(store, schedule.diagonal, self.padded(diagonal.astype(real), 1)[:-1])
        for group, targets in zip(self._blocks, self._block_targets, strict=True):
            store = add_at(store, targets, group.products(entries, weights))
        if hessian is not None:
            store = add_at(store, self._hessian_targets, hessian.entries)
        sizes = jnp.pad(take(store, schedule.diagonal), (0, 1), constant_values=1)
        store, sizes = computed_once((store, sizes))  # read before the store is overwritten, so not copied
        blocks, pivots = supernodal.factorized(schedule, store, definite=not self._dense.any())
        if self._dense.any():
            rows = take(entries, self._dense_entries)
            rows *= jnp.sqrt(take(weights, as_index(np.flatnonzero(self._dense))))[:, None]
            rows = jax.vmap(functools.partial(supernodal.forward, schedule, blocks))(rows)
            middle, ratios = low_rank(pivots, rows, sizes)
        else:
            middle, ratios = 1 / pivots, pivots / jnp.abs(sizes)
        margin = jnp.min(jnp.where(ratios > 0, ratios, -1), initial=1)
        return SparseFactor(blocks, middle, jnp.where(margin > 0, margin, np.nan), self)

    def padded(self, vector: AnyArray, filling: float = 0) -> AnyArray:
        """In the order of elimination."""
        return take(jnp.pad(vector, (0, 1), constant_values=filling), self._order[0])

    def unpadded(self, vector: AnyArray) -> AnyArray:
        return take(vector, self._order[1])

    @functools.cached_property
    def _order(self) -> tuple[np.ndarray, np.ndarray]:
        return as_index(self.schedule.nodes), as_index(self.schedule.positions)

    def _addresses(self, one: np.ndarray, other: np.ndarray) -> np.ndarray:
        positions = np.append(self.schedule.positions, self.schedule.length)
        return self.schedule.addresses(positions[one], positions[other])

    @functools.cached_property
    def _block_targets(self) -> list[np.ndarray]:
        return [blocks.targets(self._addresses) for blocks in self._blocks]

    @functools.cached_property
    def _hessian_targets(self) -> np.ndarray:
        """One triangle goes to the spare place."""
        assert self._hessian is not None
        rows, columns = self._hessian.rows[:, 0], self._hessian.columns[:, 0]
        return as_index(self._addresses(rows, np.where(columns > rows, self.shape[1], columns)))

    @functools.cached_property
    def _dense_entries(self) -> np.ndarray:
        """For each dense row and position its entry, or one past the last."""
        rows, columns = self._jacobian.rows[:, 0], self._jacobian.columns[:, 0]
        table = np.full((self._dense.sum(), self.schedule.length + 1), rows.size)
        own = np.flatnonzero(self._dense[rows])
        table[(np.cumsum(self._dense) - 1)[rows[own]], self.schedule.positions[columns[own]]] = own
        return as_index(table)


_remembered = functools.lru_cache(_REMEMBERED)(Sparse)


def _dense_rows(marks: Any) -> np.ndarray:
    """Which rows stay out of the factor, where each would join all of its columns.

    They are the most rows whose blocks there would hold more than they do as full vectors, if they are few
    beside their widths and the columns.
    """
    widths, columns = np.diff(marks.indptr), marks.shape[1]
    ordered, count = np.sort(widths)[::-1].astype(float), np.arange(1, widths.size + 1)
    wide = (ordered > _DENSE_ROW) & (ordered**2 >= columns) & (count <= np.minimum(2 * ordered, columns / 4))
    distinct = ordered > np.append(ordered[1:], 0)
    return widths >= ordered[wide & distinct].min(initial=np.inf)


@functools.partial(
    jax.tree_util.register_dataclass, data_fields=["blocks", "middle", "margin"], meta_fields=["structure"]
)
@dataclasses.dataclass(frozen=True)
class SparseFactor:
    blocks: list[AnyArray]  # of `L`
    middle: AnyArray | LowRank  # the inverse of what lies between `L` and `L'`
    margin: AnyArray
    structure: Sparse

    def _backward(self, vector: AnyArray) -> AnyArray:
        return self.structure.unpadded(supernodal.backward(self.structure.schedule, self.blocks, vector))

    def solve(self, vector: AnyArray) -> AnyArray:
        x = supernodal.forward(self.structure.schedule, self.blocks, self.structure.padded(vector))
        return self._backward(self.middle.solve(x) if isinstance(self.middle, LowRank) else self.middle * x)

    def inverse_diagonal(self) -> AnyArray:
        middle = self.middle.reciprocals if isinstance(self.middle, LowRank) else self.middle
        found = self.structure.unpadded(
            supernodal.inverse_diagonal(self.structure.schedule, self.blocks, middle)
        )
        if isinstance(self.middle, LowRank):
            less, more = jax.vmap(jax.vmap(self._backward))(jnp.stack(self.middle.terms())) ** 2
            found += (more - less).sum(0)
        return found
