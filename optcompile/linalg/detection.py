"""Find where a matrix is nonzero, from products with it. All of it runs on the host.

The columns are cut into `PROBES` groups, and a product with each shows which rows it reaches. Each group is
then cut likewise, down to single columns. Groups that share no row are probed together.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from optcompile.linalg.colouring import colour_columns, marked, wide_rows

PROBES = 16  # directions in each call of `products`

_MOST_ENTRIES = 1 << 25  # with their indices, copies and factor, more would take several gigabytes
_DENSE_SHARE = 1 / 3  # of the rows, in a typical column; colouring and fill then leave nothing to gain

Products = Callable[[np.ndarray], np.ndarray]


def detect(products: Products, shape: tuple[int, int], symmetric: bool = False) -> Any:
    """A boolean `csr_array` that covers the entries, or None as soon as the matrix proves to be dense.

    `products` maps `(PROBES, columns)` directions to `(PROBES, rows)` numbers that are zero wherever the
    product is. NaN counts as an entry. A row that is much wider than the rest may be given as full.
    """
    (rows, columns), generator = shape, np.random.default_rng(0)
    if not rows or not columns:
        return marked(np.zeros(0, int), np.zeros(0, int), shape)
    if columns > PROBES and _looks_dense(products, shape, generator):
        return None
    width, full = 1, np.zeros(rows, bool)
    while width < max(columns, 2):
        width *= PROBES
    reached = marked(np.arange(rows), np.zeros(rows, int), (rows, 1))
    while width > 1:
        width //= PROBES
        if (reached := _refined(products, reached, width, columns, generator)) is None:
            return None
        if width > 1:
            wide = wide_rows(reached)
            full, reached = full | wide, reached.multiply(~wide[:, None]).tocsr()
            reached.eliminate_zeros()
    # In a symmetric matrix, the other rows have shown what a full row holds in their columns.
    unknown, across = np.flatnonzero(full), np.flatnonzero(full) if symmetric else np.arange(columns)
    if unknown.size * across.size > _MOST_ENTRIES:
        return None
    pattern = reached + marked(np.repeat(unknown, across.size), np.tile(across, unknown.size), shape)
    return (pattern + pattern.T).tocsr() if symmetric else pattern


def _looks_dense(products: Products, shape: tuple[int, int], generator: np.random.Generator) -> bool:
    """By a sample of single columns. A few rows alone never make a matrix dense."""
    rows, columns = shape
    directions = np.zeros((PROBES, columns), np.float32)
    directions[np.arange(PROBES), generator.choice(columns, PROBES, replace=False)] = 1
    counts = np.sort(np.count_nonzero(products(directions), axis=1))
    median, upper_quartile = counts[PROBES // 2], counts[-PROBES // 4]
    return median > _DENSE_SHARE * max(rows, columns) or upper_quartile * columns / 4 > _MOST_ENTRIES


def _refined(
    products: Products, reached: Any, width: int, columns: int, generator: np.random.Generator
) -> Any:
    """Which rows each group of `width` columns reaches, from the same for groups `PROBES` times as wide."""
    colours, entries, parts = colour_columns(reached), reached.tocoo(), np.arange(columns) // width
    column_colours, entry_colours = colours[parts // PROBES], colours[entries.col]
    order = np.argsort(entry_colours, kind="stable")
    ends = np.searchsorted(entry_colours[order], np.arange(colours.max() + 2))
    found, count, groups = [np.zeros((2, 0), np.int32)], 0, int(parts[-1]) + 1
    for colour in range(colours.max() + 1):
        chosen, own = np.flatnonzero(column_colours == colour), order[ends[colour] : ends[colour + 1]]
        directions = np.zeros((PROBES, columns))
        directions[parts[chosen] % PROBES, chosen] = generator.uniform(0.5, 1.5, chosen.size)  # none cancel
        part, entry = np.nonzero((np.asarray(products(directions)) != 0)[:, entries.row[own]])
        pairs = np.array([entries.row[own][entry], entries.col[own][entry] * PROBES + part], np.int32)
        found.append(pairs[:, pairs[1] < groups])  # NaN shows even in a direction of zeros
        if (count := count + part.size) > _MOST_ENTRIES:
            return None
    row, group = np.concatenate(found, axis=1)
    return marked(row, group, (reached.shape[0], groups))
