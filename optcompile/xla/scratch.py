"""Memory for a large program's temporaries that lasts from call to call, on a CPU.

XLA takes its temporaries afresh at each call, and the system clears every page of a large block. That can be
a third of a slice's time. But XLA also keeps temporaries in a donated array that is idle until the end.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optcompile.base.arrays import AnyArray, Leaves, nbytes

_LONG = 1 << 25  # bytes in an array; the C library reuses shorter blocks by itself
_MOST = 12  # arrays; more temporaries than that are not vectors, and would not repay a second compilation


def scratch_for(compiled: Any, state: Sequence[Any], word: np.dtype) -> Leaves:
    """The shapes of arrays for the temporaries, which tend to be as long as the state's vectors."""
    sizes = [nbytes(x) for x in state if nbytes(x) >= _LONG and jnp.issubdtype(x.dtype, jnp.inexact)]
    if not sizes:
        return []
    count = compiled.memory_analysis().temp_size_in_bytes // min(sizes)
    return [jax.ShapeDtypeStruct((-(-min(sizes) // word.itemsize),), word)] * (count if count <= _MOST else 0)


def overwritten(scratch: Leaves, words: AnyArray) -> Leaves:
    """From the last results, so that each array is idle until then."""
    return [jnp.full_like(x, words[0] + index) for index, x in enumerate(scratch)]


def is_used(scratch: Leaves, before: Any, after: Any) -> bool:
    """Whether the temporaries of a program moved into all but perhaps one of these arrays."""
    moved = before.memory_analysis().temp_size_in_bytes - after.memory_analysis().temp_size_in_bytes
    return moved > 0 and moved >= sum(map(nbytes, scratch[1:]))
