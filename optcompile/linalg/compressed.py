"""A sparse matrix, and its assembly from products with groups of its columns."""

import dataclasses
import functools
import hashlib
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optcompile.base.arrays import AnyArray
from optcompile.base.hints import flagged_loop
from optcompile.linalg.colouring import colour_columns, wide_rows
from optcompile.linalg.indexing import add_at, as_index, max_at, row_numbers, take
from optcompile.linalg.structure import Linear

_AT_ONCE = 64  # products; more are taken in turn, since each holds the function's temporaries
_CHECKS = 2  # directions that are compared with the assembled matrix
_ROUNDING = 0.75  # a mismatch below this power of the precision, beside a row's terms, is not looked into


class Pattern:
    """Where a matrix has entries, row after row. Equal patterns compare equal.

    Attributes:
        key: A digest of it.
        wide: The rows that no colouring covers. Each comes from a product with the transpose, or if the
            matrix is symmetric from its column.
    """

    def __init__(self, marks: Any, symmetric: bool) -> None:
        self.marks, self.symmetric, self.shape, self.size = marks, symmetric, marks.shape, marks.nnz
        content = np.concatenate([marks.shape, [symmetric], marks.indptr, marks.indices]).astype("<i8")
        self.key = hashlib.sha256(content.tobytes()).hexdigest()
        self.rows, self.columns = as_index(row_numbers(marks.indptr)), as_index(marks.indices)
        self.wide = wide_rows(marks)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Pattern) and self.key == other.key

    def __hash__(self) -> int:
        return hash(self.key)

    def __reduce__(self) -> tuple[Any, ...]:
        return Pattern, (self.marks, self.symmetric)

    @functools.cached_property
    def colours(self) -> np.ndarray:
        """Of the columns; -1 for those in no product."""
        narrow = self.marks[~self.wide]
        if not self.symmetric:
            return colour_columns(narrow).astype(np.int32)
        colours = np.empty(self.shape[1], np.int32)
        colours[~self.wide] = colour_columns(narrow[:, ~self.wide])
        colours[self.wide] = colours[~self.wide].max(initial=-1) + 1 + np.arange(self.wide.sum())
        return colours

    @functools.cached_property
    def products(self) -> int:
        """With the matrix, the checks last."""
        return int(self.colours.max(initial=-1)) + 1 + _CHECKS

    @functools.cached_property
    def sources(self) -> list[np.ndarray]:
        """Where each entry is found, among the products and then the wide rows; twice if symmetric."""
        (height, width), row, column = self.shape, self.rows[:, 0].astype(np.int64), self.columns[:, 0]
        direct = self.colours[column].astype(np.int64) * height + row
        if not self.symmetric:
            apart = self.products * height + (np.cumsum(self.wide) - 1)[row] * width + column
            return [as_index(np.where(self.wide[row], apart, direct))]
        mirrored = self.colours[row].astype(np.int64) * height + column
        hidden, mirror_hidden = self.wide[row] & ~self.wide[column], self.wide[column] & ~self.wide[row]
        found = np.where(hidden, mirrored, direct), np.where(mirror_hidden, direct, mirrored)
        return list(map(as_index, found))

    @functools.cached_property
    def check_direction(self) -> np.ndarray:
        return np.random.default_rng(0).uniform(0.5, 1.5, self.shape[1])

    @functools.cached_property
    def _width(self) -> int:
        """Of the rows if all have the same, as in most fits, or else zero. Such rows need no indices."""
        widths = np.unique(np.diff(self.marks.indptr))
        return int(widths[0]) if widths.size == 1 else 0

    def row_sums(self, terms: AnyArray) -> AnyArray:
        """Of a number for each entry."""
        if self._width:
            return terms.reshape(-1, self._width).sum(1)
        return add_at(jnp.zeros(self.shape[0], terms.dtype), self.rows, terms)

    def by_row(self, vector: AnyArray) -> AnyArray:
        """For each entry, the number of `vector` that belongs to its row."""
        return jnp.repeat(vector, self._width) if self._width else take(vector, self.rows)

    def by_column(self, vector: AnyArray) -> AnyArray:
        return take(vector, self.columns)


@functools.partial(jax.tree_util.register_dataclass, data_fields=["entries"], meta_fields=["pattern"])
@dataclasses.dataclass(frozen=True)
class SparseMatrix:
    entries: AnyArray
    pattern: Pattern

    def dot(self, vector: AnyArray) -> AnyArray:
        return self.pattern.row_sums(self.entries * self.pattern.by_column(vector))

    def tdot(self, vector: AnyArray) -> AnyArray:
        terms = self.entries * self.pattern.by_row(vector)
        return add_at(jnp.zeros(self.pattern.shape[1], terms.dtype), self.pattern.columns, terms)

    def scaled(self, rows: AnyArray | None = None, columns: AnyArray | None = None) -> "SparseMatrix":
        entries = self.entries
        for vector, spread in ((rows, self.pattern.by_row), (columns, self.pattern.by_column)):
            if vector is not None:
                factors = spread(vector)
                entries = jnp.where(factors == 0, 0, entries * factors)
        return SparseMatrix(entries, self.pattern)

    def map(self, function: Callable[[AnyArray], AnyArray]) -> "SparseMatrix":
        return SparseMatrix(function(self.entries), self.pattern)

    def row_maxima(self) -> AnyArray:
        zeros = jnp.zeros(self.pattern.shape[0], self.entries.dtype)
        return max_at(zeros, self.pattern.rows, jnp.abs(self.entries))

    def diagonal(self) -> AnyArray:
        own = np.flatnonzero(self.pattern.rows == self.pattern.columns)
        zeros = jnp.zeros(self.pattern.shape[0], self.entries.dtype)
        return add_at(zeros, self.pattern.rows[own], take(self.entries, as_index(own)))


class _Assembly(NamedTuple):
    first: AnyArray  # whether the matrix is yet to be assembled
    entries: AnyArray
    suspects: AnyArray  # for each check and each range of rows, the row that agrees least
    doubted: AnyArray  # whether each of those disagrees beyond rounding
    missed: AnyArray


def assembled(
    pattern: Pattern, forward: Linear, backward: Linear, like: AnyArray
) -> tuple[SparseMatrix, AnyArray]:
    """The matrix, and whether it has an entry outside the pattern.

    Two more products are compared with the matrix: one in a random direction, and one with that scaled by
    `like`, which if it is the unknowns takes out their units. No tolerance tells a small entry from
    cancellation or from the error of differences. So the rows that agree least are tried again, in a second
    trip of the same loop, with directions that are zero in their patterns: then only a missed entry shows.
    """
    (height, width), real, count = pattern.shape, like.dtype, pattern.products
    if not height:
        return SparseMatrix(jnp.zeros(0, real), pattern), np.False_
    tolerance, ranges = float(np.finfo(real).eps) ** _ROUNDING, min(count // _CHECKS, height)
    length, slots = -(-height // ranges), _CHECKS * ranges
    random = pattern.check_direction.astype(real)
    checks = jnp.stack([random, random * jnp.where(jnp.isfinite(like), jnp.abs(like), 0)])
    wide = np.flatnonzero(pattern.wide & (not pattern.symmetric)).astype(np.int32)
    apart = [_images(backward, _indicators(wide[:, None], jnp.arange(height), real))] if wide.size else []

    def coloured(_: AnyArray) -> AnyArray:
        groups = _indicators(jnp.arange(count - _CHECKS)[:, None], pattern.colours, real)
        return jnp.concatenate([groups, checks])

    def outside(suspects: AnyArray) -> AnyArray:
        def unmarked(row: AnyArray) -> AnyArray:
            return SparseMatrix((pattern.rows[:, 0] == row).astype(real), pattern).tdot(ones) == 0

        ones = jnp.ones(height, real)
        directions = jnp.where(lax.map(unmarked, suspects), jnp.repeat(checks, ranges, axis=0), 0)
        return jnp.concatenate([directions, jnp.broadcast_to(random, (count - slots, width))])

    def assemble(state: _Assembly, images: AnyArray) -> _Assembly:
        flat = jnp.concatenate([x.ravel() for x in (images, *apart)])
        entries = sum(take(flat, index) / len(pattern.sources) for index in pattern.sources)

        def totals(check: AnyArray) -> tuple[AnyArray, AnyArray]:
            terms = entries * pattern.by_column(check)
            return pattern.row_sums(terms), pattern.row_sums(jnp.abs(terms))

        sums, magnitudes = lax.map(totals, checks)
        mismatch, allowed = jnp.abs(images[-_CHECKS:] - sums), tolerance * magnitudes
        excess = jnp.where((mismatch > allowed) & jnp.isfinite(mismatch), mismatch / allowed, 0)
        excess = jnp.pad(excess, ((0, 0), (0, ranges * length - height))).reshape(_CHECKS, ranges, length)
        starts = np.arange(ranges, dtype=np.int32) * length
        suspects = jnp.minimum(lax.argmax(excess, 2, np.int32) + starts, height - 1)
        doubted = excess.max(2).ravel() > 0
        return _Assembly(np.False_, entries, suspects.ravel(), doubted, np.False_)

    def confirm(state: _Assembly, images: AnyArray) -> _Assembly:
        found = jax.vmap(take)(images[:slots], state.suspects[:, None])
        return state._replace(missed=jnp.any(state.doubted & (found != 0) & jnp.isfinite(found)))

    def trip(state: _Assembly) -> tuple[AnyArray, _Assembly]:
        images = _images(forward, lax.cond(state.first, coloured, outside, state.suspects))
        new = lax.cond(state.first, assemble, confirm, state, images)
        return state.first & new.doubted.any(), new

    blank = jnp.zeros(pattern.size, real), jnp.zeros(slots, np.int32), jnp.zeros(slots, bool)
    end = flagged_loop(trip, np.True_, _Assembly(np.True_, *blank, np.False_))
    return SparseMatrix(end.entries, pattern), end.missed


def _indicators(chosen: AnyArray, labels: AnyArray, dtype: np.dtype) -> AnyArray:
    return jnp.equal(chosen, labels).astype(dtype)


def _images(product: Linear, directions: AnyArray) -> AnyArray:
    if len(directions) <= _AT_ONCE:
        return jax.vmap(product)(directions)
    return lax.map(product, directions, batch_size=_AT_ONCE)
