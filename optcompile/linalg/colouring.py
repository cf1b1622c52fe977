"""Groups of columns that share no row, so that one product shows them all (Curtis, Powell and Reid, 1974)."""

from typing import Any

import numpy as np
import scipy.sparse

_NARROW = 32  # entries; a row with no more is never set apart, which would cost a second kind of product
_ROW_COST = 2  # of a row that is set apart, in colours


def marked(rows: np.ndarray, columns: np.ndarray, shape: tuple[int, int]) -> Any:
    """The boolean `csr_array` with these entries, which may repeat."""
    return scipy.sparse.csr_array((np.ones(rows.size, bool), (rows, columns)), shape=shape)


def wide_rows(pattern: Any) -> np.ndarray:
    """Which rows are cheaper to find one by one, since a row needs a colour for each of its entries."""
    widths = np.diff(pattern.indptr)
    widest_left = np.maximum(np.pad(np.sort(widths)[::-1], (0, 1)), _NARROW)
    return widths > widest_left[np.argmin(widest_left + _ROW_COST * np.arange(widest_left.size))]


def equal_rows(pattern: Any) -> tuple[np.ndarray, np.ndarray]:
    """The first row of each kind, and the kind of each row. Rows are compared by a hash of 64 bits."""
    codes = np.random.default_rng(0).integers(1 << 64, size=pattern.shape[1], dtype=np.uint64)
    sums = np.concatenate([np.zeros(1, np.uint64), np.cumsum(codes[pattern.indices])])
    return np.unique(np.diff(sums[pattern.indptr]), return_index=True, return_inverse=True)[1:]


def colour_columns(pattern: Any) -> np.ndarray:
    """For each column in turn the least colour that none of its rows has yet; -1 for an empty column."""
    distinct = pattern[equal_rows(pattern)[0]]
    conflicts = scipy.sparse.csr_array(distinct.T @ distinct)
    ends, neighbours = conflicts.indptr.tolist(), conflicts.indices.astype(np.intp)
    colours = np.full(pattern.shape[1], -1)
    # For each colour, the last column that could not have it. The last place is for the colour -1.
    barred = np.full(pattern.shape[1] + 1, -1)
    for column in np.flatnonzero(np.diff(conflicts.indptr)).tolist():
        start, end = ends[column], ends[column + 1]
        barred[colours[neighbours[start:end]]] = column
        colours[column] = (barred[: end - start] != column).argmax()
    return colours
