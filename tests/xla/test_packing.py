"""Arrays come out of the vector of words with every bit that they went in with."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from optcompile.xla.executable import Packing

NARROW = ["bool", "int8", "uint8", "int16", "int32", "uint32", "float16", "float32", "complex64"]
WIDE = [*NARROW, "int64", "uint64", "float64", "complex128"]
SHAPES = [(), (1,), (2, 3), (0, 2)]


def assert_same_bits(found, expected):
    assert [(x.shape, x.dtype, np.asarray(x).tobytes()) for x in found] == [
        (x.shape, x.dtype, x.tobytes()) for x in expected
    ]


def read_all(packing, words, loose):
    return [loose[at] if type(at) is int else packing.read(i, words) for i, at in enumerate(packing.places)]


@given(st.lists(st.tuples(arrays.arrays(st.sampled_from(WIDE), st.sampled_from(SHAPES)), st.booleans())))
def test_on_the_host(items):
    leaves = [leaf for leaf, _ in items]
    with jax.enable_x64(True):
        packing = Packing(leaves, [packed for _, packed in items])
    assert_same_bits(read_all(packing, *packing.pack_on_host(leaves)), leaves)


@pytest.mark.parametrize("types", [NARROW, WIDE], ids=["32", "64"])
def test_through_a_program(types):
    """Random bits hold denormal numbers, which arithmetic would flush."""
    rng = np.random.default_rng(0)

    def random(dtype, shape):
        bits = rng.integers(0, 2 if dtype.kind == "b" else 256, (*shape, dtype.itemsize), np.uint8)
        return bits.view(dtype).reshape(shape)

    leaves = [random(np.dtype(x), shape) for x in (*types, jnp.bfloat16) for shape in SHAPES]
    leaves += [np.array([np.nan, -np.inf, -0.0, 1e-45], np.float32)]
    with jax.enable_x64(types is WIDE):
        packing = Packing(leaves, [True] * len(leaves))
        unpacked = jax.jit(packing.unpack)(*packing.pack_on_host(leaves))
        words, loose = jax.jit(packing.pack)(leaves)
    assert_same_bits(unpacked, leaves)
    assert_same_bits(read_all(packing, np.asarray(words), loose), leaves)


def test_the_first_scalars_are_the_first_words_whatever_follows():
    leaves = [np.int32(7), np.int32(-8), np.ones(3, np.float32), np.float32(4)]
    packing = Packing(leaves, [True] * 4)
    words = packing.pack_on_host(leaves)[0]
    assert words[:2].tolist() == [7, -8]
    assert_same_bits(read_all(packing, words, []), leaves)


def test_random_keys_stay_loose():
    key = jax.random.key(0)
    words, loose = Packing([key], [True]).pack_on_host([key])
    assert words is None and loose[0] is key
