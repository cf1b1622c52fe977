"""Recover a sparse matrix from products with it, by the method of Curtis, Powell and Reid (1974).

Columns that share no row get one colour. The product with the sum of their unit vectors then shows all their
entries at once. On the host, `detect` finds the pattern and `colour_columns` colours it. Within a trace,
`assemble` reads a `SparseMatrix` off the products, and checks that the pattern has missed nothing.
"""

import dataclasses
import functools
import hashlib
from collections.abc import Callable
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from scipy.sparse import csr_array

from optcompile.base.arrays import FALSE, TRUE
from optcompile.base.hints import flagged_loop
from optcompile.linalg.structure import Linear, apply_to_rows

PROBES = 16  # directions in each call of the function that `detect` is given

_NARROW = 32  # entries; a row with no more is never set apart, which would cost a second kind of product
_WIDE_ROW_COST = 2  # in colours
_MOST_ENTRIES = 1 << 25  # with their indices, copies and factor, more would take several gigabytes
_DENSE_SHARE = 1 / 3  # of the rows, in a typical column; colouring and fill then leave nothing to gain
_PRODUCTS_AT_ONCE = 64
_CHECKS = 2  # directions that are compared with the assembled matrix
_ROUNDING = 0.75  # a mismatch below this power of the precision, beside a row's terms, is not looked into

_IN_RANGE = lax.GatherScatterMode.PROMISE_IN_BOUNDS
_GATHER = lax.GatherDimensionNumbers((), (0,), (0,))
_SCATTER = lax.ScatterDimensionNumbers((), (0,), (0,))

Index = np.ndarray | Array  # in the form that `as_index` gives
Products = Callable[[np.ndarray], np.ndarray]


# Gathers and scatters along a vector, for indices that are known to be in range. Those of `jax.numpy` first
# wrap negative indices, which for a large constant XLA folds slowly or repeats in each call.


def as_index(index: np.ndarray) -> np.ndarray:
    """In the form that XLA takes: 32 bits, with a last axis of length one."""
    return index.astype(np.int32)[..., None]


def take(vector: Array, index: Index) -> Array:
    if not index.size:
        return lax.full(index.shape[:-1], 0, vector.dtype)
    return lax.gather(vector, index, _GATHER, (1,), mode=_IN_RANGE)


def add_at(vector: Array, index: Index, terms: Array) -> Array:
    return lax.scatter_add(vector, index, terms, _SCATTER, mode=_IN_RANGE) if index.size else vector


def _max_at(vector: Array, index: Index, terms: Array) -> Array:
    return lax.scatter_max(vector, index, terms, _SCATTER, mode=_IN_RANGE) if index.size else vector


# Colouring


def boolean_matrix(rows: np.ndarray, columns: np.ndarray, shape: tuple[int, int]) -> csr_array:
    """True at these places, which may repeat."""
    return csr_array((np.ones(rows.size, bool), (rows, columns)), shape=shape)


def row_numbers(indptr: np.ndarray) -> np.ndarray:
    """The row of each entry of a `csr_array`."""
    return np.repeat(np.arange(indptr.size - 1), np.diff(indptr))


def equal_rows(marks: csr_array) -> tuple[np.ndarray, np.ndarray]:
    """The first of each class of equal rows, and the class of each row. A hash of 64 bits compares them."""
    codes = np.random.default_rng(0).integers(1 << 64, size=marks.shape[1], dtype=np.uint64)
    sums = np.concatenate([np.zeros(1, np.uint64), np.cumsum(codes[marks.indices])])
    return np.unique(np.diff(sums[marks.indptr]), return_index=True, return_inverse=True)[1:]


def column_graph(marks: csr_array) -> csr_array:
    """The column intersection graph, which joins the columns that share a row: the pattern of `J'J`."""
    distinct = marks[equal_rows(marks)[0]]
    return csr_array(distinct.T @ distinct)


def colour_columns(marks: csr_array) -> np.ndarray:
    """Greedy colouring: each column takes the least colour that no neighbour has. An empty one has -1."""
    graph = column_graph(marks)
    indptr = graph.indptr.tolist()
    neighbours = graph.indices.astype(np.intp)
    colours = np.full(marks.shape[1], -1)
    # For each colour, the last column that could not have it. The last place is for the colour -1.
    forbidden = np.full(marks.shape[1] + 1, -1)
    for column in np.flatnonzero(np.diff(graph.indptr)).tolist():
        adjacent = neighbours[indptr[column] : indptr[column + 1]]
        forbidden[colours[adjacent]] = column
        colours[column] = (forbidden[: adjacent.size] != column).argmax()
    return colours


def _wide_rows(marks: csr_array) -> np.ndarray:
    """Which rows are cheaper to find one by one, since a row needs a colour for each of its entries."""
    widths = np.diff(marks.indptr)
    widest_left = np.maximum(np.pad(np.sort(widths)[::-1], (0, 1)), _NARROW)
    return widths > widest_left[np.argmin(widest_left + _WIDE_ROW_COST * np.arange(widest_left.size))]


# Detection


def detect(products: Products, shape: tuple[int, int], symmetric: bool = False) -> csr_array | None:
    """A boolean matrix that covers the entries, or None as soon as the matrix proves to be dense.

    The columns are cut into `PROBES` groups, and a product with each shows which rows it reaches. Each group
    is then cut likewise, down to single columns. Groups that share no row are probed together.

    `products` maps `(PROBES, columns)` directions to `(PROBES, rows)` numbers that are zero wherever the
    product is. NaN counts as an entry. A row that is much wider than the rest may be given as full.
    """
    rows, columns = shape
    generator = np.random.default_rng(0)
    if not rows or not columns:
        return boolean_matrix(np.zeros(0, int), np.zeros(0, int), shape)
    if columns > PROBES and _looks_dense(products, shape, generator):
        return None
    group_size = PROBES
    while group_size < columns:
        group_size *= PROBES
    reached = boolean_matrix(np.arange(rows), np.zeros(rows, int), (rows, 1))
    full = np.zeros(rows, bool)
    while group_size > 1:
        group_size //= PROBES
        reached = _subdivide(products, reached, group_size, columns, generator)
        if reached is None:
            return None
        if group_size > 1:
            wide = _wide_rows(reached)
            full |= wide
            reached = reached.multiply(~wide[:, None]).tocsr()
            reached.eliminate_zeros()
    # In a symmetric matrix, the other rows have shown what a full row holds in their columns.
    full_rows = np.flatnonzero(full)
    unseen = full_rows if symmetric else np.arange(columns)
    if full_rows.size * unseen.size > _MOST_ENTRIES:
        return None
    assumed = boolean_matrix(np.repeat(full_rows, unseen.size), np.tile(unseen, full_rows.size), shape)
    marks = reached + assumed
    return (marks + marks.T).tocsr() if symmetric else marks


def _looks_dense(products: Products, shape: tuple[int, int], generator: np.random.Generator) -> bool:
    """Judge by a sample of single columns. A few rows alone never make a matrix dense."""
    columns = shape[1]
    directions = np.zeros((PROBES, columns), np.float32)
    directions[np.arange(PROBES), generator.choice(columns, PROBES, replace=False)] = 1
    counts = np.sort(np.count_nonzero(products(directions), axis=1))
    median = counts[PROBES // 2]
    upper_quartile = counts[-PROBES // 4]
    return median > _DENSE_SHARE * max(shape) or upper_quartile * columns / 4 > _MOST_ENTRIES


def _subdivide(
    products: Products, coarse: csr_array, group_size: int, columns: int, generator: np.random.Generator
) -> csr_array | None:
    """Which rows each group of columns reaches, from the same for the `coarse` groups of `PROBES` groups."""
    group_of = np.arange(columns) // group_size
    groups = int(group_of[-1]) + 1
    colours = colour_columns(coarse)
    column_colours = colours[group_of // PROBES]
    entries = coarse.tocoo()
    by_colour = np.argsort(colours[entries.col], kind="stable")
    starts = np.searchsorted(colours[entries.col[by_colour]], np.arange(colours.max() + 2))
    found = [np.zeros((2, 0), np.int32)]  # rows and groups
    count = 0
    for colour in range(colours.max() + 1):
        chosen = np.flatnonzero(column_colours == colour)
        directions = np.zeros((PROBES, columns))
        directions[group_of[chosen] % PROBES, chosen] = generator.uniform(
            0.5, 1.5, chosen.size
        )  # none cancel
        candidates = by_colour[starts[colour] : starts[colour + 1]]
        probe, hit = np.nonzero((np.asarray(products(directions)) != 0)[:, entries.row[candidates]])
        hit = candidates[hit]
        pairs = np.array([entries.row[hit], entries.col[hit] * PROBES + probe], np.int32)
        found.append(pairs[:, pairs[1] < groups])  # NaN shows even in a direction of zeros
        count += hit.size
        if count > _MOST_ENTRIES:
            return None
    row, group = np.concatenate(found, axis=1)
    return boolean_matrix(row, group, (coarse.shape[0], groups))


# The matrix


class Pattern:
    """Where a matrix has entries, row after row. Equal patterns compare equal.

    Attributes:
        marks: True at each entry.
        key: A digest of the pattern.
        wide: The rows that no colouring covers. Each comes from a product with the transpose, or if the
            matrix is symmetric from its column.
    """

    def __init__(self, marks: csr_array, symmetric: bool) -> None:
        self.marks = marks
        self.symmetric = symmetric
        self.shape: tuple[int, int] = marks.shape
        content = np.concatenate([marks.shape, [symmetric], marks.indptr, marks.indices]).astype("<i8")
        self.key = hashlib.sha256(content.tobytes()).hexdigest()
        self.rows = as_index(row_numbers(marks.indptr))
        self.columns = as_index(marks.indices)
        self.wide = _wide_rows(marks)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Pattern) and self.key == other.key

    def __hash__(self) -> int:
        return hash(self.key)

    def __reduce__(self) -> tuple[Any, ...]:
        return Pattern, (self.marks, self.symmetric)

    @functools.cached_property
    def colours(self) -> np.ndarray:
        """The colour of each column; -1 for those in no product."""
        narrow = self.marks[~self.wide]
        if not self.symmetric:
            return colour_columns(narrow).astype(np.int32)
        colours = np.empty(self.shape[1], np.int32)
        colours[~self.wide] = colour_columns(narrow[:, ~self.wide])
        colours[self.wide] = colours[~self.wide].max(initial=-1) + 1 + np.arange(self.wide.sum())
        return colours

    @functools.cached_property
    def products(self) -> int:
        """How many products an assembly takes: one for each colour, and then the checks."""
        return int(self.colours.max(initial=-1)) + 1 + _CHECKS

    @functools.cached_property
    def sources(self) -> list[np.ndarray]:
        """Where each entry is found, among the products and then the wide rows; twice if symmetric."""
        height, width = self.shape
        row = self.rows[:, 0].astype(np.int64)
        column = self.columns[:, 0]
        direct = self.colours[column].astype(np.int64) * height + row
        if not self.symmetric:
            in_wide_row = self.products * height + (np.cumsum(self.wide) - 1)[row] * width + column
            return [as_index(np.where(self.wide[row], in_wide_row, direct))]
        mirrored = self.colours[row].astype(np.int64) * height + column
        only_mirrored = self.wide[row] & ~self.wide[column]
        only_direct = self.wide[column] & ~self.wide[row]
        return [
            as_index(np.where(only_mirrored, mirrored, direct)),
            as_index(np.where(only_direct, direct, mirrored)),
        ]

    @functools.cached_property
    def _common_width(self) -> int:
        """The width of the rows if all have the same, as in most fits, or zero. Such rows need no indices."""
        widths = np.unique(np.diff(self.marks.indptr))
        return int(widths[0]) if widths.size == 1 else 0

    def row_sums(self, terms: Array) -> Array:
        """The sum over each row of a number for each entry."""
        if self._common_width:
            return terms.reshape(-1, self._common_width).sum(1)
        return add_at(jnp.zeros(self.shape[0], terms.dtype), self.rows, terms)

    def by_row(self, vector: Array) -> Array:
        """For each entry, the element of `vector` that belongs to its row."""
        return jnp.repeat(vector, self._common_width) if self._common_width else take(vector, self.rows)

    def by_column(self, vector: Array) -> Array:
        return take(vector, self.columns)


@functools.partial(jax.tree_util.register_dataclass, data_fields=["entries"], meta_fields=["pattern"])
@dataclasses.dataclass(frozen=True)
class SparseMatrix:
    entries: Array
    pattern: Pattern

    def dot(self, vector: Array) -> Array:
        return self.pattern.row_sums(self.entries * self.pattern.by_column(vector))

    def tdot(self, vector: Array) -> Array:
        terms = self.entries * self.pattern.by_row(vector)
        return add_at(jnp.zeros(self.pattern.shape[1], terms.dtype), self.pattern.columns, terms)

    def scaled(self, rows: Array | None = None, columns: Array | None = None) -> "SparseMatrix":
        entries = self.entries
        for vector, by_entry in ((rows, self.pattern.by_row), (columns, self.pattern.by_column)):
            if vector is not None:
                factors = by_entry(vector)
                entries = jnp.where(factors == 0, 0, entries * factors)
        return SparseMatrix(entries, self.pattern)

    def map(self, function: Callable[[Array], Array]) -> "SparseMatrix":
        return SparseMatrix(function(self.entries), self.pattern)

    def row_maxima(self) -> Array:
        zeros = jnp.zeros(self.pattern.shape[0], self.entries.dtype)
        return _max_at(zeros, self.pattern.rows, jnp.abs(self.entries))

    def diagonal(self) -> Array:
        on_diagonal = np.flatnonzero(self.pattern.rows == self.pattern.columns)
        zeros = jnp.zeros(self.pattern.shape[0], self.entries.dtype)
        return add_at(zeros, self.pattern.rows[on_diagonal], take(self.entries, as_index(on_diagonal)))


# Assembly


class _Assembly(NamedTuple):
    first_pass: Array
    entries: Array
    suspects: Array  # for each check and each range of rows, the row that agrees least
    mismatched: Array  # whether each of those disagrees beyond rounding
    missed: Array


def assemble(pattern: Pattern, forward: Linear, backward: Linear, like: Array) -> tuple[SparseMatrix, Array]:
    """The matrix, and whether it has an entry outside the pattern.

    Two more products are compared with the matrix: one in a random direction, and one with that scaled by
    `like`, which if it is the unknowns takes out their units. No tolerance tells a small entry from
    cancellation or from the error of differences. So the rows that agree least are tried again with
    directions that are zero in their patterns: then only a missed entry shows. That is a second pass of the
    same loop, so that `forward` is compiled once.
    """
    height, width = pattern.shape
    dtype = like.dtype
    if not height:
        return SparseMatrix(jnp.zeros(0, dtype), pattern), FALSE
    ranges = min(pattern.products // _CHECKS, height)  # as many as the second pass has directions for
    suspect_count = _CHECKS * ranges
    random = np.random.default_rng(0).uniform(0.5, 1.5, width).astype(dtype)
    checks = jnp.stack([random, random * jnp.where(jnp.isfinite(like), jnp.abs(like), 0)])
    wide_rows = []
    if pattern.wide.any() and not pattern.symmetric:
        unit_vectors = jnp.equal(as_index(np.flatnonzero(pattern.wide)), jnp.arange(height)).astype(dtype)
        wide_rows.append(apply_to_rows(backward, unit_vectors, _PRODUCTS_AT_ONCE))

    def first_directions(_: Array) -> Array:
        seeds = jnp.equal(jnp.arange(pattern.products - _CHECKS)[:, None], pattern.colours).astype(dtype)
        return jnp.concatenate([seeds, checks])

    def read_entries(_: _Assembly, products: Array) -> _Assembly:
        flat = jnp.concatenate([x.ravel() for x in (products, *wide_rows)])
        entries = cast(Array, sum(take(flat, index) / len(pattern.sources) for index in pattern.sources))
        suspects, mismatched = _worst_rows(SparseMatrix(entries, pattern), checks, products, ranges)
        return _Assembly(FALSE, entries=entries, suspects=suspects, mismatched=mismatched, missed=FALSE)

    def second_directions(suspects: Array) -> Array:
        outside = jnp.where(_outside_rows(pattern, suspects, dtype), jnp.repeat(checks, ranges, axis=0), 0)
        return jnp.concatenate([outside, jnp.broadcast_to(random, (pattern.products - suspect_count, width))])

    def look_for_misses(state: _Assembly, products: Array) -> _Assembly:
        found = jax.vmap(take)(products[:suspect_count], state.suspects[:, None])
        return state._replace(missed=jnp.any(state.mismatched & (found != 0) & jnp.isfinite(found)))

    def one_pass(state: _Assembly) -> tuple[Array, _Assembly]:
        directions = lax.cond(state.first_pass, first_directions, second_directions, state.suspects)
        products = apply_to_rows(forward, directions, _PRODUCTS_AT_ONCE)
        new = lax.cond(state.first_pass, read_entries, look_for_misses, state, products)
        return state.first_pass & new.mismatched.any(), new

    start = _Assembly(
        first_pass=TRUE,
        entries=jnp.zeros(pattern.marks.nnz, dtype),
        suspects=jnp.zeros(suspect_count, np.int32),
        mismatched=jnp.zeros(suspect_count, bool),
        missed=FALSE,
    )
    end = flagged_loop(one_pass, TRUE, start)
    return SparseMatrix(end.entries, pattern), end.missed


def _worst_rows(matrix: SparseMatrix, checks: Array, products: Array, ranges: int) -> tuple[Array, Array]:
    """For each check and range of rows, the row that agrees least, and whether that is beyond rounding."""
    pattern = matrix.pattern
    height = pattern.shape[0]
    length = -(-height // ranges)

    def sums_and_magnitudes(check: Array) -> tuple[Array, Array]:
        terms = matrix.entries * pattern.by_column(check)
        return pattern.row_sums(terms), pattern.row_sums(jnp.abs(terms))

    sums, magnitudes = lax.map(sums_and_magnitudes, checks)
    mismatch = jnp.abs(products[-_CHECKS:] - sums)
    allowed = float(np.finfo(checks.dtype).eps) ** _ROUNDING * magnitudes
    excess = jnp.where((mismatch > allowed) & jnp.isfinite(mismatch), mismatch / allowed, 0)
    excess = jnp.pad(excess, ((0, 0), (0, ranges * length - height))).reshape(_CHECKS, ranges, length)
    starts = np.arange(ranges, dtype=np.int32) * length
    worst = jnp.minimum(lax.argmax(excess, 2, np.int32) + starts, height - 1)
    mismatched = excess.max(2).ravel() > 0
    return worst.ravel(), mismatched


def _outside_rows(pattern: Pattern, rows: Array, dtype: np.dtype) -> Array:
    """For each of these rows, the columns in which the pattern gives it no entry."""
    ones = jnp.ones(pattern.shape[0], dtype)

    def outside(row: Array) -> Array:
        return SparseMatrix((pattern.rows[:, 0] == row).astype(dtype), pattern).tdot(ones) == 0

    return lax.map(outside, rows)
