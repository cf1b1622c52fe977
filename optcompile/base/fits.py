"""The leading axes of a batch's results, which run over its fits."""

import contextlib
from typing import Any

import jax
import numpy as np

from optcompile.base.arrays import PyTree, indexable
from optcompile.base.context import own_precision


def with_leading(tree: PyTree, axes: int, fits: tuple[int, ...]) -> PyTree:
    """With `fits` in the place of so many leading axes of each array."""
    if axes == len(fits) <= 1:
        return tree
    with own_precision():
        return jax.tree.map(lambda x: indexable(x).reshape(fits + x.shape[axes:]) if np.ndim(x) else x, tree)


def read_index(index: Any, fits: tuple[int, ...]) -> Any:
    """An index for the leading axes alone. JAX would clamp one that is out of range."""
    parts = index if isinstance(index, tuple) else (index,)
    if all(isinstance(x, int | np.integer | slice) or x is ... for x in parts):
        with contextlib.suppress(IndexError):
            np.broadcast_to(0, fits)[index]
            filler = [slice(None)] * (len(fits) + 1 - len(parts))
            return tuple(y for x in parts for y in (filler if x is ... else [x]))
        raise IndexError(f"There is no fit {index} in a batch of {' by '.join(map(str, fits))}.")
    return index
