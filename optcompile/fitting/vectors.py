"""The real unknowns of fits as vectors, with any leading axes."""

import math
from collections.abc import Sequence
from typing import Any

from optcompile.base.arrays import Array, Leaves, make_complex, namespace, real_dtype, real_size


def joined(leaves: Leaves, axes: int) -> Array:
    """As `flatten_real`, with so many leading axes."""
    parts = [part for x in leaves for part in ((x.real, x.imag) if x.dtype.kind == "c" else (x,))]
    rows = [x.reshape(*x.shape[:axes], math.prod(x.shape[axes:])) for x in parts]
    return namespace(*leaves).concatenate(rows, -1)


def split(vectors: Array, likes: Sequence[Any]) -> Leaves:
    """As `unflatten_real`, with any leading axes."""
    leaves, start = [], 0
    for like in likes:
        piece = vectors[..., start : start + real_size(like)].astype(real_dtype(like.dtype))
        if like.dtype.kind == "c":
            piece = make_complex(piece[..., : like.size], piece[..., like.size :])
        leaves.append(piece.reshape(vectors.shape[:-1] + like.shape))
        start += real_size(like)
    return leaves
