"""Find where a matrix is nonzero, from products with it. All of it runs on the host."""

from collections.abc import Callable
from typing import Any

import numpy as np

PROBES = 16  # directions in each call of `products`


def detect(
    products: Callable[[np.ndarray], np.ndarray], shape: tuple[int, int], symmetric: bool = False
) -> Any:
    """A boolean `csr_array` that covers the entries, or None as soon as the matrix proves to be dense.

    `products` maps `(PROBES, columns)` directions to `(PROBES, rows)` numbers that are zero wherever the
    product is. NaN counts as an entry.
    """
    return None
