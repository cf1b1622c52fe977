"""Rules for JAX's default random numbers: Threefry-2x32 (Salmon, Moraes, Dror and Shaw, 2011).

A key is one 64-bit integer here, with its first word in the upper half, so that every rule that moves
elements serves for keys too. Both splitting a key and drawing from it encrypt the counters 0, 1, 2...
"""

import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from optcompile.interpreter.values import NoRuleError, Operation, Rule, Types, Value, plain

KEY_TYPE = np.dtype(np.uint64)

_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_PARITY = np.uint32(0x1BD11BDA)


def _halves(x: Value) -> tuple[Value, Value]:
    return (x >> 32).astype(np.uint32), x.astype(np.uint32)


def _joined(upper: Value, lower: Value) -> Value:
    return upper.astype(KEY_TYPE) << 32 | lower


def key_from_words(words: Value) -> Value:
    return _joined(words[..., 0], words[..., 1])


def words_of_key(key: Value) -> Value:
    return np.stack(_halves(key), axis=-1)


def _encrypted(key: Value, counter: Value) -> Value:
    """Twenty rounds, with the key added again after every four."""
    first, second = _halves(key)
    schedule = first, second, first ^ second ^ _PARITY
    x, y = _halves(counter)
    x, y = x + first, y + second
    for turn in range(1, 6):
        for rotation in _ROTATIONS[(turn - 1) % 2]:
            x = x + y
            y = (y << rotation | y >> (32 - rotation)) ^ x
        x = x + schedule[turn % 3]
        y = y + schedule[(turn + 1) % 3] + turn
    return _joined(x, y)


def _split(types: Types, shape: Sequence[int]) -> Operation:
    if not jax.config.jax_threefry_partitionable:  # type: ignore[attr-defined]
        raise NoRuleError("random numbers without jax_threefry_partitionable")

    def split(keys: Value) -> Value:
        counters = np.arange(math.prod(shape), dtype=KEY_TYPE).reshape(shape)
        return _encrypted(keys.reshape(*keys.shape, *[1] * len(shape)) if shape else keys, counters[()])

    return split


def _bits(types: Types, bit_width: int, shape: Sequence[int], num_streams: int | None = None) -> Operation:
    """Where JAX has `num_streams`, the result is a list with an array for each stream."""
    if num_streams not in (None, 1):
        raise NoRuleError("random_bits with several streams")
    draw = _split(types, shape)

    def bits(keys: Value) -> Value:
        wide = draw(keys)
        return wide if bit_width == 64 else np.bitwise_xor(*_halves(wide)).astype(types.result.dtype)

    return bits if num_streams is None else lambda keys: [bits(keys)]


def _seed(types: Types, impl: Any) -> Operation:
    """A narrow seed is not extended by its sign."""
    unsigned = np.uint64 if types.operands[0].dtype.itemsize == 8 else np.uint32
    return lambda seed: seed.astype(unsigned).astype(KEY_TYPE)


RULES: dict[str, Rule] = {
    "random_seed": _seed,
    "random_wrap": lambda types, impl: key_from_words,
    "random_unwrap": plain(words_of_key),
    "random_split": _split,
    "random_fold_in": plain(lambda key, data: _encrypted(key, data.astype(np.uint32).astype(KEY_TYPE))),
    "random_bits": _bits,
}
