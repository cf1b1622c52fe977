"""Pack small arrays into one vector of integer words. A call costs more with every array that crosses it.

Integers keep every bit, whatever the device does to denormal numbers and NaNs.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optcompile.base.arrays import AnyArray, cast, is_key, real_dtype, real_size
from optcompile.base.hints import stack_scalars

_SCALARS = "scalars"


def word_type() -> np.dtype:
    return np.dtype(jax.dtypes.canonicalize_dtype(np.int64))


class Packing:
    """How a list of arrays becomes a vector of words, and a list of those that stay loose.

    Each real number takes one word. Random keys and empty arrays always stay loose.
    """

    def __init__(self, specs: Sequence[Any], packed: Sequence[bool]) -> None:
        self.word = word_type()
        self.specs = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in specs]
        inside = [index for index, x in enumerate(self.specs) if packed[index] and x.size and not is_key(x)]
        self.loose = sorted(set(range(len(self.specs))) - set(inside))
        places: dict[int, slice | int] = {index: place for place, index in enumerate(self.loose)}
        # Scalars come first, in their order, and then the arrays of each type: each group is one operation.
        self._groups: dict[Any, list[int]] = {_SCALARS: []}
        for index in inside:
            like = self.specs[index]
            group = like.dtype if like.shape or like.dtype.kind == "c" else _SCALARS
            self._groups.setdefault(group, []).append(index)
        self.size = 0
        for index in itertools.chain(*self._groups.values()):
            places[index] = slice(self.size, self.size + real_size(self.specs[index]))
            self.size += real_size(self.specs[index])
        self.places = [places[index] for index in range(len(self.specs))]  # in the words, or among the loose

    def pack(self, leaves: Sequence[AnyArray]) -> tuple[AnyArray | None, list[AnyArray]]:
        """In a trace. Where there would be no words, they are None."""
        groups = {
            kind: [jnp.asarray(leaves[index]) for index in group] for kind, group in self._groups.items()
        }
        scalars = groups.pop(_SCALARS)
        words = [stack_scalars([self._words(x) for x in scalars])] if scalars else []
        words += [self._words(lax.concatenate([x.ravel() for x in group], 0)) for group in groups.values()]
        return lax.concatenate(words, 0) if self.size else None, [leaves[index] for index in self.loose]

    def _words(self, numbers: AnyArray) -> AnyArray:
        if numbers.dtype.kind == "c":
            numbers = jnp.stack([numbers.real, numbers.imag], axis=-1).ravel()
        if numbers.dtype.kind not in "bi":
            numbers = lax.bitcast_convert_type(numbers, _bits(numbers.dtype))
        return cast(numbers, self.word)

    def unpack(self, words: AnyArray, loose: Sequence[AnyArray]) -> list[AnyArray]:
        """In a trace."""

        def array(like: Any, place: slice) -> AnyArray:
            piece = lax.slice(words, (place.start,), (place.stop,))
            if like.dtype.kind in "bi":
                return cast(piece, like.dtype).reshape(like.shape)
            real = real_dtype(like.dtype) if like.dtype.kind == "c" else like.dtype
            piece = lax.bitcast_convert_type(cast(piece, _bits(real)), real)
            piece = lax.complex(piece[::2], piece[1::2]) if like.dtype.kind == "c" else piece
            return piece.reshape(like.shape)

        pairs = zip(self.specs, self.places, strict=True)
        return [array(like, place) if isinstance(place, slice) else loose[place] for like, place in pairs]

    def write(self, words: bytearray, leaves: Sequence[AnyArray], first: int = 0) -> list[AnyArray]:
        """On the host, pack some leaves from this index on. Returns those that stay loose."""
        loose, width = [], self.word.itemsize
        for leaf, place in zip(leaves, self.places[first:], strict=False):
            if type(place) is not slice:
                loose.append(leaf)
                continue
            array = np.asarray(leaf)
            if array.itemsize != width or array.dtype.kind == "c":
                flat = array.ravel()
                array = (flat if flat.dtype.kind in "bi" else flat.view(_bits(flat.dtype))).astype(self.word)
            words[place.start * width : place.stop * width] = array.tobytes()
        return loose

    def pack_on_host(self, leaves: Sequence[AnyArray]) -> tuple[np.ndarray | None, list[AnyArray]]:
        words = bytearray(self.size * self.word.itemsize)
        loose = self.write(words, leaves)
        return self.as_array(words), loose

    def as_array(self, words: bytearray) -> np.ndarray | None:
        return np.frombuffer(words, self.word) if self.size else None

    def read(self, index: int, words: np.ndarray) -> np.ndarray:
        """A writable copy of one packed array."""
        like, piece = self.specs[index], words[self.places[index]]
        if like.dtype.kind in "bi":
            return piece.astype(like.dtype).reshape(like.shape)
        return piece.astype(_bits(like.dtype)).view(like.dtype).reshape(like.shape)


_INTEGERS = {size: np.dtype(f"int{8 * size}") for size in (1, 2, 4, 8)}


def _bits(dtype: np.dtype) -> np.dtype:
    """The integer type as wide as one real number of `dtype`."""
    return _INTEGERS[dtype.itemsize // 2 if dtype.kind == "c" else dtype.itemsize]
